"""The leaf order of dict keys, which is sorted and independent of the insertion order."""

from enum import Enum
from numbers import Real
from typing import Any


def sort_any_keys(keys: list[Any]) -> list[Any]:
    """Sort `keys` as JAX does if they are totally ordered, and otherwise by `_get_sort_key`."""
    try:
        ordered = sorted(keys)
        # `sorted` accepts sets and NaN, but its result then depends on the input order.
        if all(ordered[index - 1] < ordered[index] for index in range(1, len(ordered))):
            return ordered
    except (TypeError, ValueError, RuntimeError):
        # Comparing keys that are arrays raises ValueError or RuntimeError.
        pass
    return sorted(keys, key=_get_sort_key)


def _get_sort_key(key: Any) -> tuple[str, Any]:
    """Return a sort key for `key`. Any two sort keys can be compared.

    Equal dict keys, such as 1 and 1.0, get the same sort key.
    """
    if _is_ordered_number(key):
        return "0 number", key
    if isinstance(key, str):
        return "1 str", key
    if isinstance(key, bytes):
        return "2 bytes", key
    if isinstance(key, tuple):
        return "3 tuple", [_get_sort_key(item) for item in key]
    if isinstance(key, frozenset):
        return "4 set", sorted([_get_sort_key(item) for item in key])
    cls = type(key)
    class_name = f"{cls.__module__}.{cls.__qualname__}"
    if isinstance(key, Enum):
        return class_name, str(key)
    if isinstance(key, type):
        return class_name, (key.__module__, key.__qualname__, id(key))
    return class_name, hash(key)


def _is_ordered_number(key: Any) -> bool:
    """Return whether `key` is a real number other than NaN."""
    is_real = isinstance(key, Real)
    return is_real and bool(key == key)


def are_keys_equal(first: list[Any], second: list[Any]) -> bool:
    """Return whether `first` and `second` are the same dict key.

    Hashes are compared first, as in a dict, so tensor keys are compared by identity.
    """
    return len(first) == len(second) and all(
        first[index] is second[index]
        or (hash(first[index]) == hash(second[index]) and bool(first[index] == second[index]))
        for index in range(len(first))
    )
