"""Published traces with known answers. They are not part of the repository, and these tests skip without them."""

import gzip
import json
import os
import re
from collections import Counter
from pathlib import Path

import pytest

import rankwise
from tests.handmade import finding, verdicts
from tests.invariants import check_all

TRACES = Path(os.environ.get("RANKWISE_TEST_TRACES", Path(__file__).parents[2] / "shared" / "data" / "traces"))
COLLECTIVE = re.compile(r"nccl|all_?reduce|all_?gather|cross_device_reduce", re.IGNORECASE)
pytestmark = pytest.mark.skipif(not TRACES.is_dir(), reason="set RANKWISE_TEST_TRACES to a folder of public traces")


def analyse(pattern):
    return rankwise.analyze(TRACES / pattern)


def lengths_ms(result):
    return {kind.name: kind.step_us / 1000 for kind in result.step_kinds}


@pytest.mark.parametrize("name", sorted(path.name for path in TRACES.glob("*") if path.is_dir()))
def test_what_holds_on_every_input(name):
    try:
        check_all(TRACES / name)
    except rankwise.MixedJobsError as error:
        for files in error.jobs:
            check_all(files)


@pytest.mark.parametrize(
    ("name", "expected", "gain_ms"),
    [
        ("gloo-ddp4-slow-loader", ("straggler", (2,), "data_loading"), 59),
        ("gloo-fsdp4-slow-op", ("straggler", (1,), "compute"), 72),
        ("pipeline-uneven-stages", ("slow_stage", (6, 7), "compute"), None),
    ],
)
def test_known_faults(name, expected, gain_ms):
    result = analyse(name)
    assert (verdicts(result), result.collectives.unmatched) == ([expected], 0)
    assert gain_ms is None or result.findings[0].gain_us == pytest.approx(1000 * gain_ms, abs=0.01 * result.step_us)


@pytest.mark.parametrize(("name", "step_ms"), [("gloo-ddp4-healthy", 111), ("gloo-fsdp4-healthy", 193)])
def test_healthy_jobs(name, step_ms):
    result = analyse(name)
    assert result.verdict == "No rank holds the job back."
    assert result.warnings == ()
    assert result.step_us == pytest.approx(1000 * step_ms, rel=0.01)


@pytest.mark.parametrize(
    ("name", "ranks", "cause", "gain_ms"),
    [
        ("simulated-extra-broadcast", (0,), "compute", 50.7),
        ("simulated-rare-pause", (5,), "host", 22.2),
        ("simulated-rare-throttle", (1,), "compute", 16.3),
        ("simulated-one-step", (2,), "compute", 53.4),
        ("simulated-late-rank-missing", (3,), None, 20.6),
        ("simulated-hot-expert", (2, 6), "experts", 17.2),
        ("pipeline-unrecorded-wait", (0,), "compute", 23_100),
    ],
)
def test_stragglers_that_are_easy_to_miss(name, ranks, cause, gain_ms):
    result = analyse(name)
    assert verdicts(result) == [("straggler", ranks, cause)]
    assert result.findings[0].gain_us == pytest.approx(1000 * gain_ms, rel=0.06)
    assert result.verdict == result.findings[0].summary


def test_a_prefill_that_the_host_holds_up_is_no_pause():
    result = analyse("sglang-tp4-two-steps")
    assert lengths_ms(result) == pytest.approx({"decode": 9.5, "prefill": 315}, rel=0.02)
    assert (result.findings[0].kind, result.findings[0].step_kind) == ("launch_bound", "prefill")
    assert verdicts(result) == []
    assert max(result.ranks, key=lambda rank: rank.caused_wait_us).rank == 1


def test_a_window_that_opens_with_a_prefill():
    result = analyse("sglang-tp4-prefill-first")
    assert lengths_ms(result) == pytest.approx({"prefill": 130, "decode": 5}, rel=0.04)
    assert result.findings[0].gain_share > 0.85
    assert {group.purpose for group in result.collectives.groups} == {"tensor"}


def test_busy_decodes_whose_stacks_name_the_pause():
    result = analyse("sglang-tp4-decode")
    assert (result.steps, round(result.step_us / 1000, 1)) == (5, 9.2)
    assert result.ranks[0].device.idle_us < 0.12 * result.ranks[0].device.span_us
    assert "process_batch_result_decode" in finding(result, "launch_bound").summary
    assert not [each for each in result.findings if "stack" in each.advice]


def test_dependent_launches_hide_no_communication():
    decodes = [step for step in analyse("sglang-tp4-dependent-launch").ranks[0].steps if step.kind == "decode"]
    assert max(step.breakdown.overlap for step in decodes) < 0.1


@pytest.mark.parametrize(("pattern", "step_ms"), [("*/sglang_Qwen3-8B_decode*", 10.4), ("*/graph_execution*", 10.7)])
def test_a_step_behind_unrecorded_work(pattern, step_ms):
    prediction = rankwise.what_if(TRACES / pattern, kernels="*")
    assert prediction.step_us == pytest.approx(1000 * step_ms, rel=0.02)
    assert prediction.gain_share > 0.4


def test_the_allocator_stalls_the_device():
    result = analyse("tracelens-allocator-stall")
    assert [each.kind for each in result.findings] == ["allocator_stall"]
    assert "1,360 calls of hipFree take 3.35 s" in result.verdict


def test_a_host_that_waits_in_dispatch_is_not_the_critical_path():
    assert analyse("deepseek-deepep").critical_path.by_kind["host"] < 0.05


def test_helper_kernels_belong_to_their_all_gather():
    result = analyse("rccl-copy-engine")
    (row,) = result.collectives.bandwidth
    assert (row.kind, row.count) == ("all_gather", 6)
    assert result.ranks[0].device.comm_us / 6 == pytest.approx(2700, rel=0.1)
    assert not [warning for warning in result.warnings if "not recorded" in warning]


@pytest.mark.parametrize("name", ["sglang-tp4-two-steps", "sglang-tp4-prefill-first", "sglang-tp4-decode"])
def test_the_last_ranks_agree_with_the_raw_order_of_arrival(name):
    """These ranks share a host and one group, and every all-reduce ends on all of them at once."""
    result, durations = analyse(name), []
    for rank in result.ranks:
        events = json.loads(gzip.decompress(Path(rank.files[0]).read_bytes()))["traceEvents"]
        kernels = sorted((each for each in events if each.get("cat") == "kernel"), key=lambda each: each["ts"])
        durations.append([each["dur"] for each in kernels if COLLECTIVE.search(each["name"])])
    clear = [times for times in zip(*durations, strict=True) if sorted(times)[1] - min(times) > 5]
    shortest = Counter(times.index(min(times)) for times in clear)
    assert len(clear) >= 5
    for rank in result.ranks:
        assert 0 <= rank.last_arrivals - shortest[rank.rank] <= result.collectives.matched - len(clear)


@pytest.mark.parametrize("name", ["gloo-ddp4-healthy", "gloo-fsdp4-healthy", "sglang-tp4-decode"])
@pytest.mark.parametrize("lost", range(4))
def test_a_healthy_rank_is_not_blamed_for_having_no_trace(name, lost):
    kept = [file for rank in analyse(name).ranks if rank.rank != lost for file in rank.files]
    assert verdicts(rankwise.analyze(kept)) == []


def test_start_up_skew_is_no_ground_for_a_verdict():
    result = analyse("param-dlrm-8rank")
    assert (result.conclusive, verdicts(result)) == (False, [])
    assert [each.last_rank for each in result.collectives.longest_waits] == [7, 7, 7, 7, 7, 5, 5, 4]


def test_two_ranks_of_128_are_too_few():
    assert analyse("hta-trace-filter").verdict.startswith("Too little evidence")


@pytest.mark.parametrize(
    ("pattern", "milliseconds"),
    [
        ("*/gaunernst*", (0.30720, 0.00224, 3.59839, 3.90782)),
        ("*/gpu_only_trace*", (5.34337, 0, 0.63613, 5.97950)),
        ("*/graph_execution*", (10.67451, 0.04319, 0.02548, 10.74318)),
        ("*/sglang*_decode*", (9.75975, 0.01318, 463.97701, 473.74994)),
        ("*/sglang*_prefilldecode*", (492.76889, 0.03797, 494.48202, 987.28889)),
    ],
)
def test_breakdowns_agree_with_tracelens(pattern, milliseconds):
    result = analyse(pattern)
    device = result.ranks[0].device
    found = (device.compute_us, device.exposed_memory_us, device.idle_us, device.span_us)
    assert found == pytest.approx([1000 * each for each in milliseconds], abs=0.1)
    assert "sglang" not in pattern or all(each.gain_us < 1000 for each in result.findings if each.cause == "host")


def test_one_gemm_shape_is_slow():
    result = rankwise.ops(TRACES / "*/sglang*_prefilldecode*")
    assert (result.families[0].name, round(result.families[0].compute_share, 2)) == ("gemm", 0.85)
    assert result.operators[0].shapes == ((15360, 4096), (4096, 24576))
    assert [round(each.tflops) for each in result.operators[:3]] == [457, 583, 543]
    assert finding(result, "slow_gemm").gain_us / result.device_us == pytest.approx(0.11, abs=0.005)


def test_layout_changes_and_recomputation():
    result = rankwise.ops(TRACES / "tracelens-ddp-mi300")
    assert {each.name: round(each.compute_share, 2) for each in result.families}["layout_change"] == 0.22
    assert "channels_last" in finding(result, "layout_changes").advice
    assert "recompute" in [each.name for each in result.phases]


def test_single_ranks():
    assert analyse("tracelens-ddp-mi300").findings[0].kind == "exposed_communication"
    assert analyse("aorta-mi350").ranks[0].device.comm_us == 0
    result = analyse("hta-nccl-args")
    assert (result.collectives.unmatched, finding(result, "launch_bound").confidence) == (21, "low")


@pytest.mark.parametrize("name", ["hta-mtia", "hta-oddities", "hta-trace-diff", "kineto-2021"])
def test_unrelated_files_are_told_apart_and_each_can_be_analysed(name):
    with pytest.raises(rankwise.MixedJobsError) as caught:
        analyse(name)
    for files in caught.value.jobs:
        assert len(files) == 1
        assert rankwise.analyze(files).replay_error < 0.013
        profile = rankwise.ops(files)
        assert sum(each.device_us for each in profile.operators) == pytest.approx(profile.device_us)
