"""Converts one loaded array to the library, dtype and device of a template's array."""

from typing import Any

import numpy as np

from ...aliases import Array, Shape
from ...backends.base import Backend, has_same_dtype
from ...backends.checkpoints import get_checkpoint_hooks
from ...backends.dtypes import FLOAT4_PAIRS, OTHER, DType
from ...backends.numpy.backend import NUMPY, get_storage_dtype
from ...backends.registry import get_backend
from ...core.traced import TRACED
from ...engine.casting import cast_like_leaf
from ...errors import LeafError


def get_serialized_shape(backend: Backend, array: Array) -> Shape:
    """Return the shape that a file records for `array`.

    A packed float4 pair counts as two elements, and the length of a jagged axis is None.
    """
    shape = tuple(array.shape)
    if backend.get_jagged_rows(array) is not None:
        return (shape[0], None, *shape[2:])
    if backend.get_dtype(array) is FLOAT4_PAIRS and len(shape) > 0:
        return (*shape[:-1], 2 * shape[-1])
    return shape


def convert_like_template(value: Any, backend: Backend, like: Array, to_device: bool) -> Array:
    """Convert `value`, an array or a number, to the library and dtype of `like`.

    With `to_device`, also move the result to the device or sharding of `like`. Raise LeafError if
    the cast would change a value other than by floating-point rounding.
    """
    source = get_backend(value)
    if source is None:
        source, value = NUMPY, np.asarray(backend.get_dtype(like).validate_number(value))
    if source.name != backend.name or not has_same_dtype(value, like):
        needs_no_staging = source.name == backend.name or not to_device
        target = (
            backend if needs_no_staging else get_checkpoint_hooks(backend).get_staging_backend(like)
        )
        value = _convert_dtype_and_backend(source, value, target, backend.get_dtype(like), like)
    if TRACED:
        return backend.transfer.to_same_device(value, like)
    return get_checkpoint_hooks(backend).to_template_device(value, like) if to_device else value


def _convert_dtype_and_backend(
    source: Backend, value: Array, target: Backend, dtype: DType, like: Array
) -> Array:
    source_dtype = source.get_dtype(value)
    if source_dtype is dtype and source.name == target.name:
        return value
    if dtype.category != OTHER:
        # `like` may be abstract or sharded, so use an empty array of `dtype` as the reference.
        empty = np.zeros(0, get_storage_dtype(dtype))
        device_reference = value if source is target and source.is_dense_local(value) else None
        return cast_like_leaf(
            value, target, target.transfer.from_bits(empty, dtype, device_reference), is_stored=True
        )
    if not isinstance(like, np.ndarray | np.generic):
        raise LeafError(f"cannot convert {value.dtype} to the like= dtype {like.dtype}")
    if source.supports_objects and value.dtype.kind == like.dtype.kind and like.dtype.kind in "SUT":
        return value  # Keep the loaded width, because the template's strings may be shorter.
    return cast_like_leaf(value, NUMPY, like)
