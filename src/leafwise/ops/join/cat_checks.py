"""The checks that `cat` runs on ambiguous lists and tuples.

A sequence is ambiguous if it could be a column (one item per row) or a container of subtrees.
"""

from typing import Any

from ...aliases import Leaf
from ...backends.registry import get_backend
from ...core.kinds import get_node_kind, is_node
from ...core.markers import Rows
from ...core.node_lists import (
    count_leaves,
    find_subtree_end,
    format_access_expression,
    get_leaf_scopes,
    get_node_path,
)
from ...core.nodes import ABSENT, IN_MODEL, LEAF_NODE
from ...core.sequences import LIST_KIND
from ...engine.leaves import Leaves
from ...engine.roles import COLUMN
from ...engine.rows import check_unambiguous_sequences
from ...engine.zipped_trees import ZippedTrees
from ...errors import LeafError


def check_columns(zipped: ZippedTrees, tree_count: int) -> None:
    """Raise LeafError if a sequence in any tree could be either a column or a container.

    The first tree is validated by `collect_row_leaves`. In the other trees, only the columns are
    checked.
    """
    leaves, groups = zipped.leaves, zipped.columns
    check_unambiguous_sequences(
        get_tree_leaves(leaves, groups, 0) if zipped.has_merged_structure else leaves
    )
    for tree_index in range(
        1, tree_count if _has_columns_not_marked_as_rows(leaves, groups) else 0
    ):
        check_unambiguous_sequences(get_tree_leaves(leaves, groups, tree_index), check_tuples=False)


def get_tree_leaves(leaves: Leaves, groups: list[list[Leaf]], tree_index: int) -> Leaves:
    """Return the leaves of the tree at `tree_index`.

    A missing leaf, or a container that cannot be a column, is replaced by None.
    """
    values = [group[tree_index] for group in groups]
    return leaves.replace_values(
        [
            None if x is ABSENT or (is_node(x) and not get_node_kind(x).is_sequence) else x
            for x in values
        ]
    )


def _has_columns_not_marked_as_rows(leaves: Leaves, groups: list[list[Leaf]]) -> bool:
    """Return whether any column in `groups` is not an instance of `Rows`.

    Only those columns need an ambiguity check, because a `Rows` is always a column.
    """
    for index in leaves.find_indices(COLUMN) if leaves.has_role(COLUMN) else []:
        if any(type(part) is not Rows for part in groups[index]):
            return True
    return False


def check_lists_of_rows(leaves: Leaves, groups: list[list[Leaf]]) -> None:
    """Raise LeafError if a list of arrays is ambiguous.

    A list is ambiguous if its length equals the row count and the length of one of its arrays does
    not. Its items could be rows to concatenate, or subtrees to match by index across the trees. The
    two interpretations give different results.
    """
    nodes = leaves.nodes
    arities = {
        int(nodes[node_index].arity)
        for node_index in range(1, len(nodes))
        if nodes[node_index].kind is LIST_KIND
    }
    if len(arities) == 0:
        return
    lengths = [_get_common_length(group, arities) for group in groups]
    start = 0
    for node_index, node in enumerate(nodes):
        if node.kind is LIST_KIND and node.arity in lengths:
            stop = start + count_leaves(nodes[node_index : find_subtree_end(nodes, node_index)])
            has_other_length = any(
                lengths[i] != node.arity and leaves.backends[i] for i in range(start, stop)
            )
            # The list's length is a row count if an array outside the list has that length.
            is_row_count = node.arity in lengths[:start] + lengths[stop:]
            if has_other_length and is_row_count and not get_leaf_scopes(nodes)[start] & IN_MODEL:
                expression = format_access_expression(nodes, node_index)
                raise LeafError(
                    f"the list is ambiguous: its length equals the row count ({node.arity}), "
                    "but it contains an array of a different length; "
                    f"use lw.Rows({expression}) if each item is a row, "
                    f"or tuple({expression}) otherwise",
                    get_node_path(nodes, node_index),
                )
        start += node is LEAF_NODE


def _get_common_length(group: list[Leaf], candidates: set[int]) -> int:
    """Return the axis-0 length that all arrays in `group` share.

    Return -1 if the lengths differ, or if the shared length is not in `candidates`.
    """
    leading_shape: Any = group[0].shape[:1] if get_backend(group[0]) is not None else ()
    if len(leading_shape) == 0 or not any(leading_shape[0] == length for length in candidates):
        return -1
    return (
        int(leading_shape[0])
        if all(getattr(x, "shape", ())[:1] == leading_shape for x in group)
        else -1
    )
