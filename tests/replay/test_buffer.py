"""`Buffer` writes and reads, compared with a Python list of the same rows."""

import collections
import copy
import dataclasses
import enum
import pickle
import sys
import threading
import tracemalloc
import weakref
import zlib
from pathlib import Path

import numpy as np
import pytest

import leafwise as lw
from libraries import assert_same, reference_map, to_numpy

Step = collections.namedtuple("Step", ["obs", "reward"])
Color = enum.Enum("Color", ["RED", "BLUE"])


@dataclasses.dataclass
class Tagged:
    x: object
    tag: str = dataclasses.field(default="a", metadata={"static": True})


def create_batch(ids):
    """Return one row per id in `ids`. Values depend on the id, so tests can detect corruption."""
    ids = np.asarray(ids, "int64")

    def create_leaf(shape, dtype):
        values = ids[..., None] * 3 + np.arange(np.prod(shape, dtype=int))
        return (values % 251).astype(dtype).reshape(ids.shape + shape)

    return {
        "obs": {"pos": create_leaf((3,), "float32"), "image": create_leaf((13, 10), "float64")},
        "id": ids,
        "pair": (create_leaf((), "float16"), create_leaf((2, 2), "complex64")),
        "done": np.asarray(ids % 7 == 0),
        "nothing": create_leaf((0,), "int8"),
        "gap": None,
    }


def assert_has_ids(batch, ids):
    def summarize_leaf(leaf):
        return leaf.dtype, leaf.shape, zlib.crc32(leaf.tobytes())

    assert reference_map(summarize_leaf, batch) == reference_map(summarize_leaf, create_batch(ids))


def assert_rows_intact(batch):
    assert_has_ids(batch, batch["id"])


def create_random_key(rng, length):
    keys = [slice(None), slice(*rng.integers(-9, 9, 2), rng.choice([1, 2, -1])), [], ...]
    keys.append(rng.random(length) < 0.5)
    if length > 0:
        keys += [int(rng.integers(-length, length)), rng.integers(-length, length, (2, 3))]
    return keys[rng.integers(len(keys))]


@pytest.mark.parametrize("is_in_file", [False, True])
@pytest.mark.parametrize("envs", [None, 1, 3, 64])
@pytest.mark.parametrize("capacity", [None, 1, 5, 700])
def test_random_operations_match_a_list_of_rows(capacity, envs, is_in_file, tmp_path):
    rng, env_shape = np.random.default_rng([capacity or 0, envs or 0]), (envs,) if envs else ()
    path = tmp_path / "rows" if is_in_file else None
    buffer, reference = lw.Buffer(capacity, envs=envs, path=path), []
    buffer.extend(create_batch(np.zeros((0, *env_shape))))
    reader = lw.Buffer.open(path) if is_in_file else buffer
    for _ in range(120):
        action, expected_ids = rng.random(), np.array(reference, "int64").reshape(-1, *env_shape)
        if action < 0.4:
            reference.append(rng.integers(10**6, size=env_shape))
            buffer.append(create_batch(reference[-1]))
        elif action < 0.7:
            ids = rng.integers(
                10**6, size=(rng.choice([0, 1, 4, 13, 13, 1100 // (envs or 1)]), *env_shape)
            )
            buffer.extend(create_batch(ids))
            reference.extend(ids)
        elif action < 0.8:
            buffer.clear()
            reference.clear()
        elif is_in_file:
            buffer.close()
            buffer = lw.Buffer.open(path, "r+")
        elif action < 0.9:
            buffer = reader = pickle.loads(pickle.dumps(buffer))
        else:
            key = create_random_key(rng, len(reference))
            expected_ids[key] += 1
            buffer[key] = create_batch(expected_ids[key])
            reference = list(expected_ids)
        reference = reference[-capacity:] if capacity else reference
        expected_ids, key = (
            np.array(reference, "int64").reshape(-1, *env_shape),
            create_random_key(rng, len(reference)),
        )
        for candidate in (buffer, reader):
            assert len(candidate) == len(reference)
            assert_has_ids(candidate[key], expected_ids[key])
        if reference:
            sample = reader.sample(5, rng)
            assert_rows_intact(sample)
            assert np.isin(sample["id"], expected_ids).all()


def test_reads_use_the_library_of_the_first_row(lib, other_lib):
    def create_row(i):
        return Step({"pos": lib.array([i, 0.5]), "seen": lib.array(i > 1)}, lib.array(i, "int16"))

    buffer = lw.Buffer(3)
    for i in range(4):
        buffer.append(create_row(i))
    expected = reference_map(
        lambda *leaves: lib.stack(list(leaves), 0), *map(create_row, (1, 2, 3))
    )
    assert_same(buffer[:], expected)
    assert_same(buffer[other_lib.array([0, 1, 2])], expected)
    assert_same(buffer[-1], create_row(3))
    assert_same(copy.deepcopy(buffer)[:], expected)
    converted = reference_map(lambda leaf: other_lib.array(to_numpy(leaf)), expected)
    buffer.extend(converted)
    assert_same(buffer[:], expected)
    window = buffer.sample(1, window=3, library=other_lib.name)
    assert_same(window, reference_map(lambda leaf: leaf[None], converted))


def test_python_numbers_are_read_in_the_library_of_the_arrays(lib):
    buffer = lw.Buffer()
    for i in range(2):
        buffer.append({"x": lib.array([i]), "r": i / 2, "n": i, "ok": i > 0, "time": 1.7e9 + 1})
    has_float64 = lib.name in ("numpy", "torch")
    expected = {
        "x": lib.array([[0], [1]]),
        "r": lib.array([0, 0.5], "float64" if has_float64 else "float32"),
        "n": lib.array([0, 1], "int32" if lib.name == "jax" else "int64"),
        "ok": lib.array([False, True]),
        "time": lib.array([1.7e9 + 1] * 2, "float64") if has_float64 else np.full(2, 1.7e9 + 1),
    }
    assert_same(buffer[:], expected)
    buffer.append({"x": lib.array([2]), "r": 0.1, "n": 2, "ok": True, "time": 0.0})
    restored = pickle.loads(pickle.dumps(buffer))
    assert_same(restored[:2], expected)
    assert restored.sample(1, window=3, library="numpy")["r"].tolist() == [[0, 0.5, 0.1]]


def test_equal_rows_in_other_containers_and_dtypes_are_stored_identically(lib):
    buffer = lw.Buffer()
    values = np.arange(6, dtype="float32").reshape(2, 3)
    buffer.append({"a": values, "b": np.float32(2), "c": values[:, 1]})
    buffer.append({"c": [1, 4], "b": 2, "a": lib.make_strided(values)})
    buffer.append(lw.Tree(b=lib.array(2.0), a=values.astype(">f8"), c=(1.0, np.int8(4))))
    buffer.append(lw.pack({"a": values.astype(">f4"), "b": np.array(2.0), "c": values[:, 1]}, 0))
    buffer.append(pickle.loads(pickle.dumps(buffer[0])))
    buffer.extend({"a": [values.tolist()], "b": 2.0, "c": lib.array([[1, 4]])})
    expected = {"a": values, "b": np.float32(2), "c": values[:, 1]}
    assert_same(buffer[:], reference_map(lambda leaf: np.stack([leaf] * 6), expected))


@pytest.mark.parametrize(
    "dtype",
    ["?", "i1", "u1", "u2", "i4", "u8", "f2", "f4", "f8", "c16", "M8[s]", "m8[ms]", "U3", "S3"],
)
def test_extreme_values_of_each_dtype_round_trip(dtype, tmp_path):
    kind = np.dtype(dtype).kind
    values = np.array([0, 1, 100]).astype(dtype)
    if kind in "iuf":
        info = np.finfo(dtype) if kind == "f" else np.iinfo(dtype)
        special_values = [np.nan, -np.inf, -0.0, info.smallest_subnormal] if kind == "f" else []
        values = np.array([info.min, info.max, *special_values], dtype)
    with lw.Buffer(path=tmp_path / "rows") as buffer:
        for index in range(len(values)):
            buffer.append({"one": values[index, ...], "all": values})
        for value in values.tolist() if kind in "biuf" else values:
            buffer.append({"one": value, "all": values})
        buffer.extend(lw.cat([buffer[:]] * 20))
    actual = lw.Buffer.open(tmp_path / "rows")[:]
    assert actual["one"].dtype == actual["all"].dtype == values.dtype
    assert actual["one"].tobytes() == values.tobytes() * 42
    assert actual["all"].tobytes() == values.tobytes() * 42 * len(values)


VALID_ROW = {
    "count": np.int8(1),
    "done": False,
    "image": np.ones((40, 40), "uint8"),
    "name": np.array(["abc"]),
    "pos": np.ones(3, "float32"),
    "record": np.zeros(1, "i4,f4"),
    "reward": np.float32(1),
    "step": 1,
    "when": np.datetime64("2020-01-01"),
}


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("count", 0.5, "0.5 does not fit in int8"),
        ("count", 128, "128 does not fit in int8"),
        ("count", np.int64(-129), "(does not fit in|cannot be converted to) int8"),
        ("count", float("nan"), "nan does not fit in int8"),
        ("count", "1", "cannot convert '1' to int8"),
        ("count", None, "cannot convert None to int8"),
        ("count", {"a": 1}, "cannot convert <dict> to int8"),
        ("count", np.ones(1, "int8"), r"expected shape \(\), got \(1,\)"),
        ("done", 2, "2 does not fit in bool"),
        ("image", 1, r"expected shape \(40, 40\), got \(\)"),
        ("image", np.ones(40, "uint8"), "expected shape"),
        ("image", np.full((40, 40), 0.5), "cannot be converted to uint8"),
        ("image", np.full((40, 40), 256), "cannot be converted to uint8"),
        ("name", np.array(["abcd"]), "cannot be converted to <U3"),
        ("name", np.array([1]), "cannot be converted to <U3"),
        ("pos", 1.0, "expected shape"),
        ("pos", np.ones(1, "float32"), "expected shape"),
        ("pos", np.ones(4, "float32"), "expected shape .*lw.Rows"),
        ("pos", np.ones((3, 1), "float32"), "expected shape"),
        ("pos", np.ones((1, 3), "float32"), "expected shape"),
        ("pos", np.full(3, 1e39), "cannot be converted to float32"),
        ("pos", np.full(3, 1j), "cannot convert complex128 to float32"),
        (
            "pos",
            np.ma.masked_equal(np.ones(3, "float32"), 1),
            "mask of a masked array would be lost",
        ),
        ("pos", [1, [2], 3], "cannot convert the list to an array"),
        ("pos", ["1", "2", "3"], "cannot convert object to float32"),
        ("record", np.zeros(1, "f4,i4"), "cannot convert"),
        ("reward", 1.7e9 + 1, "would lose integer precision"),
        ("reward", np.float64(1.7e9 + 1), "would lose integer precision"),
        ("reward", 2**24 + 1, "would lose integer precision"),
        ("reward", 1e39, "does not fit in float32"),
        ("step", 0.5, "0.5 does not fit in int64; the first row sets the dtype"),
        ("step", 2**63, "does not fit in int64"),
        ("when", np.datetime64("2020-01-01T05"), "cannot be converted to datetime64"),
    ],
)
def test_invalid_row_raises_and_leaves_buffer_unchanged(key, value, message):
    buffer = lw.Buffer(1)
    buffer.append(VALID_ROW)
    before, invalid_row = buffer[:], {**VALID_ROW, "count": 2, "step": 2, key: value}
    for write in (buffer.append, lambda row: buffer.__setitem__(0, row)):
        with pytest.raises(lw.LeafError, match=message) as raised:
            write(invalid_row)
        assert raised.value.path == (key,)
        assert_same(buffer[:], before)


@pytest.mark.parametrize("count", [3, 200])
def test_strided_batches_are_accepted(count):
    values = np.arange(count * 6).reshape(count, 2, 3)
    buffer, env_buffer = lw.Buffer(), lw.Buffer(envs=count)
    for batch in (np.asfortranarray(values), values[::-1], values[:, ::-1], values.astype(">i8")):
        buffer.extend(batch)
        env_buffer.append(batch)
        assert (buffer[-count:] == batch).all()
        assert (env_buffer[-1] == batch).all()


def test_invalid_batch_raises_and_leaves_buffer_unchanged():
    buffer = lw.Buffer(2)
    buffer.extend({"a": np.arange(2), "b": np.ones((2, 2), "int8")})
    for b, message in [
        (np.ones((1, 2), "int8"), r"expected shape \(3, 2\), got \(1, 2\)"),
        (np.ones(2, "int8"), "expected shape"),
        # The invalid row raises even though later rows would evict it.
        ([[300, 0], [0, 0], [0, 0]], "values cannot be converted"),
        (7, "expected shape"),
    ]:
        with pytest.raises(lw.LeafError, match=f"Buffer.extend: at b: .*{message}"):
            buffer.extend({"a": np.arange(3), "b": b})
    with pytest.raises(lw.LeafError, match="no array or column with a batch axis; use append"):
        buffer.extend({"a": 1, "b": 1})
    with pytest.raises(lw.StructureError, match="missing key 'b'"):
        buffer.extend({"a": np.arange(3)})
    with pytest.raises(lw.StructureError, match="extra key 'c'"):
        buffer.append({"a": 1, "b": [1, 1], "c": 1})
    assert_same(buffer[:], {"a": np.arange(2), "b": np.ones((2, 2), "int8")})


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"a": np.ones(2), "b": np.ones(3)}, "expected shape"),
        ({"a": np.ones(2), "b": np.array(1.0)}, "expected shape"),
        ({"a": np.ones(2), "b": ["x"]}, "expected shape"),
        ({"a": np.ones(2), "b": [[1], [1, 2]]}, "lw.Rows"),
        ({"a": np.ones(2), "b": {1, 2}}, "unsupported leaf type set"),
        ({"a": np.ones(2), "b": [("p", "q"), ("r", "s")]}, "default_collate"),
        ({"a": None, "f": abs}, "no arrays, numbers, strings or objects"),
        ([{"a": np.ones(2)}, {"a": np.ones(2)}], r"lw.stack\(rows\)"),
    ],
)
def test_rejected_first_batch_does_not_set_the_schema(batch, message):
    buffer = lw.Buffer()
    with pytest.raises(ValueError, match=message):
        buffer.extend(batch)
    buffer.append(1.5)
    assert_same(buffer[:], np.array([1.5]))


def test_envs_requires_an_environment_axis_and_broadcasts_scalars():
    buffer = lw.Buffer(4, envs=2)
    buffer.append({"x": np.ones((2, 2)), "task": ["a", "b"], "t": 0, "run": "one"})
    with pytest.raises(lw.LeafError, match=r"at x: expected shape \(2, 2\), got \(2,\)"):
        buffer.append({"x": np.ones(2), "task": ["a", "b"], "t": 1, "run": "one"})
    buffer.append({"x": np.ones((2, 2)), "task": ("c", "d"), "t": [1, 2], "run": "two"})
    assert buffer[:]["t"].tolist() == [[0, 0], [1, 2]]
    assert buffer[:]["run"].tolist() == [["one", "one"], ["two", "two"]]
    assert buffer[1, 0]["task"] == "c"


@pytest.mark.parametrize(
    "key",
    [(1, 2), (-1, -1), ([0, 3], [2, 1]), (slice(1, 3), 0), ([1, 2], slice(2)), (0, ...), (), None],
)
def test_second_index_selects_environments(key):
    buffer, ids = lw.Buffer(4, envs=3), np.arange(18).reshape(6, 3)
    for row in ids:
        buffer.append(create_batch(row))
    assert_has_ids(buffer[key], ids[2:][key])


def test_invalid_index_is_rejected():
    buffer = lw.Buffer(8)
    with pytest.raises(IndexError, match="empty"):
        buffer[:]
    buffer.extend({"x": np.ones((3, 2))})
    for key in (3, -4, [0, 3], [True, False], (0, 0), (..., 0), 0.5, 2**70):
        with pytest.raises(IndexError):
            buffer[key]
    with pytest.raises(TypeError, match="indexed by rows"):
        buffer["x"]
    with pytest.raises(lw.LeafError, match="expected shape"):
        buffer[:2] = {"x": np.zeros(2)}
    assert [row["x"].tolist() for row in buffer] == [[1, 1]] * 3


def test_invalid_capacity_and_envs_are_rejected():
    with pytest.raises(ValueError, match="capacity must be positive"):
        lw.Buffer(0)
    with pytest.raises(TypeError, match="capacity must be an integer"):
        lw.Buffer(1e6)
    with pytest.raises(ValueError, match="envs must be positive"):
        lw.Buffer(envs=-1)


def test_strings_and_objects_are_stored_per_row():
    rows = [
        {"text": text, "color": color, "path": Path(text), "tags": [text, "x"], "f": abs}
        for text, color in (("a", Color.RED), (np.str_("much longer"), Color.BLUE))
    ]
    buffer = lw.Buffer()
    for row in rows:
        buffer.append(row)
    assert_same(buffer[:], lw.stack(rows))
    buffer.extend(buffer[:])
    assert_same(pickle.loads(pickle.dumps(buffer))[2:], lw.stack(rows))
    assert buffer[1]["color"] is Color.BLUE
    assert buffer.sample(3, window=2)["tags"].shape == (3, 2, 2)


def test_rows_column_stores_variable_length_arrays_and_dicts(lib):
    ids = [lib.arange(n) for n in (1, 3, 2)]
    buffer = lw.Buffer(2)
    buffer.extend({"ids": lw.Rows(ids[:2]), "info": [{"a": 0}, {"b": 1}]})
    buffer.append({"ids": ids[2], "info": {}})
    expected = {"ids": lw.Rows(ids[1:]), "info": lw.Rows([{"b": 1}, {}])}
    assert_same(buffer[:], expected)
    assert_same(copy.deepcopy(buffer)[:], expected)
    assert_same(buffer[0], {"ids": ids[1], "info": {"b": 1}})
    assert_same(buffer.sample(1, window=2)["ids"], lw.Rows([ids[1:]]))
    with pytest.raises(lw.LeafError, match="at info: expected a list"):
        buffer.extend({"ids": lw.Rows(ids), "info": {"a": np.arange(3)}})


def test_mutating_an_appended_row_or_a_result_does_not_change_the_buffer():
    def create_row():
        return {
            "small": np.zeros(2),
            "large": np.zeros(500),
            "list": [0, 0],
            "set": {0},
            "rows": lw.Rows([[0], np.zeros(1)]),
            "size": lw.Static([0]),
        }

    def mutate_row(row):
        row["small"] += 1
        row["large"] += 1
        row["list"][0] = row["rows"][0][0] = row["rows"][1][0] = row["size"].value[0] = 1
        row["set"].add(1)

    buffer, row = lw.Buffer(), create_row()
    buffer.append(row)
    mutate_row(row)
    mutate_row(buffer[0])
    assert_same(buffer[0], {**create_row(), "list": np.zeros(2, "int64")})
    with pytest.raises(lw.StructureError, match="at size"):
        buffer.append(row)


def test_results_are_contiguous_and_share_no_memory():
    buffer = lw.Buffer(6)
    buffer.extend(create_batch(range(6)))
    reads = [
        buffer[:],
        buffer[::-1],
        buffer.sample(6),
        buffer.sample(6),
        buffer.sample(2, window=3),
    ]
    leaves = lw.leaves(reads)
    assert all(leaf.flags.carray for leaf in leaves)
    assert not any(np.shares_memory(a, b) for index, a in enumerate(leaves) for b in leaves[:index])
    buffer.extend(create_batch(range(6, 12)))
    assert_same(reads[0], create_batch(range(6)))


@pytest.mark.parametrize(
    "change", [{"f": max}, {"s": lw.Static(2)}, {"t": Tagged(1, "b")}, {"none": 1}, {"t": None}]
)
def test_constant_leaves_must_be_equal_in_all_rows(change):
    row = {"f": abs, "s": lw.Static(1), "t": Tagged(1), "none": None}
    buffer = lw.Buffer()
    buffer.append(row)
    with pytest.raises(ValueError, match=f"at {next(iter(change))}"):
        buffer.append({**row, **change})
    assert (len(buffer), buffer[0]) == (1, row)


def test_evicted_and_cleared_objects_are_released():
    class TrackedObject:
        def __deepcopy__(self, memo):
            live_objects.add(copied := TrackedObject())
            return copied

    live_objects, buffer = weakref.WeakSet(), lw.Buffer(2)
    for _ in range(10):
        buffer.append(TrackedObject())
    assert 2 <= len(live_objects) <= 3
    buffer.clear()
    assert len(live_objects) == 0


def test_state_dict_round_trips_through_a_file(lib, tmp_path):
    buffer = lw.Buffer(3, envs=2)
    for i in range(5):
        buffer.append({"x": lib.array([i, -i]), "r": [i / 3, 0.0], "task": ["a", "b" * i]})
    lw.save(buffer.state_dict(), tmp_path / "state")
    restored = lw.Buffer.from_state_dict(lw.load(tmp_path / "state"))
    assert (restored.capacity, restored.envs) == (3, 2)
    assert_same(restored[:], buffer[:])
    assert_same(restored.sample(8, 0), buffer.sample(8, 0))
    assert repr(restored) == "Buffer(3 x {'r': *, 'task': *, 'x': *}, capacity=3, envs=2)"
    assert repr(copy.copy(lw.Buffer(3))) == "Buffer(capacity=3)"


def test_large_read_allocates_at_most_110_percent_of_its_result():
    batch = {"a": np.arange(4_000_000.0).reshape(-1, 50), "b": np.arange(80_000)}
    buffer = lw.Buffer(80_000)
    tracemalloc.start()
    try:
        buffer.extend(batch)
        stored, peak = tracemalloc.get_traced_memory()
        assert peak < 1.1 * lw.nbytes(batch)
        actual = buffer[:]
        assert tracemalloc.get_traced_memory()[1] - stored < 1.1 * lw.nbytes(batch)
    finally:
        tracemalloc.stop()
    assert_same(actual, batch)


@pytest.mark.parametrize("is_in_file", [False, True])
@pytest.mark.parametrize("capacity", [None, 8])
def test_concurrent_appends_and_samples_keep_rows_intact(capacity, is_in_file, tmp_path):
    buffer = lw.Buffer(capacity, path=tmp_path / "rows" if is_in_file else None)
    rows, samples = lw.unstack(create_batch(range(900))), []

    def append_rows(first):
        for row in rows[first::3]:
            buffer.append(row)
            if row["id"] % 10 == first:
                samples.append(buffer.sample(4))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    threads = [threading.Thread(target=append_rows, args=(first,)) for first in range(3)]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert_rows_intact(lw.cat([*samples, buffer[:]]))
    assert len(set(buffer[:]["id"])) == (capacity or 900)
