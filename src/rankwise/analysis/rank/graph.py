"""One rank's dependency graph, which the replay can run again with other durations. `graph_builder` makes it.

A node is a run of host or device work between two points where something else depends on it, or it on something
else. It ends at `max(source's end + delay) + work` over its edges. Waiting is in no node: the replay produces it.

Node 0 is `ORIGIN`. The streams' nodes follow, stream by stream, and the host's come last.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rankwise.analysis.rank.dependencies import Dependency
from rankwise.core.arrays import Ints, changes
from rankwise.core.packed import Packed, packed

ORIGIN = 0  # the node that ends at time 0, and holds in place whatever nothing else explains


class Nodes(NamedTuple):
    end: Ints  # as recorded
    step: Ints
    slot: Ints  # how many of its step's collectives were launched before it


class Edges(NamedTuple):
    source: Ints
    target: Ints
    delay: Ints  # from the source's end until the target may begin; negative where the two overlapped
    link: Ints  # a `Dependency`


class Pieces(NamedTuple):
    """The nodes' work by label. A collective's own time is not here, since only matching tells it from waiting."""

    node: Ints
    label: Ints
    time: Ints
    calls: Ints
    at: Ints  # when the longest single stretch of it began
    longest: Ints


class NodePieces(NamedTuple):
    """`Pieces` that are placed by their nodes, which takes half the bits of a time."""

    node: Ints
    label: Ints
    time: Ints
    calls: Ints
    lead: Ints  # from when the longest single stretch of it began until its node ended
    longest: Ints


@dataclass(frozen=True)
class Graph:
    nodes: Nodes
    edges: Edges
    pieces: Pieces
    host_nodes: int  # how many of the nodes, at the end, are the host's
    main_lane: range  # the nodes of the stream that computes most or, on a CPU, of the host


@dataclass(frozen=True)
class PackedGraph:
    """A `Graph` as a summary keeps it."""

    nodes: Packed[Nodes]
    edges: Packed[Edges]
    pieces: Packed[NodePieces]
    host_nodes: int
    main_lane: range


def pack_graph(graph: Graph) -> PackedGraph:
    node, label, time, calls, at, longest = graph.pieces
    return PackedGraph(
        nodes=packed(graph.nodes),
        edges=packed(graph.edges),
        pieces=packed(NodePieces(node, label, time, calls, lead=graph.nodes.end[node] - at, longest=longest)),
        host_nodes=graph.host_nodes,
        main_lane=graph.main_lane,
    )


def edges(source: Ints | int, target: Ints, delay: Ints | int, link: Ints | Dependency) -> Edges:
    """One edge for each target. A single value stands for a whole column."""
    columns = (source, target, delay, link)
    return Edges(*(np.broadcast_to(np.asarray(column, np.int64), target.shape) for column in columns))


def summed(tables: list[Pieces], label_count: int) -> Pieces:
    """One piece for each node and label. Times and calls add up, and `at` and `longest` are the longest stretch's."""

    # The tables can be large, so they are joined one column at a time, and what is no longer needed is dropped.
    def column(name: str) -> Ints:
        return np.concatenate([getattr(table, name) for table in tables])

    key = column("node").astype(np.int64) * label_count + column("label")
    order = np.argsort(key, kind="stable")
    opens_piece = changes(key[order])
    del key
    first = np.flatnonzero(opens_piece)
    piece = np.cumsum(opens_piece, dtype=np.int32) - 1

    length = column("longest")[order]
    longest = np.maximum.reduceat(length, first)
    tied_for_longest = np.flatnonzero(length == longest[piece])
    longest_row = order[tied_for_longest[changes(piece[tied_for_longest])]]
    del length, piece, tied_for_longest

    return Pieces(
        time=np.add.reduceat(column("time")[order], first),
        calls=np.add.reduceat(column("calls")[order], first).astype(np.int32),
        node=column("node")[longest_row].astype(np.int32),
        label=column("label")[longest_row].astype(np.int32),
        at=column("at")[longest_row],
        longest=longest,
    )
