"""Support for `TensorDict` and tensorclasses.

tensordict's own pytree callbacks are not used, because they match children by key order and make
the batch size part of the structure.
"""

from dataclasses import dataclass, field
from typing import Any

from tensordict import (
    LazyStackedTensorDict,
    NonTensorData,
    NonTensorStack,
    TensorDict,
    TensorDictBase,
    UnbatchedTensor,
    is_non_tensor,
    is_tensorclass,
)

from ..aliases import Leaf
from ..core import registry
from ..core.markers import Rows, Static
from ..core.node_lists import count_leaves, find_subtree_end, get_node_path
from ..core.nodes import LEAF_NODE, Node
from ..core.values import is_number, is_text
from ..errors import StructureError
from ..ops.join.shared_entries import ENTRY_EXPANDERS


@dataclass(frozen=True)
class _Settings:
    """The static data of a TensorDict. Only the sorted `keys` take part in comparison.

    `order` is the keys in insertion order, `ndims` is the `ndim` of each child or None, and `names`
    is the names of the batch axes. Pickled structures refer to this class and its fields by name.
    """

    keys: tuple[str, ...]
    order: tuple[str, ...] = field(compare=False)
    batch_size: tuple[int, ...] = field(compare=False)
    ndims: tuple[int | None, ...] = field(compare=False)
    names: Any = field(compare=False)
    has_device: bool = field(compare=False)


def install_integration() -> None:
    registry.add_resolver(_resolve_rule)
    registry.BATCH_SIZE_CHECKS[_Settings] = _check_batch_sizes
    ENTRY_EXPANDERS.append(_expand_shared_entry)


def _resolve_rule(cls: Any) -> registry.Rule | None:
    if cls in (TensorDict, LazyStackedTensorDict):
        return registry.CallbackRule(
            _flatten_tensordict, _unflatten_tensordict, lambda node: sorted(node.keys())
        )
    if is_tensorclass(cls) and not cls.__module__.startswith("tensordict."):
        return registry.CallbackRule(
            _flatten_tensordict,
            lambda settings, children: cls.from_tensordict(
                _unflatten_tensordict(settings, children)
            ),
            lambda node: sorted(node.keys()),
        )
    # Other subclasses of TensorDictBase iterate over rows, so they cannot be read as mappings.
    return registry.LeafRule() if issubclass(cls, TensorDictBase) else None


def _flatten_tensordict(node: Any) -> tuple[list[Any], _Settings]:
    order = tuple(node.keys())
    for row in node.tensordicts if isinstance(node, LazyStackedTensorDict) else ():
        if set(row.keys()) != set(order):
            partial_keys = sorted(set(row.keys()) - set(order))
            raise StructureError(
                f"only some rows of the lazy stack have the keys {partial_keys}, so those entries "
                "would be lost"
            )
    keys = tuple(sorted(order))
    # Use `items`: a tensorclass's `get` returns a list for both per-row and shared list entries.
    entries = dict(node.items())
    children = [_to_child(entries.get(key)) for key in keys]
    ndims = tuple(getattr(child, "ndim", None) for child in children)
    names = node.names if any(node.names) else None
    return children, _Settings(
        keys, order, tuple(node.batch_size), ndims, names, node.device is not None
    )


def _to_child(entry: Any) -> Any:
    """Convert a TensorDict entry to a child.

    A non-tensor entry with one object per row becomes `Rows`. A shared entry, which is one object
    for the whole batch, becomes a value that operations pass through.
    """
    if isinstance(entry, UnbatchedTensor):
        raise StructureError(
            "an UnbatchedTensor has no batch axes, but its first axis would be treated as rows; "
            "move the UnbatchedTensor out of the TensorDict"
        )
    if entry is None:  # None represents an unset field of a tensorclass.
        return Static(None)
    if not is_non_tensor(entry):
        return entry
    if not isinstance(entry, NonTensorData):
        return Rows(entry.tolist())
    return entry.data if is_text(entry.data) or is_number(entry.data) else Static(entry.data)


def _expand_shared_entry(node: Any, key: Any) -> Rows[Any] | None:
    """Return a `Rows` that repeats the entry `key` of `node` once for each row.

    Return None unless that entry is a single object that all rows share.

    A join calls this function if the entry differs between the trees.
    """
    is_batch = isinstance(node, TensorDictBase) or is_tensorclass(node)
    if not is_batch or min(node.batch_size, default=0) == 0 or key not in node.keys():
        return None
    child = _to_child(dict(node.items()).get(key))
    if not (isinstance(child, Static) or is_text(child) or is_number(child)):
        return None
    rows = child.value if isinstance(child, Static) else child
    for length in reversed(node.batch_size):
        rows = [rows] * length
    return Rows(rows)


def _unflatten_tensordict(settings: _Settings, children: Any) -> Any:
    batch_size = _infer_batch_size(settings, children)
    entries = dict(zip(settings.keys, children, strict=True))
    devices = {child.device for child in children if _is_tensor(child)}
    result = TensorDict(
        batch_size=batch_size,
        device=devices.pop() if settings.has_device and len(devices) == 1 else None,
        names=settings.names if len(batch_size) == len(settings.batch_size) else None,
    )
    extra_axes = {
        key: tuple(child.shape[len(settings.batch_size) :])
        for key, child in entries.items()
        if _is_tensordict_without_tensors(child)
    }
    for key in settings.order:
        result[key] = _to_entry(entries[key], batch_size + extra_axes.get(key, ()))
    return result


def _is_tensor(child: Any) -> bool:
    return isinstance(child, TensorDictBase) or hasattr(child, "is_cpu")


def _to_entry(child: Any, batch_size: tuple[int, ...]) -> Any:
    """Convert a child to an entry for a TensorDict that has `batch_size`."""
    if getattr(child, "dtype", None) == "O":
        child = Rows(child.tolist())
    if _is_tensordict_without_tensors(child):
        return _resize_non_tensors(child, batch_size)
    if isinstance(child, list) and batch_size[:1] == (len(child),) and child:
        return NonTensorStack(*[_to_entry(item, batch_size[1:]) for item in child])
    if isinstance(child, Static):
        return NonTensorData(child.value, batch_size=batch_size)
    return child if hasattr(child, "shape") else NonTensorData(child, batch_size=batch_size)


def _is_tensordict_without_tensors(child: Any) -> bool:
    """Return whether `child` is a TensorDict that has no tensor at any depth."""
    return isinstance(child, TensorDictBase) and all(
        is_non_tensor(entry) or _is_tensordict_without_tensors(entry) for entry in child.values()
    )


def _get_raw_children(node: Any) -> dict[str, Any]:
    """Return the children of `node`.

    A `Rows` that was wrapped because its length differed from the batch size is unwrapped.
    """
    return {
        key: entry.data
        if isinstance(entry, NonTensorData) and type(entry.data) is Rows
        else _to_child(entry)
        for key, entry in node.items()
    }


def _resize_non_tensors(node: Any, batch_size: tuple[int, ...]) -> Any:
    """Rebuild `node`, a nested TensorDict without tensors, with its parent's `batch_size`."""
    resized = TensorDict(batch_size=batch_size)
    for key, child in _get_raw_children(node).items():
        resized[key] = _to_entry(child, batch_size)
    return resized


def _infer_row_shape(children: Any, default: tuple[int, ...]) -> tuple[int, ...]:
    """Return `(row_count,)`, using an entry of `children` that has one item per row.

    Return `default` if there is no such entry.
    """
    for child in children if default else ():
        if isinstance(child, Rows):
            return (len(child),)
        if _is_tensordict_without_tensors(child):
            default = _infer_row_shape(_get_raw_children(child).values(), default)
    return default


def _infer_batch_size(settings: _Settings, children: Any) -> tuple[int, ...]:
    """Return the leading axes that the new `children` have in common.

    The number of batch axes changes by the number of axes that the children gained or lost.
    """
    shape_changes = [
        (tuple(child.shape), child.ndim - ndim)
        for child, ndim in zip(children, settings.ndims, strict=True)
        if ndim is not None and hasattr(child, "shape")
        if not _is_tensordict_without_tensors(child)
    ]
    if not shape_changes:
        return _infer_row_shape(children, settings.batch_size[:1]) + settings.batch_size[1:]
    batch_ndim = max(
        0, len(settings.batch_size) + min(ndim_change for _, ndim_change in shape_changes)
    )
    batch_size = shape_changes[0][0][:batch_ndim]
    while any(shape[: len(batch_size)] != batch_size for shape, _ in shape_changes):
        batch_size = batch_size[:-1]
    return batch_size


def _check_batch_sizes(
    nodes: list[Node], old_leaves: list[Leaf], new_leaves: list[Leaf] | None
) -> None:
    """Raise StructureError if a TensorDict's batch size cannot be inferred from `new_leaves`.

    A nested TensorDict needs no check, because it gets its batch size from its parent.
    """
    node_index = leaf_index = 0
    while node_index < len(nodes):
        node = nodes[node_index]
        if not isinstance(node.static, _Settings):
            node_index += 1
            leaf_index += node is LEAF_NODE
            continue
        end = find_subtree_end(nodes, node_index)
        entries = slice(leaf_index, leaf_index + count_leaves(nodes[node_index:end]))
        batch_size = node.static.batch_size
        if not _can_infer_batch_size(batch_size, old_leaves, new_leaves, entries):
            raise StructureError(
                f"cannot infer the new batch size of a TensorDict that has batch_size={batch_size} "
                "and no tensors; add a tensor to the TensorDict, convert it with to_dict(), or "
                "exclude it from the operation with static=",
                get_node_path(nodes, node_index),
            )
        node_index, leaf_index = end, entries.stop


def _can_infer_batch_size(
    batch_size: tuple[int, ...],
    old_leaves: list[Leaf],
    new_leaves: list[Leaf] | None,
    entries: slice,
) -> bool:
    """Return whether the new batch size of a TensorDict can be inferred from `new_leaves`.

    `old_leaves[entries]` are the leaves of that TensorDict before the operation.
    """
    if any(hasattr(leaf, "shape") for leaf in old_leaves[entries]):
        return True
    if new_leaves is None:
        return False
    if len(batch_size) == 0:
        return True
    pairs = list(zip(old_leaves, new_leaves, strict=True))
    columns = [(old, new) for old, new in pairs[entries] if isinstance(old, Rows)]
    if columns:
        return all(_has_same_inner_axes(old, new, batch_size) for old, new in columns)
    # All entries are shared, so the old batch size is kept. That is correct only if the operation
    # also kept the shapes of the arrays outside the TensorDict, as `scale_rows` does.
    arrays = [(old, new) for old, new in pairs if getattr(old, "ndim", 0) > 0]
    return bool(arrays) and all(old.shape == getattr(new, "shape", None) for old, new in arrays)


def _has_same_inner_axes(old: Rows[Any], new: Any, batch_size: tuple[int, ...]) -> bool:
    """Return whether `old` and `new` have the same batch axes after the first axis.

    Both are non-tensor entries that have one item per row.
    """
    if not isinstance(new, Rows):
        return False
    if len(old) == 0 or len(new) == 0:
        return True
    # The objects in the rows may be lists of any length, so only the batch axes must be equal.
    old_depths = {len(_get_list_shape(row)) for row in old}
    shape = _get_list_shape(new[0])
    return len(shape) in old_depths and shape[: len(batch_size) - 1] == batch_size[1:]


def _get_list_shape(value: Any) -> tuple[int, ...]:
    """Return the shape of the nested list `value`, using the first item at each level."""
    if not isinstance(value, list):
        return ()
    return (len(value), *(_get_list_shape(value[0]) if value else ()))
