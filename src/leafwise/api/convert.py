"""The public functions that convert, copy or create the arrays of a tree."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

from ..aliases import Array, Library, PyTree, Selector
from ..ops.convert import create
from ..ops.convert import random as _random
from ..ops.convert import ravel as _ravel
from ..ops.convert import to as _to
from .overrides import register_override

T = TypeVar("T")


def to(
    tree: T,
    *targets: Any,
    library: Library | None = None,
    device: Any = None,
    dtype: Any = None,
    non_blocking: bool = False,
    static: Selector = None,
) -> T:
    """Convert every array to another library, device or dtype.

    On the CPU, the result shares memory with the input where that is safe: between NumPy and torch,
    and from JAX to a read-only NumPy array. An array on a GPU stays on the GPU when it is converted
    between torch and JAX. Gradients do not propagate across libraries.

    Args:
        tree: The tree to convert. Arrays of strings and objects stay in NumPy.
        targets: A library, a device or a dtype, passed positionally and recognized by its value.
        library: "numpy", "torch", "jax" or "mlx".
        device: A device or its name, a JAX sharding, or a prefix tree of devices.
        dtype: A dtype of any library, or its name. A float dtype applies only to float leaves, and
            an integer dtype only to integer leaves. An integer that overflows raises `LeafError`.
        non_blocking: If True, return without waiting for the copy, as in torch. Synchronize before
            modifying a pinned source, or reading a result that was copied from a GPU.
        static: A selector for leaves to pass through unchanged.

    >>> lw.to({"x": np.ones(1), "ids": np.array([257])}, dtype="float16")
    {'x': array([1.], dtype=float16), 'ids': array([257])}
    """
    if targets:
        library, device, dtype = _to.resolve_positional_targets(targets, library, device, dtype)
    result: T = _to.to(tree, library, device, dtype, bool(non_blocking), static)
    return result


@register_override("numpy.copy", "torch.clone", "method.clone", unary_only=True)
def copy(tree: T, *, static: Selector = None) -> T:
    """Return a tree with new containers and a copy of each array. The copy is differentiable.

    Args:
        tree: The tree to copy.
        static: A selector for leaves to pass through unchanged.

    >>> tree = {"x": np.ones(1)}
    >>> np.shares_memory(lw.copy(tree)["x"], tree["x"])
    False
    """
    result: T = create.copy(tree, static)
    return result


def full_like(tree: T, fill: Any, batch: Any = None, *, static: Selector = None) -> T:
    """Return a tree with the same structure, shapes and dtypes, filled with `fill`.

    Args:
        tree: The template tree. Object arrays are filled with None.
        fill: A number that the dtype of each leaf can represent, or a prefix tree of numbers.
        batch: The length or shape of leading axes to add. Each row of the result can then store
            one sample with the structure of `tree`. As in `stack`, Python numbers and strings
            become arrays too.
        static: A selector for leaves to pass through unchanged.

    >>> lw.full_like({"x": np.ones(2, int)}, 7)
    {'x': array([7, 7])}
    """
    result: T = create.full_like(tree, fill, batch, static)
    return result


@register_override("numpy.zeros_like", "torch.zeros_like", unary_only=True)
def zeros_like(tree: T, batch: Any = None, *, static: Selector = None) -> T:
    """Return `full_like(tree, 0, batch)`. An integer `batch` allocates that many rows.

    >>> lw.zeros_like({"obs": np.ones(1, int), "reward": 0.5}, batch=2)
    {'obs': array([[0], [0]]), 'reward': array([0., 0.])}
    """
    return full_like(tree, 0, batch, static=static)


@register_override("numpy.ones_like", "torch.ones_like", unary_only=True)
def ones_like(tree: T, batch: Any = None, *, static: Selector = None) -> T:
    """Return `full_like(tree, 1, batch)`.

    >>> lw.ones_like({"x": np.zeros(2)})
    {'x': array([1., 1.])}
    """
    return full_like(tree, 1, batch, static=static)


def random_like(
    tree: T,
    rng: Any,
    kind: Literal["normal", "uniform", "rademacher"] = "normal",
    *,
    static: Selector = None,
) -> T:
    """Return a tree of independent random values with each leaf's shape, dtype, library and device.

    Tied leaves get the same values. The Python numbers and the RNG state of a model are passed
    through unchanged.

    Args:
        tree: A tree of floating-point leaves. An integer leaf raises `LeafError`.
        rng: A seed, a NumPy or torch generator, a JAX or MLX key, or True to use NumPy's global
            random state. Any of these works for leaves of any library. Inside `jit`, pass a key.
        kind: The distribution: "normal" has mean 0 and variance 1, "uniform" is on [0, 1), and
            "rademacher" is -1 or 1.
        static: A selector for leaves to pass through unchanged.

    >>> lw.random_like({"w": np.zeros(3), "step": 7}, 0, "rademacher", static="step")
    {'w': array([-1.,  1.,  1.]), 'step': 7}
    """
    result: T = _random.random_like(tree, rng, kind, static)
    return result


def ravel(tree: PyTree, *, static: Selector = None) -> tuple[Array, Callable[[Array], PyTree]]:
    """Concatenate all numeric leaves into one vector, and return it with the inverse function.

    The Python numbers and the RNG state of a model are excluded from the vector, and `unravel`
    restores them.

    Args:
        tree: The tree to flatten.
        static: A selector for leaves to exclude from the vector.

    Returns:
        `(vector, unravel)`. The vector has the common dtype of the arrays. `unravel(vector)`
        rebuilds the tree with each leaf's original dtype, and also accepts a batch of vectors. It
        returns Python numbers as 0-d arrays, and raises `LeafError` for a complex value in a real
        leaf.

    >>> vector, unravel = lw.ravel({"w": np.eye(2), "b": np.array(5.0), "name": "layer"})
    >>> unravel(vector * 2)
    {'w': array([[2., 0.], [0., 2.]]), 'b': array(10.), 'name': 'layer'}
    """
    vector, layout = _ravel.ravel(tree, static)
    return vector, _Unravel(layout)


class _Unravel:
    """The `unravel` function that `ravel` returns.

    Instances with equal layouts compare equal, so `jax.jit` does not retrace when it receives a new
    instance as a static argument.
    """

    __name__ = "unravel"

    def __init__(self, layout: _ravel.RavelLayout) -> None:
        self._layout = layout

    def __call__(self, vector: Array) -> PyTree:
        return self._layout.unravel_vector(vector)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Unravel) and self._layout.is_equal(other._layout)

    def __hash__(self) -> int:
        return hash(tuple(self._layout.shapes))
