"""Operations on JAX's CPU arrays run in NumPy, and must give the same results as JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import leafwise as lw
from leafwise.backends.jax.backend import MAX_BLOCKED_ROW_BYTES, UNSTACK_BLOCK_ROWS
from leafwise.backends.jax.host import LARGE_BYTES
from libraries import assert_same, reference_map
from strategies import raises_at

pytestmark = pytest.mark.needs("jax")

ROW_COUNT = 6


def make_tree():
    rng = np.random.default_rng(0)
    return [
        {
            "x": jnp.asarray(rng.random((ROW_COUNT, 3), "float32")),
            "half": jnp.asarray(rng.random((ROW_COUNT, 1, 2)), jnp.bfloat16),
            "n": jnp.arange(ROW_COUNT),
            "flag": jnp.arange(ROW_COUNT) > 2,
        }
    ]


def make_indices(n):
    return np.array([n % ROW_COUNT, -1 - n % 5, 2])


def make_mask(n):
    return jnp.asarray(np.arange(ROW_COUNT) < n % ROW_COUNT)


def to_float16(x):
    return x.astype("float16") if jnp.issubdtype(x.dtype, jnp.floating) else x


def select_or_reverse(x, n):
    return jnp.where(make_mask(n).reshape(-1, *[1] * (x.ndim - 1)), x, x[::-1])


# Each entry pairs a leafwise operation on a tree with the equivalent JAX operation on a leaf. The
# tests change `n` to vary the arguments of the operation.
OPERATIONS = {
    "row": (
        lambda tree, n: lw.getitem(tree, n % 12 - ROW_COUNT),
        lambda x, n: x[n % 12 - ROW_COUNT],
    ),
    "slice": (
        lambda tree, n: lw.getitem(tree, slice(n % 5, n % 5 + 2)),
        lambda x, n: x[n % 5 :][:2],
    ),
    "no rows": (lambda tree, n: lw.getitem(tree, slice(4, n % 5)), lambda x, n: x[:0]),
    "rows": (
        lambda tree, n: lw.index_select(tree, 0, make_indices(n)),
        lambda x, n: x[make_indices(n)],
    ),
    "reshape": (
        lambda tree, n: lw.reshape(tree, (2, -1), batch_ndim=1),
        lambda x, n: x.reshape(2, 3, *x.shape[1:]),
    ),
    "unsqueeze": (lambda tree, n: lw.unsqueeze(tree, -1), lambda x, n: x[..., None]),
    "copy": (lambda tree, n: lw.copy(tree), lambda x, n: x),
    "ones": (lambda tree, n: lw.ones_like(tree), lambda x, n: jnp.ones_like(x)),
    "cast": (lambda tree, n: lw.to(tree, dtype="float16"), lambda x, n: to_float16(x)),
    "where": (
        lambda tree, n: lw.where(make_mask(n), tree, lw.getitem(tree, slice(None, None, -1))),
        select_or_reverse,
    ),
}


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("device", [None, 2])
def test_results_match_jax_in_value_device_and_committed_flag(name, device):
    tree_operation, leaf_operation = OPERATIONS[name]
    tree = make_tree() if device is None else jax.device_put(make_tree(), jax.devices()[device])
    for n in range(12):
        actual, expected = (
            tree_operation(tree, n),
            reference_map(lambda x, n=n: leaf_operation(x, n), tree),
        )
        assert_same(actual, expected)
        for leaf, like in zip(lw.leaves(actual), lw.leaves(expected), strict=True):
            assert (leaf.device, leaf.committed) == (like.device, like.committed)


def test_getitem_rejects_out_of_range_index():
    for key in (ROW_COUNT, -ROW_COUNT - 1, [0, ROW_COUNT], [-ROW_COUNT - 1, 0]):
        with raises_at(IndexError, (0, "flag"), "out of"):
            lw.getitem(make_tree(), key)


def test_copies_have_separate_memory_and_uncast_leaves_pass_through():
    tree = [jnp.ones(3), jnp.ones(3), jnp.arange(3)]
    results = [*lw.copy(tree), *lw.zeros_like(tree)]
    assert lw.to(tree, dtype="float16")[2] is tree[2]
    assert len({array.unsafe_buffer_pointer() for array in tree + results}) == 9


def test_repeated_unstack_compiles_nothing_after_the_first_call(caplog):
    tree = [jnp.ones((64, width)) for width in range(1, 11)]
    lw.unstack(tree)  # The first call compiles one block for each row shape.
    with jax.log_compiles():
        for _ in range(300):
            rows = lw.unstack(tree)
    assert (len(rows), caplog.records) == (64, [])


@pytest.mark.parametrize("name", ["sum", "mean", "std", "min", "max"])
def test_reductions_return_committed_jax_arrays_without_warnings(name):
    device = jax.devices()[1]
    tree = jax.device_put([jnp.arange(6.0).reshape(2, 3), jnp.array(9.0)], device)
    actual = getattr(lw, name)(tree)
    assert_same(actual, getattr(jnp, name)(jnp.append(*tree)), rtol=1e-6)
    assert (actual.device, actual.committed) == (device, True)
    overflowing = [jnp.full(2, 3e38), jnp.full(2, jnp.inf)]  # NumPy would warn about overflow.
    assert_same(getattr(lw, name)(overflowing), getattr(jnp, name)(jnp.append(*overflowing)))


@pytest.mark.parametrize(
    "get_first_row", [lambda tree: lw.getitem(tree, 0), lambda tree: lw.unstack(tree)[0]]
)
def test_rows_of_a_constant_stay_concrete_under_jit(get_first_row):
    tree = {key: jnp.arange(2, 7) for key in "abc"}
    assert jax.jit(lambda x: x * int(get_first_row(tree)["a"]))(1.5) == 3


@pytest.mark.parametrize("is_committed", [False, True])
@pytest.mark.parametrize("dtype", ["int32", "bfloat16"])
def test_unstack_compiles_nothing_for_a_new_row_count(is_committed, dtype, caplog):
    def check_unstack(row_count):
        host = (np.arange(row_count * 3).reshape(3, row_count) % 101).astype(jnp.dtype(dtype))
        array = jax.device_put(host, jax.devices()[1] if is_committed else None)
        rows = lw.unstack(array, dim=1)
        assert [row.tolist() for row in rows] == host.T.tolist()
        assert {(row.committed, row.device, row.dtype) for row in rows} == {
            (is_committed, array.device, array.dtype)
        }

    check_unstack(32)
    with jax.log_compiles():
        for row_count in (31, 33, 47, 48, 100):
            check_unstack(row_count)
    assert caplog.messages == []


@pytest.mark.parametrize("row_count", [2 * UNSTACK_BLOCK_ROWS - 1, 2 * UNSTACK_BLOCK_ROWS])
@pytest.mark.parametrize("row_bytes", [MAX_BLOCKED_ROW_BYTES - 4, MAX_BLOCKED_ROW_BYTES])
def test_unstack_is_correct_around_the_block_thresholds(row_count, row_bytes):
    host = np.arange(row_count * row_bytes // 4, dtype="int32").reshape(row_count, -1)
    assert_same(lw.unstack(jax.device_put(host)), [jax.device_put(row) for row in host])


@pytest.mark.parametrize("nbytes", [LARGE_BYTES - 16, LARGE_BYTES])
def test_results_are_correct_around_the_alignment_threshold(nbytes):
    host = np.arange(nbytes // 4, dtype="int32").reshape(4, -1)
    array, indices = lw.to(host, library="jax"), np.array([3, -4, 1, 1])
    rows = [jax.device_put(row) for row in host]
    for actual, expected in [
        (array, host),
        (lw.stack(rows), host),
        (lw.stack(rows, 1), host.T),
        (lw.cat(rows), host.ravel()),
        (lw.swapaxes(array, 0, 1), host.T),
        (lw.getitem(array, indices), host[indices]),
    ]:
        assert_same(actual, jax.device_put(expected))
    with pytest.raises(IndexError, match=r"index 4 is out of (bounds|range)"):
        lw.getitem(array, np.array([0, 4]))
