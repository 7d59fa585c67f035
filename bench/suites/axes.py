"""Benchmarks on axes other than the first: masks, several index arrays, and reductions."""

import itertools
import operator
from functools import partial

import optree

import inputs
import leafwise as lw
from baselines import JAX, LIBRARIES, MLX, TORCH, create_map_baselines
from harness import PLAIN, Cell

BATCH_SHAPES = ((8, 16), (256, 128))  # The axes are time steps and environments.


def create_rollout(library, batch_shape):
    return library.convert_tree(
        inputs.create_sensor_readings(*batch_shape, groups=1)
        | {"reward": inputs.create_random_floats(*batch_shape)}
    )


def create_keys(library, batch_shape, tree):
    def create_random_indices(length):
        dtype = "int64" if library is TORCH else "int32"
        return library.from_numpy(inputs.RNG.integers(0, length, 4 * batch_shape[0], dtype))

    return {
        "a column": (slice(None), 3),
        "two arrays": (
            create_random_indices(batch_shape[0]),
            create_random_indices(batch_shape[1]),
        ),
        "a 2-d mask": library.from_numpy(inputs.create_random_floats(*batch_shape) < 0.7),
        "a mask a leaf": optree.tree_map(lambda x: x > 0.5, tree),
    }


def prepare_read(name, library, batch_shape):
    tree = create_rollout(library, batch_shape)
    key = create_keys(library, batch_shape, tree)[name]
    baselines = (
        create_map_baselines(operator.getitem, tree, key)
        if isinstance(key, dict)
        else create_map_baselines(operator.itemgetter(key), tree)
    )
    return {PLAIN: partial(lw.getitem, tree, key)} | baselines


def prepare_write(name, library, batch_shape):
    tree = create_rollout(library, batch_shape)
    key = create_keys(library, batch_shape, tree)[name]

    def set_to_zero(x, key=key):
        if library is JAX:
            return x.at[key].set(0)
        x[key] = 0
        return x

    baselines = create_map_baselines(set_to_zero, lw.copy(tree), *[key] * isinstance(key, dict))
    return {PLAIN: partial(lw.setitem, tree, key, 0)} | baselines


def prepare_reduce(name, library, batch_shape):
    tree = create_rollout(library, batch_shape)
    leaf_functions = {
        "mean": lambda x: x.mean(1),
        "std": lambda x: x.std(1, **{"correction": 0} if library is TORCH else {}),
        "norm": lambda x: library.xp.linalg.norm(x, axis=1),
    }
    return {PLAIN: partial(getattr(lw, name), tree, dim=1)} | create_map_baselines(
        leaf_functions[name], tree
    )


OPERATION_NAMES = {prepare_read: "read", prepare_write: "write", prepare_reduce: "reduce"}


def create_cells():
    keys = ("a column", "two arrays", "a 2-d mask", "a mask a leaf")
    cases = [
        *itertools.product((prepare_read, prepare_write), keys),
        *itertools.product([prepare_reduce], ("mean", "std", "norm")),
    ]
    for (prepare, name), library, batch_shape in itertools.product(cases, LIBRARIES, BATCH_SHAPES):
        # No baseline can index an MLX array with a mask.
        if not (prepare is prepare_read and library is MLX and "mask" in name):
            size = f"{batch_shape[0]} x {batch_shape[1]}"
            label = f"{OPERATION_NAMES[prepare]} {name}: {size}, {library.name}"
            yield Cell(
                "later axes", label, partial(prepare, name, library, batch_shape), library.wait
            )
