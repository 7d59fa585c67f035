"""Comparison with JAX, optree and torch as reference implementations."""

import jax
import optree
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import leafwise as lw
from libraries import assert_same
from strategies import trees

pytestmark = pytest.mark.needs("torch", "jax", "optree")

ZERO_TREES = trees(st.just(0))


@settings(max_examples=200)
@given(trees(st.integers()))
def test_leaves_paths_and_map_match_jax(tree):
    assert lw.leaves(tree) == jax.tree.leaves(tree)
    assert lw.map(str, tree) == jax.tree.map(str, tree)
    expected_paths = [
        tuple(
            getattr(entry, "key", getattr(entry, "idx", getattr(entry, "name", None)))
            for entry in path
        )
        for path, _ in jax.tree.leaves_with_path(tree)
    ]
    assert [path for path, _ in lw.leaves_with_path(tree)] == expected_paths
    leaf_counts = [child.num_leaves for child in jax.tree.structure(tree).children()]
    assert [child.num_leaves for child in lw.structure(tree).children()] == leaf_counts


@settings(max_examples=200)
@given(trees(st.integers(), exotic=True))
def test_leaves_and_map_match_optree(tree):
    assert lw.leaves(tree) == optree.tree_leaves(tree)
    assert_same(lw.map(str, tree), optree.tree_map(str, tree))


@settings(max_examples=300)
@given(ZERO_TREES, ZERO_TREES)
def test_structures_compare_and_compose_as_in_jax(first, second):
    outer, inner = map(lw.structure, (first, second))
    jax_outer, jax_inner = map(jax.tree.structure, (first, second))
    assert (outer == inner) == (jax_outer == jax_inner)
    composed = outer.compose(inner)
    tree = jax_outer.compose(jax_inner).unflatten(range(composed.num_leaves))
    assert composed == lw.structure(tree)
    if outer.num_leaves and inner.num_leaves:
        assert lw.transpose(outer, None, tree) == jax.tree.transpose(jax_outer, None, tree)


@settings(max_examples=300)
@given(trees(st.integers()), trees(st.integers()))
def test_broadcast_map_matches_optree_results_and_errors(first, second):
    try:
        expected = optree.tree_broadcast_map(lambda x, y: f"{x} {y}", first, second)
    except ValueError:
        with pytest.raises(lw.StructureError):
            lw.broadcast_map(max, first, second)
    else:
        assert lw.broadcast_map(lambda x, y: f"{x} {y}", first, second) == expected


@pytest.mark.parametrize("row_count", range(41))
def test_keeping_incomplete_last_batch_matches_torch(row_count):
    tensor = torch.arange(row_count)
    for count_or_size in range(1, 43):
        for leafwise_function, torch_function in ((lw.chunk, torch.chunk), (lw.split, torch.split)):
            pieces = [
                piece.tolist()
                for piece in leafwise_function(tensor, count_or_size, remainder="keep")
            ]
            assert pieces == [piece.tolist() for piece in torch_function(tensor, count_or_size)]
