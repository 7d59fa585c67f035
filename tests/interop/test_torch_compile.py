"""Tracing of leafwise operations by `torch.compile`."""

import dataclasses
import subprocess
import sys
from collections import OrderedDict, deque

import pytest
import torch
from torch._dynamo.testing import CompileCounter

import leafwise as lw
from leafwise import Tree
from libraries import assert_same
from strategies import Pair

pytestmark = [pytest.mark.needs("torch"), pytest.mark.needs(torch=">=2.13")]


@dataclasses.dataclass
class Record:
    z: torch.Tensor
    a: torch.Tensor


@dataclasses.dataclass(slots=True, frozen=True)
class Slotted:
    x: torch.Tensor


def make_rows(*shape):
    return torch.rand(4, *shape)


def increment_leaves(tree):
    leaves, structure = lw.flatten(tree)
    return lw.unflatten(structure, [leaf + 1 for leaf in leaves])


TREES = {
    "builtin": lambda: {
        "b": make_rows(2),
        "a": [make_rows(), (make_rows(3), None)],
        "c": make_rows(),
    },
    "Tree": lambda: Tree(b=make_rows(2), a={"x": make_rows(), "y": make_rows(3)}),
    "classes": lambda: [
        Pair(make_rows(), make_rows(2)),
        Record(make_rows(), make_rows()),
        Slotted(make_rows()),
        deque([make_rows()]),
    ],
}
OPERATIONS = {
    "map": lambda t: lw.map(torch.add, lw.map(torch.sin, t), t),
    "flatten": increment_leaves,
    "stack": lambda t: lw.stack([t, t], -1),
    "unstack": lw.unstack,
    "cat": lambda t: lw.cat([t, t]),
    "split": lambda t: lw.split(t, 3),
    "chunk": lambda t: lw.chunk(t, 3, remainder="pad"),
    "where": lambda t: lw.where(lw.leaves(t)[0] > 0.5, t, 0),
    "index": lambda t: lw.getitem(lw.getitem(t, torch.tensor([2, 0])), 0),
    "norm": lw.norm,
}


def assert_compiles_once(operation, make_tree):
    torch.compiler.reset()
    counter = CompileCounter()
    compiled = torch.compile(lambda tree: operation(tree), fullgraph=True, backend=counter)
    for _ in range(3):
        tree = make_tree()
        result = compiled(tree)
        assert_same(to_comparable(result), to_comparable(operation(tree)), rtol=1e-6)
    assert counter.frame_count == 1


def to_comparable(tree):
    return [repr(lw.structure(tree)), lw.leaves(tree)]


@pytest.mark.parametrize("tree", TREES)
@pytest.mark.parametrize("operation", OPERATIONS)
def test_operation_compiles_once_without_graph_break(operation, tree):
    assert_compiles_once(OPERATIONS[operation], TREES[tree])


@pytest.mark.needs(torch="<2.14")  # Dynamo 2.14 cannot check an OrderedDict for attributes.
@pytest.mark.parametrize("operation", OPERATIONS)
def test_ordered_dict_compiles_once(operation):
    assert_compiles_once(OPERATIONS[operation], lambda: OrderedDict(b=make_rows(), a=make_rows()))


def test_tree_arithmetic_compiles_once():
    def apply_operators(tree):
        total = Tree(b=tree.b, a=tree["a"]) * 2 - 1 / (abs(-tree) + {"a": 1, "b": tree.b})
        total += tree
        return total, (tree > 0.5).a.x, torch.sin(tree), tree[1:]

    assert_compiles_once(apply_operators, TREES["Tree"])


@pytest.mark.parametrize("operation", ["map", "stack", "cat", "chunk", "where"])
def test_compiled_operation_accepts_changing_lengths(operation):
    torch.compiler.reset()
    compiled = torch.compile(
        lambda tree: OPERATIONS[operation](tree), fullgraph=True, backend="eager"
    )
    for length in (4, 7, 9):
        tree = Tree(a=torch.rand(length), b=torch.rand(length, 2))
        assert_same(compiled(tree), OPERATIONS[operation](tree))


def test_structure_passes_into_and_out_of_compiled_function():
    tree = TREES["builtin"]()
    leaves, structure = lw.flatten(tree)
    assert_compiles_once(
        lambda leaves: lw.unflatten(structure, [-x for x in leaves]), lambda: leaves
    )
    negated, traced_structure = torch.compile(
        lambda t: lw.flatten(lw.map(torch.neg, t)), fullgraph=True, backend="eager"
    )(tree)
    assert traced_structure == structure
    assert_same(lw.unflatten(traced_structure, negated), lw.map(torch.neg, tree))


def test_callback_may_contain_graph_break():
    def increment_with_graph_break(x):
        torch._dynamo.graph_break()
        return x + 1

    tree = TREES["Tree"]()
    compiled = torch.compile(
        lambda t: lw.stack([lw.map(increment_with_graph_break, t), t]), backend="eager"
    )
    assert_same(compiled(tree), lw.stack([tree + 1, tree]))


def test_compile_works_when_leafwise_is_imported_before_torch():
    code = """
import leafwise as lw, torch
f = torch.compile(lambda t: lw.stack([t * 2, t]), fullgraph=True, backend="aot_eager")
assert f(lw.Tree(x=torch.ones(1))).x.tolist() == [[2], [1]]
"""
    subprocess.run([sys.executable, "-c", code], check=True)
