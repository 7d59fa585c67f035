"""`Schema`, which describes a buffer's rows, and `infer_schema`, which creates one from a row."""

from typing import Any, Final, final

import numpy as np
from mypy_extensions import i64

from ..aliases import Array, Leaf, PyTree, Selector, Shape
from ..backends.base import Backend
from ..backends.dtypes import OTHER
from ..backends.numpy.backend import NUMPY, get_storage_dtype
from ..backends.registry import get_backend
from ..core.build import build_tree
from ..core.flatten import FlatTree, flatten_tree
from ..core.lifetime import keep_alive
from ..core.markers import Rows
from ..core.match import MATCH_SUBTREES, TreeMatcher
from ..core.node_lists import (
    count_leaves,
    find_subtree_end,
    format_access_expression,
    format_structure,
    get_leaf_path,
    get_leaf_paths,
    get_node_path,
)
from ..core.nodes import LEAF_NODE, READ_ONLY_LEAVES, Node
from ..core.values import is_number, is_text
from ..engine.attributes import check_no_array_attributes
from ..engine.casting import find_reference_array, list_to_numpy
from ..engine.column_items import get_column_shape
from ..engine.leaves import LeafVisitor, Leaves, classify_leaves, validate_leaves
from ..engine.objects import is_stateful_object
from ..engine.roles import (
    ARRAY,
    BATCH_LIST_RULE,
    HAS_LISTS,
    HAS_NONE,
    HAS_NUMBERS,
    HAS_NUMPY_SCALARS,
    HAS_TEXT,
    NUMBER,
    SAMPLE_LIST_RULE,
    scan_contents,
)
from ..engine.rows import check_unambiguous_sequences
from ..engine.selectors import compute_selection_mask
from ..errors import LeafError, StructureError, wrap_leaf_error
from ..paths import format_value
from .copying import check_storable, convert_lazy_mappings, copy_static_values
from .fields import BytesField, ConstantField, Field, ObjectField, list_to_array

_MAX_ALIGNMENT_BYTES: Final = 8


@final
class Schema:
    """The containers of a row, and a `Field` for each leaf.

    A row is stored as one record, or as one record per environment.
    `small_indices` lists the small fields at the start of the record, which are written with one
    `struct` call and gathered together.
    """

    def __init__(
        self, nodes: list[Node], fields: list[Field], record_bytes: int, envs: int
    ) -> None:
        self.nodes = nodes
        self.fields = fields
        self.record_bytes = record_bytes
        self.env_shape: Shape = (envs,) if envs else ()
        copies = copy_static_values(nodes)
        self.has_mutable_statics = any(
            copies[index] is not nodes[index] for index in range(len(nodes))
        )
        # True if the containers are dicts, lists and tuples that replace the classes of saved rows.
        self.has_placeholder_classes = False
        # The result of `encode_attributes` that was saved with the rows.
        self.saved_attributes: dict[str, str] = {}
        self.small_indices: list[int] = []
        offsets_and_indices = [
            (field.offset, index)
            for index, field in enumerate(fields)
            if isinstance(field, BytesField) and field.value_bytes
        ]
        for _, index in sorted(offsets_and_indices):
            if not self.get_bytes_field(index).is_small:
                break
            self.small_indices.append(index)
        struct_indices = [] if envs else self.small_indices
        self.struct_argument_count: i64 = 2 + len(struct_indices)
        part_order = dict.fromkeys([*struct_indices, *range(len(fields))])
        for part_index, index in enumerate(part_order, 2):
            fields[index].part_index = part_index
        self.empty_parts: list[Any] = [None] * (2 + len(fields))
        self.cached_episode_end_fields: Any = None

    def get_bytes_field(self, index: int) -> BytesField:
        field = self.fields[index]
        assert isinstance(field, BytesField)
        return field

    def _match_leaves(self, tree: PyTree) -> list[Any]:
        matcher = TreeMatcher(self.nodes, MATCH_SUBTREES)
        matcher.is_read_only = True
        try:
            matcher.match_tree(tree, "")
        except StructureError:
            converted = convert_lazy_mappings(tree)
            if converted is tree:
                raise
            return self._match_leaves(converted)
        return matcher.matched

    def validate_row(self, row: PyTree) -> list[Any]:
        """Return the validated leaves of `row`, each at the `part_index` of its field.

        The first `struct_argument_count` items are the arguments of `Struct.pack_into`. `Records`
        sets the first two arguments, which are the byte buffer and the offset.
        """
        values, parts = self._match_leaves(row), self.empty_parts.copy()
        index: i64 = 0
        try:
            for field in self.fields:
                if field.part_index < self.struct_argument_count and isinstance(field, BytesField):
                    parts[field.part_index] = field.to_struct_argument(values[index])
                else:
                    parts[field.part_index] = field.validate_value(values[index], self.env_shape)
                index += 1
        except Exception as error:
            raise wrap_leaf_error(error, get_leaf_path(self.nodes, index))
        return parts

    def validate_batch(self, batch: PyTree) -> tuple[list[Any], int]:
        """Return the validated leaves of `batch`, and its row count."""
        values = self._match_leaves(batch)
        for index, value in enumerate(values):
            if not isinstance(self.fields[index], ConstantField) and _has_rows(value):
                row_count: int = len(value) if get_backend(value) is None else value.shape[0]
                return self._validate_values(values, (row_count, *self.env_shape)), row_count
        raise LeafError(
            f"the batch, whose leaves are {format_value(values)}, has no array or column with a "
            "batch axis; use append to add one row"
        )

    def validate_selection(self, tree: PyTree, batch_shape: Shape) -> list[Any]:
        """Return the validated leaves of `tree`, whose leading axes must be `batch_shape`."""
        return self._validate_values(self._match_leaves(tree), batch_shape)

    def _validate_values(self, values: list[Any], batch_shape: Shape) -> list[Any]:
        for index in range(len(values)):
            try:
                values[index] = self.fields[index].validate_value(values[index], batch_shape)
            except Exception as error:
                raise wrap_leaf_error(error, get_leaf_path(self.nodes, index))
        return values

    def build_result(
        self, arrays: list[Any], target: Backend | None, keep_numbers_in_numpy: bool = False
    ) -> PyTree:
        """Return the tree for `arrays`, the result of `Records.gather`, in the library `target`.

        With `keep_numbers_in_numpy`, leaves that were written as Python numbers stay NumPy arrays,
        so that they keep their 64 bits.
        """
        index = 0
        try:
            for index in range(len(arrays)):
                field = self.fields[index]
                stays_in_numpy = (
                    keep_numbers_in_numpy
                    and isinstance(field, BytesField)
                    and field.is_python_number
                )
                arrays[index] = field.to_leaf(arrays[index], NUMPY if stays_in_numpy else target)
        except Exception as error:
            raise wrap_leaf_error(error, get_leaf_path(self.nodes, index))
        return build_tree(
            copy_static_values(self.nodes) if self.has_mutable_statics else self.nodes, arrays
        )

    def get_python_number_paths(self) -> list[Any]:
        """Return the paths of the leaves that were Python numbers in the first row."""
        pairs = zip(get_leaf_paths(self.nodes), self.fields, strict=True)
        return [
            path
            for path, field in pairs
            if isinstance(field, BytesField) and field.is_python_number
        ]

    def create_open_template(self) -> PyTree:
        """Return an example row to pass as `Buffer.open(like=...)`.

        Return None if the rows have constant fields.
        """
        if any(isinstance(field, ConstantField) for field in self.fields):
            return None
        return build_tree(self.nodes, [_create_empty_column(field) for field in self.fields])

    def create_load_template(self) -> PyTree:
        """Return a template to pass as `load(like=...)`.

        The template supplies only the container classes and the constant leaves of the rows.
        """
        return build_tree(
            self.nodes,
            [field.value if isinstance(field, ConstantField) else 0 for field in self.fields],
        )

    def select_episode_end_fields(self, selector: Selector) -> list[int]:
        """Return the indices of the fields that flag the end of an episode.

        `selector` is the `ends` argument of `Buffer.sample`. Raise LeafError unless each selected
        field has a single bool or number per row.
        """
        cached = self.cached_episode_end_fields
        if cached is not None and cached[0] == selector:
            cached_indices: list[int] = cached[1]
            return cached_indices
        flat = FlatTree(None, None, None, with_keys=True, axes_used=READ_ONLY_LEAVES)
        flat.nodes, flat.leaves = self.nodes, [_create_empty_column(field) for field in self.fields]
        flat.tree = build_tree(flat.nodes, flat.leaves)
        field_indices = [
            index
            for index, is_selected in enumerate(compute_selection_mask(flat, selector))
            if is_selected
        ]
        if len(field_indices) == 0:
            raise LeafError(
                f"ends={format_value(selector)} selects no leaf; the rows "
                f"have the structure {format_structure(self.nodes)}"
            )
        for index in field_indices:
            field = self.fields[index]
            if not isinstance(field, BytesField) or not _is_flag(field):
                message = (
                    "ends= must select leaves with a single bool or number per row, got "
                    f"{_describe_values(field)}"
                )
                raise LeafError(message, flat.get_path(index))
        self.cached_episode_end_fields = (
            selector.copy() if type(selector) is list else selector,
            field_indices,
        )
        keep_alive(cached)
        return field_indices


def _has_rows(value: Leaf) -> bool:
    return isinstance(value, (list, tuple)) or (get_backend(value) is not None and value.ndim > 0)


def _is_flag(field: BytesField) -> bool:
    return field.dtype.category != OTHER and bool(field.value_bytes == field.storage_dtype.itemsize)


def _describe_values(field: Field) -> str:
    """Describe the value that `field` has in each row, for an error message."""
    if isinstance(field, BytesField):
        return f"dtype {field.dtype.name} and shape {field.shape}"
    return "a constant" if isinstance(field, ConstantField) else "strings or objects"


def _create_empty_column(field: Field) -> Array:
    return np.empty(
        (0, *field.shape), field.storage_dtype if isinstance(field, BytesField) else object
    )


def flatten_first_row(tree: PyTree, has_batch_axis: bool) -> FlatTree:
    """Flatten `tree`, the first row or batch of a buffer.

    `has_batch_axis` determines whether a list can be a column with one item per row.
    """
    return flatten_tree(
        tree,
        None,
        BATCH_LIST_RULE if has_batch_axis else SAMPLE_LIST_RULE,
        keyed=True,
        axes_used=READ_ONLY_LEAVES,
    )


def infer_schema(
    tree: PyTree, is_batch: bool, envs: int, python_number_paths: list[Any] | None
) -> Schema:
    """Return the schema for `tree`, the first row or batch of a buffer.

    `python_number_paths` is None unless `tree` comes from a saved state. For a saved state, it has
    the paths of the arrays that were originally Python numbers.
    """
    batch_ndim, is_saved_state = int(is_batch) + int(envs > 0), python_number_paths is not None
    leaves = classify_leaves(flatten_first_row(tree, batch_ndim > 0))
    check_no_array_attributes(leaves.nodes)
    if batch_ndim > 0 and not is_saved_state:
        check_unambiguous_sequences(validate_leaves(leaves))
        _check_no_number_tuples(leaves)
    fields: list[Field] = leaves.visit_leaves(
        _FieldVisitor(batch_ndim, is_saved_state=is_saved_state)
    )
    if all(isinstance(field, ConstantField) for field in fields):
        raise LeafError(
            "the row has no arrays, numbers, strings or objects to store; its structure is "
            f"{format_structure(leaves.nodes)}"
        )
    number_paths = set(python_number_paths or [])
    number_fields: list[BytesField] = []
    other_values: list[Any] = []
    for field, path, value in zip(fields, get_leaf_paths(leaves.nodes), leaves.values, strict=True):
        if isinstance(field, BytesField) and (field.is_python_number or path in number_paths):
            field.is_python_number = True
            number_fields.append(field)
        else:
            other_values.append(value)
    reference_array = find_reference_array(other_values, [])
    for field in [] if reference_array is None else number_fields:
        _set_read_target(field, reference_array)
    record_bytes = _assign_offsets([field for field in fields if isinstance(field, BytesField)])
    return Schema(copy_static_values(leaves.nodes), fields, record_bytes, envs)


def _check_no_number_tuples(leaves: Leaves) -> None:
    """Raise LeafError if a tuple in the batch contains numbers but no array.

    `zip(*rows)` returns such tuples. The tuple would be treated as a container, and each of its
    numbers would be broadcast to every row.
    """
    nodes, leaf_index = leaves.nodes, 0
    for node_index, node in enumerate(nodes):
        if node.kind.cls is tuple:
            leaf_count = count_leaves(nodes[node_index : find_subtree_end(nodes, node_index)])
            roles = [leaves.get_role(index) for index in range(leaf_index, leaf_index + leaf_count)]
            if NUMBER in roles and ARRAY not in roles:
                expression = format_access_expression(nodes, node_index)
                message = (
                    f"a tuple of numbers in a batch is ambiguous; use list({expression}) if each "
                    f"item is a row, and lw.Static({expression}) otherwise"
                )
                raise LeafError(message, get_node_path(nodes, node_index))
        leaf_index += node is LEAF_NODE


def _assign_offsets(fields: list[BytesField]) -> int:
    """Set the offset of each field, and return the size of a record in bytes.

    Small fields come first. Sorting by decreasing alignment minimizes the padding.
    """
    offset, max_alignment = 0, 1
    for field in sorted(
        fields, key=lambda field: (not field.is_small, -field.storage_dtype.alignment)
    ):
        alignment: int = min(field.storage_dtype.alignment, _MAX_ALIGNMENT_BYTES)
        field.offset = offset + -offset % alignment if field.value_bytes > 0 else 0
        offset = max(offset, field.offset + field.value_bytes)
        max_alignment = max(max_alignment, alignment)
    return max(1, offset + -offset % max_alignment)


def _set_read_target(field: Any, array: Array) -> None:
    """Make reads of `field` return arrays in the library and on the device of `array`."""
    backend = get_backend(array) or NUMPY
    field.backend, field.library = NUMPY if backend.supports_objects else backend, backend.name
    # If `array` is on several devices, reads use the default device.
    has_device = str(backend.get_device(array)) != "cpu" and backend.is_dense_local(array)
    field.device_template = (
        backend.transfer.from_numpy(np.empty(0, "int32"), array) if has_device else None
    )


@final
class _FieldVisitor(LeafVisitor):
    """Creates the field for each leaf. `batch_ndim` counts the batch and environment axes.

    In a saved state, all row data is in arrays and `Rows`. Any other saved value is a constant,
    such as a static field of a class that was loaded as a dict.
    """

    def __init__(self, batch_ndim: int, *, is_saved_state: bool) -> None:
        self.batch_ndim = batch_ndim
        self.is_saved_state = is_saved_state

    def visit_array(self, index: int, backend: Backend, array: Array) -> Any:
        check_storable(backend, array)
        shape, dtype = tuple(array.shape)[self.batch_ndim :], backend.get_dtype(array)
        if is_text(array) or (backend.supports_objects and array.dtype.kind in "OT"):
            return ObjectField(shape, returns_rows=False)
        if dtype.category != OTHER:
            storage_dtype = get_storage_dtype(dtype)
        elif backend.supports_objects and not array.dtype.hasobject:
            storage_dtype = (
                array.dtype if array.dtype.kind == "V" else array.dtype.newbyteorder("=")
            )
        else:
            raise LeafError(f"a Buffer cannot store the dtype {array.dtype}")
        field = BytesField(dtype, storage_dtype, shape, backend.name)
        _set_read_target(field, array)
        # Later tensors of this class skip `check_storable`, because `to_bits` already rejects a
        # tensor that is not dense.
        field.dense_type = type(array) if backend.has_views else None
        return field

    def visit_column(self, index: int, column: Any) -> Any:
        if self.is_saved_state and not isinstance(column, Rows):
            return ConstantField(column)
        content_flags = 0 if isinstance(column, Rows) else scan_contents(column)
        if (
            content_flags & (HAS_NUMBERS | HAS_NUMPY_SCALARS)
            and content_flags & ~(HAS_NUMBERS | HAS_NUMPY_SCALARS | HAS_LISTS) == 0
        ):
            field = self.visit_array(index, NUMPY, list_to_array(column))
            if isinstance(field, BytesField):
                field.is_python_number = content_flags & HAS_NUMPY_SCALARS == 0
            return field
        if content_flags & HAS_TEXT and content_flags & ~(HAS_TEXT | HAS_NONE | HAS_LISTS) == 0:
            return ObjectField(get_column_shape(column, -1)[self.batch_ndim :], returns_rows=False)
        return ObjectField((), returns_rows=True)

    def visit_static(self, index: int, leaf: Leaf) -> Any:
        return ConstantField(leaf)

    def visit_other(self, index: int, leaf: Leaf) -> Any:
        if self.is_saved_state:
            return ConstantField(leaf)
        if is_number(leaf):
            field = self.visit_array(index, NUMPY, list_to_numpy([leaf]).reshape(()))
            field.is_python_number = True
            return field
        is_function = callable(leaf) and not is_stateful_object(leaf)
        return (
            ConstantField(leaf)
            if is_function or type(leaf) is tuple
            else ObjectField((), returns_rows=False)
        )
