"""Converts an `rng` argument, which is a seed, a generator or a key, to a `Generator`."""

from typing import Any

from ..backends.numpy.backend import NUMPY
from ..backends.random import Generator
from ..backends.registry import get_library_backend
from ..core.traced import TRACED
from ..errors import LeafError
from .leaves import Leaves


def resolve_generator(rng: Any) -> Generator:
    """Return a `Generator` for `rng`, which is a seed, any library's generator or key, or True.

    True selects NumPy's global random state.
    """
    if rng is None or rng is False:
        raise TypeError(f"expected a seed, a generator, a key or True, got {rng}")
    if TRACED:  # Raising makes torch.compile run the call eagerly, so each call draws new values.
        raise LeafError("torch.compile cannot trace a generator")
    return (get_library_backend(rng) or NUMPY).create_generator(rng)


def check_generator_not_traced(generator: Generator, leaves: Leaves) -> None:
    """Raise LeafError if a stateful `generator` is used while `leaves` are being traced.

    The trace would reuse the random numbers of its first call in all later calls.
    """
    for backend in leaves.get_distinct_backends() if generator.has_state else []:
        if backend.is_tracing(leaves.values[leaves.backends.index(backend)]):
            raise LeafError(
                "this call is being traced, so every later call would get the same random "
                "numbers; pass a JAX or MLX key as an argument of the traced function"
            )
