"""Implements `getitem` and `index_select`."""

from collections.abc import Callable
from functools import partial
from typing import Any, Final, final

import numpy as np

from ...aliases import Array, Column, Dim, Leaf, PyTree, Selector, Shape
from ...backends.base import Backend, normalize_axis
from ...backends.dtypes import INTEGER
from ...backends.registry import to_traceable
from ...backends.sections import make_axis_key
from ...core.kinds import is_node
from ...engine.arguments import count_leading_axes
from ...engine.column_items import (
    MAX_NDIM,
    check_selected_items,
    column_from_object_array,
    get_column_shape,
    rebuild_column,
    take_column_rows,
    to_object_array,
    validate_inner_list,
)
from ...engine.keyed_options import get_leaf_dim, is_keyed_option, resolve_leaf_dims
from ...engine.leaves import LeafVisitor, Leaves
from ...engine.roles import COLUMN
from ...engine.rows import (
    check_column_depths,
    check_column_lengths,
    check_negative_dims,
    collect_row_leaves,
    find_common_length,
)
from ...errors import LeafError, LeafIndexError
from ...paths import format_value
from .device_keys import bind_keys
from .keys import Key, is_atomic_index
from .selection import FULL_SLICE, select_by_coordinates

# Before 2.3, NumPy only warns about an index that is out of range if the result is empty.
_IGNORES_BOUNDS_OF_EMPTY_RESULTS: Final = bool(np.lib.NumpyVersion(np.__version__) < "2.3.0")


def getitem(tree: PyTree, index: Any, static: Selector, aligned: Any) -> PyTree:
    common_key = Key(index) if is_common_index(index) else None
    return apply_index(tree, index, common_key, static=static, aligned=aligned)


def apply_index(
    tree: PyTree, index: Any, common_key: Key | None, *, static: Selector, aligned: Any
) -> PyTree:
    """Apply `index` to the leaves of `tree`.

    `common_key` is the parsed form of `index` if one index applies to all leaves. It is None if
    `index` is a tree of indices.
    """
    axes = -1 if common_key is None else common_key.count_axes_used()
    leaves = collect_row_leaves(tree, static, axes, indexed=True)
    keys = resolve_keys(leaves, common_key, index, Key, aligned)
    return leaves.transform_tree(GetitemVisitor(keys))


def is_common_index(index: Any) -> bool:
    """Return whether `index` is one index for all leaves, rather than a prefix tree of indices."""
    return not is_node(index) or is_atomic_index(index)


def resolve_keys(
    leaves: Leaves,
    common_key: Key | None,
    index: Any,
    parse_key: Callable[[Any], Key],
    aligned: Any,
) -> list[Any]:
    """Return the list `[common_key]`, or one parsed index per leaf if `common_key` is None.

    Per-leaf keys are parsed from the prefix tree `index`. If `common_key` is given and `aligned` is
    true, raise LeafError if the lengths of the leaves differ.
    """
    if common_key is None:
        keys = leaves.broadcast_argument(index, "the index", parse_key, is_atomic_index)
        return bind_keys(leaves, keys)
    if aligned and common_key.is_row_selection():
        find_common_length(leaves, 0, has_aligned_option=True)
    elif aligned:
        check_column_lengths(leaves)
    if leaves.has_role(COLUMN) and common_key.has_selection_after_ellipsis():
        check_column_depths(leaves)
    return bind_keys(leaves, [common_key])


def index_select(tree: PyTree, dim: Dim, index: Any, static: Selector, aligned: Any) -> PyTree:
    is_common = is_common_index(index)
    axes = count_leading_axes(dim) if is_common else -1
    leaves = collect_row_leaves(tree, static, axes, keyed=is_keyed_option(dim), indexed=True)
    dims = resolve_leaf_dims(leaves, dim)
    if not is_common:
        parse_key = partial(_make_integer_array_key, 0)
        keys = leaves.broadcast_argument(index, "the index", parse_key, is_atomic_index)
        keys = leaves.map_leaves(partial(_shift_key_to_leaf_axis, keys, dims))
        return leaves.transform_tree(GetitemVisitor(bind_keys(leaves, keys)))
    keys = make_row_keys(dims, index, _make_integer_array_key)
    if aligned:
        find_common_length(leaves, dims, has_aligned_option=True)
    else:
        check_negative_dims(leaves, dims)
    return leaves.transform_tree(GetitemVisitor(bind_keys(leaves, keys)))


def _shift_key_to_leaf_axis(keys: list[Any], dims: Any, index: int, leaf: Leaf) -> Any:
    """Return a version of `keys[index]` that applies to another axis than axis 0.

    The axis is the entry of `dims` for the leaf at `index`.
    """
    key, dim = keys[index], get_leaf_dim(dims, index)
    return _make_integer_array_key(dim, key.raw_index) if dim != 0 and isinstance(key, Key) else key


def make_row_keys(dims: Any, indices: Any, make_key: Callable[[int, Any], Key]) -> list[Any]:
    """Return the keys that select `indices` along the axes in `dims`.

    Each key is created by calling `make_key(dim, indices)`.

    The result has one key for all leaves if `dims` is an int, and one key per leaf if it is a list.
    """
    if type(dims) is int:
        return [make_key(dims, indices)]
    keys_by_dim = {dim: make_key(dim, indices) for dim in set(dims)}
    return [keys_by_dim[dim] for dim in dims]


def make_key_along_dim(dim: int, item: Any) -> Key:
    """Return the key that applies the index `item` to axis `dim`."""
    # This call rejects a very large `dim` before a tuple of that length is allocated.
    normalize_axis(dim, MAX_NDIM)
    return Key(make_axis_key(dim, item) if dim >= 0 else (..., item) + (FULL_SLICE,) * (-1 - dim))


def _make_integer_array_key(dim: int, indices: Any) -> Key:
    """Return the key that selects the integer `indices` along axis `dim`.

    Raise LeafIndexError if `indices` is a mask or a slice.
    """
    item = to_traceable(list(indices) if type(indices) is tuple else indices)
    key = make_key_along_dim(dim, item)
    if key.traced_backend is not None:
        is_valid = key.traced_backend.get_dtype(item).category == INTEGER
    elif key.device_backend is not None:
        is_valid = key.device_backend.get_dtype(item).category == INTEGER and item.ndim > 0
    else:
        is_valid = key.take_indices is not None and key.take_indices.mask_length < 0
    if not is_valid:
        raise make_non_integer_index_error(indices)
    return key


def make_non_integer_index_error(index: Any) -> LeafIndexError:
    return LeafIndexError(
        f"index must be a list or an array of integers, got {format_value(index)}"
    )


@final
class GetitemVisitor(LeafVisitor):
    """Indexes each leaf. `keys` has either one key that all leaves share, or one key per leaf."""

    def __init__(self, keys: list[Any]) -> None:
        self.keys = keys

    def visit_array(self, index: int, backend: Backend, array: Array) -> Array:
        key: Key = self.keys[0 if len(self.keys) == 1 else index]
        if key.is_basic and backend.has_views:
            return array[key.raw_index if key.is_int_or_slice else key.items]
        if key.traced_backend is not None:
            return array[key.to_traced_items(backend, array)]
        indices = key.take_indices
        if indices is not None:
            is_first_axis = key.is_first_axis_take and bool(array.ndim)
            axis = 0 if is_first_axis else key.resolve_take_axis(indices, backend.get_shape(array))
            return backend.take(array, indices, axis)
        # `key.items` is already a NumPy index, so it applies to a NumPy array without conversion.
        if backend.supports_objects:
            if _IGNORES_BOUNDS_OF_EMPTY_RESULTS:
                key.get_selection(backend.get_shape(array))  # Raises for an index out of range.
            return backend.index(array, key.items)
        shape = backend.get_shape(array)
        selection = key.get_selection(shape)
        if key.is_advanced and selection.is_empty(shape):
            empty = backend.index(backend.reshape(array, (-1,)), (slice(0, 0),))
            return backend.reshape(empty, selection.get_result_shape(shape))
        items = selection.get_native_items(backend, array) if key.is_advanced else selection.items
        result = backend.index(array, items)
        if selection.has_extra_axis:
            return result[0]
        flipped_axes = selection.flipped_axes
        return backend.flip(result, flipped_axes) if len(flipped_axes) > 0 else result

    def visit_column(self, index: int, column: Column) -> Any:
        key: Key = self.keys[0 if len(self.keys) == 1 else index]
        if key.is_int_or_slice:
            selected = column[key.raw_index]
            check_selected_items(column, [selected] if type(key.raw_index) is int else selected)
            return selected if type(key.raw_index) is int else rebuild_column(column, selected)
        indices = key.take_indices
        if indices is not None and key.is_first_axis_take and indices.is_vector:
            indices.check_bounds(len(column), 0)
            return take_column_rows(column, indices.to_list())
        parents, offsets, shape = locate_column_items(column, key)
        selected = [parents[i][offsets[i]] for i in range(len(offsets))]
        check_selected_items(column, selected)
        return column_from_object_array(column, to_object_array(selected, shape))


def locate_column_items(column: Column, key: Key) -> tuple[list[Any], list[int], Shape]:
    """Return `(parents, offsets, shape)` for the items that `key` selects from `column`.

    In row-major order, selected item `i` is `parents[i][offsets[i]]`, where `parents[i]` is the
    column or one of its inner lists. `shape` is the shape of the selection.
    """
    if key.traced_backend is not None:
        raise LeafError(
            f"cannot index a list of length {len(column)} with a traced {key.traced_backend.name} "
            "index; exclude the list with static="
        )
    shape = get_column_shape(column, key.count_axes_used() or 1)
    if len(column) == 0 and len(shape) > 1:  # The inner lengths of an empty column are unknown.
        return [], [], (0,)
    selection = select_by_coordinates(key.items, len(shape), shape)
    coordinates = [np.asarray(item) for item in selection.items]
    parents = [column] * coordinates[0].size
    for axis in range(1, len(shape)):
        offsets = coordinates[axis - 1].ravel().tolist()
        parents = [
            validate_inner_list(parents[i][offsets[i]], shape[axis]) for i in range(len(offsets))
        ]
    return parents, coordinates[-1].ravel().tolist(), coordinates[0].shape
