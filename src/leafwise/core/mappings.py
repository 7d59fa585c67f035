"""The node kinds for all mappings other than `dict` and `Tree`."""

import dataclasses
from collections import ChainMap, OrderedDict, UserDict, defaultdict
from collections.abc import MutableMapping
from types import MappingProxyType
from typing import Any, Final, final

from ..aliases import PyTree
from ..errors import StructureError
from ..paths import format_value
from .attributes import AttributeAccessor, set_attribute
from .dicts import MappingKind, build_dict_from_children, build_dict_subclass, get_dict_node
from .nodes import ABSENT, ChildSource, KeyLayout, Node, NodeVisitor
from .values import is_text

_READ_METHODS: Final = ("__contains__", "__iter__", "__len__", "get", "items", "keys")
_dict_items: Final[Any] = dict.items
_ordered_dict_items: Final[Any] = OrderedDict.items
_ordered_dict_setitem: Final[Any] = OrderedDict.__setitem__


class CustomMappingKind(MappingKind):
    """The base class for mappings that may have attributes in addition to their items.

    A node's `extra` is None, or a tuple that starts with the attributes and the alias names.
    An alias is an attribute that refers to the item of the same name, as in transformers'
    `ModelOutput`. In a rebuilt mapping, each alias refers to the new item.
    """

    def __init__(self, cls: Any, pairs_with_dict: bool, reset_attributes: tuple[str, ...]) -> None:
        super().__init__(cls, issubclass(cls, MutableMapping))
        if pairs_with_dict or cls.__module__ in ("builtins", "collections"):
            self.family = dict
        self.is_ordered = issubclass(cls, OrderedDict)
        self.attributes = AttributeAccessor(cls)
        self.reset_attributes = reset_attributes
        fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
        self.fields = [field.name for field in fields]
        self.data_fields = [field.name for field in fields if not field.metadata.get("static")]

    def visit_children(self, container: Any, visitor: NodeVisitor) -> None:
        entries = self.get_entries(container)
        if self.is_ordered:
            inserted_keys = list(entries)
            layout = KeyLayout(inserted_keys, inserted_keys)
        else:
            layout = get_dict_node(entries).layout
        visitor.enter_node(self.create_node(container, entries, layout))
        for key in layout.keys:
            child = entries.get(key, ABSENT)
            if child is ABSENT:  # A user's callback removed the key during the traversal.
                raise KeyError(key)
            visitor.visit_child(child)

    def create_node(self, container: Any, entries: dict[Any, PyTree], layout: KeyLayout) -> Node:
        raise NotImplementedError

    def read_attributes(
        self, container: Any, entries: dict[Any, PyTree]
    ) -> tuple[dict[str, Any], list[str]]:
        """Return `(attributes, alias_names)` for `container`.

        An alias is an attribute that refers to the item of the same name in `entries`. Aliases are
        excluded from `attributes`.
        """
        state = self.attributes.read_state(container)
        aliases = [name for name in state if state[name] is entries.get(name, ABSENT)]
        for name in aliases:
            del state[name]
        for name in self.data_fields:
            if name in state and state[name] is not None and not is_text(state[name]):
                raise StructureError(
                    f"the field {name!r} of this {self.cls.__name__} is not one of its items, so "
                    f"the value {format_value(state[name])} would be skipped; store the value as "
                    "an item, declare the field with metadata={'static': True}, or register the "
                    "class with lw.register"
                )
        for name in self.reset_attributes:
            state[name] = None
        return state, aliases

    def may_have_attributes(self, container: Any) -> bool:
        return self.attributes.may_have_attributes(container)

    def get_attributes(self, node: Node) -> dict[str, Any]:
        return node.extra[0] if type(node.extra) is tuple else {}

    def write_attributes(self, instance: Any, node: Node, entries: dict[Any, PyTree]) -> None:
        self.attributes.write_state(instance, node.extra[0])
        aliases = node.extra[1]
        # If every item of the original mapping had an alias, each new item gets an alias too.
        aliases_every_item = 0 < len(aliases) == node.arity
        for name in entries if aliases_every_item else aliases + self.fields:
            if isinstance(name, str) and name in entries:
                self.attributes.set_value(instance, name, entries.get(name))


@final
class DictSubclassKind(CustomMappingKind):
    """The kind of dict subclasses. Items are accessed without calling overridden methods."""

    def __init__(
        self, cls: Any, pairs_with_dict: bool = False, reset_attributes: tuple[str, ...] = ()
    ) -> None:
        super().__init__(cls, pairs_with_dict, reset_attributes)
        self.has_factory = issubclass(cls, defaultdict)
        base: Any = OrderedDict if self.is_ordered else dict
        self.inherits_read_methods = all(
            getattr(cls, name) is getattr(base, name) for name in _READ_METHODS
        )

    def get_entries(self, container: Any) -> dict[Any, PyTree]:
        entries: dict[Any, PyTree] = container
        if self.inherits_read_methods:
            return entries
        return dict(_ordered_dict_items(container) if self.is_ordered else _dict_items(container))

    def create_node(self, container: Any, entries: dict[Any, PyTree], layout: KeyLayout) -> Node:
        factory = container.default_factory if self.has_factory else None
        extra: Any = None
        if self.attributes.has_dict and container.__dict__ is container:
            # Record that the instance is its own attribute dict (`self.__dict__ = self`).
            extra = "items"
        elif self.attributes.may_have_attributes(container):
            extra = self.read_attributes(container, entries)
        return Node(self, len(layout.keys), layout, factory, extra)

    def build_container(self, node: Node, source: ChildSource) -> Any:
        if self.cls is not OrderedDict:
            return self.build_from_entries(node, build_dict_from_children(node.layout, source))
        instance: Any = OrderedDict()
        for key in node.layout.keys:
            instance[key] = source.take_child()
        if node.extra is not None:
            self.write_attributes(instance, node, instance)
        return instance

    def build_from_entries(self, node: Node, entries: dict[Any, PyTree]) -> Any:
        if len(self.fields) > 0:  # Use field order, since a `ModelOutput` supports integer indices.
            entries = {name: entries[name] for name in self.fields if name in entries} | entries
        if self.is_ordered:
            instance: Any = OrderedDict.__new__(self.cls)
            for key, child in entries.items():
                _ordered_dict_setitem(instance, key, child)
        else:
            instance = build_dict_subclass(self.cls, entries)
        if self.has_factory:
            set_attribute(instance, "default_factory", node.static)
        if isinstance(node.extra, str):
            set_attribute(instance, "__dict__", instance)
        elif node.extra is not None:
            self.write_attributes(instance, node, entries)
        return instance


@final
class MappingWrapperKind(CustomMappingKind):
    """The kind of mappings that do not subclass dict. A rebuilt mapping gets a new backing dict.

    A node's `extra` is `(attributes, aliases, backing_dicts, can_rebuild)`, where `backing_dicts`
    has the name and class of each attribute that stores the items.
    """

    def __init__(self, cls: Any, reset_attributes: tuple[str, ...] = ()) -> None:
        super().__init__(cls, pairs_with_dict=False, reset_attributes=reset_attributes)

    def get_entries(self, container: Any) -> dict[Any, PyTree]:
        return {key: container[key] for key in container}

    def create_node(self, container: Any, entries: dict[Any, PyTree], layout: KeyLayout) -> Node:
        state, aliases = self.read_attributes(container, entries)
        backing_dicts = [
            (name, type(value)) for name, value in state.items() if _is_backing_dict(value, entries)
        ]
        if len(entries) == 0:
            # If the mapping is empty, `_is_backing_dict` accepts any attribute that is an empty
            # dict.
            is_user_dict = isinstance(container, UserDict)
            backing_dicts = [("data", dict)] if is_user_dict else backing_dicts[:1]
        if isinstance(container, ChainMap):
            backing_dicts = [("maps", list)]
        for name, _ in backing_dicts:
            del state[name]
        can_rebuild = len(backing_dicts) > 0 or len(aliases) == len(entries)
        return Node(self, len(entries), layout, None, (state, aliases, backing_dicts, can_rebuild))

    def build_container(self, node: Node, source: ChildSource) -> Any:
        # Check before taking the children, so that the error gets the path of this node.
        self._check_can_rebuild(node)
        return self.build_from_entries(node, build_dict_from_children(node.layout, source))

    def build_from_entries(self, node: Node, entries: dict[Any, PyTree]) -> Any:
        if self.cls is MappingProxyType:
            return MappingProxyType(entries)
        self._check_can_rebuild(node)
        instance = object.__new__(self.cls)
        self.write_attributes(instance, node, entries)
        for name, backing_class in node.extra[2]:
            backing = [entries] if backing_class is list else backing_class(entries)
            self.attributes.set_value(instance, name, backing)
        return instance

    def get_attributes(self, node: Node) -> dict[str, Any]:
        # Report no attributes if the mapping cannot be rebuilt, because they may contain its items.
        return node.extra[0] if node.extra[3] else {}

    def _check_can_rebuild(self, node: Node) -> None:
        if not node.extra[3] and self.cls is not MappingProxyType:
            raise StructureError(
                f"cannot rebuild a {self.cls.__name__}, because it does not store its items in a "
                "built-in dict; convert the mapping with dict(...), or register the class with "
                "lw.register"
            )


def _is_backing_dict(attribute: Any, entries: dict[Any, PyTree]) -> bool:
    return (
        type(attribute) in (dict, OrderedDict, MappingProxyType)
        and len(attribute) == len(entries)
        and all(key in attribute and attribute[key] is child for key, child in entries.items())
    )
