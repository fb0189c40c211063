"""Answers a user's own question with the replay.

Each part of the question becomes a `Change`, which says how much time each node of the job's graph would save. The
changes are added up, and the job is replayed with them once for each kind of step.
"""

import math
from dataclasses import dataclass

import numpy as np

from rankwise.analysis.findings.confidence import comparison_caveats, confidence_of, replay_caveats, why_not_comparable
from rankwise.analysis.findings.detectors.stragglers import like_peers
from rankwise.analysis.findings.ledger import COSTS, Ledger
from rankwise.analysis.findings.savings import take_off
from rankwise.analysis.findings.suspect import Caveat
from rankwise.analysis.job.model import Job
from rankwise.analysis.job.replay import Change
from rankwise.analysis.job.step_sets import StepSet
from rankwise.analysis.rank.labels import WORK_COSTS
from rankwise.analysis.results import SCHEMA, Cause, Confidence, KindPrediction, Prediction
from rankwise.analysis.study import Study
from rankwise.analysis.tables.limits import limits
from rankwise.core.arrays import Mask, median_along, sum_by
from rankwise.core.errors import RankwiseError
from rankwise.core.text import listing, name_matcher, numbered, short_name

_LEAST_SPEEDUP = 0.001
_SPORADIC = 4  # a change is sporadic if it saves over this many times more in one step than in another
_MOST_KERNELS_NAMED, _MOST_GROUPS_NAMED = 3, 6  # in an error's hint


@dataclass(frozen=True)
class Question:
    """What if these ranks were like their peers, and these kernels and this group's transfers were faster?"""

    like_peers: tuple[int, ...]
    kernels: tuple[str, ...]  # patterns
    group: str | tuple[int, ...] | None  # its name, its purpose, "all", or its ranks
    speedup: float  # of the kernels and transfers

    def __post_init__(self) -> None:
        if not (self.like_peers or self.kernels or self.group):
            raise RankwiseError("Nothing was asked. Give ranks to make like their peers, a kernel pattern, or a group.")
        if math.isnan(self.speedup) or self.speedup < _LEAST_SPEEDUP:
            raise RankwiseError(
                f"The speed-up must be {_LEAST_SPEEDUP} or more, such as 2 for twice as fast, not {self.speedup}."
            )


def predict(study: Study, question: Question) -> Prediction:
    job = study.job
    caveats = replay_caveats(study, study.main_steps)
    asked: list[str] = []
    matched: list[str] = []
    saved_share = 1 - 1 / question.speedup
    faster = "taking no time" if math.isinf(question.speedup) else f"{question.speedup:g} times as fast"
    if len(job.ranks) > 1 and (obstacle := why_not_comparable(study)):
        caveats.append(Caveat(Confidence.LOW, f"Too little evidence: {obstacle}."))
    change = Change()
    if question.like_peers:
        for steps in study.step_sets:
            change += _like_peers(Ledger(study, steps), question.like_peers)
        caveats += comparison_caveats(study, study.main_steps)
        asked.append(f"{numbered('rank', question.like_peers)} like the peers")
    if question.kernels:
        pieces, matched = _matching(job, question.kernels)
        change += Change(job.node_totals(np.where(pieces, job.pieces.time * saved_share, 0)))
        asked.append(f"{'kernels' if job.has_device else 'operators'} matching {listing(question.kernels)} {faster}")
    if question.group:
        chosen = _collectives(study, question.group)
        transfers = job.transfers(chosen)
        beyond_baseline = transfers - np.minimum(study.baseline.saved, transfers)  # so that none is saved twice
        change += Change(beyond_baseline * saved_share)
        if not job.collectives.complete[chosen].all():
            text = "Without every member's trace, some of that transfer time may be waiting."
            caveats.append(Caveat(Confidence.MEDIUM, text))
        asked.append(f"the transfers of {_group_phrase(question.group)} {faster}")
    by_kind = {steps: _kind_prediction(study, steps, change) for steps in study.step_sets}
    main = by_kind[study.main_steps]
    return Prediction(
        schema=SCHEMA,
        question=listing(asked),
        step_us=main.step_us,
        predicted_step_us=main.predicted_step_us,
        gain_us=main.gain_us,
        gain_share=main.gain_share,
        confidence=confidence_of(caveats),
        caveats=tuple(caveat.text for caveat in caveats),
        matched=tuple(matched),
        warnings=tuple(limits(study)),
        step_kind=study.main_steps.kind,
        step_kinds=tuple(prediction for prediction in by_kind.values() if prediction.name),
    )


def _group_phrase(group: str | tuple[int, ...]) -> str:
    if not isinstance(group, str):
        return numbered("rank", group)
    return "every group" if group == "all" else f"group {group}"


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
    before = ledger.left.copy()
    for cause in COSTS:
        ledger.take_out(like_peers(ledger, cause, chosen)[0])
    # A whole stage has no peers but the other stages.
    stages = [peers for peers in ledger.study.layout.peer_sets if chosen[peers].all()]
    matrix, others = ledger.matrix(Cause.COMPUTE), ledger.cells(np.flatnonzero(~chosen))
    for peers in stages:
        excess = np.nan_to_num(matrix - median_along(matrix[~chosen], 0)) * ledger.cells(peers)
        ledger.take_out(take_off(ledger, Cause.COMPUTE, excess, others, by_place=False))
    return Change(job.node_totals(before - ledger.left))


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


def _collectives(study: Study, wanted: str | tuple[int, ...]) -> Mask:
    """The collectives of the groups that `wanted` names."""
    job, purposes = study.job, study.layout.purposes
    if isinstance(wanted, str):
        fits = [wanted in ("all", group.name, purpose) for group, purpose in zip(job.groups, purposes, strict=True)]
    else:
        fits = [set(group.members or ()) == set(wanted) for group in job.groups]
    if not any(fits):
        name = wanted if isinstance(wanted, str) else numbered("rank", wanted)
        raise RankwiseError(f"No group matches {name}. {_groups_hint(study)}")
    return np.array(fits, bool)[job.collectives.group]


def _groups_hint(study: Study) -> str:
    if not study.job.groups:
        return "The traces hold no collectives."
    known = []
    for group in study.job.groups:
        if group.members:
            ranks = numbered("rank", group.members)
            known.append(f"{ranks} (named {group.name})" if group.name else ranks)
    choices = listing([*sorted(set(map(str, study.layout.purposes))), "all"])
    here = "; ".join(known[:_MOST_GROUPS_NAMED]) or "none known"
    return f"Give its ranks, its name, or one of {choices}. Groups here: {here}."
