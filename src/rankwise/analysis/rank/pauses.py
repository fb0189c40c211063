"""Names the long stretches in which the host runs no operator.

A name must let a user find the place, and be the same for the same place on every rank. The trace's Python frames give
the best one. Without them a pause goes by the annotation around it, or by what follows it.
"""

import numpy as np

from rankwise.analysis.rank.labels import Cost, Label
from rankwise.core.arrays import Floats, Ints, Mask
from rankwise.core.text import short_name
from rankwise.traces.columns import Events, Role
from rankwise.traces.stacks import function_and_place, is_waiting_call

# A function that holds this much of a pause is where the pause is. Failing that, one that holds the second share is.
_NEARLY_ALL, _MUCH = 0.8, 0.3


def label_pauses(events: Events, on_lane: Mask, bounds: Ints, row: Ints, pauses: Ints, step_ns: Ints) -> list[Label]:
    """`pauses` are positions among the host's stretches, and `step_ns` has the length of the step around each."""
    frames = np.flatnonzero((events.role == Role.PYTHON) & on_lane)
    start, end = events.start[frames], events.end[frames]
    labels = []
    for at, longest_ns in zip(pauses.tolist(), step_ns.tolist(), strict=True):
        inside = int(row[at])
        is_annotated = inside >= 0 and events.role[inside] == Role.ANNOTATION
        if is_annotated:
            longest_ns = int(events.end[inside] - events.start[inside])
        # A frame that outlasts the step, or the annotation, is the main loop and says nothing.
        low, high = np.searchsorted(start, [bounds[at + 1] - 2 * longest_ns, bounds[at + 1]])
        nearby = frames[low:high][(end[low:high] - start[low:high]) <= longest_ns]
        overlap = np.minimum(events.end[nearby], bounds[at + 1]) - np.maximum(events.start[nearby], bounds[at])
        share = overlap / (bounds[at + 1] - bounds[at])
        if function := _function_during(events, nearby, share):
            name = f"a pause in {function}"
        elif is_annotated:
            name = f"a pause inside {_name(events, inside)}"
        elif at + 1 == len(row) or row[at + 1] < 0 or events.role[row[at + 1]] == Role.STEP:
            name = "a pause at the end of the step"
        else:
            name = f"a pause before {_name(events, int(row[at + 1]))}"
        is_wait = any(is_waiting_call(events.names[each]) for each in events.name[nearby[share >= _NEARLY_ALL]])
        labels.append(Label(Cost.HOST, name, is_pause=True, is_wait=is_wait))
    return labels


def _function_during(events: Events, frames: Ints, share: Floats) -> str | None:
    """The innermost function that holds nearly all of the pause, or else the one that holds most of it."""
    for frame in frames[share >= _NEARLY_ALL][::-1].tolist():
        if function := function_and_place(events.names[events.name[frame]]):
            return function
    if len(frames) and share.max() >= _MUCH:
        name = events.names[events.name[frames[share.argmax()]]]
        return function_and_place(name) or short_name(name)
    return None


def _name(events: Events, row: int) -> str:
    return short_name(events.names[events.name[row]])
