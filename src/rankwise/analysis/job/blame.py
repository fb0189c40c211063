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
_QUEUED_NS = 100_000  # a collective that starts this soon after the one before it ends was queued behind it


class Blame(NamedTuple):
    rank: Ints  # by collective
    waits: Floats  # by row and step
    caused_waits: Floats  # by row and step: the others' waiting that leads back to that rank

    def rank_of(self, collective: int) -> int | None:
        return None if self.rank[collective] == NO_KNOWN_RANK else int(self.rank[collective])


class _Arrivals(NamedTuple):
    """One for each rank at each meeting. A meeting is a collective, or a wait that was not recorded."""

    meeting: Ints
    rank_set: Ints  # the same for meetings of the same ranks, whatever their groups are called
    row: Ints
    step: Ints
    time: Ints
    wait: Floats
    left: Ints  # when it was free again

    def wait_ends(self) -> Ints:
        return self.time + self.wait.astype(np.int64)


def find_blame(job: Job, absent: AbsentWaits, unrecorded: UnrecordedWaits) -> Blame:
    parts, collectives, ranks = job.parts, job.collectives, np.array(job.ranks)
    count = len(collectives.kind)
    waiting, awaited = _at_unrecorded_waits(job, unrecorded)
    arrivals = stacked([_at_collectives(job, absent), waiting, awaited])
    # By meeting: its last arrival, and the rank to blame. At first, that is the rank that came last.
    last = np.append(collectives.last, len(parts.row) + len(waiting.row) + np.arange(len(awaited.row)))
    culprit = ranks[arrivals.row[last]]

    longest_absent_wait = max_by(parts.collective, absent.held_up.astype(np.int64), count)
    held_by_absent = np.flatnonzero(longest_absent_wait > collectives.wait)
    for group, positions in groups(collectives.group[held_by_absent]):
        candidates = absent_members(job, group)
        culprit[held_by_absent[positions]] = candidates[0] if len(candidates) == 1 else NO_KNOWN_RANK
    _pass_on(job, arrivals, last, culprit, settled=held_by_absent)

    waits = np.concatenate([separate_waits(parts) + absent.held_up, waiting.wait, awaited.wait])
    blamed = culprit[arrivals.meeting]
    blames_another = np.isin(blamed, ranks) & (blamed != ranks[arrivals.row])
    blamed_row = np.where(blames_another, np.searchsorted(ranks, blamed), -1)
    return Blame(
        rank=culprit[:count],
        waits=job.by_row_and_step(arrivals.row, arrivals.step, waits),
        caused_waits=job.by_row_and_step(blamed_row, arrivals.step, waits),
    )


def _at_collectives(job: Job, absent: AbsentWaits) -> _Arrivals:
    parts = job.parts
    # A group whose members are unknown is a set of its own.
    keys = [group.members or index for index, group in enumerate(job.groups)]
    numbers = {key: index for index, key in enumerate(keys)}
    rank_set_of_group = np.array([numbers[key] for key in keys], np.int64)
    return _Arrivals(
        meeting=parts.collective,
        rank_set=rank_set_of_group[job.collectives.group[parts.collective]],
        row=parts.row,
        step=parts.step,
        time=parts.start,
        wait=parts.wait + absent.held_up,
        left=parts.end,
    )


def _at_unrecorded_waits(job: Job, waits: UnrecordedWaits) -> tuple[_Arrivals, _Arrivals]:
    """Those of the ranks that waited, and those of the ranks that they waited for."""
    node = job.pieces.node[waits.piece]
    row = job.node_row[node]
    waiting = _Arrivals(
        meeting=len(job.collectives.kind) + np.arange(len(node)),
        rank_set=len(job.groups) + row_numbers(row, waits.awaited_row),
        row=row,
        step=job.nodes.step[node],
        time=waits.begin,
        wait=waits.wait.astype(np.float64),
        left=waits.begin + waits.wait,
    )
    return waiting, waiting._replace(row=waits.awaited_row, time=waiting.left, wait=np.zeros(len(node)))


def _pass_on(job: Job, arrivals: _Arrivals, last: Ints, culprit: Ints, *, settled: Ints) -> None:
    """Changes `culprit` for each meeting whose last arrival was a victim, other than the `settled` meetings."""
    meetings = len(culprit)
    if not meetings or (arrivals.rank_set == arrivals.rank_set[0]).all():
        return
    # By arrival: when these ranks last met, but at most a step ago, and how long it has waited for others since.
    previous = _previous(arrivals)
    since = np.maximum(take(arrivals.time, previous, NEVER), arrivals.time - job.steps.length[arrivals.step])
    waited_elsewhere = _waits_since(arrivals, since, key=arrivals.row)
    waited_elsewhere -= _waits_since(arrivals, since, key=row_numbers(arrivals.row, arrivals.rank_set))

    # The rest is by meeting. Its first arrival is the one that waited longest.
    size, first = np.bincount(arrivals.meeting), argmax_by(arrivals.meeting, arrivals.wait, meetings)
    lateness = arrivals.wait[first]
    last_waited = waited_elsewhere[last]
    others_waited = (sum_by(arrivals.meeting, waited_elsewhere, meetings) - last_waited) / np.maximum(size - 1, 1)
    last_is_victim = (lateness > 0) & (size > 1) & (last_waited - others_waited >= lateness / 2)
    # A collective that was queued behind the last one only continues its wait, and its blame.
    is_queued = (previous[first] >= 0) & (arrivals.time[first] - arrivals.left[previous[first]] < _QUEUED_NS)
    same_rank_was_last = last[arrivals.meeting[previous[first]]] == previous[last]
    continues = is_queued & (lateness > 0) & same_rank_was_last
    last_is_victim[settled] = continues[settled] = False

    # In the order of time, so that an earlier meeting's culprit is final when a later one takes it over.
    history = _WaitHistory(arrivals)
    passed = np.flatnonzero(last_is_victim | continues)
    for meeting in passed[np.argsort(arrivals.time[last[passed]], kind="stable")].tolist():
        late = last[meeting]
        cause = history.longest_elsewhere(late, since[late]) if last_is_victim[meeting] else previous[late]
        if cause is not None:
            culprit[meeting] = culprit[arrivals.meeting[cause]]


class _WaitHistory:
    """Each rank's arrivals, sorted by when their waits ended."""

    def __init__(self, arrivals: _Arrivals) -> None:
        self._arrivals = arrivals
        ends = arrivals.wait_ends()
        self._by_row = {row: found[np.argsort(ends[found], kind="stable")] for row, found in groups(arrivals.row)}
        self._ends_by_row = {row: ends[found] for row, found in self._by_row.items()}

    def longest_elsewhere(self, arrival: int, since: int) -> int | None:
        """The rank's longest wait for another set of ranks, of those that ended between `since` and this arrival."""
        arrivals = self._arrivals
        row = int(arrivals.row[arrival])
        low, high = np.searchsorted(self._ends_by_row[row], [since, arrivals.time[arrival]], "right")
        earlier = self._by_row[row][low:high]
        earlier = earlier[arrivals.rank_set[earlier] != arrivals.rank_set[arrival]]
        return int(earlier[arrivals.wait[earlier].argmax()]) if len(earlier) else None


def _previous(arrivals: _Arrivals) -> Ints:
    """By arrival: that rank's last one at a meeting of the same ranks, or -1."""
    key = row_numbers(arrivals.row, arrivals.rank_set)
    order = np.lexsort((arrivals.time, key))
    previous = np.empty(len(order), np.int64)
    previous[order] = np.where(changes(key[order]), -1, np.roll(order, 1))
    return previous


def _waits_since(arrivals: _Arrivals, since: Ints, key: Ints) -> Floats:
    """By arrival: the sum of the waits with its key that ended after `since` and by the time it arrived."""
    # The waits' ends and both bounds of each range are sorted into one timeline for each key. The running total of the
    # waits along it, read at a range's two bounds, differs by the sum in that range.
    count = len(key)
    order = np.lexsort((np.concatenate([arrivals.wait_ends(), since, arrivals.time]), np.tile(key, 3)))
    running = np.empty(3 * count)
    running[order] = np.cumsum(np.append(arrivals.wait, np.zeros(2 * count))[order])
    at_since, at_arrival = running[count : 2 * count], running[2 * count :]
    return at_arrival - at_since
