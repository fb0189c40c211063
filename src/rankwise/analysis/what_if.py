"""Answers a user's own question with the replay.

Each part of the question becomes a `Change`, which says how much time each node of the job's graph would save. The
changes are added up, and the job is replayed with them once for each kind of step. A plan, which rearranges the graph,
is then made on top of that.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from rankwise.analysis.findings.confidence import comparison_caveats, confidence_of, replay_caveats, why_not_comparable
from rankwise.analysis.findings.detectors.stragglers import like_peers
from rankwise.analysis.findings.ledger import COSTS, Ledger
from rankwise.analysis.findings.savings import take_off
from rankwise.analysis.findings.suspect import Caveat
from rankwise.analysis.job.model import Job
from rankwise.analysis.job.replay import Change
from rankwise.analysis.job.step_sets import StepSet
from rankwise.analysis.plan.assumptions import assumptions_of, plan_caveats
from rankwise.analysis.plan.choosing import groups_named
from rankwise.analysis.plan.planner import Planner, range_caveats
from rankwise.analysis.plan.plans import GroupChoice, Plan, group_option, group_phrase
from rankwise.analysis.plan.program import UnsupportedError
from rankwise.analysis.plan.results import KindPrediction, PlanPrediction, PredictionData
from rankwise.analysis.plan.schedules import activations_held
from rankwise.analysis.rank.labels import WORK_COSTS
from rankwise.analysis.results import SCHEMA, Cause, Confidence
from rankwise.analysis.study import Study
from rankwise.analysis.tables.limits import limits
from rankwise.bench.results import Measurement
from rankwise.core.arrays import Mask, median_along, sum_by
from rankwise.core.errors import RankwiseError
from rankwise.core.text import listing, name_matcher, numbered, short_name

_LEAST_SPEEDUP = 0.001
_SPORADIC = 4  # a change is sporadic if it saves over this many times more in one step than in another
_MOST_KERNELS_NAMED = 3  # in an error's hint


@dataclass(frozen=True)
class Question:
    """What if these ranks were like their peers, these kernels and transfers were faster, and a plan was followed?"""

    like_peers: tuple[int, ...]
    kernels: tuple[str, ...]  # patterns
    group: GroupChoice
    speedup: float  # of the kernels and transfers
    plans: list[Plan]  # at least the one that changes nothing
    benchmarks: list[Measurement]

    def __post_init__(self) -> None:
        if not (self.like_peers or self.kernels or self.group or self.is_planning):
            raise RankwiseError(
                "Nothing was asked. Give ranks to make like their peers, a kernel pattern, a group, or a plan such as "
                "--data-parallel 16."
            )
        if math.isnan(self.speedup) or self.speedup < _LEAST_SPEEDUP:
            raise RankwiseError(
                f"The speed-up must be {_LEAST_SPEEDUP} or more, such as 2 for twice as fast, not {self.speedup}."
            )

    @property
    def is_planning(self) -> bool:
        return self.plans != [Plan()] or bool(self.benchmarks)


class _Asked(NamedTuple):
    """The part of a question that changes the replay alone."""

    change: Change
    phrases: list[str]
    matched: list[str]
    caveats: list[Caveat]
    assumptions: list[str]


def predict(study: Study, question: Question) -> PredictionData:
    asked = _asked(study, question)
    by_kind = {steps: _kind_prediction(study, steps, asked.change) for steps in study.step_sets}
    main = by_kind[study.main_steps]
    planner = Planner(study, asked.change, question.benchmarks)
    rows, refusals = [], {}
    for plan in question.plans:
        try:
            rows.append(_plan_prediction(study, planner, plan, asked, main))
        except UnsupportedError as error:
            refusals[" ".join(plan.options())] = error
    if not rows:
        raise next(iter(refusals.values()))
    best = max(rows, key=lambda row: row.throughput_ratio)
    if question.is_planning:  # plans are of the main kind of step alone
        figures = {name: getattr(best, name) for name in ("predicted_step_us", "gain_us", "gain_share")}
        by_kind = {study.main_steps: replace(main, **figures)}
    left_out = [f"There is no prediction for {options}. {error}" for options, error in refusals.items()]
    return PredictionData(
        **vars(best),
        schema=SCHEMA,
        step_us=main.step_us,
        matched=tuple(asked.matched),
        warnings=(*left_out, *limits(study)),
        step_kind=study.main_steps.kind,
        step_kinds=tuple(prediction for prediction in by_kind.values() if prediction.name),
        sweep=tuple(rows) if len(question.plans) > 1 else (),
    )


def _asked(study: Study, question: Question) -> _Asked:
    job = study.job
    caveats = replay_caveats(study, study.main_steps)
    phrases: list[str] = []
    matched: list[str] = []
    assumptions: list[str] = []
    saved_share = 1 - 1 / question.speedup
    faster = "taking no time" if math.isinf(question.speedup) else f"{question.speedup:g} times as fast"
    if len(job.ranks) > 1 and (obstacle := why_not_comparable(study)):
        caveats.append(Caveat(Confidence.LOW, f"Too little evidence: {obstacle}."))
    change = Change()
    if question.like_peers:
        for steps in study.step_sets:
            change += _like_peers(Ledger(study, steps), question.like_peers)
        caveats += comparison_caveats(study, study.main_steps)
        phrases.append(f"{numbered('rank', question.like_peers)} like the peers")
    if question.kernels:
        pieces, matched = _matching(job, question.kernels)
        change += Change(job.node_totals(np.where(pieces, job.pieces.time * saved_share, 0)))
        phrases.append(f"{'kernels' if job.has_device else 'operators'} matching {listing(question.kernels)} {faster}")
    if question.group:
        chosen = groups_named(study, question.group)[job.collectives.group]
        transfers = job.transfers(chosen)
        beyond_baseline = transfers - np.minimum(study.baseline.saved, transfers)  # so that none is saved twice
        change += Change(beyond_baseline * saved_share)
        if not job.collectives.complete[chosen].all():
            text = "Without every member's trace, some of that transfer time may be waiting."
            caveats.append(Caveat(Confidence.MEDIUM, text))
        phrases.append(f"the transfers of {group_phrase(question.group)} {faster}")
    if not question.is_planning:
        assumptions.append("Everything else takes as long as recorded, and depends on what it did then.")
    if question.benchmarks:
        phrases.append("the benchmark's transfer times")
    return _Asked(change, phrases, matched, caveats, assumptions)


def _plan_prediction(study: Study, planner: Planner, plan: Plan, asked: _Asked, main: KindPrediction) -> PlanPrediction:
    """`main` is the prediction for what was asked, without the plan."""
    step_ns = study.main_steps.step_ns
    asked_ns = step_ns - round(1000 * main.gain_us)
    estimate = planner.estimate(plan, asked_ns)
    model, has_benchmarks = planner.model_for(plan), planner.has_benchmarks
    caveats = [*asked.caveats, *plan_caveats(study, plan, model, has_benchmarks=has_benchmarks)]
    caveats += range_caveats(estimate) if model else []
    low_ns, high_ns = estimate.range_ns
    row = PlanPrediction(
        question=listing([*asked.phrases, *plan.phrases()], most=12),
        options=tuple(plan.options()),
        predicted_step_us=round(estimate.step_ns) / 1000,
        predicted_range_us=(round(low_ns) / 1000, round(high_ns) / 1000),
        gain_us=round(step_ns - estimate.step_ns) / 1000,
        gain_share=round(1 - estimate.step_ns / step_ns, 5),
        throughput_ratio=round(step_ns / max(estimate.step_ns, 1), 5),
        confidence=confidence_of(caveats),
        caveats=tuple(caveat.text for caveat in caveats),
        assumptions=(*asked.assumptions, *assumptions_of(study, plan, model, has_benchmarks=has_benchmarks)),
        data_parallel=plan.data_parallel,
        bandwidth_gb_per_s={group_option(rate.group): rate.gb_per_s for rate in plan.rates} or None,
        bucket_mb=plan.bucket_mb,
        microbatches=plan.microbatches,
        schedule=plan.schedule,
        move_layers="+".join(map(str, plan.moves)) or None,
    )
    if model is None:
        return row
    replicas = plan.data_parallel or model.folded.mesh.replicas
    work = replicas / model.folded.mesh.replicas
    if plan.data_parallel:
        with_recorded_ranks = planner.likely_ns(replace(plan, data_parallel=None), asked_ns)
        row = replace(row, scaling_efficiency=round(with_recorded_ranks / estimate.step_ns, 5))
    if plan.microbatches or plan.schedule:
        recorded, planned = model.passes.shape, model.edited_passes(plan).shape
        work *= planned.microbatches / recorded.microbatches
        row = replace(row, microbatches_per_s=float(f"{1e9 * replicas * planned.microbatches / estimate.step_ns:.5g}"))
        if planned.stages > 1:
            row = replace(
                row, activations_held=activations_held(planned), recorded_activations_held=activations_held(recorded)
            )
    return replace(row, throughput_ratio=round(work * step_ns / estimate.step_ns, 5))


def _kind_prediction(study: Study, steps: StepSet, change: Change) -> KindPrediction:
    gain_ns = study.replay.gain_ns(steps, change, study.baseline, sporadic=_is_sporadic(study, steps, change))
    return KindPrediction(
        name=steps.kind or "",
        steps=int(steps.all.sum()),
        step_us=round(steps.step_ns) / 1000,
        predicted_step_us=round(steps.step_ns - gain_ns) / 1000,
        gain_us=round(gain_ns) / 1000,
        gain_share=round(gain_ns / steps.step_ns, 5),
    )


def _like_peers(ledger: Ledger, ranks: tuple[int, ...]) -> Change:
    """What these ranks would save if each cause took them no longer than it takes their peers."""
    job = ledger.job
    if absent := set(ranks) - set(job.ranks):
        raise RankwiseError(
            f"There is no usable trace for {numbered('rank', absent)}. Choose among {numbered('rank', job.ranks)}."
        )
    chosen = np.isin(job.ranks, ranks)
    if chosen.all():
        raise RankwiseError("That leaves no rank to be their peer. Choose fewer ranks, or give more traces.")
    everything = np.arange(len(job.pieces.node))
    before_ns = ledger.left(everything)
    for cause in COSTS:
        ledger.take_out(like_peers(ledger, cause, chosen)[0])
    # A whole stage has no peers but the other stages.
    stages = [peers for peers in ledger.study.layout.peer_sets if chosen[peers].all()]
    matrix, others = ledger.matrix(Cause.COMPUTE), ledger.cells(np.flatnonzero(~chosen))
    for peers in stages:
        excess = np.nan_to_num(matrix - median_along(matrix[~chosen], 0)) * ledger.cells(peers)
        ledger.take_out(take_off(ledger, Cause.COMPUTE, excess, others, by_place=False))
    return Change(job.node_totals(before_ns - ledger.left(everything)))


def _is_sporadic(study: Study, steps: StepSet, change: Change) -> bool:
    """Whether the change leaves some steady steps nearly alone, as with a fault that strikes now and then."""
    inside = study.job.nodes.step >= 0
    saved = np.abs(np.broadcast_to(change.saved, inside.shape))
    by_step = sum_by(study.job.nodes.step[inside], saved[inside], len(steps.all))
    return bool(by_step[steps.steady].min() < by_step[steps.whole].max() / _SPORADIC)


def _matching(job: Job, patterns: tuple[str, ...]) -> tuple[Mask, list[str]]:
    """The pieces whose names hold any of the patterns, and those names by their time."""
    matches = name_matcher(patterns)
    is_work = np.array([cost in WORK_COSTS for cost, *_ in job.labels], bool)
    wanted = is_work & np.array([matches(name) for _, name, *_ in job.labels], bool)
    by_time = np.argsort(-sum_by(job.pieces.label, job.pieces.time, len(job.labels)), kind="stable")
    if not wanted.any():
        largest = by_time[is_work[by_time]][:_MOST_KERNELS_NAMED]
        top = [short_name(job.labels[label][1], 40) for label in largest.tolist()]
        hint = f"The largest are {listing(top)}." if top else "The traces hold none."
        raise RankwiseError(
            f"No compute kernel or operator matches {listing(patterns)}. {hint} For collectives, name a group."
        )
    names = [job.labels[label][1] for label in by_time[wanted[by_time]].tolist()]
    return wanted[job.pieces.label], names
