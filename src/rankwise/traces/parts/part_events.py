"""What the searches for parts on a device and on gloo's threads have in common."""

from typing import NamedTuple

import numpy as np

from rankwise.core.arrays import Ints, covering, groups, take
from rankwise.core.collectives import Kind, kind_of
from rankwise.traces.columns import CommSpec, Events, Role


class PartEvent(NamedTuple):
    """One row of `TraceParts`, whose fields these are."""

    row: int
    call: int
    spec: CommSpec
    seq: int
    channel: int


def enclosing(events: Events, role: Role, rows: Ints) -> Ints:
    """For each row, the event of this role that is open on its thread when it starts, or -1."""
    found = np.full(len(rows), -1)
    candidates = events.rows(role)
    for lane, positions in groups(take(events.lane, rows, -1)):
        on_lane = candidates[events.lane[candidates] == lane]
        index = covering(events.start[on_lane], events.end[on_lane] + 1, events.start[rows[positions]])
        found[positions] = take(on_lane, index, -1)
    return found


def first_known_kind(*names: str) -> Kind:
    """The kind of collective in the first of these names that gives one."""
    for name in names:
        if (kind := kind_of(name)) is not Kind.UNKNOWN:
            return kind
    return Kind.UNKNOWN


def name_of(events: Events, row: int) -> str:
    """Empty for row -1."""
    return events.names[events.name[row]] if row >= 0 else ""


def in_creation_order(events: Events, lanes: set[int]) -> list[int]:
    """Sorts lanes by the number of their thread or stream, which may have been written as text."""

    def numeric_order(lane: int) -> tuple[int, str]:
        thread = str(events.lanes[lane][1])
        return len(thread), thread

    return sorted(lanes, key=numeric_order)
