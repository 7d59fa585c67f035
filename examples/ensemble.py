"""Train an ensemble of equinox models.

The models and optimizer states are stacked, trained under `vmap`, and then unstacked.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import leafwise as lw

optimizer = optax.adam(1e-2)
xs = jnp.linspace(-3, 3, 64)[:, None]


def compute_loss(model):
    return jnp.mean((jax.vmap(model)(xs) - jnp.sin(xs)) ** 2)


def create_member(key):
    model = eqx.nn.MLP(1, 1, width_size=16, depth=2, activation=jnp.tanh, key=key)
    return model, optimizer.init(eqx.filter(model, eqx.is_array))


def train_step(member):
    model, state = member
    updates, state = optimizer.update(eqx.filter_grad(compute_loss)(model), state)
    return eqx.apply_updates(model, updates), state


def train_member(step_function, member):
    for _ in range(100):
        member = step_function(member)
    return member


members = [create_member(key) for key in jax.random.split(jax.random.key(0), 4)]
trained = lw.unstack(train_member(eqx.filter_jit(eqx.filter_vmap(train_step)), lw.stack(members)))

for before, after in zip(members, trained, strict=True):
    lw.assert_close(after, train_member(eqx.filter_jit(train_step), before), atol=1e-4)
    initial_loss, final_loss = compute_loss(before[0]), compute_loss(after[0])
    print(f"loss {initial_loss:.3f} -> {final_loss:.3f}, the same as when trained alone")
