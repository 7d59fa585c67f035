"""Describes how to split an axis: as section sizes, as slices or as split points."""

from itertools import accumulate
from typing import Any, Final, final

from mypy_extensions import mypyc_attr

_slice: Final[Any] = slice


@final
@mypyc_attr(acyclic=True, free_list_len=1)
class Sections:
    """Consecutive sections whose `sizes` add up to the length of the axis.

    `is_source_temporary` means that the array to split is discarded after the split, and that
    autograd does not track it.
    """

    def __init__(self, sizes: list[int]) -> None:
        self.sizes = sizes
        self.is_source_temporary = False
        self._slices: list[Any] = []
        self._split_points: list[Any] = []

    def get_slices(self) -> list[Any]:
        if len(self._slices) == 0:
            slices: list[Any] = []
            start = 0
            for size in self.sizes:
                slices.append(_slice(start, start + size))
                start += size
            self._slices = slices
        return self._slices

    def get_split_points(self) -> list[Any]:
        """Return the start index of every section except the first, as `np.split` expects."""
        if len(self._split_points) == 0:
            self._split_points = list(accumulate(self.sizes[:-1]))
        return self._split_points


def make_axis_key(axis: int, item: Any) -> Any:
    """Return an index that applies `item` to `axis`, and selects all of each earlier axis."""
    return item if axis == 0 else (_slice(None),) * axis + (item,)
