"""Predicates on leaves that work without importing an array library."""

from functools import partial
from typing import Any

from ..aliases import Leaf


def is_number(value: Any) -> bool:
    """Return whether `value` is a Python number. `np.float64` counts as an array, not a float."""
    cls = type(value)
    if cls is int or cls is float or cls is bool:
        return True
    return isinstance(value, (int, float, complex)) and not hasattr(value, "dtype")


def has_axes(leaf: Leaf) -> bool:
    """Return whether `leaf` is a list, or an array with at least one axis."""
    return isinstance(leaf, list) or bool(getattr(leaf, "ndim", 0))


def is_text(value: Any) -> bool:
    return isinstance(value, (str, bytes))


def is_same_value(first: Any, second: Any, depth: int = 0) -> bool:
    """Return whether `first` and `second` are equal.

    Arrays are compared by shape and elements. NaN is equal to NaN.
    """
    if first is second:
        return True
    cls = type(first)
    if cls is type(second):
        # Compiled code does not check the recursion limit, so use `==` beyond `depth` 32.
        if cls is str or cls is int or cls is bool or depth > 32:
            return bool(first == second)
        if cls is tuple or cls is list:
            return len(first) == len(second) and all(
                is_same_value(first[index], second[index], depth + 1) for index in range(len(first))
            )
        if isinstance(first, dict):
            return first.keys() == second.keys() and all(
                is_same_value(first[key], second[key], depth + 1) for key in first
            )
        if cls is partial:
            return is_same_value(_get_partial_state(first), _get_partial_state(second), depth + 1)
    if not hasattr(cls, "shape") and not hasattr(type(second), "shape"):
        return bool(first == second) or (isinstance(first, float) and _are_both_nan(first, second))
    if tuple(getattr(first, "shape", ())) != tuple(getattr(second, "shape", ())):
        return False
    is_equal = (first == second) | _are_both_nan(first, second)
    return bool(is_equal.all() if hasattr(is_equal, "all") else is_equal)


def _get_partial_state(function: Any) -> Any:
    return function.func, function.args, function.keywords


def _are_both_nan(first: Any, second: Any) -> Any:
    return (first != first) & (second != second)
