"""Sets two runs side by side.

Each kind of step is paired with the same kind in the other run, and the change in its length is set against the
scatter of the steps. For one of those kinds, the time is then totalled by kind of work, kernel, operator, collective
and rank, and the two runs' totals are subtracted.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from rankwise.analysis.job.collectives import KINDS, separate_waits
from rankwise.analysis.job.model import Job
from rankwise.analysis.job.step_kinds import EVALUATION, TRAINING
from rankwise.analysis.job.step_sets import StepSet
from rankwise.analysis.rank.labels import WORK_COSTS, Cost
from rankwise.analysis.results import SCHEMA, Delta, DiffData, KindChange, Run
from rankwise.analysis.study import Study
from rankwise.analysis.tables.limits import limits
from rankwise.analysis.tables.rank_changes import changes_by_rank
from rankwise.analysis.tables.ranks import step_count, step_kinds
from rankwise.core.arrays import Floats, groups, sum_by
from rankwise.core.errors import RankwiseError
from rankwise.core.statistics import t_quantile
from rankwise.core.text import a_step, capitalised, count, duration, listing, percent, size

_Table = dict[str, Floats]  # by name: microseconds and calls, per step on the average rank
_MOST_SIZES = 24  # a kind of collective that comes in more sizes gets one row, and not a row for each
_NO_SIZE = -1
_NOISE_TAIL = 0.025  # for an interval of 95%
_CAP_TAIL = 0.01  # for the interval from the earlier run alone


class _Tables(NamedTuple):
    kinds: _Table
    kernels: _Table
    operators: _Table
    collectives: _Table
    ranks: _Table


class _Pair(NamedTuple):
    before: StepSet
    after: StepSet
    change: KindChange


def compare(before: Study, after: Study) -> DiffData:
    if before.job.steps.marked != after.job.steps.marked:
        raise RankwiseError(
            f"Only the run {'before' if before.job.steps.marked else 'after'} has step annotations, so the two cannot "
            "be compared. Call profiler.step() after each step in both."
        )
    pairs = _pairs(before, after)
    slower = [pair for pair in pairs if pair.change.significant and pair.change.change_us > 0]
    shown = max(slower, key=lambda pair: pair.change.change_share, default=pairs[0])
    both_have_sizes = not any(np.isnan(study.job.collectives.size_bytes).all() for study in (before, after))
    old = _tables(before.job, shown.before, by_size=both_have_sizes)
    new = _tables(after.job, shown.after, by_size=both_have_sizes)
    in_order = [shown, *(pair for pair in pairs if pair is not shown)]
    return DiffData(
        schema=SCHEMA,
        verdict=" ".join(_verdict(pair.change, before.job.steps.marked) for pair in in_order),
        before=_run(before, shown.before),
        after=_run(after, shown.after),
        change_us=shown.change.change_us,
        change_share=shown.change.change_share,
        noise_us=shown.change.noise_us,
        significant=shown.change.significant,
        kinds=_deltas(old.kinds, new.kinds),
        kernels=_deltas(old.kernels, new.kernels),
        operators=_deltas(old.operators, new.operators),
        collectives=_deltas(old.collectives, new.collectives),
        ranks=tuple(delta for delta in _deltas(old.ranks, new.ranks) if delta.status == "both"),
        warnings=tuple(_warnings(before, after, pairs)),
        step_kind=shown.change.name,
        step_kinds=tuple(pair.change for pair in pairs),
        rank_work=changes_by_rank(before.job, shown.before, after.job, shown.after),
    )


def _pairs(before: Study, after: Study) -> list[_Pair]:
    """Kind with kind, the earlier run's main kind first."""
    pairs = []
    for old in sorted(before.step_sets, key=lambda steps: steps is not before.main_steps):
        pairs += [_Pair(old, new, _change(old, new)) for new in after.step_sets if _alike(old, before, new, after)]
    if not pairs:
        raise RankwiseError(
            f"The run before has {_kind_names(before)} steps and the run after has {_kind_names(after)} steps, so the "
            "two cannot be compared. Record the same kind of step in both."
        )
    return pairs


def _kind_names(study: Study) -> str:
    return listing([str(steps.kind or _training_or_evaluation(study, steps)) for steps in study.step_sets])


def _alike(old: StepSet, before: Study, new: StepSet, after: Study) -> bool:
    """A run whose steps are all alike has no name for them. They are taken to be of the other run's main kind."""
    if old.kind is None or new.kind is None:
        modes = {_training_or_evaluation(before, old), _training_or_evaluation(after, new)}
        only_one_trains = modes == {TRAINING, EVALUATION}
        return old is before.main_steps and new is after.main_steps and not only_one_trains
    return old.kind == new.kind


def _training_or_evaluation(study: Study, steps: StepSet) -> str | None:
    """Whether these steps train or only run forward passes. None where that could be hidden, as inside a graph."""
    job = study.job
    has_backward = job.steps.backward[:, steps.all].any()
    has_updates = job.steps.updates[:, steps.all].any()
    if has_backward and has_updates:
        return TRAINING
    shows_operators = (job.has_launches or not job.has_device) and not job.steps.in_graphs[:, steps.all].any()
    return EVALUATION if shows_operators and not has_backward and not has_updates else None


def _change(before: StepSet, after: StepSet) -> KindChange:
    before_us, after_us = round(before.step_ns) / 1000, round(after.step_ns) / 1000
    change_us = after_us - before_us
    noise_us = _noise(before.lengths_ns / 1000, after.lengths_ns / 1000)
    return KindChange(
        name=before.kind or after.kind,
        before_us=before_us,
        after_us=after_us,
        change_us=round(change_us, 3),
        change_share=round(change_us / before_us, 5),
        noise_us=None if noise_us is None else round(noise_us, 3),
        significant=None if noise_us is None else abs(change_us) > noise_us,
    )


def _warnings(before: Study, after: Study, pairs: list[_Pair]) -> Iterator[str]:
    if not before.job.steps.marked:
        yield "With no steps, the recordings are compared whole. That is fair only if both hold the same work."
    if before.job.world_size != after.job.world_size:
        sizes = f"{before.job.world_size} and {after.job.world_size}"
        yield f"The runs have {sizes} ranks, so a step may not be the same work."
    paired = {steps for pair in pairs for steps in (pair.before, pair.after)}
    for side, study in (("before", before), ("after", after)):
        for steps in study.step_sets:
            if steps not in paired:
                alone = f"{count(int(steps.all.sum()), f'{steps.kind} step')} of {duration(steps.step_ns / 1000)}"
                yield f"Only the run {side} has {alone}, which the comparison leaves out."
    for texts in zip_longest(limits(before), limits(after)):  # in turns, since each run's gravest come first
        yield from (f"{side}: {text}" for side, text in zip(("Before", "After"), texts, strict=True) if text)


def _run(study: Study, steps: StepSet) -> Run:
    lengths_us = steps.lengths_ns / 1000
    return Run(
        world_size=study.job.world_size,
        ranks=len(study.job.ranks),
        steps=step_count(study),
        step_us=round(steps.step_ns) / 1000,
        step_noise_us=round(float(lengths_us.std(ddof=1)), 3) if len(lengths_us) > 1 else None,
        step_kinds=step_kinds(study),
    )


def _noise(before: Floats, after: Floats) -> float | None:
    """Half the width of Welch's 95% interval for the difference of the means.

    A regression that strikes only some steps must not pass as its own noise, so the earlier run's scatter is a cap.
    """
    if min(len(before), len(after)) < 2:
        return None
    # The variances of the two means.
    before_variance = float(before.var(ddof=1)) / len(before)
    after_variance = float(after.var(ddof=1)) / len(after)
    variance = before_variance + after_variance
    if not variance:
        return 0.0
    freedom = variance**2 / (before_variance**2 / (len(before) - 1) + after_variance**2 / (len(after) - 1))
    welch = t_quantile(_NOISE_TAIL, freedom) * float(np.sqrt(variance))
    variance_if_as_before = before_variance * (1 + len(before) / len(after))
    cap = t_quantile(_CAP_TAIL, len(before) - 1) * float(np.sqrt(variance_if_as_before))
    return min(welch, cap)


def _verdict(change: KindChange, marked: bool) -> str:
    times = f"{duration(change.before_us)} before, {duration(change.after_us)} after"
    moved = f"{percent(abs(change.change_share))} {'slower' if change.change_us > 0 else 'faster'}"
    subject = capitalised(a_step(change.name)) if marked else "The whole trace"
    where = f" in {change.name} steps" if change.name else ""
    if not change.change_us:
        return f"No change{where}: {times}."
    if change.noise_us is None:
        return f"{subject} is {moved}: {times}. Record 5 steps or more of each to tell that from noise."
    if not change.significant:
        return f"No clear change{where}: {times} ({moved}), within the steps' own noise of {duration(change.noise_us)}."
    return f"{subject} is {moved}: {times}, beyond the steps' own noise of {duration(change.noise_us)}."


def _tables(job: Job, steps: StepSet, by_size: bool) -> _Tables:
    def table() -> _Table:
        return defaultdict(lambda: np.zeros(2))

    tables = _Tables(kinds=table(), kernels=table(), operators=table(), collectives=table(), ranks=_by_rank(job, steps))
    # Turns a total of nanoseconds and calls into the units of a table.
    scale = np.array([1e-3, 1]) / job.steps.present[:, steps.whole].sum()
    _add_work(tables, job, steps, scale)
    _add_collectives(tables, job, steps, scale=scale, by_size=by_size)
    return tables


def _add_work(tables: _Tables, job: Job, steps: StepSet, scale: Floats) -> None:
    pieces = job.pieces
    in_steps = steps.holds(job.nodes.step[pieces.node])
    time_ns = sum_by(pieces.label[in_steps], pieces.time[in_steps], len(job.labels))
    calls = sum_by(pieces.label[in_steps], pieces.calls[in_steps], len(job.labels))
    for (cost, name, is_event, *_), total in zip(job.labels, np.stack([time_ns, calls], 1) * scale, strict=True):
        if not total[0]:
            continue
        tables.kinds[cost.name.lower()] += total
        if is_event:
            table = tables.kernels if job.has_device and cost in WORK_COSTS else tables.operators
            table[name] += total


def _add_collectives(tables: _Tables, job: Job, steps: StepSet, *, scale: Floats, by_size: bool) -> None:
    parts = job.parts
    waits = _counted_waits(job, steps)
    in_steps = np.flatnonzero(steps.holds(parts.step))
    for kind, positions in groups(parts.kind[in_steps]):
        of_kind = in_steps[positions]
        sizes = np.nan_to_num(job.collectives.size_bytes[parts.collective[of_kind]], nan=_NO_SIZE).astype(np.int64)
        if not by_size or len(set(sizes.tolist())) > _MOST_SIZES:
            sizes[:] = _NO_SIZE
        for size_bytes, of_size in groups(sizes):
            chosen = of_kind[of_size]
            transfer = np.array([parts.transfer[chosen].sum(), len(chosen)]) * scale
            wait = np.array([waits[chosen].sum(), len(chosen)]) * scale
            name = f"{KINDS[kind]} of {size(size_bytes)}" if size_bytes >= 0 else str(KINDS[kind])
            tables.collectives[name] += transfer
            tables.kinds["communication"] += transfer
            tables.kinds["wait"] += wait


def _counted_waits(job: Job, steps: StepSet) -> Floats:
    """By part. A delay at the end of a step is waited for in the next, so those after another kind do not count.

    The waits in the remaining steps are scaled up to stand for all.
    """
    after_its_kind = steps.whole & (np.roll(steps.all, 1) | job.steps.opens)
    weight = steps.whole.astype(np.float64)
    if after_its_kind.any():
        weight = np.where(after_its_kind, steps.whole.sum() / after_its_kind.sum(), 0.0)
    return np.asarray(separate_waits(job.parts) * weight[job.parts.step], np.float64)


def _by_rank(job: Job, steps: StepSet) -> _Table:
    """Each rank's own work in a step. It has no count of calls."""
    pieces = job.pieces
    is_work = steps.holds(job.nodes.step[pieces.node]) & ~job.pieces_with_cost(Cost.LATENCY, Cost.UNKNOWN)
    times_ns = sum_by(job.node_row[pieces.node[is_work]], pieces.time[is_work], len(job.ranks))
    step_counts = job.steps.present[:, steps.whole].sum(1)
    return {
        f"rank {rank}": np.array([time_ns / recorded_steps / 1000, 0])
        for rank, time_ns, recorded_steps in zip(job.ranks, times_ns, step_counts, strict=True)
        if recorded_steps
    }


def _deltas(before: _Table, after: _Table) -> tuple[Delta, ...]:
    """The largest change first."""
    deltas = []
    for name in before.keys() | after.keys():
        before_us, before_count = before.get(name, np.zeros(2)).round(3).tolist()
        after_us, after_count = after.get(name, np.zeros(2)).round(3).tolist()
        if name not in before:
            status = "new"
        elif name not in after:
            status = "gone"
        else:
            status = "both"
        deltas.append(
            Delta(
                name=name,
                before_us=before_us,
                after_us=after_us,
                change_us=round(after_us - before_us, 3),
                before_count=before_count,
                after_count=after_count,
                status=status,
            )
        )
    return tuple(sorted(deltas, key=lambda delta: (-abs(delta.change_us), delta.name)))
