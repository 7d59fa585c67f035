"""Checkpoint jobs on a model of distilgpt2's size. Every implementation syncs its save to disk."""

import os
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import leafwise as lw
from jobs import LEAFWISE, Job, repeat_call
from jobs.training import create_gpt2_weights

DIRECTORY = tempfile.TemporaryDirectory()
PENDING_SAVES = []


def save_file_durably(save, tree, path):
    """Save `tree` to a temporary file, sync it, rename it to `path`, and sync the directory."""
    temporary = path.with_suffix(".tmp")
    save(tree, temporary)
    sync_path(temporary)
    temporary.replace(path)
    sync_path(path.parent)


def sync_path(path):
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def prepare_save_load():
    state = create_gpt2_weights(n_layer=6)

    def create_implementation(name, save, load):
        path, model = Path(DIRECTORY.name, f"{name}.file"), lw.zeros_like(state)

        def save_and_load_state():
            save(state, path)
            # Copy the tensors as `load_state_dict` does, because safetensors only maps the file.
            for key, tensor in load(path).items():
                model[key].copy_(tensor)
            return model

        return partial(repeat_call, save_and_load_state, 1)

    implementations = {
        LEAFWISE: (lw.save, partial(lw.load, like=state)),
        "safetensors": (
            partial(save_file_durably, safetensors.torch.save_file),
            safetensors.torch.load_file,
        ),
        "torch.save": (partial(save_file_durably, torch.save), torch.load),
    }
    return {
        name: create_implementation(name, *implementation)
        for name, implementation in implementations.items()
    }


def prepare_background_save():
    # Suppress torch's warning that there is no process group.
    warnings.filterwarnings("ignore", module="torch.distributed")
    state, leafwise_path, baseline_path = (
        create_gpt2_weights(n_layer=6),
        *[Path(DIRECTORY.name, name) for name in "ab"],
    )
    implementations = {
        LEAFWISE: lambda: PENDING_SAVES.append(lw.save(state, leafwise_path, wait=False)),
        "async_save": lambda: PENDING_SAVES.append(
            dcp.async_save(state, checkpoint_id=baseline_path)
        ),
    }
    for implementation in implementations.values():
        implementation()
    wait_for_saves()
    restored = lw.zeros_like(state)
    dcp.load(restored, checkpoint_id=baseline_path)
    assert lw.equal(lw.load(leafwise_path), state)
    assert lw.equal(restored, state)
    return {
        name: partial(repeat_call, implementation, 1)
        for name, implementation in implementations.items()
    }


def wait_for_saves():
    while PENDING_SAVES:
        PENDING_SAVES.pop().result()
    time.sleep(0.1)  # The background thread may still be freeing its copy of the state.


def create_jobs():
    yield Job("Checkpoint: save durably and load", "model", prepare_save_load)
    yield Job(
        "Checkpoint: the pause of wait=False", "save", prepare_background_save, None, wait_for_saves
    )
