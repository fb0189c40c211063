"""What each step does, as far as names tell: a backward pass, and an optimiser's update."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rankwise.analysis.rank.steps import Steps
from rankwise.core.arrays import Ints
from rankwise.traces.columns import Role, Trace
from rankwise.traces.stacks import computes_gradients, updates_weights


class Passes(NamedTuple):
    """Numbers of events, by step."""

    backward: Ints
    updates: Ints


def count_passes(trace: Trace, steps: Steps) -> Passes:
    events = trace.events
    on_host = events.has_role(Role.OPERATOR, Role.WRAPPER, Role.ANNOTATION)
    # Kernels' names tell less, and count only where there is nothing else.
    telling = on_host if on_host.any() else events.role == Role.COMPUTE

    def count(test: Callable[[str], bool]) -> Ints:
        named = np.array([test(name) for name in events.names], bool)
        return steps.count(steps.locate(events.start[named[events.name] & telling]))

    return Passes(backward=count(computes_gradients), updates=count(updates_weights))
