"""Access to the private APIs of torch and JAX that have no public equivalent."""

from types import CodeType
from typing import Any


def get_torch_pytree_module() -> Any:
    """Return the module that defines `SUPPORTED_NODES` and `register_pytree_node`."""
    import torch.utils._pytree

    return torch.utils._pytree


def get_torch_collate_functions() -> dict[type, Any]:
    """Return the table in which `default_collate` looks up the function for each class."""
    from torch.utils.data._utils.collate import default_collate_fn_map

    table: dict[type, Any] = default_collate_fn_map
    return table


def skip_dynamo_frame(code: CodeType) -> None:
    """Make Dynamo run `code` untraced. `torch.compiler.disable` would slow down every call."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(code)


def get_jax_registry() -> dict[type, Any]:
    """Return the callbacks of each registered class, for JAX releases without a public API."""
    from jax._src.tree_util import _registry

    table: dict[type, Any] = _registry
    return table
