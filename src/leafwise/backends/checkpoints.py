"""`CheckpointHooks`, the library-specific parts of saving and loading."""

import sys
from typing import Any, Final

from ..aliases import Array
from .base import Backend
from .dtypes import FLOAT4_PAIRS
from .registry import LIBRARIES, get_backend_by_name, import_library_module

# These libraries have immutable arrays. They are listed by name, so that reading a file does not
# need to import them.
IMMUTABLE_LIBRARIES: Final = ("jax",)


class CheckpointHooks:
    """Detects tied arrays, places arrays on devices and encodes metadata for one library.

    The default methods use the array API standard. A `like` parameter is a leaf of the template
    that the user passed to `load`.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.has_float4_pairs = hasattr(backend.xp, FLOAT4_PAIRS.name)

    def get_tie_id(self, array: Array) -> Any:
        """Return a hashable ID that is equal for tied arrays, which share their elements.

        `array` may be an abstract array, which has no memory.
        """
        return id(array)

    def is_loaded_in_place(self, array: Array) -> bool:
        """Return whether a model copies loaded values into `array`, as `load_state_dict` does."""
        return False

    def is_sharded(self, array: Array) -> bool:
        """Return whether `leafwise.distributed` saves `array` as one shard from each rank."""
        return False

    def check_fully_addressable(self, array: Array) -> None:
        """Raise LeafError if some elements of `array` are not addressable from this process."""

    def get_staging_backend(self, like: Array) -> Backend:
        """Return the backend that casts a loaded array to the dtype of `like`.

        The cast happens before `to_template_device` moves the array.
        """
        return self.backend

    def to_template_device(self, array: Array, like: Array) -> Array:
        """Return `array` with the device and the sharding of `like`."""
        return array.to_device(like.device)

    def encode_metadata(self, value: Any) -> tuple[str, str] | None:
        """Return `(kind, name)` if `value` is a dtype or a device of this library, or else None."""
        return None

    def decode_metadata(self, kind: str, name: str) -> Any:
        """Return the dtype or device that `encode_metadata` encoded as `(kind, name)`.

        The arguments come from a file, so they may be invalid.
        """
        raise NotImplementedError


_HOOKS_BY_LIBRARY: Final[dict[str, CheckpointHooks]] = {}


def get_checkpoint_hooks(backend: Backend) -> CheckpointHooks:
    name = backend.name
    if name not in _HOOKS_BY_LIBRARY:
        _HOOKS_BY_LIBRARY[name] = (
            import_library_module(name, "checkpoints").CHECKPOINTS
            if name == "numpy" or name in LIBRARIES
            else CheckpointHooks(backend)
        )
    return _HOOKS_BY_LIBRARY[name]


def encode_dtype_or_device(value: Any) -> list[str] | None:
    """Return `[library, kind, name]` for a dtype or a device, or None for any other value."""
    if type(value) in (bool, int, float, str):
        return None
    for library in list_imported_libraries():
        encoded = get_checkpoint_hooks(get_backend_by_name(library)).encode_metadata(value)
        if encoded is not None:
            return [library, encoded[0], encoded[1]]
    return None


def list_imported_libraries() -> list[str]:
    """Return the names of the array libraries that this process has imported."""
    return ["numpy", *[name for name, (module, _) in LIBRARIES.items() if module in sys.modules]]
