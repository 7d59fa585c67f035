"""Checkpoint hooks for tensors, which may be on the meta device or sharded across ranks."""

import sys
from typing import Any, Final, final

import torch

from ...aliases import Array
from ...errors import LeafError
from ..checkpoints import CheckpointHooks
from ..dtypes import get_dtype_name
from .backend import BACKEND
from .memory import is_builtin_tensor, is_wrapper_subclass

_DTYPES_BY_NAME: Final = {get_dtype_name(dtype): dtype for dtype in BACKEND.dtype_cache}


@final
class TorchCheckpointHooks(CheckpointHooks):
    def get_tie_id(self, array: Array) -> Any:
        shard = self.backend.memory.get_local_shard(array)
        if shard.layout is not torch.strided:
            return id(array)
        if not is_builtin_tensor(shard) and is_wrapper_subclass(shard):
            return id(array)
        # Meta tensors and empty shards have no address, but they share a storage if they are tied.
        address = shard.data_ptr() if not shard.is_meta and shard.numel() > 0 else None
        location = address or (shard.untyped_storage(), shard.storage_offset())
        return location, shard.shape, shard.stride(), shard.dtype, shard.is_conj(), shard.is_neg()

    def is_loaded_in_place(self, array: Array) -> bool:
        return bool(array.is_meta) or not self.backend.is_traced(array)

    def is_sharded(self, array: Array) -> bool:
        module = None if is_builtin_tensor(array) else sys.modules.get("torch.distributed.tensor")
        return module is not None and isinstance(array, module.DTensor)

    def check_fully_addressable(self, array: Array) -> None:
        if self.is_sharded(array):
            raise LeafError(
                f"a DTensor is distributed across ranks, with placements {array.placements}; "
                "use leafwise.distributed.save and leafwise.distributed.load, "
                "or save the result of full_tensor()"
            )

    def to_template_device(self, array: Array, like: Array) -> Array:
        if not self.is_sharded(like):
            return array if like.is_meta else array.to(like.device)
        from torch.distributed.tensor import DTensor, Replicate

        mesh = like.device_mesh
        if not self.is_sharded(array):  # Every rank has the full tensor, and keeps only its shard.
            array = DTensor.from_local(array, mesh, [Replicate()] * mesh.ndim, run_check=False)
        array = array.redistribute(mesh, like.placements)
        # The shards of a CPU-offloaded DTensor are not on the device of its mesh.
        return array if like.is_meta else array.to(like.device)

    def encode_metadata(self, value: Any) -> tuple[str, str] | None:
        if isinstance(value, torch.dtype):
            return "dtype", get_dtype_name(value)
        return ("device", str(value)) if isinstance(value, torch.device) else None

    def decode_metadata(self, kind: str, name: str) -> Any:
        return torch.device(name) if kind == "device" else _DTYPES_BY_NAME[name]


CHECKPOINTS: Final = TorchCheckpointHooks(BACKEND)
