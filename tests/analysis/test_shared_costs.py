from dataclasses import replace

import pytest

import rankwise
from tests.handmade import finding, kernel, launch, save, span, step, trace, verdicts
from tests.simulator import Fault, Job, write_traces
from tests.simulator.runs import step_us

EVERYONE = (0, 1, 2, 3)
LEAN = Job(gradient_bytes=2_000_000)


@pytest.mark.parametrize(
    ("kind", "slow", "mended"),
    [
        ("input_bound", replace(LEAN, loader_us=15_000), replace(LEAN, loader_us=0)),
        ("exposed_communication", Job(ranks_per_host=1, bytes_per_us=5000), Job(bytes_per_us=1e9)),
        ("small_collectives", replace(LEAN, metric_reductions=200), LEAN),
        (
            "launch_bound",
            replace(LEAN, kernel_us=30, launch_us=50, layers=20, loader_us=1),
            replace(LEAN, kernel_us=30, launch_us=0.1, layers=20, loader_us=1),
        ),
        ("host_sync", replace(LEAN, syncs="layer", launch_us=60), replace(LEAN, syncs="never", launch_us=60)),
        ("recompile", replace(LEAN, faults=(Fault("compile", 90_000, EVERYONE, steps=(3,)),)), LEAN),
        ("checkpoint_stall", replace(LEAN, faults=(Fault("checkpoint", 9000, EVERYONE),)), LEAN),
        ("allocator_stall", replace(LEAN, faults=(Fault("allocator", 20_000, EVERYONE),)), LEAN),
    ],
)
def test_a_cost_that_all_ranks_bear_comes_first_with_its_bound(tmp_path, kind, slow, mended):
    result = rankwise.analyze(write_traces(slow, tmp_path))
    first = result.findings[0]
    assert (first.kind, first.upper_bound) == (kind, True)
    assert first.gain_us == pytest.approx(step_us(slow) - step_us(mended), abs=0.03 * result.step_us)
    assert first.evidence


def test_a_lean_job_has_no_findings(tmp_path):
    assert rankwise.analyze(write_traces(LEAN, tmp_path)).findings == ()


def test_one_ranks_loader_is_not_also_everyones(slow_loader):
    assert finding(rankwise.analyze(slow_loader), "input_bound") is None


def test_the_bubble_is_what_theory_says(tmp_path):
    result = rankwise.analyze(write_traces(Job(dp=1, pp=4, microbatches=5, layers=2), tmp_path))
    assert verdicts(result) == []
    assert finding(result, "pipeline_bubble").gain_share == pytest.approx(3 / 8, abs=0.03)


def test_waiting_behind_unrecorded_work_yields_no_gain(tmp_path):
    events = [
        each for n in range(20) for each in (launch(10 * n, n), kernel("gemm", 460_000 + 501 * n, 500, correlation=n))
    ]
    events.append(span("cuda_runtime", "cudaDeviceSynchronize", 300, 469_730))
    result = rankwise.analyze(save(tmp_path / "trace.json", trace(events)))
    assert result.findings == ()
    assert any("not recorded" in warning for warning in result.warnings)


@pytest.mark.parametrize(("view_us", "confidence"), [(0.4, "high"), (23, "low")])
def test_a_heavy_profiler_lowers_the_confidence(tmp_path, view_us, confidence):
    events = [step(n, 3000 * n, 3000) for n in range(4)]
    for n in range(120):
        events += [span("cpu_op", "aten::view", 100 * n, view_us), span("cpu_op", "aten::add", 100 * n + 30, 60)]
        events += [launch(100 * n + 70, n), kernel("add", 100 * n + 78, 5, correlation=n)]
    result = rankwise.analyze(save(tmp_path / "trace.json", trace(events)))
    assert (result.findings[0].kind, result.findings[0].confidence) == ("launch_bound", confidence)
    assert result.profiler_overhead_us == view_us
    assert any("overhead" in warning for warning in result.warnings) == (confidence == "low")
