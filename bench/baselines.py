"""The libraries that leafwise is compared with, and adapters for the four array libraries."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import mlx.core as mx
import mlx.utils
import numpy as np
import optree
import torch
import torch.utils._pytree as pytree
import tree as dm_tree
import treetensor.numpy as tnp
import treetensor.torch as ttorch
from tensordict import TensorDict

import leafwise as lw
from harness import PACKED, PLAIN, TREE, Cell

MAP_FUNCTIONS = {
    "jax.tree": jax.tree.map,
    "optree": optree.tree_map,
    "torch pytree": pytree.tree_map,
    "dm-tree": dm_tree.map_structure,
    "mlx.utils": mlx.utils.tree_map,
}
FLATTEN_FUNCTIONS = {
    "jax.tree": jax.tree.flatten,
    "optree": optree.tree_flatten,
    "torch pytree": pytree.tree_flatten,
}


WRAPPERS = {PLAIN: lambda tree: tree, TREE: lw.Tree, PACKED: lw.pack}


def create_map_baselines(function, *trees):
    """Return a dict from each baseline's name to a callable that maps `function` over `trees`."""
    return {name: lambda map=map: map(function, *trees) for name, map in MAP_FUNCTIONS.items()}


def create_split_baselines(split_leaf, tree):
    """Return a dict from each baseline's name to a callable that splits `tree`.

    The callable applies `split_leaf` to each leaf, and builds one tree for each piece.
    """

    def split_tree(flatten):
        leaves, structure = flatten(tree)
        return [structure.unflatten(row) for row in zip(*map(split_leaf, leaves), strict=True)]

    return {
        name: lambda flatten=flatten: split_tree(flatten)
        for name, flatten in FLATTEN_FUNCTIONS.items()
    }


def to_tensordict(tree, *batch_shape):
    return TensorDict(tree, batch_size=batch_shape)


def create_baseline_containers(library, tree, *batch_shape):
    """Convert `tree` to a DI-treetensor and a TensorDict, and return them in a dict by name.

    A container is omitted if it does not support the arrays of `library`.
    """
    containers = {"treetensor": to_treetensor(tree, library)} if library in (NUMPY, TORCH) else {}
    return containers | (
        {"tensordict": to_tensordict(tree, *batch_shape)} if library is TORCH else {}
    )


def to_treetensor(tree, library):
    return ttorch.Tensor(tree) if library is TORCH else tnp.ndarray(tree)


@dataclass
class Library:
    """The functions of one array library. `wait` blocks until a result is computed."""

    name: str
    xp: object
    from_numpy: Callable
    unstack: Callable
    split: Callable
    wait: Callable = Cell.wait

    def convert_tree(self, numpy_tree):
        tree = optree.tree_map(lambda leaf: self.from_numpy(np.array(leaf)), numpy_tree)
        self.wait(tree)
        return tree


def _create_splitter(xp):
    return lambda x, size: xp.split(x, list(range(size, len(x), size)))


def _wait_for_jax(result):
    # Use `lw.leaves` because it is the fastest traversal. It adds the same overhead to every
    # implementation.
    for leaf in lw.leaves(_unwrap_packed(result)):
        leaf.block_until_ready()


def _wait_for_mlx(result):
    mx.eval(_unwrap_packed(result))


def _unwrap_packed(result):
    if type(result) is list and type(result[0]) is lw.Packed:
        return [packed.buffers for packed in result]
    return result.buffers if type(result) is lw.Packed else result


NUMPY = Library("NumPy", np, np.asarray, list, _create_splitter(np))
TORCH = Library("torch", torch, torch.from_numpy, torch.unbind, torch.split)
JAX = Library("JAX", jnp, jnp.asarray, list, _create_splitter(jnp), _wait_for_jax)
MLX = Library("MLX", mx, mx.array, mx.unstack, _create_splitter(mx), _wait_for_mlx)
LIBRARIES = (NUMPY, TORCH, JAX, MLX)
