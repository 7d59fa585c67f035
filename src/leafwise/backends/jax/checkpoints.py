"""Checkpoint hooks for JAX arrays, which may be abstract or sharded."""

from typing import Any, Final, final

import jax
import jax.numpy as jnp
import numpy as np

from ...aliases import Array
from ...errors import LeafError
from ..base import Backend
from ..checkpoints import CheckpointHooks
from ..dtype_codes import from_dtype_code, to_dtype_code
from ..numpy.backend import NUMPY
from .backend import BACKEND
from .host import Sharding, is_materialized, is_traced


@final
class JaxCheckpointHooks(CheckpointHooks):
    def check_fully_addressable(self, array: Array) -> None:
        if is_materialized(array) and not (array.is_fully_addressable or array.is_fully_replicated):
            raise LeafError(
                f"the array is sharded across several processes, with sharding {array.sharding}; "
                "gather the array first with "
                "jax.experimental.multihost_utils.process_allgather"
            )

    def get_staging_backend(self, like: Array) -> Backend:
        # `device_put` of a NumPy array sends each device only its shard, so no device needs memory
        # for the full array.
        return self.backend if _get_template_sharding(like) is None else NUMPY

    def to_template_device(self, array: Array, like: Array) -> Array:
        sharding = _get_template_sharding(like)
        if sharding is None:
            return array
        if isinstance(array, np.ndarray | np.generic):
            # This call raises LeafError if `device_put` would narrow the dtype.
            self.backend.get_native_dtype(NUMPY.get_dtype(array))
        return jax.device_put(array, sharding)

    def encode_metadata(self, value: Any) -> tuple[str, str] | None:
        if isinstance(value, jax.Device):
            return "device", f"{value.platform}:{value.id}"
        code = to_dtype_code(value.dtype) if type(value) is type(jnp.float32) else None
        return None if code is None else ("type", code)

    def decode_metadata(self, kind: str, name: str) -> Any:
        if kind != "device":
            return getattr(jnp, from_dtype_code(name).name)
        platform, _, device_id = name.partition(":")
        return {device.id: device for device in jax.devices(platform)}[int(device_id)]


def _get_template_sharding(like: Array) -> Sharding:
    """Return the sharding that `like` requires, or None if JAX may choose the device."""
    if is_traced(like) or not getattr(like, "committed", True):
        return None
    mesh = getattr(like.sharding, "mesh", None)
    if isinstance(mesh, jax.sharding.AbstractMesh):
        # The mesh may be abstract, as in a result of `jax.eval_shape`. An abstract mesh has no
        # devices, so use the mesh that `jax.set_mesh` has set.
        return None if mesh.empty else like.sharding.spec
    return like.sharding


CHECKPOINTS: Final = JaxCheckpointHooks(BACKEND)
