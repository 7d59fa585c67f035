"""An index array that is prepared once and then applied to every leaf of a tree."""

from typing import Any, final

from mypy_extensions import mypyc_attr

from ..aliases import Array
from ..errors import LeafIndexError
from .aliases import Length, NumpyArray


def create_out_of_range_error(index: Any, length: Length, axis: int) -> LeafIndexError:
    return LeafIndexError(f"index {index} is out of range for axis {axis}, of length {length}")


@final
@mypyc_attr(acyclic=True, free_list_len=1)
class Indices:
    """Integer indices for one axis, with their bounds and conversions cached.

    Attributes:
        host: The indices, as an int64 NumPy array.
        source_array: The caller's array from which `host` was read, or None.
        native_copies: A cache of `host` converted to each library or device.
        mask_length: The required length of the axis if the indices come from a mask, or else -1.
        device_array: The same indices on the accelerator that holds the leaves, or None.
        has_bounds: Whether `min_index` and `max_index` are valid.
    """

    def __init__(self, host: NumpyArray, source_array: Array = None) -> None:
        self.host = host
        self.source_array = source_array
        self.is_vector = bool(host.ndim == 1)
        self.native_copies: dict[Any, Array] = {}
        self._list_cache: list[int] | None = None
        self.mask_length = -1
        self.device_array: Array = None
        self.has_bounds = False
        self.min_index = 0
        self.max_index = -1

    def to_list(self) -> list[int]:
        indices = self._list_cache
        if indices is None:
            indices = self._list_cache = self.host.tolist()
        return indices

    def is_in_bounds(self, length: Length) -> bool:
        """Return whether every index is valid for an axis of `length`."""
        if not self.has_bounds and self.host.size > 0:
            flat = self.host if self.is_vector else self.host.ravel()
            # Use `argmin` and `argmax`, because `min` and `max` have ten times the call overhead.
            self.min_index, self.max_index = flat.item(flat.argmin()), flat.item(flat.argmax())
        self.has_bounds = True
        return bool(self.max_index < length and self.min_index >= -length)

    def check_bounds(self, length: Length, axis: int) -> None:
        """Raise LeafIndexError if an index is out of range for an axis of `length`."""
        if not self.is_in_bounds(length):
            invalid_index = self.max_index if self.max_index >= length else self.min_index
            raise create_out_of_range_error(invalid_index, length, axis)
