"""Simulated runs with planted faults, from their step records to their alerts."""

import json
from dataclasses import replace

import numpy as np
import pytest

import rankwise
from rankwise.core.terminal import to_json
from tests.step_logs import Fault, Run, simulate, write, write_rank


def analysed(folder, *faults, **options):
    write(Run(faults=faults, **options), folder)
    return rankwise.analyze(folder)


def lost(result):
    return {item.cause: item.share for item in result.run.lost}


def test_a_worked_example(tmp_path):
    """Steps of 100 ms, and rank 2's loader takes 25 ms more from step 200 of 400. That is 5 s of a run of 47."""
    result = analysed(tmp_path, Fault("loader", 0.025, range(200, 400), [2]), jitter=0, spikes=0, wander=0)
    (alert,) = result.run.alerts
    assert (alert.kind, alert.ranks, alert.cause, alert.hosts) == ("straggler", (2,), "data_loading", ("node1",))
    assert (alert.step, alert.detected_step, alert.status) == (200, 202, "open")
    assert alert.gain_us == pytest.approx(25_000, rel=0.001)
    assert result.verdict.startswith("Rank 2 holds the job back from step 200 on: a step takes 125 ms, up from 100 ms")
    assert lost(result) == pytest.approx({"straggler": 5 / 47, "warm_up": 2 / 47}, rel=0.001)
    assert json.loads(to_json(result))["replay_error"] is None


def test_a_job_that_failed_gets_no_bare_all_clear(tmp_path):
    write(Run(ranks=1), tmp_path, error="ValueError: bad batch")
    assert rankwise.analyze(tmp_path).verdict.startswith("The job failed after 400 steps. Rank 0 was the first to end")


def test_a_slower_forward_pass_on_all_ranks_may_be_waiting(tmp_path):
    result = analysed(tmp_path, Fault("forward", 0.025, range(200, 400)))
    assert "takes a profile to tell whether one is late" in result.verdict


@pytest.mark.parametrize("ranks", [2, 8])
@pytest.mark.parametrize(
    ("phase", "cause"),
    [
        ("before_forward", "host"),
        ("forward", "compute"),
        ("optimizer", "compute"),
        ("gc", "gc"),
        ("compile", "compile"),
    ],
)
def test_the_late_rank_is_told_from_those_that_wait(tmp_path, ranks, phase, cause):
    (alert,) = analysed(tmp_path, Fault(phase, 0.012, range(150, 400), [1]), ranks=ranks).run.alerts
    assert (alert.kind, alert.ranks, alert.cause) == ("straggler", (1,), cause)
    assert alert.step == pytest.approx(150, abs=3)
    assert alert.detected_step < 155
    assert alert.gain_us == pytest.approx(12_000, rel=0.2)


def test_a_rank_that_is_slow_where_the_others_wait_is_not_guessed_at(tmp_path):
    result = analysed(tmp_path, Fault("backward", 0.03, range(150, 400), [1]))
    (alert,) = result.run.alerts
    assert (alert.kind, alert.phase, alert.cause) == ("slowdown", "backward", None)
    assert "every rank" not in alert.summary
    assert not result.conclusive


def test_a_slowdown_of_all_ranks_names_its_phase_and_closes_when_it_ends(tmp_path):
    result = analysed(tmp_path, Fault("loader", 0.4, range(100, 250)))
    (alert,) = result.run.alerts
    assert (alert.kind, alert.ranks, alert.phase, alert.cause) == ("slowdown", (0, 1, 2, 3), "loader", "data_loading")
    assert (alert.step, alert.end_step, alert.status) == (100, 250, "closed")
    assert lost(result)["slowdown"] == pytest.approx(60 / 102, abs=0.02)


@pytest.mark.parametrize("steps", [400, 6000])
def test_a_drift_is_one_alert(tmp_path, steps):
    rising = Fault("forward", np.linspace(0, 0.06, steps), range(300, 300 + steps))
    (alert,) = analysed(tmp_path, rising, steps=300 + steps).run.alerts
    assert (alert.kind, alert.phase) == ("slowdown", "forward")
    assert "bit by bit" in alert.summary
    assert 200 <= alert.step <= 300 + steps / 5
    assert alert.gain_us == pytest.approx(55_000, rel=0.25)


def test_two_faults_are_two_alerts_and_each_closes_with_its_own(tmp_path):
    faults = Fault("loader", 0.03, range(100, 300), [0]), Fault("forward", 0.04, range(200, 500))
    first, second = analysed(tmp_path, *faults, steps=500).run.alerts
    assert (first.ranks, first.step, first.end_step) == ((0,), 100, 300)
    assert (second.kind, second.step, second.status) == ("slowdown", 200, "open")


@pytest.mark.parametrize(
    ("phase", "cause"), [("save", "checkpoint"), ("before_forward", "host"), ("optimizer", "compute")]
)
def test_a_stall_of_two_per_cent_is_raised_at_its_third_time(tmp_path, phase, cause):
    (alert,) = analysed(tmp_path, Fault(phase, 0.21, range(150, 900, 100), [3]), steps=900).run.alerts
    assert (alert.kind, alert.ranks, alert.cause, alert.period_steps) == ("periodic_stall", (3,), cause, 100)
    assert alert.detected_step in (350, 351)
    assert alert.share == pytest.approx(0.02, abs=0.002)
    assert alert.gain_us == pytest.approx(2100, rel=0.05)


def test_a_stall_with_uneven_gaps_and_one_that_stops(tmp_path):
    (alert,) = analysed(tmp_path, Fault("gc", 0.5, [100, 141, 230, 262, 330], [1]), steps=1200).run.alerts
    assert (alert.kind, alert.detected_step, alert.status, alert.end_step) == ("periodic_stall", 230, "closed", 330)


def test_a_stall_that_costs_little_and_a_single_one_raise_no_alert(tmp_path):
    faults = Fault("save", 0.1, range(50, 1000, 200), [0]), Fault("loader", 30, [500], [2])
    result = analysed(tmp_path, *faults, steps=1000)
    assert result.run.alerts == ()
    assert result.verdict.startswith("Rank 2 stalled the job in step 500: 30.0")


def test_warm_up_evaluation_and_saves_of_all_ranks_are_shares_and_no_alerts(tmp_path):
    faults = (
        Fault("forward", 0.1, range(30)),
        Fault("evaluation", 2.0, range(100, 1000, 100)),
        Fault("save", 4.0, range(150, 1000, 100)),
    )
    result = analysed(tmp_path, *faults, steps=1000)
    assert result.run.alerts == ()
    shares = lost(result)
    assert [shares[cause] for cause in ("saving", "evaluation", "warm_up")] == pytest.approx(
        [36 / 159, 18 / 159, 5 / 159], abs=0.01
    )
    assert result.verdict.startswith("Saving checkpoints takes 2")


def test_a_save_by_one_rank_after_each_evaluation_is_still_seen(tmp_path):
    steps = range(100, 600, 100)
    (alert,) = analysed(tmp_path, Fault("evaluation", 1.0, steps), Fault("save", 2.0, steps, [0]), steps=600).run.alerts
    assert (alert.kind, alert.ranks, alert.cause) == ("periodic_stall", (0,), "checkpoint")


def test_an_evaluation_that_falls_to_one_rank_is_a_finding_and_no_alert(tmp_path):
    result = analysed(tmp_path, Fault("evaluation", 5.0, range(50, 400, 50), [0]))
    assert result.run.alerts == ()
    assert result.verdict.startswith("The job waits for rank 0 to evaluate")


def test_a_spell_of_quick_steps_is_not_followed_by_an_alert(tmp_path):
    assert analysed(tmp_path, Fault("forward", -0.02, range(700, 800)), steps=1000).run.alerts == ()


@pytest.mark.parametrize("seed", range(6))
def test_a_healthy_run_raises_nothing(tmp_path, seed):
    alternating = [Fault("optimizer", 0.05, range(0, 5000, 2))] * (seed % 2)
    result = analysed(tmp_path, *alternating, steps=5000, jitter=(0.005, 0.03, 0.1)[seed % 3], spikes=0.02, seed=seed)
    assert result.run.alerts == ()


def test_steady_steps_with_no_profile_are_no_all_clear(tmp_path):
    assert "that takes a profile" in analysed(tmp_path / "steady").verdict
    result = analysed(tmp_path / "slow", Fault("loader", 0.03, range(400), [1]))
    assert result.verdict.startswith("Rank 1 reaches its passes 3")
    assert not result.conclusive


@pytest.mark.parametrize(("steps", "bytes_per_step"), [(400, 2e6), (30_000, 1e4)])
def test_memory_that_grows_is_raised_once(tmp_path, steps, bytes_per_step):
    (alert,) = analysed(tmp_path, steps=steps, ranks=2, leak_bytes=np.array([0, bytes_per_step])).run.alerts
    assert (alert.kind, alert.ranks, alert.status) == ("memory_growth", (1,), "open")


def test_memory_that_jumps_or_levels_off_is_no_leak_and_one_that_stops_is_closed(tmp_path):
    leak = np.zeros((3000, 2))
    leak[[100, 700, 1500], 0] = 3e8
    leak[:, 1] = 4e7 * np.exp(-np.arange(3000) / 40)
    assert analysed(tmp_path / "cache", steps=3000, ranks=2, leak_bytes=leak).run.alerts == ()
    leak = np.where(np.arange(3000) < 600, 2e6, 0)[:, None]
    (alert,) = analysed(tmp_path / "stops", steps=3000, ranks=2, leak_bytes=leak).run.alerts
    assert alert.end_step == pytest.approx(600, abs=60)


def test_a_restart_closes_the_alerts_and_its_gap_is_lost_time(tmp_path):
    run = Run(steps=200, faults=(Fault("loader", 0.05, range(100, 200), [1]),))
    write(run, tmp_path, started_s=1.8e9, ended=False)
    write(replace(run, ranks=2, faults=(Fault("gc", 0.05, range(50, 200), [0]),)), tmp_path, started_s=1.8e9 + 57)
    result = rankwise.analyze(tmp_path)
    assert (result.world_size, result.steps, result.run.restarts) == (2, 400, 1)
    assert [(alert.attempt, alert.ranks, alert.status) for alert in result.run.alerts] == [
        (0, (1,), "closed"),
        (1, (0,), "open"),
    ]
    assert lost(result)["restart"] * result.run.wall_s == pytest.approx(32, abs=1)


def test_a_device_names_the_rank_that_its_host_hides(tmp_path):
    """Every host only launches, and then waits in the same line for a loss."""
    records = simulate(Run(faults=(Fault("forward", 0.02, range(200, 400), [2]),)))
    phases = records["phases"].copy()
    records["device"] = np.stack([phases[..., :2].sum(2), phases[..., 2], phases[..., 4], phases[..., 6]], 2)
    records["marks"], records["phases"] = 8, 0
    records["phases"][..., 0] = phases.sum(2)
    for rank in range(4):
        write_rank(tmp_path, rank, records[:, rank], 4)
    (alert,) = rankwise.analyze(tmp_path).run.alerts
    assert (alert.ranks, alert.phase) == ((2,), "forward")
