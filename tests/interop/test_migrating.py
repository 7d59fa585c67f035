"""Checks each table row of docs/migrating.md against the library that the row names.

verl has too many dependencies to install, so its rows are checked against explicit expected values.
"""

import dataclasses
import operator
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import mlx.core as mx
import mlx.utils
import numpy as np
import optax
import pytest
import tensordict
import torch
from jax.flatten_util import ravel_pytree
from optax import tree_utils as otu
from tensordict import TensorDict
from torch.utils.data import DataLoader, default_collate

import leafwise as lw
from libraries import assert_same

pytestmark = pytest.mark.needs("torch", "jax", "mlx", "tensordict", "optax")

COVERED_ROWS = []


def mark_covered_rows(*first_cells):
    """Return a decorator that records which table rows of docs/migrating.md a test covers.

    Each item of `first_cells` is the first code span of one row.
    """
    COVERED_ROWS.extend(first_cells)
    return lambda test: test


def test_every_migration_table_row_has_a_test():
    page = (Path(__file__).parents[2] / "docs" / "migrating.md").read_text()
    assert sorted(re.findall(r"^\| `(.+?)`", page, re.MULTILINE)) == sorted(COVERED_ROWS)


def assert_same_leaves(actual, expected):
    assert_same(jax.tree.leaves(actual), jax.tree.leaves(expected), rtol=1e-6)


A = {"w": jnp.array([[1.0, -2], [3, 4]]), "b": [jnp.array([0.5, 6])]}
B = jax.tree.map(jnp.cos, A)


@mark_covered_rows("map", "transpose(outer, inner, tree)")
def test_traversal_functions_match_jax():
    assert_same_leaves(lw.map(jnp.add, A, B), jax.tree.map(jnp.add, A, B))
    assert_same([lw.flatten(A)[0], lw.leaves(A)], [jax.tree.leaves(A)] * 2)
    assert_same(lw.reduce(operator.add, A), jax.tree.reduce(operator.add, A))
    assert (list(lw.map(abs, A)), list(jax.tree.map(abs, A))) == (["w", "b"], ["b", "w"])
    assert lw.leaves(dataclasses.make_dataclass("Step", ["reward"])(1)) == [1]
    assert lw.map_with_path(lambda path, _: [path], A) == {"w": [("w",)], "b": [[("b", 0)]]}
    pairs = [{"a": 1, "b": 2}, {"a": 3, "b": 4}]
    actual, expected = [
        module.transpose(module.structure([0, 0]), module.structure(pairs[0]), pairs)
        for module in (lw, jax.tree)
    ]
    assert actual == expected


@mark_covered_rows(
    "all(tree)", "map(lambda *xs: jnp.stack(xs), *trees)", "flatten_util.ravel_pytree"
)
def test_all_stack_and_ravel_match_jax():
    for flags in ([True, {"a": True}], [True, {"a": False}]):
        assert lw.all(flags) == jax.tree.all(flags)
    assert not lw.all({"a": jnp.array([True, False])})
    assert_same_leaves(lw.stack([A, B]), jax.tree.map(lambda *xs: jnp.stack(xs), A, B))
    (actual, unravel), (expected, jax_unravel) = lw.ravel(A), ravel_pytree(A)
    assert_same_leaves([actual, unravel(actual * 2)], [expected, jax_unravel(expected * 2)])


@mark_covered_rows("tree_util.register_pytree_node")
def test_register_applies_to_jax_and_torch():
    class Box:
        def __init__(self, item):
            self.item = item

    lw.register(Box, lambda box: ([box.item], None), lambda _, children: Box(*children))
    assert jax.tree.map(abs, Box(-1)).item == lw.map(abs, Box(-1)).item == 1
    assert torch.vmap(lambda box: box.item * 2)(Box(torch.ones(1))) == 2


@mark_covered_rows("tree_add", "tree_update_moment(g, m, decay, 1)", "tree_allclose")
def test_arithmetic_matches_optax():
    a, b = lw.Tree(A), lw.Tree(B)
    for actual, expected in [
        (a + b, otu.tree_add(A, B)),
        (a - b, otu.tree_sub(A, B)),
        (a * b, otu.tree_mul(A, B)),
        (a / b, otu.tree_div(A, B)),
        (3 * a, otu.tree_scale(3, A)),
        (a + 3 * b, otu.tree_add_scale(A, 3, B)),
        (lw.lerp(B, A, 1 - 0.9), otu.tree_update_moment(A, B, 0.9, 1)),
        (a.clip(0, 1), otu.tree_clip(A, 0, 1)),
    ]:
        assert_same_leaves(actual, expected)
    for other in (A, B):
        assert lw.allclose(A, other) == otu.tree_allclose(A, other)
    adam = optax.adam(0.1)
    assert_same_leaves(adam.update(a, adam.init(a)), adam.update(A, adam.init(A)))


@mark_covered_rows("tree_sum", "tree_norm(t, ord)")
def test_reductions_match_optax():
    for name in ("sum", "max", "min", "size"):
        assert getattr(lw, name)(A) == getattr(otu, f"tree_{name}")(A)
    assert_same_leaves(lw.vdot(A, B), otu.tree_vdot(A, B))
    assert lw.sum(lw.to(A, dtype="bfloat16")).dtype == "float32"
    for order in (1, 2, jnp.inf):
        assert_same_leaves(lw.norm(A, ord=order), otu.tree_norm(A, order))
    assert_same_leaves(lw.vdot(A, A), otu.tree_norm(A, squared=True))
    assert_same_leaves(lw.norm(A, batch_ndim=1), jax.vmap(otu.tree_norm)(A))


@mark_covered_rows(
    "tree_zeros_like", "tree_random_like(key, t)", "tree_cast(t, dtype)", "tree_where(c, a, b)"
)
def test_tree_constructors_match_optax():
    key, rows = jax.random.key(0), jnp.array([True, False])
    for actual, expected in [
        (lw.zeros_like(A), otu.tree_zeros_like(A)),
        (lw.ones_like(A), otu.tree_ones_like(A)),
        (lw.full_like(A, 7), otu.tree_full_like(A, 7)),
        (lw.random_like(A, key), otu.tree_random_like(key, A)),
        (lw.to(A, dtype=jnp.float16), otu.tree_cast(A, jnp.float16)),
        (lw.where(rows[1], A, B), otu.tree_where(rows[1], A, B)),
        (lw.where(rows, A, B), jax.vmap(otu.tree_where)(rows, A, B)),
    ]:
        assert_same_leaves(actual, expected)
    assert lw.to(jnp.arange(2), dtype=jnp.float16).dtype == "int32"
    with pytest.raises(lw.LeafError, match="does not fit"):
        lw.full_like(jnp.arange(2), 0.5)


@mark_covered_rows("optax.masked(tx, mask)")
def test_mask_works_with_optax_masked():
    params = {"head": A, "body": [B]}
    expected_mask = jax.tree.map_with_path(
        lambda path, _: path[-1] == jax.tree_util.DictKey("w"), params
    )
    actual, expected = [
        optax.masked(optax.scale(2), mask)
        for mask in (lw.mask(params, lw.match("*.w")), expected_mask)
    ]
    updates = actual.update(params, actual.init(params))[0]
    assert_same_leaves(updates, expected.update(params, expected.init(params))[0])
    assert_same_leaves(updates["head"], {"w": 2 * A["w"], "b": A["b"]})


META_INFO = lw.Static({"temperature": 0.7, "stop": [1, 2]})


def make_verl_batch(rows):
    rows = list(rows)
    return {
        "ids": torch.tensor([[row, -row] for row in rows]),
        "uid": np.array([f"u{row}" for row in rows], object),
        "truth": [{"answer": row} for row in rows],
        "meta": META_INFO,
    }


@mark_covered_rows("len(data)", "data.repeat(n)", "data.chunk(n)", "DataProto.concat(parts)")
@mark_covered_rows("pad_dataproto_to_divisor", "data.select(keys)", "fold_batch_dim(data, n)")
def test_row_operations_match_verl():
    t = make_verl_batch(range(4))
    padded, valid = lw.pad_rows(t, 9)
    assert lw.batch_size(t) == 4
    for actual, rows in [
        ([lw.getitem(t, [3, 1]), lw.Tree(t)[[3, 1]].to_dict()], [[3, 1]] * 2),
        ([lw.getitem(t, slice(1, 3)), lw.Tree(t)[1:3].to_dict()], [[1, 2]] * 2),
        ([lw.repeat(t, 2), lw.repeat(t, [2, 0, 1, 0])], [[0, 0, 1, 1, 2, 2, 3, 3], [0, 0, 2]]),
        ([lw.cat([t] * 2)], [[0, 1, 2, 3] * 2]),
        (lw.chunk(t, 3), [[0, 1], [2], [3]]),
        (lw.chunk(t, 2, weights=[9, 1, 1, 1]), [[0], [1, 2, 3]]),
        (lw.split(t, 3), [[0, 1, 2], [3]]),
        ([padded, lw.getitem(padded, valid)], [[0, 1, 2, 3, 0, 1, 2, 3, 0], range(4)]),
        (lw.unstack(lw.reshape(t, (2, -1), batch_ndim=1)), [[0, 1], [2, 3]]),
    ]:
        assert_same(actual, [make_verl_batch(ids) for ids in rows])
    with pytest.raises(lw.LeafError, match="do not divide"):
        lw.chunk(t, 3, remainder="error")
    joined = lw.cat([t | {"loss": 0.5}, t | {"loss": 1.5}], scalars="stack")
    assert joined["loss"].tolist() == [0.5, 1.5]
    assert list(lw.select(t, ["ids", "uid"])) == ["ids", "uid"]
    assert_same(lw.merge(t, {"uid": 1, "new": 2}), t | {"uid": 1, "new": 2})


@mark_covered_rows("data.make_iterator(size, epochs, seed)")
def test_minibatches_accepts_dataproto():
    cls = dataclasses.make_dataclass("DataProto", ["batch", "non_tensor_batch", "meta_info"])
    t = make_verl_batch(range(4))
    data = cls(TensorDict({"ids": t["ids"]}, [4]), {"uid": t["uid"]}, META_INFO.value)
    batches = lw.minibatches(data, 2, shuffle=0, static="meta_info")
    for _ in range(2):
        epoch = lw.cat(batches, static="meta_info")
        order = epoch.batch["ids"][:, 0].tolist()
        assert (sorted(order), epoch.meta_info) == ([0, 1, 2, 3], META_INFO.value)
        assert_same(epoch.non_tensor_batch["uid"], make_verl_batch(order)["uid"])


def make_steps(*batch_shape):
    ids = torch.arange(np.prod(batch_shape)).reshape(batch_shape)
    return {"id": ids, "obs": {"x": ids[..., None] * torch.ones(4)}}


@mark_covered_rows(
    "TensorDict(d, batch_size)", "td.apply(f)", "td.reshape(-1)", "td.gather(dim, index)"
)
def test_operations_match_tensordict():
    t, index = make_steps(2, 3), torch.tensor([[2, 0], [1, 1]])
    td = TensorDict(t, [2, 3], device="cpu")
    assert (lw.batch_shape(t), lw.device(t)) == (td.batch_size, td.device)
    ragged = [make_steps(1), make_steps(3)]
    for actual, expected in [
        (lw.Tree(t).to_dict(), td),
        (lw.map(torch.neg, t), td.apply(torch.neg)),
        (lw.unstack(t)[1], td.unbind(0)[1]),
        (lw.to_flat(t), td.flatten_keys()),
        (lw.reshape(t, -1, batch_ndim=2), td.reshape(-1)),
        (lw.stack(ragged, pad=0), tensordict.pad_sequence([TensorDict(x) for x in ragged])),
        (lw.take_along(t, index, 1), td.gather(1, index)),
        (lw.swapaxes(t, 0, 1), td.transpose(0, 1)),
        (lw.repeat(t, 2), td.repeat_interleave(2, 0)),
    ]:
        lw.assert_close(actual, expected.to_dict(), 0, 0)


@mark_covered_rows("td.rename_key_(old, new)")
@pytest.mark.parametrize(("old", "new"), [("obs", "state"), ("id", ("obs", "id"))])
def test_rename_matches_tensordict(old, new):
    t = make_steps(2, 3)
    expected = TensorDict(make_steps(2, 3), [2, 3]).rename_key_(old, new)
    lw.assert_close(lw.rename(t, {old: new}), expected.to_dict(), 0, 0)
    assert_same(t, make_steps(2, 3))
    assert lw.rename({"module.fc.w": 1}, {"module.fc": "head"}) == {"head.w": 1}


@mark_covered_rows("td.consolidate()", "td.memmap()")
def test_pack_and_mmap_match_tensordict(tmp_path):
    t = lw.to(make_steps(2, 3), dtype="float32") | {"id": torch.ones(2, 3)}
    td, packed = TensorDict(t, [2, 3]), lw.pack(t)
    assert len(packed.buffers) == 1
    lw.assert_close(packed.unpack(), td.consolidate().to_dict(), 0, 0)
    lw.save(t, tmp_path / "t")
    lw.load(tmp_path / "t", mmap=True)["id"].zero_()
    mapped = td.memmap(tmp_path / "td").to_dict()
    lw.assert_close(lw.load(tmp_path / "t", mmap=True), mapped, 0, 0)
    with lw.Buffer(path=tmp_path / "rows") as writer, lw.Buffer.open(tmp_path / "rows") as reader:
        writer.extend(t)
        with pytest.raises(OSError, match="cannot assign to rows"):
            writer[0] = writer[1]
        lw.assert_close(reader[:], mapped, 0, 0)


@mark_covered_rows(
    "torch.chunk(x, n)", "torch.tensor_split(x, n)", "DataLoader(dataset, size, drop_last=True)"
)
@pytest.mark.parametrize("count", [2, 4, 5])
def test_chunk_and_minibatches_match_torch(count):
    x = torch.arange(9)
    assert_same(lw.chunk(x, count, remainder="keep"), list(torch.chunk(x, count)))
    assert_same(lw.chunk(x, count), list(torch.tensor_split(x, count)))
    assert_same(lw.chunk(x.numpy(), count), np.array_split(x.numpy(), count))
    assert_same(
        list(lw.minibatches(x, count, remainder="drop")), list(DataLoader(x, count, drop_last=True))
    )


@mark_covered_rows("pin_memory=True")
def test_prefetch_to_device_matches_moving_each_leaf():
    loader = DataLoader([{"x": torch.full((2,), index)} for index in range(5)], batch_size=2)
    expected = [{"x": batch["x"].to("cpu", non_blocking=True)} for batch in loader]
    assert_same(list(lw.prefetch_to_device(loader, "cpu")), expected)


@mark_covered_rows("default_collate")
def test_collate_matches_default_collate():
    samples = [{"x": np.ones(2) * n, "y": n, "t": torch.ones(1)} for n in range(3)]
    assert_same(lw.collate(samples), default_collate(samples))


@mark_covered_rows("tree_map", "tree_flatten", "tree_merge")
def test_tree_functions_match_mlx():
    t = {"b": mx.ones(2), "layers": [{"w": mx.array([1.0, -2])}]}
    assert_same(lw.map(mx.add, t, t), mlx.utils.tree_map(mx.add, t, t))
    assert_same(lw.reduce(mx.add, t), mlx.utils.tree_reduce(mx.add, t))
    paths = lw.map_with_path(lambda path, _: ".".join(map(str, path)), t)
    assert paths == mlx.utils.tree_map_with_path(lambda path, _: path, t)
    assert lw.map(str, [None]) == [None] != mlx.utils.tree_map(str, [None])
    with pytest.raises(lw.StructureError, match="extra key"):
        lw.map(mx.add, t, t | {"more": 1})
    flat = mlx.utils.tree_flatten(t)
    assert_same(lw.to_flat(t), dict(flat))
    assert_same(lw.from_flat(dict(flat), like=t), mlx.utils.tree_unflatten(flat))
    other = {"layers": [{"bias": mx.zeros(1)}]}
    assert lw.equal(lw.merge(t, other), mlx.utils.tree_merge(t, other))
    assert lw.merge({"a": 1}, {"a": 2}) == {"a": 2}


@mark_covered_rows("ttorch.Tensor(d)", 'ttorch.randn({"a": (3, 4)})', "ttorch.stack")
@pytest.mark.needs(DI_treetensor=">=0.5")
@pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore::DeprecationWarning"
)  # Importing treetensor emits these warnings.
def test_operations_match_treetensor():
    import treetensor.numpy as tnp
    import treetensor.torch as ttorch
    from treevalue import TreeValue, func_treelize, jsonify

    d = {"a": torch.arange(4.0), "b": {"c": torch.arange(6.0)}}
    treetensor, numpy_tree = ttorch.Tensor(d), lw.to(d, "numpy")
    assert lw.equal(lw.Tree(d) * 2, jsonify(treetensor * 2))
    assert lw.equal(lw.Tree(numpy_tree) * 2, jsonify(tnp.ndarray(numpy_tree) * 2))
    assert lw.Tree(a=[1, 2]).a == [1, 2]
    assert lw.lift(torch.randn)({"a": (3, 4)})["a"].shape == ttorch.randn({"a": (3, 4)}).a.shape
    added = func_treelize()(operator.add)(TreeValue(d), 1)
    assert lw.equal(lw.lift(operator.add)(d, 1), jsonify(added))
    assert lw.equal(lw.stack([d, d]), jsonify(ttorch.stack([treetensor, treetensor])))
    assert lw.equal(
        lw.chunk(d, 2, aligned=False), [jsonify(x) for x in ttorch.chunk(treetensor, 2)]
    )
    assert lw.equal(
        lw.split(d, 3, aligned=False), [jsonify(x) for x in ttorch.split(treetensor, 3)]
    )
    assert lw.allclose(lw.std(d, correction=1), ttorch.std(treetensor))


@mark_covered_rows("ttorch.stream(n)")
def test_streams_context_does_not_change_results():
    tree = lw.Tree(w=torch.eye(2))
    with lw.streams(2):
        assert lw.equal(tree @ tree, tree)
