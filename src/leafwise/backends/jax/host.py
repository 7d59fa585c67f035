"""Lets NumPy compute on JAX's CPU arrays, which avoids JAX's dispatch and compilation.

This module also has the predicates on tracers and shardings that decide whether NumPy can be used.
"""

from typing import Any, Final, TypeAlias, final

import jax
import numpy as np

from ...aliases import Array
from ..aliases import Device, NativeDType, NumpyArray, Scalar
from ..allocation import allocate_aligned_array
from ..numpy.backend import concat_bytes
from ..private_api import get_private_api
from ..transfer import HostConverter

Sharding: TypeAlias = Any

# Call this private function directly: its public wrapper, `jax.device_put`, takes five times as
# long.
_batched_device_put: Final[Any] = get_private_api("jaxlib.xla_client", "batched_device_put")
_ShapedArray: Final[Any] = get_private_api("jax.core", "ShapedArray")
_ShapeDtypeStruct: Final[Any] = jax.ShapeDtypeStruct
_CONFIG: Final[Any] = jax.config

LARGE_BYTES: Final = 1 << 18  # Results of at least this size are aligned, to avoid a copy by XLA.
_MAX_CACHE_SIZE: Final = 1024
# Caches JAX's abstract values (`ShapedArray`) by shape and dtype.
_AVALS: Final[dict[Any, Any]] = {}
_SINGLE_DEVICE_SHARDINGS: Final[dict[Device, Sharding]] = {}
# Caches the classes for which `is_materialized` has returned True.
_MATERIALIZED_TYPES: Final[set[Any]] = set()


@final
class _ShardingInfo:
    """The cached properties of a sharding."""

    def __init__(self, sharding: Sharding) -> None:
        # Keep the sharding alive, so that its `id`, which is the cache key, is not reused.
        self.sharding = sharding
        self.devices = list(sharding.device_set)
        self.is_first_device = bool(self.devices[0] == jax.local_devices()[0])
        self.is_accelerator = bool(self.devices[0].platform != "cpu")
        is_single_device = len(self.devices) == 1 and bool(sharding.is_fully_addressable)
        if is_single_device:
            # Exclude a mesh of one device: its partition spec is valid only for some array ranks.
            default = _get_single_device_sharding(self.devices[0])
            is_single_device = type(sharding) is type(default) and bool(sharding == default)
        self.is_single_cpu = is_single_device and not self.is_accelerator
        self.can_put_directly = is_single_device and self._is_batched_device_put_available()

    def _is_batched_device_put_available(self) -> bool:
        """Return whether the private `batched_device_put` exists and has the expected signature."""
        host = np.arange(3, dtype="int32")
        try:
            aval = _get_abstract_value(host)
            array = _batched_device_put(aval, self.sharding, [host], self.devices, True, True)
            return bool(array.committed and array.tolist() == [0, 1, 2])
        except Exception:
            return False


_SHARDING_INFOS: Final[dict[Any, _ShardingInfo]] = {}


@final
class CpuConverter(HostConverter):
    """Converts NumPy results to JAX arrays on the CPU device that holds the input arrays."""

    def __init__(self, sharding_info: _ShardingInfo, dtype: NativeDType) -> None:
        self.sharding_info = sharding_info
        self.dtype = dtype
        # Python's buffer protocol has no format for the ml_dtypes types, whose kind is "V".
        self.has_buffer_protocol = bool(dtype.kind != "V")
        self.has_uniform_shape = True  # True if all the input arrays have the same shape.
        self.is_committed = False  # True if at least one input array is committed to the device.

    def can_hold_dtype(self, dtype: NativeDType) -> bool:
        return bool(dtype.kind != "V" or dtype.name == "bfloat16")

    def concat_flat(self, arrays: list[Array]) -> NumpyArray:
        return concat_bytes(arrays, self.dtype)

    def full(self, shape: Any, fill_value: Scalar) -> NumpyArray:
        host = allocate_aligned_array(shape, self.dtype)
        host.fill(fill_value)
        return host

    def from_numpy(self, host: NumpyArray) -> Array:
        info = self.sharding_info
        if info.can_put_directly:
            aval = _get_abstract_value(host)
            return _batched_device_put(aval, info.sharding, [host], info.devices, self.is_committed)
        with jax.ensure_compile_time_eval():
            return jax.device_put(host, info.sharding if self.is_committed else None)

    def copy_views(self, views: list[NumpyArray]) -> list[Array]:
        """Copy NumPy views of a JAX array into new JAX arrays.

        If a result aliased the source array, the source could be neither freed nor donated.
        """
        info = self.sharding_info
        if not info.can_put_directly:
            return [self.from_numpy(view.copy()) for view in views]
        sharding, devices, is_committed = info.sharding, info.devices, self.is_committed
        arrays: list[Array] = []
        shape = aval = None
        for view in views:
            if view.shape != shape:
                shape, aval = view.shape, _get_abstract_value(view)
            # The last argument forces a copy.
            arrays.append(_batched_device_put(aval, sharding, [view], devices, is_committed, True))
        return arrays


def is_materialized(array: Array) -> bool:
    """Return whether `array` is a JAX array whose values are in memory.

    The result is False for a tracer, an abstract array and a PRNG key array.
    """
    if type(array) in _MATERIALIZED_TYPES:
        return True
    if (
        is_traced(array)
        or not isinstance(array, jax.Array)
        or not isinstance(array.dtype, np.dtype)
    ):
        return False
    _MATERIALIZED_TYPES.add(type(array))
    return True


def is_abstract(array: Array) -> bool:
    return type(array) is _ShapeDtypeStruct


def is_traced(array: Array) -> bool:
    return type(array) not in _MATERIALIZED_TYPES and isinstance(array, jax.core.Tracer)


def is_on_one_device(array: Array) -> bool:
    return is_materialized(array) and len(_get_sharding_info(array.sharding).devices) == 1


def is_on_gpu_or_tpu(array: Array) -> bool:
    return _get_sharding_info(array.sharding).is_accelerator


def get_device_or_sharding(array: Array) -> Device:
    """Return the device of a concrete array, or its sharding if it is on several devices."""
    devices = _get_sharding_info(array.sharding).devices
    return devices[0] if len(devices) == 1 else array.sharding


def get_cpu_converter(arrays: list[Array]) -> CpuConverter | None:
    """Return a `CpuConverter` for `arrays`, or None if NumPy cannot compute on them.

    The arrays must be materialized, strongly typed, of the same dtype, and on the same CPU device.
    """
    first = arrays[0]
    if not is_materialized(first) or not _is_transfer_allowed():
        return None
    first_sharding, first_aval = first.sharding, first.aval
    info = _get_sharding_info(first_sharding)
    converter = CpuConverter(info, first_aval.dtype)
    if not info.is_single_cpu or first_aval.weak_type or not _can_round_trip_dtype(converter):
        return None
    for array in arrays:
        if type(array) is not type(first):
            return None
        aval = array.aval
        if aval is not first_aval:
            converter.has_uniform_shape = False
            if aval.dtype != converter.dtype or aval.weak_type:
                return None
        sharding = array.sharding
        if sharding is not first_sharding and sharding != first_sharding:
            return None
        converter.is_committed = converter.is_committed or array.committed
    if not converter.is_committed:  # For uncommitted inputs, JAX uses the default device.
        default_device = _CONFIG.jax_default_device
        if default_device is None:
            return converter if info.is_first_device else None
        return converter if default_device == info.devices[0] else None
    return converter


def get_default_cpu_converter() -> CpuConverter | None:
    """Return a `CpuConverter` that creates arrays on JAX's default device.

    Return None if that device is not a CPU, or if `jax.transfer_guard` is active.
    """
    device = _CONFIG.jax_default_device or jax.local_devices()[0]
    if getattr(device, "platform", None) != "cpu" or not _is_transfer_allowed():
        return None
    return CpuConverter(_get_sharding_info(_get_single_device_sharding(device)), np.dtype(bool))


def put_arrays_directly(arrays: list[Array], device: Device) -> list[Array] | None:
    """Move NumPy arrays to `device` without `jax.device_put`, or return None if unsupported.

    The results may take ownership of the memory, so no other code may reference `arrays`.
    """
    if not isinstance(device, jax.Device) or not _is_transfer_allowed():
        return None
    info = _get_sharding_info(_get_single_device_sharding(device))
    if not info.can_put_directly:
        return None
    if not all(type(array) is np.ndarray and array.dtype.kind != "V" for array in arrays):
        return None
    return [
        _batched_device_put(_get_abstract_value(host), info.sharding, [host], info.devices, True)
        for host in arrays
    ]


def get_compatible_sharding(array: Array, like: Array) -> Sharding:
    """Return the sharding that `array` must have to be used with, or instead of, the array `like`.

    Return None if `array` does not need to move.
    """
    if not is_materialized(array) or not is_materialized(like):
        return None
    source, target = array.sharding, like.sharding
    if source is target or source == target or not (array.committed or like.committed):
        return None
    if array.shape == like.shape:
        return target
    if not array.committed or source.device_set == target.device_set:
        return None
    # Replicate `array` on all devices, because its shape differs from `like.shape`.
    if isinstance(target, jax.sharding.NamedSharding):
        return jax.sharding.NamedSharding(target.mesh, jax.sharding.PartitionSpec())
    return target


def _is_transfer_allowed() -> bool:
    """Return False if `jax.transfer_guard` would log or reject a conversion through NumPy."""
    guard = _CONFIG.jax_transfer_guard_host_to_device or _CONFIG.jax_transfer_guard_device_to_host
    return guard is None or bool(guard == "allow")


def _get_single_device_sharding(device: Device) -> Sharding:
    sharding = _SINGLE_DEVICE_SHARDINGS.get(device)
    if sharding is None:
        # Read the sharding from an array, because its class differs between JAX versions.
        with jax.ensure_compile_time_eval():
            sharding = jax.device_put(np.empty(0, bool), device).sharding
        _SINGLE_DEVICE_SHARDINGS[device] = sharding
    return sharding


def _can_round_trip_dtype(converter: CpuConverter) -> bool:
    if not converter.has_buffer_protocol:
        return converter.can_hold_dtype(converter.dtype)
    # A 64-bit array may exist after `jax_enable_x64` is disabled. JAX must then choose the dtype
    # of the result.
    return bool(converter.dtype.itemsize < 8 or _CONFIG.jax_enable_x64)


def _get_sharding_info(sharding: Sharding) -> _ShardingInfo:
    info = _SHARDING_INFOS.get(id(sharding))
    if info is None:
        if len(_SHARDING_INFOS) >= _MAX_CACHE_SIZE:
            _SHARDING_INFOS.clear()
        info = _SHARDING_INFOS[id(sharding)] = _ShardingInfo(sharding)
    return info


def _get_abstract_value(host: NumpyArray) -> Any:
    key = (host.shape, host.dtype)
    aval = _AVALS.get(key)
    if aval is None:
        if len(_AVALS) >= _MAX_CACHE_SIZE:
            _AVALS.clear()
        aval = _AVALS[key] = _ShapedArray(host.shape, host.dtype)
    return aval
