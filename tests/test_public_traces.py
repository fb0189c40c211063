"""Published traces with known answers. They are not part of the repository, and these tests skip without them."""

import os
from pathlib import Path

import pytest

import rankwise
from tests.handmade import finding, verdicts

TRACES = Path(os.environ.get("RANKWISE_TEST_TRACES", Path(__file__).parents[2] / "shared" / "data" / "traces"))
pytestmark = pytest.mark.skipif(not TRACES.is_dir(), reason="set RANKWISE_TEST_TRACES to a folder of public traces")


def analyse(pattern):
    return rankwise.analyze(TRACES / pattern)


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
