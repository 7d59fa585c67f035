"""Indexes torch tensors on an accelerator without copying the index to the host.

A read does not synchronize with the device, and leaves the bounds check to torch's kernel. A write
copies its indices to the host once, so that an invalid index raises before any leaf is modified.
A mask synchronizes once, because the shape of the result depends on its values. If any leaf is not
on the device of the index, the index is copied to the host.
"""

from typing import Any, Final

import numpy as np

from ...aliases import Array
from ...backends.base import Backend, has_same_device
from ...backends.dtypes import BOOL
from ...backends.indices import Indices
from ...backends.numpy.backend import NUMPY
from ...backends.registry import get_backend
from ...engine.leaves import Leaves
from ...engine.roles import COLUMN
from .keys import Key, is_device_array, mask_to_indices
from .selection import DeviceIndexer

_ZERO: Final[Any] = np.zeros((), "int64")


def can_index_on_device(
    leaves: Leaves, index_array: Array, leaf_indices: list[int] | None = None
) -> bool:
    """Return whether `leaves` can be indexed without copying `index_array` to the host.

    Every leaf that has rows must be a dense tensor on the same accelerator as `index_array`.

    If `leaf_indices` is given, only the leaves at those indices are considered.
    """
    backend = get_backend(index_array)
    if backend is None or not is_device_array(backend, index_array):
        return False
    for leaf_index in range(len(leaves.values)) if leaf_indices is None else leaf_indices:
        leaf, leaf_backend = leaves.values[leaf_index], leaves.backends[leaf_index]
        if leaf_backend is None:
            if leaves.get_role(leaf_index) == COLUMN:
                return False
        elif (
            leaf_backend is not backend
            or not backend.is_dense_local(leaf)
            or not has_same_device(backend, leaf, index_array)
        ):
            return False
    return True


def bind_keys(leaves: Leaves, keys: list[Any]) -> list[Any]:
    """Prepare the parsed indices in `keys` for use on `leaves`, and return them.

    `keys` has one key for all leaves, or one per leaf. A key with device arrays stays on the
    device if the leaves that it indexes are on the same device. Otherwise the key is copied to the
    host, or marked as traced if its values cannot be read.
    """
    common_key = keys[0] if len(keys) == 1 else None
    if isinstance(common_key, Key) and common_key.device_backend is None:
        return keys
    leaf_indices_by_key: dict[Key, list[int]] = {}
    for leaf_index, candidate in enumerate(keys):
        if isinstance(candidate, Key) and candidate.device_backend is not None:
            leaf_indices_by_key.setdefault(candidate, []).append(leaf_index)
    if len(leaf_indices_by_key) == 0:
        return keys
    # A prefix tree may contain the same mask several times, so cache the indices by `id(mask)`.
    mask_cache: dict[int, list[Indices]] = {}
    keys_to_copy: list[Key] = []
    for key, leaf_indices in leaf_indices_by_key.items():
        backend, arrays = key.device_backend or NUMPY, _get_device_arrays(key)
        is_readable = key.traced_backend is None and all(
            backend.is_concrete(array) for array in arrays
        )
        if _can_stay_on_device(leaves, key, None if len(keys) == 1 else leaf_indices):
            if is_readable and _needs_host_check(backend, key, arrays):
                keys_to_copy.append(key)
            else:
                _bind_key_to_device(backend, key, arrays[0], mask_cache)
        elif is_readable:
            keys_to_copy.append(key)
        else:
            key.traced_backend = key.traced_backend or backend
            # Copy the index array, because it may be one of the leaves that the write modifies.
            if key.is_for_write:
                key.items = tuple(
                    [
                        backend.copy(item) if get_backend(item) is backend else item
                        for item in key.items
                    ]
                )
    bound_keys = keys.copy()
    for key, host_key in zip(keys_to_copy, _copy_keys_to_host(keys_to_copy), strict=True):
        for leaf_index in leaf_indices_by_key[key]:
            bound_keys[leaf_index] = host_key
    return bound_keys


def _get_device_arrays(key: Key) -> list[Array]:
    return [item for item in key.items if get_backend(item) is key.device_backend]


def _can_stay_on_device(leaves: Leaves, key: Key, leaf_indices: list[int] | None) -> bool:
    # A 0-d NumPy array in a key is a boolean scalar, which is supported only on the host.
    if key.traced_backend is not None or any(
        type(item) is np.ndarray and item.ndim == 0 for item in key.items
    ):
        return False
    arrays = _get_device_arrays(key)
    return all(can_index_on_device(leaves, array, leaf_indices) for array in arrays)


def _needs_host_check(backend: Backend, key: Key, arrays: list[Array]) -> bool:
    """Return whether the indices of `key` must be copied to the host for validation.

    This is required for a write whose indices may be out of range or contain duplicates.

    A key whose only array is a mask has only unique, in-range indices. During CUDA graph capture,
    the result is False, because the indices cannot be copied to the host.
    """
    if not key.is_for_write or backend.is_capturing(arrays[0]):
        return False
    is_single_mask = len(arrays) == 1 and backend.get_dtype(arrays[0]).category == BOOL
    return not is_single_mask or any(type(item) is np.ndarray for item in key.items)


def _copy_keys_to_host(keys: list[Key]) -> list[Key]:
    """Return `keys` with their device arrays converted to NumPy, synchronizing only once."""
    arrays = {id(array): array for key in keys for array in _get_device_arrays(key)}
    if len(arrays) == 0:
        return []
    transfer = (keys[0].device_backend or NUMPY).transfer
    host_arrays = dict(zip(arrays, transfer.to_host(list(arrays.values())), strict=True))
    host_keys: list[Key] = []
    for key in keys:
        items = [
            transfer.to_numpy(host_arrays[id(item)]) if id(item) in host_arrays else item
            for item in key.items
        ]
        host_index = tuple(items) if isinstance(key.raw_index, tuple) else items[0]
        host_keys.append(Key(host_index, key.is_for_write))
    return host_keys


def _bind_key_to_device(
    backend: Backend, key: Key, reference: Array, mask_cache: dict[int, list[Indices]]
) -> None:
    """Set `key.device_indexer`, with all index arrays on the device of `reference`."""
    axis_items: list[Any] = []
    for item in key.items:
        if type(item) is np.ndarray:
            for indices in mask_to_indices(item) if item.dtype.kind == "b" else [Indices(item)]:
                indices.device_array = backend.transfer.from_numpy(indices.host.copy(), reference)
                axis_items.append(indices)
        elif get_backend(item) is not backend:
            axis_items.append(item)
        elif backend.get_dtype(item).category == BOOL:
            if id(item) not in mask_cache:
                mask_cache[id(item)] = _device_mask_to_indices(backend, item)
            axis_items.extend(mask_cache[id(item)])
        else:
            # Copy the index array: autograd saves it, and it may be a leaf that is written later.
            axis_items.append(_wrap_device_array(backend.copy(item)))
    key.device_indexer = DeviceIndexer(backend, axis_items, reference)
    key.is_advanced, key.depends_on_ndim = True, key.count_axes_used() < 0


def _device_mask_to_indices(backend: Backend, mask: Array) -> list[Indices]:
    """Return the coordinates of the true elements of `mask`, as one `Indices` per axis."""
    coordinates = backend.unstack(backend.xp.argwhere(mask), 1)
    axis_indices = [_wrap_device_array(array) for array in coordinates]
    for axis, indices in enumerate(axis_indices):
        indices.mask_length = mask.shape[axis]
    return axis_indices


def _wrap_device_array(array: Array) -> Indices:
    """Wrap the device `array` in `Indices` that pass every bounds check.

    The `host` attribute of the result is an array of zeros that provides only the shape.
    """
    indices = Indices(np.broadcast_to(_ZERO, tuple(array.shape)))
    indices.device_array, indices.has_bounds = array, True
    return indices
