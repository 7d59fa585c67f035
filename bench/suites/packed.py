"""Benchmarks of `Packed` operations. The baselines operate on dicts with the same leaves."""

import itertools
import operator
import pickle
from functools import partial

import inputs
import leafwise as lw
from baselines import LIBRARIES, NUMPY, TORCH, to_tensordict
from harness import PACKED, PLAIN, Cell
from suites import batching
from suites.operations import ROW_COUNT, Inputs

# A packed buffer holds one dtype, so each leaf count is timed with 1 and with 3 dtypes.
TREES = {
    (8, "1 dtype"): partial(inputs.create_sensor_readings, groups=1),
    (8, "3 dtypes"): inputs.create_rl_step,
    (64, "1 dtype"): inputs.create_sensor_readings,
    (64, "3 dtypes"): lambda *batch: {f"env{n}": inputs.create_rl_step(*batch) for n in range(8)},
}


def prepare_index(data, a, b):
    getter = operator.itemgetter(data.row_indices)
    return {PACKED: partial(getter, a)} | data.create_baselines(
        getter, getter, container_names=["tensordict"]
    )


def prepare_add(data, a, b):
    return {PACKED: partial(operator.add, a, b)} | data.create_baselines(
        operator.add, operator.add, 2
    )


def prepare_cat(data, a, b):
    baselines = batching.prepare_join(data.library, "cat", [data.a, data.b] * 4, (ROW_COUNT,))
    return {PACKED: partial(lw.cat, [a, b] * 4)} | exclude_leafwise(baselines)


def prepare_split(data, a, b):
    baselines = batching.prepare_split(
        data.library, lambda row_count: data.numpy_trees[0], ROW_COUNT
    )
    return {PACKED: partial(lw.split, a, ROW_COUNT // 8)} | exclude_leafwise(baselines)


def exclude_leafwise(implementations):
    return {name: call for name, call in implementations.items() if name != PLAIN}


def prepare_pickle(data, a, b):
    def pickle_and_unpickle(value):
        return pickle.loads(pickle.dumps(value, 5))

    implementations = {
        PACKED: partial(pickle_and_unpickle, a),
        "a plain dict": partial(pickle_and_unpickle, data.a),
    }
    if data.library is TORCH:
        implementations["tensordict"] = partial(
            pickle_and_unpickle, to_tensordict(data.a, ROW_COUNT).consolidate()
        )
    return implementations


IMPLEMENTATION_FACTORIES = {
    "index": prepare_index,
    "add": prepare_add,
    "cat": prepare_cat,
    "split": prepare_split,
    "pickle": prepare_pickle,
}


def prepare_cell(prepare, library, create_tree):
    data = Inputs(library, create_tree)
    return prepare(data, lw.pack(data.a), lw.pack(data.b))


def create_cells():
    cases = itertools.product(TREES.items(), IMPLEMENTATION_FACTORIES.items(), LIBRARIES)
    for ((leaf_count, dtypes), create_tree), (operation, prepare), library in cases:
        if operation != "pickle" or library in (NUMPY, TORCH):
            name = f"{operation}: {dtypes}, {library.name}"
            group, factory = (
                f"Packed, {leaf_count} leaves",
                partial(prepare_cell, prepare, library, create_tree),
            )
            yield Cell(group, name, factory, library.wait, packed_group=group)
