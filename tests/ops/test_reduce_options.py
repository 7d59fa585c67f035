"""Tests for the options and edge cases of reductions, `ravel` and `random_like`."""

import numpy as np
import pytest

import leafwise as lw
from libraries import assert_same, to_numpy
from strategies import raises_at


@pytest.mark.parametrize("name", ["std", "var"])
@pytest.mark.parametrize("create_container", [lw.Tree, lw.pack])
def test_ddof_is_alias_of_correction(lib, create_container, name):
    values = np.array([1, 2, 7], "float32")
    method, expected = (
        getattr(create_container({"x": lib.array(values)}), name),
        getattr(values, name)(ddof=1),
    )
    assert to_numpy(method(ddof=1)) == pytest.approx(expected)
    assert to_numpy(method(0, ddof=1).x) == pytest.approx(expected)
    with pytest.raises(TypeError, match="not both"):
        method(ddof=0, correction=0)


@pytest.mark.parametrize("empty", [(), [], {}, None])
def test_all_and_any_use_truth_value_of_container_selected_by_is_leaf(empty):
    assert lw.all([True, empty], is_leaf=lambda value: value is empty) is False
    assert lw.all([True, empty]) is True
    assert lw.any([False, (0,)], is_leaf=lambda value: type(value) is tuple) is True


def test_unravel_never_drops_imaginary_parts(lib):
    vector, unravel = lw.ravel({"w": lib.array([1.0, 2.0])})
    with raises_at(lw.LeafError, ("w",), r"complex.*vector\.real"):
        unravel(vector + 1j)
    mixed = {"w": lib.array([1.0]), "z": lib.array([2j], "complex64")}
    vector, unravel = lw.ravel(mixed)
    assert_same(unravel(vector), mixed)
    with raises_at(lw.LeafError, ("w",), "imaginary parts"):
        unravel(vector * 1j)


def test_random_like_gives_tied_leaves_equal_values(lib):
    tied = lib.array([0.0, 0.0])
    tree = lw.Tree(a=tied, b=tied, c=lib.array([0.0, 0.0]))
    noise = lw.random_like(tree, 0)
    tree += noise
    assert_same(tree, noise)
    assert lw.equal(tree.a, tree.b) == (lib.name != "jax")  # Immutable arrays are never tied.
    assert not lw.equal(tree.a, tree.c)


@pytest.mark.parametrize("create_container", [lw.Tree, lw.pack])
def test_repr_shows_values_of_0d_arrays(lib, create_container):
    tree = create_container({"loss": lib.array([0.25, 0.5]), "count": lib.array([3, 4])})
    lines = repr(tree.sum(0)).splitlines()
    assert [line.partition(" = ")[2] for line in lines[1:]] == ["0.75", "7"]
    assert " = " not in repr(tree)


def test_reduction_along_dim_rejects_lists_of_different_lengths():
    with raises_at(lw.LeafError, ("ids",), "differ in length.*static="):
        lw.sum({"ids": [[1, 2], [3]]}, 0)


@pytest.mark.parametrize("keepdim", [False, True])
@pytest.mark.parametrize(("name", "max_value"), [("std", 1e20), ("norm", 1e37), ("var", 1e19)])
def test_sums_of_squares_along_dim_do_not_overflow(lib, name, max_value, keepdim):
    values = np.outer(np.linspace(-1, 1, 40), [max_value, 1, 1e-10, 0]).astype("float32")
    oracle = np.linalg.norm if name == "norm" else getattr(np, name)
    expected = oracle(values.astype("float64"), axis=0, keepdims=keepdim).astype("float32")
    actual = getattr(lw, name)({"x": lib.array(values)}, 0, keepdim=keepdim)["x"]
    np.testing.assert_allclose(to_numpy(actual), expected, 1e-5, strict=True)
