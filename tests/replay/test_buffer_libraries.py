"""`Buffer` with library-specific arrays: bfloat16, gradients, devices, shardings and tracers."""

import copy
import pickle
from functools import partial

import array_api_strict
import jax
import jax.experimental
import jax.numpy as jnp
import mlx.core as mx
import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch.fx.experimental.proxy_tensor import make_fx

import leafwise as lw
from libraries import assert_same

pytestmark = pytest.mark.needs("torch", "jax", "mlx", "tensordict")


def test_bfloat16_round_trips_exactly(lib, other_lib, tmp_path):
    with lw.Buffer(path=tmp_path / "rows") as buffer:
        buffer.append({"x": lib.bfloat16([1.5, 3e38]), "y": lib.bfloat16(2)})
        buffer.append({"x": other_lib.bfloat16([-2, 1e-30]), "y": 0.25})
        buffer.append({"x": np.array([3, 4], "int16"), "y": other_lib.array(5.0)})
        with pytest.raises(lw.LeafError, match=r"at y: .* does not fit in bfloat16"):
            buffer.append({"x": [0, 0], "y": 1e39})
    reader = lw.Buffer.open(tmp_path / "rows")
    x, y = [[1.5, 3e38], [-2, 1e-30], [3, 4]], [2, 0.25, 5]
    assert_same(reader[:], {"x": lib.bfloat16(x), "y": lib.bfloat16(y)})
    assert_same(lw.Buffer.from_state_dict(reader.state_dict())[:], reader[:])
    actual = reader.sample(1, window=3, library=other_lib.name)
    assert_same(actual, {"x": other_lib.bfloat16([x]), "y": other_lib.bfloat16([y])})


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: lw.Rows([x])], ids=["array", "in Rows"])
def test_tensor_that_tracks_gradients_is_rejected(wrap):
    buffer, weight = lw.Buffer(), torch.ones(2, requires_grad=True)
    for _ in range(2):
        with pytest.raises(
            lw.LeafError, match=r"at x: a Buffer cannot store .* requires grad.*detach"
        ):
            buffer.append({"x": wrap(weight * 2)})
        with torch.no_grad():
            buffer.append({"x": wrap(weight)})
    assert len(buffer) == 2
    assert_same(buffer[1], {"x": wrap(torch.ones(2))})
    assert not lw.leaves(buffer[1])[0].requires_grad


def test_lazy_views_of_tensors_are_stored_by_value():
    values, buffer = torch.tensor([1 + 2j, 3 - 1j]), lw.Buffer()
    for _ in range(2):
        buffer.append((values.conj(), values.conj().imag, torch.ones(1).expand(2)))
    assert_same(buffer[1], (torch.tensor([1 - 2j, 3 + 1j]), torch.tensor([-2.0, 1]), torch.ones(2)))


def test_sparse_abstract_traced_and_prng_arrays_are_rejected():
    for first in (None, jnp.ones(2), torch.ones(2)):
        buffer = lw.Buffer()
        if first is not None:
            buffer.append({"x": first})
        for leaf in (
            torch.ones(2).to_sparse(),
            torch.ones(2, device="meta"),
            jax.ShapeDtypeStruct((2,), "float32"),
            jax.random.key(0),
        ):
            with pytest.raises(lw.LeafError, match="at x"):
                buffer.append({"x": leaf})
        for transform, x in ((jax.jit, jnp.ones(2)), (torch.vmap, torch.ones(3, 2))):
            with pytest.raises(lw.LeafError, match="at x"):
                transform(lambda x, buffer=buffer: buffer.append({"x": x}))(x)
        assert len(buffer) == (first is not None)


def test_reads_use_the_device_argument_or_the_device_of_the_first_row():
    first, second = jax.devices()[1:3]
    for device, expected in ((None, first), (second, second)):
        buffer = lw.Buffer(device=device)
        buffer.append({"x": jax.device_put(jnp.ones(2), first), "r": 0.5})
        for leaf in lw.leaves([buffer[0], buffer.sample(2), buffer.sample(2, library="jax")]):
            assert leaf.devices() == {expected}
    buffer = lw.Buffer(device="meta")
    buffer.append({"x": np.ones(2), "task": "a"})
    assert pickle.loads(pickle.dumps(buffer)).sample(2, library="torch")["x"].is_meta


def test_64_bit_values_are_not_narrowed_lossily():
    buffer = lw.Buffer()
    buffer.append({"id": 2**40})
    ids = buffer.sample(1, library="jax")["id"]
    assert (type(ids), ids.tolist()) == (np.ndarray, [2**40])
    buffer = lw.Buffer()
    buffer.append(mx.array(np.array([0.1]), mx.float64))
    assert (buffer[0].dtype, buffer[0].item()) == (mx.float64, 0.1)


def test_array_api_library_round_trips():
    buffer = lw.Buffer()
    buffer.append({"x": array_api_strict.ones(2), "r": 0.5})
    for leaf in buffer.sample(3).values():
        assert leaf.__array_namespace__() is array_api_strict


@pytest.mark.needs(torch=">=2.13")
@pytest.mark.filterwarnings("ignore:Dynamo does not know")
@pytest.mark.parametrize("is_in_file", [False, True])
def test_torch_compile_runs_buffer_calls_outside_the_graph(is_in_file, tmp_path):
    buffer = lw.Buffer(1, path=tmp_path / "rows" if is_in_file else None)

    @torch.compile(backend="eager")
    def run_step(x):
        buffer.append({"x": x * 2, "y": np.ones(2)})
        return buffer.sample(2)["x"] + buffer[0]["x"]

    for i in range(3):
        assert run_step(torch.full((1,), i)).tolist() == [[4 * i]] * 2


def test_tensordict_rows_keep_their_batch_size(tmp_path):
    rows = TensorDict({"x": torch.arange(8.0).view(4, 2), "done": torch.arange(4) == 1}, [4])
    for path in (None, tmp_path / "rows"):
        buffer = lw.Buffer(path=path)
        buffer.append(rows[0])
        buffer.extend(rows[1:])
        assert buffer[:].batch_size == (4,)
        assert (buffer[:] == rows).all()
        assert buffer.sample(3, window=2, ends="done").batch_size == (3, 2)


@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")
def test_dataloader_workers_read_a_buffer_file(tmp_path):
    buffer = lw.Buffer(path=tmp_path / "rows")
    buffer.extend({"x": np.arange(12).reshape(6, 2)})
    loader = torch.utils.data.DataLoader(buffer, 3, num_workers=2, collate_fn=lw.collate)
    assert_same(lw.cat(list(loader)), {"x": torch.arange(12).view(6, 2)})


@pytest.mark.parametrize("dtype", [torch.uint16, torch.float8_e4m3fn])
@pytest.mark.parametrize(
    "copy_buffer", [copy.copy, lambda buffer: pickle.loads(pickle.dumps(buffer))]
)
def test_copy_and_pickle_support_dtypes_that_torch_cannot_unpickle(dtype, copy_buffer):
    buffer = lw.Buffer()
    buffer.append({"depth": torch.tensor([1, 2]).to(dtype)})
    depth = copy_buffer(buffer)[:]["depth"]
    assert (depth.dtype, depth.float().tolist()) == (dtype, [[1, 2]])


@pytest.mark.parametrize("axes", [(), ("x",)], ids=["replicated", "sharded"])
@pytest.mark.parametrize("is_first_row", [False, True])
def test_jax_arrays_on_a_mesh_are_copied_to_the_host(axes, is_first_row):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[2:]), "x")
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*axes))
    values = np.arange(8, dtype="float32").reshape(4, 2)
    buffer, sharded_reads = lw.Buffer(), lw.Buffer(device=sharding)
    for candidate in (buffer, sharded_reads):
        candidate.append(
            {"x": jax.device_put(values[0], sharding if is_first_row else None), "r": 0.0}
        )
        candidate.append({"x": jax.device_put(values[1], sharding), "r": 1.0})
        candidate.extend(jax.device_put({"x": values[2:], "r": values[1]}, sharding))
        assert_same(candidate[:], {"x": jnp.array(values), "r": jnp.arange(4.0)})
    assert sharded_reads[:]["x"].sharding == sharding
    weights = jax.device_put(values, sharding)
    assert_same(jax.jit(jnp.add)(weights, buffer[:]["x"]), jnp.array(2 * values))


def test_jax_arrays_round_trip_under_an_ambient_mesh():
    set_mesh = getattr(jax, "set_mesh", None) or jax.sharding.use_mesh
    buffer = lw.Buffer()
    with set_mesh(jax.make_mesh((4,), ("x",), axis_types=(jax.sharding.AxisType.Explicit,))):
        for index in range(2):
            buffer.append({"x": jnp.full(2, index), "r": 0.5})
        assert (buffer[:]["x"] + jnp.ones(2, int)).tolist() == [[1, 1], [2, 2]]


# JAX's transfer guard makes leafwise use its GPU code path on the CPU.
@pytest.mark.parametrize("guard", ["allow", "log"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn"])
def test_jax_rows_are_read_on_their_original_device(dtype, guard, tmp_path):
    device = jax.devices()[1]
    row = jax.device_put({"x": jnp.ones(2, dtype), "weak": jnp.asarray(1.0)}, device)
    with jax.transfer_guard(guard):
        buffer = lw.Buffer(4)
        buffer.append({**row, "r": 0.5})
        lw.save(buffer, tmp_path / "a")
        for candidate in (buffer, copy.copy(buffer), lw.load(tmp_path / "a", like=buffer)):
            for leaf in lw.leaves([candidate[0], candidate[:], candidate.sample(2)]):
                assert leaf.devices() == {device}


def run_scan(function):
    return jax.lax.scan(lambda carry, _: (carry, function()), 0, length=2)[1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "trace",
    [
        run_scan,
        lambda function: jax.jit(function)(),
        lambda function: jax.jit(jax.grad(lambda x: x * function().sum()))(1.0),
        lambda function: make_fx(lambda x: x + torch.as_tensor(function()))(torch.ones(1)),
        lambda function: torch.jit.trace(lambda x: x + torch.as_tensor(function()), torch.ones(1)),
    ],
    ids=["scan", "jit", "jit of grad", "make_fx", "jit.trace"],
)
def test_sample_raises_during_tracing(trace):
    buffer, rng = lw.Buffer(), np.random.default_rng(0)
    buffer.extend(np.arange(100, dtype="float32"))
    state = rng.bit_generator.state
    for source in (None, rng, torch.Generator(), jax.random.key(0)):
        for window in (None, 2):
            with pytest.raises(lw.LeafError, match=r"Buffer\.sample: this call is being traced"):
                trace(partial(buffer.sample, 3, source, window=window))
    assert rng.bit_generator.state == state


def test_sampling_works_with_a_seed_in_a_callback_and_under_eager_transforms():
    buffer, result = lw.Buffer(), jax.ShapeDtypeStruct((8,), "float32")
    buffer.extend(np.arange(1, 1000, dtype="float32"))
    assert jax.jit(lambda: buffer.sample(8, 0))().tolist() == buffer.sample(8, 0).tolist()
    sample = partial(buffer.sample, 8, np.random.default_rng(0))
    first, second = run_scan(lambda: jax.experimental.io_callback(sample, result))
    assert first.tolist() != second.tolist()
    assert jax.grad(lambda x: x * sample().sum())(1.0) >= 8


def test_ends_accepts_bfloat16_flags(lib):
    buffer = lw.Buffer()
    buffer.extend({"done": lib.bfloat16([1, 0, 1]), "episode": lib.bfloat16([0, 1, 2])})
    assert buffer.sample(1, window=2, ends="done")["episode"].tolist() == [[1, 2]]
    with pytest.raises(lw.LeafError, match="at episode: ends= flags must be 0 or 1"):
        buffer.sample(1, window=2, ends="episode")
