"""Forwards a NumPy or torch call that has a tree as its `out` argument."""

from functools import partial
from typing import Any

from ...aliases import Array, Leaf, PyTree
from ...backends.registry import get_backend
from ...core.build import build_tree
from ...core.flatten import flatten_tree
from ...core.match import MATCH_OPERAND, MATCH_WRITTEN_VALUE, match_prefix
from ...core.nodes import Node
from ...engine.casting import cast_inplace_result
from ...engine.leaves import collect_leaves
from ...engine.roles import BATCH_LIST_RULE, NUMBER, is_array_literal, is_text_array
from ...engine.writes import WritePlan
from ...errors import LeafError
from ...paths import format_value
from ..index.setitem import setitem
from .library_call import LibraryCall


def forward_elementwise_out(
    out: PyTree, function: Any, name: str, args: Any, kwargs: Any, cls: Any, library: str | None
) -> PyTree:
    """Write the result of the elementwise `function` into `out`, computing one leaf at a time."""
    call = LibraryCall(function, name, args, kwargs, cls, library)
    leaves = collect_leaves(out, None, -1, None, in_place=True)
    operand_leaves = [
        match_prefix(leaves.nodes, tree, f"tree {position}", None, MATCH_OPERAND)
        for position, tree in enumerate(call.trees)
    ]
    writes = WritePlan(
        leaves, flatten_tree([args, kwargs], axes_used=0).leaves, "the call without out="
    )

    def plan_leaf_write(index: int, target: Leaf) -> None:
        backend = leaves.backends[index]
        values = [operand[index] for operand in operand_leaves]
        if backend is not None and not is_text_array(backend, target):
            operands = flatten_tree(call.build_arguments(values), is_array_literal)
            writes.plan_update(
                index, partial(_compute_leaf_result, function, operands.nodes), operands.leaves
            )
        elif leaves.get_role(index) == NUMBER:
            leaf_args, leaf_kwargs = call.build_arguments(
                [call.to_library_array(value, leaves) for value in values]
            )
            result = function(*leaf_args, **leaf_kwargs)
            writes.plan_overwrite(index, result.item() if result.ndim == 0 else result, None)

    leaves.map_leaves(plan_leaf_write)
    return writes.commit()


def write_result_to_out(out: PyTree, result: Any) -> PyTree:
    """Copy `result` into `out`. Unlike `setitem`, raise LeafError instead of broadcasting."""
    leaves = collect_leaves(out, None, -1, BATCH_LIST_RULE)
    result_leaves = match_prefix(
        leaves.nodes, result, "the result", is_array_literal, MATCH_WRITTEN_VALUE
    )

    def check_shape(index: int, target: Leaf) -> None:
        if leaves.backends[index] and getattr(result_leaves[index], "shape", ()) != target.shape:
            message = (
                f"expected the shape of the result, {format_value(result_leaves[index])}, "
                f"got {format_value(target)}"
            )
            raise LeafError(message, None, "out")

    leaves.map_leaves(check_shape)
    return setitem(out, ..., result, None, True)


def _compute_leaf_result(function: Any, nodes: list[Node], target: Array, *operands: Any) -> Array:
    """Return the result of `function` for one leaf, in the shape and dtype of `target`."""
    args, kwargs = build_tree(nodes, list(operands))
    result, backend = function(*args, **kwargs), get_backend(target)
    if backend is None or get_backend(result) is None:
        return result
    if result.shape != target.shape and result.ndim <= target.ndim:
        result = (get_backend(result) or backend).xp.broadcast_to(result, target.shape)
    return cast_inplace_result(result, backend, target)
