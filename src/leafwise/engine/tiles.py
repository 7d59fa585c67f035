"""Splits a large array into tiles, so that an operation's temporary arrays stay small."""

from typing import Any, Final

from ..aliases import Array
from ..backends.base import Backend
from ..backends.sections import Sections

MAX_TILE_SIZE: Final = 1 << 19  # The maximum number of elements in one tile.


def is_tileable(backend: Backend, array: Array) -> bool:
    """Return whether `array` is larger than one tile, is in CPU memory, and supports views."""
    if (
        not backend.has_views
        or not backend.is_dense_local(array)
        or not backend.get_size(array) > MAX_TILE_SIZE
    ):
        return False
    is_on_host = backend.get_device(array) == "cpu" and not backend.forces_device_routes
    return is_on_host and backend.is_concrete(array)


def compute_tile_sections(backend: Backend, array: Array, axis: int) -> Sections:
    """Return the sections that split `array` into tiles along `axis`.

    Each tile has about MAX_TILE_SIZE elements.
    """
    length: int = array.shape[axis]
    tile_length = max(1, MAX_TILE_SIZE * length // backend.get_size(array))
    return Sections([min(tile_length, length - start) for start in range(0, length, tile_length)])


def compute_tile_keys(backend: Backend, array: Array) -> list[tuple[Any, ...]]:
    """Return the index expression of each tile, or `[()]` if `array` is not tileable."""
    if not is_tileable(backend, array):
        return [()]
    axis = next(axis for axis, length in enumerate(array.shape) if length > 1)
    keys: list[tuple[Any, ...]] = []
    for section in compute_tile_sections(backend, array, axis).get_slices():
        key = (*[slice(None)] * axis, section)
        keys.extend(
            [key + inner_key[len(key) :] for inner_key in compute_tile_keys(backend, array[key])]
        )
    return keys


def split_into_tiles(backend: Backend, arrays: list[Array]) -> list[list[Any]]:
    """Split all `arrays` at the same boundaries. The arrays must have the same shape.

    Return one list for each tile, with one view of each array.
    """
    keys = compute_tile_keys(backend, arrays[0])
    return [arrays] if len(keys) == 1 else [[array[key] for array in arrays] for key in keys]
