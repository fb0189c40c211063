"""A trace's step annotations, and which step a moment on the host belongs to.

How long each step takes is another matter, since the device may run behind the host: see `step_times`.
"""

from dataclasses import dataclass
from itertools import compress

import numpy as np

from rankwise.core.arrays import NEVER, Ints, Mask, changes, median, time_within, union
from rankwise.traces.columns import DEVICE_ROLES, Events, Role, Trace
from rankwise.traces.markers import DECODE, MIXED, Batch, batch_of, step_kind

OUTSIDE = -1

# A server whose device stands idle this long between two steps is waiting for requests. The shorter time holds where
# the next step takes new ones in. Between the steps of busy SGLang servers, devices were idle for up to 8 ms.
_BREAK_NS = 10**9
_BREAK_BEFORE_REQUESTS_NS = 50_000_000
# A last step that is this many times as long as any other has a bad duration.
_OVERLONG_FACTOR = 100
# A last step under this share of the shortest other one has nothing in it.
_STUB_SHARE = 0.05


@dataclass(frozen=True)
class Steps:
    """A trace with no step annotations has one unmarked step that covers all of it."""

    number: Ints
    start: Ints
    end: Ints
    marked: bool
    after_break: Mask  # a server stood idle before it
    kinds: tuple[str | None, ...] = (None,)  # prefill, decode or mixed, where its annotation says
    batches: tuple[Batch, ...] = ()  # only of a server's steps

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
        """For each time, its step's position, or OUTSIDE."""
        index = np.searchsorted(self.end, times, "right")
        return np.where(times >= np.append(self.reach, -NEVER)[index], index, OUTSIDE)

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
            batches=tuple(compress(self.batches, keep)),
        )


def find_steps(trace: Trace) -> Steps:
    events = trace.events
    rows = events.rows(Role.STEP)
    if not len(rows):
        zero = np.zeros(1, np.int64)
        trace_end = np.array([events.end.max() + 1])
        return Steps(number=zero, start=zero, end=trace_end, marked=False, after_break=np.zeros(1, bool))
    rows = _one_row_a_step(trace, rows)
    names = events.name[rows].tolist()
    start, end = events.start[rows], _step_ends(events, rows)
    kinds = tuple(step_kind(events.names[name]) for name in names)
    if any(kinds):
        batches = tuple(batch_of(events.names[name]) for name in names)
        return _server_steps(events, start, end, kinds, batches)

    number = _step_numbers(trace, names)
    steps = Steps(number=number, start=start, end=end, marked=True, after_break=np.zeros(len(rows), bool), kinds=kinds)
    # Only `ProfilerStep` annotations leave a stub, and rankwise itself records whole steps only.
    if trace.step_numbers and not trace.header.setup:
        return _without_stub(steps)
    return steps


def _one_row_a_step(trace: Trace, rows: Ints) -> Ints:
    """The step annotations of the thread that has most, without those that repeat one or lie inside one."""
    events = trace.events
    rows = rows[events.lane[rows] == np.bincount(events.lane[rows]).argmax()]
    start, end = events.start[rows], events.end[rows]
    if trace.step_numbers:  # these never nest, so one that runs past the next has a bad duration, and is cut later
        return rows[changes(events.name[rows]) | (start >= np.roll(end, 1))]
    ends_after_all_before = np.append(True, end[1:] > np.maximum.accumulate(end)[:-1])
    return rows[ends_after_all_before]


def _step_ends(events: Events, rows: Ints) -> Ints:
    """A step with a bad duration ends where the next begins or, if it is the last, with the other events."""
    start = events.start[rows]
    next_start = np.append(start[1:], -NEVER)
    end = np.minimum(events.end[rows], next_start)
    length = end - start
    if len(rows) > 2 and length[-1] > _OVERLONG_FACTOR * length[:-1].max():
        last_event_end = events.end[events.role != Role.STEP].max(initial=0)
        end[-1] = min(end[-1], max(last_event_end, start[-1] + 1))
    return end


def _step_numbers(trace: Trace, names: list[int]) -> Ints:
    """The annotations' numbers if they have any and those rise, and otherwise a count."""
    if not trace.step_numbers:
        return np.arange(len(names))
    number = np.array([trace.step_numbers[name] for name in names])
    if (np.diff(number) <= 0).any():
        number = number[0] + np.arange(len(names))
    return number


def _server_steps(
    events: Events, start: Ints, end: Ints, kinds: tuple[str | None, ...], batches: tuple[Batch, ...]
) -> Steps:
    """A server schedules between its annotations. Next to a prefill that work is the prefill's, on either side."""
    device = events.rows(*DEVICE_ROLES)
    gap_begin, gap_end = end[:-1], start[1:]
    busy_ns = time_within(*union(events.start[device], events.end[device]), gap_begin, gap_end)
    idle_ns = gap_end - gap_begin - busy_ns
    decodes = np.array([kind == DECODE for kind in kinds])
    goes_on = np.array([kind in (DECODE, MIXED) for kind in kinds])
    is_busy = _had_running_requests(goes_on, batches)[1:]
    is_break = ~is_busy & (idle_ns > np.where(goes_on[1:], _BREAK_NS, _BREAK_BEFORE_REQUESTS_NS))
    goes_to_earlier_step = ~decodes[:-1] & decodes[1:] & ~is_break
    return Steps(
        number=np.arange(len(start)),
        start=start,
        end=np.append(np.where(goes_to_earlier_step, gap_end, gap_begin), end[-1]),
        marked=True,
        after_break=np.append(False, is_break),
        kinds=kinds,
        batches=batches,
    )


def _had_running_requests(goes_on: Mask, batches: tuple[Batch, ...]) -> Mask:
    """By step: whether it is a prefill before which requests were running, so that the server cannot have been idle.

    That shows in a later decode with more requests than the prefills brought. `goes_on` marks the steps that decode.
    """
    running = np.zeros(len(batches), bool)
    unexplained = 0  # the requests of the next decode that no prefill from here on brought
    for step in reversed(range(1, len(batches))):
        requests = batches[step].requests
        if goes_on[step]:
            unexplained = requests
        else:
            unexplained = unexplained - requests if requests else 0
            running[step] = unexplained > 0 and goes_on[step - 1]
    return running


def _without_stub(steps: Steps) -> Steps:
    """A last call to `step()` just before the profiler stops opens a step with nothing in it."""
    length = steps.end - steps.start
    keep = np.ones(len(steps), bool)
    if len(steps) > 1 and length[-1] < _STUB_SHARE * length[:-1].min():
        keep[-1] = False
    return steps.select(keep)
