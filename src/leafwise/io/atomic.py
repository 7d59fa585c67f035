"""Durable file and directory operations, from which an atomic save is built."""

import errno
import os
import stat
from collections.abc import Callable
from functools import partial
from typing import BinaryIO, Final

from .system import sync_file

_BUFFER_BYTES: Final = 1 << 18
_IO_ERRORS: Final = (errno.EIO, errno.ENOSPC)


def write_new_file(path: str, write: Callable[[BinaryIO], object], mode: int | None) -> None:
    """Create the file `path`, call `write(file)`, and sync the file to disk.

    If `mode` is None, the umask determines the permissions.
    """
    # Create the file with `mode`, so that its permissions are never wider than `mode`.
    opener = partial(os.open, mode=0o666 if mode is None else mode)
    with open(path, "xb", _BUFFER_BYTES, opener=opener) as file:
        write(file)
        file.flush()
        sync_file(file.fileno())
    if mode is not None:
        set_permission_bits(path, mode)  # The umask may have removed permission bits.


def get_permission_bits(path: str) -> int | None:
    """Return the permission bits of the file `path`, or None if the file does not exist."""
    if not os.path.exists(path):
        return None
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:  # A concurrent save has removed the file.
        return None
    if not stat.S_ISREG(mode):
        raise FileExistsError(
            errno.EEXIST, "cannot replace a path that is not a regular file", path
        )
    return stat.S_IMODE(mode)


def set_permission_bits(path: str, mode: int) -> None:
    _run_optional_system_call(partial(os.chmod, path, mode))


def make_directory(path: str) -> None:
    """Create the directory `path` and its missing parents, and sync each new entry to disk."""
    if not os.path.isdir(path):
        make_directory(os.path.dirname(path))
        os.makedirs(path, exist_ok=True)
        sync_directory(os.path.dirname(path))


def sync_directory(path: str) -> None:
    _run_optional_system_call(partial(_sync_path, path))


def _sync_path(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync_file(descriptor)
    finally:
        os.close(descriptor)


def _run_optional_system_call(call: Callable[[], object]) -> None:
    """Run `call`, and ignore every OSError except EIO (I/O error) and ENOSPC (disk full).

    Windows and many network file systems cannot set permissions or sync a directory.
    """
    try:
        call()
    except OSError as error:
        if error.errno in _IO_ERRORS:
            raise


def try_remove_file(path: str) -> None:
    """Remove the unused file `path`. Ignore errors, because a leftover file is harmless."""
    try:
        os.remove(path)
    except OSError:
        pass
