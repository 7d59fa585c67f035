"""The public functions that reshape leaves, or return the batch shape or device of a tree."""

import operator
from typing import Any, SupportsIndex, TypeVar

from ..aliases import PyTree, Selector
from ..engine.arguments import resolve_axis_alias, validate_batch_ndim
from ..ops.shape import describe
from ..ops.shape import reshape as _reshape

T = TypeVar("T")


def reshape(tree: T, shape: Any, *, batch_ndim: int | None = None, static: Selector = None) -> T:
    """Reshape every leaf, or only its leading axes.

    Args:
        tree: The tree to reshape.
        shape: The new shape, or a prefix tree of shapes. One length may be -1, and is inferred.
        batch_ndim: If given, `shape` replaces only this many leading axes, and the rest are kept.
        static: A selector for leaves to pass through unchanged.

    >>> rollout = {"obs": np.zeros((5, 2, 3)), "reward": np.zeros((5, 2))}
    >>> lw.map(np.shape, lw.reshape(rollout, -1, batch_ndim=2))
    {'obs': (10, 3), 'reward': (10,)}
    """
    axis_count = -1 if batch_ndim is None else validate_batch_ndim(batch_ndim)
    result: T = _reshape.reshape(tree, shape, axis_count, static)
    return result


def squeeze(tree: T, dim: Any = None, *, axis: Any = None, static: Selector = None) -> T:
    """Remove axes of length 1 from every leaf.

    Args:
        tree: The tree to squeeze.
        dim: The axis or axes to remove, or a prefix tree of them. An axis whose length is not 1 is
            kept. By default, all axes of length 1 are removed.
        axis: An alias for `dim`.
        static: A selector for leaves to pass through unchanged.

    >>> lw.map(np.shape, lw.squeeze({"a": np.zeros((1, 2)), "b": np.zeros((3, 1))}, 0))
    {'a': (2,), 'b': (3, 1)}
    """
    result: T = _reshape.squeeze(tree, resolve_axis_alias(dim, axis), static)
    return result


def unsqueeze(tree: T, dim: Any = None, *, axis: Any = None, static: Selector = None) -> T:
    """Insert an axis of length 1 into every leaf, like `np.expand_dims`.

    Args:
        tree: The tree to expand.
        dim: The position of the new axis, or a prefix tree of positions.
        axis: An alias for `dim`.
        static: A selector for leaves to pass through unchanged.

    >>> lw.unsqueeze({"a": np.arange(2)}, -1)
    {'a': array([[0], [1]])}
    """
    if dim is None and axis is None:
        raise TypeError("unsqueeze requires dim= or axis=, but neither was passed")
    result: T = _reshape.unsqueeze(tree, resolve_axis_alias(dim, axis), static)
    return result


def swapaxes(tree: T, a: SupportsIndex, b: SupportsIndex, *, static: Selector = None) -> T:
    """Swap two axes of every leaf, such as time and batch. NumPy and torch leaves become views.

    Args:
        tree: The tree to transpose.
        a: The first axis.
        b: The second axis.
        static: A selector for leaves to pass through unchanged.

    >>> lw.swapaxes({"obs": np.array([[1, 2]]), "info": [["a", "b"]]}, 0, 1)
    {'obs': array([[1], [2]]), 'info': [['a'], ['b']]}
    """
    result: T = _reshape.swapaxes(tree, operator.index(a), operator.index(b), static)
    return result


def batch_shape(tree: PyTree, *, static: Selector = None) -> tuple[int, ...]:
    """Return the longest shape prefix that all arrays and columns share, which may be `()`.

    Args:
        tree: A tree with at least one array or column (a list with one item per row).
        static: A selector for leaves to ignore.

    >>> lw.batch_shape({"obs": np.zeros((5, 2, 3)), "reward": np.zeros((5, 2))})
    (5, 2)
    """
    return describe.batch_shape(tree, static)


def device(tree: PyTree, *, static: Selector = None) -> Any:
    """Return the device of the arrays in a tree.

    If two arrays are on different devices, raise `LeafError` with the paths of both arrays.
    NumPy scalars, and NumPy arrays of strings or objects, are ignored.

    Args:
        tree: A tree with at least one numeric array.
        static: A selector for leaves to ignore.

    Returns:
        The array library's device object, which `to` accepts. For sharded JAX arrays, the result
        is their sharding.

    >>> lw.device({"x": np.zeros(2), "name": "run"})
    'cpu'
    """
    return describe.device(tree, static)
