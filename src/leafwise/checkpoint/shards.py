"""Writing a checkpoint as one file, or as shards with an index in Hugging Face's layout."""

import json
import re
from typing import Any, Final

from ..io.safetensors_writer import Tensors, count_stored_bytes
from ..paths import format_value
from .layout import PIECE_MAP_KEY, WEIGHT_MAP_KEY, CheckpointPaths, parse_index
from .transaction import Transaction, stage_tensors

_DECIMAL_UNITS: Final = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_BINARY_UNITS: Final = {"ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30, "ti": 1 << 40}


def parse_shard_size(size: Any) -> int:
    """Convert `size`, which is an int or a string such as "5GB", to a number of bytes."""
    match = re.fullmatch(r"(\d+\.?\d*) *([kmgt]i?|)b", size.lower()) if type(size) is str else None
    if match is not None:
        size = int(float(match[1]) * (_DECIMAL_UNITS | _BINARY_UNITS)[match[2]])
    if isinstance(size, bool) or not hasattr(size, "__index__") or size < 1:
        raise ValueError(
            "max_shard_size must be a positive number of bytes or a string such as '5GB', "
            f"got {format_value(size)}"
        )
    return int(size)


def write_checkpoint(
    paths: CheckpointPaths,
    metadata: dict[str, str],
    weight_format: str,
    max_shard_bytes: int | None,
    tensors: Tensors,
) -> None:
    try:
        transaction = Transaction(paths)
        try:
            if max_shard_bytes is None and not paths.is_index:
                path = transaction.get_staged_path(0)
                stage_tensors(paths, path, tensors, {"format": weight_format, **metadata})
                transaction.commit_file(path)
            else:
                shards = _split_tensors(tensors, max_shard_bytes)
                _write_shards(transaction, metadata, weight_format, shards)
        finally:
            transaction.close()
    except OSError as error:
        if error.errno is None:
            # Propagate other errors unchanged, such as a TimeoutError from a signal handler.
            raise
        # Report the checkpoint's path. The original `error` has the path of a temporary file, or
        # has no path if the disk is full.
        raise OSError(error.errno, f"cannot save: {error.strerror}", paths.file) from error


def _write_shards(
    transaction: Transaction, metadata: dict[str, str], weight_format: str, shards: list[Tensors]
) -> None:
    staged_shards: dict[str, str] = {}
    weight_map: dict[str, str] = {}
    total_bytes = 0
    for index, shard in enumerate(shards):
        name = transaction.get_shard_name(index, len(shards))
        staged_shards[name] = transaction.get_staged_path(index)
        stage_tensors(transaction.paths, staged_shards[name], shard, {"format": weight_format})
        weight_map.update(dict.fromkeys(shard, name))
        total_bytes += sum(
            [count_stored_bytes(dtype_name, array) for dtype_name, array in shard.values()]
        )
    transaction.commit_shards(build_index(weight_map, metadata, total_bytes), staged_shards)


def _split_tensors(tensors: Tensors, max_shard_bytes: int | None) -> list[Tensors]:
    """Group `tensors`, in order, into shards of at most `max_shard_bytes` bytes.

    A tensor that is larger than this limit is stored alone in a shard.
    """
    shards: list[Tensors] = []
    shard_bytes = 0
    for name, (dtype_name, array) in tensors.items():
        shard_bytes += count_stored_bytes(dtype_name, array)
        if len(shards) == 0 or (max_shard_bytes is not None and shard_bytes > max_shard_bytes):
            shards.append({})
            shard_bytes = count_stored_bytes(dtype_name, array)
        shards[-1][name] = (dtype_name, array)
    return shards


def build_index(weight_map: dict[str, str], metadata: dict[str, str], total_bytes: int) -> bytes:
    """Return the contents of the index file."""
    key = PIECE_MAP_KEY if "leafwise.pieces" in metadata else WEIGHT_MAP_KEY
    index = {"metadata": {"total_size": total_bytes, **metadata}, key: weight_map}
    text = json.dumps(index, indent=2).encode()
    # Validate the index now, so that an unloadable index never replaces the old checkpoint.
    parse_index(text)
    return text
