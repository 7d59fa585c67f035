"""System calls that differ between platforms: durable writes, I/O hints and memory maps."""

import ctypes
import errno
import importlib
import math
import mmap
import os
import sys
from typing import Any, Final

import numpy as np

from ..backends import allocation

_HUGE_PAGE_BYTES: Final = 1 << 21
_IS_LINUX: Final[bool] = sys.platform == "linux"
# Without MAP_NORESERVE, Linux rejects a private mapping that is larger than physical memory.
_MAP_NORESERVE: Final = 0x4000 if _IS_LINUX else 0
_fcntl: Final[Any] = importlib.import_module("fcntl") if os.name == "posix" else None
_libc: Final[Any] = ctypes.CDLL(None, use_errno=True) if os.name == "posix" else None
_MAP_FIXED: Final = 0x10  # The value is the same on Linux, macOS and the BSDs.
if _libc is not None:
    _libc.mmap.restype = ctypes.c_void_p


def sync_file(descriptor: int) -> None:
    """Flush an open file or directory to stable storage, so that it survives a power loss.

    On macOS, `fsync` leaves the data in the drive's cache, so this function uses `F_FULLFSYNC`.
    """
    if hasattr(_fcntl, "F_FULLFSYNC"):
        try:
            _fcntl.fcntl(descriptor, _fcntl.F_FULLFSYNC)
            return
        except OSError as error:  # SMB and some FUSE file systems implement only `fsync`.
            if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):
                raise
    os.fsync(descriptor)


def get_descriptor_limit() -> int:
    """Return the maximum number of files that the process may have open."""
    sysconf = getattr(os, "sysconf", None)
    limit: int = -1 if sysconf is None else sysconf("SC_OPEN_MAX")
    # On Windows, the C runtime sets this limit.
    return limit if limit > 0 else 8192


def preallocate_file(file: Any, byte_count: int) -> None:
    """Allocate `byte_count` bytes of disk space, so that writes do not allocate each block."""
    if _IS_LINUX:
        # Avoid `os.posix_fallocate`: if the file system cannot reserve space, that function writes
        # to every block, so the file would be written twice.
        _libc.fallocate(file.fileno(), 0, ctypes.c_int64(0), ctypes.c_int64(byte_count))


def start_writeback(file: Any, byte_count: int) -> None:
    """Start flushing the last `byte_count` bytes that were written to `file`.

    Starting early reduces the duration of the final `fsync`.
    """
    if _IS_LINUX:
        os_module: Any = os
        try:
            os_module.posix_fadvise(
                file.fileno(), file.tell() - byte_count, byte_count, os_module.POSIX_FADV_DONTNEED
            )
        except OSError:
            pass


def allocate_array(shape: Any, dtype: Any) -> Any:
    """Return an uninitialized NumPy array. A large array is aligned to a huge page.

    With normal pages, the page faults take longer than reading the data from the file.
    """
    byte_count = math.prod(shape) * dtype.itemsize
    if byte_count < _HUGE_PAGE_BYTES or not allocation.HAS_HUGE_PAGES:
        return allocation.allocate_aligned_array(shape, dtype)
    memory = np.frombuffer(_map_anonymous_memory(byte_count + _HUGE_PAGE_BYTES, 0), "uint8")
    start = -memory.ctypes.data % _HUGE_PAGE_BYTES
    allocation.advise_huge_pages(memory.ctypes.data + start, byte_count)
    return memory[start : start + byte_count].view(dtype).reshape(shape)


def map_file(file: Any, byte_count: int) -> Any:
    """Return a copy-on-write mapping of the first `byte_count` bytes of `file`.

    The mapping does not keep a file descriptor open.
    """
    if sys.platform == "win32":
        return mmap.mmap(file.fileno(), byte_count, access=mmap.ACCESS_COPY)
    else:  # noqa: RET505  # mypy skips only an explicit branch for another platform.
        # Before Python 3.13, `mmap.mmap` keeps a duplicate descriptor open while the arrays exist.
        # To avoid that, map the file over an anonymous mapping, whose destructor unmaps the file.
        mapping = _map_anonymous_memory(byte_count, _MAP_NORESERVE)
        address = np.frombuffer(mapping, "uint8").ctypes.data
        result = _libc.mmap(
            ctypes.c_void_p(address),
            ctypes.c_size_t(byte_count),
            mmap.PROT_READ | mmap.PROT_WRITE,
            mmap.MAP_PRIVATE | _MAP_FIXED | _MAP_NORESERVE,
            file.fileno(),
            ctypes.c_long(0),
        )
        if result != address:
            error_code = ctypes.get_errno()
            raise OSError(error_code, os.strerror(error_code), file.name)
        return mapping


def _map_anonymous_memory(byte_count: int, flags: int) -> Any:
    options: dict[str, Any] = {"flags": getattr(mmap, "MAP_PRIVATE") | flags}  # noqa: B009
    return mmap.mmap(-1, byte_count, **options)
