"""The header of a safetensors file: dtype codes, validation, and leafwise's metadata entries."""

import json
import re
from typing import Any, Final

import numpy as np
import xxhash

from ..backends.dtypes import FLOAT4_PAIRS, DType, get_dtype_by_name
from ..engine.column_items import MAX_NDIM
from ..errors import FileError, LeafError
from ..paths import format_value

FORMAT_VERSION: Final = 3
# The safetensors package enforces the same limit.
MAX_HEADER_BYTES: Final = 100_000_000
_encode_json: Final[Any] = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

SAFETENSORS_CODES: Final = {
    FLOAT4_PAIRS.name: "F4",
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "complex64": "C64",
    **{
        f"float8_{name}": f"F8_{name.removesuffix('fn').removesuffix('fnu').upper()}"
        for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
    },
    "float6_e2m3fn": "F6_E2M3",
    "float6_e3m2fn": "F6_E3M2",
    "float4_e2m1fn": "F4",
}
DTYPES_BY_CODE: Final = {code: get_dtype_by_name(name) for name, code in SAFETENSORS_CODES.items()}
# The NumPy dtype into which a tensor is read. Extension dtypes are read as integers of equal size.
STORAGE_DTYPES_BY_CODE: Final = {
    code: np.dtype(
        f"<i{dtype.get_itemsize()}"
        if dtype.is_extension_dtype()
        else "<" + np.dtype(dtype.name).str[1:]
    )
    for code, dtype in DTYPES_BY_CODE.items()
}


def can_store_tensor(dtype_name: str, shape: Any) -> bool:
    """Return whether safetensors supports a tensor with this dtype and shape.

    The elements of a 4-bit or 6-bit float tensor must fill a whole number of bytes.
    """
    if dtype_name not in SAFETENSORS_CODES:
        return False
    if dtype_name == FLOAT4_PAIRS.name and len(shape) == 0:
        raise LeafError(f"cannot save a 0-d array of dtype {dtype_name}; reshape the array to (1,)")
    return (
        dtype_name == FLOAT4_PAIRS.name or count_bits(get_dtype_by_name(dtype_name), shape) % 8 == 0
    )


def count_bits(dtype: DType, shape: Any) -> int:
    bits = dtype.bits
    for length in shape:
        bits *= length
    return bits


def read_header(file: Any, file_bytes: int) -> tuple[dict[str, Any], dict[str, str], int]:
    """Read the header of the safetensors file `file`, whose size is `file_bytes`.

    Return a dict of tensor entries keyed by name, the metadata dict, and the file offset at which
    the tensor data starts.
    """
    prefix = file.read(9)
    header_bytes = int.from_bytes(prefix[:8], "little")
    data_offset = 8 + header_bytes
    if prefix[8:] != b"{" or not 1 < header_bytes <= MAX_HEADER_BYTES:
        if file_bytes <= 8:
            raise FileError(
                f"the file is empty or truncated: expected more than 8 bytes, got {file_bytes}"
            )
        raise FileError(
            f"not a safetensors file: the header must have a length of 2 to {MAX_HEADER_BYTES} "
            f"bytes and start with b'{{', got the length {format_value(header_bytes)} and "
            f"the first byte {format_value(prefix[8:])}"
        )
    if file_bytes < data_offset:
        raise FileError(
            "the file is truncated within its header: "
            f"expected at least {format_value(data_offset)} bytes, got {file_bytes}"
        )
    try:
        entries = json.loads((b"{" + file.read(header_bytes - 1)).decode())
        metadata = validate_string_values(entries.pop("__metadata__", None) or {})
        expected_bytes = data_offset + _compute_data_bytes(entries)
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise FileError(f"the header is corrupt ({error})") from error
    if expected_bytes != file_bytes:
        reason = "is truncated" if expected_bytes > file_bytes else "has trailing data"
        raise FileError(
            f"the file {reason}: expected {format_value(expected_bytes)} bytes, got {file_bytes}"
        )
    return entries, metadata, data_offset


def validate_string_values(mapping: Any) -> Any:
    if not all(type(value) is str for value in mapping.values()):
        key = next(key for key, value in mapping.items() if type(value) is not str)
        raise ValueError(
            f"the value for the key {format_value(key)} must be a string, "
            f"got {format_value(mapping[key])}"
        )
    return mapping


def _compute_data_bytes(entries: dict[str, Any]) -> int:
    """Return the size of the tensor data in bytes.

    Raise ValueError if an entry is invalid, or if the tensors overlap or leave a gap.
    """
    spans: list[Any] = []
    for name, entry in entries.items():
        shape, dtype = entry["shape"], DTYPES_BY_CODE.get(entry["dtype"])
        start, stop = entry["data_offsets"]
        if not is_valid_shape(shape):
            raise ValueError(
                f"the shape of tensor {format_value(name)} must be a list of at most {MAX_NDIM} "
                f"non-negative ints, got {format_value(shape)}"
            )
        if type(start) is not int or type(stop) is not int or stop < start:
            raise ValueError(
                f"the data_offsets of tensor {format_value(name)} must be two ints with "
                f"start <= stop, got {format_value([start, stop])}"
            )
        if dtype is not None and count_bits(dtype, shape) != 8 * (stop - start):
            raise ValueError(
                f"the shape {format_value(shape)} and dtype {dtype.name} of tensor "
                f"{format_value(name)} do not match its data_offsets {format_value([start, stop])}"
            )
        spans.append((start, stop))
    end = 0
    for start, stop in sorted(spans):
        if start != end:
            raise ValueError(
                "tensors overlap or leave a gap: expected the next tensor at data offset "
                f"{format_value(end)}, got {format_value(start)}"
            )
        end = stop
    return end


def is_valid_shape(shape: Any) -> bool:
    """Return whether `shape`, which was parsed from JSON, is a valid list of axis lengths."""
    if type(shape) is not list or len(shape) > MAX_NDIM:
        return False
    return all(type(length) is int and length >= 0 for length in shape)


def build_tree_metadata(records: list[Any], pieces: Any = None) -> dict[str, str]:
    """Return the metadata entries that describe a tree, for a file header or a shard index."""
    metadata = {"leafwise.version": str(FORMAT_VERSION), "leafwise.tree": to_compact_json(records)}
    if len(metadata["leafwise.tree"]) > MAX_HEADER_BYTES // 2:
        raise LeafError(
            "the tree's keys, numbers and strings exceed the limit of 50 MB: their JSON encoding "
            f"has {len(metadata['leafwise.tree'])} bytes; store large data in arrays"
        )
    if pieces is not None:
        metadata["leafwise.pieces"] = to_compact_json(pieces)
    metadata["leafwise.tree_checksum"] = _compute_tree_checksum(metadata)
    return metadata


def get_weight_format(records: list[Any]) -> str:
    """Return the value to store under the metadata key "format".

    `records` is the encoded tree. Version 4 of the transformers package requires this key. The
    mlx-vlm package transposes the weights unless the value is "mlx".
    """
    libraries = {record[2] for record in records if record[0] == "array"}
    return "mlx" if libraries - {"numpy"} == {"mlx"} else "pt"


def to_compact_json(value: Any) -> str:
    return str(_encode_json(value))


def _compute_tree_checksum(metadata: dict[str, str]) -> str:
    text = metadata.get("leafwise.tree", "") + metadata.get("leafwise.pieces", "")
    return xxhash.xxh3_64_hexdigest(text.encode(errors="backslashreplace"))


def parse_version(metadata: dict[str, str]) -> int:
    """Return the format version, or 0 for a file that another program wrote."""
    if not any(key.startswith("leafwise.") for key in metadata):
        return 0
    version = metadata.get("leafwise.version", "")
    if not re.fullmatch(r"[1-9][0-9]{0,8}", version):
        raise FileError(
            "the format version is corrupt: expected a positive integer, "
            f"got {format_value(version)}"
        )
    if int(version) > FORMAT_VERSION:
        raise FileError(
            f"the file has the newer format version {version}, and this release reads versions up "
            f"to {FORMAT_VERSION}; upgrade leafwise"
        )
    return int(version)


def has_tree(metadata: dict[str, str], verify: bool) -> bool:
    """Return whether `metadata` contains the structure of a tree.

    The result is false for a shard, and for a file that another program wrote. If `verify` is true,
    raise FileError if the tree's metadata entries do not match the tree checksum.
    """
    version = parse_version(metadata)
    is_present = version == 1 or "leafwise.tree" in metadata or "leafwise.tree_checksum" in metadata
    should_verify = is_present and verify and version > 1
    if should_verify and metadata.get("leafwise.tree_checksum") != _compute_tree_checksum(metadata):
        raise FileError(
            "the tree structure is corrupt: checksum mismatch: "
            f"expected {format_value(metadata.get('leafwise.tree_checksum'))}, "
            f"got {_compute_tree_checksum(metadata)!r}"
        )
    return is_present
