"""`Records`, the storage of a buffer's rows as fixed-size byte records.

The leaves of a row are adjacent in memory, so sampling a row touches few cache lines.
"""

import struct
from typing import Any, Final, final

import numpy as np

from ..aliases import Shape
from .fields import BytesField, ObjectField
from .schema import Schema

_ndarray: Final[Any] = np.ndarray
_empty: Final[Any] = np.empty
# The minimum record count for a copy through `item_columns`. For fewer records, creating a view of
# the source array takes longer than the faster copy saves.
_MIN_RECORDS_FOR_ITEM_COPY: Final = 64
# Records are processed in tiles of this size, so that they stay in the CPU cache while each leaf is
# copied.
TILE_BYTES: Final = 1 << 20


@final
class Records:
    """Storage for `slot_count` rows in `memory`, which is allocated if it is None.

    Three lists hold one view per field, or None for a constant field. In `columns`, the first axis
    is the records. In `columns_by_row`, it is the rows, followed by any environment axis. In
    `item_columns`, each record's value is a single element.

    The prefix of a record is its leading bytes, which contain all the small fields.
    """

    def __init__(self, schema: Schema, slot_count: int, memory: Any = None) -> None:
        self.schema = schema
        self.slot_count = slot_count
        self.record_bytes = schema.record_bytes
        self.records_per_row: int = schema.env_shape[0] if schema.env_shape else 1
        record_count = slot_count * self.records_per_row
        memory = np.zeros(record_count * self.record_bytes, np.uint8) if memory is None else memory
        self.memory = memory
        self.byte_view: Any = memoryview(memory)
        self.columns = [self._create_column(field, memory, record_count) for field in schema.fields]
        self.columns_by_row: list[Any] = [
            None
            if column is None
            else column.reshape((slot_count, *schema.env_shape, *column.shape[1:]))
            for column in self.columns
        ]
        self.item_columns = self.columns.copy()
        for index, field in enumerate(schema.fields):
            if isinstance(field, BytesField) and field.value_bytes > 0 and record_count > 0:
                self.item_columns[index] = _create_item_view(
                    field, memory, record_count, self.record_bytes
                )
        stored_indices = self.stored_indices = [
            index for index, column in enumerate(self.columns) if column is not None
        ]
        self.unpacked_indices = [
            index
            for index in stored_indices
            if schema.fields[index].part_index >= schema.struct_argument_count
        ]
        small_indices = set(schema.small_indices)
        self.large_indices = [index for index in stored_indices if index not in small_indices]
        codes, prefix_end = ["="], 0
        for index in schema.small_indices:
            field = schema.get_bytes_field(index)
            codes.append(f"{field.offset - prefix_end}x{field.struct_code}")
            prefix_end = field.offset + field.value_bytes
        struct_format = "".join(codes)
        self.pack_into: Any = (
            struct.Struct(struct_format).pack_into if prefix_end and not schema.env_shape else None
        )
        # `take` is the fastest gather, but it first copies a strided array entirely. `take` is
        # therefore used only if the prefix is the whole record.
        self.is_all_small = all(
            isinstance(schema.fields[index], ObjectField) for index in self.large_indices
        )
        self.prefix_bytes = self.record_bytes if self.is_all_small else max(prefix_end, 1)
        self.prefixes = _ndarray(
            (record_count,), f"V{self.prefix_bytes}", memory, 0, (self.record_bytes,)
        )
        self.idle_tiles: list[_Tile] = []
        # Maps a field index to a serial number. In earlier rows, that field is known to be 0 or 1.
        self.validated_flag_stops: dict[int, int] = {}

    def create_view(self, schema: Schema, field_indices: list[int]) -> "Records":
        """Return a view of these rows with the fields of `schema`.

        Field `i` of `schema` is field `field_indices[i]` of `self.schema`.
        """
        records = Records(schema, self.slot_count, self.memory)
        for index, source_index in enumerate(field_indices):
            if isinstance(schema.fields[index], ObjectField):
                records.columns[index] = records.item_columns[index] = self.columns[source_index]
                records.columns_by_row[index] = self.columns_by_row[source_index]
        return records

    def _create_column(self, field: Any, memory: Any, record_count: int) -> Any:
        shape = (record_count, *field.shape)
        if not isinstance(field, BytesField):
            return _empty(shape, object) if isinstance(field, ObjectField) else None
        if record_count == 0 or field.value_bytes == 0:
            return _empty(shape, field.storage_dtype)
        strides = [field.value_bytes]
        for length in field.shape:
            strides.append(strides[-1] // length)
        return _ndarray(
            shape, field.storage_dtype, memory, field.offset, (self.record_bytes, *strides[1:])
        )

    def write_row(self, slot: int, parts: list[Any]) -> None:
        """Write one row to `slot`. `parts` is the result of `Schema.validate_row`."""
        pack_into, argument_count = self.pack_into, self.schema.struct_argument_count
        if pack_into is not None:
            arguments = parts if len(parts) == argument_count else parts[:argument_count]
            arguments[0], arguments[1] = self.byte_view, slot * self.record_bytes
            pack_into(*arguments)
        for index in self.unpacked_indices:
            column, part = self.columns_by_row[index], parts[self.schema.fields[index].part_index]
            if self.records_per_row >= _MIN_RECORDS_FOR_ITEM_COPY:
                self._write_column(index, slot, 1, part)
            elif part.ndim:
                column[slot] = part
            else:  # Without `...`, an object array would store the 0-d array itself.
                column[slot, ...] = part

    def write_rows(self, slot: int, arrays: list[Any], first_row: int, row_count: int) -> None:
        """Copy `row_count` rows of `arrays` to consecutive slots that begin at `slot`.

        `first_row` is the index in `arrays` of the first row to copy.
        """
        rows = slice(first_row, first_row + row_count)
        for index in self.stored_indices:
            array = arrays[index]
            self._write_column(index, slot, row_count, array[rows] if array.ndim else array)

    def _write_column(self, index: int, slot: int, row_count: int, array: Any) -> None:
        items, record_count = self.item_columns[index], row_count * self.records_per_row
        if (
            record_count >= _MIN_RECORDS_FOR_ITEM_COPY
            and items.ndim < self.columns[index].ndim
            and array.flags.c_contiguous
        ):
            first_record = slot * self.records_per_row
            items[first_record : first_record + record_count] = _ndarray(
                (record_count,), items.dtype, array
            )
        else:
            self.columns_by_row[index][slot : slot + row_count] = array

    def scatter(self, indices: Any, arrays: list[Any]) -> None:
        """Overwrite the records at `indices` with `arrays`, which has one array per field."""
        flat_indices = indices.reshape(-1)
        self.validated_flag_stops.clear()
        for index in self.stored_indices:
            column, array = self.columns[index], arrays[index]
            column[flat_indices] = (
                array.reshape((len(flat_indices), *column.shape[1:])) if array.ndim else array[None]
            )

    def copy_from(self, other: "Records", row_count: int) -> None:
        byte_count = row_count * self.records_per_row * self.record_bytes
        self.byte_view[:byte_count] = other.byte_view[:byte_count]
        for index in self.stored_indices:
            if isinstance(self.schema.fields[index], ObjectField):
                self.columns_by_row[index][:row_count] = other.columns_by_row[index][:row_count]

    def release_objects(self) -> None:
        for index in self.stored_indices:
            if isinstance(self.schema.fields[index], ObjectField):
                self.columns[index].fill(None)

    def gather(self, indices: Any) -> list[Any]:
        """Return a new contiguous array per field with the records at `indices`.

        The caller must ensure that `indices` are in range.
        """
        batch_shape: Shape = indices.shape
        flat_indices = indices if len(batch_shape) == 1 else indices.reshape(-1)
        arrays: list[Any] = [None] * len(self.columns)
        small_indices = self.schema.small_indices
        for small_index, items in enumerate(
            self._gather_small_fields(flat_indices) if len(small_indices) > 0 else []
        ):
            arrays[small_indices[small_index]] = items
        for index in self.large_indices:
            arrays[index] = self.item_columns[index][flat_indices]
        for index in self.stored_indices:
            field = self.schema.fields[index]
            if isinstance(field, BytesField) and field.item_dtype is not field.storage_dtype:
                arrays[index] = _ndarray(
                    batch_shape + field.shape, field.storage_dtype, arrays[index]
                )
            elif len(batch_shape) != 1:
                arrays[index] = arrays[index].reshape(batch_shape + field.shape)
        return arrays

    def _gather_small_fields(self, indices: Any) -> list[Any]:
        """Return one array for each small field, with the values of the records at `indices`.

        The leading bytes of the records are first copied to a scratch array. Each field is then
        copied from that array.
        """
        record_count = len(indices)
        tile_length = max(1, min(record_count, TILE_BYTES // self.prefix_bytes))
        # Remove the tile from `idle_tiles`, because a signal handler may start another read.
        tile = self.idle_tiles.pop() if len(self.idle_tiles) > 0 else None
        if tile is None or tile.record_count != tile_length:
            tile = _Tile(self.schema, tile_length, self.prefix_bytes)
        if record_count == tile_length:
            self._fill_tile(indices, tile)
            results = [leaf.copy() for leaf in tile.leaves]
        else:
            results = [_empty(record_count, leaf.dtype) for leaf in tile.leaves]
            for start in range(0, record_count, tile_length):
                tile_range = slice(start, start + tile_length)
                self._fill_tile(indices[tile_range], tile)
                for index, leaf in enumerate(tile.leaves):
                    results[index][tile_range] = (
                        leaf
                        if start + tile_length <= record_count
                        else leaf[: record_count - start]
                    )
        self.idle_tiles = [tile]
        return results

    def _fill_tile(self, indices: Any, tile: "_Tile") -> None:
        prefixes = (
            tile.prefixes if len(indices) == tile.record_count else tile.prefixes[: len(indices)]
        )
        if self.is_all_small:
            # With the default mode="raise", `take` would copy through a temporary array.
            self.prefixes.take(indices, 0, prefixes, "wrap")
        else:
            prefixes[...] = self.prefixes[indices]


@final
class _Tile:
    """Scratch space for the prefixes of `record_count` records, with a view per small field."""

    def __init__(self, schema: Schema, record_count: int, prefix_bytes: int) -> None:
        self.record_count = record_count
        self.prefixes = _empty(record_count, f"V{prefix_bytes}")
        self.leaves = [
            _create_item_view(
                schema.get_bytes_field(index), self.prefixes, record_count, prefix_bytes
            )
            for index in schema.small_indices
        ]


def _create_item_view(field: BytesField, memory: Any, record_count: int, stride_bytes: int) -> Any:
    """Return a view of `field` in `memory` that has one element per record."""
    return _ndarray((record_count,), field.item_dtype, memory, field.offset, (stride_bytes,))
