"""Encodes a row's containers for a buffer file.

The encoding is the list of records that `lw.save` writes, with a column index for each leaf.
"""

from typing import Any

from ..aliases import PyTree
from ..core.build import build_tree
from ..core.flatten import flatten_tree
from ..core.markers import Static
from ..core.match import match_exact_structure
from ..core.node_lists import count_leaves, get_leaf_path
from ..core.nodes import NO_KEYS, Node, StaticKind
from ..core.values import is_number, is_same_value, is_text
from ..errors import LeafError, StructureError
from ..io.tree_decoder import SavedValue, TreeDecoder
from ..io.tree_encoder import TreeEncoder
from ..paths import format_value
from .fields import ConstantField


def encode_structure(nodes: list[Node]) -> Any:
    """Return the records for `nodes`, in which each leaf is its column index."""
    tree = build_tree(nodes, list(range(count_leaves(nodes))))
    records = TreeEncoder(tree, saves_attributes=False).records
    # Decode the records once, so that an undecodable structure raises before it is written.
    decode_structure(records)
    return records


def decode_structure(records: Any) -> tuple[list[Node], list[Any]]:
    """Return the nodes and leaves of `records`.

    Each leaf is a column index, or a `ConstantField` for a static field of a dataclass.
    """
    flat = flatten_tree(TreeDecoder(records).decode_tree(), keyed=True)
    for node_index, node in enumerate(flat.nodes):
        _unwrap_saved_values(node.get_keys())
        if isinstance(node.kind, StaticKind):
            flat.nodes[node_index] = Node(
                node.kind, 0, NO_KEYS, Static(_unwrap_saved_values(node.static.value))
            )
    return flat.nodes, [
        ConstantField(_unwrap_saved_values(leaf)) if isinstance(leaf, SavedValue) else leaf
        for leaf in flat.leaves
    ]


def _unwrap_saved_values(tree: PyTree) -> PyTree:
    """Return `tree`, a dict key or the contents of a `Static`, with its saved values unwrapped.

    Raise an error unless every value is a number or a string.
    """
    flat = flatten_tree(tree)
    for leaf in flat.leaves:
        if not (is_number(leaf) or is_text(leaf) or isinstance(leaf, SavedValue)):
            raise LeafError(
                "a buffer file can store only numbers and strings in a key or in a Static, "
                f"got {format_value(leaf)}"
            )
    leaves = [
        _unwrap_saved_values(leaf.value) if isinstance(leaf, SavedValue) else leaf
        for leaf in flat.leaves
    ]
    return build_tree(flat.nodes, leaves)


def match_columns(like_nodes: list[Node], nodes: list[Node], leaves: list[Any]) -> list[int]:
    """Return the file's column index for each leaf of `like_nodes`.

    `nodes` and `leaves` come from `decode_structure`. Raise StructureError if they do not match
    `like_nodes`.
    """
    decoded_nodes, decoded_leaves = decode_structure(encode_structure(like_nodes))
    columns = [0] * count_leaves(like_nodes)
    like_leaves = match_exact_structure(nodes, build_tree(decoded_nodes, decoded_leaves), "like")
    for index, like_leaf in enumerate(like_leaves):
        saved_leaf = leaves[index]
        if type(like_leaf) is int and type(saved_leaf) is int:
            columns[like_leaf] = saved_leaf
        elif type(like_leaf) is not type(saved_leaf) or not is_same_value(
            like_leaf.value, saved_leaf.value
        ):
            message = (
                f"static field mismatch: {_describe_leaf(saved_leaf)} in the file, "
                f"{_describe_leaf(like_leaf)} in `like`"
            )
            raise StructureError(message, get_leaf_path(nodes, index), "like")
    return columns


def _describe_leaf(leaf: Any) -> str:
    """Describe a leaf from `decode_structure` for an error message."""
    return format_value(leaf.value) if isinstance(leaf, ConstantField) else "per-row data"
