"""Each rank's own time in the steps of one kind, and the parts of it that suspects have already explained.

Every detector is given the ledger. It reads a matrix of the time that is left for some cause, with a row for each rank
and a column for each step, and yields suspects. The time that a suspect explains is then taken out, so that no later
detector explains it again.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from rankwise.analysis.findings.confidence import why_not_comparable
from rankwise.analysis.findings.suspect import LEAST_SHARE, Savings, Suspect
from rankwise.analysis.job.collectives import separate_waits
from rankwise.analysis.job.replay import NO_CHANGE, Change
from rankwise.analysis.job.step_sets import StepSet
from rankwise.analysis.rank.labels import WORK_COSTS, Cost
from rankwise.analysis.results import Cause, Imbalance
from rankwise.analysis.study import Study
from rankwise.core.arrays import Floats, Ints, Mask, max_by, median, median_along, min_by, sum_by
from rankwise.core.statistics import mean_along
from rankwise.core.text import a_step, numbered

COSTS = {
    Cause.COMPUTE: WORK_COSTS,
    Cause.DATA_LOADING: (Cost.DATA_LOADING,),
    Cause.GC: (Cost.GC,),
    Cause.CHECKPOINT: (Cost.CHECKPOINT,),
    Cause.COMPILE: (Cost.COMPILE,),
    Cause.ALLOCATOR: (Cost.ALLOCATOR,),
    Cause.HOST: (Cost.HOST,),
}
# No rank has a reason to spend longer on these than any other, whatever its stage.
_ALIKE_ON_ALL_RANKS = (Cause.GC, Cause.CHECKPOINT, Cause.COMPILE, Cause.ALLOCATOR)
# Past this share of the cells, events were lost everywhere, and the ranks are as alike as if none were.
_LOST_EVERYWHERE = 0.4
_HIGH_ALL_THE_SAME = 1.05


class Peers(NamedTuple):
    rows: Ints
    alike: bool = True  # if not, each has a job of its own, and only their changes from step to step compare


class Ledger:
    def __init__(self, study: Study, steps: StepSet) -> None:
        self.study, self.job, self.steps = study, study.job, steps
        job = self.job
        self.columns = np.flatnonzero(steps.all)
        self.width = len(self.columns)
        self.shape = (len(job.ranks), self.width)
        self.opens, self.present = job.steps.opens[self.columns], job.steps.present[:, self.columns]
        self.step_ns, self.least_ns = steps.step_ns, LEAST_SHARE * steps.step_ns
        self.per_step = a_step(steps.kind) if job.steps.marked else "over the trace"
        self.comparable = why_not_comparable(study) is None

        self._column_of = np.append(np.where(steps.all, np.cumsum(steps.all) - 1, -1), -1)
        self.node_cell = np.where(
            self._compared_nodes(), job.node_row * self.width + self._column_of[job.nodes.step], -1
        )
        self.cell = self.node_cell[job.pieces.node]  # by piece; -1 for those that are not compared
        self.left = job.pieces.time.astype(np.float64)
        self._pieces = {cause: np.flatnonzero(job.costing(*costs) & (self.cell >= 0)) for cause, costs in COSTS.items()}

        self.suspects: list[Suspect] = []
        self.notes: list[str] = []  # on what was seen but is no finding
        self.imbalance: Imbalance | None = None
        self.doubt: str | None = None  # why no all-clear can be given, though nothing is found

    def _compared_nodes(self) -> Mask:
        """With no steps, ranks have recorded like work only between their first and last shared collective."""
        job = self.job
        inside = self.holds(job.nodes.step)
        if job.steps.marked or not self.comparable:
            return inside
        matched = job.parts.node[job.collectives.matched[job.parts.collective]]
        trace, slot, count = job.node_trace[matched], job.nodes.slot[matched], int(job.node_trace.max()) + 1
        first, last = min_by(trace, slot, count)[job.node_trace], max_by(trace, slot, count)[job.node_trace]
        return inside & (first < job.nodes.slot) & (job.nodes.slot <= last)

    def add(self, suspect: Suspect) -> None:
        self.suspects.append(suspect)
        self.take_out(suspect.explains)

    def take_out(self, savings: Savings) -> None:
        np.subtract.at(self.left, savings.pieces, savings.amount)

    # What sort of steps these are.

    @property
    def trains(self) -> bool:
        """Whether advice on gradients and optimisers applies."""
        steps = self.job.steps
        return bool(steps.backward[:, self.columns].any() or steps.updates[:, self.columns].any())

    @property
    def uses_graphs(self) -> bool:
        """Whether most kernels are launched as graphs."""
        steps = self.job.steps
        return bool(2 * steps.in_graphs[:, self.columns].sum() > steps.device_ops[:, self.columns].sum())

    # Where things are.

    def holds(self, step: Ints) -> Mask:
        """Which of these positions among the job's steps are of this kind."""
        return self._column_of[step] >= 0

    def all_of(self, wanted: Mask) -> Savings:
        """All that is left of the wanted pieces in these steps."""
        pieces = np.flatnonzero(wanted & self.holds(self.job.nodes.step[self.job.pieces.node]))
        return Savings(pieces, self.left[pieces])

    def pieces(self, cause: Cause, cells: Mask | None = None) -> Ints:
        own = self._pieces[cause]
        return own if cells is None else own[cells.ravel()[self.cell[own]]]

    def cells(self, rows: Ints | list[int]) -> Mask:
        wanted = np.zeros(self.shape, bool)
        wanted[rows] = True
        return wanted

    def ranks(self, rows: Ints | list[int]) -> list[int]:
        return [self.job.ranks[row] for row in rows]

    def step_numbers(self, columns: Mask) -> tuple[int, ...]:
        return tuple(self.job.steps.number[self.columns[columns]].tolist()) if self.job.steps.marked else ()

    def when(self, columns: Mask) -> str:
        """`in steps 3 and 7`, or `a step` if that is all of them."""
        return self.per_step if columns.all() else f"in {numbered('step', self.step_numbers(columns))}"

    @cached_property
    def before_work(self) -> Mask:
        """By piece: time before a rank's first work in a run. Ranks start their profilers at different moments."""
        job = self.job
        row, step = job.node_row[job.pieces.node], job.nodes.step[job.pieces.node]
        early = job.costing(Cost.HOST) & (job.pieces.at < job.steps.work_begins[row, step])
        return (early | job.costing(Cost.UNKNOWN)) & job.steps.opens[step] & (step >= 0)

    @cached_property
    def start_up(self) -> Mask:
        """By piece: time that convicts nobody on its own.

        In the first step of a run, the profiler sets itself up and a loader waits for its workers. That is passed over
        where there are later steps to go by.
        """
        if self.opens.all():
            return self.before_work
        step = self.job.nodes.step[self.job.pieces.node]
        return self.before_work | (self.job.costing(Cost.HOST, Cost.DATA_LOADING) & self.job.steps.opens[step])

    # Matrices, and who is compared with whom.

    def totals(self, pieces: Ints, values: Floats | Ints) -> Floats:
        compared = self.cell[pieces] >= 0
        return sum_by(self.cell[pieces[compared]], values[compared], self.shape[0] * self.width).reshape(self.shape)

    @cached_property
    def has_all_kernels(self) -> Mask:
        return self._without(self.job.steps.lost_kernels) if self.job.has_device else self.present

    @cached_property
    def has_all_collectives(self) -> Mask:
        return self._without(self.job.steps.lost_collectives)

    def _without(self, lost: Mask) -> Mask:
        own = lost[:, self.columns]
        return self.present & ~own if own.mean() <= _LOST_EVERYWHERE else self.present

    def usable(self, totals: Floats, on_host: bool) -> Mask:
        """The cells in which no lost event falsifies these totals of the host's time, or of the device's."""
        if not on_host:  # a lost kernel only lowers a total, so one that is high all the same still counts
            usual = median_along(np.where(self.present, totals, np.nan), 1)[:, None]
            return self.has_all_kernels | (self.present & (totals > _HIGH_ALL_THE_SAME * usual))
        # Where no launches tell the host's time from the device's, what was lost passes as the host's.
        return self.present if self.job.has_launches else self.has_all_collectives & self.has_all_kernels

    def matrix(self, cause: Cause) -> Floats:
        """What is still unexplained, with NaN in the cells that are not usable."""
        own = self._pieces[cause]
        totals = self.totals(own, self.left[own])
        usable = self.usable(totals, cause is Cause.HOST) if cause in (Cause.COMPUTE, Cause.HOST) else self.present
        return np.where(usable, totals, np.nan)

    def peers(self, cause: Cause) -> list[Peers]:
        """The sets of rows that should spend the same time on this."""
        if not self.comparable:
            return []
        if cause in _ALIKE_ON_ALL_RANKS:
            return [Peers(np.arange(self.shape[0]))]
        sets = self.study.layout.peer_sets
        if cause is Cause.DATA_LOADING:
            sets = [self._loaders(rows) for rows in sets]
        alone = np.array([rows[0] for rows in sets if len(rows) == 1], np.int64)
        return [peers for peers in (*map(Peers, sets), Peers(alone, alike=False)) if len(peers.rows) > 1]

    def _loaders(self, rows: Ints) -> Ints:
        """Often one rank in each tensor group loads the batch for all of it."""
        own = self._pieces[Cause.DATA_LOADING]
        loading = rows[self.totals(own, self.job.pieces.time[own])[rows].any(1)]
        strides = set(np.diff(loading).tolist())
        return loading if len(strides) == 1 and len(loading) * strides.pop() == len(rows) else rows

    def waits_less(self, late: Mask, reference: Mask) -> bool:
        """Whether the late cells wait less than the others of their steps, as whoever holds the others back does."""
        usable = self.has_all_collectives
        steps = late.any(0) & ~self.opens if (late & ~self.opens).any() else late.any(0)
        deficits = []
        for waits in self._waits:
            others = median_along(np.where(reference & usable, waits, np.nan), 0)
            deficit = (others - mean_along(np.where(late & usable, waits, np.nan), 0))[steps]
            deficits.append(median(deficit[~np.isnan(deficit)], default=np.inf))
        return max(deficits) > self.least_ns / 4

    @cached_property
    def _waits(self) -> list[Floats]:
        """With overlapping waits each counted, and counted once."""
        parts = self.job.parts
        each = self.job.by_row_and_step(parts.row, parts.step, parts.wait + self.study.absent_waits.wait)
        once = self.job.by_row_and_step(parts.row, parts.step, separate_waits(parts))
        return [waits[:, self.columns] for waits in (each, once, self.study.blame.waits)]

    # Changes to the replay.

    def change(self, savings: Savings) -> Change:
        return Change(sum_by(self.job.pieces.node[savings.pieces], savings.amount, len(self.job.work)))

    @property
    def blamed_so_far(self) -> Change:
        """The fixes of all the suspects so far that blame some ranks."""
        return sum((suspect.change for suspect in self.suspects if suspect.blames), NO_CHANGE)

    @property
    def without_named_costs(self) -> Change:
        """The job once its faults are fixed, and it no longer stalls for anything that the trace names."""
        stalls = sum((suspect.change for suspect in self.suspects if len(suspect.explains.pieces)), NO_CHANGE)
        faults = (suspect.change for suspect in self.suspects if suspect.blames and not len(suspect.explains.pieces))
        return sum(faults, stalls + self.change(self.all_of(self.job.costing(Cost.GC))))

    def gain_ns(self, change: Change, given: Change = NO_CHANGE, *, sporadic: bool = False) -> float:
        return self.study.replay.gain_ns(self.steps, change, self.study.baseline + given, sporadic=sporadic)
