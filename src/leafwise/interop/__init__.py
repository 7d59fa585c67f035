"""Integration with other libraries. Each integration is installed when its library is imported."""

import importlib
from functools import partial

from .import_hooks import call_after_import

# Maps the name of a library's module to the module in this package that integrates it.
_INTEGRATION_MODULES = {
    "jax": "jax",
    "optree": "optree",
    "tensordict": "tensordict",
    "torch": "torch",
    "torch._dynamo": "dynamo",
    "transformers": "transformers",
}


def _install_integration(module_name: str) -> None:
    importlib.import_module(f"{__name__}.{module_name}").install_integration()


for _library, _module_name in _INTEGRATION_MODULES.items():
    call_after_import(_library, partial(_install_integration, _module_name))
