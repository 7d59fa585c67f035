"""Tests for `stack` and `cat` without padding, compared with each library's own functions."""

import dataclasses
import math

import array_api_strict
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import leafwise as lw
from libraries import assert_same, reference_map, to_numpy
from strategies import raises_at, specs


def create_object_array(*items):
    return np.fromiter(items, object)


@given(specs(), st.integers(1, 4), st.sampled_from([0, -1]))
def test_stack_matches_per_leaf_loop(lib, spec, tree_count, dim):
    rng = np.random.default_rng(0)
    trees = [
        reference_map(lambda leaf: lib.array(leaf.sample(rng)), spec) for _ in range(tree_count)
    ]
    expected = reference_map(lambda *column: lib.stack(column, dim), *trees)
    assert_same(lw.stack(iter(trees), dim), expected)


@given(specs(min_ndim=1), st.integers(1, 4), st.sampled_from([0, -1]))
def test_cat_matches_per_leaf_loop(lib, spec, tree_count, dim):
    rng = np.random.default_rng(0)
    trees = [
        reference_map(lambda leaf: lib.make_strided(leaf.sample(rng)), spec)
        for _ in range(tree_count)
    ]
    expected = reference_map(lambda *column: lib.concatenate(column, dim), *trees)
    assert_same(lw.cat(trees, axis=dim), expected)


@pytest.mark.parametrize("dim", range(-3, 3))
@pytest.mark.parametrize("side_length", [3, 1700])
def test_join_supports_every_dim_on_small_and_large_leaves(lib, dim, side_length):
    column = [lib.arange(side_length, side_length + 1) + offset for offset in range(3)]
    assert_same(lw.stack(column, dim), lib.stack(column, dim))
    if -2 <= dim < 2:
        assert_same(lw.cat(column, dim), lib.concatenate(column, dim))


@pytest.mark.parametrize("side_length", [3, 1100])
def test_mixed_dtypes_follow_library_promotion(lib, side_length):
    column = [
        lib.arange(side_length, side_length, dtype="int16"),
        lib.arange(side_length, side_length, dtype="float32"),
    ]
    assert_same(lw.stack(column), lib.stack(column, 0))
    assert_same(lw.cat(column), lib.concatenate(column, 0))


@pytest.mark.parametrize("join", [lw.stack, lw.cat])
def test_join_rejects_invalid_arguments(lib, join):
    valid = {"a": lib.arange(2, 3)}
    for invalid in (lib.arange(3, 2), lib.arange(6), lib.arange(2, 1)):
        with raises_at(lw.LeafError, ("a",), r"tree 2 at a: expected shape \(2, 3\)"):
            join([valid, valid, {"a": invalid}])
    for invalid in (None, {"b": valid["a"]}, (1, 2)):
        with raises_at(lw.StructureError, ("a",), "tree 1 at a: expected a leaf"):
            join([valid, {"a": invalid}])
    for invalid in (1.0, "text"):
        with raises_at(lw.LeafError, ("a",)):
            join([valid, {"a": invalid}])
    with raises_at(IndexError, ("a",), "out of range"):
        join([valid, valid], 3)
    with raises_at(lw.StructureError, ("a",)):
        join([{"a": None}, valid])
    with pytest.raises(lw.StructureError, match="at least one tree"):
        join([])
    with pytest.raises(TypeError, match="got a single dict"):
        join(valid)
    with pytest.raises(TypeError, match="not both"):
        join([valid], 1, axis=0)


def test_join_requires_one_library_per_path(lib, other_lib):
    tree = {"a": lib.arange(2), "b": other_lib.arange(2), "n": 1.5}
    stacked = lw.stack([tree, tree])
    assert lib.is_array(stacked["a"])
    assert other_lib.is_array(stacked["b"])
    if lib.name == other_lib.name:
        assert lib.is_array(stacked["n"])
        return
    assert_same(stacked["n"], np.array([1.5, 1.5]))
    for join in (lw.stack, lw.cat):
        with raises_at(lw.LeafError, ("a",), f"got a {other_lib} array"):
            join([{"a": tree["a"]}, {"a": tree["b"]}])


@pytest.mark.parametrize("order", [1, -1])
def test_stacked_numbers_get_common_dtype(lib, order):
    x = lib.arange(1)
    steps = [
        {"x": x, "r": 0, "d": True, "n": 1, "s": "a"},
        {"x": x, "r": 0.5, "d": False, "n": True, "s": "b"},
    ]
    stacked = lw.stack(steps[::order])
    create_array = lib.xp.tensor if lib.name == "torch" else lib.xp.array
    assert_same(stacked["r"], create_array([0.0, 0.5][::order]))
    assert_same(stacked["d"], create_array([True, False][::order]))
    assert_same(stacked["n"], create_array([1, 1]))
    assert_same(stacked["s"], create_object_array(*"ab"[::order]))


def test_stack_rejects_numbers_that_dtype_cannot_represent(lib):
    columns = [[1, 2**64], [-1, 2**63], [0.5, 2**53 + 1], [0.5, np.int64(2**53 + 1)]]
    columns += [[1, 2**31]] * (lib.name in ("jax", "mlx"))
    for column in columns:
        with raises_at(lw.LeafError, ("n",), "tree 1 at n: .* (does not fit|cannot be converted)"):
            lw.stack([{"x": lib.arange(1), "n": number} for number in column])
    non_finite = lw.stack([{"x": lib.arange(1), "n": n} for n in (math.inf, math.nan, 2**40)])["n"]
    np.testing.assert_array_equal(to_numpy(non_finite), [math.inf, math.nan, 2**40])


def test_numpy_scalars_stack_with_python_scalars():
    assert_same(lw.stack([0, np.float32(0.5)]), np.array([0, 0.5]))
    assert_same(lw.stack([np.float32(1), np.array(2, "f4")]), np.array([1, 2], "f4"))
    assert_same(lw.stack([np.uint64(2**63 + 1), 1]), np.array([2**63 + 1, 1], "u8"))
    assert_same(lw.stack([np.bool_(True), False]), np.array([True, False]))
    assert_same(lw.stack([np.str_("a"), "bc"]), create_object_array("a", "bc"))


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "column",
    [
        [1, "a"],
        [[1], ["a"]],
        [np.array([1]), np.array(["a"])],
        [np.int64(1), "a"],
        [1, object()],
        [np.array([1]), create_object_array("a")],
        [abs, "a"],
        [[1], 1],
    ],
)
def test_stack_rejects_numbers_mixed_with_other_types(column, order):
    with raises_at((lw.LeafError, lw.StructureError), ("v",)):
        lw.stack([{"v": leaf} for leaf in column[::order]])


def test_stack_does_not_iterate_over_objects():
    column = [range(2), {1, 2}, b"ab"]
    assert lw.unstack(lw.stack(column)) == column


def test_stack_converts_lists_of_numbers_or_strings_to_arrays():
    first, second = (
        {"n": [[1, 2]], "s": ["a"], "t": (1, 2)},
        {"n": [[3, 4.5]], "s": ["b"], "t": (3, 4)},
    )
    expected = {
        "n": np.array([[[1, 2]], [[3, 4.5]]]),
        "s": create_object_array("a", "b").reshape(2, 1),
        "t": (np.array([1, 3]), np.array([2, 4])),
    }
    assert_same(lw.stack([first, second]), expected)
    assert_same(lw.stack([[1, 2], [3, 4]], -1), np.array([[1, 3], [2, 4]]))
    assert_same(lw.stack([[1, 2], np.array([3, 4])]), np.array([[1, 2], [3, 4]]))
    with raises_at(lw.LeafError, ("n",), "tree 1 at n: expected a list of 2, got a list of 1"):
        lw.stack([{"n": [1, 2]}, {"n": [1]}])


def test_key_mismatch_error_names_tree_and_key():
    with pytest.raises(lw.StructureError, match="tree 1 at the root: extra key 'done'"):
        lw.stack([{"r": 1.0}, {"r": 2.0, "done": True}])


def test_callables_and_static_leaves_must_be_equal():
    @dataclasses.dataclass
    class Model:
        weight: object
        activation: object
        dropout: float

    def is_float(leaf):
        return isinstance(leaf, float)

    model = Model(np.ones(2), np.tanh, 0.1)
    stacked = lw.stack([model, model], static=is_float)
    assert (stacked.weight.shape, stacked.activation, stacked.dropout) == ((2, 2), np.tanh, 0.1)
    with raises_at(lw.LeafError, ("activation",), "expected tanh, as in the first tree, got sin"):
        lw.stack([model, Model(np.ones(2), np.sin, 0.1)])
    with raises_at(lw.LeafError, ("dropout",)):
        lw.stack([model, Model(np.ones(2), np.tanh, 0.2)], static=is_float)


def test_static_arrays_are_compared_by_value(lib):
    table = lib.array([1.0, math.nan])
    assert lw.cat([table, lib.array([1.0, math.nan])], static=lambda _: True) is table
    with pytest.raises(lw.LeafError) as caught:
        lw.stack([table, lib.array([7.0, math.nan])], static=lambda _: True)
    assert "7" not in str(caught.value)


def test_cat_joins_columns_and_requires_other_leaves_to_be_equal():
    joined = lw.cat([lw.stack(["u", "u"]), lw.stack(["u", "v"])])
    assert_same(joined, create_object_array(*"uuuv"))
    pieces = [{"c": [], "k": 1}, {"c": ["a"], "k": 1}, {"c": [], "k": 1}, {"c": ["b"], "k": 1}]
    assert lw.cat(pieces) == {"c": ["a", "b"], "k": 1}
    assert lw.cat([[[1], [2]], [[3], [4]]], 1) == [[1, 3], [2, 4]]
    with raises_at(lw.LeafError, ("k",), "expected 1, as in the first tree, got 2"):
        lw.cat([{"k": 1}, {"k": 2}])
    for invalid in ([np.ones(1)], 1):
        with raises_at(lw.LeafError, ("c",)):
            lw.cat([{"c": [1]}, {"c": invalid}])


def test_cat_rejects_0d_arrays(lib):
    with raises_at(lw.LeafError, ("loss",), "0-d"):
        lw.cat([{"loss": lib.array(1.0)}] * 2)


def test_join_preserves_masks_of_masked_arrays():
    masked = np.ma.array([1, 2], mask=[True, False], fill_value=-1)
    stacked = lw.stack([np.array([3, 4]), masked])
    assert stacked.filled().tolist() == [[3, 4], [-1, 2]]
    assert lw.cat([masked, masked]).mask.tolist() == [True, False] * 2
    restacked = lw.stack(lw.unstack(masked))
    assert (restacked.dtype, restacked.mask.tolist()) == (masked.dtype, [True, False])


def test_join_supports_array_api_library():
    xp = array_api_strict
    stacked = lw.stack([{"x": xp.arange(3), "n": n} for n in range(3)])
    assert stacked["n"].dtype == xp.int64
    pieces = lw.chunk(stacked, 2, remainder="pad", fill=9)
    assert [int(row["n"]) for row in lw.unstack(lw.cat(pieces))] == [0, 1, 2, 9]
