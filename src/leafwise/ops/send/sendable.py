"""Preparation of a tree's arrays for efficient transfer to another process."""

from typing import Any, final

from ...aliases import Array, PyTree
from ...backends.base import Backend
from ...core.flatten import flatten_tree
from ...engine.leaves import LeafVisitor, classify_leaves
from ...ipc.sender import get_sender


@final
class _SendableVisitor(LeafVisitor):
    """A visitor that prepares each array for transfer to another process.

    `new_arrays` lists the arrays that no other code references, which need not be copied.
    """

    def __init__(self, new_arrays: list[Array]) -> None:
        self.new_array_ids = {id(array) for array in new_arrays}
        # This cache is keyed by `id(array)`, so that an array at several paths is sent only once.
        self.prepared: dict[int, Array] = {}
        self.backend: Backend | None = None
        self.sender: Any = None

    def visit_array(self, index: int, backend: Backend, array: Array) -> Any:
        if backend is not self.backend:
            self.backend, self.sender = backend, get_sender(backend)
        array_id = id(array)
        if array_id not in self.prepared:
            self.prepared[array_id] = self.sender.prepare_array(
                array, array_id in self.new_array_ids
            )
        return self.prepared[array_id]


def sendable(tree: PyTree, new_arrays: list[Array]) -> PyTree:
    """Return `tree` with each array replaced by an equal array that is fast to send.

    `new_arrays` lists the arrays that no other code references, which need not be copied.
    """
    return classify_leaves(flatten_tree(tree, axes_used=0)).transform_tree(
        _SendableVisitor(new_arrays)
    )
