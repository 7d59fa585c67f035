"""Saving a `Buffer` in a checkpoint, and loading it with and without `like`."""

import collections
import copy
import dataclasses
import pickle

import numpy as np
import pytest

import leafwise as lw
from libraries import Library, assert_same


@dataclasses.dataclass
class Step:
    obs: object
    reward: object
    note: object


def create_filled_buffer(lib, row_count, capacity=4, width=2, cls=Step):
    buffer = lw.Buffer(capacity)
    for index in range(row_count):
        buffer.append(cls(obs=lib.array([index] * width), reward=index / 3, note=f"step {index}"))
    return buffer


@pytest.mark.parametrize("wait", [True, False])
def test_loaded_buffer_has_the_saved_rows_and_accepts_appends(lib, tmp_path, wait):
    buffer = create_filled_buffer(lib, 6, cls=dict)
    lw.save({"replay": buffer, "empty": lw.Buffer(envs=3), "step": 7}, tmp_path / "a", wait=wait)
    loaded = lw.load(tmp_path / "a")
    for candidate in (buffer, loaded["replay"]):
        candidate.append({"obs": lib.array([9, 9]), "reward": 0.1, "note": "last"})
    assert_same(loaded["replay"][:], buffer[:])
    assert (len(loaded["empty"]), loaded["empty"].envs, loaded["step"]) == (0, 3, 7)


def test_template_sets_the_classes_and_the_library(lib, other_lib, tmp_path):
    lw.save([create_filled_buffer(lib, 6)], tmp_path / "a")
    like = create_filled_buffer(other_lib, 1)
    (loaded,) = lw.load(tmp_path / "a", like=[like])
    assert type(loaded[:]) is Step
    assert_same(vars(loaded[:]), vars(create_filled_buffer(other_lib, 6)[:]))
    assert len(like) == 1


def test_saved_buffer_or_template_can_be_empty(lib, tmp_path):
    lw.save(create_filled_buffer(lib, 3, cls=dict), tmp_path / "full")
    lw.save(lw.Buffer(4), tmp_path / "empty")
    assert_same(
        lw.load(tmp_path / "full", like=lw.Buffer(4))[:], create_filled_buffer(lib, 3, cls=dict)[:]
    )
    assert len(lw.load(tmp_path / "empty", like=create_filled_buffer(lib, 3))) == 0


def test_mismatched_template_is_rejected(lib, tmp_path):
    lw.save({"replay": create_filled_buffer(lib, 2), "step": 1}, tmp_path / "a")
    for like, message in (
        (
            {"replay": create_filled_buffer(lib, 1, 5), "step": 0},
            "capacity mismatch: 4 in the file, 5 in `like`",
        ),
        ({"replay": create_filled_buffer(lib, 1, 4, 3), "step": 0}, "expected shape"),
        ({"replay": np.ones(2), "step": 0}, "a Buffer in the file, an array in `like`"),
        ({"replay": 0, "step": lw.Buffer()}, "type mismatch: 1 in the file"),
    ):
        with pytest.raises((lw.StructureError, lw.LeafError), match=message):
            lw.load(tmp_path / "a", like=like)


def test_sample_accepts_the_generator_of_each_library(lib):
    create_rng = {
        "numpy": lambda: 3,
        "torch": lambda: lib.xp.Generator().manual_seed(3),
        "jax": lambda: __import__("jax").random.key(3),
        "mlx": lambda: lib.xp.random.key(3),
    }[lib.name]
    buffer = lw.Buffer()
    buffer.extend(np.arange(1000))
    first, second = buffer.sample(50, create_rng()), buffer.sample(50, create_rng())
    assert np.array_equal(first, second)
    assert len(set(first.tolist())) > 40


def test_unix_time_in_milliseconds_round_trips(lib):
    buffer = lw.Buffer()
    buffer.append({"obs": lib.array([1.0]), "ms": 1_700_000_000_000})
    assert buffer[:]["ms"].tolist() == [1_700_000_000_000]


@pytest.mark.parametrize("zipped", [(1.0, 2.0, 3.0), ({"a": 1}, {"a": 2}, {"a": 3})])
def test_tuple_from_zip_is_rejected_instead_of_broadcast(zipped):
    batch = {"obs": np.arange(3), "zipped": zipped}
    for add in (lw.Buffer(envs=3).append, lw.Buffer().extend):
        with pytest.raises(lw.LeafError, match=r"at zipped: .* if each item is a row"):
            add(batch)


@pytest.mark.parametrize("template_row_count", [1, 3])
def test_columns_of_rows_load_into_a_template(tmp_path, template_row_count):
    def create_batch(row_count):
        ids = lw.Rows([np.arange(index) for index in range(row_count)])
        return {"r": np.arange(row_count), "ids": ids, "text": lw.Rows(["a"] * row_count)}

    buffer, like = lw.Buffer(9), lw.Buffer(9)
    buffer.extend(create_batch(2))
    like.extend(create_batch(template_row_count))
    lw.save({"replay": buffer}, tmp_path / "f")
    assert_same(lw.load(tmp_path / "f", like={"replay": like})["replay"][:], create_batch(2))


Pair = collections.namedtuple("Pair", ["second", "first"])


@dataclasses.dataclass
class Transition:
    step: Step
    pair: Pair
    info: object
    size: tuple = dataclasses.field(default=(224, 224), metadata={"static": True})
    tag: str = dataclasses.field(default="a", metadata={"static": True})


def create_transition(lib, index, is_in_file=False, **static_fields):
    step = Step(lib.array([index, 1]), index / 2, None if is_in_file else f"step {index}")
    info = {"lives": index} if is_in_file else lw.Rows([index] * index)
    return Transition(step, Pair(lib.array(index / 4), -index), info, **static_fields)


@pytest.mark.parametrize("write", ["append", "extend", "setitem"])
@pytest.mark.parametrize("source", ["empty like", "no like", "pickled"])
def test_buffer_loaded_as_dicts_uses_classes_of_next_write(source, write, tmp_path):
    lib, original = Library("numpy"), lw.Buffer(4)
    for index in range(6):
        original.append(create_transition(lib, index))
    lw.save(original, tmp_path / "a")
    loaded = lw.load(tmp_path / "a", like=lw.Buffer(4) if source == "empty like" else None)
    loaded = pickle.loads(pickle.dumps(loaded)) if source == "pickled" else loaded
    assert (type(loaded[:]), loaded[:]["size"], loaded[:]["tag"]) == (dict, (224, 224), "a")
    batch = original[:2]
    for buffer in (original, loaded):
        if write == "append":
            buffer.append(create_transition(lib, 9))
        elif write == "extend":
            buffer.extend(batch)
        else:
            buffer[1:3] = batch
    assert lw.structure(loaded[:]) == lw.structure(original[:])
    assert_same(lw.to_flat(loaded[:]), lw.to_flat(original[:]))


def test_file_opened_without_template_uses_classes_of_next_write(lib, tmp_path):
    rows = [create_transition(lib, index, is_in_file=True) for index in range(40)]
    with lw.Buffer(path=tmp_path / "rows") as buffer:
        buffer.append(rows[0])
    with lw.Buffer.open(tmp_path / "rows", "r+") as buffer:
        buffer.append(buffer[0])
        for row in rows[1:]:
            buffer.append(row)
        assert lw.equal(buffer[1:], lw.stack(rows))
    assert lw.equal(lw.Buffer.open(tmp_path / "rows", like=rows[0])[1:], lw.stack(rows))


def test_row_that_mismatches_loaded_rows_leaves_buffer_unchanged(tmp_path):
    lib, buffer = Library("numpy"), lw.Buffer()
    row = create_transition(lib, 1)
    buffer.append(row)
    lw.save(buffer, tmp_path / "a")
    loaded = lw.load(tmp_path / "a")
    for invalid_row, message in [
        (create_transition(lib, 1, tag="b"), "at tag: static field mismatch"),
        (create_transition(lib, 1, size=(8, 8)), "at size: static field mismatch"),
        (row.step, "the saved rows have the keys"),
        (dataclasses.replace(row, pair=(0.5, 1)), "at pair: expected a dict"),
        (dataclasses.replace(row, pair=Pair(np.ones(3), 1)), "at pair.second: expected shape"),
        (collections.namedtuple("Part", ["info"])(0), "is missing the key"),
    ]:
        with pytest.raises((lw.StructureError, lw.LeafError), match=message):
            loaded.append(invalid_row)
        assert (len(loaded), type(loaded[0])) == (1, dict)


def test_a_buffer_of_dicts_and_its_copy_reject_another_class():
    buffer = lw.Buffer()
    buffer.append({"first": 1, "second": 2})
    for candidate in (buffer, copy.copy(buffer)):
        with pytest.raises(lw.StructureError, match="expected a dict"):
            candidate.append(Pair(1, 2))
