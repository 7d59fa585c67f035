"""`Buffer` with extra attributes, static fields, lazy mappings, and large inputs."""

import collections
import dataclasses
import pickle
import tracemalloc
import types
from functools import partial

import numpy as np
import pytest

import leafwise as lw
from libraries import assert_same


@dataclasses.dataclass
class Sample:
    x: object
    names: list = dataclasses.field(default_factory=list, metadata={"static": True})


class DictSubclass(dict):
    pass


class ListSubclass(list):
    pass


CONTAINER_FACTORIES = [Sample, lambda x: DictSubclass(x=x), lambda x: ListSubclass([x])]
UNENCODABLE_MESSAGE = r"cannot save .* in the attribute 'label'.*wrap the value in lw.Static"


def create_labeled_row(create_container, x, label):
    container = create_container(x)
    container.label = label
    return {"inner": container}


@pytest.mark.parametrize("create_container", CONTAINER_FACTORIES)
def test_rows_with_different_extra_attributes_are_rejected(create_container, lib):
    buffer = lw.Buffer()
    buffer.append(create_labeled_row(create_container, lib.arange(2), 0))
    buffer.extend(create_labeled_row(create_container, lib.arange(3, 2), 0))
    for write, tree in [
        (buffer.append, create_labeled_row(create_container, lib.arange(2), 1)),
        (buffer.append, {"inner": create_container(lib.arange(2))}),
        (buffer.extend, create_labeled_row(create_container, lib.arange(3, 2), 1)),
        (
            lambda row: buffer.__setitem__(0, row),
            create_labeled_row(create_container, lib.arange(2), 1),
        ),
    ]:
        with pytest.raises(lw.StructureError, match=r"at inner.*label"):
            write(tree)
    assert (len(buffer), buffer[:]["inner"].label) == (4, 0)


@pytest.mark.parametrize("create_container", CONTAINER_FACTORIES)
def test_mutable_attribute_is_copied_on_write_and_read(create_container):
    buffer, row = lw.Buffer(), create_labeled_row(create_container, np.ones(2), {"tags": ["a"]})
    buffer.append(row)
    row["inner"].label["tags"].append("b")
    buffer[0]["inner"].label["tags"].append("c")
    assert buffer[0]["inner"].label == {"tags": ["a"]}
    with pytest.raises(lw.StructureError, match="label"):
        buffer.append(row)


def test_an_attribute_that_is_a_mutable_object_is_copied():
    buffer, row = lw.Buffer(), create_labeled_row(Sample, np.ones(2), types.SimpleNamespace(step=0))
    buffer.append(row)
    buffer.append(row)
    row["inner"].label.step = 1
    with pytest.raises(lw.StructureError, match="label"):
        buffer.append(row)
    assert buffer[0]["inner"].label.step == 0


def test_mutable_static_field_is_copied_on_write_and_read():
    buffer, row = lw.Buffer(), Sample(np.ones(2), ["a"])
    buffer.append(row)
    row.names.append("b")
    buffer[0].names.append("c")
    assert buffer[0].names == ["a"]
    with pytest.raises(lw.StructureError, match="names"):
        buffer.append(row)


@pytest.mark.parametrize("is_in_file", [False, True])
@pytest.mark.parametrize("is_npz_first", [False, True])
@pytest.mark.parametrize("wrap", [lambda batch: batch, lambda batch: {"episode": batch}])
def test_an_npz_file_is_stored_as_a_dict(wrap, is_npz_first, is_in_file, tmp_path):
    batch = {"obs": np.arange(6.0).reshape(3, 2), "done": np.arange(3) == 2}
    np.savez(tmp_path / "batch.npz", **batch)
    np.savez(tmp_path / "row.npz", obs=batch["obs"][0], done=batch["done"][0])
    np.savez(tmp_path / "wrong.npz", obs=batch["obs"])
    buffer = lw.Buffer(path=tmp_path / "rows" if is_in_file else None)
    with np.load(tmp_path / "batch.npz") as npz, np.load(tmp_path / "row.npz") as row:
        for source in (npz, batch) if is_npz_first else (batch, npz):
            buffer.extend(wrap(source))
        buffer.append(wrap(row))
    with np.load(tmp_path / "wrong.npz") as npz, pytest.raises(ValueError, match="missing key"):
        buffer.extend(wrap(npz))
    expected = {key: array[None, [0, 1, 2, 0, 1, 2, 0]] for key, array in batch.items()}
    assert_same(buffer.sample(1, window=7), wrap(expected))


def test_key_comparisons_are_linear_in_the_leaf_count():
    class CountingKey(str):
        def __eq__(self, other):
            counter["comparisons"] += 1
            return str.__eq__(self, other)

        __hash__ = str.__hash__

    counter, leaf_count = collections.Counter(), 1000
    buffer = lw.Buffer()
    buffer.append({CountingKey(index): 0.5 for index in range(leaf_count)})
    assert len(lw.Buffer.from_state_dict(buffer.state_dict())[0]) == leaf_count
    assert counter["comparisons"] < 20 * leaf_count


ROW_ITEMS = [-1, slice(-2, None), [0, -1], np.array([[1], [-2]]), [], np.uint8(1)]


@pytest.mark.parametrize("envs", [None, 2])
def test_an_index_allocates_only_for_the_rows_that_it_selects(envs):
    values = (np.arange(500_000 * (envs or 1)) % 251).astype("uint8")
    values = values.reshape(-1, envs) if envs else values
    buffer = lw.Buffer(envs=envs)
    buffer.extend(values)
    suffixes = [(), (...,), (None,), (True,)]
    if envs:
        suffixes += [(1, ...), (slice(None),), (None, -1), ([1],), ([True, False],)]
    keys = [
        (*prefix, item, *suffix)
        for prefix in [(), (None,), (True,)]
        for item in ROW_ITEMS
        for suffix in suffixes
    ]
    for key in keys:  # This pass also triggers any lazy import, which must not be measured.
        assert_same(buffer[key], values[key])
    tracemalloc.start()
    try:
        for key in keys:
            buffer[key]
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < len(values)
    for key in [(len(values), ...), (None, [0, -len(values) - 1])]:
        with pytest.raises(IndexError, match="out of range"):
            buffer[key]


@pytest.mark.parametrize("create_container", CONTAINER_FACTORIES)
def test_saved_rows_reject_a_different_attribute_value(create_container, tmp_path):
    def create_buffer(label, path=None):
        buffer = lw.Buffer(path=path)
        buffer.append(create_labeled_row(create_container, np.ones(2), label))
        return buffer

    row, other_row = (
        create_labeled_row(create_container, np.ones(2), 500),
        create_labeled_row(create_container, np.ones(2), 0),
    )
    create_buffer(500, tmp_path / "rows").close()
    lw.save(create_buffer(500), tmp_path / "first")
    lw.save(lw.load(tmp_path / "first"), tmp_path / "second")
    loaded = [lw.load(tmp_path / "second", like=like) for like in (None, lw.Buffer())]
    loaded.append(lw.Buffer.open(tmp_path / "rows", "r+"))
    for call in [
        lambda: lw.load(tmp_path / "second", like=create_buffer(0)),
        lambda: lw.Buffer.open(tmp_path / "rows", like=other_row),
        *[partial(buffer.append, other_row) for buffer in loaded],
    ]:
        with pytest.raises(
            lw.StructureError, match=r"at inner.label: attribute mismatch: expected 500"
        ):
            call()
    for buffer in [*loaded, lw.load(tmp_path / "second", like=create_buffer(500))]:
        buffer.append(row)
        assert (len(buffer), buffer[0]["inner"].label) == (2, 500)


@pytest.mark.parametrize("create_container", CONTAINER_FACTORIES)
def test_buffer_file_rejects_an_attribute_that_it_cannot_encode(create_container, tmp_path):
    path = tmp_path / "rows"
    with lw.Buffer(path=path) as buffer:
        initial_data = path.read_bytes()
        for write in (buffer.append, buffer.extend):
            with pytest.raises(lw.LeafError, match=UNENCODABLE_MESSAGE) as raised:
                write(create_labeled_row(create_container, np.ones(2), {1, 2}))
            assert raised.value.path == ("inner",)
        assert path.read_bytes() == initial_data
        buffer.append(create_labeled_row(create_container, np.ones(2), lw.Static({1, 2})))
    assert len(lw.Buffer.open(path)) == 1


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("create_container", CONTAINER_FACTORIES)
def test_save_rejects_a_row_attribute_that_it_cannot_encode(create_container, wait, tmp_path):
    buffer, row = lw.Buffer(), create_labeled_row(create_container, np.ones(2), {1, 2})
    buffer.append(row)
    for tree, expected_path in [
        (row, ("inner",)),
        ({"replay": buffer}, ("replay", "rows", "inner")),
    ]:
        with pytest.raises(lw.LeafError, match=UNENCODABLE_MESSAGE) as raised:
            lw.save(tree, tmp_path / "checkpoint", wait=wait)
        assert raised.value.path == expected_path
    assert list(tmp_path.iterdir()) == []


def test_unencodable_attribute_can_be_pickled_and_saved_as_static(tmp_path):
    buffer, static_buffer = lw.Buffer(), lw.Buffer()
    buffer.append(create_labeled_row(Sample, np.ones(2), {1, 2}))
    for copied in (
        pickle.loads(pickle.dumps(buffer)),
        lw.Buffer.from_state_dict(buffer.state_dict()),
    ):
        assert copied[0]["inner"].label == {1, 2}
    static_buffer.append(create_labeled_row(Sample, np.ones(2), lw.Static({1, 2})))
    lw.save(static_buffer, tmp_path / "checkpoint")
    loaded = lw.load(tmp_path / "checkpoint", like=static_buffer)
    assert loaded[0]["inner"].label == lw.Static({1, 2})
