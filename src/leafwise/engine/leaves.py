"""Collects a tree's leaves with their roles, and runs an operation's `LeafVisitor` over them."""

from collections.abc import Callable, Iterator
from typing import Any, Final, final

from mypy_extensions import mypyc_attr

from ..aliases import Array, Column, Leaf, PyTree, Selector
from ..backends.base import Backend
from ..backends.registry import get_backend
from ..core.apply import broadcast_structures
from ..core.attribute_rules import NO_LOST_ATTRIBUTES, AttributeRule
from ..core.batch_sizes import check_batch_sizes, check_piece_batch_sizes
from ..core.build import build_tree, build_trees
from ..core.flatten import FlatTree, SequenceRule, flatten_tree
from ..core.kinds import is_node, repack_tree_like
from ..core.match import (
    MATCH_OPERAND,
    MATCH_PREFIX,
    match_exact_structure,
    match_prefix,
    match_subtrees,
)
from ..core.node_lists import (
    format_access_expression,
    get_leaf_node_indices,
    get_leaf_path,
    get_leaf_scopes,
)
from ..core.nodes import (
    IN_MODEL,
    IN_RNG_STATE,
    IN_ROWS,
    IN_SETTINGS,
    IN_VARIABLE,
    LIVE_LEAVES,
    READ_ONLY_LEAVES,
    Node,
)
from ..errors import LeafError, StructureError, wrap_leaf_error
from ..paths import Path
from .arguments import is_atomic_argument
from .attributes import NO_ARRAY_ATTRIBUTES, check_no_array_attributes
from .objects import EXACT_NUMBER_CLASS, get_category, is_stateful_object
from .roles import ARRAY, COLUMN, CONSTANT, NUMBER, STATIC, UNKNOWN, get_role, is_column
from .selectors import SelectedSubtrees

_NO_SCOPES: Final[list[int]] = []
# This value of `operand_count` selects all trees, because it exceeds any real tree count.
_ALL_OPERANDS: Final = 1 << 20


class LeafVisitor:
    """Base class of an operation's per-leaf logic, with one method for each role.

    Each `visit_` method receives the leaf's `index` in leaf order, and returns the result for that
    leaf. A method that is not overridden delegates to `visit_other`, except `visit_static`.
    """

    def visit_array(self, index: int, backend: Backend, array: Array) -> Any:
        return self.visit_other(index, array)

    def visit_number(self, index: int, number: Any) -> Any:
        return self.visit_other(index, number)

    def visit_column(self, index: int, column: Column) -> Any:
        """Return the result for `column`, a list with one item per row.

        Only operations that move rows call this method. Other operations visit each item as a leaf.
        """
        return self.visit_other(index, column)

    def visit_static(self, index: int, leaf: Leaf) -> Any:
        """Return the result for a STATIC leaf. By default, the leaf passes through."""
        return leaf

    def visit_other(self, index: int, leaf: Leaf) -> Any:
        """Return the result for a constant leaf.

        This method is also the fallback for the `visit_` methods that a subclass does not override.
        """
        return leaf

    def translate_error(self, index: int, error: Exception) -> Exception:
        """Return the exception to raise after a `visit_` method has raised `error`."""
        return error

    def should_keep_error_class(self) -> bool:
        """Return whether exceptions propagate without being wrapped in LeafError.

        Exceptions from a user's callback must keep their class.
        """
        return False


@final
@mypyc_attr(acyclic=True, free_list_len=1)
class Leaves:
    """A flattened tree in which each leaf has a role, and each array has a backend.

    Attributes:
        values: The leaves, in leaf order.
        selector_ids: For each leaf, the 1-based index of the matching selector, or 0. The attribute
            is None if no selector was applied.
        backends: The backend of each leaf, or None for a leaf whose role is not ARRAY.
        common_backend: The backend of all the arrays, or None if there are none or several.
        has_unpacked: Whether a `Packed` was flattened to its leaves instead of its buffers.
        moves_rows: Whether the operation's result may have a different batch size than its input.
    """

    def __init__(
        self,
        tree: PyTree,
        nodes: list[Node],
        values: list[Leaf],
        selector_ids: list[int] | None = None,
    ) -> None:
        self.tree = tree
        self.nodes = nodes
        self.values = values
        self.selector_ids = selector_ids
        self.backends: list[Backend | None] = []
        self.roles: list[int] | None = None  # `roles` stays None if every leaf is an array.
        self.common_backend: Backend | None = None
        self.has_unpacked = False
        self.moves_rows = False
        # This is False if the caller passed an iterator, which was then read into the list `tree`.
        self.is_caller_owned = True
        self.array_count = 0
        previous_class: Any = None
        backend: Backend | None = None
        for index in range(len(values)):
            if type(values[index]) is not previous_class:
                previous_class, backend = type(values[index]), get_backend(values[index])
            if backend is None or (selector_ids is not None and selector_ids[index] > 0):
                self.backends.append(None)
            else:
                self.common_backend = (
                    backend if self.array_count == 0 or backend is self.common_backend else None
                )
                self.array_count += 1
                self.backends.append(backend)
        if self.array_count < len(values):
            self.roles = self._compute_roles()

    def _compute_roles(self) -> list[int]:
        has_scopes = any(node.kind.scope != 0 for node in self.nodes)
        scopes = get_leaf_scopes(self.nodes) if has_scopes else _NO_SCOPES
        roles = [ARRAY] * len(self.values)
        for index in range(len(roles)):
            if self.selector_ids is not None and self.selector_ids[index] > 0:
                roles[index] = STATIC
            elif self.backends[index] is None:
                role = get_role(self.values[index])
                scope = scopes[index] if has_scopes else 0
                if role == NUMBER and scope & IN_SETTINGS:
                    role = STATIC
                roles[index] = CONSTANT if role == UNKNOWN and scope & IN_ROWS else role
        return roles

    def replace_values(self, values: list[Leaf]) -> "Leaves":
        """Return a new `Leaves` with the same structure and with `values` as its leaves."""
        leaves = Leaves(self.tree, self.nodes, values, self.selector_ids)
        leaves.has_unpacked = self.has_unpacked
        return leaves

    def get_role(self, index: int) -> int:
        return ARRAY if self.roles is None else self.roles[index]

    def has_role(self, role: int) -> bool:
        return self.roles is not None and role in self.roles

    def has_rows(self) -> bool:
        """Return whether any leaf is an array or a column."""
        return self.array_count > 0 or self.has_role(COLUMN)

    def find_indices(self, role: int) -> list[int]:
        """Return the indices of the leaves that have `role`."""
        return [index for index in range(len(self.values)) if self.get_role(index) == role]

    def get_distinct_backends(self) -> list[Backend]:
        if self.common_backend is not None:
            return [self.common_backend]
        return list({backend: None for backend in self.backends if backend is not None})

    def get_arrays(self) -> list[Array]:
        if self.roles is None:
            return self.values
        return [self.values[index] for index in self.find_indices(ARRAY)]

    def visit_leaves(self, visitor: LeafVisitor) -> list[Any]:
        """Return the result of `visitor` for each leaf.

        If `visitor` raises an exception, add the path of the leaf to the exception.
        """
        values = self.values
        results: list[Any] = [None] * len(values)
        index = 0
        try:
            for index in range(len(values)):
                backend = self.backends[index]
                if backend is not None:
                    results[index] = visitor.visit_array(index, backend, values[index])
                elif self.get_role(index) == NUMBER:
                    results[index] = visitor.visit_number(index, values[index])
                elif self.get_role(index) == COLUMN:
                    results[index] = visitor.visit_column(index, values[index])
                elif self.get_role(index) == STATIC:
                    results[index] = visitor.visit_static(index, values[index])
                else:
                    results[index] = visitor.visit_other(index, values[index])
        except Exception as error:
            raise wrap_leaf_error(
                visitor.translate_error(index, error),
                self.get_path(index),
                visitor.should_keep_error_class(),
            )
        return results

    def map_leaves(self, function: Callable[[int, Leaf], Any]) -> list[Any]:
        """Return `function(index, leaf)` for each leaf. Static leaves pass through."""
        return self.visit_leaves(_FunctionVisitor(function))

    def transform_tree(self, visitor: LeafVisitor) -> PyTree:
        """Return a tree of the results of `visitor`."""
        return self.build_tree(self.visit_leaves(visitor))

    def build_tree(self, values: list[Any]) -> PyTree:
        """Build a tree with the same structure, and with `values` as its leaves.

        If the input tree was a `Packed`, the result is a `Packed` whose leaves are separate arrays.
        """
        if self.moves_rows:
            check_batch_sizes(self.nodes, self.values, values)
        tree = build_tree(self.nodes, values)
        return repack_tree_like(self.tree, tree) if self.has_unpacked else tree

    def build_trees(self, pieces: list[Any], count: int) -> list[PyTree]:
        """Build `count` trees from `pieces`, which has a list of `count` values for each leaf.

        If `pieces` has no list for a leaf, every tree gets the original leaf.
        """
        if self.moves_rows:
            check_piece_batch_sizes(self.nodes, self.values, pieces, count)
        trees = build_trees(self.nodes, self.values, pieces, count)
        return [repack_tree_like(self.tree, tree) for tree in trees] if self.has_unpacked else trees

    def match_tree(self, other: PyTree, label: object, *, is_merged: bool = False) -> list[Any]:
        """Return the values of the tree `other` at the paths of these leaves.

        `other` must have the same structure, and `label` names it in errors. If `is_merged` is
        true, `other` contributes to a new tree, so its extra attributes must equal those of this
        tree.
        """
        attribute_rule: AttributeRule = NO_LOST_ATTRIBUTES if is_merged else NO_ARRAY_ATTRIBUTES
        if self.selector_ids is None:
            return match_exact_structure(
                self.nodes, materialize_iterator(other), label, attribute_rule
            )
        return match_subtrees(self.nodes, materialize_iterator(other), label, attribute_rule)

    def get_path(self, index: int) -> Path:
        return get_leaf_path(self.nodes, index)

    def format_expression(self, index: int) -> str:
        """Return the Python expression for the leaf at `index`, such as `tree['x']`."""
        return format_access_expression(self.nodes, get_leaf_node_indices(self.nodes)[index])

    def broadcast_argument(
        self, argument: Any, name: str, parse: Any = None, is_atomic: Any = None
    ) -> list[Any]:
        """Return one argument for each leaf, given a single value or a prefix tree of values.

        Args:
            argument: The value or the prefix tree.
            name: The parameter's name, for error messages.
            parse: An optional function that validates and converts each value.
            is_atomic: A predicate for containers that count as one value. The default is
                `is_atomic_argument`.
        """
        is_atomic = is_atomic or is_atomic_argument
        if not is_node(argument) or is_atomic(argument):
            return [argument if parse is None else parse(argument)] * len(self.values)
        leaf_arguments = match_prefix(self.nodes, argument, name, is_atomic)

        def parse_leaf_argument(index: int, leaf: Leaf) -> Any:
            leaf_argument = leaf_arguments[index]
            if self.get_role(index) == CONSTANT:
                return leaf_argument
            if is_node(leaf_argument) and not is_atomic(leaf_argument):
                message = f"expected one value for this leaf, got {type(leaf_argument).__name__}"
                raise StructureError(message, None, name)
            is_unused = leaf_argument is None and self.get_role(index) == NUMBER
            return leaf_argument if parse is None or is_unused else parse(leaf_argument)

        return self.map_leaves(parse_leaf_argument)

    def make_unknown_leaf_error(self, index: int, leaf: Leaf, label: str = "") -> LeafError:
        """Return the error for a `leaf` with the role UNKNOWN. `label` names the leaf's tree."""
        class_name, expression = type(leaf).__name__, self.format_expression(index)
        message = f"unsupported leaf type {class_name}; "
        if get_category(leaf) == EXACT_NUMBER_CLASS:
            message = f"arithmetic on a {class_name} is not supported; use float({expression})"
        elif is_stateful_object(leaf):
            message += f"pass {expression}.state_dict() instead"
        else:
            message += "convert it to arrays, or register its class with lw.register"
        return LeafError(
            f"{message}. If the leaf is not data, use lw.Static({expression})",
            self.get_path(index),
            label,
        )


@final
class _FunctionVisitor(LeafVisitor):
    def __init__(self, function: Callable[[int, Leaf], Any]) -> None:
        self.function = function

    def visit_other(self, index: int, leaf: Leaf) -> Any:
        return self.function(index, leaf)


def materialize_iterator(value: Any) -> PyTree:
    """Read an iterator, such as `model.parameters()`, into a list. Return other values as is."""
    return list(value) if not is_node(value) and isinstance(value, Iterator) else value


def classify_leaves(
    flat: FlatTree, selectors: list[Selector] | None = None, must_exist: bool = True
) -> Leaves:
    """Assign a role to each leaf of `flat`, without rejecting unknown leaves.

    Each subtree that `selectors` select becomes one STATIC leaf. If `must_exist` is False, a
    selector may name a path that does not exist.
    """
    if selectors is None:
        leaves = Leaves(flat.tree, flat.nodes, flat.leaves)
    else:
        selected = SelectedSubtrees(flat, selectors, must_exist)
        leaves = Leaves(flat.tree, selected.nodes, selected.leaves, selected.selector_ids)
    leaves.has_unpacked = flat.has_unpacked
    return leaves


def collect_leaves(
    tree: PyTree,
    static: Selector = None,
    axes: int = -1,
    sequence_rule: SequenceRule | None = None,
    in_place: bool = False,
    keyed: bool = False,
    *,
    allow_decimals: bool = False,
) -> Leaves:
    """Flatten `tree` for an array operation, and validate its leaves.

    Args:
        tree: A tree, or an iterator of trees.
        static: Selects subtrees that the operation passes through.
        axes: The number of leading axes that the operation uses, or -1 if unknown. A `Packed` is
            flattened to its buffers if all of these axes are batch axes.
        sequence_rule: Decides which lists and tuples are single leaves.
        in_place: Whether the operation modifies the leaves in place.
        keyed: Whether to record the keys of all nodes, which per-key options need.
        allow_decimals: Whether to pass Decimal and Fraction leaves through, for an operation that
            leaves Python numbers unchanged. A `sequence_rule` implies True.
    """
    root, keyed = materialize_iterator(tree), keyed or static is not None
    flat = (
        None
        if axes < 0 or keyed
        else flatten_tree(root, None, sequence_rule, keyed=False, axes_used=axes)
    )
    if flat is None or (in_place and flat.has_unpacked):
        flat = flatten_tree(
            root, None, sequence_rule, keyed, LIVE_LEAVES if in_place else READ_ONLY_LEAVES
        )
    leaves = classify_leaves(flat, None if static is None else [static])
    validate_leaves(leaves, allow_decimals=allow_decimals or sequence_rule is not None)
    leaves.is_caller_owned = root is tree
    return leaves


def validate_leaves(leaves: Leaves, *, allow_decimals: bool = True) -> Leaves:
    """Return `leaves`. Raise LeafError for an unknown leaf or an array in an extra attribute.

    With `allow_decimals`, a Decimal or a Fraction gets the role CONSTANT instead of raising.
    """
    check_no_array_attributes(leaves.nodes)
    if leaves.roles is not None and UNKNOWN in leaves.roles:
        for index in leaves.find_indices(UNKNOWN):
            leaf = leaves.values[index]
            if not allow_decimals or get_category(leaf) != EXACT_NUMBER_CLASS:
                raise leaves.make_unknown_leaf_error(index, leaf)
            leaves.roles[index] = CONSTANT
    return leaves


def select_weights(leaves: Leaves, *, skip_numbers: bool = True) -> Leaves:
    """Return `leaves`, with the role of each non-weight model leaf set to STATIC.

    The RNG state of an nnx model is not a weight. If `skip_numbers` is true, neither are the Python
    numbers in a model. A number in a flax `Variable` is always a weight.
    """
    skipped_scopes = IN_RNG_STATE | (IN_MODEL if skip_numbers and leaves.has_role(NUMBER) else 0)
    if not any(node.kind.scope & skipped_scopes for node in leaves.nodes):
        return leaves
    selector_ids = (
        [0] * len(leaves.values) if leaves.selector_ids is None else leaves.selector_ids.copy()
    )
    for index, scope in enumerate(get_leaf_scopes(leaves.nodes)):
        is_hyperparameter = (
            scope & (IN_MODEL | IN_VARIABLE) == IN_MODEL and leaves.get_role(index) == NUMBER
        )
        if scope & IN_RNG_STATE or (skip_numbers and is_hyperparameter):
            selector_ids[index] = selector_ids[index] or 1
    weights = Leaves(leaves.tree, leaves.nodes, leaves.values, selector_ids)
    weights.has_unpacked, weights.is_caller_owned = leaves.has_unpacked, leaves.is_caller_owned
    return weights


def flatten_array_leaves(tree: PyTree, strict: bool = False) -> FlatTree:
    """Flatten `tree` so that only its arrays are leaves. Other values are part of the structure.

    If `strict` is true, raise LeafError for a value that is not an array.
    """
    flat = flatten_tree(materialize_iterator(tree))
    check_no_array_attributes(flat.nodes)
    leaves = classify_leaves(flat)
    if leaves.roles is not None:
        is_array = [backend is not None for backend in leaves.backends]
        if strict:
            index = is_array.index(False)
            class_name = type(flat.leaves[index]).__name__
            raise LeafError(f"expected an array, got {class_name}", flat.get_path(index))
        flat.select_leaves(is_array)
    return flat


def collect_operand_leaves(
    trees: list[PyTree],
    names: Any,
    static: Selector = None,
    axes: int = -1,
    sequence_rule: SequenceRule | None = None,
    operand_count: int = _ALL_OPERANDS,
    in_place: bool = False,
) -> tuple[Leaves, list[list[Any]]]:
    """Broadcast `trees` to a common structure. Any tree may be a prefix of another.

    `names` labels the trees in errors. An array would be dropped if another tree has None or an
    empty container at its path. This is an error for the first `operand_count` trees. The other
    parameters are as in `collect_leaves`.

    Returns:
        The leaves of the first tree, and for each tree a list of its values at those leaves.
    """
    leaves = collect_leaves(trees[0], static, axes, sequence_rule, in_place)
    values_by_tree = [leaves.values]
    is_leaf = None if sequence_rule is None else is_column
    for tree_index in range(1, len(trees)):
        if not is_node(trees[tree_index]):
            values_by_tree.append([trees[tree_index]] * len(leaves.values))
            continue
        mode = MATCH_OPERAND if tree_index < operand_count else MATCH_PREFIX
        values_by_tree.append(
            match_prefix(leaves.nodes, trees[tree_index], names[tree_index], is_leaf, mode)
        )
        if not in_place and _has_deeper_subtree(leaves, values_by_tree[-1], sequence_rule):
            nodes, values_by_tree = broadcast_structures(
                tuple(trees), is_leaf, tuple(names), READ_ONLY_LEAVES, operand_count
            )
            broadcast_tree = repack_tree_like(trees[0], build_tree(nodes, values_by_tree[0]))
            return collect_leaves(broadcast_tree, static, -1, sequence_rule), values_by_tree
    return leaves, values_by_tree


def _has_deeper_subtree(
    leaves: Leaves, other_values: list[Any], sequence_rule: SequenceRule | None
) -> bool:
    """Return whether any item of `other_values` is a container instead of a leaf.

    `other_values` has one item for each leaf in `leaves`. Items at static leaves are ignored.
    """
    leaf_class: Any = None
    for index in range(len(other_values)):
        value = other_values[index]
        if type(value) is not leaf_class and not is_node(value):
            leaf_class = type(value)
        elif type(value) is not leaf_class and leaves.get_role(index) not in (COLUMN, STATIC):
            is_leaf = sequence_rule is not None and isinstance(value, list) and is_column(value)
            if not is_leaf:
                return True
    return False
