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


KEYS = st.lists(st.one_of(st.integers(0, 9), st.integers(0, 2**40)), max_size=30)


@given(KEYS, KEYS)
def test_a_numbering_gives_known_keys_their_order_and_others_none(keys, asked):
    known, numbering = sorted(set(keys)), arrays.Numbering(np.array(keys, np.int64))
    expected = [known.index(key) if key in known else -1 for key in keys + asked]
    assert numbering.count == len(known)
    assert numbering.of(np.array(keys + asked, np.int64)).tolist() == expected


@given(st.lists(st.tuples(st.integers(-2, 1), st.sampled_from([0, 1, 2, -(2**15), 2**15 - 1])), max_size=40))
def test_rows_are_numbered_in_the_order_of_their_last_column(rows):
    known = sorted({row[::-1] for row in rows})
    assert arrays.row_numbers(*columns(rows).astype(np.int16)).tolist() == [known.index(row[::-1]) for row in rows]


def test_long_arrays_give_the_same_a_block_at_a_time():
    draw = np.random.default_rng(0)
    keys, values = (
        draw.integers(50, size=3 * arrays.BLOCK + 5, dtype=np.int16),
        draw.integers(99, size=3 * arrays.BLOCK + 5),
    )
    np.testing.assert_array_equal(arrays.sum_by(keys, values / 7, 60), np.bincount(keys, values / 7, 60))
    np.testing.assert_array_equal(arrays.positions_of(keys > 40), np.flatnonzero(keys > 40))
    last_largest = [np.flatnonzero((keys == key) & (values == 98))[-1] for key in range(50)]
    assert arrays.argmax_by(keys, values, 51).tolist() == [*last_largest, -1]
