"""Ranks that run operators which their peers never run.

A core's speed can wander by a third, which hides such work in a rank's total. This is for CPU-only jobs: on a device,
totals are steady, and like work may go by other kernels' names on another rank.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rankwise.analysis.findings.detectors.late_ranks import extra_work_advice, straggler, subject_of
from rankwise.analysis.findings.detectors.stragglers import comparable_peers
from rankwise.analysis.findings.evidence import NAME_LENGTH, chief_label
from rankwise.analysis.findings.ledger import Ledger
from rankwise.analysis.findings.outliers import persistent
from rankwise.analysis.findings.suspect import Savings, Suspect
from rankwise.analysis.results import Cause
from rankwise.core.arrays import Ints
from rankwise.core.text import duration, short_name


def find_extra_work(ledger: Ledger) -> Iterator[Suspect]:
    job = ledger.job
    if job.has_device:
        return
    blamed_ranks = [rank for suspect in ledger.suspects if suspect.cause is Cause.COMPUTE for rank in suspect.ranks]
    is_blamed = np.isin(job.ranks, blamed_ranks)
    for peers, _ in comparable_peers(ledger, Cause.COMPUTE):
        rare = _rare_pieces(ledger, peers)
        matrix = np.where(ledger.present, ledger.left_in(rare), np.nan)
        high, effect = persistent(matrix[peers], ledger.opens)
        late = high & (effect > ledger.least_ns) & ~is_blamed[peers]
        if not late.any():
            continue
        rows = peers[late].tolist()
        extra = rare[np.isin(ledger.cell(rare) // ledger.width, rows)]
        spent_ns = float(np.nanmean(matrix[rows]))
        # Its peers may have other work of their own in its place.
        excess_share = min(float(effect[late].mean()) / spent_ns, 1)
        savings = Savings(extra, ledger.left(extra) * excess_share)
        reference = ledger.cells(peers[~high]) & ledger.present
        chief = short_name(chief_label(job, savings)[0].name, NAME_LENGTH)
        yield replace(
            straggler(ledger, Cause.COMPUTE, ledger.cells(rows), savings, reference),
            claim=(
                f"{subject_of(job, rows, Cause.COMPUTE)} holds the job back: {duration(spent_ns / 1000)} "
                f"{ledger.per_step} goes on work that its peers do not run, led by {chief}."
            ),
            advice=extra_work_advice(ledger, job.ranks[rows[0]]),
        )


def _rare_pieces(ledger: Ledger, peers: Ints) -> Ints:
    """These peers' compute in the operators that at most half of them run."""
    rank_count = len(ledger.job.ranks)
    pieces = ledger.pieces(Cause.COMPUTE, ledger.cells(peers))
    label = ledger.job.pieces.label[pieces].astype(np.int64)
    row = ledger.cell(pieces) // ledger.width
    label_and_row = np.unique(label * rank_count + row)
    ranks_by_label = np.bincount(label_and_row // rank_count)
    return pieces[2 * ranks_by_label[label] <= len(peers)]
