"""Parses an index by NumPy's rules into a `Key`, which is reused for all leaves."""

import operator
from typing import Any, Final, final

import numpy as np
from mypy_extensions import mypyc_attr

from ...aliases import Array, Shape
from ...backends.base import Backend, is_same_shape, normalize_axis
from ...backends.coordinates import (
    has_separated_advanced_indices,
    is_advanced_index,
    to_coordinates,
)
from ...backends.dtypes import BOOL, INTEGER, get_dtype_by_name
from ...backends.indices import Indices
from ...backends.registry import get_backend, get_index_backend, to_traceable
from ...core.flatten import flatten_tree
from ...core.nodes import LEAF_NODE
from ...core.sequences import LIST_KIND
from ...engine.arguments import is_scalar
from ...errors import LeafError, LeafIndexError
from ...paths import format_value
from .selection import (
    FULL_SLICE,
    DeviceIndexer,
    Selection,
    check_mask_length,
    make_multiple_ellipses_error,
    make_too_many_indices_error,
    select_by_axis,
    select_by_coordinates,
)

_NDARRAY: Final[Any] = np.ndarray
_INT64: Final[Any] = np.dtype("int64")
_count_nonzero: Final[Any] = np.count_nonzero


@final
@mypyc_attr(acyclic=True, free_list_len=1)
class Key:
    """A parsed index.

    Attributes:
        raw_index: The index as the caller passed it.
        items: The normalized components: integers, slices, None, an ellipsis, and int64 or boolean
            NumPy arrays. Traced arrays and arrays on an accelerator stay in their library.
        is_for_write: Whether the index is for a write. If True, the index arrays are copied,
            because an index array may be one of the leaves that are written.
        is_int_or_slice: Whether the index is a single integer, or a single slice without a step.
        is_basic: Whether the index has no array and no slice with a negative step.
        is_advanced: Whether the index has an array whose values are on the host, or has been bound
            to a device.
        take_indices: The indices to pass to `take`, if the index is one array along `take_dim`.
        is_first_axis_take: Whether the index is a single integer array with no other component.
        mask: The boolean array, if the index is a single mask.
        traced_backend: The backend of the traced arrays in the index, if there are any.
        device_backend: The backend of the index arrays on an accelerator, if there are any. The
            key must then be passed to `bind_keys` before use.
        device_indexer: The form of the index that `bind_keys` creates for an accelerator.
        axis_items: The cached argument for `select_by_axis`. It is empty if the index requires
            `select_by_coordinates` instead.
        block_shape: The shape to which the index arrays broadcast.
        depends_on_ndim: Whether an ellipsis makes the selection depend on a leaf's `ndim`.
    """

    def __init__(self, index: Any, is_for_write: bool = False) -> None:
        self.is_for_write = is_for_write
        self.raw_index = index
        self.is_int_or_slice = type(index) is int or (
            type(index) is slice and _is_stepless_int_slice(index)
        )
        self.is_basic = True
        self.is_advanced = False
        self.take_indices: Indices | None = None
        self.take_dim = 0
        self.is_first_axis_take = False
        self.traced_backend: Backend | None = None
        self.device_backend: Backend | None = None
        self.device_indexer: DeviceIndexer | None = None
        self.mask: Array = None
        self.axis_items: list[Any] | None = None
        self.block_shape: Shape = ()
        self.depends_on_ndim = False
        self.cached_selection: Selection | None = None
        self.items: tuple[Any, ...] = (index,)
        if not self.is_int_or_slice:
            self._parse_index(index)

    def _parse_index(self, index: Any) -> None:
        if isinstance(index, tuple):
            self.items = tuple([self._parse_item(item) for item in index])
            self.is_basic = self.is_basic and _count_ellipses(self.items) <= 1
        else:
            self.items = (self._parse_item(index),)
        if self.is_advanced and self.traced_backend is None and self.device_backend is None:
            if len(self.items) == 1 and _is_mask(self.items[0]):
                self.mask = self.items[0]
            if not self.is_for_write:
                self._detect_take_index()

    def _parse_item(self, item: Any, *, is_slice_field: bool = False) -> Any:
        """Return one normalized component of the index, and update the flags of the key."""
        if type(item) is int or item is None or item is Ellipsis:
            return item
        if type(item) is slice:
            step = self._parse_slice_field(item.step)
            self.is_basic = self.is_basic and (step is None or (type(step) is int and step > 0))
            start = self._parse_slice_field(item.start)
            return slice(start, self._parse_slice_field(item.stop), step)
        item = to_traceable(item)
        backend = get_backend(item)
        if backend is None and not isinstance(item, (list, tuple, range, bool)):
            index_backend = get_index_backend(item)
            if index_backend is not None:
                self.traced_backend, self.is_basic = index_backend, False
                return item
            if not hasattr(item, "__index__"):
                raise LeafIndexError(f"cannot index with a value of type {type(item).__name__}")
            return operator.index(item)
        if backend is not None and not is_slice_field and _is_device_index(backend, item):
            self.device_backend, self.is_basic = backend, False
            is_boolean = backend.get_dtype(item).category == BOOL
            return item if is_boolean else backend.astype(item, get_dtype_by_name("int64"))
        if backend is not None and not backend.is_concrete(item):
            self.traced_backend, self.is_basic = backend, False
            return backend.copy(item) if self.is_for_write else item
        if backend is None and not isinstance(item, (range, bool)):
            # This call rejects cyclic lists, and nested lists that expand to too many items.
            # `np.array` would hang on both.
            flatten_tree(item)
        array = np.array(item) if backend is None else backend.transfer.to_numpy(item)
        is_mask = _is_mask(array)
        if array.dtype is not _INT64 and not is_mask:
            if array.dtype.kind not in "iu" and (array.size > 0 or backend is not None):
                raise LeafIndexError(
                    f"an index must contain integers or booleans, got dtype {array.dtype}"
                )
            if array.dtype == "u8" and array.size > 0 and array.max() >= 1 << 63:
                raise LeafIndexError(f"index {array.max()} is out of range for int64")
            array = array.astype(_INT64)
        if not is_mask and not array.ndim:
            return int(array)
        self.is_advanced, self.is_basic = True, False
        return array.copy() if self.is_for_write else array

    def _parse_slice_field(self, field: Any) -> Any:
        parsed = self._parse_item(field, is_slice_field=True)
        if type(parsed) is _NDARRAY:
            raise LeafIndexError(
                "the start, stop and step of a slice must be integers or None, "
                f"got {format_value(field)}"
            )
        return parsed

    def _detect_take_index(self) -> None:
        """Set `take_indices` and `take_dim` if the index is equivalent to a call of `np.take`.

        That is the case if the index consists of one array that applies to one axis.
        """
        items = self.items
        position = 0
        while position < len(items) and _is_full_slice(items[position]):
            position += 1
        dim = position
        if items[position] is Ellipsis:
            position += 1
            dim = position - len(items)
            if position > 1:
                return
        array = items[position]
        if type(array) is not _NDARRAY or not all(
            _is_full_slice(items[i]) for i in range(position + 1, len(items))
        ):
            return
        if not _is_mask(array):
            self.is_first_axis_take = len(items) == 1
            self.take_indices = Indices(array, self.raw_index if self.is_first_axis_take else None)
        elif array.ndim == 1:
            self.take_indices = mask_to_indices(array)[0]
        self.take_dim = dim

    def resolve_take_axis(self, indices: Indices, shape: Shape) -> int:
        """Return `take_dim` as a non-negative axis, after checking the index against `shape`."""
        if len(self.items) - (1 if self.take_dim < 0 else 0) > len(shape):
            raise make_too_many_indices_error(
                shape, len(self.items) - (1 if self.take_dim < 0 else 0)
            )
        axis = normalize_axis(self.take_dim, len(shape))
        check_mask_length(indices, shape, axis)
        return axis

    def count_axes_used(self) -> int:
        """Return the number of leading axes that the index applies to.

        Return -1 if that number depends on the `ndim` of the leaf.
        """
        if self.is_int_or_slice or self.is_first_axis_take:
            return 1
        if any(item is Ellipsis for item in self.items[:-1]):
            return -1
        return sum([_count_item_axes(item) for item in self.items])

    def has_selection_after_ellipsis(self) -> bool:
        """Return whether an ellipsis is followed by a component other than `:` or None."""
        if self.is_int_or_slice or self.count_axes_used() >= 0:
            return False
        trailing_items = self.items[[item is Ellipsis for item in self.items].index(True) + 1 :]
        return any(item is not None and not _is_full_slice(item) for item in trailing_items)

    def is_row_selection(self) -> bool:
        """Return whether the first axis is indexed by anything other than `:` or an ellipsis."""
        if self.is_int_or_slice or self.is_first_axis_take:
            return not _is_full_slice(self.raw_index)
        for item in self.items:
            if item is Ellipsis or _count_item_axes(item) > 0:
                return item is not Ellipsis and not _is_full_slice(item)
        return False

    def get_selection(self, shape: Shape) -> Selection:
        """Return the `Selection` that this key makes from an array of the given `shape`."""
        mask, selection = self.mask, self.cached_selection
        if mask is not None and is_same_shape(mask.shape, shape):
            # A mask over all axes is applied directly, without computing its coordinates.
            return Selection(self.items, [int(_count_nonzero(mask))], [], shape)
        # Most leaves have the same leading axes, so the previous selection usually applies.
        if selection is not None and selection.is_valid_for(shape, self.depends_on_ndim):
            return selection
        if self.device_indexer is not None:
            selection = self.cached_selection = self.device_indexer.compute_selection(shape)
            return selection
        axis_items = self.axis_items
        if axis_items is None:
            axis_items = self.axis_items = self._compute_axis_items()
            self.depends_on_ndim = _count_ellipses(axis_items or self.items) > 0
        if len(axis_items) > 0 or not self.is_advanced:
            selection = select_by_axis(axis_items, self.block_shape, shape)
        else:
            axis_count = self.count_axes_used()
            axis_count = len(shape) if axis_count < 0 else max(axis_count, 1)
            selection = select_by_coordinates(self.items, axis_count, shape)
        self.cached_selection = selection
        return selection

    def to_traced_items(self, backend: Backend, array: Array) -> tuple[Any, ...]:
        """Convert this key, which contains traced arrays, to an index in the library of `array`.

        The result selects the same elements as it would in NumPy.

        The components whose values are known are checked against the shape of `array`.
        """
        if self.traced_backend is not backend:
            raise LeafError(
                f"a traced index cannot index a {backend.name} array; convert the leaf to the "
                "library of the index, or exclude the leaf with static="
            )
        axis_items: list[Any] = []
        for item in self.items:
            if type(item) is _NDARRAY and item.ndim > 0:
                axis_items.extend(mask_to_indices(item) if _is_mask(item) else [Indices(item)])
            elif _is_boolean_array(item):
                # The values of a traced mask are unknown, so pass the index to the array library.
                return backend.to_native_items(self.items, array)
            else:
                axis_items.append(item)
        if _count_ellipses(axis_items) > 1:
            raise make_multiple_ellipses_error(axis_items)
        # For the bounds check, replace each traced array and each slice by `:`, because traced
        # values are unknown and a slice may have traced bounds.
        checkable_items = [
            FULL_SLICE
            if type(item) is slice or get_backend(item) or get_index_backend(item)
            else item
            for item in axis_items
        ]
        select_by_axis(checkable_items, (), backend.get_shape(array))
        items = backend.to_native_items(
            tuple([item.host if type(item) is Indices else item for item in axis_items]), array
        )
        if backend.supports_traced_indices or not any(
            get_backend(item) is backend for item in items
        ):
            return items
        if has_separated_advanced_indices(items) or any(
            _needs_coordinates(item, self.is_for_write) for item in items
        ):
            return to_coordinates(backend, items, array)
        return items

    def _compute_axis_items(self) -> list[Any]:
        """Return the `axis_items` argument for `select_by_axis`.

        Return an empty list if the index must be resolved by `select_by_coordinates` instead.
        """
        items = self.items
        if _count_ellipses(items) > 1:
            raise make_multiple_ellipses_error(items)
        axis_items: list[Any] = []
        index_arrays: list[Indices] = []
        for position in range(len(items)):
            item = items[position]
            if type(item) is _NDARRAY:
                if item.ndim == 0:
                    return []
                item_indices = mask_to_indices(item) if _is_mask(item) else [Indices(item)]
                index_arrays.extend(item_indices)
                axis_items.extend(item_indices)
            elif item is not Ellipsis or position < len(items) - 1:
                axis_items.append(item)
        if not self.is_advanced:
            return axis_items
        block_shape = index_arrays[0].host.shape
        if any(indices.host.shape != block_shape for indices in index_arrays):
            try:
                block_shape = np.broadcast_shapes(*[indices.host.shape for indices in index_arrays])
            except ValueError:
                return []
        self.block_shape = block_shape
        return [] if has_separated_advanced_indices(items) or 0 in block_shape else axis_items


def is_device_array(backend: Backend, array: Array) -> bool:
    """Return whether `array` is a torch tensor on an accelerator.

    JAX and MLX arrays are excluded, because the kernels of those libraries do not check bounds.
    """
    return backend.has_views and backend.is_on_accelerator(array)


def _is_device_index(backend: Backend, array: Array) -> bool:
    """Return whether `array` is an index that can stay on its accelerator."""
    if not is_device_array(backend, array):
        return False
    dtype = backend.get_dtype(array)
    if dtype.category == BOOL:
        return bool(array.ndim > 0)
    # uint64 indices are excluded, because they may overflow when they are cast to int64.
    return dtype.category == INTEGER and dtype.name != "uint64"


def _count_ellipses(items: Any) -> int:
    count = 0
    for item in items:
        count += item is Ellipsis
    return count


def _is_mask(host_array: Array) -> bool:
    return host_array.dtype is not _INT64 and bool(host_array.dtype.kind == "b")


def mask_to_indices(mask: Array) -> list[Indices]:
    """Return the coordinates of the true elements of a NumPy `mask`, as one `Indices` per axis."""
    axis_indices = [Indices(coordinates) for coordinates in mask.nonzero()]
    for axis, indices in enumerate(axis_indices):
        indices.mask_length = mask.shape[axis]
    return axis_indices


def _is_stepless_int_slice(item: Any) -> bool:
    start, stop = item.start, item.stop
    return (
        item.step is None
        and (start is None or type(start) is int)
        and (stop is None or type(stop) is int)
    )


def _is_full_slice(item: Any) -> bool:
    return type(item) is slice and item.start is None and item.stop is None and item.step is None


def _needs_coordinates(item: Any, is_for_write: bool) -> bool:
    """Return whether a traced index must be converted to coordinate arrays because of `item`.

    `item` is one component of the index.
    """
    # If a slice precedes an index array in a write, `torch.vmap` orders the axes of the value
    # incorrectly. Coordinate arrays avoid this bug.
    if is_for_write:
        return not is_advanced_index(item)
    return item is None or (type(item) is slice and type(item.step) is int and item.step < 0)


def _is_boolean_array(item: Any) -> bool:
    backend = get_backend(item)
    return backend is not None and backend.get_dtype(item).name == "bool"


def _count_item_axes(item: Any) -> int:
    """Return the number of axes that one component of an index consumes."""
    if item is None or item is Ellipsis:
        return 0
    return 1 if type(item) in (int, slice) or not _is_boolean_array(item) else int(item.ndim)


def is_atomic_index(value: Any) -> bool:
    """Return whether the container `value` is one index, rather than a tree of indices.

    None, a tuple and a (nested) list of scalars are each one index.
    """
    if type(value) is list:
        flat = flatten_tree(value)
        has_only_lists = all(node.kind is LIST_KIND or node is LEAF_NODE for node in flat.nodes)
        return has_only_lists and all(is_scalar(leaf) for leaf in flat.leaves)
    return value is None or type(value) is tuple or get_index_backend(value) is not None
