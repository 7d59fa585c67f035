"""Tests for padding, missing keys and `out=` in joins, and for the row order of `minibatches`."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import leafwise as lw
from libraries import assert_same, reference_map, to_numpy
from strategies import raises_at, specs

SIDES = st.sampled_from(["left", "right"])


def create_shapes_strategy(ndim):
    return st.lists(st.tuples(*[st.integers(0, 3)] * ndim), min_size=1, max_size=4)


def pad_array(numpy_array, shape, side, value):
    widths = [
        (0, target_length - length)[:: -1 if side == "left" else 1]
        for target_length, length in zip(shape, numpy_array.shape, strict=True)
    ]
    return np.pad(numpy_array, widths, constant_values=value)


@settings(max_examples=100)
@given(st.integers(1, 3).flatmap(create_shapes_strategy), SIDES, st.sampled_from([0, 1, -1]))
def test_padded_stack_matches_np_pad(lib, shapes, side, dim):
    numpy_arrays = [to_numpy(lib.arange(*shape)) for shape in shapes]
    max_shape = np.max(shapes, axis=0)
    expected = np.stack(
        [pad_array(numpy_array, max_shape, side, -1) for numpy_array in numpy_arrays], dim
    )
    trees = [{"x": lib.make_strided(numpy_array)} for numpy_array in numpy_arrays]
    stacked, mask = lw.stack(trees, dim, pad=-1, pad_side=side, return_mask=True)
    assert_same((stacked, mask), ({"x": lib.array(expected)}, {"x": lib.array(expected >= 0)}))


@given(create_shapes_strategy(3), SIDES, st.sampled_from([0, 1, -1]))
def test_padded_cat_matches_np_pad(lib, shapes, side, dim):
    numpy_arrays = [to_numpy(lib.arange(*shape)) for shape in shapes]
    parts = []
    for numpy_array in numpy_arrays:
        max_shape = np.max(shapes, axis=0)
        max_shape[dim] = numpy_array.shape[dim]
        parts.append(pad_array(numpy_array, max_shape, side, -1))
    joined = lw.cat(map(lib.array, numpy_arrays), dim, pad=-1, pad_side=side)
    assert_same(joined, lib.array(np.concatenate(parts, dim)))


def test_stack_pads_nested_lists():
    samples = [{"ids": [], "words": ["a"]}, {"ids": [[1], [2, 3]], "words": ["b", "c"]}]
    stacked, mask = lw.stack(samples, pad=9, pad_side="left", return_mask=True)
    assert stacked["ids"].tolist() == [[[9, 9], [9, 9]], [[9, 1], [2, 3]]]
    assert stacked["words"].tolist() == [[None, "a"], ["b", "c"]]
    assert_same(
        mask, {"ids": stacked["ids"] != 9, "words": np.array([[False, True], [True, True]])}
    )


def test_stack_pads_by_key(lib):
    def create_sample(length):
        return {
            "ids": lib.arange(length),
            "text": {"labels": lib.arange(length)},
            "ok": lib.array(True),
        }

    samples = [create_sample(1), create_sample(2)]
    stacked = lw.stack(samples, pad={"ids": 7, "labels": -100})
    assert to_numpy(stacked["ids"]).tolist() == [[0, 7], [0, 1]]
    assert to_numpy(stacked["text"]["labels"]).tolist() == [[0, -100], [0, 1]]
    with raises_at(lw.LeafError, ("text", "labels"), "tree 1 .* expected shape"):
        lw.stack(samples, pad={"ids": 7})
    with raises_at(lw.LeafError, ("ids",), "does not fit"):
        lw.stack(samples, pad=0.5)
    with raises_at(lw.LeafError, (), "does not add axes"):
        lw.stack([lib.arange(2), lib.arange(2, 1)], pad=0)
    for invalid in ({"pad_side": "top"}, {"missing": "skip"}):
        with pytest.raises(ValueError, match="must be"):
            lw.stack(samples, **invalid)


@pytest.mark.parametrize("order", [1, -1])
def test_stack_fills_missing_keys(lib, order):
    x = lib.array([1, 2])
    steps = [
        {"r": 1.0, "info": {}},
        {"r": 2.0, "done": True, "info": {"last": {"x": x, "why": "end"}}},
    ]
    stacked, mask = lw.stack(steps[::order], missing="fill", return_mask=True)
    assert_same(stacked["done"], lib.array([False, True][::order]))
    assert_same(stacked["info"]["last"]["x"], lib.array([[0, 0], [1, 2]][::order]))
    assert stacked["info"]["last"]["why"].tolist() == [None, "end"][::order]
    assert_same(mask["info"]["last"]["x"], lib.array([[False] * 2, [True] * 2][::order]))
    assert_same(mask["r"], lib.array([True, True]))
    assert steps[0] == {"r": 1.0, "info": {}}
    with raises_at(lw.StructureError, ("a",)):
        lw.stack([{"a": {"b": 1}}, {"a": (1,)}][::order], missing="fill")


def test_missing_keys_are_filled_with_pad_value(lib):
    samples = [{"x": lib.array([1])}, {}, {"x": lib.array([1, 2])}]
    assert_same(lw.stack(samples, missing="fill", pad=9)["x"], lib.array([[1, 9], [9, 9], [1, 2]]))
    as_lists = lw.map(lambda x: to_numpy(x).tolist(), samples)
    assert lw.stack(as_lists, missing="fill", pad=9)["x"].tolist() == [[1, 9], [9, 9], [1, 2]]


def test_cat_stacks_0d_arrays_with_scalars_option(lib):
    outputs = [{"loss": lib.array(float(n)), "y": lib.arange(n)} for n in (1, 2)]
    assert_same(
        lw.cat(outputs, scalars="stack"), {"loss": lib.array([1.0, 2]), "y": lib.array([0, 0, 1])}
    )


@given(specs(), st.sampled_from([0, -1]))
def test_stack_with_out_matches_stack_without_out(lib, spec, dim):
    rng = np.random.default_rng(0)
    trees = [
        reference_map(lambda leaf: lib.array(leaf.sample(rng)), spec) | {"n": n, "s": "a", "f": abs}
        for n in range(3)
    ]
    expected = lw.stack(trees, dim)
    out = lw.zeros_like(expected)
    leaf = out["z"]
    assert lw.stack(trees, dim, out=out) is out
    assert_same(out, expected)
    assert (out["z"] is leaf) == (lib.name != "jax")


def test_out_is_validated_before_writing_and_may_alias_input(lib):
    out = {"a": lib.array([[1, 2], [3, 4]]), "b": lib.array([1, 2])}
    before = lw.copy(out)
    for invalid in (lib.array(0.5), lib.arange(2)):
        with raises_at(lw.LeafError, ("b",)):
            lw.stack([{"a": lib.arange(2), "b": invalid}] * 2, out=out)
    assert_same(out, before)
    assert_same(lw.stack(lw.unstack(out)[::-1], out=out), lw.getitem(before, [1, 0]))


@pytest.mark.parametrize("remainder", ["keep", "spread", "drop", "merge", "pad"])
@pytest.mark.parametrize("size", [1, 7, 200])
def test_minibatches_match_split_of_permuted_rows(lib, remainder, size):
    tree = {"x": lib.arange(150, 2), "id": [str(n) for n in range(150)], "name": "n"}
    order = np.random.default_rng(3).permutation(150)
    for shuffle, rows in ((None, tree), (3, lw.getitem(tree, order))):
        batches = lw.minibatches(tree, size, shuffle=shuffle, remainder=remainder)
        expected = lw.split(rows, size, remainder=remainder)
        assert len(batches) == len(expected)
        assert_same(list(batches), expected)


def test_minibatches_reshuffle_each_epoch():
    batches = lw.minibatches(np.arange(50), 50, shuffle=np.random.default_rng(0))
    (first,), (second,) = batches, batches
    assert first.tolist() != second.tolist()
    assert sorted(first) == sorted(second) == list(range(50))
    assert len(lw.minibatches(np.arange(0), 2)) == 0
    with raises_at(lw.LeafError, (1,), "length"):
        lw.minibatches((np.arange(2), np.arange(3)), 2)


def test_collate_converts_to_each_library(lib, other_lib):
    samples = [{"x": lib.arange(n), "y": 0.5, "s": "a"} for n in (1, 2)]
    batch, mask = lw.collate(samples, library=other_lib.name, pad=0, return_mask=True)
    assert_same(batch["x"], other_lib.array([[0, 0], [0, 1]]))
    assert_same(mask["x"], other_lib.array([[True, False], [True, True]]))
    assert other_lib.is_array(batch["y"])
    assert_same(batch["s"], lw.Rows(["a", "a"]))


def test_stack_pads_with_string():
    assert lw.stack([["x", "y"], ["z"]], pad="<pad>").tolist() == [["x", "y"], ["z", "<pad>"]]
    assert lw.stack([np.array(["x", "y"]), np.array(["z"])], pad="<pad>")[1, 1] == "<pad>"


@pytest.mark.parametrize("order", [1, -1])
def test_pad_value_is_checked_against_result_dtype(lib, order):
    stacked = lw.stack([lib.array([1.5, 2]), lib.array([5], "int8")][::order], 1, pad=0.5)
    assert_same(stacked, lib.array(np.array([[1.5, 2], [5, 0.5]][::order]).T))
    assert_same(lw.stack([lib.arange(2), []][::order], pad=9), lib.array([[0, 1], [9, 9]][::order]))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("width", [1, 40_000])
def test_stack_pads_small_and_large_leaves_with_different_lengths(lib, side, width):
    lengths = {"a": (3, 0, 1), "b": (3, 0, 1), "c": (1, 3, 0)}
    samples = [{key: lib.arange(lengths[key][n], width) for key in lengths} for n in range(3)]
    expected = {
        key: lib.array([pad_array(to_numpy(s[key]), (3, width), side, -1) for s in samples])
        for key in lengths
    }
    assert_same(lw.stack(samples, pad=-1, pad_side=side), expected)


def test_pad_key_nearest_to_leaf_takes_precedence():
    samples = [{"o": {"ids": row, "labels": row}, "labels": row} for row in ([1, 2], [1])]
    for pad, expected in (
        ({"o": 0, "labels": -100}, [-100, 0, -100]),
        ({"o": {"labels": 5}, "labels": 6, "ids": 7}, [6, 7, 5]),
    ):
        assert [leaf[1, 1] for leaf in lw.leaves(lw.stack(samples, pad=pad))] == expected


@pytest.mark.parametrize("max_length", [512, 513])
@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_is_correct_around_gather_threshold(lib, max_length, side):
    rows = [np.arange(length, dtype="int32") for length in (3, max_length, 0)]
    pad_widths = [(max_length - len(row), 0)[:: 1 if side == "left" else -1] for row in rows]
    expected = [
        np.pad(row, pad_width, constant_values=-1)
        for row, pad_width in zip(rows, pad_widths, strict=True)
    ]
    actual = lw.stack([lib.array(row) for row in rows], pad=-1, pad_side=side)
    assert actual.tolist() == np.stack(expected).tolist()


@pytest.mark.parametrize(("pad", "dtype"), [(0, "int64"), (0.5, "float64")])
def test_stack_pads_batch_of_empty_lists(pad, dtype):
    batch, mask = lw.stack([{"ids": []}] * 2, pad=pad, return_mask=True)
    assert_same(batch, {"ids": np.zeros((2, 0), dtype)})
    assert_same(mask, {"ids": np.zeros((2, 0), bool)})
