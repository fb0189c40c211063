"""The host as one timeline, cut into stretches that each have one label.

The main thread and autograd's threads take turns, so they are read as one.
"""

from dataclasses import dataclass

import numpy as np

from rankwise.analysis.rank.enclosing import named
from rankwise.analysis.rank.labels import COST_OF_ACTIVITY, UNTRACED, Cost, Label, Labels
from rankwise.analysis.rank.pauses import label_pauses
from rankwise.analysis.rank.steps import Steps
from rankwise.core.arrays import Ints, Mask, blocks, covering, distinct, innermost, take, union
from rankwise.core.text import short_name
from rankwise.traces.columns import LAUNCH_ROLES, Events, Role, Trace
from rankwise.traces.vocabulary import COPY_OPERATORS, is_autograd_node, is_collective_wait

_WORKING = (Role.OPERATOR, Role.COMM_CALL, Role.RUNTIME, Role.SYNC, *LAUNCH_ROLES)
_ENCLOSING = (Role.STEP, Role.ANNOTATION, Role.WRAPPER)
_CALLING = (Role.COMM_CALL, Role.COMM_RECORD)

# A stretch with no operator is a pause from this share of a step. Python between two operators is far shorter.
_PAUSE_SHARE, _SHORTEST_PAUSE_NS = 0.02, 500_000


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


def read_host(trace: Trace, steps: Steps, labels: Labels, has_device: bool) -> HostTimeline:
    events = trace.events
    on_lane = _driving_lanes(events).take(events.lane)
    rows, calls_comm = _outer_events(events, on_lane)
    activities = list(_activities(trace, on_lane))
    start, end = events.start[rows], events.end[rows]
    bounds = distinct(
        np.concatenate([start, end, steps.start, steps.end, *(side for _, *sides in activities for side in sides)])
    )
    index = innermost(start, end, bounds[:-1])
    row, calls = np.append(rows, -1).astype(np.int32)[index], np.append(calls_comm, True)[index]
    del start, end, index, rows
    role = np.append(events.role, np.int8(Role.STEP))[row]

    label = np.empty(len(row), np.int32)
    for block in blocks(len(row)):
        label[block] = _labels(events, row[block], role[block], calls[block], labels, has_device)
    busy = (role == Role.OPERATOR) & ~calls
    in_activity = np.zeros(len(row), bool)
    for activity, start, end in activities:
        inside = np.concatenate([covering(start, end, bounds[:-1][block]) >= 0 for block in blocks(len(row))])
        label[inside] = labels[activity]
        in_activity |= inside
    busy |= in_activity & ~(calls & (role != Role.STEP))

    quiet = (role == Role.STEP) | (role == Role.ANNOTATION)
    least_ns = max(_PAUSE_SHARE * steps.typical_ns, _SHORTEST_PAUSE_NS)
    pauses = np.flatnonzero(quiet & ~in_activity & (np.diff(bounds) > least_ns))
    step_ns = take(steps.end - steps.reach, steps.locate(bounds[pauses]), int(steps.typical_ns))
    label[pauses] = [labels[each] for each in label_pauses(events, on_lane, bounds, row, pauses, step_ns)]
    waiting_names = np.array(["wait" in name.lower() for name in events.names])
    waits = np.append(waiting_names.take(events.name), False)[row]
    return HostTimeline(bounds, row, label, busy, in_activity, ~busy & (calls | waits), on_lane)


def _driving_lanes(events: Events) -> Mask:
    """The threads that drive the job. Others, such as a loader's prefetch thread, run beside it."""

    def counts(wanted: Mask) -> Ints:
        return np.bincount(events.lane[wanted], minlength=len(events.lanes))

    autograd = np.array([is_autograd_node(name) for name in events.names]).take(events.name)
    launches = counts(events.role == Role.LAUNCH)
    driving = (counts(events.has_role(Role.STEP, *_CALLING) | autograd) > 0) | (launches * 10 > launches.sum())
    if not driving.any():
        everything = counts(events.has_role(*_WORKING, *_ENCLOSING))
        driving[everything.argmax()] = everything.max() > 0
    return driving


def _outer_events(events: Events, on_lane: Mask) -> tuple[Ints, Mask]:
    """The events that are not inside an operator, and whether each holds a call to a collective.

    An operator that calls a collective may wait for it, so what is inside such an operator is kept. So it is for one
    that is the first to use a functional collective's result, and waits for it there.
    """
    rows = np.flatnonzero(events.has_role(*_WORKING, *_ENCLOSING) & on_lane)
    communicates = events.has_role(*_CALLING, Role.HOST_COMM) | named(events, is_collective_wait)
    calls = np.append(events.start[communicates & on_lane], 2**62)
    outer, calls_comm = np.zeros((2, len(rows)), bool)
    working, reached = events.has_role(*_WORKING), -1
    for block in blocks(len(rows)):
        start, end, role = events.start[rows[block]], events.end[rows[block]], events.role[rows[block]]
        calls_comm[block] = (role == Role.STEP) | (calls[np.searchsorted(calls, start)] < end)
        opaque = (working[rows[block]] & ~calls_comm[block]) | (role == Role.COMM_CALL)
        reach = np.maximum.accumulate(np.append(reached, np.where(opaque, end, -1)))
        outer[block], reached = end > reach[:-1], reach[-1]
    return rows[outer], calls_comm[outer]


def _activities(trace: Trace, on_lane: Mask) -> list[tuple[Label, Ints, Ints]]:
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
            found.append((label, *union(events.start[rows], events.end[rows])))
    return found


def _labels(events: Events, row: Ints, role: Ints, calls: Mask, labels: Labels, has_device: bool) -> Ints:
    untraced, annotated, driving, computing = range(4)
    way = np.select(
        [role == Role.STEP, role == Role.ANNOTATION, ((role == Role.OPERATOR) | (role == Role.WRAPPER)) & ~calls],
        [untraced, annotated, driving if has_device else computing],
        driving,
    )
    key = np.where(way == untraced, 0, take(events.name, row, 0)) * 4 + way
    table = np.zeros(4 * len(events.names), np.int64)
    for known in np.flatnonzero(np.bincount(key)).tolist():
        name = events.names[known // 4]
        if known % 4 == untraced:
            table[known] = labels[UNTRACED]
        elif known % 4 == annotated:
            table[known] = labels[Label(Cost.HOST, f"time outside any operator in {short_name(name)}")]
        elif known % 4 == computing:
            table[known] = labels[Label(Cost.MEMORY if name in COPY_OPERATORS else Cost.COMPUTE, name, is_event=True)]
        else:
            table[known] = labels[Label(Cost.HOST, name, is_event=True)]
    return table[key]
