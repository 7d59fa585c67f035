"""Plans and commits in-place operations, so that a failure leaves the tree unchanged.

Every write is validated, and its value computed at least once, before the first write happens.
"""

from typing import Any, Final, final

from mypy_extensions import mypyc_attr

from ..aliases import Array, Leaf, PyTree
from ..backends.base import Backend
from ..backends.memory import EMPTY_SPAN, Span, SpanUnion
from ..backends.numpy.backend import NUMPY
from ..backends.registry import get_backend
from ..core.callbacks import CallbackKind
from ..core.match import match_subtrees
from ..core.rebind import make_lost_write_error, rebind_leaves
from ..core.values import is_same_value
from ..errors import LeafError
from ..paths import format_path
from .casting import cast_inplace_result
from .leaves import Leaves
from .roles import COLUMN
from .tiles import compute_tile_keys

# Results are kept in memory until `commit`, up to this total size in bytes. Further results are
# computed twice: once to check for errors, and once to write.
_MAX_STAGED_BYTES: Final = 1 << 22


@final
@mypyc_attr(acyclic=True)
class _PendingWrite:
    def __init__(self, index: int, key: tuple[Any, ...], value: Any) -> None:
        self.index = index
        self.key = key
        self.value = value


@final
class WritePlan:
    """Collects the writes of one in-place operation. `commit` applies them.

    Args:
        leaves: The leaves to modify.
        sources: The values that will be written, or from which those values will be computed.
        out_of_place_name: The function to suggest if the tree is immutable. An empty string means
            that `leaves` are private copies, from which `commit` builds a new tree.
        check_writable: Whether to check that each array is writable. If False, the caller must
            perform that check.
    """

    def __init__(
        self,
        leaves: Leaves,
        sources: list[Any],
        out_of_place_name: str,
        check_writable: bool = True,
    ) -> None:
        self.leaves = leaves
        self.out_of_place_name = out_of_place_name
        self.new_leaves: list[Leaf] | None = None
        self.pending_writes: list[_PendingWrite] = []
        self.deferred_calls: list[tuple[Any, ...]] = []
        self.first_writes_by_view: dict[Any, _PendingWrite] = {}
        self.lazy_copies: dict[int, Array] = {}  # Each key is the `id` of a leaf.
        self.staged_bytes: Any = 0
        # This stays None if no leaf to be written shares memory with another leaf or a source.
        self.overlaps: SpanUnion | None = None
        common_backend = leaves.common_backend
        if common_backend is None or not common_backend.memory.can_write_directly(
            leaves.get_arrays(), sources
        ):
            self.overlaps = SpanUnion(
                [self._get_span(index) for index in range(len(leaves.values))]
            )
            if check_writable:
                leaves.map_leaves(self._check_writable)
        if out_of_place_name and any(isinstance(node.kind, CallbackKind) for node in leaves.nodes):
            self._check_leaves_are_not_copies()

    def _check_leaves_are_not_copies(self) -> None:
        """Raise an error if a registered class returns new leaves each time that it is flattened.

        Writing to such temporary leaves would not modify the tree.
        """
        for index, second_leaf in enumerate(match_subtrees(self.leaves.nodes, self.leaves.tree)):
            leaf = self.leaves.values[index]
            get_view_id = self.get_leaf_backend(index).memory.get_view_id
            is_list = self.leaves.get_role(index) == COLUMN and isinstance(leaf, list)
            if second_leaf is not leaf and (
                is_list
                or (self.is_mutable(index) and get_view_id(second_leaf) != get_view_id(leaf))
            ):
                raise make_lost_write_error(self.leaves.get_path(index))

    def _get_span(self, index: int) -> Span:
        leaf = self.leaves.values[index]
        if not self.is_mutable(index):
            return EMPTY_SPAN
        return self.get_leaf_backend(index).memory.get_span(leaf)

    def _check_writable(self, index: int, leaf: Leaf) -> None:
        if self.is_mutable(index):
            self.get_leaf_backend(index).memory.check_writable(leaf)

    def get_leaf_backend(self, index: int) -> Backend:
        return self.leaves.backends[index] or NUMPY

    def is_mutable(self, index: int) -> bool:
        backend = self.leaves.backends[index]
        return backend is not None and backend.memory.is_mutable(self.leaves.values[index])

    def is_sparse(self, index: int) -> bool:
        leaf = self.leaves.values[index]
        return self.overlaps is not None and self.get_leaf_backend(index).memory.is_sparse(leaf)

    def is_unaliased(self, index: int) -> bool:
        """Return whether the leaf at `index` is mutable and shares no memory with another leaf."""
        return self.overlaps is None or (
            self.overlaps.is_isolated[index] and self.is_mutable(index)
        )

    def can_overwrite_source(self, source: Any) -> bool:
        """Return whether `source` shares memory with any leaf that may be written."""
        backend = None if self.overlaps is None else get_backend(source)
        if self.overlaps is None or backend is None or not backend.memory.is_mutable(source):
            return False
        return self.overlaps.has_overlap(backend.memory.get_span(source))

    def copy_if_aliased(self, source: Any) -> Any:
        """Return `source`, or a copy if the writes could modify `source`."""
        if self.can_overwrite_source(source):
            return (get_backend(source) or NUMPY).copy(source)
        return source

    def validate_value(self, index: int, value: Any) -> Any:
        """Return `value`, or a copy of `value` if it shares memory with a leaf to be written.

        Raise an error if autograd forbids writing `value` to the leaf at `index`.
        """
        if self.overlaps is not None:
            self.get_leaf_backend(index).memory.check_autograd_write(
                self.leaves.values[index], value
            )
        return self.copy_if_aliased(value)

    def plan_write(
        self, index: int, key: tuple[Any, ...], value: Array, operands_used: Any = None
    ) -> None:
        """Plan the write `leaf[key] = value` for the leaf at `index`.

        Tied leaves share their memory, so they are written once and must receive equal values. If
        `operands_used` is given, the equality check compares it instead of `value`.
        """
        if self.overlaps is None:
            self._queue_write(index, key, value)
        elif self.is_sparse(index):
            raise LeafError("cannot assign to a sparse tensor; convert it with to_dense() first")
        elif not self.is_mutable(index):
            self.plan_rebind(
                index, self.get_leaf_backend(index).put(self.leaves.values[index], key, value)
            )
        elif self.is_unaliased(index) or not self.is_duplicate_write(
            index, key, value if operands_used is None else operands_used
        ):
            self._queue_write(index, key, self.validate_value(index, value))

    def _queue_write(self, index: int, key: tuple[Any, ...], value: Any) -> None:
        """Queue a write for `commit`.

        If the backend's copies are lazy, write to a copy now, so that an invalid `key` raises
        early.
        """
        backend = self.get_leaf_backend(index)
        if backend.memory.has_lazy_copies and (self.overlaps is not None or _has_array_index(key)):
            leaf = self.leaves.values[index]
            # Reuse an existing copy, because tied leaves may be written with different values of
            # `key`.
            copy = self.lazy_copies.get(id(leaf))
            if copy is None:
                copy = self.lazy_copies[id(leaf)] = backend.copy(leaf)
            self.pending_writes.append(_PendingWrite(index, (), backend.put(copy, key, value)))
        else:
            self.pending_writes.append(_PendingWrite(index, key, value))

    def is_duplicate_write(self, index: int, key: tuple[Any, ...], value: Any) -> bool:
        """Return whether an earlier write to a tied leaf already covers this write.

        Raise LeafError if the earlier write has the same `key` and a different `value`.
        """
        backend, values = self.get_leaf_backend(index), self.leaves.values
        first_write = self.first_writes_by_view.setdefault(
            backend.memory.get_view_id(values[index]), _PendingWrite(index, key, value)
        )
        if first_write.index == index or not is_same_value(first_write.key, key):
            return False
        if not is_same_value(
            backend.memory.get_local_shard(first_write.value), backend.memory.get_local_shard(value)
        ):
            tied_path = format_path(self.leaves.get_path(first_write.index))
            raise LeafError(f"the leaf is tied to {tied_path}, but would receive different values")
        # A tensor and its detached view share elements, but have separate autograd histories.
        is_tracking = backend.is_tracking_gradients
        return not is_tracking(values[index]) or is_tracking(values[first_write.index])

    def plan_update(
        self, index: int, function: Any, operands: list[Any], is_elementwise: bool = True
    ) -> None:
        """Plan to set the leaf at `index` to `function(leaf, *operands)`.

        To limit memory use, a large result may be computed in tiles, or recomputed in `commit`.
        """
        backend, leaf = self.get_leaf_backend(index), self.leaves.values[index]
        if not self.is_mutable(index):
            return self.plan_overwrite(index, function(leaf, *operands), operands)
        is_tracking = any(
            (get_backend(operand) or NUMPY).is_tracking_gradients(operand)
            for operand in [leaf, *operands]
        )
        self.staged_bytes += backend.get_nbytes(leaf) if backend.has_views else 0
        if (
            self.staged_bytes <= _MAX_STAGED_BYTES
            or is_tracking
            or not self.is_unaliased(index)
            or self.is_sparse(index)
        ):
            # Autograd may save the old values for the backward pass, so compute from a copy.
            old_value = backend.copy(leaf) if is_tracking else leaf
            result = function(
                old_value, *[old_value if operand is leaf else operand for operand in operands]
            )
            return self.plan_write(index, (), cast_inplace_result(result, backend, leaf), operands)
        self.staged_bytes -= backend.get_nbytes(leaf)
        operands = [
            operand if operand is leaf else self.copy_if_aliased(operand) for operand in operands
        ]
        is_tiled = is_elementwise and not any(
            isinstance(operand, (list, tuple)) for operand in operands
        )
        keys = compute_tile_keys(backend, leaf) if is_tiled else [()]
        for key in keys:
            _compute_tile(backend, function, leaf, operands, key)
        return self.defer_call(_write_tiles, backend, function, leaf, operands, keys)

    def plan_overwrite(self, index: int, result: Any, operand: Any) -> None:
        """Plan to set the whole leaf at `index` to `result`, which was computed from `operand`."""
        if self.is_mutable(index):
            self.plan_write(index, (), result, operand)
        elif self.leaves.backends[index] or not _is_same_number(self.leaves.values[index], result):
            self.plan_rebind(index, result)

    def plan_rebind(self, index: int, leaf: Leaf) -> None:
        """Plan to replace the leaf at `index` by `leaf` in its container."""
        if self.new_leaves is None:
            self.new_leaves = self.leaves.values.copy()
        self.new_leaves[index] = leaf

    def defer_call(self, *call: Any) -> None:
        """Queue `call`, a function followed by its arguments, for `commit`.

        The function must not raise, because the earlier writes cannot be rolled back.
        """
        self.deferred_calls.append(call)

    def commit(self) -> PyTree:
        """Apply all planned writes, and return the tree.

        Leaves are rebound before any array is written, because a container may reject a new leaf,
        and only rebinding can be rolled back.
        """
        leaves = self.leaves
        if self.new_leaves is not None and self.out_of_place_name:
            rebind_leaves(
                leaves.tree,
                leaves.nodes,
                self.new_leaves,
                self.out_of_place_name,
                leaves.is_caller_owned,
            )
        for write in self.pending_writes:
            self.get_leaf_backend(write.index).put(
                leaves.values[write.index], write.key, write.value
            )
        for call in self.deferred_calls:
            call[0](*call[1:])
        if self.out_of_place_name:
            return leaves.tree
        return leaves.build_tree(self.new_leaves or leaves.values)


def _has_array_index(key: tuple[Any, ...]) -> bool:
    return any(get_backend(item) is not None for item in key)


def _compute_tile(
    backend: Backend, function: Any, leaf: Array, operands: list[Any], key: tuple[Any, ...]
) -> Array:
    tile = leaf[key] if len(key) > 0 else leaf
    operand_tiles = [_get_operand_tile(operand, leaf.shape, key) for operand in operands]
    return cast_inplace_result(function(tile, *operand_tiles), backend, tile)


def _get_operand_tile(operand: Any, shape: Any, key: tuple[Any, ...]) -> Any:
    backend = get_backend(operand)
    if backend is None or len(key) == 0 or operand.ndim == 0:
        return operand
    return backend.xp.broadcast_to(operand, tuple(shape))[key]


def _write_tiles(
    backend: Backend, function: Any, leaf: Array, operands: list[Any], keys: list[Any]
) -> None:
    for key in keys:
        backend.put(leaf, key, _compute_tile(backend, function, leaf, operands, key))


def _is_same_number(old: Any, new: Any) -> bool:
    """Return whether `new` has the same type and value as `old`. NaN equals NaN.

    If so, the caller skips the write, which avoids rebuilding an immutable model.
    """
    return type(old) is type(new) and is_same_value(old, new)
