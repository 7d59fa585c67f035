"""Application of a user's function to the leaves of one or more trees."""

from collections.abc import Callable
from typing import Any

from ..aliases import IsLeaf, Leaf, PyTree
from ..errors import StructureError, add_path_note
from .attribute_rules import AttributeRule
from .build import build_tree
from .flatten import FlatTree, flatten_tree
from .kinds import is_node
from .match import MATCH_OPERAND, MATCH_PREFIX, match_prefix, match_subtrees
from .node_lists import get_leaf_path, get_leaf_paths, graft_structures
from .nodes import LEAF_NODE, Node
from .values import has_axes


def call_on_leaves(
    f: Callable[..., Any], nodes: list[Node], first: list[Leaf], rest: list[list[Leaf]]
) -> list[Any]:
    """Replace `first[i]` with `f(first[i], rest[0][i], ...)` for each `i`, and return `first`."""
    index = 0
    try:
        # The first three branches avoid building an argument list for each leaf.
        if len(rest) == 0:
            for index in range(len(first)):
                first[index] = f(first[index])
        elif len(rest) == 1:
            second = rest[0]
            for index in range(len(first)):
                first[index] = f(first[index], second[index])
        elif len(rest) == 2:
            second, third = rest[0], rest[1]
            for index in range(len(first)):
                first[index] = f(first[index], second[index], third[index])
        else:
            for index in range(len(first)):
                first[index] = f(first[index], *[leaves[index] for leaves in rest])
    except Exception as error:
        add_path_note(error, get_leaf_path(nodes, index))
        raise
    return first


def _match_trees(
    nodes: list[Node], rest: tuple[PyTree, ...], attribute_rule: AttributeRule | None = None
) -> list[list[PyTree]]:
    return [
        match_subtrees(nodes, rest[index], index + 1, attribute_rule) for index in range(len(rest))
    ]


def map_leaves(
    f: Callable[..., Any],
    nodes: list[Node],
    leaves: list[Leaf],
    rest: tuple[PyTree, ...],
    attribute_rule: AttributeRule | None = None,
) -> PyTree:
    """Call `f` on each of `leaves` and the matching values in `rest`, and return a new tree.

    `nodes` is the structure of the first tree. The list `leaves` is overwritten.
    """
    return build_tree(
        nodes, call_on_leaves(f, nodes, leaves, _match_trees(nodes, rest, attribute_rule))
    )


def map_tree(
    f: Callable[..., Any], tree: PyTree, rest: tuple[PyTree, ...], is_leaf: IsLeaf
) -> PyTree:
    flat = flatten_tree(tree, is_leaf)
    return map_leaves(f, flat.nodes, flat.leaves, rest)


def map_with_paths(
    f: Callable[..., Any], tree: PyTree, rest: tuple[PyTree, ...], is_leaf: IsLeaf
) -> PyTree:
    flat = flatten_tree(tree, is_leaf, keyed=True)
    nodes = flat.nodes
    leaf_lists = _match_trees(nodes, rest)
    leaf_lists.insert(0, flat.leaves)
    return build_tree(nodes, call_on_leaves(f, nodes, get_leaf_paths(nodes), leaf_lists))


def zip_paths_and_leaves(flat: FlatTree) -> list[Any]:
    """Return a `(path, leaf)` pair for each leaf."""
    pairs = get_leaf_paths(flat.nodes)
    for index in range(len(pairs)):
        pairs[index] = (pairs[index], flat.leaves[index])
    return pairs


def broadcast_structures(
    trees: tuple[PyTree, ...],
    is_leaf: IsLeaf = None,
    names: tuple[Any, ...] = (),
    axes_used: int = -1,
    operand_count: int = 0,
) -> tuple[list[Node], list[list[Leaf]]]:
    """Broadcast `trees` to a common structure. Return that structure and each tree's leaves.

    `names` labels the trees in errors. Raise StructureError if one of the first `operand_count`
    trees has an array with axes where another tree has None or an empty container, because that
    array would be dropped.
    """
    if len(trees) == 0:
        raise StructureError("expected at least one tree, got none")
    flat = flatten_tree(trees[0], is_leaf, axes_used=axes_used)
    nodes = flat.nodes
    leaf_lists = [flat.leaves]
    for tree_index in range(1, len(trees)):
        label: Any = names[tree_index] if names else tree_index
        mode = MATCH_OPERAND if tree_index < operand_count else MATCH_PREFIX
        matched = match_prefix(nodes, trees[tree_index], label, is_leaf, mode)
        if any(is_node(value) for value in matched):
            # Check the limits on the whole tree, since each subtree alone may be within them.
            flatten_tree(trees[tree_index], is_leaf, axes_used=0)
            subtrees = [flatten_tree(value, is_leaf, axes_used=axes_used) for value in matched]
            for index, subtree in enumerate(subtrees):
                if not subtree.leaves and any(
                    has_axes(leaves[index]) for leaves in leaf_lists[:operand_count]
                ):
                    actual = "None" if matched[index] is None else type(matched[index]).__name__
                    tree_label = label if names else f"tree {tree_index}"
                    raise StructureError(
                        f"expected a leaf, got {actual}", get_leaf_path(nodes, index), tree_label
                    )
            nodes = graft_structures(nodes, [subtree.nodes for subtree in subtrees])
            leaf_lists = [_repeat_per_leaf(leaves, subtrees) for leaves in leaf_lists]
            matched = [leaf for subtree in subtrees for leaf in subtree.leaves]
        leaf_lists.append(matched)
    return nodes, leaf_lists


def _repeat_per_leaf(values: list[Leaf], subtrees: list[FlatTree]) -> list[Leaf]:
    """Repeat `values[i]` once for each leaf of `subtrees[i]`."""
    return [values[index] for index in range(len(values)) for _ in subtrees[index].leaves]


def map_broadcast_leaves(
    f: Callable[..., Any], trees: tuple[PyTree, ...], is_leaf: IsLeaf, build_result: bool
) -> PyTree:
    """Broadcast `trees` to a common structure, and call `f` on the corresponding leaves.

    Return the tree of results if `build_result` is true, and otherwise None.
    """
    nodes, leaf_lists = broadcast_structures(trees, is_leaf)
    if build_result:
        return build_tree(nodes, call_on_leaves(f, nodes, leaf_lists[0], leaf_lists[1:]))

    def call_and_discard_result(
        *leaves: Leaf,
    ) -> None:  # Discard the result, so that it is freed before the next call to `f`.
        f(*leaves)

    call_on_leaves(call_and_discard_result, nodes, leaf_lists[0], leaf_lists[1:])
    return None


def broadcast_prefix_tree(prefix: PyTree, tree: PyTree, is_leaf: IsLeaf) -> PyTree:
    """Broadcast `prefix` to the structure of `tree`, and return the resulting tree.

    Each leaf of `prefix` is repeated for all leaves in the matching subtree of `tree`.
    """
    nodes = flatten_tree(tree, is_leaf).nodes
    values = match_prefix(nodes, prefix, "the prefix", is_leaf)
    for index, value in enumerate(values):
        if is_node(value) and flatten_tree(value, is_leaf).nodes[0] is not LEAF_NODE:
            message = f"expected a leaf, as in the tree at this path, got {type(value).__name__}"
            raise StructureError(message, get_leaf_path(nodes, index), "the prefix")
    return build_tree(nodes, values)


def fold_leaves(f: Callable[[Any, Leaf], Any], flat: FlatTree, initializer: list[Any]) -> Any:
    """Reduce the leaves with `f`. `initializer` contains the initial value, or is empty."""
    leaves = flat.leaves
    accumulator = initializer[0] if initializer else leaves[0]
    index = 0
    try:
        for index in range(1 - len(initializer), len(leaves)):
            accumulator = f(accumulator, leaves[index])
    except Exception as error:
        add_path_note(error, flat.get_path(index))
        raise
    return accumulator
