"""Writes the traces' graphs, one after another, into the job's tables.

These tables are most of the memory that a large job takes. So they are made once, at their final size, with the
narrowest types that hold their values. Whatever multiplies one of their columns must widen it first.
"""

from itertools import accumulate
from typing import NamedTuple

import numpy as np

from rankwise.analysis.rank.dependencies import Dependency
from rankwise.analysis.rank.graph import ORIGIN, Edges, NodePieces, Nodes, Pieces, edges
from rankwise.analysis.rank.steps import OUTSIDE
from rankwise.analysis.rank.summary import RankSummary
from rankwise.core.arrays import Ints, index_type, narrowest, take
from rankwise.core.long_arrays import side_by_side


class PlacedTrace(NamedTuple):
    """A trace, and how its own numbers and times become the job's."""

    summary: RankSummary
    row: int
    first_node: int
    steps: Ints  # the job's index for each of the trace's steps
    labels: Ints  # likewise for its labels
    shift: int  # moves its times to the job's clock

    def moved(self, pieces: Pieces, labels: Ints) -> Pieces:
        return pieces._replace(
            node=pieces.node + self.first_node, label=labels[pieces.label], at=pieces.at + self.shift
        )


def stack_nodes(traces: list[PlacedTrace], joins: Nodes) -> Nodes:
    """The origin, then each trace's nodes, then the joins."""
    rows = 1 + sum(trace.summary.graph.nodes.rows for trace in traces) + len(joins.end)
    nodes = Nodes(end=np.empty(rows, np.int64), step=np.empty(rows, np.int32), slot=np.empty(rows, np.int32))
    _write(nodes, 0, Nodes(end=np.array([0]), step=np.array([OUTSIDE]), slot=np.array([0])))

    def write(trace: PlacedTrace) -> None:
        table = trace.summary.graph.nodes.unpacked()
        step = take(trace.steps, table.step, OUTSIDE)
        _write(nodes, trace.first_node, table._replace(end=table.end + trace.shift, step=step))

    side_by_side(write, traces, size=rows)
    _write(nodes, rows - len(joins.end), joins)
    return nodes


def stack_edges(traces: list[PlacedTrace], join_edges: list[Edges], node_count: int) -> Edges:
    first_rows = [0, *accumulate(trace.summary.graph.edges.rows + 1 for trace in traces)]
    rows = first_rows[-1] + sum(len(table.link) for table in join_edges)
    node_type, delays = index_type(node_count), Edges._fields.index("delay")
    longest_delay = max(max(trace.summary.graph.edges.magnitudes[delays], abs(trace.shift)) for trace in traces)
    stacked = Edges(
        source=np.empty(rows, node_type),
        target=np.empty(rows, node_type),
        delay=np.empty(rows, index_type(longest_delay)),
        link=np.empty(rows, np.int8),
    )

    def write(position: int) -> None:
        trace, row = traces[position], first_rows[position]
        table, first = trace.summary.graph.edges.unpacked(), trace.first_node
        row = _write(stacked, row, table._replace(source=table.source + first, target=table.target + first))
        # The trace's own origin hangs from the job's.
        _write(stacked, row, edges(ORIGIN, np.array([first]), delay=trace.shift, link=Dependency.ORDER))

    side_by_side(write, range(len(traces)), size=rows)
    row = first_rows[-1]
    for table in join_edges:
        row = _write(stacked, row, table)
    return stacked


def stack_pieces(traces: list[PlacedTrace], node_count: int, label_count: int) -> NodePieces:
    tables = [trace.summary.graph.pieces for trace in traces]
    *first_rows, rows = 0, *accumulate(table.rows for table in tables)
    largest = dict(zip(NodePieces._fields, np.max([table.magnitudes for table in tables], 0).tolist(), strict=True))
    pieces = NodePieces(
        node=np.empty(rows, index_type(node_count)),
        label=np.empty(rows, narrowest(label_count)),
        time=np.empty(rows, index_type(largest["time"])),
        calls=np.empty(rows, narrowest(largest["calls"])),
        lead=np.empty(rows, index_type(largest["lead"])),
        longest=np.empty(rows, index_type(largest["longest"])),
    )

    def write(position: int) -> None:
        trace, found = traces[position], tables[position].unpacked()
        found = found._replace(node=found.node + trace.first_node, label=trace.labels[found.label])
        _write(pieces, first_rows[position], found)

    side_by_side(write, range(len(traces)), size=rows)
    return pieces


def _write(whole: tuple[Ints, ...], row: int, part: tuple[Ints, ...]) -> int:
    """Copies a table into a longer one from this row on, and returns the row after it."""
    end = row + len(part[0])
    for column, values in zip(whole, part, strict=True):
        column[row:end] = values
    return end
