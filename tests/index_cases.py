"""Hypothesis strategies for indices and shapes, and a helper that computes NumPy's result."""

import numpy as np
from hypothesis import strategies as st

_SMALL_INTS = st.integers(-4, 4)
_SLICE_BOUNDS = st.none() | _SMALL_INTS
_INDEX_ITEMS = st.one_of(
    _SMALL_INTS,
    st.builds(slice, _SLICE_BOUNDS, _SLICE_BOUNDS, st.sampled_from([None, 1, 2, -1, -2])),
    st.sampled_from([None, ..., slice(None)]),
    st.lists(_SMALL_INTS, max_size=2),
    st.lists(st.integers(-2, 1), min_size=2, max_size=2).map(lambda rows: np.array(rows)[:, None]),
    st.lists(st.booleans(), min_size=2, max_size=3),
    st.just(np.array([[True, False], [False, False], [True, True]])),
)
KEYS = _INDEX_ITEMS | st.lists(_INDEX_ITEMS, max_size=4).map(tuple)
SHAPES = st.sampled_from([(3,), (3, 2), (3, 2, 4), (2, 3, 2, 3), (0, 2), (3, 0), ()])


def try_numpy_index(array, key):
    """Return `array[key]` as an array, or None if NumPy rejects `key`."""
    try:
        return np.asarray(array[key])
    except (IndexError, DeprecationWarning):
        # Before 2.3, NumPy only warns about an out-of-range index if the result is empty.
        return None
