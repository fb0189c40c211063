"""Runs the detectors on each kind of step, and turns the suspects that matter into findings, most important first.

Nothing here knows one kind of finding from another. What a kind needs, its suspects say in their fields.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rankwise.analysis.findings.confidence import comparison_caveats, confidence_of, replay_caveats
from rankwise.analysis.findings.detectors import DETECTORS
from rankwise.analysis.findings.ledger import Ledger
from rankwise.analysis.findings.suspect import Caveat, Fix
from rankwise.analysis.findings.worth import Worth, combined_gain_ns, gain_of, may_matter, upheld
from rankwise.analysis.job.step_sets import StepSet
from rankwise.analysis.results import Confidence, Finding, Imbalance, Remedy
from rankwise.analysis.study import Study
from rankwise.core.text import duration, percent

# What a gain of low confidence counts for, when findings are put in order.
_LOW_CONFIDENCE_WEIGHT = 0.25
# A cost of all ranks goes into the verdict if a fix can be expected to win this share of the recorded time.
_HEADLINE_SHARE = 0.1


class Judgement(NamedTuple):
    findings: list[Finding]
    headline: Finding | None  # the first finding, if it is large enough to lead even where no rank is to blame
    notes: list[str]  # on what was seen but is no finding
    doubts: list[str]  # why no all-clear can be given
    imbalances: dict[StepSet, Imbalance | None]
    combined_gain_us: float | None  # in the main kind of step


class _Ranked(NamedTuple):
    finding: Finding
    weight: float  # its gain as a share of all the recorded steps, by its confidence
    attainable: float  # the part of that which a fix can be expected to win
    attainable_after_others: float  # the same, once any faults that hide it are fixed


def judge(study: Study) -> Judgement:
    ranked: list[_Ranked] = []
    notes, doubts, imbalances, combined_gain_us = [], [], {}, None
    for steps in study.step_sets:
        ledger = Ledger(study, steps)
        for detector in DETECTORS:
            for suspect in detector(ledger):
                if may_matter(ledger, suspect):
                    ledger.add(suspect)
        worths = upheld(ledger)
        ranked += [_ranked(ledger, worth) for worth in worths]
        reported = {worth.suspect for worth in worths}
        notes += ledger.notes
        notes += [suspect.if_hidden for suspect in ledger.suspects if suspect.if_hidden and suspect not in reported]
        if ledger.doubt:
            doubts.append(ledger.doubt)
        imbalances[steps] = ledger.imbalance
        if steps is study.main_steps:
            combined_gain_us = _combined_gain_us(ledger, worths)
    ranked = _in_order(ranked)
    return Judgement(
        findings=[entry.finding for entry in ranked],
        headline=ranked[0].finding if ranked and _can_lead(ranked[0]) else None,
        notes=notes,
        doubts=doubts,
        imbalances=imbalances,
        combined_gain_us=combined_gain_us,
    )


def _can_lead(ranked: _Ranked) -> bool:
    return ranked.attainable >= _HEADLINE_SHARE and ranked.finding.confidence is not Confidence.LOW


def _in_order(ranked: list[_Ranked]) -> list[_Ranked]:
    """Faults by their gain, then shared costs by theirs. A cost goes ahead of any fault that is worth less to fix."""
    by_weight = sorted(ranked, key=lambda entry: (-entry.weight, -(entry.finding.gain_after_others_us or 0)))
    faults = [entry for entry in by_weight if not entry.finding.upper_bound]
    costs = [entry for entry in by_weight if entry.finding.upper_bound]
    ordered: list[_Ranked] = []
    for fault in faults:
        # A fault that another hides has no gain of its own yet, and stays with that one.
        if fault.finding.gain_after_others_us is None or not ordered:
            ordered += [cost for cost in costs if cost.attainable > fault.attainable_after_others]
            costs = [cost for cost in costs if cost.attainable <= fault.attainable_after_others]
        ordered.append(fault)
    return ordered + costs


def _ranked(ledger: Ledger, worth: Worth) -> _Ranked:
    finding = _finding(ledger, worth)
    trust = _LOW_CONFIDENCE_WEIGHT if finding.confidence is Confidence.LOW else 1
    weight = trust * finding.overall_share
    attainable = weight * worth.suspect.attainable
    after_others = trust * _overall_share(ledger, worth.after_others_ns or 0)
    return _Ranked(finding, weight, attainable, attainable_after_others=max(attainable, after_others))


def _overall_share(ledger: Ledger, gain_ns: float) -> float:
    """A gain in each of the ledger's steps, as a share of the recorded steps of every kind."""
    return gain_ns * ledger.width / sum(steps.total_ns for steps in ledger.study.step_sets)


def _combined_gain_us(ledger: Ledger, worths: list[Worth]) -> float | None:
    """The gain of fixing every fault and applying every remedy whose gain is a prediction, not just a bound."""
    predicted = [worth for worth in worths if worth.suspect.blames or _predicts_gain(worth.suspect.fix)]
    if not predicted:
        return None
    distinct_fixes = {worth.suspect.fix for worth in predicted}
    cost_ns = sum(fix.cost_ns for fix in distinct_fixes if fix)
    return _to_us(max(combined_gain_ns(ledger, predicted) - cost_ns, 0))


def _predicts_gain(fix: Fix | None) -> bool:
    return fix is not None and not fix.upper_bound


def _to_us(time_ns: float) -> float:
    return round(time_ns) / 1000


def _remedy(worth: Worth) -> Remedy | None:
    fix = worth.suspect.fix
    if fix is None:
        return None
    return Remedy(fix.code, fix.extra, _to_us(max(worth.gain_ns - fix.cost_ns, 0)), fix.upper_bound)


def _finding(ledger: Ledger, worth: Worth) -> Finding:
    study, suspect = ledger.study, worth.suspect
    caveats = [*suspect.caveats, *replay_caveats(study, ledger.steps)]
    if suspect.blames:
        caveats += comparison_caveats(study, ledger.steps)
    caveats += _unrecorded_caveats(ledger, worth)
    gain_range_ns = _gain_range_ns(ledger, worth)
    overall_share = _overall_share(ledger, worth.gain_ns)
    return Finding(
        kind=suspect.kind,
        ranks=tuple(suspect.ranks),
        cause=suspect.cause,
        gain_us=_to_us(worth.gain_ns),
        confidence=confidence_of(caveats),
        summary=f"{suspect.claim} {_outlook(ledger, worth, gain_range_ns, overall_share)}",
        advice=suspect.advice,
        gain_share=round(worth.gain_ns / ledger.step_ns, 5),
        upper_bound=not suspect.blames,
        gain_after_others_us=None if worth.after_others_ns is None else _to_us(worth.after_others_ns),
        evidence=suspect.evidence,
        differences=suspect.differences,
        caveats=tuple(dict.fromkeys(caveat.text for caveat in caveats)),
        remedy=_remedy(worth),
        step_kind=ledger.steps.kind,
        steps=suspect.steps,
        overall_share=round(overall_share, 5),
        gain_range_us=(_to_us(gain_range_ns[0]), _to_us(gain_range_ns[1])) if gain_range_ns else None,
        loads=suspect.loads,
    )


def _unrecorded_caveats(ledger: Ledger, worth: Worth) -> Iterator[Caveat]:
    waits = ledger.study.unrecorded_waits
    if len(waits.piece):
        everything = waits.as_own_time(ledger.job, np.ones(len(waits.piece), bool))
        without_ns = max(gain_of(ledger, worth.suspect, everything), 0)
        if without_ns < worth.gain_ns - ledger.least_ns:
            yield Caveat(
                Confidence.MEDIUM,
                "The gain takes gaps on other ranks for waits in something that was not recorded, since they end as a "
                f"late rank arrives. If they are not, it is {duration(without_ns / 1000)}.",
            )


def _gain_range_ns(ledger: Ledger, worth: Worth) -> tuple[float, float] | None:
    """The least and the most gain that the evidence allows, if they differ enough to say so."""
    waits = ledger.study.unrecorded_waits
    low_ns = high_ns = worth.gain_ns
    if waits.doubtful.any():
        if_not_waits = waits.as_own_time(ledger.job, waits.doubtful)
        low_ns = min(max(gain_of(ledger, worth.suspect, given=if_not_waits), 0), low_ns)
    if worth.suspect.at_best is not None:
        high_ns = max(gain_of(ledger, worth.suspect, change=worth.suspect.at_best), high_ns)
    return (low_ns, high_ns) if high_ns - low_ns > ledger.least_ns else None


def _outlook(ledger: Ledger, worth: Worth, gain_range_ns: tuple[float, float] | None, overall_share: float) -> str:
    """The sentence on the gain that ends a finding's summary."""
    share = percent(worth.gain_ns / ledger.step_ns)
    if len(ledger.study.step_sets) > 1:
        share += f" of it, and {percent(overall_share)} of all the recorded steps"
    saving = f"{duration(worth.gain_ns / 1000)} {ledger.per_step} ({share})"
    if not worth.suspect.blames:
        if _predicts_gain(worth.suspect.fix):
            return f"Fixing it would save about {saving}."
        return f"At most {saving} can be saved."
    if worth.after_others_ns is not None:
        later = duration(worth.after_others_ns / 1000)
        return f"Fixing it alone would save {saving}, and {later} once the other faults are fixed."
    if gain_range_ns:
        low, high = (duration(gain_ns / 1000) for gain_ns in gain_range_ns)
        return f"Fixing it would save about {saving}, though the evidence allows anything from {low} to {high}."
    return f"Fixing it would save {saving}."
