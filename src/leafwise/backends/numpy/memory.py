"""Mutability and aliasing of NumPy arrays."""

import sys
import warnings
from typing import Any, Final, final

import numpy as np

from ...aliases import Array
from ...core.values import is_number
from ...errors import LeafError
from ..memory import Memory, Span, compute_strided_span

_concatenate: Final[Any] = np.concatenate
_geterr: Final[Any] = np.geterr
_ndarray: Final[Any] = np.ndarray

# In free-threaded Python, the filters of `catch_warnings` are not visible in `warnings.filters`.
_HAS_HIDDEN_WARNING_FILTERS: Final = bool(getattr(sys.flags, "context_aware_warnings", False))
# The owner ID of an array whose memory belongs to a non-NumPy object, such as a tensor.
_EXTERNAL_OWNER_ID: Final = -1


@final
class NumpyMemory(Memory):
    def can_stack_into(self, arrays: list[Array]) -> bool:
        return (
            all(type(array) is _ndarray for array in arrays)
            and not self.backend.get_dtype(arrays[0]).is_extension_dtype()
        )

    def stack_into(self, arrays: list[Array], dim: int, out: Array) -> None:
        if dim == 0 and out.ndim > 1 and out.size > 0 and out.flags.c_contiguous:
            _concatenate(arrays, 0, out.reshape((-1, *out.shape[2:])))
        else:
            np.stack(arrays, dim, out)

    def is_mutable(self, array: Array) -> bool:
        return type(array) is _ndarray or isinstance(array, _ndarray)

    def check_writable(self, array: Array) -> None:
        if not array.flags.writeable:
            raise LeafError(
                "the array is read-only (flags.writeable is False); copy the array first"
            )

    def can_write_directly(self, targets: list[Array], sources: list[Any]) -> bool:
        """Return whether all `targets` are writable and overlap no other target or source.

        The check compares owner IDs instead of addresses, because reading an address takes a
        microsecond.
        """
        owner_ids: set[int] = set()
        for target in targets:
            if type(target) is not _ndarray or not target.flags.writeable:
                return False
            owner_ids.add(_find_owner_id(target))
        if len(owner_ids) < len(targets) or _EXTERNAL_OWNER_ID in owner_ids:
            return False
        for source in sources:
            if type(source) is _ndarray:
                owner_id = _find_owner_id(source)
                if owner_id == _EXTERNAL_OWNER_ID or owner_id in owner_ids:
                    return False
            elif not is_number(source) and not isinstance(source, (np.number, np.bool, str)):
                return False
        return True

    def can_raise_after_write(self) -> bool:
        if _HAS_HIDDEN_WARNING_FILTERS:
            return True
        if any(action not in ("ignore", "warn") for action in _geterr().values()):
            return True
        # A filter is the tuple (action, message, category, module, line).
        return any(
            rule[0] == "error" and issubclass(RuntimeWarning, rule[2]) for rule in warnings.filters
        )

    def get_span(self, array: Array) -> Span:
        address = array.ctypes.data
        return compute_strided_span(address, array.shape, array.strides, 1, array.itemsize)

    def get_view_id(self, array: Array) -> Any:
        return array.ctypes.data, array.shape, array.strides, array.dtype

    def get_owner_id(self, array: Array) -> Any:
        return _find_owner_id(array)

    def can_pack(self, array: Array) -> bool:
        return type(array) is _ndarray and bool(array.ndim > 0 and array.dtype.isnative)

    def to_packed_leaf(self, view: Array) -> Array:
        # A 0-d view becomes a scalar, which is what NumPy returns for a single element.
        return view[...] if view.ndim else view[()]

    def is_leaf_in_sync(self, leaf: Array, view: Array) -> bool:
        if type(leaf) is not _ndarray or not leaf.flags.writeable:
            return False
        return leaf.dtype is view.dtype and bool(leaf.shape == view.shape)


def _find_owner_id(array: Array) -> int:
    """Return the `id` of the object that owns the memory of `array`, or `_EXTERNAL_OWNER_ID`."""
    base = array.base
    while base is not None:
        if type(base) is not _ndarray:
            # `bytes` is immutable, so no write through another object can change its memory.
            return id(base) if type(base) is bytes else _EXTERNAL_OWNER_ID
        array, base = base, base.base
    return id(array)
