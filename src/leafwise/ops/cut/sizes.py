"""Computes the piece sizes for `split`, `chunk` and `minibatches`."""

from typing import Any, Final

from ...aliases import Array
from ...core.limits import MAX_NODE_COUNT
from ...errors import LeafError

REMAINDER_MODES: Final = ("keep", "spread", "drop", "merge", "pad", "error")


def check_remainder(remainder: Any) -> None:
    if not isinstance(remainder, str) or remainder not in REMAINDER_MODES:
        raise ValueError(f"remainder= must be one of {REMAINDER_MODES}, got {remainder!r}")


def validate_piece_count(piece_count: int) -> int:
    if piece_count > MAX_NODE_COUNT:
        raise ValueError(
            f"the number of pieces must be at most {MAX_NODE_COUNT:,}, got {piece_count}"
        )
    return piece_count


def compute_sizes_from_flags(flags: Array) -> list[int]:
    """Return the piece sizes for a split after each row at which `flags` is true.

    The rows after the last true element, if any, form one more piece.
    """
    last_rows = flags.nonzero()[0]
    kind = flags.dtype.kind
    if kind != "b" and (kind not in "iuf" or (flags[last_rows] != 1).any()):
        actual = "other numbers of dtype" if kind in "iuf" else "dtype"
        raise TypeError(
            f"after= must contain booleans, or only the numbers 0 and 1, got {actual} {flags.dtype}"
        )
    sizes: list[int] = []
    start = 0
    for last_row in last_rows.tolist():
        sizes.append(last_row + 1 - start)
        start += sizes[-1]
    return sizes if start == len(flags) else [*sizes, len(flags) - start]


def compute_piece_sizes(
    row_count: int, divisor: int, remainder: str, *, is_piece_count: bool
) -> list[int]:
    """Return the sizes of the pieces into which `row_count` rows are split.

    `divisor` is the number of pieces if `is_piece_count` is true, and otherwise the piece size.
    The sum of the sizes may be less than `row_count` with `remainder="drop"`, and greater with
    `remainder="pad"`.
    """
    quotient, leftover = row_count // divisor, row_count % divisor
    rounded_up = quotient + (1 if leftover else 0)
    validate_piece_count(divisor if is_piece_count else rounded_up)
    piece_count, size = (divisor, quotient) if is_piece_count else (quotient, divisor)
    if leftover == 0:
        # Like torch.split, return one empty piece for an input with no rows.
        return [0] if piece_count == 0 and remainder == "keep" else [size] * piece_count
    if remainder == "error":
        pieces = f"{divisor} equal pieces" if is_piece_count else f"pieces of size {divisor}"
        raise LeafError(
            f"{row_count} rows do not divide into {pieces}; to allow a remainder, set remainder= "
            "to a mode other than 'error'"
        )
    if remainder == "drop":
        return [size] * piece_count
    if remainder == "merge":
        return [row_count] if piece_count == 0 else [size] * (piece_count - 1) + [size + leftover]
    piece_count, size = (divisor, rounded_up) if is_piece_count else (rounded_up, divisor)
    if remainder == "pad":
        return [size] * piece_count
    if remainder == "spread":
        size, larger_count = row_count // piece_count, row_count % piece_count
        return [size + 1] * larger_count + [size] * (piece_count - larger_count)
    return [size] * (row_count // size) + ([row_count % size] if row_count % size else [])
