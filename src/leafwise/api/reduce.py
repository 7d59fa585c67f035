"""The public reductions and comparisons.

Without `dim`, a reduction returns one differentiable value for all arrays and Python numbers in a
tree. It skips the Python numbers and the RNG state inside a model. Half-precision leaves are summed
in float32. With `batch_ndim`, a reduction returns one value per row. With `dim`, it returns a tree.
"""

from typing import Any

from ..aliases import PyTree, Selector
from ..engine.arguments import resolve_axis_alias
from ..errors import StructureError
from ..ops.reduce import compare, count, finite, totals
from .overrides import register_override
from .traversal import IsLeaf


@register_override("numpy.sum", "torch.sum", unary_only=True)
def sum(
    tree: PyTree,
    dim: Any = None,
    *,
    axis: Any = None,
    keepdim: bool = False,
    keepdims: bool = False,
    batch_ndim: int = 0,
    static: Selector = None,
) -> Any:
    """Return the sum of all elements in a tree, or a tree of sums along `dim`.

    Args:
        tree: A tree of arrays and Python numbers.
        dim: The axis or axes along which to reduce each leaf. The result is then a tree.
        axis: An alias of `dim`.
        keepdim: Whether to keep the axes in `dim`, with length 1.
        keepdims: An alias of `keepdim`.
        batch_ndim: The number of leading axes to keep. The result is then one array, with one value
            for each row of the whole tree. It cannot be combined with `dim`.
        static: Selects entries to exclude from the reduction.

    >>> print(lw.sum({"a": np.ones((2, 3)), "b": 4}))
    10.0
    >>> lw.sum({"a": np.ones((2, 3))}, dim=-1)
    {'a': array([3., 3.])}
    >>> lw.sum({"a": np.ones((2, 3)), "b": np.arange(2)}, batch_ndim=1)
    array([3., 4.])
    """
    return totals.reduce_tree(
        "sum", tree, resolve_axis_alias(dim, axis), keepdim or keepdims, batch_ndim, None, static
    )


@register_override("numpy.mean", "torch.mean", unary_only=True)
def mean(
    tree: PyTree,
    dim: Any = None,
    *,
    axis: Any = None,
    keepdim: bool = False,
    keepdims: bool = False,
    batch_ndim: int = 0,
    static: Selector = None,
) -> Any:
    """Return the mean of all elements in a tree, or a tree of means along `dim`.

    The parameters are the same as in `sum`.

    >>> print(lw.mean({"a": np.zeros(3), "b": 4}))
    1.0
    """
    return totals.reduce_tree(
        "mean", tree, resolve_axis_alias(dim, axis), keepdim or keepdims, batch_ndim, None, static
    )


@register_override("numpy.std", unary_only=True)
def std(
    tree: PyTree,
    dim: Any = None,
    *,
    axis: Any = None,
    keepdim: bool = False,
    keepdims: bool = False,
    batch_ndim: int = 0,
    correction: float | None = None,
    ddof: float | None = None,
    static: Selector = None,
) -> Any:
    """Return the standard deviation of all elements in a tree, or of each leaf along `dim`.

    Args:
        correction: The divisor is the element count minus `correction`. The default is 0 on every
            library, whereas `torch.std` uses 1.
        ddof: An alias of `correction`.

    The other parameters are the same as in `sum`.

    >>> print(lw.std({"a": np.zeros(1), "b": 4}))
    2.0
    """
    correction = _resolve_correction(correction, ddof)
    return totals.reduce_tree(
        "std",
        tree,
        resolve_axis_alias(dim, axis),
        keepdim or keepdims,
        batch_ndim,
        correction,
        static,
    )


@register_override("numpy.var", unary_only=True)
def var(
    tree: PyTree,
    dim: Any = None,
    *,
    axis: Any = None,
    keepdim: bool = False,
    keepdims: bool = False,
    batch_ndim: int = 0,
    correction: float | None = None,
    ddof: float | None = None,
    static: Selector = None,
) -> Any:
    """Return the variance of all elements in a tree, or a tree of variances along `dim`.

    The parameters are the same as in `std`.

    >>> print(lw.var({"a": np.zeros(1), "b": 4}))
    4.0
    """
    correction = _resolve_correction(correction, ddof)
    return totals.reduce_tree(
        "var",
        tree,
        resolve_axis_alias(dim, axis),
        keepdim or keepdims,
        batch_ndim,
        correction,
        static,
    )


def _resolve_correction(correction: float | None, ddof: float | None) -> float:
    if correction is not None and ddof is not None:
        raise TypeError(f"expected correction= or ddof=, not both, got {correction=} and {ddof=}")
    return next((value for value in (correction, ddof) if value is not None), 0)


@register_override("numpy.min", "numpy.amin", "torch.min", "torch.amin", unary_only=True)
def min(
    tree: PyTree,
    dim: Any = None,
    *,
    axis: Any = None,
    keepdim: bool = False,
    keepdims: bool = False,
    batch_ndim: int = 0,
    static: Selector = None,
) -> Any:
    """Return the minimum of all elements in a tree, or a tree of minima along `dim`.

    The result is NaN if any element is NaN. The parameters are the same as in `sum`.

    >>> print(lw.min({"a": np.arange(3), "b": -1}))
    -1
    """
    return totals.reduce_tree(
        "min", tree, resolve_axis_alias(dim, axis), keepdim or keepdims, batch_ndim, None, static
    )


@register_override("numpy.max", "numpy.amax", "torch.max", "torch.amax", unary_only=True)
def max(
    tree: PyTree,
    dim: Any = None,
    *,
    axis: Any = None,
    keepdim: bool = False,
    keepdims: bool = False,
    batch_ndim: int = 0,
    static: Selector = None,
) -> Any:
    """Return the maximum of all elements in a tree, or a tree of maxima along `dim`.

    The result is NaN if any element is NaN. The parameters are the same as in `sum`.

    >>> print(lw.max({"a": np.arange(3), "b": -1}))
    2
    """
    return totals.reduce_tree(
        "max", tree, resolve_axis_alias(dim, axis), keepdim or keepdims, batch_ndim, None, static
    )


def norm(
    tree: PyTree,
    dim: Any = None,
    *,
    axis: Any = None,
    keepdim: bool = False,
    keepdims: bool = False,
    batch_ndim: int = 0,
    ord: float = 2,
    static: Selector = None,
) -> Any:
    """Return the vector norm of all elements in a tree, or a tree of norms along `dim`.

    With `batch_ndim=1`, the result has one norm per row, as needed to clip per-example gradients.

    Args:
        ord: The order of the norm: a positive number, or infinity.

    The other parameters are the same as in `sum`.

    >>> print(lw.norm({"a": np.array([3.0]), "b": [np.array([[4.0]])]}))
    5.0
    >>> lw.norm({"a": np.array([3.0, 0.0]), "b": np.array([[4.0], [1.0]])}, batch_ndim=1)
    array([5., 1.])
    """
    return totals.reduce_tree(
        "norm", tree, resolve_axis_alias(dim, axis), keepdim or keepdims, batch_ndim, ord, static
    )


def vdot(first: PyTree, second: PyTree, *, batch_ndim: int = 0, static: Selector = None) -> Any:
    """Return the dot product of two trees as flat vectors, computed in floating point.

    Args:
        first: A tree. Its complex values are conjugated.
        second: A tree with the same structure and shapes.
        batch_ndim: The number of leading axes to keep. The result then has one value per row.
        static: Selects entries to exclude.

    >>> print(lw.vdot({"a": np.ones(2), "b": 2}, {"a": np.arange(2), "b": 3}))
    7.0
    """
    return totals.vdot(first, second, batch_ndim, static)


def size(tree: PyTree, *, static: Selector = None) -> int:
    """Return the number of elements in a tree.

    A Python number counts as one element, and strings are not counted. As in `sum`, the Python
    numbers and the RNG state inside a model are skipped.

    Args:
        tree: The tree to measure.
        static: Selects entries to exclude.

    >>> lw.size({"w": np.ones((2, 3)), "b": np.ones(3), "name": "layer"})
    9
    """
    element_count: int = count.measure_size(tree, in_bytes=False, static=static)
    return element_count


def nbytes(tree: PyTree, *, static: Selector = None) -> int:
    """Return the total size in bytes of the elements of a tree's arrays.

    Args:
        tree: The tree to measure.
        static: Selects entries to exclude.

    >>> lw.nbytes({"w": np.ones((2, 3), "float32")})
    24
    """
    byte_count: int = count.measure_size(tree, in_bytes=True, static=static)
    return byte_count


@register_override("numpy.all", "torch.all", unary_only=True)
def all(
    tree: PyTree, *, batch_ndim: int = 0, is_leaf: IsLeaf = None, static: Selector = None
) -> Any:
    """Return whether every number in a tree is true.

    Strings and other constants are ignored.

    Args:
        tree: The tree to test.
        batch_ndim: The number of leading axes to keep. The result then has one value per row.
        is_leaf: Returns True for containers to treat as one leaf, tested with `bool(container)`.
        static: Selects entries to exclude.

    Returns:
        A bool. The result is an array if `batch_ndim` is positive or a leaf is traced.

    >>> lw.all({"a": np.array([True, True]), "b": 1})
    True
    """
    return count.reduce_truth(
        tree, is_any=False, batch_ndim=batch_ndim, is_leaf=is_leaf, static=static
    )


@register_override("numpy.any", "torch.any", unary_only=True)
def any(
    tree: PyTree, *, batch_ndim: int = 0, is_leaf: IsLeaf = None, static: Selector = None
) -> Any:
    """Return whether at least one number in a tree is true.

    Strings and other constants are ignored.

    Args:
        tree: The tree to test.
        batch_ndim: The number of leading axes to keep. The result then has one value per row.
        is_leaf: Returns True for containers to treat as one leaf, tested with `bool(container)`.
        static: Selects entries to exclude.

    Returns:
        A bool. The result is an array if `batch_ndim` is positive or a leaf is traced.

    >>> lw.any({"a": np.array([False, True]), "b": 0})
    True
    """
    return count.reduce_truth(
        tree, is_any=True, batch_ndim=batch_ndim, is_leaf=is_leaf, static=static
    )


def equal(
    first: PyTree, second: PyTree, *, equal_nan: bool = False, static: Selector = None
) -> Any:
    """Return whether two trees have matching structures, and leaves of equal shapes and values.

    The libraries and dtypes of the leaves may differ.

    Args:
        first: A tree.
        second: The tree to compare with `first`.
        equal_nan: Whether NaN equals NaN.
        static: Selects entries to compare exactly, as whole values.

    Returns:
        A bool, or a 0-d array if a leaf is traced, as under `jax.jit`.

    >>> lw.equal({"a": np.arange(2), "b": "x"}, {"b": "x", "a": np.array([0.0, 1.0])})
    True
    """
    return compare.are_trees_close(first, second, 0, 0, equal_nan, static)


def allclose(
    first: PyTree,
    second: PyTree,
    rtol: float = 1e-5,
    atol: float = 1e-8,
    *,
    equal_nan: bool = False,
    static: Selector = None,
) -> Any:
    """Return whether two trees are equal within a tolerance.

    The comparison is the same as in `equal`, except that numbers may differ by up to `atol + rtol *
    abs(second)`.

    Args:
        first: A tree.
        second: The tree to compare with `first`.
        rtol: The relative tolerance.
        atol: The absolute tolerance.
        equal_nan: Whether NaN equals NaN.
        static: Selects entries to compare exactly, as whole values.

    Returns:
        A bool, or a 0-d array if a leaf is traced, as under `jax.jit`.

    >>> lw.allclose({"a": np.ones(2)}, {"a": np.ones(2) + 1e-7})
    True
    """
    return compare.are_trees_close(first, second, rtol, atol, equal_nan, static)


def assert_close(
    actual: PyTree,
    expected: PyTree,
    rtol: float = 1e-5,
    atol: float = 1e-8,
    *,
    equal_nan: bool = False,
    static: Selector = None,
) -> None:
    """Raise AssertionError unless `allclose(actual, expected)` is true.

    The message lists each path that differs, and the size of the difference. The other parameters
    are the same as in `allclose`.

    >>> lw.assert_close({"a": np.array([1.0, 2.0])}, {"a": np.array([1.0, 2.5])})
    Traceback (most recent call last):
    AssertionError: the trees differ at 1 leaf:
      a: 1 of 2 elements differ, by up to 0.5 (relative 0.2)
    """
    try:
        lines = compare.describe_differences(actual, expected, rtol, atol, equal_nan, static)
    except StructureError as error:
        raise AssertionError(str(error)) from error
    _check_no_failures(lines, "the trees differ")


def assert_finite(tree: PyTree, *, static: Selector = None) -> None:
    """Raise AssertionError if a tree contains a NaN or an infinity.

    The message lists the path of each non-finite leaf, with its NaN count and infinity count.

    Args:
        tree: The tree to check.
        static: Selects entries to exclude.

    >>> lw.assert_finite({"w": np.array([1.0, np.nan]), "b": np.zeros(2), "loss": np.inf})
    Traceback (most recent call last):
    AssertionError: the tree is not finite at 2 leaves:
      loss: 0 NaN and 1 infinite, of 1
      w: 1 NaN and 0 infinite, of 2
    """
    _check_no_failures(finite.describe_non_finite_leaves(tree, static), "the tree is not finite")


def _check_no_failures(lines: list[str], summary: str) -> None:
    """Raise AssertionError with `summary` if `lines` is not empty.

    Each line describes one failing leaf.
    """
    if lines:
        leaf_count_text = "1 leaf" if len(lines) == 1 else f"{len(lines)} leaves"
        raise AssertionError("\n  ".join([f"{summary} at {leaf_count_text}:", *lines]))


@register_override("torch.var", unary_only=True)
def _compute_torch_var(input: PyTree) -> Any:
    return var(input, correction=1)


@register_override("torch.std", unary_only=True)
def _compute_torch_std(input: PyTree) -> Any:
    return std(input, correction=1)


@register_override("torch.equal", "numpy.array_equal")
def _are_trees_equal(first: PyTree, second: PyTree, /, equal_nan: bool = False) -> Any:
    return equal(first, second, equal_nan=equal_nan)


@register_override("torch.allclose", "numpy.allclose")
def _are_trees_close(
    first: PyTree,
    second: PyTree,
    /,
    rtol: float = 1e-5,
    atol: float = 1e-8,
    equal_nan: bool = False,
) -> Any:
    return allclose(first, second, rtol, atol, equal_nan=equal_nan)
