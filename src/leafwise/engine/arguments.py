"""Parses and validates the arguments that many operations share, such as `dim` and shapes."""

import operator
from collections.abc import Mapping
from typing import Any

from ..aliases import PyTree, Shape
from ..backends.registry import get_backend
from ..core.kinds import is_node
from ..core.values import is_number
from ..errors import LeafError
from ..paths import format_value


def resolve_axis_alias(dim: Any, axis: Any) -> Any:
    """Return `dim`, or its alias `axis` if `dim` is None. Raise TypeError if both are given."""
    if dim is not None and axis is not None:
        raise TypeError(
            "expected dim= or axis=, not both, "
            f"got dim={format_value(dim)} and axis={format_value(axis)}"
        )
    return dim if axis is None else axis


def parse_single_dim(dim: Any, axis: Any) -> int:
    """Return `dim` or `axis` as one integer. The default is 0."""
    dim = resolve_axis_alias(dim, axis)
    if dim is not None and is_node(dim):
        raise TypeError(
            f"dim= must be one integer, got {format_value(dim)}; "
            "to use a different axis for each key of the tree, call lw.index_select"
        )
    return 0 if dim is None else operator.index(dim)


def parse_keyed_dim(dim: Any, axis: Any) -> Any:
    """Return `dim` or its alias `axis`, or 0 if both are None.

    The result is one integer, or a container that maps keys of the tree to axes.
    """
    dim = resolve_axis_alias(dim, axis)
    if dim is None or type(dim) is int:
        return dim or 0
    return dim if is_node(dim) else operator.index(dim)


def count_leading_axes(dim: Any) -> int:
    """Return the number of axes up to and including `dim`.

    Return -1 if the number depends on the leaf, as it does for a negative `dim`.
    """
    return dim + 1 if type(dim) is int and dim >= 0 else -1


def count_axes_spanned(dims: Shape) -> int:
    """Return the number of leading axes that are needed to include every axis in `dims`.

    Return -1 if `dims` is empty or has a negative axis.
    """
    return -1 if len(dims) == 0 or min(dims) < 0 else count_leading_axes(max(dims))


def validate_batch_ndim(batch_ndim: Any) -> int:
    count: int = batch_ndim if type(batch_ndim) is int else operator.index(batch_ndim)
    if count < 0:
        raise ValueError(f"batch_ndim must not be negative, got {count}")
    return count


def to_tree_list(trees: Any) -> list[PyTree]:
    if type(trees) is list:
        return trees
    if isinstance(trees, (Mapping, str)):
        raise TypeError(f"expected an iterable of trees, got a single {type(trees).__name__}")
    return list(trees)


def is_scalar(value: Any) -> bool:
    """Return whether `value` is a Python number or a 0-d array."""
    return is_number(value) or (get_backend(value) is not None and value.ndim == 0)


def is_atomic_argument(value: Any) -> bool:
    """Return whether `value` is None or a sequence of numbers.

    In a prefix tree of arguments, `value` then counts as a leaf instead of a subtree.
    """
    if type(value) is tuple or type(value) is list:
        return all(is_scalar(item) for item in value)
    return value is None


def is_uniform_argument(argument: Any) -> bool:
    """Return whether `argument` is one value for all leaves, rather than a prefix tree."""
    return not is_node(argument) or is_atomic_argument(argument)


def to_fill_number(value: Any) -> Any:
    """Convert a number or a 0-d array to a Python number. Raise LeafError for other values."""
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    if not is_number(number):
        raise LeafError(f"the fill value must be a number, got {format_value(value)}")
    return number


def to_integer(value: Any) -> Any:
    if type(value) is int:
        return value
    return operator.index(value.item() if hasattr(value, "item") else value)


def to_integer_tuple(value: Any) -> Shape:
    """Convert an integer, or a sequence or array of integers, to a tuple of Python ints."""
    if type(value) is not int and type(value) is not tuple and hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, (tuple, list, range)):
        return tuple([to_integer(item) for item in value])
    return (to_integer(value),)


def validate_positive_int(value: Any, name: str) -> int:
    if type(value) is not int and (isinstance(value, bool) or not hasattr(value, "__index__")):
        raise TypeError(f"{name} must be an integer, got {format_value(value)}")
    number: int = value if type(value) is int else operator.index(value)
    if number <= 0:
        raise ValueError(f"{name} must be positive, got {number}")
    return number
