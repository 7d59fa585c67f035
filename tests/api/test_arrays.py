"""Tests the functions that work on the array leaves of a tree."""

import dataclasses
import operator
from types import MappingProxyType

import numpy as np
import pytest

import leafwise as lw
from libraries import assert_same
from strategies import Pair, raises_at


@dataclasses.dataclass
class Layer:
    weight: object
    name: str = "layer"


def test_arrays_returns_only_array_leaves(lib):
    a, b = lib.arange(2), lib.arange(3)
    tree = {"b": b, "a": [a, "text", 3], "n": None}
    assert list(map(id, lw.arrays(tree))) == [id(a), id(b)]
    for function in (lw.arrays, lw.flatten_arrays):
        with raises_at(lw.LeafError, ("a", 1), "expected an array, got str"):
            function(tree, strict=True)


def test_flatten_arrays_stores_non_array_leaves_in_the_structure(lib):
    tree = {"w": lib.arange(2), "rate": 0.1, "tags": {"x"}}
    arrays, structure = lw.flatten_arrays(tree)
    assert_same(lw.unflatten(structure, arrays), tree)
    assert {structure} == {lw.flatten_arrays(tree | {"w": lib.arange(5)})[1]}
    assert structure != lw.flatten_arrays(tree | {"rate": 0.2})[1]


def test_unflatten_like_takes_arrays_from_start_index():
    tree, arrays = [np.ones(1), "x", np.ones(1)], [np.arange(n) for n in range(4)]
    assert_same(lw.unflatten_like(tree, arrays, 1), [arrays[1], "x", arrays[2]])
    with raises_at(lw.StructureError, (2,), "expected 2 arrays from index 3, got 1"):
        lw.unflatten_like(tree, arrays, 3)


def test_map_arrays_skips_non_array_leaves(lib):
    result = lw.map_arrays(operator.add, [lib.arange(2), "x"], [lib.arange(2), None])
    assert_same(result, [lib.array([0, 2]), "x"])


def test_map_inplace_keeps_mutable_containers_and_rebuilds_immutable_containers(lib):
    inner, layer, untouched = [lib.arange(2)], Layer(lib.arange(2)), ("x",)
    proxy = MappingProxyType({"p": lib.arange(2)})
    tree = {"pair": Pair(inner, lib.arange(2)), "layer": layer, "same": untouched, "proxy": proxy}
    assert lw.map_inplace(operator.neg, tree) is tree
    assert tree["pair"].second is inner
    assert tree["layer"] is layer
    assert tree["same"] is untouched
    assert_same(lw.arrays(tree), [lib.array([0, -1])] * 4)
    with raises_at(lw.StructureError, (1,), "lw.map_arrays"):
        lw.map_inplace(operator.neg, (inner, lib.arange(2)))
    assert_same(inner, [lib.array([0, -1])])


def test_map_inplace_updates_a_shared_container_once():
    shared = {"w": np.ones(1)}
    lw.map_inplace(lambda x: x + 1, [shared, shared])
    assert shared["w"] == 2
    with raises_at(lw.StructureError, (1, "w"), "two different values"):
        lw.fill_inplace([shared, shared], [shared["w"], np.ones(1)])
    assert shared["w"] == 2


def test_failed_inplace_update_does_not_modify_the_tree():
    class Locked(dict):
        def __setitem__(self, key, value):
            raise PermissionError

    first = np.ones(1)
    tree = [first, Locked(a=np.ones(2))]
    with pytest.raises(ValueError, match="reshape"):
        lw.map_inplace(lambda x: x.reshape(()), tree)
    with pytest.raises(PermissionError):
        lw.map_inplace(np.negative, tree)
    with pytest.raises(lw.StructureError, match="expected 2 arrays for the tree, got 1"):
        lw.fill_inplace(tree, [np.zeros(1)])
    assert tree[0] is first


def test_replace_inplace_matches_by_identity(lib):
    a, b, equal_array = lib.arange(2), lib.arange(3), lib.arange(2)
    tree = lw.replace_inplace([a, b, equal_array], [a, b], [b, a])
    assert list(map(id, tree)) == [id(b), id(a), id(equal_array)]
    with pytest.raises(ValueError, match="`old` has 2 arrays, but `new` has 1"):
        lw.replace_inplace(tree, [a, b], [a])
