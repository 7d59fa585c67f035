"""Row operations, each compared with hand-written loops. JAX loops are also timed with `jit`."""

import itertools
from functools import partial

import jax
import mlx.core as mx
import numpy as np
import torch

import inputs
import leafwise as lw
from baselines import JAX, LIBRARIES, MLX, NUMPY, TORCH
from comparison import flatten_to_numpy
from harness import PLAIN, Cell

# The leaf count and the shape of each leaf.
SIZES = {"small": (16, (32, 8, 4)), "large": (4, (64, 64, 512))}
TRACEABLE = "repeat take_along swapaxes pad_rows scale_rows norm_by_row var random_like".split()
OPERATIONS = [*TRACEABLE, "split_after", "chunk_by_weight", "assert_finite"]


def map_values(function):
    return lambda tree: {key: function(x) for key, x in tree.items()}


def split_at_row_indices(tree, stops):
    bounds = itertools.pairwise([0, *stops.tolist()])
    return [{key: x[start:stop] for key, x in tree.items()} for start, stop in bounds]


def get_library_functions(library, index):
    """Return `(rng, sample_normal, repeat, gather, sum_squares)` for `library`.

    Each function is the fastest form of its operation in that library.
    """
    xp = library.xp
    if library is TORCH:
        rng = torch.Generator()
        return (
            rng,
            map_values(lambda x: torch.randn(x.shape, generator=rng)),
            map_values(lambda x: x.repeat_interleave(4, 0)),
            map_values(lambda x: x.gather(1, index[..., None].expand(-1, -1, x.shape[2]))),
            lambda x: torch.linalg.vector_norm(x.flatten(1), dim=1) ** 2,
        )
    repeat = map_values(lambda x: xp.repeat(x, 4, 0))
    gather = map_values(lambda x: xp.take_along_axis(x, index[..., None], 1))
    if library is NUMPY:
        rng = np.random.default_rng(0)
        sample_normal = map_values(lambda x: rng.standard_normal(x.shape, x.dtype))
        return rng, sample_normal, repeat, gather, lambda x: np.vecdot(*[x.reshape(len(x), -1)] * 2)
    random = mx.random if library is MLX else jax.random
    rng = random.key(0)

    def sample_normal(tree):
        keys = zip(sorted(tree), random.split(rng, len(tree)), strict=True)
        return {name: random.normal(shape=tree[name].shape, key=key) for name, key in keys}

    return rng, sample_normal, repeat, gather, lambda x: (x * x).sum((1, 2))


def prepare_cell(operation, library, leaf_count, shape):
    xp, (row_count, step_count, _) = library.xp, shape
    tree = library.convert_tree(
        {f"k{number}": inputs.create_random_floats(*shape) for number in range(leaf_count)}
    )
    index = library.from_numpy(inputs.RNG.integers(step_count, size=(row_count, step_count // 2)))
    weights, grid = (
        library.from_numpy(inputs.create_random_floats(row_count)),
        library.from_numpy(np.arange(row_count)[:, None]),
    )
    done, tokens = (
        library.from_numpy(np.arange(row_count) % 8 == 7),
        library.from_numpy(np.full(row_count, 100)),
    )
    rng, sample_normal, repeat, gather, sum_squares = get_library_functions(library, index)

    def scale_rows(tree):
        column = weights[:, None, None]
        return {key: x * column for key, x in tree.items()}

    def chunk_by_weight(tree):  # This greedy baseline does less work than `lw.chunk`.
        cumulative_tokens = np.cumsum(tokens.tolist())
        return split_at_row_indices(
            tree,
            np.searchsorted(cumulative_tokens, cumulative_tokens[-1] * np.arange(1, 5) / 4) + 1,
        )

    leafwise_function, *loops = {
        "repeat": (lambda t: lw.repeat(t, 4), repeat),
        "take_along": (
            lambda t: lw.take_along(t, index, 1),
            gather,
            map_values(lambda x: x[grid, index]),
        ),
        "swapaxes": (lambda t: lw.swapaxes(t, 0, 1), map_values(lambda x: x.swapaxes(0, 1))),
        "pad_rows": (
            lambda t: lw.pad_rows(t, 5)[0],
            map_values(lambda x: xp.concatenate([x, x[: -row_count % 5]])),
        ),
        "scale_rows": (lambda t: lw.scale_rows(t, weights), scale_rows),
        "norm_by_row": (
            lambda t: lw.norm(t, batch_ndim=1),
            lambda t: sum(map(sum_squares, t.values())) ** 0.5,
        ),
        "var": (lw.var, lambda t: xp.concatenate([x.reshape(-1) for x in t.values()]).var()),
        "random_like": (lambda t: lw.random_like(t, rng), sample_normal),
        "split_after": (
            lambda t: lw.split(t, after=done),
            lambda t: split_at_row_indices(t, np.flatnonzero(np.asarray(done)) + 1),
        ),
        "chunk_by_weight": (lambda t: lw.chunk(t, 4, weights=tokens), chunk_by_weight),
        "assert_finite": (
            lambda t: lw.assert_finite(t) is None,
            lambda t: bool(xp.isfinite(sum(x.sum() for x in t.values()))),
        ),
    }[operation]
    implementations = {PLAIN: leafwise_function} | {
        f"loop {number + 1} by hand": function for number, function in enumerate(loops)
    }
    if library is JAX and operation in TRACEABLE:
        implementations |= {
            f"jit {number + 1} by hand": jax.jit(function) for number, function in enumerate(loops)
        }
    return {name: partial(function, tree) for name, function in implementations.items()}


def assert_similar_statistics(actual, expected, label):
    """Assert that the results have equal shapes and dtypes, and similar standard deviations.

    The tolerance is wide because random values differ, and MLX's `var` is inexact on long vectors.
    """
    for actual_leaf, expected_leaf in zip(
        flatten_to_numpy(actual), flatten_to_numpy(expected), strict=True
    ):
        assert (actual_leaf.shape, actual_leaf.dtype) == (
            expected_leaf.shape,
            expected_leaf.dtype,
        ), label
        assert np.isclose(actual_leaf.std(), expected_leaf.std(), 0.2), label
        assert "var" not in label or np.isclose(actual_leaf, expected_leaf, 0.1), label


def create_cells():
    for operation, library, (size, shapes) in itertools.product(
        OPERATIONS, LIBRARIES, SIZES.items()
    ):
        cell = Cell(
            "verbs",
            f"{operation}: {size}, {library.name}",
            partial(prepare_cell, operation, library, *shapes),
        )
        cell.wait = Cell.wait if operation == "assert_finite" else library.wait
        cell.check = (
            assert_similar_statistics if operation in ("random_like", "var") else cell.check
        )
        yield cell
