"""Finds the host events above a launch or an operator."""

from collections.abc import Callable

import numpy as np

from rankwise.core.arrays import Ints, Mask, groups, innermost, take
from rankwise.traces.columns import Events
from rankwise.traces.vocabulary import is_autograd_node


def named(events: Events, test: Callable[[str], object]) -> Mask:
    """By event: whether its name passes."""
    return np.array([bool(test(name)) for name in events.names], bool).take(events.name)


def enclosing(events: Events, wanted: Mask, rows: Ints) -> Ints:
    """For each row, the innermost wanted event that is open on its thread as it starts (it may be its own), or -1."""
    found = np.full(len(rows), -1)
    candidates = np.flatnonzero(wanted)
    by_lane = dict(groups(events.lane[candidates]))
    for lane, positions in groups(take(events.lane, rows, -1)):
        if lane in by_lane:
            own = candidates[by_lane[lane]]
            # By row and not by time: of events that start together, only the earlier rows are above this one.
            order = np.searchsorted(events.start, events.end[own], "left")
            found[positions] = take(own, innermost(own, np.maximum(order, own + 1), rows[positions]), -1)
    return found


def leaves(events: Events, wanted: Mask) -> Mask:
    """The wanted events with no wanted event inside them."""
    result = wanted.copy()
    rows = np.flatnonzero(wanted)
    rows = rows[np.argsort(events.lane[rows], kind="stable")]
    holds_next = (events.lane[rows[1:]] == events.lane[rows[:-1]]) & (events.start[rows[1:]] < events.end[rows[:-1]])
    result[rows[:-1][holds_next]] = False
    return result


def outermost(events: Events, wanted: Mask) -> Mask:
    result = wanted.copy()
    rows = np.flatnonzero(wanted)
    for _, positions in groups(events.lane[rows]):
        own = rows[positions]
        result[own[1:]] = events.start[own[1:]] >= np.maximum.accumulate(events.end[own])[:-1]
    return result


def in_optimizer(events: Events, wanted: Mask, anchor: Ints) -> Mask:
    """An optimiser that is given a closure, as by Lightning, runs the forward and backward pass first."""
    step = enclosing(events, wanted, anchor)
    node_ends = np.sort(events.end[named(events, is_autograd_node)])
    last_node_end = take(node_ends, np.searchsorted(node_ends, events.end[step], "right") - 1, -1)
    return (step >= 0) & (events.start[anchor] >= last_node_end)
