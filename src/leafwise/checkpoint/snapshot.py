"""Copying the tensors for a background save, so that the caller can modify the originals."""

import os
from typing import Any, Final

import numpy as np

from ..backends.numpy.backend import NUMPY
from ..engine.tiles import split_into_tiles
from ..io import system
from ..io.safetensors_writer import Tensors

_ALIGNMENT_BYTES: Final = 64
_MAX_THREADS: Final = 8
_BYTES_PER_THREAD: Final = 1 << 24


def copy_tensors(tensors: Tensors, byte_count: int) -> Tensors:
    """Return a copy of `tensors`, whose total size is `byte_count`.

    `save` blocks during the copy, so a large copy uses huge pages and several threads.
    """
    # Import lazily: importing `ThreadPoolExecutor` fails during interpreter shutdown, and an exit
    # handler may import this module at that time.
    from concurrent.futures import ThreadPoolExecutor

    block = system.allocate_array([byte_count + _ALIGNMENT_BYTES * len(tensors)], np.dtype("uint8"))
    copies: Tensors = {}
    tile_pairs: list[list[Any]] = []
    offset = 0
    for name, (dtype_name, array) in tensors.items():
        copy = np.ndarray(array.shape, array.dtype, block, offset)
        copies[name] = (dtype_name, copy)
        offset += array.nbytes + -array.nbytes % _ALIGNMENT_BYTES
        tile_pairs += split_into_tiles(NUMPY, [copy, array])
    thread_count = min(_MAX_THREADS, os.cpu_count() or 1, 1 + byte_count // _BYTES_PER_THREAD)
    # Give each thread a contiguous range of `block`. If two threads page-fault on the same page,
    # the kernel zeroes a page for each of them.
    groups: list[list[Any]] = [[] for _ in range(thread_count)]
    offset = 0
    for tile_pair in tile_pairs:
        groups[offset * thread_count // (byte_count + 1)].append(tile_pair)
        offset += tile_pair[0].nbytes
    with ThreadPoolExecutor(thread_count) as pool:
        futures = [pool.submit(_copy_tiles, group) for group in groups[1:]]
        _copy_tiles(groups[0])
    for future in futures:
        future.result()
    return copies


def _copy_tiles(tile_pairs: list[list[Any]]) -> None:
    for copy, array in tile_pairs:
        copy[...] = array
