"""Building the result of `load` from an open checkpoint, with or without a template."""

import json
from collections.abc import Callable
from enum import Enum
from functools import partial
from typing import Any, final

from ..aliases import Array, Leaf, PyTree, Selector, Shape
from ..api import by_path
from ..backends.base import Backend
from ..backends.checkpoints import IMMUTABLE_LIBRARIES
from ..backends.registry import get_backend_by_name
from ..core.flat_keys import to_flat_key
from ..core.flatten import FlatTree, flatten_tree
from ..core.markers import Rows, Static
from ..core.node_lists import get_leaf_paths, get_node_path
from ..core.nodes import make_constant_node
from ..engine.leaves import LeafVisitor, Leaves, materialize_iterator
from ..engine.selectors import parse_selector
from ..errors import FileError, LeafError
from ..io.stateful import SavedState, is_stateful
from ..io.tree_decoder import (
    DECODING_ERRORS,
    EncodedValue,
    SavedArray,
    SavedAttribute,
    SavedCallable,
    SavedValue,
    TreeDecoder,
    decode_deferred_value,
)
from ..io.value_codec import SavedEnumMember, to_saved_enum_member
from ..ops.convert.conversion import ConversionVisitor
from ..ops.rename.rules import list_prefixes, rename_paths
from ..ops.template.conversion import convert_like_template
from ..ops.template.matching import Template, ValueSource
from ..paths import Path, PathPattern
from .arrays import get_saved_shape, read_array, read_array_for_template, read_array_onto_device
from .attributes import restore_attributes
from .comparison import format_saved_value, is_static, match_static_entries
from .placement import assign_devices
from .reader import CheckpointReader


def decode_checkpoint(
    reader: CheckpointReader, template_enums: dict[Any, Any] | None = None
) -> tuple[PyTree, dict[Any, SavedAttribute]]:
    """Return the saved tree, and a dict that maps paths to the saved extra attributes.

    Each array in the tree is a `SavedArray` placeholder. If another program wrote the checkpoint,
    the tree is a flat dict.
    """
    if not reader.has_tree:
        return {name: SavedArray(name, "numpy", {}) for name in reader.files_by_tensor}, {}
    try:
        decoder = TreeDecoder(json.loads(reader.metadata["leafwise.tree"]), template_enums)
        return decoder.decode_tree(), decoder.attributes
    except DECODING_ERRORS as error:
        reason = error.args[0] if isinstance(error, FileError) else error
        raise FileError(f"the tree structure is corrupt ({reason})") from error


def load_tree_without_template(
    reader: CheckpointReader, library: Any, select: Selector, rename: Any, device: Any
) -> PyTree:
    tree = decode_checkpoint(reader)[0]
    if rename is not None:
        tree = by_path.rename(tree, rename)
    if select is not None:
        if any(callable(selector) for selector in parse_selector(select)):
            return by_path.select(read_tree(reader, tree, library, device=device), select)
        tree = by_path.select(tree, select)
    return read_tree(reader, tree, library, device=device)


def read_tree(
    reader: CheckpointReader,
    tree: PyTree,
    library: Any,
    *,
    keep_numpy: bool = False,
    device: Any = None,
) -> PyTree:
    """Return the decoded `tree` with each placeholder replaced by its array or value.

    With `keep_numpy`, `library` does not apply to the arrays that were saved from NumPy.
    """
    flat = flatten_tree(tree)
    for node_index, node in enumerate(flat.nodes):
        if isinstance(node.static, Static):
            flat.nodes[node_index] = make_constant_node(
                Static(read_tree(reader, node.static.value, library))
            )
        for key in node.layout.keys:
            if type(key) is SavedEnumMember:
                raise _make_template_required_error(f"the key {key!r}").set_default_path(
                    get_node_path(flat.nodes, node_index)
                )
    target = None if library is None else get_backend_by_name(library)
    leaves = Leaves(tree, flat.nodes, flat.leaves)
    if device is not None:
        assign_devices(reader, leaves, flat.leaves, device)
    return leaves.transform_tree(_ReadVisitor(reader, target, keep_numpy=keep_numpy))


def _make_template_required_error(description: str) -> LeafError:
    return LeafError(
        f"cannot restore {description} without a template, because a file stores no functions or "
        "classes; pass a template as like="
    )


def _unwrap_saved_value(leaf: Any) -> Any:
    if isinstance(leaf, EncodedValue):
        return decode_deferred_value(leaf.data)
    return leaf.value if isinstance(leaf, SavedValue) else leaf


@final
class _ReadVisitor(LeafVisitor):
    """Replaces the placeholders that `TreeDecoder` creates."""

    def __init__(
        self, reader: CheckpointReader, target: Backend | None, *, keep_numpy: bool
    ) -> None:
        self.reader = reader
        self.keep_numpy = keep_numpy
        self.target = target

    def should_keep_error_class(self) -> bool:
        return True

    def visit_other(self, index: int, leaf: Any) -> Any:
        if isinstance(leaf, SavedArray):
            target = None if self.keep_numpy and leaf.library == "numpy" else self.target
            return _read_cached_array(
                self.reader, leaf, target or get_backend_by_name(leaf.library)
            )
        if isinstance(leaf, SavedState):
            return _load_stateful_object(self.reader, leaf, self.target)
        if isinstance(leaf, (SavedCallable, SavedEnumMember)):
            raise _make_template_required_error(format_saved_value(leaf))
        return _unwrap_saved_value(leaf)


def _load_stateful_object(
    reader: CheckpointReader, saved: SavedState, target: Backend | None
) -> Any:
    # A Buffer stores Python numbers in 64-bit NumPy arrays, which JAX and MLX would narrow.
    state = read_tree(reader, saved.tree, None if target is None else target.name, keep_numpy=True)
    try:
        return _set_stateful_library(saved.cls.from_state_dict(state), target)
    except DECODING_ERRORS as error:
        raise FileError(f"the state of a {saved.cls.__name__} is corrupt ({error})") from error


def _set_stateful_library(stateful: Any, target: Backend | None) -> Any:
    if target is not None:
        stateful._set_default_library(target.name)
    return stateful


def _read_cached_array(reader: CheckpointReader, saved: SavedArray, backend: Backend) -> Array:
    """Read `saved` and cache the array, so that all paths that refer to it share one array.

    The cache is bypassed if the saved array was immutable and `backend` has mutable arrays, because
    a write through one path must not change the values at the other paths.
    """
    was_immutable = saved.library in IMMUTABLE_LIBRARIES or "scalar" in saved.details
    if saved.array is None or (was_immutable and backend.memory.is_mutable(saved.array)):
        saved.array = read_array(reader, saved, backend)
    return saved.array


@final
class FileSource(ValueSource):
    """Reads values from a checkpoint on demand, to fill a template tree.

    `library` and `device` override the library and the device of the template's arrays.
    `use_template_device` is false if the caller moves the arrays afterwards. `read_override(saved,
    like)` returns the array to use, or None to read the array normally.
    """

    def __init__(
        self,
        reader: CheckpointReader,
        library: Any,
        use_template_device: bool,
        read_override: Callable[[SavedArray, Array], Array] | None = None,
        *,
        device: Any = None,
    ) -> None:
        super().__init__("the file")
        self.reader = reader
        self.conversion = ConversionVisitor(library, None)
        self.use_template_device = use_template_device
        self.read_override = read_override
        self.device = device

    def get_shape(self, value: Any, like: Array) -> Shape | None:
        if isinstance(value, SavedArray):
            return get_saved_shape(self.reader, value, like)
        return super().get_shape(value, like)

    def describe_value(self, value: Any) -> str:
        return format_saved_value(value)

    def can_replace_leaf(self, value: Any, like: Leaf) -> bool:
        if isinstance(value, SavedEnumMember):
            return value.find_member_in_template(like) is not None
        if is_stateful(like):
            return isinstance(value, SavedState) and value.cls is type(like)
        if isinstance(value, SavedCallable) or (callable(like) and not isinstance(like, type)):
            return isinstance(value, SavedCallable) and callable(like)
        return not is_static(value)

    def load_array(self, value: Any, backend: Backend, like: Array) -> Array:
        target = self.conversion.target
        keeps_library = target is None or target.name == backend.name
        if isinstance(value, SavedArray):
            array = None if self.read_override is None else self.read_override(value, like)
            if array is None and self.device is not None:
                array = read_array_onto_device(self.reader, value, backend, like, target or backend)
            if array is not None:
                return array
            value = read_array_for_template(
                self.reader, value, backend, like, self.use_template_device and keeps_library
            )
        array = convert_like_template(
            value, backend, like, self.use_template_device and keeps_library
        )
        return array if keeps_library else self.conversion.convert_array(backend, array)

    def load_non_array(self, value: Any, like: Leaf) -> Any:
        if isinstance(value, SavedArray):
            target = self.conversion.target or get_backend_by_name(value.library)
            return _read_cached_array(self.reader, value, target)
        if isinstance(value, SavedState):
            if not is_stateful(like):
                return _load_stateful_object(self.reader, value, self.conversion.target)
            restored = like._load_like(partial(self._load_state_entry, value))
            return _set_stateful_library(restored, self.conversion.target)
        if isinstance(value, Rows):
            return read_tree(self.reader, value, None)
        if isinstance(value, SavedEnumMember):
            return value.find_member_in_template(like)
        return like if isinstance(value, SavedCallable) else _unwrap_saved_value(value)

    def can_restore_state(self, like: Leaf) -> bool:
        return is_stateful(like)

    def _load_state_entry(self, saved: SavedState, key: str, like: PyTree) -> PyTree:
        """Load the entry `key` of a saved `state_dict`. `like` is the entry's template, or None."""
        if type(saved.tree) is not dict or key not in saved.tree:
            raise FileError(f"the state of a {saved.cls.__name__} has no {key!r} entry")
        if like is None or saved.tree[key] is None:
            return read_tree(self.reader, saved.tree[key], None)
        source = FileSource(self.reader, None, use_template_device=False)
        entries = flatten_tree(saved.tree[key], _is_static_or_rows, keyed=True)
        return _fill_template_from_file(
            Template(like, source), like, entries, {}, None, None, "error", "error"
        )


def _is_static_or_rows(value: Any) -> bool:
    """Return whether `value` is a `Static` or a `Rows` list.

    Both are treated as single leaves when a `state_dict` is loaded. The template cannot have one
    leaf for each row, because it is built before the saved row count is known.
    """
    return is_static(value) or isinstance(value, Rows)


def load_tree_with_template(
    source: FileSource, like: PyTree, select: Selector, rename: Any, missing: str, extra: str
) -> PyTree:
    like = materialize_iterator(like)
    if select is not None:
        like = by_path.select(like, select)
    template = Template(like, source)
    keys = [key for node in template.leaves.nodes for key in node.layout.keys]
    template_enums = {
        to_saved_enum_member(key): key
        for key in keys
        if type(key) is not str and isinstance(key, Enum)
    }
    tree, attributes = decode_checkpoint(source.reader, template_enums)
    saved = flatten_tree(tree, is_static, keyed=True)
    return _fill_template_from_file(
        template, like, saved, attributes, select, rename, missing, extra
    )


def _fill_template_from_file(
    template: Template,
    like: PyTree,
    saved: FlatTree,
    attributes: dict[Any, SavedAttribute],
    select: Selector,
    rename: Any,
    missing: str,
    extra: str,
) -> PyTree:
    """Fill `template` with the values of `saved`, the tree that was decoded from the file.

    Raise an error if the two trees do not match.
    """
    paths, leaf_count = [*get_leaf_paths(saved.nodes), *attributes], len(saved.leaves)
    paths = paths if rename is None else rename_paths(paths, rename, ".")
    entries = dict(zip(paths[:leaf_count], saved.leaves, strict=True))
    if len(attributes) > 0:
        renamed = dict(zip(paths[leaf_count:], attributes.values(), strict=True))
        restore_attributes(template, renamed, entries)
    template.match_entries(entries, ".")
    template.mismatches.extend(match_static_entries(entries, like))
    selectors = None if select is None else parse_selector(select)
    unmatched_paths = [
        path for path in entries if selectors is None or _is_path_selected(path, selectors)
    ]
    template.check_matches(unmatched_paths, missing, extra)
    source = template.source
    if isinstance(source, FileSource) and source.device is not None:
        assign_devices(source.reader, template.leaves, template.matched_values, source.device)
    return template.fill_tree()


def _is_path_selected(path: Path, selectors: list[Any]) -> bool:
    """Return whether any of `selectors` matches `path`, the path of a leaf in the file.

    Selectors that are predicates are ignored, because they apply only to the template's leaves.
    """
    prefixes = [prefix for prefix, _, _ in list_prefixes(path, ".", range(len(path) + 1))]
    names = [to_flat_key(prefix, ".") for prefix in prefixes]
    for selector in selectors:
        if isinstance(selector, PathPattern):
            if any(selector.matches(prefix) for prefix in prefixes):
                return True
        elif not callable(selector) and to_flat_key(selector, ".") in names:
            return True
    return False
