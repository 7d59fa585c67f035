"""Nested containers of arrays, on NumPy, PyTorch, JAX and MLX: `import leafwise as lw`."""

from .buffer.public import Buffer
from .compiled import COMPILED
from .containers.drawing import show
from .containers.packed import Packed, pack
from .containers.tree import Tree
from .core.markers import Rows, Static
from .core.registry import register, register_leaf
from .core.structure import Structure
from .errors import FileError, LeafError, StructureError
from .ops.arrays import (
    arrays,
    fill_inplace,
    flatten_arrays,
    map_arrays,
    map_inplace,
    replace_inplace,
    unflatten_like,
)
from .ops.by_path import combine, exclude, from_flat, get, merge, partition, select, set, to_flat
from .ops.convert.public import copy, full_like, ones_like, random_like, ravel, to, zeros_like
from .ops.cut.public import batch_size, chunk, minibatches, pad_rows, split, unstack
from .ops.index.public import at, getitem, index_select, repeat, setitem, take_along, where
from .ops.join.public import cat, collate, stack
from .ops.math.public import lerp, lerp_inplace, lift, scale_rows, streams
from .ops.reduce.public import (
    all,
    allclose,
    any,
    assert_close,
    assert_finite,
    equal,
    max,
    mean,
    min,
    nbytes,
    norm,
    size,
    std,
    sum,
    var,
    vdot,
)
from .ops.send.public import sendable
from .ops.shape.public import batch_shape, device, reshape, squeeze, swapaxes, unsqueeze
from .ops.walk import (
    broadcast,
    broadcast_map,
    flatten,
    flatten_with_path,
    leaves,
    leaves_with_path,
    map,
    map_with_path,
    reduce,
    structure,
    transpose,
    unflatten,
    visit,
)
from .paths import keystr, match
from .storage.files import load, save

# Last, since it introduces all of the above to the libraries that are already imported.
from . import interop as _interop  # noqa: F401  # isort: skip

__all__ = [
    "COMPILED",
    "Buffer",
    "FileError",
    "LeafError",
    "Packed",
    "Rows",
    "Static",
    "Structure",
    "StructureError",
    "Tree",
    "all",
    "allclose",
    "any",
    "arrays",
    "assert_close",
    "assert_finite",
    "at",
    "batch_shape",
    "batch_size",
    "broadcast",
    "broadcast_map",
    "cat",
    "chunk",
    "collate",
    "combine",
    "copy",
    "device",
    "equal",
    "exclude",
    "fill_inplace",
    "flatten",
    "flatten_arrays",
    "flatten_with_path",
    "from_flat",
    "full_like",
    "get",
    "getitem",
    "index_select",
    "keystr",
    "leaves",
    "leaves_with_path",
    "lerp",
    "lerp_inplace",
    "lift",
    "load",
    "map",
    "map_arrays",
    "map_inplace",
    "map_with_path",
    "match",
    "max",
    "mean",
    "merge",
    "min",
    "minibatches",
    "nbytes",
    "norm",
    "ones_like",
    "pack",
    "pad_rows",
    "partition",
    "random_like",
    "ravel",
    "reduce",
    "register",
    "register_leaf",
    "repeat",
    "replace_inplace",
    "reshape",
    "save",
    "scale_rows",
    "select",
    "sendable",
    "set",
    "setitem",
    "show",
    "size",
    "split",
    "squeeze",
    "stack",
    "std",
    "streams",
    "structure",
    "sum",
    "swapaxes",
    "take_along",
    "to",
    "to_flat",
    "transpose",
    "unflatten",
    "unflatten_like",
    "unsqueeze",
    "unstack",
    "var",
    "vdot",
    "visit",
    "where",
    "zeros_like",
]
