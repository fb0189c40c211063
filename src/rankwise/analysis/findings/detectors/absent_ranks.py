"""A late rank that has no trace, inferred from the groups that wait for it.

A wait for a rank with no trace looks like a long transfer, and the study has already measured how much longer than like
transfers each one is. If that costs enough, the candidates are the absent ranks whose groups wait most.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from rankwise.analysis.findings.evidence import longest_part, part_evidence
from rankwise.analysis.findings.ledger import Ledger
from rankwise.analysis.findings.outliers import noise_of
from rankwise.analysis.findings.suspect import Caveat, Suspect
from rankwise.analysis.job.absent_ranks import absent_members
from rankwise.analysis.job.replay import Change
from rankwise.analysis.results import Cause, Confidence, FindingKind
from rankwise.core.arrays import Floats, groups, max_by, sum_by
from rankwise.core.text import a_step, duration, numbered, percent

# The slowest of the absent ranks is a little late by chance. So the loss must be this many times their jitter.
_BEYOND_JITTER = 2.5
# A rank is a candidate if its groups wait this much as long as those of the likeliest rank.
_AS_LIKELY = 0.75
_WAITS_MUCH = 0.25  # as a share of the group that waits most
_STRUCK = 0.25  # a step is struck if it has this share of the waiting in the worst step
_COULD_HIDE = 0.05  # of the step. With this much in collectives that cannot be checked, there is no all-clear
_FEW_CANDIDATES = 8  # with more, the confidence is low
# Of the step. Where no like group has all its traces, ordinary waits at many small collectives add up to over 2%.
_LEAST_UNCHECKED = 0.03


def find_late_absent_ranks(ledger: Ledger) -> Iterator[Suspect]:
    yield from _late_absent_ranks(ledger)
    # A rank that is equally late to every collective leaves nothing to compare, unless a like group has all its traces.
    job, study, waits = ledger.job, ledger.study, ledger.study.absent_waits
    if not waits.unchecked.any():
        return
    unseen = Change(job.by_node(np.where(waits.unchecked, job.parts.transfer, waits.wait)))
    gain_ns = study.replay.gain_ns(ledger.steps, unseen, study.start_together)
    if gain_ns > _COULD_HIDE * ledger.step_ns:
        absent = numbered("rank", set(range(job.world_size)) - set(job.ranks))
        ledger.doubt = ledger.doubt or (
            f"up to {percent(gain_ns / ledger.step_ns)} of {a_step(ledger.steps.kind)} goes on collectives that could "
            f"be waiting for {absent}, with no usable trace. Record every rank over the same steps"
        )


def _late_absent_ranks(ledger: Ledger) -> Iterator[Suspect]:
    job, study, parts = ledger.job, ledger.study, ledger.job.parts
    late = np.where(ledger.holds(parts.step), study.absent_waits.late, 0)
    if not ledger.opens.all():  # start-up skew spreads through the first step of a run
        late[job.steps.opens[parts.step]] = 0
    if not ledger.comparable or not late.any():
        return
    struck = job.by_row_and_step(parts.row, parts.step, late)[:, ledger.columns].max(0)
    steps = struck > _STRUCK * struck.max()
    sporadic = not (steps | ledger.opens).all()
    change = Change(job.by_node(late))
    if not _costs_enough(ledger, late, change, sporadic=sporadic):
        return

    by_group = _waits_by_group(ledger, late)
    chief = _nearest_group(ledger, by_group)
    candidates = _candidates(ledger, by_group, chief)
    in_chief = job.collectives.group[parts.collective] == chief
    part = longest_part(ledger, np.where(in_chief, late, 0))
    if not candidates or part is None:
        return

    in_steps = in_chief & np.isin(parts.step, ledger.columns[steps])
    ratio = parts.transfer[in_steps].sum() / max((parts.transfer - late)[in_steps].sum(), 1)
    who = numbered("rank", candidates)
    if len(candidates) == 1:
        subject = f"{who.capitalize()}, which has no usable trace,"
    else:
        subject = f"One or more of {who}, which have no usable traces,"
    when = f" {ledger.when(steps)}" if sporadic else ""
    waiting = numbered("rank", ledger.ranks(np.unique(parts.row[in_chief])))
    caveats = [
        Caveat(Confidence.MEDIUM, "It is inferred from the others' waiting, and a slow link could look the same.")
    ]
    if len(candidates) > _FEW_CANDIDATES:
        caveats.append(Caveat(Confidence.LOW, "The traces do not narrow it down further."))
    yield Suspect(
        kind=FindingKind.STRAGGLER,
        ranks=candidates,
        cause=None,
        claim=(
            f"{subject} holds the job back: the collectives shared with {waiting} take {ratio:.1f} times as long as "
            f"like ones{when}."
        ),
        advice=f"Record {who} too, over the same steps, to see the cause. Meanwhile run `rankwise doctor` there.",
        evidence=(part_evidence(job, part, f"{duration(late[part] / 1000)} longer than is usual for it"),),
        change=change,
        blames=True,
        caveats=tuple(caveats),
        steps=ledger.step_numbers(steps) if sporadic else (),
        sporadic=sporadic,
        baseline=study.start_together,
        at_best=Change(job.by_node(np.where(study.absent_waits.has_no_reference & in_chief, parts.transfer, late))),
        hides_others=False,  # the study's baseline has these waits out already
    )


def _costs_enough(ledger: Ledger, late: Floats, change: Change, *, sporadic: bool) -> bool:
    study = ledger.study
    least_ns = max(ledger.least_ns, _BEYOND_JITTER * _jitter_ns(ledger))
    if study.absent_waits.unchecked[late > 0].all():
        least_ns = max(least_ns, _LEAST_UNCHECKED * ledger.step_ns)
    # Where the ranks with traces take as long without those waits, the absent ones were only waiting for them.
    changes = (change, study.absent_waits.removed(ledger.job))
    gains_ns = (study.replay.gain_ns(ledger.steps, fixed, study.start_together, sporadic=sporadic) for fixed in changes)
    return min(gains_ns) >= least_ns


def _nearest_group(ledger: Ledger, by_group: Floats) -> int:
    """Of the groups that wait much, the one that meets most often is nearest to the culprit. Waiting breaks a tie."""
    meetings = np.bincount(ledger.job.collectives.group, minlength=len(by_group))
    waits_much = by_group >= _WAITS_MUCH * by_group.max()
    return int(np.lexsort((by_group, np.where(waits_much, meetings, 0)))[-1])


def _jitter_ns(ledger: Ledger) -> float:
    matrix = ledger.matrix(Cause.COMPUTE)
    noises = (noise_of(matrix[peers.rows]) for peers in ledger.peers(Cause.COMPUTE))
    return max((noise.deviation for noise in noises if noise), default=0.0)


def _waits_by_group(ledger: Ledger, late: Floats) -> Floats:
    job = ledger.job
    by_collective = max_by(job.parts.collective, late.astype(np.int64), len(job.collectives.kind), missing=0)
    return sum_by(job.collectives.group, by_collective, len(job.groups))


def _candidates(ledger: Ledger, by_group: Floats, chief: int) -> list[int]:
    """The absent ranks in whose groups there is most waiting, and those out of sight that could be holding them up."""
    job = ledger.job
    waited_for: dict[int, float] = defaultdict(float)
    for index in np.flatnonzero(by_group).tolist():
        for rank in absent_members(job, index):
            waited_for[rank] += by_group[index]
    likeliest = max(waited_for.values(), default=0)
    candidates = {rank for rank, wait in waited_for.items() if wait >= _AS_LIKELY * likeliest}

    # A delay shows first in the culprit's busiest group. In any other, the late member may be a victim.
    group = job.collectives.group[job.parts.collective]
    busiest: set[int] = set()
    for _, rank_parts in groups(job.parts.row):
        counts = np.bincount(group[rank_parts])
        busiest |= set(np.flatnonzero(counts >= _AS_LIKELY * counts.max()).tolist())
    in_sight = set(job.ranks)
    for index in busiest:
        in_sight.update(job.groups[index].members or ())
    if chief not in busiest or job.groups[chief].point_to_point:
        candidates |= set(range(job.world_size)) - in_sight
    return sorted(candidates)
