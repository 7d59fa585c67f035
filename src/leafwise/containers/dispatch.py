"""Dispatches a NumPy function, a torch function or an array method that is called on a tree.

If leafwise has an operator or an override for the function, the call goes to that implementation.
Otherwise the call is forwarded to each array. In this module, an argument is treated as a tree if
it is an instance of the parameter `cls`.
"""

import inspect
from typing import Any

import numpy as np

from ..aliases import Array, PyTree
from ..api.index import setitem
from ..api.overrides import OVERRIDES, UNARY_OVERRIDES
from ..backends.registry import get_backend
from ..core.flatten import flatten_tree
from ..core.kinds import unpack_if_packed
from ..engine.leaves import flatten_array_leaves
from ..errors import TreeError
from ..ops.math import operators
from ..ops.math.forward import forward_attribute, forward_call
from ..ops.math.forward_inplace import forward_inplace_call
from ..ops.math.forward_out import forward_elementwise_out, write_result_to_out
from ..ops.math.function_categories import (
    INPLACE_DUNDER_METHODS,
    NUMPY_INPLACE_FUNCTIONS,
    OPERATOR_ALIASES,
    TARGET_KEYWORDS,
    is_deterministic_elementwise,
)
from ..paths import format_value


def dispatch_call(function: Any, library: str, args: Any, kwargs: dict[str, Any], cls: type) -> Any:
    """Call `function` with `args` and `kwargs`, which contain trees.

    `library` is "numpy" or "torch" for a function of that library, and "method" for an array
    method.
    """
    name = get_function_name(function)
    try:
        return _dispatch_by_name(function, name, library, args, kwargs, cls)
    except TreeError as error:
        error.function_name = name
        raise


def _dispatch_by_name(
    function: Any, name: str, library: str, args: Any, kwargs: dict[str, Any], cls: type
) -> Any:
    qualified_name = f"{library}.{name}"
    if library != "torch" and not isinstance(function, np.ufunc) and len(args) > 1:
        args, kwargs = _move_out_to_kwargs(name, args, kwargs, cls)
    if "out" in kwargs:
        kwargs = dict(kwargs)
        out = kwargs.pop("out")
        if out is not None:
            return _dispatch_with_out(out, function, library, args, kwargs, cls)
    if qualified_name in ("method.copy_", "numpy.copyto") and _should_use_setitem(
        name, args, kwargs, cls
    ):
        tree = setitem(args[0], ..., args[1])
        return tree if name == "copy_" else None
    if len(args) == 2 and not kwargs:
        if qualified_name in OPERATOR_ALIASES:  # `array * tree` must equal `tree * array`.
            is_reflected = not isinstance(args[0], cls)
            tree, other = args[is_reflected], args[not is_reflected]
            return operators.apply_binary_operator(
                OPERATOR_ALIASES[qualified_name], tree, other, is_reflected
            )
        if library == "method" and name in ("add_", "sub_", "mul_", "div_"):
            operator_name = OPERATOR_ALIASES[f"torch.{name[:-1]}"]
            return operators.apply_inplace_operator(operator_name, args[0], args[1])
    if qualified_name in OVERRIDES:
        return OVERRIDES[qualified_name](*args, **kwargs)
    arguments = [*args, *[value for value in kwargs.values() if value is not None]]
    if qualified_name in UNARY_OVERRIDES and len(arguments) == 1:
        return UNARY_OVERRIDES[qualified_name](arguments[0])
    backend_name = None if library == "method" else library
    is_torch_write = kwargs.get("inplace") or (name.endswith("_") and not name.endswith("__"))
    is_torch_write = is_torch_write or name in INPLACE_DUNDER_METHODS
    if qualified_name == "method.resize" and _has_only_numpy_arrays(args[0]):
        raise TypeError(
            "the resize() method is not supported on a tree, because a failure would leave some "
            "leaves resized; use np.resize() or the reshape() method"
        )
    if _has_inplace_option(name, args, kwargs):
        args, kwargs = _move_target_to_args(args, kwargs)
        return forward_inplace_call(function, name, args, kwargs, cls, backend_name)
    if is_torch_write or qualified_name in NUMPY_INPLACE_FUNCTIONS:
        args, kwargs = _move_target_to_args(args, kwargs)
        if is_torch_write and not isinstance(args[0], cls):
            raise TypeError(
                f"{name} cannot write the results for a tree into one array; expected a tree as "
                f"the first argument, got {format_value(args[0])}"
            )
        # Outside NumPy, the methods `sort` and `put` return new arrays.
        if isinstance(args[0], cls) and (
            is_torch_write or backend_name or _has_only_numpy_arrays(args[0])
        ):
            tree = forward_inplace_call(function, name, args, kwargs, cls, backend_name)
            return tree if is_torch_write else None
    return forward_call(function, name, args, kwargs, cls, backend_name)


def _should_use_setitem(name: str, args: Any, kwargs: dict[str, Any], cls: type) -> bool:
    """Return whether to implement a `copy_` or `copyto` call with `lw.setitem`.

    `lw.setitem` also writes the non-numeric leaves. Forwarding the call to each array would skip
    those leaves, but supports more options.
    """
    if len(args) < 2 or not isinstance(args[0], cls) or "where" in kwargs:
        return False
    if name == "copy_" and len(args) == 2 and not kwargs:
        return True
    leaves = flatten_tree(unpack_if_packed(args[0])).leaves
    return not all((backend := get_backend(leaf)) and backend.is_numeric(leaf) for leaf in leaves)


def _has_inplace_option(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Return whether the call is `nan_to_num(copy=False)` or `byteswap(inplace=True)`."""
    if name == "nan_to_num":
        return (args[1] if len(args) > 1 else kwargs.get("copy")) is False
    return name == "byteswap" and bool(args[1] if len(args) > 1 else kwargs.get("inplace"))


def _has_only_numpy_arrays(tree: PyTree) -> bool:
    arrays = flatten_array_leaves(unpack_if_packed(tree)).leaves
    return all(hasattr(array, "flags") for array in arrays)


def _move_target_to_args(args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return `args` and `kwargs`, with the array to modify as the first positional argument.

    The functions in `torch.nn.init` pass that array by keyword.
    """
    if args:
        return args, kwargs
    name = next((name for name in kwargs if name in TARGET_KEYWORDS), next(iter(kwargs)))
    return (kwargs[name],), {key: value for key, value in kwargs.items() if key != name}


def _move_out_to_kwargs(
    name: str, args: Any, kwargs: dict[str, Any], cls: type
) -> tuple[Any, dict[str, Any]]:
    """Return `args` and `kwargs` for a NumPy call, with `out` passed by keyword.

    The positional arguments that follow `out` also become keyword arguments.
    """
    if not any(isinstance(value, (cls, np.ndarray)) for value in args[1:]) or name not in vars(np):
        return args, kwargs
    try:
        names = list(inspect.signature(vars(np)[name]).parameters)
    except (TypeError, ValueError):
        # `inspect.signature` fails for some built-in functions.
        return args, kwargs
    index = names.index("out") if "out" in names[: len(args)] else 0
    if index == 0 or not isinstance(args[index], (cls, np.ndarray)):
        return args, kwargs
    return args[:index], dict(zip(names[index:], args[index:], strict=False)) | kwargs


def _dispatch_with_out(
    out: PyTree, function: Any, library: str, args: Any, kwargs: dict[str, Any], cls: type
) -> PyTree:
    out = out[0] if type(out) is tuple and len(out) == 1 else out
    if not isinstance(out, cls):
        raise TypeError(
            f"out= must be a single tree, got {format_value(out)}; "
            "the results for a tree cannot be written into one array"
        )
    if "where" in kwargs:
        raise TypeError(
            "out= and where= cannot be combined in a call on a tree; use lw.where instead"
        )
    name = get_function_name(function)
    if is_deterministic_elementwise(name):
        backend_name = None if library == "method" else library
        return forward_elementwise_out(out, function, name, args, kwargs, cls, backend_name)
    return write_result_to_out(out, dispatch_call(function, library, args, kwargs, cls))


class _MethodCaller:
    """A function that calls the method `name` of its first argument."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, array: Array, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(array, self.name)(*args, **kwargs)


def dispatch_attribute(tree: PyTree, name: str, cls: type) -> Any:
    """Return a tree of each array's attribute `name`.

    If the attribute is a method, return a function that calls the method on each array.
    """
    values = forward_attribute(tree, name)
    if values is not NotImplemented:
        return values
    return lambda *args, **kwargs: dispatch_call(
        _MethodCaller(name), "method", (tree, *args), kwargs, cls
    )


def get_function_name(function: Any) -> str:
    if type(function) is _MethodCaller:
        return function.name
    name: str = get_constant_name(function)
    return name


def get_constant_name(function: Any) -> str:
    """Return `function.__name__`.

    Dynamo, the tracer of `torch.compile`, cannot trace this lookup for a built-in function.
    `interop/dynamo.py` therefore marks the result of this function as a constant.
    """
    return getattr(function, "__name__", "")
