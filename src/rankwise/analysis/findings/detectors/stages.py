"""Pipeline stages that have more work than the others.

The fix is to move layers, and those still have to run somewhere. So the gain is that of giving every stage the mean.
"""

from collections.abc import Iterator

import numpy as np

from rankwise.analysis.findings.evidence import differences, mostly_in, worst_pieces, worst_wait
from rankwise.analysis.findings.ledger import Ledger
from rankwise.analysis.findings.outliers import noise_of
from rankwise.analysis.findings.savings import take_off
from rankwise.analysis.findings.suspect import Caveat, Savings, Suspect
from rankwise.analysis.results import Cause, Confidence, FindingKind
from rankwise.core.arrays import Floats, Ints, Mask, groups, median, median_along, stacked
from rankwise.core.text import capitalised, duration, numbered

# With one step to go by, a stage must have this much more compute than the usual one.
_IN_ONE_STEP = 0.1
# A stage is named if it is this far from the mean towards the slowest.
_NEAR_THE_SLOWEST = 0.4

_ADVICE = (
    "Move layers from there to the other stages. The last stage also computes the logits and the loss, and the first "
    "the embedding, so they need fewer layers."
)


def find_slow_stages(ledger: Ledger) -> Iterator[Suspect]:
    stage = ledger.study.layout.stage
    if stage is None or not ledger.comparable:
        return
    stages = dict(groups(np.array(stage)))
    matrix = ledger.matrix(Cause.COMPUTE)
    # From here on, the rows are stages.
    work = np.stack([median_along(matrix[rows], 0, lower=True) for rows in stages.values()])
    # Each stage is set against the others step by step, since some steps have more work on all of them.
    level = median_along(work - median_along(work, 0), 1) + median(work[~np.isnan(work)])
    if np.isnan(level).any():
        return
    slow = _slow(ledger, work, level)
    if not slow.any():
        return

    members = list(stages.values())
    rows = np.concatenate([members[index] for index in np.flatnonzero(slow)])
    other_rows = np.concatenate([members[index] for index in np.flatnonzero(~slow)])
    cells = ledger.cells(rows) & ~np.isnan(matrix)
    reference = ledger.cells(other_rows) & ~np.isnan(matrix)
    slow_us = float(level[slow].mean()) / 1000
    usual_us = median(level[~slow]) / 1000
    usual_ns = 1000 * usual_us
    found = differences(ledger, Cause.COMPUTE, cells, reference)
    # If the stage has more layers, its excess moves to the others. If its hardware is slow, the excess can just go.
    moved = _to_level(ledger, members, level, target_ns=float(level.mean()), reference=reference)
    removed = _to_level(ledger, members, np.where(slow, level, usual_ns), target_ns=usual_ns, reference=reference)
    hardware = _single_hardware(ledger, rows) if slow.sum() == 1 else None
    doubt = Caveat(Confidence.MEDIUM, f"The stage is one {hardware}, so slow hardware there would look the same.")
    ranks = sorted(ledger.ranks(rows))
    subject = capitalised(numbered("pipeline stage", np.array(list(stages))[slow].tolist()))
    yield Suspect(
        kind=FindingKind.SLOW_STAGE,
        ranks=ranks,
        cause=Cause.COMPUTE,
        claim=(
            f"{subject} ({numbered('rank', ranks)}) {'has' if slow.sum() == 1 else 'have'} more work than the others: "
            f"{duration(slow_us)} of compute {ledger.per_step} against {duration(usual_us)}"
            f"{mostly_in(found, slow_us - usual_us)}."
        ),
        advice=_ADVICE,
        evidence=worst_pieces(ledger, removed, most=2) + worst_wait(ledger, ranks),
        change=ledger.change(moved),
        blames=True,
        explains=moved,
        differences=found,
        caveats=(doubt,) if hardware else (),
        at_best=ledger.change(removed) if hardware else None,
        hides_others=False,  # what hides in the bubble of an uneven pipeline is no fault
    )


def _slow(ledger: Ledger, work: Floats, level: Floats) -> Mask:
    """By stage: whether it is near the slowest, and above the quicker stages by more than the noise."""
    noise = noise_of(work)
    over_mean = level - level.mean()
    by_chance = _IN_ONE_STEP * median(level) if noise is None else noise.by_chance(len(level), ledger.width)
    beyond_noise = level - median(level[over_mean <= 0]) > np.maximum(by_chance, ledger.least_ns / 2)
    return beyond_noise & (over_mean > _NEAR_THE_SLOWEST * over_mean.max())


def _to_level(ledger: Ledger, members: list[Ints], level: Floats, target_ns: float, reference: Mask) -> Savings:
    """A stage above the target sheds the work in which it differs. One below takes on more of all that it has."""
    excess = np.zeros(ledger.shape)
    for rows, level_ns in zip(members, level.tolist(), strict=True):
        excess[rows] = level_ns - target_ns
    below = ledger.pieces(Cause.COMPUTE, excess < 0)
    scale = excess / ledger.left_in(below).clip(1)
    taken_on = Savings(below, ledger.left(below) * ledger.by_piece(scale, below))
    return stacked([take_off(ledger, Cause.COMPUTE, excess, reference, by_place=False), taken_on])


def _single_hardware(ledger: Ledger, rows: Ints) -> str | None:
    """`rank` or `host`, if the stage runs on just one of those."""
    job = ledger.job
    hosts = {job.hosts[row] for row in rows}
    if len(rows) == 1:
        return "rank"
    if len(hosts) == 1 and None not in hosts and len(set(job.hosts)) > 1:
        return "host"
    return None
