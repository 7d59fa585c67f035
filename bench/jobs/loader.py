"""Jobs that run a `DataLoader` epoch with two persistent workers, and read every tensor.

The samples are in memory, so the measured time is that of collation and inter-process transfer.
"""

from functools import partial

import numpy as np
import tensordict
import tokenizers
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, default_collate

import leafwise as lw
from jobs import LEAFWISE, Job
from jobs.training import map_handwritten

RNG = np.random.default_rng(0)
NUMPY_BASELINE = "NumPy by hand"
PAD_VALUES = {"input_ids": 0, "attention_mask": 0, "labels": -100}


def create_random_floats(*shape):
    return torch.from_numpy(RNG.random(shape, np.float32))


def create_random_pixels(*shape):
    return torch.from_numpy(RNG.integers(0, 256, shape, np.uint8))


def read_tensors(value):
    """Read the memory of every tensor in `value`, as a training step would."""
    if isinstance(value, torch.Tensor):
        if value.numel() > 0:
            value.numpy().max()
    elif not isinstance(value, str):
        for item in value if isinstance(value, (list, tuple)) else value.values():
            read_tensors(item)


def convert_leaves(convert, tree):
    if type(tree) is dict:
        return {key: convert_leaves(convert, value) for key, value in tree.items()}
    return [convert_leaves(convert, item) for item in tree] if type(tree) is list else convert(tree)


def wrap_collate_for_numpy(collate):
    """Wrap `collate` so that it returns NumPy arrays.

    A `DataLoader` worker sends NumPy arrays through a pipe instead of shared memory.
    """
    return lambda samples: convert_leaves(torch.Tensor.numpy, collate(samples))


def stack_as_numpy(*leaves):
    return np.array(leaves) if type(leaves[0]) is np.ndarray else torch.stack(leaves).numpy()


def create_epoch_runners(create_sample, batch_size, batch_count, collates):
    """Return a dict from each implementation's name to a function that runs an epoch.

    Each value of `collates` is a collate function, or a pair of a collate function and a function
    that converts each sample beforehand. The conversion is not timed.
    """
    samples = [create_sample() for _ in range(4 * batch_size)]
    order = RNG.integers(0, len(samples), batch_size * batch_count).tolist()

    def create_implementation(name, collate, convert_sample=lambda sample: sample):
        dataset = [convert_sample(sample) for sample in samples]
        # Request fork explicitly, because importing torchrl makes spawn the default.
        worker_options = {
            "num_workers": 2,
            "persistent_workers": True,
            "multiprocessing_context": "fork",
        }
        loader = DataLoader(
            dataset, batch_size, sampler=order, collate_fn=collate, **worker_options
        )
        to_tensors = partial(convert_leaves, torch.from_numpy)

        def run_epoch():
            for batch in map(to_tensors, loader) if name == NUMPY_BASELINE else loader:
                read_tensors(batch)
                yield batch

        return run_epoch

    return {
        name: create_implementation(
            name, *(functions if isinstance(functions, tuple) else [functions])
        )
        for name, functions in collates.items()
    }


def stack_and_consolidate(samples):
    """Stack `samples` into one storage, so that the worker sends one shared-memory segment."""
    return torch.stack(samples).consolidate()


def prepare_stack(create_sample, batch_size, batch_count):
    collates = {
        LEAFWISE: lw.collate,
        "default_collate": default_collate,
        "tensordict": (stack_and_consolidate, tensordict.TensorDict),
        NUMPY_BASELINE: lambda samples: map_handwritten(stack_as_numpy, *samples),
    }
    return create_epoch_runners(create_sample, batch_size, batch_count, collates)


def create_joint_sensor_sample(groups=4):
    return {
        f"arm{group}": {f"joint{joint}": create_random_floats(3 + 4 * joint) for joint in range(5)}
        for group in range(groups)
    }


def create_camera_sample():
    return {
        "image": create_random_pixels(3, 128, 128),
        "state": {
            "position": create_random_floats(7),
            "velocity": create_random_floats(7),
            "gripper": create_random_floats(2),
        },
        "action": create_random_floats(7),
        "reward": create_random_floats(),
    }


def create_image_sample(side_length=224):
    return {
        "image": create_random_floats(3, side_length, side_length),
        "label": torch.tensor(RNG.integers(1000)),
    }


def create_text_sample(max_length=512):
    ids = torch.from_numpy(RNG.integers(1, 50_000, RNG.integers(max_length // 16, max_length)))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids.clone()}


def collate_with_pad_sequence(samples):
    return {
        key: pad_sequence([torch.as_tensor(sample[key]) for sample in samples], True, value)
        for key, value in PAD_VALUES.items()
    }


def convert_sample_to_lists(sample):
    return {key: ids.tolist() for key, ids in sample.items()}


def prepare_padding(create_sample, batch_size, batch_count):
    backend_tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[PAD]": 0}, "[PAD]"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend_tokenizer, pad_token="[PAD]"
    )
    collates = {
        LEAFWISE: partial(lw.collate, pad=PAD_VALUES),
        "pad_sequence by hand": collate_with_pad_sequence,
        NUMPY_BASELINE: wrap_collate_for_numpy(collate_with_pad_sequence),
        "transformers": (
            transformers.DataCollatorForSeq2Seq(tokenizer),
            lambda sample: {key: np.asarray(ids).tolist() for key, ids in sample.items()},
        ),
    }
    return create_epoch_runners(create_sample, batch_size, batch_count, collates)


def create_detection_sample():
    count = RNG.integers(1, 20)
    labels = torch.from_numpy(RNG.integers(0, 80, count))
    target = {
        "boxes": create_random_floats(count, 4),
        "labels": labels,
        "area": create_random_floats(count),
    }
    return {"image": create_random_pixels(3, 256, 256), "target": target}


def collate_detections_handwritten(samples, stack=default_collate):
    images = stack([sample["image"] for sample in samples])
    return {"image": images, "target": [sample["target"] for sample in samples]}


def prepare_detection(batch_size, batch_count):
    collates = {
        LEAFWISE: partial(lw.collate, keep="target"),
        "by hand": collate_detections_handwritten,
        NUMPY_BASELINE: wrap_collate_for_numpy(
            partial(collate_detections_handwritten, stack=torch.stack)
        ),
    }
    return create_epoch_runners(create_detection_sample, batch_size, batch_count, collates)


def create_jobs():
    for name, prepare in (
        ("20 small leaves", partial(prepare_stack, create_joint_sensor_sample, 32, 100)),
        ("padded text", partial(prepare_padding, create_text_sample, 32, 200)),
        ("a camera and its state", partial(prepare_stack, create_camera_sample, 32, 100)),
        ("detection", partial(prepare_detection, 16, 40)),
        ("large images", partial(prepare_stack, create_image_sample, 32, 40)),
    ):
        yield Job(f"DataLoader: {name}", "batch", prepare)


def create_job_variants():
    def wrap_as_numpy(create_sample):
        return lambda: lw.to(create_sample(), "numpy")

    for name, prepare in (
        (
            "2 small leaves",
            partial(
                prepare_stack,
                lambda: {"x": create_random_floats(8), "y": create_random_floats()},
                64,
                200,
            ),
        ),
        (
            "200 small leaves",
            partial(prepare_stack, partial(create_joint_sensor_sample, 40), 8, 16),
        ),
        ("20 small leaves, by 512", partial(prepare_stack, create_joint_sensor_sample, 512, 40)),
        (
            "20 small NumPy leaves",
            partial(prepare_stack, wrap_as_numpy(create_joint_sensor_sample), 32, 60),
        ),
        (
            "text in lists",
            partial(
                prepare_padding, lambda: convert_sample_to_lists(create_text_sample()), 32, 100
            ),
        ),
        (
            "text in NumPy arrays",
            partial(prepare_padding, wrap_as_numpy(create_text_sample), 32, 100),
        ),
        (
            "text of 8,192 tokens",
            partial(prepare_padding, partial(create_text_sample, 8192), 16, 100),
        ),
        ("short text", partial(prepare_padding, partial(create_text_sample, 64), 8, 200)),
        ("NumPy images", partial(prepare_stack, wrap_as_numpy(create_image_sample), 32, 30)),
        ("100 MB of images", partial(prepare_stack, partial(create_image_sample, 512), 32, 10)),
    ):
        yield Job(f"DataLoader: {name}", "batch", prepare)
