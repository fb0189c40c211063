"""Splits a span into compute, exposed communication, exposed memory operations and idle time.

Each moment goes to the first of compute, communication and memory operations that is running then, on any stream.
"""

from typing import NamedTuple

import numpy as np

from rankwise.analysis.rank.graph_builder import Stretches
from rankwise.analysis.rank.labels import WORK_COSTS, Cost, Labels
from rankwise.analysis.rank.step_times import StepTimes
from rankwise.analysis.rank.work import Work
from rankwise.core.arrays import Floats, Ints, Mask, stacked, time_within, union
from rankwise.traces.columns import Role


class Split(NamedTuple):
    """Each row has span, compute, exposed communication, exposed memory, idle and all communication, in ns."""

    whole: Floats
    by_step: Floats

    @property
    def span_ns(self) -> float:
        return float(self.whole[0])

    @property
    def busy_ns(self) -> float:
        """Compute, exposed communication and exposed memory operations."""
        return float(self.whole[1:4].sum())


class _Busy(NamedTuple):
    """Intervals of work. One that is neither compute nor communication is a memory operation."""

    start: Ints
    end: Ints
    compute: Mask
    comm: Mask


def device_split(work: Work, times: StepTimes) -> Split:
    on_device = work.on_device
    busy = _Busy(
        start=work.start[on_device],
        end=work.end[on_device],
        compute=work.role[on_device] == Role.COMPUTE,
        comm=work.is_comm[on_device],
    )
    return _split(busy, times, first=int(busy.start.min()), last=int(busy.end.max()))


def host_split(stretches: list[Stretches], work: Work, times: StepTimes, labels: Labels) -> Split:
    """For a CPU-only job: operators are its compute, and gloo's threads its communication."""
    cost_of_label = np.array([label.cost for label in labels], np.int8)
    tables = [_Busy(work.start, work.end, compute=np.zeros(len(work), bool), comm=np.ones(len(work), bool))]
    for block in stretches:
        cost = cost_of_label[block.label]
        working = np.isin(cost, WORK_COSTS)
        computing = cost[working] == Cost.COMPUTE
        tables.append(_Busy(block.start[working], block.end[working], compute=computing, comm=np.zeros_like(computing)))
    busy = stacked(tables)
    first, last = int(busy.start.min(initial=times.begin[0])), int(busy.end.max(initial=times.end[-1]))
    return _split(busy, times, first=first, last=last)


def _split(busy: _Busy, times: StepTimes, *, first: int, last: int) -> Split:
    # The whole trace is the first span, and the steps are the rest.
    span_begin, span_end = np.append(first, times.begin), np.append(last, times.end)

    def covered(wanted: Mask | slice) -> Ints:
        return time_within(*union(busy.start[wanted], busy.end[wanted]), span_begin, span_end)

    span = span_end - span_begin
    compute = covered(busy.compute)
    compute_or_comm = covered(busy.compute | busy.comm)
    any_work = covered(slice(None))
    exposed_comm = compute_or_comm - compute
    exposed_memory = any_work - compute_or_comm
    idle = span - any_work
    rows = np.stack([span, compute, exposed_comm, exposed_memory, idle, covered(busy.comm)], 1).astype(np.float64)
    return Split(whole=rows[0], by_step=rows[1:])
