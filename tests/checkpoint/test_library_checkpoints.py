"""Checkpoints of real models, and of library-specific arrays, dtypes and devices."""

import json
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import ml_dtypes
import mlx.core as mx
import mlx.nn
import numpy as np
import optax
import pytest
import safetensors.numpy
import safetensors.torch
import torch
import transformers
from huggingface_hub import hf_hub_download
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import leafwise as lw
from libraries import assert_same
from strategies import raises_at

pytestmark = pytest.mark.needs(
    "torch", "jax", "mlx", "transformers", "equinox", "optax", "safetensors"
)

NNX = pytest.mark.needs(jax="<0.12.2")  # flax.nnx fails to import with newer JAX.
GPT2 = "distilbert/distilgpt2"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "tree.safetensors"


@pytest.fixture(scope="module")
def distilgpt2_path():
    return hf_hub_download(GPT2, "model.safetensors")


def test_files_are_compatible_with_the_safetensors_package(file):
    tree = {"layers": [{"w": np.eye(2)}]}
    lw.save(tree, file)
    flat = safetensors.numpy.load_file(file)
    assert_same(flat, {"layers.0.w": np.eye(2)})
    safetensors.numpy.save_file(flat, file)
    assert_same(lw.load(file), flat)
    assert_same(lw.load(file, like=tree), tree)


def test_distilgpt2_loads_into_its_model_in_one_call(distilgpt2_path):
    with torch.device("meta"):
        model = transformers.GPT2LMHeadModel(transformers.AutoConfig.from_pretrained(GPT2))
    model.tie_weights()  # transformers 5.0 does not tie weights on the meta device.
    state = lw.load(distilgpt2_path, like=model.state_dict(), extra="ignore")
    assert state["lm_head.weight"] is state["transformer.wte.weight"]
    model.load_state_dict(state, assign=True)
    expected = transformers.GPT2LMHeadModel.from_pretrained(GPT2).state_dict()
    assert all(torch.equal(x, expected[name]) for name, x in model.state_dict().items())


def test_distilgpt2_loads_into_jax_and_mlx_trees(distilgpt2_path):
    def make_block(make_array):
        return {
            "attn": {"c_attn": {"weight": make_array((768, 2304)), "bias": make_array((2304,))}}
        }

    rule = {"transformer.h": "blocks", "transformer.wpe.weight": "positions"}
    with safetensors.safe_open(distilgpt2_path, "numpy") as reader:
        weight = reader.get_tensor("transformer.h.5.attn.c_attn.weight")
        positions = reader.get_tensor("transformer.wpe.weight")
    for make_array, convert in (
        (
            lambda shape: jax.ShapeDtypeStruct(shape, "bfloat16"),
            lambda x: jnp.asarray(x, "bfloat16"),
        ),
        (lambda shape: mx.zeros(shape, mx.float16), lambda x: mx.array(x, mx.float16)),
    ):
        like = {
            "positions": make_array((1024, 768)),
            "blocks": [make_block(make_array) for _ in range(6)],
        }
        loaded = lw.load(distilgpt2_path, like=like, rename=rule, extra="ignore")
        assert_same(loaded["blocks"][5]["attn"]["c_attn"]["weight"], convert(weight))
        assert_same(loaded["positions"], convert(positions))


def test_load_rejects_a_torch_module_as_template(distilgpt2_path):
    with raises_at(lw.LeafError, ("model",), "state_dict"):
        lw.load(distilgpt2_path, like={"model": torch.nn.Linear(1, 1)}, extra="ignore")


PEAK_MEMORY_SCRIPT = """
import re, sys, numpy as np, leafwise as lw

def read_resident_bytes(name):
    return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024

for library in ("numpy", "torch", "jax", "mlx"):
    for dtype in ("float32", "float16"):
        like = lw.to([np.zeros((1000, 1000), dtype) for _ in range(40)], library=library)
        lw.load(sys.argv[1], like=like, select=0)  # Warm up the lazy imports.
        open("/proc/self/clear_refs", "w").write("5")
        before = read_resident_bytes("VmRSS")
        loaded = lw.load(sys.argv[1], like=like)
        assert all(float(x[0, 0]) == 1 for x in loaded)
        print(library, dtype, (read_resident_bytes("VmHWM") - before) / lw.nbytes(like))
        del loaded
"""


if sys.platform == "linux":

    def test_load_does_not_hold_a_second_copy_of_the_arrays(tmp_path):
        lw.save(
            [np.ones((1000, 1000), "float32") for _ in range(40)], tmp_path, max_shard_size="50MB"
        )
        lines = subprocess.check_output(
            [sys.executable, "-c", PEAK_MEMORY_SCRIPT, tmp_path], text=True
        ).splitlines()
        assert len(lines) == 8
        assert max(float(line.split()[-1]) for line in lines) < 1.3, lines


def make_small_model(seed):
    torch.manual_seed(seed)
    config = transformers.GPT2Config(vocab_size=50, n_positions=8, n_embd=8, n_layer=2, n_head=2)
    return transformers.GPT2LMHeadModel(config)


def test_shards_are_compatible_with_transformers(tmp_path):
    first, second = make_small_model(0), make_small_model(1)
    first.save_pretrained(tmp_path, max_shard_size="2KB")
    for path in (tmp_path, tmp_path / "model.safetensors.index.json"):
        assert_same(lw.load(path, like=second.state_dict()), first.state_dict())
    for model, size in ((second, "2KB"), (first, None), (second, "3KB")):
        lw.save(model.state_dict(), tmp_path, max_shard_size=size)
        loaded = transformers.GPT2LMHeadModel.from_pretrained(tmp_path)
        assert_same(loaded.state_dict(), model.state_dict())
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert {path.name for path in tmp_path.glob("*.safetensors")} == {*index["weight_map"].values()}
    for shard in tmp_path.glob("*.safetensors"):
        with safetensors.safe_open(shard, "numpy") as reader:
            assert reader.metadata()["format"] == "pt"  # transformers 4 requires this entry.


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_untied_embeddings_do_not_load_into_a_tied_model(tmp_path, device):
    def make_model(*, is_tied):
        sizes = {"vocab_size": 9, "n_positions": 4, "n_embd": 4, "n_layer": 1, "n_head": 1}
        config = transformers.GPT2Config(**sizes, tie_word_embeddings=is_tied)
        return transformers.GPT2LMHeadModel(config)

    source, tied = make_model(is_tied=False), make_model(is_tied=True).to(device)
    tied.tie_weights()
    source.save_pretrained(tmp_path)
    with raises_at(lw.StructureError, ("lm_head.weight",), "untie them"):
        lw.load(tmp_path, like=tied.state_dict())
    tied.lm_head.weight = torch.nn.Parameter(tied.lm_head.weight.clone())
    tied.load_state_dict(lw.load(tmp_path, like=tied.state_dict()), assign=device == "meta")
    assert_same(tied.state_dict(), source.state_dict())


def test_from_flat_accepts_tied_tensors_under_vmap():
    def fill_template(row):
        return lw.from_flat({"a": row + 1, "b": row + 1}, like={"a": row, "b": row})["b"]

    assert torch.vmap(fill_template)(torch.zeros(2, 1)).tolist() == [[1], [1]]


@pytest.mark.parametrize("use_like", [False, True])
def test_loaded_buffer_returns_arrays_of_the_requested_library(file, lib, other_lib, use_like):
    buffer = lw.Buffer(4)
    buffer.append({"x": lib.array([1.0, 2.0]), "time": 1767539159.0})
    lw.save({"replay": buffer}, file)
    like = {"replay": buffer} if use_like else None
    loaded = lw.load(file, like=like, library=other_lib.name)["replay"]
    assert_same(loaded[0]["x"], other_lib.array([1.0, 2.0]))
    assert other_lib.is_array(loaded.sample(1)["x"])
    assert loaded.sample(1, library="numpy")["time"].tolist() == [1767539159.0]


def test_template_converts_to_and_from_bfloat16(lib, other_lib, file):
    half, single = lib.bfloat16([1.5, -2]), other_lib.array([1.5, -2])
    lw.save([half, single, half], file)
    expected = [single, half, other_lib.bfloat16([1.5, -2])]
    assert_same(lw.load(file, like=lw.zeros_like(expected)), expected)


def make_sharding(*spec):
    return NamedSharding(
        Mesh(np.array(jax.devices()).reshape(2, 2), ("x", "y")), PartitionSpec(*spec)
    )


def test_jax_arrays_get_the_sharding_of_the_template(file):
    tree = {"w": np.arange(16.0).reshape(4, 4), "key": jax.random.key(3), "on": np.ones(2), "n": 5}
    lw.save(tree, file)
    like = {
        "w": jax.ShapeDtypeStruct((4, 4), "bfloat16", sharding=make_sharding("x", "y")),
        "key": jax.ShapeDtypeStruct((), tree["key"].dtype, sharding=make_sharding()),
        "on": jax.device_put(jnp.zeros(2), jax.devices()[3]),
        "n": jax.device_put(jnp.zeros((), "int32"), make_sharding()),
    }
    for loaded in (lw.load(file, like=like), lw.from_flat(tree, like=like)):
        assert lw.equal(loaded, tree)
        for key, x in like.items():
            assert (loaded[key].sharding, loaded[key].dtype) == (x.sharding, x.dtype)
    lw.save(loaded, file)
    assert lw.equal(lw.load(file), tree)
    assert not lw.load(file, like={"on": jnp.zeros(2)}, extra="ignore")["on"].committed


@NNX
def test_a_flax_model_restores_onto_a_mesh(file):
    from flax import nnx

    def make_model(seed):
        return nnx.MultiHeadAttention(2, 4, decode=False, rngs=nnx.Rngs(seed))

    def to_abstract_array(x):
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=make_sharding("x"))

    model, x = make_model(0), jnp.arange(12.0).reshape(3, 4)
    model.eval()
    graph, state = nnx.split(nnx.eval_shape(lambda: make_model(1)))
    for saved in (model, nnx.state(model)):
        lw.save(saved, file)
        restored = lw.load(file, like=jax.tree.map(to_abstract_array, state))
        assert {leaf.sharding for leaf in jax.tree.leaves(restored)} == {make_sharding("x")}
        np.testing.assert_allclose(nnx.merge(graph, restored)(x), model(x), 1e-4, 1e-5)
        np.testing.assert_array_equal(lw.load(file, like=make_model(1))(x), model(x))


@NNX
def test_from_flat_fills_an_nnx_model():
    from flax import nnx

    like = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
    weights = {"kernel": torch.ones(2, 3), "bias": np.ones(3)}
    assert lw.from_flat(weights, like=like)(jnp.ones(2)).tolist() == [3, 3, 3]
    with pytest.raises(lw.StructureError, match=r"\(3, 2\) in the flat dict, \(2, 3\) in `like`"):
        lw.from_flat(weights | {"kernel": torch.ones(3, 2)}, like=like)


def test_from_flat_fills_an_equinox_model_and_keeps_its_settings():
    like = eqx.nn.Sequential(
        [
            eqx.nn.Linear(2, 3, key=jax.random.key(0)),
            eqx.nn.Lambda(jnp.negative),
            eqx.nn.Dropout(0.0),
        ]
    )
    weights = {"layers.0.weight": np.ones((3, 2)), "layers.0.bias": np.ones(3)}
    assert lw.from_flat(weights, like=like)(jnp.ones(2)).tolist() == [-3, -3, -3]


@pytest.mark.parametrize(
    "make_model",
    [
        lambda heads: eqx.nn.MultiheadAttention(heads, 8, key=jax.random.key(0)),
        lambda heads: mlx.nn.MultiHeadAttention(8, heads),
    ],
    ids=["equinox", "mlx"],
)
def test_load_rejects_a_template_with_a_different_head_count(file, make_model):
    model = make_model(2)
    lw.save(model, file)
    assert lw.equal(lw.arrays(lw.load(file, like=make_model(2))), lw.arrays(model))
    with raises_at(
        lw.StructureError, ("num_heads",), "static field mismatch: 2 in the file, 4 in `like`"
    ):
        lw.load(file, like=make_model(4))


def test_from_flat_works_under_transforms():
    like = {"a": [jnp.zeros(2, "bfloat16")]}
    loaded = jax.jit(lambda x: lw.from_flat({"a.0": x}, like=like))(jnp.ones(2))
    assert_same(loaded, {"a": [jnp.ones(2, "bfloat16")]})
    x = torch.ones(2, requires_grad=True)
    lw.from_flat({"x": x}, like={"x": torch.zeros(2).double()})["x"].sum().backward()
    assert x.grad.tolist() == [1, 1]


@pytest.mark.needs(torch=">=2.13")
def test_from_flat_mask_and_rename_can_be_compiled():
    def apply_operations(x):
        tree = lw.rename(lw.from_flat({"a.0": x}, like={"a": [x * 0]}), {"a": "b"})
        return tree["b"][0] + lw.mask(tree, "b")["b"][0]

    assert torch.compile(apply_operations, fullgraph=True, backend="eager")(
        torch.ones(2)
    ).tolist() == [2, 2]


@pytest.mark.parametrize("make_container", [dict, lw.Tree, lambda tree: lw.pack(tree, 0)])
def test_optax_accepts_the_result_of_mask(make_container):
    params = make_container({"fc": {"w": jnp.ones(2), "bias": jnp.ones(2)}})
    decay = optax.add_decayed_weights(1.0, lw.mask(params, lw.match("*.w")))
    updates, _ = decay.update(lw.zeros_like(params), decay.init(params), params)
    assert (updates["fc"]["w"].tolist(), updates["fc"]["bias"].tolist()) == ([1, 1], [0, 0])


def test_jax_array_saved_twice_loads_as_untied_torch_tensors(file):
    zeros = jnp.zeros(2)
    lw.save({"m": zeros, "v": zeros}, file)
    loaded = lw.load(file, library="torch")
    loaded["m"] += 1
    assert loaded["v"].tolist() == [0, 0]


def test_dtypes_and_devices_of_each_library_round_trip(file):
    values = [
        *(torch.bfloat16, torch.bool, torch.device("cpu"), torch.device("cuda", 1)),
        *(jnp.bfloat16, jnp.dtype("bfloat16"), jnp.int32, jax.devices()[2]),
        *(mx.bfloat16, mx.bool_, mx.cpu, mx.Device(mx.cpu)),
    ]
    lw.save({"values": values, "version": torch.__version__}, file)
    loaded = lw.load(file)
    assert [(type(x), repr(x)) for x in loaded["values"]] == [(type(x), repr(x)) for x in values]
    assert loaded["version"] == str(torch.__version__)


LOW_PRECISION_DTYPES = (
    "float8_e8m0fnu float8_e4m3fn float6_e2m3fn float6_e3m2fn float4_e2m1fn int4 float8_e3m4"
)


@pytest.mark.parametrize("name", LOW_PRECISION_DTYPES.split())
@pytest.mark.parametrize("shape", [(2, 4), (3,), (), (0, 2)])
def test_low_precision_dtypes_round_trip(file, name, shape):
    array = np.resize([1, 2, 4], shape[::-1]).astype(getattr(ml_dtypes, name)).T
    lw.save([array], file)
    safetensors.deserialize(file.read_bytes())  # This raises if the file is not valid safetensors.
    for options in ({}, {"like": [np.zeros_like(array)]}):
        assert repr(lw.load(file, **options)) == repr([array])
    assert_same(lw.load(file, like=[np.zeros(shape, "float32")]), [array.astype("float32")])


@pytest.mark.needs(torch=">=2.8")
def test_torch_float4_and_e8m0_are_compatible_with_safetensors(file):
    codes = torch.tensor([[0x21, 0xF7], [127, 128]], dtype=torch.uint8)
    tree = {"w": codes.view(torch.float4_e2m1fn_x2), "s": codes.clone().view(torch.float8_e8m0fnu)}

    def get_bits(loaded):
        return {key: (x.dtype, x.view(torch.uint8).tolist()) for key, x in loaded.items()}

    lw.save(tree, file)
    assert get_bits(safetensors.torch.load_file(file)) == get_bits(lw.load(file)) == get_bits(tree)
    safetensors.torch.save_file(tree, file)
    assert (
        get_bits(lw.load(file, like=tree))
        == get_bits(lw.load(file, library="torch"))
        == get_bits(tree)
    )
    arrays = lw.load(file, library="jax")
    assert np.asarray(arrays["w"]).astype("float32")[0].tolist() == [0.5, 1, 6, -6]
    assert np.asarray(arrays["s"]).astype("float32")[1].tolist() == [1, 2]
    lw.save(arrays, file)
    assert get_bits(lw.load(file, library="torch")) == get_bits(tree)


def test_save_error_gives_the_reason_for_an_unsupported_array(file):
    for tensor, cause in (
        (torch.eye(2).to_sparse(), "sparse"),
        (torch.empty(2, device="meta"), "meta"),
    ):
        with raises_at(lw.LeafError, ("x",), cause):
            lw.save({"x": tensor}, file)
    with raises_at(lw.LeafError, ("x",), "abstract"):
        lw.save({"x": jax.ShapeDtypeStruct((2,), "float32")}, file)


@pytest.mark.needs(jax=">=0.8")
def test_eval_shape_template_is_sharded_on_the_current_mesh(file):
    lw.save([np.arange(8.0)], file)
    with jax.set_mesh(jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Explicit,))):
        like = jax.eval_shape(lambda: [jnp.zeros(8, out_sharding=PartitionSpec("x"))])
        shards = lw.load(file, like=like)[0].addressable_shards
    assert sorted(np.asarray(shard.data).tolist() for shard in shards) == [
        [0, 1],
        [2, 3],
        [4, 5],
        [6, 7],
    ]


def test_a_jagged_tensor_loads_into_a_template(file):
    def make_jagged_tensor(*lengths):
        rows = [torch.ones(length, 2) for length in lengths]
        return torch.nested.nested_tensor(rows, layout=torch.jagged)

    lw.save([make_jagged_tensor(3, 1)], file)
    assert [len(row) for row in lw.load(file, like=[make_jagged_tensor(1, 1)])[0].unbind()] == [
        3,
        1,
    ]
    with raises_at(lw.StructureError, (0,), "shape"):
        lw.load(file, like=[make_jagged_tensor(1, 1, 2)])
