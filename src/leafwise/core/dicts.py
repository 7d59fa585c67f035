"""The node kinds for `dict` and `Tree`, and a cache of sorted key orders."""

from typing import Any, Final, final

from mypy_extensions import i64

from ..aliases import PyTree
from .key_order import sort_any_keys
from .nodes import ABSENT, ChildSource, KeyLayout, Node, NodeKind, NodeVisitor
from .traced import TRACED

_MAX_NODES_PER_FIRST_KEY: Final = 8
# Limit the cache size: once it exceeds the CPU cache, a lookup is slower than sorting the keys.
_MAX_CACHED_KEYS: Final = 1 << 16
_FIRST_KEY_COST: Final = 32  # A `_SEEN_ONCE` entry adds this value to `_NodeCache.key_count`.
_new_dict: Final[Any] = dict.__new__
_dict_update: Final[Any] = dict.update


class MappingKind(NodeKind):
    """The base class for containers whose children are matched by key."""

    def get_entries(self, container: Any) -> dict[Any, PyTree]:
        """Return the items of `container` as a dict. Use only its `get` and `items` methods."""
        raise NotImplementedError

    def build_from_entries(self, node: Node, entries: dict[Any, PyTree]) -> Any:
        """Build a mapping that contains `entries`. `node` provides its class and attributes."""
        raise NotImplementedError

    def match_children(self, node: Node, container: Any, visitor: NodeVisitor) -> bool:
        return match_entries(node, self.get_entries(container), visitor)

    def build_container(self, node: Node, source: ChildSource) -> Any:
        return self.build_from_entries(node, build_dict_from_children(node.layout, source))


@final
class DictKind(MappingKind):
    def get_entries(self, container: Any) -> dict[Any, PyTree]:
        entries: dict[Any, PyTree] = container
        return entries

    def build_from_entries(self, node: Node, entries: dict[Any, PyTree]) -> Any:
        return entries

    def visit_children(self, container: Any, visitor: NodeVisitor) -> None:
        entries: dict[Any, PyTree] = container
        node = get_dict_node(entries)
        visitor.enter_node(node)
        for key in node.layout.keys:
            visitor.visit_child(entries[key])

    def match_children(self, node: Node, container: Any, visitor: NodeVisitor) -> bool:
        return match_entries(node, container, visitor)

    def build_container(self, node: Node, source: ChildSource) -> Any:
        return build_dict_from_children(node.layout, source)


@final
class BareDictKind(MappingKind):
    """The node kind for `Tree`, which has no extra attributes and can match a built-in dict."""

    def __init__(self, cls: Any) -> None:
        super().__init__(cls, is_mutable=True)
        self.family = dict

    def get_entries(self, container: Any) -> dict[Any, PyTree]:
        entries: dict[Any, PyTree] = container
        return dict(entries)  # Compiled code reads a built-in dict much faster than a subclass.

    def build_from_entries(self, node: Node, entries: dict[Any, PyTree]) -> Any:
        return build_dict_subclass(self.cls, entries)

    def visit_children(self, container: Any, visitor: NodeVisitor) -> None:
        entries = self.get_entries(container)
        dict_node = get_dict_node(entries)
        node = dict_node.tree_node
        if node is None or node.kind is not self:
            node = dict_node.tree_node = Node(self, dict_node.arity, dict_node.layout)
        visitor.enter_node(node)
        for key in node.layout.keys:
            visitor.visit_child(entries[key])

    def build_container(self, node: Node, source: ChildSource) -> Any:
        return build_dict_subclass(self.cls, build_dict_from_children(node.layout, source))


def build_dict_subclass(cls: Any, entries: Any) -> Any:
    """Create an instance of `cls` that contains `entries`, without calling overridden methods."""
    instance = _new_dict(cls)
    _dict_update(instance, entries)
    return instance


DICT_KIND: Final = DictKind(dict, is_mutable=True)


def match_entries(node: Node, entries: dict[Any, PyTree], visitor: NodeVisitor) -> bool:
    """Visit the values of `entries` in the key order of `node`. Return False if the keys differ."""
    keys = node.layout.keys
    if visitor.allows_missing_keys():
        if sum(key in entries for key in keys) != len(entries):
            return False
    elif len(entries) != len(keys):
        return False
    for key in keys:
        child = entries.get(key, ABSENT)
        if child is ABSENT and not visitor.allows_missing_keys():
            return False
        visitor.visit_child(child)
    return True


def build_dict_from_children(layout: KeyLayout, source: ChildSource) -> dict[Any, PyTree]:
    """Build a dict that has the keys of `layout` in their original insertion order.

    `source` supplies the values in leaf order.
    """
    keys = layout.keys
    if len(keys) == 2:  # For two keys, a dict literal is faster than copying the template.
        first, second = source.take_child(), source.take_child()
        if layout.inserted_keys[0] is keys[0]:
            return {keys[0]: first, keys[1]: second}
        return {keys[1]: second, keys[0]: first}
    entries = layout.create_dict()
    for key in keys:
        entries[key] = source.take_child()
    return entries


def create_dict_node(entries: dict[Any, PyTree]) -> Node:
    inserted_keys = list(entries)
    layout = KeyLayout(inserted_keys, sort_any_keys(inserted_keys))
    return Node(DICT_KIND, len(inserted_keys), layout)


@final
class _NodeCache:
    """Recently used dict nodes, indexed by first key.

    The cache needs no lock, because a race condition can only drop an entry.
    """

    def __init__(self) -> None:
        self.nodes: dict[Any, list[Node]] = {}
        self.key_count = 0

    def add_node(self, node: Node, bucket: list[Node] | None) -> None:
        """Add `node` to the cache. `bucket` is the existing cache entry for the node's first key.

        Most new keys never recur, so the first use of a first key only stores `_SEEN_ONCE`.
        """
        self.key_count += _FIRST_KEY_COST if bucket is None else node.arity
        first_key = node.layout.inserted_keys[0]
        if self.key_count > _MAX_CACHED_KEYS:
            self.nodes = {}
            self.key_count = 0
        elif bucket is None:
            self.nodes[first_key] = _SEEN_ONCE
        elif bucket is _SEEN_ONCE:
            self.nodes[first_key] = [node]
        elif len(bucket) < _MAX_NODES_PER_FIRST_KEY:
            bucket.append(node)
        else:
            bucket[self.key_count // node.arity % _MAX_NODES_PER_FIRST_KEY] = node


_SEEN_ONCE: Final[list[Node]] = []
_NODE_CACHE: Final = _NodeCache()
_EMPTY_DICT_NODE: Final = Node(DICT_KIND, 0, KeyLayout([], []))


def get_dict_node(entries: dict[Any, PyTree]) -> Node:
    """Return the node for a dict, from the cache if possible, to avoid sorting its keys."""
    if TRACED:
        return create_dict_node(entries)
    for first_key in entries:
        bucket = _NODE_CACHE.nodes.get(first_key)
        if bucket is not None:
            for node in bucket:
                if has_keys_in_order(entries, node.layout.inserted_keys):
                    return node
        return _create_and_cache_node(entries, bucket)
    return _EMPTY_DICT_NODE


def has_keys_in_order(entries: dict[Any, Any], expected_keys: list[Any]) -> bool:
    """Return whether `entries` has exactly `expected_keys`, with the same order and types."""
    if len(entries) != len(expected_keys):
        return False
    index: i64 = 0
    for key in entries:
        expected = expected_keys[index]
        # Compare types too: 1, True and 1.0 are equal, but a rebuilt dict must keep the key's type.
        if key is not expected and (type(key) is not type(expected) or key != expected):
            return False
        index += 1
    return True


def _create_and_cache_node(entries: dict[Any, PyTree], bucket: list[Node] | None) -> Node:
    inserted_keys = list(entries.keys())
    cls = type(inserted_keys[0])
    # Cache only str and int keys. Other keys could keep a user's objects alive, or be equal
    # without being interchangeable.
    if (cls is not str and cls is not int) or any(type(key) is not cls for key in inserted_keys):
        return create_dict_node(entries)
    keys = inserted_keys[:]
    keys.sort()
    node = Node(DICT_KIND, len(keys), KeyLayout(inserted_keys, keys))
    if len(keys) <= _MAX_CACHED_KEYS // 2:
        _NODE_CACHE.add_node(node, bucket)
    return node
