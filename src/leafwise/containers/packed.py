"""The `Packed` class and `lw.pack`. Their implementation is in the package `leafwise.packed`."""

import copy
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self, overload

from ..aliases import Array, PyTree
from ..api import cut
from ..core import edit, registry
from ..core.kinds import repack_tree_like
from ..engine.arguments import validate_batch_ndim
from ..ops.index.swaps import read_rows, write_rows
from ..packed import accessors, construction, serialization, state
from ..packed.node_kind import create_node_kind
from .arraylike import ArrayLike
from .printing import show
from .tree import Tree, is_path, set_by_attribute

_STATE_SLOTS = ("_layout", "_materialized", "_parts")


class Packed(state.PackedState, ArrayLike):
    """A tree whose small leaves are stored together in buffers of shape `(*batch, features)`.

    Create one with `lw.pack`. Operations give the same results as on the equivalent `Tree`, except
    that `len` and iteration are over rows instead of keys. An elementwise operation, or one along
    the batch axes, makes one array call per buffer instead of one per leaf.

    >>> packed = lw.pack({"pos": np.zeros((4, 2)), "reward": np.arange(4.0)})
    >>> (packed[2:] + 1).reward
    array([3., 4.])
    >>> [buffer.shape for buffer in packed.buffers]
    [(4, 3)]
    """

    __slots__ = ("__weakref__",)
    _tree_class = Tree

    def __init__(self, *, _tree: PyTree = None) -> None:
        if _tree is None:  # Only `dataclasses.replace` passes `_tree`.
            raise TypeError("Packed cannot be constructed directly; use lw.pack(tree)")
        as_dict = type(_tree) is dict and all(isinstance(key, str) for key in _tree)
        state.init_unpacked_state(self, Tree(_tree) if as_dict else _tree, as_dict)

    @property
    def _tree(self) -> PyTree:
        return state.materialize_tree(self)

    @property
    def buffers(self) -> list[Array]:
        """All numeric arrays of the tree: the packed buffers, then the unpacked arrays."""
        return accessors.get_buffers(self)

    def with_buffers(self, arrays: Iterable[Array], /) -> Self:
        """Return a tree with the same layout that uses `arrays` as its buffers, without copying.

        Args:
            arrays: One array for each item of `buffers`. The batch axes may differ from the
                current ones.

        >>> packed = lw.pack({"pos": np.zeros((4, 2)), "reward": np.arange(4.0)})
        >>> packed.with_buffers([buffer[:2] + 1 for buffer in packed.buffers]).reward
        array([1., 2.])
        """
        result: Self = accessors.with_buffers(self, list(arrays))
        return result

    def unpack(self) -> PyTree:
        """Return the tree with its original container classes, as it was passed to `lw.pack`.

        On NumPy and torch, the leaves are views of the buffers.
        """
        return accessors.unpack(self)

    @overload
    def __getitem__(self, key: int | slice | list[int], /) -> Self: ...
    @overload
    def __getitem__(self, key: Any, /) -> Any: ...
    def __getitem__(self, key: Any, /) -> Any:
        if isinstance(key, str) or (type(key) is tuple and is_path(key)):
            path = edit.to_path_tuple(key)
            return edit.get_by_path(state.materialize_entry(self, path[0]), path)
        return read_rows(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        if not isinstance(key, str) and not is_path(key):
            write_rows(self, key, value)
            return
        root = (
            state.materialize_root(self)
            if isinstance(key, str)
            else state.materialize_entry(self, key[0])
        )
        if isinstance(root, Tree):
            root[key] = value
        else:
            state.set_root(self, edit.assign_by_path(root, edit.to_path_tuple(key), 0, value))

    def __delitem__(self, key: Any) -> None:
        del state.materialize_entry(self, key[0] if is_path(key) else None)[key]

    def __contains__(self, key: Any) -> bool:
        return self.get(key, self) is not self if is_path(key) else key in self.keys()

    def __getattr__(self, name: str) -> Any:
        if (
            not name.startswith("__")
            and name not in _STATE_SLOTS
            and name in accessors.get_keys(self)
        ):
            return self[name]
        return self._get_array_attribute(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _STATE_SLOTS:
            object.__setattr__(self, name, value)
        elif name == "_tree":
            state.materialize_root(self)
            state.set_root(self, value)
        else:
            set_by_attribute(self, name, value)

    def __dir__(self) -> list[str]:
        return [
            *super().__dir__(),
            *[key for key in accessors.get_keys(self) if isinstance(key, str)],
        ]

    def keys(self) -> Any:
        """Return the top-level keys, like `dict.keys`."""
        if not isinstance(state.materialize_root(self), Mapping) and not any(
            isinstance(key, str) for key in accessors.get_keys(self)
        ):
            raise TypeError(
                "this Packed has no keys, because its root container is a "
                f"{type(state.materialize_root(self)).__name__} and not a mapping with string keys"
            )
        return accessors.get_keys(self)

    def values(self) -> Any:
        """Return the top-level entries, like `dict.values`."""
        return self._tree.values()

    def items(self) -> Any:
        """Return the top-level `(key, entry)` pairs, like `dict.items`."""
        return self._tree.items()

    def get(self, key: Any, default: Any = None, /) -> Any:
        """Return the entry at `key`, which is a string or a path, or `default` if it is missing."""
        try:
            return self[key] if isinstance(key, str) or is_path(key) else default
        except KeyError:
            return default

    def pop(self, key: Any, /, *default: Any) -> Any:
        """Remove and return the entry at `key`, which is a string or a path, like `dict.pop`."""
        return state.materialize_entry(self, key[0] if is_path(key) else key).pop(key, *default)

    def setdefault(self, key: str, default: Any = None, /) -> Any:
        """Return the entry at `key`, first setting it to `default` if it is missing."""
        return state.materialize_entry(self, key).setdefault(key, default)

    def update(self, mapping: Any = (), /, **entries: Any) -> None:
        """Add or replace entries, like `Tree.update`."""
        state.materialize_root(self).update(mapping, **entries)

    def clear(self) -> None:
        """Remove all entries, like `dict.clear`."""
        state.materialize_root(self).clear()

    def to_dict(self) -> dict[str, Any]:
        """Return the same leaves in nested built-in dicts."""
        return Tree(self._tree).to_dict()

    def __len__(self) -> int:
        return cut.batch_size(self)

    def __iter__(self) -> Iterator[Self]:
        return iter(cut.unstack(self))

    def __copy__(self) -> Any:
        return repack_tree_like(self, copy.copy(self._tree))

    def __reduce__(self) -> tuple[Any, ...]:
        return Packed._from_state, serialization.to_state(self)

    @staticmethod
    def _from_state(layout: Any, parts: list[Any], tensor_indices: list[int]) -> Any:
        """Unpickle a `Packed`. Saved pickles refer to this method by name."""
        return serialization.from_state(Packed, layout, parts, tensor_indices)

    def __repr__(self) -> str:
        count = accessors.count_packed_buffers(self)
        return f"Packed in {count} buffer{'s' * (count != 1)}: {show(self.unpack())}"


def pack(tree: PyTree, batch_ndim: int = 1) -> Packed:
    """Copy a tree into a `Packed`, with one buffer for each library, dtype and device.

    A leaf stays outside the buffers (*unpacked*) if it has more than 16 kB per row, is tied to
    another leaf, requires gradients, or is not a dense numeric array.

    Args:
        tree: The tree to copy.
        batch_ndim: The number of leading axes that all arrays share. Pass 0 for model parameters.

    >>> lw.pack({"a": np.zeros((2, 3)), "b": np.zeros(2), "name": "run"})
    Packed in 1 buffer: dict
    ├── a: float64[2, 3] numpy cpu 48 B
    ├── b: float64[2] numpy cpu 16 B
    └── name: 'run'
    """
    result: Packed = construction.pack(Packed, tree, validate_batch_ndim(batch_ndim))
    return result


Packed.__module__ = Packed._from_state.__module__ = "leafwise"
# Declare a dataclass field, because torch's DDP and FSDP wrappers search for tensors only in
# built-in containers and dataclasses.
Packed.__dataclass_fields__ = dataclasses.make_dataclass("_", ["_tree"]).__dataclass_fields__  # type: ignore[attr-defined]
registry.add_rule(Packed, registry.CustomKindRule(create_node_kind))
