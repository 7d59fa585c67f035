"""The `all_reduce` collective."""

import math
from typing import Any, Literal, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from ..backends.dtypes import FLOAT
from ..backends.numpy.backend import NUMPY
from ..backends.registry import get_backend
from ..core.flatten import flatten_tree
from ..core.values import is_number, is_same_value, is_text
from ..engine.attributes import check_no_array_attributes
from ..engine.roles import UNKNOWN, get_role
from ..errors import LeafError, wrap_leaf_error
from ..ops.template.state import list_state_entries
from ..paths import Path, format_value
from . import buckets
from .consistency import DeferredErrors, check_consistent
from .devices import select_wire_device_index, use_group_devices
from .local_tree import LocalTree, build_from_sorted_leaves
from .messages import OutgoingMessage, exchange_messages, make_gather_collective
from .tensors import from_tensor, is_numeric_array, to_tensor

T = TypeVar("T")
_REDUCE_OP_NAMES = {"sum": "SUM", "mean": "SUM", "min": "MIN", "max": "MAX"}
# The largest element is a complex128, or a float64 together with its is-NaN flag.
_MAX_ITEMSIZE = 16


def all_reduce(
    tree: T, op: Literal["sum", "mean", "min", "max"] = "sum", *, group: Any = None
) -> T:
    """Return a new tree in which each array and Python number is reduced across the ranks.

    Other leaves and extra attributes must be equal on all ranks. Half-precision floats are
    accumulated in float32, and integers in int64. A sum of integers or booleans has the default
    integer dtype of the array's library.

    Args:
        tree: This rank's tree. All ranks must have the same paths, shapes and dtypes.
        op: The elementwise reduction.
        group: The process group. The default is the group of all ranks.

    ```python
    metrics = leafwise.distributed.all_reduce({"loss": loss, "accuracy": accuracy}, "mean")
    ```
    """
    with use_group_devices(group) as devices:
        with check_consistent(f"all_reduce(op={op!r})", group) as metadata:
            if op not in _REDUCE_OP_NAMES:
                raise ValueError(f"op must be one of {tuple(_REDUCE_OP_NAMES)}, got {op!r}")
            local = LocalTree(tree, columns_as_leaves=False)
            leaves = local.leaves
            check_no_array_attributes(local.nodes)
            metadata.leaf_descriptions = local.describe_leaves(
                _describe_leaf
            ) | _describe_attributes(local)
            inputs, other_indices = _partition_leaves(local, op)
            outputs = {
                index: _allocate_output(leaves[index], inputs[index], op) for index in inputs
            }
            metadata.device_indices = [
                select_wire_device_index(tensor, devices) for tensor in inputs.values()
            ]
            staging = _allocate_staging_buffers(
                list(inputs.values()), metadata.device_indices, devices, op
            )
            outgoing = []
            if len(other_indices) > 0:
                outgoing = [
                    OutgoingMessage([leaves[index] for index in other_indices], None, group)
                ]
                metadata.max_lengths = outgoing[0].lengths

        # If any leaf's device type differs between ranks, reduce all leaves on `devices[0]`.
        batches: dict[tuple[int, str], list[int]] = {}
        for index, device_index in zip(
            inputs, metadata.device_indices or [0] * len(inputs), strict=True
        ):
            batches.setdefault((device_index, str(inputs[index].dtype)), []).append(index)
        errors = DeferredErrors()
        for (device_index, _), indices in batches.items():
            sources = [inputs.pop(index) for index in indices]
            _reduce_tensors(
                sources,
                [outputs[index] for index in indices],
                staging[device_index],
                op,
                group,
                errors,
            )

        message_count = dist.get_world_size(group) * len(outgoing)
        collective = make_gather_collective(group)
        with exchange_messages(
            outgoing, message_count, metadata.max_lengths, collective, group
        ) as messages:
            errors.raise_first_error()
            # Convert inside the `with` block, so that all ranks raise if a sum overflows the
            # integer dtype of the array library on only some ranks.
            for index in list(outputs):
                leaves[index] = _convert_to_leaf_backend(
                    outputs.pop(index), leaves[index], local.paths[index]
                )
            values_by_leaf = zip(*[rank_leaves for rank_leaves, _ in messages], strict=True)
            for index, values in zip(other_indices, values_by_leaf, strict=True):
                leaves[index] = _reduce_host_values(leaves[index], values, op, local.paths[index])
            reduced: T = build_from_sorted_leaves(local.nodes, local.order, leaves)
    return reduced


def _allocate_staging_buffers(
    tensors: list[Any], device_indices: list[int], devices: list[Any], op: str
) -> dict[int, Any]:
    """Return a dict that maps indices into `devices` to byte buffers on those devices.

    The keys are 0 and the values in `device_indices`. Each buffer has the same length on all ranks.
    """
    byte_count = sum(
        tensor.numel() * _get_bytes_per_element(tensor.dtype, op) for tensor in tensors
    )
    length = _MAX_ITEMSIZE * math.ceil(min(byte_count, buckets.BUCKET_BYTES) / _MAX_ITEMSIZE + 1)
    return {
        device_index: torch.empty(length, dtype=torch.uint8, device=devices[device_index])
        for device_index in {0, *device_indices}
    }


def _needs_nan_flags(dtype: Any, op: str) -> bool:
    """Return whether reducing `dtype` with `op` requires sending an is-NaN flag with each value.

    The flag is needed because the MIN and MAX reductions of torch's backends may drop a NaN,
    depending on which rank has the NaN.
    """
    return op in ("min", "max") and bool(dtype.is_floating_point)


def _get_bytes_per_element(dtype: Any, op: str) -> int:
    return int(_get_accumulator_dtype(dtype, op).itemsize) * (
        2 if _needs_nan_flags(dtype, op) else 1
    )


def _reduce_tensors(
    sources: list[Any],
    targets: list[Any],
    staging: Any,
    op: str,
    group: Any,
    errors: DeferredErrors,
) -> None:
    """Reduce `sources`, which all have the same dtype, into `targets`, one bucket at a time."""
    dtype, element_count = sources[0].dtype, sum(tensor.numel() for tensor in sources)
    has_flags = _needs_nan_flags(dtype, op)
    bucket_length = len(staging) // _get_bytes_per_element(dtype, op)
    buffer = staging.view(_get_accumulator_dtype(dtype, op))
    source_buckets = buckets.split_into_buckets(
        (tensor.reshape(-1) for tensor in sources), bucket_length
    )
    target_buckets = buckets.split_into_buckets(
        (tensor.view(-1) for tensor in targets), bucket_length
    )
    for start in range(0, element_count, bucket_length):
        length = min(bucket_length, element_count - start)
        bucket = buffer[: 2 * length if has_flags else length]
        values, flags = bucket[:length], bucket[length:]
        with errors:
            buckets.pack_bucket(next(source_buckets), values)
            if has_flags:
                flags.copy_(values.isnan()).mul_(1 if op == "max" else -1)
        dist.all_reduce(bucket, getattr(dist.ReduceOp, _REDUCE_OP_NAMES[op]), group)
        with errors:
            if has_flags:
                values.masked_fill_(flags != 0, math.nan)
            if op == "mean":
                values.div_(dist.get_world_size(group))
            buckets.unpack_bucket(values, next(target_buckets))


def _describe_attributes(local: LocalTree) -> dict[Path, str]:
    """Return a description of each extra attribute by path, for comparison across ranks.

    Extra attributes are not reduced, so their numbers and strings must be equal on all ranks.
    """
    descriptions = {}
    for state in list_state_entries(local.nodes):
        values = [
            leaf
            for leaf in flatten_tree(state.value).leaves
            if _is_host_number(leaf) or is_text(leaf)
        ]
        descriptions[state.path] = f"an attribute with the values {values}"
    return descriptions


def _describe_leaf(leaf: Any) -> str:
    if is_numeric_array(leaf):
        return f"{(get_backend(leaf) or NUMPY).get_dtype(leaf).name} of shape {tuple(leaf.shape)}"
    return "a number" if _is_host_number(leaf) else "a non-numeric leaf"


def _is_host_number(leaf: Any) -> bool:
    return is_number(leaf) or (get_backend(leaf) is NUMPY and leaf.dtype.kind in "biufc")


def _partition_leaves(local: LocalTree, op: str) -> tuple[dict[int, Any], list[int]]:
    """Separate the numeric arrays of `local` from its other leaves.

    Return a dict that maps the leaf index of each numeric array to a torch tensor, and a list of
    the indices of the other leaves.
    """
    tensors: dict[int, Any] = {}
    other_indices = []
    for index, leaf in enumerate(local.leaves):
        try:
            if is_numeric_array(leaf):
                tensor = to_tensor(leaf)
                if tensor.dtype is torch.uint64 or (tensor.is_complex() and op in ("min", "max")):
                    raise LeafError(f"op={op!r} does not support the dtype {tensor.dtype}")
                tensors[index] = tensor
            elif get_role(leaf) == UNKNOWN or isinstance(leaf, np.ma.MaskedArray):
                raise LeafError(
                    f"cannot reduce {format_value(leaf)} across ranks; "
                    "convert the leaf to an unmasked numeric array"
                )
            else:
                other_indices.append(index)
        except Exception as error:
            raise wrap_leaf_error(error, local.paths[index])  # noqa: B904
    return tensors, other_indices


def _get_accumulator_dtype(dtype: Any, op: str) -> Any:
    if dtype.is_floating_point or dtype.is_complex:
        return torch.float32 if dtype.itemsize < 4 else dtype
    return torch.float64 if op == "mean" else torch.int64


def _allocate_output(leaf: Any, tensor: Any, op: str) -> Any:
    dtype = tensor.dtype
    if not dtype.is_floating_point and not dtype.is_complex:
        if op == "mean":
            dtype = getattr(torch, (get_backend(leaf) or NUMPY).get_default_dtype(FLOAT).name)
        elif op == "sum":
            dtype = torch.int64
    return torch.empty(tensor.shape, dtype=dtype, device=tensor.device)


def _convert_to_leaf_backend(tensor: Any, leaf: Any, path: Path) -> Any:
    try:
        return from_tensor(tensor, get_backend(leaf) or NUMPY, leaf)
    except LeafError as error:
        raise error.set_default_path(path) from None


def _reduce_host_values(local_value: Any, rank_values: tuple[Any, ...], op: str, path: Path) -> Any:
    """Reduce `rank_values`, which has one value from each rank, with `op`.

    If the values are not numbers, check that they are equal instead of reducing them.
    """
    if not _is_host_number(local_value):
        for rank, leaf in enumerate(rank_values):
            if not is_same_value(rank_values[0], leaf):
                message = (
                    f"expected {format_value(rank_values[0])}, as on rank 0, "
                    f"got {format_value(leaf)}"
                )
                raise LeafError(message, path, f"rank {rank}")
        return local_value
    if op in ("min", "max"):
        extreme = min(rank_values) if op == "min" else max(rank_values)
        return next((number for number in rank_values if number != number), extreme)
    total = sum(number.item() if hasattr(number, "item") else number for number in rank_values)
    return total / len(rank_values) if op == "mean" else total
