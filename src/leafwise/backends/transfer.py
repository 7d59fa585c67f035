"""`Transfer`, the interface that converts arrays to and from NumPy, and moves them to devices."""

import contextlib
from typing import TYPE_CHECKING, Any, Final

import numpy as np

from ..aliases import Array, Shape
from ..errors import LeafError
from .aliases import Device, NumpyArray, Scalar
from .dtypes import DType, get_dtype_by_name

if TYPE_CHECKING:
    from .base import Backend

# The device types that `__dlpack_device__` returns.
DLPACK_CPU: Final = 1
DLPACK_CUDA: Final = 2


class HostConverter:
    """Converts a library's CPU arrays to NumPy, and converts NumPy results back.

    All the input arrays have the same dtype. The results are placed on the device of the inputs.
    """

    def concat_flat(self, arrays: list[Array]) -> NumpyArray:
        """Return the result of `Backend.concat_flat` as a NumPy array."""
        raise NotImplementedError

    def full(self, shape: Shape, fill_value: Scalar) -> NumpyArray:
        """Return a NumPy array of `fill_value`, with the dtype of this converter.

        `from_numpy` can convert the result without a copy.
        """
        raise NotImplementedError

    def from_numpy(self, host: NumpyArray) -> Array:
        """Convert `host`, and take ownership of its memory. No other code may reference `host`."""
        raise NotImplementedError


class PendingCopy:
    """A copy that `Transfer.prefetch` has started. This base class represents a finished copy."""

    def wait_for_sources(self) -> None:
        """Block until the source arrays may be modified."""

    def order_stream_after_copy(self) -> None:
        """Make the calling thread's current device stream wait for the copy to finish."""


class Transfer:
    """Conversions and device copies for one library.

    A library without DLPack and `asarray` must override `to_numpy` and `from_numpy`.
    A `like` parameter is an array whose device the result gets, or None for the default device.
    """

    def __init__(self, backend: "Backend") -> None:
        self.backend = backend
        # True if `to_device` also accepts and converts NumPy arrays.
        self.can_move_numpy_arrays = False
        # True if `cast_to_device` is faster than a move followed by a cast.
        self.can_cast_while_moving = False

    # Conversions to and from NumPy

    def from_numpy(self, host: NumpyArray, like: Array) -> Array:
        """Convert `host`, and take ownership of its memory. No other code may reference `host`."""
        return self.backend.xp.asarray(host, device=None if like is None else like.device)

    def from_shared_numpy(self, host: NumpyArray, like: Array) -> Array:
        """Convert the NumPy array `host` to this library. Other code may still reference `host`."""
        return self.from_numpy(host.copy(), like)

    def to_numpy(self, array: Array) -> NumpyArray:
        """Convert `array` to NumPy. The result is read-only if writes would corrupt `array`."""
        try:
            return np.from_dlpack(array)
        except (BufferError, RuntimeError):
            # The array is on an accelerator. This call is only the fallback, because
            # `np.from_dlpack` has no `device` parameter in NumPy 2.0.
            return np.from_dlpack(array, device="cpu")

    def to_numpy_view(self, array: Array) -> NumpyArray:
        """Convert `array` to NumPy for temporary use. Do not keep or modify the result."""
        return self.to_numpy(array)

    def to_builtin_numpy(self, array: Array) -> NumpyArray:
        """Return `to_numpy_view(array)`, but cast bfloat16 and narrower floats to float32."""
        if self.backend.get_dtype(array).is_extension_dtype():
            array = self.backend.astype(array, get_dtype_by_name("float32"))
        return self.to_numpy_view(array)

    def to_bits(self, array: Array) -> NumpyArray:
        """Return `to_numpy_view(array)`, but view bfloat16 and narrower floats as integers."""
        host = self.to_numpy_view(array)
        is_extension = self.backend.get_dtype(array).is_extension_dtype()
        return host.view(f"i{host.itemsize}") if is_extension else host

    def from_bits(self, host: NumpyArray, dtype: DType, like: Array) -> Array:
        """Convert a result of `to_bits` to an array of `dtype`, and take ownership of `host`."""
        if not dtype.is_extension_dtype():
            return self.from_numpy(host, like)
        try:
            native_dtype = self.backend.get_native_dtype(dtype)
        except ImportError as error:
            raise LeafError(
                f"NumPy needs the ml_dtypes package for {dtype.name}; "
                'install ml_dtypes, or select another library, such as library="torch"'
            ) from error
        return self.from_numpy(host.view(native_dtype), like)

    def get_canonical_dtype(self, dtype: DType) -> DType:
        """Return the dtype that an array of `dtype` gets when it is converted to this library."""
        return dtype

    def get_host_converter(self, arrays: list[Array]) -> HostConverter | None:
        """Return a `HostConverter` if NumPy is faster than the library for `arrays`, or else None.

        The arrays must have the same dtype.
        """
        return None

    # Transfers between devices

    def to_device(self, arrays: list[Array], device: Device, non_blocking: bool) -> list[Array]:
        import array_api_compat  # CuPy arrays have no `to_device` method.

        return [array_api_compat.to_device(array, device) for array in arrays]

    def cast_to_device(
        self, arrays: list[Array], dtypes: list[DType | None], device: Device, non_blocking: bool
    ) -> list[Array]:
        """Move each array to `device`, and cast it unless its entry in `dtypes` is None.

        This method is available only if `can_cast_while_moving` is true.
        """
        raise NotImplementedError

    def to_same_device(self, array: Array, like: Array) -> Array:
        """Return `array` on a device where an operation can combine it with `like`."""
        return array

    def prefetch(self, arrays: list[Array], device: Device) -> tuple[list[Array], PendingCopy]:
        """Start copying `arrays` to `device`, and return the results and a `PendingCopy`.

        With several processes, `arrays` is this process's part of a batch. A result may alias its
        source array.
        """
        return self.to_device(arrays, device, non_blocking=False), PendingCopy()

    def to_host(self, arrays: list[Array]) -> list[Array]:
        """Copy `arrays` to host memory if necessary, with one device synchronization.

        The results are still arrays of this library.
        """
        return arrays

    def evaluate(self, array: Array) -> None:
        """Evaluate `array` on the calling thread if it is lazy. Only MLX has lazy arrays."""

    # Transfers between libraries and between processes

    def select_device(self, array: Array) -> Any:
        """Return a context manager that makes the device of `array` current, as DLPack requires."""
        return contextlib.nullcontext()

    def copy_for_export(self, array: Array) -> Array:
        """Return a row-major copy for DLPack, on the same device and with no autograd history."""
        return self.backend.copy(array)

    def import_arrays(self, arrays: list[Array], source: "Backend") -> list[Array] | None:
        """Convert `arrays` from the library `source` to this library, on the same device.

        Return None if this conversion is unsupported.
        """
        return None

    def to_picklable(self, array: Array) -> Any:
        """Return an object that unpickles as `array`."""
        return array

    # Jagged arrays and PRNG keys

    def from_jagged_values(self, values: Array, lengths: list[int]) -> Array | None:
        """Build a jagged array from `values`, its concatenated rows, and the row `lengths`.

        Return None if the library has no jagged arrays.
        """
        return None

    def get_prng_impl(self, array: Array) -> str:
        """Return the name of the PRNG algorithm if `array` contains PRNG keys, or else ""."""
        return ""

    def from_key_data(self, host: NumpyArray, prng_impl: Any) -> Array | None:
        """Build an array of PRNG keys from `host`, the raw key data as a NumPy array.

        `prng_impl` names the PRNG algorithm. Return None if the library has no PRNG key arrays.
        """
        return None
