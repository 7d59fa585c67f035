"""Support for the `BatchEncoding` and the key-value caches of transformers.

The classes are identified by name, because importing their modules takes seconds.
"""

import functools
import sys
from typing import Any

from ..core import registry
from ..errors import StructureError
from ..ops.template.state import COUNTER_READERS
from ..paths import format_value

_ROW_NDIM = 3  # The attention keys of one row have the axes (heads, positions, features).


def install_integration() -> None:
    registry.add_resolver(_resolve_rule)
    COUNTER_READERS[_flatten_cache] = _get_token_counts


def _resolve_rule(cls: type) -> registry.Rule | None:
    bases = {base.__name__ for base in cls.__mro__ if base.__module__.startswith("transformers.")}
    if "BatchEncoding" in bases:
        # Drop `_encodings`: it has one entry per row, and an operation may have moved the rows.
        return registry.MappingRule(reset_attributes=("_encodings", "_n_sequences"))
    if bases & {"Cache", "CacheLayerMixin", "LinearAttentionCacheLayerMixin"}:
        return registry.CallbackRule(_flatten_cache, _unflatten_cache, _get_child_names)
    return None


@functools.lru_cache(256)  # This function is called for each attribute of each layer.
def _is_cache_data_class(cls: type) -> bool:
    """Return whether `cls` is an array, container or cache class, which may store cached data."""
    is_cache = isinstance(_resolve_rule(cls), registry.CallbackRule)
    return is_cache or hasattr(cls, "ndim") or issubclass(cls, (list, tuple, dict))


def _has_rows(value: Any) -> bool:
    """Return whether `value` is or contains a cache or a tensor with axes.

    A 0-d tensor, such as the size of a sliding window, has no rows.
    """
    if isinstance(value, (list, tuple, dict)):
        return any(map(_has_rows, value.values() if isinstance(value, dict) else value))
    cls: type = type(value)
    return _is_cache_data_class(cls) and getattr(value, "ndim", 1) > 0


def _get_child_names(cache: Any) -> list[str]:
    return list(_flatten_cache(cache)[1][1])


def _flatten_cache(cache: Any) -> tuple[list[Any], Any]:
    """Return `(children, (cls, child_names, other_attributes))` for `cache`.

    The children are the attributes that have a batch axis.

    For a layer that counts its tokens, the static data also has the `ndim` and the position count
    of its `keys` tensor.
    """
    children, child_names, others = [], [], vars(cache).copy()
    for name in sorted(others):
        value = others[name]
        cls: type = type(value)
        if not _is_cache_data_class(cls):
            continue
        if _has_rows(value):
            children.append(others.pop(name))
            child_names.append(name)
        else:
            others[name] = _copy_attribute(value)
    if "cumulative_length" not in others or getattr(vars(cache).get("keys"), "ndim", 0) < _ROW_NDIM:
        return children, (type(cache), tuple(child_names), others)
    if "batch_size" in others:
        # `_update_counters` recomputes this counter from the `keys` tensor.
        others["batch_size"] = None
    return children, (
        type(cache),
        tuple(child_names),
        others,
        cache.keys.ndim,
        cache.keys.shape[-2],
    )


def _unflatten_cache(static: Any, children: Any) -> Any:
    cls, child_names, others = static[:3]
    cache = object.__new__(cls)
    attributes = cache.__dict__ = others.copy()
    device = _find_device(children) if "device" in others else None
    for name, value in others.items():
        value_class: type = type(value)
        if _is_cache_data_class(value_class):
            attributes[name] = _copy_attribute(value)
            if device is not None and hasattr(value, "ndim") and device != others["device"]:
                attributes[name] = attributes[name].to(device)
    for index, name in enumerate(child_names):
        attributes[name] = children[index]
    if device is not None:
        cache.device = device
    if len(static) > 3 and getattr(cache.keys, "ndim", 0) >= _ROW_NDIM:
        _update_counters(cache, *static[3:])
    return cache


def _find_device(children: Any) -> Any:
    """Return the device of the first tensor in `children`, or None if there is no tensor."""
    for child in children:
        if isinstance(child, sys.modules["torch"].Tensor):
            return child.device
        if isinstance(child, (list, tuple, dict)):
            device = _find_device(child.values() if isinstance(child, dict) else child)
            if device is not None:
                return device
    return None


def _get_token_counts(static: Any) -> dict[str, Any]:
    """Return a layer's token counters, given the static data from `_flatten_cache`."""
    return {
        name: value for name, value in static[2].items() if name.startswith("cumulative_length")
    }


def _update_counters(layer: Any, old_ndim: int, old_position_count: int) -> None:
    """Update the `batch_size` and `cumulative_length` of `layer` to match its new `keys`."""
    *batch_shape, _, position_count, _ = layer.keys.shape
    if "batch_size" in vars(layer) and batch_shape:
        layer.batch_size = batch_shape[0]
    if position_count != old_position_count and layer.keys.ndim == old_ndim:
        token_count = layer.cumulative_length
        if type(token_count) is not int or token_count != old_position_count:
            raise StructureError(
                f"this {type(layer).__name__} does not store one position per processed token, so "
                "it cannot be sliced or joined along the sequence axis: it has "
                f"{old_position_count} positions and cumulative_length="
                f"{format_value(token_count)}; use the cache's crop() method"
            )
        layer.cumulative_length = position_count


def _copy_attribute(value: Any) -> Any:
    """Copy a mutable attribute, because a cache updates its attributes in place."""
    if hasattr(value, "ndim"):
        return value.clone()
    return value.copy() if type(value) in (list, dict) else value
