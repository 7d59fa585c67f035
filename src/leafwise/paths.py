"""Formatting and matching of paths, which are tuples of keys, indices and field names."""

import re
from collections.abc import Callable, Iterable
from enum import Enum
from typing import Any

Path = tuple[Any, ...]

_DOTTED_INDEX = re.compile(r"(?:\A|\.)(\d+)(?=\.|\Z)")


class CompositeKey(tuple[Any, ...]):
    """A key that expands to several path keys. The parts of a `Packed` have such keys."""


class BufferPath(CompositeKey):
    """The path of the first leaf in a packed buffer.

    An error with this path may have been caused by any leaf in that buffer.
    """


def join_path_keys(keys: list[Any]) -> Path:
    """Return `keys` as a path, with each CompositeKey expanded."""
    path = tuple(
        [part for key in keys for part in (key if isinstance(key, CompositeKey) else (key,))]
    )
    return BufferPath(path) if keys and type(keys[-1]) is BufferPath else path


def keystr(path: Iterable[object]) -> str:
    """Format a path as a string, with dots for identifiers and brackets for all other keys.

    Args:
        path: The keys, indices and field names that lead from the root to a node or a leaf.

    >>> lw.keystr(("obs", "cameras", 0, "left.rgb"))
    "obs.cameras[0]['left.rgb']"
    """
    parts = [
        f".{key}" if isinstance(key, str) and key.isidentifier() else f"[{format_value(key)}]"
        for key in path
    ]
    return "".join(parts).removeprefix(".")


class PathPattern:
    """The selector that `lw.match` returns for a glob or a regular expression."""

    def __init__(self, pattern: str | re.Pattern[str], *, optional: bool = False) -> None:
        self.text = pattern if isinstance(pattern, str) else pattern.pattern
        self.optional = optional
        if isinstance(pattern, str):  # Paths contain brackets, so only * and ? are wildcards.
            glob = re.escape(pattern).replace(r"\*", ".*").replace(r"\?", ".")
            self.search = re.compile(rf"\A{glob}\Z", re.DOTALL).search
            self.uses_brackets = self.uses_dots = True
        else:
            # Match a regex against only one index notation. Otherwise, a negative lookahead that
            # excludes `layers[0]` would still match the same path written as `layers.0`.
            self.search = pattern.search
            self.uses_brackets = r"\[" in self.text or r"\]" in self.text
            self.uses_dots = not self.uses_brackets

    def __repr__(self) -> str:
        return f"match({self.text!r})"

    def matches(self, path: Path) -> bool:
        if len(path) == 0:
            return False
        dotted = ".".join(map(str, path))
        if self.uses_dots and self.search(dotted):
            return True
        if not self.uses_brackets:
            return False
        # `keystr` quotes keys that contain dots, as those of a state_dict do. Patterns usually
        # omit the quotes, so also try the unquoted path.
        unquoted = "".join([f".{key}" if isinstance(key, str) else keystr([key]) for key in path])
        texts = {keystr(path), unquoted.removeprefix("."), _DOTTED_INDEX.sub(r"[\1]", dotted)}
        return any(map(self.search, texts))


class LeafPredicate:
    """The selector that `lw.match` returns for a function of a leaf."""

    def __init__(self, function: Callable[[Any], object], *, optional: bool) -> None:
        self.function = function
        self.optional = optional

    def __call__(self, leaf: Any) -> object:
        return self.function(leaf)


def match(
    pattern: str | re.Pattern[str] | Callable[[Any], object], *, optional: bool = False
) -> PathPattern | LeafPredicate:
    """Create a selector from a glob, a compiled regular expression or a predicate on leaves.

    Args:
        pattern: A glob must match the whole path: `*` matches any text and `?` matches one
            character. Keys need no quotes, and an index is written `layers[0]` or `layers.0`.
            A regular expression may match any part of the path. The path is written as
            `layers[0]` if the expression contains an escaped bracket, and as `layers.0` otherwise.
            A function selects the leaves for which it returns true.
        optional: If true, `select`, `partition`, `mask` and `load(select=)` do not raise an error
            when the selector matches nothing.

    >>> lw.select({"fc": {"weight": 1, "bias": 2}, "head.bias": 3}, lw.match("*.bias"))
    {'fc': {'bias': 2}, 'head.bias': 3}
    >>> lw.mask({"layers": [{"w": 1}, {"w": 2}]}, lw.match("layers.0.*"))
    {'layers': [{'w': True}, {'w': False}]}
    >>> lw.select({"w": 1}, lw.match("*.bias", optional=True))
    {}
    """
    if callable(pattern):
        return LeafPredicate(pattern, optional=optional)
    return PathPattern(pattern, optional=optional)


def format_path(path: Path) -> str:
    """Format `path` for an error message. The middle of a very long path is omitted."""
    if type(path) is BufferPath:
        return f"{format_path(tuple(path))}, or a leaf packed with it"
    if len(path) > 24:
        return f"{keystr(path[:12])} ... {keystr(path[-4:])}"
    return keystr(path) or "the root"


def format_value(value: Any) -> str:
    """Format `value` briefly for an error message. An array shows only its type and shape."""
    if isinstance(value, int) and value.bit_length() > 1024:  # `repr` rejects very long integers.
        return f"<int of {value.bit_length()} bits>"
    if value is None or isinstance(value, (str, bytes, int, float, complex, range)):
        text = repr(value)
        return text if len(text) <= 80 else text[:77] + "..."
    if type(value) in (tuple, list):
        items = ["..." if type(item) in (tuple, list) else format_value(item) for item in value[:8]]
        text = ", ".join(items + ["..."] * (len(value) > 8))
        return f"({text})" if type(value) is tuple else f"[{text}]"
    if hasattr(type(value), "shape") and hasattr(type(value), "dtype"):
        return f"<{type(value).__name__} of shape {tuple(value.shape)}>"
    if isinstance(value, Enum):
        return str(value)
    name = getattr(value, "__name__", None) if callable(value) else None
    return name or f"<{type(value).__name__}>"
