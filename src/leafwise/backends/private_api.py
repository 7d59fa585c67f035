"""Access to the private functions of array libraries.

A private function is used only for speed. Each caller has a fallback that uses the public API.
"""

import importlib
from typing import Any


def get_private_api(module_name: str, dotted_name: str) -> Any:
    """Return the attribute `dotted_name` of the module `module_name`, or None if it is missing."""
    try:
        value: Any = importlib.import_module(module_name)
        for name in dotted_name.split("."):
            value = getattr(value, name)
    except (ImportError, AttributeError):
        return None
    return value
