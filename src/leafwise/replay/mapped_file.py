"""The open descriptors of a buffer file: the writer's lock, writes, and a read-only mapping.

Rows are read through the mapping, but written with system calls. On a full disk, a store into a
mapping would kill the process instead of raising an error.
"""

import errno
import io
import mmap
import os
import sys
from typing import Any, Final, final

from ..core.lifetime import keep_alive
from ..errors import FileError
from ..io.atomic import sync_directory
from ..io.system import sync_file

_SEEK_END: Final[Any] = os.SEEK_END


@final
class MappedFile:
    """A memory-mapped file. `writer` is None in read-only mode.

    `writer`, `reader` and `mapping` are all None after `close`.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self.writer: Any = None
        self.reader: Any = None
        self.mapping: Any = None
        self.mapped_bytes = 0
        self.is_new = False  # True from the creation of the file until its first sync.

    def open(self, mode: str) -> None:
        """Open the file. `mode` is "x" to create it, "r+" to write, or "r" to read."""
        if mode != "r":
            writer = io.FileIO(self.path, mode)
            self.is_new = mode == "x"
            try:
                self._acquire_file_lock(writer.fileno())
            except BaseException:
                writer.close()
                raise
            self.writer = writer
        # Map a separate descriptor: a mapping of `writer` would hold the lock after `close`.
        self.reader = io.FileIO(self.path)

    def _acquire_file_lock(self, descriptor: int) -> None:
        # Import here, because the import is slow and readers do not need a file lock.
        import filelock

        try:
            is_locked = filelock.lock_descriptor(descriptor, blocking=False)
        except OSError as error:
            message = (
                f"cannot lock the file ({error.strerror}); "
                "a Buffer's writer needs a file system that supports file locks"
            )
            raise OSError(error.errno, message, self.path) from error
        if not is_locked:
            raise BlockingIOError(errno.EAGAIN, "the buffer file already has a writer", self.path)

    def remap(self) -> None:
        """Map the whole file at its current size."""
        if self.reader.seek(0, _SEEK_END) == 0:
            raise FileError("the file is empty")
        previous_mapping = self.mapping
        self.mapping = mmap.mmap(self.reader.fileno(), 0, access=mmap.ACCESS_READ)
        self.mapped_bytes = len(self.mapping)
        keep_alive(previous_mapping)

    def check_open(self) -> None:
        if self.reader is None:
            raise ValueError(f"the Buffer is closed; use Buffer.open({self.path!r}) to reopen it")

    def check_size(self) -> None:
        """Raise FileError if the file has shrunk.

        Reading the mapping past the end of the file raises SIGBUS, and a write past the end would
        turn the lost rows into zeros.
        """
        self.check_open()
        file_bytes: int = self.reader.seek(0, _SEEK_END)
        if file_bytes < self.mapped_bytes:
            raise FileError(
                f"{self.path} was truncated from {self.mapped_bytes} to {file_bytes} bytes while "
                "it was open; restore the file and open it again"
            )

    def write(self, offset: int, data: Any) -> None:
        try:
            written_bytes = self._write_bytes_once(offset, data)
            while written_bytes < len(data):
                written_bytes += self._write_bytes_once(
                    offset + written_bytes, data[written_bytes:]
                )
        except OSError as error:  # Add the path, which the original error lacks.
            raise OSError(error.errno, error.strerror, self.path) from None

    def _write_bytes_once(self, offset: int, data: Any) -> int:
        if sys.platform == "win32":
            self.writer.seek(offset)
            return int(self.writer.write(data))
        return os.pwrite(self.writer.fileno(), data, offset)

    def sync(self) -> None:
        sync_file(self.writer.fileno())
        if self.is_new:
            sync_directory(os.path.dirname(self.path))
            self.is_new = False

    def close(self) -> None:
        try:
            if self.writer is not None:
                import filelock

                # Unlock explicitly, because a newly forked child may still share the descriptor.
                filelock.unlock_descriptor(self.writer.fileno())
        finally:
            self.close_writer()
            reader, mapping = self.reader, self.mapping
            self.reader = self.mapping = None
            keep_alive(mapping)
            if reader is not None:
                reader.close()

    def close_writer(self) -> None:
        """Close the writer's descriptor without unlocking the file, as a forked child must."""
        writer, self.writer = self.writer, None
        if writer is not None:
            writer.close()
