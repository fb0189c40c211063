"""A trace's steps, and which step a moment belongs to."""

from dataclasses import dataclass
from itertools import compress

import numpy as np

from rankwise.core.arrays import Ints, Mask, changes, median, take
from rankwise.traces.columns import Role, Trace
from rankwise.traces.markers import step_kind

OUTSIDE = -1

# A server that stands this long between two steps is waiting for requests.
_BREAK_NS = 10**9


@dataclass(frozen=True)
class Steps:
    """A trace with no step annotations has one unmarked step that covers all of it."""

    number: Ints
    start: Ints
    end: Ints
    marked: bool
    kinds: tuple[str | None, ...] = (None,)  # prefill, decode or mixed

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
        return Steps(
            self.number[keep], self.start[keep], self.end[keep], self.marked, tuple(compress(self.kinds, keep))
        )


def find_steps(trace: Trace) -> Steps:
    events = trace.events
    rows = events.rows(Role.STEP)
    if not len(rows):
        return Steps(np.zeros(1, np.int64), np.zeros(1, np.int64), np.array([events.end.max() + 1]), marked=False)
    rows = rows[events.lane[rows] == np.bincount(events.lane[rows]).argmax()]
    if trace.step_numbers:  # these never nest, so one that runs past the next has a bad duration, and is cut below
        rows = rows[changes(events.name[rows]) | (events.start[rows] >= np.roll(events.end[rows], 1))]
    else:
        rows = rows[np.append(True, events.end[rows[1:]] > np.maximum.accumulate(events.end[rows])[:-1])]
    names, start = events.name[rows].tolist(), events.start[rows]
    end = np.minimum(events.end[rows], take(start, np.r_[1 : len(rows), -1], 2**62))
    if len(rows) > 2 and end[-1] - start[-1] > 100 * (end - start)[:-1].max():
        end[-1] = min(end[-1], max(events.end[events.role != Role.STEP].max(initial=0), start[-1] + 1))
    kinds = tuple(step_kind(events.names[name]) for name in names)
    if not trace.step_numbers:
        breaks = np.append(False, start[1:] - end[:-1] > _BREAK_NS) & any(kinds)
        return Steps(np.arange(len(rows)) + np.cumsum(breaks), start, end, True, kinds)
    number = np.array([trace.step_numbers[name] for name in names])
    if (np.diff(number) <= 0).any():
        number = number[0] + np.arange(len(rows))
    steps = Steps(number, start, end, True, kinds)
    return steps if trace.header.setup else _without_stub(steps)  # rankwise records whole steps only


def _without_stub(steps: Steps) -> Steps:
    """A last call to `step()` just before the profiler stops opens a step with nothing in it."""
    length = steps.end - steps.start
    stub = len(steps) > 1 and length[-1] < 0.05 * length[:-1].min()
    return steps.select(np.arange(len(steps)) < len(steps) - stub)
