"""The exception classes.

Inner code raises an error with only a message. The loop that catches the error adds the path.
"""

import inspect
from typing import Self

from .paths import Path, format_path

# The exceptions that array libraries raise when an operation is invalid for an array.
_LEAF_ERROR_CAUSES = (
    AttributeError,
    BufferError,
    IndexError,
    NotImplementedError,
    OverflowError,
    TypeError,
    ValueError,
)


class TreeError(ValueError):
    """The base class of errors that refer to a path in a tree.

    `tree_label` identifies the argument that contains the path, such as "tree 1" or "like".
    """

    def __init__(self, message: str, path: Path | None = None, tree_label: str = "") -> None:
        super().__init__(message)
        self.path: Path = path or ()
        self.has_path = path is not None
        self.tree_label = tree_label
        self.function_name = _get_entry_point_name()

    def set_default_path(self, path: Path) -> Self:
        """Set `path` unless the error already has a path, and return the error."""
        if not self.has_path:
            self.path, self.has_path = path, True
        return self

    def __str__(self) -> str:
        location = f"at {format_path(self.path)}" if self.has_path else ""
        parts = (self.function_name, f"{self.tree_label} {location}".strip(), self.args[0])
        return ": ".join(part for part in parts if part)


class StructureError(TreeError):
    """Raised when trees differ in structure, or when a tree exceeds a depth or size limit.

    The attribute `path` is the path of the node that caused the error.

    >>> lw.map(max, {"a": [1]}, {"a": [1, 2]})  # doctest: +NORMALIZE_WHITESPACE
    Traceback (most recent call last):
    leafwise.errors.StructureError: map: tree 1 at a:
    expected a list of length 1, got a list of length 2
    """


class LeafError(TreeError):
    """Raised when a leaf is invalid for an operation. The attribute `path` is the leaf's path."""


class LeafIndexError(LeafError, IndexError):
    """Raised when an index or an axis is out of range for a leaf."""


class ListShapeError(LeafError):
    """Raised when nested lists differ in length and therefore cannot form an array."""


class MissingKeyError(StructureError):
    """Raised when a container's keys are a proper subset of the expected keys."""


class PathError(StructureError, KeyError):
    """Raised when a path does not exist in a tree."""


class FileError(TreeError):
    """Raised when a file is corrupt, has another format, or was written by a newer leafwise.

    If a single array in the file is corrupt, the attribute `path` is the path of that array.
    """


def add_path_note(error: BaseException, path: Path) -> None:
    """Add `path` as a note to an exception that user code or another library raised."""
    error.add_note(f"leafwise: raised at {format_path(path)}")


def wrap_leaf_error(error: Exception, path: Path, preserve_class: bool = False) -> Exception:
    """Return the exception to raise after an array operation failed on the leaf at `path`.

    An error that reports an invalid argument becomes a LeafError, unless `preserve_class` is true.
    """
    if isinstance(error, TreeError):
        return error.set_default_path(path)
    is_invalid_argument = isinstance(error, _LEAF_ERROR_CAUSES)
    # Do not wrap subclasses of RuntimeError, such as OutOfMemoryError: callers catch them by class.
    if preserve_class or not (is_invalid_argument or type(error) is RuntimeError):
        add_path_note(error, path)
        return error
    wrapped = (LeafIndexError if isinstance(error, IndexError) else LeafError)(str(error), path)
    wrapped.__cause__ = error
    return wrapped


def _get_entry_point_name() -> str:
    """Return the name of the leafwise function that the user called.

    The name is read from the call stack, so that successful calls do not have to record it.
    """
    name = ""
    frame = inspect.currentframe()
    while frame is not None:
        module_name = frame.f_globals.get("__name__", "")
        if module_name.startswith("leafwise."):
            name = frame.f_code.co_qualname.partition(".<locals>")[0]
        elif module_name != "contextlib":  # Skip the frames of `contextmanager` wrappers.
            break
        frame = frame.f_back
    return "" if name.startswith("TreeError") else name
