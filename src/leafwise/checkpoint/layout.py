"""The file names of a checkpoint in Hugging Face's layout, and parsing of the shard index."""

import json
import os
import re
from pathlib import PureWindowsPath
from typing import Any, Final, final

from ..errors import FileError
from ..io.header import MAX_HEADER_BYTES, validate_string_values
from ..io.safetensors_reader import open_regular_file
from ..paths import format_value

SUFFIX: Final = ".safetensors"
WEIGHT_MAP_KEY: Final = "weight_map"
# If tensors are split into per-rank pieces, the index uses this key instead of `WEIGHT_MAP_KEY`,
# so that the transformers package rejects the checkpoint.
PIECE_MAP_KEY: Final = "leafwise.weight_map"
# The transformers and diffusers packages may add a variant name to these file name stems, such as
# "fp16" in "model.fp16.safetensors".
_HUGGING_FACE_STEMS: Final = ("model", "diffusion_pytorch_model")
# The capture groups are the stem, a variant before ".index" (deprecated in diffusers), and a
# variant after ".index".
_INDEX_NAME_PATTERN: Final = re.compile(
    r"(.*)\.safetensors(?:(\..+)\.index|\.index(\..+)?)\.json", re.S
)


@final
class CheckpointPaths:
    """The paths of the files of one checkpoint.

    They are derived from the path of the checkpoint's directory, index file or single file.
    `index_paths` lists every possible path of the index file, in the order in which readers try
    them. A save writes to the first path. An instance is never modified, so threads may share it.
    """

    def __init__(self, path: Any, sharded: bool = False) -> None:
        path_text = os.fsdecode(path)
        absolute = path_text if os.path.isabs(path_text) else os.path.join(os.getcwd(), path_text)
        directory, name = os.path.split(absolute)
        index_match = _INDEX_NAME_PATTERN.fullmatch(name)
        is_new_directory = sharded and index_match is None and not name.endswith(SUFFIX)
        self.is_directory = is_new_directory or name == "" or os.path.isdir(absolute)
        self.is_index = index_match is not None and not self.is_directory
        if self.is_directory:
            directory, name = os.path.dirname(os.path.join(absolute, "")), "model" + SUFFIX
        elif index_match is not None:
            name = index_match[1] + (index_match[2] or index_match[3] or "") + SUFFIX
        self.directory: str = directory
        self.file: str = os.path.join(directory, name)
        self.stem: str = name.removesuffix(SUFFIX)
        paths = [os.path.join(directory, index) for index in _list_index_filenames(name)]
        if self.is_index:
            paths = [absolute, *[other for other in paths if other != absolute]]
        self.index_paths: list[str] = paths

    def get_path(self, name: str) -> str:
        return os.path.join(self.directory, name)

    def get_shard_name(self, shard_index: int, shard_count: int, token: str) -> str:
        return f"{self.stem}-{token}-{shard_index + 1:05}-of-{shard_count:05}{SUFFIX}"

    def parse_shard_token(self, name: str) -> str | None:
        """Return the token (the unique ID of a save) in the shard file name `name`.

        Return None if `name` does not have the format that `get_shard_name` produces.
        """
        if not name.startswith(self.stem):
            return None
        match = re.fullmatch(
            r"-([0-9a-f]{12})-\d{5,}-of-\d{5,}\.safetensors", name[len(self.stem) :]
        )
        return None if match is None else match[1]


def _list_index_filenames(file_name: str) -> list[str]:
    if not file_name.endswith(SUFFIX):
        return []
    names = [file_name + ".index.json"]
    parts = file_name.removesuffix(SUFFIX).split(".")
    for stem_part_count in range(1, len(parts)):
        stem, variant = ".".join(parts[:stem_part_count]), ".".join(parts[stem_part_count:])
        insert_index = 0 if stem in _HUGGING_FACE_STEMS else len(names)
        names.insert(insert_index, f"{stem}{SUFFIX}.index.{variant}.json")
        names.append(f"{stem}{SUFFIX}.{variant}.index.json")
    return names


def is_index_filename(name: str) -> bool:
    return _INDEX_NAME_PATTERN.fullmatch(name) is not None


def read_index(path: str) -> tuple[dict[str, str], dict[str, str]]:
    with open_regular_file(path) as file:
        _check_index_size(os.fstat(file.fileno()).st_size)
        text = file.read()
    return parse_index(text)


def _check_index_size(byte_count: int) -> None:
    if byte_count > 2 * MAX_HEADER_BYTES:
        raise FileError(f"the index has {byte_count} bytes, which exceeds the limit of 200 MB")


def parse_index(text: bytes) -> tuple[dict[str, str], dict[str, str]]:
    """Parse `text`, the JSON contents of an index file, and return two dicts.

    The first maps tensor names to shard file names. The second has the metadata entries whose keys
    start with "leafwise.".
    """
    _check_index_size(len(text))
    try:
        index = json.loads(text)
        key = PIECE_MAP_KEY if PIECE_MAP_KEY in index else WEIGHT_MAP_KEY
        weight_map = validate_string_values(index[key])
        entries = index.get("metadata", {}).items()
        metadata = validate_string_values(
            {name: value for name, value in entries if name.startswith("leafwise.")}
        )
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise FileError(f"the index is corrupt ({error!r})") from error
    for name in set(weight_map.values()):
        # Check the name without resolving it, because shards in Hugging Face's cache are symlinks.
        # Parse the name as a Windows path, to detect both path separators and drive letters.
        parsed = PureWindowsPath(name)
        if parsed.anchor or ".." in parsed.parts:
            raise FileError(
                f"the index lists the shard {format_value(name)}, which is outside its directory"
            )
        if not name.isprintable():
            raise FileError(
                f"a shard name must contain only printable characters, got {format_value(name)}"
            )
    return weight_map, metadata
