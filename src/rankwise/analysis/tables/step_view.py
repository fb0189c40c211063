"""One step of every rank as coarse spans on one clock, small enough for a page."""

from typing import NamedTuple

import numpy as np

from rankwise.analysis.job.collectives import KINDS
from rankwise.analysis.job.model import Job
from rankwise.analysis.rank.labels import Cost
from rankwise.analysis.results import Evidence
from rankwise.analysis.study import Study
from rankwise.core.arrays import Ints, argmax_by, changes, groups, innermost, sum_by

HOST_LANE, DEVICE_LANE, COMM_LANE = range(3)
SPAN_KINDS = [*(cost.name.lower() for cost in Cost), "pause"]


class Spans(NamedTuple):
    row: Ints
    lane: Ints
    start: Ints
    end: Ints
    cost: Ints  # position in SPAN_KINDS
    name: Ints  # position in `span_names`
    critical: Ints


class StepView(NamedTuple):
    spans: Spans  # by row and lane, in the order to draw them
    sampled: bool  # some lanes had too many spans, and show what was running at even intervals


def span_names(job: Job) -> list[str]:
    return [*(name for _, name, *_ in job.labels), *map(str, KINDS)]


def locate(job: Job, evidence: Evidence) -> tuple[int, int] | None:
    """The step that holds a piece of evidence, and its time on the job's clock."""
    nodes = np.flatnonzero((job.node_row == job.ranks.index(evidence.rank)) & (job.nodes.step >= 0))
    nodes = nodes[job.steps.number[job.nodes.step[nodes]] == (evidence.step or 0)]
    if not len(nodes):
        return None
    time = round(evidence.time_us * 1000) - job.node_to_file_ns[job.node_trace[nodes]]
    nearest = np.abs(time - job.nodes.end[nodes]).argmin()
    return int(job.nodes.step[nodes[nearest]]), int(time[nearest])


def view_step(study: Study, step: int, most_spans: int) -> StepView:
    job = study.job
    critical = np.zeros(len(job.work), np.int64)
    critical[study.replay.critical_edges.target] = 1
    parts = (*_work(job, step, critical), *_collectives(job, step, critical))
    spans = Spans(*(np.concatenate(column) for column in zip(*parts, strict=True)))
    spans = Spans(*(column[spans.end > spans.start] for column in spans))
    order = np.lexsort((-spans.end, spans.start, spans.lane, spans.row))
    spans = Spans(*(column[order] for column in spans))
    if len(order) <= most_spans:
        return StepView(spans, sampled=False)
    lanes = list(groups(spans.row * 3 + spans.lane))
    bounds = np.linspace(spans.start.min(), spans.end.max(), max(most_spans // len(lanes), 4) + 1).astype(np.int64)
    kept = [_sampled(Spans(*(column[own] for column in spans)), bounds) for _, own in lanes]
    return StepView(Spans(*(np.concatenate(column) for column in zip(*kept, strict=True))), sampled=True)


def _work(job: Job, step: int, critical: Ints) -> tuple[Spans, Spans]:
    """Each node under the name of what it mostly is, and over that the host's long activities and pauses."""
    pieces = job.pieces
    own = np.flatnonzero(job.nodes.step[pieces.node] == step)
    on_host = job.node_on_host[pieces.node[own]]
    own = own[on_host | (job.piece_cost[own] <= Cost.MEMORY)]
    node, position = np.unique(pieces.node[own], return_inverse=True)
    is_pause = np.array([label.is_pause for label in job.labels], bool)[pieces.label[own]]
    apart = is_pause | (job.piece_cost[own] > Cost.HOST)
    chief = own[argmax_by(position, np.where(apart, 0, pieces.time[own]), len(node))]
    end, length = job.nodes.end[node], sum_by(position, pieces.time[own], len(node)).astype(np.int64)
    lane = np.where(job.node_on_host[node], HOST_LANE, DEVICE_LANE)
    whole = Spans(
        job.node_row[node], lane, end - length, end, job.piece_cost[chief], pieces.label[chief], critical[node]
    )
    over = own[apart]
    node, start = pieces.node[over], pieces.at[over]
    times = (start, start + pieces.longest[over])
    cost = job.piece_cost[over]
    kind = np.where(cost == Cost.HOST, SPAN_KINDS.index("pause"), cost)
    return whole, Spans(job.node_row[node], node * 0 + HOST_LANE, *times, kind, pieces.label[over], critical[node])


def _collectives(job: Job, step: int, critical: Ints) -> tuple[Spans, Spans]:
    parts = job.parts
    own = np.flatnonzero(parts.step == step)
    row, end, name, zero = parts.row[own], parts.end[own], len(job.labels) + parts.kind[own], own * 0
    released = end - parts.transfer[own]
    return (
        Spans(row, zero + COMM_LANE, parts.start[own], released, zero + Cost.WAIT, name, zero),
        Spans(row, zero + COMM_LANE, released, end, zero + Cost.COMMUNICATION, name, critical[parts.node[own]]),
    )


def _sampled(spans: Spans, bounds: Ints) -> Spans:
    if len(spans.row) < len(bounds):
        return spans
    running = innermost(spans.start, spans.end, (bounds[:-1] + bounds[1:]) // 2)
    look = np.where(
        running < 0, -1, (spans.name[running] * len(SPAN_KINDS) + spans.cost[running]) * 2 + spans.critical[running]
    )
    first = np.flatnonzero(changes(look))
    start, end, shown = bounds[first], bounds[np.append(first[1:], len(look))], running[first] >= 0
    return Spans(*(column[running[first][shown]] for column in spans))._replace(start=start[shown], end=end[shown])
