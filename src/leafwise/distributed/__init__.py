"""Collectives and sharded checkpoints for trees, built on `torch.distributed`.

Every rank of the group must make the same call. If the ranks' trees differ, or the input of one
rank is invalid, every rank raises an error and no rank hangs. Leaves that are not arrays are
pickled, as in torch's object collectives, so the ranks must trust each other. Checkpoint files
contain no pickles.
"""

from .checkpoint import load, save
from .collectives import all_gather, broadcast, scatter
from .reduce import all_reduce

__all__ = ["all_gather", "all_reduce", "broadcast", "load", "save", "scatter"]
