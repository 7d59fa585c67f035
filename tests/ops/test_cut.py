"""Tests for `unstack`, `split`, `chunk` and `batch_size`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import leafwise as lw
from libraries import assert_same, reference_map, to_numpy
from strategies import raises_at, specs

REMAINDER_MODES = ("keep", "spread", "drop", "merge", "pad")


def get_sizes(pieces):
    return [len(piece) for piece in pieces]


@given(specs(), st.integers(0, 4), st.sampled_from([0, -1]))
def test_unstack_chunk_and_split_match_numpy_on_each_leaf(lib, spec, row_count, dim):
    rng = np.random.default_rng(0)
    host = reference_map(lambda leaf: np.moveaxis(leaf.sample(rng, row_count), 0, dim), spec)
    tree = reference_map(lib.make_strided, host)

    def take_rows(index):
        return reference_map(lambda x: lib.array(x.take(index, dim)), host)

    assert lw.batch_size(tree, dim) == row_count
    assert_same(lw.unstack(tree, dim), [take_rows(row) for row in range(row_count)])
    expected = [take_rows(part) for part in np.array_split(np.arange(row_count), 3)]
    assert_same(lw.chunk(tree, 3, dim), expected)
    assert_same(
        lw.split(tree, [part.size for part in np.array_split(np.arange(row_count), 3)], dim),
        expected,
    )


@pytest.mark.parametrize("dim", range(-3, 3))
def test_joining_pieces_restores_the_array_on_every_dim(lib, dim):
    array = lib.arange(2, 3, 4)
    assert_same(lw.stack(lw.unstack(array, dim), dim), array)
    assert_same(lw.cat(lw.split(array, 2, axis=dim), dim), array)


@pytest.mark.parametrize(
    ("remainder", "split_sizes", "chunk_sizes"),
    [
        ("keep", [4, 4, 1], [3, 3, 3]),
        ("spread", [3, 3, 3], [3, 2, 2, 2]),
        ("drop", [4, 4], [2, 2, 2, 2]),
        ("merge", [4, 5], [2, 2, 2, 3]),
        ("pad", [4, 4, 4], [3, 3, 3, 3]),
    ],
)
def test_remainder_modes_give_the_documented_sizes(lib, remainder, split_sizes, chunk_sizes):
    assert get_sizes(lw.split(lib.arange(9), 4, remainder=remainder)) == split_sizes
    assert get_sizes(lw.chunk(lib.arange(9), 4, remainder=remainder)) == chunk_sizes


@pytest.mark.parametrize("row_count", range(41))
def test_remainder_modes_hold_for_every_row_count(row_count):
    array = np.arange(1, row_count + 1)
    for divisor in range(1, 43):
        assert_same(lw.chunk(array, divisor), np.array_split(array, divisor))
        if row_count:
            spread = np.array_split(array, -(-row_count // divisor))
            assert_same(lw.split(array, divisor, remainder="spread"), spread)
        for operation in (lw.split, lw.chunk):
            pieces = {mode: operation(array, divisor, remainder=mode) for mode in REMAINDER_MODES}
            joined = {mode: np.concatenate([array[:0], *pieces[mode]]).tolist() for mode in pieces}
            assert joined["keep"] == joined["merge"] == array.tolist()
            assert joined["drop"] == array[: row_count - row_count % divisor].tolist()
            assert joined["pad"] == array.tolist() + [0] * (-row_count % divisor)
            for equal_pieces in (pieces["drop"], pieces["pad"], pieces["merge"][:-1]):
                assert len(set(get_sizes(equal_pieces))) <= 1
            if operation is lw.chunk:
                assert {len(pieces[mode]) for mode in REMAINDER_MODES[1:]} == {divisor}
            if row_count % divisor:
                with pytest.raises(lw.LeafError, match="do not divide"):
                    operation(array, divisor, remainder="error")
            else:
                assert_same(operation(array, divisor, remainder="error"), pieces["drop"])


def test_uneven_and_short_inputs_give_expected_piece_sizes(lib):
    arange = lib.arange
    assert get_sizes(lw.chunk(arange(6), 5)) == [2, 1, 1, 1, 1]
    assert get_sizes(lw.chunk(arange(6), 5, remainder="keep")) == [2, 2, 2]
    assert get_sizes(lw.chunk(arange(6), 5, remainder="drop")) == [1] * 5
    assert (
        get_sizes(lw.chunk(arange(7), 3))
        == get_sizes(lw.split(arange(7), 3, remainder="spread"))
        == [3, 2, 2]
    )
    assert get_sizes(lw.split(arange(12), 5, remainder="spread")) == [4, 4, 4]
    assert get_sizes(lw.chunk(arange(2), 8, remainder="pad")) == [1] * 8
    assert get_sizes(lw.chunk(arange(2), 4)) == [1, 1, 0, 0]
    assert get_sizes(lw.chunk(arange(2), 4, remainder="drop")) == [0] * 4


def test_mismatched_lengths_raise(lib):
    tree = {"a": lib.arange(3), "b": lib.arange(2)}
    for operation in (
        lw.unstack,
        lw.batch_size,
        lambda t: lw.split(t, 1),
        lambda t: lw.chunk(t, 3),
    ):
        with raises_at(lw.LeafError, ("b",), "has length 2 along dim 0, but a has length 3"):
            operation(tree)


def test_unaligned_chunk_splits_each_leaf_independently(lib):
    tree = {"a": lib.arange(4, 5), "b": {"x": lib.arange(2, 3, 4)}}
    with raises_at(lw.LeafError, ("b", "x"), "aligned=False"):
        lw.chunk(tree, 2)
    pieces = lw.chunk(tree, 2, aligned=False)
    assert [(piece["a"].shape, piece["b"]["x"].shape) for piece in pieces] == [
        ((2, 5), (1, 3, 4))
    ] * 2


def test_unstack_rejects_a_tree_without_a_batch_axis(lib):
    for tree in ({}, {"a": "text"}):
        with pytest.raises(lw.LeafError, match="no arrays"):
            lw.unstack(tree)
    tree = {"x": lib.arange(2), "step": lib.array(1)}
    with raises_at(lw.LeafError, ("step",), "0-d"):
        lw.unstack(tree)
    assert lw.unstack(tree, static=lambda leaf: leaf.ndim == 0)[1]["step"] is tree["step"]
    with raises_at(IndexError, ("x",), "dim 1 is out of range"):
        lw.chunk({"x": lib.arange(2)}, 2, 1)


def test_constants_pass_through_and_columns_are_split(lib):
    tree = {"x": lib.arange(4), "name": "hi", "caption": ["a", "b", "c", "d"], "size": (3, 4)}
    assert [piece["caption"] for piece in lw.chunk(tree, 2)] == [["a", "b"], ["c", "d"]]
    assert [(row["name"], row["caption"], row["size"]) for row in lw.unstack(tree)] == [
        ("hi", letter, (3, 4)) for letter in "abcd"
    ]
    assert_same(lw.cat(lw.chunk(tree, 6)), tree)
    assert_same(lw.cat(lw.split(tree, [0, 4])), tree)
    mismatched_tree = tree | {"caption": ["a", "b"]}
    with raises_at(lw.LeafError, ("caption",), "static="):
        lw.chunk(mismatched_tree, 2)
    assert lw.chunk(mismatched_tree, 2, static=lambda leaf: isinstance(leaf, list))[1][
        "caption"
    ] == [
        "a",
        "b",
    ]


def test_nested_lists_are_split_along_any_rectangular_axis():
    assert lw.split([[1], [2, 3], []], 2) == [[[1], [2, 3]], [[]]]
    assert lw.unstack([[1, 2], [3, 4]], -1) == [[1, 3], [2, 4]]
    assert lw.chunk([[1, 2, 3]], 2, 1, remainder="pad") == [[[1, 2]], [[3, 0]]]
    with pytest.raises(lw.LeafError, match="nested lists differ in length"):
        lw.unstack([[1], [2, 3]], -1)


def test_padding_uses_the_fill_value_of_each_key(lib):
    tree = {
        "n": lib.arange(3),
        "o": np.array(list("abc"), object),
        "s": list("abc"),
        "l": [1, 2, 3],
    }
    last = lw.chunk(tree, 2, remainder="pad", fill={"n": -1, "o": 0, "s": 0, "l": 7})[1]
    expected = {"n": lib.array([2, -1]), "o": np.array(["c", None]), "s": ["c", None], "l": [3, 7]}
    assert_same(last, expected)
    assert [row["s"] for row in lw.unstack(lw.cat([last, last]))] == ["c", None] * 2
    for fill in (0.5, 2**31, "x"):
        with raises_at(lw.LeafError, ("n",)):
            lw.split({"n": tree["n"]}, 2, remainder="pad", fill=fill)


def test_split_accepts_sequences_arrays_and_trees_of_sizes(lib):
    array = lib.arange(3)
    for sizes in (
        [1, 2],
        (1, 2),
        range(1, 3),
        np.array([1, 2]),
        lib.array([1, 2]),
        [np.int8(1), 2],
    ):
        assert get_sizes(lw.split(array, sizes)) == [1, 2]
    assert get_sizes(lw.split(array, np.int64(2), np.int64(0))) == [2, 1]
    pieces = lw.split({"a": array, "b": [lib.arange(6)]}, {"a": (1, 2), "b": 3})
    assert [to_numpy(piece["b"][0]).tolist() for piece in pieces] == [[0, 1, 2], [3, 4, 5]]
    with raises_at(lw.LeafError, ("b",), "splits into 3 pieces, but a splits into 2"):
        lw.split({"a": array, "b": array}, {"a": 2, "b": 1})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: lw.split(x, 0), "positive"),
        (lambda x: lw.split(x, -1), "positive"),
        (lambda x: lw.chunk(x, 0), "positive"),
        (lambda x: lw.split(x, [5, -1]), "negative"),
        (lambda x: lw.split(x, [1, 2]), "row count 4, got a sum of 3"),
        (lambda x: lw.split(x, 2, remainder="even"), "remainder= must be"),
        (lambda x: lw.chunk(x, 10**12), "number of pieces must be at most"),
    ],
)
def test_invalid_sizes_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.arange(4))


def test_pieces_are_views():
    array = np.zeros((3, 2))
    pieces = lw.unstack(array) + lw.chunk(array, 2) + lw.split(array, 2, remainder="pad")[:1]
    assert all(np.shares_memory(piece, array) for piece in pieces)


@pytest.mark.parametrize("rows", [[0.5, None, 2.5, 3.5], [[], [], [], [7]]])
def test_columns_with_none_or_empty_items_are_split_by_row(rows):
    tree = {"x": np.arange(4), "rows": rows}
    assert [row["rows"] for row in lw.unstack(tree)] == rows
    assert lw.cat(lw.chunk(tree, 4))["rows"] == rows


def test_list_subclass_keeps_its_type_and_attributes():
    class Labels(list): ...

    labels = Labels([1, 2, 3])
    labels.kind = "class"
    for result in (lw.cat(lw.chunk(labels, 2)), lw.getitem(labels, [0, 1, 2])):
        assert (type(result), result, result.kind) == (Labels, [1, 2, 3], "class")
