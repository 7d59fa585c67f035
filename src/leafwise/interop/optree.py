"""Registers leafwise's containers with optree, in the namespace "leafwise"."""

import optree

from ..core import registry
from .exports import export_node_classes


def install_integration() -> None:
    export_node_classes(_register_class)


def _register_class(cls: type, rule: registry.CallbackRule) -> None:
    if optree.register_pytree_node.get(cls, namespace="leafwise") is None:
        optree.register_pytree_node(cls, rule.flatten, rule.unflatten, namespace="leafwise")
