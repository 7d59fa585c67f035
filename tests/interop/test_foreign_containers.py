"""Containers of other libraries, which work without a call to `lw.register`."""

import dataclasses
import operator
import pickle
import subprocess
import sys
from collections import defaultdict

import equinox as eqx
import flax
import jax
import jax.numpy as jnp
import mlx.core as mx
import mlx.nn
import numpy as np
import optax
import pytest
import safetensors.torch
import torch
import transformers
from huggingface_hub import hf_hub_download
from tensordict import TensorDict, tensorclass
from torch.utils import _pytree
from transformers.modeling_outputs import CausalLMOutputWithPast

import leafwise as lw
from libraries import assert_same
from strategies import raises_at

pytestmark = pytest.mark.needs(
    "torch", "jax", "mlx", "transformers", "tensordict", "flax", "equinox", "optax", "safetensors"
)

CACHE_KEYWORD = "past_key_values" if transformers.__version__.startswith("5.0.") else "cache"
needs_nnx = pytest.mark.needs(jax="<0.12.2")  # flax.nnx fails to import with newer JAX.
needs_token_counter = pytest.mark.needs(
    transformers=">=5.27"
)  # In transformers 5.0, StaticCache has no token counter.

GPT2 = "distilbert/distilgpt2"


def test_model_output_keeps_items_and_attributes_in_sync():
    output = CausalLMOutputWithPast(logits=torch.ones(2))
    result = lw.map(torch.neg, output)
    assert type(result) is CausalLMOutputWithPast
    assert result.logits is result["logits"] is result[0]
    assert (result.logits.tolist(), result.loss, list(result)) == ([-1, -1], None, ["logits"])
    lw.map_inplace(torch.neg, result)
    assert result.logits.tolist() == result["logits"].tolist() == [1, 1]


def test_chunk_drops_stale_encodings_of_batch_encoding():
    encoding = transformers.AutoTokenizer.from_pretrained(GPT2)(["one", "two"], return_tensors="pt")
    second = lw.chunk(encoding, 2)[1]
    assert type(second) is transformers.BatchEncoding
    assert_same(second.input_ids, encoding.input_ids[1:])
    with pytest.raises(ValueError, match="not available"):
        second.tokens(0)
    assert encoding.tokens(1) == ["two"]


@pytest.mark.parametrize("family", ["GPT2", "Mistral", "T5"])
def test_cache_is_split_and_joined_by_row(family):
    torch.manual_seed(0)
    ids = torch.randint(9, (4, 5))
    if family == "T5":
        config = transformers.T5Config(
            vocab_size=9, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2
        )
        t5 = transformers.T5ForConditionalGeneration(config).eval()

        def run_model(rows, positions, cache):
            return t5(ids[rows], decoder_input_ids=ids[rows, positions], **{CACHE_KEYWORD: cache})
    else:
        sizes = {
            "vocab_size": 9,
            "hidden_size": 8,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
        }
        window = {"sliding_window": 3, "num_key_value_heads": 2, "intermediate_size": 8}
        config = getattr(transformers, f"{family}Config")(**sizes, **window)
        model = transformers.AutoModelForCausalLM.from_config(config).eval()

        def run_model(rows, positions, cache):
            return model(ids[rows, positions], **{CACHE_KEYWORD: cache})

    output = run_model(slice(4), slice(4), None)
    pieces = lw.chunk(output, 2)
    assert lw.equal(lw.cat(pieces), output)
    next_output = run_model(slice(2, 4), slice(4, 5), pieces[1].past_key_values)
    lw.assert_close(
        next_output.logits,
        run_model(slice(4), slice(4, 5), output.past_key_values).logits[2:],
        atol=1e-5,
    )


def test_state_dict_keeps_metadata_through_save_and_load(tmp_path):
    model = torch.nn.BatchNorm1d(2)
    lw.save(lw.map(torch.ones_like, model.state_dict()), tmp_path / "f")
    state = lw.load(tmp_path / "f")
    assert state._metadata == model.state_dict()._metadata
    model.load_state_dict(state)
    assert model.bias.tolist() == [1, 1]


def test_tensordict_batch_size_follows_row_operations():
    def make_tensordict(key_direction):
        entries = {"a": torch.ones(3, 2), "b": {"c": torch.arange(3)}, "name": "n", "empty": {}}
        return TensorDict(
            dict(list(entries.items())[::key_direction]), batch_size=[3], device="cpu"
        )

    stacked = lw.stack([make_tensordict(1), make_tensordict(-1)])
    assert (stacked.batch_size, list(stacked.keys())) == ((2, 3), ["a", "b", "name", "empty"])
    pieces = lw.split(make_tensordict(1), 2)
    assert [(piece.batch_size, piece["b"].batch_size, piece["name"]) for piece in pieces] == [
        ((2,), (2,), "n"),
        ((1,), (1,), "n"),
    ]
    assert (lw.cat(pieces) == make_tensordict(1)).all()
    assert lw.unstack(make_tensordict(1))[0].batch_size == ()
    assert [path for path, _ in lw.leaves_with_path(make_tensordict(1))] == [
        ("a",),
        ("b", "c"),
        ("name",),
    ]
    rows = torch.stack([TensorDict(x=torch.ones(1), s=text) for text in "ab"])
    assert lw.getitem(rows, [1])["s"] == ["b"]


def make_text_batch(*batch_size):
    """Return a TensorDict that has no tensors, and a different string in each row."""
    rows = [TensorDict(text=str(index)) for index in range(np.prod(batch_size))]
    while len(batch_size) > 1:
        *batch_size, length = batch_size
        rows = [torch.stack(rows[start : start + length]) for start in range(0, len(rows), length)]
    return torch.stack(rows)


AXIS_CHANGES = {
    "stack": lambda tree: lw.stack([tree, tree]),
    "integer index": lambda tree: lw.getitem(tree, 0),
    "new axis": lambda tree: lw.getitem(tree, None),
    "unstack": lw.unstack,
}
LENGTH_CHANGES = {
    "cat": lambda tree: lw.cat([tree, tree]),
    "list index": lambda tree: lw.getitem(tree, [2, 0]),
    "slice": lambda tree: lw.getitem(tree, slice(2)),
    "chunk": lambda tree: lw.chunk(tree, 2)[1],
}


@pytest.mark.parametrize("name", [*AXIS_CHANGES, *LENGTH_CHANGES])
@pytest.mark.parametrize("entries", [{}, {"text": "shared"}, {"inner": {"text": "shared"}}])
def test_row_operation_rejects_tensordict_with_only_shared_entries(entries, name):
    operation = (AXIS_CHANGES | LENGTH_CHANGES)[name]
    with raises_at(lw.StructureError, ("info",), r"batch_size=\(3,\) and no tensors"):
        operation({"a": torch.ones(3), "info": TensorDict(entries, [3])})
    with pytest.raises((lw.StructureError, lw.LeafError), match=r"no tensors|no arrays"):
        operation(TensorDict(entries, [3]))


@pytest.mark.parametrize("batch_size", [(3,), (3, 3)])
@pytest.mark.parametrize("name", AXIS_CHANGES)
def test_axis_change_rejects_tensordict_without_tensors(name, batch_size):
    with raises_at(lw.StructureError, (), "no tensors"):
        AXIS_CHANGES[name](make_text_batch(*batch_size))


@pytest.mark.parametrize("batch_size", [(3,), (3, 2)])
@pytest.mark.parametrize("name", LENGTH_CHANGES)
def test_length_change_updates_tensordict_with_per_row_entries(name, batch_size):
    batch = make_text_batch(*batch_size)
    actual = LENGTH_CHANGES[name](batch)
    expected = LENGTH_CHANGES[name](np.array(batch["text"]))
    assert (actual.batch_size, actual["text"]) == (expected.shape, expected.tolist())


def test_tensordict_without_tensors_is_accepted_if_batch_size_is_unchanged():
    tree = {"a": torch.ones(3), "info": TensorDict({"text": "shared"}, [3])}
    for result in (
        lw.copy(tree),
        lw.scale_rows(tree, torch.ones(3)),
        lw.at(tree)[0].add(0),
        lw.getitem(tree, [2, 1, 0]),
        lw.getitem(tree, 0, static="info"),
    ):
        assert (result["info"].batch_size, result["info"]["text"]) == ((3,), "shared")
    assert lw.getitem(tree | {"info": TensorDict(text="shared")}, 0)["info"].batch_size == ()


def test_equinox_module_supports_stack_and_set():
    keys = jax.random.split(jax.random.key(0))
    models = [eqx.nn.MLP(2, 1, 3, 1, key=key) for key in keys]
    assert lw.leaves(models[0]) == jax.tree.leaves(models[0])
    assert lw.leaves_with_path(models[0])[0][0] == ("layers", 0, "weight")
    assert eqx.tree_equal(lw.unstack(lw.stack(models)), models)
    assert lw.set(models[0], ("layers", 0, "bias"), None).layers[0].bias is None
    with raises_at(lw.LeafError, ("activation",)):
        lw.stack([models[0], eqx.nn.MLP(2, 1, 3, 1, jnp.tanh, key=keys[0])])
    with raises_at(lw.LeafError, ("p",)):
        lw.stack(
            [eqx.nn.Dropout(0.1), eqx.nn.Dropout(0.2)], static=lambda leaf: not eqx.is_array(leaf)
        )


@needs_nnx
def test_flax_and_optax_trees_round_trip_through_stack_and_save(tmp_path):
    from flax import nnx

    model = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
    zeroed = lw.zeros_like(model)
    assert isinstance(zeroed.kernel, nnx.Param)
    assert zeroed(jnp.ones(2)).tolist() == [0, 0, 0]
    params = flax.core.freeze({"w": jnp.ones(2)})
    for tree in (model, params, optax.adam(0.1).init(params), {"key": jax.random.key(1)}):
        result = lw.unstack(lw.stack([tree, tree]))[1]
        assert jax.tree.structure(result) == jax.tree.structure(tree)
        lw.save(tree, tmp_path / "f")
        assert lw.equal(lw.load(tmp_path / "f", like=tree), result)


def test_jax_dataclass_keeps_static_fields_and_skips_init():
    @dataclasses.dataclass
    class State:
        x: int
        mode: str

        def __post_init__(self):
            self.x *= 2

    assert len(lw.leaves(State(1, "a"))) == 2
    jax.tree_util.register_dataclass(State, ["x"], ["mode"])
    assert vars(lw.map(operator.neg, State(1, "a"))) == {"x": -2, "mode": "a"}


def test_jax_registration_applies_after_first_use_and_to_namedtuples():
    code = """
import collections, jax, jax.numpy as jnp, leafwise as lw

class Box:
    def __init__(self, item):
        self.item = item

Swapped = collections.namedtuple("Swapped", "a b")
box = Box(jnp.array([6.0]))
assert lw.leaves(box) == [box]
jax.tree_util.register_pytree_node(Box, lambda box: ([box.item], None), lambda _, x: Box(*x))
jax.tree_util.register_pytree_node(Swapped, lambda s: ([s.b], s.a), lambda a, b: Swapped(a, *b))
assert lw.norm([box, 8.0]) == 10
assert lw.map(abs, Swapped(-1, -2)) == (-1, 2)
assert jax.jit(lambda tree: tree * 2)(lw.Tree(box=box)).box.item == 12
"""
    subprocess.run([sys.executable, "-W", "error", "-c", code], check=True)


def test_torch_registration_invalidates_cached_kind():
    class Box:
        def __init__(self, item):
            self.item = item

    box = Box(1)
    assert lw.leaves(box) == [box]
    _pytree.register_pytree_node(Box, lambda box: ([box.item], None), lambda items, _: Box(*items))
    assert lw.map(operator.neg, box).item == -1


def test_mlx_module_is_rebuilt_without_sharing_frozen_keys():
    model = mlx.nn.Sequential(mlx.nn.Conv1d(1, 1, 1), mlx.nn.Linear(1, 1))
    ones_model = lw.ones_like(model)
    ones_model.freeze()
    assert ones_model(mx.ones((1, 1, 1))).item() == 3
    assert (
        len(lw.arrays(model.trainable_parameters())),
        lw.arrays(ones_model.trainable_parameters()),
    ) == (4, [])
    assert lw.map_inplace(mx.zeros_like, model)(mx.ones((1, 1, 1))).item() == 0


def test_load_of_published_checkpoint_matches_safetensors():
    path = hf_hub_download(GPT2, "model.safetensors")
    expected = safetensors.torch.load_file(path)
    for mmap in (False, True):
        loaded = lw.load(path, library="torch", mmap=mmap)
        assert loaded.keys() == expected.keys()
        assert all(torch.equal(loaded[name], expected[name]) for name in expected)


def test_bfloat16_and_tied_weights_are_saved(lib, tmp_path):
    weight = torch.arange(3.0)
    tree = {"half": lib.bfloat16([[1.5, 3e38]]), "a": weight, "b": weight.detach(), "c": weight[1:]}
    lw.save(tree, tmp_path / "f")
    loaded = lw.load(tmp_path / "f")
    assert_same(loaded, tree)
    assert loaded["a"] is loaded["b"]
    assert sorted(safetensors.torch.load_file(tmp_path / "f")) == ["a", "c", "half"]


@needs_nnx
def test_registered_mappings_support_adding_and_removing_keys():
    from flax import nnx

    x = torch.ones(2)
    for tree in (flax.core.freeze({"a": x}), TensorDict(a=x, batch_size=[2]), nnx.State({"a": x})):
        merged = lw.merge(tree, {"b": x})
        assert (type(merged), sorted(merged.keys())) == (type(tree), ["a", "b"])
        assert list(lw.exclude(lw.set(tree, "c", x), "a").keys()) == ["c"]
    output = lw.set(CausalLMOutputWithPast(logits=x), "loss", x[0])
    assert output.loss is output["loss"] is output[0]
    with pytest.raises(lw.StructureError, match="missing key 'a'"):
        lw.stack([TensorDict(a=x), TensorDict(b=x)])


@needs_nnx
def test_registered_containers_change_in_place_unless_they_are_frozen():
    from flax import nnx

    tensordict, linear = TensorDict(a=torch.zeros(2)), nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    frozen = [flax.core.freeze({"a": jnp.zeros(1)}), eqx.nn.LayerNorm(1)]
    tree = lw.map_inplace(lambda x: x * 0 + 7, [tensordict, linear, *frozen])
    assert (tensordict["a"].tolist(), linear.bias[0], tree[2]["a"], tree[3].bias) == (
        [7, 7],
        7,
        7,
        7,
    )
    assert (frozen[0]["a"], frozen[1].bias) == (0, 0)


def test_tensorclass_and_non_tensor_entries_support_chunk():
    @tensorclass
    class Batch:
        x: torch.Tensor
        name: str

    piece = lw.chunk(Batch(torch.arange(4), "n", batch_size=[4]), 2)[1]
    assert (piece.batch_size, piece[0].x, piece.name) == ((2,), 2, "n")
    tensordict = TensorDict(x=torch.ones(3), batch_size=[3]).set_non_tensor("s", ["p", "q", "z"])
    assert lw.cat(lw.chunk(tensordict, 3))[0]["s"] == ["p", "q", "z"]


def test_tensor_keys_compare_by_identity():
    first, second = torch.ones(2), torch.ones(2)
    state = defaultdict(dict, {first: {"m": 1}, second: {"m": 2}})
    assert lw.get(state, (second, "m")) == 2
    assert lw.structure({first: 0}) != lw.structure({second: 0})


def test_save_rejects_module_and_distinguishes_conjugate_views(tmp_path):
    with raises_at(lw.LeafError, ("model",), "state_dict"):
        lw.save({"model": torch.nn.Linear(1, 1)}, tmp_path / "f")
    x = torch.tensor([1j, 2j])
    tree = lw.Tree(a=x[1:], b=x[1:].conj(), c=x.imag, d=x.conj().imag)
    lw.save(tree, tmp_path / "f")
    assert lw.equal(lw.load(tmp_path / "f"), tree)
    assert lw.equal(pickle.loads(pickle.dumps(tree)), tree)


def test_load_rebuilds_template_from_loaded_leaves(tmp_path):
    saved = TensorDict({"a": torch.ones(3, 2), "b": torch.ones(3)}, [3])
    lw.save(saved, tmp_path / "file")
    assert lw.load(tmp_path / "file", like=saved * 0).batch_size == (3,)
    assert list(lw.load(tmp_path / "file", like=saved * 0, select="b").keys()) == ["b"]
    lw.save({"shape": saved.shape}, tmp_path / "file")
    assert lw.load(tmp_path / "file", like={"shape": torch.Size()}) == {"shape": (3,)}


def make_tiny_mistral(window):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 9}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MistralConfig(**sizes, **heads, sliding_window=window)
    return transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)


def make_static_cache(model, ids):
    cache = transformers.StaticCache(config=model.config, max_cache_len=8)
    model(ids, **{CACHE_KEYWORD: cache})
    return cache


def test_slicing_cache_updates_token_count():
    model, ids = make_tiny_mistral(16), torch.randint(9, (2, 6))
    full_output = model(ids, use_cache=True)
    rows = [lw.getitem(row, np.s_[:, :4]) for row in lw.unstack(full_output.past_key_values)]
    cache = lw.getitem(full_output.past_key_values, np.s_[:, :, :4])
    assert lw.equal(lw.stack(rows), cache)
    lw.assert_close(
        model(ids[:, 4:], **{CACHE_KEYWORD: cache}).logits, full_output.logits[:, 4:], atol=1e-5
    )


@pytest.mark.parametrize("kind", ["sliding", pytest.param("static", marks=needs_token_counter)])
def test_slicing_rejects_cache_without_one_position_per_token(kind):
    ids = torch.randint(9, (2, 6))
    if kind == "sliding":
        cache = make_tiny_mistral(4)(ids, use_cache=True).past_key_values
    else:
        cache = make_static_cache(make_tiny_mistral(None), ids)
    with pytest.raises(lw.StructureError, match="crop"):
        lw.getitem(cache, np.s_[:, :, :2])


@needs_token_counter
def test_cat_joins_static_caches_of_different_batch_sizes():
    model, ids = make_tiny_mistral(None), torch.randint(9, (3, 6))
    cache = lw.cat([make_static_cache(model, part) for part in ids[:, :5].split([1, 2])])
    assert cache.layers[0].batch_size == 3
    next_output = model(ids[:, 5:], **{CACHE_KEYWORD: cache})
    lw.assert_close(next_output.logits, model(ids).logits[:, 5:], atol=1e-5)


@needs_token_counter
def test_load_rejects_static_cache_with_different_token_count(tmp_path):
    model, ids = make_tiny_mistral(None), torch.randint(9, (2, 6))
    cache = make_static_cache(model, ids)
    lw.save(cache, tmp_path / "f")
    assert lw.equal(lw.load(tmp_path / "f", like=lw.zeros_like(cache)), cache)
    with pytest.raises(lw.StructureError, match=r"cumulative_length: .* 6 in the file"):
        lw.load(tmp_path / "f", like=make_static_cache(model, ids[:, :1]))


@pytest.mark.parametrize("kind", ["sliding", pytest.param("static", marks=needs_token_counter)])
def test_loading_flat_dict_into_cache_requires_same_token_count(tmp_path, kind):
    def make_cache(ids):
        if kind == "sliding":
            return make_tiny_mistral(3)(ids, use_cache=True).past_key_values
        return make_static_cache(make_tiny_mistral(None), ids)

    def load_flat_dict(flat, like, **options):
        safetensors.torch.save_file(
            {name: torch.as_tensor(value).contiguous() for name, value in flat.items()},
            tmp_path / "f",
        )
        return lw.load(tmp_path / "f", like=like, **options)

    ids = torch.randint(9, (2, 6))
    cache, earlier = make_cache(ids), make_cache(ids[:, :4])
    flat = lw.to_flat(cache)
    arrays = {name: value for name, value in flat.items() if "cumulative" not in name}
    path = ("layers", 0, "cumulative_length")
    for fill in (lw.from_flat, load_flat_dict):
        assert lw.equal(fill(flat, lw.zeros_like(cache)), cache)
        with raises_at(lw.StructureError, path, "6 in the (file|flat dict), 4 in `like`"):
            fill(flat, earlier)
        with raises_at(lw.StructureError, path, 'missing="keep"'):
            fill(arrays, earlier)
        assert fill(arrays, earlier, missing="keep").get_seq_length() == 4


@needs_token_counter
def test_device_transfer_moves_token_counter_of_static_cache():
    cache = make_static_cache(make_tiny_mistral(None), torch.randint(9, (2, 6)))
    layer = lw.to(cache, device="meta").layers[0]
    assert layer.device == layer.keys.device == layer.cumulative_length.device
    assert layer.cumulative_length.is_meta
    assert cache.get_seq_length() == 6


def make_tied_nnx_model(seed):
    from flax import nnx

    class Tied(nnx.Module):
        def __init__(self, rngs):
            self.a, self.b = nnx.Linear(2, 2, rngs=rngs), nnx.Linear(2, 2, rngs=rngs)
            self.b.kernel = self.a.kernel
            self.alias = self.a

    return Tied(nnx.Rngs(seed))


@needs_nnx
@pytest.mark.needs(flax=">=0.11")
def test_shared_flax_variable_stays_shared(tmp_path):
    model = make_tied_nnx_model(0)
    lw.save(model, tmp_path / "f")
    deduplicated = {
        name: x for name, x in lw.to_flat(model).items() if not name.startswith("alias")
    }
    del deduplicated["a.kernel.value"]
    for result in (
        lw.copy(model),
        lw.to(model, "cpu"),
        lw.load(tmp_path / "f", like=make_tied_nnx_model(1)),
        lw.from_flat(deduplicated, like=make_tied_nnx_model(1)),
    ):
        assert result.a.kernel is result.b.kernel is result.alias.kernel is not model.a.kernel
        assert_same(jax.tree.leaves(result), jax.tree.leaves(model))
    with pytest.raises(lw.StructureError, match="tied to"):
        lw.from_flat(deduplicated | {"a.kernel.value": jnp.ones((2, 2))}, like=model)


@needs_nnx
@pytest.mark.needs(flax=">=0.11")
def test_from_flat_accepts_shared_flax_variable_under_jit():
    model, like = make_tied_nnx_model(0), make_tied_nnx_model(1)
    filled = jax.jit(lambda flat: lw.from_flat(flat, like=like))(lw.to_flat(model))
    assert_same(jax.tree.leaves(filled), jax.tree.leaves(model))


def test_tensordict_params_is_rejected():
    params = TensorDict.from_module(torch.nn.Linear(2, 2), as_module=True)
    with raises_at(lw.LeafError, ("p",), "unsupported leaf type TensorDictParams"):
        lw.copy({"p": params})
    assert lw.size(params.to_tensordict()) == 6


def test_copy_passes_through_numpy_constant_of_mlx_module():
    model = mlx.nn.Linear(2, 2)
    model.table = np.arange(3)
    assert lw.copy(model).table is model.table
