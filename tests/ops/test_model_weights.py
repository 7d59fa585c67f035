"""Tests that reductions, `ravel` and `random_like` use only the weights of a model."""

import equinox as eqx
import jax
import numpy as np
import pytest

import leafwise as lw

pytestmark = pytest.mark.needs("jax", "equinox")


def make_equinox_model():
    model = eqx.nn.Sequential([eqx.nn.Linear(2, 3, key=jax.random.key(0)), eqx.nn.Dropout(0.5)])
    return model, jax.tree.leaves(eqx.filter(model, eqx.is_array))


def make_nnx_model():
    from flax import nnx

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(2, 3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    model(np.ones(2, "float32"))  # Make the RNG count nonzero.
    return model, jax.tree.leaves(nnx.state(model, nnx.Param))


NNX = pytest.mark.needs(jax="<0.12.2")  # flax.nnx fails to import with newer JAX.
MODELS = [make_equinox_model, pytest.param(make_nnx_model, marks=NNX)]


@pytest.mark.parametrize("make_model", MODELS)
@pytest.mark.parametrize("is_packed", [False, True])
def test_reductions_count_only_weights(make_model, is_packed):
    model, weights = make_model()
    tree = lw.pack({"model": model}, 0) if is_packed else lw.Tree(model=model)
    vector = np.concatenate([np.ravel(weight) for weight in weights])
    assert lw.size(tree) == len(vector) == 9
    np.testing.assert_array_equal(lw.ravel(tree)[0], vector)
    for name in ("sum", "mean", "std", "var", "min", "max"):
        assert getattr(lw, name)(tree) == pytest.approx(getattr(vector, name)(), 1e-5)
    assert lw.norm(tree) == pytest.approx(np.linalg.norm(vector), 1e-5)
    assert lw.vdot(tree, tree) == pytest.approx(vector @ vector, 1e-5)
    assert lw.sum(lw.sum(tree, 0)) == pytest.approx(vector.sum(), 1e-5)
    assert np.median(tree) == pytest.approx(np.median(vector))


@pytest.mark.parametrize("make_model", MODELS)
def test_unravel_and_random_like_keep_hyperparameters(make_model):
    model, _ = make_model()
    vector, unravel = lw.ravel(model)
    for result in (unravel(vector * 2), lw.random_like(model, jax.random.key(1))):
        assert lw.equal(result.layers[1], model.layers[1])
        assert not lw.allclose(result.layers[0], model.layers[0])


def test_vdot_accepts_model_and_gradients():
    model, weights = make_equinox_model()
    gradients = eqx.filter_grad(lambda model: lw.sum(model))(model)
    assert lw.vdot(model, gradients) == pytest.approx(float(sum(map(np.sum, weights))), 1e-5)
    assert lw.size({"model": model, "step": 3}) == 10


@pytest.mark.parametrize("make_model", MODELS)
def test_adding_noise_changes_only_weights(make_model):
    model, _ = make_model()
    tree = lw.Tree(model=model)
    noise = lw.random_like(tree, jax.random.key(1))
    expected = lw.ravel(tree)[0] + lw.ravel(noise)[0]
    dropout, total = lw.copy(model.layers[1]), tree + noise
    tree += noise
    for result in (total, tree):
        np.testing.assert_array_equal(lw.ravel(result)[0], expected)
        assert lw.equal(result.model.layers[1], dropout)
