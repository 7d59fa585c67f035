"""Conversion between paths and the string keys of a flat dict."""

from typing import Any

from ..aliases import PyTree
from ..errors import StructureError
from ..paths import format_value
from .edit import to_path_tuple


def to_flat_key(path: Any, sep: str) -> str:
    return sep.join([key if type(key) is str else str(key) for key in path])


def to_flat_keys(paths: list[Any], sep: Any) -> list[str]:
    """Return the flat key of each path. Raise StructureError if two paths have the same key."""
    check_separator(sep)
    flat_keys: list[str] = []
    path_by_key: dict[str, Any] = {}
    for path in paths:
        flat_key = to_flat_key(path, sep)
        if path_by_key.setdefault(flat_key, path) is not path:
            raise StructureError(
                f"this path and the path {path_by_key[flat_key]} both have the flat key "
                f"{flat_key!r} with sep={sep!r}; pass a different sep=",
                path,
            )
        flat_keys.append(flat_key)
    return flat_keys


def check_separator(sep: Any) -> None:
    if not isinstance(sep, str) or not sep:
        raise TypeError(f"sep must be a non-empty string, got {format_value(sep)}")


def nest_flat_dict(flat: Any, sep: Any) -> PyTree:
    """Return nested dicts for the mapping `flat`, by splitting each key at `sep`."""
    check_separator(sep)
    root: dict[Any, PyTree] = {}
    created_ids = {id(root)}  # Distinguishes the dicts created here from values that are dicts.
    for flat_key, leaf in flat.items():
        if not isinstance(flat_key, str):
            raise TypeError(
                f"the keys of a flat dict must be strings, got {format_value(flat_key)}"
            )
        path = to_path_tuple(flat_key.split(sep))
        parent = root
        for depth in range(len(path)):
            key, is_last_key = path[depth], depth + 1 == len(path)
            if key in parent and (is_last_key or id(parent[key]) not in created_ids):
                raise StructureError(
                    f"the flat key {sep.join(path[: depth + 1])!r} is both the key of a leaf and a "
                    "prefix of other keys",
                    path[: depth + 1],
                )
            if is_last_key:
                parent[key] = leaf
            else:
                if key not in parent:
                    parent[key] = {}
                    created_ids.add(id(parent[key]))
                parent = parent[key]
    return root
