"""Tests of jagged tensors, packed sequences, mocked CUDA streams and torch's tracers."""

import contextlib
import io
import operator
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils.rnn import pack_sequence

import leafwise as lw
from leafwise import Tree
from leafwise.backends.torch import cuda

pytestmark = pytest.mark.needs("torch")

ROW_LENGTHS = [2, 0, 3, 1]


def make_jagged_tensor(rows=range(4)):
    tensors = [torch.full((ROW_LENGTHS[row], 2), float(row)) for row in rows]
    return torch.nested.nested_tensor(tensors, layout=torch.jagged)


def to_row_lists(tensor):
    assert tensor.layout is torch.jagged
    return [row.tolist() for row in tensor.unbind()]


@pytest.mark.parametrize(
    "key", [slice(1, 3), slice(None, None, -1), [3, 0, 0], np.array([True, False, True, False])]
)
def test_getitem_selects_rows_of_a_jagged_tensor(key):
    selected = lw.getitem({"x": make_jagged_tensor(), "n": torch.arange(4)}, key)
    assert to_row_lists(selected["x"]) == to_row_lists(
        make_jagged_tensor(np.arange(4)[key].tolist())
    )
    assert selected["n"].tolist() == np.arange(4)[key].tolist()


def test_jagged_tensor_supports_chunk_cat_cast_equal_and_save(tmp_path):
    tree = {"x": make_jagged_tensor()}
    chunks = lw.chunk(tree, 3)
    assert [to_row_lists(chunk["x"]) for chunk in chunks] == [
        to_row_lists(make_jagged_tensor(rows)) for rows in ([0, 1], [2], [3])
    ]
    assert to_row_lists(lw.cat(chunks)["x"]) == to_row_lists(tree["x"])
    assert lw.to(tree, dtype="float64")["x"].dtype == torch.float64
    assert lw.equal(tree, {"x": make_jagged_tensor()})
    assert not lw.equal(tree, {"x": make_jagged_tensor([0, 2, 1, 3])})
    lw.save(tree, tmp_path / "tree")
    assert to_row_lists(lw.load(tmp_path / "tree")["x"]) == to_row_lists(tree["x"])
    with pytest.raises(lw.LeafError):
        lw.to(tree, library="numpy")


def test_the_batch_sizes_of_a_packed_sequence_stay_on_the_cpu():
    packed = pack_sequence([torch.ones(3), torch.ones(2)], enforce_sorted=False)
    moved = lw.to({"x": packed}, device="meta")["x"]
    assert (moved.data.is_meta, moved.sorted_indices.is_meta) == (True, True)
    assert moved.batch_sizes.tolist() == [2, 2, 1]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "trace",
    [
        lambda function, *args: make_fx(function)(*args),
        lambda function, *args: make_fx(function, pre_dispatch=True)(*args),
        lambda function, *args: torch.jit.trace(function, args),
    ],
)
def test_traced_index_is_not_recorded_as_a_constant(trace):
    def take_rows(x, index):
        return lw.getitem({"a": x, "b": -x}, index)["b"]

    x = torch.arange(5.0)
    assert trace(take_rows, x, torch.tensor([0, 1]))(x, torch.tensor([4, 2])).tolist() == [-4, -2]


class NormalizeByNorm(torch.nn.Module):
    def forward(self, tree):
        return tree["a"] / lw.norm(tree)


def test_export_supports_a_dynamic_batch_size():
    batch = {0: torch.export.Dim("batch", min=2)}
    tree = {"a": torch.ones(4, 2), "b": torch.ones(4)}
    shapes = ({"a": batch, "b": batch},)
    program = torch.export.export(NormalizeByNorm(), (tree,), dynamic_shapes=shapes, strict=False)
    result = program.module()({"a": torch.ones(12, 2), "b": torch.ones(12)})
    torch.testing.assert_close(result, torch.full((12, 2), 1 / 6))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.needs(torch=">=2.13")
def test_exported_program_with_tree_input_round_trips():
    tree = Tree(a=torch.tensor([3.0]), b=torch.tensor([4.0]))
    file = io.BytesIO()
    torch.export.save(torch.export.export(NormalizeByNorm(), (tree,), strict=False), file)
    file.seek(0)
    torch.testing.assert_close(torch.export.load(file).module()(tree), torch.tensor([0.6]))


@pytest.mark.parametrize("size", [1024, 1025])
def test_std_of_large_numbers_matches_torch_at_any_size(size):
    x = torch.linspace(1e20, 2e20, size)
    torch.testing.assert_close(lw.std({"x": x}, 0, correction=1)["x"], x.std(0))


@pytest.mark.parametrize("size", [2, 100_000])
def test_cat_accepts_an_empty_1d_tensor_at_any_size(size):
    x = torch.ones(size, 3)
    assert torch.equal(lw.cat([{"x": torch.empty(0)}, {"x": x}])["x"], x)


def test_pin_memory_returns_non_torch_arrays_unchanged(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor + 1)
    pinned = Tree(a=torch.zeros(1), b=np.zeros(1), name="run").pin_memory()
    assert (pinned.a.tolist(), pinned.b.tolist(), pinned.name) == ([1], [0], "run")


@pytest.mark.parametrize("operation", [operator.add, operator.sub, operator.mul, operator.truediv])
def test_arithmetic_operators_use_side_streams(request, monkeypatch, operation):
    streams = []
    request.addfinalizer(cuda._STREAMS.clear)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: streams.append(Mock()) or streams[-1])
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", Mock())
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.Tensor, "record_stream", Mock())
    tree = Tree(a=torch.ones(2), b=torch.ones(3))
    with lw.streams(2):
        result = operation(tree, tree)
    assert result.b.tolist() == [operation(1, 1)] * 3
    assert [stream.wait_stream.call_count for stream in streams] == [1, 1]
    assert torch.cuda.current_stream().wait_stream.call_count == 2


@pytest.mark.parametrize("start", [0, 1])
def test_tensor_memory_is_not_read_inside_functionalize(tmp_path, start):
    def call_functionalized(function):
        return torch.func.functionalize(lambda x: function((x + 1)[start:]))(torch.arange(3.0))

    assert call_functionalized(lambda x: lw.getitem({"x": x}, x == 2))["x"].tolist() == [2]
    assert call_functionalized(lambda x: lw.equal([x], [x + 0]))
    for read in (
        lambda x: lw.assert_finite([x / 0]),
        lambda x: lw.save([x], tmp_path / "file"),
        lambda x: lw.save([(x * 1j).conj()], tmp_path / "file"),
    ):
        with pytest.raises(lw.LeafError, match="traced"):
            call_functionalized(read)
