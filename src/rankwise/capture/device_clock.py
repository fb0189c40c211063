"""Times collectives by device events, and never waits for a stream. It runs only where device times are asked for.

A blocking call runs on the caller's stream, between two events of ours. A call in the background runs on a stream of
the backend's, which gives only its duration. It begins when the caller's stream has reached it and the call before it
on that stream has ended.
"""

import threading
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic_ns
from typing import Any, NamedTuple

import torch

from rankwise.capture import internals
from rankwise.capture.calls import Call, Form, GroupCounter
from rankwise.capture.notices import note_absent
from rankwise.records.log_writer import Clock

# Events give times in single precision. This far from the anchor they are still good to a quarter of a microsecond.
_ANCHOR_MS = 2_000.0
_MOST_IN_FLIGHT = 4096
# A work keeps its tensors alive, and only the work knows its duration. Past this, a call gets only its arrival.
_MOST_HELD_BYTES = 256 << 20


class EventPool:
    """Events are used again and never destroyed, since destroying one can hang while NCCL is stuck."""

    def __init__(self) -> None:
        self._free: dict[Any, list[Any]] = defaultdict(list)  # by device

    def record(self, device: Any) -> Any:
        """An event at the caller's stream's present end."""
        free = self._free[device]
        event = free.pop() if free else torch.Event(device, enable_timing=True)
        event.record(torch.accelerator.current_stream(device))
        return event

    def give_back(self, device: Any, *events: Any) -> None:
        self._free[device] += [event for event in events if event is not None]


class _Stream(NamedTuple):
    group: GroupCounter
    in_background: bool  # otherwise it is the caller's
    peer: int | None = None  # NCCL may keep a stream for the messages with each peer


@dataclass
class _Launch:
    calls: list[Call]  # a batch's calls share one kernel
    start: Any
    end: Any = None  # of a blocking call
    work: Any = None  # of a call in the background, if it is held

    @property
    def held_bytes(self) -> int:
        return 0 if self.work is None else sum(call.form.size_bytes for call in self.calls)


class DeviceClock:
    """The start is when the caller's stream reaches the call. Times go onto the host's clock once they are known."""

    def __init__(self, finish: Callable[[Call, int, str | None], None], events: EventPool | None = None) -> None:
        self._finish, self._events = finish, events or EventPool()
        self._queues: dict[_Stream, deque[_Launch]] = {}
        self._busy_until_ns: dict[_Stream, int | None] = {}  # None after a call whose end is not known
        self._anchors: dict[Any, tuple[Any, int]] = {}  # by device: an event, and its time on the host's clock
        self._in_flight = self._held_bytes = 0
        self._lock = threading.Lock()
        self.capturing = False

    def set_capturing(self, capturing: bool) -> None:
        """While a graph is captured, a query of any event from any thread would spoil it."""
        with self._lock:
            self.capturing = capturing

    def start(self, form: Form) -> Any:
        """The event before a call. None if it cannot be timed."""
        return self._record(form) if self._in_flight < _MOST_IN_FLIGHT else None

    def launched(self, calls: list[Call], start: Any, work: Any, is_batch: bool = False) -> None:
        form = calls[0].form
        in_background = work is not None and (form.is_async or is_batch)
        own_stream = form.is_message and not is_batch and not form.group.shares_one_stream
        stream = _Stream(form.group, in_background, form.peer if own_stream else None)
        end = None if in_background or start is None else self._record(form)
        with self._lock:
            if start is None or not form.group.can_be_timed:
                self._busy_until_ns[stream] = None
                self._abandon(_Launch(calls, start, end))
                return
            launch = _Launch(calls, start, end, work if in_background else None)
            if self._held_bytes + launch.held_bytes > _MOST_HELD_BYTES:
                launch.work = None
            self._in_flight, self._held_bytes = self._in_flight + 1, self._held_bytes + launch.held_bytes
            self._queues.setdefault(stream, deque()).append(launch)
        self.poll()

    def poll(self, own_thread: bool = False) -> None:
        """A thread of our own must take the job's device, or reading an event would open a context on the first."""
        with self._lock:
            if self.capturing:
                return
            for stream, queue in list(self._queues.items()):
                try:
                    if own_thread:
                        torch.accelerator.set_device_index(queue[0].calls[0].form.device)
                    while queue and _is_done(queue[0]):
                        self._settle(stream, queue[0], is_last=len(queue) == 1)
                        self._forget(queue.popleft())
                except Exception as error:
                    self.stop_timing(stream.group, error)
                    self._drop(queue)
                if not queue:
                    del self._queues[stream]

    def stop_timing(self, group: GroupCounter, error: Exception) -> None:
        """Its calls are still counted, and other groups are still timed."""
        group.can_be_timed = False
        group.forms.clear()
        note_absent(f"the device times of group {group.name}", error)

    def reset(self) -> None:
        with self._lock:
            for queue in self._queues.values():
                self._drop(queue)
            self._queues, self._busy_until_ns, self.capturing = {}, {}, False

    def _record(self, form: Form) -> Any:
        try:
            return self._events.record(form.device)
        except Exception as error:
            self.stop_timing(form.group, error)
            return None

    def _drop(self, queue: deque[_Launch]) -> None:
        while queue:
            self._forget(launch := queue.popleft())
            self._abandon(launch)

    def _forget(self, launch: _Launch) -> None:
        self._in_flight, self._held_bytes = self._in_flight - 1, self._held_bytes - launch.held_bytes

    def _abandon(self, launch: _Launch) -> None:
        self._events.give_back(launch.calls[0].form.device, launch.start, launch.end)
        for call in launch.calls:
            call.form = call.form.with_clock(Clock.LAUNCH)
            self._finish(call, call.start_ns, None)

    def _settle(self, stream: _Stream, launch: _Launch, is_last: bool) -> None:
        device = launch.calls[0].form.device
        took_ms = None if launch.end is None else launch.start.elapsed_time(launch.end)
        start_ns, spent = self._on_host_clock(device, launch.start, launch.calls[0].start_ns)
        if took_ms is None:
            end_ns, failure = self._end_in_background(stream, launch, start_ns, is_last)
        else:
            end_ns, failure = start_ns + round(took_ms * 1e6), None
        self._events.give_back(device, spent, launch.end)
        for call in launch.calls:
            call.start_ns = start_ns
            if end_ns is None:
                call.form = call.form.with_clock(Clock.ARRIVAL)
            self._finish(call, end_ns or start_ns, failure)

    def _end_in_background(
        self, stream: _Stream, launch: _Launch, start_ns: int, is_last: bool
    ) -> tuple[int | None, str | None]:
        """When it ended, if that is known, and why it failed, if it did."""
        busy_until_ns = self._busy_until_ns.get(stream, 0)
        if launch.work is None or busy_until_ns is None:
            # If this work is done and nothing is behind it, the stream is idle, and the next call can be timed again.
            self._busy_until_ns[stream] = 0 if launch.work is not None and is_last else None
            return None, None
        begin_ns = max(start_ns, busy_until_ns)
        try:
            end_ns, failure = begin_ns + round(internals.duration_ms(launch.work) * 1e6), None
        except RuntimeError:  # work that has failed counts as completed, and has no duration
            end_ns, failure = max(monotonic_ns(), begin_ns), "the backend gave it up"
        self._busy_until_ns[stream] = end_ns
        return end_ns, failure

    def _on_host_clock(self, device: Any, event: Any, called_ns: int) -> tuple[int, Any]:
        """Its time, and whichever of it and the anchor is no longer needed.

        No event happens before the host records it, so each one that would moves the anchor up.
        """
        anchor, anchor_ns = self._anchors.get(device, (None, 0))
        since_ms = 0.0 if anchor is None else anchor.elapsed_time(event)
        placed_ns = anchor_ns + round(since_ms * 1e6)
        if placed_ns < called_ns or since_ms > _ANCHOR_MS:
            self._anchors[device] = (event, max(placed_ns, called_ns))
            return max(placed_ns, called_ns), anchor
        return placed_ns, event


def _is_done(launch: _Launch) -> bool:
    if not launch.start.query():
        return False
    if launch.end is not None:
        return launch.end.query()
    return launch.work is None or launch.work.is_completed()
