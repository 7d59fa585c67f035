"""Example leaves for each role, shared by the tests of operations that move rows."""

from pathlib import Path

import numpy as np

import leafwise as lw
from libraries import to_numpy

# Each function takes a `Library` and a list of row ids, and returns a leaf with those rows.
ARRAYS = {
    "array": lambda lib, ids: lib.array([[i, -i] for i in ids]),
    "object array": lambda lib, ids: np.array([f"o{i}" for i in ids], object),
    "string array": lambda lib, ids: np.array([f"s{i}" for i in ids]),
}
COLUMNS = {
    "strings": lambda lib, ids: [f"s{i}" for i in ids],
    "dicts": lambda lib, ids: [{"answer": i, "tag": f"t{i}"} for i in ids],
    "paths": lambda lib, ids: [Path(f"{i}.png") for i in ids],
    "pairs": lambda lib, ids: [(i, f"p{i}") for i in ids],
    "numbers": lambda lib, ids: [i + 0.5 for i in ids],
    "NumPy scalars": lambda lib, ids: [np.float32(i) for i in ids],
    "Nones": lambda lib, ids: [None for _ in ids],
    "some Nones": lambda lib, ids: [None if i < 2 else f"e{i}" for i in ids],
    "token lists": lambda lib, ids: [[i] * (i + 1) for i in ids],
    "tuple of strings": lambda lib, ids: tuple(f"s{i}" for i in ids),
    "ragged Rows": lambda lib, ids: lw.Rows(lib.arange(i + 1) for i in ids),
}
# Each function converts a dict to one of the tree types under test.
FORMS = {
    "dict": dict,
    "Tree": lw.Tree,
    "Packed": lambda tree: lw.pack(lw.Tree(tree)),
}


class Cache:
    """An object of an unregistered class, which has the role UNKNOWN."""


def to_comparable(value):
    """Convert `value` to Python values that `==` can compare.

    An array stays distinct from a list, whereas `Rows` becomes a plain list.
    """
    if isinstance(value, lw.Packed):
        value = value.unpack()
    if isinstance(value, (dict, lw.Tree)):
        return {key: to_comparable(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(map(to_comparable, value))
    if hasattr(type(value), "tolist"):
        host = to_numpy(value)
        return ("array", host.tolist()) if host.ndim else host.item()
    return value
