"""Expands shared entries. A shared entry is one value that applies to all rows of a container.

For example, a TensorDict stores one string for a whole batch. If the shared entries of the trees
differ, each entry must be expanded to one item per row before the trees can be joined.
"""

from collections.abc import Callable
from typing import Any, Final

from ...aliases import PyTree
from ...core import edit
from ...core.kinds import get_node_kind
from ...core.markers import Rows
from ...core.nodes import ListSource, NodeChildren
from ...errors import PathError, TreeError

# An expander takes a container and a key. It returns the entry as `Rows` if the entry is shared,
# and None otherwise.
ENTRY_EXPANDERS: Final[list[Callable[[Any, Any], Any]]] = []


def expand_shared_entry(trees: list[PyTree], error: TreeError) -> list[PyTree]:
    """Return `trees`, with the entry at `error.path` expanded from one value to one item per row.

    `error` is the exception that the join raised. It is re-raised if no tree stores a single value
    for all rows at that path.
    """
    expanded = [_expand_entry(tree, error.path) for tree in trees]
    if all(expanded[index] is trees[index] for index in range(len(trees))):
        raise error
    return expanded


def _expand_entry(tree: PyTree, path: tuple[Any, ...]) -> PyTree:
    for expand in ENTRY_EXPANDERS if len(path) > 0 else []:
        try:
            container = edit.get_by_path(tree, path[:-1])
        except PathError:
            return tree
        rows = expand(container, path[-1])
        if rows is not None:
            # Rebuild the container instead of assigning `rows`, because a TensorDict converts an
            # assigned list of numbers to a tensor.
            parent = NodeChildren(get_node_kind(container), container)
            parent.children[parent.node.get_keys().index(path[-1])] = rows
            rebuilt = parent.node.kind.build_container(parent.node, ListSource(parent.children))
            expanded = edit.set_by_path(tree, path[:-1], 0, rebuilt)
            # If the container converted `rows` back to a shared entry, return `tree` unchanged.
            # Otherwise, the caller would retry the join forever.
            return expanded if isinstance(edit.get_by_path(expanded, path), Rows) else tree
    return tree
