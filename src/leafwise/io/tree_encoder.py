"""Encoding a tree as a list of JSON records and a dict of tensors.

The records describe the nodes in pre-order, and refer to the tensors by name.
"""

import json
from collections import Counter, OrderedDict, defaultdict, deque
from enum import Enum
from functools import partial
from typing import Any, final

import numpy as np

from ..aliases import Array, Leaf, PyTree
from ..backends.base import Backend
from ..backends.checkpoints import get_checkpoint_hooks
from ..backends.dtype_codes import to_dtype_code
from ..backends.registry import LIBRARIES, get_backend
from ..containers.tree import Tree
from ..core.flat_keys import to_flat_key
from ..core.flatten import check_tree_limits, flatten_tree
from ..core.kinds import get_node_kind, unpack_if_packed
from ..core.markers import Rows, Static
from ..core.nodes import LEAF_KIND, NO_KEYS, Node, NodeChildren
from ..engine.attributes import describe_array_attribute
from ..errors import LeafError, wrap_leaf_error
from ..paths import Path, format_value
from .attributes import encode_attributes
from .header import can_store_tensor
from .safetensors_writer import Tensors, to_contiguous_little_endian
from .stateful import is_stateful
from .static_fields import encode_static_fields
from .tree_decoder import DEFAULT_FACTORIES
from .value_codec import encode_value, try_encode_dtype_or_device


@final
class TreeEncoder:
    """Encodes `tree`. The constructor stores the result in `self.records` and `self.tensors`.

    An array that is sharded across ranks raises an error unless `allow_sharded` is true. In that
    case, the array is added to `self.sharded_arrays`, and `self.record_paths` lists the path of
    each record, so that the ranks can compare their trees.
    """

    def __init__(
        self, tree: PyTree, allow_sharded: bool = False, *, saves_attributes: bool = True
    ) -> None:
        self.records: list[Any] = []
        self.tensors: Tensors = {}
        self.allow_sharded = allow_sharded
        self.sharded_arrays: dict[str, Any] = {}
        self.record_paths: list[Path] = []
        self.records_by_tie_id: dict[Any, Any] = {}
        # The ID that identifies tied arrays may be a memory address. Keep each array alive, so that
        # its address is not reused by another array.
        self.encoded_arrays: list[Array] = []
        self.path: list[Any] = []
        self.saves_attributes = saves_attributes
        check_tree_limits(tree)
        try:
            self._encode_subtree(tree)
        except Exception as error:
            raise wrap_leaf_error(error, tuple(self.path))

    def _encode_subtree(self, tree: PyTree) -> None:
        if self.allow_sharded:
            self.record_paths.append(tuple(self.path))
        if is_stateful(tree):
            self.records.append(["state", type(tree).__name__])
            self._encode_subtree_without_attributes(tree._get_checkpoint_state(tuple(self.path)))
            return
        tree = unpack_if_packed(tree)
        kind = get_node_kind(tree)
        if kind is LEAF_KIND or tree is None:
            self.records.append(self._encode_leaf(tree))
            return
        if isinstance(tree, Static):
            self.records.append(["tuple", 1, "Static"])
            check_tree_limits(tree.value)
            self._encode_subtree_without_attributes(tree.value)
            return
        flattened = NodeChildren(kind, tree)
        node = flattened.node
        if describe_array_attribute(node):
            raise LeafError(describe_array_attribute(node))
        attributes = encode_attributes(node) if self.saves_attributes else None
        if attributes is not None:
            self.records.append(attributes)
            if self.allow_sharded:
                self.record_paths.append(tuple(self.path))
        keys = node.get_keys()
        children = dict(zip(keys, flattened.children, strict=True))
        if node.layout is not NO_KEYS:
            keys = node.layout.inserted_keys
        self.records.append(_encode_container(tree, node, keys, children))
        for key in keys:
            self.path.append(key)
            self._encode_subtree(children[key])
            self.path.pop()

    def _encode_subtree_without_attributes(self, tree: PyTree) -> None:
        """Encode `tree`, omitting the extra attributes of its containers.

        `tree` is the value of a `Static` or the state of a `Buffer`. For these values, `load` takes
        the containers and their attributes from the template.
        """
        previous, self.saves_attributes = self.saves_attributes, False
        self._encode_subtree(tree)
        self.saves_attributes = previous

    def _encode_leaf(self, leaf: Leaf) -> Any:
        backend = get_backend(leaf)
        if backend is None:
            is_function = (
                callable(leaf)
                and not isinstance(leaf, Enum)
                and not try_encode_dtype_or_device(leaf)
            )
            return (
                _encode_callable(leaf)
                if is_function
                else ["value", encode_value(leaf, 0, allow_enums=True)]
            )
        if backend.memory.is_trace_local(leaf):
            raise LeafError(
                f"cannot save an array of type {type(leaf).__name__} while it is being traced; "
                "call save outside the traced function"
            )
        tie_id = get_checkpoint_hooks(backend).get_tie_id(leaf)
        record = self.records_by_tie_id.get(tie_id)
        if record is None:
            record = self.records_by_tie_id[tie_id] = self._encode_array(backend, leaf)
            self.encoded_arrays.append(leaf)
        return record

    def _encode_array(self, backend: Backend, array: Array) -> Any:
        library = backend.name if backend.name in LIBRARIES else "numpy"
        if self.allow_sharded and get_checkpoint_hooks(backend).is_sharded(array):
            name = self._make_unique_name("")
            self.sharded_arrays[name] = array
            return ["array", name, library]
        get_checkpoint_hooks(backend).check_fully_addressable(array)
        details: dict[str, Any] = {}
        if backend.supports_objects and type(array) is not np.ndarray:
            if isinstance(array, np.generic):
                details["scalar"] = True
            elif isinstance(array, np.ma.MaskedArray):
                details["mask"] = self._add_tensor("bool", np.ma.getmaskarray(array), ":mask")
                details["fill"] = (
                    encode_value(array.fill_value, 1) if array.dtype.kind in "biuf" else None
                )
                array = array.data
        dtype, jagged_rows = backend.get_dtype(array), backend.get_jagged_rows(array)
        if jagged_rows is not None:
            details.update(dtype="jagged", shape=[len(row) for row in jagged_rows])
            array = backend.xp.cat(jagged_rows) if len(jagged_rows) > 0 else array.values()[:0]
        if can_store_tensor(dtype.name, array.shape):
            name = self._add_tensor(dtype.name, backend.transfer.to_bits(array), "")
        elif backend.transfer.get_prng_impl(array):
            details["key"] = backend.transfer.get_prng_impl(array)
            name = self._add_tensor("uint32", backend.transfer.to_builtin_numpy(array), "")
        else:
            name = self._add_byte_tensor(backend.transfer.to_numpy(array), details)
        return ["array", name, library, details] if details else ["array", name, library]

    def _add_byte_tensor(self, host_array: Array, details: dict[str, Any]) -> str:
        """Store `host_array` as a tensor of raw bytes, and return the tensor's name.

        This method is used for dtypes that the safetensors format does not support.
        """
        details["shape"] = list(host_array.shape)
        if host_array.dtype == object or host_array.dtype.kind == "T":
            details["dtype"] = "object" if host_array.dtype == object else "T"
            text = json.dumps([encode_value(item, 1) for item in host_array.ravel().tolist()])
            return self._add_tensor("uint8", np.frombuffer(text.encode(), "uint8"), "")
        if to_dtype_code(host_array.dtype) is None:
            raise LeafError(
                f"cannot save the dtype {host_array.dtype}, which the file format does not support"
            )
        host_array = to_contiguous_little_endian(host_array)
        details["dtype"] = to_dtype_code(host_array.dtype)
        return self._add_tensor("uint8", host_array.reshape(-1).view("uint8"), "")

    def _add_tensor(self, dtype_name: str, host_array: Array, suffix: str) -> str:
        name = self._make_unique_name(suffix)
        self.tensors[name] = (dtype_name, host_array)
        return name

    def _make_unique_name(self, suffix: str) -> str:
        """Return an unused tensor name for the current path."""
        text = to_flat_key(self.path, ".") + suffix
        name = text if text.isascii() else text.encode(errors="backslashreplace").decode()
        if name in self.tensors or name in self.sharded_arrays or name == "__metadata__":
            name = f"{name}#{len(self.tensors) + len(self.sharded_arrays)}"
            while name in self.tensors or name in self.sharded_arrays:
                name += "#"
        return name


def _encode_callable(leaf: Leaf) -> Any:
    """Return the placeholder record for a callable. Raise LeafError if the callable has state."""
    components = [leaf.func, leaf.args, leaf.keywords] if isinstance(leaf, partial) else leaf
    for part in flatten_tree(components).leaves:
        if get_backend(part) is not None or (callable(part) and not hasattr(part, "__name__")):
            raise LeafError(
                f"cannot save {format_value(leaf)}: the callable has state that would be lost; "
                "for a torch module, save its state_dict()"
            )
    return ["callable"]


def _encode_container(container: Any, node: Node, keys: list[Any], children: dict[Any, Any]) -> Any:
    cls = node.kind.cls
    if cls is deque:
        return ["deque", node.arity, node.static]
    if cls is Rows:
        return ["list", node.arity, "Rows"]
    if node.layout is NO_KEYS and issubclass(cls, (list, tuple, deque)):
        return ["tuple" if issubclass(cls, tuple) else "list", node.arity]
    encoded_keys = [
        key if type(key) is str else encode_value(key, 1, isinstance(key, Enum)) for key in keys
    ]
    if cls is defaultdict:
        is_known_factory = any(node.static is factory for factory in DEFAULT_FACTORIES.values())
        return ["defaultdict", encoded_keys, node.static.__name__ if is_known_factory else None]
    if cls is OrderedDict:
        return ["OrderedDict", encoded_keys, _encode_state_dict_metadata(node)]
    if cls is dict or cls is Tree or cls is Counter:
        return [cls.__name__, encoded_keys]
    fields, compare_only_fields = encode_static_fields(container, node, children)
    return (
        ["object", encoded_keys, fields, compare_only_fields]
        if fields or compare_only_fields
        else ["dict", encoded_keys]
    )


def _encode_state_dict_metadata(node: Node) -> Any:
    """Return the `_metadata` attribute of a torch `state_dict`, which `load_state_dict` reads."""
    metadata = None if node.extra is None else node.extra[0].get("_metadata")
    return None if metadata is None else json.loads(json.dumps(metadata))
