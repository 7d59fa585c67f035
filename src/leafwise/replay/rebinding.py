"""Replaces the placeholder containers of a loaded schema with the classes of a user's row.

A file stores no class names, so a loaded schema has dicts, lists and tuples as placeholders.
"""

from typing import Any, Final, final

from ..aliases import PyTree
from ..core.build import build_tree
from ..core.kinds import get_node_kind, unpack_if_packed
from ..core.node_lists import find_subtree_end, get_leaf_node_indices, get_node_path
from ..core.nodes import (
    ABSENT,
    LEAF_KIND,
    LEAF_NODE,
    NO_KEYS,
    NONE_KIND,
    Node,
    NodeChildren,
    StaticKind,
)
from ..engine.attributes import check_no_array_attributes
from ..engine.zipped_trees import is_same_tree
from ..errors import StructureError
from ..paths import format_value
from .attributes import check_attributes
from .copying import copy_static_values
from .fields import ConstantField
from .schema import Schema

_PLACEHOLDERS: Final = (dict, list, tuple)


@final
class Rebinding:
    """Matches the nodes of `schema` with the containers of `row`, by key.

    `nodes` is the new structure, and `field_indices` has the index in `schema` of each new leaf. A
    subtree that does not match is left unchanged, so that validating `row` reports the mismatch.
    """

    def __init__(self, schema: Schema, row: PyTree) -> None:
        self.schema = schema
        self.field_index_by_node = {
            node_index: index
            for index, node_index in enumerate(get_leaf_node_indices(schema.nodes))
        }
        self.nodes: list[Node] = []
        self.field_indices: list[int] = []
        self.has_new_classes = False
        self._visit_node(0, row)

    def create_schema(self) -> Schema:
        check_no_array_attributes(self.nodes)
        schema = self.schema
        check_attributes(schema.saved_attributes, self.nodes, "")
        fields = [schema.fields[index].copy() for index in self.field_indices]
        return Schema(
            copy_static_values(self.nodes), fields, schema.record_bytes, sum(schema.env_shape)
        )

    def _visit_node(self, node_index: int, value: Any) -> None:
        nodes, value = self.schema.nodes, unpack_if_packed(value)
        node, kind = nodes[node_index], get_node_kind(value)
        is_container = (
            kind is not LEAF_KIND and kind is not NONE_KIND and not isinstance(kind, StaticKind)
        )
        is_placeholder = node.kind.cls in _PLACEHOLDERS and kind.family not in _PLACEHOLDERS
        if not is_container or not (is_placeholder or kind.family is node.kind.family):
            self.nodes.extend(nodes[node_index : find_subtree_end(nodes, node_index)])
            self.field_indices.extend(self._get_field_indices(node_index))
            return
        child_indices: dict[Any, int] = {}
        child_index = node_index + 1
        for key in node.get_keys():
            child_indices[key] = child_index
            child_index = find_subtree_end(nodes, child_index)
        node_children = NodeChildren(kind, value)
        children = dict(zip(node_children.node.get_keys(), node_children.children, strict=True))
        if is_placeholder:
            self._check_keys(node_index, value, node_children.node, child_indices)
            node, self.has_new_classes = node_children.node, True
        self.nodes.append(node)
        for key in node.get_keys():
            self._visit_node(child_indices[key], children.get(key))

    def _get_field_indices(self, node_index: int) -> list[int]:
        nodes = self.schema.nodes
        node_indices = range(node_index, find_subtree_end(nodes, node_index))
        return [
            self.field_index_by_node[inner_index]
            for inner_index in node_indices
            if nodes[inner_index] is LEAF_NODE
        ]

    def _check_keys(
        self, node_index: int, container: Any, node: Node, child_indices: dict[Any, int]
    ) -> None:
        """Raise StructureError unless `container` has the saved keys in `child_indices`.

        Each saved key must name a child of `container`, or a static field with the saved value.
        """
        nodes, class_name = self.schema.nodes, type(container).__name__
        saved_node, keys = nodes[node_index], set(node.get_keys())
        is_same_layout = (node.layout is NO_KEYS) == (saved_node.layout is NO_KEYS)
        if not is_same_layout or not keys.issubset(child_indices):
            message = f"the saved rows have the keys {format_value(saved_node.get_keys())}"
            message += f", but this {class_name} has {format_value(node.get_keys())}"
            raise StructureError(message, get_node_path(nodes, node_index))
        for key, child_index in child_indices.items():
            if key in keys:
                continue
            fields = [self.schema.fields[i] for i in self._get_field_indices(child_index)]
            constants = [field.value for field in fields if isinstance(field, ConstantField)]
            actual = getattr(container, key, ABSENT) if isinstance(key, str) else ABSENT
            if actual is ABSENT or len(constants) < len(fields):
                message = f"this {class_name} is missing the key {key!r} of the saved rows"
                raise StructureError(message, get_node_path(nodes, node_index))
            expected = build_tree(
                nodes[child_index : find_subtree_end(nodes, child_index)], constants
            )
            if not is_same_tree(expected, actual):
                message = (
                    f"static field mismatch: expected {format_value(expected)} as in the saved "
                    f"rows, got {format_value(actual)}"
                )
                raise StructureError(message, get_node_path(nodes, child_index))
