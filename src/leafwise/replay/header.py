"""The fixed-size header at the start of a buffer file. docs/buffer.md specifies the format."""

import struct
import zlib
from typing import Any, Final, final

from ..errors import FileError

MAGIC: Final = b"leafwise buffer\n"
VERSION: Final = 2
MAX_HEADER_BYTES: Final = 128
# From format version 2 on, each record ends with a trailer of this many bytes.
TRAILER_BYTES: Final = 8
_HEADER_BYTES: Final = {1: 96, 2: 128}
_COMMON_FIELDS: Final[Any] = struct.Struct("<16s9Q")
_RECOVERY_FIELDS: Final[Any] = struct.Struct("<4Q")
_pack_recovery: Final[Any] = _RECOVERY_FIELDS.pack
_pack_checksum: Final[Any] = struct.Struct("<Q").pack
_crc32: Final[Any] = zlib.crc32
INTEGER_LIMIT: Final = 1 << 60  # The exclusive upper bound of the integers in a valid file.


@final
class Header:
    """The fields of a file's header. Version 1 lacks `flushed_stop` and the later fields."""

    def __init__(self, capacity: int, envs: int, version: int = VERSION) -> None:
        self.version = version
        self.header_bytes = _HEADER_BYTES[version]
        self.capacity = capacity
        self.envs = envs
        self.slot_count = 0
        # This field is 0 until the first row is written.
        self.layout_bytes = 0
        self.layout_crc = 0
        self.start = 0
        self.stop = 0
        self.intact_start = 0
        self.flushed_stop = 0  # The value of `stop` at the last flush.
        # Nonzero if flushed rows may have been overwritten since the flush.
        self.dirty = 1
        self.writer_id = 0
        self.writer_start = 0  # The serial number of the first row that `writer_id` wrote.

    def encode(self, start: int, stop: int, intact_start: int) -> bytes:
        data: bytes = _COMMON_FIELDS.pack(
            MAGIC,
            self.version,
            self.capacity,
            self.envs,
            self.slot_count,
            self.layout_bytes,
            self.layout_crc,
            start,
            stop,
            intact_start,
        )
        if self.has_checksums():
            data += _pack_recovery(self.flushed_stop, self.dirty, self.writer_id, self.writer_start)
        return data + _encode_checksum(data)

    def copy(self) -> "Header":
        """Return a copy of this header without `start`, `stop` and `intact_start`.

        The caller passes those three values to `encode`.
        """
        header = Header(self.capacity, self.envs, self.version)
        header.slot_count = self.slot_count
        header.dirty, header.flushed_stop = self.dirty, self.flushed_stop
        header.layout_bytes, header.layout_crc = self.layout_bytes, self.layout_crc
        header.writer_id, header.writer_start = self.writer_id, self.writer_start
        return header

    def has_checksums(self) -> bool:
        return self.version > 1

    def get_unverified_start(self) -> int:
        """Return the serial number of the first row that a power loss may have corrupted."""
        if not self.has_checksums():
            return self.stop
        return self.start if self.dirty else max(self.start, self.flushed_stop)

    def get_immutable_fields(self) -> list[int]:
        """Return the fields that never change once the first row has been written."""
        return [self.version, self.capacity, self.envs, self.slot_count, self.layout_crc]

    def get_rows_offset(self) -> int:
        end = self.header_bytes + self.layout_bytes
        return end + -end % 64


def _encode_checksum(data: bytes) -> bytes:
    checksum: bytes = _pack_checksum(_crc32(data))
    return checksum


def decode_header(data: bytes) -> Header | None:
    """Decode `data`, the first `MAX_HEADER_BYTES` bytes of a file.

    Return None if the checksum is wrong, which can happen while the writer is replacing the header.
    Raise FileError if the header is invalid in any other way.
    """
    if not MAGIC.startswith(data[: len(MAGIC)]):
        raise FileError(
            f"the file is not a leafwise buffer: expected the magic bytes {MAGIC!r}, "
            f"got {data[: len(MAGIC)]!r}"
        )
    if len(data) < _COMMON_FIELDS.size:
        raise FileError(
            f"the file is truncated: expected a header of at least {_COMMON_FIELDS.size} bytes, "
            f"got {len(data)}"
        )
    fields = _COMMON_FIELDS.unpack_from(data)
    if fields[1] not in _HEADER_BYTES:
        if not VERSION < fields[1] < 256:
            raise FileError(f"the header is corrupt: invalid format version {fields[1]}")
        raise FileError(
            f"the file has the newer format version {fields[1]}, but this release reads versions "
            f"up to {VERSION}; upgrade leafwise"
        )
    header = Header(fields[2], fields[3], fields[1])
    if len(data) < header.header_bytes:
        raise FileError(
            f"the file is truncated: expected a header of {header.header_bytes} bytes, "
            f"got {len(data)}"
        )
    checksum_offset = header.header_bytes - 8
    if data[checksum_offset : header.header_bytes] != _encode_checksum(data[:checksum_offset]):
        return None
    header.slot_count, header.layout_bytes, header.layout_crc = fields[4:7]
    header.start, header.stop, header.intact_start = fields[7:]
    if header.has_checksums():
        recovery_fields = _RECOVERY_FIELDS.unpack_from(data, _COMMON_FIELDS.size)
        header.flushed_stop, header.dirty, header.writer_id, header.writer_start = recovery_fields
    row_count, has_layout = header.stop - header.start, header.layout_bytes > 0
    is_ring = header.capacity > 0 and has_layout
    if not (
        header.intact_start <= header.start <= header.stop
        and header.flushed_stop <= header.stop
        and max(fields[2:]) < INTEGER_LIMIT
        and (has_layout or header.stop == 0)
        and (
            row_count <= header.capacity < header.slot_count if is_ring else header.slot_count == 0
        )
    ):
        raise FileError(
            "the header is corrupt: its fields are inconsistent or out of range: "
            f"capacity={header.capacity}, envs={header.envs}, slot_count={header.slot_count}, "
            f"layout_bytes={header.layout_bytes}, start={header.start}, stop={header.stop}, "
            f"intact_start={header.intact_start}, flushed_stop={header.flushed_stop}"
        )
    return header
