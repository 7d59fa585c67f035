"""Converts a `Packed` to and from the state that `pickle` stores.

torch takes ten times as long as NumPy to pickle a small array, and pickling a NumPy array takes
several times as long as pickling its bytes. So a CPU tensor is stored as a NumPy array, and a small
buffer is stored as the tuple `(dtype, shape, bytes)`.
"""

from typing import Any, Final

import numpy as np

from ..aliases import Array, Leaf, PyTree
from ..backends.dtypes import COMPLEX
from ..backends.numpy.backend import NUMPY
from ..backends.registry import get_backend, get_backend_by_name
from ..core.flatten import flatten_tree
from ..engine.leaves import classify_leaves
from .layout import PackedLayout, unpickle_layout
from .state import PackedState, assemble_packed, sync_buffers

# Above this size, the extra copy in `tobytes` takes longer than pickling the array directly.
_MAX_RAW_BUFFER_BYTES: Final = 1 << 16
_ndarray: Final[Any] = np.ndarray


def to_state(packed: PackedState) -> tuple[Any, ...]:
    """Return the serialized layout, the encoded parts, and the indices of converted tensors."""
    buffer_count = sync_buffers(packed)._layout.buffer_count
    parts: list[Any] = []
    tensor_indices: list[int] = []
    for buffer in packed._parts[:buffer_count]:
        backend = get_backend(buffer) or NUMPY
        dtype = backend.get_dtype(buffer)
        is_builtin_real = dtype.category < COMPLEX and not dtype.is_extension_dtype()
        if is_builtin_real and backend.memory.is_dense_cpu_tensor(buffer):
            tensor_indices.append(len(parts))
            backend, buffer = NUMPY, buffer.numpy()
        if is_builtin_real and backend is NUMPY and 0 < buffer.nbytes <= _MAX_RAW_BUFFER_BYTES:
            parts.append((buffer.dtype.str, buffer.shape, buffer.tobytes()))
        else:
            parts.append(backend.memory.to_compact(buffer))
    if buffer_count < len(packed._parts):
        parts.extend(compact_views(packed._parts[buffer_count:]))
    return packed._layout.to_bytes(), parts, tensor_indices


def from_state(cls: Any, layout_state: Any, parts: list[Any], tensor_indices: list[int]) -> PyTree:
    """Rebuild an instance of `cls` from the values that `to_state` returned.

    `layout_state` is the serialized layout, or the layout object itself in an old pickle.
    """
    layout: PackedLayout = (
        unpickle_layout(layout_state) if type(layout_state) is bytes else layout_state
    )
    for index in range(layout.buffer_count):
        if type(parts[index]) is tuple:
            dtype, shape, data = parts[index]
            # Copy the array, because a view of the bytes in `data` is read-only.
            parts[index] = _ndarray(shape, dtype, data).copy()
    for index in tensor_indices:
        parts[index] = get_backend_by_name("torch").transfer.from_shared_numpy(parts[index], None)
    return assemble_packed(cls, layout, parts)


def compact_views(tree: PyTree) -> PyTree:
    """Return `tree` with small views copied, so that pickling does not save their base arrays."""
    leaves = classify_leaves(flatten_tree(tree, axes_used=0))
    # Identical views have the same key, so they share one copy in the result.
    copies: dict[Any, Array] = {}

    def copy_if_small_view(index: int, leaf: Leaf) -> Leaf:
        backend = leaves.backends[index]
        compact = leaf if backend is None else backend.memory.to_compact(leaf)
        if backend is None or compact is leaf:
            return leaf
        return copies.setdefault(backend.memory.get_view_id(leaf), compact)

    return leaves.build_tree(leaves.map_leaves(copy_if_small_view))
