"""Splits a span into compute, exposed communication, exposed memory operations and idle time."""

from typing import NamedTuple

import numpy as np

from rankwise.analysis.rank.graph import Stretches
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
    def busy_ns(self) -> float:
        return float(self.whole[1:4].sum())


class _Busy(NamedTuple):
    start: Ints
    end: Ints
    compute: Mask
    comm: Mask


def device_split(work: Work, times: StepTimes) -> Split:
    own = work.on_device
    busy = _Busy(work.start[own], work.end[own], work.role[own] == Role.COMPUTE, work.is_comm[own])
    return _split(busy, int(busy.start.min()), int(busy.end.max()), times)


def host_split(stretches: list[Stretches], work: Work, times: StepTimes, labels: Labels) -> Split:
    """For a CPU-only job: operators are its compute, and gloo's threads its communication."""
    costs = np.array([label.cost for label in labels], np.int8)
    tables = [_Busy(work.start, work.end, np.zeros(len(work), bool), np.ones(len(work), bool))]
    for block in stretches:
        cost = costs[block.label]
        working = np.isin(cost, WORK_COSTS)
        computing = cost[working] == Cost.COMPUTE
        tables.append(_Busy(block.start[working], block.end[working], computing, np.zeros_like(computing)))
    busy = stacked(tables)
    return _split(busy, int(busy.start.min(initial=times.begin[0])), int(busy.end.max(initial=times.end[-1])), times)


def _split(busy: _Busy, first: int, last: int, times: StepTimes) -> Split:
    low, high = np.append(first, times.begin), np.append(last, times.end)

    def covered(wanted: Mask | slice) -> Ints:
        return time_within(*union(busy.start[wanted], busy.end[wanted]), low, high)

    span = high - low
    compute, with_comm, everything = covered(busy.compute), covered(busy.compute | busy.comm), covered(slice(None))
    columns = [span, compute, with_comm - compute, everything - with_comm, span - everything, covered(busy.comm)]
    rows = np.stack(columns, 1).astype(np.float64)
    return Split(whole=rows[0], by_step=rows[1:])
