"""Implements `setitem`, and `at(tree)[key].set` and `.add`."""

from typing import Any, final

from ...aliases import Array, Column, Leaf, PyTree, Selector, Shape
from ...backends.base import Backend
from ...backends.dtypes import OTHER
from ...core.build import build_tree
from ...core.flatten import check_tree_limits, flatten_tree
from ...core.kinds import is_node
from ...core.match import MATCH_WRITTEN_VALUE, match_prefix
from ...core.values import is_number, is_text
from ...engine.casting import cast_like_leaf
from ...engine.column_items import (
    check_selected_items,
    copy_inner_lists,
    rebuild_column,
    to_object_array,
)
from ...engine.leaves import LeafVisitor, materialize_iterator
from ...engine.roles import (
    HAS_ARRAYS,
    HAS_NUMBERS,
    HAS_NUMPY_SCALARS,
    is_array_literal,
    is_text_array,
    scan_contents,
)
from ...engine.rows import collect_row_leaves
from ...engine.writes import WritePlan
from ...engine.zipped_trees import is_same_tree
from ...errors import LeafError, MissingKeyError, StructureError
from ...packed.operands import match_to_buffers
from ...paths import format_value
from .column_writes import add_items, assign_items, broadcast_to_items
from .duplicate_indices import DeduplicatedWrite, deduplicate_selection
from .getitem import is_common_index, locate_column_items, resolve_keys
from .keys import Key
from .selection import Selection


def setitem(tree: PyTree, index: Any, value: Any, static: Selector, aligned: Any) -> PyTree:
    return _write_tree(tree, index, value, static, aligned, in_place=True, accumulate=False)


def update_copy(
    tree: PyTree, index: Any, value: Any, static: Selector, aligned: Any, accumulate: bool
) -> PyTree:
    """Return a copy of `tree` with `value` assigned at `index`.

    If `accumulate` is true, `value` is added to the existing elements instead.
    """
    return _write_tree(tree, index, value, static, aligned, in_place=False, accumulate=accumulate)


@final
class _CopyMutableVisitor(LeafVisitor):
    """Copies everything that a write would modify in place: mutable arrays, and lists."""

    def visit_array(self, index: int, backend: Backend, array: Array) -> Array:
        return backend.copy(array) if backend.memory.is_mutable(array) else array

    def visit_column(self, index: int, column: Column) -> Column:
        flat = flatten_tree(column, lambda item: not isinstance(item, list))
        return build_tree(flat.nodes, flat.leaves)


def _write_tree(
    tree: PyTree,
    index: Any,
    value: Any,
    static: Selector,
    aligned: Any,
    *,
    in_place: bool,
    accumulate: bool,
) -> PyTree:
    common_key = _parse_write_key(index) if is_common_index(index) else None
    value = materialize_iterator(value)
    buffer_value = (
        None
        if common_key is None or static is not None
        else match_to_buffers(tree, value, can_cast=True)
    )
    axes = -1 if common_key is None or buffer_value is None else common_key.count_axes_used()
    leaves = collect_row_leaves(tree, static, axes, in_place=in_place, indexed=in_place)
    value = value if buffer_value is None or leaves.has_unpacked else buffer_value
    try:
        leaf_values = match_prefix(
            leaves.nodes, value, "the value", is_array_literal, MATCH_WRITTEN_VALUE
        )
    except MissingKeyError as error:
        fix = "use tree[name][index] = ..., or write to lw.select(tree, *names)"
        error.args = (f"{error.args[0]}; to write only some entries, {fix}",)
        raise
    keys = resolve_keys(leaves, common_key, index, _parse_write_key, aligned)
    if not in_place:
        leaves = leaves.replace_values(leaves.visit_leaves(_CopyMutableVisitor()))
    plan = WritePlan(leaves, leaf_values, "lw.at(tree)[key].set(value)" if in_place else "")
    leaves.visit_leaves(_SetitemVisitor(plan, keys, leaf_values, value, accumulate))
    return plan.commit()


def _parse_write_key(index: Any) -> Key:
    return Key(index, is_for_write=True)


@final
class _SetitemVisitor(LeafVisitor):
    """Validates the write to each leaf, and adds the write to `plan`.

    `root_value` is the value that the caller passed. `leaf_values[i]` is the part of that value to
    write to leaf `i`.
    """

    def __init__(
        self,
        plan: WritePlan,
        keys: list[Any],
        leaf_values: list[Any],
        root_value: Any,
        accumulate: bool,
    ) -> None:
        self.accumulate = accumulate
        self.plan = plan
        self.keys = keys
        self.leaf_values = leaf_values
        self.root_value = root_value
        self.first_index_by_column_id: dict[int, int] = {}
        # These attributes cache the most recent argument and result of `deduplicate_selection`.
        self.cached_selection: Selection | None = None
        self.deduplicated: DeduplicatedWrite | None = None

    def visit_array(self, index: int, backend: Backend, array: Array) -> Any:
        if self.accumulate and is_text_array(backend, array):
            return None
        key: Key = self.keys[0 if len(self.keys) == 1 else index]
        value, shape = self.leaf_values[index], backend.get_shape(array)
        selection = None if key.traced_backend is not None else key.get_selection(shape)
        if not backend.is_numeric(array) or (type(value) is not type(array) and is_node(value)):
            is_single_element = selection is not None and selection.get_result_shape(shape) == ()
            value = _validate_object_value(value, backend, array, is_single_element)
        if selection is None:
            items = key.to_traced_items(backend, array)
            value = cast_like_leaf(value, backend, array, is_stored=True)
            value = _validate_value_shape(backend, value, tuple(array[items].shape))
            return self._plan_array_write(index, items, value)
        if is_number(value) and _can_write_python_number(backend, array, key):
            value = backend.get_dtype(array).validate_number(value)
        else:
            value = cast_like_leaf(value, backend, array, is_stored=True)
            value = _align_value_with_selection(backend, value, selection, shape)
        if selection.is_empty(shape):
            return None
        if not key.is_advanced:
            return self._plan_array_write(index, selection.items, value)
        may_conflict = not self.accumulate and key.mask is None and getattr(value, "ndim", 0) > 0
        if may_conflict and _has_unordered_writes(backend, array):
            if selection is not self.cached_selection:
                self.deduplicated = deduplicate_selection(selection)
                self.cached_selection = selection
            if self.deduplicated is not None:
                value = self.deduplicated.select_values(backend, value, shape)
                selection = self.deduplicated.selection
        return self._plan_array_write(index, selection.get_native_items(backend, array), value)

    def _plan_array_write(self, index: int, items: tuple[Any, ...], value: Any) -> None:
        plan = self.plan
        if self.accumulate:
            result = plan.get_leaf_backend(index).add_at(plan.leaves.values[index], items, value)
            plan.plan_rebind(index, result)
        else:
            plan.plan_write(index, items, value)

    def visit_column(self, index: int, column: Column) -> Any:
        if (
            self.accumulate
            and scan_contents(column) & (HAS_ARRAYS | HAS_NUMBERS | HAS_NUMPY_SCALARS) == 0
        ):
            return None  # Like all arithmetic, `add` skips a column that has no numbers.
        target = list(column) if isinstance(column, tuple) else column
        key: Key = self.keys[0 if len(self.keys) == 1 else index]
        parents, offsets, shape = locate_column_items(target, key)
        old_items = [parents[i][offsets[i]] for i in range(len(offsets))]
        check_selected_items(column, old_items)
        value = self.leaf_values[index]
        new_items = copy_inner_lists(broadcast_to_items(value, column, old_items, shape))
        if target is column:
            first_index = self.first_index_by_column_id.setdefault(id(column), index)
            if first_index != index and not is_same_tree(self.leaf_values[first_index], value):
                raise LeafError(
                    "the leaf is the same list object as an earlier leaf, but the values to write "
                    f"to the two leaves differ: {format_value(self.leaf_values[first_index])} for "
                    f"the earlier leaf, and {format_value(value)} for this leaf"
                )
            if not self.accumulate:
                return self.plan.defer_call(assign_items, parents, offsets, new_items)
        (add_items if self.accumulate else assign_items)(parents, offsets, new_items)
        return self.plan.plan_rebind(index, rebuild_column(column, target))

    def visit_static(self, index: int, leaf: Leaf) -> Any:
        return self.visit_other(index, leaf)

    def visit_other(self, index: int, leaf: Leaf) -> Any:
        """Raise LeafError if the value to write differs from `leaf`, a constant without rows.

        There is one exception: if a single non-text value is broadcast to the whole tree, `leaf` is
        skipped.
        """
        value = self.leaf_values[index]
        is_broadcast = (
            value is self.root_value and not is_text(value) and self.plan.leaves.has_rows()
        )
        if not is_broadcast and not is_same_tree(leaf, value):
            raise LeafError(
                f"cannot write {format_value(value)} to the leaf {format_value(leaf)}, which has "
                "no rows; create the tree with lw.stack or lw.zeros_like(tree, batch=n), which "
                "convert numbers and strings to arrays"
            )


def _can_write_python_number(backend: Backend, array: Array, key: Key) -> bool:
    """Return whether a Python number can be written to `array` without conversion to an array.

    With an index array on an accelerator, torch would copy the number to the accelerator and
    synchronize.
    """
    if not backend.has_views or backend.get_dtype(array).category == OTHER:
        return False
    return not (key.is_advanced and backend.is_on_accelerator(array))


def _has_unordered_writes(backend: Backend, array: Array) -> bool:
    """Return whether an indexed write to `array` stores its elements in an undefined order.

    NumPy, and JAX on the CPU, write the elements in index order.
    """
    if backend.supports_objects:
        return False
    return backend.memory.is_mutable(array) or backend.is_on_accelerator(array)


def _validate_object_value(
    value: Any, backend: Backend, target: Array, is_single_element: bool
) -> Any:
    """Validate `value` for the dtype of the array `target`, and return the value to write.

    This function is called if `value` is a container or `target` is non-numeric. A single element
    of an object array stores any object without conversion. For other dtypes, a container
    that is not a list raises StructureError.
    """
    if is_node(value):
        check_tree_limits(value)
    is_object_array = backend.supports_objects and target.dtype == object
    if is_object_array and is_single_element and getattr(value, "ndim", 1) > 0:
        return to_object_array([value], ())
    if is_node(value) and not isinstance(value, list) and not is_object_array:
        raise StructureError(f"expected a leaf, got {type(value).__name__}", None, "the value")
    return value


def _align_value_with_selection(
    backend: Backend, value: Array, selection: Selection, leaf_shape: Shape
) -> Array:
    """Validate the shape of `value`, and reverse it along the flipped axes of `selection`."""
    if not selection.has_result_shape(leaf_shape, backend.get_shape(value)):
        value = _validate_value_shape(backend, value, selection.get_result_shape(leaf_shape))
    if len(selection.flipped_axes) == 0:
        return value
    missing_ndim = len(selection.get_result_shape(leaf_shape)) - value.ndim
    axes = [axis - missing_ndim for axis in selection.flipped_axes if axis >= missing_ndim]
    return backend.flip(value, axes) if len(axes) > 0 else value


def _validate_value_shape(backend: Backend, value: Array, shape: Shape) -> Array:
    """Remove leading axes of length 1 from `value` until it has at most `len(shape)` axes.

    Return the result. Raise LeafError if `value` does not broadcast to `shape`.
    """
    value_shape = backend.get_shape(value)
    extra_ndim = max(0, len(value_shape) - len(shape))
    padded_shape = (1,) * extra_ndim + shape
    for offset in range(1, len(value_shape) + 1):
        if value_shape[-offset] != 1 and value_shape[-offset] != padded_shape[-offset]:
            raise LeafError(
                f"cannot broadcast a value of shape {tuple(value_shape)} to a selection of shape "
                f"{shape}"
            )
    return backend.reshape(value, tuple(value_shape[extra_ndim:])) if extra_ndim > 0 else value
