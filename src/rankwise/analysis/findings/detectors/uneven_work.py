"""Work that is dealt out unevenly in every step, so that a different rank is late each time.

`level_out` says whether work is uneven, and what evening it out would save. This passes over the cases that single
delays or the speeds of the cores explain better.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rankwise.analysis.findings.detectors.late_ranks import CORES_WANDER, straggler
from rankwise.analysis.findings.detectors.sporadic import find_strikes, rotating_advice, shared_core_caveats
from rankwise.analysis.findings.detectors.stragglers import like_peers
from rankwise.analysis.findings.evidence import NAME_LENGTH, chief_label, worst_pieces, worst_wait
from rankwise.analysis.findings.ledger import Ledger
from rankwise.analysis.findings.levelling import level_out
from rankwise.analysis.findings.suspect import LEAST_SHARE, Caveat, Savings, Suspect
from rankwise.analysis.results import Cause, Confidence, FindingKind
from rankwise.core.arrays import Floats, Ints, Mask, median
from rankwise.core.statistics import spread
from rankwise.core.text import duration, short_name

_SUBJECTS = {Cause.COMPUTE: "Compute", Cause.DATA_LOADING: "Data loading"}
# Single delays are another detector's if they hold this share of all the excess, and are this many times as large as
# the movement of the floor that they stand on.
_MOSTLY_SPIKES = 0.7
_ABOVE_THE_FLOOR = 3
_LEAST_STEPS = 3
_VARIES = Caveat(Confidence.MEDIUM, "How late it is varies much from step to step. More steps give a surer gain.")
_LEAST_LOADER_SHARE = 0.03  # of the step. The loaders of a noisy but healthy job lose nearly that much


def find_uneven_work(ledger: Ledger) -> Iterator[Suspect]:
    if not ledger.comparable:
        return
    for cause, subject in _SUBJECTS.items():
        sets = [peers.rows for peers in ledger.peers(cause) if peers.alike]
        if cause is Cause.COMPUTE:  # a stage of one rank can still be compared from one micro-batch to the next
            sets += [rows for rows in ledger.study.layout.peer_sets if len(rows) == 1]
        savings = level_out(ledger, cause, sets)
        if savings is None or _is_spikes(ledger, cause):
            continue
        if cause is Cause.COMPUTE and not ledger.job.has_device and _is_within_core_speeds(ledger, sets):
            continue
        if (late := _always_far_behind(ledger, cause, sets)).any():
            savings, reference = like_peers(ledger, cause, late)
            suspect = straggler(ledger, cause, ledger.cells(np.flatnonzero(late)), savings, reference)
            yield replace(suspect, caveats=(*suspect.caveats, _VARIES))
            continue
        over = Savings(savings.pieces, np.maximum(savings.amount, 0))
        excess = ledger.totals(*over)
        busiest_in_its_step = (excess == excess.max(0)) & (excess > 0)
        late = (excess > ledger.least_ns) | busiest_in_its_step
        ranks = ledger.ranks(np.flatnonzero(late.any(1)))
        if len(ranks) < 2:
            continue
        busiest = duration(float(excess.max(0).mean()) / 1000)
        chief = short_name(chief_label(ledger.job, over)[0].name, NAME_LENGTH)
        yield Suspect(
            kind=FindingKind.ROTATING_STRAGGLER,
            ranks=ranks,
            cause=cause,
            claim=(
                f"{subject} is uneven, so a different rank is late each time: the busiest has about {busiest} more "
                f"than usual {ledger.per_step}, led by {chief}."
            ),
            advice=rotating_advice(ledger, cause),
            evidence=worst_pieces(ledger, over) + worst_wait(ledger, ranks),
            change=ledger.change(savings),
            blames=True,
            explains=savings,
            caveats=shared_core_caveats(ledger, cause),
            sporadic=True,
            least_share=_LEAST_LOADER_SHARE if cause is Cause.DATA_LOADING else LEAST_SHARE,
        )


def _always_far_behind(ledger: Ledger, cause: Cause, sets: list[Ints]) -> Mask:
    """The row, if any, that is far behind all its peers in each step. Few, uneven steps hide it from the usual test."""
    matrix = ledger.matrix(cause)
    late = np.zeros(len(matrix), bool)
    if len(sets) == 1 and len(rows := sets[0]) > 1 and ledger.width >= _LEAST_STEPS:
        position = int(np.nan_to_num(matrix[rows]).sum(1).argmax())
        next_slowest = np.delete(matrix[rows], position, 0).max(0)
        late[rows[position]] = (matrix[rows[position]] > CORES_WANDER * next_slowest).all()
    return late


def _is_within_core_speeds(ledger: Ledger, sets: list[Ints]) -> bool:
    """Whether the slowest rank of a step is usually no further behind the quickest than a healthy core can be."""
    matrix = ledger.matrix(Cause.COMPUTE)
    ratios = [np.fmax.reduce(matrix[rows], 0) / np.fmin.reduce(matrix[rows], 0).clip(1) for rows in sets]
    return all(median(ratio[~np.isnan(ratio)]) < CORES_WANDER for ratio in ratios)


def _is_spikes(ledger: Ledger, cause: Cause) -> bool:
    """Pauses stand on a steady floor. Where the floor moves as much, all the work is uneven."""
    matrix = ledger.matrix(cause)
    struck, excess = find_strikes(ledger, cause)
    movements = (_floor_movement(matrix[peers.rows]) for peers in ledger.peers(cause) if peers.alike)
    movement_ns = max(movements, default=0.0)
    mostly_spikes = excess[struck].sum() > _MOSTLY_SPIKES * np.maximum(excess, 0).sum()
    return bool(mostly_spikes and median(excess[struck]) > _ABOVE_THE_FLOOR * movement_ns)


def _floor_movement(matrix: Floats) -> float:
    """How much the quickest rank's time varies from step to step."""
    compared = (~np.isnan(matrix)).sum(0) > 1
    return spread(np.fmin.reduce(matrix, 0)[compared])
