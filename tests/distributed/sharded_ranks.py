"""The script for each of the two ranks that test operations on DTensors and FSDP2 models."""

import copy
import tempfile
from pathlib import Path

import pytest
import torch
from rank_runner import run_checks

# torch 2.5 exports `fully_shard` only from this private module.
from torch.distributed._composable.fsdp import fully_shard
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import leafwise as lw

FULL_TENSORS = {
    "w": torch.arange(15.0).reshape(5, 3),
    "b": torch.ones(3),
    "one": torch.full((1, 2), 2.0),
}


def make_uneven_shards(placement=None):
    mesh = init_device_mesh("cpu", (2,))
    return {
        key: distribute_tensor(x, mesh, [placement or Shard(0)]) for key, x in FULL_TENSORS.items()
    }


def to_full_tensor(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def make_tied_model(value):
    model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5))
    model[1].weight = model[0].weight
    for parameter in model.parameters():
        torch.nn.init.constant_(parameter, value)
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    return model


def check_reductions_use_one_all_reduce():
    tree, flat = make_uneven_shards(), torch.cat([x.ravel() for x in FULL_TENSORS.values()])
    for reduction, expected in ((lw.norm, flat.norm()), (lw.sum, flat.sum())):
        with CommDebugMode() as comm_mode:
            actual = to_full_tensor(reduction(tree))
        torch.testing.assert_close(actual, expected)
        assert [
            (str(op).split(".")[-1], count) for op, count in comm_mode.get_comm_counts().items()
        ] == [("all_reduce", 1)]


def check_reductions_match_for_all_placements():
    for tree in (
        make_uneven_shards(),
        make_uneven_shards(Replicate()),
        make_uneven_shards() | {"b": make_uneven_shards(Replicate())["b"]},
    ):
        for reduction in (lw.norm, lw.sum, lw.mean, lw.max, lw.min):
            torch.testing.assert_close(to_full_tensor(reduction(tree)), reduction(FULL_TENSORS))
        assert lw.size(tree) == 20


def check_equal_does_not_gather():
    tree, same, other = make_uneven_shards(), make_uneven_shards(), make_uneven_shards()
    other["one"] += 1  # Only one rank has a non-empty shard of this tensor.
    with CommDebugMode() as comm_mode:
        assert lw.equal(tree, same)
    assert [
        (str(op).split(".")[-1], count) for op, count in comm_mode.get_comm_counts().items()
    ] == [("all_reduce", 1)]
    assert not lw.equal(tree, other)


def check_lerp_inplace_updates_tied_weights_once():
    average, model = make_tied_model(0.0), make_tied_model(1.0)
    lw.lerp_inplace(average.state_dict(), model.state_dict(), 0.1)
    for parameter in average.parameters():
        torch.testing.assert_close(to_full_tensor(parameter), torch.full(parameter.shape, 0.1))


def check_gradient_normalization_matches_torch():
    model = make_tied_model(0.5)
    for parameter in model.parameters():  # torch 2.5 runs a sharded model only on CUDA.
        parameter.grad = parameter.detach() * 3
    grads = lw.Tree({name: x.grad for name, x in model.named_parameters()})
    expected = torch.cat([to_full_tensor(x).ravel() for x in grads.values()])
    grads /= lw.norm(grads)
    actual = torch.cat([to_full_tensor(x.grad).ravel() for x in model.parameters()])
    torch.testing.assert_close(actual, expected / expected.norm())


def check_operations_preserve_placements():
    tree = make_uneven_shards()
    for result in (lw.zeros_like(tree), lw.to(tree, dtype="float64"), lw.pack(tree, 0).unpack()):
        assert [x.placements for x in result.values()] == [(Shard(0),)] * 3
    assert lw.equal(copy.copy(tree), tree)


def check_save_and_numpy_conversion_reject_dtensors():
    state = make_tied_model(1.0).state_dict()
    with tempfile.TemporaryDirectory() as directory, pytest.raises(lw.LeafError):
        lw.save(state, Path(directory, "state"))
    with pytest.raises(lw.LeafError):
        lw.to(state, library="numpy")


run_checks(globals(), 2)
