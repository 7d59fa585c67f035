"""The formula of each statistic, shared by whole-tree reductions and reductions along axes."""

import math
from typing import Any, Final

from ...aliases import Array
from ...backends.base import Backend
from ...backends.dtypes import COMPLEX, FLOAT, INTEGER, DType, get_dtype_by_name
from ...backends.numpy.backend import NUMPY
from ...backends.registry import get_backend
from ...errors import LeafError

VARIANCE_STATISTICS: Final = ("std", "var")


class Elements:
    """The set of elements that a statistic reduces: a whole tree, or some axes of one array."""

    def count_elements(self) -> Any:
        """Return the number of elements that are reduced into each value of the result."""
        raise NotImplementedError

    def reduce_elements(self, name: str, power: Any, uses_float: bool) -> Any:
        """Return the reduction `name` ("sum", "min" or "max") of the elements.

        If `power` is not None, reduce `abs(element) ** power` instead. If `uses_float` is true,
        integers are summed in floating point.
        """
        raise NotImplementedError

    def sum_squares(self, is_centered: bool) -> Any:
        """Return the sum of squared magnitudes, after subtracting the mean if `is_centered`."""
        raise NotImplementedError

    def sum_products(self) -> Any:
        """Return the dot product with the elements of a second tree."""
        raise NotImplementedError


def compute_statistic(name: str, elements: Elements, option: Any) -> Any:
    """Return the statistic `name` of `elements`.

    `option` is the `correction` for "std" and "var", the `ord` for "norm", and otherwise None.
    """
    if name == "sum":
        return elements.reduce_elements("sum", None, uses_float=False)
    if name == "vdot":
        return elements.sum_products()
    if name == "norm":
        if option == 2:
            return _compute_root(elements.sum_squares(is_centered=False), 2)
        if option == math.inf:
            return elements.reduce_elements(
                "max" if elements.count_elements() > 0 else "sum", 1, uses_float=True
            )
        power_sum = elements.reduce_elements("sum", option, uses_float=True)
        return power_sum if option == 1 else _compute_root(power_sum, option)
    if elements.count_elements() <= (option if name in VARIANCE_STATISTICS else 0):
        raise LeafError(
            f"too few elements to compute {name}: the element count is {elements.count_elements()}"
        )
    if name == "mean":
        return elements.reduce_elements("sum", None, uses_float=True) / elements.count_elements()
    if name in VARIANCE_STATISTICS:
        variance = elements.sum_squares(is_centered=True) / (elements.count_elements() - option)
        return _compute_root(variance, 2) if name == "std" else variance
    return elements.reduce_elements(name, None, uses_float=False)


def check_no_overflow(total: Array, compute_float_sum: Any) -> None:
    """Raise LeafError if `total` is an integer sum that has wrapped around.

    `compute_float_sum` returns the same sum in floating point, for comparison.
    """
    backend = get_backend(total) or NUMPY
    dtype = backend.get_dtype(total)
    if dtype.category == INTEGER and backend.is_dense_local(total) and backend.is_concrete(total):
        float_sum = backend.transfer.to_numpy_view(compute_float_sum())
        error = float_sum - backend.transfer.to_numpy_view(total).astype(float)
        if (abs(error) > 2.0 ** (dtype.bits - 1)).any():
            raise LeafError(
                f"the sum is out of range for {dtype.name} ({dtype.min_value} to "
                f"{dtype.max_value}); cast the leaves to a float dtype to avoid the overflow"
            )


def _compute_root(value: Any, degree: Any) -> Any:
    return (get_backend(value) or NUMPY).power(value, 1 / degree)


def _get_accumulator_dtype(backend: Backend, array: Array, uses_float: bool) -> DType | None:
    """Return the dtype in which to sum `array`, or None to use the dtype of `array`."""
    dtype = backend.get_dtype(array)
    if dtype.is_inexact():
        return get_dtype_by_name("float32") if dtype.significant_bits < 24 else None
    default_dtype = backend.get_default_dtype(FLOAT if uses_float else INTEGER)
    return (
        default_dtype
        if uses_float or (default_dtype is not dtype and default_dtype.can_hold_range(dtype))
        else None
    )


def widen_to_float(backend: Backend, array: Array) -> Any:
    """Return `array` in a float or complex dtype that has at least the precision of float32."""
    dtype = _get_accumulator_dtype(backend, array, uses_float=True)
    return array if dtype is None else backend.astype(array, dtype)


def reduce_array(
    name: str,
    backend: Backend,
    array: Array,
    power: Any,
    uses_float: bool,
    axes: Any,
    keepdim: bool,
) -> Any:
    """Return the reduction `name` ("sum", "min" or "max") of `array` along `axes`.

    If `power` is not None, reduce `abs(array) ** power` instead. Sums are accumulated in a wider
    dtype where necessary. If `uses_float` is true, integers are summed in floating point.
    """
    if power is not None:
        array = abs(widen_to_float(backend, array))
        array = array if power == 1 else backend.power(array, power)
    dtype = _get_accumulator_dtype(backend, array, uses_float) if name == "sum" else None
    if name != "sum" and backend.get_dtype(array).category == COMPLEX:
        raise LeafError(
            f"{name} is not defined for the complex dtype {backend.get_dtype(array).name}"
        )
    return backend.reduce(name, array, axes, keepdim, dtype)


def combine_partials(name: str, backend: Backend, total: Array, part: Array) -> Array:
    """Combine two partial results of the reduction `name`."""
    return total + part if name == "sum" else getattr(backend.xp, f"{name}imum")(total, part)
