"""Assertions that two implementations returned the same result, ignoring container types."""

import dataclasses
from collections.abc import Mapping

import numpy as np
from tensordict import TensorDictBase


def flatten_to_numpy(result):
    """Return the leaves of `result` as NumPy arrays, with mapping keys in sorted order."""
    if type(result).__name__ == "Packed":
        result = result.unpack()
    if hasattr(type(result), "keys"):  # This matches mappings, TensorDict and DI-treetensor.
        result = [result[key] for key in sorted(result.keys())]
    elif dataclasses.is_dataclass(result):
        result = list(vars(result).values())
    if isinstance(result, (list, tuple)):
        return [value for item in result for value in flatten_to_numpy(item)]
    return [np.asarray(result)]


def assert_same_values(actual, expected, label):
    """Assert that the leaves of `actual` and `expected` have equal shapes and close values."""
    for actual_leaf, expected_leaf in zip(
        flatten_to_numpy(actual), flatten_to_numpy(expected), strict=True
    ):
        assert actual_leaf.shape == expected_leaf.shape, label
        assert np.array_equal(actual_leaf, expected_leaf) or np.allclose(
            actual_leaf, expected_leaf, 1e-3, 1e-5
        ), label


def flatten_with_paths(result, path=()):
    """Return a dict from the path of each leaf of `result` to that leaf."""
    if type(result).__name__ == "Packed":
        result = result.unpack()
    if isinstance(result, (Mapping, TensorDictBase)):
        children = [(key, result[key]) for key in result.keys()]
    elif isinstance(result, (list, tuple)) or getattr(result, "dtype", None) == np.dtype(object):
        children = enumerate(result)
    else:
        return {path: result}
    return {
        leaf_path: leaf
        for key, item in children
        for leaf_path, leaf in flatten_with_paths(item, (*path, key)).items()
    }


def to_numpy(leaf):
    return np.asarray(leaf.cpu() if getattr(leaf, "is_cuda", False) else leaf)


def assert_identical(actual, expected):
    """Assert that `actual` and `expected` have the same keys, libraries, shapes and dtypes.

    Their values may differ only by rounding error.
    """
    actual, expected = flatten_with_paths(actual), flatten_with_paths(expected)
    assert actual.keys() == expected.keys(), actual.keys() ^ expected.keys()
    for path, actual_leaf in actual.items():
        assert type(actual_leaf) is type(expected[path]), path
        actual_leaf, expected_leaf = to_numpy(actual_leaf), to_numpy(expected[path])
        assert (actual_leaf.shape, actual_leaf.dtype) == (
            expected_leaf.shape,
            expected_leaf.dtype,
        ), path
        assert np.array_equal(actual_leaf, expected_leaf) or np.allclose(
            actual_leaf, expected_leaf, 1e-4, 1e-7
        ), path
