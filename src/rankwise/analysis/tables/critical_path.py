"""The chain of work that sets the job's length, and its shares by rank and by kind of work."""

from collections.abc import Iterator
from itertools import islice, pairwise
from typing import TypeVar

import numpy as np

from rankwise.analysis.job.model import Job
from rankwise.analysis.rank.graph import ORIGIN, Edges
from rankwise.analysis.rank.labels import Cost
from rankwise.analysis.results import CriticalPath, PathSegment
from rankwise.analysis.study import Study
from rankwise.core.arrays import Floats, Ints, run_bounds, sum_by

_MOST_SEGMENTS = 500  # listed in the result

_Key = TypeVar("_Key")


def critical_path(study: Study) -> CriticalPath:
    """Through the steady steps of the job's main kind."""
    job, path = study.job, _steady_path(study)
    time = _time_by_cost(study, path)
    row, total = job.node_row[path.target], max(float(time.sum()), 1)
    by_row = sum_by(row, time.sum(1) - time[:, Cost.WAIT], len(job.ranks))
    shown_step = _median_step(study)
    shown = job.nodes.step[path.target] == shown_step
    return CriticalPath(
        by_rank=_largest_shares_first(dict(zip(job.ranks, by_row.tolist(), strict=True)), total),
        by_kind=_largest_shares_first({cost.name.lower(): float(time[:, cost].sum()) for cost in Cost}, total),
        step=job.step_number(shown_step),
        segments=tuple(_segments(job, row[shown], time[shown])),
    )


def _steady_path(study: Study) -> Edges:
    """The critical edges that lead into those steps, in the order of time."""
    path = study.replay.critical_edges
    step = study.job.nodes.step[path.target]
    keep = np.flatnonzero((step >= 0) & study.main_steps.steady[step])[::-1]
    return Edges(*(column[keep] for column in path))


def _time_by_cost(study: Study, path: Edges) -> Floats:
    """A row for each node on the path, and a column for each cost."""
    job, node = study.job, path.target
    position = np.full(len(job.work), -1)
    position[node] = np.arange(len(node))
    pieces = np.flatnonzero(position[job.pieces.node] >= 0)
    cell = position[job.pieces.node[pieces]] * len(Cost) + job.piece_cost[pieces]
    time = sum_by(cell, job.pieces.time[pieces], len(node) * len(Cost)).reshape(-1, len(Cost))
    time[:, Cost.WAIT] = job.by_node(study.absent_waits.late)[node]  # for ranks with no trace
    time[:, Cost.COMMUNICATION] += job.work[node] - time.sum(1)  # a transfer is work that has no piece
    time[:, Cost.LATENCY] += np.where(path.source != ORIGIN, np.maximum(path.delay, 0), 0)
    return time


def _median_step(study: Study) -> int:
    steady = np.flatnonzero(study.main_steps.steady)
    by_length = steady[np.argsort(study.replay.step_ns[steady], kind="stable")]
    return int(by_length[(len(steady) - 1) // 2])


def _segments(job: Job, row: Ints, time: Floats) -> Iterator[PathSegment]:
    """One for each stretch of the path that stays on one rank."""
    for low, high in islice(pairwise(run_bounds(row)), _MOST_SEGMENTS):
        by_cost = time[low:high].sum(0)
        mostly = Cost(int(by_cost.argmax())).name.lower()
        yield PathSegment(rank=job.ranks[row[low]], duration_us=round(by_cost.sum()) / 1000, mostly=mostly)


def _largest_shares_first(times: dict[_Key, float], total: float) -> dict[_Key, float]:
    ordered = sorted(times, key=lambda key: -times[key])
    return {key: round(times[key] / total, 5) for key in ordered if times[key]}
