"""The receiving side of a transfer through shared memory.

The receiver maps each segment once. It caches the mapping while the sender may reuse the segment.
"""

import os
import sys
import threading
from typing import Any, Final

from .segment import MEMFD_NAME, NO_MESSAGE, Lease, Segment, Sweeper, is_at_mapping_limit

_UNAVAILABLE_MESSAGE: Final = (
    "the arrays in this message are unavailable: the sending process has exited or is on "
    "another machine, or the message was already received"
)


class ReceivedSegment(Segment):
    """A segment opened through `path`, which is one of the sender's descriptors in /proc."""

    def __init__(self, path: str, inode: int) -> None:
        try:  # The process ID or the descriptor number may have been reused.
            if not os.readlink(path).startswith(f"/memfd:{MEMFD_NAME}"):
                raise ConnectionError(f"{_UNAVAILABLE_MESSAGE} ({path} is not a leafwise segment)")
            descriptor = os.open(path, os.O_RDWR)
        except (FileNotFoundError, PermissionError, ProcessLookupError) as error:
            raise ConnectionError(f"{_UNAVAILABLE_MESSAGE} (cannot open {path})") from error
        try:
            if os.fstat(descriptor).st_ino != inode:
                raise ConnectionError(
                    f"{_UNAVAILABLE_MESSAGE} (expected inode {inode} at {path}, "
                    f"got {os.fstat(descriptor).st_ino})"
                )
            super().__init__(descriptor)
        finally:
            os.close(descriptor)
        self.path = path
        self.inode = inode

    def is_open_in_sender(self) -> bool:
        try:
            return os.stat(self.path).st_ino == self.inode
        except OSError:
            return False


class Receiver:
    """Opens and caches the shared-memory segments that messages refer to.

    `segments` maps an inode to its segment. A segment stays cached while an array uses it or the
    sender may reuse it.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.segments: dict[int, ReceivedSegment] = {}
        self.lock = threading.RLock()
        self.sweeper = Sweeper(self._evict_unused_segments, self.lock)

    def receive_message(self, path: str, inode: int, message_id: int, size: int) -> Any:
        with self.lock:
            segment = self.segments.get(inode) or ReceivedSegment(path, inode)
            header = segment.header
            if header.message_id != message_id:
                raise ConnectionError(
                    f"{_UNAVAILABLE_MESSAGE} (expected message_id {message_id}, "
                    f"got {header.message_id})"
                )
            # Copy the bytes if the sender still references them, for example from a cache.
            is_exclusive = header.is_sender_done and not header.is_retired
            can_keep_mapping = inode in self.segments or not is_at_mapping_limit()
            lease = Lease(segment, size, "is_receiver_done")
            header.message_id = NO_MESSAGE
            if can_keep_mapping:
                self.segments[inode] = segment
                self.sweeper.ensure_thread_started()
        return (
            lease.to_byte_array()
            if is_exclusive and can_keep_mapping
            else lease.to_byte_array().copy()
        )

    def _evict_unused_segments(self) -> bool:
        """Evict the segments that can no longer be used, and return whether any segments remain."""
        for segment in [segment for segment in self.segments.values() if not segment.is_leased()]:
            if segment.header.is_retired or not segment.is_open_in_sender():
                self._evict_segment(segment)
        return len(self.segments) > 0

    def _evict_segment(self, segment: ReceivedSegment) -> None:
        """Drop the last reference to a cached segment, which unmaps it."""
        del self.segments[segment.inode]


RECEIVER: Final = Receiver()
if sys.platform == "linux":
    os.register_at_fork(after_in_child=RECEIVER.reset)


def receive_message(path: str, inode: int, message_id: int, size: int) -> Any:
    """Return the `size` bytes of a message as a uint8 array that no other process references."""
    return RECEIVER.receive_message(path, inode, message_id, size)
