"""Removes duplicate indices from a write, so that the last value is stored, as in NumPy.

Parallel kernels write in an undefined order, so a row that is indexed twice could otherwise receive
a mix of elements from both values.
"""

import math
from typing import Any, Final, final

import numpy as np

from ...aliases import Array, Shape
from ...backends.base import Backend
from ...backends.indices import Indices
from .selection import Selection

_NDARRAY: Final[Any] = np.ndarray
# Up to this many indices, a set finds duplicates faster than a sort.
_MAX_SIZE_FOR_SET: Final = 128


@final
class DeduplicatedWrite:
    """The selection for a write, reduced to the last occurrence of each index.

    `selection` is `source` without the duplicates. `value_indices` has the positions of the kept
    values along the flattened axes of the index arrays.
    """

    def __init__(self, source: Selection, arrays: Any, flat_indices: Array) -> None:
        offsets_from_end = np.unique(flat_indices[::-1], return_index=True)[1]
        positions = len(flat_indices) - 1 - offsets_from_end
        kept_arrays = [array.ravel()[positions] for array in arrays]
        items = [kept_arrays.pop(0) if type(item) is _NDARRAY else item for item in source.items]
        start, stop = source.block_axis, source.block_axis + arrays[0].ndim
        lengths = [*source.result_lengths[:start], len(positions), *source.result_lengths[stop:]]
        self.source = source
        self.block_stop: int = stop
        self.value_indices = Indices(positions)
        self.selection = Selection(tuple(items), lengths, [], source.source_lengths)

    def select_values(self, backend: Backend, value: Array, leaf_shape: Shape) -> Array:
        """Return the elements of `value` that remain after the duplicate indices are removed.

        `value` is first broadcast to the shape of the original selection, `self.source`.
        """
        shape = self.source.get_result_shape(leaf_shape)
        start, stop = self.source.block_axis, self.block_stop
        flat_shape = (*shape[:start], math.prod(shape[start:stop]), *shape[stop:])
        values = backend.reshape(backend.xp.broadcast_to(value, shape), flat_shape)
        return backend.take(values, self.value_indices, start)


def deduplicate_selection(selection: Selection) -> DeduplicatedWrite | None:
    """Return `selection` without duplicate indices, or None if it has no duplicates.

    Only the NumPy index arrays of `selection` are examined. They must not have negative values.
    """
    arrays: Any = [item for item in selection.items if type(item) is _NDARRAY]
    if len(arrays) == 1:
        flat_indices = arrays[0].ravel()
    elif len(arrays) > 1:
        arrays = np.broadcast_arrays(*arrays)
        flat_indices = np.ravel_multi_index(arrays, [array.max() + 1 for array in arrays]).ravel()
    else:
        return None
    if len(flat_indices) <= _MAX_SIZE_FOR_SET:
        has_duplicates = len(set(flat_indices.tolist())) < len(flat_indices)
    else:
        sorted_indices = np.sort(flat_indices)
        has_duplicates = bool((sorted_indices[1:] == sorted_indices[:-1]).any())
    return DeduplicatedWrite(selection, arrays, flat_indices) if has_duplicates else None
