"""Writes a value to the selected items of a column, which is a list with one item per row.

`parents` and `offsets` identify the selected items, as returned by `locate_column_items`.
"""

from copy import deepcopy
from typing import Any

import numpy as np

from ...aliases import Column, Shape
from ...backends.registry import get_backend
from ...core.flatten import flatten_tree
from ...core.markers import Rows
from ...engine.column_items import column_to_object_array
from ...engine.roles import HAS_ARRAYS, scan_contents
from ...errors import LeafError
from ..math.operators import apply_binary_operator


def assign_items(parents: list[Any], offsets: list[int], items: list[Any]) -> None:
    for i in range(len(items)):
        parents[i][offsets[i]] = items[i]


def add_items(parents: list[Any], offsets: list[int], items: list[Any]) -> None:
    for i in range(len(items)):
        old_item = parents[i][offsets[i]]
        parents[i][offsets[i]] = apply_binary_operator(
            "add", old_item, items[i], is_reflected=False
        )


def broadcast_to_items(value: Any, column: Column, old_items: list[Any], shape: Shape) -> list[Any]:
    """Return the replacement for each of `old_items`, the items selected from `column`.

    `shape` is the shape of the selection, to which `value` must broadcast.
    """
    backend, allows_arrays = get_backend(value), isinstance(column, Rows)
    if backend is not None and not allows_arrays:
        value = backend.transfer.to_builtin_numpy(value).tolist()
    elif backend is not None and len(shape) > 0 and value.ndim > 0:
        value = list(backend.unstack(value, 0))
    # This call rejects cyclic lists, on which the recursive functions below would not terminate.
    flatten_tree([old_items, value], lambda item: not isinstance(item, list))
    item_depth, value_depth = _get_list_depth(old_items) - 1, _get_list_depth(value)
    if item_depth > 0 and 0 <= value_depth <= item_depth and not allows_arrays:
        if _has_inner_axes(column, value, value_depth == item_depth and len(shape) > 0):
            return [
                _fill_items_at_depth(item, value, item_depth - value_depth) for item in old_items
            ]
        item_depth = 0
    ndim = len(shape) if isinstance(value, (list, tuple)) else 0
    if value_depth > max(item_depth, 0):
        ndim = min(ndim, value_depth - item_depth)
    objects = column_to_object_array(value, ndim)
    if (
        objects.shape != shape
        and objects.size > 0
        and np.broadcast_shapes(objects.shape, shape) != shape
    ):
        raise LeafError(
            f"cannot broadcast a value of shape {objects.shape} to a selection of shape {shape}"
        )
    items: list[Any] = (
        np.broadcast_to(objects, shape).ravel().tolist() if len(old_items) > 0 else []
    )
    if not allows_arrays and any(scan_contents([item]) & HAS_ARRAYS for item in items):
        raise LeafError(
            f"cannot write arrays to the items of a {type(column).__name__}, because the sequence "
            "would no longer be treated as having one item per row; wrap the sequence in lw.Rows"
        )
    return items


def _has_inner_axes(column: Column, value: Any, is_value_one_row: bool) -> bool:
    """Return whether a write of `value` treats the inner lists of `column` as array axes.

    If the result is False, the write replaces each inner list as a whole.
    """
    if _has_mixed_items(column) or (isinstance(value, list) and _has_mixed_items(value)):
        return False
    return not is_value_one_row or len({len(row) for row in column if row is not None}) == 1


def _has_mixed_items(items: Any) -> bool:
    """Return whether `items` contains both lists and other values, ignoring None."""
    return len({isinstance(item, list) for item in items if item is not None}) > 1


def _get_list_depth(value: Any) -> int:
    """Return the number of nested lists around the first scalar item in `value`.

    None items are skipped. Return -1 if `value` contains only lists and None.
    """
    if not isinstance(value, list):
        return -1 if value is None else 0
    return next((depth + 1 for depth in map(_get_list_depth, value) if depth >= 0), -1)


def _fill_items_at_depth(row: Any, value: Any, depth: int) -> Any:
    """Return `row`, with its items at the nesting level `depth` replaced by copies of `value`."""
    if depth == 0 or not isinstance(row, list):
        return deepcopy(value) if depth == 0 else row
    return [_fill_items_at_depth(item, value, depth - 1) for item in row]
