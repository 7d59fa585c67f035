"""The backends for NumPy arrays and scalars, and for subclasses of `np.ndarray`."""

import itertools
from collections.abc import Sequence
from typing import Any, Final, final

import numpy as np

from ...aliases import Array, Shape
from ...core.values import is_text
from ...errors import LeafError
from ..aliases import Axes, Device, IndexKey, Length, NativeDType, NumpyArray, Scalar
from ..base import Backend, has_index_array, normalize_axis
from ..dtypes import DTYPES, OTHER, DType, is_positive_zero
from ..indices import Indices
from ..sections import Sections, make_axis_key
from . import fast_paths
from .memory import NumpyMemory
from .transfer import NumpyTransfer

_array: Final[Any] = np.array
_concatenate: Final[Any] = np.concatenate
_empty: Final[Any] = np.empty
_frombuffer: Final[Any] = np.frombuffer
_islice: Final[Any] = itertools.islice
_join_bytes: Final[Any] = b"".join
_ndarray: Final[Any] = np.ndarray
_where: Final[Any] = np.where
_zeros: Final[Any] = np.zeros

_REDUCERS: Final = {"sum": np.add.reduce, "min": np.minimum.reduce, "max": np.maximum.reduce}
_NUMPY_DTYPES: Final = {name: np.dtype(name) for name in DTYPES if name in np.sctypeDict}
# Below this size, `np.array` and a transposed copy are faster than `np.stack` on an inner axis.
SMALL_STACK_BYTES: Final = 1 << 18


class NumpyBackend(Backend):
    """The backend for `np.ndarray` itself and for NumPy scalars."""

    def __init__(self) -> None:
        super().__init__("numpy", np)
        self.transfer = NumpyTransfer(self)
        self.memory = NumpyMemory(self)
        self.has_views = self.supports_objects = True

    def get_length(self, array: Array, dim: int) -> Length:
        # Avoid `array.shape` where possible, because it allocates a tuple.
        if dim == 0 and type(array) is _ndarray and array.ndim:
            return len(array)
        return super().get_length(array, dim)

    def get_nbytes(self, array: Array) -> Length:
        nbytes: int = array.nbytes
        return nbytes

    def get_native_dtype(self, dtype: DType) -> NativeDType:
        return to_numpy_dtype(dtype)

    def astype(self, array: Array, dtype: DType) -> Array:
        return array.astype(to_numpy_dtype(dtype))

    def copy(self, array: Array) -> Array:
        return array.copy("K")

    def full(self, like: Array, shape: Shape, fill_value: Scalar) -> Array:
        if self.get_dtype(like).category == OTHER:
            if is_text(fill_value):
                return np.full(shape, fill_value, object if like.dtype == object else None)
            if like.dtype.kind in "Mm":
                return np.full(shape, _to_time_array(fill_value, like.dtype))
            return np.empty(shape, object) if like.dtype == object else _zeros(shape, like.dtype)
        if is_positive_zero(fill_value):  # `np.zeros` commits no memory until the first write.
            return _zeros(shape, like.dtype)
        array = _empty(shape, like.dtype)
        array.fill(fill_value)
        return array

    def reshape(self, array: Array, shape: Shape) -> Array:
        return array.reshape(shape)

    def unsqueeze(self, array: Array, dim: int) -> Array:
        return array[make_axis_key(0 if dim == 0 else normalize_axis(dim, array.ndim + 1), None)]

    def swapaxes(self, array: Array, first_axis: int, second_axis: int) -> Array:
        return array.swapaxes(first_axis, second_axis)

    def stack(self, arrays: list[Array], dim: int) -> Array:
        first = arrays[0]
        axis = 0 if dim == 0 else normalize_axis(dim, first.ndim + 1)
        # `np.array` stacks in C, and `np.stack` in Python, but `np.array` supports only axis 0.
        if axis == 0 or first.nbytes * len(arrays) < SMALL_STACK_BYTES:
            stacked = _array(arrays)
            if self.get_dtype(stacked).category != OTHER:
                if axis == 0:
                    return stacked
                order = list(range(1, stacked.ndim))
                order.insert(axis, 0)
                return stacked.transpose(order).copy()
        return self.validate_join(np.stack(arrays, axis), arrays)

    def concat(self, arrays: list[Array], dim: int) -> Array:
        return self.validate_join(_concatenate(arrays, dim), arrays)

    def validate_join(self, joined: Array, arrays: list[Array]) -> Array:
        """Return `joined`. Raise LeafError if the join converted numbers to strings or objects."""
        if self.get_dtype(joined).category == OTHER:
            for tree_index, array in enumerate(arrays):
                if self.get_dtype(array).category != OTHER:
                    message = f"cannot join numbers ({array.dtype}) with strings or objects"
                    raise LeafError(message, None, f"tree {tree_index}")
        return joined

    def unstack(self, array: Array, dim: int) -> Sequence[Array]:
        if dim != 0 or type(array) is not _ndarray:
            array = move_axis_to_front(array, normalize_axis(dim, array.ndim))
        # `islice` avoids the IndexError that ends the iteration. Raising that error takes as long
        # as reading five rows.
        return list(_islice(array, len(array)))

    def split(self, array: Array, sections: Sections, axis: int) -> Sequence[Array]:
        if axis == 0:
            return [array[section] for section in sections.get_slices()]
        return [array[make_axis_key(axis, section)] for section in sections.get_slices()]

    def ravel_and_concat(self, arrays: list[Array], batch_shape: Shape) -> Array:
        if len(batch_shape) == 0:
            return _concatenate(arrays, None)
        return super().ravel_and_concat(arrays, batch_shape)

    def concat_flat(self, arrays: list[Array]) -> Array:
        return concat_bytes(arrays, arrays[0].dtype)

    def get_device(self, array: Array) -> Device:
        return "cpu"

    def take(self, array: Array, rows: Indices, axis: int) -> Array:
        # `take` is several times faster than indexing, but it first copies a non-contiguous array.
        if type(array) is _ndarray and array.flags.c_contiguous:
            selected = array.take(rows.host, axis)
        else:
            selected = array[make_axis_key(axis, rows.host)]
        if not selected.size:  # NumPy may skip its bounds check for an empty result.
            rows.check_bounds(array.shape[axis], axis)
        return selected

    def to_native_items(self, key: IndexKey, like: Array) -> IndexKey:
        return key

    def index(self, array: Array, key: IndexKey) -> Array:
        if fast_paths.is_scattered_mask(key, array):
            return fast_paths.read_masked_elements(array, key[0])
        return array[key]

    def put(self, array: Array, key: IndexKey, value: Array) -> Array:
        if not isinstance(array, _ndarray):  # A NumPy scalar is immutable, so write to a copy.
            return self.put(_array(array), key, value)[()]
        if fast_paths.is_scattered_mask(key, array):
            fast_paths.write_masked_elements(array, key[0], value)
        else:
            # Append an ellipsis to `key`. Otherwise an object array would store a 0-d `value` as an
            # array, instead of storing its element.
            needs_ellipsis = (
                type(value) is _ndarray
                and array.dtype.hasobject
                and not any(item is ... for item in key)
            )
            array[(*key, ...) if needs_ellipsis else key] = value
        return array

    def add_at(self, array: Array, key: IndexKey, value: Array) -> Array:
        if not isinstance(array, _ndarray) or not has_index_array(key):
            return super().add_at(array, key, value)
        np.add.at(array, key, value)
        return array

    def where(self, condition: Array, x: Array, y: Array) -> Array:
        if fast_paths.is_row_selection(condition, x, y):
            return fast_paths.select_rows(condition, x, y)
        return _where(condition, x, y)

    def reduce(
        self, name: str, array: Array, axes: Axes, keepdims: bool, dtype: DType | None
    ) -> Array:
        native_dtype = None if dtype is None else to_numpy_dtype(dtype)
        if type(array) is not _ndarray:
            return super().reduce(name, array, axes, keepdims, dtype)
        if name == "sum" and native_dtype is None and fast_paths.is_short_row_sum(array, axes):
            total = fast_paths.sum_rows(array, axes, keepdims)
            if np.isfinite(total).all():  # Otherwise use `np.add`, which warns about an overflow.
                return total
        return _REDUCERS[name](array, axes, native_dtype, None, keepdims)

    def vdot(self, first: Array, second: Array) -> Array:
        return np.vdot(first, second)

    def vdot_rows(self, first: Array, second: Array, batch_ndim: int) -> Array:
        if first.ndim == batch_ndim + 1:
            return np.vecdot(first, second)
        return super().vdot_rows(first, second, batch_ndim)

    def is_faster_with_0d_scalars(self, array: Array) -> bool:
        return type(array) is _ndarray


@final
class SubclassBackend(NumpyBackend):
    """The backend for subclasses of `np.ndarray`, such as masked arrays.

    This backend avoids `np.array`, which would discard the subclass.
    """

    def is_dense_local(self, array: Array) -> bool:
        return False

    def stack(self, arrays: list[Array], dim: int) -> Array:
        return self._join_arrays("stack", arrays, dim)

    def concat(self, arrays: list[Array], dim: int) -> Array:
        return self._join_arrays("concatenate", arrays, dim)

    def unstack(self, array: Array, dim: int) -> Sequence[Array]:
        axis = normalize_axis(dim, array.ndim)
        leading_items = (slice(None),) * axis
        # Index with an ellipsis, so that a 0-d result keeps the subclass, mask and dtype.
        return [array[(*leading_items, row, ...)] for row in range(array.shape[axis])]

    def where(self, condition: Array, x: Array, y: Array) -> Array:
        is_masked = isinstance(x, np.ma.MaskedArray) or isinstance(y, np.ma.MaskedArray)
        return np.ma.where(condition, x, y) if is_masked else np.where(condition, x, y)

    def ravel_and_concat(self, arrays: list[Array], batch_shape: Shape) -> Array:
        base_arrays = [self.transfer.to_numpy(array) for array in arrays]
        return NUMPY.ravel_and_concat(base_arrays, batch_shape)

    def _join_arrays(self, function_name: str, arrays: list[Array], dim: int) -> Array:
        masked = [array for array in arrays if isinstance(array, np.ma.MaskedArray)]
        joined = getattr(np.ma if masked else np, function_name)(arrays, axis=dim)
        if masked and masked[0].dtype == joined.dtype and masked[0] is not np.ma.masked:
            joined.fill_value = masked[0].fill_value
        return self.validate_join(joined, arrays)


def concat_bytes(arrays: list[Array], dtype: NativeDType) -> NumpyArray:
    """Return the elements of `arrays`, which all have `dtype`, as one read-only vector.

    For small arrays, `bytes.join` is several times faster than `np.concatenate`.
    """
    try:
        return _frombuffer(_join_bytes(arrays), dtype)
    except TypeError:  # At least one array is not contiguous, so `bytes.join` cannot read it.
        return _concatenate(arrays, None)


def move_axis_to_front(array: NumpyArray, axis: int) -> NumpyArray:
    order = list(range(array.ndim))
    order.insert(0, order.pop(axis))
    return array.transpose(order)


def to_numpy_dtype(dtype: DType) -> NativeDType:
    native_dtype = _NUMPY_DTYPES.get(dtype.name)
    if native_dtype is not None:
        return native_dtype
    import ml_dtypes  # NumPy has no built-in bfloat16 or float8.

    return np.dtype(getattr(ml_dtypes, dtype.name))


def get_storage_dtype(dtype: DType) -> NativeDType:
    """Return the NumPy dtype that stores values of `dtype` in a result of `Transfer.to_bits`."""
    if dtype.is_extension_dtype():
        return np.dtype(f"i{dtype.get_itemsize()}")
    return to_numpy_dtype(dtype)


def _to_time_array(value: Any, dtype: NativeDType) -> NumpyArray:
    """Convert `value` to the datetime or timedelta `dtype`.

    NaN becomes NaT. Any other number is interpreted in the time unit of `dtype`.
    """
    return np.array("NaT" if value != value else value).astype(dtype)


NUMPY: Final = NumpyBackend()
NUMPY_SUBCLASS: Final = SubclassBackend()
