"""Test cases that each need a new process. Run a case with `python process_cases.py <name>`."""

import gc
import multiprocessing
import os
import resource
import signal
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import torch
from torch.utils.data import DataLoader

import leafwise as lw
from leafwise.ipc import segment

FORK = multiprocessing.get_context("fork")


class IndexDataset(torch.utils.data.Dataset):
    """A dataset in which every element of sample `i` equals `i`, to detect overwritten batches."""

    def __init__(self, sample_count, get_length=lambda index: 10_000):
        self.sample_count, self.get_length = sample_count, get_length

    def __len__(self):
        return self.sample_count

    def __getitem__(self, index):
        return {
            "large": torch.full((self.get_length(index),), index),
            "small": torch.tensor([index, index]),
        }


def create_loader(sample_count, collate=lw.collate, get_length=lambda index: 10_000, **options):
    options = {"num_workers": 2, "multiprocessing_context": FORK, "timeout": 60} | options
    return DataLoader(IndexDataset(sample_count, get_length), 2, collate_fn=collate, **options)


def is_expected_batch(leaf, batch_index):
    return bool((leaf[0] == 2 * batch_index).all() and (leaf[1] == 2 * batch_index + 1).all())


def get_segments(pid="self"):
    """Return the inodes of the leafwise segments that process `pid` has mapped."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "memfd:leafwise" in line}


def count_descriptors(pid="self"):
    return len(os.listdir(f"/proc/{pid}/fd"))


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        gc.collect()
        time.sleep(0.05)


def check_segments_are_reused():
    seen = set()
    for batch_index, batch in enumerate(create_loader(400)):
        assert is_expected_batch(batch["large"], batch_index)
        seen |= get_segments()
    assert 2 <= len(seen) <= 16, len(seen)


def check_referenced_memory_is_not_overwritten():
    reference_factories = [
        lambda x: x,
        lambda x: x[:, 5:7],
        lambda x: x.numpy(),
        lambda x: memoryview(x.numpy()),
        lambda x: np.from_dlpack(x),
        lambda x: x.untyped_storage(),
        lambda x: x.view(torch.float64).requires_grad_(),
        # torch moves the tensor's storage to shared memory, but the alias keeps the old memory.
        lambda x: (x.numpy(), x.share_memory_())[0],
    ]
    retained = [
        reference_factories[batch_index // 3 % len(reference_factories)](batch["large"])
        if batch_index % 3 == 0
        else None
        for batch_index, batch in enumerate(create_loader(300))
    ]
    for batch_index, reference in list(enumerate(retained))[::3]:
        if isinstance(reference, torch.UntypedStorage):
            reference = torch.empty(0, dtype=torch.int64).set_(reference).view(2, -1)
        if isinstance(reference, torch.Tensor):
            reference = reference.detach().view(torch.int64)
        assert is_expected_batch(np.asarray(reference), batch_index), batch_index


def check_retained_batches_use_no_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    batches = list(create_loader(1000))
    assert all(
        is_expected_batch(x, batch_index)
        for batch_index, batch in enumerate(batches)
        for x in batch.values()
    )
    assert len(get_segments()) > 400
    del batches
    wait_until(lambda: not get_segments())


def check_small_leaf_retains_no_segment():
    list(create_loader(2))  # The first use of multiprocessing opens descriptors permanently.
    gc.collect()
    initial_count = count_descriptors()
    small = [batch["small"] for batch in create_loader(100)]
    wait_until(lambda: not get_segments() and count_descriptors() <= initial_count)
    assert all(is_expected_batch(leaf, batch_index) for batch_index, leaf in enumerate(small))


def check_batch_stays_valid_in_forked_child():
    batches = iter(create_loader(200))
    batch, start_event = next(batches), FORK.Event()
    child = FORK.Process(
        target=lambda: start_event.wait(60) and sys.exit(not is_expected_batch(batch["large"], 0))
    )
    child.start()
    batch = None
    assert sum(1 for _ in batches) == 99
    start_event.set()
    child.join()
    assert child.exitcode == 0


def check_forked_child_does_not_release_parent_batch():
    batches = iter(create_loader(200))
    retained = [next(batches)]
    child = FORK.Process(target=retained.clear)
    child.start()
    child.join()
    assert sum(1 for _ in batches) == 99
    assert is_expected_batch(retained[0]["large"], 0)


def check_batches_cached_in_worker_are_not_overwritten():
    cached = []

    def collate_and_cache(samples):
        cached.append(lw.collate(samples))
        return cached[-1], all(
            is_expected_batch(batch["large"], index) for index, batch in enumerate(cached)
        )

    assert all(is_intact for _, is_intact in create_loader(100, collate_and_cache, num_workers=1))


def check_killed_worker_leaks_no_segments():
    # With `timeout=0`, torch polls for terminated workers.
    batches = iter(create_loader(10_000, timeout=0))
    first = next(batches)
    assert get_segments()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's handler raises asynchronously.
    os.kill(multiprocessing.active_children()[0].pid, signal.SIGKILL)
    try:
        sum(1 for _ in batches)
    except (RuntimeError, ConnectionError):
        pass
    else:
        raise AssertionError("the loader did not raise an error for the killed worker")
    assert is_expected_batch(first["large"], 0)
    del first, batches
    # The kernel frees an anonymous file when its last mapping is removed.
    wait_until(lambda: not get_segments())


def check_killed_parent_leaks_no_segments():
    def consume_batches():
        batches = iter(create_loader(10_000))
        next(batches), next(batches)
        writer.send([worker.pid for worker in multiprocessing.active_children()])
        time.sleep(60)

    def has_exited(worker):
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    reader, writer = FORK.Pipe()
    parent = FORK.Process(target=consume_batches)
    parent.start()
    workers = [psutil.Process(pid) for pid in reader.recv()]
    assert all(get_segments(worker.pid) for worker in workers)
    parent.kill()
    # Segments are anonymous files, so the kernel frees them when the workers exit.
    wait_until(lambda: all(map(has_exited, workers)))


def check_loading_with_limit(limit, max_value):
    set_limit = lambda _: resource.setrlimit(limit, (max_value, max_value))
    collate_repeatedly = lambda samples: [lw.collate(samples)["large"] for _ in range(12)]
    for batch_index, leaves in enumerate(
        create_loader(40, collate_repeatedly, worker_init_fn=set_limit)
    ):
        assert all(
            is_expected_batch(leaf, batch_index) and leaf.add_(1).sum() > 0 for leaf in leaves
        )
    assert batch_index == 19


def check_loading_with_low_descriptor_limit():
    check_loading_with_limit(resource.RLIMIT_NOFILE, 40)


def check_loading_without_shared_memory():
    # This limit makes every segment allocation fail, as exhausted memory would.
    check_loading_with_limit(resource.RLIMIT_FSIZE, 4096)
    assert not get_segments()


def check_unsupported_system_uses_torch_sharing():
    segment.IS_SUPPORTED = False
    for collate in (lw.collate, lambda samples: lw.sendable(lw.stack(samples))):
        batches = list(create_loader(8, collate))
        assert all(
            is_expected_batch(batch["large"], batch_index)
            for batch_index, batch in enumerate(batches)
        )
        assert batches[0]["large"].is_shared()
        assert not get_segments()


def check_torch_sharing_works_without_private_api():
    new_shared, torch.UntypedStorage._new_shared = torch.UntypedStorage._new_shared, None
    lw.sendable(torch.ones(1))  # The first call looks up `_new_shared` and caches the result.
    torch.UntypedStorage._new_shared = new_shared
    check_unsupported_system_uses_torch_sharing()


def check_exiting_sender_waits_for_receiver():
    queue = FORK.Queue()
    sender = FORK.Process(target=lambda: queue.put(lw.sendable(np.arange(100_000))))
    sender.start()
    sender.join(1)
    assert np.array_equal(queue.get(), np.arange(100_000))
    sender.join(30)
    assert sender.exitcode == 0


def check_killed_sender_raises_connection_error():
    reader, writer = FORK.Pipe()
    sender = FORK.Process(target=lambda: writer.send(lw.sendable(np.arange(100_000))))
    sender.start()
    assert reader.poll(60)
    sender.kill()
    sender.join()
    try:
        reader.recv()
    except ConnectionError as error:
        assert "has exited" in str(error)  # noqa: PT017
    else:
        raise AssertionError("recv() succeeded although the sender was killed")


def measure_usage():
    processes = [psutil.Process(), *psutil.Process().children()]
    processes = [process for process in processes if process.status() != psutil.STATUS_ZOMBIE]
    return (
        sum(process.memory_info().rss for process in processes) >> 20,
        sum(process.num_fds() for process in processes),
        len(set().union(*[get_segments(process.pid) for process in processes])),
    )


def check_resource_usage_is_bounded(batch_count=4000):
    """Check that usage does not grow when batch sizes and the number of retained batches vary."""
    rng, retained, usages = np.random.default_rng(0), [], []
    get_length = lambda index: 1000 + index * 7919 % 30_000
    collate = partial(lw.collate, pad=-1)
    for batch_index, batch in enumerate(create_loader(2 * batch_count, collate, get_length)):
        retained = [*retained[-rng.integers(1, 40) :], (batch_index, batch["large"])]
        assert is_expected_batch(retained[0][1][:, :1000], retained[0][0])
        if batch_index % (batch_count // 10) == batch_count // 20:
            usages.append(measure_usage())
    print("MB, descriptors and segments:", *usages)
    early, late = np.max(usages[:3], 0), np.min(usages[-3:], 0)
    assert (late < early + np.array([20, 20, 40])).all()


if __name__ == "__main__":
    torch.set_num_threads(1)
    globals()[sys.argv[1]](*map(int, sys.argv[2:]))
