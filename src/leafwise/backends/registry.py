"""Finds the backend of a value.

A lookup by value never imports an array library: a library that is not imported yet cannot have
created the value.
"""

import importlib
import sys
from typing import Any, Final

import numpy as np

from ..aliases import Array
from ..core.traced import TRACED, call_as_constant
from .base import Backend
from .numpy.backend import NUMPY, NUMPY_SUBCLASS

# Maps each optional library to its module name and the names of its array classes.
LIBRARIES: Final = {
    "torch": ("torch", "Tensor"),
    "jax": ("jax", "Array ShapeDtypeStruct"),
    "mlx": ("mlx.core", "array"),
}

_ndarray: Final[Any] = np.ndarray
_MAX_CACHED_CLASSES: Final = 1024
# The cached value is False for a class that is not an array class.
_BACKENDS_BY_CLASS: Final[dict[Any, Any]] = {}
_BACKENDS_BY_NAME: Final[dict[str, Backend]] = {"numpy": NUMPY}
_BACKENDS_BY_NAMESPACE: Final[dict[Any, Backend]] = {}


def get_backend(value: Any) -> Backend | None:
    """Return the backend of `value`, or None if `value` is not an array."""
    cls = type(value)
    if cls is _ndarray:
        return NUMPY
    if TRACED:
        backend: Backend | None = call_as_constant(_get_torch_backend, cls)
        return backend
    cached = _BACKENDS_BY_CLASS.get(cls)
    if cached is None:
        if len(_BACKENDS_BY_CLASS) >= _MAX_CACHED_CLASSES:
            _BACKENDS_BY_CLASS.clear()
        cached = _BACKENDS_BY_CLASS[cls] = _detect_backend(value) or False
    return cached if isinstance(cached, Backend) else None


def get_backend_by_name(name: str) -> Backend:
    """Return the backend of the library `name`, and import that library if necessary."""
    if name not in _BACKENDS_BY_NAME:
        if name not in LIBRARIES:
            raise ValueError(f"library must be one of {('numpy', *LIBRARIES)}, got {name!r}")
        _BACKENDS_BY_NAME[name] = import_library_module(name, "backend").BACKEND
    return _BACKENDS_BY_NAME[name]


def import_library_module(library: str, module_name: str) -> Any:
    """Import `backends.<library>.<module_name>`.

    The name is relative to `__name__`, so that the copy of leafwise that torch.compile traces
    imports its own modules.
    """
    return importlib.import_module(f"{__name__.rpartition('.')[0]}.{library}.{module_name}")


def get_library_backend(value: Any) -> Backend | None:
    """Return the backend of an array, or of another library object such as a random generator."""
    return get_backend(value) or _get_defining_backend(type(value))


def get_index_backend(item: Any) -> Backend | None:
    """Return the backend if `item` is a library-specific index such as `jax.ds(...)`, or None."""
    backend = None if TRACED else _get_defining_backend(type(item))
    return backend if backend is not None and isinstance(item, backend.index_types) else None


def is_metadata_type(cls: Any) -> bool:
    """Return whether `cls` is a dtype, device or shape class of an array library."""
    backend = _get_defining_backend(cls)
    return issubclass(cls, np.dtype) or (
        backend is not None and issubclass(cls, backend.metadata_types)
    )


def to_traceable(value: Any) -> Any:
    """Under torch.compile, convert a list or a NumPy array to a tensor. Otherwise return `value`.

    torch.compile cannot read the dtype of a NumPy array.
    """
    if TRACED and isinstance(value, (list, _ndarray)):
        return sys.modules["torch"].as_tensor(value)
    return value


def _get_torch_backend(cls: Any) -> Backend | None:
    return get_backend_by_name("torch") if issubclass(cls, sys.modules["torch"].Tensor) else None


def _get_defining_backend(cls: Any) -> Backend | None:
    """Return the backend of the optional library that defines `cls`, or None."""
    package = cls.__module__.partition(".")[0].removesuffix("lib")  # jaxlib is part of JAX.
    return get_backend_by_name(package) if package in LIBRARIES else None


def _detect_backend(value: Any) -> Backend | None:
    for name, (module_name, class_names) in LIBRARIES.items():
        for class_name in class_names.split() if module_name in sys.modules else []:
            # Use `isinstance`: JAX tracers are instances of `jax.Array`, but not subclasses.
            if isinstance(value, getattr(sys.modules[module_name], class_name)):
                return get_backend_by_name(name).select_backend(value)
    if type(value) is _ndarray or isinstance(value, np.generic):
        return NUMPY
    if isinstance(value, _ndarray):
        return NUMPY_SUBCLASS
    cls = type(value)
    if hasattr(cls, "__array_namespace__") or hasattr(cls, "__cuda_array_interface__"):
        return _get_array_api_backend(value)
    return None


def _get_array_api_backend(array: Array) -> Backend | None:
    import array_api_compat  # Import here, because most programs never call this function.

    if not array_api_compat.is_array_api_obj(array):
        return None
    xp = array_api_compat.array_namespace(array)
    return _BACKENDS_BY_NAMESPACE.setdefault(xp, Backend(xp.__name__.rpartition(".")[2], xp))
