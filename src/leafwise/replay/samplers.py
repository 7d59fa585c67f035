"""Samplers, which select the records of a read: by index, uniformly, or as windows.

A position is the index of a record counted from the oldest stored record. A row has one record per
environment.
"""

import sys
from typing import Any, Final, final

import numpy as np

from ..aliases import Selector
from ..backends.dtypes import BOOL
from ..backends.indices import Indices
from ..backends.numpy.backend import NUMPY
from ..backends.registry import get_backend_by_name, get_library_backend
from ..core.node_lists import get_leaf_path
from ..engine.random import resolve_generator
from ..errors import LeafError, LeafIndexError
from ..ops.index.keys import Key
from ..ops.index.selection import FULL_SLICE, make_too_many_indices_error
from .records import Records

_arange: Final[Any] = np.arange
_ndarray: Final[Any] = np.ndarray
_INDEX_DTYPE: Final[Any] = np.dtype(np.intp)
_MAX_FLAGS_PER_PASS: Final = 1 << 18  # Bounds the memory used to check end flags.
# MLX is omitted, because its backend can detect tracing only by inspecting a traced array.
_TRACING_LIBRARIES: Final = ["jax", "torch"]
_MODULES: Final[dict[str, Any]] = sys.modules


@final
class RowSpan:
    """The rows that a buffer currently stores.

    Adding `record_offset` to a position gives the index in `records`. If the rows wrap around the
    end of the ring, the indices of the rows before the wrap are negative.
    """

    def __init__(
        self, records: Records, start: int, row_count: int, records_per_row: int, record_offset: int
    ) -> None:
        self.records = records
        self.start = start  # The serial number of the oldest row.
        self.row_count = row_count
        self.records_per_row = records_per_row
        self.record_offset = record_offset

    def to_record_indices(self, positions: Any) -> Any:
        return positions if self.record_offset == 0 else np.asarray(positions + self.record_offset)


class Sampler:
    """Selects records from a `RowSpan`."""

    def select_positions(self, span: RowSpan) -> Any:
        """Return an integer array of positions, whose shape is the batch shape of the result."""
        raise NotImplementedError

    def can_skip_oldest_rows(self) -> bool:
        """Return whether a retry may omit the oldest rows if a writer keeps overwriting them."""
        return True


@final
class IndexSampler(Sampler):
    """Selects by a NumPy index, in which axis 0 is the rows and axis 1 is the environments."""

    def __init__(self, key: Any) -> None:
        if isinstance(key, str):
            raise TypeError(
                f"a Buffer is indexed by rows, not by the key {key!r}; use buffer[:][{key!r}]"
            )
        self.key = Key(key)
        if self.key.traced_backend is not None:
            raise LeafIndexError(
                f"a Buffer index must not be traced, got a traced {self.key.traced_backend.name} "
                "array; index the buffer outside the traced function"
            )
        if self.key.count_axes_used() < 0:
            ellipsis_index = [item is Ellipsis for item in self.key.items].index(True)
            raise LeafIndexError(
                "an ellipsis must be the last component of a Buffer index, but it is component "
                f"{ellipsis_index + 1} of {len(self.key.items)}"
            )

    def can_skip_oldest_rows(self) -> bool:
        return self.key.raw_index == FULL_SLICE if type(self.key.raw_index) is slice else False

    def select_positions(self, span: RowSpan) -> Any:
        items, env_shape = self.key.items, span.records.schema.env_shape
        shape = (span.row_count, *env_shape)
        if self.key.count_axes_used() > len(shape):
            raise make_too_many_indices_error(shape)
        if len(items) > 0 and items[-1] is Ellipsis:
            items = items[:-1]
        if len(items) > 0 and all(_is_integer_index(item) for item in items):
            positions = _normalize_index(items[0], span.row_count, 0)
            if len(items) > 1:
                env_indices = _normalize_index(items[1], span.records_per_row, 1)
                positions = positions * span.records_per_row + env_indices
            if len(items) == len(shape):
                return np.asarray(positions)
            return _get_record_positions(positions, span)
        rows, items = _select_rows(items, span.row_count)
        return np.asarray((_get_record_positions(rows, span) if env_shape else rows)[items])


def _select_rows(items: tuple[Any, ...], row_count: int) -> tuple[Any, tuple[Any, ...]]:
    """Return the rows that the NumPy index `items` selects, and an index relative to those rows.

    Applying the returned index to the returned rows is equivalent to applying `items` to all rows.
    The time is O(`row_count`) only for a mask, or if no item indexes the row axis.
    """
    for item_index, item in enumerate(items):
        if type(item) is slice:
            rows = _arange(*item.indices(row_count))
            new_item: Any = FULL_SLICE
        elif _is_integer_index(item):
            rows = _normalize_index(item, row_count, 0)
            new_item = 0 if type(item) is int else _arange(rows.size).reshape(rows.shape)
        elif item is None or item.ndim == 0:  # None, True and False add an axis.
            continue
        else:
            break
        return rows.reshape(-1), (*items[:item_index], new_item, *items[item_index + 1 :])
    return _arange(row_count), items


def _is_integer_index(item: Any) -> bool:
    return type(item) is int or (type(item) is _ndarray and item.dtype.kind == "i")


def _normalize_index(item: Any, length: int, axis: int) -> Any:
    """Check that `item` is in bounds for `length`, and return it as non-negative indices."""
    indices = np.asarray(item)
    Indices(indices).check_bounds(length, axis)
    return np.asarray(indices % max(length, 1))


def _get_record_positions(rows: Any, span: RowSpan) -> Any:
    """Return the positions of all records of `rows`, with a new last axis for the environments."""
    return rows[..., None] * span.records_per_row + _arange(span.records_per_row)


def create_random_source(rng: Any) -> Any:
    """Return a function that takes a count and returns that many uniform floats in [0, 1)."""
    if type(rng) is not int and not isinstance(rng, np.integer):
        _check_not_tracing()
    if rng is None:
        return np.random.random
    if hasattr(rng, "standard_normal"):  # A NumPy `Generator` or `RandomState`.
        return rng.random
    is_seed = (get_library_backend(rng) or NUMPY) is NUMPY and rng is not True
    return np.random.default_rng(rng if is_seed else resolve_generator(rng).draw_seed()).random


def _check_not_tracing() -> None:
    """Raise LeafError during tracing, which would record the first sample as a constant."""
    for name in _TRACING_LIBRARIES:
        if _MODULES.get(name) is not None and get_backend_by_name(name).is_tracing(None):
            raise LeafError(
                f"this call is being traced by {name}, so every later call would get the same "
                "rows; sample outside the traced function and pass the batch as an argument"
            )


def _sample_integers(random_source: Any, count: int, limit: int) -> Any:
    """Return `count` uniform integers in [0, `limit`), faster than `Generator.integers`.

    A float in [0, 1) times `limit` never rounds up to `limit`. The relative bias is at most
    `limit / 2**53`.
    """
    floats = random_source(count)
    floats *= float(limit)
    return floats.astype(_INDEX_DTYPE)


@final
class UniformSampler(Sampler):
    """Selects `count` records uniformly, with replacement."""

    def __init__(self, count: int, random_source: Any) -> None:
        self.count = count
        self.random_source = random_source

    def select_positions(self, span: RowSpan) -> Any:
        if span.row_count == 0:
            raise LeafIndexError("cannot sample from an empty buffer")
        return _sample_integers(
            self.random_source, self.count, span.row_count * span.records_per_row
        )


@final
class WindowSampler(Sampler):
    """Selects `count` windows of `window_length` consecutive rows of one environment.

    Only the last row of a window may have a flag set in the leaves that `ends` selects.
    """

    def __init__(self, count: int, random_source: Any, window_length: int, ends: Selector) -> None:
        self.count = count
        self.random_source = random_source
        self.window_length = window_length
        self.ends = ends

    def select_positions(self, span: RowSpan) -> Any:
        field_indices = (
            [] if self.ends is None else span.records.schema.select_episode_end_fields(self.ends)
        )
        for field_index in field_indices:
            _check_end_flags(span, field_index)
        start_count = (span.row_count - self.window_length + 1) * span.records_per_row
        if start_count <= 0:
            raise LeafIndexError(
                f"window={self.window_length} exceeds the {span.row_count} rows in the buffer"
            )
        row_offsets = _arange(0, self.window_length * span.records_per_row, span.records_per_row)
        if len(field_indices) == 0 or self.window_length == 1:
            starts = _sample_integers(self.random_source, self.count, start_count)
        else:
            columns = [span.records.columns[field_index] for field_index in field_indices]
            starts = self._sample_valid_starts(span, columns, start_count, row_offsets)
        return starts[:, None] + row_offsets

    def _sample_valid_starts(
        self, span: RowSpan, columns: list[Any], start_count: int, row_offsets: Any
    ) -> Any:
        """Return the start positions of `count` valid windows, by rejection sampling.

        If rejection sampling would read more flags than the buffer has, sample from the list of all
        valid windows instead.
        """
        flag_offsets = (row_offsets[:-1] + span.record_offset)[:, None]
        batches: list[Any] = []
        remaining_count, candidate_total, valid_total = self.count, 0, 0
        while remaining_count > 0:
            # Add a margin to `remaining_count`, and divide by the acceptance rate so far.
            target_count = remaining_count + remaining_count // 8 + 4
            candidate_count = target_count * (candidate_total + 1) // (valid_total + 1)
            flag_count = (candidate_total + candidate_count) * self.window_length
            if flag_count > span.row_count * span.records_per_row:
                valid_starts = self._list_valid_starts(span, columns)
                choices = _sample_integers(self.random_source, remaining_count, len(valid_starts))
                batches.append(valid_starts[choices])
                break
            candidate_count = min(candidate_count, _MAX_FLAGS_PER_PASS // self.window_length + 1)
            candidates = _sample_integers(self.random_source, candidate_count, start_count)
            accepted = candidates[~_read_end_flags(columns, flag_offsets + candidates).any(0)]
            batches.append(accepted[:remaining_count])
            remaining_count -= len(accepted)
            candidate_total += len(candidates)
            valid_total += len(accepted)
        return batches[0] if len(batches) == 1 else np.concatenate(batches)

    def _list_valid_starts(self, span: RowSpan, columns: list[Any]) -> Any:
        """Return the start positions of all valid windows."""
        record_indices = _arange(
            span.record_offset, span.record_offset + span.row_count * span.records_per_row
        )
        # The number of episode ends before each row.
        end_counts = np.zeros((span.row_count + 1, span.records_per_row), _INDEX_DTYPE)
        end_flags = _read_end_flags(columns, record_indices).reshape(-1, span.records_per_row)
        end_flags.cumsum(0, out=end_counts[1:])
        valid_starts = np.flatnonzero(
            end_counts[: -self.window_length] == end_counts[self.window_length - 1 : -1]
        )
        if len(valid_starts) == 0:
            raise LeafIndexError(
                f"no episode in the buffer is long enough for window={self.window_length} "
                f"({span.row_count} rows are stored); use a shorter window or add more rows"
            )
        return valid_starts


def _check_end_flags(span: RowSpan, field_index: int) -> None:
    """Raise LeafError if the field at `field_index` has a value other than 0 and 1.

    `Records.validated_flag_stops` records the progress, so that each row is checked only once.
    """
    records = span.records
    field = records.schema.get_bytes_field(field_index)
    first_row = max(records.validated_flag_stops.get(field_index, 0) - span.start, 0)
    if field.dtype.category == BOOL or first_row == span.row_count:
        return
    one, stop = (
        field.get_stored_true_flag(),
        span.row_count * span.records_per_row + span.record_offset,
    )
    first_record = first_row * span.records_per_row + span.record_offset
    for start in range(first_record, stop, _MAX_FLAGS_PER_PASS):
        indices = _arange(start, min(start + _MAX_FLAGS_PER_PASS, stop))
        values = records.columns[field_index][indices]
        if not ((values == 0) | (values == one)).all():
            raise LeafError(
                f"ends= flags must be 0 or 1, but this {field.dtype.name} leaf has other values; "
                "instead of episode ids, store a flag that is true in the last row of each episode",
                get_leaf_path(records.schema.nodes, field_index),
            )
    records.validated_flag_stops[field_index] = span.start + span.row_count


def _read_end_flags(columns: list[Any], indices: Any) -> Any:
    """Return one bool per record in `indices`, which is True if any of `columns` is set there."""
    flags: Any = None
    for column in columns:
        column_flags = column[indices].astype(bool, copy=False)
        column_flags = column_flags if column.ndim == 1 else column_flags.reshape(indices.shape)
        flags = column_flags if flags is None else flags | column_flags
    return flags
