"""Finds the host events above a launch or an operator."""

from collections.abc import Callable

import numpy as np

from rankwise.analysis.rank.runs import sorted_by
from rankwise.core.arrays import Ints, Mask, groups, innermost, take
from rankwise.traces.columns import Events
from rankwise.traces.vocabulary import is_autograd_node


def named(events: Events, test: Callable[[str], object]) -> Mask:
    """By event: whether its name passes."""
    return np.array([bool(test(name)) for name in events.names], bool).take(events.name)


def enclosing(events: Events, wanted: Mask, rows: Ints) -> Ints:
    """For each row, the innermost wanted event that is open on its thread as it starts (it may be that row), or -1."""
    found = np.full(len(rows), -1)
    candidates = np.flatnonzero(wanted)
    by_lane = dict(groups(events.lane[candidates]))
    for lane, positions in groups(take(events.lane, rows, -1)):
        if lane in by_lane:
            on_lane = candidates[by_lane[lane]]
            # By row and not by time: of events that start together, only the earlier rows are above this one.
            # So each candidate is an interval of rows, from itself up to the first row that starts after it has ended.
            end_row = np.maximum(np.searchsorted(events.start, events.end[on_lane], "left"), on_lane + 1)
            found[positions] = take(on_lane, innermost(on_lane, end_row, rows[positions]), -1)
    return found


def leaves(events: Events, wanted: Mask) -> Mask:
    """The wanted events with no wanted event inside them."""
    result = wanted.copy()
    rows = sorted_by(np.flatnonzero(wanted), events.lane)
    row, next_row = rows[:-1], rows[1:]
    holds_next = (events.lane[next_row] == events.lane[row]) & (events.start[next_row] < events.end[row])
    result[row[holds_next]] = False
    return result


def outermost(events: Events, wanted: Mask) -> Mask:
    """The wanted events that are inside no other wanted event."""
    result = wanted.copy()
    rows = np.flatnonzero(wanted)
    for _, positions in groups(events.lane[rows]):
        on_lane = rows[positions]
        latest_end_before = np.maximum.accumulate(events.end[on_lane])[:-1]
        result[on_lane[1:]] = events.start[on_lane[1:]] >= latest_end_before
    return result


def in_optimizer(events: Events, wanted: Mask, rows: Ints) -> Mask:
    """For each row, whether it is part of the update in one of the wanted events, which are an optimiser's.

    An optimiser that is given a closure, as by Lightning, runs the forward and backward pass first. So only what
    follows its last autograd node counts.
    """
    optimizer = enclosing(events, wanted, rows)
    node_ends = np.sort(events.end[named(events, is_autograd_node)])
    last_node_end = take(node_ends, np.searchsorted(node_ends, events.end[optimizer], "right") - 1, -1)
    return (optimizer >= 0) & (events.start[rows] >= last_node_end)
