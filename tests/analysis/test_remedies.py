"""Findings that lead to a remedy. benchmarks/remedies.py holds their predictions to real reruns."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

import rankwise
from examples.llama.model import RMSNorm
from rankwise.traces import idioms
from tests import remedy_jobs
from tests.handmade import collective, finding, kernel, launch, save, save_ranks, span, step, trace
from tests.ranks import run_ranks
from tests.simulator import Fault, Job, write_traces
from tests.simulator.runs import step_us

NODE = "autograd::engine::evaluate_function: "
NORM = [f"aten::{name}" for name in ("pow", "mean", "add", "rsqrt", "mul", "mul")]
NORM_BACKWARD = [f"{NODE}{name}Backward0" for name in ("Mul", "Mul", "Rsqrt", "Add", "Mean", "Pow")]
TARGET = torch.zeros(512, dtype=torch.long)


def centred(x):
    return x - x.mean(-1, keepdim=True)


def gemma(x, weight):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6) * (1 + weight.float())).type_as(x)


def fused(x, weight):
    return rankwise.kernels.cross_entropy(rankwise.kernels.rms_norm(x, weight), TARGET)


LAYERS = {
    "llama": (lambda x, _: RMSNorm(1024)(x), "1 RMS norm runs"),
    "bfloat16": (lambda x, _: RMSNorm(1024).bfloat16()(x.bfloat16()), "1 RMS norm runs"),
    "stock": (lambda x, weight: functional.rms_norm(x, [1024], weight), "1 RMS norm runs"),
    "gemma": (gemma, "1 RMS norm runs"),
    "bert": (
        lambda x, w: w * (centred(x) / torch.sqrt(centred(x).pow(2).mean(-1, True) + 1e-5)) + w,
        "1 layer or batch norm",
    ),
    "std": (lambda x, w: w * centred(x) / (x.std(-1, keepdim=True) + 1e-5) + w, "1 layer or batch norm"),
    "loss": (lambda x, _: functional.cross_entropy(x, TARGET, label_smoothing=0.1), "Cross-entropy"),
    "nll": (lambda x, _: functional.nll_loss(x.log_softmax(-1), TARGET), "Cross-entropy"),
    "layer_norm": (lambda x, weight: functional.layer_norm(x, [1024], weight), None),
    "probabilities": (lambda x, _: functional.cross_entropy(x, x.detach()), None),
    "squared_error": (lambda x, weight: (x - weight).pow(2).mean() + 1, None),
    "fused": (fused, None),
}


def profiled(layer, folder):
    x, weight = torch.randn(512, 1024, requires_grad=True), nn.Parameter(torch.ones(1024))
    optimizer = torch.optim.Adam([weight])
    with rankwise.profile(folder, skip=1, steps=3) as profile:
        for _ in range(4):
            layer(x.relu(), weight).sum().backward()
            optimizer.step()
            profile.step()
    return rankwise.analyze(folder, workers=1)


@pytest.mark.parametrize("name", LAYERS)
def test_real_layers_are_recognised_and_their_likes_are_not(tmp_path, monkeypatch, name):
    monkeypatch.setattr(
        "rankwise.analysis.findings.detectors.replaceable._KERNEL_CALL_NS", 0
    )  # however fast this machine is
    layer, words = LAYERS[name]
    result = profiled(layer, tmp_path)
    found = [each.summary[: len(words or "")] for each in result.findings if each.kind.startswith("unfused")]
    assert found == [words] * bool(words)
    parts = [part.event for part in result._loaded.study.job.idioms.labels]
    assert any(event.startswith(NODE) for event in parts) == bool(words)


class Normalising(torch.optim.Optimizer):
    def step(self):
        for each in self.param_groups[0]["params"]:
            each.data -= each.grad / (each.grad.square().mean() + 1e-8).sqrt()


def test_an_optimisers_arithmetic_is_no_norm(tmp_path):
    weight = nn.Parameter(torch.ones(1 << 18))
    optimizer = Normalising([weight], {})
    with rankwise.profile(tmp_path, skip=1, steps=3) as profile:
        for _ in range(4):
            weight.sum().backward()
            optimizer.step()
            profile.step()
    assert rankwise.analyze(tmp_path)._loaded.study.job.idioms.labels == []


def in_steps(names, length_us=1000, on_device=False):
    events = []
    for number in range(4):
        start = number * 30_000
        events.append(step(number, start, 30_000))
        for at, name in enumerate([*names, *["aten::mm"] * (30 - len(names))]):
            begin, correlation = start + at * length_us, 100 * number + at
            events.append(span("cpu_op", name, begin, 20 if on_device else length_us))
            if name == "aten::cross_entropy_loss":
                events.append(span("cpu_op", "aten::nll_loss", begin + 5, 5))
            if on_device:
                events[-1]["ts"] = start + 25 * at
                events += [
                    launch(start + 25 * at + 5, correlation),
                    kernel(f"kernel{at}", begin + 10, length_us - 10, correlation=correlation),
                ]
        if on_device:
            events.append(span("cuda_runtime", "cudaDeviceSynchronize", start + 800, 29_200))
    return events


def test_on_a_cpu_the_gain_leaves_what_the_fused_kernel_takes(tmp_path, cli):
    loss = ["aten::cross_entropy_loss", f"{NODE}NllLossBackward0", f"{NODE}LogSoftmaxBackward0"]
    path = save(tmp_path / "trace.json", trace(in_steps([*NORM, "aten::mm", *loss, "aten::mm", *NORM_BACKWARD])))
    result = rankwise.analyze(path)
    norm, entropy = result.findings
    assert (norm.kind, entropy.kind, norm.remedy.upper_bound) == ("unfused_norm", "unfused_cross_entropy", False)
    assert (9000 < norm.gain_us < 11_000, 1500 < entropy.gain_us < 2800) == (True, True)
    assert result.combined_gain_us == pytest.approx(norm.remedy.gain_us + entropy.remedy.gain_us, abs=1)
    printed = cli("analyze", path).stdout
    assert printed.count("Write:      print(rankwise.kernels.patch(model))  # needs the extra 'kernels'") == 2
    assert printed.count("Patch the model before it is wrapped") == 2
    assert "Fixing 1 and 2 together" in printed


def test_a_node_that_recomputes_a_checkpointed_block_is_no_part_of_its_norm(tmp_path):
    events = in_steps([*NORM, "aten::mm", *NORM_BACKWARD])
    events += [span("cpu_op", "aten::mm", 30_000 * number + 7010, 900) for number in range(4)]
    (norm,) = rankwise.analyze(save(tmp_path / "trace.json", trace(events))).findings
    assert "1 RMS norm runs unfused, in 11.0 ms" in norm.summary


def test_on_a_gpu_only_a_bound_is_given(tmp_path):
    events = in_steps([*NORM, "aten::mm", *NORM_BACKWARD], on_device=True)
    result = rankwise.analyze(save(tmp_path / "trace.json", trace(events)))
    norm = finding(result, "unfused_norm")
    assert (norm.remedy.upper_bound, norm.remedy.extra, result.combined_gain_us) == (True, "triton", None)
    assert norm.gain_us == pytest.approx(12_000, rel=0.03)
    assert "At most" in norm.summary and "not been timed on a GPU" in norm.advice


def test_a_gpu_job_without_its_kernels_gets_no_cpu_prediction(tmp_path):
    events = [*in_steps([*NORM, "aten::mm", *NORM_BACKWARD]), launch(7000, 1)]
    assert finding(rankwise.analyze(save(tmp_path / "trace.json", trace(events))), "unfused_norm") is None


@pytest.mark.parametrize(
    ("floats", "hosts", "after", "found"),
    [(4096, "aa", "add", True), (4096, "ab", "add", False), (1, "aa", "add", False), (4096, "aa", "relu", False)],
)
def test_a_bias_add_needs_one_host_and_more_than_a_metric(tmp_path, floats, hosts, after, found):
    events = [step(number, 1000 * number, 1000) for number in range(4)]
    for number in range(20):
        at = 200 * number
        events += [span("cpu_op", "c10d::allreduce_", at + 1, 10), launch(at + 3, 2 * number)]
        events += [span("cpu_op", f"aten::{after}", at + 12, 10), launch(at + 14, 2 * number + 1)]
        events += [collective(at + 8, 150, (0, 1), floats=floats, stream=7, correlation=2 * number)]
        events += [kernel("add", at + 159, 30, correlation=2 * number + 1)]
        events += [span("cuda_runtime", "cudaDeviceSynchronize", at + 25, 170)]
    for rank, host in enumerate(hosts):
        save(tmp_path / f"rank{rank}.json", trace(events, rank, 2, host_name=host))
    bias = finding(rankwise.analyze(tmp_path), "unfused_all_reduce")
    assert (bias is not None and bias.remedy.upper_bound and "5 small all-reduces" in bias.summary) == found


REDUCTIONS = {"sum": (torch.float32, "SUM"), "max": (torch.float32, "MAX"), "counts": (torch.int64, "SUM")}


def reduce_and_add(_, folder):
    for name, (dtype, operation) in REDUCTIONS.items():
        with rankwise.profile(folder / name, skip=1, steps=3) as profile:
            for _ in range(4):
                dist.all_reduce(values := torch.ones(256, dtype=dtype), getattr(dist.ReduceOp, operation))
                values += values
                profile.step()


def test_only_a_sum_of_floats_can_be_fused(tmp_path):
    run_ranks(reduce_and_add, 2, tmp_path)
    assert [name for name in REDUCTIONS if rankwise.analyze(tmp_path / name)._loaded.study.job.idioms.labels] == ["sum"]


REAL = {
    "bias_adds": ("rankwise.comms.all_reduce(", {}),
    "moments": ("rankwise.parallel.sharding_rules()", {}),
    "early_reductions": ("rankwise.parallel.sharding_rules()", {}),
    "garbage": ("rankwise.parallel.synchronize_gc(", {}),
    "checkpoints": ("rankwise.checkpoint.save(state, path, background=True, alone=True)", {"width": 1024}),
}


def record_both(rank, name, folder):
    for fixed in (False, True):
        remedy_jobs.record(rank, getattr(remedy_jobs, name), fixed, folder / str(fixed), 6, REAL[name][1])


@pytest.mark.parametrize("name", REAL)
def test_a_real_job_is_told_its_remedy_until_it_uses_it(tmp_path, name):
    run_ranks(record_both, 2, name, tmp_path)
    told = [
        any(each.remedy and each.remedy.code.startswith(REAL[name][0]) for each in rankwise.analyze(path).findings)
        for path in sorted(tmp_path.glob("*/traces"))
    ]
    assert told == [True, False]


def test_the_gain_of_collecting_together_allows_for_the_collections_that_remain(tmp_path):
    faults = tuple(Fault("gc", 20_000, (number % 4,), steps=(number,)) for number in range(8))
    job = Job(steps=8, faults=faults)
    first = rankwise.analyze(write_traces(job, tmp_path)).findings[0]
    assert (first.cause, first.remedy.upper_bound) == ("gc", False)
    assert first.remedy.gain_us == pytest.approx(first.gain_us - 200, abs=30)
    assert first.remedy.gain_us == pytest.approx(step_us(job) - step_us(replace(job, faults=())), rel=0.2)


def test_a_slow_device_points_to_doctor_on_its_host(tmp_path):
    first = rankwise.analyze(write_traces(Job(faults=(Fault("compute", 1.3, (1,)),)), tmp_path)).findings[0]
    assert ("`rankwise doctor` on node0" in first.advice, first.remedy) == (True, None)


def test_work_that_the_peers_lack_is_not_put_down_to_hardware(tmp_path):
    def events(rank):
        for number in range(6):
            at = 10_000 * number
            yield from (step(number, at, 10_000), kernel("gemm", at, 5000))
            yield from [kernel("sort", at + 5000, 4000)] * (rank == 0)
            yield collective(at + 9000 - 4000 * rank, 1000 + 4000 * rank, (0, 1), stream=7)

    first = rankwise.analyze(save_ranks(tmp_path, [list(events(rank)) for rank in (0, 1)])).findings[0]
    assert (first.ranks, "`rankwise ops --rank 0`" in first.advice, "doctor" in first.advice) == ((0,), True, False)


def test_the_operators_said_to_pass_a_sum_do_so_under_the_rules():
    from rankwise.parallel.rules.table import TABLE

    for name in idioms.PASS_A_SUM:
        assert {str(each.category) for each in TABLE[name.removeprefix("aten::")]} & {"linear", "partial_preserving"}
