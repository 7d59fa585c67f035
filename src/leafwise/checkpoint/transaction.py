"""Replacing a checkpoint atomically, even with concurrent readers or after a crash.

Files are written and synced under temporary names. A commit holds the checkpoint's lock and renames
the files: first the shards, whose names are unique, and then the index. Readers prefer a single
file to an index, so a commit that changes the layout removes the old file or index last. A rename
replaces a symlink, never its target.

The journal of a save lists the name of the checkpoint's single file, followed by every old or new
shard that the commit may leave unreferenced. The process that closes the save removes the listed
shards that no index references. The same cleanup runs after a successful save, a failed save, and
a save whose process has died.
"""

import os
from functools import partial
from typing import Final, final

import xxhash

from ..errors import FileError
from ..io.atomic import get_permission_bits, sync_directory, try_remove_file, write_new_file
from ..io.locks import acquire_lock, release_lock, try_acquire_lock
from ..io.safetensors_writer import Tensors, write_tensors
from ..io.staging import StagingArea, create_staging_area
from .layout import SUFFIX, CheckpointPaths, is_index_filename, read_index

# This timeout applies only if the file system does not support locks.
_COMMIT_EXPIRY_SECONDS: Final = 60.0


@final
class Transaction:
    """The transaction that atomically replaces a checkpoint during one save.

    The caller writes temporary files and then calls `commit_file` or `commit_shards`. The caller
    must call `close`, even after an error.
    """

    def __init__(self, paths: CheckpointPaths) -> None:
        self.paths = paths
        self.staging = create_staging_area(paths.directory)
        try:
            self.staging.append_to_journal([os.path.basename(paths.file)])
            # Clean up abandoned saves before writing, to free their disk space.
            for abandoned in self.staging.claim_abandoned_areas():
                _clean_up_staging_area(abandoned, is_abandoned=True)
        except BaseException:
            self.staging.close()
            raise

    def get_staged_path(self, shard_index: int) -> str:
        return self.staging.get_path(str(shard_index))

    def get_shard_name(self, shard_index: int, shard_count: int) -> str:
        return self.paths.get_shard_name(shard_index, shard_count, self.staging.token)

    def commit_file(self, staged_path: str) -> None:
        self._commit_staged_files(staged_path, self.paths.file, {})

    def commit_shards(self, index_text: bytes, staged_shards: dict[str, str]) -> None:
        """Commit the shards and their index. `staged_shards` maps shard names to staged paths."""
        staged_path = self.staging.get_path("index")
        write_new_file(
            staged_path,
            lambda file: file.write(index_text),
            _get_existing_permission_bits(self.paths),
        )
        self._commit_staged_files(staged_path, self.paths.index_paths[0], staged_shards)

    def _commit_staged_files(
        self, staged_path: str, target: str, staged_shards: dict[str, str]
    ) -> None:
        paths = self.paths
        lock = acquire_lock(_get_lock_path(paths), expiry_seconds=_COMMIT_EXPIRY_SECONDS)
        try:
            old_indexes = [path for path in paths.index_paths if os.path.lexists(path)]
            if paths.is_directory or len(staged_shards) > 0 or len(old_indexes) > 0:
                self.staging.append_to_journal(
                    [*staged_shards, *self._list_old_shards(old_indexes)]
                )
            for name, path in staged_shards.items():
                os.replace(path, paths.get_path(name))
            if len(staged_shards) > 0:
                sync_directory(paths.directory)
            os.replace(staged_path, target)
            sync_directory(paths.directory)
            for path in [*old_indexes, paths.file]:
                if path != target and os.path.lexists(path):
                    os.remove(path)
                    sync_directory(paths.directory)
        finally:
            release_lock(lock)

    def _list_old_shards(self, old_indexes: list[str]) -> list[str]:
        """Return the names of the existing shard files that this save makes obsolete.

        These are the shards of the old checkpoint, and the shards of any save that was killed
        without leaving a journal (its list of files to clean up).
        """
        names = os.listdir(self.paths.directory)
        running_tokens = self.staging.list_tokens()
        shards: set[str] = set()
        for name in names:
            token = self.paths.parse_shard_token(name)
            if token is not None and token not in running_tokens:
                shards.add(name)
        for path in old_indexes:
            try:
                shards.update(read_index(path)[0].values())
            except (FileError, OSError):
                pass
        return list(shards)

    def close(self) -> None:
        _clean_up_staging_area(self.staging, is_abandoned=False)


def stage_tensors(
    paths: CheckpointPaths, path: str, tensors: Tensors, metadata: dict[str, str]
) -> None:
    write_new_file(
        path, partial(write_tensors, tensors, metadata), _get_existing_permission_bits(paths)
    )


def _get_existing_permission_bits(paths: CheckpointPaths) -> int | None:
    """Return the permissions of the old checkpoint, so that a private checkpoint stays private."""
    modes = [get_permission_bits(path) for path in [paths.file, *paths.index_paths]]
    return next((mode for mode in modes if mode is not None), None)


def _get_lock_path(paths: CheckpointPaths) -> str:
    # Normalize the case of the name, because the file system may be case-insensitive.
    name = os.path.basename(paths.file).lower()
    return paths.get_path(f".leafwise-{xxhash.xxh3_64_hexdigest(os.fsencode(name))}.lock")


def _clean_up_staging_area(staging: StagingArea, *, is_abandoned: bool) -> None:
    try:
        names = staging.read_journal()
        if len(names) > 1 or (is_abandoned and len(names) > 0):
            paths = CheckpointPaths(os.path.join(os.path.dirname(staging.directory), names[0]))
            _remove_unreferenced_shards(paths, names[1:])
            if is_abandoned:  # The process may have died while it held the commit lock.
                path = _get_lock_path(paths)
                lock = try_acquire_lock(path, expiry_seconds=_COMMIT_EXPIRY_SECONDS)
                if lock is not None:
                    release_lock(lock)
    except (FileError, OSError):  # A leftover shard is harmless, and the next commit removes it.
        pass
    finally:
        staging.close()


def _remove_unreferenced_shards(paths: CheckpointPaths, names: list[str]) -> None:
    """Remove the shard files in `names`, except those that an index file still lists.

    All index files in the checkpoint's directory are checked.
    """
    # Skip shards in subdirectories, because a subdirectory may be a symlink to any location.
    shards = {name for name in names if name.endswith(SUFFIX) and os.path.basename(name) == name}
    shards.discard(os.path.basename(paths.file))
    for path in paths.index_paths:
        if os.path.exists(path):
            try:
                shards -= set(read_index(path)[0].values())
            except FileNotFoundError:
                pass
    if len(shards) == 0:
        return
    for name in os.listdir(paths.directory):
        if is_index_filename(name) and paths.get_path(name) not in paths.index_paths:
            try:
                shards -= set(read_index(paths.get_path(name))[0].values())
            except (FileError, OSError):  # Ignore a corrupt index of another checkpoint.
                pass
    # Sync the directory first, because a process may have died before it synced its commit.
    sync_directory(paths.directory)
    for name in shards:
        try_remove_file(paths.get_path(name))
