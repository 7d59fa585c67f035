"""Tests every operation on every kind of leaf, and checks which rows are in each result."""

import argparse
import datetime
import enum
import random
import uuid
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

import leafwise as lw
from libraries import to_numpy
from role_cases import ARRAYS, COLUMNS, FORMS, Cache, to_comparable
from strategies import raises_at

ROW_IDS = [0, 1, 2, 3]
Mode = enum.Enum("Mode", "TRAIN")


class Layer:
    def __call__(self, x):
        return x

    def parameters(self):
        return []


CONSTANTS = {
    "None": None,
    "str": "four",
    "bytes": b"four",
    "Enum": Mode.TRAIN,
    "Path": Path("run"),
    "date": datetime.date(2020, 1, 2),
    "datetime": datetime.datetime(2020, 1, 2, 3),
    "dtype": np.dtype("float32"),
    "slice": slice(1, 3),
    "UUID": uuid.UUID(int=7),
    "Generator": np.random.default_rng(0),
    "RandomState": np.random.RandomState(0),
    "Random": random.Random(0),
    "Namespace": argparse.Namespace(rate=0.5, sizes=[1, 2, 3, 4]),
    "class": Cache,
    "function": len,
    "ufunc": np.tanh,
    "functions": [abs, min, max, len],
    "Static list": lw.Static([9, 8, 7, 6]),
    "Static object": lw.Static(Cache()),
}
PASS_THROUGH_LEAVES = {**CONSTANTS, "int": 7, "float": 2.5, "bool": True, "shape": (4, 4, 4, 4)}
UNKNOWNS = {"object": Cache(), "layer": Layer(), "Namespace": argparse.Namespace(w=[np.ones(4)])}


def get_outcome(call, *arguments):
    try:
        return to_comparable(call(*arguments))
    except (lw.LeafError, lw.StructureError) as error:
        return f"rejected at {error.path}: {error}"
    except Exception as error:
        return f"crashed with {error!r}"


def filter_interfaces(interfaces, lib, form):
    """Return the items of `interfaces` that support the library `lib` and the tree type `form`."""
    prefixes = ["lw."]
    if form != "dict":
        prefixes += ["t.", "t[", "t ", "-t"]
        prefixes += {"numpy": ["np."], "torch": ["torch.", "tensor."]}.get(lib.name, [])
    return {name: call for name, call in interfaces.items() if name.startswith(tuple(prefixes))}


def get_row_operations(lib):
    """Return a dict that maps each operation name to its expected row ids and its interfaces.

    There is one list of row ids for each output tree. An interface is one way to call the
    operation.
    """
    xp, order, mask = lib.xp, [2, 0, 3], [True, False, False, True]
    index = lib.array(order)
    return {
        "getitem": ([order], {
            "lw.getitem(list)": lambda t: lw.getitem(t, order),
            "lw.getitem(array)": lambda t: lw.getitem(t, index),
            "lw.getitem(tuple)": lambda t: lw.getitem(t, (index, ...)),
            "t[list]": lambda t: t[[2, -4, -1]],
            "t[array]": lambda t: t[index],
        }),
        "mask": ([[0, 3]], {
            "lw.getitem": lambda t: lw.getitem(t, mask),
            "t[mask]": lambda t: t[lib.array(mask)],
            "np.delete": lambda t: np.delete(t, [1, 2], axis=0),
        }),
        "slice": ([[1, 2]], {
            "lw.getitem": lambda t: lw.getitem(t, slice(1, 3)),
            "t[slice]": lambda t: t[1:-1],
            "torch.narrow": lambda t: xp.narrow(t, 0, 1, 2),
            "tensor.narrow": lambda t: t.narrow(0, 1, 2),
        }),
        "index_select": ([order], {
            "lw.index_select": lambda t: lw.index_select(t, 0, index),
            "t.index_select": lambda t: t.index_select(0, order),
            "np.take": lambda t: np.take(t, order, axis=0),
            "torch.index_select": lambda t: xp.index_select(t, 0, index),
        }),
        "flip": ([[3, 2, 1, 0]], {
            "lw.getitem": lambda t: lw.getitem(t, slice(None, None, -1)),
            "np.flip": lambda t: np.flip(t, 0),
            "np.flipud": np.flipud,
            "torch.flip": lambda t: xp.flip(t, [0]),
            "tensor.flip": lambda t: t.flip(0),
        }),
        "roll": ([[3, 0, 1, 2]], {
            "lw.getitem": lambda t: lw.getitem(t, [-1, 0, 1, 2]),
            "np.roll": lambda t: np.roll(t, 1, axis=0),
            "torch.roll": lambda t: xp.roll(t, 1, 0),
            "tensor.roll": lambda t: t.roll(shifts=1, dims=0),
        }),
        "repeat": ([[0, 0, 1, 1, 2, 2, 3, 3]], {
            "lw.index_select": lambda t: lw.index_select(t, 0, np.arange(8) // 2),
            "lw.repeat": lambda t: lw.repeat(t, 2),
            "lw.repeat(counts)": lambda t: lw.repeat(t, lib.array([2] * 4)),
            "t.repeat": lambda t: t.repeat(2),
            "np.repeat": lambda t: np.repeat(t, 2, axis=0),
            "torch.repeat_interleave": lambda t: xp.repeat_interleave(t, 2, dim=0),
            "tensor.repeat_interleave": lambda t: t.repeat_interleave(2, 0),
        }),
        "take_along": ([order], {
            "lw.take_along": lambda t: lw.take_along(t, index, 0),
            "t.take_along": lambda t: t.take_along(order),
        }),
        "pad_rows": ([[0, 1, 2, 3, 0, 1]], {
            "lw.pad_rows": lambda t: lw.pad_rows(t, 3)[0],
            "t.pad_rows": lambda t: t.pad_rows(6)[0],
        }),
        "split": ([[0, 1, 2], [3]], {
            "lw.split(after)": lambda t: lw.split(t, after=lib.array([False, False, True, False])),
            "lw.chunk(weights)": lambda t: lw.chunk(t, 2, weights=lib.array([1, 1, 1, 4])),
            "lw.split": lambda t: lw.split(t, 3),
            "lw.split(sizes)": lambda t: lw.split(t, [3, 1]),
            "lw.minibatches": lambda t: list(lw.minibatches(t, 3)),
            "t.split": lambda t: t.split(3),
            "np.split": lambda t: np.split(t, [3]),
            "torch.split": lambda t: xp.split(t, 3),
            "torch.tensor_split": lambda t: xp.tensor_split(t, [3]),
        }),
        "chunk": ([[0, 1], [2, 3]], {
            "lw.chunk": lambda t: lw.chunk(t, 2),
            "t.chunk": lambda t: t.chunk(2),
            "np.array_split": lambda t: np.array_split(t, 2),
            "torch.chunk": lambda t: xp.chunk(t, 2),
        }),
        "cat": ([[0, 1, 2, 3, 1]], {
            "lw.cat": lambda t: lw.cat([t, lw.getitem(t, [1])]),
            "np.concatenate": lambda t: np.concatenate([t, t[1:2]]),
            "torch.cat": lambda t: xp.cat([t, t[1:2]]),
        }),
        "reshape": ([ROW_IDS], {
            "lw.reshape": lambda t: lw.reshape(t, -1, batch_ndim=1),
            "lw.swapaxes": lambda t: lw.swapaxes(t, 0, 0),
            "t.reshape": lambda t: t.reshape(4, batch_ndim=1),
        }),
    }  # fmt: skip


ROW_OPERATIONS = """
    getitem mask slice index_select flip roll repeat take_along pad_rows split chunk cat reshape
""".split()
for_each_form = pytest.mark.parametrize("form", FORMS)


def make_batch(lib, kind, ids=ROW_IDS):
    leaf = (
        PASS_THROUGH_LEAVES[kind]
        if kind in PASS_THROUGH_LEAVES
        else {**ARRAYS, **COLUMNS}[kind](lib, ids)
    )
    return {"id": lib.array(ids), "x": leaf}


def get_result_list(call, tree):
    result = call(tree)
    return list(result) if isinstance(result, (list, tuple)) else [result]


def assert_results_match(results):
    """Assert that each `(case, actual, expected)` matches, and report all failures together."""
    results = list(results)
    assert results
    failures = [
        f"{case}: {actual} is not {expected}"
        for case, actual, expected in results
        if actual != expected
    ]
    assert not failures, "\n".join(failures)


@for_each_form
@pytest.mark.parametrize("operation", ROW_OPERATIONS)
def test_row_operations_keep_all_leaves_aligned(lib, form, operation):
    ids_by_piece, interfaces = get_row_operations(lib)[operation]
    assert_results_match(
        (
            (name, kind),
            get_outcome(get_result_list, call, FORMS[form](make_batch(lib, kind))),
            [to_comparable(make_batch(lib, kind, ids)) for ids in ids_by_piece],
        )
        for name, call in filter_interfaces(interfaces, lib, form).items()
        for kind in [*ARRAYS, *COLUMNS, *PASS_THROUGH_LEAVES]
    )


def make_row(lib, kind, i):
    tree = make_batch(lib, kind, [i])
    return {"id": i, "x": tree["x"] if kind in PASS_THROUGH_LEAVES else tree["x"][0]}


@for_each_form
def test_selecting_a_single_row_removes_the_axis(lib, form):
    interfaces = {
        "lw.unstack": lw.unstack,
        "lw.getitem": lambda t: [lw.getitem(t, i) for i in ROW_IDS],
        "t.unstack": lambda t: t.unstack(),
        "t[int]": lambda t: [t[i - 4] for i in ROW_IDS],
        "torch.unbind": lambda t: lib.xp.unbind(t, 0),
        "tensor.unbind": lambda t: t.unbind(0),
    }
    assert_results_match(
        (
            (name, kind),
            get_outcome(get_result_list, call, FORMS[form](make_batch(lib, kind))),
            [to_comparable(make_row(lib, kind, i)) for i in ROW_IDS],
        )
        for name, call in filter_interfaces(interfaces, lib, form).items()
        for kind in [*ARRAYS, *COLUMNS, *PASS_THROUGH_LEAVES]
    )


@for_each_form
@pytest.mark.parametrize("kind", [*ARRAYS, *COLUMNS])
def test_shuffled_minibatches_keep_rows_aligned(lib, form, kind):
    seen_ids = []
    for piece in lw.minibatches(FORMS[form](make_batch(lib, kind)), 3, shuffle=0):
        ids = to_numpy(piece["id"]).tolist()
        assert to_comparable(piece) == to_comparable(make_batch(lib, kind, ids))
        seen_ids += ids
    assert sorted(seen_ids) == ROW_IDS != seen_ids


@for_each_form
@pytest.mark.parametrize("key", [[3, 1], slice(3, 0, -2), 1], ids=str)
def test_setitem_writes_the_same_rows_of_all_leaves(lib, form, key):
    def make_written_tree(kind, write):
        tree = FORMS[form](make_batch(lib, kind))
        write(tree, key, make_row(lib, kind, 6) if key == 1 else make_batch(lib, kind, [5, 6]))
        return tree

    interfaces = {"lw.setitem": lw.setitem, "t[key] = v": lambda t, key, v: t.__setitem__(key, v)}
    ids = [0, 6, 2, 3 if key == 1 else 5]
    assert_results_match(
        (
            (name, kind),
            get_outcome(make_written_tree, kind, write),
            to_comparable(make_batch(lib, kind, ids)),
        )
        for name, write in filter_interfaces(interfaces, lib, form).items()
        for kind in [*ARRAYS, *COLUMNS, *CONSTANTS]
    )


@for_each_form
def test_where_selects_the_same_rows_of_all_leaves(lib, form):
    mask = lib.array([True, False, False, True])
    interfaces = {
        "lw.where": lambda a, b: lw.where(mask, a, b),
        "t.where": lambda a, b: a.where(mask, b),
    }
    assert_results_match(
        (
            (name, kind),
            get_outcome(
                call, *[FORMS[form](make_batch(lib, kind, ids)) for ids in (ROW_IDS, [4, 5, 6, 7])]
            ),
            to_comparable(make_batch(lib, kind, [0, 5, 6, 3])),
        )
        for name, call in filter_interfaces(interfaces, lib, form).items()
        for kind in [*ARRAYS, *COLUMNS, *CONSTANTS]
    )


@for_each_form
@pytest.mark.parametrize("kind", COLUMNS)
def test_reshape_nests_a_column_or_raises(lib, form, kind):
    tree = FORMS[form](make_batch(lib, kind))
    actual = get_outcome(lambda: lw.getitem(lw.reshape(tree, (2, 2), batch_ndim=1), 1))
    if isinstance(actual, str):
        assert actual.startswith("rejected at ('x',")
    else:
        rows = actual["x"][1] if actual["x"][0] == "array" else actual["x"]
        assert (actual["id"], list(rows)) == (
            ("array", [2, 3]),
            list(to_comparable(make_batch(lib, kind, [2, 3]))["x"]),
        )


def test_second_axis_applies_to_inner_lists(lib):
    tree = {"id": lib.arange(2, 3), "x": [["a", "b", "c"], ["d", "e", "f"]]}
    assert lw.getitem(tree, (slice(None), [2, 0]))["x"] == [["c", "a"], ["f", "d"]]
    assert lw.getitem(tree, (1, 2))["x"] == "f"
    assert lw.index_select(tree, 1, [1])["x"] == [["b"], ["e"]]
    assert [piece["x"] for piece in lw.unstack(tree, 1)] == [["a", "d"], ["b", "e"], ["c", "f"]]
    assert to_comparable(lw.cat(lw.split(tree, 2, 1), 1)) == to_comparable(tree)
    with raises_at(lw.LeafError, ("x",)):
        lw.split({"id": lib.arange(2, 2), "x": ["ab", "cd"]}, 1, 1)


def test_multi_axis_functions_rearrange_nested_lists(lib):
    ids = np.arange(6).reshape(2, 3)
    index = [[1, 0, 1]]
    interfaces = {
        "np.swapaxes": (ids.T, lambda t: np.swapaxes(t, 0, 1)),
        "np.moveaxis": (ids.T, lambda t: np.moveaxis(t, 1, 0)),
        "np.take_along_axis": ([[3, 1, 5]], lambda t: np.take_along_axis(t, np.array(index), 0)),
        "t.swapaxes": (ids.T, lambda t: t.swapaxes(0, 1)),
        "tensor.flip": (ids[::-1, ::-1], lambda t: t.flip(0, 1)),
        "tensor.transpose": (ids.T, lambda t: t.transpose(0, 1)),
        "tensor.gather": ([[3, 1, 5]], lambda t: t.gather(0, lib.array(index, "int64"))),
        "torch.gather": ([[3, 1, 5]], lambda t: lib.xp.gather(t, 0, index=lib.xp.tensor(index))),
    }
    for name, (expected_ids, call) in filter_interfaces(interfaces, lib, "Tree").items():
        is_gather = np.shape(expected_ids) == (1, 3)
        tree = lw.Tree(id=lib.array(ids if is_gather else ids[..., None]), x=ids.tolist())
        actual = call(tree)
        assert actual.x == to_numpy(actual.id).reshape(np.shape(expected_ids)).tolist(), name
        assert actual.x == np.array(expected_ids).tolist(), name
        assert get_result_or_error_key(call, lw.Tree(id=lib.array(ids), x=["a", "b"])) == ("x",), (
            name
        )


def get_result_or_error_key(call, *arguments):
    """Return the result of `call`. If `call` raises, return the first key of the error's path."""
    try:
        return to_comparable(call(*arguments))
    except lw.LeafError as error:
        return error.path[:1]
    except (TypeError, AttributeError) as error:
        # An exception from the array library keeps its class, so the path is in an exception note.
        has_path_note = "leafwise: raised at x" in getattr(error, "__notes__", [])
        return ("x",) if has_path_note else f"crashed with {error!r}"


@pytest.mark.parametrize("form", ["dict", "Tree"])
@pytest.mark.parametrize("operation", ROW_OPERATIONS)
def test_row_operations_reject_unknown_leaves(lib, form, operation):
    assert_results_match(
        (
            (name, kind),
            get_result_or_error_key(call, FORMS[form]({"id": lib.array(ROW_IDS), "x": leaf})),
            ("x",),
        )
        for name, call in filter_interfaces(
            get_row_operations(lib)[operation][1], lib, form
        ).items()
        for kind, leaf in UNKNOWNS.items()
    )


@pytest.mark.parametrize(
    "operation", "getitem slice index_select repeat take_along pad_rows split chunk".split()
)
@pytest.mark.parametrize("ids", [[0, 1, 2], [0, 1, 2, 3, 4, 5]], ids=["short", "long"])
def test_row_operations_reject_mismatched_lengths(lib, operation, ids):
    assert_results_match(
        (
            (name, kind),
            get_result_or_error_key(call, lw.Tree(id=lib.array(ROW_IDS), x=make(lib, ids))),
            ("x",),
        )
        for name, call in filter_interfaces(
            get_row_operations(lib)[operation][1], lib, "Tree"
        ).items()
        for kind, make in {**ARRAYS, **COLUMNS}.items()
        if name.startswith(("lw.", "t.", "t["))
    )


def test_list_of_unknown_objects_is_a_column_only_if_its_length_is_the_row_count(lib):
    caches = [Cache() for _ in ROW_IDS]
    assert lw.getitem({"id": lib.array(ROW_IDS), "x": caches}, [3, 0])["x"] == [
        caches[3],
        caches[0],
    ]
    assert lw.getitem({"x": lw.Rows(caches)}, [3])["x"] == [caches[3]]
    assert get_result_or_error_key(lw.getitem, {"x": caches}, [1]) == ("x",)
    assert get_result_or_error_key(lw.getitem, {"id": lib.arange(3), "x": caches}, [1]) == ("x",)


@pytest.mark.parametrize(
    "leaf",
    [
        [tuple("abcde"), tuple("fghij")],
        [tuple("abcde")] * 5,
        [{"role": list("abcde")}] * 5,
        (1, 2, 3, 4, 5),
    ],
    ids=["captions", "square captions", "square chats", "numbers"],
)
def test_ambiguous_sequence_error_suggests_rows_and_static(lib, leaf):
    with pytest.raises(lw.LeafError, match=r"(?s)(?=.*Rows)(?=.*([sS]tatic|tuple\())") as exc_info:
        lw.getitem({"id": lib.arange(5), "x": leaf}, [1, 0])
    assert exc_info.value.path[0] == "x"
    assert lw.getitem({"id": lib.arange(5), "x": leaf}, [1, 0], static="x")["x"] == leaf


# Each entry has a function and a list of numbers. The function builds a leaf of four rows from
# those numbers, after applying `f` to each number.
NUMERIC = {
    "array": (lambda lib, f: lib.array([f(1.0), f(2.0), f(3.0), f(4.0)]), [1, 2, 3, 4]),
    "object array": (lambda lib, f: np.array([f(1.0), f(2.0)] * 2, object), [1, 2] * 2),
    "number": (lambda lib, f: f(2.5), [2.5]),
    "numbers": (lambda lib, f: [f(1.0), f(2.0)] * 2, [1, 2] * 2),
    "NumPy scalars": (lambda lib, f: [np.float32(f(3.0))] * 4, [3] * 4),
    "dicts": (lambda lib, f: [{"score": f(2.0), "tag": "t"}] * 4, [2] * 4),
    "pairs": (lambda lib, f: [(f(2.0), "p")] * 4, [2] * 4),
    "token lists": (lambda lib, f: [[f(1.0)] * n for n in ROW_IDS], [1] * 6),
    "ragged Rows": (
        lambda lib, f: lw.Rows(lib.array([f(2.0)] * (n + 1)) for n in ROW_IDS),
        [2] * 10,
    ),
}
NON_NUMERIC = {
    **CONSTANTS,
    **{
        kind: COLUMNS[kind](None, ROW_IDS)
        for kind in ("strings", "paths", "Nones", "tuple of strings")
    },
    "Rows of unknowns": lw.Rows(Cache() for _ in ROW_IDS),
}


def make_numeric_tree(lib, kind, f=float):
    leaf = NON_NUMERIC[kind] if kind in NON_NUMERIC else NUMERIC[kind][0](lib, f)
    return {"w": lib.array([f(1.0), f(1.0), f(1.0), f(5.0)]), "x": leaf}


def lerp_toward_zero(tree, lerp):
    lerp(tree, lw.zeros_like(tree), 0.25)
    return tree


def get_elementwise_operations(lib):
    """Return a dict that maps each operation name to a reference function and its interfaces.

    The reference function takes one number. An interface is one way to call the operation.
    """
    xp = lib.xp
    return {
        "negative": (lambda x: -x, {
            "-t": lambda t: -t,
            "np.negative": np.negative,
            "torch.neg": lambda t: xp.neg(t),
            "tensor.neg": lambda t: t.neg(),
        }),
        "double": (lambda x: 2 * x, {
            "t * 2": lambda t: t * 2,
            "t + t": lambda t: t + t,
            "lw.scale_rows": lambda t: lw.scale_rows(t, lib.array(2.0)),
            "t *= 2": lambda t: t.__imul__(2),
            "np.add": lambda t: np.add(t, t),
            "torch.mul": lambda t: xp.mul(t, 2),
            "tensor.mul": lambda t: t.mul(2),
        }),
        "zeros_like": (lambda x: 0.0, {
            "lw.zeros_like": lw.zeros_like,
            "t.zeros_like": lambda t: t.zeros_like(),
            "np.zeros_like": np.zeros_like,
            "torch.zeros_like": lambda t: xp.zeros_like(t),
        }),
        "full_like": (lambda x: 1.0, {
            "lw.full_like": lambda t: lw.full_like(t, 1),
            "lw.ones_like": lw.ones_like,
            "t.full_like": lambda t: t.full_like(1),
            "np.full_like": lambda t: np.full_like(t, 1),
            "torch.ones_like": lambda t: xp.ones_like(t),
        }),
        "lerp_inplace": (lambda x: 0.75 * x, {
            "lw.lerp_inplace": lambda t: lerp_toward_zero(t, lw.lerp_inplace),
            "t.lerp_inplace": lambda t: lerp_toward_zero(t, type(t).lerp_inplace),
        }),
        "ravel": (lambda x: 2 * x, {
            "lw.ravel": lambda t: lw.ravel(t)[1](lw.ravel(t)[0] * 2),
        }),
        "random_like": (lambda x: 1.0, {
            "lw.random_like": lambda t: abs(lw.random_like(t, 0, "rademacher")),
            "t.random_like": lambda t: abs(t.random_like(0, "rademacher")),
        }),
        "convert": (float, {
            "lw.assert_finite": lambda t: lw.assert_finite(t) or t,
            "lw.copy": lw.copy,
            "lw.to": lambda t: lw.to(t, library="numpy"),
            "t.copy": lambda t: t.copy(),
            "t.to": lambda t: t.to(dtype="float16"),
            "tensor.detach": lambda t: t.detach(),
            "tensor.float": lambda t: t.float(),
        }),
    }  # fmt: skip


def get_reductions(lib):
    """Return a dict that maps each reduction name to a reference function and its interfaces.

    The reference function takes a list of numbers. An interface is one way to call the reduction.
    """
    xp = lib.xp
    return {
        "sum": (sum, {
            "lw.sum": lw.sum,
            "t.sum": lambda t: t.sum(),
            "np.sum": np.sum,
            "torch.sum": lambda t: xp.sum(t),
        }),
        "mean": (np.mean, {
            "lw.mean": lw.mean,
            "t.mean": lambda t: t.mean(),
            "np.mean": np.mean,
            "np.nanmean": np.nanmean,
            "torch.mean": lambda t: xp.mean(t),
        }),
        "std": (np.std, {
            "lw.std": lw.std,
            "np.std": np.std,
            "lw.var": lambda t: lw.var(t) ** 0.5,
            "t.var": lambda t: t.var() ** 0.5,
            "np.var": lambda t: np.var(t) ** 0.5,
        }),
        "norm": (np.linalg.norm, {"lw.norm": lw.norm, "t.norm": lambda t: t.norm()}),
        "size": (len, {
            "lw.size": lw.size,
            "lw.ravel": lambda t: len(lw.ravel(t)[0]),
            "t.size": lambda t: t.size(),
        }),
    }  # fmt: skip


ELEMENTWISE_OPERATIONS = (
    "negative double zeros_like full_like lerp_inplace ravel random_like convert".split()
)
REDUCTIONS = "sum mean std norm size".split()


@pytest.mark.parametrize("form", ["Tree", "Packed"])
@pytest.mark.parametrize("operation", ELEMENTWISE_OPERATIONS)
def test_elementwise_operations_apply_to_every_number(lib, form, operation):
    f, interfaces = get_elementwise_operations(lib)[operation]
    assert_results_match(
        (
            (name, kind),
            get_outcome(call, FORMS[form](make_numeric_tree(lib, kind))),
            to_comparable(make_numeric_tree(lib, kind, f)),
        )
        for name, call in filter_interfaces(interfaces, lib, form).items()
        for kind in [*NUMERIC, *NON_NUMERIC]
        if kind != "object array"
    )


@for_each_form
@pytest.mark.parametrize("operation", REDUCTIONS)
def test_reductions_include_every_number(lib, form, operation):
    f, interfaces = get_reductions(lib)[operation]
    numbers = {kind: [] for kind in NON_NUMERIC} | {
        kind: entry[1] for kind, entry in NUMERIC.items()
    }
    del numbers["object array"]
    assert_results_match(
        (
            (name, kind),
            get_outcome(call, FORMS[form](make_numeric_tree(lib, kind))),
            pytest.approx(f([1, 1, 1, 5, *leaf_numbers]), rel=1e-5),
        )
        for name, call in filter_interfaces(interfaces, lib, form).items()
        for kind, leaf_numbers in numbers.items()
    )


@pytest.mark.parametrize("operation", ["negative", "double", *REDUCTIONS])
def test_numbers_in_object_arrays_are_never_skipped(lib, operation):
    f, interfaces = {**get_elementwise_operations(lib), **get_reductions(lib)}[operation]
    if operation in REDUCTIONS:
        expected = pytest.approx(f([1, 1, 1, 5, 1, 2, 1, 2]))
    else:
        expected = to_comparable(make_numeric_tree(lib, "object array", f))
    for name, call in filter_interfaces(interfaces, lib, "Tree").items():
        assert get_result_or_error_key(call, lw.Tree(make_numeric_tree(lib, "object array"))) in [
            ("x",),
            expected,
        ], name


@pytest.mark.parametrize("operation", [*ELEMENTWISE_OPERATIONS, *REDUCTIONS])
def test_arithmetic_rejects_unknown_leaves(lib, operation):
    leaves = {**UNKNOWNS, "column": [Cache(), Cache()], "in dicts": [{"image": Cache()}] * 2}
    assert_results_match(
        (
            (name, kind),
            get_result_or_error_key(call, lw.Tree(w=lib.array([1.0, 2.0]), x=leaf)),
            ("x",),
        )
        for name, call in filter_interfaces(
            {**get_elementwise_operations(lib), **get_reductions(lib)}[operation][1], lib, "Tree"
        ).items()
        for kind, leaf in leaves.items()
    )


@pytest.mark.parametrize("number", [Decimal("1.5"), Fraction(1, 3)], ids=repr)
def test_decimal_and_fraction_pass_through_but_raise_in_arithmetic(lib, number):
    tree = lw.Tree(w=lib.array([1.0, 2.0]), x=number)
    for result in (tree[[1]], lw.copy(tree), lw.to(tree, library="numpy"), lw.cat([tree, tree])):
        assert result["x"] is number
    assert lw.nbytes(tree) == lw.nbytes(tree["w"])
    assert lw.getitem({"w": tree["w"], "x": [number, 2 * number]}, [1])["x"] == [2 * number]
    for call in (lw.sum, lw.all, lw.zeros_like, lambda tree: tree * 2):
        with raises_at(lw.LeafError, ("x",), r"use float\(tree\['x'\]\)"):
            call(tree)


def test_nbytes_ignores_constants(lib):
    array = lib.array([1.0, 2.0])
    assert lw.nbytes({"w": array, **CONSTANTS}) == lw.nbytes(array)


def test_to_and_copy_leave_python_numbers_unchanged(lib):
    tree = {"w": lib.array([1.0]), "lr": 0.1, "step": 3}
    for actual in (lw.copy(tree), lw.to(tree, dtype="float16"), lw.to(tree, library="numpy")):
        assert [repr(actual["lr"]), repr(actual["step"])] == ["0.1", "3"]


@pytest.mark.parametrize("kind", ["strings", "object array", "ragged Rows"])
def test_functions_that_may_move_rows_reject_columns(kind, lib):
    tree = lw.Tree(make_batch(lib, kind, [2, 0, 3, 1]))
    assert get_result_or_error_key(lambda: np.sort(tree, axis=0)) == ("x",)
    assert get_result_or_error_key(lambda: np.where(np.arange(4) < 2, tree, tree)) == ("x",)


@pytest.mark.parametrize(
    "call",
    [
        lambda t: lw.index_select(t, -1, [1, 0]),
        lambda t: t[..., [1, 0]],
        lambda t: lw.split(t, 1, -1)[0],
        lambda t: lw.cat([t, t], -1),
        lambda t: np.flip(t, -1),
    ],
    ids="index_select ellipsis split cat flip".split(),
)
def test_operation_on_the_last_matrix_axis_does_not_reorder_a_1d_column(call):
    tree = lw.Tree(image=np.eye(2), x=["a", "b"])
    assert get_result_or_error_key(lambda: call(tree)["x"]) in [("x",), ["a", "b"]]


@pytest.mark.parametrize(
    "call",
    [lambda t: np.take(t, [1]), lambda t: np.roll(t, 1), np.ravel, lambda t: t.T],
    ids="take roll ravel T".split(),
)
def test_functions_that_flatten_or_transpose_reject_columns(call):
    assert get_result_or_error_key(
        call, lw.Tree(image=np.arange(6).reshape(2, 3), x=["a", "b"])
    ) == ("x",)


def test_matmul_rejects_columns(lib):
    swap = lib.array([[0.0, 1.0], [1.0, 0.0]])
    assert get_result_or_error_key(
        lw.Tree(id=lib.array([0.0, 1.0]), x=["a", "b"]).__rmatmul__, swap
    ) == ("x",)


def test_per_row_operand_applies_to_a_column_by_row_or_raises(lib):
    tree = lw.Tree(w=lib.array([1.0, 2.0]), x=[1.0, 2.0])
    actual = get_result_or_error_key(lambda: (tree * lib.array([1.0, 10.0]))["x"])
    assert actual in [("x",), [1, 20], ("array", [1, 20])]


def test_error_message_starts_with_the_function_name():
    tree = lw.Tree(id=np.arange(2), x=["a", "b"])
    for call in (np.cumsum, lambda t: t.cumsum(0)):
        with pytest.raises(lw.LeafError, match=r"^[\w.]*cumsum: at x"):
            call(tree)


def test_iterator_argument_is_read_into_a_list(lib):
    arrays = [lib.array([3.0]), lib.array([4.0])]
    assert to_comparable(lw.norm(iter(arrays))) == 5
    assert lw.size(array for array in arrays) == 2
    assert to_comparable(lw.zeros_like(iter(arrays))) == [("array", [0])] * 2
    assert to_comparable(lw.getitem(iter(arrays), 0)) == [3, 4]
