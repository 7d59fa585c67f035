"""Tests that an in-place call either applies all of its writes, or raises and changes nothing."""

import copy
import importlib
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import leafwise as lw
from index_cases import KEYS, SHAPES, try_numpy_index
from leafwise import Tree
from libraries import assert_same, to_numpy
from strategies import Pair, raises_at

NAMES = ("a", "b", "c", "d")


def add_leaves_inplace(tree, other):
    other_leaves = iter(lw.leaves(other))
    lw.map_inplace(lambda x: x + next(other_leaves), tree)


# Each call takes a target tree, and an operand tree in which one leaf has the wrong length.
CALLS = {
    "setitem": lambda t, operand: lw.setitem(t, slice(None), operand),
    "setitem by rows": lambda t, operand: lw.setitem(t, [1, 0], operand),
    "+=": operator.iadd,
    "**=": operator.ipow,
    "//=": operator.ifloordiv,
    "lerp_inplace": lambda t, operand: lw.lerp_inplace(t, operand, 0.5),
    "stack(out=)": lambda t, operand: lw.stack(
        [lw.map(lambda x: x[0] if len(x) == 2 else x, operand)] * 2, out=t
    ),
    "map_inplace": add_leaves_inplace,
}
LIBRARY_CALLS = {
    "numpy": [
        lambda t, operand: np.add(t, operand, out=t),
        lambda t, operand: np.clip(t, operand, 9, t),
        lambda t, operand: t.clip(operand, 9, t),
        np.copyto,
    ],
    "torch": [
        lambda t, operand: t.add_(operand, alpha=2),
        lambda t, operand: t.copy_(operand),
        lambda t, operand: t.clamp_(min=operand),
        lambda t, operand: importlib.import_module("torch").mul(t, operand, out=t),
    ],
}


@pytest.mark.parametrize("wrap", [Tree, lw.pack])
@given(dtypes=st.lists(st.sampled_from(["float32", "int32"]), min_size=4, max_size=4))
@settings(max_examples=4)
def test_failure_at_any_leaf_leaves_the_tree_unchanged(lib, wrap, dtypes):
    def make_tree(mismatched_name=None):
        leaves = {
            name: lib.array([5, 6, 7] if name == mismatched_name else [2, 3], dtype)
            for name, dtype in zip(NAMES, dtypes, strict=True)
        }
        return Tree(a=leaves["a"], inner=Pair([leaves["b"]], leaves["c"]), z={"d": leaves["d"]})

    for call in [*CALLS.values(), *LIBRARY_CALLS.get(lib.name, [])]:
        for mismatched_name in NAMES:
            target = wrap(make_tree())
            with pytest.raises((ValueError, RuntimeError, TypeError)):
                call(target, make_tree(mismatched_name))
            assert_same(lw.map(lambda x: x, target), make_tree())


def test_immutable_tree_error_names_the_out_of_place_function(lib):
    inner = [lib.array([0.0])]
    tree = (inner, 0.0, ("a",))
    with raises_at(lw.StructureError, (1,), "lw.lerp"):
        lw.lerp_inplace(tree, lw.ones_like(tree), 0.5)
    with raises_at(lw.StructureError, (1,), "lw.at"):
        lw.setitem((inner, ("a",)), 0, (1, "b"))
    with raises_at(lw.StructureError, (0,), "iterator.*lw.map_arrays"):
        lw.map_inplace(operator.neg, iter(inner))
    with raises_at(lw.StructureError, (0,), "lw.unflatten_like"):
        lw.fill_inplace(tuple(inner), [lib.array([1.0])])
    assert_same(inner, [lib.array([0.0])])
    parent = [tree]
    lw.lerp_inplace(parent, lw.ones_like(parent), 0.5)
    assert_same(parent, [([lib.array([0.5])], 0.5, ("a",))])


def test_string_is_stored_in_an_object_array(tmp_path):
    buffer = lw.zeros_like({"x": np.ones(2), "task": "a", "info": {1}}, batch=2)
    lw.setitem(buffer, 1, {"x": 1, "task": "pick", "info": {"success": [True]}})
    assert (type(buffer["task"][1]), buffer["info"][1]) == (str, {"success": [True]})
    lw.save(lw.exclude(buffer, "info"), tmp_path / "file")
    assert lw.load(tmp_path / "file")["task"].tolist() == [None, "pick"]


def test_partial_write_raises_and_suggests_a_fix(lib):
    tree = Tree(r=lib.array([0.0]), x=lib.array([0.0]))
    with pytest.raises(lw.StructureError, match=r"tree\[name\]\[index\] = .*lw.select"):
        tree[0] = {"r": 1.0}


@pytest.mark.parametrize("weight", [0, 0.25, 0.75, 1])
@pytest.mark.parametrize("length", [4, 600_000])
def test_lerp_preserves_infinities(lib, weight, length):
    def make_tree(values):
        return {"mask": lib.array(np.resize(values, length)), "w": lib.array(values[3:])}

    start, end = [-np.inf, -np.inf, 0, 0.0], [-np.inf, 0, np.inf, 4.0]
    expected = {0: start, 1: end}.get(weight, [-np.inf, -np.inf, np.inf, 4.0 * weight])
    assert_same(lw.lerp(make_tree(start), make_tree(end), weight), make_tree(expected))
    assert_same(lw.lerp_inplace(make_tree(start), make_tree(end), weight), make_tree(expected))


def test_lerp_does_not_modify_its_arguments(lib):
    start = (lib.array([0.0]), lib.array([1]), 0.0, 3, "a")
    end = (lib.array([4.0]), lib.array([5]), 2.0, 9, "b")
    before = copy.deepcopy((start, end))
    result = lw.lerp(start, end, 0.25)
    assert_same(result, (lib.array([1.0]), lib.array([5]), 0.5, 9, "a"))
    lw.setitem([*result[:2]], 0, 7)
    assert_same((start, end), before)


@pytest.mark.parametrize("length", [2, 3_000_000])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_overflow_error_leaves_the_tree_unchanged(length):
    tree = Tree(a=np.ones(length, "f4"), z=np.append(np.ones(length, "f4"), np.float32(3e38)))
    for call in (
        lambda: tree.__imul__(10),
        lambda: np.multiply(tree, 10, out=tree),
        lambda: np.multiply.at(tree, -1, 10),
        lambda: lw.lerp_inplace(tree, -tree, 0.25),
    ):
        with np.errstate(over="raise"), pytest.raises(FloatingPointError):
            call()
        assert (tree.min(), tree.z[-1]) == (1, np.float32(3e38))


def test_overflow_warning_as_error_leaves_the_tree_unchanged():
    tree = Tree(a=np.ones(1, "f4"), z=np.full(1, 3e38, "f4"))
    with pytest.raises(RuntimeWarning):
        tree *= 10
    assert_same(tree, Tree(a=np.ones(1, "f4"), z=np.full(1, 3e38, "f4")))


def test_float_result_raises_and_does_not_modify_an_integer_output_tree():
    tree = Tree(a=np.array([5.0]), n=np.array([5]))
    with raises_at(lw.LeafError, ("n",), "result cannot be converted"):
        tree.clip(0.0, 1.5, out=tree)
    assert (tree == 5).all()


def test_out_argument_writes_tied_leaves_once_and_updates_numbers():
    tied = np.ones(3)
    tree = Tree(a=tied, b=tied, rate=0.5)
    assert tree.cumsum(out=tree) is tree
    assert np.negative(tree, out=tree) is tree
    assert (tied.tolist(), tree.rate) == ([-1, -2, -3], -0.5)


@pytest.mark.parametrize("shape", [(3,), (1_500_000,), (2, 800_001), (1500, 1100)])
def test_inplace_operators_are_correct_for_large_leaves(lib, shape):
    rng = np.random.default_rng(0)
    source, row = rng.integers(1, 9, shape, "i4"), rng.integers(1, 3, shape[-1], "i4")
    tree = Tree(a=lib.array(source), b=lib.make_strided(source))
    tree **= lib.array(row)
    tree %= tree.a
    tree += lib.array(row)
    assert_same(tree.b, lib.array(np.broadcast_to(row, shape)))


def test_next_minibatch_epoch_sees_written_values(lib):
    tree = {"x": lib.arange(2)}
    batches = lw.minibatches(tree, 2)
    list(batches)
    lw.setitem(tree, 0, 7)
    assert_same(list(batches), [{"x": lib.array([7, 1])}])


@settings(max_examples=300)
@given(SHAPES, KEYS)
def test_at_matches_numpy_assignment_on_a_copy(lib, shape, key):
    source = to_numpy(lib.arange(*shape)).copy()
    tree, selected = (lib.make_strided(source),), try_numpy_index(source, key)
    if selected is None:
        with raises_at(IndexError, (0,)):
            lw.at(tree)[key].add(1)
        return
    written, added = source.copy(), source.copy()
    written[key] = -1 - selected
    # Each element's value equals its index in the flattened array.
    np.add.at(added.reshape(-1), selected, selected + 1)
    assert_same(lw.at(tree)[key].set(lib.array(-1 - selected)), (lib.array(written),))
    assert_same(lw.at(tree)[key].add(lib.array(selected + 1)), (lib.array(added),))
    assert_same(tree, (lib.array(source),))


def test_at_updates_columns_and_passes_text_through(lib):
    tree = Tree(x=lib.arange(2), ids=[[1], [2]], words=("a", "b"), name="run")
    before = copy.deepcopy(tree)
    assert_same(tree.at[0].set(tree[1]), tree[[1, 1]])
    added = Tree(x=lib.array([0, 3]), ids=[[1], [4]], words=("a", "b"), name="run")
    assert_same(tree.at[[1, 1]].add(1), added)
    assert_same(tree, before)
