"""`Memory`, the interface for in-place writes: which arrays are writable, and which overlap."""

from bisect import bisect_left
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Final, final

from ..aliases import Array

if TYPE_CHECKING:
    from .base import Backend

Span = tuple[int, int]  # A half-open range of addresses.
EMPTY_SPAN: Final = (0, 0)
UNKNOWN_SPAN: Final = (0, 1 << 61)  # This span overlaps every non-empty span.


class Memory:
    """Checks whether the arrays of one library are writable, and whether they share memory.

    The default methods are safe for any mutable array.
    """

    def __init__(self, backend: "Backend") -> None:
        self.backend = backend
        self.has_lazy_copies = False  # True if `Backend.copy` is copy-on-write.

    # In-place writes

    def can_stack_into(self, arrays: list[Array]) -> bool:
        """Return whether `arrays` can be the inputs or the output of `stack_into`."""
        return False

    def stack_into(self, arrays: list[Array], dim: int, out: Array) -> None:
        self.backend.xp.stack(arrays, dim, out=out)

    def is_mutable(self, array: Array) -> bool:
        """Return whether `array` can be modified. In-place operations replace immutable arrays."""
        return True

    def is_sparse(self, array: Array) -> bool:
        """Return whether `array` is sparse. Sparse arrays do not support all in-place writes."""
        return False

    def check_writable(self, array: Array) -> None:
        """Raise LeafError if a write to `array` would fail."""

    def check_autograd_write(self, array: Array, value: Any) -> None:
        """Raise LeafError if autograd would reject a write of `value` to `array`."""

    def can_write_directly(self, targets: list[Array], sources: list[Any]) -> bool:
        """Return whether all `targets` are writable and overlap no other target or source.

        This fast check lets the common case skip `check_writable` and `get_span`. A false negative
        is allowed.
        """
        return False

    def can_raise_after_write(self) -> bool:
        """Return whether in-place arithmetic can write its result and then raise on overflow."""
        return False

    def call_without_autograd(self, function: Callable[[], Any]) -> Any:
        """Return `function()`, called with gradient tracking disabled."""
        return function()

    # Aliasing

    def get_span(self, array: Array) -> Span:
        """Return a range of addresses that contains every element of `array`."""
        return UNKNOWN_SPAN

    def get_view_id(self, array: Array) -> Any:
        """Return a hashable ID that is equal for arrays that are views of the same elements.

        Such arrays are called tied.
        """
        return id(array)

    def get_owner_id(self, array: Array) -> Any:
        """Return an ID that is equal for arrays that are views of the same elements.

        This ID is faster to compute than `get_view_id`, but other arrays may also share it.
        """
        return id(array)

    def get_local_shard(self, value: Any) -> Any:
        """Return the part of `value` that this process can read without communication."""
        return value

    def to_compact(self, array: Array) -> Array:
        """Return `array` in a form that pickles only its own elements.

        If `array` is a view whose larger storage would be pickled, return a copy.
        """
        return array

    def is_dense_cpu_tensor(self, array: Array) -> bool:
        """Return `torch.memory.is_dense_cpu(array)`, for callers that must not import torch.

        The result is False for the arrays of every other library.
        """
        return False

    # Packed buffers

    def can_pack(self, array: Array) -> bool:
        """Return whether `lw.pack` can replace the numeric `array` with a view of a buffer."""
        return self.backend.is_dense_local(array)

    def to_packed_leaf(self, view: Array) -> Array:
        """Convert `view`, a view of a packed buffer, to the leaf that the user receives."""
        return view

    def is_leaf_in_sync(self, leaf: Array, view: Array) -> bool:
        """Return whether `leaf` still has the current values of `view`.

        `leaf` is an earlier result of `to_packed_leaf(view)`.
        """
        return False

    def is_trace_local(self, array: Array) -> bool:
        """Return whether `array` is a tracer, whose views are valid only in the current trace."""
        return False

    def call_outside_traces(self, function: Callable[[], Any]) -> Any:
        """Call `function` eagerly, so that the arrays it returns stay valid after tracing ends."""
        return function()

    # The library's in-place functions and methods, such as torch's `clamp_`

    def is_element_write(self, name: str) -> bool:
        """Return whether the in-place function `name` changes only the values of an array."""
        return True

    def is_pointwise(self, name: str) -> bool:
        """Return whether the function `name` computes each element independently of the others."""
        return False

    def is_random_op(self, name: str) -> bool:
        """Return whether the function `name` draws random numbers."""
        return False

    def dry_run(self, function: Callable[..., Any], name: str, args: Any, kwargs: Any) -> None:
        """Call `function` on a copy of `args[0]`, so that errors are raised before any write."""
        self.check_writable(args[0])
        function(self.backend.copy(args[0]), *args[1:], **kwargs)


def compute_strided_span(
    address: int, shape: Any, strides: Any, stride_unit_bytes: int, itemsize: int
) -> Span:
    """Return the address range of a strided array whose first element is at `address`."""
    start, stop = address, address + itemsize
    for axis in range(len(shape)):
        length: int = shape[axis]
        if length == 0:
            return EMPTY_SPAN
        last_offset: int = (length - 1) * strides[axis] * stride_unit_bytes
        start, stop = start + min(last_offset, 0), stop + max(last_offset, 0)
    return start, stop


def is_pairwise_disjoint(starts: list[float], stops: list[float]) -> bool:
    """Return whether no two of the address ranges `(starts[i], stops[i])` overlap.

    Both lists are sorted in place. The addresses are floats, which represent any address exactly
    and sort faster than large ints.
    """
    starts.sort()
    stops.sort()
    return all(stops[index - 1] <= starts[index] for index in range(1, len(starts)))


@final
class SpanUnion:
    """The union of `spans`. `is_isolated[i]` is true if `spans[i]` overlaps no other span."""

    def __init__(self, spans: list[Span]) -> None:
        self.is_isolated = [True] * len(spans)
        # The bounds of the merged spans, in ascending order.
        self.starts: list[int] = []
        self.stops: list[int] = []
        first_index = 0  # The index of the first input span that belongs to the last merged span.
        for start, stop, index in sorted([(*span, index) for index, span in enumerate(spans)]):
            if len(self.stops) > 0 and start < self.stops[-1]:
                self.is_isolated[first_index] = self.is_isolated[index] = False
                self.stops[-1] = max(self.stops[-1], stop)
            elif start < stop:
                first_index = index
                self.starts.append(start)
                self.stops.append(stop)

    def has_overlap(self, span: Span) -> bool:
        if span == UNKNOWN_SPAN:
            return len(self.starts) > 0
        earlier_count = bisect_left(self.starts, span[1])
        return earlier_count > 0 and span[0] < self.stops[earlier_count - 1]
