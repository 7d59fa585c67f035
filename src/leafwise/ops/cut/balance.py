"""Partitions weighted rows into consecutive pieces, minimizing the maximum piece weight.

This implements `chunk(weights=...)`. The functions work on `prefix_sums`, where `prefix_sums[i]` is
the total weight of the rows before row `i`.
"""

from bisect import bisect_left, bisect_right
from typing import Any, Final

import numpy as np

from ...aliases import Array

# Float weights are scaled to integers that sum to about this value, so that their sums are exact.
_FIXED_POINT_TOTAL: Final = 2.0**52


def compute_balanced_sizes(weights: Array, piece_count: int) -> list[int]:
    """Divide the rows into `piece_count` consecutive pieces, and return the size of each piece.

    The sizes minimize the largest total weight of any piece.

    A piece is empty only if there are fewer rows than pieces. If several partitions are optimal,
    each boundary is the one closest to an even division of the remaining weight.
    """
    row_count, prefix_sums = len(weights), _compute_prefix_sums(weights)
    if row_count <= piece_count:
        return [1] * row_count + [0] * (piece_count - row_count)
    weight_limit = _find_min_weight_limit(prefix_sums, piece_count)
    # `earliest_starts[k]` is the lowest row index such that the rows from that index to the end can
    # be divided into `k` pieces of weight at most `weight_limit`.
    earliest_starts = [row_count]
    for _ in range(piece_count - 1):
        min_prefix_sum = prefix_sums[earliest_starts[-1]] - weight_limit
        earliest_starts.append(bisect_left(prefix_sums, min_prefix_sum))
    sizes: list[int] = []
    start = 0
    for remaining_count in range(piece_count - 1, 0, -1):
        min_stop = max(earliest_starts[remaining_count], start + 1)
        max_stop = min(
            _find_max_stop(prefix_sums, start, weight_limit), row_count - remaining_count
        )
        even_stop = _find_stop_nearest_mean_weight(prefix_sums, start, remaining_count + 1)
        stop = min(max(even_stop, min_stop), max_stop)
        sizes.append(stop - start)
        start = stop
    return [*sizes, row_count - start]


def _compute_prefix_sums(weights: Array) -> list[Any]:
    """Validate `weights`, and return their `len(weights) + 1` prefix sums as Python integers."""
    if weights.size > 0 and weights.dtype.kind not in "biuf":
        raise TypeError(f"weights must be real numbers, got dtype {weights.dtype}")
    total = weights.sum(dtype=float)
    if not np.isfinite(total) or (weights < 0).any():
        raise ValueError(
            f"weights must be finite and non-negative, got minimum {weights.min()} and sum {total}"
        )
    if total == 0:
        return list(range(len(weights) + 1))
    if weights.dtype.kind == "f" or total > _FIXED_POINT_TOTAL:
        weights = np.rint(weights.astype(float) / total * _FIXED_POINT_TOTAL)
    return [0, *weights.astype("int64").cumsum().tolist()]


def _find_max_stop(prefix_sums: list[Any], start: int, weight_limit: int) -> int:
    """Return the largest `stop` for which rows `start:stop` weigh at most `weight_limit`."""
    return bisect_right(prefix_sums, prefix_sums[start] + weight_limit) - 1


def _find_stop_nearest_mean_weight(prefix_sums: list[Any], start: int, piece_count: int) -> int:
    """Return the `stop` for which rows `start:stop` weigh closest to the mean piece weight.

    The mean piece weight is the weight of all rows from `start`, divided by `piece_count`.
    """
    # The target prefix sum is multiplied by `piece_count`, to keep the arithmetic in integers.
    target = prefix_sums[start] * (piece_count - 1) + prefix_sums[-1]
    stop = bisect_left(prefix_sums, -(-target // piece_count))
    is_previous_closer = (
        stop > 0
        and target - prefix_sums[stop - 1] * piece_count < prefix_sums[stop] * piece_count - target
    )
    return stop - 1 if is_previous_closer else stop


def _find_min_weight_limit(prefix_sums: list[Any], piece_count: int) -> int:
    """Return the smallest possible weight of the heaviest piece, given `piece_count` pieces.

    Each iteration of the binary search moves one bound to the weight of an actual range of rows,
    so the search converges faster than bisection over all integer weights.
    """
    row_count = len(prefix_sums) - 1
    low: int = -(-prefix_sums[-1] // piece_count)
    high: int = prefix_sums[-1]
    while low < high:
        weight_limit, start, max_weight, min_weight_over_limit = (low + high) // 2, 0, 0, high
        for _ in range(piece_count):
            stop = _find_max_stop(prefix_sums, start, weight_limit)
            max_weight = max(max_weight, prefix_sums[stop] - prefix_sums[start])
            if stop < row_count:
                extended_weight = prefix_sums[stop + 1] - prefix_sums[start]
                min_weight_over_limit = min(min_weight_over_limit, extended_weight)
            start = stop
        low, high = (low, max_weight) if start == row_count else (min_weight_over_limit, high)
    return high
