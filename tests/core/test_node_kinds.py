"""Flattening and rebuilding of each kind of container."""

import dataclasses
import functools
import operator
import os
import pickle
import time
from collections import ChainMap, Counter, OrderedDict, UserDict, defaultdict, deque
from collections.abc import Mapping
from types import MappingProxyType

import numpy as np
import pytest

import leafwise as lw
from strategies import Pair, raises_at


def identity(x):
    return x


class CustomInit:
    """A mixin whose constructor is keyword-only, to detect constructor calls by leafwise."""

    def __init__(self, *, label, items):
        if not isinstance(self, tuple):
            super().__init__(items)
        self.label = label


class CustomDict(CustomInit, dict): ...


class CustomOrderedDict(CustomInit, OrderedDict): ...


class CustomUserDict(CustomInit, UserDict): ...


class CustomList(CustomInit, list): ...


class CustomDeque(CustomInit, deque): ...


class CustomTuple(CustomInit, tuple):
    def __new__(cls, *, label, items):
        return super().__new__(cls, items)


class ReadOnlyMapping(Mapping):
    __slots__ = ("_store", "label")

    def __init__(self, *, label, items):
        self._store, self.label = dict(items), label

    def __getitem__(self, key):
        return self._store[key]

    def __iter__(self):
        return iter(self._store)

    def __len__(self):
        return len(self._store)


@pytest.mark.parametrize("cls", [CustomDict, CustomOrderedDict, CustomUserDict, ReadOnlyMapping])
def test_mappings_keep_their_type_order_and_attributes(cls):
    tree = cls(label="x", items={"b": 1, "a": 2})
    result = lw.map(operator.add, tree, cls(label="y", items={"a": 20, "b": 10}))
    assert (type(result), result.label, list(result.items())) == (cls, "x", [("b", 11), ("a", 22)])
    assert dict(tree) == {"b": 1, "a": 2}


@pytest.mark.parametrize("cls", [CustomList, CustomDeque, CustomTuple])
def test_sequences_keep_their_type_and_attributes(cls):
    result = lw.map(operator.neg, cls(label="x", items=[1, 2]))
    assert (type(result), result.label, list(result)) == (cls, "x", [-1, -2])


def test_standard_containers_keep_factory_maxlen_and_metadata():
    state = OrderedDict(b=1, a=2)
    state.move_to_end("b")
    state._metadata = {"version": 1}
    tree = [state, defaultdict(list, a=1), deque([1], 3), MappingProxyType({"a": 1}), Counter("aa")]
    result = lw.map(operator.neg, [*tree, ChainMap({"a": 1}, {"b": 2})])
    assert [type(item) for item in result] == [*map(type, tree), ChainMap]
    assert (list(result[0].items()), result[0]._metadata) == (
        [("a", -2), ("b", -1)],
        {"version": 1},
    )
    assert (result[1].default_factory, result[2].maxlen) == (list, 3)
    assert [dict(item) for item in result[3:]] == [{"a": -1}, {"a": -2}, {"a": -1, "b": -2}]


def test_attribute_aliases_refer_to_new_items():
    class SelfAsDict(dict):
        def __init__(self, **items):
            super().__init__(items)
            self.__dict__ = self

    class ItemsAsAttributes(dict):
        def __init__(self, **items):
            super().__init__(items)
            self.__dict__.update(items)

    for cls in (SelfAsDict, ItemsAsAttributes):
        result = lw.map(operator.neg, cls(a=1000))
        assert (result.a, result["a"]) == (-1000, -1000)


def test_structseqs_keep_their_hidden_fields():
    epoch = time.gmtime(0)
    assert lw.map(identity, epoch).tm_zone == epoch.tm_zone
    assert lw.leaves_with_path(epoch)[0] == (("tm_year",), 1970)


def test_map_rejects_mapping_without_backing_dict(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.ones(1))
    with np.load(tmp_path / "a.npz") as archive:
        assert len(lw.leaves(archive)) == 1
        with raises_at(lw.StructureError, ("file",), "cannot rebuild a NpzFile"):
            lw.map(identity, {"a": [1], "file": archive})
    with pytest.raises(lw.StructureError):
        lw.map(identity, os.environ)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("slots", [False, True])
def test_dataclasses_are_rebuilt_without_init(frozen, slots):
    @dataclasses.dataclass(frozen=frozen, slots=slots)
    class Record:
        z: int
        doubled: int
        non_init: int = dataclasses.field(init=False, default=7)
        unset: int = dataclasses.field(init=False, compare=False)
        name: str = dataclasses.field(default="n", metadata={"static": True})

        def __post_init__(self):
            object.__setattr__(self, "doubled", 2 * self.doubled)

    record = Record(1, 2)
    assert lw.leaves_with_path(record) == [(("z",), 1), (("doubled",), 4), (("non_init",), 7)]
    assert lw.map(identity, record) == record
    assert lw.map(operator.add, record, record).doubled == 8
    assert lw.structure(record) != lw.structure(Record(1, 2, name="other"))
    with raises_at(lw.StructureError, ("name",), "expected 'n', got 'other'"):
        lw.map(max, record, Record(1, 2, name="other"))


def test_dataclasses_keep_attributes_and_drop_cached_properties():
    @dataclasses.dataclass
    class Record:
        x: int

        @functools.cached_property
        def square(self):
            return self.x**2

    record = Record(2)
    record.note = "kept"
    assert record.square == 4
    result = lw.map(lambda x: x + 1, record)
    assert (result.note, result.square) == ("kept", 9)
    assert lw.leaves(Record) == [Record]


def test_register_makes_class_a_node_and_rejects_conflicts():
    class Box:
        def __init__(self, item, tag):
            self.item, self.tag = item, tag

    box = Box(1, "a")
    assert lw.leaves(box) == [box]
    lw.register(Box, lambda box: (iter([box.item]), box.tag), lambda tag, items: Box(*items, tag))
    assert vars(lw.map(operator.add, box, box)) == {"item": 2, "tag": "a"}
    with raises_at(lw.StructureError, (0,), "expected 'a', got 'b'"):
        lw.map(max, [box], [Box(1, "b")])
    with pytest.raises(ValueError, match="already registered"):
        lw.register_leaf(Box)
    with pytest.raises(ValueError, match="cannot register the built-in container type"):
        lw.register_leaf(dict)
    with pytest.raises(TypeError, match="expected a class"):
        lw.register_leaf(box)


@pytest.mark.parametrize(
    "result",
    [None, [1, 2, 3], (None, None), (3, None), (np.ones(2), None), ({"a": 1}, None), ("ab", None)],
    ids=repr,
)
def test_invalid_flatten_result_raises_structure_error(result):
    class Box:
        def __init__(self, result):
            self.result = result

    lw.register(Box, lambda box: box.result, print)
    valid, invalid = {"k": [Box((iter([1]), None))]}, {"k": [Box(result)]}
    for call in (lw.leaves, lambda tree: lw.map(max, valid, tree)):
        with raises_at(lw.StructureError, ("k", 0), "flatten function of Box must return"):
            call(invalid)


def test_exception_from_flatten_function_keeps_its_class():
    class Box: ...

    lw.register(Box, lambda box: int("one"), print)
    with pytest.raises(ValueError, match="invalid literal") as caught:
        lw.leaves({"k": Box()})
    assert type(caught.value) is ValueError
    assert caught.value.__notes__ == ["leafwise: raised at k"]


def test_mapping_proxy_structure_round_trips_through_pickle():
    structure = lw.structure(MappingProxyType({"a": 1}))
    assert pickle.loads(pickle.dumps(structure)) == structure


def test_structure_repr_shows_containers_and_leaves():
    tree = {"b": (1,), "a": Pair(1, [None]), "c": OrderedDict(x=1)}
    assert repr(lw.structure(tree)) == (
        "Structure({'a': Pair(second=*, first=[None]), 'b': (*,), 'c': OrderedDict({'x': *})})"
    )
