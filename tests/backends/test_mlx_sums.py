"""Long MLX sums are computed in blocks, because a single float32 accumulator loses precision."""

import mlx.core as mx
import numpy as np
import pytest

import leafwise as lw
from leafwise.backends.mlx.backend import MAX_DIRECT_SUM_LENGTH
from libraries import assert_same

pytestmark = pytest.mark.needs("mlx")


# With `excess=1`, a remainder follows the last block. With `excess=16`, the blocks have length 16.
@pytest.mark.parametrize("excess", [0, 1, 16])
@pytest.mark.parametrize("keepdim", [False, True])
def test_sum_is_correct_around_the_block_threshold(excess, keepdim):
    shape = (MAX_DIRECT_SUM_LENGTH + excess, 2)
    host = np.random.default_rng(0).integers(0, 100, shape).astype("float32")
    expected = mx.array(host.sum(0, keepdims=keepdim))
    assert_same(lw.sum([mx.array(host)], 0, keepdim=keepdim), [expected])
    assert lw.sum([mx.array(host[:, 0].copy())]).item() == host[:, 0].sum()


@pytest.mark.parametrize("size", [2_000_000, 2_000_001])
def test_long_sum_keeps_its_precision(size):
    array = mx.array(np.full(size, 0.1, "float32"))
    assert lw.sum([array]).item() == pytest.approx(size / 10, rel=1e-4)
