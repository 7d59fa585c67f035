"""The sender for NumPy arrays. Only large arrays use segments; others are pickled as usual."""

import math
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np

from ..aliases import Array, Shape
from ..backends.dtypes import DType
from ..backends.numpy.backend import to_numpy_dtype
from .pool import POOL, SharedBuffer
from .sender import MIN_SHARED_BYTES, Sender


class NumpySender(Sender):
    def allocate_shared_array(self, shape: Shape, dtype: DType) -> Array | None:
        return _allocate_shared_ndarray(shape, to_numpy_dtype(dtype))

    def prepare_array(self, array: Array, is_new: bool) -> Array:
        if type(array) is not np.ndarray or (is_new and _find_buffer(array) is not None):
            return array
        is_large = array.nbytes >= MIN_SHARED_BYTES and not array.dtype.hasobject
        out = _allocate_shared_ndarray(array.shape, array.dtype) if is_large else None
        if out is None:
            return array if is_new else array.copy()
        out[...] = array
        return out


def _allocate_shared_ndarray(shape: Shape, dtype: Any) -> Array | None:
    buffer = POOL.acquire(math.prod(shape) * dtype.itemsize)
    return None if buffer is None else np.ndarray(shape, dtype, buffer.to_byte_array())


def _find_buffer(array: Array) -> SharedBuffer | None:
    """Return the `SharedBuffer` that owns the memory of `array`, or None if there is none."""
    owner = array.base
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return owner if isinstance(owner, SharedBuffer) else None


def _reduce_array(array: Array) -> Any:
    """Return the `__reduce__` value that multiprocessing uses to pickle `array`."""
    buffer = _find_buffer(array)
    if buffer is None or array.nbytes < MIN_SHARED_BYTES or not array.flags.writeable:
        return array.__reduce__()
    if buffer.should_copy_view(array):
        return _reduce_array(NumpySender().prepare_array(array, is_new=False))
    offset = array.__array_interface__["data"][0] - buffer.segment.data_address
    return np.ndarray, (array.shape, array.dtype, buffer, offset, array.strides)


def register_sender() -> Sender:
    """Register `_reduce_array` with multiprocessing's pickler, and return the sender."""
    ForkingPickler.register(np.ndarray, _reduce_array)
    return NumpySender()
