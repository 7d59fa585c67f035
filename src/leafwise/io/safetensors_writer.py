"""Writing one safetensors file in chunks, so that no large tensor is copied in full."""

from typing import Any, Final, final

import numpy as np

from ..backends.dtypes import FLOAT4_PAIRS, get_dtype_by_name
from ..backends.numpy.backend import NUMPY
from ..engine.tiles import compute_tile_keys
from ..errors import LeafError
from . import system
from .checksums import (
    CHECKSUM_DIGITS,
    CHUNK_BYTES,
    DATA_CHECKSUMS_KEY,
    HEADER_CHECKSUM_KEY,
    compute_checksum,
    compute_header_checksum,
    count_chunks,
)
from .header import FORMAT_VERSION, MAX_HEADER_BYTES, SAFETENSORS_CODES, count_bits, to_compact_json

# Maps a tensor name to the name of its dtype and the NumPy array that `to_bits` returned.
Tensors = dict[str, tuple[str, Any]]

_WRITEBACK_BYTES: Final = 1 << 23
_PACK_CHUNK_ELEMENTS: Final = 1 << 18
_CHECKSUMS_OFFSET: Final = 8 + len('{"__metadata__":{"":"') + len(DATA_CHECKSUMS_KEY)


def write_tensors(tensors: Tensors, metadata: dict[str, str], file: Any) -> None:
    # Sort by decreasing item size, so that every tensor is aligned without padding.
    names = sorted(tensors, key=lambda name: -tensors[name][1].itemsize)
    header, data_bytes = _build_header(names, tensors, metadata)
    if data_bytes >= _WRITEBACK_BYTES:
        system.preallocate_file(file, len(header) + data_bytes)
    file.write(header)
    writer = _ChunkWriter(file)
    checksums = {name: writer.write_tensor(tensors[name][0], tensors[name][1]) for name in names}
    file.seek(_CHECKSUMS_OFFSET)
    file.write("".join([checksums[name] for name in sorted(names)]).encode())


def _build_header(
    names: list[str], tensors: Tensors, extra_metadata: dict[str, str]
) -> tuple[bytes, int]:
    """Return the header and the size of the tensor data in bytes.

    The header has zeros as placeholders for the data checksums. `write_tensors` overwrites the
    zeros after it has written the data.
    """
    entries: dict[str, Any] = {}
    start = chunk_count = 0
    for name in names:
        dtype_name, array = tensors[name]
        shape, stop = array.shape, start + count_stored_bytes(dtype_name, array)
        if dtype_name == FLOAT4_PAIRS.name:
            shape = (*shape[:-1], 2 * shape[-1])
        entries[name] = {
            "dtype": SAFETENSORS_CODES[dtype_name],
            "shape": shape,
            "data_offsets": [start, stop],
        }
        chunk_count += count_chunks(stop - start)
        start = stop
    metadata = {
        DATA_CHECKSUMS_KEY: "0" * (CHECKSUM_DIGITS * chunk_count),
        "leafwise.version": str(FORMAT_VERSION),
        **extra_metadata,
    }
    metadata[HEADER_CHECKSUM_KEY] = compute_header_checksum(entries, metadata)
    text = to_compact_json({"__metadata__": metadata, **entries}).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise LeafError(
            f"the header would exceed the safetensors limit of 100 MB: it needs {len(text)} bytes "
            f"for {len(names)} tensors; pass a lower max_shard_size"
        )
    return len(text).to_bytes(8, "little") + text, start


def count_stored_bytes(dtype_name: str, array: Any) -> int:
    return count_bits(get_dtype_by_name(dtype_name), array.shape) // 8


@final
class _ChunkWriter:
    """Writes tensors to `file` in chunks, and computes the checksum of each chunk.

    Each chunk is copied first, because another thread may modify the array during the write.
    """

    def __init__(self, file: Any) -> None:
        self.file = file
        self.buffer: Any = np.empty(CHUNK_BYTES, "uint8")
        self.dirty_bytes = 0

    def write_tensor(self, dtype_name: str, array: Any) -> str:
        """Write the bytes of `array`, and return the concatenated checksums of its chunks."""
        parts = iterate_contiguous_parts(dtype_name, array)
        # For a small tensor, one copy is faster than creating the views in the loop below.
        if 0 < array.nbytes <= CHUNK_BYTES // 16:
            return self._write_chunk(b"".join(parts))
        checksums: list[str] = []
        buffered_bytes = 0
        for part in parts:
            data = part.reshape(-1).view("uint8")
            while len(data) > 0:
                byte_count = min(len(data), CHUNK_BYTES - buffered_bytes)
                self.buffer[buffered_bytes : buffered_bytes + byte_count] = data[:byte_count]
                data = data[byte_count:]
                buffered_bytes = (buffered_bytes + byte_count) % CHUNK_BYTES
                if buffered_bytes == 0:
                    checksums.append(self._write_chunk(self.buffer))
        if buffered_bytes > 0:
            checksums.append(self._write_chunk(self.buffer[:buffered_bytes]))
        return "".join(checksums)

    def _write_chunk(self, chunk: Any) -> str:
        checksum: str = compute_checksum(chunk)
        self.file.write(chunk)
        self.dirty_bytes += len(chunk)
        if self.dirty_bytes >= _WRITEBACK_BYTES:
            system.start_writeback(self.file, self.dirty_bytes)
            self.dirty_bytes = 0
        return checksum


def iterate_contiguous_parts(dtype_name: str, array: Any) -> Any:
    """Return the bytes to write for `array`, as an iterable of contiguous arrays.

    A strided or big-endian array is copied in small blocks instead of all at once.
    """
    bits = get_dtype_by_name(dtype_name).bits
    if bits < 8:
        return _pack_bits(array.flat, array.size, bits)
    if not array.flags.c_contiguous or array.dtype.str[0] == ">":
        return map(  # noqa: C417
            lambda key: to_contiguous_little_endian(array[(*key, ...)]),
            compute_tile_keys(NUMPY, array),
        )
    return [array]


def _pack_bits(codes: Any, element_count: int, bits: int) -> Any:
    """Yield `codes` packed into `bits` bits per number, in little-endian bit order."""
    for start in range(0, element_count, _PACK_CHUNK_ELEMENTS):
        code_bytes = codes[start : start + _PACK_CHUNK_ELEMENTS].view("uint8")[:, None]
        yield np.packbits(np.unpackbits(code_bytes, 1, bits, "little"), None, "little")


def to_contiguous_little_endian(array: Any) -> Any:
    """Return `array` in C order and little-endian byte order, copying only if necessary."""
    is_swapped = array.dtype.str[0] == ">"
    return array.astype(
        array.dtype.newbyteorder("<") if is_swapped else array.dtype, "C", copy=False
    )
