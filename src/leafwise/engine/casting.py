"""Converts values to the library, dtype and device of a leaf, and rejects lossy casts."""

from typing import Any, Final

import numpy as np

from ..aliases import Array, Shape
from ..backends.base import Backend, has_same_dtype
from ..backends.dtypes import (
    COMPLEX,
    FLOAT,
    FLOAT32_MAX_EXACT_INT,
    INTEGER,
    OTHER,
    DType,
    get_dtype_by_name,
)
from ..backends.numpy.backend import NUMPY, NUMPY_SUBCLASS, to_numpy_dtype
from ..backends.registry import get_backend
from ..core.values import is_number, is_text
from ..errors import LeafError
from ..paths import format_value
from .arguments import to_fill_number
from .column_items import to_object_array
from .scalars import ScalarColumn

# These dtypes hold integers that float32 cannot represent exactly.
_WIDE_DTYPE_NAMES: Final = ("float64", "int32", "int64")
# Up to this many elements, a Python loop is faster than the fixed cost of NumPy's reductions.
_MAX_PYTHON_LOOP_SIZE: Final = 64


def make_filled_array(backend: Backend, like: Array, shape: Shape, value: Any) -> Array:
    """Return an array of `shape`, filled with `value`, with the dtype and device of `like`.

    An object array is filled with None, unless `value` is text.
    """
    return backend.full(like, shape, validate_fill_value(backend, like, value))


def validate_fill_value(backend: Backend, like: Array, value: Any) -> Any:
    """Convert `value` to a fill value for the array `like`, and return it.

    Raise LeafError if the dtype of `like` cannot represent `value`.
    """
    if type(value) is int and (value == 0 or (value == 1 and backend.is_numeric(like))):
        return value  # Every numeric dtype can represent 0 and 1.
    dtype = backend.get_dtype(like)
    if dtype.category == OTHER and not backend.supports_objects:
        raise LeafError(
            f"cannot fill an array of dtype {like.dtype} with the value {format_value(value)}"
        )
    return value if dtype.category == OTHER else dtype.validate_number(to_fill_number(value))


def find_reference_array(values: list[Any], skipped_indices: list[int]) -> Array:
    """Return the first numeric array in `values`, or None if their libraries differ."""
    reference, library = None, ""
    for index, value in enumerate(values):
        backend = None if index in skipped_indices else get_backend(value)
        if backend is not None and (not backend.supports_objects or backend.is_numeric(value)):
            if reference is None:
                reference, library = value, backend.name
            elif backend.name != library:
                return None
    return reference


def list_to_numpy(items: list[Any]) -> Array:
    """Convert the nested list `items` to a NumPy array."""
    return ScalarColumn([items]).to_array(NUMPY)[0]


def to_row_vector(values: Any, row_count: int, name: str) -> Array:
    """Convert `values` to a NumPy array of shape `(row_count,)`.

    `values` is a list, or a vector of any library. It determines the shape of a result, so a traced
    array raises an error. `name` is the parameter's name, for error messages.
    """
    backend = get_backend(values)
    if backend is None and not isinstance(values, (list, tuple, range)):
        raise TypeError(f"{name} must be a list or an array, got {format_value(values)}")
    if backend is not None and not backend.is_concrete(values):
        raise LeafError(
            f"{name} must not be traced, got a traced array of shape {tuple(values.shape)}; "
            "its values determine the shape of the result"
        )
    numpy_array = np.array(values) if backend is None else backend.transfer.to_builtin_numpy(values)
    if numpy_array.ndim > 1 and numpy_array.size == len(
        numpy_array
    ):  # Flatten a vector that has extra axes of length 1, such as shape (row_count, 1).
        numpy_array = numpy_array.reshape(-1)
    if numpy_array.shape != (row_count,):
        raise LeafError(
            f"{name} must have one value for each of {row_count} rows, "
            f"got shape {numpy_array.shape}"
        )
    return numpy_array


def align_leading_axes(backend: Backend, array: Array, like: Array, name: str) -> Array:
    """Append axes of length 1 to `array`, so that it aligns with the leading axes of `like`.

    `array` has one value per row. `name` is the parameter's name, for error messages.
    """
    ndim: int = like.ndim
    if array.ndim > ndim > 0:
        if any(length != 1 for length in array.shape[ndim:]):
            raise LeafError(
                f"{name} of shape {tuple(array.shape)} has more axes than the leaf, "
                f"which has shape {tuple(like.shape)}"
            )
        return backend.reshape(array, tuple(array.shape[:ndim]))
    if array.ndim < ndim:
        return backend.reshape(array, tuple(array.shape) + (1,) * (ndim - array.ndim))
    return array


def check_lossless_cast(backend: Backend, array: Array, dtype: DType) -> None:
    """Raise LeafError if casting `array` to `dtype` would change a value.

    Floating-point rounding is allowed.
    """
    source_dtype = backend.get_dtype(array)
    if source_dtype is dtype or dtype.can_hold_range(source_dtype):
        return
    if source_dtype.category == OTHER or (
        source_dtype.category == COMPLEX and dtype.category != COMPLEX
    ):
        raise LeafError(f"cannot convert {source_dtype.name} to {dtype.name}")
    if not backend.is_concrete(array):
        if dtype.is_inexact():
            return
        raise LeafError(
            f"cannot check that traced {source_dtype.name} values convert to {dtype.name} "
            f"without loss; cast the array to {dtype.name} first"
        )
    numpy_array = backend.transfer.to_builtin_numpy(summarize_for_cast(backend, array, dtype))
    if numpy_array.size > 0 and not _are_all_representable(numpy_array, source_dtype, dtype):
        raise LeafError(
            f"some {source_dtype.name} values cannot be converted to {dtype.name} without loss"
        )


def summarize_for_cast(backend: Backend, array: Array, dtype: DType) -> Array:
    """Return a small array with the extreme values of `array`, to validate a cast to `dtype`.

    `dtype` can represent the result if and only if it can represent `array`, so only the result
    must be copied from an accelerator to the host. Return `array` unchanged if it is small, if it
    is on the host, or if torch has no `min` for its dtype.
    """
    if not backend.is_on_accelerator(array) or backend.get_size(array) <= _MAX_PYTHON_LOOP_SIZE:
        return array
    source_dtype, xp = backend.get_dtype(array), backend.xp
    is_float = source_dtype.category == FLOAT and source_dtype.bits >= 16
    if not is_float and not (source_dtype.category == INTEGER and source_dtype.min_value < 0):
        return array
    if is_float and dtype.is_inexact():
        # A float dtype can represent NaN and infinity, so exclude these values from the check.
        array = xp.nan_to_num(array, nan=0.0, posinf=0.0, neginf=0.0)
    values = [
        backend.reduce(name, array, None, keepdims=False, dtype=None) for name in ("min", "max")
    ]
    if is_float and not dtype.is_inexact():
        values.append(
            backend.reduce("max", abs(array - xp.trunc(array)), None, keepdims=False, dtype=None)
        )
    return backend.stack(values, 0)


def _are_all_representable(numpy_array: Array, source_dtype: DType, dtype: DType) -> bool:
    if source_dtype.category == COMPLEX:
        return _are_all_representable(
            numpy_array.real, get_dtype_by_name("float64"), dtype
        ) and _are_all_representable(numpy_array.imag, get_dtype_by_name("float64"), dtype)
    if numpy_array.size <= _MAX_PYTHON_LOOP_SIZE:
        try:
            for number in numpy_array.ravel().tolist():
                dtype.validate_range(number)
        except LeafError:
            return False
        return True
    if dtype.min_value <= numpy_array.min().item() and numpy_array.max().item() <= dtype.max_value:
        return (
            dtype.is_inexact()
            or not source_dtype.is_inexact()
            or bool((numpy_array == np.floor(numpy_array)).all())
        )
    finite = numpy_array[np.isfinite(numpy_array)]
    return (
        dtype.is_inexact()
        and finite.size < numpy_array.size
        and (finite.size == 0 or _are_all_representable(finite, source_dtype, dtype))
    )


def convert_to_backend(
    target: Backend, source: Backend, array: Array, dtype: DType | None, like: Array
) -> Any:
    """Convert `array` from the backend `source` to `target`, on the device of `like`.

    If `dtype` is None, use the nearest dtype that `target` supports.
    """
    source_dtype = source.get_dtype(array)
    if dtype is None:
        dtype = target.transfer.get_canonical_dtype(source_dtype)
        if dtype is not source_dtype:
            check_lossless_cast(source, array, dtype)
    else:
        # This call raises an error if `target` does not support `dtype`.
        target.get_native_dtype(dtype)
    if source_dtype.is_extension_dtype() and dtype is source_dtype:
        return target.transfer.from_bits(source.transfer.to_bits(array).copy(), dtype, like)
    if dtype is source_dtype:
        return target.transfer.from_shared_numpy(source.transfer.to_numpy(array), like)
    numpy_array = source.transfer.to_builtin_numpy(array)
    if dtype.is_extension_dtype():
        return target.astype(
            target.transfer.from_numpy(numpy_array.astype("float32", "C"), like), dtype
        )
    return target.transfer.from_numpy(numpy_array.astype(to_numpy_dtype(dtype), "C"), like)


def _check_integer_precision(backend: Backend, array: Array, dtype: DType) -> None:
    """Raise LeafError if casting `array` to the float `dtype` would lose integer precision."""
    if (
        dtype.is_inexact()
        and dtype.significant_bits <= 24
        and backend.get_dtype(array).name in _WIDE_DTYPE_NAMES
    ):
        numpy_array = (
            backend.transfer.to_numpy_view(array) if backend.is_concrete(array) else np.zeros(0)
        )
        if (
            numpy_array.size > 0
            and not max(numpy_array.max(), -numpy_array.min()) <= FLOAT32_MAX_EXACT_INT
        ):
            for number in np.unique(numpy_array[abs(numpy_array) > FLOAT32_MAX_EXACT_INT]).tolist():
                dtype.validate_number(number)


def cast_like_leaf(value: Any, backend: Backend, like: Array, is_stored: bool = False) -> Array:
    """Convert `value` to the library, dtype and device of the array `like`.

    Raise LeafError if the conversion is lossy. `is_stored` means that `value` is user data rather
    than a result of arithmetic. The cast must then also preserve integer precision.
    """
    if type(value) is type(like) and has_same_dtype(value, like):
        return backend.transfer.to_same_device(value, like)
    dtype = backend.get_dtype(like)
    source = get_backend(value)
    if dtype.category == OTHER:
        return _cast_to_non_numeric(value, source, backend, like)
    if source is None:
        if is_number(value):
            return backend.full(like, (), dtype.validate_number(value))
        if not isinstance(value, list):
            raise LeafError(f"cannot convert {format_value(value)} to {dtype.name}")
        source, value = NUMPY, list_to_numpy(value)
    if source is NUMPY_SUBCLASS and backend is not NUMPY_SUBCLASS:
        # For a masked array, `to_numpy` raises an error instead of dropping the mask.
        source, value = NUMPY, source.transfer.to_numpy(value)
    if source.get_dtype(value) is not dtype:
        check_lossless_cast(source, value, dtype)
        if is_stored:
            _check_integer_precision(source, value, dtype)
        if source.name == backend.name:
            value = backend.astype(value, dtype)
    if source.name == backend.name:
        return backend.transfer.to_same_device(value, like)
    return convert_to_backend(backend, source, value, dtype, like)


def cast_inplace_result(result: Array, backend: Backend, leaf: Array) -> Array:
    """Convert `result`, the output of an arithmetic operation, so it can be written to `leaf`.

    Raise LeafError if the shapes differ, or if the dtype of `leaf` cannot represent `result`.
    """
    leaf_dtype = backend.get_dtype(leaf)
    result_dtype = (get_backend(result) or backend).get_dtype(result)
    if result.shape != leaf.shape:
        raise LeafError(
            f"expected an in-place result with the leaf's shape {tuple(leaf.shape)}, "
            f"got shape {tuple(result.shape)}"
        )
    if result_dtype.category > leaf_dtype.category:
        raise LeafError(
            f"the {result_dtype.name} result cannot be converted to the leaf's dtype "
            f"{leaf_dtype.name} without loss"
        )
    return cast_like_leaf(result, backend, leaf)


def _cast_to_non_numeric(value: Any, source: Backend | None, backend: Backend, like: Array) -> Any:
    """Convert `value` to the dtype of `like`, which holds objects, strings, dates or PRNG keys."""
    if not backend.supports_objects:  # Outside NumPy, the only non-numeric arrays are PRNG keys.
        if source is not backend or value.dtype != like.dtype:
            raise LeafError(f"cannot convert {format_value(value)} to {like.dtype}")
        return value
    if like.dtype == object:
        if source is not None or isinstance(value, list):
            return np.array(value if source is None else source.transfer.to_numpy(value), object)
        return to_object_array([value], ())
    numpy_array = np.asarray(value)
    cast = numpy_array.astype(like.dtype)
    if (
        NUMPY.get_dtype(numpy_array).category != OTHER
        or not ((cast == numpy_array) | (numpy_array != numpy_array)).all()
    ):
        description = format_value(value) if is_text(value) else str(numpy_array.dtype)
        raise LeafError(f"{description} cannot be converted to {like.dtype} without loss")
    return cast
