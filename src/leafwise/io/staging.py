"""Managing the temporary files of a save, and detecting the files that a dead process left.

The files are in a hidden subdirectory, so that finding them does not require listing the
checkpoint's directory, which may be large. The subdirectory is removed when it is empty.

Each save holds a lock file in the subdirectory. The lock file also stores the save's journal, a
list of the files that may need to be cleaned up.
"""

import errno
import os
import platform
import re
import stat
import uuid
from typing import Any, Final, final

import xxhash

from .atomic import try_remove_file
from .locks import get_age_seconds, release_lock, try_acquire_lock

# On some network file systems, locks are unsupported or local to each host. If a lock cannot show
# that a save is running, the save counts as abandoned once its files are `_IDLE_SECONDS` old.
_IDLE_SECONDS: Final = 600.0
# The capture groups are a save's file name prefix, its token, and the digest of its host name.
_FILE_NAME: Final = re.compile(r"(([0-9a-f]{12})-([0-9a-f]{8}))\.(?:lock|\w+\.tmp)")


@final
class StagingArea:
    """The temporary files of one save: the files in `directory` whose names start with `prefix`.

    An instance is not thread-safe.
    """

    def __init__(self, directory: str, prefix: str, lock: Any) -> None:
        self.directory = directory
        self.prefix = prefix
        self.token = prefix.partition("-")[0]
        self.lock = lock

    def get_path(self, label: str) -> str:
        return os.path.join(self.directory, f"{self.prefix}.{label}.tmp")

    def append_to_journal(self, names: list[str]) -> None:
        self.lock.write(b"".join([os.fsencode(name) + b"\0" for name in names]))

    def read_journal(self) -> list[str]:
        self.lock.seek(0)
        return [os.fsdecode(name) for name in self.lock.read().split(b"\0")[:-1]]

    def list_tokens(self) -> set[str]:
        """Return the token (unique ID) of each save that has files in `self.directory`.

        The result includes the token of this save.
        """
        return {match[2] for match in _parse_staging_filenames(self.directory)}

    def claim_abandoned_areas(self) -> list["StagingArea"]:
        """Lock and return the staging areas of dead processes. The caller must close them."""
        matches_by_prefix: dict[str, list[Any]] = {}
        for match in _parse_staging_filenames(self.directory):
            if match[1] != self.prefix:
                matches_by_prefix.setdefault(match[1], []).append(match)
        abandoned: list[StagingArea] = []
        for prefix, matches in matches_by_prefix.items():
            ages = [get_age_seconds(os.path.join(self.directory, match[0])) for match in matches]
            is_idle = min(ages) > _IDLE_SECONDS
            if is_idle or matches[0][3] == _get_host_digest():
                lock = _try_acquire_save_lock(
                    self.directory, prefix, 0.0 if is_idle else float("inf")
                )
                if lock is not None:
                    abandoned.append(StagingArea(self.directory, prefix, lock))
        return abandoned

    def close(self) -> None:
        """Remove the remaining temporary files, the lock file, and the directory if it is empty."""
        try:
            for match in _parse_staging_filenames(self.directory):
                if match[1] == self.prefix and match[0].endswith(".tmp"):
                    try_remove_file(os.path.join(self.directory, match[0]))
        finally:
            release_lock(self.lock)
        remove_empty_directory(self.directory)


def create_staging_area(parent: str) -> StagingArea:
    """Create and lock a staging area for a new save into the directory `parent`."""
    # Each user has a separate directory, because a umask may deny write access to other users.
    user_id = getattr(os, "geteuid", int)()
    directory = os.path.join(parent, f".leafwise-{user_id}.tmp")
    while True:  # A concurrent save may remove the directory, or claim the new lock file.
        prefix = f"{uuid.uuid4().hex[:12]}-{_get_host_digest()}"
        try:
            os.mkdir(directory)
            is_new = True
        except FileExistsError:
            is_new = False
        try:
            if not is_new:
                _check_directory(directory, user_id)
            lock = _try_acquire_save_lock(directory, prefix, 0.0)
        except FileNotFoundError:
            continue
        except OSError:
            remove_empty_directory(directory)
            raise
        if lock is not None:
            return StagingArea(directory, prefix, lock)


def _check_directory(directory: str, user_id: int) -> None:
    """Raise PermissionError if `directory` is a symlink or a file, or has an untrusted owner.

    If the parent has the sticky bit, as /tmp does, only `user_id` is trusted: another user who
    owns `directory` could replace the staged files.
    """
    status = os.lstat(directory)
    is_sticky = os.stat(os.path.dirname(directory)).st_mode & stat.S_ISVTX
    if not stat.S_ISDIR(status.st_mode) or (is_sticky and status.st_uid != user_id):
        message = (
            f"{directory} is not a directory owned by this user (uid {user_id}): it has the file "
            f"mode {stat.filemode(status.st_mode)} and the owner uid {status.st_uid}; remove that "
            "path, or save to another directory"
        )
        raise PermissionError(errno.EACCES, message)


def remove_empty_directory(directory: str) -> None:
    try:
        os.rmdir(directory)
    except OSError:
        pass


def _try_acquire_save_lock(directory: str, prefix: str, expiry_seconds: float) -> Any:
    path = os.path.join(directory, prefix + ".lock")
    return try_acquire_lock(path, expiry_seconds=expiry_seconds)


def _parse_staging_filenames(directory: str) -> list[Any]:
    try:
        matches = [_FILE_NAME.fullmatch(name) for name in os.listdir(directory)]
    except FileNotFoundError:
        return []
    return [match for match in matches if match is not None]


def _get_host_digest() -> str:
    return xxhash.xxh32_hexdigest(os.fsencode(platform.node()))
