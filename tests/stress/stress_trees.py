"""Scenarios with extreme or mutating trees.

test_stress.py runs each scenario in its own process, whose peak memory must stay below 1 GB.
"""

import dataclasses
import gc
import re
import resource
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest

import leafwise as lw

ARRAY = np.ones(2)
PARTIAL_TRAVERSALS = {"exclude", "get", "merge", "select", "set"}
FUNCTIONS_WITHOUT_TREE = {
    "keystr",
    "load",
    "match",
    "register",
    "register_leaf",
    "streams",
    "unflatten",
}
CALLS = {
    **dict.fromkeys(
        """all any arrays batch_size copy flatten flatten_arrays flatten_with_path leaves
        leaves_with_path max mean min nbytes norm ones_like pack ravel show size squeeze std
        structure sum to to_flat unstack zeros_like assert_finite batch_shape device sendable
        var""".split(),
        lambda function, tree: function(tree),
    ),
    **dict.fromkeys(
        "broadcast_map map map_arrays map_inplace map_with_path reduce visit".split(),
        lambda function, tree: function(print, tree),
    ),
    **dict.fromkeys(
        """chunk full_like getitem minibatches pad_rows random_like repeat reshape split
        unsqueeze""".split(),
        lambda function, tree: function(tree, 1),
    ),
    **dict.fromkeys(
        "allclose assert_close broadcast combine equal vdot".split(),
        lambda function, tree: function(tree, tree),
    ),
    **dict.fromkeys(["cat", "stack"], lambda function, tree: function([tree, tree])),
    **dict.fromkeys(["fill_inplace", "unflatten_like"], lambda function, tree: function(tree, [])),
    "collate": lambda function, tree: function([tree], library="numpy"),
    "from_flat": lambda function, tree: function({}, like=tree),
    "index_select": lambda function, tree: function(tree, 0, [0]),
    "at": lambda function, tree: function(tree)[0].set(0),
    **dict.fromkeys(["lerp", "lerp_inplace"], lambda function, tree: function(tree, tree, 0.5)),
    "lift": lambda function, tree: function(abs)(tree),
    **dict.fromkeys(["mask", "partition"], lambda function, tree: function(tree, bool)),
    **dict.fromkeys(["scale_rows", "take_along"], lambda function, tree: function(tree, [0])),
    "swapaxes": lambda function, tree: function(tree, 0, 1),
    "prefetch_to_device": lambda function, tree: list(function([tree], "cpu")),
    "rename": lambda function, tree: function(tree, {}),
    "replace_inplace": lambda function, tree: function(tree, [], []),
    "save": lambda function, tree: function(tree, f"{tempfile.gettempdir()}/never-written"),
    "setitem": lambda function, tree: function(tree, 0, 0),
    "transpose": lambda function, tree: function(lw.structure(0), None, tree),
    "where": lambda function, tree: function(True, 0, tree),
}
CALLS_WITH_SECONDARY_TREE = [
    lambda tree: lw.stack([ARRAY, tree]),
    lambda tree: lw.stack([[[1]], tree], pad=0),
    lambda tree: lw.stack([{}, {"a": tree}], missing="fill"),
    lambda tree: lw.cat([[1], tree]),
    lambda tree: lw.getitem(ARRAY, (tree,)),
    lambda tree: lw.setitem(np.zeros(2, object), 0, tree),
    lambda tree: lw.Tree(a=ARRAY) + {"a": tree},
    lambda tree: lw.Buffer().append(tree),
    lambda tree: repr(lw.Tree(a=tree)),
]


def assert_every_function_rejects_tree(tree, message):
    functions = {name for name in lw.__all__ if name.islower()}
    assert functions == CALLS.keys() | PARTIAL_TRAVERSALS | FUNCTIONS_WITHOUT_TREE
    calls = [lambda tree, name=name: CALLS[name](getattr(lw, name), tree) for name in CALLS]
    for call in calls + CALLS_WITH_SECONDARY_TREE:
        with pytest.raises((lw.StructureError, AssertionError), match=message):
            call(tree)


def reject_cycle():
    tree = [[1]]
    tree.append(tree)
    assert_every_function_rejects_tree(tree, "cycle")
    entries = {}
    entries["self"] = entries
    with pytest.raises(lw.StructureError, match="cycle"):
        lw.Tree(entries)
    with pytest.raises(lw.StructureError, match="cycle"):
        lw.merge(entries, entries)


def reject_excessive_depth():
    def create_deep_tree():
        tree = [1]
        for _ in range(100_000):
            tree = [tree]
        return tree

    assert_every_function_rejects_tree(create_deep_tree(), "more than 256 levels")
    record = dataclasses.make_dataclass(
        "Record", [("x", list, dataclasses.field(metadata={"static": True}))]
    )
    with pytest.raises(RecursionError):
        lw.map(max, record(create_deep_tree()), record(create_deep_tree()))


def reject_exponential_node_count():
    tree = [1] * 64
    for _ in range(40):
        tree = [tree, tree]
    assert_every_function_rejects_tree(tree, "more than 100,000,000 nodes")
    entries = {}
    for _ in range(40):
        entries = {"a": entries, "b": entries}
    with pytest.raises(lw.StructureError, match="100,000,000 nodes"):
        lw.merge(entries, entries)


def process_million_leaves():
    tree = {f"k{n}": [ARRAY] * 10 for n in range(100_000)}
    assert len(lw.leaves_with_path(lw.map(lambda x, y: y, tree, tree))) == 1_000_000
    assert lw.sum(lw.chunk(lw.stack([tree]), 1)[0]) == 2_000_000


def get_peak_megabytes():
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1 << 20)
    # On Linux, `ru_maxrss` would include the memory of the parent process.
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def map_million_structures():
    for number in range(1_000_000):
        if number == 200_000:
            baseline_megabytes = get_peak_megabytes()
        if number % 50_000 == 0:
            # Classes contain reference cycles, and free-threaded Python rarely runs the GC.
            gc.collect()
        tree = {f"first{number // 3}": 1, f"second{number}": 2}
        if number % 100 == 0:
            tree["class"] = type("New", (dict,), {})(a=1)
        assert lw.map(abs, tree) == tree
    assert get_peak_megabytes() < baseline_megabytes + 10


def register_and_map_in_threads():
    sys.setswitchinterval(1e-6)
    packed, finished_seeds = lw.pack({"a": np.arange(4), "b": np.eye(4, dtype=int)}), []

    def run_worker(seed):
        rng = np.random.default_rng(seed)
        for number in range(400):
            cls = type("Box", (), {})
            box = cls()
            assert lw.leaves(box) == [box]
            lw.register(cls, lambda box: ([seed], None), lambda _, items: list(items))
            keys = [f"k{key}" for key in rng.permutation(5)]
            tree = dict(zip(keys, range(5), strict=True))
            assert list(lw.map(str, tree).items()) == [(key, str(tree[key])) for key in keys]
            assert lw.map(lambda x, n=number: x + n, box) == [seed + number]
            assert packed[number % 4].unpack()["a"] == number % 4
        finished_seeds.append(seed)

    threads = [threading.Thread(target=run_worker, args=(seed,)) for seed in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(finished_seeds) == 8


def mutate_tree_in_callbacks():
    """A callback that mutates the tree may cause an exception, but must not crash the process."""
    rng = np.random.default_rng(0)
    record = dataclasses.make_dataclass("Record", ["a", "b"])
    success_count = 0
    for _ in range(3000):
        parts = [
            [ARRAY, ARRAY],
            {"b": ARRAY, "a": ARRAY, "c": ARRAY},
            lw.Tree(p=ARRAY, q=ARRAY),
            record(ARRAY, ARRAY),
        ]
        tree = [*parts]

        def mutate_tree(*_, parts=parts, tree=tree):
            container = [*parts[:3], vars(parts[3]), tree][rng.integers(5)]
            action = rng.integers(12)
            if action == 0:
                container.clear()
            elif action == 1:
                container.append(tree) if isinstance(container, list) else container.update(
                    z=[ARRAY]
                )
            return False

        call = [
            lambda tree: lw.map(mutate_tree, tree, tree, is_leaf=mutate_tree),
            lambda tree: lw.map_inplace(lambda x: mutate_tree() or -x, tree),
            lambda tree: lw.stack([tree, tree], static=mutate_tree),
            lambda tree: lw.unstack(tree, static=mutate_tree),
            lambda tree: lw.broadcast_map(mutate_tree, tree, tree, is_leaf=mutate_tree),
            lambda tree: lw.unflatten(*lw.flatten(tree, mutate_tree)[::-1]),
        ][rng.integers(6)]
        try:
            call(tree)
            success_count += 1
        except (LookupError, RuntimeError, ValueError):
            pass
    assert 0 < success_count < 3000


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    assert get_peak_megabytes() < 1000
