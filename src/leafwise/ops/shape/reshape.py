"""Implements `reshape`, `squeeze`, `unsqueeze` and `swapaxes`."""

from collections.abc import Callable
from typing import Any, final

from ...aliases import Array, Column, PyTree, Selector, Shape
from ...backends.base import Backend, normalize_axis
from ...backends.numpy.backend import NUMPY
from ...engine.arguments import (
    count_axes_spanned,
    is_uniform_argument,
    to_integer,
    to_integer_tuple,
)
from ...engine.column_items import column_from_object_array, column_to_object_array
from ...engine.leaves import LeafVisitor
from ...engine.rows import check_column_depths, collect_row_leaves
from ...errors import LeafError


class _ShapeVisitor(LeafVisitor):
    """The base class of the shape operations. `arguments` has the parsed argument for each leaf.

    A column is converted to an object array, transformed by `visit_array`, and converted back.
    """

    def __init__(self) -> None:
        self.arguments: list[Any] = []

    def apply_to_tree(
        self, tree: PyTree, argument: Any, name: str, parse: Callable[[Any], Any], static: Selector
    ) -> PyTree:
        axes = self.count_affected_axes(parse(argument)) if is_uniform_argument(argument) else -1
        leaves = collect_row_leaves(tree, static, axes)
        self.arguments = leaves.broadcast_argument(argument, name, parse)
        return leaves.transform_tree(self)

    def count_affected_axes(self, argument: Any) -> int:
        """Return the number of leading axes that the operation affects, or -1 for all axes."""
        raise NotImplementedError

    def visit_column(self, index: int, column: Column) -> Any:
        objects = column_to_object_array(column, self.count_affected_axes(self.arguments[index]))
        return column_from_object_array(column, self.visit_array(index, NUMPY, objects))


@final
class _ReshapeVisitor(_ShapeVisitor):
    def __init__(self, batch_ndim: int) -> None:
        super().__init__()
        self.batch_ndim = batch_ndim

    def count_affected_axes(self, argument: Any) -> int:
        return self.batch_ndim

    def visit_array(self, index: int, backend: Backend, array: Array) -> Array:
        shape = backend.get_shape(array)
        axis_count = len(shape) if self.batch_ndim < 0 else self.batch_ndim
        if axis_count > len(shape):
            raise LeafError(f"shape {tuple(shape)} has fewer axes than batch_ndim={axis_count}")
        lengths = _resolve_lengths(self.arguments[index], shape, axis_count)
        for axis in range(axis_count, len(shape)):
            lengths.append(shape[axis])
        return backend.reshape(array, tuple(lengths))


def reshape(tree: PyTree, shape: Any, batch_ndim: int, static: Selector) -> PyTree:
    """Reshape the first `batch_ndim` axes of each leaf, or all axes if `batch_ndim` is negative."""
    visitor = _ReshapeVisitor(batch_ndim)
    return visitor.apply_to_tree(tree, shape, "the shape", to_integer_tuple, static)


def _resolve_lengths(new_shape: Shape, old_shape: Shape, axis_count: int) -> list[Any]:
    """Return `new_shape`, with a length of -1 replaced by the inferred length.

    The result must have the same number of elements as `old_shape[:axis_count]`.
    """
    size, known_size, inferred_axis = 1, 1, -1
    for axis in range(axis_count):
        size *= old_shape[axis]
    lengths: list[Any] = []
    for item in new_shape:
        length: int = item
        if length >= 0:
            known_size *= length
        elif length == -1 and inferred_axis < 0:
            inferred_axis = len(lengths)
        else:
            raise LeafError(
                "the new shape must have at most one -1 and no other negative length, got "
                f"{new_shape}"
            )
        lengths.append(item)
    if inferred_axis >= 0 and known_size > 0 and size % known_size == 0:
        lengths[inferred_axis] = size // known_size
    elif inferred_axis >= 0 or known_size != size:
        raise LeafError(f"cannot reshape {tuple(old_shape[:axis_count])} to {new_shape}")
    return lengths


@final
class _SqueezeVisitor(_ShapeVisitor):
    def count_affected_axes(self, argument: Any) -> int:
        return count_axes_spanned(argument or ())

    def visit_array(self, index: int, backend: Backend, array: Array) -> Array:
        shape, dims = backend.get_shape(array), self.arguments[index]
        if dims is None and not any(length == 1 for length in shape):
            return array
        axes = None if dims is None else [normalize_axis(dim, max(len(shape), 1)) for dim in dims]
        lengths = [
            shape[axis]
            for axis in range(len(shape))
            if shape[axis] != 1 or (axes is not None and axis not in axes)
        ]
        return array if len(lengths) == len(shape) else backend.reshape(array, tuple(lengths))


def squeeze(tree: PyTree, dim: Any, static: Selector) -> PyTree:
    return _SqueezeVisitor().apply_to_tree(tree, dim, "dim", _to_optional_integer_tuple, static)


def _to_optional_integer_tuple(value: Any) -> Any:
    return None if value is None else to_integer_tuple(value)


@final
class _UnsqueezeVisitor(_ShapeVisitor):
    def count_affected_axes(self, argument: Any) -> int:
        return max(int(argument), -1)

    def visit_array(self, index: int, backend: Backend, array: Array) -> Array:
        return backend.unsqueeze(array, self.arguments[index])


def unsqueeze(tree: PyTree, dim: Any, static: Selector) -> PyTree:
    return _UnsqueezeVisitor().apply_to_tree(tree, dim, "dim", to_integer, static)


@final
class _SwapaxesVisitor(_ShapeVisitor):
    def count_affected_axes(self, argument: Any) -> int:
        return count_axes_spanned(argument)

    def visit_array(self, index: int, backend: Backend, array: Array) -> Array:
        (first, second), ndim = self.arguments[index], array.ndim
        return backend.swapaxes(array, normalize_axis(first, ndim), normalize_axis(second, ndim))


def swapaxes(tree: PyTree, first: int, second: int, static: Selector) -> PyTree:
    visitor = _SwapaxesVisitor()
    leaves = collect_row_leaves(tree, static, count_axes_spanned((first, second)))
    if min(first, second) < 0:
        check_column_depths(leaves)
    visitor.arguments = [(first, second)] * len(leaves.values)
    return leaves.transform_tree(visitor)
