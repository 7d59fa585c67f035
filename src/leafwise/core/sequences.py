"""The node kinds for lists, tuples, deques and their subclasses."""

from collections import deque
from typing import Any, Final, final

from ..aliases import PyTree
from .attributes import AttributeAccessor
from .markers import Rows
from .nodes import IN_ROWS, NO_KEYS, ChildSource, KeyLayout, Node, NodeKind, NodeVisitor

_CACHED_ARITY_COUNT: Final = 32
_new_tuple: Final[Any] = tuple.__new__


class SequenceKind(NodeKind):
    """The base class for `list` and `tuple`. Short sequences share preallocated nodes."""

    def __init__(self, cls: Any, is_mutable: bool) -> None:
        super().__init__(cls, is_mutable)
        self.is_sequence = True
        self.cached_nodes: list[Node] = []

    def get_node(self, arity: int) -> Node:
        return self.cached_nodes[arity] if arity < len(self.cached_nodes) else Node(self, arity)


@final
class ListKind(SequenceKind):
    def visit_children(self, container: Any, visitor: NodeVisitor) -> None:
        items: list[PyTree] = container
        node = self.get_node(len(items))
        visitor.enter_node(node)
        # Iterate by index, so that IndexError is raised if a user's callback shortens the list.
        for index in range(node.arity):
            visitor.visit_child(items[index])

    def match_children(self, node: Node, container: Any, visitor: NodeVisitor) -> bool:
        items: list[PyTree] = container
        if len(items) != node.arity:
            return False
        for index in range(node.arity):
            visitor.visit_child(items[index])
        return True

    def build_container(self, node: Node, source: ChildSource) -> Any:
        return source.take_children(node.arity)


@final
class TupleKind(SequenceKind):
    def visit_children(self, container: Any, visitor: NodeVisitor) -> None:
        items: tuple[PyTree, ...] = container
        node = self.get_node(len(items))
        visitor.enter_node(node)
        _match_items(node, items, visitor)

    def match_children(self, node: Node, container: Any, visitor: NodeVisitor) -> bool:
        return _match_items(node, container, visitor)

    def build_container(self, node: Node, source: ChildSource) -> Any:
        if node.arity == 2:
            return source.take_child(), source.take_child()
        return tuple(source.take_children(node.arity))


LIST_KIND: Final = ListKind(list, is_mutable=True)
TUPLE_KIND: Final = TupleKind(tuple, is_mutable=False)
LIST_KIND.cached_nodes = [Node(LIST_KIND, arity) for arity in range(_CACHED_ARITY_COUNT)]
TUPLE_KIND.cached_nodes = [Node(TUPLE_KIND, arity) for arity in range(_CACHED_ARITY_COUNT)]


def _match_items(node: Node, items: tuple[PyTree, ...], visitor: NodeVisitor) -> bool:
    if len(items) != node.arity:
        return False
    for child in items:
        visitor.visit_child(child)
    return True


@final
class TupleSubclassKind(NodeKind):
    """The kind of namedtuples, structseqs and all other subclasses of tuple."""

    def __init__(self, cls: Any) -> None:
        super().__init__(cls)
        self.attributes = AttributeAccessor(cls)
        self.is_structseq = is_structseq(cls)
        # A structseq may have fields that are not items, such as `time.struct_time.tm_zone`.
        self.has_hidden_fields = self.is_structseq and cls.n_fields > cls.n_sequence_fields
        names = list(getattr(cls, "__match_args__" if self.is_structseq else "_fields", ()))
        self.default_node = Node(self, len(names), KeyLayout(names, names))

    def visit_children(self, container: Any, visitor: NodeVisitor) -> None:
        items: tuple[PyTree, ...] = container
        node = self.default_node
        extra: Any = None
        if self.has_hidden_fields:
            extra = container.__reduce__()[1][1]
        elif self.attributes.may_have_attributes(container):
            extra = self.attributes.read_state(container)
        if extra is not None or len(items) != node.arity:
            layout = node.layout if len(items) == node.arity else NO_KEYS
            node = Node(self, len(items), layout, None, extra)
        visitor.enter_node(node)
        _match_items(node, items, visitor)

    def match_children(self, node: Node, container: Any, visitor: NodeVisitor) -> bool:
        return _match_items(node, container, visitor)

    def may_have_attributes(self, container: Any) -> bool:
        return self.has_hidden_fields or self.attributes.may_have_attributes(container)

    def build_container(self, node: Node, source: ChildSource) -> Any:
        items = source.take_children(node.arity)
        if self.is_structseq:
            return self.cls(items) if node.extra is None else self.cls(items, node.extra)
        instance = _new_tuple(self.cls, items)
        if node.extra is not None:
            self.attributes.write_state(instance, node.extra)
        return instance


@final
class ListLikeKind(NodeKind):
    """The kind of deques, and of subclasses of list and deque. A node's `static` is `maxlen`."""

    def __init__(self, cls: Any) -> None:
        super().__init__(cls, is_mutable=True)
        self.base: Any = deque if issubclass(cls, deque) else list
        self.attributes = AttributeAccessor(cls)
        self.is_sequence = self.base is list
        if issubclass(cls, Rows):
            self.family, self.scope = list, IN_ROWS

    def visit_children(self, container: Any, visitor: NodeVisitor) -> None:
        items = self._get_items(container)
        maxlen = None if self.base is list else container.maxlen
        extra = self.attributes.read_state(container) or None
        node = Node(self, len(items), NO_KEYS, maxlen, extra)
        visitor.enter_node(node)
        _match_items(node, items, visitor)

    def match_children(self, node: Node, container: Any, visitor: NodeVisitor) -> bool:
        return _match_items(node, self._get_items(container), visitor)

    def build_container(self, node: Node, source: ChildSource) -> Any:
        items = source.take_children(node.arity)
        if self.cls is deque:
            return deque(items, node.static)
        instance = self.base.__new__(self.cls)
        if self.base is list:
            self.base.extend(instance, items)
        else:
            self.base.__init__(instance, items, node.static)
        if node.extra is not None:
            self.attributes.write_state(instance, node.extra)
        return instance

    def may_have_attributes(self, container: Any) -> bool:
        return self.attributes.may_have_attributes(container)

    def _get_items(self, container: Any) -> tuple[PyTree, ...]:
        return tuple(container if self.cls is deque else self.base.__iter__(container))


def is_structseq(cls: Any) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "n_sequence_fields")
