"""`Generator`, the interface for random numbers, and a subclass for libraries with PRNG keys."""

from typing import TYPE_CHECKING, Any

from ..aliases import Array

if TYPE_CHECKING:
    from .base import Backend

SEED_LIMIT = 1 << 31  # Every library accepts a seed below this value.


class Generator:
    """A source of random numbers for one library. Each call returns new numbers.

    `has_state` is true if a draw advances a generator that the user holds. It is false for a seed
    and for a PRNG key.
    """

    def __init__(self, backend: "Backend", has_state: bool) -> None:
        self.backend = backend
        self.has_state = has_state

    def reserve_draws(self, draw_count: int) -> None:
        """Prepare for `draw_count` draws, so that a PRNG key is split only once."""

    def draw_seed(self) -> int:
        """Return a seed for the generator of another library."""
        raise NotImplementedError

    def permutation(self, length: int) -> Array:
        raise NotImplementedError

    def draw_like(self, distribution: str, like: Array) -> Array:
        """Return random values with the shape, dtype and device of the array `like`.

        `distribution` is "normal" or "uniform".
        """
        raise NotImplementedError


class KeyGenerator(Generator):
    """The base class for JAX and MLX, where each draw is a pure function of a PRNG key."""

    def __init__(self, backend: "Backend", random_module: Any, rng: Any) -> None:
        super().__init__(backend, has_state=False)
        self.random_module = random_module
        self.key = random_module.key(rng) if type(rng) is int else rng
        self.reserved_keys: list[Array] = []
        self.is_key_used = False

    def reserve_draws(self, draw_count: int) -> None:
        if draw_count > 0:
            self.reserved_keys = list(self.random_module.split(self.key, draw_count))[::-1]

    def get_next_key(self) -> Array:
        """Return the next reserved key.

        If no key is reserved, return the user's key on the first call, and a split of the previous
        key on each later call.
        """
        if len(self.reserved_keys) > 0:
            return self.reserved_keys.pop()
        if self.is_key_used:
            self.key = self.random_module.split(self.key)[0]
        self.is_key_used = True
        return self.key
