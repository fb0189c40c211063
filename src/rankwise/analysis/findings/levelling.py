"""Tells work that is dealt out unevenly from a job's ordinary jitter, and evens it out.

Work is uneven within a set of peers if either of these holds:

- The ranks' totals differ widely within a step, apart from any lasting differences.
- Some kernels vary far more than the steadiest ones do, as attention does with the length of a sequence. Jitter would
  strike all kernels alike.

Evening out gives each uneven piece its usual time, and then scales each step back to the total that it had. So work
moves between the ranks, and none of it vanishes.

A key stands for one kernel at one place in the step: see `work_keys`.
"""

from typing import NamedTuple

import numpy as np

from rankwise.analysis.findings.ledger import Ledger
from rankwise.analysis.findings.savings import work_keys
from rankwise.analysis.findings.suspect import Savings
from rankwise.analysis.results import Cause
from rankwise.core.arrays import (
    Floats,
    Ints,
    Mask,
    gathered,
    groups,
    index_type,
    median,
    median_along,
    numbered_from_zero,
    stacked,
    sum_by,
)
from rankwise.core.statistics import MAD_TO_DEVIATION, mean_along

# Standard deviations over means. Like GPUs on like work differ by 1 or 2% in a step. Healthy gloo ranks that share
# cores differed by up to 20%, and loaders vary as much.
_UNEVEN_ON_DEVICE = 0.065
_UNEVEN_ON_CPU = 0.3
# Work that varies this much, and so many times more than the steadiest in the same steps, is not varying by chance.
_VARYING_ON_DEVICE = 0.03
_VARYING_ON_CPU = 0.3
_BEYOND_THE_STEADIEST = 1.7
# Only a kernel with this share of the time can serve as the steadiest.
_SIZEABLE_KERNEL = 0.003
# Less than this is too little to measure variation by.
_FEWEST_CELLS = 6
_LEAST_FREEDOM = 3
_MOST_STRETCH = 4  # of a cell's irregular work, when it takes on its part of the others'
# A time this many standard deviations above the median is left out of the usual time.
_OUTLIER_DEVIATIONS = 5
# A kernel's times at different places count as one if their variance is within this many times that of chance.
_ALIKE_BY_CHANCE = 1.5
# Times this, over the root of the degrees of freedom, is about the relative error of a measured deviation.
_DEVIATION_ERROR = 0.7
# Times a mean absolute deviation, this gives the standard deviation of normal noise. It is the root of pi / 2.
_MEAN_TO_DEVIATION = 1.2533


class _Table(NamedTuple):
    """The work that recurs, call for call, in every cell. Cells and keys are numbered from 0 within the table."""

    time: Floats  # by cell and key
    calls: Floats  # by key
    label: Ints  # by key, numbered from 0
    column: Ints  # by cell
    entry: Ints  # by piece: its position in the flattened `time`, or -1


def level_out(ledger: Ledger, cause: Cause, sets: list[Ints]) -> Savings | None:
    """If work is uneven within these sets of peers, what gives each rank the mean, up or down."""
    job, matrix = ledger.job, ledger.matrix(cause)
    on_device = job.has_device and cause is Cause.COMPUTE
    judged = np.ones(ledger.width, bool)
    if cause is Cause.DATA_LOADING and not ledger.opens.all():
        judged = ~ledger.opens  # a first batch may wait for the loader's workers to start
    tables = []
    uneven_labels = np.zeros(len(job.labels), bool)
    for rows in sets:
        cells = ledger.cells(rows) & ledger.has_all_kernels & ledger.has_all_collectives & judged
        pieces = ledger.pieces(cause, cells)
        if cells.sum() < _FEWEST_CELLS or not len(pieces):
            continue
        table = _recurring(ledger, pieces, cells)
        tables.append((cells, table))
        # A long sequence is long on every stage, whether or not each stage shows it clearly.
        if _variation(matrix[rows][:, judged]) > (_UNEVEN_ON_DEVICE if on_device else _UNEVEN_ON_CPU):
            uneven_labels[:] = True
            continue
        varying = _varying(table, _VARYING_ON_DEVICE if on_device else _VARYING_ON_CPU)
        # On a CPU, page faults and time slices strike some small operators and spare others.
        if varying.any() and (on_device or 2 * table.time[:, varying].sum() >= table.time.sum()):
            key = table.entry % len(varying)
            varying_pieces = pieces[(table.entry >= 0) & varying[key]]
            uneven_labels[job.pieces.label[varying_pieces]] = True
    if not uneven_labels.any():
        return None
    return stacked([_evened(ledger, cause, cells, table, uneven_labels) for cells, table in tables])


def _evened(ledger: Ledger, cause: Cause, cells: Mask, table: _Table, uneven_labels: Mask) -> Savings:
    """Each piece gets its usual part of the work, and each step keeps all the work that it had."""
    intact = ledger.pieces(cause, cells)
    usual_ns = ledger.left(intact)
    usual_ns *= gathered(np.append(_usual(table) / np.maximum(table.time, 1), 1), table.entry)  # -1 picks the 1
    is_irregular = table.entry < 0
    usual_ns[is_irregular] = _scaled_to_the_mean(ledger, intact[is_irregular], cells)
    is_uneven = _have_labels(ledger, intact, uneven_labels)
    pieces, usual_ns = intact[is_uneven], usual_ns[is_uneven]

    # A cell that lost an event is not in the table, and is scaled as a whole.
    damaged = ledger.pieces(cause, ledger.cells(np.flatnonzero(cells.any(1))) & ~cells)
    damaged = damaged[_have_labels(ledger, damaged, uneven_labels)]
    if len(damaged):
        pieces = np.append(pieces, damaged)
        usual_ns = np.append(usual_ns, _scaled_to_the_mean(ledger, pieces, cells)[len(usual_ns) :])

    left_ns = ledger.left(pieces)
    column = ledger.cell(pieces) % ledger.width
    to_step_total = sum_by(column, left_ns, ledger.width) / sum_by(column, usual_ns, ledger.width).clip(1)
    usual_ns *= gathered(to_step_total, column)
    return Savings(pieces, left_ns - usual_ns)


def _have_labels(ledger: Ledger, pieces: Ints, labels: Mask) -> Mask:
    return gathered(labels, gathered(ledger.job.pieces.label, pieces))


def _scaled_to_the_mean(ledger: Ledger, pieces: Ints, cells: Mask) -> Floats:
    """These pieces' times, scaled so that each cell has as much of them as the given cells have on average."""
    totals = ledger.left_in(pieces)
    scale = np.minimum(totals[cells].mean() / np.maximum(totals, 1), _MOST_STRETCH)
    return ledger.left(pieces) * ledger.by_piece(scale, pieces)


def _variation(matrix: Floats) -> float:
    """How far ranks differ within a step, apart from their lasting differences and from a few outliers.

    It is a standard deviation over the median cell, and errs on the low side.
    """
    freedom = (matrix.shape[0] - 1) * (matrix.shape[1] - 1)
    if freedom < _LEAST_FREEDOM:
        return 0.0
    known = ~np.isnan(matrix)
    centred = matrix - mean_along(matrix, 0)
    residual = (centred - mean_along(centred, 1)[:, None])[known]
    deviation = min(MAD_TO_DEVIATION * median(np.abs(residual)), float(residual.std()))
    unbiased = deviation * np.sqrt(matrix.size / freedom)  # taking out the means took out some of the noise
    at_least = float(unbiased * (1 - _DEVIATION_ERROR / np.sqrt(freedom)))
    return at_least / max(median(matrix[known]), 1)


def _recurring(ledger: Ledger, pieces: Ints, cells: Mask) -> _Table:
    job = ledger.job
    cell_count = int(cells.sum())
    cell = gathered(_renumbered(cells), ledger.cell(pieces))
    key = numbered_from_zero(work_keys(job, pieces, by_place=True))
    label_of_key = np.zeros(int(key.max()) + 1, np.int64)
    label_of_key[key] = gathered(job.pieces.label, pieces)

    def entries(is_kept: Mask) -> Ints:
        return np.where(gathered(is_kept, key), cell * int(is_kept.sum()) + gathered(_renumbered(is_kept), key), -1)

    def table_of(entry: Ints, values: Floats | Ints, is_kept: Mask) -> Floats:
        totals = sum_by(entry + 1, values, cell_count * int(is_kept.sum()) + 1)[1:]
        return totals.reshape(cell_count, -1)

    # A key with fewer pieces than there are cells cannot be in each. A table of the rest is no larger than the pieces.
    ones = np.broadcast_to(1, key.shape)
    recurs = sum_by(key, ones, 0) >= cell_count
    entry = entries(recurs)
    in_every_cell = table_of(entry, ones, recurs).all(0)
    calls = table_of(entry, gathered(job.pieces.calls, pieces), recurs)
    is_regular = in_every_cell & (calls == calls[0]).all(0)
    recurs[recurs] = is_regular

    entry = entries(recurs)
    return _Table(
        time=table_of(entry, ledger.left(pieces), recurs),
        calls=np.maximum(calls[0, is_regular], 1),
        label=np.unique(label_of_key[recurs], return_inverse=True)[1],
        column=np.nonzero(cells)[1],
        entry=entry,
    )


def _renumbered(kept: Mask) -> Ints:
    """By flat position: the number of a kept item among those that are kept."""
    return np.cumsum(kept, dtype=index_type(kept.size)) - 1


def _varying(table: _Table, least: float) -> Mask:
    """By key: whether its kernel varies far more than the steadiest one, place by place or over the whole step."""
    if not len(table.label):
        return np.zeros(0, bool)
    label_count = int(table.label.max()) + 1
    whole_steps = table._replace(
        time=np.stack([table.time[:, keys].sum(1) for _, keys in groups(table.label)], 1),
        calls=sum_by(table.label, table.calls, label_count),
        label=np.arange(label_count),
    )
    return (_stands_out(table, least) | _stands_out(whole_steps, least))[table.label]


def _stands_out(table: _Table, least: float) -> Mask:
    """By label: whether it varies by the least share, and far more than the steadiest label."""
    deviation, freedom = _deviation_within_steps(table)
    label_ns = sum_by(table.label, np.maximum(table.time.mean(0), 1), 0)
    variation = sum_by(table.label, deviation, 0) / label_ns
    # Jitter averages out over many calls, so a kernel that is called seldom varies more for that reason alone.
    variation_per_call = sum_by(table.label, deviation * np.sqrt(table.calls), 0) / label_ns

    margin = 1 + 2 / np.sqrt(np.bincount(table.label) * freedom)  # a label with few samples may be steady by chance
    sizeable = label_ns >= min(_SIZEABLE_KERNEL * label_ns.sum(), label_ns.max())
    steadiest = (variation * margin)[sizeable].min()
    steadiest_per_call = (variation_per_call * margin)[sizeable].min()
    return (
        (variation > least)
        & (variation > _BEYOND_THE_STEADIEST * steadiest)
        & (variation_per_call > _BEYOND_THE_STEADIEST * steadiest_per_call)
    )


def _deviation_within_steps(table: _Table) -> tuple[Floats, int]:
    """By key: the standard deviation of its time between the ranks of a step. Also its degrees of freedom.

    Where no step has two ranks, it is that between the steps.
    """
    time = table.time
    has_several_ranks = len(set(table.column.tolist())) < len(time)
    steps = [cells for _, cells in groups(table.column if has_several_ranks else np.zeros_like(table.column))]
    freedom = len(time) - len(steps)
    absolute = sum(np.abs(time[cells] - time[cells].mean(0)).sum(0) for cells in steps)
    return absolute * _MEAN_TO_DEVIATION / np.sqrt(freedom * len(time)), freedom


def _usual(table: _Table) -> Floats:
    """By key: its mean without outliers, drawn toward its kernel's mean as far as chance explains the difference."""
    per_call = table.time / table.calls
    middle = median_along(per_call, 0)
    deviation = MAD_TO_DEVIATION * median_along(np.abs(per_call - middle), 0)
    mean = mean_along(np.where(per_call <= middle + _OUTLIER_DEVIATIONS * deviation, per_call, np.nan), 0)

    kernel_mean = (sum_by(table.label, mean, 0) / np.bincount(table.label))[table.label]
    standard_error = deviation / np.sqrt(len(per_call))
    chance_variance = sum_by(table.label, standard_error**2, 0)
    seen_variance = sum_by(table.label, (mean - kernel_mean) ** 2, 0)
    shrinkage = np.minimum(_ALIKE_BY_CHANCE * chance_variance / np.maximum(seen_variance, 1e-9), 1)
    return (mean + shrinkage[table.label] * (kernel_mean - mean)) * table.calls
