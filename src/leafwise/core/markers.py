"""`Rows` and `Static`, which declare the role of a value that leafwise cannot infer."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from .values import is_same_value

T = TypeVar("T")


class Rows(list[T]):
    """A list that has one item per row of a batch, such as arrays of different lengths or dicts.

    Operations that move rows, such as `getitem` and `cat`, move each item as a whole. All other
    operations treat a `Rows` as an ordinary list.

    >>> lw.getitem({"y": np.arange(2), "ids": lw.Rows([np.arange(3), np.arange(1)])}, [1, 0])
    {'y': array([1, 0]), 'ids': Rows([array([0]), array([0, 1, 2])])}
    """

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle as a constructor call, which `torch.load` accepts with `weights_only=True`.
        return type(self), (list(self),)

    def __repr__(self) -> str:
        return f"Rows({super().__repr__()})"


@dataclass(frozen=True, eq=False)
class Static(Generic[T]):
    """A wrapper for a `value` that is not data, such as a configuration.

    Like None, a `Static` has no leaves, so every operation passes it through unchanged.

    >>> (lw.Tree(x=np.arange(3), size=lw.Static([4, 4])) * 2)[1:]["size"]
    Static(value=[4, 4])
    """

    value: T

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Static) or type(self.value) is not type(other.value):
            return False
        return is_same_value(self.value, other.value)

    def __hash__(self) -> int:
        return hash(type(self.value))  # `jax.jit` needs a hash, and `value` may be unhashable.


# Pickles name the public module, so that they still load after this file moves.
Rows.__module__ = Static.__module__ = "leafwise"
