"""Converts tensors to and from NumPy and other libraries, and moves them between devices."""

from itertools import accumulate
from operator import methodcaller
from typing import Any, Final, final

import torch

from ...aliases import Array
from ...core.traced import TRACED
from ...errors import LeafError
from ...paths import format_value
from ..aliases import Device, NativeDType, NumpyArray
from ..base import Backend
from ..dtypes import DType
from ..transfer import DLPACK_CPU, DLPACK_CUDA, PendingCopy, Transfer
from .memory import has_memory, is_readable, is_wrapper_subclass
from .staging import Download, Upload, can_copy_as_bytes, is_staging_allowed, record_event

_from_numpy: Final[Any] = torch.from_numpy
_COPY_STREAMS: Final[dict[int, Any]] = {}
# torch lacks some indexing kernels for wide unsigned and float8 dtypes. These dtypes are indexed
# through a view with the signed integer dtype of the same width.
BIT_VIEW_DTYPES: Final = {
    dtype: getattr(torch, f"int{8 * dtype.itemsize}")
    for name, dtype in vars(torch).items()
    if name in ("uint16", "uint32", "uint64") or name.startswith("float8_")
}


@final
class _PicklableBitView:
    """Pickles a tensor as integers, since torch cannot unpickle the dtypes in `BIT_VIEW_DTYPES`."""

    def __init__(self, tensor: Array) -> None:
        self.tensor = tensor

    def __reduce__(self) -> tuple[Any, ...]:
        dtype = self.tensor.dtype
        return methodcaller("view", dtype), (self.tensor.view(BIT_VIEW_DTYPES[dtype]),)


@final
class TorchTransfer(Transfer):
    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self.can_cast_while_moving = True

    def from_numpy(self, host: NumpyArray, like: Array) -> Array:
        tensor = _from_numpy(host)
        return tensor if like is None or like.is_cpu else self.to_same_device(tensor, like)

    def from_shared_numpy(self, host: NumpyArray, like: Array) -> Array:
        try:
            # torch requires aligned and writable memory, which NumPy calls "behaved".
            return self.from_numpy(host if host.flags.behaved else host.copy(), like)
        except (TypeError, ValueError):
            # torch rejects `ulonglong`, negative strides and a non-native byte order.
            dtype = f"{host.dtype.kind}{host.itemsize}"
            return self.from_numpy(host.astype(dtype, "C").view(dtype), like)

    def to_numpy(self, array: Array) -> NumpyArray:
        try:
            # This call is twice as fast as `numpy(force=True)`, which detaches first.
            host = array.numpy()
        except (RuntimeError, TypeError):
            host = self._detach_to_numpy(array)
        if not has_memory(array):
            raise LeafError(f"cannot read the values of the traced tensor {format_value(array)}")
        return host

    def _detach_to_numpy(self, tensor: Array) -> NumpyArray:
        if tensor.is_meta or tensor.layout is not torch.strided:
            kind = "meta" if tensor.is_meta else str(tensor.layout).removeprefix("torch.")
            raise LeafError(
                f"a {kind} tensor has no dense values to read; expected a strided tensor "
                "that is not on the meta device"
            )
        if is_wrapper_subclass(tensor):
            raise LeafError(
                f"cannot read the values of a {type(tensor).__name__}; convert the subclass to "
                "a torch.Tensor first, for example with full_tensor() for a DTensor"
            )
        try:
            return tensor.numpy(force=True)
        except RuntimeError:
            if not is_readable(tensor):
                raise
            # Inside `torch.func.grad`, `detach` returns a wrapper tensor with no memory. Use
            # DLPack, which does not call `detach`.
            return super().to_numpy(tensor)

    def to_bits(self, array: Array) -> NumpyArray:
        if self.backend.get_dtype(array).is_extension_dtype():
            array = array.detach().view(torch.int16 if array.itemsize == 2 else torch.int8)
        return self.to_numpy(array)

    def from_bits(self, host: NumpyArray, dtype: DType, like: Array) -> Array:
        tensor = self.from_numpy(host, like)
        if dtype.is_extension_dtype():
            return tensor.view(self.backend.get_native_dtype(dtype))
        return tensor

    def to_device(self, arrays: list[Array], device: Device, non_blocking: bool) -> list[Array]:
        return self.cast_to_device(arrays, [None] * len(arrays), device, non_blocking)

    def cast_to_device(
        self, arrays: list[Array], dtypes: list[DType | None], device: Device, non_blocking: bool
    ) -> list[Array]:
        native_dtypes = [
            None if dtype is None else self.backend.get_native_dtype(dtype) for dtype in dtypes
        ]
        if TRACED:
            pairs = zip(arrays, native_dtypes, strict=True)
            return [array.to(device, dtype, non_blocking) for array, dtype in pairs]
        device = torch.device(device)
        if not self._is_staged_device(device):
            return self._download_tensors(arrays, native_dtypes, device, non_blocking)
        upload = self._upload_tensors(arrays, native_dtypes, device, non_blocking)
        if not non_blocking and upload.has_copied:
            record_event(device).synchronize()
        return upload.results

    def _is_staged_device(self, device: Device) -> bool:
        """Return whether copies between the host and `device` use the `staging` module."""
        device_type = device.type
        return bool(
            device_type == "cuda" or (device_type == "cpu" and self.backend.forces_device_routes)
        )

    def _upload_tensors(
        self, tensors: list[Array], dtypes: list[NativeDType], device: Device, non_blocking: bool
    ) -> Upload:
        """Enqueue copies of `tensors` to `device` through staging buffers, without waiting."""
        upload, can_stage = Upload(device, tensors.copy()), is_staging_allowed(device)
        for index in range(len(tensors)):
            tensor, dtype = tensors[index], dtypes[index]
            if can_stage and tensor.is_cpu and can_copy_as_bytes(tensor):
                upload.add_tensor(index, tensor, tensor.dtype if dtype is None else dtype)
            else:
                upload.results[index] = tensor.to(device, dtype, non_blocking)
        upload.flush()
        return upload

    def _download_tensors(
        self, tensors: list[Array], dtypes: list[NativeDType], device: Device, non_blocking: bool
    ) -> list[Array]:
        """Move `tensors` to a device other than CUDA.

        Blocking copies from CUDA to the CPU are staged, and all other copies use `Tensor.to`.
        """
        results = tensors.copy()
        downloads: dict[Device, Download | None] = {}
        is_blocking_download = not non_blocking and device.type == "cpu"
        for index in range(len(tensors)):
            tensor, dtype, download = tensors[index], dtypes[index], None
            is_on_device = tensor.is_cuda or (tensor.is_cpu and self.backend.forces_device_routes)
            if is_blocking_download and is_on_device and can_copy_as_bytes(tensor):
                source = tensor.device
                if source not in downloads:
                    can_stage = is_staging_allowed(source)
                    downloads[source] = Download(source, results) if can_stage else None
                download = downloads[source]
            if download is None:
                results[index] = tensor.to(device, dtype, non_blocking)
            else:
                download.add_tensor(index, tensor, tensor.dtype if dtype is None else dtype)
        active_downloads = [download for download in downloads.values() if download is not None]
        for download in active_downloads:
            download.flush()
        for download in active_downloads:
            download.wait_for_copies()
        return results

    def to_same_device(self, array: Array, like: Array) -> Array:
        if array.is_cpu and like.is_cpu:
            return array
        if not TRACED and array.is_cpu and like.is_cuda and can_copy_as_bytes(array):
            device = like.device
            if not array.is_pinned() and is_staging_allowed(
                device
            ):  # Avoid a blocking `Tensor.to`, which would synchronize with the device.
                return Upload(device, []).copy_in_chunks(array, array.dtype)
        return array.to(like.device)

    def prefetch(self, arrays: list[Array], device: Device) -> tuple[list[Array], PendingCopy]:
        device = torch.device(device)
        if not self._is_staged_device(device):
            return super().prefetch(arrays, device)
        device_module, dtypes = torch.get_device_module(device), [None] * len(arrays)
        # Use the copy stream only for untracked CPU tensors. Any other tensor may depend on
        # autograd, or on work enqueued on the current stream.
        is_independent = all(array.is_cpu and can_copy_as_bytes(array) for array in arrays)
        stream = _get_copy_stream(device) if is_independent else None
        with device_module.stream(stream):
            upload = self._upload_tensors(arrays, dtypes, device, non_blocking=False)
            copies = [
                result.clone() if result is array else result
                for result, array in zip(upload.results, arrays, strict=True)
            ]
            return copies, _PendingUpload(record_event(device), copies, upload.pinned_sources)

    def to_host(self, arrays: list[Array]) -> list[Array]:
        backend, results = self.backend, arrays.copy()
        indices = [
            index
            for index, array in enumerate(arrays)
            if backend.is_on_accelerator(array) and not array.is_meta
        ]
        if len(indices) > 0:
            tensors = [arrays[index].detach() for index in indices]
            dtypes = [None] * len(tensors)
            copies = self._download_tensors(
                tensors, dtypes, torch.device("cpu"), non_blocking=False
            )
            for index, copy in zip(indices, copies, strict=True):
                results[index] = copy
        return results

    def copy_for_export(self, array: Array) -> Array:
        return array.detach().clone(memory_format=torch.contiguous_format)

    def select_device(self, array: Array) -> Any:
        return torch.cuda.device_of(array)

    def import_arrays(self, arrays: list[Array], source: Backend) -> list[Array] | None:
        supported = (DLPACK_CPU, DLPACK_CUDA) if torch.cuda.is_available() else (DLPACK_CPU,)
        if not all(array.__dlpack_device__()[0] in supported for array in arrays):
            return None
        views = [torch.from_dlpack(array) for array in arrays]
        if source.memory.is_mutable(arrays[0]):
            return views
        copies = [view.clone() for view in views]
        # The source library may reuse its memory as soon as `views` is released.
        for device in {view.device for view in views}:
            record_event(device).synchronize()
        return copies

    def to_picklable(self, array: Array) -> Any:
        return _PicklableBitView(array) if array.dtype in BIT_VIEW_DTYPES else array

    def from_jagged_values(self, values: Array, lengths: list[int]) -> Array | None:
        offsets = self.to_same_device(torch.tensor([0, *accumulate(lengths)], device="cpu"), values)
        return torch.nested.nested_tensor_from_jagged(values, offsets)


@final
class _PendingUpload(PendingCopy):
    def __init__(self, event: Any, results: list[Array], pinned_sources: list[Array]) -> None:
        self.event = event
        self.results = results
        self.pinned_sources = pinned_sources

    def wait_for_sources(self) -> None:
        if len(self.pinned_sources) > 0:
            self.event.synchronize()
            self.pinned_sources = []

    def order_stream_after_copy(self) -> None:
        results, self.results = self.results, []
        device = results[0].device
        stream = torch.get_device_module(device).current_stream(device)
        self.event.wait(stream)
        # The allocator must not reuse the memory of a result while `stream` may still read it.
        for result in results:
            if result.is_cuda and can_copy_as_bytes(result):
                result.record_stream(stream)


def _get_copy_stream(device: Device) -> Any:
    """Return the stream for uploads to `device`, or None for the CPU.

    Each device has a single stream, because torch's allocator keeps a memory pool per stream.
    """
    if device.type == "cpu":
        return None
    index = torch.cuda.current_device() if device.index is None else device.index
    if index not in _COPY_STREAMS:
        _COPY_STREAMS.setdefault(index, torch.cuda.Stream(index))
    return _COPY_STREAMS[index]
