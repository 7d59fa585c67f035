"""The implementation of `lw.lerp` and `lw.lerp_inplace`: linear interpolation of two trees."""

import math
from functools import partial
from typing import Any, final

from ...aliases import Array, PyTree, Selector
from ...backends.base import Backend, is_same_shape, is_weight_nearer_to_end
from ...core.traced import TRACED
from ...core.values import is_number
from ...engine.arguments import is_scalar
from ...engine.buckets import are_all_finite
from ...engine.casting import cast_like_leaf
from ...engine.leaves import LeafVisitor, Leaves, materialize_iterator
from ...engine.roles import is_text_array
from ...engine.tiles import is_tileable, split_into_tiles
from ...engine.writes import WritePlan
from ...errors import LeafError
from ...packed.operands import collect_with_operand
from ...paths import format_value


class _LerpVisitor(LeafVisitor):
    """Interpolates from each leaf of `tree` to the corresponding leaf of `other`.

    A leaf of `tree` is called a start value, and a leaf of `other` is called an end value.
    """

    def __init__(
        self, tree: PyTree, other: PyTree, weight: Any, static: Selector, is_inplace: bool
    ) -> None:
        if not is_scalar(weight):
            raise TypeError(f"weight must be a number or a 0-d array, got {type(weight).__name__}")
        is_on_host = is_number(weight) or type(weight).__module__ == "numpy"
        self.weight = float(weight) if is_on_host else weight
        if is_number(other) or getattr(weight, "requires_grad", False):
            # Replacing None with `[]` makes the operation run on each leaf of a `Packed` instead
            # of on its buffers. Each leaf then gets a separate autograd graph.
            static = [] if static is None else static
        self.leaves, other = collect_with_operand(
            tree, materialize_iterator(other), static, is_inplace, can_cast=True
        )
        self.ends = self.leaves.match_tree(other, "other", is_merged=not is_inplace)

    def validate_end_value(self, index: int, backend: Backend, array: Array) -> Array:
        """Return leaf `index` of `other`, converted to the library, dtype and device of `array`.

        Raise LeafError if the shape of that leaf differs from `array.shape`.
        """
        if backend.supports_objects and array.dtype == object:
            raise LeafError(
                f"cannot interpolate an object array of shape {tuple(array.shape)}; convert the "
                "array to a numeric dtype"
            )
        end = cast_like_leaf(self.ends[index], backend, array)
        if not is_same_shape(end.shape, array.shape):
            message = f"expected shape {tuple(array.shape)}, got {tuple(end.shape)}"
            raise LeafError(message, None, "other")
        return end

    def interpolate_array(self, backend: Backend, start: Array, end: Array) -> Array:
        """Return the interpolated array, or a copy of `end` for an integer or bool dtype.

        Weight 0 returns an exact copy of `start` and weight 1 an exact copy of `end`, even if the
        other array is not finite.
        """
        weight = self.weight if backend.get_dtype(start).is_inexact() else 1.0
        if type(weight) is float and (weight == 0 or weight == 1):
            return backend.copy(end if weight else start)
        return cast_like_leaf(backend.lerp(start, end, weight), backend, start)

    def visit_array(self, index: int, backend: Backend, array: Array) -> Any:
        if is_text_array(backend, array):
            return array
        return self.interpolate_array(
            backend, array, self.validate_end_value(index, backend, array)
        )

    def visit_number(self, index: int, number: Any) -> Any:
        end, weight = self.ends[index], self.weight
        if not is_scalar(end):
            raise LeafError(f"expected a number, got {format_value(end)}", None, "other")
        if is_number(end) and (end == number or (isinstance(number, int) and isinstance(end, int))):
            return end
        if type(weight) is float and (weight == 0 or weight == 1):
            return end if weight else number
        return number + (end - (0 if abs(number) == math.inf else number)) * weight


def lerp(tree: PyTree, other: PyTree, weight: Any, static: Selector) -> PyTree:
    visitor = _LerpVisitor(tree, other, weight, static, is_inplace=False)
    return visitor.leaves.transform_tree(visitor)


@final
class _InPlaceLerpVisitor(LeafVisitor):
    """Plans the writes of `lerp_inplace`.

    The leaves at `direct_indices` are updated by the in-place kernel of their library.
    """

    def __init__(self, lerp: _LerpVisitor) -> None:
        self.lerp = lerp
        self.leaves: Leaves = lerp.leaves
        self.writes = WritePlan(lerp.leaves, lerp.ends, "lw.lerp")
        self.direct_indices: dict[Backend, list[int]] = {}
        weight = lerp.weight
        self.can_write_directly = type(weight) is float and weight not in (0, 1) and not TRACED
        if any(
            backend.memory.can_raise_after_write()
            for backend in self.leaves.get_distinct_backends()
        ):
            self.can_write_directly = False

    def visit_array(self, index: int, backend: Backend, array: Array) -> Any:
        if is_text_array(backend, array):
            return
        end = self.lerp.ends[index] = self.lerp.validate_end_value(index, backend, array)
        is_direct = self.can_write_directly and backend.has_views and backend.is_dense_local(array)
        is_direct = is_direct and self.writes.is_unaliased(index)
        dtype = backend.get_dtype(array)
        if (
            is_direct
            and dtype.is_inexact()
            and dtype.bits >= 16
            and not self.writes.is_sparse(index)
        ):
            self.direct_indices.setdefault(backend, []).append(index)
        else:
            self.writes.plan_update(index, partial(self.lerp.interpolate_array, backend), [end])

    def visit_number(self, index: int, number: Any) -> Any:
        self.writes.plan_overwrite(index, self.lerp.visit_number(index, number), None)

    def update_tree(self) -> PyTree:
        self.leaves.visit_leaves(self)
        for backend, indices in self.direct_indices.items():
            starts = [self.leaves.values[index] for index in indices]
            ends = [self.writes.copy_if_aliased(self.lerp.ends[index]) for index in indices]
            self.writes.defer_call(_lerp_arrays_inplace, backend, starts, ends, self.lerp.weight)
        return self.writes.commit()


def _lerp_arrays_inplace(
    backend: Backend, starts: list[Array], ends: list[Array], weight: float
) -> None:
    """Interpolate each array of `starts` toward the corresponding array of `ends`, in place.

    A large array is processed one tile at a time, so that each tile is still in the CPU cache after
    its finiteness check.
    """
    small_indices: list[int] = []
    for index in range(len(starts)):
        if is_tileable(backend, starts[index]):
            for start, end in split_into_tiles(backend, [starts[index], ends[index]]):
                _lerp_group_inplace(backend, [start], [end], weight)
        else:
            small_indices.append(index)
    if len(small_indices) > 0:
        _lerp_group_inplace(
            backend,
            [starts[index] for index in small_indices],
            [ends[index] for index in small_indices],
            weight,
        )


def _lerp_group_inplace(
    backend: Backend, starts: list[Array], ends: list[Array], weight: float
) -> None:
    """Interpolate `starts` toward `ends` with the library's in-place kernel.

    If that kernel would turn an infinity into NaN, compute out of place and copy into `starts`.
    """
    if are_all_finite(backend, ends if is_weight_nearer_to_end(weight) else starts):
        backend.lerp_inplace(starts, ends, weight)
    else:
        for start, end in zip(starts, ends, strict=True):
            backend.put(start, (...,), backend.lerp(start, end, weight))


def lerp_inplace(tree: PyTree, other: PyTree, weight: Any, static: Selector) -> PyTree:
    visitor = _LerpVisitor(tree, other, weight, static, is_inplace=True)
    update: Any = lambda: _InPlaceLerpVisitor(visitor).update_tree()
    for backend in visitor.leaves.get_distinct_backends():
        update = partial(backend.memory.call_without_autograd, update)
    return update()
