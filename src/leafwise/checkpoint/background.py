"""Background saves for `save(wait=False)`: ordering, memory limits and error reporting."""

import atexit
import concurrent.futures
import ctypes
import logging
import multiprocessing.util
import os
import sys
import threading
from collections import OrderedDict, deque
from collections.abc import Callable
from concurrent.futures import Future

from ..io.safetensors_writer import Tensors
from .snapshot import copy_tensors

_LOG = logging.getLogger("leafwise")
_MAX_THREADS = 4
# Each pending save holds a copy of its arrays. Without these limits, a loop that calls `save`
# faster than the disk can write would exhaust memory.
_MAX_PENDING_COUNT = 2
_MAX_PENDING_BYTES = 1 << 30

WriteFunction = Callable[[Tensors], None]


class SaveFuture(Future[None]):
    """A future that records whether the user has retrieved its outcome."""

    def __init__(self, directory: str, byte_count: int) -> None:
        super().__init__()
        self.directory = directory
        self.byte_count = byte_count
        self.is_retrieved = False
        self.set_running_or_notify_cancel()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = self.wait_until_done(timeout)
        self.is_retrieved = True
        return error

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def wait_until_done(self, timeout: float | None = None) -> BaseException | None:
        """Wait for the save to finish, and return its exception or None.

        Unlike `exception`, this method does not mark the outcome as retrieved by the user.
        """
        if not self.done():
            _SCHEDULER.replace_blocked_worker()
        return super().exception(timeout)


class _Scheduler:
    """Schedules background saves on worker threads.

    Saves into the same directory run in order, and saves into different directories run in
    parallel. Every scheduling operation takes constant time. A worker exits when no save is ready.
    Workers are not daemon threads, so Python joins them before it exits.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock = threading.Lock()
        self.pending: OrderedDict[SaveFuture, tuple[WriteFunction, Tensors, str]] = OrderedDict()
        self.pending_bytes = 0
        # One queue per directory. The first save in each queue is running, or is in `ready`.
        self.queues: dict[str, deque[SaveFuture]] = {}
        self.ready: deque[SaveFuture] = deque()
        self.workers: set[threading.Thread] = set()
        self.failures: list[SaveFuture] = []
        self.has_exit_finalizer = False

    def submit(self, future: SaveFuture, write: WriteFunction, tensors: Tensors, path: str) -> None:
        # This callback is added first, so it runs before the user's callbacks.
        future.add_done_callback(lambda _: self._remove_finished_save(future))
        with self.lock:
            if future.directory not in self.queues:
                if len(self.workers) < _MAX_THREADS:
                    self._start_worker()
                self.queues[future.directory] = deque()
                self.ready.append(future)
            self.queues[future.directory].append(future)
            self.pending[future] = (write, tensors, path)
            self.pending_bytes += future.byte_count
            if not self.has_exit_finalizer and multiprocessing.parent_process() is not None:
                self.has_exit_finalizer = True
                multiprocessing.util.Finalize(
                    None, _exit_child_on_unretrieved_failure, exitpriority=-100
                )

    def replace_blocked_worker(self) -> None:
        """Start another worker if the calling thread is a worker that is about to block.

        A done callback runs in a worker, and may wait for a save that is queued behind that worker.
        """
        with self.lock:
            if self.ready and threading.current_thread() in self.workers:
                self._start_worker()

    def _start_worker(self) -> None:
        worker = threading.Thread(target=self._run_worker, name="leafwise.save", daemon=False)
        worker.start()
        self.workers.add(worker)

    def _run_worker(self) -> None:
        while True:
            with self.lock:
                if not self.ready:
                    self.workers.discard(threading.current_thread())
                    return
                future = self.ready.popleft()
                job = self.pending[future]
            try:
                self._run_save(future, *job)
            except BaseException as error:
                # A callback may call `sys.exit()`, but the queued saves still need this worker.
                _LOG.error("a done callback of the save to %s raised %r", job[2], error)

    def _run_save(
        self, future: SaveFuture, write: WriteFunction, tensors: Tensors, path: str
    ) -> None:
        try:
            write(tensors)
        except BaseException as error:
            tensors.clear()  # The traceback would otherwise keep the copied arrays alive.
            _LOG.error("the save to %s failed: %r", path, error)
            with self.lock:
                self.failures.append(future)
            future.set_exception(error)
        else:
            future.set_result(None)
            tensors.clear()

    def _remove_finished_save(self, future: SaveFuture) -> None:
        with self.lock:
            del self.pending[future]
            self.pending_bytes -= future.byte_count
            queue = self.queues[future.directory]
            queue.popleft()
            if queue:
                self.ready.append(queue[0])
            else:
                del self.queues[future.directory]

    def wait_for_directory_saves(self, directory: str) -> None:
        with self.lock:
            queue = self.queues.get(directory)
            last = queue[-1] if queue else None
        if last is not None:
            last.wait_until_done()

    def wait_until_within_limits(self, max_count: int, max_bytes: int) -> None:
        """Block while the pending saves exceed both limits.

        Return once fewer than `max_count` saves are pending, or once the total size of the pending
        saves is at most `max_bytes`.
        """
        while True:
            with self.lock:
                if len(self.pending) < max_count or self.pending_bytes <= max_bytes:
                    return
                oldest = next(iter(self.pending))
            oldest.wait_until_done()

    def pop_unretrieved_errors(self, latest: Future[None] | None = None) -> list[BaseException]:
        """Remove from `self.failures` and return the errors that the user has not retrieved.

        Skip the future `latest`, which stays in `self.failures`.
        """
        with self.lock:
            failures, self.failures = self.failures, []
            finished: list[SaveFuture] = []
            for future in failures:
                (finished if future.done() and future is not latest else self.failures).append(
                    future
                )
        errors = [future.wait_until_done() for future in finished if not future.is_retrieved]
        return [error for error in errors if error is not None]


_SCHEDULER = _Scheduler()


def wait_for_saves(directory: str) -> None:
    """Wait until this process's background saves into `directory` have finished."""
    if _SCHEDULER.pending:
        _SCHEDULER.wait_for_directory_saves(os.path.realpath(directory))


def raise_unretrieved_error(latest: Future[None] | None) -> None:
    """Raise the first error of a background save that the user has not retrieved.

    The future `latest` is skipped, because `save` has not yet returned it to the user.
    """
    errors = _SCHEDULER.pop_unretrieved_errors(latest)
    if errors:
        errors[0].add_note("leafwise: this error is from an earlier save with wait=False")
        raise errors[0]


def start_save(write: WriteFunction, tensors: Tensors, directory: str, path: str) -> Future[None]:
    """Copy `tensors`, and call `write` with the copy in a background thread.

    The call starts after all earlier saves into `directory` have finished.
    """
    # Write synchronously if a thread could not finish: Python does not join a thread that starts
    # during shutdown, and a daemon process is killed when its parent exits.
    if not threading.main_thread().is_alive() or multiprocessing.current_process().daemon:
        wait_for_saves(directory)
        write(tensors)
        done: Future[None] = Future()
        done.set_result(None)
        return done
    _SCHEDULER.wait_until_within_limits(_MAX_PENDING_COUNT, _MAX_PENDING_BYTES)
    byte_count = sum(array.nbytes for _, array in tensors.values())
    future = SaveFuture(os.path.realpath(directory), byte_count)
    _SCHEDULER.submit(future, write, copy_tensors(tensors, byte_count), path)
    return future


def _log_unretrieved_failures() -> bool:
    errors = _SCHEDULER.pop_unretrieved_errors()
    for error in errors:
        _LOG.error(
            "a save with wait=False failed, and its error was never retrieved", exc_info=error
        )
    return len(errors) > 0


def _exit_with_failure() -> None:
    sys.stdout.flush()
    os._exit(1)


def _exit_child_on_unretrieved_failure() -> None:
    """Exit a multiprocessing child with status 1 if a save failed and its error was not retrieved.

    A multiprocessing child may not run exit handlers, so the child cannot rely on
    `_set_exit_status_on_failure`.
    """
    with _SCHEDULER.lock:
        pending = list(_SCHEDULER.pending)
    concurrent.futures.wait(pending)
    if _log_unretrieved_failures():
        _exit_with_failure()


def _set_exit_status_on_failure() -> None:
    """Set the exit status to 1 if a save failed and its error was not retrieved.

    A job that lost its last checkpoint must not report success.
    """
    if _SCHEDULER.has_exit_finalizer or not _log_unretrieved_failures():
        return
    if os.name != "posix":
        _exit_with_failure()
    # A Python exit handler cannot set the exit status, so register a C exit handler, which runs
    # after Python's cleanup.
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


atexit.register(_set_exit_status_on_failure)
if hasattr(os, "register_at_fork"):  # A forked child does not inherit the worker threads.
    os.register_at_fork(after_in_child=_SCHEDULER.reset)
