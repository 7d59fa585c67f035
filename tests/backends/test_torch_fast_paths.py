"""Tests that each torch fast path matches torch for sizes below and above its threshold."""

import pytest
import torch

import leafwise as lw
from leafwise.backends.allocation import HAS_HUGE_PAGES, HUGE_PAGE_THRESHOLD_BYTES
from leafwise.backends.torch.backend import MAX_BLAS_DOT_SIZE, MIN_VECTOR_NORM_SIZE
from leafwise.backends.torch.huge_pages import is_large_join
from leafwise.backends.torch.memory import is_dense_cpu

pytestmark = pytest.mark.needs("torch")


def make_rows(nbytes):
    return torch.arange(nbytes // 4, dtype=torch.float32).view(2, -1)


@pytest.mark.parametrize("is_large", [False, True])
def test_joins_and_indexing_match_torch_around_the_huge_page_threshold(is_large):
    tensor = make_rows(HUGE_PAGE_THRESHOLD_BYTES - (0 if is_large else 8))
    rows = list(tensor)
    assert is_large_join(rows) == (is_large and HAS_HUGE_PAGES)
    assert torch.equal(lw.stack(rows), tensor)
    assert torch.equal(lw.stack(rows, -1), tensor.T)
    assert torch.equal(lw.cat(rows), tensor.view(-1))
    for indices in ([1, 0], [-1, 0]):
        assert torch.equal(lw.getitem(tensor, indices), tensor.flip(0))
    with pytest.raises(IndexError, match="index 2 is out of range"):
        lw.getitem(tensor, [0, 2])


def test_large_stack_propagates_gradients_if_the_first_tensor_needs_no_grad():
    first, second = make_rows(HUGE_PAGE_THRESHOLD_BYTES)
    lw.stack([first, second.requires_grad_()]).sum().backward()
    assert torch.equal(second.grad, torch.ones_like(second))


@pytest.mark.parametrize("size", [MIN_VECTOR_NORM_SIZE - 4, MIN_VECTOR_NORM_SIZE])
def test_row_norms_match_torch_around_the_vector_norm_threshold(size):
    tensor = torch.linspace(-1, 2, size).view(4, -1)
    expected = tensor.double().norm(dim=1).float()
    torch.testing.assert_close(lw.norm([tensor], batch_ndim=1), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("size", [MAX_BLAS_DOT_SIZE, MAX_BLAS_DOT_SIZE + 1])
def test_vdot_matches_torch_around_the_blas_threshold(size):
    # A `Parameter` requires grad, so leafwise does not split it into smaller tiles.
    tensor = torch.nn.Parameter(torch.linspace(-1, 2, size))
    expected = tensor.double().square().sum().item()
    assert lw.vdot([tensor], [tensor]).item() == pytest.approx(expected, rel=1e-3)


def test_is_dense_cpu_accepts_only_untracked_strided_cpu_tensors():
    tensor = torch.ones(2, 3)
    assert is_dense_cpu(tensor)
    assert is_dense_cpu(tensor.T)
    assert not is_dense_cpu(tensor.numpy())
    assert not is_dense_cpu(tensor.to("meta"))
    assert not is_dense_cpu(tensor.to_sparse())
    assert not is_dense_cpu(tensor.clone().requires_grad_())
    assert not is_dense_cpu(torch.nn.Parameter(tensor, requires_grad=False))
