"""Insertion of entries into a `Tree`, with conversion of nested dicts to `Tree`s."""

from typing import Any, Final

from ..aliases import PyTree
from ..paths import format_value
from .dicts import build_dict_subclass
from .limits import MAX_DEPTH, check_cycles_and_limits

_IN_PROGRESS: Final[Any] = object()
_dict_update: Final[Any] = dict.update


def add_tree_entries(tree: Any, entries: dict[Any, PyTree], cls: Any) -> None:
    """Add `entries` to `tree`. Each nested dict that has string keys is converted to `cls`.

    This modifies `entries`, so the caller must pass a dict that it owns.
    """
    if not _has_string_keys(entries):
        key = next(key for key in entries if not isinstance(key, str))
        raise TypeError(f"the keys of a Tree must be strings, got {format_value(key)}")
    _convert_nested_dicts(entries, cls, {}, entries, 1)
    _dict_update(tree, entries)


def _has_string_keys(entries: dict[Any, PyTree]) -> bool:
    return all(isinstance(key, str) for key in entries)


def _convert_nested_dicts(
    entries: dict[Any, PyTree], cls: Any, memo: dict[Any, Any], root: PyTree, depth: int
) -> None:
    """Convert the values of `entries` in place.

    `memo` maps the id of each dict to `(converted, original)`, so that shared dicts stay shared.
    """
    for key, value in entries.items():
        if type(value) is dict and _has_string_keys(value):
            memo_entry = memo.get(id(value))
            if depth >= MAX_DEPTH or memo_entry is _IN_PROGRESS:
                # This call raises an error that reports the full path from `root`.
                check_cycles_and_limits(root, None)
            if memo_entry is None:
                memo[id(value)] = _IN_PROGRESS
                nested = value.copy()
                _convert_nested_dicts(nested, cls, memo, root, depth + 1)
                memo_entry = memo[id(value)] = (build_dict_subclass(cls, nested), value)
            entries[key] = memo_entry[0]
