"""Sorts a job's steps into kinds. Steps that do different work are never averaged, or set against each other.

A server's annotations give the kind, as do the marks of rankwise's recorder. Other steps are told apart by their
work: first by whether they run a backward pass, update the weights or save, and then by how much they run. A mark or an
amount counts only if every rank shows it. So what one rank does differently, or more slowly, never makes a kind of its
own, and stays a fault to be found.
"""

from collections import Counter

import numpy as np

from rankwise.analysis.job.model import Job
from rankwise.analysis.rank.labels import WORK_COSTS, Cost
from rankwise.analysis.rank.passes import Mark
from rankwise.core.arrays import Floats, Ints, Mask, groups, median, median_along
from rankwise.traces.families import Family, family_of
from rankwise.traces.markers import DECODE, MIXED, PREFILL

SERVING_KINDS = (PREFILL, DECODE, MIXED)
TRAINING, ACCUMULATION, EVALUATION, SAVING = "training", "accumulation", "evaluation", "saving"
_TRAINING_AND_EVALUATION = f"{TRAINING} and {EVALUATION}"

# Steps are of two kinds where no step lies between them and these ratios apart. Logging now and then adds a few calls,
# and a decode's time can double with its batch.
_CALLS_APART, _COLLECTIVES_APART, _COMPUTE_APART = 1.5, 2.0, 3.0
# Added to every step's number of collectives, so that one or two more make no kind.
_FEW_COLLECTIVES = 4
_LEAST_SAVING_SHARE = 0.02  # a step saves if some rank spends more of it than this on a checkpoint


def name_step_kinds(job: Job) -> list[str | None]:
    """By step. Where all are alike and no annotation names them, their kind is None."""
    steps = job.steps
    if any(steps.annotated_kinds) or not steps.marked or len(steps.number) == 1:
        return steps.annotated_kinds
    prefills, decodes = _marked(job, Mark.PREFILL), _marked(job, Mark.DECODE)
    if decodes.any() and (prefills | decodes).all() and not job.trains:
        return np.select([~decodes, prefills], [PREFILL, MIXED], DECODE).tolist()
    work = job.pieces_with_cost(*WORK_COSTS)
    # The 1 added to calls and times keeps their logarithms finite.
    collectives = job.by_row_and_step(job.parts.row, job.parts.step, np.ones(len(job.parts.row)))
    amounts = [
        (_on_every_rank(job.piece_totals(work, job.pieces.calls) + 1, steps.present), _CALLS_APART),
        (_on_every_rank(collectives + _FEW_COLLECTIVES, steps.present), _COLLECTIVES_APART),
    ]
    # A prefill runs the same operators as a decode, on more tokens. Elsewhere a longer time is no sign of other work.
    if _may_generate(job):
        amounts.append((_on_every_rank(job.piece_totals(work, job.pieces.time) + 1, steps.present), _COMPUTE_APART))
    names = _by_passes(job)
    for base in set(names):
        alike = np.flatnonzero([name == base for name in names])
        levels = np.stack([_levels(amount[alike], apart) for amount, apart in amounts], 1)
        # Steps that are at the same level in every amount form a cluster.
        cluster_of_step = np.unique(levels, axis=0, return_inverse=True)[1].ravel()
        clusters = [alike[positions] for _, positions in groups(cluster_of_step)]
        if len(clusters) > 1 and base != SAVING:
            for cluster, name in _by_amount(job, base, clusters):
                for step in cluster.tolist():
                    names[step] = name
    if len(set(names)) == 1:
        return [None] * len(names)
    return [name or "usual" for name in names]


def _marked(job: Job, mark: Mark) -> Mask:
    """By step: whether every rank has that mark in it."""
    return np.asarray(((job.steps.marks & mark > 0) | ~job.steps.present).all(0))


def _may_generate(job: Job) -> bool:
    return not job.trains and any(label.is_event and family_of(label.name) is Family.ATTENTION for label in job.labels)


def _by_passes(job: Job) -> list[str]:
    """An empty name stands for a step of a job that shows no training."""
    steps = job.steps
    backward, updates = steps.backward.any(0), steps.updates.any(0)
    saving_ns = job.piece_totals(job.pieces_with_cost(Cost.CHECKPOINT), job.pieces.time).max(0)
    saves = saving_ns > _LEAST_SAVING_SHARE * steps.length
    if not backward.any():
        names = np.full(len(saves), "")
    else:
        trains = updates if updates.any() else backward
        evaluates = _marked(job, Mark.EVALUATION)
        also_evaluates = (
            trains & evaluates & ~evaluates.all()
        )  # some models put a part of theirs in that mode each step
        names = np.select(
            [also_evaluates, trains, backward], [_TRAINING_AND_EVALUATION, TRAINING, ACCUMULATION], EVALUATION
        )
    return np.where(saves & ~saves.all(), SAVING, names).tolist()


def _on_every_rank(amounts: Floats, present: Mask) -> Floats:
    """By step: the logarithm of how many times its usual amount every rank has, at the least."""
    amounts = np.log(np.where(present, amounts, np.nan))
    relative = amounts - median_along(amounts, 1, lower=True)[:, None]
    # At most one of these is not 0. Both are 0 where some ranks have more than usual and others less.
    all_above_by = np.maximum(np.fmin.reduce(relative, axis=0), 0)
    all_below_by = np.minimum(np.fmax.reduce(relative, axis=0), 0)
    return all_above_by + all_below_by


def _levels(logarithms: Floats, apart: float) -> Ints:
    """Numbers the values from the lowest up, with a new number after each gap of that ratio."""
    order = np.argsort(logarithms, kind="stable")
    levels = np.zeros(len(order), np.int64)
    levels[order[1:]] = np.cumsum(np.diff(logarithms[order]) > np.log(apart))
    return levels


def _by_amount(job: Job, base: str, clusters: list[Ints]) -> list[tuple[Ints, str]]:
    """The commonest steps keep their name, and the others are named by how they differ from those."""
    steps = job.steps
    usual = max(clusters, key=lambda cluster: (len(cluster), -median(steps.length[cluster])))
    usual_ns, usual_backward = median(steps.length[usual]), median(steps.backward.sum(0)[usual])
    others = [cluster for cluster in clusters if cluster is not usual]
    longer = [median(steps.length[cluster]) > usual_ns for cluster in others]
    # Many short steps and one kind of longer step are a generator's decodes and prefills.
    generates = _may_generate(job) and len(others) == 1 and longer[0]

    named = [(usual, DECODE if generates else base)]
    taken: Counter[str] = Counter()
    for cluster, is_longer in zip(others, longer, strict=True):
        if generates:
            name = PREFILL
        elif is_longer and base == TRAINING and _adds_forward_passes(job, cluster, usual, usual_backward):
            name = _TRAINING_AND_EVALUATION
        else:
            name = f"{'long' if is_longer else 'short'} {base}".strip()
        taken[name] += 1
        named.append((cluster, name if taken[name] == 1 else f"{name} ({taken[name]})"))
    return named


def _adds_forward_passes(job: Job, cluster: Ints, usual: Ints, usual_backward: float) -> bool:
    calls = job.piece_totals(job.pieces_with_cost(*WORK_COSTS), job.pieces.calls).sum(0)
    same_backward = median(job.steps.backward.sum(0)[cluster]) == usual_backward
    return same_backward and median(calls[cluster]) > _CALLS_APART * median(calls[usual])
