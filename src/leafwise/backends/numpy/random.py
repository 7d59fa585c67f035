"""Random numbers from NumPy. Libraries that have no generator also use this module."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ...aliases import Array
from ..dtypes import COMPLEX
from ..random import SEED_LIMIT, Generator

if TYPE_CHECKING:
    from ..base import Backend


class NumpyGenerator(Generator):
    """Draws random numbers with NumPy.

    `rng` is a seed, a `Generator`, a `BitGenerator`, a `RandomState`, or True for `np.random`.
    """

    def __init__(self, backend: "Backend", rng: Any) -> None:
        stateful_types = (np.random.Generator, np.random.BitGenerator, np.random.RandomState)
        super().__init__(backend, rng is True or isinstance(rng, stateful_types))
        if rng is True or isinstance(rng, np.random.RandomState):
            rng = (np.random if rng is True else rng).randint(SEED_LIMIT, size=4)
        self.rng: Any = np.random.default_rng(rng)

    def draw_seed(self) -> int:
        return int(self.rng.integers(SEED_LIMIT))

    def permutation(self, length: int) -> Array:
        return self.rng.permutation(length)

    def draw_like(self, distribution: str, like: Array) -> Array:
        backend, dtype, shape = self.backend, self.backend.get_dtype(like), like.shape
        draw_dtype = np.float64 if dtype.significant_bits > 24 else np.float32
        if dtype.category == COMPLEX:
            real, imaginary = self.rng.standard_normal((2, *shape), draw_dtype) * 0.5**0.5
            host = np.asarray(real + 1j * imaginary)
        elif distribution == "normal":
            host = self.rng.standard_normal(shape, draw_dtype)
        # A float32 sample could round up to 1 in `dtype`, which is outside the range [0, 1).
        elif dtype.significant_bits < 24:
            step_count = 1 << dtype.significant_bits
            steps = self.rng.integers(step_count, size=shape)
            host = np.asarray(steps.astype(draw_dtype) / step_count)
        else:
            host = self.rng.random(shape, draw_dtype)
        array = backend.transfer.from_numpy(host, like)
        return array if backend.get_dtype(array) is dtype else backend.astype(array, dtype)
