"""Sending lists of leaves between ranks.

A message starts with a header. The header contains a length prefix, a pickled description of the
leaves (the manifest), and the bytes of as many arrays as its size limit allows.

The remaining arrays are sent as one byte stream for each communication device. A stream is sent in
buckets of bounded size, so a rank never holds a second copy of those arrays.
"""

import contextlib
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ..backends.numpy.backend import NUMPY
from ..backends.registry import LIBRARIES, get_backend, get_backend_by_name
from ..engine.leaves import Leaves
from ..engine.ties import find_tied_leaves
from . import buckets
from .consistency import DeferredErrors, check_consistent
from .devices import list_wire_devices, select_wire_device_index
from .tensors import from_tensor, is_numeric_array, to_tensor, view_as_bytes

# A collective is a function that takes this rank's send buffers and receive buffers. All the
# buffers are tensors of equal length.
Collective = Callable[[list[Any], list[Any]], object]


@dataclass(frozen=True)
class _ArrayEntry:
    library: str
    dtype: Any
    shape: tuple[int, ...]
    device_type: str  # The device index is omitted, because it differs between ranks.
    # The index of the device that transfers the array, or None if the bytes are in the header.
    wire_device_index: int | None


@dataclass(frozen=True)
class _TiedEntry:
    # The index of an earlier leaf that is the same array as this leaf.
    index: int


class OutgoingMessage:
    """A message to send, which contains `leaves` and the picklable value `extra`.

    `lengths` lists the size in bytes of the header, followed by the size of each byte stream.
    """

    def __init__(self, leaves: list[Any], extra: Any, group: Any) -> None:
        devices = list_wire_devices(group)
        self.streams: list[list[Any]] = [[] for _ in devices]
        entries, inline_tensors, free_bytes = (
            list(leaves),
            [],
            buckets.get_message_bucket_length(group),
        )
        tied_indices = find_tied_leaves(Leaves(None, [], leaves))
        for index, leaf in enumerate(leaves):
            library = (get_backend(leaf) or NUMPY).name
            if index in tied_indices:
                entries[index] = _TiedEntry(tied_indices[index])
            elif is_numeric_array(leaf) and (library in LIBRARIES or isinstance(leaf, np.ndarray)):
                tensor = to_tensor(leaf)
                wire_device_index = select_wire_device_index(tensor, devices)
                is_inline = wire_device_index == 0 and tensor.nbytes <= free_bytes
                if is_inline:
                    inline_tensors.append(view_as_bytes(tensor).to(devices[0]))
                    free_bytes -= tensor.nbytes
                else:
                    self.streams[wire_device_index].append(tensor)
                entries[index] = _ArrayEntry(
                    library,
                    tensor.dtype,
                    tuple(tensor.shape),
                    tensor.device.type,
                    None if is_inline else wire_device_index,
                )
        manifest = pickle.dumps((entries, extra))
        prefix = bytearray(len(manifest).to_bytes(8, "little") + manifest)
        self.header = torch.cat(
            [torch.frombuffer(prefix, dtype=torch.uint8).to(devices[0]), *inline_tensors]
        )
        self.lengths = [
            len(self.header),
            *[sum(tensor.nbytes for tensor in stream) for stream in self.streams],
        ]


class _IncomingMessage:
    """A received message.

    The constructor allocates all arrays, and fills the arrays whose bytes are stored in `header`.
    """

    def __init__(self, header: Any, device_count: int) -> None:
        manifest_end = 8 + int.from_bytes(header[:8].cpu().numpy().tobytes(), "little")
        self.entries, self.extra = pickle.loads(header[8:manifest_end].cpu().numpy().tobytes())
        self.tensors: dict[int, Any] = {}
        self.streams: list[list[Any]] = [[] for _ in range(device_count)]
        inline_tensors: list[Any] = []
        for index, entry in enumerate(self.entries):
            if isinstance(entry, _ArrayEntry):
                tensor = torch.empty(entry.shape, dtype=entry.dtype, device=entry.device_type)
                self.tensors[index] = tensor
                (
                    inline_tensors
                    if entry.wire_device_index is None
                    else self.streams[entry.wire_device_index]
                ).append(tensor)
        buckets.unpack_bucket(header[manifest_end:], list(map(view_as_bytes, inline_tensors)))

    def extract_contents(self) -> tuple[list[Any], Any]:
        """Return the message's leaves and its `extra` value.

        The message drops its reference to each tensor after converting the tensor to a leaf.
        """
        self.streams.clear()
        leaves = self.entries
        for index, entry in enumerate(leaves):
            if isinstance(entry, _TiedEntry):
                leaves[index] = leaves[entry.index]
            elif isinstance(entry, _ArrayEntry):
                leaves[index] = from_tensor(
                    self.tensors.pop(index), get_backend_by_name(entry.library)
                )
        return leaves, self.extra


@contextlib.contextmanager
def exchange_messages(
    outgoing: list[OutgoingMessage],
    incoming_count: int,
    lengths: list[int],
    collective: Collective,
    group: Any,
) -> Iterator[list[tuple[list[Any], Any]]]:
    """Send the `outgoing` messages, and receive `incoming_count` messages.

    Yield a list with one (leaves, extra) pair for each received message. The caller's `with` block
    runs inside `check_consistent`. `lengths` is the elementwise maximum of
    `OutgoingMessage.lengths` over all ranks.
    """
    devices = list_wire_devices(group)
    header_length, *stream_lengths = lengths
    headers = _allocate_buffers(incoming_count, header_length, devices[0])
    if len(headers) > 0:
        collective([_pad_bytes(message.header, header_length) for message in outgoing], headers)
    bucket_length = buckets.get_message_bucket_length(group)
    with check_consistent("unpack", group):
        incoming = [_IncomingMessage(headers.pop(0), len(devices)) for _ in range(incoming_count)]
        if not any(stream_lengths):
            yield [message.extract_contents() for message in incoming]
            return
        staging = {
            wire_device_index: _allocate_buffers(
                len(outgoing) + incoming_count,
                min(length, bucket_length),
                devices[wire_device_index],
            )
            for wire_device_index, length in enumerate(stream_lengths)
            if length > 0
        }
    errors = DeferredErrors()
    for wire_device_index in list(staging):
        _transfer_streams(
            [message.streams[wire_device_index] for message in outgoing],
            [message.streams[wire_device_index] for message in incoming],
            stream_lengths[wire_device_index],
            staging.pop(wire_device_index),
            collective,
            errors,
        )
    with check_consistent("unpack", group):
        errors.raise_first_error()
        yield [message.extract_contents() for message in incoming]


def _transfer_streams(
    sources: list[list[Any]],
    targets: list[list[Any]],
    stream_length: int,
    staging: list[Any],
    collective: Collective,
    errors: DeferredErrors,
) -> None:
    """Send the streams in `sources` and receive the streams in `targets`, one bucket at a time.

    `staging` has one buffer for each stream in `sources`, followed by one for each in `targets`.
    """
    bucket_length, source_count = len(staging[0]), len(sources)
    iterators = [
        buckets.split_into_buckets(map(view_as_bytes, stream), bucket_length)
        for stream in sources + targets
    ]
    for start in range(0, stream_length, bucket_length):
        buffers = [buffer[: stream_length - start] for buffer in staging]
        with errors:
            for index in range(source_count):
                buckets.pack_bucket(next(iterators[index], []), buffers[index])
        collective(buffers[:source_count], buffers[source_count:])
        with errors:
            for index in range(source_count, len(buffers)):
                buckets.unpack_bucket(buffers[index], next(iterators[index], []))


def make_gather_collective(group: Any) -> Collective:
    return lambda sent, received: dist.all_gather(received, sent[0], group)


def _allocate_buffers(count: int, length: int, device: Any) -> list[Any]:
    return [torch.empty(length, dtype=torch.uint8, device=device) for _ in range(count)]


def _pad_bytes(tensor: Any, length: int) -> Any:
    padding = length - len(tensor)
    return tensor if padding == 0 else torch.nn.functional.pad(tensor, (0, padding))
