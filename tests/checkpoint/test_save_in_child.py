"""`save(wait=False)` in child processes that multiprocessing starts."""

import multiprocessing
import resource
import subprocess
import sys

import numpy as np
import pytest

import leafwise as lw


def save_in_background(path):
    lw.save(np.ones(3_000_000), path, wait=False)


def save_to_a_full_disk(path):
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
    save_in_background(path)


def save_in_pool(context, path):
    with context.Pool(1) as pool:
        pool.map(save_in_background, [path])


def save_in_process(context, path):
    child = context.Process(target=save_to_a_full_disk, args=(path,))
    child.start()
    child.join()
    sys.exit(child.exitcode)


def run_script(*arguments):
    return subprocess.run([sys.executable, __file__, *arguments], capture_output=True, timeout=120)


def test_save_completes_if_a_pool_terminates_its_workers(tmp_path):
    assert run_script("save_in_pool", "fork", tmp_path / "a").returncode == 0
    assert lw.load(tmp_path / "a").sum() == 3_000_000


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_unretrieved_error_sets_the_exit_status_of_the_child(tmp_path, method):
    result = run_script("save_in_process", method, tmp_path / "a")
    assert (result.returncode, b"its error was never retrieved" in result.stderr) == (1, True)


if __name__ == "__main__":
    globals()[sys.argv[1]](multiprocessing.get_context(sys.argv[2]), sys.argv[3])
