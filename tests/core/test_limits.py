"""Cycles, the depth and size limits, and trees that change during a traversal."""

import contextlib
import subprocess
import sys
from collections import OrderedDict, UserDict

import numpy as np
import pytest

import leafwise as lw
from strategies import Pair, raises_at


def make_nested_tree(depth, wrap=lambda child: {"a": child}):
    tree = np.ones(2)
    for _ in range(depth):
        tree = wrap(tree)
    return tree


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: [x],
        lambda x: (x,),
        lambda x: Pair(x, None),
        lambda x: lw.Tree(a=x),
        lambda x: OrderedDict(a=x),
        lambda x: UserDict(a=x),
    ],
)
def test_every_container_supports_256_levels(wrap):
    tree = make_nested_tree(256, wrap)
    assert lw.equal(lw.unstack(lw.stack([tree, lw.map(np.multiply, tree, tree)]))[1], tree)
    assert "float64[2]" in lw.show(tree)._repr_html_()


def test_cycle_error_has_path():
    tree = {"a": [1, {}]}
    tree["a"][1]["back"] = tree["a"]
    with raises_at(lw.StructureError, ("a", 1, "back"), "cycle that leads back to a$"):
        lw.leaves(tree)


def test_depth_limit_is_256_levels():
    tree = make_nested_tree(256)
    assert lw.structure(lw.map(np.add, tree, tree)) == lw.structure(lw.stack([tree, tree]))
    assert len(lw.leaves_with_path(lw.map_inplace(np.negative, tree))[0][0]) == 256
    with raises_at(lw.StructureError, ("a",) * 256, "more than 256 levels"):
        lw.leaves(make_nested_tree(257))
    with pytest.raises(lw.StructureError, match="more than 256 levels"):
        lw.structure(tree).compose(lw.structure([0]))


def test_large_tree_with_shared_subtrees_is_accepted():
    assert len(lw.leaves([[0] * 1000] * 1100)) == 1_100_000


@pytest.mark.parametrize("container", [[[1], [2], [3]], {"a": [1], "b": [2], "c": [3]}])
def test_callback_may_clear_container_during_traversal(container):
    tree = container.copy()
    assert len(lw.leaves(lw.map(lambda x: tree.clear() or x, tree))) == 3
    tree = container.copy()
    with contextlib.suppress(LookupError):
        assert lw.leaves(tree, is_leaf=lambda x: x == 1 and tree.clear()) == [1, 2, 3]
    tree = lw.map(np.array, container)
    with pytest.raises(lw.StructureError, match="changed during the call"):
        lw.map_inplace(lambda x: tree.clear() or -x, tree)


def test_importing_leafwise_imports_no_framework():
    code = "import leafwise, sys; print({'torch', 'jax', 'mlx'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
