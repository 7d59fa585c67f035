"""Flattening of a tree into nodes and leaves.

The other traversals follow an existing node list, so only this traversal enforces the limits.
"""

from typing import Any, Final, final

from mypy_extensions import i64, mypyc_attr

from ..aliases import IsLeaf, Leaf, PyTree
from ..errors import TreeError, add_path_note
from ..paths import Path
from .kinds import get_node_kind
from .limits import LIMIT_CHECK_THRESHOLD, MAX_DEPTH, check_cycles_and_limits, make_depth_error
from .node_lists import get_leaf_path, get_node_path, replace_with_constants
from .nodes import LEAF_KIND, LEAF_NODE, Node, NodeKind, NodeVisitor

_UNLIMITED_NODE_COUNT: Final = 1 << 60


class SequenceRule:
    """Decides which lists and tuples an operation treats as a single leaf."""

    def is_leaf(self, sequence: Any, root: PyTree, scope: int) -> bool:
        raise NotImplementedError


@final
@mypyc_attr(acyclic=True, free_list_len=1)
class FlatTree(NodeVisitor):
    """A visitor that flattens a tree and stores the result in `nodes` and `leaves`.

    `has_unpacked` is true if the traversal replaced a `Packed` with its unpacked form.
    """

    def __init__(
        self,
        tree: PyTree,
        is_leaf: IsLeaf,
        sequence_rule: SequenceRule | None,
        with_keys: bool,
        axes_used: int,
    ) -> None:
        self.nodes: list[Node] = []
        self.leaves: list[Leaf] = []
        self.tree = tree
        self.is_leaf = is_leaf
        self.sequence_rule = sequence_rule
        self.with_keys = with_keys
        self.axes_used = axes_used
        self.has_unpacked = False
        # `visit_child` skips the `NodeKind` lookup for a child of the same type as the last leaf.
        self.last_leaf_type: Any = None
        self.depth: i64 = 0
        self.scope: i64 = 0
        self.nodes_until_check: i64 = LIMIT_CHECK_THRESHOLD

    def needs_keys(self) -> bool:
        return self.with_keys

    def get_axes_used(self) -> int:
        return self.axes_used

    def visit_unpacked(self, tree: PyTree) -> None:
        self.has_unpacked = True
        self.depth -= 1
        self.visit_child(tree)

    def enter_node(self, node: Node) -> None:
        self.nodes.append(node)
        # Count the children in advance, to detect a cycle through a wide container early.
        self.nodes_until_check -= node.arity

    def visit_child(self, child: PyTree) -> None:
        if type(child) is not self.last_leaf_type:
            kind = self._get_child_kind(child)
            if kind is not LEAF_KIND:
                depth, scope = self.depth, self.scope
                if (depth >= MAX_DEPTH or self.nodes_until_check < 0) and child is not None:
                    self._check_limits(depth)
                self.depth, self.scope = depth + 1, scope | kind.scope
                kind.visit_children(child, self)
                self.depth, self.scope = depth, scope
                return
        self.nodes.append(LEAF_NODE)
        self.leaves.append(child)

    def _get_child_kind(self, child: PyTree) -> NodeKind:
        if self.is_leaf is not None and self.is_leaf(child):
            return LEAF_KIND
        kind, rule = get_node_kind(child), self.sequence_rule
        if kind is LEAF_KIND and self.is_leaf is None:
            self.last_leaf_type = type(child)
        elif rule is not None and kind.is_sequence and rule.is_leaf(child, self.tree, self.scope):
            return LEAF_KIND
        return kind

    def _check_limits(self, depth: int) -> None:
        self.nodes_until_check = _UNLIMITED_NODE_COUNT
        check_cycles_and_limits(self.tree, self.is_leaf)
        if depth >= MAX_DEPTH:
            raise make_depth_error(get_node_path(self.nodes, len(self.nodes)))

    def get_path(self, index: int) -> Path:
        """Return the path of `leaves[index]`."""
        return get_leaf_path(self.nodes, index)

    def select_leaves(self, is_selected: list[bool]) -> None:
        """Remove each leaf whose `is_selected` flag is false, and store it in a constant node."""
        self.nodes = replace_with_constants(self.nodes, self.leaves, is_selected)
        self.leaves = [
            self.leaves[index] for index in range(len(is_selected)) if is_selected[index]
        ]


def flatten_tree(
    tree: PyTree,
    is_leaf: IsLeaf = None,
    sequence_rule: SequenceRule | None = None,
    keyed: bool = False,
    axes_used: int = -1,
) -> FlatTree:
    """Return the nodes and leaves of `tree`.

    `keyed` makes registered classes record their keys, for callers that need the leaves' paths.
    `axes_used` is the value for `NodeVisitor.get_axes_used`.
    """
    flat = FlatTree(tree, is_leaf, sequence_rule, keyed, axes_used)
    try:
        flat.visit_child(tree)
    except TreeError as error:
        if not error.has_path:
            error.set_default_path(get_node_path(flat.nodes, len(flat.nodes)))
        raise
    except Exception as error:
        # The exception came from `is_leaf` or from a registered flatten function.
        add_path_note(error, get_node_path(flat.nodes, len(flat.nodes)))
        raise
    return flat


def check_tree_limits(tree: PyTree) -> None:
    """Raise StructureError if `tree` has a cycle, is too deep or has too many nodes."""
    flatten_tree(tree, axes_used=0)
