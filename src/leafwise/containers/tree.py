"""The `Tree` class: a dict with string keys that behaves like an array."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn, Self, TypeVar, overload

from ..core import edit, registry
from ..core.dicts import build_dict_subclass
from ..core.flatten import check_tree_limits
from ..core.tree_entries import add_tree_entries
from ..engine.leaves import flatten_array_leaves
from ..ops.index.swaps import read_rows, write_rows
from ..packed.serialization import compact_views
from .arraylike import ArrayLike

T = TypeVar("T", bound="Tree")
_MISSING = object()


class Tree(ArrayLike, dict[str, Any]):  # type: ignore[misc]  # `|` is bitwise, unlike in dict.
    """A dict with string keys that behaves like an array.

    `tree["name"]`, `tree.name` and `tree["outer", "inner"]` access entries. Any other key, such as
    an int or a slice, indexes every leaf. Operators and array methods apply to all leaves, and an
    attribute that is not an entry, such as `shape`, is read from each array. Nested string-keyed
    dicts become Trees, and other values are stored unchanged.

    >>> t = lw.Tree(obs={"pos": np.arange(3)}, reward=np.ones(3))
    >>> (t * 2)[1:].obs.pos
    array([2, 4])
    >>> t
    Tree
    ├── obs: Tree
    │   └── pos: int64[3] numpy cpu 24 B
    └── reward: float64[3] numpy cpu 24 B
    """

    __slots__ = ("__weakref__",)

    def __init__(
        self, mapping: Mapping[str, Any] | Iterable[tuple[str, Any]] = (), /, **entries: Any
    ) -> None:
        add_tree_entries(self, dict(mapping, **entries), Tree)

    def __init_subclass__(cls) -> None:
        registry.add_rule(cls, registry.MappingRule(pairs_with_dict=True))

    @overload
    def __getitem__(self, key: int | slice | list[int], /) -> Self: ...
    @overload
    def __getitem__(self, key: Any, /) -> Any: ...
    def __getitem__(self, key: Any, /) -> Any:
        if isinstance(key, str):
            return dict.__getitem__(self, key)
        if type(key) is not tuple or not is_path(key):
            return read_rows(self, key)
        entry: Any = self
        for step in key:
            entry = entry[step]
        return entry

    def __getitems__(self, indices: Any) -> NoReturn:
        """Raise TypeError when a torch `DataLoader` uses this Tree as a dataset.

        `len(tree)` is the number of keys, which the `DataLoader` would use as the number of rows.
        """
        raise TypeError(
            "a Tree is not a Dataset, since len(tree) counts its keys and not its rows; "
            "use DataLoader(lw.pack(tree), collate_fn=lw.collate), or lw.minibatches(tree, size)"
        )

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(key, str):
            add_tree_entries(self, {key: value}, Tree)
        elif not is_path(key):
            write_rows(self, key, value)
        else:
            parent: Any = self
            while len(key) > 1 and (not isinstance(parent, Mapping) or key[0] in parent):
                parent, key = parent[key[0]], key[1:]
            for step in reversed(key[1:]):
                value = {step: value}
            parent[key[0]] = value

    def __delitem__(self, key: Any) -> None:
        if is_path(key):
            parent = self[key[:-1]] if len(key) > 1 else self
            del parent[key[-1]]
        else:
            dict.__delitem__(self, key)

    def __contains__(self, key: object) -> bool:
        return (
            self.get(key, _MISSING) is not _MISSING
            if is_path(key)
            else dict.__contains__(self, key)
        )

    def get(self, key: Any, default: Any = None, /) -> Any:
        """Return the entry at `key`, which is a string or a path, or `default` if it is missing."""
        try:
            return edit.get_by_path(self, key) if is_path(key) else dict.get(self, key, default)
        except KeyError:
            return default

    def pop(self, key: Any, /, *default: Any) -> Any:
        """Remove and return the entry at `key`, which is a string or a path, like `dict.pop`."""
        if not is_path(key) or key not in self:
            return dict.pop(self, key, *default)
        entry = self[key]
        del self[key]
        return entry

    def __getattr__(self, name: str) -> Any:
        if dict.__contains__(self, name):
            return dict.__getitem__(self, name)
        return self._get_array_attribute(name)

    def __setattr__(self, name: str, value: Any) -> None:
        set_by_attribute(self, name, value)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self]

    def update(self, mapping: Any = (), /, **entries: Any) -> None:
        """Add or replace entries, like `dict.update`. Nested string-keyed dicts become Trees."""
        add_tree_entries(self, dict(mapping, **entries), Tree)

    def setdefault(self, key: str, default: Any = None, /) -> Any:
        """Return the entry at `key`, first setting it to `default` if it is missing.

        A `default` that is a string-keyed dict becomes a Tree.
        """
        if key not in self:
            self.update({key: default})
        return self[key]

    def to_dict(self) -> dict[str, Any]:
        """Return the same leaves in nested built-in dicts."""
        check_tree_limits(self)
        return _to_dict(self)

    def __copy__(self) -> Self:
        return create_tree_unchecked(type(self), self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        result = memo[id(self)] = create_tree_unchecked(type(self), ())
        dict.update(result, copy.deepcopy(dict(self), memo))
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle as a constructor call with built-in dicts, which `torch.load` accepts by default.
        return type(self), (compact_views(self).to_dict(),)


def _to_dict(tree: Tree) -> dict[str, Any]:
    return {key: _to_dict(item) if type(item) is Tree else item for key, item in tree.items()}


def set_by_attribute(tree: Any, name: str, value: Any) -> None:
    """Implement `tree.name = value`.

    Raise AttributeError if `name` conflicts with an attribute of the container or of its tensors.
    """
    if hasattr(type(tree), name):
        raise AttributeError(
            f"the attribute {type(tree).__name__}.{name} would shadow the entry {name!r}; "
            f"use tree[{name!r}] = ..."
        )
    if name in ("data", "grad", "requires_grad") and name not in tree and _has_only_tensors(tree):
        raise AttributeError(
            f"assigning tree.{name} would add an entry instead of setting each tensor's {name}; "
            f"use lw.visit to set {name} on each tensor, or tree[{name!r}] = ... to add an entry"
        )
    tree[name] = value


def _has_only_tensors(tree: Any) -> bool:
    arrays = flatten_array_leaves(tree).leaves
    return len(arrays) > 0 and all(hasattr(array, "requires_grad") for array in arrays)


def is_path(key: Any) -> bool:
    """Return whether `key` is a path to an entry: a tuple that starts with a string."""
    return type(key) is tuple and len(key) > 0 and isinstance(key[0], str)


def create_tree_unchecked(cls: type[T], entries: Any) -> T:
    """Create an instance of `cls` that contains `entries`.

    The keys are not validated, and nested dicts are not converted to Trees.
    """
    tree: T = build_dict_subclass(cls, entries)
    return tree


# Make pickles refer to the public class name, so that they still load if this module is moved.
Tree.__module__ = "leafwise"
registry.add_rule(Tree, registry.MappingRule(pairs_with_dict=True, is_bare_dict=True))
