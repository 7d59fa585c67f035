"""The `Sender` interface, and the lookup of the sender for each array library."""

import functools
import importlib
import sys
from typing import Final

from ..aliases import Array, Shape
from ..backends.base import Backend
from ..backends.dtypes import DType

# For an array of at least this size, a copy through a pipe is slower than a shared segment.
MIN_SHARED_BYTES: Final = 1 << 15
_SENDER_MODULES: Final = {"numpy": "ndarrays", "torch": "tensors"}


class Sender:
    """Prepares the arrays of one library for sending. This base class leaves them unchanged."""

    def allocate_shared_array(self, shape: Shape, dtype: DType) -> Array | None:
        """Return an uninitialized array in shared memory, or None if no segment is available."""
        return None

    def prepare_array(self, array: Array, is_new: bool) -> Array:
        """Return an array that equals `array` and is fast to send.

        If `is_new` is true, no other code references `array`, so it need not be copied.
        """
        return array


@functools.cache
def get_sender(backend: Backend) -> Sender:
    """Return the sender for `backend`. The first call registers the library's pickling function."""
    if backend.name not in _SENDER_MODULES:
        return Sender()
    package = __name__.rpartition(".")[0]
    sender: Sender = importlib.import_module(
        f"{package}.{_SENDER_MODULES[backend.name]}"
    ).register_sender()
    return sender


def is_in_loader_worker() -> bool:
    """Return whether this process is a worker of a torch DataLoader."""
    data_module = sys.modules.get("torch.utils.data")
    return data_module is not None and data_module.get_worker_info() is not None
