"""`save` and `load` with a single file: round trips, released formats, and corrupt files."""

import contextlib
import dataclasses
import enum
import errno
import math
import os
import subprocess
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from datetime import UTC, date, datetime, timedelta
from pathlib import Path, PurePosixPath, PureWindowsPath
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import leafwise as lw
from libraries import assert_same, reference_map
from raw_files import write_raw_safetensors_file, write_zero_filled_file
from strategies import Pair, raises_at, specs

SAMPLE_DIRECTORY = Path(__file__).parent.parent / "files"
SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(allow_nan=False),
    st.text(),
    st.binary(),
    st.complex_numbers(allow_nan=False),
    st.sampled_from([2**20000, "\ud800", "</script>", "__metadata__"]),
)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "tree.safetensors"


def save_and_load_tree(tree, file, **options):
    lw.save(tree, file)
    return lw.load(file, **options)


@pytest.mark.parametrize("mmap", [False, True])
@given(spec=specs())
def test_arrays_round_trip(lib, file, mmap, spec):
    rng = np.random.default_rng(0)
    tree = reference_map(lambda leaf: lib.make_strided(leaf.sample(rng)), spec)
    assert_same(save_and_load_tree(tree, file, like=tree, mmap=mmap), tree)


@given(
    st.dictionaries(
        st.text() | st.integers() | st.tuples(st.booleans(), st.binary()),
        st.lists(SCALARS, max_size=3),
        max_size=4,
    )
)
def test_keys_numbers_and_strings_round_trip(file, values):
    tree = {key: (items, np.ones(1)) for key, items in values.items()}
    loaded = save_and_load_tree(tree, file)
    assert [(type(key), key) for key in loaded] == [(type(key), key) for key in tree]
    for key, items in values.items():
        assert [(type(x), x) for x in loaded[key][0]] == [(type(x), x) for x in items]


def make_sample_tree():
    """Return the tree that tests/files/version1.safetensors contains."""
    a, b, c, d, e = (np.arange(length, dtype="float32") for length in range(1, 6))
    state = OrderedDict(z=a, a=1)
    state._metadata = OrderedDict({"": {"version": 1}})
    return {
        "0": a,
        "2": b,
        "p.q": c,
        "p": {"q": d},
        7: e,
        "t": (a, b),
        "e": {},
        "n": None,
        "__metadata__": np.arange(6).reshape(2, 3).T,
        "\ud800": np.arange(6, dtype=">i2")[::2],
        (1, b"k"): [math.inf, 2**70, 1j, "text", b"bytes", True],
        "containers": [
            state,
            defaultdict(list, k=1),
            deque([1], 3),
            lw.Tree(x={"y": np.zeros((0, 2))}),
        ],
        "dtypes": [
            np.float16(1.5),
            np.array(2),
            np.array(["ab", "c"]),
            np.array(["2020-01-01"], "M8[D]"),
            np.array([1j]),
            np.array(["a", None, 3], object),
        ],
        "masked": np.ma.array([1, 2], mask=[True, False], fill_value=9),
    }


def assert_equals_sample_tree(loaded):
    expected = make_sample_tree()
    expected["\ud800"] = expected["\ud800"].astype("i2")
    assert_same(loaded, expected)
    state, counts, queue, _ = loaded["containers"]
    assert (state._metadata, counts.default_factory, queue.maxlen) == (
        {"": {"version": 1}},
        list,
        3,
    )
    assert loaded["t"][0] is loaded["0"]
    assert loaded["masked"].filled().tolist() == [9, 2]
    assert type(loaded["dtypes"][0]) is np.float16


@pytest.mark.parametrize("mmap", [False, True])
def test_all_containers_and_dtypes_round_trip(file, mmap):
    assert_equals_sample_tree(save_and_load_tree(make_sample_tree(), file, mmap=mmap))


def test_load_reads_format_version_1():
    assert_equals_sample_tree(lw.load(SAMPLE_DIRECTORY / "version1.safetensors"))


def make_sample_values():
    """Return the extra values that the sample files of format versions 2 and 3 contain.

    Those files also contain the tree that `make_sample_tree` returns.
    """
    timestamp = datetime(2024, 10, 27, 2, 30, fold=1)
    return {
        "paths": [Path("runs/a"), PurePosixPath("/b"), PureWindowsPath("C:/c")],
        "times": [
            timestamp,
            timestamp.replace(tzinfo=UTC),
            timestamp.date(),
            timestamp.time(),
            timedelta(-1, 2, 3),
        ],
        "dtypes": [np.dtype("float32"), np.dtype(">i2"), np.dtype("M8[D]"), np.float16, np.bool],
        "ranges": [slice(1, None, 2), range(3)],
        "counts": Counter(b=2, a=1),
        "column": np.array([{"role": "user", 1: [Path("x"), {"a": None}]}, {}]),
        "rows": lw.Rows([{"a": 1}, {"a": np.ones(2)}]),
    }


def test_paths_dates_and_other_values_round_trip(file):
    zoned = datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris"))
    tree = make_sample_values() | {"zoned": zoned, Path("key"): date(2020, 1, 2)}
    for like in (None, tree):
        assert repr(save_and_load_tree(tree, file, like=like)) == repr(tree)
    assert lw.load(file)["zoned"].utcoffset() == timedelta(hours=1)


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("layout", [".safetensors", "_sharded"])
@pytest.mark.parametrize("version", [2, 3])
def test_load_reads_versions_2_and_3(version, layout, mmap):
    """The sample files of version 2 were written by release 0.3.0."""
    sample = SAMPLE_DIRECTORY / f"version{version}{layout}"
    assert_equals_sample_tree(lw.load(sample, select="everything", mmap=mmap)["everything"])
    assert repr(lw.load(sample, select="values")["values"]) == repr(make_sample_values())
    like = {"model": Configured(Split.TEST, Split.TEST)}
    assert lw.load(sample, select="model", like=like) == {
        "model": Configured(Split.TRAIN, Split.TEST)
    }


def test_load_reads_version_3_attributes():
    sample = SAMPLE_DIRECTORY / "version3.safetensors"
    assert lw.load(sample, select="state") == {"state": {"w": 1, "setting": 2, "step": 500}}


def test_load_reads_per_rank_pieces_of_format_version_2():
    loaded = lw.load(SAMPLE_DIRECTORY / "version2_pieces", library="numpy")
    assert_same(loaded, {"w": np.arange(6, dtype="float32").reshape(3, 2), "step": 7})


class Split(enum.Enum):
    TRAIN = "train"
    TEST = "test"


Level = enum.IntEnum("Level", "LOW HIGH")
Access = enum.Flag("Access", "READ WRITE")


def test_enums_are_restored_with_a_template(file):
    tree = {"split": Split.TEST, "level": Level.HIGH, "access": Access.READ | Access.WRITE}
    like = {"split": Split.TRAIN, "level": Level.LOW, "access": Access(0)}
    assert_same(save_and_load_tree(tree, file, like=like), tree)
    with raises_at(lw.LeafError, ("access",), "like="):
        lw.load(file)
    with raises_at(lw.StructureError, ("split",), "Split.TEST in the file"):
        lw.load(file, like=like | {"split": "train"})
    scores = {Split.TEST: 0.5, Level.LOW: 2}
    assert_same(save_and_load_tree([scores], file, like=[dict.fromkeys(scores, 0)]), [scores])
    with raises_at(lw.LeafError, (0,), "like="):
        lw.load(file)
    with raises_at(lw.LeafError, (0,), "save its name"):
        lw.save([np.array([Split.TEST])], file)


def test_flipped_bit_raises_or_does_not_change_the_result(file):
    tree = {"w": np.arange(3, dtype="int32"), "text": np.array(["ab"]), "step": 7}
    lw.save(tree, file)
    contents = file.read_bytes()
    for bit_index in range(0, len(contents) * 8, 3):
        file.write_bytes((int.from_bytes(contents) ^ (1 << bit_index)).to_bytes(len(contents)))
        with contextlib.suppress(lw.FileError):
            assert_same(lw.load(file), tree)


@pytest.mark.parametrize("size", [3, 3_000_000])
def test_checksum_error_has_the_path_of_the_corrupt_tensor(lib, file, size):
    tree = {"layers": [{"b": lib.arange(2), "w": lib.arange(size)}]}
    lw.save(tree, file)
    file.write_bytes(file.read_bytes()[:-1] + b"\x01")
    for options in ({}, {"like": tree}, {"mmap": True, "verify": True}):
        with raises_at(lw.FileError, ("layers", 0, "w"), f"{file.name} at layers.0..w: .*checksum"):
            lw.load(file, **options)
    assert lw.equal(lw.load(file, select=lw.match("*.b")), lw.select(tree, lw.match("*.b")))
    for options in ({"verify": False}, {"mmap": True}):
        assert lw.load(file, **options)["layers"][0]["w"][-1] == size - 1 + (1 << 24)


def test_save_and_load_reject_a_fifo(file):
    os.mkfifo(file)
    with pytest.raises(FileExistsError, match="not a regular file"):
        lw.save(1, file)
    with pytest.raises(lw.FileError, match="not a regular file"):
        lw.load(file)
    assert (file.is_fifo(), os.listdir(file.parent)) == (True, [file.name])


@pytest.mark.parametrize("max_shard_size", [None, 1])
def test_save_works_without_chmod_and_directory_sync(file, monkeypatch, max_shard_size):
    def raise_not_supported(*_):
        raise OSError(errno.ENOTSUP, "not supported")

    lw.save(0, file)
    file.chmod(0o600)
    original_fsync = os.fsync
    monkeypatch.setattr(os, "chmod", raise_not_supported)
    monkeypatch.setattr(
        os,
        "fsync",
        lambda descriptor: (raise_not_supported if os.path.isdir(descriptor) else original_fsync)(
            descriptor
        ),
    )
    lw.save([np.ones(2)], file, max_shard_size=max_shard_size)
    assert_same(lw.load(file), [np.ones(2)])
    assert {path.stat().st_mode & 0o777 for path in file.parent.iterdir()} == {0o600}


def test_file_not_found_error_has_the_path_argument(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent/tree"):
        lw.save(1, tmp_path / "absent" / "tree")
    with pytest.raises(FileNotFoundError, match="absent/tree'"):
        lw.load(tmp_path / "absent" / "tree")


def test_bfloat16_error_names_the_missing_ml_dtypes_package(file):
    write_zero_filled_file(file, {"x": make_entry("BF16", [1])}, 2)
    code = f"""
import sys, leafwise as lw

class ImportBlocker:
    def find_spec(name, *_):
        if name == "ml_dtypes":
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, ImportBlocker)
lw.load({str(file)!r})
"""
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=False
    )
    assert "LeafError: load: at x: NumPy needs the ml_dtypes package for bfloat16" in result.stderr


def make_entry(dtype="U8", shape=(2,), offsets=(0, 2)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


DAMAGED_HEADERS = [
    {"x": make_entry(shape=[3])},
    {"x": make_entry(shape=[-1, -2])},
    {"x": make_entry(shape=[2.0])},
    {"x": make_entry(shape=[1] * 65 + [2])},
    {"x": make_entry(dtype="F128")},
    {"x": make_entry(dtype=[])},
    {"x": make_entry(shape=[1], offsets=[1, 2])},
    {"x": make_entry(shape=[1], offsets=[0, 1])},
    {"x": make_entry(), "y": make_entry()},
    {"x": make_entry(), "y": make_entry(shape=[0, 1 << 70], offsets=[2, 2])},
    {"x": make_entry(), "__metadata__": {"step": 1}},
    {"x": make_entry(), "__metadata__": {"leafwise.version": "2"}},
    {"x": None},
]


@pytest.mark.parametrize("header", DAMAGED_HEADERS, ids=range(len(DAMAGED_HEADERS)))
def test_load_rejects_a_corrupt_header(file, header):
    write_zero_filled_file(file, header, 2)
    with pytest.raises(lw.FileError, match="cannot load"):
        lw.load(file)


def test_immutable_array_saved_twice_loads_as_untied_arrays(lib, file):
    zeros = np.float32(0) if lib.name != "jax" else lib.array([0.0])
    for mmap in (False, True):
        loaded = save_and_load_tree({"m": zeros, "v": zeros}, file, library="numpy", mmap=mmap)
        loaded["m"] += 1
        assert (loaded["m"].sum(), loaded["v"].sum()) == (1, 0)


@pytest.mark.parametrize("tree", [{}, None, 5, np.ones(2)])
def test_empty_and_single_leaf_trees_round_trip(file, tree):
    assert_same(save_and_load_tree(tree, file), tree)


def test_arrays_load_into_the_saved_or_requested_library(file, lib, other_lib):
    tree = [lib.arange(2), other_lib.array([0.5], "float16")]
    assert_same(save_and_load_tree(tree, file), tree)
    assert_same(lw.load(file, library=lib.name, device="cpu")[1].tolist(), [0.5])
    assert lib.is_array(lw.load(file, library=lib.name)[1])


def test_custom_classes_load_as_dicts_without_a_template(file):
    @dataclasses.dataclass
    class Model:
        pair: Pair
        activation: object
        width: int = dataclasses.field(default=3, metadata={"static": True})

    model = Model(Pair(1, 2), np.tanh)
    assert save_and_load_tree(model, file, like=Model(Pair(0, 0), np.tanh)) == model
    assert lw.load(file, select=["pair", "width"]) == {
        "pair": {"second": 1, "first": 2},
        "width": 3,
    }
    with raises_at(lw.LeafError, ("activation",), "like="):
        lw.load(file)
    with raises_at(lw.StructureError, ("width",), "3 in the file, 4 in `like`"):
        lw.load(file, like=Model(Pair(0, 0), np.tanh, 4))
    with raises_at(lw.StructureError, ("pair", "first"), "missing from `like`"):
        lw.load(file, like=Model(Pair(0, None), np.tanh))
    with raises_at(lw.StructureError, ("other",), "missing from the file"):
        lw.load(file, like={"other": 1})


@pytest.mark.parametrize("leaf", [{1}, object(), np.array([object()]), np.zeros(1, "i4,f4")])
def test_save_rejects_unsupported_leaves(file, leaf):
    lw.save(1, file)
    with raises_at(lw.LeafError, ("a", 1), "cannot save"):
        lw.save({"a": [np.ones(1), leaf]}, file)
    assert lw.load(file) == 1


def test_save_over_a_mapped_file_keeps_the_mapping_valid(file):
    lw.save({"x": np.arange(100_000)}, file)
    file.chmod(0o640)
    mapped = lw.load(file, mmap=True)
    lw.save(mapped, file)
    mapped["x"][0] = 7
    assert_same(lw.load(file), {"x": np.arange(100_000)})
    assert mapped["x"][1:].tolist() == list(range(1, 100_000))
    assert (file.stat().st_mode & 0o777, os.listdir(file.parent)) == (0o640, [file.name])


def test_select_and_mmap_work_on_a_file_larger_than_memory(file):
    size = 1 << 40  # The file is sparse, so it uses no disk space.
    small = {"dtype": "U8", "shape": [2], "data_offsets": [0, 2]}
    write_zero_filled_file(
        file,
        {"small": small, "huge": {"dtype": "U8", "shape": [size], "data_offsets": [2, 2 + size]}},
        2 + size,
    )
    assert_same(lw.load(file, select="small"), {"small": np.zeros(2, "u1")})
    assert lw.load(file, mmap=True)["huge"][-1] == 0
    file.unlink()


@pytest.mark.parametrize("handler", ["SIG_IGN", "SIG_DFL"])
def test_failed_or_killed_save_keeps_the_old_file(file, handler):
    lw.save({"x": np.ones(2)}, file)
    code = f"""
import resource, signal, numpy as np, leafwise as lw
signal.signal(signal.SIGXFSZ, signal.{handler})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
lw.save(np.zeros(1 << 20), {str(file)!r})
"""
    result = subprocess.run(
        [sys.executable, "-B", "-c", code], capture_output=True, text=True, check=False
    )
    assert_same(lw.load(file), {"x": np.ones(2)})
    if handler == "SIG_IGN":
        assert f"cannot save: File too large: '{file}'" in result.stderr
        assert os.listdir(file.parent) == [file.name]
    else:
        assert result.returncode < 0


def test_load_rejects_truncated_files_and_unsupported_formats(file):
    lw.save({"x": np.ones(100)}, file)
    contents = file.read_bytes()
    for length in (0, 5, 20, len(contents) - 1):
        file.write_bytes(contents[:length])
        with pytest.raises(lw.FileError, match="truncated"):
            lw.load(file)
    for foreign in (b"PK\x03\x04" + bytes(100), b"\xff" * 8 + b"{}"):
        file.write_bytes(foreign)
        with pytest.raises(lw.FileError, match="not a safetensors file"):
            lw.load(file)
    write_zero_filled_file(file, {"__metadata__": {"leafwise.version": "4"}})
    with pytest.raises(lw.FileError, match="newer format version 4"):
        lw.load(file)


DAMAGED_RECORDS = [
    "",
    "{}",
    "[]",
    "[" * 100_000,
    '[["list",1]]',
    '[["list",-1]]',
    '[["list",1000000000000]]',
    '[["value",1],["value",1]]',
    '[["value",{}]]',
    '[["value",["os.system","x"]]]',
    '[["dict",["a","a"]],["value",1],["value",1]]',
    '[["dict",[["list",[]]]],["value",1]]',
    '[["fields",[],{},{"table":{"items":[1]}}]]',
    '[["defaultdict",[],"eval"]]',
    '[["deque",1,0],["value",1]]',
    '[["array","absent","numpy"]]',
    '[["array","x","os"]]',
    '[["value",["setting",["os","dtype","x"]]]]',
    '[["value",["setting",["numpy","type","os.system"]]]]',
    '[["value",["datetime",["2020-01-01","../../etc/passwd",0]]]]',
    '[["value",["path",["url","x"]]]]',
    '[["value",["dict",[1]]]]',
    '[["array","x","numpy",{"dtype":"|O","shape":[1]}]]',
    '[["array","x","numpy",{"dtype":"O","shape":[1]}]]',
    '[["array","x","numpy",{"dtype":"<U1","shape":[9]}]]',
    '[["array","x","numpy",{"mask":"y"}]]',
    "[" + '["list",1],' * 300 + '["value",1]]',
]


@pytest.mark.parametrize("records", DAMAGED_RECORDS, ids=range(len(DAMAGED_RECORDS)))
def test_load_rejects_corrupt_records(file, records):
    metadata = {"leafwise.version": "1", "leafwise.tree": records}
    write_raw_safetensors_file(file, {"x": np.zeros(8, "u1")}, metadata)
    with pytest.raises(lw.FileError, match=f"cannot load .*{file.name}"):
        lw.load(file)


@dataclasses.dataclass
class Configured:
    w: object
    setting: object = dataclasses.field(metadata={"static": True})


@pytest.mark.parametrize(
    ("setting", "other"), [(np.int64(6), 7), ({"a": {0: (1, 2)}}, {"a": {0: (1, 3)}})]
)
def test_static_field_values_are_saved_and_compared(file, setting, other):
    assert save_and_load_tree(Configured(1, setting), file) == {"w": 1, "setting": setting}
    assert lw.load(file, like=Configured(0, setting)) == Configured(1, setting)
    with raises_at(lw.StructureError, ("setting",), "static field"):
        lw.load(file, like=Configured(0, other))


def test_static_field_functions_come_from_the_template(file):
    like = Configured(0, np.tanh)
    assert save_and_load_tree(Configured(1, np.tanh), file, like=like) == Configured(1, np.tanh)


@pytest.mark.parametrize("missing_value", [None, np.nan])
def test_missing_string_values_round_trip(file, missing_value):
    array = np.array(["a", missing_value], np.dtypes.StringDType(na_object=missing_value))
    assert repr(save_and_load_tree(array, file)) == repr(array)


def test_tree_with_non_string_keys_loads_as_a_dict(file):
    metadata = {"leafwise.version": "1", "leafwise.tree": '[["Tree",[0]],["value",7]]'}
    write_raw_safetensors_file(file, {}, metadata)
    assert_same(lw.load(file), {0: 7})


def test_tied_arrays_remain_tied_with_the_device_option(lib, file):
    tied = lib.arange(2)
    first, second = save_and_load_tree(
        [tied, tied], file, device="meta" if lib.name == "torch" else "cpu"
    )
    assert first is second
