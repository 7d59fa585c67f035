"""Reductions with `dim`, which reduce each leaf separately and return a tree."""

from typing import Any, Final, NamedTuple, final

import numpy as np

from ...aliases import Array, Column, PyTree, Selector, Shape
from ...backends.base import Backend, normalize_axis
from ...backends.dtypes import COMPLEX, INTEGER
from ...backends.numpy.backend import NUMPY
from ...backends.sections import Sections, make_axis_key
from ...engine.arguments import count_axes_spanned, is_uniform_argument, to_integer_tuple
from ...engine.casting import list_to_numpy
from ...engine.column_items import rebuild_column
from ...engine.leaves import LeafVisitor, select_weights
from ...engine.roles import (
    HAS_ARRAYS,
    HAS_CONTAINERS,
    HAS_NUMBERS,
    HAS_NUMPY_SCALARS,
    HAS_UNKNOWNS,
    is_text_array,
    scan_contents,
)
from ...engine.rows import collect_row_leaves
from ...engine.tiles import compute_tile_sections, is_tileable
from ...errors import LeafError, ListShapeError
from ...paths import format_value
from ..join.pad import replace_axis_length
from .statistics import (
    VARIANCE_STATISTICS,
    Elements,
    check_no_overflow,
    combine_partials,
    compute_statistic,
    reduce_array,
    widen_to_float,
)

_FLOAT32_RANGE_DTYPES: Final = ("float32", "bfloat16", "complex64")
# This limit prevents overflow: for values up to twice this magnitude, a sum of 2**30 squares is
# within the range of float32.
_MAX_UNSCALED: Final = float(1 << 48)
_SCALE_FACTOR: Final = float(1 << 80)


class _ReductionSpec(NamedTuple):
    """The non-array arguments of a reduction. JAX uses them as its compilation cache key.

    `option` is the `correction` for "std" and "var", the `ord` for "norm", and otherwise None.
    """

    name: str
    dims: Shape
    keepdim: bool
    option: Any


def reduce_along_axes(
    name: str, tree: PyTree, dim: Any, keepdim: bool, option: Any, static: Selector
) -> PyTree:
    leaves = collect_row_leaves(
        tree, static, count_axes_spanned(to_integer_tuple(dim)) if is_uniform_argument(dim) else -1
    )
    leaves = select_weights(leaves)
    return leaves.transform_tree(
        _ReduceVisitor(
            name, leaves.broadcast_argument(dim, "dim", to_integer_tuple), keepdim, option
        )
    )


@final
class _ReduceVisitor(LeafVisitor):
    def __init__(self, name: str, dims: list[Any], keepdim: bool, option: Any) -> None:
        self.spec = _ReductionSpec(name, (), keepdim, option)
        self.dims = dims

    def visit_array(self, index: int, backend: Backend, array: Array) -> Any:
        if is_text_array(backend, array):
            return array
        if backend.supports_objects and (backend is not NUMPY or array.dtype == object):
            array = backend.transfer.to_numpy(array)
            array = list_to_numpy(array.tolist()) if array.dtype == object else array
            backend = NUMPY
        spec = self.spec
        if spec.dims is not self.dims[index]:
            spec = self.spec = _ReductionSpec(
                spec.name, self.dims[index], spec.keepdim, spec.option
            )
        result = backend.call_fused(_reduce_leaf, array, spec, None)
        if spec.name == "sum" and backend.get_dtype(array).category == INTEGER:
            elements = _AxisElements(backend, array, spec.dims, spec.keepdim)
            check_no_overflow(
                result, lambda: elements.reduce_elements("sum", None, uses_float=True)
            )
        return result

    def visit_column(self, index: int, column: Column) -> Any:
        array = column_to_array(column)
        result = None if array is None else self.visit_array(index, NUMPY, array)
        return column if result is None else array_to_column(column, result)


def array_to_column(column: Column, array: Array) -> Any:
    """Convert the NumPy `array` to a sequence that has the same type as `column`.

    If `array` is 0-d, return a number instead.
    """
    return rebuild_column(column, array.tolist()) if array.ndim > 0 else array.item()


def column_to_array(column: Column) -> Array:
    """Return `column` as a NumPy array, or None if `column` has no numbers to reduce."""
    content_flags = scan_contents(column)
    if content_flags & (HAS_ARRAYS | HAS_NUMBERS | HAS_NUMPY_SCALARS | HAS_UNKNOWNS) == 0:
        return None
    if content_flags & (HAS_ARRAYS | HAS_CONTAINERS | HAS_UNKNOWNS):
        raise LeafError(
            "a list must contain only numbers to be reduced along an axis, "
            f"got {format_value(column)}; stack the list, or exclude it with static="
        )
    try:
        return list_to_numpy(list(column))
    except ListShapeError as error:
        # Replace the message of `error`, which suggests options that only `stack` accepts.
        raise LeafError(
            "the nested lists differ in length, so they cannot be reduced as an array; "
            "exclude the lists with static="
        ) from error
    except LeafError as error:
        message = f"{error.args[0]}, so the list cannot be reduced as an array"
        raise LeafError(f"{message}; exclude the list with static=") from None


def _reduce_leaf(backend: Backend, array: Array, spec: _ReductionSpec, _: Any) -> Array:
    """Reduce one array. The unused parameter is part of the signature that `call_fused` expects."""
    name, dtype = spec.name, backend.get_dtype(array)
    elements = _AxisElements(backend, array, spec.dims, spec.keepdim)
    if (
        name in VARIANCE_STATISTICS
        and elements.count_elements() > spec.option
        and backend.get_size(array) > 0
    ):
        native_result = backend.compute_std_or_var(
            name, array, elements.axes, spec.keepdim, spec.option
        )
        if native_result is not None:
            return native_result
    has_squares = name in VARIANCE_STATISTICS or (name == "norm" and spec.option == 2)
    if not has_squares or dtype.name not in _FLOAT32_RANGE_DTYPES or backend.get_size(array) == 0:
        return _reduce_without_rescaling(backend, array, spec, elements)
    is_on_host = backend.has_views and backend.is_dense_local(array) and backend.is_concrete(array)
    if is_on_host and not backend.is_on_accelerator(array):
        # On the CPU, checking the result for overflow is faster than always rescaling.
        result = _reduce_without_warnings(backend, array, spec, elements)
        if backend.xp.isfinite(result).all():
            return result
    return _reduce_with_rescaling(backend, array, spec, elements.axes)


def _reduce_with_rescaling(
    backend: Backend, array: Array, spec: _ReductionSpec, axes: Shape
) -> Array:
    """Reduce `array` after dividing large values by a power of two, so that no square overflows.

    Dividing by a power of two adds no rounding error.
    """
    dtype, wide_array = backend.get_dtype(array), widen_to_float(backend, array)
    max_magnitude = backend.reduce("max", abs(wide_array), axes, keepdims=True, dtype=None)
    factor = backend.where(
        max_magnitude > _MAX_UNSCALED,
        backend.full(max_magnitude, (), _SCALE_FACTOR),
        backend.full(max_magnitude, (), 1.0),
    )
    result = compute_statistic(
        spec.name, _AxisElements(backend, wide_array / factor, spec.dims, spec.keepdim), spec.option
    )
    factor = backend.reshape(factor, backend.get_shape(result))
    result = result * factor * factor if spec.name == "var" else result * factor
    return backend.astype(result, dtype) if dtype.significant_bits < 24 else result


def _reduce_without_rescaling(
    backend: Backend, array: Array, spec: _ReductionSpec, elements: "_AxisElements"
) -> Array:
    """Reduce `array` without rescaling. A large array is tiled to limit temporary memory."""
    name, dtype = spec.name, backend.get_dtype(array)
    is_widened = name in ("sum", "mean") and (dtype.significant_bits < 24 or not dtype.is_inexact())
    has_temporaries = is_widened or name in ("std", "var", "norm")
    if has_temporaries and is_tileable(backend, array) and not backend.is_tracking_gradients(array):
        axis = elements.shape.index(max(elements.shape))
        sections = compute_tile_sections(backend, array, axis)
        if axis not in elements.axes:
            return _reduce_each_tile(backend, array, spec, axis, sections, elements.axes)
        elements.tiles = list(backend.split(array, sections, axis))
    result = compute_statistic(name, elements, spec.option)
    return (
        backend.astype(result, dtype)
        if dtype.is_inexact() and dtype.significant_bits < 24
        else result
    )


_reduce_without_warnings: Final[Any] = np.errstate(over="ignore", invalid="ignore")(
    _reduce_without_rescaling
)


def _reduce_each_tile(
    backend: Backend, array: Array, spec: _ReductionSpec, axis: int, sections: Sections, axes: Shape
) -> Array:
    """Reduce `array` in slices, and combine the results into one output array.

    `array` is sliced along `axis`, which must not be one of the reduced `axes`.
    """
    result_axis = axis - (
        0 if spec.keepdim else sum([reduced_axis < axis for reduced_axis in axes])
    )
    out = None
    for tile_slice, tile in zip(
        sections.get_slices(), backend.split(array, sections, axis), strict=True
    ):
        part = _reduce_leaf(backend, tile, spec, None)
        if out is None:
            out = backend.full(
                part, replace_axis_length(part.shape, result_axis, array.shape[axis]), 0
            )
        out[make_axis_key(result_axis, tile_slice)] = part
    return out


@final
class _AxisElements(Elements):
    """The input of a reduction of one array along `axes`.

    `tiles` holds either the whole array, or slices of the array along one of those axes.
    """

    def __init__(
        self, backend: Backend, array: Array, dims: tuple[Any, ...], keepdim: bool
    ) -> None:
        self.backend = backend
        self.shape = backend.get_shape(array)
        self.tiles = [array]
        self.axes = tuple([normalize_axis(dim, len(self.shape)) for dim in dims])
        self.keepdim = keepdim
        if len(dims) != 1 and (len(set(self.axes)) != len(dims) or len(dims) == 0):
            raise LeafError(f"dim must name one or more distinct axes, got {dims}")

    def count_elements(self) -> Any:
        count: Any = 1
        for axis in self.axes:
            count *= self.shape[axis]
        return count

    def reduce_elements(self, name: str, power: Any, uses_float: bool) -> Any:
        return self._reduce_all_tiles(name, power, uses_float, self.keepdim)

    def _reduce_all_tiles(self, name: str, power: Any, uses_float: bool, keepdim: bool) -> Any:
        total = None
        for tile in self.tiles:
            part = reduce_array(name, self.backend, tile, power, uses_float, self.axes, keepdim)
            total = part if total is None else combine_partials(name, self.backend, total, part)
        return total

    def sum_squares(self, is_centered: bool) -> Any:
        backend = self.backend
        mean = (
            self._reduce_all_tiles("sum", None, uses_float=True, keepdim=True)
            / self.count_elements()
            if is_centered
            else None
        )
        total = None
        for tile in self.tiles:
            array = widen_to_float(backend, tile)
            array = array if mean is None else array - mean
            array = abs(array) if backend.get_dtype(array).category == COMPLEX else array
            part = reduce_array(
                "sum",
                backend,
                array * array,
                None,
                uses_float=True,
                axes=self.axes,
                keepdim=self.keepdim,
            )
            total = part if total is None else total + part
        return total
