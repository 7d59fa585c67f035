"""Reading the tensors of one safetensors file into NumPy arrays, without an intermediate copy."""

import os
import stat
from typing import Any, Final, final

import numpy as np
import xxhash

from ..backends.dtypes import FLOAT4_PAIRS, DType
from ..errors import FileError
from ..paths import format_value
from . import system
from .checksums import CHUNK_BYTES, compute_checksum, parse_data_checksums, verify_header
from .header import DTYPES_BY_CODE, STORAGE_DTYPES_BY_CODE, parse_version, read_header

# The size of the read buffer, which lets one system call read several adjacent small tensors.
# A read that is larger than the buffer bypasses the buffer.
_BUFFER_BYTES: Final = 1 << 13
# JAX copies an unaligned array. Below this size, that copy is faster than an aligned allocation.
_ALIGN_THRESHOLD_BYTES: Final = 1 << 16
_TRUNCATED_MESSAGE: Final = "the file was truncated during the load"
_UNPACK_CHUNK_ELEMENTS: Final = 1 << 18
_ndarray: Final[Any] = np.ndarray
_BYTE_DTYPE: Final[Any] = np.dtype("int8")


def open_regular_file(path: str) -> Any:
    """Open `path` for reading. Check the file type first, because opening a FIFO would block."""
    mode = os.stat(path).st_mode
    if not stat.S_ISREG(mode):
        raise FileError(f"the path is not a regular file: its file mode is {stat.filemode(mode)}")
    return open(path, "rb", _BUFFER_BYTES)


def _get_fingerprint(file: Any) -> tuple[int, int]:
    """Return the size and the modification time of `file`, to detect a replaced file.

    The inode number is not used, because it is not stable on FUSE file systems.
    """
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


@final
class SafetensorsReader:
    """An open safetensors file. An instance is not thread-safe.

    After `close`, each read reopens the file, and sets `is_replaced` if the file has changed.

    The file is memory-mapped only if `use_mmap` is true, because with a mapping, a truncation or an
    I/O error causes SIGBUS. With `verify=None`, the header is always verified, and the tensor data
    is verified unless `use_mmap` is true.
    """

    def __init__(self, path: str, *, use_mmap: bool, verify: bool | None) -> None:
        self.path = path
        self.file: Any = open_regular_file(path)
        try:
            self.fingerprint = _get_fingerprint(self.file)
            entries, metadata, data_offset = read_header(self.file, self.fingerprint[0])
            version = parse_version(metadata)
            if verify is not False:
                verify_header(entries, metadata, version)
            verify_data = not use_mmap if verify is None else verify
            self.checksums = parse_data_checksums(entries, metadata, version) if verify_data else {}
        except BaseException:
            self.file.close()
            raise
        self.entries = entries
        self.metadata = metadata
        self.data_offset = data_offset
        self.version = version
        self.mappable_names = set(entries) if use_mmap else set()
        self.mapping: Any = None
        self.is_open = True
        self.is_replaced = False

    def close(self) -> None:
        self.is_open = False
        self.file.close()

    def _reopen_file(self) -> Any:
        try:
            file = open_regular_file(self.path)
            if _get_fingerprint(file) == self.fingerprint:
                return file
            file.close()
        except FileNotFoundError:
            pass
        self.is_replaced = True
        name = format_value(os.path.basename(self.path))
        raise FileError(f"the shard {name} was replaced or removed during the load; retry the load")

    def get_dtype(self, name: str) -> DType:
        code = self.entries[name]["dtype"]
        if code not in DTYPES_BY_CODE:
            raise FileError(
                f"the tensor {format_value(name)} has the unknown dtype {format_value(code)}"
            )
        return DTYPES_BY_CODE[code]

    def read_tensor(self, name: str, keep_float4_pairs: bool) -> tuple[Any, DType]:
        """Return the tensor `name` as a writable NumPy array, and the tensor's dtype.

        As in the result of `to_bits`, an extension dtype is represented by integers of equal size.
        If `keep_float4_pairs` is true, float4 data stays packed with two numbers per byte.
        """
        entry, dtype = self.entries[name], self.get_dtype(name)
        shape, (start, stop) = entry["shape"], entry["data_offsets"]
        if dtype.bits >= 8:
            return self._read_array(
                name, shape, STORAGE_DTYPES_BY_CODE[entry["dtype"]], start, stop
            ), dtype
        data = self._read_array(name, [stop - start], _BYTE_DTYPE, start, stop)
        if keep_float4_pairs and dtype.bits == 4 and shape[-1] % 2 == 0:
            return data.reshape([*shape[:-1], shape[-1] // 2]), FLOAT4_PAIRS
        return _unpack_bits(data.view("uint8"), dtype.bits).view(_BYTE_DTYPE).reshape(shape), dtype

    def _read_array(self, name: str, shape: Any, dtype: Any, start: int, stop: int) -> Any:
        expected, byte_count = self.checksums.get(name), stop - start
        actual = None
        file = self.file if self.is_open else self._reopen_file()
        try:
            array = (
                self._map_array(file, name, shape, dtype, start)
                if name in self.mappable_names
                else None
            )
            if array is None:
                is_small = byte_count < _ALIGN_THRESHOLD_BYTES
                array = _ndarray(shape, dtype) if is_small else system.allocate_array(shape, dtype)
                file.seek(self.data_offset + start)
                actual = self._read_chunks(file, array, byte_count, verify=expected is not None)
            elif expected is not None:
                actual = self._read_chunks(None, array, byte_count, verify=True)
        finally:
            if not self.is_open:
                file.close()
        if expected is not None and actual != expected:
            raise FileError(
                f"the tensor {format_value(name)} is corrupt: checksum mismatch in the "
                f"{format_value(byte_count)} bytes at data offset {format_value(start)}"
            )
        return array

    def _map_array(self, file: Any, name: str, shape: Any, dtype: Any, start: int) -> Any:
        """Return a view of the tensor in the mapped file, or None if the tensor is not aligned."""
        # Map each tensor only once, because a second view would share memory with the first.
        self.mappable_names.remove(name)
        if self.mapping is None:
            file_bytes = _get_fingerprint(file)[0]
            if file_bytes < self.fingerprint[0]:
                raise FileError(
                    f"{_TRUNCATED_MESSAGE}: expected {self.fingerprint[0]} bytes, got {file_bytes}"
                )
            self.mapping = system.map_file(file, self.fingerprint[0])
        array = _ndarray(shape, dtype, self.mapping, self.data_offset + start)
        return array if array.flags.aligned else None

    def _read_chunks(self, file: Any, array: Any, byte_count: int, *, verify: bool) -> Any:
        """Read `byte_count` bytes from `file` into `array`, one chunk at a time.

        If `file` is None, `array` already holds the data and nothing is read. If `self.verify` is
        true, return the concatenated checksums of the chunks of `array`.
        """
        if 0 < byte_count <= CHUNK_BYTES:
            _read_exact_bytes(file, array, byte_count)
            return compute_checksum(array) if verify else None
        data = array.reshape(-1).view(_BYTE_DTYPE)
        whole_hash = xxhash.xxh3_64() if verify and self.version == 2 else None
        checksums: list[str] = []
        # Hash each chunk right after reading it, while the chunk is still in the CPU cache.
        for offset in range(0, byte_count, CHUNK_BYTES):
            chunk = data[offset : offset + CHUNK_BYTES]
            _read_exact_bytes(file, chunk, len(chunk))
            if whole_hash is not None:
                whole_hash.update(chunk)
            elif verify:
                checksums.append(compute_checksum(chunk))
        return "".join(checksums) if whole_hash is None else whole_hash.hexdigest()


def _read_exact_bytes(file: Any, target: Any, byte_count: int) -> None:
    if file is not None and file.readinto(target) != byte_count:
        raise FileError(
            f"{_TRUNCATED_MESSAGE}: a read of {format_value(byte_count)} bytes reached end of file"
        )


def _unpack_bits(data: Any, bits: int) -> Any:
    """Unpack `data` into an array with one byte for each number.

    In `data`, each number occupies `bits` bits, in little-endian bit order.
    """
    codes = np.empty(len(data) * 8 // bits, "uint8")
    for start in range(0, len(codes), _UNPACK_CHUNK_ELEMENTS):
        part = data[start * bits // 8 : (start + _UNPACK_CHUNK_ELEMENTS) * bits // 8]
        bit_rows = np.unpackbits(part, None, None, "little").reshape(-1, bits)
        codes[start : start + _UNPACK_CHUNK_ELEMENTS] = np.packbits(bit_rows, 1, "little")[:, 0]
    return codes
