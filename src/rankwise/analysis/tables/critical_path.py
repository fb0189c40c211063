"""The chain of work that sets the job's length, and its shares by rank and by kind of work."""

from itertools import pairwise

import numpy as np

from rankwise.analysis.rank.graph import ORIGIN
from rankwise.analysis.rank.labels import Cost
from rankwise.analysis.results import CriticalPath, PathSegment
from rankwise.analysis.study import Study
from rankwise.core.arrays import changes, sum_by

_MOST_SEGMENTS = 500


def critical_path(study: Study) -> CriticalPath:
    """Through the steady steps of the job's main kind."""
    job, replay, path = study.job, study.replay, study.replay.critical_edges
    step = job.nodes.step[path.target]
    keep = np.flatnonzero((step >= 0) & study.main_steps.steady[step])[::-1]
    node, step = path.target[keep], step[keep]
    position = np.full(len(job.work), -1)
    position[node] = np.arange(len(node))
    on_path = np.flatnonzero(position[job.pieces.node] >= 0)
    cell = position[job.pieces.node[on_path]] * len(Cost) + job.piece_cost[on_path]
    time = sum_by(cell, job.pieces.time[on_path], len(node) * len(Cost)).reshape(-1, len(Cost))
    time[:, Cost.WAIT] = job.by_node(study.absent_waits.late)[node]  # for ranks with no trace
    time[:, Cost.COMMUNICATION] += job.work[node] - time.sum(1)
    time[:, Cost.LATENCY] += np.where(path.source[keep] != ORIGIN, np.maximum(path.delay[keep], 0), 0)
    total, row = max(float(time.sum()), 1), job.node_row[node]

    steady = np.flatnonzero(study.main_steps.steady)
    typical = int(steady[np.argsort(replay.step_ns[steady], kind="stable")[(len(steady) - 1) // 2]])
    shown = np.flatnonzero(step == typical)
    segments = []
    for low, high in pairwise([*np.flatnonzero(changes(row[shown])).tolist(), len(shown)][: _MOST_SEGMENTS + 1]):
        spent = time[shown[low:high]].sum(0)
        mostly = Cost(int(spent.argmax())).name.lower()
        segments.append(PathSegment(job.ranks[row[shown[low]]], round(spent.sum()) / 1000, mostly))
    by_rank = dict(zip(job.ranks, sum_by(row, time.sum(1) - time[:, Cost.WAIT], len(job.ranks)).tolist(), strict=True))
    by_kind = {cost.name.lower(): float(time[:, cost].sum()) for cost in Cost}
    return CriticalPath(
        by_rank={
            rank: round(by_rank[rank] / total, 5)
            for rank in sorted(by_rank, key=lambda rank: -by_rank[rank])
            if by_rank[rank]
        },
        by_kind={
            kind: round(by_kind[kind] / total, 5)
            for kind in sorted(by_kind, key=lambda kind: -by_kind[kind])
            if by_kind[kind]
        },
        step=job.step_number(typical),
        segments=tuple(segments),
    )
