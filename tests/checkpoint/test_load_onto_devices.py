"""`load(device=)` moves JAX arrays directly to their devices, bypassing the default device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import leafwise as lw
from strategies import raises_at

pytestmark = pytest.mark.needs("jax")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "tree.safetensors"


@pytest.fixture
def sharding():
    return NamedSharding(Mesh(jax.devices()[-2:], "rows"), PartitionSpec("rows"))


def load_without_default_device(file, **options):
    with jax.transfer_guard_device_to_device("disallow_explicit"):
        return lw.load(file, **options)


@pytest.mark.parametrize("like_kind", [None, "saved", "abstract"])
@pytest.mark.parametrize("device_kind", ["device", "sharding", "prefix tree"])
def test_arrays_bypass_the_default_device(lib, file, sharding, device_kind, like_kind):
    tree = {"a": lib.array([1.5, 2.5], "float32"), "b": [lib.array([3, 4], "int32")], "step": 7}
    lw.save(tree, file)
    last_device = jax.devices()[-1]
    prefix = {"a": sharding, "b": last_device, "step": None}
    device = {"device": last_device, "sharding": sharding, "prefix tree": prefix}[device_kind]
    abstract = {"a": jax.ShapeDtypeStruct((2,), "bfloat16"), "b": [jnp.zeros(2, "int8")], "step": 0}
    like = {None: None, "saved": tree, "abstract": abstract}[like_kind]
    loaded = load_without_default_device(file, like=like, library="jax", device=device)
    expected = lw.to(lw.load(file, like=like, library="jax"), device=device)
    assert loaded["step"] == 7
    for array, reference in ((loaded["a"], expected["a"]), (loaded["b"][0], expected["b"][0])):
        assert (array.dtype, array.sharding) == (reference.dtype, reference.sharding)
        assert array.tolist() == reference.tolist()


@pytest.mark.parametrize("has_like", [False, True])
def test_prng_keys_and_extension_dtypes_bypass_the_default_device(file, sharding, has_like):
    tree = {"keys": jax.random.split(jax.random.key(0)), "w": jnp.ones(2, "bfloat16")}
    tree["int4"] = jnp.ones(2, "int4")
    lw.save(tree, file)
    loaded = load_without_default_device(file, like=tree if has_like else None, device=sharding)
    for name, array in loaded.items():
        assert (array.dtype, array.sharding.device_set) == (tree[name].dtype, sharding.device_set)
    assert (
        jax.random.key_data(loaded["keys"]).tolist() == jax.random.key_data(tree["keys"]).tolist()
    )


def test_select_predicate_receives_jax_arrays(file):
    lw.save({"w": jnp.ones(2), "host": np.ones(2)}, file)
    last_device = jax.devices()[-1]
    for load, device in ((load_without_default_device, last_device), (lw.load, {"w": last_device})):
        loaded = load(file, select=lambda leaf: isinstance(leaf, jax.Array), device=device)
        assert {name: array.device for name, array in loaded.items()} == {"w": last_device}


def test_device_option_does_not_change_dtype_conversion(file, sharding):
    last_device = jax.devices()[-1]
    lw.save({"ids": np.arange(3), "names": np.array(["a"]), "scalar": np.float32(2)}, file)
    loaded = load_without_default_device(file, library="jax", device=last_device)
    assert (loaded["ids"].dtype, type(loaded["names"])) == ("int32", np.ndarray)
    assert loaded["scalar"].device == last_device
    with raises_at(lw.LeafError, ("ids",)):  # Three rows cannot be sharded over two devices.
        lw.load(file, library="jax", device=sharding)
    lw.save({"ids": np.array([2**40])}, file)
    with raises_at(lw.LeafError, ("ids",), "int32"):
        lw.load(file, library="jax", device=last_device)
