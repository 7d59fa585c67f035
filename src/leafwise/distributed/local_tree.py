"""Flattening a tree into a leaf order that all ranks share, and rebuilding received trees."""

import operator
from collections.abc import Callable
from typing import Any

from ..aliases import Leaf, PyTree
from ..core.build import build_tree
from ..core.flatten import flatten_tree
from ..core.node_lists import from_records, get_leaf_paths, to_records
from ..core.nodes import READ_ONLY_LEAVES
from ..engine.roles import BATCH_LIST_RULE
from ..paths import Path
from .messages import OutgoingMessage


class LocalTree:
    """This rank's tree, with its leaves sorted by path so that all ranks use the same order."""

    def __init__(self, tree: PyTree, columns_as_leaves: bool = True) -> None:
        flat = flatten_tree(
            tree,
            _is_empty_sequence if columns_as_leaves else None,
            BATCH_LIST_RULE if columns_as_leaves else None,
            keyed=True,
            axes_used=READ_ONLY_LEAVES,
        )
        paths = get_leaf_paths(flat.nodes)
        self.nodes = flat.nodes
        self.order = sorted(range(len(paths)), key=lambda index: repr(paths[index]))
        self.paths: list[Path] = [paths[index] for index in self.order]
        self.leaves = [flat.leaves[index] for index in self.order]

    def describe_leaves(self, describe_leaf: Callable[[Leaf], str]) -> dict[Path, str]:
        return dict(zip(self.paths, map(describe_leaf, self.leaves), strict=True))

    def encode_message(self, group: Any) -> OutgoingMessage:
        return OutgoingMessage(self.leaves, (to_records(self.nodes), self.order), group)


def _is_empty_sequence(value: Any) -> bool:
    """Return whether `value` is an empty list or tuple.

    An empty sequence is treated as a leaf, because another rank may have a column (a list with one
    item per row) at the same path.
    """
    return type(value) in (list, tuple) and not value


def build_from_sorted_leaves(nodes: Any, order: list[int], leaves: list[Any]) -> Any:
    """Build a tree from `nodes` and `leaves`, where `leaves` is sorted by path.

    `order[i]` is the index of `leaves[i]` in the tree's own leaf order.
    """
    return build_tree(
        nodes,
        [leaf for _, leaf in sorted(zip(order, leaves, strict=True), key=operator.itemgetter(0))],
    )


def decode_tree(contents: tuple[list[Any], Any]) -> Any:
    """Rebuild a tree from `contents`, a message that `LocalTree.encode_message` created."""
    leaves, (records, order) = contents
    return build_from_sorted_leaves(from_records(records), order, leaves)
