"""Compares arrays on an accelerator, with one host synchronization for the whole tree.

The device computes in the precision of the leaves. If the difference of two elements is within
rounding error of the tolerance, the result is inconclusive, and the host compares those arrays
again in float64.
"""

from typing import Any, Final

from ...aliases import Array
from ...backends.base import Backend
from ...backends.dtypes import FLOAT, DType
from ...engine.buckets import Bucket
from .statistics import widen_to_float

# An upper bound on the relative rounding error of a few float32 operations.
_ROUNDING_ERROR: Final = 2**-20
# The values of rtol, atol and equal_nan, and whether float32 can represent both tolerances.
Tolerances = tuple[float, float, bool, bool]


def compare_on_device(buckets: list[Bucket], tolerances: Tolerances) -> tuple[bool, list[Bucket]]:
    """Compare the arrays in `buckets` on their device, and return a pair.

    The first item is true if any elements certainly differ. The second item lists the buckets whose
    result is inconclusive, which the host must compare again.
    """
    undecided: list[Bucket] = []
    compared: dict[Backend, list[Bucket]] = {}
    flags: dict[Backend, list[Array]] = {}
    for bucket in buckets:
        backend, first = bucket.backend, bucket.arrays[0]
        dtype = _find_common_dtype(
            backend.get_dtype(first), backend.get_dtype(bucket.other_arrays[0])
        )
        if dtype is None or not backend.is_on_accelerator(first) or not backend.is_concrete(first):
            undecided.append(bucket)
            continue
        left = _cast_to_dtype(backend, bucket.concat_arrays(), dtype)
        right = _cast_to_dtype(backend, bucket.concat_other_arrays(), dtype)
        flag = backend.call_fused(_classify_elements, left, tolerances, right)
        if backend.is_traced(flag):
            undecided.append(bucket)
        else:
            compared.setdefault(backend, []).append(bucket)
            flags.setdefault(backend, []).append(flag)
    for backend, backend_buckets in compared.items():
        for bucket, flag in zip(
            backend_buckets, backend.transfer.to_host(flags[backend]), strict=True
        ):
            values = backend.transfer.to_numpy_view(flag).reshape(-1).tolist()
            if values[0]:
                return True, []
            if values[-1]:
                undecided.append(bucket)
    return False, undecided


def _find_common_dtype(first: DType, second: DType) -> DType | None:
    """Return the wider of the dtypes `first` and `second`.

    Return None if neither dtype can represent every value of the other, or if torch has no kernels
    for the wider dtype.
    """
    for wide, narrow in ((first, second), (second, first)):
        if wide is narrow or (
            wide.can_hold_range(narrow) and wide.significant_bits >= narrow.significant_bits
        ):
            is_supported = (
                wide.bits >= 16 if wide.is_inexact() else wide.min_value < 0 or wide.bits == 8
            )
            return wide if is_supported else None
    return None


def _cast_to_dtype(backend: Backend, array: Array, dtype: DType) -> Array:
    return array if backend.get_dtype(array) is dtype else backend.astype(array, dtype)


def _classify_elements(backend: Backend, left: Array, tolerances: Any, right: Array) -> Array:
    """Return the flags `[certainly_differs, may_differ]` for the elements of `left` and `right`.

    If both tolerances are zero, the two flags are equal, and the result is a single flag.
    """
    rtol, atol, equal_nan, fits_float32 = tolerances
    unequal = left != right
    if equal_nan:
        unequal = unequal & ((left == left) | (right == right))
    if not rtol and not atol:
        return unequal.any()
    if backend.get_dtype(left).category != FLOAT or not fits_float32:
        may_differ = unequal.any()
        return backend.xp.stack([may_differ & False, may_differ])
    left, right = widen_to_float(backend, left), widen_to_float(backend, right)
    error, bound = abs(left - right), abs(right) * rtol + atol
    is_outside = unequal & ~(error <= bound * (1 + _ROUNDING_ERROR))
    is_not_inside = unequal & ~(error < bound * (1 - _ROUNDING_ERROR))
    return backend.xp.stack([is_outside.any(), is_not_inside.any()])
