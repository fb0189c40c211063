"""When backward passes run, and when each gradient is ready. On a GPU these are the main stream's times."""

from typing import NamedTuple

import numpy as np

from rankwise.analysis.rank.enclosing import named
from rankwise.analysis.rank.runs import sorted_by
from rankwise.analysis.rank.steps import Steps
from rankwise.analysis.rank.work import Work
from rankwise.core.arrays import Ints, Mask, changes, covering, take, union
from rankwise.traces.arithmetic import tensor_bytes
from rankwise.traces.columns import Events, Role, Trace
from rankwise.traces.stacks import computes_gradients
from rankwise.traces.vocabulary import GRADIENT_READY, is_autograd_node


class Runs(NamedTuple):
    """Stretches of backward work with no other work inside them."""

    start: Ints
    end: Ints
    step: Ints


class Gradients(NamedTuple):
    """In the order in which they become ready. Their sizes are 0 where the trace has no shapes."""

    ready: Ints
    size_bytes: Ints
    step: Ints


class Backward(NamedTuple):
    runs: Runs
    gradients: Gradients


def find_backward(trace: Trace, work: Work, steps: Steps) -> Backward:
    events = trace.events
    start, end = _on_the_host(events)
    rows = np.flatnonzero(named(events, GRADIENT_READY.__eq__))
    inputs, position = np.unique(events.inputs[rows], return_inverse=True)
    size_bytes = np.array([tensor_bytes(trace.inputs[index]) for index in inputs.tolist()], np.int64)[position]
    # DDP's hook runs in the same autograd node, and copies the gradient into its bucket.
    ready = np.maximum(take(end, covering(start, end, events.start[rows]), 0), events.end[rows])
    if not len(work.on_main_stream):
        runs = _runs_of_operators(events, start, end, steps)
    elif not work.launched.any():  # then only the kernels' names tell, and they miss some
        kernels = work.on_main_stream[~work.is_comm[work.on_main_stream]]
        runs = _runs_of_kernels(work, kernels, named(events, computes_gradients)[work.row[kernels]])
    else:
        kernels = work.on_main_stream[(work.launched & ~work.is_comm)[work.on_main_stream]]
        runs = _runs_of_kernels(work, kernels, covering(start, end, work.launch[kernels]) >= 0)
        by_launch = sorted_by(kernels, work.launch)
        ready = take(work.end[by_launch], np.searchsorted(work.launch[by_launch], ready) - 1, 0)
    return Backward(runs, Gradients(ready, size_bytes, steps.locate(events.start[rows])))


def _on_the_host(events: Events) -> tuple[Ints, Ints]:
    """The time in autograd's nodes or, in a trace that leaves those out, in operators that are named for it."""
    wanted = named(events, is_autograd_node)
    if not wanted.any():
        wanted = named(events, computes_gradients) & events.has_role(Role.OPERATOR, Role.WRAPPER)
    return union(events.start[wanted], events.end[wanted])


def _runs_of_operators(events: Events, start: Ints, end: Ints, steps: Steps) -> Runs:
    operators = events.start[events.role == Role.OPERATOR]
    step = steps.locate(start)
    after_other_work = np.searchsorted(operators, start) > np.searchsorted(operators, np.roll(end, 1))
    opens = after_other_work | changes(step)
    return Runs(start[opens], end[np.roll(opens, -1)], step[opens])


def _runs_of_kernels(work: Work, kernels: Ints, is_backward: Mask) -> Runs:
    opens = changes(is_backward) | changes(work.step[kernels])
    first, last = np.flatnonzero(opens & is_backward), np.roll(opens, -1) & is_backward
    # A run begins as the kernel before it ends, so that it holds the wait for its first weights.
    begin = np.append(work.start[kernels[:1]], work.end[kernels])[first]
    return Runs(begin, work.end[kernels[last]], work.step[kernels[first]])
