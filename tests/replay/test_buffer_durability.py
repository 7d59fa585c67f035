"""A `Buffer` file after a power loss, a truncation, or a failure to lock it."""

import errno
import fcntl
import os
import struct
import subprocess
import sys

import numpy as np
import pytest

import leafwise as lw

SECTOR_BYTES = 512


@pytest.fixture
def path(tmp_path):
    return tmp_path / "rows.buffer"


def create_rows(ids):
    ids = np.asarray(ids, "int64")
    return {"id": ids, "check": np.stack([~ids, ids * 3], -1)}


def read_ids(buffer):
    """Return the ids of all rows, after checking that no row is torn."""
    rows = buffer[:]
    assert (rows["check"] == create_rows(rows["id"])["check"]).all()
    return rows["id"].tolist()


def zero_rows(data, ids):
    for row_id in ids:
        pattern = struct.pack("<2q", ~row_id, row_id * 3)
        assert data.count(pattern) == 1
        data = data.replace(pattern, bytes(len(pattern)))
    return data


class SimulatedDisk:
    """Simulates a power loss by recording a snapshot of a file after each write.

    After the power loss, each sector can come from any snapshot. `fsync` discards the earlier
    snapshots.
    """

    def __init__(self, path, monkeypatch):
        self.path, self.snapshots = path, []
        real_pwrite = os.pwrite

        def pwrite(descriptor, data, offset):
            written_bytes = real_pwrite(descriptor, data, offset)
            self.snapshots += [path.read_bytes()] if self.is_simulated_file(descriptor) else []
            return written_bytes

        def fsync(descriptor):
            if self.is_simulated_file(descriptor):
                self.snapshots = [path.read_bytes()]

        monkeypatch.setattr(os, "pwrite", pwrite)
        monkeypatch.setattr(os, "fsync", fsync)
        monkeypatch.delattr(fcntl, "F_FULLFSYNC", raising=False)

    def is_simulated_file(self, descriptor):
        return os.path.samestat(os.fstat(descriptor), self.path.stat())

    def read_after_power_loss(self, rng):
        data = bytearray(len(self.snapshots[-1]))
        offset = 0
        while offset < len(data):
            length = SECTOR_BYTES * int(rng.choice([1, 30, 200])) if offset else SECTOR_BYTES
            sectors = self.snapshots[rng.integers(len(self.snapshots))][offset : offset + length]
            data[offset : offset + len(sectors)] = sectors
            offset += length
        return bytes(data)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("capacity", [None, 3000])
def test_power_loss_keeps_flushed_rows_and_returns_only_intact_ones(
    capacity, seed, path, monkeypatch
):
    rng, disk = np.random.default_rng(seed), SimulatedDisk(path, monkeypatch)
    image_path = path.with_name("image")
    buffer = lw.Buffer(capacity, path=path)
    buffer.append(create_rows(1))
    buffer.flush()
    next_id, flushed_stop, loss_count = 2, 2, 0
    for _ in range(40):
        action = rng.choice(["append", "extend", "flush", "clear"], p=[0.3, 0.45, 0.17, 0.08])
        if action == "append":
            buffer.append(create_rows(next_id))
            next_id += 1
        elif action == "extend":
            row_count = int(rng.choice([3, 200, 2500]))
            buffer.extend(create_rows(range(next_id, next_id + row_count)))
            next_id += row_count
        else:
            getattr(buffer, action)()
            flushed_stop = next_id if action == "flush" else flushed_stop
        live_ids = read_ids(buffer)
        image_path.write_bytes(path.read_bytes())  # The file's state if the writer is killed.
        assert read_ids(lw.Buffer.open(image_path)) == live_ids
        image_path.write_bytes(disk.read_after_power_loss(rng))
        ids = read_ids(lw.Buffer.open(image_path))
        assert (np.diff(ids) == 1).all()
        assert {row_id for row_id in live_ids if row_id < flushed_stop} <= set(ids)
        loss_count += ids != live_ids
        with lw.Buffer.open(image_path, "r+") as recovered:
            recovered.append(create_rows(-1))
        assert read_ids(lw.Buffer.open(image_path)) == [*ids, -1][-(capacity or 10**9) :]
    assert loss_count > 0


@pytest.mark.parametrize("envs", [None, 2])
@pytest.mark.parametrize("capacity", [None, 50])
def test_zeroed_unflushed_rows_are_dropped(capacity, envs, path):
    buffer = lw.Buffer(capacity, envs=envs, path=path)
    for row_id in range(1, 21):
        buffer.append(create_rows([row_id, row_id + 100] if envs else row_id))
        if row_id == 5:
            buffer.flush()
    data, expected = path.read_bytes(), read_ids(buffer)[:8]
    buffer.close()
    path.write_bytes(zero_rows(data, [9, 10]))
    reader = lw.Buffer.open(path)
    assert read_ids(reader) == read_ids(reader) == expected
    with lw.Buffer.open(path, "r+") as writer:
        writer.append(reader[0])
    assert read_ids(reader) == [*expected, expected[0]]


def test_a_ring_that_was_never_flushed_keeps_its_longest_intact_range(path):
    buffer = lw.Buffer(50, path=path)
    for row_id in range(1, 21):
        buffer.append(create_rows(row_id))
    path.with_name("image").write_bytes(zero_rows(path.read_bytes(), [4, 17]))
    assert read_ids(lw.Buffer.open(path.with_name("image"))) == list(range(5, 17))


def test_unflushed_rows_past_the_end_of_the_file_are_dropped(path):
    buffer = lw.Buffer(path=path)
    buffer.extend(create_rows(range(1, 4)))
    buffer.flush()
    flushed_size = path.stat().st_size
    buffer.extend(create_rows(range(4, 100)))
    path.with_name("image").write_bytes(path.read_bytes()[:flushed_size])
    assert read_ids(lw.Buffer.open(path.with_name("image"))) == [1, 2, 3]


def test_second_recovery_does_not_restore_dropped_rows(path, monkeypatch):
    writer_ids = iter([b"\1\1", b"\2\2", b"\3\3"])
    monkeypatch.setattr(os, "urandom", lambda _: next(writer_ids))
    with lw.Buffer(path=path) as buffer:
        for row_id in range(1, 5):
            buffer.append(create_rows(row_id))
        first_image = zero_rows(path.read_bytes(), [3])
    path.write_bytes(first_image)
    with lw.Buffer.open(path, "r+") as buffer:
        buffer.append(create_rows(30))
        data_before_last_row = path.read_bytes()
        buffer.append(create_rows(40))
        header = path.read_bytes()[:128]
    path.write_bytes(header + data_before_last_row[128:])  # The last slot still holds row 4.
    assert read_ids(lw.Buffer.open(path)) == [1, 2, 30]


# Runs in a subprocess, because a regression would raise SIGBUS.
TRUNCATE_WHILE_OPEN = """
import os, pickle, sys, numpy as np, leafwise as lw
for index, (capacity, size) in enumerate([(None, 0), (None, 5000), (100, 0), (100, 5000)]):
    path = f"{sys.argv[1]}{index}"
    writer = lw.Buffer(capacity, path=path)
    writer.extend(np.ones((50, 1000)))
    reader = lw.Buffer.open(path)
    reader[:]
    os.truncate(path, size)
    reads = [len, lambda b: b[-1], lambda b: b.sample(9), lw.Buffer.state_dict, lw.Buffer.flush]
    writes = [lambda b: b.append(np.ones(1000)), lambda b: b.extend(np.ones((2, 1000)))]
    writes += [lw.Buffer.clear, lw.Buffer.close]
    for buffer, calls in ((reader, reads), (writer, reads + writes)):
        for call in calls:
            try:
                call(buffer)
                sys.exit(f"{call} did not raise")
            except lw.FileError as error:
                assert f"{path} was truncated" in str(error)
    assert os.path.getsize(path) == size
    writer.close()
"""


def test_truncating_an_open_file_raises_file_error(path):
    subprocess.run([sys.executable, "-c", TRUNCATE_WHILE_OPEN, path], check=True, timeout=120)


def test_file_overwritten_by_another_buffer_raises_file_error(path):
    for name, dtype in ((path.name, "int32"), ("other", "float64")):
        with lw.Buffer(path=path.with_name(name)) as buffer:
            buffer.extend(np.ones(8, dtype))
    reader = lw.Buffer.open(path)
    path.write_bytes(path.with_name("other").read_bytes())
    with pytest.raises(lw.FileError, match="overwritten by another buffer"):
        reader[:]


def test_flush_and_close_use_full_fsync_where_it_exists(path, monkeypatch):
    synced_inodes, real_fcntl = [], fcntl.fcntl

    def record_fcntl(descriptor, command, *arguments):
        if command != 51:
            return real_fcntl(descriptor, command, *arguments)
        return synced_inodes.append(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", record_fcntl)
    with lw.Buffer(path=path) as buffer:
        buffer.append(1)
        assert synced_inodes == []
        buffer.flush()
        buffer.append(2)
    file_inode = path.stat().st_ino
    assert synced_inodes == [file_inode, path.parent.stat().st_ino, file_inode]


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_unsupported_flock_raises_and_leaves_no_new_file(code, path, monkeypatch):
    def fail_flock(*_):
        raise OSError(code, os.strerror(code))

    with lw.Buffer(path=path) as buffer:
        buffer.append(1)
    data = path.read_bytes()
    monkeypatch.setattr(fcntl, "flock", fail_flock)
    with pytest.raises(OSError, match=r"supports file locks.*new"):
        lw.Buffer(path=path.with_name("new"))
    with pytest.raises(OSError, match="supports file locks"):
        lw.Buffer.open(path, "r+")
    assert (os.listdir(path.parent), path.read_bytes()) == ([path.name], data)
    assert len(lw.Buffer.open(path)) == 1
