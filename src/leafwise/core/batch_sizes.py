"""A hook for containers that store their own batch size, such as a TensorDict.

The container's unflatten callback infers the new batch size from the new leaves. If the leaves do
not determine the batch size, an operation that moves rows must raise an error instead of keeping
the old batch size.
"""

from typing import Any, Final

from ..aliases import Leaf
from . import registry
from .callbacks import CallbackKind
from .nodes import Node

_BATCH_SIZE_CHECKS: Final = registry.BATCH_SIZE_CHECKS


def check_batch_sizes(
    nodes: list[Node], old_leaves: list[Leaf], new_leaves: list[Leaf] | None
) -> None:
    """Raise StructureError if a container would get a wrong batch size from `new_leaves`.

    `new_leaves` is None for `stack`, which always adds a batch axis.
    """
    check = _find_batch_size_check(nodes)
    if check is not None:
        check(nodes, old_leaves, new_leaves)


def check_piece_batch_sizes(
    nodes: list[Node], old_leaves: list[Leaf], pieces: list[Any], tree_count: int
) -> None:
    """Run `check_batch_sizes` for each of the `tree_count` output trees.

    `pieces` has the leaves of those trees, in the format that `build_trees` accepts.
    """
    check = _find_batch_size_check(nodes)
    if check is not None:
        for tree_index in range(tree_count):
            new_leaves = old_leaves.copy()
            for leaf_index in range(len(pieces)):
                leaf_pieces = pieces[leaf_index]
                if isinstance(leaf_pieces, (list, tuple)):
                    new_leaves[leaf_index] = leaf_pieces[tree_index]
            check(nodes, old_leaves, new_leaves)


def _find_batch_size_check(nodes: list[Node]) -> Any:
    if len(_BATCH_SIZE_CHECKS) > 0:
        for node in nodes:
            if isinstance(node.kind, CallbackKind) and type(node.static) in _BATCH_SIZE_CHECKS:
                return _BATCH_SIZE_CHECKS[type(node.static)]
    return None
