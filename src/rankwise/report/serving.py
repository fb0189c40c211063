"""A server's latencies, components and slow steps in words, for the terminal and the page."""

from collections.abc import Iterator

from rankwise.analysis.results import Latency, Serving, ServingKind, SlowCause, SlowSteps, StepComponent
from rankwise.analysis.serving.slow_steps import FEWEST_STEPS
from rankwise.core.terminal import Block, Text, TextTable
from rankwise.core.text import a_step, count, duration, listing, numbered, percent

COMPONENT_NAMES = {
    "scheduler": "the scheduler",
    "launching": "the model's host code",
    "sampling": "sampling",
    "attention": "attention",
    "gemm": "GEMMs",
    "experts": "experts",
    "all_reduce": "all-reduce",
    "other_communication": "other collectives",
    "other_kernels": "other kernels",
    "kernel_gaps": "gaps between kernels",
    "waiting": "waiting for other ranks",
}
_LABEL_WIDTH = 15

# How much is shown without --verbose, so that the answer stays short.
_MOST_BATCHES = 4
_MOST_SLOW = 3
_LEAST_SHARE = 0.005

_KERNELS = ("attention", "gemm", "experts")
_ON_THE_HOST = ("scheduler", "launching")
_HELD_BACK = 0.5  # the share of a saving that reaches the step, below which that needs saying
_MOST_GAINS = 3
_MOST_STEPS_NAMED = 5
_STEPS_FOR_P90, _STEPS_FOR_P99 = 10, 100  # with fewer, that percentile is just the longest step


def serving_blocks(serving: Serving, verbose: bool) -> Iterator[Block]:
    rows = [_latency_row(name, latency) for name, latency in latency_rows(serving, None if verbose else _MOST_BATCHES)]
    yield TextTable("Serving", ("<Step", "Batch", "Steps", "Median", "p90", "p99", "Tokens/s"), rows)
    if remark := percentile_remark(serving):
        yield Text(remark, "  ")
    yield Text()
    for kind in serving.kinds:
        if kind.components:
            label = f"{kind.name.capitalize()}:".ljust(_LABEL_WIDTH)
            yield Text(f"{_shares(kind, verbose)}. {best_gains(kind)}".strip(), label)
    sentences = slow_step_sentences(serving)
    for index, sentence in enumerate(sentences if verbose else sentences[:_MOST_SLOW]):
        yield Text(sentence, ("" if index else "Slow steps:").ljust(_LABEL_WIDTH))


def latency_rows(serving: Serving, most_batches: int | None) -> Iterator[tuple[str, Latency]]:
    """Each kind as a whole, and then its commonest batch sizes. A kind with one size needs one row."""
    for kind in serving.kinds:
        if len(kind.batches) != 1 or kind.batches[0].steps != kind.latency.steps:
            yield kind.name, kind.latency
        commonest = sorted(kind.batches, key=lambda batch: -batch.steps)[:most_batches]
        yield from ((kind.name, batch) for batch in kind.batches if batch in commonest)
    is_like_decodes = all(slow.cause is not SlowCause.PREFILL for slow in serving.slow_steps)
    if serving.between_tokens and not is_like_decodes:
        yield "between tokens", serving.between_tokens


def _latency_row(name: str, latency: Latency) -> list[str]:
    return [
        name,
        f"{latency.batch_size:,}" if latency.batch_size else "all",
        f"{latency.steps:,}",
        *map(duration, (latency.median_us, latency.p90_us, latency.p99_us)),
        "-" if latency.tokens_per_s is None else f"{latency.tokens_per_s:,.0f}",
    ]


def percentile_remark(serving: Serving) -> str | None:
    most = max(kind.latency.steps for kind in serving.kinds)
    if most < _STEPS_FOR_P90:
        return f"With under {_STEPS_FOR_P90} steps, p90 and p99 are just the longest step. Record more to see the tail."
    if most < _STEPS_FOR_P99:
        return f"With under {_STEPS_FOR_P99} steps, p99 is just the longest step."
    return None


def _shares(kind: ServingKind, verbose: bool) -> str:
    shown = [component for component in kind.components if verbose or component.share >= _LEAST_SHARE]
    return ", ".join(f"{percent(component.share)} {COMPONENT_NAMES[component.name]}" for component in shown)


def best_gains(kind: ServingKind) -> str:
    def gain_us(component: StepComponent) -> float:
        return component.gain_us or 0

    worthwhile = [
        component for component in kind.components if gain_us(component) >= _LEAST_SHARE * kind.latency.median_us
    ]
    best = sorted(worthwhile, key=gain_us, reverse=True)[:_MOST_GAINS]
    if not best:
        return ""
    first, *others = (COMPONENT_NAMES[component.name] for component in best)
    first_gain, *other_gains = (duration(gain_us(component)) for component in best)
    text = f"Doubling the speed of {first} would gain most: {first_gain} {a_step(kind.name)}"
    if others:
        text += ", against " + listing([f"{gain} for {name}" for name, gain in zip(others, other_gains, strict=True)])
    largest = next((part for part in kind.components if part.name in _KERNELS), None)
    if any(part.name in _ON_THE_HOST and gain_us(part) > part.time_us for part in best):
        text += ". The host sets the pace, also with the code that it runs while the device is busy"
    elif largest and gain_us(largest) < _HELD_BACK * largest.time_us / 2:
        text += ". Faster kernels gain less than their time, since the host would not keep up as it was recorded"
    return f"{text}."


def slow_step_sentences(serving: Serving) -> list[str]:
    if serving.slow_steps:
        return [_slow_sentence(slow) for slow in serving.slow_steps]
    judged = [kind.name for kind in serving.kinds if kind.latency.steps >= FEWEST_STEPS]
    return [f"No {' or '.join(judged)} step stands out from its kind."] if judged else []


def _slow_sentence(slow: SlowSteps) -> str:
    reasons = {
        SlowCause.PREFILL: "a prefill held up the running requests",
        SlowCause.OUTSIDE_GRAPH: "the model ran outside its CUDA graph. Capture graphs for that batch size too",
        SlowCause.FIRST_STEP: "the recording had just begun, or the server had been idle",
        SlowCause.LATE_RANK: f"rank {slow.rank} was late",
        SlowCause.LARGER_BATCH: "the batch had more tokens",
        SlowCause.COMPONENT: f"more time went to {COMPONENT_NAMES.get(slow.component or '')}",
        SlowCause.UNKNOWN: "no one cause explains half of that",
    }
    steps = count(slow.count, f"{slow.step_kind} step")
    if slow.count <= _MOST_STEPS_NAMED:
        steps = f"{slow.step_kind.capitalize()} {numbered('step', slow.steps)}"
    took = "gave a token after" if slow.cause is SlowCause.PREFILL else "took"
    longest = f"{'up to ' if slow.count > 1 else ''}{duration(slow.longest_us)}"
    return f"{steps} {took} {longest}, against the usual {duration(slow.usual_us)}: {reasons[slow.cause]}."
