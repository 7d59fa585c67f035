"""Flattening, mapping, leaf order and broadcasting."""

import gc
import operator
import pickle
import weakref
from collections import OrderedDict, defaultdict, namedtuple
from enum import Enum
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import leafwise as lw
from libraries import assert_same
from strategies import Pair, raises_at, trees

Color = Enum("Color", "RED GREEN")


@given(trees(st.integers(), exotic=True))
def test_flatten_and_unflatten_are_inverses(tree):
    leaves, structure = lw.flatten(tree)
    assert_same(lw.unflatten(structure, iter(leaves)), tree)
    assert structure.flatten_up_to(tree) == leaves == lw.leaves(tree)
    assert structure.num_leaves == len(leaves)
    assert sum(child.num_leaves for child in structure.children()) in (len(leaves), 0)


@given(trees(st.integers(), exotic=True))
def test_structure_round_trips_through_pickle(tree):
    leaves, structure = lw.flatten(tree)
    restored = pickle.loads(pickle.dumps(structure))
    assert (restored, hash(restored), repr(restored)) == (
        structure,
        hash(structure),
        repr(structure),
    )
    assert_same(restored.unflatten(leaves), tree)


def test_map_keeps_key_order_and_calls_in_sorted_order():
    visited = []
    assert list(lw.map(visited.append, {"obs": 1, "act": 2})) == ["obs", "act"]
    assert visited == [2, 1]


def test_unflatten_ignores_insertion_order():
    structure = lw.structure({"p": 1, "q": 2})
    assert lw.unflatten(structure, lw.leaves({"q": 2, "p": 1})) == {"p": 1, "q": 2}


@pytest.mark.parametrize(
    "keys",
    [
        [0, "k", None, 1.5, np.int64(3)],
        [frozenset({1}), frozenset({2}), frozenset({1, 3})],
        [float("nan"), 1.0, float("nan"), -1.0],
        [(1, "a"), ("a", 1), (1, 2)],
        [Color.RED, Color.GREEN, int, object()],
    ],
)
def test_unsortable_keys_have_deterministic_order(keys):
    dicts = [{keys[index]: index for index in order} for order in permutations(range(len(keys)))]
    assert len({tuple(lw.leaves(tree)) for tree in dicts}) == 1
    assert len({lw.structure(tree) for tree in dicts}) == 1
    for tree in dicts:
        assert list(lw.map(operator.neg, tree).items()) == [(k, -v) for k, v in tree.items()]


def test_map_preserves_types_of_equal_keys():
    for key in (1, True, 1.0, np.int64(1), 1):
        assert type(next(iter(lw.map(abs, {key: 0})))) is type(key)
        assert type(list(lw.map(abs, {0: 0, key: 0}))[1]) is type(key)


def test_key_cache_distinguishes_dicts_with_same_first_key():
    for _ in range(2):
        for number in range(40):
            tree = {"id": 0, f"k{number}": 1, "a": 2}
            assert list(lw.map(str, tree).items()) == [(k, str(v)) for k, v in tree.items()]


def test_builtin_mappings_match_by_key_and_keep_first_type():
    first = OrderedDict(b=1, a=2)
    result = lw.map(lambda *xs: sum(xs), first, {"a": 20, "b": 10}, OrderedDict(a=200, b=100))
    assert_same(result, OrderedDict(b=111, a=222))
    assert lw.structure(first) != lw.structure(OrderedDict(a=2, b=1))


@pytest.mark.parametrize("tree_count", range(1, 6))
def test_map_accepts_any_number_of_trees(tree_count):
    assert lw.map(lambda *xs: xs, *[{"a": n} for n in range(tree_count)]) == {
        "a": tuple(range(tree_count))
    }


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"a": 1}, {"a": 1, "b": 2}, "extra key 'b'"),
        ({"a": 1}, {"b": 1}, "missing key 'a' and extra key 'b'"),
        ([1], [1, 2], "expected a list of length 1, got a list of length 2"),
        ([1], (1,), "got a tuple of length 1"),
        (Pair(1, 2), namedtuple("Other", "second first")(1, 2), "got an Other"),
        (None, 1, "expected None, got a leaf of type int"),
        ({"a": 1}, defaultdict(int, b=1), "missing key 'a'"),
    ],
)
def test_map_raises_for_mismatch_before_calling_function(first, second, message):
    before = repr(second)
    with raises_at(lw.StructureError, ("x", 1), f"^map: tree 1 at x\\[1\\]: .*{message}"):
        lw.map(pytest.fail, {"x": [0, first]}, {"x": [0, second]})
    assert repr(second) == before


def test_map_passes_subtrees_of_additional_trees_to_function():
    assert lw.map(lambda _, subtree: subtree, [0, 0], [{"a": 1}, None]) == [{"a": 1}, None]


def test_error_round_trips_through_pickle():
    with pytest.raises(lw.StructureError) as caught:
        lw.map(max, {"a": [1]}, {"a": []})
    restored = pickle.loads(pickle.dumps(caught.value))
    assert (str(restored), restored.path) == (str(caught.value), ("a",))


@pytest.mark.parametrize("error", [TypeError, StopIteration, KeyError])
@pytest.mark.parametrize(
    "call",
    [
        lambda f, tree: lw.map(f, tree),
        lambda f, tree: lw.map(f, tree, tree),
        lambda f, tree: lw.map_with_path(f, tree),
        lambda f, tree: lw.broadcast_map(f, 0, tree),
        lambda f, tree: lw.visit(f, tree),
        lambda f, tree: lw.reduce(f, tree, 0),
    ],
)
def test_user_exception_propagates_with_path_note(call, error):
    raised = error("user error")

    def raise_if_leaf_is_two(*arguments):
        if arguments[-1] == 2:
            raise raised

    with pytest.raises(error) as caught:
        call(raise_if_leaf_is_two, {"a": [1, 2, 3]})
    assert caught.value is raised
    assert raised.__notes__ == ["leafwise: raised at a[1]"]


def test_operations_retain_no_reference_to_leaves():
    gc.disable()
    try:
        tree = {"x": [np.ones(3)]}
        reference = weakref.ref(tree["x"][0])
        structure = lw.structure(tree)
        lw.stack([lw.map(np.negative, tree), tree])
        del tree
        assert reference() is None
        assert structure.num_leaves == 1
    finally:
        gc.enable()


def test_is_leaf_stops_traversal():
    tree = {"a": [1, 2], "b": None}
    assert lw.leaves(tree, lambda x: not isinstance(x, dict)) == [[1, 2], None]
    assert lw.map(len, tree, is_leaf=lambda x: isinstance(x, list)) == {"a": 2, "b": None}


def test_strings_bytes_and_sets_are_leaves():
    assert lw.leaves(["ab", b"cd", {1, 2}, range(3)]) == ["ab", b"cd", {1, 2}, range(3)]


@pytest.mark.parametrize("leaves", [[1], [1, 2, 3]])
def test_unflatten_rejects_wrong_leaf_count(leaves):
    with pytest.raises(lw.StructureError, match=f"expected 2 leaves .*, got {len(leaves)}$"):
        lw.unflatten(lw.structure([0, 0]), leaves)


def test_reduce_folds_leaves_in_leaf_order():
    assert lw.reduce(operator.add, {"b": "y", "a": "x"}) == "xy"
    assert lw.reduce(lambda total, x: [total, x], [1], None) == [None, 1]
    assert lw.reduce(operator.add, {}, 5) == 5
    with pytest.raises(TypeError, match="no leaves"):
        lw.reduce(operator.add, {})


def test_all_and_any_check_every_element(lib):
    tree = {"a": lib.array([1, 1]), "b": [lib.array([[True, False]]), 1], "e": lib.arange(0)}
    assert (lw.all(tree), lw.any(tree)) == (False, True)
    assert (lw.all(tree["a"]), lw.any([lib.array([0, 0]), 0])) == (True, False)
    assert (lw.all({}), lw.any({})) == (True, False)


def test_transpose_rejects_wrong_structure_with_same_leaf_count():
    outer, inner = lw.structure([0, 0]), lw.structure((0, 0))
    assert lw.transpose(outer, inner, [(1, 2), (3, 4)]) == ([1, 3], [2, 4])
    assert lw.transpose(lw.structure([]), inner, []) == ([], [])
    with raises_at(lw.StructureError, (0,)):
        lw.transpose(outer, inner, [(1,), (2, 3, 4)])
    with raises_at(lw.StructureError, (1, 0)):
        lw.transpose(outer, None, [(1, 2), ([3], 4)])


def test_paths_are_tuples_of_unwrapped_keys():
    tree = {"a": Pair(1, [2]), 3: 4}
    assert lw.leaves_with_path(tree) == [((3,), 4), (("a", "second"), 1), (("a", "first", 0), 2)]
    assert lw.leaves_with_path(5) == [((), 5)]
    assert lw.map_with_path(lambda path, x, y: (path, x, y), [1], [2]) == [((0,), 1, 2)]


def test_broadcast_map_expands_prefix_trees():
    scale, values = {"g": 2}, {"g": [1, 5]}
    assert lw.broadcast_map(operator.mul, scale, values) == {"g": [2, 10]}
    assert lw.broadcast_map(operator.mul, values, scale) == {"g": [2, 10]}
    result = lw.broadcast_map(lambda *xs: sum(xs), (1, [2, 3]), ({"a": 10}, 20), 100)
    assert result == ({"a": 111}, [122, 123])
    with raises_at(lw.StructureError, ("g",), "tree 2"):
        lw.visit(pytest.fail, scale, values, {"g": [1]})
    with raises_at(lw.StructureError, ("g",)):
        lw.broadcast(values, scale)
