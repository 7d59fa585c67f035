"""Implements `unstack`, `split`, `chunk` and `batch_size`."""

import operator
from collections.abc import Callable
from typing import Any, final

import numpy as np
from mypy_extensions import mypyc_attr

from ...aliases import Array, Column, Dim, Leaf, PyTree, Selector
from ...backends.base import Backend, normalize_axis
from ...backends.numpy.backend import NUMPY
from ...backends.sections import Sections
from ...engine.arguments import count_leading_axes, is_uniform_argument, validate_positive_int
from ...engine.casting import to_row_vector
from ...engine.column_items import (
    column_from_object_array,
    column_to_object_array,
    make_fill_item,
    rebuild_column,
    to_object_array,
)
from ...engine.keyed_options import (
    get_leaf_dim,
    is_keyed_option,
    resolve_keyed_option,
    resolve_leaf_dims,
)
from ...engine.leaves import LeafVisitor, Leaves
from ...engine.rows import (
    check_column_lengths,
    check_negative_dims,
    collect_row_leaves,
    get_leaf_lengths,
    require_common_length,
)
from ...errors import LeafError
from ...paths import format_path, format_value
from ..join.pad import pad_axis, replace_axis_length
from .balance import compute_balanced_sizes
from .sizes import (
    check_remainder,
    compute_piece_sizes,
    compute_sizes_from_flags,
    validate_piece_count,
)


def _collect_split_leaves(
    tree: PyTree, dim: Dim, fill: Any, static: Selector, *, has_common_sizes: bool
) -> Leaves:
    """Return the leaves of `tree` to split.

    A `Packed` is split buffer by buffer only if `has_common_sizes` is true, which means that all
    leaves use the same piece sizes. Otherwise it is unpacked.
    """
    axes = count_leading_axes(dim) if has_common_sizes else -1
    keyed = type(dim) is not int or is_keyed_option(fill)
    return collect_row_leaves(tree, static, axes, keyed=keyed)


def batch_size(tree: PyTree, dim: Dim, static: Selector) -> Any:
    leaves = collect_row_leaves(
        tree, static, count_leading_axes(dim), keyed=is_keyed_option(dim), indexed=True
    )
    return require_common_length(leaves, resolve_leaf_dims(leaves, dim))


class _PiecesVisitor(LeafVisitor):
    """Splits each leaf into a list of pieces.

    The result is None for a leaf that is not split. Such a leaf appears unchanged in every piece.
    """

    def visit_static(self, index: int, leaf: Leaf) -> Any:
        return None

    def visit_other(self, index: int, leaf: Leaf) -> Any:
        return None


@final
class _UnstackVisitor(_PiecesVisitor):
    def __init__(self, leaves: Leaves, dims: Any) -> None:
        self.leaves = leaves
        self.dims = dims

    def visit_array(self, index: int, backend: Backend, array: Array) -> Any:
        return backend.unstack(array, get_leaf_dim(self.dims, index))

    def visit_column(self, index: int, column: Column) -> Any:
        dim = get_leaf_dim(self.dims, index)
        if dim == 0:
            return column
        objects = np.moveaxis(column_to_object_array(column, count_leading_axes(dim)), dim, 0)
        return [column_from_object_array(column, objects[row, ...]) for row in range(len(objects))]

    def translate_error(self, index: int, error: Exception) -> Exception:
        # A missing axis or a length mismatch is the more likely cause, so check for those first and
        # report them instead of `error`.
        require_common_length(self.leaves, self.dims)
        return error


def unstack(tree: PyTree, dim: Dim, static: Selector) -> list[PyTree]:
    leaves = _collect_split_leaves(tree, dim, None, static, has_common_sizes=True)
    dims = resolve_leaf_dims(leaves, dim)
    check_negative_dims(leaves, dims)
    pieces = leaves.visit_leaves(_UnstackVisitor(leaves, dims))
    lengths = {len(leaf_pieces) for leaf_pieces in pieces if leaf_pieces is not None}
    # If the lengths differ or no leaf has rows, `require_common_length` raises LeafError.
    row_count: int = lengths.pop() if len(lengths) == 1 else require_common_length(leaves, dims)
    return leaves.build_trees(pieces, row_count)


@final
@mypyc_attr(acyclic=True, free_list_len=1)
class SplitPlan:
    """Describes how to split `row_count` rows into pieces of the given `sizes`.

    The sizes in `sections` always sum to `row_count`. If `sizes` has a larger sum, the last
    sections are shorter than their pieces, and `needs_padding` is true. If `sizes` has a smaller
    sum, an extra section holds the dropped rows.
    """

    def __init__(self, row_count: int, sizes: list[int]) -> None:
        self.sizes = sizes
        self.needs_padding = False
        section_sizes: list[int] = []
        remaining_count = row_count
        for size in sizes:
            if size > remaining_count:
                self.needs_padding = True
            section_sizes.append(min(size, remaining_count))
            remaining_count -= section_sizes[-1]
        if remaining_count > 0 or len(sizes) == 0:
            section_sizes.append(remaining_count)
        self.sections = Sections(section_sizes)


@final
class SplitVisitor(_PiecesVisitor):
    """Splits each leaf according to its plan.

    `plans` and `fills` each contain either one item that applies to all leaves, or one item per
    leaf.
    """

    def __init__(self, leaves: Leaves, dims: Any, plans: list[Any], fills: list[Any]) -> None:
        self.leaves = leaves
        self.dims = dims
        self.plans = plans
        self.fills = fills

    def build_pieces(self, piece_count: int) -> list[PyTree]:
        return self.leaves.build_trees(self.leaves.visit_leaves(self), piece_count)

    def _get_fill(self, index: int) -> Any:
        return self.fills[0 if len(self.fills) == 1 else index]

    def visit_array(self, index: int, backend: Backend, array: Array) -> Any:
        plan: SplitPlan = self.plans[0 if len(self.plans) == 1 else index]
        dim = get_leaf_dim(self.dims, index)
        axis = dim if dim >= 0 else normalize_axis(dim, array.ndim)
        pieces: Any = backend.split(array, plan.sections, axis)
        if plan.needs_padding:
            pieces = list(pieces)
            for piece_index, size in enumerate(plan.sizes):
                missing_count = size - plan.sections.sizes[piece_index]
                if missing_count > 0:
                    pieces[piece_index] = pad_axis(
                        backend, pieces[piece_index], axis, missing_count, self._get_fill(index)
                    )
        return pieces

    def visit_column(self, index: int, column: Column) -> Any:
        plan: SplitPlan = self.plans[0 if len(self.plans) == 1 else index]
        dim = get_leaf_dim(self.dims, index)
        if dim == 0 and not plan.needs_padding:
            return [rebuild_column(column, column[rows]) for rows in plan.sections.get_slices()]
        objects = column_to_object_array(column, count_leading_axes(dim))
        axis = normalize_axis(dim, objects.ndim)
        if plan.needs_padding:
            shape = replace_axis_length(objects.shape, axis, sum(plan.sizes) - objects.shape[axis])
            template = next((item for item in objects.flat if item is not None), None)
            fill = self._get_fill(index)
            padding = [make_fill_item(template, fill) for _ in range(int(np.prod(shape)))]
            objects = np.concatenate([objects, to_object_array(padding, shape)], axis)
        pieces = NUMPY.split(objects, Sections(plan.sizes), axis)
        return [column_from_object_array(column, piece) for piece in pieces]


def resolve_fills(leaves: Leaves, fill: Any) -> list[Any]:
    """Return the list of fill values for `leaves`.

    If `fill` specifies values by key, the list has one value per leaf. Otherwise it is `[fill]`.
    """
    return (
        resolve_keyed_option(leaves, fill, "fill", 0, must_exist=True)
        if is_keyed_option(fill)
        else [fill]
    )


def split(
    tree: PyTree, sizes: Any, dim: Dim, remainder: Any, fill: Any, static: Selector, aligned: Any
) -> list[PyTree]:
    check_remainder(remainder)
    has_common_sizes = is_uniform_argument(sizes)
    common_sizes = _validate_sizes(sizes) if has_common_sizes else None
    leaves = _collect_split_leaves(tree, dim, fill, static, has_common_sizes=has_common_sizes)
    dims = resolve_leaf_dims(leaves, dim)
    if has_common_sizes and aligned:
        plan = _plan_split(
            require_common_length(leaves, dims, has_aligned_option=True), common_sizes, remainder
        )
        return _split_aligned_leaves(leaves, dims, plan, fill)
    leaf_sizes = leaves.broadcast_argument(sizes, "sizes", _validate_sizes)
    return _split_unaligned_leaves(
        leaves, dims, lambda index, length: _plan_split(length, leaf_sizes[index], remainder), fill
    )


def split_after(tree: PyTree, after: Any, dim: Dim, static: Selector) -> list[PyTree]:
    leaves = _collect_split_leaves(tree, dim, None, static, has_common_sizes=True)
    dims = resolve_leaf_dims(leaves, dim)
    row_count: int = require_common_length(leaves, dims)
    sizes = compute_sizes_from_flags(to_row_vector(after, row_count, "after"))
    return _split_aligned_leaves(leaves, dims, SplitPlan(row_count, sizes), None)


def chunk(
    tree: PyTree, n: Any, dim: Dim, remainder: Any, fill: Any, static: Selector, aligned: Any
) -> list[PyTree]:
    check_remainder(remainder)
    piece_count = validate_positive_int(n, "n")
    leaves = _collect_split_leaves(tree, dim, fill, static, has_common_sizes=True)
    dims = resolve_leaf_dims(leaves, dim)
    if aligned:
        plan = _plan_chunk(
            require_common_length(leaves, dims, has_aligned_option=True), piece_count, remainder
        )
        return _split_aligned_leaves(leaves, dims, plan, fill)
    return _split_unaligned_leaves(
        leaves, dims, lambda index, length: _plan_chunk(length, piece_count, remainder), fill
    )


def chunk_by_weight(tree: PyTree, n: Any, weights: Any, dim: Dim, static: Selector) -> list[PyTree]:
    piece_count = validate_piece_count(validate_positive_int(n, "n"))
    leaves = _collect_split_leaves(tree, dim, None, static, has_common_sizes=True)
    dims = resolve_leaf_dims(leaves, dim)
    row_count: int = require_common_length(leaves, dims)
    sizes = compute_balanced_sizes(to_row_vector(weights, row_count, "weights"), piece_count)
    return _split_aligned_leaves(leaves, dims, SplitPlan(row_count, sizes), None)


def check_tree_column_lengths(tree: PyTree) -> None:
    """Raise LeafError if `tree` has a column (a list of per-row items) of an unexpected length.

    Each column must have the same length as at least one array in `tree`.

    `torch.split` and `torch.chunk` imply `aligned=False`. Without this check, they would silently
    split a list that does not have one item per row.
    """
    check_column_lengths(collect_row_leaves(tree, None, 1))


def _split_aligned_leaves(leaves: Leaves, dims: Any, plan: SplitPlan, fill: Any) -> list[PyTree]:
    visitor = SplitVisitor(leaves, dims, [plan], resolve_fills(leaves, fill))
    return visitor.build_pieces(len(plan.sizes))


def _split_unaligned_leaves(
    leaves: Leaves, dims: Any, make_plan: Callable[[int, int], SplitPlan], fill: Any
) -> list[PyTree]:
    """Split each leaf with its own plan, which is `make_plan(leaf_index, length)`.

    Raise LeafError if the leaves split into different numbers of pieces.
    """
    lengths = get_leaf_lengths(leaves, dims)
    split_indices = [index for index in range(len(lengths)) if lengths[index] is not None]
    if len(split_indices) == 0:
        # No leaf has rows, so this call raises LeafError.
        require_common_length(leaves, dims)
    plans = leaves.map_leaves(
        lambda index, _: None if lengths[index] is None else make_plan(index, lengths[index])
    )
    piece_count = len(plans[split_indices[0]].sizes)
    for leaf_index in split_indices:
        actual_count = len(plans[leaf_index].sizes)
        if actual_count != piece_count:
            first_path = format_path(leaves.get_path(split_indices[0]))
            raise LeafError(
                f"the leaf splits into {actual_count} pieces, but {first_path} splits into "
                f"{piece_count}",
                leaves.get_path(leaf_index),
            )
    return SplitVisitor(leaves, dims, plans, resolve_fills(leaves, fill)).build_pieces(piece_count)


def _validate_sizes(sizes: Any) -> Any:
    """Return `sizes` as one positive int, or as a list of non-negative ints."""
    is_sequence = isinstance(sizes, (list, tuple, range))
    if type(sizes) is int or (not is_sequence and getattr(sizes, "ndim", 0) == 0):
        return validate_positive_int(sizes, "sizes")
    items = sizes.tolist() if hasattr(sizes, "tolist") else sizes
    integers = [operator.index(size) for size in items]
    if any(size < 0 for size in integers):
        raise ValueError(f"the values in sizes= must not be negative, got {format_value(integers)}")
    return integers


def _plan_chunk(row_count: int, piece_count: int, remainder: str) -> SplitPlan:
    sizes = compute_piece_sizes(row_count, piece_count, remainder, is_piece_count=True)
    return SplitPlan(row_count, sizes)


def _plan_split(row_count: int, sizes: Any, remainder: str) -> SplitPlan:
    if not isinstance(sizes, list):
        piece_sizes = compute_piece_sizes(row_count, sizes, remainder, is_piece_count=False)
        return SplitPlan(row_count, piece_sizes)
    if sum(sizes) != row_count:
        raise LeafError(f"sizes= must sum to the row count {row_count}, got a sum of {sum(sizes)}")
    return SplitPlan(row_count, sizes)
