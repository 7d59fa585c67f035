"""Tests for `missing="fill"` on the mapping types that other libraries register."""

import jax.numpy as jnp
import pytest
import torch
from flax.core import FrozenDict
from tensordict import TensorDict

import leafwise as lw

pytestmark = pytest.mark.needs("torch", "jax", "tensordict", "flax")

FACTORIES = {
    "FrozenDict": lambda entries, row_count: FrozenDict(lw.map(jnp.asarray, entries)),
    "TensorDict": lambda entries, row_count: TensorDict(entries, [row_count]),
}


@pytest.mark.parametrize("create_mapping", FACTORIES.values(), ids=FACTORIES)
@pytest.mark.parametrize("order", [1, -1])
def test_join_fills_keys_missing_from_either_mapping(create_mapping, order):
    def create_trees(row_count):
        first = create_mapping({"a": torch.ones(2), "info": {"b": torch.ones(2)}}, 2)
        second = create_mapping(
            {"c": torch.ones(row_count), "info": {"d": torch.ones(row_count)}}, row_count
        )
        return [first, second][::order]

    stacked = lw.stack(create_trees(2), missing="fill")
    assert type(stacked) is type(create_trees(2)[0])
    assert stacked["info"]["b"].tolist() == stacked["a"].tolist() == [[1, 1], [0, 0]][::order]
    assert stacked["info"]["d"].tolist() == stacked["c"].tolist() == [[0, 0], [1, 1]][::order]
    joined = lw.cat(create_trees(2), missing="fill")
    assert joined["info"]["b"].tolist() == joined["a"].tolist() == [1, 1, 0, 0][::order]
    assert joined["info"]["d"].tolist() == joined["c"].tolist() == [0, 0, 1, 1][::order]


@pytest.mark.parametrize("order", [1, -1])
def test_cat_fills_tensordicts_of_different_lengths(order):
    one_key = TensorDict({"info": {"a": torch.ones(2)}}, [2])
    two_keys = TensorDict({"info": {"a": torch.ones(1), "b": torch.ones(1)}}, [1])
    joined = lw.cat([one_key, two_keys][::order], missing="fill")
    assert (joined["info", "b"].tolist(), joined.batch_size) == ([0, 0, 1][::order], (3,))
    one_key["c"] = torch.ones(2)
    with pytest.raises(lw.StructureError, match="pass dicts"):
        lw.cat([one_key, two_keys][::order], missing="fill")
