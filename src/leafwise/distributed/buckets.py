"""Copying tensors through a staging buffer of bounded size, one bucket at a time."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

BUCKET_BYTES = 16 << 20
_MAX_BUCKET_DIVISOR = 16  # With smaller buckets, latency would dominate the transfer time.


def get_message_bucket_length(group: Any) -> int:
    """Return the maximum number of bytes of one message to transfer in one collective call.

    The limit decreases as `group` grows, because a rank may hold a buffer of this size for every
    rank.
    """
    return BUCKET_BYTES // min(int(dist.get_world_size(group)), _MAX_BUCKET_DIVISOR)


def split_into_buckets(flat_tensors: Iterable[Any], bucket_length: int) -> Iterator[list[Any]]:
    """Split `flat_tensors` into buckets, and yield each bucket as a list of tensor slices.

    Every bucket except the last has `bucket_length` elements in total.
    """
    pieces: list[Any] = []
    free_length = bucket_length
    for flat in flat_tensors:
        while flat.numel() > free_length:
            yield [*pieces, flat[:free_length]]
            flat, pieces, free_length = flat[free_length:], [], bucket_length
        pieces.append(flat)
        free_length -= flat.numel()
    yield pieces


def pack_bucket(pieces: list[Any], bucket: Any) -> None:
    """Copy `pieces` to the start of `bucket`, converting to the device and dtype of `bucket`."""
    if len(pieces) > 1:
        pieces = [torch.cat([piece.to(bucket.device) for piece in pieces])]
    for piece in pieces:
        bucket[: piece.numel()].copy_(piece)


def unpack_bucket(bucket: Any, pieces: list[Any]) -> None:
    """Copy consecutive elements from the start of `bucket` into `pieces`."""
    lengths = [piece.numel() for piece in pieces]
    for piece, part in zip(pieces, bucket[: sum(lengths)].split_with_sizes(lengths), strict=True):
        piece.copy_(part)
