"""Threaded scenarios for test_stress.py.

Each scenario runs in its own process, because a failure may crash the interpreter.
Compiled code switches threads only where it releases the GIL, so the workers also sleep briefly.
"""

import collections
import copy
import dataclasses
import enum
import os
import pickle
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import leafwise as lw

THREAD_COUNT = 8
Row = collections.namedtuple("Row", ["id", "data"])


def run_tasks_concurrently(tasks):
    barrier = threading.Barrier(len(tasks))

    def run_task(task):
        barrier.wait()
        task()

    with ThreadPoolExecutor(len(tasks)) as pool:
        for future in [pool.submit(run_task, task) for task in tasks]:
            future.result()


def create_row(ids):
    return {"id": ids, "data": np.multiply.outer(ids, np.ones(200, int))}


def check_rows(rows):
    assert (rows["data"] == rows["id"][..., None]).all()


def append_rows(buffer, ids, appended_ids):
    for row_id in ids:
        buffer.append(create_row(row_id))
        appended_ids.append(row_id)
        time.sleep(1e-5)


def append_to_growing_buffers(directory):
    """Append concurrently while the buffer grows, which replaces its `Records` and file mapping."""
    for index in range(60):
        path = directory / f"{index}" if index % 6 else None
        buffer = lw.Buffer(1000 if index % 2 else None, path=path)
        id_ranges = [range(first, 160, THREAD_COUNT) for first in range(THREAD_COUNT)]
        run_tasks_concurrently([partial(append_rows, buffer, ids, []) for ids in id_ranges])
        check_rows(buffer[:])
        assert sorted(buffer[:]["id"]) == list(range(160))


def call_every_buffer_method(directory):
    for index, (capacity, is_in_file) in enumerate([(None, 0), (16, 0), (None, 1), (16, 1)]):
        path = directory / f"{index}" if is_in_file else None
        writer = lw.Buffer(capacity, path=path)
        writer.append(create_row(0))
        reader = lw.Buffer.open(path) if is_in_file else writer
        tasks = [partial(call_random_methods, writer, reader, directory, seed) for seed in range(8)]
        run_tasks_concurrently(tasks)
        check_rows(reader[:])
        assert len(reader) == len(writer)


def call_random_methods(writer, reader, directory, seed):
    rng, checkpoint = np.random.default_rng(seed), directory / f"checkpoint{seed}"

    def save_and_load_buffer(buffer):
        lw.save(buffer, checkpoint)
        check_rows(lw.load(checkpoint, like=writer)[:])

    def replace_row(_):
        if reader is writer:
            writer[-1] = create_row(seed)

    calls = [
        *[lambda _: writer.append(create_row(int(rng.integers(999))))] * 4,
        *[lambda _: writer.extend(create_row(rng.integers(999, size=rng.integers(30))))] * 2,
        lambda _: writer.clear(),
        lambda buffer: buffer.flush(),
        lambda buffer: check_rows(buffer[:]),
        lambda buffer: check_rows(buffer[-1]),
        lambda buffer: check_rows(buffer.sample(4, rng)),
        lambda buffer: check_rows(buffer.sample(2, window=2)),
        lambda buffer: check_rows(pickle.loads(pickle.dumps(buffer))[:]),
        lambda buffer: check_rows(copy.copy(buffer)[:]),
        repr,
        replace_row,
        save_and_load_buffer,
    ]
    for _ in range(50):
        try:
            calls[rng.integers(len(calls))]([writer, reader][rng.integers(2)])
        except IndexError:  # Another thread has cleared the buffer.
            time.sleep(1e-5)


def close_buffers_during_calls(directory):
    """Every call must either complete or raise the ValueError for a closed buffer."""

    def repeat_call_until_closed(call):
        try:
            while True:
                call()
                time.sleep(1e-5)
        except ValueError as error:
            if "closed" not in str(error):
                raise

    def close_buffers_after_appends(buffers, appended_ids):
        while len(appended_ids) < 20:
            time.sleep(1e-4)
        for buffer in buffers:
            buffer.close()

    for index in range(15):
        path, appended_ids = directory / f"{index}", [0]
        writer = lw.Buffer(path=path)
        writer.append(create_row(0))
        reader = lw.Buffer.open(path)
        calls = [partial(append_rows, writer, [first], appended_ids) for first in range(3)]
        calls += [lambda buffer=buffer: check_rows(buffer.sample(4)) for buffer in (writer, reader)]
        calls += [reader.state_dict]
        closers = [partial(close_buffers_after_appends, [writer, reader], appended_ids)] * 2
        run_tasks_concurrently(
            [partial(repeat_call_until_closed, call) for call in calls] + closers
        )
        assert sorted(lw.Buffer.open(path)[:]["id"]) == sorted(appended_ids)


def fork_readers_during_appends(directory):
    """A forked child must be able to read the buffer, even if a parent thread held its lock."""

    def fork_readers(buffer):
        for _ in range(3):
            pid = os.fork()
            if pid == 0:
                try:
                    check_rows(buffer[:])
                    os._exit(0)
                finally:
                    os._exit(1)
            assert os.waitpid(pid, 0)[1] == 0

    for index in range(6):
        buffer = lw.Buffer(path=directory / f"{index}")
        buffer.append(create_row(0))
        writers = [partial(append_rows, buffer, range(40), [])] * 3
        run_tasks_concurrently([*writers, partial(fork_readers, buffer)])


def append_classes_to_loaded_buffers(directory):
    """The first append of a `Row` replaces the schema while other threads are using it."""

    def append_and_read_row(buffer, row_id):
        buffer.append(Row(**create_row(row_id)))
        check_rows(buffer[:]._asdict())

    for _ in range(30):
        buffer = lw.Buffer()
        buffer.append(create_row(0))
        buffer = lw.Buffer.from_state_dict(buffer.state_dict())
        run_tasks_concurrently(
            [partial(append_and_read_row, buffer, index) for index in range(1, 9)]
        )
        assert sorted(buffer[:].id) == list(range(9))


class SlowKey(enum.Enum):
    """A key whose `__hash__` releases the GIL during a lookup in the key-order cache."""

    FIRST = 1

    def __hash__(self):
        time.sleep(1e-5)
        return 1


def evict_key_orders_and_classes(directory):
    """Overflow the key-order cache and the class cache repeatedly while other threads read them."""

    def map_new_trees(seed):
        rng = np.random.default_rng(seed)
        for index in range(100):
            for inner in range(10):
                keys = [f"{seed}.{index}.{inner}", *[f"k{key}" for key in rng.permutation(5)]]
                for order in (keys, keys[::-1]):
                    tree = (lw.Tree if inner % 2 else dict)({key: key for key in order})
                    assert lw.leaves(tree) == sorted(keys)
                    assert list(lw.map(len, tree).items()) == [(key, len(key)) for key in order]
            for base in (dict, list, object):
                value = type("Temporary", (base,), {})()
                assert lw.arrays([value, np.zeros(1)])[0].shape == (1,)
                assert len(lw.leaves(value)) == (base is object)
            assert lw.map(abs, {SlowKey.FIRST: -index}) == {SlowKey.FIRST: index}
        record = dataclasses.make_dataclass("Record", ["x"])
        assert lw.map(abs, record(-seed)) == record(seed)

    run_tasks_concurrently([partial(map_new_trees, seed) for seed in range(THREAD_COUNT)])


if __name__ == "__main__":
    sys.setswitchinterval(1e-5)
    with tempfile.TemporaryDirectory() as temporary_directory:
        globals()[sys.argv[1]](Path(temporary_directory))
