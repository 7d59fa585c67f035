"""Reading the tensors of a checkpoint: a single file, shards with an index, or per-rank pieces."""

import errno
import json
import math
import os
from contextlib import ExitStack
from typing import Any, Final, final

import numpy as np

from ..aliases import Shape
from ..backends.dtypes import DType
from ..errors import FileError
from ..io import system
from ..io.header import STORAGE_DTYPES_BY_CODE, has_tree, is_valid_shape
from ..io.safetensors_reader import SafetensorsReader
from ..io.tree_decoder import DECODING_ERRORS
from ..paths import format_value
from .layout import CheckpointPaths, read_index

_MISSING_TREE_MESSAGE: Final = (
    "the index is corrupt: the entry 'leafwise.tree' is missing from its metadata; "
    "restore the index, or load each shard by its path to get only the arrays"
)


@final
class CheckpointReader:
    """An open checkpoint, which reads tensors by name from any of its files.

    The files stay open until the `ExitStack` named `stack` exits, so that a later save cannot
    change the data. The reader uses at most a quarter of the process's file descriptor limit. Any
    further shards are reopened for each read.

    If a tensor was sharded across ranks, the part that each rank wrote is called a piece. `pieces`
    maps the name of such a tensor to its shape and the start index of each piece.
    """

    def __init__(
        self, paths: CheckpointPaths, stack: ExitStack, use_mmap: bool, verify: Any
    ) -> None:
        self.use_mmap = use_mmap
        self.verify: bool | None = None if verify is None else bool(verify)
        self.files_by_tensor: dict[str, SafetensorsReader] = {}
        self.shards: dict[str, SafetensorsReader] = {}
        self.shard_names: list[str] = []
        # Maps each tensor name to its target device. `assign_devices` fills this dict.
        self.devices: dict[str, Any] = {}
        stack.callback(self._close_files)
        self.metadata = self._open_files(paths)
        self.has_tree = has_tree(self.metadata, self.verify is not False)
        self.pieces: dict[str, Any] = {}
        if "leafwise.pieces" in self.metadata:
            self._parse_pieces()

    def _close_files(self) -> None:
        for file in self.shards.values():
            file.close()
        self.shards.clear()

    def is_replaced(self) -> bool:
        """Return whether a read failed because a concurrent save replaced a shard file.

        This can only happen to a shard that is reopened for each read.
        """
        return any([file.is_replaced for file in self.shards.values()])

    def _open_files(self, paths: CheckpointPaths) -> dict[str, str]:
        """Open the files and return the metadata. Retry if a concurrent save removes a file."""
        previous_index: Any = None
        while True:
            try:
                if not paths.is_index:
                    file = self._open_file(paths.file)
                    self.files_by_tensor = dict.fromkeys(file.entries, file)
                    return file.metadata
            except FileNotFoundError:
                pass
            candidates = paths.index_paths[:1] if paths.is_index else paths.index_paths
            index = _read_first_index(candidates)
            if index is None:
                # A save commits the new file or index before it removes the old index or file,
                # so one of the candidates exists at all times unless the checkpoint is absent.
                candidates = candidates if paths.is_index else [paths.file, *candidates]
                if not any([os.path.exists(path) for path in candidates]):
                    raise _make_not_found_error(paths)
                continue
            try:
                self._open_shards(paths, index[0], index[1])
                return index[1]
            except FileNotFoundError as error:
                if index == previous_index:
                    name = format_value(os.path.basename(error.filename))
                    raise FileError(
                        f"the shard {name}, which the index lists, is missing"
                    ) from None
                previous_index = index
                self._close_files()

    def _open_file(self, path: str) -> SafetensorsReader:
        file = self.shards[path] = SafetensorsReader(
            path, use_mmap=self.use_mmap, verify=self.verify
        )
        return file

    def _open_shards(
        self, paths: CheckpointPaths, weight_map: dict[str, str], metadata: dict[str, str]
    ) -> None:
        index_has_tree = has_tree(metadata, verify=False)
        if not index_has_tree and (len(weight_map) == 0 or len(metadata) > 0):
            raise FileError(_MISSING_TREE_MESSAGE)
        self.shard_names = sorted(set(weight_map.values()))
        descriptor_budget = system.get_descriptor_limit() // 4
        shards: dict[str, SafetensorsReader] = {}
        for shard in self.shard_names:
            try:
                file = shards[shard] = self._open_file(paths.get_path(shard))
            except FileError as error:
                raise FileError(f"in the shard {format_value(shard)}: {error.args[0]}") from error
            except OSError as error:
                if error.errno not in (errno.ENAMETOOLONG, errno.ENOTDIR):
                    raise
                raise FileNotFoundError(errno.ENOENT, "no such shard", shard) from error
            if len(shards) > descriptor_budget:
                file.close()
            if (
                not index_has_tree
                and file.version > 0
                and not has_tree(file.metadata, verify=False)
            ):
                raise FileError(_MISSING_TREE_MESSAGE)
            if index_has_tree and file.version < 2 and self.verify is not False:
                raise FileError(
                    f"the shard {format_value(shard)} has no checksums, although leafwise "
                    "wrote the index; if another program rewrote the shard, pass verify=False"
                )
        for name, shard in weight_map.items():
            if name not in shards[shard].entries:
                raise FileError(
                    f"the shard {format_value(shard)} does not contain the tensor "
                    f"{format_value(name)}"
                )
            self.files_by_tensor[name] = shards[shard]
        # Like transformers, also load the tensors that are in a shard but missing from the index.
        for file in shards.values():
            self.files_by_tensor.update(
                {name: file for name in file.entries if name not in self.files_by_tensor}
            )

    def _parse_pieces(self) -> None:
        try:
            for name, (shape, starts) in json.loads(self.metadata["leafwise.pieces"]).items():
                self._check_pieces(shape, starts)
                self.pieces[name] = (tuple(shape), starts)
        except DECODING_ERRORS as error:
            raise FileError(
                f"the metadata entry 'leafwise.pieces' is corrupt ({error!r})"
            ) from error

    def _check_pieces(self, shape: Any, starts: Any) -> None:
        element_count = 0
        for piece, start in starts.items():
            lengths = self.files_by_tensor[piece].entries[piece]["shape"]
            extents = zip(start, lengths, shape, strict=True)
            if not is_valid_shape(start):
                raise ValueError(
                    f"the start index of the piece {format_value(piece)} must be a list of "
                    f"non-negative ints, got {format_value(start)}"
                )
            if any(offset + length > end for offset, length, end in extents):
                raise ValueError(
                    f"the piece {format_value(piece)} of shape {format_value(lengths)} at index "
                    f"{format_value(start)} is out of range for a tensor of shape "
                    f"{format_value(shape)}"
                )
            element_count += math.prod(lengths)
        dtypes = {self.files_by_tensor[piece].get_dtype(piece) for piece in starts}
        if not is_valid_shape(shape):
            raise ValueError(
                "the shape of a sharded tensor must be a list of non-negative ints, "
                f"got {format_value(shape)}"
            )
        if element_count != math.prod(shape):
            raise ValueError(
                f"the pieces of a tensor have {format_value(element_count)} elements in total, "
                f"which does not match the tensor's shape {format_value(shape)}"
            )
        if len(dtypes) != 1:
            dtype_names = sorted(dtype.name for dtype in dtypes)
            raise ValueError(
                f"the pieces of a tensor must have one dtype, got {format_value(dtype_names)}"
            )

    def _get_file(self, name: str) -> SafetensorsReader:
        if name not in self.files_by_tensor:
            raise FileError(f"the checkpoint does not contain the tensor {format_value(name)}")
        return self.files_by_tensor[name]

    def get_shape(self, name: str) -> Shape:
        shape: Shape = self.pieces[name][0] if name in self.pieces else self.get_piece_shape(name)
        return shape

    def get_dtype(self, name: str) -> DType:
        piece = next(iter(self.pieces[name][1])) if name in self.pieces else name
        return self._get_file(piece).get_dtype(piece)

    def get_piece_shape(self, name: str) -> Shape:
        return tuple(self._get_file(name).entries[name]["shape"])

    def _read_piece(self, name: str, keep_float4_pairs: bool = False) -> tuple[Any, DType]:
        try:
            return self._get_file(name).read_tensor(name, keep_float4_pairs)
        except FileError:
            raise
        except DECODING_ERRORS as error:
            # A corrupt empty tensor can have an axis length that exceeds NumPy's limit.
            raise FileError(f"the tensor {format_value(name)} is corrupt ({error})") from error

    def read_tensor(self, name: str, keep_float4_pairs: bool = False) -> tuple[Any, DType]:
        """Return the tensor `name` as a NumPy array, and the tensor's dtype.

        If the tensor was saved in per-rank pieces, assemble them into one array. See
        `SafetensorsReader.read_tensor` for `keep_float4_pairs`.
        """
        if name not in self.pieces:
            return self._read_piece(name, keep_float4_pairs)
        shape, starts = self.pieces[name]
        first = next(iter(starts))
        tensor = np.zeros(
            shape, STORAGE_DTYPES_BY_CODE[self.files_by_tensor[first].entries[first]["dtype"]]
        )
        for piece, start in starts.items():
            piece_array = self._read_piece(piece)[0]
            extents = zip(start, piece_array.shape, strict=True)
            slices = [slice(offset, offset + length) for offset, length in extents]
            tensor[tuple(slices)] = piece_array
        return tensor, self.get_dtype(name)


def _read_first_index(paths: list[str]) -> tuple[dict[str, str], dict[str, str]] | None:
    for path in paths:
        if os.path.exists(path):  # `exists` also returns False if the file name is too long.
            try:
                return read_index(path)
            except FileNotFoundError:
                pass
    return None


def _make_not_found_error(paths: CheckpointPaths) -> FileNotFoundError:
    """Return the error to raise for a missing checkpoint.

    The message lists the safetensors files in the directory. `load` does not fall back to any of
    those files, because a file may be one shard of many.
    """
    if not paths.is_directory or not os.path.isdir(paths.directory):
        path = paths.index_paths[0] if paths.is_index else paths.file
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
    names = sorted([name for name in os.listdir(paths.directory) if ".safetensors" in name])
    hint = f"; to load one of {format_value(names)[1:-1]}, pass its path" if names else ""
    message = f"the directory contains neither model.safetensors nor a shard index{hint}"
    return FileNotFoundError(errno.ENOENT, message, paths.directory)
