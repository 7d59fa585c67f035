"""The node kind for classes that are registered with flatten and unflatten callbacks."""

from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any, final

from ..aliases import PyTree
from ..errors import StructureError
from ..paths import format_value
from .attributes import AttributeAccessor
from .dicts import match_entries
from .nodes import ABSENT, NO_KEYS, ChildSource, KeyLayout, Node, NodeKind, NodeVisitor
from .values import is_same_value


@final
class CallbackKind(NodeKind):
    """The node kind for a class that is registered with flatten and unflatten callbacks."""

    def __init__(
        self, cls: Any, flatten_callback: Any, unflatten_callback: Any, keys_callback: Any
    ) -> None:
        super().__init__(cls)
        self.flatten_callback = flatten_callback
        self.unflatten_callback = unflatten_callback
        self.keys_callback = keys_callback

    def visit_children(self, container: Any, visitor: NodeVisitor) -> None:
        children, static = self._call_flatten(container)
        layout = NO_KEYS
        if self.keys_callback is not None and visitor.needs_keys():
            keys = self.keys_callback(container)
            layout = KeyLayout(keys, keys)
        visitor.enter_node(Node(self, len(children), layout, static))
        for child in children:
            visitor.visit_child(child)

    def match_children(self, node: Node, container: Any, visitor: NodeVisitor) -> bool:
        children, static = self._call_flatten(container)
        if len(children) != node.arity or not is_same_value(node.static, static):
            return visitor.allows_missing_keys() and self._match_with_missing_keys(
                node, container, visitor
            )
        for child in children:
            visitor.visit_child(child)
        return True

    def _match_with_missing_keys(self, node: Node, container: Any, visitor: NodeVisitor) -> bool:
        """Match `container`, a mapping such as a FrozenDict that omits some keys of `node`."""
        if not isinstance(container, Mapping) or node.layout is NO_KEYS:
            return False
        keys = self.keys_callback(container)
        entries = dict(zip(keys, self._call_flatten(container)[0], strict=True))
        return len(entries) < node.arity and match_entries(node, entries, visitor)

    def build_container(self, node: Node, source: ChildSource) -> Any:
        return self.unflatten_callback(node.static, tuple(source.take_children(node.arity)))

    def find_slot(self, container: Any, key: Any, child: PyTree) -> Any:
        """Return the key or attribute name under which `container` stores `child`.

        Return `ABSENT` if `child` cannot be replaced in place.
        """
        if isinstance(container, Mapping):
            is_item = isinstance(container, MutableMapping) and container.get(key) is child
            return key if is_item else ABSENT
        attributes = AttributeAccessor(self.cls).read_state(container)
        names = [name for name, value in attributes.items() if value is child]
        if key in names:
            names = [key]
        if len(names) != 1:
            return ABSENT
        try:  # Assigning the current value detects a frozen class, however it is implemented.
            setattr(container, names[0], child)
        except (AttributeError, TypeError):
            return ABSENT
        return names[0]

    def assign_child(self, container: Any, slot: Any, child: PyTree) -> None:
        if isinstance(container, MutableMapping):
            container[slot] = child
        else:
            setattr(container, slot, child)

    def get_default_keys(self, node: Node) -> list[Any]:
        """Return the path keys of the children of `node`, by inspecting a dummy instance.

        Return the child indices instead if the registered callbacks reject the dummy instance.
        """
        keys: list[Any] = list(range(node.arity))
        if self.keys_callback is not None:
            try:
                names = self.keys_callback(self.unflatten_callback(node.static, tuple(keys)))
                keys = names if len(names) == len(keys) else keys
            except Exception:
                pass
        return keys

    def has_same_keys(self, node: Node, other: Node) -> bool:
        return True  # The static data determines the keys, and `Node.equals` compares that data.

    def _call_flatten(self, container: Any) -> tuple[tuple[PyTree, ...], Any]:
        """Return `(children, static_data)` from the flatten function of `container`.

        Raise StructureError if that function returns an invalid result.
        """
        try:
            result = self.flatten_callback(container)
        except ValueError as error:
            # The first traceback entry is `_call_flatten`, in compiled and interpreted builds.
            # A second entry means that the user's Python code raised the error.
            traceback = error.__traceback__
            if traceback is not None and traceback.tb_next is not None:
                raise
            # Native code raised the error: JAX's registry rejected the user's result.
            raise self._make_result_error(str(error)) from error
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise self._make_result_error(f"got {format_value(result)}")
        children = result[0]
        if not isinstance(children, (tuple, list)) and not _is_ordered_iterable(children):
            raise self._make_result_error(f"got children of type {type(children).__name__}")
        return tuple(children), result[1]

    def _make_result_error(self, detail: str) -> StructureError:
        return StructureError(
            f"the flatten function of {self.cls.__name__} must return (children, static_data), "
            f"with the children in a list or a tuple; {detail}"
        )


def _is_ordered_iterable(children: Any) -> bool:
    """Return True for iterators and dict views, and False for arrays, text, sets and mappings."""
    is_rejected = isinstance(children, (str, bytes, set, frozenset, Mapping))
    return isinstance(children, Iterable) and not is_rejected and not hasattr(children, "ndim")
