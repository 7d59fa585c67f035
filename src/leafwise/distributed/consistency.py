"""Checking that the ranks' calls and trees are consistent, before any rank waits for data."""

import contextlib
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from ..errors import LeafError, StructureError, TreeError
from ..paths import Path
from .devices import list_wire_devices


@dataclass
class RankMetadata:
    """The description of one rank's call, which `check_consistent` compares across ranks.

    `leaf_descriptions` is None on a rank that only receives and has no tree. If it differs between
    ranks, the error message includes `mismatch_note`.

    `max_lengths[0]` is the size in bytes of this rank's longest message header. Each later item is
    the size of the longest byte stream that this rank sends on one communication device.
    `check_consistent` replaces each size by its maximum over all ranks.
    """

    call: str
    max_lengths: list[int]
    leaf_descriptions: dict[Path, str] | None = None
    # The index of the device that transfers each tensor, or None if the ranks' indices differ.
    device_indices: list[int] | None = None
    mismatch_note: str = ""
    failure: tuple[str, Path | None] | None = field(default=None, repr=False)


class DeferredErrors:
    """A context manager that records an exception instead of propagating it.

    A rank that has failed can then still take part in the remaining collective calls.
    """

    def __init__(self) -> None:
        self.first_error: Exception | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_class: object, error: object, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        self.first_error = self.first_error or error
        return True

    def raise_first_error(self) -> None:
        if self.first_error is not None:
            raise self.first_error


@contextlib.contextmanager
def check_consistent(call: str, group: Any) -> Iterator[RankMetadata]:
    """Run the `with` block, and then raise on all ranks if any rank failed or the ranks differ.

    The block runs the code that may raise, and fills in the yielded `RankMetadata`. If all ranks
    are consistent, the check costs one small collective.
    """
    devices = list_wire_devices(group)
    metadata, local_error = RankMetadata(call, [0] * (len(devices) + 1)), None
    try:
        yield metadata
    except Exception as error:
        local_error = error
        message = error.args[0] if isinstance(error, TreeError) else repr(error)
        metadata.failure = (message, getattr(error, "path", None))
    if not _reduce_metadata(metadata, devices[0], group):
        all_metadata: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(all_metadata, metadata, group)
        if local_error is not None:
            raise local_error
        _raise_first_mismatch(all_metadata)


def _reduce_metadata(metadata: RankMetadata, device: Any, group: Any) -> bool:
    """Exchange `metadata` between the ranks, and update it in place.

    Return True if no rank failed and the calls and trees of all ranks match. Each digest is sent
    with its negation, so one MAX reduction gives both its maximum and its minimum.
    """
    call, device_digest = _compute_digest(metadata.call), _compute_digest(metadata.device_indices)
    if metadata.leaf_descriptions is None:
        leaf_bounds = [-(1 << 62)] * 2  # This value is below every digest, so MAX ignores it.
    else:
        leaves = _compute_digest(sorted(map(repr, metadata.leaf_descriptions.items())))
        leaf_bounds = [leaves, -leaves]
    has_failed = metadata.failure is not None
    tensor = torch.tensor(
        [
            has_failed,
            call,
            -call,
            device_digest,
            -device_digest,
            *leaf_bounds,
            *metadata.max_lengths,
        ],
        device=device,
    )
    dist.all_reduce(tensor, dist.ReduceOp.MAX, group)
    values = tensor.tolist()
    max_call, max_device_digest, max_leaves = values[1:7:2]
    min_call, min_device_digest, min_leaves = (-value for value in values[2:7:2])
    metadata.max_lengths = values[7:]
    if max_device_digest != min_device_digest:
        metadata.device_indices = None
    return not values[0] and max_call == min_call and max_leaves <= min_leaves


def _compute_digest(value: Any) -> int:
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=7).digest())


def _raise_first_mismatch(all_metadata: list[RankMetadata]) -> None:
    for rank, metadata in enumerate(all_metadata):
        if metadata.failure is not None:
            raise LeafError(*metadata.failure, f"rank {rank}")
        if metadata.call != all_metadata[0].call:
            raise StructureError(
                f"rank {rank} called {metadata.call}, but rank 0 called {all_metadata[0].call}"
            )
    described_ranks = [
        (rank, metadata.leaf_descriptions)
        for rank, metadata in enumerate(all_metadata)
        if metadata.leaf_descriptions is not None
    ]
    first_rank, first_descriptions = described_ranks[0]
    for rank, leaf_descriptions in described_ranks:
        for path in [*first_descriptions, *leaf_descriptions]:
            expected = first_descriptions.get(path, "no leaf")
            actual = leaf_descriptions.get(path, "no leaf")
            if expected != actual:
                is_in_both = path in first_descriptions and path in leaf_descriptions
                error_class = LeafError if is_in_both else StructureError
                message = f"expected {expected}, as on rank {first_rank}, got {actual}"
                error = error_class(message, path, f"rank {rank}")
                if all_metadata[rank].mismatch_note:
                    error.add_note(all_metadata[rank].mismatch_note)
                raise error
    raise StructureError(
        "the ranks' trees have keys of different types that compare equal, such as 1 and 1.0; "
        "use the same key types on all ranks"
    )
