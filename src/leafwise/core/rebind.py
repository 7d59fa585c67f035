"""In-place replacement of the leaves in a tree's containers. All writes succeed, or none does."""

from typing import Any, final

from mypy_extensions import mypyc_attr

from ..aliases import Leaf, PyTree
from ..errors import StructureError, add_path_note
from ..paths import Path
from .callbacks import CallbackKind
from .kinds import get_node_kind
from .match import match_subtrees
from .mismatch import describe_node
from .node_lists import find_subtree_end, get_leaf_path, get_node_path
from .nodes import (
    ABSENT,
    CONSTANT_KIND,
    LEAF_NODE,
    ListSource,
    Node,
    NodeChildren,
    NodeKind,
    PackedKind,
)
from .values import is_same_value


@final
@mypyc_attr(acyclic=True)
class _Assignment:
    """A planned replacement of one child. `node_index` is the index of the container's node."""

    def __init__(
        self, kind: NodeKind, container: Any, slot: Any, old: PyTree, new: PyTree, node_index: int
    ) -> None:
        self.kind = kind
        self.container = container
        self.slot = slot
        self.old = old
        self.new = new
        self.node_index = node_index


@final
class _RebindPlan:
    """Computes all assignments without applying any of them."""

    def __init__(self, nodes: list[Node], leaves: list[Leaf], check_shared: bool) -> None:
        self.nodes = nodes
        self.check_shared = check_shared
        # Maps `id(container)` to the container and its new children. Storing the container prevents
        # its id from being reused.
        self.planned_children: dict[int, tuple[Any, list[PyTree]]] = {}
        self.leaves = ListSource(leaves)
        self.node_index = 0
        self.assignments: list[_Assignment] = []
        # Each item is the node kind of a `Packed`, the `Packed` itself, and the new tree to store
        # in it.
        self.packed_updates: list[tuple[PackedKind, Any, PyTree]] = []

    def plan_subtree(self, tree: PyTree) -> PyTree:
        """Plan the assignments inside `tree`, and return `tree`.

        If `tree` is immutable and one of its children changes, return a rebuilt copy instead.
        """
        node_index = self.node_index
        node = self.nodes[node_index]
        if node is LEAF_NODE or node.kind is CONSTANT_KIND:
            self.node_index += 1
            return self.leaves.take_child() if node is LEAF_NODE else tree
        kind = get_node_kind(tree)
        if isinstance(kind, PackedKind) and kind.cls is not node.kind.cls:
            self.packed_updates.append((kind, tree, self.plan_subtree(kind.get_live_tree(tree))))
            return tree
        self.node_index += 1
        current = NodeChildren(kind, tree, 0) if kind.cls is node.kind.cls else None
        if current is None or not node.equals(current.node):
            path = get_node_path(self.nodes, node_index)
            message = (
                "the tree was changed during the call: "
                f"expected {describe_node(node)}, got a different {type(tree).__name__}"
            )
            raise StructureError(message, path)
        old = current.children
        new = old.copy()
        for index in range(len(old)):
            new[index] = self.plan_subtree(old[index])
        if self.check_shared:
            self._check_shared_container(tree, new, node_index)
        if isinstance(kind, PackedKind):  # One assignment replaces all the parts of a `Packed`.
            self.assignments.append(_Assignment(kind, tree, None, old, new, node_index))
            return tree
        keys, assignment_count = current.node.get_keys(), len(self.assignments)
        for index in range(len(old)):
            if new[index] is not old[index]:
                slot = kind.find_slot(tree, keys[index], old[index])
                if slot is ABSENT:
                    del self.assignments[assignment_count:]
                    return kind.build_container(current.node, ListSource(new))
                self.assignments.append(
                    _Assignment(kind, tree, slot, old[index], new[index], node_index)
                )
        return tree

    def _check_shared_container(
        self, container: Any, children: list[PyTree], node_index: int
    ) -> None:
        """Raise StructureError if `container` occurs twice and would get conflicting new leaves."""
        earlier = self.planned_children.setdefault(id(container), (container, children))[1]
        if earlier is not children:
            child_node_index = node_index + 1
            for index in range(len(children)):
                is_leaf = self.nodes[child_node_index] is LEAF_NODE
                if is_leaf and not is_same_value(earlier[index], children[index]):
                    raise StructureError(
                        "cannot assign two different values to this leaf: its parent "
                        f"{type(container).__name__} occurs more than once in the tree",
                        get_node_path(self.nodes, child_node_index),
                    )
                child_node_index = find_subtree_end(self.nodes, child_node_index)


def rebind_leaves(
    tree: PyTree,
    nodes: list[Node],
    leaves: list[Leaf],
    alternative: str,
    is_held: bool,
    check_shared: bool = False,
) -> PyTree:
    """Replace the leaves of `tree`, which has the structure `nodes`, and return the root.

    Args:
        alternative: The out-of-place function to suggest in the StructureError that is raised if
            the user would not see the change. If "", a rebuilt root is returned instead.
        is_held: Whether the user has a reference to `tree`. False for a list read from an iterator.
        check_shared: Whether a container that occurs twice must get equal leaves both times.
    """
    plan = _RebindPlan(nodes, leaves, check_shared)
    result = plan.plan_subtree(tree)
    is_change_lost = result is not tree or (
        not is_held and any(assignment.container is tree for assignment in plan.assignments)
    )
    if alternative and is_change_lost:
        root_name = f"this {type(tree).__name__}" if is_held else "an iterator"
        old_leaves = match_subtrees(nodes, tree)
        new_leaves = leaves if result is tree else match_subtrees(nodes, result)
        leaf_index = next(
            index for index in range(len(old_leaves)) if old_leaves[index] is not new_leaves[index]
        )
        raise StructureError(
            f"this operation must replace the leaf, but {root_name} does not allow in-place "
            f"replacement; for a new tree, use {alternative}",
            get_leaf_path(nodes, leaf_index),
        )
    applied_count = 0
    try:
        for assignment in plan.assignments:
            assignment.kind.assign_child(assignment.container, assignment.slot, assignment.new)
            applied_count += 1
        if any(isinstance(node.kind, CallbackKind) for node in nodes) and not plan.packed_updates:
            _check_writes_applied(result, nodes, leaves)
    except BaseException as error:
        for assignment in reversed(plan.assignments[:applied_count]):
            assignment.kind.assign_child(assignment.container, assignment.slot, assignment.old)
        if applied_count < len(plan.assignments):
            failed = plan.assignments[applied_count]
            add_path_note(error, (*get_node_path(nodes, failed.node_index), failed.slot))
        raise
    for kind, packed, live_tree in plan.packed_updates:
        kind.commit_live_tree(packed, live_tree)
    return result


def _check_writes_applied(tree: PyTree, nodes: list[Node], leaves: list[Leaf]) -> None:
    """Raise StructureError unless `tree` now contains `leaves`.

    A registered flatten function may return a copy of a container, and writes to a copy are lost.
    """
    for index, actual in enumerate(match_subtrees(nodes, tree)):
        if not is_same_value(actual, leaves[index]):
            raise make_lost_write_error(get_leaf_path(nodes, index))


def make_lost_write_error(path: Path) -> StructureError:
    return StructureError(
        "the container returns only a copy of this leaf, so the write would be lost; use lw.at or "
        "lw.lerp, which return a new tree",
        path,
    )
