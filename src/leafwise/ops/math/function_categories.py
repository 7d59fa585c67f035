"""Classifies NumPy and torch functions by name, to decide how to forward each one to a tree."""

import sys
from typing import Any, Final

import numpy as np

from ...backends.registry import get_backend_by_name
from ...core.traced import call_as_constant

# The function applies to every number, including Python numbers and the numbers in columns.
ELEMENTWISE: Final = 0
# The function converts or describes each array. Leaves that are not arrays are left unchanged.
PRESERVES_ROWS: Final = 1
# The function selects or reorders rows, so the items of columns must be reordered too.
MOVES_ROWS: Final = 2
# The function reduces along `dim`, or over the whole tree if `dim` is None.
REDUCTION: Final = 3
# The function is elementwise, but takes a mask that could select whole rows.
MASKED_ELEMENTWISE: Final = 4
# The function is unknown and might reorder rows, so it is rejected for a tree with columns.
UNCLASSIFIED: Final = 5

_ELEMENTWISE_NAMES: Final = """
    angle around clamp clip conj constant elu empty_like fill fix full_like gelu hardswish hardtanh
    i0 imag isclose isneginf isposinf isreal leaky_relu logsigmoid mish nan_to_num ones ones_like
    real relu relu6 round selu sigmoid silu sinc softplus softsign zero zeros zeros_like
""".split()
_RANDOM_NAMES: Final = """
    bernoulli cauchy dropout exponential geometric log_normal normal rand_like randn_like random
    uniform
""".split()
CAST_NAMES: Final = """
    astype bfloat16 bool byte cdouble cfloat char clone copy cpu cuda detach double float half int
    long numpy pin_memory short xpu
""".split()
_ROW_PRESERVING_NAMES: Final = """
    apply array asarray ascontiguousarray backward block_until_ready contiguous data_ptr dim
    element_size is_complex is_contiguous is_floating_point is_pinned is_shared item ndim
    nelement numel record_stream register_hook requires_grad retain_grad shape share_memory size
    stride to_dense tobytes tolist type type_as
""".split()
_MASKED_ELEMENTWISE_NAMES: Final = ("masked_fill", "where")
# Each key of `_ROW_MOVING_NAMES` and `_REDUCTION_NAMES` is the position of the `dim` argument in
# the listed functions. Position 0 means that the function may affect any axis.
_ROW_MOVING_NAMES: Final = {
    0: """H T expand expand_dims flatten fliplr flipud mH mT masked_select moveaxis movedim
        permute ravel reshape squeeze swapaxes swapdims t tile transpose unflatten unsqueeze
        view""",
    1: "flip gather index_select narrow narrow_copy select",
    2: """array_split delete repeat repeat_interleave roll split take take_along_axis
        take_along_dim tensor_split""",
}
_REDUCTION_NAMES: Final = {
    1: """all amax amin aminmax any argmax argmin average count_nonzero logsumexp max mean median
        min nanargmax nanargmin nanmax nanmean nanmedian nanmin nanprod nanstd nansum nanvar prod
        ptp reduce std std_mean sum var var_mean vector_norm""",
    2: "linalg_norm linalg_vector_norm nanpercentile nanquantile norm percentile quantile",
}
_CATEGORIES: Final = {
    **dict.fromkeys(_ROW_PRESERVING_NAMES + CAST_NAMES, (PRESERVES_ROWS, 0)),
    **dict.fromkeys(_ELEMENTWISE_NAMES + _RANDOM_NAMES, (ELEMENTWISE, 0)),
    **dict.fromkeys(_MASKED_ELEMENTWISE_NAMES, (MASKED_ELEMENTWISE, 0)),
    **{
        name: (MOVES_ROWS, position)
        for position, names in _ROW_MOVING_NAMES.items()
        for name in names.split()
    },
    **{
        name: (REDUCTION, position)
        for position, names in _REDUCTION_NAMES.items()
        for name in names.split()
    },
}

# These functions modify their first argument, although their names have no trailing underscore.
NUMPY_INPLACE_FUNCTIONS: Final = {
    *[
        f"numpy.{name}"
        for name in "at copyto fill_diagonal place put put_along_axis putmask".split()
    ],
    *[f"method.{name}" for name in ("fill", "partition", "put", "sort")],
}
INPLACE_DUNDER_METHODS: Final = {
    f"__{name}__" for name in "iand ilshift ior irshift ixor setitem".split()
}
# The keywords that in-place functions use for the array that they modify.
TARGET_KEYWORDS: Final = ("a", "arr", "dst", "input", "tensor", "x")
# Maps each function that is equivalent to a Python operator to the name of that operator.
OPERATOR_ALIASES: Final = {
    f"{library}.{alias}": name
    for library in ("numpy", "torch")
    for name, aliases in {
        "add": "add",
        "sub": "sub subtract",
        "mul": "mul multiply",
        "truediv": "div divide true_divide",
        "floordiv": "floor_divide",
        "mod": "remainder",
        "pow": "pow power",
        "matmul": "matmul",
        "and": "bitwise_and",
        "or": "bitwise_or",
        "xor": "bitwise_xor",
        "lshift": "left_shift",
        "rshift": "right_shift",
        "lt": "lt less",
        "le": "le less_equal",
        "gt": "gt greater",
        "ge": "ge greater_equal",
        "eq": "eq",
        "ne": "ne not_equal",
    }.items()
    for alias in (*aliases.split(), f"__{name}__")
} | {"numpy.equal": "eq"}  # `torch.equal` is not elementwise: it returns one bool.


def classify_function(name: str) -> Any:
    """Return the category of the function `name`, and the position of its `dim` argument.

    An in-place function, such as `add_`, has the category of its out-of-place form.
    """
    name = name.removesuffix("_") if not name.endswith("__") else name
    if name in _CATEGORIES:
        return _CATEGORIES[name]
    ufunc = vars(np).get(name)
    is_elementwise = isinstance(ufunc, np.ufunc) and ufunc.signature is None
    if not is_elementwise and "torch" in sys.modules:
        is_elementwise = get_backend_by_name("torch").memory.is_pointwise(
            name.removeprefix("special_")
        )
    return (ELEMENTWISE if is_elementwise else UNCLASSIFIED), 0


def is_deterministic_elementwise(name: str) -> bool:
    """Return whether the function `name` is elementwise and generates no random numbers."""
    return (
        bool(call_as_constant(classify_function, name)[0] == ELEMENTWISE)
        and name.removesuffix("_") not in _RANDOM_NAMES
    )
