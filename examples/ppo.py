"""PPO on CartPole: vectorized rollouts, missing keys, resets with `where`, and minibatches."""

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import leafwise as lw

ENV_COUNT, STEP_COUNT, UPDATE_COUNT, GAMMA, LAMBDA = 8, 128, 16, 0.99, 0.95


def create_mlp(output_size):
    return nn.Sequential(
        nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, output_size)
    )


def get_action_distribution(obs):
    return torch.distributions.Categorical(logits=actor(obs))


@torch.no_grad()
def collect_rollout(obs):
    steps = []
    for _ in range(STEP_COUNT):
        obs = torch.from_numpy(obs)
        distribution = get_action_distribution(obs)
        action = distribution.sample()
        step = lw.Tree(
            obs=obs, action=action, logp=distribution.log_prob(action), value=critic(obs)[:, 0]
        )
        obs, step.reward, terminated, truncated, info = envs.step(action.numpy())
        step.done = terminated | truncated
        step.info = info  # `info` is empty unless an episode ended.
        steps.append(step)
    rollout = lw.stack(steps, missing="fill").to("torch", torch.float32)
    return rollout, obs


@torch.no_grad()
def compute_advantages(rollout, last_obs):
    next_step = lw.Tree(
        value=critic(torch.from_numpy(last_obs))[:, 0], advantage=torch.zeros(ENV_COUNT)
    )
    advantages = []
    for step in reversed(rollout.unstack()):
        next_step = lw.where(step.done, 0, next_step)  # Do not bootstrap across episode ends.
        td_error = step.reward + GAMMA * next_step.value - step.value
        next_step = lw.Tree(
            value=step.value, advantage=td_error + GAMMA * LAMBDA * next_step.advantage
        )
        advantages.append(next_step.advantage)
    return lw.stack(reversed(advantages))


def train_step(batch):
    advantage = (batch.advantage - batch.advantage.mean()) / batch.advantage.std()
    ratio = (get_action_distribution(batch.obs).log_prob(batch.action) - batch.logp).exp()
    objective = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
    value_error = critic(batch.obs)[:, 0] - (batch.value + batch.advantage)
    optimizer.zero_grad()
    (value_error.square().mean() - objective.mean()).backward()
    optimizer.step()


torch.manual_seed(0)
torch.set_num_threads(1)
rng = np.random.default_rng(0)
actor, critic = create_mlp(2), create_mlp(1)
optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], 1e-3)
envs = gym.vector.SyncVectorEnv(
    [lambda: gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1"))] * ENV_COUNT,
    autoreset_mode=gym.vector.AutoresetMode.SAME_STEP,
)
obs, _ = envs.reset(seed=0)
returns = []
for update in range(UPDATE_COUNT):
    rollout, obs = collect_rollout(obs)
    info = rollout.pop("info")
    if "final_info" in info:
        returns.append(info.final_info.episode.r[rollout.done].mean().item())
        print(f"update {update:2}: mean return {returns[-1]:.0f}")
    rollout.advantage = compute_advantages(rollout, obs)
    batches = lw.minibatches(rollout.reshape(-1, batch_ndim=2), 128, shuffle=rng)
    for _ in range(6):
        for batch in batches:
            train_step(batch)

assert np.mean(returns[-3:]) > 3 * returns[0]
