"""Helper code for the scripts that run on each rank.

test_distributed.py passes each script its rank and the path of a file store.
"""

import sys
from datetime import timedelta

import torch.distributed as dist

from process_groups import close_process_group

RANK = int(sys.argv[1])


def run_checks(namespace, world_size):
    """Run each `check_` function in `namespace`, and print the name of each one that passes."""
    dist.init_process_group(
        "gloo", f"file://{sys.argv[2]}", timedelta(seconds=60), world_size, RANK
    )
    for name, check in list(namespace.items()):
        if name.startswith("check_"):
            check()
            print(name)
    close_process_group()
