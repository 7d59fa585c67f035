"""Conversions for NumPy arrays, which are always on the CPU."""

from typing import Any, Final, final

import numpy as np

from ...aliases import Array
from ...errors import LeafError
from ..aliases import Device, NumpyArray
from ..transfer import Transfer

_ndarray: Final[Any] = np.ndarray


@final
class NumpyTransfer(Transfer):
    def from_numpy(self, host: NumpyArray, like: Array) -> Array:
        return host

    def from_shared_numpy(self, host: NumpyArray, like: Array) -> Array:
        return host

    def to_numpy(self, array: Array) -> NumpyArray:
        if type(array) is _ndarray:
            return array
        if np.ma.is_masked(array):
            raise LeafError(
                "the mask of a masked array would be lost (masked element count: "
                f"{np.ma.count_masked(array)}); call .filled() on the array first"
            )
        return np.asarray(array)

    def to_device(self, arrays: list[Array], device: Device, non_blocking: bool) -> list[Array]:
        if str(getattr(device, "platform", device)) != "cpu":
            raise LeafError(
                f"cannot move a NumPy array to device {device}; pass library= as well, "
                "to convert the array to a library that supports this device"
            )
        return arrays
