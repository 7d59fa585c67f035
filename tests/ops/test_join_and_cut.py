"""Tests for joins and splits with each library's autograd, transforms, devices and layouts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence

import leafwise as lw
from libraries import Library, assert_same, reference_map

pytestmark = pytest.mark.needs("torch", "jax")


def rearrange_rows(x, y):
    """Return `[y[0], y[1], x[0], x[1], x[2], 0]`, computed through joins and splits."""
    rows = lw.unstack(lw.stack([{"v": x, "n": 1}, {"v": y, "n": 2}]))
    head = lw.split(rows[1]["v"], 2)[0]
    return lw.cat([head, *lw.chunk(rows[0]["v"], 2, remainder="pad")])


def test_gradients_flow_through_join_and_split(autodiff):
    weights = autodiff.array([1.0, 2, 3, 4, 5, 6])
    grads = autodiff.grad(lambda x, y: (rearrange_rows(x, y) * weights).sum(), [0] * 3, [0] * 3)
    assert [grad.tolist() for grad in grads] == [[3, 4, 5], [1, 2, 0]]


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, torch.vmap])
def test_join_and_split_work_inside_transforms(transform):
    lib = Library("torch" if transform is torch.vmap else "jax")
    x, y = lib.arange(3, 3), lib.arange(3, 3) + 10
    if transform is jax.jit:
        expected = rearrange_rows(x, y)
    else:
        expected = lib.stack([rearrange_rows(x[row], y[row]) for row in range(3)], 0)
    assert_same(transform(rearrange_rows)(x, y), expected)


def test_stack_accepts_constants_with_tracers():
    constant = jnp.ones(2)
    assert jax.jit(lambda x: lw.stack([constant, x]))(jnp.zeros(2)).tolist() == [[1, 1], [0, 0]]


def test_large_torch_results_keep_autograd_and_vmap():
    untracked, tracked = torch.ones(1 << 22), torch.ones(1 << 22, requires_grad=True)
    lw.stack([untracked, tracked]).sum().backward()
    assert tracked.grad.sum() == 1 << 22
    assert torch.vmap(lambda x: lw.cat([x, x]))(untracked[None]).shape == (1, 1 << 23)


def test_map_preserves_torch_container_types():
    tree = [torch.Size([2]), torch.ones(2).max(0), pack_sequence([torch.ones(2), torch.ones(1)])]
    result = lw.map(lambda x: x, tree)
    assert [type(item) for item in result] == [torch.Size, torch.return_types.max, PackedSequence]
    assert lw.leaves(tree)[0] is tree[0]


def compute_join_and_split_results(array):
    tree = {"x": array}
    pieces = lw.chunk(tree, 2, remainder="pad") + lw.split(tree, 16) + lw.unstack(tree)
    return lw.leaves([pieces, lw.stack([tree, tree]), lw.cat([tree, tree])])


@pytest.mark.parametrize("committed", [False, True])
def test_jax_results_keep_device_and_committed_flag(committed):
    array = jnp.arange(33.0)
    array = jax.device_put(array, jax.devices()[2]) if committed else array
    for result in compute_join_and_split_results(array):
        assert (result.device, result.committed) == (array.device, committed)


def test_jax_results_keep_shardings_weak_types_and_dtypes():
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("rows",))
    sharded = jax.device_put(
        jnp.arange(8), jax.NamedSharding(mesh, jax.sharding.PartitionSpec("rows"))
    )
    assert lw.stack([sharded] * 2).sharding == jnp.stack([sharded] * 2).sharding
    weak = jnp.asarray(1.0)
    assert jax.typeof(lw.stack([weak, weak])) == jax.typeof(jnp.stack([weak, weak]))
    keys = jax.random.split(jax.random.key(0), 3)
    assert (lw.stack(lw.unstack(keys)) == keys).all()
    assert {
        result.dtype.name for result in compute_join_and_split_results(jnp.ones(33, jnp.bfloat16))
    } == {"bfloat16"}
    with (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64():
        assert_same(lw.stack([{"x": jnp.ones(1), "n": 2**40}])["n"], jnp.array([2**40]))


def test_jax_rows_stay_valid_after_source_is_donated():
    source = jnp.arange(1024.0).reshape(4, 256)
    rows, expected = lw.unstack(source), reference_map(np.array, list(source))
    jax.jit(lambda x: x + 1, donate_argnums=0)(source).block_until_ready()
    assert source.is_deleted()
    assert_same(reference_map(np.array, rows), expected)


def test_operations_accept_column_major_jax_arrays():
    numpy_data = np.arange(6, dtype="float32").reshape(3, 2).T
    tree = [jnp.from_dlpack(numpy_data)]
    assert_same(lw.stack([tree, tree]), [jnp.array([numpy_data, numpy_data])])
    assert (float(lw.sum(tree)), lw.equal(tree, [jnp.array(numpy_data.copy())])) == (15, True)


def test_jax_reductions_and_writes_work_across_devices():
    devices = jax.devices()
    sharding = jax.NamedSharding(
        jax.sharding.Mesh(np.array(devices), ("d",)), jax.sharding.PartitionSpec("d")
    )
    numpy_data = {key: np.arange(4, dtype="i4") + n for n, key in enumerate("abc")}
    targets = {"a": devices[1], "b": devices[2], "c": sharding}
    tree = lw.to(numpy_data, library="jax", device=targets)
    for reduction in (lw.sum, lw.std, lw.max, lw.norm):
        assert reduction(tree).item() == pytest.approx(reduction(numpy_data))
    moved = lw.lerp_inplace(dict(tree), lw.to(numpy_data, library="jax"), 0.5)
    assert [moved[key].sharding for key in numpy_data] == [tree[key].sharding for key in numpy_data]
    with pytest.raises(lw.LeafError, match="mean: at a"):
        lw.mean(tree, 3)
