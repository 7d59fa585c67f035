"""Reading and editing of a tree by path, which visits only the containers on that path.

Except for `assign_by_path`, these functions return new containers and do not modify their inputs.
"""

from collections import deque
from collections.abc import Mapping, MutableMapping
from typing import Any, Final, final

from ..aliases import PyTree
from ..errors import PathError, StructureError
from ..paths import Path, format_value
from .attribute_rules import NO_LOST_ATTRIBUTES
from .build import build_tree
from .dicts import BareDictKind, MappingKind
from .flatten import flatten_tree
from .kinds import get_class_kind, get_node_kind, is_node, unwrap_packed
from .limits import MAX_DEPTH, MAX_NODE_COUNT, check_cycles_and_limits, make_depth_error
from .match import match_subtrees
from .mismatch import describe_node
from .node_lists import get_leaf_path
from .nodes import ABSENT, LEAF_KIND, LEAF_NODE, NONE_KIND, NONE_NODE, ListSource, NodeChildren
from .tree_entries import add_tree_entries

_KEYS_BEFORE_LIMIT_CHECK: Final = 300_000


def to_path_tuple(path: Any) -> Path:
    """Convert a single key, or a list or tuple of keys, to a path."""
    keys = tuple(path) if type(path) is tuple or type(path) is list else (path,)
    if len(keys) > MAX_DEPTH:
        raise make_depth_error(keys)
    return keys


def get_by_path(tree: PyTree, path: Path) -> PyTree:
    """Return the subtree at `path`. Raise PathError if the path does not exist."""
    for depth in range(len(path)):
        key = path[depth]
        child = ABSENT
        if type(tree) is dict:
            child = tree.get(key, ABSENT)
        elif type(tree) is list and type(key) is int and -len(tree) <= key < len(tree):
            child = tree[key]
        if child is ABSENT:
            parent = _get_node_children(tree, path[:depth], key)
            child = parent.children[_find_child_index(parent, path[:depth], key)]
        tree = child
    return tree


def normalize_path(tree: PyTree, path: Path) -> Path:
    """Return `path` in canonical form.

    Negative indices become non-negative, and namedtuple indices become field names.
    """
    keys: list[Any] = []
    for depth in range(len(path)):
        parent = _get_node_children(tree, path[:depth], path[depth])
        index = _find_child_index(parent, path[:depth], path[depth])
        keys.append(parent.node.get_keys()[index])
        tree = parent.children[index]
    return tuple(keys)


def _get_node_children(tree: PyTree, parent_path: Path, key: Any) -> NodeChildren:
    """Return the children of `tree`.

    If `tree` is a leaf or None, raise PathError with the path `(*parent_path, key)`.
    """
    tree = unwrap_packed(tree)
    kind = get_node_kind(tree)
    if kind is LEAF_KIND or kind is NONE_KIND:
        actual = "None" if tree is None else "a leaf"
        raise PathError(f"expected the parent to be a container, got {actual}", (*parent_path, key))
    return NodeChildren(kind, tree)


def _find_child_index(parent: NodeChildren, parent_path: Path, key: Any) -> int:
    node = parent.node
    if hasattr(key, "__index__") and issubclass(node.kind.cls, (list, tuple, deque)):
        if -node.arity <= key < node.arity:
            return int(key % node.arity)
    else:
        indices = {child_key: index for index, child_key in enumerate(node.get_keys())}
        child_index = indices.get(key)
        if child_index is not None:
            return child_index
    raise PathError(f"no key {format_value(key)} in {describe_node(node)}", (*parent_path, key))


def copy_entries(tree: PyTree) -> dict[Any, PyTree] | None:
    """Return the items of the mapping `tree` in a new dict, or None if `tree` is not a mapping."""
    kind = get_node_kind(tree)
    if isinstance(kind, MappingKind):
        return dict(kind.get_entries(tree).items())
    return dict(tree.items()) if kind is not LEAF_KIND and isinstance(tree, Mapping) else None


def build_mapping_like(mapping: Any, entries: dict[Any, PyTree]) -> Any:
    """Return a mapping of the same class as `mapping`, with the items `entries`."""
    kind = get_node_kind(mapping)
    if isinstance(kind, MappingKind):
        return rebuild_with_entries(kind, mapping, entries)
    if isinstance(mapping, MutableMapping) and hasattr(mapping, "empty"):
        # A TensorDict takes this branch, because it has an `empty` method.
        return mapping.empty().update(entries)
    return type(mapping)(entries)


def rebuild_with_entries(kind: MappingKind, mapping: Any, entries: dict[Any, PyTree]) -> Any:
    """Build a mapping that contains `entries`. `mapping` provides its class and attributes."""
    if kind.cls is dict:
        return entries
    result = kind.build_from_entries(NodeChildren(kind, mapping).node, entries)
    tree_class = _find_tree_class(kind.cls)
    if tree_class is not None:  # A Tree validates and converts the entries that are new.
        old = dict(mapping)
        changed = {
            key: value for key, value in entries.items() if old.get(key, ABSENT) is not value
        }
        add_tree_entries(result, changed, tree_class)
    if set(result) != set(entries):
        raise StructureError(
            f"cannot change the keys of a {kind.cls.__name__}, because it stores a separate list "
            f"of its keys; the requested keys are {format_value(list(entries))}, but the rebuilt "
            f"mapping has {format_value(list(result))}; convert the mapping with dict(...)"
        )
    return result


def _find_tree_class(cls: Any) -> Any:
    """Return the class `Tree` if `cls` is `Tree` or a subclass, and otherwise None."""
    for base in cls.__mro__:
        is_dict_subclass = base is not dict and issubclass(base, dict)
        if is_dict_subclass and type(get_class_kind(base)) is BareDictKind:
            return base
    return None


def set_by_path(tree: PyTree, path: Path, depth: int, value: PyTree) -> PyTree:
    """Return a copy of `tree` with `value` at `path[depth:]`. Missing mappings are created."""
    if depth == len(path):
        return value
    tree, key = unwrap_packed(tree), path[depth]
    entries = copy_entries(tree)
    if entries is not None:
        child = entries.get(key, ABSENT)
        if child is ABSENT and depth + 1 < len(path):
            # Create the missing mapping with its parent's class, with two exceptions. A Tree
            # converts nested dicts itself. A class with a `__dict__` may need attribute values that
            # are unknown here.
            is_bare_dict = isinstance(tree, dict) and not hasattr(tree, "__dict__")
            uses_parent_class = is_bare_dict and _find_tree_class(type(tree)) is None
            child = build_mapping_like(tree, {}) if uses_parent_class else {}
        entries[key] = set_by_path(child, path, depth + 1, value)
        return build_mapping_like(tree, entries)
    parent = _get_node_children(tree, path[:depth], key)
    index = _find_child_index(parent, path[:depth], key)
    parent.children[index] = set_by_path(parent.children[index], path, depth + 1, value)
    return parent.node.kind.build_container(parent.node, ListSource(parent.children))


def assign_by_path(tree: PyTree, path: Path, depth: int, value: PyTree) -> PyTree:
    """Store `value` in `tree` at `path[depth:]`, in place, and return `tree`.

    If `tree` is immutable and its child must be replaced, return a rebuilt copy instead.
    """
    key, is_last_key = path[depth], depth + 1 == len(path)
    if is_last_key and isinstance(tree, MutableMapping):
        tree[key] = value
        return tree
    parent = _get_node_children(tree, path[:depth], key)
    kind, index = parent.node.kind, _find_child_index(parent, path[:depth], key)
    old_child = parent.children[index]
    new_child = value if is_last_key else assign_by_path(old_child, path, depth + 1, value)
    slot = kind.find_slot(tree, parent.node.get_keys()[index], old_child)
    if slot is not ABSENT:
        kind.assign_child(tree, slot, new_child)
    elif new_child is not old_child:
        parent.children[index] = new_child
        return kind.build_container(parent.node, ListSource(parent.children))
    return tree


def prune_paths(tree: PyTree, paths: list[Path], prefix: Path, keep_paths: bool) -> PyTree:
    """Keep only the subtrees at `paths` if `keep_paths` is true. Otherwise, remove them.

    `tree` is the subtree at `prefix`, with which all `paths` start. The result is `ABSENT` if all
    of `tree` is removed. A removed child of a container other than a mapping becomes None.
    """
    depth = len(prefix)
    if any(len(path) == depth for path in paths):
        for path in paths:
            try:
                get_by_path(tree, path[depth:])
            except PathError as error:
                raise PathError(error.args[0], prefix + error.path) from None
        return tree if keep_paths else ABSENT
    tree = unwrap_packed(tree)
    if len(paths) == 0 and not is_node(tree):
        return ABSENT if keep_paths else tree
    entries = copy_entries(tree)
    parent = _get_node_children(tree, prefix, paths[0][depth] if paths else None)
    keys = parent.node.get_keys()
    children = dict(zip(keys, parent.children, strict=True)) if entries is None else entries
    paths_by_key: dict[Any, list[Path]] = {}
    for path in paths:
        key = path[depth]
        if key not in children:
            key = keys[_find_child_index(parent, prefix, key)]
        paths_by_key.setdefault(key, []).append(path)
    for key in children:
        if key in paths_by_key:
            children[key] = prune_paths(
                children[key], paths_by_key[key], (*prefix, key), keep_paths
            )
        elif keep_paths:
            children[key] = ABSENT
    if entries is not None:
        return build_mapping_like(
            tree, {key: child for key, child in children.items() if child is not ABSENT}
        )
    new_children = [None if child is ABSENT else child for child in children.values()]
    return parent.node.kind.build_container(parent.node, ListSource(new_children))


@final
class _Merger:
    """Merges the trees in `roots` recursively.

    A subtree is traversed only if several trees have a mergeable container at its path.

    The result shares all other subtrees with the inputs.
    """

    def __init__(self, roots: list[PyTree]) -> None:
        self.roots = roots
        self.keys_until_check = _KEYS_BEFORE_LIMIT_CHECK

    def merge_subtrees(self, trees: list[PyTree], path: Path) -> PyTree:
        """Merge `trees`, the values that the roots have at `path`.

        A value that is not mergeable overrides all earlier values, so only the trailing run of
        mergeable values contributes to the result.
        """
        depth = len(path)
        trees = [unwrap_packed(tree) for tree in trees]
        is_mergeable = _is_mapping if _is_mapping(trees[-1]) else _is_list_of_mappings
        start = len(trees)
        while start > 0 and is_mergeable(trees[start - 1]):
            start -= 1
        if start == len(trees) or (start + 1 == len(trees) and depth > 0):
            return trees[-1]
        if depth == MAX_DEPTH or self.keys_until_check < 0:
            self.keys_until_check = MAX_NODE_COUNT
            for root in self.roots:
                check_cycles_and_limits(root, None)
        entries: dict[Any, PyTree] = {}
        conflicts: dict[Any, list[PyTree]] = {}
        for tree in trees[start:]:
            items = copy_entries(tree)
            self.keys_until_check -= len(tree if items is None else items) + 1
            for key, child in enumerate(tree) if items is None else items.items():
                if key in entries:
                    if items is None and child is None:  # In a list, None marks a missing item.
                        continue
                    conflicts.setdefault(key, [entries[key]]).append(child)
                entries[key] = child
        for key, subtrees in conflicts.items():
            entries[key] = self.merge_subtrees(subtrees, (*path, key))
        if is_mergeable is _is_mapping:
            _check_no_lost_attributes(trees[start:], path)
            return build_mapping_like(trees[start], entries)
        return type(trees[start])(entries.values())


def _check_no_lost_attributes(mappings: list[Any], path: Path) -> None:
    """Raise StructureError if merging `mappings` would lose the value of an attribute.

    The merged mapping keeps only the attributes of `mappings[0]`.
    """
    for mapping in mappings[1:]:
        kind = get_node_kind(mapping)
        if kind.may_have_attributes(mapping):
            first = NodeChildren(get_node_kind(mappings[0]), mappings[0]).node
            message = NO_LOST_ATTRIBUTES.describe_violation(first, NodeChildren(kind, mapping).node)
            if message:
                raise StructureError(message, path)


def _is_mapping(tree: PyTree) -> bool:
    return is_node(tree) and isinstance(tree, Mapping)


def _is_list_of_mappings(tree: PyTree) -> bool:
    """Return whether `tree` is a built-in list or tuple that contains a mapping at any depth.

    Such a list, like the layers of a model, is merged by index. Other lists are replaced whole.
    """
    if type(tree) is not list and type(tree) is not tuple:
        return False
    return any(_is_mapping(leaf) for leaf in flatten_tree(tree, _is_mapping).leaves)


def merge_trees(trees: list[PyTree]) -> PyTree:
    """Merge `trees` recursively. Where their values conflict, the last value is used."""
    return _Merger(trees).merge_subtrees(trees, ())


def combine_trees(trees: tuple[PyTree, ...]) -> PyTree:
    """Return the first tree, with each None replaced by another tree's value at that path."""
    flat = flatten_tree(trees[0])
    nodes = [LEAF_NODE if node is NONE_NODE else node for node in flat.nodes]
    leaves = match_subtrees(nodes, trees[0])
    for tree_index in range(1, len(trees)):
        other_leaves = match_subtrees(nodes, trees[tree_index], tree_index, NO_LOST_ATTRIBUTES)
        for index in range(len(leaves)):
            leaf, other_leaf = leaves[index], other_leaves[index]
            if leaf is None:
                leaves[index] = other_leaf
            elif other_leaf is not None and other_leaf is not leaf:
                raise StructureError(
                    f"expected None, got {format_value(other_leaf)}; an earlier tree also has a "
                    "leaf at this path; to override the earlier leaf, use lw.merge",
                    get_leaf_path(nodes, index),
                    f"tree {tree_index}",
                )
    return build_tree(nodes, leaves)
