"""The script for each of the three ranks that test the collectives."""

import tempfile
from collections import OrderedDict
from dataclasses import dataclass

import array_api_strict
import jax
import numpy as np
import pytest
import torch
import torch.distributed as dist
from rank_runner import RANK, run_checks

import leafwise as lw
from leafwise import distributed
from leafwise.distributed import buckets, messages, reduce
from libraries import NAMES, Library, assert_same
from strategies import Pair, raises_at

WORLD_SIZE = 3
CPU = torch.device("cpu")


def make_rows(start, stop):
    leaves = {name: Library(name).array(np.arange(start, stop)) for name in NAMES}
    ids = [f"row {n}" for n in range(start, stop)]
    more = Pair(np.array(ids, object), torch.arange(start, stop).bfloat16()[:, None].expand(-1, 2))
    return leaves | {
        "ids": ids,
        "more": more,
        "even": np.arange(start, stop) % 2 == 0,
        "name": "run",
    }


def check_broadcast_returns_the_source_tree():
    tree = make_rows(0, 3) | {"step": torch.tensor(7), "none": None}
    assert_same(distributed.broadcast(tree if RANK == 1 else None, 1), tree)
    assert_same(distributed.broadcast(lw.Tree(x=np.arange(RANK + 1))), lw.Tree(x=np.arange(1)))


def check_all_gather_concatenates_in_rank_order():
    start, stop = [(0, 0), (0, 3), (3, 4)][RANK]
    assert_same(distributed.all_gather(make_rows(start, stop)), make_rows(0, 4))
    assert distributed.all_gather(torch.tensor(RANK), scalars="stack").tolist() == [0, 1, 2]


def check_scatter_returns_one_chunk_per_rank():
    for remainder, bounds in (
        ("spread", [0, 2, 3, 4]),
        ("keep", [0, 2, 4, 4]),
        ("drop", [0, 1, 2, 3]),
    ):
        piece = distributed.scatter(make_rows(0, 4) if RANK == 0 else None, remainder=remainder)
        assert_same(piece, make_rows(*bounds[RANK : RANK + 2]))


def check_all_reduce_reduces_arrays_and_numbers():
    entries = [(name, Library(name).array([RANK, 1.0])) for name in NAMES]
    tree = OrderedDict(entries[:: -1 if RANK else 1], loss=RANK / 2, name="run", n=np.uint8([200]))
    tree["half"] = torch.tensor(60000, dtype=torch.float16)
    for op, values, loss, n in (
        ("sum", [3, 3], 1.5, 600),
        ("mean", [1, 1], 0.5, 200),
        ("max", [2, 1], 1, 200),
    ):
        result = distributed.all_reduce(tree, op)
        for name in NAMES:
            assert_same(result[name], Library(name).array(values, "float32"))
        assert (list(result), result["loss"], result["name"], result["n"][0]) == (
            list(tree),
            loss,
            "run",
            n,
        )
    assert distributed.all_reduce(tree, "mean")["half"] == 60000
    assert tree["torch"].tolist() == [RANK, 1]


def check_min_and_max_propagate_nan_from_any_rank():
    row = torch.arange(WORLD_SIZE + 1.0).index_fill(0, torch.tensor(RANK), np.nan)
    for op in ("min", "max"):
        result = distributed.all_reduce([row, row[1].item()], op)
        np.testing.assert_equal(
            [result[0].tolist(), result[1]], [[np.nan] * WORLD_SIZE + [WORLD_SIZE], np.nan]
        )


def check_collectives_run_on_a_subgroup():
    group = dist.new_group([1, 2])
    if RANK:
        assert distributed.all_reduce({"n": RANK}, group=group) == {"n": 3}
        assert distributed.broadcast({"n": RANK}, 2, group=group) == {"n": 2}


def check_invalid_input_raises_on_every_rank():
    x, is_different_rank = torch.ones(3), RANK == 2
    for collective in (
        distributed.broadcast,
        distributed.scatter,
        distributed.all_gather,
        distributed.all_reduce,
    ):
        with raises_at(lw.StructureError, ("b",), "rank 2"):
            collective({"a": x, "b": x} if is_different_rank else {"a": x})
        cycle = [x]
        cycle.append(cycle if is_different_rank else x)
        with pytest.raises(ValueError, match="cycle"):
            collective(cycle)
    with raises_at(lw.LeafError, ("a",), r"rank 2 at a: expected float32 of shape \(3,\)"):
        distributed.all_reduce({"a": x[is_different_rank:]})
    with raises_at(lw.LeafError, ("s",)):
        distributed.all_reduce({"s": str(is_different_rank)})
    with raises_at(lw.LeafError, ("a",)):
        distributed.all_gather({"a": torch.ones(1, RANK)})
    with pytest.raises(lw.StructureError, match="rank 2 called"):
        (distributed.all_gather if is_different_rank else distributed.all_reduce)(x)
    with pytest.raises(ValueError, match="do not divide"):
        distributed.scatter(x[1:], remainder="error")
    with pytest.raises(Exception, match="pickle|local object"):  # noqa: RUF043
        distributed.broadcast({"f": lambda: 0})
    assert distributed.all_reduce(1) == WORLD_SIZE


def check_all_reduce_sums_a_memmap():
    with tempfile.TemporaryFile() as file:
        mapped = np.memmap(file, "float32", shape=2)
        mapped[:] = RANK
        assert distributed.all_reduce({"x": mapped})["x"].tolist() == [3, 3]


@dataclass
class Run:
    x: torch.Tensor
    name: lw.Static


def check_broadcast_sends_static_values():
    run = distributed.broadcast(Run(torch.full((1,), RANK), lw.Static(f"rank {RANK}")), 1)
    assert (run.x.tolist(), run.name.value) == ([1], "rank 1")


def check_an_overflow_on_one_rank_raises_on_all_ranks():
    leaf = Library("jax").array([2**30]) if RANK == 1 else np.array([2**30], "int32")
    with pytest.raises(lw.LeafError):
        distributed.all_reduce({"n": leaf})
    assert distributed.all_reduce(1) == WORLD_SIZE


def check_ties_are_preserved_and_errors_name_the_collective():
    weight = torch.tensor([1 + 2j]).conj().imag
    tree = distributed.broadcast({"a": weight, "b": weight} if RANK == 0 else None)
    assert tree["a"] is tree["b"]
    assert tree["a"].tolist() == [-2]
    with pytest.raises(lw.LeafError, match=r"^all_reduce: rank 1"):
        distributed.all_reduce({"a": torch.ones(RANK + 1)})
    metrics = type("Metrics", (dict,), {})(loss=torch.ones(1))
    metrics.count = torch.ones(1)
    with pytest.raises(lw.LeafError, match="attribute 'count'"):
        distributed.all_reduce(metrics)


def check_broadcast_returns_a_copy_on_the_source_rank():
    tree = {"x": torch.zeros(2), "host": np.zeros(2), "ids": ["a"]}
    result = distributed.broadcast(tree)
    result["x"] += 1
    result["host"] += 1
    result["ids"].append("b")
    assert_same(tree, {"x": torch.zeros(2), "host": np.zeros(2), "ids": ["a"]})
    packed = distributed.broadcast(lw.pack({"x": torch.full((2,), RANK)}), 1)
    assert (type(packed), packed["x"].tolist()) == (lw.Packed, [1, 1])


def check_collectives_support_array_api_leaves():
    tree = {"x": array_api_strict.asarray([RANK, 1.0]), "n": array_api_strict.asarray([RANK])}
    for result, x, n in (
        (distributed.all_reduce(tree), [3, 3], [3]),
        (distributed.all_reduce(tree, "mean"), [1, 1], [1]),
        (distributed.broadcast(tree, 2), [2, 1], [2]),
        (distributed.all_gather(tree), [0, 1, 1, 1, 2, 1], [0, 1, 2]),
    ):
        assert type(result["x"]) is type(result["n"]) is type(tree["x"])
        assert [np.from_dlpack(result[key]).tolist() for key in "xn"] == [x, n]


def check_all_reduce_keeps_a_jax_array_on_its_device():
    leaf = jax.device_put(np.ones(2, "float32"), jax.devices()[-1])
    assert distributed.all_reduce(leaf).device == leaf.device


def check_all_reduce_compares_extra_attributes():
    metrics = type("Metrics", (dict,), {})(loss=torch.ones(1))
    metrics.count = 4
    assert distributed.all_reduce(metrics).count == 4
    metrics.count = RANK
    with raises_at(lw.LeafError, ("count",), "rank 1"):
        distributed.all_reduce(metrics)


def make_mixed_tree(rank, row_count=WORLD_SIZE):
    """Return a tree whose leaves have many sizes and dtypes.

    The values are small integers, so their sums have no rounding errors.
    """
    rng = np.random.default_rng(rank)
    tree = {}
    for dtype in (torch.bfloat16, torch.float64, torch.int16):
        for width in (0, 1, 7, 150):
            values = torch.from_numpy(rng.integers(0, 9, (width, row_count)) * WORLD_SIZE)
            tree[f"{dtype} {width}"] = values.to(dtype).T
    return tree


def compare_collectives_with_torch():
    trees = [make_mixed_tree(rank) for rank in range(WORLD_SIZE)]
    assert_same(distributed.broadcast(trees[RANK], 1), trees[1])
    assert_same(
        distributed.scatter(trees[RANK], 2), {key: x[[RANK]] for key, x in trees[2].items()}
    )
    uneven_trees = [make_mixed_tree(rank, row_count=2 * rank) for rank in range(WORLD_SIZE)]
    joined = {key: torch.cat([tree[key] for tree in uneven_trees]) for key in uneven_trees[0]}
    assert_same(distributed.all_gather(uneven_trees[RANK]), joined)
    for op, function in (("sum", torch.sum), ("mean", torch.mean), ("min", torch.amin)):
        for key, leaf in distributed.all_reduce(trees[RANK], op).items():
            expected = function(torch.stack([tree[key] for tree in trees]).double(), 0)
            assert leaf.tolist() == expected.tolist()


def check_large_trees_are_sent_in_bounded_buckets():
    byte_counts = []

    def record_bytes(function):
        def call_function(*arguments):
            tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
            byte_counts.append(tensors[0].nbytes)
            return function(*arguments)

        return call_function

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(buckets, "BUCKET_BYTES", 2000)
        for name in ("broadcast", "scatter", "all_gather", "all_reduce"):
            patch.setattr(dist, name, record_bytes(getattr(dist, name)))
        compare_collectives_with_torch()
        leaf = torch.ones(4000, dtype=torch.bfloat16).index_fill(0, torch.tensor(RANK), np.nan)
        byte_counts.clear()
        assert distributed.all_reduce(leaf, "max").isnan().nonzero().tolist() == [[0], [1], [2]]
        assert_same(distributed.broadcast(leaf[WORLD_SIZE:]), leaf[WORLD_SIZE:])
    assert 1000 < max(byte_counts) < 2100


def check_a_failure_in_one_bucket_raises_on_all_ranks():
    pack_bucket = buckets.pack_bucket

    def pack_bucket_or_raise_on_rank_one(pieces, bucket):
        if RANK == 1:
            raise MemoryError("out of memory")
        pack_bucket(pieces, bucket)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(buckets, "BUCKET_BYTES", 2000)
        patch.setattr(buckets, "pack_bucket", pack_bucket_or_raise_on_rank_one)
        for call in (distributed.all_reduce, lambda leaf: distributed.broadcast(leaf, 1)):
            with pytest.raises(MemoryError if RANK == 1 else lw.LeafError, match="out of memory"):
                call(torch.ones(1000))
    assert distributed.all_reduce(1) == WORLD_SIZE


def check_cpu_leaves_stay_on_the_cpu_in_a_mixed_group():
    """The accelerator is mocked, so moving a leaf to the accelerator would raise an error."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "get_backend", lambda group=None: "cpu:gloo,cuda:nccl")
        patch.setattr(dist, "get_backend_config", lambda group: "cpu:gloo,cuda:nccl")
        patch.setattr(torch.cuda, "is_available", lambda: True)
        compare_collectives_with_torch()


def check_collectives_send_leaves_on_two_devices():
    """Simulate an accelerator with a second CPU device.

    The device that transfers a leaf may differ between ranks.
    """
    for second_dtype in (torch.float64, [torch.float64, torch.int16, None][RANK]):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(distributed.devices, "list_wire_devices", lambda group: [CPU, CPU])
            for module in (distributed.consistency, messages):
                patch.setattr(module, "list_wire_devices", lambda group: [CPU, CPU])
            for module in (messages, reduce):
                patch.setattr(
                    module,
                    "select_wire_device_index",
                    lambda x, _, dtype=second_dtype: int(x.dtype == dtype),
                )
            compare_collectives_with_torch()


run_checks(globals(), WORLD_SIZE)
