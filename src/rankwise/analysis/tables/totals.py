"""The largest kernels and operators of the whole job. A rank's own ten largest would not add up to these."""

import numpy as np

from rankwise.analysis.job.model import Job
from rankwise.analysis.rank.labels import WORK_COSTS, Cost
from rankwise.analysis.results import JobTotal
from rankwise.core.arrays import sum_by


def top_kernels(job: Job, most: int) -> tuple[JobTotal, ...]:
    return largest(job, WORK_COSTS, most) if job.has_device else ()


def top_operators(job: Job, most: int) -> tuple[JobTotal, ...]:
    return largest(job, (Cost.HOST,) if job.has_device else (*WORK_COSTS, Cost.HOST), most)


def largest(job: Job, costs: tuple[Cost, ...], most: int) -> tuple[JobTotal, ...]:
    """Over the whole trace, among the events with these costs."""
    pieces, ranks = job.pieces, len(job.ranks)
    numbers: dict[str, int] = {}
    name_of_label = np.array([numbers.setdefault(label.name, len(numbers)) for label in job.labels], np.int64)
    names = list(numbers)
    chosen = np.flatnonzero(job.pieces_where(lambda label: label.is_event and label.cost in costs))
    name = name_of_label[pieces.label[chosen]]
    time_ns = sum_by(name, pieces.time[chosen], len(names))
    calls = sum_by(name, pieces.calls[chosen], len(names))
    top = np.argsort(-time_ns, kind="stable")[: min(most, np.count_nonzero(time_ns))]
    # A table of the top names by rank. All other names go to one last row, which is then dropped.
    table_row = np.full(len(names), len(top))
    table_row[top] = np.arange(len(top))
    cell = table_row[name] * ranks + job.node_row[pieces.node[chosen]]
    table_us = sum_by(cell, pieces.time[chosen], (len(top) + 1) * ranks).reshape(-1, ranks) / 1000
    return tuple(
        JobTotal(
            name=names[number],
            count=round(float(calls[number]) / ranks, 3),
            mean_us=round(float(times_us.mean()), 3),
            most_us=round(float(times_us.max()), 3),
            rank=job.ranks[times_us.argmax()],
        )
        for number, times_us in zip(top.tolist(), table_us[:-1], strict=True)
    )
