"""Puts a server's latencies, components and slow steps together."""

import math

import numpy as np

from rankwise.analysis.job.replay import Change
from rankwise.analysis.job.step_kinds import SERVING_KINDS
from rankwise.analysis.job.step_sets import StepSet
from rankwise.analysis.rank.serving import Component, NodeTimes
from rankwise.analysis.results import Latency, Serving, ServingKind, StepComponent
from rankwise.analysis.serving.slow_steps import find_slow_steps, token_gaps
from rankwise.analysis.serving.steps import ServingSteps, gather
from rankwise.analysis.study import Study
from rankwise.core.arrays import Floats, Ints, groups, median, sum_by

_NS_PER_S = 1e9
_MOSTLY_COUNTED = 0.9  # a rate is given if this share of the steps count their tokens
# Neither is work that could be made faster. What the waiting costs is the job's imbalance.
_WITHOUT_GAIN = (Component.KERNEL_GAPS, Component.WAITING)


def serving(study: Study) -> Serving | None:
    """None for a job that has no prefill or decode steps."""
    kinds = [steps for steps in study.step_sets if steps.kind in SERVING_KINDS]
    if not kinds:
        return None
    facts = gather(study)
    gaps = token_gaps(study, facts)
    return Serving(
        kinds=tuple(_kind(study, facts, steps) for steps in kinds),
        between_tokens=_latency(gaps.length_ns) if len(gaps.step) else None,
        slow_steps=tuple(find_slow_steps(study, facts, gaps)),
    )


def _kind(study: Study, facts: ServingSteps, steps: StepSet) -> ServingKind:
    whole = np.flatnonzero(steps.whole)
    by_batch = [(size, whole[positions]) for size, positions in groups(facts.requests[whole]) if size]
    return ServingKind(
        name=steps.kind or "",
        latency=_step_latency(facts, whole, batch_size=None),
        batches=tuple(_step_latency(facts, chosen, batch_size=size) for size, chosen in by_batch),
        components=tuple(_components(study, facts, steps)),
    )


def _step_latency(facts: ServingSteps, steps: Ints, batch_size: int | None) -> Latency:
    lengths_ns, tokens = facts.length_ns[steps], facts.tokens[steps]
    counted = tokens > 0
    rate = None
    if counted.mean() >= _MOSTLY_COUNTED:
        rate = round(float(tokens.sum() / max(lengths_ns[counted].sum(), 1)) * _NS_PER_S, 1)
    return _latency(lengths_ns, batch_size, rate)


def _latency(lengths_ns: Floats, batch_size: int | None = None, tokens_per_s: float | None = None) -> Latency:
    ordered = np.sort(lengths_ns)

    def percentile_us(percent: int) -> float:
        """The shortest length that this share of the steps do not exceed."""
        return round(float(ordered[math.ceil(percent * len(ordered) / 100) - 1])) / 1000

    return Latency(
        batch_size=batch_size,
        steps=len(ordered),
        median_us=round(median(ordered)) / 1000,
        p90_us=percentile_us(90),
        p99_us=percentile_us(99),
        tokens_per_s=tokens_per_s,
    )


def _components(study: Study, facts: ServingSteps, steps: StepSet) -> list[StepComponent]:
    """The largest first. The steady steps leave out a run's first, in which ranks wait for each other to start."""
    if facts.times_ns is None or facts.by_node is None:
        return []
    times_ns = facts.times_ns[steps.steady].mean(0)
    components = [
        StepComponent(
            name=component.name.lower(),
            time_us=round(times_ns[component]) / 1000,
            share=round(float(times_ns[component] / times_ns.sum()), 5),
            gain_us=None if component in _WITHOUT_GAIN else _gain_us(study, facts.by_node, steps, component),
        )
        for component in Component
        if round(times_ns[component])
    ]
    return sorted(components, key=lambda component: -component.time_us)


def _gain_us(study: Study, by_node: NodeTimes, steps: StepSet, component: Component) -> float:
    """Of making the component twice as fast, in every step."""
    chosen = by_node.component == component
    time_ns = sum_by(by_node.node[chosen], by_node.time[chosen], len(study.job.work))
    beyond_baseline = np.maximum(time_ns - study.baseline.saved, 0)  # so that none is saved twice
    return max(round(study.replay.gain_ns(steps, Change(beyond_baseline / 2), study.baseline)), 0) / 1000
