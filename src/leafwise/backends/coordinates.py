"""Converts an index to coordinates: one integer array for each axis of the indexed array.

An index that contains only arrays has the same semantics in all libraries, so coordinates replace
any key that a library interprets differently from NumPy. The coordinate arrays are small, because
they broadcast against each other like the results of `np.ix_`.
"""

from typing import Any

from ..aliases import Array, Shape
from .aliases import IndexKey
from .base import Backend


def is_advanced_index(item: Any) -> bool:
    """Return whether the index `item` is an array or an integer."""
    return item is not None and item is not Ellipsis and type(item) is not slice


def has_separated_advanced_indices(items: IndexKey) -> bool:
    """Return whether `items` has a slice, None or an ellipsis between two advanced indices.

    In that case NumPy puts the axes of the advanced indices first in the result.
    """
    positions = [position for position in range(len(items)) if is_advanced_index(items[position])]
    return len(positions) > 0 and positions[-1] - positions[0] >= len(positions)


def to_coordinates(backend: Backend, items: IndexKey, array: Array) -> IndexKey:
    """Return the coordinates that select the same elements as `array[items]`.

    `items` has at most one ellipsis, and at least one integer array of the library of `backend`.
    """
    return make_coordinates(backend, items, backend.get_shape(array), array)


def make_coordinates(
    backend: Backend, items: IndexKey, array_shape: Shape, like: Array
) -> IndexKey:
    """Return one integer index array per axis, equivalent to the index `items`.

    `array_shape` is the shape of the indexed array. The results are on the device of `like`.
    """
    indexed_ndim = sum([item is not None and item is not Ellipsis for item in items])
    expanded_items: list[Any] = []
    for item in items:
        is_ellipsis = item is Ellipsis
        expanded_items.extend(
            [slice(None)] * (len(array_shape) - indexed_ndim) if is_ellipsis else [item]
        )
    advanced_positions = [
        position
        for position in range(len(expanded_items))
        if is_advanced_index(expanded_items[position])
    ]
    # The advanced indices broadcast to `advanced_ndim` result axes, starting at `advanced_axis`.
    advanced_ndim: int = max(
        [getattr(expanded_items[position], "ndim", 0) for position in advanced_positions]
    )
    advanced_axis = 0 if has_separated_advanced_indices(items) else advanced_positions[0]
    result_ndim = len(expanded_items) - len(advanced_positions) + advanced_ndim
    coordinates: list[Array] = []
    basic_count = 0  # Counts the slices and new axes that the loop has processed.
    for item in expanded_items:
        if is_advanced_index(item):
            indices = make_range(backend, item, item + 1, like)[0] if type(item) is int else item
            stop_axis = advanced_axis + advanced_ndim
        else:
            basic_count += 1
            if item is None:
                continue
            axis_range: Any = range(array_shape[len(coordinates)])
            selected = axis_range[item]
            indices = make_range(backend, 0, len(selected), like) * selected.step + selected.start
            stop_axis = basic_count if basic_count <= advanced_axis else basic_count + advanced_ndim
        leading_shape = (1,) * (stop_axis - indices.ndim)
        shape = leading_shape + tuple(indices.shape) + (1,) * (result_ndim - stop_axis)
        coordinates.append(backend.transfer.to_same_device(backend.reshape(indices, shape), like))
    return tuple(coordinates)


def make_range(backend: Backend, start: int, stop: int, like: Array) -> Array:
    """Return `arange(start, stop)`, on the device of `like` if that device is an accelerator."""
    if backend.is_on_accelerator(like):
        return backend.xp.arange(start, stop, device=backend.get_native_device(like))
    return backend.xp.arange(start, stop)
