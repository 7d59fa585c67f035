"""The sender for torch tensors.

A prepared tensor is a base-class `torch.Tensor` whose storage has the attribute `leafwise_buffer`.
That attribute is a `SharedBuffer` or a `PrivateBuffer`, and is pickled instead of the storage. A
tensor without the attribute is pickled by torch. Views of one storage pickle the same buffer, so
they also share memory in the receiver.
"""

import ctypes
import functools
import io
import math
from multiprocessing.reduction import ForkingPickler
from typing import Any, Final, final

import torch
from mypy_extensions import mypyc_attr

from ..aliases import Array, Shape
from ..backends.dtypes import DType
from ..backends.private_api import get_private_api
from ..backends.torch.backend import BACKEND
from ..backends.torch.memory import is_dense_cpu, is_readable
from .pool import POOL, SharedBuffer, reduce_copied_bytes
from .segment import can_share_memory
from .sender import MIN_SHARED_BYTES, Sender

_new_shared: Final[Any] = get_private_api("torch", "UntypedStorage._new_shared")
_read_bytes: Final = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)


@final
@mypyc_attr(acyclic=True)
class PrivateBuffer:
    """The buffer of a storage in private memory. Pickling copies `size` bytes from `address`."""

    def __init__(self) -> None:
        self.address = 0
        self.size = 0

    def __reduce__(self) -> tuple[Any, ...]:
        if self.size >= MIN_SHARED_BYTES:
            return reduce_copied_bytes(self.address, self.size)
        return bytearray, (_read_bytes(self.address, self.size),)


class TorchSender(Sender):
    def allocate_shared_array(self, shape: Shape, dtype: DType) -> Array | None:
        torch_dtype = BACKEND.get_native_dtype(dtype)
        out = _allocate_shared_tensor(shape, torch_dtype)
        if out is None and not can_share_memory():
            return _allocate_torch_shared_tensor(shape, torch_dtype)
        return out

    def prepare_array(self, array: Array, is_new: bool) -> Array:
        if not is_dense_cpu(array) or not is_readable(array):
            return array
        size = array.nbytes
        if size >= MIN_SHARED_BYTES:
            buffer = getattr(array.untyped_storage(), "leafwise_buffer", None)
            if is_new and isinstance(buffer, SharedBuffer):
                return array
            out = _allocate_shared_tensor(array.shape, array.dtype)
            if out is not None:
                if not array.is_contiguous():  # Keep a channels-last layout, as `clone` does.
                    out.as_strided_(array.shape, torch.empty_like(array, device="meta").stride())
                return out.copy_(array)
            if not can_share_memory():  # Without a buffer attribute, torch's own pickling applies.
                return array if is_new else array.clone()
        result = array if is_new else array.clone()
        result.untyped_storage().leafwise_buffer = PrivateBuffer()
        return result


def _allocate_shared_tensor(shape: Shape, dtype: Any) -> Array | None:
    buffer = POOL.acquire(math.prod(shape) * dtype.itemsize)
    if buffer is None:
        return None
    tensor = torch.frombuffer(buffer.to_byte_array(), dtype=dtype).resize_(shape)
    tensor.untyped_storage().leafwise_buffer = buffer
    return tensor


def _allocate_torch_shared_tensor(shape: Shape, dtype: Any) -> Array:
    """Return an uninitialized tensor in torch's own shared memory."""
    # Use torch's private API. The public API is slower, because it copies the contents.
    if _new_shared is None:
        return torch.empty(shape, dtype=dtype).share_memory_()
    storage = _new_shared(math.prod(shape) * dtype.itemsize)
    return torch.empty(0, dtype=dtype).set_(storage, 0, shape)


def _reduce_tensor(reduce_default: Any, tensor: Array) -> Any:
    """Return the `__reduce__` value for `tensor`. `reduce_default` is torch's own function."""
    storage = tensor.untyped_storage() if is_dense_cpu(tensor) else None
    buffer = getattr(storage, "leafwise_buffer", None)
    # A storage is shared if the user has called `share_memory_()`, and it must stay shared.
    if storage is None or buffer is None or storage.is_shared():
        return reduce_default(tensor)
    # Copy the tensor, because a lazy conjugation or negation is not applied to its storage.
    if tensor.is_conj() or tensor.is_neg():
        return torch.as_tensor, (TorchSender().prepare_array(tensor.clone(), is_new=True),)
    if type(buffer) is not PrivateBuffer and buffer.should_copy_view(tensor):
        return torch.as_tensor, (TorchSender().prepare_array(tensor, is_new=False),)
    # The address stays valid, because the pickler keeps the tensor alive while it reads the bytes.
    if type(buffer) is PrivateBuffer:
        buffer.address, buffer.size = storage.data_ptr(), storage.nbytes()
    shape = tuple(tensor.shape)
    return _rebuild_tensor, (buffer, tensor.dtype, shape, tensor.stride(), tensor.storage_offset())


def _rebuild_tensor(memory: Any, dtype: Any, shape: Shape, strides: Shape, offset: int) -> Array:
    """Return a tensor that views `memory`, the bytes of an unpickled buffer."""
    if 0 in shape:
        return torch.empty(shape, dtype=dtype, device="cpu")
    tensor = torch.frombuffer(memory, dtype=dtype, count=len(memory) // dtype.itemsize)
    # Keep `memory` alive. If the tensor is sent again, torch moves its storage to shared memory,
    # but NumPy views of the tensor still point into `memory`.
    tensor.untyped_storage().leafwise_memory = memory
    return tensor.as_strided_(shape, strides, offset)


def register_sender() -> Sender:
    """Register `_reduce_tensor` with multiprocessing's pickler, and return the sender."""
    reduce_default = ForkingPickler(io.BytesIO()).dispatch_table[torch.Tensor]
    ForkingPickler.register(torch.Tensor, functools.partial(_reduce_tensor, reduce_default))
    return TorchSender()
