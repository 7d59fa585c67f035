"""Tests the attributes of MLX modules, and objects that hold MLX arrays."""

import mlx.core as mx
import pytest
from mlx import nn

import leafwise as lw
from strategies import raises_at

pytestmark = pytest.mark.needs("mlx")


def test_modules_may_differ_in_training_mode_but_not_in_hyperparameters():
    training, frozen = nn.LayerNorm(2), nn.LayerNorm(2).freeze().eval()
    assert lw.stack([training, frozen]).weight.shape == (2, 2)
    assert not lw.lerp(frozen, training, 0.5).training
    with pytest.raises(lw.StructureError, match="attribute 'eps'"):
        lw.stack([training, nn.LayerNorm(2, eps=0.1)])


def test_list_of_layer_caches_is_not_indexed_as_rows():
    class KVCache:
        """A stub with the attributes of mlx-lm's KVCache."""

        def __init__(self):
            self.keys = self.values = mx.zeros((4, 1, 3, 2))
            self.offset = 3

    with raises_at(lw.LeafError, ("kv",), r"lw\.Rows.*lw\.register"):
        lw.getitem({"ids": mx.arange(4), "kv": [KVCache() for _ in range(4)]}, [3, 0])
