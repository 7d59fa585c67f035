"""The backend for JAX arrays.

Outside `jit`, each JAX call takes microseconds to dispatch, and milliseconds to seconds to compile
for every new shape. Operations that only move data therefore run in NumPy when their arrays are on
the CPU (see `host.py`), and give the same results.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Final, final

import jax
import jax.numpy as jnp
import numpy as np

from ...aliases import Array, Shape
from ...errors import LeafError
from ...paths import format_value
from ..aliases import Axes, Device, IndexKey, Length, NativeDType, NumpyArray, Scalar
from ..allocation import allocate_aligned_array
from ..base import Backend, compute_lerp, is_weight_nearer_to_end, normalize_axis
from ..dtypes import DType
from ..indices import Indices
from ..numpy.backend import NUMPY, move_axis_to_front, to_numpy_dtype
from ..private_api import get_private_api
from ..random import Generator
from ..sections import Sections, make_axis_key
from .host import (
    LARGE_BYTES,
    CpuConverter,
    get_cpu_converter,
    get_device_or_sharding,
    is_abstract,
    is_on_gpu_or_tpu,
    is_on_one_device,
    is_traced,
)
from .memory import JaxMemory
from .random import JaxGenerator
from .transfer import JaxTransfer

_asarray: Final[Any] = np.asarray
_is_outside_traces: Final[Any] = get_private_api("jax._src.core", "trace_state_clean")

# `unstack` splits an array in jitted blocks, because XLA creates the outputs of one call faster
# than `CpuConverter.copy_views` creates arrays. Each block has a fixed row count, so `unstack`
# compiles once for each row shape, and never for a new row count.
UNSTACK_BLOCK_ROWS: Final = 16
MAX_BLOCKED_ROW_BYTES: Final = 1 << 14
_unstack_block: Final[Any] = jax.jit(jnp.unstack)


@final
class JaxBackend(Backend):
    def __init__(self) -> None:
        super().__init__("jax", jnp)
        self.transfer = JaxTransfer(self)
        self.memory = JaxMemory(self)
        self.supports_traced_indices = True
        self.index_types = (type(jax.ds(0, 1)),) if hasattr(jax, "ds") else ()
        sharding = jax.sharding
        self.metadata_types = (jax.Device, sharding.Sharding, sharding.Mesh, sharding.PartitionSpec)

    def get_size(self, array: Array) -> Length:
        size: Length = 1
        for length in self.get_shape(array):  # `array.size` is slower, because it runs in Python.
            size *= length
        return size

    def get_native_dtype(self, dtype: DType) -> NativeDType:
        if self.transfer.get_canonical_dtype(dtype) is not dtype:
            raise LeafError(
                f"JAX does not support {dtype.name} while jax_enable_x64 is off; "
                "enable jax_enable_x64, or use a narrower dtype"
            )
        return to_numpy_dtype(dtype)

    def get_default_dtype(self, category: int) -> DType:
        return self.transfer.get_canonical_dtype(super().get_default_dtype(category))

    def astype(self, array: Array, dtype: DType) -> Array:
        return array.astype(self.get_native_dtype(dtype))

    def copy(self, array: Array) -> Array:
        converter = get_cpu_converter([array])
        return array.copy() if converter is None else converter.copy_views([_asarray(array)])[0]

    def full(self, like: Array, shape: Shape, fill_value: Scalar) -> Array:
        converter = get_cpu_converter([like])
        if converter is None:
            # With `shape=None`, the result also gets the sharding of `like`.
            has_same_shape = tuple(shape) == like.shape
            return jnp.full_like(like, fill_value, shape=None if has_same_shape else shape)
        return converter.from_numpy(converter.full(shape, fill_value))

    def full_like(self, like: Array, fill_value: Scalar) -> Array:
        if is_abstract(like):
            return jnp.full(like.shape, fill_value, like.dtype, device=like.sharding)
        return super().full_like(like, fill_value)

    def reshape(self, array: Array, shape: Shape) -> Array:
        converter = get_cpu_converter([array])
        if converter is None:
            return array.reshape(shape)
        return converter.copy_views([_asarray(array).reshape(shape)])[0]

    def swapaxes(self, array: Array, first_axis: int, second_axis: int) -> Array:
        converter = get_cpu_converter([array])
        # XLA transposes a large array faster than NumPy does.
        if converter is None or array.nbytes >= LARGE_BYTES:
            return jnp.swapaxes(array, first_axis, second_axis)
        return converter.copy_views([_asarray(array).swapaxes(first_axis, second_axis)])[0]

    def create_generator(self, rng: Any) -> Generator:
        return JaxGenerator(self, rng)

    def stack(self, arrays: list[Array], dim: int) -> Array:
        converter = get_cpu_converter(arrays)
        if converter is None:
            return jnp.stack(arrays, dim)
        shape = list(arrays[0].shape)
        axis = normalize_axis(dim, len(shape) + 1)
        shape.insert(axis, len(arrays))
        return _join_on_host(converter, arrays, shape, axis, np.stack)

    def concat(self, arrays: list[Array], dim: int) -> Array:
        converter = get_cpu_converter(arrays)
        if converter is None:
            return jnp.concatenate(arrays, dim)
        shape = list(arrays[0].shape)
        axis = normalize_axis(dim, len(shape))
        if converter.has_uniform_shape:
            shape[axis] *= len(arrays)
        else:
            shape[axis] = sum([array.shape[axis] for array in arrays])
        return _join_on_host(converter, arrays, shape, axis, np.concatenate)

    def unstack(self, array: Array, dim: int) -> Sequence[Array]:
        axis, converter = normalize_axis(dim, array.ndim), get_cpu_converter([array])
        if converter is None:
            return list(jnp.unstack(array, axis=axis))
        host = move_axis_to_front(_asarray(array), axis)
        has_small_rows = host.nbytes < len(host) * MAX_BLOCKED_ROW_BYTES
        if len(host) >= 2 * UNSTACK_BLOCK_ROWS and has_small_rows and not self.is_tracing(array):
            return _unstack_in_blocks(converter, host)
        return converter.copy_views([host[row, ...] for row in range(len(host))])

    def split(self, array: Array, sections: Sections, axis: int) -> Sequence[Array]:
        converter = get_cpu_converter([array])
        if converter is None:
            return list(jax.lax.split(array, sections.sizes, axis))
        return converter.copy_views(list(NUMPY.split(_asarray(array), sections, axis)))

    def ravel_and_concat(self, arrays: list[Array], batch_shape: Shape) -> Array:
        converter = get_cpu_converter(arrays)
        if converter is None:
            if any(array.dtype != arrays[0].dtype for array in arrays):
                # Call `astype` to clear `weak_type`, because type promotion could otherwise narrow
                # a weakly typed array.
                arrays = [array.astype(array.dtype) for array in arrays]
            return super().ravel_and_concat(arrays, batch_shape)
        hosts = [_asarray(array) for array in arrays]
        batch_ndim = len(batch_shape)
        flats = [host.reshape((*batch_shape, math.prod(host.shape[batch_ndim:]))) for host in hosts]
        row_size = sum([flat.shape[batch_ndim] for flat in flats])
        out = allocate_aligned_array((*batch_shape, row_size), converter.dtype)
        return converter.from_numpy(np.concatenate(flats, batch_ndim, out))

    def concat_flat(self, arrays: list[Array]) -> Array:
        converter = self.transfer.get_host_converter(arrays)
        if converter is None:
            return super().concat_flat(arrays)
        return converter.from_numpy(converter.concat_flat(arrays))

    def get_device(self, array: Array) -> Device:
        if self.is_concrete(array):
            return get_device_or_sharding(array)
        return "abstract" if is_abstract(array) else "traced"

    def get_native_device(self, array: Array) -> Device:
        if not self.is_concrete(array):
            raise LeafError(
                f"the array {format_value(array)} is traced or abstract, so it has no device"
            )
        return get_device_or_sharding(array)

    def is_concrete(self, array: Array) -> bool:
        return not is_traced(array) and not is_abstract(array)

    def is_traced(self, array: Array) -> bool:
        return is_traced(array)

    def is_tracing(self, array: Array) -> bool:
        if _is_outside_traces is not None and _is_outside_traces():
            return False
        # Under `jit`, `array` may be a concrete constant, but every new array is a tracer.
        return is_traced(jax.device_put(0))

    def is_dense_local(self, array: Array) -> bool:
        return is_on_one_device(array)

    def is_on_accelerator(self, array: Array) -> bool:
        return is_on_one_device(array) and (self.forces_device_routes or is_on_gpu_or_tpu(array))

    def take(self, array: Array, rows: Indices, axis: int) -> Array:
        converter = get_cpu_converter([array])
        if converter is None:
            rows.check_bounds(array.shape[axis], axis)
            return array[make_axis_key(axis, rows.host)]
        host = _asarray(array)
        if host.nbytes < LARGE_BYTES:
            return converter.from_numpy(NUMPY.take(host, rows, axis))
        rows.check_bounds(host.shape[axis], axis)
        shape = (*host.shape[:axis], *rows.host.shape, *host.shape[axis + 1 :])
        out = allocate_aligned_array(shape, converter.dtype)
        return converter.from_numpy(host.take(rows.host, axis, out, "wrap"))

    def repeat(self, array: Array, count: int, axis: int) -> Array:
        converter = get_cpu_converter([array])
        if converter is None:
            return super().repeat(array, count, axis)
        return converter.from_numpy(_asarray(array).repeat(count, axis))

    def to_native_items(self, key: IndexKey, like: Array) -> IndexKey:
        return key

    def index(self, array: Array, key: IndexKey) -> Array:
        converter = get_cpu_converter([array])
        if converter is None:
            return array[key]
        return converter.copy_views([_asarray(NUMPY.index(_asarray(array), key))])[0]

    def put(self, array: Array, key: IndexKey, value: Array) -> Array:
        converter = get_cpu_converter([array, value])
        if converter is None or any(is_traced(item) for item in key):
            return array.at[key].set(value)
        host = allocate_aligned_array(array.shape, converter.dtype)
        host[...] = _asarray(array)
        return converter.from_numpy(NUMPY.put(host, key, _asarray(value)))

    def add_at(self, array: Array, key: IndexKey, value: Array) -> Array:
        return array.at[key].add(value)

    def flip(self, array: Array, axes: list[int]) -> Array:
        return jnp.flip(array, tuple(axes))

    def reduce(
        self, name: str, array: Array, axes: Axes, keepdims: bool, dtype: DType | None
    ) -> Array:
        result = super().reduce(name, array, axes, keepdims, dtype)
        if name == "sum" or not self.get_dtype(array).is_inexact():
            return result
        # XLA's `min` and `max` do not propagate NaN in large arrays or across shards.
        return jnp.where(jnp.isnan(array).any(axes, keepdims=keepdims), jnp.nan, result)

    def call_fused(
        self, function: Callable[..., Any], array: Array, options: Any, other: Array | None
    ) -> Any:
        try:
            return _call_jitted(function, array, options, other)
        except LeafError as error:
            # `LeafError` reads the public function's name from the call stack. JAX's frames hide
            # that name inside the jitted call, so create the error again outside the call.
            raise type(error)(error.args[0]) from None

    def vdot(self, first: Array, second: Array) -> Array:
        return self.call_fused(_compute_vdot, first, None, second)

    def lerp(self, start: Array, end: Array, weight: Any) -> Array:
        return _lerp_jitted(start, end, weight, is_weight_nearer_to_end(weight))


def _join_on_host(
    converter: CpuConverter,
    arrays: list[Array],
    shape: list[int],
    axis: int,
    join: Callable[..., Any],
) -> Array:
    """Join `arrays` with `join` (`np.stack` or `np.concatenate`) into an array of `shape`."""
    is_large = math.prod(shape) * converter.dtype.itemsize >= LARGE_BYTES
    if not is_large and axis == 0 and converter.has_uniform_shape and converter.has_buffer_protocol:
        return converter.from_numpy(converter.concat_flat(arrays).reshape(shape))
    hosts = [_asarray(array) for array in arrays]
    if not is_large and join is np.stack:
        return converter.from_numpy(NUMPY.stack(hosts, axis))
    return converter.from_numpy(join(hosts, axis, allocate_aligned_array(shape, converter.dtype)))


def _unstack_in_blocks(converter: CpuConverter, host: NumpyArray) -> list[Array]:
    row_count = len(host)
    last_start = row_count - UNSTACK_BLOCK_ROWS
    starts = [min(start, last_start) for start in range(0, row_count, UNSTACK_BLOCK_ROWS)]
    blocks = [host[start : start + UNSTACK_BLOCK_ROWS] for start in starts]
    rows: list[Array] = []
    # A jitted function commits its results to a device only if its argument is committed.
    for index, block in enumerate(
        converter.copy_views(blocks) if converter.is_committed else blocks
    ):
        # The last block may overlap the previous block.
        rows[starts[index] :] = _unstack_block(block)
    return rows


def _compute_vdot(backend: Backend, first: Array, _: Any, second: Array) -> Array:
    return jnp.sum(jnp.conj(first) * second)


def _call_with_backend(
    function: Callable[..., Any], array: Array, options: Any, other: Array | None
) -> Any:
    return function(BACKEND, array, options, other)


_call_jitted: Final[Any] = jax.jit(_call_with_backend, static_argnums=(0, 2))
_lerp_jitted: Final[Any] = jax.jit(partial(compute_lerp, jnp), static_argnums=3)
BACKEND: Final = JaxBackend()
