"""The host as one timeline, cut into stretches that each have one label.

The main thread and autograd's threads take turns, so they are read as one. A stretch belongs to the outermost operator
that is open then or, outside operators, to the innermost annotation. A named activity, such as loading data, overrides
that, and a long stretch with no operator is labelled as a pause.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from rankwise.analysis.rank.enclosing import named
from rankwise.analysis.rank.labels import COST_OF_ACTIVITY, UNTRACED, Cost, Label, Labels
from rankwise.analysis.rank.pauses import label_pauses
from rankwise.analysis.rank.steps import Steps
from rankwise.core.arrays import NEVER, Ints, Mask, covering, distinct, innermost, take, union
from rankwise.core.long_arrays import blocks
from rankwise.core.text import short_name
from rankwise.traces.columns import LAUNCH_ROLES, Events, Role, Trace
from rankwise.traces.vocabulary import COPY_OPERATORS, is_autograd_node, is_collective_wait

_WORKING = (Role.OPERATOR, Role.COMM_CALL, Role.RUNTIME, Role.SYNC, *LAUNCH_ROLES)
_ENCLOSING = (Role.STEP, Role.ANNOTATION, Role.WRAPPER)
_CALLING = (Role.COMM_CALL, Role.COMM_RECORD)

# A stretch with no operator is a pause from this share of a step. Python between two operators is far shorter.
_PAUSE_SHARE = 0.02
_SHORTEST_PAUSE_NS = 500_000
# A thread that makes more than one in this many of the launches drives the job.
_DRIVING_ONE_IN = 10


@dataclass(frozen=True)
class HostTimeline:
    """Stretch i runs from `bounds[i]` to `bounds[i + 1]`."""

    bounds: Ints
    row: Ints  # the event that owns the stretch, or -1
    label: Ints
    busy: Mask  # inside an operator or a named activity, so not waiting for a collective
    in_activity: Mask
    may_block: Mask  # in code that is known to call or wait for collectives
    on_lane: Mask  # by event: whether it is on one of the threads read here

    def stretch_at(self, times: Ints) -> Ints:
        """For each time, the stretch that holds it, or -1."""
        return covering(self.bounds[:-1], self.bounds[1:], times)


class _ActivityTime(NamedTuple):
    """The disjoint intervals that are spent in one named activity."""

    label: Label
    start: Ints
    end: Ints


class _StretchKind(IntEnum):
    UNTRACED = 0  # in no event but the step
    ANNOTATED = 1  # in an annotation, and outside its operators
    DRIVING = 2  # in an event that only starts work elsewhere
    COMPUTING = 3  # in an operator of a CPU-only job


def read_host(trace: Trace, steps: Steps, labels: Labels, has_device: bool) -> HostTimeline:
    events = trace.events
    on_lane = _driving_lanes(events).take(events.lane)
    activities = _activities(trace, on_lane)
    bounds, row, calls_comm = _cut_into_stretches(events, on_lane, steps, activities)
    role = np.append(events.role, np.int8(Role.STEP))[row]  # a stretch with no event is like the bare step

    label = np.empty(len(row), np.int32)
    for block in blocks(len(row)):
        kind = _stretch_kinds(role[block], calls_comm[block], has_device)
        label[block] = _label_stretches(events, row[block], kind, labels)
    in_activity = np.zeros(len(row), bool)
    for activity in activities:
        inside = np.concatenate(
            [covering(activity.start, activity.end, bounds[:-1][block]) >= 0 for block in blocks(len(row))]
        )
        label[inside] = labels[activity.label]
        in_activity |= inside
    busy = (role == Role.OPERATOR) & ~calls_comm
    busy |= in_activity & ~(calls_comm & (role != Role.STEP))

    quiet = (role == Role.STEP) | (role == Role.ANNOTATION)
    shortest_pause_ns = max(_PAUSE_SHARE * steps.typical_ns, _SHORTEST_PAUSE_NS)
    pauses = np.flatnonzero(quiet & ~in_activity & (np.diff(bounds) > shortest_pause_ns))
    step_ns = take(steps.end - steps.reach, steps.locate(bounds[pauses]), int(steps.typical_ns))
    pause_labels = label_pauses(events, on_lane, bounds=bounds, row=row, pauses=pauses, step_ns=step_ns)
    label[pauses] = [labels[pause_label] for pause_label in pause_labels]

    in_wait_call = np.append(named(events, lambda name: "wait" in name.lower()), False)[row]
    return HostTimeline(
        bounds=bounds,
        row=row,
        label=label,
        busy=busy,
        in_activity=in_activity,
        may_block=~busy & (calls_comm | in_wait_call),
        on_lane=on_lane,
    )


def _cut_into_stretches(
    events: Events, on_lane: Mask, steps: Steps, activities: list[_ActivityTime]
) -> tuple[Ints, Ints, Mask]:
    """The stretches' bounds, the event that owns each or -1, and whether that may hold a call to a collective."""
    rows, calls_comm = _outer_events(events, on_lane)
    start, end = events.start[rows], events.end[rows]
    activity_bounds = [side for activity in activities for side in (activity.start, activity.end)]
    bounds = distinct(np.concatenate([start, end, steps.start, steps.end, *activity_bounds]))
    owner = innermost(start, end, bounds[:-1])
    return bounds, np.append(rows, -1).astype(np.int32)[owner], np.append(calls_comm, True)[owner]


def _driving_lanes(events: Events) -> Mask:
    """The threads that drive the job. Others, such as a loader's prefetch thread, run beside it."""

    def count_by_lane(wanted: Mask) -> Ints:
        return np.bincount(events.lane[wanted], minlength=len(events.lanes))

    runs_the_job = count_by_lane(events.has_role(Role.STEP, *_CALLING) | named(events, is_autograd_node)) > 0
    launches = count_by_lane(events.role == Role.LAUNCH)
    driving = runs_the_job | (launches * _DRIVING_ONE_IN > launches.sum())
    if not driving.any():  # then the busiest thread does, if there is one
        event_count = count_by_lane(events.has_role(*_WORKING, *_ENCLOSING))
        driving[event_count.argmax()] = event_count.max() > 0
    return driving


def _outer_events(events: Events, on_lane: Mask) -> tuple[Ints, Mask]:
    """The events that are not inside an operator, and whether each holds a call to a collective.

    An operator that calls a collective may wait for it, so what is inside such an operator is kept. So it is for one
    that is the first to use a functional collective's result, and waits for it there.
    """
    rows = np.flatnonzero(events.has_role(*_WORKING, *_ENCLOSING) & on_lane)
    communicates = events.has_role(*_CALLING, Role.HOST_COMM) | named(events, is_collective_wait)
    call_starts = np.append(events.start[communicates & on_lane], -NEVER)
    working = events.has_role(*_WORKING)
    is_outer, calls_comm = np.zeros((2, len(rows)), bool)
    hidden_so_far = -1
    for block in blocks(len(rows)):
        start, end, role = events.start[rows[block]], events.end[rows[block]], events.role[rows[block]]
        next_call = call_starts[np.searchsorted(call_starts, start)]
        calls_comm[block] = (role == Role.STEP) | (next_call < end)
        hides_inner = (working[rows[block]] & ~calls_comm[block]) | (role == Role.COMM_CALL)
        # Events come in order of start, so one is inside an earlier one unless it ends after all of them.
        hidden_until = np.maximum.accumulate(np.append(hidden_so_far, np.where(hides_inner, end, -1)))
        is_outer[block] = end > hidden_until[:-1]
        hidden_so_far = hidden_until[-1]
    return rows[is_outer], calls_comm[is_outer]


def _activities(trace: Trace, on_lane: Mask) -> list[_ActivityTime]:
    """The starts and ends of the time in each named activity, labelled after its longest event."""
    events = trace.events
    found = []
    for activity, cost in COST_OF_ACTIVITY.items():
        if activity not in trace.activities:
            continue
        # A collection holds the interpreter's lock, so it stops the job from any thread.
        rows = np.flatnonzero(trace.during(activity) & (on_lane | (cost is Cost.GC)))
        if len(rows):
            longest = rows[(events.end[rows] - events.start[rows]).argmax()]
            label = Label(cost, events.names[events.name[longest]], is_event=True)
            found.append(_ActivityTime(label, *union(events.start[rows], events.end[rows])))
    return found


def _stretch_kinds(role: Ints, calls_comm: Mask, has_device: bool) -> Ints:
    in_operator = ((role == Role.OPERATOR) | (role == Role.WRAPPER)) & ~calls_comm
    operator_kind = _StretchKind.DRIVING if has_device else _StretchKind.COMPUTING
    return np.select(
        [role == Role.STEP, role == Role.ANNOTATION, in_operator],
        [_StretchKind.UNTRACED, _StretchKind.ANNOTATED, operator_kind],
        default=_StretchKind.DRIVING,
    )


def _label_stretches(events: Events, row: Ints, kind: Ints, labels: Labels) -> Ints:
    # One integer holds a name and a kind, so that each pair is labelled only once.
    kinds = len(_StretchKind)
    key = np.where(kind == _StretchKind.UNTRACED, 0, take(events.name, row, 0)) * kinds + kind
    label_of_key = np.zeros(kinds * len(events.names), np.int64)
    for used_key in np.flatnonzero(np.bincount(key)).tolist():
        name, used_kind = divmod(used_key, kinds)
        label_of_key[used_key] = labels[_label(_StretchKind(used_kind), events.names[name])]
    return label_of_key[key]


def _label(kind: _StretchKind, name: str) -> Label:
    if kind is _StretchKind.UNTRACED:
        return UNTRACED
    if kind is _StretchKind.ANNOTATED:
        return Label(Cost.HOST, f"time outside any operator in {short_name(name)}")
    if kind is _StretchKind.COMPUTING:
        return Label(Cost.MEMORY if name in COPY_OPERATORS else Cost.COMPUTE, name, is_event=True)
    return Label(Cost.HOST, name, is_event=True)
