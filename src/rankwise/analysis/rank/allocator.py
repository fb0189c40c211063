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
    events, in_allocator = trace.events, trace.during(Activity.ALLOCATOR)
    name = events.name[in_allocator]
    step = steps.locate(events.start[in_allocator])
    length = events.end[in_allocator] - events.start[in_allocator]
    costliest = int(sum_by(name, length, 1).argmax())
    counted = (name == costliest) & (step >= 0)
    return AllocatorCalls(
        name=events.names[costliest],
        calls=steps.count(step[counted]),
        time=sum_by(step[counted], length[counted], len(steps)),
    )
