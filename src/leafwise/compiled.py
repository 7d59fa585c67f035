"""Detects whether mypyc has compiled the installed package."""

from types import FunctionType

from .core.flatten import flatten_tree

COMPILED: bool = not isinstance(flatten_tree, FunctionType)
