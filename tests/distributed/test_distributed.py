"""Runs the rank scripts in gloo processes, and tests the choice of wire devices."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from leafwise.distributed.devices import list_wire_devices, use_group_devices

pytestmark = pytest.mark.needs("torch")


@pytest.mark.parametrize(
    ("script_name", "world_size"), [("collective_ranks.py", 3), ("sharded_ranks.py", 2)]
)
def test_rank_script_passes_on_gloo(tmp_path, script_name, world_size):
    run_ranks(tmp_path, script_name, world_size)


def test_checkpoint_of_two_ranks_loads_on_three_ranks(tmp_path):
    run_ranks(tmp_path, "checkpoint_ranks.py", 2)
    run_ranks(tmp_path, "checkpoint_ranks.py", 3)


def run_ranks(tmp_path, script_name, world_size):
    script = Path(__file__).with_name(script_name)
    search_path = [str(script.parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        "PYTHONPATH": os.pathsep.join(search_path),
    }
    ranks = [
        subprocess.Popen(
            [sys.executable, script, str(rank), tmp_path / f"store{world_size}", str(world_size)],
            env=env,
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(world_size)
    ]
    try:
        outputs = [rank.communicate(timeout=200)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0] * world_size
    assert [output.count("check_") for output in outputs] == [
        script.read_text().count("def check_")
    ] * world_size


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ("cpu:gloo,cuda:gloo", ["cpu"]),
        ("cuda:nccl", ["cuda"]),
        ("cpu:gloo,cuda:nccl", ["cpu", "cuda"]),
        ("cuda:nccl,cpu:gloo", ["cpu", "cuda"]),
    ],
)
def test_wire_devices_match_the_backend_config(monkeypatch, config, expected):
    monkeypatch.setattr(dist, "get_backend_config", lambda group: config)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert list_wire_devices(None) == [torch.device(name) for name in expected]


def test_the_bound_device_is_current_during_a_collective(monkeypatch):
    current_devices = []

    @contextlib.contextmanager
    def set_current_device(device):
        current_devices.append(device)
        yield
        current_devices.pop()

    monkeypatch.setattr(dist, "get_backend_config", lambda group: "cuda:nccl")
    monkeypatch.setattr(torch.cuda, "device", set_current_device)
    with use_group_devices(SimpleNamespace(bound_device_id=torch.device("cuda", 1))):
        assert current_devices == [torch.device("cuda", 1)]
    assert current_devices == []
