"""The public functions that join several trees into one: `stack`, `cat` and `collate`."""

from collections.abc import Iterable
from typing import Any, Literal, TypeVar, overload

from ..aliases import Dim, Library, Missing, PyTree, Selector, Side
from ..engine.arguments import parse_keyed_dim, to_tree_list
from ..ops.join import cat as _cat
from ..ops.join import collate as _collate
from ..ops.join import stack as _stack
from ..ops.join.options import create_join_options
from ..ops.join.stack_into import stack_into
from .overrides import register_override
from .shape import reshape

T = TypeVar("T")


@overload
def stack(
    trees: Iterable[T],
    dim: Dim = ...,
    *,
    axis: Dim = ...,
    static: Selector = ...,
    keep: Selector = ...,
    pad: Any = ...,
    pad_side: Side | PyTree = ...,
    pad_multiple: Any = ...,
    missing: Missing = ...,
    fill: Any = ...,
    return_mask: Literal[False] = ...,
    out: T | None = ...,
) -> T: ...
@overload
def stack(
    trees: Iterable[T],
    dim: Dim = ...,
    *,
    axis: Dim = ...,
    static: Selector = ...,
    keep: Selector = ...,
    pad: Any = ...,
    pad_side: Side | PyTree = ...,
    pad_multiple: Any = ...,
    missing: Missing = ...,
    fill: Any = ...,
    return_mask: Literal[True],
    out: T | None = ...,
) -> tuple[T, T]: ...
def stack(
    trees: Iterable[Any],
    dim: Dim = None,
    *,
    axis: Dim = None,
    static: Selector = None,
    keep: Selector = None,
    pad: Any = None,
    pad_side: Side | PyTree = "right",
    pad_multiple: Any = None,
    missing: Missing = "error",
    fill: Any = None,
    return_mask: bool = False,
    out: Any = None,
) -> Any:
    """Stack the corresponding leaves of several trees along a new axis.

    Python numbers and lists of numbers become arrays in the library of the tree's arrays. Strings
    and other objects become NumPy object arrays. Lists of dicts that hold text, such as chat
    messages, become `Rows`. Functions and extra attributes must be equal in all trees, and appear
    once in the result.

    `dim`, `fill`, `pad`, `pad_side` and `pad_multiple` each also accept a dict that maps keys of
    the tree to values, such as `pad={"ids": 0, "labels": -100}`.

    Args:
        trees: Trees with the same structure. The result has the container types of the first tree.
        dim: The position of the new axis. The default is 0.
        axis: An alias of `dim`.
        static: Selects entries that must be equal in all trees, and appear once in the result.
        keep: Selects entries to collect in a `Rows` instead of stacking them.
        pad: The value with which to pad every axis whose length differs between trees.
        pad_side: The side on which to pad: "right" or "left".
        pad_multiple: Pads the first axis of each padded leaf to a multiple of this number. A tuple
            gives one multiple per axis.
        missing: With "fill", a key may be missing from a tree, or have the value None. Missing
            numbers are replaced by `fill`, and missing objects by None.
        fill: The value for missing entries. The default is `pad` if it is given, and otherwise 0.
        return_mask: Whether to also return a tree of boolean arrays, which are false for padding
            and for filled entries.
        out: A tree of arrays in which to write the result. It is unchanged if the call raises.

    Returns:
        The stacked tree, which is `out` if given. With `return_mask`, the pair `(tree, mask)`.

    >>> lw.stack([{"x": np.array([1, 2]), "r": 0}, {"x": np.array([3, 4]), "r": 0.5}])
    {'x': array([[1, 2], [3, 4]]), 'r': array([0. , 0.5])}
    >>> lw.stack([{"ids": [5, 6, 7]}, {"ids": [8]}], pad=0)
    {'ids': array([[5, 6, 7], [8, 0, 0]])}
    """
    trees, dim = to_tree_list(trees), parse_keyed_dim(dim, axis)
    options = create_join_options(pad, pad_side, pad_multiple, missing, fill, return_mask)
    if out is None:
        return _stack.stack(trees, dim, static, keep, options)
    return stack_into(trees, dim, static, keep, options, out)


@overload
def cat(
    trees: Iterable[T],
    dim: Dim = ...,
    *,
    axis: Dim = ...,
    static: Selector = ...,
    pad: Any = ...,
    pad_side: Side | PyTree = ...,
    pad_multiple: Any = ...,
    missing: Missing = ...,
    fill: Any = ...,
    return_mask: Literal[False] = ...,
    scalars: Literal["error", "stack"] = ...,
) -> T: ...
@overload
def cat(
    trees: Iterable[T],
    dim: Dim = ...,
    *,
    axis: Dim = ...,
    static: Selector = ...,
    pad: Any = ...,
    pad_side: Side | PyTree = ...,
    pad_multiple: Any = ...,
    missing: Missing = ...,
    fill: Any = ...,
    return_mask: Literal[True],
    scalars: Literal["error", "stack"] = ...,
) -> tuple[T, T]: ...
def cat(
    trees: Iterable[Any],
    dim: Dim = None,
    *,
    axis: Dim = None,
    static: Selector = None,
    pad: Any = None,
    pad_side: Side | PyTree = "right",
    pad_multiple: Any = None,
    missing: Missing = "error",
    fill: Any = None,
    return_mask: bool = False,
    scalars: Literal["error", "stack"] = "error",
) -> Any:
    """Concatenate the corresponding leaves of several trees along an existing axis.

    Columns (lists with one item per row) are concatenated too. If a tree has None where other trees
    have a column, each of its rows gets None. All other leaves must be equal in all trees. An empty
    array does not affect the dtype of the result.

    `dim`, `fill`, `pad`, `pad_side` and `pad_multiple` each also accept a dict that maps keys of
    the tree to values.

    Args:
        trees: Trees with the same structure. The result has the container types of the first tree.
        dim: The axis to concatenate along. The default is 0.
        axis: An alias of `dim`.
        static: Selects entries that must be equal in all trees, and appear once in the result.
        pad: The value with which to pad the axes other than `dim`. The lists in a column are padded
            only if `pad` is a dict that names the column's key.
        pad_side: The side on which to pad: "right" or "left".
        pad_multiple: Pads the first axis other than `dim` to a multiple of this number. A tuple
            gives one multiple for each axis other than `dim`.
        missing: With "fill", a key may be missing from a tree. For that key, each row of that tree
            is set to `fill`.
        fill: The value for filled rows. The default is `pad` if it is given, and otherwise 0.
            Missing objects are replaced by None.
        return_mask: Whether to also return a tree of boolean arrays, which are false for padding
            and for filled rows.
        scalars: With "stack", numbers and 0-d arrays, such as the loss of each micro-batch, are
            stacked into an array.

    Returns:
        The concatenated tree. With `return_mask`, the pair `(tree, mask)`.

    >>> lw.cat([{"x": np.arange(2), "id": ["a", "b"]}, {"x": np.arange(1), "id": ["c"]}])
    {'x': array([0, 1, 0]), 'id': ['a', 'b', 'c']}
    """
    options = create_join_options(pad, pad_side, pad_multiple, missing, fill, return_mask)
    return _cat.cat(to_tree_list(trees), parse_keyed_dim(dim, axis), static, options, scalars)


def collate(
    samples: Iterable[Any],
    *,
    library: Library = "torch",
    dim: Dim = None,
    axis: Dim = None,
    static: Selector = None,
    keep: Selector = None,
    pad: Any = None,
    pad_side: Side | PyTree = "right",
    pad_multiple: Any = None,
    missing: Missing = "error",
    fill: Any = None,
    return_mask: bool = False,
) -> Any:
    """Stack samples into a batch in one array library, as a `collate_fn` for torch's `DataLoader`.

    Python numbers get the default dtypes of `library`. Strings and other objects become `Rows`. In
    a worker process, the result is prepared for fast transfer to the main process, as in
    `sendable`. To pass options through a `DataLoader`, use `functools.partial`.

    Args:
        samples: Trees with the same structure.
        library: The array library of the result: "torch", "numpy", "jax" or "mlx".

    The other parameters are the same as in `stack`.

    >>> lw.collate([{"ids": [1, 2], "y": 0}, {"ids": [3], "y": 1}], pad=0, library="numpy")
    {'ids': array([[1, 2], [3, 0]]), 'y': array([0, 1])}
    """
    options = create_join_options(pad, pad_side, pad_multiple, missing, fill, return_mask)
    samples, dim = to_tree_list(samples), parse_keyed_dim(dim, axis)
    return _collate.collate(samples, library, dim, static, keep, options)


@register_override("torch.stack")
def _stack_for_torch(tensors: Any, dim: Any = None, *, axis: Any = None) -> PyTree:
    return stack(tensors, dim, axis=axis)


@register_override("torch.cat", "torch.concat", "torch.concatenate")
def _cat_for_torch(tensors: Any, dim: Any = None, *, axis: Any = None) -> PyTree:
    return cat(tensors, dim, axis=axis)


@register_override("numpy.stack")
def _stack_for_numpy(arrays: Any, axis: int = 0) -> PyTree:
    return stack(arrays, axis)


@register_override("numpy.concatenate")
def _cat_for_numpy(arrays: Any, axis: int | None = 0) -> PyTree:
    return cat([reshape(tree, -1) for tree in arrays] if axis is None else arrays, axis)
