"""The sender's pool of segments, each of which holds one array at a time."""

import ctypes
import multiprocessing.util
import os
import sys
import threading
import time
from multiprocessing.reduction import ForkingPickler
from typing import Any, Final

from . import receiver
from .segment import (
    HEADER_BYTES,
    NO_MESSAGE,
    Lease,
    Segment,
    Sweeper,
    can_share_memory,
    create_memfd,
    is_at_mapping_limit,
)
from .sender import is_in_loader_worker

# A segment is removed from the pool after it has been unused for this many seconds.
_IDLE_TIMEOUT_SECONDS: Final = 3.0
_EXIT_TIMEOUT_SECONDS: Final = 60  # How long an exiting process waits for each message to be read.
_MAX_SEGMENTS: Final = 256


class PooledSegment(Segment):
    """A segment that keeps its descriptor open while in the pool, so that receivers can open it."""

    def __init__(self, size: int) -> None:
        descriptor = create_memfd()
        try:
            # Preallocate the pages, so that a lack of memory raises OSError instead of SIGBUS.
            if sys.platform == "linux":
                os.posix_fallocate(descriptor, 0, size)
            super().__init__(descriptor)
            self.path = f"/proc/{os.getpid()}/fd/{descriptor}"
            self.inode = os.stat(self.path).st_ino
        except BaseException:
            os.close(descriptor)
            raise
        self.descriptor: int | None = descriptor
        self.last_used = time.monotonic()
        # Start at a random message id, because the kernel may reuse the inode of an old segment.
        self.last_message_id = int.from_bytes(os.urandom(7))
        self.header.is_receiver_done = True

    def is_free(self) -> bool:
        header = self.header
        is_unused = header.is_sender_done and header.is_receiver_done
        return is_unused and header.message_id == NO_MESSAGE and not header.is_retired

    def is_in_flight(self) -> bool:
        """Return whether a message that refers to this segment has not been received yet."""
        return bool(self.header.message_id != NO_MESSAGE)

    def cancel_message(self) -> None:
        self.header.is_receiver_done = True
        self.header.message_id = NO_MESSAGE

    def close(self) -> None:
        descriptor, self.descriptor = self.descriptor, None
        if descriptor is not None:
            os.close(descriptor)


class SharedBuffer(Lease):
    """The shared memory of an array to send. It unpickles as an array of the same bytes."""

    segment: PooledSegment
    was_sent = False
    message: object = None  # Identifies the last message that included this buffer.

    def __reduce__(self) -> tuple[Any, ...]:
        """Return a reference to the segment, or a copy of its bytes if the segment cannot be sent.

        This method must not raise: a queue would drop the message, and its reader would block
        forever.
        """
        self.message = _PICKLING_STATE.segments
        return POOL.mark_buffer_in_flight(self) or reduce_copied_bytes(
            self.segment.data_address, self.size
        )

    def should_copy_view(self, view: Any) -> bool:
        """Return whether `view` should be copied instead of sending the whole buffer again.

        The result is True if an earlier message included the buffer, and `view` is smaller than
        half of the buffer.
        """
        is_in_earlier_message = (
            self.message is not None and self.message is not _PICKLING_STATE.segments
        )
        return is_in_earlier_message and bool(2 * view.nbytes < self.size)


class _PicklingState(threading.local):
    """Thread-local state that lists the segments of the message being pickled.

    The list is None while the thread is not pickling a message.
    """

    segments: list[PooledSegment] | None = None


class Pool:
    """The segments that this process has created and may reuse."""

    def __init__(self) -> None:
        self.segments: list[PooledSegment] = []
        self.reset()

    def reset(self) -> None:
        for segment in self.segments:
            segment.close()
        self.segments = []
        self.lock = threading.RLock()  # A multiprocessing queue pickles on its feeder thread.
        self.sweeper = Sweeper(self._retire_idle_segments, self.lock)
        self.waits_at_exit = False

    def acquire(self, size: int, *, is_temporary: bool = False) -> SharedBuffer | None:
        """Return a buffer of `size` bytes, or None if no segment is available.

        If `is_temporary` is false, user code receives the buffer and may keep it indefinitely.
        """
        required_size = HEADER_BYTES + size
        with self.lock:
            for segment in self.segments:
                if required_size <= segment.size <= 2 * required_size and segment.is_free():
                    break
            else:
                new_segment = self._add_segment(required_size, is_temporary=is_temporary)
                if new_segment is None:
                    return None
                segment = new_segment
            segment.header.is_sender_done = False
            segment.last_used = time.monotonic()
            return SharedBuffer(segment, size, "is_sender_done")

    def mark_buffer_in_flight(self, buffer: SharedBuffer) -> tuple[Any, ...] | None:
        """Mark `buffer` as in flight, and return its `__reduce__` value.

        Return None if the buffer was already sent, or if its segment has been removed from the
        pool.
        """
        segment = buffer.segment
        with self.lock:
            if buffer.was_sent or segment.descriptor is None:
                return None
            buffer.was_sent = True
            if _PICKLING_STATE.segments is not None:
                _PICKLING_STATE.segments.append(segment)
            segment.header.is_receiver_done = False
            segment.last_message_id += 1
            segment.header.message_id = segment.last_message_id
            return receiver.receive_message, (
                segment.path,
                segment.inode,
                segment.last_message_id,
                buffer.size,
            )

    def _add_segment(self, size: int, *, is_temporary: bool) -> PooledSegment | None:
        """Add and return a segment of at least `size` bytes, or return None on failure."""
        if sys.platform != "linux" or not can_share_memory():
            return None
        # Use at most a quarter of the descriptor limit, leaving the rest to the application.
        max_count = min(_MAX_SEGMENTS, os.sysconf("SC_OPEN_MAX") // 4)
        unleased = [segment for segment in self.segments if not segment.is_leased()]
        # Arrays that user code keeps must not use all of the process's mappings or pool segments.
        leased_count = len(self.segments) - len(unleased)
        if not is_temporary and (is_at_mapping_limit() or leased_count >= max_count * 3 // 4):
            return None
        if len(self.segments) >= max_count:
            self._retire_segments([segment for segment in unleased if not segment.is_in_flight()])
        if len(self.segments) >= max_count:
            return None
        # Round the size up, so that a slightly larger batch can reuse the segment.
        granularity = 1 << (size.bit_length() - 3)
        try:
            segment = PooledSegment(size + -size % granularity)
        except OSError:
            return None
        self.segments.append(segment)
        self.sweeper.ensure_thread_started()
        # A DataLoader discards unread batches, so its workers must not wait for receivers at exit.
        if not self.waits_at_exit and not is_in_loader_worker():
            self.waits_at_exit = True
            multiprocessing.util.Finalize(None, self._wait_for_receivers, exitpriority=-10)
        return segment

    def _retire_idle_segments(self) -> bool:
        """Remove the segments whose idle timeout has expired from the pool.

        Return whether the pool still has any segments.
        """
        now = time.monotonic()
        for segment in self.segments:
            if segment.is_in_flight():
                segment.last_used = now
        deadline = now - _IDLE_TIMEOUT_SECONDS
        self._retire_segments(
            [segment for segment in self.segments if segment.last_used < deadline]
        )
        return len(self.segments) > 0

    def _retire_segments(self, segments: list[PooledSegment]) -> None:
        """Remove segments from the pool. Each stays mapped for as long as an array uses it."""
        for segment in segments:
            segment.header.is_retired = True
            segment.close()
        self.segments = [segment for segment in self.segments if segment.descriptor is not None]

    def _wait_for_receivers(self) -> None:
        """Delay the exit of a child process until its messages are received or time out.

        multiprocessing also delays the exit of a child that has put a large message on a queue.
        """
        parent = multiprocessing.parent_process()
        for segment in self.segments:
            deadline = time.monotonic() + _EXIT_TIMEOUT_SECONDS
            while segment.is_in_flight():
                if parent is None or not parent.is_alive() or time.monotonic() > deadline:
                    return
                time.sleep(0.005)


def reduce_copied_bytes(address: int, size: int) -> tuple[Any, ...]:
    """Return a `__reduce__` value for a copy of the bytes, in a segment if one is available."""
    buffer = POOL.acquire(size, is_temporary=True)
    if buffer is not None:
        ctypes.memmove(buffer.segment.data_address, address, size)
        reduced = POOL.mark_buffer_in_flight(buffer)
        if reduced is not None:
            return reduced
    return bytearray, (bytes((ctypes.c_char * size).from_address(address)),)


def _dump_message(pickler: ForkingPickler, value: Any) -> None:
    """Call `ForkingPickler.dump`, and release the message's segments if pickling fails."""
    outer_segments = _PICKLING_STATE.segments
    segments: list[PooledSegment] = []
    _PICKLING_STATE.segments = segments
    try:
        _original_dump(pickler, value)
    except BaseException:
        for segment in segments:
            segment.cancel_message()
        raise
    finally:
        _PICKLING_STATE.segments = outer_segments
        # A traceback or `SharedBuffer.message` may still reference this list. Clear the list, so
        # that those references do not keep the segments mapped.
        segments.clear()


POOL: Final = Pool()
_PICKLING_STATE: Final = _PicklingState()
_original_dump: Final = ForkingPickler.dump
if sys.platform == "linux":
    ForkingPickler.dump = _dump_message  # type: ignore[assignment, method-assign]
    os.register_at_fork(after_in_child=POOL.reset)
