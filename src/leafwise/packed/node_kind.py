"""The `NodeKind` that defines how tree traversals visit a `Packed`."""

from typing import Any, final

from ..aliases import PyTree
from ..core.flatten import flatten_tree
from ..core.nodes import LIVE_LEAVES, ChildSource, Node, NodeVisitor, PackedKind
from ..core.rebind import rebind_leaves
from ..engine.roles import BATCH_LIST_RULE
from .scalar_rows import get_scalar_split
from .state import (
    LazySubtree,
    MaterializedTree,
    PackedState,
    assemble_packed,
    get_layout_and_parts,
    get_tree_kind,
    has_dict_root,
    is_packed_state,
    materialize_leaf,
    materialize_tree,
    rebuild_layout,
    wrap_unpacked,
)


@final
class PackedNodeKind(PackedKind):
    """Defines the children of a `Packed` in a traversal.

    If the operation uses only batch axes, the children are the buffers and unpacked leaves.
    Otherwise the children are the individual leaves.
    """

    def visit_children(self, container: Any, visitor: NodeVisitor) -> None:
        axes_used = visitor.get_axes_used()
        if axes_used == LIVE_LEAVES:
            visitor.visit_unpacked(materialize_tree(container))
            return
        layout, parts = get_layout_and_parts(container)
        if axes_used < 0 or not layout.can_operate_on_parts(parts, axes_used):
            nodes = layout.get_nodes_with_dicts_as_trees(get_tree_kind(container))
            visitor.visit_unpacked(layout.unpack(parts, nodes))
        else:
            visitor.enter_node(Node(self, len(parts), layout.part_keys, layout))
            for part in parts:
                visitor.visit_child(part)

    def match_children(self, node: Node, container: Any, visitor: NodeVisitor) -> bool:
        layout, parts = get_layout_and_parts(container)
        if not layout.equals(node.static):
            return False
        for part in parts:
            visitor.visit_child(part)
        return True

    def build_container(self, node: Node, source: ChildSource) -> PyTree:
        parts = source.take_children(node.arity)
        split = get_scalar_split(node.static, parts)
        if split is None:
            return assemble_packed(self.cls, node.static, parts)
        return assemble_packed(self.cls, split.layout, split.split_parts(parts))

    def assign_child(self, container: Any, slot: Any, child: Any) -> None:
        """Replace the parts with the list `child`, and update the materialized leaves to match."""
        packed: PackedState = container
        old_parts, materialized, layout = packed._parts, packed._materialized, packed._layout
        packed._parts = child
        if materialized is None:
            return
        flat = flatten_tree(materialized.root, is_packed_state, BATCH_LIST_RULE)
        leaf_index = 0
        for position, leaf in enumerate(flat.leaves):
            if isinstance(leaf, LazySubtree):
                leaf_index += leaf.leaf_count
                continue
            part_index = layout.locations[leaf_index][0]
            if child[part_index] is not old_parts[part_index]:
                materialized.tracked_leaves.pop(id(leaf), None)
                flat.leaves[position] = materialize_leaf(packed, materialized, leaf_index)
            leaf_index += 1
        materialized.root = rebind_leaves(
            materialized.root, flat.nodes, flat.leaves, "", is_held=True
        )

    def unpack(self, container: Any) -> PyTree:
        layout, parts = get_layout_and_parts(container)
        return layout.unpack(parts, layout.get_nodes_with_dicts_as_trees(get_tree_kind(container)))

    def get_ambiguous_lengths(self, node: Node) -> list[int]:
        lengths: list[int] = node.static.ambiguous_lengths
        return lengths

    def get_live_tree(self, container: Any) -> PyTree:
        return materialize_tree(container)

    def repack_tree(self, container: Any, tree: PyTree) -> PyTree:
        packed: PackedState = container
        if packed._materialized is None or len(packed._materialized.tracked_leaves) == 0:
            return wrap_unpacked(self.cls, tree, has_dict_root(packed))
        result: PackedState = assemble_packed(self.cls, packed._layout, packed._parts.copy())
        result._materialized = MaterializedTree(tree)
        result._materialized.tracked_leaves = packed._materialized.tracked_leaves.copy()
        return result

    def commit_live_tree(self, container: Any, tree: PyTree) -> None:
        packed: PackedState = container
        if packed._materialized is not None:
            packed._materialized.root = tree
            rebuild_layout(packed, packed._materialized, repack_immutable=True)


def create_node_kind(cls: Any) -> PackedNodeKind:
    return PackedNodeKind(cls, is_mutable=True)
