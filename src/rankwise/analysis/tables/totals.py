"""The largest kernels and operators of the whole job. A rank's own ten largest would not add up to these."""

import numpy as np

from rankwise.analysis.rank.labels import WORK_COSTS, Cost
from rankwise.analysis.results import JobTotal
from rankwise.analysis.study import Study
from rankwise.core.arrays import sum_by


def top_kernels(study: Study, most: int) -> tuple[JobTotal, ...]:
    return largest(study, WORK_COSTS, most) if study.job.has_device else ()


def top_operators(study: Study, most: int) -> tuple[JobTotal, ...]:
    return largest(study, (Cost.HOST,) if study.job.has_device else (*WORK_COSTS, Cost.HOST), most)


def largest(study: Study, costs: tuple[Cost, ...], most: int) -> tuple[JobTotal, ...]:
    """Over the whole trace, among the events with these costs."""
    job, summaries, ranks = study.job, study.summaries, len(study.job.ranks)
    numbers: dict[str, int] = {}
    for label in job.labels:
        numbers.setdefault(label.name, len(numbers))
    names = list(numbers)
    name_of = [numbers[label.name] if label.is_event and label.cost in costs else -1 for label in job.labels]
    # From here on, arrays have an item for each of each trace's labels.
    name = np.array(name_of, np.int32)[np.concatenate(job.trace_labels)]
    chosen = name >= 0
    name = name[chosen]
    row = np.repeat(job.trace_row[1:-1], [len(summary.labels) for summary in summaries])[chosen]
    times = np.concatenate([summary.time_by_label for summary in summaries])[chosen]
    time_ns = sum_by(name, times, len(names))
    calls = sum_by(name, np.concatenate([summary.calls_by_label for summary in summaries])[chosen], len(names))
    top = np.argsort(-time_ns, kind="stable")[: min(most, np.count_nonzero(time_ns))]
    # A table of the top names by rank. All other names go to one last row, which is then dropped.
    table_row = np.full(len(names), len(top))
    table_row[top] = np.arange(len(top))
    table_us = sum_by(table_row[name] * ranks + row, times, (len(top) + 1) * ranks).reshape(-1, ranks) / 1000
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
