"""Tests the functions that read, replace, select and rename parts of a tree by path."""

import copy
from collections import OrderedDict, UserDict, defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import leafwise as lw
from libraries import assert_same
from strategies import Pair, raises_at, trees

IS_ODD = lw.match(lambda leaf: leaf % 2, optional=True)

TREES = trees(st.integers(), exotic=True)


@given(TREES)
def test_get_set_select_and_exclude_accept_every_leaf_path(tree):
    before, pairs = copy.deepcopy(tree), lw.leaves_with_path(tree)
    for index, (path, leaf) in enumerate(pairs):
        assert lw.get(tree, path) == leaf
        changed = lw.map_with_path(
            lambda leaf_path, x, path=path: "new" if leaf_path == path else x, tree
        )
        assert_same(lw.set(tree, path, "new"), changed)
        assert lw.leaves_with_path(lw.select(tree, path)) == [(path, leaf)]
        assert lw.leaves_with_path(lw.exclude(tree, path)) == pairs[:index] + pairs[index + 1 :]
    assert_same(tree, before)


@given(TREES)
def test_partition_and_to_flat_round_trip(tree):
    assert_same(lw.combine(*lw.partition(tree, IS_ODD)), tree)
    if tree is not None:
        assert_same(lw.from_flat(lw.to_flat(tree), like=tree), tree)


def test_missing_path_raises_key_error():
    counts = defaultdict(int)
    tree = {"a": [Pair(1, 2)], "counts": counts}
    assert lw.get(tree, ("a", -1, "first")) == lw.get(tree, ("a", 0, 1)) == 2
    for path in (("b",), ("a", 1), ("a", 0, "third"), ("a", 0, "first", "x"), ("counts", "k")):
        for function in (lw.get, lw.select, lw.exclude):
            with raises_at(KeyError, path):
                function(tree, path)
    with raises_at(KeyError, ("a", 1)):
        lw.set(tree, ("a", 1), 0)
    with raises_at(KeyError, ("a", 5)):
        lw.select(tree, "a", ("a", 5))
    assert not counts


def test_set_adds_missing_keys():
    assert lw.set({}, ("a", "b"), 1) == {"a": {"b": 1}}
    assert lw.set(lw.Tree(), ("a", "b"), 1).a.b == 1
    assert lw.set({"a": 1}, (), 2) == 2


def test_merge_combines_mappings_recursively():
    first = OrderedDict(b={"x": 1}, a=1, c={"x": 1})
    merged = lw.merge(first, {"a": {"y": 2}, "b": {"y": 2}, "c": None}, {"d": 4, "a": {"z": 3}})
    assert_same(merged, OrderedDict(b={"x": 1, "y": 2}, a={"y": 2, "z": 3}, c=None, d=4))
    assert first["b"] == {"x": 1}


def test_combine_replaces_none_with_a_subtree():
    assert lw.combine({"a": None, "b": [1]}, {"a": {"x": 2}, "b": [None]}) == {
        "a": {"x": 2},
        "b": [1],
    }


def test_combine_rejects_conflicting_leaves():
    with raises_at(lw.StructureError, ("a",), "tree 1"):
        lw.combine({"a": 1}, {"a": 2})


def test_flat_dicts_round_trip_and_reject_name_conflicts():
    a, b = np.ones(1), np.zeros(1)
    tree = {"0": a, "p.q": b, "t": (a, b), "e": {}}
    assert_same(lw.from_flat(lw.to_flat(tree), like=tree), tree)
    assert list(lw.to_flat(tree, "/")) == ["0", "p.q", "t/0", "t/1"]
    with raises_at(lw.StructureError, ("p.q",), "pass a different sep="):
        lw.to_flat({"p": {"q": 1}, "p.q": 2})
    for flat in ({"a": {}, "a.b": 2}, {"a.b": 2, "a": 1}):
        with raises_at(lw.StructureError, ("a",), "both the key of a leaf and a prefix"):
            lw.from_flat(flat)
    with raises_at(lw.StructureError, ("a",), "missing from the flat dict"):
        lw.from_flat({}, like={"a": 1})
    with raises_at(lw.StructureError, ("b",), "missing from `like`"):
        lw.from_flat({"a": 1, "b": 2}, like={"a": 1})


def test_merge_rejects_a_mapping_with_a_separate_key_list():
    class Listed(UserDict):
        def __iter__(self):
            return iter(self.names)

    listed = Listed(a=1)
    listed.names = ["a"]
    with pytest.raises(lw.StructureError, match="separate list of its keys"):
        lw.merge(listed, {"b": 2})
    empty = UserDict()
    empty.meta = {}
    assert lw.set(empty, "k", 1).meta == {}


def test_combine_rejects_a_leaf_paired_with_a_container():
    with raises_at(lw.StructureError, ("a",)):
        lw.combine({"a": 1}, {"a": {"x": None, "y": None}})


class Batch(lw.Tree):
    pass


@pytest.mark.parametrize("cls", [lw.Tree, Batch])
def test_new_tree_entries_are_converted_and_validated(cls):
    tree = cls(a=1)
    for changed in (lw.merge(tree, {"b": {"c": 2}}), lw.set(tree, ("b", "c"), 2)):
        assert (type(changed), type(changed.b), changed.b.c) == (cls, lw.Tree, 2)
    assert_same(lw.set(tree, ("state", 0), 2).state, {0: 2})
    for change in (lambda: lw.merge(tree, {0: 2}), lambda: lw.set(tree, 0, 2)):
        with pytest.raises(TypeError, match="strings"):
            change()


@given(TREES)
def test_rename_round_trips(tree):
    assert_same(lw.rename(tree, {}), tree)
    assert_same(lw.rename(tree, lambda path: path), tree)
    moved = lw.rename({"old": tree, "other": 1}, {"old": ("new", "inner")})
    assert_same(moved, {"new": {"inner": tree}, "other": 1})
    assert_same(lw.rename(moved, {("new", "inner"): "old"}), {"old": tree, "other": 1})


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ({"net": "model"}, "model.h.1.w model.h.10.w network.w"),
        ({"net.": ""}, "h.1.w h.10.w network.w"),
        ({"": "ema."}, "ema.net.h.1.w ema.net.h.10.w ema.network.w"),
        ({"net": "a", "net.h.1": "b"}, "b.w a.h.10.w network.w"),
        ({"net": "network", "network": "net"}, "network.h.1.w network.h.10.w net.w"),
        ({"network.w": "w"}, "net.h.1.w net.h.10.w w"),
        (lambda path: path[0].upper(), "NET.H.1.W NET.H.10.W NETWORK.W"),
    ],
)
def test_rename_uses_the_longest_prefix_that_ends_at_a_dot(rule, expected):
    state = OrderedDict({"net.h.1.w": 0, "net.h.10.w": 1, "network.w": 2})
    renamed = OrderedDict(zip(expected.split(), range(3), strict=True))
    assert_same(lw.rename(state, rule), renamed)
    assert lw.from_flat(state, rename=rule) == lw.from_flat(renamed)


def test_rename_keeps_a_container_class_that_supports_the_new_keys():
    tree = {"layers": [OrderedDict(w=1), OrderedDict(w=2)], "pair": Pair(3, 4), "gap": None}
    actual = lw.rename(tree, lambda path: tuple("kernel" if key == "w" else key for key in path))
    assert_same(actual, tree | {"layers": [OrderedDict(kernel=1), OrderedDict(kernel=2)]})
    swapped = lw.rename(tree, {("layers", 0): ("layers", 1), ("layers", 1): ("layers", 0)})
    assert_same(swapped["layers"], tree["layers"][::-1])
    assert_same(lw.rename(tree, {("pair", "first"): "first"})["pair"], {"second": 3})
    assert lw.rename(lw.Tree(a={"b": 1}), {"a": ("x", "y")}).x.y.b == 1
    packed = lw.rename(lw.pack({"a": np.ones(2)}), {"a": "b"})
    assert (type(packed), packed["b"].tolist()) == (lw.Packed, [1, 1])


def test_rename_rejects_collisions_and_invalid_rules():
    tree = {"a": {"x": 1}, "b": {"x": 2}, "c": 3}
    with raises_at(lw.StructureError, ("b", "x"), "both a.x and b.x"):
        lw.rename(tree, {"a": "b"})
    for rule in ({"c": "a"}, {"a": "c"}):
        with raises_at(lw.StructureError, tuple(rule.values()), "both"):
            lw.rename(tree, rule)
    with raises_at(KeyError, ("typo",), "matches no path"):
        lw.rename(tree, {"typo": "d"})
    with raises_at(lw.StructureError, ("a", "x"), "lw.exclude"):
        lw.rename(tree, lambda path: None)
    with pytest.raises(TypeError, match="mapping of prefixes"):
        lw.rename(tree, "a")


@given(TREES)
def test_mask_is_true_for_selected_leaves(tree):
    assert_same(lw.mask(tree, IS_ODD), lw.map(lambda leaf: leaf % 2 == 1, tree))
    actual = lw.mask({"a": tree, "b": tree}, "a")
    assert_same(actual, {key: lw.map(lambda _, key=key: key == "a", tree) for key in "ab"})


class CountingKey(str):
    """A key that counts how often `rename` searches it for a dot."""

    split_count = 0

    def split(self, sep):
        CountingKey.split_count += 1
        return super().split(sep)


@pytest.mark.parametrize("depth", [20, 200])
def test_rename_inspects_each_path_only_as_deep_as_the_rule(depth):
    tree = {"w": 0}
    for level in range(1, depth):
        tree = {"w": level, CountingKey("next"): tree}
    CountingKey.split_count = 0
    renamed = lw.rename({"old": tree}, {("old", "next"): "new"})
    assert CountingKey.split_count <= depth
    assert renamed == {"old": {"w": depth - 1}, "new": tree["next"]}
