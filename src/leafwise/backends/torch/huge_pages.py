"""Writes large CPU results into huge pages, which avoids most page faults."""

import math
from collections.abc import Callable
from typing import Any, Final

import torch

from ...aliases import Array
from ...core.traced import TRACED
from ..allocation import HAS_HUGE_PAGES, HUGE_PAGE_THRESHOLD_BYTES, advise_huge_pages
from .memory import is_dense_cpu

_Tensor: Final[Any] = torch.Tensor
# The first size check assumes this itemsize, so that it can reject a small tensor with only a
# `numel` call.
MAX_ITEMSIZE: Final = 8


def index_select(tensor: Array, axis: int, index: Array) -> Array:
    """Return `tensor.index_select(axis, index)`.

    The result is allocated in huge pages if both `tensor` and the result are large.
    """
    shape = list(tensor.shape)
    shape[axis] = index.numel()
    if math.prod(shape) * tensor.itemsize >= HUGE_PAGE_THRESHOLD_BYTES and _is_large_cpu_tensor(
        tensor, 1
    ):
        return _call_with_huge_page_output(torch.index_select, (tensor, axis, index), tensor, shape)
    return tensor.index_select(axis, index)


def is_large_join(arrays: list[Array]) -> bool:
    """Return whether to stack or concatenate `arrays` into huge pages.

    The result must be large, and passing `out=` must not change it.
    """
    first = arrays[0]
    return _is_large_cpu_tensor(first, len(arrays)) and all(
        type(tensor) is _Tensor and tensor.dtype is first.dtype and tensor.ndim == first.ndim
        for tensor in arrays
    )


def join_tensors(
    join: Callable[..., Array], arrays: list[Array], dim: int, shape: list[int]
) -> Array:
    """Join `arrays` into huge pages with `join` (`torch.stack` or `torch.cat`)."""
    return _call_with_huge_page_output(join, (arrays, dim), arrays[0], shape)


def _is_large_cpu_tensor(tensor: Array, copy_count: int) -> bool:
    """Return whether a result of `copy_count` times the size of `tensor` should use huge pages.

    `tensor` must be on the CPU, and the result must reach the size threshold.
    """
    return bool(
        not TRACED
        and tensor.numel() * copy_count >= HUGE_PAGE_THRESHOLD_BYTES // MAX_ITEMSIZE
        and HAS_HUGE_PAGES
        and is_dense_cpu(tensor)
        and tensor.nbytes * copy_count >= HUGE_PAGE_THRESHOLD_BYTES
        and tensor.is_contiguous()
    )


def _call_with_huge_page_output(
    function: Callable[..., Array], args: tuple[Any, ...], like: Array, shape: Any
) -> Array:
    """Return `function(*args)`, written into huge pages if torch accepts `out=` for the call."""
    try:
        out = like.new_empty(shape)
        advise_huge_pages(out.data_ptr(), out.nbytes)
        return function(*args, out=out)
    # Autograd and vmap reject `out=`, so retry without it. If the error has another cause, the
    # retry raises it again.
    except RuntimeError:
        return function(*args)
