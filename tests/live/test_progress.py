"""What the heartbeats of a stuck job say."""

import time

import pytest

import rankwise
from tests.step_logs import Run, simulate, write_rank

WAITS = [
    "/env/lib/python3.12/site-packages/torch/distributed/distributed_c10d.py:9 in all_reduce",
    "/job/train.py:40 in main",
]
READS = ["/job/data.py:7 in read", "/job/train.py:31 in main"]
READS_A_LOSS = ["/job/train.py:44 in main"]


def alerts(folder, statuses, idle_s=100):
    records = simulate(Run(ranks=len(statuses), steps=50), started_s=time.time() - idle_s - 7)
    for rank, status in enumerate(statuses):
        fields = {"ended": False, "time_ns": time.time_ns(), "idle_s": idle_s, **status}
        write_rank(folder, rank, records[:, rank], len(statuses), **fields)
    return rankwise.analyze(folder).run.alerts


def test_the_rank_that_does_not_wait_is_named_and_the_rest_are_grouped(tmp_path):
    (alert,) = alerts(tmp_path, [{"stack": WAITS}] * 3 + [{"stack": READS, "phase": "loader"}])
    assert (alert.kind, alert.ranks, alert.cause, alert.step) == ("no_progress", (3,), "data_loading", 50)
    assert alert.summary.endswith("Rank 3 is at data.py:7 in read and ranks 0-2 are waiting at train.py:40 in main.")
    assert [(group.ranks, group.state) for group in alert.stacks] == [((3,), "running"), ((0, 1, 2), "waiting")]


@pytest.mark.parametrize(
    "status", [{"time_ns": time.time_ns() - 90 * 10**9, "idle_s": 10}, {"ended": True, "error": "E"}]
)
def test_a_rank_that_is_gone_is_named(tmp_path, status):
    (alert,) = alerts(tmp_path, [{"stack": WAITS}, status, {"stack": READS}])
    assert alert.ranks == (1,)


def test_a_majority_in_one_line_of_the_job_may_be_waiting_for_its_devices(tmp_path):
    (alert,) = alerts(tmp_path / "one", [{"stack": READS_A_LOSS}] * 3 + [{"stack": READS}])
    assert (alert.ranks, alert.confidence) == ((3,), "low")
    (alert,) = alerts(tmp_path / "all", [{"stack": WAITS}] * 4)
    assert (alert.ranks, alert.hosts) == ((0, 1, 2, 3), ())


@pytest.mark.parametrize(
    ("statuses", "idle_s"),
    [
        ([{"stack": WAITS}, {"stack": READS}], 20),
        ([{"stack": WAITS}, {"stack": READS, "phase": "save"}], 200),
        ([{"stack": WAITS}, {"idle_s": 0.1}], 200),
        ([{"ended": True}, {"stack": READS}], 1000),
    ],
    ids=["brief", "saving", "evaluating", "tidying up"],
)
def test_what_is_no_hang(tmp_path, statuses, idle_s):
    assert alerts(tmp_path, statuses, idle_s) == ()
