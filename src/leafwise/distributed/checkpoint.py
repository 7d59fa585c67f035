"""Saving and loading trees whose tensors are sharded across ranks."""

from contextlib import ExitStack
from typing import Any, Literal

from ..aliases import PyTree, Selector
from ..api.by_path import Rule
from ..checkpoint.save_load import FilePath, open_checkpoint
from ..ops.template.matching import check_template_options
from .consistency import check_consistent
from .devices import use_group_devices

_RANK_MISMATCH_NOTE = (
    "leafwise: a value that is not a DTensor is saved once, so it must be equal on all ranks. "
    "Use broadcast to save the value of one rank, or all_gather to save the values of all ranks"
)


def save(tree: PyTree, path: FilePath, *, group: Any = None) -> None:
    """Save a tree of DTensors without gathering them: each rank writes its own shards.

    Every value that is not a DTensor is saved once, and must be equal on all ranks. As in
    `lw.save`, an existing checkpoint is replaced atomically, and each tensor has a checksum.

    Args:
        tree: This rank's tree.
        path: A directory on a file system that all ranks share.
        group: The process group. The default is the group of all ranks.

    ```python
    leafwise.distributed.save({"model": model.state_dict(), "step": step}, "checkpoint")
    ```
    """
    from ..checkpoint import background, layout
    from ..io import atomic, tree_encoder
    from . import dcp_storage

    with use_group_devices(group):
        with check_consistent("save", group) as metadata:
            metadata.mismatch_note = _RANK_MISMATCH_NOTE
            paths = layout.CheckpointPaths(path, sharded=True)
            atomic.make_directory(paths.directory)
            background.wait_for_saves(paths.directory)
            encoder = tree_encoder.TreeEncoder(tree, allow_sharded=True)
            metadata.leaf_descriptions = dcp_storage.describe_records(encoder)
        dcp_storage.write_pieces(encoder, paths, group)


def load(
    path: FilePath,
    *,
    like: PyTree,
    select: Selector = None,
    rename: Rule | None = None,
    missing: Literal["error", "keep"] = "error",
    extra: Literal["error", "ignore"] = "error",
    verify: bool = True,
    group: Any = None,
) -> Any:
    """Load a checkpoint into DTensors: each rank reads only the pieces that overlap its shards.

    The checkpoint may have been written by any number of ranks, by `lw.save`, or by Hugging Face
    libraries. The result is a new tree, and `like` is not modified.

    Args:
        path: A file, an index of shards, or a checkpoint directory.
        like: A template tree, as in `lw.load`. Its DTensors give the mesh and the placements.
        select: A selector for the leaves to read.
        rename: A rule, as in `lw.rename`, that maps the paths in the file to the paths of `like`.
        missing: With "keep", a leaf of `like` that is not in the file keeps its value.
        extra: With "ignore", a leaf of the file that is not in `like` is skipped.
        verify: Whether to verify the checksum of each piece that is read.
        group: The process group. The default is the group of all ranks.

    ```python
    state = leafwise.distributed.load("checkpoint", like={"model": model.state_dict(), "step": 0})
    ```
    """
    from ..checkpoint import restore
    from . import dcp_storage

    deferred_checks: list[Any] = []
    with use_group_devices(group), ExitStack() as stack:
        with check_consistent("load", group) as metadata:
            if like is None:
                raise TypeError(
                    "like= must be a template that gives the sharding of the tensors, got None; "
                    "use lw.load to load without a template"
                )
            check_template_options(like, missing, extra)
            reader = stack.enter_context(open_checkpoint(path, use_mmap=False, verify=verify))
            piece_reader = dcp_storage.PieceReader(reader)
            source = restore.FileSource(
                reader, None, use_template_device=True, read_override=piece_reader.allocate_target
            )
            source.deferred_checks = deferred_checks
            tree = restore.load_tree_with_template(source, like, select, rename, missing, extra)
            # A concurrent save could make the ranks open different checkpoints.
            metadata.leaf_descriptions = {
                (): f"a checkpoint whose first shard is {reader.shard_names[:1]}"
            }
        piece_reader.fill_targets(tree, group)
        with check_consistent("load", group):
            for check in deferred_checks:
                check()
    return tree
