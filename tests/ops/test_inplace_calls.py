"""Tests for in-place operations.

They cover leaves that share memory, and the in-place methods of NumPy and torch.
"""

import operator

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import leafwise as lw
from leafwise import Tree
from libraries import assert_same

pytestmark = pytest.mark.needs("torch")

LENGTH = 12
VIEWS = {
    "numpy": lambda memory, key: memory[key],
    "torch": lambda memory, key: torch.from_numpy(memory)[key],
    "torch, separate storages": lambda memory, key: torch.from_numpy(memory[key]),
    "numpy of torch": lambda memory, key: torch.from_numpy(memory).numpy()[key],
}
length_3_slices = st.builds(
    lambda start, step: slice(start, start + 2 * step + 1, step),
    st.integers(0, 5),
    st.integers(1, 3),
)
views = st.lists(
    st.tuples(st.sampled_from(list(VIEWS.values())), length_3_slices), min_size=1, max_size=4
)


def make_view_tree(memory, views):
    return Tree({f"k{index}": view(memory, key) for index, (view, key) in enumerate(views)})


@given(views)
def test_overlapping_leaves_update_each_element_once(views):
    is_covered = np.zeros(LENGTH, bool)
    for _, key in views:
        is_covered[key] = True
    memory = np.ones(LENGTH)
    tree = make_view_tree(memory, views)
    tree += 1
    lw.lerp_inplace(tree, lw.zeros_like(tree), 0.25)
    assert memory.tolist() == np.where(is_covered, 1.5, 1).tolist()


@given(st.sampled_from(list(VIEWS.values())), views, st.permutations(range(4)))
def test_sources_are_read_before_any_write(view, sources, order):
    targets = [(view, slice(3 * index, 3 * index + 3)) for index in order[: len(sources)]]
    memory = np.arange(float(LENGTH))
    expected = memory.copy()
    for (_, target), (_, source) in zip(targets, sources, strict=True):
        expected[target] = memory[source]
    lw.setitem(make_view_tree(memory, targets), slice(None), make_view_tree(memory, sources))
    assert memory.tolist() == expected.tolist()


def test_method_updates_overlapping_elements_once():
    weight = torch.ones(2, 2)
    Tree(a=weight, b=weight.T, c=weight[0], d=weight.detach()).neg_()
    assert weight.tolist() == [[-1, -1]] * 2
    host = np.zeros(2)
    np.add.at(Tree(a=host, b=host[:]), [0, 0], 1)
    assert host.tolist() == [2, 0]


def test_metadata_method_applies_to_each_tied_tensor():
    weight = torch.ones(2)
    tree = Tree(a=weight, b=weight.detach(), c=weight)
    tree.unsqueeze_(0).requires_grad_()
    assert [(leaf.shape, leaf.requires_grad) for leaf in tree.values()] == [((1, 2), True)] * 3


def make_inference_tensor():
    with torch.inference_mode():
        return torch.ones(3)


@pytest.mark.parametrize(
    ("make_last_leaf", "call"),
    [
        (lambda: torch.ones(3, dtype=torch.int64), lambda tree: tree.sin_()),
        (lambda: torch.ones(3, dtype=torch.int64), lambda tree: tree.requires_grad_()),
        (lambda: torch.ones(3, requires_grad=True), lambda tree: tree.clamp_(2)),
        (lambda: torch.ones(4, requires_grad=True)[1:], lambda tree: torch.neg_(tree)),
        (lambda: (torch.ones(1, 3, requires_grad=True) * 1).unbind()[0], lambda tree: tree.neg_()),
        (lambda: torch.ones(1).expand(3), lambda tree: tree.add_(1, alpha=2)),
        (make_inference_tensor, lambda tree: tree.zero_()),
        (lambda: torch.ones(2), lambda tree: tree.add_(torch.ones(3), alpha=2)),
        (
            lambda: torch.ones(3),
            lambda tree: tree.index_fill_(0, Tree(a=torch.tensor(0), z=torch.tensor(3)), 5),
        ),
    ],
)
def test_failed_torch_method_changes_nothing(make_last_leaf, call):
    tree = Tree(a=torch.ones(3), z=make_last_leaf())
    with pytest.raises((RuntimeError, IndexError)) as caught:
        call(tree)
    assert caught.value.__notes__ == ["leafwise: raised at z"]
    assert (tree == 1).all()
    assert not tree.a.requires_grad


def test_failed_numpy_method_changes_nothing():
    tree = Tree(a=np.ones(3), z=np.ones(2))
    with pytest.raises(IndexError):
        tree.put(2, 5)
    tree.z.flags.writeable = False
    with pytest.raises(lw.LeafError, match="read-only"):
        tree.fill(0)
    assert (tree == 1).all()


def test_tree_supports_the_same_inplace_writes_as_torch():
    tree = Tree(expanded=torch.ones(1).expand(3), parameter=torch.ones(3, requires_grad=True))
    with torch.no_grad():
        assert not tree.zero_().any()
    del tree.expanded
    torch.nn.init.constant_(tree, 2)
    doubled = (tree * 1).mul_(tree.detach()).clamp_(0)
    doubled.sum().backward()
    assert tree.parameter.grad.tolist() == [2, 2, 2]


@pytest.mark.parametrize("has_explicit_generator", [False, True])
def test_random_fill_matches_per_leaf_loop(has_explicit_generator):
    def run_fill_with_seed(fill):
        generator = torch.Generator().manual_seed(1) if has_explicit_generator else None
        torch.manual_seed(0)
        return fill(Tree(a=torch.empty(3), b=torch.empty(20)), generator)

    assert_same(
        run_fill_with_seed(lambda tree, generator: tree.normal_(generator=generator)),
        run_fill_with_seed(
            lambda tree, generator: lw.map(lambda x: x.normal_(generator=generator), tree)
        ),
    )


def test_complex32_leaves_are_not_skipped():
    with pytest.warns(UserWarning, match="ComplexHalf"):
        tree = Tree(z=torch.ones(2, dtype=torch.complex32))
    assert (tree + tree).z.tolist() == [2, 2]


def test_partial_write_applies_to_each_overlapping_leaf():
    weight = torch.zeros(2, 2)
    Tree(encoder=weight, decoder=weight.T).index_fill_(0, torch.tensor([0]), 9)
    assert weight.tolist() == [[9, 9], [9, 0]]
    fused = torch.zeros(3, 4, requires_grad=True)
    torch.nn.init.constant_(Tree(q=fused[:, :2], k=fused[:, 2:]), 1)
    assert fused.all()
    memory = torch.ones(3)
    assert not Tree(a=memory[:1].expand(2), b=memory).zero_().any()


def test_tied_leaves_require_equal_arguments():
    host = np.zeros(3)
    with pytest.raises(lw.LeafError, match="tied to an earlier leaf"):
        np.copyto(Tree(a=host, b=host), Tree(a=1, b=2))
    assert not host.any()


@pytest.mark.parametrize("triple", [lambda tree: tree.__imul__(3), lambda tree: tree.mul_(other=3)])
def test_write_through_detached_alias_is_recorded_by_autograd(triple):
    x = torch.ones(2, requires_grad=True)
    y = x * 2
    triple(Tree(a=y.detach(), b=y))
    y.sum().backward()
    assert (y.tolist(), x.grad.tolist()) == ([6, 6], [6, 6])


def test_writes_work_inside_torch_transforms():
    grads = torch.func.grad(lambda tree: (tree * 1).clamp_(0).sum())(
        Tree(a=torch.ones(1), b=-torch.ones(1))
    )
    assert_same(grads, Tree(a=torch.ones(1), b=torch.zeros(1)))

    def add_view(x):
        tree = Tree(a=x * 1, b=x * 2)
        tree += tree.a[:]
        return tree.b

    assert torch.vmap(add_view)(torch.ones(1, 1)).item() == 3


def test_callback_runs_once_and_its_failure_changes_nothing():
    tree, calls = Tree(a=torch.ones(1), z=torch.zeros(1)), []
    with pytest.raises(ZeroDivisionError):
        tree.apply_(lambda x: 2 / x)
    tree.apply_(lambda x: calls.append(x) or x + 1)
    assert (calls, tree.a.item(), tree.z.item()) == ([1, 0], 2, 1)


def test_invalid_probability_changes_nothing():
    tree = Tree(a=torch.full((2,), 5.0), z=torch.full((2,), 5.0))
    with pytest.raises(RuntimeError):
        tree.bernoulli_(Tree(a=torch.zeros(2), z=torch.full((2,), 2.0)))
    assert (tree == 5).all()


def test_numpy_copyto_at_and_fill_write_in_place():
    tree = Tree(a=np.zeros(2), b=np.zeros(2))
    packed = lw.pack(tree + 1)
    np.copyto(tree, packed)
    np.copyto(src=tree * 2, dst=tree)
    np.copyto(packed, tree)
    assert (packed == 2).all()
    counts = np.zeros(2)
    np.add.at(counts, Tree(a=np.array([0]), b=np.array([0, 1])), 1)
    assert counts.tolist() == [2, 1]
    tree.scalar = np.float64(3)
    tree.fill(0)
    assert_same(tree.scalar, np.float64(0))


def test_as_strided_can_access_the_whole_storage():
    assert Tree(a=torch.arange(6.0)[:2]).as_strided_((2,), (1,), 4).a.tolist() == [4, 5]


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint64, torch.float8_e4m3fn])
def test_indexing_works_for_torch_dtypes_with_limited_kernel_support(dtype):
    tree = {"x": torch.tensor([1, 2, 3]).to(dtype)}
    assert lw.getitem(tree, [2, 0])["x"].tolist() == [3, 1]
    assert lw.getitem(tree, slice(None, None, -1))["x"].tolist() == [3, 2, 1]
    assert lw.setitem(tree, [True, False, True], 4)["x"].tolist() == [4, 2, 4]


@pytest.mark.parametrize(
    "write",
    [
        lambda tree: lw.setitem(tree, [0], 5),
        lambda tree: tree.__iadd__(1),
        lambda tree: tree.__iadd__({"a": torch.ones(3, 3), "b": torch.ones(3, 3)}),
        lambda tree: lw.lerp_inplace(tree, tree * 2, 0.5),
    ],
)
def test_write_rejected_by_sparse_tensor_changes_nothing(write):
    tree = lw.Tree(a=torch.eye(3), b=torch.eye(3).to_sparse())
    with pytest.raises((lw.LeafError, RuntimeError)):
        write(tree)
    tree *= 2
    assert tree.a.tolist() == tree.b.to_dense().tolist() == (2 * torch.eye(3)).tolist()


@pytest.mark.parametrize("key", [[0, 2], np.eye(3, dtype=bool)])
@pytest.mark.needs(torch=">=2.13")
def test_float8_parameters_support_array_indices(key):
    weight = torch.nn.Parameter(torch.ones(3, 3).to(torch.float8_e4m3fn))
    is_selected = np.zeros((3, 3))
    is_selected[key] = 1
    lw.getitem([weight], key)[0].float().sum().backward()
    with torch.no_grad():
        lw.setitem([weight], key, 0)
    assert weight.grad.float().tolist() == is_selected.tolist()
    assert weight.float().tolist() == (1 - is_selected).tolist()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("inplace_operator", [operator.imul, operator.itruediv, operator.iadd])
def test_float32_factor_matches_torch_for_other_float_dtypes(dtype, inplace_operator):
    torch.manual_seed(0)
    grads = {"w": torch.randn(4, 3).to(dtype), "b": torch.randn(3).to(dtype)}
    factor = torch.tensor(0.3)
    expected = {key: inplace_operator(grad.clone(), factor) for key, grad in grads.items()}
    inplace_operator(lw.Tree(grads), factor)
    assert_same(grads, expected)


def test_map_inplace_updates_tied_leaves_once():
    weight = torch.ones(2)
    tree = {"a": weight, "b": weight.detach(), "c": torch.ones(2)}
    lw.map_inplace(lambda x: x.mul_(2), tree)
    assert_same(tree, dict.fromkeys("abc", torch.full((2,), 2.0)))
    lw.map_inplace(torch.neg, tree)
    assert tree["a"] is tree["b"] is not tree["c"]
