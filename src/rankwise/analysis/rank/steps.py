"""A trace's steps, and which step a moment belongs to."""

from dataclasses import dataclass

import numpy as np

from rankwise.core.arrays import Ints, Mask, median, take
from rankwise.traces.columns import Role, Trace

OUTSIDE = -1


@dataclass(frozen=True)
class Steps:
    """A trace with no step annotations has one unmarked step that covers all of it."""

    number: Ints
    start: Ints
    end: Ints
    marked: bool

    def __len__(self) -> int:
        return len(self.number)

    @property
    def opens_run(self) -> Mask:
        """True for each step that does not directly follow another."""
        return np.append(True, np.diff(self.number) != 1)[: len(self)]

    @property
    def reach(self) -> Ints:
        """Where each step's time begins. What lies between two annotations goes to the later step."""
        return np.where(self.opens_run, self.start, np.roll(self.end, 1))

    @property
    def typical_ns(self) -> float:
        return median(self.end - self.start)

    def locate(self, times: Ints) -> Ints:
        index = np.searchsorted(self.end, times, "right")
        return np.where(times >= np.append(self.reach, 2**62)[index], index, OUTSIDE)

    def select(self, keep: Mask) -> "Steps":
        return Steps(self.number[keep], self.start[keep], self.end[keep], self.marked)


def find_steps(trace: Trace) -> Steps:
    events = trace.events
    rows = events.rows(Role.STEP)
    if not len(rows):
        return Steps(np.zeros(1, np.int64), np.zeros(1, np.int64), np.array([events.end.max() + 1]), marked=False)
    rows = rows[events.lane[rows] == np.bincount(events.lane[rows]).argmax()]
    rows = rows[np.append(True, events.end[rows[1:]] > np.maximum.accumulate(events.end[rows])[:-1])]
    number = np.array([trace.step_numbers[name] for name in events.name[rows].tolist()])
    if (np.diff(number) <= 0).any():
        number = number[0] + np.arange(len(rows))
    start = events.start[rows]
    steps = Steps(number, start, np.minimum(events.end[rows], take(start, np.r_[1 : len(rows), -1], 2**62)), True)
    return _without_stub(steps)


def _without_stub(steps: Steps) -> Steps:
    """A last call to `step()` just before the profiler stops opens a step with nothing in it."""
    length = steps.end - steps.start
    stub = len(steps) > 1 and length[-1] < 0.05 * length[:-1].min()
    return steps.select(np.arange(len(steps)) < len(steps) - stub)
