"""Converts the other operand of an operation to the layout of a `Packed`.

An operation on two trees with one layout makes one call per buffer instead of one per leaf.
"""

import math
from typing import Any, Final

from ..aliases import Array, Leaf, PyTree, Selector, Shape
from ..backends.base import Backend, has_same_device, has_same_dtype
from ..backends.numpy.backend import NUMPY, concat_bytes
from ..backends.registry import get_backend
from ..core.kinds import is_node
from ..core.match import MATCH_SUBTREES, TreeMatcher
from ..core.values import is_number
from ..engine.casting import cast_like_leaf
from ..engine.leaves import Leaves, collect_leaves
from ..errors import TreeError
from .scalar_rows import join_scalars
from .state import PackedState, assemble_packed, sync_buffers

# Above this element count, packing an operand takes longer than the per-leaf calls that it avoids.
_MAX_OPERAND_ELEMENTS: Final = 1 << 18


def match_to_buffers(tree: PyTree, other: PyTree, can_cast: bool = False) -> PyTree:
    """Return `other` in a form that can be combined with the buffers of `tree`.

    Return None if an operation on the buffers could give a different result than on the leaves.
    `can_cast` allows casting `other` to the dtypes of the leaves, as a write would do anyway.
    """
    if is_number(other):
        return other
    if not isinstance(tree, PackedState) or other is None:
        return None
    buffers = sync_buffers(tree)._parts[: tree._layout.buffer_count]
    if isinstance(other, PackedState):
        parts = join_scalars(tree._layout, sync_buffers(other)._layout, other._parts)
        other = other if parts is None else assemble_packed(type(other), tree._layout, parts)
    if isinstance(other, PackedState) and other._layout.equals(tree._layout):
        is_compatible = all(
            _has_same_promotion(buffers[index], other._parts[index])
            for index in range(len(buffers))
        )
        return other if is_compatible else None
    if is_node(other):
        return _pack_like(tree, other, can_cast) if len(buffers) > 0 else None
    if get_backend(other) is None or other.ndim > 0 or getattr(other, "requires_grad", False):
        return None
    is_compatible = all(buffer.ndim > 1 or buffer.dtype == other.dtype for buffer in buffers)
    return other if is_compatible else None


def _has_same_promotion(buffer: Array, other: Array) -> bool:
    """Return whether `buffer` and `other` promote to the same dtype as their leaves do.

    The dtypes can differ, because torch has a separate promotion rule for 0-d tensors, and a 1-d
    buffer may hold 0-d leaves.
    """
    return has_same_dtype(buffer, other) or bool((buffer.ndim > 1) == (other.ndim > 1))


def _pack_like(packed: PackedState, tree: PyTree, can_cast: bool) -> PyTree:
    """Return `tree` in the layout of `packed`, or None if `tree` does not match that layout.

    If the result is None, the caller loops over the leaves, and that loop reports any error.
    """
    layout = packed._layout
    matcher = TreeMatcher(layout.nodes, MATCH_SUBTREES)
    matcher.is_read_only = True
    parts: list[Any] = []
    try:
        matcher.match_tree(tree, "")
        for part_index, leaf_indices in enumerate(layout.leaf_indices):
            values = [matcher.matched[index] for index in leaf_indices]
            if part_index >= layout.buffer_count:
                parts.append(values[0])
                continue
            buffer = packed._parts[part_index]
            shapes = [layout.shapes[index] for index in leaf_indices]
            part = _build_buffer_like(buffer, values, shapes, can_cast)
            parts.append(part)
            if part is None or not _has_same_promotion(buffer, part) or part.ndim != parts[0].ndim:
                return None
    except TreeError:
        return None
    return assemble_packed(type(packed), layout, parts)


def _build_buffer_like(
    buffer: Array, values: list[Leaf], shapes: list[Shape], can_cast: bool
) -> Array:
    """Concatenate `values` into a buffer that has the same layout as `buffer`.

    `values[i]` must have the shape `(*batch_shape, *shapes[i])`, with one `batch_shape` for all
    values. Return None if the values do not match `buffer`, require gradients, or are too large to
    copy.
    """
    backend: Backend = get_backend(buffer) or NUMPY
    array_class, dtype = type(buffer), buffer.dtype
    batch_shape: Any = None
    for index in range(len(values)):
        value = values[index]
        if type(value) is not array_class or (value.dtype is not dtype and value.dtype != dtype):
            is_compatible = get_backend(value) is backend and (
                value.dtype is dtype or value.dtype == dtype
            )
            if not is_compatible:
                if not can_cast or not (is_number(value) or _is_small_array(value)):
                    return None
                value = values[index] = cast_like_leaf(value, backend, buffer, is_stored=True)
        shape: Shape = value.shape
        batch_ndim = len(shape) - len(shapes[index])
        if batch_shape is None:
            batch_shape = tuple(shape[: max(batch_ndim, 0)])
            if (
                len(batch_shape) > 0
                and math.prod(batch_shape) * buffer.shape[-1] > _MAX_OPERAND_ELEMENTS
            ):
                return None
        if batch_ndim != len(batch_shape) or shape != (
            shapes[index] if batch_ndim == 0 else batch_shape + shapes[index]
        ):
            return None
        if backend is not NUMPY and (
            getattr(value, "requires_grad", False)
            or not _is_dense_on_same_device(backend, value, buffer)
        ):
            return None
    if buffer.shape[-1] > _MAX_OPERAND_ELEMENTS:
        return None
    if backend is NUMPY and len(batch_shape) == 0:
        return concat_bytes(values, dtype)
    return backend.ravel_and_concat(values, batch_shape)


def _is_small_array(value: Leaf) -> bool:
    backend = get_backend(value)
    return backend is not None and backend.get_size(value) <= _MAX_OPERAND_ELEMENTS


def _is_dense_on_same_device(backend: Backend, value: Array, buffer: Array) -> bool:
    """Return whether `value` is dense and on the device of `buffer`. A tracer has no device."""
    is_trace_local = backend.memory.is_trace_local
    return backend.is_dense_local(value) and (
        has_same_device(backend, value, buffer) or is_trace_local(value) or is_trace_local(buffer)
    )


def has_uniform_batch_ndim(trees: list[PyTree]) -> bool:
    """Return whether every `Packed` in `trees` has the same number of batch axes."""
    packed_trees = [tree for tree in trees if isinstance(tree, PackedState)]
    return len({tree._layout.get_batch_ndim(tree._parts) for tree in packed_trees}) <= 1


def collect_with_operand(
    tree: PyTree, other: PyTree, static: Selector, is_inplace: bool, can_cast: bool = False
) -> tuple[Leaves, PyTree]:
    """Flatten `tree` for an operation with `other`, and return the flat tree and the operand.

    If `other` can be packed in the layout of `tree`, return the parts of `tree` and the packed
    `other`. Otherwise return the leaves of `tree` and the unchanged `other`.
    """
    matched = match_to_buffers(tree, other, can_cast) if static is None else None
    leaves = collect_leaves(tree, static, -1 if matched is None else 0, None, is_inplace)
    return leaves, other if matched is None or leaves.has_unpacked else matched


def collect_with_matching_tree(
    tree: PyTree, other: PyTree, static: Selector
) -> tuple[Leaves, PyTree]:
    """Flatten `tree` for an operation that only reads `other`, a tree of the same structure.

    The result is as in `collect_with_operand`. The packed buffers of `tree` are used only if
    `other` is already packed.
    """
    if isinstance(other, PackedState):
        return collect_with_operand(tree, other, static, is_inplace=False)
    return collect_leaves(tree, static), other
