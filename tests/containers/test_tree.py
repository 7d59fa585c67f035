"""The entries, indexing, operators and printing of `Tree`."""

import copy
import operator
import pickle
from collections import OrderedDict

import numpy as np
import pytest

import leafwise as lw
from leafwise import Tree
from libraries import assert_same, reference_map, to_numpy
from strategies import raises_at

ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow"]
BITWISE = ["and_", "or_", "xor", "lshift", "rshift"]
COMPARISONS = ["lt", "le", "gt", "ge", "eq", "ne"]


def make_tree(lib, dtype=None):
    return Tree(
        b=lib.array([[1, 2], [3, 4]], dtype),
        a={"x": lib.array(3, dtype), "y": lib.arange(0, dtype=dtype)},
    )


def test_entries_are_accessible_by_key_attribute_or_path():
    array = np.ones(2)
    tree = Tree({"obs": {"pos": array}}, ints={1: 2}, listed=[{"a": 1}])
    assert tree.obs.pos is tree["obs"]["pos"] is tree["obs", "pos"] is array
    assert (type(tree.obs), type(tree.ints), type(tree.listed[0])) == (Tree, dict, dict)
    assert (len(tree), list(tree), "obs" in tree, "pos" in tree) == (
        3,
        ["obs", "ints", "listed"],
        True,
        False,
    )
    tree.new = {"a": 1}
    tree["obs", "deep", "er"] = 2
    tree.update(more={"b": 3})
    assert (tree.new.a, tree.obs.deep.er, tree.more.b, tree.setdefault("z", {"c": 4}).c) == (
        1,
        2,
        3,
        4,
    )
    del tree.new, tree["obs", "deep"]
    assert ("new" in tree, list(tree.obs), "obs" in dir(tree)) == (False, ["pos"], True)
    with pytest.raises(KeyError):
        tree["absent"]
    with pytest.raises(AttributeError, match="absent"):
        _ = tree.absent
    with pytest.raises(AttributeError, match="would shadow"):
        tree.values = 1
    with pytest.raises(TypeError, match="strings"):
        Tree({1: 2})
    with pytest.raises(ValueError, match=r"\.all\(\) or \.any\(\)"):
        bool(tree)


def test_rows_support_indexing_and_assignment(lib):
    tree = Tree(x=lib.arange(3, 2), id=["a", "b", "c"])
    assert tree[[True, False, True]].id == tree[np.array([0, 2])].id == ["a", "c"]
    assert_same(tree[::-1].x, lib.array([[4, 5], [2, 3], [0, 1]]))
    assert_same(tree[-1], Tree(x=lib.array([4, 5]), id="c"))
    del tree.id
    tree[:, 1] = 0
    tree[0] += 1
    assert_same(tree.x, lib.array([[1, 1], [2, 0], [4, 0]]))


@pytest.mark.parametrize("name", ARITHMETIC + BITWISE + COMPARISONS)
def test_binary_operator_matches_per_leaf_result(lib, name):
    function = getattr(operator, name)
    dtypes = ["int32"] if name in BITWISE else ["int32", "float32", "float16"]
    for tree in [make_tree(lib, dtype) for dtype in dtypes]:
        for other in [2, lib.array(2)] + [0.3] * (name not in BITWISE):
            assert_same(
                function(tree, other), reference_map(lambda x, y=other: function(x, y), tree)
            )
        if lib.name != "mlx" or name not in BITWISE:  # MLX has no reflected bitwise operators.
            assert_same(function(2, tree), reference_map(lambda x: function(2, x), tree))
        assert_same(function(tree, tree), reference_map(function, tree, tree))


@pytest.mark.parametrize("name", ARITHMETIC + BITWISE)
def test_inplace_operator_matches_binary_operator(lib, name):
    function, inplace_function = getattr(operator, name), getattr(operator, f"i{name.rstrip('_')}")
    dtype = "int32" if name in BITWISE else "float32"
    for other in (2, make_tree(lib, dtype)):
        tree = make_tree(lib, dtype)
        leaf, expected = tree.b, function(tree, other)
        assert inplace_function(tree, other) is tree
        assert_same(tree, expected)
        assert (tree.b is leaf) == (lib.name != "jax")


def test_unary_operators_and_matmul_apply_to_each_leaf(lib):
    tree = make_tree(lib)
    for function in (operator.neg, abs, operator.invert):
        assert_same(function(tree), reference_map(function, tree))
    square = Tree(w=lib.arange(2, 2, dtype="float32"))
    assert_same((square @ square).w, square.w @ square.w)
    assert dict(~Tree(done=True, name="n")) == {"done": False, "name": "n"}


def test_operands_match_by_key_and_broadcast_over_subtrees(lib):
    assert dict(Tree(p=1.0, q=2.0) - Tree(q=20.0, p=10.0)) == {"p": -9, "q": -18}
    tree, scale = make_tree(lib), {"a": 2, "b": 3}
    assert_same((tree * scale).a.x, lib.array(6))
    assert lw.equal(Tree(scale) * tree, scale * tree)
    assert_same(Tree(x=lib.arange(2, 3)) + lib.arange(2, 3), Tree(x=lib.arange(2, 3) * 2))
    if lib.name != "mlx":  # MLX raises instead of returning NotImplemented.
        assert_same(
            lib.arange(2, 3) * Tree(x=lib.arange(3)), Tree(x=lib.arange(2, 3) * lib.arange(3))
        )
    with raises_at(lw.StructureError, ("b",), "got None"):
        tree + {"a": 1, "b": None}
    with raises_at(lw.LeafError, ("b",)):
        tree + {"a": 1, "b": lib.arange(3)}
    assert_same(lw.where(tree % 2 == 1, tree, 0).b, lib.array([[1, 0], [3, 0]]))


def test_strings_are_skipped_by_arithmetic_and_compared_by_equality():
    tree = Tree(x=np.arange(2), name="a", words=np.array(["u", "v"], object))
    assert ((tree * 2).name, (tree * 2).words.tolist()) == ("a", ["u", "v"])
    assert not (tree > 5).any()
    assert (tree == tree.copy()).all()
    assert not (tree == Tree(tree, name="b")).all()


def test_inplace_operator_updates_tied_leaves_once(lib):
    weight = lib.array([1.0, 2.0])
    tree = Tree(a=weight, b=weight, view=weight[:1], n=1)
    tree += 1
    assert [to_numpy(leaf).tolist() for leaf in tree.values()] == [[2, 3], [2, 3], [2], 2]
    if lib.name != "jax":
        with raises_at(lw.LeafError, ("b",), "tied to a"):
            tree += {"a": 1, "b": 2, "view": 1, "n": 1}


def test_inplace_operator_reads_operand_before_writing(lib):
    tree = Tree(a=lib.array([1.0]), b=lib.array([5.0]))
    tree -= tree.a
    assert_same(tree, Tree(a=lib.array([0.0]), b=lib.array([4.0])))


def test_failed_inplace_operator_changes_nothing(lib):
    tree = Tree(a=lib.array([1.0, 1.0]), k=1, n=lib.array([1, 1]))
    for invalid_operand in [{"a": 1, "k": 1, "n": lib.arange(3)}] + [0.5] * (lib.name != "jax"):
        with raises_at(lw.LeafError, ("n",)):
            tree += invalid_operand
    assert (tree == 1).all()


def test_methods_and_attributes_forward_to_arrays(lib):
    tree = Tree(x=lib.arange(2, 3), name="n")
    assert dict(tree.shape) == {"x": (2, 3), "name": "n"}
    assert tree.reshape(3, 2).x.shape == tree.reshape((3, 2)).x.shape == tree.T.x.shape == (3, 2)
    assert (float(tree.sum()), tree.batch_size(), len(tree.chunk(2)), tree.size()) == (15, 2, 2, 6)
    assert tree.tolist().x == [[0, 1, 2], [3, 4, 5]]
    assert_same(tree.to("numpy", "int8", "cpu").x, np.arange(6, dtype="int8").reshape(2, 3))


def test_numpy_functions_accept_trees():
    tree = Tree(x=np.arange(4.0), name="n")
    assert_same(np.exp(tree), Tree(x=np.exp(tree.x), name="n"))
    assert_same(np.clip(tree, 1, a_max=tree), Tree(x=np.arange(4.0), name="n"))
    assert np.concatenate([tree, tree]).x.shape == np.hstack([tree, tree]).x.shape == (8,)
    assert np.stack([tree, tree], axis=0).x.shape == (2, 4)
    assert [len(piece.x) for piece in np.array_split(tree, 3) + np.split(tree, [1])] == [
        2,
        1,
        1,
        1,
        3,
    ]
    assert (np.sum(tree), np.sum(tree, axis=0).x, np.add.reduce(tree).x) == (6, 6, 6)
    np.negative(tree, out=tree)
    assert tree.x[1] == -1
    total = np.zeros(4)
    with pytest.raises(TypeError, match="one array"):
        total += tree


def test_copy_and_pickle_keep_all_entries():
    tree = Tree(a={"x": np.ones(2)}, items="hidden")
    for duplicate in (
        type(tree)(dict(tree)),
        copy.copy(tree),
        copy.deepcopy(tree),
        pickle.loads(pickle.dumps(tree)),
    ):
        assert duplicate is not tree
        assert_same(duplicate, tree)
    assert copy.copy(tree).a is tree.a
    assert not np.shares_memory(copy.deepcopy(tree).a.x, tree.a.x)


def test_subclass_matches_dict():
    class Batch(Tree): ...

    assert type(lw.map(max, Batch(a=1), {"a": 2}) + 1) is Batch


def test_repr_omits_values_and_html_escapes_keys(lib):
    tree = Tree({"<script>": lib.array([123456.0]), "two\nlines": "<b>", "many": [None] * 150})
    assert repr(tree).splitlines()[1].startswith(f"├── <script>: float32[1] {lib}")
    assert ("123456" in repr(tree), len(repr(tree).splitlines())) == (False, 105)
    html_text = tree._repr_html_()
    assert ("<script>" in html_text, "&lt;script&gt;" in html_text, "&lt;b&gt;" in html_text) == (
        False,
        True,
        True,
    )


def test_numpy_scalar_works_as_left_operand(lib):
    tree = Tree(a=lib.array([4.0]), n=4.0)
    assert_same((np.float64(2) * tree).a, np.float64(2) * tree.a)
    assert ((np.float64(2) * tree).n, (np.float64(5) - tree).n) == (8, 1)


def test_text_and_number_leaves_are_unequal():
    for first, second in (("x", 3), (np.array(["a"]), np.array([1]))):
        assert not (Tree(s=first) == Tree(s=second)).all()
        assert (Tree(s=first) != Tree(s=second)).any()


def test_out_argument_updates_tied_leaves_once():
    tied = np.zeros(2)
    tree = Tree(a=tied, b=tied)
    np.add(tree, 1, out=tree)
    assert (tied.tolist(), np.sum(a=tree), np.sum(tree, axis=None)) == ([1, 1], 4, 4)


def test_path_assignment_traverses_other_containers():
    tree = Tree(m=OrderedDict(x=[1]))
    tree["m", "y", "z"] = 2
    tree["m", "x", 0] = 3
    assert tree.m == {"x": [3], "y": {"z": 2}}
