"""Guesses from its traffic what each group is for.

A group that spans stages is a pipeline's. One that mostly runs all-to-alls is for experts. The rest are for data
parallelism, except that on each rank the busiest of the groups that reduce all through the step is for tensor
parallelism.
"""

from collections import defaultdict
from itertools import islice

import numpy as np

from rankwise.analysis.job.collectives import KINDS
from rankwise.analysis.job.model import Job
from rankwise.analysis.rank.labels import Cost
from rankwise.analysis.results import GroupPurpose
from rankwise.core.arrays import Ints, groups, median
from rankwise.core.collectives import Kind

_REDUCTIONS = (Kind.ALL_REDUCE, Kind.REDUCE_SCATTER)
_DATA_OR_TENSOR_KINDS = (*_REDUCTIONS, Kind.ALL_GATHER, Kind.BROADCAST)

# A group reduces all through the step if it has this many reductions in it, and the first comes before this share of
# the step's compute is done.
_FEWEST_REDUCTIONS = 4
_EARLY_SHARE = 0.25
_STEPS_TO_SAMPLE = 3  # the median over the first few steps decides


def guess_purposes(job: Job, stage: list[int] | None) -> list[GroupPurpose]:
    """By group. `stage` is by row."""
    parts = job.parts
    purposes = [GroupPurpose.OTHER] * len(job.groups)
    # By a group's first row: the number of reductions and the index of each group that may split the layers.
    tensor_candidates: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for index, group_parts in groups(job.collectives.group[parts.collective]):
        group = job.groups[index]
        commonest_kind = KINDS[np.bincount(parts.kind[group_parts]).argmax()]
        rows = np.unique(parts.row[group_parts]).tolist()
        if group.point_to_point or (stage and len({stage[row] for row in rows}) > 1):
            is_world = len(group.members or ()) == job.world_size and not group.point_to_point
            if stage and not is_world:
                purposes[index] = GroupPurpose.PIPELINE
        elif commonest_kind is Kind.ALL_TO_ALL:
            purposes[index] = GroupPurpose.EXPERT
        elif commonest_kind in _DATA_OR_TENSOR_KINDS:
            purposes[index] = GroupPurpose.DATA
            rank_parts = group_parts[parts.row[group_parts] == rows[0]]
            reductions = rank_parts[np.isin(parts.kind[rank_parts], [KINDS.index(kind) for kind in _REDUCTIONS])]
            if _reduces_early(job, reductions):
                tensor_candidates[rows[0]].append((len(reductions), index))
    for candidates in tensor_candidates.values():
        _, busiest = max(candidates)
        purposes[busiest] = GroupPurpose.TENSOR
    return purposes if job.trains else _without_gradients(job, purposes)


def _without_gradients(job: Job, purposes: list[GroupPurpose]) -> list[GroupPurpose]:
    """A server splits its layers over one set of ranks, in groups by many names. Its replicas exchange nothing."""
    serves = any(job.steps.annotated_kinds)
    tensor_members = {
        group.members for group, purpose in zip(job.groups, purposes, strict=True) if purpose is GroupPurpose.TENSOR
    }
    reductions = np.bincount(job.collectives.group[job.of_kind(*_REDUCTIONS)], minlength=len(purposes))
    for index, group in enumerate(job.groups):
        if purposes[index] is not GroupPurpose.DATA:
            continue
        if group.members in tensor_members or (serves and reductions[index]):
            purposes[index] = GroupPurpose.TENSOR
        elif serves:
            purposes[index] = GroupPurpose.OTHER
    return purposes


def _reduces_early(job: Job, reductions: Ints) -> bool:
    """Gradients are reduced from the backward pass on. A group that reduces all through the step splits the layers."""
    shares = [
        _share_of_compute_before(job, step, reductions[positions])
        if len(positions) >= _FEWEST_REDUCTIONS and _before_any_backward(job, step, reductions[positions])
        else 1.0
        for step, positions in islice(groups(job.parts.step[reductions]), _STEPS_TO_SAMPLE)
    ]
    return median(np.array(shares), default=1.0) < _EARLY_SHARE


def _before_any_backward(job: Job, step: int, rank_parts: Ints) -> bool:
    """FSDP reduces in every micro-batch's backward pass, and with many of those it begins early too."""
    return bool(job.parts.start[rank_parts].min() < job.steps.backward_begins[job.parts.row[rank_parts[0]], step])


def _share_of_compute_before(job: Job, step: int, rank_parts: Ints) -> float:
    """How much of its compute in the step a rank has done when the first of these parts starts."""
    # Nodes are sorted by trace and pieces by node, so the trace's pieces are one slice.
    trace = job.node_trace[job.parts.node[rank_parts[0]]]
    pieces = job.pieces_of_trace(trace)
    node, time = job.pieces.node[pieces], job.pieces.time[pieces]
    compute = (job.piece_cost[pieces] == Cost.COMPUTE) & (job.nodes.step[node] == step)
    done = job.nodes.end[node] <= job.parts.start[rank_parts].min()
    return float(time[compute & done].sum() / max(time[compute].sum(), 1))
