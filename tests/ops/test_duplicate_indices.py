"""Tests that a write with duplicate indices stores the last value, in every leaf."""

import numpy as np
import pytest

import leafwise as lw
from libraries import assert_same, to_numpy

RNG = np.random.default_rng(0)
KEYS = {
    "many": RNG.integers(-3, 3, 3000),
    "negative": [2, 0, -1],
    "matrix": np.array([[0, 1], [1, 0]]),
    "second axis": (slice(None, None, -1), [1, 3, 1]),
    "two arrays": (np.array([[0], [0], [1]]), [1, 2, 1]),
    "with an integer": (1, [2, 2]),
    "non-adjacent arrays": ([0, 0], slice(None), [5, 5]),
}


@pytest.mark.parametrize("name", KEYS)
def test_last_value_is_stored_for_duplicate_indices(lib, name):
    key, expected = KEYS[name], np.zeros((3, 4, 16), "float32")
    tree = {"a": lib.array(expected), "b": lib.array(expected)}
    values = np.arange(expected[key].size, dtype="float32").reshape(expected[key].shape)
    last_row, broadcast = values[(-1,) * (values.ndim - 1)], expected.copy()
    expected[key], broadcast[key] = values, last_row
    lw.setitem(tree, key, {"a": lib.array(values), "b": lib.array(last_row)})
    assert_same(tree, {"a": lib.array(expected), "b": lib.array(broadcast)})


def test_only_the_last_value_gets_a_gradient(autodiff):
    def compute_loss(values):
        return lw.sum(lw.at([autodiff.array([0.0, 0.0])])[[0, 1, 0]].set([values]))

    assert to_numpy(autodiff.grad(compute_loss, [1, 2, 3])[0]).tolist() == [0, 1, 1]
