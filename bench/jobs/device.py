"""Transfer, loader and arithmetic jobs on a GPU. Each call waits for the device to finish."""

import operator
import os
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import optree
import safetensors.torch
import tensordict
import torch
from torch.utils.data import DataLoader, default_collate

import leafwise as lw
from jobs import LEAFWISE, Job, loader, repeat_call
from jobs.training import map_handwritten

RNG = np.random.default_rng(0)


def create_synchronized_rounds(device, implementations, call_count):
    """Return a dict from each implementation's name to a function that runs one timing round.

    A round makes `call_count` calls, and synchronizes `device` after each call.
    """

    def call_and_synchronize(call):
        result = call()
        torch.get_device_module(device).synchronize()
        return result

    return {
        name: partial(repeat_call, partial(call_and_synchronize, call), call_count)
        for name, call in implementations.items()
    }


def create_batch(leaf_count, row_count=32):
    dtypes = ("float32", "float32", "int32", "bool")
    return {
        f"group{group}": {
            f"leaf{index}": (9 * RNG.random((row_count, 2 + group + index))).astype(dtype)
            for index, dtype in enumerate(dtypes)
        }
        for group in range(leaf_count // len(dtypes))
    }


def prepare_upload(device, leaf_count):
    batch = map_handwritten(torch.from_numpy, create_batch(leaf_count))
    baseline_tree = tensordict.TensorDict(batch, [32])
    implementations = {
        LEAFWISE: lambda: lw.to(batch, device=device, non_blocking=True),
        "by hand": lambda: map_handwritten(lambda x: x.to(device, non_blocking=True), batch),
        "tensordict": lambda: baseline_tree.to(device),
        "tensordict, consolidated": lambda: baseline_tree.consolidate().to(device),
    }
    return create_synchronized_rounds(device, implementations, 100)


def prepare_download(device):
    metrics = {f"metric{index}": torch.rand((), device=device) for index in range(24)}
    baseline_tree = tensordict.TensorDict(metrics)
    implementations = {
        LEAFWISE: lambda: lw.to(metrics, device="cpu"),
        "by hand": lambda: map_handwritten(lambda x: x.to("cpu", non_blocking=True), metrics),
        "tensordict": lambda: baseline_tree.to("cpu"),
    }
    return create_synchronized_rounds(device, implementations, 100)


def prepare_loader(device, create_sample, batch_size, batch_count, collate, baseline_collate):
    samples = [create_sample() for _ in range(4 * batch_size)]
    order = RNG.integers(0, len(samples), batch_size * batch_count).tolist()
    options = {"num_workers": min(8, os.cpu_count()), "persistent_workers": True}
    create_loader = partial(DataLoader, samples, batch_size, sampler=order, **options)
    prefetcher = lw.prefetch_to_device(create_loader(collate_fn=collate), device)
    pinned_loader = create_loader(collate_fn=baseline_collate, pin_memory=device.type == "cuda")
    numpy_loader = create_loader(
        collate_fn=lambda samples: optree.tree_map(torch.Tensor.numpy, baseline_collate(samples))
    )

    def move_each_leaf(batches):
        move = lambda x: torch.as_tensor(x).to(device, non_blocking=True)
        return (optree.tree_map(move, batch) for batch in batches)

    def run_epoch(start):
        yield from start()
        torch.get_device_module(device).synchronize()

    pinned_name = "pin_memory=True" + ("" if baseline_collate is default_collate else " by hand")
    return {
        LEAFWISE: partial(run_epoch, lambda: prefetcher),
        pinned_name: partial(run_epoch, lambda: move_each_leaf(pinned_loader)),
        "NumPy by hand": partial(run_epoch, lambda: move_each_leaf(numpy_loader)),
    }


def prepare_arithmetic(device, name, leaf_count, side_length):
    first, second = (
        {
            f"weight{index}": torch.rand(side_length, side_length, device=device)
            for index in range(leaf_count)
        }
        for _ in range(2)
    )
    leafwise_target, baseline_targets = lw.Tree(lw.copy(first)), list(lw.copy(first).values())
    first_leaves, second_leaves = list(first.values()), list(second.values())
    get_norm = partial(torch.nn.utils.get_total_norm, first_leaves, foreach=True)
    leafwise_call, baseline_call = {
        "norm": (lambda: lw.norm(first), get_norm),
        "finiteness": (lambda: not lw.assert_finite(first), lambda: bool(get_norm().isfinite())),
        "equality": (
            partial(lw.equal, first, dict(leafwise_target)),
            lambda: all(map(torch.equal, first_leaves, baseline_targets)),
        ),
        "moving average": (
            lambda: lw.lerp_inplace(leafwise_target, second, 0.01).weight0[0],
            lambda: torch._foreach_lerp_(baseline_targets, second_leaves, 0.01)[0][0],
        ),
        "+=": (
            lambda: operator.iadd(leafwise_target, second).weight0[0],
            lambda: torch._foreach_add_(baseline_targets, second_leaves)[0][0],
        ),
    }[name]
    return create_synchronized_rounds(
        device, {LEAFWISE: leafwise_call, "torch by hand": baseline_call}, 5
    )


def prepare_checkpoint(device, leaf_count, side_length):
    directory = tempfile.TemporaryDirectory()
    state = {f"weight{index}": torch.rand(side_length, side_length) for index in range(leaf_count)}
    # `get_path` holds a reference to `directory`, which prevents its deletion.
    get_path = lambda: Path(directory.name, "model.safetensors")
    lw.save(state, get_path())
    implementations = {
        LEAFWISE: lambda: lw.load(get_path(), library="torch", device=device)["weight0"],
        "safetensors": lambda: safetensors.torch.load_file(get_path(), str(device))["weight0"],
    }
    return create_synchronized_rounds(device, implementations, 1)


def get_row_operations(xp, tree_map, convert, split):
    """Return a dict from each operation's name to a pair of callables.

    The first callable uses leafwise, and the second uses the baseline pytree library.
    """
    batch, rows = map_handwritten(convert, create_batch(12, 64)), convert(RNG.integers(0, 64, 32))
    samples, pieces, mask = lw.unstack(batch), lw.chunk(batch, 4), convert(RNG.random(64) > 0.5)
    other_batch = lw.getitem(batch, slice(None, -1))

    def split_tree(function):
        leaves, structure = optree.tree_flatten(batch)
        return [structure.unflatten(row) for row in zip(*map(function, leaves), strict=True)]

    return {
        "stack": (lambda: lw.stack(samples), lambda: tree_map(lambda *x: xp.stack(x), *samples)),
        "cat": (lambda: lw.cat(pieces), lambda: tree_map(lambda *x: xp.concatenate(x), *pieces)),
        "unstack": (lambda: lw.unstack(batch), lambda: split_tree(tuple)),
        "chunk": (lambda: lw.chunk(batch, 4), lambda: split_tree(lambda x: split(x, 4))),
        "index": (lambda: lw.getitem(batch, rows), lambda: tree_map(lambda x: x[rows], batch)),
        "where": (
            lambda: lw.where(mask, batch, other_batch),
            lambda: tree_map(lambda x, y: xp.where(mask[:, None], x, y), batch, other_batch),
        ),
    }


def prepare_torch_row_operation(device, name):
    convert = partial(torch.as_tensor, device=device)
    leafwise_call, baseline_call = get_row_operations(torch, optree.tree_map, convert, torch.chunk)[
        name
    ]
    return create_synchronized_rounds(
        device, {LEAFWISE: leafwise_call, "optree": baseline_call}, 20
    )


def prepare_jax_row_operation(name):
    # Import JAX here, because it must start its threads after the `DataLoader` workers fork.
    import jax

    xp, device = jax.numpy, jax.devices()[0]
    if name.startswith("to the device"):
        batch = create_batch(int(name.split()[-2]))
        calls = (lambda: lw.to(batch, "jax", device), lambda: jax.device_put(batch, device))
    elif name == "24 metrics to the host":
        step = partial(
            jax.jit(lambda x: {f"metric{index}": x + index for index in range(24)}), xp.ones(())
        )
        calls = (lambda: lw.to(step(), "numpy"), lambda: jax.device_get(step()))
    else:
        calls = get_row_operations(xp, jax.tree.map, xp.asarray, xp.split)[name]
    return {
        implementation_name: partial(
            repeat_call, lambda call=call: jax.block_until_ready(call()), 10
        )
        for implementation_name, call in zip((LEAFWISE, "jax"), calls, strict=True)
    }


def create_jobs(device):
    on_gpu = device.type == "cuda"
    pad_collate, keep_collate = (
        partial(lw.collate, pad=loader.PAD_VALUES),
        partial(lw.collate, keep="target"),
    )
    for name, *arguments in (
        (
            "20 small leaves",
            loader.create_joint_sensor_sample,
            32,
            200,
            lw.collate,
            default_collate,
        ),
        (
            "padded text",
            loader.create_text_sample,
            32,
            400,
            pad_collate,
            loader.collate_with_pad_sequence,
        ),
        (
            "a camera and its state",
            loader.create_camera_sample,
            32,
            200,
            lw.collate,
            default_collate,
        ),
        (
            "detection",
            loader.create_detection_sample,
            16,
            64,
            keep_collate,
            loader.collate_detections_handwritten,
        ),
        ("large images", loader.create_image_sample, 32, 48, lw.collate, default_collate),
    ):
        prepare = partial(prepare_loader, device, *arguments)
        yield Job(f"DataLoader to the device: {name}", "batch", prepare)
    for count in (12, 64):
        yield Job(
            f"torch: to the device, {count} leaves", "call", partial(prepare_upload, device, count)
        )
    yield Job("torch: 24 metrics to the host", "call", partial(prepare_download, device))
    sizes = {"a billion parameters": (240, 2048 if on_gpu else 128), "200 small leaves": (200, 64)}
    for size_name, size in sizes.items():
        for name in ("norm", "finiteness", "equality", "moving average", "+="):
            prepare = partial(prepare_arithmetic, device, name, *size)
            yield Job(f"torch: {name} of {size_name}", "call", prepare)
    prepare = partial(prepare_checkpoint, device, 150, 2048 if on_gpu else 128)
    yield Job("torch: a checkpoint of 2.5 GB to the device", "load", prepare)
    operations = ("stack", "cat", "unstack", "chunk", "index", "where")
    for name in operations:
        yield Job(f"torch: {name}", "call", partial(prepare_torch_row_operation, device, name))
    transfers = ("to the device, 12 leaves", "to the device, 64 leaves", "24 metrics to the host")
    for name in (*transfers, *operations):
        yield Job(f"JAX: {name}", "call", partial(prepare_jax_row_operation, name))
