"""Tests that checksums detect corruption, and tests of data that changes during a save or load."""

import json
import os
import shutil
import threading
import tracemalloc
import weakref
from pathlib import Path

import numpy as np
import pytest
import xxhash

import leafwise as lw
from leafwise.checkpoint.save_load import open_checkpoint
from leafwise.io.safetensors_writer import write_tensors
from libraries import assert_same
from raw_files import read_header, rewrite_header, write_raw_safetensors_file
from strategies import raises_at

MIB = 1 << 20
INDEX = "model.safetensors.index.json"
SAMPLE_DIRECTORY = Path(__file__).parent.parent / "files"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "tree.safetensors"


def test_checksums_follow_the_documented_format(file):
    rng = np.random.default_rng(0)
    tree = {
        f"n{size}": rng.integers(0, 256, size, "u1")
        for size in (0, 1, MIB - 1, MIB, MIB + 1, 2 * MIB)
    }
    tree |= {"strided": rng.random((700, 900)).T, "é": np.arange(300_000, dtype=">i4")}
    lw.save(tree, file)
    header = read_header(file)
    metadata = header["__metadata__"]
    checksums, fields = "", ["3", metadata["leafwise.tree_checksum"]]
    for name, array in sorted(tree.items()):
        data = array.astype(array.dtype.newbyteorder("<")).tobytes()
        for start in range(0, len(data), MIB):
            checksums += xxhash.xxh3_64_hexdigest(data[start : start + MIB])
        fields += [name, header[name]["dtype"], array.shape]
    assert metadata["leafwise.checksums"] == checksums
    text = json.dumps(fields, separators=(",", ":"))
    assert metadata["leafwise.header_checksum"] == xxhash.xxh3_64_hexdigest(text.encode())
    for options in ({}, {"mmap": True, "verify": True}):
        assert_same(lw.load(file, **options), tree | {"é": tree["é"].astype("i4")})


def test_swapped_chunks_are_detected(file):
    lw.save({"w": np.arange(MIB // 4)}, file)
    data = file.read_bytes()
    file.write_bytes(data[: -2 * MIB] + data[-MIB:] + data[-2 * MIB : -MIB])
    with raises_at(lw.FileError, ("w",), "checksum"):
        lw.load(file)


def test_version_2_has_one_checksum_for_a_tensor_of_many_chunks(file):
    arrays = {"empty": np.zeros(0), "w": np.arange(MIB // 3)}
    checksums = "".join(xxhash.xxh3_64_hexdigest(array.tobytes()) for array in arrays.values())
    write_raw_safetensors_file(
        file, arrays, {"leafwise.version": "2", "leafwise.checksums": checksums}
    )
    assert_same(lw.load(file), arrays)
    file.write_bytes(file.read_bytes()[:-1] + b"\x01")
    with raises_at(lw.FileError, ("w",), "checksum"):
        lw.load(file)


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("max_shard_size", [None, 1000])
@pytest.mark.parametrize("change", [{"dtype": "I32"}, {"shape": [3, 2]}, {"shape": [1, 2, 3]}])
def test_a_changed_dtype_or_shape_is_detected(tmp_path, change, max_shard_size, mmap):
    lw.save({"w": np.ones((2, 3), "float32")}, tmp_path, max_shard_size=max_shard_size)
    (file,) = tmp_path.glob("*.safetensors")
    header = read_header(file)
    header["w"] |= change
    for version in "321":
        header["__metadata__"]["leafwise.version"] = version
        rewrite_header(file, header)
        with pytest.raises(lw.FileError, match="header checksum"):
            lw.load(tmp_path, mmap=mmap)


@pytest.mark.parametrize(
    "keys", [["tree"], ["tree", "tree_checksum"], ["header_checksum"], ["checksums"], ["version"]]
)
def test_a_removed_metadata_entry_is_detected(file, keys):
    lw.save({"w": np.ones(2), "step": 7}, file)
    header = read_header(file)
    for key in keys:
        del header["__metadata__"][f"leafwise.{key}"]
    rewrite_header(file, header)
    with pytest.raises(lw.FileError, match="corrupt"):
        lw.load(file)


def test_load_accepts_reordered_header_entries(file):
    tree = {"b": np.ones(2), "a": np.arange(3), "step": 7}
    lw.save(tree, file)
    rewrite_header(file, dict(reversed(read_header(file).items())))
    assert_same(lw.load(file), tree)


@pytest.mark.parametrize("metadata", [None, {}, {"total_size": 8}, {"leafwise.version": "3"}])
@pytest.mark.parametrize("tree", [{"a": {"w": np.ones(2)}, "step": 7}, {"step": 7}, "version 2"])
def test_an_index_without_its_metadata_is_an_error(tmp_path, tree, metadata):
    if isinstance(tree, str):
        shutil.copytree(SAMPLE_DIRECTORY / "version2_sharded", tmp_path, dirs_exist_ok=True)
    else:
        lw.save(tree, tmp_path, max_shard_size=1000)
    index = {"weight_map": json.loads((tmp_path / INDEX).read_text())["weight_map"]}
    index |= {} if metadata is None else {"metadata": metadata}
    (tmp_path / INDEX).write_text(json.dumps(index))
    for verify in (None, False):
        with pytest.raises(lw.FileError, match=r"'leafwise\.tree' is missing"):
            lw.load(tmp_path, verify=verify)


def test_shard_without_metadata_requires_verify_false(tmp_path):
    lw.save({"a": [np.ones(2)]}, tmp_path, max_shard_size=1000)
    (shard,) = tmp_path.glob("*.safetensors")
    write_raw_safetensors_file(shard, {"a.0": np.zeros(2)})
    with pytest.raises(lw.FileError, match="has no checksums"):
        lw.load(tmp_path)
    assert_same(lw.load(tmp_path, verify=False), {"a": [np.zeros(2)]})


def test_format_entry_is_mlx_only_for_mlx_arrays(lib, tmp_path):
    for max_shard_size in (None, 1000):
        lw.save([lib.arange(2), np.ones(2)], tmp_path, max_shard_size=max_shard_size)
        (file,) = tmp_path.glob("*.safetensors")
        expected = "mlx" if lib.name == "mlx" else "pt"
        assert read_header(file)["__metadata__"]["format"] == expected


class UpdatingFile:
    """A file that changes an array before and after each write, as another thread might."""

    def __init__(self, file, array):
        self.file, self.array = file, array

    def write(self, data):
        self.array += 1
        self.file.write(data)
        self.array += 1

    def __getattr__(self, name):
        return getattr(self.file, name)


@pytest.mark.parametrize("length", [10, 20_000, 400_000])
def test_checksums_match_if_an_array_changes_during_the_write(file, length):
    array = np.zeros(length, "int64")
    with file.open("wb") as output:
        write_tensors({"w": ("int64", array)}, {}, UpdatingFile(output, array))
    assert 0 < lw.load(file)["w"].min() < array[0]


def test_save_during_concurrent_array_updates_is_loadable(file):
    tree = [np.zeros(length, "int64") for length in (5_000, 500_000)]
    stop = threading.Event()

    def update_arrays():
        while not stop.is_set():
            for array in tree:
                array += 1

    thread = threading.Thread(target=update_arrays)
    thread.start()
    try:
        for _ in range(3):
            lw.save(tree, file)
            assert [len(array) for array in lw.load(file)] == [5_000, 500_000]
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize("options", [{}, {"verify": False}, {"mmap": True}])
@pytest.mark.parametrize("length", [3_000, 300_000])
def test_a_file_truncated_during_a_load_is_an_error(file, length, options):
    lw.save({"a": np.ones(length), "b": np.ones(length)}, file)

    def truncate_file(path):  # `rename` is called after the header is read, before the data.
        os.truncate(file, 1000)
        return path

    with pytest.raises(lw.FileError, match="truncated"):
        lw.load(file, rename=truncate_file, **options)


def test_load_without_mmap_does_not_map_the_file(file):
    """With a memory map, reading "a" would succeed and reading "b" would cause SIGBUS."""
    lw.save({"a": np.ones(2), "padding": np.ones(5000), "b": np.ones(2)}, file)
    with open_checkpoint(file, False, None) as checkpoint:
        assert checkpoint.read_tensor("a")[0].tolist() == [1, 1]
        os.truncate(file, 1000)
        with pytest.raises(lw.FileError, match="truncated"):
            checkpoint.read_tensor("b")


def test_mapping_is_released_with_its_arrays(file):
    lw.save({"w": np.ones(2)}, file)
    array = lw.load(file, mmap=True)["w"]
    mapping = weakref.ref(array.base)
    assert len(mapping()) == file.stat().st_size
    del array
    assert mapping() is None


@pytest.mark.parametrize("is_strided", [False, True])
def test_save_does_not_copy_a_large_array(file, is_strided):
    array = np.zeros((2000, 3000), "float32")
    lw.save(0, file)  # Warm up, so that the lazy imports are not measured.
    tracemalloc.start()
    try:
        lw.save(array.T if is_strided else array, file)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 7 * MIB
