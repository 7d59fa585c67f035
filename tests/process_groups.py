"""Teardown of a `torch.distributed` process group in tests."""

import time

import torch.distributed as dist


def close_process_group():
    time.sleep(0.1)  # torch 2.5 deadlocks if gloo's threads are still freeing the last tensors.
    dist.destroy_process_group()
