"""An anonymous shared-memory file that two processes map, and each process's lease on it.

The file has no name, so the kernel frees it when its last mapping is removed, even after a crash.

Every finalizer and weak reference callback in this module is a C callable. A Python callback would
run pending signal handlers, and the interpreter discards a KeyboardInterrupt raised in a callback.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, Final

import numpy as np

# This header size keeps the array data after the header aligned.
HEADER_BYTES: Final = 64
MEMFD_NAME: Final = "leafwise"
NO_MESSAGE: Final = 0
# This is a quarter of Linux's default limit on the number of memory mappings per process.
MAX_MAPPINGS: Final = 1 << 14
_SWEEP_INTERVAL_SECONDS: Final = 0.5
_MFD_CLOEXEC: Final = 1
_MAP_FIXED: Final = 0x10
_PR_GET_DUMPABLE: Final = 3

IS_SUPPORTED: Final = sys.platform == "linux" and os.path.isdir(f"/proc/{os.getpid()}/fd")
_libc: Final[Any] = ctypes.CDLL(None, use_errno=True) if IS_SUPPORTED else None
_mapped_segments: "set[weakref.ref[Segment]]" = set()
_forking_threads: set[int] = set()


class Header(ctypes.Structure):
    """The state that the sender and the receiver share.

    `message_id` identifies the message in flight, if any. A retired segment is never reused.
    """

    _fields_ = (
        ("message_id", ctypes.c_uint64),
        ("is_sender_done", ctypes.c_bool),
        ("is_receiver_done", ctypes.c_bool),
        ("is_retired", ctypes.c_bool),
    )


class Segment:
    """One mapping of a segment. It is unmapped when the last reference to it is dropped."""

    def __init__(self, descriptor: int) -> None:
        self.size = os.fstat(descriptor).st_size
        self.header = Header.from_buffer(_map_file(descriptor, self.size))
        self.address = ctypes.addressof(self.header)
        self.data_address = self.address + HEADER_BYTES
        self.lease: weakref.ref[Lease] | None = None
        _mapped_segments.add(weakref.ref(self, _mapped_segments.discard))

    def is_leased(self) -> bool:
        """Return whether an array in this process uses this mapping."""
        return self.lease is not None and self.lease() is not None


class Lease:
    """The base object of every array that views a segment.

    When the lease is deleted, the header field that `done_flag` names is set to True.
    """

    def __init__(self, segment: Segment, size: int, done_flag: str) -> None:
        self.segment = segment
        self.size = size
        # The callback assigns its argument, the weak reference, to the flag. ctypes converts that
        # object to True.
        segment.lease = weakref.ref(self, functools.partial(setattr, segment.header, done_flag))
        if _forking_threads:
            segment.header.is_retired = True

    @property
    def __array_interface__(self) -> dict[str, Any]:
        data = self.segment.data_address, False
        return {"version": 3, "data": data, "shape": (self.size,), "typestr": "|u1"}

    def to_byte_array(self) -> Any:
        return np.asarray(self)


class Sweeper:
    """Calls `sweep` periodically on a daemon thread, under `lock`, until it returns False."""

    def __init__(self, sweep: Callable[[], bool], lock: threading.RLock) -> None:
        self.sweep = sweep
        self.lock = lock
        self.is_running = False

    def ensure_thread_started(self) -> None:
        """Start the thread unless it is running. The caller must hold `lock`."""
        if not self.is_running:
            # No thread can start during interpreter shutdown, which frees the segments anyway.
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=self._run, name="leafwise segments", daemon=True).start()
                self.is_running = True

    def _run(self) -> None:
        while True:
            time.sleep(_SWEEP_INTERVAL_SECONDS)
            with self.lock:
                self.is_running = self.sweep()
                if not self.is_running:
                    return


def is_at_mapping_limit() -> bool:
    return len(_mapped_segments) >= MAX_MAPPINGS


def can_share_memory() -> bool:
    """Return whether this process can create a segment that another process can open."""
    has_memfd = IS_SUPPORTED and hasattr(_libc, "memfd_create")
    return has_memfd and _libc.prctl(_PR_GET_DUMPABLE, 0, 0, 0, 0) == 1


def create_memfd() -> int:
    """Return the descriptor of a new anonymous file. conda's Python lacks `os.memfd_create`."""
    return _check_result(_libc.memfd_create(MEMFD_NAME.encode(), _MFD_CLOEXEC))


def _map_file(descriptor: int, size: int) -> mmap.mmap:
    """Map `size` bytes of the file `descriptor`, without keeping a descriptor open.

    `mmap.mmap(descriptor)` would duplicate the descriptor, so the file is mapped over an anonymous
    mapping instead.
    """
    if sys.platform != "linux":
        raise OSError(f"shared segments require Linux, got sys.platform={sys.platform!r}")
    mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(mapping)))
    protection = mmap.PROT_READ | mmap.PROT_WRITE
    flags = mmap.MAP_SHARED | mmap.MAP_POPULATE | _MAP_FIXED
    length, offset = ctypes.c_size_t(size), ctypes.c_long(0)
    _check_result(_libc.mmap(address, length, protection, flags, descriptor, offset))
    return mapping


def _check_result(result: int) -> int:
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _retire_leased_segments() -> None:
    """Before a fork, mark every segment that an array uses as retired, so that it is not reused.

    The child inherits the arrays, and one flag in the segment header cannot track two processes.
    """
    _forking_threads.add(threading.get_ident())
    for reference in _mapped_segments.copy():
        segment = reference()
        if segment is not None and segment.is_leased():
            segment.header.is_retired = True


if sys.platform == "linux" and IS_SUPPORTED:
    _libc.mmap.restype = ctypes.c_ssize_t
    os.register_at_fork(
        before=_retire_leased_segments,
        after_in_parent=lambda: _forking_threads.discard(threading.get_ident()),
        after_in_child=_forking_threads.clear,
    )
