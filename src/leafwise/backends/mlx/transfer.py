"""Conversions between MLX arrays and NumPy arrays."""

from typing import Any, Final, final

import mlx.core as mx
import numpy as np

from ...aliases import Array
from ...errors import LeafError
from ..aliases import Device, NativeDType, NumpyArray
from ..dtypes import DType
from ..transfer import Transfer

_array: Final[Any] = mx.array
_eval: Final[Any] = mx.eval
_numpy_array: Final[Any] = np.array
_numpy_asarray: Final[Any] = np.asarray


@final
class MlxTransfer(Transfer):
    def from_numpy(self, host: NumpyArray, like: Array) -> Array:
        dtype = host.dtype
        if dtype.isnative and host.flags.c_contiguous:
            try:
                return _copy_to_mlx(host, dtype)
            except ValueError:
                pass  # An axis of length 1 can have a negative stride in a contiguous array.
        return _copy_to_mlx(host.astype(dtype.newbyteorder("="), "C"), dtype)

    def from_shared_numpy(self, host: NumpyArray, like: Array) -> Array:
        return self.from_numpy(host, like)

    def to_numpy(self, array: Array) -> NumpyArray:
        # Call `eval` first: inside `mx.compile` it raises an exception, whereas reading the buffer
        # would abort the process.
        _eval(array)
        return _numpy_array(array)

    def to_numpy_view(self, array: Array) -> NumpyArray:
        _eval(array)
        return _numpy_asarray(array)

    def to_bits(self, array: Array) -> NumpyArray:
        return self.to_numpy_view(array.view(mx.int16) if array.dtype == mx.bfloat16 else array)

    def from_bits(self, host: NumpyArray, dtype: DType, like: Array) -> Array:
        array = self.from_numpy(host, like)
        if dtype.is_extension_dtype():
            return array.view(self.backend.get_native_dtype(dtype))
        return array

    def get_canonical_dtype(self, dtype: DType) -> DType:
        if dtype.significant_bits > 24 and dtype.is_inexact():
            return self.backend.get_default_dtype(dtype.category)
        return dtype

    def to_device(self, arrays: list[Array], device: Device, non_blocking: bool) -> list[Array]:
        if not isinstance(device, (mx.Device, mx.DeviceType)) and device not in ("cpu", "gpu"):
            raise LeafError(
                f"cannot move an MLX array to device {device}; pass library= as well, "
                "to convert the array to a library that supports this device"
            )
        return arrays

    def evaluate(self, array: Array) -> None:
        _eval(array)


def _copy_to_mlx(host: NumpyArray, dtype: NativeDType) -> Array:
    # Without an explicit dtype, MLX narrows float64 to float32.
    return _array(host, mx.float64) if dtype.char == "d" else _array(host)
