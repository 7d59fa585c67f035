"""Tests of `prefetch_to_device` with real loaders, streams, meshes and processes."""

import contextlib
import dataclasses
import os
import socket
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest
import torch
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from torch.utils.data import DataLoader

import leafwise as lw
from devices import count_operations, occupy_stream
from libraries import assert_same

pytestmark = pytest.mark.needs("torch", "jax")


@dataclasses.dataclass
class Sample:
    image: torch.Tensor
    label: int
    name: str


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("threaded", [False, True])
def test_prefetch_reads_a_data_loader_with_workers(device, threaded):
    samples = [Sample(torch.full((3, 128, 128), float(n)), n, f"s{n}") for n in range(40)]
    loader = DataLoader(samples, 4, num_workers=2, collate_fn=lw.collate)
    batches = lw.prefetch_to_device(loader, device, threaded=threaded)
    assert len(batches) == 10
    for _ in range(2):
        joined = lw.cat(list(batches))
        assert lw.device(joined).type == device
        assert torch.equal(joined.image.cpu(), torch.stack([sample.image for sample in samples]))
        assert (joined.label.tolist(), joined.name[-1]) == (list(range(40)), "s39")


def test_pageable_batches_need_no_synchronization(device):
    source = [{"x": np.full(3, n), "y": np.ones(2, "float32")} for n in range(5)]
    with count_operations(device) as counter:
        batches = list(lw.prefetch_to_device(source, torch.device(device)))
    assert counter.wait_count == 0
    assert_same(batches, lw.to(source, "torch"))


def test_the_source_advances_only_after_a_pinned_copy_has_finished(device, monkeypatch):
    tensor, waits = torch.zeros(2**16, pin_memory=device == "cuda"), []
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: True)

    def generate_batches():
        for step in range(4):
            waits.append(counter.wait_count)
            yield [tensor.fill_(step)]

    with count_operations(device) as counter:
        batches = list(lw.prefetch_to_device(generate_batches(), device))
    assert waits == [0, 1, 2, 3]
    assert [batch[0].unique().tolist() for batch in batches] == [[0], [1], [2], [3]]


@pytest.mark.gpu
@pytest.mark.parametrize("threaded", [False, True])
@pytest.mark.parametrize("memory", ["pageable", "pinned", "cuda"])
def test_batches_are_not_corrupted_while_the_stream_is_busy(memory, threaded):
    options = {"device": "cuda"} if memory == "cuda" else {"pin_memory": memory == "pinned"}
    tensors = [torch.zeros(count, **options) for count in (3, 5, 2**22)]
    source = ([tensor.fill_(step) for tensor in tensors] for step in range(12))
    with torch.cuda.stream(torch.cuda.Stream()):
        ranges = []
        for batch in lw.prefetch_to_device(source, "cuda", threaded=threaded):
            # Delay the stream, so that the host frees batches before the device has read them.
            occupy_stream()
            ranges.append(torch.stack(torch.cat(batch).aminmax()))
        assert torch.stack(ranges).tolist() == [[step, step] for step in range(12)]


def test_prefetch_shards_batches_over_a_jax_mesh():
    mesh = Mesh(jax.devices("cpu"), "data")
    by_row, replicated = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in (["data"], []))
    source = [{"x": np.arange(8) + n, "step": np.int32(n)} for n in range(3)]
    placement = {"x": by_row, "step": replicated}
    batches = list(lw.prefetch_to_device(source, placement, library="jax"))
    assert [shard.data.tolist() for shard in batches[2]["x"].addressable_shards][3] == [8, 9]
    assert batches[2]["step"].sharding == replicated
    assert lw.equal(batches, source)
    with pytest.raises(lw.LeafError, match="at step"):
        next(iter(lw.prefetch_to_device(source, by_row)))


GRAIN_LOOP = """
import sys, grain, jax, numpy as np, leafwise as lw

dataset = grain.MapDataset.range(12).map(lambda n: {"x": np.full(2, n), "name": f"s{n}"}).batch(3)
batches = lw.prefetch_to_device(iter(dataset.to_iter_dataset()), jax.devices()[1])
first = next(iter(batches))
assert first["x"].devices() == {jax.devices()[1]} and batches.consumed_count == 1
joined = lw.cat([first, *batches])
assert joined["x"][:, 0].tolist() == list(range(12)) and joined["name"][-1] == "s11"
assert "torch" not in sys.modules
"""


@pytest.mark.needs(grain=">=0.2")
def test_prefetch_from_grain_does_not_import_torch():
    subprocess.run([sys.executable, "-c", GRAIN_LOOP], check=True)


JAX_PROCESS = """
import sys, jax, numpy as np, leafwise as lw
from jax.sharding import Mesh, NamedSharding, PartitionSpec

rank = int(sys.argv[2])
jax.distributed.initialize(sys.argv[1], 2, rank, cluster_detection_method="deactivate")
sharding = NamedSharding(Mesh(jax.devices(), "data"), PartitionSpec("data"))
array = np.zeros(4, "int64")

def generate_batches():
    for step in range(3):
        array[:] = np.arange(4) + 4 * rank + 10 * step
        yield {"x": array}

for step, batch in enumerate(list(lw.prefetch_to_device(generate_batches(), sharding))):
    assert batch["x"].shape == (8,) and len(batch["x"].addressable_shards) == 2
    for shard in batch["x"].addressable_shards:
        assert shard.data.tolist() == (np.arange(8) + 10 * step)[shard.index].tolist()
assert step == 2
"""


def test_two_jax_processes_build_one_global_batch():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    commands = [[sys.executable, "-c", JAX_PROCESS, address, str(rank)] for rank in range(2)]
    processes = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [process.wait(120) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


def test_thread_inherits_the_current_cuda_stream(monkeypatch):
    stream, streams_by_thread = object(), {}

    def enter_stream(new_stream):
        streams_by_thread[threading.get_ident()] = new_stream
        return contextlib.nullcontext()

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    monkeypatch.setattr(torch.cuda, "stream", enter_stream)
    source = ([streams_by_thread.get(threading.get_ident()) is stream] for _ in range(1))
    assert list(lw.prefetch_to_device(source, "cpu", threaded=True)) == [[True]]


def test_thread_inherits_grad_mode_and_64_bit_types():
    weight = torch.ones(1, requires_grad=True)
    source = ({"x": np.ones(1), "is_tracked": (weight * 2).requires_grad} for _ in range(1))
    owner = jax if hasattr(jax, "enable_x64") else jax.experimental
    with torch.no_grad(), owner.enable_x64(True):
        (batch,) = lw.prefetch_to_device(source, jax.devices("cpu")[0], threaded=True)
    assert (batch["x"].dtype, batch["is_tracked"]) == (np.float64, False)


def test_prefix_tree_of_devices_determines_the_library():
    devices = dict(zip("ab", jax.devices("cpu"), strict=False))
    (batch,) = lw.prefetch_to_device([{"a": np.ones(1), "b": np.ones(1)}], devices)
    assert {key: array.device for key, array in batch.items()} == devices


def test_donating_a_batch_keeps_the_source_arrays():
    device = jax.devices("cpu")[0]
    source, step = [jax.device_put(np.ones(2), device)], jax.jit(lambda x: x + 1, donate_argnums=0)
    batches = lw.prefetch_to_device(source, device)
    assert [step(batch).tolist() for _ in range(2) for batch in batches] == [[2, 2], [2, 2]]
