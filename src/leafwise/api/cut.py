"""The public functions that split a tree along an axis, and `batch_size`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Generic, SupportsIndex, TypeVar

from ..aliases import Array, Dim, PyTree, Remainder, Selector
from ..backends.random import Generator
from ..engine.arguments import parse_keyed_dim
from ..engine.leaves import materialize_iterator
from ..engine.random import resolve_generator
from ..ops.cut import pad_rows as _pad_rows
from ..ops.cut import split as _split
from ..ops.cut.minibatches import Epoch, create_epoch
from .overrides import register_override

T = TypeVar("T")


def unstack(
    tree: T,
    dim: Dim = None,
    *,
    axis: Dim = None,
    static: Selector = None,
) -> list[T]:
    """Split a tree into one tree per row. This is the inverse of `stack`.

    Python numbers and constants are passed through to every result.

    Args:
        tree: A tree with at least one array. Its arrays and columns (lists with one item per row)
            must have the same length along `dim`.
        dim: The axis to remove (default 0), or a dict that maps keys of the tree to axes.
        axis: An alias for `dim`.
        static: A selector for leaves to pass through, unchanged, to every result.

    >>> lw.unstack({"x": np.eye(2), "name": "hi"})
    [{'x': array([1., 0.]), 'name': 'hi'}, {'x': array([0., 1.]), 'name': 'hi'}]
    """
    return _split.unstack(tree, parse_keyed_dim(dim, axis), static)


def split(
    tree: T,
    sizes: Any = None,
    dim: Dim = None,
    *,
    after: Any = None,
    axis: Dim = None,
    remainder: Remainder = "keep",
    fill: Any = 0,
    static: Selector = None,
    aligned: bool = True,
) -> list[T]:
    """Split a tree into pieces of a given size, or after flagged rows such as episode ends.

    The pieces of NumPy arrays and torch tensors are views.

    Args:
        tree: A tree whose arrays have the same length along `dim`.
        sizes: The size of each piece, a sequence of sizes, or a prefix tree of either.
        dim: The axis to split (default 0), or a dict that maps keys of the tree to axes.
        after: One boolean per row, as an alternative to `sizes`. Each true row ends a piece, and
            any rows after the last true row form one more piece.
        axis: An alias for `dim`.
        remainder: What to do if the size does not divide the row count. For 9 rows and size 4,
            the piece sizes are 4, 4, 1 with "keep"; 3, 3, 3 with "spread"; 4, 4 with "drop"; 4, 5
            with "merge"; and 4, 4, 4 with "pad". "error" raises `LeafError`.
        fill: The padding value for `remainder="pad"`, or a dict that maps keys of the tree to
            values. Object arrays are padded with None.
        static: A selector for leaves to pass through, unchanged, to every piece.
        aligned: If False, the leaves may differ in length, and each is split independently.

    >>> lw.split({"x": np.arange(5)}, 3)
    [{'x': array([0, 1, 2])}, {'x': array([3, 4])}]
    >>> lw.split(np.arange(5), after=[False, True, False, True, False])
    [array([0, 1]), array([2, 3]), array([4])]
    """
    if (sizes is None) == (after is None):
        actual = "neither" if sizes is None else "both"
        raise TypeError(f"split requires exactly one of sizes= and after=, got {actual}")
    if after is not None:
        _check_no_size_options("after", remainder, default_remainder="keep", aligned=aligned)
        return _split.split_after(tree, after, parse_keyed_dim(dim, axis), static)
    return _split.split(tree, sizes, parse_keyed_dim(dim, axis), remainder, fill, static, aligned)


def chunk(
    tree: T,
    n: SupportsIndex,
    dim: Dim = None,
    *,
    weights: Any = None,
    axis: Dim = None,
    remainder: Remainder = "spread",
    fill: Any = 0,
    static: Selector = None,
    aligned: bool = True,
) -> list[T]:
    """Split a tree into `n` pieces of nearly equal size.

    The pieces of NumPy arrays and torch tensors are views.

    Args:
        tree: A tree whose arrays have the same length along `dim`.
        n: The number of pieces. `remainder="keep"` follows `torch.chunk`, and may return fewer.
        dim: The axis to split (default 0), or a dict that maps keys of the tree to axes.
        weights: One cost per row, such as its token count. The rows stay in order, and are split so
            that the largest total cost of any piece is minimal.
        axis: An alias for `dim`.
        remainder: What to do if `n` does not divide the row count. For 9 rows and `n=4`, the piece
            sizes are 3, 2, 2, 2 with "spread"; 3, 3, 3 with "keep"; 2, 2, 2, 2 with "drop";
            2, 2, 2, 3 with "merge"; and 3, 3, 3, 3 with "pad". "error" raises `LeafError`.
        fill: The padding value for `remainder="pad"`, or a dict that maps keys of the tree to
            values. Object arrays are padded with None.
        static: A selector for leaves to pass through, unchanged, to every piece.
        aligned: If False, the leaves may differ in length, and each is split independently.

    >>> lw.chunk(np.arange(7), 3)
    [array([0, 1, 2]), array([3, 4]), array([5, 6])]
    >>> lw.chunk(np.arange(5), 2, weights=[9, 1, 2, 3, 4])
    [array([0, 1]), array([2, 3, 4])]
    """
    if weights is not None:
        _check_no_size_options("weights", remainder, default_remainder="spread", aligned=aligned)
        return _split.chunk_by_weight(tree, n, weights, parse_keyed_dim(dim, axis), static)
    return _split.chunk(tree, n, parse_keyed_dim(dim, axis), remainder, fill, static, aligned)


def _check_no_size_options(
    name: str, remainder: str, *, default_remainder: str, aligned: bool
) -> None:
    """Raise TypeError if `remainder` or `aligned` does not have its default value.

    `name` is the parameter that conflicts with these two options, for the error message.
    """
    if remainder != default_remainder or not aligned:
        raise TypeError(
            f"{name}= determines the size of every piece, so remainder= and aligned= must have "
            f"their default values, got remainder={remainder!r} and aligned={aligned!r}"
        )


def pad_rows(
    tree: T,
    multiple: SupportsIndex,
    dim: Dim = None,
    *,
    axis: Dim = None,
    fill: Any = None,
    static: Selector = None,
) -> tuple[T, Array]:
    """Append rows until the row count is a multiple of `multiple`.

    By default, the new rows repeat the first rows, so that they are valid inputs for a model. If no
    row is needed, the result shares the arrays of `tree`.

    Args:
        tree: A tree whose arrays have the same length along `dim`.
        multiple: The number that must divide the new row count, such as the number of devices.
        dim: The axis of the rows (default 0), or a dict that maps keys of the tree to axes.
        axis: An alias for `dim`.
        fill: A value for the new rows, or a dict that maps keys of the tree to values. If None, the
            first rows are repeated. With a value, object arrays are filled with None.
        static: A selector for leaves to pass through unchanged.

    Returns:
        The padded tree, and a boolean vector that is true for the original rows.

    >>> lw.pad_rows({"x": np.arange(3), "y": np.arange(3)}, 4, fill={"y": -100})
    ({'x': array([0, 1, 2, 0]), 'y': array([ 0, 1, 2, -100])}, array([ True, True, True, False]))
    """
    return _pad_rows.pad_rows(tree, multiple, parse_keyed_dim(dim, axis), fill, static)


def batch_size(
    tree: PyTree,
    dim: Dim = None,
    *,
    axis: Dim = None,
    static: Selector = None,
) -> int:
    """Return the common length of all arrays and columns along `dim`.

    If two lengths differ, raise `LeafError` with the paths of both leaves.

    Args:
        tree: A tree with at least one array or column (a list with one item per row).
        dim: The axis to measure (default 0), or a dict that maps keys of the tree to axes.
        axis: An alias for `dim`.
        static: A selector for leaves to ignore.

    >>> lw.batch_size({"x": np.zeros((4, 3)), "caption": ["a", "b", "c", "d"]})
    4
    """
    size: int = _split.batch_size(tree, parse_keyed_dim(dim, axis), static)
    return size


class Minibatches(Generic[T]):
    """The iterable that `minibatches` returns.

    Each iteration is one epoch, and reads the values that the tree has at that time.
    """

    def __init__(self, make_epoch: Callable[[], Epoch], generator: Generator | None) -> None:
        self._make_epoch = make_epoch
        self._generator = generator

    def __len__(self) -> int:
        return len(self._make_epoch().batch_sizes)

    def __iter__(self) -> Iterator[T]:
        epoch, start = self._make_epoch(), 0
        permutation = None if self._generator is None else epoch.draw_permutation(self._generator)
        for first_batch in range(0, len(epoch.batch_sizes), epoch.batches_per_group):
            yield from epoch.build_group(first_batch, start, permutation)
            start += sum(epoch.batch_sizes[first_batch : first_batch + epoch.batches_per_group])


def minibatches(
    tree: T,
    size: SupportsIndex,
    dim: Dim = None,
    *,
    axis: Dim = None,
    shuffle: Any = None,
    remainder: Remainder = "keep",
    fill: Any = 0,
    static: Selector = None,
) -> Minibatches[T]:
    """Return a lazy iterable over batches of the rows of a tree. It supports `len`.

    Each iteration is one epoch, with a new permutation if `shuffle` is given. The iterator reads up
    to 1 MB of rows ahead.

    Args:
        tree: A tree whose arrays have the same length along `dim`.
        size: The number of rows in a batch.
        dim: The axis of the rows (default 0), or a dict that maps keys of the tree to axes.
        axis: An alias for `dim`.
        shuffle: A seed, a NumPy or torch generator, a JAX or MLX key, or True to use NumPy's global
            random state. All leaves are permuted in the same order. Inside `jit`, pass a key.
        remainder: What to do if `size` does not divide the row count, as in `split`.
        fill: The padding value for `remainder="pad"`, as in `split`.
        static: A selector for leaves to pass through, unchanged, to every batch.

    >>> [batch["x"] for batch in lw.minibatches({"x": np.arange(5)}, 2, shuffle=0)]
    [array([2, 4]), array([3, 0]), array([1])]
    """
    generator = None if shuffle is None or shuffle is False else resolve_generator(shuffle)
    make_epoch = partial(
        create_epoch,
        materialize_iterator(tree),
        size,
        parse_keyed_dim(dim, axis),
        remainder,
        fill,
        static,
    )
    make_epoch()  # Call once now, so that invalid arguments raise before the first iteration.
    return Minibatches(make_epoch, generator)


@register_override("torch.split")
def _split_for_torch(tensor: PyTree, split_size_or_sections: Any, dim: int = 0) -> Any:
    _split.check_tree_column_lengths(tensor)
    return tuple(split(tensor, split_size_or_sections, dim, aligned=False))


@register_override("torch.chunk")
def _chunk_for_torch(input: PyTree, chunks: int, dim: int = 0) -> Any:
    _split.check_tree_column_lengths(input)
    return tuple(chunk(input, chunks, dim, remainder="keep", aligned=False))


@register_override("torch.unbind", "method.unbind", "numpy.unstack")
def _unbind_tree(input: PyTree, dim: Any = None, *, axis: Any = None) -> Any:
    return tuple(unstack(input, dim, axis=axis))
