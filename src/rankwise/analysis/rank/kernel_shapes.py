"""What the findings about kernels need from a rank: its matrix products by shape, and its runs of tiny kernels."""

from typing import NamedTuple

import numpy as np

from rankwise.analysis.rank.enclosing import enclosing, leaves, named
from rankwise.analysis.rank.graph import Pieces, summed
from rankwise.analysis.rank.labels import Cost, Label, Labels
from rankwise.analysis.rank.streams import Starts
from rankwise.analysis.rank.work import Work
from rankwise.core.arrays import Ints, Mask, changes, firsts, sum_by
from rankwise.traces.arithmetic import PRODUCTS, Arithmetic, arithmetic_of
from rankwise.traces.columns import Role, Trace
from rankwise.traces.families import ARITHMETIC, Family, family_of

# A kernel this short takes about as long as its launch, and mostly not for its work.
TINY_NS = 10_000
# This many tiny kernels in a row, on one stream and in one step, make a run.
LEAST_RUN = 20


class Product(NamedTuple):
    operator: str
    shapes: tuple[tuple[int, ...], ...]
    arithmetic: Arithmetic


class KernelShapes(NamedTuple):
    products: list[Product]
    product_pieces: Pieces  # labelled by position in `products`; `calls` counts operators
    tiny_runs: Pieces  # one piece a run: `label` is its first kernel's, `longest` its whole span
    tiny_saved: tuple[Ints, Ints]  # nodes, and what one kernel for each run would take off them


def find_kernel_shapes(trace: Trace, work: Work, *, starts: Starts, node: Ints, labels: Labels) -> KernelShapes:
    """`node` is each queued operation's."""
    products, product_pieces = _products(trace, work, node)
    tiny_runs, tiny_saved = _tiny_runs(trace, work, starts=starts, node=node, labels=labels)
    return KernelShapes(products, product_pieces, tiny_runs, tiny_saved)


def _products(trace: Trace, work: Work, node: Ints) -> tuple[list[Product], Pieces]:
    """The distinct products, and the time of their kernels without those that only change a layout."""
    events = trace.events
    has_inputs = len(trace.inputs) > 1  # the first entry stands for none
    kernels = np.flatnonzero((work.role == Role.COMPUTE) & work.launched & has_inputs)
    operator = enclosing(events, leaves(events, named(events, PRODUCTS.__contains__)), events.launch[work.row[kernels]])
    is_layout = named(events, lambda name: family_of(name) is Family.LAYOUT)[work.row[kernels]]
    keep = (operator >= 0) & ~is_layout
    kernels, operator = kernels[keep], operator[keep]

    # One integer holds an operator's inputs and its name, so that each pair's arithmetic is worked out only once.
    key = events.inputs[operator].astype(np.int64) * len(events.names) + events.name[operator]
    distinct_keys, key_position = np.unique(key, return_inverse=True)
    products: dict[Product, int] = {}
    label_of_key = np.full(len(distinct_keys), -1)
    for position, distinct_key in enumerate(distinct_keys.tolist()):
        inputs_index, name_index = divmod(distinct_key, len(events.names))
        name, inputs = events.names[name_index], trace.inputs[inputs_index]
        arithmetic = arithmetic_of(name, inputs)
        if arithmetic and arithmetic.flops:
            shapes = tuple(shape for shape in inputs.shapes if len(shape) > 1)
            label_of_key[position] = products.setdefault(Product(name, shapes, arithmetic), len(products))

    time = (work.end - work.start)[kernels]
    pieces = Pieces(
        node=node[kernels],
        label=label_of_key[key_position],
        time=time,
        calls=firsts(operator),
        at=work.start[kernels],
        longest=time,
    )
    has_flops = pieces.label >= 0
    return list(products), summed([Pieces(*(column[has_flops] for column in pieces))], len(products))


def _is_tiny(trace: Trace, work: Work) -> Mask:
    """By operation: whether it is a tiny kernel in a step. Products, convolutions and attention never are."""
    events = trace.events
    tiny = (work.role == Role.COMPUTE) & (work.end - work.start < TINY_NS) & (work.step >= 0)
    names, name_position = np.unique(events.name[work.row[tiny]], return_inverse=True)
    is_arithmetic = np.array([family_of(events.names[name]) in ARITHMETIC for name in names.tolist()], bool)
    tiny[tiny] = ~is_arithmetic[name_position]
    return tiny


def _tiny_runs(
    trace: Trace, work: Work, *, starts: Starts, node: Ints, labels: Labels
) -> tuple[Pieces, tuple[Ints, Ints]]:
    """`KernelShapes.tiny_runs` and `KernelShapes.tiny_saved`."""
    events = trace.events
    tiny = _is_tiny(trace, work)
    opens_run = changes(tiny) | changes(work.stream) | changes(work.step)
    run = np.cumsum(opens_run) - 1
    run_length = np.bincount(run)
    in_tiny_run = tiny & (run_length[run] >= LEAST_RUN)
    first = np.flatnonzero(in_tiny_run & opens_run)
    last = first + run_length[run[first]] - 1
    first_names = [events.names[name] for name in events.name[work.row[first]].tolist()]
    runs = Pieces(
        node=node[first],
        label=np.array([labels[Label(Cost.COMPUTE, name, is_event=True)] for name in first_names], np.int64),
        time=sum_by(run, work.end - work.start, 0)[run[first]].astype(np.int64),
        calls=last - first + 1,
        at=work.start[first],
        longest=work.end[last] - work.start[first],
    )

    # One kernel for the run would save all but its first, and the usual gap before each of those.
    rest = np.flatnonzero(in_tiny_run & ~opens_run)
    gap = np.minimum(starts.begin - starts.ready, int(starts.usual_gap_ns))
    saved = sum_by(node[rest], (starts.finish - starts.begin + gap)[rest], 0)
    return runs, (np.flatnonzero(saved), saved[saved != 0].astype(np.int64))
