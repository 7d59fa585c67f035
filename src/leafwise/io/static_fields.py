"""Encoding the static fields of a container, such as the number of heads of an attention layer.

`load` takes the static fields from the template `like`. A file also stores the fields, so that
`load` can reject a template that has different values.
"""

import dataclasses
from collections.abc import Mapping
from enum import Enum
from typing import Any

from ..backends.dtypes import INTEGER
from ..backends.registry import get_backend
from ..core.callbacks import CallbackKind
from ..core.dataclass_nodes import DataclassKind
from ..core.flatten import flatten_tree
from ..core.nodes import ABSENT, IN_MODEL, Node
from ..errors import LeafError
from .value_codec import encode_value, try_encode_dtype_or_device


def encode_static_fields(
    container: Any, node: Node, children: dict[Any, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Encode the static fields of `container`, and return them in two groups.

    The first group can be loaded without a template. The second is only compared with a template.
    Callables are omitted. Dtypes and devices are omitted too, because a template may change them.
    """
    loadable_fields: dict[str, Any] = {}
    compare_only_fields: dict[str, Any] = {}
    for name, value in _list_static_fields(container, node, children):
        if try_encode_dtype_or_device(value) is not None:
            continue
        encoded = try_encode_value(value, enums=True)
        if encoded is not ABSENT:
            fields = loadable_fields if can_load_as_dict_item(node, value) else compare_only_fields
            fields[name] = encoded
    return loadable_fields, compare_only_fields


def can_load_as_dict_item(node: Node, value: Any) -> bool:
    """Return whether `value` can be loaded as a dict item when `load` has no template.

    `value` is a static field or an attribute of `node`. The result is true only if `node` is a
    dataclass, and `value` can be encoded and contains no enum members.
    """
    return (
        isinstance(node.kind, DataclassKind) and try_encode_value(value, enums=False) is not ABSENT
    )


def try_encode_value(value: Any, *, enums: bool) -> Any:
    """Return the encoding of `value`, or `ABSENT` if a file cannot store `value`.

    `enums` is the `allow_enums` argument of `encode_value`.
    """
    try:
        return encode_value(value, 1, enums)
    except LeafError:
        return ABSENT


def _list_static_fields(container: Any, node: Node, children: dict[Any, Any]) -> Any:
    """Return the (name, value) pairs of the static fields of `container`."""
    kind = node.kind
    if isinstance(kind, DataclassKind):
        return node.static or ()
    is_model = kind.scope & IN_MODEL != 0
    if not is_model and (not isinstance(kind, CallbackKind) or isinstance(container, Mapping)):
        return ()
    if dataclasses.is_dataclass(container):  # An equinox module is a dataclass.
        fields = dataclasses.fields(container)
        names = [field.name for field in fields if field.metadata.get("static")]
        return [(name, getattr(container, name)) for name in names if hasattr(container, name)]
    static_values = [] if is_model else [node.static, *flatten_tree(node.static).leaves]
    return [
        (name, unwrap_counter(value))
        for name, value in getattr(container, "__dict__", {}).items()
        if name[:1] != "_" and name not in children
        if _is_architecture_hyperparameter(value) or (not is_model and type(value) is float)
        if is_model
        or (
            _is_in_candidates(value, static_values)
            and not _is_in_candidates(value, children.values())
        )
    ]


def _is_architecture_hyperparameter(value: Any) -> bool:
    """Return whether `value` is an int, a string, an enum member, or a tuple of these types.

    Bools and floats are excluded, because values such as a `training` flag or a dropout rate differ
    between training and evaluation.
    """
    items = value if type(value) is tuple else (unwrap_counter(value),)
    return all(type(item) in (int, str) or isinstance(item, Enum) for item in items)


def _is_counter(value: Any) -> bool:
    """Return whether `value` is a 0-d integer array.

    For example, a cache in the transformers package stores its current position in such an array.
    """
    backend = get_backend(value)
    return backend is not None and value.ndim == 0 and backend.get_dtype(value).category == INTEGER


def unwrap_counter(value: Any) -> Any:
    """Return a 0-d integer array as a Python int, and any other value unchanged."""
    return value.item() if _is_counter(value) else value


def _is_in_candidates(value: Any, candidates: Any) -> bool:
    """Return whether the object `value` is in `candidates`.

    Objects are compared by identity. Counters (0-d integer arrays) are compared by value, because
    the static data of a node may hold a copy of a counter.
    """
    if _is_counter(value):
        return any(_is_counter(other) and other.item() == value.item() for other in candidates)
    return any(value is other for other in candidates)
