"""Tests for reductions, comparisons, `lerp` and `lift`."""

import math
import operator

import numpy as np
import pytest
from hypothesis import given

import leafwise as lw
from libraries import assert_same, get_dtype_name, reference_map, to_numpy
from strategies import raises_at, specs

NUMPY_REFERENCES = {
    "sum": np.sum,
    "mean": np.mean,
    "std": np.std,
    "min": np.min,
    "max": np.max,
    "norm": np.linalg.norm,
}


@pytest.mark.parametrize("name", NUMPY_REFERENCES)
@given(spec=specs())
def test_whole_tree_reductions_match_numpy(lib, name, spec):
    rng = np.random.default_rng(0)
    host = [reference_map(lambda leaf: leaf.sample(rng), spec), rng.random(5000, "f4")]
    elements = np.concatenate([*[leaf.ravel() for leaf in lw.leaves(host)], [-2, 0.5]], dtype="f8")
    result = getattr(lw, name)(
        [reference_map(lib.make_strided, host), -2, 0.5, "text", np.array(["a"])]
    )
    assert lib.is_array(result)
    assert float(result) == pytest.approx(NUMPY_REFERENCES[name](elements), 1e-5)


@pytest.mark.parametrize("name", NUMPY_REFERENCES)
@pytest.mark.parametrize(("dim", "keepdim"), [(0, False), (-1, True), ((0, -1), False)])
def test_reductions_along_dim_match_numpy(lib, name, dim, keepdim):
    host = {"i": np.arange(6, dtype="u1").reshape(2, 3) * 50, "h": np.full((2, 1, 2), 300, "f2")}
    result = getattr(lw, name)(
        reference_map(lib.make_strided, host) | {"s": "text"}, dim, keepdim=keepdim
    )
    assert (result["s"], get_dtype_name(result["h"])) == ("text", "float16")
    for key, leaf in host.items():
        expected = NUMPY_REFERENCES[name](leaf.astype(float), axis=dim, keepdims=keepdim)
        np.testing.assert_allclose(to_numpy(result[key]), expected, 1e-3, strict=False)
        assert result[key].shape == expected.shape
    with raises_at(IndexError, ("i",)):
        getattr(lw, name)(reference_map(lib.array, host), 2)


def test_half_precision_does_not_overflow(lib):
    tree = [lib.array(np.full(size, 300), "float16") for size in (100, 300, 9600)]
    assert [float(reduce(tree)) for reduce in (lw.sum, lw.mean, lw.norm, lw.std)] == pytest.approx(
        [3e6, 300, 30000, 0], 1e-4
    )
    assert float(lw.vdot(tree, tree)) == pytest.approx(9e8, 1e-4)


def test_reductions_combine_leaves_of_several_libraries(lib, other_lib):
    tree = [lib.array([1.0, 2.0]), other_lib.array([6])]
    assert [float(reduce(tree)) for reduce in (lw.sum, lw.mean, lw.min, lw.max)] == [9, 3, 1, 6]
    assert float(lw.std(tree, correction=1)) == pytest.approx(math.sqrt(7))


def test_reductions_handle_nan_complex_empty_and_masked_leaves(lib):
    assert [float(lw.norm([lib.array([3.0]), -4], ord=p)) for p in (1, 2, math.inf)] == [7, 5, 4]
    assert math.isnan(lw.max([lib.array([1]), lib.array([math.nan]), 5]))
    assert float(lw.norm(lib.array([3j, 4], "complex64"))) == 5
    assert lw.vdot([lib.array([1j], "complex64")], [lib.array([2.0])]).item() == -2j
    assert lib.is_array(lw.sum([lib.arange(0)]))
    assert lw.sum({}) == lw.norm([lib.arange(0)]) == 0
    for function in (lw.mean, lw.min, lw.std):
        with pytest.raises(lw.LeafError, match="too few"):
            function([lib.arange(0)])
    with raises_at(lw.LeafError, (0,), "expected shape"):
        lw.vdot([lib.arange(2, 3)], [lib.arange(3, 2)])
    assert lw.mean([np.ma.array([1, 9], mask=[0, 1]), 3]) == 2


def test_size_counts_elements_and_nbytes_counts_bytes(lib):
    tree = [lib.arange(2, 3), lib.array(1, "float16"), "text"]
    assert (lw.size(tree), lw.nbytes(tree)) == (7, 26)


def test_equal_and_allclose_detect_differences(lib, other_lib):
    def make_tree(library, x=1.0, shape=(2,), name="a"):
        return {"x": library.array(np.full(shape, x)), "n": library.arange(3), "s": name, "k": 1}

    assert lw.equal(make_tree(lib), dict(reversed(make_tree(other_lib).items())))
    for changes in (
        {"x": 1.000001},
        {"shape": (1, 2)},
        {"name": "b"},
        {"name": ["a"]},
        {"name": 1},
    ):
        assert not lw.equal(make_tree(lib), make_tree(other_lib, **changes))
        assert lw.allclose(make_tree(lib), make_tree(other_lib, **changes)) == ("x" in changes)
    nans = make_tree(lib, math.nan), make_tree(other_lib, math.nan)
    assert (lw.equal(*nans), lw.equal(*nans, equal_nan=True)) == (False, True)
    large = np.zeros(600_000)
    assert lw.equal(lib.array(large), lib.array(large))
    assert not lw.allclose(lib.array(large), lib.array(np.append(large[1:], 1)))


def test_assert_close_lists_each_difference(lib):
    actual = {"a": lib.array([1.0, 4.0]), "b": [lib.arange(2), "x"], "ok": lib.arange(2)}
    lw.assert_close(actual, actual)
    with pytest.raises(AssertionError) as caught:
        lw.assert_close(actual, actual | {"a": lib.array([1.0, 2.0]), "b": [lib.arange(3), "y"]})
    assert str(caught.value).splitlines()[1:] == [
        "  a: 1 of 2 elements differ, by up to 2 (relative 1)",
        "  b[0]: expected shape (3,), got (2,)",
        "  b[1]: expected 'y', got 'x'",
    ]
    with pytest.raises(AssertionError, match="missing keys 'b', 'ok'"):
        lw.assert_close(actual, {"a": 1})


@pytest.mark.parametrize("weight", [0, 0.25, 0.75, 1, np.float32(0.5)])
def test_lerp_inplace_interpolates_float_leaves(lib, weight):
    tied = lib.array([0.0, 8.0])
    tree = {"a": tied, "b": tied, "h": lib.array(0, "float16"), "n": lib.array([1]), "s": "x"}
    ends = lib.array([4.0, 4.0])
    other = {"a": ends, "b": ends, "h": lib.array(4.0), "n": lib.array([7]), "s": "y"}
    assert lw.lerp_inplace(tree, other, weight) is tree
    interpolated = lib.array([4.0 * weight, 8 - 4.0 * weight], "float32")
    half = lib.array(4.0 * weight, "float16")
    assert_same(
        tree, {"a": interpolated, "b": interpolated, "h": half, "n": lib.array([7]), "s": "x"}
    )
    assert (tree["a"] is tied) == (lib.name != "jax")


def test_lerp_weight_may_be_an_array(lib):
    rng = np.random.default_rng(0)
    start, end = ([lib.array(rng.random(50)) for _ in range(3)] for _ in range(2))
    expected = lw.lerp_inplace(lw.copy(start), end, 0.1)
    assert_same(lw.lerp_inplace(lw.copy(start), end, lib.array(0.1)), expected, rtol=1e-6)


def test_failed_lerp_changes_nothing(lib):
    tree = [lib.array([0.0]), lib.array([0.0])]
    with raises_at(lw.LeafError, (1,), "expected shape"):
        lw.lerp_inplace(tree, [lib.array([1.0]), lib.array([1.0, 2.0])], 0.5)
    assert not lw.any(tree)


def test_lift_maps_over_tree_arguments():
    clip = lw.lift(np.clip)
    tree = {"a": np.arange(4), "b": [np.arange(4), None]}
    expected = {"a": np.array([1, 1, 2, 2]), "b": [np.array([1, 1, 2, 3]), None]}
    assert_same(clip(tree, 1, a_max={"a": 2, "b": 3}), expected)
    assert clip(5, 1, 2) == 2
    assert lw.lift(operator.add)(1, {"a": 2}) == {"a": 3}
    assert lw.lift(np.zeros)({"a": (3, 4), "b": ()})["a"].shape == (3, 4)
    assert lw.lift(np.reshape)({"a": np.arange(4)}, (2, 2))["a"].shape == (2, 2)


def test_max_of_mixed_dtypes_does_not_overflow(lib):
    assert float(lw.max([lib.array([70001]), lib.array([1], "float16")])) == 70001
    if lib.name != "torch":  # torch does not implement max for uint32.
        assert float(lw.max([lib.array([2**32 - 1], "uint32"), lib.array([-3])])) > 4e9


@pytest.mark.parametrize("shape", [(1_100_000,), (1, 2, 1_100_000), (1500, 900)])
def test_reductions_of_large_leaves_match_numpy(lib, shape):
    host = np.random.default_rng(0).random(shape, "float32")
    tree, exact = [lib.array(host), lib.array([2.0])], np.append(host.astype(float), 2)
    for name in ("sum", "mean", "std", "min", "max"):
        assert float(getattr(lw, name)(tree)) == pytest.approx(getattr(np, name)(exact), 1e-5)
    assert float(lw.vdot(tree, tree)) == pytest.approx(exact @ exact, 1e-4)
    host.flat[-1] += 1
    assert not lw.allclose(tree, [lib.array(host), tree[1]])


def test_options_may_be_numpy_scalars(lib):
    tree = [lib.array([1.0, 2.0]), lib.array([4.0])]
    assert_same(lw.norm(tree, ord=np.float64(3)), lw.norm(tree, ord=3.0))
    assert_same(lw.std(tree, correction=np.int64(1)), lw.std(tree, correction=1))


@pytest.mark.parametrize("shape", [(3, 400_001), (400_001, 3), (110, 100, 105), (20, 3, 5)])
@pytest.mark.parametrize("dim", [0, -1, (0, 1)])
def test_reductions_along_dim_match_numpy_on_small_and_large_leaves(lib, shape, dim):
    host = np.random.default_rng(0).normal(3, 1, shape).astype("f4")
    array, as_float64 = lib.make_strided(host), host.astype("f8")
    for keepdim in (False, True):
        for actual, expected in (
            (lw.mean(array, dim, keepdim=keepdim), as_float64.mean(dim, keepdims=keepdim)),
            (lw.std(array, dim, keepdim=keepdim), as_float64.std(dim, keepdims=keepdim)),
            (
                lw.norm(array, dim=dim, keepdim=keepdim),
                (as_float64**2).sum(dim, keepdims=keepdim) ** 0.5,
            ),
            (
                lw.norm(array, dim=dim, keepdim=keepdim, ord=np.inf),
                abs(as_float64).max(dim, keepdims=keepdim),
            ),
        ):
            assert_same(actual, lib.array(expected), rtol=2e-3)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("dim", [0, 1, (0, 1), (2, 0), -2])
def test_sum_of_short_rows_matches_numpy(dtype, dim):
    host = np.random.default_rng(0).normal(3, 1, (30, 20, 4, 3)).astype(dtype)
    for keepdim in (False, True):
        assert_same(lw.sum(host, dim, keepdim=keepdim), host.sum(dim, keepdims=keepdim), rtol=1e-6)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    ("rtol", "atol"), [(1e-5, 1e-8), (1e-3, 0), (0, 0.1), (0, 1e-44), (1e-44, 0), (3.0, 1e35)]
)
def test_allclose_is_exact_at_the_tolerance_boundary(dtype, rtol, atol):
    rng = np.random.default_rng(0)
    rights = (rng.normal(size=60) * 10.0 ** rng.integers(-45, 38, 60)).astype(dtype)
    for right in [*rights, *np.array([0, np.inf, np.nan, 3e38], dtype)]:
        with np.errstate(all="ignore"):
            boundary = np.array(float(right) - atol - rtol * abs(float(right))).astype(dtype)
        for left in (boundary, *np.nextafter(boundary, np.array([-np.inf, np.inf], dtype)), -right):
            expected = np.isclose(float(left), float(right), rtol, atol)
            assert lw.allclose(np.array(left), np.array(right), rtol, atol) == expected


def test_sum_of_short_rows_warns_on_overflow():
    with pytest.warns(RuntimeWarning, match="overflow"):
        lw.sum(np.full((1000, 2), 3e38, "f4"), 0)


def test_numeric_columns_are_reduced_along_rows(lib):
    tree = {"obs": lib.array([1.0, 2.0]), "r": [1.0, 3.0], "ids": [[1, 2], [3, 4]], "s": ["a", "b"]}
    expected = {"obs": lib.array(3.0)[()], "r": 4.0, "ids": [4, 6], "s": ["a", "b"]}
    assert_same(lw.sum(tree, 0), expected)
    with raises_at(lw.LeafError, ("ids",)):
        lw.sum({"ids": [[1], [2, 3]]}, 0)


def test_min_and_max_of_signed_and_unsigned_leaves_are_exact(lib):
    if lib.name == "torch":  # uint8 is the only unsigned dtype that torch's min and max support.
        tree = [lib.array([-3, 100], "int8"), lib.array([255], "uint8")]
    else:
        bits = 64 if lib.name == "numpy" else 32
        max_signed = 2 ** (bits - 1) - 1
        tree = [
            lib.array([-max_signed, max_signed], f"int{bits}"),
            lib.array([2 * max_signed + 1], f"uint{bits}"),
        ]
    values = [number for leaf in tree for number in leaf.tolist()]
    assert (lw.min(tree).item(), lw.max(tree).item()) == (min(values), max(values))
    assert lw.max([tree[0], tree[1][:1] // tree[1]]).item() == values[1]


def test_structured_arrays_are_compared_by_field():
    records = np.zeros(3, [("id", "i4"), ("position", "f4", 2)])
    other = records.copy()
    assert lw.equal(records, other)
    other["position"][1, 1] = 1
    assert not lw.equal(records, other)
    assert not lw.equal(records, np.zeros(3, [("key", "i4"), ("position", "f4", 2)]))
