"""Resolves selectors, which identify parts of a tree by key, path, pattern or predicate."""

import re
from typing import Any, final

from ..aliases import PyTree, Selector
from ..core import edit
from ..core.apply import call_on_leaves
from ..core.flatten import FlatTree, flatten_tree
from ..core.match import MATCH_SUBTREES, TreeMatcher
from ..core.node_lists import find_subtree_end, get_leaf_node_indices, get_node_paths
from ..core.nodes import LEAF_NODE, READ_ONLY_LEAVES, Node
from ..errors import PathError, StructureError
from ..paths import LeafPredicate, Path, PathPattern, keystr


def parse_selector(selector: Selector) -> list[Any]:
    """Return the parts of `selector` as a list of patterns, predicates and paths."""
    parts = selector if type(selector) is list else [selector]
    if any(isinstance(part, re.Pattern) for part in parts):
        raise TypeError(
            "a selector must not be an re.Pattern; "
            "to select by a regular expression, pass lw.match(pattern)"
        )
    return [part if _is_pattern_or_predicate(part) else edit.to_path_tuple(part) for part in parts]


def _is_pattern_or_predicate(part: Any) -> bool:
    return isinstance(part, PathPattern) or callable(part)


def find_selected_node_indices(
    flat: FlatTree, selector: Selector, must_exist: bool = True
) -> list[int]:
    """Return the node index of each subtree that `selector` selects.

    With `must_exist`, raise PathError for a path that the tree does not have.
    """
    selected: list[int] = []
    node_index_by_path: dict[Any, int] = {}
    for part in parse_selector(selector):
        if callable(part):
            is_selected = call_on_leaves(part, flat.nodes, flat.leaves.copy(), [])
            selected += [
                node_index
                for index, node_index in enumerate(get_leaf_node_indices(flat.nodes))
                if is_selected[index]
            ]
            continue
        node_index_by_path = node_index_by_path or {
            path: node_index for node_index, path in enumerate(get_node_paths(flat.nodes))
        }
        if isinstance(part, PathPattern):
            selected += [
                node_index for path, node_index in node_index_by_path.items() if part.matches(path)
            ]
            continue
        try:
            path = part if part in node_index_by_path else edit.normalize_path(flat.tree, part)
            if path not in node_index_by_path:
                raise PathError(
                    f"cannot select {keystr(path)}, because it is inside a list that is treated "
                    "as one leaf; select the whole list",
                    path,
                )
            selected.append(node_index_by_path[path])
        except PathError:
            if must_exist:
                raise
    return selected


def _check_empty_selection(flat: FlatTree, parts: list[Any]) -> None:
    """Raise StructureError to report that no item of the selector list `parts` matched.

    Do not raise if all `parts` are optional, or if `flat` has no leaves.
    """
    for part in parts if len(flat.leaves) > 0 else []:
        if not (isinstance(part, (PathPattern, LeafPredicate)) and part.optional):
            cause = "the predicate is false for every leaf"
            if isinstance(part, PathPattern):
                cause = f"{part!r} matches no path (the first is {keystr(flat.get_path(0))!r})"
            raise StructureError(
                f"the selector matches nothing: {cause}; "
                "to allow an empty selection, pass lw.match(..., optional=True)"
            )


def compute_selection_mask(
    flat: FlatTree, selector: Selector, *, allow_empty: bool = True
) -> list[bool]:
    """Return, for each leaf of `flat`, whether `selector` selects the leaf or an ancestor."""
    node_indices = find_selected_node_indices(flat, selector)
    if len(node_indices) == 0 and not allow_empty:
        _check_empty_selection(flat, parse_selector(selector))
    is_selected = [False] * len(flat.nodes)
    for node_index in node_indices:
        if not is_selected[node_index]:
            for descendant_index in range(node_index, find_subtree_end(flat.nodes, node_index)):
                is_selected[descendant_index] = True
    return [is_selected[node_index] for node_index in get_leaf_node_indices(flat.nodes)]


def find_selected_paths(
    tree: PyTree, selectors: list[Selector], *, allow_empty: bool
) -> list[Path]:
    """Return the paths that `selectors` select in `tree`.

    `tree` is flattened only if a selector contains a pattern or a predicate. Explicit paths are
    returned without checking that they exist.
    """
    parts = [part for selector in selectors for part in parse_selector(selector)]
    paths = [part for part in parts if not _is_pattern_or_predicate(part)]
    if len(paths) < len(parts):
        flat = flatten_tree(tree, keyed=True)
        node_paths = get_node_paths(flat.nodes)
        paths += [
            node_paths[node_index]
            for node_index in find_selected_node_indices(
                flat, [part for part in parts if _is_pattern_or_predicate(part)]
            )
        ]
        if len(paths) == 0 and not allow_empty:
            _check_empty_selection(flat, parts)
    return paths


@final
class SelectedSubtrees:
    """A flattened tree in which each selected subtree is one leaf.

    `selector_ids` has one integer for each leaf. It is the 1-based index of the matching selector,
    or 0 if the leaf is not selected.
    """

    def __init__(self, flat: FlatTree, selectors: list[Selector], must_exist: bool) -> None:
        ids_by_node = [0] * len(flat.nodes)
        for selector_index, selector in enumerate(selectors):
            for node_index in (
                [] if selector is None else find_selected_node_indices(flat, selector, must_exist)
            ):
                ids_by_node[node_index] = selector_index + 1
        self.nodes: list[Node] = []
        self.selector_ids: list[int] = []
        node_index = 0
        while node_index < len(ids_by_node):
            self.nodes.append(LEAF_NODE if ids_by_node[node_index] else flat.nodes[node_index])
            if self.nodes[-1] is LEAF_NODE:
                self.selector_ids.append(ids_by_node[node_index])
            node_index = (
                find_subtree_end(flat.nodes, node_index)
                if ids_by_node[node_index]
                else node_index + 1
            )
        matcher = TreeMatcher(self.nodes, MATCH_SUBTREES)
        matcher.is_read_only = flat.axes_used == READ_ONLY_LEAVES
        matcher.match_tree(flat.tree, "")
        self.leaves = matcher.matched
