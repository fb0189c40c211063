"""Finds gaps in a rank's trace that are waits for another rank.

Not every wait leaves an event: a barrier through a store, a queue in shared memory, or a collective that the trace's
writer left out. Such a wait looks like a pause. Taken as the rank's own time it would blame a victim, and it would hold
the replay back when the rank that it waited for is made faster.

A pause makes a rank late. A wait only brings it level: it was ahead of some other rank by the length of the gap, and
reaches its next collective together with that rank. The other rank is looked for among the members of that collective,
and among the peers at the same place in their own steps. A gap that ends together with such a wait is one too.
"""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rankwise.analysis.job.layout import Layout
from rankwise.analysis.job.model import Job
from rankwise.analysis.job.replay import Change
from rankwise.analysis.rank.dependencies import Dependency
from rankwise.analysis.rank.graph import edges
from rankwise.analysis.rank.labels import Cost
from rankwise.core.arrays import Floats, Ints, Mask, argmax_by, groups, ordinals, row_numbers, stacked, sum_by
from rankwise.core.collectives import Kind

_LEAST_SHARE = 0.02  # of the step, for a gap to be looked at
# How level two ranks must be, as a share of the wait. In a real job's unrecorded all-reduce and barrier, they were
# within 3%. Up to the second share it is taken for a wait, with doubt.
_LEVEL, _ROUGHLY_LEVEL = 0.03, 0.1
_LONGEST_POLL_NS = 12_000_000  # PyTorch's FileStore looks every 10 ms
_ENOUGH_CASES = 3  # fewer could be a coincidence of two faults


class UnrecordedWaits(NamedTuple):
    piece: Ints
    begin: Ints
    wait: Ints
    awaited_row: Ints
    doubtful: Mask

    def as_own_time(self, job: Job, chosen: Mask) -> Change:
        """The change that takes the chosen waits for the ranks' own time after all."""
        return Change(held=sum_by(job.pieces.node[self.piece[chosen]], self.wait[chosen], len(job.work)))


class _Gaps(NamedTuple):
    """By share: the pauses on its rank since the collective before it, on the host or on the device."""

    total: Ints
    piece: Ints  # the longest, or -1
    arrival: Ints


class _Landmarks:
    """Kernels and operators that run just once between two collectives, and so mark the same place on every rank."""

    def __init__(self, job: Job) -> None:
        self._job = job

    def apart(self, gap: int, other_share: int) -> int | None:
        """How far apart two ranks reach the first landmark after one's gap. The share ends the other's stretch."""
        job, pieces = self._job, self._job.pieces
        node = int(pieces.node[gap])
        own, theirs = (self._in_stretch(each, job.node_on_host[node]) for each in (node, job.parts.node[other_share]))
        own = own[(pieces.at[own] > pieces.at[gap]) & np.isin(pieces.label[own], pieces.label[theirs])]
        if not len(own):
            return None
        first = own[pieces.at[own].argmin()]
        return abs(int(pieces.at[first] - pieces.at[theirs[pieces.label[theirs] == pieces.label[first]][0]]))

    def _in_stretch(self, node: int, on_host: bool) -> Ints:
        job = self._job
        own = self._by_step.get(
            int(job.node_row[node] * len(job.steps.number) + job.nodes.step[node]), np.zeros(0, int)
        )
        nodes = job.pieces.node[own]
        own = own[(job.nodes.slot[nodes] == job.nodes.slot[node]) & (job.node_on_host[nodes] == on_host)]
        label = job.pieces.label[own]
        return own[(sum_by(label, job.pieces.calls[own], 1)[label] == 1) & (job.pieces.calls[own] == 1)]

    @cached_property
    def _by_step(self) -> dict[int, Ints]:
        job = self._job
        row, step = job.node_row[job.pieces.node], job.nodes.step[job.pieces.node]
        return dict(
            groups(
                np.where(job.having(lambda label: label.is_event) & (step >= 0), row * len(job.steps.number) + step, -1)
            )
        )


def with_unrecorded_waits(job: Job, layout: Layout) -> tuple[Job, UnrecordedWaits]:
    """The job with those gaps taken out of its work, and a dependency in the place of each."""
    pieces, step = job.pieces, job.nodes.step[job.pieces.node]
    is_gap = job.having(lambda label: label.is_pause) & (step >= 0)
    is_gap &= pieces.longest > _LEAST_SHARE * job.steps.length[step]
    is_gap &= ~(job.costing(Cost.UNKNOWN) & job.steps.opens[step])  # behind work from before the recording
    on_host = job.node_on_host[pieces.node]
    # Where the stacks show some ranks in a call that waits, a pause in other code is that rank's own.
    is_wait = is_gap & job.having(lambda label: label.is_wait)
    is_gap &= is_wait | ~on_host | ~np.isin(step, step[is_wait])
    none = np.zeros(0, np.int64)
    found = [UnrecordedWaits(none, none, none, none, np.zeros(0, bool))]
    for side, arrival in ((on_host, job.parts.called), (~on_host, job.parts.start)):
        if len(job.ranks) > 1 and len(arrival) and len(chosen := np.flatnonzero(is_gap & side)):
            levelling = _levelling_gaps(job, layout, _gaps_before(job, chosen, arrival))
            found += [levelling, _ending_together(job, np.setdiff1d(chosen, levelling.piece), levelling)]
    waits = stacked(found)
    return (_rewired(job, waits) if len(waits.piece) else job), waits


def _gaps_before(job: Job, pieces: Ints, arrival: Ints) -> _Gaps:
    shares_by_row, row = dict(groups(job.parts.row)), job.node_row[job.pieces.node[pieces]]
    following = np.full(len(pieces), -1)
    for own_row, positions in groups(row):
        parts = shares_by_row.get(own_row, np.zeros(0, np.int64))
        parts = parts[np.argsort(arrival[parts], kind="stable")]
        middle = job.pieces.at[pieces[positions]] + job.pieces.longest[pieces[positions]] // 2
        following[positions] = np.append(parts, -1)[np.searchsorted(arrival[parts], middle)]
    pieces, following = pieces[following >= 0], following[following >= 0]
    total = sum_by(following, job.pieces.time[pieces], len(arrival)).astype(np.int64)
    longest = argmax_by(following, job.pieces.time[pieces], len(arrival))
    return _Gaps(total, np.append(pieces, -1)[longest], arrival)


def _levelling_gaps(job: Job, layout: Layout, gaps: _Gaps) -> UnrecordedWaits:
    parts = job.parts
    # A late stage's pause may well end about when its input is sent, so a send and its recv prove nothing.
    alone = len(job.collectives.kind) + np.arange(len(parts.row))
    together = np.where(job.of_kind(Kind.SEND)[parts.collective], alone, parts.collective)
    ordinal = ordinals(row_numbers(parts.row, parts.step, parts.kind))
    same_place = row_numbers(np.array(layout.role)[parts.row], parts.step, parts.kind, ordinal)

    wait, awaited = np.zeros((2, len(ordinal)), np.int64)
    misfit = np.full(len(ordinal), np.inf)
    landmarks = _Landmarks(job)
    for company in (together, same_place):
        its_wait, its_awaited, its_misfit = _against_the_latest(job, gaps, company, landmarks)
        better = (its_wait > 0) & ((wait == 0) | (its_misfit < misfit))
        wait[better], awaited[better], misfit[better] = its_wait[better], its_awaited[better], its_misfit[better]

    # Two faults of about one size bring two ranks level now and then. A wait does so every time.
    fits = misfit <= _ROUGHLY_LEVEL
    cases, fitting = (np.bincount(parts.row[each], minlength=len(job.ranks)) for each in (wait > 0, fits))
    chosen = np.flatnonzero(fits & (2 * fitting > cases)[parts.row])
    doubtful = (misfit[chosen] > _LEVEL) | (len(chosen) < _ENOUGH_CASES)
    piece = gaps.piece[chosen]
    amount = np.minimum(wait[chosen], job.pieces.time[piece])
    return UnrecordedWaits(piece, job.pieces.at[piece], amount, parts.row[awaited[chosen]], doubtful)


def _against_the_latest(job: Job, gaps: _Gaps, company: Ints, landmarks: _Landmarks) -> tuple[Ints, Ints, Floats]:
    """By share: how far it was ahead of the latest in its company, that one, and how far from level it came out."""
    unhindered = gaps.arrival - gaps.total
    latest = argmax_by(company, unhindered, int(company.max()) + 1)[company]
    wait = np.minimum(unhindered[latest] - unhindered, gaps.total)
    wait[(wait <= _LEAST_SHARE * job.steps.length[job.parts.step]) | (job.parts.step < 0)] = 0
    wait[2 * (gaps.total - gaps.total[latest]) < wait] = 0  # the latest paused as long, so the pause is their own
    # The latest rank's own gap is the transfer that they shared, or a further wait that only it had.
    behind = gaps.arrival[latest] - gaps.arrival
    misfit = np.minimum(np.abs(behind), np.abs(unhindered[latest] - gaps.arrival)) / np.maximum(wait, 1)
    # If it fell further behind afterwards, the work just after the gap may still show that they were level there.
    for share in np.flatnonzero((wait > 0) & (misfit > _LEVEL) & (behind > 0)).tolist():
        if (apart := landmarks.apart(int(gaps.piece[share]), int(latest[share]))) is not None:
            gap = min(int(gaps.total[share] - gaps.total[latest[share]]), int(wait[share]))
            if apart / gap < misfit[share]:
                wait[share], misfit[share] = gap, apart / gap
    # Where most of the company has such a gap, the latest may also have fallen behind again since. Or the rest poll for
    # it, and notice it a little late.
    plausible = (wait > 0) & (-behind <= np.minimum(_LONGEST_POLL_NS, wait / 2))
    most = 2 * sum_by(company, plausible, 0) > np.bincount(company)
    misfit = np.where(most[company] & plausible, np.minimum(misfit, _ROUGHLY_LEVEL), misfit)
    # A barrier would have stopped the others that were ahead, too.
    ahead = unhindered[latest] - unhindered > _LEAST_SHARE * job.steps.length[job.parts.step]
    few = 2 * sum_by(company, wait > 0, 0) < sum_by(company, ahead, 0)
    misfit[few[company]] *= _ROUGHLY_LEVEL / _LEVEL
    return wait, latest, np.where(wait > 0, misfit, np.inf)


def _ending_together(job: Job, pieces: Ints, known: UnrecordedWaits) -> UnrecordedWaits:
    """Gaps that end with a known wait, and began before the rank that it waited for came."""
    if not len(known.piece):
        return known
    known_end: Ints = known.begin + job.pieces.longest[known.piece]
    by_end = np.argsort(known_end, kind="stable")
    begin, length = job.pieces.at[pieces], job.pieces.longest[pieces]
    after = np.searchsorted(known_end[by_end], begin + length)
    near: Ints = np.stack([after - 1, after], 1).clip(0, len(by_end) - 1)
    apart = np.abs(known_end[by_end[near]] - (begin + length)[:, None])
    partner = by_end[near[np.arange(len(pieces)), apart.argmin(1)]]
    wait = np.minimum(known.begin[partner] + known.wait[partner] - begin, length)
    node, partner_node = job.pieces.node[pieces], job.pieces.node[known.piece[partner]]
    fits = (apart.min(1) <= _LEVEL * length) & (job.nodes.step[node] == job.nodes.step[partner_node])
    fits &= (wait > length / 2) & (job.node_row[node] != known.awaited_row[partner])
    return UnrecordedWaits(
        pieces[fits], begin[fits], wait[fits], known.awaited_row[partner[fits]], known.doubtful[partner[fits]]
    )


def _rewired(job: Job, waits: UnrecordedWaits) -> Job:
    target = job.pieces.node[waits.piece].astype(np.int64)
    time = job.pieces.time.copy()
    time[waits.piece] -= waits.wait
    work = job.work - sum_by(target, waits.wait, len(job.work))

    # The dependency is on what the awaited rank was working on as the wait ended.
    working = np.unique(job.pieces.node[job.costing(Cost.COMPUTE) | job.node_on_host[job.pieces.node]])
    working = working[job.nodes.step[working] >= 0]
    lanes = dict(groups(job.node_row[working] * 2 + job.node_on_host[working]))
    source = np.full(len(target), -1)
    for lane, positions in groups(waits.awaited_row * 2 + job.node_on_host[target]):
        nodes = working[lanes.get(lane, np.zeros(0, np.int64))]
        nodes = nodes[np.argsort(job.nodes.end[nodes], kind="stable")]
        released = waits.begin[positions] + (1 - _LEVEL) * waits.wait[positions]
        source[positions] = np.append(nodes, -1)[np.searchsorted(job.nodes.end[nodes], released)]
    source, target = source[source >= 0], target[source >= 0]
    delay = job.nodes.end[target] - work[target].astype(np.int64) - job.nodes.end[source]
    added = edges(source, target, delay, Dependency.UNRECORDED)
    return replace(job, work=work, pieces=job.pieces._replace(time=time), edges=stacked([job.edges, added]))
