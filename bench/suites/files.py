"""Saving and loading. Every implementation syncs its save to disk, as `lw.save` does."""

import tempfile
from functools import partial
from pathlib import Path

import safetensors.numpy
import safetensors.torch
import torch

import inputs
import leafwise as lw
from baselines import NUMPY, TORCH
from harness import PLAIN, Cell
from jobs.checkpoint import save_file_durably

DIRECTORY = tempfile.TemporaryDirectory()
MODELS = {
    "192 small leaves": inputs.create_transformer_params,
    "50 MB": partial(inputs.create_transformer_params, layers=4, width=512),
}


def prepare_cell(operation, library, create_tree, baseline):
    tree = library.convert_tree(lw.to_flat(create_tree()))
    module = safetensors.torch if library is TORCH else safetensors.numpy
    save, load = (
        (torch.save, torch.load)
        if baseline == "torch.save"
        else (module.save_file, module.load_file)
    )
    leafwise_path, baseline_path = Path(DIRECTORY.name, "ours"), Path(DIRECTORY.name, "theirs")
    saves = {
        PLAIN: partial(lw.save, tree, leafwise_path),
        baseline: partial(save_file_durably, save, tree, baseline_path),
    }
    for call in saves.values():
        call()
    if operation == "save":
        return saves
    # safetensors memory-maps torch tensors without reading them, so leafwise maps them too.
    use_mmap = library is TORCH and baseline == "safetensors"
    return {
        PLAIN: partial(lw.load, leafwise_path, mmap=use_mmap),
        baseline: partial(load, baseline_path),
    }


def create_cells():
    for operation in ("save", "load"):
        for name, create_tree in MODELS.items():
            for library, baseline in (
                (NUMPY, "safetensors"),
                (TORCH, "safetensors"),
                (TORCH, "torch.save"),
            ):
                group = "files" if baseline == "safetensors" else "files, torch.save"
                yield Cell(
                    group,
                    f"{operation}: {name}, {library.name}",
                    partial(prepare_cell, operation, library, create_tree, baseline),
                )
