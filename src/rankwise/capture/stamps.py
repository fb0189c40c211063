"""Works out which events of a raw trace belong to which of the rank's calls."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from math import inf
from operator import attrgetter
from statistics import median
from typing import NamedTuple

from rankwise.core.collectives import Kind, kind_of
from rankwise.records.trace_notes import CALL_MARKER, CLOCK_MARKER, CallNote, Notes
from rankwise.traces.columns import Role
from rankwise.traces.kineto.events import Span
from rankwise.traces.vocabulary import gloo_transfer, role_of

# The profiler's clock against the rank's, after the markers have tied them.
_SLACK_US = 200.0
_MOST_IN_FLIGHT = 1024
_start = attrgetter("start")
_INSIDE_CALLS = (Role.COMM_CALL, Role.COMM_RECORD, Role.COMM_NOTE, Role.HOST_COMM)


class _RawEvent(NamedTuple):
    start: float
    end: float
    thread: int | str
    position: int  # among the file's spans
    name: str


class Stamper:
    """Add every span, and then ask."""

    def __init__(self, notes: Notes) -> None:
        self._notes = notes
        self._events: dict[Role, list[_RawEvent]] = defaultdict(list)
        self._markers: dict[int, _RawEvent] = {}
        self._offsets: list[float] = []
        self._steps: list[_RawEvent] = []
        self._step_starts: list[float] = []  # of the clock's markers, with which each of our steps opens
        self._roles: dict[tuple[str, str], Role] = {}
        self.process: int | str = 0
        self.count = 0

    def add(self, span: Span) -> None:
        key = (span.cat, span.name)
        if (role := self._roles.get(key)) is None:
            role = self._roles[key] = role_of(*key)
        if role in _INSIDE_CALLS:
            self._events[role].append(_RawEvent(span.ts, span.ts + span.dur, span.tid, self.count, span.name))
        elif span.name.startswith(CALL_MARKER):
            self._markers[int(span.name.removeprefix(CALL_MARKER))] = _RawEvent(
                span.ts, span.ts, span.tid, self.count, ""
            )
        elif span.name.startswith(CLOCK_MARKER):
            clock_ns = self._notes.clock_ns[int(span.name.removeprefix(CLOCK_MARKER))]
            self._offsets.append(span.ts + span.dur / 2 - clock_ns / 1000)
            self._step_starts.append(span.ts)
            self.process = span.pid
        elif span.cat == "user_annotation" and span.name.startswith("ProfilerStep#"):
            self._steps.append(_RawEvent(span.ts, span.ts + span.dur, span.tid, self.count, span.name))
        self.count += 1

    @property
    def offset_us(self) -> float | None:
        """What to add to the rank's clock to get the trace's."""
        return median(self._offsets) if self._offsets else None

    def foreign_steps(self) -> set[int]:
        """The positions of steps that a profiler of the job's own has marked, as it does even while it waits."""
        steps = sorted(self._steps, key=_start)
        ours = {bisect_right(steps, start, key=_start) - 1 for start in self._step_starts}
        return {step.position for index, step in enumerate(steps) if ours and index not in ours}

    def stamps(self) -> dict[int, CallNote]:
        """By position."""
        calls: dict[int | str, list[_RawEvent]] = defaultdict(list)
        for event in sorted(self._events[Role.COMM_CALL], key=_start):
            calls[event.thread].append(event)

        def call_around(event: _RawEvent) -> int | None:
            own = calls.get(event.thread, [])
            index = bisect_right(own, event.start, key=_start) - 1
            return own[index].position if index >= 0 and event.start <= own[index].end else None

        marked = [note for note in self._notes.calls if note.number in self._markers]
        stamps = {at: note for note in marked if (at := call_around(self._markers[note.number])) is not None}
        on_workers = []
        for role in _INSIDE_CALLS[1:]:
            for event in self._events[role]:
                if (at := call_around(event)) is not None and at in stamps:
                    stamps[event.position] = stamps[at]
                elif role is Role.HOST_COMM and event.thread not in calls:
                    on_workers.append(event)
        return stamps | dict(self._pair(marked, on_workers))

    def _pair(self, calls: list[CallNote], events: list[_RawEvent]) -> Iterator[tuple[int, CallNote]]:
        """A transfer on one of gloo's threads lies between its call and that call's end.

        A call whose end was seen on such a thread has the last event there. The others, in the order of their ends,
        each take the earliest event that fits, which leaves the most to the rest.
        """
        free: dict[Kind, list[_RawEvent]] = defaultdict(list)
        for event in sorted(events, key=_start):
            free[kind_of(event.name)].append(event)
        workers, offset_us = {event.thread for event in events}, self.offset_us or 0
        group_of_worker: dict[int | str, str] = {call.thread: call.group for call in calls if call.thread in workers}
        left = [call for call in calls if call.start_ns]
        left.sort(key=lambda call: (call.thread not in workers, call.end_ns or inf))
        # A thread that is descheduled as it wakes the caller ends its event late, so what is left gets a second try.
        for slack_us in (_SLACK_US, inf):
            waiting, left = left, []
            for call in waiting:
                end = call.end_ns / 1000 + offset_us if call.end_ns else inf
                queue = free[gloo_transfer(Kind(call.kind))]
                first, last = (bisect_left(queue, time, key=_start) for time in (self._markers[call.number].start, end))
                fits = [
                    event
                    for event in queue[first : min(last, first + _MOST_IN_FLIGHT)]
                    if event.end <= end + slack_us and group_of_worker.get(event.thread, call.group) == call.group
                ]
                on_its_thread = [event for event in fits if event.thread == call.thread]
                taken = on_its_thread[-1:] if call.thread in workers else fits[: call.transfers]
                left += [] if taken else [call]
                for event in taken:
                    del queue[queue.index(event, first)]
                    yield event.position, call._replace(size_bytes=call.size_bytes // len(taken))
