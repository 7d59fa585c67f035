"""The collectives and sharded checkpoints on one NCCL rank."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import leafwise as lw
import leafwise.distributed as ld
from leafwise.distributed.buckets import BUCKET_BYTES
from libraries import assert_same
from process_groups import close_process_group

pytestmark = [
    pytest.mark.needs("torch"),
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]
MIXED_BACKEND = "cpu:gloo,cuda:nccl"
COLLECTIVES = [ld.broadcast, ld.scatter, ld.all_gather, ld.all_reduce]


@pytest.fixture
def init_group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")

    def init_process_group(backend, device_index=0):
        dist.init_process_group(
            backend,
            f"file://{tmp_path / 'store'}",
            world_size=1,
            rank=0,
            device_id=torch.device("cuda", device_index),
        )

    yield init_process_group
    if dist.is_initialized():
        close_process_group()


def measure_peak_bytes(call):
    """Return the result of `call`, and the peak CUDA memory that `call` allocated."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    baseline = torch.cuda.memory_allocated()
    result = call()
    torch.cuda.synchronize()
    return result, torch.cuda.max_memory_allocated() - baseline


@pytest.mark.parametrize("backend", ["nccl", MIXED_BACKEND])
def test_each_leaf_keeps_its_device(init_group, backend):
    init_group(backend)
    tree = {
        "host": torch.arange(4.0),
        "small": torch.arange(4, device="cuda"),
        "large": torch.rand(BUCKET_BYTES // 8, 4, device="cuda").T,
        "ids": list("abcd"),
    }
    for collective in COLLECTIVES:
        result = collective(tree)
        for key in ("host", "small", "large"):
            assert result[key].device == tree[key].device
            assert torch.equal(result[key], tree[key])
        assert result["ids"] == tree["ids"]


def test_cpu_leaves_use_no_device_memory_in_a_mixed_group(init_group):
    init_group(MIXED_BACKEND)
    tree = {"x": torch.rand(1000, 100), "name": "run"}
    for collective in COLLECTIVES:
        result, peak_bytes = measure_peak_bytes(lambda collective=collective: collective(tree))
        assert peak_bytes == 0
        assert_same(result, tree)


@pytest.mark.parametrize("backend", ["nccl", MIXED_BACKEND])
@pytest.mark.parametrize("collective", [ld.broadcast, ld.all_reduce])
def test_peak_device_memory_is_the_result_plus_a_few_buckets(init_group, backend, collective):
    init_group(backend)
    tree = [torch.rand(BUCKET_BYTES // 4, device="cuda").bfloat16() for _ in range(64)]
    result, peak_bytes = measure_peak_bytes(lambda: collective(tree))
    assert peak_bytes <= lw.nbytes(tree) + 5 * BUCKET_BYTES
    assert all(map(torch.equal, result, tree))


def test_collectives_use_the_bound_device(init_group):
    """With two or more devices, the bound device differs from the current device."""
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    init_group("nccl", device.index)
    current_index = torch.cuda.current_device()
    for collective in COLLECTIVES:
        result = collective({"x": torch.ones(2, device=device)})["x"]
        assert (result.device, result.tolist()) == (device, [1, 1])
    assert torch.cuda.current_device() == current_index


@pytest.mark.parametrize("backend", ["nccl", MIXED_BACKEND])
@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_dtensors_load_onto_the_device_of_their_shards(init_group, tmp_path, backend, device):
    init_group(backend)
    mesh, expected = init_device_mesh("cuda", (1,)), torch.arange(6.0).reshape(3, 2)
    tree = {"w": distribute_tensor(expected.cuda(), mesh, [Shard(0)]).to(device)}
    ld.save(tree, tmp_path / "checkpoint")
    for load in (ld.load, lw.load):
        shard = load(tmp_path / "checkpoint", like={"w": tree["w"] * 0})["w"].to_local()
        assert (shard.device.type, shard.tolist()) == (device, expected.tolist())
