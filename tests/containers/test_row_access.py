"""Tests row access from a torch `DataLoader`, writes to MLX arrays, and concurrent reads."""

import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import leafwise as lw
from libraries import Library, assert_same
from strategies import raises_at

pytestmark = pytest.mark.needs("torch", "mlx")


def test_dataloader_rejects_tree_and_suggests_a_working_call():
    tree = lw.Tree(x=torch.arange(100), y=torch.arange(100.0))
    with pytest.raises(TypeError, match=r"DataLoader\(lw\.pack\(tree\), collate_fn=lw\.collate\)"):
        list(DataLoader(tree, 10))
    batches = list(DataLoader(lw.pack(tree), 10, collate_fn=lw.collate))
    assert lw.equal(lw.cat(batches), tree)


@pytest.fixture
def scatter_devices(monkeypatch):
    """Simulate an Apple GPU, which cannot scatter 8-byte dtypes.

    Return the list of devices that support an 8-byte scatter.
    """
    supported, current = [mx.cpu], [None]
    original = mx.array.__setitem__

    @contextlib.contextmanager
    def use_stream(device):
        current.append(device)
        yield
        current.pop()

    def set_item(array, key, value):
        items = key if isinstance(key, tuple) else (key,)
        is_scatter = any(isinstance(item, mx.array) for item in items)
        if (
            is_scatter
            and array.itemsize == 8
            and not any(current[-1] is device for device in supported)
        ):
            raise ValueError("[scatter] GPU scatter does not yet support int64")
        original(array, key, value)

    monkeypatch.setattr(mx, "stream", use_stream)
    monkeypatch.setattr(mx.array, "__setitem__", set_item)
    return supported


@pytest.mark.parametrize("key", [[0, 2], np.array([True, False, True])])
def test_write_to_mlx_leaves_is_atomic(scatter_devices, key):
    tree = {"a": mx.zeros((3, 2)), "b": mx.zeros((3, 2), mx.int64)}
    lw.setitem(tree, key, 1)
    expected = [[1, 1], [0, 0], [1, 1]]
    assert [leaf.tolist() for leaf in tree.values()] == [expected] * 2
    scatter_devices.clear()
    with raises_at(lw.LeafError, ("b",), "scatter"):
        lw.setitem(tree, key, 2)
    assert [leaf.tolist() for leaf in tree.values()] == [expected] * 2


def test_tied_mlx_leaf_accepts_writes_at_several_keys():
    tied = mx.zeros(3)
    lw.setitem({"a": tied, "b": tied, "c": tied}, {"a": 0, "b": [1], "c": 2}, 5)
    assert tied.tolist() == [5, 5, 5]


@pytest.mark.parametrize("name", ["torch", "jax"])
def test_threads_can_read_one_packed_tree_concurrently(name):
    lib = Library(name)
    source = {"a": lib.arange(4, 2), "b": lib.arange(4), "c": {"d": lib.arange(4)}}
    trees = [lw.pack(source) for _ in range(30)]

    def read_entries(_):
        return [[tree["a"], tree[1:3]["c"]["d"], tree["b"]] for tree in trees]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as pool:
            results = list(pool.map(read_entries, range(8)))
    finally:
        sys.setswitchinterval(interval)
    assert_same(results, [[[source["a"], lib.array([1, 2]), source["b"]]] * len(trees)] * 8)
