"""Forwards a NumPy or torch function, method or attribute to each array of a tree."""

from collections.abc import Callable
from functools import partial
from typing import Any, Final

import numpy as np

from ...aliases import Array, Column, Leaf, PyTree
from ...backends.base import Backend
from ...backends.numpy.backend import NUMPY
from ...backends.registry import get_backend
from ...core.build import build_tree
from ...core.flatten import flatten_tree
from ...core.nodes import READ_ONLY_LEAVES
from ...core.traced import call_as_constant
from ...engine.column_items import column_from_object_array, column_to_object_array
from ...engine.leaves import LeafVisitor, classify_leaves
from ...engine.roles import is_text_array
from ...engine.rows import check_no_outer_product
from ...engine.streams import is_stream_pool_active, run_on_streams
from ...errors import LeafError
from ..convert.ravel import ravel
from ..reduce.along_axes import array_to_column, column_to_array
from .function_categories import (
    ELEMENTWISE,
    MASKED_ELEMENTWISE,
    MOVES_ROWS,
    PRESERVES_ROWS,
    REDUCTION,
    UNCLASSIFIED,
    classify_function,
)
from .library_call import LibraryCall

_generic: Final[Any] = np.generic
# These functions return one index array per axis, so the tuple length differs between leaves.
_INDEX_TUPLE_NAMES: Final = ("nonzero", "where")


class ForwardVisitor(LeafVisitor):
    """Calls the function of a `LibraryCall` on each leaf."""

    def __init__(self, call: LibraryCall, is_inplace: bool = False) -> None:
        self.call = call
        self.function = call.function
        self.leaves, self.operands = call.collect_operands(is_inplace)
        # Maps a leaf index to the result for that leaf, if the result is a tuple or list of arrays.
        self.sequence_results: dict[int, Any] = {}

    def should_keep_error_class(self) -> bool:
        return True

    def call_on_leaf(self, index: int, leaf: Leaf) -> Any:
        """Call the function for the leaf at `index`.

        In the arguments, the first tree is replaced by `leaf`, and each other tree is replaced by
        its leaf at `index`.
        """
        if self.call.flat_arguments is None and len(self.operands) == 1:
            result = self.function(leaf)
        else:
            args, kwargs = self.build_arguments(index, leaf)
            result = self.function(*args, **kwargs)
        if isinstance(result, (tuple, list)) and len(result) > 0 and all(map(get_backend, result)):
            self.sequence_results[index] = result
        return result

    def build_arguments(self, index: int, leaf: Leaf) -> Any:
        return self.call.build_arguments([leaf, *[values[index] for values in self.operands[1:]]])

    def should_pass_through(self, backend: Backend, array: Array) -> bool:
        if self.call.category == PRESERVES_ROWS:
            return backend.supports_objects and not backend.is_numeric(array)
        return is_text_array(backend, array)

    def visit_array(self, index: int, backend: Backend, array: Array) -> Any:
        if (
            self.call.category == MOVES_ROWS
            and backend.supports_objects
            and not backend.is_numeric(array)
        ):
            return self._forward_to_object_array(index, array, lambda objects: objects)
        if self.should_pass_through(backend, array):
            return array
        if not self.is_foreign_scalar(array):
            return self.call_on_leaf(index, array)
        result = self.visit_number(index, array.item())
        return np.array(result, array.dtype if type(result) is type(array.item()) else None)[()]

    def is_foreign_scalar(self, array: Array) -> bool:
        """Return whether `array` is a NumPy scalar and the function is from another library."""
        return isinstance(array, _generic) and self.call.resolve_backend(self.leaves) is not NUMPY

    def visit_number(self, index: int, number: Any) -> Any:
        if self.call.category != ELEMENTWISE and self.call.category != MASKED_ELEMENTWISE:
            return number
        result = self.call_on_leaf(index, self.call.to_library_array(number, self.leaves))
        check_no_outer_product(self.leaves, index, result)
        is_scalar = get_backend(result) is not None and result.ndim == 0
        return (
            result.item() if is_scalar and not getattr(result, "requires_grad", False) else result
        )

    def visit_column(self, index: int, column: Column) -> Any:
        if self.call.category == REDUCTION:
            numbers = column_to_array(column)
            if numbers is None:
                return column
            result = self.call_on_leaf(index, self.call.to_library_array(numbers, self.leaves))
            return _map_result(result, partial(array_to_column, column))
        return self._forward_to_object_array(
            index,
            column_to_object_array(column, self.call.count_axes_used()),
            partial(column_from_object_array, column),
        )

    def _forward_to_object_array(
        self, index: int, objects: Array, restore: Callable[[Array], Leaf]
    ) -> Any:
        """Apply a function that reorders or selects rows to the object array `objects`.

        The function is called on an array of flat indices into `objects`, and the items are
        gathered at the resulting indices.
        `restore` converts each gathered object array to the type of the original leaf.
        """
        indices = self.call.to_library_array(
            np.arange(objects.size).reshape(objects.shape), self.leaves
        )
        items = objects.reshape(-1)
        return _map_result(
            self.call_on_leaf(index, indices),
            lambda moved_indices: restore(items[_to_numpy(moved_indices), ...]),
        )

    def transform_tree(self, function: Any) -> Any:
        """Return the tree of results, or a sequence of trees if `function` returns sequences."""
        self.function = function
        leaves = self.leaves
        results = leaves.visit_leaves(self)
        if len(self.sequence_results) == 0 or self.call.name in _INDEX_TUPLE_NAMES:
            return leaves.build_tree(results)
        first = next(iter(self.sequence_results.values()))
        for index, sequence in self.sequence_results.items():
            if len(sequence) != len(first):
                message = (
                    f"the function returned {len(sequence)} arrays for this leaf, "
                    f"but {len(first)} for an earlier leaf"
                )
                raise LeafError(message, leaves.get_path(index))
        pieces = [
            list(results[index]) if index in self.sequence_results else None
            for index in range(len(results))
        ]
        return build_tree(
            flatten_tree(first).nodes,
            leaves.replace_values(results).build_trees(pieces, len(first)),
        )


def _map_result(result: Any, function: Any) -> Any:
    """Apply `function` to `result`, or to each item if `result` is a sequence of arrays."""
    if isinstance(result, (tuple, list)):
        return [function(item) for item in result]
    return function(result)


def _to_numpy(array: Array) -> Array:
    return (get_backend(array) or NUMPY).transfer.to_numpy(array)


def forward_call(
    function: Any, name: str, args: Any, kwargs: Any, cls: Any, library: str | None
) -> Any:
    """Call `function` on each leaf of the trees in `args` and `kwargs`.

    A reduction without `dim` is instead called once, on a vector of all elements of each tree.
    """
    call = LibraryCall(function, name, args, kwargs, cls, library)
    if call.category == REDUCTION and call.dim is None and (name != "reduce" or "axis" in kwargs):
        args, kwargs = call.build_arguments([ravel(tree, None)[0] for tree in call.trees])
        return function(*args, **kwargs)
    visitor = ForwardVisitor(call)
    if not is_stream_pool_active():
        return visitor.transform_tree(function)
    # An unclassified function may modify one of its arguments, as torch's `batch_norm` does.
    return run_on_streams(
        visitor.transform_tree,
        function,
        is_read_only=call.category not in (UNCLASSIFIED, PRESERVES_ROWS),
    )


def forward_attribute(tree: PyTree, name: str) -> Any:
    """Return a tree of each array's attribute `name`, or NotImplemented if `name` is a method."""
    leaves = classify_leaves(flatten_tree(tree, axes_used=READ_ONLY_LEAVES))
    values, has_attribute = leaves.values.copy(), False
    for index, backend in enumerate(leaves.backends):
        if backend is not None and hasattr(values[index], name):
            values[index], has_attribute = getattr(values[index], name), True
            if callable(values[index]):
                return NotImplemented
        elif backend is not None and backend.is_numeric(values[index]):
            has_attribute = False
            break
    if not has_attribute:
        raise AttributeError(
            f"{name!r} is neither an entry of the tree nor an attribute of all its arrays"
        )
    if call_as_constant(classify_function, name)[0] in (MOVES_ROWS, ELEMENTWISE):
        return forward_call(lambda array: getattr(array, name), name, (tree,), {}, type(tree), None)
    return leaves.build_tree(values)
