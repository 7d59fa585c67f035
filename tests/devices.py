"""Helpers that count the torch operations and the synchronizations of code on a device."""

import collections
import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class OperationCounter(TorchDispatchMode):
    """Counts torch calls by name in `self.operations`. Calls that launch no kernel are skipped."""

    def __init__(self):
        super().__init__()
        self.operations = collections.Counter()
        self.wait_count = 0
        self.elements_read = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        if name == "_local_scalar_dense":
            self.wait_count += 1
        elif not function.is_view and "empty" not in name and name != "is_pinned":
            self.operations[name] += 1
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def count_operations(device):
    """Count torch operations, device synchronizations, and the elements that NumPy reads."""
    counter, event_class = OperationCounter(), torch.get_device_module(device).Event
    synchronize, to_numpy = event_class.synchronize, torch.Tensor.numpy

    def count_synchronization(event):
        counter.wait_count += 1
        synchronize(event)

    def count_host_read(tensor, **options):
        host = to_numpy(tensor, **options)
        counter.elements_read += host.size
        counter.wait_count += tensor.is_cuda
        return host

    with (
        mock.patch.object(event_class, "synchronize", count_synchronization),
        mock.patch.object(torch.Tensor, "numpy", count_host_read),
        counter,
    ):
        yield counter


@contextlib.contextmanager
def forbid_synchronization():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def occupy_stream():
    """Keep the current CUDA stream busy for about 50 ms."""
    torch.cuda._sleep(100_000_000)
