"""Decoding the records of a file into a tree with placeholders for its arrays.

The records may be corrupt, so the decoder validates them. It never imports a name from a file.
"""

from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any, Final, final

from ..aliases import Array, PyTree
from ..backends.registry import LIBRARIES
from ..containers.tree import Tree, create_tree_unchecked
from ..core.limits import MAX_DEPTH
from ..core.markers import Rows, Static
from ..errors import FileError
from ..paths import format_value
from .stateful import SavedState
from .value_codec import SavedEnumMember, decode_json_value, decode_version1_dict

# The exceptions that decoding a malformed record can raise. Callers convert them to `FileError`.
DECODING_ERRORS: Final = (
    ArithmeticError,
    AttributeError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
)
DEFAULT_FACTORIES: Final = {
    cls.__name__: cls for cls in (bool, dict, float, int, list, set, str, tuple)
}
_NO_DETAILS: Final[dict[str, Any]] = {}


@final
class SavedArray:
    """A placeholder for an array that has not been read. `name` is the name of its tensor."""

    def __init__(self, name: str, library: str, details: dict[str, Any]) -> None:
        self.name = name
        self.library = library
        self.details = details
        self.array: Array = None  # Caches the array after the first read.


@final
class SavedCallable:
    """A placeholder for a callable. A file stores only the callable's position in the tree."""


@final
class SavedValue:
    """A placeholder that makes a decoded value a single leaf.

    The value is a static field, or a container-like value such as `torch.Size`. If
    `loads_without_template` is false, the value is only compared with the template's value.
    """

    def __init__(
        self, value: Any, is_static: bool = False, loads_without_template: bool = True
    ) -> None:
        self.value = value
        self.is_static = is_static
        self.loads_without_template = loads_without_template


@final
class EncodedValue:
    """A placeholder for a value that is still encoded.

    Decoding may import an array library, so the value is decoded only if `load` returns it.
    """

    def __init__(self, data: Any) -> None:
        self.data = data


@final
class SavedAttribute:
    """An extra attribute of a container, whose value `data` is still encoded.

    If `is_entry` is true, the attribute belongs to a dataclass. When the dataclass is loaded as a
    dict, the attribute becomes an item of that dict.
    """

    def __init__(self, data: Any, *, is_static: bool, is_entry: bool) -> None:
        self.data = data
        self.is_static = is_static
        self.is_entry = is_entry


def decode_deferred_value(data: Any) -> Any:
    """Decode `data`, a value that `TreeDecoder` left encoded.

    Raise FileError if `data` is malformed.
    """
    try:
        return decode_json_value(data)
    except FileError:
        raise
    except DECODING_ERRORS as error:
        raise FileError(f"a saved value is corrupt ({error})") from error


@final
class TreeDecoder:
    """Builds a tree from `records`.

    The extra attributes of containers are collected in `self.attributes`, keyed by path.
    `template_enums` maps each `SavedEnumMember` to the equal enum member that the template uses as
    a dict key. `template_enums` is None if `load` has no template.
    """

    def __init__(self, records: list[Any], template_enums: dict[Any, Any] | None = None) -> None:
        self.records = records
        self.template_enums = template_enums
        self.record_index = 0
        self.path: list[Any] = []
        self.attributes: dict[Any, SavedAttribute] = {}
        self.saved_arrays: dict[str, SavedArray] = {}

    def decode_tree(self) -> PyTree:
        tree = self._decode_subtree(0)
        if self.record_index != len(self.records):
            raise FileError(
                f"the file has records after the end of the tree: expected {self.record_index} "
                f"records, got {len(self.records)}"
            )
        return tree

    def _read_next_record(self) -> Any:
        record = self.records[self.record_index]
        self.record_index += 1
        if type(record) is not list:
            raise FileError(f"a record must be a list, got {type(record).__name__}")
        return record

    def _decode_child(self, key: Any, depth: int) -> Any:
        self.path.append(key)
        child = self._decode_subtree(depth + 1)
        self.path.pop()
        return child

    def _decode_subtree(self, depth: int) -> Any:
        record = self._read_next_record()
        if record[0] != "attributes":
            return self._decode_node(record, depth)
        _, values, static_values, entry_names = record
        container = self._decode_node(self._read_next_record(), depth)
        for name, data in (values | static_values).items():
            is_entry = name in entry_names
            self.attributes[(*self.path, name)] = SavedAttribute(
                data, is_static=name in static_values, is_entry=is_entry
            )
            if is_entry and self.template_enums is None:
                container.setdefault(name, EncodedValue(data))
        return container

    def _decode_node(self, record: Any, depth: int) -> Any:
        record_type = record[0]
        if record_type == "array":
            return self._decode_array(record)
        if record_type == "value":
            if type(record[1]) is list and record[1][0] == "setting":
                return EncodedValue(record[1])
            value = decode_json_value(record[1])
            return SavedValue(value) if isinstance(value, (list, tuple, dict)) else value
        if record_type == "callable":
            return SavedCallable()
        if depth == MAX_DEPTH:
            raise FileError(f"the tree exceeds the maximum depth of {MAX_DEPTH} levels")
        if record_type == "state":
            return SavedState(record[1], self._decode_subtree(depth + 1))
        if record_type == "list" or record_type == "tuple" or record_type == "deque":
            if type(record[1]) is not int or record[1] < 0:
                raise FileError(
                    f"sequence length must be a non-negative int, got {format_value(record[1])}"
                )
            items: list[Any] = []
            while len(items) < record[1]:
                items.append(self._decode_child(len(items), depth))
            return _build_sequence(record, items)
        if type(record[1]) is not list:
            raise FileError(f"the keys of a mapping must be a list, got {type(record[1]).__name__}")
        entries: dict[Any, Any] = {}
        for data in record[1]:
            key = data if type(data) is str else self._decode_key(data)
            entries[key] = self._decode_child(key, depth)
        if len(entries) != len(record[1]):
            raise FileError(
                f"a mapping has a duplicate key: expected {len(record[1])} distinct keys, "
                f"got {len(entries)}"
            )
        if record_type == "object" and self.template_enums is not None:
            for field, value in record[3].items():
                entries[field] = SavedValue(
                    decode_json_value(value), is_static=True, loads_without_template=False
                )
        return entries if record_type == "dict" else _build_mapping(record, entries)

    def _decode_key(self, data: Any) -> Any:
        key = decode_json_value(data)
        return (
            self.template_enums.get(key, key)
            if self.template_enums and isinstance(key, SavedEnumMember)
            else key
        )

    def _decode_array(self, record: list[Any]) -> SavedArray:
        name, library = record[1], record[2]
        details = record[3] if len(record) > 3 else _NO_DETAILS
        if type(name) is not str:
            raise FileError(f"the name in an array record must be a str, got {format_value(name)}")
        if type(details) is not dict:
            raise FileError(
                f"the details in an array record must be a dict, got {format_value(details)}"
            )
        if type(library) is not str or (library != "numpy" and library not in LIBRARIES):
            raise FileError(f"unknown array library {format_value(library)}")
        # Tied arrays share one `SavedArray`, so they are read once and remain tied.
        saved = self.saved_arrays.get(name)
        if saved is None:
            saved = self.saved_arrays[name] = SavedArray(name, library, details)
        return saved


def _build_sequence(record: list[Any], items: list[Any]) -> Any:
    if record[0] != "deque" and len(record) > 2:
        if record[2] not in ("Rows", "Static"):
            raise FileError(
                f"unknown sequence class {format_value(record[2])}: expected 'Rows' or 'Static'"
            )
        return Rows(items) if record[2] == "Rows" else Static(*items)
    if record[0] != "deque":
        return items if record[0] == "list" else tuple(items)
    if record[2] is not None and record[2] < len(items):
        raise FileError(
            f"a deque has {len(items)} items, which exceeds its maxlen of {format_value(record[2])}"
        )
    return deque(items, record[2])


def _build_mapping(record: list[Any], entries: dict[Any, Any]) -> Any:
    record_type = record[0]
    if record_type == "Tree":
        return (
            create_tree_unchecked(Tree, entries)
            if all(type(key) is str for key in entries)
            else entries
        )
    if record_type == "defaultdict":
        return defaultdict(None if record[2] is None else DEFAULT_FACTORIES[record[2]], entries)
    if record_type == "OrderedDict":
        ordered: Any = OrderedDict(entries)
        if record[2] is not None:
            ordered._metadata = OrderedDict(record[2])
        return ordered
    if record_type == "Counter":
        return Counter(entries)
    if record_type == "object" or record_type == "fields":
        for field, value in record[2].items():
            entries[field] = SavedValue(decode_json_value(value), is_static=True)
        for field, value in (
            record[3] if record_type == "fields" and len(record) > 3 else {}
        ).items():
            entries[field] = SavedValue(decode_version1_dict(value), is_static=True)
        return entries
    raise FileError(f"unknown container type {format_value(record_type)}")
