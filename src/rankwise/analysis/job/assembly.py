"""Joins the ranks' graphs at their collectives, window after window, into one job."""

import numpy as np

from rankwise.analysis.job.channels import JobGroup
from rankwise.analysis.job.collectives import KINDS, JobParts, MatchedCollectives, time_collectives
from rankwise.analysis.job.matching import Matching
from rankwise.analysis.job.model import Job, JobSteps
from rankwise.analysis.job.window import Window
from rankwise.analysis.rank.dependencies import Dependency
from rankwise.analysis.rank.graph import ORIGIN, Edges, Nodes, Pieces, edges
from rankwise.analysis.rank.idioms import IdiomPiece, Idioms
from rankwise.analysis.rank.kernel_shapes import Product, Tuning
from rankwise.analysis.rank.labels import Cost, Labels
from rankwise.analysis.rank.steps import OUTSIDE
from rankwise.core.arrays import (
    NEVER,
    Ints,
    Mask,
    groups,
    median_along,
    running_max,
    stacked,
    sum_by,
    take,
)
from rankwise.core.collectives import Kind

# A step that lacks this share of its kernels was still running when the profiler stopped.
_CUT_SHORT = 0.1


def assemble(windows: list[Window], matchings: list[Matching]) -> Job:
    builder = _GraphBuilder(windows)
    for window, matching in zip(windows, matchings, strict=True):
        builder.add(window, matching)
    return builder.finish()


class _GraphBuilder:
    def __init__(self, windows: list[Window]) -> None:
        self.windows = windows
        self.ranks = sorted({rank for window in windows for rank in window.ranks})
        self.hosts: list[str | None] = [None] * len(self.ranks)
        shape = (len(self.ranks), sum(len(window.step_numbers) for window in windows))
        self.present, self.opens = np.zeros(shape, bool), np.zeros(shape[1], bool)
        self.lost_work, self.lost_collectives = np.zeros((2, *shape), np.int64)
        self.backward, self.updates, self.in_graphs = np.zeros((3, *shape), np.int64)
        self.rank_begins, self.work_begins = np.zeros((2, *shape), np.int64)
        self.flops = np.zeros(shape)
        self.device_ops = np.full(shape, np.nan)
        self.step_begin, self.step_end = np.full((2, shape[1]), NEVER)
        self.kinds: list[str | None] = [None] * shape[1]
        self.labels = Labels()
        self.groups: dict[JobGroup, int] = {}
        self.nodes = [Nodes(np.zeros(1, np.int64), np.array([OUTSIDE]), np.zeros(1, np.int64))]
        self.traces = [(-1, 1, 0, 0)]  # each one's row, number of nodes, number of host nodes and shift to file time
        self.edges: list[Edges] = []
        self.pieces: list[Pieces] = []
        self.products: dict[Product, int] = {}
        self.tunings: list[Tuning] = []
        self.idiom_pieces: dict[IdiomPiece, int] = {}
        self.idioms: list[list[Pieces]] = []
        self.parts: list[JobParts] = []
        self.collectives: list[MatchedCollectives] = []
        self.node_count, self.step_count = 1, 0

    def add(self, window: Window, matching: Matching) -> None:
        rows = np.searchsorted(self.ranks, window.ranks)
        shifts = (window.shift - matching.clocks.offset).tolist()
        first_node = np.array([self._add_trace(window, own, int(rows[own]), shifts[own]) for own in range(len(rows))])
        parts, collectives = time_collectives(window, matching, self.groups)
        self._count_absentees(matching, parts, collectives, rows)
        first_share, first_collective = (
            sum(len(table.kind) for table in kept) for kept in (self.parts, self.collectives)
        )
        self.parts.append(
            parts._replace(
                collective=parts.collective + first_collective,
                row=rows[parts.row],
                step=self._step(parts.step),
                node=parts.node + first_node[parts.row],
                awaited=parts.awaited + first_share,
            )
        )
        self.collectives.append(
            collectives._replace(step=self._step(collectives.step), last=collectives.last + first_share)
        )
        self.opens[self.step_count : self.step_count + len(window.step_numbers)] |= np.append(
            True, np.diff(window.step_numbers) != 1
        )
        self.step_count += len(window.step_numbers)

    def _step(self, step: Ints) -> Ints:
        return np.where(step >= 0, step + self.step_count, OUTSIDE)

    def _add_trace(self, window: Window, own: int, row: int, shift: int) -> int:
        summary, first = window.recordings[own].summary, self.node_count
        steps, graph = window.step_index[own] + self.step_count, summary.graph
        self.hosts[row] = summary.header.host
        self.present[row, steps] = True
        self.lost_work[row, steps], self.device_ops[row, steps] = summary.lost_work, summary.device_ops
        self.backward[row, steps], self.updates[row, steps], self.flops[row, steps] = summary.passes
        self.in_graphs[row, steps] = summary.in_graphs
        self.rank_begins[row, steps] = summary.step_times.begin + shift
        self.work_begins[row, steps] = summary.work_begins + shift
        self.opens[steps] |= summary.steps.after_break
        self.step_begin[steps] = np.maximum(self.step_begin[steps], summary.step_times.begin + shift)
        self.step_end[steps] = np.maximum(self.step_end[steps], summary.step_times.end + shift)
        for step, kind in zip(steps.tolist(), summary.steps.kinds, strict=True):
            self.kinds[step] = self.kinds[step] or kind
        self.nodes.append(Nodes(graph.nodes.end + shift, take(steps, graph.nodes.step, OUTSIDE), graph.nodes.slot))
        self.edges.append(graph.edges._replace(source=graph.edges.source + first, target=graph.edges.target + first))
        self.edges.append(edges(ORIGIN, np.array([first]), shift, Dependency.ORDER))
        label = np.array([self.labels[label] for label in summary.labels], np.int32)
        tuning = summary.tuning
        product = np.array([self.products.setdefault(each, len(self.products)) for each in tuning.products], np.int32)

        def moved(pieces: Pieces, labels: Ints) -> Pieces:
            return pieces._replace(node=pieces.node + first, label=labels[pieces.label], at=pieces.at + shift)

        self.pieces.append(moved(graph.pieces, label))
        saved = (tuning.tiny_saved[0] + first, tuning.tiny_saved[1])
        self.tunings.append(Tuning([], moved(tuning.product_pieces, product), moved(tuning.tiny_runs, label), saved))
        part = np.array(
            [self.idiom_pieces.setdefault(each, len(self.idiom_pieces)) for each in summary.idioms.parts], np.int32
        )
        self.idioms.append([moved(pieces, part) for pieces in summary.idioms[1:]])
        self.traces.append((row, len(graph.nodes.end), graph.host_nodes, summary.origin_ns - shift))
        self.node_count += len(graph.nodes.end)
        return first

    def _count_absentees(
        self, matching: Matching, parts: JobParts, collectives: MatchedCollectives, rows: Ints
    ) -> None:
        partial = np.flatnonzero((~collectives.matched & (collectives.step >= 0))[parts.collective])
        expected = np.array([len(channel.expected) for channel in matching.channels], np.int64)
        partial = partial[expected[matching.channel[parts.collective[partial]]] > 1]
        for collective, positions in groups(parts.collective[partial]):
            absent = np.setdiff1d(
                matching.channels[matching.channel[collective]].expected, parts.row[partial[positions]]
            )
            self.lost_collectives[rows[absent], self.step_count + collectives.step[collective]] += 1

    def finish(self) -> Job:
        parts, collectives, pieces = stacked(self.parts), stacked(self.collectives), stacked(self.pieces)
        joins, join_edges = _joins(parts, collectives, self.node_count)
        nodes = stacked([*self.nodes, joins])
        row, count, on_host, to_file = np.array([*self.traces, (-1, len(joins.end), 0, 0)], np.int64).T
        trace = np.repeat(np.arange(len(row)), count)
        summaries = [recording.summary for window in self.windows for recording in window.recordings]
        end = running_max(self.step_end, np.cumsum(self.opens))
        steps = JobSteps(
            number=np.concatenate([window.step_numbers for window in self.windows]),
            opens=self.opens,
            begin=np.where(self.opens, self.step_begin, np.roll(end, 1)),
            end=end,
            marked=self.windows[0].marked,
            annotated_kinds=self.kinds,
            cut_short=(self.lost_work > np.maximum(_CUT_SHORT * self.device_ops, 2)).any(0),
            present=self.present,
            rank_begins=self.rank_begins,
            work_begins=self.work_begins,
            backward=self.backward,
            updates=self.updates,
            flops=self.flops,
            device_ops=np.nan_to_num(self.device_ops),
            in_graphs=self.in_graphs,
            lost_collectives=(self.lost_collectives > 0) & self.present,
            lost_kernels=(self.lost_work > self.lost_collectives) | self._short_of_kernels(),
        )
        # Where a collective's kernel was dropped, the wait in it is left as a gap. It must not hold the others back.
        gap = np.array([cost is Cost.UNKNOWN for cost, *_ in self.labels], bool)[pieces.label]
        step = nodes.step[pieces.node[gap]]
        gap[gap] = (step >= 0) & steps.lost_collectives[row[trace[pieces.node[gap]]], step]
        pieces.time[gap] = 0
        work = sum_by(pieces.node, pieces.time, len(trace))
        for first, summary in zip(np.cumsum(count).tolist(), summaries, strict=False):
            work[summary.parts.node + first] = summary.parts.end - summary.parts.start
        work[parts.node] = parts.transfer
        return Job(
            ranks=self.ranks,
            hosts=self.hosts,
            world_size=self.windows[0].world_size,
            has_device=any(summary.has_device for summary in summaries),
            has_launches=all(summary.has_launches for summary in summaries),
            steps=steps,
            nodes=nodes,
            node_row=row[trace],
            node_on_host=np.arange(len(trace)) >= (np.cumsum(count) - on_host)[trace],
            node_to_file_ns=to_file,
            node_trace=trace,
            work=work,
            edges=stacked([*self.edges, *join_edges]),
            pieces=pieces,
            labels=list(self.labels),
            tuning=self._tuning(),
            idioms=Idioms(list(self.idiom_pieces), *(stacked(list(each)) for each in zip(*self.idioms, strict=True))),
            groups=list(self.groups),
            parts=parts,
            collectives=collectives,
        )

    def _tuning(self) -> Tuning:
        _, products, runs, saved = zip(*self.tunings, strict=True)
        node, time = (np.concatenate(column) for column in zip(*saved, strict=True))
        return Tuning(list(self.products), stacked(list(products)), stacked(list(runs)), (node, time))

    def _short_of_kernels(self) -> Mask:
        """Where a rank runs the same number of kernels in most steps, a step with fewer has lost some."""
        usual = median_along(self.device_ops, 1)[:, None]
        regular = (self.device_ops == usual).sum(1, keepdims=True) > self.present.sum(1, keepdims=True) / 2
        short = self.device_ops + self.lost_collectives < usual
        # On every rank at once, it is the job that did less.
        result: Mask = regular & short & ((short.sum(0) < self.present.sum(0)) & (len(self.ranks) > 1))
        return result


def _joins(parts: JobParts, collectives: MatchedCollectives, first: int) -> tuple[Nodes, list[Edges]]:
    """A node for each collective with several members, which ends when the last of them arrives."""
    shared = np.bincount(parts.collective, minlength=len(collectives.kind)) > 1
    node = (first + np.cumsum(shared) - 1)[parts.collective]
    inside = shared[parts.collective]
    pairwise = collectives.kind[parts.collective] == KINDS.index(Kind.SEND)
    link = np.where(pairwise, Dependency.POINT_TO_POINT, Dependency.COLLECTIVE)
    held = inside & parts.needs_all
    partly = ~parts.needs_all & (parts.awaited != np.arange(len(node)))
    count = int(shared.sum())
    joins = Nodes(parts.start[collectives.last[shared]], np.full(count, OUTSIDE), np.zeros(count, np.int64))
    return joins, [
        edges(parts.node[inside] - 1, node[inside], 0, Dependency.ORDER),
        edges(node[held], parts.node[held], 0, link[held]),
        edges(parts.node[parts.awaited[partly]] - 1, parts.node[partly], 0, link[partly]),
    ]
