"""The matched job: every compared rank and window in one set of tables.

A node is a stretch of work in the dependency graph, and a piece is the time that one node spends under one label, such
as a kernel's name. A part is one member's side of a collective. A run is a sequence of consecutive recorded steps.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from rankwise.analysis.job.channels import JobGroup
from rankwise.analysis.job.collectives import KINDS, JobParts, MatchedCollectives
from rankwise.analysis.rank.graph import Edges, NodePieces, Nodes
from rankwise.analysis.rank.idioms import Idioms
from rankwise.analysis.rank.kernel_shapes import KernelShapes
from rankwise.analysis.rank.labels import Cost, Label
from rankwise.core.arrays import Floats, Ints, Mask, gathered, sum_by
from rankwise.core.collectives import Kind


@dataclass(frozen=True)
class JobSteps:
    """A step of the job runs from when the last rank began it to when the last rank ended it."""

    number: Ints
    opens: Mask  # the first of a run, which carries the ranks' different start times
    begin: Ints
    end: Ints
    marked: bool
    annotated_kinds: list[str | None]
    cut_short: Mask  # the recording of some rank stops well before its end
    # The rest are by row and step.
    present: Mask
    idled_alone: Mask  # the rank took a break before it, and the others did not. That time is in no node
    rank_begins: Ints
    work_begins: Ints  # when its first kernel was launched or, on a CPU, its first operator began
    backward: Ints  # how many events show a backward pass
    backward_begins: Ints  # when its first one began, or far in the future
    backward_ends: Ints  # when its last one ended, or NEVER
    updates: Ints  # how many show an update of the weights
    marks: Ints  # the `Mark`s that rankwise's recorder left
    flops: Floats
    device_ops: Floats
    in_graphs: Ints  # those of the device operations that graphs launched
    lost_collectives: Mask
    lost_kernels: Mask

    @property
    def length(self) -> Ints:
        return self.end - self.begin


@dataclass(frozen=True)
class Job:
    """Ranks go by row, their position in `ranks`. Times are nanoseconds on the first rank's clock."""

    ranks: list[int]
    hosts: list[str | None]
    world_size: int
    has_device: bool
    has_launches: bool
    steps: JobSteps
    nodes: Nodes
    node_row: Ints  # -1 for the nodes that join ranks
    node_on_host: Mask
    node_to_file_ns: Ints  # by node's trace: added to a time, gives the timestamp in the file
    node_trace: Ints  # counts from 1, between the origin's 0 and a last number for the nodes that join ranks
    first_nodes: Ints  # by that number, and then how many nodes there are
    work: Floats  # by node: its time, with no waiting
    edges: Edges  # a study's are in the order that its replay takes them
    pieces: NodePieces  # in the order of their nodes, and with narrow types: see `stacking`
    labels: list[Label]
    trace_labels: list[Ints]  # by summary: the job's number for each of its labels
    kernel_shapes: KernelShapes
    idioms: Idioms
    groups: list[JobGroup]
    parts: JobParts
    collectives: MatchedCollectives

    @cached_property
    def piece_cost(self) -> Ints:
        return gathered(np.array([label.cost for label in self.labels], np.int8), self.pieces.label)

    def pieces_with_cost(self, *costs: Cost) -> Mask:
        """By piece: whether it has one of these costs."""
        return reduce(np.logical_or, (self.piece_cost == cost.value for cost in costs))

    def piece_start(self, pieces: Ints | int) -> Ints:
        """When the longest single stretch of each began."""
        return self.nodes.end[self.pieces.node[pieces]] - self.pieces.lead[pieces]

    def pieces_of_trace(self, trace: int) -> slice:
        return slice(*self.first_pieces[trace : trace + 2])

    @cached_property
    def first_pieces(self) -> Ints:
        """As `first_nodes`."""
        return np.searchsorted(self.pieces.node, self.first_nodes.astype(self.pieces.node.dtype))

    @cached_property
    def trace_row(self) -> Ints:
        """By trace, as `node_row`."""
        return np.append(self.node_row[self.first_nodes[:-2]], -1)

    def of_kind(self, *kinds: Kind) -> Mask:
        """By collective: whether it is of one of these kinds."""
        return np.isin(self.collectives.kind, [KINDS.index(kind) for kind in kinds])

    @cached_property
    def slots(self) -> int:
        """How many values `nodes.slot` can have."""
        return int(self.nodes.slot.max()) + 1

    @property
    def trains(self) -> bool:
        return bool(self.steps.backward.any() or self.steps.updates.any())

    def pieces_where(self, test: Callable[[Label], object]) -> Mask:
        """By piece: whether its label passes."""
        return gathered(np.array([bool(test(label)) for label in self.labels], bool), self.pieces.label)

    def pieces_in(self, nodes: Mask) -> Mask:
        """By piece: whether it is in one of these nodes."""
        return gathered(nodes, self.pieces.node)

    def step_number(self, step: int) -> int | None:
        return int(self.steps.number[step]) if step >= 0 and self.steps.marked else None

    def node_totals(self, by_piece: Floats) -> Floats:
        return sum_by(self.pieces.node, by_piece, len(self.work))

    def transfers(self, collectives: Mask, share: Floats | float = 1.0) -> Floats:
        """By node: a share of the time that the chosen collectives spend in transfer."""
        return self.by_node(self.parts.transfer * np.where(collectives, share, 0.0)[self.parts.collective])

    def by_node(self, by_part: Floats | Ints) -> Floats:
        """The sends and recvs of a batch are one node, which takes the largest of their values."""
        result = np.zeros(len(self.work))
        np.maximum.at(result, self.parts.node, by_part)
        return result

    def file_time_us(self, node: int, time_ns: float) -> float:
        return (int(self.node_to_file_ns[self.node_trace[node]]) + round(time_ns)) / 1000

    def piece_totals(self, pieces: Mask, values: Ints) -> Floats:
        """By row and step: the sum of a column of the pieces, over the chosen ones."""
        by_node = sum_by(self.pieces.node[pieces], values[pieces], len(self.work))
        return self.by_row_and_step(self.node_row, self.nodes.step, by_node)

    def by_row_and_step(self, row: Ints, step: Ints, values: Ints | Floats) -> Floats:
        """Sums the values into a matrix, leaving out those with no row or no step."""
        inside = (step >= 0) & (row >= 0)
        shape = (len(self.ranks), len(self.steps.number))
        return sum_by(row[inside] * shape[1] + step[inside], values[inside], shape[0] * shape[1]).reshape(shape)
