"""Infers from the traffic what each rank's job is: its pipeline stage, and what its groups are for.

A job is a pipeline if most of its ranks send and receive. A stage opens its step with a recv from the stage before it,
so following those recvs back gives each rank's stage. Ranks at one stage that run much the same work have one role,
and only they are compared with each other. What the groups are for is in `purposes`.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rankwise.analysis.job.collectives import KINDS, RECV, SEND
from rankwise.analysis.job.model import Job
from rankwise.analysis.job.purposes import guess_purposes
from rankwise.analysis.rank.labels import Cost
from rankwise.analysis.results import GroupPurpose
from rankwise.core.arrays import Floats, Ints, add_by, groups, min_by, ordinals, row_numbers
from rankwise.core.long_arrays import blocks

_PIPELINE_RANKS_SHARE = 0.75  # more of the ranks than this must send or receive, for the job to be a pipeline
_LEAST_COMMON_SHARE = 0.5  # of their kernels or collectives, for two ranks to be peers
_PURPOSE_OF_WORD = {
    **dict.fromkeys(("dp", "ddp", "fsdp", "hsdp", "data", "replicate"), GroupPurpose.DATA),
    **dict.fromkeys(("tp", "tensor"), GroupPurpose.TENSOR),
    **dict.fromkeys(("pp", "pipeline"), GroupPurpose.PIPELINE),
    **dict.fromkeys(("ep", "expert"), GroupPurpose.EXPERT),
}

_UsualCalls = dict[int, int]  # for each kind of collective that a rank has in most steps: the most of it in one step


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
    parts_by_row = _parts_by_row(job)
    usual_calls = [_usual_calls(job, row, rank_parts) for row, rank_parts in enumerate(parts_by_row)]
    positions, stage = _pipeline_positions(job, parts_by_row, usual_calls)
    labels = [labels_by_name.get(group.name or "") for group in job.groups]
    purposes = [purpose_of(label) or guess for label, guess in zip(labels, guess_purposes(job, stage), strict=True)]
    return Layout(stage=stage, role=_roles(job, positions, usual_calls), purposes=purposes, labels=labels)


def purpose_of(label: str | None) -> GroupPurpose | None:
    """From a name such as `mesh_dp_shard` or `TENSOR_MODEL_PARALLEL_GROUP`, if it names just one."""
    words = re.findall("[a-z]+", (label or "").lower())
    named = {_PURPOSE_OF_WORD[word] for word in words if word in _PURPOSE_OF_WORD}
    return named.pop() if len(named) == 1 else None


def part_ordinals(job: Job) -> Ints:
    """By part: how many of its kind come before it on its rank, in its step."""
    return ordinals(row_numbers(job.parts.row, job.parts.step, job.parts.kind))


def part_places(job: Job, layout: Layout, ordinal: Ints) -> Ints:
    """By part: a number that is the same for peers' parts at the same place in one step."""
    return row_numbers(np.array(layout.role)[job.parts.row], job.parts.step, job.parts.kind, ordinal)


def _parts_by_row(job: Job) -> list[Ints]:
    """Each rank's parts within steps. A send that spills over from the step before says nothing about this one."""
    parts = job.parts
    first_step = min_by(parts.collective, parts.step, len(job.collectives.kind))[parts.collective]
    counts = (parts.step >= 0) & ~((parts.step > first_step) & (parts.kind == SEND))
    found = {row: rank_parts[counts[rank_parts]] for row, rank_parts in groups(parts.row)}
    return [found.get(row, np.zeros(0, np.int64)) for row in range(len(job.ranks))]


def _usual_calls(job: Job, row: int, rank_parts: Ints) -> _UsualCalls:
    usual = {}
    for kind, positions in groups(job.parts.kind[rank_parts]):
        by_step = np.bincount(job.parts.step[rank_parts[positions]])
        if (by_step > 0).sum() >= job.steps.present[row].sum() / 2:
            usual[kind] = int(by_step.max())
    return usual


def _pipeline_positions(
    job: Job, parts_by_row: list[Ints], usual_calls: list[_UsualCalls]
) -> tuple[list[object], list[int] | None]:
    """By row: what tells its place in a pipeline, and its stage where the order of the stages is known."""
    if job.steps.backward.any():  # in training, every stage both sends and receives
        in_pipeline = sum(SEND in calls and RECV in calls for calls in usual_calls)
    else:
        in_pipeline = sum(SEND in calls or RECV in calls for calls in usual_calls)
    no_pipeline: list[object] = [None] * len(job.ranks)
    if in_pipeline <= _PIPELINE_RANKS_SHARE * len(job.ranks):
        return no_pipeline, None
    stage = _stages(job, parts_by_row)
    if stage is None:
        by_traffic: list[object] = [
            (calls.get(SEND), _opens_with_recv(job, rank_parts))
            for calls, rank_parts in zip(usual_calls, parts_by_row, strict=True)
        ]
        return by_traffic, None
    stage_sizes = set(Counter(stage).values())
    # One rank that collects something from the others is no stage.
    has_collector = len(job.ranks) == job.world_size and len(stage_sizes) > 1 and min(stage_sizes) == 1
    if len(set(stage)) == 1 or has_collector:
        return no_pipeline, None
    return list(stage), stage


def _roles(job: Job, positions: list[object], usual_calls: list[_UsualCalls]) -> list[int]:
    """Ranks in one position are peers if they run mostly the same kernels, or mostly the same collectives."""
    kernels = _kernel_calls_per_step(job)
    collectives = np.array([[calls.get(kind, 0) for kind in range(len(KINDS))] for calls in usual_calls], float)

    def are_peers(one: int, other: int) -> bool:
        if positions[one] != positions[other]:
            return False
        return _mostly_alike(collectives[one], collectives[other]) or _mostly_alike(kernels[one], kernels[other])

    first_rows: list[int] = []  # by role
    roles = []
    for row in range(len(job.ranks)):
        role = next((role for role, first in enumerate(first_rows) if are_peers(row, first)), None)
        if role is None:
            role = len(first_rows)
            first_rows.append(row)
        roles.append(role)
    # A rank that is like no other is still compared, with the commonest role in its position.
    ranks_in_role = Counter(roles)
    for row in range(len(roles)):
        if ranks_in_role[roles[row]] == 1:
            in_position = (role for role, first in enumerate(first_rows) if positions[first] == positions[row])
            roles[row] = max(in_position, key=lambda role: ranks_in_role[role])
    return roles


def _kernel_calls_per_step(job: Job) -> Floats:
    """By row and label."""
    shape = (len(job.ranks), len(job.labels))
    calls, is_compute = np.zeros(shape), job.pieces_with_cost(Cost.COMPUTE)
    for block in blocks(len(is_compute)):
        compute = block.start + np.flatnonzero(is_compute[block])
        row = job.node_row.take(job.pieces.node.take(compute)).astype(np.int64)
        add_by(calls.ravel(), row * len(job.labels) + job.pieces.label.take(compute), job.pieces.calls.take(compute))
    calls /= job.steps.present.sum(1, keepdims=True)
    return calls


def _mostly_alike(counts: Floats, other_counts: Floats) -> bool:
    in_both, in_either = np.minimum(counts, other_counts).sum(), np.maximum(counts, other_counts).sum()
    return bool(in_both >= _LEAST_COMMON_SHARE * in_either)


def _opening_recvs(job: Job, rank_parts: Ints) -> Iterator[int | None]:
    """For each step, the recv that finished before any send began. The first stage has none."""
    parts = job.parts
    for _, positions in groups(parts.step[rank_parts]):
        in_step = rank_parts[positions]
        sends, recvs = in_step[parts.kind[in_step] == SEND], in_step[parts.kind[in_step] == RECV]
        first = int(recvs[parts.end[recvs].argmin()]) if len(recvs) else None
        if first is not None and (parts.end[first] <= parts.start[sends]).all():
            yield first
        else:
            yield None


def _opens_with_recv(job: Job, rank_parts: Ints) -> bool:
    """In most steps."""
    recvs = list(_opening_recvs(job, rank_parts))
    return sum(recv is not None for recv in recvs) > len(recvs) / 2


def _upstream_ranks(job: Job, parts_by_row: list[Ints]) -> dict[int, int | None] | None:
    """By rank: the sender of its usual opening recv, if it has one. None if the traces do not name some sender."""
    upstream: dict[int, int | None] = {}
    for rank, rank_parts in zip(job.ranks, parts_by_row, strict=True):
        senders: Counter[int | None] = Counter()
        for recv in _opening_recvs(job, rank_parts):
            ends = () if recv is None else job.groups[job.collectives.group[job.parts.collective[recv]]].members
            if ends is None:
                return None
            senders[next((end for end in ends if end != rank), None)] += 1
        upstream[rank] = senders.most_common(1)[0][0] if senders else None
    return upstream


def _stages(job: Job, parts_by_row: list[Ints]) -> list[int] | None:
    """By row: how many ranks are upstream of it. None if a sender is unknown, or the senders form a ring."""
    upstream = _upstream_ranks(job, parts_by_row)
    if upstream is None:
        return None
    stages = []
    for rank in job.ranks:
        stage, receiver, sender = 0, rank, upstream[rank]
        while sender is not None and sender in upstream:
            stage, receiver, sender = stage + 1, sender, upstream[sender]
            if stage > len(upstream):
                return None
        if sender is not None:
            # With the stage before missing, take it that stages are evenly spaced from the lowest ranks up.
            stage += max(receiver // abs(receiver - sender), 1)
        stages.append(stage)
    return stages
