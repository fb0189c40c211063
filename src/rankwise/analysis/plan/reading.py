"""Reads one rank's steps off its working clock: where it issues each call, waits for it, and runs backward."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rankwise.analysis.job.collectives import RECV, SEND
from rankwise.analysis.job.replay import Change
from rankwise.analysis.plan.clock import Replayed, WorkingClock
from rankwise.analysis.study import Study
from rankwise.core.arrays import NEVER, Floats, Ints, Mask, groups, max_by


class RankCalls(NamedTuple):
    """One rank's calls, in the order of their issue. Stacked, the columns are by call, step and replica."""

    part: Ints
    issued: Floats
    waited_at: Floats  # NaN where no wait was seen
    ended_by: Floats
    lead: Floats
    transfer: Floats  # NaN for a recv whose end was seen late
    follows_previous: Mask


class RankStep(NamedTuple):
    """One rank's."""

    length: float
    calls: RankCalls
    backward: Floats  # the starts of its runs, and their ends
    gradient_ready: Floats
    gradient_bytes: Ints


def replayed_with(study: Study, change: Change, rows: Ints, is_call: Mask) -> Replayed:
    job, edges = study.job, study.job.edges
    work, end = study.replay.outcome(change)
    wanted = np.append(np.isin(np.arange(len(job.ranks)), rows), False)[job.node_row]
    chosen = np.flatnonzero(wanted[edges.target])
    chosen = chosen[~is_call[edges.source[chosen]]]
    return Replayed(
        work=work,
        end=end,
        held_by=study.replay.binding_sources(end, wanted),
        free_from=max_by(edges.target[chosen], end[edges.source[chosen]], len(end)),
        is_call=is_call,
    )


def read_trace(
    study: Study, replayed: Replayed, trace: int, parts: Ints, steps: Ints
) -> Iterator[tuple[int, RankStep]]:
    job, summary = study.job, study.summaries[trace - 1]
    first_node = int(job.first_nodes[trace])
    lane = summary.graph.main_lane
    if not lane:
        return
    clock = WorkingClock(job, replayed, first_node + np.arange(lane.start, lane.stop))
    parts = parts[np.argsort(job.parts.called[parts], kind="stable")]
    calls = _read_calls(study, replayed, clock, parts)

    shift = summary.origin_ns - int(job.node_to_file_ns[trace])
    runs, gradients = summary.backward
    job_step = np.append(study.positions(study.compared[trace - 1]), -1)
    backward = clock.recorded_position(np.stack([runs.start, runs.end]) + shift)
    ready = clock.recorded_position(gradients.ready + shift)
    lane_step, lane_end = job.nodes.step[clock.lane], clock.position(replayed.end[clock.lane])
    for step in steps.tolist():
        in_step = np.flatnonzero(lane_step == step)
        if not len(in_step):
            continue
        first = in_step[0]
        opens = job.steps.opens[step] or not first
        begin = lane_end[first] - replayed.work[clock.lane[first]] if opens else lane_end[first - 1]
        length = float(lane_end[in_step[-1]] - begin)
        step_calls = RankCalls(*(column[job.parts.step[parts] == step] for column in calls))
        positions = {
            name: np.minimum(np.maximum(getattr(step_calls, name) - begin, 0), length)
            for name in ("issued", "waited_at", "ended_by")
        }
        its_gradients = job_step[gradients.step] == step
        yield (
            step,
            RankStep(
                length=length,
                calls=step_calls._replace(**positions),
                backward=backward[:, job_step[runs.step] == step] - begin,
                gradient_ready=ready[its_gradients] - begin,
                gradient_bytes=gradients.size_bytes[its_gradients],
            ),
        )


def _read_calls(study: Study, replayed: Replayed, clock: WorkingClock, parts: Ints) -> RankCalls:
    job = study.job
    node, collective = job.parts.node[parts], job.parts.collective[parts]
    arrival = node - 1
    start, end = replayed.end[arrival] - replayed.work[arrival], replayed.end[node]

    held_by = replayed.held_by[arrival]
    behind_call = (held_by >= 0) & replayed.is_call[held_by]
    issued_at = np.where(replayed.free_from[arrival] > NEVER, np.minimum(replayed.free_from[arrival], start), start)
    free = clock.arrival(issued_at)
    transfer = replayed.work[node].astype(np.float64)
    for _, queue in groups(job.collectives.group[collective]):
        if job.parts.kind[parts[queue[0]]] not in (SEND, RECV):
            free[queue[1:]] = np.maximum(free[queue[1:]], end[queue[:-1]])
            transfer[queue] = _shares_of_the_link(end[queue] - transfer[queue], end[queue])
    group = job.collectives.group[collective]
    follows_previous = behind_call & (held_by == np.roll(node, 1)) & (group != np.roll(group, 1))
    free = np.where(behind_call, np.maximum(free, replayed.end[held_by]), free)

    ended_by = clock.recorded_position(job.parts.end[parts])
    if not job.has_device:
        is_recv = job.parts.kind[parts] == RECV
        transfer[is_recv] = _gloo_recv_times(study, replayed, clock, parts[is_recv])
    return RankCalls(
        part=parts,
        issued=clock.position(issued_at),
        waited_at=clock.waits_for(node),
        ended_by=ended_by,
        lead=np.maximum(replayed.end[arrival] - free, 0),
        transfer=transfer,
        follows_previous=follows_previous,
    )


def _shares_of_the_link(start: Floats, end: Ints) -> Floats:
    """Gloo runs two of a group's transfers at once. Each gets its share of that time, as if they had taken turns."""
    times = np.concatenate([start, end])
    order = np.argsort(times, kind="stable")
    active = np.cumsum(np.where(order < len(start), 1, -1))[:-1]
    progress = np.empty(len(times))
    progress[order] = np.append(0, np.cumsum(np.diff(times[order]) / np.maximum(active, 1)))
    return progress[len(start) :] - progress[: len(start)]


def _gloo_recv_times(study: Study, replayed: Replayed, clock: WorkingClock, recvs: Ints) -> Floats:
    """Gloo's recv is seen to end only when it is waited for. So it times its transfer only if the rank stood still."""
    job = study.job
    released, end = job.parts.start[job.collectives.last[job.parts.collective[recvs]]], job.parts.end[recvs]
    worked = clock.recorded_position(end) - clock.recorded_position(released)
    node = job.parts.node[recvs]
    changed_by = (replayed.work[node].sum() + 1) / (job.work[node].sum() + 1)
    return np.where(worked <= (end - released) / 2, np.maximum(end - released, 0) * changed_by, np.nan)
