"""Sending batches between processes: `lw.collate` in a worker, and `lw.sendable`."""

import copy
import dataclasses
import io
import pickle
import subprocess
import sys
from functools import partial
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import jax.numpy as jnp
import mlx.core as mx
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import leafwise as lw
from libraries import assert_same

pytestmark = [
    pytest.mark.needs("torch", "jax", "mlx"),
    pytest.mark.filterwarnings("ignore:os.fork:RuntimeWarning"),  # JAX is not used in the workers.
    pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning"),
]
SIZES = [3, 4095, 4096, 50_000]  # 4096 int64 elements are exactly MIN_SHARED_BYTES.


def send_and_receive(value):
    """Return `value` as another process would receive it, by unpickling it in this process."""
    return pickle.loads(ForkingPickler.dumps(value))


@dataclasses.dataclass
class Target:
    boxes: object
    name: str


def create_sample(index):
    return {
        "image": np.full((3, 64, 64), index, "u1"),
        "features": torch.full((100, 50), index, dtype=torch.bfloat16),
        "audio": torch.arange(3000.0 * (index % 5 + 1)),
        "ids": [index] * (index % 3 + 1),
        "label": index,
        "caption": f"sample {index}",
        "target": Target(torch.ones(index % 3 * 2000, 4), "car"),
    }


COLLATE = partial(lw.collate, pad=0, keep="target", return_mask=True)


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_persistent_workers_match_main_process(context):
    samples = [create_sample(index) for index in range(50)]
    options = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": context}
    loader = DataLoader(samples, 4, collate_fn=COLLATE, **options)
    next(iter(loader))  # Abandon the first epoch after one batch.
    for _ in range(2):
        for batch, expected in zip(loader, DataLoader(samples, 4, collate_fn=COLLATE), strict=True):
            assert lw.equal(batch, expected)
            assert lw.structure(batch) == lw.structure(expected)
            for leaf, expected_leaf in zip(lw.arrays(batch), lw.arrays(expected), strict=True):
                assert (type(leaf), leaf.dtype) == (torch.Tensor, expected_leaf.dtype)
                assert not leaf.is_shared()  # torch's shared memory was not used.
                leaf.zero_()


def collate_and_modify(samples):
    batch = lw.collate(samples)
    batch["x"] += 1
    batch["x"].t_()
    batch["head"], batch["new"] = batch["x"][:2], batch["x"] * 2
    batch["y"] = batch["y"].float().requires_grad_()
    return batch, [type(leaf) for leaf in batch.values()]


@pytest.mark.parametrize("size", SIZES)
def test_batch_can_be_modified_in_worker(size):
    samples = [{"x": torch.arange(size), "y": torch.arange(size)}]
    ((batch, types),) = DataLoader(samples, collate_fn=collate_and_modify, num_workers=1)
    assert types == [torch.Tensor] * 4
    assert lw.equal(batch, collate_and_modify(samples)[0])
    assert batch["y"].requires_grad
    batch["x"].zero_()
    assert not batch["head"].any()


@pytest.mark.parametrize("library", ["torch", "numpy"])
@pytest.mark.parametrize("create_container", [dict, lw.Tree, partial(lw.pack, batch_ndim=0)])
def test_worker_preserves_container_and_library(create_container, library):
    samples = [
        create_container(
            {"a": {"x": np.full(1500, index), "y": np.full(2, index)}, "b": np.ones(9000, "f4")}
        )
        for index in range(40)
    ]
    collate = partial(lw.collate, library=library)
    batches = list(DataLoader(samples, 4, collate_fn=collate, num_workers=1))
    assert type(batches[0]) is type(samples[0])
    assert_same(lw.leaves(lw.cat(batches)), lw.leaves(collate(samples)))


def test_retained_view_is_sent_without_its_base_storage():
    table = torch.arange(100_000).reshape(-1, 2)
    collate = partial(lw.collate, keep="row")
    (batch,) = DataLoader([{"row": table[5]}], collate_fn=collate, num_workers=1)
    assert batch["row"][0].tolist() == [10, 11]
    assert batch["row"][0].untyped_storage().nbytes() == 16


DTYPES = "bool uint8 int16 int64 float16 bfloat16 float32 complex64 float8_e4m3fn".split()
VIEWS = [
    lambda x: x,
    lambda x: x.mT,
    lambda x: x[1:, ::2],
    lambda x: x[:0],
    lambda x: x[0, 0],
    lambda x: x[:1].expand(3, -1),
]


@given(st.sampled_from(DTYPES), st.sampled_from(SIZES), *[st.sampled_from(VIEWS)] * 2)
def test_received_tensor_is_equal_copy(dtype, size, view_before, view_after):
    source = view_before((torch.arange(2 * size).reshape(2, -1) % 7).to(getattr(torch, dtype)))
    prepared = lw.sendable(source)
    if prepared.ndim == 2 and len(prepared) > 0:
        source, prepared = view_after(source), view_after(prepared)
    received = send_and_receive(prepared)
    assert (type(received), received.dtype) == (torch.Tensor, source.dtype)
    assert received.tolist() == source.tolist()
    assert received.numel() == 0 or received.data_ptr() != source.data_ptr()


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("dtype", ["i8", ">f8", "U2", "M8[s]", "i4,f4", object])
def test_received_numpy_array_is_equal(dtype, size):
    source = np.arange(size).astype(dtype)
    for view in (source, source[::-2]):
        for received in (
            send_and_receive(lw.sendable(view)),
            send_and_receive(lw.sendable(view)[::-1])[::-1],
        ):
            assert (type(received), received.flags.writeable) == (np.ndarray, True)
            assert received.dtype.newbyteorder("=") == view.dtype.newbyteorder("=")
            assert np.array_equal(received, view)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("create_array", [torch.arange, np.arange])
def test_sendable_copies_source_and_receivers_do_not_alias(create_array, size):
    source = create_array(size)
    prepared = lw.sendable({"a": source, "tied": source})
    source += 1
    first, second = send_and_receive(prepared), send_and_receive(prepared)
    assert first["a"] is first["tied"]
    first["a"] += 5
    assert second["a"].tolist() == list(range(size))


def test_message_excludes_bytes_of_large_array():
    for source in (torch.ones(100_000), np.ones(100_000)):
        prepared = lw.sendable(source)
        message = ForkingPickler.dumps(prepared)
        assert len(message) < 1000
        assert lw.equal(pickle.loads(message), source)
        with pytest.raises(ConnectionError, match="already received"):
            pickle.loads(message)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("create_array", [torch.arange, np.arange])
def test_receiver_cannot_modify_batch_cached_by_sender(create_array, size):
    cached = lw.sendable(create_array(size))
    for _ in range(2):
        received = send_and_receive(lw.sendable(cached))
        assert received.tolist() == list(range(size))
        received += 1


def test_channels_last_layout_is_preserved():
    images = torch.rand(8, 3, 32, 32).to(memory_format=torch.channels_last)
    assert send_and_receive(lw.sendable(images)).stride() == images.stride()


@pytest.mark.parametrize("size", SIZES)
def test_sendable_tensor_supports_save_pickle_and_deepcopy(size):
    source = torch.arange(size)
    for tensor in (lw.sendable(source), send_and_receive(lw.sendable(source))):
        file = io.BytesIO()
        torch.save(tensor, file)
        assert b"leafwise" not in file.getvalue() + pickle.dumps(tensor)
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        for duplicate in (loaded, copy.deepcopy(tensor), send_and_receive(tensor)):
            assert torch.equal(duplicate, source)


def test_explicitly_shared_tensor_stays_shared():
    for size in SIZES:
        prepared = lw.sendable(torch.zeros(size)).share_memory_()
        received = send_and_receive(prepared)
        prepared += 1
        assert received.all()


def test_unsupported_leaves_pass_through():
    others = [
        torch.nn.Parameter(torch.ones(2)),
        torch.ones(2, requires_grad=True),
        torch.eye(2).to_sparse(),
        torch.ones(2, device="meta"),
        np.ma.array([1, 2], mask=[0, 1]),
        np.float32(1),
        jnp.ones(2),
        mx.ones(2),
        Path("a"),
        object(),
    ]
    assert all(leaf is other for leaf, other in zip(lw.sendable(others), others, strict=True))


@pytest.mark.parametrize("size", SIZES)
def test_conjugate_view_keeps_values(size):
    source = torch.arange(size) * 1j
    for prepared in (lw.sendable(source.conj()), lw.sendable(source).conj()):
        assert torch.equal(send_and_receive(prepared), source.conj())


@pytest.mark.parametrize("library", ["torch", "numpy"])
def test_views_of_a_sent_buffer_are_sent_without_the_whole_buffer(library):
    batch = lw.to({"x": np.arange(64 * 4096).reshape(64, 4096)}, library)
    pieces = lw.split(lw.sendable(batch), 4)
    received = [send_and_receive(piece) for piece in pieces]
    assert_same(received, lw.split(batch, 4))
    for x in lw.leaves(received[1:]):
        assert (x.untyped_storage().nbytes() if library == "torch" else x.base.nbytes) == x.nbytes


def test_pin_memory_accepts_received_batch(monkeypatch):
    """Pinning requires a GPU, so the test replaces `Tensor.pin_memory` with a copy."""
    from torch.utils.data._utils.pin_memory import pin_memory

    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: tensor.clone())
    batch, _ = COLLATE([create_sample(index) for index in range(4)])
    assert lw.equal(pin_memory(send_and_receive(lw.sendable(batch))), batch)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_pinned_batches_are_intact_on_gpu():
    samples = [{"x": torch.full((10_000,), index), "y": index} for index in range(200)]
    loader = DataLoader(samples, 4, collate_fn=lw.collate, num_workers=2, pin_memory=True)
    moved = [lw.to(batch, "cuda", non_blocking=True) for batch in loader]
    assert lw.equal(lw.to(lw.cat(moved), "cpu"), lw.collate(samples))


@pytest.mark.parametrize(
    "case",
    [
        "check_segments_are_reused",
        "check_referenced_memory_is_not_overwritten",
        "check_retained_batches_use_no_descriptors",
        "check_small_leaf_retains_no_segment",
        "check_batch_stays_valid_in_forked_child",
        "check_forked_child_does_not_release_parent_batch",
        "check_batches_cached_in_worker_are_not_overwritten",
        "check_killed_worker_leaks_no_segments",
        "check_killed_parent_leaks_no_segments",
        "check_loading_with_low_descriptor_limit",
        "check_loading_without_shared_memory",
        "check_unsupported_system_uses_torch_sharing",
        "check_torch_sharing_works_without_private_api",
        "check_exiting_sender_waits_for_receiver",
        "check_killed_sender_raises_connection_error",
        "check_resource_usage_is_bounded",
    ],
)
def test_case_passes_in_subprocess(case):
    script = Path(__file__).with_name("process_cases.py")
    process = subprocess.run(
        [sys.executable, script, case], capture_output=True, text=True, timeout=120
    )
    assert process.returncode == 0, process.stdout + process.stderr


def test_segment_lifetime_cases_pass():
    script = Path(__file__).with_name("segment_lifetime_cases.py")
    process = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=240)
    assert process.returncode == 0, process.stdout + process.stderr


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("create_array", [torch.arange, np.arange])
def test_sender_and_receiver_never_alias(create_array, size):
    retained = lw.sendable(create_array(size))
    received = send_and_receive(retained)
    received += 1
    assert retained.tolist() == list(range(size))
    retained += 5
    assert received.tolist() == list(range(1, size + 1))


@pytest.mark.parametrize("library", ["torch", "numpy", "jax"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_in_worker_matches_main_process(monkeypatch, library, side):
    """A worker writes padded results of 32 kB or more directly into a segment."""
    lengths = {"under": [3, 0, 255] * 5, "over": [3, 0, 256, 9] * 4, "longest": [512, 1] * 8}
    samples = [
        {key: torch.arange(counts[index]) for key, counts in lengths.items() if index < len(counts)}
        | {"frames": np.full((index, 600), index, "f4"), "flags": torch.ones(index, 300, 8) > 0}
        for index in range(16)
    ]
    if library == "torch":
        for index, item in enumerate(samples):
            item["half"] = torch.ones(index, 100, dtype=torch.bfloat16)
            item["learned"] = torch.ones(index, 100, requires_grad=index == 5)
    options = {"pad": 1, "pad_side": side, "missing": "fill", "return_mask": True}
    expected = lw.collate(samples, library=library, **options)
    monkeypatch.setattr(torch.utils.data, "get_worker_info", object)
    actual = lw.collate(samples, library=library, **options)
    assert_same(actual, expected)
    assert library != "torch" or actual[0]["learned"].requires_grad
    with pytest.raises(lw.LeafError, match="does not fit"):
        lw.collate([item["over"] for item in samples], pad=0.5)
