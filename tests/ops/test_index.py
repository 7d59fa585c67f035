"""Tests for `getitem`, `setitem`, `index_select` and `where`, with NumPy as the oracle."""

import itertools

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import leafwise as lw
from index_cases import KEYS, SHAPES, try_numpy_index
from libraries import assert_same, reference_map, to_numpy
from strategies import raises_at, specs


@settings(max_examples=600)
@given(SHAPES, KEYS)
@example((2, 3, 2, 3), (0, slice(None), [0, 1]))
@example((3, 2, 4), (slice(None), [0], ..., [1]))
@example((0, 2), (slice(None), None, [2]))
@example((3, 2), True)
@example((), True)
def test_getitem_matches_numpy(lib, shape, key):
    host = to_numpy(lib.arange(*shape))
    expected = try_numpy_index(host, key)
    if expected is None:
        with raises_at(IndexError, ("x",)):
            lw.getitem({"x": lib.make_strided(host)}, key)
    else:
        assert_same(lw.getitem({"x": lib.make_strided(host)}, key), {"x": lib.array(expected)})


@settings(max_examples=600)
@given(SHAPES, KEYS, st.integers(0, 3))
def test_setitem_matches_numpy(lib, shape, key, broadcast_axes):
    host = to_numpy(lib.arange(*shape)).copy()
    tree, selected = {"x": lib.make_strided(host)}, try_numpy_index(host, key)
    if selected is None:
        with raises_at(IndexError, ("x",)):
            lw.setitem(tree, key, 0)
        return
    # Each value depends only on its position, so the order of duplicate indices does not matter.
    value = -1 - selected
    if len(np.unique(selected)) == selected.size > 0:
        value = value[(0,) * min(broadcast_axes, value.ndim)]
    host[key] = value
    assert lw.setitem(tree, key, lib.array(value)) is tree
    assert_same(tree, {"x": lib.array(host)})


# Random keys are rarely valid, so the next test enumerates all combinations of up to three of these
# items. It applies each key to a tree whose leaves have different ranks.
VALID_ITEMS = [1, [1, 0], np.array([[-1], [0]]), [False, True], np.eye(2, dtype=bool)]
VALID_ITEMS += [None, ..., slice(1, None), slice(None, None, -1)]


@pytest.mark.parametrize("item_count", [1, 2, 3])
def test_every_order_of_index_items_matches_numpy(lib, item_count):
    hosts = [to_numpy(lib.arange(*shape)) for shape in ((2, 2), (2, 2, 2), (2, 2, 2, 3), (2, 2))]
    for key in itertools.product(VALID_ITEMS, repeat=item_count):
        valid_hosts = [host.copy() for host in hosts if try_numpy_index(host, key) is not None]
        if valid_hosts:
            tree = [lib.array(host) for host in valid_hosts]
            assert_same(
                lw.getitem(tree, key), [lib.array(host[key]) for host in valid_hosts], (key,)
            )
            lw.setitem(tree, key, [lib.array(-1 - host[key]) for host in valid_hosts])
            for host in valid_hosts:
                host[key] = -1 - host[key]
            assert_same(tree, [lib.array(host) for host in valid_hosts], (key,))


@pytest.mark.parametrize("dtype", ["float32", "uint16"])
@pytest.mark.parametrize("shape", [(), (4,), (2, 3), (2, 0)])
def test_tree_of_masks_reads_and_writes_each_leaf(lib, shape, dtype):
    host = to_numpy(lib.arange(*shape, dtype=dtype))
    masks = {"some": np.asarray(host % 2 == 0), "none": np.zeros(shape, bool)}
    native_masks = reference_map(lib.make_strided, masks)
    for value in (9, np.array([9], dtype), {k: host[m] + 1 for k, m in masks.items()}):
        tree, expected = (
            {key: make_array(host) for key in masks} for make_array in (lib.make_strided, np.array)
        )
        assert_same(
            lw.getitem(tree, native_masks), {k: lib.array(host[m]) for k, m in masks.items()}
        )
        lw.setitem(tree, native_masks, value)
        for key, mask in masks.items():
            expected[key][mask] = value[key] if isinstance(value, dict) else value
        assert_same(tree, reference_map(lib.array, expected))
    with raises_at(lw.LeafError, ("none",), "cannot broadcast a value of shape"):
        lw.setitem(tree, native_masks, np.ones(5, dtype))


def make_large_keys(rng):
    """Return keys for leaves whose shape starts with (40, 30, 9)."""
    return [
        rng.random((40, 30)) < 0.5,
        rng.random((30, 40)).T < 0.5,
        rng.random((40, 30, 9)) < 0.5,
        np.zeros((40, 30), bool),
        (rng.integers(-40, 40, 600), rng.integers(-30, 30, 600)),
        (np.array([[3], [-1]]), rng.integers(-30, 30, 600), np.array([-2])),
    ]


@pytest.mark.parametrize("dtype", ["float32", "uint16"])
@pytest.mark.parametrize("key_index", range(6))
def test_large_multi_axis_keys_match_numpy(lib, key_index, dtype):
    key = make_large_keys(np.random.default_rng(key_index))[key_index]
    shapes = [(40, 30, 9), (40, 30, 9, 2), (40, 30, 9, 0), (40, 30, 9, 5)]
    hosts = [to_numpy(lib.arange(*shape, dtype=dtype)) for shape in shapes]
    for make_array in (lib.array, lib.make_strided):
        tree, expected = [make_array(host) for host in hosts], [host.copy() for host in hosts]
        assert_same(lw.getitem(tree, key), [lib.array(host[key]) for host in hosts])
        for value in (7, [host[key] + 1 for host in hosts]):
            lw.setitem(tree, key, value)
            for leaf_index, host in enumerate(expected):
                host[key] = value if value == 7 else value[leaf_index]
            assert_same(tree, [lib.array(host) for host in expected])


def test_large_keys_are_bounds_checked_on_each_axis(lib):
    tree = {"a": lib.arange(40, 31, 2), "b": lib.arange(40, 30, 2)}
    rows = np.zeros(600, int)
    for key in ((rows, rows + 30), (rows + 1, rows - 31), np.ones((40, 31), bool)):
        with raises_at(IndexError, ("b",)):
            lw.getitem(tree, key)
        with raises_at(IndexError, ("b",)):
            lw.setitem(tree, key, -1)
    with raises_at(IndexError, ("x",)):
        lw.getitem({"x": tree["b"]}, np.ones((30, 40), bool))
    assert lw.min(tree) == 0


@pytest.mark.parametrize("dtype", ["f8", ">i2", "U3", "T", "O", "M8[s]"])
def test_large_random_mask_works_on_every_numpy_dtype(dtype):
    rng = np.random.default_rng(0)
    host, mask = rng.integers(0, 999, (700, 101)).astype(dtype), rng.random((700, 101)) < 0.4
    assert_same(lw.getitem([host], mask), [host[mask]])
    expected, value = host.copy(), host[mask][::-1]
    expected[mask] = value
    assert_same(lw.setitem([host], mask, [value]), [expected])


def test_index_arrays_incompatible_with_the_leaf_shape_raise(lib):
    tree = {"a": lib.arange(3, 3), "b": lib.arange(3, 2)}
    for key in (([0], [2]), ([0], [-3]), (0, [True, False, True]), np.eye(3, dtype=bool)):
        with raises_at(IndexError, ("b",)):
            lw.getitem(tree, key)
        with raises_at(IndexError, ("b",)):
            lw.setitem(tree, key, -1)
    with raises_at(IndexError, ("a",), "broadcast"):
        lw.getitem(tree, ([0, 1], [0, 1, 1]))
    assert lw.min(tree) == 0


@given(specs(), st.sampled_from([0, -1]), st.lists(st.integers(-3, 2), max_size=4))
def test_index_select_matches_numpy_take(lib, spec, dim, index):
    rng = np.random.default_rng(0)
    host = reference_map(lambda leaf: np.moveaxis(leaf.sample(rng, 3), 0, dim), spec)
    expected = reference_map(lambda x: lib.array(x.take(np.array(index, int), dim)), host)
    assert_same(lw.index_select(reference_map(lib.make_strided, host), dim, index), expected)


def test_index_may_have_any_library_and_integer_dtype(lib, other_lib):
    tree = {"a": lib.arange(3), "b": other_lib.arange(3, 2)}
    expected = {"a": lib.array([2, 0]), "b": other_lib.array([[4, 5], [0, 1]])}
    for dtype in ("uint8", "int16", "int32"):
        assert_same(lw.getitem(tree, other_lib.array([2, 0], dtype)), expected)
        assert_same(lw.index_select(tree, 0, other_lib.array([2, 0], dtype)), expected)
    assert_same(lw.getitem(tree, other_lib.array([False, False, True])), lw.getitem(tree, [2]))
    assert_same(lw.getitem(tree, other_lib.array(1)), lw.getitem(tree, np.int8(1)))
    assert_same(lw.index_select(tree, index=(2, 0), axis=0), expected)
    for invalid in ([0.5], "a", other_lib.array([1.0]), np.array([2**63], "u8")):
        with pytest.raises(IndexError):
            lw.getitem(tree, invalid)
    with pytest.raises(IndexError, match="integers"):
        lw.index_select(tree, 0, [True, False, True])


@pytest.mark.parametrize("index", [3, -4, [0, 3], [-4], 2**40])
def test_out_of_range_index_raises_before_any_write(lib, index):
    tree = (
        {"long": lib.arange(9), "short": lib.arange(3)}
        if index != 2**40
        else {"short": lib.arange(3)}
    )
    for call in (lambda: lw.getitem(tree, index), lambda: lw.setitem(tree, index, 7)):
        with raises_at(IndexError, ("short",)):
            call()
    assert lw.max(tree) == (2 if index == 2**40 else 8)


def test_tree_of_indices_indexes_each_leaf_separately(lib):
    tree = {"a": lib.arange(1, 3), "b": {"x": lib.arange(1, 6)}}
    selected = lw.index_select(tree, 1, {"a": [1, 2], "b": {"x": [1, 3, 5]}})
    assert_same(selected, {"a": lib.array([[1, 2]]), "b": {"x": lib.array([[1, 3, 5]])}})
    assert_same(lw.getitem(tree, {"a": (0, 1), "b": None})["a"], lib.array(1))


def test_large_selection_matches_numpy_and_checks_bounds(lib):
    array, rows = lib.arange(2000, 6000), np.arange(1500)[::-1]
    assert_same(lw.getitem(array, rows), lib.array(to_numpy(array)[rows]))
    with pytest.raises(IndexError):
        lw.getitem(array, rows + 600)


def test_columns_are_indexed_with_the_arrays(lib):
    tree = {"x": lib.arange(3), "c": ["a", "b", "c"], "ids": [[1], [2, 3], []], "name": "n"}
    selected = lw.getitem(tree, slice(None, None, -2))
    assert (selected["c"], selected["ids"], selected["name"]) == (["c", "a"], [[], [1]], "n")
    assert lw.getitem(tree, 1)["ids"] == [2, 3]
    captions = tree["c"]
    lw.setitem(tree, 0, lw.getitem(tree, 1))
    lw.setitem(tree, [2], lw.getitem(tree, [0]))
    assert (captions, tree["ids"]) == (["b"] * 3, [[2, 3]] * 3)
    with raises_at(lw.LeafError, ("c",), "static="):
        lw.getitem(tree | {"c": ["a"]}, 0)


@pytest.mark.parametrize(
    "invalid",
    [0.9, 300, np.array(0.5), np.array(300), np.array([1, 2]), 1j, "a", None, {"x": 1}, np.nan],
)
def test_failed_setitem_leaves_the_tree_unchanged(lib, invalid):
    tree = {"a": lib.array([1.0, 2.0]), "r": lib.array([1, 2], "int8"), "x": lib.array([1.0, 2.0])}
    with raises_at((lw.LeafError, lw.StructureError), ("r",)):
        lw.setitem(tree, 0, {"a": 5, "r": invalid, "x": 5})
    assert [to_numpy(leaf).tolist() for leaf in tree.values()] == [[1, 2]] * 3


@pytest.mark.parametrize("row_count", [2, 100])
def test_setitem_casts_only_representable_values(lib, other_lib, row_count):
    tree = {"h": lib.arange(row_count, dtype="float16"), "i": lib.arange(row_count, dtype="uint8")}
    floats = np.resize([0.1, np.inf], row_count)
    lw.setitem(tree, ..., {"h": other_lib.array(floats), "i": other_lib.array([255.0] * row_count)})
    assert_same(
        tree, {"h": lib.array(floats, "float16"), "i": lib.array([255] * row_count, "uint8")}
    )
    for key, invalid in (("h", [1e6, np.inf]), ("i", [1, -1]), ("i", [1, 1.5]), ("i", [1, np.inf])):
        with raises_at(lw.LeafError, (key,), "values cannot be converted"):
            lw.setitem(
                tree, ..., {"h": 0, "i": 0, key: other_lib.array(np.resize(invalid, row_count))}
            )


def test_setitem_reads_all_values_before_writing(lib):
    tree = {"a": lib.array([1, 2]), "b": lib.array([3, 4])}
    lw.setitem(tree, slice(None), {"a": tree["b"][::1], "b": tree["a"][::1]})
    assert_same(tree, {"a": lib.array([3, 4]), "b": lib.array([1, 2])})


def test_setitem_rejects_constant_leaves_lossy_casts_and_read_only_arrays():
    tree = {"x": np.zeros(2), "name": "a", "u": np.array(["a", "b"])}
    with raises_at(lw.LeafError, ("name",), "no rows"):
        lw.setitem(tree, 0, {"x": 1, "name": "b", "u": "c"})
    with raises_at(lw.LeafError, ("u",), "cannot be converted to <U"):
        lw.setitem(tree, 0, {"x": 1, "name": "a", "u": "long"})
    read_only_tree = {"a": np.zeros(2), "b": np.broadcast_to(0.0, 2)}
    with raises_at(lw.LeafError, ("b",), "read-only"):
        lw.setitem(read_only_tree, 0, 1)
    assert not read_only_tree["a"].any()
    assert not tree["x"].any()


def test_setitem_stores_a_sample_in_zeros_like_storage(lib):
    step = {"obs": lib.arange(2), "reward": 0.5, "note": "a", "ids": [1, 2], "f": abs}
    buffer = lw.zeros_like(step, batch=3)
    lw.setitem(buffer, 1, step)
    assert_same(lw.getitem(buffer, [1]), lw.stack([step]))
    assert buffer["note"].tolist() == [None, "a", None]


def test_where_aligns_the_condition_with_the_leading_axes(lib, other_lib):
    tree = {"x": lib.array(np.ones((2, 2))), "flag": lib.array([True, True]), "name": "n"}
    for done in (other_lib.array([True, False]), other_lib.array([1.0, 0.0]), [True, False]):
        expected = {
            "x": lib.array([[1.0, 1], [0, 0]]),
            "flag": lib.array([True, False]),
            "name": "n",
        }
        assert_same(lw.where(done, tree, 0), expected)
    assert_same(lw.where(done, 0, tree)["flag"], lib.array([False, True]))
    reset = {"x": lib.array([7.0, 8.0]), "flag": False, "name": "n"}
    assert_same(lw.where(done, reset, tree)["x"], lib.array([[7.0, 8], [1, 1]]))


@given(specs())
def test_where_matches_numpy_on_each_leaf(lib, spec):
    rng = np.random.default_rng(0)
    x, y = (reference_map(lambda leaf: leaf.sample(rng), spec) for _ in range(2))
    masks = reference_map(lambda leaf: np.asarray(rng.random(leaf.shape) < 0.5), spec)
    expected = reference_map(lambda *leaves: lib.array(np.where(*leaves)), masks, x, y)
    assert_same(
        lw.where(*[reference_map(lib.make_strided, tree) for tree in (masks, x, y)]), expected
    )


@pytest.mark.parametrize("dtype", ["float32", "int8", "bool", "complex64"])
@pytest.mark.parametrize("lengths", [(30,), (30, 5), (1, 5), (30, 5, 16)])
def test_where_matches_numpy_on_large_leaves(lib, lengths, dtype):
    rng = np.random.default_rng(0)
    x, y = rng.integers(0, 3, (2, 30, 5, 16)).astype(dtype)
    condition = rng.random(lengths) < 0.5
    expected = np.where(condition.reshape(lengths + (1,) * (3 - len(lengths))), x, y)
    for make_array in (lib.array, lib.make_strided):
        assert_same(lw.where(condition, [lib.array(x)], [make_array(y)]), [lib.array(expected)])


def test_where_rejects_incompatible_branches(lib):
    done, tree = np.array([True, False]), {"n": lib.array([1, 2], "int8")}
    for invalid in (300, 0.5, "a", lib.arange(3)):
        with raises_at(lw.LeafError, ("n",)):
            lw.where(done, tree, invalid)
    with raises_at(lw.LeafError, ("s",), "by row"):
        lw.where(done, {"s": "a"}, {"s": "b"})


def test_where_supports_numbers_columns_and_masked_arrays(lib):
    assert lw.where({"a": True, "b": False}, {"a": 1, "b": 2}, 0) == {"a": 1, "b": 0}
    assert to_numpy(lw.where(lib.array([True, False]), 1, 0.5)).tolist() == [1, 0.5]
    assert lw.where(lib.array([True, False]), {"c": ["a", "b"]}, {"c": ["x", "y"]}) == {
        "c": ["a", "y"]
    }
    masked = np.ma.array([1, 2], mask=[True, True])
    assert lw.where([True, False], np.array([3, 4]), masked).tolist() == [3, None]


def test_setitem_index_may_alias_a_leaf(lib):
    links = lib.array([1, 2, 0], "int32" if lib.name == "jax" else "int64")
    tree = lw.setitem({"next": links, "r": lib.array([5, 6, 7])}, links[:2], 0)
    assert_same(tree["r"], lib.array([5, 0, 0]))


def test_setitem_value_may_alias_a_leaf_through_another_library(lib, other_lib):
    tree = {"a": lib.array([1, 2]), "b": lib.array([3, 4])}
    other = lw.to(tree, library=other_lib.name)
    for shared in (other, lw.to(other, library=lib.name)):
        before = lw.copy(lw.to(shared, library=lib.name))
        lw.setitem(tree, ..., {"a": shared["b"], "b": shared["a"]})
        assert_same(tree, {"a": before["b"], "b": before["a"]})


def test_writes_reject_conflicting_tied_values_and_masked_values():
    tied = np.zeros(2)
    with raises_at(lw.LeafError, ("b",), "tied to a"):
        lw.setitem({"a": tied, "b": tied}, 0, {"a": 5, "b": 6})
    with raises_at(lw.LeafError, ("b",), "tied to a"):
        lw.stack([{"a": np.array(1.0), "b": np.array(2.0)}] * 2, out={"a": tied, "b": tied})
    with raises_at(lw.LeafError, ("a",), "mask"):
        lw.setitem({"a": tied}, ..., np.ma.array([5, 99], mask=[0, 1]))
    assert not tied.any()


def test_setitem_writes_uint16_rows(lib):
    assert_same(
        lw.setitem([lib.array([1, 1], "uint16")], [0], 65535), [lib.array([65535, 1], "uint16")]
    )


def test_indexing_a_leaf_with_large_rows_matches_numpy(lib):
    host = np.arange(300_000, dtype="int32").reshape(3, -1)
    assert_same(lw.getitem(lib.array(host), [-1, 0]), lib.array(host[[-1, 0]]))
    assert_same(lw.index_select(lib.array(host), 1, [[5, -2]]), lib.array(host[:, [[5, -2]]]))
    with raises_at(IndexError, (), "out of"):
        lw.getitem(lib.array(host), [3])


def test_single_element_index_may_have_a_negative_stride(lib):
    assert_same(lw.getitem(lib.arange(3), np.arange(3)[::-1][:1]), lib.array([2]))


def test_setitem_rejects_assigning_an_array_to_a_none_entry(lib):
    tree = {"a": lib.array([1, 2]), "final": None}
    with raises_at(lw.StructureError, ("final",)):
        lw.setitem(tree, 0, {"a": 5, "final": lib.array(3)})
    assert_same(tree["a"], lib.array([1, 2]))
    assert_same(lw.setitem(tree, 0, 7)["a"], lib.array([7, 2]))
    assert_same(lw.setitem(tree, 1, {"a": 8, "final": None})["a"], lib.array([7, 8]))


@pytest.mark.parametrize("key", [0, [0, 2], [True, False, True], slice(1, None), [[0], [1]]])
@pytest.mark.parametrize("value", [9, [7, 8]])
def test_values_are_broadcast_into_nested_lists(key, value):
    expected = np.arange(6).reshape(3, 2)
    rows = lw.setitem({"rows": expected.tolist()}, key, {"rows": value})["rows"]
    expected[key] = value
    assert rows == expected.tolist()
    assert len(set(map(id, rows))) == 3


@pytest.mark.parametrize("empty", [None, {}, (), []])
def test_array_paired_with_none_or_an_empty_container_raises(lib, empty):
    full, incomplete = (lw.Tree(a=lib.array([1.0]), b=b) for b in (lib.array([1.0]), empty))
    for call in (
        lambda: incomplete + full,
        lambda: incomplete == full,
        lambda: incomplete.__iadd__(full),
        lambda: np.maximum(incomplete, full),
        lambda: np.maximum(full, incomplete),
        lambda: lw.where([True], incomplete, full),
        lambda: lw.where([True], full, incomplete),
        lambda: lw.setitem(incomplete, ..., full),
    ):
        with raises_at(lw.StructureError, ("b",)):
            call()
    assert_same((incomplete * {"a": 2, "b": 3}).a, lib.array([2.0]))
    assert_same(lw.where(full > 0, incomplete, 0).a, lib.array([1.0]))
