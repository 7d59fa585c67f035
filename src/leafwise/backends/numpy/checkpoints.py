"""Checkpoint hooks for NumPy arrays, scalars and dtypes."""

from typing import Any, Final, final

import numpy as np

from ...aliases import Array
from ..checkpoints import CheckpointHooks
from ..dtype_codes import from_dtype_code, to_dtype_code
from .backend import NUMPY


@final
class NumpyCheckpointHooks(CheckpointHooks):
    def to_template_device(self, array: Array, like: Array) -> Array:
        return array[()] if isinstance(like, np.generic) else np.asanyarray(array)

    def encode_metadata(self, value: Any) -> tuple[str, str] | None:
        if isinstance(value, np.dtype):
            code = to_dtype_code(value)
            return None if code is None else ("dtype", code)
        is_scalar_type = any(value is cls for cls in np.sctypeDict.values())
        code = to_dtype_code(np.dtype(value)) if is_scalar_type else None
        return None if code is None else ("type", code)

    def decode_metadata(self, kind: str, name: str) -> Any:
        dtype = from_dtype_code(name)
        return {"dtype": dtype, "type": dtype.type}[kind]


CHECKPOINTS: Final = NumpyCheckpointHooks(NUMPY)
