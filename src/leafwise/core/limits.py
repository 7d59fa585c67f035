"""The limits on the depth and size of a tree, and the check that reports a violation."""

from typing import Any, Final, final

from ..aliases import IsLeaf, PyTree
from ..errors import StructureError
from ..paths import Path, format_path
from .kinds import get_node_kind
from .nodes import LEAF_KIND, Node, NodeChildren, PackedKind

MAX_DEPTH: Final = 256
MAX_NODE_COUNT: Final = 100_000_000
# After this many nodes, flattening calls `check_cycles_and_limits` once.
LIMIT_CHECK_THRESHOLD: Final = 1 << 20


def make_depth_error(path: Path) -> StructureError:
    return StructureError(f"the tree has more than {MAX_DEPTH} levels", path)


def check_cycles_and_limits(tree: PyTree, is_leaf: IsLeaf) -> None:
    """Raise StructureError if `tree` has a cycle, too many levels or too many nodes.

    Unlike flattening, this check visits a shared subtree only once.
    """
    _LimitChecker(is_leaf).count_nodes(tree)


@final
class _LimitChecker:
    def __init__(self, is_leaf: IsLeaf) -> None:
        self.is_leaf = is_leaf
        # `count_nodes` skips the `NodeKind` lookup for a child of the same type as the last leaf.
        self.last_leaf_type: Any = None
        # The node count of each container by id, or -1 while its children are being visited.
        self.node_counts: dict[int, int] = {}
        self.visited: list[Any] = []  # Keeps the containers alive, so that their ids stay unique.
        # These three stacks have one item for each ancestor of the current subtree.
        self.ancestor_ids: list[int] = []
        self.ancestor_nodes: list[Node] = []
        self.child_indices: list[int] = []

    def count_nodes(self, tree: PyTree) -> int:
        """Return the number of nodes and leaves in `tree`.

        A subtree that occurs several times is counted once for each occurrence.
        """
        kind = get_node_kind(tree)
        if kind is LEAF_KIND:
            self.last_leaf_type = type(tree)
        if kind is LEAF_KIND or tree is None or (self.is_leaf is not None and self.is_leaf(tree)):
            return 1
        container_id = id(tree)
        node_count = self.node_counts.get(container_id, 0)
        if node_count > 0:
            return node_count
        if node_count < 0:
            path = self._get_current_path()
            target = format_path(path[: self.ancestor_ids.index(container_id)])
            raise StructureError(f"the tree has a cycle that leads back to {target}", path)
        if len(self.ancestor_nodes) == MAX_DEPTH:
            raise make_depth_error(self._get_current_path())
        if isinstance(kind, PackedKind):
            return self.count_nodes(kind.unpack(tree))
        parent = NodeChildren(kind, tree)
        self.node_counts[container_id] = -1
        self.visited.append(tree)
        self.ancestor_ids.append(container_id)
        self.ancestor_nodes.append(parent.node)
        self.child_indices.append(0)
        node_count = 1
        for index, child in enumerate(parent.children):
            if type(child) is self.last_leaf_type:
                node_count += 1
            else:
                self.child_indices[-1] = index
                node_count += self.count_nodes(child)
        self.ancestor_ids.pop()
        self.ancestor_nodes.pop()
        self.child_indices.pop()
        if node_count > MAX_NODE_COUNT:
            raise StructureError(
                f"the tree has more than {MAX_NODE_COUNT:,} nodes: this subtree has "
                f"{node_count:,} nodes, counting every occurrence of a shared subtree",
                self._get_current_path(),
            )
        self.node_counts[container_id] = node_count
        return node_count

    def _get_current_path(self) -> Path:
        ancestors = zip(self.ancestor_nodes, self.child_indices, strict=True)
        return tuple([node.get_keys()[index] for node, index in ancestors])
