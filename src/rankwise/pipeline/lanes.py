"""Reads traces again for the page's timeline, which draws single events."""

from functools import partial
from typing import NamedTuple

import numpy as np

from rankwise.analysis.job.collectives import KINDS
from rankwise.analysis.job.window import Recording
from rankwise.analysis.tables.lanes import Spans, merged, own_lanes
from rankwise.analysis.tables.step_view import JobTraces, StepExtent
from rankwise.core.arrays import Mask, stacked
from rankwise.inputs.pool import locally
from rankwise.inputs.sources import Source
from rankwise.pipeline.load import LoadedJob, read_again

# Reading this many events takes about ten seconds. Past that, further ranks are left out.
_MOST_EVENTS, _FEWEST_RANKS = 3_000_000, 8
# A larger job takes gigabytes, which a batch system that adds up its processes would count again for each fork.
_MOST_PIECES_TO_FORK = 10_000_000


class RankLanes(NamedTuple):
    spans: Spans
    names: list[str]


class _Request(NamedTuple):
    recording: Recording
    is_critical: Mask
    intervals: list[tuple[int, int]]


def read_lanes(
    loaded: LoadedJob, rows: list[int], extents: list[StepExtent], most_spans: int, least_quanta: int
) -> dict[int, dict[int, RankLanes]]:
    """By row and step, for as many of the rows as can be read in reasonable time, in their order.

    Spans are merged only to keep about `most_spans` in all, and a step always keeps `least_quanta` distinct moments.
    """
    traces = JobTraces(loaded.study)
    wanted: dict[int, tuple[int, list[StepExtent]]] = {}  # by trace: its row, and its steps
    events = 0
    for position, row in enumerate(rows):
        own = {int(extent.trace_by_row[row]) for extent in extents} - {0}
        events += sum(traces.recording(trace).summary.damage.event_count for trace in own)
        if events > _MOST_EVENTS and position >= _FEWEST_RANKS:
            break
        wanted |= {trace: (row, [extent for extent in extents if extent.trace_by_row[row] == trace]) for trace in own}
    requests = {
        traces.recording(trace).path: _Request(
            traces.recording(trace), traces.critical_nodes(trace), [traces.interval(trace, step) for step in steps]
        )
        for trace, (_, steps) in wanted.items()
    }
    quanta = max(most_spans // max(len(wanted), 1), least_quanta)
    read = partial(_read, requests=requests, step_marker=loaded.step_marker, quanta=quanta)
    workers = loaded.workers if len(loaded.study.job.pieces.node) <= _MOST_PIECES_TO_FORK else 1
    results = dict(locally(read, [loaded.sources[path] for path in requests], workers))
    found: dict[int, dict[int, RankLanes]] = {}
    for position, (trace, (row, steps)) in enumerate(wanted.items()):
        for extent, (spans, names) in zip(steps, results[position], strict=True):
            collectives = traces.collectives(trace, extent)
            spans = stacked([spans, collectives._replace(name=collectives.name + len(names))])
            found.setdefault(row, {})[extent.step] = RankLanes(spans, [*names, *map(str, KINDS)])
    return found


def _read(source: Source, requests: dict[str, _Request], step_marker: str | None, quanta: int) -> list[RankLanes]:
    recording, is_critical, intervals = requests[source.name]
    trace = read_again(source, recording, step_marker, every_input=False)
    all_spans, names = own_lanes(trace, recording.summary.steps, is_critical, intervals)
    found = []
    for spans, (begin, end) in zip(all_spans, intervals, strict=True):
        spans = merged(spans, (end - begin) // quanta if len(spans.lane) > quanta else 0)
        used, name = np.unique(spans.name, return_inverse=True)
        found.append(RankLanes(spans._replace(name=name), [names[number] for number in used.tolist()]))
    return found
