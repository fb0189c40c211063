"""The data of the page's timeline: which steps and ranks it draws, and how finely, within a limit on its size."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rankwise.analysis.job.model import Job
from rankwise.analysis.results import AnalysisData
from rankwise.analysis.tables.lanes import LANES, SPAN_KINDS, Spans, merged
from rankwise.analysis.tables.step_view import StepExtent, step_extent
from rankwise.core.text import short_name

_MOST_SPANS = 300_000  # over all steps and ranks
_MOST_STEPS = 8
_MOST_RANK_STEPS = 256  # ranks times steps, though one step is always shown
# Spans are merged only within one of this many parts of a step, each of which is under a pixel wide on the page.
_LEAST_QUANTA = 1500
_FINER = (1 << 30, 96_000, 24_000, 6_000, _LEAST_QUANTA)  # the finest that fits is used
_LONGEST_NAME = 90
_MANY_NAMES, _LONGEST_OF_MANY_NAMES = 10_000, 20
_TICKS = 1_000_000  # a step's times are sent as whole numbers up to this

_Lanes = Mapping[int, Mapping[int, tuple[Spans, list[str]]]]  # by row and step
# From the rows in order of interest, the steps, the most spans and the least quanta.
ReadLanes = Callable[[list[int], list[StepExtent], int, int], _Lanes]


def timeline_data(result: AnalysisData, job: Job, evidence_steps: list[int], read_lanes: ReadLanes) -> dict[str, Any]:
    extents = [extent for step in _steps_by_interest(result, job, evidence_steps) if (extent := step_extent(job, step))]
    lanes = read_lanes(_rows_by_interest(result, job), extents, _MOST_SPANS, _LEAST_QUANTA)
    rows, extents = _what_fits(lanes, extents)
    quanta = next((quanta for quanta in _FINER if _counts(lanes, rows, extents, quanta).sum() <= _MOST_SPANS), None)
    rows.sort()
    names: dict[str, int] = {}
    steps = [_step(job, lanes, rows, extent, quanta or _LEAST_QUANTA, names) for extent in extents]
    longest = _LONGEST_NAME if len(names) < _MANY_NAMES else _LONGEST_OF_MANY_NAMES
    return {
        "ranks": [job.ranks[row] for row in rows],
        "all_ranks": len(job.ranks),
        "all_steps": len(job.steps.number),
        "kinds": SPAN_KINDS,
        "names": [short_name(name, longest) for name in names],
        "steps": [step for step in steps if step["spans"]],
    }


def _steps_by_interest(result: AnalysisData, job: Job, evidence_steps: list[int]) -> list[int]:
    """The steps that hold the evidence, then a typical one, then others."""
    all_steps = range(len(job.steps.number))
    typical = [step for step in all_steps if job.step_number(step) == result.critical_path.step]
    most = min(max(_MOST_RANK_STEPS // len(job.ranks), 1), _MOST_STEPS)
    return list(dict.fromkeys([*evidence_steps, *typical[:1], *all_steps]))[:most]


def _rows_by_interest(result: AnalysisData, job: Job) -> list[int]:
    """The ranks that the evidence names, then those that are blamed, then those that others waited for most."""
    named = [evidence.rank for finding in result.findings for evidence in finding.evidence]
    blamed = [rank for finding in result.findings if not finding.upper_bound for rank in finding.ranks]
    waited_for = [rank.rank for rank in sorted(result.ranks, key=lambda rank: -rank.caused_wait_us)]
    row_of = {rank: row for row, rank in enumerate(job.ranks)}
    return [row_of[rank] for rank in dict.fromkeys([*named, *blamed, *waited_for]) if rank in row_of]


def _spans(lanes: _Lanes, row: int, extent: StepExtent, quanta: int) -> Spans | None:
    if extent.step not in lanes[row]:
        return None
    return merged(lanes[row][extent.step][0], (extent.end - extent.begin) // quanta)


def _counts(lanes: _Lanes, rows: list[int], extents: list[StepExtent], quanta: int) -> np.ndarray:
    """Of spans, by row and step."""
    found = [_spans(lanes, row, extent, quanta) for row in rows for extent in extents]
    return np.array([len(spans.lane) if spans else 0 for spans in found], int).reshape(len(rows), len(extents))


def _what_fits(lanes: _Lanes, extents: list[StepExtent]) -> tuple[list[int], list[StepExtent]]:
    """Steps are given up first, and then ranks."""
    rows = list(lanes)
    counts = _counts(lanes, rows, extents, _LEAST_QUANTA)
    steps = max(int((counts.sum(0).cumsum() <= _MOST_SPANS).sum()), 1)
    fitting = max(int((counts[:, :steps].sum(1).cumsum() <= _MOST_SPANS).sum()), 1)
    return rows[:fitting], extents[:steps]


def _step(
    job: Job, lanes: _Lanes, rows: list[int], extent: StepExtent, quanta: int, names: dict[str, int]
) -> dict[str, Any]:
    """It adds to `names`, which numbers those of the whole page."""
    tick_ns = max((extent.end - extent.begin) / _TICKS, 1)
    packed: list[int] = []
    bounds = [0]
    for row in rows:
        if spans := _spans(lanes, row, extent, quanta):
            own_names = lanes[row][extent.step][1]
            numbers = [names.setdefault(own_names[name], len(names)) for name in spans.name.tolist()]
            packed += _packed(spans, numbers, tick_ns)
        bounds.append(len(packed))
    return {
        "index": extent.step,
        "number": job.step_number(extent.step),
        "origin_ns": extent.begin,
        "tick_ns": tick_ns,
        "bounds": bounds,  # of each rank's numbers
        "spans": packed,
    }


def _packed(spans: Spans, names: list[int], tick_ns: float) -> list[int]:
    """Five whole numbers for each span, as timeline.js reads them.

    They are its start less that of the span before, its length, its style, its name, and its count of events.
    """
    start = (spans.start / tick_ns).round()
    length = np.maximum((spans.end / tick_ns).round() - start, 1)
    style = (spans.kind * len(LANES) + spans.lane) * 2 + spans.critical
    columns = [np.diff(start, prepend=0), length, style, np.array(names), spans.events]
    return np.stack(columns, 1).astype(np.int64).ravel().tolist()
