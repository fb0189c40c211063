"""Answers a user's own question with the replay."""

import math
from dataclasses import dataclass

import numpy as np

from rankwise.analysis.findings.confidence import comparison_caveats, confidence_of, replay_caveats, why_not_comparable
from rankwise.analysis.findings.ledger import COSTS, Ledger, Relief
from rankwise.analysis.findings.stragglers import like_peers
from rankwise.analysis.findings.suspect import Caveat
from rankwise.analysis.job.model import Job
from rankwise.analysis.job.replay import Change
from rankwise.analysis.rank.labels import Cost
from rankwise.analysis.results import SCHEMA, Cause, Confidence, Prediction
from rankwise.analysis.study import Study
from rankwise.analysis.tables.limits import limits
from rankwise.core.arrays import Mask, median_along, sum_by
from rankwise.core.errors import RankwiseError
from rankwise.core.text import listing, name_matcher, numbered, short_name


@dataclass(frozen=True)
class Question:
    like_peers: tuple[int, ...]
    kernels: tuple[str, ...]
    group: str | tuple[int, ...] | None
    speedup: float

    def __post_init__(self) -> None:
        if not (self.like_peers or self.kernels or self.group):
            raise RankwiseError("Nothing was asked. Give ranks to make like their peers, a kernel pattern, or a group.")
        if math.isnan(self.speedup) or self.speedup < 0.001:
            raise RankwiseError(f"The speed-up must be 0.001 or more, such as 2 for twice as fast, not {self.speedup}.")


def predict(study: Study, question: Question) -> Prediction:
    job, replay, ledger = study.job, study.replay, Ledger(study)
    caveats, asked = replay_caveats(study), []
    matched: list[str] = []
    saved_share, faster = (
        1 - 1 / question.speedup,
        "taking no time" if math.isinf(question.speedup) else f"{question.speedup:g} times as fast",
    )
    if len(job.ranks) > 1 and (obstacle := why_not_comparable(study)):
        caveats.append(Caveat(Confidence.LOW, f"Too little evidence: {obstacle}."))
    change = Change()
    if question.like_peers:
        change += _like_peers(ledger, question.like_peers)
        caveats += comparison_caveats(study)
        asked.append(f"{numbered('rank', question.like_peers)} like the peers")
    if question.kernels:
        pieces, matched = _matching(job, question.kernels)
        change += ledger.change(Relief(np.flatnonzero(pieces), ledger.left[pieces] * saved_share))
        asked.append(f"{'kernels' if job.has_device else 'operators'} matching {listing(question.kernels)} {faster}")
    if question.group:
        chosen = _collectives(study, question.group)
        change += Change(job.transfers(chosen) * saved_share)
        if not job.collectives.complete[chosen].all():
            text = "Without every member's trace, some of that transfer time may be waiting."
            caveats.append(Caveat(Confidence.MEDIUM, text))
        name = question.group
        name = "every group" if name == "all" else f"group {name}" if isinstance(name, str) else numbered("rank", name)
        asked.append(f"the transfers of {name} {faster}")
    gain_ns = float((replay.step_ns - replay.step_lengths(change))[replay.steady_steps].mean())
    return Prediction(
        schema=SCHEMA,
        question=listing(asked),
        step_us=round(study.period_ns) / 1000,
        predicted_step_us=round(max(study.period_ns - gain_ns, 0)) / 1000,
        gain_us=round(gain_ns) / 1000,
        gain_share=round(gain_ns / study.period_ns, 5),
        confidence=confidence_of(caveats),
        caveats=tuple(caveat.text for caveat in caveats),
        matched=tuple(matched),
        warnings=tuple(limits(study)),
    )


def _like_peers(ledger: Ledger, ranks: tuple[int, ...]) -> Change:
    job = ledger.job
    if absent := set(ranks) - set(job.ranks):
        raise RankwiseError(
            f"There is no usable trace for {numbered('rank', absent)}. Choose among {numbered('rank', job.ranks)}."
        )
    chosen = np.isin(job.ranks, ranks)
    if chosen.all():
        raise RankwiseError("That leaves no rank to be their peer. Choose fewer ranks, or give more traces.")
    if not (ledger.node_column >= 0).any():
        ledger = Ledger(ledger.study, whole=True)
    rows = np.flatnonzero(chosen).tolist()
    before = ledger.left.copy()
    for cause in COSTS:
        ledger.claim(like_peers(ledger, cause, rows, chosen)[0])
    # A whole stage has no peers but the other stages.
    stages = [peers for peers in ledger.study.layout.peer_sets if chosen[peers].all()]
    matrix = ledger.matrix(Cause.COMPUTE)
    for peers in stages:
        excess = np.nan_to_num(matrix - median_along(matrix[~chosen], 0)) * ledger.cells(peers)
        ledger.claim(ledger.relieve(Cause.COMPUTE, excess, ledger.cells(np.flatnonzero(~chosen)), by_place=False))
    return Change(job.node_totals(before - ledger.left))


def _matching(job: Job, patterns: tuple[str, ...]) -> tuple[Mask, list[str]]:
    """The pieces whose names hold any of the patterns, and those names by their time."""
    matches = name_matcher(patterns)
    is_work = np.array([cost <= Cost.MEMORY for cost, *_ in job.labels], bool)
    wanted = is_work & np.array([matches(name) for _, name, *_ in job.labels], bool)
    by_time = np.argsort(-sum_by(job.pieces.label, job.pieces.time, len(job.labels)), kind="stable")
    if not wanted.any():
        top = [short_name(job.labels[label][1], 40) for label in by_time[is_work[by_time]][:3].tolist()]
        hint = f"The largest are {listing(top)}." if top else "The traces hold none."
        raise RankwiseError(
            f"No compute kernel or operator matches {listing(patterns)}. {hint} For collectives, name a group."
        )
    return wanted[job.pieces.label], [job.labels[label][1] for label in by_time[wanted[by_time]].tolist()]


def _collectives(study: Study, wanted: str | tuple[int, ...]) -> Mask:
    job, purposes = study.job, study.layout.purposes
    if isinstance(wanted, str):
        fits = [wanted in ("all", group.name, purpose) for group, purpose in zip(job.groups, purposes, strict=True)]
    else:
        fits = [set(group.members or ()) == set(wanted) for group in job.groups]
    if not any(fits):
        known = [
            numbered("rank", group.members or ()) + (f" (named {group.name})" if group.name else "")
            for group in job.groups
            if group.members
        ]
        choices = listing([*sorted(set(map(str, purposes))), "all"])
        hint = f"Give its ranks, its name, or one of {choices}. Groups here: {'; '.join(known[:6]) or 'none known'}."
        name = wanted if isinstance(wanted, str) else numbered("rank", wanted)
        raise RankwiseError(f"No group matches {name}. {hint if job.groups else 'The traces hold no collectives.'}")
    return np.array(fits, bool)[job.collectives.group]
