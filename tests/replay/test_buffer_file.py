"""File-backed `Buffer`: concurrent processes, killed writers, full disks and corruption."""

import contextlib
import errno
import io
import json
import os
import pickle
import resource
import struct
import subprocess
import sys
import time
import zlib
from pathlib import Path

import numpy as np
import pytest
import xxhash
from test_buffer import Color, Step, Tagged, assert_rows_intact, create_batch

import leafwise as lw
from libraries import assert_same

SAMPLE_FILES = Path(__file__).parents[1] / "files"
# Appends rows that contain `width` copies of their serial number, singly and in batches, and prints
# the next serial number after each flush.
WRITER_SCRIPT = """
import sys, numpy as np, leafwise as lw
buffer, width = lw.Buffer.open(sys.argv[1], "r+"), int(sys.argv[2])
serial, rng = int(buffer[-1]["id"]) + 1, np.random.default_rng(0)
for iteration in range(10**9):
    ids = serial + np.arange(rng.integers(2, 40) if iteration % 20 == 19 else 1)
    if len(ids) == 1:
        buffer.append({"id": serial, "a": np.full(width, serial), "z": [serial] * 2})
    else:
        buffer.extend({"id": ids, "a": np.tile(ids, (width, 1)).T, "z": np.stack([ids, ids], 1)})
    serial += len(ids)
    if iteration % 500 == 0:
        buffer.flush()
        print(serial, flush=True)
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "rows.buffer"


def create_file(path, capacity, width):
    with lw.Buffer(capacity, path=path) as buffer:
        buffer.append({"id": 0, "a": np.zeros(width, int), "z": [0, 0]})


@contextlib.contextmanager
def run_writer_process(path, width):
    command = [sys.executable, "-c", WRITER_SCRIPT, path, str(width)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            process.flushed_serial = int(process.stdout.readline())
            yield process
            assert process.poll() is None
        finally:
            process.kill()
            process.flushed_serial = max(
                [process.flushed_serial, *map(int, process.stdout.read().split())]
            )


def assert_no_torn_rows(rows, are_consecutive):
    ids = rows["id"]
    assert (rows["a"] == ids[..., None]).all()
    assert (rows["z"] == ids[..., None]).all()
    assert not are_consecutive or (np.diff(ids) == 1).all()


@pytest.mark.parametrize(("capacity", "width"), [(None, 3), (50, 3), (6, 100_000)])
def test_killed_writer_leaves_only_intact_rows(capacity, width, path):
    create_file(path, capacity, width)
    for delay_seconds in np.random.default_rng(0).uniform(0, 0.06, 4):
        with run_writer_process(path, width) as process:
            time.sleep(delay_seconds)
        rows = lw.Buffer.open(path)[:]
        assert_no_torn_rows(rows, are_consecutive=True)
        assert rows["id"][-1] >= process.flushed_serial - 1
        assert len(rows["id"]) == min(capacity or np.inf, rows["id"][-1] + 1)


@pytest.mark.parametrize(("capacity", "width"), [(None, 3), (20, 3), (4, 100_000), (300, 5000)])
def test_reader_sees_no_torn_rows_during_concurrent_writes(capacity, width, path):
    create_file(path, capacity, width)
    reader, newest_ids = lw.Buffer.open(path), set()
    with run_writer_process(path, width):
        while len(newest_ids) < 40:
            assert_no_torn_rows(reader.sample(8), are_consecutive=False)
            assert_no_torn_rows(reader[0], are_consecutive=False)
            if len(reader) > 3:
                assert_no_torn_rows(reader.sample(2, window=2), are_consecutive=True)
            rows = reader[:]
            assert_no_torn_rows(rows, are_consecutive=True)
            newest_ids.add(rows["id"][-1])


@pytest.mark.parametrize("capacity", [None, 3])
def test_read_is_retried_if_its_rows_are_overwritten(capacity, path):
    class InterruptingGenerator(np.random.Generator):
        """Overwrites the rows between the reader's header read and its copy of the rows."""

        def random(self, count):
            if buffer[0] == 0:
                buffer.clear()
                buffer.extend(np.ones(1 if capacity is None else 3, int))
                for _ in range(0 if capacity is None else 4096):
                    buffer.append(1)
                buffer.clear()
                buffer.append(2)
            return super().random(count)

    buffer = lw.Buffer(capacity, path=path)
    buffer.extend(np.zeros(3, int))
    assert set(lw.Buffer.open(path).sample(50, InterruptingGenerator(np.random.PCG64(0)))) == {2}


def test_reader_opened_before_the_first_row_sees_later_rows(path):
    buffer = lw.Buffer(path=path, envs=2)
    reader = lw.Buffer.open(path)
    assert (len(reader), reader.capacity, reader.envs) == (0, None, 2)
    for count in range(1, 20):
        buffer.append(create_batch([count, -count]))
        assert_same(reader[:], buffer[:])


def test_reader_with_mismatched_template_raises_on_every_call(path):
    buffer = lw.Buffer(path=path)
    reader = lw.Buffer.open(path, like={"a": 0})
    buffer.append({"b": 0})
    for _ in range(2):
        with pytest.raises(lw.StructureError, match="like"):
            len(reader)


def test_file_allows_only_one_writer(path):
    buffer = lw.Buffer(4, path=path)
    buffer.append(1)
    with pytest.raises(FileExistsError):
        lw.Buffer(4, path=path)
    with pytest.raises(BlockingIOError, match="already has a writer"):
        lw.Buffer.open(path, "r+")
    with pytest.raises(io.UnsupportedOperation, match="cannot assign to rows of a buffer file"):
        buffer[0] = 2
    for reader in (lw.Buffer.open(path), pickle.loads(pickle.dumps(buffer))):
        for write in (lambda b: b.append(2), lambda b: b.extend([2]), lw.Buffer.clear):
            with pytest.raises(io.UnsupportedOperation, match="is read-only"):
                write(reader)
    del buffer
    with lw.Buffer.open(path, "r+") as buffer:
        buffer.append(3)
    assert reader[:].tolist() == [1, 3]
    for call in (len, lambda b: b.append(4), lambda b: b[0], lw.Buffer.flush):
        with pytest.raises(ValueError, match="closed"):
            call(buffer)
    assert os.listdir(path.parent) == [path.name]


def run_script(code, *arguments):
    code = f"import os, resource, sys, numpy as np, leafwise as lw\n{code}"
    subprocess.run([sys.executable, "-c", code, *arguments], check=True, timeout=120)


def test_forked_buffer_is_read_only_and_does_not_hold_the_lock(path):
    code = """
buffer = lw.Buffer(path=sys.argv[1])
buffer.append(1)
(to_child, from_parent), (to_parent, from_child) = os.pipe(), os.pipe()
if os.fork() == 0:
    os.read(to_child, 1)
    try:
        buffer.append(9)
    except OSError:
        os.write(from_child, bytes(buffer[:].tolist()))
    buffer.close()
    os._exit(0)
os.close(from_child)
buffer.append(2)
os.write(from_parent, b".")
assert os.read(to_parent, 9) == bytes([1, 2])
os.wait()
try:
    lw.Buffer.open(sys.argv[1], "r+")
    sys.exit("the child released the lock")
except BlockingIOError:
    pass
parent = os.getpid()
if os.fork() == 0:  # The child outlives the parent, which exits without closing the file.
    while os.getppid() == parent:
        pass
    lw.Buffer.open(sys.argv[1], "r+").append(3)
os._exit(0)
"""
    run_script(code, path)
    reader, deadline = lw.Buffer.open(path), time.monotonic() + 20
    while len(reader) < 3 and time.monotonic() < deadline:
        time.sleep(0.01)
    assert reader[:].tolist() == [1, 2, 3]


@contextlib.contextmanager
def limit_file_size(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("capacity", [None, 40])
def test_full_disk_raises_and_leaves_buffer_unchanged(capacity, path):
    buffer = lw.Buffer(capacity, path=path)
    with limit_file_size(100), pytest.raises(OSError, match=path.name):
        buffer.append(create_batch(0))
    for i in range(33):
        buffer.append(create_batch(i))
    row_bytes = lw.nbytes(create_batch(0))
    for limit_in_rows, write, ids in [
        (33.5, buffer.append, 33),
        (40, buffer.extend, range(33, 50)),
        (40, buffer.extend, range(33, 500)),
    ]:
        with (
            limit_file_size(int(limit_in_rows * row_bytes)),
            pytest.raises(OSError, match=path.name) as raised,
        ):
            write(create_batch(ids))
        assert raised.value.errno == errno.EFBIG
        for candidate in (buffer, lw.Buffer.open(path)):
            assert_same(candidate[:], create_batch(range(33)))
    buffer.append(create_batch(33))
    assert_same(buffer[:], create_batch(range(34)))
    with limit_file_size(10), pytest.raises(OSError, match="other"):
        lw.Buffer(path=path.parent / "other")
    assert os.listdir(path.parent) == [path.name]


def test_file_can_be_larger_than_memory(path):
    """Linux counts private allocations against RLIMIT_DATA, but not shared mappings."""
    code = """
lw.Buffer(path=sys.argv[1] + ".warm").append(0)
used = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (used + (40 << 20),) * 2)
try:
    lw.Buffer(128).append(np.zeros(1 << 20, "uint8"))
    sys.exit("the limit has no effect")
except MemoryError:
    pass
buffer = lw.Buffer(128, path=sys.argv[1])
for i in range(150):
    buffer.append({"id": i, "frame": np.full(1 << 20, i, "uint8")})
sample = lw.Buffer.open(sys.argv[1]).sample(8)
assert (sample["frame"].min(1) == sample["id"]).all() and sample["id"].min() >= 22
"""
    run_script(code, path)
    assert path.stat().st_size > 128 << 20
    path.unlink()


@pytest.mark.parametrize(
    ("leaf", "message"),
    [
        ("text", "at x: a buffer file cannot store strings or objects"),
        (lw.Rows([np.ones(2)]), "at x: a buffer file cannot store strings or objects"),
        (abs, "at x: a buffer file cannot store a function"),
        (np.zeros(1, "i4,f4"), "at x: a buffer file cannot store the dtype"),
        (lw.Static(np.ones(2)), "in a Static"),
        (lw.Static(abs), "in a Static"),
        (lw.Static(np.dtype("f4")), "in a Static|cannot save"),
        ({Color.RED: 1}, "in a key|cannot save"),
        (lw.Static(object()), "at x: cannot save"),
    ],
)
def test_unsupported_leaves_are_rejected_at_the_first_row(leaf, message, path):
    buffer = lw.Buffer(path=path)
    with pytest.raises(lw.LeafError, match=message):
        buffer.append({"id": 0, "x": leaf})
    buffer.append(1)
    assert lw.Buffer.open(path)[:].tolist() == [1]


def test_reopened_file_returns_arrays_in_their_original_library(lib, path):
    with lw.Buffer(path=path) as buffer:
        buffer.append({"x": lib.array([1, 2]), "r": 0.5})
        expected = buffer[:]
    assert lib.is_array(expected["r"])
    assert_same(lw.Buffer.open(path)[:], expected)


def test_template_restores_container_classes(path):
    def create_row(i, tag="a", size=(2, 3)):
        return Step([np.full(2, i), i], Tagged({2: i / 2, 1: lw.Static(size), 0: [i, 7]}, tag))

    with lw.Buffer(path=path) as buffer:
        buffer.append(create_row(1))
        pickled = pickle.dumps(buffer)
    with lw.Buffer.open(path, "r+", like=create_row(0)) as buffer:
        buffer.append(create_row(2))
        assert lw.equal(buffer[:], lw.stack([create_row(1), create_row(2)]))
        assert lw.equal(pickle.loads(pickled)[:], buffer[:])
    plain = pickle.loads(pickle.dumps(lw.Buffer.open(path)))[1]
    assert (type(plain), plain["reward"]["tag"], plain["reward"]["x"][2]) == (dict, "a", 1)
    for other in (create_row(0, "b"), create_row(0, size=(2, 4)), Step(0, 0), {"obs": 0}):
        with pytest.raises(lw.StructureError, match="like"):
            lw.Buffer.open(path, "r+", like=other)


@pytest.mark.parametrize("version", [1, 2])
def test_sample_file_of_each_version_opens_and_accepts_rows(version, path):
    path.write_bytes((SAMPLE_FILES / f"version{version}.buffer").read_bytes())
    buffer = lw.Buffer.open(path)
    assert (buffer.capacity, buffer.envs) == (3, 2)
    step = np.arange(4, 10).reshape(3, 2)
    expected = lw.Tree(
        obs=(np.stack([step, -step], 2).astype("float32"), step % 3 == 0),
        reward=step / 4,
        day=step.astype("M8[D]"),
        size=lw.Static((4, 4)),
        gap=None,
    )
    assert_same(buffer[:], expected)
    with lw.Buffer.open(path, "r+") as writer:
        writer.append(buffer[0])
        writer.flush()
        writer.extend(lw.getitem(expected, np.arange(1, 5001) % 3))
    assert_same(buffer[:], expected)
    assert_same(lw.Buffer.open(path)[:], expected)
    assert path.read_bytes()[16] == version


def split_file(data):
    header_fields = list(struct.unpack_from("<16s14Q", data))
    end = 128 + header_fields[5]
    return header_fields, json.loads(data[128:end]), data[end + -end % 64 :]


def join_file(header_fields, layout, rows):
    text = json.dumps(layout).encode()
    header_data = struct.pack(
        "<16s13Q", *header_fields[:5], len(text), zlib.crc32(text), *header_fields[7:14]
    )
    data = header_data + struct.pack("<Q", zlib.crc32(header_data)) + text
    return data + bytes(-len(data) % 64) + rows


def test_file_matches_the_documented_format(path):
    with lw.Buffer(3, path=path) as buffer:
        for i in range(5000):
            buffer.append({"b": np.full(2, i, "int16"), "a": i / 2})
    header_fields, layout, rows = split_file(path.read_bytes())
    assert layout["tree"] == [["dict", ["b", "a"]], ["value", 1], ["value", 0]]
    column, (slots, start, stop) = layout["columns"][1], (header_fields[4], *header_fields[7:9])
    offsets = [serial % slots * layout["size"] + column["offset"] for serial in range(start, stop)]
    assert [np.frombuffer(rows, column["dtype"], 2, offset)[1] for offset in offsets] == [
        4997,
        4998,
        4999,
    ]
    record = rows[(stop - 1) % slots * layout["size"] :][: layout["size"]]
    checksum = xxhash.xxh3_64_intdigest(record[:-8], stop - 1) % 2**32
    assert struct.unpack("<HHI", record[-8:]) == (1, header_fields[12], checksum)
    assert header_fields[10:12] == [stop, 0]


def test_corrupt_header_or_layout_raises_file_error(path):
    with lw.Buffer(4, path=path) as buffer:
        buffer.extend(create_batch(range(4)))
    data = path.read_bytes()
    layout_stop = 128 + split_file(data)[0][5]
    bit_flipped_files = [
        data[:index] + bytes([data[index] ^ 4]) + data[index + 1 :]
        for index in range(0, layout_stop, 3)
    ]
    for corrupt_data in bit_flipped_files + [
        data[:size] for size in (0, 9, 96, 127, 128, layout_stop - 1, layout_stop, len(data) - 1)
    ]:
        path.write_bytes(corrupt_data)
        with pytest.raises(lw.FileError, match=f"cannot read .*{path.name}"):
            lw.Buffer.open(path, "r+")
        assert path.read_bytes() == corrupt_data
    for content, message in [
        (bit_flipped_files[20], "header is corrupt: checksum mismatch"),
        (data[:16] + b"\3" + data[17:], "newer format version 3"),
        ((SAMPLE_FILES / "version1.safetensors").read_bytes(), "not a leafwise buffer"),
    ]:
        path.write_bytes(content)
        with pytest.raises(lw.FileError, match=message):
            lw.Buffer.open(path)


def test_invalid_header_with_valid_checksums_raises_file_error(path):
    with lw.Buffer(4, path=path) as buffer:
        buffer.extend(create_batch(range(4)))
    header_fields, layout, rows = split_file(path.read_bytes())
    path.write_bytes(join_file(header_fields, layout, rows))
    assert_rows_intact(lw.Buffer.open(path)[:])
    files = [
        join_file([*header_fields[:index], value, *header_fields[index + 1 :]], layout, rows)
        for index, value in [(2, 3), (3, 2), (3, 2**63), (4, 4), (4, 0), (7, 5), (8, 2**63), (9, 1)]
    ]
    for layout_path, values in {
        ("size",): [0, 8, -1, 1.5, 2**59, 2**70],
        ("tree",): [[], None, [["value", 0]], [["import", "os"]]],
        ("tree", 2): [["value", 0], ["value", "a"], ["value", 99], ["callable"]],
        ("columns", 1, "dtype"): ["O", "object", "|V8", "complex128", "<M8[x]", None],
        ("columns", 1, "shape"): [[2], [-1], [1] * 70, [0, 2**59, 2**59], 3],
        ("columns", 1, "offset"): [1, -8, 10**6, None],
        ("columns", 1, "library"): ["os", []],
    }.items():
        files += [
            join_file(header_fields, lw.set(layout, layout_path, value), rows) for value in values
        ]
    files.append(join_file([*header_fields[:10], 5, *header_fields[11:]], layout, rows))
    for corrupt_data in files:
        path.write_bytes(corrupt_data)
        with pytest.raises(lw.FileError):
            lw.Buffer.open(path)
