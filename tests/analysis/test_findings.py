from dataclasses import replace

import pytest

import rankwise
from tests.handmade import finding, load, save, verdicts
from tests.simulator import Fault, Job, Noise, Style, true_gain_us, write_traces
from tests.simulator.cases import FAMILIES, faulty_case, healthy_case, innocents, is_right
from tests.simulator.ranks import rotating_victim

PIPELINE = Job(dp=2, pp=4, microbatches=4, layers=2, steps=5)


def analyse(folder, job, *faults, style=None):
    """Also holds the gain of each planted fault to a rerun without it."""
    job = replace(job, faults=faults)
    result = rankwise.analyze(write_traces(job, folder, style))
    if result.steps:
        gains = sorted(each.gain_us for each in result.findings if not each.upper_bound)
        truths = sorted(true_gain_us(job, fault) for fault in faults)
        assert [0] * (len(truths) - len(gains)) + gains == pytest.approx(truths, abs=0.025 * result.step_us)
    return result


@pytest.mark.parametrize("cause", ["data_loading", "gc", "checkpoint", "compile", "host"])
def test_a_pausing_rank_and_its_cause(tmp_path, cause):
    result = analyse(tmp_path, Job(), Fault(cause, 8000, (1,)))
    assert verdicts(result) == [("straggler", (1,), cause)]
    assert result.findings[0].confidence == "high"
    assert result.verdict == result.findings[0].summary


@pytest.mark.parametrize("job", [Job(dp=2), Job(fsdp=True), Job(dp=2, tp=4), Job(syncs="never"), PIPELINE])
def test_a_slow_kernel_is_named(tmp_path, job):
    result = analyse(tmp_path, job, Fault("compute", 0.8, (1,), "flash_attention"))
    assert verdicts(result) == [("straggler", (1,), "compute")]
    assert {each.name for each in result.findings[0].differences} == {"flash_attention", "flash_attention_backward"}


def test_a_rank_that_is_far_behind_in_each_of_a_few_uneven_steps_is_not_said_to_take_turns(tmp_path):
    job = Job(dp=2, steps=4, faults=(Fault("lengths", 0.15), Fault("stage", 1.0, (1,))))
    for seed in range(6):
        result = rankwise.analyze(write_traces(replace(job, seed=seed), tmp_path / str(seed)))
        assert verdicts(result)[0] == ("straggler", (1,), "compute")


def test_the_evidence_is_in_the_trace(tmp_path):
    result = analyse(tmp_path, Job(dp=8), Fault("compute", 0.5, (5,), "gemm"), style=Style(clock_skew_us=30_000))
    assert len({each.rank for each in result.findings[0].evidence}) == 2
    for evidence in result.findings[0].evidence:
        (event,) = (each for each in load(tmp_path, evidence.rank)["traceEvents"] if each["ts"] == evidence.time_us)
        assert event["dur"] == evidence.duration_us
        assert event["name"] == evidence.event or "AllReduce" in event["name"]


@pytest.mark.parametrize("host_names", [True, False])
def test_a_slow_host_is_one_finding(tmp_path, host_names):
    result = analyse(tmp_path, Job(dp=8), Fault("compute", 0.2, (4, 5, 6, 7)), style=Style(host_names=host_names))
    assert verdicts(result) == [("straggler", (4, 5, 6, 7), "compute")]
    assert ("node1" in result.verdict) == host_names


def test_a_rank_that_is_late_in_some_steps(tmp_path):
    result = analyse(tmp_path, Job(steps=9), Fault("data_loading", 20_000, (3,), steps=(2, 5, 8)))
    assert verdicts(result) == [("straggler", (3,), "data_loading")]
    assert result.findings[0].steps == (11, 14, 17)
    assert "in steps 11, 14 and 17" in result.verdict


@pytest.mark.parametrize("cause", ["gc", "host", "data_loading"])
def test_a_pause_that_moves_from_rank_to_rank(tmp_path, cause):
    job, fault = Job(dp=8, steps=8), Fault(f"rotating_{cause}", 9000)
    ((kind, ranks, found),) = verdicts(analyse(tmp_path, job, fault))
    assert (kind, found) == ("rotating_straggler", cause)
    victims = [rotating_victim(job, fault, step) for step in range(1, 9)]
    assert set(victims[1:]) <= set(ranks) <= set(victims)


@pytest.mark.parametrize("fault", [Fault("lengths", 0.1), Fault("experts", 0.3)])
def test_uneven_work(tmp_path, fault):
    ((kind, _, cause),) = verdicts(analyse(tmp_path, Job(dp=8, steps=8, experts=fault.kind == "experts"), fault))
    assert (kind, cause) == ("rotating_straggler", "experts" if fault.kind == "experts" else "compute")


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b"])
@pytest.mark.parametrize("style", [Style(), Style("none"), Style(device_only=True)], ids=["new", "old", "device only"])
def test_a_slow_stage(tmp_path, schedule, style):
    result = analyse(tmp_path, replace(PIPELINE, schedule=schedule), Fault("stage", 0.4, (4, 5)), style=style)
    assert verdicts(result) == [("slow_stage", (4, 5), "compute")]


def test_a_slow_group(tmp_path):
    assert verdicts(analyse(tmp_path, Job(dp=2, tp=4), Fault("link", 5, (4, 5, 6, 7)))) == [
        ("slow_link", (4, 5, 6, 7), None)
    ]


def test_a_bad_nic_is_narrowed_to_the_rank_that_the_slow_groups_share(tmp_path):
    result = analyse(tmp_path, Job(dp=4, tp=2, ranks_per_host=1), Fault("nic", 2, (5,)))
    assert verdicts(result) == [("slow_link", (5,), None)]


@pytest.mark.parametrize("host_names", [True, False])
def test_a_link_between_hosts_is_not_set_against_links_within_one(tmp_path, host_names):
    job = replace(PIPELINE, activation_bytes=200_000_000)
    assert verdicts(analyse(tmp_path, job, style=Style(host_names=host_names))) == []


def test_two_faults_give_two_findings(tmp_path):
    result = analyse(tmp_path, Job(dp=4, tp=2), Fault("data_loading", 15_000, (0,)), Fault("link", 20, (6, 7)))
    assert sorted(verdicts(result)) == [("slow_link", (6, 7), None), ("straggler", (0,), "data_loading")]


def test_a_straggler_hidden_by_another_is_given_with_both_gains(tmp_path):
    result = analyse(tmp_path, Job(), Fault("data_loading", 20_000, (0,)), Fault("gc", 9000, (2,)))
    assert verdicts(result) == [("straggler", (0,), "data_loading"), ("straggler", (2,), "gc")]
    assert result.findings[1].gain_us < 500
    assert result.findings[1].gain_after_others_us == pytest.approx(6000, abs=3000)


def test_a_delay_hidden_in_the_bubble_is_no_finding(tmp_path):
    assert verdicts(analyse(tmp_path, PIPELINE, Fault("gc", 4000, (7,)))) == []


def test_a_host_delay_hidden_behind_the_device_is_no_finding(tmp_path):
    assert verdicts(analyse(tmp_path, Job(syncs="never"), Fault("data_loading", 8000, (1,)))) == []


def test_start_up_skew_convicts_nobody(tmp_path):
    result = rankwise.analyze(write_traces(Job(start_skew_us=80_000), tmp_path))
    assert result.verdict == "No rank holds the job back."


def test_a_pause_in_the_first_step_alone_neither_convicts_nor_clears(tmp_path):
    result = rankwise.analyze(write_traces(Job(faults=(Fault("host", 60_000, (2,), steps=(1,)),)), tmp_path))
    assert verdicts(result) == []
    assert not result.conclusive
    assert "rank 2" in result.verdict
    assert "recurs" in result.verdict


@pytest.mark.parametrize("fault", [Fault("host", 30_000, (1,), steps=(4,)), Fault("compute", 0.6, (1,), steps=(2, 3))])
def test_a_fault_in_one_or_two_steps_is_found_with_its_steps(tmp_path, fault):
    result = analyse(tmp_path, Job(steps=8), fault)
    assert verdicts(result) == [("straggler", (1,), fault.kind)]
    assert result.findings[0].steps == tuple(9 + number for number in fault.steps)


@pytest.mark.parametrize("skew_us", [0, 30_000])
@pytest.mark.parametrize("fault", [Fault("compute", 0.4, (2,)), Fault("host", 20_000, (2,))])
def test_a_gap_far_beyond_the_noise_convicts_in_one_step(tmp_path, fault, skew_us):
    result = analyse(tmp_path, Job(steps=1, start_skew_us=skew_us), fault)
    assert verdicts(result) == [("straggler", (2,), fault.kind)]
    assert result.findings[0].confidence == "medium"


@pytest.mark.parametrize("seed", range(4))
def test_heavy_jitter_is_not_a_fault(tmp_path, seed):
    job = Job(dp=2 ** (seed + 1), noise=Noise(0.1, 0.03, 0.004, 0.05, 0.4, 0.2), seed=seed)
    assert verdicts(analyse(tmp_path, job)) == []


def test_a_straggler_without_steps(tmp_path):
    result = analyse(
        tmp_path,
        Job(dp=1, tp=4),
        Fault("compute", 0.3, (2,)),
        style=Style("none", marks_steps=False, clock_skew_us=9000),
    )
    assert verdicts(result) == [("straggler", (2,), "compute")]
    assert result.findings[0].confidence == "medium"


def test_one_step_with_few_collectives_is_too_little(tmp_path):
    result = rankwise.analyze(write_traces(Job(steps=1, start_skew_us=30_000), tmp_path))
    assert (result.conclusive, verdicts(result)) == (False, [])
    assert "Record 5 steps" in result.verdict


def test_steps_that_the_device_does_not_follow_are_too_little_without_launches(tmp_path):
    result = rankwise.analyze(write_traces(Job(syncs="never", steps=10, layers=6), tmp_path, Style(device_only=True)))
    assert (result.conclusive, verdicts(result)) == (False, [])


@pytest.mark.parametrize("missing", [2, 7])
def test_a_slow_stage_is_found_with_a_rank_missing(tmp_path, missing):
    job = replace(PIPELINE, faults=(Fault("stage", 0.5, (6, 7)),))
    (write_traces(job, tmp_path) / f"rank{missing}_trace.json.gz").unlink()
    result = rankwise.analyze(tmp_path)
    assert verdicts(result) == [("slow_stage", tuple({6, 7} - {missing}), "compute")]
    assert result.findings[0].gain_us == pytest.approx(true_gain_us(job, job.faults[0]), rel=0.1)


def test_slow_hops_along_one_pipeline_are_one_finding(tmp_path):
    job = replace(PIPELINE, ranks_per_host=1, faults=tuple(Fault("link", 20, (rank, rank + 2)) for rank in (1, 3, 5)))
    assert verdicts(rankwise.analyze(write_traces(job, tmp_path))) == [("slow_link", (1, 3, 5, 7), None)]


def test_one_loader_for_each_tensor_group_is_no_straggler(tmp_path):
    write_traces(Job(dp=2, tp=2, loader_us=0, faults=(Fault("data_loading", 9000, (0, 2)),)), tmp_path)
    result = rankwise.analyze(tmp_path)
    assert (verdicts(result), finding(result, "input_bound").ranks) == ([], (0, 2))


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("cudaLaunchKernel", {"ph": "i"}),
        ("sm90_gemm_qkv", {"dur": 2e6}),
        ("ncclDevKernel", {"dur": 2e6}),
        ("ProfilerStep", {"dur": 2**31}),
    ],
)
@pytest.mark.parametrize("position", [0.4, 0.99])
def test_one_bad_event_leaves_the_gain_as_it_was(slow_loader, tmp_path, name, edit, position):
    for rank in range(4):
        content = load(slow_loader, rank)
        chosen = [event for event in content["traceEvents"] if event["name"].startswith(name)]
        chosen[int(position * (len(chosen) - ("Kernel" in name or "gemm" in name)))].update(edit if rank == 1 else {})
        save(tmp_path / f"rank{rank}.json", content)
    result, clean = rankwise.analyze(tmp_path), rankwise.analyze(slow_loader)
    assert verdicts(result) == verdicts(clean)
    assert (result.step_us, result.findings[0].gain_us) == pytest.approx(
        (clean.step_us, clean.findings[0].gain_us), rel=0.1
    )


@pytest.mark.parametrize("seed", range(500, 500 + len(FAMILIES)))
def test_random_faults(tmp_path, seed):
    case = faulty_case(seed)
    result = rankwise.analyze(write_traces(case.job, tmp_path, case.style))
    assert is_right(case, result)
    assert not innocents(case, result)


@pytest.mark.parametrize("seed", range(500, 510))
def test_random_healthy_jobs(tmp_path, seed):
    case = healthy_case(seed)
    result = rankwise.analyze(write_traces(case.job, tmp_path, case.style))
    assert verdicts(result) == []
    assert result.conclusive or case.family in ("missing ranks", "one step")
    assert result.replay_error < 0.005
