"""Mutability and packing of JAX arrays, which are immutable."""

from collections.abc import Callable
from typing import Any, final

import jax

from ...aliases import Array
from ..memory import Memory
from .host import is_on_one_device, is_traced


@final
class JaxMemory(Memory):
    def is_mutable(self, array: Array) -> bool:
        return False

    def can_pack(self, array: Array) -> bool:
        sharding = getattr(jax.typeof(array), "sharding", None) if is_traced(array) else None
        is_unsharded = is_on_one_device(array) or (sharding is not None and not any(sharding.spec))
        return is_unsharded and not array.weak_type

    def is_leaf_in_sync(self, leaf: Array, view: Array) -> bool:
        return True

    def is_trace_local(self, array: Array) -> bool:
        return is_traced(array)

    def call_outside_traces(self, function: Callable[[], Any]) -> Any:
        with jax.ensure_compile_time_eval():
            return function()
