"""Copies the containers of a tree. The caller supplies the function that copies each leaf."""

from collections.abc import Callable

from ..aliases import Leaf, PyTree
from ..core.build import build_tree
from ..core.flatten import flatten_tree
from ..core.nodes import READ_ONLY_LEAVES


def copy_tree(tree: PyTree, copy_leaf: Callable[[Leaf], Leaf]) -> PyTree:
    """Return a tree of new containers in which each leaf is replaced by `copy_leaf(leaf)`."""
    flat = flatten_tree(tree, axes_used=READ_ONLY_LEAVES)
    return build_tree(flat.nodes, [copy_leaf(leaf) for leaf in flat.leaves])
