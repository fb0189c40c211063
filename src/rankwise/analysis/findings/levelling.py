"""Tells work that is dealt out unevenly from a job's ordinary jitter, and evens it out."""

from typing import NamedTuple

import numpy as np

from rankwise.analysis.findings.ledger import Ledger
from rankwise.analysis.findings.savings import work_keys
from rankwise.analysis.findings.suspect import Savings
from rankwise.analysis.results import Cause
from rankwise.core.arrays import Floats, Ints, Mask, groups, median, median_along, stacked, sum_by
from rankwise.core.statistics import mean_along

# Standard deviations over means. Like GPUs on like work differ by 1 or 2% in a step. Healthy gloo ranks that share
# cores differed by up to 20%, and loaders vary as much.
_UNEVEN_ON_DEVICE, _UNEVEN_ON_CPU = 0.065, 0.3
# Work that varies this much, and far more than other work in the same steps, is not varying by chance.
_VARYING_ON_DEVICE, _VARYING_ON_CPU = 0.03, 0.3
_FEWEST_CELLS = 6
_MOST_STRETCH = 4  # of a cell's irregular work, when it takes on its part of the others'


class _Table(NamedTuple):
    """The work that recurs, call for call, in every cell."""

    time: Floats  # by cell and key
    calls: Floats  # by key
    label: Ints  # by key, numbered from 0
    column: Ints  # by cell
    entry: Ints  # by piece: its position in `time`, or -1


def level_out(ledger: Ledger, cause: Cause, sets: list[Ints]) -> Savings | None:
    """If work is uneven within these sets of peers, what gives each rank the mean, up or down."""
    job, matrix = ledger.job, ledger.matrix(cause)
    on_device = job.has_device and cause is Cause.COMPUTE
    tables, uneven_labels = [], np.zeros(len(job.labels), bool)
    # A first batch may wait for the loader's workers to start.
    judged = ~ledger.opens | ledger.opens.all() | (cause is not Cause.DATA_LOADING)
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
            uneven_labels[job.pieces.label[pieces[(table.entry >= 0) & varying[table.entry % len(varying)]]]] = True
    if not uneven_labels.any():
        return None
    return stacked([_evened(ledger, cause, cells, table, uneven_labels) for cells, table in tables])


def _evened(ledger: Ledger, cause: Cause, cells: Mask, table: _Table, uneven_labels: Mask) -> Savings:
    """Each piece gets its usual part of the work, and each step keeps all the work that it had."""
    pieces = ledger.pieces(cause, cells)
    usual = ledger.left[pieces] * np.append((_usual(table) / np.maximum(table.time, 1)).ravel(), 1)[table.entry]
    irregular = table.entry < 0
    usual[irregular] = _scaled_to_the_mean(ledger, pieces[irregular], cells)

    # A cell that lost an event is not in the table, and is scaled as a whole.
    damaged = ledger.pieces(cause, ledger.cells(np.flatnonzero(cells.any(1))) & ~cells)
    everything = np.append(pieces, damaged)
    chosen = uneven_labels[ledger.job.pieces.label[everything]]
    scaled = np.zeros(len(everything))
    scaled[chosen] = _scaled_to_the_mean(ledger, everything[chosen], cells)
    usual, pieces = np.append(usual, scaled[len(pieces) :])[chosen], everything[chosen]

    left, column = ledger.left[pieces], ledger.cell[pieces] % ledger.width
    had, has = (sum_by(column, time, ledger.width) for time in (left, usual))
    return Savings(pieces, left - usual * (had / has.clip(1))[column])


def _scaled_to_the_mean(ledger: Ledger, pieces: Ints, cells: Mask) -> Floats:
    """These pieces' times, scaled so that each cell has as much of them as the given cells have on average."""
    totals = ledger.totals(pieces, ledger.left[pieces])
    scale = np.minimum(totals[cells].mean() / np.maximum(totals, 1), _MOST_STRETCH)
    return ledger.left[pieces] * scale.ravel()[ledger.cell[pieces]]


def _variation(matrix: Floats) -> float:
    """How far ranks differ within a step, apart from their lasting differences and from a few outliers."""
    residual = matrix - mean_along(matrix, 0)
    residual = (residual - mean_along(residual, 1)[:, None])[~np.isnan(matrix)]
    freedom = (matrix.shape[0] - 1) * (matrix.shape[1] - 1)
    if freedom < 3:
        return 0.0
    deviation = min(1.4826 * median(np.abs(residual)), float(residual.std())) * np.sqrt(matrix.size / freedom)
    return float(deviation * (1 - 0.7 / np.sqrt(freedom))) / max(median(matrix[~np.isnan(matrix)]), 1)


def _recurring(ledger: Ledger, pieces: Ints, cells: Mask) -> _Table:
    job, count = ledger.job, int(cells.sum())
    key = work_keys(ledger, pieces, by_place=True)
    keys = int(key.max()) + 1
    cell = (np.cumsum(cells) - 1)[ledger.cell[pieces]]
    entries, entry = np.unique(cell * keys + key, return_inverse=True)
    calls = sum_by(entry, job.pieces.calls[pieces], len(entries))
    total, squares = (sum_by(entries % keys, calls**power, keys) for power in (1, 2))
    recurs = (np.bincount(entries % keys, minlength=keys) == count) & (squares * count == total**2)
    width = int(recurs.sum())
    position = np.where(recurs[key], cell * width + (np.cumsum(recurs) - 1)[key], -1)
    time = sum_by(position[position >= 0], ledger.left[pieces[position >= 0]], count * width).reshape(count, width)
    label = np.zeros(keys, np.int64)
    label[key] = job.pieces.label[pieces]
    label = np.unique(label[recurs], return_inverse=True)[1]
    return _Table(time, np.maximum(total[recurs] / count, 1), label, np.nonzero(cells)[1], position)


def _varying(table: _Table, least: float) -> Mask:
    """By key: whether its kernel varies far more than the steadiest one. Jitter would strike them all alike."""
    if not len(table.label):
        return np.zeros(0, bool)
    kernels = int(table.label.max()) + 1
    by_kernel = np.stack([sum_by(table.label, times, kernels) for times in table.time])
    whole = table._replace(time=by_kernel, calls=sum_by(table.label, table.calls, kernels), label=np.arange(kernels))
    return (_stands_out(table, least) | _stands_out(whole, least))[table.label]


def _stands_out(table: _Table, least: float) -> Mask:
    """By label. What all ranks share in a step does not count, unless there is only one."""
    time, label = table.time, table.label
    steps = list(groups(table.column if len(set(table.column.tolist())) < len(time) else table.column * 0))
    freedom = len(time) - len(steps)
    deviation = sum(np.abs(time[cells] - time[cells].mean(0)).sum(0) for _, cells in steps)
    deviation = deviation * 1.2533 / np.sqrt(freedom * len(time))
    weight = sum_by(label, np.maximum(time.mean(0), 1), 0)
    raw, per_call = (sum_by(label, deviation * scale, 0) / weight for scale in (1, np.sqrt(table.calls)))
    doubt = 1 + 2 / np.sqrt(np.bincount(label) * freedom)
    sizeable = weight >= min(0.003 * weight.sum(), weight.max())
    steady_raw, steady_per_call = ((each * doubt)[sizeable].min() for each in (raw, per_call))
    return (raw > least) & (raw > 1.7 * steady_raw) & (per_call > 1.7 * steady_per_call)


def _usual(table: _Table) -> Floats:
    """By key: its mean without outliers, drawn toward its kernel's mean as far as chance explains the difference."""
    per_call = table.time / table.calls
    middle = median_along(per_call, 0)
    scatter = 1.4826 * median_along(np.abs(per_call - middle), 0)
    mean = mean_along(np.where(per_call <= middle + 5 * scatter, per_call, np.nan), 0)
    keys = np.bincount(table.label)
    pooled = (sum_by(table.label, mean, 0) / keys)[table.label]
    chance, seen = (sum_by(table.label, each**2, 0) for each in (scatter / np.sqrt(len(per_call)), mean - pooled))
    return (mean + np.minimum(1.5 * chance / np.maximum(seen, 1e-9), 1)[table.label] * (pooled - mean)) * table.calls
