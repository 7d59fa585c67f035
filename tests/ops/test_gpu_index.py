"""Tests for indexing on a CUDA device. `test_device_index.py` runs the same code on the CPU."""

import contextlib
import warnings

import pytest
import torch

import leafwise as lw

pytestmark = [
    pytest.mark.needs("torch"),
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
    pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype"),
]


@contextlib.contextmanager
def set_sync_debug_mode(mode):
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def make_tree(device):
    tree = lw.Tree(x=torch.arange(24.0).reshape(3, 4, 2), n=torch.arange(12).reshape(3, 4))
    return tree.to(device)


READS = {
    "getitem": lambda tree, index: tree[index],
    "0-d": lambda tree, index: tree[index[0]],
    "0-d on the second axis": lambda tree, index: tree[::-1, index[0]],
    "non-adjacent": lambda tree, index: tree[1, None, index],
    "int32": lambda tree, index: tree[:, index.int()],
    "index_select": lambda tree, index: tree.index_select({"x": 1}, index, aligned=False),
    "take_along": lambda tree, index: tree.take_along(index.expand(3, 2), 1),
    "where": lambda tree, index: tree.where(tree.n[:, 0] > index[1], 0),
    "repeat": lambda tree, index: tree.repeat(2),
}
WRITES = {
    "number": lambda tree, index: lw.setitem(tree, index, 7),
    "number on the second axis": lambda tree, index: lw.setitem(tree, (slice(None), index), 7),
    "rows": lambda tree, index: lw.setitem(tree, index, tree[:2] * 2),
    "two arrays": lambda tree, index: lw.setitem(tree, (index, index), 7),
    "0-d": lambda tree, index: lw.setitem(tree, index[0], tree[0] + 1),
}
SYNCHRONIZING_OPERATIONS = WRITES | {
    "mask": lambda tree, index: tree[tree.n[:, 0] > 0],
    "masked write": lambda tree, index: lw.setitem(tree, tree.n > 4, 0),
    "counts": lambda tree, index: tree.repeat(tree.n[:, 0]),
}


@pytest.mark.parametrize("name", READS)
def test_read_does_not_synchronize(name):
    tree, index = make_tree("cuda"), torch.tensor([-1, 0], device="cuda")
    with set_sync_debug_mode("error"):
        actual = READS[name](tree, index)
    assert all(leaf.is_cuda for leaf in lw.leaves(actual))
    lw.assert_close(actual.to("cpu"), READS[name](make_tree("cpu"), index.cpu()))


@pytest.mark.parametrize("name", SYNCHRONIZING_OPERATIONS)
def test_write_or_mask_synchronizes_at_most_once(name):
    tree, index = make_tree("cuda"), torch.tensor([-1, 0], device="cuda")
    with set_sync_debug_mode("warn"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        actual = SYNCHRONIZING_OPERATIONS[name](tree, index)
    assert sum("synchronizing" in str(warning.message) for warning in caught) <= 1
    lw.assert_close(actual.to("cpu"), SYNCHRONIZING_OPERATIONS[name](make_tree("cpu"), index.cpu()))


@pytest.mark.parametrize("operation", [*READS.values(), *WRITES.values()], ids=[*READS, *WRITES])
def test_cuda_graph_replays_with_new_indices(operation):
    tree, index = make_tree("cuda"), torch.tensor([0, 1], device="cuda")
    operation(make_tree("cuda"), index)  # Loads the kernels before the capture starts.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = operation(tree, index)
    index.copy_(torch.tensor([-1, 0]))
    graph.replay()
    lw.assert_close(actual.to("cpu"), operation(make_tree("cpu"), index.cpu()))


def test_out_of_range_write_leaves_the_tree_unchanged():
    tree = make_tree("cuda")
    with pytest.raises(IndexError, match="index 3 is out of range"):
        tree[torch.tensor([0, 3], device="cuda")] = 7
    lw.assert_close(tree.to("cpu"), make_tree("cpu"))


def test_last_value_is_stored_for_duplicate_indices():
    tree = lw.Tree(a=torch.zeros(2, 64), b=torch.zeros(2)).to("cuda")
    values = torch.arange(30000.0, device="cuda")
    tree[torch.zeros(30000, dtype=torch.int64, device="cuda")] = {"a": values[:, None], "b": values}
    assert (tree[0] == 29999).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_std_along_a_dim_does_not_overflow(dtype):
    values = torch.outer(torch.linspace(-1, 1, 40), torch.tensor([1e20, 1])).to("cuda", dtype)
    with set_sync_debug_mode("error"):
        actual = lw.std([values], 0)[0]
    torch.testing.assert_close(actual, values.double().std(0, correction=0).to(dtype))
