"""Checks leafwise with one JAX release and no other library: `jax_interop.py <JAX version>`."""

import collections
import dataclasses
import os
import sys
import tempfile

os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")

import jax
import jax.numpy as jnp
import numpy as np
from jax import tree_util

import leafwise as lw


class Scaled:
    def __init__(self, weight, scale):
        self.weight, self.scale = weight, scale


class Keyed(Scaled):
    pass


class ByFieldNames(Scaled):
    pass


class RegisteredLate(Scaled):
    pass


class RegisteredWithLeafwise(Scaled):
    pass


@dataclasses.dataclass
class Record:
    weight: object
    scale: int


class Pair(collections.namedtuple("Pair", "weight scale")):
    pass


def create_callbacks(cls):
    return lambda node: ([node.weight], node.scale), lambda scale, leaves: cls(*leaves, scale)


def check_registered_classes():
    key = tree_util.GetAttrKey("weight")
    tree_util.register_pytree_node(Scaled, *create_callbacks(Scaled))
    tree_util.register_pytree_node(Pair, *create_callbacks(Pair))
    tree_util.register_pytree_with_keys(
        Keyed, lambda node: ([(key, node.weight)], node.scale), create_callbacks(Keyed)[1]
    )
    tree_util.register_dataclass(Record, ["weight"], ["scale"])
    tree_util.register_dataclass(ByFieldNames, ["weight"], ["scale"])
    lw.register(RegisteredWithLeafwise, *create_callbacks(RegisteredWithLeafwise))
    late = RegisteredLate(1, 2)
    assert lw.leaves(late) == [late]
    tree_util.register_pytree_node(RegisteredLate, *create_callbacks(RegisteredLate))
    for cls in (Scaled, Pair, Keyed, Record, ByFieldNames, RegisteredWithLeafwise, RegisteredLate):
        node = cls(jnp.arange(2), 3)
        stacked = jax.jit(lambda node: lw.stack([node, node]))(node)
        assert (type(stacked), stacked.weight.tolist(), stacked.scale) == (cls, [[0, 1]] * 2, 3)
    assert list(lw.to_flat([Keyed(1, 2), Record(1, 2)])) == ["0.weight", "1.weight"]
    assert lw.map(jnp.negative, tree_util.Partial(jnp.add, 1))(3) == 2


def check_transforms():
    tree = lw.Tree(x=jnp.arange(4.0), inner={"y": jnp.ones((4, 2))})
    assert lw.equal(jax.jit(lambda tree: lw.cat(tree.chunk(2)) * 2)(tree), tree + tree)
    assert lw.equal(jax.grad(lambda tree: (tree**2).sum())(tree), tree * 2)
    assert jax.vmap(lw.sum)(tree).tolist() == [2, 3, 4, 5]
    assert lw.equal(jax.jit(lambda tree: tree[1])(lw.pack(tree)), tree[1])


def check_row_operations():
    samples = [{"x": jnp.full(3, index), "reward": index / 2} for index in range(7)]
    batch = lw.stack(samples)
    assert lw.equal([row for chunk in lw.chunk(batch, 3) for row in lw.unstack(chunk)], samples)
    assert lw.at(batch)[0].set(9)["x"][:2, 0].tolist() == [9, 1]
    buffer = lw.Buffer(8)
    buffer.extend(batch)
    assert buffer.sample(4, jax.random.key(0))["x"].shape == (4, 3)
    assert lw.random_like({"x": jnp.zeros(2)}, jax.random.key(0))["x"].all()


def check_checkpoints():
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "data")
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("data"))
    state = {"w": jax.device_put(jnp.arange(4.0), sharding), "key": jax.random.key(1)}
    with tempfile.TemporaryDirectory() as directory:
        lw.save(state, directory)
        loaded = lw.load(directory, like=state)
    assert (loaded["w"].tolist(), loaded["w"].sharding) == ([0, 1, 2, 3], sharding)
    assert loaded["key"] == state["key"]


assert jax.__version__ == sys.argv[1]
check_registered_classes()
check_transforms()
check_row_operations()
check_checkpoints()
print(f"jax {jax.__version__}: ok")
