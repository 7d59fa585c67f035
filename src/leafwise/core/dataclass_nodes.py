"""The node kind for dataclasses."""

import dataclasses
from typing import Any, Final, final

from ..aliases import PyTree
from .attributes import AttributeAccessor, set_attribute
from .dicts import has_keys_in_order
from .nodes import ABSENT, ChildSource, KeyLayout, Node, NodeKind, NodeVisitor

_new_object: Final[Any] = object.__new__


@final
class DataclassKind(NodeKind):
    """The kind of a dataclass, whose children are the `data_fields`.

    A node's `static` has a `(name, value)` pair for each of the `static_fields`.
    """

    def __init__(self, cls: Any, data_fields: list[str], static_fields: list[str]) -> None:
        super().__init__(cls, not cls.__dataclass_params__.frozen)
        self.data_fields = data_fields
        self.static_fields = static_fields
        self.attributes = AttributeAccessor(cls)
        # The node for every instance whose attributes are exactly the data fields.
        self.default_node = Node(self, len(data_fields), KeyLayout(data_fields, data_fields))
        self.fields = data_fields + static_fields
        self.has_fast_path = (
            len(static_fields) == 0 and len(self.attributes.slots) == 0 and self.attributes.has_dict
        )
        self.has_extra_slots = any(name not in self.fields for name in self.attributes.slots)
        self.overrides_setattr = cls.__setattr__ is not object.__setattr__

    def visit_children(self, container: Any, visitor: NodeVisitor) -> None:
        node = self.default_node
        state = self._get_default_state(container)
        if state is None:
            state = self._read_state(container)
            node = self._create_node(state)
        visitor.enter_node(node)
        for name in node.layout.keys:
            visitor.visit_child(state[name])

    def match_children(self, node: Node, container: Any, visitor: NodeVisitor) -> bool:
        has_all_fields = node.layout is self.default_node.layout
        state = self._get_default_state(container) if has_all_fields else None
        if state is None:
            state = self._read_state(container)
            if not self._create_node(state).equals(node):
                return False
        for name in node.layout.keys:
            visitor.visit_child(state[name])
        return True

    def build_container(self, node: Node, source: ChildSource) -> Any:
        instance = _new_object(self.cls)
        if node.extra is not None:
            self.attributes.write_state(instance, node.extra)
        for name in node.layout.keys:
            if self.overrides_setattr:
                set_attribute(instance, name, source.take_child())
            else:
                setattr(instance, name, source.take_child())
        if node.static is not None:
            for name, value in node.static:
                set_attribute(instance, name, value)
        return instance

    def assign_child(self, container: Any, slot: Any, child: PyTree) -> None:
        setattr(container, slot, child)

    def may_have_attributes(self, container: Any) -> bool:
        if self.has_extra_slots or not self.attributes.has_dict:
            return self.has_extra_slots
        state: dict[str, Any] = container.__dict__
        return not has_keys_in_order(state, self.fields) and any(
            name not in self.fields for name in state
        )

    def _get_default_state(self, container: Any) -> dict[str, Any] | None:
        """Return `container.__dict__` if it contains exactly the data fields, or else None."""
        if not self.has_fast_path:
            return None
        state: dict[str, Any] = container.__dict__
        return state if has_keys_in_order(state, self.data_fields) else None

    def _read_state(self, container: Any) -> dict[str, Any]:
        """Return all fields and extra attributes of `container` in a new dict."""
        state = self.attributes.read_state(container)
        for name in self.fields:
            if name not in state:  # The field is a class attribute, is a property, or is unset.
                value = getattr(container, name, ABSENT)
                if value is not ABSENT:
                    state[name] = value
        return state

    def _create_node(self, state: dict[str, Any]) -> Node:
        layout = self.default_node.layout
        if not all(name in state for name in self.data_fields):
            names = [name for name in self.data_fields if name in state]
            layout = KeyLayout(names, names)
        static = [(name, state[name]) for name in self.static_fields if name in state]
        extra = None
        if len(state) > len(layout.keys) + len(static):
            extra = {name: value for name, value in state.items() if name not in self.fields}
        return Node(self, len(layout.keys), layout, tuple(static) or None, extra)


def create_dataclass_kind(cls: Any) -> DataclassKind:
    """Create the node kind for the dataclass `cls`.

    Fields declared with `metadata={"static": True}` are part of the structure, not children.
    """
    fields = dataclasses.fields(cls)
    data_fields = [field.name for field in fields if not field.metadata.get("static")]
    static_fields = [field.name for field in fields if field.name not in data_fields]
    return DataclassKind(cls, data_fields, static_fields)
