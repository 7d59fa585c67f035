"""Collects the leaves for operations that move rows, and checks that their lengths are equal."""

from typing import Any, final

from ..aliases import Array, Column, Leaf, PyTree, Selector, Shape
from ..backends.base import Backend, normalize_axis
from ..core.node_lists import (
    format_access_expression,
    get_ancestors,
    get_leaf_node_indices,
    get_node_paths,
)
from ..errors import LeafError, LeafIndexError
from ..paths import format_path, format_value
from .ambiguity import (
    check_containers,
    check_sequence_leaves,
    get_array_lengths,
    make_transposed_error,
)
from .arguments import count_leading_axes
from .column_items import get_column_shape
from .keyed_options import get_leaf_dim
from .leaves import LeafVisitor, Leaves, collect_leaves
from .roles import BATCH_LIST_RULE, COLUMN, is_possibly_transposed


def collect_row_leaves(
    tree: PyTree,
    static: Selector = None,
    axes: int = -1,
    in_place: bool = False,
    keyed: bool = False,
    *,
    indexed: bool = False,
) -> Leaves:
    """Collect the leaves for an operation that moves rows. Each column is one leaf.

    Every item of each column is checked, unless `indexed` is True. The caller must then pass the
    items that it selects to `check_selected_items`. The other parameters are as in
    `collect_leaves`.
    """
    leaves = collect_leaves(tree, static, axes, BATCH_LIST_RULE, in_place, keyed)
    leaves.moves_rows = True
    check_containers(leaves, axes)
    check_sequence_leaves(leaves, check_tuples=True, indexed=indexed)
    return leaves


def check_unambiguous_sequences(leaves: Leaves, check_tuples: bool = True) -> None:
    """Raise LeafError if a sequence in `leaves` could be either per-row data or a constant.

    If `check_tuples` is false, check only the columns.
    """
    if check_tuples:
        check_containers(leaves, 1)
    check_sequence_leaves(leaves, check_tuples=check_tuples, indexed=False)


@final
class _LengthVisitor(LeafVisitor):
    """A visitor that returns the length of each leaf, or None for a leaf without rows.

    `dims` gives the axis to measure for each leaf.
    """

    def __init__(self, leaves: Leaves, dims: Any) -> None:
        self.leaves = leaves
        self.dims = dims

    def visit_array(self, index: int, backend: Backend, array: Array) -> Any:
        return backend.get_length(array, get_leaf_dim(self.dims, index))

    def visit_column(self, index: int, column: Column) -> Any:
        dim = get_leaf_dim(self.dims, index)
        if dim == 0:
            return len(column)
        shape = get_column_shape(column, count_leading_axes(dim))
        return shape[normalize_axis(dim, len(shape))] if len(column) > 0 else None

    def visit_static(self, index: int, leaf: Leaf) -> Any:
        return None

    def visit_other(self, index: int, leaf: Leaf) -> Any:
        return None

    def translate_error(self, index: int, error: Exception) -> Exception:
        if getattr(self.leaves.values[index], "ndim", 1) > 0:
            return error
        return LeafIndexError(f"a 0-d array has no rows; {format_static_hint(self.leaves, index)}")


def _format_selector(leaves: Leaves, index: int) -> str:
    path = leaves.get_path(index)
    return format_value(path[0] if len(path) == 1 else tuple(path))


def format_static_hint(leaves: Leaves, index: int) -> str:
    """Return advice on how to make the leaf at `index` static.

    The advice includes `lw.Static`, because library functions and `tree[...]` have no `static=`.
    """
    wrapped = f"lw.Static({leaves.format_expression(index)})"
    selector = _format_selector(leaves, index)
    return f"to pass the leaf through, use {wrapped}, or static={selector} in a leafwise function"


def get_leaf_lengths(leaves: Leaves, dims: Any) -> list[Any]:
    """Return the length of each leaf along its axis in `dims`, or None for a leaf without rows.

    `dims` is a result of `resolve_leaf_dims`.
    """
    check_negative_dims(leaves, dims)
    return leaves.visit_leaves(_LengthVisitor(leaves, dims))


def find_common_length(leaves: Leaves, dims: Any, has_aligned_option: bool = False) -> Any:
    """Return the common length of all arrays and columns along `dims`.

    Return None if no leaf has rows. Raise LeafIndexError if the lengths differ. If
    `has_aligned_option` is true, the message suggests `aligned=False`.
    """
    if type(dims) is int:
        check_column_lengths(leaves)
    lengths = get_leaf_lengths(leaves, dims)
    common: Any = None
    for length in lengths:
        if common is None:
            common = length
        elif length is not None and length is not common and length != common:
            raise _make_length_mismatch_error(leaves, lengths, dims, has_aligned_option)
    return common


def require_common_length(leaves: Leaves, dims: Any, has_aligned_option: bool = False) -> Any:
    """Return the result of `find_common_length`. Raise LeafError if no leaf has rows."""
    row_count = find_common_length(leaves, dims, has_aligned_option)
    if row_count is None:
        raise LeafError("the tree has no arrays, so it has no rows")
    return row_count


def get_leading_shape(leaves: Leaves, ndim: int) -> Shape:
    """Return the lengths of the first `ndim` axes, which all arrays and columns must share."""
    return tuple([require_common_length(leaves, dim) for dim in range(ndim)])


def check_column_lengths(leaves: Leaves) -> None:
    """Raise LeafError if the length of a column differs from the row count of every array."""
    if not leaves.has_role(COLUMN):
        return
    array_lengths = get_array_lengths(leaves, 1)
    for index in leaves.find_indices(COLUMN) if len(array_lengths) > 0 else []:
        column = leaves.values[index]
        if len(column) not in array_lengths:
            if is_possibly_transposed(column, array_lengths[0]):
                raise make_transposed_error(leaves, index)
            message = (
                f"the {type(column).__name__} has {len(column)} items, one per row, "
                f"but the arrays have {array_lengths[0]} rows; {format_static_hint(leaves, index)}"
            )
            raise LeafError(message, leaves.get_path(index))


def check_negative_dims(leaves: Leaves, dims: Any) -> None:
    """Check the number of axes of the columns, if `dims` gives any column a negative axis.

    Raise LeafIndexError in the same cases as `check_column_depths`.
    """
    if leaves.has_role(COLUMN) and any(
        get_leaf_dim(dims, index) < 0 for index in leaves.find_indices(COLUMN)
    ):
        check_column_depths(leaves)


def check_column_depths(leaves: Leaves) -> None:
    """Raise LeafIndexError if a column's number of axes differs from that of every array.

    A negative `dim` would then refer to different axes in the column and in the arrays.
    """
    if not leaves.has_role(COLUMN) or leaves.array_count == 0:
        return
    ndims = [array.ndim for array in leaves.get_arrays()]

    def check_column_depth(index: int, leaf: Leaf) -> None:
        if (
            leaves.get_role(index) == COLUMN
            and len(leaf) > 0
            and len(get_column_shape(leaf, -1)) not in ndims
        ):
            message = (
                "the column has fewer axes than the arrays, so only its rows would move: "
                f"expected ndim in {sorted(set(ndims))}, got {len(get_column_shape(leaf, -1))}"
            )
            raise LeafIndexError(f"{message}; {format_static_hint(leaves, index)}")

    leaves.map_leaves(check_column_depth)


def check_no_columns(tree: PyTree, function_name: str, hint_prefix: str = "") -> None:
    """Raise LeafError if `tree` has a column, or an array of objects or strings.

    The library function `function_name` may reorder rows, and leafwise cannot reorder such leaves
    to match. `hint_prefix` is inserted before the suggested fix in the message.
    """
    leaves = collect_row_leaves(tree, None, 0)
    for index, leaf in enumerate(leaves.values):
        backend = leaves.backends[index]
        is_object_array = (
            backend is not None and backend.supports_objects and leaf.dtype.kind in "OSUT"
        )
        if is_object_array or leaves.get_role(index) == COLUMN:
            fix = f"{hint_prefix}call it on lw.exclude(tree, {_format_selector(leaves, index)})"
            message = (
                f"{function_name} may move rows, but cannot move the items of this column or "
                f"non-numeric array; {fix}"
            )
            raise LeafError(message, leaves.get_path(index))


def check_no_outer_product(leaves: Leaves, index: int, operand: Any) -> None:
    """Raise LeafError if the leaf at `index` is a number in a list, and `operand` is not 0-d.

    Each number in the list would be broadcast against all the rows of `operand`.
    """
    if getattr(operand, "ndim", 0) > 0 and getattr(leaves.values[index], "ndim", 0) == 0:
        ancestors = get_ancestors(leaves.nodes, get_leaf_node_indices(leaves.nodes)[index])
        if any(issubclass(node.kind.cls, list) for node, _ in ancestors) and not hasattr(
            leaves.values[index], "__dlpack__"
        ):
            raise LeafError(
                "each number in this list would be broadcast against the whole array "
                f"of shape {tuple(operand.shape)}; convert the list to an array"
            )


def _make_length_mismatch_error(
    leaves: Leaves, lengths: list[Any], dims: Any, has_aligned_option: bool
) -> LeafError:
    """Return the error for leaves whose `lengths` differ.

    If an enclosing list may have one item per row, the message suggests `lw.Rows`.
    """
    row_leaf_indices = [index for index in range(len(lengths)) if lengths[index] is not None]
    reference_index = row_leaf_indices[0]
    mismatch_index = next(
        index for index in row_leaf_indices if lengths[index] != lengths[reference_index]
    )
    fix = format_static_hint(leaves, mismatch_index)
    for inner_index, outer_index in [
        (mismatch_index, reference_index),
        (reference_index, mismatch_index),
        (reference_index, row_leaf_indices[-1]),
        (mismatch_index, row_leaf_indices[-1]),
    ]:
        list_expression = (
            format_row_list_expression(leaves, inner_index, lengths[outer_index])
            if dims == 0
            else ""
        )
        if list_expression and lengths[inner_index] != lengths[outer_index]:
            mismatch_index, reference_index = inner_index, outer_index
            fix = f"if each item of the enclosing list is a row, use lw.Rows({list_expression})"
            break
    message = (
        f"has length {lengths[mismatch_index]} along dim {get_leaf_dim(dims, mismatch_index)}, "
        f"but {format_path(leaves.get_path(reference_index))} has length {lengths[reference_index]}"
    )
    aligned_hint = (
        "; to treat each leaf independently, pass aligned=False" if has_aligned_option else ""
    )
    return LeafIndexError(f"{message}; {fix}{aligned_hint}", leaves.get_path(mismatch_index))


def format_row_list_expression(leaves: Leaves, index: int, row_count: Any) -> str:
    """Return the Python expression for a sequence that contains the leaf at `index`.

    The sequence must have `row_count` items. Return "" if there is no such sequence.
    """
    ancestors = get_ancestors(leaves.nodes, get_leaf_node_indices(leaves.nodes)[index])
    for depth in range(1, len(ancestors)):
        if ancestors[depth][0].kind.is_sequence and ancestors[depth][0].arity == row_count:
            path = tuple([key for _, key in ancestors[:depth]])
            return format_access_expression(leaves.nodes, get_node_paths(leaves.nodes).index(path))
    return ""
