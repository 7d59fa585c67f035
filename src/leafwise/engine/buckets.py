"""Groups leaves into buckets for whole-tree reductions.

Small arrays are concatenated, to save library calls. Large arrays are split into tiles, to keep
temporary arrays small.
"""

import math
from typing import Any, Final, final

import numpy as np

from ..aliases import Array, Shape
from ..backends.base import Backend
from ..backends.dtypes import FLOAT, get_dtype_by_name
from ..backends.numpy.backend import NUMPY
from ..backends.registry import get_backend
from ..backends.transfer import HostConverter
from .tiles import MAX_TILE_SIZE, compute_tile_sections, is_tileable, split_into_tiles

_MAX_SMALL_SIZE: Final = 1 << 12  # Arrays with up to this many elements are concatenated.
# On an accelerator, copying this many elements takes about as long as one kernel launch.
_MAX_SMALL_ACCELERATOR_SIZE: Final = 1 << 20


@final
class Bucket:
    """Arrays of one backend, dtype and device that are concatenated and reduced in one call.

    For an operation on two trees, `other_arrays` holds the corresponding arrays of the second tree.
    Concatenation preserves the leading axes in `batch_shape`.
    """

    def __init__(
        self, backend: Backend, dtype: Any, other_dtype: Any, device: Any, batch_shape: Shape
    ) -> None:
        self.backend = backend
        self.batch_shape = batch_shape
        self.dtype = dtype
        self.other_dtype = other_dtype  # This is the dtype of `other_arrays`.
        self.device = device
        self.arrays: list[Array] = []
        self.other_arrays: list[Array] = []
        # The number of elements that can still be added. It is negative if the bucket is closed.
        self.remaining_capacity = 0

    def concat_arrays(self) -> Any:
        return self._concat_array_list(self.arrays)

    def cache_concatenation(self) -> None:
        """Replace `arrays` by their concatenation, so that several passes concatenate only once."""
        self.arrays = [self.concat_arrays()]

    def concat_other_arrays(self) -> Any:
        return self._concat_array_list(self.other_arrays)

    def move_to_host(self) -> HostConverter | None:
        """Convert the arrays to NumPy if NumPy reduces them faster.

        Return the `HostConverter` that converts results back, or None if nothing was converted.
        """
        if self.remaining_capacity < 0:
            return None
        converter = self.backend.transfer.get_host_converter(self.arrays + self.other_arrays)
        if converter is not None:
            self.arrays = [self._concat_on_host(converter, self.arrays)]
            if len(self.other_arrays) > 0:
                self.other_arrays = [self._concat_on_host(converter, self.other_arrays)]
            self.backend = NUMPY
        return converter

    def _concat_on_host(self, converter: HostConverter, arrays: list[Array]) -> Any:
        if len(self.batch_shape) == 0:
            return converter.concat_flat(arrays)
        return NUMPY.ravel_and_concat(
            [self.backend.transfer.to_numpy_view(array) for array in arrays], self.batch_shape
        )

    def _concat_array_list(self, arrays: list[Array]) -> Any:
        if len(self.batch_shape) == 0:
            return arrays[0] if len(arrays) == 1 else self.backend.concat_flat(arrays)
        if len(arrays) > 1:
            return self.backend.ravel_and_concat(arrays, self.batch_shape)
        has_more_axes = arrays[0].ndim > len(self.batch_shape)
        return arrays[0] if has_more_axes else self.backend.unsqueeze(arrays[0], -1)


@final
class Buckets:
    """Assigns arrays to buckets.

    `element_count` is the total number of elements added. If `batch_shape` is given, it counts only
    the elements of one row.
    """

    def __init__(self, batch_shape: Shape = ()) -> None:
        self.batch_shape = batch_shape
        # This is False if the reduction allocates no temporary arrays for floating-point rows.
        self.has_temporaries = True
        self.buckets: list[Bucket] = []
        self.open_buckets: list[Bucket] = []
        self.empty_bucket: Bucket | None = None
        self.element_count: Any = 0

    def get_reducible_buckets(self) -> list[Bucket]:
        """Return the buckets to reduce.

        If all arrays are empty, return one bucket of an empty array, so that the result is still in
        the arrays' library.
        """
        if len(self.buckets) == 0 and self.empty_bucket is not None:
            return [self.empty_bucket]
        return self.buckets

    def add_array(self, backend: Backend, array: Array, other_array: Array) -> None:
        """Add `array` to a bucket.

        `other_array` is None, or has the same library, shape and device as `array`.
        """
        batch_shape = self.batch_shape
        element_count = (
            backend.get_size(array)
            if len(batch_shape) == 0
            else math.prod(array.shape[len(batch_shape) :])
        )
        if not backend.is_dense_local(array) or (type(element_count) is int and element_count == 0):
            self.element_count += element_count
            unshared_bucket = Bucket(backend, None, None, None, batch_shape)
            unshared_bucket.arrays = [array]
            unshared_bucket.other_arrays = [other_array]
            unshared_bucket.remaining_capacity = -1
            if _is_empty(array.shape[len(batch_shape) :]):
                self.empty_bucket = unshared_bucket
            else:
                self.buckets.append(unshared_bucket)
            return
        size: int = element_count if len(batch_shape) == 0 else backend.get_size(array)
        if (
            len(batch_shape) > 0
            and size > _MAX_SMALL_SIZE
            and backend.has_views
            and array.ndim > len(batch_shape) + 1
        ):
            array = backend.reshape(array, (*batch_shape, element_count))
            if other_array is not None:
                other_array = backend.reshape(other_array, (*batch_shape, element_count))
        # Do not tile under autograd, which would allocate a full-size gradient for each tile.
        if (
            size > MAX_TILE_SIZE
            and is_tileable(backend, array)
            and not backend.is_tracking_gradients(array)
        ):
            tiles = self._split_into_tiles(
                backend, [array] if other_array is None else [array, other_array]
            )
            if len(tiles) > 1:
                for tile in tiles:
                    self.add_array(backend, tile[0], None if other_array is None else tile[1])
                return
        self.element_count += element_count
        dtype, device = array.dtype, backend.get_device(array)
        other_dtype = None if other_array is None else other_array.dtype
        is_small = size <= _MAX_SMALL_SIZE
        if not is_small and size <= _MAX_SMALL_ACCELERATOR_SIZE:
            is_small = backend.is_on_accelerator(array)
        bucket = (
            self._find_open_bucket(backend, dtype, other_dtype, device, size) if is_small else None
        )
        if bucket is None:
            bucket = Bucket(backend, dtype, other_dtype, device, batch_shape)
            bucket.remaining_capacity = backend.get_max_concat_size(array)
            self.buckets.append(bucket)
            if is_small:
                self.open_buckets.append(bucket)
        bucket.remaining_capacity -= size
        bucket.arrays.append(array)
        if other_array is not None:
            bucket.other_arrays.append(other_array)

    def _split_into_tiles(self, backend: Backend, arrays: list[Array]) -> list[list[Any]]:
        axis = len(self.batch_shape)
        if axis == 0:
            return split_into_tiles(backend, arrays)
        dtype = backend.get_dtype(arrays[0])
        needs_no_temporaries = (
            not self.has_temporaries and dtype.category == FLOAT and dtype.significant_bits >= 24
        )
        if arrays[0].ndim == axis or (
            needs_no_temporaries and arrays[0].shape[axis] <= MAX_TILE_SIZE
        ):
            return [arrays]
        sections = compute_tile_sections(backend, arrays[0], axis)
        tiles_by_array = [backend.split(array, sections, axis) for array in arrays]
        return [list(tile) for tile in zip(*tiles_by_array, strict=True)]

    def _find_open_bucket(
        self, backend: Backend, dtype: Any, other_dtype: Any, device: Any, size: int
    ) -> Bucket | None:
        """Return the bucket that still accepts arrays of `dtype`, `other_dtype` and `device`.

        Return None if there is no such bucket. If the bucket has no capacity for `size` more
        elements, close it and return None.
        """
        for bucket in self.open_buckets:
            if (
                bucket.backend is backend
                and (bucket.dtype is dtype or bucket.dtype == dtype)
                and (bucket.other_dtype is other_dtype or bucket.other_dtype == other_dtype)
                and (bucket.device is device or bucket.device == device)
            ):
                if size <= bucket.remaining_capacity:
                    return bucket
                self.open_buckets.remove(bucket)
                break
        return None


def _is_empty(shape: Any) -> bool:
    """Return whether any axis in `shape` has length 0.

    Symbolic lengths are skipped, because comparing one would add a guard to the compiled trace.
    """
    return any(type(length) is int and length == 0 for length in shape)


def are_all_finite(backend: Backend, arrays: list[Array]) -> bool:
    """Return whether the float `arrays` are all finite, with one device synchronization.

    Also return False if a sum overflows, or if the values cannot be read, as during tracing.
    """
    if backend.is_capturing(arrays[0]):
        return False
    sums = [backend.compute_norm(arrays, 1)]
    if sums[0] is None:
        buckets = Buckets()
        for array in arrays:
            buckets.add_array(backend, array, None)
        sums = _sum_buckets_without_warnings(buckets.buckets)
    if len(sums) > 1 and all(get_backend(bucket_sum) is backend for bucket_sum in sums):
        sums = backend.transfer.to_host(sums)
    return all(_is_finite(get_backend(bucket_sum) or NUMPY, bucket_sum) for bucket_sum in sums)


def _is_finite(backend: Backend, bucket_sum: Any) -> bool:
    return backend.is_concrete(bucket_sum) and bool(
        abs(backend.transfer.to_numpy_view(bucket_sum).item()) < math.inf
    )


def _sum_buckets(buckets: list[Bucket]) -> list[Any]:
    sums: list[Any] = []
    for bucket in buckets:
        bucket.move_to_host()
        backend, array = bucket.backend, bucket.concat_arrays()
        accumulator_dtype = (
            get_dtype_by_name("float32") if backend.get_dtype(array).significant_bits < 24 else None
        )
        sums.append(backend.reduce("sum", array, None, keepdims=False, dtype=accumulator_dtype))
    return sums


_sum_buckets_without_warnings: Final[Any] = np.errstate(all="ignore")(_sum_buckets)
