"""Plans against reruns of simulated jobs."""

import json
from dataclasses import replace
from functools import cache

import pytest

import rankwise
from rankwise import RankwiseError
from tests.handmade import finding, load, save
from tests.simulator import Fault, Job, Style, write_traces
from tests.simulator.jobs import Noise
from tests.simulator.runs import step_us

LAYER_BYTES = 40 << 20
SMALL = Job(dp=2, steps=4, ranks_per_host=1, kernel_us=200, gradient_bytes=LAYER_BYTES, bytes_per_us=20_000)
DDP = replace(SMALL, bucket_bytes=LAYER_BYTES)
ONE_BUCKET = replace(DDP, bucket_bytes=4 * LAYER_BYTES)
BLOCKING = replace(DDP, overlaps=False)
FSDP = replace(SMALL, fsdp=True)
HSDP = replace(FSDP, dp=4, shards=2)
TENSOR = replace(DDP, tp=2, ranks_per_host=2)
PIPELINE = replace(SMALL, dp=1, pp=3, microbatches=3, head=12)
INTERLEAVED = replace(PIPELINE, schedule="interleaved")
THREE_D = replace(TENSOR, pp=2, microbatches=2, metric_reductions=1)


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    return cache(lambda job, style=None: write_traces(job, tmp_path_factory.mktemp("job"), style))


@pytest.mark.parametrize(
    ("job", "options", "changes"),
    [
        (DDP, {"data_parallel": 8}, {"dp": 8}),
        (DDP, {"data_parallel": 1}, {"dp": 1}),
        (FSDP, {"data_parallel": 8}, {"dp": 8, "optimizer_share": 1 / 4}),
        (HSDP, {"data_parallel": 8}, {"dp": 8}),
        (THREE_D, {"data_parallel": 4}, {"dp": 4}),
        (DDP, {"bandwidth": "data=5GB/s"}, {"bytes_per_us": 5000}),
        (replace(FSDP, bytes_per_us=80_000), {"bandwidth": "data=5"}, {"bytes_per_us": 5000}),  # no wait was recorded
        (TENSOR, {"bandwidth": {"data": 5, "tensor": 25}}, {"bytes_per_us": 5000}),
        (PIPELINE, {"bandwidth": "pipeline=16Gbit/s"}, {"bytes_per_us": 2000}),
        (DDP, {"bucket_mb": 160}, {"bucket_bytes": 4 * LAYER_BYTES}),
        (ONE_BUCKET, {"bucket_mb": 25}, {"bucket_bytes": 25 << 20}),
        (BLOCKING, {"overlap": "data"}, {"overlaps": True}),
        (replace(FSDP, overlaps=False), {"overlap": "data"}, {"overlaps": True}),
        (replace(PIPELINE, bytes_per_us=4000), {"overlap": "pipeline"}, {"early_recvs": True}),
        (DDP, {"microbatches": 4}, {"microbatches": 4}),
        (replace(FSDP, microbatches=4), {"microbatches": 2}, {"microbatches": 2}),
        (PIPELINE, {"microbatches": 9}, {"microbatches": 9}),
        (replace(PIPELINE, schedule="gpipe"), {"schedule": "interleaved"}, {"schedule": "interleaved"}),
        (INTERLEAVED, {"schedule": "gpipe"}, {"schedule": "gpipe"}),
        (PIPELINE, {"move_layers": "2:0:1+2:1:1"}, {"split": (5, 5, 2)}),
        (
            THREE_D,
            {"data_parallel": 4, "microbatches": 4, "schedule": "interleaved", "bucket_mb": 80},
            {"dp": 4, "microbatches": 4, "schedule": "interleaved", "bucket_bytes": 2 * LAYER_BYTES},
        ),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else "",
)
def test_a_plan_predicts_its_rerun(traces, job, options, changes):
    result = rankwise.what_if(traces(job), **options, workers=1)
    true_us = step_us(replace(job, **changes))
    assert abs(true_us / result.step_us - 1) > 0.04, "or predicting no change would pass"
    assert result.predicted_step_us == pytest.approx(true_us, rel=0.03)
    low_us, high_us = result.predicted_range_us
    assert low_us < true_us < high_us < 1.5 * low_us


def test_more_ranks_wait_longer_for_the_slowest(traces):
    job = replace(DDP, dp=4, steps=8, bytes_per_us=2e6, noise=Noise(rank_step=0.08))
    result = rankwise.what_if(traces(job), data_parallel=32, workers=1)
    true_us = step_us(replace(job, dp=32))
    assert true_us > 1.05 * result.step_us
    assert result.predicted_step_us > 1.05 * result.step_us
    assert result.predicted_range_us[0] < true_us < result.predicted_range_us[1]


def test_a_plan_is_made_on_top_of_other_changes(traces):
    job = replace(DDP, dp=4, faults=(Fault("data_loading", 10_000, (1,)),))
    result = rankwise.what_if(traces(job), like_peers=1, kernels="*", speedup=2, bucket_mb=160, workers=1)
    rerun = replace(ONE_BUCKET, dp=4, kernel_us=100)
    assert result.predicted_step_us == pytest.approx(step_us(rerun), rel=0.03)


def test_a_sweep_has_every_plan_and_leads_with_the_most_throughput(traces):
    result = rankwise.what_if(traces(DDP), data_parallel=[2, 8], microbatches=[1, 4], workers=1)
    assert [(row.data_parallel, row.microbatches) for row in result.sweep] == [(2, 1), (2, 4), (8, 1), (8, 4)]
    unchanged, accumulating, _, best = result.sweep
    assert unchanged.predicted_step_us == pytest.approx(result.step_us, rel=1e-4)
    assert result.predicted_step_us == best.predicted_step_us
    assert best.scaling_efficiency == pytest.approx(accumulating.predicted_step_us / best.predicted_step_us, rel=1e-4)
    assert best.throughput_ratio == pytest.approx(16 * result.step_us / best.predicted_step_us, rel=1e-4)
    assert best.microbatches_per_s == pytest.approx(32e6 / best.predicted_step_us, rel=1e-4)


def test_a_sweep_says_which_plans_it_leaves_out(traces):
    result = rankwise.what_if(traces(INTERLEAVED), microbatches=[6, 7], workers=1)
    assert [row.microbatches for row in result.sweep] == [6]
    assert "There is no prediction for --microbatches 7" in result.warnings[0]


def test_a_schedule_comes_with_its_activations_and_names_the_recorded_one(traces):
    result = rankwise.what_if(traces(PIPELINE), schedule="gpipe", workers=1)
    assert result.activations_held == (3, 3, 3)
    assert result.recorded_activations_held == (3, 2, 1)
    assert "The job ran 1F1B with 3 micro-batches on 3 stages." in result.assumptions


def test_tensor_parallel_collectives_cannot_be_hidden(traces):
    result = rankwise.what_if(traces(TENSOR), overlap="tensor", workers=1)
    assert result.gain_us == pytest.approx(0, abs=0.01)
    assert "none can be hidden" in result.assumptions[0]


def test_buckets_without_shapes_have_a_range_that_holds_whole_layers(traces):
    result = rankwise.what_if(traces(SMALL), bucket_mb=5, workers=1)
    assert result.predicted_step_us < result.step_us < result.predicted_range_us[1]
    assert result.confidence == "medium"


def benchmark(path, hosts, gb_per_s, sizes=(1 << 10, 1 << 24, 1 << 28), operation="all_reduce"):
    rows = [
        {"operation": operation, "dtype": "fp32", "ranks": list(range(8)), "hosts": hosts, "size_bytes": size}
        | {"p50_us": 25 + 1.75 * size / gb_per_s / 1000, "algorithm_gb_per_s": 1, "bus_gb_per_s": 1}
        for size in sizes
    ]
    header = {"format": "rankwise bench", "schema": 1, "verdict": "", "backend": "nccl", "world_size": 8}
    header |= {"clock": "device", "runner": "eager"}
    path.write_text(json.dumps(header | {"results": rows}))
    return path


def test_a_first_step_across_hosts_needs_a_benchmark_that_crosses_them(traces, tmp_path):
    job = replace(DDP, dp=4, ranks_per_host=4)
    for fabric in (None, benchmark(tmp_path / "one.json", hosts=1, gb_per_s=100)):
        with pytest.raises(RankwiseError, match=r"would cross hosts.*rankwise bench --json.*two hosts or more"):
            rankwise.what_if(traces(job), data_parallel=8, fabric=fabric, workers=1)
    for known in ({"fabric": benchmark(tmp_path / "two.json", hosts=2, gb_per_s=20)}, {"bandwidth": "data=20"}):
        result = rankwise.what_if(traces(job), data_parallel=8, **known, workers=1)
        assert result.predicted_step_us == pytest.approx(step_us(replace(job, dp=8)), rel=0.03)


@pytest.mark.parametrize(
    ("details", "words"), [({"sizes": [1024]}, "stops at 1.0 kB"), ({"operation": "broadcast"}, "nothing for this job")]
)
def test_a_benchmark_that_says_nothing_of_the_job_is_refused(traces, tmp_path, details, words):
    with pytest.raises(RankwiseError, match=words):
        rankwise.what_if(traces(DDP), fabric=benchmark(tmp_path / "a.json", 2, 20, **details), workers=1)


@pytest.mark.parametrize(("job", "words"), [(DDP, "as with `no_sync`"), (FSDP, "after each")])
def test_accumulation_says_when_gradients_are_reduced(traces, job, words):
    assert words in " ".join(rankwise.what_if(traces(job), microbatches=3, workers=1).assumptions)


def edited(folder, into, ranks, edit):
    for rank in range(ranks):
        content = load(folder, rank)
        save(into / f"rank{rank}.json", content | {"traceEvents": edit(rank, content["traceEvents"])})
    return into


def test_backward_passes_with_different_gradients_are_no_microbatches(traces, tmp_path):
    def without_the_first_passes_gradients(rank, events):
        gradients = [event for event in events if event["name"].endswith("AccumulateGrad")]
        first_passes = {id(event) for index, event in enumerate(gradients) if index % 8 < 4}
        return [event for event in events if id(event) not in first_passes]

    folder = edited(traces(replace(DDP, microbatches=2)), tmp_path, 2, without_the_first_passes_gradients)
    with pytest.raises(RankwiseError, match="from 0 to 4 of them, so they are no micro-batches"):
        rankwise.what_if(folder, microbatches=4, workers=1)


def test_a_forward_kernel_that_one_stage_runs_again_does_not_count_as_layers(traces, tmp_path):
    def with_attention_recomputed(rank, events):
        names = {"flash_attention_backward": "softmax_backward"}
        if rank == 0:
            names["elementwise_gelu_backward"] = "flash_attention"
        return [event | {"name": names.get(event["name"], event["name"])} for event in events]

    folder = edited(traces(PIPELINE), tmp_path, 3, with_attention_recomputed)
    assert "have 4, 4 and 4 layers" in " ".join(rankwise.what_if(folder, move_layers="2:0:1", workers=1).assumptions)


def test_a_host_takes_as_many_ranks_as_it_has_devices(traces, tmp_path):
    job = replace(DDP, ranks_per_host=8, bytes_per_us=4000)
    for rank in range(2):
        save(tmp_path / f"rank{rank}.json", {"deviceProperties": [{"name": "GPU"}] * 8} | load(traces(job), rank))
    result = rankwise.what_if(tmp_path, data_parallel=[8, 16], workers=1)
    assert result.predicted_step_us == pytest.approx(step_us(replace(job, dp=8)), rel=0.03)
    assert "--data-parallel 16" in result.warnings[0]


@pytest.mark.parametrize(
    ("job", "style", "options", "words"),
    [
        (replace(DDP, dp=4), Style(missing=(2,)), {"data_parallel": 8}, "no usable trace for rank 2"),
        (DDP, Style(marks_steps=False), {"microbatches": 2}, "mark no steps"),
        (DDP, Style(metadata="none"), {"bandwidth": "all=5"}, "record_shapes=True"),
        (replace(DDP, dp=4, ranks_per_host=2), None, {"data_parallel": 2}, "would fit in one host"),
        (replace(SMALL, experts=True), None, {"data_parallel": 4}, "experts"),
        (replace(SMALL, dp=1, tp=2, serves=True), None, {"microbatches": 2}, "no backward pass"),
        (HSDP, None, {"data_parallel": 5}, "a multiple of 2"),
        (FSDP, None, {"bucket_mb": 5}, "no DDP buckets"),
        (DDP, None, {"schedule": "gpipe"}, "no pipeline"),
        (PIPELINE, None, {"data_parallel": 2}, "one replica"),
        (PIPELINE, None, {"move_layers": "2:0:5"}, "Stage 2 has 4 layers"),
        (PIPELINE, None, {"move_layers": "3:0:1"}, "no stage 3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_the_traces_cannot_support_is_refused(traces, job, style, options, words):
    with pytest.raises(RankwiseError, match=words):
        rankwise.what_if(traces(job, style), **options, workers=1)


@pytest.mark.parametrize(
    ("job", "kind", "options", "changes"),
    [
        (ONE_BUCKET, "exposed_communication", "--bucket-mb 25", {"bucket_bytes": 25 << 20}),
        (BLOCKING, "exposed_communication", "--overlap data", {"overlaps": True}),
        (replace(PIPELINE, head=0), "pipeline_bubble", "--microbatches 6", {"microbatches": 6}),
        (replace(PIPELINE, head=0, split=(2, 4, 6)), "slow_stage", "--move-layers 2:0:2", {"split": (4, 4, 4)}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_finding_gives_the_best_change_and_its_gain(traces, job, kind, options, changes):
    found = finding(rankwise.analyze(traces(job), workers=1), kind)
    rerun = replace(job, **changes)
    true_gain_us = step_us(job) - step_us(rerun) * job.microbatches / rerun.microbatches
    assert found.best_change.options == options
    assert found.best_change.gain_us == pytest.approx(true_gain_us, abs=0.02 * step_us(job))
    assert found.best_change.gain_us <= found.gain_us


def test_fsdp_that_accumulates_gradients_is_still_data_parallel(traces):
    result = rankwise.analyze(traces(replace(FSDP, microbatches=4)), workers=1)
    assert {group.purpose for group in result.collectives.groups} == {"data"}
