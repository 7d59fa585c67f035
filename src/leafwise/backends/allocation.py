"""Allocates aligned memory and requests huge pages for large result arrays."""

import ctypes
import math
import mmap
from typing import Any, Final

import numpy as np

from .aliases import NativeDType, NumpyArray

_ALIGNMENT_BYTES: Final = 64  # XLA copies host memory unless it has this alignment.
_ALIGNMENT_THRESHOLD_BYTES: Final = 4096  # Copying a smaller array is faster than aligning it.
# The allocator reuses blocks below this size. Reused memory causes no page faults.
HUGE_PAGE_THRESHOLD_BYTES: Final = 1 << 25
HAS_HUGE_PAGES: Final = hasattr(mmap, "MADV_HUGEPAGE")
_madvise: Final[Any] = ctypes.CDLL(None).madvise if HAS_HUGE_PAGES else None


def advise_huge_pages(address: int, nbytes: int) -> None:
    """Ask the kernel to back new memory with huge pages. The kernel may ignore the request.

    With the default page size, page faults dominate the cost of the first write.
    """
    offset = -address % mmap.PAGESIZE
    start, length = ctypes.c_void_p(address + offset), ctypes.c_size_t(nbytes - offset)
    _madvise(start, length, getattr(mmap, "MADV_HUGEPAGE"))  # noqa: B009


def allocate_aligned_array(shape: Any, dtype: NativeDType) -> NumpyArray:
    """Return an uninitialized NumPy array.

    A large array is aligned, so that XLA can use its memory without a copy.
    """
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < _ALIGNMENT_THRESHOLD_BYTES:
        return np.empty(shape, dtype)
    memory = np.empty(nbytes + _ALIGNMENT_BYTES, np.uint8)
    offset = -memory.ctypes.data % _ALIGNMENT_BYTES
    return memory[offset : offset + nbytes].view(dtype).reshape(shape)
