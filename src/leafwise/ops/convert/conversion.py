"""Converts arrays to another library or dtype, and rejects casts that would overflow."""

from typing import Any, final

import numpy as np

from ...aliases import Array
from ...backends.base import Backend
from ...backends.dtypes import (
    COMPLEX,
    FLOAT,
    INTEGER,
    OTHER,
    DType,
    get_dtype_by_name,
    get_dtype_name,
)
from ...backends.numpy.backend import NUMPY
from ...backends.registry import get_backend_by_name
from ...engine.casting import check_lossless_cast, convert_to_backend
from ...engine.leaves import LeafVisitor
from ...errors import LeafError


@final
class ConversionVisitor(LeafVisitor):
    """Converts each array to `library` and `dtype`, either of which may be None.

    If a leaf moves to a device afterwards, and the device transfer can also cast the leaf or
    convert it from NumPy, this visitor defers that step to the transfer.

    Attributes:
        target: The backend of `library`, or None.
        ties: Maps the index of a tied leaf, which is skipped, to the index of its first occurrence.
        devices: The target device, or None, for each leaf. `devices` is None if no leaf moves.
        deferred_dtypes: Maps a leaf index to the dtype that the move must cast the leaf to.
    """

    def __init__(self, library: Any, dtype: Any) -> None:
        self.target = None if library is None else get_backend_by_name(library)
        self.dtype = None if dtype is None else _parse_dtype(dtype)
        self.ties: dict[int, int] = {}
        self.devices: list[Any] | None = None
        self.deferred_dtypes: dict[int, DType] = {}

    def visit_array(self, index: int, backend: Backend, array: Array) -> Array:
        if index in self.ties:
            return array
        try:
            if self.devices is None or self.devices[index] is None:
                return self.convert_array(backend, array)
            return self._prepare_device_transfer(index, backend, array)
        except Exception as error:
            if self.target is None or isinstance(error, LeafError) or backend.is_concrete(array):
                raise
            raise LeafError(
                f"cannot convert a traced array from {backend.name} to {self.target.name}; convert "
                "the array outside the traced function"
            ) from error

    def convert_array(self, backend: Backend, array: Array) -> Array:
        return self._convert_with_dtype(backend, array, self._validate_cast(backend, array))

    def get_result_backend(self, backend: Backend, array: Array) -> Backend:
        target = self.target
        if target is None or target is backend or target.name == backend.name:
            return backend
        return backend if is_host_only(backend, array) else target

    def get_requested_dtype(self, backend: Backend, array: Array) -> DType | None:
        """Return the dtype to cast `array` to, or None if `array` keeps its dtype.

        `self.dtype` applies only to arrays of a matching category, such as floating point.
        """
        dtype = self.dtype
        if dtype is not None and _is_cast_applicable(backend.get_dtype(array), dtype):
            return dtype
        return None

    def _validate_cast(self, backend: Backend, array: Array) -> DType | None:
        """Return the dtype requested for `array`. Raise LeafError if an integer would overflow."""
        dtype = self.get_requested_dtype(backend, array)
        if dtype is not None and dtype.category == INTEGER:
            check_lossless_cast(backend, array, dtype)
        return dtype

    def _convert_with_dtype(self, backend: Backend, array: Array, dtype: DType | None) -> Array:
        target = self.get_result_backend(backend, array)
        if target is not backend:
            return convert_to_backend(target, backend, array, dtype, None)
        if dtype is None or dtype is backend.get_dtype(array):
            return array
        return backend.astype(array, dtype)

    def _prepare_device_transfer(self, index: int, backend: Backend, array: Array) -> Array:
        """Prepare `array` for the transfer to its target device.

        The result has the library and dtype with which the transfer makes the fewest copies.
        """
        dtype, target = self._validate_cast(backend, array), self.get_result_backend(backend, array)
        if target is not backend and target.transfer.can_move_numpy_arrays:
            # Return a NumPy array, to avoid an intermediate copy on the library's default device.
            if dtype is None:
                dtype = target.transfer.get_canonical_dtype(backend.get_dtype(array))
                check_lossless_cast(backend, array, dtype)
            # This call raises an exception if the target library does not support `dtype`.
            target.get_native_dtype(dtype)
            return convert_to_backend(NUMPY, backend, array, dtype, None)
        if dtype is not None and target.transfer.can_cast_while_moving:
            source_dtype = backend.get_dtype(array)
            if target is backend or (
                source_dtype.bits <= 64 and not source_dtype.is_extension_dtype()
            ):
                self.deferred_dtypes[index], dtype = dtype, None
        return self._convert_with_dtype(backend, array, dtype)


def is_host_only(backend: Backend, array: Array) -> bool:
    """Return whether `array` contains strings, objects or dates, which only NumPy supports."""
    return backend.supports_objects and backend.get_dtype(array).category == OTHER


def _parse_dtype(dtype: Any) -> DType:
    """Convert `dtype` to a `DType`. `dtype` is a numeric dtype of any library, or a dtype name."""
    if isinstance(dtype, type):
        dtype = np.dtype(dtype)
    parsed = get_dtype_by_name(get_dtype_name(dtype))
    if not INTEGER <= parsed.category <= COMPLEX:
        raise TypeError(f"expected an integer, float or complex dtype, got {dtype!r}")
    return parsed


def _is_cast_applicable(source_dtype: DType, dtype: DType) -> bool:
    return source_dtype.category == dtype.category or (
        source_dtype.category == FLOAT and dtype.category == COMPLEX
    )
