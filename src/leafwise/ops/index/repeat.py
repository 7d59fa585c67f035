"""Implements `repeat`."""

from typing import Any, Final, final

import numpy as np

from ...aliases import Array, Column, Dim, PyTree, Selector
from ...backends.base import Backend, normalize_axis
from ...backends.registry import get_backend
from ...engine.arguments import count_leading_axes, is_scalar
from ...engine.casting import to_row_vector
from ...engine.keyed_options import get_leaf_dim, is_keyed_option, resolve_leaf_dims
from ...engine.leaves import LeafVisitor, Leaves
from ...engine.rows import collect_row_leaves, require_common_length
from .getitem import GetitemVisitor, make_key_along_dim, make_row_keys

# If the result has at most this many rows, indexing all leaves with one shared index array is
# faster than calling the library's `repeat` or `concat` for each leaf.
MAX_ROWS_FOR_SHARED_INDEX: Final = 1 << 12


def repeat(tree: PyTree, counts: Any, dim: Dim, static: Selector) -> PyTree:
    leaves = collect_row_leaves(tree, static, count_leading_axes(dim), keyed=is_keyed_option(dim))
    dims = resolve_leaf_dims(leaves, dim)
    row_count = require_common_length(leaves, dims)
    if type(counts) is not int or counts < 0:
        counts = _validate_counts(counts, row_count)
    elif (
        type(row_count) is not int
        or row_count * counts > MAX_ROWS_FOR_SHARED_INDEX
        # On an accelerator, use the library's `repeat`, to avoid copying an index array to the
        # device.
        or _is_on_accelerator(leaves)
    ):
        return leaves.transform_tree(_RepeatVisitor(row_count, counts, dims))
    return leaves.transform_tree(_make_gather_visitor(row_count, counts, dims))


def _is_on_accelerator(leaves: Leaves) -> bool:
    """Return whether the first non-NumPy array is on an accelerator.

    The result only selects the faster of two equivalent methods, so later arrays are not checked.
    """
    for index, backend in enumerate(leaves.backends):
        if backend is not None and not backend.supports_objects:
            return backend.is_on_accelerator(leaves.values[index])
    return False


def _make_gather_visitor(row_count: Any, counts: Any, dims: Any) -> GetitemVisitor:
    return GetitemVisitor(
        make_row_keys(dims, np.arange(row_count).repeat(counts), make_key_along_dim)
    )


@final
class _RepeatVisitor(LeafVisitor):
    """Repeats every row `count` times, using the `repeat` function of each array's library."""

    def __init__(self, row_count: Any, count: int, dims: Any) -> None:
        self.row_count = row_count
        self.count = count
        self.dims = dims

    def visit_array(self, index: int, backend: Backend, array: Array) -> Array:
        axis = normalize_axis(get_leaf_dim(self.dims, index), array.ndim)
        return backend.repeat(array, self.count, axis)

    def visit_column(self, index: int, column: Column) -> Column:
        visitor = _make_gather_visitor(self.row_count, self.count, get_leaf_dim(self.dims, index))
        return visitor.visit_column(index, column)


def _validate_counts(counts: Any, row_count: int) -> Array:
    """Return `counts` as an int64 NumPy vector of length `row_count`, or length 1 for a scalar."""
    if is_scalar(counts):
        counts, row_count = [counts] if get_backend(counts) is None else counts[None], 1
    vector = to_row_vector(counts, row_count, "counts")
    if vector.size > 0 and vector.dtype.kind not in "biu":
        raise TypeError(f"counts must be integers, got dtype {vector.dtype}")
    if vector.size > 0 and vector.min() < 0:
        raise ValueError(f"counts must not be negative, got {vector.min()}")
    return vector.astype("int64")
