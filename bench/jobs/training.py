"""Jobs that time the tree operations of a training step, without the model's computation."""

from functools import partial

import numpy as np
import tensordict
import torch
import transformers

import leafwise as lw
from jobs import LEAFWISE, Job, repeat_call

RNG = np.random.default_rng(0)


def map_handwritten(function, *trees):
    """Apply `function` to the leaves of nested dicts, without any validation."""
    if type(trees[0]) is dict:
        return {key: map_handwritten(function, *[tree[key] for tree in trees]) for key in trees[0]}
    return function(*trees)


def create_random_floats(*shape):
    return RNG.random(shape, np.float32)


def prepare_ppo(step_count=128, env_count=16, batch_size=64, epoch_count=4, width=32):
    """Return the implementations of the PPO job.

    Each stacks a rollout of NumPy steps, flattens it, converts it to torch and draws minibatches.
    """
    steps = [
        {
            "obs": {
                "pos": create_random_floats(env_count, 3),
                "vel": create_random_floats(env_count, 3),
                "lidar": create_random_floats(env_count, width),
            },
            "action": create_random_floats(env_count, 4),
            "log_prob": create_random_floats(env_count),
            "value": create_random_floats(env_count),
            "reward": create_random_floats(env_count),
            "done": create_random_floats(env_count) > 0.9,
        }
        for _ in range(step_count)
    ]
    baseline_data = [tensordict.TensorDict(step, [env_count]) for step in steps]

    def create_permutations():
        rng = np.random.default_rng(0)
        return [
            torch.from_numpy(rng.permutation(step_count * env_count)) for _ in range(epoch_count)
        ]

    def run_leafwise():
        rows, rng = lw.reshape(lw.stack(steps), -1, batch_ndim=2), np.random.default_rng(0)
        rows = lw.to(rows, "torch")
        return [
            batch
            for _ in range(epoch_count)
            for batch in lw.minibatches(rows, batch_size, shuffle=rng)
        ]

    def concatenate_steps():
        return map_handwritten(lambda *xs: torch.from_numpy(np.concatenate(xs)), *steps)

    def run_index_select():
        rows = concatenate_steps()
        return [
            map_handwritten(lambda x, index=index: x.index_select(0, index), rows)
            for order in create_permutations()
            for index in order.split(batch_size)
        ]

    def run_tensordict():
        rows = torch.stack(baseline_data).reshape(-1)
        return [batch for order in create_permutations() for batch in rows[order].split(batch_size)]

    implementations = {
        LEAFWISE: run_leafwise,
        "by hand": run_index_select,
        "tensordict": run_tensordict,
    }
    return {
        name: partial(repeat_call, implementation, 10)
        for name, implementation in implementations.items()
    }


def prepare_post_training(prompt_count=64, length=128, repeat_count=4, rank_count=8):
    """Return the implementations of the post-training job.

    Each repeats the prompts, shuffles the rows, splits them into `rank_count` chunks, and
    concatenates the chunks.
    """
    ids = torch.from_numpy(RNG.integers(0, 50_000, (prompt_count, length)))
    tensors = {"input_ids": ids, "attention_mask": ids > 0, "rewards": torch.rand(prompt_count)}
    objects = {
        "uid": [f"prompt {row}" for row in range(prompt_count)],
        "source": ["math"] * prompt_count,
        "extra": [{"answer": str(row), "level": row % 5} for row in range(prompt_count)],
    }
    batch = tensors | {key: lw.Rows(items) for key, items in objects.items()}
    columns = {key: np.array(items, object) for key, items in objects.items()}
    stacks = {key: tensordict.NonTensorStack(*items) for key, items in objects.items()}
    baseline_data = tensordict.TensorDict(tensors | stacks, [prompt_count])
    order = RNG.permutation(prompt_count * repeat_count)
    index = torch.from_numpy(order)

    def run_leafwise():
        return lw.cat(lw.chunk(lw.getitem(lw.repeat(batch, repeat_count), order), rank_count))

    def run_object_arrays():
        result = {}
        for key, x in tensors.items():
            result[key] = torch.cat(
                x.repeat_interleave(repeat_count, 0).index_select(0, index).chunk(rank_count)
            )
        for key, x in columns.items():
            result[key] = np.concatenate(
                np.array_split(x.repeat(repeat_count).take(order), rank_count)
            )
        return result

    def run_tensordict():
        joined = torch.cat(
            baseline_data.repeat_interleave(repeat_count, 0)[index].chunk(rank_count)
        )
        return {key: joined[key] for key in batch}

    implementations = {
        LEAFWISE: run_leafwise,
        "by hand": run_object_arrays,
        "tensordict": run_tensordict,
    }
    return {
        name: partial(repeat_call, implementation, 10)
        for name, implementation in implementations.items()
    }


def create_gpt2_weights(**config):
    torch.manual_seed(0)
    return dict(transformers.GPT2Model(transformers.GPT2Config(**config)).state_dict())


def prepare_norm_and_average(**config):
    """Return the implementations of the job that computes a norm and a moving average.

    Each computes the gradient norm of a GPT-2 model, and updates the average of its weights.
    """
    weights = create_gpt2_weights(**config)
    grads = {name: torch.randn_like(weight) for name, weight in weights.items()}
    leafwise_average, baseline_average = lw.zeros_like(weights), lw.zeros_like(weights)

    def run_leafwise():
        return lw.norm(grads), lw.lerp_inplace(leafwise_average, weights, 0.01)["ln_f.weight"]

    def run_torch_foreach():
        norm = torch.nn.utils.get_total_norm(list(grads.values()), foreach=True)
        torch._foreach_lerp_(list(baseline_average.values()), list(weights.values()), 0.01)
        return norm, baseline_average["ln_f.weight"]

    implementations = {LEAFWISE: run_leafwise, "_foreach by hand": run_torch_foreach}
    return {
        name: partial(repeat_call, implementation, 3)
        for name, implementation in implementations.items()
    }


def assert_norms_close(actual, expected):
    """Assert that the norms `actual` and `expected` are equal within rtol=1e-2.

    The tolerance is large because torch's float32 sum of squares is inexact for embedding matrices.
    """
    torch.testing.assert_close(actual[0], expected[0], rtol=1e-2, atol=0)
    torch.testing.assert_close(actual[1], expected[1])


def create_jobs():
    yield Job("PPO: a rollout into shuffled epochs", "rollout", prepare_ppo)
    yield Job("Post-training: repeat, shuffle, chunk, cat", "batch", prepare_post_training)
    distilgpt2 = partial(prepare_norm_and_average, n_layer=6)
    yield Job("Gradient norm and moving average", "step", distilgpt2, assert_norms_close)


def create_job_variants():
    yield Job(
        "PPO: 2,048 steps of one environment", "rollout", partial(prepare_ppo, 2048, 1, 64, 10)
    )
    yield Job("PPO: 4,096 environments", "rollout", partial(prepare_ppo, 24, 4096, 24576, 5))
    yield Job("PPO: wide observations", "rollout", partial(prepare_ppo, 128, 8, 256, 4, 8192))
    yield Job("Post-training: 8 prompts", "batch", partial(prepare_post_training, 8, 32, 2, 2))
    yield Job(
        "Post-training: 1,024 long prompts", "batch", partial(prepare_post_training, 1024, 1024)
    )
    small_model = partial(
        prepare_norm_and_average,
        n_layer=12,
        n_embd=48,
        vocab_size=1000,
        bos_token_id=0,
        eos_token_id=0,
    )
    yield Job("Norm and average: a small model", "step", small_model, assert_norms_close)
