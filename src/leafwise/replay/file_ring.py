"""`FileRing`, which stores a buffer's rows in a file for one writer and any number of readers."""

import io
import os
import threading
import time
import zlib
from typing import Any, Final, final

import numpy as np

from ..aliases import PyTree
from ..core.lifetime import keep_alive
from ..errors import FileError
from .checksums import Recovery, write_trailer
from .header import MAX_HEADER_BYTES, TRAILER_BYTES, Header, decode_header
from .layout import decode_layout, encode_layout
from .mapped_file import MappedFile
from .records import TILE_BYTES, Records
from .ring import Ring
from .samplers import Sampler
from .schema import Schema

# A ring has spare slots, so that an evicted row is not overwritten immediately and a reader has
# time to finish copying it.
_SPARE_BYTES: Final = 1 << 22
_MAX_SPARE_ROWS: Final = 4096
_MAX_HEADER_READS: Final = 100


@final
class FileRing(Ring):
    """A `Ring` whose records are in the file at `path`. `like` is as in `Buffer.open`.

    When an existing file is opened, its header overrides `capacity` and `envs`.
    """

    def __init__(self, path: str, capacity: int, envs: int, like: PyTree) -> None:
        super().__init__(capacity, envs)
        self.file = MappedFile(path)
        self.like = like
        self.header = Header(capacity, envs)
        self.header_data = b""  # The bytes that `header` was decoded from.
        # New rows are assembled in these staging records before they are written to the file.
        self.staging_records: Records | None = None
        # The number of slots that the file is known to contain.
        self.reserved_slot_count = 0

    def open(self, mode: str) -> None:
        """Open the file. `mode` is "x" to create it, "r+" to write, or "r" to read."""
        try:
            self.file.open(mode)
            if mode == "x":
                self.publish_range(0, 0, 0)
            self._load_header(is_opening=True)
            if mode != "r":
                self._start_writing()
        except BaseException:
            self.close_without_flush()
            if self.file.is_new:
                os.remove(self.file.path)
            raise

    def _start_writing(self) -> None:
        header = self.header
        if header.has_checksums():
            # Write the recovered range to the header now, because readers verify rows only when
            # they open the file, and trust every later header.
            if header.flushed_stop != header.stop or (header.dirty and header.stop > 0):
                self.flush()
            header.writer_id = int.from_bytes(os.urandom(2))
            header.writer_start = header.stop

    def refresh(self) -> None:
        self.file.check_size()
        if self.file.writer is None:
            self._load_header(is_opening=False)

    def _load_header(self, *, is_opening: bool) -> None:
        """Read the header, and map the rows if the header has changed."""
        try:
            if is_opening:
                self.file.remap()
            header, data = self._read_header()
            if header is self.header:
                return
            if header.layout_bytes > 0 or self.schema is not None:
                self._map_rows(header, is_opening=is_opening)
        except FileError as error:
            raise FileError(f"cannot read {self.file.path}: {error.args[0]}") from error.__cause__
        self.header, self.header_data = header, data
        self.capacity, self.slot_count = header.capacity, header.slot_count
        self.envs, self.records_per_row = header.envs, max(header.envs, 1)
        super().publish_range(header.start, header.stop, header.intact_start)

    def _read_header(self) -> tuple[Header, bytes]:
        for _ in range(_MAX_HEADER_READS if self.file.writer is None else 1):
            data = self._read_header_data()
            header = self.header if data == self.header_data else decode_header(data)
            if header is not None:
                return header, data[: header.header_bytes]
            time.sleep(0.002)
        raise FileError("the header is corrupt: checksum mismatch")

    def _read_header_data(self) -> bytes:
        _issue_memory_barrier()
        data: bytes = self.file.mapping[: len(self.header_data) or MAX_HEADER_BYTES]
        _issue_memory_barrier()
        return data

    def _map_rows(self, header: Header, *, is_opening: bool) -> None:
        schema = self.schema
        if schema is None:
            self.file.remap()
            layout = self.file.mapping[
                header.header_bytes : header.header_bytes + header.layout_bytes
            ]
            schema = decode_layout(layout, header, self.like)
        elif header.get_immutable_fields() != self.header.get_immutable_fields():
            raise FileError("the file was overwritten by another buffer; open the file again")
        elif self.reserved_slot_count >= _count_used_slots(header):
            return
        else:
            self.file.remap()
        records = self._map_records(schema, header)
        if is_opening and header.get_unverified_start() < header.stop:
            self._drop_corrupt_rows(header, records)
        if records.slot_count < _count_used_slots(header):
            raise FileError(
                f"the file is truncated: expected {_count_used_slots(header)} rows, "
                f"got {records.slot_count}"
            )
        self.reserved_slot_count = records.slot_count
        self.set_records(records)

    def _drop_corrupt_rows(self, header: Header, records: Records) -> None:
        """Narrow the range in `header` to the intact rows.

        Verification stops early if a live writer changes the header. That writer has already
        verified the rows, and the next `refresh` reads its header.
        """
        data = header.encode(header.start, header.stop, header.intact_start)

        def has_live_writer() -> bool:
            return not self._read_header_data().startswith(data)

        recovery = Recovery(
            header, records.byte_view, records.record_bytes * records.records_per_row
        )
        start, stop = recovery.find_intact_range(has_live_writer)
        header.start, header.stop, header.flushed_stop = start, stop, min(header.flushed_stop, stop)

    def _map_records(self, schema: Schema, header: Header) -> Records:
        row_bytes = schema.record_bytes * max(header.envs, 1)
        memory = np.frombuffer(self.file.mapping, np.uint8)[header.get_rows_offset() :]
        row_count = len(memory) // row_bytes
        row_count = min(row_count, header.slot_count or row_count)
        spare_slot_count = (
            header.slot_count - header.capacity if header.slot_count else _MAX_SPARE_ROWS
        )
        # Limit a chunk to half of the spare slots. The chunk that contains the oldest row is then
        # never partly overwritten, so its checksum can be verified.
        self.rows_per_tile = max(
            1, min(TILE_BYTES // row_bytes, min(spare_slot_count, _MAX_SPARE_ROWS) // 2)
        )
        return Records(schema, row_count, memory[: row_count * row_bytes])

    def check_writable(self) -> None:
        self.file.check_size()
        if self.file.writer is None:
            raise io.UnsupportedOperation(
                f"the Buffer for {self.file.path} is read-only; "
                'use Buffer.open(path, "r+") to open the file for writing'
            )

    def write(self, sampler: Sampler, value: PyTree) -> None:
        raise io.UnsupportedOperation(
            f"cannot assign to rows of a buffer file ({self.file.path}), because other processes "
            "may be reading the rows"
        )

    def count_skippable_rows(self, row_count: int) -> int:
        # Skipping rows would leave a gap in the sequence of rows. A concurrent reader would see the
        # gap, and it would remain in the file if the writer were killed.
        return 0

    def initialize_storage(self, schema: Schema) -> None:
        header = self.header.copy()
        if header.has_checksums():
            schema = Schema(
                schema.nodes, schema.fields, schema.record_bytes + TRAILER_BYTES, self.envs
            )
        layout = encode_layout(schema)
        spare_slot_count = min(
            max(2, _SPARE_BYTES // (schema.record_bytes * self.records_per_row)), _MAX_SPARE_ROWS
        )
        header.slot_count = self.capacity + spare_slot_count if self.capacity else 0
        header.layout_bytes, header.layout_crc = len(layout), zlib.crc32(layout)
        self.file.write(header.header_bytes, layout)
        self.file.remap()
        records = self._map_records(schema, header)
        self.file.write(0, header.encode(0, 0, 0))
        self.header, self.slot_count = header, header.slot_count
        self.set_records(records)

    def set_records(self, records: Records | None) -> None:
        staging_records = self.staging_records
        if staging_records is not None and (
            records is None or records.schema is not staging_records.schema
        ):
            self.staging_records = None
        super().set_records(records)
        keep_alive(staging_records)

    def reserve_slots(self, stop: int) -> None:
        """Extend the file to hold the rows before serial number `stop`.

        The file size doubles, so that remapping is rare. Unwritten slots use no disk space.
        """
        self.check_writable()
        if self.slot_count > 0:
            self._mark_dirty()
        slot_count = min(stop, self.slot_count) if self.slot_count else stop - self.start
        if slot_count > self.reserved_slot_count:
            schema = self.get_records().schema
            new_slot_count = max(slot_count, 2 * self.reserved_slot_count)
            new_slot_count = min(new_slot_count, self.slot_count or new_slot_count)
            file_bytes = (
                self.header.get_rows_offset()
                + new_slot_count * schema.record_bytes * self.records_per_row
            )
            self.file.write(file_bytes - 1, b"\0")
            self.file.remap()
            self.set_records(self._map_records(schema, self.header))
            self.reserved_slot_count = self.get_records().slot_count

    def clear(self) -> None:
        with self.lock:
            self.check_writable()
            self._mark_dirty()
            super().clear()

    def _mark_dirty(self) -> None:
        """Sync the `dirty` flag to disk before the first flushed row is overwritten.

        The kernel writes pages back in any order, so without a sync the rows could reach the disk
        before the header does.
        """
        if not self.header.dirty:
            header = self.header.copy()
            header.dirty = 1
            self.file.write(0, header.encode(self.start, self.stop, self.intact_start))
            self.file.sync()
            self.header = header

    def _get_staging_records(self) -> Records:
        staging_records = self.staging_records
        if staging_records is None:
            staging_records = self.staging_records = Records(
                self.get_records().schema, self.rows_per_tile
            )
        return staging_records

    def store_row(self, serial: int, slot: int, parts: list[Any]) -> None:
        self._get_staging_records().write_row(0, parts)
        self._write_staged_rows(serial, slot, 1)

    def store_rows(
        self, serial: int, slot: int, arrays: list[Any], first_row: int, row_count: int
    ) -> None:
        self._get_staging_records().write_rows(0, arrays, first_row, row_count)
        self._write_staged_rows(serial, slot, row_count)

    def _write_staged_rows(self, serial: int, slot: int, row_count: int) -> None:
        staging_records, header = self._get_staging_records(), self.header
        row_bytes = staging_records.record_bytes * self.records_per_row
        chunk = staging_records.byte_view[: row_count * row_bytes]
        if header.has_checksums():
            write_trailer(chunk, serial, row_count, header.writer_id)
        self.file.write(header.get_rows_offset() + slot * row_bytes, chunk)

    def publish_range(self, start: int, stop: int, intact_start: int) -> None:
        self.file.write(0, self.header.encode(start, stop, intact_start))
        super().publish_range(start, stop, intact_start)

    def flush(self) -> None:
        with self.lock:
            self.file.check_size()
            if self.file.writer is not None:
                self.file.sync()
                header = self.header
                if header.has_checksums():
                    # The header needs no sync: if this write is lost, recovery verifies the rows'
                    # checksums.
                    header.flushed_stop, header.dirty = self.stop, 0
                    self.publish_range(self.start, self.stop, self.intact_start)

    def close(self) -> None:
        with self.lock:
            try:
                if self.file.writer is not None:
                    self.flush()
            finally:
                self.close_without_flush()

    def close_without_flush(self) -> None:
        """Close the file without flushing it."""
        self.set_records(None)
        self.file.close()

    def reset_after_fork(self) -> None:
        super().reset_after_fork()
        self.file.close_writer()


def _count_used_slots(header: Header) -> int:
    return min(header.stop, header.slot_count) if header.slot_count else header.stop - header.start


def _issue_memory_barrier() -> None:
    """Prevent reordering of reads from the mapping, which ARM processors would otherwise allow.

    Locks are the only memory barrier that Python offers.
    """
    lock = threading.Lock()
    lock.acquire()
    lock.release()
    lock.acquire()
