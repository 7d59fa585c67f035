"""The implementation of `stack`, which stacks trees along a new axis."""

from typing import Any, Final, final

import numpy as np

from ...aliases import Array, Leaf, PyTree, Selector, Shape
from ...backends.base import Backend, is_same_shape, normalize_axis
from ...backends.dtypes import OTHER
from ...backends.numpy.backend import NUMPY
from ...backends.registry import get_backend
from ...core.batch_sizes import check_batch_sizes
from ...core.markers import Rows
from ...core.node_lists import get_leaf_scopes
from ...core.nodes import ABSENT, IN_MODEL
from ...core.values import is_number, is_same_value, is_text
from ...engine.attributes import check_no_array_attributes
from ...engine.casting import cast_like_leaf, find_reference_array, list_to_numpy
from ...engine.column_items import column_to_object_array
from ...engine.keyed_options import get_leaf_dim, resolve_leaf_dims
from ...engine.leaves import LeafVisitor
from ...engine.objects import is_stateful_object
from ...engine.roles import (
    HAS_ARRAYS,
    HAS_CONTAINERS,
    HAS_DATA,
    SAMPLE_LIST_RULE,
    is_record_list,
    scan_contents,
)
from ...engine.scalars import ScalarColumn
from ...engine.zipped_trees import (
    ZippedTrees,
    find_container_mismatch,
    get_first_present_value,
    has_uniform_type,
    validate_common_backend,
    validate_common_value,
)
from ...errors import TreeError
from .dtypes import promote_arrays
from .options import JoinOptions, Padding
from .pad import create_shape_error, create_stack_mask, create_static_mask, stack_padded
from .shared_entries import expand_shared_entry
from .tuple_lists import PADDED_SAMPLE_RULE, convert_tuple_list

# In `Leaves.selector_ids`, this value marks a leaf that the `keep` option selects.
_KEEP_SELECTOR_ID: Final = 2
_LIST_LENGTH_HINT: Final = "pass keep= to leave the list unstacked"


@final
class DeferredStack:
    """A deferred stack operation, whose result can be written into an existing array.

    `shape` is the shape of the result.
    """

    def __init__(self, backend: Backend, arrays: list[Array], dim: int) -> None:
        sample_shape = arrays[0].shape
        self.backend = backend
        self.arrays = arrays
        self.axis = normalize_axis(dim, len(sample_shape) + 1)
        self.shape: Shape = (*sample_shape[: self.axis], len(arrays), *sample_shape[self.axis :])

    def to_array(self) -> Array:
        return self.backend.stack(self.arrays, self.axis)

    def write_into(self, out: Array) -> None:
        self.backend.memory.stack_into(self.arrays, self.axis, out)


@final
class StackVisitor(LeafVisitor):
    """Stacks the leaves that the trees have at each path.

    After `stack_leaves`, `results` has the stacked array or the static value of each leaf, and
    `masks` has the mask of each leaf if masks are requested.
    """

    def __init__(
        self,
        trees: list[PyTree],
        dim: Any,
        static: Selector,
        keep: Selector,
        options: JoinOptions,
        uses_packed_buffers: bool = True,
    ) -> None:
        selectors = None if static is None and keep is None else [static, keep]
        axes = (
            max(dim, -1) if type(dim) is int and options.is_strict and uses_packed_buffers else -1
        )
        is_keyed = options.is_keyed or type(dim) is not int
        list_rule = SAMPLE_LIST_RULE if options.pad is None else PADDED_SAMPLE_RULE
        zipped = ZippedTrees(
            trees,
            list_rule,
            selectors,
            axes,
            options.fills_missing_keys,
            is_keyed,
            _LIST_LENGTH_HINT,
        )
        self.leaves = zipped.leaves
        self.groups = zipped.columns
        check_no_array_attributes(self.leaves.nodes)
        check_batch_sizes(self.leaves.nodes, self.leaves.values, None)
        self.dims = resolve_leaf_dims(self.leaves, dim, not options.fills_missing_keys)
        self.options = options
        options.resolve_keyed_options(self.leaves)
        self.masks: list[Any] = [None] * len(self.groups) if options.returns_mask else []
        self.results: list[Any] = []
        self.scopes: list[int] | None = None
        self.static_indices: list[int] = []
        # The indices of the leaves that are not converted to the target library. Their Python
        # floats need float64, which that library does not support, so they stay NumPy arrays.
        self.numpy_only_indices: list[int] = []
        self.has_scalars = False
        # A result of at least this many bytes becomes a `DeferredStack`.
        # The value -1 disables deferral.
        self.min_deferred_bytes = -1

    def stack_leaves(self, scalar_backend: Backend | None = None) -> None:
        """Stack the leaves at each path, and store the outputs in `self.results`.

        Python numbers become arrays of `scalar_backend`. If `scalar_backend` is None, they become
        arrays of the same library as the other arrays in the tree.
        """
        results = self.results = self.leaves.visit_leaves(self)
        if not self.has_scalars:
            return
        like = (
            None
            if scalar_backend is not None
            else find_reference_array(results, self.static_indices)
        )
        target = scalar_backend or get_backend(like) or NUMPY

        def convert_scalars(index: int, leaf: Leaf) -> None:
            scalars = results[index]
            if isinstance(scalars, ScalarColumn):
                backend = target if scalars.can_use_tree_backend() else NUMPY
                axis = normalize_axis(get_leaf_dim(self.dims, index), len(scalars.shape))
                results[index] = scalars.to_array(backend, like, axis, scalar_backend)
                if get_backend(results[index]) is not backend:
                    self.numpy_only_indices.append(index)
                if self.options.returns_mask:
                    self.masks[index] = backend.transfer.from_numpy(scalars.build_mask(axis), like)

        self.leaves.map_leaves(convert_scalars)

    def attach_masks(self, tree: PyTree) -> Any:
        """Return `(tree, masks)` if the `return_mask` option is set. Otherwise return `tree`."""
        return (tree, self.leaves.build_tree(self.masks)) if self.options.returns_mask else tree

    def visit_array(self, index: int, backend: Backend, array: Array) -> Any:
        group = self.groups[index]
        return (
            self._stack_arrays(index, backend, group)
            if has_uniform_type(group)
            else self.visit_other(index, array)
        )

    def _stack_arrays(self, index: int, backend: Backend, group: list[Array]) -> Any:
        dim, padding = get_leaf_dim(self.dims, index), self.options.get_padding(index)
        if self.options.returns_mask:
            shapes = [None if array is ABSENT else backend.get_shape(array) for array in group]
            mask = create_stack_mask(shapes, dim, padding)
            self.masks[index] = backend.transfer.from_numpy(mask, get_first_present_value(group))
        if self._should_defer_stack(backend, group) and len(padding.multiples) == 0:
            return DeferredStack(backend, group, dim)
        if self.options.is_strict:
            return backend.stack(group, dim)
        return stack_padded(backend, group, dim, padding, self.options)

    def _should_defer_stack(self, backend: Backend, group: list[Array]) -> bool:
        if self.min_deferred_bytes < 0 or not backend.has_views or group[0] is ABSENT:
            return False
        is_large = bool(backend.get_nbytes(group[0]) * len(group) >= self.min_deferred_bytes)
        return is_large and _can_stack_into_output(backend, group)

    def visit_static(self, index: int, leaf: Leaf) -> Any:
        if (
            self.leaves.selector_ids is not None
            and self.leaves.selector_ids[index] == _KEEP_SELECTOR_ID
        ):
            return self._convert_to_rows(index)
        value = validate_common_value(
            self.groups[index], "functions and static leaves must be equal in all trees"
        )
        self.static_indices.append(index)
        if self.options.returns_mask:
            self.masks[index] = create_static_mask(value)
        return value

    def _convert_to_rows(self, index: int) -> Any:
        """Return the leaves at `index` as a `Rows` list, without stacking them.

        Each missing leaf is replaced by None.
        """
        group, dim = self.groups[index], get_leaf_dim(self.dims, index)
        if self.options.returns_mask:
            self.masks[index] = np.array([item is not ABSENT for item in group])
        if dim == 0:
            return Rows([None if item is ABSENT else item for item in group])
        objects = column_to_object_array(group, dim + 1 if dim > 0 else -1)
        return Rows(np.moveaxis(objects, 0, dim).tolist())

    def visit_other(self, index: int, leaf: Leaf) -> Any:
        group = self.groups[index]
        padding = self.options.get_padding(index)
        if isinstance(leaf, list) and _has_containers(group):
            if any(is_record_list(item) for item in group):
                return self._convert_to_rows(index)
            if self.options.pad is not None:
                group = [convert_tuple_list(item) for item in group]
        if _has_non_scalar_arrays(group):
            group = convert_to_arrays(group)
            return self._stack_arrays(index, validate_common_backend(group), group)
        if (callable(leaf) and not is_stateful_object(leaf)) or self._is_model_setting(index, leaf):
            return self.visit_static(index, leaf)
        if isinstance(leaf, list) and (
            any(isinstance(item, Rows) for item in group) or _has_only_empty_items(group, padding)
        ):
            return self._convert_to_rows(index)
        # `stack_leaves` converts the scalars to arrays later, when the target library is known.
        self.has_scalars = True
        return padding.collect_scalars(group)

    def _is_model_setting(self, index: int, leaf: Leaf) -> bool:
        """Return whether `leaf` is a model setting, such as a flag of a dropout layer.

        A setting is a non-array value inside a model, and is equal in all trees. Settings are not
        stacked, because the model's code does not accept an array for them.
        """
        if self.scopes is None:
            self.scopes = get_leaf_scopes(self.leaves.nodes)
        is_in_model = self.scopes[index] & IN_MODEL != 0 and get_backend(leaf) is None
        return is_in_model and all(is_same_value(leaf, other) for other in self.groups[index])

    def translate_error(self, index: int, error: Exception) -> Exception:
        group = self.groups[index]
        mismatch_error = find_container_mismatch(group)
        if mismatch_error is not None or isinstance(error, TreeError):
            return mismatch_error or error
        first = get_first_present_value(group)
        for tree_index, leaf in enumerate(group):
            if hasattr(leaf, "shape") and hasattr(first, "shape") and leaf.shape != first.shape:
                return create_shape_error(first, leaf, tree_index)
        return error


def _has_containers(group: list[Leaf]) -> bool:
    """Return whether a list in `group` holds a container that is not a list."""
    return any(isinstance(item, list) and scan_contents(item) & HAS_CONTAINERS for item in group)


def _has_only_empty_items(group: list[Leaf], padding: Padding) -> bool:
    """Return whether the lists in `group` hold only None or empty containers.

    Return False if all lists are empty and `padding.value` is set, because the lists are then
    stacked into an empty array.
    """
    if any(
        item is not ABSENT and scan_contents([item]) & (HAS_ARRAYS | HAS_DATA) for item in group
    ):
        return False
    return padding.value is None or any(item is not ABSENT and item != [] for item in group)


def _can_stack_into_output(backend: Backend, group: list[Array]) -> bool:
    """Return whether the arrays in `group` can be written into an output without conversion."""
    first = group[0]
    if not has_uniform_type(group) or backend.get_dtype(first).category == OTHER:
        return False
    shape, dtype = first.shape, first.dtype
    for array in group:  # Reject differing shapes before the slower `can_stack_into`.
        if array.dtype is not dtype or not is_same_shape(array.shape, shape):
            return False
    return backend.memory.can_stack_into(group)


def convert_to_arrays(group: list[Leaf]) -> list[Leaf]:
    """Convert the lists and numbers in `group` to arrays. `group` must have at least one array."""
    arrays = [ABSENT if get_backend(leaf) is None else leaf for leaf in group]
    backend, like = validate_common_backend(arrays), get_first_present_value(arrays)
    if like.ndim == 0 and any(is_number(leaf) for leaf in group):
        # Convert numbers to the common dtype of all arrays, because the dtype of the first array
        # may be too narrow.
        like = get_first_present_value(promote_arrays(backend, arrays))
    return [_convert_to_array(leaf, backend, like) for leaf in group]


def _convert_to_array(leaf: Leaf, backend: Backend, like: Array) -> Leaf:
    if is_number(leaf) and like.ndim == 0:
        if backend.get_dtype(like).is_inexact() and not isinstance(leaf, complex):
            return cast_like_leaf(leaf, backend, like)
        return backend.reshape(ScalarColumn([leaf]).to_array(backend, like), ())
    if not isinstance(leaf, list):
        return leaf
    if len(leaf) == 0:  # An empty list has no dtype, so it takes the dtype of `like`.
        return backend.full(like, (0, *like.shape[1:]), 0)
    return list_to_numpy(leaf)


def _has_non_scalar_arrays(group: list[Leaf]) -> bool:
    """Return whether `group` contains an array.

    Numeric and string NumPy scalars do not count as arrays, because they are stacked in the same
    way as Python numbers and strings.
    """
    checked_type: Any = None
    for leaf in group:
        if type(leaf) is not checked_type:
            backend = get_backend(leaf)
            if backend is None:
                checked_type = type(leaf)
            elif (
                backend is not NUMPY
                or leaf.ndim > 0
                or (NUMPY.get_dtype(leaf).category == OTHER and not is_text(leaf))
            ):
                return True
    return False


def stack(
    trees: list[PyTree], dim: Any, static: Selector, keep: Selector, options: JoinOptions
) -> Any:
    try:
        visitor = StackVisitor(trees, dim, static, keep, options)
        visitor.stack_leaves()
    except TreeError as error:
        return stack(expand_shared_entry(trees, error), dim, static, keep, options)
    return visitor.attach_masks(visitor.leaves.build_tree(visitor.results))
