"""Tests for the `dim` parameter of the operations that select or add rows.

`dim` is either one axis for all leaves, or a dict with an axis for each key.
"""

import numpy as np
import pytest

import leafwise as lw
from libraries import assert_same, to_numpy
from strategies import raises_at

DONE = np.array([True, False, True])
OPERATIONS = {
    "where": lambda tree, **options: lw.where(DONE, tree, lw.ones_like(tree), **options),
    "where with a fill": lambda tree, **options: lw.where(DONE, 0, tree, **options),
    "repeat": lambda tree, **options: lw.repeat(tree, 2, **options),
    "repeat many": lambda tree, **options: lw.repeat(tree, 1400, **options),
    "repeat by row": lambda tree, **options: lw.repeat(tree, [2, 0, 1], **options),
    "index_select": lambda tree, **options: lw.index_select(tree, index=[-1, 0], **options),
    "index_select by leaf": lambda tree, **options: lw.index_select(
        tree, index={"obs": [0], "state": [2, 1]}, **options
    ),
    "minibatches": lambda tree, **options: list(lw.minibatches(tree, 2, **options))[1],
    "shuffled": lambda tree, **options: next(iter(lw.minibatches(tree, 2, shuffle=0, **options))),
    "padded": lambda tree, **options: list(lw.minibatches(tree, 2, remainder="pad", **options))[1],
    "pad_rows": lambda tree, **options: lw.pad_rows(tree, 4, **options)[0],
    "pad_rows cyclic": lambda tree, **options: lw.pad_rows(tree, 8, **options)[0],
    "pad_rows with a fill": lambda tree, **options: lw.pad_rows(tree, 4, fill=7, **options)[0],
}


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("dim", [{"state": 1}, {"h": -2, "ids": 1}])
def test_per_key_dims_equal_the_operation_on_transposed_leaves(lib, name, dim):
    hidden, ids = np.arange(12).reshape(1, 3, 4), np.arange(6).reshape(2, 3)
    tree = {"obs": lib.arange(3, 2), "state": {"h": lib.array(hidden), "ids": ids.tolist()}}
    rows_first = {"h": lib.array(hidden.swapaxes(0, 1)), "ids": ids.T.tolist()}
    expected = OPERATIONS[name]({"obs": tree["obs"], "state": rows_first})
    expected["state"] = {
        "h": lib.array(to_numpy(expected["state"]["h"]).swapaxes(0, 1)),
        "ids": np.array(expected["state"]["ids"]).T.tolist(),
    }
    assert_same(OPERATIONS[name](tree, dim=dim), expected)


@pytest.mark.parametrize("name", OPERATIONS)
def test_nonzero_dim_on_a_packed_tree_equals_the_operation_on_transposed_leaves(name):
    tree = {"obs": np.arange(6).reshape(2, 3), "state": np.arange(24).reshape(2, 3, 4)}
    expected = lw.swapaxes(OPERATIONS[name](lw.swapaxes(tree, 0, 1)), 0, 1)
    for batch_ndim in (1, 2):
        assert_same(OPERATIONS[name](lw.pack(tree, batch_ndim), axis=1).unpack(), expected)


@pytest.mark.parametrize("name", OPERATIONS)
def test_unknown_key_in_dim_raises(name):
    with raises_at(lw.StructureError, ("hidden",), "no key"):
        OPERATIONS[name]({"obs": np.zeros(3), "state": np.zeros(3)}, dim={"hidden": 1})


def test_take_along_rejects_per_key_dims():
    with pytest.raises(TypeError, match=r"one integer.*lw\.index_select"):
        lw.take_along({"x": np.arange(3)}, [0], {"x": 0})


@pytest.mark.parametrize("shape", [(1, 3, 8), (2, 3, 8), (1,)])
def test_where_never_adds_rows_by_broadcasting(lib, shape):
    done, tree = lib.array(DONE), lw.Tree(h=lib.arange(*shape))
    for call in (
        lambda: lw.where(done, 0, tree),
        lambda: lw.where(done, tree, tree),
        lambda: tree.where(done, lib.arange(shape[-1])),
        lambda: lw.where({"h": done}, tree, 0),
    ):
        with raises_at(lw.LeafError, ("h",), "length 3 along dim 0.*dim="):
            call()


def test_where_broadcasts_one_branch_to_the_rows_of_the_other(lib):
    done, reset, state = lib.array(DONE), {"h": lib.array([[7, 8]])}, {"h": lib.arange(3, 2)}
    assert_same(lw.where(done, reset, state), {"h": lib.array([[7, 8], [2, 3], [7, 8]])})
    assert_same(lw.where(done, state, reset), {"h": lib.array([[0, 1], [7, 8], [4, 5]])})
    assert_same(lw.where(done[:1], reset, state), {"h": lib.array([[7, 8]] * 3)})
