"""The public function `sendable`, for sending trees to other processes."""

from typing import TypeVar

from ..ops.send import sendable as _sendable

T = TypeVar("T")


def sendable(tree: T) -> T:
    """Return a copy of `tree` whose tensors and NumPy arrays are fast to send to another process.

    Use the result as the return value of a custom `collate_fn`, or put it on a multiprocessing
    queue. The copies are ordinary arrays. Do not modify a sent copy until the other process has
    received it.

    Other leaves are not copied, and are pickled as usual. That includes tensors that are not on the
    CPU or that require gradients.

    Args:
        tree: The tree to send.

    >>> lw.sendable({"x": np.arange(2), "name": "run"})
    {'x': array([0, 1]), 'name': 'run'}
    """
    result: T = _sendable.sendable(tree, [])
    return result
