"""Public functions that flatten trees, rebuild them, and map functions over their leaves."""

from collections.abc import Callable, Iterable
from typing import Any

from ..aliases import Leaf, PyTree
from ..core import apply
from ..core.attribute_rules import NO_LOST_ATTRIBUTES
from ..core.build import build_tree, unflatten_leaves
from ..core.callbacks import CallbackKind
from ..core.flatten import flatten_tree
from ..core.match import match_exact_structure, match_subtrees
from ..core.structure import Structure, create_structure
from ..errors import StructureError
from ..paths import Path

IsLeaf = Callable[[Any], bool] | None
_NO_INITIALIZER: Any = object()


def flatten(tree: PyTree, is_leaf: IsLeaf = None) -> tuple[list[Leaf], Structure]:
    """Return the leaves of `tree` as a list, and its `Structure`.

    Args:
        tree: Any tree.
        is_leaf: Returns True for containers that should be treated as leaves.

    >>> lw.flatten({"b": (1, 2), "a": 3})
    ([3, 1, 2], Structure({'a': *, 'b': (*, *)}))
    """
    flat = flatten_tree(tree, is_leaf)
    # Set the attributes directly: an `__init__` call would make `flatten` about 20% slower on a
    # small tree.
    structure = Structure()
    structure._nodes = flat.nodes
    leaf_values = flat.leaves
    structure._num_leaves = len(leaf_values)
    return leaf_values, structure


def unflatten(structure: Structure, leaves: Iterable[Leaf]) -> Any:
    """Build a tree from a structure and its leaves. This is the inverse of `flatten`.

    Args:
        structure: A `Structure` from `flatten` or `structure`.
        leaves: One value for each leaf of `structure`, in leaf order.

    >>> lw.unflatten(lw.structure({"b": 0, "a": 0}), [1, 2])
    {'b': 2, 'a': 1}
    """
    if not isinstance(structure, Structure):
        raise TypeError(
            f"unflatten expects a Structure as its first argument, got {type(structure).__name__}"
        )
    return unflatten_leaves(structure._nodes, structure._num_leaves, leaves)


def leaves(tree: PyTree, is_leaf: IsLeaf = None) -> list[Leaf]:
    """Return the leaves of `tree`. Dict keys are sorted, but `OrderedDict` keys are not.

    Args:
        tree: Any tree.
        is_leaf: Returns True for containers that should be treated as leaves.

    >>> lw.leaves({"b": [1, None], "a": "text"})
    ['text', 1]
    """
    return flatten_tree(tree, is_leaf).leaves


def structure(tree: PyTree, is_leaf: IsLeaf = None) -> Structure:
    """Return the `Structure` of `tree`: its containers without its leaves.

    Args:
        tree: Any tree.
        is_leaf: Returns True for containers that should be treated as leaves.

    >>> lw.structure([1, {"a": 2}])
    Structure([*, {'a': *}])
    """
    return create_structure(flatten_tree(tree, is_leaf).nodes)


def map(f: Callable[..., Any], tree: PyTree, *rest: PyTree, is_leaf: IsLeaf = None) -> Any:
    """Call `f` on each leaf, and return a tree of the results.

    Args:
        f: Called with a leaf of `tree`, followed by the value at the same path in each of `rest`.
        tree: Supplies the containers and key order of the result.
        *rest: Trees that have `tree` as a prefix. They are checked before the first call of `f`.
        is_leaf: Returns True for containers of `tree` that should be treated as leaves.

    >>> lw.map(lambda x, y: x + y, {"b": 1, "a": 2}, {"a": 20, "b": 10})
    {'b': 11, 'a': 22}
    """
    return apply.map_tree(f, tree, rest, is_leaf)


def reduce(
    f: Callable[[Any, Any], Any],
    tree: PyTree,
    initializer: Any = _NO_INITIALIZER,
    is_leaf: IsLeaf = None,
) -> Any:
    """Combine the leaves of `tree` into one value, in leaf order, as `functools.reduce` does.

    Args:
        f: Called with the accumulated value and the next leaf.
        tree: Any tree.
        initializer: The initial value. It is required if `tree` has no leaves.
        is_leaf: Returns True for containers that should be treated as leaves.

    >>> lw.reduce(max, {"a": 1, "b": [5, 2]})
    5
    """
    flat = flatten_tree(tree, is_leaf)
    if initializer is _NO_INITIALIZER and not flat.leaves:
        raise TypeError("reduce: the tree has no leaves; pass initializer=")
    return apply.fold_leaves(f, flat, [] if initializer is _NO_INITIALIZER else [initializer])


def transpose(outer: Structure, inner: Structure | None, tree: PyTree) -> Any:
    """Swap the outer and inner levels of a tree of trees.

    Args:
        outer: The structure of the outer levels.
        inner: The structure of each inner tree, or None to use that of the first inner tree.
        tree: A tree with the structure `outer`, whose leaves are trees with the structure `inner`.

    >>> lw.transpose(lw.structure([0, 0]), None, [{"a": 1, "b": 2}, {"a": 3, "b": 4}])
    {'a': [1, 3], 'b': [2, 4]}
    """
    if not isinstance(outer, Structure) or not isinstance(inner, Structure | None):
        raise TypeError(
            f"transpose expects a Structure for `outer` and `inner`, got {type(outer).__name__} "
            f"and {type(inner).__name__}; create them with lw.structure"
        )
    if inner is None:
        if not outer.num_leaves:
            raise StructureError("the outer structure has no leaves, so `inner` must be given")
        inner = structure(match_subtrees(outer._nodes, tree)[0])
    leaf_values = _match_composed_structure(outer, inner, tree)
    inner_leaf_count = inner.num_leaves
    return build_tree(
        inner._nodes,
        [
            build_tree(outer._nodes, leaf_values[offset::inner_leaf_count])
            for offset in range(inner_leaf_count)
        ],
    )


def _match_composed_structure(outer: Structure, inner: Structure, tree: PyTree) -> list[Leaf]:
    """Return the leaves of `tree`, which must have the structure `outer.compose(inner)`."""
    try:
        return match_exact_structure(outer.compose(inner)._nodes, tree, "", NO_LOST_ATTRIBUTES)
    except StructureError:
        # A registered flatten callback may flatten its children recursively, so the inner trees do
        # not appear as subtrees. To support this case, build the expected tree from the leaves of
        # `tree`, and check that both trees have the same structure.
        flat, inner_leaf_count = flatten_tree(tree), inner.num_leaves
        has_callbacks = any(isinstance(node.kind, CallbackKind) for node in outer._nodes)
        if not has_callbacks or len(flat.leaves) != outer.num_leaves * inner_leaf_count:
            raise
    inner_trees = [
        build_tree(
            inner._nodes, flat.leaves[index * inner_leaf_count : (index + 1) * inner_leaf_count]
        )
        for index in range(outer.num_leaves)
    ]
    expected = flatten_tree(build_tree(outer._nodes, inner_trees))
    return match_exact_structure(expected.nodes, tree, "", NO_LOST_ATTRIBUTES)


def flatten_with_path(
    tree: PyTree, is_leaf: IsLeaf = None
) -> tuple[list[tuple[Path, Leaf]], Structure]:
    """Return a list of `(path, leaf)` pairs, and the `Structure` of `tree`.

    The arguments are as in `flatten`.

    >>> lw.flatten_with_path({"a": [7]})
    ([(('a', 0), 7)], Structure({'a': [*]}))
    """
    flat = flatten_tree(tree, is_leaf, keyed=True)
    return apply.zip_paths_and_leaves(flat), create_structure(flat.nodes)


def leaves_with_path(tree: PyTree, is_leaf: IsLeaf = None) -> list[tuple[Path, Leaf]]:
    """Return a list of `(path, leaf)` pairs. The arguments are as in `leaves`.

    >>> lw.leaves_with_path({"a": [7], "b": 8})
    [(('a', 0), 7), (('b',), 8)]
    """
    return apply.zip_paths_and_leaves(flatten_tree(tree, is_leaf, keyed=True))


def map_with_path(
    f: Callable[..., Any], tree: PyTree, *rest: PyTree, is_leaf: IsLeaf = None
) -> Any:
    """Call `f(path, leaf, ...)` on each leaf, and return a tree of the results.

    The arguments are as in `map`.

    >>> lw.map_with_path(lambda path, leaf: lw.keystr(path), {"a": [7]})
    {'a': ['a[0]']}
    """
    return apply.map_with_paths(f, tree, rest, is_leaf)


def broadcast_map(f: Callable[..., Any], *trees: PyTree, is_leaf: IsLeaf = None) -> Any:
    """Map `f` over `trees`, where any tree may be a prefix of another tree.

    Where one tree has a leaf and another has a subtree, the leaf is repeated for every leaf of the
    subtree.

    Args:
        f: Called with one leaf from each of `trees`.
        *trees: One or more trees.
        is_leaf: Returns True for containers that should be treated as leaves.

    >>> lw.broadcast_map(lambda scale, x: scale * x, {"g": 2}, {"g": [1, 5]})
    {'g': [2, 10]}
    """
    return apply.map_broadcast_leaves(f, trees, is_leaf, build_result=True)


def visit(f: Callable[..., Any], *trees: PyTree, is_leaf: IsLeaf = None) -> None:
    """Call `f` as `broadcast_map` does, for its side effects only, and return None.

    >>> lw.visit(print, "leaf", [1, 2])
    leaf 1
    leaf 2
    """
    apply.map_broadcast_leaves(f, trees, is_leaf, build_result=False)


def broadcast(prefix: PyTree, tree: PyTree, is_leaf: IsLeaf = None) -> Any:
    """Return a tree with the structure of `tree`, filled by repeating the leaves of `prefix`.

    Args:
        prefix: A tree whose structure matches the outer levels of `tree`. Each leaf applies to a
            whole subtree.
        tree: Supplies the structure of the result.
        is_leaf: Returns True for containers that should be treated as leaves.

    >>> lw.broadcast({"w": 0.1, "b": 0.0}, {"w": [1, 2], "b": 3})
    {'w': [0.1, 0.1], 'b': 0.0}
    """
    return apply.broadcast_prefix_tree(prefix, tree, is_leaf)
