"""The implementations of `size`, `nbytes`, `any` and `all`."""

from typing import Any, final

from ...aliases import Array, Column, Leaf, PyTree, Selector
from ...backends.base import Backend
from ...backends.dtypes import BOOL
from ...core.flatten import flatten_tree
from ...core.kinds import is_node
from ...core.nodes import READ_ONLY_LEAVES
from ...engine.arguments import validate_batch_ndim
from ...engine.leaves import (
    LeafVisitor,
    classify_leaves,
    collect_leaves,
    materialize_iterator,
    select_weights,
    validate_leaves,
)
from ...engine.roles import is_text_array
from ...engine.rows import collect_row_leaves
from ...paths import format_value
from .along_axes import column_to_array
from .totals import reduce_truth_by_row


@final
class _SizeVisitor(LeafVisitor):
    def __init__(self, in_bytes: bool) -> None:
        self.in_bytes = in_bytes
        self.total: Any = 0

    def visit_array(self, index: int, backend: Backend, array: Array) -> Any:
        if self.in_bytes:
            self.total += backend.get_nbytes(array)
        elif not is_text_array(backend, array):
            self.total += backend.get_size(array)

    def visit_number(self, index: int, number: Any) -> Any:
        self.total += 0 if self.in_bytes else 1


def measure_size(tree: PyTree, in_bytes: bool, static: Selector) -> Any:
    """Return the byte count of `tree` if `in_bytes` is true, and otherwise its element count."""
    visitor = _SizeVisitor(in_bytes)
    leaves = collect_leaves(tree, static, 0, allow_decimals=in_bytes)
    (leaves if in_bytes else select_weights(leaves)).visit_leaves(visitor)
    return visitor.total


@final
class _TruthSearchVisitor(LeafVisitor):
    """Searches for a true element if `is_any` is true, and otherwise for a false element.

    `has_match` is true if the search succeeded in a concrete leaf. `traced_result` is the `any` or
    `all` of the traced leaves, whose values cannot be read.
    """

    def __init__(self, is_any: bool) -> None:
        self.is_any = is_any
        self.has_match = False
        self.traced_result: Array = None
        # This list holds the results that are still on an accelerator. `get_result` copies them all
        # to the host with one synchronization.
        self.device_results: dict[Backend, list[Array]] = {}

    def visit_array(self, index: int, backend: Backend, array: Array) -> Any:
        if (self.has_match and backend.is_dense_local(array)) or is_text_array(backend, array):
            return None
        result = backend.xp.any(array) if self.is_any else backend.xp.all(array)
        if backend.supports_objects or not backend.is_traced(result):
            if backend.is_on_accelerator(result):
                return self.device_results.setdefault(backend, []).append(result)
            return self.visit_number(index, result)
        self.traced_result = (
            result
            if self.traced_result is None
            else self._combine_results(self.traced_result, result)
        )
        return None

    def _combine_results(self, first: Any, second: Any) -> Any:
        return first | second if self.is_any else first & second

    def visit_number(self, index: int, number: Any) -> Any:
        self.has_match = self.has_match or bool(number) == self.is_any

    def visit_other(self, index: int, leaf: Leaf) -> Any:
        if is_node(leaf):  # `is_leaf` selected this container, so use its truth value.
            self.visit_number(index, leaf)

    def get_result(self) -> Any:
        for backend, results in self.device_results.items():
            for result in backend.transfer.to_host(results):
                self.visit_number(0, backend.transfer.to_numpy_view(result))
        concrete_result = self.has_match == self.is_any
        return (
            concrete_result
            if self.traced_result is None
            else self._combine_results(self.traced_result, concrete_result)
        )


@final
class _ToBoolVisitor(LeafVisitor):
    def visit_array(self, index: int, backend: Backend, array: Array) -> Any:
        if is_text_array(backend, array) or backend.get_dtype(array).category == BOOL:
            return array
        return array != 0

    def visit_column(self, index: int, column: Column) -> Any:
        array = column_to_array(column)
        return column if array is None else array != 0


def reduce_truth(
    tree: PyTree, is_any: bool, batch_ndim: Any, is_leaf: Any, static: Selector
) -> Any:
    """Compute `lw.any` if `is_any` is true, and otherwise `lw.all`."""
    ndim = validate_batch_ndim(batch_ndim)
    if ndim > 0:
        if is_leaf is not None:
            raise TypeError(
                "expected is_leaf or batch_ndim, not both, "
                f"got is_leaf={format_value(is_leaf)} and batch_ndim={ndim}; "
                "a container selected by is_leaf has no batch axis"
            )
        leaves = collect_row_leaves(tree, static, ndim)
        return reduce_truth_by_row(
            leaves.replace_values(leaves.visit_leaves(_ToBoolVisitor())), is_any, ndim
        )
    axes = READ_ONLY_LEAVES if is_leaf or static is not None else 0
    flat = flatten_tree(materialize_iterator(tree), is_leaf, None, static is not None, axes)
    visitor = _TruthSearchVisitor(is_any)
    leaves = classify_leaves(flat, None if static is None else [static])
    validate_leaves(leaves, allow_decimals=False).visit_leaves(visitor)
    return visitor.get_result()
