"""Fuzzes the checkpoint readers. Run it with `make fuzz`.

The first byte of an input selects what the other bytes replace: the records, a header, an index, or
the list of pieces. The tree and header checksums are recomputed, so that the input reaches the
parsers. Add each input that causes a failure to tests/checkpoint/test_save_load.py.
"""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

import atheris
import numpy as np
import xxhash

with atheris.instrument_imports(include=["leafwise"]):
    import leafwise as lw
    from leafwise.checkpoint import restore  # noqa: F401
    from leafwise.io import checksums

SAMPLES = sorted((Path(__file__).parent.parent / "tests" / "files").glob("version*.safetensors"))
TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory()
DIRECTORY = Path(TEMPORARY_DIRECTORY.name)
FILE, INDEX = DIRECTORY / "fuzzed.safetensors", DIRECTORY / "model.safetensors.index.json"
SMALL_TREE = {"a": np.ones((1, 2)), "b": np.ones((2, 2)), "c": np.arange(2, dtype="uint8"), "n": 1}
LIKE = {"a": np.zeros((3, 2), "float32"), "c": np.zeros(2), "n": np.int32(0)}


def read_header_and_data(path):
    contents = path.read_bytes()
    end = 8 + int.from_bytes(contents[:8], "little")
    return json.loads(contents[8:end]), contents[end:]


def write_file(header, data):
    FILE.write_bytes(len(header).to_bytes(8, "little") + header + data)
    return FILE


def add_tree_checksum(metadata):
    text = metadata["leafwise.tree"] + metadata.get("leafwise.pieces", "")
    return metadata | {"leafwise.tree_checksum": xxhash.xxh3_64_hexdigest(text.encode())}


def encode_header_with_checksum(header):
    entries = dict(header)
    metadata = dict(entries.pop("__metadata__"))
    metadata[checksums.HEADER_CHECKSUM_KEY] = checksums.compute_header_checksum(entries, metadata)
    return json.dumps(entries | {"__metadata__": metadata}).encode()


SAMPLE_HEADER, SAMPLE_DATA = read_header_and_data(SAMPLES[-1])
lw.save(SMALL_TREE, FILE)
SMALL_HEADER, SMALL_DATA = read_header_and_data(FILE)
lw.save(SMALL_TREE, DIRECTORY, max_shard_size=20)
SMALL_INDEX = json.loads(INDEX.read_text())


def write_records(text):
    metadata = add_tree_checksum(SAMPLE_HEADER["__metadata__"] | {"leafwise.tree": text})
    return write_file(
        encode_header_with_checksum(SAMPLE_HEADER | {"__metadata__": metadata}), SAMPLE_DATA
    )


def write_header(text):
    return write_file(text.encode("latin-1"), SMALL_DATA)


def write_header_with_checksum(text):
    try:
        header = encode_header_with_checksum(json.loads(text))
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
        return write_header(text)
    return write_file(header, SMALL_DATA)


def write_index(text):
    INDEX.write_bytes(text.encode("latin-1"))
    return INDEX


def write_pieces(text):
    metadata = add_tree_checksum(SMALL_INDEX["metadata"] | {"leafwise.pieces": text})
    return write_index(json.dumps(SMALL_INDEX | {"metadata": metadata}))


WRITERS = [write_records, write_header, write_index, write_pieces, write_header_with_checksum]
LOAD_OPTIONS = [
    {},
    {"verify": False},
    {"mmap": True, "verify": True},
    {"like": LIKE, "missing": "keep", "extra": "ignore"},
]


def load_fuzzed_input(data):
    if not data:
        return
    path = WRITERS[data[0] % len(WRITERS)](data[1:].decode("latin-1"))
    for options in LOAD_OPTIONS:
        with contextlib.suppress(lw.FileError, lw.LeafError, lw.StructureError):
            lw.show(lw.load(path, **options))


def create_seed_corpus():
    """Write the seed inputs and return their directory.

    Each record of each sample file is also a separate seed, so that the fuzzer often mutates it.
    """
    trees = [
        json.loads(read_header_and_data(path)[0]["__metadata__"]["leafwise.tree"])
        for path in SAMPLES
    ]
    records = [record for tree in trees for record in tree]
    header_without_metadata = {
        name: entry for name, entry in SMALL_HEADER.items() if name != "__metadata__"
    }
    seeds = [
        [
            *trees,
            *[[record, ["dict", []]] for record in records if record[0] == "attributes"],
            *[[record] for record in records],
            *[[["dict", ["c"]], record] for record in records],
        ],
        [SMALL_HEADER, header_without_metadata],
        [SMALL_INDEX, {"weight_map": SMALL_INDEX["weight_map"]}],
        [{"a": [[3, 2], {"a": [0, 0], "b": [1, 0]}]}],
        [SMALL_HEADER],
    ]
    corpus = DIRECTORY / "corpus"
    corpus.mkdir()
    for writer_index, values in enumerate(seeds):
        for seed_index, value in enumerate(values):
            (corpus / f"{writer_index}-{seed_index}").write_text(
                chr(writer_index) + json.dumps(value)
            )
    return str(corpus)


atheris.Setup([*sys.argv, create_seed_corpus()], load_fuzzed_input)
atheris.Fuzz()
