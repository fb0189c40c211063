"""Work that runs in queues, apart from the host: kernels and copies on streams, gloo's collectives on its threads."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rankwise.analysis.rank.steps import OUTSIDE, Steps
from rankwise.core.arrays import NEVER, Ints, Mask, changes, groups, median, ordinals, running_max, take
from rankwise.traces.columns import DEVICE_ROLES, Role, Trace

# Dependent operations in real traces overlap by tens of microseconds.
OVERLAP_NS = 100_000


@dataclass(frozen=True)
class Work:
    """Sorted by stream, then start."""

    row: Ints
    start: Ints
    end: Ints
    stream: Ints
    role: Ints
    launch: Ints  # when its launch began, or NEVER
    launch_end: Ints
    step: Ints
    clipped: int  # how many impossible durations were cut

    def __len__(self) -> int:
        return len(self.row)

    @cached_property
    def is_comm(self) -> Mask:
        return np.isin(self.role, (Role.COMM, Role.HOST_COMM))

    @cached_property
    def on_device(self) -> Mask:
        return np.not_equal(self.role, Role.HOST_COMM)

    @cached_property
    def launched(self) -> Mask:
        return self.launch > NEVER

    @cached_property
    def issued(self) -> Ints:
        """When the program asked for it. A graph's kernels share a launch, so they are put 1 ns apart, as they ran."""
        issued = np.where(self.launched, self.launch, self.start)
        by_start = np.argsort(self.start, kind="stable")
        issued[by_start] += ordinals(issued[by_start]) * self.launched[by_start]
        return issued

    @cached_property
    def by_end(self) -> Ints:
        device = np.flatnonzero(self.on_device)
        return device[np.argsort(self.end[device], kind="stable")]

    def index_of(self, rows: Ints) -> Ints:
        order = np.argsort(self.row, kind="stable")
        return order[np.searchsorted(self.row[order], rows)]

    def ending_near(self, times: Ints) -> Ints:
        """For each time, a row of the device operations that end closest to it on either side, padded with -1."""
        position = np.searchsorted(self.end[self.by_end], times, "right")[:, None] + np.arange(-6, 3)
        return take(self.by_end, np.where((position >= 0) & (position < len(self.by_end)), position, -1), -1)

    def closest(self, times: Ints, candidates: Ints, valid: Mask) -> Ints:
        """Of each time's valid candidates, the one that most likely released what happened then, or -1."""
        lead = times[:, None] - take(self.end, candidates, NEVER)
        distance = np.where(valid & (candidates >= 0) & (lead >= -OVERLAP_NS), np.maximum(lead, -2 * lead), -NEVER)
        best = (np.arange(len(times)), distance.argmin(1))
        return np.where(distance[best] < -NEVER, candidates[best], -1)


def find_work(trace: Trace, steps: Steps) -> Work:
    events, parts = trace.events, trace.parts
    wanted = events.has_role(*DEVICE_ROLES, Role.HOST_COMM)
    wanted[parts.absorbed] = False
    rows = np.flatnonzero(wanted)
    rows = rows[np.argsort(events.lane[rows], kind="stable")]
    stream = events.lane[rows].astype(np.int64)
    end, clipped = _plausible_ends(trace, rows, stream)
    for row, last_row in np.stack([parts.row, parts.last_row], 1)[parts.row != parts.last_row].tolist():
        low, high = np.searchsorted(stream, [events.lane[row], events.lane[row] + 1])
        end[low + np.searchsorted(rows[low:high], row)] = events.end[last_row]
    start = _unblocked_starts(events.start[rows], end, stream, events.role[rows] == Role.COMM)

    # A collective that overlaps its neighbour is not in a queue with it: gloo's sends and recvs, for one.
    queued = ~changes(stream)
    overlap = np.roll(running_max(end, stream), 1) - start
    apart = queued & (overlap > OVERLAP_NS) & (events.role[rows] == Role.COMM)
    apart |= np.isin(rows, parts.row[parts.channel < 0])
    stream[apart] = len(events.lanes) + np.arange(apart.sum())
    order = np.argsort(stream, kind="stable")
    rows, stream, start, end = rows[order], stream[order], start[order], end[order]

    calls = events.launch.copy()
    calls[parts.row] = parts.call
    role, call = events.role[rows], calls[rows]
    launch = np.minimum(take(events.start, call, NEVER), start)  # the device's clock can run a little behind
    launch = np.where((role == Role.HOST_COMM) & (call < 0), start, launch)
    # Gloo opens the annotation of a send or recv only after posting it, by when the peer may be done.
    start = np.where((role == Role.HOST_COMM) & np.isin(rows, parts.row[parts.channel < 0]), launch, start)
    launch_end = np.maximum(take(events.end, call, NEVER), launch)
    step = _launching_steps(steps, start, stream, launch, events.correlation[rows])
    return Work(rows, start, end, stream, role, launch, launch_end, step, clipped)


def _unblocked_starts(start: Ints, end: Ints, stream: Ints, is_comm: Mask) -> Ints:
    """When each kernel could begin its work.

    With a dependent launch, a kernel starts while the one before it on its stream still runs, and blocks until that
    ends. Behind a collective that would pass waiting off as compute, and ahead of one it would make a rank seem to
    arrive early. A kernel that ends first was not blocked: it is on another branch of a graph.
    """
    follows = ~changes(stream)
    for blockers in (is_comm, ~is_comm):
        reach = np.roll(running_max(np.where(blockers, end, NEVER), stream), 1)
        blocked = follows & ~blockers & (start < reach) & (reach <= end)
        start = np.where(blocked, reach, start)
    return start


def _plausible_ends(trace: Trace, rows: Ints, stream: Ints) -> tuple[Ints, int]:
    """Some ROCm releases write durations that run far past the next kernel. Those end where it starts.

    Kernels on one stream do overlap a little, and within a graph, so only the far outliers are cut.
    """
    events = trace.events
    start, end, name = events.start[rows], events.end[rows], events.name[rows]
    swallows = (stream[:-1] == stream[1:]) & (end[:-1] > end[1:]) & (events.role[rows[:-1]] != Role.HOST_COMM)
    suspects = np.flatnonzero(swallows & (end[:-1] - start[1:] > OVERLAP_NS))
    bad = np.zeros(len(rows), bool)
    for name_id, positions in groups(name[suspects]):
        own = suspects[positions]
        far = np.minimum(own + 20, len(rows) - 1)
        bad[own] = (end[own] - start[own] > 10 * median((end - start)[name == name_id])) | (
            (far == own + 20)
            & (stream[far] == stream[own])
            & (end[far] < end[own])
            & (events.role[rows[own]] != Role.COMM)
        )
    return np.where(bad, np.roll(start, -1), end), int(bad.sum())


def _launching_steps(steps: Steps, start: Ints, stream: Ints, launch: Ints, correlation: Ints) -> Ints:
    """Work with no launch goes by its start, but stays between the launched work before and after it on its stream."""
    launched = launch > NEVER
    step = steps.locate(np.where(launched, launch, start))
    if not launched.any() or not steps.marked:
        return step
    previous = np.maximum.accumulate(np.where(launched, np.arange(len(start)), -1))
    follows = take(stream, previous, -1) == stream
    before_recording = ~follows & np.isin(stream, stream[launched]) & (correlation < correlation[launched].min())
    following = np.minimum.accumulate(np.where(launched, np.arange(len(start)), len(start))[::-1])[::-1]
    latest = np.where(np.append(stream, -1)[following] == stream, np.append(step, OUTSIDE)[following], OUTSIDE)
    between = np.maximum(step[previous], np.minimum(step, latest))
    return np.where(follows, between, np.where(before_recording, OUTSIDE, step))
