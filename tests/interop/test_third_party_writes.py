"""Writes to other libraries' containers, and the use of a `Packed` in other libraries."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tensordict
import torch
import torch.distributed as dist
from tensordict import TensorDict, tensorclass

# torch 2.5 exports `fully_shard` only from this private module.
from torch.distributed._composable.fsdp import fully_shard
from torch.distributed.device_mesh import init_device_mesh

import leafwise as lw
from leafwise import Packed, Tree
from libraries import assert_same
from process_groups import close_process_group
from strategies import raises_at

pytestmark = pytest.mark.needs("torch", "jax", "tensordict", "equinox", "optax")

WRITES = [
    lambda tree: lw.setitem(tree, slice(None), 1),
    lambda tree: lw.lerp_inplace(tree, tree.apply(lambda x: x + 2), 0.5),
    lambda tree: Tree(inner=tree).__iadd__(1),
]


@tensorclass
class Batch:
    x: torch.Tensor
    name: str


@pytest.mark.parametrize("write", WRITES)
def test_write_updates_tensorclass(write):
    batch = Batch(torch.zeros(2), "run", batch_size=[2])
    write(batch)
    assert batch.x.tolist() == [1, 1]


@pytest.mark.parametrize("write", WRITES)
def test_write_rejects_lazy_stack(write):
    lazy = tensordict.lazy_stack([TensorDict(x=torch.zeros(())) for _ in range(2)])
    with pytest.raises(lw.StructureError, match="x: the container returns only a copy"):
        write(lazy)
    assert lw.at(lazy)[0].set(1)["x"].tolist() == [1, 0]


def make_non_tensor_rows(values):
    return torch.stack(
        [
            TensorDict(x=torch.tensor(index)).set_non_tensor("s", value)
            for index, value in enumerate(values)
        ]
    )


def test_tensordict_strings_can_only_be_updated_out_of_place():
    rows = make_non_tensor_rows(["a", "b"])
    with raises_at(lw.StructureError, ("s",), "lw.at"):
        lw.setitem(rows, 0, lw.getitem(rows, 1))
    assert rows["x"].tolist() == [0, 1]
    assert lw.at(rows)[[0]].set(lw.getitem(rows, [1]))["s"] == ["b", "b"]


def test_special_tensordict_entries_are_indexed_or_rejected():
    rows = make_non_tensor_rows([{"a": 0}, {"a": 1}, {"a": 2}])
    assert lw.getitem(rows, [2, 0])["s"] == rows[[2, 0]]["s"] == [{"a": 2}, {"a": 0}]
    unbatched = TensorDict(
        u=tensordict.UnbatchedTensor(torch.ones(2)), x=torch.ones(2), batch_size=[2]
    )
    uneven = tensordict.lazy_stack([TensorDict(a=1, b=2), TensorDict(a=1)])
    for unsupported, message in ((unbatched, "UnbatchedTensor"), (uneven, "only some rows")):
        with raises_at(lw.StructureError, ("td",), message):
            lw.chunk({"td": unsupported}, 2)


def test_write_rejects_class_that_flattens_to_copies():
    class Box:
        def __init__(self, items):
            self.items = items

    lw.register(Box, lambda box: ([dict(box.items)], None), lambda _, children: Box(*children))
    box = Box({"w": jnp.zeros(1)})
    with raises_at(lw.StructureError, (0, "w"), "only a copy"):
        lw.setitem(box, 0, 1)


def test_equinox_model_requires_out_of_place_functions():
    model, other = (eqx.nn.MLP(2, 1, 3, 1, key=key) for key in jax.random.split(jax.random.key(0)))
    with raises_at(lw.StructureError, ("layers", 0, "weight"), "lw.lerp"):
        lw.lerp_inplace(model, other, 1.0)
    with raises_at(lw.StructureError, (0,), "iterator.*lw.at"):
        lw.setitem(iter([jnp.zeros(1)]), 0, 1)
    assert eqx.tree_equal(lw.lerp(model, other, 1.0), other)
    state = {"model": model}
    lw.lerp_inplace(state, {"model": other}, 1.0)
    assert eqx.tree_equal(state["model"], other)


def test_at_and_lerp_work_under_jit_and_vmap():
    def update_row(tree, row, weight):
        return lw.lerp(tree, lw.at(lw.at(tree)[row].set(4))[row].add(4), weight)

    assert jax.jit(update_row)((jnp.zeros(2),), 1, 0.25)[0].tolist() == [0, 2]
    weights = torch.tensor([0.25, 0.5])
    assert torch.vmap(lambda w: update_row((torch.zeros(2) + 0 * w,), 1, w)[0])(
        weights
    ).tolist() == [
        [0, 2],
        [0, 4],
    ]


def test_gradients_flow_through_at_and_lerp(autodiff):
    def compute_loss(x, y):
        return lw.sum(lw.lerp([x], lw.at([x])[[0, 0]].add(y), 0.5))

    assert [grad.tolist() for grad in autodiff.grad(compute_loss, [1, 1], [1, 1])] == [
        [1, 1],
        [0.5, 0.5],
    ]


def test_failed_lerp_with_float8_leaf_changes_nothing():
    tree = {"a": torch.zeros(1), "z": torch.zeros(1).to(torch.float8_e4m3fn)}
    with pytest.raises((lw.LeafError, NotImplementedError)):
        lw.lerp_inplace(tree, lw.ones_like(tree), 0.5)
    assert tree["a"] == 0


@pytest.mark.parametrize("make_container", [Tree, lw.pack])
def test_inplace_method_returns_its_tree_and_updates_numbers(make_container):
    tree = make_container({"x": -torch.ones(2), "rate": -0.5})
    assert tree.abs_() is tree
    assert (tree.x.tolist(), tree.rate) == ([1, 1], 0.5)


def test_inplace_operator_keeps_gradient_correct():
    x = torch.full((2,), 3.0, requires_grad=True)
    tree = Tree(y=x * 1)
    tree **= 2
    tree.sum().backward()
    assert x.grad.tolist() == [6, 6]


def test_cast_keeps_tied_state_dict_entries():
    weight = torch.zeros(2)
    cast = lw.to({"a": weight.detach(), "b": weight.detach(), "c": weight[:1]}, dtype="float16")
    assert cast["a"] is cast["b"] is not cast["c"]


def test_packed_state_dict_is_a_copy():
    model = torch.nn.Linear(100, 100)
    before = lw.copy(model.state_dict())
    average = lw.pack(model.state_dict(), 0)
    lw.lerp_inplace(average, lw.zeros_like(before), 0.5)
    assert lw.equal(model.state_dict(), before)
    assert lw.equal(average, Tree(before) / 2)


def test_assigning_an_entry_does_not_break_backward():
    packed, weight = (
        lw.pack({"obs": torch.ones(2), "adv": torch.zeros(2)}),
        torch.ones(2, requires_grad=True),
    )
    loss = (packed["obs"] * weight).sum()
    packed["adv"] = packed["adv"] + 1
    loss.backward()
    assert weight.grad.tolist() == [1, 1]


def test_leaf_becomes_unpacked_after_requires_grad_or_reshape():
    packed = lw.pack({name: torch.ones(2) for name in "abc"})
    packed.a.requires_grad_()
    packed.c.unsqueeze_(1)
    doubled = packed * 2
    doubled.sum().backward()
    assert (packed.a.grad.tolist(), doubled.b.requires_grad, doubled.c.shape) == (
        [2, 2],
        False,
        (2, 1),
    )


def make_parameters():
    rng = np.random.default_rng(0)
    return {
        "dense": {"w": jnp.asarray(rng.random((3, 2))), "b": jnp.ones(2)},
        "scale": jnp.full(4, 9.0, "f4"),
    }


def test_jax_flattens_packed_tree_to_its_leaves():
    packed = lw.pack(make_parameters(), 0)
    scaled = jax.tree.map(lambda x: x / x.sum(), packed)
    assert type(scaled) is Packed
    lw.assert_close(scaled, jax.tree.map(lambda x: x / x.sum(), make_parameters()))
    assert jax.tree.structure(scaled) == jax.tree.structure(packed)
    assert jax.tree.leaves_with_path(packed) == jax.tree.leaves_with_path(Tree(packed.items()))
    assert len(packed.buffers) == 1


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.lamb(0.1),
        optax.adafactor(0.1),
        optax.adamw(0.1, weight_decay=0.5, mask=lambda p: jax.tree.map(lambda x: x.ndim > 1, p)),
    ],
)
def test_optax_result_matches_unpacked_tree(optimizer):
    def train_parameters(params):
        def apply_gradients(carry, _):
            params, state = carry
            grads = jax.grad(lambda p: lw.sum(lw.map(jnp.sin, p)))(params)
            updates, state = optimizer.update(grads, state, params)
            return (optax.apply_updates(params, updates), state), None

        return jax.lax.scan(apply_gradients, (params, optimizer.init(params)), length=3)[0][0]

    lw.assert_close(
        train_parameters(lw.pack(make_parameters(), 0)), train_parameters(make_parameters()), 1e-6
    )


def test_buffers_pass_through_jit():
    packed = lw.pack(
        {"a": jnp.ones((2, 2)), "b": jnp.ones(2, "f4"), "large": jnp.ones((2, 5000)), "s": "run"}
    )

    @jax.jit
    def update_buffers(buffers):
        inner = packed.with_buffers(buffers)
        total = jax.lax.scan(lambda total, _: (total + inner.b.sum(), None), 0.0, length=2)[0]
        inner *= {"a": total, "b": inner.b, "large": 2, "s": 1}
        return inner.buffers

    result = packed.with_buffers(update_buffers(update_buffers(packed.buffers)))
    assert len(packed.buffers) == 2
    assert [float(result[key].max()) for key in ("a", "b", "large")] == [16, 1, 4]


class TwoHeads(torch.nn.Module):
    def __init__(self, make_container):
        super().__init__()
        torch.manual_seed(0)
        self.make_container, self.linear = make_container, torch.nn.Linear(2, 2)

    def forward(self, batch):
        y = self.linear(batch["x"])
        return self.make_container({"heads": {"a": y * 2, "b": y * y}, "ids": torch.arange(3)})


@pytest.mark.parametrize(
    "wrap",
    [
        pytest.param(
            lambda model: fully_shard(model, mesh=init_device_mesh("cpu", (1,))),
            marks=pytest.mark.needs(torch=">=2.13"),  # In torch 2.5, FSDP2 requires CUDA.
        ),
        lambda model: torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True),
    ],
    ids=["FSDP2", "DDP"],
)
@pytest.mark.filterwarnings("ignore:.*find_unused_parameters")
def test_distributed_module_accepts_and_returns_packed_tree(wrap):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        grads = []
        for make_container in (Tree, lw.pack):
            model = wrap(TwoHeads(make_container))
            for _ in range(2):
                model(
                    make_container({"x": torch.ones(3, 2, requires_grad=True)})
                ).heads.sum().backward()
            grads.append(
                [getattr(p.grad, "full_tensor", p.grad.clone)() for p in model.parameters()]
            )
        assert_same(*grads)
    finally:
        close_process_group()
