"""The public `Structure` class, which wraps a list of nodes."""

from collections.abc import Iterable
from typing import Any

from ..aliases import Leaf, PyTree
from ..errors import StructureError
from . import node_lists
from .build import unflatten_leaves
from .limits import MAX_DEPTH, MAX_NODE_COUNT
from .match import match_subtrees
from .nodes import Node


class Structure:
    """The containers of a tree, without its leaves. `lw.structure` and `lw.flatten` create it.

    Structures can be compared, hashed and pickled. Comparison ignores the insertion order of a
    dict's keys, and trees with equal structures have their leaves in the same order.

    >>> structure = lw.structure({"b": [1, 2], "a": None})
    >>> structure
    Structure({'a': None, 'b': [*, *]})
    >>> structure.num_leaves
    2
    """

    __slots__ = ("_nodes", "_num_leaves")
    _nodes: list[Node]
    _num_leaves: int

    @property
    def num_leaves(self) -> int:
        """The number of leaves in a tree with this structure."""
        return self._num_leaves

    def unflatten(self, leaves: Iterable[Leaf]) -> PyTree:
        """Build a tree that has this structure.

        Args:
            leaves: An iterable of `num_leaves` values in leaf order, where dict keys are sorted.

        >>> lw.structure({"b": 0, "a": 0}).unflatten("xy")
        {'b': 'y', 'a': 'x'}
        """
        return unflatten_leaves(self._nodes, self._num_leaves, leaves)

    def flatten_up_to(self, tree: PyTree) -> list[PyTree]:
        """Return the subtree of `tree` at each leaf of this structure.

        Args:
            tree: A tree with this structure, except that it may have a subtree for any leaf.

        >>> lw.structure([0, 0]).flatten_up_to([(1, 2), 3])
        [(1, 2), 3]
        """
        return match_subtrees(self._nodes, tree)

    def children(self) -> list["Structure"]:
        """Return the structure of each child of the root, in leaf order.

        >>> lw.structure([0, (0, 0)]).children()
        [Structure(*), Structure((*, *))]
        """
        return [create_structure(nodes) for nodes in node_lists.split_child_structures(self._nodes)]

    def compose(self, inner: "Structure") -> "Structure":
        """Return this structure with each leaf replaced by the structure `inner`.

        >>> lw.structure([0, 0]).compose(lw.structure({"a": 0}))
        Structure([{'a': *}, {'a': *}])
        """
        if len(self._nodes) + self._num_leaves * (len(inner._nodes) - 1) > MAX_NODE_COUNT:
            raise StructureError(
                f"the result would have more than {MAX_NODE_COUNT:,} nodes: each of "
                f"{self._num_leaves:,} leaves would be replaced by {len(inner._nodes):,} nodes"
            )
        nodes = node_lists.graft_structures(self._nodes, [inner._nodes] * self._num_leaves)
        if node_lists.count_levels(nodes) > MAX_DEPTH:
            raise StructureError(
                f"the result would have more than {MAX_DEPTH} levels: "
                f"its depth would be {node_lists.count_levels(nodes)}"
            )
        return create_structure(nodes)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Structure):
            return NotImplemented
        return node_lists.is_same_structure(self._nodes, other._nodes)

    def __hash__(self) -> int:
        return node_lists.hash_structure(self._nodes)

    def __repr__(self) -> str:
        return f"Structure({node_lists.format_structure(self._nodes)})"

    def __getstate__(self) -> list[Any]:
        return node_lists.to_records(self._nodes)

    def __setstate__(self, records: list[Any]) -> None:
        self._nodes = node_lists.from_records(records)
        self._num_leaves = node_lists.count_leaves(self._nodes)


def create_structure(nodes: list[Node]) -> Structure:
    structure = Structure()
    structure._nodes = nodes
    structure._num_leaves = node_lists.count_leaves(nodes)
    return structure


# Pickles name the public module, so that they still load after this file moves.
Structure.__module__ = "leafwise"
