"""Implements indexing for `Tree` and `Packed`, and detects row swaps that would lose data.

Shuffle functions swap rows with `t[i], t[j] = t[j], t[i]`. A row is a view, so the first assignment
overwrites the data that the second assignment reads. To detect this, each thread logs its most
recent row reads with weak references, and each write searches that log for the assigned row.
"""

import threading
import weakref
from collections import deque
from typing import Any, Final, final

from ...aliases import PyTree
from ...core.traced import TRACED
from ...engine.leaves import collect_leaves
from ...packed.state import PackedState, replace_state
from ..convert.create import copy
from .getitem import apply_index, is_common_index
from .keys import Key
from .setitem import setitem

_MAX_LOGGED_READS: Final = 8
_THREAD_STATE: Final[Any] = threading.local()
_weak_ref: Final[Any] = weakref.ref
_SWAP_HINT: Final = (
    "to swap rows, write tree[[i, j]] = tree[[j, i]]; to shuffle them, write "
    "tree[rng.permutation(tree.batch_size())]; to keep the values of a row, use lw.copy(row)"
)


@final
class _LoggedRead:
    """A record of `row = tree[items]`.

    `is_overwritten` becomes true when another row of `tree` is assigned to `tree[items]`.
    """

    def __init__(self, tree: PyTree, items: tuple[Any, ...], row: PyTree) -> None:
        self.get_tree = _weak_ref(tree)
        self.items = items
        self.get_row = _weak_ref(row)
        self.is_overwritten = False


def _get_read_log() -> Any:
    log = getattr(_THREAD_STATE, "log", None)
    if log is None:
        log = _THREAD_STATE.log = deque(maxlen=_MAX_LOGGED_READS)
    return log


def read_rows(tree: PyTree, index: Any) -> PyTree:
    """Return `tree[index]` for a `Tree` or a `Packed`, and log the read if it may return a view."""
    key = Key(index) if is_common_index(index) else None
    row = apply_index(tree, index, key, static=None, aligned=True)
    if key is not None and key.is_basic and not TRACED:
        _get_read_log().append(_LoggedRead(tree, key.items, row))
    return row


def write_rows(tree: PyTree, index: Any, value: Any) -> None:
    """Perform `tree[index] = value` for a `Tree` or a `Packed`."""
    source = None if TRACED or type(value) is not type(tree) else _find_logged_read(tree, value)
    overwritten_reads = [] if source is None else _prepare_row_assignment(tree, index, source)
    setitem(tree, index, value, None, aligned=True)
    for read in overwritten_reads:
        read.is_overwritten = True


def _find_logged_read(tree: PyTree, row: PyTree) -> _LoggedRead | None:
    for entry in _get_read_log():
        read: _LoggedRead = entry
        if read.get_row() is row and read.get_tree() is tree:
            return read
    return None


def _prepare_row_assignment(tree: PyTree, index: Any, source: _LoggedRead) -> list[_LoggedRead]:
    """Validate `tree[index] = source.get_row()`, and return the logged reads of `tree[index]`.

    The assignment overwrites the rows that those reads returned. If the assignment is the first
    half of a swap, a `Tree` raises ValueError, and a `Packed` copies the row that was read from
    `tree[index]`, so that the second half assigns the original values.
    """
    if source.is_overwritten and _has_views(source.get_row()):
        raise ValueError(
            "the value is a view of a row that was overwritten after it was read (at index "
            f"{_format_index(source.items)}), so the row's original values are lost; {_SWAP_HINT}"
        )
    key = Key(index) if is_common_index(index) else None
    if key is None or not key.is_basic:
        return []
    reads: list[_LoggedRead] = [read for read in _get_read_log() if read.get_tree() is tree]
    target_reads = [read for read in reads if read is not source and read.items == key.items]
    is_swap = reads[-1] in target_reads and not source.is_overwritten
    target_row = reads[-1].get_row() if is_swap else None
    if target_row is not None:
        if not isinstance(target_row, PackedState):
            raise ValueError(
                f"a Tree cannot swap rows by assignment (indices {_format_index(key.items)} and "
                f"{_format_index(source.items)}): its rows are views, so one row would be lost. "
                "Shuffle functions also read len(tree) as the row count, but len(tree) is the "
                f"number of keys; {_SWAP_HINT}"
            )
        replace_state(target_row, copy(target_row, None))
        # `target_row` now has its own copy of the data, so the write does not overwrite it.
        _get_read_log().remove(target_reads.pop())
    return target_reads if source.items != key.items else []


def _format_index(items: tuple[Any, ...]) -> str:
    """Format the `items` of a basic index, which contains no arrays, for an error message."""
    return repr(items[0] if len(items) == 1 else items)


def _has_views(row: PyTree) -> bool:
    leaves = collect_leaves(row)
    return any(
        backend is not None and backend.has_views and backend.memory.is_mutable(leaf)
        for backend, leaf in zip(leaves.backends, leaves.values, strict=True)
    )
