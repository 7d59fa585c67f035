"""Locking with lock files.

A lock file is removed when the lock is released. It is left behind if its holder dies.
"""

import os
import time
import weakref
from typing import Any, Final

import filelock

from .atomic import set_permission_bits, try_remove_file

_POLL_SECONDS: Final = 0.005
_open_locks: Final[Any] = weakref.WeakSet()


def try_acquire_lock(path: str, *, expiry_seconds: float) -> Any:
    """Try to lock the file `path` without blocking.

    Return the open, unbuffered lock file, or None if another thread or process holds the lock.

    If the file system does not support locks, or this user cannot open the file, an existing file
    counts as a held lock. Such a lock expires when the file is `expiry_seconds` old.
    """
    try:
        file, is_new = open(path, "x+b", 0), True  # noqa: SIM115
    except FileExistsError:
        try:
            file, is_new = open(path, "r+b", 0), False  # noqa: SIM115
        except FileNotFoundError:
            return None
        except PermissionError:
            if get_age_seconds(path) > expiry_seconds:
                os.remove(path)
            return None
    _open_locks.add(file)
    is_acquired = False
    try:
        try:
            is_locked = filelock.lock_descriptor(file.fileno(), blocking=False)
        except OSError:
            is_locked = is_new or get_age_seconds(path) > expiry_seconds
        # The previous holder may have removed the file between `open` and `lock_descriptor`.
        is_acquired = is_locked and os.path.samestat(os.fstat(file.fileno()), os.stat(path))
    except FileNotFoundError:
        pass
    finally:
        if not is_acquired:
            file.close()
    return file if is_acquired else None


def acquire_lock(path: str, *, expiry_seconds: float) -> Any:
    """Block until the lock at `path` is acquired, and return the open lock file.

    The file is made writable by all users.
    """
    while True:
        file = try_acquire_lock(path, expiry_seconds=expiry_seconds)
        if file is not None:
            set_permission_bits(path, 0o666)
            return file
        time.sleep(_POLL_SECONDS)


def release_lock(file: Any) -> None:
    if os.name == "nt":  # Windows cannot remove an open file.
        file.close()
    try:
        try_remove_file(file.name)
    finally:
        file.close()


def get_age_seconds(path: str) -> float:
    """Return the time since `path` was modified, or 0 if the file has been removed."""
    try:
        return time.time() - os.stat(path).st_mtime
    except FileNotFoundError:
        return 0.0


def _close_inherited_locks() -> None:
    """Close the lock files in a forked child, such as a DataLoader worker.

    The child would otherwise hold the locks after its parent has died.
    """
    for file in list(_open_locks):
        file.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited_locks)
