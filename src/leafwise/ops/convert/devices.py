"""Moves the leaves of a tree to their devices, with one call for each backend and device."""

from typing import Any, final

from ...aliases import Array, Leaf
from ...backends.base import Backend
from ...backends.dtypes import DType
from ...backends.transfer import PendingCopy
from ...engine.leaves import Leaves
from ...errors import wrap_leaf_error
from .conversion import is_host_only


class Mover:
    """Moves arrays to their target devices for `lw.to`."""

    def __init__(self, *, non_blocking: bool) -> None:
        self.non_blocking = non_blocking

    def move_leaves(
        self,
        leaves: Leaves,
        backends: list[Backend | None],
        devices: list[Any],
        dtypes: dict[int, DType],
    ) -> list[Leaf]:
        """Return the leaf values, with leaf `i` moved to `devices[i]` by `backends[i]`.

        `dtypes` maps a leaf index to the dtype to cast to during the move. An array that appears
        several times is moved once.
        """
        values = leaves.values
        groups: list[_DeviceGroup] = []
        group: _DeviceGroup | None = None
        results = values.copy()
        for index in range(len(values)):
            backend, device = backends[index], devices[index]
            if backend is None:
                continue
            if device is None or is_host_only(backend, values[index]):
                results[index] = self.handle_unmoved_array(backend, values[index])
                continue
            if group is None or group.backend is not backend or group.device is not device:
                group = _get_or_create_group(groups, backend, device)
            group.add_leaf(index, values[index], dtypes.get(index))
        for group in groups:
            try:
                moved = self.move_arrays(group.backend, group.arrays, group.dtypes, group.device)
            except Exception:
                self._raise_leaf_error(leaves, group)
                raise
            for i in range(len(group.leaf_indices)):
                results[group.leaf_indices[i]] = moved[group.array_indices[i]]
        return results

    def _raise_leaf_error(self, leaves: Leaves, group: "_DeviceGroup") -> None:
        """Find the leaf that made the transfer of `group` fail, and raise the error with its path.

        The leaf is found by repeating the transfer for one leaf at a time.
        """
        for leaf_index, array_index in zip(group.leaf_indices, group.array_indices, strict=True):
            arrays, dtypes = [group.arrays[array_index]], [group.dtypes[array_index]]
            try:
                self.move_arrays(group.backend, arrays, dtypes, group.device)
            except Exception as error:
                raise wrap_leaf_error(error, leaves.get_path(leaf_index))

    def move_arrays(
        self, backend: Backend, arrays: list[Array], dtypes: list[DType | None], device: Any
    ) -> list[Array]:
        if backend.transfer.can_cast_while_moving:
            return backend.transfer.cast_to_device(arrays, dtypes, device, self.non_blocking)
        return backend.transfer.to_device(arrays, device, self.non_blocking)

    def handle_unmoved_array(self, backend: Backend, array: Array) -> Array:
        """Return the result for an array that stays on its device."""
        return array


@final
class PrefetchMover(Mover):
    """Starts asynchronous copies for `prefetch`, and records them in `pending`.

    No result shares mutable memory with its source, because the loader may reuse that memory.
    """

    def __init__(self) -> None:
        super().__init__(non_blocking=True)
        self.pending: list[PendingCopy] = []

    def move_arrays(
        self, backend: Backend, arrays: list[Array], dtypes: list[DType | None], device: Any
    ) -> list[Array]:
        moved, pending = backend.transfer.prefetch(arrays, device)
        self.pending.append(pending)
        return [
            self.handle_unmoved_array(backend, result) if result is array else result
            for result, array in zip(moved, arrays, strict=True)
        ]

    def handle_unmoved_array(self, backend: Backend, array: Array) -> Array:
        if not backend.memory.is_mutable(array):
            return array
        copy = backend.copy(array)
        backend.transfer.evaluate(copy)
        return copy


@final
class _DeviceGroup:
    """A group of distinct arrays that one backend moves to one device.

    The value of leaf `leaf_indices[i]` is `arrays[array_indices[i]]`.
    """

    def __init__(self, backend: Backend, device: Any) -> None:
        self.backend = backend
        self.device = device
        self.leaf_indices: list[int] = []
        self.array_indices: list[int] = []
        self.arrays: list[Array] = []
        self.dtypes: list[DType | None] = []
        self.array_index_by_id: dict[int, int] = {}

    def add_leaf(self, leaf_index: int, array: Array, dtype: DType | None) -> None:
        array_index = self.array_index_by_id.setdefault(id(array), len(self.arrays))
        if array_index == len(self.arrays):
            self.arrays.append(array)
            self.dtypes.append(dtype)
        self.leaf_indices.append(leaf_index)
        self.array_indices.append(array_index)


def _get_or_create_group(groups: list[_DeviceGroup], backend: Backend, device: Any) -> _DeviceGroup:
    for group in groups:
        if group.backend is backend and (group.device is device or group.device == device):
            return group
    groups.append(_DeviceGroup(backend, device))
    return groups[-1]
