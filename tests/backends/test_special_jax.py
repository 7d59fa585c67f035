"""Tests of sharded and abstract JAX arrays, transfer guards, and overflow in reductions."""

import jax
import jax.numpy as jnp
import mlx.core as mx
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import leafwise as lw
from libraries import Library

pytestmark = pytest.mark.needs("jax", "mlx", "optax")

HOST_TREE = {"w": np.arange(24, dtype="f4").reshape(3, 8), "v": np.ones((2, 4), "f4")}


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=str)
def sharded_tree(request):
    mesh = jax.make_mesh((4,), ("x",), axis_types=(request.param,))
    with (getattr(jax, "set_mesh", None) or jax.sharding.use_mesh)(mesh):
        yield jax.device_put(HOST_TREE, NamedSharding(mesh, PartitionSpec(None, "x")))


def test_reductions_of_sharded_arrays_match_numpy(sharded_tree):
    flat = np.concatenate([leaf.ravel() for leaf in HOST_TREE.values()])
    np.testing.assert_allclose(lw.norm(sharded_tree), np.linalg.norm(flat), rtol=1e-6)
    assert lw.sum(sharded_tree) == flat.sum()
    assert lw.equal(sharded_tree, sharded_tree)
    assert not lw.equal(sharded_tree, sharded_tree | {"v": sharded_tree["v"] + 1})


@pytest.mark.parametrize("reduction", [lw.norm, lw.sum])
def test_sharded_reduction_has_no_all_gather(sharded_tree, reduction):
    program = jax.jit(reduction).lower(sharded_tree).compile().as_text()
    assert "all-reduce" in program
    assert "all-gather" not in program


@pytest.mark.needs(jax=">=0.10")  # Older XLA versions do not combine all-reduces on the CPU.
@pytest.mark.parametrize("reduction", [lw.norm, lw.sum])
def test_sharded_reduction_has_one_all_reduce(sharded_tree, reduction):
    assert jax.jit(reduction).lower(sharded_tree).compile().as_text().count(" all-reduce(") == 1


def test_zeros_like_has_the_sharding_of_jnp_zeros_like(sharded_tree):
    expected = jax.jit(jnp.zeros_like)(sharded_tree["w"]).sharding
    assert jax.jit(lw.zeros_like)(sharded_tree)["w"].sharding.is_equivalent_to(expected, 2)


def test_stack_succeeds_under_transfer_guard():
    trees = [{"x": jnp.full(2, n)} for n in range(3)]
    with jax.transfer_guard("disallow"):
        stacked = lw.stack(trees)
    assert stacked["x"].tolist() == [[0, 0], [1, 1], [2, 2]]


def test_vmapped_norm_uses_at_most_twice_the_memory_of_optax():
    tree = {f"w{n}": jnp.ones((256, 1024)) for n in range(8)}

    def measure_temporary_bytes(norm):
        return jax.jit(jax.vmap(norm)).lower(tree).compile().memory_analysis().temp_size_in_bytes

    assert (
        measure_temporary_bytes(lw.norm)
        <= 2 * measure_temporary_bytes(optax.tree_utils.tree_norm) + 16_384
    )


def test_size_and_zeros_like_accept_abstract_arrays():
    shapes = jax.eval_shape(lambda: {"w": jnp.ones((2, 3)), "n": jnp.ones(4, "int32")})
    assert lw.size(shapes) == 10
    zeros = lw.zeros_like(shapes)
    assert (zeros["w"].tolist(), zeros["n"].dtype) == ([[0] * 3] * 2, jnp.int32)


@pytest.mark.needs(jax=">=0.10")
def test_getitem_accepts_dynamic_slice():
    def get_window(tree, start):
        return lw.getitem(tree, jax.ds(start, 2))

    tree = {"x": jnp.arange(5)}
    assert jax.jit(get_window)(tree, 2)["x"].tolist() == [2, 3]
    assert get_window(tree, 1)["x"].tolist() == [1, 2]


def test_lazy_mlx_index_is_bounds_checked():
    tree = {"x": mx.arange(3)}
    assert lw.getitem(tree, mx.array([0, 1]) + 1)["x"].tolist() == [1, 2]
    with pytest.raises(IndexError):
        lw.getitem(tree, mx.array([0, 1]) + 2)


@pytest.mark.parametrize("size", [4096, 4097, 100_000])
def test_min_and_max_propagate_nan_at_any_size(size):
    tree = {"x": jnp.zeros(size).at[size // 2].set(jnp.nan)}
    assert np.isnan(lw.max(tree))
    assert np.isnan(lw.min(tree))


@pytest.mark.parametrize("name", ["jax", "mlx"])
def test_sum_rejects_32_bit_overflow(name):
    tree = {"x": Library(name).array(np.full(9_000_000, 255), "uint8")}
    with pytest.raises(lw.LeafError, match=r"fit|overflow"):
        lw.sum(tree)


@pytest.mark.parametrize("name", ["numpy", "torch"])
def test_sum_rejects_int64_overflow(name):
    leaf = Library(name).array([2**62], "int64")
    with pytest.raises(lw.LeafError, match=r"fit|overflow"):
        lw.sum({"a": leaf, "b": leaf})


def test_unravel_functions_of_equal_structures_share_a_trace():
    traces = []

    def get_first_leaf(vector, unravel):
        traces.append(unravel)
        return unravel(vector)["a"]

    compiled = jax.jit(get_first_leaf, static_argnums=1)
    for start in (0.0, 1.0):
        assert compiled(*lw.ravel({"a": jnp.full(2, start), "b": jnp.ones(3)}))[0] == start
    assert len(traces) == 1
