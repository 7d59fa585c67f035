"""Error messages for a value that does not match a node. This code runs only after a failure."""

from collections.abc import Mapping
from typing import Any

from ..aliases import PyTree
from ..paths import Path, format_value
from .dataclass_nodes import DataclassKind
from .dicts import MappingKind
from .kinds import get_node_kind, unpack_if_packed
from .nodes import LEAF_KIND, NONE_KIND, Node, NodeChildren, NodeKind, PackedKind, StaticKind
from .values import is_same_value


def explain_mismatch(node: Node, actual: PyTree) -> tuple[str, Path]:
    """Return `(message, path)` to explain why `actual` does not match `node`.

    `path` leads from `node` to the field that differs. It is empty if no single field differs.
    """
    kind = get_node_kind(actual)
    if isinstance(node.kind, PackedKind):
        difference = "has another layout" if isinstance(kind, PackedKind) else "is not packed"
        message = f"expected a tree packed like the first, got a tree that {difference}"
        return f"{message}; call .unpack() on the packed trees", ()
    if isinstance(kind, PackedKind):
        return explain_mismatch(node, kind.unpack(actual))
    if kind is LEAF_KIND:
        return f"expected {describe_node(node)}, got a leaf of type {type(actual).__name__}", ()
    actual_node = NodeChildren(kind, actual).node
    if kind.family is node.kind.family:
        if _is_keyed_container(kind, actual):
            message = _describe_key_difference(node.get_keys(), actual_node.get_keys())
            if message:
                return message, ()
        if isinstance(kind, DataclassKind):
            actual_fields = dict(actual_node.static)
            for name, expected_value in node.static:
                if not is_same_value(expected_value, actual_fields.get(name)):
                    message = _describe_value_difference(expected_value, actual_fields.get(name))
                    return f"static fields must be equal: {message}", (name,)
        if isinstance(kind, StaticKind):
            expected_text = format_value(node.static.value)
            actual_text = format_value(actual_node.static.value)
            return f"expected Static({expected_text}), got another value: Static({actual_text})", ()
        if node.arity == actual_node.arity:
            message = _describe_value_difference(node.static, actual_node.static)
            return f"the static data of the {kind.cls.__name__} differs: {message}", ()
    return f"expected {describe_node(node)}, got {describe_node(actual_node)}", ()


def has_fewer_keys(node: Node, container: PyTree) -> bool:
    """Return whether the keys of `container` are a proper subset of the keys of `node`."""
    container = unpack_if_packed(container)
    kind = get_node_kind(container)
    if (
        kind is LEAF_KIND
        or kind.family is not node.kind.family
        or not _is_keyed_container(kind, container)
    ):
        return False
    return set(NodeChildren(kind, container).node.get_keys()) < set(node.get_keys())


def _is_keyed_container(kind: NodeKind, container: PyTree) -> bool:
    return isinstance(kind, (MappingKind, DataclassKind)) or isinstance(container, Mapping)


def describe_node(node: Node) -> str:
    """Return a noun phrase for `node`, such as "a list of length 2"."""
    kind = node.kind
    if kind is LEAF_KIND:
        return "a leaf"
    if kind is NONE_KIND:
        return "None"
    if isinstance(kind, StaticKind):
        return "a Static"
    name = kind.cls.__name__
    article = "an" if name[0] in "AEIOUaeiou" else "a"
    if isinstance(kind, MappingKind):
        return f"{article} {name} with keys {format_value(node.get_keys())}"
    return f"{article} {name} of length {node.arity}"


def _describe_value_difference(expected: Any, actual: Any) -> str:
    return f"expected {format_value(expected)}, got {format_value(actual)}"


def _describe_key_difference(expected: list[Any], actual: list[Any]) -> str:
    """Return a phrase such as "missing key 'a' and extra key 'b'", or "" for equal keys."""
    phrases = []
    for adjective, keys, other_keys in (
        ("missing", expected, set(actual)),
        ("extra", actual, set(expected)),
    ):
        unmatched = [key for key in keys if key not in other_keys]
        if unmatched:
            noun = "keys" if len(unmatched) > 1 else "key"
            phrases.append(f"{adjective} {noun} {format_value(unmatched)[1:-1]}")
    return " and ".join(phrases)
