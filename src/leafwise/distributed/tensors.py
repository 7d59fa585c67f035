"""Converting arrays of any library to and from the torch tensors that collectives require."""

from typing import Any

import numpy as np
import torch

from ..aliases import Array, Leaf
from ..backends.base import Backend
from ..backends.dtypes import OTHER
from ..backends.numpy.backend import NUMPY
from ..backends.registry import get_backend, get_backend_by_name
from ..engine.casting import convert_to_backend
from ..errors import LeafError


def is_numeric_array(leaf: Leaf) -> bool:
    """Return whether `leaf` is a numeric array, other than a NumPy scalar or a masked array."""
    backend = get_backend(leaf)
    if backend is None or backend.get_dtype(leaf).category == OTHER:
        return False
    return not isinstance(leaf, np.generic | np.ma.MaskedArray)


def to_tensor(array: Array) -> Any:
    backend = get_backend(array) or NUMPY
    if not backend.is_concrete(array):
        raise LeafError(
            "cannot send this "
            f"{type(array).__name__} to other ranks, because its data is not directly readable; "
            "the array must not be traced, abstract, sparse or sharded"
        )
    if backend.get_jagged_rows(array) is not None:
        raise LeafError("cannot send a jagged array to other ranks; pad the rows to equal length")
    if isinstance(array, torch.Tensor):
        return array.detach().resolve_conj().resolve_neg()
    return convert_to_backend(get_backend_by_name("torch"), backend, array, None, None)


def from_tensor(tensor: Any, backend: Backend, like: Array = None) -> Array:
    """Convert `tensor` to an array of `backend`.

    If `backend` is not torch, move the result to the device of `like`.
    """
    if backend.name == "torch":
        return tensor
    return convert_to_backend(backend, get_backend_by_name("torch"), tensor, None, like)


def view_as_bytes(tensor: Any) -> Any:
    """Return the bytes of `tensor` as a 1-d tensor, which is a view if `tensor` is contiguous."""
    flat = tensor.contiguous().view(-1)
    # A contiguous tensor of one element may have any stride, but `view` requires a stride of 1.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)
