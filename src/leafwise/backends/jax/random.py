"""Random numbers from JAX PRNG keys."""

from typing import Any, final

import jax

from ...aliases import Array
from ...errors import LeafError
from ..base import Backend
from ..random import SEED_LIMIT, KeyGenerator
from .host import is_traced


@final
class JaxGenerator(KeyGenerator):
    def __init__(self, backend: Backend, rng: Any) -> None:
        super().__init__(backend, jax.random, rng)

    def draw_seed(self) -> int:
        seed: Array = jax.random.bits(self.get_next_key(), (), "uint32")
        if is_traced(seed):
            raise LeafError(
                "a traced PRNG key can generate only JAX arrays, but this leaf is not one; "
                "exclude this leaf with the static= argument"
            )
        return int(seed) % SEED_LIMIT

    def permutation(self, length: int) -> Array:
        return jax.random.permutation(self.get_next_key(), length)

    def draw_like(self, distribution: str, like: Array) -> Array:
        sample = getattr(jax.random, distribution)(self.get_next_key(), like.shape, like.dtype)
        return self.backend.transfer.to_same_device(sample, like)
