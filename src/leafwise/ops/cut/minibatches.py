"""Implements `minibatches`.

To reduce the number of indexing calls, the rows of several consecutive batches (a group) are
gathered at once, and the result is then split into batches.
"""

from typing import Any, Final, final

from ...aliases import Array, Dim, PyTree, Selector
from ...backends.numpy.backend import NUMPY
from ...backends.random import Generator
from ...backends.registry import get_backend
from ...engine.arguments import count_leading_axes, validate_positive_int
from ...engine.keyed_options import is_keyed_option, resolve_leaf_dims
from ...engine.random import check_generator_not_traced
from ...engine.rows import collect_row_leaves, require_common_length
from ..index.device_keys import bind_keys, can_index_on_device
from ..index.getitem import GetitemVisitor, make_key_along_dim, make_row_keys
from .sizes import check_remainder, compute_piece_sizes
from .split import SplitPlan, SplitVisitor, resolve_fills

_MAX_BATCHES_PER_GROUP: Final = 64
_MAX_GROUP_BYTES: Final = 1 << 20


@final
class Epoch:
    """The leaves of a tree and the batch sizes for one pass over its rows."""

    def __init__(
        self, tree: PyTree, size: Any, dim: Dim, remainder: Any, fill: Any, static: Selector
    ) -> None:
        check_remainder(remainder)
        batch_size = validate_positive_int(size, "size")
        keyed = is_keyed_option(fill) or is_keyed_option(dim)
        leaves = self.leaves = collect_row_leaves(
            tree, static, count_leading_axes(dim), keyed=keyed
        )
        self.dims = resolve_leaf_dims(leaves, dim)
        self.row_count: int = require_common_length(leaves, self.dims)
        self.batch_sizes = (
            compute_piece_sizes(self.row_count, batch_size, remainder, is_piece_count=False)
            if self.row_count > 0
            else []
        )
        self.fills = resolve_fills(leaves, fill)
        # Start the total at 1, to avoid a division by zero if all leaves are empty.
        total_bytes = 1
        requires_grad = False
        for backend, value in zip(leaves.backends, leaves.values, strict=True):
            if backend is not None:
                total_bytes += backend.get_nbytes(value)
                requires_grad = requires_grad or bool(getattr(value, "requires_grad", False))
        max_batch_count = _MAX_GROUP_BYTES * self.row_count // (total_bytes * batch_size)
        # Batches that are gathered together share an autograd node, which the first backward pass
        # frees. Gather each batch separately if a leaf requires gradients.
        self.batches_per_group = (
            1 if requires_grad else max(1, min(_MAX_BATCHES_PER_GROUP, max_batch_count))
        )

    def draw_permutation(self, generator: Generator) -> Array:
        """Return a random permutation of the row indices.

        The result is a NumPy array, unless the permutation is traced or is on the same accelerator
        as the leaves.
        """
        check_generator_not_traced(generator, self.leaves)
        permutation = generator.permutation(self.row_count)
        backend = get_backend(permutation) or NUMPY
        if not backend.is_concrete(permutation) or can_index_on_device(self.leaves, permutation):
            return permutation
        return backend.transfer.to_numpy(permutation)

    def build_group(self, first_batch: int, start: int, permutation: Array | None) -> list[PyTree]:
        """Return the group of batches that begins at batch `first_batch` and at row `start`."""
        sizes = self.batch_sizes[first_batch : first_batch + self.batches_per_group]
        stop = min(start + sum(sizes), self.row_count)
        indices = slice(start, stop) if permutation is None else permutation[start:stop]
        keys = bind_keys(self.leaves, make_row_keys(self.dims, indices, make_key_along_dim))
        values = self.leaves.visit_leaves(GetitemVisitor(keys))
        if len(sizes) == 1 and sizes[0] == stop - start:
            return [self.leaves.build_tree(values)]
        plan = SplitPlan(stop - start, sizes)
        plan.sections.is_source_temporary = permutation is not None and self.batches_per_group > 1
        visitor = SplitVisitor(self.leaves.replace_values(values), self.dims, [plan], self.fills)
        return visitor.build_pieces(len(sizes))


def create_epoch(
    tree: PyTree, size: Any, dim: Dim, remainder: Any, fill: Any, static: Selector
) -> Epoch:
    """Return an `Epoch` for the given arguments.

    `torch.compile` cannot trace the compiled extension modules of leafwise. It replaces a compiled
    function with the equivalent Python function, but does not replace a compiled class, so the
    constructor is wrapped in this function.
    """
    return Epoch(tree, size, dim, remainder, fill, static)
