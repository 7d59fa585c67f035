"""The registry of rules that users and other libraries define for their classes."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Final, TypeVar

from ..paths import format_value

T = TypeVar("T")


@dataclass(frozen=True)
class LeafRule:
    """The rule for a class whose instances are leaves."""


@dataclass(frozen=True)
class CallbackRule:
    """The rule for a class that is flattened and rebuilt by callbacks.

    `flatten` returns the children and the static data. `keys` returns each child's path key.
    """

    flatten: Callable[[Any], tuple[Iterable[Any], Any]]
    unflatten: Callable[[Any, Any], Any]
    keys: Callable[[Any], list[Any]] | None = None


@dataclass(frozen=True)
class DataclassRule:
    """The rule for a dataclass.

    `data_fields` names the children. `static_fields` names the fields that are part of the
    structure.
    """

    data_fields: tuple[str, ...]
    static_fields: tuple[str, ...]


@dataclass(frozen=True)
class MappingRule:
    """The rule for a mapping class.

    Attributes:
        pairs_with_dict: Whether an instance matches a dict with the same keys.
        is_bare_dict: Whether the class is a dict subclass that has no attributes and overrides no
            read methods.
        reset_attributes: The attributes that are set to None in a rebuilt instance.
    """

    pairs_with_dict: bool = False
    is_bare_dict: bool = False
    reset_attributes: tuple[str, ...] = ()


@dataclass(frozen=True)
class CustomKindRule:
    """The rule for a class that has its own `NodeKind`, which `create_kind(cls)` returns."""

    create_kind: Callable[[type], Any]


Rule = LeafRule | CallbackRule | DataclassRule | MappingRule | CustomKindRule

RULES: Final[dict[type, Rule]] = {}
# For a class that is not in `RULES`, these functions are called in order until one returns a rule.
RESOLVERS: Final[list[Callable[[type], Rule | None]]] = []
# All tables that provide rules. Cached node kinds become stale when any of these tables grows.
RULE_TABLES: Final[list[dict[Any, Any]]] = [RULES]
# Predicates that return whether a class is registered with another library. There is one predicate
# for each library that does not expose its registry.
FOREIGN_NODE_PREDICATES: Final[list[Callable[[type], bool]]] = []
# Maps a class to the name of its field that `lw.to` must not convert.
FIXED_FIELDS: Final[dict[type, str]] = {}
# Maps the class of a node's static data to the function that `check_batch_sizes` calls.
BATCH_SIZE_CHECKS: Final[dict[type, Callable[..., None]]] = {}
# When a rule is added to `RULES`, each of these functions is called with the class and the rule.
LISTENERS: Final[list[Callable[[type, Rule], None]]] = []

_LOCK: Final = threading.RLock()


def add_rule(cls: type, rule: Rule) -> None:
    """Register `rule` for `cls`. Raise ValueError if `cls` already has a different rule."""
    if not isinstance(cls, type):
        raise TypeError(f"expected a class, got an instance of {type(cls).__name__}")
    with _LOCK:
        if cls in (dict, list, tuple, type(None)):
            raise ValueError(
                f"cannot register the built-in container type {cls.__name__}; to treat an "
                "instance as a leaf, pass is_leaf="
            )
        if cls in RULES:
            if RULES[cls] == rule:
                return
            raise ValueError(f"{cls.__name__} is already registered with a different rule")
        RULES[cls] = rule
        for listener in LISTENERS:
            listener(cls, rule)


def add_resolver(
    resolver: Callable[[type], Rule | None],
    table: dict[Any, Any] | None = None,
    *,
    last: bool = False,
) -> None:
    """Add `resolver` with the highest priority, or with the lowest priority if `last` is true.

    `table` is the other library's registry, if the resolver reads one.
    """
    with _LOCK:
        RESOLVERS.insert(len(RESOLVERS) if last else 0, resolver)
        # Without a `table`, add a dummy table with one entry to invalidate the cached node kinds.
        RULE_TABLES.append({resolver: None} if table is None else table)


def add_listener(listener: Callable[[type, Rule], None]) -> None:
    """Call `listener` for every existing rule, and for every rule that is added later."""
    with _LOCK:
        LISTENERS.append(listener)
        for cls, rule in list(RULES.items()):
            listener(cls, rule)


def register(
    cls: type[T],
    flatten: Callable[[T], tuple[Iterable[Any], Any]],
    unflatten: Callable[[Any, Any], T],
) -> None:
    """Register a class as a container, for leafwise and for the transforms of JAX and torch.

    Args:
        cls: The class to register. Its subclasses are not affected.
        flatten: A function that takes an instance and returns `(children, static_data)`. Two
            instances have the same structure only if their static data is equal.
        unflatten: A function that takes the static data and a tuple of children, and returns a
            new instance.

    >>> class Box:
    ...     def __init__(self, item):
    ...         self.item = item
    >>> lw.register(Box, lambda box: ([box.item], None), lambda _, children: Box(*children))
    >>> lw.map(abs, Box(-1)).item
    1
    """
    if not callable(flatten) or not callable(unflatten):
        raise TypeError(
            "register: flatten and unflatten must be callable, "
            f"got flatten={format_value(flatten)} and unflatten={format_value(unflatten)}"
        )
    add_rule(cls, CallbackRule(flatten, unflatten))


def register_leaf(cls: type) -> None:
    """Register a class as a leaf, even if it is a dataclass or a container.

    Args:
        cls: The class to register. Its subclasses are not affected.

    >>> Range = collections.namedtuple("Range", "low high")
    >>> lw.register_leaf(Range)
    >>> lw.leaves([Range(0, 1)])
    [Range(low=0, high=1)]
    """
    add_rule(cls, LeafRule())
