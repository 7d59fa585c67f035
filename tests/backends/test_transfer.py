"""Tests of `lw.to` between the host and a device. The oracle is `Tensor.to` on each leaf."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import leafwise as lw
from devices import count_operations, occupy_stream
from leafwise.backends.registry import get_backend_by_name
from leafwise.backends.torch.staging import CHUNK_BYTES, MAX_CHUNKS_IN_FLIGHT, PACK_THRESHOLD_BYTES
from libraries import assert_same

pytestmark = pytest.mark.needs("torch", "jax")

DTYPES = "bool uint8 int16 int64 uint16 float8_e5m2 bfloat16 float32 float64 complex64".split()
SHAPES = [(), (0, 2), (1,), (3,), (2, 1, 5), (4, 6), (PACK_THRESHOLD_BYTES // 4 + 1,)]
LAYOUTS = {
    "contiguous": lambda tensor: tensor,
    "transposed": lambda tensor: tensor.transpose(0, -1),
    "strided": lambda tensor: tensor[::2] if tensor.ndim else tensor,
    "offset": lambda tensor: tensor[1:] if tensor.ndim else tensor,
    "expanded": lambda tensor: tensor.expand(2, *tensor.shape),
    "conjugate": lambda tensor: tensor.conj(),
    "negative": lambda tensor: tensor.conj().imag if tensor.is_complex() else tensor,
}
LEAF_SPECIFICATIONS = st.lists(
    st.tuples(*map(st.sampled_from, (DTYPES, SHAPES, list(LAYOUTS)))), max_size=8
)


def make_tensors(specifications, device="cpu"):
    rng, tensors = np.random.default_rng(0), []
    for dtype, shape, layout in specifications:
        values = rng.integers(0, 5, shape) * (1 + 1j if dtype == "complex64" else 1)
        tensor = torch.as_tensor(values).to(getattr(torch, dtype)).to(device)
        tensors.append(LAYOUTS[layout](tensor))
    return tensors


def download_tensors(tensors, dtype=None):
    """Copy `tensors` to the host with the code for device-to-host transfers.

    If `forces_device_routes` is set, `to(device="cpu")` runs the host-to-device code. This function
    therefore calls `to_host` for CPU tensors.
    """
    if all(tensor.is_cuda for tensor in tensors):
        return lw.to(tensors, device="cpu", dtype=dtype)
    return get_backend_by_name("torch").transfer.to_host(lw.to(tensors, dtype=dtype))


def assert_same_tensors(actual, sources, device, dtype=None):
    for result, source in zip(actual, sources, strict=True):
        is_cast = dtype is not None and source.is_floating_point()
        expected = source.to(device, dtype if is_cast else None, copy=True)
        assert (result.device, result.dtype) == (expected.device, expected.dtype)
        assert result.shape == expected.shape
        assert result.tolist() == expected.tolist()
        if not (source.is_conj() or source.is_neg()):
            assert result.is_contiguous() == expected.is_contiguous()


@given(
    specifications=LEAF_SPECIFICATIONS,
    dtype=st.sampled_from([None, torch.float16]),
    blocking=st.booleans(),
)
def test_upload_equals_a_copy_of_each_leaf(device, specifications, dtype, blocking):
    tensors = make_tensors(specifications)
    moved = lw.to(tensors, device=device, dtype=dtype, non_blocking=not blocking)
    assert_same_tensors(moved, tensors, device, dtype)


@given(specifications=LEAF_SPECIFICATIONS, dtype=st.sampled_from([None, torch.float16]))
def test_download_equals_a_copy_of_each_leaf(device, specifications, dtype):
    tensors = make_tensors(specifications, device)
    assert_same_tensors(download_tensors(tensors, dtype), tensors, "cpu", dtype)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float64])
def test_round_trip_preserves_values_with_many_chunks_and_staging_buffers(device, dtype):
    torch.manual_seed(0)
    large = torch.rand(CHUNK_BYTES // 4 * (MAX_CHUNKS_IN_FLIGHT + 2) + 7)
    images = torch.rand(9, 3, 256, 256).contiguous(memory_format=torch.channels_last)
    tensors = [large, images, *torch.rand(70, PACK_THRESHOLD_BYTES // 4)]
    moved = lw.to(tensors, device=device, dtype=dtype)
    assert moved[1].stride() == images.stride()
    for result, source in zip(download_tensors(moved), tensors, strict=True):
        assert torch.equal(result, source.to(dtype))


@pytest.mark.parametrize("nbytes", [PACK_THRESHOLD_BYTES, PACK_THRESHOLD_BYTES + 4])
def test_round_trip_preserves_values_around_the_pack_threshold(device, nbytes):
    tensors = [torch.arange(nbytes // 4, dtype=torch.int32) + offset for offset in range(3)]
    assert_same(download_tensors(lw.to(tensors, device=device)), tensors)


def make_batch(leaf_count):
    dtypes = (torch.float32, torch.int64, torch.bool)
    return [torch.full((4, 1 + n), n).to(dtypes[n % 3]) for n in range(leaf_count)]


@pytest.mark.parametrize("non_blocking", [False, True])
def test_upload_operation_count_is_independent_of_leaf_count(device, non_blocking):
    counts = []
    for batch in (make_batch(12), make_batch(96)):
        with count_operations(device) as counter:
            lw.to(batch, device=device, non_blocking=non_blocking)
        assert counter.wait_count == (0 if non_blocking else 1)
        counts.append(counter.operations.total())
    assert counts[0] == counts[1] <= 4


def test_download_synchronizes_once(device):
    batch = lw.to(make_batch(96), device=device)
    with count_operations(device) as counter:
        host = lw.to(batch, library="numpy")
    assert counter.wait_count == 1
    assert counter.operations["cat"] == 3
    assert_same(host, [tensor.numpy() for tensor in make_batch(96)])


def test_integer_narrowing_synchronizes_once_and_reports_the_path(device):
    tree = {f"ids{n}": torch.arange(1000, device=device) + n for n in range(20)}
    with count_operations(device) as counter:
        narrowed = lw.to(tree, dtype="int16")
    assert (counter.wait_count, counter.elements_read) == (1, 40)
    assert_same(narrowed, {key: ids.short() for key, ids in tree.items()})
    tree["ids7"][500] = -(2**15) - 1
    with pytest.raises(
        lw.LeafError, match="at ids7: some int64 values cannot be converted to int16"
    ):
        lw.to(tree, dtype="int16")


def test_results_are_independent_of_each_other(device):
    first, second = lw.to([torch.ones(3), torch.ones(20_000)], device=device)
    weight = torch.ones(3, device=device, requires_grad=True)
    loss = (weight * first).sum()
    second += 1
    loss.backward()
    assert first.untyped_storage().nbytes() == first.nbytes
    torch.save(first, file := io.BytesIO())
    assert file.tell() < second.nbytes // 10
    assert first.resize_(5).shape == (5,)


def test_source_may_be_modified_after_a_non_blocking_call(device):
    tensors = [torch.ones(3), torch.ones(4), torch.ones(CHUNK_BYTES)]
    if device == "cuda":
        occupy_stream()
    moved = lw.to(tensors, device=device, non_blocking=True)
    for tensor in tensors:
        tensor.zero_()
    assert all(tensor.min() == 1 for tensor in moved)


@pytest.mark.gpu
def test_pinned_source_may_be_modified_after_a_blocking_call():
    source = torch.ones(CHUNK_BYTES).pin_memory()
    occupy_stream()
    moved = lw.to([source], device="cuda")
    source.zero_()
    assert moved[0].min() == 1


def test_tied_leaves_stay_tied_on_each_device(device):
    weight = torch.arange(4.0)
    tree = {"a": weight, "b": weight.view(4), "c": weight}
    moved = lw.to(tree, device={"a": device, "b": device, "c": None}, dtype="float16")
    assert moved["a"] is moved["b"]
    assert moved["c"].is_cpu
    assert_same(moved, dict.fromkeys(tree, weight.half()))


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
def test_device_transfer_propagates_gradients_and_tangents(device):
    source = torch.ones(2, requires_grad=True)
    lw.sum(lw.to([source, torch.ones(2), torch.ones(1)], device=device)).backward()
    assert source.grad.tolist() == [1, 1]
    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(torch.ones(2), torch.full((2,), 3.0)) for _ in range(2)]
        assert forward_ad.unpack_dual(lw.to(duals, device=device)[1]).tangent.tolist() == [3, 3]


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.functionalize, make_fx])
def test_to_works_inside_transforms(device, transform):
    constant = torch.ones(2)

    def move_and_add(x):
        return sum(lw.to([x, x + 1, constant], device=device))

    function = transform(move_and_add)
    function = function(torch.zeros(2, 2)) if transform is make_fx else function
    assert function(torch.ones(2, 2)).tolist() == [[4, 4], [4, 4]]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_to_cuda_raises_the_error_of_torch_if_cuda_is_unavailable():
    with pytest.raises((AssertionError, RuntimeError)) as expected:
        torch.ones(1).to("cuda")
    with pytest.raises((AssertionError, lw.LeafError)) as actual:
        lw.to({"x": torch.ones(1)}, device="cuda")
    error = actual.value.__cause__ or actual.value
    assert (type(error), str(error)) == (expected.type, str(expected.value))


def test_failed_transfer_reports_the_path(device):
    with pytest.raises(lw.LeafError, match="at b"):
        lw.to({"a": torch.ones(1), "b": torch.ones(1, device="meta")}, device=device)


def test_torch_and_jax_exchange_arrays_on_the_device(device):
    tensors = {
        "x": torch.arange(600.0, device=device).view(20, 30).T.requires_grad_(),
        "half": torch.ones(2, dtype=torch.bfloat16, device=device),
        "ids": torch.arange(500, device=device),
    }
    expected = lw.to(lw.copy(tensors), dtype="int32")
    with count_operations(device) as counter:
        arrays = lw.to(tensors, library="jax")
        returned = lw.to(arrays, library="torch")
    assert counter.elements_read == 2  # The minimum and the maximum of the int64 leaf.
    assert lw.device(arrays).platform == {"cuda": "gpu"}.get(device, device)
    assert lw.device(returned).type == device
    assert_same(returned, expected)
    with torch.no_grad():
        for tensor in lw.leaves([tensors, returned]):
            tensor.fill_(9)
    assert lw.equal(arrays, expected)
    with pytest.raises(
        lw.LeafError, match="at ids: some int64 values cannot be converted to int32"
    ):
        lw.to({"ids": torch.tensor([2**40], device=device)}, library="jax")


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize("is_sharded", [False, True])
def test_transfer_to_a_jax_device_bypasses_the_default_device(library, is_sharded):
    devices = jax.devices("cpu")[2:]
    sharding = NamedSharding(Mesh(devices, "data"), PartitionSpec("data"))
    host = {"x": np.arange(2**17, dtype="float32"), "ids": np.arange(4), "name": np.array(["a"])}
    source = lw.to(lw.copy(host), library)
    with jax.transfer_guard_device_to_device("disallow_explicit"):
        moved = lw.to(source, "jax", sharding if is_sharded else devices[0])
    source["x"][:] = -1
    assert moved["x"].devices() == set(devices if is_sharded else devices[:1])
    assert_same(moved, host | {"x": jnp.asarray(host["x"]), "ids": jnp.arange(4)})
    with pytest.raises(
        lw.LeafError, match="at ids: some int64 values cannot be converted to int32"
    ):
        lw.to(lw.to({"ids": np.array([2**40, 0])}, library), "jax", devices[0])


@pytest.mark.gpu
def test_operations_support_cupy_leaves():
    cupy = pytest.importorskip("cupy")

    tree = {"x": cupy.arange(6.0).reshape(3, 2), "y": cupy.arange(3.0)}
    assert lw.equal(lw.cat(lw.chunk(lw.to(tree, device=lw.device(tree)), 2)), tree)
    assert float(lw.sum(tree)) == 18
    assert lw.to(tree, "numpy")["y"].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("source_dtype", "options", "expected_dtype"),
    [
        ("float32", {"device": "cpu"}, torch.float32),
        ("int32", {"dtype": "uint64"}, torch.uint64),
        ("int4", {"dtype": "int8"}, torch.int8),
    ],
)
def test_jax_device_array_converts_to_torch(device, source_dtype, options, expected_dtype):
    (tensor,) = lw.to([jnp.array([1, 2], source_dtype)], "torch", **options)
    assert (tensor.tolist(), tensor.dtype) == ([1, 2], expected_dtype)


@pytest.mark.parametrize("axes", [("data",), (None, "data"), ("data", None, None)])
@pytest.mark.parametrize("batch_ndim", [0, 1])
def test_sharding_applies_to_the_leaves_of_a_packed_tree(axes, batch_ndim):
    sharding = NamedSharding(Mesh(jax.devices("cpu")[:2], "data"), PartitionSpec(*axes))
    tree = {"a": np.ones((2, 2, 2), "float32"), "b": np.zeros((2, 4, 1), "float32")}
    for leaf in lw.leaves(lw.to(lw.pack(tree, batch_ndim), "jax", sharding)):
        assert leaf.sharding.is_equivalent_to(sharding, 3)


@pytest.mark.gpu
def test_upload_is_ordered_after_a_non_blocking_download():
    tensors = [torch.full((3,), 7.0, device="cuda"), torch.full((5,), 7.0, device="cuda")]
    occupy_stream()
    assert_same(lw.to(lw.to(tensors, "cpu", non_blocking=True), "cuda"), tensors)
