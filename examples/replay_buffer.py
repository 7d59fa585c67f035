"""Fill a file-backed replay buffer with a million transitions, sample it, and reopen it."""

import tempfile
import time
from pathlib import Path

import numpy as np

import leafwise as lw

CAPACITY, ENV_COUNT = 4000, 250
rng = np.random.default_rng(0)


def create_observation():
    return {
        "joints": rng.random((ENV_COUNT, 7), "float32"),
        "gripper": {"open": rng.random(ENV_COUNT) < 0.5},
    }


def create_transition(step):
    return {
        "step": step,
        "obs": create_observation(),
        "action": rng.random((ENV_COUNT, 3), "float32"),
        "reward": rng.random(ENV_COUNT, "float32"),
        "done": rng.random(ENV_COUNT) < 0.01,
        "next_obs": create_observation(),
    }


with tempfile.TemporaryDirectory() as directory:
    path = Path(directory, "replay.buffer")
    with lw.Buffer(CAPACITY, envs=ENV_COUNT, path=path) as buffer:
        for step in range(5000):
            buffer.append(create_transition(step))
        assert buffer[0, 0]["step"] == 5000 - CAPACITY

        start = time.perf_counter()
        for _ in range(1000):
            batch = buffer.sample(256, rng)
        print(f"{(time.perf_counter() - start) * 1000:.0f} µs to sample 256 transitions")

    # A learner in another process can also open the file while it is being written.
    with lw.Buffer.open(path) as reader:
        windows = reader.sample(32, rng, window=16, ends="done")
        assert (np.diff(windows["step"]) == 1).all()
        assert not windows["done"][:, :-1].any()
        print(lw.show(windows))
        size_mb = path.stat().st_size / 1e6
        print(f"reopened {len(reader) * ENV_COUNT:,} transitions, in {size_mb:.0f} MB")
