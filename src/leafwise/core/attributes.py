"""Copying of instance attributes to a new instance, without calling its `__init__`."""

from collections import OrderedDict
from functools import cached_property
from types import MemberDescriptorType
from typing import Any, Final, final

from .traced import TRACED

set_attribute: Final[Any] = object.__setattr__
_get_attribute: Final[Any] = getattr if TRACED else object.__getattribute__


@final
class AttributeAccessor:
    """Reads and writes the attributes of instances of one class, in `__dict__` and in slots."""

    def __init__(self, cls: Any) -> None:
        self.has_dict = False
        self.slots: list[str] = []
        # Cached properties are not copied, because they would be stale for new children.
        self.cached_properties: list[str] = []
        for base in cls.__mro__:
            members = base.__dict__
            self.has_dict = self.has_dict or "__dict__" in members
            for name, member in members.items():
                if isinstance(member, cached_property):
                    self.cached_properties.append(name)
                elif type(member) is MemberDescriptorType and "__slots__" in members:
                    self.slots.append(name)
        self.can_have_attributes = self.has_dict or len(self.slots) > 0

    def may_have_attributes(self, instance: Any) -> bool:
        """Return whether `instance` may have attributes. False guarantees that it has none."""
        return self.can_have_attributes and (len(self.slots) > 0 or len(instance.__dict__) > 0)

    def read_state(self, instance: Any) -> dict[str, Any]:
        """Return the attributes of `instance` in a new dict, without cached properties."""
        state: dict[str, Any] = {}
        if self.has_dict:
            state.update(instance.__dict__)
        for name in self.slots:
            try:
                state[name] = _get_attribute(instance, name)
            except AttributeError:
                pass  # An unset slot stays unset.
        for name in self.cached_properties:
            state.pop(name, None)
        return state

    def write_state(self, instance: Any, state: dict[str, Any]) -> None:
        for name, value in state.items():
            cls = type(value)
            # Copy sets and lists, such as the frozen keys of an MLX module, so that modifying the
            # new instance does not modify the original.
            self.set_value(instance, name, value.copy() if cls is set or cls is list else value)

    def set_value(self, instance: Any, name: str, value: Any) -> None:
        if name in self.slots:
            set_attribute(instance, name, value)
        else:
            instance.__dict__[name] = value


def get_data_attributes(cls: Any, attributes: dict[str, Any]) -> dict[str, Any]:
    """Return `attributes`, excluding the internal metadata of instances of `cls`."""
    return {name: value for name, value in attributes.items() if not _is_metadata(cls, name)}


def _is_metadata(cls: Any, name: str) -> bool:
    if name == "_metadata":  # A torch state_dict stores its layer versions in this attribute.
        return cls is OrderedDict
    if name == "_training" or name == "_no_grad":
        # An MLX module stores its training mode and its frozen keys in these attributes.
        return any(base.__module__.startswith("mlx.") for base in cls.__mro__)
    # Python sets this attribute when a generic class is called, as in `Batch[int](...)`.
    return name == "__orig_class__"
