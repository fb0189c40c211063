"""Splits a span into compute, exposed communication, exposed memory operations and idle time."""

from typing import NamedTuple

import numpy as np

from rankwise.analysis.rank.graph import Stretches
from rankwise.analysis.rank.labels import Cost, Labels
from rankwise.analysis.rank.steps import Steps
from rankwise.analysis.rank.work import Work
from rankwise.core.arrays import NEVER, Floats, Ints, Mask, max_by, min_by, sum_by, union
from rankwise.traces.columns import Role


class Split(NamedTuple):
    """Each row has span, compute, exposed communication, exposed memory, idle and all communication, in ns."""

    whole: Floats
    by_step: Floats


class _Busy(NamedTuple):
    start: Ints
    end: Ints
    step: Ints
    compute: Mask
    comm: Mask


def device_ends(work: Work, steps: Steps) -> Ints:
    """When the device finished each step's work, or NEVER."""
    inside = work.on_device & (work.step >= 0)
    return max_by(work.step[inside], work.end[inside], len(steps))


def device_split(work: Work, steps: Steps) -> Split:
    """On the device, a step runs from the end of the previous step's work to the end of its own."""
    own = work.on_device
    busy = _Busy(work.start[own], work.end[own], work.step[own], work.role[own] == Role.COMPUTE, work.is_comm[own])
    inside = busy.step >= 0
    first, last = min_by(busy.step[inside], busy.start[inside], len(steps)), device_ends(work, steps)
    previous = np.roll(last, 1)
    begin = np.where(steps.opens_run | (previous == NEVER), first, np.minimum(first, previous))
    return _split(busy, int(busy.end.max() - busy.start.min()), np.maximum(last - begin, 0))


def host_split(stretches: list[Stretches], work: Work, steps: Steps, labels: Labels) -> Split:
    """For a CPU-only job: operators are its compute, and gloo's threads its communication."""
    costs = np.array([label[0] for label in labels], np.int8)
    columns = []
    for own in stretches:
        for cost in (Cost.COMPUTE, Cost.MEMORY):
            low, high = own.start[costs[own.label] == cost], own.end[costs[own.label] == cost]
            columns.append(
                (low, high, steps.locate(low), np.full(len(low), cost is Cost.COMPUTE), np.zeros(len(low), bool))
            )
    columns.append((work.start, work.end, work.step, np.zeros(len(work), bool), np.ones(len(work), bool)))
    start, end, step, compute, comm = (np.concatenate(column) for column in zip(*columns, strict=True))
    busy = _Busy(start, end, step, compute, comm)
    span = max(end.max(initial=0), steps.end[-1] - (not steps.marked)) - min(start.min(initial=-NEVER), steps.start[0])
    inside = step >= 0
    step_end = np.maximum(steps.end, max_by(step[inside], end[inside], len(steps)))
    return _split(busy, int(span), step_end - steps.reach)


def _split(busy: _Busy, span: int, step_spans: Ints) -> Split:
    whole = _rows(busy._replace(step=busy.step * 0), np.array([span]))[0]
    inside = busy.step >= 0
    return Split(whole, _rows(_Busy(*(column[inside] for column in busy)), step_spans))  # type: ignore[arg-type]


def _rows(busy: _Busy, spans: Ints) -> Floats:
    stride = int(busy.end.max(initial=0)) + 1  # moves the steps apart, so that one union serves them all
    start, end = busy.start + busy.step * stride, busy.end + busy.step * stride

    def covered(wanted: Mask | slice) -> Floats:
        low, high = union(start[wanted], end[wanted])
        return sum_by(low // stride, high - low, len(spans))

    compute, with_comm, everything = covered(busy.compute), covered(busy.compute | busy.comm), covered(slice(None))
    columns = [spans, compute, with_comm - compute, everything - with_comm, spans - everything, covered(busy.comm)]
    return np.stack(columns, 1).astype(np.float64)
