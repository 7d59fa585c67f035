"""Tests that leafwise never reads the memory of a `Tensor` wrapper subclass, such as DTensor."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed._composable.fsdp import fully_shard  # torch 2.5 requires this import path.
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.two_tensor import TwoTensor

import leafwise as lw
from process_groups import close_process_group
from strategies import raises_at

pytestmark = pytest.mark.needs("torch")


@pytest.fixture(scope="module", params=["FSDP2", "wrapper"])
def wrapper_state_dict(request):
    if request.param == "wrapper":
        yield {"weight": TwoTensor(torch.ones(3, 2), torch.ones(3, 2))}
        return
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    model = torch.nn.Linear(2, 3, bias=False)
    yield fully_shard(model, mesh=init_device_mesh("cpu", (1,))).state_dict()
    close_process_group()


def test_save_rejects_wrapper_tensors(wrapper_state_dict, tmp_path):
    with raises_at(lw.LeafError, ("weight",), "full_tensor"):
        lw.save(wrapper_state_dict, tmp_path / "file")
    assert not list(tmp_path.iterdir())


def test_to_another_library_rejects_wrapper_tensors(wrapper_state_dict, lib):
    if lib.name == "torch":
        assert lw.to(wrapper_state_dict, library="torch")["weight"] is wrapper_state_dict["weight"]
        return
    with raises_at(lw.LeafError, ("weight",), "full_tensor"):
        lw.to(wrapper_state_dict, library=lib.name)


def test_allclose_compares_wrapper_tensors(wrapper_state_dict):
    assert lw.allclose(wrapper_state_dict, lw.map(torch.clone, wrapper_state_dict))
    assert not lw.allclose(wrapper_state_dict, lw.zeros_like(wrapper_state_dict))
