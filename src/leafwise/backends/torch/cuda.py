"""Runs the independent per-leaf calls of an operation on several CUDA streams."""

from collections.abc import Callable
from typing import Any, Final, final

import torch

from ...aliases import Array, PyTree
from ...core.flatten import flatten_tree
from ..aliases import Device
from .memory import is_builtin_tensor, is_readable

_STREAMS: Final[dict[Device, list[Any]]] = {}


@final
class StreamPool:
    """The side streams of one operation. `run` uses them round-robin, and `join` waits for them.

    A call that may depend on an earlier call runs on the current stream, after all earlier calls.
    Unless `is_read_only` is true, a call counts as dependent if one of its input tensors shares a
    storage with an input of an earlier call.
    """

    def __init__(self, stream_count: int, is_read_only: bool) -> None:
        self.stream_count = stream_count
        self.is_read_only = is_read_only
        self.call_count = 0
        self.main_streams: dict[Any, Any] = {}  # Maps each side stream to the caller's stream.
        self.storages_in_use: set[int] = set()

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        inputs = _find_tensors([args, kwargs])
        if not self._is_independent(inputs):
            self.join()
            return function(*args, **kwargs)
        inputs = [tensor for tensor in inputs if tensor.is_cuda]
        side_stream, main_stream = self._get_next_stream(inputs[0].device)
        with torch.cuda.stream(side_stream):
            result = function(*args, **kwargs)
        # The allocator must not reuse a tensor's memory while another stream may still read it.
        for tensor in inputs:
            tensor.record_stream(side_stream)
        for tensor in _find_tensors(result):
            if tensor.is_cuda and is_readable(tensor):
                tensor.record_stream(main_stream)
        return result

    def join(self) -> None:
        for side_stream, main_stream in self.main_streams.items():
            main_stream.wait_stream(side_stream)
        self.main_streams.clear()

    def _is_independent(self, inputs: list[Array]) -> bool:
        if len({tensor.device for tensor in inputs if tensor.is_cuda}) != 1:
            return False
        if not all(is_builtin_tensor(tensor) and is_readable(tensor) for tensor in inputs):
            return False  # `record_stream` does not work on a DTensor, or inside vmap.
        return self.is_read_only or mark_storages_in_use(self.storages_in_use, inputs)

    def _get_next_stream(self, device: Device) -> tuple[Any, Any]:
        """Return `(side_stream, main_stream)`, with `side_stream` ordered after `main_stream`."""
        streams = _STREAMS.setdefault(device, [])
        while len(streams) < self.stream_count:
            streams.append(torch.cuda.Stream(device))
        side_stream = streams[self.call_count % self.stream_count]
        self.call_count += 1
        if side_stream not in self.main_streams:
            self.main_streams[side_stream] = torch.cuda.current_stream(device)
        main_stream = self.main_streams[side_stream]
        # Wait before every call, because the main stream may have computed an operand meanwhile.
        side_stream.wait_stream(main_stream)
        return side_stream, main_stream


def mark_storages_in_use(in_use: set[int], tensors: list[Array]) -> bool:
    """Add the storage addresses of `tensors` to the set `in_use`.

    Return True if none of these addresses was already in `in_use`.
    """
    addresses = {tensor.untyped_storage().data_ptr() for tensor in tensors}
    is_exclusive = in_use.isdisjoint(addresses)
    in_use.update(addresses)
    return is_exclusive


def _find_tensors(tree: PyTree) -> list[Array]:
    return [leaf for leaf in flatten_tree(tree).leaves if isinstance(leaf, torch.Tensor)]
