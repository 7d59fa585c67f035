"""Copies the scalar leaves when one row is selected from a packed NumPy tree.

With an integer index, NumPy returns a copy for a 1-d leaf and a view for any other leaf. A row of a
buffer is a view for all of its leaves, so the scalars are copied to a separate buffer.
"""

from itertools import groupby
from typing import Any, Final, final

import numpy as np

from .layout import PackedLayout

_ndarray: Final[Any] = np.ndarray
_empty: Final[Any] = np.empty


@final
class ScalarSplit:
    """Converts between the parts of the `source` layout and `layout`, which separates the scalars.

    `is_numpy` has one flag per source buffer. `selections` has one pair per new buffer: the index
    of the source buffer, and a key into that buffer. The key is a slice for a view, an index array
    for the scalars, or None for the whole buffer.
    """

    def __init__(self, source: PackedLayout, is_numpy: list[bool]) -> None:
        self.is_numpy = is_numpy
        self.widths = [sum(sections.sizes) for sections in source.sections]
        self.selections: list[tuple[int, Any]] = []
        leaf_indices: list[list[int]] = []
        for part_index in range(source.buffer_count):
            indices = source.leaf_indices[part_index]
            slices = source.sections[part_index].get_slices()
            is_scalar = [len(source.shapes[index]) == 0 for index in indices]
            if not is_numpy[part_index] or not any(is_scalar):
                leaf_indices.append(indices)
                self.selections.append((part_index, None))
                continue
            scalar_positions: list[int] = []
            for is_scalar_run, group in groupby(range(len(indices)), is_scalar.__getitem__):
                run = list(group)
                if is_scalar_run:
                    scalar_positions.extend(run)
                else:
                    leaf_indices.append([indices[position] for position in run])
                    run_slice = slice(slices[run[0]].start, slices[run[-1]].stop)
                    self.selections.append((part_index, run_slice))
            leaf_indices.append([indices[position] for position in scalar_positions])
            offsets = np.array([slices[position].start for position in scalar_positions])
            self.selections.append((part_index, offsets))
        leaf_indices.extend(source.leaf_indices[source.buffer_count :])
        is_same = leaf_indices == source.leaf_indices
        self.layout = source if is_same else PackedLayout(source.nodes, leaf_indices, source.shapes)

    def split_parts(self, parts: list[Any]) -> list[Any]:
        """Convert `parts` from the source layout to `layout`."""
        buffers = [
            parts[index] if key is None else parts[index][key] for index, key in self.selections
        ]
        return buffers + parts[len(self.is_numpy) :]

    def join_parts(self, parts: list[Any]) -> list[Any]:
        """Convert `parts` from `layout` to the source layout, copying the split buffers."""
        buffers: list[Any] = []
        for position, (source_index, key) in enumerate(self.selections):
            if key is None:
                buffers.append(parts[position])
                continue
            if source_index == len(buffers):
                buffers.append(_empty(self.widths[source_index], parts[position].dtype))
            buffers[source_index][key] = parts[position]
        return buffers + parts[len(self.selections) :]


def get_scalar_split(layout: PackedLayout, parts: list[Any]) -> ScalarSplit | None:
    """Return the `ScalarSplit` for `parts`, or None if no scalars need to be copied.

    A split is needed if `parts` are a single row that has scalar leaves and a NumPy view.
    """
    if not layout.has_scalars or getattr(parts[0], "ndim", 0) != 1:
        return None
    is_numpy = [type(parts[index]) is _ndarray for index in range(layout.buffer_count)]
    if not any(is_numpy[index] and parts[index].base is not None for index in range(len(is_numpy))):
        return None
    split: ScalarSplit | None = layout.cached_scalar_split
    if split is None or split.is_numpy != is_numpy:
        split = layout.cached_scalar_split = ScalarSplit(layout, is_numpy)
    return split


def join_scalars(
    layout: PackedLayout, row_layout: PackedLayout, row_parts: list[Any]
) -> list[Any] | None:
    """Merge the separate scalar buffers of one row, and return the row's parts in `layout`.

    `row_parts` are in `row_layout`. Return None unless they are a single row and `row_layout` is
    the result of splitting the scalars from `layout`.
    """
    split: ScalarSplit | None = layout.cached_scalar_split
    if split is None or split.layout is not row_layout or row_layout is layout:
        return None
    dtypes: dict[int, Any] = {}
    for position, (source_index, key) in enumerate(split.selections):
        buffer = row_parts[position]
        if key is not None and (
            type(buffer) is not _ndarray
            or buffer.ndim != 1
            or dtypes.setdefault(source_index, buffer.dtype) != buffer.dtype
        ):
            return None
    return split.join_parts(row_parts)
