"""The page of `analyze --html`. Every part has a budget, so that the page stays small for any job."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np

from rankwise.analysis.ops.results import OperatorProfile
from rankwise.analysis.rank.labels import Cost
from rankwise.analysis.results import AnalysisData, Finding
from rankwise.analysis.study import Study
from rankwise.analysis.tables.step_view import SPAN_KINDS, locate, span_names, view_step
from rankwise.core.arrays import sum_by
from rankwise.core.text import dimensions, numbered, short_name
from rankwise.report.analyze import imbalance_summary, step_summary
from rankwise.report.html.page import page
from rankwise.report.tables import group_title

_MOST_SPANS = 150_000
_MOST_CELLS = 250_000
_MOST_ROWS = 500
_MOST_BANDWIDTHS = 3000
_MOST_LOADS = 16
_LONGEST_NAME = 200
_TICKS = 1_000_000  # a step's times are sent as whole numbers up to this


def analysis_page(result: AnalysisData, study: Study, operators: OperatorProfile) -> bytes:
    places = [[locate(study.job, each) for each in finding.evidence] for finding in result.findings]
    collectives = result.collectives
    groups = [group_title(each) for each in collectives.groups]
    data = {
        "world_size": result.world_size,
        "steps": step_summary(result.steps, result.step_us, result.step_kinds),
        "has_stages": bool(study.layout.stage),
        "has_steps": bool(result.steps),
        "matched": [collectives.matched, collectives.unmatched],
        "replay_error": result.replay_error,
        "imbalance": imbalance_summary(result),
        "path": result.critical_path.by_kind,
        "findings": [_finding(*each) for each in zip(result.findings, places, strict=True)],
        "ranks": [_rank(result, index) for index in range(len(result.ranks))],
        "heat": _heat(result),
        "timeline": _timeline(result, study, [place[0] for own in places for place in own if place]),
        "bandwidth": [asdict(row) | {"group": groups[row.group]} for row in collectives.bandwidth[:_MOST_BANDWIDTHS]],
        "kernels": list(_kernels(study)),
        "operators": _operators(operators),
        "warnings": [each[:1000] for each in result.warnings[:_MOST_ROWS]],
        "more_warnings": max(len(result.warnings) - _MOST_ROWS, 0),
    }
    return page(result.verdict, data, ("ranks.js", "timeline.js", "scatter.js", "analyze.js"))


def _finding(finding: Finding, places: list[tuple[int, int] | None]) -> dict[str, Any]:
    evidence = [
        asdict(each) | {"event": short_name(each.event, _LONGEST_NAME), "place": place}
        for each, place in zip(finding.evidence, places, strict=True)
    ]
    differences = [asdict(each) | {"name": short_name(each.name, _LONGEST_NAME)} for each in finding.differences]
    ranks = () if finding.upper_bound else finding.ranks
    return vars(finding) | {
        "ranks": ranks,
        "who": numbered("rank", finding.ranks),
        "evidence": evidence,
        "differences": differences,
        "loads": [asdict(load) for load in sorted(finding.loads, key=lambda load: -load.share)[:_MOST_LOADS]],
        "remedy": finding.remedy and asdict(finding.remedy),
    }


def _rank(result: AnalysisData, index: int) -> dict[str, Any]:
    rank = result.ranks[index]
    split = rank.device or rank.cpu
    parts = (split.compute_us, split.exposed_comm_us, split.exposed_memory_us, split.idle_us) if split else (0, 0, 0, 0)
    memory = rank.peak_memory_bytes
    return {
        "rank": rank.rank,
        "host": rank.host and rank.host[:60],
        "parts": [round(each, 1) for each in parts],
        "memory": memory,
        "cpu": not rank.device,
    }


def _heat(result: AnalysisData) -> dict[str, Any]:
    """Microseconds of others' waiting by rank and step. Many steps share a column."""
    numbers = sorted({step.number for rank in result.ranks for step in rank.steps})
    if not numbers:
        return {"columns": ["whole trace"], "values": [round(rank.caused_wait_us) for rank in result.ranks]}
    together = -(-len(numbers) // max(min(_MOST_CELLS // len(result.ranks), 300), 1))
    column = {number: index // together for index, number in enumerate(numbers)}
    values = np.zeros((len(result.ranks), column[numbers[-1]] + 1))
    for row, rank in enumerate(result.ranks):
        for step in rank.steps:
            values[row, column[step.number]] += step.caused_wait_us
    spans = [numbers[first : first + together] for first in range(0, len(numbers), together)]
    names = [f"{own[0]}-{own[-1]}" if len(own) > 1 else str(own[0]) for own in spans]
    return {"columns": names, "values": values.round().astype(np.int64).ravel().tolist()}


def _timeline(result: AnalysisData, study: Study, telling: list[int]) -> dict[str, Any]:
    """The steps that hold the evidence, then a typical one, then others, as far as the budget goes."""
    job = study.job
    typical = [step for step in range(len(job.steps.number)) if job.step_number(step) == result.critical_path.step]
    wanted = list(dict.fromkeys([*telling, *typical[:1], *range(len(job.steps.number))]))
    wanted = wanted[: min(max(256 // len(job.ranks), 1), 8)]
    names: dict[int, int] = {}
    steps = []
    for step in wanted:
        spans, sampled = view_step(study, step, _MOST_SPANS // len(wanted))
        if not len(spans.row):
            continue
        origin = int(spans.start.min())
        tick = max((int(spans.end.max()) - origin) / _TICKS, 1)
        name = np.array([names.setdefault(each, len(names)) for each in spans.name.tolist()])
        times = ((spans.start - origin) / tick, np.maximum((spans.end - spans.start) / tick, 1))
        flat = np.stack([*times, (spans.cost * 3 + spans.lane) * 2 + spans.critical, name], 1).round().astype(np.int64)
        bounds = np.searchsorted(spans.row, np.arange(len(job.ranks) + 1)).tolist()
        about = {
            "index": step,
            "number": job.step_number(step),
            "origin_ns": origin,
            "tick_ns": tick,
            "sampled": sampled,
        }
        steps.append(about | {"bounds": bounds, "spans": flat.ravel().tolist()})
    every_name = span_names(job)
    shown = [short_name(every_name[each], 90 if len(names) < 10_000 else 20) for each in names]
    return {"ranks": job.ranks, "costs": SPAN_KINDS, "names": shown, "steps": steps}


def _kernels(study: Study) -> Iterator[dict[str, Any]]:
    """On the average rank, and on the rank that spends longest in each."""
    job = study.job
    own = np.flatnonzero(job.costing(Cost.COMPUTE, Cost.MEMORY))
    time, calls = (
        sum_by(job.pieces.label[own], column[own], len(job.labels)) for column in (job.pieces.time, job.pieces.calls)
    )
    top = np.argsort(-time, kind="stable")[: min(_MOST_ROWS, np.count_nonzero(time))]
    position = np.full(len(job.labels), len(top))
    position[top] = np.arange(len(top))
    cell = position[job.pieces.label[own]] * len(job.ranks) + job.node_row[job.pieces.node[own]]
    by_rank = sum_by(cell, job.pieces.time[own], (len(top) + 1) * len(job.ranks)).reshape(-1, len(job.ranks)) / 1000
    for label, times in zip(top.tolist(), by_rank, strict=False):
        yield {
            "name": short_name(job.labels[label][1], _LONGEST_NAME),
            "count": float(calls[label]) / len(job.ranks),
            "mean_us": float(times.mean()),
            "most_us": float(times.max()),
            "rank": job.ranks[times.argmax()],
        }


def _operators(profile: OperatorProfile) -> dict[str, Any]:
    rows = [
        {
            key: getattr(each, key)
            for key in ("count", "device_us", "tflops", "gb_per_s", "dtype", "family", "bound", "peak_share")
        }
        | {
            "name": short_name(each.name, _LONGEST_NAME),
            "shapes": " ".join(map(dimensions, filter(None, each.shapes)))[:_LONGEST_NAME],
        }
        for each in profile.operators[:_MOST_ROWS]
    ]
    return {"rank": profile.rank, "rows": rows, "peaks": profile.peaks, "has_device": profile.has_device}
