"""Makes JAX's pytree nodes work in leafwise, and registers leafwise's containers with JAX."""

import dataclasses
from functools import partial
from typing import Any

from jax import tree_util

from ..core import registry
from . import private
from .exports import export_node_classes, unwrap_key_entry

_REGISTRY = tree_util.default_registry
_LEAF_TREEDEF = tree_util.tree_structure(0)


def _is_in_python_registry(cls: type) -> bool:
    return cls in private.get_jax_registry()


# On JAX releases that lack these two public functions, fall back to JAX's private registry.
_is_tree_node = getattr(tree_util, "is_tree_node", _is_in_python_registry)
_make_node = getattr(tree_util.PyTreeDef, "from_node_data_and_children", None)


def install_integration() -> None:
    registry.add_resolver(_resolve_rule)
    registry.FOREIGN_NODE_PREDICATES.append(_is_tree_node)
    export_node_classes(_register_class)


def _resolve_rule(cls: type) -> registry.Rule | None:
    if not _has_callbacks(cls):
        return None
    if hasattr(cls, "_fields"):
        # For a namedtuple, `_unflatten_node` would bypass the registered callbacks of `cls`.
        return registry.CallbackRule(_flatten_root, tree_util.tree_unflatten, _get_child_keys)
    dataclass_rule = _infer_dataclass_rule(cls) if dataclasses.is_dataclass(cls) else None
    return dataclass_rule or registry.CallbackRule(
        _REGISTRY.flatten_one_level, partial(_unflatten_node, cls), _get_child_keys
    )


def _has_callbacks(cls: Any) -> bool:
    """Return whether `cls` is explicitly registered with JAX."""
    if not _is_tree_node(cls):
        return False
    if not issubclass(cls, tuple) or not hasattr(cls, "_fields"):
        return True
    # JAX treats every namedtuple as a node. Unless `cls` is registered, the static data is `cls`.
    try:
        return _REGISTRY.flatten_one_level(tuple.__new__(cls, cls._fields))[1] is not cls
    except Exception:  # A registered flatten function rejected the dummy instance.
        return True


def _infer_dataclass_rule(cls: Any) -> registry.DataclassRule | None:
    """Return the fields passed to `register_dataclass`, or None if `cls` has custom callbacks.

    JAX does not expose those fields, so flatten a dummy instance whose values are the field names.
    """
    names = [field.name for field in dataclasses.fields(cls)]
    try:
        dummy = object.__new__(cls)
        for name in names:
            object.__setattr__(dummy, name, name)
        keyed_children, static = _REGISTRY.flatten_one_level_with_keys(dummy)
        keyed_children = list(keyed_children)
    except Exception:  # A registered flatten function rejected the dummy instance.
        return None
    if type(static) is not tuple or not all(name in names for name in static):
        return None
    if not all(key == tree_util.GetAttrKey(str(child)) for key, child in keyed_children):
        return None
    return registry.DataclassRule(tuple(child for _, child in keyed_children), static)


def _flatten_root(node: Any) -> Any:
    """Return the direct children of `node`, with a PyTreeDef as the static data."""
    return tree_util.tree_flatten(node, lambda child: child is not node)


def _unflatten_node(cls: type, static: Any, children: Any) -> Any:
    if _make_node is None:
        return private.get_jax_registry()[cls].from_iter(static, children)
    return _make_node(_REGISTRY, (cls, static), [_LEAF_TREEDEF] * len(children)).unflatten(children)


def _get_child_keys(node: Any) -> list[Any]:
    return [unwrap_key_entry(key) for key, _ in _REGISTRY.flatten_one_level_with_keys(node)[0]]


def _register_class(cls: type, rule: registry.CallbackRule) -> None:
    if _has_callbacks(cls):
        return
    get_keys = rule.keys

    def flatten_with_keys(node: Any) -> tuple[Any, Any]:
        children, static = rule.flatten(node)
        keys = map(tree_util.DictKey, get_keys(node) if get_keys else ())
        return list(zip(keys, children, strict=True)), static

    tree_util.register_pytree_node(
        cls, rule.flatten, rule.unflatten, flatten_with_keys if get_keys else None
    )
