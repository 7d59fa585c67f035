"""The implementation of `collate`, which stacks samples into arrays of one library.

In a DataLoader worker, large results are written directly into shared memory, which saves a copy.
"""

from typing import Any

import numpy as np

from ...aliases import Array, Leaf, PyTree, Selector
from ...backends.base import Backend
from ...backends.numpy.backend import NUMPY
from ...backends.registry import get_backend, get_backend_by_name
from ...core.markers import Rows
from ...engine.leaves import Leaves
from ...errors import TreeError
from ...ipc.sender import MIN_SHARED_BYTES, get_sender, is_in_loader_worker
from ..convert.conversion import ConversionVisitor
from ..send.sendable import sendable
from .options import JoinOptions
from .pad import DeferredPaddedStack
from .shared_entries import expand_shared_entry
from .stack import DeferredStack, StackVisitor


def collate(
    trees: list[PyTree],
    library: Any,
    dim: Any,
    static: Selector,
    keep: Selector,
    options: JoinOptions,
) -> Any:
    target, conversion = get_backend_by_name(library), ConversionVisitor(library, None)
    is_in_worker = is_in_loader_worker()
    try:
        visitor = StackVisitor(trees, dim, static, keep, options)
        visitor.min_deferred_bytes = options.min_deferred_bytes = (
            MIN_SHARED_BYTES if is_in_worker else -1
        )
        visitor.stack_leaves(target)
    except TreeError as error:
        return collate(expand_shared_entry(trees, error), library, dim, static, keep, options)

    def convert_result(index: int, result: Leaf) -> Leaf:
        if isinstance(result, DeferredStack):
            result = _stack_into_shared_memory(target, result)
        elif isinstance(result, DeferredPaddedStack):
            result = _pad_into_shared_memory(target, result)
        backend = get_backend(result)
        if backend is None:
            return result
        if (
            backend.supports_objects
            and result.dtype.kind in "OSUT"
            and index not in visitor.static_indices
        ):
            return Rows(result.tolist())
        return (
            result
            if backend is target or index in visitor.numpy_only_indices
            else conversion.convert_array(backend, result)
        )

    nodes = visitor.leaves.nodes
    visitor.masks = Leaves(None, nodes, visitor.masks).map_leaves(convert_result)
    results = Leaves(None, nodes, visitor.results).map_leaves(convert_result)
    batch = visitor.attach_masks(visitor.leaves.build_tree(results))
    if not is_in_worker:
        return batch
    new_arrays = [
        results[index] for index in range(len(results)) if index not in visitor.static_indices
    ]
    return sendable(batch, new_arrays + visitor.masks)


def _stack_into_shared_memory(target: Backend, stack: DeferredStack) -> Array:
    """Evaluate the deferred `stack`, and write the result to an array in shared memory.

    `target` is the backend of that array. If shared memory cannot be used, the result is a
    process-local array.
    """
    backend, first = stack.backend, stack.arrays[0]
    can_write = backend is NUMPY or (backend is target and str(backend.get_device(first)) == "cpu")
    out = (
        get_sender(target).allocate_shared_array(stack.shape, backend.get_dtype(first))
        if can_write
        else None
    )
    if out is None:
        return stack.to_array()
    stack.write_into(out if backend is target else target.transfer.to_numpy(out))
    return out


def _pad_into_shared_memory(target: Backend, padded: DeferredPaddedStack) -> Array:
    """Evaluate the deferred stack `padded`, and write the result to an array in shared memory.

    `target` is the backend of that array. If shared memory cannot be allocated, the result is a
    process-local NumPy array.
    """
    out = get_sender(target).allocate_shared_array(padded.shape, NUMPY.get_dtype(padded.rows))
    if out is None:
        out = np.empty(padded.shape, padded.rows.dtype)
        padded.write_into(out)
    else:
        padded.write_into(target.transfer.to_numpy(out))
    return out
