"""Ranks that have no trace, and waits that left no event."""

from dataclasses import replace

import pytest

import rankwise
from tests.handmade import verdicts
from tests.simulator import Fault, Job, Style, true_gain_us, write_traces
from tests.simulator.cases import faulty_case, healthy_case

GRID = Job(dp=4, tp=2)


@pytest.mark.parametrize("style", [Style(missing=(3,)), Style(truncated=(3,))], ids=["missing", "truncated"])
@pytest.mark.parametrize("fault", [Fault("compute", 0.4, (3,)), Fault("data_loading", 20_000, (3,))])
def test_a_late_rank_with_no_trace_is_inferred_and_its_neighbour_is_a_victim(tmp_path, style, fault):
    job = replace(GRID, faults=(fault,))
    result = rankwise.analyze(write_traces(job, tmp_path, style))
    assert verdicts(result) == [("straggler", (3,), None)]
    assert result.findings[0].gain_us == pytest.approx(true_gain_us(job, fault), rel=0.1)
    assert result.findings[0].confidence != "high"
    neighbour = next(rank for rank in result.ranks if rank.rank == 2)
    assert neighbour.wait_us > 3 * result.findings[0].gain_us
    assert neighbour.caused_wait_us < 0.05 * neighbour.wait_us


def test_with_one_trace_for_each_host_the_late_rank_is_narrowed_to_its_host(tmp_path):
    job = Job(dp=4, tp=4, faults=(Fault("compute", 0.4, (10,)),))
    style = Style(missing=tuple(rank for rank in range(16) if rank % 4))
    assert verdicts(rankwise.analyze(write_traces(job, tmp_path, style))) == [("straggler", (9, 10, 11), None)]


def test_a_sound_rank_with_no_trace_is_not_blamed(tmp_path):
    result = rankwise.analyze(write_traces(GRID, tmp_path, Style(missing=(3,))))
    assert verdicts(result) == []


def test_a_late_rank_is_found_beside_a_sound_one_with_no_trace(tmp_path):
    job = replace(GRID, faults=(Fault("compute", 0.4, (6,)),))
    result = rankwise.analyze(write_traces(job, tmp_path, Style(missing=(3,))))
    assert verdicts(result) == [("straggler", (6,), "compute")]


def test_no_all_clear_is_given_where_a_rank_with_no_trace_could_cost_much(tmp_path):
    """With one group there is no like group to show what its transfers should take."""
    job = Job(dp=4, faults=(Fault("compute", 0.15, (3,)),))
    result = rankwise.analyze(write_traces(job, tmp_path, Style("none", missing=(3,))))
    assert all(ranks == (3,) for _, ranks, _ in verdicts(result))
    assert verdicts(result) or not result.conclusive


@pytest.mark.parametrize("where", ["host", "device"])
def test_a_gap_that_ends_as_another_rank_arrives_is_a_wait(tmp_path, where):
    fault = Fault("compute", 1, (2,))
    job = Job(hidden_barrier=where, faults=(fault,))
    result = rankwise.analyze(write_traces(job, tmp_path))
    assert verdicts(result) == [("straggler", (2,), "compute")]
    found = result.findings[0]
    assert found.gain_us == pytest.approx(true_gain_us(job, fault), abs=0.01 * result.step_us)
    assert found.confidence == "medium"
    assert "not recorded" in found.caveats[0]


@pytest.mark.parametrize("where", ["host", "device"])
def test_ranks_that_wait_unrecorded_are_not_blamed_for_pausing(tmp_path, where):
    job = Job(hidden_barrier=where, faults=(Fault("data_loading", 20_000, (0,)),))
    result = rankwise.analyze(write_traces(job, tmp_path))
    assert verdicts(result) == [("straggler", (0,), "data_loading")]
    assert max(rank.caused_wait_us for rank in result.ranks[1:]) < 0.05 * result.ranks[0].caused_wait_us


@pytest.mark.parametrize(
    ("job", "missing"), [(GRID, (4, 5)), (Job(dp=1, pp=4, microbatches=4), (1,))], ids=["a tensor group", "a stage"]
)
def test_a_whole_part_of_the_job_with_no_trace_is_not_cleared(tmp_path, job, missing):
    job = replace(job, faults=(Fault("compute", 0.5, missing[-1:]),))
    result = rankwise.analyze(write_traces(job, tmp_path, Style(missing=missing)))
    assert {rank for _, ranks, _ in verdicts(result) for rank in ranks} <= set(missing)
    assert "No rank holds" not in result.verdict


def test_jitter_is_not_blamed_on_an_absent_rank_where_each_stage_has_one_trace(tmp_path):
    case = healthy_case(900993)
    assert (case.job.pp, len(case.style.missing)) == (3, 9)
    assert verdicts(rankwise.analyze(write_traces(case.job, tmp_path, case.style))) == []


def test_pauses_do_not_make_slow_links_of_sends_that_name_no_peer(tmp_path):
    case = faulty_case(900070)
    assert (case.style.metadata, case.job.pp) == ("none", 3)
    found = verdicts(rankwise.analyze(write_traces(case.job, tmp_path, case.style)))
    assert [(kind, cause) for kind, _, cause in found] == [("rotating_straggler", "gc")]
