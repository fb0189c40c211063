"""A server's figures on published traces, against the same figures worked out from their raw events."""

import gzip
import json
import re
from collections import Counter, defaultdict
from statistics import fmean, median

import pytest

import rankwise
from tests.test_public_traces import TRACES

pytestmark = pytest.mark.skipif(not TRACES.is_dir(), reason="set RANKWISE_TEST_TRACES to a folder of public traces")

# The kernels of these four sets, by their names. The first that matches wins.
KERNELS = {
    "collectives": "nccl|all_?reduce",
    "experts": "moe|expert|^bmm_|topkGating|act_and_mul",
    "attention": "fmha|flash_attn",
    "gemm": "nvjet|splitKreduce|lora_(shrink|expand)",
}


def raw_steps(path):
    """For each step: its annotation, when its last kernel ends, and its kernels' time by part, in microseconds."""
    events = [event for event in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"] if "dur" in event]
    events.sort(key=lambda event: event["ts"])
    marks = [event for event in events if event["cat"] == "user_annotation" and event["name"].startswith("step[")]
    launched = {event["args"].get("correlation"): event["ts"] for event in events if event["cat"].startswith("cuda_")}
    ends, times = defaultdict(float), defaultdict(Counter)
    busy_until = 0
    for kernel in (event for event in events if event["cat"] == "kernel"):
        end = kernel["ts"] + kernel["dur"]
        own_us, busy_until = max(end - max(kernel["ts"], busy_until), 0), max(busy_until, end)
        at = launched.get(kernel["args"]["correlation"], 0)
        for step, mark in enumerate(marks):
            if mark["ts"] <= at <= mark["ts"] + mark["dur"]:
                ends[step] = max(ends[step], end)
                part = next((part for part, pattern in KERNELS.items() if re.search(pattern, kernel["name"])), None)
                times[step][part] += own_us
    return [(mark["name"], ends[step], times[step]) for step, mark in enumerate(marks)]


@pytest.mark.parametrize("name", ["decode", "dependent-launch", "prefill-first", "two-steps"])
def test_each_figure_agrees_with_the_raw_events(name):
    folder = TRACES / f"sglang-tp4-{name}"
    by_step = list(zip(*map(raw_steps, sorted(folder.iterdir())), strict=True))
    ends = [max(end for _, end, _ in ranks) for ranks in by_step]
    for kind in rankwise.analyze(folder).serving.kinds:
        mode = {"prefill": "EXTEND", "decode": "DECODE"}[kind.name]
        steps = [step for step, ranks in enumerate(by_step) if mode in ranks[0][0]]
        counts = [int(number) for number in re.findall(r"\d+", by_step[steps[0]][0][0])]
        assert [(batch.batch_size, batch.steps) for batch in kind.batches] == [(counts[0], len(steps))]

        # The first step has no end before it. The scheduling between a prefill and a decode counts as the prefill's.
        later = [step for step in steps if step and (kind.name == "prefill" or step - 1 in steps)]
        if later:
            lengths = [ends[step] - ends[step - 1] for step in later]
            assert kind.latency.median_us == pytest.approx(median(lengths), rel=0.08)
            assert kind.latency.tokens_per_s == pytest.approx(1e6 * counts[-1] / fmean(lengths), rel=0.08)

        ours = {part.name: part.time_us for part in kind.components}
        ours["collectives"] = sum(ours.get(part, 0) for part in ("all_reduce", "other_communication", "waiting"))
        counted = [step for step in steps if step] or steps
        raw = {
            part: fmean(times[part] for step in counted for _, _, times in by_step[step]) for part in (*KERNELS, None)
        }
        slack_us = 0.02 * kind.latency.median_us
        if later == counted:  # elsewhere the ranks begin the step apart, and their waiting for that is not the step's
            assert ours["collectives"] == pytest.approx(raw["collectives"], abs=slack_us)
        for part in ("attention", "gemm"):
            assert ours[part] == pytest.approx(raw[part], abs=slack_us), part
        # Kernels with no telling name are the experts' too, where they run among theirs.
        assert raw["experts"] - slack_us < ours["experts"] < raw["experts"] + raw[None] + slack_us
