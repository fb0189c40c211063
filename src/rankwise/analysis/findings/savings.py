"""Turns a rank's excess over its peers into savings on the particular pieces of work that hold it.

The place matters: the same time taken off before or after a collective gains differently in the replay.
"""

import numpy as np

from rankwise.analysis.findings.ledger import Ledger
from rankwise.analysis.findings.suspect import NO_SAVINGS, Savings
from rankwise.analysis.results import Cause
from rankwise.core.arrays import Floats, Ints, Mask, row_numbers, stacked, sum_by


def work_keys(ledger: Ledger, pieces: Ints, by_place: bool) -> Ints:
    """Numbers the pieces so that the same work has the same number on every rank and in every step."""
    job = ledger.job
    key = job.pieces.label[pieces].astype(np.int64)
    if by_place:
        key += job.nodes.slot[job.pieces.node[pieces]] * len(job.labels)
    return np.unique(key, return_inverse=True)[1]


def take_off(ledger: Ledger, cause: Cause, excess: Floats, reference: Mask, by_place: bool = True) -> Savings:
    """Takes each cell's excess off the work in which it exceeds the reference cells."""
    own, theirs = ledger.pieces(cause, excess > 0), ledger.pieces(cause, reference)
    if not len(own):
        return NO_SAVINGS
    over = _over(ledger, own, theirs, int(reference.sum()), by_place=False)
    if by_place:
        # Labels say how much, and places say where. So an extra collective, which shifts the places, does no harm.
        placed = _over(ledger, own, theirs, int(reference.sum()), by_place=True)
        entry = row_numbers(ledger.cell[own], ledger.job.pieces.label[own])
        over = placed * (sum_by(entry, over, 0) / sum_by(entry, placed, 0).clip(1e-9))[entry]
    scale = np.nan_to_num(excess) / ledger.totals(own, over).clip(1e-9)
    return Savings(own, np.minimum(over * scale.ravel()[ledger.cell[own]], ledger.left[own]))


def _over(ledger: Ledger, own: Ints, theirs: Ints, their_cells: int, by_place: bool) -> Floats:
    """By own piece: its part of what its cell has over the reference, in the same work."""
    key = work_keys(ledger, np.append(own, theirs), by_place)
    own_key, size = key[: len(own)], int(key.max()) + 1
    usual = sum_by(key[len(own) :], ledger.left[theirs], size) / max(their_cells, 1)
    entry = np.unique(ledger.cell[own] * size + own_key, return_inverse=True)[1]
    together = sum_by(entry, ledger.left[own], len(own))[entry]
    share = np.clip(1 - usual[own_key] / np.maximum(together, 1), 0, 1)
    return ledger.left[own] * (share + 1e-6)  # where nothing stands out, all of it shrinks alike


def shared_out(ledger: Ledger, savings: Savings, share: float = 1.0) -> Savings:
    """Work that is moved does not vanish. This share of what a rank saves is spread over it and its peers."""
    moved, added = share * ledger.totals(*savings), np.zeros(ledger.shape)
    for rows in ledger.study.layout.peer_sets:
        added[rows] = moved[rows].sum(0) / np.maximum(ledger.present[rows].sum(0), 1)
    pieces = ledger.pieces(Cause.COMPUTE, added > 0)
    left = ledger.left.copy()
    np.subtract.at(left, savings.pieces, savings.amount)
    scale = added / ledger.totals(pieces, left[pieces]).clip(1)
    return stacked([savings, Savings(pieces, -left[pieces] * scale.ravel()[ledger.cell[pieces]])])
