"""Joining and splitting: `stack`, `cat`, `unstack`, `split` and `chunk`."""

import itertools
from functools import partial

import numpy as np
import torch
import treetensor.numpy as tnp
import treetensor.torch as ttorch
from torch.utils.data import default_collate

import inputs
import leafwise as lw
from baselines import (
    JAX,
    LIBRARIES,
    NUMPY,
    TORCH,
    create_map_baselines,
    create_split_baselines,
    to_tensordict,
    to_treetensor,
)
from harness import PACKED, PLAIN, TREE, Cell

BATCHES = {
    "RL step x 2": (inputs.create_rl_step, 2),
    "RL step x 64": (inputs.create_rl_step, 64),
    "RL step x 4,096": (inputs.create_rl_step, 4096),
    "64 leaves x 32": (inputs.create_sensor_readings, 32),
    "transformer x 8": (inputs.create_transformer_params, 8),
    "namedtuples x 16": (partial(inputs.create_namedtuples, count=6), 16),
}


def prepare_join(library, operation, trees, batch_shape):
    name = "stack" if operation == "stack" else "concatenate"
    function = getattr(library.xp, name)
    implementations = {PLAIN: partial(getattr(lw, operation), trees)} | create_map_baselines(
        lambda *xs: function(xs), *trees
    )
    if library in (NUMPY, TORCH) and isinstance(trees[0], dict):
        treetensor_function = getattr(ttorch, operation) if library is TORCH else getattr(tnp, name)
        implementations["treetensor"] = partial(
            treetensor_function, [to_treetensor(tree, library) for tree in trees]
        )
    if library is TORCH and isinstance(trees[0], dict):
        implementations["tensordict"] = partial(
            getattr(torch, operation), [to_tensordict(tree, *batch_shape) for tree in trees]
        )
    if library is TORCH and operation == "stack":
        implementations["default_collate"] = partial(default_collate, trees)
    return implementations


def prepare_stack(library, create_tree, count):
    return prepare_join(
        library, "stack", [library.convert_tree(create_tree()) for _ in range(count)], ()
    )


def prepare_cat(library, create_tree, count):
    return prepare_join(
        library, "cat", [library.convert_tree(create_tree(4)) for _ in range(count)], (4,)
    )


def prepare_unstack(library, create_tree, count):
    batch = library.convert_tree(create_tree(count))
    implementations = {PLAIN: partial(lw.unstack, batch)} | create_split_baselines(
        library.unstack, batch
    )
    if library is TORCH and isinstance(batch, dict):
        implementations["tensordict"] = partial(to_tensordict(batch, count).unbind, 0)
    return implementations


def prepare_split(library, create_tree, count):
    batch, size = library.convert_tree(create_tree(count)), max(1, count // 8)
    implementations = {PLAIN: partial(lw.split, batch, size)} | create_split_baselines(
        lambda x: library.split(x, size), batch
    )
    if library is TORCH and isinstance(batch, dict):
        implementations["tensordict"] = partial(to_tensordict(batch, count).split, size)
        implementations["treetensor"] = partial(ttorch.split, to_treetensor(batch, library), size)
    return implementations


def prepare_chunk(library, create_tree, count):
    batch = library.convert_tree(create_tree(count + 1))
    split_functions = {
        NUMPY.name: np.array_split,
        TORCH.name: torch.tensor_split,
        JAX.name: JAX.xp.array_split,
    }
    bounds = np.cumsum([len(part) for part in np.array_split(range(count + 1), 3)])[:-1].tolist()
    split_leaf = split_functions.get(library.name, lambda x, _: library.xp.split(x, bounds))
    return {PLAIN: partial(lw.chunk, batch, 3)} | create_split_baselines(
        lambda x: split_leaf(x, 3), batch
    )


def add_container_implementations(prepare, library, create_tree, count):
    """Call `prepare`, and return its dict of implementations with added entries.

    The added entries repeat the leafwise call with `Tree` and `Packed` inputs.
    """
    implementations = prepare(library, create_tree, count)
    function, (argument, *rest) = implementations[PLAIN].func, implementations[PLAIN].args
    for name, wrap in (
        (TREE, lw.Tree),
        (PACKED, partial(lw.pack, batch_ndim=prepare is not prepare_stack)),
    ):
        wrapped = (
            list(map(wrap, argument)) if prepare in (prepare_stack, prepare_cat) else wrap(argument)
        )
        implementations[name] = partial(function, wrapped, *rest)
    if prepare in (prepare_cat, prepare_split):  # The `Packed` suite times these operations.
        del implementations[PACKED]
    return implementations


NEW_LENGTHS = itertools.count(301, 7)


def prepare_first_call(prepare):
    """Return the leafwise and `jax.tree` implementations for a previously unused batch length.

    The new length forces JAX to compile. Other baselines are omitted, because they would reuse the
    code that `jax.tree` compiled.
    """
    implementations = prepare(
        JAX, lambda *batch: inputs.create_rl_step(*batch)["obs"], next(NEW_LENGTHS)
    )
    return {name: implementations[name] for name in (PLAIN, "jax.tree")}


OPERATION_NAMES = {
    prepare_stack: "stack",
    prepare_unstack: "unstack",
    prepare_cat: "cat",
    prepare_split: "split",
    prepare_chunk: "chunk",
}


def create_cells():
    for library, prepare in itertools.product(LIBRARIES, OPERATION_NAMES):
        for name, (create_tree, count) in BATCHES.items():
            # Use fewer trees for JAX, because `jnp.stack` would take minutes to compile.
            if library is JAX and count > 1000:
                name, count = name.replace("4,096", "256"), 256
            factory = partial(prepare, library, create_tree, count)
            if name in ("RL step x 64", "64 leaves x 32"):
                factory = partial(
                    add_container_implementations, prepare, library, create_tree, count
                )
            name = f"{OPERATION_NAMES[prepare]}: {name}, {library.name}"
            yield Cell(library.name, name, factory, library.wait, tree_group="Tree, other work")
    for prepare in (prepare_stack, prepare_unstack, prepare_cat, prepare_split):
        name = f"{OPERATION_NAMES[prepare]}: 3 leaves x about 400"
        yield Cell(
            "JAX, first call",
            name,
            partial(prepare_first_call, prepare),
            JAX.wait,
            needs_new_input=True,
        )
