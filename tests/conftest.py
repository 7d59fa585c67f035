import importlib
import os
import re
from importlib.metadata import PackageNotFoundError, version

import pytest
from hypothesis import HealthCheck, settings
from packaging.specifiers import SpecifierSet

import leafwise as lw
from leafwise.backends.registry import get_backend_by_name
from libraries import NAMES, Library

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
# The Hugging Face client raises an overflow error if this timeout is much longer.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "600"
# Busy-waiting OpenMP threads would slow the other test process, so make them sleep.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
LIBRARY_FIXTURES = ("lib", "other_lib", "autodiff")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Run a test on CUDA, and on the CPU with the accelerator code paths forced on."""
    for library in ("torch", "jax") if request.param == "cpu" else ():
        monkeypatch.setattr(get_backend_by_name(library), "forces_device_routes", True)
    return request.param


def pytest_addoption(parser):
    parser.addoption("--numpy-only", action="store_true", help="deselect tests of other libraries")
    parser.addoption("--gpu", action="store_true", help="put torch's and JAX's arrays on CUDA")
    parser.addoption(
        "--expect", choices=["compiled", "interpreted"], help="the build that must be under test"
    )


def pytest_configure(config):
    os.environ["JAX_PLATFORMS"] = "cuda,cpu" if config.getoption("gpu") else "cpu"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Several processes share the GPU.
    if config.getoption("gpu") and not importlib.import_module("torch").cuda.is_available():
        raise pytest.UsageError("--gpu needs a CUDA device, and a build of torch that supports it")
    expected = config.getoption("expect")
    if expected and (expected == "compiled") != lw.COMPILED:
        raise pytest.UsageError(f"expected the {expected} build, got {lw.__file__}")


def pytest_ignore_collect(collection_path, config):
    """Skip a test module without importing it, if a library in its `needs` marker is missing."""
    if collection_path.suffix != ".py":
        return None
    marker = re.search(
        r"^pytestmark = [^=]*?needs\(\s*(\"[^)]*)\)", collection_path.read_text(), re.M
    )
    if marker and (
        config.getoption("numpy_only") or (config.getoption("gpu") and "mlx" in marker[1])
    ):
        return True
    return None


def uses_gpu(item):
    if item.get_closest_marker("gpu"):
        return True
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    has_device_arrays = any(
        parameters[fixture].name != "numpy" for fixture in LIBRARY_FIXTURES if fixture in parameters
    )
    return has_device_arrays and not item.get_closest_marker("cpu_only")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not item.config.getoption("gpu"):
        pytest.skip("needs a CUDA device: run `make test-gpu`")


def pytest_collection_modifyitems(config, items):
    def is_deselected(item):
        if config.getoption("gpu") and not uses_gpu(item):
            return True
        if config.getoption("numpy_only") and "autodiff" in item.fixturenames:
            return True
        needs = [pair for mark in item.iter_markers("needs") for pair in mark.kwargs.items()]
        try:
            return any(version(name) not in SpecifierSet(specifier) for name, specifier in needs)
        except PackageNotFoundError:
            if config.getoption("expect") and not config.getoption("numpy_only"):
                # Re-raise, because a library may be missing only in the environments of
                # checks/versions.
                raise
            return True

    config.hook.pytest_deselected(items=[item for item in items if is_deselected(item)])
    items[:] = [item for item in items if not is_deselected(item)]


def pytest_generate_tests(metafunc):
    on_gpu = metafunc.config.getoption("gpu")
    names = NAMES[:1] if metafunc.config.getoption("numpy_only") else NAMES[:3] if on_gpu else NAMES
    for fixture in LIBRARY_FIXTURES:
        if fixture in metafunc.fixturenames:
            selected_names = names[1:] if fixture == "autodiff" else names
            libraries = [Library(name, "cuda" if on_gpu else "cpu") for name in selected_names]
            metafunc.parametrize(fixture, libraries, ids=repr)
