"""`prefetch_to_device`: copies batches to a device before the training loop needs them."""

import contextvars
import operator
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from ..aliases import Library, PyTree
from ..backends.registry import get_library_backend
from ..backends.transfer import PendingCopy
from ..core.flatten import flatten_tree
from ..errors import TreeError
from ..ops.convert.conversion import ConversionVisitor
from ..ops.convert.devices import PrefetchMover
from ..ops.convert.to import convert_tree
from .thread_state import ContextFactory, capture_thread_state

T = TypeVar("T")
_NO_BATCH = object()


def prefetch_to_device(
    batches: Iterable[T],
    device: Any,
    *,
    library: Library | None = None,
    size: int = 2,
    threaded: bool = False,
) -> "Prefetcher[T]":
    """Iterate over `batches` on `device`, copying later batches while the current one is in use.

    Each batch is a copy, so the source may reuse its arrays. Strings are passed through, and the
    arrays inside `Rows` are moved like any others. An exception from the source is raised after the
    batches that came before it.

    Args:
        batches: Any iterable of trees, such as a `DataLoader`, a Grain iterator or a generator.
        device: A device or its name, a JAX sharding, or a prefix tree of them. With several JAX
            processes, each batch is this process's part of a global array.
        library: The library of the results. If `device` consists of torch objects or of JAX
            objects, the default is that library. Otherwise each array keeps its library.
        size: The number of batches to read ahead.
        threaded: Whether a background thread reads `batches`, so that loading also overlaps the
            loop. By default the calling thread reads them, which keeps a seeded run reproducible.

    >>> batches = [{"x": np.full(2, step)} for step in range(2)]
    >>> list(lw.prefetch_to_device(batches, "cpu"))
    [{'x': array([0, 0])}, {'x': array([1, 1])}]
    """
    if operator.index(size) < 1:
        raise ValueError(f"size must be positive, got {size}")
    if device is None:
        raise TypeError("device must be a device, a sharding or a prefix tree of them, got None")
    if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
        raise TypeError(f"batches must be iterable, got {type(batches).__name__}")
    library_name = library or _infer_library(device)
    # This call validates the library name before any batch is read.
    ConversionVisitor(library_name, None)
    return Prefetcher(batches, device, library_name, operator.index(size), bool(threaded))


@dataclass
class _Entry:
    """One entry of the prefetch queue.

    It holds a batch that is being copied, or the exception raised while reading or copying it.
    """

    batch: PyTree = None
    pending: list[PendingCopy] = field(default_factory=list)
    error: BaseException | None = None
    was_read: bool = False  # True if the source returned a batch, even if copying the batch failed.


class _Reader:
    """Reads batches from `source`, starts their copies, and appends them to `queue`.

    The reader runs on the consumer's thread or on a background thread.
    """

    def __init__(self, source: Iterator[Any], device: Any, library: str | None, size: int) -> None:
        self.source = source
        self.device = device
        self.library = library
        self.size = size
        self.queue: deque[_Entry] = deque()
        self.last_pending: list[PendingCopy] = []
        # Holds the batch during its conversion, so that an interrupt does not lose it.
        self.unconverted: Any = _NO_BATCH
        self.is_exhausted = False
        self.condition = threading.Condition()
        self.thread: threading.Thread | None = None
        self.is_stopping = False

    def can_read(self, capacity: int) -> bool:
        has_error = len(self.queue) > 0 and self.queue[-1].error is not None
        return len(self.queue) < capacity and not has_error and not self.is_exhausted

    def wait_for_sources(self) -> None:
        for copy in self.last_pending:
            copy.wait_for_sources()
        self.last_pending = []

    def read_next_batch(self, caught: type[BaseException]) -> None:
        """Read the next batch, start its copy, and append it to `queue`.

        If this raises an exception of the class `caught`, append the exception instead.
        """
        entry, mover = _Entry(), PrefetchMover()
        try:
            self.wait_for_sources()
            if self.unconverted is _NO_BATCH:
                self.unconverted = next(self.source, _NO_BATCH)
            entry.was_read = self.unconverted is not _NO_BATCH
            if entry.was_read:
                self.last_pending = entry.pending = mover.pending
                conversion = ConversionVisitor(self.library, None)
                entry.batch = convert_tree(self.unconverted, conversion, self.device, mover, None)
        except caught as error:
            entry.error = error
            if entry.was_read and isinstance(error, TreeError):
                error.function_name = "prefetch_to_device"
        with self.condition:
            self.unconverted = _NO_BATCH
            self.is_exhausted = not entry.was_read and entry.error is None
            if not self.is_exhausted:
                self.queue.append(entry)
            self.condition.notify()

    def pop_entry(self) -> _Entry | None:
        """Return the next entry, or None at the end of the source."""
        # Read ahead before removing the first entry, so that a KeyboardInterrupt cannot lose it.
        while self.thread is None and self.can_read(self.size + 1):
            self.read_next_batch(Exception)
        with self.condition:
            self.condition.wait_for(lambda: len(self.queue) > 0 or self.is_exhausted)
            self.condition.notify()
            return self.queue.popleft() if len(self.queue) > 0 else None

    def start_thread(self) -> None:
        self.is_stopping = False
        self.thread = threading.Thread(
            target=contextvars.copy_context().run,
            args=(self._run_thread, capture_thread_state()),
            name="leafwise prefetch",
            daemon=True,  # An iterator that is never closed must not block the interpreter's exit.
        )
        self.thread.start()

    def _run_thread(self, context_factories: list[ContextFactory]) -> None:
        with ExitStack() as contexts:
            for create_context in context_factories:
                contexts.enter_context(create_context())
            while self._wait_for_queue_capacity():
                self.read_next_batch(BaseException)

    def _wait_for_queue_capacity(self) -> bool:
        """Block until the queue has room for a batch. Return False if the thread must stop."""
        with self.condition:
            self.condition.wait_for(lambda: self.is_stopping or self.can_read(self.size))
            return not self.is_stopping

    def stop_reading(self) -> None:
        thread, self.thread = self.thread, None
        with self.condition:
            self.is_stopping = True
            self.condition.notify_all()
        if thread is not None and thread is not threading.current_thread():
            thread.join()
        self.wait_for_sources()


class Prefetcher(Generic[T]):
    """The iterable that `prefetch_to_device` returns.

    Each loop over it starts a new pass over a source such as a `DataLoader`. With a one-shot
    iterator, a new loop continues with the batches that the previous loop had read ahead.

    Attributes:
        consumed_count: The number of batches of the current pass that the loop has received. The
            source has been read further, so resume from this count and not from the source's state.
    """

    def __init__(
        self, batches: Iterable[T], device: Any, library: str | None, size: int, threaded: bool
    ) -> None:
        self.consumed_count = 0
        self._batches = batches
        self._device = device
        self._library = library
        self._size = size
        self._is_threaded = threaded
        # The reader is reused by the next loop only if the source is a one-shot iterator.
        self._reader: _Reader | None = None
        self._loop_id = 0

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        # Without this method, `bool` would call `__len__`, which fails for a generator.
        return bool(self._batches)

    def __iter__(self) -> Iterator[T]:
        self._loop_id += 1
        loop_id, reader = self._loop_id, self._reader
        if reader is not None:
            reader.stop_reading()
        is_new_pass = False
        if reader is None or reader.source is not self._batches:
            reader = _Reader(iter(self._batches), self._device, self._library, self._size)
            self._reader, is_new_pass = reader, True
        if self._is_threaded:
            reader.start_thread()
        try:
            while (entry := reader.pop_entry()) is not None:
                self.consumed_count = (0 if is_new_pass else self.consumed_count) + entry.was_read
                is_new_pass = False
                yield _pop_ready_batch(entry)
                if loop_id != self._loop_id:
                    raise RuntimeError(
                        "prefetch_to_device: a newer loop has replaced this one; a Prefetcher "
                        f"supports one active iterator (this is loop {loop_id}, "
                        f"and the active loop is {self._loop_id})"
                    )
        finally:
            if loop_id == self._loop_id:
                reader.stop_reading()
                # Release the reader, which stops a DataLoader's workers. The next loop then calls
                # `iter` again. That call is needed to restart a source that resets itself in
                # `__iter__`.
                is_finished = reader.is_exhausted and len(reader.queue) == 0
                if is_finished or reader.source is not self._batches:
                    self._reader = None


def _infer_library(device: Any) -> str | None:
    """Return the name of the library that all the devices in the tree `device` belong to.

    Return None if they do not all belong to one library.
    """
    backends = {get_library_backend(leaf) for leaf in flatten_tree(device).leaves}
    backend = backends.pop() if len(backends) == 1 else None
    return None if backend is None else backend.name


def _pop_ready_batch(entry: _Entry) -> Any:
    """Return the batch of `entry`, and remove it from `entry`.

    The current device stream is made to wait for the copy of the batch.
    """
    if entry.error is not None:
        raise entry.error
    for copy in entry.pending:
        copy.order_stream_after_copy()
    batch, entry.batch = entry.batch, None
    return batch
