"""The implementation of `lw.pack`, which copies the small leaves of a tree into packed buffers."""

import math
from typing import Any, Final

from ..aliases import Leaf, PyTree, Shape
from ..backends.dtypes import OTHER
from ..backends.registry import get_backend
from ..engine.copying import copy_tree
from ..engine.leaves import Leaves, collect_leaves
from ..engine.roles import BATCH_LIST_RULE
from ..engine.ties import find_tied_leaves
from ..errors import LeafError
from ..paths import format_path
from .layout import PackedLayout, build_buffer
from .state import assemble_packed

# A leaf whose rows exceed this size stays unpacked, because copying the leaf would take longer than
# the library call that packing saves.
_MAX_ROW_BYTES: Final = 1 << 14


def pack(cls: Any, tree: PyTree, batch_ndim: int) -> PyTree:
    """Copy `tree` into a new instance of `cls`, which is `Packed` or a subclass.

    The result has one buffer for each combination of backend, dtype and device.
    """
    leaves = collect_leaves(tree, None, -1, BATCH_LIST_RULE)
    batch_shape, ties = _validate_batch_shape(leaves, batch_ndim), find_tied_leaves(leaves)
    tied_indices = {*ties, *ties.values()}
    groups: dict[Any, list[int]] = {}
    shapes: list[Any] = [None] * len(leaves.values)
    for index, backend in enumerate(leaves.backends):
        leaf = leaves.values[index]
        if backend is None or index in tied_indices or backend.get_dtype(leaf).category == OTHER:
            continue
        dtype, shape = backend.get_dtype(leaf), tuple(leaf.shape)[batch_ndim:]
        row_bytes = math.prod(shape) * dtype.get_itemsize()
        if row_bytes <= _MAX_ROW_BYTES and backend.memory.can_pack(leaf):
            shapes[index] = shape
            groups.setdefault((backend, dtype, backend.get_device(leaf)), []).append(index)
    parts = [
        build_buffer(key[0], [leaves.values[index] for index in indices], batch_shape)
        for key, indices in groups.items()
    ]
    unpacked = [index for index in range(len(shapes)) if shapes[index] is None]
    # An unpacked leaf may be a column, whose lists and arrays must be copied too.
    copies = {index: copy_tree(leaves.values[index], _copy_if_array) for index in unpacked}
    parts.extend([copies[ties.get(index, index)] for index in unpacked])
    leaf_indices = [*groups.values(), *[[index] for index in unpacked]]
    return assemble_packed(cls, PackedLayout(leaves.nodes, leaf_indices, shapes), parts)


def _validate_batch_shape(leaves: Leaves, batch_ndim: int) -> Shape:
    """Return the batch shape, which is the first `batch_ndim` axis lengths of each array.

    Raise LeafError if the arrays in `leaves` have different batch shapes.
    """
    indices = [index for index, backend in enumerate(leaves.backends) if backend is not None]
    batch_shape = tuple(leaves.values[indices[0]].shape)[:batch_ndim] if indices else ()
    for index in indices:
        shape = tuple(leaves.values[index].shape)
        if len(shape) < batch_ndim:
            raise LeafError(
                f"expected at least batch_ndim={batch_ndim} axes, got shape {shape}; "
                "pass a smaller batch_ndim",
                leaves.get_path(index),
            )
        if shape[:batch_ndim] != batch_shape:
            first_path = format_path(leaves.get_path(indices[0]))
            raise LeafError(
                f"expected batch shape {batch_shape}, as in {first_path}, got "
                f"{shape[:batch_ndim]}; pass batch_ndim=0 to pack model parameters",
                leaves.get_path(index),
            )
    return batch_shape


def _copy_if_array(leaf: Leaf) -> Leaf:
    backend = get_backend(leaf)
    return leaf if backend is None else backend.copy(leaf)
