"""Tells work that is dealt out unevenly from a job's ordinary jitter, and evens it out."""

from typing import NamedTuple

import numpy as np

from rankwise.analysis.findings.ledger import Ledger, Relief
from rankwise.analysis.results import Cause
from rankwise.core.arrays import Floats, Ints, Mask, median, median_along, sum_by
from rankwise.core.statistics import mean_along

# Standard deviations over means. Like GPUs on like work differ by 1 or 2% in a step. Healthy gloo ranks that share
# cores differed by up to 20%, and loaders vary as much.
_UNEVEN_ON_DEVICE, _UNEVEN_ON_CPU = 0.065, 0.3
# Work that varies this much, and several times more than other work in the same steps, is not varying by chance.
_VARYING_ON_DEVICE, _VARYING_ON_CPU = 0.03, 0.3


class _Table(NamedTuple):
    """The work that recurs, call for call, in every cell."""

    time: Floats  # by cell and key
    calls: Floats  # by key
    label: Ints  # by key
    entry: Ints  # by piece: its position in `time`, or -1


def level_out(ledger: Ledger, cause: Cause, rows: Ints) -> Relief | None:
    """If these peers' work is uneven, what gives each the usual amount. Some amounts are negative."""
    matrix = ledger.matrix(cause)
    cells = ledger.cells(rows) & ~np.isnan(matrix)
    pieces = ledger.pieces(cause, cells)
    if cause not in (Cause.COMPUTE, Cause.DATA_LOADING) or cells.sum() < 6 or not len(pieces):
        return None
    on_device = ledger.job.has_device and cause is Cause.COMPUTE
    table = _recurring(ledger, pieces, cells)
    if _variation(matrix[rows]) > (_UNEVEN_ON_DEVICE if on_device else _UNEVEN_ON_CPU):
        chosen, others_too = np.ones(len(table.label), bool), True
    else:
        chosen, others_too = _varying(table, len(rows), _VARYING_ON_DEVICE if on_device else _VARYING_ON_CPU), False
    if not chosen.any() and not others_too:
        return None
    usual = median_along(table.time, 0)
    share = np.append(np.where(chosen, 1 - usual / np.maximum(table.time, 1), 0).ravel(), 0)[table.entry]
    if others_too:
        rest = table.entry < 0
        totals = ledger.totals(pieces[rest], ledger.left[pieces[rest]])
        share[rest] = np.clip(1 - median(totals[cells]) / np.maximum(totals, 1), -3, 1).ravel()[
            ledger.cell[pieces[rest]]
        ]
    return Relief(pieces, share * ledger.left[pieces])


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
    key = ledger.keys(pieces, by_place=True)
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
    return _Table(time, np.maximum(total[recurs] / count, 1), label[recurs], position)


def _varying(table: _Table, ranks: int, least: float) -> Mask:
    """By key: whether its kernel varies far more than the steadiest one. Jitter would strike them all alike."""
    if not len(table.label):
        return np.zeros(0, bool)
    _, label = np.unique(table.label, return_inverse=True)
    mean = np.maximum(table.time.mean(0), 1)
    deviation = np.abs(table.time - median_along(table.time, 0)).mean(0) * 1.2533
    weight = sum_by(label, mean, 0)
    raw, per_call = (sum_by(label, deviation * scale, 0) / weight for scale in (1, np.sqrt(table.calls)))
    freedom = np.bincount(label) * (len(table.time) - ranks)
    doubt = 1 + 3 / np.sqrt(np.maximum(freedom, 1))
    sizeable = weight >= min(0.003 * weight.sum(), weight.max())
    varies = (
        (raw > least) & (raw > 2 * (raw * doubt)[sizeable].min()) & (per_call > 2 * (per_call * doubt)[sizeable].min())
    )
    result: Mask = varies[label]
    return result
