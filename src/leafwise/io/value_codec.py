"""The JSON encoding of keys and non-array values, which preserves their Python types."""

import base64
import math
from datetime import date, datetime, time, timedelta
from enum import Enum, Flag
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import Any, Final, final
from zoneinfo import ZoneInfo

from ..backends.checkpoints import encode_dtype_or_device, get_checkpoint_hooks
from ..backends.registry import get_backend_by_name
from ..errors import FileError, LeafError
from ..paths import format_value

_MAX_VALUE_DEPTH: Final = 32
_PATH_CLASSES: Final[dict[str, Any]] = {
    "": Path,
    "posix": PurePosixPath,
    "windows": PureWindowsPath,
}
_SEQUENCE_CLASSES: Final[dict[str, Any]] = {
    "list": list,
    "tuple": tuple,
    "slice": slice,
    "range": range,
}


@final
class SavedEnumMember:
    """A placeholder for an enum member that was read from a file.

    `load` never imports a class, so it takes the enum class from the template.
    """

    def __init__(self, class_name: str, name: Any) -> None:
        self.class_name = class_name
        self.name = name  # For a Flag, this is the integer value.

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, SavedEnumMember)
            and self.class_name == other.class_name
            and self.name == other.name
        )

    def __hash__(self) -> int:
        return hash(self.class_name)

    def __repr__(self) -> str:
        return f"{self.class_name}.{self.name}"

    def find_member_in_template(self, like: Any) -> Any:
        """Look up this member in the enum class of the template value `like`.

        Return None if `like` has another class, or if its class does not have this member.
        """
        cls: Any = type(like)
        if not isinstance(like, Enum) or cls.__name__ != self.class_name:
            return None
        try:
            return cls(self.name) if isinstance(like, Flag) else cls[self.name]
        except (KeyError, ValueError):
            return None


def to_saved_enum_member(value: Any) -> SavedEnumMember:
    return SavedEnumMember(
        type(value).__name__, value.value if isinstance(value, Flag) else value.name
    )


def encode_value(value: Any, depth: int = 0, allow_enums: bool = False) -> Any:
    """Return `value` as JSON-compatible data. Raise LeafError if its type is unsupported.

    None, bools, strings, 64-bit ints and finite floats are returned unchanged. Other values become
    `[type name, data]`. `depth` is the number of enclosing values. `allow_enums` means that `like`
    will have an enum member at the same position, which provides the class.
    """
    cls = type(value)
    if value is None or cls is str or cls is bool:
        return value
    if cls is int:
        return value if abs(value) < 1 << 64 else ["int", hex(value)]
    if cls is float:
        return value if math.isfinite(value) else ["float", repr(value)]
    if cls is complex:
        return ["complex", repr(value)]
    if cls is bytes:
        return ["bytes", base64.b64encode(value).decode()]
    if depth < _MAX_VALUE_DEPTH:
        type_name, items = _get_type_and_items(value)
        if type_name:
            return [type_name, [encode_value(item, depth + 1, allow_enums) for item in items]]
    is_scalar = cls.__module__ == "numpy" and getattr(value, "ndim", None) == 0
    if is_scalar and depth > 0 and value.dtype.kind in "biufUS":
        return encode_value(value.item())
    encoded = _encode_time(value) or try_encode_dtype_or_device(value)
    if encoded is not None:
        return encoded
    if isinstance(value, Enum):
        if not allow_enums:
            raise LeafError(
                f"cannot save the enum member {format_value(value)} inside another value; "
                "save its name instead"
            )
        member = to_saved_enum_member(value)
        return ["enum", [member.class_name, member.name]]
    if isinstance(value, PurePath):
        flavour = "windows" if isinstance(value, PureWindowsPath) else "posix"
        return ["path", ["" if isinstance(value, Path) else flavour, str(value)]]
    if isinstance(value, str):
        # Save an instance of a str subclass, such as `torch.__version__`, as a plain str.
        return str.__str__(value)
    raise LeafError(
        f"cannot save {format_value(value)}: expected an array or a value of a supported type, "
        "such as a number, a string, a path or a date"
    )


def _get_type_and_items(value: Any) -> tuple[str, Any]:
    """Return the type name and the items of a composite value, or ("", None) for other values."""
    cls = type(value)
    if cls is list or (isinstance(value, tuple) and not isinstance(value, Enum)):
        return "list" if cls is list else "tuple", value
    if cls is dict:
        return "dict", [part for item in value.items() for part in item]
    if cls is slice or cls is range:
        return cls.__name__, [value.start, value.stop, value.step]
    return "", None


def _encode_time(value: Any) -> Any:
    """Return the encoding of a date, time, datetime or timedelta, or None for other values.

    Subclasses are not encoded, because the pandas subclasses would lose their nanoseconds.
    """
    cls = type(value)
    if cls is timedelta:
        return ["timedelta", [value.days, value.seconds, value.microseconds]]
    if cls is date:
        return ["date", value.isoformat()]
    if cls is datetime or cls is time:
        zone = value.tzinfo.key if isinstance(value.tzinfo, ZoneInfo) else None
        return [cls.__name__, [value.isoformat(), zone, value.fold]]
    return None


def try_encode_dtype_or_device(value: Any) -> Any:
    """Return the JSON encoding of `value` if it is a dtype or a device, and None otherwise."""
    description = encode_dtype_or_device(value)
    return None if description is None else ["setting", description]


def decode_json_value(data: Any, depth: int = 0) -> Any:
    """Return the value that `encode_value` encoded as `data`."""
    if type(data) is dict:
        raise FileError("an encoded value must be a JSON scalar or a list, got a JSON object")
    if type(data) is not list:
        return data
    type_name, content = data
    if type_name == "int":
        return int(content, 16)
    if type_name == "float":
        return float(content)
    if type_name == "complex":
        return complex(content)
    if type_name == "bytes":
        return base64.b64decode(content, validate=True)
    if type_name == "date":
        return date.fromisoformat(content)
    if type(content) is not list:
        raise FileError(
            f"malformed value of type {format_value(type_name)}: expected a list of items, "
            f"got {format_value(content)}"
        )
    if depth >= _MAX_VALUE_DEPTH + 1:
        raise FileError(
            f"malformed value of type {format_value(type_name)}: its nesting depth {depth} exceeds "
            f"the maximum of {_MAX_VALUE_DEPTH}"
        )
    return _build_composite_value(
        type_name, [decode_json_value(item, depth + 1) for item in content]
    )


def _build_composite_value(type_name: Any, items: list[Any]) -> Any:
    if type_name in _SEQUENCE_CLASSES:
        return (
            _SEQUENCE_CLASSES[type_name](items)
            if type_name in ("list", "tuple")
            else _SEQUENCE_CLASSES[type_name](*items)
        )
    if type_name == "dict":
        return dict(zip(items[::2], items[1::2], strict=True))
    if type_name == "path":
        return _PATH_CLASSES[items[0]](items[1])
    if type_name == "enum":
        return SavedEnumMember(str(items[0]), items[1])
    if type_name == "timedelta":
        return timedelta(items[0], items[1], items[2])
    if type_name == "datetime" or type_name == "time":
        return _decode_time(datetime if type_name == "datetime" else time, items)
    if type_name == "setting":
        return _decode_dtype_or_device(items[0], items[1], items[2])
    raise FileError(f"unknown value type {format_value(type_name)}")


def _decode_time(cls: Any, items: list[Any]) -> Any:
    text, zone, fold = items
    value = cls.fromisoformat(text).replace(fold=fold)
    try:
        return value if zone is None else value.replace(tzinfo=ZoneInfo(zone))
    except (KeyError, OSError) as error:
        raise FileError(f"the time zone {format_value(zone)} is not installed") from error


def _decode_dtype_or_device(library: Any, kind: Any, name: Any) -> Any:
    try:
        return get_checkpoint_hooks(get_backend_by_name(library)).decode_metadata(kind, name)
    except (ImportError, KeyError, RuntimeError) as error:
        description = f"{format_value(library)} {format_value(kind)} {format_value(name)}"
        raise FileError(
            f"the {description} is not available in this process; pass select= to exclude this leaf"
        ) from error


def decode_version1_dict(data: Any, depth: int = 1) -> dict[Any, Any]:
    """Decode `data`, an encoded dict in a file of format version 1.

    In that version, the value of a static field could be a dict.
    """
    result: dict[Any, Any] = {}
    for key, value in data["items"]:
        is_nested_dict = type(value) is dict and depth < _MAX_VALUE_DEPTH
        result[decode_json_value(key)] = (
            decode_version1_dict(value, depth + 1) if is_nested_dict else decode_json_value(value)
        )
    return result
