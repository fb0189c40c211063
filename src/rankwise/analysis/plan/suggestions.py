"""Gives findings the plan that wins most of their gain.

A few likely plans are tried for each kind of finding, under the likely reading alone and on a few replicas, so that
this adds little to an analysis.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from rankwise.analysis.job.replay import NO_CHANGE
from rankwise.analysis.plan.layers import Move
from rankwise.analysis.plan.model import Model
from rankwise.analysis.plan.plans import Plan
from rankwise.analysis.plan.program import UnsupportedError
from rankwise.analysis.plan.schedules import Schedule
from rankwise.analysis.plan.transfers import Network
from rankwise.analysis.results import BestChange, Finding, FindingKind, GroupPurpose
from rankwise.analysis.study import Study
from rankwise.core.collectives import Kind
from rankwise.core.text import duration, listing, percent

_MOST_REPLICAS = 8
_BUCKETS_MB = (1, 5, 25, 100)
_LEAST_SHARE = 0.01  # of the step. A plan that gains less is not worth a rerun, and one within it of the best ties


def with_best_changes(study: Study, findings: list[Finding]) -> list[Finding]:
    def is_wanted(finding: Finding) -> bool:
        return finding.kind in _CANDIDATES and finding.step_kind == study.main_steps.kind

    if not (study.job.trains and any(map(is_wanted, findings))):
        return findings
    try:
        model = Model(study, NO_CHANGE, _MOST_REPLICAS)
        model.unchanged_ns(Plan(microbatches=model.passes.shape.microbatches))
    except UnsupportedError:
        return findings
    return [
        replace(finding, best_change=_best(model, finding)) if is_wanted(finding) else finding for finding in findings
    ]


def _best(model: Model, finding: Finding) -> BestChange | None:
    step_ns = model.study.main_steps.step_ns
    best = None
    for plan in _CANDIDATES[finding.kind](model):
        with suppress(UnsupportedError):
            predicted_ns = step_ns - model.replayed_ns + model.step_ns(plan, Network({}, []))
            work = plan.microbatches / model.passes.shape.microbatches if plan.microbatches else 1
            gain_ns = step_ns - predicted_ns / work
            if gain_ns > (best[0] if best else 0) + _LEAST_SHARE * step_ns:
                best = (gain_ns, predicted_ns, plan)
    if best is None:
        return None
    gain_ns, predicted_ns, plan = best
    # A plan may win more, as when more micro-batches also share one update. That is no part of this finding.
    gain_us = min(round(gain_ns) / 1000, finding.gain_us)
    share = 1000 * gain_us / step_ns
    per = "for each recorded step's work" if plan.microbatches else "a step"
    saving = f"{duration(gain_us)} {per} ({percent(share)})"
    return BestChange(
        options=" ".join(plan.options()),
        summary=f"With {listing(plan.phrases())}, the job would save about {saving}.",
        predicted_step_us=round(predicted_ns) / 1000,
        gain_us=gain_us,
        gain_share=round(share, 5),
    )


def _against_exposure(model: Model) -> Iterator[Plan]:
    """The simpler change comes first, since it wins a tie."""
    calls = [call for program in model.folded.programs for call in program.calls]
    kinds = {call.message.kind for call in calls if call.carries_gradients}
    if kinds == {Kind.ALL_REDUCE}:
        yield from (Plan(bucket_mb=size_mb) for size_mb in reversed(_BUCKETS_MB))
    if kinds:
        yield Plan(overlaps=(GroupPurpose.DATA,))
    if model.passes.shape.stages > 1:
        yield Plan(overlaps=(GroupPurpose.PIPELINE,))


def _against_the_bubble(model: Model) -> Iterator[Plan]:
    shape = model.passes.shape
    if shape.chunks == 1 and model.layers and min(model.layers.counts) > 1:
        yield Plan(schedule=Schedule.INTERLEAVED)
    yield Plan(microbatches=2 * shape.microbatches)


def _against_a_slow_stage(model: Model) -> Iterator[Plan]:
    """Moves one layer after another from the slowest stage to the quickest, for as long as that evens them out."""
    passes, layers = model.passes, model.layers
    if layers is None:
        return
    stages = range(passes.shape.stages)
    lengths = list(passes.lengths)
    layer_ns = [lengths[stage] * layers.shares[stage] / layers.counts[stage] for stage in stages]
    plans = []
    moved: dict[tuple[int, int], int] = {}
    for _ in range(sum(layers.counts)):
        source = max(stages, key=lengths.__getitem__)
        target = min(stages, key=lambda stage: lengths[stage] + layer_ns[stage])
        if lengths[target] + layer_ns[target] >= lengths[source]:
            break
        lengths[source] -= layer_ns[source]
        lengths[target] += layer_ns[target]
        moved[source, target] = moved.get((source, target), 0) + 1
        plans.append(Plan(moves=tuple(Move(*route, number) for route, number in moved.items())))
    yield from plans[-2:]  # the most even split need not be the quickest, since the bubble moves too


_CANDIDATES: dict[FindingKind, Callable[[Model], Iterator[Plan]]] = {
    FindingKind.EXPOSED_COMMUNICATION: _against_exposure,
    FindingKind.PIPELINE_BUBBLE: _against_the_bubble,
    FindingKind.SLOW_STAGE: _against_a_slow_stage,
}
