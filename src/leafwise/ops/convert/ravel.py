"""Implements `ravel`, which concatenates the numeric leaves into one vector, and its inverse."""

import math
from typing import Any, final

import numpy as np

from ...aliases import Array, Leaf, PyTree, Selector
from ...backends.base import Backend
from ...backends.dtypes import COMPLEX, FLOAT32_MAX_EXACT_INT, INTEGER, OTHER, DType
from ...backends.numpy.backend import NUMPY
from ...backends.registry import get_backend
from ...backends.sections import Sections
from ...core.build import build_tree
from ...core.node_lists import get_leaf_path, is_same_structure, replace_with_constants
from ...core.nodes import Node
from ...core.values import is_number
from ...engine.casting import find_reference_array
from ...engine.leaves import Leaves, collect_leaves, select_weights
from ...engine.roles import CONSTANT, STATIC, is_text_array
from ...engine.scalars import ScalarColumn
from ...errors import LeafError


@final
class RavelLayout:
    """The metadata needed to rebuild a tree from a vector: its structure, shapes and dtypes.

    The numeric arrays of the tree are not stored.
    """

    def __init__(self, nodes: list[Node], shapes: list[Any], dtypes: list[DType]) -> None:
        self.nodes = nodes
        self.shapes = shapes
        self.dtypes = dtypes
        self.has_complex = any(dtype.category == COMPLEX for dtype in dtypes)
        self.sections = Sections([math.prod(shape) for shape in shapes])

    def is_equal(self, other: "RavelLayout") -> bool:
        has_same_leaves = self.shapes == other.shapes and self.dtypes == other.dtypes
        return has_same_leaves and is_same_structure(self.nodes, other.nodes)

    def unravel_vector(self, vector: Array) -> PyTree:
        """Return the tree for `vector`. Any leading axes of `vector` become batch axes."""
        backend, length = get_backend(vector), sum(self.sections.sizes)
        if backend is None or vector.ndim == 0 or vector.shape[-1] != length:
            actual = type(vector).__name__ if backend is None else f"shape {tuple(vector.shape)}"
            raise LeafError(f"expected a vector of length {length}, got {actual}")
        batch_shape, vector_dtype = tuple(vector.shape[:-1]), backend.get_dtype(vector)
        leaves = list(backend.split(vector, self.sections, len(batch_shape))) if self.shapes else []
        for index, dtype in enumerate(self.dtypes):
            leaf = backend.reshape(leaves[index], batch_shape + self.shapes[index])
            if vector_dtype.category == COMPLEX and dtype.category != COMPLEX:
                self._check_real_values(backend, leaf, index)
                leaf = backend.xp.real(leaf)
            if (
                dtype.category == INTEGER
                and dtype is not vector_dtype
                and not _is_in_integer_range(backend, leaf, dtype)
            ):
                message = (
                    f"some values of the vector do not fit in {dtype.name}, whose range is "
                    f"{int(dtype.min_value)} to {int(dtype.max_value)}"
                )
                raise LeafError(message, get_leaf_path(self.nodes, index))
            leaves[index] = leaf if dtype is vector_dtype else backend.astype(leaf, dtype)
        return build_tree(self.nodes, leaves)

    def _check_real_values(self, backend: Backend, values: Array, index: int) -> None:
        """Raise LeafError if the complex `values` cannot be stored in the real leaf at `index`.

        If the tree has a complex leaf, `ravel` returns a complex vector. In that case, `values` is
        accepted if all its imaginary parts are zero.
        """
        if not self.has_complex:
            message = f"the vector is complex, but the leaf is {self.dtypes[index].name}"
        elif backend.is_concrete(values) and bool(backend.xp.any(backend.xp.imag(values) != 0)):
            message = f"the vector has imaginary parts for this {self.dtypes[index].name} leaf"
        else:
            return
        fix = "set them to zero" if self.has_complex else "pass vector.real"
        raise LeafError(
            f"{message}; {fix}, or make the leaf complex before calling ravel",
            get_leaf_path(self.nodes, index),
        )


def _is_in_integer_range(backend: Backend, array: Array, dtype: DType) -> bool:
    """Return whether the values of `array`, truncated toward zero, are in range for `dtype`."""
    if backend.get_size(array) == 0 or not backend.is_concrete(array):
        return True
    host_array = backend.transfer.to_builtin_numpy(array)
    return bool(
        int(dtype.min_value) - 1 < host_array.min().item()
        and host_array.max().item() < int(dtype.max_value) + 1
    )


def ravel(tree: PyTree, static: Selector) -> tuple[Array, RavelLayout]:
    leaves = select_weights(collect_leaves(tree, static))
    reference = find_reference_array(
        [array for array in leaves.get_arrays() if not isinstance(array, np.generic)], []
    )
    reference_backend = get_backend(reference) or NUMPY

    def to_numeric_array(index: int, leaf: Leaf) -> Array:
        """Return `leaf` as an array, or None if it is not part of the vector."""
        backend = leaves.backends[index]
        if isinstance(leaf, (np.number, np.bool)) and not reference_backend.supports_objects:
            leaf = leaf.item()
        if leaves.get_role(index) != CONSTANT and is_number(leaf):
            return _number_to_array(leaf, reference_backend, reference)
        if backend is None or is_text_array(backend, leaf):
            return None
        if backend.get_dtype(leaf).category == OTHER:
            raise LeafError(f"cannot ravel dtype {leaf.dtype}; exclude the leaf with static=")
        return leaf

    values = leaves.map_leaves(to_numeric_array)
    is_included = [
        value is not None and leaves.get_role(index) != STATIC for index, value in enumerate(values)
    ]
    nodes = replace_with_constants(leaves.nodes, leaves.values, is_included)
    arrays = Leaves(tree, nodes, [values[i] for i in range(len(values)) if is_included[i]])
    backends = [backend or NUMPY for backend in arrays.backends]
    dtypes = [backends[i].get_dtype(array) for i, array in enumerate(arrays.values)]
    layout = RavelLayout(nodes, [tuple(array.shape) for array in arrays.values], dtypes)
    if len(dtypes) == 0:
        return np.zeros(0), layout
    backend = backends[0]
    for index, leaf_backend in enumerate(backends):
        if leaf_backend.name != backend.name:
            message = f"expected a {backend.name} array, got a {leaf_backend.name} array"
            raise LeafError(message, arrays.get_path(index))
        backend = backend if leaf_backend is NUMPY else leaf_backend
    vector = backend.ravel_and_concat(arrays.values, ())
    arrays.map_leaves(
        lambda _, array: _check_integer_precision(backend, array, backend.get_dtype(vector))
    )
    return vector, layout


def _number_to_array(number: Any, backend: Backend, reference: Array) -> Array:
    """Return `number` as a 0-d array.

    As in arithmetic, a Python float does not promote float32 arrays to float64.
    """
    array = backend.reshape(ScalarColumn([number]).to_array(backend, reference), ())
    is_weak = (
        reference is not None
        and backend.get_dtype(reference).name == "float32"
        and isinstance(number, float)
        and not abs(number) > FLOAT32_MAX_EXACT_INT
    )
    return backend.astype(array, backend.get_dtype(reference)) if is_weak else array


def _check_integer_precision(backend: Backend, array: Array, vector_dtype: DType) -> None:
    """Raise LeafError if an integer in `array` may lose precision in `vector_dtype`."""
    dtype = backend.get_dtype(array)
    if (
        dtype.category == INTEGER
        and dtype.significant_bits > vector_dtype.significant_bits
        and backend.is_concrete(array)
    ):
        host_array = backend.transfer.to_numpy(array)
        limit = 1 << vector_dtype.significant_bits
        if host_array.size > 0 and max(-int(host_array.min()), int(host_array.max())) >= limit:
            raise LeafError(
                f"some integers do not fit in the vector's dtype, {vector_dtype.name}: the "
                f"absolute values of this {dtype.name} leaf must be less than {limit}"
            )
