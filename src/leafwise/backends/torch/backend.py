"""The backends for PyTorch tensors and for jagged nested tensors."""

import math
from collections.abc import Sequence
from typing import Any, Final, final

import torch

from ...aliases import Array, Shape
from ...core.traced import TRACED
from ...core.values import is_number
from ...errors import LeafError
from ..aliases import Axes, Device, IndexKey, Length, NativeDType, Scalar
from ..allocation import HUGE_PAGE_THRESHOLD_BYTES
from ..base import Backend, has_index_array, is_weight_nearer_to_end, normalize_axis
from ..coordinates import to_coordinates
from ..dtypes import COMPLEX, FLOAT, DType, get_dtype_by_name, get_dtype_name, is_positive_zero
from ..indices import Indices
from ..private_api import get_private_api
from ..random import Generator
from ..sections import Sections
from . import foreach, huge_pages
from .memory import (
    TorchMemory,
    is_builtin_tensor,
    is_fx_or_jit_tracing,
    is_readable,
    is_wrapper_subclass,
)
from .random import TorchGenerator
from .transfer import BIT_VIEW_DTYPES, TorchTransfer

_Tensor: Final[Any] = torch.Tensor
_cat: Final[Any] = torch.cat
_ones_like: Final[Any] = torch.ones_like
_reshape: Final[Any] = torch.reshape
_stack: Final[Any] = torch.stack
_strided: Final[Any] = torch.strided
_zeros_like: Final[Any] = torch.zeros_like
# This function flattens each tensor in a C++ loop, and concatenates the results.
_flatten_tensors: Final[Any] = get_private_api("torch._utils", "_flatten_dense_tensors")
_unsafe_split: Final[Any] = get_private_api("torch", "unsafe_split_with_sizes")

# Above this vector length, the BLAS dot product loses precision.
MAX_BLAS_DOT_SIZE: Final = 1 << 20
MIN_VECTOR_NORM_SIZE: Final = 1 << 16
# Above this limit, `torch.cat` takes twice as long per input tensor.
_MAX_CPU_CONCAT_SIZE: Final = (1 << 15) - 1


class TorchBackend(Backend):
    def __init__(self) -> None:
        super().__init__("torch", torch)
        self.transfer = TorchTransfer(self)
        self.memory = TorchMemory(self)
        self.has_views = self.has_foreach = True
        self.metadata_types = (
            torch.dtype,
            torch.device,
            torch.Size,
            torch.layout,
            torch.memory_format,
        )
        for value in list(torch.__dict__.values()):
            if type(value) is torch.dtype:
                self.dtype_cache[value] = get_dtype_by_name(get_dtype_name(value))

    def select_backend(self, array: Array) -> Backend:
        return JAGGED if array.layout is torch.jagged else self

    def get_size(self, array: Array) -> Length:
        return array.numel()

    def get_nbytes(self, array: Array) -> Length:
        return array.numel() * array.itemsize

    def is_numeric(self, array: Array) -> bool:
        return True

    def get_default_dtype(self, category: int) -> DType:
        if category == FLOAT:
            return self.dtype_cache[torch.get_default_dtype()]
        if category == COMPLEX:
            is_double = self.get_default_dtype(FLOAT).significant_bits > 24
            return get_dtype_by_name("complex128" if is_double else "complex64")
        return super().get_default_dtype(category)

    def astype(self, array: Array, dtype: DType) -> Array:
        return array.type(self.get_native_dtype(dtype))

    def copy(self, array: Array) -> Array:
        return array.clone()

    def full(self, like: Array, shape: Shape, fill_value: Scalar) -> Array:
        return like.new_full(shape, fill_value)

    def full_like(self, like: Array, fill_value: Scalar) -> Array:
        if is_positive_zero(fill_value):
            return _zeros_like(like)
        return _ones_like(like) if fill_value == 1 else torch.full_like(like, fill_value)

    def reshape(self, array: Array, shape: Shape) -> Array:
        return _reshape(array, shape)

    def unsqueeze(self, array: Array, dim: int) -> Array:
        return array[None] if dim == 0 else array.unsqueeze(dim)

    def swapaxes(self, array: Array, first_axis: int, second_axis: int) -> Array:
        return array.transpose(first_axis, second_axis)

    def create_generator(self, rng: Any) -> Generator:
        return TorchGenerator(self, rng)

    def stack(self, arrays: list[Array], dim: int) -> Array:
        if huge_pages.is_large_join(arrays):
            shape = list(arrays[0].shape)
            shape.insert(normalize_axis(dim, len(shape) + 1), len(arrays))
            return huge_pages.join_tensors(_stack, arrays, dim, shape)
        return _stack(arrays) if dim == 0 else _stack(arrays, dim)

    def concat(self, arrays: list[Array], dim: int) -> Array:
        if huge_pages.is_large_join(arrays):
            shape = list(arrays[0].shape)
            axis = normalize_axis(dim, len(shape))
            shape[axis] = sum([tensor.shape[axis] for tensor in arrays])
            return huge_pages.join_tensors(_cat, arrays, dim, shape)
        return _cat(arrays) if dim == 0 else _cat(arrays, dim)

    def unstack(self, array: Array, dim: int) -> Sequence[Array]:
        rows: tuple[Array, ...] = array.unbind() if dim == 0 else array.unbind(dim)
        return rows

    def split(self, array: Array, sections: Sections, axis: int) -> Sequence[Array]:
        sizes = sections.sizes
        if sections.is_source_temporary:
            # Views from `split` share a version counter, so autograd would treat a write to one
            # section as a write to all the sections.
            if _unsafe_split is not None:
                return tuple(_unsafe_split(array, sizes, axis))
            return [view.clone() for view in array.split_with_sizes(sizes, axis)]
        views: tuple[Array, ...] = (
            array.split_with_sizes(sizes) if axis == 0 else array.split_with_sizes(sizes, axis)
        )
        return views

    def ravel_and_concat(self, arrays: list[Array], batch_shape: Shape) -> Array:
        can_flatten = not TRACED and _flatten_tensors is not None
        if can_flatten and len(batch_shape) == 0 and len(arrays) > 1:
            try:
                return _flatten_tensors(arrays)
            except RuntimeError:
                # vmap does not support this function, so use the fallback below. If the error has
                # another cause, the fallback raises it again.
                pass
        return super().ravel_and_concat(arrays, batch_shape)

    def get_max_concat_size(self, like: Array) -> int:
        if self.is_on_accelerator(like):
            return super().get_max_concat_size(like)
        return _MAX_CPU_CONCAT_SIZE

    def get_device(self, array: Array) -> Device:
        return "cpu" if array.is_cpu else array.device

    def is_concrete(self, array: Array) -> bool:
        return is_readable(array) and not is_fx_or_jit_tracing()

    def is_traced(self, array: Array) -> bool:
        if self.is_tracing(array):
            return True
        return (
            not is_readable(array) and array.layout is _strided and not is_wrapper_subclass(array)
        )

    def is_tracing(self, array: Array) -> bool:
        return TRACED or is_fx_or_jit_tracing()

    def is_dense_local(self, array: Array) -> bool:
        if not is_builtin_tensor(array):
            return False
        return TRACED or (array.layout is _strided and not is_fx_or_jit_tracing())

    def is_on_accelerator(self, array: Array) -> bool:
        if array.is_cpu and not self.forces_device_routes:
            return False
        is_dense = self.is_dense_local(array) and not self.is_tracing(array)
        return is_dense and bool(array.is_meta or is_readable(array))

    def is_capturing(self, array: Array) -> bool:
        return bool(array.is_cuda and torch.cuda.is_current_stream_capturing())

    def is_tracking_gradients(self, array: Array) -> bool:
        return bool(array.requires_grad and torch.is_grad_enabled())

    def take(self, array: Array, rows: Indices, axis: int) -> Array:
        device = None if array.is_cpu else array.device
        index = rows.native_copies.get(device)
        if index is None:
            # Copy the indices, because autograd saves them and the user may modify the original.
            index = rows.native_copies[device] = self.transfer.from_numpy(rows.host.copy(), array)
        can_select = rows.is_vector and array.dtype not in BIT_VIEW_DTYPES
        if can_select and device is None and not rows.has_bounds:
            size: Length = array.numel()
            # On the CPU, `index_select` checks the bounds itself. It also rejects a negative index.
            try:
                if size * huge_pages.MAX_ITEMSIZE >= HUGE_PAGE_THRESHOLD_BYTES:
                    return huge_pages.index_select(array, axis, index)
                if size > 0:
                    return array.index_select(axis, index)
            except (IndexError, RuntimeError):
                pass
        rows.check_bounds(array.shape[axis], axis)
        if can_select and rows.min_index >= 0:
            return array.index_select(axis, index)
        return self.index(array, (slice(None),) * axis + (index,))

    def repeat(self, array: Array, count: int, axis: int) -> Array:
        return array.repeat_interleave(count, axis)

    def to_native_key(self, key: IndexKey) -> Any:
        return key[0] if len(key) == 1 else key

    def index(self, array: Array, key: IndexKey) -> Array:
        view_dtype = self._get_bit_view_dtype(array)
        native_key = self.to_native_key(key)
        if view_dtype is None:
            return array[native_key]
        return array.view(view_dtype)[native_key].view(array.dtype)

    def put(self, array: Array, key: IndexKey, value: Array) -> Array:
        if _is_index_vector(key) and is_number(value) and array.dtype not in BIT_VIEW_DTYPES:
            return array.index_fill_(0, key[0], value)
        has_tensor_item = any(type(item) is _Tensor for item in key)
        view_dtype = self._get_bit_view_dtype(array) if has_tensor_item else None
        if view_dtype is None or getattr(value, "requires_grad", False):
            array[self.to_native_key(key)] = value
        else:
            value = torch.as_tensor(value, dtype=array.dtype, device=array.device)
            array.view(view_dtype)[key] = value.view(view_dtype)
        return array

    def add_at(self, array: Array, key: IndexKey, value: Array) -> Array:
        if not has_index_array(key):
            return super().add_at(array, key, value)
        value = torch.as_tensor(value, dtype=array.dtype, device=array.device)
        return array.index_put(to_coordinates(self, key, array), value, accumulate=True)

    def flip(self, array: Array, axes: list[int]) -> Array:
        view_dtype = self._get_bit_view_dtype(array)
        if view_dtype is None:
            return array.flip(axes)
        return array.view(view_dtype).flip(axes).view(array.dtype)

    def _get_bit_view_dtype(self, array: Array) -> NativeDType:
        """Return the integer dtype to view `array` as when torch cannot index its dtype.

        Return None if no view is needed. Also return None if autograd tracks `array`, because a
        view with another dtype is not differentiable.
        """
        view_dtype = BIT_VIEW_DTYPES.get(array.dtype)
        return None if view_dtype is None or self.is_tracking_gradients(array) else view_dtype

    def reduce(
        self, name: str, array: Array, axes: Axes, keepdims: bool, dtype: DType | None
    ) -> Array:
        is_global_extremum = axes is None and name != "sum"
        if is_global_extremum and not is_builtin_tensor(array) and hasattr(array, "to_local"):
            return _compute_dtensor_extremum(name, array)
        if axes is None and dtype is None:
            return getattr(array, name)()
        if name != "sum":
            return getattr(array, f"a{name}")(axes, keepdims)
        native_dtype = None if dtype is None else self.get_native_dtype(dtype)
        return array.sum(axes, keepdims, dtype=native_dtype)

    def compute_std_or_var(
        self, name: str, array: Array, axes: Axes, keepdims: bool, correction: Scalar
    ) -> Array | None:
        """Compute "std" or "var" of a float32 `array` in float64, to avoid overflow.

        Return None for any other dtype, and on MPS, which does not support float64.
        """
        if array.dtype is not torch.float32 or array.is_mps:
            return None
        # Only the CPU kernel accumulates float32 in float64 without an explicit cast.
        source = array.double() if self.forces_device_routes or not array.is_cpu else array
        return getattr(source, name)(axes, correction=correction, keepdim=keepdims).float()

    def vdot(self, first: Array, second: Array) -> Array:
        if not self.is_dense_local(first) or first.numel() > MAX_BLAS_DOT_SIZE:
            return (first.conj() * second).sum()
        if first.ndim != 1:
            first, second = first.reshape(-1), second.reshape(-1)
        return torch.vdot(first, second)

    def vdot_rows(self, first: Array, second: Array, batch_ndim: int) -> Array:
        if (
            first is second
            and first.ndim == batch_ndim + 1
            and self.is_dense_local(first)
            and first.numel() >= MIN_VECTOR_NORM_SIZE
            and not self.is_tracking_gradients(first)
        ):
            # `vector_norm` needs no temporary tensor for the products.
            return torch.linalg.vector_norm(first, dim=-1).square()
        return super().vdot_rows(first, second, batch_ndim)

    def compute_norm(self, arrays: list[Array], order: Scalar) -> Array | None:
        is_supported = self.is_on_accelerator(arrays[0]) and order in (1, 2, math.inf)
        return foreach.compute_norm(arrays, order) if is_supported else None

    def reduce_partial_result(self, total: Array) -> Array:
        if is_builtin_tensor(total) or not hasattr(total, "full_tensor"):
            return total
        return total.full_tensor()

    def power(self, array: Array, exponent: Scalar) -> Array:
        if exponent >= 1 or not array.requires_grad:
            return super().power(array, exponent)
        is_zero = array == 0  # At zero, the gradient must be 0 and not NaN, as in torch's norms.
        return super().power(array + is_zero, exponent) * ~is_zero

    def is_faster_with_0d_scalars(self, array: Array) -> bool:
        return is_builtin_tensor(array) and bool(array.is_cpu) and not self.forces_device_routes

    def is_weak_scalar(self, operand: Array, array: Array) -> bool:
        if operand.ndim > 0 or array.ndim == 0:
            return False
        if not is_builtin_tensor(operand) or not is_builtin_tensor(array):
            return False
        is_float = operand.dtype is torch.float32 or operand.dtype is torch.float64
        return is_float and bool(operand.is_cpu or operand.device == array.device)

    def apply_foreach(self, name: str, lefts: list[Array], rights: list[Any]) -> Any:
        group_by_dtype = self.is_on_accelerator(lefts[0])
        return foreach.apply_operator(name, lefts, rights, group_by_dtype=group_by_dtype)

    def lerp(self, start: Array, end: Array, weight: Any) -> Array:
        near = end if is_weight_nearer_to_end(weight) else start
        return torch.where(near.isinf(), start + end, torch.lerp(start, end, weight))

    def lerp_inplace(self, starts: list[Array], ends: list[Array], weight: float) -> None:
        group_by_dtype = self.is_on_accelerator(starts[0])
        foreach.lerp_inplace(starts, ends, weight, group_by_dtype=group_by_dtype)


@final
class JaggedBackend(TorchBackend):
    """The backend for jagged tensors, with the row operations that torch does not implement."""

    def __init__(self) -> None:
        super().__init__()
        self.has_views = self.has_foreach = False

    def is_concrete(self, array: Array) -> bool:
        return is_readable(array.values())

    def get_size(self, array: Array) -> Length:
        return sum([row.numel() for row in array.unbind()])

    def get_jagged_rows(self, array: Array) -> list[Array] | None:
        return _unbind_jagged_tensor(array)

    def index(self, array: Array, key: IndexKey) -> Array:
        if len(key) != 1 or type(key[0]) not in (int, slice):
            return super().index(array, key)
        selected = _unbind_jagged_tensor(array)[key[0]]
        return selected if type(key[0]) is int else self._build_jagged_tensor(selected, array)

    def take(self, array: Array, rows: Indices, axis: int) -> Array:
        if axis > 0 or not rows.is_vector:
            raise LeafError(
                "an index array for a jagged tensor must be 1-D and apply to dim 0, "
                f"got an index array of shape {rows.host.shape} for dim {axis}"
            )
        source_rows = _unbind_jagged_tensor(array)
        rows.check_bounds(len(source_rows), 0)
        return self._build_jagged_tensor(
            [source_rows[index] for index in rows.host.tolist()], array
        )

    def repeat(self, array: Array, count: int, axis: int) -> Array:
        if axis > 0:
            return super().repeat(array, count, axis)
        return self._build_jagged_tensor(
            [row for row in _unbind_jagged_tensor(array) for _ in range(count)], array
        )

    def flip(self, array: Array, axes: list[int]) -> Array:
        if axes != [0]:
            return array.flip(axes)
        return self._build_jagged_tensor(_unbind_jagged_tensor(array)[::-1], array)

    def split(self, array: Array, sections: Sections, axis: int) -> Sequence[Array]:
        if axis > 0:
            return super().split(array, sections, axis)
        rows = _unbind_jagged_tensor(array)
        return [
            self._build_jagged_tensor(rows[section], array) for section in sections.get_slices()
        ]

    def concat(self, arrays: list[Array], dim: int) -> Array:
        if dim != 0:
            return _cat(arrays, dim)
        rows = [row for array in arrays for row in _unbind_jagged_tensor(array)]
        return self._build_jagged_tensor(rows, arrays[0])

    def _build_jagged_tensor(self, rows: list[Array], like: Array) -> Array:
        values = _cat(rows) if len(rows) > 0 else like.values()[:0]
        return self.transfer.from_jagged_values(values, [len(row) for row in rows])


def _unbind_jagged_tensor(tensor: Array) -> list[Array]:
    if tensor.ndim < 2 or type(tensor.shape[1]) is int:
        raise LeafError(
            f"a nested tensor must be jagged in dim 1, got shape {tuple(tensor.shape)}; "
            "transpose the tensor first"
        )
    return list(tensor.unbind()) if tensor.shape[0] > 0 else []


def _is_index_vector(key: IndexKey) -> bool:
    if len(key) != 1 or type(key[0]) is not _Tensor:
        return False
    return key[0].dtype is torch.int64 and bool(key[0].ndim == 1)


def _compute_dtensor_extremum(name: str, tensor: Array) -> Array:
    """Return the "min" or "max" of a DTensor over all ranks.

    `DTensor.max` raises on a rank whose shard is empty, and the other ranks then block.
    """
    from torch.distributed.tensor import DTensor, Partial

    shard, placements = tensor.to_local(), tensor.placements
    if any(placement.is_partial() for placement in placements):
        return getattr(tensor.full_tensor(), name)()
    if shard.numel() == 0:  # An empty shard contributes the identity element of the reduction.
        dtype = BACKEND.get_dtype(shard)
        min_value, max_value = (
            (-math.inf, math.inf) if dtype.is_inexact() else (dtype.min_value, dtype.max_value)
        )
        shard = shard.new_full((), min_value if name == "max" else max_value)
    placements = [
        placement if placement.is_replicate() else Partial(name) for placement in placements
    ]
    return DTensor.from_local(getattr(shard, name)(), tensor.device_mesh, placements).full_tensor()


BACKEND: Final = TorchBackend()
JAGGED: Final = JaggedBackend()
