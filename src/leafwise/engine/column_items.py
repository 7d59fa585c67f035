"""Selects, copies and reshapes the items of a column. Nested lists count as further axes."""

from typing import Any, Final

import numpy as np

from ..aliases import Array, Column, Shape
from ..core.build import build_tree
from ..core.flatten import flatten_tree
from ..core.kinds import get_node_kind
from ..core.markers import Rows
from ..core.nodes import NO_KEYS, ListSource, Node, NodeChildren
from ..core.values import is_text
from ..errors import LeafError, LeafIndexError
from .arguments import is_scalar
from .objects import contains_array
from .roles import (
    HAS_ARRAYS,
    HAS_UNKNOWNS,
    is_column,
    is_possibly_transposed,
    make_mixed_sequence_error,
    scan_contents,
)

# This is NumPy's maximum number of axes. It also limits the recursion into a cyclic list.
MAX_NDIM: Final = 64


def rebuild_column(original: Column, items: Any) -> Column:
    """Return a column of `items` that has the same class as `original`.

    Return `Rows` instead if an instance of that class would not be recognized as a column.
    """
    cls = type(original)
    if cls is list or cls is tuple:
        column = items if type(items) is cls else cls(items)
        has_column_role = len(column) == 0 or is_column(column)
        return (
            column
            if has_column_role and not is_possibly_transposed(column, len(column))
            else Rows(column)
        )
    if cls is Rows:
        return Rows(items)
    kind = get_node_kind(original)
    node = Node(kind, len(items), NO_KEYS, None, NodeChildren(kind, original).node.extra)
    return kind.build_container(node, ListSource(list(items)))


def copy_inner_lists(items: list[Any], depth: int = 0) -> list[Any]:
    """Replace each nested list in `items` by a copy, and return `items`.

    Nested lists are axes, so a write to one row must not change another row or the source.
    """
    if depth == MAX_NDIM:
        raise LeafError(f"the nested lists form a cycle, or are more than {MAX_NDIM} levels deep")
    for index in range(len(items)):
        if type(items[index]) is list:
            items[index] = copy_inner_lists(items[index].copy(), depth + 1)
    return items


def take_column_rows(column: Column, row_indices: list[int]) -> Column:
    """Return a new column with the items of `column` at `row_indices`."""
    if type(column) is list or type(column) is Rows:
        items: list[Any] = column  # The annotation lets mypyc index the list directly.
        selected = [items[row_index] for row_index in row_indices]
    else:
        selected = [column[row_index] for row_index in row_indices]
    check_selected_items(column, selected)
    return rebuild_column(column, copy_inner_lists(selected))


def check_selected_items(column: Column, items: Any) -> None:
    """Raise LeafError if `items` contain arrays, unless `column` is a `Rows`.

    `items` are the items that an operation selected from `column`.
    """
    if not isinstance(column, Rows):
        check_item_contents(column, items, scan_contents(items))


def check_item_contents(column: Column, items: Any, flags: int) -> None:
    """Raise LeafError if `items` of `column` contain arrays.

    `flags` is the bit mask of `HAS_*` flags that describes the contents of `items`.
    """
    if flags & HAS_ARRAYS:
        raise make_mixed_sequence_error(column)
    if flags & HAS_UNKNOWNS and contains_array(items):
        raise LeafError(
            f"the objects in this {type(column).__name__} hold arrays, but their class is not "
            "registered. If each object is one row, use lw.Rows. If their arrays have rows, call "
            "lw.register on the class, or pass each module's state_dict(). If the objects are "
            "constant, use lw.Static"
        )


def make_fill_item(item: Any, fill: Any) -> Any:
    """Return the padding value for a column whose items resemble `item`.

    If `item` is a list, the result is a list of the same shape. If `item` and `fill` are both
    scalars or both strings, the result is `fill`. Otherwise it is None.
    """
    if isinstance(item, list):
        flat = flatten_tree(item, lambda inner: not isinstance(inner, list))
        return build_tree(flat.nodes, [make_fill_item(inner, fill) for inner in flat.leaves])
    is_compatible = is_text(item) if is_text(fill) else is_scalar(item)
    return fill if is_compatible else None


def get_column_shape(column: Column, depth: int) -> Shape:
    """Return the lengths of the first `depth` axes of `column`, or of all axes if `depth` is -1.

    Only the first item of each nested list is inspected.
    """
    shape = [len(column)]
    item = column
    while len(shape) not in (depth, MAX_NDIM) and len(item) > 0 and isinstance(item[0], list):
        item = item[0]
        shape.append(len(item))
    if len(item) == 0:
        return (*shape, *[0] * (depth - len(shape)))
    if len(shape) < depth or (depth < 0 and getattr(item[0], "ndim", 0) > 0):
        raise LeafIndexError(
            f"the column's items are not lists, so it has no axis after dim {len(shape) - 1}; "
            "remove the column with lw.exclude, or wrap the column in lw.Static"
        )
    return tuple(shape)


def validate_inner_list(item: Any, length: int) -> list[Any]:
    if not isinstance(item, list) or len(item) != length:
        actual = f"length {len(item)}" if isinstance(item, list) else type(item).__name__
        raise LeafError(
            f"expected an inner list of length {length}, got {actual}; "
            "the nested lists differ in length, so only dim=0 is supported"
        )
    return item


def column_to_object_array(column: Column, depth: int) -> Array:
    """Convert `column` to an object array with `depth` axes, one per level of nested lists.

    If `depth` is -1, convert all levels.
    """
    if depth == 0:
        return to_object_array([column], ())
    shape = get_column_shape(column, depth)
    items: Any = column
    for length in shape[1:]:
        items = [inner for item in items for inner in validate_inner_list(item, length)]
    if depth < 0 and any(isinstance(item, list) for item in items):
        raise LeafError(
            f"only some of the items at depth {len(shape)} are lists; "
            "the nested lists differ in length or depth, so only dim=0 is supported"
        )
    return to_object_array(items, shape)


def to_object_array(items: Any, shape: Shape) -> Array:
    """Return an object array of `shape` whose elements are `items`.

    Unlike `np.array`, this function does not convert nested sequences to further axes.
    """
    return np.fromiter(items, object, len(items)).reshape(shape)


def column_from_object_array(original: Column, objects: Array) -> Any:
    """Convert the object array `objects` to a column with the class of `original`.

    If `objects` is 0-d, return its only item.
    """
    return (
        rebuild_column(original, copy_inner_lists(objects.tolist()))
        if objects.ndim > 0
        else objects.item()
    )
