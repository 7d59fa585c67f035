"""The base classes of tree traversal.

A tree's structure is a list of `Node`s in pre-order. A node is a record that describes one
container. The node's `NodeKind` flattens, matches and builds containers of that class.

Visitors and child sources exist for one call, so they are marked `acyclic` and the garbage
collector does not track them. A traversal may use at most three stack frames per tree level, so
that a tree of the maximum depth stays within Python's recursion limit.
"""

from typing import Any, Final, final

from mypy_extensions import i64, mypyc_attr

from ..aliases import Leaf, PyTree
from .key_order import are_keys_equal
from .traced import TRACED
from .values import is_same_value

# The bit flags of `NodeKind.scope`, which change the roles of the values inside a container.
IN_MODEL: Final = 1  # Lists and tuples are traversed as containers, and never treated as one leaf.
IN_SETTINGS: Final = 2  # Python numbers are treated as constants.
IN_ROWS: Final = 4  # Objects of any class are valid items.
IN_VARIABLE: Final = 8  # The value is in a flax `Variable`, which several modules may share.
IN_RNG_STATE: Final = 16  # The value is the key or counter of an nnx RNG stream, not a weight.

# `NodeVisitor.get_axes_used` returns one of these values to visit the leaves of a `Packed` instead
# of its buffers.
LIVE_LEAVES: Final = -1  # Requests tracked leaves, which the caller may modify or retain.
READ_ONLY_LEAVES: Final = -2  # Requests temporary views, which the `Packed` does not track.


@final
class KeyLayout:
    """The keys or field names of a container.

    The attribute `keys` lists them in leaf order, and `inserted_keys` in insertion order.
    """

    def __init__(self, inserted_keys: list[Any], keys: list[Any]) -> None:
        self.inserted_keys = inserted_keys
        self.keys = keys
        self.was_used = False
        self.template: dict[Any, Any] | None = None

    def create_dict(self) -> dict[Any, Any]:
        """Return a new dict that maps each key to None, in insertion order.

        The second call caches a template, and later calls copy the template, which is faster.
        """
        template = None if TRACED else self.template
        if template is not None:
            return template.copy()
        entries: dict[Any, Any] = {key: None for key in self.inserted_keys}  # noqa: C420
        if not TRACED:
            self.template = entries.copy() if self.was_used else None
            self.was_used = True
        return entries


NO_KEYS: Final = KeyLayout([], [])


@final
class Node:
    """The description of one container, without its children.

    `arity` is the number of children. `static` is data that takes part in structure comparison.
    `extra` is ignored in comparison, and only copied to the rebuilt container.
    """

    def __init__(
        self,
        kind: "NodeKind",
        arity: int,
        layout: KeyLayout = NO_KEYS,
        static: Any = None,
        extra: Any = None,
    ) -> None:
        self.kind = kind
        self.arity: i64 = arity
        self.layout = layout
        self.static = static
        self.extra = extra
        # If this node describes a dict, this attribute caches the node of a `Tree` with the same
        # keys.
        self.tree_node: Node | None = None

    def get_keys(self) -> list[Any]:
        """Return the path key of each child, in leaf order."""
        return self.kind.get_default_keys(self) if self.layout is NO_KEYS else self.layout.keys

    def equals(self, other: "Node") -> bool:
        return self is other or (
            self.kind.cls is other.kind.cls
            and self.arity == other.arity
            and self.kind.has_same_keys(self, other)
            and is_same_value(self.static, other.static)
        )


@mypyc_attr(acyclic=True)
class NodeVisitor:
    """Receives a container's node in `enter_node`, and then each child in leaf order."""

    def enter_node(self, node: Node) -> None:
        raise NotImplementedError

    def visit_child(self, child: PyTree) -> None:
        raise NotImplementedError

    def visit_unpacked(self, tree: PyTree) -> None:
        """Visit `tree`, the unpacked form of a `Packed`. No node is recorded for the `Packed`."""
        self.visit_child(tree)

    def needs_keys(self) -> bool:
        """Return whether nodes must record their keys, which is slow for registered classes."""
        return False

    def get_axes_used(self) -> int:
        """Return the number of leading axes that the operation uses.

        To request the individual leaves of a `Packed`, return `LIVE_LEAVES` or `READ_ONLY_LEAVES`.

        The children of a `Packed` are its buffers if all those axes are batch axes, and its leaves
        otherwise.
        """
        return LIVE_LEAVES

    def allows_missing_keys(self) -> bool:
        """Return whether a mapping may omit keys. `ABSENT` is visited for each omitted key."""
        return False


@mypyc_attr(acyclic=True)
class ChildSource:
    """Supplies the children of a container that is being built, in leaf order."""

    def take_child(self) -> PyTree:
        raise NotImplementedError

    def take_children(self, count: i64) -> list[PyTree]:
        children: list[PyTree] = [None] * count
        for index in range(count):
            children[index] = self.take_child()
        return children


class NodeKind:
    """The traversal methods for containers of class `cls`.

    Containers of different classes can match each other if their kinds have the same `family`.
    """

    def __init__(self, cls: Any, is_mutable: bool = False) -> None:
        self.cls = cls
        self.family = cls
        self.is_mutable = is_mutable
        # True for lists and built-in tuples, which an operation may treat as one leaf with an item
        # per row.
        self.is_sequence = False
        self.scope: i64 = 0

    def visit_children(self, container: Any, visitor: NodeVisitor) -> None:
        """Pass the node of `container` to `visitor`, and then each child."""
        raise NotImplementedError

    def match_children(self, node: Node, container: Any, visitor: NodeVisitor) -> bool:
        """Visit the children in the order of `node`. Return False if `container` does not match."""
        raise NotImplementedError

    def build_container(self, node: Node, source: ChildSource) -> Any:
        """Return a new container as described by `node`, with children from `source`."""
        raise NotImplementedError

    def find_slot(self, container: Any, key: Any, child: PyTree) -> Any:
        """Return the key, index or attribute name that `assign_child` needs to replace `child`.

        Return `ABSENT` if `child` cannot be replaced in place.
        """
        return key if self.is_mutable else ABSENT

    def assign_child(self, container: Any, slot: Any, child: PyTree) -> None:
        container[slot] = child

    def may_have_attributes(self, container: Any) -> bool:
        """Return whether `container` may have extra attributes, without creating its node.

        False guarantees that it has none.
        """
        return False

    def get_attributes(self, node: Node) -> dict[str, Any]:
        """Return the extra attributes of `node`, which are neither children nor static fields."""
        return node.extra if type(node.extra) is dict else {}

    def get_default_keys(self, node: Node) -> list[Any]:
        """Return the path key of each child of `node`, if `node` did not record its keys."""
        return list(range(node.arity))

    def has_same_keys(self, node: Node, other: Node) -> bool:
        return node.layout is other.layout or are_keys_equal(node.layout.keys, other.layout.keys)


class PackedKind(NodeKind):
    """The kind of `Packed`, which represents another tree and stores its leaves in buffers."""

    def unpack(self, container: Any) -> PyTree:
        """Return a new tree that has the leaves of `container`. The leaves must not be modified."""
        raise NotImplementedError

    def get_ambiguous_lengths(self, node: Node) -> list[int]:
        """Return the container lengths in `node` that could be mistaken for a row count."""
        return []

    def get_live_tree(self, container: Any) -> PyTree:
        """Return the mutable tree that `container` stores. Modifying it modifies `container`."""
        raise NotImplementedError

    def repack_tree(self, container: Any, tree: PyTree) -> Any:
        """Return `tree` as a `Packed`. Leaves that come from `container` stay in their buffers."""
        raise NotImplementedError

    def commit_live_tree(self, container: Any, tree: PyTree) -> None:
        """Store `tree` in `container`, after an in-place operation has replaced leaves."""
        raise NotImplementedError


@final
class NoneKind(NodeKind):
    """The node kind for None, which is a node without children."""

    def visit_children(self, container: Any, visitor: NodeVisitor) -> None:
        visitor.enter_node(NONE_NODE)

    def match_children(self, node: Node, container: Any, visitor: NodeVisitor) -> bool:
        return True

    def build_container(self, node: Node, source: ChildSource) -> Any:
        return None


class ConstantKind(NodeKind):
    """The node kind for a leaf that an operation leaves unchanged. `Node.static` is the leaf."""

    def build_container(self, node: Node, source: ChildSource) -> Any:
        return node.static


@final
class StaticKind(ConstantKind):
    """The kind of `lw.Static`. Unlike other constants, a `Static` matches only an equal value."""

    def visit_children(self, container: Any, visitor: NodeVisitor) -> None:
        visitor.enter_node(Node(self, 0, NO_KEYS, container))

    def match_children(self, node: Node, container: Any, visitor: NodeVisitor) -> bool:
        return bool(node.static == container)


@final
@mypyc_attr(acyclic=True)
class NodeChildren(NodeVisitor):
    """The `node` and the direct `children` of one container."""

    def __init__(self, kind: NodeKind, container: Any, axes_used: int = -1) -> None:
        self.axes_used = axes_used
        self.node = LEAF_NODE
        self.children: list[PyTree] = []
        kind.visit_children(container, self)

    def enter_node(self, node: Node) -> None:
        self.node = node

    def visit_child(self, child: PyTree) -> None:
        self.children.append(child)

    def get_axes_used(self) -> int:
        return self.axes_used

    def needs_keys(self) -> bool:
        return True


@final
@mypyc_attr(acyclic=True)
class ListSource(ChildSource):
    """Supplies children from a list."""

    def __init__(self, children: list[PyTree]) -> None:
        self.children = children
        self.taken_count = 0

    def take_child(self) -> PyTree:
        self.taken_count += 1
        return self.children[self.taken_count - 1]


ABSENT: Final = object()  # The sentinel for a missing value, since None is a valid child.
LEAF_KIND: Final = NodeKind("leaf")
CONSTANT_KIND: Final = ConstantKind("kept")
NONE_KIND: Final = NoneKind(type(None))
LEAF_NODE: Final = Node(LEAF_KIND, 0)
NONE_NODE: Final = Node(NONE_KIND, 0)


def make_constant_node(leaf: Leaf) -> Node:
    return Node(CONSTANT_KIND, 0, NO_KEYS, leaf)
