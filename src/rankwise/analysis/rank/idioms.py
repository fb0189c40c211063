"""Finds the idioms that a remedy can replace in one trace, and the work that each puts into the graph.

Each outermost operator becomes a letter, and `traces.idioms` finds patterns in the string of them. DTensor's idioms are
found from its collectives instead. Each match gives spans of the host's time. An idiom's work is the host's time in
those spans, and the kernels and collectives that are launched in them.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rankwise.analysis.rank.blocking import Waits
from rankwise.analysis.rank.enclosing import enclosing, in_optimizer, leaves, named, outermost
from rankwise.analysis.rank.graph import Graph, Pieces, summed
from rankwise.analysis.rank.runs import sorted_by
from rankwise.analysis.rank.work import Work
from rankwise.core.arrays import NEVER, Ints, Mask, covering, distinct, firsts, union
from rankwise.core.collectives import Kind
from rankwise.traces import idioms
from rankwise.traces.arithmetic import PRODUCTS
from rankwise.traces.columns import Events, Role, Trace
from rankwise.traces.idioms import Idiom
from rankwise.traces.stacks import is_optimizer
from rankwise.traces.vocabulary import is_autograd_node

# Anything smaller is a metric that is being summed, and anything larger has no fused path on a GPU.
_BIASED_BYTES = range(256, (4 << 20) + 1)

_ALL_REDUCE_LETTER = ord(idioms.letter_of("c10d::allreduce_"))
_OTHER_LETTER = ord(idioms.OTHER)
_PASSED_OVER_LETTER = ord(idioms.PASSED_OVER)


class IdiomPiece(NamedTuple):
    idiom: Idiom
    event: str  # the operator or autograd node


class Idioms(NamedTuple):
    """Pieces are labelled by position in `labels`. `calls` counts the events that begin an idiom."""

    labels: list[IdiomPiece]
    host: Pieces
    device: Pieces
    transfers: Pieces  # for their nodes alone, since only matching gives their time


class _Span(NamedTuple):
    start: int
    end: int
    piece: IdiomPiece
    opens: bool  # it is its idiom's first


class _SpanColumns(NamedTuple):
    start: Ints
    end: Ints
    label: Ints
    opens: Ints


def find_idioms(trace: Trace, work: Work, *, waits: Waits, graph: Graph, node: Ints) -> Idioms:
    """`node` is each queued operation's."""
    found = []
    if not idioms.REQUIRED_OPERATORS.isdisjoint(trace.events.names):
        found = sorted([*_operator_patterns(trace), *_dtensor_redistributions(trace)])
    labels: dict[IdiomPiece, int] = {}
    rows = [(span.start, span.end, labels.setdefault(span.piece, len(labels)), span.opens) for span in found]
    spans = _SpanColumns(*np.array(rows, np.int64).reshape(-1, len(_SpanColumns._fields)).T)
    launching_span = covering(spans.start, spans.end, work.launch)

    def queued_pieces(wanted: Mask) -> Pieces:
        operations = np.flatnonzero(wanted & (launching_span >= 0))
        time = (work.end - work.start)[operations]
        pieces = Pieces(
            node=node[operations],
            label=spans.label[launching_span[operations]],
            time=time,
            calls=np.ones_like(operations),
            at=work.start[operations],
            longest=time,
        )
        return summed([pieces], len(labels))

    return Idioms(
        labels=list(labels),
        host=summed([_host_pieces(spans, graph, waits)], len(labels)),
        device=queued_pieces(~work.is_comm),
        transfers=queued_pieces(work.is_comm),
    )


def _host_pieces(spans: _SpanColumns, graph: Graph, waits: Waits) -> Pieces:
    """The spans, cut where the host's nodes end, and without their waits."""
    first_host_node = len(graph.nodes.end) - graph.host_nodes
    node_ends = graph.nodes.end[first_host_node:]
    blocked = union(waits.begin, waits.end)
    bounds = distinct(np.concatenate([spans.start, spans.end, node_ends, *blocked]))
    begin, time = bounds[:-1], np.diff(bounds)
    span = covering(spans.start, spans.end, begin)
    node = np.searchsorted(node_ends, begin, "right")
    keep = (span >= 0) & (covering(*blocked, begin) < 0) & (node < len(node_ends))
    span, time = span[keep], time[keep]
    return Pieces(
        node=first_host_node + node[keep],
        label=spans.label[span],
        time=time,
        calls=np.where(spans.opens[span], firsts(span), 0),
        at=begin[keep],
        longest=time,
    )


def _holding(events: Events, rows: Ints, inner: Mask) -> Mask:
    """Whether one of the inner events begins within each row."""
    starts = np.append(events.start[inner], -NEVER)
    return starts[np.searchsorted(starts, events.start[rows])] < events.end[rows]


def _operator_patterns(trace: Trace) -> Iterator[_Span]:
    events = trace.events
    rows, letters = _operators_as_letters(trace)
    for idiom, first, last in idioms.idioms_in(letters):
        matched = rows[first:last]
        starts, ends, names = (column[matched].tolist() for column in (events.start, events.end, events.name))
        if idiom is Idiom.BIAS_ADD:  # one span, from the all-reduce to the end of the add
            yield _Span(starts[0], ends[-1], IdiomPiece(idiom, events.names[names[0]]), opens=True)
            continue
        for position, (start, end, name) in enumerate(zip(starts, ends, names, strict=True)):
            yield _Span(start, end, IdiomPiece(idiom, events.names[name]), opens=position == 0)


def _operators_as_letters(trace: Trace) -> tuple[Ints, str]:
    """The rows of the outermost operators and autograd nodes, thread by thread, and a letter for each."""
    events = trace.events
    nodes = leaves(events, named(events, is_autograd_node))
    is_outermost = outermost(events, events.has_role(Role.OPERATOR, Role.COMM_CALL) | nodes)
    rows = sorted_by(np.flatnonzero(is_outermost), events.lane)
    letter = np.array([ord(idioms.letter_of(name)) for name in events.names], np.uint8)[events.name[rows]]
    for outer_letter, inner_name in idioms.MUST_HOLD.items():
        chosen = np.flatnonzero(letter == ord(outer_letter))
        holds_it = _holding(events, rows[chosen], named(events, inner_name.__eq__))
        letter[chosen[~holds_it]] = _OTHER_LETTER
    # A node that recomputes a checkpointed block, or an operator that communicates, is more than its name says.
    does_more = _holding(events, rows, named(events, PRODUCTS.__contains__) | (events.role == Role.COMM_CALL))
    letter[does_more & ~np.isin(letter, (_ALL_REDUCE_LETTER, _PASSED_OVER_LETTER))] = _OTHER_LETTER
    # An optimiser scales its updates by their root mean square, and no layer does that work.
    letter[in_optimizer(events, named(events, is_optimizer), rows)] = _OTHER_LETTER

    counted = letter != _PASSED_OVER_LETTER
    rows, letter = rows[counted], letter[counted]
    letter[(letter == _ALL_REDUCE_LETTER) & ~_holding(events, rows, _could_fuse_a_bias(trace))] = _OTHER_LETTER
    return rows, letter.tobytes().decode()


def _could_fuse_a_bias(trace: Trace) -> Mask:
    """By event: whether it calls a collective whose size and operation let an add be fused into it."""
    parts = trace.parts
    size_fits = np.array(
        [spec.size_bytes is not None and spec.size_bytes in _BIASED_BYTES for spec in parts.specs], bool
    )
    could_fuse = np.zeros(len(trace.events.start), bool)
    could_fuse[parts.call[size_fits[parts.spec] & (parts.call >= 0)]] = True
    could_fuse[parts.other_reductions] = False
    return could_fuse


def _dtensor_redistributions(trace: Trace) -> Iterator[_Span]:
    """Operators in which DTensor communicates first and computes afterwards, as its stock rules do."""
    events, parts = trace.events, trace.parts
    if idioms.DTENSOR_DISPATCH not in events.names:
        return
    operators = enclosing(events, outermost(events, events.role == Role.OPERATOR), np.maximum(parts.call, 0))
    for row, call, spec in zip(operators.tolist(), parts.call.tolist(), parts.spec.tolist(), strict=True):
        if row < 0 or call < 0:
            continue
        name, kind = events.names[events.name[row]], parts.specs[spec].kind
        if name in idioms.MOMENTS and kind is Kind.ALL_GATHER:
            idiom = Idiom.GATHERED_MOMENT
        elif name in idioms.PASS_A_SUM and kind in (Kind.ALL_REDUCE, Kind.REDUCE_SCATTER):
            idiom = Idiom.EARLY_REDUCTION
        else:
            continue
        # The computation is the same operator again, inside this one and after the collective's call.
        names_after_call = events.name[call : np.searchsorted(events.start, events.end[row])]
        if (names_after_call == events.name[row]).any():
            yield _Span(int(events.start[row]), int(events.end[row]), IdiomPiece(idiom, name), opens=True)
