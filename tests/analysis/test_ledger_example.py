"""A worked example of the ledger: four ranks that compute and then all-reduce, in five steps.

Each rank's compute, in milliseconds:

    step      1    2    3    4    5
    rank 0  100  100  100  100  100
    rank 1  100  100  100  150  100     50 more in step 4
    rank 2  120  120  120  120  120     20 more in every step
    rank 3  100  100  100  100  100

The all-reduce ends 10 ms after the last rank arrives. So step 4 takes 160 ms, and the others 130 ms.
"""

import numpy as np
import pytest

import rankwise
from rankwise.analysis.findings.detectors.sporadic import find_occasional_stragglers
from rankwise.analysis.findings.detectors.stragglers import find_stragglers
from rankwise.analysis.findings.ledger import Ledger
from rankwise.analysis.results import Cause
from tests.handmade import collective, kernel, save_ranks, step

MS_IN_US = 1000  # traces count microseconds
MS_IN_NS = 1_000_000  # and the ledger nanoseconds
TRANSFER_MS = 10
COMPUTE_MS = np.array(
    [
        [100, 100, 100, 100, 100],
        [100, 100, 100, 150, 100],
        [120, 120, 120, 120, 120],
        [100, 100, 100, 100, 100],
    ]
)


def events_of(rank):
    events, start = [], 0
    for column in range(5):
        compute = int(COMPUTE_MS[rank, column]) * MS_IN_US
        length = (int(COMPUTE_MS[:, column].max()) + TRANSFER_MS) * MS_IN_US
        events += [
            step(column + 1, start, length),
            kernel("gemm", start, compute),
            collective(start + compute, length - compute, range(4), stream=7, Seq=column + 1),
        ]
        start += length
    return events


@pytest.fixture
def ledger(tmp_path):
    study = rankwise.analyze(save_ranks(tmp_path, [events_of(rank) for rank in range(4)]), workers=1)._loaded.study
    return Ledger(study, study.main_steps)


def unexplained_ms(ledger):
    return (ledger.matrix(Cause.COMPUTE) / MS_IN_NS).round(3).tolist()


def test_a_new_ledger_holds_all_the_compute_and_none_of_the_waiting(ledger):
    assert unexplained_ms(ledger) == COMPUTE_MS.tolist()
    (peers,) = ledger.peers(Cause.COMPUTE)
    assert ledger.ranks(peers.rows) == [0, 1, 2, 3]


def test_each_detector_sees_only_what_those_before_it_left(ledger):
    (always_late,) = find_stragglers(ledger)
    assert always_late.ranks == [2]
    ledger.add(always_late)
    assert unexplained_ms(ledger) == [
        [100, 100, 100, 100, 100],
        [100, 100, 100, 150, 100],
        [100, 100, 100, 100, 100],
        [100, 100, 100, 100, 100],
    ]

    (late_once,) = find_occasional_stragglers(ledger)
    assert late_once.ranks == [1]
    assert late_once.steps == (4,)
    ledger.add(late_once)
    assert unexplained_ms(ledger) == np.full((4, 5), 100).tolist()


def test_time_that_is_explained_is_not_always_time_that_is_gained(ledger):
    """Rank 2 has 20 ms too much in each step, but in step 4 the job would wait for rank 1 all the same."""
    (always_late,) = find_stragglers(ledger)
    assert (ledger.totals(*always_late.explains)[2] / MS_IN_NS).tolist() == pytest.approx([20, 20, 20, 20, 20])
    replay = ledger.study.replay
    assert (replay.step_ns / MS_IN_NS).tolist() == pytest.approx([130, 130, 130, 160, 130])
    assert (replay.step_lengths(always_late.change) / MS_IN_NS).tolist() == pytest.approx([110, 110, 110, 160, 110])
