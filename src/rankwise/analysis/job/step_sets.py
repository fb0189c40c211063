"""The steps of each kind, and which of them can be measured."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rankwise.analysis.job.model import Job, JobSteps
from rankwise.analysis.job.step_kinds import SERVING_KINDS, name_step_kinds
from rankwise.core.arrays import Floats, Ints, Mask, changes, max_by

_ENOUGH_STEPS = 2  # a stricter choice of steps is taken only if it leaves this many to average


@dataclass(frozen=True, eq=False)
class StepSet:
    """The steps of one kind. Each mask is over all of the job's steps, and within the mask before it."""

    kind: str | None
    all: Mask
    whole: Mask  # recorded from start to end, on all the ranks that have its window. Their mean is the step's length
    sound: Mask  # with no kernel or collective lost, as far as that leaves enough of them
    steady: Mask  # after another sound step, so that neither start-up nor damage carries over
    all_lengths_ns: Floats  # of every step of the job

    @property
    def lengths_ns(self) -> Floats:
        return self.all_lengths_ns[self.whole]

    @cached_property
    def step_ns(self) -> float:
        return max(float(self.lengths_ns.mean()), 1.0)

    @property
    def total_ns(self) -> float:
        return self.step_ns * int(self.all.sum())

    def holds(self, step: Ints) -> Mask:
        """Which of these positions are of its whole steps. -1, for outside any step, is not."""
        return np.append(self.whole, False)[step]


def find_step_sets(job: Job) -> list[StepSet]:
    """In the order of their first steps."""
    steps, kinds = job.steps, name_step_kinds(job)
    on_all_ranks = _on_all_ranks(steps)
    has_all_collectives = ~steps.lost_collectives.any(0)
    undamaged = has_all_collectives & ~steps.lost_kernels.any(0)
    sets = []
    for kind in dict.fromkeys(kinds):
        of_kind = np.array([step_kind == kind for step_kind in kinds])
        whole = _first_with(of_kind & on_all_ranks & ~steps.cut_short, of_kind & on_all_ranks, of_kind, least=1)
        later = whole & ~steps.opens
        enough = min(_ENOUGH_STEPS, int(later.sum()))
        choices = (whole & undamaged, whole & has_all_collectives, whole)
        sound = next(choice for choice in choices if choice.any() and (choice & later).sum() >= enough)
        after_sound = np.roll(np.where(of_kind, sound, undamaged), 1)
        fallback = _first_with(sound & later, sound, least=1)
        steady = _first_with(sound & later & after_sound, fallback, least=_ENOUGH_STEPS)
        lengths_ns = steps.length.astype(np.float64)
        sets.append(StepSet(kind=kind, all=of_kind, whole=whole, sound=sound, steady=steady, all_lengths_ns=lengths_ns))
    return sets


def head_starts(job: Job, sets: list[StepSet]) -> Floats:
    """By node: the delays that make all ranks begin together, in kinds of step that only ever open a run.

    A rank that started its profiler early has a head start in such a step, which would hide a fault of its own.
    """
    steps, delays = job.steps, np.zeros(len(job.work))
    if not steps.marked:
        return delays
    chosen = np.zeros(len(steps.number) + 1, bool)  # the extra one is for the nodes outside any step, at -1
    for step_set in sets:
        if steps.opens[step_set.whole].all():
            chosen[:-1] |= step_set.all & steps.opens
    nodes = np.flatnonzero(job.node_on_host & chosen[job.nodes.step])
    row, step = job.node_row[nodes], job.nodes.step[nodes]
    first_in_step = changes(row) | changes(step)
    delays[nodes[first_in_step]] = (steps.begin[step] - steps.rank_begins[row, step])[first_in_step]
    return delays


def main_set(sets: list[StepSet]) -> StepSet:
    """The kind that stands for the job: its commonest or, on a server, the one that takes most of its time."""
    if any(steps.kind in SERVING_KINDS for steps in sets):
        return max(sets, key=lambda steps: steps.total_ns)
    return max(sets, key=lambda steps: (int(steps.all.sum()), -steps.step_ns))


def _on_all_ranks(steps: JobSteps) -> Mask:
    """The steps that as many ranks have as have any step of their run."""
    run, ranks = np.cumsum(steps.opens) - 1, steps.present.sum(0)
    return ranks == max_by(run, ranks, int(run[-1]) + 1)[run]


def _first_with(*choices: Mask, least: int) -> Mask:
    """The first choice that has so many steps, or else the last."""
    return next((choice for choice in choices if choice.sum() >= least), choices[-1])
