"""A step has one measure, and steps that do different work are never averaged."""

from dataclasses import replace

import pytest

import rankwise
from tests.handmade import finding, kernel, launch, load, save, span, step, trace, verdicts
from tests.simulator import Fault, Job, Style, true_gain_us, write_traces
from tests.simulator.runs import step_lengths_us, step_us

EVALUATING = Job(steps=9, evaluation_steps=(3, 6, 7))
TRAINING_STEPS = (1, 2, 4, 5, 8, 9)
SERVER = Job(dp=1, tp=4, serves=True, layers=12, steps=8, kernel_us=80, activation_bytes=100_000, prefill_steps=(3,))
DECODE_STEPS = (2, 4, 5, 6, 7, 8)


def kinds_of(result):
    return {kind.name: kind.steps for kind in result.step_kinds}


def length_us(result, name):
    return next(kind.step_us for kind in result.step_kinds if kind.name == name)


@pytest.mark.parametrize("syncs", ["step", "never"])
def test_each_step_lasts_as_long_as_it_did_on_the_device(tmp_path, syncs):
    """With no sync, the host's marks are short and run steps ahead of the device."""
    job = Job(syncs=syncs, faults=(Fault("compute", 0.5, (0, 1, 2, 3), steps=(4,)),))
    result = rankwise.analyze(write_traces(job, tmp_path))
    found = [each.duration_us for each in result.ranks[0].steps]
    assert found == pytest.approx(list(step_lengths_us(job).values()), rel=0.01)


def test_a_first_step_is_not_charged_with_work_that_was_queued_before_the_trace(tmp_path):
    events = []
    for number in range(3):
        events += [step(number, 1000 * number, 1000), launch(1000 * number + 10, number)]
        events.append(kernel("gemm", 400_000 + 10_000 * number, 10_000, correlation=number))
    result = rankwise.analyze(save(tmp_path / "trace.json", trace(events)))
    assert result.step_us == pytest.approx(10_000, rel=0.01)
    assert rankwise.what_if(tmp_path, kernels="gemm").gain_share == pytest.approx(0.5, abs=0.01)


def test_evaluation_is_told_from_training_by_its_work(tmp_path):
    result = rankwise.analyze(write_traces(EVALUATING, tmp_path))
    assert kinds_of(result) == {"training": 6, "evaluation": 3}
    assert result.step_kind == "training"
    assert result.step_us == pytest.approx(step_us(EVALUATING, TRAINING_STEPS), rel=0.005)
    assert length_us(result, "evaluation") == pytest.approx(step_us(EVALUATING, (3, 6, 7)), rel=0.005)
    assert [each.kind for each in result.ranks[2].steps] == [EVALUATING.kind_of(number) for number in range(1, 10)]
    assert result.verdict == "No rank holds the job back."


def test_a_finding_is_of_one_kind_of_step(tmp_path):
    fault = Fault("data_loading", 30_000, (1,), steps=(3, 6, 7))
    job = replace(EVALUATING, faults=(fault,))
    result = rankwise.analyze(write_traces(job, tmp_path))
    assert verdicts(result) == [("straggler", (1,), "data_loading")]
    found = result.findings[0]
    assert found.step_kind == "evaluation"
    assert found.gain_us == pytest.approx(true_gain_us(job, fault, steps=(3, 6, 7)), rel=0.03)
    assert found.overall_share == pytest.approx(true_gain_us(job, fault) / step_us(job), rel=0.03)


@pytest.mark.parametrize("savers", [(0,), (0, 1, 2, 3)])
def test_a_step_that_saves_is_a_kind_and_no_pause(tmp_path, savers):
    fault = Fault("checkpoint", 200_000, savers, steps=(4,))
    job = Job(faults=(fault,))
    result = rankwise.analyze(write_traces(job, tmp_path))
    assert kinds_of(result) == {"training": 5, "saving": 1}
    assert result.step_us == pytest.approx(step_us(Job()), rel=0.01)
    stall = finding(result, "checkpoint_stall")
    assert (stall.ranks, stall.step_kind) == (savers, "saving")
    assert stall.gain_us == pytest.approx(true_gain_us(job, fault, steps=(4,)), rel=0.02)
    assert finding(result, "straggler") is None


def test_what_one_rank_does_differently_makes_no_kind(tmp_path):
    result = rankwise.analyze(write_traces(Job(faults=(Fault("compute", 5, (1,), steps=(3, 4)),)), tmp_path))
    assert result.step_kinds == ()
    assert verdicts(result) == [("straggler", (1,), "compute")]


@pytest.mark.parametrize("syncs", ["step", "never"])
def test_a_servers_prefills_and_decodes(tmp_path, syncs):
    job = replace(SERVER, syncs=syncs)
    result = rankwise.analyze(write_traces(job, tmp_path))
    assert kinds_of(result) == {"decode": 7, "prefill": 1}
    assert length_us(result, "decode") == pytest.approx(step_us(job, DECODE_STEPS), rel=0.03)
    assert length_us(result, "prefill") == pytest.approx(step_us(job, (3,)), rel=0.01)
    assert verdicts(result) == []
    assert [group.purpose for group in result.collectives.groups] == ["tensor"]


def test_a_prefill_is_told_from_a_decode_without_annotations(tmp_path):
    write_traces(SERVER, tmp_path / "annotated")
    for rank in range(4):
        content = load(tmp_path / "annotated", rank)
        marks = [event for event in content["traceEvents"] if event["name"].startswith("step[")]
        for number, mark in enumerate(marks):
            mark["name"] = f"ProfilerStep#{number}"
        save(tmp_path / "plain" / f"rank{rank}.json", content)
    assert kinds_of(rankwise.analyze(tmp_path / "plain")) == {"decode": 7, "prefill": 1}


def test_a_server_that_waits_for_a_request_is_not_paused(tmp_path):
    events = []
    for number, start in enumerate([0, 10_000, 20_000, 5_000_000, 5_010_000, 5_020_000]):
        events += [span("user_annotation", "step[DECODE bs=8]", start, 9990), launch(start + 10, number)]
        events.append(kernel("gemm", start + 20, 9900, correlation=number))
    result = rankwise.analyze(save(tmp_path / "trace.json", trace(events)))
    assert result.step_us == pytest.approx(10_000, rel=0.01)
    assert result.findings == ()


@pytest.mark.parametrize("activation_bytes", [100_000, 50_000_000])
def test_a_server_gets_no_advice_on_training(tmp_path, activation_bytes):
    job = replace(SERVER, activation_bytes=activation_bytes, faults=(Fault("gc", 4000, (1,)),))
    result = rankwise.analyze(write_traces(job, tmp_path))
    assert len(result.findings) > 1
    for found in result.findings:
        assert not [word for word in ("gradient", "bucket", "backward", "optimi", "DDP") if word in found.advice]


def test_what_if_answers_for_each_kind(tmp_path):
    prediction = rankwise.what_if(write_traces(EVALUATING, tmp_path), kernels="*_backward")
    faster = replace(EVALUATING, faults=(Fault("compute", -0.5, (0, 1, 2, 3), "_backward"),))
    gains_us = {kind.name: kind.gain_us for kind in prediction.step_kinds}
    truth_us = step_us(EVALUATING, TRAINING_STEPS) - step_us(faster, TRAINING_STEPS)
    assert gains_us == pytest.approx({"training": truth_us, "evaluation": 0}, abs=0.01 * prediction.step_us)
    assert (prediction.step_kind, prediction.gain_us) == ("training", gains_us["training"])


def test_another_mix_of_kinds_is_no_change(tmp_path):
    before = write_traces(EVALUATING, tmp_path / "before")
    after = write_traces(Job(steps=9, evaluation_steps=(2, 3, 4, 5, 6, 7)), tmp_path / "after")
    change = rankwise.diff(before, after)
    assert [kind.name for kind in change.step_kinds] == ["training", "evaluation"]
    assert max(abs(kind.change_share) for kind in change.step_kinds) < 0.02


def test_diff_finds_the_one_kind_that_slowed(tmp_path, cli):
    slower = replace(EVALUATING, faults=(Fault("compute", 0.5, (0, 1, 2, 3), steps=(3, 6, 7)),))
    before, after = write_traces(EVALUATING, tmp_path / "before"), write_traces(slower, tmp_path / "after")
    change = rankwise.diff(before, after)
    assert change.step_kind == "evaluation"
    assert change.change_us == pytest.approx(step_us(slower, (3, 6, 7)) - step_us(EVALUATING, (3, 6, 7)), rel=0.02)
    assert cli("diff", before, after, "--fail-above", "10%").returncode == 1


def test_runs_with_no_kind_in_common_are_not_compared(tmp_path):
    decodes = write_traces(replace(SERVER, prefill_steps=()), tmp_path / "decodes")
    prefills = write_traces(replace(SERVER, steps=2, prefill_steps=(1, 2)), tmp_path / "prefills", Style())
    with pytest.raises(rankwise.RankwiseError, match=r"decode.*prefill"):
        rankwise.diff(decodes, prefills)


def test_a_run_that_only_evaluates_is_not_compared_with_one_that_trains(tmp_path, healthy):
    evaluating = write_traces(Job(evaluation_steps=(1, 2, 3, 4, 5, 6)), tmp_path)
    with pytest.raises(rankwise.RankwiseError, match=r"training steps.*evaluation steps"):
        rankwise.diff(healthy, evaluating)


def test_the_wait_for_a_save_is_no_change_in_the_training_steps(tmp_path, healthy):
    saving = write_traces(Job(faults=(Fault("checkpoint", 300_000, (0,), steps=(3,)),)), tmp_path)
    change = rankwise.diff(healthy, saving)
    assert max(abs(each.change_us) for each in change.kinds) < 0.01 * change.before.step_us
