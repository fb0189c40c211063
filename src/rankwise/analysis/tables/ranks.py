"""Each rank's breakdown, steps and top kernels."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from rankwise.analysis.job.step_sets import StepSet
from rankwise.analysis.job.window import Recording
from rankwise.analysis.rank.labels import Cost
from rankwise.analysis.rank.summary import RankSummary
from rankwise.analysis.results import Breakdown, Imbalance, Rank, Step, StepKind, Total
from rankwise.analysis.study import Study
from rankwise.core.arrays import Floats, sum_by

_TOP = 10


def rank_results(study: Study) -> tuple[Rank, ...]:
    job, waits, caused = study.job, study.blame.waits, study.blame.caused_waits
    last_arrivals = np.bincount(job.parts.row[job.collectives.last[job.collectives.matched]], minlength=len(job.ranks))
    row_of = {rank: row for row, rank in enumerate(job.ranks)}
    clocks: dict[int, int] = {}
    waiting: dict[str, tuple[Floats, Floats]] = {}
    for window, matching in zip(study.windows, study.matchings, strict=True):
        base = clocks.get(window.ranks[0], 0)
        for own, recording in enumerate(window.recordings):
            if matching.clocks.aligned[own]:
                clocks.setdefault(recording.rank, base + int(matching.clocks.offset[own]))
            cells = (row_of[recording.rank], study.positions(recording))
            waiting[recording.path] = waits[cells], caused[cells]

    by_rank: dict[int, list[Recording]] = defaultdict(list)
    for recording in (recording for window in study.recordings for recording in window):
        by_rank[recording.rank].append(recording)
    results = []
    for rank, recordings in sorted(by_rank.items()):
        has_device = any(recording.summary.has_device for recording in recordings)
        summaries = [recording.summary for recording in recordings if recording.summary.has_device == has_device]
        whole = _breakdown(np.sum([summary.split.whole for summary in summaries], 0).tolist())
        peaks = [summary.peak_memory for summary in summaries if summary.peak_memory]
        row, stage = row_of.get(rank), study.layout.stage
        results.append(
            Rank(
                rank=rank,
                clock_offset_us=clocks.get(rank, 0) / 1000,
                device=whole if has_device else None,
                cpu=None if has_device else whole,
                host=summaries[0].header.host,
                files=tuple(recording.path for recording in recordings),
                clock_aligned=rank in clocks,
                stage=stage[row] if stage and row is not None else None,
                wait_us=0.0 if row is None else float(waits[row].sum()) / 1000,
                caused_wait_us=0.0 if row is None else float(caused[row].sum()) / 1000,
                last_arrivals=0 if row is None else int(last_arrivals[row]),
                peak_memory_bytes=max((peak.allocated_bytes for peak in peaks), default=None),
                peak_reserved_bytes=max((peak.reserved_bytes for peak in peaks), default=None) or None,
                steps=tuple(step for each in recordings for step in _steps(study, each, waiting.get(each.path))),
                top_kernels=_top(summaries, (Cost.COMPUTE, Cost.MEMORY)) if has_device else (),
                top_operators=_top(summaries, (Cost.HOST,) if has_device else (Cost.COMPUTE, Cost.MEMORY, Cost.HOST)),
            )
        )
    return tuple(results)


def step_count(study: Study) -> int:
    return len(study.job.steps.number) if study.job.steps.marked else 0


def step_us(study: Study) -> float | None:
    return round(study.main_steps.step_ns) / 1000 if study.job.steps.marked else None


def step_kinds(study: Study, imbalances: Mapping[StepSet, Imbalance | None] | None = None) -> tuple[StepKind, ...]:
    return tuple(
        StepKind(steps.kind, int(steps.all.sum()), round(steps.step_ns) / 1000, (imbalances or {}).get(steps))
        for steps in study.step_sets
        if steps.kind
    )


def _breakdown(row: list[float]) -> Breakdown:
    span, compute, exposed, memory, idle, comm = (value / 1000 for value in row)
    return Breakdown(span, compute, exposed, memory, idle, comm, round(1 - exposed / comm, 4) if comm else None)


def _steps(study: Study, recording: Recording, waiting: tuple[Floats, Floats] | None) -> Iterator[Step]:
    summary = recording.summary
    if not summary.steps.marked:
        return
    waits, caused = waiting or np.zeros((2, len(summary.steps)))
    for index, kind in enumerate(study.kinds_of(recording)):
        breakdown = _breakdown(summary.split.by_step[index].tolist())
        yield Step(
            number=int(summary.steps.number[index]),
            kind=kind,
            duration_us=breakdown.span_us,
            breakdown=breakdown,
            wait_us=float(waits[index]) / 1000,
            caused_wait_us=float(caused[index]) / 1000,
        )


def _top(summaries: list[RankSummary], costs: tuple[Cost, ...]) -> tuple[Total, ...]:
    times: Counter[str] = Counter()
    calls: Counter[str] = Counter()
    for summary in summaries:
        pieces, size = summary.graph.pieces, len(summary.labels)
        totals = (
            sum_by(pieces.label, column, size).astype(np.int64).tolist() for column in (pieces.time, pieces.calls)
        )
        for (cost, name, is_event, *_), time, number in zip(summary.labels, *totals, strict=True):
            if is_event and cost in costs and time:
                times[name] += time
                calls[name] += number
    return tuple(Total(name, calls[name], time / 1000) for name, time in times.most_common(_TOP))
