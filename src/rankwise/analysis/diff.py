"""Sets two runs side by side."""

from collections import defaultdict
from collections.abc import Iterator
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
from rankwise.analysis.tables.ranks import step_count, step_kinds
from rankwise.core.arrays import Floats, groups, sum_by
from rankwise.core.errors import RankwiseError
from rankwise.core.statistics import t_quantile
from rankwise.core.text import a_step, capitalised, count, duration, listing, percent, size

_Table = dict[str, Floats]  # by name: microseconds and calls, per step on the average rank
_MOST_SIZES = 24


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
    sized = not any(np.isnan(study.job.collectives.size_bytes).all() for study in (before, after))
    tables = (_tables(before, shown.before, sized), _tables(after, shown.after, sized))
    kinds, kernels, operators, collectives, ranks = map(_deltas, *tables)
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
        kinds=kinds,
        kernels=kernels,
        operators=operators,
        collectives=collectives,
        ranks=tuple(delta for delta in ranks if delta.status == "both"),
        warnings=tuple(_warnings(before, after, pairs)),
        step_kind=shown.change.name,
        step_kinds=tuple(pair.change for pair in pairs),
    )


def _pairs(before: Study, after: Study) -> list[_Pair]:
    """Kind with kind, the earlier run's main kind first."""
    pairs = []
    for old in sorted(before.step_sets, key=lambda steps: steps is not before.main_steps):
        pairs += [_Pair(old, new, _change(old, new)) for new in after.step_sets if _alike(old, before, new, after)]
    if not pairs:
        old_kinds, new_kinds = (
            listing([str(steps.kind or _passes(run, steps)) for steps in run.step_sets]) for run in (before, after)
        )
        raise RankwiseError(
            f"The run before has {old_kinds} steps and the run after has {new_kinds} steps, so the two cannot be "
            "compared. Record the same kind of step in both."
        )
    return pairs


def _alike(old: StepSet, before: Study, new: StepSet, after: Study) -> bool:
    """A run whose steps are all alike has no name for them. They are taken to be of the other run's main kind."""
    if old.kind is None or new.kind is None:
        only_one_trains = {_passes(before, old), _passes(after, new)} == {TRAINING, EVALUATION}
        return old is before.main_steps and new is after.main_steps and not only_one_trains
    return old.kind == new.kind


def _passes(study: Study, steps: StepSet) -> str | None:
    """Whether these steps train or only run forward passes. None where that could be hidden, as inside a graph."""
    own = study.job.steps
    if own.backward[:, steps.all].any() and own.updates[:, steps.all].any():
        return TRAINING
    shows_operators = (study.job.has_launches or not study.job.has_device) and not own.in_graphs[:, steps.all].any()
    is_forward = not own.backward[:, steps.all].any() and not own.updates[:, steps.all].any()
    return EVALUATION if shows_operators and is_forward else None


def _change(before: StepSet, after: StepSet) -> KindChange:
    before_us, after_us = round(before.step_ns) / 1000, round(after.step_ns) / 1000
    change_us, noise_us = after_us - before_us, _noise(before.lengths_ns / 1000, after.lengths_ns / 1000)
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
    for side, study in (("Before", before), ("After", after)):
        yield from (f"{side}: {text}" for text in limits(study))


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
    errors = [float(times.var(ddof=1)) / len(times) for times in (before, after)]
    if not sum(errors):
        return 0.0
    freedom = sum(errors) ** 2 / (errors[0] ** 2 / (len(before) - 1) + errors[1] ** 2 / (len(after) - 1))
    as_before = t_quantile(0.01, len(before) - 1) * float(np.sqrt(errors[0] * (1 + len(before) / len(after))))
    return min(t_quantile(0.025, freedom) * float(np.sqrt(sum(errors))), as_before)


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


def _tables(study: Study, steps: StepSet, sized: bool) -> _Tables:
    job, pieces, parts = study.job, study.job.pieces, study.job.parts
    empty: list[_Table] = [defaultdict(lambda: np.zeros(2)) for _ in _Tables._fields]
    tables = _Tables(*empty)
    present = job.steps.present[:, steps.whole]
    scale = np.array([1e-3, 1]) / present.sum()
    inside = steps.holds(job.nodes.step[pieces.node])
    totals = np.stack(
        [sum_by(pieces.label[inside], column[inside], len(job.labels)) for column in (pieces.time, pieces.calls)], 1
    )
    for (cost, name, is_event, *_), total in zip(job.labels, totals * scale, strict=True):
        if total[0]:
            tables.kinds[cost.name.lower()] += total
            if is_event:
                (tables.kernels if job.has_device and cost in WORK_COSTS else tables.operators)[name] += total

    counted, waits = np.flatnonzero(steps.holds(parts.step)), _own_waits(job, steps)
    sizes = np.nan_to_num(job.collectives.size_bytes[parts.collective[counted]], nan=-1).astype(np.int64)
    for kind, own in groups(parts.kind[counted]):
        by_size = sized and len(set(sizes[own].tolist())) <= _MOST_SIZES
        for size_bytes, alike in groups(sizes[own] if by_size else np.full(len(own), -1)):
            chosen = counted[own[alike]]
            transfer, wait = (
                np.array([column[chosen].sum(), len(chosen)]) * scale for column in (parts.transfer, waits)
            )
            tables.collectives[f"{KINDS[kind]} of {size(size_bytes)}" if size_bytes >= 0 else str(KINDS[kind])] += (
                transfer
            )
            tables.kinds["communication"] += transfer
            tables.kinds["wait"] += wait

    own_work = inside & ~job.costing(Cost.LATENCY, Cost.UNKNOWN)
    by_row = sum_by(job.node_row[pieces.node[own_work]], pieces.time[own_work], len(job.ranks))
    for rank, time_ns, number in zip(job.ranks, by_row, present.sum(1), strict=True):
        if number:
            tables.ranks[f"rank {rank}"] = np.array([time_ns / number / 1000, 0])
    return tables


def _own_waits(job: Job, steps: StepSet) -> Floats:
    """By share. A delay at the end of a step is waited for in the next, so those after another kind do not count."""
    after_its_kind = steps.whole & (np.roll(steps.all, 1) | job.steps.opens)
    weight = after_its_kind * steps.whole.sum() / after_its_kind.sum() if after_its_kind.any() else steps.whole
    return np.asarray(separate_waits(job.parts) * weight[job.parts.step], np.float64)


def _deltas(before: _Table, after: _Table) -> tuple[Delta, ...]:
    deltas = []
    for name in before.keys() | after.keys():
        (old_us, old_count), (new_us, new_count) = (
            side.get(name, np.zeros(2)).round(3).tolist() for side in (before, after)
        )
        status = "new" if name not in before else "gone" if name not in after else "both"
        deltas.append(Delta(name, old_us, new_us, round(new_us - old_us, 3), old_count, new_count, status))
    return tuple(sorted(deltas, key=lambda delta: (-abs(delta.change_us), delta.name)))
