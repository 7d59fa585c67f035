"""The implementation of `stack(out=...)`, which writes into an existing tree."""

from typing import Any

from ...aliases import Array, Leaf, PyTree, Selector
from ...backends.numpy.backend import NUMPY
from ...backends.registry import get_backend
from ...core.attribute_rules import NO_LOST_ATTRIBUTES
from ...core.build import build_tree
from ...core.flatten import flatten_tree
from ...core.markers import Rows
from ...core.match import match_subtrees
from ...engine.casting import cast_like_leaf
from ...engine.leaves import Leaves, classify_leaves
from ...engine.roles import BATCH_LIST_RULE
from ...engine.writes import WritePlan
from ...engine.zipped_trees import is_same_tree
from ...errors import LeafError
from ...paths import format_value
from .options import JoinOptions
from .stack import DeferredStack, StackVisitor


def stack_into(
    trees: list[PyTree],
    dim: Any,
    static: Selector,
    keep: Selector,
    options: JoinOptions,
    out: PyTree,
) -> Any:
    visitor = StackVisitor(trees, dim, static, keep, options, uses_packed_buffers=False)
    visitor.min_deferred_bytes = 0
    # Convert Python numbers to NumPy arrays, which store them without losing precision.
    visitor.stack_leaves(NUMPY)
    selectors = None if static is None and keep is None else [static, keep]
    flat = flatten_tree(out, None, BATCH_LIST_RULE, selectors is not None)
    leaves = classify_leaves(flat, selectors, must_exist=not options.fills_missing_keys)
    results = match_subtrees(
        leaves.nodes,
        build_tree(visitor.leaves.nodes, visitor.results),
        "the result",
        NO_LOST_ATTRIBUTES,
    )
    sources = [
        array
        for result in results
        for array in (result.arrays if isinstance(result, DeferredStack) else [result])
    ]
    writes = WritePlan(leaves, sources, "lw.stack without out=")

    def plan_leaf_write(index: int, target: Leaf) -> None:
        source, backend = results[index], leaves.backends[index]
        if isinstance(source, DeferredStack):
            if writes.is_unaliased(index) and _can_stack_into_target(source, target, writes):
                return writes.defer_call(source.write_into, target)
            source = source.to_array()
        if isinstance(source, Rows) and isinstance(target, list) and len(source) == len(target):
            return writes.defer_call(target.__setitem__, slice(None), source)
        if backend is None and is_same_tree(source, target):
            return None
        if backend is None or get_backend(source) is None or source.shape != target.shape:
            raise LeafError(
                f"expected {format_value(source)} to match the result, got {format_value(target)}",
                None,
                "out",
            )
        return writes.plan_write(index, (), cast_like_leaf(source, backend, target, is_stored=True))

    # Create a `Leaves` without selectors, so that `map_leaves` also visits the static leaves.
    Leaves(out, leaves.nodes, leaves.values).map_leaves(plan_leaf_write)
    return visitor.attach_masks(writes.commit())


def _can_stack_into_target(source: DeferredStack, target: Array, writes: WritePlan) -> bool:
    """Return whether `source` can be stacked into `target` without a temporary array."""
    first = source.arrays[0]
    return bool(
        source.backend is get_backend(target)
        and target.dtype is first.dtype
        and source.backend.memory.can_stack_into([first, target])
        and source.shape == tuple(target.shape)
        and not any(writes.can_overwrite_source(array) for array in source.arrays)
    )
