"""Collation, padding, minibatches, and reordering of key-value caches."""

import operator
from functools import partial

import numpy as np
import tensordict
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

import inputs
import leafwise as lw
from baselines import LIBRARIES, MAP_FUNCTIONS, NUMPY, TORCH, to_tensordict
from harness import PLAIN, Cell


def create_labelled_image():
    return {"image": inputs.create_random_floats(3, 32, 32), "label": 3, "weight": 0.5}


def prepare_collate(library, create_sample, count):
    def convert(leaf):
        return library.from_numpy(leaf) if isinstance(leaf, (np.ndarray, np.generic)) else leaf

    samples = [
        lw.map(
            lambda leaf: convert(np.array(leaf) if hasattr(leaf, "dtype") else leaf),
            create_sample(),
        )
        for _ in range(count)
    ]
    return {
        PLAIN: partial(lw.collate, samples),
        "default_collate": partial(default_collate, samples),
    }


def prepare_padding(count, max_length, feature_count):
    def create_sample(length):
        ids = torch.randint(1000, (length,))
        return {"ids": ids, "labels": ids + 1, "audio": torch.rand(length, feature_count)}

    samples = [
        create_sample(length) for length in inputs.RNG.integers(1, max_length, count).tolist()
    ]
    return {
        PLAIN: partial(lw.stack, samples, pad=0),
        "pad_sequence by hand": lambda: {
            key: pad_sequence([sample[key] for sample in samples], True) for key in samples[0]
        },
        "tensordict": partial(
            tensordict.pad_sequence, [to_tensordict(sample) for sample in samples]
        ),
    }


def prepare_epoch(library, create_tree, row_count, batch_size):
    tree = library.convert_tree(create_tree(row_count))

    def run_epoch(take):
        order = library.from_numpy(
            np.random.default_rng(0)
            .permutation(row_count)
            .astype("int64" if library is TORCH else "int32")
        )
        return consume_batches(
            take(order[start : start + batch_size]) for start in range(0, row_count, batch_size)
        )

    def consume_batches(batches):
        for batch in batches:
            library.wait(batch)
        return batch

    implementations = {
        name: partial(run_epoch, lambda index, map=map: map(operator.itemgetter(index), tree))
        for name, map in MAP_FUNCTIONS.items()
    }
    if library is TORCH:
        implementations["tensordict"] = partial(
            run_epoch, to_tensordict(tree, row_count).__getitem__
        )
    return {
        PLAIN: lambda: consume_batches(lw.minibatches(tree, batch_size, shuffle=0))
    } | implementations


def prepare_beam_reorder(layer_count, length):
    def create_cache():
        torch.manual_seed(0)
        cache = transformers.DynamicCache()
        for layer in range(layer_count):
            cache.update(torch.rand(4, 12, length, 64), torch.rand(4, 12, length, 64), layer)
        return cache

    leafwise_cache, baseline_cache, index = (
        create_cache(),
        create_cache(),
        torch.tensor([1, 1, 3, 3]),
    )
    return {
        PLAIN: partial(lw.getitem, leafwise_cache, index),
        "reorder_cache": lambda: baseline_cache.reorder_cache(index) or baseline_cache,
    }


def assert_same_cache(actual, expected, label):
    assert lw.equal(lw.leaves(actual), lw.leaves(expected)), label


def create_cells():
    for layer_count, length in ((6, 8), (32, 64)):
        name = f"beam reorder: {layer_count} layers, {length} tokens"
        yield Cell(
            "caches",
            name,
            partial(prepare_beam_reorder, layer_count, length),
            check=assert_same_cache,
        )
    samples = {
        "RL step x 32": (inputs.create_rl_step, 32),
        "64 leaves x 256": (inputs.create_sensor_readings, 256),
        "image and label x 128": (create_labelled_image, 128),
    }
    for library in (NUMPY, TORCH):
        for name, (create_sample, count) in samples.items():
            yield Cell(
                f"collate, {library.name}",
                name,
                partial(prepare_collate, library, create_sample, count),
            )
    for count, max_length, feature_count in (
        (16, 64, 4),
        (64, 128, 16),
        (512, 32, 8),
        (16, 8192, 1),
    ):
        yield Cell(
            "padded stack",
            f"3 keys x {count}, up to {max_length} long",
            partial(prepare_padding, count, max_length, feature_count),
        )
    for library in LIBRARIES:
        for name, create_tree, row_count, batch_size in (
            ("8 leaves", inputs.create_rl_step, 4096, 64),
            ("64 leaves", inputs.create_sensor_readings, 1024, 32),
        ):
            yield Cell(
                "minibatches",
                f"{name}, {row_count:,} rows by {batch_size}, {library.name}",
                partial(prepare_epoch, library, create_tree, row_count, batch_size),
            )
