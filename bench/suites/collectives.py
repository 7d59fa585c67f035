"""`all_reduce` between two gloo processes on loopback. Rank 1 runs this file as a script."""

import atexit
import os
import subprocess
import sys
import tempfile
from functools import cache, partial

import torch
import torch.distributed as dist

from leafwise.distributed import all_reduce

TREE = {f"layer{index}": torch.full((index % 64 + 1,), 1.0) for index in range(200)}
METRICS = {name: torch.tensor(1.0) for name in ("loss", "accuracy", "entropy", "tokens")}


def all_reduce_handwritten(tree):
    copies = {key: leaf.clone() for key, leaf in tree.items()}
    for leaf in copies.values():
        dist.all_reduce(leaf)
    return copies


CALLS = [
    partial(function, tree)
    for tree in (TREE, METRICS)
    for function in (all_reduce, all_reduce_handwritten)
]


def join_process_group(store_path, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    dist.init_process_group("gloo", f"file://{store_path}", world_size=2, rank=rank)


def run_on_both_ranks(call_index):
    """Broadcast `call_index` to rank 1, and run the benchmark call with that index.

    A negative `call_index` stops both ranks.
    """
    dist.broadcast(torch.tensor(call_index), 0)
    return CALLS[call_index]() if call_index >= 0 else dist.destroy_process_group()


def run_worker(store_path):
    """Receive call indices from rank 0 and run each call, until an index is negative."""
    join_process_group(store_path, 1)
    call_index = torch.tensor(0)
    while dist.broadcast(call_index, 0) or call_index >= 0:
        CALLS[call_index]()
    dist.destroy_process_group()


@cache
def start_worker():
    store_path = os.path.join(tempfile.mkdtemp(), "store")
    worker = subprocess.Popen([sys.executable, "-P", __file__, store_path])
    join_process_group(store_path, 0)
    atexit.register(lambda: (run_on_both_ranks(-1), worker.wait()))


def prepare_cell(first_call_index):
    from harness import PLAIN

    start_worker()
    return {
        PLAIN: partial(run_on_both_ranks, first_call_index),
        "by hand": partial(run_on_both_ranks, first_call_index + 1),
    }


def create_cells():
    from harness import Cell

    yield Cell("all_reduce", "200 small leaves, 2 ranks", partial(prepare_cell, 0))
    yield Cell("all_reduce", "4 metrics, 2 ranks", partial(prepare_cell, 2))


if __name__ == "__main__":
    run_worker(sys.argv[1])
