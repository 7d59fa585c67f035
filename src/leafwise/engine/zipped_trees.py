"""Zips several trees: finds their common structure, and each tree's value at every leaf."""

from typing import final

from mypy_extensions import mypyc_attr

from ..aliases import Leaf, PyTree, Selector
from ..backends.base import Backend
from ..backends.numpy.backend import NUMPY_SUBCLASS
from ..backends.registry import get_backend
from ..core.edit import build_mapping_like, copy_entries
from ..core.flatten import SequenceRule, check_tree_limits, flatten_tree
from ..core.kinds import get_node_kind, is_node, unpack_if_packed
from ..core.match import MATCH_MISSING_KEYS, MATCH_SUBTREES, TreeMatcher, match_exact_structure
from ..core.mismatch import describe_node
from ..core.node_lists import get_node_paths
from ..core.nodes import ABSENT, LEAF_KIND, READ_ONLY_LEAVES, ListSource, NodeChildren
from ..core.sequences import LIST_KIND
from ..core.values import is_same_value
from ..errors import LeafError, StructureError
from ..paths import format_value
from .leaves import Leaves, classify_leaves
from .roles import BATCH_LIST_RULE, is_column


@final
@mypyc_attr(acyclic=True, free_list_len=1)
class ZippedTrees:
    """The values of several trees, grouped by leaf, for `stack`, `cat` and `collate`.

    `columns[index]` lists the value of leaf `index` in each tree. `leaves` has one representative
    value per leaf, taken from the first tree that contains the leaf.

    If `fills_missing` is true, a missing key or None becomes `ABSENT`. `length_hint` is appended to
    the error message for lists whose lengths differ.
    """

    def __init__(
        self,
        trees: list[PyTree],
        sequence_rule: SequenceRule,
        selectors: list[Selector] | None,
        axes: int,
        fills_missing: bool,
        keyed: bool,
        length_hint: str,
    ) -> None:
        if len(trees) == 0:
            raise StructureError("expected at least one tree, got none")
        self.sequence_rule = sequence_rule
        self.selectors = selectors
        self.fills_missing = fills_missing
        self.keyed = keyed or fills_missing or selectors is not None
        # This is True if `leaves` may combine the leaves of several trees.
        self.has_merged_structure = False
        try:
            self.leaves = self._collect_leaves(
                trees[0], -1 if self.keyed else axes, not fills_missing
            )
            matched_values = self._match_trees(self.leaves, trees, 1)
        except StructureError:
            self.leaves = self._collect_leaves(self._merge_structures(trees), -1, not fills_missing)
            self.has_merged_structure = True
            try:
                matched_values = self._match_trees(self.leaves, trees, 0)
            except StructureError as error:
                if _is_error_at_list(self.leaves, error):
                    error.args = (f"{error.args[0]}; {length_hint}",)
                raise
        if fills_missing:
            matched_values = [ABSENT if leaf is None else leaf for leaf in matched_values]
        leaf_count = len(self.leaves.values)
        self.columns: list[list[Leaf]] = [
            matched_values[start::leaf_count] for start in range(leaf_count)
        ]

    def _collect_leaves(self, tree: PyTree, axes: int, must_exist: bool) -> Leaves:
        flat = flatten_tree(
            tree, None, self.sequence_rule, self.keyed, READ_ONLY_LEAVES if axes < 0 else axes
        )
        return classify_leaves(flat, self.selectors, must_exist)

    def _match_trees(self, leaves: Leaves, trees: list[PyTree], start: int) -> list[Leaf]:
        """Match each of `trees` against `leaves`, and return all their leaf values in one list.

        The values are in the order of `trees`. If `start` is 1, the values of the first tree are
        taken from `leaves` without matching.
        """
        matcher = TreeMatcher(
            leaves.nodes, MATCH_MISSING_KEYS if self.fills_missing else MATCH_SUBTREES
        )
        matcher.is_read_only = True
        matcher.matched = leaves.values.copy() if start > 0 else []
        for tree_index in range(start, len(trees)):
            matcher.match_tree(trees[tree_index], tree_index)
        return matcher.matched

    def _merge_structures(self, trees: list[PyTree]) -> PyTree:
        """Return `trees[0]`, with its empty lists and missing keys filled from the other trees."""
        merged = trees[0]
        leaves = self._collect_leaves(merged, -1, must_exist=False)
        for tree in trees[1:]:
            try:
                self._match_trees(leaves, [tree], 0)
            except StructureError:
                check_tree_limits(tree)
                try:
                    merged = self._merge_subtrees(merged, tree)
                except StructureError:
                    # A TensorDict rejects an entry with a different batch size, so merge in the
                    # opposite order.
                    merged = self._merge_subtrees(tree, merged)
                leaves = self._collect_leaves(merged, -1, must_exist=False)
        return merged

    def _merge_subtrees(self, merged: PyTree, other: PyTree) -> PyTree:
        """Return `merged`, completed with values from `other`.

        The values of `other` replace empty lists and None, and supply missing keys.
        """
        merged, other = unpack_if_packed(merged), unpack_if_packed(other)
        kind, other_kind = get_node_kind(merged), get_node_kind(other)
        if merged is None:
            if self.fills_missing or (self.sequence_rule is BATCH_LIST_RULE and is_nullable(other)):
                return other
            return None
        if kind.is_sequence and len(merged) == 0:
            is_data = other_kind.is_sequence and self.sequence_rule.is_leaf(other, other, 0)
            return other if is_data or get_backend(other) is not None else merged
        if type(merged) is tuple and self.sequence_rule is BATCH_LIST_RULE and is_nullable(other):
            return other if is_null_column(merged) else merged
        if kind is LEAF_KIND or kind.family is not other_kind.family:
            return merged
        entries, other_entries = copy_entries(merged), copy_entries(other)
        if entries is not None and other_entries is not None:
            for key, child in other_entries.items():
                if key in entries:
                    entries[key] = self._merge_subtrees(entries[key], child)
                elif self.fills_missing:
                    entries[key] = child
            try:
                return build_mapping_like(merged, entries)
            except RuntimeError as error:
                class_name = type(merged).__name__
                raise StructureError(
                    f"the {class_name} inputs have different keys, and their entries cannot be "
                    f"merged into one {class_name}; pass dicts instead"
                ) from error
        node_children = NodeChildren(kind, merged)
        other_children = NodeChildren(other_kind, other).children
        if len(other_children) != len(node_children.children):
            return merged
        children = [
            self._merge_subtrees(node_children.children[index], other_children[index])
            for index in range(len(other_children))
        ]
        return kind.build_container(node_children.node, ListSource(children))


def _is_error_at_list(leaves: Leaves, error: StructureError) -> bool:
    """Return whether `error.path` refers to a list in the structure of `leaves`."""
    paths = get_node_paths(leaves.nodes)
    return error.path in paths and leaves.nodes[paths.index(error.path)].kind is LIST_KIND


def is_nullable(value: PyTree) -> bool:
    """Return whether `value` is a column or an object array. Both can store None as a row."""
    backend = get_backend(value)
    if backend is None:
        return is_column(value)
    return backend.supports_objects and bool(value.dtype.kind == "O" and value.ndim > 0)


def is_null_column(value: PyTree) -> bool:
    """Return whether `value` is a list or a tuple whose items are all None."""
    return isinstance(value, (list, tuple)) and all(item is None for item in value)


def get_first_present_value(column: list[Leaf]) -> Leaf:
    """Return the first value in `column` that is not `ABSENT`, or None if there is none."""
    for leaf in column:
        if leaf is not ABSENT:
            return leaf
    return None


def has_uniform_type(column: list[Leaf]) -> bool:
    cls = type(column[0])
    return all(type(leaf) is cls for leaf in column)


def validate_common_backend(column: list[Leaf]) -> Backend:
    """Return the common backend of the arrays in `column`.

    Raise LeafError if an item is not an array, or if the arrays are from different libraries.
    """
    common = next(backend for backend in map(get_backend, column) if backend is not None)
    for tree_index, leaf in enumerate(column):
        backend = get_backend(leaf)
        if backend is NUMPY_SUBCLASS and common.supports_objects:
            common = NUMPY_SUBCLASS
        elif leaf is not ABSENT and (backend is None or backend.name != common.name):
            actual = type(leaf).__name__ if backend is None else f"a {backend.name} array"
            message = f"expected a {common.name} array, as in other trees, got {actual}"
            raise LeafError(message, None, f"tree {tree_index}")
    return common


def find_container_mismatch(column: list[Leaf]) -> StructureError | None:
    """Return an error if `column` has a leaf for the first tree, but a container for another.

    `column` has one value per tree. A list never counts as a mismatch. A tuple does not count if
    the first value is a list or a tuple.
    """
    has_lists = isinstance(get_first_present_value(column), (list, tuple))
    if not has_lists and is_node(get_first_present_value(column)):
        return None
    for tree_index, leaf in enumerate(column):
        if is_node(leaf) and not isinstance(leaf, (list, tuple) if has_lists else list):
            actual = describe_node(flatten_tree(leaf).nodes[0])
            return StructureError(f"expected a leaf, got {actual}", None, f"tree {tree_index}")
    return None


def is_same_tree(first: PyTree, second: PyTree) -> bool:
    """Return whether two static values, which may be containers of arrays, are equal."""
    if first is second or not is_node(first):
        return is_same_value(first, second)
    flat = flatten_tree(first, axes_used=READ_ONLY_LEAVES)
    try:
        return all(map(is_same_value, flat.leaves, match_exact_structure(flat.nodes, second)))
    except StructureError:
        return False


def validate_common_value(column: list[Leaf], hint: str) -> Leaf:
    """Return the value that all items of `column` are equal to.

    If the items differ, raise LeafError and append `hint` to the message.
    """
    first = get_first_present_value(column)
    for tree_index, leaf in enumerate(column):
        if leaf is not ABSENT and not is_same_tree(first, leaf):
            message = (
                f"expected {format_value(first)}, as in the first tree, got {format_value(leaf)}"
            )
            raise LeafError(f"{message}; {hint}", None, f"tree {tree_index}")
    return first
