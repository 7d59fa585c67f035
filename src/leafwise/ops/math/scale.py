"""The implementation of `lw.scale_rows`, which multiplies each row by its weight."""

from typing import Any, final

from ...aliases import Array, Column, PyTree, Selector, Shape
from ...backends.base import Backend
from ...backends.dtypes import COMPLEX
from ...backends.numpy.backend import NUMPY
from ...backends.registry import get_backend
from ...engine.casting import (
    align_leading_axes,
    check_lossless_cast,
    convert_to_backend,
    list_to_numpy,
)
from ...engine.column_items import rebuild_column
from ...engine.leaves import LeafVisitor, collect_leaves
from ...engine.roles import (
    HAS_ARRAYS,
    HAS_NUMBERS,
    HAS_NUMPY_SCALARS,
    HAS_UNKNOWNS,
    is_text_array,
    scan_contents,
)
from ...engine.rows import check_column_lengths, collect_row_leaves
from ...errors import LeafError
from ...paths import format_value


def scale_rows(tree: PyTree, weights: Any, static: Selector) -> PyTree:
    is_sequence = isinstance(weights, (list, tuple))
    array = list_to_numpy(list(weights)) if is_sequence else weights
    backend = get_backend(array)
    if backend is None or not backend.is_numeric(array):
        raise TypeError(
            f"weights must be an array or a list of numbers, got {format_value(weights)}"
        )
    while array.ndim > 1 and array.shape[-1] == 1:
        array = backend.reshape(array, tuple(array.shape)[:-1])
    if array.ndim == 0:
        return collect_leaves(tree, static, 0).transform_tree(
            _ScaleVisitor(backend, array, is_sequence)
        )
    leaves = collect_row_leaves(tree, static, array.ndim)
    check_column_lengths(leaves)
    return leaves.transform_tree(_ScaleVisitor(backend, array, is_sequence))


@final
class _ScaleVisitor(LeafVisitor):
    """Multiplies each leaf by `weights`.

    If `weights` came from a list (`is_weak` is true) or from another library than the leaf, it is
    cast to the float dtype of the leaf, as a Python number would be.
    """

    def __init__(self, backend: Backend, weights: Array, is_weak: bool) -> None:
        self.backend = backend
        self.weights = weights
        self.shape = backend.get_shape(weights)
        self.is_weak = is_weak
        self.converted_weights: dict[Any, Array] = {}

    def _check_shape(self, shape: Shape) -> None:
        for axis in range(len(self.shape)):
            length = self.shape[axis]
            if (axis >= len(shape) or shape[axis] != length) and (length != 1 or len(shape) == 0):
                raise LeafError(
                    f"expected a shape that starts with the shape of weights, {tuple(self.shape)}, "
                    f"got {tuple(shape)}; exclude this leaf with static="
                )

    def _convert_weights(self, backend: Backend, like: Array) -> Array:
        """Return the weights as an array of `backend`, on the same device as the array `like`."""
        source_backend, weights = self.backend, self.weights
        if source_backend.name == backend.name and not self.is_weak:
            return backend.transfer.to_same_device(weights, like)
        if source_backend.is_tracking_gradients(weights) or source_backend.is_traced(weights):
            raise LeafError(
                f"cannot convert weights to {backend.name}, because they "
                + ("are traced" if source_backend.is_traced(weights) else "require gradients")
                + f" in {source_backend.name}; pass weights as a {backend.name} array"
            )
        dtype, category = backend.get_dtype(like), source_backend.get_dtype(weights).category
        if not dtype.is_inexact() or category == COMPLEX:
            dtype = backend.get_default_dtype(category)
        check_lossless_cast(source_backend, weights, dtype)
        return convert_to_backend(backend, source_backend, weights, dtype, like)

    def visit_array(self, index: int, backend: Backend, array: Array) -> Any:
        if is_text_array(backend, array):
            return array
        shape = backend.get_shape(array)
        self._check_shape(shape)
        key = (backend.name, backend.get_dtype(array).name, len(shape), backend.get_device(array))
        weights = self.converted_weights.get(key)
        if weights is None:
            weights = align_leading_axes(
                backend, self._convert_weights(backend, array), array, "weights"
            )
            self.converted_weights[key] = weights
        return array * weights

    def visit_number(self, index: int, number: Any) -> Any:
        self._check_shape(())
        product = self.weights * number
        if self.backend.is_tracking_gradients(product) or self.backend.is_traced(product):
            return product
        return self.backend.transfer.to_builtin_numpy(product).item()

    def visit_column(self, index: int, column: Column) -> Any:
        """Scale each item of `column` as a separate tree, with the matching row of the weights."""
        non_constant_flags = HAS_ARRAYS | HAS_NUMBERS | HAS_NUMPY_SCALARS | HAS_UNKNOWNS
        if scan_contents(column) & non_constant_flags == 0:
            return column
        self._check_shape((len(column), *self.shape[1:]))
        backend = self.backend
        weight_rows = list(backend.unstack(self.weights, 0))
        items: list[Any] = []
        for row_index in range(len(column)):
            visitor = _ScaleVisitor(
                get_backend(weight_rows[0]) or NUMPY,
                weight_rows[row_index % len(weight_rows)],
                self.is_weak,
            )
            # Keep the class of the column, because objects of unknown types are accepted only
            # inside `Rows`.
            item = rebuild_column(column, [column[row_index]])
            try:
                leaves = (
                    collect_leaves(item)
                    if len(visitor.shape) == 0
                    else collect_row_leaves(column[row_index])
                )
                scaled = leaves.transform_tree(visitor)
            except LeafError as error:
                raise LeafError(f"item {row_index}: {error.args[0]}") from None
            items.append(scaled[0] if len(visitor.shape) == 0 else scaled)
        return rebuild_column(column, items)
