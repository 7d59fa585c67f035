"""Device placement for `load(device=)`: moving each JAX array directly from the host to its device.

JAX would otherwise create the array on the default device, which may not have enough memory. `load`
still calls `lw.to` on its result, to validate `device` and to move the other libraries' arrays.
"""

from typing import Any

from ..aliases import Array
from ..backends.base import Backend
from ..backends.numpy.backend import NUMPY
from ..backends.registry import get_backend
from ..engine.leaves import Leaves
from ..errors import LeafError, StructureError
from ..io.tree_decoder import SavedArray
from ..ops.convert.conversion import ConversionVisitor
from .reader import CheckpointReader


def assign_devices(
    reader: CheckpointReader, leaves: Leaves, saved_values: list[Any], device: Any
) -> None:
    """Store the target device of each saved array in `reader.devices`.

    `saved_values[i]` is the decoded value for `leaves[i]`.
    """
    try:
        devices = leaves.broadcast_argument(device, "device")
    except StructureError:
        # If `select` is a predicate, a tree of devices may match the tree only after selection.
        return
    for value, leaf_device in zip(saved_values, devices, strict=True):
        if isinstance(value, SavedArray):
            reader.devices.setdefault(value.name, leaf_device)


def get_direct_device(reader: CheckpointReader, saved: SavedArray, target: Backend) -> Any:
    """Return the device to which the array `saved` should be moved as soon as it is read.

    Return None if the array is instead moved by `lw.to` at the end of the load.
    """
    if len(reader.devices) == 0 or not target.transfer.can_move_numpy_arrays:
        return None
    return reader.devices.get(saved.name)


def move_to_device(array: Array, target: Backend, device: Any) -> Array:
    """Convert `array` to the library `target` and move it to `device`.

    Errors are raised without a leaf path.
    """
    source, conversion = get_backend(array) or NUMPY, ConversionVisitor(target.name, None)
    if conversion.get_result_backend(source, array) is not target:  # String arrays stay in NumPy.
        return array
    conversion.devices = [device]
    host_array = conversion.visit_array(0, source, array)
    try:
        return target.transfer.to_device([host_array], device, non_blocking=False)[0]
    except (TypeError, ValueError) as error:
        raise LeafError(str(error)) from error
