"""Parses a NumPy or torch call on trees: its tree arguments, its category and its axes."""

from functools import partial
from typing import Any, Final, final

import numpy as np

from ...aliases import Array, Leaf, PyTree
from ...backends.base import Backend
from ...backends.numpy.backend import NUMPY
from ...backends.registry import get_backend, get_backend_by_name
from ...core.build import build_tree
from ...core.flatten import FlatTree, flatten_tree
from ...core.kinds import is_node, is_packed
from ...core.traced import call_as_constant
from ...core.values import is_number
from ...engine.arguments import count_axes_spanned, is_atomic_argument, to_integer_tuple
from ...engine.casting import find_reference_array
from ...engine.leaves import Leaves, collect_operand_leaves
from ...engine.roles import BATCH_LIST_RULE, CONSTANT, get_role
from ...engine.rows import (
    check_column_depths,
    check_column_lengths,
    check_no_columns,
    check_unambiguous_sequences,
)
from ...packed.operands import match_to_buffers
from .function_categories import (
    CAST_NAMES,
    ELEMENTWISE,
    MASKED_ELEMENTWISE,
    MOVES_ROWS,
    PRESERVES_ROWS,
    REDUCTION,
    UNCLASSIFIED,
    classify_function,
    is_deterministic_elementwise,
)

_DIM_KEYWORDS: Final = ("dim", "dims", "axis")
_DEFAULT_DIM_ZERO_NAMES: Final = ("array_split", "flipud", "split", "tensor_split")
_MULTI_DIM_NAMES: Final = ("flip", "moveaxis", "movedim", "swapaxes", "swapdims", "transpose")
_INDEX_ARGUMENT_POSITIONS: Final = {"gather": 2, "take_along_axis": 1, "take_along_dim": 1}
_UNIT_AXIS_NAMES: Final = ("expand_dims", "squeeze", "unsqueeze")
# Keywords that have the same effect on a packed buffer as on its leaves. Keywords such as `shape`
# and `requires_grad` are omitted, because their effect differs.
_ELEMENTWISE_KEYWORDS: Final = """
    a_max a_min alpha decimals device dtype fill_value input max min nan neginf non_blocking other
    posinf value
""".split()


@final
class LibraryCall:
    """A call of a NumPy or torch function. Every `cls` instance in the arguments is a tree.

    `library` is the name of the function's backend, or None if the function is an array method.
    """

    def __init__(
        self, function: Any, name: str, args: Any, kwargs: Any, cls: Any, library: str | None
    ) -> None:
        self.function = function
        self.name = name
        self.args = args
        self.kwargs = kwargs
        self.backend = None if library is None else get_backend_by_name(library)
        self.category, position = call_as_constant(classify_function, name)
        self.dim: Any = None
        for key in _DIM_KEYWORDS:
            self.dim = kwargs.get(key, self.dim)
        if 0 < position < len(args) and type(args[position]) is not bool:
            self.dim = args[position]
        if name in _MULTI_DIM_NAMES and len(args) > 2 and all(type(arg) is int for arg in args[1:]):
            self.dim = tuple(args[1:])
        if self.dim is None and name in _DEFAULT_DIM_ZERO_NAMES:
            self.dim = 0
        is_tree_first = len(args) > 0 and isinstance(args[0], cls)
        self.has_common_dim = is_atomic_argument(self.dim) or hasattr(type(self.dim), "__index__")
        has_other = not self.has_common_dim or hasattr(self.dim, "is_cpu") or "other" in kwargs
        if name in ("max", "min") and has_other:
            # With two operands, as in `torch.max(a, b)`, the function is elementwise.
            self.category = ELEMENTWISE
        elif name == "view" and not any(map(_is_shape_argument, [*args[1:], *kwargs.values()])):
            # `view(dtype)` only reinterprets the bytes, so the rows keep their order.
            self.category = PRESERVES_ROWS
        elif self.category in (MOVES_ROWS, REDUCTION) and not is_tree_first and len(args) > 0:
            self.category = UNCLASSIFIED
        self.trees: list[PyTree] = list(args)
        # `flat_arguments` stays None if every argument is a tree that is passed by position.
        self.flat_arguments: FlatTree | None = None
        if len(kwargs) > 0 or not all(isinstance(value, cls) for value in args):
            self.flat_arguments = flatten_tree([args, kwargs], partial(_is_instance, cls))
            self.flat_arguments.select_leaves(
                [isinstance(value, cls) for value in self.flat_arguments.leaves]
            )
            self.trees = self.flat_arguments.leaves

    def build_arguments(self, values: list[Any]) -> Any:
        """Return `args` and `kwargs`, with each tree replaced by the matching item of `values`."""
        if self.flat_arguments is None:
            return values, {}
        return build_tree(self.flat_arguments.nodes, values)

    def to_library_array(self, value: Any, leaves: Leaves) -> Array:
        """Convert `value` to an array of the function's library if it is a number or a NumPy array.

        Any other `value` is returned unchanged.
        """
        if not is_number(value) and type(value) is not np.ndarray:
            return value
        backend = self.resolve_backend(leaves)
        like = next((leaf for leaf in leaves.values if get_backend(leaf) is backend), None)
        return backend.transfer.from_numpy(np.asarray(value), like)

    def resolve_backend(self, leaves: Leaves) -> Backend:
        """Return the backend of the library that defines the function.

        If the function is an array method, return the backend of the arrays in `leaves`.
        """
        if self.backend is None:
            like = find_reference_array(
                [leaf for leaf in leaves.values if not isinstance(leaf, np.generic)], []
            )
            self.backend = get_backend(like) or NUMPY
        return self.backend

    def count_axes_used(self) -> int:
        """Return the number of leading axes that the call affects, or -1 if that is unknown."""
        position = _INDEX_ARGUMENT_POSITIONS.get(self.name, 0)
        if position > 0 and self.dim is not None:  # The call affects the first `index.ndim` axes.
            keyword_index = self.kwargs.get("index", self.kwargs.get("indices"))
            index = self.args[position] if position < len(self.args) else keyword_index
            return -1 if get_backend(index) is None else int(index.ndim)
        return count_axes_spanned(
            to_integer_tuple(self.dim) if self.dim is not None and self.has_common_dim else ()
        )

    def collect_operands(self, is_inplace: bool) -> tuple[Leaves, list[list[Leaf]]]:
        """Return the leaves of the first tree, and the matching leaves of every tree."""
        is_row_move = self.category == MOVES_ROWS and not is_inplace
        if self.category > PRESERVES_ROWS and not is_row_move and self.category != REDUCTION:
            fix = "use lw.where, or " if self.category == MASKED_ELEMENTWISE else ""
            check_no_columns(self.trees[0], self.name, fix)
        list_rule = BATCH_LIST_RULE if is_row_move or self.category == REDUCTION else None
        names = [f"tree {index}" for index in range(len(self.trees))]
        axes_used = 0 if not is_inplace and self._can_apply_to_buffers() else -1
        leaves, operands = collect_operand_leaves(
            self.trees, names, None, axes_used, list_rule, len(names), is_inplace
        )
        if is_row_move:
            check_unambiguous_sequences(leaves)
            check_column_lengths(leaves)
            if self.count_axes_used() < 0 and self.name not in _UNIT_AXIS_NAMES:
                check_column_depths(leaves)
        return leaves, operands

    def _can_apply_to_buffers(self) -> bool:
        """Return whether the call has the same effect on packed buffers as on their leaves."""
        tree = self.trees[0]
        if not is_packed(tree) or not (
            is_deterministic_elementwise(self.name) or self.name in CAST_NAMES
        ):
            return False
        if len(self.args) > 3 or not all(key in _ELEMENTWISE_KEYWORDS for key in self.kwargs):
            return False
        return all(
            match_to_buffers(tree, other) is other
            for other in [*self.args, *self.kwargs.values()]
            if other is not tree
            and (is_node(other) or get_role(other) != CONSTANT)
            and other is not None
        ) and all(is_packed(other) for other in self.trees)


def _is_shape_argument(value: Any) -> bool:
    return isinstance(value, (tuple, list)) or hasattr(type(value), "__index__")


def _is_instance(cls: Any, value: Any) -> bool:
    return isinstance(value, cls)
