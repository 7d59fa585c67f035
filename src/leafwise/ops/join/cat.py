"""The implementation of `cat`, which concatenates trees along an existing axis."""

from typing import Any, Final, final

import numpy as np

from ...aliases import Array, Column, Leaf, PyTree, Selector
from ...backends.base import Backend, normalize_axis
from ...backends.numpy.backend import NUMPY
from ...backends.registry import get_backend
from ...core.markers import Rows
from ...core.nodes import ABSENT
from ...core.values import is_number
from ...engine.arguments import count_leading_axes
from ...engine.attributes import check_equal_attributes
from ...engine.casting import find_reference_array
from ...engine.column_items import (
    column_from_object_array,
    column_to_object_array,
    copy_inner_lists,
    make_fill_item,
    rebuild_column,
    to_object_array,
)
from ...engine.keyed_options import get_leaf_dim, is_keyed_option, resolve_leaf_dims
from ...engine.leaves import LeafVisitor, Leaves, validate_leaves
from ...engine.roles import (
    BATCH_LIST_RULE,
    HAS_LISTS,
    HAS_NONE,
    HAS_NUMBERS,
    HAS_NUMPY_SCALARS,
    HAS_TEXT,
    is_column,
    scan_contents,
)
from ...engine.rows import check_negative_dims, find_common_length
from ...engine.scalars import ScalarColumn
from ...engine.zipped_trees import (
    ZippedTrees,
    find_container_mismatch,
    get_first_present_value,
    has_uniform_type,
    is_null_column,
    is_nullable,
    validate_common_backend,
    validate_common_value,
)
from ...errors import LeafError, TreeError
from ...paths import format_value
from .cat_checks import check_columns, check_lists_of_rows, get_tree_leaves
from .dtypes import concat_arrays, promote_arrays
from .options import JoinOptions
from .pad import (
    compute_padded_shape,
    concat_padded,
    create_concat_mask,
    create_fill_array,
    create_stack_mask,
    create_static_mask,
    replace_axis_length,
    stack_padded,
)
from .shared_entries import expand_shared_entry
from .stack import convert_to_arrays
from .tuple_lists import convert_tuple_list

_LIST_LENGTH_HINT: Final = "if each item is a row, wrap the lists in lw.Rows"


def cat(trees: list[PyTree], dim: Any, static: Selector, options: JoinOptions, scalars: Any) -> Any:
    if scalars != "error" and scalars != "stack":
        raise ValueError(f'scalars must be "error" or "stack", got {scalars!r}')
    try:
        return _cat_trees(trees, dim, static, options, scalars)
    except TreeError as error:
        return cat(expand_shared_entry(trees, error), dim, static, options, scalars)


def _cat_trees(
    trees: list[PyTree], dim: Any, static: Selector, options: JoinOptions, scalars: Any
) -> Any:
    selectors = None if static is None else [static]
    fills_missing_keys = options.fills_missing_keys
    axes = -1 if options.returns_mask or options.pad is not None else count_leading_axes(dim)
    is_keyed = options.is_keyed or type(dim) is not int
    zipped = ZippedTrees(
        trees, BATCH_LIST_RULE, selectors, axes, fills_missing_keys, is_keyed, _LIST_LENGTH_HINT
    )
    leaves, groups = validate_leaves(zipped.leaves), zipped.columns
    leaves.moves_rows = True
    check_columns(zipped, len(trees))
    dims = resolve_leaf_dims(leaves, dim, not fills_missing_keys)
    check_negative_dims(leaves, dims)
    if dims == 0:
        check_lists_of_rows(leaves, groups)
    options.resolve_keyed_options(leaves)
    visitor = _CatVisitor(leaves, groups, dims, options, bool(scalars == "stack"))
    joined = leaves.transform_tree(visitor)
    return (joined, leaves.build_tree(visitor.masks)) if options.returns_mask else joined


@final
class _CatVisitor(LeafVisitor):
    """A visitor that concatenates the leaves at each path.

    If the `return_mask` option is set, `self.masks` collects the mask of each result.
    """

    def __init__(
        self,
        leaves: Leaves,
        groups: list[list[Leaf]],
        dims: Any,
        options: JoinOptions,
        stacks_scalars: bool,
    ) -> None:
        self.leaves = leaves
        self.groups = groups
        self.dims = dims
        self.options = options
        self.stacks_scalars = stacks_scalars
        self.masks: list[Any] = [None] * len(groups) if options.returns_mask else []
        # Maps a tree index to the cached row count of that tree.
        self.row_counts: dict[int, int] = {}

    def _get_row_count(self, tree_index: int) -> int:
        """Return the row count of the tree at `tree_index`.

        If a key is missing from that tree, `cat` fills in this number of rows.
        """
        if tree_index not in self.row_counts:
            values = get_tree_leaves(self.leaves, self.groups, tree_index).values
            values = [None if getattr(x, "ndim", 1) == 0 else x for x in values]
            try:
                length = find_common_length(self.leaves.replace_values(values), self.dims)
            except TreeError as error:
                error.tree_label = f"tree {tree_index}"
                raise
            if length is None:
                message = "cannot determine how many rows to fill, because the tree has no arrays"
                raise LeafError(message, None, f"tree {tree_index}")
            self.row_counts[tree_index] = length
        return self.row_counts[tree_index]

    def visit_array(self, index: int, backend: Backend, array: Array) -> Any:
        group = self.groups[index]
        if not has_uniform_type(group):
            group = self._convert_none_to_object_arrays(index, array)
            group = convert_to_arrays(group) if self.stacks_scalars else group
            backend = validate_common_backend(group)
        if self.options.is_strict and not self.stacks_scalars:
            return concat_arrays(backend, group, get_leaf_dim(self.dims, index))
        if self.stacks_scalars and get_first_present_value(group).ndim == 0:
            return self._stack_0d_arrays(index, backend, group)
        return self._concat_with_options(index, backend, group)

    def _convert_none_to_object_arrays(self, index: int, array: Array) -> list[Leaf]:
        """Return the leaves at `index`, with None and lists of None converted to object arrays.

        `array` is one of those leaves. Nothing is converted unless `array` has dtype object.
        """
        parts = self.groups[index].copy()
        for tree_index in range(len(parts) if is_nullable(array) else 0):
            part = parts[tree_index]
            if part is None or is_null_column(part):
                axis = normalize_axis(get_leaf_dim(self.dims, index), array.ndim)
                length = self._get_row_count(tree_index) if part is None else len(part)
                if part is None or axis == 0:
                    parts[tree_index] = np.empty(
                        replace_axis_length(array.shape, axis, length), object
                    )
        return parts

    def _stack_0d_arrays(self, index: int, backend: Backend, group: list[Array]) -> Array:
        padding = self.options.get_padding(index)
        if self.options.returns_mask:
            mask = create_stack_mask([None if x is ABSENT else () for x in group], 0, padding)
            self.masks[index] = backend.transfer.from_numpy(mask, get_first_present_value(group))
        return stack_padded(backend, group, 0, padding, self.options)

    def _concat_with_options(self, index: int, backend: Backend, group: list[Array]) -> Array:
        """Concatenate `group`, applying the options for missing keys, padding and masks."""
        dim, padding = get_leaf_dim(self.dims, index), self.options.get_padding(index)
        is_present = [array is not ABSENT for array in group]
        if not all(is_present):
            group = promote_arrays(backend, group)
            like = get_first_present_value(group)
            axis = normalize_axis(dim, like.ndim)
            shape = compute_padded_shape([x.shape for x in group if x is not ABSENT], padding, axis)
            for tree_index in [i for i in range(len(group)) if not is_present[i]]:
                fill_shape = replace_axis_length(shape, axis, self._get_row_count(tree_index))
                group[tree_index] = create_fill_array(backend, like, fill_shape, padding)
        if padding.value is None:
            joined = concat_arrays(backend, group, dim)
        else:
            joined = concat_padded(backend, group, dim, padding)
        if self.options.returns_mask:
            mask = create_concat_mask(
                [backend.get_shape(x) for x in group], is_present, dim, padding
            )
            self.masks[index] = backend.transfer.from_numpy(mask, joined)
        return joined

    def visit_number(self, index: int, number: Any) -> Any:
        group = self.groups[index]
        if not self.stacks_scalars or not all(is_number(x) or x is ABSENT for x in group):
            return self.visit_other(index, number)
        like = find_reference_array(self.leaves.values, [])
        backend = get_backend(like) or NUMPY
        scalars = self.options.get_padding(index).collect_scalars(group)
        if self.options.returns_mask:
            self.masks[index] = backend.transfer.from_numpy(scalars.build_mask(0), like)
        return scalars.to_array(backend, like)

    def visit_column(self, index: int, column: Column) -> Any:
        parts, dim = self.groups[index], get_leaf_dim(self.dims, index)
        for tree_index in range(len(parts)):
            part = parts[tree_index]
            is_missing = part is ABSENT or part is None
            if not is_missing and not is_column(part) and not is_null_column(part):
                if is_nullable(part) and all(is_null_column(x) for x in parts if is_column(x)):
                    return self.visit_array(index, NUMPY, part)
                message = (
                    "expected a list with one item per row and no arrays, as in the other trees, "
                    f"got {format_value(part)}"
                )
                raise LeafError(f"{message}; {_LIST_LENGTH_HINT}", None, f"tree {tree_index}")
        check_equal_attributes(parts)
        template = next((part for part in parts if isinstance(part, Rows)), column)
        if dim != 0:
            return self._concat_inner_lists(index, template, dim)
        items: list[Any] = []
        for tree_index in range(len(parts)):
            part = parts[tree_index]
            items.extend(
                [part] * self._get_row_count(tree_index) if part is ABSENT or part is None else part
            )
        scalars = None if isinstance(template, Rows) else self._pad_items(index, items)
        if self.options.returns_mask:
            self.masks[index] = (
                np.array([item is not ABSENT for item in items], bool)
                if scalars is None
                else scalars.build_mask(0)
            )
        if scalars is not None:
            items = scalars.to_array(NUMPY).tolist()
        elif any(part is ABSENT for part in parts):
            fill_item = self._create_fill_item(index, template, items)
            items = [fill_item if item is ABSENT else item for item in items]
        return rebuild_column(template, copy_inner_lists(items))

    def _pad_items(self, index: int, items: list[Any]) -> ScalarColumn | None:
        """Return `items` as a padded `ScalarColumn`, or None if padding does not apply.

        `items` are the items of a list column. They are padded only if they are lists of numbers or
        strings, and the `pad` option names the column's key.
        """
        padding = self.options.get_padding(index)
        if padding.value is None or not is_keyed_option(self.options.pad):
            return None
        items = [convert_tuple_list(item) for item in items]
        content_flags = scan_contents([item for item in items if item is not ABSENT])
        paddable_flags = HAS_LISTS | HAS_NUMBERS | HAS_NUMPY_SCALARS | HAS_TEXT | HAS_NONE
        if content_flags & HAS_LISTS == 0 or content_flags & ~paddable_flags:
            return None
        return padding.collect_scalars(items)

    def _create_fill_item(self, index: int, template: Column, items: Any) -> Any:
        """Return the item that fills each row of a column that is missing from a tree.

        If all `items` have the same nested structure, the result has that structure and contains
        the fill value. Otherwise the result is None.
        """
        if isinstance(template, Rows) or not self.options.fills_missing_keys:
            return None
        fill = self.options.get_padding(index).fill
        fill = 0 if fill is None else fill
        fill_items = [
            make_fill_item(item, fill) for item in items if item is not ABSENT and item is not None
        ]
        has_one_structure = all(
            fill_item is fill_items[0] or fill_item == fill_items[0] for fill_item in fill_items
        )
        return fill_items[0] if len(fill_items) > 0 and has_one_structure else None

    def _concat_inner_lists(self, index: int, template: Column, dim: int) -> Any:
        """Concatenate columns along a `dim` other than 0, by converting them to object arrays."""
        parts: list[Any] = [ABSENT if part is None else part for part in self.groups[index]]
        object_arrays: list[Array] = [
            part if part is ABSENT else column_to_object_array(part, count_leading_axes(dim))
            for part in parts
            if part is ABSENT or len(part) > 0
        ]
        like = next((array for array in object_arrays if array is not ABSENT), None)
        if like is None:
            object_arrays, like = [], to_object_array([], (0,))
        is_present = [array is not ABSENT for array in object_arrays]
        if not all(is_present):
            items = [item for array in object_arrays if array is not ABSENT for item in array.flat]
            fill_item = self._create_fill_item(index, template, items)
            axis = normalize_axis(dim, like.ndim)
            lengths = iter(
                [self._get_row_count(i) for i in range(len(parts)) if parts[i] is ABSENT]
            )
            for part_index in [i for i in range(len(object_arrays)) if not is_present[i]]:
                shape = replace_axis_length(like.shape, axis, next(lengths))
                object_arrays[part_index] = to_object_array(
                    [fill_item] * int(np.prod(shape)), shape
                )
        if self.options.returns_mask:
            masks = [
                np.full(x.shape, flag) for x, flag in zip(object_arrays, is_present, strict=True)
            ]
            self.masks[index] = NUMPY.concat(masks, dim) if masks else np.ones(0, bool)
        return (
            column_from_object_array(template, NUMPY.concat(object_arrays, dim))
            if object_arrays
            else template
        )

    def visit_other(self, index: int, leaf: Leaf) -> Any:
        for other_leaf in self.groups[index]:
            backend = get_backend(other_leaf)
            if backend is not None:
                return self.visit_array(index, backend, other_leaf)
        return self.visit_static(index, leaf)

    def visit_static(self, index: int, leaf: Leaf) -> Any:
        hint = "leaves that are not concatenated must be equal in all trees"
        hint += ', unless you pass scalars="stack"' if is_number(leaf) else ""
        value = validate_common_value(self.groups[index], hint)
        if self.options.returns_mask:
            self.masks[index] = create_static_mask(value)
        return value

    def translate_error(self, index: int, error: Exception) -> Exception:
        group, dim = self.groups[index], get_leaf_dim(self.dims, index)
        mismatch_error = find_container_mismatch(group)
        if mismatch_error is not None or (
            isinstance(error, TreeError) and not isinstance(error, IndexError)
        ):
            return mismatch_error or error
        first = get_first_present_value(group)
        shapes = [tuple(getattr(first if x is ABSENT else x, "shape", (0,))) for x in group]
        if self.stacks_scalars and () in shapes and len(set(shapes)) > 1:
            return LeafError(
                'with scalars="stack", a leaf must be 0-d in all trees or in none, '
                f"got shapes {set(shapes)}"
            )
        for tree_index, shape in enumerate(shapes):
            if len(shape) == 0:
                message = (
                    f"a 0-d array has no axis to concatenate along (dim={dim}); "
                    'pass scalars="stack" to stack the 0-d arrays'
                )
                return LeafError(message, None, f"tree {tree_index}")
            try:
                axis = normalize_axis(dim, len(shapes[0]))
            except LeafError as axis_error:
                return axis_error
            expected = replace_axis_length(shapes[0], axis, 0)
            if len(shape) != len(shapes[0]) or replace_axis_length(shape, axis, 0) != expected:
                message = f"expected shape {shapes[0]} except along dim {dim}, got {shape}"
                return LeafError(
                    f"{message}; pass pad= to pad the leaves to one shape",
                    None,
                    f"tree {tree_index}",
                )
        return error
