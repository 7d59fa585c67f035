"""Tests whether a list, tuple or deque is treated as a column, as a container or as ambiguous."""

import random
import types
from collections import deque
from pathlib import Path

import numpy as np
import pytest

import leafwise as lw
from strategies import raises_at

ROW_COUNT = 40
LINEAR_CALLS = {
    "chunk": lambda tree: lw.chunk(tree, 2),
    "unstack": lw.unstack,
    "repeat": lambda tree: lw.repeat(tree, 2),
    "minibatches": lambda tree: list(lw.minibatches(tree, 8)),
    "pad_rows": lambda tree: lw.pad_rows(tree, 64),
    "where": lambda tree: lw.where(np.ones(len(tree["ids"]), bool), tree, tree),
    "cat": lambda tree: lw.cat([tree, tree]),
    "extend": lambda tree: lw.Buffer().extend(tree),
    "np.flip": lambda tree: np.flip(lw.Tree(tree), 0),
    "chunk of Packed": lambda tree: lw.pack(tree).chunk(2),
}
INDEX_CALLS = {
    "int": lw.getitem,
    "list": lambda tree, row: lw.getitem(tree, [row, 0]),
    "slice": lambda tree, row: lw.getitem(tree, slice(row, row + 1)),
    "mask": lambda tree, row: lw.getitem(tree, tree["ids"] == row),
    "matrix": lambda tree, row: lw.getitem(tree, np.array([[row]])),
    "index_select": lambda tree, row: lw.index_select(tree, 0, [row]),
    "take_along": lambda tree, row: lw.take_along(tree, np.array([row]), 0),
    "setitem": lambda tree, row: lw.setitem(tree, row, {"ids": row, "x": 0.5}),
    "Packed": lambda tree, row: lw.pack(tree)[[row]],
}
for_each_linear_call = pytest.mark.parametrize("call", LINEAR_CALLS.values(), ids=LINEAR_CALLS)
for_each_index_call = pytest.mark.parametrize("call", INDEX_CALLS.values(), ids=INDEX_CALLS)
for_each_row_call = pytest.mark.parametrize(
    "call",
    [*LINEAR_CALLS.values(), lambda tree: lw.getitem(tree, [1, 0]), lambda tree: lw.pack(tree)[1]],
    ids=[*LINEAR_CALLS, "getitem", "getitem of Packed"],
)


def make_batch(items):
    return {"ids": np.arange(len(items)), "x": items}


def make_mixed_list(item, array_index):
    items = [item] * ROW_COUNT
    items[array_index] = np.zeros(ROW_COUNT)
    return items


@for_each_linear_call
def test_long_mixed_list_raises_for_any_array_index(call):
    for array_index in range(ROW_COUNT):
        for item in (0.5, "text", {"score": 1}):
            with raises_at(lw.LeafError, ("x",), r"mixes arrays .*lw\.Rows"):
                call(make_batch(make_mixed_list(item, array_index)))


@pytest.mark.parametrize("array_index", [0, 1, 17, ROW_COUNT - 1])
def test_long_mixed_list_in_a_sample_raises(array_index):
    sample = {"x": make_mixed_list(0.5, array_index)}
    for call in (lw.stack, lambda samples: lw.Buffer().append(samples[0])):
        with raises_at(lw.LeafError, ("x",), "mixes arrays"):
            call([sample, sample])


def test_mixed_list_is_detected_in_any_input_tree_and_in_inner_lists():
    clean, mixed = make_batch([0.5] * ROW_COUNT), make_batch(make_mixed_list(0.5, 1))
    with raises_at(lw.LeafError, ("x",), "mixes arrays"):
        lw.cat([clean, mixed])
    with pytest.raises(lw.LeafError, match="at x"):
        lw.stack([clean, mixed])
    with raises_at(lw.LeafError, ("x",), "mixes arrays"):
        lw.chunk(make_batch([[1], make_mixed_list(1, 1)]), 2)
    with raises_at(lw.LeafError, ("x",), "mixes arrays"):
        lw.chunk(make_batch(tuple(make_mixed_list("text", 1))), 2)


@for_each_index_call
def test_indexing_checks_selected_items(call):
    for array_index in (0, 1, 17, ROW_COUNT - 1):
        with raises_at(lw.LeafError, ("x",), "mixes arrays"):
            call(make_batch(make_mixed_list(0.5, array_index)), array_index)


@for_each_index_call
def test_indexing_does_not_read_unselected_items(call):
    def count_reads(row_count):
        reads = []

        class Item:
            pass

        lw.register(Item, lambda item: (reads.append(item) or [1], None), lambda *_: Item())
        tree = make_batch([Item() for _ in range(row_count)])
        if call is INDEX_CALLS["Packed"]:  # Packing copies the column.
            tree = lw.pack(tree)
            reads.clear()
            tree[[5]]
        else:
            call(tree, 5)
        return len(reads)

    assert count_reads(1000) == count_reads(100) < 20


def test_long_list_of_layers_is_a_container():
    layers = [{"w": np.arange(2), "name": "dense"}, None, {}, np.tanh] * 10
    selected = lw.getitem({"layers": layers}, [1])["layers"]
    assert [layer["w"].tolist() for layer in selected[::4]] == [[1]] * 10
    assert lw.stack([layers, layers])[4]["w"].shape == (2, 2)


def test_mixed_list_works_as_rows_or_as_a_dict():
    items = make_mixed_list(0.5, 1)
    assert lw.getitem(make_batch(lw.Rows(items)), [1, 0])["x"][0] is items[1]
    assert lw.getitem(make_batch(dict(enumerate(items))), [1, 0])["x"][1].shape == (2,)


class Cache:
    def __init__(self, keys):
        self.keys = keys


class SlottedCache:
    __slots__ = ("keys",)

    def __init__(self, keys):
        self.keys = keys


@for_each_row_call
@pytest.mark.parametrize("row_count", [4, ROW_COUNT])
def test_list_of_objects_that_hold_arrays_raises(call, row_count):
    keys = np.zeros((row_count, 2))
    for cache in (
        Cache(keys),
        SlottedCache(keys),
        Cache((Cache({"quantized": [keys]}),)),
        types.SimpleNamespace(keys=keys),
    ):
        with raises_at(lw.LeafError, ("x",), r"lw\.Rows.*lw\.register"):
            call(make_batch([cache] * row_count))


def test_every_object_in_a_list_is_searched_for_arrays():
    caches = [Cache(None) for _ in range(ROW_COUNT)]
    caches[3].keys = caches  # Create a cycle that contains no array.
    assert lw.chunk(make_batch(caches), 2)[1]["x"] == caches[20:]
    caches[21].keys = np.zeros(2)
    with raises_at(lw.LeafError, ("x",), "hold arrays"):
        lw.chunk(make_batch(caches), 2)
    assert lw.getitem(make_batch(lw.Rows(caches)), [21])["x"] == [caches[21]]


LABELS = {
    "two numbers": (10, 11),
    "four numbers": (10, 11, 12, 13),
    "six numbers": tuple(range(6)),
    "with None": (None, 1.5),
    "numbers and text": ("a", 1),
    "paths": (Path("a"), Path("b")),
    "pairs": ((0, 0), (1, 1)),
    "dicts": ({"label": 0}, {"label": 1}),
    "short deque": deque([10, 11]),
    "long deque": deque(range(ROW_COUNT)),
    "deque of strings": deque("ab"),
}


@for_each_row_call
@pytest.mark.parametrize("labels", LABELS.values(), ids=LABELS)
def test_tuple_or_deque_with_one_item_per_row_raises(call, labels):
    with raises_at(lw.LeafError, ("x",), r"lw\.Rows\(tree\['x'\]\).*lw\.Static"):
        call(make_batch(labels))


@pytest.mark.parametrize("labels", LABELS.values(), ids=LABELS)
def test_rows_and_static_resolve_an_ambiguous_tuple(labels):
    assert lw.getitem(make_batch(lw.Rows(labels)), [1, 0])["x"] == [labels[1], labels[0]]
    assert lw.getitem(make_batch(labels), [1, 0], static="x")["x"] is labels
    assert lw.getitem({"ids": np.arange(7), "x": labels}, [1, 0])["x"] == labels


@pytest.mark.parametrize(
    "setting", [(224, 224), (1,) * 6, deque([0.5, 0.5]), (abs, max), (None, None), (3,)], ids=str
)
def test_tuple_of_equal_items_or_functions_passes_through(setting):
    tree = make_batch(setting)
    assert lw.getitem(tree, [0])["x"] == lw.pack(tree)[[0]]["x"] == setting


def test_row_count_is_the_column_length_if_the_tree_has_no_array():
    with raises_at(lw.LeafError, ("label",), "one per row"):
        lw.getitem({"text": ["a", "b"], "label": (0, 1)}, [1, 0])


def test_tuple_with_an_array_is_a_container():
    state, step = lw.getitem({"x": (np.arange(2), 7)}, [1, 0])["x"]
    assert (state.tolist(), step) == ([1, 0], 7)


def test_selection_matches_list_indexing_or_raises():
    """Compare row selection with Python's list indexing.

    The result must not depend on which items of the list are arrays.
    """
    generator = random.Random(0)
    for _ in range(200):
        items = [generator.choice([None, 0.5, "text", [1, 2], {"a": 1}]) for _ in range(ROW_COUNT)]
        array_indices = generator.sample(range(ROW_COUNT), generator.choice([0, 1, 5, 30]))
        for index in array_indices:
            items[index] = np.zeros(ROW_COUNT)
        rows = generator.sample(range(ROW_COUNT), 3)
        try:
            selected = lw.getitem(make_batch(items), rows)["x"]
        except lw.LeafError:
            assert array_indices
        else:
            assert not set(rows) & set(array_indices)
            assert selected == [items[row] for row in rows]
