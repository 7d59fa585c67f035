"""Converts JAX arrays to and from NumPy and other libraries, and moves them between devices."""

from typing import Any, Final, final

import jax
import jax.numpy as jnp
import numpy as np

from ...aliases import Array
from ...errors import LeafError
from ...paths import format_value
from ..aliases import Device, NumpyArray
from ..allocation import allocate_aligned_array
from ..base import Backend
from ..dtypes import DType, get_dtype_by_name
from ..numpy.backend import NUMPY
from ..transfer import DLPACK_CPU, DLPACK_CUDA, HostConverter, PendingCopy, Transfer
from .host import (
    LARGE_BYTES,
    get_compatible_sharding,
    get_cpu_converter,
    get_default_cpu_converter,
    get_device_or_sharding,
    is_abstract,
    is_on_one_device,
    put_arrays_directly,
)

_asarray: Final[Any] = np.asarray
_ndarray: Final[Any] = np.ndarray
# JAX narrows these dtypes unless `jax_enable_x64` is on.
_NARROWED_DTYPES: Final = {
    "int64": "int32",
    "uint64": "uint32",
    "float64": "float32",
    "complex128": "complex64",
}


@final
class JaxTransfer(Transfer):
    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self.can_move_numpy_arrays = True

    def from_numpy(self, host: NumpyArray, like: Array) -> Array:
        converter = get_default_cpu_converter() if like is None else get_cpu_converter([like])
        dtype = NUMPY.get_dtype(host)
        if (
            converter is None
            or self.get_canonical_dtype(dtype) is not dtype
            or not converter.can_hold_dtype(host.dtype)
        ):
            if like is not None and is_on_one_device(like) and like.committed:
                with jax.ensure_compile_time_eval():
                    return jax.device_put(host, get_device_or_sharding(like))
            return jnp.asarray(host)
        return converter.from_numpy(host)

    def from_shared_numpy(self, host: NumpyArray, like: Array) -> Array:
        return self.from_numpy(_copy_host_array(host), like)

    def to_numpy(self, array: Array) -> NumpyArray:
        if is_abstract(array):
            raise LeafError(f"cannot read the values of the abstract array {format_value(array)}")
        return _asarray(array)  # The result is read-only.

    def to_builtin_numpy(self, array: Array) -> NumpyArray:
        data = jax.random.key_data(array) if self.get_prng_impl(array) else array
        return super().to_builtin_numpy(data)

    def get_canonical_dtype(self, dtype: DType) -> DType:
        narrowed_name = _NARROWED_DTYPES.get(dtype.name)
        if narrowed_name is None or jax.config.jax_enable_x64:
            return dtype
        return get_dtype_by_name(narrowed_name)

    def get_host_converter(self, arrays: list[Array]) -> HostConverter | None:
        converter = get_cpu_converter(arrays)
        return converter if converter is not None and converter.has_buffer_protocol else None

    def to_device(self, arrays: list[Array], device: Device, non_blocking: bool) -> list[Array]:
        device = _parse_device(device)
        arrays = [_copy_host_array(array) if type(array) is _ndarray else array for array in arrays]
        return put_arrays_directly(arrays, device) or list(jax.device_put(arrays, device))

    def to_same_device(self, array: Array, like: Array) -> Array:
        sharding = get_compatible_sharding(array, like)
        return array if sharding is None else jax.device_put(array, sharding)

    def prefetch(self, arrays: list[Array], device: Device) -> tuple[list[Array], PendingCopy]:
        if getattr(device, "is_fully_addressable", True):
            # Copy the arrays: the consumer may donate a batch to a jitted function, and donation
            # must not delete the input arrays.
            arrays = [x if type(x) is _ndarray else self.backend.copy(x) for x in arrays]
            return super().prefetch(arrays, device)
        global_arrays = [
            jax.make_array_from_process_local_data(device, _copy_host_array(_asarray(array)))
            if getattr(array, "is_fully_addressable", True)
            else jax.device_put(array, device)
            for array in arrays
        ]
        return global_arrays, PendingCopy()

    def to_host(self, arrays: list[Array]) -> list[Array]:
        for array in arrays:
            if self.backend.is_on_accelerator(array):
                array.copy_to_host_async()
        return arrays

    def import_arrays(self, arrays: list[Array], source: Backend) -> list[Array] | None:
        supported = (DLPACK_CPU, DLPACK_CUDA) if jax.default_backend() == "gpu" else (DLPACK_CPU,)
        if not all(array.__dlpack_device__()[0] in supported for array in arrays):
            return None
        # Copy first, because a later write to the source must not change an immutable array.
        imported: list[Array] = []
        for array in arrays:
            with source.transfer.select_device(array):
                imported.append(jax.dlpack.from_dlpack(source.transfer.copy_for_export(array)))
        return imported

    def get_prng_impl(self, array: Array) -> str:
        is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
        return str(jax.random.key_impl(array)) if is_key else ""

    def from_key_data(self, host: NumpyArray, prng_impl: Any) -> Array | None:
        return jax.random.wrap_key_data(host, impl=prng_impl)


def _copy_host_array(host: NumpyArray) -> NumpyArray:
    """Return a row-major copy of `host` in native byte order.

    A copy is needed because JAX may alias a NumPy array, or read it after `device_put` returns.
    """
    dtype = host.dtype if host.dtype.isnative else host.dtype.newbyteorder("=")
    if host.nbytes < LARGE_BYTES:
        return host.astype(dtype, "C")
    copy = allocate_aligned_array(host.shape, dtype)
    copy[...] = host
    return copy


def _parse_device(device: Device) -> Device:
    """Convert a device name, such as "cuda:1", to a `jax.Device`. Return other values as is."""
    if not isinstance(device, str):
        return device
    platform, _, index = device.partition(":")
    return jax.local_devices(backend=platform)[int(index or 0)]
