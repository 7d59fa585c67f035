"""Tests the leaf roles of third-party objects, and the attributes of third-party containers."""

import jax
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy import stats

import leafwise as lw
from strategies import raises_at

pytestmark = pytest.mark.needs("torch", "jax", "flax")


def test_stack_rejects_scipy_results_with_different_attributes():
    results = [stats.ttest_1samp(np.arange(count), 0.0) for count in (3, 5)]
    with pytest.raises(lw.StructureError, match=r"attribute '\w+' of this TtestResult differs"):
        lw.stack(results)
    stacked = lw.stack([result._asdict() for result in results])
    assert stacked["df"].tolist() == [2, 4]


def test_torch_generator_passes_through():
    tree = {"x": torch.arange(3), "generator": torch.Generator()}
    for result in (lw.getitem(tree, [1]), lw.copy(tree), lw.to(tree, library="numpy")):
        assert result["generator"] is tree["generator"]
    assert lw.nbytes(tree) == 24


def test_list_of_images_is_a_column_but_a_list_of_modules_or_frames_is_not():
    images = [Image.fromarray(np.full((2, 2), value, np.uint8)) for value in range(2)]
    assert lw.getitem({"ids": np.arange(2), "x": images}, [1])["x"][0] is images[1]
    for item in (torch.nn.Linear(2, 2), pd.DataFrame({"a": [1, 2]})):
        with raises_at(lw.LeafError, ("x",), "hold arrays"):
            lw.getitem({"ids": np.arange(2), "x": [item, item]}, [1])


@pytest.mark.needs(jax="<0.12.2")  # flax.nnx fails to import with newer JAX.
@pytest.mark.parametrize(("library", "cls"), [("numpy", np.ndarray), ("torch", torch.Tensor)])
def test_to_does_not_convert_nnx_rng_state(library, cls):
    from flax import nnx

    class DropoutModel(nnx.Module):
        def __init__(self, rngs):
            self.linear = nnx.Linear(2, 8, rngs=rngs)
            self.dropout = nnx.Dropout(0.5, rngs=rngs)

    model = DropoutModel(nnx.Rngs(0))
    converted = lw.to(model, library=library)
    assert isinstance(converted.linear.kernel[...], cls)
    assert [isinstance(leaf, jax.Array) for leaf in lw.arrays(converted.dropout)] == [True, True]
    restored, ones = lw.to(converted, library="jax"), jax.numpy.ones(8)
    assert restored.dropout(ones).tolist() == model.dropout(ones).tolist()


class Params:
    def __init__(self, tree):
        self.tree = tree


jax.tree_util.register_pytree_node(
    Params,
    lambda params: jax.tree.flatten(params.tree),
    lambda treedef, leaves: Params(jax.tree.unflatten(treedef, leaves)),
)


def test_transpose_supports_a_class_that_flattens_its_content():
    template, pair = Params({"a": 0, "b": 0}), [0, 0]
    tree = Params({"a": [1, 2], "b": [3, 4]})
    expected = jax.tree.transpose(jax.tree.structure(template), jax.tree.structure(pair), tree)
    actual = lw.transpose(lw.structure(template), lw.structure(pair), tree)
    assert [params.tree for params in actual] == [params.tree for params in expected]
    assert lw.transpose(lw.structure(pair), None, actual).tree == tree.tree
    for mismatched in (
        {"a": [1], "b": [2, 3, 4]},
        {"a": [1, 2], "c": [3, 4]},
        {"a": [1], "b": [2]},
    ):
        with pytest.raises(lw.StructureError):
            lw.transpose(lw.structure(template), lw.structure(pair), Params(mismatched))


@pytest.mark.parametrize("result", [None, (None, None), (np.ones(2), None)], ids=repr)
def test_invalid_flatten_function_registered_with_jax_raises(result):
    class Box: ...

    jax.tree_util.register_pytree_node(Box, lambda box: result, print)
    with raises_at(lw.StructureError, ("k",), "flatten function of Box must return"):
        lw.leaves({"k": Box()})
