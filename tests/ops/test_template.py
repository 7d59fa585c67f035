"""Tests for the template (`like=`) of `load` and `from_flat`.

Each loaded value must be converted to match the template, or raise an error.
"""

import dataclasses
import enum

import numpy as np
import pytest
from hypothesis import given, settings

import leafwise as lw
from libraries import assert_same, reference_map
from raw_files import write_raw_safetensors_file
from strategies import raises_at, specs


@pytest.fixture(params=["leafwise file", "shards", "foreign file", "from_flat"])
def restore(request, tmp_path):
    """Return a function that saves a tree of NumPy arrays and restores it into `like`."""

    def save_and_restore_tree(tree, like, **options):
        path = tmp_path / "tree.safetensors"
        if request.param == "from_flat":
            return lw.from_flat(lw.to_flat(tree), like, **options)
        if request.param == "foreign file":
            write_raw_safetensors_file(path, lw.to_flat(tree))
        else:
            lw.save(tree, path, max_shard_size=16 if request.param == "shards" else None)
        return lw.load(path, like=like, **options)

    return save_and_restore_tree


@pytest.fixture
def file_path(tmp_path):
    return tmp_path / "tree.safetensors"


@settings(max_examples=10)
@given(spec=specs())
def test_arrays_get_the_library_and_dtype_of_the_template(lib, restore, spec):
    rng = np.random.default_rng(0)
    values = reference_map(lambda leaf: leaf.sample(rng), spec)
    like = reference_map(lambda x: lib.array(np.zeros_like(x)), values)
    expected = reference_map(lib.array, values)
    assert_same(restore(values, like), expected)
    assert_same(restore(reference_map(lambda x: x.astype("float64"), values), like), expected)
    assert all(not np.any(np.asarray(x)) for x in lw.leaves(like))


def test_one_error_lists_every_mismatch(lib, restore):
    saved = {"embed": np.ones((10, 4)), "fc": {"w": np.ones((2, 3))}, "old": np.ones(1)}
    like = {"embed": lib.arange(20, 4), "fc": {"w": lib.arange(3, 2), "b": lib.arange(3)}}
    with raises_at(lw.StructureError, ("embed",)) as caught:
        restore(saved, like)
    lines = str(caught.value).splitlines()
    assert lines[0].endswith(", (20, 4) in `like`")
    assert "shape mismatch: (10, 4) in the " in lines[0]
    assert [line.split(":")[0].strip() for line in lines[1:4]] == ["at fc.w", "at fc.b", "at old"]
    with raises_at(lw.StructureError, ("embed",), r"\(2, 3\) in the [\w ]+, \(3, 2\) in `like`"):
        restore(saved, like, missing="keep", extra="ignore")


def test_missing_and_extra_options_allow_a_partial_restore(lib, restore):
    saved = {"body": np.ones(2), "head": np.ones(3)}
    like = {"body": lib.array([0.0, 0.0]), "lora": lib.arange(1)}
    actual = restore(saved, like, missing="keep", extra="ignore")
    assert_same(actual["body"], lib.array([1.0, 1.0]))
    assert actual["lora"] is like["lora"]
    with raises_at(lw.StructureError, ("head",), 'extra="ignore"'):
        restore(saved, like, missing="keep")
    with raises_at(lw.StructureError, ("lora",), 'missing="keep"'):
        restore(saved, like, extra="ignore")


def test_iterator_is_read_into_a_list(restore):
    assert_same(restore([np.ones(1)], iter([np.zeros(1)])), [np.ones(1)])


def test_restore_without_common_names_raises(restore):
    with raises_at(lw.StructureError, (), "have no name in common"):
        restore({"module.w": np.ones(1)}, {"w": np.zeros(1)}, missing="keep", extra="ignore")


def test_packed_template_returns_a_packed_tree(lib, restore):
    actual = restore(
        {"a": np.ones(2), "b": np.ones(2)}, lw.pack({key: lib.arange(2) for key in "ab"})
    )
    assert type(actual) is lw.Packed
    assert_same(actual["a"], lib.array([1, 1]))


def test_flat_and_nested_names_match_after_renaming(restore):
    like = {"net": [{"w": np.zeros(1)}, {"w": np.zeros(2)}]}
    actual = restore(
        {"module.0.w": np.ones(1), "module.1.w": np.ones(2)}, like, rename={"module": "net"}
    )
    assert_same(actual, {"net": [{"w": np.ones(1)}, {"w": np.ones(2)}]})
    assert_same(restore(actual, {"net.1.w": np.zeros(2)}, extra="ignore"), {"net.1.w": np.ones(2)})


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(0.5, "int32"), (300, "uint8"), (1e6, "float16"), (1767539159.0, "float32"), (2, "bool")],
)
def test_lossy_cast_raises(lib, restore, value, dtype):
    with raises_at(lw.LeafError, ("x",), dtype):
        restore({"x": np.array([value])}, {"x": lib.array([0], dtype)})


def test_tied_leaves_need_only_one_saved_name(lib, restore):
    table = lib.arange(3, dtype="float32")
    like = {"embed": table, "head": table}
    if lib.name == "jax":  # An immutable array at two paths does not count as tied.
        with raises_at(lw.StructureError, ("embed",), "in `like`, but missing from"):
            restore({"head": np.ones(3)}, like)
        return
    actual = restore({"head": np.ones(3)}, like)
    assert actual["embed"] is actual["head"]
    assert actual["embed"].tolist() == [1, 1, 1]
    different = {"embed": np.zeros(3), "head": np.ones(3)}
    if lib.name == "torch":  # load_state_dict would write "embed" and "head" to one tensor.
        with raises_at(lw.StructureError, ("head",), r"tied to embed.*clone\(\)"):
            restore(different, like)
        like["head"] = table.clone()
    actual = restore(different, like)
    assert (actual["embed"].tolist(), actual["head"].tolist()) == ([0, 0, 0], [1, 1, 1])


def test_tied_leaves_accept_equal_values_under_both_names(lib, restore):
    table = lib.arange(2, dtype="float32")
    saved = {"embed": np.array([1, np.nan]), "head": np.array([1, np.nan])}
    assert_same(restore(saved, {"embed": table, "head": table}), reference_map(lib.array, saved))


def test_non_torch_array_at_two_paths_can_load_different_values(lib, restore):
    params = lib.arange(2) if lib.name != "torch" else np.arange(2)
    loaded = restore(
        {"params": np.ones(2), "target": np.zeros(2)}, dict.fromkeys(["params", "target"], params)
    )
    assert (loaded["params"].tolist(), loaded["target"].tolist()) == ([1, 1], [0, 0])


@pytest.mark.parametrize("mmap", [False, True])
def test_leaves_untied_in_the_template_stay_untied(lib, file_path, mmap):
    zeros = lib.array([0.0])
    lw.save({"m": zeros, "v": zeros}, file_path)
    actual = lw.load(file_path, like={"m": lib.array([5.0]), "v": lib.array([5.0])}, mmap=mmap)
    actual["m"] += 1
    assert actual["v"].tolist() == [0]


def test_numbers_and_0d_arrays_are_interchangeable(lib, file_path):
    lw.save({"count": 7, "step": lib.array(3), "name": "run"}, file_path)
    actual = lw.load(file_path, like={"count": lib.array(0), "step": 0, "name": ""})
    assert_same(actual, {"count": lib.array(7), "step": lib.array(3), "name": "run"})
    with raises_at(
        lw.StructureError,
        ("count",),
        r"(?s)\(\) in the file, \(2,\) in `like`.*'run' in the file, an array in `like`",
    ):
        lw.load(file_path, like={"count": lib.arange(2), "step": 0, "name": lib.array(0)})


def test_template_restores_numpy_scalars_strings_and_dates(file_path):
    saved = [np.array(1.5), np.float64(2), np.array(["long"]), np.array(["2020-01-01"], "M8[D]")]
    like = [np.float32(0), np.zeros(()), np.array(["a"]), np.zeros(1, "M8[s]")]
    lw.save(saved, file_path)
    expected = [np.float32(1.5), np.array(2.0), saved[2], saved[3].astype("M8[s]")]
    assert repr(lw.load(file_path, like=like)) == repr(expected)
    with raises_at(lw.LeafError, (2,)):
        lw.load(file_path, like=[*like[:2], np.zeros(1), like[3]])


def test_library_and_device_arguments_override_the_template(lib, other_lib, file_path):
    lw.save([np.ones(2)], file_path)
    like = [lib.array([0, 0], "float16")]
    actual = lw.load(file_path, like=like, library=other_lib.name, device="cpu")
    assert_same(actual, [other_lib.array([1, 1], "float16")])


def test_select_accepts_a_full_or_partial_template(file_path):
    state = {"params": {"w": np.ones(2), "b": np.ones(1)}, "opt": [np.ones(2)]}
    lw.save(state, file_path)
    for like in (lw.zeros_like(state), {"params": lw.zeros_like(state["params"])}):
        for selector in ("params", lw.match("params.*")):
            assert_same(lw.load(file_path, like=like, select=selector), {"params": state["params"]})
    for selector in ("params", lw.match("params.*")):
        with raises_at(lw.StructureError, ("params", "b"), "missing from `like`"):
            lw.load(file_path, like={"params": {"w": np.zeros(2)}}, select=selector)
    actual = lw.load(file_path, like=state["params"], rename={"params": ()}, extra="ignore")
    assert_same(actual, state["params"])
    assert_same(lw.load(file_path, rename={"opt": "adam"}, select="adam"), {"adam": state["opt"]})


Norm = enum.Enum("Norm", "PRE POST")


@dataclasses.dataclass
class Attention:
    w: object
    heads: int = dataclasses.field(default=2, metadata={"static": True})
    norm: Norm = dataclasses.field(default=Norm.PRE, metadata={"static": True})
    dtype: object = dataclasses.field(default=np.float64, metadata={"static": True})


def test_static_fields_must_match_the_file(file_path):
    lw.save({"block": Attention(np.ones(4)), "size": lw.Static(Norm.PRE)}, file_path)
    like = {"block": Attention(np.zeros(8), 4, Norm.POST), "size": lw.Static(Norm.POST)}
    with pytest.raises(lw.StructureError) as caught:
        lw.load(file_path, like=like, missing="keep", extra="ignore")
    for text in (
        "static field mismatch: 2 in the file, 4 in `like`",
        "Norm.PRE in the file",
        "Static mismatch",
        "(4,)",
    ):
        assert text in str(caught.value)
    half = {"layer": Attention(np.zeros(4, "float16"), dtype=np.float16)}
    actual = lw.load(file_path, like=half, rename={"block": "layer"}, extra="ignore")["layer"]
    assert (actual.w.dtype, actual.dtype, actual.norm) == (np.float16, np.float16, Norm.PRE)
    assert_same(lw.load(file_path, select="block"), {"block": {"w": np.ones(4), "heads": 2}})


def test_the_static_data_of_a_registered_class_is_compared(file_path):
    class Layer:
        def __init__(self, heads, step):
            self.heads, self.step = heads, step

    lw.register(
        Layer, lambda layer: ([layer.step], layer.heads), lambda heads, parts: Layer(heads, *parts)
    )
    lw.save(Layer(2, 7), file_path)
    assert vars(lw.load(file_path, like=Layer(2, 0))) == {"heads": 2, "step": 7}
    with raises_at(lw.StructureError, ("heads",), "static field"):
        lw.load(file_path, like=Layer(4, 0))
    lw.save(Layer(0.5, 7), file_path)
    with raises_at(
        lw.StructureError, ("heads",), "static field mismatch: 0.5 in the file, 0.25 in `like`"
    ):
        lw.load(file_path, like=Layer(0.25, 0))


def test_from_flat_does_not_copy_a_matching_array(lib):
    value = lib.arange(2)
    assert lw.from_flat({"a/0": value}, {"a": [lib.arange(2)]}, "/")["a"][0] is value


def test_invalid_missing_and_extra_options_raise(file_path):
    lw.save({}, file_path)
    with pytest.raises(ValueError, match="'error' or 'keep'"):
        lw.load(file_path, like={}, missing="ignore")
    with pytest.raises(TypeError, match="requires like="):
        lw.from_flat({}, extra="ignore")


def test_loaded_value_does_not_replace_a_function_in_the_template(tmp_path):
    lw.save({"f": np.ones(2)}, tmp_path / "a")
    with pytest.raises(lw.StructureError, match=r"at f: type mismatch: an array.* in the file"):
        lw.load(tmp_path / "a", like={"f": np.tanh})
    with pytest.raises(lw.StructureError, match="at f: type mismatch: 3 in the flat dict"):
        lw.from_flat({"f": 3}, like={"f": np.tanh})


@pytest.mark.parametrize("empty_state", [{}, None])
def test_error_for_empty_state_does_not_suggest_extra_ignore(tmp_path, empty_state):
    lw.save({"state": {0: np.ones(2)}, "lr": 0.1}, tmp_path / "a")
    with pytest.raises(lw.StructureError, match="`like` is empty at that path") as caught:
        lw.load(tmp_path / "a", like={"state": empty_state, "lr": 0.0})
    assert "ignore" not in str(caught.value)
