"""Keeps account of each rank's time, so that no two detectors explain the same time.

A ledger covers the steps of one kind. It starts with all the time that the ranks spent on their own work, which leaves
out their time in collectives. The detectors then take turns:

1. A detector reads `matrix(cause)`: the time on one cause that is not yet explained, by rank and step.
2. It compares the rows that `peers(cause)` says should be alike, and yields a suspect for any that stand out.
3. `add(suspect)` subtracts the time that the suspect explains, so the next detector does not see it.

The words used throughout this package:

    row      A rank, by its position in `job.ranks`.
    column   A step, by its position among the ledger's steps.
    cell     One rank in one step. As a number, it is `row * width + column`.
    piece    The time under one label, such as a kernel's name, within one node of the job's graph.
    run      Consecutive recorded steps. The step that "opens" a run also holds the profiler's start-up.

Time is in nanoseconds. It is kept by piece, and summed into cells on demand, because the replay needs to know where in
a step a saving falls. A large job has tens of millions of pieces, so sums over them go a block at a time.

For a worked example, see tests/analysis/test_ledger_example.py.
"""

from collections.abc import Iterator
from copy import copy
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rankwise.analysis.findings.confidence import why_not_comparable
from rankwise.analysis.findings.remainder import Remainder
from rankwise.analysis.findings.suspect import LEAST_SHARE, Savings, Suspect
from rankwise.analysis.job.collectives import separate_waits
from rankwise.analysis.job.replay import NO_CHANGE, Change
from rankwise.analysis.job.step_sets import StepSet
from rankwise.analysis.rank.labels import WORK_COSTS, Cost
from rankwise.analysis.results import Cause, Imbalance
from rankwise.analysis.study import Study
from rankwise.core.arrays import (
    Floats,
    Ints,
    Mask,
    add_by,
    gathered,
    max_by,
    median,
    median_along,
    min_by,
    positions_of,
)
from rankwise.core.long_arrays import blocks, fill_blocks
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
# A lost kernel only lowers a total. So a cell that lost one still counts if it has this many times its rank's usual.
_HIGH_DESPITE_LOSSES = 1.05
# A rank waits less than its peers if the difference is this share of the smallest gain that is reported.
_LEAST_WAIT_DEFICIT = 0.25


class Peers(NamedTuple):
    """Ranks that are compared with each other."""

    rows: Ints
    alike: bool = True  # if not, each has a job of its own, and only their changes from step to step compare


class Ledger:
    """The unexplained time in one kind of step, and the suspects that explain the rest."""

    def __init__(self, study: Study, steps: StepSet) -> None:
        job = study.job
        self.study = study
        self.job = job
        self.steps = steps

        self.columns = np.flatnonzero(steps.all)  # by column: its position among the job's steps
        self.width = len(self.columns)
        self.shape = (len(job.ranks), self.width)
        self.opens = job.steps.opens[self.columns]  # by column: it is the first step of a run
        self.present = job.steps.present[:, self.columns]  # by cell: that rank recorded that step

        self.step_ns = steps.step_ns
        self.least_ns = LEAST_SHARE * steps.step_ns  # the smallest gain that is worth reporting
        self.per_step = a_step(steps.kind) if job.steps.marked else "over the trace"
        self.comparable = why_not_comparable(study) is None

        # By step of the job: its column, or -1. The extra last item answers for step -1, which is outside all steps.
        self._column_of = np.full(len(steps.all) + 1, -1, np.int32)
        self._column_of[self.columns] = np.arange(self.width)
        # By node: its cell, or -1 if it is not compared.
        self.node_cell = np.where(
            self._compared_nodes(), job.node_row * self.width + gathered(self._column_of, job.nodes.step), -1
        )
        is_compared = job.pieces_in(self.node_cell >= 0)
        self._pieces = {
            cause: positions_of(job.pieces_with_cost(*costs) & is_compared) for cause, costs in COSTS.items()
        }
        self._remainder = Remainder(job)
        self._left_by_cause: dict[Cause, Floats] = {}  # by cell, until more is taken out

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
        matched_nodes = job.parts.node[job.collectives.matched[job.parts.collective]]
        trace, slot = job.node_trace[matched_nodes], job.nodes.slot[matched_nodes]
        trace_count = int(job.node_trace.max()) + 1
        first_slot = min_by(trace, slot, trace_count)[job.node_trace]
        last_slot = max_by(trace, slot, trace_count)[job.node_trace]
        return inside & (first_slot < job.nodes.slot) & (job.nodes.slot <= last_slot)

    def add(self, suspect: Suspect) -> None:
        """Records a suspect, and hides the time that it explains from later detectors."""
        self.suspects.append(suspect)
        self.take_out(suspect.explains)

    def take_out(self, savings: Savings) -> None:
        self._remainder.take_out(savings)
        costs = set(np.flatnonzero(np.bincount(gathered(self.job.piece_cost, savings.pieces))).tolist())
        self._left_by_cause = {cause: ns for cause, ns in self._left_by_cause.items() if costs.isdisjoint(COSTS[cause])}

    def left(self, pieces: Ints) -> Floats:
        """The time of each of these pieces that no suspect explains yet."""
        return self._remainder.of(pieces)

    def left_after(self, savings: Savings, pieces: Ints) -> Floats:
        """The same, if these savings were taken out too."""
        remainder = copy(self._remainder)
        remainder.take_out(savings)
        return remainder.of(pieces)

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
        return gathered(self._column_of >= 0, step)

    @cached_property
    def piece_is_held(self) -> Mask:
        """By piece: whether it is in a step of this kind."""
        return self.job.pieces_in(self.holds(self.job.nodes.step))

    def cell(self, pieces: Ints) -> Ints:
        """The cell of each of these pieces, or -1 if it is not compared."""
        cell = np.empty(len(pieces), self.node_cell.dtype)

        def fill(block: slice) -> None:
            cell[block] = self.node_cell.take(self.job.pieces.node.take(pieces[block]))

        fill_blocks(len(pieces), fill)
        return cell

    def all_of(self, wanted: Mask) -> Savings:
        """All that is left of the wanted pieces in these steps."""
        pieces = positions_of(wanted & self.piece_is_held)
        return Savings(pieces, self.left(pieces))

    def all_of_in_blocks(self, wanted: Mask) -> Iterator[Savings]:
        """The same, for where they may be most of the job."""
        for block in blocks(len(wanted)):
            pieces = block.start + np.flatnonzero(wanted[block] & self.piece_is_held[block])
            yield Savings(pieces, self.left(pieces))

    def pieces(self, cause: Cause, cells: Mask | None = None) -> Ints:
        """The compared pieces with this cause, in the given cells or in all."""
        pieces = self._pieces[cause]
        return pieces if cells is None else np.concatenate([pieces[:0], *self.blocks_of_pieces(cause, cells)])

    def blocks_of_pieces(self, cause: Cause, cells: Mask) -> Iterator[Ints]:
        """The same, a block at a time. Only the traces of those cells' ranks are looked at."""
        job, pieces = self.job, self._pieces[cause]
        is_wanted = np.append(cells.any(1), False)[job.trace_row]
        # Each run of wanted traces is one stretch of the pieces.
        run_ends = np.flatnonzero(np.diff(is_wanted, prepend=False, append=False))
        for first, last in np.searchsorted(pieces, job.first_pieces[run_ends].astype(pieces.dtype)).reshape(-1, 2):
            for block in blocks(last - first):
                found = pieces[first:last][block]
                yield found[cells.take(self.cell(found))]

    def by_piece(self, matrix: Floats, pieces: Ints) -> Floats:
        """For each of these pieces, the value that the matrix has in its cell."""
        return gathered(matrix.ravel(), self.cell(pieces))

    def cells(self, rows: Ints | list[int]) -> Mask:
        """All the cells of these rows."""
        wanted = np.zeros(self.shape, bool)
        wanted[rows] = True
        return wanted

    def ranks(self, rows: Ints | list[int]) -> list[int]:
        return [self.job.ranks[row] for row in rows]

    def step_numbers(self, columns: Mask) -> tuple[int, ...]:
        return tuple(self.job.steps.number[self.columns[columns]].tolist()) if self.job.steps.marked else ()

    def steps_unless_all(self, columns: Mask) -> tuple[int, ...]:
        """For `Suspect.steps`, which is empty where a fault strikes every step."""
        return () if columns.all() else self.step_numbers(columns)

    def when(self, columns: Mask) -> str:
        """`in steps 3 and 7`, or `a step` if that is all of them."""
        return self.per_step if columns.all() else f"in {numbered('step', self.step_numbers(columns))}"

    @cached_property
    def before_work(self) -> Ints:
        """The pieces before a rank's first work in a run. Ranks start their profilers at different moments."""
        job = self.job
        in_first_step = job.pieces_in(gathered(job.steps.opens, job.nodes.step) & (job.nodes.step >= 0))
        is_early = job.pieces_with_cost(Cost.UNKNOWN) & in_first_step
        on_host = positions_of(job.pieces_with_cost(Cost.HOST) & in_first_step)
        node = job.pieces.node[on_host]
        is_early[on_host] = job.piece_start(on_host) < job.steps.work_begins[job.node_row[node], job.nodes.step[node]]
        return positions_of(is_early)

    @cached_property
    def start_up(self) -> Mask:
        """By piece: time that convicts nobody on its own.

        In the first step of a run, the profiler sets itself up and a loader waits for its workers. That is passed over
        where there are later steps to go by.
        """
        job = self.job
        is_passed_over = gathered(job.steps.opens, job.nodes.step) & ~self.opens.all()  # by node
        start_up = job.pieces_with_cost(Cost.HOST, Cost.DATA_LOADING) & job.pieces_in(is_passed_over)
        start_up[self.before_work] = True
        return start_up

    # Matrices, and who is compared with whom.

    def totals(self, pieces: Ints, values: Floats | Ints) -> Floats:
        """By cell: the sum of these pieces' values."""
        return self._summed((pieces[block], values[block]) for block in blocks(len(pieces)))

    def left_in(self, pieces: Ints) -> Floats:
        """By cell: the unexplained time of these pieces."""
        return self._summed((pieces[block], self.left(pieces[block])) for block in blocks(len(pieces)))

    def _summed(self, pieces_and_values: Iterator[tuple[Ints, Floats | Ints]]) -> Floats:
        totals = np.zeros(self.present.size + 1)  # the last is for cell -1
        for pieces, values in pieces_and_values:
            add_by(totals, self.cell(pieces), values)
        return totals[:-1].reshape(self.shape)

    @cached_property
    def has_all_kernels(self) -> Mask:
        return self._without(self.job.steps.lost_kernels) if self.job.has_device else self.present

    @cached_property
    def has_all_collectives(self) -> Mask:
        return self._without(self.job.steps.lost_collectives)

    def _without(self, lost: Mask) -> Mask:
        damaged = lost[:, self.columns]
        if damaged.mean() <= _LOST_EVERYWHERE:
            return self.present & ~damaged
        return self.present

    def usable(self, totals: Floats, on_host: bool) -> Mask:
        """The cells in which no lost event falsifies these totals of the host's time, or of the device's."""
        if not on_host:
            usual = median_along(np.where(self.present, totals, np.nan), 1)[:, None]
            return self.has_all_kernels | (self.present & (totals > _HIGH_DESPITE_LOSSES * usual))
        # Where no launches tell the host's time from the device's, what was lost passes as the host's.
        return self.present if self.job.has_launches else self.has_all_collectives & self.has_all_kernels

    def matrix(self, cause: Cause) -> Floats:
        """What is still unexplained, with NaN in the cells that are not usable."""
        if cause not in self._left_by_cause:
            self._left_by_cause[cause] = self.left_in(self._pieces[cause])
        totals = self._left_by_cause[cause]
        if cause in (Cause.COMPUTE, Cause.HOST):
            usable = self.usable(totals, on_host=cause is Cause.HOST)
        else:
            usable = self.present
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
        peer_sets = [Peers(rows) for rows in sets if len(rows) > 1]
        # Ranks that are like no other, such as stages of one rank each, are compared loosely with one another.
        alone = np.array([rows[0] for rows in sets if len(rows) == 1], np.int64)
        if len(alone) > 1:
            peer_sets.append(Peers(alone, alike=False))
        return peer_sets

    def _loaders(self, rows: Ints) -> Ints:
        """Those of these rows that should load data. Often one rank in each tensor group loads for all of it."""
        loading = rows[self._loads_data[rows]]
        strides = set(np.diff(loading).tolist())
        is_every_nth_rank = len(strides) == 1 and len(loading) * strides.pop() == len(rows)
        return loading if is_every_nth_rank else rows

    @cached_property
    def _loads_data(self) -> Mask:
        """By row."""
        pieces = self._pieces[Cause.DATA_LOADING]
        return np.asarray(self.totals(pieces, self.job.pieces.time[pieces]).any(1))

    def waits_less(self, late: Mask, reference: Mask) -> bool:
        """Whether the late cells wait less than the others of their steps, as whoever holds the others back does."""
        usable = self.has_all_collectives
        steps = late.any(0)
        if (steps & ~self.opens).any():
            steps = steps & ~self.opens
        deficits = []
        for waits in self._wait_measures:
            reference_wait = median_along(np.where(reference & usable, waits, np.nan), 0)
            late_wait = mean_along(np.where(late & usable, waits, np.nan), 0)
            deficit = (reference_wait - late_wait)[steps]
            deficits.append(median(deficit[~np.isnan(deficit)], default=np.inf))
        return max(deficits) > _LEAST_WAIT_DEFICIT * self.least_ns

    @cached_property
    def _wait_measures(self) -> list[Floats]:
        """By cell, three ways to add up waits: all of them, overlapping ones counted once, and as blame counts them."""
        parts = self.job.parts
        summed = self.job.by_row_and_step(parts.row, parts.step, parts.wait + self.study.absent_waits.wait)
        without_overlap = self.job.by_row_and_step(parts.row, parts.step, separate_waits(parts))
        return [waits[:, self.columns] for waits in (summed, without_overlap, self.study.blame.waits)]

    # Changes to the replay.

    def change(self, savings: Savings) -> Change:
        """The same savings by node, as the replay takes them."""
        saved = np.zeros(len(self.job.work))
        for block in blocks(len(savings.pieces)):
            add_by(saved, self.job.pieces.node[savings.pieces[block]], savings.amount[block])
        return Change(saved)

    @property
    def blamed_so_far(self) -> Change:
        """The fixes of all the suspects so far that blame some ranks."""
        return sum((suspect.change for suspect in self.suspects if suspect.blames), NO_CHANGE)

    @property
    def without_named_costs(self) -> Change:
        """The job once its faults are fixed, and it no longer stalls for anything that the trace names."""
        explained = sum((suspect.change for suspect in self.suspects if len(suspect.explains.pieces)), NO_CHANGE)
        no_garbage_collection = self.change(self.all_of(self.job.pieces_with_cost(Cost.GC)))
        # Some faults, such as a slow link, explain none of a rank's own time.
        other_faults = (
            suspect.change for suspect in self.suspects if suspect.blames and not len(suspect.explains.pieces)
        )
        return sum(other_faults, explained + no_garbage_collection)

    def gain_ns(self, change: Change, given: Change = NO_CHANGE, *, sporadic: bool = False) -> float:
        """What a change saves in one of these steps, once the `given` change is made."""
        return self.study.replay.gain_ns(self.steps, change, self.study.baseline + given, sporadic=sporadic)
