"""Checks that the extra attributes of containers hold no data.

An extra attribute is an attribute that is not a child. Operations copy it unchanged.
"""

from typing import Any, Final, final

from ..core.attribute_rules import EQUAL_ATTRIBUTES, AttributeRule
from ..core.attributes import get_data_attributes
from ..core.kinds import get_node_kind, is_node
from ..core.node_lists import get_node_path
from ..core.nodes import IN_SETTINGS, Node, NodeChildren
from ..errors import LeafError, StructureError
from .objects import contains_array


def check_no_array_attributes(nodes: list[Node]) -> None:
    """Raise LeafError if an extra attribute of any node holds an array."""
    for node_index in range(len(nodes)):
        if nodes[node_index].extra is not None:
            message = describe_array_attribute(nodes[node_index])
            if message:
                raise LeafError(message, get_node_path(nodes, node_index))


def describe_array_attribute(node: Node) -> str:
    """Return an error message if an extra attribute of `node` holds an array, else ""."""
    for name, value in get_checked_attributes(node).items():
        if contains_array(value):
            return (
                f"the attribute {name!r} of this {node.kind.cls.__name__} holds an array that "
                "would be skipped; make it a field or an item, or wrap its value in lw.Static"
            )
    return ""


def get_checked_attributes(node: Node) -> dict[str, Any]:
    """Return the extra attributes of `node` that could hold data."""
    if node.kind.scope & IN_SETTINGS:
        # An MLX module stores its arrays and lists as items, so its attributes need no check.
        return {}
    return get_data_attributes(node.kind.cls, node.kind.get_attributes(node))


def check_equal_attributes(columns: list[Any]) -> None:
    """Raise StructureError unless all lists in `columns` have equal extra attributes.

    `columns` has one list from each tree.
    """
    if any(get_node_kind(column).may_have_attributes(column) for column in columns):
        nodes = [
            NodeChildren(get_node_kind(column), column).node
            for column in columns
            if is_node(column)
        ]
        for node in nodes[1:]:
            message = EQUAL_ATTRIBUTES.describe_violation(nodes[0], node)
            if message:
                raise StructureError(message)


@final
class _NoArrayAttributes(AttributeRule):
    def describe_violation(self, first: Node, other: Node) -> str:
        return describe_array_attribute(other)


# This rule applies to the trees that an operation reads in addition to its first tree. Their
# attributes may differ from those of the first tree, but must not hold arrays.
NO_ARRAY_ATTRIBUTES: Final = _NoArrayAttributes()
