"""What the findings about kernels need from a rank: its matrix products by shape, and its runs of tiny kernels."""

from typing import NamedTuple

import numpy as np

from rankwise.analysis.rank.enclosing import enclosing, leaves, named
from rankwise.analysis.rank.graph import Pieces, summed
from rankwise.analysis.rank.labels import Cost, Label, Labels
from rankwise.analysis.rank.streams import Starts
from rankwise.analysis.rank.work import Work
from rankwise.core.arrays import Ints, changes, firsts, sum_by
from rankwise.traces.arithmetic import PRODUCTS, Arithmetic, arithmetic_of
from rankwise.traces.columns import Role, Trace
from rankwise.traces.families import ARITHMETIC, Family, family_of

# A kernel this short takes about as long as its launch, and mostly not for its work.
TINY_NS = 10_000
LEAST_RUN = 20


class Product(NamedTuple):
    operator: str
    shapes: tuple[tuple[int, ...], ...]
    arithmetic: Arithmetic


class Tuning(NamedTuple):
    products: list[Product]
    product_pieces: Pieces  # labelled by position in `products`; `calls` counts operators
    tiny_runs: Pieces  # one piece a run: `label` is its first kernel's, `longest` its whole span
    tiny_saved: tuple[Ints, Ints]  # nodes, and what one kernel for each run would take off them


def find_tuning(trace: Trace, work: Work, starts: Starts, node: Ints, labels: Labels) -> Tuning:
    runs, saved = _tiny_runs(trace, work, starts, node, labels)
    return Tuning(*_products(trace, work, node), runs, saved)


def _products(trace: Trace, work: Work, node: Ints) -> tuple[list[Product], Pieces]:
    events = trace.events
    index = np.flatnonzero((work.role == Role.COMPUTE) & work.launched & (len(trace.inputs) > 1))
    operator = enclosing(events, leaves(events, named(events, PRODUCTS.__contains__)), events.launch[work.row[index]])
    is_layout = named(events, lambda name: family_of(name) is Family.LAYOUT)[work.row[index]]
    keep = (operator >= 0) & ~is_layout
    index, operator = index[keep], operator[keep]
    keys, key = np.unique(
        events.inputs[operator].astype(np.int64) * len(events.names) + events.name[operator], return_inverse=True
    )
    products: dict[Product, int] = {}
    table = np.full(len(keys), -1)
    for position, (inputs, name) in enumerate(divmod(each, len(events.names)) for each in keys.tolist()):
        if (found := arithmetic_of(events.names[name], trace.inputs[inputs])) and found.flops:
            shapes = tuple(shape for shape in trace.inputs[inputs].shapes if len(shape) > 1)
            table[position] = products.setdefault(Product(events.names[name], shapes, found), len(products))
    first = firsts(operator)
    time = (work.end - work.start)[index]
    pieces = Pieces(node[index], table[key], time, first, work.start[index], time)
    return list(products), summed([Pieces(*(column[table[key] >= 0] for column in pieces))], len(products))


def _names(trace: Trace, rows: Ints) -> list[str]:
    return [trace.events.names[name] for name in trace.events.name[rows].tolist()]


def _tiny_runs(
    trace: Trace, work: Work, starts: Starts, node: Ints, labels: Labels
) -> tuple[Pieces, tuple[Ints, Ints]]:
    events = trace.events
    tiny = (work.role == Role.COMPUTE) & (work.end - work.start < TINY_NS) & (work.step >= 0)
    used, name = np.unique(events.name[work.row[tiny]], return_inverse=True)
    tiny[tiny] = np.array([family_of(events.names[each]) not in ARITHMETIC for each in used.tolist()], bool)[name]
    opens = changes(tiny) | changes(work.stream) | changes(work.step)
    run = np.cumsum(opens) - 1
    length = np.bincount(run)
    inside = tiny & (length[run] >= LEAST_RUN)
    first, rest = np.flatnonzero(inside & opens), np.flatnonzero(inside & ~opens)
    last = first + length[run[first]] - 1
    label = np.array(
        [labels[Label(Cost.COMPUTE, each, is_event=True)] for each in _names(trace, work.row[first])], np.int64
    )
    time = sum_by(run, work.end - work.start, 0)[run[first]].astype(np.int64)
    runs = Pieces(node[first], label, time, last - first + 1, work.start[first], work.end[last] - work.start[first])

    on_device = (starts.finish - starts.begin + np.minimum(starts.begin - starts.ready, int(starts.usual_gap_ns)))[rest]
    saved = sum_by(node[rest], on_device, 0)
    return runs, (np.flatnonzero(saved), saved[saved != 0].astype(np.int64))
