"""Builds arrays from Python numbers, strings and objects, and from nested lists of them."""

from typing import Any, Final, final

import numpy as np

from ..aliases import Shape
from ..backends.base import Backend
from ..backends.dtypes import (
    BOOL,
    COMPLEX,
    FLOAT,
    FLOAT32_MAX_EXACT_INT,
    INTEGER,
    OTHER,
    DType,
    get_dtype_by_name,
    get_dtype_name,
)
from ..backends.numpy.backend import NUMPY, to_numpy_dtype
from ..backends.registry import get_backend
from ..core.flatten import flatten_tree
from ..core.kinds import is_node
from ..core.nodes import ABSENT
from ..core.values import is_number, is_text
from ..errors import LeafError, ListShapeError
from ..paths import format_value
from .arguments import to_fill_number
from .column_items import to_object_array
from .objects import is_stateful_object
from .roles import SAMPLE_LIST_RULE

_array: Final[Any] = np.array
_INFINITY: Final = float("inf")


@final
class ScalarColumn:
    """A column of numbers, objects or nested lists, flattened in row-major order into `items`.

    Args:
        column: One value for each row, or `ABSENT` for a missing row.
        pad: The padding value for lists of different lengths, or None to reject such lists.
        pad_left: Whether the padding precedes the items.
        multiples: One integer per nesting level. The length of that level is rounded up to a
            multiple of the integer.
        fill: The value for missing rows. The default is `pad`.

    Attributes:
        shape: The shape of the resulting array.
        valid_mask: True where the result holds an item, or None if there is no padding.
    """

    def __init__(
        self,
        column: list[Any],
        pad: Any = None,
        pad_left: bool = False,
        multiples: Shape = (),
        fill: Any = None,
    ) -> None:
        self.pad = pad
        self.fill = fill
        self.absent_rows: Any = None
        self.shape = [len(column)]
        self.valid_mask: Any = None
        self.items = column
        if any(item is ABSENT for item in column):
            self.valid_mask = _array([item is not ABSENT for item in column])
            self.absent_rows = None if fill is None else ~self.valid_mask
            self.items = [item for item in column if item is not ABSENT]
        # These are the axes along which the lists differ in length. The row axis is not counted.
        self.ragged_axes: list[int] = []
        while len(self.items) > 0 and isinstance(self.items[0], list):
            if len(self.shape) == 2:
                for item in column:
                    # This call raises an error if the list contains itself.
                    flatten_tree(item, None, SAMPLE_LIST_RULE)
            level = len(self.shape) - 1
            self._flatten_level(pad_left, multiples[level] if level < len(multiples) else 1)
        self.category = BOOL
        self.numpy_dtypes: list[Any] = []
        self.min_integer = 0
        self.max_integer = 0
        self.max_float_magnitude = 0.0
        self._scan_items()

    def _flatten_level(self, pad_left: bool, multiple: int) -> None:
        """Flatten one level of the lists in `self.items`, and add one axis to `self.shape`."""
        lists, is_ragged = self.items, False
        lengths: list[Any] = []
        items: list[Any] = []
        for index in range(len(lists)):
            if not isinstance(lists[index], list):
                raise self._make_item_error(
                    index, f"expected a list, got {type(lists[index]).__name__}"
                )
            lengths.append(len(lists[index]))
            if lengths[index] != lengths[0]:
                if self.pad is None:
                    message = f"expected a list of {lengths[0]}, got a list of {lengths[index]}"
                    message = (
                        f"{message}; pass pad= to pad the lists, or keep= to leave them unstacked"
                    )
                    raise self._make_item_error(index, message, ListShapeError)
                is_ragged = True
            items.extend(lists[index])
        if is_ragged:
            self.ragged_axes.append(len(self.shape) - 1)
        width = round_up_to_multiple(max(lengths), multiple)
        if is_ragged or width != lengths[0] or self.valid_mask is not None:
            valid_mask = np.zeros((*self.shape, width), bool)
            length_mask = make_length_mask(lengths, width, pad_left)
            if self.valid_mask is None:
                valid_mask[...] = length_mask.reshape(valid_mask.shape)
            else:
                valid_mask[self.valid_mask] = length_mask
            self.valid_mask = valid_mask
        self.shape.append(width)
        self.items = items

    def _scan_items(self) -> None:
        """Validate `items`, and record their dtype category and their range."""
        items = self.items
        has_objects = len(items) > 0 and _is_object(items[0])
        self.category = OTHER if has_objects else BOOL
        # Without items, infer the category from `pad`: an empty float array would promote the
        # integer arrays that it is later concatenated with.
        if len(items) == 0:
            self.category = INTEGER if type(self.pad) is int else FLOAT
        for index in range(len(items)):
            item = items[index]
            if type(item) is float and not has_objects:
                magnitude = abs(item)
                if magnitude > self.max_float_magnitude and magnitude < _INFINITY:
                    self.max_float_magnitude = magnitude
                self.category = max(self.category, FLOAT)
            elif type(item) is int and not has_objects:
                self._scan_integer(item)
            elif type(item) is not (str if has_objects else bool):
                self._scan_uncommon_item(index, has_objects)

    def _scan_integer(self, number: int) -> None:
        self.min_integer = min(self.min_integer, number)
        self.max_integer = max(self.max_integer, number)
        self.category = max(self.category, INTEGER)

    def _scan_uncommon_item(self, index: int, has_objects: bool) -> None:
        """Validate and record an item that the fast checks in `_scan_items` do not cover."""
        item = self.items[index]
        backend = get_backend(item)
        if has_objects:
            is_valid = (
                _is_object(item)
                and (not callable(item) or is_stateful_object(item))
                and not is_node(item)
            )
            is_valid = is_valid or (item is None and len(self.shape) > 1)
        else:
            is_valid = is_number(item) or (
                backend is NUMPY and item.ndim == 0 and not _is_object(item)
            )
        if not is_valid:
            expected = "a string or an object" if has_objects else "a number"
            raise self._make_item_error(
                index, f"expected {expected}, as in the first tree, got {format_value(item)}"
            )
        if has_objects:
            return
        if backend is not None:
            if item.dtype not in self.numpy_dtypes:
                self.numpy_dtypes.append(item.dtype)
            if item.dtype.kind in "iu":
                self.min_integer, self.max_integer = (
                    min(self.min_integer, int(item)),
                    max(self.max_integer, int(item)),
                )
        elif isinstance(item, int):
            self._scan_integer(int(item))
        else:
            self.category = max(self.category, COMPLEX if isinstance(item, complex) else FLOAT)
            for part in (abs(item.real), abs(item.imag)):
                if part < _INFINITY:
                    self.max_float_magnitude = max(self.max_float_magnitude, float(part))

    def _make_item_error(
        self, index: int, message: str, error_class: type[LeafError] = LeafError
    ) -> LeafError:
        """Return an `error_class` with `message` for `self.items[index]`.

        The error names the input tree that contains the item.
        """
        flat_index = index if self.valid_mask is None else np.flatnonzero(self.valid_mask)[index]
        label = f"tree {np.unravel_index(flat_index, self.shape)[0]}"
        return error_class(message, None, label)

    def can_use_tree_backend(self) -> bool:
        """Return whether the result should use the library of the tree's arrays, and not NumPy."""
        return self.category != OTHER and len(self.numpy_dtypes) == 0

    def to_array(
        self,
        backend: Backend,
        like: Any = None,
        axis: int = 0,
        dtype_backend: Backend | None = None,
    ) -> Any:
        """Return an array of `backend` on the device of `like`, with the rows along `axis`.

        Python numbers get the default dtype of `dtype_backend`, or of `backend` if it is None. If
        that dtype would lose integer precision, use float64. If `backend` does not support float64,
        the result is then a NumPy array.
        """
        if self.category == OTHER:
            pad, fill = [text if is_text(text) else None for text in (self.pad, self.fill)]
            return self._scatter_items(to_object_array(self.items, (-1,)), pad, fill, axis)
        dtype = self._infer_dtype(dtype_backend or backend)
        if (
            dtype.is_inexact()
            and max(self.max_float_magnitude, self.max_integer, -self.min_integer)
            > FLOAT32_MAX_EXACT_INT
        ):
            dtype = (
                dtype if dtype.significant_bits > 24 else NUMPY.get_default_dtype(dtype.category)
            )
            backend = backend if backend.transfer.get_canonical_dtype(dtype) is dtype else NUMPY
        self._check_representable(dtype)
        pad = (
            0
            if self.valid_mask is None or self.pad is None
            else dtype.validate_number(to_fill_number(self.pad))
        )
        fill = 0 if self.absent_rows is None else dtype.validate_number(to_fill_number(self.fill))
        if dtype.name == "bfloat16" and backend is not NUMPY:
            numpy_array = self._scatter_items(_array(self.items, float), pad, fill, axis)
            return backend.astype(backend.transfer.from_numpy(numpy_array, like), dtype)
        numpy_array = self._scatter_items(
            _array(self.items, to_numpy_dtype(dtype)), pad, fill, axis
        )
        return backend.transfer.from_numpy(numpy_array, like)

    def _infer_dtype(self, backend: Backend) -> DType:
        dtype = backend.get_default_dtype(self.category)
        if len(self.numpy_dtypes) > 0:
            if backend is not NUMPY and any(
                item_dtype.kind == "f" for item_dtype in self.numpy_dtypes
            ):
                dtype = backend.get_default_dtype(max(self.category, FLOAT))
            dtype = get_dtype_by_name(
                get_dtype_name(np.result_type(dtype.name, *self.numpy_dtypes))
            )
            if self.category <= INTEGER and all(
                item_dtype.kind in "biu" for item_dtype in self.numpy_dtypes
            ):
                return get_dtype_by_name("uint64") if dtype.category == FLOAT else dtype
        return dtype

    def _check_representable(self, dtype: DType) -> None:
        """Raise LeafError if an item overflows `dtype`, or is an integer that would be rounded."""
        max_exact: Any = (
            dtype.max_value if dtype.category <= INTEGER else 1 << dtype.significant_bits
        )
        min_exact: Any = dtype.min_value if dtype.category <= INTEGER else -max_exact
        if (
            self.min_integer >= min_exact
            and self.max_integer <= max_exact
            and not dtype.max_value < self.max_float_magnitude
            and dtype.name != "uint64"
        ):
            return
        for index, item in enumerate(self.items):
            number = item if is_number(item) else item.item()
            try:
                dtype.validate_number(number)
            except LeafError as error:
                raise self._make_item_error(index, error.args[0]) from None
            if (
                isinstance(number, int)
                and dtype.is_inexact()
                and _count_significant_bits(number) > dtype.significant_bits
            ):
                raise self._make_item_error(
                    index, f"{number} cannot be converted to {dtype.name} without loss"
                )

    def _scatter_items(self, flat_items: Any, pad: Any, fill: Any, axis: int) -> Any:
        """Return `flat_items` as an array of `self.shape`, with padding inserted.

        The row axis of the result is moved to `axis`.
        """
        if self.valid_mask is None:
            numpy_array = flat_items if len(self.shape) == 1 else flat_items.reshape(self.shape)
        else:
            numpy_array = np.full(self.shape, pad, flat_items.dtype)
            numpy_array[self.valid_mask] = flat_items
            if self.absent_rows is not None:
                numpy_array[self.absent_rows] = fill
        return move_row_axis(numpy_array, axis)

    def build_mask(self, axis: int) -> Any:
        """Return a boolean NumPy array that is False where the result of `to_array` is padding."""
        return move_row_axis(
            np.ones(self.shape, bool) if self.valid_mask is None else self.valid_mask, axis
        )


def round_up_to_multiple(length: int, multiple: int) -> int:
    return length + -length % multiple


def make_length_mask(lengths: list[Any], width: int, pad_left: bool) -> Any:
    """Return a mask of shape `(len(lengths), width)`, with `lengths[i]` True values in row `i`."""
    positions = np.arange(width)
    return (positions[::-1] if pad_left else positions) < np.array(lengths).reshape(-1, 1)


def move_row_axis(numpy_array: Any, axis: int) -> Any:
    """Return `numpy_array` with its first axis moved to `axis`, in C order."""
    return numpy_array if axis == 0 else np.moveaxis(numpy_array, 0, axis).copy()


def _count_significant_bits(number: int) -> int:
    """Return the number of bits in `number`, excluding trailing zeros."""
    return 0 if number == 0 else (abs(number) // (number & -number)).bit_length()


def _is_object(item: Any) -> bool:
    return is_text(item) or (not is_number(item) and get_backend(item) is None)
