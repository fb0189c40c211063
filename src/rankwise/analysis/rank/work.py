"""Work that runs in queues, apart from the host: kernels and copies on streams, gloo's collectives on its threads."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rankwise.analysis.rank.runs import next_marked, previous_marked, sorted_by
from rankwise.analysis.rank.steps import OUTSIDE, Steps
from rankwise.core.arrays import NEVER, Ints, Mask, changes, groups, median, ordinals, running_max, take
from rankwise.traces.columns import DEVICE_ROLES, Role, Trace

# Dependent operations in real traces overlap by tens of microseconds.
OVERLAP_NS = 100_000
# The candidates for what released something are this many of the last operations to end before it, and after it.
_ENDING_BEFORE = 6
_ENDING_AFTER = 3
# An end that comes after the thing that it released counts as this many times as far off as one before it.
_LATE_END_WEIGHT = 2
# A duration is impossible at this many times its kernel's median, or if it outlasts this many later kernels.
_IMPOSSIBLE_FACTOR = 10
_IMPOSSIBLE_OVERRUN = 20


@dataclass(frozen=True)
class Work:
    """Sorted by stream, then start."""

    row: Ints  # in the trace's events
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
    def on_main_stream(self) -> Ints:
        """The operations on the stream that computes most. There are none on a CPU."""
        computing = self.role == Role.COMPUTE
        if not computing.any():
            return np.zeros(0, np.int64)
        main_stream = np.bincount(self.stream[computing], (self.end - self.start)[computing]).argmax()
        return np.flatnonzero(self.stream == main_stream)

    @cached_property
    def by_end(self) -> Ints:
        """The device's operations, in the order in which they end."""
        return sorted_by(np.flatnonzero(self.on_device), self.end)

    def index_of(self, rows: Ints) -> Ints:
        """The operations that these rows of the trace's events became."""
        order = np.argsort(self.row, kind="stable")
        return order[np.searchsorted(self.row[order], rows)]

    def ending_near(self, times: Ints) -> Ints:
        """For each time, a row of the device operations that end closest to it on either side, padded with -1."""
        next_to_end = np.searchsorted(self.end[self.by_end], times, "right")
        position = next_to_end[:, None] + np.arange(-_ENDING_BEFORE, _ENDING_AFTER)
        exists = (position >= 0) & (position < len(self.by_end))
        return take(self.by_end, np.where(exists, position, -1), -1)

    def closest(self, times: Ints, candidates: Ints, valid: Mask) -> Ints:
        """Of each time's valid candidates, the one that most likely released what happened then, or -1."""
        lead = times[:, None] - take(self.end, candidates, NEVER)
        possible = valid & (candidates >= 0) & (lead >= -OVERLAP_NS)
        infinite = -NEVER
        distance = np.where(possible, np.maximum(lead, -_LATE_END_WEIGHT * lead), infinite)
        best = (np.arange(len(times)), distance.argmin(1))
        return np.where(distance[best] < infinite, candidates[best], -1)


def find_work(trace: Trace, steps: Steps) -> Work:
    events, parts = trace.events, trace.parts
    wanted = events.has_role(*DEVICE_ROLES, Role.HOST_COMM)
    wanted[parts.absorbed] = False
    rows = sorted_by(np.flatnonzero(wanted), events.lane)
    stream = events.lane[rows].astype(np.int64)
    end, clipped = _plausible_ends(trace, rows, stream)
    # A part that is several kernels in a row ends with the last of them.
    several = parts.row != parts.last_row
    for row, last_row in zip(parts.row[several].tolist(), parts.last_row[several].tolist(), strict=True):
        low, high = np.searchsorted(stream, [events.lane[row], events.lane[row] + 1])
        end[low + np.searchsorted(rows[low:high], row)] = events.end[last_row]
    is_device_comm = events.role[rows] == Role.COMM
    start = _unblocked_starts(events.start[rows], end, stream, is_device_comm)

    # A collective that overlaps its neighbour is not in a queue with it: gloo's sends and recvs, for one.
    # Each gets a stream of its own.
    rows_without_channel = parts.row[parts.channel < 0]
    overlap = np.roll(running_max(end, stream), 1) - start
    unqueued = ~changes(stream) & (overlap > OVERLAP_NS) & is_device_comm
    unqueued |= np.isin(rows, rows_without_channel)
    stream[unqueued] = len(events.lanes) + np.arange(unqueued.sum())
    order = np.argsort(stream, kind="stable")
    rows, stream, start, end = rows[order], stream[order], start[order], end[order]

    call_by_row = events.launch.copy()
    call_by_row[parts.row] = parts.call
    role, call = events.role[rows], call_by_row[rows]
    is_gloo = role == Role.HOST_COMM
    launch = np.minimum(take(events.start, call, NEVER), start)  # the device's clock can run a little behind
    launch = np.where(is_gloo & (call < 0), start, launch)
    # Gloo opens the annotation of a send or recv only after posting it, by when the peer may be done.
    start = np.where(is_gloo & np.isin(rows, rows_without_channel), launch, start)
    return Work(
        row=rows,
        start=start,
        end=end,
        stream=stream,
        role=role,
        launch=launch,
        launch_end=np.maximum(take(events.end, call, NEVER), launch),
        step=_launching_steps(steps, start=start, stream=stream, launch=launch, correlation=events.correlation[rows]),
        clipped=clipped,
    )


def _unblocked_starts(start: Ints, end: Ints, stream: Ints, is_comm: Mask) -> Ints:
    """When each kernel could begin its work.

    With a dependent launch, a kernel starts while the one before it on its stream still runs, and blocks until that
    ends. Behind a collective that would pass waiting off as compute, and ahead of one it would make a rank seem to
    arrive early. A kernel that ends first was not blocked: it is on another branch of a graph.
    """
    follows = ~changes(stream)
    for blockers in (is_comm, ~is_comm):
        blocked_until = np.roll(running_max(np.where(blockers, end, NEVER), stream), 1)
        blocked = follows & ~blockers & (start < blocked_until) & (blocked_until <= end)
        start = np.where(blocked, blocked_until, start)
    return start


def _plausible_ends(trace: Trace, rows: Ints, stream: Ints) -> tuple[Ints, int]:
    """Some ROCm releases write durations that run far past the next kernel. Those end where it starts.

    Kernels on one stream do overlap a little, and within a graph, so only the far outliers are cut.
    """
    events = trace.events
    start, end, name = events.start[rows], events.end[rows], events.name[rows]
    outlasts_next = (stream[:-1] == stream[1:]) & (end[:-1] > end[1:]) & (events.role[rows[:-1]] != Role.HOST_COMM)
    all_suspects = np.flatnonzero(outlasts_next & (end[:-1] - start[1:] > OVERLAP_NS))
    impossible = np.zeros(len(rows), bool)
    for name_id, positions in groups(name[all_suspects]):
        suspects = all_suspects[positions]
        usual_ns = median((end - start)[name == name_id])
        far_too_long = end[suspects] - start[suspects] > _IMPOSSIBLE_FACTOR * usual_ns

        later = np.minimum(suspects + _IMPOSSIBLE_OVERRUN, len(rows) - 1)
        has_later = (later == suspects + _IMPOSSIBLE_OVERRUN) & (stream[later] == stream[suspects])
        outlasts_many = has_later & (end[later] < end[suspects]) & (events.role[rows[suspects]] != Role.COMM)
        impossible[suspects] = far_too_long | outlasts_many
    next_start = np.roll(start, -1)
    return np.where(impossible, next_start, end), int(impossible.sum())


def _launching_steps(steps: Steps, *, start: Ints, stream: Ints, launch: Ints, correlation: Ints) -> Ints:
    """Work with no launch goes by its start, but stays between the launched work before and after it on its stream."""
    launched = launch > NEVER
    step = steps.locate(np.where(launched, launch, start))
    if not launched.any() or not steps.marked:
        return step
    previous, following = previous_marked(launched), next_marked(launched)
    has_previous = take(stream, previous, -1) == stream
    has_following = np.append(stream, -1)[following] == stream
    latest_step = np.where(has_following, np.append(step, OUTSIDE)[following], OUTSIDE)
    step_between = np.maximum(step[previous], np.minimum(step, latest_step))

    before_recording = np.isin(stream, stream[launched]) & (correlation < correlation[launched].min())
    return np.select([has_previous, before_recording], [step_between, OUTSIDE], default=step)
