"""Converts all accelerator arrays of a tree together, to minimize device synchronization.

Two steps of a conversion synchronize with the device: the range check before a narrowing cast, and
the copy to the host. This module performs each step once for all arrays, before
`ConversionVisitor` visits the leaves one at a time.
"""

from typing import Any

from ...backends.base import Backend
from ...backends.dtypes import INTEGER, OTHER, DType
from ...engine.casting import check_lossless_cast, summarize_for_cast
from ...engine.leaves import Leaves
from ...errors import wrap_leaf_error
from .conversion import ConversionVisitor


def group_accelerator_leaves(leaves: Leaves) -> dict[Backend, list[int]]:
    """Return the indices of the leaves that are numeric arrays on an accelerator.

    The indices are grouped by backend. Traced arrays are excluded.
    """
    groups: dict[Backend, list[int]] = {}
    for index, backend in enumerate(leaves.backends):
        array = leaves.values[index]
        if backend is None or not backend.is_on_accelerator(array):
            continue
        dtype = backend.get_dtype(array)
        if backend.is_concrete(array) and dtype.category != OTHER and dtype.bits >= 8:
            groups.setdefault(backend, []).append(index)
    return groups


def convert_accelerator_leaves(
    leaves: Leaves, backend: Backend, indices: list[int], conversion: ConversionVisitor
) -> Leaves:
    """Convert the leaves at `indices` together, and return all leaves.

    Only the steps of `conversion` that synchronize with the device are applied. Casts to a narrower
    dtype run on the device. If the library changes, the target library imports each array on the
    device where possible, and the other arrays are copied to the host.
    """
    values, devices = leaves.values.copy(), conversion.devices
    indices = [index for index in indices if index not in conversion.ties]
    target = conversion.get_result_backend(backend, values[indices[0]]) if indices else backend
    casts: dict[int, DType] = {}
    casts_to_check: dict[int, DType] = {}
    for index in indices:
        source_dtype = backend.get_dtype(values[index])
        requested_dtype = conversion.get_requested_dtype(backend, values[index])
        dtype = requested_dtype or target.transfer.get_canonical_dtype(source_dtype)
        must_be_lossless = requested_dtype is None or dtype.category == INTEGER
        if backend.transfer.get_canonical_dtype(dtype) is not dtype:
            # The source library does not support this dtype, so the target library must do the
            # cast.
            continue
        if must_be_lossless and not dtype.can_hold_range(source_dtype):
            casts[index] = casts_to_check[index] = dtype
        elif target is not backend and dtype.bits < source_dtype.bits:
            casts[index] = dtype
    _check_lossless_casts(leaves, backend, casts_to_check)
    for index, dtype in casts.items():
        values[index] = backend.astype(values[index], dtype)
    if target is not backend:
        device_indices = [i for i in indices if devices is None or not _is_host_device(devices[i])]
        imported = _try_import_arrays(target, backend, [values[i] for i in device_indices])
        results = dict(zip(device_indices, imported, strict=False))
        host_indices = [index for index in indices if index not in results]
        host_arrays = backend.transfer.to_host([values[i] for i in host_indices])
        results.update(zip(host_indices, host_arrays, strict=True))
        for index, array in results.items():
            values[index] = array
    return leaves.replace_values(values)


def _try_import_arrays(target: Backend, source: Backend, arrays: list[Any]) -> list[Any]:
    """Convert `arrays` to the `target` library with DLPack, keeping them on their device.

    Return an empty list if DLPack does not support the conversion.
    """
    try:
        return (target.transfer.import_arrays(arrays, source) if len(arrays) > 0 else None) or []
    except BufferError:
        # DLPack does not support this dtype or this device (for example, a TPU).
        return []


def _is_host_device(device: Any) -> bool:
    return str(getattr(device, "platform", device)).startswith("cpu")


def _check_lossless_casts(leaves: Leaves, backend: Backend, dtypes: dict[int, DType]) -> None:
    """Raise LeafError if `dtypes[i]` cannot represent the values of leaf `i`.

    The check synchronizes with the device once for all leaves.
    """
    summaries = [
        summarize_for_cast(backend, leaves.values[index], dtypes[index]) for index in dtypes
    ]
    for index, summary in zip(dtypes, backend.transfer.to_host(summaries), strict=True):
        try:
            check_lossless_cast(backend, summary, dtypes[index])
        except Exception as error:
            raise wrap_leaf_error(error, leaves.get_path(index))
