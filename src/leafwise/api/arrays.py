"""Public functions that work on the array leaves of a tree, and leave other leaves unchanged."""

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

from ..aliases import Array, PyTree
from ..core.apply import call_on_leaves, map_leaves
from ..core.build import build_tree
from ..core.flatten import FlatTree
from ..core.rebind import rebind_leaves
from ..core.structure import Structure, create_structure
from ..core.traced import TRACED
from ..engine.attributes import NO_ARRAY_ATTRIBUTES
from ..engine.leaves import classify_leaves, flatten_array_leaves
from ..engine.ties import find_tied_leaves
from ..errors import StructureError
from ..paths import format_value

T = TypeVar("T")


def arrays(tree: PyTree, strict: bool = False) -> list[Array]:
    """Return the array leaves of `tree`, in leaf order.

    Args:
        tree: Any tree.
        strict: If True, raise `LeafError` for a leaf that is not an array.

    >>> lw.arrays({"w": np.ones(2), "name": "layer"})
    [array([1., 1.])]
    """
    return flatten_array_leaves(tree, bool(strict)).leaves


def flatten_arrays(tree: PyTree, strict: bool = False) -> tuple[list[Array], Structure]:
    """Return the array leaves of `tree`, and a `Structure` that stores all its other leaves.

    Args:
        tree: Any tree.
        strict: If True, raise `LeafError` for a leaf that is not an array.

    >>> arrays, structure = lw.flatten_arrays({"w": np.ones(2), "name": "layer"})
    >>> lw.unflatten(structure, [np.zeros(1)])
    {'w': array([0.]), 'name': 'layer'}
    """
    flat = flatten_array_leaves(tree, bool(strict))
    return flat.leaves, create_structure(flat.nodes)


def unflatten_like(tree: T, arrays: Sequence[Array], start: int = 0) -> T:
    """Return a copy of `tree` whose array leaves are replaced by items of `arrays`.

    Args:
        tree: Supplies the structure and the leaves that are not arrays.
        arrays: The new arrays, in leaf order. Extra items are ignored.
        start: The index of the first item of `arrays` to use.

    >>> lw.unflatten_like({"w": np.ones(2), "name": "layer"}, [np.arange(1), np.arange(2)], 1)
    {'w': array([0, 1]), 'name': 'layer'}
    """
    flat = flatten_array_leaves(tree)
    start, array_count = operator.index(start), len(flat.leaves)
    if start < 0:
        raise ValueError(f"start= must not be negative, got {start}")
    new_arrays = list(arrays[start : start + array_count])
    if len(new_arrays) < array_count:
        message = f"expected {array_count} arrays from index {start}, got {len(new_arrays)}"
        raise StructureError(message, flat.get_path(len(new_arrays)))
    result: T = build_tree(flat.nodes, new_arrays)
    return result


def map_arrays(f: Callable[..., Any], tree: T, *rest: Any) -> T:
    """Apply `f` to each array leaf, and return a tree of the results.

    Args:
        f: Called with an array of `tree`, followed by the value at the same path in each of `rest`.
        tree: Supplies the structure. Its leaves that are not arrays pass through unchanged.
        *rest: Further trees with the structure of `tree`.

    >>> lw.map_arrays(np.negative, {"w": np.ones(2), "name": "layer"})
    {'w': array([-1., -1.]), 'name': 'layer'}
    """
    flat = flatten_array_leaves(tree)
    mapped: T = map_leaves(f, flat.nodes, flat.leaves, rest, NO_ARRAY_ATTRIBUTES)
    return mapped


def map_inplace(f: Callable[[Any], Any], tree: T) -> T:
    """Replace each array leaf by `f(leaf)` inside the containers of `tree`, and return `tree`.

    An immutable container is rebuilt inside its nearest mutable ancestor. An immutable container
    without a mutable ancestor raises `StructureError`. If the call fails, `tree` is unchanged.
    Leaves that share the same memory are tied: `f` is called once for them, and they stay tied.

    Args:
        f: Takes an array and returns its replacement.
        tree: The tree to modify.

    >>> tree = {"w": np.ones(2)}
    >>> lw.map_inplace(np.negative, tree) is tree
    True
    >>> tree
    {'w': array([-1., -1.])}
    """
    return _rebind_arrays(tree, partial(_map_preserving_ties, f), "lw.map_arrays")


def _map_preserving_ties(f: Callable[[Any], Any], flat: FlatTree) -> list[Array]:
    """Return `f(leaf)` for each leaf of `flat`. Tied leaves share the result of one call."""
    ties = {} if TRACED else find_tied_leaves(classify_leaves(flat))
    results: list[Array] = []

    def call_once_per_tie(array: Any) -> Any:
        first_index = ties.get(len(results))
        results.append(f(array) if first_index is None else results[first_index])
        return results[-1]

    return call_on_leaves(call_once_per_tie if ties else f, flat.nodes, flat.leaves, [])


def _rebind_arrays(
    tree: T,
    get_new_arrays: Callable[[FlatTree], list[Array]],
    out_of_place_name: str,
    rejects_conflicts: bool = False,
) -> T:
    """Replace the arrays of `tree` in place by the result of `get_new_arrays`.

    A container that appears at two paths may get two different values for one key. In that case,
    raise StructureError if `rejects_conflicts` is true.
    """
    flat = flatten_array_leaves(tree)
    result: T = rebind_leaves(
        flat.tree,
        flat.nodes,
        get_new_arrays(flat),
        out_of_place_name,
        flat.tree is tree,
        rejects_conflicts,
    )
    return result


def fill_inplace(tree: T, arrays: Iterable[Array]) -> T:
    """Replace the array leaves of `tree` by `arrays` in place, and return `tree`.

    Containers are modified as in `map_inplace`.

    Args:
        tree: The tree to modify.
        arrays: Exactly one new array for each array leaf, in leaf order.

    >>> lw.fill_inplace({"w": np.ones(2), "name": "layer"}, [np.zeros(1)])
    {'w': array([0.]), 'name': 'layer'}
    """
    new_arrays = list(arrays)

    def validate_new_arrays(flat: FlatTree) -> list[Array]:
        if len(new_arrays) != len(flat.leaves):
            raise StructureError(
                f"expected {len(flat.leaves)} arrays for the tree, got {len(new_arrays)}"
            )
        return new_arrays

    return _rebind_arrays(tree, validate_new_arrays, "lw.unflatten_like", rejects_conflicts=True)


def replace_inplace(tree: T, old: Iterable[Array], new: Iterable[Array]) -> T:
    """Replace specific arrays in `tree` in place, and return `tree`.

    Containers are modified as in `map_inplace`.

    Args:
        tree: The tree to modify.
        old: The arrays to replace. Leaves are matched by identity, not by value.
        new: The replacement for each array of `old`.

    >>> w = np.ones(2)
    >>> lw.replace_inplace({"tied": [w, w], "b": np.ones(1)}, [w], [np.zeros(1)])
    {'tied': [array([0.]), array([0.])], 'b': array([1.])}
    """
    if hasattr(old, "shape") or hasattr(new, "shape"):
        raise TypeError(
            f"replace_inplace expects two lists of arrays, got old={format_value(old)} and "
            f"new={format_value(new)}; for a single array, pass [old] and [new]"
        )
    old, new = list(old), list(new)
    if len(old) != len(new):
        raise ValueError(f"replace_inplace: `old` has {len(old)} arrays, but `new` has {len(new)}")
    replacement_by_id = {
        id(old_array): new_array for old_array, new_array in zip(old, new, strict=True)
    }
    return _rebind_arrays(
        tree,
        lambda flat: [replacement_by_id.get(id(array), array) for array in flat.leaves],
        "lw.map_arrays",
    )
