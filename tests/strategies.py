"""Hypothesis strategies for random trees, and the `raises_at` assertion."""

import contextlib
from collections import OrderedDict, defaultdict, deque, namedtuple

import pytest
from hypothesis import strategies as st

Pair = namedtuple("Pair", "second first")
_NAMES = st.text("abcd", min_size=1, max_size=2)


def _make_container_strategy(children, exotic):
    items = st.lists(children, max_size=3)
    entries = st.dictionaries(_NAMES, children, max_size=3)
    options = [
        items,
        items.map(tuple),
        entries,
        entries.map(OrderedDict),
        st.dictionaries(st.integers(-3, 3), children, max_size=3),
        st.builds(Pair, children, children),
    ]
    if exotic:
        options += [entries.map(lambda mapping: defaultdict(list, mapping)), items.map(deque)]
    return st.one_of(options)


def trees(leaves, exotic=False):
    """Return a strategy for trees whose leaves are drawn from the strategy `leaves`.

    If `exotic` is true, the trees also contain defaultdicts and deques.
    """
    return st.recursive(
        leaves | st.none(), lambda inner: _make_container_strategy(inner, exotic), max_leaves=8
    )


class Spec:
    """The specification of an array leaf: its shape after the batch axes, and its dtype."""

    def __init__(self, shape, dtype):
        self.shape, self.dtype = shape, dtype

    def __repr__(self):
        return f"Spec({self.shape}, {self.dtype!r})"

    def sample(self, rng, *batch_shape):
        return rng.integers(
            0, 2 if self.dtype == "bool" else 100, (*batch_shape, *self.shape)
        ).astype(self.dtype)


def specs(dtypes=("float32", "int32", "bool", "uint8", "float16"), min_ndim=0, min_side=0):
    """Return a strategy for trees that have at least one `Spec`."""
    shapes = st.lists(st.sampled_from([min_side, 2, 3]), min_size=min_ndim, max_size=2).map(tuple)
    leaf = st.builds(Spec, shapes, st.sampled_from(dtypes))
    return st.builds(
        lambda first, rest: {"z": first, "rest": _convert_columns_to_tuples(rest)},
        leaf,
        trees(leaf),
    )


def _convert_columns_to_tuples(tree):
    """Convert each list without a `Spec` to a tuple, so that it is not treated as a column."""
    if isinstance(tree, dict):
        return type(tree)({key: _convert_columns_to_tuples(child) for key, child in tree.items()})
    if not isinstance(tree, (list, tuple)):
        return tree
    items = [_convert_columns_to_tuples(child) for child in tree]
    if type(tree) is Pair:
        return Pair(*items)
    return items if type(tree) is list and "Spec" in repr(tree) else tuple(items)


@contextlib.contextmanager
def raises_at(error_class, path, match=None):
    """Assert that the block raises `error_class`, and that the error's `path` equals `path`."""
    with pytest.raises(error_class, match=match) as caught:
        yield caught
    assert caught.value.path == path
