"""Times a step's phases on its device, with four pooled events. It never waits for the device.

A host runs ahead of its device, so a step's events are read a step or two later, once the device has passed them.
"""

from collections import deque
from typing import Any

import torch

from rankwise.capture.device_clock import EventPool
from rankwise.records.step_log import DEVICE_TIMES

FIRST_FORWARD, LAST_BACKWARD, BACKWARD_END, _STEP_END = range(DEVICE_TIMES)
_MOST_AHEAD = 32  # steps. A host that is further ahead of its device gets no device times


class DevicePhases:
    def __init__(self, device: Any, events: EventPool | None = None) -> None:
        self.device = device
        self._pool = events or EventPool()
        self._marks: list[Any] = [None] * DEVICE_TIMES
        self._previous_end: Any = None
        self._waiting: deque[tuple[Any, list[Any]]] = deque()

    def mark(self, moment: int) -> None:
        """With several micro-batches, the first forward pass counts, and the last backward pass."""
        if moment == FIRST_FORWARD and any(event is not None for event in self._marks):
            return
        self._pool.give_back(self.device, self._marks[moment])
        self._marks[moment] = self._pool.record(self.device)

    def end_step(self, record: Any) -> list[tuple[Any, list[float] | None]]:
        """Takes a step's record, and gives back those whose turn has come, each with its seconds on the device."""
        self.mark(_STEP_END)
        self._waiting.append((record, self._marks))
        self._marks = [None] * DEVICE_TIMES
        return self.take_finished(_MOST_AHEAD)

    def take_finished(self, most_waiting: int) -> list[tuple[Any, list[float] | None]]:
        finished = []
        while self._waiting:
            record, marks = self._waiting[0]
            is_done = all(event.query() for event in marks if event is not None)
            if not is_done and len(self._waiting) <= most_waiting:
                break
            finished.append((record, self._seconds(marks) if is_done and self._previous_end else None))
            self._waiting.popleft()
            self._pool.give_back(self.device, self._previous_end, *marks[:_STEP_END])
            self._previous_end = marks[_STEP_END]
            if not is_done:
                self._pool.give_back(self.device, self._previous_end)
                self._previous_end = None
        return finished

    def abandon(self) -> list[Any]:
        """The records that were waiting. It makes no call to the device, which may have failed."""
        records = [record for record, _ in self._waiting]
        self._waiting.clear()
        return records

    def _seconds(self, marks: list[Any]) -> list[float]:
        """The time before a moment that the step did not have goes to the next."""
        seconds, previous = [], self._previous_end
        for event in marks:
            seconds.append(0.0 if event is None else max(previous.elapsed_time(event), 0) / 1000)
            previous = previous if event is None else event
        return seconds

    def allocated_bytes(self) -> int:
        return torch.cuda.memory_allocated(self.device)
