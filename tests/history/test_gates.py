"""Regressions and failures that a check in CI must not let through."""

import json

import pytest

from rankwise import history
from tests.histories import plant, write

INDUCTOR = "inductor_torchbench_amp_training.csv"


def add_runs(*runs):
    """Each run is a list of (batch size, latency). A size of 0 is a failure."""
    for number, run in enumerate(runs):
        lines = [f"cuda,m,{size},{1.5 if size else 0},{latency}\n" for size, latency in run]
        write(INDUCTOR, "dev,name,batch_size,speedup,abs_latency\n" + "".join(lines))
        history.add(INDUCTOR, commit=f"c{number}", branch="main", time=f"2026-01-{number + 1:02}")


def regressions():
    found = history.check().regressions
    return sorted((each.series.params, each.kind, each.commit) for each in found if each.series.metric == "abs_latency")


def test_a_failure_with_no_batch_size_is_that_of_the_size_that_went_missing():
    add_runs(*[[(8, 10), (64, 50)]] * 6, *[[(8, 10), (0, 0)]] * 3, *[[(8, 20), (0, 0)]] * 4)
    assert regressions() == [("batch_size=64", "failure", "c6"), ("batch_size=8", "regression", "c9")]
    assert history.check().stopped == ()
    assert [history.compare(base, head).worse for base, head in (("c5", "c6"), ("c6", "c7"))] == [True, False]


@pytest.mark.parametrize(
    ("failing", "sizes"), [([(8, 1), (0, 0), (128, 3)], [64]), ([(0, 0)] * 3, [128, 64, 8]), ([(8, 1), (64, 2)], [])]
)
def test_with_three_sizes(failing, sizes):
    add_runs(*[[(8, 1), (64, 2), (128, 3)]] * 4, failing, failing)
    assert regressions() == [(f"batch_size={size}", "failure", "c4") for size in sizes]


def test_attempts_that_begin_to_fail_at_every_commit_beside_ones_that_pass():
    for number in range(14):
        values = [1.5, 1.5 if number < 9 else 0]
        records = [{"model": {"name": "m"}, "metric": {"name": "speedup", "benchmark_values": [own]}} for own in values]
        history.add(write("r.json", json.dumps(records)), commit=f"c{number}", time=f"2026-01-{number + 1:02}")
    assert [(each.kind, each.commit) for each in history.check().regressions] == [("failure", "c9")]


@pytest.mark.parametrize(
    ("metric", "head", "status"),
    [
        ("latency_ms", 100, 1),
        ("latency_ms", 13, 1),
        ("latency_ms", 11, 0),
        ("latency_ms", 1, 0),
        ("throughput", 1, 1),
        ("stddev", 14, 0),
    ],
)
def test_with_no_history_a_large_change_fails_a_comparison(cli, metric, head, status):
    plant({f"m/{metric}": [10, head]})
    assert cli("history", "compare", "c0", "c1", "--fail").returncode == status


def test_one_cold_attempt_does_not_hide_a_slowdown():
    for number, attempts in enumerate([(25, 10, 10), (31, 30, 30)]):
        text = "model,latency (ms)\n" + "".join(f"m,{value}\n" for value in attempts)
        history.add(write("r.csv", text), commit=f"c{number}")
    assert history.compare("c0", "c1").worse


def test_a_comparison_of_nothing_does_not_pass(cli):
    plant({"old": [1], "new": [None, 1]})
    assert cli("history", "compare", "c0", "c1", "--fail").returncode == 2
