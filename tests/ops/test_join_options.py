"""Tests for the per-key options of `stack`, `cat` and `collate`, with NumPy as the oracle."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from test_join_padding import SIDES, create_shapes_strategy, pad_array

import leafwise as lw
from libraries import assert_same, to_numpy
from strategies import raises_at

MULTIPLES = st.tuples(st.integers(1, 4), st.integers(1, 4))


def round_up_lengths(lengths, multiples):
    return [
        -(-length // multiple) * multiple
        for length, multiple in zip(lengths, multiples, strict=True)
    ]


@given(create_shapes_strategy(2), SIDES, MULTIPLES, st.sampled_from([0, 1, -1]))
def test_stack_applies_padding_options_by_key(lib, shapes, side, multiples, dim):
    numpy_arrays = [to_numpy(lib.arange(*shape)) for shape in shapes]
    max_shape = np.max(shapes, axis=0)
    expected = {
        "a": np.stack(
            [pad_array(x, round_up_lengths(max_shape, multiples), side, -1) for x in numpy_arrays],
            dim,
        ),
        "b": np.stack([pad_array(x, max_shape, "right", -2) for x in numpy_arrays]),
    }
    trees = [
        {"a": lib.make_strided(numpy_array), "b": lib.array(numpy_array)}
        for numpy_array in numpy_arrays
    ]
    options = {
        "dim": {"a": dim},
        "pad": {"a": -1, "b": -2},
        "pad_side": {"a": side},
        "pad_multiple": {"a": multiples},
        "return_mask": True,
    }
    for actual, mask in (
        lw.stack(trees, **options),
        lw.collate(trees, library=lib.name, **options),
    ):
        assert_same(actual, {key: lib.array(x) for key, x in expected.items()})
        assert_same(mask, {key: lib.array(x >= 0) for key, x in expected.items()})


@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), SIDES, st.integers(1, 4))
def test_single_pad_multiple_applies_to_first_axis(lib, lengths, side, multiple):
    """`pad_multiple` also pads samples of equal length, and treats lists like arrays."""
    width = round_up_lengths([max(lengths)], [multiple])
    ids = lib.array([pad_array(np.arange(n), width, side, -1) for n in lengths])
    x = lib.array([pad_array(np.ones((n, 3), int), [*width, 3], side, -1) for n in lengths])
    samples = [{"ids": list(range(n)), "x": lib.array([[1] * 3] * n), "y": 1} for n in lengths]
    actual, mask = lw.stack(samples, pad=-1, pad_side=side, pad_multiple=multiple, return_mask=True)
    assert lw.equal(actual, {"ids": ids, "x": x, "y": np.ones(len(lengths))})
    assert_same(mask["ids"], ids >= 0)
    out = lw.zeros_like(actual)
    assert_same(lw.stack(samples, pad=-1, pad_side=side, pad_multiple=multiple, out=out), actual)


@given(create_shapes_strategy(3), SIDES, MULTIPLES, st.sampled_from([0, 1, -1]), st.data())
def test_cat_pads_fills_and_masks(lib, shapes, side, multiples, dim, data):
    has_key = [data.draw(st.booleans()) for _ in shapes]
    has_key[data.draw(st.integers(0, len(has_key) - 1))] = True
    other_lengths = np.delete(
        np.max(
            [shape for shape, is_present in zip(shapes, has_key, strict=True) if is_present], axis=0
        ),
        dim,
    )
    trees, parts = [], []
    for shape, is_present in zip(shapes, has_key, strict=True):
        padded_shape = np.insert(round_up_lengths(other_lengths, multiples), dim % 3, shape[dim])
        numpy_array = to_numpy(lib.arange(*shape))
        parts.append(
            pad_array(numpy_array, padded_shape, side, -1)
            if is_present
            else np.full(padded_shape, -2)
        )
        trees.append(
            {"id": lib.arange(shape[dim])} | ({"x": lib.array(numpy_array)} if is_present else {})
        )
    expected = np.concatenate(parts, dim)
    joined, mask = lw.cat(
        trees,
        {"x": dim},
        pad=-1,
        pad_side=side,
        pad_multiple=multiples,
        missing="fill",
        fill={"x": -2},
        return_mask=True,
    )
    assert_same(joined["x"], lib.array(expected))
    assert_same(mask["x"], lib.array(expected >= 0))
    assert_same(mask["id"], lib.array(np.ones(expected.shape[dim], bool)))


@pytest.mark.parametrize("create_container", [dict, lw.Tree, lw.pack])
def test_cat_fills_columns_and_scalars(lib, create_container):
    complete = {
        "x": lib.arange(1),
        "s": ["a"],
        "n": [0.5],
        "ids": [[1, 2]],
        "r": lw.Rows([{"k": 1}]),
    }
    trees = [
        create_container({"x": lib.arange(2), "run": "r"}),
        create_container(complete | {"run": "r", "loss": 2.5}),
    ]
    joined, mask = lw.cat(
        trees, missing="fill", fill={"n": -1}, pad={"ids": 9}, pad_multiple=3, scalars="stack",
        return_mask=True,
    )  # fmt: skip
    assert (joined["s"], joined["n"], joined["run"]) == ([None, None, "a"], [-1, -1, 0.5], "r")
    assert joined["ids"] == [[9, 9, 9], [9, 9, 9], [1, 2, 9]]
    assert_same(joined["r"], lw.Rows([None, None, {"k": 1}]))
    assert to_numpy(joined["loss"]).tolist() == [0, 2.5]
    assert to_numpy(mask["loss"]).tolist() == [False, True]
    assert mask["s"].tolist() == mask["ids"][:, 1].tolist() == [False, False, True]
    assert not mask["ids"][:, 2].any()


def test_cat_fills_inner_axis_of_column(lib):
    trees = [{"x": lib.arange(2, 2)}, {"x": lib.arange(2, 1), "s": [["a"], ["b"]]}]
    joined, mask = lw.cat(trees, 1, missing="fill", return_mask=True)
    assert joined["s"] == [[None, None, "a"], [None, None, "b"]]
    assert mask["s"].tolist() == [[False, False, True]] * 2


def test_cat_fill_requires_unambiguous_row_count(lib):
    complete = {"a": lib.arange(1), "b": lib.arange(1), "c": lib.arange(1)}
    with raises_at(lw.LeafError, ("b",), "tree 1 .* has length 3"):
        lw.cat([complete, {"a": lib.arange(2), "b": lib.arange(3)}], missing="fill")
    with raises_at(lw.LeafError, ("a",), "how many rows"):
        lw.cat([complete, {}], missing="fill")


def test_fill_applies_to_missing_keys_and_does_not_enable_padding(lib):
    samples = [{"x": lib.array([1, 2]), "r": 1.0, "ids": [1]}, {}, {"ids": [2, 3]}]
    actual = lw.stack(samples, missing="fill", fill={"x": 7, "r": np.nan, "ids": 8}, pad={"ids": 0})
    assert_same(actual["x"], lib.array([[1, 2], [7, 7], [7, 7]]))
    assert np.isnan(to_numpy(actual["r"])).tolist() == [False, True, True]
    assert to_numpy(actual["ids"]).tolist() == [[1, 0], [8, 8], [2, 3]]
    with raises_at(lw.LeafError, ("ids",), "pass pad="):
        lw.stack(samples, missing="fill", fill=8)


def test_tuple_option_has_one_value_per_child(lib):
    samples = [(lib.arange(n), {"labels": lib.arange(n)}) for n in (1, 2)]
    ids, rest = lw.stack(samples, (0, 1), pad=(7, -100), pad_side=("left", "right"))
    assert_same(ids, lib.array([[7, 0], [0, 1]]))
    assert_same(rest["labels"], lib.array([[0, 0], [-100, 1]]))
    with raises_at(lw.StructureError, (), "one for each child"):
        lw.stack(samples, pad=(7,))


@pytest.mark.parametrize("join", [lw.stack, lw.cat])
def test_join_rejects_invalid_or_ineffective_options(join):
    trees = [{"image": np.ones((1, 3, n))} for n in (1, 2)]
    for option, value in {"dim": 1, "pad_side": "left", "pad_multiple": 2}.items():
        with raises_at(lw.StructureError, ("imgae",), "no key"):
            join(trees, pad=0, **{option: {"imgae": value}})
    with raises_at(lw.LeafError, ("image",), "one multiple per axis for this key, such as .*1, 8"):
        join(trees, pad=0, pad_multiple=8)
    with raises_at(lw.LeafError, ("image",), "has 4 values"):
        join(trees, pad=0, pad_multiple=(1, 1, 1, 8))
    for invalid, message in [
        ({"pad_multiple": 8}, "requires pad="),
        ({"pad": 0, "pad_multiple": 0}, "positive"),
        ({"fill": 0}, 'missing="fill"'),
        ({"pad": 0, "pad_side": {"image": "top"}}, "left"),
    ]:
        with pytest.raises(ValueError, match=message):
            join(trees, **invalid)


def test_keyed_option_accepts_paths():
    samples = [{"a": {"ids": [1] * n, "labels": [1] * n}, "labels": [1] * n} for n in (2, 1)]
    batch = lw.stack(
        samples, pad={"a": 0, "labels": 5, ("a", "labels"): -100}, pad_side={("a", "ids"): "left"}
    )
    assert lw.map(np.ndarray.tolist, lw.getitem(batch, 1)) == {
        "a": {"ids": [0, 1], "labels": [1, -100]},
        "labels": [1, 5],
    }
    keyed_by_tuples = [{("a", "b"): [1] * n} for n in (2, 1)]
    assert lw.stack(keyed_by_tuples, pad={("a", "b"): 7})["a", "b"].tolist() == [[1, 1], [1, 7]]


@pytest.mark.parametrize("key", ["a.labels", lw.match("*labels")])
def test_per_key_option_rejects_selectors_that_are_not_paths(key):
    samples = [{"a": {"labels": [1] * n}} for n in (2, 1)]
    with pytest.raises(KeyError, match="tuple paths"):
        lw.stack(samples, pad={"a": 0, key: -100})
