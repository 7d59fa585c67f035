"""Rejects ambiguous sequences, which could be either per-row data or a constant.

Each error message suggests one fix for each interpretation.
"""

from collections import deque
from typing import Any

from ..core.build import build_tree
from ..core.kinds import get_node_kind
from ..core.markers import Rows
from ..core.node_lists import (
    count_leaves,
    find_subtree_end,
    format_access_expression,
    get_leaf_node_indices,
    get_leaf_scopes,
    get_node_path,
)
from ..core.nodes import IN_MODEL, LEAF_NODE, Node, NodeChildren, PackedKind
from ..core.values import is_same_value
from ..errors import LeafError
from ..paths import format_value
from .attributes import describe_array_attribute, get_checked_attributes
from .column_items import check_item_contents
from .leaves import Leaves, collect_leaves
from .objects import collect_nested_values
from .roles import (
    BATCH_LIST_RULE,
    COLUMN,
    CONSTANT,
    HAS_ARRAYS,
    HAS_CONTAINERS,
    HAS_DATA,
    HAS_NONE,
    HAS_TEXT,
    HAS_UNKNOWNS,
    MAX_SHORT_LENGTH,
    NUMBER,
    is_column,
    is_possibly_transposed,
    scan_contents,
    scan_leading_contents,
)


def get_array_lengths(leaves: Leaves, axis_count: int) -> list[Any]:
    """Return the length of each array along each of its first `axis_count` axes."""
    lengths: list[Any] = []
    for index, leaf in enumerate(leaves.values):
        backend = leaves.backends[index]
        if backend is not None:
            for axis in range(min(axis_count, leaf.ndim)):
                lengths.append(backend.get_length(leaf, axis))
    return lengths


def _get_declared_row_counts(leaves: Leaves, axis_count: int) -> list[Any]:
    """Return the lengths that are known to be row counts.

    These are the lengths of the first `axis_count` axes of each array, followed by the length of
    each `Rows` in `leaves`.
    """
    columns = [leaves.values[index] for index in leaves.find_indices(COLUMN)]
    lengths = [len(column) for column in columns if isinstance(column, Rows)]
    return get_array_lengths(leaves, axis_count) + lengths


def _get_row_counts(leaves: Leaves, axis_count: int) -> list[Any]:
    """Return the possible row counts of `leaves`.

    These are the lengths of the arrays and `Rows`. If there are none, use the column lengths.
    """
    declared = _get_declared_row_counts(leaves, axis_count)
    return declared or [len(leaves.values[index]) for index in leaves.find_indices(COLUMN)]


def check_sequence_leaves(leaves: Leaves, *, check_tuples: bool, indexed: bool) -> None:
    """Raise LeafError if a list or tuple in `leaves` is ambiguous or has invalid items.

    Tuples of constants are checked only if `check_tuples` is true. If `indexed` is true, only the
    first items of a long list are checked.
    """
    for index in range(0 if leaves.roles is None else len(leaves.values)):
        leaf, role = leaves.values[index], leaves.get_role(index)
        if role == COLUMN:
            if type(leaf) is not list and type(leaf) is not Rows:
                _check_column_attributes(leaves, index)
            if not isinstance(leaf, Rows):
                _check_column(leaves, index, indexed=indexed)
        elif role == CONSTANT and check_tuples and type(leaf) is tuple:
            is_row_length = len(leaf) in _get_row_counts(leaves, 1)
            if is_row_length and _has_distinct_items(leaf):
                raise _make_ambiguous_values_error(
                    leaves, get_leaf_node_indices(leaves.nodes)[index], len(leaf)
                )


def _check_column_attributes(leaves: Leaves, index: int) -> None:
    """Raise LeafError if an attribute of the column at `index` holds an array or per-row data.

    An instance of a list subclass can have attributes. If the instance is a leaf, the attribute
    checks for containers skip it, so it needs this separate check.
    """
    column = leaves.values[index]
    kind = get_node_kind(column)
    if kind.may_have_attributes(column):
        node = NodeChildren(kind, column).node
        message = describe_array_attribute(node) or _describe_row_attribute(node, [len(column)])
        if message:
            raise LeafError(message, leaves.get_path(index))


def _check_column(leaves: Leaves, index: int, *, indexed: bool) -> None:
    column = leaves.values[index]
    flags = scan_leading_contents(column) if indexed else scan_contents(column)
    if flags & HAS_ARRAYS and not is_column(column):
        # When trees are joined, `column` can be a subtree of a tree other than the first. The join
        # reports that structure mismatch, so do not raise here.
        return
    if flags & (HAS_ARRAYS | HAS_UNKNOWNS) and not (indexed and len(column) > MAX_SHORT_LENGTH):
        try:
            check_item_contents(column, column, flags)
        except LeafError as error:
            raise error.set_default_path(leaves.get_path(index))
    if type(column) is tuple and flags & ~(HAS_TEXT | HAS_NONE):
        raise _make_ambiguous_values_error(
            leaves, get_leaf_node_indices(leaves.nodes)[index], len(column)
        )
    if flags & HAS_CONTAINERS and is_possibly_transposed(column, len(column)):
        raise make_transposed_error(leaves, index)
    if flags & HAS_UNKNOWNS and len(column) not in _get_declared_row_counts(leaves, 1):
        reason = (
            f"the {len(column)} items have an unsupported type, and no array has as many rows "
            f"(the row counts are {format_value(_get_declared_row_counts(leaves, 1))})"
        )
        raise _make_ambiguity_error(
            leaves, get_leaf_node_indices(leaves.nodes)[index], reason, "lw.Static"
        )


def check_containers(leaves: Leaves, axis_count: int) -> None:
    """Raise LeafError if a tuple, a deque or an extra attribute may have one item per row.

    An operation would not move these items with the rows. `axis_count` is the number of leading
    axes that the operation uses, or negative if unknown.
    """
    nodes = leaves.nodes
    row_counts: list[Any] | None = None
    first_leaf_index = 0
    for node_index in range(len(nodes)):
        node = nodes[node_index]
        if node is LEAF_NODE:
            first_leaf_index += 1
            continue
        kind = node.kind
        may_hold_values = leaves.roles is not None and _is_tuple_or_deque(node)
        packed_lengths = kind.get_ambiguous_lengths(node) if isinstance(kind, PackedKind) else None
        if node.extra is None and not may_hold_values and not packed_lengths:
            continue
        if row_counts is None:
            row_counts = _get_row_counts(leaves, max(axis_count, 1))
        if packed_lengths and any(length in row_counts for length in packed_lengths):
            check_containers(collect_leaves(leaves.tree, None, -1, BATCH_LIST_RULE), axis_count)
            return
        message = _describe_row_attribute(node, row_counts)
        if message:
            raise LeafError(message, get_node_path(nodes, node_index))
        if may_hold_values and node.arity in row_counts:
            _check_tuple_or_deque(leaves, node_index, first_leaf_index)


def get_ambiguous_lengths(nodes: list[Node], shapes: list[Any]) -> list[int]:
    """Return the row counts for which `check_containers` may reject a packed tree.

    `nodes` describes the tree's structure. `shapes` has the shape of each leaf, or None for a leaf
    that is not stored in a packed buffer.
    """
    lengths: set[int] = set()
    first_leaf_index = 0
    for node in nodes:
        if node is LEAF_NODE:
            first_leaf_index += 1
        elif (
            _is_tuple_or_deque(node)
            and first_leaf_index < len(shapes)
            and shapes[first_leaf_index] is None
        ):
            lengths.add(node.arity)
        if node.extra is not None:
            lengths.update([length for _, length in _get_attribute_lengths(node)])
    return list(lengths)


def _is_tuple_or_deque(node: Node) -> bool:
    """Return whether `node` is a built-in tuple or a deque with more than one item."""
    return node.arity > 1 and (node.kind.cls is tuple or node.kind.cls is deque)


def _check_tuple_or_deque(leaves: Leaves, node_index: int, first_leaf_index: int) -> None:
    """Raise LeafError if the tuple or deque at `node_index` looks like per-row data.

    That is the case if it contains no arrays, and its items are data values that differ.
    """
    subtree = leaves.nodes[node_index : find_subtree_end(leaves.nodes, node_index)]
    stop = first_leaf_index + count_leaves(subtree)
    if any(
        leaves.get_role(index) not in (NUMBER, CONSTANT) for index in range(first_leaf_index, stop)
    ):
        return
    items = list(build_tree(subtree, leaves.values[first_leaf_index:stop]))
    if (
        scan_contents(items) & HAS_DATA
        and _has_distinct_items(items)
        and not get_leaf_scopes(leaves.nodes)[first_leaf_index] & IN_MODEL
    ):
        raise _make_ambiguous_values_error(leaves, node_index, len(items))


def _describe_row_attribute(node: Node, row_counts: list[Any]) -> str:
    """Return an error message if an extra attribute of `node` has one item per row, else ""."""
    for name, length in _get_attribute_lengths(node):
        if length in row_counts:
            return (
                f"the attribute {name!r} of this {node.kind.cls.__name__} holds {length} values, "
                "which may be one per row; make the attribute a field or an item if it has rows, "
                "or else wrap its value in lw.Static"
            )
    return ""


def _get_attribute_lengths(node: Node) -> list[tuple[str, int]]:
    """Return `(name, length)` for each attribute of `node` that may be a sequence of rows."""
    lengths: list[tuple[str, int]] = []
    for name, attribute in get_checked_attributes(node).items():
        for value in collect_nested_values(attribute):
            is_positional = type(value) is tuple or type(value) is deque
            is_nonempty_list = isinstance(value, list) and len(value) > 0
            if is_nonempty_list or (is_positional and _has_distinct_items(value)):
                lengths.append((name, len(value)))
    return lengths


def _has_distinct_items(items: Any) -> bool:
    return any(not is_same_value(items[0], item) for item in items)


def make_transposed_error(leaves: Leaves, index: int) -> LeafError:
    reason = "each item may be one row, or may hold all the rows as in default_collate's output"
    return _make_ambiguity_error(
        leaves, get_leaf_node_indices(leaves.nodes)[index], reason, "tuple"
    )


def _make_ambiguous_values_error(leaves: Leaves, node_index: int, length: int) -> LeafError:
    reason = f"these {length} values may be one per row, or a constant"
    return _make_ambiguity_error(leaves, node_index, reason, "lw.Static")


def _make_ambiguity_error(leaves: Leaves, node_index: int, reason: str, wrapper: str) -> LeafError:
    """Return a LeafError for the ambiguous sequence at `node_index`.

    The message states `reason`. It suggests `lw.Rows` for per-row data, and `wrapper` otherwise.
    """
    expression = format_access_expression(leaves.nodes, node_index)
    fixes = f"use lw.Rows({expression}) if each item is a row, and {wrapper}({expression}) if not"
    return LeafError(f"{reason}; {fixes}", get_node_path(leaves.nodes, node_index))
