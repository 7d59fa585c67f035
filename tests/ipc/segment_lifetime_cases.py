"""Test cases for the lifetime of shared segments. Run all with `python segment_lifetime_cases.py`.

Each case runs in a forked child, so that torch is imported once and no case affects another.
"""

import gc
import pickle
import sys
import threading
from functools import partial
from multiprocessing import active_children
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from process_cases import FORK, create_loader, get_segments, is_expected_batch, wait_until
from torch.utils.data import DataLoader, IterableDataset

import leafwise as lw
from leafwise.ipc import pool, segment


class GeneratorDataset(IterableDataset):
    def __init__(self, generate_batches):
        self.generate_batches = generate_batches

    def __iter__(self):
        return self.generate_batches()


def load_in_worker(generate_batches, **options):
    options |= {"num_workers": 1, "multiprocessing_context": FORK, "timeout": 60}
    return DataLoader(
        GeneratorDataset(generate_batches), None, collate_fn=lambda batch: batch, **options
    )


def shorten_timeouts():
    pool._IDLE_TIMEOUT_SECONDS = segment._SWEEP_INTERVAL_SECONDS = 0.05


def check_cached_results_leave_mappings_available():
    segment.MAX_MAPPINGS = 20

    def generate_batches_with_full_cache():
        cache = [lw.collate([torch.full((4096,), index)]) for index in range(300)]
        mapping_count = len(get_segments())
        is_intact = all((batch == index).all() for index, batch in enumerate(cache))
        yield mapping_count, is_intact, len(ForkingPickler.dumps(cache[-1])), cache[-1]

    for mapping_count, is_intact, message_size, batch in load_in_worker(
        generate_batches_with_full_cache
    ):
        assert mapping_count <= 20
        assert is_intact
        assert message_size < 1000  # A result in private memory is still sent in a segment.
        assert (batch == 299).all()


def check_receiver_copies_at_mapping_limit():
    segment.MAX_MAPPINGS = 20
    batches = list(create_loader(100))
    assert len(get_segments()) <= 20
    assert all(is_expected_batch(batch["large"], index) for index, batch in enumerate(batches))


def check_idle_workers_release_memory():
    shorten_timeouts()
    loader = create_loader(40, persistent_workers=True)
    for _ in range(2):
        batches = list(loader)
        assert get_segments()
        assert all(is_expected_batch(batch["large"], index) for index, batch in enumerate(batches))
        del batches
        pids = ["self", *[worker.pid for worker in active_children()]]
        assert len(pids) == 3
        wait_until(lambda pids=pids: not any(map(get_segments, pids)))


def check_deleted_result_releases_memory():
    shorten_timeouts()
    result = lw.sendable([np.ones(10_000), torch.ones(10_000)])
    assert len(get_segments()) == 2
    del result
    wait_until(lambda: not get_segments() and threading.active_count() == 1)


def check_result_is_sendable_after_idle_timeout():
    shorten_timeouts()
    result = lw.sendable([np.arange(10_000), torch.arange(10_000)])
    wait_until(lambda: not pool.POOL.segments)
    assert lw.equal(pickle.loads(ForkingPickler.dumps(result)), result)


def check_consumer_cannot_modify_worker_cache():
    def generate_cached_batch(library):
        cached = lw.collate([{"x": np.zeros(10_000)}] * 2, library=library)
        for _ in range(6):
            yield cached

    for library in ("numpy", "torch"):
        for batch in load_in_worker(partial(generate_cached_batch, library), prefetch_factor=1):
            assert not batch["x"].any()
            batch["x"] += 1


def check_uncached_batch_is_not_copied():
    """Check that the receiver does not copy a batch that the sender no longer references.

    A reference cycle in `collate` would keep the batch alive in the sender, and force a copy.
    """

    def generate_zero_copy_flags():
        gc.disable()
        for library in ("numpy", "torch"):
            samples = [{"x": np.zeros(10_000), "y": 1}] * 2
            message = ForkingPickler.dumps(lw.collate(samples, library=library))
            received = pickle.loads(message)
            is_released = not any(pooled.is_leased() for pooled in pool.POOL.segments)
            yield is_released and not any(pooled.is_free() for pooled in pool.POOL.segments)
            del received

    assert list(load_in_worker(generate_zero_copy_flags)) == [True, True]


def check_deletion_runs_no_python_code():
    """Check that deleting an array runs no Python code, which could suppress KeyboardInterrupt."""
    sources = [np.ones(10_000), torch.ones(10_000), torch.ones(2)]
    trees = [pickle.loads(ForkingPickler.dumps(lw.sendable(sources))), lw.sendable(sources)]
    calls = []
    gc.disable()
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    del trees
    sys.setprofile(None)
    assert calls == []
    assert all(pooled.is_free() for pooled in pool.POOL.segments)


def check_pickling_failure_does_not_delay_exit():
    def send_unpicklable():
        FORK.Queue().put(lw.sendable([torch.ones(10_000), threading.Lock()]))
        with pytest.raises(TypeError, match="pickle"):
            FORK.Pipe()[1].send(lw.sendable([np.ones(10_000), threading.Lock()]))

    sender = FORK.Process(target=send_unpicklable, daemon=True)
    sender.start()
    sender.join(30)
    assert sender.exitcode == 0


if __name__ == "__main__":
    torch.set_num_threads(1)
    gc.freeze()  # Speeds up the garbage collections in `wait_until`.
    failures = []
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            process = FORK.Process(target=check, name=name)
            process.start()
            process.join()
            failures += [name] * (process.exitcode != 0)
    assert not failures, failures
