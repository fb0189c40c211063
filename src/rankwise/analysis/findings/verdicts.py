"""Asks the replay what each suspect is worth, and keeps those that matter."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rankwise.analysis.findings.advice import RECORD_LIGHTLY, UNEVEN_GARBAGE
from rankwise.analysis.findings.confidence import (
    comparison_caveats,
    confidence_of,
    replay_caveats,
    why_not_comparable,
)
from rankwise.analysis.findings.extra_work import find_extra_work
from rankwise.analysis.findings.fixes import collects_together, fix_for
from rankwise.analysis.findings.kernels import find_kernel_costs
from rankwise.analysis.findings.ledger import Ledger
from rankwise.analysis.findings.links import find_slow_links
from rankwise.analysis.findings.replaceable import find_replaceable
from rankwise.analysis.findings.rotating import find_rotating
from rankwise.analysis.findings.shared_costs import find_shared_costs
from rankwise.analysis.findings.stages import find_slow_stages
from rankwise.analysis.findings.stragglers import find_stragglers
from rankwise.analysis.findings.suspect import LEAST_SHARE, Caveat, Suspect
from rankwise.analysis.job.replay import Change
from rankwise.analysis.results import Cause, Confidence, Finding, FindingKind, Remedy
from rankwise.analysis.study import Study
from rankwise.core.statistics import spread
from rankwise.core.text import duration, numbered, percent


class _Worth(NamedTuple):
    suspect: Suspect
    gain_ns: float
    after_others_ns: float | None = None


class Verdicts(NamedTuple):
    findings: list[Finding]  # most important first
    notes: list[str]  # on what was seen but is no finding
    combined_gain_us: float | None


def find_all(study: Study) -> Verdicts:
    ledger = Ledger(study)
    notes: list[str] = []
    suspects: list[Suspect] = []
    if why_not_comparable(study) is None:
        suspects += find_stragglers(ledger)
        suspects += [*find_extra_work(ledger, suspects), *find_rotating(ledger, notes), *find_slow_stages(ledger)]
        suspects += find_slow_links(study)
    particular = sorted(
        _particular(study, suspects, notes), key=lambda each: (-each.gain_ns, -(each.after_others_ns or 0))
    )
    claimed = Change(study.job.node_totals(study.job.pieces.time - ledger.left))
    explained = sum((each.change for each in suspects if each.kind is FindingKind.SLOW_LINK), claimed)
    shared = sorted(
        _shared(study, [*find_shared_costs(ledger, explained), *find_kernel_costs(ledger), *find_replaceable(study)]),
        key=lambda each: -each.gain_ns,
    )
    findings = [_finding(study, each, upper_bound=False) for each in particular]
    findings += [_finding(study, each, upper_bound=True) for each in shared]
    fixable = [each for each in shared if each.suspect.fix and not each.suspect.fix.upper_bound]
    return Verdicts(findings, notes, _combined_us(study, [*particular, *fixable]))


def _combined_us(study: Study, worths: list[_Worth]) -> float | None:
    if not worths:
        return None
    suspects = [each.suspect for each in worths]
    change, sporadic = sum((each.change for each in suspects), Change()), any(each.sporadic for each in suspects)
    together_ns = _gain(study, replace(suspects[0], change=change, sporadic=sporadic))
    cost_ns = sum(fix.cost_ns for fix in {fix_for(study.job, each) for each in suspects} if fix)
    # Work that one change levels out and another removes can leave the sum of the two below either.
    return round(max(max(together_ns, *(each.gain_ns for each in worths)) - cost_ns, 0)) / 1000


def _gain(study: Study, suspect: Suspect, given: Change | None = None) -> float:
    replay = study.replay
    steps = replay.sound_steps if suspect.sporadic else replay.steady_steps
    if suspect.cause is Cause.HOST and (later := steps & ~study.job.steps.opens).any():
        steps = later
    if given is None:
        return float((replay.step_ns - replay.step_lengths(suspect.change))[steps].mean())
    return float((replay.step_lengths(given) - replay.step_lengths(given + suspect.change))[steps].mean())


def _particular(study: Study, suspects: list[Suspect], notes: list[str]) -> Iterator[_Worth]:
    replay, least = study.replay, LEAST_SHARE * study.period_ns
    # Whoever holds the others back waits less than they do.
    suspects = [each for each in suspects if each.wait_deficit_ns is None or each.wait_deficit_ns > least / 4]
    if not suspects:
        return
    mended = replay.step_lengths(sum((each.change for each in suspects), Change()))[replay.steady_steps]
    least = max(least, spread(mended) / len(mended) ** 0.5 if len(mended) > 2 else 0)  # above the job's own jitter
    for suspect in suspects:
        gain = max(_gain(study, suspect), 0)
        # One fault can hide another. What hides in the bubble of an uneven pipeline is no fault.
        rivals = [each.change for each in suspects if each is not suspect and each.kind is not FindingKind.SLOW_STAGE]
        after = _gain(study, suspect, sum(rivals, Change())) if rivals else gain
        if max(gain, after) >= least * suspect.burden:
            yield _Worth(suspect, gain, after if after > gain + least / 2 else None)
        elif suspect.kind is FindingKind.STRAGGLER and _excess_ns(study, suspect) > 2 * least:
            ranks = numbered("rank", (study.job.ranks[row] for row in suspect.rows))
            cause = str(suspect.cause).replace("_", " ")
            notes.append(
                f"There is more {cause} time on {ranks} than on like ranks, but it is hidden, and costs little."
            )


def _excess_ns(study: Study, suspect: Suspect) -> float:
    return float(np.sum(suspect.change.saved)) / int(study.job.steps.present[suspect.rows].sum())


def _shared(study: Study, suspects: list[Suspect]) -> Iterator[_Worth]:
    least = LEAST_SHARE * study.period_ns
    small_ns = 0.0
    for suspect in suspects:
        if not study.replay.could_gain(suspect.change, least) or (gain := _gain(study, suspect)) < least:
            continue
        if suspect.given is not None:
            gain = min(gain, _gain(study, suspect, suspect.given))
        if gain < least or (suspect.worth_if is not None and _gain(study, suspect, suspect.worth_if) < least):
            continue
        if suspect.kind is FindingKind.SMALL_COLLECTIVES:
            small_ns = gain
        if suspect.kind is not FindingKind.EXPOSED_COMMUNICATION or small_ns < 0.7 * gain:
            yield _Worth(suspect, gain)


def _finding(study: Study, worth: _Worth, upper_bound: bool) -> Finding:
    job, suspect = study.job, worth.suspect
    caveats: list[Caveat] = [*suspect.caveats, *replay_caveats(study)]
    if not upper_bound:
        caveats += comparison_caveats(study)
    advice = UNEVEN_GARBAGE if suspect.cause is Cause.GC and collects_together(job) else suspect.advice
    if suspect.cause is Cause.HOST and study.heavy_profiler:
        text = "The profiler's own overhead slows the host here."
        caveats.append(Caveat(Confidence.LOW if upper_bound else Confidence.MEDIUM, text))
        advice = f"{RECORD_LIGHTLY} {advice[0].lower()}{advice[1:]}"
    share = worth.gain_ns / study.period_ns
    saving = f"{duration(worth.gain_ns / 1000)} {job.per_step} ({percent(share)})"
    outlook = f"At most {saving} can be saved." if upper_bound else f"Fixing it would save {saving}."
    fix = fix_for(study.job, suspect)
    if upper_bound and fix and not fix.upper_bound:
        outlook = f"Fixing it would save about {saving}."
    if worth.after_others_ns is not None:
        later = duration(worth.after_others_ns / 1000)
        outlook = f"Fixing it alone would save {saving}, and {later} once the other faults are fixed."
    return Finding(
        kind=suspect.kind,
        ranks=tuple(job.ranks[row] for row in suspect.rows),
        cause=suspect.cause,
        gain_us=round(worth.gain_ns) / 1000,
        confidence=confidence_of(caveats),
        summary=f"{suspect.claim} {outlook}",
        advice=advice,
        gain_share=round(share, 5),
        upper_bound=upper_bound,
        gain_after_others_us=None if worth.after_others_ns is None else round(worth.after_others_ns) / 1000,
        evidence=suspect.evidence,
        differences=suspect.differences,
        caveats=tuple(caveat.text for caveat in caveats),
        remedy=fix and Remedy(fix.code, fix.extra, round(max(worth.gain_ns - fix.cost_ns, 0)) / 1000, fix.upper_bound),
    )
