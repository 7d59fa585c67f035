"""Tests for `random_like`, and for `minibatches` with the generator of each library."""

import importlib

import numpy as np
import pytest

import leafwise as lw
from libraries import assert_same, get_dtype_name, to_numpy
from strategies import raises_at

# For each distribution: its mean, its variance, and a predicate for its support.
KINDS = {
    "normal": (0, 1, np.isfinite),
    "uniform": (0.5, 1 / 12, lambda x: (x >= 0) & (x < 1)),
    "rademacher": (0, 1, lambda x: abs(x) == 1),
}


def create_generator(lib, seed):
    if lib.name == "numpy":
        return np.random.default_rng(seed)
    if lib.name == "torch":
        return lib.xp.Generator().manual_seed(seed)
    return (importlib.import_module("jax") if lib.name == "jax" else lib.xp).random.key(seed)


@pytest.mark.parametrize("kind", KINDS)
def test_random_like_draws_independent_values_per_leaf(lib, other_lib, kind):
    zeros = np.zeros((100, 100))
    tree = {"a": lib.array(zeros), "b": lib.array(zeros), "c": lib.bfloat16(zeros)}
    tree |= {"d": lib.array(zeros, "float16"), "e": other_lib.array(zeros)}
    drawn = lw.random_like(tree, create_generator(other_lib, 0), kind)
    mean, variance, is_in_support = KINDS[kind]
    for key, leaf in drawn.items():
        assert (type(leaf), get_dtype_name(leaf)) == (type(tree[key]), get_dtype_name(tree[key]))
        host = to_numpy(leaf).astype(float)
        assert host.shape == zeros.shape
        assert is_in_support(host).all()
        assert (host.mean(), host.var()) == pytest.approx((mean, variance), abs=0.06)
    correlations = np.corrcoef([to_numpy(leaf).ravel() for leaf in drawn.values()])
    assert abs(correlations - np.eye(len(tree))).max() < 0.05
    assert_same(lw.random_like(tree, create_generator(other_lib, 0), kind), drawn)
    assert not lw.any(
        lw.Tree(lw.random_like(tree, create_generator(other_lib, 1))) == drawn, static=["c", "d"]
    )


def test_random_like_depends_on_the_seed_but_not_the_container(lib):
    host = np.zeros((2, 3))
    tree = {"a": lib.array(host), "b": lib.array(0.0), "lr": 0.1, "name": "n"}
    drawn = lw.random_like(tree, 3)
    assert (type(drawn["lr"]), drawn["name"]) == (float, "n")
    assert drawn["lr"] != 0.1
    reordered = dict(reversed(tree.items())) | {"a": lib.make_strided(host)}
    for other in (reordered, lw.Tree(tree), lw.pack(tree, 0)):
        assert lw.equal(lw.random_like(other, np.int64(3)), drawn)
    assert not lw.equal(lw.random_like(tree, 4), drawn)


def test_complex_normal_samples_have_unit_variance(lib):
    if lib.name != "mlx":
        host = to_numpy(lw.random_like(lib.array(np.zeros(10_000), "complex64"), 0))
        assert host.dtype == "complex64"
        assert (host.real.var(), host.imag.var()) == pytest.approx((0.5, 0.5), abs=0.05)
    with raises_at(lw.LeafError, (), "cannot draw uniform values of dtype complex64"):
        lw.random_like(lib.array([1], "complex64"), 0, "uniform")


def test_random_like_rejects_invalid_leaves_and_arguments(lib):
    for leaf in (lib.arange(2), lib.array([True]), 7):
        with raises_at(lw.LeafError, ("step",), "static="):
            lw.random_like({"w": lib.array([0.0]), "step": leaf}, 0)
    with pytest.raises(ValueError, match="kind= must be"):
        lw.random_like(lib.array([0.0]), 0, "gauss")
    with pytest.raises(TypeError, match="expected a seed"):
        lw.random_like(lib.array([0.0]), None)


def test_rng_true_uses_the_global_numpy_state(lib):
    def draw_values():
        (batch,) = lw.minibatches(lib.arange(20), 20, shuffle=True)
        return to_numpy(batch).tolist(), to_numpy(lw.random_like(lib.array(0.0), True)).item()

    np.random.seed(0)
    first, second = draw_values(), draw_values()
    np.random.seed(0)
    assert draw_values() == first
    assert first[0] != second[0]
    assert first[1] != second[1]


def draw_native_permutation(lib, seed, length):
    rng = create_generator(lib, seed)
    if lib.name == "numpy":
        return rng.permutation(length)
    if lib.name == "torch":
        return lib.xp.randperm(length, generator=rng)
    if lib.name == "jax":
        return importlib.import_module("jax").random.permutation(rng, length)
    return lib.xp.random.permutation(length, key=rng)


def test_minibatches_accepts_a_generator_of_any_library(lib, other_lib):
    tree = {"id": lib.arange(20), "name": [str(n) for n in range(20)]}
    batches = lw.minibatches(tree, 8, shuffle=create_generator(other_lib, 5))
    epochs = [lw.cat(batches) for _ in range(3)]
    orders = [to_numpy(epoch["id"]).tolist() for epoch in epochs]
    assert orders[0] == to_numpy(draw_native_permutation(other_lib, 5, 20)).tolist()
    assert len(set(map(tuple, orders))) == 3
    for epoch, order in zip(epochs, orders, strict=True):
        assert sorted(order) == list(range(20))
        assert epoch["name"] == [str(n) for n in order]
