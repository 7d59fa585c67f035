"""Runs each script in examples/. The scripts assert their own results."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.needs("torch", "jax", "mlx")

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))
TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--nproc-per-node=2",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
    "--local-addr=127.0.0.1",
]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_example_runs_successfully(example):
    launcher = TORCHRUN if "torchrun" in example.read_text() else []
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    subprocess.run([sys.executable, *launcher, example], check=True, timeout=600, env=env)
