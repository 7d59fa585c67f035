"""The implementations of `equal`, `allclose` and `assert_close`, which follow NumPy's rules."""

import functools
import math
import operator
from typing import Any, Final, final

import numpy as np

from ...aliases import Array, Leaf, PyTree, Selector
from ...backends.base import Backend, has_same_device, is_same_shape
from ...backends.dtypes import OTHER
from ...backends.numpy.backend import NUMPY, NUMPY_SUBCLASS
from ...backends.registry import get_backend, to_traceable
from ...core.flatten import check_tree_limits
from ...core.node_lists import get_leaf_paths
from ...core.values import is_number, is_same_value
from ...engine.buckets import Buckets
from ...engine.casting import convert_to_backend
from ...engine.leaves import LeafVisitor, Leaves, collect_leaves, materialize_iterator
from ...engine.roles import STATIC, UNKNOWN, get_role
from ...engine.zipped_trees import is_same_tree
from ...errors import StructureError
from ...packed.operands import collect_with_matching_tree
from ...paths import format_path, format_value
from .device_compare import compare_on_device
from .statistics import widen_to_float

_count_nonzero: Final[Any] = np.count_nonzero
_abs: Final[Any] = np.abs
# Large leaves are compared in chunks of this many elements, so that temporaries stay in cache.
_CHUNK_SIZE: Final = 1 << 16
# Multiplying a tolerance by this factor leaves a safety margin, which exceeds the rounding error of
# a few float32 operations.
_TOLERANCE_MARGIN: Final = 1 - 2**-20
_FLOAT_DTYPES: Final = (np.dtype("float32"), np.dtype("float64"))


@final
class _CompareVisitor(LeafVisitor):
    """Compares each of `leaves` with the corresponding item of `other_leaves`.

    Dense numeric arrays are grouped into buckets, and each bucket is compared as a whole.
    """

    def __init__(
        self, leaves: Leaves, other_leaves: list[Leaf], rtol: Any, atol: Any, equal_nan: Any
    ) -> None:
        if not (rtol >= 0 and atol >= 0):
            raise ValueError(f"rtol and atol must be non-negative, got rtol={rtol} and atol={atol}")
        self.rtol = float(rtol)
        self.atol = float(atol)
        self.is_exact = not rtol and not atol
        self.fits_float32 = _is_in_float32_range(self.rtol) and _is_in_float32_range(self.atol)
        self.equal_nan = bool(equal_nan)
        self.leaves = leaves
        self.other_leaves = other_leaves
        self.buckets = Buckets()
        self.differs = False
        # Traced and sharded leaves are compared in their own library instead of NumPy. This list
        # holds the number of differing elements for each of them, as a 0-d array.
        self.mismatch_counts: list[Array] = []

    def visit_array(self, index: int, backend: Backend, array: Array) -> Any:
        other_leaf = self.other_leaves[index]
        if not _can_share_bucket(backend, array, other_leaf):
            if not _are_non_local_arrays(backend, array, other_leaf):
                return self.visit_other(index, array)
            if backend.get_jagged_rows(array) is not None or not is_same_shape(
                backend.get_shape(array), other_leaf.shape
            ):
                self.differs = self.differs or self.describe_difference(array, other_leaf) != ""
            else:
                self.mismatch_counts.append(self._count_mismatches(backend, array, other_leaf))
            return None
        return self.buckets.add_array(backend, array, self.other_leaves[index])

    def visit_static(self, index: int, leaf: Leaf) -> Any:
        self.differs = self.differs or not is_same_tree(leaf, self.other_leaves[index])

    def visit_other(self, index: int, leaf: Leaf) -> Any:
        other_leaf = self.other_leaves[index]
        if get_role(other_leaf) == UNKNOWN and get_role(leaf) != UNKNOWN:
            raise self.leaves.make_unknown_leaf_error(index, other_leaf, "tree 1")
        for traced, operand in ((leaf, other_leaf), (other_leaf, leaf)):
            backend = get_backend(traced)
            if backend is not None and backend.is_numeric(traced) and backend.is_traced(traced):
                return self._compare_with_traced_array(backend, traced, operand, traced is leaf)
        self.differs = self.differs or self.describe_difference(leaf, other_leaf) != ""
        return None

    def _compare_with_traced_array(
        self, backend: Backend, traced: Array, operand: Leaf, is_first: bool
    ) -> None:
        """Compare `operand` with the traced array `traced`, without copying values to the host.

        The comparison runs in the library of `traced`. `is_first` is true if `traced` is from the
        first tree.
        """
        operand = to_traceable(np.array(operand) if is_number(operand) else operand)
        operand_backend = get_backend(operand)
        if (
            operand_backend is None
            or not operand_backend.is_numeric(operand)
            or not is_same_shape(operand.shape, traced.shape)
        ):
            self.differs = True
            return
        if operand_backend.name != backend.name:
            operand = convert_to_backend(backend, operand_backend, operand, None, traced)
        left, right = (traced, operand) if is_first else (operand, traced)
        self.mismatch_counts.append(self._count_mismatches(backend, left, right))

    def _count_mismatches(self, backend: Backend, left: Array, right: Array) -> Array:
        """Return the number of differing elements as a 0-d array, without reading any values."""
        right = backend.transfer.to_same_device(right, left)
        is_close = left == right
        if self.equal_nan:
            is_close = is_close | ((left != left) & (right != right))
        if not self.is_exact:
            left, right = widen_to_float(backend, left), widen_to_float(backend, right)
            bound = self.atol + self.rtol * abs(right)
            is_close = is_close | ((abs(left - right) <= bound) & (bound < math.inf))
        return widen_to_float(backend, ~is_close).sum()

    def compare_leaves(self) -> Any:
        """Return whether every leaf is close to the corresponding leaf of the other tree.

        The result is a bool, or a 0-d array if any leaf is traced.
        """
        self.leaves.visit_leaves(self)
        self.differs = self.differs or not self._are_buckets_close()
        traced: Array = None
        for name in {(get_backend(count) or NUMPY).name: None for count in self.mismatch_counts}:
            counts = [
                count
                for count in self.mismatch_counts
                if (get_backend(count) or NUMPY).name == name
            ]
            backend = get_backend(counts[0]) or NUMPY
            total = backend.reduce_partial_result(functools.reduce(operator.add, counts))
            if backend.is_traced(total):
                traced = total == 0
            else:
                # Read `total` even if `self.differs` is already true, because all ranks must make
                # the same collective calls.
                self.differs = bool(total > 0) or self.differs
        return not self.differs if traced is None else traced & (not self.differs)

    def _are_buckets_close(self) -> bool:
        """Return whether the leaves in all buckets are close, ignoring traced buckets.

        In some libraries, an array can be identified as traced only after an operation on it. The
        result for a traced bucket is appended to `self.mismatch_counts` instead.
        """
        buckets = self.buckets.buckets
        if any(bucket.backend.is_on_accelerator(bucket.arrays[0]) for bucket in buckets):
            tolerances = (self.rtol, self.atol, self.equal_nan, self.fits_float32)
            differs, buckets = compare_on_device(buckets, tolerances)
            if differs:
                return False
        for bucket in buckets:
            bucket.move_to_host()
            backend = bucket.backend
            left, right = bucket.concat_arrays(), bucket.concat_other_arrays()
            if backend.is_traced(left) or backend.is_traced(right):
                self.mismatch_counts.append(self._count_mismatches(backend, left, right))
                continue
            left = backend.transfer.to_builtin_numpy(left)
            right = backend.transfer.to_builtin_numpy(right)
            if left.size <= _CHUNK_SIZE:
                if not self._are_arrays_close(left, right):
                    return False
                continue
            flags = ["external_loop", "buffered"]
            for left_part, right_part in np.nditer([left, right], flags, buffersize=_CHUNK_SIZE):
                if not self._are_arrays_close(left_part, right_part):
                    return False
        return True

    def describe_difference(self, leaf: Leaf, other_leaf: Leaf) -> str:
        """Return a description of how `leaf` differs from `other_leaf`, or "" if they are close."""
        backend = get_backend(leaf)
        if backend is not None and _are_non_local_arrays(backend, leaf, other_leaf):
            rows = backend.get_jagged_rows(leaf)
            other_rows = (get_backend(other_leaf) or backend).get_jagged_rows(other_leaf)
            if rows is not None and other_rows is not None:
                is_equal = len(rows) == len(other_rows) and not any(
                    map(self.describe_difference, rows, other_rows)
                )
                return "" if is_equal else "the jagged rows differ in count, shape or values"
            if is_same_shape(backend.get_shape(leaf), other_leaf.shape):
                count: Any = int(
                    backend.reduce_partial_result(self._count_mismatches(backend, leaf, other_leaf))
                )
                return f"{count} of {backend.get_size(leaf)} elements differ" if count else ""
            return f"expected shape {tuple(other_leaf.shape)}, got {tuple(leaf.shape)}"
        left, right = _to_numpy_or_none(leaf), _to_numpy_or_none(other_leaf)
        if left is None or right is None:
            is_same = left is right and is_same_value(leaf, other_leaf)
            return (
                "" if is_same else f"expected {format_value(other_leaf)}, got {format_value(leaf)}"
            )
        if left.shape != right.shape:
            return f"expected shape {right.shape}, got {left.shape}"
        if left.dtype.names or right.dtype.names:  # Structured elements are compared as tuples.
            if left.dtype.names != right.dtype.names:
                return f"expected fields {right.dtype.names}, got {left.dtype.names}"
            left, right = left.reshape(-1), right.reshape(-1)
        else:
            mask = np.ma.getmaskarray(left)
            if (mask != np.ma.getmaskarray(right)).any():
                mismatch_count = _count_nonzero(mask != np.ma.getmaskarray(right))
                return f"the masks differ at {mismatch_count} of {left.size} elements"
            left, right = np.ma.getdata(left)[~mask], np.ma.getdata(right)[~mask]
        # Compare datetimes and timedeltas in NumPy, which converts between their units.
        if left.dtype.kind in "Mm" and left.dtype.kind == right.dtype.kind:
            count = _count_nonzero(
                (left != right) & ~(self.equal_nan & np.isnat(left) & np.isnat(right))
            )
            return f"{count} of {left.size} elements differ" if count else ""
        if NUMPY.get_dtype(left).category == OTHER or NUMPY.get_dtype(right).category == OTHER:
            pairs = zip(left.tolist(), right.tolist(), strict=True)
            count = sum(
                [not is_same_value(left_item, right_item) for left_item, right_item in pairs]
            )
            return f"{count} of {left.size} elements differ" if count else ""
        mismatches = ~self._compute_close_mask(left, right)
        if not mismatches.any():
            return ""
        with np.errstate(all="ignore"):
            expected = right[mismatches].astype(complex)
            error = abs(left[mismatches].astype(complex) - expected)
            return (
                f"{mismatches.sum()} of {left.size} elements differ, by up to {error.max():.3g} "
                f"(relative {(error / abs(expected)).max():.3g})"
            )

    def _are_arrays_close(self, left: Array, right: Array) -> bool:
        """Return whether two NumPy arrays are close, trying the fastest tests first."""
        is_close = left == right
        if _count_nonzero(is_close) == left.size:
            return True
        if self.is_exact and not self.equal_nan:
            return False
        if self.fits_float32 and left.dtype in _FLOAT_DTYPES and right.dtype == left.dtype:
            is_close = is_close | _compute_mask_without_warnings(left, right, self.rtol, self.atol)
            if _count_nonzero(is_close) == left.size:
                return True
        return bool(self._compute_close_mask(left[~is_close], right[~is_close]).all())

    def _compute_close_mask(self, left: Array, right: Array) -> Any:
        """Return a mask of the close elements of two NumPy arrays, computed in double precision."""
        is_close = left == right
        if self.equal_nan:
            is_close = is_close | ((left != left) & (right != right))
        if not self.is_exact and not is_close.all():
            wide_dtype = complex if "c" in (left.dtype.kind, right.dtype.kind) else float
            is_close = is_close | np.isclose(
                left.astype(wide_dtype), right.astype(wide_dtype), self.rtol, self.atol
            )
        return is_close


def _is_in_float32_range(tolerance: float) -> bool:
    return tolerance == 0 or 1e-30 < tolerance < 1e30


def _compute_certainly_close_mask(left: Array, right: Array, rtol: float, atol: float) -> Any:
    """Return a mask that is true where `left` and `right` are certainly within the tolerance.

    An element whose difference is within rounding error of the tolerance is marked false. This test
    runs in the dtype of the arrays, which is several times faster than `np.isclose` in float64.
    """
    bound = _abs(right)
    bound *= rtol * _TOLERANCE_MARGIN
    bound += atol * _TOLERANCE_MARGIN
    return _abs(left - right) < bound


_compute_mask_without_warnings: Final[Any] = np.errstate(all="ignore")(
    _compute_certainly_close_mask
)


def _can_share_bucket(backend: Backend, leaf: Leaf, other_leaf: Leaf) -> bool:
    """Return whether both leaves are dense numeric arrays of one library, shape and device."""
    return bool(
        get_backend(other_leaf) is backend
        and is_same_shape(backend.get_shape(leaf), backend.get_shape(other_leaf))
        and backend.get_dtype(leaf).category != OTHER
        and backend.get_dtype(other_leaf).category != OTHER
        and has_same_device(backend, leaf, other_leaf)
        and backend.is_dense_local(leaf)
        and backend.is_dense_local(other_leaf)
    )


def _are_non_local_arrays(backend: Backend, leaf: Array, other_leaf: Leaf) -> bool:
    """Return whether `leaf` and `other_leaf` must be compared in their own library.

    This applies if both are arrays of the same library and cannot be read on the host, as with
    sharded, jagged and traced arrays.
    """
    other_backend = get_backend(other_leaf)
    if other_backend is None or other_backend.name != backend.name or backend.supports_objects:
        return False
    return (
        backend.is_numeric(leaf)
        and not backend.is_dense_local(leaf)
        and not other_backend.is_dense_local(other_leaf)
    )


def _to_numpy_or_none(leaf: Leaf) -> Array:
    """Return `leaf` as a NumPy array if it is an array or a number, and None otherwise."""
    backend = get_backend(leaf)
    if backend is None:
        return np.array(leaf) if is_number(leaf) else None
    if backend is NUMPY and isinstance(leaf, (str, bytes)):
        return None
    return leaf if backend is NUMPY_SUBCLASS else backend.transfer.to_builtin_numpy(leaf)


def are_trees_close(
    first: PyTree, second: PyTree, rtol: Any, atol: Any, equal_nan: Any, static: Selector
) -> Any:
    leaves, second = collect_with_matching_tree(first, second, static)
    try:
        other_leaves = leaves.match_tree(second, "")
    except StructureError:
        # If `second` exceeds the tree limits, raise that error instead of returning False.
        check_tree_limits(second)
        return False
    return _CompareVisitor(leaves, other_leaves, rtol, atol, equal_nan).compare_leaves()


def describe_differences(
    first: PyTree, second: PyTree, rtol: Any, atol: Any, equal_nan: Any, static: Selector
) -> list[str]:
    """Return one line of text for each path at which `first` and `second` differ."""
    first, second = materialize_iterator(first), materialize_iterator(second)
    if are_trees_close(first, second, rtol, atol, equal_nan, static):
        return []
    leaves = collect_leaves(first, [] if static is None else static)
    visitor = _CompareVisitor(
        leaves, leaves.match_tree(second, "the expected tree"), rtol, atol, equal_nan
    )
    descriptions = leaves.map_leaves(
        lambda index, leaf: visitor.describe_difference(leaf, visitor.other_leaves[index])
    )
    for index in leaves.find_indices(STATIC):
        descriptions[index] = (
            ""
            if is_same_tree(leaves.values[index], visitor.other_leaves[index])
            else (
                f"the values differ: expected {format_value(visitor.other_leaves[index])}, "
                f"got {format_value(leaves.values[index])}"
            )
        )
    paths = get_leaf_paths(leaves.nodes)
    return [
        f"{format_path(paths[index])}: {descriptions[index]}"
        for index in range(len(descriptions))
        if descriptions[index]
    ]
