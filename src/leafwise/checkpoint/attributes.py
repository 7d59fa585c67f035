"""Restoring the extra attributes of containers from a checkpoint.

Extra attributes are the instance attributes of a container other than its fields or items.
"""

from typing import Any

from ..core.flatten import flatten_tree
from ..core.markers import Static
from ..core.node_lists import get_node_paths
from ..core.nodes import ABSENT
from ..io.tree_decoder import SavedAttribute, SavedValue, decode_deferred_value
from ..io.value_codec import SavedEnumMember
from ..ops.template.matching import Template
from ..ops.template.state import can_set_attribute, replace_attribute
from ..paths import Path, format_value
from .comparison import STATIC_MISMATCH_MESSAGE, format_saved_value, matches_saved_value


def restore_attributes(
    template: Template, attributes: dict[Any, SavedAttribute], entries: dict[Any, Any]
) -> None:
    """Set the saved `attributes` on the containers of `template`.

    `attributes` maps paths to saved attributes. If an attribute was saved from a dataclass and
    cannot be set on the template's container, add the attribute to `entries` instead.
    """
    nodes = template.leaves.nodes
    node_indices = {path: index for index, path in enumerate(get_node_paths(nodes))}
    for path, attribute in attributes.items():
        index = node_indices.get(path[:-1], -1) if len(path) > 0 else -1
        if index >= 0 and type(path[-1]) is str and can_set_attribute(nodes[index], path[-1]):
            _restore_attribute(template, index, path, attribute)
        elif attribute.is_entry:
            value = decode_deferred_value(attribute.data)
            entries.setdefault(path, SavedValue(value, is_static=True))


def _restore_attribute(
    template: Template, node_index: int, path: Path, attribute: SavedAttribute
) -> None:
    node, name = template.leaves.nodes[node_index], path[-1]
    saved = decode_deferred_value(attribute.data)
    current = node.kind.get_attributes(node).get(name, ABSENT)
    if attribute.is_static:
        is_equal = isinstance(current, Static) and matches_saved_value(saved, current.value)
        if current is not ABSENT and not is_equal:
            template.mismatches.append((path, STATIC_MISMATCH_MESSAGE))
        return
    are_tuples = isinstance(saved, tuple) and isinstance(current, tuple)
    member = saved.find_member_in_template(current) if isinstance(saved, SavedEnumMember) else None
    has_unresolved_enum = member is None and _has_enum_member(saved)
    if (are_tuples or has_unresolved_enum) and matches_saved_value(saved, current):
        # Keep the template's value, because a file stores no namedtuple or enum classes.
        return
    if has_unresolved_enum:
        current_text = "no attribute" if current is ABSENT else format_value(current)
        message = (
            f"attribute mismatch: {format_saved_value(saved)} in the file, {current_text} in "
            "`like`; an enum member needs its class from `like`"
        )
        template.mismatches.append((path, message))
    else:
        restored = saved if member is None else member
        template.leaves.nodes[node_index] = replace_attribute(node, name, restored)


def _has_enum_member(value: Any) -> bool:
    """Return whether a leaf or a dict key of the decoded `value` is an enum member."""
    flat = flatten_tree(value)
    keys = [key for node in flat.nodes for key in node.layout.keys]
    return any(isinstance(item, SavedEnumMember) for item in [*flat.leaves, *keys])
