"""The loss to imbalance is measured first, and the findings must explain it."""

from dataclasses import replace

import pytest

import rankwise
from rankwise.analysis.findings import judge
from rankwise.analysis.findings.detectors.unexplained import find_unexplained_waits
from tests.handmade import finding, verdicts
from tests.simulator import Fault, Job, Noise, Style, true_gain_us, write_traces
from tests.simulator.runs import step_us

NO_NOISE = Noise(0, 0, 0, 0, 0, 0)
PIPELINE = Job(dp=2, pp=4, microbatches=4, layers=2, steps=5)


def analyse(folder, job, style=None):
    return rankwise.analyze(write_traces(job, folder, style))


def test_ranks_that_are_exactly_alike_lose_nothing(tmp_path):
    result = analyse(tmp_path, Job(noise=NO_NOISE))
    assert result.imbalance.total_us < 10
    assert result.conclusive


def test_jitter_is_what_a_rerun_without_noise_gains(tmp_path):
    job = Job(dp=8, steps=12, noise=replace(NO_NOISE, kernel=0.05, rank_step=0.01))
    imbalance = analyse(tmp_path, job).imbalance
    assert imbalance.jitter_us == pytest.approx(step_us(job) - step_us(replace(job, noise=NO_NOISE)), rel=0.25)
    assert imbalance.explained_us == 0
    assert imbalance.unexplained_us == 0


def test_a_fault_that_is_found_is_the_explained_part(slow_loader, cli):
    result = rankwise.analyze(slow_loader)
    assert result.imbalance.explained_us == result.findings[0].gain_us
    assert result.imbalance.explained_us > 0.9 * result.imbalance.total_us
    (line,) = [line for line in cli("analyze", slow_loader).stdout.splitlines() if line.startswith("Imbalance:")]
    assert f"{result.imbalance.explained_us / 1000:.1f} ms explained" in line


@pytest.mark.parametrize(
    "fault", [Fault("compute", 0.3, (2,)), Fault("host", 9000, (2,)), Fault("host", 30_000, (2,), steps=(3, 5))]
)
def test_a_fault_that_no_detector_knows_is_an_unexplained_wait(tmp_path, monkeypatch, fault):
    monkeypatch.setattr(judge, "DETECTORS", (find_unexplained_waits,))
    job = Job(faults=(fault,))
    result = analyse(tmp_path, job)
    assert verdicts(result) == [("unexplained_wait", (2,), None)]
    assert result.imbalance.unexplained_us == pytest.approx(true_gain_us(job, fault), abs=0.025 * result.step_us)
    assert result.findings[0].gain_us == pytest.approx(result.imbalance.unexplained_us)
    assert not result.conclusive
    assert "No rank holds" not in result.verdict


def test_one_rank_alone_has_no_imbalance_to_measure(tmp_path):
    assert analyse(tmp_path, Job(), Style(missing=(1, 2, 3))).imbalance is None


@pytest.mark.parametrize("culprit", [0, 1])
def test_one_more_collective_leaves_a_rank_its_peers(tmp_path, culprit):
    fault = Fault("compute", 0.5, (culprit,))
    job = replace(PIPELINE, extra_broadcast=(0, 2, 4, 6), faults=(fault,))
    result = analyse(tmp_path, job)
    assert verdicts(result) == [("straggler", (culprit,), "compute")]
    assert result.findings[0].gain_us == pytest.approx(true_gain_us(job, fault), abs=0.01 * result.step_us)


@pytest.mark.parametrize("host_names", [True, False])
def test_a_single_pipeline_over_two_hosts_has_no_slow_link(tmp_path, host_names):
    job = Job(dp=1, pp=8, microbatches=8, layers=2, steps=4, activation_bytes=200_000_000)
    assert verdicts(analyse(tmp_path, job, Style(host_names=host_names))) == []


def test_a_link_that_is_slow_in_a_few_steps_is_found_with_them(tmp_path):
    fault = Fault("link", 25, (4, 5, 6, 7), steps=(3, 6))
    job = Job(dp=2, tp=4, steps=8, faults=(fault,))
    result = analyse(tmp_path, job)
    assert verdicts(result) == [("slow_link", (4, 5, 6, 7), None)]
    assert result.findings[0].steps == (12, 15)
    assert result.findings[0].gain_us == pytest.approx(true_gain_us(job, fault), rel=0.1)


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b"])
def test_a_late_stages_pause_gains_the_part_that_outlasts_its_bubble(tmp_path, schedule):
    fault = Fault("gc", 70_000, (7,))
    job = replace(PIPELINE, schedule=schedule, faults=(fault,))
    truth_us = true_gain_us(job, fault, steps=(2, 3, 4, 5))
    result = analyse(tmp_path, job)
    assert 0.02 * result.step_us < truth_us < fault.size / 2
    assert verdicts(result) == [("straggler", (7,), "gc")]
    assert result.findings[0].gain_us == pytest.approx(truth_us, abs=0.005 * result.step_us)


@pytest.mark.parametrize(
    "job",
    [
        Job(dp=8, steps=8, faults=(Fault("lengths", 0.3),)),
        Job(dp=4, experts=True, faults=(Fault("experts", 3, (1,)),)),
        replace(PIPELINE, faults=(Fault("stage", 1.5, (6, 7)),)),
    ],
    ids=["sequences", "experts", "stages"],
)
def test_work_that_is_moved_is_still_done(tmp_path, job):
    result = analyse(tmp_path, job)
    steps = [step for rank in result.ranks for step in rank.steps]
    mean_compute_us = sum(step.breakdown.compute_us for step in steps) / len(steps)
    assert result.step_us - result.findings[0].gain_us > mean_compute_us
    assert result.findings[0].gain_us == pytest.approx(true_gain_us(job, *job.faults), abs=0.02 * result.step_us)


def test_faults_that_hide_each_other_and_share_a_cause_are_one_finding(tmp_path):
    job = Job(dp=8, faults=(Fault("data_loading", 20_000, (1,)), Fault("data_loading", 14_000, (6,))))
    result = analyse(tmp_path, job)
    assert verdicts(result) == [("straggler", (1, 6), "data_loading")]
    assert result.findings[0].gain_us == pytest.approx(true_gain_us(job, *job.faults), rel=0.05)


def test_a_large_shared_cost_leads_over_a_small_fault(tmp_path):
    job = Job(loader_us=150_000, noise=Noise(host=0.001), faults=(Fault("compute", 0.2, (3,)),))
    result = analyse(tmp_path, job)
    assert [each.kind for each in result.findings[:2]] == ["input_bound", "straggler"]
    assert result.verdict.startswith(result.findings[0].summary)
    assert "No rank holds" not in result.verdict


def test_a_large_fault_leads_over_a_shared_cost(tmp_path):
    result = analyse(tmp_path, Job(loader_us=5000, faults=(Fault("compute", 1, (3,)),)))
    assert result.findings[0].kind == "straggler"
    assert finding(result, "input_bound") is not None


@pytest.mark.parametrize(("kind", "size"), [("compute", 0.3), ("data_loading", 15_000)])
@pytest.mark.parametrize("late", [(2, 3, 4, 5, 6, 7), (0, 1, 2, 5, 7)])
def test_a_fault_on_most_ranks_is_not_taken_for_the_norm(tmp_path, kind, size, late):
    job = Job(dp=8, faults=(Fault(kind, size, late),))
    result = analyse(tmp_path, job)
    assert verdicts(result) == [("straggler", late, kind)]
    assert result.findings[0].gain_us == pytest.approx(true_gain_us(job, *job.faults), rel=0.05)
    assert result.findings[0].confidence == "medium"


@pytest.mark.parametrize(("kind", "size"), [("compute", 0.04), ("data_loading", 4000)])
def test_ranks_that_are_each_slower_than_the_last_are_one_finding(tmp_path, kind, size):
    job = Job(dp=8, faults=tuple(Fault(kind, size * rank, (rank,)) for rank in range(1, 8)))
    result = analyse(tmp_path, job)
    ((_, ranks, cause),) = verdicts(result)
    assert cause == kind
    assert {5, 6, 7} <= set(ranks) <= {2, 3, 4, 5, 6, 7}
    rerun_us = true_gain_us(job, *(fault for fault in job.faults if fault.ranks[0] in ranks))
    assert result.findings[0].gain_us == pytest.approx(rerun_us, rel=0.1)


@pytest.mark.parametrize(("dp", "share"), [(8, -0.3), (4, -0.8)], ids=["a quick device", "a coordinator"])
def test_one_rank_with_less_to_do_convicts_no_other(tmp_path, dp, share):
    assert verdicts(analyse(tmp_path, Job(dp=dp, faults=(Fault("compute", share, (0,)),)))) == []


def test_the_only_group_is_set_against_its_own_other_steps(tmp_path):
    job = Job(steps=8, faults=(Fault("link", 60, (0, 1, 2, 3), steps=(3, 4)),))
    result = analyse(tmp_path, job)
    assert verdicts(result) == [("slow_link", (0, 1, 2, 3), None)]
    assert result.findings[0].steps == (12, 13)
    assert result.findings[0].gain_us == pytest.approx(true_gain_us(job, *job.faults), rel=0.05)


def test_a_slow_batch_in_the_first_step_alone_neither_convicts_nor_clears(tmp_path):
    result = analyse(tmp_path, Job(faults=(Fault("data_loading", 200_000, (2,), steps=(1,)),)))
    assert verdicts(result) == []
    assert result.verdict.startswith("Too little evidence to rule out a late rank: rank 2 lost")
