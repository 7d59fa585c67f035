"""Matches named values with the leaves of a template (`like=`), and reports every mismatch."""

from functools import partial
from typing import Any, Final, final

from ...aliases import Array, Leaf, PyTree, Shape
from ...backends.base import Backend
from ...backends.checkpoints import get_checkpoint_hooks
from ...backends.numpy.backend import NUMPY
from ...backends.registry import get_backend
from ...core import edit
from ...core.flat_keys import to_flat_key
from ...core.flatten import flatten_tree
from ...core.node_lists import (
    get_leaf_node_indices,
    get_leaf_paths,
    get_leaf_scopes,
    get_node_paths,
)
from ...core.nodes import ABSENT, IN_MODEL, LEAF_NODE
from ...core.traced import TRACED
from ...core.values import is_number, is_same_value
from ...engine.attributes import check_no_array_attributes
from ...engine.leaves import LeafVisitor, classify_leaves, materialize_iterator
from ...engine.objects import is_stateful_object
from ...engine.roles import UNKNOWN
from ...engine.variables import find_shared_variables, restore_shared_variables
from ...engine.zipped_trees import is_same_tree
from ...errors import StructureError
from ...paths import Path, format_path, format_value
from .conversion import convert_like_template, get_serialized_shape
from .state import StateEntry, list_state_entries, replace_attribute

_MISSING_HINT: Final = 'pass missing="keep" to keep the values of `like`'
_EMPTY_TEMPLATE_HINT: Final = (
    "`like` is empty at that path, like the state of an optimizer before its first step; "
    "initialize that part of `like`, or load without `like`"
)
_EXTRA_HINT: Final = 'pass extra="ignore" to skip the entries that `like` lacks'
_RENAME_HINT: Final = "pass rename= if the names differ"


def check_template_options(like: PyTree, missing: Any, extra: Any) -> None:
    """Validate the `missing` and `extra` options of `load` and `from_flat`.

    Raise ValueError for an unknown value. Raise TypeError if `like` is None and either option is
    not "error".
    """
    for name, value, alternative in (("missing", missing, "keep"), ("extra", extra, "ignore")):
        if value != "error" and value != alternative:
            raise ValueError(
                f"{name}= must be 'error' or {alternative!r}, got {format_value(value)}"
            )
        if value != "error" and like is None:
            raise TypeError(f"{name}={value!r} requires like=, but no template was passed")


class ValueSource:
    """Supplies the values for a `Template`. `name` describes the source in error messages.

    This base class is for values in memory. A subclass reads values from a file on demand.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        # A source that reads array data after `Template.fill_tree` sets this to a list, and runs
        # the checks in that list once the data has been read.
        self.deferred_checks: list[Any] | None = None

    def get_shape(self, value: Any, like: Array) -> Shape | None:
        """Return the shape of `value`, or None if `value` is neither an array nor a number."""
        backend = get_backend(value)
        return get_serialized_shape(backend, value) if backend else () if is_number(value) else None

    def describe_value(self, value: Any) -> str:
        return format_value(value)

    def can_replace_leaf(self, value: Any, like: Leaf) -> bool:
        """Return whether `value` can replace `like`, a leaf that is not an array.

        If `like` is callable, `value` must also be callable.
        """
        return callable(value) or not callable(like)

    def can_restore_state(self, like: Leaf) -> bool:
        """Return whether this source can restore `like`, an object that has a `state_dict`."""
        return False

    def load_array(self, value: Any, backend: Backend, like: Array) -> Array:
        """Return `value` with the library, dtype and device of the array `like`."""
        return convert_like_template(value, backend, like, to_device=True)

    def load_non_array(self, value: Any, like: Leaf) -> Any:
        """Return the replacement for `like`, a leaf that is not an array."""
        return value


@final
class Template(LeafVisitor):
    """Fills the tree `like` with values from a `ValueSource`.

    Call `match_entries`, `check_matches` and `fill_tree`, in that order. No array is read until all
    values are known to match.
    """

    def __init__(self, like: PyTree, source: ValueSource) -> None:
        self.leaves = classify_leaves(flatten_tree(like, keyed=True))
        check_no_array_attributes(self.leaves.nodes)
        for index in self.leaves.find_indices(UNKNOWN):
            leaf = self.leaves.values[index]
            # A module is callable, so without this check it would be treated as a function.
            if is_stateful_object(leaf) and not source.can_restore_state(leaf):
                raise self.leaves.make_unknown_leaf_error(index, leaf, "like")
        self.paths: list[Path] = get_leaf_paths(self.leaves.nodes)
        self.shared_variables = find_shared_variables(self.leaves)
        self.source = source
        self.matched_values: list[Any] = []
        self.mismatches: list[tuple[Path, str]] = []
        self.missing_counters: list[Path] = []
        # Maps `id(value)` to the number of leaves that matched the value.
        self.use_counts: dict[int, int] = {}
        self.loaded_arrays: dict[Any, Array] = {}

    def match_entries(self, entries: dict[Any, Any], sep: str) -> None:
        """Find the value of each leaf in `entries`, and move it to `self.matched_values`.

        A leaf is looked up first by its path, and then by its keys joined with `sep`.
        """
        self.matched_values = [entries.pop(path, ABSENT) for path in self.paths]
        if len(entries) > 0 and len(self._find_unmatched_indices()) > 0:
            self._match_by_flat_name(entries, sep)
        if len(self._find_unmatched_indices()) > 0:
            self._match_tied_leaves()
        states = list_state_entries(self.leaves.nodes)
        path_by_name = {to_flat_key(path, sep): path for path in entries} if len(states) > 0 else {}
        for state in states:
            path = path_by_name.pop(to_flat_key(state.path, sep), None)
            if path is not None:
                self._restore_state_entry(state, entries.pop(path))
            elif state.is_counter:
                self.missing_counters.append(state.path)

    def _restore_state_entry(self, state: StateEntry, entry: Any) -> None:
        """Restore or check the extra attribute or counter `state`, using its saved value `entry`.

        If `state` is an extra attribute, restore it. If `state` is a counter, compare it with
        `entry`.
        """
        message = self._describe_non_array_mismatch(entry, state.value)
        if message:
            self.mismatches.append((state.path, message))
            return
        value = self.source.load_non_array(entry, state.value)
        has_axes = get_backend(value) is not None and value.ndim > 0
        if get_backend(value) is not None and not has_axes and type(value) is not type(state.value):
            value = value.item()  # Formats that hold only arrays store a number as a 0-d array.
        if has_axes or (state.is_counter and not is_same_value(value, state.value)):
            actual, expected = _format_state(value), _format_state(state.value)
            message = f"value mismatch: {actual} in {self.source.name}, {expected} in `like`"
            self.mismatches.append((state.path, message))
        elif not state.is_counter:
            nodes = self.leaves.nodes
            nodes[state.node_index] = replace_attribute(
                nodes[state.node_index], state.path[-1], value
            )

    def _find_unmatched_indices(self) -> list[int]:
        return [index for index, value in enumerate(self.matched_values) if value is ABSENT]

    def _match_by_flat_name(self, entries: dict[Any, Any], sep: str) -> None:
        paths_by_name: dict[str, list[Any]] = {}
        for path in entries:
            paths_by_name.setdefault(to_flat_key(path, sep), []).append(path)
        for index in self._find_unmatched_indices():
            self._match_unique_candidate(
                index, paths_by_name.pop(to_flat_key(self.paths[index], sep), []), entries
            )
        nodes = self.leaves.nodes
        node_indices = get_leaf_node_indices(nodes)
        # A flax `Variable` stores its array under the key "value", which a flat name may omit.
        for index in self._find_unmatched_indices():
            if self.paths[index][-1:] == ("value",) and nodes[node_indices[index] - 1].arity == 1:
                self._match_unique_candidate(
                    index, paths_by_name.pop(to_flat_key(self.paths[index][:-1], sep), []), entries
                )

    def _match_unique_candidate(
        self, index: int, candidates: list[Any], entries: dict[Any, Any]
    ) -> None:
        if len(candidates) == 1:
            self.matched_values[index] = entries.pop(candidates[0])

    def _match_tied_leaves(self) -> None:
        """For each leaf without a value, reuse the value of a leaf that is tied to it.

        Two leaves are tied if they are the same mutable array. Immutable arrays are excluded
        because, for example, an optimizer may initialize both of its moment estimates with the same
        array of zeros.
        """
        groups: dict[Any, list[int]] = {}
        for index, backend in enumerate(self.leaves.backends):
            like = self.leaves.values[index]
            if backend is not None and backend.memory.is_mutable(like):
                groups.setdefault(get_checkpoint_hooks(backend).get_tie_id(like), []).append(index)
            elif len(self.shared_variables) > 0:
                variable_path, key = self.paths[index][:-1], self.paths[index][-1]
                groups.setdefault(
                    (self.shared_variables.get(variable_path, variable_path), key), []
                ).append(index)
        for group in groups.values():
            values = [
                self.matched_values[index]
                for index in group
                if self.matched_values[index] is not ABSENT
            ]
            for index in group:
                if self.matched_values[index] is ABSENT and len(values) > 0:
                    self.matched_values[index] = values[0]

    def check_matches(self, extra_paths: list[Any], missing: str, extra: str) -> None:
        """Raise one StructureError that lists all mismatches, if there are any.

        `extra_paths` are the source's entries that matched no leaf. `missing` and `extra` are as in
        `load`.
        """
        mismatches, source_name = self.mismatches, self.source.name
        hints: list[str] = []
        for index, value in enumerate(self.matched_values):
            message = "" if value is ABSENT else self._describe_leaf_mismatch(index, value)
            if message:
                mismatches.append((self.paths[index], message))
        missing_paths: list[Any] = []
        if missing == "error":
            missing_paths = [
                *[self.paths[index] for index in self._find_missing_required_indices()],
                *self.missing_counters,
            ]
        message = f"the leaf is in `like`, but missing from {source_name}"
        mismatches.extend([(path, message) for path in missing_paths])
        hints += [_MISSING_HINT] if missing_paths else []
        if extra == "error" and len(extra_paths) > 0:
            message = f"the leaf is in {source_name}, but missing from `like`"
            mismatches.extend([(path, message) for path in extra_paths])
            is_template_empty = self._has_empty_ancestor(extra_paths)
            hints.append(_EMPTY_TEMPLATE_HINT if is_template_empty else _EXTRA_HINT)
            hints += [_RENAME_HINT] if missing_paths else []
        if (
            len(mismatches) == 0
            and len(extra_paths) > 0
            and len(self._find_unmatched_indices()) == len(self.matched_values) > 0
        ):
            message = (
                f"{source_name} and `like` have no name in common: {source_name} has "
                f"{format_path(extra_paths[0])}, `like` has {format_path(self.paths[0])}; "
                f"{_RENAME_HINT}"
            )
            mismatches.append(((), message))
        if len(mismatches) > 0:
            lines = [
                mismatches[0][1],
                *[f"  at {format_path(path)}: {text}" for path, text in mismatches[1:]],
            ]
            lines += [f"({'; '.join(hints)})"] if hints else []
            raise StructureError("\n".join(lines), mismatches[0][0], "like")

    def _has_empty_ancestor(self, paths: list[Any]) -> bool:
        """Return whether the template has None or an empty container at a prefix of any path."""
        nodes = self.leaves.nodes
        nodes_and_paths = zip(nodes, get_node_paths(nodes), strict=True)
        empty_paths = {
            node_path
            for node, node_path in nodes_and_paths
            if node is not LEAF_NODE and node.arity == 0
        }
        return any(path[:depth] in empty_paths for path in paths for depth in range(1, len(path)))

    def _describe_leaf_mismatch(self, index: int, value: Any) -> str:
        """Return why `value` cannot replace the leaf at `index`, or "" if it can."""
        source, backend, like = self.source, self.leaves.backends[index], self.leaves.values[index]
        if backend is None:
            return self._describe_non_array_mismatch(value, like)
        shape, expected = source.get_shape(value, like), get_serialized_shape(backend, like)
        if shape is None:
            actual = source.describe_value(value)
            return f"type mismatch: {actual} in {source.name}, an array in `like`"
        if shape == expected:
            return ""
        return f"shape mismatch: {shape} in {source.name}, {expected} in `like`"

    def _describe_non_array_mismatch(self, value: Any, like: Leaf) -> str:
        """Return why `value` cannot replace `like`, which is not an array, or "" if it can."""
        if self.source.can_replace_leaf(value, like):
            return ""
        actual, expected = self.source.describe_value(value), format_value(like)
        return f"type mismatch: {actual} in {self.source.name}, {expected} in `like`"

    def _find_missing_required_indices(self) -> list[int]:
        """Return the indices of the unmatched leaves that the source must supply.

        Functions and a model's hyperparameters are optional, because weight files omit them.
        """
        unmatched_indices, leaves = self._find_unmatched_indices(), self.leaves
        scopes = get_leaf_scopes(leaves.nodes) if len(unmatched_indices) > 0 else []
        return [
            index
            for index in unmatched_indices
            if leaves.backends[index] is not None
            or not (callable(leaves.values[index]) or scopes[index] & IN_MODEL)
        ]

    def fill_tree(self) -> PyTree:
        """Return a copy of `like` that holds the matched values."""
        for value in self.matched_values:
            self.use_counts[id(value)] = self.use_counts.get(id(value), 0) + 1
        values = self.leaves.visit_leaves(self)
        if self.source.deferred_checks is None:
            self._check_tied_values(values)
        else:
            self.source.deferred_checks.append(partial(Template._check_tied_values, self, values))
        tree = self.leaves.build_tree(values)
        shared_paths = {
            path: first
            for path, first in self.shared_variables.items()
            if self._can_share_variable(tree, path)
        }
        return restore_shared_variables(tree, shared_paths)

    def _check_tied_values(self, values: list[Any]) -> None:
        """Raise an error if two tied leaves of the template have different entries in `values`.

        Tied leaves are one tensor, so `load_state_dict` would overwrite one value with the other.
        """
        first_indices: dict[Any, int] = {}
        for index, backend in enumerate([] if TRACED else self.leaves.backends):
            like = self.leaves.values[index]
            if backend is None or not get_checkpoint_hooks(backend).is_loaded_in_place(like):
                continue
            first = first_indices.setdefault(get_checkpoint_hooks(backend).get_tie_id(like), index)
            if first != index and _are_local_shards_different(
                backend, values[first], values[index]
            ):
                raise StructureError(
                    f"the leaf is tied to {format_path(self.paths[first])} in `like`, but "
                    f"{self.source.name} has different values for the two leaves; "
                    "untie them by giving one leaf its own tensor, as in "
                    "model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())",
                    self.paths[index],
                    "like",
                )

    def _can_share_variable(self, tree: PyTree, path: Path) -> bool:
        """Return whether the flax variable at `path` in `tree` can be tied, as in the template.

        Raise StructureError if the tied variables received different values. Return False if the
        values are distinct tracers, which cannot be compared. The variables then stay separate, as
        they do in `jax.tree.map`.
        """
        variable = edit.get_by_path(tree, path)
        first = edit.get_by_path(tree, self.shared_variables[path])
        for leaf, other in zip(
            flatten_tree(variable).leaves, flatten_tree(first).leaves, strict=False
        ):
            if leaf is not other and (_is_traced_array(leaf) or _is_traced_array(other)):
                return False
        if not is_same_tree(variable, first):
            source_name, first_path = self.source.name, format_path(self.shared_variables[path])
            message = (
                f"the variable is tied to {first_path}, but {source_name} has different values "
                "for the two variables"
            )
            raise StructureError(message, path, "like")
        return True

    def visit_array(self, index: int, backend: Backend, array: Array) -> Any:
        value = self.matched_values[index]
        if value is ABSENT:
            return array
        if self.use_counts[id(value)] == 1:
            return self.source.load_array(value, backend, array)
        # Leaves that share a value are tied in the result only if they are also tied in `like`.
        key = (id(value), get_checkpoint_hooks(backend).get_tie_id(array))
        if key not in self.loaded_arrays:
            self.loaded_arrays[key] = self.source.load_array(value, backend, array)
        return self.loaded_arrays[key]

    def visit_other(self, index: int, leaf: Leaf) -> Any:
        value = self.matched_values[index]
        return leaf if value is ABSENT else self.source.load_non_array(value, leaf)

    def visit_static(self, index: int, leaf: Leaf) -> Any:
        return self.visit_other(index, leaf)


def _is_traced_array(leaf: Leaf) -> bool:
    backend = get_backend(leaf)
    return backend is not None and backend.is_traced(leaf)


def _are_local_shards_different(backend: Backend, first: Any, second: Any) -> bool:
    """Return whether the local shards of `first` and `second` differ.

    Return False if either shard is not a concrete array of `backend`.
    """
    if first is second:
        return False
    first, second = backend.memory.get_local_shard(first), backend.memory.get_local_shard(second)
    for array in (first, second):
        if (get_backend(array) or NUMPY).name != backend.name or not backend.is_concrete(array):
            return False
    return not is_same_value(first, second)


def _format_state(value: Any) -> str:
    return format_value(
        value.item() if get_backend(value) is not None and value.ndim == 0 else value
    )


def fill_template(flat: Any, like: PyTree, sep: str, missing: str, extra: str) -> PyTree:
    """Return a copy of `like` with the values of the flat dict `flat`, as `from_flat` does."""
    entries = {(name,): value for name, value in flat.items()}
    template = Template(materialize_iterator(like), ValueSource("the flat dict"))
    template.match_entries(entries, sep)
    template.check_matches(list(entries), missing, extra)
    return template.fill_tree()
