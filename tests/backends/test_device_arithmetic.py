"""Tests that tree arithmetic uses a fixed number of device operations and at most one sync."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import leafwise as lw
from devices import count_operations, forbid_synchronization
from leafwise.backends.torch.cuda import mark_storages_in_use
from libraries import Library, assert_same

pytestmark = pytest.mark.needs("torch")


def make_model(layer_count, device, seed=0):
    generator = torch.Generator().manual_seed(seed)
    specifications = [((3,), torch.bfloat16), ((80, 80), torch.float32), ((0,), torch.float32)]
    return lw.Tree(
        {
            f"layer{n}": [
                torch.randn(shape, generator=generator).to(device, dtype)
                for shape, dtype in specifications
            ]
            for n in range(layer_count)
        }
    )


# Each operation, with the maximum number of times that it may synchronize with the device.
OPERATIONS = {
    "norm": (lambda tree, other: lw.norm(tree), 0),
    "maximum norm": (lambda tree, other: lw.norm(tree, ord=math.inf), 0),
    "sum": (lambda tree, other: lw.sum(tree), 0),
    "vdot": (lw.vdot, 0),
    "add": (lambda tree, other: tree + other, 0),
    "add in place": (lambda tree, other: tree.__iadd__(other), 0),
    "scale by a number": (lambda tree, other: tree.__imul__(0.5), 0),
    "scale by a tensor": (lambda tree, other: tree.__imul__(other.layer0[1][0, 0]), 0),
    "lerp_inplace": (lambda tree, other: lw.lerp_inplace(tree, other, 0.25), 1),
    "assert_finite": (lambda tree, other: lw.assert_finite(tree), 1),
    "equal": (lw.equal, 1),
    "allclose": (lw.allclose, 1),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_operation_count_is_independent_of_leaf_count(device, name):
    (operation, max_waits), counts = OPERATIONS[name], []
    for layer_count in (3, 30):
        tree, other = make_model(layer_count, device), make_model(layer_count, device, seed=1)
        with count_operations(device) as counter:
            operation(tree, other)
        assert counter.wait_count <= max_waits
        assert counter.elements_read <= 4
        counts.append(counter.operations.total())
    assert counts[0] == counts[1]


@pytest.mark.parametrize("order", [1, 2, 3, math.inf])
def test_norm_equals_the_norm_of_the_concatenated_leaves(device, order):
    tree = make_model(4, device)
    tree.large = torch.full((4,), 6e4, dtype=torch.float16, device=device)
    vector = torch.cat([leaf.double().flatten() for leaf in lw.leaves(tree)])
    norm = lw.norm(tree, ord=order)
    assert (norm.dtype, norm.device.type) == (torch.float32, device)
    assert norm.item() == pytest.approx(vector.norm(order).item(), rel=1e-5)
    tree.layer2[1][3, 3] = math.nan
    assert lw.norm(tree, ord=order).isnan()


@pytest.mark.parametrize("order", [1, 2, 3, math.inf])
def test_norm_operation_count_includes_cat_only_for_unfused_orders(device, order):
    tree = make_model(4, device)
    tree.large = torch.full((4,), 6e4, dtype=torch.float16, device=device)
    with count_operations(device) as counter:
        lw.norm(tree, ord=order)
    assert (counter.operations["cat"] == 0) == (order != 3)


def test_operators_match_per_leaf_results(device):
    tree, factor = make_model(2, device), torch.tensor(0.5, device=device)
    for operand in (2, 0.25, factor):
        assert_same(tree * operand, lw.map(lambda leaf: leaf * operand, tree))  # noqa: B023
    tree.step = torch.tensor([3], device=device)
    assert_same(tree / 2, lw.map(lambda leaf: leaf / 2, tree))


def test_lerp_inplace_preserves_infinities_and_assert_finite_reports_them(device):
    tree, other = make_model(3, device), make_model(3, device, seed=1)
    tree.layer1[1][0, 0] = -math.inf
    expected = lw.map(lambda start, end: start.lerp(end, 0.25), tree, other)
    expected.layer1[1][0, 0] = -math.inf
    assert_same(lw.lerp_inplace(tree, other, 0.25), expected)
    with pytest.raises(AssertionError, match=r"layer1\[1\]: 0 NaN and 1 infinite"):
        lw.assert_finite(tree)


NUMBERS = st.sampled_from([0, 1, 1.001, 1.5, 2, 3, -2, 2**24, 3e38, -3e38, math.inf, math.nan])


@pytest.mark.parametrize("library", ["torch", "jax"])
@given(
    pairs=st.lists(st.tuples(NUMBERS, NUMBERS), min_size=2, max_size=2),
    dtypes=st.tuples(*[st.sampled_from(["float16", "float32", "float32", "int32"])] * 2),
    tolerances=st.sampled_from([(0, 0), (0.5, 0), (1e-3, 1e-40), (2, 1)]),
    equal_nan=st.booleans(),
)
def test_allclose_follows_numpy_in_float64(device, library, pairs, dtypes, tolerances, equal_nan):
    lib = Library(library, device)
    with np.errstate(all="ignore"):
        hosts = [
            np.array(side).astype(dtype)
            for side, dtype in zip(zip(*pairs, strict=True), dtypes, strict=True)
        ]
    for left, right in (hosts, (hosts[0], hosts[0]), (hosts[0][:1], hosts[1][:1])):
        expected = np.allclose(left.astype(float), right.astype(float), *tolerances, equal_nan)
        options = {"rtol": tolerances[0], "atol": tolerances[1], "equal_nan": equal_nan}
        assert lw.allclose([lib.array(left)], [lib.array(right)], **options) == expected


@pytest.mark.parametrize(("offset", "expected"), [(0, True), (1, False)])
def test_allclose_is_exact_at_the_tolerance(device, offset, expected):
    value = np.float32(1.5) + np.spacing(np.float32(1.5)) * offset
    left, right = torch.tensor([value], device=device), torch.ones(1, device=device)
    assert lw.allclose([left], [right], rtol=0.5, atol=0) == expected


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", [name for name, (_, max_waits) in OPERATIONS.items() if max_waits == 0]
)
def test_operations_do_not_synchronize(name):
    tree, other = make_model(3, "cuda"), make_model(3, "cuda", seed=1)
    with forbid_synchronization():
        result = OPERATIONS[name][0](tree, other)
    assert lw.device(result).type == "cuda"


@pytest.mark.gpu
def test_a_cuda_graph_replays_an_update():
    def update_tree(tree, other):
        tree += other
        lw.lerp_inplace(tree, other, 0.25)
        return lw.norm(lw.stack([tree, other]))

    tree, other, expected = (make_model(3, "cuda", seed) for seed in (0, 1, 0))
    expected_norm = [update_tree(expected, other) for _ in range(2)][-1]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        norm = update_tree(tree, other)
    graph.replay()
    graph.replay()
    lw.assert_close([tree, norm], [expected, expected_norm], rtol=1e-2, atol=1e-2)


def test_views_of_one_storage_are_not_independent():
    in_use, shared = set(), torch.zeros(4)
    tensors = [torch.zeros(2), torch.zeros(2)]
    assert mark_storages_in_use(in_use, [tensors[0], shared[:2]])
    assert mark_storages_in_use(in_use, [tensors[1]])
    assert not mark_storages_in_use(in_use, [shared[2:]])


@pytest.mark.gpu
def test_streams_serialize_writes_to_a_shared_argument():
    tree = lw.Tree({f"x{n}": torch.randn(2**16, 64, device="cuda") + n for n in range(8)})

    def get_running_mean():
        mean, variance = torch.zeros(64, device="cuda"), torch.ones(64, device="cuda")
        torch.nn.functional.batch_norm(tree, mean, variance, training=True)
        return mean

    expected = get_running_mean()
    with lw.streams(4):
        assert torch.equal(get_running_mean(), expected)


@pytest.mark.gpu
def test_streams_work_inside_vmap():
    x = torch.rand(3, 4, device="cuda")
    with lw.streams(2):
        result = torch.vmap(lambda row: (lw.Tree(a=row, b=row + 1) * 2).b)(x)
    assert torch.equal(result, (x + 1) * 2)
