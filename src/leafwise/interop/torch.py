"""Makes torch's pytree nodes work in leafwise, and registers leafwise's containers with torch."""

import dataclasses
from collections.abc import Mapping
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from ..api.join import collate
from ..containers.packed import Packed
from ..containers.tree import Tree
from ..core import registry
from ..core.markers import Rows, Static
from ..packed.state import assemble_packed, get_layout_and_parts
from . import private
from .exports import export_node_classes, unwrap_key_entry

_PYTREE = private.get_torch_pytree_module()
# With these options, `torch.export.save` can store the keys of a Tree as JSON.
_TREE_EXPORT_OPTIONS = {
    "serialized_type_name": "leafwise.Tree",
    "to_dumpable_context": list,
    "from_dumpable_context": tuple,
}


def install_integration() -> None:
    registry.register_leaf(torch.Size)
    registry.FIXED_FIELDS[torch.nn.utils.rnn.PackedSequence] = "batch_sizes"
    # JAX has priority for a class that both libraries register: leaf order must match JAX's.
    registry.add_resolver(_resolve_rule, _PYTREE.SUPPORTED_NODES, last=True)
    export_node_classes(_register_class)
    torch.serialization.add_safe_globals([Rows, Static, Tree])
    # In multiprocessing, let torch pickle the tensors, so that views keep sharing their storage.
    ForkingPickler.register(Tree, lambda tree: (Tree, (tree.to_dict(),)))
    ForkingPickler.register(
        Packed, lambda packed: (assemble_packed, (Packed, *get_layout_and_parts(packed)))
    )
    private.get_torch_collate_functions()[Packed] = lambda samples, collate_fn_map: collate(samples)


def _resolve_rule(cls: type) -> registry.Rule | None:
    entry = _PYTREE.SUPPORTED_NODES.get(cls)
    if entry is None or (dataclasses.is_dataclass(cls) and issubclass(cls, Mapping)):
        # Avoid torch's callbacks, which would call `__init__` to rebuild a `ModelOutput`.
        return None
    if dataclasses.is_dataclass(cls) and entry.flatten_fn.__module__ == _PYTREE.__name__:
        return None  # torch would also call `__init__` for a class from `register_dataclass`.

    def unflatten_node(context: Any, children: Any) -> Any:
        return entry.unflatten_fn(list(children), context)

    def get_child_keys(node: Any) -> list[Any]:
        return [unwrap_key_entry(key) for key, _ in entry.flatten_with_keys_fn(node)[0]]

    return registry.CallbackRule(
        entry.flatten_fn, unflatten_node, get_child_keys if entry.flatten_with_keys_fn else None
    )


def _register_class(cls: type, rule: registry.CallbackRule) -> None:
    if cls in _PYTREE.SUPPORTED_NODES:
        return

    def flatten_node(node: Any) -> tuple[list[Any], Any]:
        children, static = rule.flatten(node)
        return list(children), static

    def flatten_with_keys(node: Any) -> tuple[list[Any], Any]:
        children, static = flatten_node(node)
        if rule.keys is None:
            keys = [_PYTREE.SequenceKey(index) for index in range(len(children))]
        else:
            keys = [_PYTREE.MappingKey(key) for key in rule.keys(node)]
        return list(zip(keys, children, strict=True)), static

    _PYTREE.register_pytree_node(
        cls,
        flatten_node,
        lambda children, static: rule.unflatten(static, tuple(children)),
        flatten_with_keys_fn=flatten_with_keys,
        **(_TREE_EXPORT_OPTIONS if cls is Tree else {}),
    )
