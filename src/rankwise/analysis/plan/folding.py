"""Folds the replay's graph into a program for each stage.

Each rank's steady steps are read off its working clock. The steps in which all of a stage's replicas make the same
calls are then stacked. Where the recording shows no wait for a call, a rule says where it is needed, since a change
may bring that wait out.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rankwise.analysis.findings.confidence import why_not_comparable
from rankwise.analysis.job.collectives import KINDS, RECV, SEND
from rankwise.analysis.job.replay import Change
from rankwise.analysis.plan.mesh import Mesh, find_mesh, groups_in_plan
from rankwise.analysis.plan.program import JUST_AFTER, Call, Gradients, Landmarks, Message, Program, UnsupportedError
from rankwise.analysis.plan.reading import RankCalls, RankStep, read_trace, replayed_with
from rankwise.analysis.results import GroupPurpose
from rankwise.analysis.study import Study
from rankwise.core.arrays import Floats, Ints, Mask, groups, median, stacked
from rankwise.core.collectives import Kind
from rankwise.core.text import numbered

_MOST_STEPS = 32  # more add little, and cost time in every plan
_MOST_UNRECORDED_SHARE = 0.02  # of the ranks' time
# A reduction below both this size and this share of the largest carries a norm or a metric, and no gradients.
_LEAST_GRADIENT_BYTES, _LEAST_GRADIENT_SHARE = 4096, 0.01


@dataclass(frozen=True)
class Folded:
    programs: list[Program]  # by stage
    landmarks: list[Landmarks]
    mesh: Mesh
    steps: Ints  # the job's steps that the programs hold
    shows_all_backward_work: bool  # on a device, that takes the launches


def fold(study: Study, change: Change, most_replicas: int | None = None) -> Folded:
    """The job once the change is made. With `most_replicas`, only those that come last most often are followed."""
    _check_evidence(study)
    job, mesh = study.job, find_mesh(study)
    rows = mesh.rows[:, _latest_replicas(study, mesh, most_replicas or mesh.replicas)]
    steps = np.flatnonzero(study.main_steps.steady)[:_MOST_STEPS]
    is_call = (groups_in_plan(study)[job.collectives.group] & (job.collectives.group_size > 1))[job.parts.collective]
    chosen_parts = np.flatnonzero(is_call & np.isin(job.parts.row, rows))
    call_nodes = np.zeros(len(job.work), bool)
    call_nodes[job.parts.node[chosen_parts]] = True
    replayed = replayed_with(study, change, rows, call_nodes)

    read: dict[tuple[int, int], RankStep] = {}
    by_trace = {trace: chosen_parts[found] for trace, found in groups(job.node_trace[job.parts.node[chosen_parts]])}
    for trace, rank in enumerate((recording.rank for recording in study.compared), start=1):
        if rank in rows:
            for step, found in read_trace(study, replayed, trace, by_trace.get(trace, chosen_parts[:0]), steps):
                read[rank, step] = found
    steps = _alike_steps(study, read, rows, steps)
    stage_of = np.array(study.layout.stage or [0] * len(job.ranks))
    stages = [
        _stage(study, [[read[row, step] for row in stage_rows] for step in steps.tolist()], stage_of)
        for stage_rows in rows.tolist()
    ]
    return Folded(
        [program for program, _ in stages],
        [landmarks for _, landmarks in stages],
        mesh,
        steps,
        job.has_launches or not job.has_device,
    )


def _check_evidence(study: Study) -> None:
    job = study.job
    if job.world_size == 1:
        raise UnsupportedError(
            "A plan needs the job's collectives, and this is one process's trace. Record at least two ranks."
        )
    if absent := set(range(job.world_size)) - set(job.ranks):
        raise UnsupportedError(
            f"There is no usable trace for {numbered('rank', absent)}, so waiting for those cannot be told from "
            "transfer. Record every rank over the same steps."
        )
    if obstacle := why_not_comparable(study):
        raise UnsupportedError(f"Too little evidence for a plan: {obstacle}.")
    if not job.steps.marked:
        raise UnsupportedError("The traces mark no steps. Call profiler.step() after each, or give --step-marker.")
    if study.unrecorded_waits.wait.sum() > _MOST_UNRECORDED_SHARE * job.steps.length.sum() * len(job.ranks):
        raise UnsupportedError(
            "The ranks wait for each other in something that the traces do not show, so a plan cannot follow it. "
            "`rankwise analyze` says where."
        )
    has_exchanges = job.of_kind(Kind.SEND)[job.collectives.step >= 0].any()
    if has_exchanges and study.layout.stage is None:
        raise UnsupportedError(
            "The ranks send to each other, and the traces show no order of pipeline stages. Record with "
            "`rankwise record`, which names each send's peer."
        )


def _latest_replicas(study: Study, mesh: Mesh, most: int) -> Ints:
    """The first replica, whose groups stand for all, and those that the others waited for longest."""
    job, collectives = study.job, study.job.collectives
    lateness = np.bincount(job.parts.row[collectives.last], collectives.wait, len(job.ranks))[mesh.rows].sum(0)
    lateness[0] = np.inf
    return np.sort(np.argsort(-lateness, kind="stable")[:most])


def _alike_steps(study: Study, read: dict[tuple[int, int], RankStep], rows: Ints, steps: Ints) -> Ints:
    """The steps in which every stage makes its usual calls on all its replicas."""
    job = study.job

    def calls_of(row: int, step: int) -> bytes | None:
        if (row, step) not in read:
            return None
        parts = read[row, step].calls.part
        return job.parts.kind[parts].tobytes() if job.collectives.complete[job.parts.collective[parts]].all() else None

    alike = np.ones(len(steps), bool)
    for stage_rows in rows.tolist():
        calls = [[calls_of(row, step) for row in stage_rows] for step in steps.tolist()]
        ((usual, _),) = Counter(found for in_step in calls for found in in_step).most_common(1)
        alike &= [usual is not None and set(in_step) == {usual} for in_step in calls]
    if not alike.any():
        raise UnsupportedError(
            "There is no step in which the replicas make the same calls, all matched. "
            "Record every rank over 5 training steps or more, with `rankwise record`."
        )
    return steps[alike]


def _stage(study: Study, cells: list[list[RankStep]], stage_of: Ints) -> tuple[Program, Landmarks]:
    """`cells` is by step and replica."""
    flat, shape = [cell for in_step in cells for cell in in_step], (len(cells), len(cells[0]))

    def by_cell(values: Floats) -> Floats:
        """From one cell's values after another's, to an array by value, step and replica."""
        return np.moveaxis(values.reshape(*shape, len(values) // len(flat)), 2, 0)

    length = np.array([cell.length for cell in flat]).reshape(shape)
    runs = np.full((2, max(cell.backward.shape[1] for cell in flat), len(flat)), np.nan)
    for index, cell in enumerate(flat):
        runs[:, : cell.backward.shape[1], index] = cell.backward
    gradients = Gradients(np.zeros(0), np.zeros((0, *shape)))
    if len({len(cell.gradient_bytes) for cell in flat}) == 1:
        ready = by_cell(np.concatenate([cell.gradient_ready for cell in flat]))
        gradients = Gradients(flat[0].gradient_bytes.astype(np.float64), ready)
    starts, ends = runs.reshape(2, runs.shape[1], *shape)
    landmarks = Landmarks(starts, ends, gradients)

    table = RankCalls(*map(by_cell, stacked([cell.calls for cell in flat])))  # type: ignore[arg-type]
    calls = _calls(study, table, landmarks, length, stage_of)
    update = length - landmarks.last_end if len(starts) else np.zeros(shape)
    return Program(length, tuple(calls), update), landmarks


def _calls(study: Study, table: RankCalls, landmarks: Landmarks, length: Floats, stage_of: Ints) -> Iterator[Call]:
    job, parts = study.job, table.part[:, 0, 0]
    collective, kind = job.parts.collective[parts], job.parts.kind[parts]
    group, size_bytes = job.collectives.group[collective], job.collectives.size_bytes[collective]
    is_data = np.array(study.layout.purposes)[group] == GroupPurpose.DATA
    reduces = is_data & job.of_kind(Kind.ALL_REDUCE, Kind.REDUCE_SCATTER)[collective]
    largest_bytes = np.fmax.reduce(size_bytes[reduces], initial=0)
    is_tiny = size_bytes < min(_LEAST_GRADIENT_BYTES, _LEAST_GRADIENT_SHARE * largest_bytes)
    first_backward = np.fmin.reduce(landmarks.starts, initial=np.inf)
    carries_gradients = reduces & ~is_tiny & (table.issued.mean((1, 2)) >= first_backward.mean())
    waited_for = (~np.isnan(table.waited_at)).mean((1, 2)) >= 1 / 2
    if not job.has_device:  # gloo's send is waited for at some later time, when it has long been over
        waited_for &= kind != SEND
    gathers = is_data & job.of_kind(Kind.ALL_GATHER)[collective]

    by_rule = table.issued + JUST_AFTER
    by_rule[carries_gradients] = np.maximum(by_rule[carries_gradients], landmarks.last_end + JUST_AFTER)
    by_rule[gathers] = _gathers_needed(table.issued[gathers])
    transfer = _with_unseen_filled(table.transfer, kind == RECV)
    stage = stage_of[job.parts.row[parts[0]]] if len(parts) else 0
    for index in range(len(parts)):
        issued, waited_at = table.issued[index], table.waited_at[index]
        needed = by_rule[index]
        if waited_for[index]:
            distance = waited_at - issued
            needed = issued + np.maximum(np.nan_to_num(distance, nan=median(distance[~np.isnan(distance)])), JUST_AFTER)
        needed = np.where(waited_for[index] & ~np.isnan(waited_at), needed, np.maximum(needed, table.ended_by[index]))
        members = job.groups[group[index]].members or ()
        route = None
        if kind[index] in (SEND, RECV):
            peer = max((int(stage_of[member]) for member in members), key=lambda other: other != stage)
            route = (int(stage), peer) if kind[index] == SEND else (peer, int(stage))
        message = Message(
            group=int(group[index]),
            kind=KINDS[kind[index]],
            size_bytes=float(size_bytes[index]),
            group_size=int(job.collectives.group_size[collective[index]]),
        )
        yield Call(
            message=message,
            recorded=message,
            issued=issued,
            needed=np.minimum(needed, length + JUST_AFTER),
            lead=table.lead[index],
            transfer=transfer[index],
            joins_replicas=bool(is_data[index]) or len(members) == job.world_size > 2,
            carries_gradients=bool(carries_gradients[index]),
            waited_for=bool(waited_for[index]),
            follows_previous=bool(table.follows_previous[index].mean() >= 1 / 2),
            route=route,
        )


def _gathers_needed(issued: Floats) -> Floats:
    """FSDP asks for the next unit's weights as it begins to use this one's. That is after at most one unit's work."""
    if len(issued) < 2:
        return issued + JUST_AFTER
    distance = np.diff(issued, axis=0)
    usual = np.quantile(distance, 0.75, axis=0)
    return issued + np.concatenate([np.minimum(distance, 2 * usual), usual[None]]) + JUST_AFTER


def _with_unseen_filled(transfer: Floats, is_recv: Mask) -> Floats:
    """A recv whose transfer was not seen takes the mean of the others."""
    seen = transfer[is_recv][~np.isnan(transfer[is_recv])]
    return np.nan_to_num(transfer, nan=seen.mean() if len(seen) else 0)
