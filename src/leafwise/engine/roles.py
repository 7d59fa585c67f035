"""Assigns each leaf a role, and decides which sequences are columns. See docs/rules.md."""

from typing import Any, Final, final

import numpy as np
from mypy_extensions import i64, mypyc_attr

from ..aliases import Array, Column, Leaf, PyTree
from ..backends.base import Backend
from ..backends.registry import get_backend
from ..core.flatten import SequenceRule
from ..core.kinds import get_node_kind, is_node
from ..core.limits import LIMIT_CHECK_THRESHOLD, check_cycles_and_limits
from ..core.markers import Rows, Static
from ..core.nodes import IN_MODEL, LEAF_KIND, NodeChildren, PackedKind
from ..core.values import is_number, is_text
from ..errors import LeafError
from .objects import (
    CONSTANT_CLASS,
    NAMESPACE_CLASS,
    contains_array,
    get_category,
    is_stateful_object,
)

ARRAY: Final = 0
NUMBER: Final = 1
COLUMN: Final = 2
CONSTANT: Final = 3
# The user or the enclosing model declared the leaf constant. The leaf may have any type.
STATIC: Final = 4
UNKNOWN: Final = 5

_generic: Final[Any] = np.generic


def get_role(leaf: Leaf) -> int:
    """Return the role of `leaf`, such as ARRAY or CONSTANT.

    The result depends only on the value of `leaf`, and not on the containers around it.
    """
    cls = type(leaf)
    if cls is float or cls is int or cls is bool:
        return NUMBER
    if get_backend(leaf) is not None:
        return ARRAY
    if leaf is None or cls is str:
        return CONSTANT
    if is_node(leaf):  # A `SequenceRule` has classified this container as a leaf.
        return (
            COLUMN if cls is not tuple or _has_only_text(scan_leading_contents(leaf)) else CONSTANT
        )
    category = get_category(leaf)
    if category == CONSTANT_CLASS:
        return CONSTANT
    if is_number(leaf):
        return NUMBER
    if category == NAMESPACE_CLASS:
        return UNKNOWN if contains_array(leaf) else CONSTANT
    return CONSTANT if callable(leaf) and not is_stateful_object(leaf) else UNKNOWN


# Each of these content flags records one kind of value that a sequence contains at any depth.
HAS_ARRAYS: Final = 1  # This flag is also set for a `Rows`, a model and a `Packed`.
HAS_NUMBERS: Final = 2
HAS_NUMPY_SCALARS: Final = 4  # This flag is set only for NumPy scalars that are numeric.
HAS_TEXT: Final = 8
HAS_CONSTANTS: Final = 16  # This flag is set for constants that no other flag covers.
HAS_UNKNOWNS: Final = 32
HAS_FUNCTIONS: Final = 64  # This flag is also set for a `Static`.
HAS_NONE: Final = 128
HAS_LISTS: Final = 256
HAS_CONTAINERS: Final = 512  # This flag is set for containers other than lists.
HAS_DATA: Final = HAS_NUMBERS | HAS_NUMPY_SCALARS | HAS_TEXT | HAS_CONSTANTS | HAS_UNKNOWNS

# A sequence with more items than this must not mix arrays with numbers or text.
MAX_SHORT_LENGTH: Final = 32
_MAX_UNCHECKED_DEPTH: Final = 32  # Beyond this depth, the scanner checks the tree for cycles.
_CONTAINER_COST: Final = 16  # Visiting a container costs about as much as reading this many items.
_MAX_SHAPE_LENGTH: Final = 4  # A tuple of up to this many numbers is probably a shape.
_MAX_TRANSPOSED_DEPTH: Final = 6


@final
@mypyc_attr(acyclic=True, free_list_len=1)
class _ContentScanner:
    """Computes the `HAS_*` flags that describe the contents of a sequence.

    Scanning stops at the first array. If `leading_only` is true and the sequence is longer than
    MAX_SHORT_LENGTH, scanning also stops at the first item that contains data. If the scan becomes
    deep or long, the tree `root` is checked for cycles.
    """

    def __init__(self, root: PyTree, *, leading_only: bool) -> None:
        self.root = root
        self.leading_only = leading_only
        self.budget: i64 = LIMIT_CHECK_THRESHOLD * _CONTAINER_COST

    def scan_items(self, items: Any, depth: i64) -> i64:
        if self.root is not None and (depth > _MAX_UNCHECKED_DEPTH or self.budget < 0):
            check_cycles_and_limits(self.root, None)
            self.root = None  # Clear `root`, so that its depth and cycle checks run only once.
        stops_at_data = self.leading_only and len(items) > MAX_SHORT_LENGTH
        if stops_at_data and not isinstance(items, list):  # Avoid copying all of a long tuple.
            leading_flags = self.scan_items(list(items[: MAX_SHORT_LENGTH + 1]), depth)
            if leading_flags & (HAS_ARRAYS | HAS_DATA):
                return leading_flags
        item_list: list[Any] = items if isinstance(items, list) else list(items)
        stop_flags: i64 = HAS_ARRAYS | HAS_DATA if stops_at_data else HAS_ARRAYS
        flags: i64 = 0
        read_count: i64 = 0
        scanned_class: Any = None  # Consecutive items of one class are scanned only once.
        for item in item_list:
            read_count += 1
            if type(item) is not scanned_class:
                item_flags = self.scan_item(item, depth)
                flags |= item_flags
                if flags & stop_flags:
                    break
                is_leaf = item_flags & (HAS_LISTS | HAS_CONTAINERS) == 0
                if is_leaf and not _has_instance_dependent_role(item):
                    scanned_class = type(item)
        self.budget -= read_count + _CONTAINER_COST
        return flags

    def scan_item(self, item: Any, depth: i64) -> i64:
        cls = type(item)
        if cls is int or cls is float:
            return HAS_NUMBERS
        if cls is list:
            return HAS_LISTS | self.scan_items(item, depth + 1)
        if cls is dict:
            return HAS_CONTAINERS | self.scan_items(list(item.values()), depth + 1)
        if is_text(item) or item is None:
            return HAS_NONE if item is None else HAS_TEXT
        kind = get_node_kind(item)
        if kind is not LEAF_KIND:
            if kind.scope != 0 or isinstance(kind, PackedKind):
                return HAS_ARRAYS
            if cls is Static:
                return HAS_FUNCTIONS
            children = item if cls is tuple else NodeChildren(kind, item).children
            return HAS_CONTAINERS | self.scan_items(children, depth + 1)
        role = get_role(item)
        if role == ARRAY:
            if not isinstance(item, _generic):
                return HAS_ARRAYS
            return HAS_NUMPY_SCALARS if item.dtype.kind in "biufc" else HAS_CONSTANTS
        if role != CONSTANT:
            return HAS_NUMBERS if role == NUMBER else HAS_UNKNOWNS
        return HAS_FUNCTIONS if callable(item) else HAS_CONSTANTS


def _has_instance_dependent_role(leaf: Leaf) -> bool:
    """Return whether another instance of the class of `leaf` may have a different role."""
    cls = type(leaf)
    if cls is int or cls is str or cls is float or leaf is None:
        return False
    return callable(leaf) or get_category(leaf) == NAMESPACE_CLASS


def scan_contents(items: Any, root: PyTree = None) -> int:
    """Return the `HAS_*` flags that describe all values in `items`. This takes linear time."""
    return _ContentScanner(items if root is None else root, leading_only=False).scan_items(items, 0)


def scan_leading_contents(items: Any, root: PyTree = None) -> int:
    """Return the `HAS_*` flags of `items`. In a long sequence, stop at the first data item.

    That item determines whether the sequence is a column or a node, because a long sequence must
    not mix arrays with other data. An operation must still check the column items that it selects.
    """
    return _ContentScanner(items if root is None else root, leading_only=True).scan_items(items, 0)


def make_mixed_sequence_error(sequence: Any) -> LeafError:
    class_name = type(sequence).__name__
    return LeafError(
        f"this {class_name} of {len(sequence)} items mixes arrays with numbers, text or other "
        "objects; wrap it in lw.Rows if each item is a row, or else use a dict instead of "
        f"a {class_name}"
    )


def _check_not_mixed(sequence: Any, root: PyTree, forbidden_flags: int) -> None:
    """Raise LeafError if a long `sequence` mixes arrays with other data.

    An item counts as other data if it contains no array and has any flag in `forbidden_flags`.
    """
    if len(sequence) <= MAX_SHORT_LENGTH:
        return
    scanner = _ContentScanner(root, leading_only=True)
    array_class: Any = None
    for item in sequence:
        if type(item) is not array_class:
            flags = scanner.scan_item(item, 0)
            if flags == HAS_ARRAYS:
                array_class = type(item)
            elif flags & forbidden_flags and not scan_contents([item], root) & HAS_ARRAYS:
                raise make_mixed_sequence_error(sequence)


def _has_only_text(flags: int) -> bool:
    return flags & ~HAS_NONE == HAS_TEXT


@final
class _BatchRule(SequenceRule):
    """The rule that treats each column (a list with one item per row) as one leaf.

    A tuple is also a leaf if the user may have intended it as a column.
    """

    def is_leaf(self, sequence: Any, root: PyTree, scope: int) -> bool:
        if isinstance(sequence, Rows):
            return True
        if len(sequence) == 0 or scope & IN_MODEL:
            return False
        is_tuple = type(sequence) is tuple
        is_short_tuple = is_tuple and len(sequence) <= _MAX_SHAPE_LENGTH
        first = sequence[0]
        if is_short_tuple and first is not None and (is_node(first) or get_role(first) != CONSTANT):
            return False
        flags = scan_leading_contents(sequence, root)
        if is_tuple and not _has_only_text(flags):  # Only a tuple of strings can be a column.
            flags = scan_contents(sequence, root)
        if flags & HAS_ARRAYS:
            _check_not_mixed(sequence, root, HAS_TEXT if is_tuple else HAS_DATA)
            return False
        if not is_tuple:
            return _is_column_list(flags)
        if is_short_tuple:
            return _has_only_text(flags)
        return flags & HAS_DATA != 0 and flags & (HAS_UNKNOWNS | HAS_LISTS | HAS_CONTAINERS) == 0


@final
class _SampleRule(SequenceRule):
    """The rule that treats a list in a sample as one leaf if `stack` turns it into one row.

    If the list remained a container, later operations would treat its items as rows.
    """

    def __init__(self, *, empty_is_leaf: bool) -> None:
        self.empty_is_leaf = empty_is_leaf

    def is_leaf(self, sequence: Any, root: PyTree, scope: int) -> bool:
        if isinstance(sequence, Rows):
            return True
        if type(sequence) is tuple or scope & IN_MODEL:
            return False
        if len(sequence) == 0:
            return self.empty_is_leaf
        flags = scan_contents(sequence, root)
        if flags & HAS_ARRAYS:
            _check_not_mixed(sequence, root, HAS_NUMBERS | HAS_TEXT)
            return False
        if flags & (HAS_FUNCTIONS | HAS_DATA) == 0 or _has_text_records(flags):
            return True
        has_only_scalars = (
            flags & (HAS_FUNCTIONS | HAS_CONSTANTS | HAS_UNKNOWNS | HAS_CONTAINERS) == 0
        )
        return has_only_scalars and (
            flags & HAS_NONE == 0 or flags & (HAS_NUMBERS | HAS_NUMPY_SCALARS) == 0
        )


def _has_text_records(flags: int) -> bool:
    return flags & (HAS_CONTAINERS | HAS_TEXT | HAS_ARRAYS) == HAS_CONTAINERS | HAS_TEXT


def is_record_list(value: Any) -> bool:
    """Return whether `value` is a list of records, such as a list of chat messages.

    The records are containers that hold text and no arrays. In a sample, such a list counts as one
    object.
    """
    return isinstance(value, list) and _has_text_records(scan_contents(value))


BATCH_LIST_RULE: Final = _BatchRule()
SAMPLE_LIST_RULE: Final = _SampleRule(empty_is_leaf=False)
# With padding, a list may be empty in every sample of a batch, and must still become an array.
PADDED_SAMPLE_LIST_RULE: Final = _SampleRule(empty_is_leaf=True)


def is_column(value: Any) -> bool:
    """Return whether `value` is a column, which is a list with one item per row.

    A long list is read only up to its first item that contains data.
    """
    if isinstance(value, Rows):
        return True
    if not get_node_kind(value).is_sequence or len(value) == 0:
        return False
    flags = scan_leading_contents(value)
    return _has_only_text(flags) if type(value) is tuple else _is_column_list(flags)


def _is_column_list(flags: int) -> bool:
    return flags & HAS_ARRAYS == 0 and (flags & HAS_DATA != 0 or flags & HAS_FUNCTIONS == 0)


def is_array_literal(value: Any) -> bool:
    """Return whether `value` is a nested list of Python numbers or strings. Items may be None."""
    flags = scan_contents(value) if isinstance(value, list) else 0
    return (
        flags & (HAS_NUMBERS | HAS_TEXT) != 0
        and flags & ~(HAS_NUMBERS | HAS_TEXT | HAS_NONE | HAS_LISTS) == 0
    )


def is_possibly_transposed(column: Column, row_count: int) -> bool:
    """Return whether each item of `column` could hold all `row_count` rows.

    torch's `default_collate` transposes lists of strings, such as captions and chats, in this way.
    """
    return type(column) is list and _has_all_rows(column, row_count, is_in_dict=False, depth=0)


def _has_all_rows(item: Any, row_count: int, is_in_dict: bool, depth: int) -> bool:
    """Return whether every innermost sequence in `item` consists of `row_count` strings."""
    is_dict, is_list = isinstance(item, dict), type(item) is list
    if depth > _MAX_TRANSPOSED_DEPTH or not (is_dict or is_list or type(item) is tuple):
        return False
    has_rows = (type(item) is tuple or (is_in_dict and is_list)) and len(item) == row_count > 0
    if has_rows and all(is_text(text) for text in item):
        return True
    children = item.values() if is_dict else item if is_list else ()
    return len(children) > 0 and all(
        _has_all_rows(child, row_count, is_dict, depth + 1) for child in children
    )


def is_text_array(backend: Backend, array: Array) -> bool:
    """Return whether `array` holds only text or other constants. Arithmetic skips such arrays.

    Raise ValueError if an object array mixes constants with numbers, or has items of unsupported
    types.
    """
    if not backend.supports_objects or backend.is_numeric(array):
        return False
    kind = array.dtype.kind
    if kind != "O":
        return kind in ("S", "U", "T")
    items = array.ravel().tolist()
    flags = 0
    for item in items:
        flags |= HAS_TEXT if type(item) is str else scan_contents([item])
    if flags & ~(HAS_NUMBERS | HAS_NUMPY_SCALARS | HAS_ARRAYS) == 0:
        return len(items) == 0
    if flags & (HAS_NUMBERS | HAS_NUMPY_SCALARS | HAS_ARRAYS | HAS_UNKNOWNS):
        raise ValueError(
            "expected an object array of only numbers or only text, got mixed or unsupported "
            f"items of the types {sorted({type(item).__name__ for item in items})}; "
            "remove the array with lw.exclude, or wrap the array in lw.Static"
        )
    return True
