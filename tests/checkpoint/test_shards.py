"""Sharded checkpoints, and background saves."""

import json
import os
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from test_save_load import assert_equals_sample_tree, make_sample_tree

import leafwise as lw
from libraries import assert_same
from raw_files import write_raw_safetensors_file
from strategies import raises_at

INDEX = "model.safetensors.index.json"


def make_state(step):
    return {"layers": [np.full(4, step) for _ in range(3)], "step": step}


def read_shard_names(directory):
    return set(json.loads((directory / INDEX).read_text())["weight_map"].values())


@pytest.mark.parametrize("mmap", [False, True])
def test_sample_tree_round_trips_through_shards(tmp_path, mmap):
    lw.save(make_sample_tree(), tmp_path / "new" / "directory", max_shard_size=40)
    for name in ("", INDEX, "model.safetensors"):
        assert_equals_sample_tree(lw.load(tmp_path / "new" / "directory" / name, mmap=mmap))


@pytest.mark.parametrize("size", [1000, "1KB", "0.001 MB", np.int64(1000)])
def test_shard_exceeds_max_shard_size_only_if_it_has_one_tensor(tmp_path, size):
    lengths = {"a": 600, "b": 400, "c": 1, "d": 3000, "e": 0, "f": 1000}
    lw.save(
        {key: np.ones(length, "u1") for key, length in lengths.items()},
        tmp_path,
        max_shard_size=size,
    )
    shards = [lw.load(tmp_path / name) for name in sorted(read_shard_names(tmp_path))]
    assert [sorted(shard) for shard in shards] == [["a", "b"], ["c"], ["d"], ["e", "f"]]
    assert json.loads((tmp_path / INDEX).read_text())["metadata"]["total_size"] == 5001


@pytest.mark.parametrize("size", [0, -1, "5", "big", 1.5, True])
def test_save_rejects_invalid_max_shard_size(tmp_path, size):
    with pytest.raises(ValueError, match="max_shard_size"):
        lw.save(1, tmp_path, max_shard_size=size)


def test_save_removes_stale_shards_and_keeps_other_files(tmp_path):
    other_names = {"config.json", "optimizer.safetensors", "model-00001-of-00009.safetensors"}
    for name in other_names:
        (tmp_path / name).write_text("unrelated")
    for step, size in enumerate([None, 32, 64, None, 1000]):
        lw.save(make_state(step), tmp_path, max_shard_size=size)
        assert_same(lw.load(tmp_path), make_state(step))
        checkpoint_names = (
            {"model.safetensors"} if size is None else {INDEX, *read_shard_names(tmp_path)}
        )
        assert set(os.listdir(tmp_path)) == other_names | checkpoint_names


def test_tree_without_arrays_round_trips_through_an_index(tmp_path):
    lw.save({"step": 1}, tmp_path, max_shard_size=1)
    assert lw.load(tmp_path) == {"step": 1}


def test_load_of_a_directory_does_not_fall_back_to_other_files(tmp_path):
    lw.save(1, tmp_path / "adapter.safetensors")
    with pytest.raises(FileNotFoundError, match=r"adapter\.safetensors', pass its path"):
        lw.load(tmp_path)


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        ("absent.safetensors", "missing"),
        ("x" * 5000, "missing"),
        ("../outside.safetensors", "outside its directory"),
        ("..\\outside.safetensors", "outside its directory"),
        ("{outside}", "outside its directory"),
        ("a\0", "only printable characters"),
        ("", "not a regular file"),
        ("other.safetensors", "does not contain the tensor 'w'"),
        (INDEX, "in the shard"),
        (7, "index is corrupt"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_load_rejects_an_invalid_index(tmp_path, shard, message):
    directory, outside = tmp_path / "model", tmp_path / "outside.safetensors"
    directory.mkdir()
    write_raw_safetensors_file(outside, {"w": np.ones(1)})
    write_raw_safetensors_file(directory / "other.safetensors", {"v": np.ones(1)})
    shard = str(outside) if shard == "{outside}" else shard
    (directory / INDEX).write_text(json.dumps({"weight_map": {"w": shard}}))
    with pytest.raises(lw.FileError, match=message):
        lw.load(directory)
    lw.save(make_state(1), directory, max_shard_size=32)
    assert outside.exists()
    assert_same(lw.load(directory), make_state(1))


def test_load_follows_symlinked_shards(tmp_path):
    lw.save(make_state(1), tmp_path / "blobs", max_shard_size=32)
    (tmp_path / "snapshot").mkdir()
    for blob in (tmp_path / "blobs").iterdir():
        (tmp_path / "snapshot" / blob.name).symlink_to(blob)
    assert_same(lw.load(tmp_path / "snapshot"), make_state(1))


def test_load_detects_a_corrupt_shard_or_index(tmp_path):
    lw.save(make_state(1), tmp_path, max_shard_size=32)
    last = tmp_path / max(read_shard_names(tmp_path))
    last.write_bytes(last.read_bytes()[:-1] + b"\x01")
    with raises_at(lw.FileError, ("layers", 2), "checksum"):
        lw.load(tmp_path)
    index = tmp_path / INDEX
    index.write_text(index.read_text().replace('value\\",1', 'value\\",3'))
    with pytest.raises(lw.FileError, match="structure is corrupt"):
        lw.load(tmp_path, select="step")


# The script forks once for each file system call of a save, and kills the child before that call.
KILLED_SAVES_SCRIPT = """
import itertools, os, shutil, signal, sys
import numpy as np, leafwise as lw

directory, old_size, new_size, wait = sys.argv[1], *map(eval, sys.argv[2:])
make_state = lambda step: {"layers": [np.full(4, step) for _ in range(3)], "step": step}

def save_and_kill_at_call(call_index):
    calls = itertools.count()
    def wrap_system_call(function):
        def call_function(*args, **kwargs):
            if next(calls) == call_index:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*args, **kwargs)
        return call_function
    for name in ("open", "fsync", "chmod", "replace", "remove"):
        setattr(os, name, wrap_system_call(getattr(os, name)))
    future = lw.save(make_state(1), directory, max_shard_size=new_size, wait=wait)
    wait or future.result()
    os._exit(0)

for call_index in itertools.count():
    shutil.rmtree(directory)
    os.mkdir(directory)
    lw.save(make_state(0), directory, max_shard_size=old_size)
    child = os.fork() or save_and_kill_at_call(call_index)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    loaded = lw.load(directory)
    assert status in (0, -signal.SIGKILL) and lw.equal(loaded, make_state(loaded["step"]))
    print(loaded["step"], end="")
    sys.stdout.flush()
    if status == 0:
        break
"""


def run_script(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, timeout=100)


@pytest.mark.parametrize(
    ("old", "new", "wait"),
    [(32, 64, True), (None, 64, True), (32, None, True), (32, 64, False), (None, None, False)],
)
def test_save_killed_at_any_step_leaves_the_old_or_new_checkpoint(tmp_path, old, new, wait):
    result = run_script(KILLED_SAVES_SCRIPT, tmp_path, old, new, wait)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("00")
    assert result.stdout.endswith("11")
    assert list(result.stdout) == sorted(result.stdout)


def test_failed_save_removes_its_shards(tmp_path, monkeypatch):
    def replace_or_raise(source, target, original_replace=os.replace):
        if target.endswith(INDEX):
            raise OSError("the disk is full")
        original_replace(source, target)

    lw.save(make_state(0), tmp_path, max_shard_size=32)
    before = set(os.listdir(tmp_path))
    monkeypatch.setattr(os, "replace", replace_or_raise)
    with pytest.raises(OSError, match="the disk is full"):
        lw.save(make_state(1), tmp_path, max_shard_size=32)
    assert set(os.listdir(tmp_path)) == before


def test_load_during_concurrent_saves_is_consistent(tmp_path):
    lw.save(make_state(0), tmp_path, max_shard_size=32)
    code = """
import sys, numpy as np, leafwise as lw
for step in range(1, 60):
    tree = {"layers": [np.full(4, step) for _ in range(3)], "step": step}
    lw.save(tree, sys.argv[1], max_shard_size=32 if step % 3 else None)
"""
    with subprocess.Popen([sys.executable, "-c", code, tmp_path]) as writer:
        while writer.poll() is None:
            loaded = lw.load(tmp_path)
            assert_same(loaded, make_state(loaded["step"]))
    assert lw.load(tmp_path)["step"] == 59


@pytest.fixture
def disk_ready(monkeypatch):
    """Return an event. Every background save blocks at its first `fsync` until the event is set."""
    event, original_fsync = threading.Event(), os.fsync

    def wait_and_sync_file(descriptor):
        assert threading.current_thread() is threading.main_thread() or event.wait(30)
        original_fsync(descriptor)

    monkeypatch.setattr(os, "fsync", wait_and_sync_file)
    yield event
    event.set()


@pytest.mark.parametrize("row_count", [3, 5000])
def test_background_save_ignores_later_changes_to_the_tree(
    lib, tmp_path, disk_ready, monkeypatch, row_count
):
    monkeypatch.chdir(tmp_path)
    values = np.arange(row_count * 1000, dtype="int32").reshape(row_count, 1000)
    tree = {"w": lib.make_strided(values), "b": lib.array(1.5), "log": ["a"]}
    # The first save blocks the queue, so the second cannot read its arrays before `disk_ready`.
    first = lw.save(0, "file", wait=False)
    future = lw.save(tree, "file", wait=False)
    tree["w"] *= 0
    tree["log"].append("b")
    monkeypatch.chdir(tmp_path.parent)
    assert (future.done(), future.cancel()) == (False, False)
    disk_ready.set()
    assert (first.result(), future.result()) == (None, None)
    expected = {"w": lib.array(values), "b": lib.array(1.5), "log": ["a"]}
    assert_same(lw.load(tmp_path / "file"), expected)


@pytest.mark.parametrize("wait_for_last", [False, True])
def test_saves_and_loads_of_one_path_run_in_order(tmp_path, disk_ready, wait_for_last):
    for step in range(5):
        lw.save(make_state(step), tmp_path / "new", max_shard_size=32, wait=False)
    threading.Timer(0.05, disk_ready.set).start()
    future = lw.save(make_state(5), tmp_path / "new", wait=wait_for_last)
    assert_same(lw.load(tmp_path / "new"), make_state(5))
    assert wait_for_last or future.done()
    assert os.listdir(tmp_path / "new") == ["model.safetensors"]


def test_background_save_rejects_an_invalid_tree_synchronously(tmp_path):
    with raises_at(lw.LeafError, ("x",)):
        lw.save({"x": object()}, tmp_path / "file", wait=False)


def test_error_is_raised_by_the_future_or_the_next_save(tmp_path, caplog):
    with pytest.raises(FileNotFoundError):
        lw.save(1, tmp_path / "absent" / "file", wait=False).result()
    lw.save(1, tmp_path / "file")
    ignored = lw.save(2, tmp_path / "absent" / "file", wait=False)
    while not ignored.done():
        time.sleep(0.001)
    assert caplog.text.count(" failed: ") == 2
    with pytest.raises(FileNotFoundError, match="an earlier save"):
        lw.save(3, tmp_path / "file")
    assert lw.load(tmp_path / "file") == 3
    lw.save(4, tmp_path / "file")


SLOW_DISK_SCRIPT = """
import atexit, os, sys, time, leafwise as lw
original_fsync = os.fsync
os.fsync = lambda descriptor: (time.sleep(0.1), original_fsync(descriptor))
atexit.register(print, "cleaned up")
"""


@pytest.mark.parametrize(
    "call",
    ["lw.save(7, sys.argv[1], wait=False)", "atexit.register(lw.save, 7, sys.argv[1], wait=False)"],
)
def test_process_exit_waits_for_background_saves(tmp_path, call):
    result = run_script(SLOW_DISK_SCRIPT + call, tmp_path / "file")
    assert (result.returncode, result.stderr) == (0, "")
    assert lw.load(tmp_path / "file") == 7


def test_unretrieved_error_sets_a_nonzero_exit_status(tmp_path):
    result = run_script(
        SLOW_DISK_SCRIPT + "lw.save(7, sys.argv[1], wait=False)", tmp_path / "absent" / "file"
    )
    assert (result.returncode, result.stdout) == (1, "cleaned up\n")
    assert "FileNotFoundError" in result.stderr


def test_single_file_replaces_shards_with_the_same_name(tmp_path):
    path = tmp_path / "n.safetensors"
    lw.save({"a": np.ones(100), "b": np.ones(100)}, path, max_shard_size=800)
    lw.save({"a": np.zeros(1)}, path)
    assert list(tmp_path.iterdir()) == [path]
