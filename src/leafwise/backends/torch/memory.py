"""Checks whether tensors are writable, share memory, or have memory that can be read."""

import sys
from collections.abc import Callable
from typing import Any, Final, final

import torch

from ...aliases import Array
from ...core.traced import TRACED
from ...core.values import is_number
from ...errors import LeafError
from ..base import has_same_device
from ..memory import UNKNOWN_SPAN, Memory, Span, compute_strided_span, is_pairwise_disjoint
from ..private_api import get_private_api

_Tensor: Final[Any] = torch.Tensor
_Parameter: Final[Any] = torch.nn.Parameter
_strided: Final[Any] = torch.strided
_is_jit_tracing: Final[Any] = torch.jit.is_tracing
_count_dispatch_modes: Final[Any] = get_private_api("torch._C", "_len_torch_dispatch_stack")
_has_torch_function: Final[Any] = torch.overrides.has_torch_function_unary
_is_grad_enabled: Final[Any] = torch.is_grad_enabled
_is_inference_mode_enabled: Final[Any] = torch.is_inference_mode_enabled

# A `data_ptr` above this value is always a real address.
_MAX_STORAGE_OFFSET_BYTES: Final = 1 << 40
# The in-place methods that change a tensor's shape, storage or flags, and not its elements.
_METADATA_METHODS: Final = (
    "as_strided_ detach_ rename_ requires_grad_ resize_ resize_as_ set_ share_memory_ squeeze_ "
    "swapaxes_ swapdims_ t_ transpose_ unsqueeze_"
).split()
# A function draws random numbers if its name contains one of these words.
_RANDOM_OP_KEYWORDS: Final = (
    "bernoulli cauchy dropout exponential geometric normal random rrelu uniform".split()
)


@final
class TorchMemory(Memory):
    def can_stack_into(self, arrays: list[Array]) -> bool:
        first = arrays[0]
        return all(
            type(array) is _Tensor
            and not array.requires_grad
            and is_readable(array)
            and has_same_device(self.backend, array, first)
            for array in arrays
        )

    def is_sparse(self, array: Array) -> bool:
        return array.layout is not _strided

    def check_writable(self, array: Array) -> None:
        if _is_grad_enabled() and _is_write_rejected_by_autograd(array):
            raise LeafError(
                "the tensor requires grad, so autograd rejects an in-place write; "
                "write to the tensor under torch.no_grad()"
            )
        if len(_find_expanded_axes(array)) > 0:
            raise LeafError(
                "the tensor is expanded, so its elements share memory along the axes "
                f"{_find_expanded_axes(array)}; clone the tensor first"
            )
        if not TRACED and array.is_inference() and not _is_inference_mode_enabled():
            raise LeafError(
                "the tensor was created in inference mode, and is read-only outside "
                "torch.inference_mode(); clone the tensor first"
            )

    def check_autograd_write(self, array: Array, value: Any) -> None:
        is_tracked = _is_grad_enabled() and getattr(value, "requires_grad", False)
        if is_tracked and is_readable(array) and _is_view_write_rejected(array, value):
            raise LeafError(
                "the value requires grad, but autograd cannot track a write into this view; "
                "clone the view first"
            )

    def can_write_directly(self, targets: list[Array], sources: list[Any]) -> bool:
        if not is_readable(targets[0]) or is_fx_or_jit_tracing():
            return False
        is_grad_mode = bool(_is_grad_enabled())
        is_inference_mode = bool(_is_inference_mode_enabled())
        starts: list[float] = []
        stops: list[float] = []
        previous_source: Any = None
        try:
            for target in targets:
                if not _append_span(target, starts, stops):
                    return False
                if is_grad_mode and target.requires_grad:
                    return False
                if not is_inference_mode and target.is_inference():
                    return False
            for source in sources:
                if source is previous_source:
                    continue
                previous_source = source
                if is_grad_mode and is_builtin_tensor(source) and source.requires_grad:
                    return False
                if _append_span(source, starts, stops):
                    continue
                if is_builtin_tensor(source):  # Unlike a target, a source may overlap itself.
                    start, stop = self.get_span(source)
                    starts.append(float(start))
                    stops.append(float(stop))
                elif not is_number(source):
                    return False
        # One of the tensors has no readable address, so an overlap is possible.
        except RuntimeError:
            return False
        return is_pairwise_disjoint(starts, stops)

    def call_without_autograd(self, function: Callable[[], Any]) -> Any:
        with torch.set_grad_enabled(False):
            return function()

    def get_span(self, array: Array) -> Span:
        if TRACED:  # Addresses are unknown under torch.compile, so any two tensors may overlap.
            return UNKNOWN_SPAN
        array = _to_local_shard(array)
        if not is_readable(array) and array.layout is _strided:
            # Inside vmap or grad, the tensor may be a view of any other tensor.
            return UNKNOWN_SPAN
        address: int = array.data_ptr() if array.layout is _strided else 0
        if address == 0:
            return id(array), id(array) + 1
        itemsize: int = array.itemsize
        return compute_strided_span(address, array.shape, array.stride(), itemsize, itemsize)

    def get_view_id(self, array: Array) -> Any:
        if TRACED:
            return array
        array = _to_local_shard(array)
        return (
            self.get_span(array) if is_readable(array) else id(array),
            array.shape,
            array.stride() if array.layout is _strided else None,
            array.dtype,
            array.is_conj(),
            array.is_neg(),
        )

    def get_owner_id(self, array: Array) -> Any:
        shard = _to_local_shard(array)
        return shard.data_ptr() if is_readable(shard) else id(array)

    def get_local_shard(self, value: Any) -> Any:
        return (
            [_to_local_shard(item) for item in value]
            if type(value) is list
            else _to_local_shard(value)
        )

    def to_compact(self, array: Array) -> Array:
        if type(array) is not _Tensor or self.is_sparse(array):
            return array
        if array.untyped_storage().nbytes() <= array.nbytes:
            return array
        return array.detach().clone().requires_grad_(array.requires_grad)

    def is_dense_cpu_tensor(self, array: Array) -> bool:
        return is_dense_cpu(array)

    def can_pack(self, array: Array) -> bool:
        return (
            is_builtin_tensor(array) and not array.requires_grad and self.backend.is_concrete(array)
        )

    def to_packed_leaf(self, view: Array) -> Array:
        # Detach the view, so that autograd tracking of one leaf does not affect the other leaves.
        return view if view.requires_grad else view.detach()

    def is_leaf_in_sync(self, leaf: Array, view: Array) -> bool:
        return leaf is view or (not leaf.requires_grad and bool(leaf.is_set_to(view)))

    def is_element_write(self, name: str) -> bool:
        return name not in _METADATA_METHODS

    def is_pointwise(self, name: str) -> bool:
        op = getattr(torch.ops.aten, name, None)
        if op is None or self.is_random_op(name):
            return False
        return any(torch.Tag.pointwise in getattr(op, overload).tags for overload in op.overloads())

    def is_random_op(self, name: str) -> bool:
        return any(keyword in name for keyword in _RANDOM_OP_KEYWORDS)

    def dry_run(self, function: Callable[..., Any], name: str, args: Any, kwargs: Any) -> None:
        tensor = args[0]
        copy = _copy_for_dry_run(tensor, name) if is_readable(tensor) else tensor.clone()
        if kwargs.get("generator") is not None:
            kwargs = kwargs | {"generator": kwargs["generator"].clone_state()}
        devices = [] if tensor.is_cpu else [tensor.device]
        is_random = self.is_random_op(name)
        with torch.random.fork_rng(devices, is_random, device_type=tensor.device.type):
            function(copy, *args[1:], **kwargs)


def is_builtin_tensor(value: Any) -> bool:
    """Return whether the class of `value` is exactly `Tensor` or `Parameter`."""
    return type(value) is _Tensor or type(value) is _Parameter


def is_dense_cpu(value: Any) -> bool:
    """Return whether `value` is a dense CPU tensor of exactly type `Tensor` that needs no grad.

    A tensor that passes is fully described by its storage, dtype, shape and strides. To read its
    bytes, also check `is_readable`, and the lazy `is_conj` and `is_neg` flags.
    """
    return bool(
        type(value) is _Tensor
        and value.is_cpu
        and value.layout is _strided
        and not (value.requires_grad or value.is_quantized or value.is_nested)
    )


def is_wrapper_subclass(tensor: Array) -> bool:
    """Return whether `tensor` overrides `__torch_dispatch__`, as a DTensor does.

    A wrapper subclass may have no memory of its own.
    """
    return type(tensor).__torch_dispatch__ is not _Tensor.__torch_dispatch__


def is_readable(tensor: Array) -> bool:
    """Return whether `tensor.data_ptr()` is the address of its elements, on any device."""
    if TRACED or (not is_builtin_tensor(tensor) and is_wrapper_subclass(tensor)):
        return False
    try:
        return has_memory(tensor)
    except RuntimeError:  # The tensor is sparse, or is inside vmap or grad.
        return False


def has_memory(tensor: Array) -> bool:
    """Return False for a meta tensor, and for a tensor inside `torch.func.functionalize`.

    A functionalized tensor has the class `Tensor`, but its storage starts at address 0.
    """
    address: int = tensor.data_ptr()
    if address > _MAX_STORAGE_OFFSET_BYTES:
        return True
    is_null = tensor.is_cpu and address == tensor.storage_offset() * tensor.itemsize
    return not tensor.is_meta and not (is_null and tensor.numel() > 0)


def is_fx_or_jit_tracing() -> bool:
    """Return whether `torch.jit.trace` or `make_fx` is active.

    These tracers run on real tensors. If Python reads a tensor's value, they record a constant.
    """
    if _is_jit_tracing():
        return True
    # `make_fx` needs a dispatch mode or a function mode. Testing for an active mode is five times
    # faster than `get_proxy_mode`.
    if _count_dispatch_modes is not None and not (
        _count_dispatch_modes() or _has_torch_function(None)
    ):
        return False
    proxy_tensor = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return proxy_tensor is not None and proxy_tensor.get_proxy_mode() is not None


def _to_local_shard(value: Any) -> Any:
    """Return this rank's shard if `value` is a DTensor. Otherwise return `value`."""
    if is_builtin_tensor(value) or not hasattr(value, "to_local"):
        return value
    with torch.no_grad():
        return value.to_local()


def _is_write_rejected_by_autograd(tensor: Array) -> bool:
    if not tensor.requires_grad:
        return False
    return bool(tensor.is_leaf) or _is_view_write_rejected(tensor, tensor.detach())


def _is_view_write_rejected(tensor: Array, value: Array) -> bool:
    """Return whether `tensor` is a view and autograd would reject writing `value` to it.

    torch has no public API for this check, so the function attempts a write of zero elements.
    """
    if getattr(tensor, "_base", tensor) is None:
        return False
    try:
        tensor.unsqueeze(0)[:0].copy_(value.unsqueeze(0)[:0].sum())
    except RuntimeError:
        return True
    return False


def _find_expanded_axes(tensor: Array) -> list[int]:
    if tensor.layout is not _strided or tensor.is_contiguous():
        return []
    return [
        axis
        for axis, stride in enumerate(tensor.stride())
        if stride == 0 and tensor.shape[axis] > 1
    ]


def _append_span(value: Any, starts: list[float], stops: list[float]) -> bool:
    """Append the address range of `value` to `starts` and `stops`, and return True.

    Return False if `value` is not a contiguous `Tensor` or `Parameter`.
    """
    if not is_builtin_tensor(value) or not value.is_contiguous():
        return False
    address: int = value.data_ptr()
    nbytes: int = value.nbytes
    starts.append(float(address))
    stops.append(float(address + nbytes))
    return True


def _copy_for_dry_run(tensor: Array, name: str) -> Array:
    """Copy `tensor` so that the function `name` raises the same errors for the copy.

    `check_writable` would be too strict: `fill_` accepts an expanded tensor, and the functions of
    `torch.nn.init` accept a tensor that requires grad.
    """
    with torch.inference_mode(tensor.is_inference()):
        copy = tensor.detach()
        if name not in _METADATA_METHODS:
            copy = copy.clone()
            for axis in _find_expanded_axes(tensor):
                copy = copy.narrow(axis, 0, 1).expand(tensor.shape)
        if not tensor.requires_grad:
            return copy
        copy = copy.detach().requires_grad_()
        # Autograd rejects a write to a leaf that requires grad, but accepts a write to its clone.
        return copy if _is_write_rejected_by_autograd(tensor) else copy.clone()
