"""Which kernel, operator or pause changed on which rank between two runs."""

import numpy as np

from rankwise.analysis.job.model import Job
from rankwise.analysis.job.step_sets import StepSet
from rankwise.analysis.rank.labels import Cost
from rankwise.analysis.results import RankDelta
from rankwise.core.arrays import Floats, Ints, median, sum_by

_MOST_NAMES = 1000  # those with the most time in either run


def changes_by_rank(before: Job, old_steps: StepSet, after: Job, new_steps: StepSet) -> tuple[RankDelta, ...]:
    """For each name, the rank on which it changed most. The largest change comes first."""
    sides = ((before, old_steps), (after, new_steps))
    ranks = sorted(set.intersection(*(_recorded_ranks(job, steps) for job, steps in sides)))
    if len(ranks) < 2:
        return ()
    totals: dict[str, float] = {}
    for job, steps in sides:
        work = _own_work(job, steps)
        times_ns = sum_by(job.pieces.label[work], job.pieces.time[work], len(job.labels)).tolist()
        for label, time_ns in zip(job.labels, times_ns, strict=True):
            totals[label.name] = totals.get(label.name, 0) + time_ns
    names = sorted(totals, key=lambda name: (-totals[name], name))[:_MOST_NAMES]
    old_us, new_us = (_by_name_and_rank(job, steps, names, ranks) for job, steps in sides)
    deltas = []
    for name, old, new in zip(names, old_us, new_us, strict=True):
        change = new - old
        at = int(np.abs(change).argmax())
        if change_us := round(float(change[at]), 3):
            deltas.append(
                RankDelta(
                    name=name,
                    rank=ranks[at],
                    before_us=round(float(old[at]), 3),
                    after_us=round(float(new[at]), 3),
                    change_us=change_us,
                    others_change_us=round(median(np.delete(change, at)), 3),
                )
            )
    return tuple(sorted(deltas, key=lambda delta: (-abs(delta.change_us), delta.name)))


def _recorded_ranks(job: Job, steps: StepSet) -> set[int]:
    return {job.ranks[row] for row in np.flatnonzero(job.steps.present[:, steps.whole].any(1))}


def _own_work(job: Job, steps: StepSet) -> Ints:
    """The pieces in these steps, without the gaps that follow from other work."""
    in_steps = steps.holds(job.nodes.step[job.pieces.node])
    return np.flatnonzero(in_steps & ~job.pieces_with_cost(Cost.LATENCY, Cost.UNKNOWN))


def _by_name_and_rank(job: Job, steps: StepSet, names: list[str], ranks: list[int]) -> Floats:
    """Microseconds a step."""
    numbers = {name: number for number, name in enumerate(names)}
    number_of_label = np.array([numbers.get(label.name, len(names)) for label in job.labels], np.int64)
    work, rows = _own_work(job, steps), np.searchsorted(job.ranks, ranks)
    cell = number_of_label[job.pieces.label[work]] * len(job.ranks) + job.node_row[job.pieces.node[work]]
    table_ns = sum_by(cell, job.pieces.time[work], (len(names) + 1) * len(job.ranks)).reshape(-1, len(job.ranks))
    return table_ns[:-1, rows] / job.steps.present[:, steps.whole].sum(1)[rows] / 1000
