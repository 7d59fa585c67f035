"""Converts a list of numeric tuples to nested lists, so that a join can pad it like an array.

A tokenizer's `offset_mapping`, such as `[(0, 3), (4, 7)]`, is an example.
"""

from typing import Any, Final, final

from ...aliases import PyTree
from ...core.flatten import SequenceRule
from ...core.nodes import IN_MODEL
from ...engine.roles import (
    HAS_CONTAINERS,
    HAS_LISTS,
    HAS_NUMBERS,
    HAS_NUMPY_SCALARS,
    PADDED_SAMPLE_LIST_RULE,
    scan_contents,
)


def convert_tuple_list(value: Any) -> Any:
    """Return `value` as nested lists if it is a list of built-in tuples that contain numbers.

    Return any other `value` unchanged.
    """
    if type(value) is not list:
        return value
    # `scan_contents` raises for a reference cycle, so `_copy_as_lists` cannot recurse forever.
    content_flags = scan_contents(value)
    if (
        content_flags & (HAS_NUMBERS | HAS_NUMPY_SCALARS) == 0
        or content_flags & ~(HAS_NUMBERS | HAS_NUMPY_SCALARS | HAS_LISTS) != HAS_CONTAINERS
    ):
        return value
    converted = _copy_as_lists(value)
    return value if scan_contents(converted) & HAS_CONTAINERS else converted


def _copy_as_lists(items: Any) -> list[Any]:
    return [_copy_as_lists(x) if type(x) is tuple or type(x) is list else x for x in items]


@final
class _PaddedSampleRule(SequenceRule):
    """Extends `PADDED_SAMPLE_LIST_RULE` to treat a list of tuples of numbers as one leaf."""

    def is_leaf(self, sequence: Any, root: PyTree, scope: int) -> bool:
        if PADDED_SAMPLE_LIST_RULE.is_leaf(sequence, root, scope):
            return True
        return scope & IN_MODEL == 0 and convert_tuple_list(sequence) is not sequence


PADDED_SAMPLE_RULE: Final = _PaddedSampleRule()
