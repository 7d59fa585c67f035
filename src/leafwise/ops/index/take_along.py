"""Implements `take_along` with advanced indexing.

The caller's index applies to axis `dim`, and an `arange` applies to each other leading axis.
"""

from typing import Any

import numpy as np

from ...aliases import PyTree, Selector
from ...backends.base import normalize_axis
from ...backends.coordinates import make_range
from ...backends.dtypes import INTEGER
from ...backends.numpy.backend import NUMPY
from ...backends.registry import get_backend, to_traceable
from ...core.flatten import check_tree_limits
from ...engine.rows import collect_row_leaves, get_leading_shape
from ...errors import LeafIndexError
from .device_keys import bind_keys, can_index_on_device
from .getitem import GetitemVisitor, make_non_integer_index_error
from .keys import Key


def take_along(tree: PyTree, index: Any, dim: int, static: Selector) -> PyTree:
    index = to_traceable(index)
    if isinstance(index, (list, tuple, range)):
        check_tree_limits(index)
        index = np.array(index)
        index = index if index.size > 0 else index.astype("int64")
    backend = get_backend(index) or NUMPY
    if get_backend(index) is None or backend.get_dtype(index).category != INTEGER:
        raise make_non_integer_index_error(index)
    index_shape = backend.get_shape(index)
    ndim = len(index_shape)
    if dim == ndim:
        raise LeafIndexError(
            f"dim={dim} is out of range for an index of shape {tuple(index_shape)}; to select one "
            "element per row, use index[..., None]"
        )
    take_axis = normalize_axis(dim, ndim)
    leaves = collect_row_leaves(tree, static, ndim, indexed=True)
    is_on_device = can_index_on_device(leaves, index)
    items: list[Any] = []
    for axis, length in enumerate(get_leading_shape(leaves, ndim)):
        if axis == take_axis:
            items.append(index)
            continue
        if index_shape[axis] != length and index_shape[axis] != 1:
            raise LeafIndexError(
                f"the index has length {index_shape[axis]} along dim {axis}, but the tree has "
                f"length {length}"
            )
        positions = make_range(backend, 0, length, index) if is_on_device else np.arange(length)
        items.append(positions.reshape((length,) + (1,) * (ndim - axis - 1)))
    return leaves.transform_tree(GetitemVisitor(bind_keys(leaves, [Key(tuple(items))])))
