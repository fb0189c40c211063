"""A trace's step annotations, and which step a moment on the host belongs to.

How long each step takes is another matter, since the device may run behind the host: see `step_times`.
"""

from dataclasses import dataclass
from itertools import compress

import numpy as np

from rankwise.core.arrays import Ints, Mask, changes, median, take, time_within, union
from rankwise.traces.columns import DEVICE_ROLES, Events, Role, Trace
from rankwise.traces.markers import DECODE, step_kind

OUTSIDE = -1

# A server whose device stands idle this long between two steps is waiting for requests. The shorter time holds where
# the next step takes new ones in. Between the steps of busy SGLang servers, devices were idle for up to 8 ms.
_BREAK_NS, _BREAK_BEFORE_REQUESTS_NS = 10**9, 50_000_000


@dataclass(frozen=True)
class Steps:
    """A trace with no step annotations has one unmarked step that covers all of it."""

    number: Ints
    start: Ints
    end: Ints
    marked: bool
    after_break: Mask  # a server stood idle before it
    kinds: tuple[str | None, ...] = (None,)  # prefill, decode or mixed, where its annotation says

    def __len__(self) -> int:
        return len(self.number)

    @property
    def opens_run(self) -> Mask:
        """True for each step that does not directly follow another."""
        return np.append(True, np.diff(self.number) != 1)[: len(self)] | self.after_break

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

    def count(self, step: Ints) -> Ints:
        """By step: how many of these positions are that step's."""
        return np.bincount(step[step >= 0], minlength=len(self))

    def select(self, keep: Mask) -> "Steps":
        return Steps(
            number=self.number[keep],
            start=self.start[keep],
            end=self.end[keep],
            marked=self.marked,
            after_break=self.after_break[keep],
            kinds=tuple(compress(self.kinds, keep)),
        )


def find_steps(trace: Trace) -> Steps:
    events = trace.events
    rows = events.rows(Role.STEP)
    if not len(rows):
        zero = np.zeros(1, np.int64)
        return Steps(zero, zero, np.array([events.end.max() + 1]), marked=False, after_break=np.zeros(1, bool))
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
    no_breaks = np.zeros(len(rows), bool)
    if any(kinds):
        return _server_steps(events, start, end, kinds)
    if not trace.step_numbers:
        return Steps(np.arange(len(rows)), start, end, marked=True, after_break=no_breaks, kinds=kinds)
    number = np.array([trace.step_numbers[name] for name in names])
    if (np.diff(number) <= 0).any():
        number = number[0] + np.arange(len(rows))
    steps = Steps(number, start, end, marked=True, after_break=no_breaks, kinds=kinds)
    return steps if trace.header.setup else _without_stub(steps)  # rankwise records whole steps only


def _server_steps(events: Events, start: Ints, end: Ints, kinds: tuple[str | None, ...]) -> Steps:
    """A server schedules between its annotations. Next to a prefill that work is the prefill's, on either side."""
    device = events.rows(*DEVICE_ROLES)
    idle_ns = start[1:] - end[:-1] - time_within(*union(events.start[device], events.end[device]), end[:-1], start[1:])
    decodes = np.array([kind == DECODE for kind in kinds])
    breaks = idle_ns > np.where(decodes[1:], _BREAK_NS, _BREAK_BEFORE_REQUESTS_NS)
    keeps_gap = ~decodes[:-1] & decodes[1:] & ~breaks
    end = np.append(np.where(keeps_gap, start[1:], end[:-1]), end[-1])
    return Steps(np.arange(len(start)), start, end, marked=True, after_break=np.append(False, breaks), kinds=kinds)


def _without_stub(steps: Steps) -> Steps:
    """A last call to `step()` just before the profiler stops opens a step with nothing in it."""
    length = steps.end - steps.start
    stub = len(steps) > 1 and length[-1] < 0.05 * length[:-1].min()
    return steps.select(np.arange(len(steps)) < len(steps) - stub)
