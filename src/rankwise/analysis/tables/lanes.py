"""What ran on one rank's host and device, at its true times, for the page's timeline."""

from typing import NamedTuple

import numpy as np

from rankwise.analysis.rank.blocking import Waits, find_blocking
from rankwise.analysis.rank.graph import Graph
from rankwise.analysis.rank.graph_builder import GraphBuilder
from rankwise.analysis.rank.host import HostTimeline, read_host
from rankwise.analysis.rank.labels import Cost, Label, Labels
from rankwise.analysis.rank.steps import Steps
from rankwise.analysis.rank.streams import explain_starts
from rankwise.analysis.rank.work import find_work
from rankwise.core.arrays import Ints, Mask, argmax_by, changes, covering, distinct, max_by, stacked, sum_by, union
from rankwise.traces.columns import Role, Trace

HOST_LANE, DEVICE_LANE, COMM_LANE = LANES = range(3)
SPAN_KINDS = [*(cost.name.lower() for cost in Cost), "pause", "blocked"]
_PAUSE, _BLOCKED = SPAN_KINDS.index("pause"), SPAN_KINDS.index("blocked")


class Spans(NamedTuple):
    lane: Ints
    start: Ints
    end: Ints
    kind: Ints  # position in SPAN_KINDS
    name: Ints  # position in a list of names that goes with the spans
    critical: Ints  # 1 on the critical path, else 0
    events: Ints  # how many it stands for

    def select(self, rows: Ints | Mask) -> "Spans":
        return Spans(*(column[rows] for column in self))

    def between(self, begin: int, end: int) -> "Spans":
        """Cut to that interval, with times that count from its beginning."""
        inside = self.select((self.end > begin) & (self.start < end) & (self.end > self.start))
        return inside._replace(start=np.maximum(inside.start, begin) - begin, end=np.minimum(inside.end, end) - begin)


def merged(spans: Spans, quantum_ns: int) -> Spans:
    """In the order to draw them. A lane's spans that are shorter than a quantum, and start in the same one, become one.

    That has the look of the longest of them.
    """
    spans = spans.select(np.lexsort((-spans.end, spans.start, spans.lane)))
    is_short = spans.end - spans.start < quantum_ns
    if not is_short.any():
        return spans
    short = spans.select(is_short)
    opens = changes(short.lane) | changes(short.start // quantum_ns)
    group, size = np.cumsum(opens) - 1, int(opens.sum())
    joined = short.select(argmax_by(group, short.end - short.start, size))._replace(
        start=short.start[opens],
        end=max_by(group, short.end, size),
        events=sum_by(group, short.events, size).astype(np.int64),
    )
    return merged(stacked([spans.select(~is_short), joined]), 0)


def own_lanes(
    trace: Trace, steps: Steps, is_critical: Mask, intervals: list[tuple[int, int]]
) -> tuple[list[Spans], list[str]]:
    """The spans in each interval, and their names. `is_critical` is by node of the rank's graph.

    The graph is built again, since a summary keeps neither single events nor which node each belongs to.
    """
    events, parts, labels = trace.events, trace.parts, Labels()
    work = find_work(trace, steps)
    starts = explain_starts(work, receives=work.index_of(parts.row)[parts.is_recv])
    host = read_host(trace, steps, labels, has_device=bool(work.on_device.any()))
    blocking = find_blocking(trace, host, work, steps)
    builder = GraphBuilder(events, steps=steps, work=work, starts=starts, labels=labels)
    graph, _ = builder.build(host, blocking)

    kernels = np.flatnonzero(~work.is_comm)
    device = Spans(
        lane=np.full(len(kernels), DEVICE_LANE),
        start=work.start[kernels],
        end=work.end[kernels],
        kind=np.where(work.role[kernels] == Role.MEMORY, Cost.MEMORY, Cost.COMPUTE),
        name=len(labels) + events.name[work.row[kernels]].astype(np.int64),
        critical=is_critical[builder.node[kernels]].astype(np.int64),
        events=np.ones(len(kernels), np.int64),
    )
    found = []
    for begin, end in intervals:
        on_host = _host_spans(host, blocking.waits, list(labels), begin, end)
        on_host = on_host._replace(critical=_on_path(graph, is_critical, on_host))
        found.append(stacked([on_host, device]).between(begin, end))
    return found, [*(label.name for label in labels), *events.names]


def _host_spans(host: HostTimeline, waits: Waits, labels: list[Label], begin: int, end: int) -> Spans:
    """A span for each outermost operator, each activity, and each gap between those."""
    took_time = np.flatnonzero(waits.end > waits.begin)
    in_order = took_time[np.argsort(waits.begin[took_time], kind="stable")]
    blocked = union(waits.begin[in_order], waits.end[in_order])
    bounds = np.concatenate([host.bounds, *blocked, [begin, end]])
    bounds = distinct(bounds[(bounds >= begin) & (bounds <= end)])
    stretch = host.stretch_at(bounds[:-1])
    has_events = host.on_lane.any()
    rows = np.flatnonzero((stretch >= 0) & has_events)
    start, finish, stretch = bounds[rows], bounds[rows + 1], stretch[rows]

    label = host.label[stretch].astype(np.int64)
    kinds = [_PAUSE if label.is_pause and label.cost is Cost.HOST else label.cost for label in labels]
    kind = np.where(covering(*blocked, start) >= 0, _BLOCKED, np.array(kinds, np.int64)[label])
    opens = changes(label) | changes(kind) | changes(np.where(host.in_activity[stretch], -1, host.row[stretch]))
    first = np.flatnonzero(opens)
    return Spans(
        lane=np.full(len(first), HOST_LANE),
        start=start[first],
        end=finish[np.append(first[1:], len(finish))[: len(first)] - 1],
        kind=kind[first],
        name=label[first],
        critical=np.zeros(len(first), np.int64),
        events=np.array([label.is_event for label in labels], np.int64)[label[first]],
    )


def _on_path(graph: Graph, is_critical: Mask, on_host: Spans) -> Ints:
    if not graph.host_nodes:
        return on_host.critical
    first = len(graph.nodes.end) - graph.host_nodes
    position = np.searchsorted(graph.nodes.end[first:], (on_host.start + on_host.end) // 2, "right")
    node = first + np.minimum(position, graph.host_nodes - 1)
    return (is_critical[node] & (on_host.kind != _BLOCKED)).astype(np.int64)
