"""Tests of iteration over `prefetch_to_device`, with and without a background thread."""

import gc
import itertools
import threading
import time
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import leafwise as lw
from libraries import assert_same

pytestmark = pytest.mark.parametrize("threaded", [False, True])


def generate_batches(count, log=None):
    """Yield `count` batches that reuse one array, as many environments and loaders do."""
    array = np.zeros(2)
    for step in range(count):
        array[:] = step
        if log is not None:
            log.append(threading.current_thread())
        yield {"x": array}


def get_steps(batches):
    return [int(batch["x"][0]) for batch in batches]


def count_threads():
    return sum(thread.name == "leafwise prefetch" for thread in threading.enumerate())


@pytest.mark.cpu_only
def test_a_consumer_may_keep_every_batch_of_a_source_that_reuses_its_arrays(lib, threaded):
    options = {"library": lib.name, "threaded": threaded}
    batches = list(lw.prefetch_to_device(generate_batches(9), "cpu", **options))
    assert get_steps(batches) == list(range(9))
    assert all(lib.is_array(batch["x"]) for batch in batches)


@pytest.mark.cpu_only
def test_a_write_to_a_batch_leaves_the_source_unchanged(lib, threaded):
    def make_batch():
        return {"x": lib.array([1, 2]), "names": np.array(["a", "b"]), "text": lw.Rows("cd")}

    source = [make_batch()]
    (batch,) = lw.prefetch_to_device(source, "cpu", threaded=threaded)
    assert_same(batch, make_batch())
    lw.setitem(batch, 0, lw.getitem(batch, 1))
    assert_same(source[0], make_batch())


@given(size=st.integers(1, 4), lengths=st.lists(st.integers(0, 5), max_size=4))
def test_loops_over_a_one_shot_iterator_lose_no_batch(threaded, size, lengths):
    log, steps = [], []
    batches = lw.prefetch_to_device(generate_batches(12, log), "cpu", size=size, threaded=threaded)
    for length in lengths:
        steps += get_steps(itertools.islice(batches, length))
        assert count_threads() == 0
        assert batches.consumed_count == len(steps)
        assert len(log) <= len(steps) + size
        assert threaded or len(steps) == 0 or len(log) == min(12, len(steps) + size)
    assert steps + get_steps(batches) == list(range(12))
    assert all((thread is not threading.current_thread()) == threaded for thread in log)


def test_each_loop_over_a_list_restarts_at_the_first_batch(threaded):
    batches = lw.prefetch_to_device(
        [{"x": np.full(1, n)} for n in range(5)], "cpu", threaded=threaded
    )
    assert len(batches) == 5
    assert get_steps(itertools.islice(batches, 2)) == [0, 1]
    assert batches.consumed_count == 2
    assert get_steps(batches) == [0, 1, 2, 3, 4]
    assert batches.consumed_count == 5


def test_a_source_error_is_raised_after_the_preceding_batches(threaded):
    source = map(lambda step: {"x": np.full(1, 6 // (3 - step))}, range(5))  # noqa: C417
    batches, steps = lw.prefetch_to_device(source, "cpu", size=4, threaded=threaded), []
    with pytest.raises(ZeroDivisionError):
        steps.extend(int(batch["x"][0]) for batch in batches)
    assert (steps, batches.consumed_count, count_threads()) == ([2, 3, 6], 3, 0)
    assert get_steps(batches) == [-6]


def test_a_transfer_error_is_raised_at_the_index_of_its_batch(threaded):
    source = [{"x": np.ones(1)}, {"x": object()}]
    iterator = iter(lw.prefetch_to_device(source, "cpu", threaded=threaded))
    assert get_steps([next(iterator)]) == [1]
    with pytest.raises(lw.LeafError, match="at x"):
        next(iterator)


def test_keyboard_interrupt_loses_no_batch(threaded):
    def read_batch(step):
        if step == 2:
            raise KeyboardInterrupt
        return {"x": np.full(1, step)}

    batches, steps = lw.prefetch_to_device(map(read_batch, range(5)), "cpu", threaded=threaded), []
    with pytest.raises(KeyboardInterrupt):
        steps.extend(int(batch["x"][0]) for batch in batches)
    assert steps + get_steps(batches) == [0, 1, 3, 4]


def test_a_new_iterator_invalidates_the_active_iterator(threaded):
    batches = lw.prefetch_to_device(generate_batches(4), "cpu", threaded=threaded)
    older = iter(batches)
    assert get_steps([next(older), *batches]) == [0, 1, 2, 3]
    with pytest.raises(RuntimeError, match="a newer loop"):
        next(older)
    assert count_threads() == 0


def test_prefetcher_holds_no_reference_to_a_yielded_batch(threaded):
    iterator = iter(lw.prefetch_to_device(generate_batches(9), "cpu", threaded=threaded))
    reference = weakref.ref(next(iterator)["x"])
    # In a free-threaded build, the thread that created the array frees it when it next runs.
    deadline = time.monotonic() + 10
    while reference() is not None and time.monotonic() < deadline:
        gc.collect()
    assert reference() is None


def test_invalid_arguments_are_rejected_before_iteration(threaded):
    with pytest.raises(ValueError, match="size must be positive, got 0"):
        lw.prefetch_to_device([], "cpu", size=0, threaded=threaded)
    with pytest.raises(ValueError, match="library must be one of"):
        lw.prefetch_to_device([], "cpu", library="keras", threaded=threaded)
    with pytest.raises(TypeError, match="batches must be iterable, got int"):
        lw.prefetch_to_device(3, "cpu", threaded=threaded)
    with pytest.raises(TypeError, match="got None"):
        lw.prefetch_to_device([], None, threaded=threaded)


def test_source_that_resets_itself_is_read_in_every_epoch(threaded):
    class Loader:
        def __iter__(self):
            self.batches = generate_batches(4)
            return self

        def __next__(self):
            return next(self.batches)

    batches = lw.prefetch_to_device(Loader(), "cpu", threaded=threaded)
    assert [get_steps(batches) for _ in range(2)] == [[0, 1, 2, 3]] * 2
    assert batches.consumed_count == 4


def test_conversion_error_names_the_public_function(threaded):
    with pytest.raises(lw.LeafError, match=r"^prefetch_to_device: at x"):
        list(lw.prefetch_to_device([{"x": object()}], "cpu", threaded=threaded))
