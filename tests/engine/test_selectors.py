"""Tests selectors in every function that accepts them, and `Rows`, `Static` and `aligned=`."""

import copy
import pickle
import re

import numpy as np
import pytest

import leafwise as lw
from libraries import assert_same, get_library_name
from role_cases import Cache, to_comparable
from strategies import raises_at

WEIGHT, BIAS, HEAD, STEP = PATHS = [("fc", "weight"), ("fc", "bias"), ("head", "bias"), ("step",)]
SELECTORS = {
    "key": ("step", [STEP]),
    "key of a subtree": ("fc", [WEIGHT, BIAS]),
    "path": (("fc", "bias"), [BIAS]),
    "glob": (lw.match("*.bias"), [BIAS, HEAD]),
    "glob of one character": (lw.match("f?.*"), [WEIGHT, BIAS]),
    "glob of a subtree": (lw.match("head"), [HEAD]),
    "regex": (lw.match(re.compile(r"^(head\.bias|step)$")), [HEAD, STEP]),
    "list": (["step", ("fc", "weight"), lw.match("head.*")], [WEIGHT, HEAD, STEP]),
    "overlapping list": (["fc", ("fc", "bias")], [WEIGHT, BIAS]),
    "predicate": (lambda leaf: leaf.ndim == 2, [WEIGHT]),
    "list with a predicate": (["step", lambda leaf: leaf.ndim == 2], [WEIGHT, STEP]),
}
for_each_selector = pytest.mark.parametrize(
    ("selector", "selected_paths"), SELECTORS.values(), ids=SELECTORS
)


def make_model(lib):
    return {
        "fc": {"weight": lib.array([[1.0], [2.0]]), "bias": lib.array([3.0, 4.0])},
        "head": {"bias": lib.array([5.0, 6.0])},
        "step": lib.array([7.0, 8.0]),
    }


def get_leaves_by_path(tree, path=()):
    if isinstance(tree, lw.Packed):
        tree = tree.unpack()
    if not isinstance(tree, (dict, lw.Tree)):
        return {} if tree is None else {path: tree}
    return {
        k: v for key in tree.keys() for k, v in get_leaves_by_path(tree[key], (*path, key)).items()
    }


def filter_leaves(tree, paths):
    return {path: leaf for path, leaf in get_leaves_by_path(tree).items() if path in paths}


@for_each_selector
@pytest.mark.parametrize("form", [dict, lw.Tree, lw.pack])
def test_select_exclude_and_partition_accept_selectors(lib, form, selector, selected_paths):
    tree = make_model(lib)
    selected, others = (
        filter_leaves(tree, selected_paths),
        filter_leaves(tree, set(PATHS) - set(selected_paths)),
    )
    assert_same(get_leaves_by_path(lw.select(form(tree), selector)), selected)
    assert_same(get_leaves_by_path(lw.exclude(form(tree), selector)), others)
    assert_same(
        [get_leaves_by_path(part) for part in lw.partition(form(tree), selector)],
        [selected, others],
    )


@for_each_selector
def test_tree_select_and_exclude_methods_accept_selectors(selector, selected_paths, lib):
    tree = lw.Tree(make_model(lib))
    assert list(get_leaves_by_path(tree.select(selector))) == selected_paths
    assert list(get_leaves_by_path(tree.exclude(selector))) == [
        path for path in PATHS if path not in selected_paths
    ]


@for_each_selector
def test_load_accepts_selectors(lib, tmp_path, selector, selected_paths):
    lw.save(make_model(lib), tmp_path / "model")
    assert_same(
        get_leaves_by_path(lw.load(tmp_path / "model", select=selector)),
        filter_leaves(make_model(lib), selected_paths),
    )


OPERATIONS = {
    "getitem": lambda t, **kw: lw.getitem(t, [1], **kw),
    "setitem": lambda t, **kw: lw.setitem(t, 0, 0.0, **kw),
    "index_select": lambda t, **kw: lw.index_select(t, 0, [1], **kw),
    "split": lambda t, **kw: lw.split(t, 1, **kw)[1],
    "chunk": lambda t, **kw: lw.chunk(t, 2, **kw)[1],
    "unstack": lambda t, **kw: lw.unstack(t, **kw)[1],
    "minibatches": lambda t, **kw: next(iter(lw.minibatches(t, 1, shuffle=0, **kw))),
    "cat": lambda t, **kw: lw.cat([t, t], **kw),
    "stack": lambda t, **kw: lw.stack([t, t], **kw),
    "collate": lambda t, **kw: lw.collate([t, t], library=get_library_name(t["step"]), **kw),
    "where": lambda t, **kw: lw.where(np.array([True, False]), t, 0.0, **kw),
    "reshape": lambda t, **kw: lw.reshape(t, (1, 2), **kw),
    "unsqueeze": lambda t, **kw: lw.unsqueeze(t, 0, **kw),
    "squeeze": lambda t, **kw: lw.squeeze(t, **kw),
    "zeros_like": lw.zeros_like,
    "ones_like": lw.ones_like,
    "full_like": lambda t, **kw: lw.full_like(t, 9, **kw),
    "to": lambda t, **kw: lw.to(t, dtype="float16", **kw),
    "copy": lw.copy,
    "sum": lambda t, **kw: lw.sum(t, 0, **kw),
    "lerp_inplace": lambda t, **kw: lw.lerp_inplace(t, lw.zeros_like(t, **kw), 0.5, **kw),
    "ravel": lambda t, **kw: lw.ravel(t, **kw)[1](lw.ravel(t, **kw)[0] * 2),
}


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("form", [dict, lw.pack])
def test_static_entries_are_unchanged(lib, form, name):
    results = get_leaves_by_path(OPERATIONS[name](make_model(lib)))
    for selector, selected_paths in SELECTORS.values():
        actual = get_leaves_by_path(OPERATIONS[name](form(make_model(lib)), static=selector))
        assert_same(actual, results | filter_leaves(make_model(lib), selected_paths))


@pytest.mark.parametrize("name", OPERATIONS)
def test_static_selects_whole_subtrees_including_unknown_leaves(lib, name):
    extra = {"cache": Cache(), "names": ["a", "b", "c"], "rate": 0.5}
    assert OPERATIONS[name]({**make_model(lib), "extra": extra}, static="extra")["extra"] == extra


@for_each_selector
def test_reductions_exclude_static_leaves(lib, selector, selected_paths):
    tree = make_model(lib)
    remaining_leaves = [
        leaf for path, leaf in get_leaves_by_path(tree).items() if path not in selected_paths
    ]
    for reduction in (lw.sum, lw.mean, lw.std, lw.norm, lw.min, lw.max, lw.size, lw.nbytes):
        assert to_comparable(reduction(tree, static=selector)) == pytest.approx(
            to_comparable(reduction(remaining_leaves))
        )
    other = lw.zeros_like(tree, static=selector)
    assert to_comparable(lw.vdot(tree, other, static=selector)) == 0


@for_each_selector
def test_keep_option_returns_rows_objects(lib, selector, selected_paths):
    trees = [make_model(lib), lw.zeros_like(make_model(lib))]
    for actual in (
        lw.stack(trees, keep=selector),
        lw.collate(trees, library=lib.name, keep=selector),
    ):
        rows_paths = [
            path for path, leaf in get_leaves_by_path(actual).items() if type(leaf) is lw.Rows
        ]
        assert [
            path for path in PATHS if path in rows_paths or path[:1] in rows_paths
        ] == selected_paths
        assert_same(lw.unstack(actual), trees)


def test_keep_option_accepts_subtrees_of_different_structure(lib):
    infos = [{"boxes": lib.arange(2, 4)}, {"error": "timeout"}, None]
    actual = lw.stack([{"r": lib.array(1.0), "info": info} for info in infos], keep="info")
    assert_same(actual["info"], lw.Rows(infos))


INDEX_PATTERNS = [
    "layers[1].w",
    "layers.1.w",
    "layers[1].*",
    "*.1.*",
    re.compile(r"layers\[1\]"),
    re.compile(r"layers\.1\."),
    re.compile(r"^(?!layers\.0).*w"),
]


@pytest.mark.parametrize("pattern", INDEX_PATTERNS, ids=str)
@pytest.mark.parametrize(
    "tree",
    [
        {"layers": [{"w": 0}, {"w": 1}]},
        {"layers": {0: {"w": 0}, 1: {"w": 1}}},
        {"layers": {"0": {"w": 0}, "1": {"w": 1}}},
        {"layers.0.w": 0, "layers.1.w": 1},
    ],
)
def test_patterns_match_an_index_in_dot_and_bracket_notation(tree, pattern):
    assert lw.leaves(lw.mask(tree, lw.match(pattern))) == [False, True]


def test_negative_regex_with_brackets_excludes_its_index():
    pattern = lw.match(re.compile(r"^(?!layers\[0\]).*w"))
    assert lw.leaves(lw.mask({"layers": [{"w": 0}, {"w": 1}]}, pattern)) == [False, True]


@pytest.mark.parametrize("pattern", ["*.bais", re.compile("bais"), lambda leaf: leaf.ndim > 9])
def test_selector_that_matches_nothing_raises(tmp_path, pattern):
    tree = {"fc": {"bias": np.ones(2)}}
    lw.save(tree, tmp_path / "file")
    calls = [
        lambda selector: lw.select(tree, selector),
        lambda selector: lw.Tree(tree).select(selector),
        lambda selector: lw.partition(tree, selector)[0],
        lambda selector: [flag or None for flag in lw.leaves(lw.mask(tree, selector))],
        lambda selector: lw.load(tmp_path / "file", select=selector),
        lambda selector: lw.load(tmp_path / "file", like=tree, select=selector),
    ]
    required = pattern if callable(pattern) else lw.match(pattern)
    for call in calls:
        for selector in (required, [lw.match("other", optional=True), required]):
            with pytest.raises(lw.StructureError, match=r"matches nothing.*optional=True"):
                call(selector)
        assert lw.leaves(call(lw.match(pattern, optional=True))) == []
        assert len(lw.leaves(call([required, lw.match("*.bias")]))) == 1
    assert_same(lw.exclude(tree, required), tree)
    assert lw.mask({}, required) == {}


@pytest.mark.parametrize("name", ["getitem", "stack", "zeros_like"])
def test_misspelled_static_key_raises(lib, name):
    with pytest.raises(lw.StructureError, match="stpe"):
        OPERATIONS[name](make_model(lib), static="stpe")


UNALIGNED_CASES = {
    "getitem": (lambda t, **kw: lw.getitem(t, [1, 0], **kw), [1, 0], [1, 0]),
    "slice": (lambda t, **kw: lw.getitem(t, slice(1, None), **kw), [1], [1, 2, 3]),
    "index_select": (lambda t, **kw: lw.index_select(t, 0, [-1], **kw), [1], [3]),
    "setitem": (lambda t, **kw: lw.setitem(t, -1, 9, **kw), [0, 9], [0, 1, 2, 9]),
    "chunk": (lambda t, **kw: lw.chunk(t, 2, **kw)[1], [1], [2, 3]),
}


@pytest.mark.parametrize(("call", "ids", "patches"), UNALIGNED_CASES.values(), ids=UNALIGNED_CASES)
def test_lengths_must_match_unless_aligned_is_false(lib, call, ids, patches):
    tree = {"ids": lib.arange(2), "patches": lib.arange(4)}
    with raises_at(lw.LeafError, ("patches",), "aligned=False"):
        call(tree)
    assert_same(call(tree, aligned=False), {"ids": lib.array(ids), "patches": lib.array(patches)})


def test_per_leaf_arguments_and_cat_allow_different_lengths(lib):
    tree = {"a": lib.arange(2, 2), "b": lib.arange(4, 2)}
    assert_same(lw.getitem(tree, (slice(None), 0))["b"], lib.array([0, 2, 4, 6]))
    assert_same(lw.getitem(tree, {"a": 0, "b": 3})["b"], lib.array([6, 7]))
    assert_same(lw.split(tree, {"a": 1, "b": 2})[1]["b"], lib.array([[4, 5], [6, 7]]))
    assert lw.cat([tree, tree])["b"].shape == (8, 2)


def test_column_uses_its_own_length_if_aligned_is_false(lib):
    tree = {"ids": lib.arange(2), "words": list("uvwxyz")}
    assert lw.getitem(tree, [-1], aligned=False)["words"] == ["z"]
    assert lw.chunk(tree, 2, aligned=False)[1]["words"] == list("xyz")


def save_and_load_tree(tree, path, **options):
    lw.save(tree, path)
    return lw.load(path, **options)


ROUND_TRIPS = {
    "pickle": lambda tree, path: pickle.loads(pickle.dumps(tree)),
    "deepcopy": lambda tree, path: copy.deepcopy(tree),
    "map": lambda tree, path: lw.map(lambda leaf: leaf, tree),
    "file": save_and_load_tree,
    "file with like": lambda tree, path: save_and_load_tree(tree, path, like=tree),
}


@pytest.mark.parametrize("route", ROUND_TRIPS.values(), ids=ROUND_TRIPS)
@pytest.mark.parametrize("form", [dict, lw.Tree, lw.pack])
def test_round_trips_preserve_rows_and_static(lib, tmp_path, form, route):
    entries = {
        "ragged": lw.Rows([lib.arange(3), lib.arange(1)]),
        "targets": lw.Rows([{"boxes": lib.arange(1, 4)}, {"note": "empty"}]),
        "text": lw.Rows(["a", None]),
        "size": lw.Static([4, 4]),
        "config": lw.Static({"mode": "train", "crop": (2, 2)}),
    }
    actual = route(form({"id": lib.arange(2), **entries}), tmp_path / "batch")
    for key, entry in entries.items():
        assert (type(actual[key]), to_comparable(actual[key])) == (
            type(entry),
            to_comparable(entry),
        )
    assert_same(lw.getitem(actual, 1)["ragged"], lib.arange(1))
