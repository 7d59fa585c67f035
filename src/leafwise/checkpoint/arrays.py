"""Reading the arrays of a checkpoint.

Each array is built from its record (a JSON description) and from one or more stored tensors.
"""

import json
from typing import Any

import numpy as np

from ..aliases import Array, Shape
from ..backends.base import Backend
from ..backends.checkpoints import get_checkpoint_hooks
from ..backends.dtype_codes import from_dtype_code
from ..backends.dtypes import FLOAT4_PAIRS, OTHER, DType
from ..backends.numpy.backend import NUMPY
from ..backends.registry import get_backend
from ..backends.sections import Sections
from ..core.markers import Rows
from ..engine.casting import convert_to_backend
from ..errors import FileError, LeafError
from ..io.header import is_valid_shape
from ..io.tree_decoder import DECODING_ERRORS, SavedArray
from ..io.value_codec import decode_json_value
from ..ops.convert.conversion import ConversionVisitor
from ..ops.template.conversion import convert_like_template
from ..paths import format_value
from .placement import get_direct_device, move_to_device
from .reader import CheckpointReader


def get_saved_shape(reader: CheckpointReader, saved: SavedArray, like: Array) -> Shape:
    """Return the shape of the array `saved`.

    The shape has the same form as `get_serialized_shape(like)`, so that the two can be compared.
    """
    shape, details = reader.get_shape(saved.name), saved.details
    if "key" in details:
        return shape[:-1] if _is_prng_key_array(like) else shape
    if "shape" not in details:
        return shape
    if details.get("dtype") == "jagged" and type(details["shape"]) is list:
        return (len(details["shape"]), None, *shape[1:])
    if not is_valid_shape(details["shape"]):
        raise FileError(
            f"the record of the tensor {format_value(saved.name)} is corrupt: expected a list of "
            f"non-negative ints as its shape, got {format_value(details['shape'])}"
        )
    return tuple(details["shape"])


def _is_prng_key_array(array: Array) -> bool:
    backend = get_backend(array) or NUMPY
    return backend.get_dtype(array).category == OTHER and not backend.supports_objects


def read_array_for_template(
    reader: CheckpointReader,
    saved: SavedArray,
    backend: Backend,
    like: Array,
    use_template_device: bool,
) -> Array:
    """Read the array `saved` without changing its dtype.

    The caller converts the result to match `like` with `convert_like_template`. This function
    chooses the array library for which that conversion is fastest.
    """
    if len(saved.details) > 0:
        needs_backend = saved.details.get("dtype") == "jagged" or _is_prng_key_array(like)
        return read_array(reader, saved, backend if needs_backend else NUMPY)
    template_dtype = backend.get_dtype(like)
    staging_backend = (
        get_checkpoint_hooks(backend).get_staging_backend(like) if use_template_device else backend
    )
    host_array, dtype = reader.read_tensor(saved.name, template_dtype is FLOAT4_PAIRS)
    is_direct = dtype is template_dtype or (
        dtype.is_extension_dtype() and hasattr(staging_backend.xp, dtype.name)
    )
    if dtype is template_dtype:
        _check_dtype_support(backend, dtype)
    return (staging_backend if is_direct else NUMPY).transfer.from_bits(host_array, dtype, None)


def read_array_onto_device(
    reader: CheckpointReader, saved: SavedArray, backend: Backend, like: Array, target: Backend
) -> Array:
    """Read `saved` as an array of the library `target`, directly onto the array's assigned device.

    The result has the dtype of `like`. Return None if no device is assigned to the array, or if
    `like` is an array of PRNG keys.
    """
    device = get_direct_device(reader, saved, target)
    if device is None or _is_prng_key_array(like):
        return None
    if backend is target:  # Substitute a NumPy template, so that the cast runs on the host.
        _check_dtype_support(backend, backend.get_dtype(like))
        backend, like = NUMPY, np.empty(0, like.dtype)
    array = convert_like_template(
        read_array_for_template(reader, saved, backend, like, use_template_device=False),
        backend,
        like,
        to_device=False,
    )
    return move_to_device(array, target, device)


def read_array(reader: CheckpointReader, saved: SavedArray, backend: Backend) -> Array:
    """Read `saved` as an array of `backend`, without a template."""
    details = saved.details
    device = get_direct_device(reader, saved, backend)
    if device is not None and details.get("dtype") != "jagged" and "key" not in details:
        if saved.library == backend.name and len(details) == 0:
            _check_dtype_support(backend, reader.get_dtype(saved.name))
        return move_to_device(read_array(reader, saved, NUMPY), backend, device)
    host_array, dtype = reader.read_tensor(
        saved.name, len(details) == 0 and get_checkpoint_hooks(backend).has_float4_pairs
    )
    if len(details) == 0:
        return _to_backend_array(backend, host_array, dtype, saved.library)
    try:
        if details.get("dtype") == "jagged":
            values = _to_backend_array(backend, host_array, dtype, saved.library)
            return _build_jagged_array(backend, values, details["shape"])
        host_array = _restore_array_properties(
            reader, NUMPY.transfer.from_bits(host_array, dtype, None), details
        )
        if device is not None:
            # If a device is assigned, this code runs only for PRNG key data.
            host_array = move_to_device(host_array, backend, device)
        keys = (
            backend.transfer.from_key_data(host_array, details["key"]) if "key" in details else None
        )
    except (FileError, LeafError):
        raise
    except DECODING_ERRORS as error:
        raise FileError(
            f"the record of the tensor {format_value(saved.name)} is corrupt ({error})"
        ) from error
    if keys is not None:
        return keys
    return ConversionVisitor(backend.name, None).convert_array(
        get_backend(host_array) or NUMPY, host_array
    )


def _build_jagged_array(backend: Backend, values: Any, lengths: list[Any]) -> Any:
    """Return a jagged array, or `Rows` of arrays if `backend` does not support jagged arrays."""
    if not all(type(length) is int and length >= 0 for length in lengths):
        raise FileError(
            "the row lengths of a jagged array must be non-negative ints, "
            f"got {format_value(lengths)}"
        )
    if sum(lengths) != values.shape[0]:
        raise FileError(
            "the row lengths of a jagged array must sum to "
            f"{format_value(values.shape[0])} (the length of its tensor), "
            f"got {format_value(lengths)}"
        )
    jagged = backend.transfer.from_jagged_values(values, lengths)
    return (
        Rows(backend.split(values, Sections(lengths), 0)[: len(lengths)])
        if jagged is None
        else jagged
    )


def _to_backend_array(backend: Backend, host_array: Any, dtype: DType, saved_library: str) -> Any:
    if backend is NUMPY and not dtype.is_extension_dtype():
        return host_array
    if saved_library == backend.name:
        _check_dtype_support(backend, dtype)
    if saved_library == backend.name or backend.transfer.get_canonical_dtype(dtype) is dtype:
        return backend.transfer.from_bits(host_array, dtype, None)
    return convert_to_backend(backend, NUMPY, host_array, None, None)


def _check_dtype_support(backend: Backend, dtype: DType) -> None:
    """Raise an error if `backend` does not support `dtype`.

    Without this check, JAX would silently convert 64-bit data to 32 bits.
    """
    if not dtype.is_extension_dtype():
        backend.get_native_dtype(dtype)


def _restore_array_properties(
    reader: CheckpointReader, host_array: Any, details: dict[str, Any]
) -> Any:
    """Return `host_array` with its original dtype, shape, mask and scalar type restored.

    `details` is the dict in the array's record that stores those properties.
    """
    dtype = details.get("dtype")
    if dtype == "object" or dtype == "T":
        items = [decode_json_value(item) for item in json.loads(host_array.tobytes())]
        missing_values = [item for item in items if type(item) is not str] if dtype == "T" else []
        if len(missing_values) > 0:
            dtype = np.dtypes.StringDType(na_object=missing_values[0])
        host_array = (
            np.fromiter(items, object, len(items))
            .astype(dtype, copy=False)
            .reshape(details["shape"])
        )
    elif dtype is not None:
        # A corrupt record cannot create object pointers: NumPy rejects a view with an object dtype.
        host_array = host_array.view(from_dtype_code(dtype)).reshape(details["shape"])
    if "mask" in details:
        mask = reader.read_tensor(details["mask"])[0].reshape(host_array.shape)
        host_array = np.ma.MaskedArray(
            host_array, mask, fill_value=decode_json_value(details["fill"])
        )
    return host_array[()] if details.get("scalar") else host_array
