"""Tree traversal: `flatten`, `unflatten`, `map` and their variants with paths."""

from functools import partial

import jax
import numpy as np
import optree
import torch.utils._pytree as pytree
import tree as dm_tree

import inputs
import leafwise as lw
from baselines import MAP_FUNCTIONS
from harness import PLAIN, TREE, Cell

TREES = {
    "RL step, 8 leaves": inputs.create_rl_step,
    "transformer, 192": inputs.create_transformer_params,
    "flat dict, 400": partial(inputs.create_state_dict, dict),
    "state_dict, 400": inputs.create_state_dict,
    "list, 5,000": inputs.create_long_list,
    "namedtuples, 200": inputs.create_namedtuples,
    "dataclasses, 200": inputs.create_dataclasses,
}
MODULES_WITH_TREE_PREFIX = {"optree": optree, "torch pytree": pytree}


def get_functions_by_library(name, tree, others=()):
    """Return a dict from each library's name to its function called `name`.

    A library is omitted if it does not support the container types in `tree`.
    """
    implementations = {PLAIN: getattr(lw, name), "jax.tree": getattr(jax.tree, name)}
    implementations |= {
        library_name: getattr(module, f"tree_{name}", None)
        for library_name, module in MODULES_WITH_TREE_PREFIX.items()
    }
    implementations |= dict(others)
    if isinstance(tree, list) and isinstance(tree[0], inputs.Body):
        implementations = {
            library_name: implementations[library_name]
            for library_name in (PLAIN, "jax.tree", "torch pytree")
        }
    return {
        library_name: function for library_name, function in implementations.items() if function
    }


def assert_same_leaves(actual, expected, label):
    """Assert that both results contain the same array objects.

    Leaf order, paths and structures are ignored, because they differ between libraries.
    """

    def get_array_ids(result):
        return sorted(id(leaf) for leaf in jax.tree.leaves(result) if isinstance(leaf, np.ndarray))

    assert get_array_ids(actual) == get_array_ids(expected), label


def bind_arguments(implementations, *arguments):
    return {
        library_name: partial(function, *arguments)
        for library_name, function in implementations.items()
    }


def get_map_functions(tree):
    return get_functions_by_library("map", tree, MAP_FUNCTIONS)


def prepare_unflatten(tree):
    implementations = {}
    for library_name, flatten in get_functions_by_library("flatten", tree).items():
        leaves, structure = flatten(tree)
        arguments = (leaves, structure) if library_name == "torch pytree" else (structure, leaves)
        implementations[library_name] = partial(
            get_functions_by_library("unflatten", tree)[library_name], *arguments
        )
    return implementations


IMPLEMENTATION_FACTORIES = {
    "flatten": lambda tree: bind_arguments(get_functions_by_library("flatten", tree), tree),
    "leaves": lambda tree: bind_arguments(
        get_functions_by_library("leaves", tree, {"dm-tree": dm_tree.flatten}), tree
    ),
    "map": lambda tree: bind_arguments(get_map_functions(tree), lambda x: x, tree),
    "map, two trees": lambda tree: bind_arguments(
        get_map_functions(tree), lambda x, y: y, tree, lw.map(lambda x: x + 0, tree)
    ),
    "flatten_with_path": lambda tree: bind_arguments(
        get_functions_by_library("flatten_with_path", tree), tree
    ),
    "map_with_path": lambda tree: bind_arguments(
        get_functions_by_library("map_with_path", tree), lambda _, x: x, tree
    ),
    "unflatten": prepare_unflatten,
}


def prepare_unique_trees(operation):
    implementations_by_tree = [
        IMPLEMENTATION_FACTORIES[operation](tree) for tree in inputs.create_unique_trees()
    ]

    def call_on_each_tree(library_name):
        for implementations in implementations_by_tree:
            result = implementations[library_name]()
        return result

    return {
        library_name: partial(call_on_each_tree, library_name)
        for library_name in implementations_by_tree[0]
    }


def add_tree_implementation(prepare, create_tree):
    """Call `prepare`, and return its dict of implementations with an added entry for `Tree`.

    The entry is added only if `create_tree` builds the RL step or the transformer parameters. The
    baselines always receive dicts.
    """
    tree = create_tree()
    implementations = prepare(tree)
    if create_tree in (inputs.create_rl_step, inputs.create_transformer_params):
        leafwise_call = (
            prepare(lw.Tree(tree))[PLAIN]
            if prepare is prepare_unflatten
            else implementations[PLAIN]
        )
        implementations[TREE] = partial(
            leafwise_call.func, *[lw.Tree(x) if type(x) is dict else x for x in leafwise_call.args]
        )
    return implementations


def create_cells():
    for operation, prepare in IMPLEMENTATION_FACTORIES.items():
        group = "unflatten" if operation == "unflatten" else "structure"
        for name, create_tree in TREES.items():
            factory = partial(add_tree_implementation, prepare, create_tree)
            yield Cell(
                group,
                f"{operation}: {name}",
                factory,
                check=assert_same_leaves,
                tree_group="Tree, other work",
            )
    for operation in ("flatten", "map"):
        factory = partial(prepare_unique_trees, operation)
        yield Cell(
            "structure",
            f"{operation}: 300 new structures",
            factory,
            needs_new_input=True,
            check=assert_same_leaves,
        )
