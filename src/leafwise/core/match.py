"""Matching of a tree against an existing structure.

The traversal follows the finite node list, so it terminates even if the tree has a cycle.
"""

from typing import Final, final

from mypy_extensions import i64, mypyc_attr

from ..aliases import IsLeaf, Leaf, PyTree
from ..errors import MissingKeyError, StructureError
from .attribute_rules import EQUAL_ATTRIBUTES, NO_LOST_ATTRIBUTES, AttributeRule
from .kinds import get_node_kind
from .mismatch import explain_mismatch, has_fewer_keys
from .node_lists import count_leaves, find_subtree_end, get_node_path
from .nodes import (
    ABSENT,
    CONSTANT_KIND,
    LEAF_KIND,
    LEAF_NODE,
    NONE_NODE,
    Node,
    NodeChildren,
    NodeVisitor,
    PackedKind,
)
from .values import has_axes

# The match modes, which specify how the tree may differ from the structure. `TreeMatcher` compares
# modes with `>=`, so their numeric order matters.
# The tree may have a subtree where the structure has a leaf.
MATCH_SUBTREES: Final = 0
# The tree must have the same structure.
MATCH_EXACT: Final = 1
# Like MATCH_SUBTREES, and the tree may also have a leaf where the structure has a subtree.
MATCH_PREFIX: Final = 2
# Like MATCH_SUBTREES, and the tree may also omit keys or have None for them.
MATCH_MISSING_KEYS: Final = 3
# Like MATCH_PREFIX, but an array with axes must not match None or an empty container.
MATCH_OPERAND: Final = 4
# Like MATCH_OPERAND, and no leaf of any type may match None.
MATCH_WRITTEN_VALUE: Final = 5


@final
@mypyc_attr(acyclic=True, free_list_len=1)
class TreeMatcher(NodeVisitor):
    """A visitor that matches a tree against the structure `nodes`.

    For each leaf in `nodes`, it appends the tree's value at the same path to `matched`.

    With the default `attribute_rule`, the tree's extra attributes must equal those in `nodes`.
    """

    def __init__(self, nodes: list[Node], mode: int, is_leaf: IsLeaf = None) -> None:
        self.nodes = nodes
        self.mode = mode
        self.is_leaf = is_leaf
        self.is_read_only = mode != MATCH_SUBTREES and mode != MATCH_PREFIX
        self.attribute_rule: AttributeRule | None = EQUAL_ATTRIBUTES
        self.matched: list[PyTree] = []
        self.node_index: i64 = 0

    def allows_missing_keys(self) -> bool:
        return self.mode == MATCH_MISSING_KEYS

    def match_tree(self, tree: PyTree, label: object) -> None:
        """Match `tree`. `label` is the index or the name that identifies the tree in errors."""
        self.node_index = 0
        try:
            self.visit_child(tree)
        except StructureError as error:
            if not error.has_path:
                error.set_default_path(get_node_path(self.nodes, self.node_index - 1))
            if not error.tree_label:
                error.tree_label = f"tree {label}" if isinstance(label, int) else str(label)
            raise

    def visit_child(self, child: PyTree) -> None:
        node_index = self.node_index
        node = self.nodes[node_index]
        self.node_index = node_index + 1
        if node is LEAF_NODE and self.mode != MATCH_EXACT:
            self.matched.append(child)
            return
        if node.kind is CONSTANT_KIND:
            return
        kind = get_node_kind(child)
        if isinstance(kind, PackedKind) and kind.family is not node.kind.family:
            child = kind.unpack(child) if self.is_read_only else kind.get_live_tree(child)
            kind = get_node_kind(child)
        if self.mode >= MATCH_PREFIX and self._should_broadcast_to_subtree(
            child, kind is LEAF_KIND
        ):
            is_operand = self.mode >= MATCH_OPERAND
            if is_operand and node.arity == 0 and self._would_drop_value(child, node_index):
                raise self._make_mismatch_error(node_index, child)
            self.node_index = find_subtree_end(self.nodes, node_index)
            self.matched.extend([child] * count_leaves(self.nodes[node_index : self.node_index]))
        elif kind is LEAF_KIND and node is LEAF_NODE:
            self.matched.append(child)
        elif kind.family is not node.kind.family or not kind.match_children(node, child, self):
            raise self._make_mismatch_error(node_index, child)
        elif self.attribute_rule is not None and (
            node.extra is not None or kind.may_have_attributes(child)
        ):
            message = self.attribute_rule.describe_violation(node, NodeChildren(kind, child).node)
            if message:
                raise StructureError(message, get_node_path(self.nodes, node_index))

    def _should_broadcast_to_subtree(self, child: PyTree, has_leaf_kind: bool) -> bool:
        """Return whether `child` must be broadcast to all leaves of the current subtree."""
        if self.mode == MATCH_MISSING_KEYS:
            return child is ABSENT or child is None
        return has_leaf_kind or (self.is_leaf is not None and bool(self.is_leaf(child)))

    def _would_drop_value(self, child: Leaf, node_index: int) -> bool:
        """Return whether the match mode forbids matching `child` with the node at `node_index`.

        That node has no children, so the match would discard `child`.
        """
        node = self.nodes[node_index]
        if self.mode == MATCH_WRITTEN_VALUE and node is NONE_NODE:
            return True
        return node is not LEAF_NODE and node_index > 0 and has_axes(child)

    def _make_mismatch_error(self, node_index: int, child: PyTree) -> StructureError:
        node = self.nodes[node_index]
        message, relative_path = explain_mismatch(node, child)
        error_class = MissingKeyError if has_fewer_keys(node, child) else StructureError
        return error_class(message, get_node_path(self.nodes, node_index) + relative_path)


def match_subtrees(
    nodes: list[Node], tree: PyTree, label: object = "", attribute_rule: AttributeRule | None = None
) -> list[PyTree]:
    """Return the subtree of `tree` at each leaf of `nodes`."""
    return _run_matcher(TreeMatcher(nodes, MATCH_SUBTREES), tree, label, attribute_rule)


def match_exact_structure(
    nodes: list[Node], tree: PyTree, label: object = "", attribute_rule: AttributeRule | None = None
) -> list[Leaf]:
    """Return the leaves of `tree`, which must have the structure `nodes`."""
    return _run_matcher(TreeMatcher(nodes, MATCH_EXACT), tree, label, attribute_rule)


def match_prefix(
    nodes: list[Node],
    prefix: PyTree,
    label: object,
    is_leaf: IsLeaf = None,
    mode: int = MATCH_PREFIX,
) -> list[PyTree]:
    """Return the value of `prefix` for each leaf of `nodes`.

    Where `prefix` has a leaf and `nodes` has a subtree, the leaf is repeated for that subtree.
    """
    attribute_rule = NO_LOST_ATTRIBUTES if mode >= MATCH_OPERAND else None
    return _run_matcher(TreeMatcher(nodes, mode, is_leaf), prefix, label, attribute_rule)


def _run_matcher(
    matcher: TreeMatcher, tree: PyTree, label: object, attribute_rule: AttributeRule | None
) -> list[PyTree]:
    matcher.attribute_rule = attribute_rule
    matcher.match_tree(tree, label)
    return matcher.matched
