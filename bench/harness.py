"""Times single calls of leafwise and its baselines, and checks that their results are equal."""

import gc
import time
from collections.abc import Callable
from dataclasses import dataclass

from comparison import assert_same_values

# The leafwise interfaces that are timed: functions on built-in containers, `Tree` and `Packed`.
PLAIN, TREE, PACKED = INTERFACES = ("plain", "Tree", "Packed")
MIN_ROUNDS = 7
MAX_ROUNDS = 21
ROUND_SECONDS = 0.004
WARM_UP_CALLS = 30
WARM_UP_SECONDS = 0.01


@dataclass
class Cell:
    """One benchmark case, which times a single call in leafwise and in each baseline.

    `prepare` returns a dict from each implementation's name to the callable to time. If
    `needs_new_input` is true, `prepare` is called again for each round. `wait` blocks until a
    result is computed. `tree_group` and `packed_group` name the report groups for the `Tree` and
    `Packed` timings.
    """

    group: str
    name: str
    prepare: Callable[[], dict[str, Callable]]
    wait: Callable = lambda result: None
    needs_new_input: bool = False
    check: Callable = assert_same_values
    tree_group: str | None = None
    packed_group: str = "Packed, other work"


@dataclass
class Result:
    """The timings of one benchmark case, in seconds per call.

    `seconds` is the time of the leafwise API named `interface`. `baseline_seconds` is the time of
    the fastest baseline, whose name is `baseline`.
    """

    group: str
    name: str
    interface: str
    seconds: float
    baseline: str
    baseline_seconds: float

    @property
    def ratio(self):
        return self.baseline_seconds / self.seconds


def time_calls(call, wait, call_count):
    """Return the mean seconds per call over `call_count` calls."""
    start = time.perf_counter()
    if wait is Cell.wait:
        for _ in range(call_count):
            call()
    else:
        for _ in range(call_count):
            wait(call())
    return (time.perf_counter() - start) / call_count


def check_results(cell, implementations):
    """Raise an exception unless all `implementations` return the same result."""
    first, *others = implementations
    expected = implementations[first]()
    for name in others:
        try:
            cell.check(expected, implementations[name](), cell.name)
        except Exception as error:
            error.add_note(f"{cell.group}, {cell.name}: {name}")
            raise


def calibrate_call_counts(cell, implementations):
    """Warm up `implementations`, and return a dict from each name to its call count per round.

    Baselines that take at least four times as long as the fastest baseline are omitted.
    """
    single_call_seconds = {
        name: min(time_calls(call, cell.wait, 1) for _ in range(2))
        for name, call in implementations.items()
    }
    fastest_baseline_seconds = min(
        seconds for name, seconds in single_call_seconds.items() if name not in INTERFACES
    )
    call_counts = {}
    for name, call in implementations.items():
        if name in INTERFACES or single_call_seconds[name] < 4 * fastest_baseline_seconds:
            time_calls(
                call,
                cell.wait,
                min(WARM_UP_CALLS, int(WARM_UP_SECONDS / single_call_seconds[name]) + 1),
            )
            call_counts[name] = max(1, round(ROUND_SECONDS / time_calls(call, cell.wait, 2)))
    return call_counts


def measure_cell(cell):
    """Time the benchmark case `cell`, and return one `Result` for each leafwise interface."""
    implementations = cell.prepare()
    check_results(cell, implementations)
    gc.collect()
    call_counts = (
        dict.fromkeys(implementations, 1)
        if cell.needs_new_input
        else calibrate_call_counts(cell, implementations)
    )
    best_seconds = dict.fromkeys(call_counts, float("inf"))
    interfaces = [name for name in INTERFACES if name in call_counts]
    # Cases that measure the first call run only once, because JAX compilation takes seconds.
    round_count = 1 if cell.group.endswith("first call") else MAX_ROUNDS
    for round_number in range(1, round_count + 1):
        if cell.needs_new_input:
            implementations = cell.prepare()
        for name in list(call_counts)[:: -1 if round_number % 2 else 1]:
            best_seconds[name] = min(
                best_seconds[name], time_calls(implementations[name], cell.wait, call_counts[name])
            )
        baseline = min(best_seconds.keys() - set(interfaces), key=best_seconds.get)
        # A small difference in time needs more rounds to be distinguished from noise. After
        # `MIN_ROUNDS` rounds, keep timing an implementation only if its time is within a factor of
        # `max_ratio` of the fastest baseline's time.
        if round_number == MIN_ROUNDS:
            # JAX and MLX compute on other threads, so their timings are noisier.
            max_ratio = 1.25 if cell.wait is Cell.wait else 2
            call_counts = {
                name: call_counts[name]
                for name in call_counts
                if 1 / max_ratio < best_seconds[baseline] / best_seconds[name] < max_ratio
            }
            if call_counts.keys().isdisjoint(interfaces):
                break
    groups = {TREE: cell.tree_group or cell.group, PACKED: cell.packed_group}
    return [
        Result(
            groups.get(name, cell.group),
            cell.name,
            name,
            best_seconds[name],
            baseline,
            best_seconds[baseline],
        )
        for name in interfaces
    ]
