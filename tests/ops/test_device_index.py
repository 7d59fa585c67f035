"""Tests the code paths for an index on an accelerator, using the CPU and the meta device."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import leafwise as lw
from devices import count_operations
from leafwise.backends.torch.backend import BACKEND
from libraries import assert_same
from strategies import raises_at

pytestmark = pytest.mark.needs("torch")

SHAPES = {"a": (3, 4, 2), "b": (3, 4, 2, 5)}


def count_synchronizations(counter):
    return counter.wait_count + counter.operations["nonzero"]


@pytest.fixture(autouse=True)
def force_device_routes(monkeypatch):
    monkeypatch.setattr(BACKEND, "forces_device_routes", True)


def make_arrays():
    return {
        name: np.arange(np.prod(shape), dtype="f4").reshape(shape) for name, shape in SHAPES.items()
    }


def make_tensors():
    return {name: torch.from_numpy(array) for name, array in make_arrays().items()}


@st.composite
def make_keys(draw):
    """Generate a random index that contains an array, in two equivalent forms.

    One form uses only NumPy arrays. In the other, at least one array is a torch tensor.
    """
    items = []
    for length in (3, 4, 2)[: draw(st.integers(1, 3))]:
        integers = st.integers(-length, length - 1)
        items += draw(st.sampled_from([[], [], [None]]))
        items.append(
            draw(
                integers
                | integers.map(np.array)
                | st.lists(integers, min_size=2, max_size=2, unique_by=length.__rmod__).map(
                    np.array
                )
                | integers.map(lambda value: np.array([[value]], "int8"))
                | st.just(np.arange(length) >= length - 2)
                | st.slices(length)
            )
        )
    array_positions = [position for position, item in enumerate(items) if type(item) is np.ndarray]
    if not array_positions:
        return (np.array(-1), ...), (torch.tensor(-1), ...)
    tensor_positions = draw(st.sets(st.sampled_from(array_positions), min_size=1))
    return tuple(items), tuple(
        torch.tensor(x) if position in tensor_positions else x for position, x in enumerate(items)
    )


@settings(max_examples=150)
@given(make_keys())
def test_device_keys_match_numpy(keys):
    host_key, key = keys
    mask_count = sum(torch.is_tensor(item) and item.dtype is torch.bool for item in key)
    arrays, tensors = make_arrays(), make_tensors()
    expected = {name: torch.tensor(array[host_key].copy()) for name, array in arrays.items()}
    with count_operations("cpu") as counter:
        actual = lw.getitem(tensors, key)
    assert_same(actual, expected)
    assert (count_synchronizations(counter), counter.elements_read) == (mask_count, 0)
    for array in arrays.values():
        array[host_key] = 1 - array[host_key]
    values = {name: 1 - tensor for name, tensor in expected.items()}
    lw.assert_close(lw.at(tensors)[key].add(lw.map(torch.sub, values, expected)), arrays)
    lw.assert_close(lw.setitem(tensors, key, values), arrays)


@pytest.mark.parametrize(
    "key",
    [(..., np.array([1, -2])), (np.array([1]), ..., np.array(0)), (np.eye(3, 4, dtype=bool),)],
)
def test_device_keys_support_an_ellipsis_and_a_2d_mask(key):
    device_key = tuple(item if item is ... else torch.tensor(item) for item in key)
    expected = {name: torch.tensor(array[key]) for name, array in make_arrays().items()}
    assert_same(lw.getitem(make_tensors(), device_key), expected)


READS = {
    "getitem": lambda tree, index: tree[index],
    "0-d": lambda tree, index: tree[index[0]],
    "second axis": lambda tree, index: tree[:, index],
    "by leaf": lambda tree, index: lw.getitem(tree, {"a": index, "b": index[:1]}),
    "packed": lambda tree, index: lw.pack(tree)[index].unpack(),
    "index_select": lambda tree, index: tree.index_select({"b": 1}, index, aligned=False),
    "take_along": lambda tree, index: tree.take_along(index.expand(3, 2), 1),
    "where": lambda tree, index: tree.where(index[:1].expand(3), 0),
    "repeat": lambda tree, index: tree.repeat(2),
}


@pytest.mark.parametrize("name", READS)
def test_reads_do_not_synchronize(name):
    tree, index = lw.Tree(make_tensors()), torch.tensor([-1, 0])
    expected = READS[name](tree.to("numpy"), index)
    with count_operations("cpu") as counter:
        actual = READS[name](tree, index)
    assert (count_synchronizations(counter), counter.elements_read) == (0, 0)
    assert lw.equal(actual, expected)
    on_meta = READS[name](tree.to("meta"), index.to("meta"))
    assert dict(on_meta.shape) == dict(actual.shape)


@pytest.mark.parametrize(
    "operation",
    [
        lambda tree: tree[tree.flag],
        lambda tree: lw.getitem(tree, dict.fromkeys(tree, tree.flag)),
        lambda tree: lw.setitem(tree, tree.flag, 0),
        lambda tree: lw.setitem(tree, tree.order, 1),
        lambda tree: lw.setitem(tree, dict.fromkeys(tree, tree.order[1:]), 1),
        lambda tree: lw.setitem(tree.select("a"), (tree.order, tree.order - 1), 1),
        lambda tree: lw.setitem(tree, tree.order // 2, tree.copy()),
        lambda tree: lw.Tree(tree, names=list("abc"))[tree.order],
        lambda tree: lw.Tree(tree, host=np.arange(3))[tree.flag],
    ],
)
def test_operations_that_need_the_index_on_the_host_synchronize_once(operation):
    tree = lw.Tree(make_tensors(), order=torch.tensor([2, 0, 1]), flag=torch.arange(3) != 1)
    expected = operation(tree.copy().to("numpy"))
    with count_operations("cpu") as counter:
        actual = operation(tree)
    assert count_synchronizations(counter) == 1
    assert lw.equal(actual, expected)


@pytest.mark.parametrize("row", [3, -4])
def test_out_of_range_write_leaves_the_tree_unchanged(row):
    tree = {"long": torch.zeros(9), "short": torch.zeros(3)}
    with raises_at(IndexError, ("short",), f"index {row} is out of range"):
        lw.setitem(tree, torch.tensor([0, row]), 1, aligned=False)
    assert not lw.any(tree)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (torch.tensor([3]), "out of bounds"),
        (torch.tensor([True, False]), "mask of length 2"),
        (torch.tensor([0.0]), "integers or booleans"),
        ((torch.tensor([0]), 4), "index 4 is out of range"),
        ((torch.tensor([0]), [4]), "index 4 is out of range"),
        ((torch.tensor([0, 1]), torch.tensor([0, 1, 2])), "do not broadcast"),
        ((torch.tensor([0]), ..., ...), "one ellipsis"),
    ],
)
def test_invalid_device_key_raises_index_error(key, message):
    with pytest.raises(IndexError, match=message):
        lw.getitem(make_tensors(), key)


def test_repeat_copies_device_counts_to_the_host_once():
    tree, counts = make_tensors(), torch.tensor([2, 0, 1])
    with count_operations("cpu") as counter:
        actual = lw.repeat(tree, counts)
    assert counter.elements_read == 3
    assert_same(actual, {name: leaf.repeat_interleave(counts, 0) for name, leaf in tree.items()})


@pytest.mark.parametrize("key", [torch.tensor([-1, 0]), (slice(None, None, -1), torch.tensor(1))])
def test_write_with_an_unreadable_index_does_not_synchronize(key):
    """The values of a meta tensor cannot be read, which simulates CUDA graph capture."""
    tree = lw.to(make_tensors(), device="meta")
    with count_operations("cpu") as counter:
        lw.setitem(tree, lw.to(key, device="meta"), 7)
    assert (count_synchronizations(counter), counter.operations["index_put_"]) == (0, 2)


def test_modifying_the_index_before_backward_does_not_affect_gradients():
    weight, index = torch.ones(3, requires_grad=True), torch.tensor([-1, 2], dtype=torch.int64)
    rows = lw.getitem([weight], index)
    index.zero_()
    lw.sum(rows).backward()
    assert weight.grad.tolist() == [0, 0, 2]


def test_minibatches_keep_a_permutation_on_the_device():
    tree = {"id": torch.arange(5), "x": torch.arange(10).reshape(5, 2)}
    with count_operations("cpu") as counter:
        batches = list(lw.minibatches(tree, 2, shuffle=torch.Generator().manual_seed(0)))
    assert (count_synchronizations(counter), counter.elements_read) == (0, 0)
    order = torch.randperm(5, generator=torch.Generator().manual_seed(0))
    assert_same(lw.cat(batches), {name: leaf[order] for name, leaf in tree.items()})
