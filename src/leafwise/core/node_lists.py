"""Functions on a structure in its internal form: a list of nodes in pre-order.

A node index is a position in that list. A leaf index is a position among the leaves only.
"""

from types import MappingProxyType
from typing import Any, Final

from ..aliases import Leaf
from ..paths import Path, format_value, join_path_keys
from .dicts import MappingKind
from .kinds import get_class_kind
from .nodes import (
    CONSTANT_KIND,
    LEAF_NODE,
    NO_KEYS,
    NONE_KIND,
    KeyLayout,
    Node,
    StaticKind,
    make_constant_node,
)
from .sequences import LIST_KIND, TUPLE_KIND

# `to_record` stores this name, because the class `MappingProxyType` cannot be pickled.
_MAPPING_PROXY_NAME: Final = "MappingProxyType"


def count_leaves(nodes: list[Node]) -> int:
    return sum(node is LEAF_NODE for node in nodes)


def count_levels(nodes: list[Node]) -> int:
    """Return the maximum nesting depth of the containers."""
    max_depth = 0
    pending_counts: list[int] = []  # The number of unvisited children of each ancestor.
    for node in nodes:
        if len(pending_counts) > 0:
            pending_counts[-1] -= 1
        if node is not LEAF_NODE and node.kind is not NONE_KIND and node.kind is not CONSTANT_KIND:
            pending_counts.append(node.arity)
            max_depth = max(max_depth, len(pending_counts))
        while len(pending_counts) > 0 and pending_counts[-1] == 0:
            pending_counts.pop()
    return max_depth


def find_subtree_end(nodes: list[Node], node_index: int) -> int:
    """Return the index after the last node of the subtree that starts at `node_index`."""
    pending_count = 1
    while pending_count > 0:
        pending_count += nodes[node_index].arity - 1
        node_index += 1
    return node_index


def split_child_structures(nodes: list[Node]) -> list[list[Node]]:
    """Return the structure of each child of the root."""
    children: list[list[Node]] = []
    start = 1
    while start < len(nodes):
        end = find_subtree_end(nodes, start)
        children.append(nodes[start:end])
        start = end
    return children


def graft_structures(nodes: list[Node], subtrees: list[list[Node]]) -> list[Node]:
    """Return `nodes` with leaf `i` replaced by the structure `subtrees[i]`."""
    result: list[Node] = []
    leaf_index = 0
    for node in nodes:
        if node is LEAF_NODE:
            result.extend(subtrees[leaf_index])
            leaf_index += 1
        else:
            result.append(node)
    return result


def replace_with_constants(
    nodes: list[Node], leaves: list[Leaf], is_selected: list[bool]
) -> list[Node]:
    """Return `nodes`, with each unselected leaf replaced by a constant node.

    `is_selected[i]` specifies whether `leaves[i]` is selected.
    """
    nodes = nodes.copy()
    for leaf_index, node_index in enumerate(get_leaf_node_indices(nodes)):
        if not is_selected[leaf_index]:
            nodes[node_index] = make_constant_node(leaves[leaf_index])
    return nodes


def is_same_structure(nodes: list[Node], other_nodes: list[Node]) -> bool:
    return len(nodes) == len(other_nodes) and all(
        nodes[index].equals(other_nodes[index]) for index in range(len(nodes))
    )


def hash_structure(nodes: list[Node]) -> int:
    """Hash the classes, arities and string keys. Static data may be unhashable, and is omitted."""
    parts: list[Any] = []
    for node in nodes:
        parts.append(node.kind.cls)
        parts.append(node.arity)
        if isinstance(node.kind, MappingKind):
            parts.extend([key for key in node.layout.keys if isinstance(key, str)])
    return hash(tuple(parts))


def get_ancestors(nodes: list[Node], node_index: int) -> list[tuple[Node, Any]]:
    """Return the ancestors of `nodes[node_index]`, starting at the root.

    Each ancestor is paired with the key of its child that leads to `nodes[node_index]`.
    """
    parents: list[Node] = []
    child_indices: list[int] = []
    for node in nodes[:node_index]:
        parents.append(node)
        child_indices.append(0)
        while len(parents) > 0 and child_indices[-1] == parents[-1].arity:
            parents.pop()
            child_indices.pop()
            if len(child_indices) > 0:
                child_indices[-1] += 1
    return [
        (parent, parent.get_keys()[child_index])
        for parent, child_index in zip(parents, child_indices, strict=True)
    ]


def get_node_path(nodes: list[Node], node_index: int) -> Path:
    """Return the path of `nodes[node_index]`.

    During flattening, `node_index` may be `len(nodes)`, which refers to the next node to be added.
    """
    return join_path_keys([key for _, key in get_ancestors(nodes, node_index)])


def get_leaf_node_indices(nodes: list[Node]) -> list[int]:
    """Return the node index of each leaf."""
    return [node_index for node_index, node in enumerate(nodes) if node is LEAF_NODE]


def get_leaf_path(nodes: list[Node], leaf_index: int) -> Path:
    return get_node_path(nodes, get_leaf_node_indices(nodes)[leaf_index])


def format_access_expression(nodes: list[Node], node_index: int) -> str:
    """Return the Python expression that accesses a node, such as `tree['layers'][0].weight`."""
    text = "tree"
    for parent, key in get_ancestors(nodes, node_index):
        if isinstance(key, str) and not hasattr(parent.kind.cls, "keys"):
            text += f".{key}"
        else:
            text += "".join([f"[{format_value(part)}]" for part in join_path_keys([key])])
    return text


def get_leaf_scopes(nodes: list[Node]) -> list[int]:
    """Return, for each leaf, the union of the scope flags of its ancestors."""
    scopes: list[int] = []
    pending_scopes: list[int] = [0]
    for node in nodes:
        scope = pending_scopes.pop()
        if node is LEAF_NODE:
            scopes.append(scope)
        else:
            pending_scopes.extend([scope | int(node.kind.scope)] * node.arity)
    return scopes


def get_leaf_paths(nodes: list[Node]) -> list[Any]:
    paths: list[Any] = []
    _collect_leaf_paths(nodes, 0, [], paths)
    return paths


def get_node_paths(nodes: list[Node]) -> list[Any]:
    """Return the path of every node, including the leaves."""
    paths: list[Any] = []
    pending_paths: list[Any] = [()]
    for node in nodes:
        paths.append(pending_paths.pop())
        pending_paths.extend([(*paths[-1], key) for key in node.get_keys()[::-1]])
    return paths


def _collect_leaf_paths(
    nodes: list[Node], node_index: int, prefix: list[Any], paths: list[Any]
) -> int:
    """Append the path of each leaf in the subtree at `node_index` to `paths`.

    Return the index of the first node after that subtree.
    """
    node = nodes[node_index]
    node_index += 1
    if node is LEAF_NODE:
        paths.append(tuple(prefix))
    elif node.arity > 0:
        depth = len(prefix)
        prefix.append(None)
        for key in node.get_keys():
            prefix[depth] = key
            node_index = _collect_leaf_paths(nodes, node_index, prefix, paths)
        prefix.pop()
    return node_index


def format_structure(nodes: list[Node]) -> str:
    """Return the structure as a Python expression, with `*` for each leaf."""
    stack: list[str] = []
    for node in reversed(nodes):
        children = [stack.pop() for _ in range(node.arity)]
        stack.append(_format_node(node, children))
    return stack[0]


def _format_node(node: Node, children: list[str]) -> str:
    kind = node.kind
    if node is LEAF_NODE:
        return "*"
    if kind is CONSTANT_KIND or kind is NONE_KIND:
        return format_value(node.static)
    if isinstance(kind, StaticKind):
        return f"Static({format_value(node.static.value)})"
    if kind is LIST_KIND:
        return f"[{', '.join(children)}]"
    if kind is TUPLE_KIND:
        return f"({children[0]},)" if len(children) == 1 else f"({', '.join(children)})"
    items = list(zip(node.get_keys(), children, strict=True))
    if isinstance(kind, MappingKind):
        body = "{" + ", ".join([f"{format_value(key)}: {text}" for key, text in items]) + "}"
        if kind.cls is dict:
            return body
    else:
        body = ", ".join([f"{key}={text}" if type(key) is str else text for key, text in items])
    static = "" if node.static is None else f"[{node.static!r}]"
    return f"{kind.cls.__name__}{static}({body})"


def to_records(nodes: list[Node]) -> list[Any]:
    """Convert `nodes` to tuples, which pickle identically in compiled and interpreted builds."""
    return [to_record(node) for node in nodes]


def to_record(node: Any) -> Any:
    """Return None for a leaf, and otherwise `(cls, arity, keys, static, extra)`.

    `cls` is None for a constant node. `keys` is the keys in insertion order, and their indices in
    leaf order. The traced copy passes nodes of the original modules, so this function identifies
    kinds by `cls` and not by identity.
    """
    cls, inserted_keys = node.kind.cls, node.layout.inserted_keys
    if cls == "leaf":
        return None
    indices = {key: index for index, key in enumerate(inserted_keys)}
    keys = (inserted_keys, [indices[key] for key in node.layout.keys])
    return (
        _MAPPING_PROXY_NAME if cls is MappingProxyType else None if cls == "kept" else cls,
        node.arity,
        keys,
        node.static,
        node.extra,
    )


def from_records(records: list[Any]) -> list[Node]:
    """Convert the result of `to_records` back to nodes."""
    nodes: list[Node] = []
    for record in records:
        if record is None:
            nodes.append(LEAF_NODE)
        elif record[0] is None:
            nodes.append(make_constant_node(record[3]))
        else:
            cls, arity, keys, static, extra = record
            inserted_keys, leaf_order = keys
            layout = NO_KEYS
            if inserted_keys:
                layout = KeyLayout(inserted_keys, [inserted_keys[index] for index in leaf_order])
            kind = get_class_kind(MappingProxyType if cls == _MAPPING_PROXY_NAME else cls)
            nodes.append(Node(kind, arity, layout, static, extra))
    return nodes
