"""Tests that an operation on large leaves allocates at most 10% more than its result's size."""

import itertools
import tracemalloc

import numpy as np
import pytest
import torch

import leafwise as lw

pytestmark = pytest.mark.needs("torch")

LENGTH = 2000
# These operations return new arrays, so their peak memory is compared with the result's size.
ALLOCATING_OPERATIONS = {
    "stack": lambda tree: lw.stack([tree] * 3),
    "stack along the last axis": lambda tree: lw.stack([tree] * 3, -1),
    "padded stack": lambda tree: lw.stack([tree[: LENGTH - n] for n in range(3)], pad=0),
    "stack padded on two axes": lambda tree: lw.stack([tree[n:, n:] for n in range(3)], pad=0),
    "cat": lambda tree: lw.cat([tree] * 3),
    "padded cat": lambda tree: lw.cat([tree[:, n:] for n in range(3)], pad=0),
    "rows of a strided array": lambda tree: tree.T[np.arange(0, LENGTH, 4)],
    "where": lambda tree: lw.where(np.arange(LENGTH) < 9, tree, 0),
    "to": lambda tree: tree.to("float16"),
    "operator": lambda tree: tree * 2,
    "rows and a slice": lambda tree: tree[np.arange(LENGTH), 1:],
}
# These operations return no large array, so their peak memory is compared with the input's size.
NON_ALLOCATING_OPERATIONS = {
    "in-place operator": lambda tree: tree.__imul__(2),
    "broadcast operator": lambda tree: tree.__iadd__(tree.a[0]),
    "power": lambda tree: tree.__ipow__(2),
    "out": lambda tree: (np if type(tree.a) is np.ndarray else torch).add(tree, 1, out=tree),
    "in-place method": lambda tree: tree.fill(0) if type(tree.a) is np.ndarray else tree.clamp_(0),
    "setitem": lambda tree: lw.setitem(tree, slice(None), 2),
    "std": lw.std,
    "norm": lambda tree: lw.norm(tree, ord=1),
    "vdot": lambda tree: lw.vdot(tree, tree),
    "std along the longest axis": lambda tree: lw.std(tree, 0),
    "norm along another axis": lambda tree: lw.norm(tree, dim=1),
}


def measure_numpy_peak(function):
    """Return the result of `function()`, and the peak of its allocations in bytes."""
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def measure_torch_peak(function):
    """Return the result of `function()`, and the peak of its tensor allocations in bytes."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        result = function()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return result, max(itertools.accumulate(event.nbytes() for event in events), default=0)


PROFILERS = {"numpy": measure_numpy_peak, "torch": measure_torch_peak}


@pytest.mark.parametrize("library", PROFILERS)
@pytest.mark.parametrize("name", ALLOCATING_OPERATIONS)
def test_peak_memory_is_within_ten_percent_of_the_result(library, name):
    tree = lw.Tree(a=np.ones((LENGTH, LENGTH), "f4"), b=np.ones((LENGTH, LENGTH))).to(library)
    result, peak = PROFILERS[library](lambda: ALLOCATING_OPERATIONS[name](tree))
    assert lw.nbytes(result) <= peak < 1.1 * lw.nbytes(result)


@pytest.mark.parametrize("library", PROFILERS)
@pytest.mark.parametrize("name", NON_ALLOCATING_OPERATIONS)
def test_peak_memory_is_below_ten_percent_of_the_input(library, name):
    tree = lw.Tree(a=np.ones((4 * LENGTH, 3 * LENGTH), "f4")).to(library)
    _, peak = PROFILERS[library](lambda: NON_ALLOCATING_OPERATIONS[name](tree))
    assert peak < 0.1 * lw.nbytes(tree)


@pytest.mark.parametrize("library", PROFILERS)
def test_inplace_integer_operators_allocate_no_copy(library):
    tree = lw.Tree(a=np.ones((4 * LENGTH, 2 * LENGTH), int)).to(library)
    assert PROFILERS[library](lambda: tree.__iadd__(1).__ifloordiv__(2))[1] < 0.1 * lw.nbytes(tree)
    assert lw.min(tree) == lw.max(tree) == 1


def test_save_allocates_no_copy_of_a_transposed_leaf(tmp_path):
    tree = {"a": np.arange(8.0 * LENGTH * LENGTH, dtype="f4").reshape(2 * LENGTH, -1).T}
    assert measure_numpy_peak(lambda: lw.save(tree, tmp_path / "file"))[1] < 0.1 * lw.nbytes(tree)
    assert lw.equal(lw.load(tmp_path / "file"), tree)


def test_scattered_mask_allocates_no_full_index_array():
    leaf = np.random.default_rng(0).random((LENGTH, LENGTH), "f4")
    mask = leaf < 0.5
    result, peak = measure_numpy_peak(lambda: lw.getitem(leaf, mask))
    assert result.nbytes <= peak < 1.1 * result.nbytes


@pytest.mark.parametrize("library", PROFILERS)
def test_lerp_inplace_allocates_no_copy_of_a_leaf(library):
    tree, other = (
        lw.to({"a": np.full((4 * LENGTH, LENGTH), n)}, library=library) for n in (0.0, 4.0)
    )
    assert PROFILERS[library](lambda: lw.lerp_inplace(tree, other, 0.25))[1] < 0.1 * lw.nbytes(tree)
    assert lw.min(tree) == lw.max(tree) == 1
