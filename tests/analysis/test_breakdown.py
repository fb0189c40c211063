from pathlib import Path

import pytest

import rankwise
from tests.handmade import collective, kernel, launch, save, span, step, trace
from tests.simulator import Job, write_traces
from tests.simulator.runs import step_us


def analyse(tmp_path, events):
    return rankwise.analyze(save(tmp_path / "trace.json", trace(events)))


def parts(split):
    return split.span_us, split.compute_us, split.exposed_comm_us, split.exposed_memory_us, split.idle_us


def test_the_four_parts_of_the_span(tmp_path):
    events = [
        kernel("gemm", 100, 50),
        kernel("gemm", 120, 40, stream=8),
        collective(140, 60, [0, 1]),
        kernel("Memcpy DtoD", 190, 30, stream=9, category="gpu_memcpy"),
        kernel("Stream Sync", 0, 500, category="cuda_sync"),
        kernel("relu", 250, 10.001),
    ]
    result = analyse(tmp_path, events)
    assert parts(result.ranks[0].device) == (160.001, 70.001, 40, 20, 30)
    assert result.ranks[0].device.overlap == pytest.approx(1 / 3, abs=1e-4)
    assert [(each.name, each.count) for each in result.ranks[0].top_kernels[:1]] == [("gemm", 2)]
    assert (result.steps, result.step_us) == (0, None)


def test_work_belongs_to_the_step_that_launched_it(tmp_path):
    events = [step(1, 0, 100), step(2, 100, 100), launch(90, 1), launch(110, 2, "cudaGraphLaunch")]
    events += [
        kernel("a", 120, 30, correlation=1),
        kernel("b", 150, 5, correlation=2),
        kernel("c", 155, 6, correlation=2),
    ]
    events += [kernel("unlaunched", 170, 7, correlation=99)]
    assert [each.breakdown.compute_us for each in analyse(tmp_path, events).ranks[0].steps] == [30, 18]


def test_a_cpu_job_is_split_by_its_threads(tmp_path):
    events = [step(0, 0, 1000), span("cpu_op", "aten::mm", 100, 400), span("cpu_op", "aten::empty", 110, 5)]
    events += [
        span("cpu_op", "c10d::allreduce_", 500, 5),
        span("user_annotation", "gloo:all_reduce", 510, 300, thread=2),
    ]
    rank = analyse(tmp_path, events).ranks[0]
    assert rank.device is None
    assert parts(rank.cpu) == (1000, 400, 300, 0, 300)
    assert rank.top_operators[0].name == "aten::mm"


def test_working_in_small_blocks_changes_nothing(slow_loader, monkeypatch):
    for traces in (slow_loader, Path(__file__).parents[2] / "examples" / "slow_loader"):
        with monkeypatch.context() as patch:
            expected = rankwise.analyze(traces, cache=False)
            patch.setattr("rankwise.core.arrays.BLOCK", 37)
            result = rankwise.analyze(traces, cache=False)
        assert (result.ranks, result.verdict) == (expected.ranks, expected.verdict)


def test_an_impossible_duration_is_cut_and_reported(tmp_path):
    events = [kernel("gemm", 100 * index, 900_000 if index == 3 else 90) for index in range(40)]
    result = analyse(tmp_path, events)
    assert result.ranks[0].device.span_us == 3990
    assert any("cut short 1 kernel" in warning for warning in result.warnings)


@pytest.mark.parametrize("syncs", ["step", "never"])
def test_the_step_time_follows_the_device_when_the_host_runs_ahead(tmp_path, syncs):
    job = Job(dp=2, syncs=syncs)
    result = rankwise.analyze(write_traces(job, tmp_path))
    assert result.steps == 6
    assert result.step_us == pytest.approx(step_us(job), rel=0.01)
