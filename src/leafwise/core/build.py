"""Construction of a tree from nodes and leaves."""

from typing import Any, final

from mypy_extensions import i64, mypyc_attr

from ..aliases import Leaf, PyTree
from ..errors import StructureError
from .node_lists import get_node_path
from .nodes import LEAF_NODE, ChildSource, Node


@final
@mypyc_attr(acyclic=True, free_list_len=1)
class TreeBuilder(ChildSource):
    """A child source that builds a subtree recursively on each call to `take_child`."""

    def __init__(self, nodes: list[Node], leaves: list[Leaf]) -> None:
        self.nodes = nodes
        self.leaves = leaves
        self.node_index: i64 = 0
        self.leaf_index: i64 = 0

    def take_child(self) -> PyTree:
        node_index = self.node_index
        self.node_index = node_index + 1
        node = self.nodes[node_index]
        if node is LEAF_NODE:
            leaf_index = self.leaf_index
            self.leaf_index = leaf_index + 1
            return self.leaves[leaf_index]
        return node.kind.build_container(node, self)

    def build_root(self) -> PyTree:
        self.node_index = 0
        self.leaf_index = 0
        try:
            return self.take_child()
        except StructureError as error:
            error.set_default_path(get_node_path(self.nodes, self.node_index - 1))
            raise


def build_tree(nodes: list[Node], leaves: list[Leaf]) -> PyTree:
    return TreeBuilder(nodes, leaves).build_root()


def unflatten_leaves(nodes: list[Node], leaf_count: int, leaves: Any) -> PyTree:
    """Build a tree from the user's iterable `leaves`, which must have `leaf_count` items."""
    items: list[Leaf] = leaves if type(leaves) is list else list(leaves)
    if len(items) != leaf_count:
        raise StructureError(f"expected {leaf_count} leaves for this structure, got {len(items)}")
    return TreeBuilder(nodes, items).build_root()


def build_trees(
    nodes: list[Node], leaves: list[Leaf], pieces: list[Any], tree_count: int
) -> list[PyTree]:
    """Return `tree_count` trees with the structure `nodes`.

    Leaf `i` of tree `t` is `pieces[i][t]` if `pieces[i]` is a list or a tuple, else `leaves[i]`.
    """
    leaves = leaves.copy()
    builder = TreeBuilder(nodes, leaves)
    trees: list[PyTree] = [None] * tree_count
    for tree_index in range(tree_count):
        for leaf_index in range(len(pieces)):
            leaf_pieces = pieces[leaf_index]
            # With separate branches, mypyc compiles each subscript to direct item access.
            if isinstance(leaf_pieces, list):  # noqa: SIM114
                leaves[leaf_index] = leaf_pieces[tree_index]
            elif isinstance(leaf_pieces, tuple):
                leaves[leaf_index] = leaf_pieces[tree_index]
        trees[tree_index] = builder.build_root()
    return trees
