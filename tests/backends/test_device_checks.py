"""Tests that checking the values of a device array copies only a small result to the host."""

import math

import numpy as np
import pytest
import torch

import leafwise as lw
from devices import count_operations
from libraries import Library

pytestmark = pytest.mark.needs("torch", "jax")


@pytest.mark.parametrize(("function", "fill"), [(lw.all, True), (lw.any, False)])
@pytest.mark.parametrize("has_exception", [False, True])
def test_all_and_any_synchronize_once(device, function, fill, has_exception):
    tree = [torch.full((100,), fill, device=device) for _ in range(10)]
    tree[7][50] = fill != has_exception
    with count_operations(device) as counter:
        assert function(tree) is (fill != has_exception)
    assert counter.wait_count == 1


@pytest.mark.parametrize("library", ["torch", "jax"])
@pytest.mark.parametrize(
    ("source_dtype", "value", "target_dtype", "is_lossless"),
    [
        ("float32", 0.1, "float16", True),
        ("float32", math.nan, "float16", True),
        ("float32", -math.inf, "float16", True),
        ("float32", -7e4, "float16", False),
        ("float32", 3, "int8", True),
        ("float32", 128, "int8", False),
        ("float32", -1e-10, "int8", False),
        ("float32", math.nan, "int8", False),
        ("float32", math.inf, "int8", False),
        ("int32", 127, "int8", True),
        ("int32", -129, "int8", False),
    ],
)
def test_narrowing_write_is_checked_on_the_device(
    device, library, source_dtype, value, target_dtype, is_lossless
):
    lib, values = Library(library, device), np.tile(np.array([-5, 5], source_dtype), 500)
    values[600] = value
    target, source = [lib.array(np.zeros(1000), target_dtype)], [lib.array(values)]
    with count_operations(device) as counter:
        if is_lossless:
            lw.setitem(target, slice(None), source)
        else:
            with pytest.raises(lw.LeafError, match=f"cannot be converted to {target_dtype}"):
                lw.setitem(target, slice(None), source)
    assert counter.elements_read <= 3
    expected = values.astype(target_dtype) if is_lossless else np.zeros(1000)
    np.testing.assert_array_equal(target[0].tolist(), expected)
