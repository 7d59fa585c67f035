"""The worker threads and the queue of `save(wait=False)`."""

import os
import sys
import threading

import numpy as np
import pytest

import leafwise as lw
from leafwise.checkpoint import background


@pytest.fixture
def disk_ready(monkeypatch):
    """Return an event. Every background save blocks at its first `fsync` until the event is set."""
    event = threading.Event()
    main_thread = threading.main_thread()
    monkeypatch.setattr(
        os, "fsync", lambda _: threading.current_thread() is main_thread or event.wait(60)
    )
    yield event
    event.set()


def count_calls(function):
    events = []
    sys.setprofile(lambda _, event, __: events.append(event))
    try:
        function()
    finally:
        sys.setprofile(None)
    return len(events)


@pytest.mark.parametrize("directory_count", [1, 50])
def test_queued_saves_use_bounded_threads_and_constant_work(tmp_path, disk_ready, directory_count):
    futures = []

    def save_next_file():
        directory = tmp_path / str(len(futures) % directory_count)
        futures.append(lw.save(len(futures), f"{directory}/", wait=False))

    old_threads = set(threading.enumerate())
    call_counts = []
    for _ in range(2):
        for _ in range(97):
            save_next_file()
        # Take the minimum, because a garbage collection runs finalizers, which add to the count.
        call_counts.append(min(count_calls(save_next_file) for _ in range(3)))
    assert call_counts[1] < call_counts[0] + 50
    assert len(set(threading.enumerate()) - old_threads) <= min(4, directory_count)
    disk_ready.set()
    assert [future.result(60) for future in futures] == [None] * 200
    steps = [lw.load(tmp_path / str(index)) for index in range(directory_count)]
    assert steps == list(range(200 - directory_count, 200))


def test_a_done_callback_may_wait_for_a_later_save(tmp_path, disk_ready):
    first, second = (lw.save(step, tmp_path / "file", wait=False) for step in (1, 2))
    steps, is_loaded = [], threading.Event()
    first.add_done_callback(lambda _: (steps.append(lw.load(tmp_path / "file")), is_loaded.set()))
    disk_ready.set()
    assert is_loaded.wait(60)
    assert (steps, second.done()) == ([2], True)


def test_a_done_callback_that_exits_does_not_stop_later_saves(tmp_path, disk_ready):
    first, second = (lw.save(step, tmp_path / "file", wait=False) for step in (1, 2))
    first.add_done_callback(sys.exit)
    disk_ready.set()
    second.result(60)
    assert lw.load(tmp_path / "file") == 2


def test_a_save_waits_while_too_many_bytes_are_pending(tmp_path, disk_ready, monkeypatch):
    monkeypatch.setattr(background, "_MAX_PENDING_BYTES", 100)
    futures = [lw.save(np.ones(10), tmp_path / "file", wait=False) for _ in range(2)]
    threading.Timer(0.05, disk_ready.set).start()
    last = lw.save(np.ones(10), tmp_path / "file", wait=False)
    assert futures[0].done()
    last.result(60)


def test_a_load_through_a_symlink_waits_for_the_save_of_its_target(tmp_path, disk_ready):
    (tmp_path / "latest").symlink_to(tmp_path / "run" / "model.safetensors")
    lw.save(1, f"{tmp_path}/run/", wait=False)
    threading.Timer(0.05, disk_ready.set).start()
    assert lw.load(tmp_path / "latest") == 1
