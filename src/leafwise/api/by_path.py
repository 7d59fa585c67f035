"""Public functions that read, replace, select and rename parts of a tree by path.

A path is a tuple of keys, or a single key. None of these functions modifies its input.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar

from ..aliases import PyTree, Selector
from ..core import edit
from ..core.build import build_tree
from ..core.flat_keys import check_separator, nest_flat_dict, to_flat_keys
from ..core.flatten import flatten_tree
from ..core.kinds import repack_tree_like
from ..core.node_lists import get_leaf_paths
from ..core.nodes import ABSENT
from ..engine.attributes import check_no_array_attributes
from ..engine.selectors import compute_selection_mask, find_selected_paths
from ..errors import StructureError
from ..ops.rename.rules import rename_paths, rename_tree
from ..ops.template.matching import check_template_options, fill_template
from ..ops.template.state import list_state_entries

T = TypeVar("T")
Rule = Mapping[Any, Any] | Callable[[tuple[Any, ...]], Any]


def get(tree: PyTree, path: Any) -> Any:
    """Return the subtree or leaf of `tree` at `path`.

    Args:
        tree: Any tree.
        path: A tuple of keys, or a single key. A missing path raises `KeyError`.

    >>> lw.get({"layers": [{"w": 1}]}, ("layers", 0, "w"))
    1
    """
    return edit.get_by_path(tree, edit.to_path_tuple(path))


def set(tree: T, path: Any, value: Any) -> T:
    """Return a copy of `tree` with `value` at `path`.

    Args:
        tree: Any tree. The result shares the subtrees that are not on `path`.
        path: A tuple of keys, or a single key. Missing keys are added to mappings.
        value: The new leaf or subtree.

    >>> lw.set({"a": [1, 2]}, ("a", 0), 9)
    {'a': [9, 2]}
    """
    result: T = repack_tree_like(tree, edit.set_by_path(tree, edit.to_path_tuple(path), 0, value))
    return result


def select(tree: T, *selectors: Selector) -> T:
    """Return a tree with only the parts of `tree` that `selectors` select.

    Mappings drop their unselected keys. Other containers hold None for unselected children.

    Args:
        tree: Any tree.
        *selectors: Keys, paths, `match` patterns, predicates on leaves, or lists of these. Patterns
            and predicates that select nothing raise `StructureError`, unless they are made with
            `match(..., optional=True)`.

    >>> lw.select({"obs": {"x": 1, "y": 2}, "r": 3, "info": 4}, ("obs", "x"), "r")
    {'obs': {'x': 1}, 'r': 3}
    """
    result: T = _prune_tree(tree, selectors, keeps_selected=True)
    return result


def exclude(tree: T, *selectors: Selector) -> T:
    """Return `tree` without the parts that `selectors` select.

    Mappings drop the selected keys. Other containers hold None for the selected children.

    Args:
        tree: Any tree.
        *selectors: Keys, paths, `match` patterns, predicates on leaves, or lists of these.

    >>> lw.exclude({"obs": [1, 2], "info": 3}, "info", ("obs", 0))
    {'obs': [None, 2]}
    """
    result: T = _prune_tree(tree, selectors, keeps_selected=False)
    return result


def _prune_tree(tree: PyTree, selectors: tuple[Selector, ...], keeps_selected: bool) -> Any:
    paths = find_selected_paths(tree, list(selectors), allow_empty=not keeps_selected)
    pruned = (
        None if tree is None and not paths else edit.prune_paths(tree, paths, (), keeps_selected)
    )
    return None if pruned is ABSENT else repack_tree_like(tree, pruned)


def merge(*trees: PyTree) -> Any:
    """Merge the mappings of `trees` recursively, and return the merged tree.

    Lists of mappings, such as a model's layers, are merged item by item. For any other value at the
    same path, the last tree takes precedence.

    Args:
        *trees: One or more trees.

    >>> lw.merge({"a": {"x": 1}, "b": [1, 2]}, {"a": {"y": 2}, "b": [3]})
    {'a': {'x': 1, 'y': 2}, 'b': [3]}
    """
    if not trees:
        raise StructureError("expected at least one tree, got none")
    return repack_tree_like(trees[0], edit.merge_trees(list(trees)))


def partition(tree: T, selector: Selector) -> tuple[T, T]:
    """Split `tree` into the leaves that `selector` selects and the remaining leaves.

    Args:
        tree: Any tree.
        selector: As in `select`.

    Returns:
        Two trees with the containers of `tree`. The first has None in place of the unselected
        leaves, and the second has None in place of the selected leaves.

    >>> lw.partition({"w": 1.5, "name": "layer"}, lambda leaf: isinstance(leaf, float))
    ({'w': 1.5, 'name': None}, {'w': None, 'name': 'layer'})
    """
    flat = flatten_tree(tree, keyed=not callable(selector))
    selection_mask = compute_selection_mask(flat, selector, allow_empty=False)
    pairs = list(zip(flat.leaves, selection_mask, strict=True))
    return (
        build_tree(flat.nodes, [leaf if is_selected else None for leaf, is_selected in pairs]),
        build_tree(flat.nodes, [None if is_selected else leaf for leaf, is_selected in pairs]),
    )


def combine(*trees: T) -> T:
    """Combine `trees`, taking the value that is not None at each path. This inverts `partition`.

    Args:
        *trees: One or more trees. Different leaves at the same path raise `StructureError`.

    >>> lw.combine({"w": 1.5, "name": None}, {"w": None, "name": "layer"})
    {'w': 1.5, 'name': 'layer'}
    """
    if not trees:
        raise StructureError("expected at least one tree, got none")
    combined: T = edit.combine_trees(trees)
    return combined


def mask(tree: PyTree, selector: Selector) -> Any:
    """Return a tree with True for each leaf that `selector` selects, and False for the others.

    The result can be passed as the `mask` argument of an optax transformation.

    Args:
        tree: Any tree.
        selector: As in `select`.

    >>> lw.mask({"fc": {"weight": np.ones(2), "bias": np.ones(1)}}, lw.match("*.weight"))
    {'fc': {'weight': True, 'bias': False}}
    """
    flat = flatten_tree(tree, keyed=not callable(selector))
    selection_mask = compute_selection_mask(flat, selector, allow_empty=False)
    return repack_tree_like(tree, build_tree(flat.nodes, selection_mask))


def rename(tree: PyTree, rule: Rule) -> Any:
    """Return a tree with the leaves of `tree` at new paths.

    Containers keep their class if that class can hold the new keys, and become dicts otherwise. Two
    leaves with the same new path raise `StructureError`.

    Args:
        tree: Any tree.
        rule: A mapping from old prefixes to new prefixes, or a function from a leaf's path to its
            new path. A prefix is a key or a path, and may end at a dot inside a key. The longest
            matching prefix is used. A prefix that matches no path raises `StructureError`.

    >>> lw.rename({"module.fc.weight": 1, "module.fc.bias": 2}, {"module.fc": "head"})
    {'head.weight': 1, 'head.bias': 2}
    >>> lw.rename({"obs": {"pos": 1}, "r": 2}, {("obs", "pos"): "pos", "r": ("next", "reward")})
    {'pos': 1, 'next': {'reward': 2}}
    >>> lw.rename({"fc": {"w": 1}}, lambda path: (*path[:-1], path[-1].upper()))
    {'fc': {'W': 1}}
    """
    return repack_tree_like(tree, rename_tree(tree, rule))


def to_flat(tree: PyTree, sep: str = ".") -> dict[str, Any]:
    """Return a dict that maps each leaf's path, joined by `sep`, to the leaf.

    The dict also has entries for the containers' extra attributes and for the position of a
    transformers cache, so that `from_flat` with `like` can restore or check them.

    Args:
        tree: Any tree. Two paths that give the same name raise `StructureError`.
        sep: The separator between the keys of a path.

    >>> lw.to_flat({"layers": [{"w": 1}], "step": 2})
    {'layers.0.w': 1, 'step': 2}
    """
    flat = flatten_tree(tree, keyed=True)
    check_no_array_attributes(flat.nodes)
    states = list_state_entries(flat.nodes)
    paths = get_leaf_paths(flat.nodes) + [state.path for state in states]
    values = flat.leaves + [state.value for state in states]
    return dict(zip(to_flat_keys(paths, sep), values, strict=True))


def from_flat(
    flat: Mapping[str, Any],
    like: PyTree = None,
    sep: str = ".",
    *,
    rename: Rule | None = None,
    missing: Literal["error", "keep"] = "error",
    extra: Literal["error", "ignore"] = "error",
) -> Any:
    """Build a tree from a flat dict. This is the inverse of `to_flat`.

    Args:
        flat: Maps names, such as "layers.0.w", to leaves.
        like: A template for the result. Each array must have the shape of the corresponding array
            in `like`, and is converted to that array's library, dtype and device. An array that
            needs no conversion is not copied. Without `like`, every container is a dict.
        sep: The separator between the keys in a name.
        rename: A rule, as in `lw.rename`. It is applied to the names before the tree is built.
        missing: What to do if a leaf of `like` is not in `flat`: "error" raises, and "keep" keeps
            the leaf.
        extra: What to do if an entry of `flat` is not in `like`: "error" raises, and "ignore" skips
            it.

    >>> lw.from_flat({"layers.0.w": 1})
    {'layers': {'0': {'w': 1}}}
    >>> lw.from_flat({"layers.0.w": np.ones(1)}, like={"layers": [{"w": np.zeros(1, "float16")}]})
    {'layers': [{'w': array([1.], dtype=float16)}]}
    """
    check_template_options(like, missing, extra)
    check_separator(sep)
    if rename is not None:
        paths = rename_paths([(name,) for name in flat], rename, sep)
        flat = dict(zip(to_flat_keys(paths, sep), flat.values(), strict=True))
    if like is None:
        return nest_flat_dict(flat, sep)
    return fill_template(flat, like, sep, missing, extra)
