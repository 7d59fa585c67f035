"""Reductions of a whole tree to one value, or to one value per row."""

from typing import Any, Final, final

import numpy as np

from ...aliases import Array, Column, Leaf, PyTree, Selector
from ...backends.base import Backend, has_same_dtype, is_same_shape
from ...backends.dtypes import COMPLEX, FLOAT, INTEGER, DType
from ...backends.numpy.backend import NUMPY
from ...backends.registry import get_backend
from ...core.match import match_subtrees
from ...core.values import is_number
from ...engine.arguments import validate_batch_ndim
from ...engine.attributes import NO_ARRAY_ATTRIBUTES
from ...engine.buckets import Bucket, Buckets
from ...engine.casting import align_leading_axes, convert_to_backend, list_to_numpy
from ...engine.leaves import (
    LeafVisitor,
    Leaves,
    collect_leaves,
    materialize_iterator,
    select_weights,
)
from ...engine.roles import NUMBER, is_text_array
from ...engine.rows import collect_row_leaves, get_leading_shape
from ...engine.scalars import ScalarColumn
from ...errors import LeafError
from ...packed.operands import collect_with_matching_tree
from ...paths import format_value
from .along_axes import column_to_array, reduce_along_axes
from .statistics import (
    VARIANCE_STATISTICS,
    Elements,
    check_no_overflow,
    combine_partials,
    compute_statistic,
    reduce_array,
    widen_to_float,
)

# This NumPy error state applies when NumPy reduces the arrays of another library. It suppresses
# warnings, because the other libraries do not warn about overflow.
_compute_without_warnings: Final[Any] = np.errstate(all="ignore")(compute_statistic)
# "std" and "var" read the data twice. If the element count is at most this limit, the concatenated
# arrays are cached between the two passes.
_MAX_CACHED_ELEMENTS: Final = 1 << 18


def reduce_tree(
    name: str, tree: PyTree, dim: Any, keepdim: Any, batch_ndim: Any, option: Any, static: Selector
) -> Any:
    """Compute the reduction `name`, such as "sum" or "std", of `tree`.

    `option` is the `correction` for "std" and "var", the `ord` for "norm", and otherwise None.
    """
    if hasattr(option, "item"):  # A NumPy scalar would affect the dtype of the result.
        option = option.item()
    # Convert an integral float to int. JAX's compilation cache treats 3 and 3.0 as the same key, so
    # the two values must compile to the same computation.
    if type(option) is float and option.is_integer():
        option = int(option)
    if name == "norm" and not option > 0:
        raise ValueError(f"ord must be positive, got {option}")
    ndim = validate_batch_ndim(batch_ndim)
    if dim is not None:
        if ndim > 0:
            raise TypeError(
                "expected dim or batch_ndim, not both, "
                f"got dim={format_value(dim)} and batch_ndim={ndim}; "
                "use dim= to reduce each leaf, or batch_ndim= to compute one value per row"
            )
        return reduce_along_axes(name, tree, dim, bool(keepdim), option, static)
    if keepdim:
        raise ValueError(f"keepdim={format_value(keepdim)} requires dim=, but dim is None")
    leaves = (
        collect_leaves(tree, static, 0) if ndim == 0 else collect_row_leaves(tree, static, ndim)
    )
    leaves = select_weights(leaves)
    if (
        name == "norm"
        and ndim == 0
        and leaves.common_backend is not None
        and not leaves.has_role(NUMBER)
    ):
        norm = leaves.common_backend.compute_norm(leaves.get_arrays(), option)
        if norm is not None:
            return norm
    collector = _BucketCollector(leaves, None, ndim)
    collector.buckets.has_temporaries = name in VARIANCE_STATISTICS or (
        name == "norm" and option != 2
    )
    return _reduce_buckets(name, collector.collect_buckets(), option)


@final
class _BucketCollector(LeafVisitor):
    """Groups the numeric leaves of one or two trees into buckets, which are reduced as units.

    The first `batch_ndim` axes of each leaf are preserved.
    """

    def __init__(
        self, leaves: Leaves, other_leaves: list[Leaf] | None, batch_ndim: int = 0
    ) -> None:
        self.leaves = leaves
        self.other_leaves = other_leaves
        self.is_by_row = batch_ndim > 0
        self.buckets = Buckets(get_leading_shape(leaves, batch_ndim) if self.is_by_row else ())
        self.numbers: list[Any] = []
        self.other_numbers: list[Any] = []

    def collect_buckets(self) -> Buckets:
        self.leaves.visit_leaves(self)
        if len(self.numbers) > 0:
            other_array = (
                None
                if self.other_leaves is None
                else ScalarColumn(self.other_numbers).to_array(NUMPY)
            )
            self.buckets.add_array(NUMPY, ScalarColumn(self.numbers).to_array(NUMPY), other_array)
        if self.is_by_row and len(self.buckets.get_reducible_buckets()) == 0:
            raise LeafError("cannot reduce by row, because the tree has no numbers")
        return self.buckets

    def visit_array(self, index: int, backend: Backend, array: Array) -> Any:
        if not backend.is_numeric(array):
            if is_text_array(backend, array):
                return self.visit_other(index, array)
            if array.dtype != object or self.other_leaves is not None:
                raise LeafError(f"cannot reduce dtype {array.dtype}; exclude the leaf with static=")
            if self.is_by_row:
                return self.buckets.add_array(NUMPY, list_to_numpy(array.tolist()), None)
            item_collector = _BucketCollector(collect_leaves(array.ravel().tolist()), None)
            item_collector.buckets, item_collector.numbers = self.buckets, self.numbers
            return item_collector.leaves.visit_leaves(item_collector)
        rows = backend.get_jagged_rows(array)
        if rows is not None and self.is_by_row:
            raise LeafError(
                "batch_ndim does not support jagged tensors, and this leaf is a jagged tensor "
                f"with {len(rows)} rows; pad the tensor first"
            )
        if rows is not None and self.other_leaves is None:
            return [self.visit_array(index, get_backend(row) or backend, row) for row in rows]
        if self.other_leaves is not None:
            return self._add_pair(backend, array, self.other_leaves[index])
        if backend.supports_objects and backend is not NUMPY:  # Skip masked elements.
            dense_array = (
                backend.transfer.to_numpy(array) if self.is_by_row else np.ma.compressed(array)
            )
            backend, array = NUMPY, dense_array
        return self.buckets.add_array(backend, array, None)

    def visit_column(self, index: int, column: Column) -> Any:
        array = column_to_array(column)
        if array is None:
            return self.visit_other(index, column)
        if self.other_leaves is not None and isinstance(self.other_leaves[index], list):
            self.other_leaves[index] = column_to_array(self.other_leaves[index])
        return self.visit_array(index, NUMPY, array)

    def visit_number(self, index: int, number: Any) -> Any:
        if self.is_by_row:
            raise LeafError(
                f"the Python number {format_value(number)} has no batch axis; "
                "exclude the leaf with static="
            )
        if self.other_leaves is not None:
            if not is_number(self.other_leaves[index]):
                return self._add_pair(NUMPY, np.array(number), self.other_leaves[index])
            self.other_numbers.append(self.other_leaves[index])
        return self.numbers.append(number)

    def visit_other(self, index: int, leaf: Leaf) -> Any:
        other_leaf = None if self.other_leaves is None else self.other_leaves[index]
        backend = get_backend(other_leaf)
        if is_number(other_leaf) or (
            backend is not None and not is_text_array(backend, other_leaf)
        ):
            raise LeafError(
                "the leaf is numeric in only one of the two trees: it is "
                f"{format_value(leaf)} in tree 0 and {format_value(other_leaf)} in tree 1"
            )

    def _add_pair(self, backend: Backend, array: Array, other_leaf: Leaf) -> None:
        """Add the pair `array` and `other_leaf` to the buckets.

        Raise LeafError unless `other_leaf` is numeric and has the library and shape of `array`.
        """
        other_leaf = np.array(other_leaf) if is_number(other_leaf) else other_leaf
        other_backend = get_backend(other_leaf)
        if other_backend is None or not other_backend.is_numeric(other_leaf):
            raise LeafError(
                "the leaf is numeric in only one of the two trees: it is "
                f"{format_value(array)} in tree 0 and {format_value(other_leaf)} in tree 1"
            )
        if backend.name != other_backend.name:
            message = f"expected a {backend.name} array, got a {other_backend.name} array"
            raise LeafError(message, None, "tree 1")
        if not is_same_shape(backend.get_shape(array), other_backend.get_shape(other_leaf)):
            message = f"expected shape {tuple(array.shape)}, got {tuple(other_leaf.shape)}"
            raise LeafError(message, None, "tree 1")
        if backend.supports_objects:
            backend = NUMPY
            array, other_leaf = NUMPY.transfer.to_numpy(array), NUMPY.transfer.to_numpy(other_leaf)
        self.buckets.add_array(backend, array, backend.transfer.to_same_device(other_leaf, array))


def _reduce_buckets(name: str, buckets: Buckets, option: Any) -> Any:
    """Return the statistic `name` of all `buckets`, computed in NumPy where that is faster."""
    converter = None
    if len(buckets.buckets) == 1:
        bucket = buckets.buckets[0]
        dtype = bucket.backend.get_dtype(bucket.arrays[0])
        # For float32 and float64, NumPy reduces in the same way as the other libraries.
        if dtype.category == FLOAT and dtype.significant_bits >= 24:
            converter = bucket.move_to_host()
    if converter is None:
        elements = _BucketElements(buckets)
        total = compute_statistic(name, elements, option)
        if name == "sum":
            check_no_overflow(total, lambda: elements.reduce_elements("sum", None, uses_float=True))
        return total
    return converter.from_numpy(
        np.asarray(_compute_without_warnings(name, _BucketElements(buckets), option))
    )


@final
class _BucketElements(Elements):
    """The input of a reduction over a whole tree, or over each of its rows.

    The leaves are grouped into `buckets`.
    """

    def __init__(self, buckets: Buckets) -> None:
        self.buckets = buckets.get_reducible_buckets()
        self.size = buckets.element_count
        self.ndim = len(buckets.batch_shape)

    def count_elements(self) -> Any:
        return self.size

    def reduce_elements(self, name: str, power: Any, uses_float: bool) -> Any:
        parts: list[Array] = []
        for bucket in self.buckets:
            backend, array = bucket.backend, bucket.concat_arrays()
            axes = None if self.ndim == 0 else tuple(range(self.ndim, array.ndim))
            if power is None:
                parts.append(
                    reduce_array(name, backend, array, None, uses_float, axes, keepdim=False)
                )
            else:
                parts.append(
                    backend.call_fused(_reduce_element_powers, array, (name, power, axes), None)
                )
        return _combine_bucket_results(name, self.buckets, parts)

    def sum_squares(self, is_centered: bool) -> Any:
        if is_centered and self.size <= _MAX_CACHED_ELEMENTS:
            for bucket in self.buckets:
                bucket.cache_concatenation()
        mean = (
            self.reduce_elements("sum", None, uses_float=True) / self.size if is_centered else None
        )
        parts: list[Array] = []
        for bucket in self.buckets:
            backend, array = bucket.backend, bucket.concat_arrays()
            center = None if mean is None else _move_to_backend_and_device(mean, backend, array)
            if center is not None and self.ndim > 0:
                center = align_leading_axes(backend, center, array, "the mean")
            parts.append(backend.call_fused(_sum_squares, array, self.ndim, center))
        return _combine_bucket_results("sum", self.buckets, parts)

    def sum_products(self) -> Any:
        parts: list[Array] = []
        for bucket in self.buckets:
            backend = bucket.backend
            left = widen_to_float(backend, bucket.concat_arrays())
            right = widen_to_float(backend, bucket.concat_other_arrays())
            if not has_same_dtype(left, right):
                empty_arrays = [backend.reshape(array, (-1,))[:0] for array in (left, right)]
                dtype = backend.get_dtype(empty_arrays[0] + empty_arrays[1])
                left, right = backend.astype(left, dtype), backend.astype(right, dtype)
            parts.append(_compute_vdot(backend, left, right, self.ndim))
        return _combine_bucket_results("sum", self.buckets, parts)


def _reduce_element_powers(backend: Backend, array: Array, spec: Any, _: Any) -> Any:
    name, power, axes = spec
    return reduce_array(name, backend, array, power, uses_float=True, axes=axes, keepdim=False)


def _compute_vdot(backend: Backend, left: Array, right: Array, batch_ndim: int) -> Array:
    if batch_ndim == 0:
        return backend.vdot(left, right)
    return backend.vdot_rows(left, right, batch_ndim)


def _sum_squares(backend: Backend, array: Array, batch_ndim: Any, center: Any) -> Any:
    array = widen_to_float(backend, array)
    array = array if center is None else array - center
    total = _compute_vdot(backend, array, array, batch_ndim)
    return backend.xp.real(total) if backend.get_dtype(total).category == COMPLEX else total


def _move_to_backend_and_device(value: Array, backend: Backend, like: Array) -> Array:
    """Return `value` in the library `backend`, on the device of `like`."""
    source_backend = get_backend(value) or NUMPY
    if source_backend.name == backend.name:
        return backend.transfer.to_same_device(value, like)
    return convert_to_backend(backend, source_backend, value, None, like)


def _combine_bucket_results(name: str, buckets: list[Bucket], parts: list[Array]) -> Any:
    """Combine the partial results of the reduction `name`.

    `parts[i]` is the result for `buckets[i]`. If the buckets use exactly one library other than
    NumPy, the result is an array of that library. Otherwise the result is a NumPy value.
    """
    if len(parts) <= 1:
        return buckets[0].backend.reduce_partial_result(parts[0]) if parts else np.float64(0)
    non_numpy_indices = [
        index for index in range(len(parts)) if buckets[index].backend is not NUMPY
    ]
    backend, like = (
        (buckets[non_numpy_indices[0]].backend, parts[non_numpy_indices[0]])
        if non_numpy_indices
        else (NUMPY, None)
    )
    if any(buckets[index].backend.name != backend.name for index in non_numpy_indices):
        backend, like = NUMPY, None
        if any(
            buckets[index].backend.is_tracking_gradients(parts[index])
            for index in non_numpy_indices
        ):
            library_names = sorted({bucket.backend.name for bucket in buckets})
            raise LeafError(
                "cannot track gradients in a reduction over arrays of several libraries "
                f"({', '.join(library_names)})"
            )
    parts = [_move_to_backend_and_device(part, backend, like) for part in parts]
    if name != "sum" and not all(has_same_dtype(part, parts[0]) for part in parts):
        dtype = _find_result_dtype(name, backend, [backend.get_dtype(part) for part in parts])
        parts = [backend.astype(_clamp_to_dtype(backend, part, dtype), dtype) for part in parts]
    total = parts[0]
    for part in parts[1:]:
        total = combine_partials(name, backend, total, part)
    return backend.reduce_partial_result(total)


def _find_result_dtype(name: str, backend: Backend, dtypes: list[DType]) -> DType:
    """Return the result dtype of the reduction `name`, which is "min" or "max".

    `dtypes` are the dtypes of the inputs. Library promotion rules are not sufficient, because they
    may choose a dtype in which a value overflows or wraps around.
    """
    candidates = [
        dtype for dtype in dtypes if not dtype.is_inexact() or dtype.significant_bits >= 24
    ]
    for candidate in [*candidates, backend.get_default_dtype(INTEGER)]:
        if all(candidate.can_hold_range(dtype) for dtype in dtypes):
            return candidate
    if any(dtype.is_inexact() for dtype in dtypes):
        return backend.get_default_dtype(FLOAT)
    # The dtypes mix signed and unsigned integers. The dtype with the highest maximum (for "max")
    # or the lowest minimum (for "min") can represent the result, though not every partial result.
    return max(dtypes, key=lambda dtype: dtype.max_value if name == "max" else -dtype.min_value)


def _clamp_to_dtype(backend: Backend, part: Array, dtype: DType) -> Array:
    """Clamp `part` to the range of `dtype`, so that a cast does not wrap around."""
    source_dtype = backend.get_dtype(part)
    if dtype.is_inexact() or dtype.can_hold_range(source_dtype):
        return part
    low = max(source_dtype.min_value, dtype.min_value)
    high = min(source_dtype.max_value, dtype.max_value)
    return backend.xp.clip(part, backend.full(part, (), low), backend.full(part, (), high))


def reduce_truth_by_row(flags: Leaves, is_any: bool, batch_ndim: int) -> Array:
    """Return one boolean for each row of `flags`, a collection of boolean leaves.

    Each row is reduced with `any` if `is_any` is true, and otherwise with `all`.
    """
    buckets = _BucketCollector(flags, None, batch_ndim).collect_buckets()
    count = _BucketElements(buckets).reduce_elements("sum", None, uses_float=False)
    return count > 0 if is_any else count == buckets.element_count


def vdot(first: PyTree, second: PyTree, batch_ndim: Any, static: Selector) -> Any:
    ndim = validate_batch_ndim(batch_ndim)
    if ndim == 0:
        leaves, second = collect_with_matching_tree(first, second, static)
        leaves = select_weights(leaves)
        other_leaves = leaves.match_tree(second, 1)
    else:
        leaves = select_weights(collect_row_leaves(first, static))
        other_leaves = match_subtrees(
            leaves.nodes, materialize_iterator(second), 1, NO_ARRAY_ATTRIBUTES
        )
    return _reduce_buckets(
        "vdot", _BucketCollector(leaves, other_leaves, ndim).collect_buckets(), None
    )
