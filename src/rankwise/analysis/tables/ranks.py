"""Each rank's breakdown, steps and top kernels."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from rankwise.analysis.job.collectives import separate_waits
from rankwise.analysis.job.window import Recording
from rankwise.analysis.rank.labels import Cost
from rankwise.analysis.rank.summary import RankSummary
from rankwise.analysis.results import Breakdown, Rank, Step, StepKind, Total
from rankwise.analysis.study import Study, step_lengths_ns
from rankwise.core.arrays import Floats, sum_by

_TOP = 10


def rank_results(study: Study) -> tuple[Rank, ...]:
    job, shares = study.job, study.job.shares
    blamed, wait = study.roots[shares.collective], separate_waits(shares)
    waits = job.by_row_and_step(shares.row, shares.step, wait)
    caused = job.by_row_and_step(blamed, shares.step, np.where(blamed != shares.row, wait, 0))
    row_of = {rank: row for row, rank in enumerate(job.ranks)}
    clocks: dict[int, int] = {}
    waiting: dict[str, tuple[Floats, Floats]] = {}
    first = 0
    for window, matching in zip(study.windows, study.matchings, strict=True):
        base = clocks.get(window.ranks[0], 0)
        for own, recording in enumerate(window.recordings):
            if matching.clocks.aligned[own]:
                clocks.setdefault(recording.rank, base + int(matching.clocks.offset[own]))
            cells = (row_of[recording.rank], first + window.step_index[own])
            waiting[recording.path] = waits[cells], caused[cells]
        first += len(window.step_numbers)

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
                peak_memory_bytes=max((peak.allocated_bytes for peak in peaks), default=None),
                peak_reserved_bytes=max((peak.reserved_bytes for peak in peaks), default=None) or None,
                steps=tuple(step for each in recordings for step in _steps(each.summary, waiting.get(each.path))),
                top_kernels=_top(summaries, (Cost.COMPUTE, Cost.MEMORY)) if has_device else (),
                top_operators=_top(summaries, (Cost.HOST,) if has_device else (Cost.COMPUTE, Cost.MEMORY, Cost.HOST)),
            )
        )
    return tuple(results)


def step_kinds(summaries: list[RankSummary]) -> tuple[StepKind, ...]:
    """Over the traces of one rank."""
    lengths: dict[str, list[float]] = defaultdict(list)
    for summary in summaries:
        for kind, length in zip(summary.steps.kinds, step_lengths_ns(summary).tolist(), strict=True):
            if kind:
                lengths[kind].append(length)
    return tuple(StepKind(kind, len(own), round(sum(own) / len(own)) / 1000) for kind, own in lengths.items())


def _breakdown(row: list[float]) -> Breakdown:
    span, compute, exposed, memory, idle, comm = (value / 1000 for value in row)
    return Breakdown(span, compute, exposed, memory, idle, comm, round(1 - exposed / comm, 4) if comm else None)


def _steps(summary: RankSummary, waiting: tuple[Floats, Floats] | None) -> Iterator[Step]:
    if not summary.steps.marked:
        return
    waits, caused = waiting or np.zeros((2, len(summary.steps)))
    columns = (summary.steps.number, step_lengths_ns(summary).round(), summary.split.by_step, waits, caused)
    for kind, number, length, row, wait, blame in zip(
        summary.steps.kinds, *(column.tolist() for column in columns), strict=True
    ):
        yield Step(number, kind, length / 1000, _breakdown(row), wait / 1000, blame / 1000)


def _top(summaries: list[RankSummary], costs: tuple[Cost, ...]) -> tuple[Total, ...]:
    times: Counter[str] = Counter()
    calls: Counter[str] = Counter()
    for summary in summaries:
        pieces, size = summary.graph.pieces, len(summary.labels)
        totals = (
            sum_by(pieces.label, column, size).astype(np.int64).tolist() for column in (pieces.time, pieces.calls)
        )
        for (cost, name, is_event, _), time, number in zip(summary.labels, *totals, strict=True):
            if is_event and cost in costs and time:
                times[name] += time
                calls[name] += number
    return tuple(Total(name, calls[name], time / 1000) for name, time in times.most_common(_TOP))
