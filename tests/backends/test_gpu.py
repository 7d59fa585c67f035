"""End-to-end tests of transfers, streams and row operations on a CUDA device."""

import pytest
import torch

import leafwise as lw
from libraries import assert_same

pytestmark = pytest.mark.needs("torch")


def make_small_leaves():
    torch.manual_seed(0)
    shapes = [(), (0, 2), (3,), (4, 5)] * 5
    return [torch.rand(shape) for shape in shapes]


def test_streams_have_no_effect_on_the_cpu():
    tree = lw.Tree(w=torch.eye(2))
    with lw.streams(3):
        assert_same(torch.sin(tree @ tree), lw.Tree(w=tree.w.sin()))
    with pytest.raises(ValueError, match="positive"), lw.streams(0):
        pass


@pytest.mark.gpu
@pytest.mark.parametrize("non_blocking", [False, True])
def test_to_round_trips_through_the_gpu(non_blocking):
    tree = [
        make_small_leaves(),
        torch.arange(9),
        torch.rand(300, 300).T,
        torch.ones(2, requires_grad=True),
    ]
    moved = lw.to(tree, device="cuda", non_blocking=non_blocking)
    assert all(leaf.is_cuda for leaf in lw.leaves(moved))
    assert moved[-1].requires_grad
    assert_same(lw.to(moved, device="cpu"), tree)


@pytest.mark.gpu
def test_side_streams_synchronize_with_the_main_stream():
    torch.manual_seed(0)
    source = lw.Tree({f"w{n}": torch.rand(1024, 1024, device="cuda") for n in range(8)})

    def compute_layers():
        tree = source
        for _ in range(20):  # Each iteration frees its inputs while kernels may still be running.
            tree = torch.tanh((tree @ tree) / 1024).sqrt()
        return tree

    expected = compute_layers()
    with lw.streams(4):
        assert lw.equal(compute_layers(), expected)


@pytest.mark.gpu
def test_operations_stay_on_the_gpu():
    tree = lw.Tree(x=torch.arange(6.0).reshape(3, 2), n=torch.arange(3))

    def apply_operations(tree):
        rows = lw.stack([dict(row, r=0.5) for row in tree.unstack()])
        rows = lw.where([True, False, True], lw.setitem(rows, [0], 1), 0)
        return [lw.chunk(rows, 2, remainder="pad"), lw.pack(rows)[[-1]].unpack(), lw.norm(rows)]

    results = apply_operations(tree.to("cuda"))
    assert all(leaf.is_cuda for leaf in lw.leaves(results))
    lw.assert_close(results, apply_operations(tree))
    with pytest.raises(IndexError):
        tree.to("cuda")[[3]]


@pytest.mark.gpu
def test_stack_chunk_and_unstack_work_on_the_gpu(autodiff):
    steps = [
        {"obs": {"x": autodiff.array([n, -n])}, "reward": autodiff.array(n / 2)} for n in range(7)
    ]
    with lw.streams(2):
        batch = lw.stack(steps)
        chunks = lw.chunk(batch, 3)
    assert [lw.batch_size(chunk) for chunk in chunks] == [3, 2, 2]
    assert "cuda" in str(lw.device(chunks))
    assert_same([step for chunk in chunks for step in lw.unstack(chunk)], steps)
