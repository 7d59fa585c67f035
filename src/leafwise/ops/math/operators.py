"""Applies Python's unary, binary and in-place operators to every numeric leaf of a tree."""

import operator
from typing import Any, Final, final

from ...aliases import Array, Leaf, PyTree, Shape
from ...backends.base import Backend, has_same_device, has_same_dtype, is_same_shape
from ...backends.dtypes import FLOAT, INTEGER, DType
from ...backends.registry import get_backend
from ...core.kinds import is_node
from ...core.match import MATCH_OPERAND, match_prefix
from ...engine.leaves import (
    LeafVisitor,
    Leaves,
    collect_leaves,
    collect_operand_leaves,
    materialize_iterator,
    select_weights,
)
from ...engine.roles import NUMBER, UNKNOWN, get_role, is_text_array
from ...engine.rows import check_no_columns, check_no_outer_product
from ...engine.streams import is_stream_pool_active, run_on_streams
from ...engine.writes import WritePlan
from ...errors import LeafError, StructureError
from ...packed.operands import collect_with_operand, match_to_buffers
from ...paths import format_value

_BASIC_ARITHMETIC: Final = ("add", "sub", "mul", "truediv")
_COMPARISONS: Final = ("eq", "ne", "lt", "le", "gt", "ge")
_OPERATOR_FUNCTIONS: Final = {
    name.strip("_"): function for name, function in vars(operator).items() if name[:2] == "__"
}
_OPERAND_LABELS: Final = ("the tree", "the other operand")


@final
class _UnaryVisitor(LeafVisitor):
    def __init__(self, name: str) -> None:
        self.name = name
        self.function = _OPERATOR_FUNCTIONS[name]

    def visit_array(self, index: int, backend: Backend, array: Array) -> Any:
        return array if is_text_array(backend, array) else self.function(array)

    def visit_number(self, index: int, number: Any) -> Any:
        # In Python `~True` is -2, so invert a bool logically, as array libraries do.
        return (
            not number if self.name == "invert" and type(number) is bool else self.function(number)
        )


def apply_unary_operator(name: str, tree: PyTree) -> PyTree:
    return select_weights(collect_leaves(tree, None, 0)).transform_tree(_UnaryVisitor(name))


class _OperandPairVisitor(LeafVisitor):
    """The base class for operators with two operands.

    `deferred_indices` lists the leaves that are computed later, in one `_foreach` call.
    """

    def __init__(self, name: str, leaves: Leaves, right_operands: list[Any]) -> None:
        self.name = name
        self.function = _OPERATOR_FUNCTIONS[name]
        self.leaves = leaves
        self.right_operands = right_operands
        self.is_basic = name in _BASIC_ARITHMETIC
        self.deferred_indices: list[int] = []
        # These attributes cache the most recent Python number and the 0-d array created from it.
        self.cached_number: Any = None
        self.cached_dtype: DType | None = None
        self.cached_backend: Backend | None = None
        self.cached_scalar: Array = None

    def validate_right_operand(self, index: int, left: Leaf) -> Leaf:
        """Return the right operand for the leaf at `index`, after validating the operand's type.

        `left` is the value of that leaf.
        """
        right = self.right_operands[index]
        if type(right) is not type(left) and type(right) is not float and type(right) is not int:
            role = get_role(right)
            if is_node(right):
                actual = "None" if right is None else type(right).__name__
                raise StructureError(f"expected a leaf, got {actual}", None, _OPERAND_LABELS[1])
            if not getattr(left, "ndim", 0):
                check_no_outer_product(self.leaves, index, right)
            if role == UNKNOWN:
                raise self.leaves.make_unknown_leaf_error(index, right, _OPERAND_LABELS[1])
            if role > NUMBER and get_backend(left) is None and self.name not in ("eq", "ne"):
                raise LeafError(f"expected a number or an array, got {format_value(right)}")
        return right

    def to_cached_scalar(self, number: Any, backend: Backend, leaf: Array) -> Any:
        """Convert a Python number to a 0-d array, if the conversion cannot change the result.

        The array is cached, because the library would otherwise convert the number once per leaf.
        """
        if (type(number) is not float and type(number) is not int) or self.leaves.array_count < 2:
            return number
        dtype = backend.get_dtype(leaf)
        if (
            dtype.category != FLOAT
            or dtype.significant_bits < 24
            or not backend.is_faster_with_0d_scalars(leaf)
        ):
            return number
        if (
            number is not self.cached_number
            or dtype is not self.cached_dtype
            or backend is not self.cached_backend
        ):
            if not abs(number) < 1 << 24 and (
                type(number) is int or not abs(number) < dtype.max_value
            ):
                return number
            self.cached_number, self.cached_dtype, self.cached_backend = number, dtype, backend
            self.cached_scalar = backend.full(leaf, (), float(number))
        return self.cached_scalar

    def compute_deferred_results(self, name: str) -> Any:
        """Compute the results for the leaves at `deferred_indices` with one torch `_foreach` call.

        Return None if a `_foreach` function cannot be used for those leaves.
        """
        backend, values = self.leaves.common_backend, self.leaves.values
        if backend is None or not backend.has_foreach or len(self.deferred_indices) < 2:
            return None
        return backend.apply_foreach(
            name,
            [values[index] for index in self.deferred_indices],
            [self.right_operands[index] for index in self.deferred_indices],
        )


@final
class _BinaryVisitor(_OperandPairVisitor):
    def __init__(
        self, name: str, leaves: Leaves, right_operands: list[Any], other: Any, is_reflected: bool
    ) -> None:
        super().__init__(name, leaves, right_operands)
        self.other_operand = other
        self.is_reflected = is_reflected
        self.should_defer = False

    def transform_tree(self, function: Any) -> PyTree:
        backend, leaves = self.leaves.common_backend, self.leaves
        has_foreach = backend is not None and backend.has_foreach
        self.should_defer = (
            self.is_basic and function is self.function and has_foreach and not self.is_reflected
        )
        self.function = function
        results = leaves.visit_leaves(self)
        if len(self.deferred_indices) > 0:
            deferred_results = self.compute_deferred_results(self.name)
            if deferred_results is None:
                self.should_defer = False
                return leaves.transform_tree(self)
            for position in range(len(self.deferred_indices)):
                results[self.deferred_indices[position]] = deferred_results[position]
        return leaves.build_tree(results)

    def visit_array(self, index: int, backend: Backend, array: Array) -> Any:
        if is_text_array(backend, array):
            return self.visit_other(index, array)
        right = self.validate_right_operand(index, array)
        if self.is_reflected:
            return self.function(right, array)
        if self.is_basic:
            right = self.right_operands[index] = self.to_cached_scalar(right, backend, array)
        if self.should_defer:
            return self.deferred_indices.append(index)
        return self.function(array, right)

    def visit_number(self, index: int, number: Any) -> Any:
        right = self.validate_right_operand(index, number)
        return self.function(right, number) if self.is_reflected else self.function(number, right)

    def visit_other(self, index: int, leaf: Leaf) -> Any:
        """Apply `==` or `!=` to a non-numeric leaf, so that `(a == b).all()` includes the leaf."""
        right = self.right_operands[index]
        if self.name not in ("eq", "ne") or (right is self.other_operand and _is_numeric(right)):
            return leaf
        return self.function(leaf, right)


def _is_numeric(value: Any) -> bool:
    backend = get_backend(value)
    return get_role(value) == NUMBER if backend is None else not is_text_array(backend, value)


def apply_binary_operator(name: str, tree: PyTree, other: Any, is_reflected: bool) -> PyTree:
    """Return `tree <operator> other`, or `other <operator> tree` if `is_reflected` is true."""
    if name == "matmul" and is_reflected:
        check_no_columns(tree, "matmul")
    matched = None if name == "matmul" else match_to_buffers(tree, other)
    trees = [tree, materialize_iterator(other) if matched is None else matched]
    leaves, operands = collect_operand_leaves(
        trees, _OPERAND_LABELS, None, -1 if matched is None else 0
    )
    leaves = leaves if name in _COMPARISONS else select_weights(leaves)
    visitor = _BinaryVisitor(name, leaves, operands[1], other, is_reflected)
    if is_stream_pool_active():
        return run_on_streams(visitor.transform_tree, visitor.function, is_read_only=True)
    return visitor.transform_tree(visitor.function)


@final
class _InPlaceVisitor(_OperandPairVisitor):
    """Plans the writes of an in-place operator.

    A write that cannot fail is added to `deferred_indices`, and later modifies its leaf directly.
    Every other result is computed out of place first, and is written by `writes.commit()`.
    """

    def __init__(self, name: str, leaves: Leaves, right_operands: list[Any]) -> None:
        super().__init__(name, leaves, right_operands)
        self.writes = WritePlan(leaves, right_operands, "the out-of-place operator")
        self.can_raise_after_write = any(
            backend.memory.can_raise_after_write() for backend in leaves.get_distinct_backends()
        )

    def visit_array(self, index: int, backend: Backend, array: Array) -> Any:
        if is_text_array(backend, array):
            return None
        right, writes = self.validate_right_operand(index, array), self.writes
        is_direct = self.is_basic and not self.can_raise_after_write and writes.is_unaliased(index)
        if not is_direct or not _is_safe_inplace_operation(self.name, backend, array, right):
            return writes.plan_update(index, self.function, [right], self.name != "matmul")
        if writes.is_sparse(index):
            # Sparse tensors accept only some operands, so try the operator on a copy first.
            _OPERATOR_FUNCTIONS[f"i{self.name}"](backend.copy(array), right)
        self.right_operands[index] = self.to_cached_scalar(
            right if right is array else writes.validate_value(index, right), backend, array
        )
        return self.deferred_indices.append(index)

    def visit_number(self, index: int, number: Any) -> Any:
        return self.writes.plan_update(
            index, self.function, [self.validate_right_operand(index, number)]
        )

    def write_deferred_leaves(self) -> None:
        if self.compute_deferred_results(f"i{self.name}") is None:
            function = _OPERATOR_FUNCTIONS[f"i{self.name}"]
            for index in self.deferred_indices:
                function(self.leaves.values[index], self.right_operands[index])


def apply_inplace_operator(name: str, tree: PyTree, other: Any) -> PyTree:
    """Apply `tree <operator>= other`. If the operator raises, no leaf is modified."""
    leaves, other = collect_with_operand(
        tree, other, [] if name == "matmul" else None, is_inplace=True
    )
    leaves = select_weights(leaves)
    right_operands = match_prefix(
        leaves.nodes, materialize_iterator(other), _OPERAND_LABELS[1], None, MATCH_OPERAND
    )
    visitor = _InPlaceVisitor(name, leaves, right_operands)
    leaves.visit_leaves(visitor)
    result = visitor.writes.commit()
    visitor.write_deferred_leaves()
    return result


def _is_safe_inplace_operation(name: str, backend: Backend, left: Array, right: Any) -> bool:
    """Return whether `left <operator>= right` is certain to succeed.

    The check uses only the dtypes, devices and shapes of the operands.
    """
    dtype = backend.get_dtype(left)
    is_integer = (
        dtype.category == INTEGER and name != "truediv" and (dtype.min_value < 0 or dtype.bits == 8)
    )
    if (dtype.category != FLOAT or dtype.bits < 16) and not is_integer:
        return False
    if type(right) is int or (type(right) is float and not is_integer):
        return bool(max(dtype.min_value, -(1 << 62)) <= right <= min(dtype.max_value, 1 << 62))
    if type(right) is not type(left) and get_backend(right) is not backend:
        return False
    if not has_same_dtype(left, right) or not has_same_device(backend, left, right):
        # Accept a 0-d factor of another float dtype, because gradient clipping commonly uses one.
        return not is_integer and backend.is_weak_scalar(right, left)
    return is_same_shape(right.shape, left.shape) or _can_broadcast(right.shape, left.shape)


def _can_broadcast(shape: Shape, target_shape: Shape) -> bool:
    offsets = range(1, len(shape) + 1)
    return len(shape) <= len(target_shape) and all(
        shape[-offset] in (1, target_shape[-offset]) for offset in offsets
    )
