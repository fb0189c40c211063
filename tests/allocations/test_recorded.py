"""Real jobs on the CPU, against the sizes of their tensors and against reruns."""

import inspect
from functools import partial

import pytest
import torch

import rankwise
from rankwise.report.analyze import render
from tests import memory_job
from tests.ranks import run_ranks
from tests.recorded import recorded

SMALL = ["--width", "48", "--layers", "2", "--vocabulary", "500", "--length", "28", "--batch", "10"]


def job(rank, arguments):
    return memory_job.train(memory_job.parse(arguments))


def record(folder, layout, *options, steps=2):
    arguments = [layout, *SMALL, "--steps", str(steps + 3), *options]
    plan = {"skip": 2, "steps": steps, "memory": True}
    return run_ranks(recorded, 2, partial(job, arguments=arguments), folder, plan)


@pytest.mark.parametrize("layout", ["ddp", "fsdp", "pipeline"])
def test_the_categories_are_the_real_tensors_and_a_leak_has_its_rank_and_line(tmp_path, layout):
    truths = record(tmp_path, layout, "--leak-bytes", "60000", "--cache-steps", "4", steps=6)
    result = rankwise.memory(tmp_path)
    for rank, truth in zip(result.ranks, truths, strict=True):
        assert rank.by_category["optimizer_state"] == truth["optimizer_state"]
        # FSDP also holds the parameters that it has gathered.
        assert min(result._charts[rank.rank].by_category["parameters"]) == truth["parameters"]
        assert rank.unattributed_bytes == 0
    lines = inspect.getsource(memory_job).splitlines()
    line = next(number for number, text in enumerate(lines, 1) if text.endswith("# the leak"))
    (leak,) = [finding for finding in result.findings if finding.kind == "leak"]
    assert (leak.ranks, leak.bytes_per_step) == ((1,), 60000)
    assert leak.line.endswith(f"memory_job.py:{line} in train")


def test_a_prediction_is_near_its_rerun(tmp_path):
    record(tmp_path / "before", "ddp")
    record(tmp_path / "after", "ddp", "--checkpoint", "--batch", "5", "--shard-optimizer")
    result = rankwise.memory(tmp_path / "before", checkpoint="block", batch_scale=0.5, shard_optimizer=2)
    assert result.fixes[0].predicted_peak_bytes == pytest.approx(
        rankwise.memory(tmp_path / "after").peak_bytes, rel=0.05
    )
    options = memory_job.parse(["ddp", *SMALL])
    saved = memory_job.saved_for_backward(memory_job.Transformer(options), options)
    assert result.ranks[0].by_category["activations"] == pytest.approx(saved, rel=0.02)
    assert any(
        getattr(block, "label", "").startswith("Memory:")
        for block in render(rankwise.analyze(tmp_path / "before"), False)
    )


def test_an_operator_has_the_lines_that_it_lies_between(tmp_path):
    kept, values = [], torch.ones(100_000)
    with rankwise.profile(tmp_path, skip=1, steps=6, memory=True) as profile:
        for _ in range(7):
            first = inspect.currentframe().f_lineno
            doubled = values * 2
            kept.append(doubled)
            profile.step()
    (leak,) = rankwise.memory(tmp_path).findings
    assert f"test_recorded.py:{first}-{first + 2} in test_an_operator" in leak.line


def test_a_trace_from_pytorch_alone_says_what_it_lacks(tmp_path):
    model, kept = torch.nn.Linear(300, 300), []
    optimizer = torch.optim.SGD(model.parameters())
    with torch.profiler.profile(profile_memory=True) as profiler:
        for _ in range(7):
            optimizer.zero_grad()
            kept.append(model(torch.ones(100, 300)))
            kept[-1].sum().backward()
            optimizer.step()
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    result = rankwise.memory(tmp_path / "trace.json")
    assert result.peak_bytes == rankwise.analyze(tmp_path / "trace.json").ranks[0].peak_memory_bytes
    (leak,) = result.findings
    assert (leak.bytes_per_step, leak.line) == (120_000, None)
    assert "from aten::linear" in leak.summary
    assert any("leaves out what was allocated before" in warning for warning in result.warnings)
