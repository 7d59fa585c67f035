"""The public functions that read, write or select rows. Indexing follows NumPy's rules."""

from typing import Any, Generic, SupportsIndex, TypeVar, overload

from ..aliases import Dim, PyTree, Selector
from ..engine.arguments import parse_keyed_dim, parse_single_dim
from ..ops.index import getitem as _getitem
from ..ops.index import repeat as _repeat
from ..ops.index import setitem as _setitem
from ..ops.index import take_along as _take_along
from ..ops.index import where as _where
from ..paths import format_value

T = TypeVar("T")


def getitem(tree: T, key: Any, *, static: Selector = None, aligned: bool = True) -> T:
    """Return a tree with `leaf[key]` for every array and column (a list with one item per row).

    An out-of-range index raises `IndexError` in every library. However, a torch index on the same
    GPU as all leaves is not copied to the host, so only torch's kernel checks its bounds.

    Args:
        tree: The tree to index.
        key: A NumPy-style index, whose arrays may be of any library, or a prefix tree of indices.
        static: A selector for leaves to pass through unchanged.
        aligned: If False, the leaves may have different lengths.

    >>> lw.getitem({"x": np.arange(3), "id": ["a", "b", "c"]}, [True, False, True])
    {'x': array([0, 2]), 'id': ['a', 'c']}
    """
    result: T = _getitem.getitem(tree, key, static, aligned)
    return result


def setitem(tree: T, key: Any, value: Any, *, static: Selector = None, aligned: bool = True) -> T:
    """Assign `leaf[key] = value` for every leaf, in place, and return the tree.

    JAX arrays are immutable, so they are replaced in their containers. All writes are validated
    first, so an error leaves the tree unchanged. A cast that changes a value, other than by
    floating-point rounding, raises `LeafError`. If `key` selects a row several times, the last
    value is stored, unless `key` is traced or the call is captured in a CUDA graph.

    Args:
        tree: The tree to modify.
        key: A NumPy-style index, whose arrays may be of any library, or a prefix tree of indices.
        value: A number, an array of any library, or a prefix tree of numbers and arrays.
        static: A selector for leaves that are not written.
        aligned: If False, the leaves may have different lengths.

    >>> lw.setitem({"r": np.zeros(2), "done": np.zeros(2, bool)}, 1, {"r": 0.5, "done": True})
    {'r': array([0. , 0.5]), 'done': array([False,  True])}
    """
    result: T = _setitem.setitem(tree, key, value, static, aligned)
    return result


class At(Generic[T]):
    """The result of `at`. Index it with `[key]`, and then call `set` or `add`."""

    def __init__(self, tree: T, static: Selector, aligned: bool, key: Any = ...) -> None:
        self._tree, self._static, self._aligned, self._key = tree, static, aligned, key

    def __getitem__(self, key: Any) -> "At[T]":
        if self._key is not ...:
            raise TypeError(
                f"cannot apply a second index {format_value(key)} to lw.at(tree)[...]; "
                "combine both indices, as in lw.at(tree)[i, j]"
            )
        return At(self._tree, self._static, self._aligned, key)

    def set(self, value: PyTree) -> T:
        """Return a copy of the tree with `value` assigned to the selected elements."""
        result: T = _setitem.update_copy(
            self._tree, self._key, value, self._static, self._aligned, accumulate=False
        )
        return result

    def add(self, value: PyTree) -> T:
        """Return a copy of the tree with `value` added to the selected elements."""
        result: T = _setitem.update_copy(
            self._tree, self._key, value, self._static, self._aligned, accumulate=True
        )
        return result


def at(tree: T, *, static: Selector = None, aligned: bool = True) -> At[T]:
    """Update a copy of a tree with `at(tree)[key].set(value)` or `at(tree)[key].add(value)`.

    This is the out-of-place form of `setitem`. It does not modify `tree`, so it also works on
    immutable containers. With `add`, a row that `key` selects twice accumulates both values.

    Args:
        tree: The tree to copy.
        static: A selector for leaves to pass through unchanged.
        aligned: If False, the leaves may have different lengths.

    >>> lw.at(({"n": np.zeros(3, int)},))[[0, 0, 2]].add(1)
    ({'n': array([2, 0, 1])},)
    """
    return At(tree, static, aligned)


def index_select(
    tree: T,
    dim: Dim = None,
    index: Any = None,
    *,
    axis: Dim = None,
    static: Selector = None,
    aligned: bool = True,
) -> T:
    """Select the rows at `index` along `dim` from every leaf, like `np.take`.

    Args:
        tree: The tree to select from.
        dim: The axis to select along (default 0), or a dict that maps keys of the tree to axes.
        index: A list of integers, an integer array of any library, or a prefix tree of either.
            Negative indices count from the end.
        axis: An alias for `dim`.
        static: A selector for leaves to pass through unchanged.
        aligned: If False, the leaves may have different lengths.

    >>> lw.index_select({"x": np.arange(6).reshape(2, 3)}, 1, [-1, 0])
    {'x': array([[2, 0], [5, 3]])}
    """
    result: T = _getitem.index_select(tree, parse_keyed_dim(dim, axis), index, static, aligned)
    return result


def take_along(
    tree: T,
    index: Any,
    dim: SupportsIndex | None = None,
    *,
    axis: SupportsIndex | None = None,
    static: Selector = None,
) -> T:
    """Select elements along `dim`, like `np.take_along_axis` and `torch.gather`.

    The axes of `index` align with the leading axes of every leaf. Later axes are kept unchanged.

    Args:
        tree: A tree whose arrays have the same lengths on their first `index.ndim` axes.
        index: An integer array of any library. Each axis other than `dim` must have the same
            length as in the tree, or length 1.
        dim: The axis to select along (default 0). A negative `dim` counts from the last axis of
            `index`.
        axis: An alias for `dim`.
        static: A selector for leaves to pass through unchanged.

    >>> samples = {"score": np.array([[1, 9], [7, 2]]), "text": [["a", "b"], ["c", "d"]]}
    >>> lw.take_along(samples, samples["score"].argmax(1, keepdims=True), 1)
    {'score': array([[9], [7]]), 'text': [['b'], ['c']]}
    """
    result: T = _take_along.take_along(tree, index, parse_single_dim(dim, axis), static)
    return result


def repeat(
    tree: T,
    counts: Any,
    dim: Dim = None,
    *,
    axis: Dim = None,
    static: Selector = None,
) -> T:
    """Repeat each row `counts` times consecutively, like `np.repeat`.

    Args:
        tree: A tree whose arrays have the same length along `dim`.
        counts: One count for all rows, or a list or array with one count per row.
        dim: The axis of the rows (default 0), or a dict that maps keys of the tree to axes.
        axis: An alias for `dim`.
        static: A selector for leaves to pass through unchanged.

    >>> lw.repeat({"ids": np.array([7, 8]), "prompt": ["a", "b"]}, 2)
    {'ids': array([7, 7, 8, 8]), 'prompt': ['a', 'a', 'b', 'b']}
    """
    result: T = _repeat.repeat(tree, counts, parse_keyed_dim(dim, axis), static)
    return result


@overload
def where(
    condition: PyTree, x: complex, y: T, *, dim: Dim = ..., axis: Dim = ..., static: Selector = ...
) -> T: ...
@overload
def where(
    condition: PyTree, x: T, y: PyTree, *, dim: Dim = ..., axis: Dim = ..., static: Selector = ...
) -> T: ...
def where(
    condition: PyTree,
    x: PyTree,
    y: PyTree,
    *,
    dim: Dim = None,
    axis: Dim = None,
    static: Selector = None,
) -> PyTree:
    """Return the elements of `x` where `condition` is true, and those of `y` elsewhere.

    Each of the three arguments may be a tree, a prefix tree, an array or a number. A Python number
    is converted to the dtype of the leaf, and must be representable in that dtype.

    Args:
        condition: The booleans to select by. Each axis must have length 1, or the length of the
            corresponding axis of `x` or `y`.
        x: The values to use where `condition` is true.
        y: The values to use where `condition` is false.
        dim: The axis of each leaf that aligns with the first axis of `condition` (default 0), or a
            dict that maps keys of the tree to axes.
        axis: An alias for `dim`.
        static: A selector for leaves to pass through unchanged.

    >>> lw.where(np.array([True, False]), {"x": np.ones((2, 2), int)}, 0)
    {'x': array([[1, 1], [0, 0]])}
    >>> lw.where(np.array([True, False]), 0, {"h": np.ones((1, 2, 2), int)}, dim={"h": 1})
    {'h': array([[[0, 0], [1, 1]]])}
    """
    return _where.where(condition, x, y, parse_keyed_dim(dim, axis), static)
