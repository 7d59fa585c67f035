"""The public `Buffer` class.

The modules that implement buffer files are imported on first use, to keep `import leafwise` fast.
"""

import contextlib
import copy
import os
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Literal, Self, SupportsIndex

from ..aliases import Library, PyTree, Selector
from ..api.convert import to
from ..backends.registry import get_backend_by_name
from ..core.node_lists import format_structure
from ..engine.arguments import validate_positive_int
from ..errors import FileError, StructureError
from ..io.stateful import STATEFUL_CLASSES
from ..paths import Path, format_value
from .attributes import check_attributes, check_encodable_attributes, encode_attributes
from .copying import to_picklable_rows
from .ring import Ring
from .samplers import IndexSampler, Sampler, UniformSampler, WindowSampler, create_random_source


class Buffer:
    """A replay buffer: stores rows, such as the steps of a rollout, and samples batches of them.

    A row is a tree of arrays and other values. The first row sets the structure, shapes and dtypes.
    A later row that does not match raises an error and leaves the buffer unchanged.

    `buffer[key]` returns a copy of the rows that a NumPy index selects, where row 0 is the oldest.
    `buffer[key] = value` overwrites those rows. All methods are thread-safe.

    Args:
        capacity: The maximum number of rows. When the buffer is full, a new row replaces the
            oldest. By default the buffer grows without limit.
        envs: The number of parallel environments. If given, a row is one step of every
            environment, and each leaf of a row has a leading axis of length `envs`.
        path: A new file in which to store the rows. The file may be larger than memory.
        device: The device of the arrays that reads return, as in `to`. By default, the devices of
            the first row's arrays.

    >>> buffer = lw.Buffer(2)
    >>> for step in range(3):
    ...     buffer.append({"obs": np.full(2, step), "reward": step / 2})
    >>> buffer[:]
    {'obs': array([[1, 1], [2, 2]]), 'reward': array([0.5, 1. ])}
    """

    __slots__ = ("__weakref__", "_device", "_library", "_path", "_ring")
    _library: Library | None
    _ring: Ring

    def __init__(
        self,
        capacity: SupportsIndex | None = None,
        *,
        envs: SupportsIndex | None = None,
        path: str | os.PathLike[str] | None = None,
        device: Any = None,
    ) -> None:
        max_rows = 0 if capacity is None else validate_positive_int(capacity, "capacity")
        env_count = 0 if envs is None else validate_positive_int(envs, "envs")
        self._initialize_ring(path, "x", max_rows, env_count, None, device)

    def _initialize_ring(
        self, path: Any, mode: str, capacity: int, envs: int, like: PyTree, device: Any
    ) -> None:
        self._device = device
        self._library = None
        self._path = None if path is None else os.path.abspath(os.fsdecode(path))
        if self._path is None:
            self._ring = Ring(capacity, envs)
        else:
            from .file_ring import FileRing

            self._ring = file_ring = FileRing(self._path, capacity, envs, like)
            file_ring.open(mode)
            # Do not close the file at exit, because other exit handlers may still add rows.
            weakref.finalize(self, file_ring.close_without_flush).atexit = False
        _LIVE_BUFFERS.add(self)

    @classmethod
    def open(
        cls,
        path: str | os.PathLike[str],
        mode: Literal["r", "r+"] = "r",
        *,
        like: PyTree = None,
        device: Any = None,
    ) -> Self:
        """Open an existing buffer file. A reader also sees the rows that a writer adds later.

        Args:
            path: A file that was created with `Buffer(path=...)`.
            mode: "r" to read, or "r+" to also add rows. A file has one writer at a time.
            like: An example row. Reads return the container classes of this row. By default, custom
                classes are read as dicts, lists and tuples, as in `load`.
            device: The device of the arrays that reads return, as in `to`.

        >>> with lw.Buffer(path="steps.buffer") as buffer:
        ...     buffer.append({"reward": 1.0})
        >>> lw.Buffer.open("steps.buffer")[:]
        {'reward': array([1.])}
        """
        if mode not in ("r", "r+"):
            raise ValueError(f'mode must be "r" or "r+", got {mode!r}')
        buffer = cls.__new__(cls)
        buffer._initialize_ring(os.fspath(path), mode, 0, 0, like, device)
        return buffer

    @property
    def capacity(self) -> int | None:
        """The maximum number of rows, or None if the buffer grows without limit."""
        return self._ring.capacity or None

    @property
    def envs(self) -> int | None:
        """The number of environments in each row, or None if rows have no environment axis."""
        return self._ring.envs or None

    def append(self, row: PyTree) -> None:
        """Append a copy of `row`. If the buffer is full, the oldest row is removed."""
        self._ring.append(row)

    def extend(self, batch: PyTree) -> None:
        """Append a copy of each row along the first axis of `batch`.

        If any row is invalid, raise an error and append none.

        >>> buffer = lw.Buffer(3)
        >>> buffer.extend({"step": np.arange(5)})
        >>> buffer[:]
        {'step': array([2, 3, 4])}
        """
        self._ring.extend(batch)

    def sample(
        self,
        n: SupportsIndex,
        rng: Any = None,
        *,
        window: SupportsIndex | None = None,
        ends: Selector = None,
        library: Library | None = None,
    ) -> PyTree:
        """Sample a batch of rows, or of windows of consecutive rows, uniformly with replacement.

        With `envs`, each sampled row or window comes from a single environment. Raise `IndexError`
        if the buffer is empty or has no valid window.

        Args:
            n: The number of rows or windows to sample.
            rng: A seed, or a random generator or key of any supported library. By default, NumPy's
                global generator.
            window: The number of rows per window. The leaves then have shape `(n, window, ...)`.
            ends: A key, path or other selector for the leaves that flag the last row of an episode.
                The flags must be 0 or 1. Only the last row of a window may have a flag set.
            library: The array library of the result, such as "torch". By default, each leaf has the
                library that it had in the first row.

        >>> buffer = lw.Buffer()
        >>> buffer.extend({"step": np.arange(5), "done": np.array([0, 1, 0, 0, 1], bool)})
        >>> buffer.sample(2, window=3, ends="done")["step"]
        array([[2, 3, 4], [2, 3, 4]])
        """
        count, random_source = validate_positive_int(n, "n"), create_random_source(rng)
        if window is not None:
            window_length = validate_positive_int(window, "window")
            return self._read_rows(
                WindowSampler(count, random_source, window_length, ends), library
            )
        if ends is not None:
            raise TypeError(
                f"ends={format_value(ends)} applies only to windows, but window= is None; "
                "pass window= as well"
            )
        return self._read_rows(UniformSampler(count, random_source), library)

    def _read_rows(self, sampler: Sampler, library: Library | None) -> PyTree:
        library = self._library if library is None else library
        tree = self._ring.read(sampler, None if library is None else get_backend_by_name(library))
        return tree if self._device is None else to(tree, device=self._device)

    def _set_default_library(self, library: Library | None) -> None:
        """Set the default array library for reads. `load(library=...)` calls this method."""
        self._library = library

    def __getitem__(self, key: Any) -> PyTree:
        return self._read_rows(IndexSampler(key), None)

    def __setitem__(self, key: Any, value: PyTree) -> None:
        self._ring.write(IndexSampler(key), value)

    def __len__(self) -> int:
        return self._ring.get_row_count()

    def clear(self) -> None:
        """Remove all rows. The structure, shapes, dtypes and allocated storage are kept."""
        self._ring.clear()

    def flush(self) -> None:
        """Block until a buffer file's rows are on disk. Readers see new rows without a flush."""
        self._ring.flush()

    def close(self) -> None:
        """Flush and close the file, so that another writer can open it. Called on `with` exit."""
        self._ring.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        ring = self._ring
        settings = {"capacity": self.capacity, "envs": self.envs, "path": self._path}
        parts = [f"{name}={value!r}" for name, value in settings.items() if value is not None]
        with ring.lock:
            if ring.records is not None:
                parts.insert(0, f"{len(self)} x {format_structure(ring.records.schema.nodes)}")
        return f"Buffer({', '.join(parts)})"

    def state_dict(self) -> dict[str, Any]:
        """Return the buffer's settings and a copy of its rows, as a dict for `from_state_dict`.

        >>> buffer = lw.Buffer(8)
        >>> buffer.append({"reward": 1.0})
        >>> lw.Buffer.from_state_dict(buffer.state_dict())
        Buffer(1 x {'reward': *}, capacity=8)
        """
        # `get_row_count` rereads the header, so that a reader loads a newly written schema.
        self._ring.get_row_count()
        schema = self._ring.schema
        rows = None
        if schema is not None:
            rows = self._ring.read(IndexSampler(slice(None)), None, keep_numbers_in_numpy=True)
        state: dict[str, Any] = {
            "capacity": self.capacity,
            "envs": self.envs,
            "device": self._device,
            "rows": rows,
            "python_numbers": [] if schema is None else schema.get_python_number_paths(),
        }
        if self._library is not None:
            state["library"] = self._library
        if schema and (attributes := schema.saved_attributes | encode_attributes(schema.nodes)):
            state["attributes"] = attributes
        return state

    def _get_checkpoint_state(self, path: Path) -> dict[str, Any]:
        """Return `state_dict()` for `save`. `path` is the path of this buffer in the saved tree.

        A file stores the rows without their attributes, so each attribute must be encodable in the
        state's "attributes" entry. Pickling does not have this restriction.
        """
        state = self.state_dict()
        if self._ring.schema is not None:
            check_encodable_attributes(self._ring.schema.nodes, (*path, "rows"))
        return state

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        """Return an in-memory buffer with the settings and rows in `state`, from `state_dict`."""
        buffer = cls.__new__(cls)
        buffer._restore_state(state, has_placeholder_classes=True)
        return buffer

    def _restore_state(self, state: Mapping[str, Any], *, has_placeholder_classes: bool) -> None:
        Buffer.__init__(self, state["capacity"], envs=state["envs"], device=state["device"])
        self._library = state.get("library")
        if state["rows"] is not None:
            self._ring.extend(state["rows"], [tuple(path) for path in state["python_numbers"]])
            schema = self._ring.get_records().schema
            schema.has_placeholder_classes = has_placeholder_classes
            schema.saved_attributes = dict(state.get("attributes", {}))

    def _load_like(self, read: Callable[[str, PyTree], PyTree]) -> Self:
        """Return a new buffer for `load(like=self)`.

        `read(key, like)` returns the entry `key` of the saved state, in the containers of `like`.
        """
        for name in ("capacity", "envs"):
            saved, actual = read(name, None), getattr(self, name)
            if saved != actual:
                message = f"{name} mismatch: {saved} in the file, {actual} in `like`"
                raise StructureError(message, None, "like")
        # `get_row_count` rereads the header, so that a reader loads a newly written schema.
        self._ring.get_row_count()
        schema = self._ring.schema
        state: dict[str, Any] = {
            "capacity": self.capacity,
            "envs": self.envs,
            "device": self._device,
        }
        for name in ("library", "attributes"):
            with contextlib.suppress(FileError):  # These entries are optional.
                state[name] = read(name, None)
        buffer = type(self)(self.capacity, envs=self.envs, device=self._device)
        if schema is None:
            state |= {name: read(name, None) for name in ("rows", "python_numbers")}
            buffer._restore_state(state, has_placeholder_classes=True)
            return buffer
        check_attributes(state.get("attributes", {}), schema.nodes, "like")
        buffer._library = self._library
        buffer._ring.initialize_storage(schema)
        rows = read("rows", schema.create_load_template())
        if rows is not None:
            buffer._ring.extend(rows)
        return buffer

    def __getstate__(self) -> dict[str, Any]:
        schema = self._ring.schema
        if self._path is None:
            has_placeholders = schema is not None and schema.has_placeholder_classes
            state = self.state_dict()
            return state | {
                "rows": to_picklable_rows(state["rows"]),
                "has_placeholders": has_placeholders,
            }
        like = None if schema is None else schema.create_open_template()
        return {"path": self._path, "like": like, "device": self._device}

    def __copy__(self) -> Self:
        # Even a shallow copy must not share storage with the original.
        return copy.deepcopy(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "path" in state:
            self._initialize_ring(state["path"], "r", 0, 0, state["like"], state["device"])
        else:
            self._restore_state(state, has_placeholder_classes=state.get("has_placeholders", False))


_LIVE_BUFFERS: "weakref.WeakSet[Buffer]" = weakref.WeakSet()


def _reset_buffers_after_fork() -> None:
    for buffer in _LIVE_BUFFERS:
        buffer._ring.reset_after_fork()


if hasattr(os, "register_at_fork"):  # Windows does not fork.
    os.register_at_fork(after_in_child=_reset_buffers_after_fork)

# Set the public module name, so that pickles do not depend on the path of this module.
Buffer.__module__ = "leafwise"
STATEFUL_CLASSES["Buffer"] = Buffer
