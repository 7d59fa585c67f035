"""Checkpoint hooks for MLX arrays, dtypes and devices."""

from typing import Any, Final, final

import mlx.core as mx

from ...aliases import Array
from ..checkpoints import CheckpointHooks
from ..dtypes import DTYPES, get_dtype_name
from .backend import BACKEND

_DEVICE_TYPES: Final = {"cpu": mx.cpu, "gpu": mx.gpu}


@final
class MlxCheckpointHooks(CheckpointHooks):
    def to_template_device(self, array: Array, like: Array) -> Array:
        return array  # MLX has unified memory, so the array does not need to move.

    def encode_metadata(self, value: Any) -> tuple[str, str] | None:
        if isinstance(value, mx.Dtype):
            return "dtype", get_dtype_name(value)
        if isinstance(value, mx.DeviceType):
            return "device", value.name
        if isinstance(value, mx.Device):
            # A device exposes its index only in its string form, "Device(cpu, 0)".
            return "device", f"{value.type.name}:{int(str(value)[:-1].rpartition(',')[2])}"
        return None

    def decode_metadata(self, kind: str, name: str) -> Any:
        if kind != "device":
            return self.backend.get_native_dtype(DTYPES[name])
        platform, _, index = name.partition(":")
        device_type = _DEVICE_TYPES[platform]
        return mx.Device(device_type, int(index)) if index else device_type


CHECKPOINTS: Final = MlxCheckpointHooks(BACKEND)
