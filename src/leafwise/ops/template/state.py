"""Finds the container state that is not stored in leaves, so that it can be saved and loaded.

There are two kinds of state. An extra attribute, such as `state.step = 500`, is restored from the
saved value. A counter, such as the position of a transformers cache, is part of a node's static
data. A counter is not restored: its value in the template must equal the saved value.
"""

from types import ModuleType
from typing import Any, Final, final

from ...backends.checkpoints import encode_dtype_or_device
from ...core.attributes import get_data_attributes
from ...core.callbacks import CallbackKind
from ...core.dataclass_nodes import DataclassKind
from ...core.mappings import CustomMappingKind
from ...core.markers import Static
from ...core.node_lists import get_node_paths
from ...core.nodes import IN_MODEL, Node
from ...core.sequences import ListLikeKind, TupleSubclassKind
from ...engine.objects import is_stateful_object
from ...paths import Path

# Each key is the flatten function of a class. Each value is a function that takes the static data
# of that class and returns a dict of its counters.
COUNTER_READERS: Final[dict[Any, Any]] = {}


def get_state_attributes(node: Node) -> dict[str, Any]:
    """Return the extra attributes of `node` that must be saved.

    Code, dtypes, devices and the configuration of a model's layers are omitted, because they are
    taken from the template when the tree is loaded.
    """
    kind = node.kind
    if node.extra is None or kind.scope & IN_MODEL:
        return {}
    reset_names = kind.reset_attributes if isinstance(kind, CustomMappingKind) else ()
    return {
        name: value
        for name, value in get_data_attributes(kind.cls, kind.get_attributes(node)).items()
        if name not in reset_names
        and not _is_code_attribute(value)
        and encode_dtype_or_device(value) is None
    }


def _is_code_attribute(value: Any) -> bool:
    return isinstance(value, ModuleType) or (callable(value) and not is_stateful_object(value))


def can_set_attribute(node: Node, name: str) -> bool:
    """Return whether the container built from `node` can have the extra attribute `name`."""
    kind: Any = node.kind
    if not isinstance(kind, (DataclassKind, CustomMappingKind, ListLikeKind, TupleSubclassKind)):
        return False
    if name in node.kind.get_attributes(node):
        return True
    if node.kind.scope & IN_MODEL or isinstance(node.extra, str) or name in node.layout.keys:
        return False
    if isinstance(kind, DataclassKind) and name in kind.fields:
        return False
    return bool(kind.attributes.has_dict or name in kind.attributes.slots)


def replace_attribute(node: Node, name: str, value: Any) -> Node:
    """Return a copy of `node` in which the extra attribute `name` is `value`."""
    extra: Any = {**node.kind.get_attributes(node), name: value}
    if isinstance(node.kind, CustomMappingKind):
        extra = (extra, []) if node.extra is None else (extra, *node.extra[1:])
    return Node(node.kind, node.arity, node.layout, node.static, extra)


@final
class StateEntry:
    """Describes one extra attribute or counter that is stored as an entry of a flat dict.

    `node_index` is the index of the node that owns the attribute or counter.
    """

    def __init__(self, node_index: int, path: Path, value: Any, *, is_counter: bool) -> None:
        self.node_index = node_index
        self.path = path
        self.value = value
        self.is_counter = is_counter


def list_state_entries(nodes: list[Node]) -> list[StateEntry]:
    """Return an entry for each extra attribute and counter in `nodes`."""
    entries: list[StateEntry] = []
    for node_index in range(len(nodes)):
        node = nodes[node_index]
        kind = node.kind
        if node.extra is not None:
            for name, value in get_state_attributes(node).items():
                # Skip the private and None attributes of third-party mappings, because callers do
                # not expect those attributes in a flat dict.
                is_internal = isinstance(kind, CustomMappingKind) and (
                    value is None or name.startswith("_")
                )
                if not is_internal and not isinstance(value, Static):
                    entries.append(StateEntry(node_index, (name,), value, is_counter=False))
        elif isinstance(kind, CallbackKind) and kind.flatten_callback in COUNTER_READERS:
            for name, value in COUNTER_READERS[kind.flatten_callback](node.static).items():
                entries.append(StateEntry(node_index, (name,), value, is_counter=True))
    paths = get_node_paths(nodes) if len(entries) > 0 else []
    for entry in entries:
        entry.path = (*paths[entry.node_index], *entry.path)
    return entries
