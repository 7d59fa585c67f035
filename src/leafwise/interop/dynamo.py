"""Lets `torch.compile` trace leafwise, whose compiled modules Dynamo cannot read.

The source of those modules is imported a second time, as the traced copy that `core/traced.py`
describes. Dynamo is told to trace each function of that copy instead of the compiled function.
"""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import CodeType, FunctionType, MethodDescriptorType, ModuleType, WrapperDescriptorType
from typing import Any

import torch

from .. import aliases, errors, paths
from ..api import traversal
from ..backends import registry as backend_registry
from ..compiled_modules import is_compiled_module
from ..containers import dispatch
from ..core import markers, node_lists, registry, traced
from ..core.flatten import flatten_tree
from ..core.nodes import Node
from ..core.structure import Structure, create_structure
from ..replay import file_ring
from . import private

_SOURCE_DIRECTORY = Path(__file__).parent.parent
_TRACED_PREFIX = "leafwise._traced"
_TRACED_PACKAGES = ("core", "backends", "engine", "packed", "ops")
# The interpreted modules that call compiled functions.
_CALLER_PREFIXES = ("leafwise.api.", "leafwise.containers.", create_structure.__module__)
# Both copies must use the same exception classes, markers and registry.
_SHARED_MODULES = (aliases, errors, paths, markers, registry)


class _Constants:
    """A namespace for constants. Traced code reads them as attributes, which Dynamo supports."""

    node_lists: Any


_CONSTANTS = _Constants()


class _SourceFinder:
    """An import finder that loads interpreted copies of the compiled modules from source."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> Any:
        if not f"{name}.".startswith(f"{_TRACED_PREFIX}."):
            return None
        source = _SOURCE_DIRECTORY.joinpath(*name.split(".")[2:])
        if source.is_dir():
            return importlib.util.spec_from_loader(name, None, is_package=True)
        return importlib.util.spec_from_file_location(name, source.with_suffix(".py"))


def _get_traced_name(module_name: str) -> str:
    return _TRACED_PREFIX + module_name.removeprefix("leafwise")


def _import_traced_copy(module_name: str) -> Any:
    return importlib.import_module(_get_traced_name(module_name))


def install_integration() -> None:
    for module in _SHARED_MODULES:
        sys.modules[_get_traced_name(module.__name__)] = module
    sys.meta_path.insert(0, _SourceFinder)
    _import_traced_copy(traced.__name__).call_as_constant = lambda function, key: getattr(
        _CONSTANTS, _store_constant(function, key)
    )
    _import_traced_copy(backend_registry.__name__).get_backend_by_name("torch")
    for function in _find_entry_points():
        traced_function = getattr(_import_traced_copy(function.__module__), function.__name__)
        substitute = torch.compiler.substitute_in_graph(function, skip_signature_check=True)
        substitute(_wrap_with_node_conversion(traced_function))
    _wrap_method_descriptors()
    _exclude_original_modules()
    torch.compiler.assume_constant_result(dispatch.get_constant_name)
    _CONSTANTS.node_lists = _import_traced_copy(node_lists.__name__)
    torch.compiler.substitute_in_graph(create_structure)(_create_traced_structure)
    torch.compiler.substitute_in_graph(traversal.flatten)(_flatten_traced_tree)


def _has_traced_copy(module_name: str) -> bool:
    package, _, name = module_name.partition(".")
    is_traced = package == "leafwise" and name.partition(".")[0] in _TRACED_PACKAGES
    return is_traced and is_compiled_module(name)


def _find_entry_points() -> set[Any]:
    """Return the compiled functions that the interpreted modules can call."""
    functions: set[Any] = set()
    for name, module in list(sys.modules.items()):
        if name.startswith(_CALLER_PREFIXES):
            for value in vars(module).values():
                members = vars(value).values() if isinstance(value, ModuleType) else [value]
                functions.update(member for member in members if _is_entry_point(member))
    return functions


def _is_entry_point(value: Any) -> bool:
    is_function = isinstance(value, (FunctionType, type(len)))
    return is_function and _has_traced_copy(value.__module__ or "") and value.__name__[0] != "_"


def _wrap_with_node_conversion(function: Any) -> Any:
    def call_with_traced_nodes(*args: Any, **kwargs: Any) -> Any:
        converted = [_to_traced_nodes(arg) if _is_node_list(arg) else arg for arg in args]
        return function(*converted, **kwargs)

    return call_with_traced_nodes


def _is_node_list(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 0 and type(value[0]) is Node


def _to_traced_nodes(nodes: list[Node]) -> Any:
    """Convert `nodes`, which were created outside traced code, to the traced copy's classes."""
    module = _CONSTANTS.node_lists
    return module.from_records([module.to_record(node) for node in nodes])


class _TracedStructure(Structure):
    """A `Structure` that was created in traced code, and may be used outside it."""

    traced_nodes: list[Any]

    @property
    def _nodes(self) -> Any:  # type: ignore[override]
        if torch.compiler.is_compiling():
            return self.traced_nodes
        return node_lists.from_records(_CONSTANTS.node_lists.to_records(self.traced_nodes))

    def __reduce__(self) -> Any:
        return Structure, (), self.__getstate__()


def _create_traced_structure(nodes: list[Any]) -> Structure:
    structure = _TracedStructure()
    structure.traced_nodes = nodes
    structure._num_leaves = node_lists.count_leaves(nodes)
    return structure


def _flatten_traced_tree(tree: Any, is_leaf: Any = None) -> tuple[list[Any], Structure]:
    flat = flatten_tree(tree, is_leaf)
    return flat.leaves, _create_traced_structure(flat.nodes)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _store_constant(function: Any, key: Any) -> str:
    """Run `function(key)` outside the trace, and return the name of the result in `_CONSTANTS`.

    Dynamo can follow an attribute of `_CONSTANTS`, but not a newly created object.
    """
    label = key if isinstance(key, str) else id(key)
    name = f"{function.__name__}_{label}_{sum(map(len, registry.RULE_TABLES))}"
    if not hasattr(_CONSTANTS, name):
        setattr(_CONSTANTS, name, function(key))
        setattr(_CONSTANTS, f"{name}_key", key)  # Keeps `key` alive, so that its id is not reused.
    return name


def _wrap_method_descriptors() -> None:
    """Replace each alias of a built-in method, such as `_copy = dict.copy`, with a function.

    Dynamo cannot trace a call through such an alias.
    """
    for module_name, module in list(sys.modules.items()):
        for name, value in list(vars(module).items()) if _TRACED_PREFIX in module_name else []:
            if isinstance(value, (MethodDescriptorType, WrapperDescriptorType)):
                setattr(module, name, _wrap_method(value.__objclass__, value.__name__))


def _wrap_method(cls: type, name: str) -> Any:
    return lambda *args: getattr(cls, name)(*args)


def _exclude_original_modules() -> None:
    """Prevent Dynamo from tracing leafwise's original modules.

    After a graph break, those modules run instead of the traced copy.
    """
    backend_registry.get_backend_by_name("torch")
    replay_package = file_ring.__name__.rpartition(".")[0]
    for name in [n for n in sys.modules if _has_traced_copy(n) or n.startswith(replay_package)]:
        values = list(vars(sys.modules[name]).values())
        values += [
            member for cls in values if isinstance(cls, type) for member in vars(cls).values()
        ]
        for function in values:
            if isinstance(function, FunctionType) and function.__module__ == name:
                _exclude_code(function.__code__)


def _exclude_code(code: CodeType) -> None:
    private.skip_dynamo_frame(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            _exclude_code(constant)
