"""Turns a rank's excess over its peers into savings on the pieces of work that hold it.

The place matters: the same time taken off before or after a collective gains differently in the replay.
"""

import numpy as np

from rankwise.analysis.findings.ledger import Ledger
from rankwise.analysis.findings.suspect import NO_SAVINGS, Savings
from rankwise.analysis.results import Cause
from rankwise.core.arrays import Floats, Ints, Mask, row_numbers, stacked, sum_by

# Every piece gets this share of its time as a weight, so where nothing stands out, all of it shrinks alike.
_LEAST_WEIGHT = 1e-6


def work_keys(ledger: Ledger, pieces: Ints, by_place: bool) -> Ints:
    """Numbers the pieces so that the same work has the same number on every rank and in every step.

    Work is the same if it has the same label and, with `by_place`, lies between the same two collectives.
    """
    job = ledger.job
    key = job.pieces.label[pieces].astype(np.int64)
    if by_place:
        key += job.nodes.slot[job.pieces.node[pieces]] * len(job.labels)
    return np.unique(key, return_inverse=True)[1]


def take_off(ledger: Ledger, cause: Cause, excess: Floats, reference: Mask, by_place: bool = True) -> Savings:
    """Takes each cell's excess off the work in which it exceeds the reference cells."""
    pieces = ledger.pieces(cause, excess > 0)
    if not len(pieces):
        return NO_SAVINGS
    reference_pieces, reference_cells = ledger.pieces(cause, reference), int(reference.sum())
    weight = _over_the_reference(ledger, pieces, reference_pieces, reference_cells, by_place=False)
    if by_place:
        # Labels say how much, and places say where. So an extra collective, which shifts the places, does no harm.
        placed = _over_the_reference(ledger, pieces, reference_pieces, reference_cells, by_place=True)
        cell_and_label = row_numbers(ledger.cell[pieces], ledger.job.pieces.label[pieces])
        correction = sum_by(cell_and_label, weight, 0) / sum_by(cell_and_label, placed, 0).clip(1e-9)
        weight = placed * correction[cell_and_label]
    # Each cell's savings add up to its excess, except that no piece can save more than it has left.
    scale = np.nan_to_num(excess) / ledger.totals(pieces, weight).clip(1e-9)
    return Savings(pieces, np.minimum(weight * ledger.by_piece(scale, pieces), ledger.left[pieces]))


def _over_the_reference(
    ledger: Ledger, pieces: Ints, reference_pieces: Ints, reference_cells: int, *, by_place: bool
) -> Floats:
    """By piece: how much it holds of what its cell has over a reference cell, in the same work."""
    keys = work_keys(ledger, np.append(pieces, reference_pieces), by_place)
    key, reference_key = keys[: len(pieces)], keys[len(pieces) :]
    key_count = int(keys.max()) + 1
    usual_ns = sum_by(reference_key, ledger.left[reference_pieces], key_count) / max(reference_cells, 1)
    cell_and_key = np.unique(ledger.cell[pieces] * key_count + key, return_inverse=True)[1]
    in_cell_ns = sum_by(cell_and_key, ledger.left[pieces], len(pieces))[cell_and_key]
    excess_share = np.clip(1 - usual_ns[key] / np.maximum(in_cell_ns, 1), 0, 1)
    return ledger.left[pieces] * (excess_share + _LEAST_WEIGHT)


def shared_out(ledger: Ledger, savings: Savings, share: float = 1.0) -> Savings:
    """Work that is moved does not vanish. This share of what a rank saves is spread over it and its peers."""
    moved = share * ledger.totals(*savings)
    added = np.zeros(ledger.shape)
    for rows in ledger.study.layout.peer_sets:
        added[rows] = moved[rows].sum(0) / np.maximum(ledger.present[rows].sum(0), 1)
    pieces = ledger.pieces(Cause.COMPUTE, added > 0)
    left = ledger.left.copy()
    np.subtract.at(left, savings.pieces, savings.amount)
    scale = added / ledger.totals(pieces, left[pieces]).clip(1)
    taken_on = Savings(pieces, -left[pieces] * ledger.by_piece(scale, pieces))
    return stacked([savings, taken_on])
