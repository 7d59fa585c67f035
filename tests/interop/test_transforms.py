"""Gradients, and transforms such as `jit` and `vmap`, on JAX, torch and MLX."""

import io
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import mlx.core as mx
import numpy as np
import optree
import pytest
import torch
from torch.utils.data import default_collate

import leafwise as lw
from leafwise import Tree
from libraries import Library, assert_same
from strategies import raises_at

pytestmark = pytest.mark.needs("torch", "jax", "mlx", "optree")

MASKS = {"a": np.array([True, False]), "b": np.array([[True, True], [False, True]])}
DIFFERENTIABLE = {
    "sum": lw.sum,
    "mean": lw.mean,
    "std": lw.std,
    "min": lw.min,
    "max": lw.max,
    "norm": lw.norm,
    "vdot": lambda t: lw.vdot(t, t * 2),
    "along": lambda t: lw.sum(lw.std(t, 0)),
    "shape": lambda t: lw.norm(lw.squeeze(lw.unsqueeze(lw.reshape(lw.copy(t), -1), 0))),
    "index": lambda t: lw.norm(
        [t[::-1][0], t[[1, 1]], t[[True, False]], lw.index_select(t, -1, [-1])]
    ),
    "where": lambda t: lw.norm(lw.where(np.array([True, False]), t, 1)),
    "setitem": lambda t: lw.norm(lw.setitem(t * 1, 0, t[1] * 3)),
    "points": lambda t: lw.norm([t[[1, 0], None], lw.getitem(t.b, ([0, 1], [-1]))]),
    "masks": lambda t: lw.norm(t[MASKS]),
    "fill masks": lambda t: lw.norm(lw.setitem(t * 1, MASKS, t.a[1] * 3)),
    "write masks": lambda t: lw.norm(lw.setitem(t * 1, MASKS, t[::-1][MASKS] * 3)),
    "operators": lambda t: ((2 - t) ** 2 / (t + 1) * t).sum(),
    "pad": lambda t: lw.norm(lw.stack([t, t[:1] * 2], pad=1)),
}
VALUES = [np.array([1.0, 2.5]), np.array([[0.5, 4.0], [3.0, 1.5]])]


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients_match_finite_differences(autodiff, name):
    def compute_loss(a, b):
        return DIFFERENTIABLE[name](Tree(a=a, b=b))

    for argument_index, grad in enumerate(autodiff.grad(compute_loss, *VALUES)):
        for index in np.ndindex(grad.shape):
            perturbed = [value.copy() for value in VALUES]
            perturbed[argument_index][index] += 1e-6
            assert grad[index] == pytest.approx(
                (compute_loss(*perturbed) - compute_loss(*VALUES)) / 1e-6, 1e-3, 1e-4
            )


@pytest.mark.parametrize("name", DIFFERENTIABLE)
@pytest.mark.parametrize(
    ("library", "transform"),
    [
        ("jax", jax.jit),
        ("jax", jax.vmap),
        ("torch", torch.vmap),
        ("mlx", mx.compile),
        ("mlx", mx.vmap),
    ],
)
def test_operations_work_inside_transforms(library, transform, name):
    lib, is_vmap = Library(library), transform in (jax.vmap, torch.vmap, mx.vmap)
    a, b = (lib.array([value] if is_vmap else value) for value in VALUES)
    result = transform(lambda tree: DIFFERENTIABLE[name](Tree(tree)))(Tree(a=a, b=b))
    assert result.item() == pytest.approx(
        DIFFERENTIABLE[name](Tree(a=VALUES[0], b=VALUES[1])), 1e-5
    )


@pytest.mark.parametrize(
    ("library", "transform"), [("jax", jax.vmap), ("torch", torch.vmap), ("mlx", mx.vmap)]
)
def test_index_select_accepts_traced_indices(library, transform):
    lib = Library(library)
    tree = {"x": lib.arange(3, 2)}
    selected = transform(lambda rows: lw.index_select(tree, -1, rows)["x"])(lib.array([[1], [0]]))
    assert_same(selected, lib.array([[[1], [3], [5]], [[0], [2], [4]]]))


def test_setitem_accepts_traced_jax_index():
    write = jax.jit(lambda tree, row: lw.setitem(tree, row, {"x": 7}))
    assert write(Tree(x=jnp.zeros(2)), 1).x.tolist() == [0, 7]


def test_tree_supports_torch_autograd():
    tree = Tree(a=torch.tensor([1.0, 2.0]), b={"c": torch.tensor(3.0)})
    tree.requires_grad_()
    (tree**2).sum().backward()
    assert_same(tree.grad, tree.detach() * 2)
    with raises_at(lw.LeafError, ("a",), "no_grad"):
        tree += 1
    with torch.no_grad():
        tree -= 0.5 * tree.grad
    assert not tree.any()
    tree.grad.zero_()
    tree.norm().backward()
    assert not tree.grad.any()


def test_tied_weights_in_state_dict_are_updated_once():
    model = torch.nn.Sequential(
        torch.nn.Linear(2, 2, bias=False), torch.nn.Linear(2, 2, bias=False)
    )
    model[1].weight = model[0].weight
    torch.nn.init.zeros_(model[0].weight)
    tree = Tree(model.state_dict())
    tree += 1
    tree.add_(1)
    lw.lerp_inplace(model.state_dict(), lw.full_like(model.state_dict(), 4), 0.5)
    lw.lerp_inplace(list(model.parameters()), [torch.ones(2, 2)], 0.5)
    assert model[0].weight.tolist() == [[2, 2]] * 2


def test_unwritable_tensor_raises_before_any_write():
    with torch.inference_mode():
        inference_tensor = torch.zeros(2)
    row = (torch.zeros(2, 2, requires_grad=True) * 1).unbind()[0]
    for unwritable in (torch.zeros(1).expand(2), inference_tensor, row):
        tree = Tree(a=torch.zeros(2), b=unwritable)
        with raises_at(lw.LeafError, ("b",)):
            tree += 1
        assert not tree.a.any()


def test_torch_functions_accept_tree():
    tree = Tree(x=torch.arange(4.0), name="n")
    assert_same(torch.sin(tree), Tree(x=tree.x.sin(), name="n"))
    assert torch.stack([tree, tree], dim=0).x.shape == (2, 4)
    assert torch.cat([tree, tree]).x.shape == (8,)
    assert [len(piece.x) for piece in torch.split(tree, 3) + torch.chunk(tree, 3)] == [3, 1, 2, 2]
    assert (torch.sum(tree), torch.std(tree)) == (6, tree.x.std())
    assert_same(torch.nn.functional.softmax(tree, dim=0).x, tree.x.softmax(0))
    assert_same(tree.half(), tree.to(torch.float16))
    assert lw.lift(torch.randn)({"a": (3, 4)})["a"].shape == (3, 4)


def test_tree_works_with_default_collate_torch_save_and_optree():
    tree = Tree(a={"x": torch.ones(2)})
    assert_same(default_collate([tree, tree]), Tree(a={"x": torch.ones(2, 2)}))
    file = io.BytesIO()
    torch.save(tree, file)
    assert_same(
        torch.load(io.BytesIO(file.getvalue()), weights_only=True), Tree(a={"x": torch.ones(2)})
    )
    assert_same(optree.tree_map(torch.neg, tree, namespace="leafwise"), -tree)


def test_pickled_row_excludes_rest_of_storage():
    rows = torch.zeros(10_000, 8)
    data = pickle.dumps(Tree(a={"x": rows}, tied=rows)[5])
    loaded = pickle.loads(data)
    assert len(data) < 2000
    assert loaded.a.x.data_ptr() == loaded.tied.data_ptr()


def test_conversion_does_not_truncate_integers():
    with raises_at(lw.LeafError, ("n",), "cannot be converted to int32"):
        lw.to({"n": np.array([2**40 + 1])}, library="jax")
    with raises_at(lw.LeafError, ("x",), "jax_enable_x64"):
        lw.to({"x": jnp.ones(1)}, dtype="float64")
    assert lw.to(np.array([2**40 + 1]), library="mlx").item() == 2**40 + 1
    assert lw.to(np.ones(1), library="jax").dtype == "float32"


TRANSFORM_SCRIPT = """
class Box:
    def __init__(self, x):
        self.x = x

lw.register(Box, lambda box: ([box.x], None), lambda _, children: Box(*children))
{late_imports}
jnp = jax.numpy
for make in (Box, lambda x: lw.Tree(x=x)):
    tree = make(jnp.arange(3.0))
    double = lambda t: make(t.x * 2)
    for result in (
        jax.jit(double)(tree),
        jax.vmap(double)(tree),
        jax.grad(lambda t: (t.x**2).sum())(tree),
        jax.lax.scan(lambda carry, t: (carry, double(t)), 0, tree)[1],
        torch.vmap(double)(make(torch.arange(3.0))),
    ):
        assert type(result) is type(tree) and result.x.tolist() == [0, 2, 4]
"""


@pytest.mark.parametrize("import_frameworks_first", [True, False])
def test_registration_works_in_either_import_order(import_frameworks_first):
    imports = "import jax, torch"
    script = TRANSFORM_SCRIPT.format(late_imports=imports)
    code = f"{imports * import_frameworks_first}\nimport leafwise as lw\n{script}"
    subprocess.run([sys.executable, "-W", "error", "-c", code], check=True)


def test_mlx_grad_accepts_tree():
    grads = mx.grad(lambda tree: lw.sum(Tree(tree) ** 2))(Tree(a={"x": mx.array([3.0])}))
    assert_same(grads, {"a": {"x": mx.array([6.0])}})


def test_forwarded_in_place_methods_validate_and_update_leaves():
    tree = Tree(a=torch.ones(2), b=torch.ones(2), n=torch.ones(2, dtype=torch.int64))
    with raises_at(lw.LeafError, ("n",)):
        tree.mul_(0.5)
    del tree.n
    tree.add_(tree.a, alpha=2)
    assert (tree == 3).all()
    with pytest.raises(AttributeError, match="add an entry"):
        tree.grad = None
    assert (tree.a[0] - Tree(n=1)).n == 2
    assert "float32[2]" in repr(Tree(sparse=tree.a.to_sparse()))


def test_operators_keep_autograd_graphs_of_leaves_separate():
    tree = Tree(
        a=torch.ones((), requires_grad=True), b=torch.ones((), requires_grad=True), c=torch.ones(())
    )
    squares = tree * tree
    squares.a.backward()
    squares.b.backward()
    assert (tree.a.grad, tree.b.grad, squares.c.requires_grad) == (2, 2, False)


@pytest.mark.parametrize("fill", [0, 1, 0.5])
@pytest.mark.needs(mlx=">=0.32")
def test_full_like_works_under_shapeless_mlx_compile(fill):
    filled = mx.compile(lambda tree: lw.full_like(tree, fill), shapeless=True)
    assert [filled([mx.ones(n)])[0].tolist() for n in (2, 3)] == [[fill] * 2, [fill] * 3]


def test_torch_index_may_change_before_backward_pass():
    x, index = torch.ones(2, requires_grad=True), torch.tensor([0])
    total = Tree(x=x)[index].sum()
    index += 1
    total.backward()
    assert x.grad.tolist() == [1, 0]


@pytest.mark.parametrize("order", [0.5, 2, 3])
@pytest.mark.parametrize("values", [[0.0, 0.0], [0.0, 2.0]])
def test_norm_gradient_at_zero_matches_torch(order, values):
    x = torch.tensor(values, requires_grad=True)
    expected = torch.autograd.grad(torch.linalg.vector_norm(x, order), x)
    for dim in (None, 0):
        torch.testing.assert_close(torch.autograd.grad(lw.norm(x, ord=order, dim=dim), x), expected)


def test_gradients_propagate_through_large_masks(autodiff):
    mask = np.random.default_rng(0).random((40, 30)) < 0.5

    def compute_loss(x, value):
        tree = lw.setitem([x * 1], mask, [value])
        return tree[0].sum() + 2 * lw.getitem([x], mask)[0].sum()

    x_gradient, value_gradient = autodiff.grad(compute_loss, np.ones((40, 30, 2)), np.ones(2))
    np.testing.assert_array_equal(x_gradient, np.broadcast_to(1 + mask[..., None], (40, 30, 2)))
    np.testing.assert_array_equal(value_gradient, [mask.sum()] * 2)
