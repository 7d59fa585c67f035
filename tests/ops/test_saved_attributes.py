"""Tests that serialization preserves the extra attributes of a container.

They cover `save` with `load`, and `to_flat` with `from_flat`.
"""

import collections
import dataclasses
import enum
import json

import numpy as np
import pytest

import leafwise as lw
from leafwise.io.tree_decoder import TreeDecoder
from strategies import raises_at

Phase = enum.Enum("Phase", "WARMUP DECAY")
Size = collections.namedtuple("Size", "height width")


@dataclasses.dataclass
class State:
    w: np.ndarray


class Entries(dict):
    pass


class Items(list):
    pass


class Pair(tuple):
    pass


class Slotted(dict):
    __slots__ = ("step",)


FACTORIES = {
    "dataclass": State,
    "dict subclass": lambda w: Entries(w=w),
    "OrderedDict": lambda w: collections.OrderedDict(w=w),
    "UserDict": lambda w: collections.UserDict(w=w),
    "list subclass": lambda w: Items([w]),
    "tuple subclass": lambda w: Pair([w]),
    "slots": lambda w: Slotted(w=w),
}
for_each_factory = pytest.mark.parametrize("make", FACTORIES.values(), ids=FACTORIES)


def make_tree(make, weight, **attributes):
    container = make(np.full(2, weight))
    for name, value in attributes.items():
        setattr(container, name, value)
    return {"runs": [container]}


@pytest.fixture
def file_path(tmp_path):
    return tmp_path / "state.safetensors"


@pytest.fixture(params=["file", "flat dict", "file of a flat dict"])
def round_trip(request, file_path):
    def save_and_restore_tree(tree, like, **options):
        if request.param == "flat dict":
            return lw.from_flat(lw.to_flat(tree), like, **options)
        lw.save(tree if request.param == "file" else lw.to_flat(tree), file_path)
        return lw.load(file_path, like=like, **options)

    return save_and_restore_tree


@for_each_factory
def test_attribute_is_restored(round_trip, make):
    like = make_tree(make, 0, step=0)
    loaded = round_trip(make_tree(make, 1, step=500), like)["runs"][0]
    assert (type(loaded), loaded.step) == (type(like["runs"][0]), 500)
    assert lw.leaves(loaded)[0].tolist() == [1, 1]
    assert like["runs"][0].step == 0


@for_each_factory
def test_load_restores_an_attribute_missing_from_the_template(file_path, make):
    lw.save(make_tree(make, 1, step=500), file_path)
    assert lw.load(file_path, like=make_tree(make, 0))["runs"][0].step == 500
    with raises_at(lw.StructureError, ("runs.0.step",), "missing from `like`"):
        lw.from_flat(lw.to_flat(make_tree(make, 1, step=500)), make_tree(make, 0))


@pytest.mark.parametrize(
    ("saved", "initial"),
    [
        ([0.5, np.float32(0.25)], []),
        ({"loss": (1, None)}, None),
        (None, 3),
        (np.float64(0.5), 0),
        (True, 1),
        (Phase.DECAY, Phase.WARMUP),
        ([Phase.DECAY], [Phase.DECAY]),
        (Size(2, 3), Size(2, 3)),
    ],
)
def test_attributes_of_common_types_round_trip(file_path, saved, initial):
    tree, like = make_tree(State, 1, _value=saved), make_tree(State, 0, _value=initial)
    lw.save(tree, file_path)
    for loaded in (lw.load(file_path, like=like), lw.from_flat(lw.to_flat(tree), like)):
        assert loaded["runs"][0]._value == saved
        assert isinstance(saved, type(loaded["runs"][0]._value))


def test_rename_applies_to_attributes(round_trip):
    like = {"old": make_tree(State, 0, step=0)["runs"]}
    loaded = round_trip(make_tree(State, 1, step=500), like, rename={"runs": "old"})
    assert loaded["old"][0].step == 500


def test_dataclass_attributes_load_as_dict_items_without_a_template(file_path):
    lw.save(make_tree(State, 1, step=500, phase=Phase.DECAY), file_path)
    assert list(lw.load(file_path)["runs"][0]) == ["w", "step"]
    assert lw.load(file_path, select=[("runs", 0, "step")]) == {"runs": [{"step": 500}]}
    like = {"runs": [{"w": np.zeros(2), "step": 0}]}
    assert lw.load(file_path, like=like)["runs"][0]["step"] == 500
    with raises_at(lw.StructureError, ("runs", 0, "step"), "missing from `like`"):
        lw.load(file_path, like={"runs": [{"w": np.zeros(2)}]})


def test_code_and_dtype_attributes_come_from_the_template(round_trip):
    tree = make_tree(State, 1, function=np.tanh, dtype=np.dtype("f8"), module=np)
    like = make_tree(State, 0, function=np.exp, dtype=np.dtype("f2"), module=json)
    loaded = round_trip(tree, like)["runs"][0]
    assert (loaded.function, loaded.dtype, loaded.module) == (np.exp, np.dtype("f2"), json)


@pytest.mark.parametrize("value", [{1, 2}, np.random.default_rng(0), State(1)])
def test_attribute_that_cannot_be_saved_is_an_error(file_path, value):
    with raises_at(lw.LeafError, ("runs", 0), r"attribute 'extra'.*lw\.Static"):
        lw.save(make_tree(State, 1, extra=value), file_path)
    assert not file_path.exists()
    tree = make_tree(State, 1, extra=lw.Static(value))
    lw.save(tree, file_path)
    assert lw.load(file_path, like=tree)["runs"][0].extra.value is value


@pytest.mark.parametrize(
    ("saved", "initial", "message"),
    [(lw.Static(2), lw.Static(4), "Static mismatch"), (Phase.DECAY, None, "needs its class")],
)
def test_attribute_that_cannot_be_restored_is_an_error(file_path, saved, initial, message):
    lw.save(make_tree(State, 1, mode=saved), file_path)
    with raises_at(lw.StructureError, ("runs", 0, "mode"), message):
        lw.load(file_path, like=make_tree(State, 0, mode=initial))


@pytest.mark.parametrize("make", [State, FACTORIES["dict subclass"]])
def test_array_in_an_attribute_raises(round_trip, make):
    with_mask, without_mask = make_tree(make, 1, mask=np.ones(2)), make_tree(make, 1)
    for tree, like in ((with_mask, without_mask), (without_mask, with_mask)):
        with raises_at(lw.LeafError, ("runs", 0), "attribute 'mask'"):
            round_trip(tree, like)


def test_flat_entry_for_an_attribute_may_be_a_0d_array():
    like, flat = make_tree(State, 0, step=0), {"runs.0.w": np.ones(2)}
    step = lw.from_flat(flat | {"runs.0.step": np.array(500)}, like)["runs"][0].step
    assert (type(step), step) == (int, 500)
    with raises_at(lw.StructureError, ("runs", 0, "step"), "shape"):
        lw.from_flat(flat | {"runs.0.step": np.ones(2)}, like)


def test_nested_attribute_records_raise_file_error():
    with pytest.raises(lw.FileError):
        TreeDecoder([["attributes", {"a": 1}, {}, []]] * 100_000).decode_tree()
