"""The registry of leafwise classes, such as `Buffer`, that are saved as their `state_dict`."""

from typing import Any, Final, final

from ..aliases import PyTree

# Maps the class name that a file stores to the class. `io` must not import these classes, which are
# in higher layers, so the module that defines a class adds its entry.
STATEFUL_CLASSES: Final[dict[str, Any]] = {}


def is_stateful(value: Any) -> bool:
    return STATEFUL_CLASSES.get(type(value).__name__) is type(value)


@final
class SavedState:
    """A placeholder for an object, such as a `Buffer`, that was saved as its `state_dict`.

    `tree` is the decoded `state_dict`, whose arrays have not been read yet.
    """

    def __init__(self, name: str, tree: PyTree) -> None:
        self.cls = STATEFUL_CLASSES[name]
        self.tree = tree
