"""Faster equivalents of three slow NumPy loops: boolean masks, `where` by row, and sums of rows.

Each fast path has a predicate that tests whether the path is valid and faster for its inputs.
"""

from collections.abc import Iterator
from typing import Any, Final

import numpy as np

from ..aliases import IndexKey, NumpyArray

_ndarray: Final[Any] = np.ndarray

MIN_MASK_SIZE: Final = 1 << 13
MASK_SAMPLE_SIZE: Final = 1 << 10
MASK_BLOCK_SIZE: Final = 1 << 15

MIN_WHERE_SIZE: Final = 2048
MIN_WHERE_ROW_SIZE: Final = 8
MAX_WHERE_ROW_SIZE: Final = 1 << 20

MIN_SUM_ROW_COUNT: Final = 256
MAX_SUM_ROW_SIZE: Final = 128
_MAX_EINSUM_NDIM: Final = 52


def is_scattered_mask(key: IndexKey, array: NumpyArray) -> bool:
    """Return whether `key` is a large boolean mask that often alternates between True and False.

    NumPy branches on each element of a mask, so a scattered mask is several times slower than the
    equivalent index array. The alternation rate is estimated from the middle of the mask.
    """
    if len(key) != 1 or type(key[0]) is not _ndarray or type(array) is not _ndarray:
        return False
    mask = key[0]
    size: int = mask.size
    if size < MIN_MASK_SIZE or mask.dtype.kind != "b" or mask.shape != array.shape:
        return False
    if not (mask.flags.c_contiguous and array.flags.c_contiguous):
        return False
    sample = mask.reshape(-1)[size // 2 : size // 2 + MASK_SAMPLE_SIZE]
    return bool(np.count_nonzero(sample[1:] != sample[:-1]) > MASK_SAMPLE_SIZE // 8)


def read_masked_elements(array: NumpyArray, mask: NumpyArray) -> NumpyArray:
    """Return `array[mask]`."""
    result = np.empty(np.count_nonzero(mask), array.dtype)
    for block, indices, result_slice in _iterate_mask_blocks(array, mask):
        # Avoid `mode="raise"`, which writes to a temporary buffer first.
        block.take(indices, 0, result[result_slice], "wrap")
    return result


def write_masked_elements(array: NumpyArray, mask: NumpyArray, value: Any) -> None:
    """Set `array[mask] = value`. `value` has one element, or one per true element of `mask`."""
    is_scalar = getattr(value, "size", 1) == 1
    for block, indices, value_slice in _iterate_mask_blocks(array, mask):
        block[indices] = value if is_scalar else value[value_slice]


def _iterate_mask_blocks(
    array: NumpyArray, mask: NumpyArray
) -> Iterator[tuple[NumpyArray, NumpyArray, slice]]:
    """Yield `(block, indices, result_slice)` for consecutive blocks of `array`.

    `indices` locates the elements of the block that `mask` selects. `result_slice` locates the same
    elements in `array[mask]`. Using blocks limits the peak memory, because the indices for the
    whole mask could be larger than `array[mask]`.
    """
    flat_array, flat_mask = array.reshape(-1), mask.reshape(-1)
    offset = 0
    for start in range(0, len(flat_mask), MASK_BLOCK_SIZE):
        stop = start + MASK_BLOCK_SIZE
        indices = flat_mask[start:stop].nonzero()[0]
        yield flat_array[start:stop], indices, slice(offset, offset + len(indices))
        offset += len(indices)


def is_row_selection(condition: NumpyArray, x: Any, y: Any) -> bool:
    """Return whether the arrays are large and `condition` selects whole rows of `x` or `y`."""
    if type(x) is not _ndarray or type(y) is not _ndarray:
        return False
    if x.size < MIN_WHERE_SIZE or x.shape != y.shape:
        return False
    return bool(
        condition.ndim == x.ndim
        and condition.shape[-1] == 1
        and MIN_WHERE_ROW_SIZE <= x.shape[-1] <= MAX_WHERE_ROW_SIZE
        and x.dtype is y.dtype
        and x.dtype.isnative
        and x.dtype.kind in "biufc"
        and x.flags.c_contiguous
        and y.flags.c_contiguous
        and condition.flags.c_contiguous
    )


def select_rows(condition: NumpyArray, x: NumpyArray, y: NumpyArray) -> NumpyArray:
    """Return `np.where(condition, x, y)`, copying whole rows instead of single elements."""
    row_dtype = np.dtype((np.void, x.shape[-1] * x.itemsize))
    return np.where(condition, x.view(row_dtype), y.view(row_dtype)).view(x.dtype)


def is_short_row_sum(array: NumpyArray, axes: tuple[int, ...] | None) -> bool:
    """Return whether `sum_rows` is faster than `np.sum` for `array` and `axes`.

    It is faster if the sum reduces many short rows of floats.
    """
    if axes is None or array.size < 2 * MIN_SUM_ROW_COUNT:
        return False
    shape: tuple[int, ...] = array.shape
    row_size = 1
    for axis in range(max(axes) + 1, len(shape)):
        row_size *= shape[axis]
    if not 1 < row_size <= MAX_SUM_ROW_SIZE or array.size < MIN_SUM_ROW_COUNT * row_size:
        return False
    if len(shape) > _MAX_EINSUM_NDIM:
        return False
    return bool(array.flags.c_contiguous and array.dtype.char in "fd" and array.dtype.isnative)


def sum_rows(array: NumpyArray, axes: tuple[int, ...], keepdims: bool) -> NumpyArray:
    """Sum `array` over `axes` with `einsum`, which has less overhead per row than `np.sum`."""
    shape: tuple[int, ...] = array.shape
    all_axes = list(range(len(shape)))
    total = np.einsum(array, all_axes, [axis for axis in all_axes if axis not in axes])
    if keepdims:
        return total.reshape([1 if axis in axes else shape[axis] for axis in all_axes])
    return total
