"""The replay, worked by hand: two ranks compute, and then all-reduce. Rank 1 is the slower.

Every step looks like this, in milliseconds:

            0           4           8     10
    rank 0  [  compute  ]    wait   [ all- ]
    rank 1  [        compute        [reduce]

The graph holds the work and the dependencies, but not the wait:

    compute on rank 0 (4) --+                    +--> transfer on rank 0 (2)
                            +--> last arrival ---+
    compute on rank 1 (8) --+                    +--> transfer on rank 1 (2)

So a step takes max(4, 8) + 2 = 10 ms.
"""

import numpy as np
import pytest

from rankwise.analysis.job.replay import Change
from rankwise.analysis.rank.labels import Cost
from rankwise.pipeline.load import find_files, load
from rankwise.pipeline.workers import ReadSettings
from tests.handmade import collective, kernel, save_ranks, step

MS = 1_000_000  # the replay counts nanoseconds, and traces microseconds


def three_steps(compute_us):
    events = []
    for index in range(3):
        begin = index * 10_000
        events.append(step(index + 1, begin, 10_000))
        events.append(kernel("gemm", begin, compute_us))
        events.append(collective(begin + compute_us, 10_000 - compute_us, members=(0, 1), stream=7))
    return events


@pytest.fixture
def study(tmp_path):
    return load(find_files(save_ranks(tmp_path, [three_steps(4000), three_steps(8000)])), None, ReadSettings()).study


def faster_compute(job, rank, by_ms):
    computes = job.node_totals(np.where(job.pieces_with_cost(Cost.COMPUTE), job.pieces.time, 0)) > 0
    return Change(saved=np.where(computes & (job.node_row == rank), by_ms * MS, 0.0))


def test_the_unchanged_replay_gives_the_recorded_steps(study):
    assert study.replay.step_ns.tolist() == [10 * MS, 10 * MS, 10 * MS]


@pytest.mark.parametrize(
    ("rank", "by_ms", "gain_ms"),
    [
        (0, 3, 0),  # max(1, 8) + 2 = 10: rank 0 only waits longer
        (1, 3, 3),  # max(4, 5) + 2 = 7
        (1, 6, 4),  # max(4, 2) + 2 = 6: rank 0 is now the last to arrive
    ],
)
def test_a_faster_rank_gains_only_while_it_is_the_last_to_arrive(study, rank, by_ms, gain_ms):
    assert study.replay.gain_ns(study.main_steps, faster_compute(study.job, rank, by_ms)) == gain_ms * MS


def test_gains_do_not_add_up(study):
    """Alone, these two changes gain 0 and 4 ms. Together they give max(1, 2) + 2 = 4, and gain 6."""
    both = faster_compute(study.job, rank=0, by_ms=3) + faster_compute(study.job, rank=1, by_ms=6)
    assert study.replay.gain_ns(study.main_steps, both) == 6 * MS
