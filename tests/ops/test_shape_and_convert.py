"""Tests for the shape operations, `copy`, `full_like` and `to`."""

import numpy as np
import pytest
from hypothesis import given

import leafwise as lw
from libraries import assert_same, get_dtype_name, reference_map, to_numpy
from strategies import raises_at, specs

OPERATIONS = {
    "flatten": (lambda t: lw.reshape(t, -1), lambda x: x.reshape(x.size)),
    "merge": (lambda t: lw.reshape(t, [-1], batch_ndim=2), lambda x: x.reshape(2, *x.shape[2:])),
    "squeeze": (lw.squeeze, np.squeeze),
    "squeeze 1": (lambda t: lw.squeeze(t, axis=(0, 1)), lambda x: x.squeeze(1)),
    "unsqueeze": (lambda t: lw.unsqueeze(t, -1), lambda x: x[..., None]),
    "unsqueeze 1": (lambda t: lw.unsqueeze(t, 1), lambda x: x[:, None]),
    "copy": (lw.copy, np.copy),
    "zeros": (lw.zeros_like, np.zeros_like),
    "ones": (lambda t: lw.ones_like(t, batch=(4, 1)), lambda x: np.ones((4, 1, *x.shape), x.dtype)),
}


@pytest.mark.parametrize("name", OPERATIONS)
@given(spec=specs())
def test_operation_matches_numpy_on_each_leaf(lib, name, spec):
    operation, oracle = OPERATIONS[name]
    rng = np.random.default_rng(0)
    host = reference_map(lambda leaf: leaf.sample(rng, 2, 1), spec)
    assert_same(
        operation(reference_map(lib.make_strided, host)),
        reference_map(lambda x: lib.array(oracle(x)), host),
    )


def test_0d_leaves_of_several_libraries_round_trip(lib, other_lib):
    tree = {"a": lib.array(1.5), "b": other_lib.array(2), "s": "text"}
    assert_same(lw.squeeze(lw.unsqueeze(tree, 0)), tree)
    assert_same(lw.reshape(lw.reshape(tree, (1, 1)), ()), tree)
    assert_same(lw.squeeze(lw.copy(tree), -1), tree)


def test_argument_may_be_a_prefix_tree(lib):
    tree = {"a": lib.arange(2, 2), "b": {"x": lib.arange(6)}}
    expected = {"a": lib.arange(4), "b": {"x": lib.arange(3, 2)}}
    assert_same(lw.reshape(tree, {"a": (4,), "b": {"x": (3, 2)}}), expected)
    assert lw.unsqueeze(tree, {"a": 1, "b": 0})["b"]["x"].shape == (1, 6)
    assert_same(lw.full_like(tree, {"a": 1, "b": 2})["b"]["x"], lib.array([2] * 6))
    with raises_at(lw.LeafError, ("b", "x"), r"cannot reshape \(6,\) to \(4,\)"):
        lw.reshape(tree, 4)
    with raises_at(lw.LeafError, ("b", "x"), "fewer axes than batch_ndim=2"):
        lw.reshape(tree, -1, batch_ndim=2)
    with raises_at(IndexError, ("b", "x")):
        lw.unsqueeze(tree, 2)
    with raises_at(lw.LeafError, ("a",), "does not fit"):
        lw.full_like(tree, 0.5)
    with raises_at(lw.StructureError, (), "missing key 'b'"):
        lw.reshape(tree, {"a": 4})


def test_columns_are_reshaped_with_the_arrays():
    tree = lw.reshape({"x": np.zeros((4, 3)), "c": list("abcd")}, (2, 2), batch_ndim=1)
    assert tree["c"] == [["a", "b"], ["c", "d"]]


def test_writing_to_a_copy_does_not_modify_the_source(lib):
    tree = {"x": lib.arange(2)}
    lw.setitem(lw.copy(tree), 0, 9)
    assert_same(tree, {"x": lib.arange(2)})


@given(spec=specs())
def test_to_converts_between_all_libraries(lib, other_lib, spec):
    rng = np.random.default_rng(0)
    host = reference_map(lambda leaf: leaf.sample(rng), spec)
    converted = lw.to(reference_map(lib.make_strided, host), library=other_lib.name)
    assert_same(converted, reference_map(other_lib.array, host))


def test_to_converts_bfloat16_between_all_libraries(lib, other_lib):
    if lib.name == other_lib.name == "numpy":
        assert get_dtype_name(lw.to(np.ones(1), dtype=np.float32)) == "float32"
        return
    values = [[1.5, -3e38], [0.0, 2.0]]
    assert_same(lw.to(lib.bfloat16(values), library=other_lib.name), other_lib.bfloat16(values))
    cast = lw.to(lib.array(values), library=other_lib.name, dtype="bfloat16")
    assert_same(cast, other_lib.bfloat16(values))


def test_to_accepts_read_only_big_endian_and_other_uncommon_numpy_arrays(lib):
    read_only = np.arange(3, dtype="f4")
    read_only.flags.writeable = False
    for array in (read_only, np.arange(3, dtype=">f4"), np.array([2, 1, 0], "f4")[::-1]):
        assert to_numpy(lw.to(array, library=lib.name)).tolist() == [0, 1, 2]
    assert lw.to(np.array([7], np.ulonglong), library=lib.name).tolist() == [7]
    assert_same(lw.to(np.float32(2), library=lib.name), lib.array(2.0))
    strings = np.array(["a"], object)
    assert lw.to([strings, "b"], library=lib.name, device="cpu")[0] is strings


def test_to_shares_memory_only_between_mutable_arrays(lib, other_lib):
    source = lib.array(np.zeros(4096))
    result = lw.to(source, library=other_lib.name)
    if other_lib.name == "numpy" and not result.flags.writeable:
        assert lib.name == "jax"
        return
    lw.setitem([result], 0, 1)
    shares_memory = {lib.name, other_lib.name} <= {
        "numpy",
        "torch",
    } or lib.name == other_lib.name == "mlx"
    assert to_numpy(source)[0] == shares_memory
    lw.setitem([source], 1, 1)
    assert to_numpy(result)[1] == shares_memory


def test_to_casts_only_leaves_of_the_same_dtype_category(lib, other_lib):
    tree = {"ids": lib.array([257]), "x": lib.array([1.5]), "b": lib.array([True])}
    half = other_lib.array([0], "float16").dtype
    assert_same(lw.to(tree, dtype=half), tree | {"x": lib.array([1.5], "float16")})
    assert_same(lw.to(tree, dtype="int16"), tree | {"ids": lib.array([257], "int16")})
    with raises_at(lw.LeafError, ("ids",), "cannot be converted to uint8"):
        lw.to(tree, dtype=np.uint8, library=other_lib.name)


def test_to_rejects_invalid_targets():
    with pytest.raises(ValueError, match="library must be one of"):
        lw.to({}, library="tensorflow")
    with pytest.raises(TypeError, match="dtype"):
        lw.to({}, dtype="text")
    with raises_at(lw.LeafError, ("x",), "pass library="):
        lw.to({"x": np.ones(1)}, device="cuda")
