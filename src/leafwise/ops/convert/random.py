"""Implements `random_like`."""

from typing import Any, Final, final

import numpy as np

from ...aliases import Array, PyTree, Selector
from ...backends.base import Backend
from ...backends.dtypes import COMPLEX
from ...backends.numpy.backend import NUMPY
from ...backends.random import Generator
from ...engine.leaves import LeafVisitor, collect_leaves, select_weights
from ...engine.random import check_generator_not_traced, resolve_generator
from ...engine.roles import NUMBER, is_text_array
from ...engine.ties import find_tied_leaves
from ...engine.variables import find_shared_variables, restore_shared_variables
from ...errors import LeafError

_KINDS: Final = ("normal", "uniform", "rademacher")


def random_like(tree: PyTree, rng: Any, kind: Any, static: Selector) -> PyTree:
    if kind not in _KINDS:
        raise ValueError(f"kind= must be one of {_KINDS}, got {kind!r}")
    leaves, generator = select_weights(collect_leaves(tree, static)), resolve_generator(rng)
    check_generator_not_traced(generator, leaves)
    draw_count = leaves.array_count + len(leaves.find_indices(NUMBER))
    values = leaves.visit_leaves(_RandomVisitor(generator, kind, draw_count))
    # Tied leaves are the same array at several paths, so they must get the same random values.
    for index, first_index in find_tied_leaves(leaves).items():
        values[index] = values[first_index]
    return restore_shared_variables(leaves.build_tree(values), find_shared_variables(leaves))


@final
class _RandomVisitor(LeafVisitor):
    """Generates random values for each leaf, with a random generator of the leaf's library.

    `root_generator` is used for the leaves of its own library. It also provides the seed for the
    generator of each other library.
    """

    def __init__(self, root_generator: Generator, kind: str, draw_count: int) -> None:
        self.root_generator = root_generator
        self.kind = kind
        self.draw_count = draw_count
        self.generators = {root_generator.backend.name: root_generator}
        root_generator.reserve_draws(draw_count)

    def _get_generator(self, backend: Backend) -> Generator:
        generator = self.generators.get(backend.name)
        if generator is None:
            generator = backend.create_generator(self.root_generator.draw_seed())
            self.generators[backend.name] = generator
            generator.reserve_draws(self.draw_count)
        return generator

    def visit_array(self, index: int, backend: Backend, array: Array) -> Array:
        if is_text_array(backend, array):
            return array
        dtype = backend.get_dtype(array)
        if not dtype.is_inexact() or (dtype.category == COMPLEX and self.kind != "normal"):
            raise LeafError(
                f"cannot draw {self.kind} values of dtype {dtype.name}; exclude the leaf with "
                "static="
            )
        generator = self._get_generator(backend)
        if self.kind != "rademacher":
            return generator.draw_like(self.kind, array)
        bits = backend.astype(generator.draw_like("uniform", array) < 0.5, dtype)
        return backend.astype(bits * 2 - 1, dtype)

    def visit_number(self, index: int, number: Any) -> Any:
        backend = self.root_generator.backend
        dtype = backend.get_default_dtype(NUMPY.get_dtype(np.array(number)).category)
        template = backend.xp.zeros((), dtype=backend.get_native_dtype(dtype))
        result = self.visit_array(index, backend, template)
        if backend.is_traced(result):
            return result
        return backend.transfer.to_builtin_numpy(result).item()
