"""Replacing a checkpoint: symlinks, variant names, concurrent saves, and killed saves."""

import errno
import fcntl
import json
import os
import platform
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import filelock
import numpy as np
import pytest

import leafwise as lw
from leafwise.io.staging import create_staging_area
from libraries import assert_same
from raw_files import write_raw_safetensors_file

INDEX = "model.safetensors.index.json"


def make_state(step):
    return {"layers": [np.full(4, step) for _ in range(3)], "step": step}


def read_shard_names(index_path):
    return set(json.loads(index_path.read_text())["weight_map"].values())


def assert_only_one_checkpoint(directory, other_names=()):
    state = lw.load(directory)
    assert_same(state, make_state(state["step"]))
    names = set(os.listdir(directory)) - set(other_names)
    expected = {INDEX, *read_shard_names(directory / INDEX)} if INDEX in names else None
    assert names == (expected or {"model.safetensors"})


def run_script(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, check=False, timeout=200)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(params=["flock", "no flock"])
def lock_support(request, monkeypatch):
    def raise_not_implemented(*_, **__):
        raise OSError(errno.ENOSYS, "Function not implemented")

    if request.param == "no flock":
        monkeypatch.setattr(filelock, "lock_descriptor", raise_not_implemented)
    return request.param


@pytest.mark.parametrize("new_size", [None, 64])
@pytest.mark.parametrize("old_size", [None, 32])
def test_symlinks_are_replaced_and_their_targets_kept(tmp_path, old_size, new_size):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir(), snapshot.mkdir()
    lw.save(make_state(0), blobs, max_shard_size=old_size)
    contents = {path: path.read_bytes() for path in blobs.iterdir()}
    for path in contents:
        (snapshot / path.name).symlink_to(path)
    lw.save(make_state(1), snapshot, max_shard_size=new_size)
    assert {path: path.read_bytes() for path in blobs.iterdir()} == contents
    assert not any(path.is_symlink() for path in snapshot.iterdir())
    assert lw.load(snapshot)["step"] == 1
    assert_only_one_checkpoint(snapshot)


def test_save_replaces_a_dangling_symlink_in_a_symlinked_directory(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    (tmp_path / "real" / "model.safetensors").symlink_to(tmp_path / "absent")
    lw.save(1, tmp_path / "link")
    assert lw.load(tmp_path / "real") == 1
    assert sorted(os.listdir(tmp_path)) == ["link", "real"]


VARIANT_FILE = "diffusion_pytorch_model.fp16.safetensors"
VARIANT_INDEX = "diffusion_pytorch_model.safetensors.index.fp16.json"


@pytest.mark.parametrize("max_shard_size", [None, 32])
@pytest.mark.parametrize(
    "old_index",
    [
        VARIANT_INDEX,
        # Older diffusers releases use this index name.
        "diffusion_pytorch_model.safetensors.fp16.index.json",
        # leafwise 0.3.0 used this index name.
        "diffusion_pytorch_model.fp16.safetensors.index.json",
    ],
)
def test_variant_checkpoint_is_loaded_and_replaced(tmp_path, old_index, max_shard_size):
    default = tmp_path / "diffusion_pytorch_model.safetensors"
    lw.save(make_state(9), default, max_shard_size=32)
    other_names = set(os.listdir(tmp_path))
    shard = "diffusion_pytorch_model.fp16-00001-of-00001.safetensors"
    write_raw_safetensors_file(tmp_path / shard, {"w": np.ones(2)})
    (tmp_path / old_index).write_text(json.dumps({"weight_map": {"w": shard}}))
    for name in (VARIANT_FILE, old_index):
        assert_same(lw.load(tmp_path / name), {"w": np.ones(2)})
    lw.save(make_state(1), tmp_path / VARIANT_FILE, max_shard_size=max_shard_size)
    expected = {VARIANT_FILE}
    if max_shard_size is not None:
        expected = {VARIANT_INDEX, *read_shard_names(tmp_path / VARIANT_INDEX)}
    assert set(os.listdir(tmp_path)) == other_names | expected
    assert (lw.load(tmp_path / VARIANT_FILE)["step"], lw.load(default)["step"]) == (1, 9)


@pytest.mark.parametrize(
    ("name", "index"),
    [
        ("model.v1.5.safetensors", "model.safetensors.index.v1.5.json"),
        ("llama-3.1.safetensors", "llama-3.1.safetensors.index.json"),
        ("unet.safetensors.index.ema.json", "unet.safetensors.index.ema.json"),
    ],
)
def test_index_filename_is_derived_from_the_checkpoint_name(tmp_path, name, index):
    lw.save(make_state(1), tmp_path / name, max_shard_size=32)
    assert [path.name for path in tmp_path.glob("*.json")] == [index]
    assert_same(lw.load(tmp_path / name), make_state(1))


def test_shards_that_another_index_lists_are_kept(tmp_path):
    lw.save(make_state(0), tmp_path, max_shard_size=32)
    copy = tmp_path / "model.safetensors.index.old.json"
    copy.write_text((tmp_path / INDEX).read_text())
    for step in (1, 2):
        lw.save(make_state(step), tmp_path, max_shard_size=32)
    assert_same(lw.load(copy), make_state(0))
    assert_only_one_checkpoint(tmp_path, {copy.name, *read_shard_names(copy)})


def test_save_rejects_a_shard_name_that_load_would_reject(tmp_path):
    with pytest.raises(lw.FileError, match="outside its directory"):
        lw.save(make_state(0), tmp_path / "c:model.safetensors", max_shard_size=32)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("sizes", [(32, None), (None, 32), (32, 64)])
def test_concurrent_save_at_any_step_leaves_one_checkpoint(
    tmp_path, monkeypatch, lock_support, sizes
):
    """Pause one save at a file system call, and start a second save.

    The first save resumes when the second save has finished or is blocked on the lock.
    """
    countdown, futures, resume = 0, [], threading.Event()

    def wrap_system_call(function):
        def call_function(*arguments):
            nonlocal countdown
            if threading.current_thread() is threading.main_thread():
                countdown -= 1
                if countdown == 0:
                    futures.append(pool.submit(lw.save, make_state(2), tmp_path, **options))
                    futures[-1].add_done_callback(lambda _: resume.set())
                    assert resume.wait(60)
            return function(*arguments)

        return call_function

    options, sleep = {"max_shard_size": sizes[1]}, time.sleep
    monkeypatch.setattr(time, "sleep", lambda seconds: (resume.set(), sleep(seconds)))
    monkeypatch.setattr(os, "fsync", lambda _: None)
    for name in ("replace", "remove", "listdir"):
        monkeypatch.setattr(os, name, wrap_system_call(getattr(os, name)))
    with ThreadPoolExecutor(1) as pool:
        for step in range(1, 100):
            lw.save(make_state(0), tmp_path, max_shard_size=64)
            countdown = step
            resume.clear()
            lw.save(make_state(1), tmp_path, max_shard_size=sizes[0])
            if countdown > 0:
                break
            futures[-1].result()
            assert_only_one_checkpoint(tmp_path)
    assert 5 < len(futures) < 99


RACING_PROCESSES_SCRIPT = """
import os, sys, numpy as np, leafwise as lw

lw.save(0, sys.argv[1])
children = []
for index, size in enumerate([None, 32, 64]):
    children.append(os.fork())
    if children[-1] == 0:
        for step in range(15):
            state = {"layers": [np.full(4, step) for _ in range(3)], "step": step}
            lw.save(state, sys.argv[1], max_shard_size=size)
            loaded = lw.load(sys.argv[1])
            assert (np.stack(loaded["layers"]) == loaded["step"]).all()
        os._exit(0)
assert [os.waitpid(child, 0)[1] for child in children] == [0, 0, 0]
"""


def test_concurrent_processes_leave_one_checkpoint(tmp_path):
    run_script(RACING_PROCESSES_SCRIPT, tmp_path)
    assert_only_one_checkpoint(tmp_path)


def test_concurrent_threads_leave_one_checkpoint(tmp_path):
    def save_and_load_state(step):
        size = (None, 32, 64)[step % 3]
        future = lw.save(make_state(step), tmp_path, max_shard_size=size, wait=step % 2 == 0)
        state = lw.load(tmp_path, mmap=step % 5 == 0)
        assert_same(state, make_state(state["step"]))
        assert future is None or future.done()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(save_and_load_state, range(60)))
    assert_only_one_checkpoint(tmp_path)


# The script kills a save before each of its file system calls in turn. After each kill, a save
# under another name in the same directory must remove the leftover files.
KILLED_SAVES_SCRIPT = """
import itertools, json, os, signal, sys, numpy as np, leafwise as lw

directory, index = sys.argv[1], os.path.join(sys.argv[1], "model.safetensors.index.json")
os.fsync = lambda descriptor: None
state = [np.ones(4), np.ones(4)]

def save_and_kill_at_call(fatal_call, size):
    calls = itertools.count()
    def wrap_system_call(function):
        def call_function(*arguments):
            if next(calls) == fatal_call:
                os.kill(os.getpid(), signal.SIGTERM)
            return function(*arguments)
        return call_function
    for name in ("fsync", "replace", "remove", "rmdir"):
        setattr(os, name, wrap_system_call(getattr(os, name)))
    lw.save(state, directory, max_shard_size=size)
    os._exit(0)

def list_unreferenced_files():
    names = set(os.listdir(directory)) - {"other", "model.safetensors", os.path.basename(index)}
    if os.path.exists(index):
        names -= set(json.load(open(index))["weight_map"].values())
    return names

for old_size, new_size in [(32, 32), (None, 32), (32, None)]:
    for fatal_call in itertools.count():
        lw.save(state, directory, max_shard_size=old_size)
        status = os.waitpid(os.fork() or save_and_kill_at_call(fatal_call, new_size), 0)[1]
        if status == 0:
            break
        assert os.waitstatus_to_exitcode(status) == -signal.SIGTERM and list_unreferenced_files()
        lw.save(0, os.path.join(directory, "other"))
        assert not list_unreferenced_files(), (fatal_call, list_unreferenced_files())
        assert lw.equal(lw.load(directory), state)
    assert fatal_call > 5
"""


def test_next_save_removes_the_files_of_a_killed_save(tmp_path):
    run_script(KILLED_SAVES_SCRIPT, tmp_path)


ORPHANED_CHILD_SCRIPT = """
import os, sys, leafwise as lw

def fork_and_kill_parent(*_):
    if os.fork() == 0:
        print("forked", flush=True)
        sys.stdin.read()
    os._exit(0)

os.replace = fork_and_kill_parent
lw.save(0, sys.argv[1])
"""


def test_a_forked_child_does_not_keep_the_locks_of_its_dead_parent(tmp_path):
    command = [sys.executable, "-c", ORPHANED_CHILD_SCRIPT, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert (process.stdout.readline(), process.wait()) == (b"forked\n", 0)
        lw.save(make_state(1), tmp_path, wait=False).result(60)
        assert_only_one_checkpoint(tmp_path)


@pytest.mark.parametrize("is_idle", [False, True])
@pytest.mark.parametrize("is_locked", [False, True])
@pytest.mark.parametrize("is_remote", [False, True])
def test_only_abandoned_temporary_files_are_removed(
    tmp_path, monkeypatch, lock_support, is_remote, is_locked, is_idle
):
    with monkeypatch.context() as patch:
        if is_remote:
            patch.setattr(platform, "node", lambda: "another host")
        staging = create_staging_area(str(tmp_path))
    staged = tmp_path / staging.get_path("0")
    staged.touch()
    if not is_locked:
        staging.lock.close()
    if is_idle:
        for path in staged.parent.iterdir():
            os.utime(path, (0, 0))
    lw.save(1, tmp_path / "file")
    if lock_support == "flock":
        assert staged.exists() == (is_locked or (is_remote and not is_idle))
    else:
        assert staged.exists() == (not is_idle)
    staging.lock.close()


def test_a_shard_that_no_index_lists_is_removed(tmp_path):
    for max_shard_size in (None, 32):
        (tmp_path / "model-0123456789ab-00001-of-00001.safetensors").touch()
        lw.save(make_state(0), tmp_path, max_shard_size=max_shard_size)
        assert_only_one_checkpoint(tmp_path)


def test_shards_are_renamed_only_after_all_files_are_written(tmp_path, monkeypatch):
    visible_names = []

    def record_names(descriptor):
        if not os.path.isdir(descriptor):
            visible_names.append([*tmp_path.rglob("*.safetensors"), *tmp_path.rglob("*.json")])

    monkeypatch.setattr(os, "fsync", record_names)
    lw.save(make_state(0), tmp_path, max_shard_size=32)
    assert visible_names == [[]] * 4


def test_saving_a_file_does_not_list_its_directory(tmp_path, monkeypatch):
    listed_paths, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listed_paths.append(path) or listdir(path))
    for step in range(2):
        lw.save(step, tmp_path / "sample.safetensors")
    assert {os.path.dirname(path) for path in listed_paths} == {str(tmp_path)}


def test_a_staging_directory_that_is_a_symlink_is_an_error(tmp_path):
    (tmp_path / f".leafwise-{os.geteuid()}.tmp").symlink_to(tmp_path / "absent")
    with pytest.raises(PermissionError, match="not a directory owned by this user"):
        lw.save(1, tmp_path / "file")


@pytest.mark.parametrize("error_code", [None, errno.ENOTSUP, errno.EIO])
def test_macos_uses_f_fullfsync(tmp_path, monkeypatch, error_code):
    calls = []

    def record_fcntl(descriptor, command):
        calls.append((command, os.path.isdir(descriptor)))
        if error_code is not None:
            raise OSError(error_code, os.strerror(error_code))

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", record_fcntl)
    monkeypatch.setattr(os, "fsync", lambda _: calls.append("fsync"))
    if error_code == errno.EIO:
        with pytest.raises(OSError, match="Input/output error"):
            lw.save(1, tmp_path / "file")
        assert os.listdir(tmp_path) == []
    else:
        lw.save(1, tmp_path / "file")
        fallback = [] if error_code is None else ["fsync"]
        assert calls == [(51, False), *fallback, (51, True), *fallback]


LOW_DESCRIPTOR_LIMIT_SCRIPT = """
import os, resource, sys, numpy as np, leafwise as lw

os.fsync = lambda descriptor: None
resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
old, new = ([np.full(2, step + index) for index in range(70)] for step in (0, 100))
lw.save(old, sys.argv[1], max_shard_size=1)
results = [lw.load(sys.argv[1], mmap=mmap) for mmap in (False, True, True)]
assert all(lw.equal(result, old) for result in results)

def save_tree_once(path, pending=[new]):
    if pending:
        lw.save(pending.pop(), sys.argv[1], max_shard_size=1)
    return path

assert lw.equal(lw.load(sys.argv[1], rename=save_tree_once), new)
assert lw.equal(results[-1], old)
"""


def test_load_works_with_more_shards_than_file_descriptors(tmp_path):
    run_script(LOW_DESCRIPTOR_LIMIT_SCRIPT, tmp_path)
