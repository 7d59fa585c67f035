"""Preserves shared flax variables.

flax ties weights by storing one `Variable` at two paths. Rebuilding the tree would otherwise create
two separate variables.
"""

from typing import Any

from ..aliases import PyTree
from ..core import edit
from ..core.flatten import flatten_tree
from ..core.kinds import get_node_kind
from ..core.node_lists import get_leaf_paths
from ..core.nodes import IN_VARIABLE
from ..paths import Path
from .leaves import Leaves


def find_shared_variables(leaves: Leaves) -> dict[Path, Path]:
    """Find the flax variables that appear at several paths of `leaves`.

    Return a dict that maps each duplicate path to the first path of the same variable.
    """
    shared_paths: dict[Path, Path] = {}
    if any(node.kind.scope & IN_VARIABLE for node in leaves.nodes):
        flat = flatten_tree(leaves.tree, _is_variable, keyed=True)
        first_path_by_id: dict[int, Path] = {}
        for path, leaf in zip(get_leaf_paths(flat.nodes), flat.leaves, strict=True):
            if _is_variable(leaf) and first_path_by_id.setdefault(id(leaf), path) != path:
                shared_paths[path] = first_path_by_id[id(leaf)]
    return shared_paths


def _is_variable(value: Any) -> bool:
    return get_node_kind(value).scope & IN_VARIABLE != 0


def restore_shared_variables(tree: PyTree, shared_paths: dict[Path, Path]) -> PyTree:
    """Return `tree` with its shared flax variables restored.

    `shared_paths` maps each duplicate path to the first path of the same variable.
    """
    for path, first_path in shared_paths.items():
        tree = edit.set_by_path(tree, path, 0, edit.get_by_path(tree, first_path))
    return tree
