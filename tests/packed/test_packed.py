"""Operations on a `Packed` give the same results as on the equivalent `Tree`."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings

import leafwise as lw
from leafwise import Packed, Tree
from libraries import assert_same, reference_map, to_numpy
from strategies import raises_at, specs

MASK = np.array([True, False, True, False])


def make_batch(lib, spec, seed=0):
    rng = np.random.default_rng(seed)
    tree = reference_map(lambda leaf: lib.make_strided(leaf.sample(rng, 4, 2)), spec)
    return Tree(tree, name="run", notes=np.array([list("ab")] * 4, object), k=2)


def set_item_and_return_tree(tree, key, value):
    lw.setitem(tree, key, value)
    return tree


def add_inplace(tree, other):
    tree += other
    return tree


BUFFER_OPERATIONS = {
    "row": lambda tree: tree[-1],
    "two indices": lambda tree: tree[1, 0],
    "rows": lambda tree: tree[[3, 0]],
    "mask": lambda tree: tree[MASK, ::-1],
    "index_select": lambda tree: lw.index_select(tree, 1, [1, 1]),
    "setitem": lambda tree: set_item_and_return_tree(tree, slice(2), tree[2:]),
    "stack": lambda tree: lw.stack([tree[0], tree[1]]),
    "cat": lambda tree: lw.cat([tree, tree], 1),
    "split": lambda tree: lw.split(tree, 3, remainder="pad"),
    "chunk": lambda tree: tree.chunk(3),
    "unstack": lambda tree: lw.unstack(tree, 1),
    "minibatches": lambda tree: list(lw.minibatches(tree, 3, shuffle=0)),
    "where": lambda tree: lw.where(MASK, lw.where(tree > 50, tree, 0), tree[::-1]),
    "to": lambda tree: lw.to(tree, library="numpy", dtype="float16"),
    "copy": lw.copy,
    "plain operand": lambda tree: tree + lw.map(lambda x: x, tree.copy()),
    "plain row": lambda tree: set_item_and_return_tree(
        tree, 1, lw.map(lambda x: x, tree[0].copy())
    ),
    "at": lambda tree: tree.at[[1, 1]].add(1),
    "lerp": lambda tree: tree.lerp(tree[::-1], 0.25),
    "zeros": lambda tree: lw.zeros_like(tree, batch=2),
    "sum along dim": lambda tree: lw.sum(tree, 0),
    "reshape": lambda tree: lw.reshape(tree, -1, batch_ndim=2),
    "operators": lambda tree: abs(1 + tree * tree) >= 2,
    "in place": lambda tree: add_inplace(tree, tree[::-1]),
    "lerp_inplace": lambda tree: lw.lerp_inplace(tree, tree[::-1], 0.25),
}
LEAF_OPERATIONS = {
    "ellipsis": lambda tree: tree[..., :1],
    "last axis": lambda tree: lw.stack([lw.exclude(tree, "k", "name")] * 2, -1),
    "map": lambda tree: lw.map_arrays(lambda x, y: x[:1], tree, tree),
    "prefix": lambda tree: tree * {"z": 2, "rest": 1, "name": 1, "notes": 1, "k": 1},
    "select": lambda tree: lw.select(tree, "z"),
    "paths": lw.leaves_with_path,
    "entry": lambda tree: [tree["rest"], tree.z, tree["name"]],
    "compare": lambda tree: [
        lw.equal(tree, tree),
        lw.size(tree),
        lw.nbytes(tree),
        tree.any(),
        tree.batch_size(1),
    ],
}


def unpack_results(result):
    if type(result) is list:
        return [unpack_results(item) for item in result]
    return result.unpack() if isinstance(result, Packed) else result


@pytest.mark.parametrize("name", BUFFER_OPERATIONS | LEAF_OPERATIONS)
@settings(max_examples=12)
@given(spec=specs(("float32", "int32", "uint8", "float16")))
def test_operation_on_packed_tree_matches_unpacked_tree(lib, name, spec):
    operation = (BUFFER_OPERATIONS | LEAF_OPERATIONS)[name]
    result = operation(lw.pack(make_batch(lib, spec), 2))
    assert_same(unpack_results(result), operation(make_batch(lib, spec)))
    if name in BUFFER_OPERATIONS:
        assert all(
            "in 0 buffers" not in repr(item)
            for item in (result if type(result) is list else [result])
        )


@given(specs())
def test_round_trip_and_reductions_match_tree(lib, spec):
    tree = make_batch(lib, spec)
    packed = lw.pack(tree)
    assert_same(packed.unpack(), tree)
    assert_same(pickle.loads(pickle.dumps(packed)).unpack(), tree)
    for reduce in (lw.sum, lw.mean, lw.max, lw.norm, lambda tree: lw.vdot(tree, tree)):
        assert float(reduce(packed)) == pytest.approx(float(reduce(tree)), 1e-5)


def test_full_like_returns_independent_leaves(lib):
    tree = {"x": lib.arange(2, 3), "y": lib.arange(2), "z": lib.array([0.5, 1]), "ids": [1, 2]}
    actual = lw.full_like(lw.pack(tree), 7)
    lw.setitem([actual["y"]], 0, 1)
    sevens = {"x": lib.array([[7] * 3] * 2), "z": lib.array([7.0, 7.0]), "ids": [7, 7]}
    assert_same(unpack_results(lw.exclude(actual, "y")), sevens)
    with raises_at(lw.LeafError, ("x",)):
        lw.full_like(lw.pack(tree), 0.5)


def test_pack_groups_small_leaves_by_library_and_dtype(lib, other_lib):
    large = lib.arange(2, 5000)
    packed = lw.pack(
        {"a": lib.arange(2), "b": other_lib.arange(2, 3), "c": lib.array([True] * 2), "d": large}
    )
    shapes = [(2, 4), (2, 1)] if lib.name == other_lib.name else [(2, 1), (2, 3), (2, 1)]
    assert [buffer.shape for buffer in packed.buffers] == [*shapes, (2, 5000)]
    assert packed["d"] is not large
    assert (len(packed), [type(row) for row in packed]) == (2, [Packed] * 2)


def test_columns_stay_aligned_with_array_rows(lib):
    packed = lw.pack({"x": lib.arange(3), "c": ["a", "b", "c"]})
    assert lw.cat(packed[::-1].chunk(4))["c"] == ["c", "b", "a"]


def test_writes_update_the_buffers(lib):
    packed = lw.pack({"a": lib.arange(2, 2), "b": {"x": lib.arange(2)}})
    packed[0] = {"a": lib.array([7, 8]), "b": {"x": 9}}
    packed[1, ...] = 5
    packed += {"a": lib.array([0, 0]), "b": {"x": lib.array(1)}}
    assert to_numpy(packed.buffers[0]).tolist() == [[7, 8, 10], [5, 5, 6]]
    lw.stack([{"a": lib.arange(2), "b": {"x": 3}}] * 2, out=packed)
    assert_same(
        copy.deepcopy(packed).unpack(),
        {"a": lib.array([[0, 1]] * 2), "b": {"x": lib.array([3, 3])}},
    )


def test_setitem_writes_to_nested_packed_tree(lib):
    outer = {"p": lw.pack({"a": lib.arange(2)})}
    inner = outer["p"]
    lw.setitem(outer, 0, 7)
    lw.setitem(outer, 1, {"p": {"a": 8}})
    assert_same(inner["a"], lib.array([7, 8]))


def test_different_layouts_give_correct_result_or_raise(lib):
    first = {"a": lib.arange(2, 1), "b": lib.arange(2, 2)}
    swapped = {"a": lib.arange(2, 2), "b": lib.arange(2, 1)}
    floats = first | {"a": lib.arange(2, 1, dtype="float32")}
    for other in (swapped, floats):
        assert_same(
            unpack_results(lw.pack(first) + lw.pack(other)), (Tree(first) + other).to_dict()
        )
    for join in (lw.stack, lw.cat):
        assert_same(unpack_results(join([lw.pack(first), lw.pack(floats)])), join([first, floats]))
        with raises_at(lw.LeafError, ("a",), "expected shape"):
            join([lw.pack(first), lw.pack(swapped)])
    assert_same(lw.stack([first, lw.pack(first)]), lw.stack([first, first]))
    reordered = lw.pack(dict(reversed(first.items())))
    assert_same(lw.cat([lw.pack(first), reordered]).unpack(), lw.cat([first, first]))


def test_errors_report_a_leaf_path(lib):
    with raises_at(lw.LeafError, ("b",), "batch shape"):
        lw.pack({"a": lib.arange(2), "b": lib.arange(3)})
    with raises_at(IndexError, ("obs", "pos"), "or a leaf packed with it"):
        lw.pack({"obs": {"pos": lib.arange(2), "vel": lib.arange(2)}})[2]


@given(specs())
def test_ravel_and_unravel_round_trip(lib, spec):
    rng = np.random.default_rng(0)
    host = reference_map(lambda leaf: leaf.sample(rng), spec)
    tree = [reference_map(lib.make_strided, host), "text"]
    vector, unravel = lw.ravel(tree)
    assert to_numpy(vector).tolist() == [
        x for leaf in lw.leaves(host) for x in leaf.ravel().tolist()
    ]
    assert_same(unravel(vector), tree)
    assert_same(unravel(lw.stack([vector] * 2))[0], lw.stack([tree[0]] * 2))


def test_ravel_rejects_wrong_length_and_lossy_cast(lib):
    with pytest.raises(lw.LeafError, match="length 2"):
        lw.ravel([lib.arange(2)])[1](lib.arange(3))
    if lib.name != "numpy":
        with raises_at(lw.LeafError, (1,), "do not fit"):
            lw.ravel([lib.array([0.5]), lib.array([2**24 + 1])])


def test_views_stay_valid_after_inplace_operators():
    packed = lw.pack({"w": np.zeros(2), "n": 0})
    view = packed["w"]
    packed += {"w": 1, "n": 1}
    packed.w += 1
    assert (view.tolist(), packed.n) == ([2, 2], 1)


def test_pickle_from_earlier_release_loads():
    packed = pickle.loads((Path(__file__).parents[1] / "files" / "packed.pickle").read_bytes())
    x = np.arange(6, dtype="float32").reshape(3, 2)
    assert_same(packed.unpack(), {"x": x, "n": (np.arange(3),), "name": "run"})


@pytest.mark.parametrize("row_count", [0, 3, 10_000])
@pytest.mark.parametrize("protocol", [2, 5])
def test_unpickled_rows_are_complete_and_writable(lib, row_count, protocol):
    ones = np.ones(2 * row_count, "float16")  # NumPy has no builtin bfloat16.
    # Older releases of MLX cannot pickle bfloat16.
    half = lib.array(ones) if lib.name in ("numpy", "mlx") else lib.bfloat16(ones)
    tree = {"x": lib.arange(2 * row_count, 2), "half": half}
    loaded = pickle.loads(pickle.dumps(lw.pack(tree)[::2], protocol))
    assert_same(loaded.unpack(), lw.getitem(tree, slice(None, None, 2)))
    loaded[:] = 0
    assert not loaded.any()


def test_cached_layout_equality_does_not_match_other_layouts(lib):
    first, second = (lw.pack({"a": lib.arange(2, 1), "b": lib.arange(2, 2)}) for _ in range(2))
    other = lw.pack({"a": lib.arange(2, 2), "b": lib.arange(2, 1)})
    for _ in range(2):
        assert lw.equal(first, second)
        assert not lw.equal(first, other)
        assert_same(
            unpack_results(second + other), (Tree(second.unpack()) + other.unpack()).to_dict()
        )


def test_reshaping_batch_axes_matches_tree(lib):
    tree = {"a": lib.arange(2, 3, 4), "b": lib.arange(2, 3), "id": [["x"] * 3] * 2, "name": "run"}
    packed = lw.pack(tree, 2)
    for batch_ndim, shape in ((0, 1), (1, (1, 2)), (2, -1), (2, (3, 1, 2))):
        expected = lw.reshape(tree, shape, batch_ndim=batch_ndim)
        assert_same(unpack_results(lw.reshape(packed, shape, batch_ndim=batch_ndim)), expected)
    for dim in (0, 2, -1):
        assert_same(unpack_results(lw.unsqueeze(packed, dim)), lw.unsqueeze(tree, dim))


def test_in_operator_checks_keys():
    packed = lw.pack({"a": np.zeros(0)})
    assert ("a" in packed, "b" in packed) == (True, False)
    with pytest.raises(TypeError, match="not a mapping"):
        assert "a" in lw.pack([np.zeros(2)])


def test_write_preserves_the_layout(lib):
    packed = lw.pack({"a": np.ones((3, 2)), "b": np.ones(3, "f2"), "c": np.ones(3)}).to(
        lib.name, "float32"
    )
    before = packed.copy()
    packed[..., 0] = 1
    packed *= {"a": 1, "b": 2, "c": 1}
    packed[0] = {"a": 3, "b": 4, "c": 5}
    joined = lw.cat([packed, before])
    assert len(joined.buffers) == 2 or lib.name == "mlx"
    assert_same(joined["b"], lib.array([4.0, 2, 2, 1, 1, 1]))


def test_unravel_rejects_integer_overflow(lib):
    vector, unravel = lw.ravel({"n": lib.array([100], "int8"), "w": lib.array([1.0])})
    assert_same(unravel(vector * 1.275)["n"], lib.array([127], "int8"))
    with raises_at(lw.LeafError, ("n",), "do not fit"):
        unravel(vector * 3)
