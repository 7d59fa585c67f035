"""A storage writer and reader for `torch.distributed.checkpoint` (DCP), in leafwise's format.

DCP plans which rank writes and reads each piece of a DTensor. This module replaces DCP's default
storage, which uses pickle, has no checksums, and overwrites the old checkpoint in place.
"""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
import xxhash
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.distributed.checkpoint.storage import WriteResult

from ..api.traversal import leaves_with_path
from ..backends.dtypes import FLOAT4_PAIRS
from ..backends.torch.backend import BACKEND
from ..backends.torch.checkpoints import CHECKPOINTS
from ..checkpoint.arrays import read_array_for_template
from ..checkpoint.layout import CheckpointPaths
from ..checkpoint.reader import CheckpointReader
from ..checkpoint.shards import build_index
from ..checkpoint.transaction import Transaction, stage_tensors
from ..errors import LeafError, wrap_leaf_error
from ..io.atomic import try_remove_file
from ..io.header import SAFETENSORS_CODES, build_tree_metadata, to_compact_json
from ..io.safetensors_writer import iterate_contiguous_parts
from ..io.staging import remove_empty_directory
from ..io.tree_decoder import SavedArray
from ..io.tree_encoder import TreeEncoder
from ..ops.template.conversion import convert_like_template
from ..paths import Path

_MAX_DESCRIPTION_LENGTH = 60


def describe_records(encoder: TreeEncoder) -> dict[Path, str]:
    """Return a dict that maps each path in `encoder` to a description of the value at that path.

    The values are the leaves, static fields and extra attributes. If two ranks would save the same
    checkpoint, their dicts are equal.
    """
    descriptions: dict[Path, str] = {}
    for path, record in zip(encoder.record_paths, encoder.records, strict=True):
        if record[0] == "array" and record[1] in encoder.sharded_arrays:
            descriptions[path] = _describe_dtensor(
                encoder.sharded_arrays[record[1]], record[1], path
            )
        elif record[0] == "array":
            dtype, array = encoder.tensors[record[1]]
            digest = _compute_digest(
                [to_compact_json(record[2:]).encode()], iterate_contiguous_parts(dtype, array)
            )
            descriptions[path] = f"{dtype} of shape {array.shape} with the checksum {digest}"
        elif record[0] == "value":
            descriptions[path] = _describe_value(record[1])
        elif record[0] == "callable":
            descriptions[path] = "a function"
        elif record[0] in ("object", "attributes"):
            values, other_values = record[2:] if record[0] == "object" else record[1:3]
            for name, data in (values | other_values).items():
                descriptions[(*path, name)] = _describe_value(data)
    return descriptions


def _describe_value(data: Any) -> str:
    text = to_compact_json(data)
    return (
        text
        if len(text) <= _MAX_DESCRIPTION_LENGTH
        else f"a value with the digest {_compute_digest([text.encode()])}"
    )


def _compute_digest(*parts: Any) -> str:
    state = xxhash.xxh3_64()
    for chunks in parts:
        for chunk in chunks:
            state.update(chunk)
    return state.hexdigest()


def _check_no_partial_placement(tensor: Any, path: Path | None = None) -> None:
    if any(placement.is_partial() for placement in tensor.placements):
        raise LeafError(
            f"the DTensor must not have a Partial placement, got {tuple(tensor.placements)}; "
            "redistribute the DTensor to Shard or Replicate first",
            path,
        )


def _describe_dtensor(tensor: Any, name: str, path: Path) -> str:
    dtype = BACKEND.get_dtype(tensor)
    _check_no_partial_placement(tensor, path)
    if dtype.name not in SAFETENSORS_CODES or dtype is FLOAT4_PAIRS:
        raise LeafError(f"cannot save a DTensor with the unsupported dtype {dtype.name}", path)
    if tensor.is_meta:
        raise LeafError("cannot save a DTensor on the meta device, which stores no data", path)
    return f"the {dtype.name} DTensor {name!r} of shape {tuple(tensor.shape)}"


@contextlib.contextmanager
def _raise_first_rank_error() -> Iterator[None]:
    """Catch `CheckpointException`, and raise the error of the lowest-numbered rank that failed.

    `CheckpointException` derives from BaseException, so `except Exception` would not catch it.
    """
    try:
        yield
    except dcp.CheckpointException as exception:
        rank = min(exception.failures)
        error = exception.failures[rank][0]
        error.add_note(f"leafwise: raised on rank {rank}")
        raise error from None


def _make_completed_future(result: Any) -> Any:
    future = torch.futures.Future()
    future.set_result(result)
    return future


class _DefaultHooks:
    """The no-op implementations of the hooks that DCP requires of both writers and readers."""

    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False


def write_pieces(encoder: TreeEncoder, paths: CheckpointPaths, group: Any) -> None:
    writer = _PieceWriter(encoder, paths)
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    with _raise_first_rank_error():
        try:
            dcp.save(
                encoder.sharded_arrays, storage_writer=writer, planner=planner, process_group=group
            )
        except dcp.CheckpointException:
            # Cleaning up is safe here: all ranks have stopped writing, so no commit can follow.
            writer.discard_shard()
            raise
        finally:
            writer.close_transaction()


class _PieceWriter(_DefaultHooks, dcp.StorageWriter):  # type: ignore[misc]
    """Writes one shard file for each rank.

    The coordinator rank also writes the unsharded tensors to its file. That rank owns the
    transaction, and assigns each rank a path in the staging directory.
    """

    def __init__(self, encoder: TreeEncoder, paths: CheckpointPaths) -> None:
        self.encoder = encoder
        self.paths = paths
        self.is_coordinator = False
        self.transaction: Any = None
        # This dict is keyed by shard name, and is filled only on the coordinator rank.
        self.staged_paths: dict[str, str] = {}
        self.shard_name = self.staged_path = ""

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self.is_coordinator = is_coordinator

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        self.transaction = Transaction(self.paths)
        for rank, plan in enumerate(plans):
            name = self.transaction.get_shard_name(rank, len(plans))
            self.staged_paths[name] = self.transaction.get_staged_path(rank)
            # Hosts may mount the directory at different paths.
            relative_path = os.path.relpath(self.staged_paths[name], self.paths.directory)
            plans[rank] = dataclasses.replace(plan, storage_data=(name, relative_path))
        return plans

    def write_data(self, plan: Any, planner: Any) -> Any:
        tensors = dict(self.encoder.tensors) if self.is_coordinator else {}
        self.shard_name, relative_path = plan.storage_data
        results = []
        for item in plan.items:
            name = f"{item.index.fqn}@{','.join(map(str, item.index.offset))}"
            while name in self.encoder.tensors or name in self.encoder.sharded_arrays:
                name += "#"
            piece = planner.resolve_data(item)
            tensors[name] = (BACKEND.get_dtype(piece).name, BACKEND.transfer.to_bits(piece))
            results.append(WriteResult(item.index, piece.nbytes, (name, self.shard_name)))
        if tensors:
            self.staged_path = self.paths.get_path(relative_path)
            # A network file system may have cached that the directory does not exist.
            os.makedirs(os.path.dirname(self.staged_path), exist_ok=True)
            stage_tensors(self.paths, self.staged_path, tensors, {"format": "pt"})
        return _make_completed_future(results)

    def finish(self, metadata: Any, results: list[list[Any]]) -> None:
        encoder = self.encoder
        weight_map = dict.fromkeys(encoder.tensors, self.shard_name)
        total_bytes = sum(array.nbytes for _, array in encoder.tensors.values())
        pieces: Any = {
            name: [list(tensor.shape), {}] for name, tensor in encoder.sharded_arrays.items()
        }
        for result in [result for rank_results in results for result in rank_results]:
            name, weight_map[name] = result.storage_data
            pieces[result.index.fqn][1][name] = list(result.index.offset)
            total_bytes += result.size_in_bytes
        staged = {name: self.staged_paths[name] for name in sorted(set(weight_map.values()))}
        if not all(map(os.path.exists, staged.values())):
            directory = self.paths.directory
            raise FileNotFoundError(
                f"the ranks do not share the directory {directory}: the coordinator rank cannot "
                "find every rank's shard; save to a file system that all ranks share"
            )
        index_text = build_index(
            weight_map, build_tree_metadata(encoder.records, pieces), total_bytes
        )
        self.transaction.commit_shards(index_text, staged)
        self.close_transaction()  # Clean up before any rank returns from `save`.

    def discard_shard(self) -> None:
        """Remove the temporary shard file that this rank wrote.

        Each rank removes its own file, because the coordinator rank may be unable to access the
        file.
        """
        if self.staged_path:
            try_remove_file(self.staged_path)
            remove_empty_directory(os.path.dirname(self.staged_path))

    def close_transaction(self) -> None:
        transaction, self.transaction = self.transaction, None
        if transaction is not None:
            transaction.close()


class PieceReader(_DefaultHooks, dcp.StorageReader):  # type: ignore[misc]
    """Reads DTensors in two steps: `allocate_target` for each DTensor, and then `fill_targets`."""

    def __init__(self, reader: CheckpointReader) -> None:
        self.reader = reader
        self.targets: dict[str, Any] = {}
        # For each key of `targets`, maps the start index of each piece to the piece's tensor name.
        self.pieces: dict[str, dict[Any, str]] = {}
        self.leaf_paths: dict[int, Path] = {}  # Maps `id(leaf)` to its path, for error messages.

    def allocate_target(self, saved: SavedArray, like: Any) -> Any:
        """Allocate and return a zero-filled DTensor into which `fill_targets` later reads `saved`.

        Return None if `saved` should be read without `torch.distributed.checkpoint`.
        """
        if saved.details or not isinstance(like, torch.Tensor) or not CHECKPOINTS.is_sharded(like):
            return None
        _check_no_partial_placement(like)
        key = str(len(self.targets))
        unsharded = (like.shape, {saved.name: [0] * like.ndim})
        starts = self.reader.pieces.get(saved.name, unsharded)[1]
        self.pieces[key] = {
            torch.Size(start): name
            for name, start in starts.items()
            if 0 not in self.reader.get_piece_shape(name)
        }
        # The shards of a CPU-offloaded DTensor are not on the device of its mesh.
        device = like.device_mesh.device_type if like.is_meta else like.device
        self.targets[key] = torch.zeros_like(like, device=device)
        return self.targets[key]

    def fill_targets(self, tree: Any, group: Any) -> None:
        self.leaf_paths = {id(leaf): path for path, leaf in leaves_with_path(tree)}
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        with _raise_first_rank_error():
            dcp.load(dict(self.targets), storage_reader=self, planner=planner, process_group=group)

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        tensors = {}
        for key, target in self.targets.items():
            chunks = [
                dcp.ChunkStorageMetadata(start, torch.Size(self.reader.get_piece_shape(name)))
                for start, name in self.pieces[key].items()
            ]
            properties = TensorProperties(target.dtype)
            tensors[key] = dcp.TensorStorageMetadata(properties, target.shape, chunks)
        return dcp.Metadata(tensors)

    def set_up_storage_reader(self, metadata: Any, *args: Any, **kwargs: Any) -> None:
        pass

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        return plans

    def read_data(self, plan: Any, planner: Any) -> Any:
        for item in plan.items:
            key, target = item.storage_index.fqn, planner.resolve_tensor(item)
            saved = SavedArray(self.pieces[key][item.storage_index.offset], "torch", {})
            extents = zip(item.storage_offsets, item.lengths, strict=True)
            try:
                piece = read_array_for_template(
                    self.reader, saved, BACKEND, target, use_template_device=False
                )
                part = piece[(*[slice(offset, offset + length) for offset, length in extents], ...)]
                target.detach().copy_(convert_like_template(part, BACKEND, target, to_device=False))
            except Exception as error:
                raise wrap_leaf_error(
                    error, self.leaf_paths.get(id(self.targets[key]), ())
                ) from None
            planner.commit_tensor(item, target)
        return _make_completed_future(None)
