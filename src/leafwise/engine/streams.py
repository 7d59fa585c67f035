"""Runs the per-leaf calls of an operation on several CUDA streams, inside `lw.streams`."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, Final

from ..core.traced import TRACED

# Inside `lw.streams`, this variable holds a function that creates a stream pool, provided that a
# GPU is available. The pool has the methods `run(function, *arguments)` and `join()`.
STREAM_POOL: Final[ContextVar[Any]] = ContextVar("stream_pool", default=None)


def is_stream_pool_active() -> bool:
    return not TRACED and STREAM_POOL.get() is not None


def run_on_streams(operation: Callable[[Any], Any], function: Any, *, is_read_only: bool) -> Any:
    """Return `operation(function)`, running successive calls of `function` on different streams.

    All streams are joined before returning. `is_read_only` means that `function` modifies none of
    its arguments.
    """
    pool = STREAM_POOL.get()(is_read_only)
    try:
        return operation(partial(pool.run, function))
    finally:
        pool.join()
