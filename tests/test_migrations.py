"""Tests that pickles from earlier releases load, and that new pickles use only public names."""

import collections
import pickle
import re
from pathlib import Path

import numpy as np
import pytest

import leafwise as lw
from libraries import assert_same

TREE = {
    "a": np.arange(6.0).reshape(3, 2),
    "b": [np.arange(3), None],
    "o": collections.OrderedDict(z=np.ones(3, "float32")),
}


def load_release_pickle(version):
    path = Path(__file__).parent / "files" / f"containers_{version}.pickle"
    return pickle.loads(path.read_bytes())


@pytest.mark.parametrize("version", ["0.2.0", "0.3.0"])
def test_tree_packed_and_structure_pickles_from_earlier_releases_load(version):
    objects = load_release_pickle(version)
    assert_same(objects["tree"], lw.Tree(TREE))
    assert_same(objects["packed"].unpack(), TREE)
    assert objects["structure"] == lw.structure([TREE, (1,), lw.Tree(x=1)])


def test_buffer_rows_and_static_pickles_from_earlier_releases_load():
    objects, batch = load_release_pickle("0.3.0"), TREE | {"name": lw.Rows("xyz")}
    assert_same(objects["buffer"][:], batch)
    assert_same(objects["rows"], lw.Rows(["a", 1]))
    assert objects["static"] == lw.Static([1, 2])
    assert_same(objects["packed_batch"].unpack(), batch | {"s": lw.Static(3)})
    marked = {"r": lw.Rows([1]), "s": lw.Static(3), "p": lw.pack(TREE)}
    assert objects["marked_structure"] == lw.structure(marked)


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_new_pickles_do_not_reference_submodules(protocol):
    data = pickle.dumps(load_release_pickle("0.3.0"), protocol)
    assert set(re.findall(rb"leafwise[\w.]*", data)) == {b"leafwise"}
    assert_same(pickle.loads(data)["packed"].unpack(), TREE)
