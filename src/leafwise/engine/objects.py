"""Classifies objects that are not tree containers, and finds the arrays inside them."""

from collections.abc import Callable
from datetime import date, time, timedelta, tzinfo
from enum import Enum
from pathlib import PurePath
from types import EllipsisType, FunctionType, ModuleType
from typing import Any, Final

import numpy as np

from ..backends.registry import get_backend, is_metadata_type
from ..core.kinds import get_node_kind
from ..core.nodes import IN_MODEL, LEAF_KIND, READ_ONLY_LEAVES, NodeChildren
from ..core.traced import TRACED, call_as_constant
from ..core.values import is_number

OTHER_CLASS: Final = 0
CONSTANT_CLASS: Final = 1
# This category is for Decimal and Fraction, which no array dtype can represent.
EXACT_NUMBER_CLASS: Final = 2
NAMESPACE_CLASS: Final = 3  # An object in this category is a constant unless it holds an array.

_CONSTANT_BASES: Final = (
    *(str, bytes, Enum, PurePath, date, time, timedelta, tzinfo),
    *(slice, type, EllipsisType, FunctionType),
)
# Each key is the package and name of a base class, so the packages need not be imported.
_CATEGORIES: Final = {
    ("argparse", "Namespace"): NAMESPACE_CLASS,
    ("types", "SimpleNamespace"): NAMESPACE_CLASS,
    ("decimal", "Decimal"): EXACT_NUMBER_CLASS,
    ("fractions", "Fraction"): EXACT_NUMBER_CLASS,
    ("logging", "Logger"): CONSTANT_CLASS,
    ("numpy", "BitGenerator"): CONSTANT_CLASS,
    ("numpy", "Generator"): CONSTANT_CLASS,
    ("numpy", "RandomState"): CONSTANT_CLASS,
    ("numpy", "SeedSequence"): CONSTANT_CLASS,
    ("random", "Random"): CONSTANT_CLASS,
    ("re", "Pattern"): CONSTANT_CLASS,
    ("torch", "Generator"): CONSTANT_CLASS,
    ("uuid", "UUID"): CONSTANT_CLASS,
}
# Cycle detection starts only after this many values, because it calls `id`, which torch.compile
# cannot trace.
_CYCLE_CHECK_THRESHOLD: Final = 32
_generic: Final[Any] = np.generic
_get_state: Final[Any] = object.__getstate__


def get_category(leaf: Any) -> int:
    """Return the category of `leaf`, which is one of the `*_CLASS` constants in this module.

    `leaf` must be neither an array nor a Python number.
    """
    if isinstance(leaf, _CONSTANT_BASES):
        return CONSTANT_CLASS
    category: int = call_as_constant(_get_class_category, type(leaf))
    return category


def _get_class_category(cls: Any) -> int:
    for base in cls.__mro__:
        category = _CATEGORIES.get((base.__module__.partition(".")[0], base.__name__))
        if category is not None:
            return category
    return CONSTANT_CLASS if is_metadata_type(cls) else OTHER_CLASS


def is_stateful_object(leaf: Any) -> bool:
    """Return whether `leaf` has `state_dict` or `parameters`, as a torch module does."""
    return hasattr(leaf, "state_dict") or hasattr(leaf, "parameters")


def contains_array(value: Any) -> bool:
    """Return whether `value` is or contains an array, at any depth of containers and attributes.

    NumPy scalars do not count, nor does the content of a constant, a function or a `Static`.
    """
    return (
        not _is_builtin_scalar(value) and _collect_reachable_values(value, _get_referents) is None
    )


def collect_nested_values(value: Any) -> list[Any]:
    """Return a list of `value` and the values nested inside it.

    Nested scalars and the items of sequences are omitted.
    """
    return _collect_reachable_values(value, _get_keyed_children) or []


def _collect_reachable_values(
    root: Any, get_children: Callable[[Any], list[Any] | None]
) -> list[Any] | None:
    """Return all values that are reachable from `root` through `get_children`.

    If `get_children` returns None for any value, stop and return None.
    """
    reached = [root]  # This list keeps each value alive, so that no id is reused.
    visited_ids: set[int] = set()
    index = 0
    while index < len(reached):
        current = reached[index]
        index += 1
        if index > _CYCLE_CHECK_THRESHOLD:
            if id(current) in visited_ids:
                continue
            visited_ids.add(id(current))
        children: list[Any] | None = get_children(current)
        if children is None:
            return None
        for child in children:
            if not _is_builtin_scalar(child):
                reached.append(child)
    return reached


def _get_keyed_children(value: Any) -> list[Any]:
    kind = get_node_kind(value)
    if kind is LEAF_KIND or kind.is_sequence or kind.scope & IN_MODEL:
        return []
    return NodeChildren(kind, value, READ_ONLY_LEAVES).children


def _is_builtin_scalar(value: Any) -> bool:
    cls = type(value)
    return cls is int or cls is str or cls is float or cls is bool or value is None


def _get_referents(value: Any) -> list[Any] | None:
    """Return the values that `value` refers to.

    Return None if `value` is an array, or can be converted to an array.
    """
    if type(value) is dict:
        return list(value.values())
    kind = get_node_kind(value)
    if kind is not LEAF_KIND:
        node_children = NodeChildren(kind, value, READ_ONLY_LEAVES)
        if node_children.node.extra is not None:
            node_children.children.extend(kind.get_attributes(node_children.node).values())
        return node_children.children
    if isinstance(value, (_generic, ModuleType)) or is_number(value):
        return []
    if get_backend(value) is not None or hasattr(type(value), "__array__"):
        return None
    if get_category(value) == CONSTANT_CLASS or (callable(value) and not is_stateful_object(value)):
        return []
    return [getattr(value, "__dict__", None) if TRACED else _get_state(value)]
