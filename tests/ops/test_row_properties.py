"""Property tests that the columns of a batch stay aligned with its arrays in every operation."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import leafwise as lw
from libraries import to_numpy
from role_cases import ARRAYS, COLUMNS, FORMS, to_comparable
from strategies import raises_at

KINDS = {**ARRAYS, **COLUMNS}
# At some row counts, these columns resemble the transposed output of `default_collate`, so the row
# operations reject them as ambiguous.
AMBIGUOUS = {
    "captions": lambda lib, ids: [(f"a{i}", f"b{i}") for i in ids],
    "chats": lambda lib, ids: [{"turns": [f"q{i}", f"a{i}"]} for i in ids],
}
CONSTANTS = {"name": "run", "rate": 0.5, "size": lw.Static([2, 2])}
KIND_LISTS = st.lists(st.sampled_from(list(KINDS)), min_size=1, max_size=3, unique=True)
TREE_FORMS = st.sampled_from(list(FORMS.values()))


def make_batch(lib, names, ids):
    columns = {name: {**KINDS, **AMBIGUOUS}[name](lib, ids) for name in names}
    return {"id": lib.array(ids), "columns": columns, **CONSTANTS}


def apply_random_operation(draw, lib, names, tree, ids):
    """Apply one row operation to both `tree` and `ids`. The result has at least one row."""
    row_count = len(ids)
    row_indices = st.integers(0, row_count - 1)
    match draw(st.sampled_from("index mask slice split chunk shuffle cat where setitem".split())):
        case "index":
            index = draw(st.lists(st.integers(-row_count, row_count - 1), min_size=1, max_size=4))
            take = draw(st.sampled_from([lw.getitem, lambda t, i: lw.index_select(t, 0, i)]))
            return take(tree, lib.array(index)), [ids[i] for i in index]
        case "mask":
            kept = draw(st.sets(row_indices, min_size=1))
            mask = lib.array([i in kept for i in range(row_count)])
            return lw.getitem(tree, mask), [ids[i] for i in sorted(kept)]
        case "slice":
            key = slice(draw(row_indices), None, draw(st.sampled_from([1, 2, -1])))
            return lw.getitem(tree, key), ids[key]
        case "split":
            size = draw(row_indices) + 1
            return lw.split(tree, size)[0], ids[:size]
        case "chunk":
            piece_count = draw(row_indices) + 1
            return lw.chunk(tree, piece_count)[-1], np.array_split(ids, piece_count)[-1].tolist()
        case "shuffle":
            shuffled = lw.cat(lw.minibatches(tree, 2, shuffle=draw(row_indices)))
            order = to_numpy(shuffled["id"]).tolist()
            assert sorted(order) == sorted(ids)
            return shuffled, order
        case "cat":
            row = draw(row_indices)
            return lw.cat([lw.getitem(tree, [row]), tree]), [ids[row], *ids]
        case "where":
            mask = [draw(st.booleans()) for _ in ids]
            other = lw.getitem(tree, slice(None, None, -1))
            mixed = np.where(mask, ids, ids[::-1]).tolist()
            return lw.where(lib.array(mask), tree, other, static="rate"), mixed
    target, source = draw(row_indices), draw(row_indices)
    tree = lw.setitem(lw.copy(tree), [target], lw.getitem(tree, [source]))
    return tree, [ids[source] if i == target else ids[i] for i in range(row_count)]


@given(st.data(), KIND_LISTS, TREE_FORMS, st.integers(1, 4))
def test_columns_stay_aligned_after_any_sequence_of_operations(lib, data, names, form, row_count):
    ids = list(range(row_count))
    tree = form(make_batch(lib, names, ids))
    for _ in range(4):
        tree, ids = apply_random_operation(data.draw, lib, names, tree, ids)
        assert to_comparable(tree) == to_comparable(make_batch(lib, names, ids))


@given(st.data(), st.sampled_from(list(AMBIGUOUS)), st.integers(1, 4))
def test_ambiguous_column_stays_aligned_or_raises(lib, data, name, row_count):
    ids = list(range(row_count))
    tree, raised_error = make_batch(lib, [name], ids), None
    try:
        for _ in range(3):
            tree, ids = apply_random_operation(data.draw, lib, [name], tree, ids)
            assert to_comparable(tree) == to_comparable(make_batch(lib, [name], ids))
    except lw.LeafError as error:
        raised_error = error
    assert raised_error is None or (
        raised_error.path[:2] == ("columns", name) and "Rows" in str(raised_error)
    )


@given(KIND_LISTS, TREE_FORMS, st.integers(1, 6), st.integers(1, 7))
def test_cat_inverts_chunk(lib, names, form, row_count, piece_count):
    tree = make_batch(lib, names, list(range(row_count)))
    assert to_comparable(lw.cat(lw.chunk(form(tree), piece_count))) == to_comparable(tree)


@pytest.mark.parametrize("name", AMBIGUOUS)
@pytest.mark.parametrize(
    ("row_count", "piece_count"), [(1, 1), (1, 2), (3, 2), (4, 2), (5, 3), (6, 3)]
)
def test_cat_inverts_chunk_when_a_piece_would_be_ambiguous(lib, name, row_count, piece_count):
    tree = make_batch(lib, [name], list(range(row_count)))
    assert to_comparable(lw.cat(lw.chunk(tree, piece_count))) == to_comparable(tree)


@pytest.mark.parametrize("row_count", range(1, 7))
@pytest.mark.parametrize("piece_count", [1, 2, 3])
def test_cat_inverts_chunk_when_a_container_has_the_length_of_a_piece(lib, row_count, piece_count):
    tree = {"id": lib.arange(row_count), "layers": [lib.arange(row_count, 2)] * 2, "shape": (2, 2)}
    assert to_comparable(lw.cat(lw.chunk(tree, piece_count))) == to_comparable(tree)


@pytest.mark.parametrize("row_count", [1, 3, 4, 5, 6])
@pytest.mark.parametrize("piece_count", [1, 2, 3])
def test_cat_rejects_a_tuple_with_the_length_of_the_first_piece(lib, row_count, piece_count):
    tree = {"id": lib.arange(row_count), "shape": (3, 2)}
    pieces = lw.chunk(tree, piece_count)
    if len(pieces[0]["id"]) == 2:
        with raises_at(lw.LeafError, ("shape",), r"lw\.Rows.*lw\.Static"):
            lw.cat(pieces)
    else:
        assert to_comparable(lw.cat(pieces)) == to_comparable(tree)


@pytest.mark.parametrize("row_count", range(1, 7))
@pytest.mark.parametrize("piece_count", [1, 2, 3])
def test_cat_inverts_chunk_with_a_static_tuple(lib, row_count, piece_count):
    tree = {"id": lib.arange(row_count), "shape": lw.Static((3, 2))}
    assert to_comparable(lw.cat(lw.chunk(tree, piece_count))) == to_comparable(tree)


ENTRIES = {
    "array": lambda lib, i, width: lib.arange(width) + i,
    "arrays": lambda lib, i, width: [lib.arange(2) + i + j for j in range(width)],
    "number": lambda lib, i, width: i + 0.5,
    "string": lambda lib, i, width: f"s{i}",
    "path": lambda lib, i, width: Path(f"{i}.png"),
    "strings": lambda lib, i, width: [f"s{i}{j}" for j in range(width)],
    "tuple of strings": lambda lib, i, width: tuple(f"s{i}{j}" for j in range(width)),
    "tuple of numbers": lambda lib, i, width: tuple(range(i, i + width)),
    "chat": lambda lib, i, width: [{"role": f"r{j}", "text": f"t{i}"} for j in range(width)],
    "pairs": lambda lib, i, width: [(f"w{i}", f"t{j}") for j in range(width)],
    "Rows": lambda lib, i, width: lw.Rows(f"s{i}{j}" for j in range(width)),
    "Nones": lambda lib, i, width: [None] * width,
    "function": lambda lib, i, width: len,
    "functions": lambda lib, i, width: [len] * width,
    "Static": lambda lib, i, width: lw.Static([0] * width),
}


@pytest.mark.parametrize("name", ENTRIES)
def test_unstack_inverts_stack(lib, name):
    for row_count, width in [(1, 1), (1, 2), (2, 1), (2, 2), (2, 3), (3, 2), (5, 5)]:
        trees = [{"id": lib.array(i), "x": ENTRIES[name](lib, i, width)} for i in range(row_count)]
        unstacked = lw.unstack(lw.stack(trees))
        if name == "strings":  # `stack` converts a list of strings to an array.
            unstacked = [row | {"x": row["x"].tolist()} for row in unstacked]
        assert to_comparable(unstacked) == to_comparable(trees)
        assert to_comparable(lw.unstack(lw.stack(trees, keep="x"))) == to_comparable(trees)
        assert to_comparable(lw.unstack(lw.collate(trees, library=lib.name))) == to_comparable(
            trees
        )


@given(KIND_LISTS, st.integers(1, 3), st.integers(1, 3))
def test_unstack_inverts_stack_with_keep(lib, names, tree_count, row_count):
    trees = [make_batch(lib, names, list(range(i, i + row_count))) for i in range(tree_count)]
    assert to_comparable(lw.unstack(lw.stack(trees, keep="columns"))) == to_comparable(trees)
