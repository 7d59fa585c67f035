"""Comparing the static values in a file with those in the template tree.

A static value is a static field of a container, or a value wrapped in `Static`.
"""

from collections.abc import Mapping
from typing import Any, Final

from ..aliases import PyTree
from ..core.edit import get_by_path
from ..core.flatten import flatten_tree
from ..core.kinds import get_node_kind, is_node
from ..core.markers import Static
from ..core.nodes import ABSENT, IN_MODEL
from ..core.values import is_same_value
from ..errors import PathError
from ..io.stateful import SavedState
from ..io.static_fields import try_encode_value, unwrap_counter
from ..io.tree_decoder import EncodedValue, SavedArray, SavedCallable, SavedValue
from ..io.value_codec import SavedEnumMember, decode_json_value, try_encode_dtype_or_device
from ..paths import Path, format_value

STATIC_MISMATCH_MESSAGE: Final = "Static mismatch: the file and `like` have different values"


def match_static_entries(entries: dict[Any, Any], like: PyTree) -> list[tuple[Path, str]]:
    """Compare the static values in `entries` with `like`, and remove them from `entries`.

    Return a (path, message) pair for each mismatch. `entries` maps paths to the saved values that
    match no leaf of `like`. If `like` has no value at a path and the saved value can be loaded
    without a template, that value stays in `entries`.
    """
    mismatches: list[tuple[Path, str]] = []
    for path, saved in list(entries.items()):
        if isinstance(saved, Static):
            expected = _try_get_subtree(like, path)
            if expected is not ABSENT:
                del entries[path]
                if not _is_same_static_leaf(saved, expected):
                    mismatches.append((path, STATIC_MISMATCH_MESSAGE))
        elif isinstance(saved, SavedValue) and saved.is_static and len(path) > 0:
            expected = _try_get_static_field(like, path)
            if expected is not ABSENT or not saved.loads_without_template:
                del entries[path]
            if expected is not ABSENT and not matches_saved_value(saved.value, expected):
                message = (
                    f"static field mismatch: {format_saved_value(saved.value)} in the file, "
                    f"{format_saved_value(expected)} in `like`"
                )
                mismatches.append((path, message))
    return mismatches


def _try_get_static_field(like: PyTree, path: Path) -> Any:
    parent = _try_get_subtree(like, path[:-1])
    if not _can_have_static_fields(parent):
        return ABSENT
    return unwrap_counter(getattr(parent, str(path[-1]), ABSENT))


def _can_have_static_fields(container: Any) -> bool:
    """Return whether the attributes of `container` may be static fields.

    The result is false for a mapping, tuple or list, unless it is also a model. The attributes of
    such a container are only methods, such as `keys`.
    """
    if container is None or not is_node(container):
        return False
    is_model = get_node_kind(container).scope & IN_MODEL != 0
    return is_model or not isinstance(container, (Mapping, tuple, list))


def _try_get_subtree(tree: PyTree, path: Path) -> Any:
    try:
        return get_by_path(tree, path)
    except PathError:
        return ABSENT


def matches_saved_value(saved: Any, expected: Any) -> bool:
    """Return whether `expected` equals `saved`, a value that was decoded from a file.

    `expected` is compared as if it had also been saved and decoded.
    """
    encoded = try_encode_value(expected, enums=True)
    return encoded is not ABSENT and is_same_value(saved, decode_json_value(encoded))


def _is_same_static_tree(saved: PyTree, expected: PyTree) -> bool:
    saved_leaves = [
        leaf
        for leaf in flatten_tree(saved, is_static).leaves
        if not (isinstance(leaf, SavedValue) and leaf.is_static)
    ]
    expected_leaves = flatten_tree(expected, is_static).leaves
    return len(saved_leaves) == len(expected_leaves) and all(
        map(_is_same_static_leaf, saved_leaves, expected_leaves)
    )


def _is_same_static_leaf(saved: Any, expected: Any) -> bool:
    """Return whether the leaves `saved` and `expected` are equal.

    If `saved` is a placeholder for a callable or an array, return True. `load` does not read such
    values inside a `Static`, and keeps the template's values instead.
    """
    if isinstance(saved, Static):
        return isinstance(expected, Static) and _is_same_static_tree(saved.value, expected.value)
    if isinstance(saved, EncodedValue):
        return bool(saved.data == try_encode_dtype_or_device(expected))
    value = saved.value if isinstance(saved, SavedValue) else saved
    return isinstance(saved, (SavedCallable, SavedArray)) or matches_saved_value(value, expected)


def is_static(value: Any) -> bool:
    return isinstance(value, Static)


def format_saved_value(value: Any) -> str:
    """Return a short description of a decoded value or a placeholder, for an error message."""
    if isinstance(value, (SavedCallable, SavedArray)):
        return "a function" if isinstance(value, SavedCallable) else "an array"
    if isinstance(value, SavedValue):
        return format_saved_value(value.value)
    if isinstance(value, SavedState):
        return f"a {value.cls.__name__}"
    if isinstance(value, EncodedValue):
        return "a dtype or a device"
    return repr(value) if isinstance(value, SavedEnumMember) else format_value(value)
