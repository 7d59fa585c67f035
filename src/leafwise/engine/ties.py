"""Finds tied leaves, which refer to the same elements in memory."""

from typing import Any

from .leaves import Leaves


def find_tied_leaves(leaves: Leaves) -> dict[int, int]:
    """Map the index of each tied leaf to the index of the earliest leaf with the same elements.

    The earliest leaf itself has no entry.
    """
    indices_by_owner: dict[Any, list[int]] = {}
    for index, backend in enumerate(leaves.backends):
        if backend is not None and backend.memory.is_mutable(leaves.values[index]):
            indices_by_owner.setdefault(
                backend.memory.get_owner_id(leaves.values[index]), []
            ).append(index)
    ties: dict[int, int] = {}
    first_index_by_view: dict[Any, int] = {}
    for index in [
        index for group in indices_by_owner.values() if len(group) > 1 for index in group
    ]:
        backend, array = leaves.backends[index], leaves.values[index]
        if backend is not None and backend.get_size(array) > 0:
            view = (
                type(array),
                backend.memory.get_view_id(array),
                backend.is_tracking_gradients(array),
            )
            if first_index_by_view.setdefault(view, index) != index:
                ties[index] = first_index_by_view[view]
    return ties
