"""Each rank's breakdown, steps and top kernels."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from rankwise.analysis.job.step_sets import StepSet
from rankwise.analysis.job.window import Recording
from rankwise.analysis.rank.labels import WORK_COSTS, Cost
from rankwise.analysis.rank.summary import RankSummary
from rankwise.analysis.results import Breakdown, Imbalance, Rank, Step, StepKind, Total
from rankwise.analysis.study import Study

_MOST_LISTED = 10  # kernels or operators, for each rank


def rank_results(study: Study) -> tuple[Rank, ...]:
    job = study.job
    row_of = {rank: row for row, rank in enumerate(job.ranks)}
    compared = {recording.path for recording in study.compared}
    offsets = _clock_offsets(study)
    last_arrivals = np.bincount(job.parts.row[job.collectives.last[job.collectives.matched]], minlength=len(job.ranks))
    by_rank: dict[int, list[Recording]] = defaultdict(list)
    for window in study.recordings:
        for recording in window:
            by_rank[recording.rank].append(recording)

    results = []
    for rank, recordings in sorted(by_rank.items()):
        row, stage = row_of.get(rank), study.layout.stage  # a rank that was set aside has no row
        has_device = any(recording.summary.has_device for recording in recordings)
        summaries = [recording.summary for recording in recordings if recording.summary.has_device == has_device]
        whole = _breakdown(np.sum([summary.split.whole for summary in summaries], 0).tolist())
        peaks = [summary.peak_memory for summary in summaries if summary.peak_memory]
        steps: list[Step] = []
        for recording in recordings:
            steps += _steps(study, recording, row if recording.path in compared else None)
        results.append(
            Rank(
                rank=rank,
                clock_offset_us=offsets.get(rank, 0) / 1000,
                device=whole if has_device else None,
                cpu=None if has_device else whole,
                host=summaries[0].header.host,
                files=tuple(recording.path for recording in recordings),
                clock_aligned=rank in offsets,
                stage=stage[row] if stage and row is not None else None,
                wait_us=0.0 if row is None else float(study.blame.waits[row].sum()) / 1000,
                caused_wait_us=0.0 if row is None else float(study.blame.caused_waits[row].sum()) / 1000,
                last_arrivals=0 if row is None else int(last_arrivals[row]),
                peak_memory_bytes=max((peak.allocated_bytes for peak in peaks), default=None),
                peak_reserved_bytes=max((peak.reserved_bytes for peak in peaks), default=None) or None,
                steps=tuple(steps),
                top_kernels=_top(summaries, WORK_COSTS) if has_device else (),
                top_operators=_top(summaries, (Cost.HOST,) if has_device else (*WORK_COSTS, Cost.HOST)),
            )
        )
    return tuple(results)


def _clock_offsets(study: Study) -> dict[int, int]:
    """By rank: its offset in nanoseconds, from the first window that aligns it."""
    offsets: dict[int, int] = {}
    for window, matching in zip(study.windows, study.matchings, strict=True):
        base = offsets.get(window.ranks[0], 0)  # a window's offsets count from its own first rank
        for rank, aligned, offset in zip(window.ranks, matching.clocks.aligned, matching.clocks.offset, strict=True):
            if aligned:
                offsets.setdefault(rank, base + int(offset))
    return offsets


def step_count(study: Study) -> int:
    return len(study.job.steps.number) if study.job.steps.marked else 0


def step_us(study: Study) -> float | None:
    return round(study.main_steps.step_ns) / 1000 if study.job.steps.marked else None


def step_kinds(study: Study, imbalances: Mapping[StepSet, Imbalance | None] | None = None) -> tuple[StepKind, ...]:
    return tuple(
        StepKind(
            name=steps.kind,
            steps=int(steps.all.sum()),
            step_us=round(steps.step_ns) / 1000,
            imbalance=imbalances.get(steps) if imbalances else None,
        )
        for steps in study.step_sets
        if steps.kind
    )


def _breakdown(times_ns: list[float]) -> Breakdown:
    """From a row of a `Split`."""
    span, compute, exposed_comm, exposed_memory, idle, comm = (time / 1000 for time in times_ns)
    return Breakdown(
        span_us=span,
        compute_us=compute,
        exposed_comm_us=exposed_comm,
        exposed_memory_us=exposed_memory,
        idle_us=idle,
        comm_us=comm,
        overlap=round(1 - exposed_comm / comm, 4) if comm else None,
    )


def _steps(study: Study, recording: Recording, row: int | None) -> Iterator[Step]:
    """`row` is None for a recording that was set aside, whose waits are unknown."""
    summary = recording.summary
    if not summary.steps.marked:
        return
    if row is None:
        waits = caused = np.zeros(len(summary.steps))
    else:
        positions = study.positions(recording)
        waits, caused = study.blame.waits[row, positions], study.blame.caused_waits[row, positions]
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
    times: dict[str, int] = defaultdict(int)
    calls: dict[str, int] = defaultdict(int)
    for summary in summaries:
        label_times, label_calls = summary.time_by_label.tolist(), summary.calls_by_label.tolist()
        for (cost, name, is_event, _, _), time, number in zip(summary.labels, label_times, label_calls, strict=True):
            if is_event and cost in costs and time:
                times[name] += time
                calls[name] += number
    longest = sorted(times, key=times.__getitem__, reverse=True)[:_MOST_LISTED]
    return tuple(Total(name=name, count=calls[name], total_us=times[name] / 1000) for name in longest)
