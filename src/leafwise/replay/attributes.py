"""Records the extra attributes of a buffer's rows in a buffer file or a saved state.

The attributes of loaded rows come from `like`, or from the next write. Those attributes are
compared with the recorded values, so that loading cannot silently change an attribute.
"""

import json
from typing import Any

from ..core.node_lists import get_node_path, get_node_paths
from ..core.nodes import ABSENT, Node
from ..errors import LeafError, StructureError
from ..ops.template.state import get_state_attributes
from ..paths import Path, keystr


def check_encodable_attributes(nodes: list[Node], root_path: Path = ()) -> None:
    """Raise LeafError, as `save` does, if an attribute in `nodes` cannot be written to a file.

    The error's path is that of the attribute's container, prefixed with `root_path`.
    """
    # Import here instead of at module level, to keep `import leafwise` fast.
    from ..io.attributes import encode_attributes as encode_node_attributes

    for index, node in enumerate(nodes):
        try:
            encode_node_attributes(node)
        except LeafError as error:
            error.set_default_path((*root_path, *get_node_path(nodes, index)))
            raise


def encode_attributes(nodes: list[Node]) -> dict[str, str]:
    """Return a dict from the path string of each attribute in `nodes` to its value as JSON.

    Attributes that cannot be encoded are omitted.
    """
    return {keystr(path): text for path, text in _list_attributes(nodes)}


def check_attributes(saved: dict[str, str], nodes: list[Node], tree_label: str) -> None:
    """Raise StructureError if an attribute in `nodes` differs from its value in `saved`."""
    for path, actual in _list_attributes(nodes) if len(saved) > 0 else []:
        expected = saved.get(keystr(path), actual)
        if expected != actual:
            message = (
                f"attribute mismatch: expected {expected} as in the saved rows, got {actual}; "
                "all rows of a Buffer must have the same value"
            )
            raise StructureError(message, path, tree_label)


def _list_attributes(nodes: list[Node]) -> list[tuple[Path, str]]:
    if all(node.extra is None for node in nodes):
        return []
    # Import here instead of at module level, to keep `import leafwise` fast.
    from ..io.static_fields import try_encode_value

    attributes: list[tuple[Path, str]] = []
    for node, path in zip(nodes, get_node_paths(nodes), strict=True):
        for name, value in get_state_attributes(node).items():
            encoded: Any = try_encode_value(value, enums=True)
            if encoded is not ABSENT:
                attributes.append(((*path, name), json.dumps(encoded)))
    return attributes
