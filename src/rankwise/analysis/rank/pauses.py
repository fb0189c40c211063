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

# A function that holds this share of a pause is where the pause is.
_NEARLY_ALL = 0.8
# Failing that, one that holds this share is.
_MUCH = 0.3


def label_pauses(events: Events, on_lane: Mask, *, bounds: Ints, row: Ints, pauses: Ints, step_ns: Ints) -> list[Label]:
    """`pauses` are positions among the host's stretches, and `step_ns` has the length of the step around each."""
    frames = np.flatnonzero((events.role == Role.PYTHON) & on_lane)
    frame_start, frame_end = events.start[frames], events.end[frames]
    labels = []
    for stretch, step_length_ns in zip(pauses.tolist(), step_ns.tolist(), strict=True):
        begin, end = bounds[stretch], bounds[stretch + 1]
        owner = int(row[stretch])
        following = int(row[stretch + 1]) if stretch + 1 < len(row) else -1
        is_annotated = owner >= 0 and events.role[owner] == Role.ANNOTATION

        # A frame that outlasts the step, or the annotation, is the main loop and says nothing.
        longest_ns = int(events.end[owner] - events.start[owner]) if is_annotated else step_length_ns
        recent = slice(*np.searchsorted(frame_start, [end - 2 * longest_ns, end]))
        nearby = frames[recent][frame_end[recent] - frame_start[recent] <= longest_ns]
        overlap = np.minimum(events.end[nearby], end) - np.maximum(events.start[nearby], begin)
        share = overlap / (end - begin)

        if function := _function_during(events, nearby, share):
            name = f"a pause in {function}"
        elif is_annotated:
            name = f"a pause inside {_name(events, owner)}"
        elif following < 0 or events.role[following] == Role.STEP:
            name = "a pause at the end of the step"
        else:
            name = f"a pause before {_name(events, following)}"
        is_wait = any(is_waiting_call(events.names[events.name[frame]]) for frame in nearby[share >= _NEARLY_ALL])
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
