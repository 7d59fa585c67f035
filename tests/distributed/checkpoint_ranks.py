"""The script that each rank runs to test distributed checkpoints.

It is launched twice: on two ranks to save checkpoints, and then on three ranks to load them.
"""

import dataclasses
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from rank_runner import RANK, run_checks

# torch 2.5 exports `fully_shard` only from this private module.
from torch.distributed._composable.fsdp import fully_shard
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import leafwise as lw
import leafwise.distributed as ld
from strategies import raises_at

OUTPUT_DIRECTORY, WORLD_SIZE = Path(sys.argv[2]).parent, int(sys.argv[3])
IS_SAVING_RUN = WORLD_SIZE == 2
FULL_TENSORS = {
    "rows": torch.arange(15.0).reshape(5, 3),
    "one": torch.full((1, 2), 2.0),  # Most ranks have an empty shard of this tensor.
    "half": torch.arange(8.0).reshape(2, 4).bfloat16(),
}


def shard_tree(tree, placement):
    mesh = init_device_mesh("cpu", (WORLD_SIZE,))
    return {key: distribute_tensor(x, mesh, [placement]) for key, x in tree.items()}


def gather_to_lists(tree):
    return {key: x.full_tensor().tolist() for key, x in tree.items()}


def make_model(seed, sharded=True):
    torch.manual_seed(seed)
    layers = [torch.nn.Embedding(7, 4), torch.nn.Linear(4, 4), torch.nn.Linear(4, 7)]
    model = torch.nn.Sequential(*layers)
    model[2].weight = model[0].weight
    if sharded:
        fully_shard(model, mesh=init_device_mesh("cpu", (WORLD_SIZE,)))
    return model, torch.optim.Adam(model.parameters(), 0.1)


def compute_logits(model, ids):
    if torch.__version__ >= "2.6" or not isinstance(model[0].weight, DTensor):
        return model(ids)
    table, weight, bias, last = (x.full_tensor() for x in model.parameters())
    return (table[ids] @ weight.T + bias) @ table.T + last  # torch 2.5 runs FSDP2 only on CUDA.


def train_model(model, optimizer, steps):
    """Train `model` and return the loss of each step.

    Every rank uses the full batch, so the losses do not depend on the number of ranks.
    """
    losses = []
    for step in steps:
        ids = (torch.arange(6) * (step + 1)) % 7
        loss = torch.nn.functional.cross_entropy(compute_logits(model, ids), (ids + 1) % 7)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def check_training_resumes_with_the_same_losses():
    expected = train_model(*make_model(0, sharded=False), range(6))
    model, optimizer = make_model(0 if IS_SAVING_RUN else 1)
    if IS_SAVING_RUN:
        torch.testing.assert_close(train_model(model, optimizer, range(3)), expected[:3])
        ld.save({"state": get_state_dict(model, optimizer), "step": 3}, OUTPUT_DIRECTORY / "model")
        return
    like = {"state": get_state_dict(model, optimizer), "step": 0}
    loaded = ld.load(OUTPUT_DIRECTORY / "model", like=like)
    weights, moments = loaded["state"]
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    torch.testing.assert_close(
        train_model(model, optimizer, range(loaded["step"], 6)), expected[3:]
    )


def check_checkpoint_loads_into_any_placement():
    if IS_SAVING_RUN:
        ld.save(
            shard_tree(FULL_TENSORS, Shard(0)) | {"ids": np.arange(3)}, OUTPUT_DIRECTORY / "tensors"
        )
    expected = {key: x.tolist() for key, x in FULL_TENSORS.items()}
    for placement in (Shard(0), Shard(1), Replicate()):
        like = shard_tree(lw.to(lw.zeros_like(FULL_TENSORS), dtype="float64"), placement)
        for load in (ld.load, lw.load):
            loaded = load(OUTPUT_DIRECTORY / "tensors", like=like, extra="ignore")
            assert gather_to_lists(loaded) == expected
            assert {(x.placements, x.dtype) for x in loaded.values()} == {
                ((placement,), torch.float64)
            }
        assert lw.sum(like) == 0
    assert lw.equal(lw.load(OUTPUT_DIRECTORY / "tensors"), FULL_TENSORS | {"ids": np.arange(3)})


def check_tree_without_arrays_round_trips():
    ld.save({"step": 3}, OUTPUT_DIRECTORY / "values")
    assert (
        ld.load(OUTPUT_DIRECTORY / "values", like={"step": 0})
        == lw.load(OUTPUT_DIRECTORY / "values")
        == {"step": 3}
    )


def check_an_unsharded_file_loads_onto_abstract_shards():
    if RANK == 0:
        lw.save(FULL_TENSORS, OUTPUT_DIRECTORY / "plain.safetensors")
    dist.barrier()
    like = {key: x.to("meta") for key, x in shard_tree(FULL_TENSORS, Shard(0)).items()}
    loaded = ld.load(OUTPUT_DIRECTORY / "plain.safetensors", like=like)
    assert gather_to_lists(loaded) == {key: x.tolist() for key, x in FULL_TENSORS.items()}


def check_save_rejects_values_that_differ_between_ranks():
    tree = shard_tree(FULL_TENSORS, Shard(0))
    for per_rank_value in (RANK, np.full(2, RANK), "long" * 50 + str(RANK)):
        with raises_at(lw.LeafError, ("per_rank",), "all_gather"):
            ld.save(tree | {"per_rank": per_rank_value}, OUTPUT_DIRECTORY / "rejected")
    partial = DTensor.from_local(torch.ones(2), tree["one"].device_mesh, [Partial()])
    with raises_at(lw.LeafError, ("sum",), "Partial placement"):
        ld.save({"sum": partial}, OUTPUT_DIRECTORY / "rejected")
    with raises_at(lw.LeafError, ("rows",), "leafwise.distributed.save"):
        lw.save(tree, OUTPUT_DIRECTORY / "rejected")
    assert os.listdir(OUTPUT_DIRECTORY / "rejected") == []


@dataclasses.dataclass
class Layer:
    weights: dict
    heads: int = dataclasses.field(metadata={"static": True})


def check_static_fields_and_attributes_must_be_equal_on_all_ranks():
    weights, directory = (
        shard_tree(FULL_TENSORS, Shard(0)),
        OUTPUT_DIRECTORY / f"layer on {WORLD_SIZE}",
    )
    with raises_at(lw.LeafError, ("heads",), "all_gather"):
        ld.save(Layer(weights, RANK), directory)
    layer = Layer(weights, 2)
    layer.step = RANK
    with raises_at(lw.LeafError, ("step",), "all_gather"):
        ld.save(layer, directory)
    layer.step = 500
    ld.save(layer, directory)
    assert ld.load(directory, like=Layer(weights, 2)).step == 500


def check_tied_dtensors_require_equal_values():
    directory, tied = (
        OUTPUT_DIRECTORY / f"ties on {WORLD_SIZE}",
        shard_tree({"x": torch.zeros(6)}, Shard(0))["x"],
    )
    ld.save(shard_tree({"a": torch.ones(6), "b": torch.ones(6)}, Shard(0)), directory)
    assert gather_to_lists(ld.load(directory, like={"a": tied, "b": tied})) == {
        "a": [1] * 6,
        "b": [1] * 6,
    }
    ld.save(
        shard_tree({"a": torch.ones(6), "b": torch.arange(6.0).clamp(max=1)}, Shard(0)), directory
    )
    with raises_at(ValueError, ("b",), "tied to a"):  # Only the shard of rank 0 differs.
        ld.load(directory, like={"a": tied, "b": tied})


def check_offloaded_shards_stay_on_their_device():
    """Shards that are offloaded to the CPU must stay on the CPU after a load.

    The meta device simulates the accelerator of the device mesh.
    """
    like = shard_tree(lw.zeros_like(FULL_TENSORS), Shard(0))
    with pytest.MonkeyPatch.context() as patch:
        mesh_class = type(like["rows"].device_mesh)
        patch.setattr(mesh_class, "device_type", property(lambda mesh: "meta"), raising=False)
        loaded = ld.load(OUTPUT_DIRECTORY / "tensors", like=like, extra="ignore")
    assert gather_to_lists(loaded) == {key: x.tolist() for key, x in FULL_TENSORS.items()}


def check_shape_mismatch_on_one_rank_raises_on_all_ranks():
    like = shard_tree(FULL_TENSORS, Shard(0)) | {"ids": np.zeros(4 if RANK == 1 else 3)}
    with raises_at(ValueError, ("ids",), r"shape mismatch: \(3,\) in the file"):
        ld.load(OUTPUT_DIRECTORY / "tensors", like=like)


def check_a_failure_on_one_rank_keeps_the_old_checkpoint():
    def raise_disk_full(*_):
        raise OSError("the disk is full")

    directory = OUTPUT_DIRECTORY / f"replaced on {WORLD_SIZE}"
    for value in (1, 2):
        ld.save(shard_tree({"x": torch.full((6,), value)}, Shard(0)), directory)
    with pytest.MonkeyPatch.context() as patch:
        if RANK == 1:
            patch.setattr(os, "fsync", raise_disk_full)
        with pytest.raises(OSError, match="the disk is full"):
            ld.save(shard_tree({"x": torch.full((6,), 3)}, Shard(0)), directory)
    dist.barrier()
    assert lw.load(directory)["x"].tolist() == [2] * 6
    assert len(os.listdir(directory)) == WORLD_SIZE + 1


def check_save_rejects_a_directory_that_is_not_shared():
    with pytest.raises(FileNotFoundError, match="do not share"):
        ld.save(shard_tree(FULL_TENSORS, Shard(0)), OUTPUT_DIRECTORY / f"only of {RANK}")


def check_corrupt_shard_raises_on_all_ranks():
    directory, like = (
        OUTPUT_DIRECTORY / f"corrupt on {WORLD_SIZE}",
        shard_tree({"x": torch.ones(6)}, Shard(0)),
    )
    ld.save(like, directory)
    if RANK == 0:
        last = max(directory.glob("*.safetensors"))
        last.write_bytes(last.read_bytes()[:-1] + b"\0")
    dist.barrier()
    with raises_at(lw.FileError, ("x",), "checksum"):
        ld.load(directory, like=like)


run_checks(globals(), WORLD_SIZE)
