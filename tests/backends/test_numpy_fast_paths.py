"""Tests that each NumPy fast path matches NumPy for sizes below and above its thresholds."""

import numpy as np
import pytest

import leafwise as lw
from leafwise.backends.numpy import fast_paths
from leafwise.backends.numpy.backend import SMALL_STACK_BYTES
from leafwise.backends.numpy.fast_paths import (
    MASK_BLOCK_SIZE,
    MAX_SUM_ROW_SIZE,
    MAX_WHERE_ROW_SIZE,
    MIN_MASK_SIZE,
    MIN_SUM_ROW_COUNT,
    MIN_WHERE_ROW_SIZE,
    MIN_WHERE_SIZE,
)
from libraries import assert_same


def make_array(*shape):
    """Return small integers as float32, so that a sum is exact in any order."""
    return np.random.default_rng(0).integers(0, 100, shape).astype("float32")


@pytest.mark.parametrize(
    ("size", "run_length", "is_fast"),
    [
        (MIN_MASK_SIZE - 2, 1, False),
        (MIN_MASK_SIZE, 1, True),
        (MIN_MASK_SIZE, 7, True),
        (MIN_MASK_SIZE, 8, False),
        (MASK_BLOCK_SIZE, 3, True),
        (MASK_BLOCK_SIZE + 2, 3, True),
    ],
)
def test_masked_read_and_write_match_numpy(size, run_length, is_fast):
    array = make_array(size // 2, 2)
    mask = (np.arange(size) // run_length % 2 == 0).reshape(array.shape)
    assert fast_paths.is_scattered_mask((mask,), array) == is_fast
    assert_same(lw.getitem([array], mask), [array[mask]])
    for value in (-1.0, -array[mask]):
        expected = array.copy()
        expected[mask] = value
        assert_same(lw.setitem([array.copy()], mask, [value]), [expected])


@pytest.mark.parametrize(
    ("row_count", "row_size", "is_fast"),
    [
        (MIN_WHERE_SIZE // MIN_WHERE_ROW_SIZE - 1, MIN_WHERE_ROW_SIZE, False),
        (MIN_WHERE_SIZE // MIN_WHERE_ROW_SIZE, MIN_WHERE_ROW_SIZE, True),
        (MIN_WHERE_SIZE, MIN_WHERE_ROW_SIZE - 1, False),
        (2, MAX_WHERE_ROW_SIZE, True),
        (2, MAX_WHERE_ROW_SIZE + 1, False),
    ],
)
def test_where_by_row_matches_numpy(row_count, row_size, is_fast):
    x, condition = make_array(row_count, row_size), np.arange(row_count) % 3 == 0
    y = -x
    assert fast_paths.is_row_selection(condition[:, None], x, y) == is_fast
    assert_same(lw.where(condition, [x], [y]), [np.where(condition[:, None], x, y)])


@pytest.mark.parametrize("keepdim", [False, True])
@pytest.mark.parametrize(
    ("row_count", "row_size", "is_fast"),
    [
        (MIN_SUM_ROW_COUNT - 1, 3, False),
        (MIN_SUM_ROW_COUNT, 3, True),
        (2 * MIN_SUM_ROW_COUNT, 1, False),
        (MIN_SUM_ROW_COUNT, 2, True),
        (MIN_SUM_ROW_COUNT, MAX_SUM_ROW_SIZE, True),
        (MIN_SUM_ROW_COUNT, MAX_SUM_ROW_SIZE + 1, False),
    ],
)
def test_sum_of_rows_matches_numpy(row_count, row_size, is_fast, keepdim):
    array = make_array(row_count, row_size)
    assert fast_paths.is_short_row_sum(array, (0,)) == is_fast
    assert_same(lw.sum([array], 0, keepdim=keepdim), [array.sum(0, keepdims=keepdim)])


@pytest.mark.parametrize("nbytes", [SMALL_STACK_BYTES - 16, SMALL_STACK_BYTES])
@pytest.mark.parametrize("dim", [1, 2])
def test_stack_on_an_inner_axis_matches_numpy(nbytes, dim):
    arrays = list(make_array(2, 2, nbytes // 16))
    stacked = lw.stack(arrays, dim)
    assert_same(stacked, np.stack(arrays, dim))
    assert stacked.flags.c_contiguous
