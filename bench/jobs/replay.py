"""Replay buffer jobs. Each row is a flat dict, because cpprb does not support nesting."""

import logging
from functools import partial

import cpprb
import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, ReplayBuffer, SliceSampler

import leafwise as lw
from comparison import assert_identical
from jobs import LEAFWISE, Job, repeat_call

logging.getLogger("torchrl").disabled = True
EPISODE_LENGTH = 200
ROBOT_SHAPES = {"joints": (17,), "goal": (3,), "touch": (7,)}
ROBOT_SHAPES |= {f"next_{key}": shape for key, shape in ROBOT_SHAPES.items()} | {"action": (6,)}


def create_transitions(step_count, shapes):
    rng, step = np.random.default_rng(0), np.arange(step_count)
    return {key: rng.random((step_count, *shape), "float32") for key, shape in shapes.items()} | {
        "log_prob": rng.random(step_count, "float32"),
        "reward": rng.random(step_count),
        "terminated": step % EPISODE_LENGTH == EPISODE_LENGTH - 1,
        "truncated": np.zeros(step_count, bool),
        "step": step,
    }


def create_cpprb_buffer(data, capacity):
    spec = {key: {"shape": x.shape[1:] or 1, "dtype": x.dtype} for key, x in data.items()}
    return cpprb.ReplayBuffer(capacity, spec)


def convert_cpprb_batch(batch, data, batch_shape):
    """Convert the cpprb `batch` to tensors.

    cpprb adds an axis of length 1 to each scalar, and this function removes that axis.
    """
    return {
        key: torch.from_numpy(batch[key].reshape(batch_shape + x.shape[1:]))
        for key, x in data.items()
    }


def to_tensordict(data):
    return TensorDict(lw.to(data, "torch"), [len(data["step"])])


def prepare_append(shapes=ROBOT_SHAPES, capacity=1_000_000, step_count=1000):
    data = create_transitions(step_count, shapes)
    # Imitate the output of an RL environment. Each array is allocated separately, and each scalar
    # is a Python float, bool or int.
    steps = lw.map(lambda x: x.copy() if x.dtype == "float32" else x.item(), lw.unstack(data))
    tensordict_steps = [step.clone() for step in to_tensordict(data).unbind(0)]
    buffer, cpprb_buffer = lw.Buffer(capacity), create_cpprb_buffer(data, capacity)
    torchrl_buffer = ReplayBuffer(storage=LazyTensorStorage(capacity))
    columns = {key: np.zeros((capacity, *x.shape[1:]), x.dtype) for key, x in data.items()}
    pairs, position = list(columns.items()), 0

    def append_with_leafwise():
        for step in steps:
            buffer.append(step)
            yield

    def append_handwritten():
        nonlocal position
        for step in steps:
            for key, column in pairs:
                column[position] = step[key]
            position = (position + 1) % capacity
            yield

    def append_with_cpprb():
        for step in steps:
            cpprb_buffer.add(**step)
            yield

    def append_with_torchrl():
        for step in tensordict_steps:
            torchrl_buffer.add(step)
            yield

    implementations = {
        LEAFWISE: append_with_leafwise,
        "by hand": append_handwritten,
        "cpprb": append_with_cpprb,
        "torchrl": append_with_torchrl,
    }
    for implementation in implementations.values():
        list(implementation())
    for stored_rows in (
        buffer[:],
        lw.getitem(columns, slice(step_count)),
        convert_cpprb_batch(cpprb_buffer.get_all_transitions(), data, (step_count,)),
        torchrl_buffer[:step_count].to_dict(),
    ):
        assert_identical(data, lw.to(stored_rows, "numpy"))
    return implementations


def create_full_buffers(data, **options):
    """Return a leafwise, a cpprb and a torchrl buffer that each contain the rows of `data`."""
    capacity = len(data["step"])
    buffer, cpprb_buffer = lw.Buffer(capacity), create_cpprb_buffer(data, capacity)
    torchrl_buffer = ReplayBuffer(storage=LazyTensorStorage(capacity), **options)
    buffer.extend(data)
    cpprb_buffer.add(**data)
    torchrl_buffer.extend(to_tensordict(data))
    return buffer, cpprb_buffer, torchrl_buffer


def create_checked_rounds(implementations, data, batch_shape, call_count):
    """Check one sampled batch from each implementation, and return the functions to time.

    Each returned function runs a round of `call_count` calls. The implementations sample different
    rows, so the check uses the "step" entry of a batch to find the expected rows in `data`.
    """
    for implementation in implementations.values():
        batch = implementation()
        rows = batch["step"].numpy()
        assert_identical(lw.to(lw.getitem(data, rows), "torch"), batch)
        assert rows.shape == batch_shape
        assert all(leaf.is_contiguous() for leaf in batch.values())
        if len(batch_shape) == 2:
            assert (np.diff(rows) == 1).all()
            assert not data["terminated"][rows[:, :-1]].any()
    return {
        name: partial(repeat_call, implementation, call_count)
        for name, implementation in implementations.items()
    }


def prepare_sample(shapes=ROBOT_SHAPES, capacity=1_000_000, batch_size=256, call_count=200):
    data, rng = create_transitions(capacity, shapes), np.random.default_rng(0)
    buffer, cpprb_buffer, torchrl_buffer = create_full_buffers(data, batch_size=batch_size)

    def sample_handwritten():
        rows = rng.integers(0, capacity, batch_size)
        return {key: torch.from_numpy(column.take(rows, 0)) for key, column in data.items()}

    implementations = {
        LEAFWISE: lambda: buffer.sample(batch_size, rng, library="torch"),
        "by hand": sample_handwritten,
        "cpprb": lambda: convert_cpprb_batch(cpprb_buffer.sample(batch_size), data, (batch_size,)),
        "torchrl": torchrl_buffer.sample,
    }
    return create_checked_rounds(implementations, data, (batch_size,), call_count)


def prepare_window_sampling(
    shapes=ROBOT_SHAPES, capacity=1_000_000, batch_size=128, window_length=16, call_count=100
):
    data, rng = create_transitions(capacity, shapes), np.random.default_rng(0)
    ends = ["terminated", "truncated"]
    sampler = SliceSampler(
        slice_len=window_length,
        end_key=ends[0],
        traj_key=None,
        truncated_key=None,
        cache_values=True,
    )
    buffer, cpprb_buffer, torchrl_buffer = create_full_buffers(
        data, sampler=sampler, batch_size=batch_size * window_length
    )
    # A hand-written loop can store an episode id with each step, and then validate a window by
    # comparing the ids of its first and last rows.
    episode_ids = data["step"] // EPISODE_LENGTH
    # A sliding view copies each window contiguously, which is faster than `take` with a 2-D index.
    sliding_window_view = np.lib.stride_tricks.sliding_window_view
    views = {
        key: np.moveaxis(sliding_window_view(x, window_length, 0), -1, 1) for key, x in data.items()
    }

    def sample_start_indices():
        valid_starts = []
        while len(valid_starts) < batch_size:
            candidates = rng.integers(
                0,
                capacity - window_length + 1,
                batch_size + batch_size * 2 * window_length // EPISODE_LENGTH + 8,
            )
            valid_starts = candidates[
                episode_ids.take(candidates) == episode_ids.take(candidates + (window_length - 1))
            ]
        return valid_starts[:batch_size]

    def sample_handwritten():
        starts = sample_start_indices()
        return {key: torch.from_numpy(view[starts]) for key, view in views.items()}

    def sample_with_cpprb():
        """Read the rows of each window from the cpprb buffer.

        cpprb cannot sample windows, so the row indices come from the hand-written baseline.
        """
        rows = (sample_start_indices()[:, None] + np.arange(window_length)).ravel()
        return convert_cpprb_batch(
            cpprb_buffer._encode_sample(rows), data, (batch_size, window_length)
        )

    implementations = {
        LEAFWISE: lambda: buffer.sample(
            batch_size, rng, window=window_length, ends=ends, library="torch"
        ),
        "by hand": sample_handwritten,
        "cpprb": sample_with_cpprb,
        "torchrl": lambda: torchrl_buffer.sample().view(batch_size, window_length),
    }
    return create_checked_rounds(implementations, data, (batch_size, window_length), call_count)


def create_jobs():
    for name, unit, prepare in (
        ("add a step", "step", prepare_append),
        ("sample to torch", "batch", prepare_sample),
        ("sample windows", "batch", prepare_window_sampling),
    ):
        yield Job(f"Replay: {name}", unit, prepare, check=None)


def create_job_variants():
    image_shapes = {"frames": (84, 84)}
    sensor_shapes = {f"sensor{index}": (index % 9 + 1,) for index in range(60)}
    for name, unit, prepare in (
        ("add a step of 6 leaves", "step", partial(prepare_append, {"obs": (4,)})),
        ("add a step of 65 leaves", "step", partial(prepare_append, sensor_shapes, 100_000)),
        ("add a step with an image", "step", partial(prepare_append, image_shapes, 10_000)),
        ("sample 32 images", "batch", partial(prepare_sample, image_shapes, 10_000, 32)),
        ("sample 65 leaves", "batch", partial(prepare_sample, sensor_shapes, 100_000)),
        ("sample 8,192 rows", "batch", partial(prepare_sample, ROBOT_SHAPES, 1_000_000, 8192, 10)),
        ("sample from a small buffer", "batch", partial(prepare_sample, ROBOT_SHAPES, 10_000, 64)),
        (
            "16 windows of 64 images",
            "batch",
            partial(prepare_window_sampling, image_shapes, 10_000, 16, 64, 5),
        ),
    ):
        yield Job(f"Replay: {name}", unit, prepare, check=None)
