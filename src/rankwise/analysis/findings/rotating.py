"""Lateness that comes and goes: pauses that strike one rank after another, and work that is dealt out unevenly."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rankwise.analysis.findings import advice
from rankwise.analysis.findings.contrast import Spikes, spikes
from rankwise.analysis.findings.evidence import differences, mostly_in, worst_pieces, worst_wait
from rankwise.analysis.findings.ledger import Ledger, Relief, combined
from rankwise.analysis.findings.stragglers import like_peers, straggler
from rankwise.analysis.findings.suspect import LEAST_SHARE, Caveat, Suspect
from rankwise.analysis.findings.uneven import level_out
from rankwise.analysis.results import Cause, Confidence, FindingKind
from rankwise.core.arrays import Floats, Ints, Mask, median, median_along, quantile
from rankwise.core.statistics import spread
from rankwise.core.text import count, duration, numbered, short_name

# With more ranks than cores, the scheduler alone gave healthy gloo ranks unnamed delays of up to a fifth of a step.
_LEAST_CPU_SPIKE = 0.25

_SHARED_CORES = Caveat(Confidence.LOW, "On a CPU, other processes and page faults make equal work look like this too.")
_PAUSES = {
    Cause.COMPUTE: "extra compute",
    Cause.DATA_LOADING: "a slow batch from the data loader",
    Cause.GC: "garbage collection",
    Cause.HOST: "an unexplained pause on the CPU",
}


def find_rotating(ledger: Ledger, notes: list[str]) -> Iterator[Suspect]:
    if ledger.sliced:
        return
    for cause in _PAUSES:
        matrix = ledger.matrix(cause)
        excess, struck = np.zeros(ledger.shape), np.zeros(ledger.shape, bool)
        sets = ledger.peer_sets(cause)
        for rows in sets:
            struck[rows], excess[rows], _ = _spikes(ledger, cause, matrix[rows], rows)
        floors = [np.fmin.reduce(matrix[rows], 0)[(~np.isnan(matrix[rows])).sum(0) > 1] for rows in sets]
        wander = max((spread(floor) for floor in floors), default=0.0)
        alone = [rows for rows in ledger.study.layout.peer_sets if len(rows) == 1 and cause is Cause.COMPUTE]
        levelled = level_out(ledger, cause, [*sets, *alone])
        # Pauses stand on a steady floor. Where the floor moves as much, all the work is uneven.
        stands_out = excess[struck].sum() > 0.7 * np.maximum(excess, 0).sum() and median(excess[struck]) > 3 * wander
        if levelled and not stands_out:
            relief = combined(levelled)
            suspect = _uneven(ledger, cause, relief)
            if len(suspect.rows) > 1:
                yield _doubted(ledger, suspect)
            elif (ledger.totals(*relief)[suspect.rows] > 0).all() and ledger.width > 3:  # late by a varying amount
                relief, reference = like_peers(ledger, cause, suspect.rows, ledger.cells(suspect.rows)[:, 0])
                if len(relief.pieces):
                    yield straggler(ledger, cause, suspect.rows, relief, reference)
        elif struck.any():
            calm = ~struck & ~np.isnan(matrix)
            own = np.where(struck, excess, 0)
            relief = combined(
                [ledger.relieve(cause, own * ledger.cells(rows), calm & ledger.cells(rows)) for rows in sets]
            )
            reference = calm & ledger.cells([row for rows in sets if struck[rows].any() for row in rows])
            yield from _sporadic(ledger, cause, relief, struck, reference, notes)
        else:
            continue
        ledger.claim(relief)
    notes += _common_pauses(ledger)


def _common_pauses(ledger: Ledger) -> Iterator[str]:
    """Steps in which every rank stops for something that the traces do not name, or to collect garbage."""
    remedies = {
        Cause.HOST: "Record with --stacks or with_stack=True to name it.",
        Cause.GC: "Collect less often, as with rankwise.parallel.synchronize_gc.",
    }
    for cause, remedy in remedies.items():
        shortest = np.nan_to_num(np.fmin.reduce(ledger.matrix(cause), 0))
        extra = np.where(ledger.opens, 0, shortest - quantile(shortest, 0.5) * (cause is Cause.HOST))
        long = extra > (0.25 if cause is Cause.HOST else 0.05) * ledger.study.period_ns
        if long.any():
            steps = numbered("step", ledger.job.steps.number[long].tolist())
            lost = duration(extra[long].mean() / 1000)
            yield f"In {steps}, every rank loses about {lost} to {_PAUSES[cause]}. {remedy}"


def _spikes(ledger: Ledger, cause: Cause, matrix: Floats, rows: Ints) -> Spikes:
    if cause is Cause.HOST:  # in a window's first step, it is start-up skew
        matrix = np.where(ledger.opens, np.nan, matrix)
        if len({ledger.study.layout.role[row] for row in rows}) > 1:
            matrix = matrix - median_along(matrix, 1, lower=True)[:, None] + np.nan_to_num(matrix).mean()
    found = spikes(matrix)
    if cause is Cause.GC:  # the trace names it, so it needs no test
        excess = np.nan_to_num(matrix - np.fmin.reduce(matrix, 0))
        found = Spikes(excess > 0, excess, 0.0)
    unnamed_on_cpu = not ledger.job.has_device and cause in (Cause.COMPUTE, Cause.HOST)
    least = (_LEAST_CPU_SPIKE if unnamed_on_cpu else LEAST_SHARE) * ledger.study.period_ns
    return found._replace(high=found.high & (found.excess > least))


def _sporadic(
    ledger: Ledger, cause: Cause, relief: Relief, struck: Mask, reference: Mask, notes: list[str]
) -> Iterator[Suspect]:
    job = ledger.job
    rows, steps = np.flatnonzero(struck.any(1)).tolist(), struck.any(0)
    excess = ledger.totals(relief.pieces, relief.amount)
    ranks = numbered("rank", (job.ranks[row] for row in rows))
    named = cause in (Cause.GC, Cause.DATA_LOADING)
    same_ranks = bool((struck[rows][:, steps].mean(1) > 0.75).all())
    if (steps & (~ledger.opens | (cause is Cause.GC))).sum() < 2 or (same_ranks and steps.sum() < 3 - named):
        if (steps & ~ledger.opens).any() and excess.max(0).mean() > LEAST_SHARE * ledger.study.period_ns:
            notes.append(
                f"In {numbered('step', job.steps.number[steps].tolist())}, {ranks} lost up to "
                f"{duration(excess.max() / 1000)} to {_PAUSES[cause]}. Record more steps to see whether it recurs."
            )
    elif same_ranks:
        yield straggler(ledger, cause, rows, relief, reference, struck)
    else:
        own, theirs = ledger.pieces(cause, struck), ledger.pieces(cause, reference)
        found = differences(ledger, own, int(struck.sum()), theirs, int(reference.sum()))
        typical_us = float(excess[struck].mean()) / 1000
        few = Caveat(Confidence.MEDIUM, f"It was seen in only {count(int(steps.sum()), 'step')}, so its rate is rough.")
        suspect = Suspect(
            kind=FindingKind.ROTATING_STRAGGLER,
            rows=rows,
            cause=cause,
            change=ledger.change(relief),
            claim=(
                f"A different rank is late each time, from {_PAUSES[cause]}: about {duration(typical_us)} in "
                f"{steps.sum()} of {ledger.width} steps, on {ranks}{'' if named else mostly_in(found, typical_us)}."
            ),
            advice=advice.ROTATING[cause],
            evidence=worst_pieces(ledger, relief) + worst_wait(ledger.study, rows),
            differences=found,
            caveats=(few,) if steps.sum() < 4 else (),
            burden=1 if named or 2 * steps.sum() > ledger.width else 2,  # any job has the odd slow kernel
            sporadic=True,
        )
        yield _doubted(ledger, suspect)


def _doubted(ledger: Ledger, suspect: Suspect) -> Suspect:
    if ledger.job.has_device or suspect.cause is not Cause.COMPUTE:
        return suspect
    return replace(suspect, advice=advice.UNEVEN_ON_A_CPU, caveats=(*suspect.caveats, _SHARED_CORES))


def _uneven(ledger: Ledger, cause: Cause, relief: Relief) -> Suspect:
    job = ledger.job
    over = Relief(relief.pieces, np.maximum(relief.amount, 0))
    excess = ledger.totals(*over)
    late = (excess > LEAST_SHARE * ledger.study.period_ns) | ((excess == excess.max(0)) & (excess > 0))
    rows = np.flatnonzero(late.any(1)).tolist()
    by_label = np.bincount(job.pieces.label[over.pieces], over.amount)
    name = job.labels[int(by_label.argmax())][1]
    what = "Compute" if cause is Cause.COMPUTE else "Data loading"
    return Suspect(
        kind=FindingKind.ROTATING_STRAGGLER,
        rows=rows,
        cause=cause,
        change=ledger.change(relief),
        claim=(
            f"{what} is uneven, so a different rank is late each time: the busiest has about "
            f"{duration(float(excess.max(0).mean()) / 1000)} more than usual in a step, led by {short_name(name, 45)}."
        ),
        advice=advice.ROTATING[cause],
        evidence=worst_pieces(ledger, over) + worst_wait(ledger.study, rows),
        sporadic=True,
    )
