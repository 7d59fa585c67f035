"""`Backend`, the interface to an array library, with defaults that use the array API standard."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Final

import numpy as np

from ..aliases import Array, Shape
from ..errors import LeafError, LeafIndexError
from .aliases import Axes, Device, IndexKey, Length, NativeDType, Scalar
from .dtypes import BOOL, COMPLEX, FLOAT, INTEGER, OTHER, DType, get_dtype_by_name, get_dtype_name
from .indices import Indices
from .memory import Memory
from .numpy.random import NumpyGenerator
from .random import Generator
from .sections import Sections
from .transfer import Transfer

_ndarray: Final[Any] = np.ndarray


def normalize_axis(dim: int, ndim: int) -> int:
    """Return `dim` as a non-negative axis. Raise LeafIndexError if `dim` is out of range."""
    if not -ndim <= dim < ndim:
        raise LeafIndexError(f"dim {dim} is out of range for {ndim} dimension{'s' * (ndim != 1)}")
    return dim + ndim if dim < 0 else dim


def is_same_shape(first: Shape, second: Shape, start_axis: int = 0) -> bool:
    """Return whether the shapes `first` and `second` match, ignoring axes before `start_axis`.

    The shapes must also have the same number of axes. The loop is faster than `==` on `torch.Size`.
    """
    if len(first) != len(second):
        return False
    for axis in range(start_axis, len(first)):
        if first[axis] is not second[axis] and first[axis] != second[axis]:
            return False
    return True


def has_same_dtype(first: Array, second: Array) -> bool:
    """Return whether two arrays of the same library have the same dtype."""
    first_dtype, second_dtype = first.dtype, second.dtype
    # Identity is not sufficient, because MLX creates a new object on each read of `dtype`.
    return first_dtype is second_dtype or bool(first_dtype == second_dtype)


class Backend:
    """The primitive operations on the arrays of one library, whose namespace is `xp`.

    A library that follows the array API standard needs no subclass. The subclass for any other
    library must override the methods that call `xp`. The remaining methods are built on those
    primitives, and are overridden only for speed.

    A `dim` parameter may be negative or out of range. An `axis` parameter is already normalized.
    """

    def __init__(self, name: str, xp: Any) -> None:
        self.name = name
        self.xp = xp
        self.transfer = Transfer(self)
        self.memory = Memory(self)
        # If true, slices are views, and an out-of-range integer index raises IndexError.
        self.has_views = False
        self.supports_objects = False  # If true, arrays may contain strings and Python objects.
        # If true, traced indices follow NumPy's indexing rules.
        self.supports_traced_indices = False
        self.has_foreach = False  # If true, the backend implements `apply_foreach`.
        self.forces_device_routes = False  # Tests set this flag to run accelerator code on the CPU.
        self.metadata_types: tuple[type, ...] = ()  # The classes of dtypes, devices and shapes.
        self.index_types: tuple[type, ...] = ()  # Index classes that only this library accepts.
        self.dtype_cache: dict[NativeDType, DType] = {}

    def select_backend(self, array: Array) -> "Backend":
        """Return the backend for the class of `array`. A library may have more than one backend."""
        return self

    # Shapes and dtypes

    def get_shape(self, array: Array) -> Shape:
        shape: Shape = array.shape
        return shape

    def get_length(self, array: Array, dim: int) -> Length:
        shape = self.get_shape(array)
        return shape[normalize_axis(dim, len(shape))]

    def get_size(self, array: Array) -> Length:
        """Return the number of elements in `array`. The number may be symbolic during tracing."""
        return array.size

    def get_nbytes(self, array: Array) -> Length:
        dtype = self.get_dtype(array)
        if dtype.category == OTHER:
            return int(array.nbytes)
        return self.get_size(array) * dtype.get_itemsize()

    def is_numeric(self, array: Array) -> bool:
        return self.get_dtype(array).is_numeric

    def get_dtype(self, array: Array) -> DType:
        native_dtype = array.dtype
        dtype = self.dtype_cache.get(native_dtype)
        if dtype is None:
            dtype = get_dtype_by_name(get_dtype_name(native_dtype))
            # Cache only numeric dtypes: string and structured dtypes are unbounded in number.
            if dtype.category <= COMPLEX:
                self.dtype_cache[native_dtype] = dtype
        return dtype

    def get_native_dtype(self, dtype: DType) -> NativeDType:
        """Return the library's object for `dtype`, such as `torch.float32`."""
        return getattr(self.xp, dtype.name)

    def get_default_dtype(self, category: int) -> DType:
        """Return the library's default dtype for a dtype `category`, such as FLOAT."""
        names = {BOOL: "bool", INTEGER: "int64", FLOAT: "float64", COMPLEX: "complex128"}
        return get_dtype_by_name(names[category])

    # Creation and reshaping

    def astype(self, array: Array, dtype: DType) -> Array:
        return self.xp.astype(array, self.get_native_dtype(dtype))

    def copy(self, array: Array) -> Array:
        return self.xp.asarray(array, copy=True)

    def full(self, like: Array, shape: Shape, fill_value: Scalar) -> Array:
        """Return a new array of `shape` with the dtype and device of `like`.

        The caller has validated `fill_value` for that dtype.
        """
        return self.xp.full(shape, fill_value, dtype=like.dtype, device=like.device)

    def full_like(self, like: Array, fill_value: Scalar) -> Array:
        return self.full(like, like.shape, fill_value)

    def reshape(self, array: Array, shape: Shape) -> Array:
        return self.xp.reshape(array, shape)

    def unsqueeze(self, array: Array, dim: int) -> Array:
        shape = self.get_shape(array)
        axis = normalize_axis(dim, len(shape) + 1)
        return self.reshape(array, (*shape[:axis], 1, *shape[axis:]))

    def swapaxes(self, array: Array, first_axis: int, second_axis: int) -> Array:
        order = list(range(array.ndim))
        order[first_axis], order[second_axis] = second_axis, first_axis
        return self.xp.permute_dims(array, tuple(order))

    def create_generator(self, rng: Any) -> Generator:
        """Return a `Generator` for `rng`, which is a seed, a library generator or a PRNG key."""
        return NumpyGenerator(self, rng)

    # Joining and splitting

    def stack(self, arrays: list[Array], dim: int) -> Array:
        """Stack the arrays along `dim`. An override must raise if their shapes differ."""
        return self.xp.stack(arrays, axis=dim)

    def concat(self, arrays: list[Array], dim: int) -> Array:
        """Concatenate `arrays` along `dim`.

        An override must raise if their lengths differ on any other axis.
        """
        return self.xp.concat(arrays, axis=dim)

    def unstack(self, array: Array, dim: int) -> Sequence[Array]:
        """Return the slices of `array` along `dim`. An override must raise for a 0-d array."""
        return list(self.xp.unstack(array, axis=normalize_axis(dim, array.ndim)))

    def split(self, array: Array, sections: Sections, axis: int) -> Sequence[Array]:
        leading_items = (slice(None),) * axis
        return [array[(*leading_items, section, ...)] for section in sections.get_slices()]

    def ravel_and_concat(self, arrays: list[Array], batch_shape: Shape) -> Array:
        """Flatten the axes after `batch_shape` in each array, and concatenate on the last axis.

        The arrays must have the same dtype.
        """
        batch_ndim = len(batch_shape)
        flat_arrays = [
            array
            if array.ndim == batch_ndim + 1
            else self.reshape(array, (*batch_shape, math.prod(array.shape[batch_ndim:])))
            for array in arrays
        ]
        return self.concat(flat_arrays, batch_ndim)

    def concat_flat(self, arrays: list[Array]) -> Array:
        """Return all the elements of `arrays` in one array, which the caller must not modify.

        The arrays must have the same dtype. The element order depends only on their shapes.
        """
        return self.ravel_and_concat(arrays, ())

    def get_max_concat_size(self, like: Array) -> int:
        """Return the maximum number of elements to concatenate in one `concat_flat` call.

        The limit depends on the device of the array `like`.
        """
        return 1 << 24 if self.is_on_accelerator(like) else 1 << 18

    # Devices, tracing and autograd

    def get_device(self, array: Array) -> Device:
        """Return a hashable value that is equal for arrays on the same device."""
        device = array.device
        # Use a string, because CuPy devices are unhashable.
        return repr(device) if device.__hash__ is None else device

    def get_native_device(self, array: Array) -> Device:
        """Return the device of `array` in the form that the library's functions accept."""
        return array.device

    def is_concrete(self, array: Array) -> bool:
        """Return whether the values of `array` can be read. For example, a tracer has no values."""
        return True

    def is_traced(self, array: Array) -> bool:
        """Return whether `array` is a tracer. A tracer has no values, so `bool(array)` raises.

        A DTensor is neither concrete nor traced.
        """
        return not self.is_concrete(array)

    def is_tracing(self, array: Array) -> bool:
        """Return whether a transform such as `jit` is tracing the code that uses `array`."""
        return not self.is_concrete(array)

    def is_dense_local(self, array: Array) -> bool:
        """Return whether `array` is an ordinary dense array on a single device.

        The result is False for a tracer and for an instance of a custom subclass. Callers check
        this before they concatenate arrays, split them into tiles or read them on the host.
        """
        return True

    def is_on_accelerator(self, array: Array) -> bool:
        """Return whether `array` is dense, untraced and on an accelerator.

        Reading the values of that array on the host synchronizes with the device.
        """
        return False

    def is_capturing(self, array: Array) -> bool:
        """Return whether a CUDA graph is being captured on the device of `array`.

        During a capture, the host must not read the values of `array`.
        """
        return False

    def is_tracking_gradients(self, array: Array) -> bool:
        """Return whether autograd records the operations on `array`."""
        return False

    # Indexing. Each `key` parameter is a tuple. Its items are bounds-checked integers, slices with
    # a positive step, None, or index arrays from `to_native_items`. The index arrays are adjacent
    # in `key`. A boolean mask must be the only item, and must have the array's shape.

    def take(self, array: Array, rows: Indices, axis: int) -> Array:
        """Select `rows` along `axis`. An override must raise IndexError for a row out of range."""
        shape = self.get_shape(array)
        rows.check_bounds(shape[axis], axis)
        flat_index = self.transfer.from_numpy(rows.host.reshape(-1) % max(shape[axis], 1), array)
        selected = self.xp.take(array, flat_index, axis=axis)
        return self.reshape(selected, (*shape[:axis], *rows.host.shape, *shape[axis + 1 :]))

    def repeat(self, array: Array, count: int, axis: int) -> Array:
        """Repeat each slice along `axis`, as `np.repeat(array, count, axis)` does."""
        return self.xp.repeat(array, count, axis=axis)

    def index(self, array: Array, key: IndexKey) -> Array:
        return array[self.to_native_key(key)]

    def put(self, array: Array, key: IndexKey, value: Array) -> Array:
        """Write `value`, which has the dtype of `array`, to `array[key]`.

        Return `array`, or an updated copy if `array` is immutable.
        """
        array[self.to_native_key(key)] = value
        return array

    def add_at(self, array: Array, key: IndexKey, value: Array) -> Array:
        """Add `value` to `array[key]`, and return the result. Repeated indices must accumulate."""
        if has_index_array(key):
            raise LeafError(f"{self.name} arrays do not support add with an integer array index")
        return self.put(array, key, self.index(array, key) + value)

    def to_native_items(self, key: IndexKey, like: Array) -> IndexKey:
        """Convert the NumPy arrays in `key` to the library and device of `like`.

        The index arrays are copied, because autograd may keep a reference to them.
        """
        if not any(type(item) is _ndarray for item in key):
            return key
        return tuple(
            [
                self.transfer.from_numpy(item.copy(), like) if type(item) is _ndarray else item
                for item in key
            ]
        )

    def to_native_key(self, key: IndexKey) -> Any:
        """Return `key` in the form that the library's `__getitem__` accepts."""
        # The standard requires an item for each axis, and forbids an ellipsis with an index array.
        return key if any(hasattr(item, "dtype") for item in key) else (*key, ...)

    def flip(self, array: Array, axes: list[int]) -> Array:
        slices = [slice(None, None, -1 if axis in axes else 1) for axis in range(array.ndim)]
        return array[tuple(slices)]

    def where(self, condition: Array, x: Array, y: Array) -> Array:
        return self.xp.where(condition, x, y)

    def get_jagged_rows(self, array: Array) -> list[Array] | None:
        """Return the rows of `array` if it is jagged, or else None.

        An array is jagged if its rows may differ in shape.
        """
        return None

    # Arithmetic

    def reduce(
        self, name: str, array: Array, axes: Axes, keepdims: bool, dtype: DType | None
    ) -> Array:
        """Apply the reduction `name`, which is "sum", "min" or "max", along `axes`.

        `dtype` is the accumulator dtype of a sum, and is None for the other reductions.
        """
        if dtype is None:
            return getattr(self.xp, name)(array, axis=axes, keepdims=keepdims)
        return self.xp.sum(array, axis=axes, keepdims=keepdims, dtype=self.get_native_dtype(dtype))

    def call_fused(
        self, function: Callable[..., Any], array: Array, options: Any, other: Array | None
    ) -> Any:
        """Return `function(self, array, options, other)`, compiled if the library has a compiler.

        `options` must be hashable, because it is a static argument of the compiled function.
        """
        return function(self, array, options, other)

    def compute_std_or_var(
        self, name: str, array: Array, axes: Axes, keepdims: bool, correction: Scalar
    ) -> Array | None:
        """Compute the statistic `name` ("std" or "var") with the library's own function.

        Return None if that function is no more accurate than a sum of squares. The caller then
        computes the statistic from a sum of squares.
        """
        return None

    def vdot(self, first: Array, second: Array) -> Array:
        """Return the dot product of two arrays with the same shape and the same inexact dtype."""
        if self.get_dtype(first).category == COMPLEX:
            first = self.xp.conj(first)
        return self.reduce("sum", first * second, None, keepdims=False, dtype=None)

    def vdot_rows(self, first: Array, second: Array, batch_ndim: int) -> Array:
        """Return the `vdot` of each pair of rows. The arrays have more than `batch_ndim` axes."""
        if self.get_dtype(first).category == COMPLEX:
            first = self.xp.conj(first)
        return self.reduce(
            "sum", first * second, tuple(range(batch_ndim, first.ndim)), keepdims=False, dtype=None
        )

    def compute_norm(self, arrays: list[Array], order: Scalar) -> Array | None:
        """Return the norm of all the elements of `arrays`, computed by fused kernels.

        Return None if the library has no fused kernel for these arguments.
        """
        return None

    def reduce_partial_result(self, total: Array) -> Array:
        """Return the reduction result `total`, combined over all ranks.

        If `total` is a DTensor, each rank may hold only a partial result.
        """
        return total

    def power(self, array: Array, exponent: Scalar) -> Array:
        """Return `array ** exponent` for an array of non-negative numbers."""
        return self.xp.sqrt(array) if exponent == 0.5 else array**exponent

    def is_faster_with_0d_scalars(self, array: Array) -> bool:
        """Return whether arithmetic on `array` is faster with a 0-d array than with a number.

        An override may return True only if the 0-d array and the number give the same result.
        """
        return False

    def is_weak_scalar(self, operand: Array, array: Array) -> bool:
        """Return whether arithmetic with `operand` preserves the dtype and device of `array`.

        In other words, `operand` follows the type promotion rule of a Python float.
        """
        return False

    def apply_foreach(self, name: str, lefts: list[Array], rights: list[Any]) -> Any:
        """Apply `operator.<name>` to each pair from `lefts` and `rights`, in one library call.

        Return None if that call is unsupported. The caller must then loop over the pairs.
        """
        return None

    def lerp(self, start: Array, end: Array, weight: Any) -> Array:
        """Return `start + weight * (end - start)` as a new array."""
        return compute_lerp(self.xp, start, end, weight, is_weight_nearer_to_end(weight))

    def lerp_inplace(self, starts: list[Array], ends: list[Array], weight: float) -> None:
        """Interpolate in place from each `starts[i]` toward `ends[i]` by `weight`.

        `ends` must be finite if `weight >= 0.5`, and `starts` must be finite otherwise.
        """
        is_from_end = is_weight_nearer_to_end(weight)
        factor_dtype = factor = None
        for index in range(len(starts)):
            start, end = starts[index], ends[index]
            # Reuse a 0-d array, because the library would convert a Python number in every call.
            if self.get_dtype(start) is not factor_dtype:
                factor_dtype = self.get_dtype(start)
                factor = self.full(start, (), 1 - weight if is_from_end else weight)
            delta = end - start
            delta *= factor
            if is_from_end:
                self.put(start, (), end)
                start -= delta
            else:
                start += delta


def has_same_device(backend: Backend, first: Array, second: Array) -> bool:
    first_device, second_device = backend.get_device(first), backend.get_device(second)
    return first_device is second_device or bool(first_device == second_device)


def is_weight_nearer_to_end(weight: Any) -> bool:
    """Return whether interpolating by `weight` gives a value nearer to the end than the start.

    Interpolation is computed from the nearer endpoint, so that weights 0 and 1 give exact results.
    """
    return isinstance(weight, float) and weight >= 0.5


def compute_lerp(xp: Any, start: Array, end: Array, weight: Any, is_from_end: bool) -> Array:
    """Return the linear interpolation from `start` to `end` by `weight`.

    An infinite endpoint gives an infinite result, whereas the usual formula would give NaN.
    """
    near, far, fraction = (end, start, 1 - weight) if is_from_end else (start, end, weight)
    return near + (far - xp.where(xp.isinf(near), 0, near)) * fraction


def has_index_array(key: IndexKey) -> bool:
    """Return whether `key` contains an array that is not a boolean mask."""
    return any(hasattr(item, "dtype") and "bool" not in str(item.dtype) for item in key)
