"""Sets two runs side by side."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from rankwise.analysis.job.collectives import KINDS, separate_waits
from rankwise.analysis.rank.labels import Cost
from rankwise.analysis.results import SCHEMA, Delta, Diff, Run
from rankwise.analysis.study import Study
from rankwise.analysis.tables.limits import limits
from rankwise.analysis.tables.ranks import step_kinds
from rankwise.core.arrays import Floats, groups, sum_by
from rankwise.core.errors import RankwiseError
from rankwise.core.statistics import t_quantile
from rankwise.core.text import duration, percent, size

_Table = dict[str, Floats]  # by name: microseconds and calls, per step on the average rank
_MOST_SIZES = 24


class _Tables(NamedTuple):
    kinds: _Table
    kernels: _Table
    operators: _Table
    collectives: _Table
    ranks: _Table


def compare(before: Study, after: Study) -> Diff:
    if before.job.steps.marked != after.job.steps.marked:
        raise RankwiseError(
            f"Only the run {'before' if before.job.steps.marked else 'after'} has step annotations, so the two cannot "
            "be compared. Call profiler.step() after each step in both."
        )
    steps = [_step_times_us(study) for study in (before, after)]
    runs = [_run(study, times) for study, times in zip((before, after), steps, strict=True)]
    change = runs[1].step_us - runs[0].step_us
    noise = _noise(*steps)
    warnings = [f"{side}: {text}" for side, study in (("Before", before), ("After", after)) for text in limits(study)]
    if runs[0].world_size != runs[1].world_size:
        warnings.insert(
            0, f"The runs have {runs[0].world_size} and {runs[1].world_size} ranks, so a step may not be the same work."
        )
    if not before.job.steps.marked:
        warnings.insert(
            0, "With no steps, the recordings are compared whole. That is fair only if both hold the same work."
        )
    sized = not any(np.isnan(study.job.collectives.size_bytes).all() for study in (before, after))
    kinds, kernels, operators, collectives, ranks = map(_deltas, _tables(before, sized), _tables(after, sized))
    return Diff(
        schema=SCHEMA,
        verdict=_verdict(runs[0].step_us, runs[1].step_us, noise, before.job.steps.marked),
        before=runs[0],
        after=runs[1],
        change_us=round(change, 3),
        change_share=round(change / runs[0].step_us, 5),
        noise_us=noise and round(noise, 3),
        significant=None if noise is None else abs(change) > noise,
        kinds=kinds,
        kernels=kernels,
        operators=operators,
        collectives=collectives,
        ranks=tuple(delta for delta in ranks if delta.status == "both"),
        warnings=tuple(warnings),
    )


def _step_times_us(study: Study) -> Floats:
    return np.concatenate(study.step_times_ns or [np.array([study.step_ns])]) / 1000


def _run(study: Study, times: Floats) -> Run:
    noise = round(float(times.std(ddof=1)), 3) if len(times) > 1 else None
    steps = len(times) * study.job.steps.marked
    step_us = max(round(study.step_ns), 1) / 1000
    return Run(study.job.world_size, len(study.job.ranks), steps, step_us, noise, step_kinds(study.first_summaries))


def _noise(before: Floats, after: Floats) -> float | None:
    """Half the width of Welch's 95% interval for the difference of the means.

    A regression that strikes only some steps must not pass as its own noise, so the earlier run's scatter is a cap.
    """
    if min(len(before), len(after)) < 2:
        return None
    errors = [float(times.var(ddof=1)) / len(times) for times in (before, after)]
    if not sum(errors):
        return 0.0
    freedom = sum(errors) ** 2 / (errors[0] ** 2 / (len(before) - 1) + errors[1] ** 2 / (len(after) - 1))
    as_before = t_quantile(0.01, len(before) - 1) * float(np.sqrt(errors[0] * (1 + len(before) / len(after))))
    return min(t_quantile(0.025, freedom) * float(np.sqrt(sum(errors))), as_before)


def _verdict(before_us: float, after_us: float, noise_us: float | None, marked: bool) -> str:
    change = after_us - before_us
    times = f"{duration(before_us)} before, {duration(after_us)} after"
    moved = f"{percent(abs(change) / before_us)} {'slower' if change > 0 else 'faster'}"
    if not change:
        return f"No change: {times}."
    if noise_us is None:
        subject = "A step" if marked else "The whole trace"
        return f"{subject} is {moved}: {times}. Record 5 steps or more of each to tell that from noise."
    if abs(change) <= noise_us:
        return f"No clear change: {times} ({moved}), within the steps' own noise of {duration(noise_us)}."
    return f"A step is {moved}: {times}, beyond the steps' own noise of {duration(noise_us)}."


def _tables(study: Study, sized: bool) -> _Tables:
    job, pieces, shares = study.job, study.job.pieces, study.job.shares
    empty: list[_Table] = [defaultdict(lambda: np.zeros(2)) for _ in _Tables._fields]
    tables = _Tables(*empty)
    scale = np.array([1e-3, 1]) / job.steps.present.sum()
    inside = job.nodes.step[pieces.node] >= 0
    totals = np.stack(
        [sum_by(pieces.label[inside], column[inside], len(job.labels)) for column in (pieces.time, pieces.calls)], 1
    )
    for (cost, name, is_event, _), total in zip(job.labels, totals * scale, strict=True):
        if total[0]:
            tables.kinds[cost.name.lower()] += total
            if is_event:
                (tables.kernels if job.has_device and cost <= Cost.MEMORY else tables.operators)[name] += total

    counted, waits = np.flatnonzero(shares.step >= 0), separate_waits(shares)
    sizes = np.nan_to_num(job.collectives.size_bytes[shares.collective[counted]], nan=-1).astype(np.int64)
    for kind, own in groups(shares.kind[counted]):
        by_size = sized and len(set(sizes[own].tolist())) <= _MOST_SIZES
        for size_bytes, alike in groups(sizes[own] if by_size else np.full(len(own), -1)):
            chosen = counted[own[alike]]
            transfer, wait = (
                np.array([column[chosen].sum(), len(chosen)]) * scale for column in (shares.transfer, waits)
            )
            tables.collectives[f"{KINDS[kind]} of {size(size_bytes)}" if size_bytes >= 0 else str(KINDS[kind])] += (
                transfer
            )
            tables.kinds["communication"] += transfer
            tables.kinds["wait"] += wait

    own_work = inside & ~job.costing(Cost.LATENCY, Cost.UNKNOWN)
    by_row = sum_by(job.node_row[pieces.node[own_work]], pieces.time[own_work], len(job.ranks))
    for rank, time in zip(job.ranks, by_row / job.steps.present.sum(1) / 1000, strict=True):
        tables.ranks[f"rank {rank}"] = np.array([time, 0])
    return tables


def _deltas(before: _Table, after: _Table) -> tuple[Delta, ...]:
    deltas = []
    for name in before.keys() | after.keys():
        (old_us, old_count), (new_us, new_count) = (
            side.get(name, np.zeros(2)).round(3).tolist() for side in (before, after)
        )
        status = "new" if name not in before else "gone" if name not in after else "both"
        deltas.append(Delta(name, old_us, new_us, round(new_us - old_us, 3), old_count, new_count, status))
    return tuple(sorted(deltas, key=lambda delta: (-abs(delta.change_us), delta.name)))
