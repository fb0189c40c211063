"""The job as flat tables, for data frames and files. Times count from the job's first event, on one clock."""

from collections.abc import Iterator
from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rankwise.analysis.job.collectives import KINDS
from rankwise.analysis.job.window import Recording
from rankwise.analysis.rank.labels import Cost
from rankwise.analysis.results import AnalysisData, Breakdown
from rankwise.analysis.study import Study
from rankwise.analysis.tables.placement import Placed, Placement
from rankwise.core.arrays import Ints, sum_by, take
from rankwise.traces.columns import Role, Trace

TABLES = ("events", "collectives", "steps", "kernels")
_ROWS_AT_ONCE = 1 << 18  # events come in batches, so that a long trace's columns are never all in memory


class Words(NamedTuple):
    """A column of text. A code of -1 is a missing value."""

    codes: Ints
    words: list[str]


# In the other columns, -1 and NaN are missing values. No column holds a true negative number.
Columns = dict[str, NDArray[Any] | Words]


def _words(texts: list[str | None]) -> Words:
    known: dict[str, int] = {}
    codes = [-1 if text is None else known.setdefault(text, len(known)) for text in texts]
    return Words(np.array(codes, np.int64), list(known))


def step_columns(result: AnalysisData) -> Columns:
    rows = [(rank.rank, step) for rank in result.ranks for step in rank.steps]
    figures = {name: [getattr(step, name) for _, step in rows] for name in ("duration_us", "wait_us", "caused_wait_us")}
    figures |= {field.name: [getattr(step.breakdown, field.name) for _, step in rows] for field in fields(Breakdown)}
    return {
        "rank": np.array([rank for rank, _ in rows], np.int64),
        "step": np.array([step.number for _, step in rows], np.int64),
        "kind": _words([step.kind for _, step in rows]),
        **{name: np.array(values, np.float64) for name, values in figures.items()},
    }


def collective_columns(study: Study) -> Columns:
    """One row for each rank's part in each collective."""
    job, parts, collectives = study.job, study.job.parts, study.job.collectives
    ranks, collective = np.array(job.ranks), parts.collective
    matched = collectives.matched[collective]
    return {
        "collective": collective,
        "rank": ranks[parts.row],
        "step": take(job.steps.number, parts.step, missing=-1) if job.steps.marked else np.full(len(collective), -1),
        "kind": Words(parts.kind, [str(kind) for kind in KINDS]),
        "group": collectives.group[collective],
        "group_size": collectives.group_size[collective],
        "size_bytes": np.nan_to_num(collectives.size_bytes[collective], nan=-1).round().astype(np.int64),
        "start_us": Placement(study).part_times(parts.start) / 1000,
        "duration_us": (parts.end - parts.start) / 1000,
        "wait_us": parts.wait / 1000,
        "transfer_us": parts.transfer / 1000,
        "matched": matched,
        "last_rank": np.where(matched, ranks[parts.row[collectives.last[collective]]], -1),
        "blamed_rank": np.where(matched, study.blame.rank[collective], -1),
    }


def kernel_columns(study: Study) -> Columns:
    """Each rank's total in each kernel and copy or, on a CPU-only job, in each operator."""
    job = study.job
    wanted = np.flatnonzero(job.pieces_with_cost(Cost.COMPUTE, Cost.MEMORY))
    row_and_label = job.node_row[job.pieces.node[wanted]].astype(np.int64) * len(job.labels) + job.pieces.label[wanted]
    keys, key = np.unique(row_and_label, return_inverse=True)
    row, label_index = np.divmod(keys, len(job.labels))
    costs = np.array([label.cost for label in job.labels], np.int64)
    return {
        "rank": np.array(job.ranks)[row],
        "name": Words(label_index, [label.name for label in job.labels]),
        "kind": Words(costs[label_index], [cost.name.lower() for cost in Cost]),
        "count": sum_by(key, job.pieces.calls[wanted], len(keys)).astype(np.int64),
        "total_us": sum_by(key, job.pieces.time[wanted], len(keys)) / 1000,
    }


def event_steps(recording: Recording, trace: Trace) -> Ints:
    """By event: its step's number, or -1. Device work goes by its launch."""
    steps, events = recording.summary.steps, trace.events
    began = np.where(events.launch >= 0, events.start[events.launch], events.start)
    return take(steps.number, steps.locate(began), -1) if steps.marked else np.full(len(began), -1)


def event_columns(study: Study, recording: Recording, trace: Trace, placed: Placed) -> Iterator[Columns]:
    events, step = trace.events, event_steps(recording, trace)
    collective = np.full(len(step), -1)
    collective[placed.rows] = study.job.parts.collective[placed.parts]
    threads, roles = [str(thread) for _, thread in events.lanes], [role.name.lower() for role in Role]
    shapes = _words([str(_listed(inputs.shapes)) if inputs.shapes else None for inputs in trace.inputs])
    for first in range(0, len(step), _ROWS_AT_ONCE):
        batch = slice(first, first + _ROWS_AT_ONCE)
        yield {
            "rank": np.full(len(step[batch]), recording.rank),
            "step": step[batch],
            "name": Words(events.name[batch], events.names),
            "category": Words(events.role[batch], roles),
            "thread": Words(events.lane[batch], threads),
            "start_us": (events.start[batch] + placed.shift_ns) / 1000,
            "duration_us": (events.end[batch] - events.start[batch]) / 1000,
            "correlation": events.correlation[batch],
            "collective": collective[batch],
            "shapes": Words(shapes.codes[events.inputs[batch]], shapes.words),
        }


def _listed(shape: Any) -> Any:
    return [_listed(item) for item in shape] if isinstance(shape, tuple) else shape
