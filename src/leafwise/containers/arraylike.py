"""The operators and array methods of `Tree` and `Packed`, which delegate to `lw` functions."""

from collections.abc import Callable
from typing import Any, NoReturn, Protocol, Self, TypeVar

from ..aliases import Dim, Selector
from ..api import by_path, convert, cut, index, math, reduce, shape
from ..core.flatten import flatten_tree
from ..engine.leaves import classify_leaves
from ..ops.math import operators
from . import dispatch
from .printing import show

T = TypeVar("T")


class BinaryOperator(Protocol):
    """The type of a binary operator method.

    It tells type checkers that the result has the same class as `self`.
    """

    def __get__(self, tree: T, owner: Any, /) -> Callable[[Any], T]: ...


def _set_operator_name(name: str, prefix: str, method: Callable[..., Any]) -> Any:
    """Set the name of `method` to `__<prefix><name>__`, so that the name identifies the operator.

    `prefix` is "" for the plain operator, "r" for the reflected form, or "i" for the in-place form.
    """
    method.__name__ = f"__{prefix}{name}__"
    method.__qualname__ = f"ArrayLike.{method.__name__}"
    method.__code__ = method.__code__.replace(co_qualname=f"operator.{'i' * (prefix == 'i')}{name}")
    return method


def _make_unary_operator(name: str) -> Callable[[T], T]:
    return _set_operator_name(name, "", lambda self: operators.apply_unary_operator(name, self))  # type: ignore[no-any-return]


def _make_binary_operators(name: str) -> tuple[BinaryOperator, BinaryOperator, BinaryOperator]:
    """Return the operator `name`, its reflected form and its in-place form."""
    return (
        _set_operator_name(
            name,
            "",
            lambda self, other: operators.apply_binary_operator(
                name, self, other, is_reflected=False
            ),
        ),
        _set_operator_name(
            name,
            "r",
            lambda self, other: operators.apply_binary_operator(
                name, self, other, is_reflected=True
            ),
        ),
        _set_operator_name(
            name, "i", lambda self, other: operators.apply_inplace_operator(name, self, other)
        ),
    )


def _make_missing_entry_error(tree: Any, name: str) -> AttributeError:
    return AttributeError(f"the {type(tree).__name__} has no entry {name!r}")


class ArrayLike:
    """The base class that gives a container the operators and methods of an array."""

    __slots__ = ()

    # Without these declarations, type checkers use the signatures from `dict` for a `Tree`.
    __or__: BinaryOperator
    __ror__: BinaryOperator
    __ior__: BinaryOperator

    __add__, __radd__, __iadd__ = _make_binary_operators("add")
    __sub__, __rsub__, __isub__ = _make_binary_operators("sub")
    __mul__, __rmul__, __imul__ = _make_binary_operators("mul")
    __truediv__, __rtruediv__, __itruediv__ = _make_binary_operators("truediv")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _make_binary_operators("floordiv")
    __mod__, __rmod__, __imod__ = _make_binary_operators("mod")
    __pow__, __rpow__, __ipow__ = _make_binary_operators("pow")
    __matmul__, __rmatmul__, __imatmul__ = _make_binary_operators("matmul")
    __and__, __rand__, __iand__ = _make_binary_operators("and")
    __or__, __ror__, __ior__ = _make_binary_operators("or")
    __xor__, __rxor__, __ixor__ = _make_binary_operators("xor")
    __lshift__, __rlshift__, __ilshift__ = _make_binary_operators("lshift")
    __rshift__, __rrshift__, __irshift__ = _make_binary_operators("rshift")
    __lt__, __le__ = _make_binary_operators("lt")[0], _make_binary_operators("le")[0]
    __gt__, __ge__ = _make_binary_operators("gt")[0], _make_binary_operators("ge")[0]
    __eq__: Any = _make_binary_operators("eq")[0]
    __ne__: Any = _make_binary_operators("ne")[0]
    __neg__, __pos__ = _make_unary_operator("neg"), _make_unary_operator("pos")
    __abs__, __invert__ = _make_unary_operator("abs"), _make_unary_operator("invert")
    __hash__: Any = None

    all = reduce.all
    any = reduce.any
    allclose = reduce.allclose
    assert_close = reduce.assert_close
    assert_finite = reduce.assert_finite
    batch_shape = shape.batch_shape
    batch_size = cut.batch_size
    chunk = cut.chunk
    equal = reduce.equal
    exclude = by_path.exclude
    full_like = convert.full_like
    index_select = index.index_select
    lerp = math.lerp
    lerp_inplace = math.lerp_inplace
    max = reduce.max
    mean = reduce.mean
    min = reduce.min
    nbytes = reduce.nbytes
    norm = reduce.norm
    ones_like = convert.ones_like
    pad_rows = cut.pad_rows
    random_like = convert.random_like
    scale_rows = math.scale_rows
    select = by_path.select
    size = reduce.size
    split = cut.split
    squeeze = shape.squeeze
    std = reduce.std
    sum = reduce.sum
    swapaxes = shape.swapaxes
    take_along = index.take_along
    to = convert.to
    unsqueeze = shape.unsqueeze
    unstack = cut.unstack
    var = reduce.var
    vdot = reduce.vdot
    zeros_like = convert.zeros_like

    @property
    def at(self) -> index.At[Self]:
        """The same as `lw.at(tree)`: `tree.at[key].set(value)` returns an updated copy."""
        return index.at(self)

    def copy(self, *, static: Selector = None) -> Self:
        """Return `lw.copy(self)`. Unlike `dict.copy`, this method also copies the arrays."""
        return convert.copy(self, static=static)

    def reshape(self, *lengths: Any, **options: Any) -> Self:
        """Return `lw.reshape(self, shape)`. The lengths may also be separate arguments."""
        if len(lengths) > 1:
            lengths = (lengths,)
        return shape.reshape(self, *lengths, **options)

    def repeat(self, counts: Any, *, dim: Any = None, **options: Any) -> Self:
        """Return `lw.repeat(self, counts, dim)`.

        `dim` is keyword-only, so that torch's `repeat(2, 1)`, which tiles, raises TypeError.
        """
        return index.repeat(self, counts, dim, **options)

    def where(
        self,
        condition: Any,
        other: Any,
        *,
        dim: Dim = None,
        axis: Dim = None,
        static: Selector = None,
    ) -> Self:
        """Return `lw.where(condition, self, other)`."""
        return index.where(condition, self, other, dim=dim, axis=axis, static=static)

    def pin_memory(self) -> Self:
        """Return a tree with each tensor pinned. `DataLoader(pin_memory=True)` uses this method."""
        leaves = classify_leaves(flatten_tree(self, axes_used=0))
        tree: Self = leaves.build_tree(
            [leaf.pin_memory() if hasattr(leaf, "pin_memory") else leaf for leaf in leaves.values]
        )
        return tree

    def _get_array_attribute(self, name: str) -> Any:
        """Return the attribute or method `name` of the arrays in the tree.

        This method is called only if the tree has no entry called `name`.
        """
        if name.startswith("_"):
            raise _make_missing_entry_error(self, name)
        return dispatch.dispatch_attribute(self, name, ArrayLike)

    def __delattr__(self: Any, name: str) -> None:
        if name not in self:
            raise _make_missing_entry_error(self, name)
        del self[name]

    def __bool__(self) -> NoReturn:
        raise ValueError(
            f"the truth value of a {type(self).__name__} is ambiguous; use .all() or .any(), "
            "or lw.equal to compare two trees"
        )

    def __repr__(self) -> str:
        return str(show(self))

    def _repr_html_(self) -> str:
        return show(self)._repr_html_()

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return dispatch.dispatch_call(function, "torch", args, kwargs or {}, ArrayLike)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return dispatch.dispatch_call(function, "numpy", args, kwargs, ArrayLike)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return dispatch.dispatch_call(function, "numpy", args, kwargs, ArrayLike)
