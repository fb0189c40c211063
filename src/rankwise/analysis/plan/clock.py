"""A trace's working clock: the time on its main lane, less the waits for chosen collectives.

The main lane is the stream that computes most or, on a CPU, the host. A gap on it is such a wait if following what
held the next node back, and what held that back, leads to one of those collectives. That finds a wait through a sync
on the host, or through a copy on another stream, too.
"""

from typing import NamedTuple

import numpy as np

from rankwise.analysis.job.model import Job
from rankwise.analysis.plan.program import JUST_AFTER
from rankwise.core.arrays import Floats, Ints, Mask

_MOST_HOPS = 64  # from a gap back to the collective that caused it


class Replayed(NamedTuple):
    """By node."""

    work: Ints
    end: Ints
    held_by: Ints  # the node of the same trace that held it back longest, or -1
    free_from: Ints  # when all that it depends on had ended, apart from calls
    is_call: Mask  # a part in one of the chosen collectives


class WorkingClock:
    def __init__(self, job: Job, replayed: Replayed, lane: Ints) -> None:
        self.lane = lane = lane[~replayed.is_call[lane]]
        end = replayed.end[lane]
        start = end - replayed.work[lane]
        after_gap = 1 + np.flatnonzero(start[1:] > end[:-1])
        cause = _causes(replayed, lane[after_gap], idle_from=end[after_gap - 1])
        after_wait, self._awaited = after_gap[cause >= 0], cause[cause >= 0]
        self._wait_begins = end[after_wait - 1]
        self._wait_ends = np.minimum(replayed.end[self._awaited], start[after_wait])
        self._waited_before = np.append(0, np.cumsum(self._wait_ends - self._wait_begins))

        recorded_end = job.nodes.end[lane]
        self._recorded = np.maximum.accumulate(np.column_stack([recorded_end - job.work[lane], recorded_end]).ravel())
        self._replayed = np.maximum.accumulate(np.column_stack([start, end]).ravel())

    def position(self, times: Ints | Floats) -> Floats:
        """Of times in the replay. Each wait takes a moment, so that what happens after it has a later position."""
        ended = np.searchsorted(self._wait_ends, times, "right")
        result: Floats = self.arrival(times) - self._waited_before[ended] + 2 * JUST_AFTER * ended
        return result

    def recorded_position(self, times: Ints) -> Floats:
        return self.position(np.interp(times, self._recorded, self._replayed))

    def arrival(self, times: Ints | Floats) -> Floats:
        """When the lane reached the position that it has at these times: earlier, if it is in a wait then."""
        next_wait = np.searchsorted(self._wait_ends, times, "right")
        return np.asarray(np.minimum(times, np.append(self._wait_begins, np.inf)[next_wait]))

    def waits_for(self, nodes: Ints) -> Floats:
        """The position at which the lane waited for each of these calls, or NaN."""
        positions = self.position(self._wait_begins) + JUST_AFTER
        by_node = dict(zip(self._awaited[::-1].tolist(), positions[::-1].tolist(), strict=True))
        return np.array([by_node.get(node, np.nan) for node in nodes.tolist()])


def _causes(replayed: Replayed, nodes: Ints, idle_from: Ints) -> Ints:
    """For nodes that follow a gap: the call that ended in the gap and led to the node, or -1."""
    cause = np.full(len(nodes), -1)
    open_gaps = np.arange(len(nodes))
    for _ in range(_MOST_HOPS):
        nodes = replayed.held_by[nodes]
        in_gap = (nodes >= 0) & (replayed.end[nodes] > idle_from[open_gaps])
        found = in_gap & replayed.is_call[nodes]
        cause[open_gaps[found]] = nodes[found]
        nodes, open_gaps = nodes[in_gap & ~found], open_gaps[in_gap & ~found]
        if not len(nodes):
            break
    return cause
