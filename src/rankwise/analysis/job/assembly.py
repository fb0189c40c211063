"""Joins the ranks' graphs at their collectives, window after window, into one job.

Each trace numbers its own nodes, steps and labels, and has its own clock. Here the traces' tables are renumbered, moved
to one clock and stacked. Each collective then gets a join node, which ends when its last member arrives and which the
members' transfers depend on. So the job's nodes are the origin, then each trace's nodes in turn, then the joins.
"""

from typing import TypeVar

import numpy as np

from rankwise.analysis.job.channels import JobGroup
from rankwise.analysis.job.collectives import SEND, JobParts, MatchedCollectives, time_collectives
from rankwise.analysis.job.matching import Matching
from rankwise.analysis.job.model import Job, JobSteps
from rankwise.analysis.job.stacking import PlacedTrace, stack_edges, stack_nodes, stack_pieces
from rankwise.analysis.job.window import Window
from rankwise.analysis.rank.dependencies import Dependency
from rankwise.analysis.rank.graph import Edges, Nodes, Pieces, edges
from rankwise.analysis.rank.idioms import IdiomPiece, Idioms
from rankwise.analysis.rank.kernel_shapes import KernelShapes, Product
from rankwise.analysis.rank.labels import Cost, Labels
from rankwise.analysis.rank.steps import OUTSIDE
from rankwise.analysis.rank.summary import RankSummary
from rankwise.core.arrays import (
    NEVER,
    Ints,
    Mask,
    gathered,
    groups,
    max_by,
    median_along,
    min_by,
    running_max,
    stacked,
    sum_by,
)

# A step that lacks more than this share of its kernels, and more than this many, was still running when the profiler
# stopped.
_CUT_SHORT_SHARE = 0.1
_CUT_SHORT_KERNELS = 2

_Item = TypeVar("_Item")


def assemble(windows: list[Window], matchings: list[Matching]) -> Job:
    builder = _JobBuilder(windows)
    for window, matching in zip(windows, matchings, strict=True):
        builder.add_window(window, matching)
    return builder.finish()


class _StepTable:
    """Gathers what the traces say of each of the job's steps. The matrices are by row and step."""

    def __init__(self, windows: list[Window], ranks: int) -> None:
        self.number = np.concatenate([window.step_numbers for window in windows])
        self.marked = windows[0].marked
        # A run of steps opens with each window, and after each gap in the numbers.
        self.opens = np.concatenate([np.append(True, np.diff(window.step_numbers) != 1) for window in windows])
        self.begin, self.end = np.full((2, len(self.number)), NEVER)
        self.kinds: list[str | None] = [None] * len(self.number)
        shape = (ranks, len(self.number))
        self.present, self.after_break = np.zeros((2, *shape), bool)
        self.lost_work, self.lost_collectives = np.zeros((2, *shape), np.int64)
        self.backward, self.updates, self.marks, self.in_graphs = np.zeros((4, *shape), np.int64)
        self.rank_begins, self.work_begins = np.zeros((2, *shape), np.int64)
        self.backward_begins = np.full(shape, -NEVER)
        self.backward_ends = np.full(shape, NEVER)
        self.flops = np.zeros(shape)
        self.device_ops = np.full(shape, np.nan)

    def add(self, summary: RankSummary, *, row: int, steps: Ints, shift: int) -> None:
        cells = (row, steps)
        self.present[cells] = True
        self.lost_work[cells] = summary.lost_work
        self.device_ops[cells] = summary.device_ops
        self.backward[cells] = summary.passes.backward
        runs = summary.backward.runs
        in_steps = runs.step >= 0
        self.backward_begins[cells] = min_by(runs.step[in_steps], runs.start[in_steps] + shift, len(steps))
        self.backward_ends[cells] = max_by(runs.step[in_steps], runs.end[in_steps] + shift, len(steps))
        self.updates[cells] = summary.passes.updates
        self.marks[cells] = summary.passes.marks
        self.flops[cells] = summary.passes.flops
        self.in_graphs[cells] = summary.in_graphs
        self.rank_begins[cells] = summary.step_times.begin + shift
        self.work_begins[cells] = summary.work_begins + shift
        self.after_break[cells] = summary.steps.after_break
        self.begin[steps] = np.maximum(self.begin[steps], summary.step_times.begin + shift)
        self.end[steps] = np.maximum(self.end[steps], summary.step_times.end + shift)
        for step, kind in zip(steps.tolist(), summary.steps.kinds, strict=True):
            self.kinds[step] = self.kinds[step] or kind

    def finish(self) -> JobSteps:
        # A server is idle only if all its ranks are. One that stands still while the others wait for it is late.
        self.opens |= self.after_break.any(0) & (self.after_break == self.present).all(0)
        end = running_max(self.end, np.cumsum(self.opens))
        return JobSteps(
            number=self.number,
            opens=self.opens,
            begin=np.where(self.opens, self.begin, np.roll(end, 1)),
            end=end,
            marked=self.marked,
            annotated_kinds=self.kinds,
            cut_short=(self.lost_work > np.maximum(_CUT_SHORT_SHARE * self.device_ops, _CUT_SHORT_KERNELS)).any(0),
            present=self.present,
            idled_alone=self.after_break & ~self.opens,
            rank_begins=self.rank_begins,
            work_begins=self.work_begins,
            backward=self.backward,
            backward_begins=self.backward_begins,
            backward_ends=self.backward_ends,
            updates=self.updates,
            marks=self.marks,
            flops=self.flops,
            device_ops=np.nan_to_num(self.device_ops),
            in_graphs=self.in_graphs,
            lost_collectives=(self.lost_collectives > 0) & self.present,
            lost_kernels=(self.lost_work > self.lost_collectives) | self._short_of_kernels(),
        )

    def _short_of_kernels(self) -> Mask:
        """Where a rank runs the same number of kernels in most steps, a step with fewer has lost some."""
        usual = median_along(self.device_ops, 1)[:, None]
        regular = (self.device_ops == usual).sum(1, keepdims=True) > self.present.sum(1, keepdims=True) / 2
        short = self.device_ops + self.lost_collectives < usual
        # On every rank at once, it is the job that did less.
        not_on_every_rank = (short.sum(0) < self.present.sum(0)) & (len(self.present) > 1)
        result: Mask = regular & short & not_on_every_rank
        return result


class _JobBuilder:
    def __init__(self, windows: list[Window]) -> None:
        self.windows = windows
        self.ranks = sorted({rank for window in windows for rank in window.ranks})
        self.hosts: list[str | None] = [None] * len(self.ranks)
        self.steps = _StepTable(windows, len(self.ranks))
        self.first_step = 0  # of the window that is being added
        # The job's numbers for what each trace numbers by itself.
        self.labels = Labels()
        self.groups: dict[JobGroup, int] = {}
        self.products: dict[Product, int] = {}
        self.idiom_pieces: dict[IdiomPiece, int] = {}
        self.traces: list[PlacedTrace] = []
        self.node_count = 1  # the origin is the first node
        # The tables to stack.
        self.kernel_shapes: list[KernelShapes] = []
        self.idioms: list[list[Pieces]] = []
        self.parts: list[JobParts] = []
        self.collectives: list[MatchedCollectives] = []
        self.part_count = self.collective_count = 0

    def add_window(self, window: Window, matching: Matching) -> None:
        rows = np.searchsorted(self.ranks, window.ranks)
        shifts = (window.shift - matching.clocks.offset).tolist()
        first_nodes = []
        for recording, row, index, shift in zip(
            window.recordings, rows.tolist(), window.step_index, shifts, strict=True
        ):
            first_nodes.append(self.node_count)
            self._add_trace(recording.summary, row=row, steps=index + self.first_step, shift=shift)

        parts, collectives = time_collectives(window, matching, self.groups)
        self._count_lost_collectives(matching, parts, collectives, rows)
        first_part, first_collective = self.part_count, self.collective_count
        self.parts.append(
            parts._replace(
                collective=parts.collective + first_collective,
                row=rows[parts.row],
                step=self._job_step(parts.step),
                node=parts.node + np.array(first_nodes)[parts.row],
                awaited=parts.awaited + first_part,
            )
        )
        self.collectives.append(
            collectives._replace(step=self._job_step(collectives.step), last=collectives.last + first_part)
        )
        self.first_step += len(window.step_numbers)
        self.part_count += len(parts.kind)
        self.collective_count += len(collectives.kind)

    def _job_step(self, window_step: Ints) -> Ints:
        return np.where(window_step >= 0, window_step + self.first_step, OUTSIDE)

    def _add_trace(self, summary: RankSummary, *, row: int, steps: Ints, shift: int) -> None:
        """`steps` has the job's index for each of the trace's steps, and `shift` moves its times to the job's clock."""
        labels = _numbered(summary.labels, self.labels)
        trace = PlacedTrace(summary, row=row, first_node=self.node_count, steps=steps, labels=labels, shift=shift)
        self.traces.append(trace)
        self.node_count += summary.graph.nodes.rows
        self.hosts[row] = summary.header.host
        self.steps.add(summary, row=row, steps=steps, shift=shift)

        shapes, idioms = summary.kernel_shapes, summary.idioms
        saved_nodes, saved_ns = shapes.tiny_saved
        self.kernel_shapes.append(
            KernelShapes(
                products=[],
                product_pieces=trace.moved(shapes.product_pieces, _numbered(shapes.products, self.products)),
                tiny_runs=trace.moved(shapes.tiny_runs, labels),
                tiny_saved=(saved_nodes + trace.first_node, saved_ns),
            )
        )
        idiom_numbers = _numbered(idioms.labels, self.idiom_pieces)
        self.idioms.append(
            [trace.moved(pieces, idiom_numbers) for pieces in (idioms.host, idioms.device, idioms.transfers)]
        )

    def _count_lost_collectives(
        self, matching: Matching, parts: JobParts, collectives: MatchedCollectives, rows: Ints
    ) -> None:
        """A member that has a trace, but no part in one of its group's collectives, has lost that part."""
        lacks_parts = ~collectives.matched & (collectives.step >= 0) & (matching.expected_parts() > 1)
        found = np.flatnonzero(lacks_parts[parts.collective])
        for collective, positions in groups(parts.collective[found]):
            expected = matching.channels[matching.channel[collective]].expected
            absent = np.setdiff1d(expected, parts.row[found[positions]])
            self.steps.lost_collectives[rows[absent], self.first_step + collectives.step[collective]] += 1

    def finish(self) -> Job:
        traces, parts, collectives = self.traces, stacked(self.parts), stacked(self.collectives)
        summaries = [trace.summary for trace in traces]
        joins, join_edges = _joins(parts, collectives, first_node=self.node_count)
        nodes = stack_nodes(traces, joins)
        node_count = len(nodes.end)
        pieces = stack_pieces(traces, node_count, len(self.labels))

        # The origin and the joins count as a trace each, on no rank.
        first_nodes = np.array([0, *(trace.first_node for trace in traces), self.node_count, node_count])
        node_trace = np.repeat(np.arange(len(traces) + 2, dtype=np.int32), np.diff(first_nodes))
        node_row = np.repeat(np.array([-1, *(trace.row for trace in traces), -1], np.int32), np.diff(first_nodes))
        first_host_nodes = first_nodes[1:] - [0, *(summary.graph.host_nodes for summary in summaries), 0]
        steps = self.steps.finish()

        # Where a collective's kernel was dropped, the wait in it is left as a gap. It must not hold the others back.
        is_unknown = np.array([label.cost is Cost.UNKNOWN for label in self.labels], bool)
        gaps = np.flatnonzero(gathered(is_unknown, pieces.label))
        gap_row, gap_step = node_row[pieces.node[gaps]], nodes.step[pieces.node[gaps]]
        pieces.time[gaps[(gap_step >= 0) & steps.lost_collectives[gap_row, gap_step]]] = 0

        work = sum_by(pieces.node, pieces.time, node_count)
        # A part's work is its transfer. A part in a group of one is in no collective, and keeps its whole time.
        for trace, summary in zip(traces, summaries, strict=True):
            work[summary.parts.node + trace.first_node] = summary.parts.end - summary.parts.start
        work[parts.node] = parts.transfer
        return Job(
            ranks=self.ranks,
            hosts=self.hosts,
            world_size=self.windows[0].world_size,
            has_device=any(summary.has_device for summary in summaries),
            has_launches=all(summary.has_launches for summary in summaries),
            steps=steps,
            nodes=nodes,
            node_row=node_row,
            node_on_host=np.arange(node_count) >= gathered(first_host_nodes, node_trace),
            node_to_file_ns=np.array([0, *(trace.summary.origin_ns - trace.shift for trace in traces), 0]),
            node_trace=node_trace,
            first_nodes=first_nodes,
            work=work,
            edges=stack_edges(traces, join_edges, node_count),
            pieces=pieces,
            labels=list(self.labels),
            trace_labels=[trace.labels for trace in traces],
            kernel_shapes=self._stacked_kernel_shapes(),
            idioms=self._stacked_idioms(),
            groups=list(self.groups),
            parts=parts,
            collectives=collectives,
        )

    def _stacked_kernel_shapes(self) -> KernelShapes:
        saved = [kernel_shapes.tiny_saved for kernel_shapes in self.kernel_shapes]
        return KernelShapes(
            products=list(self.products),
            product_pieces=stacked([kernel_shapes.product_pieces for kernel_shapes in self.kernel_shapes]),
            tiny_runs=stacked([kernel_shapes.tiny_runs for kernel_shapes in self.kernel_shapes]),
            tiny_saved=(np.concatenate([nodes for nodes, _ in saved]), np.concatenate([time for _, time in saved])),
        )

    def _stacked_idioms(self) -> Idioms:
        host, device, transfers = (stacked(list(tables)) for tables in zip(*self.idioms, strict=True))
        return Idioms(list(self.idiom_pieces), host, device, transfers)


def _numbered(items: list[_Item], numbers: dict[_Item, int]) -> Ints:
    """Each item's number. Items that have none yet are given the next."""
    return np.array([numbers.setdefault(item, len(numbers)) for item in items], np.int32)


def _joins(parts: JobParts, collectives: MatchedCollectives, first_node: int) -> tuple[Nodes, list[Edges]]:
    """A node for each collective with several members, which ends when the last of them arrives."""
    has_join = np.bincount(parts.collective, minlength=len(collectives.kind)) > 1
    count = int(has_join.sum())
    joins = Nodes(
        end=parts.start[collectives.last[has_join]], step=np.full(count, OUTSIDE), slot=np.zeros(count, np.int64)
    )
    # The rest is by part.
    join = (first_node + np.cumsum(has_join) - 1)[parts.collective]
    arrival = parts.node - 1  # the node that ends when the rank arrives
    link = np.where(collectives.kind[parts.collective] == SEND, Dependency.POINT_TO_POINT, Dependency.COLLECTIVE)
    joined = has_join[parts.collective]
    needs_all = joined & parts.needs_all
    needs_one = ~parts.needs_all & (parts.awaited != np.arange(len(join)))
    return joins, [
        edges(source=arrival[joined], target=join[joined], delay=0, link=Dependency.ORDER),
        edges(source=join[needs_all], target=parts.node[needs_all], delay=0, link=link[needs_all]),
        edges(source=arrival[parts.awaited[needs_one]], target=parts.node[needs_one], delay=0, link=link[needs_one]),
    ]
