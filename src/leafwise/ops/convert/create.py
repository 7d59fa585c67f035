"""Implements `copy` and `full_like`."""

from typing import Any, final

from ...aliases import Array, Leaf, PyTree, Selector
from ...backends.base import Backend
from ...backends.dtypes import BOOL, COMPLEX, FLOAT, INTEGER
from ...backends.numpy.backend import NUMPY
from ...backends.registry import get_backend
from ...core.kinds import is_node
from ...core.markers import Rows
from ...engine.arguments import to_fill_number, to_integer_tuple
from ...engine.casting import make_filled_array, validate_fill_value
from ...engine.column_items import to_object_array
from ...engine.leaves import LeafVisitor, collect_leaves
from ...engine.variables import find_shared_variables, restore_shared_variables
from ..join.options import JoinOptions
from ..join.stack import StackVisitor


@final
class _CopyVisitor(LeafVisitor):
    def visit_array(self, index: int, backend: Backend, array: Array) -> Array:
        return backend.copy(array)


def copy(tree: PyTree, static: Selector) -> PyTree:
    leaves = collect_leaves(tree, static, 0, allow_decimals=True)
    result = leaves.transform_tree(_CopyVisitor())
    return restore_shared_variables(result, find_shared_variables(leaves))


@final
class _FillVisitor(LeafVisitor):
    def __init__(self, fills: list[Any]) -> None:
        self.fills = fills

    def visit_array(self, index: int, backend: Backend, array: Array) -> Array:
        return backend.full_like(array, validate_fill_value(backend, array, self.fills[index]))

    def visit_number(self, index: int, number: Any) -> Any:
        category = FLOAT if isinstance(number, float) else COMPLEX
        if isinstance(number, int):
            category = BOOL if type(number) is bool else INTEGER
        return NUMPY.get_default_dtype(category).validate_number(to_fill_number(self.fills[index]))


def full_like(tree: PyTree, fill: Any, batch: Any, static: Selector) -> PyTree:
    if batch is not None:
        return _allocate_batch(tree, fill, batch, static)
    leaves = collect_leaves(tree, static, -1 if is_node(fill) else 0)
    return leaves.transform_tree(_FillVisitor(leaves.broadcast_argument(fill, "fill")))


def _allocate_batch(tree: PyTree, fill: Any, batch: Any, static: Selector) -> PyTree:
    """Return a batch of trees like `tree`, with every element set to `fill`.

    Each leaf of the result has the shape `(*batch, *leaf_shape)`. The containers and dtypes are
    those that `lw.stack([tree])` would return.
    """
    batch_shape = to_integer_tuple(batch)
    if any(length < 0 for length in batch_shape):
        raise ValueError(f"the lengths in batch= must not be negative, got {batch}")
    visitor = StackVisitor([tree], 0, static, None, JoinOptions(), not is_node(fill))
    visitor.stack_leaves()
    stacked = visitor.leaves.replace_values(visitor.results)
    fills = stacked.broadcast_argument(fill, "fill")

    def allocate_leaf(index: int, leaf: Leaf) -> Leaf:
        if index in visitor.static_indices:
            return leaf
        if isinstance(leaf, Rows):
            return Rows(NUMPY.full(to_object_array([], (0,)), batch_shape, 0).tolist())
        shape = batch_shape + tuple(leaf.shape)[1:]
        return make_filled_array(get_backend(leaf) or NUMPY, leaf, shape, fills[index])

    return stacked.build_tree(stacked.map_leaves(allocate_leaf))
