"""Arithmetic on many tensors in one call, through torch's `_foreach` functions.

On a GPU, a `_foreach` call fuses its kernels only if all its tensors have the same dtype and
device. `group_by_dtype=True` therefore makes one call for each dtype.
"""

from typing import Any, Final

import torch

from ...aliases import Array
from ..aliases import NativeDType, Scalar
from ..private_api import get_private_api
from .memory import is_builtin_tensor, is_readable

# Maps the names in the `operator` module, such as "add" and "iadd", to `_foreach` functions.
_OPERATORS: Final = {
    f"{prefix}{name}": get_private_api("torch", f"_foreach_{torch_name}{suffix}")
    for name, torch_name in (("add", "add"), ("sub", "sub"), ("mul", "mul"), ("truediv", "div"))
    for prefix, suffix in (("", ""), ("i", "_"))
}
_foreach_lerp: Final[Any] = get_private_api("torch", "_foreach_lerp_")
_foreach_norm: Final[Any] = get_private_api("torch", "_foreach_norm")
_is_grad_enabled: Final[Any] = torch.is_grad_enabled
_strided: Final[Any] = torch.strided
# Maps each supported float dtype to the dtype in which its norm is accumulated.
_ACCUMULATOR_DTYPES: Final = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.float32: torch.float32,
    torch.float64: torch.float64,
}


def apply_operator(
    name: str, lefts: list[Array], rights: list[Any], *, group_by_dtype: bool
) -> Any:
    """Apply `operator.<name>` to each pair from `lefts` and `rights` with a `_foreach` function.

    Return None if that is unsupported. The caller must then loop over the pairs.
    """
    function = _OPERATORS.get(name)
    if function is None or not _has_only_untracked_tensors(lefts):
        return None
    has_one_operand = group_by_dtype and all(right is rights[0] for right in rights)
    has_number = has_one_operand and type(rights[0]) in (int, float)
    if has_number:
        # For non-float dtypes, the `_foreach` functions promote types differently from operators
        # such as `+`.
        if not all(left.dtype in _ACCUMULATOR_DTYPES for left in lefts):
            return None
    elif not _has_only_untracked_tensors(rights):
        return None
    # Only `mul` accepts a single tensor operand, such as a clipping factor, in every torch version.
    has_factor = has_one_operand and not has_number and name.endswith("mul")
    has_scalar = has_number or (has_factor and _is_scalar_on_same_device(rights[0], lefts))
    is_inplace, results = name.startswith("i"), lefts.copy()
    try:
        for group in _group_indices_by_dtype(lefts) if group_by_dtype else [None]:
            operands = rights[0] if has_scalar else _select_items(rights, group)
            outputs = function(_select_items(lefts, group), operands)
            if group is None:
                return lefts if is_inplace else outputs
            for position in range(0 if is_inplace else len(group)):
                results[group[position]] = outputs[position]
    except RuntimeError:
        # vmap does not support `_foreach`, so let the caller loop over the pairs. That loop also
        # reproduces any other error. An in-place call must not be retried, because it may have
        # modified some tensors already.
        if is_inplace and is_readable(lefts[0]) and (has_number or is_readable(rights[0])):
            raise
        return None
    return results


def lerp_inplace(
    starts: list[Array], ends: list[Array], weight: float, *, group_by_dtype: bool
) -> None:
    if _foreach_lerp is None:
        for start, end in zip(starts, ends, strict=True):
            start.lerp_(end, weight)
        return
    for group in _group_indices_by_dtype(starts) if group_by_dtype else [None]:
        _foreach_lerp(_select_items(starts, group), _select_items(ends, group), weight)


def compute_norm(tensors: list[Array], order: Scalar) -> Array | None:
    """Return the norm of all the elements of `tensors`.

    Return None if a tensor is not a dense float tensor, if autograd tracks a tensor, or if the
    tensors are on different devices.
    """
    if _foreach_norm is None or not _has_only_untracked_tensors(tensors):
        return None
    device_index = tensors[0].get_device()
    groups: dict[NativeDType, list[Array]] = {}
    for tensor in tensors:
        if tensor.get_device() != device_index or tensor.layout is not _strided:
            return None
        if tensor.dtype not in _ACCUMULATOR_DTYPES or not is_readable(tensor):
            return None
        if tensor.numel() > 0:
            groups.setdefault(tensor.dtype, []).append(tensor)
    norms: list[Array] = []
    for dtype, group in groups.items():
        norms.extend(_foreach_norm(group, order, _ACCUMULATOR_DTYPES[dtype]))
    return torch.linalg.vector_norm(torch.stack(norms), order) if len(norms) > 0 else None


def _has_only_untracked_tensors(values: list[Any]) -> bool:
    """Return whether all `values` are built-in tensors that autograd does not track.

    Under autograd, a `_foreach` call would connect the graphs of all the leaves.
    """
    if not all(is_builtin_tensor(value) for value in values):
        return False
    return not _is_grad_enabled() or not any(value.requires_grad for value in values)


def _is_scalar_on_same_device(tensor: Array, lefts: list[Array]) -> bool:
    device_index = tensor.get_device()
    return bool(tensor.ndim == 0) and all(left.get_device() == device_index for left in lefts)


def _group_indices_by_dtype(tensors: list[Array]) -> list[Any]:
    """Group the indices of `tensors` by dtype, and return one list of indices for each dtype."""
    groups: dict[NativeDType, list[int]] = {}
    for index in range(len(tensors)):
        groups.setdefault(tensors[index].dtype, []).append(index)
    return list(groups.values())


def _select_items(values: list[Any], indices: list[int] | None) -> list[Any]:
    return values if indices is None else [values[index] for index in indices]
