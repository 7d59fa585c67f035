"""Forwards an in-place NumPy or torch call to each array. A failed call modifies no leaf."""

from typing import Any, final

import numpy as np

from ...aliases import Array, Leaf, PyTree
from ...backends.base import Backend
from ...backends.numpy.backend import NUMPY
from ...backends.registry import get_backend
from ...core.build import build_tree
from ...core.flatten import flatten_tree
from ...core.traced import TRACED
from ...core.values import is_same_value
from ...engine.tiles import compute_tile_keys
from ...engine.writes import WritePlan
from ...errors import LeafError
from ...paths import format_path
from .forward import ForwardVisitor
from .function_categories import ELEMENTWISE, MASKED_ELEMENTWISE
from .library_call import LibraryCall


def forward_inplace_call(
    function: Any, name: str, args: Any, kwargs: Any, cls: Any, library: str | None
) -> PyTree:
    """Call `function`, which modifies its first argument, on each leaf. Return the tree."""
    visitor = _InPlaceForwardVisitor(LibraryCall(function, name, args, kwargs, cls, library))
    visitor.leaves.visit_leaves(visitor)
    for index, other_arguments in visitor.planned_calls.values():
        visitor.schedule_write(index, other_arguments)
    return visitor.writes.commit()


@final
class _InPlaceForwardVisitor(ForwardVisitor):
    """Plans one in-place call per leaf. Leaves that share one array (tied leaves) get one call.

    To raise errors before any leaf is modified, the function first runs on a copy of the array.
    This dry run happens once for each distinct signature of the arguments.
    """

    def __init__(self, call: LibraryCall) -> None:
        super().__init__(call, is_inplace=True)
        backend = self.leaves.common_backend
        self.is_element_write = backend is None or backend.memory.is_element_write(call.name)
        sources = flatten_tree([call.args[1:], call.kwargs], axes_used=0).leaves
        self.writes = WritePlan(
            self.leaves, sources, "the out-of-place form of the function", check_writable=False
        )
        # Maps the identity of each target to its leaf index and the remaining arguments.
        self.planned_calls: dict[Any, tuple[int, list[Any]]] = {}
        self.tested_signatures: set[Any] = set()
        # Maps a leaf index to the result that was computed on a copy of that leaf.
        self.copies: dict[int, Array] = {}

    def visit_array(self, index: int, backend: Backend, array: Array) -> Any:
        if self.should_pass_through(backend, array):
            return None
        if self.is_foreign_scalar(array):
            return self.visit_number(index, array.item())
        if not backend.memory.is_mutable(array):
            # The array is immutable. For a NumPy scalar, modify a copy and use it as the new leaf.
            # For a JAX array, the call raises an exception.
            temporary = np.array(array) if backend.supports_objects else array
            self.call_on_leaf(index, temporary)
            return self.writes.plan_rebind(index, temporary[()])
        args, kwargs = self.build_arguments(index, array)
        other_arguments = flatten_tree([args[1:], kwargs]).leaves
        target_id = backend.memory.get_view_id(array) if self.is_element_write else id(array)
        first_index, first_arguments = self.planned_calls.setdefault(
            target_id, (index, other_arguments)
        )
        if first_index != index:
            if not is_same_value(
                backend.memory.get_local_shard(first_arguments),
                backend.memory.get_local_shard(other_arguments),
            ):
                raise LeafError(
                    "this leaf is tied to an earlier leaf, but their arguments differ in the call "
                    f"to {self.call.name}; pass the same arguments for "
                    f"{format_path(self.leaves.get_path(first_index))} and for this leaf"
                )
            # Among tied leaves, call the function on one that tracks gradients, if there is any.
            is_tracking = backend.is_tracking_gradients
            if not is_tracking(array) or is_tracking(self.leaves.values[first_index]):
                return None
            self.planned_calls[target_id] = (index, other_arguments)
        # Do not repeat a call that takes a callback, because the callback may have side effects.
        if any(callable(other) for other in other_arguments):
            backend.memory.check_writable(array)
            return self._call_on_copy(index)
        # `torch.compile` needs no dry run, because an invalid call fails during tracing, before any
        # leaf is modified.
        if not TRACED and self._should_dry_run(backend, array, other_arguments):
            is_uniform = (
                self.call.category == ELEMENTWISE
                and not backend.is_tracking_gradients(array)
                and not any(getattr(other, "ndim", 0) for other in other_arguments)
            )
            # If the function is elementwise and its other arguments are scalars, a dry run on one
            # tile (a small slice of `array`) raises the same errors as one on the whole array.
            key = compute_tile_keys(backend, array)[0] if is_uniform else ()
            args = (array[key], *args[1:]) if len(key) > 0 else args
            backend.memory.dry_run(self.function, self.call.name, args, kwargs)
        return None

    def visit_number(self, index: int, number: Any) -> Any:
        if self.call.category in (ELEMENTWISE, MASKED_ELEMENTWISE):
            temporary = self.call.to_library_array(number, self.leaves)
            self.call_on_leaf(index, temporary)
            self.writes.plan_overwrite(index, temporary.item(), None)

    def _should_dry_run(self, backend: Backend, array: Array, other_arguments: list[Any]) -> bool:
        """Return whether the call on `array` needs a dry run, and record the call's signature.

        No dry run is needed if a call with the same signature has already passed one.

        An error may depend on the values of an index or of a distribution's parameters, so those
        arguments are compared by identity. Other float arrays are compared by shape and dtype.
        """
        is_random = backend.memory.is_random_op(self.call.name)
        signature = (
            _get_array_signature(array),
            *[
                id(other) if is_random else _get_argument_signature(other)
                for other in other_arguments
            ],
        )
        is_needed = (
            signature not in self.tested_signatures or backend.memory.can_raise_after_write()
        )
        is_needed = is_needed or not backend.memory.can_write_directly([array], [])
        self.tested_signatures.add(signature)
        return is_needed

    def _call_on_copy(self, index: int) -> None:
        self.copies[index] = self.writes.get_leaf_backend(index).copy(self.leaves.values[index])
        self.call_on_leaf(index, self.copies[index])

    def schedule_write(self, index: int, other_arguments: list[Any]) -> None:
        """Add the call for the leaf at `index` to the write plan."""
        writes, array = self.writes, self.leaves.values[index]
        memory = writes.get_leaf_backend(index).memory
        # An element that belongs to several overlapping leaves must be modified only once.
        is_aliased = not TRACED and not writes.is_unaliased(index) and len(self.planned_calls) > 1
        if is_aliased and index not in self.copies and memory.is_pointwise(self.call.name):
            self._call_on_copy(index)
        if index in self.copies:
            writes.defer_call(writes.get_leaf_backend(index).put, array, (), self.copies[index])
            return
        args, kwargs = self.build_arguments(index, array)
        if self.is_element_write and any(
            writes.can_overwrite_source(other) for other in other_arguments
        ):
            nodes = flatten_tree([args[1:], kwargs]).nodes
            trailing_args, kwargs = build_tree(
                nodes, [writes.copy_if_aliased(other) for other in other_arguments]
            )
            args = (array, *trailing_args)
        writes.defer_call(_call_function, self.function, args, kwargs)


def _call_function(function: Any, args: Any, kwargs: Any) -> None:
    function(*args, **kwargs)


def _get_array_signature(array: Array) -> Any:
    backend = get_backend(array) or NUMPY
    return type(array), backend.get_dtype(array).name, tuple(array.shape), backend.get_device(array)


def _get_argument_signature(value: Leaf) -> Any:
    backend = get_backend(value)
    return (
        _get_array_signature(value)
        if backend is not None and backend.get_dtype(value).is_inexact()
        else id(value)
    )
