"""Roll out gymnasium environments, then stack, chunk and unstack the steps."""

import itertools
import operator
import timeit

import gymnasium as gym
import numpy as np
import optree
from gymnasium.wrappers import TimeAwareObservation, TransformObservation

import leafwise as lw


def create_nested_cartpole():
    def nest_observation(state):
        return {"cart": {"x": state[0], "speed": state[1]}, "pole": state[2:]}

    scalar_space, pair_space = (gym.spaces.Box(-np.inf, np.inf, shape) for shape in ((), (2,)))
    space = gym.spaces.Dict(
        cart=gym.spaces.Dict(x=scalar_space, speed=scalar_space), pole=pair_space
    )
    env = TransformObservation(gym.make("CartPole-v1"), nest_observation, space)
    return TimeAwareObservation(env, flatten=False)


def collect_rollout(step_count, env_count):
    envs = gym.vector.SyncVectorEnv([create_nested_cartpole] * env_count)
    envs.action_space.seed(0)
    obs, _ = envs.reset(seed=0)
    for _ in range(step_count):
        action = envs.action_space.sample()
        next_obs, reward, terminated, truncated, _ = envs.step(action)
        yield {"obs": obs, "action": action, "reward": reward, "done": terminated | truncated}
        obs = next_obs


def map_leaves_in_python(function, *trees):
    if type(trees[0]) is dict:
        return {
            key: map_leaves_in_python(function, *[tree[key] for tree in trees]) for key in trees[0]
        }
    return function(*trees)


def unstack_with_optree(tree):
    leaves, structure = optree.tree_flatten(tree)
    return [structure.unflatten(row) for row in zip(*leaves, strict=True)]


def print_timings(operation, with_leafwise, without_leafwise):
    is_equal = lw.map(np.array_equal, with_leafwise(), without_leafwise())
    assert lw.all(is_equal)
    leafwise_seconds, baseline_seconds = (
        min(timeit.repeat(function, number=5, repeat=7)) / 5
        for function in (with_leafwise, without_leafwise)
    )
    print(
        f"  {operation:8} {leafwise_seconds * 1e3:8.3f} ms {baseline_seconds * 1e3:12.3f} ms"
        f" {baseline_seconds / leafwise_seconds:8.1f}x"
    )


def main():
    steps = list(collect_rollout(step_count=1000, env_count=8))
    print(f"Rolled out {len(steps)} steps of 8 CartPole environments.\n\nlw.stack(steps):")
    batch = lw.stack(steps)
    for path, leaf in lw.leaves_with_path(batch):
        print(f"  {lw.keystr(path):20} {leaf.dtype} {leaf.shape}")
    chunks = lw.chunk(batch, 7)
    print(f"\nlw.chunk(batch, 7): sizes {[lw.batch_size(chunk) for chunk in chunks]}")
    restored_steps = [step for chunk in chunks for step in lw.unstack(chunk)]
    assert lw.all(lw.map(np.array_equal, restored_steps, steps))
    print(f"lw.unstack of each chunk: {len(restored_steps)} steps, equal to the originals")

    def chunk_with_slices():
        stops = itertools.accumulate(
            len(steps) // 7 + (index < len(steps) % 7) for index in range(7)
        )
        slices = itertools.starmap(slice, itertools.pairwise([0, *stops]))
        return [map_leaves_in_python(operator.itemgetter(rows), batch) for rows in slices]

    print(f"\n{'':10} {'leafwise':>11} {'by hand':>15}   (compiled: {lw.COMPILED})")
    print_timings(
        "stack",
        lambda: lw.stack(steps),
        lambda: map_leaves_in_python(lambda *xs: np.array(xs), *steps),
    )
    print_timings("chunk", lambda: lw.chunk(batch, 7), chunk_with_slices)
    print_timings("unstack", lambda: lw.unstack(batch), lambda: unstack_with_optree(batch))
    print("\nThe hand-written loops do no validation. See docs/figures.md for end-to-end jobs.")


if __name__ == "__main__":
    main()
