"""The public functions for arithmetic: `lift`, `lerp`, `scale_rows` and `streams`."""

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from ..aliases import PyTree, Selector
from ..engine.streams import STREAM_POOL
from ..ops.math import lerp as _lerp
from ..ops.math import scale
from ..ops.math.lift import call_lifted_function

T = TypeVar("T")


def lift(f: Callable[..., Any]) -> Callable[..., Any]:
    """Convert a function of arrays into a function of trees.

    The returned function calls `f` on the matching leaves of its tree arguments, and passes the
    other arguments unchanged. A leaf of one tree may match a whole subtree of another. A tuple or
    list of numbers, such as a shape, counts as one leaf.

    Args:
        f: The function to call for each leaf.

    >>> lw.lift(np.full)({"a": (2,), "b": (1, 1)}, fill_value=7)
    {'a': array([7, 7]), 'b': array([[7]])}
    """

    @functools.wraps(f)
    def call_on_trees(*args: Any, **kwargs: Any) -> Any:
        return call_lifted_function(f, args, kwargs)

    return call_on_trees


def lerp(tree: T, other: PyTree, weight: Any, *, static: Selector = None) -> T:
    """Interpolate linearly between two trees: `tree + weight * (other - tree)`.

    Integer leaves take their value from `other`, and infinities are preserved instead of becoming
    NaN. The result is differentiable.

    Args:
        tree: The tree at weight 0.
        other: The tree at weight 1, with the same structure and shapes.
        weight: A number or a 0-d array.
        static: A selector for the entries to pass through unchanged.

    >>> lw.lerp((np.array([0.0, -np.inf]), 2.0), (np.array([4.0, -np.inf]), 4.0), 0.25)
    (array([  1., -inf]), 2.5)
    """
    result: T = _lerp.lerp(tree, other, weight, static)
    return result


def lerp_inplace(tree: T, other: PyTree, weight: Any, *, static: Selector = None) -> T:
    """Apply `lerp` in place and return `tree`, for example to update a moving average.

    Tied leaves are updated once, and autograd does not record the update. JAX arrays are immutable,
    so they are replaced in their containers. If the call raises, no leaf is modified.

    Args:
        tree: The tree to modify.
        other: The tree at weight 1, with the same structure and shapes.
        weight: A number or a 0-d array.
        static: A selector for the entries to leave unchanged.

    >>> average = {"w": np.zeros(2), "step": np.array(0)}
    >>> lw.lerp_inplace(average, {"w": np.ones(2), "step": np.array(5)}, 0.25)
    {'w': array([0.25, 0.25]), 'step': array(5)}
    """
    result: T = _lerp.lerp_inplace(tree, other, weight, static)
    return result


def scale_rows(tree: T, weights: Any, *, static: Selector = None) -> T:
    """Multiply each row of every leaf by its weight.

    The weights align with the leading axes of each leaf, whereas `*` aligns the trailing axes.

    Args:
        tree: A tree in which every shape starts with the shape of `weights`. Numbers in a column
            (a list with one item per row) are scaled too, and text passes through.
        weights: A list, or an array of any library. An axis of length 1 broadcasts.
        static: A selector for the entries to pass through unchanged.

    >>> lw.scale_rows({"g": np.ones((2, 2)), "reward": [1.0, 4.0]}, np.array([1.0, 0.5]))
    {'g': array([[1. , 1. ], [0.5, 0.5]]), 'reward': [1.0, 2.0]}
    """
    result: T = scale.scale_rows(tree, weights, static)
    return result


@contextlib.contextmanager
def streams(n: int) -> Iterator[None]:
    """Distribute the per-leaf CUDA kernels of each call over `n` streams, in a `with` block.

    This applies to the binary operators of a `Tree`, and to torch functions and methods called on a
    `Tree`, unless they are in-place. The streams are joined before each call returns, so results do
    not change. Without a GPU, the context manager has no effect.

    The following calls stay on the current stream: user callbacks, calls that may write to a tensor
    shared by several leaves, calls on DTensors, and calls inside `vmap`.

    Args:
        n: The number of streams.

    >>> tree = lw.Tree(w=np.eye(2))
    >>> with lw.streams(4):
    ...     (tree @ tree).w
    array([[1., 0.], [0., 1.]])
    """
    if operator.index(n) < 1:
        raise ValueError(f"n must be positive, got {n}")
    create_pool = None
    if n > 1 and "torch" in sys.modules and sys.modules["torch"].cuda.is_available():
        from ..backends.torch.cuda import StreamPool

        create_pool = functools.partial(StreamPool, operator.index(n))
    token = STREAM_POOL.set(create_pool)
    try:
        yield
    finally:
        STREAM_POOL.reset(token)
