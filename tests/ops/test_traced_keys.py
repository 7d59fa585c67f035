"""Tests that indexing follows NumPy's rules inside the transforms of each library."""

import itertools

import jax
import mlx.core as mx
import numpy as np
import pytest
import torch

import leafwise as lw
from libraries import Library, assert_same, to_numpy
from strategies import raises_at

pytestmark = pytest.mark.needs("torch", "jax", "mlx")

HOST = np.arange(24, dtype="float32").reshape(2, 3, 2, 2)
ROWS = [1, 0]
OTHER_ITEMS = [
    1,
    [False, True],
    np.array([[1], [0]]),
    None,
    ...,
    slice(1, None),
    slice(None, None, -1),
]
VMAPS = {"torch": torch.vmap, "mlx": mx.vmap, "jax": jax.vmap}


def is_valid_key_without_duplicates(key):
    try:
        selected = HOST[key]
    except IndexError:
        return False
    return len(np.unique(selected)) == selected.size


# Each key contains `ROWS` exactly once.
KEYS = [
    key
    for others in itertools.product(OTHER_ITEMS, repeat=2)
    for position in range(3)
    if is_valid_key_without_duplicates(key := (*others[:position], ROWS, *others[position:]))
]


def substitute_rows(key, rows):
    return tuple(rows if item is ROWS else item for item in key)


def negate_selection(key):
    host = HOST.copy()
    host[key] = -host[key]
    return host


@pytest.mark.parametrize("library", VMAPS)
def test_traced_index_combined_with_other_items_matches_numpy(library):
    lib = Library(library)
    for key in KEYS[:: 9 if library == "jax" else 1]:  # JAX compiles once per key.

        def read_and_negate_selection(x, rows, key=key):
            selected = lw.getitem(x, substitute_rows(key, rows))
            return selected, lw.setitem([x + 0], substitute_rows(key, rows), -selected)[0]

        if library == "mlx":  # mx.vmap does not support scatter.
            actual = mx.compile(read_and_negate_selection)(lib.array(HOST), lib.array(ROWS))
        else:
            outputs = VMAPS[library](read_and_negate_selection)(
                lib.array([HOST]), lib.array([ROWS])
            )
            actual = [output[0] for output in outputs]
        assert_same(list(actual), [lib.array(HOST[key]), lib.array(negate_selection(key))], (key,))


@pytest.mark.parametrize("library", ["torch", "mlx"])
def test_concrete_index_on_traced_leaves_matches_numpy(library):
    lib = Library(library)
    for key in KEYS:
        selected = VMAPS[library](lambda x, key=key: lw.getitem(x, key))(lib.array([HOST, -HOST]))
        assert_same(selected, lib.array([HOST[key], -HOST[key]]), (key,))
        if library == "torch":
            write = torch.vmap(lambda x, value, key=key: lw.setitem(x + 0, key, -value))
            expected = lib.array([negate_selection(key), -negate_selection(key)])
            assert_same(write(lib.array([HOST, -HOST]), selected), expected, (key,))
        loss = lambda x, key=key: (lw.setitem(lib.array(HOST), key, x) * lib.array(HOST)).sum()
        np.testing.assert_array_equal(lib.grad(loss, HOST[key])[0], HOST[key], str(key))


@pytest.mark.parametrize("library", VMAPS)
def test_concrete_items_of_a_traced_index_are_bounds_checked(library):
    lib = Library(library)
    for concrete_item in (3, [0, 3]):
        with raises_at(IndexError, ("x",), "out of range"):
            take = lambda rows, concrete_item=concrete_item: lw.getitem(
                {"x": lib.array(HOST)}, (rows, concrete_item)
            )
            VMAPS[library](take)(lib.array([ROWS]))


@pytest.mark.needs(torch=">=2.13")
def test_torch_compile_keeps_the_numpy_axis_order():
    for key in ((0, slice(None), ROWS), (slice(None, None, -1), ROWS)):
        take = lambda x, rows, key=key: lw.getitem(x, substitute_rows(key, rows))
        actual = torch.compile(take, backend="eager", fullgraph=True)(
            torch.tensor(HOST), torch.tensor(ROWS)
        )
        assert to_numpy(actual).tolist() == HOST[key].tolist()


@pytest.mark.needs(torch=">=2.13")
def test_torch_func_grad_accepts_a_captured_index():
    rows = torch.tensor([0, 2])
    assert torch.func.grad(lambda x: lw.getitem(x, rows).sum())(torch.ones(3)).tolist() == [1, 0, 1]


def test_jit_writes_to_a_captured_tree_at_a_traced_index():
    tree = {"x": jax.numpy.zeros(2)}
    assert jax.jit(lambda row: lw.setitem(dict(tree), row, 7))(1)["x"].tolist() == [0, 7]
