"""Swaps and shuffles through `tree[index]` never duplicate a row."""

import gc
import random
import weakref

import numpy as np
import pytest

import leafwise as lw
from leafwise import Tree
from libraries import assert_same, to_numpy

pytestmark = pytest.mark.filterwarnings("ignore:you are shuffling")
SWAP_INDICES = [
    (0, 3),
    (-1, 0),
    (np.int64(1), np.int32(2)),
    (slice(0, 2), slice(2, 4)),
]


def make_tree(lib):
    return Tree(id=lib.arange(4), x=lib.arange(4, 2), name=list("abcd"))


def make_mixed_tree():
    """Return a tree with leaves of several shapes, for packing.

    The float leaves have both scalar rows and array rows. The int leaves have only scalar rows.
    """
    return Tree(
        a=np.arange(4.0),
        b=np.arange(8.0).reshape(4, 2),
        c=np.arange(4.0) + 10,
        d=np.arange(4.0).reshape(4, 1),
        step=np.arange(4),
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("make_rng", [random.Random, np.random.default_rng, np.random.RandomState])
def test_shuffling_a_tree_raises_and_changes_nothing(lib, make_rng, seed):
    tree = make_tree(lib)
    with pytest.raises(ValueError, match=r"rng\.permutation.*lw\.copy\(row\)"):
        make_rng(seed).shuffle(tree)
    assert_same(tree, make_tree(lib))


@pytest.mark.parametrize(("i", "j"), SWAP_INDICES)
def test_swap_raises_on_a_tree(lib, i, j):
    tree = make_tree(lib)
    with pytest.raises(ValueError, match=r"tree\[\[i, j\]\] = tree\[\[j, i\]\]"):
        tree[i], tree[j] = tree[j], tree[i]
    assert_same(tree, make_tree(lib))


@pytest.mark.parametrize(("i", "j"), SWAP_INDICES)
def test_row_swap_succeeds_on_a_packed_tree_and_with_the_suggested_calls(lib, i, j):
    order = np.arange(4)
    order[i], order[j] = order[j].copy(), order[i].copy()
    expected = make_tree(lib)[order]
    packed, copied, permuted = lw.pack(make_tree(lib)), make_tree(lib), make_tree(lib)
    packed[i], packed[j] = packed[j], packed[i]
    copied[i], copied[j] = lw.copy(copied[j]), lw.copy(copied[i])
    permuted[np.arange(4)] = permuted[order]
    for actual in (packed.unpack(), copied, permuted):
        assert_same(actual, expected)


def test_packed_rows_can_be_swapped_after_reading_entries(lib):
    packed = lw.pack(make_tree(lib))
    first, second = packed[0], packed[1]
    assert to_numpy(second.x).tolist() == [2, 3]
    packed[1], packed[0] = first, second
    assert_same(packed.unpack(), make_tree(lib)[[1, 0, 2, 3]])


@pytest.mark.parametrize("make_container", [Tree, lw.pack])
def test_overwritten_view_is_not_written_back(lib, make_container):
    tree = make_container(make_tree(lib))
    temporary = tree[0]
    tree[0] = tree[1]
    if lib.name in ("numpy", "torch"):
        with pytest.raises(ValueError, match=r"overwritten.*lw\.copy\(row\)"):
            tree[1] = temporary
    else:
        tree[1] = temporary
        assert lw.equal(tree, make_tree(lib)[[1, 0, 2, 3]])


@pytest.mark.parametrize("make_container", [Tree, lw.pack])
def test_non_swap_row_assignments_succeed(lib, make_container):
    tree, other = make_container(make_tree(lib)), make_container(make_tree(lib))
    tree[0] = tree[-1]
    source_row = tree[3]
    assert tree[1].name == "b"  # Read the target row without keeping a reference to it.
    tree[1] = source_row
    row, _ = other[0], tree[2]
    tree[2] = row
    tree[3] = tree[3]
    assert lw.equal(tree, make_tree(lib)[[3, 3, 0, 3]])


def test_read_tracking_holds_no_strong_references():
    tree = Tree(x=np.zeros((2, 2)))
    leaf, row = weakref.ref(tree.x), tree[0]
    del tree, row
    gc.collect()
    assert leaf() is None


@pytest.mark.parametrize("make_container", [Tree, lw.pack])
def test_numpy_scalar_rows_swap_through_variables(make_container):
    tree = make_container(Tree(a=np.arange(3.0), b=np.arange(3.0) + 5, n=np.arange(3)))
    first, second = tree[0], tree[1]
    tree[0] = second
    tree[1] = first
    assert lw.equal(tree, {"a": np.array([1, 0, 2]), "b": np.array([6, 5, 7]), "n": tree.a})


@pytest.mark.parametrize(
    "get_row",
    [
        lambda tree: tree[1],
        lambda tree: tree[np.int64(1)],
        lambda tree: tree[None][0, 1],
        lambda tree: tree.unstack()[1],
        lambda tree: lw.getitem({"inner": tree}, 1)["inner"],
    ],
)
def test_row_of_packed_numpy_tree_has_copied_scalars_and_array_views(get_row):
    outcomes = []
    for tree in (make_mixed_tree(), lw.pack(make_mixed_tree())):
        row, earlier = get_row(tree), get_row(tree)
        row += 1
        tree *= 2
        tree[3] = row
        tree[0] += 1
        outcomes.append([lw.map(np.asarray, result) for result in (tree, row, earlier)])
    assert_same(outcomes[1], outcomes[0])
    assert outcomes[1][0].a.tolist() == [1, 2, 4, 2]


def test_packed_numpy_rows_support_stack_and_cat():
    packed = lw.pack(make_mixed_tree())
    rows = lw.stack([packed[1], packed[0]])
    assert_same(lw.cat([packed, rows]).unpack(), make_mixed_tree()[[0, 1, 2, 3, 1, 0]])
    packed[2:] = rows
    assert_same(packed.unpack(), make_mixed_tree()[[0, 1, 1, 0]])
