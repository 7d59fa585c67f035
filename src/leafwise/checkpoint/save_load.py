"""The public functions `save` and `load`.

They import their implementation on first use, to keep `import leafwise` fast.
"""

import contextlib
import os
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

from ..aliases import Library, PyTree, Selector
from ..api.by_path import Rule
from ..api.convert import to
from ..errors import FileError
from ..ops.template.matching import check_template_options

if TYPE_CHECKING:
    from concurrent.futures import Future

    from .reader import CheckpointReader

T = TypeVar("T")
FilePath = str | os.PathLike[str]
ShardSize = int | str | None


@overload
def save(
    tree: PyTree, path: FilePath, *, max_shard_size: ShardSize = None, wait: Literal[True] = True
) -> None: ...
@overload
def save(
    tree: PyTree, path: FilePath, *, max_shard_size: ShardSize = None, wait: Literal[False]
) -> "Future[None]": ...
@overload
def save(
    tree: PyTree, path: FilePath, *, max_shard_size: ShardSize = None, wait: bool
) -> "Future[None] | None": ...
def save(
    tree: PyTree, path: FilePath, *, max_shard_size: ShardSize = None, wait: bool = True
) -> "Future[None] | None":
    """Save a tree in the safetensors format, replacing any existing checkpoint atomically.

    The file stores the tree's structure, its arrays, and non-array values such as numbers, strings,
    paths and dates. Arrays that are tied (the same array at several paths) are stored once. For a
    function, only its position in the tree is stored. Any other leaf raises `LeafError`.

    Args:
        tree: The nested containers to save.
        path: A file, or a directory. In a directory, the files get Hugging Face's names, such as
            "model.safetensors".
        max_shard_size: The maximum size of a shard, in bytes or as a string such as "5GB". If it
            is given, `save` writes shards and an index that `from_pretrained` can read, and `path`
            is a directory unless it ends in ".safetensors".
        wait: If False, `save` copies the arrays and writes them in a background thread. If the
            write fails and the error is never retrieved from the future, the next `save` raises
            the error, or the process exits with status 1.

    Returns:
        None, or a `concurrent.futures.Future` if `wait` is False.

    >>> lw.save({"w": np.ones(2), "step": 7}, "model.safetensors")
    >>> future = lw.save({"w": np.ones(2)}, "checkpoint", max_shard_size="5GB", wait=False)
    >>> future.result()
    """
    from ..io import atomic, header, tree_encoder
    from . import background, layout, shards

    max_shard_bytes = None if max_shard_size is None else shards.parse_shard_size(max_shard_size)
    paths = layout.CheckpointPaths(path, sharded=max_shard_bytes is not None)
    encoder = tree_encoder.TreeEncoder(tree)
    metadata = header.build_tree_metadata(encoder.records)
    weight_format = header.get_weight_format(encoder.records)
    write = partial(shards.write_checkpoint, paths, metadata, weight_format, max_shard_bytes)
    if paths.is_directory or max_shard_bytes is not None:
        # Create the directory before returning, so that later calls treat `path` as a directory.
        atomic.make_directory(paths.directory)
    future = None
    if wait:
        background.wait_for_saves(paths.directory)
        write(encoder.tensors)
    else:
        future = background.start_save(write, encoder.tensors, paths.directory, os.fspath(path))
    background.raise_unretrieved_error(future)
    return future


@overload
def load(
    path: FilePath,
    *,
    like: None = None,
    library: Library | None = None,
    device: Any = None,
    select: Selector = None,
    rename: Rule | None = None,
    mmap: bool = False,
    verify: bool | None = None,
) -> Any: ...
@overload
def load(
    path: FilePath,
    *,
    like: T,
    library: Library | None = None,
    device: Any = None,
    select: Selector = None,
    rename: Rule | None = None,
    missing: Literal["error", "keep"] = "error",
    extra: Literal["error", "ignore"] = "error",
    mmap: bool = False,
    verify: bool | None = None,
) -> T: ...
def load(
    path: FilePath,
    *,
    like: PyTree = None,
    library: Library | None = None,
    device: Any = None,
    select: Selector = None,
    rename: Rule | None = None,
    missing: Literal["error", "keep"] = "error",
    extra: Literal["error", "ignore"] = "error",
    mmap: bool = False,
    verify: bool | None = None,
) -> Any:
    """Load a tree that `save` wrote, or the arrays of any other safetensors checkpoint.

    `load` never unpickles data, and never imports a class or a module that a file names.

    Args:
        path: A file, an index of shards, or a directory in Hugging Face's layout.
        like: A template tree. The result takes its container classes and functions from the
            template, and each array takes the library, dtype, device and sharding of the template's
            array, which may be abstract (a shape and a dtype without data). One `StructureError`
            lists all paths, shapes and static fields that differ between the template and the file.
        library: The array library for all arrays. The default for each array is the library of
            the array in `like`, or without `like`, the library from which the array was saved.
        device: The device for the arrays, as in `to`. The default for each array is the device of
            the array in `like`, or without `like`, the default device of its library.
        select: A selector for the leaves to read. A predicate is called on the leaves of `like`.
            Without `like`, all arrays are read first and the predicate is called on them.
        rename: A rule, as in `rename`, that maps the paths in the file to the paths that `like`
            and `select` use.
        missing: With "keep", a leaf of `like` that is not in the file keeps its value.
        extra: With "ignore", a leaf of the file that is not in `like` is skipped.
        mmap: Whether to memory-map NumPy and torch arrays, so that their data is read on first
            access. Writing to a mapped array does not change the file.
        verify: Whether to verify the checksum of each array. The default is `not mmap`.

    Returns:
        The tree. Without `like`, a checkpoint that another program wrote is returned as a flat
        dict of NumPy arrays.

    >>> lw.save({"w": np.ones(2), "meta": ("run", 7)}, "model.safetensors")
    >>> lw.load("model.safetensors")
    {'w': array([1., 1.]), 'meta': ('run', 7)}
    >>> like = {"weight": np.zeros(2, "float16")}
    >>> lw.load("model.safetensors", like=like, rename={"w": "weight"}, extra="ignore")
    {'weight': array([1., 1.], dtype=float16)}
    """
    from . import restore

    check_template_options(like, missing, extra)
    while True:
        with open_checkpoint(path, bool(mmap), verify) as reader:
            try:
                if like is None:
                    tree = restore.load_tree_without_template(
                        reader, library, select, rename, device
                    )
                else:
                    source = restore.FileSource(reader, library, device is None, device=device)
                    tree = restore.load_tree_with_template(
                        source, like, select, rename, missing, extra
                    )
                break
            except FileError:
                if not reader.is_replaced():
                    raise
    return tree if device is None else to(tree, device=device)


@contextlib.contextmanager
def open_checkpoint(
    path: FilePath, use_mmap: bool, verify: bool | None
) -> "Iterator[CheckpointReader]":
    """Yield a reader for `path`, after this process's background saves to `path` have finished.

    If the `with` block raises FileError, `path` is added to the error message.
    """
    from . import background, layout
    from .reader import CheckpointReader

    paths = layout.CheckpointPaths(path)
    background.wait_for_saves(paths.directory)
    if os.path.islink(paths.file):
        background.wait_for_saves(os.path.dirname(os.path.realpath(paths.file)))
    try:
        with contextlib.ExitStack() as stack:
            yield CheckpointReader(paths, stack, use_mmap, verify)
    except FileError as error:
        error.function_name, error.tree_label = "", f"cannot load {os.fspath(path)}"
        raise
