"""Support for the traced copy of the compiled modules, which `torch.compile` uses.

Dynamo cannot trace compiled code, so `interop/dynamo.py` imports the same source a second time as
interpreted Python. `TRACED` is true in that copy. Code in the copy must not read the address of a
tensor, nor read a cache, since Dynamo recompiles when the cache changes.
"""

from collections.abc import Callable
from typing import Any, Final

TRACED: Final = "._traced." in __name__


def call_as_constant(f: Callable[[Any], Any], key: Any) -> Any:
    """Return `f(key)`, where `key` is a class or a string.

    In the traced copy, `f` runs outside the trace and Dynamo treats the result as a constant.
    """
    return f(key)
