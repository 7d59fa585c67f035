"""The implementation of `buffers`, `with_buffers`, `unpack` and `keys` of `Packed`."""

from typing import Any

from ..aliases import Array, PyTree
from ..backends.registry import get_backend
from ..core.build import build_tree
from ..core.flatten import FlatTree, flatten_tree
from ..core.kinds import get_node_kind
from ..core.nodes import LEAF_KIND, NodeChildren
from ..errors import LeafError, StructureError
from ..paths import format_value
from .state import (
    PackedState,
    assemble_packed,
    get_layout_and_parts,
    materialize_root,
    sync_buffers,
)


def _flatten_numeric_parts(packed: PackedState) -> FlatTree:
    """Flatten the buffers and unpacked leaves of `packed`, with only numeric arrays as leaves."""
    flat = flatten_tree(sync_buffers(packed)._parts, axes_used=0)
    backends = [get_backend(leaf) for leaf in flat.leaves]
    flat.select_leaves(
        [
            backend is not None and (not backend.supports_objects or backend.is_numeric(leaf))
            for backend, leaf in zip(backends, flat.leaves, strict=True)
        ]
    )
    return flat


def get_buffers(packed: PackedState) -> list[Array]:
    """Return the packed buffers, followed by the unpacked numeric arrays."""
    return _flatten_numeric_parts(packed).leaves


def count_packed_buffers(packed: PackedState) -> int:
    return sync_buffers(packed)._layout.buffer_count


def with_buffers(packed: PackedState, arrays: list[Array]) -> PyTree:
    """Return a `Packed` with the layout of `packed` and with `arrays` as its buffers."""
    flat = _flatten_numeric_parts(packed)
    layout = packed._layout
    if len(arrays) != len(flat.leaves):
        raise StructureError(f"expected {len(flat.leaves)} buffers, got {len(arrays)}")
    for index in range(layout.buffer_count):
        array, width = arrays[index], flat.leaves[index].shape[-1]
        if (
            get_backend(array) is None
            or array.ndim == 0
            or tuple(array.shape) != (*arrays[0].shape[:-1], width)
        ):
            raise LeafError(
                f"expected a buffer of shape (*batch_shape, {width}), with the same batch_shape "
                f"in all buffers, got {format_value(array)}",
                layout.part_keys.keys[index],
            )
    return assemble_packed(type(packed), layout, build_tree(flat.nodes, arrays))


def unpack(packed: PackedState) -> PyTree:
    """Return the leaves in new containers of the classes that were passed to `lw.pack`."""
    layout, parts = get_layout_and_parts(packed)
    return layout.unpack(parts, layout.nodes)


def get_keys(packed: PackedState) -> Any:
    """Return the keys, field names or indices of the root container."""
    root = materialize_root(packed)
    if isinstance(root, dict):
        return dict.keys(root)
    kind = get_node_kind(root)
    return [] if kind is LEAF_KIND else NodeChildren(kind, root).node.get_keys()
