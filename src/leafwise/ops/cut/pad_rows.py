"""Implements `pad_rows`, which appends rows until the row count is divisible by `multiple`."""

from typing import Any, final

import numpy as np

from ...aliases import Array, Column, Dim, PyTree, Selector
from ...backends.base import Backend, normalize_axis
from ...backends.numpy.backend import NUMPY
from ...backends.registry import get_backend
from ...engine.arguments import count_leading_axes, validate_positive_int
from ...engine.casting import find_reference_array
from ...engine.column_items import copy_inner_lists, rebuild_column
from ...engine.keyed_options import (
    get_leaf_dim,
    is_keyed_option,
    resolve_keyed_option,
    resolve_leaf_dims,
)
from ...engine.leaves import LeafVisitor, Leaves
from ...engine.rows import collect_row_leaves, require_common_length
from ...engine.scalars import round_up_to_multiple
from ..index.getitem import GetitemVisitor, make_key_along_dim, make_row_keys
from ..index.repeat import MAX_ROWS_FOR_SHARED_INDEX
from ..join.pad import pad_axis
from .split import SplitPlan, SplitVisitor


def pad_rows(
    tree: PyTree, multiple: Any, dim: Dim, fill: Any, static: Selector
) -> tuple[PyTree, Array]:
    divisor = validate_positive_int(multiple, "multiple")
    leaves = collect_row_leaves(
        tree, static, count_leading_axes(dim), keyed=is_keyed_option(fill) or is_keyed_option(dim)
    )
    dims = resolve_leaf_dims(leaves, dim)
    row_count: int = require_common_length(leaves, dims)
    padded_count = round_up_to_multiple(row_count, divisor)
    host_mask = np.ones(padded_count, bool)
    host_mask[row_count:] = False
    reference = find_reference_array(leaves.get_arrays(), [])
    valid_mask = (get_backend(reference) or NUMPY).transfer.from_numpy(host_mask, reference)
    fills = resolve_keyed_option(leaves, fill, "fill", None, must_exist=True)
    if padded_count == row_count:
        return leaves.build_tree(leaves.values), valid_mask
    visitor = _PadRowsVisitor(leaves, dims, row_count, padded_count, fills)
    return leaves.transform_tree(visitor), valid_mask


@final
class _PadRowsVisitor(LeafVisitor):
    """Appends padding rows to each leaf.

    The new rows of leaf `i` are filled with `fills[i]`. If `fills[i]` is None, they are copies of
    the first rows of the leaf.
    """

    def __init__(
        self, leaves: Leaves, dims: Any, row_count: int, padded_count: int, fills: list[Any]
    ) -> None:
        self.leaves = leaves
        self.dims = dims
        self.row_count = row_count
        self.padded_count = padded_count
        self.fills = fills
        extra_count = padded_count - row_count
        extra_indices = (
            slice(0, extra_count)
            if extra_count <= row_count
            else np.arange(extra_count) % row_count
        )
        self.extra_rows_visitor = GetitemVisitor(
            make_row_keys(dims, extra_indices, make_key_along_dim)
        )
        self.cyclic_visitor: GetitemVisitor | None = None

    def visit_array(self, index: int, backend: Backend, array: Array) -> Array:
        axis = normalize_axis(get_leaf_dim(self.dims, index), array.ndim)
        fill = self.fills[index]
        if fill is not None:
            return pad_axis(backend, array, axis, self.padded_count - self.row_count, fill)
        if backend.has_views or self.padded_count > MAX_ROWS_FOR_SHARED_INDEX:
            extra_rows = self.extra_rows_visitor.visit_array(index, backend, array)
            return backend.concat([array, extra_rows], axis)
        # In a library without views, slicing allocates an array, so one gather is faster than a
        # slice followed by a concatenation.
        if self.cyclic_visitor is None:
            self.cyclic_visitor = self._make_cyclic_visitor()
        return self.cyclic_visitor.visit_array(index, backend, array)

    def visit_column(self, index: int, column: Column) -> Column:
        if self.fills[index] is not None:
            plan = SplitPlan(self.row_count, [self.padded_count])
            split_visitor = SplitVisitor(self.leaves, self.dims, [plan], self.fills)
            return split_visitor.visit_column(index, column)[0]
        if get_leaf_dim(self.dims, index) != 0:
            return self._make_cyclic_visitor().visit_column(index, column)
        extra_rows = self.extra_rows_visitor.visit_column(index, column)
        return rebuild_column(column, copy_inner_lists([*column, *extra_rows]))

    def _make_cyclic_visitor(self) -> GetitemVisitor:
        """Return a visitor that takes `padded_count` rows, wrapping around after the last row."""
        indices = np.arange(self.padded_count) % self.row_count
        return GetitemVisitor(make_row_keys(self.dims, indices, make_key_along_dim))
