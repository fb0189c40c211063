"""Merging the spans of the page's timeline."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rankwise.analysis.tables.lanes import Spans, merged


def lane(starts, ends):
    zeros = np.zeros(len(starts), np.int64)
    return Spans(zeros, np.array(starts), np.array(ends), zeros, np.arange(len(starts)), zeros, zeros + 1)


def test_a_worked_example():
    found = merged(lane([0, 2, 6, 12, 40], [1, 5, 7, 30, 41]), quantum_ns=10)
    assert np.stack([found.start, found.end, found.name, found.events], 1).tolist() == [
        [0, 7, 1, 3],
        [12, 30, 3, 1],
        [40, 41, 4, 1],
    ]


@given(st.lists(st.tuples(st.integers(0, 500), st.integers(1, 60)), min_size=1), st.integers(0, 40))
def test_no_event_is_lost_and_none_moves_by_a_quantum(events, quantum_ns):
    starts, ends = [start for start, _ in events], [start + length for start, length in events]
    found = merged(lane(starts, ends), quantum_ns)
    ran = {time for start, end in zip(starts, ends, strict=True) for time in range(start, end)}
    drawn = {time for start, end in zip(found.start, found.end, strict=True) for time in range(start, end)}
    assert found.events.sum() == len(events)
    assert ran <= drawn
    assert all(min(abs(time - other) for other in ran) < quantum_ns for time in drawn - ran)
