"""Copies the thread-local settings of torch and JAX to a background thread."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

ContextFactory = Callable[[], AbstractContextManager[Any]]


def capture_thread_state() -> list[ContextFactory]:
    """Return factories of context managers that apply this thread's settings in another thread.

    Without them, a new thread would use GPU 0, record gradients, and narrow float64 to float32.
    """
    factories: list[ContextFactory] = []
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if torch is not None:
        factories.append(partial(torch.inference_mode, torch.is_inference_mode_enabled()))
        factories.append(partial(torch.set_grad_enabled, torch.is_grad_enabled()))
        if torch.cuda.is_initialized():
            factories.append(partial(torch.cuda.stream, torch.cuda.current_stream()))
    if jax is not None:
        # JAX 0.8 moved `enable_x64` from `jax.experimental` to `jax`.
        owner = jax if hasattr(jax, "enable_x64") else jax.experimental
        factories.append(partial(owner.enable_x64, jax.config.jax_enable_x64))
        factories.append(partial(jax.default_device, jax.config.jax_default_device))
    return factories
