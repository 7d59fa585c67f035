"""The benchmark's input trees. Leaves are NumPy arrays whose leading axes are `batch_shape`."""

import dataclasses
from collections import OrderedDict, namedtuple

import jax
import numpy as np
import optree
import torch.utils._pytree as pytree

RNG = np.random.default_rng(0)
Transition = namedtuple("Transition", "obs action reward next_obs")


@dataclasses.dataclass
class Body:
    position: object
    velocity: object
    mass: object
    contact: object


jax.tree_util.register_dataclass(Body)
pytree.register_dataclass(Body)


def create_random_floats(*shape):
    return RNG.random(shape, np.float32)


def create_rl_step(*batch_shape):
    """Return a reinforcement-learning step with 8 leaves."""
    return {
        "obs": {
            "pos": create_random_floats(*batch_shape, 3),
            "vel": create_random_floats(*batch_shape, 3),
            "lidar": create_random_floats(*batch_shape, 32),
        },
        "action": create_random_floats(*batch_shape, 4),
        "reward": create_random_floats(*batch_shape),
        "done": create_random_floats(*batch_shape) > 0.5,
        "info": {
            "t": RNG.integers(0, 100, batch_shape, np.int32),
            "value": create_random_floats(*batch_shape, 1),
        },
    }


def create_sensor_readings(*batch_shape, groups=8):
    """Return a tree of sensor readings with `groups` subtrees of 8 leaves each."""
    return {
        f"agent{group}": {
            f"sensor{index}": create_random_floats(*batch_shape, 2 + 3 * index)
            for index in range(8)
        }
        for group in range(groups)
    }


def create_transformer_params(*batch_shape, layers=12, width=8):
    """Return the parameters of a transformer, with 16 leaves per layer."""

    def create_dense_layer(input_size, output_size):
        return {
            "kernel": create_random_floats(*batch_shape, input_size, output_size),
            "bias": create_random_floats(*batch_shape, output_size),
        }

    def create_layer_norm():
        return {
            "scale": create_random_floats(*batch_shape, width),
            "bias": create_random_floats(*batch_shape, width),
        }

    return {
        f"layer_{index}": {
            "attention": {
                name: create_dense_layer(width, width) for name in ("query", "key", "value", "out")
            },
            "mlp": {
                "up": create_dense_layer(width, 4 * width),
                "down": create_dense_layer(4 * width, width),
            },
            "norm1": create_layer_norm(),
            "norm2": create_layer_norm(),
        }
        for index in range(layers)
    }


def create_state_dict(cls=OrderedDict):
    """Return a flat mapping of type `cls` with 400 leaves."""
    pairs = zip(
        *optree.tree_flatten_with_path(create_transformer_params(layers=25))[:2], strict=True
    )
    return cls((".".join(path), leaf) for path, leaf in pairs)


def create_long_list():
    return [create_random_floats(2) for _ in range(5000)]


def create_namedtuples(*batch_shape, count=50):
    return [
        Transition(*[create_random_floats(*batch_shape, 4) for _ in range(4)]) for _ in range(count)
    ]


def create_dataclasses(*batch_shape, count=50):
    return [Body(*[create_random_floats(*batch_shape, 3) for _ in range(4)]) for _ in range(count)]


def create_unique_trees(count=300):
    """Return `count` trees of 12 leaves each.

    The keys are random, so that no library can reuse a cached tree structure.
    """
    leaf = create_random_floats(2)

    def create_keys(size):
        return [f"k{number}" for number in RNG.integers(0, 1 << 60, size)]

    return [
        {outer: dict.fromkeys(create_keys(4), leaf) for outer in create_keys(3)}
        for _ in range(count)
    ]
