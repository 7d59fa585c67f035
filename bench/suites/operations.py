"""Array operations, each timed as a function on dicts and as a method of `Tree` and `Packed`."""

import itertools
import operator
import os
from dataclasses import dataclass
from functools import partial

import numpy as np
import optree
import torch
import treetensor.torch as ttorch
from tensordict import TensorDict

import inputs
import leafwise as lw
from baselines import (
    FLATTEN_FUNCTIONS,
    JAX,
    LIBRARIES,
    MLX,
    NUMPY,
    TORCH,
    WRAPPERS,
    create_baseline_containers,
    create_map_baselines,
)
from harness import PACKED, PLAIN, TREE, Cell

ROW_COUNT = int(os.environ.get("ROWS", "64"))  # Must be a multiple of 8.
TREES = {"8 leaves": inputs.create_rl_step, "64 leaves": inputs.create_sensor_readings}


class Inputs:
    """The input of a benchmark case: two trees `a` and `b` with the same structure.

    The methods create the baseline callables that operate on these trees.
    """

    def __init__(self, library, create_tree, as_float32=False):
        self.library, self.xp = library, library.xp
        numpy_trees = [create_tree(ROW_COUNT), create_tree(ROW_COUNT)]
        if as_float32:
            numpy_trees = optree.tree_map(lambda x: x.astype("float32"), numpy_trees)
        self.numpy_trees = numpy_trees
        # `wrap` converts a tree to the container type that is being timed.
        self.wrap = WRAPPERS[PLAIN]
        self.a, self.b = map(library.convert_tree, numpy_trees)
        self.row_indices = library.from_numpy(
            inputs.RNG.integers(0, ROW_COUNT, 32, np.int32 if library is JAX else np.int64)
        )
        self.mask = library.from_numpy(inputs.create_random_floats(ROW_COUNT) > 0.5)

    def copy_first_tree(self):
        """Return a copy of `self.a` that an implementation may modify."""
        return self.library.convert_tree(self.numpy_trees[0])

    def create_baselines(
        self,
        leaf_function,
        container_function=None,
        tree_count=1,
        container_names=("treetensor", "tensordict"),
    ):
        """Return a dict from each baseline's name to the callable to time.

        The input is `self.a`, and also `self.b` if `tree_count` is 2. The pytree libraries apply
        `leaf_function` to each leaf. If `container_function` is not None, each library in
        `container_names` calls it on the input, converted to that library's container class.
        """
        trees = (self.a, self.b)[:tree_count]
        implementations = create_map_baselines(leaf_function, *trees)
        baseline_containers = [
            create_baseline_containers(self.library, tree, ROW_COUNT) for tree in trees
        ]
        for name in (
            baseline_containers[0].keys() & set(container_names) if container_function else ()
        ):
            implementations[name] = partial(
                container_function, *[containers[name] for containers in baseline_containers]
            )
        return implementations

    def create_reduction_baselines(self, reduce_leaves, *trees):
        """Return a dict from each baseline's name to a callable that reduces `trees`.

        The callable passes the leaves of each tree to `reduce_leaves`. The default tree is
        `self.a`.
        """
        return {
            name: lambda flatten=flatten: reduce_leaves(
                *[flatten(tree)[0] for tree in trees or [self.a]]
            )
            for name, flatten in FLATTEN_FUNCTIONS.items()
        }


@dataclass
class Operation:
    """An operation to time on each of `libraries` and on each tree size.

    `function` and `method` take the `Inputs` and two trees, and return the leafwise call to time.
    `create_baselines` takes the `Inputs`, and returns the baselines' calls.
    """

    group: str
    name: str
    function: object
    method: object
    create_baselines: object
    as_float32: bool = False
    libraries: tuple = LIBRARIES
    result_library: object = None  # The library of the result, if it differs from the input's.
    includes_packed: bool = True  # False if the `Packed` suite times this operation.


def create_where_baselines(data):
    def select_rows(x, y):
        return data.xp.where(data.mask.reshape((-1,) + (1,) * (x.ndim - 1)), x, y)

    return data.create_baselines(select_rows, lambda x, y: x.where(data.mask, y), 2, ["tensordict"])


def create_setitem_baselines(data):
    def assign_row(x, row):
        if data.library is JAX:
            return x.at[3].set(row)
        x[3] = row
        return x

    row = optree.tree_map(lambda x: x[0], data.b)
    implementations = create_map_baselines(assign_row, data.copy_first_tree(), row)
    if data.library is TORCH:
        target, source = TensorDict(data.copy_first_tree(), [ROW_COUNT]), TensorDict(row, [])
        implementations["tensordict"] = lambda: operator.setitem(target, 3, source) or target
    return implementations


def create_in_place_baselines(data, leaf_function, container_function):
    implementations = {
        name: create_map_baselines(leaf_function, data.copy_first_tree(), data.b)[name]
        for name in create_map_baselines(None)
    }
    if data.library is TORCH:
        implementations["tensordict"] = partial(
            container_function,
            TensorDict(data.copy_first_tree(), [ROW_COUNT]),
            TensorDict(data.b, [ROW_COUNT]),
        )
    return implementations


def create_lerp_baselines(data):
    def lerp_leaf(x, y):
        if data.library is TORCH:
            return x.lerp_(y, 0.01)
        x += (y - x) * 0.01
        return x

    return create_in_place_baselines(data, lerp_leaf, lambda x, y: x.lerp_(y, 0.01))


def create_sum_baselines(data):
    implementations = data.create_reduction_baselines(lambda leaves: sum(x.sum() for x in leaves))
    if data.library is TORCH:
        implementations["tensordict"] = partial(TensorDict(data.a, [ROW_COUNT]).sum, reduce=True)
        implementations["treetensor"] = partial(ttorch.sum, ttorch.Tensor(data.a))
    return implementations


def create_norm_baselines(data):
    if data.library is TORCH:
        return data.create_reduction_baselines(torch.nn.utils.get_total_norm) | {
            "by squares": data.create_reduction_baselines(_compute_norm)["jax.tree"]
        }
    return data.create_reduction_baselines(_compute_norm)


def _compute_norm(leaves):
    return sum((x * x).sum() for x in leaves) ** 0.5


def concatenate_flat(data, leaves):
    return data.xp.concatenate([x.reshape(-1) for x in leaves])


# Maps each pair of source and target libraries to the usual function that converts one array.
CONVERSIONS = {
    ("NumPy", "torch"): torch.from_numpy,
    ("NumPy", "JAX"): JAX.from_numpy,
    ("NumPy", "MLX"): MLX.from_numpy,
    ("torch", "NumPy"): torch.Tensor.numpy,
    ("torch", "JAX"): lambda x: JAX.from_numpy(x.numpy()),
    ("torch", "MLX"): lambda x: MLX.from_numpy(x.numpy()),
    ("JAX", "NumPy"): np.asarray,
    ("JAX", "torch"): lambda x: torch.from_numpy(np.array(x)),
    ("JAX", "MLX"): lambda x: MLX.from_numpy(np.asarray(x)),
    ("MLX", "NumPy"): np.array,
    ("MLX", "torch"): lambda x: torch.from_numpy(np.array(x)),
    ("MLX", "JAX"): lambda x: JAX.from_numpy(np.asarray(x)),
}


def create_conversion_operation(target):
    return Operation(
        "operations",
        f"to {target.name}",
        *create_calls("to", library=target.name.lower()),
        lambda data: data.create_baselines(CONVERSIONS[data.library.name, target.name]),
        libraries=[library for library in LIBRARIES if library is not target],
        result_library=target,
    )


def create_extremum_operation(name):
    def create_baselines(data):
        return data.create_reduction_baselines(
            lambda xs: getattr(data.xp.stack([getattr(x, name)() for x in xs]), name)()
        )

    return Operation("arithmetic", name, *create_calls(name), create_baselines, as_float32=True)


def create_comparison_operation(name, baseline_function, relative_error=0.0):
    def create_similar_tree(data):
        return data.library.convert_tree(
            optree.tree_map(lambda x: x * (1 + relative_error), data.numpy_trees[0])
        )

    return Operation(
        "operations",
        name,
        lambda data, a, b: partial(getattr(lw, name), a, data.wrap(create_similar_tree(data))),
        lambda data, a, b: partial(getattr(a, name), data.wrap(create_similar_tree(data))),
        lambda data: data.create_reduction_baselines(
            partial(baseline_function, data), data.a, create_similar_tree(data)
        ),
        as_float32=True,
        result_library=NUMPY,
    )


def are_leaves_equal(data, xs, ys):
    return all(map(torch.equal if data.library is TORCH else data.xp.array_equal, xs, ys))


def assert_all_close(data, xs, ys):
    for x, y in zip(xs, ys, strict=True):
        if data.library is TORCH:
            torch.testing.assert_close(x, y, rtol=1e-5, atol=1e-8)
        else:
            np.testing.assert_allclose(x, y, 1e-5, 1e-8)


def create_scalar_operation(name, baseline_function):
    """Return the `Operation` for a function whose result is a Python number."""
    create_baselines = lambda data: data.create_reduction_baselines(
        partial(baseline_function, data)
    )
    return Operation(
        "operations", name, *create_calls(name), create_baselines, result_library=NUMPY
    )


def get_common_length(data, leaves):
    (length,) = {x.shape[0] for x in leaves}
    return length


def compute_std(data, leaves):
    return concatenate_flat(data, leaves).std(**{"correction": 0} if data.library is TORCH else {})


def to_float16(data, x):
    return x.half() if data.library is TORCH else x.astype(data.xp.float16)


def create_full_like(data, x):
    return data.xp.full(x.shape, 0.5, x.dtype) if data.library is MLX else data.xp.full_like(x, 0.5)


def get_copy_function(data):
    return {"torch": torch.clone, "MLX": MLX.from_numpy}.get(data.library.name, lambda x: x.copy())


def create_calls(name, get_arguments=lambda data, b: (), **options):
    """Return two factories that create the callables to time.

    The first is for the function `lw.<name>`, and the second is for the method with the same name.
    """
    return (
        lambda data, a, b: partial(getattr(lw, name), a, *get_arguments(data, b), **options),
        lambda data, a, b: partial(getattr(a, name), *get_arguments(data, b), **options),
    )


def create_index_calls(get_key):
    return (
        lambda data, a, b: partial(lw.getitem, a, get_key(data)),
        lambda data, a, b: partial(operator.getitem, a, get_key(data)),
        lambda data: data.create_baselines(
            operator.itemgetter(get_key(data)),
            operator.itemgetter(get_key(data)),
            container_names=["tensordict"],
        ),
    )


def create_operator_calls(function, other=None):
    def create_baselines(data):
        if other is None:
            return data.create_baselines(function, function, 2)
        return data.create_baselines(lambda x: function(x, other), lambda x: function(x, other))

    return (
        None,
        lambda data, a, b: partial(function, a, b if other is None else other),
        create_baselines,
    )


def create_write_call(call):
    def create_call(data, a, b):
        row = lw.getitem(b, 0)
        return partial(call, a, 3, row)

    return create_call


OPERATIONS = [
    Operation("", "index a row", *create_index_calls(lambda data: 3)),
    Operation("", "index a slice", *create_index_calls(lambda data: slice(8, 24))),
    Operation(
        "",
        "index 32 rows",
        *create_index_calls(lambda data: data.row_indices),
        includes_packed=False,
    ),
    Operation(
        "",
        "index by a mask",
        *create_index_calls(lambda data: data.mask),
        libraries=(NUMPY, TORCH, JAX),
    ),
    Operation(
        "operations",
        "index_select",
        *create_calls("index_select", lambda data, b: (0, data.row_indices)),
        lambda data: data.create_baselines(
            lambda x: (
                x.index_select(0, data.row_indices)
                if data.library is TORCH
                else data.xp.take(x, data.row_indices, 0)
            )
        ),
    ),
    Operation(
        "operations",
        "setitem",
        create_write_call(lw.setitem),
        create_write_call(lambda a, key, row: operator.setitem(a, key, row) or a),
        create_setitem_baselines,
    ),
    Operation(
        "operations",
        "where",
        lambda data, a, b: partial(lw.where, data.mask, a, b),
        lambda data, a, b: partial(a.where, data.mask, b),
        create_where_baselines,
    ),
    Operation(
        "operations",
        "reshape",
        *create_calls("reshape", lambda data, b: ((8, ROW_COUNT // 8),), batch_ndim=1),
        lambda data: data.create_baselines(
            lambda x: x.reshape(8, ROW_COUNT // 8, *x.shape[1:]),
            lambda x: x.reshape(8, ROW_COUNT // 8),
            container_names=["tensordict"],
        ),
    ),
    Operation(
        "operations",
        "unsqueeze",
        *create_calls("unsqueeze", lambda data, b: (0,)),
        lambda data: data.create_baselines(lambda x: x[None]),
    ),
    Operation(
        "operations",
        "squeeze",
        *create_calls("squeeze"),
        lambda data: data.create_baselines(lambda x: x.squeeze()),
    ),
    Operation(
        "operations",
        "copy",
        *create_calls("copy"),
        lambda data: data.create_baselines(
            get_copy_function(data), lambda x: x.clone(), container_names=["tensordict"]
        ),
    ),
    Operation(
        "operations",
        "zeros_like",
        *create_calls("zeros_like"),
        lambda data: data.create_baselines(data.xp.zeros_like),
    ),
    Operation(
        "operations",
        "ones_like",
        *create_calls("ones_like"),
        lambda data: data.create_baselines(data.xp.ones_like),
    ),
    Operation(
        "operations",
        "full_like",
        *create_calls("full_like", lambda data, b: (0.5,)),
        lambda data: data.create_baselines(partial(create_full_like, data)),
        as_float32=True,
    ),
    Operation(
        "operations",
        "to float16",
        *create_calls("to", dtype="float16"),
        lambda data: data.create_baselines(partial(to_float16, data)),
        as_float32=True,
    ),
    *map(create_conversion_operation, LIBRARIES),
    create_comparison_operation("equal", are_leaves_equal),
    create_comparison_operation(
        "allclose", lambda data, xs, ys: all(map(data.xp.allclose, xs, ys)), 1e-6
    ),
    create_comparison_operation("assert_close", assert_all_close, 1e-6),
    create_scalar_operation("nbytes", lambda data, leaves: sum(x.nbytes for x in leaves)),
    create_scalar_operation("batch_size", get_common_length),
    Operation(
        "operations",
        "lift",
        *[lambda data, a, b: partial(lw.lift(data.xp.maximum), a, b)] * 2,
        lambda data: data.create_baselines(data.xp.maximum, tree_count=2),
        as_float32=True,
    ),
    Operation(
        "operations",
        "sin, by protocol",
        None,
        lambda data, a, b: partial(data.xp.sin, a),
        lambda data: data.create_baselines(data.xp.sin),
        as_float32=True,
        libraries=(NUMPY, TORCH),
    ),
    Operation(
        "arithmetic",
        "a + b",
        *create_operator_calls(operator.add),
        as_float32=True,
        includes_packed=False,
    ),
    Operation("arithmetic", "a * 0.5", *create_operator_calls(operator.mul, 0.5), as_float32=True),
    Operation(
        "arithmetic",
        "a += b",
        None,
        lambda data, a, b: partial(operator.iadd, a, b),
        lambda data: create_in_place_baselines(data, operator.iadd, operator.iadd),
        as_float32=True,
    ),
    Operation(
        "arithmetic",
        "lerp_inplace",
        *create_calls("lerp_inplace", lambda data, b: (b, 0.01)),
        create_lerp_baselines,
        as_float32=True,
    ),
    Operation("arithmetic", "sum", *create_calls("sum"), create_sum_baselines, as_float32=True),
    Operation("arithmetic", "norm", *create_calls("norm"), create_norm_baselines, as_float32=True),
    create_extremum_operation("max"),
    create_extremum_operation("min"),
    Operation(
        "arithmetic",
        "std",
        *create_calls("std"),
        lambda data: data.create_reduction_baselines(partial(compute_std, data)),
        as_float32=True,
    ),
    Operation(
        "arithmetic",
        "mean",
        *create_calls("mean"),
        lambda data: data.create_reduction_baselines(lambda xs: concatenate_flat(data, xs).mean()),
        as_float32=True,
    ),
    Operation(
        "arithmetic",
        "vdot",
        *create_calls("vdot", lambda data, b: (b,)),
        lambda data: data.create_reduction_baselines(
            lambda xs, ys: sum((x * y).sum() for x, y in zip(xs, ys, strict=True)), data.a, data.b
        ),
        as_float32=True,
    ),
]


def prepare_cell(operation, library, create_tree):
    data = Inputs(library, create_tree, operation.as_float32)
    calls = {
        PLAIN: operation.function,
        TREE: operation.method,
        PACKED: operation.includes_packed and operation.method,
    }
    implementations = {}
    for name, call in calls.items():
        if call:
            data.wrap = WRAPPERS[name]
            implementations[name] = call(data, data.wrap(data.copy_first_tree()), data.wrap(data.b))
    return implementations | operation.create_baselines(data)


def prepare_tree_access(name):
    tree = TORCH.convert_tree(inputs.create_rl_step(ROW_COUNT))
    if name == "build":
        return {
            TREE: partial(lw.Tree, tree),
            "tensordict": partial(TensorDict, tree, [ROW_COUNT]),
            "treetensor": partial(ttorch.Tensor, tree),
        }
    key = "action" if name == "read an entry" else ("obs", "pos")
    return {
        TREE: partial(operator.getitem, lw.Tree(tree), key),
        "tensordict": partial(operator.getitem, TensorDict(tree, [ROW_COUNT]), key),
    }


def create_cells():
    for operation in OPERATIONS:
        for library, (size, create_tree) in itertools.product(operation.libraries, TREES.items()):
            group = operation.group or library.name
            name = f"{operation.name}: {size}, {library.name}"
            wait = (operation.result_library or library).wait
            yield Cell(group, name, partial(prepare_cell, operation, library, create_tree), wait)
    for operation in ("build", "read an entry", "read a nested entry"):
        yield Cell("Tree", f"{operation}: 8 leaves", partial(prepare_tree_access, operation))
