"""Lookup of the `NodeKind` for a class, with a cache."""

import dataclasses
from collections import OrderedDict, defaultdict, deque
from collections.abc import Mapping
from typing import Any, Final, final

from ..aliases import PyTree
from . import registry
from .callbacks import CallbackKind
from .dataclass_nodes import DataclassKind, create_dataclass_kind
from .dicts import DICT_KIND, BareDictKind
from .mappings import DictSubclassKind, MappingWrapperKind
from .markers import Rows, Static
from .nodes import (
    IN_MODEL,
    IN_RNG_STATE,
    IN_SETTINGS,
    IN_VARIABLE,
    LEAF_KIND,
    NONE_KIND,
    NodeKind,
    PackedKind,
    StaticKind,
)
from .sequences import LIST_KIND, TUPLE_KIND, ListLikeKind, TupleSubclassKind, is_structseq
from .traced import TRACED, call_as_constant

_MAX_CACHED_CLASSES: Final = 1024
_SCOPES: Final = {  # Each key is the top-level package and the name of a base class.
    ("equinox", "Module"): IN_MODEL,
    ("flax", "Module"): IN_MODEL,
    ("flax", "RngState"): IN_RNG_STATE,
    ("flax", "Variable"): IN_VARIABLE,
    ("mlx", "Module"): IN_MODEL | IN_SETTINGS,
}
_RULE_TABLES: Final = registry.RULE_TABLES
_FOREIGN_NODE_PREDICATES: Final = registry.FOREIGN_NODE_PREDICATES


@final
class _CacheEntry:
    """A cache entry for the node kind of a class. It becomes stale when a rule is registered."""

    def __init__(self, cls: Any, rule_count: int) -> None:
        self.kind = classify_class(cls)
        self.rule_count = rule_count
        # If another library may still register the class, each lookup must query that library.
        # Array classes are exempt, because they are looked up often and are never registered.
        self.may_be_registered = not (
            cls in registry.RULES
            or cls.__module__ in ("builtins", "collections")
            or hasattr(cls, "__dlpack__")
            or _is_foreign_node(cls)
        )


def _is_foreign_node(cls: Any) -> bool:
    return any(is_registered(cls) for is_registered in _FOREIGN_NODE_PREDICATES)


_KIND_CACHE: Final[dict[Any, _CacheEntry]] = {}


def get_node_kind(value: PyTree) -> NodeKind:
    """Return the kind of a container, or `LEAF_KIND` for any other value."""
    cls = type(value)
    if cls is dict:
        return DICT_KIND
    if cls is list:
        return LIST_KIND
    if cls is tuple:
        return TUPLE_KIND
    if value is None:
        return NONE_KIND
    return get_class_kind(cls)


def is_node(value: PyTree) -> bool:
    return get_node_kind(value) is not LEAF_KIND


def is_packed(value: PyTree) -> bool:
    return isinstance(get_node_kind(value), PackedKind)


def unpack_if_packed(value: PyTree) -> PyTree:
    """Return a read-only tree of the leaves of `value` if it is a `Packed`, or else `value`."""
    kind = get_node_kind(value)
    return kind.unpack(value) if isinstance(kind, PackedKind) else value


def unwrap_packed(value: PyTree) -> PyTree:
    """Return the mutable tree that `value` stores if it is a `Packed`, or else `value`."""
    kind = get_node_kind(value)
    return kind.get_live_tree(value) if isinstance(kind, PackedKind) else value


def repack_tree_like(original: PyTree, tree: PyTree) -> PyTree:
    """Return `tree` as a `Packed` if `original` is a `Packed`, and otherwise unchanged.

    `tree` must have been derived from `original`.
    """
    kind = get_node_kind(original)
    return kind.repack_tree(original, tree) if isinstance(kind, PackedKind) else tree


def get_class_kind(cls: Any) -> NodeKind:
    """Return the cached result of `classify_class`."""
    if TRACED:
        kind: NodeKind = call_as_constant(classify_class, cls)
        return kind
    rule_count = 0
    for table in _RULE_TABLES:
        rule_count += len(table)
    entry = _KIND_CACHE.get(cls)
    if (
        entry is None
        or entry.rule_count != rule_count
        or (entry.may_be_registered and _is_foreign_node(cls))
    ):
        if len(_KIND_CACHE) >= _MAX_CACHED_CLASSES:
            _KIND_CACHE.clear()
        entry = _KIND_CACHE[cls] = _CacheEntry(cls, rule_count)
    return entry.kind


def classify_class(cls: Any) -> NodeKind:
    """Return the node kind for `cls`. Its `scope` combines the flags of all base classes."""
    for builtin_kind in (DICT_KIND, LIST_KIND, TUPLE_KIND, NONE_KIND):
        if cls is builtin_kind.cls:
            return builtin_kind
    kind = StaticKind(cls) if cls is Static else _create_kind(cls)
    for base in () if kind is LEAF_KIND else cls.__mro__:
        kind.scope |= _SCOPES.get((base.__module__.partition(".")[0], base.__name__), 0)
    return kind


def _create_kind(cls: Any) -> NodeKind:
    rule = None if issubclass(cls, Rows) else _find_rule(cls)
    if isinstance(rule, registry.LeafRule):
        return LEAF_KIND
    if isinstance(rule, registry.CallbackRule):
        return CallbackKind(cls, rule.flatten, rule.unflatten, rule.keys)
    if isinstance(rule, registry.CustomKindRule):
        custom_kind: NodeKind = rule.create_kind(cls)
        return custom_kind
    if isinstance(rule, registry.DataclassRule):
        return DataclassKind(cls, list(rule.data_fields), list(rule.static_fields))
    if rule is not None or issubclass(cls, Mapping):
        options = rule or registry.MappingRule()
        if options.is_bare_dict:
            return BareDictKind(cls)
        if issubclass(cls, dict):
            return DictSubclassKind(cls, options.pairs_with_dict, options.reset_attributes)
        if rule is not None or not dataclasses.is_dataclass(cls):
            return MappingWrapperKind(cls, options.reset_attributes)
    if issubclass(cls, tuple):
        return TupleSubclassKind(cls)
    if issubclass(cls, (list, deque)):
        return ListLikeKind(cls)
    return create_dataclass_kind(cls) if dataclasses.is_dataclass(cls) else LEAF_KIND


def _find_rule(cls: Any) -> registry.Rule | None:
    rule = registry.RULES.get(cls)
    # Ignore other libraries' rules for standard containers: those rules drop extra attributes.
    if rule is None and cls not in (OrderedDict, defaultdict, deque) and not is_structseq(cls):
        for resolver in registry.RESOLVERS:
            rule = rule or resolver(cls)
    return rule
