"""`Buffer.sample`: uniformity of rows and windows, seeding, and validation of `ends`."""

import collections

import numpy as np
import pytest

import leafwise as lw
from libraries import assert_same


def assert_uniform(samples, valid):
    """Assert that Pearson's chi-squared statistic is at most 6 sigma above its mean."""
    counts = collections.Counter(samples)
    assert set(counts) == set(valid)
    mean, degrees_of_freedom = len(samples) / len(valid), len(valid) - 1
    statistic = sum((count - mean) ** 2 / mean for count in counts.values())
    assert statistic <= degrees_of_freedom + 6 * (2 * degrees_of_freedom) ** 0.5


@pytest.mark.parametrize("envs", [None, 3])
def test_rows_are_sampled_uniformly(envs):
    ids = np.arange(17 * (envs or 1)).reshape((17, envs) if envs else 17)
    buffer = lw.Buffer(10, envs=envs)
    for row in ids:
        buffer.append(row)
    assert_uniform(buffer.sample(9000, 0).tolist(), ids[7:].ravel().tolist())


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("n", [4, 20_000], ids=["rejection sampling", "enumeration"])
def test_valid_windows_are_sampled_uniformly(seed, n):
    rng = np.random.default_rng(seed)
    envs, length, row_count = 1 + seed % 3, 1 + seed % 4, int(rng.integers(30, 200))
    ids = np.arange(row_count * envs).reshape(row_count, envs)
    done, truncated = rng.random((2, row_count, envs)) < 0.12
    buffer = lw.Buffer(80 // envs, envs=envs)
    for index in range(row_count):
        buffer.append(
            {"id": ids[index], "end": {"done": done[index], "cut": 1.0 * truncated[index, :, None]}}
        )
    valid = [
        tuple(ids[start : start + length, env])
        for start in range(row_count - len(buffer), row_count - length + 1)
        for env in range(envs)
        if not (done | truncated)[start : start + length - 1, env].any()
    ]
    batches = [buffer.sample(n, rng, window=length, ends="end")["id"] for _ in range(1 + 1500 // n)]
    assert_uniform(list(map(tuple, np.concatenate(batches))), valid)


def test_windows_wrap_around_the_ring_but_not_past_its_newest_row():
    buffer = lw.Buffer(5)
    for newest in range(20):
        buffer.append(newest)
        if newest >= 4:
            actual = set(map(tuple, buffer.sample(100, 0, window=4)))
            assert actual == {tuple(range(stop - 4, stop)) for stop in (newest, newest + 1)}


@pytest.mark.parametrize(
    "ends",
    [("info", "done"), "info", [("info", "done")], lw.match("*.done"), lambda x: x.dtype == bool],
)
def test_sample_finds_the_only_valid_window(ends):
    done = np.ones(5000, bool)
    done[4000:4002] = False
    buffer = lw.Buffer()
    buffer.extend({"id": np.arange(5000), "info": {"done": done}})
    assert buffer.sample(2, window=3, ends=ends)["id"].tolist() == [[4000, 4001, 4002]] * 2
    with pytest.raises(IndexError, match="no episode in the buffer is long enough for window=4"):
        buffer.sample(2, window=4, ends=ends)


def test_random_numbers_per_window_are_independent_of_buffer_length():
    class CountingGenerator(np.random.Generator):
        def random(self, count):
            counts.append(count)
            return super().random(count)

    counts, buffer = [], lw.Buffer()
    buffer.extend({"done": np.arange(2_000_000) % 10 == 0})
    buffer.sample(64, CountingGenerator(np.random.PCG64(0)), window=6, ends="done")
    assert 64 < sum(counts) < 400


def test_mutating_the_ends_list_invalidates_the_cached_selection():
    buffer, ends = lw.Buffer(), ["a"]
    buffer.extend({"a": [0, 0, 0], "b": [1, 0, 0], "id": [0, 1, 2]})
    assert set(buffer.sample(50, 0, window=2, ends=ends)["id"][:, 0]) == {0, 1}
    ends.append("b")
    assert set(buffer.sample(50, 0, window=2, ends=ends)["id"][:, 0]) == {1}


def test_equal_seeds_give_equal_samples():
    buffer = lw.Buffer()
    buffer.extend(np.arange(1000))
    assert_same(buffer.sample(8, 3), buffer.sample(8, np.random.default_rng(3)))
    np.random.seed(3)
    first, second = buffer.sample(8), buffer.sample(8)
    assert_same(first, buffer.sample(8, np.random.RandomState(3)))
    assert first.tolist() != second.tolist()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"n": 0}, ValueError, "n must be positive"),
        ({"window": 0}, ValueError, "window must be positive"),
        ({"window": 4}, IndexError, "window=4 exceeds the 3 rows"),
        ({"ends": "done"}, TypeError, "pass window="),
        ({"window": 2, "ends": "dome"}, KeyError, "dome"),
        ({"window": 2, "ends": lw.match("z*")}, lw.LeafError, "selects no leaf"),
        ({"window": 2, "ends": "obs"}, lw.LeafError, "at obs: ends= must select .* single bool"),
        ({"window": 2, "ends": "task"}, lw.LeafError, "at task: ends= must select .* single bool"),
        ({"library": "cupy"}, ValueError, "library must be one of"),
    ],
)
def test_sample_rejects_invalid_arguments_and_an_empty_buffer(options, error, message):
    buffer = lw.Buffer()
    buffer.extend({"obs": np.ones((3, 2)), "done": np.zeros(3, bool), "task": "a"})
    with pytest.raises(error, match=message):
        buffer.sample(**{"n": 1, **options})
    buffer.clear()
    with pytest.raises(IndexError, match="empty"):
        buffer.sample(1)


@pytest.mark.parametrize("window", [1, 3])
@pytest.mark.parametrize("invalid", [2, -1, 0.5, np.nan])
def test_ends_rejects_values_other_than_0_and_1(invalid, window):
    """A single invalid flag, appended or assigned, is detected even if its row is not sampled."""
    buffer = lw.Buffer(5000, envs=2)
    buffer.extend({"episode": np.zeros((7000, 2))})
    invalid_row, valid_row = {"episode": np.array([0, invalid])}, {"episode": np.array([0, 1])}
    for write, index in [(buffer.append, -1), (lambda row: buffer.__setitem__(9, row), 9)]:
        assert buffer.sample(1, 0, window=window, ends="episode")["episode"].shape == (1, window)
        write(invalid_row)
        for _ in range(2):
            with pytest.raises(lw.LeafError, match="at episode: ends= flags must be 0 or 1"):
                buffer.sample(1, 0, window=window, ends="episode")
        buffer[index] = valid_row


def test_ends_rejects_episode_ids(lib, tmp_path):
    with lw.Buffer(path=tmp_path / "rows") as writer:
        reader = lw.Buffer.open(tmp_path / "rows")
        writer.extend({"episode": lib.array([0] * 5), "done": lib.array([0, 0, 0, 0, 1])})
        assert reader.sample(2, window=3, ends=["done", "episode"])["done"].shape == (2, 3)
        writer.extend({"episode": lib.array([1, 1, 2, 2]), "done": lib.array([0, 1, 0, 1])})
    with pytest.raises(lw.LeafError, match=r"at episode: .*episode ids"):
        reader.sample(2, window=3, ends="episode")
