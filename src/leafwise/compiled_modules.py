"""The list of modules that mypyc compiles. It imports nothing, so that `setup.py` can run it."""

_COMPILED_PACKAGES = (
    "core",
    "backends",
    "ipc",
    "engine",
    "packed",
    "ops",
    "io",
    "checkpoint",
    "replay",
)
_INTERPRETED_MODULES = (
    # Exclude the modules that define public names, because mypyc removes docstrings.
    "core.markers",
    "core.registry",
    "core.structure",
    "checkpoint.save_load",
    "replay.buffer",
    # These modules need weak references, finalizers or a Python base class.
    "checkpoint.background",
    "ipc.pool",
    "ipc.receiver",
    "ipc.segment",
)


def is_compiled_module(name: str) -> bool:
    """Return whether mypyc compiles the module `name`, which is relative to `leafwise`."""
    return name.partition(".")[0] in _COMPILED_PACKAGES and name not in _INTERPRETED_MODULES
