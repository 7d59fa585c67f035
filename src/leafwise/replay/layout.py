"""The layout of a buffer file: the JSON after the header that describes a row's schema."""

import json
import zlib
from typing import Any

import numpy as np

from ..aliases import PyTree
from ..backends.dtype_codes import from_buffer_dtype_code, to_buffer_dtype_code
from ..backends.registry import LIBRARIES
from ..core.node_lists import get_leaf_path
from ..errors import FileError, LeafError
from ..paths import format_value
from .attributes import check_attributes, check_encodable_attributes, encode_attributes
from .copying import copy_static_values
from .fields import BytesField, ConstantField, Field
from .header import INTEGER_LIMIT, TRAILER_BYTES, Header
from .schema import Schema, flatten_first_row
from .structure_codec import decode_structure, encode_structure, match_columns


def encode_layout(schema: Schema) -> bytes:
    """Return the layout of `schema` as JSON, or raise LeafError if a file cannot store it."""
    check_encodable_attributes(schema.nodes)
    columns: list[Any] = []
    for index, field in enumerate(schema.fields):
        dtype_code: str | None = None
        if isinstance(field, BytesField):
            dtype_code = to_buffer_dtype_code(field.dtype, field.storage_dtype)
        if not isinstance(field, BytesField) or dtype_code is None:
            message = (
                f"a buffer file cannot store {_describe_field(field)}; "
                "the file format supports only numbers, dates and fixed-width text"
            )
            raise LeafError(message, get_leaf_path(schema.nodes, index))
        columns.append(
            {
                "dtype": dtype_code,
                "shape": field.shape,
                "offset": field.offset,
                "library": field.library if field.library in LIBRARIES else "numpy",
                "python": field.is_python_number,
            }
        )
    layout = {
        "tree": encode_structure(schema.nodes),
        "columns": columns,
        "size": schema.record_bytes,
        "attributes": encode_attributes(schema.nodes),
    }
    return json.dumps(layout, separators=(",", ":")).encode()


def _describe_field(field: Field) -> str:
    if isinstance(field, BytesField):
        return f"the dtype {field.storage_dtype}"
    return "a function" if isinstance(field, ConstantField) else "strings or objects"


def decode_layout(data: bytes, header: Header, like: PyTree) -> Schema:
    """Decode the JSON layout in `data`, and return its `Schema`.

    If the example row `like` is given, the schema uses its container classes.
    """
    if len(data) < header.layout_bytes:
        message = f"expected a layout of {header.layout_bytes} bytes, got {len(data)}"
        raise FileError(f"the file is truncated: {message}")
    if zlib.crc32(data) != header.layout_crc:
        raise FileError(
            f"the layout is corrupt: checksum mismatch, expected {header.layout_crc:#x}, "
            f"got {zlib.crc32(data):#x}"
        )
    try:
        layout = json.loads(data)
        record_bytes = _validate_size(layout["size"])
        columns = [_decode_column(column) for column in layout["columns"]]
        _check_offsets(
            columns, record_bytes - TRAILER_BYTES if header.has_checksums() else record_bytes
        )
        # `np.empty` raises if the shape is too large for an array.
        for column in columns:
            np.empty((0, max(header.envs, 1), *column.shape), column.storage_dtype)
        nodes, leaves = decode_structure(layout["tree"])
        attributes = {key: str(text) for key, text in layout.get("attributes", {}).items()}
        column_indices = [
            _validate_size(leaf) for leaf in leaves if not isinstance(leaf, ConstantField)
        ]
        if sorted(column_indices) != list(range(len(columns))):
            raise ValueError(
                f"the tree must refer to each of the {len(columns)} columns exactly once, "
                f"got the indices {format_value(column_indices)}"
            )
    except Exception as error:
        raise FileError(f"the layout is corrupt: {error}") from error
    if like is not None:
        like_nodes = copy_static_values(flatten_first_row(like, header.envs > 0).nodes)
        nodes, leaves = like_nodes, match_columns(like_nodes, nodes, leaves)
        check_attributes(attributes, nodes, "like")
    fields: list[Field] = [columns[leaf] if type(leaf) is int else leaf for leaf in leaves]
    schema = Schema(nodes, fields, record_bytes, header.envs)
    schema.has_placeholder_classes, schema.saved_attributes = like is None, attributes
    return schema


def _validate_size(value: Any) -> int:
    if type(value) is not int or not 0 <= value < INTEGER_LIMIT:
        raise ValueError(f"expected an int from 0 to 2**60 - 1, got {format_value(value)}")
    return value


def _decode_column(column: Any) -> BytesField:
    library = column["library"]
    if library != "numpy" and library not in LIBRARIES:
        raise ValueError(
            f"unknown array library {format_value(library)}; "
            f"expected one of {['numpy', *LIBRARIES]}"
        )
    dtype, storage_dtype = from_buffer_dtype_code(column["dtype"])
    shape = tuple([_validate_size(length) for length in column["shape"]])
    field = BytesField(dtype, storage_dtype, shape, library)
    field.offset, field.is_python_number = _validate_size(column["offset"]), bool(column["python"])
    return field


def _check_offsets(columns: list[BytesField], payload_bytes: int) -> None:
    """Raise ValueError if `columns` overlap, or extend past the first `payload_bytes`."""
    end = 0
    for offset, value_bytes in sorted(
        [(column.offset, column.value_bytes) for column in columns if column.value_bytes > 0]
    ):
        if offset < end:
            raise ValueError(f"two columns overlap at byte offset {offset}")
        end = offset + value_bytes
    if payload_bytes < max(end, 1):
        raise ValueError(
            f"the columns require {max(end, 1)} bytes, but a record has only {payload_bytes} bytes"
        )
