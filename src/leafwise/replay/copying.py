"""Validates and copies a buffer's values, so that user code shares no mutable state with it."""

from collections.abc import Hashable
from copy import deepcopy
from typing import Any

from ..aliases import Array, Leaf, PyTree
from ..backends.base import Backend
from ..backends.checkpoints import get_checkpoint_hooks
from ..backends.numpy.backend import NUMPY
from ..backends.registry import get_backend
from ..core.build import build_tree
from ..core.dataclass_nodes import DataclassKind
from ..core.dicts import DICT_KIND
from ..core.flatten import flatten_tree
from ..core.mappings import MappingWrapperKind
from ..core.markers import Static
from ..core.nodes import READ_ONLY_LEAVES, Node, StaticKind
from ..core.values import is_same_value
from ..engine.column_items import to_object_array
from ..engine.copying import copy_tree
from ..engine.roles import BATCH_LIST_RULE
from ..errors import LeafError, StructureError


def check_storable(backend: Backend, array: Array) -> None:
    """Raise LeafError if storing only the values of `array` would lose information."""
    if backend.supports_objects:
        return
    if backend.is_tracking_gradients(array):
        raise LeafError(
            f"a Buffer cannot store a {array.dtype} tensor that requires grad; pass tensor.detach()"
        )
    if not backend.is_dense_local(array):
        if backend.transfer.get_prng_impl(array):
            raise LeafError(
                f"a Buffer cannot store PRNG keys (dtype {array.dtype}); "
                "pass jax.random.key_data(key)"
            )
        if backend.name != "jax" or not backend.is_concrete(array):
            raise LeafError(
                f"a Buffer stores only dense, concrete arrays, but this {type(array).__name__} is "
                "traced, distributed, sparse or an instance of a subclass"
            )
        # The remaining case is a concrete JAX array on several devices.
        get_checkpoint_hooks(backend).check_fully_addressable(array)


def copy_object_array(objects: Array) -> Array:
    """Return an object array with a deep copy of each item of `objects`."""
    items: list[Any] = objects.ravel().tolist()
    for index in range(len(items)):
        if type(items[index]) is not str:
            items[index] = copy_tree(items[index], _copy_row_leaf)
    return to_object_array(items, objects.shape)


def _copy_row_leaf(leaf: Leaf) -> Leaf:
    """Return a deep copy of `leaf`. Raise LeafError if it is an array that cannot be stored."""
    backend = get_backend(leaf)
    if backend is None:
        return deepcopy(leaf)
    check_storable(backend, leaf)
    return _copy_array(backend, leaf)


def _copy_static_leaf(leaf: Leaf) -> Leaf:
    """Return a deep copy of `leaf` if it is an array or mutable, and otherwise `leaf` itself."""
    backend = get_backend(leaf)
    if backend is None:
        return deepcopy(leaf) if _is_mutable_value(leaf) else leaf
    return _copy_array(backend, leaf)


def _copy_array(backend: Backend, array: Array) -> Array:
    # `deepcopy` of a tensor view would copy the entire underlying storage.
    return deepcopy(array) if backend.supports_objects else backend.copy(array)


def _is_mutable_value(leaf: Leaf) -> bool:
    """Return whether `leaf` is unhashable and not an array. Such a value is assumed mutable."""
    return not isinstance(leaf, Hashable) and get_backend(leaf) is None


def to_picklable_rows(rows: PyTree) -> PyTree:
    """Return `rows` with each array in a form that its library can pickle and unpickle."""
    return copy_tree(rows, _to_picklable_leaf)


def _to_picklable_leaf(leaf: Leaf) -> Leaf:
    return (get_backend(leaf) or NUMPY).transfer.to_picklable(leaf)


def convert_lazy_mappings(tree: PyTree) -> PyTree:
    """Replace each mapping that cannot be rebuilt, such as an `NpzFile`, with a dict of its items.

    Return `tree` itself if it contains no such mapping.
    """
    flat = flatten_tree(tree, None, BATCH_LIST_RULE, axes_used=READ_ONLY_LEAVES)
    node_indices = [index for index, node in enumerate(flat.nodes) if _is_lazy_mapping(node)]
    for index in node_indices:
        flat.nodes[index] = Node(DICT_KIND, flat.nodes[index].arity, flat.nodes[index].layout)
    return build_tree(flat.nodes, flat.leaves) if len(node_indices) > 0 else tree


def _is_lazy_mapping(node: Node) -> bool:
    if not isinstance(node.kind, MappingWrapperKind):
        return False
    try:
        node.kind.build_from_entries(node, {})
    except StructureError:
        return True
    return False


def copy_static_values(nodes: list[Node]) -> list[Node]:
    """Return `nodes`, with each mutable value replaced by a copy.

    This applies to `Static` values, static fields and extra attributes. A node without mutable
    values is returned as the same object.
    """
    nodes = nodes.copy()
    for node_index, node in enumerate(nodes):
        if node.static is not None or node.extra is not None:
            static, extra = _copy_static_data(node), _copy_attributes(node)
            if static is not node.static or extra is not node.extra:
                nodes[node_index] = Node(node.kind, node.arity, node.layout, static, extra)
    return nodes


def _copy_static_data(node: Node) -> Any:
    if isinstance(node.kind, StaticKind):
        copied = Static(copy_tree(node.static.value, _copy_static_leaf))
        return copied if copied == node.static else node.static
    return _copy_mutable_value(node.static) if isinstance(node.kind, DataclassKind) else node.static


def _copy_attributes(node: Node) -> Any:
    """Return `node.extra` with mutable attributes copied.

    `node.extra` is either the dict of attributes, or a tuple whose first item is that dict.
    """
    attributes = {} if node.extra is None else node.kind.get_attributes(node)
    copies = {name: _copy_mutable_value(value) for name, value in attributes.items()}
    if all(copies[name] is value for name, value in attributes.items()):
        return node.extra
    return copies if node.extra is attributes else (copies, *node.extra[1:])


def _copy_mutable_value(value: Any) -> Any:
    """Return a copy of `value`.

    Return `value` itself if it is immutable, or if the copy does not compare equal to it.
    """
    try:
        flat = flatten_tree(value, axes_used=READ_ONLY_LEAVES)
        is_mutable = any(node.kind.is_mutable for node in flat.nodes) or any(
            _is_mutable_value(leaf) for leaf in flat.leaves
        )
        copied = copy_tree(value, _copy_static_leaf) if is_mutable else value
    except StructureError:  # `value` has a cycle, or a container that cannot be rebuilt.
        return value
    return copied if is_same_value(copied, value) else value
