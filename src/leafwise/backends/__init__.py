"""The array primitives that differ between NumPy, PyTorch, JAX and MLX.

The modules in this directory define the interfaces, with defaults that follow the array API
standard. Each library has a package that overrides them in modules of the same names: `backend`
(for `base`), `memory`, `transfer`, `random` and `checkpoints`. `registry` finds a value's backend.
"""
