"""Tests that row operations return the same results under jit and vmap as in eager mode."""

import jax
import jax.numpy as jnp
import mlx.core as mx
import numpy as np
import optax
import pytest
import torch
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import leafwise as lw
from libraries import Library, assert_same, to_numpy
from strategies import raises_at

pytestmark = pytest.mark.needs("torch", "jax", "mlx", "optax")


def make_batch(lib, seed, *leading):
    rng = np.random.default_rng(seed)
    return {
        "x": lib.array(rng.normal(size=(*leading, 4, 3, 2))),
        "r": {"score": lib.array(rng.normal(size=(*leading, 4, 3)))},
    }


def get_best_indices(tree):
    return tree["r"]["score"].argmax(1)[:, None]


def make_smaller_batch(tree):
    return {"x": tree["x"][:3]}


OPERATIONS = {
    "repeat": lambda tree: lw.repeat(tree, 2),
    "repeat many": lambda tree: lw.repeat(tree, 1400, 1),
    "repeat by row": lambda tree: lw.repeat(tree, [2, 0, 1], 1),
    "take_along": lambda tree: lw.take_along(tree, get_best_indices(tree), 1),
    "take_along a list": lambda tree: lw.take_along(tree, [[2, 0]], 1),
    "swapaxes": lambda tree: lw.swapaxes(tree, 0, 1),
    "batch_shape": lambda tree: tree["x"] * sum(lw.batch_shape(tree)),
    "pad_rows": lambda tree: lw.pad_rows(tree, 3, fill={"score": -1})[0],
    "valid": lambda tree: lw.where(lw.pad_rows(tree, 3)[1], lw.pad_rows(tree, 3)[0], 0),
    "after": lambda tree: lw.split(tree, after=[False, True, False, False]),
    "weights": lambda tree: lw.chunk(tree, 2, weights=[5, 1, 1, 1]),
    "dims": lambda tree: lw.cat(
        lw.split(tree, 2, {"x": 1, "score": -1})[::-1], {"x": 1, "score": 1}
    ),
    "pad_multiple": lambda tree: lw.stack([tree, tree], pad={"x": 0}, pad_multiple=3),
    "missing": lambda tree: lw.cat([tree, make_smaller_batch(tree)], missing="fill", fill=7),
    "scale_rows": lambda tree: lw.scale_rows(tree, tree["r"]["score"]),
    "norm by row": lambda tree: lw.norm(tree, batch_ndim=1),
    "var": lambda tree: (lw.var(tree), lw.var(tree, 0, keepdims=True), lw.var(tree, batch_ndim=2)),
    "max by row": lambda tree: lw.max(tree, batch_ndim=1),
    "any by row": lambda tree: lw.any(lw.map(lambda x: x > 1.5, tree), batch_ndim=1),
}
PREDICATES = {
    "all": lambda tree: lw.all([tree["x"] > -9, tree["r"]["score"] > 0, True]),
    "any": lambda tree: lw.any([tree["x"] > 9, tree["r"]["score"] > 0, 0]),
    "allclose": lambda tree: lw.allclose(tree, lw.map(lambda x: abs(x) * (1 + 1e-6), tree)),
    "equal": lambda tree: lw.equal([tree, "a"], [lw.map(abs, tree), "a"]),
    "equal to a number": lambda tree: lw.equal([1], [(tree["x"] > 0).all()]),
    "close to NumPy": lambda tree: lw.allclose(tree["x"] / abs(tree["x"]), np.ones((4, 3, 2))),
}


def compile_with_torch(operation):
    torch.compiler.reset()
    # These operations read array values, which causes a graph break in torch.compile.
    graph_breaking = [OPERATIONS[name] for name in ("repeat by row", "after", "weights")]
    return torch.compile(
        lambda tree: operation(tree), fullgraph=operation not in graph_breaking, backend="eager"
    )


COMPILERS = [
    pytest.param("jax", jax.jit, id="jit"),
    pytest.param("mlx", mx.compile, id="mx.compile"),
    pytest.param("torch", compile_with_torch, id="torch", marks=pytest.mark.needs(torch=">=2.13")),
]
VMAPS = {"jax": jax.vmap, "mlx": mx.vmap, "torch": torch.vmap}


def assert_leaves_close(actual, expected):
    assert_same(lw.leaves(actual), lw.leaves(expected), rtol=1e-5)


@pytest.mark.parametrize(("name", "compile"), COMPILERS)
@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_compiled_operation_matches_eager_execution(name, compile, operation):
    compiled = compile(operation)
    for seed in (0, 1):
        tree = make_batch(Library(name), seed)
        assert_leaves_close(compiled(tree), operation(tree))


@pytest.mark.parametrize("name", VMAPS)
@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_vmapped_operation_matches_a_loop(name, operation):
    trees = make_batch(Library(name), 0, 2)
    assert_leaves_close(VMAPS[name](operation)(trees), lw.stack(map(operation, lw.unstack(trees))))


@pytest.mark.parametrize(("name", "compile"), COMPILERS)
@pytest.mark.parametrize("predicate", PREDICATES.values(), ids=PREDICATES)
def test_predicates_can_be_traced(name, compile, predicate):
    compiled = compile(predicate)
    positive = lw.map(abs, make_batch(Library(name), 0))
    trees = [positive, lw.map(lambda x: -x, positive)]
    assert [predicate(tree) for tree in trees] == [True, False]
    assert [bool(compiled(tree)) for tree in trees] == [True, False]
    assert to_numpy(VMAPS[name](predicate)(lw.stack(trees))).tolist() == [True, False]


@pytest.mark.parametrize(("name", "compile"), COMPILERS[:2])
def test_traced_key_works_in_minibatches_and_random_like(name, compile):
    random = (jax if name == "jax" else mx).random

    def draw_random_outputs(tree, key):
        batches = lw.minibatches(tree, 3, shuffle=key, remainder="pad")
        return list(batches), list(batches), lw.random_like(tree, key)

    tree, compiled = make_batch(Library(name), 0), compile(draw_random_outputs)
    results = [compiled(tree, random.key(seed)) for seed in (0, 1)]
    assert_leaves_close(results, [draw_random_outputs(tree, random.key(seed)) for seed in (0, 1)])
    assert not lw.equal(results[0][0], results[1][0])


@pytest.mark.parametrize(("name", "compile"), COMPILERS[:2])
@pytest.mark.parametrize(
    "rng", [True, np.random.default_rng(0), torch.Generator()], ids=["True", "numpy", "torch"]
)
def test_compilation_rejects_stateful_generators(name, compile, rng):
    for operation in (
        lambda tree: list(lw.minibatches(tree, 2, shuffle=rng)),
        lambda tree: lw.random_like(tree, rng),
    ):
        with pytest.raises(lw.LeafError, match="pass a JAX or MLX key"):
            compile(operation)(make_batch(Library(name), 0))


def test_shuffling_captured_data_raises_under_jit_but_not_grad():
    data = jnp.arange(4.0)

    def compute_loss(w):
        return w * next(iter(lw.minibatches(data, 4, shuffle=True))).sum()

    assert jax.grad(compute_loss)(1.0) == 6
    with pytest.raises(lw.LeafError, match="key"):
        jax.jit(compute_loss)(1.0)


@pytest.mark.needs(torch=">=2.13")
def test_torch_compile_draws_new_values_on_each_call():
    torch.compiler.reset()

    @torch.compile(backend="eager")
    def draw_random_outputs(tree, rng):
        return lw.cat(lw.minibatches(tree, 10, shuffle=rng)), lw.random_like(tree, rng)

    for rng in (True, torch.Generator()):
        first, second = (
            draw_random_outputs(torch.arange(20.0), rng),
            draw_random_outputs(torch.arange(20.0), rng),
        )
        assert not any(map(torch.equal, first, second))


def test_value_dependent_operations_reject_tracers():
    flags = jnp.array([True, False])
    for operation in (
        lambda x: lw.repeat(x, x * 1),
        lambda x: lw.split(x, after=x),
        lambda x: lw.chunk(x, 2, weights=x),
        lambda x: lw.assert_finite(x * 1.0),
        lw.device,
    ):
        with pytest.raises(lw.LeafError, match="traced"):
            jax.jit(operation)(flags)


def test_random_like_splits_a_key_as_optax_does():
    tree = {"b": jnp.zeros(3), "a": [jnp.zeros((2, 2), "bfloat16"), jnp.zeros(())]}
    for key in (jax.random.key(1), jax.random.PRNGKey(1)):
        assert_leaves_close(lw.random_like(tree, key), optax.tree_utils.tree_random_like(key, tree))


def test_sharded_leaves_stay_sharded():
    sharding = NamedSharding(Mesh(np.array(jax.devices()), "d"), PartitionSpec("d"))
    local = make_batch(Library("jax"), 0)
    tree = jax.device_put(local, sharding)
    assert lw.device(tree) == sharding
    assert lw.random_like(tree, 0)["x"].sharding == sharding
    assert lw.scale_rows(tree, [1.0, 2, 3, 4])["x"].sharding.is_equivalent_to(sharding, 3)
    assert lw.norm(tree, batch_ndim=1).sharding.is_equivalent_to(sharding, 1)
    lw.assert_finite(tree)
    for operation in OPERATIONS.values():
        assert_leaves_close(operation(tree), operation(local))


def test_row_operations_support_jagged_tensors():
    rows = [torch.tensor([1.0]), torch.tensor([2.0, torch.nan])]
    tree = {"x": torch.nested.nested_tensor(rows, layout=torch.jagged)}
    for actual, order in [
        (lw.repeat(tree, 2), [0, 0, 1, 1]),
        (lw.repeat(tree, 2049), [0] * 2049 + [1] * 2049),
        (lw.pad_rows(tree, 3)[0], [0, 1, 0]),
        (lw.split(tree, after=[1, 0])[1], [1]),
    ]:
        assert actual["x"].offsets().diff().tolist() == [len(rows[row]) for row in order]
        assert_same(actual["x"].values(), torch.cat([rows[row] for row in order]))
    with pytest.raises(AssertionError, match="x: 1 NaN and 0 infinite, of 3"):
        lw.assert_finite(tree)
    with raises_at(lw.LeafError, ("x",), "jagged"):
        lw.norm(tree, batch_ndim=1)


def test_device_reports_mismatched_devices():
    first, second = jax.devices()[:2]
    for tree in (
        {"a": torch.zeros(1), "b": torch.zeros(1, device="meta")},
        {"a": jax.device_put(0.0, first), "b": jax.device_put(0.0, second)},
    ):
        with raises_at(lw.LeafError, ("b",), "but a is on"):
            lw.device(tree)
        assert lw.device(tree, static="a") == tree["b"].device
    assert lw.device([np.zeros(1), torch.zeros(1)]) == torch.device("cpu")


def test_scale_rows_rejects_weights_whose_gradient_would_be_lost():
    with raises_at(lw.LeafError, ("x",), "gradient"):
        lw.scale_rows({"x": np.ones(2)}, torch.ones(2, requires_grad=True))
