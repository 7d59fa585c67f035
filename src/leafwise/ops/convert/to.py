"""Implements `to`, which converts the library and dtype of each leaf and moves it to a device."""

from typing import Any

from ...aliases import PyTree, Selector
from ...backends.dtypes import OTHER, get_dtype_by_name, get_dtype_name
from ...backends.registry import LIBRARIES
from ...core.kinds import is_node
from ...core.nodes import LEAF_NODE
from ...core.registry import FIXED_FIELDS
from ...core.traced import TRACED
from ...engine.leaves import Leaves, collect_leaves, select_weights
from ...engine.ties import find_tied_leaves
from ...engine.variables import find_shared_variables, restore_shared_variables
from ...paths import format_value
from .accelerator import convert_accelerator_leaves, group_accelerator_leaves
from .conversion import ConversionVisitor
from .devices import Mover


def resolve_positional_targets(
    targets: tuple[Any, ...], library: Any, device: Any, dtype: Any
) -> tuple[Any, Any, Any]:
    """Return `(library, device, dtype)`, updated from the positional `targets`.

    Each target is recognized as a library name or a dtype, and is otherwise treated as a device.
    """
    values = [library, device, dtype]
    for target in targets:
        is_library = isinstance(target, str) and (target == "numpy" or target in LIBRARIES)
        is_dtype = isinstance(target, type) or (
            not is_node(target) and get_dtype_by_name(get_dtype_name(target)).category != OTHER
        )
        index = 0 if is_library else 2 if is_dtype else 1
        if values[index] is not None:
            name = "library" if is_library else "dtype" if is_dtype else "device"
            raise TypeError(
                f"to() got multiple values for {name}: {format_value(values[index])} and "
                f"{format_value(target)}"
            )
        values[index] = target
    return values[0], values[1], values[2]


def to(
    tree: PyTree, library: Any, device: Any, dtype: Any, non_blocking: bool, static: Selector
) -> PyTree:
    mover = Mover(non_blocking=non_blocking)
    return convert_tree(tree, ConversionVisitor(library, dtype), device, mover, static)


def convert_tree(
    tree: PyTree, conversion: ConversionVisitor, device: Any, mover: Mover, static: Selector
) -> PyTree:
    """Apply `conversion` to the leaves of `tree`, and then move them to `device` with `mover`."""
    target = conversion.target
    # A sharding refers to the axes of each leaf. It cannot apply to the buffers of a `Packed`,
    # which share only the batch axes with the leaves.
    axes = -1 if is_node(device) and device is not None else len(getattr(device, "spec", ()))
    leaves = collect_leaves(tree, static, axes, allow_decimals=True)
    if target is None or device is not None:
        leaves = _mark_fixed_fields_static(leaves)
    # Flax NNX requires its random generator state to stay in JAX arrays.
    if target is not None and target.name != "jax":
        leaves = select_weights(leaves, skip_numbers=False)
    devices = conversion.devices = (
        None if device is None else leaves.broadcast_argument(device, "device")
    )
    needs_conversion = target is not None or conversion.dtype is not None
    accelerator_groups = group_accelerator_leaves(leaves) if needs_conversion and not TRACED else {}
    source = leaves.common_backend
    can_share = target is not None and target.has_views and source is not None and source.has_views
    may_copy = conversion.dtype is not None or device is not None or len(accelerator_groups) > 0
    # Leaves that share one array (tied leaves) stay tied after a zero-copy conversion. If the
    # conversion may copy, find the tied leaves, so that each shared array is converted only once.
    if not TRACED and (may_copy or not can_share):
        conversion.ties = {
            index: first_index
            for index, first_index in find_tied_leaves(leaves).items()
            if devices is None or devices[index] is devices[first_index]
        }
    for backend, indices in accelerator_groups.items():
        leaves = convert_accelerator_leaves(leaves, backend, indices, conversion)
    values = leaves.visit_leaves(conversion) if needs_conversion else leaves.values.copy()
    for index, first_index in conversion.ties.items():
        values[index] = values[first_index]
    if devices is not None:
        backends = [
            None if backend is None else conversion.get_result_backend(backend, value)
            for backend, value in zip(leaves.backends, leaves.values, strict=True)
        ]
        values = mover.move_leaves(
            leaves.replace_values(values), backends, devices, conversion.deferred_dtypes
        )
    return restore_shared_variables(leaves.build_tree(values), find_shared_variables(leaves))


def _mark_fixed_fields_static(leaves: Leaves) -> Leaves:
    """Return `leaves`, with the role of each field that must not be converted set to STATIC.

    For example, torch requires `PackedSequence.batch_sizes` to be an int64 tensor on the CPU.
    """
    leaf_index = 0
    for node in leaves.nodes:
        leaf_index += node is LEAF_NODE
        field = None if node.arity == 0 else FIXED_FIELDS.get(node.kind.cls)
        if field is not None:
            leaves.selector_ids = leaves.selector_ids or [0] * len(leaves.values)
            leaves.selector_ids[leaf_index + node.get_keys().index(field)] = 1
            leaves = leaves.replace_values(leaves.values)
    return leaves
