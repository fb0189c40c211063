"""Each rank's own time by cause and step, and the parts of it that findings have already explained."""

from typing import NamedTuple

import numpy as np

from rankwise.analysis.job.collectives import separate_waits
from rankwise.analysis.job.replay import Change
from rankwise.analysis.rank.labels import Cost
from rankwise.analysis.results import Cause
from rankwise.analysis.study import Study
from rankwise.core.arrays import Floats, Ints, Mask, median, sum_by
from rankwise.core.statistics import mean_along

COSTS = {
    Cause.COMPUTE: (Cost.COMPUTE, Cost.MEMORY),
    Cause.DATA_LOADING: (Cost.DATA_LOADING,),
    Cause.GC: (Cost.GC,),
    Cause.CHECKPOINT: (Cost.CHECKPOINT,),
    Cause.COMPILE: (Cost.COMPILE,),
    Cause.HOST: (Cost.HOST,),
}

_SLICES = 5
LEAST_COLLECTIVES_TO_SLICE = 2 * _SLICES + 1


class Relief(NamedTuple):
    """Nanoseconds taken off some pieces."""

    pieces: Ints
    amount: Floats


def combined(reliefs: list[Relief]) -> Relief:
    return Relief(np.concatenate([each.pieces for each in reliefs]), np.concatenate([each.amount for each in reliefs]))


class Ledger:
    """Matrices have a row per rank and a column per step.

    With one step or none, the columns are slices of the trace between collectives. Then `sliced` is true, and only a
    difference that runs through the whole trace can be seen.
    """

    def __init__(self, study: Study, whole: bool = False) -> None:
        self.study, self.job = study, study.job
        job = self.job
        self.sliced = len(job.steps.number) == 1 and not whole
        self.node_column = self._slices() if self.sliced else job.nodes.step
        self.width = _SLICES if self.sliced else len(job.steps.number)
        self.shape = (len(job.ranks), self.width)
        self.opens = np.zeros(self.width, bool) if self.sliced else job.steps.opens
        self.columns_per_step = self.width if self.sliced else 1
        row, column = job.node_row[job.pieces.node], self.node_column[job.pieces.node]
        self.cell = np.where(column >= 0, row * self.width + column, -1)
        self.left = job.pieces.time.astype(np.float64)
        self._pieces = {cause: np.flatnonzero(job.costing(*costs) & (column >= 0)) for cause, costs in COSTS.items()}

    def _slices(self) -> Ints:
        """What comes before the first collective ends is start-up skew, and is in no slice."""
        job = self.job
        ends = np.sort(job.shares.end[job.collectives.last[job.collectives.matched]])
        if len(ends) < LEAST_COLLECTIVES_TO_SLICE:
            return np.full(len(job.work), -1)
        bounds = ends[np.linspace(0, len(ends) - 1, _SLICES + 1).astype(int)]
        column = np.searchsorted(bounds, job.nodes.end) - 1
        return np.where((column < _SLICES) & (job.nodes.step >= 0), column, -1)

    def pieces(self, cause: Cause, cells: Mask | None = None) -> Ints:
        own = self._pieces[cause]
        return own if cells is None else own[cells.ravel()[self.cell[own]]]

    def cells(self, rows: Ints | list[int]) -> Mask:
        wanted = np.zeros(self.shape, bool)
        wanted[rows] = True
        return wanted

    def totals(self, pieces: Ints, values: Floats | Ints) -> Floats:
        return sum_by(self.cell[pieces], values, self.shape[0] * self.width).reshape(self.shape)

    def matrix(self, cause: Cause) -> Floats:
        """What is still unexplained. NaN where a rank lacks the step, or lost events that would falsify it."""
        job, steps, own = self.job, self.job.steps, self._pieces[cause]
        lost = np.zeros_like(steps.present)
        if cause is Cause.COMPUTE and job.has_device:
            lost = steps.lost_kernels
        elif cause is Cause.HOST:
            lost = steps.lost_collectives | (steps.lost_kernels & (not job.has_launches))
        if cause is Cause.COMPUTE and lost.mean() > 0.4:  # with losses everywhere, the ranks are still alike
            lost = lost & False
        return np.where(steps.present & ~lost, self.totals(own, self.left[own]), np.nan)

    def wait_deficit(self, rows: list[int], peers: Mask) -> float:
        """How much less these rows wait in a step than their peers, whether or not overlapping waits each count."""
        job, column = self.job, self.node_column[self.job.shares.node]
        cell = (job.shares.row * self.width + column)[column >= 0]
        usable = job.steps.present & (~self.opens | self.opens.all())
        whole = usable & ~job.steps.lost_collectives
        usable = np.where(whole.any(1, keepdims=True), whole, usable)
        deficits = []
        for wait in (job.shares.wait, separate_waits(job.shares)):
            waits = sum_by(cell, wait[column >= 0], self.shape[0] * self.width).reshape(self.shape)
            by_row = np.nan_to_num(mean_along(np.where(usable, waits, np.nan), 1))
            deficits.append(median(by_row[peers]) - float(by_row[rows].mean()))
        return max(deficits) * self.columns_per_step

    def peer_sets(self, cause: Cause) -> list[Ints]:
        """The sets of rows that should spend the same time on this."""
        if cause in (Cause.GC, Cause.CHECKPOINT, Cause.COMPILE):
            sets = [np.arange(self.shape[0])]
        else:
            sets = self.study.layout.peer_sets
            if cause is Cause.HOST and all(len(rows) == 1 for rows in sets):  # stages differ little on the host
                sets = [np.arange(self.shape[0])]
        if cause is Cause.DATA_LOADING:
            sets = [self._loaders(rows) for rows in sets]
        return [rows for rows in sets if len(rows) > 1]

    def _loaders(self, rows: Ints) -> Ints:
        """Often one rank in each tensor group loads the batch for all of it."""
        own = self._pieces[Cause.DATA_LOADING]
        loading = rows[self.totals(own, self.job.pieces.time[own])[rows].any(1)]
        strides = set(np.diff(loading).tolist())
        return loading if len(strides) == 1 and len(loading) * strides.pop() == len(rows) else rows

    def keys(self, pieces: Ints, by_place: bool) -> Ints:
        """Numbers the pieces so that the same work has the same number on every rank and in every step."""
        job = self.job
        key = job.pieces.label[pieces].astype(np.int64)
        if by_place and not self.sliced:
            key += job.nodes.slot[job.pieces.node[pieces]] * len(job.labels)
        return np.unique(key, return_inverse=True)[1]

    def relieve(self, cause: Cause, excess: Floats, reference: Mask, by_place: bool = True) -> Relief:
        """Take each cell's excess off the work in which it exceeds the reference cells."""
        own, theirs = self.pieces(cause, excess > 0), self.pieces(cause, reference)
        key = self.keys(np.append(own, theirs), by_place)
        size = int(key.max(initial=0)) + 1
        usual = sum_by(key[len(own) :], self.left[theirs], size) / max(reference.sum(), 1)
        _, entry = np.unique(self.cell[own] * size + key[: len(own)], return_inverse=True)
        together = sum_by(entry, self.left[own], len(own))[entry]
        over = self.left[own] * np.clip(1 - usual[key[: len(own)]] / np.maximum(together, 1), 0, 1)
        over += 1e-6 * self.left[own]  # where nothing stands out, all of it shrinks alike
        scale = np.nan_to_num(excess) / np.maximum(self.totals(own, over), 1e-9)
        return Relief(own, np.minimum(over * scale.ravel()[self.cell[own]], self.left[own]))

    def claim(self, relief: Relief) -> None:
        self.left[relief.pieces] -= relief.amount

    def change(self, relief: Relief) -> Change:
        return Change(sum_by(self.job.pieces.node[relief.pieces], relief.amount, len(self.job.work)))
