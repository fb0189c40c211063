"""Finds the idioms that a remedy can replace in one trace, and the work that each puts into the graph."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rankwise.analysis.rank.blocking import Waits
from rankwise.analysis.rank.enclosing import enclosing, in_optimizer, leaves, named, outermost
from rankwise.analysis.rank.graph import Graph, Pieces, summed
from rankwise.analysis.rank.work import Work
from rankwise.core.arrays import Ints, Mask, covering, distinct, firsts, union
from rankwise.core.collectives import Kind
from rankwise.traces import idioms
from rankwise.traces.arithmetic import PRODUCTS
from rankwise.traces.columns import Events, Role, Trace
from rankwise.traces.idioms import Idiom
from rankwise.traces.stacks import is_optimizer
from rankwise.traces.vocabulary import is_autograd_node

# Anything smaller is a metric that is being summed, and anything larger has no fused path on a GPU.
_BIASED_BYTES = range(256, (4 << 20) + 1)


class IdiomPiece(NamedTuple):
    idiom: Idiom
    event: str  # the operator or autograd node


class Idioms(NamedTuple):
    """Pieces are labelled by position in `parts`. `calls` counts the events that begin an idiom."""

    parts: list[IdiomPiece]
    host: Pieces
    device: Pieces
    transfers: Pieces  # for their nodes alone, since only matching gives their time


class _Span(NamedTuple):
    start: int
    end: int
    part: IdiomPiece
    opens: bool


def find_idioms(trace: Trace, work: Work, waits: Waits, graph: Graph, node: Ints) -> Idioms:
    """`node` is each queued operation's."""
    spans = [] if idioms.TELLTALES.isdisjoint(trace.events.names) else [*_spelt(trace), *_redistributing(trace)]
    spans.sort()
    parts: dict[IdiomPiece, int] = {}
    columns = [(each.start, each.end, parts.setdefault(each.part, len(parts)), each.opens) for each in spans]
    start, end, label, opens = np.array(columns, np.int64).reshape(-1, 4).T
    span = covering(start, end, work.launch)

    def queued(wanted: Mask) -> Pieces:
        own = np.flatnonzero(wanted & (span >= 0))
        time = (work.end - work.start)[own]
        return summed([Pieces(node[own], label[span[own]], time, np.ones_like(own), work.start[own], time)], len(parts))

    host = summed([_on_host(graph, waits, start, end, label, opens)], len(parts))
    return Idioms(list(parts), host, queued(~work.is_comm), queued(work.is_comm))


def _on_host(graph: Graph, waits: Waits, start: Ints, end: Ints, label: Ints, opens: Ints) -> Pieces:
    """The spans, cut where the host's nodes end, and without their waits."""
    first = len(graph.nodes.end) - graph.host_nodes
    cuts, blocked = graph.nodes.end[first:], union(waits.begin, waits.end)
    bounds = distinct(np.concatenate([start, end, cuts, *blocked]))
    begin, time = bounds[:-1], np.diff(bounds)
    span, node = covering(start, end, begin), np.searchsorted(cuts, begin, "right")
    keep = (span >= 0) & (covering(*blocked, begin) < 0) & (node < len(cuts))
    span, time = span[keep], time[keep]
    return Pieces(first + node[keep], label[span], time, opens[span] * firsts(span), begin[keep], time)


def _holding(events: Events, rows: Ints, inner: Mask) -> Mask:
    """Whether one of the inner events begins within each row."""
    starts = np.append(events.start[inner], 2**62)
    return starts[np.searchsorted(starts, events.start[rows])] < events.end[rows]


def _spelt(trace: Trace) -> Iterator[_Span]:
    events = trace.events
    nodes = leaves(events, named(events, is_autograd_node))
    rows = np.flatnonzero(outermost(events, events.has_role(Role.OPERATOR, Role.COMM_CALL) | nodes))
    rows = rows[np.argsort(events.lane[rows], kind="stable")]
    letter = np.array([ord(idioms.letter_of(name)) for name in events.names], np.uint8)[events.name[rows]]
    for own, inner in idioms.MUST_HOLD.items():
        chosen = np.flatnonzero(letter == ord(own))
        letter[chosen[~_holding(events, rows[chosen], named(events, inner.__eq__))]] = ord(idioms.OTHER)
    # A node that recomputes a checkpointed block, or an operator that communicates, is more than its name says.
    more = _holding(events, rows, named(events, PRODUCTS.__contains__) | (events.role == Role.COMM_CALL))
    letter[more & ~np.isin(letter, (ord("g"), ord(idioms.PASSED_OVER)))] = ord(idioms.OTHER)
    # An optimiser scales its updates by their root mean square, and no layer does that work.
    letter[in_optimizer(events, named(events, is_optimizer), rows)] = ord(idioms.OTHER)
    rows, letter = rows[letter != ord(idioms.PASSED_OVER)], letter[letter != ord(idioms.PASSED_OVER)]

    sizes = np.array([spec.size_bytes in _BIASED_BYTES if spec.size_bytes else False for spec in trace.parts.specs])
    sized = np.zeros(len(events.start), bool)
    sized[trace.parts.call[sizes.astype(bool)[trace.parts.spec] & (trace.parts.call >= 0)]] = True
    sized[trace.parts.no_float_sums] = False
    letter[(letter == ord("g")) & ~_holding(events, rows, sized)] = ord(idioms.OTHER)

    for idiom, first, last in idioms.idioms_in(letter.tobytes().decode()):
        own_rows = rows[first:last]
        start, end, name = (column[own_rows].tolist() for column in (events.start, events.end, events.name))
        if idiom is Idiom.BIAS_ADD:
            start, end, name = start[:1], end[-1:], name[:1]
        for at in range(len(start)):
            yield _Span(start[at], end[at], IdiomPiece(idiom, events.names[name[at]]), opens=not at)


def _redistributing(trace: Trace) -> Iterator[_Span]:
    """Operators in which DTensor communicates first and computes afterwards, as its stock rules do."""
    events, parts = trace.events, trace.parts
    if idioms.DTENSOR_DISPATCH not in events.names:
        return
    outer = enclosing(events, outermost(events, events.role == Role.OPERATOR), np.maximum(parts.call, 0))
    for row, call, spec in zip(outer.tolist(), parts.call.tolist(), parts.spec.tolist(), strict=True):
        if min(row, call) < 0:
            continue
        name, kind = events.names[events.name[row]], parts.specs[spec].kind
        gathers = name in idioms.MOMENTS and kind is Kind.ALL_GATHER
        reduces = name in idioms.PASS_A_SUM and kind in (Kind.ALL_REDUCE, Kind.REDUCE_SCATTER)
        later = events.name[call : np.searchsorted(events.start, events.end[row])]
        if (gathers or reduces) and (later == events.name[row]).any():
            idiom = Idiom.GATHERED_MOMENT if gathers else Idiom.EARLY_REDUCTION
            yield _Span(int(events.start[row]), int(events.end[row]), IdiomPiece(idiom, name), opens=True)
