"""Matching, worked by hand: two ranks, three all-reduces a step, and one kernel that the profiler dropped.

Times are microseconds from the start of the step. Each all-reduce ends at the same moment on both ranks.

            0      1000      2000      3000      4000      5000      6000      7000
    rank 0            [=== A ===]         [=== B ===]         [=== C ===]
    rank 1                 [= A =]             [= B =]             [= C =]     in step 1
    rank 1                 [= A =]             dropped             [= C =]     in step 2

In step 1 both ranks have three parts, so they are matched in order. In step 2 that would join rank 1's C to rank 0's
B. Rank 1 has fewer parts there, so they are matched by time.
"""

import pytest

from rankwise.pipeline.load import find_files, load
from rankwise.pipeline.workers import ReadSettings
from tests.handmade import collective, save_ranks, step

STEP_US = 7000
ENDS_US = {"A": 2000, "B": 4000, "C": 6000}


def steps_with(names_by_step, length_us):
    events = []
    for index, names in enumerate(names_by_step):
        begin = index * STEP_US
        events.append(step(index + 1, begin, STEP_US))
        events += [collective(begin + ENDS_US[name] - length_us, length_us, members=(0, 1)) for name in names]
    return events


@pytest.fixture
def study(tmp_path):
    ranks = [steps_with(["ABC", "ABC"], length_us=1000), steps_with(["ABC", "AC"], length_us=400)]
    return load(find_files(save_ranks(tmp_path, ranks)), None, ReadSettings()).study


def test_parts_are_matched_in_order_and_around_a_dropped_kernel_by_time(study):
    collective_of_part, recording_of_part = study.matchings[0].collective, study.windows[0].owner
    assert collective_of_part[recording_of_part == 0].tolist() == [0, 1, 2, 3, 4, 5]
    assert collective_of_part[recording_of_part == 1].tolist() == [0, 1, 2, 3, 5]
    assert study.job.collectives.matched.tolist() == [True, True, True, True, False, True]


def test_a_matched_part_splits_into_wait_and_transfer(study):
    """Rank 0 comes 1000 us before the end, and rank 1 only 400. So rank 0 waits for 600, and both transfer for 400."""
    parts = study.job.parts
    in_first = parts.collective == 0
    assert parts.wait[in_first].tolist() == [600_000, 0]
    assert parts.transfer[in_first].tolist() == [400_000, 400_000]
