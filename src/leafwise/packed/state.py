"""The state of a `Packed`, and its synchronization with the entries that the user has read.

Until the user reads an entry, the state is only a layout and its parts. A read creates containers
and buffer views that the user may modify, so a `MaterializedTree` tracks them. Each operation first
synchronizes the parts with that tree: a leaf that was replaced or reshaped becomes an unpacked
leaf, and its buffer is split into the slices before and after that leaf.
"""

import os
import threading
from functools import partial
from itertools import groupby
from typing import Any, Final, final

from mypy_extensions import mypyc_attr

from ..aliases import Array, Leaf, PyTree
from ..backends.numpy.backend import NUMPY
from ..backends.registry import get_backend
from ..core.build import build_tree
from ..core.dicts import DICT_KIND, build_dict_subclass
from ..core.flatten import flatten_tree
from ..core.kinds import get_class_kind
from ..core.lifetime import keep_alive
from ..core.node_lists import (
    count_leaves,
    graft_structures,
    is_same_structure,
    split_child_structures,
)
from ..core.nodes import LEAF_NODE, NONE_NODE, Node, NodeKind
from ..core.values import is_same_value
from ..engine.roles import BATCH_LIST_RULE
from .layout import PackedLayout, build_buffer, replace_mapping_kind


@mypyc_attr(allow_interpreted_subclasses=True)
class PackedState:
    """The compiled base class of `Packed`, which gives compiled code direct access to the fields.

    A subclass sets `_tree_class` to the class that replaces string-keyed dicts in its entries.
    """

    __slots__ = ("_layout", "_materialized", "_parts")
    _layout: PackedLayout
    _parts: list[Any]
    _materialized: "MaterializedTree | None"


@final
class LazySubtree:
    """A placeholder in a `MaterializedTree` for an entry that the user has not read yet."""

    def __init__(self, nodes: list[Node], first_leaf_index: int) -> None:
        self.nodes = nodes
        self.first_leaf_index = first_leaf_index
        self.leaf_count = count_leaves(nodes)


@final
class _TrackedLeaf:
    """Tracks a leaf that the user has read from a packed buffer.

    `view` is the buffer view from which `leaf` was created, and `index` is the leaf's index.
    """

    def __init__(self, leaf: Array, view: Array, index: int) -> None:
        self.leaf = leaf
        self.view = view
        self.index = index
        self.memory = (get_backend(view) or NUMPY).memory

    def is_in_sync(self) -> bool:
        """Return whether the buffer still represents `leaf`, which the user may have modified."""
        return self.memory.is_leaf_in_sync(self.leaf, self.view)


@final
class MaterializedTree:
    """The containers and leaves of a `Packed` that the user can reference and modify.

    `nodes` and `leaves` are a snapshot of `root` at the last synchronization.
    """

    def __init__(self, root: PyTree) -> None:
        self.root = root
        self.tracked_leaves: dict[int, _TrackedLeaf] = {}  # The key is `id(leaf)`.
        self.nodes: list[Node] = []
        self.leaves: list[Leaf] = []
        self.has_lazy_entries = False


_allocate_state: Final[Any] = PackedState.__new__
# Placeholder layouts for a tree without buffers. `sync_buffers` computes the real layout on demand.
_EMPTY_LAYOUT: Final = PackedLayout([NONE_NODE], [], [])
_EMPTY_DICT_LAYOUT: Final = PackedLayout(flatten_tree({}).nodes, [], [])
# Reading an entry updates the materialized tree, and several threads may read one `Packed`.
_STATE_LOCK: Final[Any] = threading.RLock()
if hasattr(os, "register_at_fork"):  # A child process must not inherit the lock while it is held.
    os.register_at_fork(
        before=_STATE_LOCK.acquire,
        after_in_parent=_STATE_LOCK.release,
        after_in_child=_STATE_LOCK.release,
    )


def assemble_packed(cls: Any, layout: PackedLayout, parts: list[Any]) -> PyTree:
    """Return a new instance of `cls` with `layout` and `parts`, without copying the parts."""
    packed: PackedState = _allocate_state(cls)
    packed._layout, packed._parts, packed._materialized = layout, parts, None
    backend = get_backend(parts[0]) if layout.buffer_count > 0 else None
    if backend is not None and backend.memory.is_trace_local(parts[0]):
        # A later read could run inside an inner trace and leak its tracers, so read every entry
        # now. The compiler removes the slices that are never used.
        materialize_tree(packed)
    return packed


def wrap_unpacked(cls: Any, tree: PyTree, as_dict: bool) -> PyTree:
    """Return a new instance of `cls` that wraps `tree` and has no buffers.

    If `as_dict` is true, `unpack` converts the `Tree` containers in `tree` to built-in dicts.
    """
    return init_unpacked_state(_allocate_state(cls), tree, as_dict)


def init_unpacked_state(packed: PackedState, tree: PyTree, as_dict: bool) -> PackedState:
    """Make `packed` wrap `tree` without any buffers, and return `packed`.

    If `as_dict` is true, `unpack` converts the `Tree` containers in `tree` to built-in dicts.
    """
    packed._layout = _EMPTY_DICT_LAYOUT if as_dict else _EMPTY_LAYOUT
    packed._parts, packed._materialized = [], MaterializedTree(tree)
    return packed


def has_dict_root(packed: PackedState) -> bool:
    """Return whether `packed.unpack()` returns a built-in dict."""
    return packed._layout.nodes[0].kind is DICT_KIND


def get_tree_kind(packed: Any) -> NodeKind:
    """Return the node kind of `Tree`, a class that this package cannot import."""
    return get_class_kind(packed._tree_class)


def materialize_root(packed: PackedState) -> PyTree:
    """Return the root container, for reading its keys or assigning entries.

    The entries may be `LazySubtree` placeholders. To read an entry, call `materialize_entry`.
    """
    with _STATE_LOCK:
        return _materialize_root_locked(packed)


def _materialize_root_locked(packed: PackedState) -> PyTree:
    """Return the root container, creating it on first use. The caller must hold `_STATE_LOCK`."""
    if packed._materialized is None:
        kind = get_tree_kind(packed)
        nodes = packed._layout.get_nodes_with_dicts_as_trees(kind)
        materialized = packed._materialized = MaterializedTree(None)
        if nodes[0].kind.cls is not kind.cls:
            materialized.root = _materialize_subtree(packed, materialized, LazySubtree(nodes, 0))
            return materialized.root
        entries, leaf_index = nodes[0].layout.create_dict(), 0
        for key, structure in zip(nodes[0].get_keys(), split_child_structures(nodes), strict=True):
            subtree = entries[key] = LazySubtree(structure, leaf_index)
            leaf_index += subtree.leaf_count
        materialized.root = build_dict_subclass(kind.cls, entries)
        materialized.has_lazy_entries = True
    return packed._materialized.root


def materialize_entry(packed: PackedState, key: Any) -> PyTree:
    """Materialize the entry `key` if it exists, and return the root container."""
    with _STATE_LOCK:
        root, materialized = _materialize_root_locked(packed), packed._materialized
        if materialized is not None and materialized.has_lazy_entries:
            child = dict.get(root, key)
            if isinstance(child, LazySubtree):
                dict.__setitem__(root, key, _materialize_subtree(packed, materialized, child))
        return root


def materialize_tree(packed: PackedState) -> PyTree:
    """Materialize every entry, and return the root container."""
    root, materialized = materialize_root(packed), packed._materialized
    if materialized is not None and materialized.has_lazy_entries:
        for key in list(root):
            materialize_entry(packed, key)
        materialized.has_lazy_entries = False
    return root


def set_root(packed: PackedState, root: PyTree) -> None:
    """Replace the root container. The caller must have called `materialize_root` first."""
    if packed._materialized is not None:
        packed._materialized.root = root


def _materialize_subtree(
    packed: PackedState, materialized: MaterializedTree, subtree: LazySubtree
) -> PyTree:
    indices = range(subtree.first_leaf_index, subtree.first_leaf_index + subtree.leaf_count)
    leaves = [materialize_leaf(packed, materialized, index) for index in indices]
    return build_tree(subtree.nodes, leaves)


def materialize_leaf(packed: PackedState, materialized: MaterializedTree, index: int) -> Leaf:
    """Return the leaf at `index`. If it is in a buffer, track it in `materialized`."""
    layout = packed._layout
    part = packed._parts[layout.locations[index][0]]
    if layout.shapes[index] is None:
        return part
    memory = (get_backend(part) or NUMPY).memory
    view = memory.call_outside_traces(partial(layout.get_leaf_view, packed._parts, index))
    leaf = memory.to_packed_leaf(view)
    materialized.tracked_leaves[id(leaf)] = _TrackedLeaf(leaf, view, index)
    return leaf


def sync_buffers(packed: PackedState) -> PackedState:
    """Update the layout and parts of `packed` with the user's changes, and return `packed`."""
    materialized = packed._materialized
    if materialized is not None:
        with _STATE_LOCK:
            flat = flatten_tree(materialized.root, None, BATCH_LIST_RULE, keyed=False, axes_used=0)
            if not _is_unchanged(materialized, flat.nodes, flat.leaves):
                rebuild_layout(packed, materialized, repack_immutable=False)
    return packed


def get_layout_and_parts(packed: PackedState) -> tuple[PackedLayout, list[Any]]:
    """Return the synchronized layout and parts, read atomically with respect to other threads."""
    layout, parts = packed._layout, packed._parts
    if packed._materialized is None:
        return layout, parts
    with _STATE_LOCK:
        return sync_buffers(packed)._layout, packed._parts


def _is_unchanged(materialized: MaterializedTree, nodes: list[Node], leaves: list[Leaf]) -> bool:
    """Return whether the user has left `materialized` unchanged since the last synchronization.

    `nodes` and `leaves` are its current structure and leaves. Each tracked leaf must also still
    match its buffer.
    """
    old_nodes, old_leaves = materialized.nodes, materialized.leaves
    if len(nodes) != len(old_nodes) or len(leaves) != len(old_leaves):
        return False
    return (
        all(leaves[index] is old_leaves[index] for index in range(len(leaves)))
        and all(_is_same_node(nodes[index], old_nodes[index]) for index in range(len(nodes)))
        and all(tracked.is_in_sync() for tracked in materialized.tracked_leaves.values())
    )


def _is_same_node(node: Node, other: Node) -> bool:
    """Return whether `node` equals `other`, including in key order and extra attributes."""
    return node is other or (
        node.equals(other)
        and is_same_value(node.layout.inserted_keys, other.layout.inserted_keys)
        and is_same_value(node.extra, other.extra)
    )


def rebuild_layout(
    packed: PackedState, materialized: MaterializedTree, repack_immutable: bool
) -> None:
    """Replace the layout and parts of `packed` with new ones that describe `materialized`.

    If `repack_immutable` is true, the leaves that replaced leaves of an immutable buffer are packed
    into a new buffer. Otherwise the replacements become unpacked leaves.
    """
    old_layout, old_parts = packed._layout, packed._parts
    flat = flatten_tree(materialized.root, is_packed_state, BATCH_LIST_RULE, keyed=True)
    ids = [id(leaf) for leaf in flat.leaves]
    tied_ids = (
        set()
        if len(set(ids)) == len(ids)
        else {leaf_id for leaf_id, group in groupby(sorted(ids)) if len(list(group)) > 1}
    )
    substructures: list[list[Node]] = []
    values: list[Leaf] = []  # The new leaves, with None for each leaf that stays in a buffer.
    # For each leaf that stays in a buffer, this maps its old leaf index to its new leaf index.
    new_indices: dict[int, int] = {}
    tracked_leaves: dict[int, _TrackedLeaf] = {}
    for leaf in flat.leaves:
        tracked = materialized.tracked_leaves.get(id(leaf))
        substructures.append(leaf.nodes if isinstance(leaf, LazySubtree) else [LEAF_NODE])
        if isinstance(leaf, LazySubtree):
            old_indices = range(leaf.first_leaf_index, leaf.first_leaf_index + leaf.leaf_count)
            leaf.first_leaf_index = len(values)
            for index in old_indices:
                if old_layout.shapes[index] is not None:
                    new_indices[index] = len(values)
                values.append(
                    None if index in new_indices else old_parts[old_layout.locations[index][0]]
                )
        elif tracked is not None and id(leaf) not in tied_ids and tracked.is_in_sync():
            new_indices[tracked.index] = len(values)
            tracked_leaves[id(leaf)] = _TrackedLeaf(leaf, tracked.view, len(values))
            values.append(None)
        else:
            values.append(leaf)
    nodes = graft_structures(flat.nodes, substructures)
    if has_dict_root(packed):
        nodes = replace_mapping_kind(nodes, get_tree_kind(packed), DICT_KIND)
    if repack_immutable and is_same_structure(nodes, old_layout.nodes):
        old_parts = [
            _repack_immutable_buffer(packed, part_index, values, new_indices, tracked_leaves)
            for part_index in range(old_layout.buffer_count)
        ]
    leaf_indices, parts = _split_buffers(old_layout, old_parts, new_indices)
    shapes: list[Any] = [None] * len(values)
    for index, new_index in new_indices.items():
        shapes[new_index] = old_layout.shapes[index]
    for index in range(len(values)):
        if shapes[index] is None:
            leaf_indices.append([index])
            parts.append(values[index])
    old_state = (
        packed._layout,
        packed._parts,
        materialized.tracked_leaves,
        materialized.nodes,
        materialized.leaves,
    )
    packed._layout, packed._parts = PackedLayout(nodes, leaf_indices, shapes), parts
    snapshot = flatten_tree(materialized.root, None, BATCH_LIST_RULE, keyed=False, axes_used=0)
    materialized.tracked_leaves = tracked_leaves
    materialized.nodes, materialized.leaves = snapshot.nodes, snapshot.leaves
    keep_alive(old_state)


def is_packed_state(value: object) -> bool:
    return isinstance(value, PackedState)


def _split_buffers(
    layout: PackedLayout, parts: list[Any], new_indices: dict[int, int]
) -> tuple[list[list[int]], list[Array]]:
    """Split the buffers into slices of consecutive leaves that are in `new_indices`.

    Return the leaf indices and the array of each slice. The slices are views, so they still share
    memory with the leaves that the user has read.
    """
    leaf_indices: list[list[int]] = []
    buffers: list[Array] = []
    for part_index in range(layout.buffer_count):
        buffer, start = parts[part_index], 0
        backend = get_backend(buffer) or NUMPY
        sizes, old_indices = layout.sections[part_index].sizes, layout.leaf_indices[part_index]
        for is_kept, group in groupby(old_indices, new_indices.__contains__):
            run = list(group)
            stop = start + sum([sizes[layout.locations[index][1]] for index in run])
            if is_kept:
                key = (slice(None),) * (buffer.ndim - 1) + (slice(start, stop),)
                leaf_indices.append([new_indices[index] for index in run])
                buffers.append(
                    buffer
                    if len(run) == len(old_indices)
                    else backend.memory.call_outside_traces(partial(backend.index, buffer, key))
                )
            start = stop
    return leaf_indices, buffers


def _repack_immutable_buffer(
    packed: PackedState,
    part_index: int,
    values: list[Leaf],
    new_indices: dict[int, int],
    tracked_leaves: dict[int, _TrackedLeaf],
) -> Array:
    """Return a new buffer that contains the replaced leaves, so that a write keeps the layout.

    Add those leaves to `new_indices` and `tracked_leaves`. Return the old buffer if it is mutable,
    or if a new leaf differs from the old leaf in backend, dtype or shape.
    """
    layout, buffer = packed._layout, packed._parts[part_index]
    backend, batch_shape = get_backend(buffer) or NUMPY, tuple(buffer.shape)[:-1]
    leaf_indices = layout.leaf_indices[part_index]
    replaced_indices = [index for index in leaf_indices if index not in new_indices]
    if (
        len(replaced_indices) == 0
        or backend.memory.is_mutable(buffer)
        or not all(
            get_backend(values[index]) is backend
            and values[index].dtype == buffer.dtype
            and tuple(values[index].shape) == batch_shape + layout.shapes[index]
            and backend.memory.can_pack(values[index])
            for index in replaced_indices
        )
    ):
        return buffer
    arrays = [
        layout.get_leaf_view(packed._parts, index) if index in new_indices else values[index]
        for index in leaf_indices
    ]
    for index in replaced_indices:
        new_indices[index] = index
        tracked_leaves[id(values[index])] = _TrackedLeaf(values[index], values[index], index)
    return build_buffer(backend, arrays, batch_shape)


def can_operate_on_parts(packed: PackedState, axis_count: int) -> bool:
    """Return whether an operation on the first `axis_count` axes can use the parts of `packed`."""
    layout, parts = get_layout_and_parts(packed)
    return layout.can_operate_on_parts(parts, axis_count)


def replace_state(packed: PackedState, source: PackedState) -> None:
    """Move the state of `source` into `packed`. The caller must discard `source`."""
    packed._layout, packed._parts = source._layout, source._parts
    packed._materialized = source._materialized
