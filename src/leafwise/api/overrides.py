"""Registers the leafwise functions that run when a NumPy or torch function receives a tree."""

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

# Maps a library function's name, such as "torch.cat", to the leafwise function that replaces it.
OVERRIDES: dict[str, Callable[..., Any]] = {}
# These overrides apply only to calls whose sole argument is the tree. Other calls run the library's
# function.
UNARY_OVERRIDES: dict[str, Callable[..., Any]] = {}


def register_override(*names: str, unary_only: bool = False) -> Callable[[F], F]:
    """Return a decorator that registers a function as the override of each of `names`.

    A name is a library function, such as "torch.cat". With `unary_only`, the override applies only
    to calls whose sole argument is the tree.
    """

    def register_function(function: F) -> F:
        (UNARY_OVERRIDES if unary_only else OVERRIDES).update(dict.fromkeys(names, function))
        return function

    return register_function
