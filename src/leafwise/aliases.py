"""Type aliases for annotations.

Most aliases are `Any`, because mypyc checks annotations at run time and the annotated values have
no common base class.
"""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

Array: TypeAlias = Any  # An array of any supported library.
Leaf: TypeAlias = Any
Column: TypeAlias = Any  # A list or a tuple with one item per row.
PyTree: TypeAlias = Any
# An axis number, None for the first axis, or a container that has an axis for each key.
Dim: TypeAlias = Any
Selector: TypeAlias = Any  # A key, a path, `lw.match(...)`, a leaf predicate, or a list of these.
Shape: TypeAlias = tuple[Any, ...]  # Lengths may be symbolic under a transform such as `jit`.
# A predicate that returns True if a subtree must be treated as a leaf.
IsLeaf: TypeAlias = Callable[[Any], object] | None

Library: TypeAlias = Literal["numpy", "torch", "jax", "mlx"]
Missing: TypeAlias = Literal["error", "fill"]
Remainder: TypeAlias = Literal["keep", "spread", "drop", "merge", "pad", "error"]
Side: TypeAlias = Literal["left", "right"]
