"""Type aliases for values that come from an array library.

Most are aliases of `Any`: the classes differ between libraries, and mypyc would check a narrower
annotation at run time.
"""

from typing import Any, TypeAlias

NumpyArray: TypeAlias = Any  # An `np.ndarray`, or a NumPy scalar.
NativeDType: TypeAlias = Any  # A library's dtype object, such as `torch.float32`.
Device: TypeAlias = Any  # A library's device object, a device name, or a JAX sharding.
Length: TypeAlias = Any  # An int, or a symbolic size under a transform such as `jit`.
Scalar: TypeAlias = Any  # A Python bool, int, float or complex.
Axes: TypeAlias = Any  # A tuple of axes, or None for all axes.
IndexKey: TypeAlias = tuple[Any, ...]  # The items of an index, as in `array[item, item]`.
