"""Resolves options that are given by key, as in `pad={"labels": -100}` and `dim={"hidden": 1}`."""

from collections.abc import Mapping
from typing import Any, final

from ..core.flat_keys import to_flat_key
from ..core.kinds import get_node_kind, is_node, unpack_if_packed
from ..core.mismatch import describe_node
from ..core.node_lists import get_node_path, get_node_paths
from ..core.nodes import LEAF_NODE, Node, NodeChildren
from ..errors import PathError, StructureError
from ..paths import PathPattern, format_value
from .arguments import to_integer
from .leaves import Leaves
from .roles import STATIC


def is_keyed_option(option: Any) -> bool:
    """Return whether `option` is a container of values, rather than one value for all leaves."""
    return option is not None and type(option) is not int and is_node(option)


@final
class _OptionTable:
    """The entries of one container in a per-key option, such as `pad={"labels": -100}`.

    The entries apply to the node of the tree at `node_index`.
    """

    def __init__(self, container: Any, node_index: int) -> None:
        container = unpack_if_packed(container)
        self.is_mapping = isinstance(container, Mapping)
        self.entries: dict[Any, Any] = (
            dict(container.items()) if self.is_mapping else _get_children_by_key(container)
        )
        self.unused_entries = self.entries.copy()
        self.node_index = node_index


def _build_tables(container: Any, node_index: int, nodes: list[Node]) -> list[_OptionTable]:
    """Return the lookup tables for `container`, the value of a per-key option.

    There is one table for `container`, and one for each key that is a tuple path. A tuple path is
    equivalent to nested mappings.
    """
    tables = [_OptionTable(container, node_index)]
    entries = tables[0].entries
    for key in [key for key in entries if type(key) is tuple and len(key) > 0]:
        if not any(node is not LEAF_NODE and key in node.get_keys() for node in nodes):
            value = entries.pop(key)
            del tables[0].unused_entries[key]
            tables.append(
                _OptionTable({key[0]: {key[1:]: value} if len(key) > 1 else value}, node_index)
            )
    return tables


def _get_children_by_key(container: Any) -> dict[Any, Any]:
    node_children = NodeChildren(get_node_kind(container), container)
    return dict(zip(node_children.node.get_keys(), node_children.children, strict=True))


def resolve_keyed_option(
    leaves: Leaves, option: Any, name: str, default: Any, must_exist: bool, is_atomic: Any = None
) -> list[Any]:
    """Return the value of `option` for each leaf. `leaves` must have been collected with keys.

    A key of a mapping applies to the subtree under that key at any depth, and the key nearest to
    the leaf takes precedence. Any other container must have one item for each child.

    Args:
        leaves: The leaves of the tree.
        option: One value, or a container of values.
        name: The option's name, for error messages.
        default: The value for a leaf that `option` does not cover.
        must_exist: Whether to raise an error if a key of `option` is not in the tree.
        is_atomic: An optional predicate for containers that count as one value.
    """
    if not is_keyed_option(option):
        return [option] * len(leaves.values)
    nodes = leaves.nodes
    values: list[Any] = []
    all_tables: list[_OptionTable] = []
    # Each stack item describes one unvisited node. It holds the node's option entries, and the
    # value and tables that the node inherits from its ancestors.
    pending: list[tuple[list[Any], Any, list[_OptionTable]]] = [([option], default, [])]
    for node_index, node in enumerate(nodes):
        entries, value, inherited_tables = pending.pop()
        node_tables: list[_OptionTable] = []
        for entry in entries:
            if is_keyed_option(entry) and (is_atomic is None or not is_atomic(entry)):
                node_tables.extend(_build_tables(entry, node_index, nodes))
            else:
                value = entry
        if node is not LEAF_NODE or leaves.get_role(len(values)) != STATIC:
            all_tables.extend(node_tables)
        if node is LEAF_NODE:
            values.append(value)
            continue
        descendant_tables = inherited_tables + [table for table in node_tables if table.is_mapping]
        for key in node.get_keys()[::-1]:
            matching_tables = [
                table for table in inherited_tables + node_tables if key in table.entries
            ]
            for table in matching_tables:
                table.unused_entries.pop(key, None)
            pending.append(
                ([table.entries[key] for table in matching_tables], value, descendant_tables)
            )
    for table in all_tables:
        _check_entries_used(table, nodes, name, must_exist)
    return values


def _check_entries_used(
    table: _OptionTable, nodes: list[Node], name: str, must_exist: bool
) -> None:
    """Raise StructureError if an entry of `table` matched nothing in the tree."""
    node = nodes[table.node_index]
    if not table.is_mapping and (len(table.unused_entries) > 0 or len(table.entries) != node.arity):
        message = (
            f"expected one value, or one for each child of {describe_node(node)}, "
            f"got a container with keys {format_value(list(table.entries))}"
        )
        raise StructureError(message, get_node_path(nodes, table.node_index), name)
    for key in table.unused_entries:
        if must_exist or _is_pattern_or_dotted_path(key, nodes):
            message = (
                f"the tree has no key {format_value(key)}; the keys of {name} must be keys "
                "of the tree, or tuple paths"
            )
            raise PathError(message, (*get_node_path(nodes, table.node_index), key), name)


def _is_pattern_or_dotted_path(key: Any, nodes: list[Node]) -> bool:
    """Return whether `key` is a pattern, or a dotted path such as "a.b" that exists in `nodes`.

    Per-key options support neither form. The caller always raises PathError for such a key, because
    its entry would otherwise be silently ignored.
    """
    if type(key) is str and "." in key:
        return any(to_flat_key(path, ".") == key for path in get_node_paths(nodes))
    return isinstance(key, PathPattern)


def resolve_leaf_dims(leaves: Leaves, dim: Any, must_exist: bool = True) -> Any:
    """Resolve `dim` to one axis for all leaves, or to a list with one axis per leaf.

    Use `get_leaf_dim` to read the axis of a leaf from the result.
    """
    if type(dim) is int:
        return dim
    return [
        to_integer(leaf_dim) for leaf_dim in resolve_keyed_option(leaves, dim, "dim", 0, must_exist)
    ]


def get_leaf_dim(dims: Any, index: int) -> int:
    """Return the axis of the leaf at `index`, given the result of `resolve_leaf_dims`."""
    dim: int = dims if type(dims) is int else dims[index]
    return dim
