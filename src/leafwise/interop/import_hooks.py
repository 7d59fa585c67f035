"""An import hook that runs a callback after another library is imported."""

import importlib.util
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def call_after_import(module_name: str, callback: Callable[[], object]) -> None:
    """Call `callback` right after the module is imported, or now if it is already imported."""
    if module_name in sys.modules:
        _run_callback(module_name, callback)
    else:
        _FINDER.callbacks[module_name] = callback
        if _FINDER not in sys.meta_path:
            sys.meta_path.insert(0, _FINDER)


def _run_callback(module_name: str, callback: Callable[[], object]) -> None:
    try:
        callback()
    except Exception as error:  # Importing an unsupported version of the library must not fail.
        message = f"leafwise cannot integrate with this version of {module_name}: {error!r}"
        warnings.warn(message, stacklevel=2)


class _CallbackFinder:
    """A meta path finder that wraps the loader of each module that has a callback."""

    def __init__(self) -> None:
        self.callbacks: dict[str, Callable[[], object]] = {}
        # `importlib.util.find_spec` calls this finder again, and that call must return None.
        self._current_search = threading.local()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.callbacks or getattr(self._current_search, "name", None) == name:
            return None
        self._current_search.name = name
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._current_search.name = None
        if spec is not None and spec.loader is not None:
            spec.loader = _CallbackLoader(spec.loader, self.callbacks[name])  # type: ignore[assignment]
        return spec


class _CallbackLoader:
    """A loader that executes a module with its original loader, and then runs a callback."""

    def __init__(self, loader: Any, callback: Callable[[], object]) -> None:
        self._loader = loader
        self._callback = callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _run_callback(module.__name__, self._callback)


_FINDER = _CallbackFinder()
