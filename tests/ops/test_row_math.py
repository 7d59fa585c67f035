"""Tests for per-row reductions, `scale_rows`, `var` and `assert_finite`, compared with NumPy."""

from functools import partial

import array_api_strict
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import leafwise as lw
from libraries import assert_same, reference_map, to_numpy
from strategies import raises_at

REDUCTIONS = {
    "sum": (lw.sum, np.sum),
    "mean": (lw.mean, np.mean),
    "std": (lw.std, np.std),
    "var": (partial(lw.var, correction=1), partial(np.var, ddof=1)),
    "min": (lw.min, np.min),
    "max": (lw.max, np.max),
    "norm": (lw.norm, np.linalg.norm),
    "norm 1": (partial(lw.norm, ord=1), partial(np.linalg.norm, ord=1)),
    "norm inf": (partial(lw.norm, ord=np.inf), partial(np.linalg.norm, ord=np.inf)),
    "vdot": (
        lambda tree, **options: lw.vdot(tree, tree, **options),
        lambda x, axis: (x * x).sum(axis),
    ),
    "all": (lw.all, np.all),
    "any": (lw.any, np.any),
}
BATCH_SHAPES = st.lists(st.integers(1, 3), min_size=1, max_size=2).map(tuple)
FEATURE_SHAPES = st.lists(st.lists(st.integers(0, 3), max_size=2).map(tuple), max_size=4)


def create_numpy_arrays(
    batch_shape, feature_shapes, dtypes=("float32", "int16", "float32", "float16")
):
    rng = np.random.default_rng(len(feature_shapes))
    return {
        f"x{index}": rng.integers(-2, 3, (*batch_shape, *shape)).astype(dtypes[index % len(dtypes)])
        for index, shape in enumerate([(2,), *feature_shapes])
    }


def check_row_reductions(lib, numpy_arrays, batch_shape, tree):
    matrix = np.concatenate(
        [x.reshape(*batch_shape, -1) for x in numpy_arrays.values()], -1
    ).astype(float)
    for name, (reduction, oracle) in REDUCTIONS.items():
        actual = reduction(tree, batch_ndim=len(batch_shape))
        assert (lib.is_array(actual), actual.shape) == (True, batch_shape), name
        np.testing.assert_allclose(
            to_numpy(actual), oracle(matrix, axis=-1), 1e-4, 1e-5, True, name
        )


@settings(max_examples=12)
@given(BATCH_SHAPES, FEATURE_SHAPES, st.booleans(), st.booleans())
def test_row_reductions_match_numpy(lib, batch_shape, feature_shapes, is_packed, has_mixed_dtypes):
    numpy_arrays = (
        create_numpy_arrays(batch_shape, feature_shapes)
        if has_mixed_dtypes
        else create_numpy_arrays(batch_shape, feature_shapes, ["float32"])
    )
    tree = reference_map(lib.make_strided, numpy_arrays) | {"run": "first"}
    check_row_reductions(lib, numpy_arrays, batch_shape, lw.pack(tree) if is_packed else tree)


@pytest.mark.parametrize(
    ("batch_shape", "feature_shapes"),
    [((3,), [(500, 400), (5000,), (7,)]), ((1,), [(600_000,)]), ((600_000,), [()])],
)
def test_row_reductions_of_large_leaves_match_numpy(lib, batch_shape, feature_shapes):
    numpy_arrays = create_numpy_arrays(batch_shape, feature_shapes, ["float32"])
    check_row_reductions(lib, numpy_arrays, batch_shape, reference_map(lib.array, numpy_arrays))


def test_row_reductions_include_numeric_columns(lib):
    tree = {"x": lib.array([[1.0, 1], [2, 2]]), "bonus": [0.5, 0.0], "name": ["a", "b"]}
    assert to_numpy(lw.sum(tree, batch_ndim=1)).tolist() == [2.5, 4]
    assert to_numpy(lw.vdot(tree, tree, batch_ndim=1)).tolist() == [2.25, 8]
    assert to_numpy(lw.all(tree, batch_ndim=1)).tolist() == [True, False]
    objects = {"x": np.array([1, 2.5], object), "name": np.array(["a", "b"])}
    assert lw.max(objects, batch_ndim=1).tolist() == [1, 2.5]
    assert lw.norm({"x": lib.arange(0, 3, dtype="float32")}, batch_ndim=1).shape == (0,)


@pytest.mark.parametrize("name", REDUCTIONS)
def test_row_reductions_reject_leaves_without_batch_shape(lib, name):
    reduction, x = REDUCTIONS[name][0], lib.arange(2, 2, dtype="float32")
    for invalid in (lib.arange(3), lib.array(1.0), 0.5, [1.0], [[1], [2, 3]]):
        with raises_at(lw.LeafError, ("y",), "static="):
            reduction({"x": x, "y": invalid}, batch_ndim=1)
        assert_same(
            reduction({"x": x, "y": invalid}, batch_ndim=1, static="y"), reduction(x, batch_ndim=1)
        )
    with pytest.raises(lw.LeafError, match="no numbers"):
        reduction({"name": ["a", "b"]}, batch_ndim=1)


def test_var_and_keepdims_match_numpy(lib):
    numpy_array = np.arange(6.0).reshape(2, 3) ** 2
    tree = {"x": lib.array(numpy_array)}
    assert_same(
        lw.var(tree, 1, keepdims=True)["x"], lib.array(numpy_array.var(1)[:, None]), rtol=1e-6
    )
    assert_same(
        lw.var(tree, 0, correction=1)["x"], lib.array(numpy_array.var(0, ddof=1)), rtol=1e-6
    )
    assert float(lw.var([tree, 2.0])) == pytest.approx(np.var([*numpy_array.flat, 2]))
    for reduction in (lw.sum, lw.mean, lw.std, lw.min, lw.max, lw.norm):
        assert reduction(tree, axis=0, keepdims=True)["x"].shape == (1, 3)
    with pytest.raises(TypeError, match="dim or batch_ndim, not both"):
        lw.sum(tree, 0, batch_ndim=1)


@settings(max_examples=12)
@given(BATCH_SHAPES, FEATURE_SHAPES, st.booleans(), st.data())
def test_scale_rows_matches_numpy(lib, other_lib, batch_shape, feature_shapes, is_packed, data):
    numpy_arrays = create_numpy_arrays(batch_shape, feature_shapes, ["float32"])
    shape = [data.draw(st.sampled_from([1, length])) for length in batch_shape]
    weights = np.arange(np.prod(shape), dtype="float32").reshape(shape) - 0.5
    tree = reference_map(lib.array, numpy_arrays)
    expected = reference_map(lambda x: lib.array((x.T * weights.T).T), numpy_arrays)
    for weights_argument in (other_lib.array(weights), weights.tolist()):
        actual = lw.scale_rows(lw.pack(tree) if is_packed else tree, weights_argument)
        assert_same(actual.unpack() if is_packed else actual, expected)


def test_scale_rows_scales_numbers_in_columns(lib):
    tree = {
        "reward": [1.0, 2.0],
        "info": [{"score": 4, "tag": "a"}, {"score": 8, "tag": "b"}],
        "boxes": lw.Rows([lib.array([2.0]), lib.array([2.0, 4.0])]),
        "name": ("a", "b"),
    }
    assert_same(
        lw.scale_rows(tree, lib.array([2.0, 0.5])),
        {
            "reward": [2.0, 1.0],
            "info": [{"score": 8.0, "tag": "a"}, {"score": 4.0, "tag": "b"}],
            "boxes": lw.Rows([lib.array([4.0]), lib.array([1.0, 2.0])]),
            "name": ("a", "b"),
        },
    )
    assert lw.scale_rows(tree, lib.array([[2.0], [0.5]]))["reward"] == [2, 1]
    grid = lw.scale_rows({"r": [[1.0, 1.0], [2.0, 2.0]]}, lib.array([[1.0, 2.0], [3.0, 4.0]]))
    assert grid == {"r": [[1, 2], [6, 8]]}


def test_list_of_weights_promotes_like_python_numbers(lib):
    tree = {"half": lib.array([2, 4], "float16"), "ids": lib.array([2, 4])}
    assert_same(lw.scale_rows(tree, [0.5, 0.5])["half"], tree["half"] * 0.5)
    assert_same(lw.scale_rows(tree, [0.5, 0.5])["ids"], tree["ids"] * 0.5)
    with raises_at(lw.LeafError, ("half",), "values cannot be converted"):
        lw.scale_rows(tree, [1e9, 1])


def test_row_operations_support_array_api_library():
    xp = array_api_strict
    tree = {"x": xp.asarray([[3.0, 4], [0, 1]]), "lr": 0.5}
    lw.assert_finite(lw.random_like(tree, 0))
    for actual, expected in [
        (lw.scale_rows(tree["x"], [2, 1]), [[6, 8], [0, 1]]),
        (lw.norm(tree["x"], batch_ndim=1), [5, 1]),
        (lw.swapaxes(tree["x"], 0, 1), [[3, 0], [4, 1]]),
        (lw.take_along(tree["x"], [[1], [0]], 1), [[4], [0]]),
        (lw.pad_rows(tree["x"], 3)[0], [[3, 4], [0, 1], [3, 4]]),
        (lw.repeat(tree["x"], 3000), [[3, 4]] * 3000 + [[0, 1]] * 3000),
    ]:
        assert np.from_dlpack(actual).tolist() == expected


def test_scale_rows_does_not_broadcast_leaves(lib):
    weights = lib.array([1.0, 2.0])
    for invalid in (lib.arange(1, 2), lib.arange(3, 2), lib.array(1.0), 0.5, [1.0]):
        with raises_at(lw.LeafError, ("y",)):
            lw.scale_rows({"x": weights, "y": invalid}, weights)
    with pytest.raises(TypeError, match="weights must be"):
        lw.scale_rows({"x": weights}, {"x": weights})


def test_clipping_by_row_is_differentiable(autodiff):
    def compute_loss(a, b):
        norms = lw.norm({"a": a, "b": b}, batch_ndim=1)
        return lw.sum(lw.scale_rows({"a": a}, 1 / norms))

    # The partial derivatives of a / norm are b * b / norm**3 and -a * b / norm**3.
    gradient_a, gradient_b = autodiff.grad(compute_loss, [3, 0], [[4], [2]])
    np.testing.assert_allclose(gradient_a, [16 / 125, 0.5], 1e-5)
    np.testing.assert_allclose(gradient_b, [[-12 / 125], [0]], 1e-5)


@pytest.mark.parametrize("create_container", [dict, lw.Tree, partial(lw.pack, batch_ndim=0)])
def test_assert_finite_lists_each_path(lib, create_container):
    finite = {
        "huge": lib.array([3e38, 3e38]),  # The elements are finite, but their sum overflows.
        "half": lib.bfloat16([1, 2]),
        "ids": lib.arange(2),
        "name": np.array(["a"], object),
        "step": 10**400,
        "when": np.array(["NaT"], "M8[s]"),
    }
    lw.assert_finite(create_container(finite))
    non_finite = {
        "a": {"w": lib.array([[np.nan, 1], [-np.inf, np.nan]])},
        "b": lib.bfloat16([np.inf]),
        "c": [0.0, np.nan],
        "d": np.array([1.0, np.inf], object),
    }
    expected_lines = {
        "a": "a.w: 2 NaN and 1 infinite, of 4",
        "b": "b: 0 NaN and 1 infinite, of 1",
        "c": "c[1]: 1 NaN and 0 infinite, of 1",
        "d": "d: 0 NaN and 1 infinite, of 2",
    }
    for keys in ["abcd", *"abcd"]:
        tree = create_container({"ids": finite["ids"]} | {key: non_finite[key] for key in keys})
        with pytest.raises(AssertionError) as caught:
            lw.assert_finite(tree)
        assert str(caught.value).split("\n  ")[1:] == [expected_lines[key] for key in keys]
        lw.assert_finite(tree, static=list(keys))


@pytest.mark.parametrize("shape", [(2, 100_003), (2, 512, 2048)])
def test_reductions_of_long_rows_keep_precision(lib, shape):
    numpy_array = np.random.default_rng(0).normal(1e4, 1, shape).astype("float32")
    exact, tree = numpy_array.astype(float).reshape(2, -1), {"x": lib.array(numpy_array)}
    np.testing.assert_allclose(to_numpy(lw.var(tree, batch_ndim=1)), exact.var(1), 1e-2)
    norms = np.linalg.norm(exact, axis=1)
    np.testing.assert_allclose(to_numpy(lw.norm(tree, batch_ndim=1)), norms, 1e-4)
    means = lw.mean(tree, tuple(range(1, len(shape))), keepdim=True)["x"]
    assert means.shape == (2, *[1] * (len(shape) - 1))
    np.testing.assert_allclose(to_numpy(means).ravel(), exact.mean(1), 1e-5)
