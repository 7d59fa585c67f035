"""Implements `batch_shape` and `device`.

They return the leading shape and the device that all arrays of a tree have in common.
"""

from typing import Any

from ...aliases import Array, Column, PyTree, Selector, Shape
from ...backends.numpy.backend import NUMPY
from ...engine.column_items import MAX_NDIM
from ...engine.leaves import collect_leaves
from ...engine.roles import COLUMN
from ...engine.rows import collect_row_leaves, format_static_hint
from ...errors import LeafError
from ...paths import format_path


def batch_shape(tree: PyTree, static: Selector) -> Shape:
    leaves = collect_row_leaves(tree, static)
    prefix: Any = None
    for index, backend in enumerate(leaves.backends):
        if backend is not None:
            prefix = _get_common_prefix(prefix, backend.get_shape(leaves.values[index]))
    for index in leaves.find_indices(COLUMN) if leaves.has_role(COLUMN) else []:
        max_ndim = MAX_NDIM if prefix is None else len(prefix)
        prefix = _get_common_prefix(prefix, _get_rectangular_shape(leaves.values[index], max_ndim))
    if prefix is None:
        raise LeafError(
            f"the tree has no arrays, so it has no batch shape: none of its {len(leaves.values)} "
            "leaves is an array or a list of rows"
        )
    return tuple(prefix)


def _get_common_prefix(prefix: Any, shape: Shape) -> Any:
    """Return the longest common prefix of two shapes, or `shape` if `prefix` is None."""
    if prefix is None:
        return shape
    for axis in range(len(prefix)):
        if axis == len(shape) or (prefix[axis] is not shape[axis] and prefix[axis] != shape[axis]):
            return prefix[:axis]
    return prefix


def _get_rectangular_shape(column: Column, max_ndim: int) -> Shape:
    """Return the shape of the nested list `column`, with at most `max_ndim` axes.

    The shape ends before the first axis along which the inner lists differ in length.
    """
    shape, items = [len(column)], list(column)
    while len(shape) < max_ndim and len(items) > 0:
        if not all(isinstance(item, list) and len(item) == len(items[0]) for item in items):
            break
        shape.append(len(items[0]))
        items = list({id(inner): inner for item in items for inner in item}.values())
    return tuple(shape)


def device(tree: PyTree, static: Selector) -> Any:
    leaves = collect_leaves(tree, static, 0, allow_decimals=True)
    # The result is the device of the reference array: the first non-NumPy array, or the first
    # NumPy array if the tree has no other arrays.
    reference_index, reference_device, reference_backend = -1, None, None
    for index, backend in enumerate(leaves.backends):
        array: Array = leaves.values[index]
        if backend is None or (backend.supports_objects and _is_always_on_host(array)):
            continue
        leaf_device = backend.get_device(array)
        if (
            reference_index >= 0
            and leaf_device is not reference_device
            and leaf_device != reference_device
        ):
            raise LeafError(
                f"the leaf is on {leaf_device or backend.name}, but "
                f"{format_path(leaves.get_path(reference_index))} is on "
                f"{reference_device or (reference_backend or NUMPY).name}; "
                f"{format_static_hint(leaves, index)}",
                leaves.get_path(index),
            )
        if reference_backend is None or (
            reference_backend.supports_objects and not backend.supports_objects
        ):
            reference_index, reference_device, reference_backend = index, leaf_device, backend
    if reference_backend is None:
        raise LeafError(
            "the tree has no numeric arrays, so it has no device: none of its "
            f"{len(leaves.values)} leaves is a numeric array"
        )
    return reference_backend.get_native_device(leaves.values[reference_index])


def _is_always_on_host(array: Array) -> bool:
    """Return whether the NumPy `array` is a scalar or is non-numeric.

    `lw.device` ignores such leaves, because they always stay on the host.
    """
    return not NUMPY.is_numeric(array) or not NUMPY.memory.is_mutable(array)
