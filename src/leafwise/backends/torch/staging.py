"""Copies between the host and a CUDA device, staged in pinned memory.

Small tensors are packed into one staging buffer, and transferred in one copy. A large tensor is
transferred in chunks, so that the host fills one staging buffer while the device reads another.
torch's host allocator reuses a staging buffer only after its copy has finished. All of this module
also runs with the CPU as the device, so it can be tested without a GPU.
"""

import ctypes
from collections import deque
from collections.abc import Callable
from typing import Any, Final, final

import torch
from torch.autograd.forward_ad import unpack_dual

from ...aliases import Array
from ...core.traced import TRACED
from ..aliases import Device, NativeDType
from ..private_api import get_private_api
from .memory import is_builtin_tensor, is_fx_or_jit_tracing, is_readable

# Tensors above this size are copied separately, because packing them saves no time.
PACK_THRESHOLD_BYTES: Final = 1 << 17
CHUNK_BYTES: Final = 1 << 22
MAX_CHUNKS_IN_FLIGHT: Final = 16  # This limit bounds the pinned memory, which torch never frees.
_ALIGNMENT_BYTES: Final = 16  # The alignment equals the largest itemsize of any dtype.
# The dtypes that have kernels for `cat` and `_foreach_copy_` in every supported torch version.
_PACKABLE_DTYPES: Final = {
    getattr(torch, name)
    for name in "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64".split()
}

_memmove: Final[Any] = ctypes.memmove
_empty: Final[Any] = torch.empty
_empty_like: Final[Any] = torch.empty_like
_strided: Final[Any] = torch.strided
_uint8: Final[Any] = torch.uint8
_HOST: Final[Any] = torch.device("cpu")
_foreach_copy: Final[Any] = get_private_api("torch", "_foreach_copy_")
_foreach_clone: Final[Any] = get_private_api("torch", "_foreach_clone")
_flatten_tensors: Final[Any] = get_private_api("torch._utils", "_flatten_dense_tensors")
_unflatten_tensors: Final[Any] = get_private_api("torch._utils", "_unflatten_dense_tensors")


def is_staging_allowed(device: Device) -> bool:
    """Return whether copies to or from `device` may use a staging buffer.

    The result is False during tracing, a transform or a CUDA graph capture, because these must
    record the `Tensor.to` call.
    """
    if TRACED or is_fx_or_jit_tracing():
        return False
    probe = _empty(1, device=_HOST)
    if not is_readable(probe) or unpack_dual(probe).primal is not probe:
        return False
    if device.type == "cpu":
        return True
    torch.cuda.init()  # Without CUDA, this call raises the same error as `Tensor.to`.
    return not torch.cuda.is_current_stream_capturing()


def can_copy_as_bytes(tensor: Array) -> bool:
    """Return whether copying the raw bytes of `tensor` preserves its values and autograd history.

    Unlike `is_dense_cpu`, this check accepts any device, and a `Parameter` under `torch.no_grad`.
    """
    return bool(
        is_builtin_tensor(tensor)
        and tensor.layout is _strided
        and not (tensor.requires_grad and torch.is_grad_enabled())
        and (tensor.dtype in _PACKABLE_DTYPES or not (tensor.is_quantized or tensor.is_conj()))
        and not (tensor.is_nested or tensor.is_neg())
        and is_readable(tensor)
    )


@final
class _TensorGroup:
    """A group of small tensors that are adjacent in a staging buffer.

    The tensors have the same source dtype and the same result dtype.
    """

    def __init__(self, source_dtype: NativeDType, result_dtype: NativeDType) -> None:
        self.source_dtype = source_dtype
        self.result_dtype = result_dtype
        self.result_indices: list[int] = []
        self.tensors: list[Array] = []
        self.tensor_nbytes: list[int] = []
        self.offset = 0  # The offset in bytes from the start of the staging buffer.
        self.nbytes = 0

    def get_view(self, buffer: Array) -> Array:
        return buffer[self.offset : self.offset + self.nbytes].view(self.source_dtype)


class _StagedCopy:
    """Copies tensors that satisfy `can_copy_as_bytes`, on the current stream of `device`.

    Each result has its own allocation, so for autograd, `torch.save` and `record_stream` it behaves
    like the result of `Tensor.to`.
    """

    def __init__(self, device: Device, results: list[Array]) -> None:
        self.device = device
        self.results = results
        self.use_pinned_memory = bool(device.type != "cpu")
        self.groups: list[_TensorGroup] = []
        self.packed_bytes = 0
        self.has_copied = False
        self.in_flight: deque[tuple[Any, Any]] = deque()  # Pairs of (event, callback or None).

    def add_tensor(self, index: int, tensor: Array, dtype: NativeDType) -> None:
        """Schedule a copy of `tensor`, cast to `dtype`.

        After `flush`, the copy is available as `results[index]`.
        """
        nbytes: int = tensor.nbytes
        source_dtype, self.has_copied = tensor.dtype, True
        is_packable = source_dtype in _PACKABLE_DTYPES and dtype in _PACKABLE_DTYPES
        is_small = 0 < nbytes <= PACK_THRESHOLD_BYTES
        # A non-blocking download may still be writing to a pinned tensor, so the host must not read
        # that tensor. Copy it directly: the stream runs that copy after the download.
        if not (is_small and is_packable and tensor.is_contiguous()) or tensor.is_pinned():
            self.results[index] = self.copy_in_chunks(tensor, dtype)
            return
        if self.packed_bytes + nbytes > CHUNK_BYTES:
            self.flush()
        group = self._get_group(source_dtype, dtype)
        group.result_indices.append(index)
        group.tensors.append(tensor)
        group.tensor_nbytes.append(nbytes)
        group.nbytes += nbytes
        self.packed_bytes += nbytes

    def _get_group(self, source_dtype: NativeDType, result_dtype: NativeDType) -> _TensorGroup:
        for group in self.groups:
            if group.source_dtype is source_dtype and group.result_dtype is result_dtype:
                return group
        self.groups.append(_TensorGroup(source_dtype, result_dtype))
        return self.groups[-1]

    def flush(self) -> None:
        """Enqueue the copy of the small tensors that have been added since the last flush."""
        groups, self.groups, self.packed_bytes = self.groups, [], 0
        if len(groups) == 1 and len(groups[0].tensors) == 1:
            group = groups[0]
            result = self.copy_in_chunks(group.tensors[0], group.result_dtype)
            self.results[group.result_indices[0]] = result
        elif len(groups) > 0:
            self.copy_packed_groups(groups)

    def copy_packed_groups(self, groups: list[_TensorGroup]) -> None:
        raise NotImplementedError

    def copy_in_chunks(self, tensor: Array, dtype: NativeDType) -> Array:
        raise NotImplementedError

    def unpack_results(self, groups: list[_TensorGroup], buffer: Array) -> None:
        """Copy the tensors of `groups` out of `buffer`, and store the copies in `results`."""
        for group in groups:
            copies = _unpack_tensors(group.get_view(buffer), group.tensors, group.result_dtype)
            for position in range(len(copies)):
                self.results[group.result_indices[position]] = copies[position]

    def allocate_staging_buffer(self, element_count: int, dtype: NativeDType) -> Array:
        return _empty(element_count, dtype=dtype, device=_HOST, pin_memory=self.use_pinned_memory)

    def track_copies(self, on_completion: Callable[[], Any] | None) -> None:
        """Record an event for the enqueued copies. Block if too many events are pending."""
        self.in_flight.append((record_event(self.device), on_completion))
        self.wait_for_copies(MAX_CHUNKS_IN_FLIGHT)

    def wait_for_copies(self, max_in_flight: int = 0) -> None:
        while len(self.in_flight) > max_in_flight:
            event, on_completion = self.in_flight.popleft()
            event.synchronize()
            if on_completion is not None:
                on_completion()


@final
class Upload(_StagedCopy):
    """Copies tensors from the host to `device`.

    The device reads a pinned source directly. The tensors in `pinned_sources` must therefore stay
    unchanged until the stream has finished their copies.
    """

    def __init__(self, device: Device, results: list[Array]) -> None:
        super().__init__(device, results)
        self.pinned_sources: list[Array] = []
        self.untracked_bytes = 0  # The bytes staged since the last `track_copies`.

    def copy_packed_groups(self, groups: list[_TensorGroup]) -> None:
        staging = self.allocate_staging_buffer(_assign_offsets(groups), _uint8)
        base_address: int = staging.data_ptr()
        for group in groups:
            address = base_address + group.offset
            for position in range(len(group.tensors)):
                nbytes = group.tensor_nbytes[position]
                _memmove(address, group.tensors[position].data_ptr(), nbytes)
                address += nbytes
        self.unpack_results(groups, staging.to(self.device, non_blocking=True))
        self._record_staged_bytes(staging.nbytes)

    def copy_in_chunks(self, tensor: Array, dtype: NativeDType) -> Array:
        tensor = _to_dense_tensor(tensor)
        result = _empty_like(tensor, dtype=dtype, device=self.device)
        is_direct = bool(tensor.is_pinned())
        if is_direct:
            self.pinned_sources.append(tensor)
        if is_direct and dtype is tensor.dtype:
            return result.copy_(tensor, non_blocking=True)
        for source, target in _split_into_chunks(tensor, result):
            if not is_direct:
                source = self.allocate_staging_buffer(source.numel(), source.dtype).copy_(source)
            # Copy first and then cast on the device, because one `copy_` would cast on the host.
            if dtype is not source.dtype:
                source = source.to(self.device, non_blocking=True)
            target.copy_(source, non_blocking=True)
            self._record_staged_bytes(0 if is_direct else source.nbytes)
        return result

    def _record_staged_bytes(self, nbytes: int) -> None:
        self.untracked_bytes += nbytes
        if self.untracked_bytes >= CHUNK_BYTES:
            self.untracked_bytes = 0
            self.track_copies(None)


@final
class Download(_StagedCopy):
    """Copies tensors from `device` to pageable host memory.

    The results are valid after `flush` and `wait_for_copies`.
    """

    def copy_packed_groups(self, groups: list[_TensorGroup]) -> None:
        flats = [_concat_flat(group.tensors).to(group.result_dtype) for group in groups]
        for group, flat in zip(groups, flats, strict=True):
            group.source_dtype, group.nbytes = group.result_dtype, flat.nbytes
        staging = self.allocate_staging_buffer(_assign_offsets(groups), _uint8)
        for group, flat in zip(groups, flats, strict=True):
            group.get_view(staging).copy_(flat, non_blocking=True)
        self.track_copies(lambda: self.unpack_results(groups, staging))

    def copy_in_chunks(self, tensor: Array, dtype: NativeDType) -> Array:
        tensor = _to_dense_tensor(tensor)
        result = _empty_like(tensor, dtype=dtype, device=_HOST)
        for source, target in _split_into_chunks(tensor, result):
            self._copy_chunk(source.to(dtype), target)
        return result

    def _copy_chunk(self, source: Array, target: Array) -> None:
        staging = self.allocate_staging_buffer(source.numel(), source.dtype)
        staging.copy_(source, non_blocking=True)
        self.track_copies(lambda: target.copy_(staging))


def record_event(device: Device) -> Any:
    """Return an event that completes after all the work on the current stream of `device`."""
    device_module = torch.get_device_module(device)
    event = device_module.Event()
    event.record(device_module.current_stream(device))
    return event


def _assign_offsets(groups: list[_TensorGroup]) -> int:
    """Give each group an aligned offset in one buffer, and return the buffer's size in bytes."""
    offset = 0
    for group in groups:
        group.offset = offset
        offset += group.nbytes + -group.nbytes % _ALIGNMENT_BYTES
    return offset


def _concat_flat(tensors: list[Array]) -> Array:
    if _flatten_tensors is not None:
        return _flatten_tensors(tensors)
    return torch.cat([tensor.view(-1) for tensor in tensors])


def _unpack_tensors(flat: Array, templates: list[Array], dtype: NativeDType) -> list[Array]:
    """Copy consecutive slices of `flat` into new tensors with the shapes of `templates`."""
    if _unflatten_tensors is not None:
        views = _unflatten_tensors(flat, templates)
    else:
        slices = flat.split([template.numel() for template in templates])
        views = [view.view(like.shape) for view, like in zip(slices, templates, strict=True)]
    if dtype is flat.dtype and _foreach_clone is not None:
        return list(_foreach_clone(views))
    if _foreach_copy is None:
        return [view.to(dtype, copy=True) for view in views]
    copies = [_empty_like(view, dtype=dtype) for view in views]
    _foreach_copy(copies, views)
    return copies


def _to_dense_tensor(tensor: Array) -> Array:
    """Return `tensor` if its elements are dense in memory. Otherwise return a dense copy.

    Elements are dense if they neither overlap nor have gaps. The copy keeps the axis order.
    """
    if tensor.is_contiguous() or _empty_like(tensor, device="meta").stride() == tensor.stride():
        return tensor
    return tensor.clone()


def _split_into_chunks(source: Array, target: Array) -> list[tuple[Array, Array]]:
    """Split `source` and `target` into 1-D views, and return the corresponding pairs.

    Both tensors must be dense and have the same strides.
    """
    size: int = source.numel()
    chunk_size: int = CHUNK_BYTES // max(source.itemsize, target.itemsize)
    source, target = source.as_strided((size,), (1,)), target.as_strided((size,), (1,))
    if size <= chunk_size:
        return [(source, target)] if size > 0 else []
    return list(zip(source.split(chunk_size), target.split(chunk_size), strict=True))
