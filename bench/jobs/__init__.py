"""Times end-to-end jobs, each implemented with leafwise and with the fastest alternatives."""

import collections
import dataclasses
import gc
import importlib
import itertools
import time
from collections.abc import Callable

from comparison import assert_identical

LEAFWISE = "leafwise"
MODULES = ("loader", "replay", "training", "checkpoint")
ROUNDS = 7
# From the second round on, a baseline is dropped if it is this many times slower than the fastest
# baseline of its category (libraries, or hand-written loops).
MAX_SLOWDOWN = 3


@dataclasses.dataclass
class Job:
    """An end-to-end task. `unit` names what one call processes, such as "batch".

    `prepare` returns a dict from each implementation's name to a function that starts a round. A
    round is an iterator that yields the result of each call. `check` compares two of these results;
    it is None if `prepare` checks the implementations itself.

    A baseline's name ends in "by hand" if and only if the baseline is a hand-written loop. That
    suffix selects the column in which its ratio is reported.
    """

    name: str
    unit: str
    prepare: Callable[[], dict[str, Callable]]
    check: Callable | None = assert_identical
    clean_up: Callable = lambda: None  # This callback runs after each round, and is not timed.


@dataclasses.dataclass
class Result:
    """The timings of `job`, keyed by implementation name.

    `seconds` is the mean time per call in the implementation's best round, and
    `slowest_call_seconds` is the time of its slowest single call.
    """

    job: Job
    seconds: dict[str, float]
    slowest_call_seconds: dict[str, float]

    def get_fastest_baseline(self, *, handwritten):
        """Return the name of the fastest baseline of one category, or None if there is none.

        The category is hand-written loops if `handwritten` is true, and libraries otherwise.
        """
        names = [
            name
            for name in self.seconds
            if name != LEAFWISE and is_handwritten(name) == handwritten
        ]
        return min(names, key=self.seconds.get, default=None)

    def get_ratio(self, *, handwritten):
        baseline = self.get_fastest_baseline(handwritten=handwritten)
        return None if baseline is None else self.seconds[baseline] / self.seconds[LEAFWISE]


def is_handwritten(implementation_name):
    return implementation_name.endswith("by hand")


def repeat_call(call, call_count):
    return (call() for _ in range(call_count))


def list_jobs(*, include_variants):
    """Return the main jobs.

    If `include_variants` is true, also return the same jobs with other input sizes.
    """
    modules = [importlib.import_module(f"jobs.{name}") for name in MODULES]
    factories = ["create_jobs", "create_job_variants"] if include_variants else ["create_jobs"]
    return [
        job for name in factories for module in modules for job in getattr(module, name, tuple)()
    ]


def warm_up_and_check_results(job, implementations):
    for name in implementations.keys() - {LEAFWISE}:
        try:
            for results in zip(implementations[LEAFWISE](), implementations[name](), strict=True):
                if job.check is not None:
                    job.check(*results)
            job.clean_up()
        except Exception as error:
            error.add_note(f"{job.name}: {name}")
            raise


def time_each_call(job, start_round):
    timestamps = [time.perf_counter(), *(time.perf_counter() for _ in start_round())]
    job.clean_up()
    return [after - before for before, after in itertools.pairwise(timestamps)]


def is_competitive(name, seconds):
    comparable_baselines = [
        other
        for other in seconds
        if other != LEAFWISE and is_handwritten(other) == is_handwritten(name)
    ]
    return seconds[name] < MAX_SLOWDOWN * min(
        seconds[baseline] for baseline in comparable_baselines
    )


def measure_job(job):
    implementations = job.prepare()
    warm_up_and_check_results(job, implementations)
    gc.collect()
    # Garbage collection stays enabled, but skips the objects of the imported libraries.
    gc.freeze()
    call_seconds = {
        name: time_each_call(job, start_round) for name, start_round in implementations.items()
    }
    best_seconds = dict.fromkeys(implementations, float("inf"))
    active_names = list(implementations)
    for round_index in range(ROUNDS):
        for name in active_names[:: -1 if round_index % 2 else 1]:
            start_time = time.perf_counter()
            collections.deque(implementations[name](), 0)
            best_seconds[name] = min(
                best_seconds[name], (time.perf_counter() - start_time) / len(call_seconds[name])
            )
            job.clean_up()
        if round_index > 0:
            active_names = [
                name
                for name in active_names
                if name == LEAFWISE or is_competitive(name, best_seconds)
            ]
    gc.unfreeze()
    return Result(job, best_seconds, {name: max(seconds) for name, seconds in call_seconds.items()})
