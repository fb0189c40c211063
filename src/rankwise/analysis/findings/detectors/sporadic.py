"""Delays that strike in some steps: on the same ranks each time, or on one rank after another."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rankwise.analysis.findings.confidence import host_advice, host_caveats
from rankwise.analysis.findings.detectors.late_ranks import UNEVEN_GARBAGE, could_be_waiting, is_at_fault, straggler
from rankwise.analysis.findings.evidence import chief_label, differences, mostly_in, worst_pieces, worst_wait
from rankwise.analysis.findings.fixes import collects_together, fix_for
from rankwise.analysis.findings.ledger import Ledger, Peers
from rankwise.analysis.findings.outliers import HICCUP_NS, Spikes, on_one_level, spikes
from rankwise.analysis.findings.savings import shared_out, take_off
from rankwise.analysis.findings.suspect import LEAST_SHARE, Caveat, Savings, Suspect
from rankwise.analysis.results import Cause, Confidence, FindingKind
from rankwise.core.arrays import Floats, Mask, columns_of, median, min_by, quantile, stacked
from rankwise.core.text import count, duration, numbered, short_name

# How far above its peers a cell must be where there are too few steps to show the noise. Like GPUs on like work differ
# by up to 5%, and many peers show their spread. The time of hosts and cores can differ by a third.
_DEVICE_GAP, _DEVICE_GAP_AMONG_MANY, _MANY_PEERS = 0.1, 0.06, 8
_HOST_GAP, _LEAST_HOST_GAP_OF_THE_STEP = 0.5, 0.05
# With more ranks than cores, the scheduler alone gave healthy gloo ranks unnamed delays of up to a fifth of a step, and
# once in a while a longer one.
_LEAST_CPU_SPIKE, _LEAST_SINGLE_CPU_SPIKE = 0.25, 0.75
# Beside a far longer delay, a rank that has this share of it once has only the odd hiccup that any job has.
_BESIDE_THE_WORST = 0.25
_COSTLY_FIRST_STEP = 0.05  # of all the steps together
_AS_LONG = 0.5  # how far two delays may differ, as a share, and be taken for the same
_SAME_RANKS = 0.75  # the share of the struck steps in which each of the ranks is struck
# A pause on all ranks at once is worth a note from this share of the step.
_COMMON_PAUSE, _COMMON_COLLECTION = 0.25, 0.05

_DELAYS = {
    Cause.COMPUTE: "extra compute",
    Cause.DATA_LOADING: "a slow batch from the data loader",
    Cause.GC: "garbage collection",
    Cause.HOST: "an unexplained pause on the CPU",
}
_EVEN_OUT = (
    "Even out the work per rank: pack or bucket sequences by length, balancing the sum of squared lengths for "
    "attention."
)
_ON_A_CPU = (
    "First {record}compare the ranks with `rankwise ops --rank N`. If their inputs are alike, give each rank cores of "
    "its own. If not, bucket sequences by length."
)
_LOADER_SLACK = (
    "Give the loaders slack to absorb slow batches: more num_workers, a higher prefetch_factor and "
    "persistent_workers=True. Then look for outsized samples and slow storage."
)
_COLLECT_TOGETHER = "Make the ranks collect at the same steps, so that their pauses overlap."
_OFTEN_GARBAGE = (
    "Pauses like these are often Python's garbage collector. Record with `rankwise record`, which names "
    "collections{stacks}. If it is that, use rankwise.parallel.synchronize_gc."
)


def find_occasional_stragglers(ledger: Ledger) -> Iterator[Suspect]:
    yield from _delays(ledger, on_the_same_ranks=True)


def find_rotating_delays(ledger: Ledger) -> Iterator[Suspect]:
    yield from _delays(ledger, on_the_same_ranks=False)
    if ledger.comparable:
        ledger.notes += _common_pauses(ledger)
        ledger.doubt = _first_step_pause(ledger)


def _delays(ledger: Ledger, on_the_same_ranks: bool) -> Iterator[Suspect]:
    for cause in _DELAYS:
        struck, excess = find_strikes(ledger, cause)
        steps = columns_of(struck)
        if not struck.any() or (struck[struck.any(1)][:, steps].mean(1) > _SAME_RANKS).all() != on_the_same_ranks:
            continue
        # Most ranks were just levelled to the middle of the rest, which leaves the slowest of those standing out.
        if steps.all() and any(each.cause is cause and 2 * len(each.ranks) > len(struck) for each in ledger.suspects):
            continue
        calm, sets = ~struck & ~np.isnan(ledger.matrix(cause)), _struck_sets(ledger, cause, struck)
        savings = stacked([take_off(ledger, cause, np.where(struck & own, excess, 0), calm & own) for own in sets])
        reference = calm & np.any(sets, 0)
        if not reference.any() or not is_at_fault(ledger, cause, struck, reference):
            continue
        suspect = (straggler if on_the_same_ranks else _rotating)(ledger, cause, struck, savings, reference)
        caveats = (*suspect.caveats, *shared_core_caveats(ledger, cause))
        yield replace(suspect, caveats=caveats, sporadic=True, if_hidden=_note(ledger, cause, struck, excess))


def _first_step_pause(ledger: Ledger) -> str | None:
    """A long delay amid a rank's work in the first step alone may be start-up. It neither convicts nor clears."""
    if ledger.opens.all():
        return None
    job, loads = ledger.job, ledger.pieces(Cause.DATA_LOADING)
    first_load = min_by(ledger.cell[loads], job.pieces.at[loads], ledger.present.size)
    for cause in (Cause.HOST, Cause.DATA_LOADING):
        own = ledger.pieces(cause)
        is_skew = ledger.before_work[own] & (job.pieces.at[own] < first_load[ledger.cell[own]])
        matrix = ledger.matrix(cause) - ledger.totals(own, ledger.left[own] * is_skew)
        for peers in ledger.peers(cause):
            struck, excess = _spikes(ledger, cause, matrix[peers.rows], peers)
            excess = np.where(struck & ledger.opens, excess, 0)
            if excess.max() > _COSTLY_FIRST_STEP * ledger.steps.total_ns:
                return (
                    f"rank {job.ranks[peers.rows[excess.max(1).argmax()]]} lost {duration(excess.max() / 1000)} to "
                    f"{_DELAYS[cause]} in the first step, where the profiler also starts up. Record more steps to see "
                    "whether it recurs"
                )
    return None


def find_strikes(ledger: Ledger, cause: Cause) -> Spikes:
    matrix, own = ledger.matrix(cause), ledger.pieces(cause)
    start_up = ledger.totals(own, ledger.left[own] * ledger.start_up[own])
    is_passed_over = cause in (Cause.HOST, Cause.DATA_LOADING) and not ledger.opens.all()
    struck, excess = np.zeros(ledger.shape, bool), np.zeros(ledger.shape)
    for peers in ledger.peers(cause):
        rows = peers.rows
        judged = np.where(ledger.opens & is_passed_over, np.nan, matrix - start_up)
        struck[rows], excess[rows] = _spikes(ledger, cause, judged[rows], peers)
        # A rank that has this delay in later steps has it at the start of the first too, and not from starting up.
        # So has any rank, if some rank has it in most steps.
        later = struck[rows] & ~ledger.opens
        recurs = rows[later.any(1) | (2 * later.any(0).sum() > ledger.width)]
        if len(recurs) and ledger.opens.any():
            whole = _spikes(ledger, cause, matrix[rows], peers)
            as_later = whole.high & (np.abs(whole.excess / median(excess[rows][later]) - 1) < _AS_LONG)
            also = as_later & ledger.opens & np.isin(rows, recurs)[:, None]
            struck[rows], excess[rows] = struck[rows] | also, np.where(also, whole.excess, excess[rows])
    if could_be_waiting(ledger.job, cause) and not ledger.job.has_device and struck.any(0).sum() == 1:
        struck &= excess > _LEAST_SINGLE_CPU_SPIKE * (ledger.job.steps.length[ledger.columns] - excess.max(0))
    if cause in (Cause.HOST, Cause.DATA_LOADING) and 2 * struck.any(0).sum() < ledger.width:
        struck &= excess > HICCUP_NS
    if cause is not Cause.GC:
        struck &= (struck.sum(1, keepdims=True) > 1) | (excess > _BESIDE_THE_WORST * quantile(excess[struck], 0.9))
    return Spikes(struck, excess)


def rotating_advice(ledger: Ledger, cause: Cause) -> str:
    study = ledger.study
    if cause is Cause.COMPUTE:
        record = "" if study.has_shapes else "record with --shapes, and "
        return _EVEN_OUT if ledger.job.has_device else _ON_A_CPU.format(record=record)
    if cause is Cause.GC:
        return UNEVEN_GARBAGE if collects_together(ledger.job) else _COLLECT_TOGETHER
    if cause is Cause.HOST:
        stacks = "" if study.has_stacks else ", and add --stacks to name other code"
        return host_advice(study, _OFTEN_GARBAGE.format(stacks=stacks))
    return _LOADER_SLACK


def shared_core_caveats(ledger: Ledger, cause: Cause) -> tuple[Caveat, ...]:
    if ledger.job.has_device or cause is not Cause.COMPUTE:
        return ()
    return (Caveat(Confidence.LOW, "On a CPU, other processes and page faults make equal work look like this too."),)


def _spikes(ledger: Ledger, cause: Cause, matrix: Floats, peers: Peers) -> Spikes:
    if cause is Cause.GC:  # the trace names it, so it needs no test
        excess = np.nan_to_num(matrix - np.fmin.reduce(matrix, 0))
        return Spikes(excess > ledger.least_ns, excess)
    if not peers.alike:
        matrix = on_one_level(matrix)
    usual_ns, has_device = quantile(matrix[~np.isnan(matrix)], 0.5), ledger.job.has_device
    if cause is Cause.COMPUTE and has_device:
        gap_ns = usual_ns * (_DEVICE_GAP_AMONG_MANY if len(matrix) >= _MANY_PEERS else _DEVICE_GAP)
    else:
        gap_ns = max(_HOST_GAP * usual_ns, _LEAST_HOST_GAP_OF_THE_STEP * ledger.step_ns)
    found = spikes(matrix, gap_ns)
    # The delays lengthen the steps that they strike, so they are set against the step without them.
    undelayed_ns = median(ledger.job.steps.length[ledger.columns] - np.where(found.high, found.excess, 0).max(0))
    share = _LEAST_CPU_SPIKE if could_be_waiting(ledger.job, cause) and not has_device else LEAST_SHARE
    return Spikes(found.high & (found.excess > share * max(undelayed_ns, ledger.step_ns / 2)), found.excess)


def _struck_sets(ledger: Ledger, cause: Cause, struck: Mask) -> list[Mask]:
    """The cells of each set of peers that has a strike. A rank that is like no other is set against itself."""
    sets = []
    for peers in ledger.peers(cause):
        members = [peers.rows] if peers.alike else [[row] for row in peers.rows.tolist()]
        sets += [ledger.cells(rows) for rows in members if struck[rows].any()]
    return sets


def _rotating(ledger: Ledger, cause: Cause, struck: Mask, savings: Savings, reference: Mask) -> Suspect:
    ranks, steps = ledger.ranks(np.flatnonzero(struck.any(1))), columns_of(struck)
    found = differences(ledger, cause, struck, reference)
    typical_us = float(ledger.totals(*savings)[struck].mean()) / 1000
    evidence, gone = worst_pieces(ledger, savings) + worst_wait(ledger, ranks), ledger.change(savings)
    if cause is Cause.COMPUTE:  # a long sequence has to be computed somewhere
        savings = shared_out(ledger, savings)
    is_named = cause in (Cause.GC, Cause.DATA_LOADING)
    caveats = list(host_caveats(ledger.study, Confidence.MEDIUM)) if cause is Cause.HOST else []
    if steps.sum() < 4:
        caveats.append(
            Caveat(Confidence.MEDIUM, f"It was seen in only {count(int(steps.sum()), 'step')}, so its rate is rough.")
        )
    when = "in every step" if steps.all() else ledger.when(steps)
    return Suspect(
        kind=FindingKind.ROTATING_STRAGGLER,
        ranks=ranks,
        cause=cause,
        claim=(
            f"A different rank is late each time, from {_DELAYS[cause]}: about {duration(typical_us)} {when}, on "
            f"{numbered('rank', ranks)}{'' if is_named else mostly_in(found, typical_us)}."
        ),
        advice=rotating_advice(ledger, cause),
        evidence=evidence,
        change=ledger.change(savings),
        blames=True,
        explains=savings,
        differences=found,
        caveats=tuple(caveats),
        fix=fix_for(ledger.job, cause, ranks),
        steps=() if steps.all() else ledger.step_numbers(steps),
        least_share=LEAST_SHARE if is_named or 2 * steps.sum() > ledger.width else 1.5 * LEAST_SHARE,
        at_best=gone if cause is Cause.COMPUTE else None,
    )


def _note(ledger: Ledger, cause: Cause, struck: Mask, excess: Floats) -> str | None:
    steps = columns_of(struck)
    if not (steps & ~ledger.opens).any() or np.where(struck, excess, 0).max(0).mean() < ledger.least_ns:
        return None
    ranks = numbered("rank", ledger.ranks(np.flatnonzero(struck.any(1))))
    return (
        f"In {numbered('step', ledger.step_numbers(steps))}, {ranks} lost up to "
        f"{duration(excess[struck].max() / 1000)} to {_DELAYS[cause]}, but it cost the job little."
    )


def _common_pauses(ledger: Ledger) -> Iterator[str]:
    """Steps in which every rank stops on the host, or to collect garbage."""
    for cause, least_share in ((Cause.HOST, _COMMON_PAUSE), (Cause.GC, _COMMON_COLLECTION)):
        own = ledger.pieces(cause)
        own = own[ledger.job.having(lambda label: label.is_pause)[own]] if cause is Cause.HOST else own
        spent = np.where(ledger.present, ledger.totals(own, ledger.left[own]), np.nan)
        shortest = np.nan_to_num(np.fmin.reduce(spent, 0))
        usual = quantile(shortest, 0.5) if cause is Cause.HOST else 0
        long = ~ledger.opens & (shortest - usual > least_share * ledger.step_ns)
        if not long.any():
            continue
        lost = f"In {numbered('step', ledger.step_numbers(long))}, every rank loses about "
        lost += duration((shortest - usual)[long].mean() / 1000)
        if cause is Cause.GC:
            yield f"{lost} to garbage collection. Collect less often, as with rankwise.parallel.synchronize_gc."
        else:
            own = own[long[ledger.cell[own] % ledger.width]]
            place = short_name(chief_label(ledger.job, Savings(own, ledger.left[own]))[0].name, 120)
            yield f"{lost} to {place}." + ("" if ledger.study.has_stacks else " Record with --stacks to name the code.")
