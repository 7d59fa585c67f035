"""Applies a rename rule to paths, and rebuilds a tree with its leaves at the new paths."""

from collections.abc import Iterable, Mapping
from typing import Any, final

from ...aliases import PyTree
from ...core.edit import build_mapping_like, to_path_tuple
from ...core.flatten import check_tree_limits
from ...core.kinds import get_node_kind, unwrap_packed
from ...core.nodes import LEAF_KIND, NO_KEYS, ListSource, Node, NodeChildren
from ...errors import PathError, StructureError, add_path_note
from ...paths import Path, format_path, format_value


def rename_paths(paths: list[Path], rule: Any, sep: str) -> list[Path]:
    """Return the new path for each of `paths`. Raise StructureError if two new paths are equal.

    `rule` is a mapping of prefixes or a function. `sep` separates the parts of a flat dict's keys.
    """
    if isinstance(rule, Mapping):
        new_paths = _rename_by_prefixes(paths, rule, sep)
    elif callable(rule):
        new_paths = [_rename_by_function(path, rule) for path in paths]
    else:
        raise TypeError(
            f"the rename rule must be a mapping of prefixes or a function, got {format_value(rule)}"
        )
    index_by_new_path: dict[Any, int] = {}
    for index, path in enumerate(new_paths):
        if index_by_new_path.setdefault(path, index) != index:
            raise _make_collision_error(path, paths[index_by_new_path[path]], paths[index])
    return new_paths


def _make_collision_error(path: Path, first: Path, second: Path) -> StructureError:
    return StructureError(
        f"both {format_path(first)} and {format_path(second)} would be renamed to this path", path
    )


def _rename_by_function(path: Path, rule: Any) -> Path:
    try:
        new_path = rule(path)
    except Exception as error:
        add_path_note(error, path)
        raise
    if new_path is None:
        raise StructureError(
            "the rule returned None instead of a new path; to drop a leaf, use lw.exclude", path
        )
    return to_path_tuple(new_path)


def _rename_by_prefixes(paths: list[Path], rule: Any, sep: str) -> list[Path]:
    new_prefixes: dict[Any, Path] = {}
    for old, new in rule.items():
        old_prefix, new_prefix = _normalize_prefix(old, sep), _normalize_prefix(new, sep)
        if new_prefixes.setdefault(old_prefix, new_prefix) != new_prefix:
            raise StructureError(
                "the rule maps this prefix to two different prefixes, "
                f"{format_path(new_prefixes[old_prefix])} and {format_path(new_prefix)}",
                old_prefix,
            )
    unused_prefixes = new_prefixes.copy()
    lengths = sorted({len(prefix) for prefix in new_prefixes})
    new_paths: list[Path] = []
    for path in paths:
        new_path = path
        for prefix, key_suffix, remaining_keys in list_prefixes(path, sep, lengths):
            if prefix in new_prefixes:
                unused_prefixes.pop(prefix, None)
                # The prefixes are sorted by length, so the longest match overwrites `new_path`.
                new_path = to_path_tuple(
                    (*_append_key_suffix(new_prefixes[prefix], key_suffix, sep), *remaining_keys)
                )
        new_paths.append(new_path)
    for prefix in unused_prefixes:
        raise PathError("this prefix of the rename rule matches no path in the tree", prefix)
    return new_paths


def _normalize_prefix(prefix: Any, sep: str) -> Path:
    """Return `prefix` as a path without a trailing `sep`, so that "module." equals "module"."""
    path = to_path_tuple(prefix)
    is_text = len(path) > 0 and isinstance(path[-1], str)
    return (*path[:-1], path[-1].removesuffix(sep)) if is_text else path


def list_prefixes(path: Path, sep: str, lengths: Iterable[int]) -> list[tuple[Path, str, Path]]:
    """Return the prefixes of `path`, from shortest to longest.

    `lengths` lists the numbers of keys that a prefix may have, in ascending order. Each item of the
    result is `(prefix, key_suffix, remaining_keys)`. A prefix may end at a `sep` inside a string
    key. `key_suffix` is then the text after that `sep`.
    """
    prefixes: list[tuple[Path, str, Path]] = []
    for length in lengths:
        if length == 0:
            prefixes.append(((), "", path))
        elif length <= len(path):
            parent_keys, key, remaining_keys = path[: length - 1], path[length - 1], path[length:]
            start = 0
            for part in key.split(sep) if isinstance(key, str) else []:
                prefixes.append(
                    ((*parent_keys, key[: max(0, start - len(sep))]), key[start:], remaining_keys)
                )
                start += len(part) + len(sep)
            prefixes.append(((*parent_keys, key), "", remaining_keys))
    return prefixes


def _append_key_suffix(prefix: Path, key_suffix: str, sep: str) -> Path:
    """Return `prefix` with `key_suffix` joined to its last key by `sep`."""
    if len(prefix) == 0 or (isinstance(prefix[-1], str) and prefix[-1] == ""):
        return (*prefix[:-1], key_suffix) if key_suffix else prefix[:-1]
    return (*prefix[:-1], f"{prefix[-1]}{sep}{key_suffix}") if key_suffix else prefix


def rename_tree(tree: PyTree, rule: Any) -> PyTree:
    check_tree_limits(tree)
    return _Renamer(tree, rule).build_tree()


@final
class _Subtree:
    """A node of the renamed tree, with the index of its first leaf."""

    def __init__(self, first_leaf_index: int) -> None:
        self.first_leaf_index = first_leaf_index
        self.children: dict[Any, _Subtree] = {}


@final
class _Renamer:
    """Builds the renamed tree. None, `Static` and empty containers are moved like leaves."""

    def __init__(self, tree: PyTree, rule: Any) -> None:
        self.old_paths: list[Path] = []
        self.leaves: list[Any] = []
        self.containers: dict[Any, tuple[Any, Node]] = {}
        self._collect_leaves(tree, ())
        # If `tree` is a single leaf, its path is empty, so a function `rule` has no key to rename.
        is_root_leaf = len(self.containers) == 0 and callable(rule)
        self.new_paths = self.old_paths if is_root_leaf else rename_paths(self.old_paths, rule, ".")

    def _collect_leaves(self, tree: PyTree, path: Path) -> None:
        tree = unwrap_packed(tree)
        kind = get_node_kind(tree)
        node_children = None if kind is LEAF_KIND else NodeChildren(kind, tree)
        if node_children is None or node_children.node.arity == 0:
            self.old_paths.append(path)
            self.leaves.append(tree)
            return
        node = node_children.node
        self.containers[path] = (tree, node)
        children = dict(zip(node.get_keys(), node_children.children, strict=True))
        for key in node.get_keys() if node.layout is NO_KEYS else node.layout.inserted_keys:
            self._collect_leaves(children[key], (*path, key))

    def build_tree(self) -> PyTree:
        subtrees: dict[Any, _Subtree] = {}
        for index in range(len(self.new_paths)):
            self._insert_leaf(subtrees, index)
        return self._build_subtree(subtrees[()], 0)

    def _insert_leaf(self, subtrees: dict[Any, _Subtree], index: int) -> None:
        """Add the leaf at `index` to `subtrees`, and create any missing ancestors of the leaf."""
        path, child = self.new_paths[index], _Subtree(index)
        if subtrees.setdefault(path, child) is not child:
            raise _make_collision_error(
                path, self.old_paths[index], self.old_paths[subtrees[path].first_leaf_index]
            )
        for depth in range(len(path) - 1, -1, -1):
            parent = subtrees.setdefault(path[:depth], _Subtree(index))
            if len(self.new_paths[parent.first_leaf_index]) == depth:
                raise _make_collision_error(
                    path[:depth], self.old_paths[parent.first_leaf_index], self.old_paths[index]
                )
            parent.children[path[depth]] = child
            if parent.first_leaf_index != index:
                break
            child = parent

    def _build_subtree(self, subtree: _Subtree, depth: int) -> PyTree:
        if len(subtree.children) == 0:
            return self.leaves[subtree.first_leaf_index]
        entries = {
            key: self._build_subtree(child, depth + 1) for key, child in subtree.children.items()
        }
        return self._rebuild_container(
            self.old_paths[subtree.first_leaf_index],
            self.new_paths[subtree.first_leaf_index],
            depth,
            entries,
        )

    def _rebuild_container(
        self, old_path: Path, new_path: Path, depth: int, entries: dict[Any, Any]
    ) -> Any:
        """Return a container of `entries` for the node at `depth` on `new_path`.

        The result has the class of the container that `entries` came from, or else the class of the
        original container at `new_path[:depth]`. If neither class can hold the keys of `entries`,
        the result is a dict.
        """
        old_depth = len(old_path) - (len(new_path) - depth)
        candidate_paths = (
            [old_path[:old_depth], new_path[:depth]] if old_depth >= 0 else [new_path[:depth]]
        )
        candidates = [self.containers[path] for path in candidate_paths if path in self.containers]
        for container, node in candidates:
            if not isinstance(container, dict) and entries.keys() == set(node.get_keys()):
                return node.kind.build_container(
                    node, ListSource([entries[key] for key in node.get_keys()])
                )
        for container, _ in candidates[::-1] if depth == 0 else candidates:
            if isinstance(container, Mapping):
                return build_mapping_like(container, entries)
        return entries
