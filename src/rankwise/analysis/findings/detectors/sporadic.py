"""Delays that strike in some steps: on the same ranks each time, or on one rank after another.

For each cause, `find_strikes` marks the cells that are far above their peers in the same step. If the same ranks are
struck nearly every time, they are an occasional straggler. Otherwise the delay rotates, as garbage collection does.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rankwise.analysis.findings.confidence import LEAST_STEPS_FOR_HIGH, host_advice
from rankwise.analysis.findings.detectors.late_ranks import (
    UNEVEN_GARBAGE,
    could_be_waiting,
    is_at_fault,
    late_suspect,
    straggler,
)
from rankwise.analysis.findings.evidence import chief_label, differences, mostly_in, worst_pieces, worst_wait
from rankwise.analysis.findings.fixes import collects_together
from rankwise.analysis.findings.ledger import COSTS, Ledger, Peers
from rankwise.analysis.findings.outliers import HICCUP_NS, Spikes, on_one_level, spikes
from rankwise.analysis.findings.savings import shared_out, take_off
from rankwise.analysis.findings.suspect import LEAST_SHARE, Caveat, Savings, Suspect
from rankwise.analysis.results import Cause, Confidence, FindingKind
from rankwise.core.arrays import Floats, Ints, Mask, any_by_column, gathered, median, min_by, quantile, stacked
from rankwise.core.text import count, duration, numbered, short_name

# How far above its peers a cell must be where there are too few steps to show the noise. Like GPUs on like work differ
# by up to 5%, and many peers show their spread. The time of hosts and cores can differ by a third.
_DEVICE_GAP = 0.1
_DEVICE_GAP_AMONG_MANY = 0.06
_MANY_PEERS = 8
_HOST_GAP = 0.5
_LEAST_HOST_GAP_OF_THE_STEP = 0.05
# With more ranks than cores, the scheduler alone gave healthy gloo ranks unnamed delays of up to a fifth of a step, and
# once in a while a longer one.
_LEAST_CPU_SPIKE = 0.25
_LEAST_SINGLE_CPU_SPIKE = 0.75
# Beside a far longer delay, a rank that has this share of it once has only the odd hiccup that any job has.
_BESIDE_THE_WORST = 0.25
_WORST_QUANTILE = 0.9  # of all the delays
_COSTLY_FIRST_STEP = 0.05  # of all the steps together
_AS_LONG = 0.5  # how far two delays may differ, as a share, and be taken for the same
_SAME_RANKS = 0.75  # the share of the struck steps in which each of the ranks is struck
# A pause on all ranks at once is worth a note from this share of the step.
_COMMON_PAUSE = 0.25
_COMMON_COLLECTION = 0.05
# A delay that the trace does not name, and that spares at least half of the steps, must gain more to be reported.
_LEAST_SHARE_IF_RARE = 1.5 * LEAST_SHARE
_PAUSE_NAME_LENGTH = 120

# In the first step of a run, the profiler sets itself up and a loader waits for its workers.
_PART_OF_START_UP = (Cause.HOST, Cause.DATA_LOADING)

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
        if not struck.any() or _strikes_the_same_ranks(struck) != on_the_same_ranks:
            continue
        # Most ranks were just levelled to the middle of the rest, which leaves the slowest of those standing out.
        if any_by_column(struck).all() and _most_ranks_are_blamed(ledger, cause):
            continue
        calm = ~struck & ~np.isnan(ledger.matrix(cause))
        peer_cells = _struck_sets(ledger, cause, struck)
        savings = stacked(
            [take_off(ledger, cause, np.where(struck & cells, excess, 0), calm & cells) for cells in peer_cells]
        )
        reference = calm & np.any(peer_cells, 0)
        if not reference.any() or not is_at_fault(ledger, cause, struck, reference):
            continue
        describe = straggler if on_the_same_ranks else _rotating
        suspect = describe(ledger, cause, struck, savings, reference)
        caveats = (*suspect.caveats, *shared_core_caveats(ledger, cause))
        yield replace(suspect, caveats=caveats, sporadic=True, if_hidden=_note(ledger, cause, struck, excess))


def _strikes_the_same_ranks(struck: Mask) -> bool:
    struck_ranks_by_struck_steps = struck[struck.any(1)][:, any_by_column(struck)]
    return bool((struck_ranks_by_struck_steps.mean(1) > _SAME_RANKS).all())


def _most_ranks_are_blamed(ledger: Ledger, cause: Cause) -> bool:
    return any(suspect.cause is cause and 2 * len(suspect.ranks) > len(ledger.job.ranks) for suspect in ledger.suspects)


def _first_step_pause(ledger: Ledger) -> str | None:
    """A long delay amid a rank's work in the first step alone may be start-up. It neither convicts nor clears."""
    if ledger.opens.all():
        return None
    job, loads = ledger.job, ledger.pieces(Cause.DATA_LOADING)
    first_load = min_by(ledger.cell(loads), job.piece_start(loads), ledger.present.size)
    for cause in _PART_OF_START_UP:
        # Time before both a rank's first work and its first batch shows only when its profiler started.
        pieces = ledger.before_work[np.isin(job.piece_cost[ledger.before_work], COSTS[cause])]
        is_skew = job.piece_start(pieces) < first_load[ledger.cell(pieces)]
        matrix = ledger.matrix(cause) - ledger.left_in(pieces[is_skew])
        for peers in ledger.peers(cause):
            struck, excess = _spikes(ledger, cause, matrix[peers.rows], peers)
            excess = np.where(struck & ledger.opens, excess, 0)
            if excess.max() > _COSTLY_FIRST_STEP * ledger.steps.total_ns:
                rank = job.ranks[peers.rows[excess.max(1).argmax()]]
                return (
                    f"rank {rank} lost {duration(excess.max() / 1000)} to {_DELAYS[cause]} in the first step, where "
                    "the profiler also starts up. Record more steps to see whether it recurs"
                )
    return None


def find_strikes(ledger: Ledger, cause: Cause) -> Spikes:
    """The cells that this cause delays, leaving out start-up and the hiccups that any job has."""
    matrix, pieces = ledger.matrix(cause), ledger.pieces(cause)
    without_start_up = matrix - ledger.left_in(pieces[gathered(ledger.start_up, pieces)])
    if cause in _PART_OF_START_UP and not ledger.opens.all():
        without_start_up[:, ledger.opens] = np.nan
    struck, excess = np.zeros(ledger.shape, bool), np.zeros(ledger.shape)
    for peers in ledger.peers(cause):
        found = _spikes(ledger, cause, without_start_up[peers.rows], peers)
        struck[peers.rows], excess[peers.rows] = _with_first_steps(ledger, cause, matrix[peers.rows], peers, found)
    return Spikes(_without_hiccups(ledger, cause, struck, excess), excess)


def _with_first_steps(ledger: Ledger, cause: Cause, matrix: Floats, peers: Peers, found: Spikes) -> Spikes:
    """Adds the delays in the first step of a run that are like those found in later steps.

    A rank that has this delay in later steps has it at the start of the first too, and not from starting up. So has any
    rank, if some rank has it in most steps.
    """
    later = found.high & ~ledger.opens
    in_most_steps = 2 * later.any(0).sum() > ledger.width
    recurs = later.any(1) | in_most_steps  # by row
    if not recurs.any() or not ledger.opens.any():
        return found
    with_start_up = _spikes(ledger, cause, matrix, peers)
    as_long_as_later = np.abs(with_start_up.excess / median(found.excess[later]) - 1) < _AS_LONG
    added = with_start_up.high & as_long_as_later & ledger.opens & recurs[:, None]
    return Spikes(found.high | added, np.where(added, with_start_up.excess, found.excess))


def _without_hiccups(ledger: Ledger, cause: Cause, struck: Mask, excess: Floats) -> Mask:
    job = ledger.job
    if could_be_waiting(job, cause) and not job.has_device and struck.any(0).sum() == 1:
        undelayed_ns = job.steps.length[ledger.columns] - excess.max(0)
        struck = struck & (excess > _LEAST_SINGLE_CPU_SPIKE * undelayed_ns)
    if cause in (Cause.HOST, Cause.DATA_LOADING) and 2 * struck.any(0).sum() < ledger.width:
        struck = struck & (excess > HICCUP_NS)
    if cause is not Cause.GC:
        struck_again = struck.sum(1, keepdims=True) > 1
        worst_ns = quantile(excess[struck], _WORST_QUANTILE)
        struck = struck & (struck_again | (excess > _BESIDE_THE_WORST * worst_ns))
    return struck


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
    """The spikes in these peers' rows that are large enough to matter to the step."""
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
    ranks, steps = ledger.ranks(np.flatnonzero(struck.any(1))), any_by_column(struck)
    step_count = int(steps.sum())
    found = differences(ledger, cause, struck, reference)
    typical_us = float(ledger.totals(*savings)[struck].mean()) / 1000
    evidence = worst_pieces(ledger, savings) + worst_wait(ledger, ranks)
    at_best = None
    if cause is Cause.COMPUTE:  # a long sequence has to be computed somewhere, though at best the extra work can go
        at_best = ledger.change(savings)
        savings = shared_out(ledger, savings)

    caveats = []
    if step_count < LEAST_STEPS_FOR_HIGH:
        text = f"It was seen in only {count(step_count, 'step')}, so its rate is rough."
        caveats.append(Caveat(Confidence.MEDIUM, text))
    is_named = cause in (Cause.GC, Cause.DATA_LOADING)
    when = "in every step" if steps.all() else ledger.when(steps)
    detail = "" if is_named else mostly_in(found, typical_us)
    suspect = late_suspect(
        ledger,
        kind=FindingKind.ROTATING_STRAGGLER,
        cause=cause,
        struck=struck,
        savings=savings,
        claim=(
            f"A different rank is late each time, from {_DELAYS[cause]}: about {duration(typical_us)} {when}, on "
            f"{numbered('rank', ranks)}{detail}."
        ),
        advice=rotating_advice(ledger, cause),
        evidence=evidence,
        found=found,
        caveats=caveats,
    )
    least_share = LEAST_SHARE if is_named or 2 * step_count > ledger.width else _LEAST_SHARE_IF_RARE
    return replace(suspect, least_share=least_share, at_best=at_best)


def _note(ledger: Ledger, cause: Cause, struck: Mask, excess: Floats) -> str | None:
    """What to say of these delays if they turn out to cost little. None if they are too small to mention."""
    steps = any_by_column(struck)
    if not (steps & ~ledger.opens).any() or np.where(struck, excess, 0).max(0).mean() < ledger.least_ns:
        return None
    ranks = numbered("rank", ledger.ranks(np.flatnonzero(struck.any(1))))
    return (
        f"In {numbered('step', ledger.step_numbers(steps))}, {ranks} lost up to "
        f"{duration(excess[struck].max() / 1000)} to {_DELAYS[cause]}, but it cost the job little."
    )


def _common_pauses(ledger: Ledger) -> Iterator[str]:
    """Steps in which every rank stops on the host, or to collect garbage."""
    pieces = ledger.pieces(Cause.HOST)
    pauses = pieces[ledger.job.pieces_where(lambda label: label.is_pause)[pieces]]
    paused_ns = _on_every_rank(ledger, pauses)
    beyond_usual_ns = paused_ns - quantile(paused_ns, 0.5)
    steps = ~ledger.opens & (beyond_usual_ns > _COMMON_PAUSE * ledger.step_ns)
    if steps.any():
        in_steps = pauses[steps[ledger.cell(pauses) % ledger.width]]
        label, _ = chief_label(ledger.job, Savings(in_steps, ledger.left(in_steps)))
        hint = "" if ledger.study.has_stacks else " Record with --stacks to name the code."
        place = short_name(label.name, _PAUSE_NAME_LENGTH)
        yield f"{_every_rank_loses(ledger, steps, beyond_usual_ns)} to {place}.{hint}"

    collecting_ns = _on_every_rank(ledger, ledger.pieces(Cause.GC))
    steps = ~ledger.opens & (collecting_ns > _COMMON_COLLECTION * ledger.step_ns)
    if steps.any():
        yield (
            f"{_every_rank_loses(ledger, steps, collecting_ns)} to garbage collection. Collect less often, as with "
            "rankwise.parallel.synchronize_gc."
        )


def _on_every_rank(ledger: Ledger, pieces: Ints) -> Floats:
    """By step: the least time that any rank has left in these pieces."""
    spent_ns = np.where(ledger.present, ledger.left_in(pieces), np.nan)
    return np.nan_to_num(np.fmin.reduce(spent_ns, 0))


def _every_rank_loses(ledger: Ledger, steps: Mask, lost_ns: Floats) -> str:
    lost = duration(lost_ns[steps].mean() / 1000)
    return f"In {numbered('step', ledger.step_numbers(steps))}, every rank loses about {lost}"
