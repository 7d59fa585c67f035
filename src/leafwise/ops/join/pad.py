"""Padding for `stack` and `cat`, and the masks that distinguish data from padding.

Arrays that track gradients are padded without in-place writes, so that autograd works.
"""

import math
from typing import Any, Final, final

import numpy as np

from ...aliases import Array, Leaf, Shape
from ...backends.base import Backend, is_same_shape, normalize_axis
from ...backends.dtypes import OTHER
from ...backends.numpy.backend import NUMPY
from ...backends.registry import get_backend
from ...backends.sections import Sections
from ...core.nodes import ABSENT
from ...engine.casting import make_filled_array, validate_fill_value
from ...engine.scalars import make_length_mask, round_up_to_multiple
from ...engine.zipped_trees import get_first_present_value
from ...errors import LeafError
from .dtypes import promote_arrays
from .options import JoinOptions, Padding

# For inputs within these size limits, it is faster to concatenate the samples and gather the padded
# result than to write each sample separately.
_MAX_GATHER_ELEMENTS: Final = 1 << 18
_MAX_GATHER_ROWS: Final = 512


@final
class DeferredPaddedStack:
    """A padded stack whose output array has not been allocated yet.

    `rows` is a NumPy array with the concatenated rows of all samples. `mask` has the shape
    `(sample_count, padded_length)` and is true where the result holds one of `rows`. `value` fills
    the other positions.
    """

    def __init__(self, rows: Array, mask: Array, value: Any) -> None:
        self.rows = rows
        self.mask = mask
        self.value = value
        self.shape: Shape = (*mask.shape, *rows.shape[1:])

    def write_into(self, out: Array) -> None:
        out[...] = self.value
        out[self.mask] = self.rows


def replace_axis_length(shape: Shape, axis: int, length: Any) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def pad_axis(
    backend: Backend, array: Array, axis: int, pad_length: int, value: Any, pads_left: bool = False
) -> Array:
    """Return `array` extended along `axis` by `pad_length` entries of `value`."""
    pad_block = make_filled_array(
        backend, array, replace_axis_length(backend.get_shape(array), axis, pad_length), value
    )
    return backend.concat([pad_block, array] if pads_left else [array, pad_block], axis)


def _pad_to_shape(
    backend: Backend, array: Array, shape: Shape, skipped_axis: int, value: Any, pads_left: bool
) -> Array:
    """Return `array` padded to `shape` along every axis except `skipped_axis`."""
    for axis, length in enumerate(backend.get_shape(array)):
        if axis != skipped_axis and length < shape[axis]:
            array = pad_axis(backend, array, axis, shape[axis] - length, value, pads_left)
    return array


def _write_into_padded_array(
    backend: Backend,
    group: list[Array],
    shape: Shape,
    axis: int,
    positions: Any,
    value: Any,
    pads_left: bool,
) -> Array:
    """Allocate an array of `shape`, fill it with `value`, and copy the arrays of `group` into it.

    `positions[i]` is the index or slice along `axis` that receives `group[i]`. All arrays must have
    the same dtype. Return the new array, or None if the arrays do not support in-place writes.
    """
    dtype, converter = backend.get_dtype(group[0]), backend.transfer.get_host_converter(group)
    if dtype.category == OTHER or (converter is None and not backend.memory.can_stack_into(group)):
        return None
    fill = validate_fill_value(backend, group[0], value)
    out = backend.full(group[0], shape, fill) if converter is None else converter.full(shape, fill)
    for array, position in zip(group, positions, strict=True):
        lengths = list(array.shape)
        if type(position) is int:
            lengths.insert(axis, 1)
        key = [
            slice(shape[i] - length, None) if pads_left else slice(length)
            for i, length in enumerate(lengths)
        ]
        key[axis] = position
        out[tuple(key)] = array if converter is None else backend.transfer.to_numpy(array)
    return out if converter is None else converter.from_numpy(out)


def compute_max_shape(shapes: list[Any]) -> Shape:
    """Return the maximum length of each axis over `shapes`, skipping entries that are None."""
    first: Shape = next(shape for shape in shapes if shape is not None)
    lengths: list[int] = list(first)
    for tree_index in range(len(shapes)):
        if shapes[tree_index] is not None:
            shape: Shape = shapes[tree_index]
            if len(shape) != len(lengths):
                message = f"expected {len(lengths)} dimensions, got shape {tuple(shape)}"
                raise LeafError(f"{message}; padding does not add axes", None, f"tree {tree_index}")
            for axis in range(len(lengths)):
                length: int = shape[axis]
                lengths[axis] = max(lengths[axis], length)
    return tuple(lengths)


def compute_padded_shape(shapes: list[Any], padding: Padding, concat_axis: int = -1) -> Shape:
    """Return the shape to which arrays of `shapes` are padded.

    Each axis has its maximum length over `shapes`, rounded up to a multiple from
    `padding.multiples`. The multiples apply, in order, to the axes other than `concat_axis`.
    """
    shape = compute_max_shape(shapes)
    if len(padding.multiples) == 0:
        return shape
    axes = [axis for axis in range(len(shape)) if axis != concat_axis]
    varying_axes = [
        index
        for index, axis in enumerate(axes)
        if any(
            array_shape is not None and array_shape[axis] != shape[axis] for array_shape in shapes
        )
    ]
    padding.check_multiples(len(axes), varying_axes)
    for axis, multiple in zip(axes, padding.multiples, strict=False):
        shape = replace_axis_length(shape, axis, round_up_to_multiple(shape[axis], multiple))
    return shape


def create_fill_array(backend: Backend, like: Array, shape: Shape, padding: Padding) -> Array:
    """Return an array of `shape` that contains only the fill value of `padding`.

    The array replaces a leaf that is missing from one tree.
    """
    # For datetimes, NaN becomes NaT, whereas 0 would become the valid date 1970-01-01.
    default = math.nan if getattr(like.dtype, "kind", "") == "M" else 0
    return make_filled_array(
        backend, like, shape, default if padding.fill is None else padding.fill
    )


def stack_padded(
    backend: Backend, group: list[Array], dim: int, padding: Padding, options: JoinOptions
) -> Array:
    """Stack `group` along `dim`, filling in `ABSENT` entries and padding the other arrays.

    Raise LeafError if the shapes differ and `padding.value` is None. The result is a
    `DeferredPaddedStack` if `options.min_deferred_bytes` allows deferring it.
    """
    shapes = [None if array is ABSENT else backend.get_shape(array) for array in group]
    shape = compute_padded_shape(shapes, padding)
    value, pads_left = padding.value, padding.pads_left
    axis = normalize_axis(dim, len(shape) + 1)
    group = promote_arrays(backend, group)
    like = get_first_present_value(group)
    fill_array = None
    needs_padding = needs_inner_padding = False
    for tree_index in range(len(group)):
        array_shape = shapes[tree_index]
        if array_shape is None:
            if fill_array is None:
                fill_array = create_fill_array(backend, like, shape, padding)
            group[tree_index] = fill_array
        elif not is_same_shape(array_shape, like.shape if value is None else shape):
            if value is None:
                raise create_shape_error(like, group[tree_index], tree_index)
            needs_padding = True
            needs_inner_padding = (
                needs_inner_padding or axis > 0 or not is_same_shape(array_shape, shape, 1)
            )
    if not needs_padding:
        return backend.stack(group, axis)
    can_gather = not needs_inner_padding and bool(shape[0] <= _MAX_GATHER_ROWS)
    if (
        not can_gather
        or not backend.has_views
        or len(group) * math.prod(shape) > _MAX_GATHER_ELEMENTS
    ):
        result_shape = (*shape[:axis], len(group), *shape[axis:])
        out = _write_into_padded_array(
            backend, group, result_shape, axis, range(len(group)), value, pads_left
        )
        if out is not None:
            return out
    if not can_gather:
        return backend.stack(
            [_pad_to_shape(backend, x, shape, -1, value, pads_left) for x in group], axis
        )
    lengths = [shape[0] if array_shape is None else array_shape[0] for array_shape in shapes]
    if _can_defer_padding(backend, like, len(group) * math.prod(shape), options):
        joined = backend.concat(group, 0)
        if backend.memory.can_stack_into([joined]):  # Autograd, for example, makes this false.
            mask = options.get_row_mask(lengths, shape[0], pads_left)
            fill = validate_fill_value(backend, like, value)
            return DeferredPaddedStack(backend.transfer.to_numpy(joined), mask, fill)
    row_indices = options.get_row_indices(lengths, shape[0], pads_left)
    pad_row = make_filled_array(backend, like, replace_axis_length(shape, 0, 1), value)
    joined = backend.concat([*group, pad_row], 0)
    return backend.reshape(backend.take(joined, row_indices, 0), (len(group), *shape))


def _can_defer_padding(
    backend: Backend, like: Array, element_count: Any, options: JoinOptions
) -> bool:
    """Return whether the padded result can be computed later, as a `DeferredPaddedStack`.

    The result must have at least `options.min_deferred_bytes` bytes, and must be writable through
    NumPy.
    """
    if options.min_deferred_bytes < 0 or not backend.has_views:
        return False
    dtype = backend.get_dtype(like)
    if (
        dtype.category == OTHER
        or dtype.is_extension_dtype()
        or str(backend.get_device(like)) != "cpu"
    ):
        return False
    return bool(element_count * dtype.get_itemsize() >= options.min_deferred_bytes)


def create_shape_error(first: Array, other: Array, tree_index: int) -> LeafError:
    """Return the error for an array `other` whose shape differs from the shape of `first`."""
    message = f"expected shape {tuple(first.shape)}, got {tuple(other.shape)}"
    return LeafError(
        f"{message}; pass pad= to pad the leaves to one shape", None, f"tree {tree_index}"
    )


def concat_padded(backend: Backend, group: list[Array], dim: int, padding: Padding) -> Array:
    """Concatenate `group` along `dim`, padding all other axes to a common length."""
    shapes = [backend.get_shape(array) for array in group]
    axis = normalize_axis(dim, len(shapes[0]))
    shape = compute_padded_shape(shapes, padding, axis)
    value, pads_left = padding.value, padding.pads_left
    group = promote_arrays(backend, group)
    if any(
        replace_axis_length(array_shape, axis, 0) != replace_axis_length(shape, axis, 0)
        for array_shape in shapes
    ):
        sections = Sections([array_shape[axis] for array_shape in shapes])
        result_shape = replace_axis_length(shape, axis, sum(sections.sizes))
        out = _write_into_padded_array(
            backend, group, result_shape, axis, sections.get_slices(), value, pads_left
        )
        if out is not None:
            return out
    return backend.concat(
        [_pad_to_shape(backend, x, shape, axis, value, pads_left) for x in group], dim
    )


def create_stack_mask(shapes: list[Any], dim: int, padding: Padding) -> Any:
    """Return a NumPy mask for a stack of arrays of `shapes`: true for data, false for padding."""
    shape = compute_padded_shape(shapes, padding)
    tree_count = len(shapes)
    axis = normalize_axis(dim, len(shape) + 1)
    mask = np.empty((*shape[:axis], tree_count, *shape[axis:]), bool)
    rows = np.moveaxis(mask, axis, 0) if axis > 0 else mask
    unit_shape = (1,) * len(shape)
    is_present = np.array([array_shape is not None for array_shape in shapes])
    rows[...] = is_present.reshape(tree_count, *unit_shape)
    for sample_axis, width in enumerate(shape):
        lengths = [
            width if array_shape is None else array_shape[sample_axis] for array_shape in shapes
        ]
        if min(lengths) < width:
            length_mask = make_length_mask(lengths, width, padding.pads_left)
            rows &= length_mask.reshape(
                tree_count, *replace_axis_length(unit_shape, sample_axis, width)
            )
    return mask


def create_static_mask(leaf: Leaf) -> Any:
    """Return the all-true mask of a static leaf, which is never padded."""
    return np.ones(() if get_backend(leaf) is None else leaf.shape, bool)


def create_concat_mask(
    shapes: list[Shape], is_present: list[bool], dim: int, padding: Padding
) -> Any:
    """Return a NumPy mask for a concatenation: true for data, false for padding and filled rows."""
    axis = normalize_axis(dim, len(shapes[0]))
    masks = [np.full(shape, flag) for shape, flag in zip(shapes, is_present, strict=True)]
    return concat_padded(NUMPY, masks, axis, padding.replace_value(False))
