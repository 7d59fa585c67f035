"""Benchmarks of the functions that no other suite covers, and of unusual input.

The input includes axes other than the first, other container classes, and trees with 1 or 100,000
leaves.
"""

import operator
from functools import partial

import equinox as eqx
import jax
import jax.flatten_util
import mlx.utils
import numpy as np
import optree
import optree.integrations.numpy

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
)
from harness import PLAIN, Cell
from suites import structure

SIZES = {
    "1 leaf": lambda *batch: {"x": inputs.create_random_floats(*batch, 4)},
    "100,000 leaves": lambda *batch: {
        f"k{index}": [inputs.create_random_floats(*batch, 2) for _ in range(10)]
        for index in range(10_000)
    },
}


def prepare_axis_1_operation(library, operation):
    xp = library.xp
    trees = [library.convert_tree(inputs.create_sensor_readings(6, 8, groups=2)) for _ in range(16)]
    if operation == "split":
        split_leaf = (
            (lambda x: x.split(2, 1)) if library.name == "torch" else lambda x: xp.split(x, 4, 1)
        )
        return {PLAIN: partial(lw.split, trees[0], 2, 1)} | create_split_baselines(
            split_leaf, trees[0]
        )
    join = xp.stack if operation == "stack" else xp.concatenate
    return {PLAIN: partial(getattr(lw, operation), trees, 1)} | create_map_baselines(
        lambda *xs: join(xs, 1), *trees
    )


def prepare_stack(create_tree, count, baseline_names=None):
    trees = [create_tree() for _ in range(count)]
    baselines = create_map_baselines(lambda *xs: np.stack(xs), *trees)
    return {PLAIN: partial(lw.stack, trees)} | {
        name: baselines[name] for name in baseline_names or baselines
    }


def prepare_python_number_stack():
    steps = [
        {
            "obs": inputs.create_random_floats(4),
            "reward": index / 2,
            "done": index % 9 == 0,
            "t": index,
        }
        for index in range(256)
    ]
    return {PLAIN: partial(lw.stack, steps)} | create_map_baselines(
        lambda *xs: np.array(xs), *steps
    )


def prepare_module_benchmark():
    model = eqx.nn.MLP(4, 4, 8, 10, key=jax.random.key(0))
    return {
        name: partial(map, lambda x: x, model)
        for name, map in ((PLAIN, lw.map), ("jax.tree", jax.tree.map))
    }


def assert_same_module(actual, expected, label):
    assert eqx.tree_equal(actual, expected), label


def prepare_remaining_functions():
    """Return a dict from each function's name to its implementations. The input has 192 leaves."""
    tree, other = inputs.create_transformer_params(), inputs.create_transformer_params()
    tree_copy, flat, scales = lw.copy(tree), lw.to_flat(tree), dict.fromkeys(tree, 2)
    path, layers = ("layer_3", "mlp", "up", "bias"), [tree["layer_0"]] * 12
    jax_tree, numbers = JAX.convert_tree(tree), lw.map(np.size, tree)
    get_second_argument = lambda x, y: y
    is_matrix = lambda x: x.ndim == 2
    halves = lw.partition(tree, is_matrix)

    zeros, arrays = lw.map(lambda x: 0, tree), lw.leaves(other)
    torch_tree = TORCH.convert_tree(tree)
    tensordict = to_tensordict(torch_tree)
    replacements = {id(array): array for array in arrays}

    def create_leaves_baselines(function):
        return {
            "jax.tree": lambda: function(jax.tree.leaves),
            "optree": lambda: function(optree.tree_leaves),
        }

    def create_transpose_call(namespace):
        return partial(namespace.transpose, namespace.structure([0] * 12), None, layers)

    return {
        "reduce": {
            PLAIN: partial(lw.reduce, operator.add, numbers),
            "jax.tree": partial(jax.tree.reduce, operator.add, numbers),
        },
        "all": {PLAIN: partial(lw.all, numbers), "jax.tree": partial(jax.tree.all, numbers)},
        "any": {PLAIN: partial(lw.any, zeros), "optree": partial(optree.tree_any, zeros)},
        "visit": {
            PLAIN: lambda: lw.visit(get_second_argument, tree, other) or tree,
            "optree": partial(optree.tree_map_, get_second_argument, tree, other),
        },
        "structure": {
            PLAIN: lambda: lw.structure(tree).num_leaves,
            "jax.tree": lambda: jax.tree.structure(tree).num_leaves,
        },
        "leaves_with_path": {
            PLAIN: lambda: lw.leaves_with_path(tree)[-1][1],
            "jax.tree": lambda: jax.tree.leaves_with_path(tree)[-1][1],
        },
        "flatten_arrays": {
            PLAIN: lambda: lw.flatten_arrays(tree)[0],
            "equinox": lambda: jax.tree.flatten(eqx.partition(tree, eqx.is_array)[0])[0],
        },
        "unflatten_like": {
            PLAIN: partial(lw.unflatten_like, tree, arrays),
            "jax.tree": lambda: jax.tree.structure(tree).unflatten(arrays),
        },
        # No baseline library replaces leaves in place, so the baselines for the `*_inplace`
        # functions build a new tree.
        "map_inplace": {PLAIN: partial(lw.map_inplace, np.ndarray.view, lw.copy(tree))}
        | create_map_baselines(np.ndarray.view, tree),
        "fill_inplace": {
            PLAIN: partial(lw.fill_inplace, lw.copy(tree), arrays),
            "jax.tree": lambda: jax.tree.structure(tree).unflatten(arrays),
        },
        "replace_inplace": {PLAIN: partial(lw.replace_inplace, other, arrays, arrays)}
        | create_map_baselines(lambda x: replacements.get(id(x), x), other),
        "get": {
            PLAIN: partial(lw.get, torch_tree, path),
            "tensordict": partial(tensordict.get, path),
        },
        "select": {
            PLAIN: partial(lw.select, torch_tree, path, "layer_0"),
            "tensordict": partial(tensordict.select, path, "layer_0"),
        },
        "exclude": {
            PLAIN: partial(lw.exclude, torch_tree, path, "layer_0"),
            "tensordict": partial(tensordict.exclude, path, "layer_0"),
        },
        "pack": {PLAIN: partial(lw.pack, torch_tree, 0), "tensordict": tensordict.consolidate},
        "show": {
            PLAIN: lambda: bool(lw.show(torch_tree)),
            "tensordict": lambda: bool(repr(tensordict)),
        },
        "transpose": {
            PLAIN: create_transpose_call(lw),
            "jax.tree": create_transpose_call(jax.tree),
        },
        "broadcast": {
            PLAIN: partial(lw.broadcast, scales, tree),
            "jax.tree": partial(jax.tree.broadcast, scales, tree),
            "optree": partial(optree.tree_broadcast_prefix, scales, tree),
        },
        "broadcast_map": {
            PLAIN: partial(lw.broadcast_map, get_second_argument, scales, tree),
            "optree": partial(optree.tree_broadcast_map, get_second_argument, scales, tree),
        },
        "arrays": {PLAIN: partial(lw.arrays, tree)}
        | create_leaves_baselines(
            lambda leaves: [x for x in leaves(tree) if isinstance(x, np.ndarray)]
        ),
        "map_arrays": {PLAIN: partial(lw.map_arrays, get_second_argument, tree, other)}
        | create_map_baselines(lambda x, y: y if isinstance(x, np.ndarray) else x, tree, other),
        "to_flat": {
            PLAIN: partial(lw.to_flat, tree),
            "mlx.utils": partial(mlx.utils.tree_flatten, tree, destination={}),
        },
        "from_flat": {
            PLAIN: partial(lw.from_flat, flat),
            "mlx.utils": partial(mlx.utils.tree_unflatten, flat),
        },
        "merge": {
            PLAIN: partial(lw.merge, tree, {"head": other["layer_0"]}),
            "mlx.utils": partial(mlx.utils.tree_merge, tree, {"head": other["layer_0"]}),
        },
        "set": {
            PLAIN: partial(lw.set, tree, path, 0),
            "equinox": partial(eqx.tree_at, lambda t: t["layer_3"]["mlp"]["up"]["bias"], tree, 0),
        },
        "partition": {
            PLAIN: partial(lw.partition, tree, is_matrix),
            "equinox": partial(eqx.partition, tree, is_matrix),
        },
        "combine": {PLAIN: partial(lw.combine, *halves), "equinox": partial(eqx.combine, *halves)},
        "size": {PLAIN: partial(lw.size, tree)}
        | create_leaves_baselines(lambda leaves: sum(x.size for x in leaves(tree))),
        "equal": {PLAIN: partial(lw.equal, tree, tree_copy)}
        | create_leaves_baselines(
            lambda leaves: all(map(np.array_equal, leaves(tree), leaves(tree_copy)))
        ),
        "std": {PLAIN: partial(lw.std, tree)}
        | create_leaves_baselines(lambda leaves: np.concatenate(leaves(tree), None).std()),
        "sum along a dim": {PLAIN: partial(lw.sum, tree, 0)}
        | create_map_baselines(lambda x: x.sum(0), tree),
        "ravel, NumPy": {
            PLAIN: lambda: lw.ravel(tree)[0],
            "optree": lambda: optree.integrations.numpy.tree_ravel(tree)[0],
        },
        "ravel, JAX": {
            PLAIN: lambda: lw.ravel(jax_tree)[0],
            "jax": lambda: jax.flatten_util.ravel_pytree(jax_tree)[0],
        },
    }


def create_cells():
    for name, create_tree in SIZES.items():
        for operation in ("flatten", "map"):
            prepare = lambda operation=operation, create_tree=create_tree: (
                structure.IMPLEMENTATION_FACTORIES[operation](create_tree())
            )
            yield Cell(
                "structure", f"{operation}: {name}", prepare, check=structure.assert_same_leaves
            )
        yield Cell(NUMPY.name, f"stack: {name} x 4", partial(prepare_stack, create_tree, 4))
    yield Cell(
        "structure", "map: an equinox MLP", prepare_module_benchmark, check=assert_same_module
    )
    yield Cell(
        NUMPY.name,
        "stack: dataclasses x 16",
        partial(
            prepare_stack,
            partial(inputs.create_dataclasses, count=6),
            16,
            ["jax.tree", "torch pytree"],
        ),
    )
    yield Cell(NUMPY.name, "stack: Python numbers x 256", prepare_python_number_stack)
    for library in LIBRARIES:
        for operation in ("stack", "cat", "split"):
            yield Cell(
                library.name,
                f"{operation}: 16 leaves, dim 1",
                partial(prepare_axis_1_operation, library, operation),
                library.wait,
            )
    for name, implementations in prepare_remaining_functions().items():
        yield Cell("other functions", f"{name}: 192 leaves", implementations.copy)
