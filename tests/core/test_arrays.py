import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rankwise.core import arrays

intervals = st.lists(st.tuples(st.integers(0, 40), st.integers(1, 15)), max_size=25).map(
    lambda pairs: sorted(((start, start + length) for start, length in pairs), key=lambda each: (each[0], -each[1]))
)


def columns(pairs):
    return np.array(pairs, np.int64).reshape(-1, 2).T


@given(intervals)
def test_union_covers_the_same_instants_without_overlap(pairs):
    start, end = arrays.union(*columns(pairs))
    covered = [time for low, high in zip(start, end, strict=True) for time in range(low, high)]
    assert covered == sorted({time for low, high in pairs for time in range(low, high)})


@given(intervals)
def test_innermost_is_the_latest_open_interval_even_without_nesting(pairs):
    expected = [max((i for i, (low, high) in enumerate(pairs) if low <= t < high), default=-1) for t in range(60)]
    assert arrays.innermost(*columns(pairs), np.arange(60)).tolist() == expected


@given(st.lists(st.integers(0, 5), max_size=30))
def test_ordinals_count_earlier_equals(keys):
    assert arrays.ordinals(np.array(keys, np.int64)).tolist() == [keys[:i].count(key) for i, key in enumerate(keys)]


def test_medians_pass_over_nan():
    matrix = np.array([[1, 4, np.nan, 2, 9], [np.nan] * 5])
    np.testing.assert_array_equal(arrays.median_along(matrix, 1), [3, np.nan])
    np.testing.assert_array_equal(arrays.median_along(matrix, 1, lower=True), [2, np.nan])
