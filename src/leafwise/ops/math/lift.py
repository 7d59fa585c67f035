"""The implementation of `lw.lift`, which calls a function of arrays on the leaves of trees."""

from typing import Any

from ...core.apply import broadcast_structures, call_on_leaves
from ...core.build import build_tree
from ...core.flatten import flatten_tree
from ...core.kinds import is_node
from ...core.values import is_number


def _is_number_sequence(value: Any) -> bool:
    """Return whether `value` is a tuple or list of numbers, which `lift` treats as one leaf."""
    return (type(value) is tuple or type(value) is list) and all(is_number(item) for item in value)


def call_lifted_function(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Map `function` over the arguments that are trees, and pass the other arguments unchanged."""
    if len(kwargs) == 0 and len(args) > 0 and all(_is_tree(value) for value in args):
        nodes, leaf_lists = broadcast_structures(args, _is_number_sequence)
        return build_tree(nodes, call_on_leaves(function, nodes, leaf_lists[0], leaf_lists[1:]))
    return _call_with_mixed_arguments(function, args, kwargs)


def _is_tree(value: Any) -> bool:
    return value is not None and is_node(value) and not _is_number_sequence(value)


def _call_with_mixed_arguments(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def is_argument(value: Any) -> bool:
        return value is not args and value is not kwargs and value is not all_arguments

    def call_with_leaves(*leaves: Any) -> Any:
        leaf_args, leaf_kwargs = build_tree(flat.nodes, list(leaves))
        return function(*leaf_args, **leaf_kwargs)

    all_arguments = [args, kwargs]
    flat = flatten_tree(all_arguments, is_argument)
    flat.select_leaves([_is_tree(value) for value in flat.leaves])
    return (
        call_lifted_function(call_with_leaves, tuple(flat.leaves), {})
        if flat.leaves
        else function(*args, **kwargs)
    )
