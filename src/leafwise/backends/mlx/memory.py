"""Aliasing of MLX arrays.

A write rebinds one `mx.array` object to new data, so two arrays alias only if they are the same
object.
"""

from typing import Any, final

from ...aliases import Array
from ..memory import Memory, Span


@final
class MlxMemory(Memory):
    def can_write_directly(self, targets: list[Array], sources: list[Any]) -> bool:
        target_ids = {id(target) for target in targets}
        if len(target_ids) < len(targets):
            return False
        return not any(id(source) in target_ids for source in sources)

    def get_span(self, array: Array) -> Span:
        return id(array), id(array) + 1
