"""Tests uncommon forms of NumPy and torch calls on a tree.

Each call must either apply to all leaves or raise an exception.
"""

import numpy as np
import pytest
import torch

import leafwise as lw
from leafwise import Tree
from libraries import assert_same
from strategies import raises_at

pytestmark = pytest.mark.needs("torch")


def make_range(*shape):
    return torch.arange(float(np.prod(shape))).reshape(shape)


def copy_by_assignment(tree):
    other = Tree(a=np.zeros((2, 2)), s=[[0, 0], [0, 0]])
    other[:] = tree
    return other


@pytest.mark.parametrize(
    "copy",
    [
        lambda tree: tree[[0, 0]],
        lambda tree: lw.cat([tree, tree]),
        lambda tree: lw.where(np.array([True, False]), tree, tree),
        lambda tree: np.roll(tree, 1, 0),
        copy_by_assignment,
    ],
)
def test_copy_does_not_share_inner_lists(copy):
    tree = Tree(a=np.zeros((2, 2)), s=[[1, 1], [2, 3]])
    result = copy(tree)
    result[0, 0] = 99
    assert np.count_nonzero(np.array(result.s) == 99) == 1
    result += 10
    assert tree.s == [[1, 1], [2, 3]]


@pytest.mark.parametrize(
    ("column", "key", "value", "expected"),
    [
        ([["x", "y"], "a"], slice(None), ["a", ["x", "y"]], ["a", ["x", "y"]]),
        ([["x", "y"], "a"], 0, "a", ["a", "a"]),
        ([["x", "y"], ["z"]], slice(None), ["p", "q"], ["p", "q"]),
        ([["x", "y"], ["z", "w"]], slice(None), ["p", "q"], [["p", "q"], ["p", "q"]]),
    ],
)
def test_setitem_broadcasts_only_over_rectangular_inner_lists(column, key, value, expected):
    tree = Tree(a=np.zeros(2), s=column)
    tree[key] = {"a": 1, "s": value}
    assert tree.s == expected


def test_list_shared_by_two_leaves_rejects_different_values():
    column = [1, 2]
    with raises_at(lw.LeafError, ("b",)):
        lw.setitem({"a": column, "b": column}, 0, {"a": 5, "b": 6})
    assert column == [1, 2]
    lw.setitem({"a": column, "b": column}, 0, torch.tensor(5, dtype=torch.bfloat16))
    assert column == [5, 2]


@pytest.mark.parametrize(
    "call",
    [
        lambda tree: np.maximum(tree, [1, 2]),
        lambda tree: np.clip(tree, (1, 2), 9),
        lambda tree: np.zeros_like(tree, shape=(3,)),
        lambda tree: np.zeros_like(tree, None, "K", True, 3),
    ],
)
def test_numpy_arguments_apply_to_each_leaf_of_a_packed_tree(call):
    tree = Tree(a=np.zeros(2), b=np.zeros(2))
    assert_same(call(lw.pack(tree)).unpack(), call(tree))


def test_torch_options_apply_to_each_leaf_of_a_packed_tree():
    packed = lw.pack(Tree(a=make_range(2, 2, 2, 2), b=make_range(2, 3, 1, 1)))
    ones = torch.ones_like(packed, requires_grad=True)
    (ones * 2).sum().backward()
    assert ones.a.grad.unique().tolist() == [2]
    moved = packed.clone(memory_format=torch.channels_last)
    assert moved.a.is_contiguous(memory_format=torch.channels_last)


def test_copy_with_options_writes_columns():
    tree = Tree(a=make_range(2), s=["a", "b"])
    tree.copy_(Tree(a=make_range(2) + 1, s=["x", "y"]), non_blocking=True)
    assert (tree.a.tolist(), tree.s) == ([1, 2], ["x", "y"])
    with raises_at(lw.LeafError, ("k",)):
        np.copyto(Tree(a=np.zeros(3), k=3), Tree(a=np.ones(3), k=5))


def test_max_with_other_keyword_is_elementwise():
    tree = Tree(a=make_range(3), b=make_range(3) + 5)
    assert_same(torch.max(tree, other=tree + 1), tree + 1)


def test_view_as_dtype_keeps_columns():
    assert Tree(a=make_range(2), s=["a", "b"]).view(torch.int32).s == ["a", "b"]
    assert Tree(a=np.zeros(2), s=["a", "b"]).view(np.int64).s == ["a", "b"]


def test_tree_cannot_be_written_into_one_tensor():
    target = torch.zeros(3)
    with pytest.raises(TypeError):
        target[:] = Tree(a=make_range(3), b=make_range(3) + 5)
    flags = before = torch.zeros(2, dtype=torch.bool)
    flags |= Tree(a=torch.tensor([True, False]), b=torch.tensor([False, True]))
    assert not target.any()
    assert (before.tolist(), flags.a.tolist()) == ([False, False], [True, False])


@pytest.mark.parametrize(
    "call",
    [
        lambda tree: np.concatenate([tree[1:2]], out=tree),
        lambda tree: np.stack([tree[1]], out=tree),
        lambda tree: np.sum(tree, out=tree),
    ],
)
def test_out_does_not_broadcast_the_result(call):
    tree = Tree(a=np.arange(3.0))
    with raises_at(lw.LeafError, ("a",)):
        call(tree)
    assert tree.a.tolist() == [0, 1, 2]


def test_stack_with_out_rejects_lossy_cast():
    with raises_at(lw.LeafError, ("a",)):
        lw.stack([{"a": 1}, {"a": 2**24 + 1}], out={"a": torch.zeros(2)})


def test_where_selects_between_number_and_string():
    x, y = Tree(a=np.zeros(2), s=3), Tree(a=np.ones(2), s="x")
    assert (lw.where(True, x, y).s, lw.where(False, x, y).s) == (3, "x")
    with raises_at(lw.LeafError, ("s",)):
        lw.where(np.array([True, False]), x, y)
    assert lw.where(np.array([True, False]), y, 0).s == "x"


@pytest.mark.parametrize("write", [Tree.__iadd__, lambda tree, value: lw.setitem(tree, 0, value)])
def test_write_modifies_no_leaf_if_autograd_rejects_a_view(write):
    tree = Tree(a=make_range(2), b=make_range(2, 2).unbind()[0])
    with raises_at(lw.LeafError, ("b",)):
        write(tree, Tree(a=7.0, b=torch.tensor(5.0, requires_grad=True)))
    assert tree.a.tolist() == [0, 1]


@pytest.mark.parametrize(
    "call",
    [
        lambda tree: np.nan_to_num(tree, copy=False),
        lambda tree: tree.byteswap(True),
        lambda tree: tree.resize((1, 2), refcheck=False),
    ],
)
def test_failed_numpy_inplace_option_changes_nothing(call):
    tree = Tree(a=np.array([np.nan, 1]), b=np.broadcast_to(1.0, 3))
    with pytest.raises((lw.LeafError, TypeError)):
        call(tree)
    np.testing.assert_array_equal(tree.a, np.array([np.nan, 1]), strict=True)


def test_inplace_nan_to_num_updates_numbers():
    tree = Tree(a=np.array([np.nan]), k=float("nan"))
    assert np.nan_to_num(tree, copy=False) is tree
    assert (tree.a.tolist(), tree.k) == ([0], 0)


def test_clear_removes_all_entries_of_a_packed_tree():
    packed = lw.pack({"a": np.zeros(2), "b": np.zeros(2)})
    packed.clear()
    assert packed.unpack() == {}
