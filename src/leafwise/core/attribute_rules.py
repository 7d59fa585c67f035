"""Checks on the extra attributes of containers, for operations that take several trees."""

from typing import Any, Final, final

from ..paths import format_value
from .attributes import get_data_attributes
from .nodes import ABSENT, Node
from .values import is_same_value


class AttributeRule:
    def describe_violation(self, first: Node, other: Node) -> str:
        """Return an error message if `other` violates the rule, and otherwise "".

        `first` is a node of the first tree, and `other` is the matching node of a later tree.
        """
        raise NotImplementedError


@final
class _EqualAttributes(AttributeRule):
    """Requires equal attributes, because the result gets only the attributes of the first tree."""

    def __init__(self, *, allow_missing: bool) -> None:
        self.allow_missing = allow_missing

    def describe_violation(self, first: Node, other: Node) -> str:
        expected = get_data_attributes(first.kind.cls, first.kind.get_attributes(first))
        actual = get_data_attributes(other.kind.cls, other.kind.get_attributes(other))
        for name in actual if self.allow_missing else {**expected, **actual}:
            expected_value, actual_value = expected.get(name, ABSENT), actual.get(name, ABSENT)
            if not _is_equal(expected_value, actual_value):
                return (
                    f"the attribute {name!r} of this {other.kind.cls.__name__} differs between "
                    f"trees: expected {_format_attribute(expected_value)}, got "
                    f"{_format_attribute(actual_value)}; an extra attribute is not a leaf, so make "
                    "it a field or an item, or delete the attribute"
                )
        return ""


def _is_equal(expected: Any, actual: Any) -> bool:
    if expected is ABSENT or actual is ABSENT:
        return False
    try:
        return is_same_value(expected, actual)
    except (RuntimeError, TypeError, ValueError):  # `==` raises for objects that contain arrays.
        return False


def _format_attribute(value: Any) -> str:
    return "no such attribute" if value is ABSENT else format_value(value)


EQUAL_ATTRIBUTES: Final = _EqualAttributes(allow_missing=False)
# Operands and assigned values may omit an attribute of the first tree. The result keeps the
# attributes of the first tree, so no attribute value is lost.
NO_LOST_ATTRIBUTES: Final = _EqualAttributes(allow_missing=True)
