"""Finds gaps in a rank's trace that are waits for another rank.

Not every wait leaves an event: a barrier through a store, a queue in shared memory, or a collective that the trace's
writer left out. Such a wait looks like a pause. Taken as the rank's own time it would blame a victim, and it would hold
the replay back when the rank that it waited for is made faster.

A pause makes a rank late. A wait only brings it level: it was ahead of some other rank by the length of the gap, and
reaches its next collective together with that rank. The other rank is looked for among the members of that collective,
and among the peers at the same place in their own steps. A gap that ends together with such a wait is one too.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rankwise.analysis.job.layout import Layout, part_ordinals, part_places
from rankwise.analysis.job.model import Job
from rankwise.analysis.job.replay import Change
from rankwise.analysis.rank.dependencies import Dependency
from rankwise.analysis.rank.graph import edges
from rankwise.analysis.rank.labels import Cost
from rankwise.core.arrays import (
    Floats,
    Ints,
    Mask,
    appended,
    argmax_by,
    changes,
    distinct,
    groups,
    row_numbers,
    stacked,
    sum_by,
    take,
)
from rankwise.core.collectives import Kind

_LEAST_SHARE = 0.02  # of the step, for a gap to be looked at
# How level two ranks must be, as a share of the wait. In a real job's unrecorded all-reduce and barrier, they were
# within 3%. Up to the second share it is taken for a wait, with doubt.
_LEVEL_SHARE, _ROUGHLY_LEVEL_SHARE = 0.03, 0.1
_LONGEST_POLL_NS = 12_000_000  # PyTorch's FileStore looks every 10 ms
_ENOUGH_CASES = 3  # fewer could be a coincidence of two faults


class UnrecordedWaits(NamedTuple):
    piece: Ints  # the gap that holds it
    begin: Ints
    wait: Ints
    awaited_row: Ints
    doubtful: Mask

    def as_own_time(self, job: Job, chosen: Mask) -> Change:
        """The change that takes the chosen waits for the ranks' own time after all."""
        return Change(held=sum_by(job.pieces.node[self.piece[chosen]], self.wait[chosen], len(job.work)))


class _Gaps(NamedTuple):
    """By part: the pauses on its rank since the collective before it, on the host or on the device."""

    total: Ints
    piece: Ints  # the longest, or -1
    arrival: Ints  # when the host or the device reached the part


class _PossibleWaits(NamedTuple):
    """By part: the wait that its gaps would be."""

    wait: Ints  # 0 for none
    awaited: Ints  # the part of the rank that it would be for
    misfit: Floats  # how far from level the two ranks came out, as a share of the wait


class _Landmarks:
    """Kernels and operators that run just once between two collectives, and so mark the same place on every rank."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._is_event = np.array([label.is_event for label in job.labels], bool)
        self._found: dict[tuple[int, int, int, bool], Ints] = {}

    def apart(self, gap: int, other_part: int) -> int | None:
        """How far apart two ranks reach the first landmark after one's gap. The part ends the other's stretch."""
        job, pieces = self._job, self._job.pieces
        node = int(pieces.node[gap])
        ours = self._in_stretch(node, on_host=job.node_on_host[node])
        theirs = self._in_stretch(job.parts.node[other_part], on_host=job.node_on_host[node])
        their_landmark = np.full(len(job.labels), -1)  # by label
        their_landmark[pieces.label[theirs]] = theirs
        start, partner = job.piece_start(ours), their_landmark[pieces.label[ours]]
        common = np.flatnonzero((start > job.piece_start(gap)) & (partner >= 0))
        if not len(common):
            return None
        first = common[start[common].argmin()]
        return abs(int(start[first] - job.piece_start(partner[first])))

    def _in_stretch(self, node: int, on_host: bool) -> Ints:
        """The landmarks between the same two collectives as the node, as pieces."""
        job = self._job
        stretch = (int(job.node_trace[node]), int(job.nodes.step[node]), int(job.nodes.slot[node]), bool(on_host))
        if stretch not in self._found:
            self._found[stretch] = self._landmarks(*stretch)
        return self._found[stretch]

    def _landmarks(self, trace: int, step: int, slot: int, on_host: bool) -> Ints:
        job = self._job
        nodes = slice(*job.first_nodes[trace : trace + 2])
        is_inside = (job.nodes.step[nodes] == step) & (job.nodes.slot[nodes] == slot) & (step >= 0)
        is_inside &= job.node_on_host[nodes] == on_host
        in_trace = job.pieces_of_trace(trace)
        pieces = in_trace.start + np.flatnonzero(is_inside[job.pieces.node[in_trace] - nodes.start])
        pieces = pieces[self._is_event[job.pieces.label[pieces]]]
        label, calls = job.pieces.label[pieces], job.pieces.calls[pieces]
        calls_with_label = sum_by(label, calls, size=1)[label]
        return pieces[(calls_with_label == 1) & (calls == 1)]


def with_unrecorded_waits(job: Job, layout: Layout) -> tuple[Job, UnrecordedWaits]:
    """The job with those gaps taken out of its work, and a dependency in the place of each."""
    none = np.zeros(0, np.int64)
    found = [UnrecordedWaits(piece=none, begin=none, wait=none, awaited_row=none, doubtful=np.zeros(0, bool))]
    if len(job.ranks) > 1 and len(job.parts.row):
        pauses = _may_be_waits(job)
        on_host = job.node_on_host[job.pieces.node[pauses]]
        for side, arrival in ((on_host, job.parts.called), (~on_host, job.parts.start)):
            gaps = pauses[side]
            if len(gaps):
                levelling = _levelling_gaps(job, layout, _gaps_before(job, gaps, arrival))
                found += [levelling, _ending_together(job, np.setdiff1d(gaps, levelling.piece), levelling)]
    waits = stacked(found)
    if not len(waits.piece):
        return job, waits
    return _rewired(job, waits), waits


def _may_be_waits(job: Job) -> Ints:
    """The pieces that are long pauses which nothing else explains."""
    pauses = np.flatnonzero(job.pieces_where(lambda label: label.is_pause))
    node = job.pieces.node[pauses]
    step = job.nodes.step[node]
    is_gap = (step >= 0) & (job.pieces.longest[pauses] > _LEAST_SHARE * job.steps.length[step])
    is_gap &= ~((job.piece_cost[pauses] == Cost.UNKNOWN) & job.steps.opens[step])  # behind work from before the trace
    # Where the stacks show some ranks in a call that waits, a pause in other code is that rank's own.
    is_wait = is_gap & job.pieces_where(lambda label: label.is_wait)[pauses]
    is_gap &= is_wait | ~job.node_on_host[node] | ~np.isin(step, step[is_wait])
    return pauses[is_gap]


def _gaps_before(job: Job, pieces: Ints, arrival: Ints) -> _Gaps:
    """Gives each gap to the first part that its rank reaches after the middle of the gap."""
    parts_by_row = dict(groups(job.parts.row))
    next_part = np.full(len(pieces), -1)
    for row, positions in groups(job.node_row[job.pieces.node[pieces]]):
        parts = parts_by_row.get(row, np.zeros(0, np.int64))
        parts = parts[np.argsort(arrival[parts], kind="stable")]
        middle = job.piece_start(pieces[positions]) + job.pieces.longest[pieces[positions]] // 2
        next_part[positions] = _first_from(parts, arrival[parts], middle)
    pieces, next_part = pieces[next_part >= 0], next_part[next_part >= 0]
    total = sum_by(next_part, job.pieces.time[pieces], len(arrival)).astype(np.int64)
    longest = argmax_by(next_part, job.pieces.time[pieces], len(arrival))
    return _Gaps(total=total, piece=take(pieces, longest, missing=-1), arrival=arrival)


def _first_from(items: Ints, item_times: Ints, times: Ints | Floats) -> Ints:
    """For each time: the first of these items, sorted by their times, that comes no sooner. -1 if there is none."""
    return np.append(items, -1)[np.searchsorted(item_times, times)]


def _levelling_gaps(job: Job, layout: Layout, gaps: _Gaps) -> UnrecordedWaits:
    """The gaps that bring their rank level with another."""
    parts = job.parts
    # A late stage's pause may well end about when its input is sent, so a send and its recv prove nothing.
    alone = len(job.collectives.kind) + np.arange(len(parts.row))
    same_collective = np.where(job.of_kind(Kind.SEND)[parts.collective], alone, parts.collective)
    same_place = part_places(job, layout, part_ordinals(job))

    wait, awaited = np.zeros((2, len(parts.row)), np.int64)
    misfit = np.full(len(parts.row), np.inf)
    landmarks = _Landmarks(job)
    # Where all the ranks are peers in one group, the two kinds of cohort are the same.
    pairs = len(distinct(row_numbers(same_collective, same_place)))
    are_alike = pairs == len(distinct(same_collective)) == len(distinct(same_place))
    for cohort in (same_collective,) if are_alike else (same_collective, same_place):
        possible = _against_the_latest(job, gaps, cohort, landmarks)
        better = (possible.wait > 0) & ((wait == 0) | (possible.misfit < misfit))
        wait[better] = possible.wait[better]
        awaited[better] = possible.awaited[better]
        misfit[better] = possible.misfit[better]

    # Two faults of about one size bring two ranks level now and then. A wait does so every time.
    fits = misfit <= _ROUGHLY_LEVEL_SHARE
    cases = np.bincount(parts.row[wait > 0], minlength=len(job.ranks))
    fitting_cases = np.bincount(parts.row[fits], minlength=len(job.ranks))
    chosen = np.flatnonzero(fits & (fitting_cases > cases / 2)[parts.row])
    piece = gaps.piece[chosen]
    return UnrecordedWaits(
        piece=piece,
        begin=job.piece_start(piece),
        wait=np.minimum(wait[chosen], job.pieces.time[piece]),
        awaited_row=parts.row[awaited[chosen]],
        doubtful=(misfit[chosen] > _LEVEL_SHARE) | (len(chosen) < _ENOUGH_CASES),
    )


def _against_the_latest(job: Job, gaps: _Gaps, cohort: Ints, landmarks: _Landmarks) -> _PossibleWaits:
    """Takes each part's gaps for a wait for the latest in its cohort, which is the parts with the same number."""
    cohorts = int(cohort.max()) + 1
    least_ns = _LEAST_SHARE * job.steps.length[job.parts.step]
    arrival_without_gaps = gaps.arrival - gaps.total
    latest = argmax_by(cohort, arrival_without_gaps, cohorts)[cohort]
    lead = arrival_without_gaps[latest] - arrival_without_gaps
    longer_gap_by = gaps.total - gaps.total[latest]
    wait = np.minimum(lead, gaps.total)
    wait[(wait <= least_ns) | (job.parts.step < 0)] = 0
    wait[2 * longer_gap_by < wait] = 0  # the latest paused as long, so the pause is their own

    # The latest rank's own gap is the transfer that they shared, or a further wait that only it had.
    latest_behind_by = gaps.arrival[latest] - gaps.arrival
    off_level = np.minimum(np.abs(latest_behind_by), np.abs(arrival_without_gaps[latest] - gaps.arrival))
    misfit = off_level / np.maximum(wait, 1)
    # If it fell further behind afterwards, the work just after the gap may still show that they were level there.
    for part in np.flatnonzero((wait > 0) & (misfit > _LEVEL_SHARE) & (latest_behind_by > 0)).tolist():
        apart = landmarks.apart(int(gaps.piece[part]), int(latest[part]))
        gap = min(int(longer_gap_by[part]), int(wait[part]))
        if apart is not None and apart / gap < misfit[part]:
            wait[part], misfit[part] = gap, apart / gap

    # Where most of the cohort has such a gap, the latest may also have fallen behind again since. Or the rest poll for
    # it, and notice it a little late.
    plausible = (wait > 0) & (-latest_behind_by <= np.minimum(_LONGEST_POLL_NS, wait / 2))
    most_wait = sum_by(cohort, plausible, cohorts) > np.bincount(cohort) / 2
    misfit = np.where(most_wait[cohort] & plausible, np.minimum(misfit, _ROUGHLY_LEVEL_SHARE), misfit)
    # A barrier would have stopped the others that were ahead, too. Where it did not, roughly level is not enough.
    few_wait = sum_by(cohort, wait > 0, cohorts) < sum_by(cohort, lead > least_ns, cohorts) / 2
    misfit[few_wait[cohort]] *= _ROUGHLY_LEVEL_SHARE / _LEVEL_SHARE
    return _PossibleWaits(wait=wait, awaited=latest, misfit=np.where(wait > 0, misfit, np.inf))


def _ending_together(job: Job, pieces: Ints, known: UnrecordedWaits) -> UnrecordedWaits:
    """Gaps that end with a known wait, and began before the rank that it waited for came."""
    if not len(known.piece):
        return known
    begin, length = job.piece_start(pieces), job.pieces.longest[pieces]
    partner, ends_apart = _nearest(known.begin + job.pieces.longest[known.piece], begin + length)
    wait = np.minimum(known.begin[partner] + known.wait[partner] - begin, length)
    node, partner_node = job.pieces.node[pieces], job.pieces.node[known.piece[partner]]
    fits = (ends_apart <= _LEVEL_SHARE * length) & (job.nodes.step[node] == job.nodes.step[partner_node])
    fits &= (wait > length / 2) & (job.node_row[node] != known.awaited_row[partner])
    return UnrecordedWaits(
        piece=pieces[fits],
        begin=begin[fits],
        wait=wait[fits],
        awaited_row=known.awaited_row[partner[fits]],
        doubtful=known.doubtful[partner[fits]],
    )


def _nearest(candidates: Ints, times: Ints) -> tuple[Ints, Ints]:
    """For each time: the position of the candidate time that is nearest to it, and how far that is."""
    order = np.argsort(candidates, kind="stable")
    after = np.searchsorted(candidates[order], times)
    either_side = order[np.stack([after - 1, after], 1).clip(0, len(order) - 1)]
    apart = np.abs(candidates[either_side] - times[:, None])
    return either_side[np.arange(len(times)), apart.argmin(1)], apart.min(1)


def _rewired(job: Job, waits: UnrecordedWaits) -> Job:
    target = job.pieces.node[waits.piece].astype(np.int64)
    time = job.pieces.time.copy()
    time[waits.piece] -= waits.wait
    work = job.work - sum_by(target, waits.wait, len(job.work))

    source = _awaited_nodes(job, waits, on_host=job.node_on_host[target])
    source, target = source[source >= 0], target[source >= 0]
    # With this delay, the unchanged replay ends the waiting node just when it was recorded to end.
    delay = job.nodes.end[target] - work[target].astype(np.int64) - job.nodes.end[source]
    added = edges(source, target, delay, Dependency.UNRECORDED)
    return replace(job, work=work, pieces=job.pieces._replace(time=time), edges=appended(job.edges, added))


def _awaited_nodes(job: Job, waits: UnrecordedWaits, on_host: Mask) -> Ints:
    """By wait: the node that the awaited rank was working on as the wait ended, or -1.

    A wait on the host is for the other rank's host, and one on the device is for its device.
    """
    working = job.pieces.node[job.pieces_with_cost(Cost.COMPUTE) | job.node_on_host[job.pieces.node]]
    working = working[changes(working)]
    working = working[job.nodes.step[working] >= 0]
    by_lane = dict(groups(job.node_row[working] * 2 + job.node_on_host[working]))  # two lanes for each rank
    awaited = np.full(len(waits.piece), -1)
    for lane, positions in groups(waits.awaited_row * 2 + on_host):
        nodes = working[by_lane.get(lane, np.zeros(0, np.int64))]
        nodes = nodes[np.argsort(job.nodes.end[nodes], kind="stable")]
        released = waits.begin[positions] + (1 - _LEVEL_SHARE) * waits.wait[positions]
        awaited[positions] = _first_from(nodes, job.nodes.end[nodes], released)
    return awaited
