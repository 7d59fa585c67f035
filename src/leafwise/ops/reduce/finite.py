"""The implementation of `assert_finite`, which finds NaNs and infinities."""

import math
from typing import Any, final

from ...aliases import Array, Leaf, PyTree, Selector
from ...backends.base import Backend
from ...backends.numpy.backend import NUMPY
from ...backends.registry import get_backend
from ...core.node_lists import get_leaf_paths
from ...engine.buckets import are_all_finite
from ...engine.leaves import LeafVisitor, collect_leaves, materialize_iterator
from ...engine.roles import is_text_array
from ...errors import LeafError
from ...paths import format_path, format_value
from .statistics import widen_to_float


@final
class _FloatCollector(LeafVisitor):
    """Collects the floating-point arrays, which `are_all_finite` then checks together.

    Each visit method returns True for a leaf that `_NonFiniteCounter` must examine: an object
    array, or a Python number that is not finite.
    """

    def __init__(self) -> None:
        self.arrays: dict[Backend, list[Array]] = {}

    def visit_array(self, index: int, backend: Backend, array: Array) -> Any:
        if backend.get_dtype(array).is_inexact():
            for row in backend.get_jagged_rows(array) or [array]:
                self.arrays.setdefault(get_backend(row) or backend, []).append(row)
            return False
        return (
            backend.supports_objects and array.dtype == object and not is_text_array(backend, array)
        )

    def visit_number(self, index: int, number: Any) -> Any:
        return number != number or abs(number) == math.inf

    def visit_static(self, index: int, leaf: Leaf) -> Any:
        return False

    def visit_other(self, index: int, leaf: Leaf) -> Any:
        return False


@final
class _NonFiniteCounter(LeafVisitor):
    """Counts the NaNs and infinities in each leaf.

    `self.counts` maps a leaf index to `[nan_count, infinity_count, size]`.
    """

    def __init__(self) -> None:
        self.counts: dict[int, list[int]] = {}

    def _add_counts(self, index: int, nan_count: int, infinity_count: int, size: int) -> None:
        counts = self.counts.setdefault(index, [0, 0, 0])
        counts[:] = counts[0] + nan_count, counts[1] + infinity_count, counts[2] + size

    def visit_array(self, index: int, backend: Backend, array: Array) -> Any:
        rows = backend.get_jagged_rows(array)
        if rows is not None:
            for row in rows:
                self.visit_array(index, get_backend(row) or backend, row)
        elif backend.get_dtype(array).is_inexact():
            if backend.is_traced(array):
                raise LeafError(
                    f"cannot read the values of the traced array {format_value(array)}; "
                    "call assert_finite outside the trace"
                )
            array = widen_to_float(backend, array)
            nan_count, infinity_count = [
                int(backend.reduce_partial_result(flags.sum()))
                for flags in (array != array, abs(array) == math.inf)
            ]
            self._add_counts(index, nan_count, infinity_count, backend.get_size(array))
        elif backend.supports_objects and array.dtype == object and not is_text_array(NUMPY, array):
            item_counter = _NonFiniteCounter()
            collect_leaves(array.ravel().tolist()).visit_leaves(item_counter)
            for counts in item_counter.counts.values():
                self._add_counts(index, counts[0], counts[1], counts[2])

    def visit_number(self, index: int, number: Any) -> Any:
        self._add_counts(index, int(number != number), int(abs(number) == math.inf), 1)


def describe_non_finite_leaves(tree: PyTree, static: Selector) -> list[str]:
    """Return one line of text for each leaf that contains a NaN or an infinity."""
    tree, collector = materialize_iterator(tree), _FloatCollector()
    if not any(collect_leaves(tree, static, 0).visit_leaves(collector)) and all(
        are_all_finite(backend, arrays) for backend, arrays in collector.arrays.items()
    ):
        return []
    leaves, counter = (
        collect_leaves(tree, static, -1, None, in_place=False, keyed=True),
        _NonFiniteCounter(),
    )
    leaves.visit_leaves(counter)
    paths = get_leaf_paths(leaves.nodes)
    return [
        f"{format_path(paths[index])}: {nan_count} NaN and {infinity_count} infinite, of {size}"
        for index, (nan_count, infinity_count, size) in counter.counts.items()
        if nan_count + infinity_count > 0
    ]
