"""Ranks that run operators which their peers never run.

A core's speed can wander by a third, which hides such work in a rank's total. This is for CPU-only jobs: on a device,
totals are steady, and like work may go by other kernels' names on another rank.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rankwise.analysis.findings import advice
from rankwise.analysis.findings.contrast import persistent
from rankwise.analysis.findings.ledger import Ledger, Relief
from rankwise.analysis.findings.stragglers import straggler, subject_of
from rankwise.analysis.findings.suspect import LEAST_SHARE, Suspect
from rankwise.analysis.results import Cause
from rankwise.core.arrays import sum_by
from rankwise.core.text import duration, short_name


def find_extra_work(ledger: Ledger, suspects: list[Suspect]) -> Iterator[Suspect]:
    """On ranks whose compute none of `suspects` blames."""
    job = ledger.job
    if job.has_device or ledger.sliced:
        return
    blamed = [row for each in suspects if each.cause is Cause.COMPUTE for row in each.rows]
    for peers in ledger.peer_sets(Cause.COMPUTE):
        pieces = ledger.pieces(Cause.COMPUTE, ledger.cells(peers))
        label, row = job.pieces.label[pieces].astype(np.int64), ledger.cell[pieces] // ledger.width
        runners = np.bincount(np.unique(label * len(job.ranks) + row) // len(job.ranks))
        rare = 2 * runners[label] <= len(peers)
        matrix = np.where(job.steps.present, ledger.totals(pieces[rare], ledger.left[pieces[rare]]), np.nan)
        high, effect, _ = persistent(matrix[peers], ledger.opens)
        late = high & (effect > LEAST_SHARE * ledger.study.period_ns) & ~np.isin(peers, blamed)
        if not late.any():
            continue
        rows, own = peers[late].tolist(), pieces[rare & np.isin(row, peers[late])]
        spent = float(np.nanmean(matrix[rows]))
        # Its peers may have other work of their own in its place.
        relief = Relief(own, ledger.left[own] * min(float(effect[late].mean()) / spent, 1))
        chief = job.labels[int(sum_by(job.pieces.label[own], relief.amount, 0).argmax())][1]
        yield replace(
            straggler(ledger, Cause.COMPUTE, rows, relief, ledger.cells(peers[~high]) & job.steps.present),
            claim=(
                f"{subject_of(job, rows, Cause.COMPUTE)} holds the job back: {duration(spent / 1000)} {job.per_step} "
                f"goes on work that its peers do not run, led by {short_name(chief, 45)}."
            ),
            advice=advice.EXTRA_WORK.format(rank=job.ranks[rows[0]]),
            wait_deficit_ns=None,  # no wait or slow core can account for it
        )
        ledger.claim(relief)
