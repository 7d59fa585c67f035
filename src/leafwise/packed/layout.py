"""The layout of a `Packed`: which leaves share each buffer, and at which offsets.

A `Packed` consists of a `PackedLayout` and a list of parts: first the packed buffers, each of
shape `(*batch_shape, width)`, and then the unpacked leaves.
"""

import functools
import itertools
import math
import pickle
from typing import Any, Final, final

from ..aliases import Array, Leaf, PyTree, Shape
from ..backends.base import Backend
from ..backends.numpy.backend import NUMPY
from ..backends.registry import get_backend
from ..backends.sections import Sections
from ..core.attribute_rules import EQUAL_ATTRIBUTES
from ..core.build import build_tree
from ..core.dicts import DICT_KIND
from ..core.node_lists import (
    from_records,
    get_leaf_paths,
    get_leaf_scopes,
    is_same_structure,
    to_records,
)
from ..core.nodes import IN_MODEL, IN_RNG_STATE, KeyLayout, Node, NodeKind
from ..engine.ambiguity import get_ambiguous_lengths
from ..paths import BufferPath, CompositeKey

_EQUIVALENCE_IDS: Final = itertools.count()
_UNLIMITED_NDIM: Final = 1 << 30


@final
class PackedLayout:
    """Maps the leaves of a tree to the parts of a `Packed`.

    Args:
        nodes: The structure of the tree that was packed.
        leaf_indices: For each part, the indices of the leaves that it holds.
        shapes: For each leaf, its shape after the batch axes, or None if the leaf is unpacked.
    """

    def __init__(self, nodes: list[Node], leaf_indices: list[list[int]], shapes: list[Any]) -> None:
        self.nodes = nodes
        self.leaf_indices = leaf_indices
        self.shapes = shapes
        self.sections = [
            Sections([math.prod(shapes[index]) for index in indices])
            for indices in leaf_indices
            if shapes[indices[0]] is not None
        ]
        self.buffer_count = len(self.sections)
        # For each leaf, the index of its part and its position among the leaves of that part.
        self.locations: list[tuple[int, int]] = [(0, 0)] * len(shapes)
        for part_index, indices in enumerate(leaf_indices):
            for position, leaf_index in enumerate(indices):
                self.locations[leaf_index] = (part_index, position)
        self.paths = get_leaf_paths(nodes)
        # An error in a part reports the path of the first leaf of that part.
        keys = [
            (CompositeKey if len(indices) == 1 else BufferPath)(self.paths[indices[0]])
            for indices in leaf_indices
        ]
        self.part_keys = KeyLayout(keys, keys)
        scopes = get_leaf_scopes(nodes)
        self.model_part_indices = [
            index for index, indices in enumerate(leaf_indices) if scopes[indices[0]] & IN_MODEL
        ]
        self.ambiguous_lengths = get_ambiguous_lengths(nodes, shapes)
        self.has_rng_state = any(scope & IN_RNG_STATE for scope in scopes)
        # True if any packed leaf is a scalar per row, that is, has no axes after the batch axes.
        self.has_scalars = () in shapes
        self.cached_scalar_split: Any = None  # Set by `get_scalar_split`.
        self.cached_tree_nodes: list[Node] | None = None
        self.cached_pickle = b""
        # Layouts that have compared equal share this id, so later comparisons take constant time.
        self.equivalence_id = next(_EQUIVALENCE_IDS)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PackedLayout) and self.equals(other)

    def equals(self, other: "PackedLayout") -> bool:
        if self.equivalence_id != other.equivalence_id and (
            self.leaf_indices == other.leaf_indices
            and self.shapes == other.shapes
            and is_same_structure(self.nodes, other.nodes)
            and self.paths == other.paths
            and _has_equal_attributes(self.nodes, other.nodes)
        ):
            shared_id = min(self.equivalence_id, other.equivalence_id)
            self.equivalence_id = other.equivalence_id = shared_id
        return self.equivalence_id == other.equivalence_id

    def __hash__(self) -> int:
        return hash(tuple(self.shapes))

    def __reduce__(self) -> Any:
        return unpickle_layout, (self.to_bytes(),)

    def to_bytes(self) -> bytes:
        """Return the serialized layout, which `unpickle_layout` reads."""
        if not self.cached_pickle:
            state = (to_records(self.nodes), self.leaf_indices, self.shapes)
            self.cached_pickle = pickle.dumps(state)
        return self.cached_pickle

    def get_nodes_with_dicts_as_trees(self, tree_kind: NodeKind) -> list[Node]:
        """Return `nodes` with string-keyed dicts converted to `Tree`, as `Tree(...)` does."""
        if self.cached_tree_nodes is None:
            self.cached_tree_nodes = replace_mapping_kind(self.nodes, DICT_KIND, tree_kind)
        return self.cached_tree_nodes

    def get_batch_ndim(self, parts: list[Any]) -> int:
        """Return the number of batch axes. Without buffers, every axis counts as a batch axis."""
        if self.buffer_count == 0:
            return _UNLIMITED_NDIM
        ndim: int = parts[0].ndim
        return ndim - 1

    def can_operate_on_parts(self, parts: list[Any], axis_count: int) -> bool:
        """Return whether an operation on the first `axis_count` axes can treat parts as leaves.

        Those axes must be batch axes. The tree must also have no numbers, strings or RNG state
        inside a model, because their roles depend on containers that the parts do not include.
        """
        if self.has_rng_state:
            return False
        for index in self.model_part_indices:
            if get_backend(parts[index]) is None and not callable(parts[index]):
                return False
        return axis_count == 0 or axis_count <= self.get_batch_ndim(parts)

    def get_leaf_view(self, parts: list[Any], leaf_index: int) -> Array:
        """Return the slice of a buffer that holds the leaf at `leaf_index`, in the leaf's shape."""
        part_index, position = self.locations[leaf_index]
        buffer = parts[part_index]
        backend, batch_shape = get_backend(buffer) or NUMPY, tuple(buffer.shape)[:-1]
        leaf_slice = self.sections[part_index].get_slices()[position]
        section = backend.index(buffer, (slice(None),) * len(batch_shape) + (leaf_slice,))
        return _reshape_section(backend, section, batch_shape, self.shapes[leaf_index])

    def unpack(self, parts: list[Any], nodes: list[Node]) -> PyTree:
        """Split `parts` into leaves, and return them in a tree with the structure `nodes`."""
        leaves: list[Leaf] = [None] * len(self.shapes)
        for part_index, indices in enumerate(self.leaf_indices):
            if part_index >= self.buffer_count:
                leaves[indices[0]] = parts[part_index]
                continue
            buffer = parts[part_index]
            backend, batch_shape = get_backend(buffer) or NUMPY, tuple(buffer.shape)[:-1]
            if len(indices) == 1 and len(self.shapes[indices[0]]) != 1:
                # No split is needed: the reshape below returns a new array object for the leaf.
                sections: Any = [buffer]
            else:
                sections = backend.split(buffer, self.sections[part_index], len(batch_shape))
            for position, index in enumerate(indices):
                leaf = _reshape_section(
                    backend, sections[position], batch_shape, self.shapes[index]
                )
                if len(batch_shape) == 0 and backend is NUMPY:
                    leaf = backend.memory.to_packed_leaf(leaf)
                leaves[index] = leaf
        return build_tree(nodes, leaves)


def _has_equal_attributes(nodes: list[Node], other_nodes: list[Node]) -> bool:
    return not any(
        EQUAL_ATTRIBUTES.describe_violation(node, other)
        for node, other in zip(nodes, other_nodes, strict=True)
        if node.extra is not None or other.extra is not None
    )


def _reshape_section(backend: Backend, section: Array, batch_shape: Shape, shape: Shape) -> Array:
    return section if len(shape) == 1 else backend.reshape(section, batch_shape + shape)


def replace_mapping_kind(nodes: list[Node], old_kind: NodeKind, new_kind: NodeKind) -> list[Node]:
    """Return `nodes`, with the kind of string-keyed mappings changed from `old_kind` to `new_kind`.

    A mapping is converted only if it is the root or its parent is converted.
    """
    new_nodes = nodes.copy()
    # This stack has one flag per unvisited child. The flag is True if the parent was converted.
    parent_flags = [True]
    for index, node in enumerate(nodes):
        is_converted = parent_flags.pop() and node.kind.cls is old_kind.cls
        is_converted = is_converted and all(isinstance(key, str) for key in node.layout.keys)
        if is_converted:
            new_nodes[index] = Node(new_kind, node.arity, node.layout)
        parent_flags.extend([is_converted] * node.arity)
    return new_nodes


def build_buffer(backend: Backend, arrays: list[Array], batch_shape: Shape) -> Array:
    """Concatenate `arrays` into a new buffer of shape `(*batch_shape, width)`."""
    buffer = backend.ravel_and_concat(arrays, batch_shape)
    # NumPy keeps the memory order of strided inputs, but row indexing is fastest in C order.
    return buffer.copy() if backend is NUMPY and not buffer.flags.c_contiguous else buffer


def _load_layout(data: bytes) -> PackedLayout:
    records, leaf_indices, shapes = pickle.loads(data)
    return PackedLayout(from_records(records), leaf_indices, shapes)


# Cache recent layouts, because a loader worker sends the same layout with every batch.
_load_cached_layout: Final[Any] = functools.lru_cache(16)(_load_layout)


def unpickle_layout(data: bytes) -> PackedLayout:
    """Return the layout that `PackedLayout.to_bytes` serialized as `data`."""
    layout: PackedLayout = _load_cached_layout(data)
    return layout
