"""Random numbers from MLX PRNG keys."""

from typing import Any, final

import mlx.core as mx

from ...aliases import Array
from ..base import Backend
from ..random import SEED_LIMIT, KeyGenerator


@final
class MlxGenerator(KeyGenerator):
    def __init__(self, backend: Backend, rng: Any) -> None:
        super().__init__(backend, mx.random, rng)

    def draw_seed(self) -> int:
        return int(self.random_module.randint(0, SEED_LIMIT - 1, key=self.get_next_key()).item())

    def permutation(self, length: int) -> Array:
        return self.random_module.permutation(length, key=self.get_next_key())

    def draw_like(self, distribution: str, like: Array) -> Array:
        draw = getattr(self.random_module, distribution)
        return draw(shape=like.shape, dtype=like.dtype, key=self.get_next_key())
