"""Implements `where`. Its operands `x` and `y` are called branches."""

from typing import Any, final

import numpy as np

from ...aliases import Array, Column, Dim, Leaf, PyTree, Selector, Shape
from ...backends.base import Backend, has_same_dtype, normalize_axis
from ...backends.dtypes import BOOL, OTHER
from ...backends.numpy.backend import NUMPY, NUMPY_SUBCLASS
from ...backends.registry import get_backend
from ...core.flatten import SequenceRule, flatten_tree
from ...core.kinds import is_node, is_packed
from ...core.values import is_number, is_same_value
from ...engine.arguments import is_scalar
from ...engine.casting import align_leading_axes, cast_like_leaf, convert_to_backend
from ...engine.column_items import (
    MAX_NDIM,
    column_from_object_array,
    column_to_object_array,
    get_column_shape,
    make_fill_item,
    to_object_array,
)
from ...engine.keyed_options import get_leaf_dim, is_keyed_option, resolve_leaf_dims
from ...engine.leaves import LeafVisitor, Leaves, collect_operand_leaves, materialize_iterator
from ...engine.roles import (
    BATCH_LIST_RULE,
    COLUMN,
    HAS_NUMBERS,
    HAS_NUMPY_SCALARS,
    UNKNOWN,
    get_role,
    scan_contents,
)
from ...engine.rows import check_negative_dims, check_unambiguous_sequences
from ...engine.scalars import ScalarColumn
from ...errors import LeafError
from ...packed.operands import has_uniform_batch_ndim, match_to_buffers
from ...packed.state import can_operate_on_parts
from ...paths import format_value


def where(condition: PyTree, x: PyTree, y: PyTree, dim: Dim, static: Selector) -> PyTree:
    if static is None and is_keyed_option(dim):
        # `dim` is given by key, so the traversal must record the keys. It does so whenever `static`
        # is not None.
        static = []
    x, y = materialize_iterator(x), materialize_iterator(y)
    return _select_trees(condition, x, y, dim, static, BATCH_LIST_RULE)


def _select_trees(
    condition: PyTree,
    x: PyTree,
    y: PyTree,
    dim: Dim,
    static: Selector,
    sequence_rule: SequenceRule | None,
) -> PyTree:
    # The result has the containers of the first operand, so `y` goes first if `x` is a leaf.
    is_swapped = not is_node(x)
    operands = [y, x, condition] if is_swapped else [x, y, condition]
    operands, axes = _match_packed_operands(operands, dim, static)
    names = ("y", "x", "the condition") if is_swapped else ("x", "y", "the condition")
    leaves, values = collect_operand_leaves(operands, names, static, axes, sequence_rule, 2)
    check_unambiguous_sequences(leaves)
    dims = resolve_leaf_dims(leaves, dim)
    check_negative_dims(leaves, dims)
    x_values, y_values = values[is_swapped], values[not is_swapped]
    visitor = _WhereVisitor(leaves, values[2], x_values, y_values, operands[:2], dims)
    return leaves.transform_tree(visitor)


def _match_packed_operands(
    operands: list[PyTree], dim: Dim, static: Selector
) -> tuple[list[PyTree], int]:
    """Prepare `operands` (`x`, `y` and the condition) for use on the buffers of a `Packed`.

    Return the operands matched to the buffers of `x`, and the number of leading axes that the
    operation uses. If the operation cannot run on those buffers, return `(operands, -1)`.
    """
    tree, other, condition = operands
    if not is_packed(tree) or static is not None:
        return operands, -1
    is_array = get_backend(condition) is not None
    if dim < 0 or (dim > 0 and not is_array):
        return operands, -1
    matched = [
        tree,
        match_to_buffers(tree, other),
        condition if is_array else match_to_buffers(tree, condition),
    ]
    axes = dim + int(condition.ndim) if is_array else 0
    is_match = matched[1] is not None and matched[2] is not None and has_uniform_batch_ndim(matched)
    return (matched, axes) if is_match and can_operate_on_parts(tree, axes) else (operands, -1)


@final
class _WhereVisitor(LeafVisitor):
    """Selects between `x_values[i]` and `y_values[i]` by `conditions[i]` for each leaf `i`.

    One condition or scalar usually applies to many leaves, so its conversions are cached.
    """

    def __init__(
        self,
        leaves: Leaves,
        conditions: list[Any],
        x_values: list[Any],
        y_values: list[Any],
        branch_trees: list[PyTree],
        dims: Any,
    ) -> None:
        self.dims = dims
        self.branch_trees = branch_trees
        self.leaves = leaves
        self.conditions = conditions
        self.x_values = x_values
        self.y_values = y_values
        self.conversion_cache: dict[Any, Any] = {}
        self.is_prefix_cache: bool | None = None
        self.last_numeric_condition: Any = None
        # These attributes cache the most recent arguments of `_get_mask` and the resulting masks.
        self.mask_condition: Any = None
        self.mask_backend: Backend | None = None
        self.mask_device: Any = None
        self.masks_by_axis_and_ndim: dict[int, Array] = {}

    def visit_other(self, index: int, leaf: Leaf) -> Any:
        condition, x, y = self.conditions[index], self.x_values[index], self.y_values[index]
        backend, y_backend, dim = get_backend(x), get_backend(y), get_leaf_dim(self.dims, index)
        if (is_node(x) or is_node(y)) and not getattr(x, "ndim", 0) and not getattr(y, "ndim", 0):
            is_row_mask = (
                not is_node(condition)
                or scan_contents(condition) & ~(HAS_NUMBERS | HAS_NUMPY_SCALARS) == 0
            )
            if is_row_mask and COLUMN in (get_role(x), get_role(y)):
                return _select_column_items(condition, x, y, dim)
            # Traverse the lists as containers, so that each item is matched with its own condition.
            return _select_trees(condition, x, y, dim, None, None)
        if condition is not self.last_numeric_condition:
            if not _is_numeric(condition):
                return _pass_through_constant(condition, x, y)
            self.last_numeric_condition = condition
        if backend is None and y_backend is None:
            for branch in (x, y):
                if (
                    branch is not leaf
                    and get_role(branch) == UNKNOWN
                    and type(branch) is not type(leaf)
                ):
                    raise self.leaves.make_unknown_leaf_error(index, branch)
            return self._select_non_arrays(condition, x, y)
        # If one branch is a NumPy scalar and the other branch is an array of another library,
        # convert the scalar like a Python number.
        if backend is None or (
            backend is NUMPY and y_backend is not None and not y_backend.supports_objects
        ):
            x = self._convert_branch(x, backend, y_backend or NUMPY, y)
            backend = y_backend or NUMPY
        elif y_backend is None or y_backend.name != backend.name:
            y = self._convert_branch(y, y_backend, backend, x)
        elif y_backend is NUMPY_SUBCLASS:
            backend = NUMPY_SUBCLASS
        reference = x if x.ndim >= y.ndim else y
        mask = self._get_mask(condition, backend, reference, dim)
        if reference.ndim > 0:
            other_branch = y if reference is x else x
            _check_mask_shape(backend.get_shape(mask), backend.get_shape(reference), other_branch)
        result = backend.where(mask, x, y)
        if backend is NUMPY and not has_same_dtype(x, y):
            return NUMPY.validate_join(result, [x, y])
        return result

    def _convert_branch(
        self, value: Any, value_backend: Backend | None, backend: Backend, reference: Array
    ) -> Array:
        """Return `value` as an array with the library, dtype and device of `reference`."""
        if value_backend is not None and not (value_backend is NUMPY and is_scalar(value)):
            raise LeafError(
                f"x and y must be arrays of the same library, got a {value_backend.name} array and "
                f"a {backend.name} array"
            )
        cache_key = (id(value), reference.dtype, backend, backend.get_device(reference))
        array = self.conversion_cache.get(cache_key)
        if array is None:
            is_non_numeric = (
                backend.get_dtype(reference).category == OTHER and backend.supports_objects
            )
            if is_non_numeric and is_number(value):
                # As in padding, a numeric fill value becomes None in an object array.
                array = backend.full(reference, (), value)
            else:
                array = cast_like_leaf(value, backend, reference)
            self.conversion_cache[cache_key] = array
        return array

    def _get_mask(self, condition: Any, backend: Backend, reference: Array, dim: int) -> Array:
        """Return `condition` as a boolean array that broadcasts against `reference`.

        The first axis of `condition` corresponds to axis `dim` of `reference`.
        """
        ndim: int = reference.ndim
        axis = 0 if dim == 0 or ndim == 0 else normalize_axis(dim, ndim)
        device = backend.get_device(reference)
        if (
            condition is not self.mask_condition
            or backend is not self.mask_backend
            or device != self.mask_device
        ):
            self.mask_condition, self.mask_backend, self.mask_device = condition, backend, device
            self.masks_by_axis_and_ndim = self.conversion_cache.setdefault(
                (id(condition), backend, device), {}
            )
        cache_key = axis * MAX_NDIM + ndim
        mask = self.masks_by_axis_and_ndim.get(cache_key)
        if mask is None:
            mask = np.array(condition) if get_backend(condition) is None else condition
            source_backend = get_backend(mask) or NUMPY
            mask = mask if source_backend.get_dtype(mask).category == BOOL else mask != 0
            if source_backend.name != backend.name:
                mask = convert_to_backend(backend, source_backend, mask, None, reference)
            if axis > 0:
                mask = backend.reshape(mask, (1,) * axis + tuple(mask.shape))
            mask = align_leading_axes(backend, mask, reference, "a condition")
            mask = backend.transfer.to_same_device(mask, reference)
            self.masks_by_axis_and_ndim[cache_key] = mask
        return mask

    def _is_second_operand_broadcast(self) -> bool:
        """Return whether one leaf of the second operand applies to a whole subtree of the first.

        For example, the result is True if the second operand is a single number.
        """
        if self.is_prefix_cache is None:
            first, second = [flatten_tree(tree) for tree in self.branch_trees]
            self.is_prefix_cache = len(second.nodes) < len(first.nodes)
        return self.is_prefix_cache

    def _select_non_arrays(self, condition: Any, x: Any, y: Any) -> Any:
        if is_number(x) != is_number(y) and self._is_second_operand_broadcast():
            # If one number is broadcast over a subtree, the constant leaves of that subtree are
            # kept.
            return y if is_number(x) else x
        if is_number(condition):
            return x if condition else y
        if not is_number(x) or not is_number(y):
            if is_same_value(x, y):
                return x
            if is_scalar(condition):
                return x if condition else y
            raise LeafError(
                f"cannot select by row between {format_value(x)} and {format_value(y)}, which "
                "have no rows"
            )
        backend = get_backend(condition) or NUMPY
        reference = np.array(condition) if get_backend(condition) is None else condition
        pair = ScalarColumn([x, y]).to_array(backend, reference)
        return backend.where(self._get_mask(condition, backend, reference, 0), pair[0], pair[1])


def _select_column_items(condition: Any, x: Any, y: Any, dim: int) -> Column:
    """Select items between two columns, or between a column and a scalar."""
    mask = (get_backend(condition) or NUMPY).transfer.to_builtin_numpy(
        condition if get_backend(condition) else np.array(condition)
    )
    while mask.ndim > 1 and mask.shape[-1] == 1:
        mask = mask[..., 0]
    column = x if is_node(x) else y
    axis = dim if dim >= 0 else normalize_axis(dim, len(get_column_shape(column, -1)))
    template = column_to_object_array(column, axis + max(mask.ndim, 1))
    x_items, y_items = _branch_to_object_array(x, template), _branch_to_object_array(y, template)
    if x_items.shape != y_items.shape or (mask.size != 1 and mask.shape != template.shape[axis:]):
        raise LeafError(
            f"the lists have shapes {x_items.shape} and {y_items.shape}, but the condition has "
            f"shape {mask.shape}"
        )
    return column_from_object_array(column, np.where(mask, x_items, y_items))


def _check_mask_shape(mask_shape: Shape, shape: Shape, other_branch: Array) -> None:
    """Raise LeafError if `mask_shape` does not broadcast against the operands `x` and `y`.

    Each length in `mask_shape` must be 1, or equal the corresponding length of either operand.
    `shape` is the shape of the operand with more axes, and `len(mask_shape) == len(shape)`.
    """
    for axis in range(len(shape)):
        length = mask_shape[axis]
        if length is shape[axis] or length == 1 or length == shape[axis]:
            continue
        other_axis = axis - len(shape) + other_branch.ndim
        if other_axis < 0 or other_branch.shape[other_axis] != length:
            raise LeafError(
                f"the condition has length {length} along dim {axis}, but the leaf has shape "
                f"{tuple(shape)}; if the rows of the leaf are on another axis, pass that axis as "
                "dim=, or pass a dict that maps keys to axes"
            )


def _branch_to_object_array(branch: Any, template: Array) -> Array:
    """Convert `branch`, which is a column or a scalar, to an object array.

    A scalar is broadcast to the shape of `template`.
    """
    if is_node(branch):
        return column_to_object_array(branch, template.ndim)
    fill = branch.item() if hasattr(branch, "item") else branch
    return to_object_array([make_fill_item(item, fill) for item in template.flat], template.shape)


def _is_numeric(value: Any) -> bool:
    """Return whether `value` is or contains numbers. An empty container counts as numeric."""
    backend = get_backend(value)
    if backend is not None:
        return backend.is_numeric(value)
    return scan_contents([value]) & (HAS_NUMBERS | HAS_NUMPY_SCALARS) != 0 or (
        is_node(value) and len(value) == 0
    )


def _pass_through_constant(condition: Any, x: Any, y: Any) -> Any:
    """Return whichever of `x` and `y` is non-numeric. `condition` is also non-numeric here.

    A comparison such as `tree > 0` passes strings through, so a condition tree may contain them.
    """
    constants = [value for value in (x, y) if not _is_numeric(value)]
    if len(constants) == 0 or not is_same_value(constants[0], constants[-1]):
        raise LeafError(
            "the condition for this leaf must contain booleans or numbers, "
            f"got {format_value(condition)}"
        )
    return constants[0]
