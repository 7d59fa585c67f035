"""Encoding the extra attributes of a container as an "attributes" record."""

from typing import Any

from ..core.markers import Static
from ..core.nodes import ABSENT, Node
from ..errors import LeafError
from ..ops.template.state import get_state_attributes
from ..paths import format_value
from .static_fields import can_load_as_dict_item, try_encode_value


def encode_attributes(node: Node) -> list[Any] | None:
    """Encode the extra attributes of `node` as an "attributes" record.

    Return None if there are no attributes to save. Raise LeafError if an attribute has a type that
    cannot be saved. If such an attribute is wrapped in `Static`, skip it instead.
    """
    values: dict[str, Any] = {}
    static_values: dict[str, Any] = {}
    entry_names: list[str] = []
    for name, value in get_state_attributes(node).items():
        is_static = isinstance(value, Static)
        encoded = try_encode_value(value.value if is_static else value, enums=True)
        if encoded is not ABSENT:
            (static_values if is_static else values)[name] = encoded
        elif not is_static:
            raise LeafError(
                f"cannot save {format_value(value)} in the attribute {name!r} of this "
                f"{node.kind.cls.__name__}; store the value in a field or an item, or wrap the "
                "value in lw.Static"
            )
        if can_load_as_dict_item(node, value):
            entry_names.append(name)
    return ["attributes", values, static_values, entry_names] if values or static_values else None
