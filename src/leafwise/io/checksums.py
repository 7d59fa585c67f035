"""The checksums in one safetensors file, which cover the header and the tensor data.

Since version 3, each chunk of a tensor has its own checksum, so that chunks can be written and
verified in any order, on any thread. In version 2, each tensor has one checksum.
"""

from typing import Any, Final

import xxhash

from ..errors import FileError
from ..paths import format_value
from .header import to_compact_json

CHUNK_BYTES: Final = 1 << 20  # The file format specifies this value.
CHECKSUM_DIGITS: Final = 16
DATA_CHECKSUMS_KEY: Final = "leafwise.checksums"
HEADER_CHECKSUM_KEY: Final = "leafwise.header_checksum"

compute_checksum: Final[Any] = xxhash.xxh3_64_hexdigest


def count_chunks(byte_count: int) -> int:
    return (byte_count + CHUNK_BYTES - 1) // CHUNK_BYTES


def compute_header_checksum(entries: dict[str, Any], metadata: dict[str, str]) -> str:
    """Hash the format version, the tree checksum, and each tensor's name, dtype and shape.

    The checksum does not depend on the order or the offsets of the tensors, so it remains valid if
    the safetensors package rewrites the file.
    """
    fields: list[Any] = [metadata["leafwise.version"], metadata.get("leafwise.tree_checksum")]
    for name in sorted(entries):
        entry = entries[name]
        fields.append(name)
        fields.append(entry["dtype"])
        fields.append(entry["shape"])
    return str(compute_checksum(to_compact_json(fields).encode()))


def verify_header(entries: dict[str, Any], metadata: dict[str, str], version: int) -> None:
    """Raise FileError if the header does not match the header checksum in `metadata`."""
    # Also test for `HEADER_CHECKSUM_KEY`, so that a corrupt `version` does not disable the check.
    has_checksum = version >= 3 or HEADER_CHECKSUM_KEY in metadata
    if has_checksum and metadata.get(HEADER_CHECKSUM_KEY) != compute_header_checksum(
        entries, metadata
    ):
        raise FileError(
            "the header is corrupt: the metadata or a tensor's name, dtype or shape "
            "does not match the header checksum: "
            f"expected {format_value(metadata.get(HEADER_CHECKSUM_KEY))}, "
            f"got {compute_header_checksum(entries, metadata)!r}"
        )


def parse_data_checksums(
    entries: dict[str, Any], metadata: dict[str, str], version: int
) -> dict[str, str]:
    """Return a dict that maps each tensor name to the checksums of the tensor's chunks.

    The checksums of one tensor are concatenated into one string. The dict is empty if `version` is
    less than 2.
    """
    if version < 2:
        return {}
    text = metadata.get(DATA_CHECKSUMS_KEY, "")
    checksums: dict[str, str] = {}
    offset = 0
    for name in sorted(entries):
        start, stop = entries[name]["data_offsets"]
        length = CHECKSUM_DIGITS * (1 if version == 2 else count_chunks(stop - start))
        checksums[name] = text[offset : offset + length]
        offset += length
    if offset != len(text):
        raise FileError(f"the checksums are corrupt: expected {offset} digits, got {len(text)}")
    return checksums
