"""Row checksums in a buffer file, and recovery of the intact rows after a power loss.

A chunk is the rows of one write call. Its last 8 bytes are a trailer that contains its row count,
the id of its writer, and a hash. The hash is seeded with the serial number of the chunk's first
row, so a stale chunk from before the ring wrapped around also fails verification.
"""

import struct
from collections.abc import Callable
from typing import Any, Final, final

import xxhash

from .header import TRAILER_BYTES, Header
from .records import TILE_BYTES

_TRAILER: Final[Any] = struct.Struct("<HHI")
_pack_trailer: Final[Any] = _TRAILER.pack_into
_compute_hash: Final[Any] = xxhash.xxh3_64_intdigest


def _compute_checksum(data: Any, first_serial: int) -> Any:
    return _compute_hash(data, first_serial) & 0xFFFFFFFF


def write_trailer(chunk: Any, first_serial: int, row_count: int, writer_id: int) -> None:
    """Write the checksum trailer to the last 8 bytes of `chunk`.

    `chunk` is a writable memoryview of `row_count` rows.
    """
    offset = len(chunk) - TRAILER_BYTES
    checksum = _compute_checksum(chunk[:offset], first_serial)
    _pack_trailer(chunk, offset, row_count, writer_id, checksum)


@final
class Recovery:
    """Verifies the unflushed rows of a file. `slot_bytes` is a memoryview of the file's slots."""

    def __init__(self, header: Header, slot_bytes: Any, row_bytes: int) -> None:
        self.header = header
        self.slot_bytes = slot_bytes
        self.row_bytes = row_bytes

    def find_intact_range(self, is_cancelled: Callable[[], bool]) -> tuple[int, int]:
        """Return the serial numbers `(start, stop)` of the consecutive intact rows to keep.

        `is_cancelled` is polled after each megabyte. If it returns True, the result is invalid.
        """
        header = self.header
        scan_start = header.get_unverified_start()
        runs = self._find_intact_ranges(scan_start, is_cancelled)
        # The range must begin at `header.start` if that row was flushed, or if the buffer has no
        # capacity, in which case slot indices are relative to `header.start`.
        if scan_start > header.start or header.slot_count == 0:
            is_adjacent = len(runs) > 0 and runs[-1][0] == scan_start
            return header.start, runs[-1][1] if is_adjacent else scan_start
        longest_run = (header.start, header.start)
        for run in runs:
            if run[0] < header.flushed_stop <= run[1]:
                return run
            if run[1] - run[0] > longest_run[1] - longest_run[0]:
                longest_run = run
        return longest_run

    def _find_intact_ranges(
        self, start: int, is_cancelled: Callable[[], bool]
    ) -> list[tuple[int, int]]:
        """Return each run of consecutive intact rows, with the newest run first.

        Rows before serial number `start` are ignored.
        """
        runs: list[tuple[int, int]] = []
        stop = next_poll = self._get_mapped_stop()
        while stop > start:
            if stop <= next_poll:
                if is_cancelled():
                    break
                next_poll = stop - TILE_BYTES // self.row_bytes
            row_count = self._verify_chunk(stop)
            if row_count > 0:
                extends_run = len(runs) > 0 and runs[-1][0] == stop
                runs.append((max(stop - row_count, start), runs.pop()[1] if extends_run else stop))
            stop -= max(row_count, 1)
        return runs

    def _get_mapped_stop(self) -> int:
        """Return `header.stop`, reduced to exclude any rows past the end of the file.

        The header may have reached the disk before the file's new size did.
        """
        header, slot_count = self.header, len(self.slot_bytes) // self.row_bytes
        if header.slot_count == 0:
            return min(header.stop, header.start + slot_count)
        return header.stop if slot_count >= header.slot_count else min(header.stop, slot_count)

    def _verify_chunk(self, stop: int) -> int:
        """Verify the checksum of the chunk whose last row has serial number `stop - 1`.

        Return the chunk's row count, or 0 if the chunk is invalid.
        """
        header = self.header
        slot_stop = (stop - 1) % header.slot_count + 1 if header.slot_count else stop - header.start
        offset = slot_stop * self.row_bytes - TRAILER_BYTES
        trailer = _TRAILER.unpack_from(self.slot_bytes, offset)
        row_count: int = trailer[0]
        if not 0 < row_count <= slot_stop:
            return 0
        # An earlier writer may have used the same serial numbers for rows that were then dropped.
        if stop > header.writer_start and trailer[1] != header.writer_id:
            return 0
        data = self.slot_bytes[(slot_stop - row_count) * self.row_bytes : offset]
        return row_count if _compute_checksum(data, stop - row_count) == trailer[2] else 0
