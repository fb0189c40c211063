"""The page of `analyze --html`. Every part has a budget, so that the page stays small for any job."""

import math
from dataclasses import asdict
from typing import Any

import numpy as np

from rankwise.analysis.ops.results import Operator, OperatorProfile
from rankwise.analysis.rank.labels import WORK_COSTS
from rankwise.analysis.results import AnalysisData, Bandwidth, Collective, Fabric, Finding, Rank, Serving, Shortfall
from rankwise.analysis.study import Study
from rankwise.analysis.tables.step_view import locate
from rankwise.analysis.tables.totals import largest
from rankwise.core.text import dimensions, numbered, short_name
from rankwise.report.analyze import imbalance_summary, largest_loads, step_summary
from rankwise.report.html.page import page, warnings_data
from rankwise.report.html.timeline import ReadLanes, timeline_data
from rankwise.report.serving import COMPONENT_NAMES, best_gains, latency_rows, percentile_remark, slow_step_sentences
from rankwise.report.tables import group_title

_MOST_ROWS = 500  # of a table
_MOST_BANDWIDTHS = 3000
_LONGEST_NAME = 200
_LONGEST_HOST = 60

_MOST_HEAT_CELLS = 250_000
_MOST_HEAT_COLUMNS = 300

_Place = tuple[int, int]  # of a piece of evidence: its step, and its time on the job's clock


def analysis_page(
    result: AnalysisData, study: Study, operators: OperatorProfile, read_lanes: ReadLanes, label: str
) -> bytes:
    """`label` names the input."""
    job, collectives = study.job, result.collectives
    places = [[locate(job, evidence) for evidence in finding.evidence] for finding in result.findings]
    evidence_steps = [place[0] for finding_places in places for place in finding_places if place]
    groups = [group_title(group) for group in collectives.groups]
    longest_waits = sorted(collectives.longest_waits, key=lambda collective: -collective.wait_us)
    data = {
        "world_size": result.world_size,
        "inputs": [("From", label)],
        "steps": step_summary(result.steps, result.step_us, result.step_kinds),
        "has_stages": bool(study.layout.stage),
        "has_steps": bool(result.steps),
        "has_device": job.has_device,
        "has_shapes": study.has_shapes,
        "matched": [collectives.matched, collectives.unmatched],
        "replay_error": result.replay_error,
        "imbalance": imbalance_summary(result),
        "path": result.critical_path.by_kind,
        "findings": [finding_data(finding, places[index]) for index, finding in enumerate(result.findings)],
        "serving": result.serving and _serving(result.serving),
        "ranks": [_rank(rank) for rank in result.ranks],
        "heat": _heat_map(result) if collectives.matched else None,
        "timeline": timeline_data(result, job, evidence_steps, read_lanes),
        "bandwidth": [_in_group(row, groups) for row in collectives.bandwidth[:_MOST_BANDWIDTHS]],
        "waits": [_in_group(collective, groups) for collective in longest_waits if collective.wait_us],
        "fabric": result.fabric and _fabric(result.fabric, groups),
        "kernels": [
            asdict(total) | {"name": short_name(total.name, _LONGEST_NAME)}
            for total in largest(study, WORK_COSTS, _MOST_ROWS)
        ],
        "operators": _operators(operators),
        **warnings_data(result.verdict, result.warnings),
    }
    scripts = ("charts.js", "ranks.js", "timeline.js", "rates.js", "findings.js", "analyze.js")
    return page(result.verdict, data, scripts)


def _in_group(row: Bandwidth | Collective | Shortfall, groups: list[str]) -> dict[str, Any]:
    return asdict(row) | {"group": groups[row.group]}


def _fabric(fabric: Fabric, groups: list[str]) -> dict[str, Any]:
    rows = [_in_group(shortfall, groups) for shortfall in fabric.transfers[:_MOST_ROWS]]
    return {"verdict": fabric.verdict, "warnings": fabric.warnings[:_MOST_ROWS], "rows": rows}


def _serving(serving: Serving) -> dict[str, Any]:
    gains = [best_gains(kind) for kind in serving.kinds]
    latencies = [asdict(latency) | {"step": name} for name, latency in latency_rows(serving, _MOST_ROWS)]
    return {
        "answers": [*filter(None, gains), *slow_step_sentences(serving)[:_MOST_ROWS]],
        "remark": percentile_remark(serving),
        "latencies": latencies,
        "components": [
            (
                kind.name,
                [asdict(component) | {"name": COMPONENT_NAMES[component.name]} for component in kind.components],
            )
            for kind in serving.kinds
            if kind.components
        ],
    }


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
        "best_change": asdict(finding.best_change) if finding.best_change else None,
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
        "caused_wait_us": round(rank.caused_wait_us),
    }


def _heat_map(result: AnalysisData) -> dict[str, Any]:
    """Microseconds that another rank waited on average, by rank and step. With many steps, several share a column."""
    others = max(len(result.ranks) - 1, 1)
    length_us = {step.number: step.duration_us for rank in result.ranks for step in rank.steps}
    if not (numbers := sorted(length_us)):
        span_us = max(breakdown.span_us for rank in result.ranks if (breakdown := rank.device or rank.cpu))
        waits_us = [round(rank.caused_wait_us / others) for rank in result.ranks]
        return {"columns": ["whole trace"], "lengths_us": [span_us], "values": waits_us}
    most_columns = max(min(_MOST_HEAT_CELLS // len(result.ranks), _MOST_HEAT_COLUMNS), 1)
    steps_per_column = math.ceil(len(numbers) / most_columns)
    columns = [numbers[first : first + steps_per_column] for first in range(0, len(numbers), steps_per_column)]
    column_of = {number: index // steps_per_column for index, number in enumerate(numbers)}
    values = np.zeros((len(result.ranks), len(columns)))
    for row, rank in enumerate(result.ranks):
        for step in rank.steps:
            values[row, column_of[step.number]] += step.caused_wait_us / others
    return {
        "columns": [f"{steps[0]}-{steps[-1]}" if len(steps) > 1 else str(steps[0]) for steps in columns],
        "lengths_us": [round(sum(length_us[number] for number in steps)) for steps in columns],
        "values": values.round().astype(np.int64).ravel().tolist(),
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
