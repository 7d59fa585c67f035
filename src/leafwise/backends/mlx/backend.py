"""The backend for MLX arrays.

No operation computes through NumPy, because transforms such as `mx.grad` cannot trace NumPy calls.
"""

import math
from collections.abc import Sequence
from typing import Any, Final, final

import mlx.core as mx
import numpy as np

from ...aliases import Array, Shape
from ...errors import LeafError
from ..aliases import Axes, Device, IndexKey, Length, NativeDType, Scalar
from ..base import Backend, has_index_array, normalize_axis
from ..coordinates import is_advanced_index, to_coordinates
from ..dtypes import BOOL, COMPLEX, FLOAT, INTEGER, DType, get_dtype_by_name, is_positive_zero
from ..indices import Indices
from ..random import Generator
from ..sections import Sections
from .memory import MlxMemory
from .random import MlxGenerator
from .transfer import MlxTransfer

_array: Final[Any] = mx.array
_float32: Final[Any] = mx.float32
_ones_like: Final[Any] = mx.ones_like
_split: Final[Any] = mx.split
_take: Final[Any] = mx.take
_zeros_like: Final[Any] = mx.zeros_like

_FLOAT32: Final = get_dtype_by_name("float32")
# An axis longer than this limit is summed in blocks, for accuracy.
MAX_DIRECT_SUM_LENGTH: Final = 8192
_MAX_SUM_BLOCK_LENGTH: Final = 2048
_MIN_SUM_BLOCK_LENGTH: Final = 16
# Before version 0.32, MLX gathers the wrong elements from some transposed arrays.
_HAS_STRIDED_GATHER_BUG: Final = [int(part) for part in mx.__version__.split(".")[:2]] < [0, 32]


@final
class MlxBackend(Backend):
    def __init__(self) -> None:
        super().__init__("mlx", mx)
        self.transfer = MlxTransfer(self)
        self.memory = MlxMemory(self)
        self.memory.has_lazy_copies = True
        self.metadata_types = (mx.Dtype, mx.Device, mx.DeviceType)

    def get_dtype(self, array: Array) -> DType:
        # MLX dtypes are slow to hash, so the most common dtype skips the cache.
        return _FLOAT32 if array.dtype == _float32 else super().get_dtype(array)

    def get_nbytes(self, array: Array) -> Length:
        nbytes: int = array.nbytes
        return nbytes

    def is_numeric(self, array: Array) -> bool:
        return True

    def get_native_dtype(self, dtype: DType) -> NativeDType:
        native_dtype = getattr(mx, "bool_" if dtype.category == BOOL else dtype.name, None)
        if native_dtype is None:
            raise LeafError(f"MLX does not support dtype {dtype.name}")
        return native_dtype

    def get_default_dtype(self, category: int) -> DType:
        names = {BOOL: "bool", INTEGER: "int32", FLOAT: "float32", COMPLEX: "complex64"}
        return get_dtype_by_name(names[category])

    def astype(self, array: Array, dtype: DType) -> Array:
        return array.astype(self.get_native_dtype(dtype))

    def copy(self, array: Array) -> Array:
        return mx.array(array)

    def full(self, like: Array, shape: Shape, fill_value: Scalar) -> Array:
        scalar = _array(fill_value, like.dtype)
        return scalar if len(shape) == 0 else mx.full(shape, scalar)

    def full_like(self, like: Array, fill_value: Scalar) -> Array:
        """Return an array of `fill_value` with the shape and dtype of `like`.

        This method avoids `like.shape`, so that it works under `mx.compile(shapeless=True)`.
        """
        if is_positive_zero(fill_value):
            return _zeros_like(like)
        if fill_value == 1:
            return _ones_like(like)
        return _ones_like(like) * _array(fill_value, like.dtype)

    def reshape(self, array: Array, shape: Shape) -> Array:
        return array.reshape(shape)

    def swapaxes(self, array: Array, first_axis: int, second_axis: int) -> Array:
        return array.swapaxes(first_axis, second_axis)

    def create_generator(self, rng: Any) -> Generator:
        return MlxGenerator(self, rng)

    def stack(self, arrays: list[Array], dim: int) -> Array:
        shape: Shape = arrays[0].shape
        axis = normalize_axis(dim, len(shape) + 1)
        if axis == len(shape) or any(array.shape != shape for array in arrays):
            return mx.stack(arrays, axis)
        # Concatenate and reshape, because `mx.stack` adds a graph node for each array.
        joined = mx.concatenate(arrays, axis)
        return joined.reshape((*shape[:axis], len(arrays), *shape[axis:]))

    def concat(self, arrays: list[Array], dim: int) -> Array:
        return mx.concatenate(arrays, normalize_axis(dim, arrays[0].ndim))

    def unstack(self, array: Array, dim: int) -> Sequence[Array]:
        shape: Shape = array.shape
        axis = normalize_axis(dim, len(shape))
        if array.size == 0:
            row_shape = shape[:axis] + shape[axis + 1 :]
            return [self.full(array, row_shape, 0) for _ in range(shape[axis])]
        if axis + 1 == len(shape):
            return [_gather_elements(array, row, axis) for row in range(shape[axis])]
        # Merge `axis` with the next axis, so that the rows do not each need a `squeeze` node.
        return list(mx.split(mx.flatten(array, axis, axis + 1), shape[axis], axis))

    def split(self, array: Array, sections: Sections, axis: int) -> Sequence[Array]:
        return list(_split(array, sections.get_split_points(), axis))

    def concat_flat(self, arrays: list[Array]) -> Array:
        """Return all the elements of `arrays` in one array.

        Arrays with the same row shape are concatenated before they are flattened. This avoids one
        flatten node per array in MLX's graph.
        """
        groups: dict[Any, list[Array]] = {}
        for array in arrays:
            shape: Shape = array.shape
            groups.setdefault(shape[1:] if len(shape) > 0 else None, []).append(array)
        joined: list[Array] = []
        for row_shape, group in groups.items():
            joined.extend(group if row_shape is None or len(group) < 3 else [mx.concatenate(group)])
        return joined[0] if len(joined) == 1 else mx.concatenate(joined, None)

    def get_device(self, array: Array) -> Device:
        return ""  # MLX has unified memory, so an array has no device.

    def get_native_device(self, array: Array) -> Device:
        return mx.default_device()

    def is_concrete(self, array: Array) -> bool:
        try:
            mx.eval(array)
        except ValueError:  # The array is a tracer of `mx.compile` or `mx.vmap`.
            return False
        return True

    def take(self, array: Array, rows: Indices, axis: int) -> Array:
        shape: Shape = array.shape
        rows.check_bounds(shape[axis], axis)
        if array.size == 0:
            return self.full(array, (*shape[:axis], *rows.host.shape, *shape[axis + 1 :]), 0)
        is_native = type(rows.source_array) is _array
        index = rows.source_array if is_native else rows.native_copies.get("mlx")
        if index is None:
            index = rows.native_copies["mlx"] = self.transfer.from_numpy(rows.host, None)
        return _gather_elements(array, index, axis)

    def to_native_key(self, key: IndexKey) -> Any:
        # MLX parses an integer faster inside a tuple, and any other item faster without the tuple.
        return key[0] if len(key) == 1 and type(key[0]) is not int else key

    def index(self, array: Array, key: IndexKey) -> Array:
        if _is_mask(key):
            return _gather_elements(array, self.transfer.from_numpy(np.flatnonzero(key[0]), None))
        # Under `mx.vmap`, MLX mixes up the batch elements if `key` contains both None and an array.
        if any(item is None for item in key) and _has_array(key):
            key = to_coordinates(self, key, array)
        return _prepare_for_gather(array)[self.to_native_key(key)]

    def put(self, array: Array, key: IndexKey, value: Array) -> Array:
        if not _is_cpu_only_scatter(array, key):
            return self._put_on_current_stream(array, key, value)
        with mx.stream(mx.cpu):
            return self._put_on_current_stream(array, key, value)

    def _put_on_current_stream(self, array: Array, key: IndexKey, value: Array) -> Array:
        if _is_mask(key) and value.size == 1:
            return super().put(array, (), mx.where(key[0], value.reshape(()), array))
        if _is_mask(key):
            flat = array.reshape(-1)
            flat[self.transfer.from_numpy(np.flatnonzero(key[0]), None)] = value
            return super().put(array, (), flat.reshape(array.shape))
        if _has_array(key) and not all(is_advanced_index(item) for item in key):
            # MLX cannot differentiate a write whose key mixes arrays with slices or None.
            key = to_coordinates(self, key, array)
        elif any(item is None for item in key):
            # In a write, MLX inserts the axes for None at the wrong positions, so remove the None
            # items from `key`.
            target_shape = self.index(array, key).shape
            key = tuple([item for item in key if item is not None])
            value = mx.broadcast_to(value, target_shape).reshape(self.index(array, key).shape)
        return super().put(array, key, value)

    def add_at(self, array: Array, key: IndexKey, value: Array) -> Array:
        if not has_index_array(key):
            return super().add_at(array, key, value)
        selection = array.at[to_coordinates(self, key, array)]
        if not _is_cpu_only_scatter(array, key):
            return selection.add(value)
        with mx.stream(mx.cpu):
            return selection.add(value)

    def reduce(
        self, name: str, array: Array, axes: Axes, keepdims: bool, dtype: DType | None
    ) -> Array:
        array = array if dtype is None else self.astype(array, dtype)
        if name != "sum" or array.size <= MAX_DIRECT_SUM_LENGTH:
            return super().reduce(name, array, axes, keepdims, None)
        if axes is None:
            total = _sum_in_blocks(array.reshape(-1), 0)
            return total.reshape((1,) * array.ndim) if keepdims else total
        shape: Shape = array.shape
        sorted_axes = sorted([normalize_axis(axis, len(shape)) for axis in axes])
        if math.prod([shape[axis] for axis in sorted_axes]) <= MAX_DIRECT_SUM_LENGTH:
            return super().reduce(name, array, axes, keepdims, None)
        for axis in sorted_axes[::-1]:
            array = _sum_in_blocks(array, axis)
        return mx.expand_dims(array, sorted_axes) if keepdims else array

    def is_faster_with_0d_scalars(self, array: Array) -> bool:
        return True


def _sum_in_blocks(array: Array, axis: int) -> Array:
    """Sum `array` in blocks along `axis`, and then add the partial sums.

    On the CPU, MLX uses a single accumulator, which loses precision as the sum grows.
    """
    shape: Shape = array.shape
    if shape[axis] <= MAX_DIRECT_SUM_LENGTH:
        return array.sum(axis)
    block_length = math.gcd(shape[axis], _MAX_SUM_BLOCK_LENGTH)
    if block_length >= _MIN_SUM_BLOCK_LENGTH:
        blocks = array.reshape((*shape[:axis], -1, block_length, *shape[axis + 1 :]))
        return _sum_in_blocks(blocks.sum(axis + 1), axis)
    split_point = shape[axis] // _MAX_SUM_BLOCK_LENGTH * _MAX_SUM_BLOCK_LENGTH
    full_blocks, remainder = _split(array, [split_point], axis)
    return _sum_in_blocks(full_blocks, axis) + remainder.sum(axis)


def _prepare_for_gather(array: Array) -> Array:
    return mx.contiguous(array) if _HAS_STRIDED_GATHER_BUG else array


def _gather_elements(array: Array, index: Any, axis: Any = None) -> Array:
    return _take(_prepare_for_gather(array), index, axis)


def _has_array(key: IndexKey) -> bool:
    return any(type(item) is _array for item in key)


def _is_cpu_only_scatter(array: Array, key: IndexKey) -> bool:
    """Return whether a write to `array[key]` must run on the CPU.

    MLX's GPU scatter does not support 8-byte dtypes. MLX has unified memory, so running the scatter
    on the CPU needs no copy.
    """
    return _has_array(key) and bool(array.itemsize == 8)


def _is_mask(key: IndexKey) -> bool:
    return len(key) == 1 and type(key[0]) is _array and bool(key[0].dtype == mx.bool_)


BACKEND: Final = MlxBackend()
