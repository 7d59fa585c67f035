"""`Ring`, which tracks the rows that a buffer stores and orders writes to prevent torn rows.

Each row has a serial number, and the buffer contains the rows in `range(start, stop)`. A ring has
more slots than its capacity, so a new row is written to an unused slot, and becomes visible only
when `stop` is advanced past its serial number.
"""

import threading
from functools import partial
from typing import Any, Final

from ..aliases import PyTree
from ..backends.base import Backend
from ..core.kinds import is_node
from ..core.lifetime import keep_alive
from ..errors import LeafIndexError, StructureError
from .copying import convert_lazy_mappings
from .rebinding import Rebinding
from .records import TILE_BYTES, Records
from .samplers import RowSpan, Sampler
from .schema import Schema, infer_schema

_MAX_READ_ATTEMPTS: Final = 200


class Ring:
    """A buffer's rows in memory.

    `capacity` is 0 for an unbounded buffer, and `envs` is 0 if rows have no environment axis.
    `lock` guards every attribute, except that `schema` is also read without the lock.
    """

    def __init__(self, capacity: int, envs: int) -> None:
        self.capacity = capacity
        self.envs = envs
        self.records_per_row = max(envs, 1)
        self.slot_count = 0  # The number of row slots, or 0 in a buffer that grows.
        self.start = 0
        self.stop = 0
        # Rows with a lower serial number may have been overwritten.
        self.intact_start = 0
        self.rows_per_tile = 1
        self.records: Records | None = None
        # The schema of `records`. It is kept after a file is closed.
        self.schema: Schema | None = None
        self.create_lock()

    def create_lock(self) -> None:
        self.lock: Any = threading.RLock()
        # In compiled code, calling these bound methods is twice as fast as `with self.lock`.
        self.acquire_lock: Any = self.lock.acquire
        self.release_lock: Any = self.lock.release

    def get_row_count(self) -> int:
        with self.lock:
            self.refresh()
            return self.stop - self.start

    def append(self, row: PyTree) -> None:
        schema = self.schema
        if schema is None:
            return self._add_first_rows(row, None, is_batch=False)
        try:
            parts = schema.validate_row(row)
        except StructureError:
            if not self._replace_placeholder_classes(schema, row, Schema.validate_row):
                raise
            return self.append(row)
        self.acquire_lock()
        try:
            if (
                self.schema is not schema
            ):  # Another thread has called `_replace_placeholder_classes`.
                return self.append(row)
            serial = self.stop
            self.store_row(serial, self._acquire_slots(serial, 1), parts)
            self._commit_rows(serial + 1)
        finally:
            self.release_lock()
        return None

    def extend(self, batch: PyTree, python_number_paths: list[Any] | None = None) -> None:
        """Append the rows of `batch`.

        For a saved state, `python_number_paths` has the paths of the arrays that were originally
        Python numbers. Otherwise it is None.
        """
        schema = self.schema
        if schema is None:
            if python_number_paths is None:
                _check_not_list_of_rows(batch)
            return self._add_first_rows(batch, python_number_paths, is_batch=True)
        try:
            arrays, row_count = schema.validate_batch(batch)
        except StructureError:
            if not self._replace_placeholder_classes(schema, batch, Schema.validate_batch):
                raise
            return self.extend(batch)
        with self.lock:
            if self.schema is not schema:
                return self.extend(batch)
            serial, row_index = self.stop, self.count_skippable_rows(row_count)
            self.reserve_slots(serial + row_count - row_index)
            while row_index < row_count:
                tile_length = min(row_count - row_index, self.rows_per_tile)
                if self.slot_count:  # A tile must not wrap around the end of the ring.
                    tile_length = min(tile_length, self.slot_count - serial % self.slot_count)
                slot = self._acquire_slots(serial, tile_length)
                self.store_rows(serial, slot, arrays, row_index, tile_length)
                serial, row_index = serial + tile_length, row_index + tile_length
            self._commit_rows(serial)
        return None

    def _add_first_rows(
        self, tree: PyTree, python_number_paths: list[Any] | None, *, is_batch: bool
    ) -> None:
        """Infer the schema from `tree`, unless another thread has set one, and add the rows."""
        tree = convert_lazy_mappings(tree)
        with self.lock:
            self.check_writable()
            if self.schema is None:
                schema = infer_schema(tree, is_batch, self.envs, python_number_paths)
                validate: Any = schema.validate_batch if is_batch else schema.validate_row
                validate(tree)  # An invalid tree must not set the schema.
                self.initialize_storage(schema)
            return self.extend(tree) if is_batch else self.append(tree)

    def _replace_placeholder_classes(self, schema: Schema, tree: PyTree, validate: Any) -> bool:
        """Replace the placeholder containers of a loaded `schema` with the classes of `tree`.

        Return whether any container was replaced. If `validate(new_schema, tree)` raises, the
        schema is unchanged.
        """
        if not schema.has_placeholder_classes:
            return False
        rebinding = Rebinding(schema, tree)
        if not rebinding.has_new_classes:
            return False
        new_schema = rebinding.create_schema()
        validate(new_schema, tree)
        with self.lock:
            self.check_writable()
            if self.schema is schema:
                self.set_records(
                    self.get_records().create_view(new_schema, rebinding.field_indices)
                )
        return True

    def _acquire_slots(self, serial: int, row_count: int) -> int:
        """Make slots available for `row_count` new rows, and return the index of the first slot.

        `serial` is the serial number of the first new row.
        """
        self.reserve_slots(serial + row_count)
        if self.slot_count == 0:
            return serial - self.start
        if serial + row_count - self.slot_count > self.intact_start:
            intact_start = serial + row_count - self.slot_count
            self.publish_range(
                max(self.start, intact_start, serial - self.capacity), serial, intact_start
            )
        return serial % self.slot_count

    def _commit_rows(self, stop: int) -> None:
        """Make the rows before serial number `stop` visible.

        The next slot is freed at the same time, so that `append` calls `publish_range` only once.
        """
        if self.slot_count == 0:
            self.publish_range(self.start, stop, self.intact_start)
        else:
            start = max(self.start, stop - self.capacity)
            self.publish_range(start, stop, max(self.intact_start, stop + 1 - self.slot_count))

    def clear(self) -> None:
        with self.lock:
            self.check_writable()
            self.publish_range(self.stop, self.stop, self.stop)
            if self.records is not None:
                self.records.release_objects()

    def read(
        self, sampler: Sampler, target: Backend | None, keep_numbers_in_numpy: bool = False
    ) -> PyTree:
        """Return the records that `sampler` selects. See `Schema.build_result` for the options."""
        with self.lock:
            records, arrays = self._gather_records(sampler)
        return records.schema.build_result(arrays, target, keep_numbers_in_numpy)

    def _gather_records(self, sampler: Sampler) -> tuple[Records, list[Any]]:
        """Copy the records that `sampler` selects, and retry if they were overwritten meanwhile.

        A writer in another process does not wait for readers.
        """
        skipped_row_count = 0
        for attempt in range(_MAX_READ_ATTEMPTS):
            self.refresh()
            first_serial = self.start + min(skipped_row_count, (self.stop - self.start) // 2)
            span = self._get_span(first_serial)
            positions = sampler.select_positions(span)
            arrays = span.records.gather(span.to_record_indices(positions))
            self.refresh()
            overwritten_count = self.intact_start - first_serial
            if (
                overwritten_count <= 0
                or positions.size == 0
                or positions.min() >= overwritten_count * self.records_per_row
            ):
                return span.records, arrays
            if attempt > 1 and sampler.can_skip_oldest_rows():
                skipped_row_count += 2 * overwritten_count
        raise TimeoutError(
            f"the writer overwrote the selected rows during each of {_MAX_READ_ATTEMPTS} read "
            "attempts; read fewer rows at a time"
        )

    def _get_span(self, first_serial: int) -> RowSpan:
        """Return the span of the rows from serial number `first_serial` to the newest row."""
        records = self.records
        if records is None:
            raise LeafIndexError("the buffer is empty, and has no structure until a row is added")
        slot = first_serial % self.slot_count if self.slot_count else first_serial - self.start
        row_count = self.stop - first_serial
        if self.slot_count and slot + row_count > self.slot_count:
            slot -= self.slot_count
        return RowSpan(
            records, first_serial, row_count, self.records_per_row, slot * self.records_per_row
        )

    def write(self, sampler: Sampler, value: PyTree) -> None:
        with self.lock:
            span = self._get_span(self.start)
            positions = sampler.select_positions(span)
            schema = span.records.schema
            try:
                arrays = schema.validate_selection(value, positions.shape)
            except StructureError:
                validate = partial(Schema.validate_selection, batch_shape=positions.shape)
                if not self._replace_placeholder_classes(schema, value, validate):
                    raise
                return self.write(sampler, value)
            span.records.scatter(span.to_record_indices(positions), arrays)
        return None

    def get_records(self) -> Records:
        assert self.records is not None
        return self.records

    def set_records(self, records: Records | None) -> None:
        previous_records, previous_schema = self.records, self.schema
        self.records = records
        if records is not None:
            self.schema = records.schema
        keep_alive(previous_records)
        keep_alive(previous_schema)

    def reset_after_fork(self) -> None:
        # Another thread of the parent may have held the lock during the fork.
        self.create_lock()

    # `FileRing` overrides the methods below.

    def check_writable(self) -> None:
        """Raise if rows cannot be added or cleared. A buffer in memory is always writable."""

    def count_skippable_rows(self, row_count: int) -> int:
        """Return how many rows at the start of a batch of `row_count` rows need not be written.

        The remaining rows of the same batch would evict them immediately.
        """
        return max(0, row_count - self.capacity) if self.capacity else 0

    def initialize_storage(self, schema: Schema) -> None:
        """Allocate the records for the first row, whose structure is `schema`."""
        slot_count = self.capacity + 1 if self.capacity else 0
        records = Records(schema, slot_count or 1)
        self.rows_per_tile = max(1, TILE_BYTES // (schema.record_bytes * self.records_per_row))
        self.slot_count = slot_count
        self.set_records(records)

    def reserve_slots(self, stop: int) -> None:
        """Grow the storage if necessary, to hold the rows before serial number `stop`."""
        if self.slot_count == 0 and stop - self.start > self.get_records().slot_count:
            old_records = self.get_records()
            records = Records(
                old_records.schema, max(stop - self.start, 2 * old_records.slot_count)
            )
            records.copy_from(old_records, self.stop - self.start)
            self.set_records(records)

    def store_row(self, serial: int, slot: int, parts: list[Any]) -> None:
        self.get_records().write_row(slot, parts)

    def store_rows(
        self, serial: int, slot: int, arrays: list[Any], first_row: int, row_count: int
    ) -> None:
        self.get_records().write_rows(slot, arrays, first_row, row_count)

    def publish_range(self, start: int, stop: int, intact_start: int) -> None:
        """Make the rows with serial numbers in `range(start, stop)` visible to readers.

        `intact_start` is the serial number of the oldest row that has not been overwritten.
        """
        self.intact_start = intact_start
        self.start = start
        self.stop = stop

    def refresh(self) -> None:
        """Load the changes that a writer in another process has made."""

    def flush(self) -> None:
        pass

    def close(self) -> None:
        pass


def _check_not_list_of_rows(batch: PyTree) -> None:
    """Raise StructureError if `batch` is a list of containers, as `list.extend` would take.

    Treating that list as one batch would turn the first axis of each row's arrays into rows.
    """
    is_list = type(batch) is list and len(batch) > 0
    if is_list and all(is_node(item) and type(item) is not list for item in batch):
        raise StructureError(
            "expected one tree whose leaves have a batch axis, got a list of trees of length "
            f"{len(batch)}; pass lw.stack(rows) if each item is a row, or a tuple if the list is "
            "one batch"
        )
