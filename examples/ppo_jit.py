"""Run all of PPO in one `jax.jit`, including environment steps, resets and optimizer epochs."""

import jax
import jax.numpy as jnp
import optax

import leafwise as lw

ENV_COUNT, STEP_COUNT, UPDATE_COUNT, EPOCH_COUNT, BATCH_SIZE, GAMMA, LAMBDA = (
    32,
    32,
    30,
    4,
    256,
    0.95,
    0.9,
)
MOVES = jnp.array([[1.0, 0], [-1, 0], [0, 1], [0, -1]]) / 4
optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adam(5e-3))


def reset_envs(key):
    """Return the initial state of `ENV_COUNT` environments.

    In each environment, the agent moves a point, and has 16 steps to reach a goal position.
    """
    template = lw.Tree(pos=jnp.zeros((ENV_COUNT, 2)), goal=jnp.zeros((ENV_COUNT, 2)))
    return lw.Tree(obs=template.random_like(key, "uniform") * 2 - 1, age=jnp.zeros(ENV_COUNT, int))


def step_envs(env, action, key):
    obs = lw.Tree(pos=env.obs.pos + MOVES[action], goal=env.obs.goal)
    arrived = lw.norm(obs.pos - obs.goal, batch_ndim=1) < 0.3
    done = arrived | (env.age == 15)
    return lw.where(done, reset_envs(key), lw.Tree(obs=obs, age=env.age + 1)), arrived * 1.0, done


def run_network(params, obs):
    hidden = jnp.tanh(obs.pos @ params.pos + obs.goal @ params.goal + params.bias)
    return jax.nn.log_softmax(hidden @ params.policy), hidden @ params.value


def collect_rollout(params, env, key):
    def take_action(env, key):
        action_key, reset_key = jax.random.split(key)
        logps, value = run_network(params, env.obs)
        action = jax.random.categorical(action_key, logps)
        next_env, reward, done = step_envs(env, action, reset_key)
        return next_env, lw.Tree(
            obs=env.obs, action=action, logps=logps, value=value, reward=reward, done=done
        )

    def compute_advantage(next_step, row):
        next_step = lw.where(row.done, 0, next_step)  # Do not bootstrap across episode ends.
        advantage = (
            row.reward + GAMMA * (next_step.value + LAMBDA * next_step.advantage) - row.value
        )
        return lw.Tree(value=row.value, advantage=advantage), advantage

    env, rollout = jax.lax.scan(take_action, env, jax.random.split(key, STEP_COUNT))
    last = lw.Tree(value=run_network(params, env.obs)[1], advantage=jnp.zeros(ENV_COUNT))
    _, rollout.advantage = jax.lax.scan(compute_advantage, last, rollout, reverse=True)
    return env, rollout


def compute_loss(params, batch):
    logps, value = run_network(params, batch.obs)
    ratio = jnp.exp(lw.take_along(logps - batch.logps, batch.action[:, None], 1)[:, 0])
    advantage = (batch.advantage - batch.advantage.mean()) / batch.advantage.std()
    objective = jnp.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage)
    return ((value - batch.value - batch.advantage) ** 2).mean() - objective.mean()


def train_step(state, batch):
    params, optimizer_state = state
    updates, optimizer_state = optimizer.update(
        jax.grad(compute_loss)(params, batch), optimizer_state
    )
    return (params + updates, optimizer_state), None


def run_update(carry, key):
    state, env = carry
    rollout_key, shuffle_key = jax.random.split(key)
    env, rollout = collect_rollout(state[0], env, rollout_key)
    epoch = lw.minibatches(rollout.reshape(-1, batch_ndim=2), BATCH_SIZE, shuffle=shuffle_key)
    state, _ = jax.lax.scan(
        train_step, state, lw.stack(batch for _ in range(EPOCH_COUNT) for batch in epoch)
    )
    return (state, env), rollout.reward.sum() / rollout.done.sum()


@jax.jit
def train_policy(key):
    params_key, env_key, key = jax.random.split(key, 3)
    shapes = lw.Tree(pos=(2, 32), goal=(2, 32), bias=(32,), policy=(32, 4), value=(32,))
    params = lw.random_like(lw.lift(jnp.zeros)(shapes), params_key) * 0.2
    start = (params, optimizer.init(params)), reset_envs(env_key)
    ((params, _), _), success_rates = jax.lax.scan(
        run_update, start, jax.random.split(key, UPDATE_COUNT)
    )
    return params, success_rates


params, success_rates = train_policy(jax.random.key(0))
lw.assert_finite(params)
print(
    f"success rate: {success_rates[0]:.0%} in the first update, {success_rates[-1]:.0%} in the last"
)
assert success_rates[0] < 0.6 < 0.95 < success_rates[-1]
