"""Dtype promotion in joins. An empty array has no values, so its dtype is ignored."""

from typing import Any

from ...aliases import Array
from ...backends.base import Backend, has_same_dtype
from ...backends.dtypes import OTHER
from ...core.nodes import ABSENT
from ...core.traced import TRACED
from ...engine.zipped_trees import get_first_present_value


def concat_arrays(backend: Backend, group: list[Array], dim: int) -> Array:
    """Concatenate `group` along `dim`, in the common dtype of its non-empty arrays."""
    try:
        joined = backend.concat(group, dim)
    except (TypeError, ValueError):  # The arrays may have no common dtype (float and str).
        retyped = _cast_empty_arrays(backend, group)
        if retyped is group:
            raise
        return backend.concat(retyped, dim)
    # If a non-empty array already has the result's dtype, no empty array has widened the dtype.
    if not TRACED and has_same_dtype(joined, group[0]) and not _is_empty(backend, group[0]):
        return joined
    retyped = _cast_empty_arrays(backend, group)
    return joined if retyped is group else backend.concat(retyped, dim)


def promote_arrays(backend: Backend, group: list[Any]) -> list[Any]:
    """Return a new list of the arrays in `group`, cast to their common dtype.

    Call this before padding, so that the pad value is checked against the dtype of the result.
    """
    if _has_one_dtype(group):
        return group.copy()
    group = _cast_empty_arrays(backend, group)
    empty_arrays = [backend.full(array, (0,), 0) for array in group if array is not ABSENT]
    common_dtype = backend.get_dtype(backend.concat(empty_arrays, 0))
    if common_dtype.category == OTHER:
        return group.copy()
    return [array if array is ABSENT else backend.astype(array, common_dtype) for array in group]


def _cast_empty_arrays(backend: Backend, group: list[Any]) -> list[Any]:
    """Return `group` with its empty arrays converted to the dtype of its first non-empty array.

    If no array needs conversion, return `group` itself instead of a copy.
    """
    if _has_one_dtype(group):
        return group
    non_empty = [x for x in group if x is not ABSENT and not _is_empty(backend, x)]
    retyped = group
    for index in range(len(group) if len(non_empty) > 0 else 0):
        array = group[index]
        if (
            array is not ABSENT
            and _is_empty(backend, array)
            and not has_same_dtype(array, non_empty[0])
        ):
            retyped = group.copy() if retyped is group else retyped
            retyped[index] = backend.full(non_empty[0], backend.get_shape(array), 0)
    return retyped


def _has_one_dtype(group: list[Any]) -> bool:
    dtype = get_first_present_value(group).dtype
    for array in group:
        if array is not ABSENT:
            other_dtype = array.dtype
            if other_dtype is not dtype and other_dtype != dtype:
                return False
    return True


def _is_empty(backend: Backend, array: Array) -> bool:
    size = backend.get_size(array)
    return type(size) is int and size == 0  # A symbolic size cannot be compared.
