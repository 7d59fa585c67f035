"""Tests that a join treats each value the same way, regardless of list lengths and tree order."""

import dataclasses
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import leafwise as lw
from libraries import assert_same
from strategies import raises_at

collate_numpy = partial(lw.collate, library="numpy")
both_orders = pytest.mark.parametrize("order", [1, -1])


@dataclasses.dataclass
class Sample:
    x: object


def create_sample(x, **attributes):
    sample = Sample(x)
    vars(sample).update(attributes)
    return sample


@both_orders
@pytest.mark.parametrize("join", [lw.stack, lw.cat, collate_numpy])
@pytest.mark.parametrize("options", [{}, {"pad": 0}, {"missing": "fill"}])
def test_extra_attributes_must_be_equal(lib, join, options, order):
    first = {"s": create_sample(lib.arange(3), label=0)}
    assert join([first, {"s": create_sample(lib.arange(3), label=0)}], **options)["s"].label == 0
    for attributes in ({"label": 1}, {}):
        trees = [first, first, {"s": create_sample(lib.arange(3), **attributes)}]
        with raises_at(lw.StructureError, ("s",), "label"):
            join(trees[::order], **options)


def test_cat_rejects_attributes_and_tuples_with_one_item_per_row():
    with raises_at(lw.LeafError, (), "attribute 'names'"):
        lw.cat([create_sample(np.arange(2), names=["a", "b"])] * 2)
    with raises_at(lw.LeafError, ("label",), r"lw\.Rows"):
        lw.cat([{"x": np.arange(2), "label": (10, 11)}] * 2)


def create_chat(turn_count, index):
    return [{"role": "user", "content": f"{index}.{turn}"} for turn in range(turn_count)]


@pytest.mark.parametrize("turn_counts", [(2, 2), (1, 3), (0, 2), (2, 0)])
@pytest.mark.parametrize("join", [lw.stack, collate_numpy])
@pytest.mark.parametrize("options", [{}, {"pad": 0}])
def test_message_lists_are_joined_as_rows(turn_counts, join, options):
    chats = [create_chat(count, index) for index, count in enumerate(turn_counts)]
    batch = join([{"y": 1, "prompt": chat} for chat in chats], **options)
    assert (type(batch["prompt"]), batch["prompt"]) == (lw.Rows, chats)
    assert lw.getitem(lw.cat([batch, batch]), [3, 0])["prompt"] == chats[::-1]


@both_orders
def test_missing_message_list_is_filled_with_none(order):
    batch = collate_numpy([{"prompt": create_chat(1, 0)}, {}][::order], missing="fill")
    assert batch["prompt"] == [create_chat(1, 0), None][::order]


def test_cat_pads_a_list_column_only_if_pad_names_its_key(lib):
    trees = [
        {"x": lib.arange(2, 1), "response": [[1, 2], [3]]},
        {"x": lib.arange(1, 2), "response": [[np.int64(4)]]},
    ]
    for pad in (0, {"x": 0}):
        joined, mask = lw.cat(trees, pad=pad, return_mask=True)
        assert joined["response"] == [[1, 2], [3], [4]]
        assert (joined["x"].shape, mask["response"].shape) == ((3, 2), (3,))
    assert lw.cat(trees, pad={"x": 0, "response": 9})["response"] == [[1, 2], [3, 9], [4, 9]]
    with raises_at(lw.LeafError, ("response",), "expected a list"):
        lw.cat([{"response": [[1], None]}], pad={"response": 0})


@both_orders
def test_empty_array_does_not_set_dtype(lib, order):
    labels, empty = lib.array([2**24 + 1], "int32"), lib.array([], "float32")
    padded = lib.array([[2**24 + 1], [-1]][::order], "int32")
    arrays = [labels, empty][::order]
    assert_same(lw.stack(arrays, pad=-1), padded)
    assert_same(lw.collate(arrays, pad=-1, library=lib.name), padded)
    assert_same(lw.stack([empty, [], labels], pad=-1)[2], labels)
    for options in ({}, {"pad": 0}, {"missing": "fill"}):
        assert_same(lw.cat(arrays, **options), labels)
        assert_same(lw.cat([empty, labels, empty], **options), labels)
    assert_same(lw.cat([empty, empty]), empty)


@both_orders
def test_empty_array_can_be_joined_with_text_array(order):
    assert_same(lw.cat([np.array([]), np.array(["ab"])][::order]), np.array(["ab"]))


@both_orders
def test_number_takes_common_dtype_of_arrays(lib, order):
    arrays = [lib.array(1, "float16"), lib.array(2, "float32")][::order]
    assert lw.stack([*arrays, 0.1]).tolist()[2] == pytest.approx(0.1, rel=1e-6)


@pytest.mark.parametrize("option", ["keep", "static"])
def test_selected_key_may_be_missing_from_every_sample(option):
    options = {option: "image", "missing": "fill"}
    assert_same(collate_numpy([{"y": 0}, {"y": 1}], **options), {"y": np.arange(2)})
    out = {"y": np.zeros(2, int)}
    assert_same(lw.stack([{"y": 0}, {"y": 1}], out=out, **options), {"y": np.arange(2)})
    batch = collate_numpy([{"y": 0}, {"y": 1, "image": None}], **options)
    assert batch["image"] == ([None, None] if option == "keep" else None)
    with raises_at(KeyError, ("image",)):
        collate_numpy([{"y": 0}], **{option: "image"})


@both_orders
@pytest.mark.parametrize("options", [{}, {"missing": "fill"}])
@pytest.mark.parametrize("null", [None, [None, None], (None, None), lw.Rows([None, None])])
@pytest.mark.parametrize("column", [list, tuple, lw.Rows, partial(np.array, dtype=object)])
def test_cat_joins_null_column(column, null, options, order):
    trees = [
        {"x": np.arange(2), "error": null},
        {"x": np.arange(3), "error": column("a b c".split())},
    ]
    expected = [[None, None], ["a", "b", "c"]][::order]
    assert list(lw.cat(trees[::order], **options)["error"]) == expected[0] + expected[1]


@both_orders
def test_cat_joins_collated_nullable_values(order):
    groups = [[None, None], ["late", None]][::order]
    batches = [collate_numpy([{"y": 0, "e": e} for e in group], missing="fill") for group in groups]
    assert lw.cat(batches)["e"] == groups[0] + groups[1]
    trees = [{"y": np.ones((1, 1)), "e": None}, {"y": np.ones((1, 1)), "e": [[5]]}]
    assert lw.cat(trees[::order], 1)["e"] == [[None, 5][::order]]


@both_orders
def test_cat_fills_with_none_when_items_differ_in_structure(order):
    def get_fill_item(column):
        return lw.cat([{"x": np.ones(1)}, {"x": np.ones(2), "c": column}], missing="fill")["c"][0]

    assert get_fill_item([[1, 2], [3, 4]]) == [0, 0]
    assert get_fill_item([[1, 2], [3]][::order]) is None
    assert get_fill_item([1, "a"][::order]) is None


@given(st.lists(st.integers(0, 3), min_size=1, max_size=3).filter(any))
def test_lists_of_tuples_are_padded(lengths):
    offsets = [[(start, start + 1) for start in range(length)] for length in lengths]
    expected = np.array([row + [(-1, -1)] * (max(lengths) - len(row)) for row in offsets])
    samples = [{"offset_mapping": row} for row in offsets]
    assert_same(collate_numpy(samples, pad=-1), {"offset_mapping": expected})
    batches = [{"offset_mapping": [row]} for row in offsets]
    if all(lengths):
        assert lw.cat(batches, pad={"offset_mapping": -1}) == {"offset_mapping": expected.tolist()}


def test_keep_hint_appears_only_for_list_length_mismatch():
    with raises_at(lw.StructureError, ("a",), "keep="):
        lw.stack([{"a": [np.ones(1)]}, {"a": [np.ones(1)] * 2}])
    with raises_at(lw.StructureError, ("a",), "extra key 'c'$"):
        lw.stack([{"a": {"b": 1}}, {"a": {"b": 1, "c": 1}}])


@pytest.mark.parametrize("index", [0, 1, 39])
def test_array_inside_a_long_list_is_rejected_after_the_first_tree(index):
    numbers = [0.5] * 40
    mixed = [*numbers[:index], np.ones(2), *numbers[index + 1 :]]
    for join in (lw.stack, lw.cat):
        with raises_at((lw.LeafError, lw.StructureError), ("c",)):
            join([{"c": numbers}, {"c": mixed}])


def test_join_checks_extra_attributes_of_output_trees_and_columns():
    class Names(list):
        pass

    out = Sample(np.zeros((2, 3)))
    with raises_at(lw.StructureError, (), "label"):
        lw.stack([create_sample(np.ones(3), label=0)] * 2, out=out)
    assert not out.x.any()
    first, second = Names(["a"]), Names(["b"])
    first.language, second.language = "en", "fr"
    with raises_at(lw.StructureError, ("names",), "language"):
        lw.cat([{"names": first}, {"names": second}])


@pytest.mark.parametrize("container", [{"a": 1}, lw.Static(1)])
def test_cat_rejects_container_where_other_tree_has_column(container):
    with raises_at(lw.StructureError, ("c",), "expected a leaf"):
        lw.cat([{"c": [1]}, {"c": container}])
