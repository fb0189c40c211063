"""The page of `analyze --html`. Every part has a budget, so that the page stays small for any job."""

import math
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np

from rankwise.analysis.ops.results import Operator, OperatorProfile
from rankwise.analysis.rank.labels import Cost
from rankwise.analysis.results import AnalysisData, Finding, Rank
from rankwise.analysis.study import Study
from rankwise.analysis.tables.step_view import SPAN_KINDS, Spans, locate, span_names, view_step
from rankwise.core.arrays import sum_by
from rankwise.core.text import dimensions, numbered, short_name
from rankwise.report.analyze import imbalance_summary, largest_loads, step_summary
from rankwise.report.html.page import page
from rankwise.report.tables import group_title

_MOST_ROWS = 500  # of a table
_MOST_BANDWIDTHS = 3000
_LONGEST_NAME = 200
_LONGEST_HOST = 60
_LONGEST_WARNING = 1000

_MOST_HEAT_CELLS = 250_000
_MOST_HEAT_COLUMNS = 300

_MOST_SPANS = 150_000  # in the timeline, over all its steps
_MOST_STEPS = 8
_MOST_RANK_STEPS = 256  # ranks times steps, though one step is always shown
_LONGEST_SPAN_NAME = 90
_MANY_SPAN_NAMES = 10_000  # from this many on, they are cut shorter
_LONGEST_OF_MANY_SPAN_NAMES = 20
_TICKS = 1_000_000  # a step's times are sent as whole numbers up to this
_LANES = 3  # host, device and communication

_Place = tuple[int, int]  # of a piece of evidence: its step, and its time on the job's clock


def analysis_page(result: AnalysisData, study: Study, operators: OperatorProfile) -> bytes:
    places = [[locate(study.job, evidence) for evidence in finding.evidence] for finding in result.findings]
    evidence_steps = [place[0] for finding_places in places for place in finding_places if place]
    collectives = result.collectives
    groups = [group_title(group) for group in collectives.groups]
    data = {
        "world_size": result.world_size,
        "steps": step_summary(result.steps, result.step_us, result.step_kinds),
        "has_stages": bool(study.layout.stage),
        "has_steps": bool(result.steps),
        "matched": [collectives.matched, collectives.unmatched],
        "replay_error": result.replay_error,
        "imbalance": imbalance_summary(result),
        "path": result.critical_path.by_kind,
        "findings": [finding_data(finding, places[index]) for index, finding in enumerate(result.findings)],
        "ranks": [_rank(rank) for rank in result.ranks],
        "heat": _heat_map(result),
        "timeline": _timeline(result, study, evidence_steps),
        "bandwidth": [asdict(row) | {"group": groups[row.group]} for row in collectives.bandwidth[:_MOST_BANDWIDTHS]],
        "kernels": list(_kernels(study)),
        "operators": _operators(operators),
        "warnings": [warning[:_LONGEST_WARNING] for warning in result.warnings[:_MOST_ROWS]],
        "more_warnings": max(len(result.warnings) - _MOST_ROWS, 0),
    }
    return page(result.verdict, data, ("ranks.js", "timeline.js", "scatter.js", "findings.js", "analyze.js"))


def finding_data(finding: Finding, places: list[_Place | None]) -> dict[str, Any]:
    return vars(finding) | {
        "ranks": () if finding.upper_bound else finding.ranks,
        "who": numbered("rank", finding.ranks),
        "evidence": [
            asdict(evidence) | {"event": short_name(evidence.event, _LONGEST_NAME), "place": place}
            for evidence, place in zip(finding.evidence, places, strict=True)
        ],
        "differences": [
            asdict(difference) | {"name": short_name(difference.name, _LONGEST_NAME)}
            for difference in finding.differences
        ],
        "loads": [asdict(load) for load in largest_loads(finding)],
        "remedy": asdict(finding.remedy) if finding.remedy else None,
    }


def _rank(rank: Rank) -> dict[str, Any]:
    times_us: tuple[float, ...] = (0, 0, 0, 0)
    if breakdown := rank.device or rank.cpu:
        times_us = (breakdown.compute_us, breakdown.exposed_comm_us, breakdown.exposed_memory_us, breakdown.idle_us)
    return {
        "rank": rank.rank,
        "host": rank.host and rank.host[:_LONGEST_HOST],
        "parts": [round(time_us, 1) for time_us in times_us],
        "memory": rank.peak_memory_bytes,
        "cpu": not rank.device,
    }


def _heat_map(result: AnalysisData) -> dict[str, Any]:
    """Microseconds of others' waiting by rank and step. Where there are many steps, several share a column."""
    numbers = sorted({step.number for rank in result.ranks for step in rank.steps})
    if not numbers:
        return {"columns": ["whole trace"], "values": [round(rank.caused_wait_us) for rank in result.ranks]}
    most_columns = max(min(_MOST_HEAT_CELLS // len(result.ranks), _MOST_HEAT_COLUMNS), 1)
    steps_per_column = math.ceil(len(numbers) / most_columns)
    columns = [numbers[first : first + steps_per_column] for first in range(0, len(numbers), steps_per_column)]
    column_of = {number: index // steps_per_column for index, number in enumerate(numbers)}
    values = np.zeros((len(result.ranks), len(columns)))
    for row, rank in enumerate(result.ranks):
        for step in rank.steps:
            values[row, column_of[step.number]] += step.caused_wait_us
    names = [f"{steps[0]}-{steps[-1]}" if len(steps) > 1 else str(steps[0]) for steps in columns]
    return {"columns": names, "values": values.round().astype(np.int64).ravel().tolist()}


def _timeline(result: AnalysisData, study: Study, evidence_steps: list[int]) -> dict[str, Any]:
    job = study.job
    wanted = _steps_to_draw(result, study, evidence_steps)
    used_names: dict[int, int] = {}  # from a position among the job's names to one among the page's
    steps = []
    for step in wanted:
        spans, sampled = view_step(study, step, _MOST_SPANS // len(wanted))
        if not len(spans.row):
            continue
        origin_ns = int(spans.start.min())
        tick_ns = max((int(spans.end.max()) - origin_ns) / _TICKS, 1)
        names = [used_names.setdefault(name, len(used_names)) for name in spans.name.tolist()]
        steps.append(
            {
                "index": step,
                "number": job.step_number(step),
                "origin_ns": origin_ns,
                "tick_ns": tick_ns,
                "sampled": sampled,
                "bounds": np.searchsorted(spans.row, np.arange(len(job.ranks) + 1)).tolist(),  # of each rank's spans
                "spans": _packed(spans, names, origin_ns, tick_ns),
            }
        )
    all_names = span_names(job)
    longest = _LONGEST_SPAN_NAME if len(used_names) < _MANY_SPAN_NAMES else _LONGEST_OF_MANY_SPAN_NAMES
    shown_names = [short_name(all_names[name], longest) for name in used_names]
    return {"ranks": job.ranks, "costs": SPAN_KINDS, "names": shown_names, "steps": steps}


def _steps_to_draw(result: AnalysisData, study: Study, evidence_steps: list[int]) -> list[int]:
    """The steps that hold the evidence, then a typical one, then others, as far as the budget goes."""
    job = study.job
    all_steps = range(len(job.steps.number))
    typical = [step for step in all_steps if job.step_number(step) == result.critical_path.step]
    by_priority = list(dict.fromkeys([*evidence_steps, *typical[:1], *all_steps]))
    most = min(max(_MOST_RANK_STEPS // len(job.ranks), 1), _MOST_STEPS)
    return by_priority[:most]


def _packed(spans: Spans, names: list[int], origin_ns: int, tick_ns: float) -> list[int]:
    """Four whole numbers for each span, as timeline.js reads them: start, length, style and name."""
    start = (spans.start - origin_ns) / tick_ns
    length = np.maximum((spans.end - spans.start) / tick_ns, 1)
    style = (spans.cost * _LANES + spans.lane) * 2 + spans.critical
    return np.stack([start, length, style, np.array(names)], 1).round().astype(np.int64).ravel().tolist()


def _kernels(study: Study) -> Iterator[dict[str, Any]]:
    """The time in the largest kernels: on the average rank, and on the rank that spends longest in each."""
    job, pieces = study.job, study.job.pieces
    ranks = len(job.ranks)
    work = np.flatnonzero(job.pieces_with_cost(Cost.COMPUTE, Cost.MEMORY))
    time_ns = sum_by(pieces.label[work], pieces.time[work], len(job.labels))
    calls = sum_by(pieces.label[work], pieces.calls[work], len(job.labels))
    top = np.argsort(-time_ns, kind="stable")[: min(_MOST_ROWS, np.count_nonzero(time_ns))]
    # A table of the top labels by rank. All other labels go to one last row, which is then dropped.
    table_row = np.full(len(job.labels), len(top))
    table_row[top] = np.arange(len(top))
    cell = table_row[pieces.label[work]] * ranks + job.node_row[pieces.node[work]]
    table_us = sum_by(cell, pieces.time[work], (len(top) + 1) * ranks).reshape(-1, ranks) / 1000
    for label, times_us in zip(top.tolist(), table_us[:-1], strict=True):
        yield {
            "name": short_name(job.labels[label][1], _LONGEST_NAME),
            "count": float(calls[label]) / ranks,
            "mean_us": float(times_us.mean()),
            "most_us": float(times_us.max()),
            "rank": job.ranks[times_us.argmax()],
        }


def _operators(profile: OperatorProfile) -> dict[str, Any]:
    rows = [_operator(operator) for operator in profile.operators[:_MOST_ROWS]]
    return {"rank": profile.rank, "rows": rows, "peaks": profile.peaks, "has_device": profile.has_device}


def _operator(operator: Operator) -> dict[str, Any]:
    fields = ("count", "device_us", "tflops", "gb_per_s", "dtype", "family", "bound", "peak_share")
    shapes = " ".join(dimensions(shape) for shape in operator.shapes if shape)
    return {field: getattr(operator, field) for field in fields} | {
        "name": short_name(operator.name, _LONGEST_NAME),
        "shapes": shapes[:_LONGEST_NAME],
    }
