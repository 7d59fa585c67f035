"""Private library functions are used only for speed: the tests also pass without them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.needs("torch", "jax", "mlx")

TESTS_DIRECTORY = Path(__file__).parent.parent
# This script hides the private names while leafwise imports its backends. It then restores them,
# because the libraries use them internally, and runs pytest.
PYTEST_WITHOUT_PRIVATE_NAMES = """
import importlib, sys, pytest, torch, jax.numpy, jax.core

hidden = []
for module_name, class_name, names in [
    ("torch", "", [name for name in dir(torch) if name.startswith("_foreach_")]),
    ("torch", "", ["unsafe_split_with_sizes"]),
    ("torch", "UntypedStorage", ["_new_shared"]),
    ("torch._C", "", ["_len_torch_dispatch_stack"]),
    ("torch._utils", "", ["_flatten_dense_tensors", "_unflatten_dense_tensors"]),
    ("jax._src.core", "", ["trace_state_clean"]),
    ("jaxlib.xla_client", "", ["batched_device_put"]),
]:
    owner = importlib.import_module(module_name)
    owner = getattr(owner, class_name) if class_name else owner
    for name in names:
        hidden.append((owner, name, vars(owner).get(name)))
        setattr(owner, name, None)
import leafwise.ipc.tensors, leafwise.backends.jax.backend
for owner, name, value in hidden:
    setattr(owner, name, value) if value is not None else delattr(owner, name)
sys.exit(pytest.main(sys.argv[1:]))
"""
# Each suite has its test files, and the expression for pytest's `-k` option.
SUITES = {
    "split": (["ops/test_cut.py"], "not numpy and not mlx"),
    "join": (["ops/test_join.py"], "not numpy and not mlx"),
    "loading": (["loading/test_data_loader.py"], "not numpy and not mlx"),
    # JAX's private functions only move data, which the split and join suites cover.
    "arithmetic": (["ops/test_math.py"], "torch"),
    # The public fallbacks give the same values, but dispatch more operations.
    "device": (
        ["backends/test_transfer.py", "backends/test_device_arithmetic.py"],
        "not jax and not many_chunks and not operation_count",
    ),
}


def test_script_hides_every_private_name():
    source_directory = TESTS_DIRECTORY.parent / "src/leafwise"
    source = "".join(path.read_text() for path in source_directory.rglob("*.py"))
    names = re.findall(r'get_private_api\(\s*"[\w.]+",\s*f?"(?:\w+\.)?(_foreach_|\w+)', source)
    not_hidden = {name for name in names if f'"{name}"' not in PYTEST_WITHOUT_PRIVATE_NAMES}
    # `ShapedArray` is used only for an argument of `batched_device_put`.
    assert not_hidden == {"ShapedArray"}


@pytest.mark.parametrize("suite", SUITES)
def test_suite_passes_without_private_names(suite):
    file_names, keyword_expression = SUITES[suite]
    paths = [TESTS_DIRECTORY / name for name in file_names]
    options = ["-q", "-p", "no:cacheprovider", "-k", keyword_expression]
    process = subprocess.run(
        [sys.executable, "-c", PYTEST_WITHOUT_PRIVATE_NAMES, *paths, *options],
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout[-4000:]
