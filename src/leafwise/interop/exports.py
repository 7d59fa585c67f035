"""Flatten and unflatten callbacks that register leafwise's containers with other libraries."""

from collections.abc import Callable
from typing import Any

from ..aliases import PyTree
from ..containers.packed import Packed
from ..containers.tree import Tree, create_tree_unchecked
from ..core import registry
from ..core.markers import Rows, Static
from ..packed.state import has_dict_root, materialize_tree, wrap_unpacked


def export_node_classes(register: Callable[[type, registry.CallbackRule], None]) -> None:
    """Call `register` for leafwise's containers, and for each class passed to `lw.register`."""

    def export_class(cls: type, rule: registry.Rule) -> None:
        if issubclass(cls, Tree):
            register(cls, _create_tree_rule(cls))
        elif cls is Packed:
            register(cls, _create_packed_rule())
        elif isinstance(rule, registry.CallbackRule):
            register(cls, rule)

    register(Rows, registry.CallbackRule(lambda rows: (rows, None), lambda _, items: Rows(items)))
    register(Static, registry.CallbackRule(lambda static: ((), static), lambda static, _: static))
    registry.add_listener(export_class)


def _create_tree_rule(cls: type[Tree]) -> registry.CallbackRule:
    """Return the flatten and unflatten callbacks for `cls`, which is a `Tree` class.

    The callbacks sort the keys, so that Trees are matched by key, like dicts in JAX.
    """

    def flatten_tree(tree: Any) -> tuple[list[PyTree], tuple[str, ...]]:
        keys = tuple(sorted(tree))
        return [tree[key] for key in keys], keys

    def unflatten_tree(keys: Any, children: Any) -> Any:
        return create_tree_unchecked(cls, dict(zip(keys, children, strict=True)))

    return registry.CallbackRule(flatten_tree, unflatten_tree, sorted)


def _create_packed_rule() -> registry.CallbackRule:
    """Return the flatten and unflatten callbacks for `Packed`.

    A `Packed` is flattened like the equivalent `Tree`, regardless of its buffer layout.

    The leaves of the rebuilt `Packed` are unpacked.
    """
    tree_rule = _create_tree_rule(Tree)

    def flatten_packed(packed: Packed) -> tuple[Any, Any]:
        tree = materialize_tree(packed)
        children, keys = tree_rule.flatten(tree) if type(tree) is Tree else ([tree], None)
        return children, (keys, has_dict_root(packed))

    def unflatten_packed(static: Any, children: Any) -> Any:
        keys, is_dict_root = static
        tree = children[0] if keys is None else tree_rule.unflatten(keys, children)
        return wrap_unpacked(Packed, tree, is_dict_root)

    def get_child_keys(packed: Packed) -> list[Any]:
        tree = materialize_tree(packed)
        return sorted(tree) if type(tree) is Tree else ["tree"]

    return registry.CallbackRule(flatten_packed, unflatten_packed, get_child_keys)


def unwrap_key_entry(key_entry: Any) -> Any:
    """Return the key, name or index inside a path entry of JAX or torch, such as a `DictKey`."""
    for attribute in ("key", "name", "idx"):
        if hasattr(key_entry, attribute):
            return getattr(key_entry, attribute)
    return key_entry
