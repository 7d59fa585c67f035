"""Tests of `collate` in a DataLoader, and of `Packed` and `minibatches` with torch and JAX."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import leafwise as lw
from libraries import assert_same

pytestmark = [
    pytest.mark.needs("torch", "jax"),
    # Once JAX is imported, it warns about `fork`. Ignore the warning: the workers do not use JAX.
    pytest.mark.filterwarnings("ignore:os.fork:RuntimeWarning"),
    pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning"),
]


def create_samples():
    return [
        {
            "image": np.full((2, 2), index, "u1"),
            "x": torch.full((2,), index),
            "y": index,
            "ids": [index] * (index + 1),
            "s": str(index),
        }
        for index in range(4)
    ]


def test_collate_matches_default_collate():
    dense_samples = [lw.exclude(sample, "ids", "s") for sample in create_samples()]
    assert_same(lw.collate(dense_samples), default_collate(dense_samples))


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_collate_in_worker_matches_main_process(context):
    collate = partial(lw.collate, pad={"ids": 0})
    loader = DataLoader(
        create_samples(), 2, collate_fn=collate, num_workers=1, multiprocessing_context=context
    )
    assert_same(list(loader), [collate(create_samples()[:2]), collate(create_samples()[2:])])


@pytest.mark.parametrize("collate", [None, lw.collate])
def test_loader_preserves_packed_and_tree_types(collate):
    tree = lw.Tree(a={"x": torch.arange(8.0).reshape(4, 2)}, b=torch.arange(4))
    for dataset in (lw.pack(tree), tree.unstack()):
        batches = list(DataLoader(dataset, 3, collate_fn=collate, num_workers=1))
        assert type(batches[0]) is type(dataset[0])
        assert lw.equal(lw.cat(batches), tree)


def test_pickled_packed_row_excludes_other_rows():
    assert len(pickle.dumps(lw.pack({"a": torch.zeros(10_000, 8)})[5])) < 2000


def test_jax_transforms_accept_a_packed_tree():
    packed = lw.pack({"a": jnp.ones((3, 2)), "b": jnp.arange(3.0), "name": lw.Static("run")})
    traces = []
    double = jax.jit(lambda p: traces.append(1) or p * 2)
    assert lw.equal(double(packed), double(lw.pack(packed.unpack())))
    assert (len(traces), double(packed)["name"]) == (1, lw.Static("run"))
    assert jax.vmap(lambda row: row["a"].sum() + row["b"])(packed).tolist() == [2, 3, 4]
    assert jax.grad(lambda p: (p["b"] ** 2).sum())(packed)["b"].tolist() == [0, 2, 4]


def test_gradients_flow_through_pack_and_ravel(autodiff):
    def compute_loss(a, b):
        vector, unravel = lw.ravel((lw.pack({"a": a, "b": b}) * 3)[1:])
        return lw.sum(unravel(vector * vector))

    grads = autodiff.grad(compute_loss, [1, 1], [[1, 1], [2, 3]])
    assert [grad.tolist() for grad in grads] == [[0, 18], [[0, 0], [36, 54]]]


def test_minibatches_have_separate_autograd_graphs():
    weights = torch.ones(4, requires_grad=True)
    for batch in lw.minibatches(weights, 2, shuffle=0):
        (batch * batch).sum().backward()
    assert weights.grad.tolist() == [2] * 4


def test_to_applies_jax_shardings():
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("rows",))
    row_sharding, replicated = (
        jax.NamedSharding(mesh, spec)
        for spec in (jax.sharding.PartitionSpec("rows"), jax.sharding.PartitionSpec())
    )
    tree = {"x": np.arange(8), "w": jnp.ones(3), "s": "text"}
    moved = lw.to(tree, library="jax", device={"x": row_sharding, "w": replicated, "s": None})
    assert (moved["x"].sharding, moved["w"].sharding) == (row_sharding, replicated)
    assert lw.equal(moved, tree)
    assert (
        lw.to(lw.pack({"x": tree["x"]}), library="jax", device=row_sharding).buffers[0].sharding
        == row_sharding
    )
    with pytest.raises(lw.LeafError) as caught:
        lw.to(tree, library="jax", device=row_sharding)
    assert caught.value.path == ("w",)


def test_gradients_propagate_through_a_write_to_a_packed_tree():
    packed, weight = (
        lw.pack({"a": torch.zeros(2), "b": torch.zeros(2)}),
        torch.ones((), requires_grad=True),
    )
    packed[0] = {"a": weight * 2, "b": weight * 3}
    packed.sum().backward()
    assert weight.grad == 5


def test_collate_returns_float32_for_numpy_scalars_among_numbers():
    assert lw.collate([np.float32(1), 0, 0.5]).dtype == torch.float32


def test_shuffled_minibatches_can_be_changed_in_place_under_autograd():
    weight = torch.ones(2, requires_grad=True)
    batches = lw.minibatches({"x": torch.arange(6.0)}, 2, shuffle=0)
    sum(batch["x"].div_(5).mul_(weight).sum() for batch in batches).backward()
    assert weight.grad.sum().item() == pytest.approx(3)


def test_setitem_on_a_packed_tree_works_in_jax_scan():
    packed = lw.pack({"a": np.ones((3, 2)), "b": np.ones(3, "f4")}).to("jax")
    write = lambda carry, row: (lw.setitem(carry, row, {"a": 0.0, "b": row}), None)
    assert jax.lax.scan(write, packed, jnp.arange(3))[0]["b"].tolist() == [0, 1, 2]


def test_ravel_keeps_precision_of_weakly_typed_leaves():
    vector, unravel = lw.ravel({"w": jnp.ones(2, jnp.float16), "scale": jnp.array(65536.0)})
    assert unravel(vector)["scale"] == 65536
