"""Times collectives by device events, and never waits for a stream."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic_ns
from typing import Any

import torch

from rankwise.capture import internals
from rankwise.capture.calls import Call

# Events give times in single precision. This far from the anchor they are still good to a quarter of a microsecond.
_ANCHOR_MS = 2_000.0
_MOST_IN_FLIGHT = 4096


def recorded_event(device: torch.device) -> Any:
    event = torch.Event(device, enable_timing=True)
    event.record(torch.accelerator.current_stream(device))
    return event


@dataclass
class _Launch:
    calls: list[Call]  # a batch's calls share one kernel
    start: Any
    end: Any  # None for work on the backend's own stream, which times itself
    work: Any


class DeviceClock:
    """The start is when the caller's stream reaches the call. Times go onto the host's clock once they are known."""

    def __init__(
        self, finish: Callable[[Call, int, str | None], None], event: Callable[[Any], Any] = recorded_event
    ) -> None:
        self._finish, self.event = finish, event
        self._queues: dict[tuple[Any, ...], deque[_Launch]] = {}
        self._anchors: dict[Any, tuple[Any, int]] = {}  # by device: an event, and its time on the host's clock
        self._lock = threading.Lock()
        self.capturing = False

    def set_capturing(self, capturing: bool) -> None:
        """While a graph is captured, a query of any event from any thread would spoil it."""
        with self._lock:
            self.capturing = capturing

    def launched(self, calls: list[Call], start: Any, work: Any) -> None:
        form = calls[0].form
        own_stream = work is not None and form.is_async
        launch = _Launch(calls, start, None if own_stream else self.event(form.device), work if own_stream else None)
        lane = (form.group, form.peer if form.is_message and len(calls) == 1 else None)
        with self._lock:
            queue = self._queues.setdefault(lane, deque())
            queue.append(launch)
            if len(queue) > _MOST_IN_FLIGHT:
                queue.popleft()
        self.poll()

    def poll(self, own_thread: bool = False) -> None:
        """A thread of our own must take the job's device, or reading an event would open a context on the first."""
        with self._lock:
            for lane, queue in list(self._queues.items()) if not self.capturing else ():
                if own_thread and queue:
                    torch.accelerator.set_device_index(queue[0].calls[0].form.device)
                while queue and self._is_done(queue[0]):
                    self._settle(queue.popleft())
                if not queue:
                    del self._queues[lane]

    def _is_done(self, launch: _Launch) -> bool:
        return launch.start.query() and (launch.work.is_completed() if launch.end is None else launch.end.query())

    def _settle(self, launch: _Launch) -> None:
        form = launch.calls[0].form
        start_ns = self._on_host_clock(form.device, launch.start, launch.calls[-1].start_ns)
        failure = None
        if launch.end is not None:
            end_ns = start_ns + round(launch.start.elapsed_time(launch.end) * 1e6)
        else:
            # The backend's stream runs a group's collectives one after another.
            begin_ns = start_ns if form.is_message else max(start_ns, form.group.last_end_ns)
            try:
                end_ns = begin_ns + round(internals.duration_ms(launch.work) * 1e6)
            except RuntimeError:  # work that has failed counts as completed, and has no duration
                end_ns, failure = max(monotonic_ns(), begin_ns), "the backend gave it up"
            if not form.is_message:
                form.group.last_end_ns = end_ns
        for call in launch.calls:
            call.start_ns = start_ns
            self._finish(call, end_ns, failure)

    def _on_host_clock(self, device: Any, event: Any, called_ns: int) -> int:
        """No event happens before the host records it, so each one that would moves the anchor up."""
        anchor, anchor_ns = self._anchors.get(device, (None, 0))
        since_ms = 0.0 if anchor is None else anchor.elapsed_time(event)
        placed_ns = anchor_ns + round(since_ms * 1e6)
        if placed_ns < called_ns or since_ms > _ANCHOR_MS:
            self._anchors[device] = (event, max(placed_ns, called_ns))
        return max(placed_ns, called_ns)
