"""Infers from the traffic what each rank's job is: its pipeline stage, and what its groups are for."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from rankwise.analysis.job.collectives import KINDS
from rankwise.analysis.job.model import Job
from rankwise.analysis.rank.labels import Cost
from rankwise.analysis.results import GroupPurpose
from rankwise.core.arrays import Ints, groups, median, min_by, sum_by
from rankwise.core.collectives import Kind

_SEND, _RECV = KINDS.index(Kind.SEND), KINDS.index(Kind.RECV)
_MOST_RANKS = 0.75  # the share of the ranks that must send or receive, for the job to be a pipeline
_MOSTLY = 0.5
_PURPOSES = {
    **dict.fromkeys(("dp", "ddp", "fsdp", "hsdp", "data", "replicate"), GroupPurpose.DATA),
    **dict.fromkeys(("tp", "tensor"), GroupPurpose.TENSOR),
    **dict.fromkeys(("pp", "pipeline"), GroupPurpose.PIPELINE),
    **dict.fromkeys(("ep", "expert"), GroupPurpose.EXPERT),
}


@dataclass(frozen=True)
class Layout:
    stage: list[int] | None  # by row; None with no pipeline, or one whose order the traces do not give
    role: list[int]  # by row: ranks with the same role do the same job
    purposes: list[GroupPurpose]  # by group
    labels: list[str | None]  # by group: what the job calls it

    @property
    def peer_sets(self) -> list[Ints]:
        return [rows for _, rows in groups(np.array(self.role))]


def infer_layout(job: Job, labels_by_name: dict[str, str]) -> Layout:
    parts = job.parts
    # A send that spills over from the step before says nothing about this one.
    spilt = parts.step > min_by(parts.collective, parts.step, len(job.collectives.kind))[parts.collective]
    telling = (parts.step >= 0) & ~(spilt & (parts.kind == _SEND))
    own_shares = {row: rows[telling[rows]] for row, rows in groups(parts.row)}
    by_row = [own_shares.get(row, np.zeros(0, np.int64)) for row in range(len(job.ranks))]
    habits = [_habits(job, row, rows) for row, rows in enumerate(by_row)]
    positions, stage = _positions(job, by_row, habits)
    labels = [labels_by_name.get(group.name or "") for group in job.groups]
    purposes = [purpose_of(label) or guess for label, guess in zip(labels, _purposes(job, stage), strict=True)]
    return Layout(stage, _roles(job, positions, habits), purposes, labels)


def _positions(job: Job, by_row: list[Ints], habits: list[dict[int, int]]) -> tuple[list[object], list[int] | None]:
    """By row: what tells its place in a pipeline, and its stage where the order of the stages is known."""
    needed = all if job.steps.backward.any() else any  # in training, every stage both sends and receives
    in_pipeline = sum(needed(kind in habit for kind in (_SEND, _RECV)) for habit in habits)
    no_pipeline: list[object] = [None] * len(habits)
    if in_pipeline <= _MOST_RANKS * len(habits):
        return no_pipeline, None
    stage = _stages(job, by_row)
    if stage is None:
        return [
            (habit.get(_SEND), _opens_with_recv(job, rows)) for habit, rows in zip(habits, by_row, strict=True)
        ], None
    sizes = set(Counter(stage).values())
    if len(set(stage)) == 1 or (len(job.ranks) == job.world_size and len(sizes) > 1 and min(sizes) == 1):
        return no_pipeline, None  # one rank that collects something from the others is no stage
    return list(stage), stage


def _roles(job: Job, positions: list[object], habits: list[dict[int, int]]) -> list[int]:
    """Ranks in one position are peers if they run mostly the same kernels, or mostly the same collectives."""
    work = np.flatnonzero(job.costing(Cost.COMPUTE))
    cell = job.node_row[job.pieces.node[work]] * len(job.labels) + job.pieces.label[work]
    calls = sum_by(cell, job.pieces.calls[work], len(habits) * len(job.labels)).reshape(len(habits), -1)
    calls /= job.steps.present.sum(1, keepdims=True)
    counts = np.array([[habit.get(kind, 0) for kind in range(len(KINDS))] for habit in habits], float)

    def alike(one: int, other: int) -> bool:
        return positions[one] == positions[other] and any(
            np.minimum(table[one], table[other]).sum() >= _MOSTLY * np.maximum(table[one], table[other]).sum()
            for table in (counts, calls)
        )

    leaders: list[int] = []
    role = []
    for row in range(len(habits)):
        known = next((number for number, leader in enumerate(leaders) if alike(row, leader)), len(leaders))
        if known == len(leaders):
            leaders.append(row)
        role.append(known)
    # A rank that is like no other is still compared, with the commonest role in its position.
    size = Counter(role)
    for row, own in enumerate(role):
        if size[own] == 1:
            beside = (number for number, leader in enumerate(leaders) if positions[leader] == positions[row])
            role[row] = max(beside, key=lambda number: size[number])
    return role


def purpose_of(label: str | None) -> GroupPurpose | None:
    """From a name such as `mesh_dp_shard` or `TENSOR_MODEL_PARALLEL_GROUP`, if it names just one."""
    named = {_PURPOSES[word] for word in re.findall("[a-z]+", (label or "").lower()) if word in _PURPOSES}
    return named.pop() if len(named) == 1 else None


def _habits(job: Job, row: int, rows: Ints) -> dict[int, int]:
    """The kinds of collective that a rank has in most steps, and the most of each in one step."""
    counts = ((kind, np.bincount(job.parts.step[rows[own]])) for kind, own in groups(job.parts.kind[rows]))
    return {kind: int(count.max()) for kind, count in counts if 2 * (count > 0).sum() >= job.steps.present[row].sum()}


def _opening_recv(job: Job, rows: Ints) -> list[int | None]:
    """For each step, the recv that finished before any send began. The first stage has none."""
    parts, found = job.parts, []
    for _, positions in groups(parts.step[rows]):
        own = rows[positions]
        sends, recvs = own[parts.kind[own] == _SEND], own[parts.kind[own] == _RECV]
        first = int(recvs[parts.end[recvs].argmin()]) if len(recvs) else None
        found.append(first if first is not None and parts.end[first] <= parts.start[sends].min(initial=2**62) else None)
    return found


def _opens_with_recv(job: Job, rows: Ints) -> bool:
    found = _opening_recv(job, rows)
    return 2 * sum(share is not None for share in found) > len(found)


def _stages(job: Job, by_row: list[Ints]) -> list[int] | None:
    upstream: dict[int, int | None] = {}
    for rank, rows in zip(job.ranks, by_row, strict=True):
        votes: Counter[int | None] = Counter()
        for share in _opening_recv(job, rows):
            ends = () if share is None else job.groups[job.collectives.group[job.parts.collective[share]]].members
            if ends is None:
                return None
            votes[next((end for end in ends if end != rank), None)] += 1
        upstream[rank] = votes.most_common(1)[0][0] if votes else None
    stages = []
    for rank in job.ranks:
        depth = 0
        while (previous := upstream[rank]) is not None and previous in upstream and depth <= len(upstream):
            rank, depth = previous, depth + 1
        if depth > len(upstream):
            return None
        # With the stage before missing, take it that stages are evenly spaced from the lowest ranks up.
        stages.append(depth if previous is None else depth + max(rank // abs(rank - previous), 1))
    return stages


def _purposes(job: Job, stage: list[int] | None) -> list[GroupPurpose]:
    collectives, parts = job.collectives, job.parts
    purposes = [GroupPurpose.OTHER] * len(job.groups)
    within_stage: dict[int, list[tuple[int, int]]] = defaultdict(list)
    early = set()
    for group, rows in groups(collectives.group[parts.collective]):
        kind = KINDS[np.bincount(parts.kind[rows]).argmax()]
        members = np.unique(parts.row[rows]).tolist()
        if job.groups[group].point_to_point or (stage and len({stage[row] for row in members}) > 1):
            spans_all = len(job.groups[group].members or ()) == job.world_size and not job.groups[group].point_to_point
            purposes[group] = GroupPurpose.PIPELINE if stage and not spans_all else GroupPurpose.OTHER
        elif kind is Kind.ALL_TO_ALL:
            purposes[group] = GroupPurpose.EXPERT
        elif kind in (Kind.ALL_REDUCE, Kind.ALL_GATHER, Kind.REDUCE_SCATTER, Kind.BROADCAST):
            purposes[group] = GroupPurpose.DATA
            own = rows[parts.row[rows] == members[0]]
            reduces = own[np.isin(parts.kind[own], [KINDS.index(Kind.ALL_REDUCE), KINDS.index(Kind.REDUCE_SCATTER)])]
            within_stage[members[0]].append((len(reduces), group))
            if _reduces_early(job, reduces):
                early.add(group)
    for candidates in within_stage.values():
        if busiest := max((each for each in candidates if each[1] in early), default=None):
            purposes[busiest[1]] = GroupPurpose.TENSOR
    return purposes if job.trains else _without_gradients(job, purposes)


def _without_gradients(job: Job, purposes: list[GroupPurpose]) -> list[GroupPurpose]:
    """A server splits its layers over one set of ranks, in groups by many names. Its replicas exchange nothing."""
    serves = any(job.steps.annotated_kinds)
    splitting = {
        group.members for group, purpose in zip(job.groups, purposes, strict=True) if purpose is GroupPurpose.TENSOR
    }
    reduces = np.bincount(
        job.collectives.group[job.of_kind(Kind.ALL_REDUCE, Kind.REDUCE_SCATTER)], minlength=len(purposes)
    )
    for index, group in enumerate(job.groups):
        if purposes[index] is GroupPurpose.DATA and (group.members in splitting or (serves and reduces[index])):
            purposes[index] = GroupPurpose.TENSOR
        elif purposes[index] is GroupPurpose.DATA and serves:
            purposes[index] = GroupPurpose.OTHER
    return purposes


def _reduces_early(job: Job, reduces: Ints) -> bool:
    """Gradients are reduced from the backward pass on. A group that reduces all through the step splits the layers."""
    parts = job.parts
    firsts = []
    for step, positions in groups(parts.step[reduces]):
        nodes = parts.node[reduces[positions]]
        trace = job.node_trace[nodes[0]]
        low, high = np.searchsorted(job.node_trace, [trace, trace + 1])
        pieces = slice(*np.searchsorted(job.pieces.node, [low, high]))
        node, time = job.pieces.node[pieces], job.pieces.time[pieces]
        own = (job.piece_cost[pieces] == Cost.COMPUTE) & (job.nodes.step[node] == step)
        before = time[own & (job.nodes.end[node] <= parts.start[reduces[positions]].min())].sum()
        firsts.append(before / max(time[own].sum(), 1) if len(nodes) >= 4 else 1.0)
        if len(firsts) == 3:
            break
    return median(np.array(firsts), 1.0) < 0.25
