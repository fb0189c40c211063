"""The driver call in which a rank's allocator spends longest."""

from typing import NamedTuple

from rankwise.analysis.rank.steps import Steps
from rankwise.core.arrays import Floats, Ints, sum_by
from rankwise.traces.columns import Activity, Trace


class AllocatorCalls(NamedTuple):
    name: str
    calls: Ints  # by step
    time: Floats  # by step, with what it waits for the device


def find_allocator_calls(trace: Trace, steps: Steps) -> AllocatorCalls | None:
    if Activity.ALLOCATOR not in trace.activities:
        return None
    events, wanted = trace.events, trace.during(Activity.ALLOCATOR)
    name, step = events.name[wanted], steps.locate(events.start[wanted])
    length = events.end[wanted] - events.start[wanted]
    chief = int(sum_by(name, length, 1).argmax())
    counted = (name == chief) & (step >= 0)
    return AllocatorCalls(
        events.names[chief], steps.count(step[counted]), sum_by(step[counted], length[counted], len(steps))
    )
