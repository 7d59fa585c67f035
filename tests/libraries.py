"""One interface to the four array libraries, for tests that run on each of them."""

import importlib

import numpy as np

NAMES = ("numpy", "torch", "jax", "mlx")


class Library:
    def __init__(self, name, torch_device="cpu"):
        self.name = name
        # This setting does not apply to JAX, which creates arrays on its default device.
        self.torch_device = torch_device
        self.xp = importlib.import_module({"jax": "jax.numpy", "mlx": "mlx.core"}.get(name, name))

    def __repr__(self):
        return self.name

    def array(self, values, dtype=None):
        """Create an array. The default dtype has 32 bits, which all four libraries support."""
        host = np.array(values, dtype)
        if dtype is None and host.dtype in ("i8", "f8"):
            host = host.astype(f"{host.dtype.kind}4")
        if self.name == "torch":
            return self.xp.from_numpy(host).to(self.torch_device)
        return self.xp.array(host)

    def arange(self, *shape, dtype=None):
        return self.array(np.arange(np.prod(shape, dtype=int)).reshape(shape), dtype)

    def make_strided(self, values):
        """Create an array of `values` whose memory layout is column-major."""
        host = np.array(values)
        array = self.array(host.T.copy())
        order = tuple(reversed(range(host.ndim)))
        return (
            array.permute(order) if self.name == "torch" else array.transpose(*[order][: host.ndim])
        )

    def bfloat16(self, values):
        array = self.array(values, "float32")
        if self.name == "torch":
            return array.bfloat16()
        if self.name == "numpy":
            return array.astype(importlib.import_module("ml_dtypes").bfloat16)
        return array.astype(self.xp.bfloat16)

    def is_array(self, value):
        return get_library_name(value) == self.name

    def stack(self, arrays, dim):
        return self.xp.stack(arrays, dim)

    def concatenate(self, arrays, dim):
        return self.xp.concatenate(arrays, dim)

    def grad(self, loss, *values):
        """Return the gradient of `loss` with respect to each of `values`."""
        arrays = [self.array(value, "float32") for value in values]
        if self.name == "torch":
            arrays = [array.requires_grad_() for array in arrays]
            grads = self.xp.autograd.grad(loss(*arrays), arrays, materialize_grads=True)
        else:
            module = importlib.import_module("jax") if self.name == "jax" else self.xp
            grads = module.grad(lambda arrays: loss(*arrays))(arrays)
        return [to_numpy(grad) for grad in grads]


def get_library_name(value):
    root = type(value).__module__.partition(".")[0]
    return {"jaxlib": "jax", "ml_dtypes": "numpy"}.get(root, root)


def get_dtype_name(array):
    return str(array.dtype).rpartition(".")[2]


def to_numpy(array):
    if get_library_name(array) == "torch":
        array = array.detach().cpu().resolve_conj()
        return (array.float() if get_dtype_name(array) == "bfloat16" else array).numpy()
    if get_library_name(array) == "mlx" and get_dtype_name(array) == "bfloat16":
        array = array.astype(importlib.import_module("mlx.core").float32)
    host = np.asarray(array)
    return host.astype("float32") if host.dtype.name == "bfloat16" else host


def assert_same(actual, expected, path=(), rtol=0):
    """Assert that `actual` equals `expected`, without using leafwise.

    Container types, key order, libraries, dtypes, shapes and values must all match.
    """
    message = f"at {path}: {actual!r} is not {expected!r}"
    if hasattr(type(expected), "dtype"):
        assert get_library_name(actual) == get_library_name(expected), message
        assert (get_dtype_name(actual), actual.shape) == (
            get_dtype_name(expected),
            expected.shape,
        ), message
        if rtol:
            np.testing.assert_allclose(to_numpy(actual), to_numpy(expected), rtol, rtol)
        else:
            np.testing.assert_array_equal(to_numpy(actual), to_numpy(expected), str(path))
        return
    assert type(actual) is type(expected), message
    if isinstance(expected, dict):
        assert list(actual) == list(expected), message
        for key in expected:
            assert_same(actual[key], expected[key], (*path, key), rtol)
    elif isinstance(expected, (list, tuple)):
        assert len(actual) == len(expected), message
        for index, item in enumerate(expected):
            assert_same(actual[index], item, (*path, index), rtol)
    else:
        assert actual == expected, message


def reference_map(f, tree, *rest):
    """Map `f` over the leaves recursively, as an oracle that does not use leafwise."""
    if tree is None:
        return None
    if isinstance(tree, dict):
        return type(tree)(
            {key: reference_map(f, tree[key], *[r[key] for r in rest]) for key in tree}
        )
    if isinstance(tree, (list, tuple)):
        items = [reference_map(f, *children) for children in zip(tree, *rest, strict=True)]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return f(tree, *rest)
