"""Field classes, which validate, store and read back one leaf of a buffer's rows.

`batch_shape` is the shape of the axes that precede the leaf's own axes in a value: the batch axes,
and the environment axis.
"""

import math
from typing import Any, Final, final

import numpy as np
from mypy_extensions import i64

from ..aliases import Array, Leaf, Shape
from ..backends.base import Backend
from ..backends.dtypes import FLOAT32_MAX_EXACT_INT, OTHER, DType
from ..backends.numpy.backend import NUMPY, to_numpy_dtype
from ..backends.registry import get_backend, get_backend_by_name
from ..core.kinds import is_node
from ..core.markers import Rows
from ..core.values import is_number
from ..engine.casting import cast_like_leaf, list_to_numpy
from ..engine.column_items import column_to_object_array, to_object_array
from ..engine.roles import UNKNOWN, get_role, is_possibly_transposed
from ..engine.zipped_trees import validate_common_value
from ..errors import LeafError
from ..paths import format_value
from .copying import check_storable, copy_object_array

_ndarray: Final[Any] = np.ndarray
_generic: Final[Any] = np.generic
# Type codes of the NumPy scalars that convert to Python numbers without loss.
_EXACT_SCALAR_CODES: Final = "?bBhHiIlLqQefd"
_tobytes: Final[Any] = np.ndarray.tobytes
# Up to this size, copying a field twice is faster than making a separate NumPy call.
_MAX_SMALL_FIELD_BYTES: Final = 1024
_STRUCT_CODES: Final = {
    "bool": "?",
    "float32": "f",
    "float64": "d",
    **{f"int{8 << index}": code for index, code in enumerate("bhiq")},
    **{f"uint{8 << index}": code for index, code in enumerate("BHIQ")},
}
_VARIABLE_SHAPE_HINT: Final = (
    "if the shape varies between rows, wrap the leaf in lw.Rows in every row"
)


class Field:
    """Describes one leaf of a row. `shape` excludes the batch and environment axes."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        # The field's index in the result of `Schema.validate_row`.
        self.part_index: i64 = 0

    def copy(self) -> "Field":
        """Return a copy of this field for another schema, which assigns a new `part_index`."""
        raise NotImplementedError

    def validate_value(self, value: Leaf, batch_shape: Shape) -> Any:
        """Return `value` as a NumPy array to store, or raise LeafError if it is invalid.

        The array is 0-d if `value` is a single value that is broadcast to all rows.
        """
        raise NotImplementedError

    def to_leaf(self, values: Any, target: Backend | None) -> Leaf:
        """Convert `values`, which were copied from storage, to a leaf of the library `target`.

        If `target` is None, use the library of the leaf in the first row.
        """
        raise NotImplementedError

    def validate_shape(self, values: Any, batch_shape: Shape) -> Any:
        expected = batch_shape + self.shape
        if values.shape != expected:
            has_batch_shape = values.shape[: len(batch_shape)] == batch_shape
            hint = f"; {_VARIABLE_SHAPE_HINT}" if has_batch_shape else ""
            raise LeafError(f"expected shape {expected}, got {values.shape}{hint}")
        return values


@final
class BytesField(Field):
    """A leaf of fixed size, stored at byte `offset` in each record.

    `storage_dtype` is a NumPy dtype. For bfloat16 and float8, it is an integer of equal width.
    """

    def __init__(self, dtype: DType, storage_dtype: Any, shape: Shape, library: str) -> None:
        super().__init__(shape)
        self.dtype = dtype
        self.storage_dtype = storage_dtype
        self.library = library
        # The backend is set on first use, so that opening a file imports no array library.
        self.backend: Backend | None = None
        # An empty array whose device is used for the results of reads.
        self.device_template: Array = None
        self.is_python_number = False
        self.offset = 0
        self.value_bytes: int = math.prod(shape) * storage_dtype.itemsize
        self.is_small = 0 < self.value_bytes <= _MAX_SMALL_FIELD_BYTES
        code = _STRUCT_CODES.get(dtype.name) if len(shape) == 0 else None
        self.is_scalar = code is not None
        self.struct_code = code or f"{self.value_bytes}s"
        # A dtype that holds one record's values in a single element. NumPy copies one such element
        # faster than an axis of separate values.
        self.item_dtype: Any = (
            np.dtype(f"V{self.value_bytes}")
            if len(shape) > 0 and self.value_bytes > 0
            else storage_dtype
        )
        # `is_native` and the attributes after it identify values that can be stored without
        # conversion or further validation.
        self.is_native = not dtype.is_extension_dtype()
        self.dense_type: Any = None
        self.scalar_type: Any = storage_dtype.type if self.is_scalar else None
        self.vector_length: int = shape[0] if len(shape) == 1 else -1
        self.safe_int_limit, self.min_safe_int, self.safe_float_limit = 0, 0, 0.0
        if self.is_scalar:
            max_magnitude = FLOAT32_MAX_EXACT_INT if dtype.is_inexact() else 1 << 60
            self.min_safe_int = max(dtype.min_value, -max_magnitude)
            self.safe_int_limit = min(dtype.max_value + 1, max_magnitude)
        if self.is_scalar and dtype.is_inexact():
            self.safe_float_limit = (
                float(FLOAT32_MAX_EXACT_INT) if dtype.significant_bits <= 24 else math.inf
            )

    def copy(self) -> Field:
        field = BytesField(self.dtype, self.storage_dtype, self.shape, self.library)
        field.backend, field.device_template = self.backend, self.device_template
        field.dense_type = self.dense_type
        field.is_python_number, field.offset = self.is_python_number, self.offset
        return field

    def get_stored_true_flag(self) -> Any:
        """Return 1 in this field's storage dtype. For bfloat16 and float8, it is a bit pattern."""
        return 1 if self.is_native else self._cast_value(1)

    def to_struct_argument(self, value: Leaf) -> Any:
        """Validate `value` for one row, and return it as an argument for `Struct.pack_into`."""
        cls = type(value)
        if self.is_scalar:
            if cls is self.scalar_type or cls is bool:
                return value
            if cls is float:
                number: float = value
                if -self.safe_float_limit < number < self.safe_float_limit:
                    return value
            elif cls is int:
                integer: int = value
                if self.min_safe_int <= integer < self.safe_int_limit:
                    return value
            elif isinstance(value, _generic) and value.dtype.char in _EXACT_SCALAR_CODES:
                return self.to_struct_argument(value.item())
            return self.validate_value(value, ()).item()
        if self.vector_length >= 0 and self._has_storage_dtype(value):
            # Use `ndim` and `len`, because reading `shape` would allocate a tuple.
            ndim: int = value.ndim
            if ndim == 1 and len(value) == self.vector_length:
                return _tobytes(value)
        return _tobytes(self.validate_value(value, ()))

    def _has_storage_dtype(self, value: Leaf) -> bool:
        if type(value) is not _ndarray or not self.is_native:
            return False
        dtype = value.dtype
        # An unpickled array has an equal but distinct dtype object.
        return dtype is self.storage_dtype or bool(dtype == self.storage_dtype)

    def validate_value(self, value: Leaf, batch_shape: Shape) -> Any:
        if self._has_storage_dtype(value):
            return self.validate_shape(value, batch_shape)
        if is_number(value):
            return self.validate_shape(self._cast_value(value), ())
        if isinstance(value, (list, tuple)):
            if len(value) == 0 and len(batch_shape) > 0 and batch_shape[0] == 0:
                return np.empty(batch_shape + self.shape, self.storage_dtype)
            value = list_to_array(value)
        backend = get_backend(value)
        if backend is None:
            return self.validate_shape(self._cast_value(value), batch_shape)
        if type(value) is not self.dense_type or backend.is_tracking_gradients(value):
            check_storable(backend, value)
        if backend.get_dtype(value) is not self.dtype or self.dtype.category == OTHER:
            return self.validate_shape(self._cast_value(value), batch_shape)
        values = backend.transfer.to_bits(value)
        # Convert the values, because their byte order may differ from that of `storage_dtype`.
        if values.dtype is not self.storage_dtype:
            values = values.astype(self.storage_dtype, copy=False)
        return self.validate_shape(values, batch_shape)

    def _cast_value(self, value: Leaf) -> Any:
        """Cast `value` to `dtype` and return it as `storage_dtype`. Raise if the cast is lossy."""
        if self.storage_dtype.kind == "V" and getattr(value, "dtype", None) != self.storage_dtype:
            # NumPy casts between structured dtypes by position, so fields could be swapped.
            raise LeafError(
                f"cannot convert {format_value(value)} to {self.storage_dtype}: the dtype must be "
                f"identical, got {getattr(value, 'dtype', type(value).__name__)}"
            )
        backend = self.get_source_backend() if self.dtype.is_extension_dtype() else NUMPY
        template = backend.transfer.from_bits(np.empty(0, self.storage_dtype), self.dtype, None)
        try:
            return backend.transfer.to_bits(
                cast_like_leaf(value, backend, template, is_stored=True)
            )
        except LeafError as error:
            raise LeafError(f"{error.args[0]}; the first row sets the dtype") from None

    def get_source_backend(self) -> Backend:
        backend = self.backend
        if backend is None:
            backend = self.backend = get_backend_by_name(self.library)
        return backend

    def to_leaf(self, values: Any, target: Backend | None) -> Leaf:
        backend, dtype = target or self.get_source_backend(), self.dtype
        if backend is NUMPY or dtype.category == OTHER:
            values = NUMPY.transfer.from_bits(values, dtype, None)
            return values if values.ndim else values[()]
        is_source_library = backend.name == self.library
        template = self.device_template if is_source_library else None
        canonical_dtype = backend.transfer.get_canonical_dtype(dtype)
        if canonical_dtype is dtype:
            return backend.transfer.from_bits(values, dtype, template)
        if is_source_library and not self.is_python_number:
            # This call raises if JAX would silently narrow a 64-bit array that came from JAX.
            backend.get_native_dtype(dtype)
            return backend.transfer.from_numpy(values, template)
        try:
            narrowed = cast_like_leaf(
                values, NUMPY, np.empty(0, to_numpy_dtype(canonical_dtype)), is_stored=True
            )
        except LeafError:
            # As in `stack`, numbers stay in NumPy if narrowing would lose integer precision.
            return self.to_leaf(values, NUMPY)
        return backend.transfer.from_numpy(narrowed, template)


@final
class ObjectField(Field):
    """A leaf of strings or other objects, which are deep-copied on each write and read.

    Reads return `Rows` if `returns_rows` is true, and an object array otherwise.
    """

    def __init__(self, shape: Shape, returns_rows: bool) -> None:
        super().__init__(shape)
        self.returns_rows = returns_rows

    def copy(self) -> Field:
        return ObjectField(self.shape, self.returns_rows)

    def validate_value(self, value: Leaf, batch_shape: Shape) -> Any:
        depth = len(batch_shape) + len(self.shape)
        if isinstance(value, _ndarray) and value.dtype.kind in "OSUT" and (depth or not value.ndim):
            objects = NUMPY.transfer.to_numpy(value).astype(object, copy=False)
        elif depth == 0 or (len(self.shape) == 0 and _is_broadcast_to_rows(value)):
            return copy_object_array(to_object_array([value], ()))
        elif not isinstance(value, (list, tuple)):
            raise LeafError(f"expected a list or an object array, got {format_value(value)}")
        elif len(batch_shape) > 0 and is_possibly_transposed(value, len(value)):
            raise LeafError(
                f"ambiguous list: each of the {len(value)} items could be one row, or a column "
                "with a value for every row; pass lw.Rows with one item per row"
            )
        elif len(value) == 0 and len(batch_shape) > 0 and batch_shape[0] == 0:
            return np.empty(batch_shape + self.shape, object)
        else:
            objects = column_to_object_array(value, depth)
        return copy_object_array(self.validate_shape(objects, batch_shape))

    def to_leaf(self, values: Any, target: Backend | None) -> Leaf:
        objects = copy_object_array(values)
        if not objects.ndim:
            return objects.item()
        return Rows(objects.tolist()) if self.returns_rows else objects


@final
class ConstantField(Field):
    """A leaf that is equal in all rows and stored once, such as a function or a model setting."""

    def __init__(self, value: Leaf) -> None:
        super().__init__(())
        self.value = value

    def copy(self) -> Field:
        return ConstantField(self.value)

    def validate_value(self, value: Leaf, batch_shape: Shape) -> Any:
        try:
            validate_common_value([self.value, value], "functions and static leaves must be equal")
        except LeafError as error:
            raise LeafError(error.args[0]) from None

    def to_leaf(self, values: Any, target: Backend | None) -> Leaf:
        return self.value


def _is_broadcast_to_rows(value: Leaf) -> bool:
    """Return whether `value`, a leaf of a batch, is a single value that applies to every row."""
    is_single_value = (
        not is_node(value) and get_backend(value) is None and get_role(value) != UNKNOWN
    )
    return is_single_value or value is None


def list_to_array(items: Any) -> Array:
    try:
        return list_to_numpy(list(items))
    except LeafError as error:
        message = (
            "cannot convert the list to an array: all numbers must be representable in one dtype "
            f"and nested lists must have equal lengths, got {format_value(items)}"
        )
        raise LeafError(f"{message}; {_VARIABLE_SHAPE_HINT}") from error
