"""What each step does, as far as names tell: a backward pass, an optimiser's update, and how much arithmetic."""

from collections.abc import Callable
from enum import IntFlag, auto
from typing import NamedTuple

import numpy as np

from rankwise.analysis.rank.enclosing import leaves, named
from rankwise.analysis.rank.steps import Steps
from rankwise.core.arrays import Floats, Ints, row_numbers, sum_by
from rankwise.records.trace_notes import DECODES, EVALUATES, PREFILLS
from rankwise.traces.arithmetic import PRODUCTS, arithmetic_of
from rankwise.traces.columns import Role, Trace
from rankwise.traces.stacks import computes_gradients, updates_weights


class Mark(IntFlag):
    EVALUATION = auto()
    PREFILL = auto()
    DECODE = auto()


_MARKS = {EVALUATES: Mark.EVALUATION, PREFILLS: Mark.PREFILL, DECODES: Mark.DECODE}


class Passes(NamedTuple):
    """By step."""

    backward: Ints  # numbers of events
    updates: Ints
    marks: Ints  # the `Mark`s that rankwise's recorder left in it
    flops: Floats  # of its matrix products and convolutions; 0 where the trace has no shapes


def count_passes(trace: Trace, steps: Steps) -> Passes:
    events = trace.events
    on_host = events.has_role(Role.OPERATOR, Role.WRAPPER, Role.ANNOTATION)
    # Kernels' names tell less, and count only where there is nothing else.
    telling = on_host if on_host.any() else events.role == Role.COMPUTE

    def count(test: Callable[[str], bool]) -> Ints:
        return steps.count(steps.locate(events.start[named(events, test) & telling]))

    marks = np.zeros(len(steps), np.int64)
    for event in _MARKS.keys() & set(events.names):
        marks[count(event.__eq__) > 0] |= _MARKS[event]
    return Passes(
        backward=count(computes_gradients), updates=count(updates_weights), marks=marks, flops=_flops(trace, steps)
    )


def _flops(trace: Trace, steps: Steps) -> Floats:
    events = trace.events
    if len(trace.inputs) == 1:  # the first entry stands for none
        return np.zeros(len(steps))
    rows = np.flatnonzero(leaves(events, named(events, PRODUCTS.__contains__)))
    step = steps.locate(events.start[rows])
    rows, step = rows[step >= 0], step[step >= 0]
    # Operators with the same name and inputs do the same arithmetic, so one example of each is worked out.
    signature = row_numbers(events.name[rows], events.inputs[rows])
    examples = rows[np.unique(signature, return_index=True)[1]].tolist()
    models = (arithmetic_of(events.names[events.name[row]], trace.inputs[events.inputs[row]]) for row in examples)
    flops_by_signature = np.array([model.flops if model else 0 for model in models], float)
    return sum_by(step, flops_by_signature[signature], len(steps))
