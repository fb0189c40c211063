"""Turns a rank's excess over its peers into savings on the pieces of work that hold it.

The place matters: the same time taken off before or after a collective gains differently in the replay.
"""

import numpy as np

from rankwise.analysis.findings.ledger import Ledger
from rankwise.analysis.findings.suspect import NO_SAVINGS, Savings
from rankwise.analysis.job.model import Job
from rankwise.analysis.results import Cause
from rankwise.core.arrays import (
    Floats,
    Ints,
    Mask,
    Numbering,
    add_by,
    gathered,
    index_type,
    numbered_from_zero,
    row_numbers,
    stacked,
    sum_by,
)

# Every piece gets this share of its time as a weight, so where nothing stands out, all of it shrinks alike.
_LEAST_WEIGHT = 1e-6


def work_keys(job: Job, pieces: Ints, by_place: bool) -> Ints:
    """Numbers the pieces so that the same work has the same number on every rank and in every step.

    Work is the same if it has the same label and, with `by_place`, lies between the same two collectives.
    """
    key = gathered(job.pieces.label, pieces).astype(index_type(job.slots * len(job.labels)))
    if by_place:
        slot = gathered(job.nodes.slot, gathered(job.pieces.node, pieces))
        key += slot.astype(key.dtype, copy=False) * len(job.labels)
    return key


def take_off(ledger: Ledger, cause: Cause, excess: Floats, reference: Mask, by_place: bool = True) -> Savings:
    """Takes each cell's excess off the work in which it exceeds the reference cells."""
    pieces = ledger.pieces(cause, excess > 0)
    if not len(pieces):
        return NO_SAVINGS
    weight = _over_the_reference(ledger, cause, pieces, reference, by_place=False)
    if by_place:
        # Labels say how much, and places say where. So an extra collective, which shifts the places, does no harm.
        placed = _over_the_reference(ledger, cause, pieces, reference, by_place=True)
        cell_and_label = _numbered_pairs(ledger.cell(pieces), ledger.job.pieces.label[pieces])
        correction = sum_by(cell_and_label, weight, 0) / sum_by(cell_and_label, placed, 0).clip(1e-9)
        weight = placed * correction[cell_and_label]
    # Each cell's savings add up to its excess, except that no piece can save more than it has left.
    scale = np.nan_to_num(excess) / ledger.totals(pieces, weight).clip(1e-9)
    return Savings(pieces, np.minimum(weight * ledger.by_piece(scale, pieces), ledger.left(pieces)))


def _over_the_reference(ledger: Ledger, cause: Cause, pieces: Ints, reference: Mask, *, by_place: bool) -> Floats:
    """By piece: how much it holds of what its cell has over a reference cell, in the same work."""
    keys = work_keys(ledger.job, pieces, by_place)
    numbering = Numbering(keys)
    key = numbering.of(keys)
    usual_ns = np.zeros(numbering.count + 1)  # the last is for work that only the reference has
    for others in ledger.blocks_of_pieces(cause, reference):
        add_by(usual_ns, numbering.of(work_keys(ledger.job, others, by_place)), ledger.left(others))
    usual_ns /= max(int(reference.sum()), 1)
    cell_and_key, left_ns = _numbered_pairs(ledger.cell(pieces), key), ledger.left(pieces)
    in_cell_ns = sum_by(cell_and_key, left_ns, 0)[cell_and_key]
    excess_share = np.clip(1 - usual_ns[key] / np.maximum(in_cell_ns, 1), 0, 1)
    return left_ns * (excess_share + _LEAST_WEIGHT)


def _numbered_pairs(cell: Ints, key: Ints) -> Ints:
    return row_numbers(key, numbered_from_zero(cell))


def shared_out(ledger: Ledger, savings: Savings, share: float = 1.0) -> Savings:
    """Work that is moved does not vanish. This share of what a rank saves is spread over it and its peers."""
    moved = share * ledger.totals(*savings)
    added = np.zeros(ledger.shape)
    for rows in ledger.study.layout.peer_sets:
        added[rows] = moved[rows].sum(0) / np.maximum(ledger.present[rows].sum(0), 1)
    pieces = ledger.pieces(Cause.COMPUTE, added > 0)
    left_ns = ledger.left_after(savings, pieces)
    scale = added / ledger.totals(pieces, left_ns).clip(1)
    taken_on = Savings(pieces, -left_ns * ledger.by_piece(scale, pieces))
    return stacked([savings, taken_on])
