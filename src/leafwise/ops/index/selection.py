"""Resolves an index for a given shape, so that it selects the same elements in every library."""

from typing import Any, Final, final

import numpy as np

from ...aliases import Array, Shape
from ...backends.base import Backend
from ...backends.coordinates import has_separated_advanced_indices, make_coordinates
from ...backends.indices import Indices, create_out_of_range_error
from ...errors import LeafIndexError

FULL_SLICE: Final = slice(None)


@final
class Selection:
    """An index that is resolved for arrays whose shape starts with `source_lengths`.

    The result of the index is `array[items]` with `flipped_axes` reversed. Axes after
    `source_lengths` are unchanged.

    Attributes:
        items: Non-negative integers, slices with a positive step, None and index arrays.
        result_lengths: The lengths that replace `source_lengths` in the shape of the result.
        flipped_axes: The result axes that had a negative step, which torch does not support.
        has_extra_axis: Whether `array[items]` has an extra leading axis of length 1 to remove.
        block_axis: The first result axis that the index arrays produce.
        native_items: The cached result of `get_native_items` for `backend` and `device`.
    """

    def __init__(
        self,
        items: tuple[Any, ...],
        result_lengths: list[Any],
        flipped_axes: list[int],
        source_lengths: Shape,
    ) -> None:
        self.items = items
        self.result_lengths = result_lengths
        self.flipped_axes = flipped_axes
        self.source_lengths = source_lengths
        self.backend: Backend | None = None
        self.device: Any = None
        self.native_items = items
        self.has_extra_axis = False
        self.block_axis = 0

    def get_native_items(self, backend: Backend, array: Array) -> tuple[Any, ...]:
        """Return `items` with the index arrays in the library and on the device of `array`.

        The result is cached, because consecutive leaves are usually on the same device.
        """
        device = backend.get_device(array)
        if backend is not self.backend or (device is not self.device and device != self.device):
            self.native_items = backend.to_native_items(self.items, array)
            self.backend, self.device = backend, device
        return self.native_items

    def get_result_shape(self, leaf_shape: Shape) -> Shape:
        return (*self.result_lengths, *leaf_shape[len(self.source_lengths) :])

    def has_result_shape(self, leaf_shape: Shape, shape: Shape) -> bool:
        """Return `self.get_result_shape(leaf_shape) == shape`, without allocating a tuple."""
        lengths = self.result_lengths
        shift = len(self.source_lengths) - len(lengths)
        if len(shape) + shift != len(leaf_shape):
            return False
        for axis in range(len(shape)):
            length = lengths[axis] if axis < len(lengths) else leaf_shape[axis + shift]
            if length is not shape[axis] and length != shape[axis]:
                return False
        return True

    def is_empty(self, leaf_shape: Shape) -> bool:
        return any(not length for length in self.result_lengths) or any(
            not leaf_shape[axis] for axis in range(len(self.source_lengths), len(leaf_shape))
        )

    def is_valid_for(self, leaf_shape: Shape, needs_same_ndim: bool) -> bool:
        """Return whether this selection can be reused for an array of shape `leaf_shape`."""
        lengths = self.source_lengths
        if len(leaf_shape) < len(lengths) or (needs_same_ndim and len(leaf_shape) > len(lengths)):
            return False
        for axis in range(len(lengths)):
            if leaf_shape[axis] is not lengths[axis] and leaf_shape[axis] != lengths[axis]:
                return False
        return True


def select_by_axis(axis_items: list[Any], block_shape: Shape, shape: Shape) -> Selection:
    """Return the `Selection` that `axis_items` makes from an array of the given `shape`.

    Raise LeafIndexError if an index is out of range.

    Each integer, slice or `Indices` consumes one axis. All `Indices` must be adjacent, and must
    broadcast to `block_shape`.
    """
    ellipsis_ndim = len(shape)
    for item in axis_items:
        ellipsis_ndim -= item is not None and item is not Ellipsis
    if ellipsis_ndim < 0:
        raise make_too_many_indices_error(shape, len(shape) - ellipsis_ndim)
    items: list[Any] = []
    result_lengths: list[Any] = []
    flipped_axes: list[int] = []
    axis = block_axis = 0
    for item in axis_items:
        if item is None:
            items.append(None)
            result_lengths.append(1)
            continue
        if item is Ellipsis:
            items.extend([FULL_SLICE] * ellipsis_ndim)
            result_lengths.extend(shape[axis : axis + ellipsis_ndim])
            axis += ellipsis_ndim
            continue
        length = shape[axis]
        if type(item) is slice:
            indices = range(length)[item]
            if indices.step < 0 and len(indices) > 1:
                flipped_axes.append(len(result_lengths))
                indices = indices[::-1]
            result_lengths.append(len(indices))
            step = indices.step if len(indices) > 1 else 1
            if len(indices) == length:
                items.append(FULL_SLICE)
            else:
                items.append(slice(indices[0], indices[-1] + 1, step) if indices else slice(0, 0))
        elif isinstance(item, Indices):
            check_mask_length(item, shape, axis)
            item.check_bounds(length, axis)
            if item.device_array is not None:
                items.append(item.device_array)
            else:
                items.append(item.host if item.min_index >= 0 else item.host % length)
            block_axis = len(result_lengths) if len(block_shape) > 0 else block_axis
            result_lengths.extend(block_shape)
            block_shape = ()  # The index arrays broadcast together, so add their axes only once.
        elif -length <= item < length:
            items.append(item if item >= 0 else item + length)
        else:
            raise create_out_of_range_error(item, length, axis)
        axis += 1
    while len(items) > 1 and items[-1] is FULL_SLICE:
        items.pop()
    selection = Selection(tuple(items), result_lengths, flipped_axes, shape[:axis])
    selection.block_axis = block_axis
    return selection


def select_by_coordinates(items: tuple[Any, ...], axis_count: int, shape: Shape) -> Selection:
    """Resolve any index into one coordinate array for each of the first `axis_count` axes.

    NumPy applies `items` to the coordinate grids, so the result follows NumPy's rules exactly.
    """
    if axis_count > len(shape) or axis_count == 0:
        raise make_too_many_indices_error(shape, axis_count)
    lengths = tuple(shape[:axis_count])
    grids = np.indices(lengths, sparse=True)
    coordinates = [np.broadcast_to(grid, lengths)[items] for grid in grids]
    return Selection(tuple(coordinates), list(coordinates[0].shape), [], lengths)


@final
class DeviceIndexer:
    """Computes the selections for an index whose arrays are on an accelerator.

    The index arrays in `axis_items` are on the same device as `reference`.
    """

    def __init__(self, backend: Backend, axis_items: list[Any], reference: Array) -> None:
        if sum([item is Ellipsis for item in axis_items]) > 1:
            raise make_multiple_ellipses_error(axis_items)
        self.backend = backend
        self.axis_items = axis_items[:-1] if axis_items[-1] is Ellipsis else axis_items
        self.reference = reference
        shapes = [item.host.shape for item in axis_items if isinstance(item, Indices)]
        try:
            self.block_shape: Shape = np.broadcast_shapes(*shapes)
        except ValueError:
            raise LeafIndexError(
                f"the index arrays have shapes {shapes}, which do not broadcast together"
            ) from None
        # torch copies a 0-d index to the host, and orders the result axes differently from NumPy
        # when advanced indices are not adjacent. Explicit coordinates avoid both problems.
        self.needs_coordinates = () in shapes or has_separated_advanced_indices(tuple(axis_items))

    def compute_selection(self, shape: Shape) -> Selection:
        selection = select_by_axis(self.axis_items, self.block_shape, shape)
        if not self.needs_coordinates:
            return selection
        items = [
            item.device_array if isinstance(item, Indices) else item for item in self.axis_items
        ]
        coordinates = make_coordinates(self.backend, tuple(items), shape, self.reference)
        result_lengths = list(np.broadcast_shapes(*[tuple(array.shape) for array in coordinates]))
        if len(result_lengths) == 0:
            coordinates = tuple([array[None] for array in coordinates])
        selection = Selection(coordinates, result_lengths, [], selection.source_lengths)
        selection.has_extra_axis = len(result_lengths) == 0
        return selection


def check_mask_length(indices: Indices, shape: Shape, axis: int) -> None:
    """Raise LeafIndexError if `indices` come from a mask whose length is not `shape[axis]`."""
    if indices.mask_length >= 0 and indices.mask_length != shape[axis]:
        raise LeafIndexError(
            f"a mask of length {indices.mask_length} does not match axis {axis} of shape "
            f"{tuple(shape)}"
        )


def make_too_many_indices_error(shape: Shape, index_count: int = 0) -> LeafIndexError:
    """Return the error for an index that has more components than `shape` has axes.

    `index_count` is the number of indexed axes, or 0 if that number is unknown.
    """
    actual = f", got {index_count}" if index_count > 0 else ""
    return LeafIndexError(
        f"too many indices for shape {tuple(shape)}: expected at most {len(shape)}{actual}"
    )


def make_multiple_ellipses_error(items: Any) -> LeafIndexError:
    ellipsis_count = sum([item is Ellipsis for item in items])
    return LeafIndexError(f"an index can have only one ellipsis, got {ellipsis_count}")
