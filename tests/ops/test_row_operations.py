"""Tests for the operations that select, add and split rows, with NumPy as the oracle."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import leafwise as lw
from libraries import assert_same, to_numpy
from strategies import raises_at

parametrize_forms = pytest.mark.parametrize("form", [dict, lw.Tree, "Packed"])
SHAPES = st.lists(st.integers(1, 3), min_size=1, max_size=3).map(tuple)


def make_rows(lib, ids):
    """Return a tree whose batch shape is `ids.shape`.

    The values in each leaf are derived from `ids`, so that every row can be identified.
    """
    ids = np.asarray(ids, int)
    return {
        "id": lib.array(ids),
        "obs": {"x": lib.make_strided(ids[..., None] * [0.5, -1]), "y": lib.array(ids * 2.0)},
        "name": np.strings.add("r", ids.astype(str)).tolist(),
        "run": "first",
    }


def make_row_ids(shape):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape)


def make_tree(form, lib, ids):
    tree = make_rows(lib, ids)
    return lw.pack(lw.Tree(tree), np.ndim(ids)) if form == "Packed" else form(tree)


def assert_has_rows(actual, form, lib, ids):
    assert type(actual) is (lw.Packed if form == "Packed" else form)
    assert_same(actual if form is dict else actual.to_dict(), make_rows(lib, ids))


@parametrize_forms
@settings(max_examples=15)
@given(SHAPES, st.data())
def test_repeat_matches_numpy(lib, form, shape, data):
    ids, dim = make_row_ids(shape), data.draw(st.integers(0, len(shape) - 1))
    count_lists = st.lists(st.integers(0, 3), min_size=shape[dim], max_size=shape[dim])
    counts = data.draw(st.integers(0, 3) | count_lists)
    for argument in (counts, lib.array(counts), np.array(counts, "uint8")):
        assert_has_rows(
            lw.repeat(make_tree(form, lib, ids), argument, dim), form, lib, ids.repeat(counts, dim)
        )


@parametrize_forms
@pytest.mark.parametrize("dim", [0, 1])
def test_repeat_with_a_large_count_matches_numpy(lib, form, dim):
    ids = make_row_ids((2, 3))
    assert_has_rows(
        lw.repeat(make_tree(form, lib, ids), 2100, dim), form, lib, ids.repeat(2100, dim)
    )


def test_repeat_rejects_invalid_counts(lib):
    tree = make_rows(lib, [0, 1])
    for counts, error in [
        (-1, ValueError),
        ([1, -1], ValueError),
        (1.5, TypeError),
        ({}, TypeError),
    ]:
        with pytest.raises(error, match="counts must"):
            lw.repeat(tree, counts)
    with pytest.raises(lw.LeafError, match="each of 2 rows"):
        lw.repeat(tree, [1, 1, 1])
    with pytest.raises(TypeError, match="positional"):
        lw.Tree(tree).repeat(2, 1)
    assert_same(lw.repeat(lib.arange(1, 2), 2, -1), lib.array([[0, 0, 1, 1]]))


@parametrize_forms
@settings(max_examples=15)
@given(SHAPES, st.data())
def test_take_along_matches_numpy(lib, form, shape, data):
    ids, ndim = make_row_ids(shape), data.draw(st.integers(1, len(shape)))
    dim = data.draw(st.integers(-ndim, ndim - 1))
    index_shape = [data.draw(st.sampled_from([1, length])) for length in shape[:ndim]]
    index_shape[dim] = data.draw(st.integers(1, 4))
    length = shape[:ndim][dim]
    index = np.random.default_rng(ndim).integers(-length, length, index_shape)
    expected = np.take_along_axis(
        ids, index.reshape(index_shape + [1] * (ids.ndim - ndim)), dim % ndim
    )
    for argument in (lib.array(index), index, index.tolist()):
        assert_has_rows(
            lw.take_along(make_tree(form, lib, ids), argument, dim), form, lib, expected
        )


def test_take_along_rejects_invalid_indices(lib):
    tree = {"a": lib.arange(2, 3), "b": lib.arange(2, 3, 4)}
    for index, message in [
        ([[0]] * 3, "length 3 along dim 0"),
        ([[3], [0]], "out of (range|bounds)"),
        ([0, 1], r"index\[..., None\]"),
        ([[0.0], [1.0]], "integers"),
        ([[True], [False]], "integers"),
    ]:
        with pytest.raises(IndexError, match=message):
            lw.take_along(tree, lib.array(index), 1)
    with raises_at(lw.LeafError, ("c",), "length 2 along dim 1"):
        lw.take_along(tree | {"c": lib.arange(2, 2)}, [[0], [1]], 1)


def test_gradients_propagate_to_selected_rows(autodiff):
    for operation, expected in [
        (lambda t: lw.repeat(t, [3, 0]), [[3, 3], [0, 0]]),
        (lambda t: lw.take_along(t, [[1, 1], [0, 1]], 1), [[0, 2], [1, 1]]),
        (lambda t: lw.pad_rows(t, 3)[0], [[2, 2], [1, 1]]),
        (lambda t: lw.swapaxes(t, 0, 1)["x"][0], [[1, 0], [1, 0]]),
    ]:
        (actual,) = autodiff.grad(lambda x, f=operation: lw.sum(f({"x": x})), np.ones((2, 2)))
        assert actual.tolist() == expected


@parametrize_forms
@settings(max_examples=15)
@given(SHAPES, st.data())
def test_swapaxes_and_batch_shape_match_numpy(lib, form, shape, data):
    ids, axes = make_row_ids(shape), st.integers(0, len(shape) - 1)
    a, b = data.draw(axes), data.draw(axes)
    swapped = lw.swapaxes(make_tree(form, lib, ids), a, b)
    assert_has_rows(swapped, form, lib, ids.swapaxes(a, b))
    assert lw.batch_shape(swapped) == ids.swapaxes(a, b).shape


def test_swapaxes_resolves_negative_axes_per_leaf(lib):
    tree = lw.pack({"a": lib.arange(1, 2), "b": lib.arange(1, 2, 3)})
    assert lw.map(np.shape, lw.swapaxes(tree, -1, -2).unpack()) == {"a": (2, 1), "b": (1, 3, 2)}
    large = lib.arange(300, 400)
    assert_same(lw.swapaxes(large, 0, 1), lib.array(to_numpy(large).T))
    for dims in [(0, 1), (-1, -2)]:
        with raises_at(lw.LeafError, ("name",)):
            lw.swapaxes({"a": lib.arange(2, 2), "name": ["a", "b"]}, *dims)


def test_batch_shape_is_the_common_shape_prefix(lib):
    x = lib.arange(2, 3, 4)
    for other, shape in [
        (lib.arange(2, 3, 5), (2, 3)),
        (lib.arange(3), ()),
        (lib.array(1), ()),
        (["a", "b"], (2,)),
        ([[1, 2, 3], [4]], (2,)),
        (lw.Rows([x, x]), (2,)),
        (0.5, (2, 3, 4)),
    ]:
        assert lw.batch_shape({"x": x, "other": other}) == shape
    assert lw.batch_shape({"x": x, "other": lib.arange(3)}, static="other") == (2, 3, 4)
    assert lw.batch_shape({"ids": [[1, 2, 3]] * 2}) == (2, 3)
    with pytest.raises(lw.LeafError, match="no arrays"):
        lw.batch_shape({"run": "first"})


def test_to_accepts_the_result_of_lw_device(lib):
    tree = {"s": np.array(["a"]), "n": np.float32(1), "x": lib.arange(1), "y": [lib.arange(1)]}
    device = lw.device(tree)
    assert device == (lib.xp.default_device() if lib.name == "mlx" else tree["x"].device)
    assert lw.device(lw.to(tree["y"], device=device)) == lw.device(lw.pack(tree, 0)) == device
    with pytest.raises(lw.LeafError, match="no device"):
        lw.device({"run": "first"})


@parametrize_forms
@settings(max_examples=15)
@given(st.integers(0, 7), st.integers(1, 9))
def test_pad_rows_repeats_the_first_rows(lib, form, row_count, multiple):
    padded_count = next(n for n in itertools.count(row_count) if n % multiple == 0)
    padded, valid = lw.pad_rows(make_tree(form, lib, np.arange(row_count)), multiple)
    assert_has_rows(padded, form, lib, np.resize(np.arange(row_count), padded_count))
    assert_same(valid, lib.array(np.arange(padded_count) < row_count))


@pytest.mark.parametrize("row_count", [2, 4097])
def test_pad_rows_supports_a_large_multiple(lib, row_count):
    padded, _ = lw.pad_rows(make_rows(lib, np.arange(row_count)), 4100)
    assert_has_rows(padded, dict, lib, np.resize(np.arange(row_count), 4100))


@parametrize_forms
def test_pad_rows_accepts_fill_by_key(lib, form):
    tree = make_tree(form, lib, [5, 6])
    padded, _ = lw.pad_rows(tree, 3, fill={"y": -1, "name": "<pad>"})
    assert_same(padded["id"], lib.array([5, 6, 5]))
    assert_same(padded["obs"]["y"], lib.array([10.0, 12, -1]))
    assert padded["name"] == ["r5", "r6", "<pad>"]
    zeros, _ = lw.pad_rows(tree, 4, fill=0)
    assert_same(zeros["id"], lib.array([5, 6, 0, 0]))
    assert zeros["name"] == ["r5", "r6", None, None]
    with raises_at(lw.StructureError, ("lables",)):
        lw.pad_rows(tree, 2, fill={"lables": -100})
    with raises_at(lw.LeafError, ("id",), "does not fit"):
        lw.pad_rows(tree, 3, fill={"id": 0.5})


def test_split_chunk_and_minibatches_accept_fill_by_key(lib):
    tree = {"ids": lib.arange(3), "text": {"labels": lib.arange(3)}}
    options = {"remainder": "pad", "fill": {"labels": -100}}
    expected = {"ids": lib.array([2, 0]), "text": {"labels": lib.array([2, -100])}}
    for operation in (lw.split, lw.chunk, lw.minibatches):
        assert_same(list(operation(tree, 2, **options))[1], expected)
        with raises_at(lw.StructureError, ("lables",)):
            operation(tree, 3, remainder="pad", fill={"lables": -100})


@parametrize_forms
@settings(max_examples=15)
@given(st.lists(st.booleans(), max_size=7))
def test_split_with_after_option_ends_a_piece_at_each_true_flag(lib, form, flags):
    episodes = [[]]
    for row, is_last in enumerate(flags):
        episodes[-1].append(row)
        episodes += [[]] * is_last
    episodes = [rows for rows in episodes if rows]
    mask = np.array(flags, bool)
    for after in (flags, lib.array(mask), lib.array(mask[:, None], "float32")):
        pieces = lw.split(make_tree(form, lib, np.arange(len(flags))), after=after)
        for piece, rows in zip(pieces, episodes, strict=True):
            assert_has_rows(piece, form, lib, rows)


def test_split_rejects_invalid_sizes_and_after_arguments():
    for options, error, message in [
        ({}, TypeError, "exactly one of sizes= and after="),
        ({"sizes": 1, "after": [1, 0, 0]}, TypeError, "exactly one of sizes= and after="),
        ({"after": [0, 1, 2]}, TypeError, "booleans"),
        ({"after": [1, 0, 0], "remainder": "drop"}, TypeError, "remainder"),
        ({"after": [True]}, lw.LeafError, "each of 3 rows"),
    ]:
        with pytest.raises(error, match=message):
            lw.split(np.arange(3), **options)


def compute_optimal_max_piece_weight(weights, n):
    """Return the lowest possible weight of the heaviest piece when `weights` is split `n` ways.

    The result is computed by brute force.
    """
    partitions = itertools.combinations_with_replacement(range(len(weights) + 1), n - 1)
    return min(
        max(piece.sum() for piece in np.split(weights, boundaries)) for boundaries in partitions
    )


@pytest.mark.parametrize("scale", [1, 0.1, 1 << 56])
@pytest.mark.parametrize("n", [1, 2, 3, 4])
@given(st.lists(st.sampled_from([0, 1, 2, 3, 7, 20, 21]), max_size=9))
def test_chunk_by_weight_minimizes_the_maximum_weight(n, scale, weights):
    weights = np.array(weights, int)
    pieces = lw.chunk(weights, n, weights=weights * scale)
    assert len(pieces) == n
    assert np.concatenate(pieces).tolist() == weights.tolist()
    assert max(piece.sum() for piece in pieces) == compute_optimal_max_piece_weight(weights, n)
    assert sum(len(piece) > 0 for piece in pieces) == min(n, len(weights))


@given(st.integers(0, 40), st.integers(1, 9), st.sampled_from([0, 1, 0.3]))
def test_equal_weights_give_even_chunks(row_count, n, weight):
    sizes = [
        len(piece) for piece in lw.chunk(np.arange(row_count), n, weights=[weight] * row_count)
    ]
    assert max(sizes) - min(sizes) <= 1


@parametrize_forms
def test_chunk_by_weight_splits_all_leaves_at_the_same_rows(lib, form):
    pieces = lw.chunk(make_tree(form, lib, np.arange(4)), 2, weights=lib.bfloat16([1, 1, 2, 5]))
    for piece, rows in zip(pieces, [[0, 1, 2], [3]], strict=True):
        assert_has_rows(piece, form, lib, rows)
    for invalid in ([1, -1], [1, np.nan], [np.inf, 1]):
        with pytest.raises(ValueError, match="finite"):
            lw.chunk(lib.arange(2), 2, weights=invalid)


@parametrize_forms
def test_split_and_join_accept_dim_by_key(lib, form):
    def make_batch(ids):
        ids = np.array(ids)
        hidden = lib.array(np.stack([ids, -ids]))
        return {"id": lib.array(ids), "rnn": {"h": hidden, "tag": [ids.tolist()] * 2}}

    unsplit, dim = make_batch([0, 1, 2]), {"rnn": 1}
    tree = lw.pack(unsplit, 0) if form == "Packed" else form(unsplit)
    assert lw.batch_size(tree, dim) == 3
    for pieces in (
        lw.split(tree, 2, dim),
        lw.split(tree, after=[0, 1, 0], axis=dim),
        lw.chunk(tree, 2, {"id": -1, "rnn": {"h": -1, "tag": 1}}),
        lw.chunk(tree, 2, dim, weights=[1, 1, 2]),
        lw.chunk(tree, 2, dim, aligned=False),
    ):
        assert lw.equal(pieces, [make_batch([0, 1]), make_batch([2])])
        assert lw.equal(lw.cat(pieces, dim), unsplit)
    rows = lw.unstack(tree, dim)
    assert_same(rows[2]["rnn"]["h"], lib.array([2, -2]))
    assert_same(lw.stack(rows, dim)["rnn"]["h"], unsplit["rnn"]["h"])
    with raises_at(lw.LeafError, ("rnn", "tag"), "length 2 along dim 0"):
        lw.split(tree, 2, {"h": 1})


@pytest.mark.parametrize(
    "operation",
    [
        lambda t, **options: lw.repeat(t, 2, **options),
        lambda t, **options: lw.take_along(t, [[0], [1]], 1, **options),
        lambda t, **options: lw.swapaxes(t, 0, 1, **options),
        lambda t, **options: lw.pad_rows(t, 3, **options)[0],
        lambda t, **options: lw.split(t, after=[1, 0], **options)[0],
        lambda t, **options: lw.chunk(t, 2, weights=[1, 2], **options)[0],
        lambda t, **options: lw.scale_rows(t, [1.0, 2.0], **options),
        lambda t, **options: lw.random_like(t, 0, **options),
    ],
    ids="repeat take_along swapaxes pad_rows after weights scale_rows random_like".split(),
)
def test_static_leaves_pass_through(lib, operation):
    tree = {"x": lib.arange(2, 2, dtype="float32"), "y": {"table": lib.arange(5)}}
    with raises_at(lw.LeafError, ("y", "table")):
        operation(tree)
    actual = operation(tree, static="y")
    assert actual["y"] is tree["y"]
    assert_same(actual["x"], operation(tree["x"]))
