"""The collectives that move data without reducing it: `broadcast`, `scatter` and `all_gather`."""

from typing import Any, Literal, TypeVar

import torch.distributed as dist

from ..aliases import Leaf, PyTree, Remainder, Selector
from ..api.cut import batch_size, chunk, split
from ..api.join import cat
from ..core.kinds import repack_tree_like
from .consistency import check_consistent
from .devices import use_group_devices
from .local_tree import LocalTree, decode_tree
from .messages import exchange_messages, make_gather_collective

T = TypeVar("T")


def _is_source_rank(src: int, group: Any) -> bool:
    if src not in dist.get_process_group_ranks(group or dist.group.WORLD):
        raise ValueError(f"src must be a rank in the process group, got {src}")
    return bool(dist.get_rank() == src)


def _describe_any_leaf(leaf: Leaf) -> str:
    """Return the same description for every leaf, so that the ranks compare only their paths."""
    return "a leaf"


def broadcast(tree: PyTree, src: int = 0, *, group: Any = None) -> Any:
    """Return a copy of the tree of rank `src` on every rank, including `src`.

    Args:
        tree: On rank `src`, the tree to send. Other ranks pass None or a tree with the same paths.
        src: The global rank of the sender.
        group: The process group. The default is the group of all ranks.

    ```python
    config = leafwise.distributed.broadcast(config if rank == 0 else None)
    ```
    """

    def broadcast_bytes(sent: list[Any], received: list[Any]) -> None:
        dist.broadcast(received[0].copy_(sent[0]) if sent else received[0], src, group)

    outgoing = []
    with use_group_devices(group):
        with check_consistent(f"broadcast(src={src})", group) as metadata:
            is_source = _is_source_rank(src, group)
            local = LocalTree(tree) if is_source or tree is not None else None
            metadata.leaf_descriptions = (
                None if local is None else local.describe_leaves(_describe_any_leaf)
            )
            if local is not None and is_source:
                outgoing = [local.encode_message(group)]
                metadata.max_lengths = outgoing[0].lengths
        with exchange_messages(
            outgoing, 1, metadata.max_lengths, broadcast_bytes, group
        ) as messages:
            return repack_tree_like(tree, decode_tree(messages[0]))


def scatter(
    tree: PyTree,
    src: int = 0,
    dim: int = 0,
    *,
    remainder: Remainder = "spread",
    fill: Any = 0,
    static: Selector = None,
    group: Any = None,
) -> Any:
    """Split the tree of rank `src` into one chunk per rank, and return this rank's chunk.

    Args:
        tree: On rank `src`, the tree to split. Other ranks pass None or a tree with the same paths.
        src: The global rank of the sender.
        dim: The axis to split along.
        remainder: How to split a length that the number of ranks does not divide, as in `lw.chunk`.
            If "keep" gives fewer chunks than ranks, the last ranks receive empty chunks.
        fill: The padding value for `remainder="pad"`.
        static: A selector for the leaves that every rank receives without splitting.
        group: The process group. The default is the group of all ranks.

    ```python
    local_batch = leafwise.distributed.scatter(batch if rank == 0 else None)
    ```
    """

    def scatter_bytes(sent: list[Any], received: list[Any]) -> None:
        dist.scatter(received[0], sent or None, src, group)

    outgoing = []
    with use_group_devices(group):
        with check_consistent(f"scatter(src={src})", group) as metadata:
            is_source, world_size = _is_source_rank(src, group), dist.get_world_size(group)
            local = LocalTree(tree) if is_source or tree is not None else None
            metadata.leaf_descriptions = (
                None if local is None else local.describe_leaves(_describe_any_leaf)
            )
            if is_source:
                pieces = chunk(tree, world_size, dim, remainder=remainder, fill=fill, static=static)
                if len(pieces) < world_size:
                    sizes = [0, batch_size(tree, dim, static=static)]
                    pieces += split(tree, sizes, dim, static=static)[:1] * (
                        world_size - len(pieces)
                    )
                outgoing = [LocalTree(piece).encode_message(group) for piece in pieces]
                lengths = [message.lengths for message in outgoing]
                metadata.max_lengths = list(map(max, zip(*lengths, strict=True)))
        with exchange_messages(outgoing, 1, metadata.max_lengths, scatter_bytes, group) as messages:
            return decode_tree(messages[0])


def all_gather(
    tree: T,
    dim: int = 0,
    *,
    static: Selector = None,
    pad: Any = None,
    scalars: Literal["error", "stack"] = "error",
    group: Any = None,
) -> T:
    """Concatenate the trees of all ranks in rank order, and return the result on every rank.

    Args:
        tree: This rank's tree. All ranks must have the same paths, but the lengths of the arrays
            along `dim` may differ.
        dim: The axis to concatenate along.
        static: A selector for the leaves that are not concatenated, as in `lw.cat`.
        pad: The padding for arrays whose other axes differ in length, as in `lw.cat`.
        scalars: With "stack", scalars are stacked into one element per rank, as in `lw.cat`.
        group: The process group. The default is the group of all ranks.

    ```python
    all_predictions = leafwise.distributed.all_gather({"ids": ids, "logits": logits})
    ```
    """
    call = f"all_gather(dim={dim}, pad={pad!r}, scalars={scalars!r})"
    with use_group_devices(group):
        with check_consistent(call, group) as metadata:
            local = LocalTree(tree)
            metadata.leaf_descriptions = local.describe_leaves(_describe_any_leaf)
            outgoing = local.encode_message(group)
            metadata.max_lengths = outgoing.lengths
        world_size, collective = dist.get_world_size(group), make_gather_collective(group)
        with exchange_messages(
            [outgoing], world_size, metadata.max_lengths, collective, group
        ) as messages:
            trees = map(decode_tree, messages)
            joined: T = cat(trees, dim, static=static, pad=pad, scalars=scalars)
    return joined
