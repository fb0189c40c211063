"""Follows each wait back to the rank that started it.

The last member to arrive is to blame for the waiting in a collective, unless it was a victim itself. It was one if,
since these same ranks last met, it had waited for other ranks by at least half as much as it was then late, and the
rest had not. Then the blame passes to whoever is to blame for the longest of those waits.
"""

from typing import NamedTuple

import numpy as np

from rankwise.analysis.job.absent_ranks import AbsentWaits, absent_members
from rankwise.analysis.job.collectives import separate_waits
from rankwise.analysis.job.model import Job
from rankwise.analysis.job.unrecorded_waits import UnrecordedWaits
from rankwise.core.arrays import (
    NEVER,
    Floats,
    Ints,
    argmax_by,
    changes,
    groups,
    max_by,
    row_numbers,
    stacked,
    sum_by,
    take,
)

NO_KNOWN_RANK = -1  # one of several that have no trace
_QUEUED_NS = 100_000


class Blame(NamedTuple):
    rank: Ints  # by collective
    waits: Floats  # by row and step
    caused_waits: Floats  # by row and step: the others' waiting that leads back to that rank

    def rank_of(self, collective: int) -> int | None:
        return None if self.rank[collective] == NO_KNOWN_RANK else int(self.rank[collective])


class _Arrivals(NamedTuple):
    """One for each rank at each meeting. A meeting is a collective, or a wait that was not recorded."""

    meeting: Ints
    company: Ints  # the same for meetings of the same ranks, whatever their groups are called
    row: Ints
    step: Ints
    time: Ints
    wait: Floats
    left: Ints  # when it was free again


def find_blame(job: Job, absent: AbsentWaits, unrecorded: UnrecordedWaits) -> Blame:
    parts, collectives, ranks = job.parts, job.collectives, np.array(job.ranks)
    count = len(collectives.kind)
    companies = {group.members or index: index for index, group in enumerate(job.groups)}
    company = np.array([companies[group.members or index] for index, group in enumerate(job.groups)], np.int64)
    recorded = _Arrivals(
        meeting=parts.collective,
        company=company[collectives.group[parts.collective]],
        row=parts.row,
        step=parts.step,
        time=parts.start,
        wait=parts.wait + absent.held_up,
        left=parts.end,
    )
    arrivals = stacked([recorded, *_at_unrecorded_waits(job, unrecorded)])
    last = np.append(collectives.last, len(parts.row) + len(unrecorded.piece) + np.arange(len(unrecorded.piece)))
    root = ranks[arrivals.row[last]]

    for_absent = np.flatnonzero(max_by(parts.collective, absent.held_up.astype(np.int64), count) > collectives.wait)
    for group, positions in groups(collectives.group[for_absent]):
        candidates = absent_members(job, group)
        root[for_absent[positions]] = candidates[0] if len(candidates) == 1 else NO_KNOWN_RANK
    _pass_on(job, arrivals, last, root, settled=for_absent)

    counted = np.concatenate([separate_waits(parts) + absent.held_up, arrivals.wait[len(parts.row) :]])
    blamed = root[arrivals.meeting]
    blamed_row = np.where(np.isin(blamed, ranks) & (blamed != ranks[arrivals.row]), np.searchsorted(ranks, blamed), -1)
    return Blame(
        rank=root[:count],
        waits=job.by_row_and_step(arrivals.row, arrivals.step, counted),
        caused_waits=job.by_row_and_step(blamed_row, arrivals.step, counted),
    )


def _at_unrecorded_waits(job: Job, waits: UnrecordedWaits) -> tuple[_Arrivals, _Arrivals]:
    """Those of the ranks that waited, and those of the ranks that they waited for."""
    node = job.pieces.node[waits.piece]
    row, step = job.node_row[node], job.nodes.step[node]
    meeting = len(job.collectives.kind) + np.arange(len(node))
    company = len(job.groups) + row_numbers(row, waits.awaited_row)
    end = waits.begin + waits.wait
    return (
        _Arrivals(meeting, company, row, step, waits.begin, waits.wait.astype(np.float64), end),
        _Arrivals(meeting, company, waits.awaited_row, step, end, np.zeros(len(node)), end),
    )


def _pass_on(job: Job, arrivals: _Arrivals, last: Ints, root: Ints, settled: Ints) -> None:
    if not len(root) or (arrivals.company == arrivals.company[0]).all():
        return
    previous = _previous(arrivals)
    since = np.maximum(take(arrivals.time, previous, NEVER), arrivals.time - job.steps.length[arrivals.step])
    released = arrivals.time + arrivals.wait.astype(np.int64)
    elsewhere = _waits_between(arrivals.row, released, arrivals.wait, since, arrivals.time)
    elsewhere -= _waits_between(
        row_numbers(arrivals.row, arrivals.company), released, arrivals.wait, since, arrivals.time
    )

    size, first = np.bincount(arrivals.meeting), argmax_by(arrivals.meeting, arrivals.wait, len(root))
    lateness = arrivals.wait[first]
    of_the_rest = (sum_by(arrivals.meeting, elsewhere, len(root)) - elsewhere[last]) / np.maximum(size - 1, 1)
    inherited = (lateness > 0) & (size > 1) & (elsewhere[last] - of_the_rest >= lateness / 2)
    # A collective that was queued behind the last one only continues its wait, and its blame.
    is_queued = (previous[first] >= 0) & (arrivals.time[first] - arrivals.left[previous[first]] < _QUEUED_NS)
    continues = is_queued & (lateness > 0) & (last[arrivals.meeting[previous[first]]] == previous[last])
    inherited[settled] = continues[settled] = False
    by_row = {row: own[np.argsort(released[own], kind="stable")] for row, own in groups(arrivals.row)}
    released_by_row = {row: released[own] for row, own in by_row.items()}
    passed = np.flatnonzero(inherited | continues)
    for meeting in passed[np.argsort(arrivals.time[last[passed]], kind="stable")].tolist():
        late = last[meeting]
        if not inherited[meeting]:
            root[meeting] = root[arrivals.meeting[previous[late]]]
            continue
        row = int(arrivals.row[late])
        low, high = np.searchsorted(released_by_row[row], [since[late], arrivals.time[late]], "right")
        earlier = by_row[row][low:high]
        earlier = earlier[arrivals.company[earlier] != arrivals.company[late]]
        if len(earlier):
            root[meeting] = root[arrivals.meeting[earlier[arrivals.wait[earlier].argmax()]]]


def _previous(arrivals: _Arrivals) -> Ints:
    """By arrival: that rank's last one at a meeting of the same ranks, or -1."""
    key = row_numbers(arrivals.row, arrivals.company)
    order = np.lexsort((arrivals.time, key))
    previous = np.empty(len(order), np.int64)
    previous[order] = np.where(changes(key[order]), -1, np.roll(order, 1))
    return previous


def _waits_between(key: Ints, released: Ints, wait: Floats, low: Ints, high: Ints) -> Floats:
    """For each item, the sum of the waits with its key that ended after its low and by its high."""
    count = len(key)
    order = np.lexsort((np.concatenate([released, low, high]), np.tile(key, 3)))
    running = np.empty(3 * count)
    running[order] = np.cumsum(np.append(wait, np.zeros(2 * count))[order])
    return running[2 * count :] - running[count : 2 * count]
