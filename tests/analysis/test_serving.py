"""A server's latencies, components and slow steps, against steps whose times are known."""

from dataclasses import replace
from statistics import median

import pytest

import rankwise
from rankwise.traces.markers import batch_of
from tests.handmade import kernel, launch, save, span, trace, verdicts
from tests.simulator import Fault, Job, Noise, write_traces
from tests.simulator.runs import step_lengths_us, step_us

SERVER = Job(dp=1, tp=4, serves=True, layers=6, steps=12, kernel_us=80, activation_bytes=80_000, launch_us=10)


def serving_of(folder, **changes):
    return rankwise.analyze(write_traces(replace(SERVER, **changes), folder)).serving


def causes(serving):
    return [(slow.cause, slow.rank, slow.steps) for slow in serving.slow_steps]


def one_step(begin):
    """1,000 us, in which the host schedules for 100 and then launches one graph for 50."""
    kernels = [
        ("nvjet_tst_qkv", 150, 100, 7),
        ("flash_fwd_attention", 250, 200, 7),
        ("fused_moe_kernel", 450, 100, 7),
        ("act_and_mul_kernel", 550, 20, 7),
        ("fused_moe_kernel", 570, 100, 7),
        ("nvjet_tst_shared", 570, 100, 8),  # beside the experts, so each gets half of that time
        ("rmsnorm_kernel", 680, 20, 7),
        ("cross_device_reduce_1stage", 700, 100, 7),
        ("nvjet_tst_logits", 800, 150, 7),
        ("softmax_kernel", 950, 50, 7),
    ]
    return [
        span("user_annotation", "step[DECODE bs=4]", begin + 100, 60),
        launch(begin + 100, begin, "cudaGraphLaunch", length=50),
        span("cuda_runtime", "cudaStreamSynchronize", begin + 170, 830, correlation=begin + 1),
        *(kernel(name, begin + start, length, stream, correlation=begin) for name, start, length, stream in kernels),
    ]


def test_a_worked_example_of_where_a_step_goes(tmp_path):
    events = [event for step in range(1, 6) for event in one_step(1000 * step)]
    (decode,) = rankwise.analyze(save(tmp_path / "a.json", trace(events))).serving.kinds
    assert {part.name: part.time_us for part in decode.components} == {
        "gemm": 100 + 50 + 150,
        "attention": 200,
        "experts": 100 + 20 + 50,
        "scheduler": 100,
        "all_reduce": 100,
        "launching": 50,
        "sampling": 50,
        "other_kernels": 20,
        "kernel_gaps": 10,
    }
    gains = {part.name: part.gain_us for part in decode.components}
    assert gains["attention"] == pytest.approx(100, abs=1)
    assert gains["scheduler"] == pytest.approx(50, abs=1)
    assert decode.latency.median_us == 1000


def test_latencies_and_rates_are_given_for_each_batch_size(tmp_path):
    job = replace(SERVER, steps=25, batches=(8, 16), prefill_steps=(1,))
    lengths_us = step_lengths_us(job)
    prefill, decode = rankwise.analyze(write_traces(job, tmp_path)).serving.kinds
    assert prefill.latency.tokens_per_s == pytest.approx(512e6 / prefill.latency.median_us, rel=1e-3)
    assert [batch.batch_size for batch in decode.batches] == [8, 16]
    large = sorted(lengths_us[step] for step in range(3, 26, 2))
    assert decode.batches[1].steps == len(large) == 12
    assert decode.batches[1].median_us == pytest.approx(median(large), rel=1e-3)
    assert decode.batches[1].p90_us == pytest.approx(large[10], rel=1e-3)
    assert decode.batches[1].p99_us == pytest.approx(large[11], rel=1e-3)
    assert decode.batches[1].tokens_per_s == pytest.approx(16e6 * 12 / sum(large), rel=1e-3)


@pytest.mark.parametrize(("component", "kernels"), [("gemm", "gemm"), ("attention", "attention")])
@pytest.mark.parametrize("syncs", ["step", "never"])
def test_a_components_gain_is_that_of_a_rerun(tmp_path, component, kernels, syncs):
    job = replace(SERVER, syncs=syncs, loader_us=1500)
    faster = replace(job, faults=(Fault("compute", -0.5, tuple(range(4)), kernel=kernels),))
    (decode,) = rankwise.analyze(write_traces(job, tmp_path)).serving.kinds
    predicted_us = next(part.gain_us for part in decode.components if part.name == component)
    steady = range(2, job.steps + 1)
    assert predicted_us == pytest.approx(step_us(job, steady) - step_us(faster, steady), abs=0.02 * step_us(job))


def test_a_steady_server_has_no_slow_steps_and_a_training_job_no_serving(tmp_path, healthy):
    assert causes(serving_of(tmp_path)) == []
    assert rankwise.analyze(healthy).serving is None


def test_a_prefill_between_decodes_delays_the_next_token(tmp_path):
    job = replace(SERVER, prefill_steps=(1, 6, 7))  # the first holds up no request
    lengths_us = step_lengths_us(job)
    serving = rankwise.analyze(write_traces(job, tmp_path)).serving
    assert causes(serving) == [("prefill", None, (7,))]  # steps count from 0
    assert serving.slow_steps[0].longest_us == pytest.approx(sum(lengths_us[step] for step in (6, 7, 8)), rel=1e-3)
    assert serving.between_tokens.p99_us == serving.slow_steps[0].longest_us


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"eager_steps": (5,), "launch_us": 120}, ("outside_graph", None, (4,))),
        ({"faults": (Fault("host", 3000, (2,), steps=(5, 9)),)}, ("late_rank", 2, (4, 8))),
        ({"faults": (Fault("compute", 1.0, (3,), steps=(5,)),)}, ("late_rank", 3, (4,))),
        ({"batches": (8, 8, 8, 8, 8, 32, 8)}, ("larger_batch", None, (4, 11))),
    ],
)
def test_a_slow_step_gets_its_cause(tmp_path, changes, expected):
    assert causes(serving_of(tmp_path, **changes)) == [expected]


def test_a_late_rank_is_seen_among_batches_that_vary_more_than_it_is_late(tmp_path):
    fault = Fault("host", 1500, (2,), steps=(6,))
    assert ("late_rank", 2, (5,)) in causes(serving_of(tmp_path, steps=18, batches=(4, 16, 32), faults=(fault,)))


def test_steps_outside_the_graph_are_named_also_where_they_are_the_majority(tmp_path):
    eager = (2, 3, 5, 6, 8, 9, 11, 12)
    serving = serving_of(tmp_path, eager_steps=eager, launch_us=120)
    assert causes(serving) == [("outside_graph", None, tuple(step - 1 for step in eager))]


def test_a_prefill_holds_up_nobody_where_requests_run_one_at_a_time(tmp_path):
    assert causes(serving_of(tmp_path, batches=(1,), prefill_steps=(1, 6))) == []


def test_a_rank_that_stands_still_while_requests_run_is_late_and_not_idle(tmp_path):
    job = replace(SERVER, prefill_steps=(6,), faults=(Fault("idle", 80_000, (1,), steps=(6,)),))
    assert verdicts(rankwise.analyze(write_traces(job, tmp_path))) == [("straggler", (1,), "host")]


def test_a_break_counts_only_if_every_rank_takes_it(tmp_path):
    def analysed(name, ranks):
        fault = Fault("idle", 80_000, ranks, steps=(6,))
        job = replace(SERVER, batches=(1,), prefill_steps=(6,), faults=(fault,))
        return rankwise.analyze(write_traces(job, tmp_path / name))

    together, alone = analysed("together", (0, 1, 2, 3)), analysed("alone", (1,))
    assert any("The server stood idle 1 time" in warning for warning in together.warnings)
    assert together.serving.kinds[1].latency.p99_us < 60_000 < alone.serving.kinds[1].latency.p99_us
    assert not alone.conclusive
    assert "rank 1" in alone.verdict.lower()


def test_a_step_that_is_slow_on_every_rank_names_the_component_and_no_rank(tmp_path):
    fault = Fault("compute", 3.0, tuple(range(4)), kernel="attention", steps=(5,))
    (slow,) = serving_of(tmp_path, faults=(fault,), noise=Noise(kernel=0.05)).slow_steps
    assert (slow.cause, slow.component, slow.rank) == ("component", "attention", None)


def test_the_terminal_says_it_all_in_words(tmp_path, cli):
    job = replace(SERVER, prefill_steps=(6,), faults=(Fault("host", 3000, (2,), steps=(9,)),))
    printed = " ".join(cli("analyze", write_traces(job, tmp_path)).stdout.split())
    assert "Step Batch Steps Median p90 p99 Tokens/s decode 8 11" in printed
    assert "Doubling the speed of GEMMs would gain most" in printed
    assert "Decode step 6 gave a token after" in printed
    assert "rank 2 was late" in printed


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("step[DECODE bs=128]", (128, 128)),
        ("step[EXTEND bs=2 toks=4096]", (2, 4096)),
        ("step[TARGET_VERIFY bs=4]", (4, 0)),
        ("execute_context_2(700)_generation_5(5)", (7, 705)),
        ("execute_32_context_0(sq0sk0sqsq0sqsk0)_generation_32(sq32sk55086sqsq32sqsk55086)", (32, 32)),
        ("decode", (0, 0)),
    ],
)
def test_an_annotation_gives_the_requests_and_the_tokens(name, expected):
    assert batch_of(name) == expected
