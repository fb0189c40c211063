"""Ranks that run operators which their peers never run.

A core's speed can wander by a third, which hides such work in a rank's total. This is for CPU-only jobs: on a device,
totals are steady, and like work may go by other kernels' names on another rank.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rankwise.analysis.findings.detectors.late_ranks import extra_work_advice, straggler, subject_of
from rankwise.analysis.findings.detectors.stragglers import comparable_peers
from rankwise.analysis.findings.evidence import chief_label
from rankwise.analysis.findings.ledger import Ledger
from rankwise.analysis.findings.outliers import persistent
from rankwise.analysis.findings.suspect import Savings, Suspect
from rankwise.analysis.results import Cause
from rankwise.core.text import duration, short_name


def find_extra_work(ledger: Ledger) -> Iterator[Suspect]:
    job = ledger.job
    if job.has_device:
        return
    blamed = np.isin(
        job.ranks, [rank for each in ledger.suspects if each.cause is Cause.COMPUTE for rank in each.ranks]
    )
    for peers, _ in comparable_peers(ledger, Cause.COMPUTE):
        pieces = ledger.pieces(Cause.COMPUTE, ledger.cells(peers))
        label, row = job.pieces.label[pieces].astype(np.int64), ledger.cell[pieces] // ledger.width
        runners = np.bincount(np.unique(label * len(job.ranks) + row) // len(job.ranks))
        rare = 2 * runners[label] <= len(peers)
        matrix = np.where(ledger.present, ledger.totals(pieces[rare], ledger.left[pieces[rare]]), np.nan)
        high, effect = persistent(matrix[peers], ledger.opens)
        late = high & (effect > ledger.least_ns) & ~blamed[peers]
        if not late.any():
            continue
        rows, own = peers[late].tolist(), pieces[rare & np.isin(row, peers[late])]
        spent_ns = float(np.nanmean(matrix[rows]))
        # Its peers may have other work of their own in its place.
        savings = Savings(own, ledger.left[own] * min(float(effect[late].mean()) / spent_ns, 1))
        chief = short_name(chief_label(job, savings)[0].name, 45)
        yield replace(
            straggler(ledger, Cause.COMPUTE, ledger.cells(rows), savings, ledger.cells(peers[~high]) & ledger.present),
            claim=(
                f"{subject_of(job, rows, Cause.COMPUTE)} holds the job back: {duration(spent_ns / 1000)} "
                f"{ledger.per_step} goes on work that its peers do not run, led by {chief}."
            ),
            advice=extra_work_advice(ledger, job.ranks[rows[0]]),
        )
