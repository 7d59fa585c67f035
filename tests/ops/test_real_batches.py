"""Tests for operations on the batches that data loaders, tokenizers and models produce."""

import dataclasses
import io
import tracemalloc
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import mlx.core as mx
import mlx.nn
import mlx.utils
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import tokenizers
import torch
import transformers
from PIL import Image
from torch.utils.data import default_collate

import leafwise as lw
from libraries import assert_same, to_numpy
from role_cases import Cache, to_comparable
from strategies import raises_at

pytestmark = pytest.mark.needs("torch", "jax", "mlx", "transformers", "equinox")

arange = torch.arange
UNIX_TIMES = [1767539159.1, 1767539189.4]


def create_chat(turn_count):
    return [{"role": "user", "content": f"{turn_count}.{turn}"} for turn in range(turn_count)]


@pytest.mark.parametrize(
    "column",
    [
        [{"a": 0}, {"a": 1}, {"a": 2}],
        [create_chat(1), create_chat(2), create_chat(3)],
        [Path("a"), Path("b"), Path("c")],
        [("a", 0), ("b", 1), ("c", 2)],
        [Image.new("L", (side, side)) for side in (1, 2, 3)],
        list(np.array([0.5, 1.5, 2.5])),
    ],
    ids=["dicts", "chats", "paths", "pairs", "images", "NumPy scalars"],
)
def test_row_operations_apply_to_list_column(lib, column):
    batch = {"r": lib.arange(3), "truth": column}
    assert lw.getitem(batch, [2, 1, 0])["truth"] == column[::-1]
    assert [piece["truth"] for piece in lw.chunk(batch, 2)] == [column[:2], column[2:]]
    for piece in lw.minibatches(batch, 2, shuffle=0):
        assert piece["truth"] == [column[i] for i in piece["r"].tolist()]


def test_row_operations_apply_to_strings_from_default_collate():
    batch = default_collate([(0, "a"), (1, "b")])
    assert_same(lw.getitem(batch, [1]), [torch.tensor([1]), ("b",)])
    assert_same(lw.cat(lw.chunk(batch, 2)), batch)


def test_list_of_arrays_with_different_lengths_requires_rows_marker(lib):
    ids = [lib.arange(3), lib.arange(2)]
    with raises_at(lw.LeafError, ("ids", 0), r"lw\.Rows"):
        lw.getitem({"y": lib.arange(2), "ids": ids}, [1, 0])
    actual = lw.getitem({"y": lib.arange(2), "ids": lw.Rows(ids)}, [1, 0])
    assert_same(actual["ids"], lw.Rows(ids[::-1]))


def test_detection_targets_require_rows_marker(lib):
    def create_output(column, start):
        targets = column({"boxes": lib.arange(1, 4) + i} for i in (start, start + 1))
        return {"logits": lib.arange(2, 3), "targets": targets}

    with pytest.raises(lw.LeafError, match=r"(?s)at targets.*lw\.Rows"):
        lw.cat([create_output(list, 0), create_output(list, 2)])
    actual = lw.cat([create_output(lw.Rows, 0), create_output(lw.Rows, 2)])
    assert_same(actual["targets"], lw.Rows({"boxes": lib.arange(1, 4) + i} for i in range(4)))


def test_leaves_of_different_lengths_require_disabling_the_aligned_option():
    batch = {"ids": arange(2), "patches": arange(6)}
    for call in (lambda: lw.chunk(batch, 2), lambda: lw.getitem(batch, [1, 0])):
        with raises_at(lw.LeafError, ("patches",), "aligned=False"):
            call()
    assert_same(
        lw.chunk(batch, 2, aligned=False)[1], {"ids": arange(1, 2), "patches": arange(3, 6)}
    )


def test_chunk_splits_column_of_none():
    piece = lw.chunk({"r": arange(4), "error": [None, None, "late", None]}, 2)[0]
    assert [part["error"] for part in lw.chunk(piece, 2)] == [[None], [None]]


@pytest.mark.parametrize("row_count", [2, 3])
@pytest.mark.parametrize("create_entry", [list, tuple, lambda texts: [{"text": t} for t in texts]])
def test_transposed_captions_are_indexed_correctly_or_rejected(row_count, create_entry):
    samples = [{"y": i, "captions": create_entry([f"{i}a", f"{i}b"])} for i in range(row_count)]
    try:
        actual = lw.getitem(default_collate(samples), [1, 0])
    except lw.LeafError as error:
        actual = error
    if isinstance(actual, lw.LeafError):
        assert (actual.path[0], "Rows" in str(actual)) == ("captions", True)
    else:
        assert_same(actual, default_collate([samples[1], samples[0]]))


def test_numpy_scalars_in_sample_behave_like_python_numbers():
    samples = [{"ids": list(np.arange(3) + i)} for i in range(2)]
    assert_same(lw.collate(samples), {"ids": torch.tensor([[0, 1, 2], [1, 2, 3]])})
    assert lw.stack([{"ids": list(np.arange(n))} for n in (1, 2)], pad=9)["ids"].tolist() == [
        [0, 9],
        [0, 1],
    ]


@pytest.mark.parametrize(
    "leaf",
    [pd.DataFrame({"a": range(4)}), scipy.sparse.eye(4, format="csr"), Cache()],
    ids=["DataFrame", "sparse", "cache"],
)
def test_row_operations_reject_unknown_leaves(leaf):
    batch = {"y": arange(4), "meta": {"x": leaf}}
    for call in (lambda: list(lw.minibatches(batch, 2)), lambda: lw.getitem(batch, [1, 0])):
        with raises_at(lw.LeafError, ("meta", "x"), r"(?s)at meta\.x.*[sS]tatic"):
            call()
    assert lw.getitem(batch, [1], static="meta")["meta"]["x"] is leaf


@pytest.mark.parametrize(
    ("xp", "call", "order"),
    [
        (np, lambda t: np.take(t, [2, 0]), [2, 0]),
        (np, np.flip, [2, 1, 0]),
        (torch, lambda t: torch.gather(t, 0, torch.tensor([2, 0])), [2, 0]),
        (torch, lambda t: torch.index_select(t, 0, torch.tensor([2, 0])), [2, 0]),
        (torch, lambda t: t.roll(1), [2, 0, 1]),
        (torch, lambda t: t.narrow(0, 1, 2), [1, 2]),
        (torch, lambda t: t.repeat_interleave(torch.tensor([2, 0, 1])), [0, 0, 2]),
    ],
    ids="take flip gather index_select roll narrow repeat_interleave".split(),
)
def test_library_functions_reorder_string_column(xp, call, order):
    actual = call(lw.Tree(id=xp.arange(3), name=["a", "b", "c"]))
    assert (actual.id.tolist(), actual["name"]) == (order, ["abc"[i] for i in order])


def test_operations_accept_parameter_iterators():
    ema, net = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    average = (ema.weight + net.weight) / 2
    lw.lerp_inplace(ema.parameters(), net.parameters(), 0.5)
    torch.testing.assert_close(ema.weight, average)
    net(torch.ones(2)).sum().backward()
    assert lw.norm(p.grad for p in net.parameters()).item() == pytest.approx(6**0.5)


@pytest.mark.parametrize(
    "call", [lambda m: lw.to(m, "cpu"), lw.copy, lw.size, lambda m: lw.lerp_inplace(m, m, 0.5)]
)
def test_operations_reject_torch_module(call):
    net = torch.nn.Linear(1, 1)
    for tree, path in [(net, ()), ([net, net], (0,)), ({"net": net}, ("net",))]:
        with raises_at(lw.LeafError, path, r"state_dict\(\)"):
            call(tree)


def test_arithmetic_rejects_pandas_series():
    with raises_at(lw.LeafError, ("s",), "Series; convert it to arrays"):
        lw.Tree(s=pd.Series([1, 2])) * 2


def test_operations_include_python_numbers(lib):
    tree = lw.Tree(w=lib.array([1.0]), loss=float("nan"))
    xp = torch if lib.name == "torch" else np
    assert not xp.isfinite(tree).all()
    tree["loss"] = 2.0
    assert xp.negative(tree).loss == (-tree).loss == -2
    assert lw.size(tree) == float(lw.sum(tree) / lw.mean(tree)) == 2
    assert_same(lw.zeros_like({"loss": 2.5}), {"loss": 0.0})
    assert lw.ravel({"mu": 0.5, "w": lib.arange(1)})[0].tolist() == [0.5, 0]


def test_operators_apply_to_datetime_arrays():
    late, early = np.array(["2020-01-03"], "M8[D]"), np.array(["2020-01-01"], "M8[D]")
    assert_same((lw.Tree(t=late) - lw.Tree(t=early))["t"], late - early)
    assert_same((lw.Tree(t=late) > lw.Tree(t=early))["t"], late > early)
    for kind in "mM":
        assert not lw.equal(np.array([1], f"{kind}8[ns]"), np.array([1], f"{kind}8[ps]"))


def test_reduction_without_dim_returns_one_value():
    tree = lw.Tree(a=np.array([1.0, 2.0]), b=np.array([[6.0]]))
    for reduce in (np.std, np.var, np.nanmean, np.median, np.prod, np.ptp):
        assert float(reduce(tree)) == pytest.approx(reduce([1.0, 2.0, 6.0]))


def test_function_with_several_outputs_returns_several_trees():
    tree = lw.Tree(a=torch.tensor([1, 5]), b=torch.tensor([4, 2]))
    values, indices = torch.max(tree, 0)
    assert (to_comparable(values), to_comparable(indices)) == ({"a": 5, "b": 4}, {"a": 1, "b": 0})
    assert [type(part) for part in (values, indices, *tree.unbind(0))] == [lw.Tree] * 4


def test_unix_timestamps_keep_precision(lib):
    samples = [{"x": lib.array([0.0]), "t": time, "r": 0.5} for time in UNIX_TIMES]
    for batch in (lw.collate(samples, library=lib.name), lw.stack(samples)):
        assert batch["t"].tolist() == UNIX_TIMES
        assert batch["r"].dtype == (np.float64 if lib.name == "numpy" else lib.xp.float32)
    buffer = lw.zeros_like(samples[0], batch=2)
    for row, sample in enumerate(samples):
        lw.setitem(buffer, row, sample)
    assert buffer["t"].tolist() == UNIX_TIMES
    with raises_at(lw.LeafError, ("t",), "float64"):
        lw.setitem({"t": lib.array([0.0])}, 0, {"t": UNIX_TIMES[0]})


@pytest.mark.parametrize("missing_entry", [{}, {"labels": None}], ids=["missing", "None"])
def test_missing_labels_are_filled_with_pad_value(missing_entry):
    samples = [{"x": 0, "labels": [1, 2]}, {"x": 1, **missing_entry}]
    for order in (1, -1):
        actual = lw.collate(samples[::order], pad={"labels": -100}, missing="fill")
        assert actual["labels"].tolist() == [[1, 2], [-100, -100]][::order]


def test_nan_fills_floats_and_dates():
    actual = lw.stack(
        [{"v": 1.5, "t": np.datetime64("2020-01-01")}, {}], pad=np.nan, missing="fill"
    )
    assert np.isnan(actual["v"]).tolist() == np.isnat(actual["t"]).tolist() == [False, True]


def test_tokenizer_accepts_collated_text():
    word_tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({"a": 0, "b": 1}, unk_token="a")
    )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=word_tokenizer)
    batch = lw.collate(
        [{"text": "b", "chat": create_chat(1)}, {"text": "a", "chat": create_chat(2)}], keep="chat"
    )
    assert tokenizer(batch["text"])["input_ids"] == [[1], [0]]
    assert_same(batch["chat"], lw.Rows([create_chat(1), create_chat(2)]))


def test_python_floats_are_stacked(lib):
    outputs = [{"y": lib.arange(2), "loss": loss} for loss in (0.5, 1.5)]
    assert to_numpy(lw.cat(outputs, scalars="stack")["loss"]).tolist() == [0.5, 1.5]
    actual = lw.stack([0.0, lib.xp.ones(())])
    assert (lib.is_array(actual), actual.tolist()) == (True, [0, 1])


def test_stacked_equinox_layers_with_dropout_are_callable():
    keys, x = jax.random.split(jax.random.key(0), 2), jnp.ones(2)
    layers = [eqx.nn.Sequential([eqx.nn.Linear(2, 2, key=key), eqx.nn.Dropout()]) for key in keys]
    stacked = lw.stack(layers)
    actual = eqx.filter_vmap(lambda layer: layer(x, key=keys[0]))(stacked)
    assert_same(actual, jnp.stack([layer(x, key=keys[0]) for layer in layers]), rtol=1e-5)
    arrays, rest = eqx.partition(stacked, eqx.is_array)
    actual, _ = jax.lax.scan(lambda h, a: (eqx.combine(a, rest)(h, key=keys[0]), None), x, arrays)
    assert_same(actual, layers[1](layers[0](x, key=keys[0]), key=keys[0]), rtol=1e-5)


def test_where_condition_does_not_add_axis(lib):
    actual = lw.where(lib.array([[True], [False]]), {"r": lib.array([1, 2])}, 0)
    assert_same(actual, {"r": lib.array([1, 0])})


def test_merge_recurses_into_lists_of_layers():
    base, adapter = {"layers": [{"w": 1}]}, {"layers": [{"lora": 5}]}
    assert lw.merge(base, adapter) == mlx.utils.tree_merge(base, adapter)


def test_tree_methods_match_module_level_functions():
    tree = lw.Tree(a={"x": arange(2)}, b=arange(2))
    assert ("a", "x") in tree
    assert ("a", "y") not in tree
    assert tree.get(("a", "x")) is tree.a.x
    assert (
        to_comparable(tree.select("a"))
        == to_comparable(lw.select(tree, "a"))
        == {"a": {"x": ("array", [0, 1])}}
    )
    assert to_comparable(lw.to(tree, "cpu")) == to_comparable(tree.to("cpu")) == to_comparable(tree)
    with pytest.raises((TypeError, ValueError), match=r"dim.*axis"):
        lw.stack([tree, tree], dim=0, axis=1)


def test_cat_pads_caches_of_different_lengths():
    def create_cache(token_count):
        cache = transformers.DynamicCache()
        cache.update(torch.ones(1, 2, token_count, 4), torch.ones(1, 2, token_count, 4), 0)
        return cache

    keys = lw.cat([create_cache(1), create_cache(3)], pad=0).layers[0].keys
    assert keys[:, 0, :, 0].tolist() == [[1, 0, 0], [1, 1, 1]]
    with pytest.raises(lw.LeafError, match="pad="):
        lw.cat([create_cache(1), create_cache(3)])


def test_dict_subclass_dataclass_is_indexed_correctly_or_rejected():
    @dataclasses.dataclass
    class Output(dict):
        logits: torch.Tensor

    try:
        actual = lw.getitem({"out": Output(arange(3))}, [2])["out"].logits.tolist()
    except (lw.LeafError, lw.StructureError) as error:
        actual = error.path
    assert actual in ([2], ("out",))


def measure_peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "call", [lw.Tree, lambda tree: lw.merge(tree, tree)], ids=["Tree", "merge"]
)
def test_wide_cycle_is_rejected_with_bounded_memory(call):
    cycle = {f"k{i}": i for i in range(100_000)}
    cycle["self"] = cycle

    def assert_cycle_raises():
        with pytest.raises(lw.StructureError, match=r"cycle|itself"):
            call(cycle)

    assert measure_peak_bytes(assert_cycle_raises) < 100e6


def test_to_dict_rejects_exponentially_shared_subtrees():
    tree = lw.Tree(x=1)
    for _ in range(60):
        parent = lw.Tree()
        parent["a"] = parent["b"] = tree
        tree = parent
    with pytest.raises(lw.StructureError):
        tree.to_dict()


@pytest.mark.parametrize("column", [list, lw.Rows])
def test_getitem_does_not_copy_unselected_rows(column):
    batch = {"y": arange(2048), "ids": column([i] * 256 for i in range(2048))}
    assert lw.getitem(batch, slice(8))["ids"] == batch["ids"][:8]
    # Copying all tokens into a list would allocate 4 MB.
    assert measure_peak_bytes(lambda: lw.getitem(batch, slice(8))) < 200_000


def test_minibatch_memory_does_not_depend_on_dataset_size():
    row_count = 100_000
    epoch = iter(
        lw.minibatches({"y": np.arange(row_count), "text": ["a"] * row_count}, 8, shuffle=0)
    )
    assert next(epoch)["text"] == ["a"] * 8
    # Copying the "text" column would allocate 800 kB.
    assert measure_peak_bytes(lambda: [next(epoch) for _ in range(10)]) < 100_000


def test_torch_and_numpy_functions_split_each_leaf_independently():
    tree = lw.Tree(a=arange(2), b={"x": arange(6)})
    halves = [{"a": arange(i, i + 1), "b": {"x": arange(3 * i, 3 * i + 3)}} for i in range(2)]
    assert to_comparable(list(torch.chunk(tree, 2))) == to_comparable(halves)
    assert to_comparable(list(torch.split(tree, lw.Tree(a=1, b=3)))) == to_comparable(halves)
    assert to_comparable(list(np.split(lw.to(tree, "numpy"), 2))) == to_comparable(halves)
    assert to_comparable(torch.cat(torch.chunk(tree, 2))) == to_comparable(tree)
    assert to_comparable(torch.index_select(tree, 0, arange(1))) == to_comparable(
        {"a": arange(1), "b": {"x": arange(1)}}
    )
    uneven = torch.split(lw.Tree(a=arange(3), b=arange(4)), 2)
    assert to_comparable(uneven[1]) == to_comparable({"a": arange(2, 3), "b": arange(2, 4)})


def test_library_constants_pass_through():
    constants = [torch.Size([2, 3]), torch.float16, torch.device("cpu"), torch.relu, jnp.float32]
    constants += [jax.devices()[0], jax.nn.relu, jax.jit(abs), mx.float16, mx.cpu, mlx.nn.relu]
    for constant in constants:
        tree = lw.Tree(y=arange(2), x=constant)
        assert tree[[1]]["x"] == (tree * 2)["x"] == lw.cat([tree, tree])["x"] == constant
        assert lw.size(tree) == 2


def assert_markers_preserved(actual, tree):
    assert (type(actual["ragged"]), type(actual["size"])) == (lw.Rows, lw.Static)
    assert to_comparable(actual) == to_comparable(tree)


@pytest.mark.parametrize("create_container", [dict, lw.Tree])
def test_jit_preserves_rows_and_static(create_container):
    tree = create_container(
        y=jnp.arange(2), ragged=lw.Rows([jnp.ones(3), jnp.ones(1)]), size=lw.Static([4, 4])
    )
    assert_markers_preserved(jax.jit(lambda t: t)(tree), tree)
    assert_markers_preserved(
        jax.jit(lambda t: lw.getitem(t, [1, 0]))(tree), lw.getitem(tree, [1, 0])
    )
    assert len(jax.tree.leaves(tree)) == 3
    zeros = jax.jit(lambda t: jnp.zeros(t["size"].value))
    assert zeros(tree).shape == (4, 4)
    assert zeros(create_container({**tree, "size": lw.Static([2, 1])})).shape == (2, 1)


@pytest.mark.parametrize("create_container", [dict, lw.Tree])
def test_torch_vmap_and_save_preserve_rows_and_static(create_container):
    tree = create_container(
        y=arange(2), ragged=lw.Rows([arange(2), arange(6).reshape(2, 3)]), size=lw.Static([4, 4])
    )
    assert_markers_preserved(torch.vmap(lambda t: t)(tree), tree)
    file = io.BytesIO()
    torch.save(tree, file)
    file.seek(0)
    assert_markers_preserved(torch.load(file, weights_only=True), tree)
