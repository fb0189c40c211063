"""One step of every rank as coarse spans on one clock, small enough for a page."""

from typing import NamedTuple

import numpy as np

from rankwise.analysis.job.collectives import KINDS
from rankwise.analysis.job.model import Job
from rankwise.analysis.rank.labels import WORK_COSTS, Cost
from rankwise.analysis.results import Evidence
from rankwise.analysis.study import Study
from rankwise.core.arrays import Ints, Mask, argmax_by, changes, groups, innermost, stacked, sum_by

_LANES = 3
HOST_LANE, DEVICE_LANE, COMM_LANE = range(_LANES)
SPAN_KINDS = [*(cost.name.lower() for cost in Cost), "pause"]

_FEWEST_SAMPLES = 4  # in a lane, however many lanes there are
# A node is named after a piece with one of these costs. The host's other pieces are drawn over it.
_ORDINARY_COSTS = (*WORK_COSTS, Cost.HOST)


class Spans(NamedTuple):
    row: Ints
    lane: Ints
    start: Ints
    end: Ints
    cost: Ints  # position in SPAN_KINDS
    name: Ints  # position in `span_names`
    critical: Ints  # 1 on the critical path, else 0

    def select(self, rows: Ints | Mask) -> "Spans":
        return Spans(*(column[rows] for column in self))


class StepView(NamedTuple):
    spans: Spans  # by row and lane, in the order to draw them
    sampled: bool  # some lanes had too many spans, and show what was running at even intervals


def span_names(job: Job) -> list[str]:
    return [*(label.name for label in job.labels), *map(str, KINDS)]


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
    spans = stacked([*_work(job, step, critical), *_collectives(job, step, critical)])
    spans = spans.select(spans.end > spans.start)
    spans = spans.select(np.lexsort((-spans.end, spans.start, spans.lane, spans.row)))
    if len(spans.row) <= most_spans:
        return StepView(spans, sampled=False)
    lanes = [rows for _, rows in groups(spans.row * _LANES + spans.lane)]
    samples = max(most_spans // len(lanes), _FEWEST_SAMPLES)
    bounds = np.linspace(spans.start.min(), spans.end.max(), samples + 1).astype(np.int64)
    return StepView(stacked([_sampled(spans.select(rows), bounds) for rows in lanes]), sampled=True)


def _work(job: Job, step: int, critical: Ints) -> tuple[Spans, Spans]:
    """Each node under the name of what it mostly is, and over that the host's long activities and pauses."""
    pieces = job.pieces
    shown = np.flatnonzero(job.nodes.step[pieces.node] == step)
    shown = shown[job.node_on_host[pieces.node[shown]] | np.isin(job.piece_cost[shown], WORK_COSTS)]
    is_pause = np.array([label.is_pause for label in job.labels], bool)[pieces.label[shown]]
    is_overlay = is_pause | ~np.isin(job.piece_cost[shown], _ORDINARY_COSTS)

    node, node_of_piece = np.unique(pieces.node[shown], return_inverse=True)
    main_piece = shown[argmax_by(node_of_piece, np.where(is_overlay, 0, pieces.time[shown]), len(node))]
    length = sum_by(node_of_piece, pieces.time[shown], len(node)).astype(np.int64)
    nodes = Spans(
        row=job.node_row[node],
        lane=np.where(job.node_on_host[node], HOST_LANE, DEVICE_LANE),
        start=job.nodes.end[node] - length,
        end=job.nodes.end[node],
        cost=job.piece_cost[main_piece],
        name=pieces.label[main_piece],
        critical=critical[node],
    )
    overlay = shown[is_overlay]
    cost = job.piece_cost[overlay]
    overlays = Spans(
        row=job.node_row[pieces.node[overlay]],
        lane=np.full(len(overlay), HOST_LANE),
        start=pieces.at[overlay],
        end=pieces.at[overlay] + pieces.longest[overlay],
        cost=np.where(cost == Cost.HOST, SPAN_KINDS.index("pause"), cost),
        name=pieces.label[overlay],
        critical=critical[pieces.node[overlay]],
    )
    return nodes, overlays


def _collectives(job: Job, step: int, critical: Ints) -> tuple[Spans, Spans]:
    """Each part's wait, and its transfer."""
    parts = job.parts
    shown = np.flatnonzero(parts.step == step)
    waits = Spans(
        row=parts.row[shown],
        lane=np.full(len(shown), COMM_LANE),
        start=parts.start[shown],
        end=parts.end[shown] - parts.transfer[shown],
        cost=np.full(len(shown), Cost.WAIT, np.int64),
        name=len(job.labels) + parts.kind[shown],
        critical=np.zeros(len(shown), np.int64),
    )
    transfers = waits._replace(
        start=waits.end,
        end=parts.end[shown],
        cost=np.full(len(shown), Cost.COMMUNICATION, np.int64),
        critical=critical[parts.node[shown]],
    )
    return waits, transfers


def _sampled(spans: Spans, bounds: Ints) -> Spans:
    """One lane, as what was running in the middle of each interval. Neighbours that look the same are merged."""
    if len(spans.row) < len(bounds):
        return spans
    running = innermost(spans.start, spans.end, (bounds[:-1] + bounds[1:]) // 2)
    # The name, the cost and whether it is critical, packed into one number.
    look = (spans.name[running] * len(SPAN_KINDS) + spans.cost[running]) * 2 + spans.critical[running]
    first = np.flatnonzero(changes(np.where(running < 0, -1, look)))
    start, end = bounds[first], bounds[np.append(first[1:], len(running))]
    busy = running[first] >= 0
    return spans.select(running[first][busy])._replace(start=start[busy], end=end[busy])
