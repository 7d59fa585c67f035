"""Tests for extra attributes of containers.

Operations copy these attributes unchanged, so they reject an attribute that contains data.
"""

import dataclasses
import threading
import types
from collections import OrderedDict, UserDict, deque, namedtuple
from typing import Generic, TypeVar

import numpy as np
import pytest

import leafwise as lw
from strategies import raises_at

T = TypeVar("T")


@dataclasses.dataclass
class Batch(Generic[T]):
    ids: np.ndarray


@dataclasses.dataclass(slots=True)
class SlottedFields:
    ids: np.ndarray


class Slotted(SlottedFields):
    __slots__ = ("mask",)


@dataclasses.dataclass
class WithStaticField:
    ids: np.ndarray
    name: str = dataclasses.field(default="train", metadata={"static": True})


class DictSubclass(dict): ...


class ListSubclass(list): ...


class DequeSubclass(deque): ...


class TupleSubclass(tuple): ...


class NamedTupleSubclass(namedtuple("NamedTupleSubclass", "ids")): ...


FACTORIES = {
    "dataclass": Batch,
    "slots": Slotted,
    "static field": WithStaticField,
    "dict subclass": lambda ids: DictSubclass(ids=ids),
    "OrderedDict": lambda ids: OrderedDict(ids=ids),
    "UserDict": lambda ids: UserDict(ids=ids),
    "list subclass": lambda ids: ListSubclass([ids]),
    "deque subclass": lambda ids: DequeSubclass([ids]),
    "tuple subclass": lambda ids: TupleSubclass([ids]),
    "namedtuple subclass": NamedTupleSubclass,
}
parametrize_containers = pytest.mark.parametrize(
    "make_container", FACTORIES.values(), ids=FACTORIES
)


def parametrize_calls(calls):
    return pytest.mark.parametrize("call", calls.values(), ids=calls)


def make_tree(make_container, **attributes):
    batch = make_container(np.arange(2.0))
    for name, value in attributes.items():
        setattr(batch, name, value)
    return {"batch": batch}


def append_trees_to_buffer(trees):
    buffer = lw.Buffer()
    for tree in trees:
        buffer.append(tree)
    return buffer[:]


def extend_buffer_with_trees(trees):
    buffer = lw.Buffer()
    for tree in trees:
        buffer.extend(tree)
    return buffer[:]


def make_deep_tree(value):
    for _ in range(10):
        value = {"inner": [value]}
    return value


@parametrize_containers
@parametrize_calls(
    {
        "getitem": lambda tree, path: lw.getitem(tree, [1, 0]),
        "stack": lambda tree, path: lw.stack([tree, tree]),
        "cat": lambda tree, path: lw.cat([tree, tree]),
        "norm": lambda tree, path: lw.norm(tree),
        "append": lambda tree, path: lw.Buffer().append(tree),
        "save": lw.save,
        "arrays": lambda tree, path: lw.arrays(tree),
        "map_arrays": lambda tree, path: lw.map_arrays(np.negative, tree),
        "map_inplace": lambda tree, path: lw.map_inplace(np.negative, tree),
        "to_flat": lambda tree, path: lw.to_flat(tree),
    }
)
def test_array_in_attribute_raises(tmp_path, make_container, call):
    array = np.ones(3)
    for mask in (array, make_deep_tree(array), Batch(array), types.SimpleNamespace(inner=array)):
        with raises_at(lw.LeafError, ("batch",), "attribute 'mask'"):
            call(make_tree(make_container, mask=mask), tmp_path / "file")


JOIN_CALLS = {
    "stack": lw.stack,
    "collate": lambda trees: lw.collate(trees, library="numpy"),
    "stack with pad and missing": lambda trees: lw.stack(trees, pad=0, missing="fill"),
    "cat": lw.cat,
    "append": append_trees_to_buffer,
    "extend": extend_buffer_with_trees,
    "stack of Packed": lambda trees: lw.stack([lw.pack(tree) for tree in trees]),
    "cat of Packed": lambda trees: lw.cat([lw.pack(tree) for tree in trees]),
}
COMBINING_CALLS = {
    **JOIN_CALLS,
    "stack with out": lambda pair: lw.stack([pair[1]] * 2, out=lw.stack([pair[0]] * 2)),
    "setitem": lambda pair: lw.setitem(pair[0], slice(None), pair[1]),
    "at": lambda pair: lw.at(pair[0])[:].set(pair[1]),
    "where": lambda pair: lw.where(np.array([True, False]), *pair),
    "add": lambda pair: lw.Tree(pair[0]) + lw.Tree(pair[1]),
    "add of Packed": lambda pair: lw.pack(pair[0]) + lw.pack(pair[1]),
    "np.maximum": lambda pair: np.maximum(*map(lw.Tree, pair)),
    "lerp": lambda pair: lw.lerp(*pair, 0.5),
}


@parametrize_containers
@parametrize_calls(COMBINING_CALLS)
def test_attribute_must_be_equal_in_all_trees(make_container, call):
    result = call([make_tree(make_container, mask=7), make_tree(make_container, mask=7)])
    assert result["batch"].mask == 7
    for first in (make_tree(make_container, mask=0), make_tree(make_container)):
        with raises_at(lw.StructureError, ("batch",), r"attribute 'mask' .* got 1"):
            call([first, make_tree(make_container, mask=1)])


@parametrize_containers
@parametrize_calls(JOIN_CALLS)
def test_join_rejects_attribute_that_only_first_tree_has(make_container, call):
    with raises_at(lw.StructureError, ("batch",), "expected 0, got no such attribute"):
        call([make_tree(make_container, mask=0), make_tree(make_container)])


def test_stack_rejects_dict_if_first_mapping_has_attribute():
    with raises_at(lw.StructureError, ("batch",), "attribute 'mask'"):
        lw.stack([make_tree(FACTORIES["UserDict"], mask=0), {"batch": {"ids": np.ones(2)}}])


def test_written_value_may_omit_attribute():
    tree = make_tree(FACTORIES["UserDict"], mask="all")
    lw.setitem(tree, 0, {"batch": {"ids": 5.0}})
    assert (tree["batch"]["ids"].tolist(), tree["batch"].mask) == ([5, 1], "all")


def test_stack_rejects_incomparable_attributes():
    for make_value in (threading.Lock, lambda: types.SimpleNamespace(inner=np.ones(2))):
        with pytest.raises(lw.StructureError, match="attribute 'mask'"):
            lw.stack([make_tree(Batch, mask=make_value()) for _ in range(2)])


def test_merge_and_combine_reject_different_attributes():
    first, second = [make_tree(FACTORIES["UserDict"], mask=mask) for mask in (0, 1)]
    with raises_at(lw.StructureError, ("batch",), "attribute 'mask'"):
        lw.merge(first, second)
    second["batch"]["ids"] = None
    with raises_at(lw.StructureError, ("batch",), "attribute 'mask'"):
        lw.combine(first, second)


READING_CALLS = {
    "map_arrays": lambda first, second: lw.map_arrays(np.add, first, second),
    "lerp_inplace": lambda first, second: lw.lerp_inplace(first, second, 0.5),
    "vdot": lw.vdot,
    "vdot by row": lambda first, second: lw.vdot(first, second, batch_ndim=1),
    "assert_close": lw.assert_close,
}


@parametrize_containers
@parametrize_calls({**READING_CALLS, "map": lambda first, second: lw.map(np.add, first, second)})
def test_read_only_argument_may_have_different_attributes(make_container, call):
    first = make_tree(make_container, mask=0)
    result = call(first, make_tree(make_container, mask=1))
    assert (result if isinstance(result, dict) else first)["batch"].mask == 0


@parametrize_containers
@parametrize_calls(
    {**READING_CALLS, "stack": lambda *pair: lw.stack(pair), "cat": lambda *pair: lw.cat(pair)}
)
def test_array_in_attribute_of_second_tree_raises(make_container, call):
    with pytest.raises((lw.StructureError, AssertionError), match=r"at batch: .*'mask'"):
        call(make_tree(make_container), make_tree(make_container, mask=np.ones(2)))


def test_internal_metadata_attributes_may_differ():
    assert lw.stack([Batch[int](np.ones(2)), Batch(np.ones(2))]).ids.shape == (2, 2)
    state_dict = OrderedDict(w=np.ones(2))
    state_dict._metadata = {"": {"version": 1}}
    assert lw.stack([state_dict, {"w": np.ones(2)}])["w"].shape == (2, 2)


@parametrize_containers
@parametrize_calls(
    {
        "getitem": lambda tree: lw.getitem(tree, [1, 0]),
        "getitem of Packed": lambda tree: lw.pack(tree)[[1, 0]],
        "setitem": lambda tree: lw.setitem(tree, 0, 1.0),
        "chunk": lambda tree: lw.chunk(tree, 2),
        "unstack": lw.unstack,
        "repeat": lambda tree: lw.repeat(tree, 2),
        "minibatches": lambda tree: list(lw.minibatches(tree, 1)),
        "cat": lambda tree: lw.cat([tree, tree]),
        "np.flip": lambda tree: np.flip(lw.Tree(tree), 0),
        "extend": lambda tree: extend_buffer_with_trees([tree]),
    }
)
def test_attribute_with_one_item_per_row_raises(make_container, call):
    for mask in (["a", "b"], [0, 0], (1, 2), deque([1, 2]), {"names": Batch(["a", "b"])}):
        with raises_at(lw.LeafError, ("batch",), r"attribute 'mask' .* one per row"):
            call(make_tree(make_container, mask=mask))


def test_attribute_length_is_compared_with_split_axis():
    batch = Batch(np.zeros((5, 2)))
    batch.names = ["left", "right"]
    assert lw.chunk(batch, 5)[0].names == batch.names
    with pytest.raises(lw.LeafError, match="attribute 'names'"):
        lw.chunk(batch, 2, dim=1)


@parametrize_containers
def test_constant_attributes_pass_through(make_container):
    for mask in (lw.Static(np.ones(2)), lw.Static([1, 2]), np.float32(1), "ab", [1, 2, 3], (7, 7)):
        selected = lw.getitem(make_tree(make_container, mask=mask), [1, 0])
        assert selected["batch"].mask == mask
        assert lw.leaves(selected)[0].tolist() == [1, 0]


def test_column_attributes_are_checked():
    def make_batch(source):
        names = ListSubclass(["a", "b"])
        names.source = source
        return {"ids": np.arange(2), "names": names}

    assert lw.cat([make_batch("web"), make_batch("web")])["names"].source == "web"
    with raises_at(lw.StructureError, ("names",), "attribute 'source'"):
        lw.cat([make_batch("web"), make_batch("books")])
    for source in (np.ones(3), ["web", "books"]):
        with raises_at(lw.LeafError, ("names",), "attribute 'source'"):
            lw.getitem(make_batch(source), [1, 0])


def test_static_container_may_have_any_attribute():
    tree = make_tree(Batch, mask=np.ones(2)) | {"x": np.arange(2)}
    assert lw.getitem(tree, [1], static="batch")["batch"] is tree["batch"]


def test_attribute_may_refer_to_its_container():
    settings = DictSubclass(rate=0.5)
    settings.root = settings
    assert lw.sum(settings) == 0.5
    assert lw.getitem({"x": np.arange(2), "settings": settings}, 1)["x"] == 1
