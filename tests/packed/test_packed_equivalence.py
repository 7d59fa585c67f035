"""A `Packed` behaves like the equivalent `Tree` after any sequence of reads and writes."""

import copy
import pickle
import random

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import leafwise as lw
from leafwise import Packed, Tree
from libraries import assert_same, reference_map, to_numpy
from strategies import Pair, raises_at

ROW_COUNT = 4
PATHS = [("obs", "pos"), ("obs", "vel"), ("reward",), ("step",), ("image",), ("new",)]
KEYS = [1, -1, slice(1, 3), slice(None, None, -1), [3, 0], np.array([True, False, True, False])]


def make_batch(lib, start=0):
    return Tree(
        obs={
            "pos": lib.arange(ROW_COUNT, 2, dtype="f4") + start,
            "vel": lib.arange(ROW_COUNT, 2, dtype="f4"),
        },
        reward=lib.arange(ROW_COUNT, dtype="f4"),
        step=lib.arange(ROW_COUNT) + start,
        image=lib.array(np.ones((ROW_COUNT, 4100))),
        notes=[f"note {start + row}" for row in range(ROW_COUNT)],
        name="run",
        rate=0.5,
    )


def unpack_results(value):
    if type(value) is list:
        return [unpack_results(item) for item in value]
    return value.unpack() if isinstance(value, Packed) else value


def get_outcome(action, *arguments):
    try:
        return unpack_results(action(*arguments))
    except (ValueError, LookupError, AttributeError) as error:
        return "absent" if isinstance(error, KeyError) else type(error).__name__


def add_inplace(tree, other):
    tree += other


def swap_entries(tree):
    tree["obs", "pos"], tree["obs", "vel"] = tree["obs", "vel"], tree["obs", "pos"]


READS = [
    lambda tree: tree * 2 + tree,
    lambda tree: lw.cat([tree, tree]),
    lambda tree: lw.stack(tree.unstack()),
    lambda tree: tree.chunk(3),
    lambda tree: tree.zeros_like() + 1,
    lambda tree: tree[..., None],
    lambda tree: tree.where(np.arange(ROW_COUNT) > 1, tree[::-1]),
    lambda tree: tree.select("obs", "notes")[[2]],
    lambda tree: tree.at[0].set(tree[1]),
    lambda tree: tree.max().item(),
    lambda tree: tree.shape,
    lambda tree: [list(tree.keys()), ("obs", "vel") in tree, tree.get("new", 0), tree.size()],
    lambda tree: lw.map(lambda leaf: leaf, tree),
    lambda tree: lw.leaves_with_path(tree),
    lambda tree: pickle.loads(pickle.dumps(tree)),
    copy.deepcopy,
]
WRITES = [
    swap_entries,
    lambda tree: add_inplace(tree, 1),
    lambda tree: add_inplace(tree, tree[::-1]),
    lambda tree: add_inplace(tree, lw.map(lambda leaf: leaf, tree.copy())),
    lambda tree: add_inplace(tree.obs, 1),
    lambda tree: tree.lerp_inplace(tree[::-1], 0.5),
    lambda tree: lw.map_inplace(lambda x: x + 1, tree),
    lambda tree: lw.setitem(tree.select("reward"), 0, 9),
    lambda tree: tree.notes.reverse(),
    lambda tree: tree.update(name="other"),
    lambda tree: tree.pop("step", None),
]


class EquivalenceMachine(RuleBasedStateMachine):
    """Runs each rule on a `Tree` and a `Packed`, and on the references taken from each."""

    def __init__(self, lib):
        super().__init__()
        self.lib = lib
        self.trees = make_batch(lib), lw.pack(make_batch(lib))
        self.references = [], []

    def run_on_tree_and_packed(self, action):
        expected, actual = (
            get_outcome(action, *side) for side in zip(self.trees, self.references, strict=True)
        )
        assert_same(actual, expected)

    @rule(read=st.sampled_from(READS))
    def apply_read(self, read):
        self.run_on_tree_and_packed(lambda tree, references: read(tree))

    @rule(key=st.sampled_from(KEYS))
    def read_rows(self, key):
        self.run_on_tree_and_packed(lambda tree, references: tree[key])

    @rule(write=st.sampled_from(WRITES))
    def apply_write(self, write):
        self.run_on_tree_and_packed(lambda tree, references: write(tree))

    @rule(key=st.sampled_from(KEYS), is_source_packed=st.booleans())
    def write_rows(self, key, is_source_packed):
        source = lw.pack(make_batch(self.lib, 10)) if is_source_packed else make_batch(self.lib, 10)
        self.run_on_tree_and_packed(lambda tree, references: lw.setitem(tree, key, source[key]))

    @rule(key=st.sampled_from([*PATHS, ("obs",), slice(1, 3)]))
    def keep_reference(self, key):
        self.run_on_tree_and_packed(lambda tree, references: references.append(tree[key]))

    @rule(index=st.integers(0, 9))
    def write_to_reference(self, index):
        self.run_on_tree_and_packed(
            lambda tree, references: (
                lw.setitem([references[index % len(references)]], 0, 7) if references else None
            )
        )

    @rule(path=st.sampled_from(PATHS), width=st.sampled_from([2, 3]), by_attribute=st.booleans())
    def assign_entry(self, path, width, by_attribute):
        def assign_value(tree, references):
            value = self.lib.arange(ROW_COUNT, width, dtype="f4")
            if by_attribute:
                setattr(tree.obs if len(path) > 1 else tree, path[-1], value)
            else:
                tree[path] = value
            references.append(value)

        self.run_on_tree_and_packed(assign_value)

    @rule(path=st.sampled_from(PATHS))
    def delete_entry(self, path):
        self.run_on_tree_and_packed(lambda tree, references: tree.__delitem__(path))

    @invariant()
    def check_trees_are_equal(self):
        assert_same(self.trees[1].unpack(), self.trees[0])
        assert_same(unpack_results(self.references[1]), self.references[0])


def test_tree_and_packed_are_equal_after_each_step(lib):
    run_state_machine_as_test(
        lambda: EquivalenceMachine(lib), settings=settings(max_examples=60, stateful_step_count=12)
    )


def test_assigning_an_entry_rebinds_it(lib):
    packed = lw.pack({"obs": {"pos": lib.arange(2)}, "a": lib.arange(2), "b": lib.arange(2) + 5})
    value, old = lib.arange(2, 3), packed.obs.pos
    packed.obs.pos = packed["new"] = value
    packed["a"], packed["b"] = packed["b"], packed["a"]
    expected = {"obs": {"pos": value}, "a": lib.array([5, 6]), "b": lib.arange(2), "new": value}
    assert_same(packed[:].unpack(), expected)
    assert (packed.obs.pos is value, packed.new is value) == (True, True)
    assert_same(old, lib.arange(2))


def test_other_leaves_stay_packed_after_assignment(lib):
    packed = lw.pack({name: lib.arange(2) for name in "abcde"})
    packed.c = lib.arange(2, 7)
    assert [buffer.shape for buffer in packed[::-1].buffers] == [(2, 2), (2, 2), (2, 7)]


def test_assigning_a_string_changes_no_other_entry():
    packed = lw.pack({"a": ["e", None, None], "b": "B", "c": "C", "x": np.arange(3)})[1:]
    packed["c"] = "new"
    assert_same(
        packed[:].unpack(), {"a": [None, None], "b": "B", "c": "new", "x": np.array([1, 2])}
    )


@pytest.mark.filterwarnings("ignore:you are shuffling")
@pytest.mark.parametrize("shuffle", [random.Random(0).shuffle, np.random.default_rng(0).shuffle])
def test_shuffle_keeps_every_row(lib, shuffle):
    packed = lw.pack({"x": lib.arange(9, 2), "id": lib.arange(9), "large": lib.arange(9, 5000)})
    shuffle(packed)
    ids = to_numpy(packed.id).tolist()
    assert sorted(ids) == list(range(9)) != ids
    assert to_numpy(packed.x)[:, 0].tolist() == [2 * row for row in ids]
    assert to_numpy(packed.large)[:, 0].tolist() == [5000 * row for row in ids]


def test_pack_shares_no_memory_with_its_source(lib):
    source = {
        "small": lib.arange(2),
        "large": lib.arange(9000),
        "ids": [[1]],
        "o": np.array(["a"], object),
    }
    before = copy.deepcopy(source)
    packed = lw.pack(source, 0)
    packed += 1
    packed.ids[0].append(5)
    packed.o[0] = "b"
    assert_same(source, before)


def test_tied_leaves_stay_tied(lib):
    tied = lib.arange(2)
    for tree in (Tree(a=tied, b=tied), lw.pack({"a": tied, "b": tied})):
        tree = tree.to("int16")
        lw.setitem(tree.select("a"), 0, 7)
        assert to_numpy(tree.b).tolist() == [0 if lib.name == "jax" else 7, 1]


def test_with_buffers_replaces_and_validates_buffers(lib):
    packed = lw.pack(make_batch(lib))
    packed.extra = lib.arange(ROW_COUNT)
    doubled = packed.with_buffers(2 * buffer for buffer in packed.buffers)
    assert_same(unpack_results(doubled), Tree(unpack_results(packed) * 2, rate=0.5))
    with pytest.raises(lw.StructureError, match="expected 4 buffers, got 1"):
        packed.with_buffers(packed.buffers[:1])
    with raises_at(lw.LeafError, ("obs", "pos"), r"\(\*batch_shape, 5\)"):
        packed.with_buffers([buffer[..., :1] for buffer in packed.buffers])


def test_namedtuple_root_supports_reads_and_assignment(lib):
    packed = lw.pack(Pair({"x": lib.arange(2)}, lib.arange(2)))
    packed.first = packed["second", "y"] = lib.arange(2) + 5
    assert_same(
        packed[[1]].unpack(), Pair({"x": lib.array([1]), "y": lib.array([6])}, lib.array([6]))
    )


def test_map_inplace_on_stacked_packed_with_strings(lib):
    stacked = lw.stack([lw.pack({"x": lib.arange(2), "s": text}, 0) for text in "ab"])
    lw.map_inplace(lambda x: x[::1], stacked)
    assert_same(stacked.unpack(), {"x": lib.array([[0, 1]] * 2), "s": np.array(["a", "b"], object)})


def test_0d_leaf_promotes_as_in_a_tree(lib):
    tree, factor = Tree(x=lib.array(300, "float16"), y=lib.array([1], "float16")), lib.array(300.0)
    assert_same(unpack_results(lw.pack(tree, 0) * factor), tree * factor)
    assert_same(
        unpack_results(lw.pack(tree, 0) * reference_map(lambda _: factor, tree)), tree * factor
    )


def test_reading_an_entry_twice_returns_the_same_leaf():
    packed = lw.pack({f"k{index}": np.full(2, index) for index in range(3000)})
    first = [packed[f"k{index}"] for index in range(3000)]
    assert all(packed[f"k{index}"] is leaf and leaf[0] == index for index, leaf in enumerate(first))
