"""Joins the ranks' parts into collectives.

First by sequence number, or by order in the steps where the counts agree. Those matches give the clock offsets. What is
left, and whatever the clocks show to be impossible, is then matched by time, so a missing kernel shifts nothing.
"""

from typing import NamedTuple

import numpy as np

from rankwise.analysis.job.channels import Channel, find_channels
from rankwise.analysis.job.clocks import SLACK_NS, Clocks, estimate_clocks, slide
from rankwise.analysis.job.window import Window
from rankwise.core.arrays import Ints, Mask, argmax_by, groups, max_by, min_by, ordinals, take
from rankwise.core.collectives import SYNCHRONISING, Kind, Members

_MOSTLY = 0.5


class Matching(NamedTuple):
    collective: Ints  # by part; -1 in a group of one
    channel: Ints  # by collective
    channels: list[Channel]
    clocks: Clocks


def match_collectives(window: Window) -> Matching:
    """A guessed group whose collectives then fail to match was a wrong guess, and the next best is tried."""
    first = _match(window, find_channels(window, ruled_out={}))
    if not (ruled_out := _failed_guesses(first)):
        return first
    second = _match(window, find_channels(window, ruled_out))
    return second if _matched_parts(second) > _matched_parts(first) else first


def _matched_parts(matching: Matching) -> int:
    return int(_whole(matching)[matching.collective[matching.collective >= 0]].sum())


def _whole(matching: Matching) -> Mask:
    """By collective: whether it was found on several members, and on all that should have it."""
    found = np.bincount(matching.collective[matching.collective >= 0], minlength=len(matching.channel))
    expected = np.array([len(channel.expected) for channel in matching.channels], np.int64)[matching.channel]
    return found >= np.maximum(expected, 2)


def _failed_guesses(matching: Matching) -> dict[int, Members]:
    """Those that mostly failed. Also those that hold both ends of failed sends, since they set the clocks wrongly."""
    whole = _whole(matching)
    channels = [
        matching.channels[index]
        for index, collectives in groups(matching.channel)
        if whole[collectives].mean() < _MOSTLY
    ]
    failed_pairs = [
        set(each.group.members or ()) for each in channels if each.group.point_to_point and len(each.sides) > 1
    ]
    guesses = [channel for channel in matching.channels if channel.is_guess and channel.group.members]
    channels += [each for each in guesses if any(pair.issubset(each.group.members or ()) for pair in failed_pairs)]
    return {
        int(next(iter(channel.sides.values()))[0]): channel.group.members
        for channel in channels
        if channel.is_guess and channel.group.members
    }


def _match(window: Window, channels: list[Channel]) -> Matching:
    # Until the end, a collective goes by the row of one of its parts.
    leader = np.full(len(window.owner), -1)
    channel = np.full(len(window.owner), -1)
    guesses = []
    for index, own in enumerate(channels):
        rows = np.concatenate(list(own.sides.values()))
        channel[rows] = index
        if len(own.sides) == 1:
            leader[rows] = rows
        elif own.by_seq or window.marked:
            _match_in_order(window, own, rows, leader)
        if len(own.sides) > 1 and not (leader[rows] >= 0)[leader[rows] != rows].any():
            longest, *others = sorted(own.sides.values(), key=len, reverse=True)
            guesses += [slide(window, longest, other) for other in others]

    clocks = _clocks(window, leader, guesses)
    certain = take(np.array([own.by_seq for own in channels], np.int64), channel, 0) > 0
    leader[_impossible(window, clocks, leader) & ~certain] = -1
    for index, _ in groups(channel[(leader < 0) & (channel >= 0)]):
        _match_by_time(window, clocks, channels[index], leader)
    if guesses:
        clocks = _clocks(window, leader, [])

    leaders, collective = np.unique(np.append(-1, leader), return_inverse=True)
    return Matching(collective[1:] - 1, channel[leaders[1:]], channels, clocks)


def _match_in_order(window: Window, channel: Channel, rows: Ints, leader: Ints) -> None:
    parts, size = window.parts, len(window.recordings)
    if channel.by_seq:
        bucket = np.unique(parts.seq[rows], return_inverse=True)[1]
    else:
        rows = rows[parts.step[rows] >= 0]
        bucket = parts.step[rows]
    _, cell, count = np.unique(bucket * size + window.owner[rows], return_inverse=True, return_counts=True)
    full = count[cell] == max_by(bucket, count[cell], int(bucket.max(initial=0)) + 1)[bucket]
    keep = full | channel.by_seq
    key = (bucket * len(rows) + ordinals(cell))[keep]
    _, first, same = np.unique(key, return_index=True, return_inverse=True)
    leader[rows[keep]] = rows[keep][first][same]


def _clocks(window: Window, leader: Ints, guesses: list[tuple[Ints, Ints]]) -> Clocks:
    followers = np.flatnonzero((leader >= 0) & (leader != np.arange(len(leader))))
    first, second = (np.concatenate(side) for side in zip((leader[followers], followers), *guesses, strict=True))
    return estimate_clocks(window, first, second)


def _aligned(window: Window, clocks: Clocks, rows: Ints) -> tuple[Ints, Ints, Ints]:
    """Starts and ends on the first rank's clock, and how far off they may be."""
    own = window.owner[rows]
    slack = SLACK_NS + 4 * clocks.scatter[own].astype(np.int64)
    return window.parts.start[rows] - clocks.offset[own], window.parts.end[rows] - clocks.offset[own], slack


def _impossible(window: Window, clocks: Clocks, leader: Ints) -> Mask:
    """The parts of matches in which a member finished before one that it needs had begun."""
    rows = np.flatnonzero(leader >= 0)
    start, end, slack = _aligned(window, clocks, rows)
    needs_all = window.has_kind(SYNCHRONISING | {Kind.RECV, Kind.UNKNOWN})[rows]
    latest = max_by(leader[rows], start - slack, len(leader))
    earliest = min_by(leader[rows][needs_all], (end + slack)[needs_all], len(leader))
    return (leader >= 0) & (latest > earliest)[leader]


def _match_by_time(window: Window, clocks: Clocks, channel: Channel, leader: Ints) -> None:
    """Each loose part joins the collective that it overlaps and ends nearest to, or starts one of its own."""
    everyone = np.concatenate(list(channel.sides.values()))
    known = everyone[leader[everyone] == everyone]
    step = window.parts.step
    for rows in sorted(channel.sides.values(), key=len, reverse=True):
        loose = rows[leader[rows] < 0]
        if not len(loose):
            continue
        free = known[~np.isin(known, leader[rows])]
        if len(free):
            free = free[np.argsort(_aligned(window, clocks, free)[1], kind="stable")]
            free_start, free_end, free_slack = _aligned(window, clocks, free)
            start, end, slack = (column[:, None] for column in _aligned(window, clocks, loose))
            near = np.clip(np.searchsorted(free_end, end) + np.arange(-2, 2), 0, len(free) - 1)
            slack = np.maximum(slack, free_slack[near])
            fits = (start <= free_end[near] + slack) & (free_start[near] <= end + slack)
            steps = (step[loose][:, None], step[free[near]])
            fits &= (steps[0] == steps[1]) | (np.minimum(*steps) < 0) | channel.group.point_to_point
            distance = np.where(fits, np.abs(free_end[near] - end), np.inf)
            choice, distance = near[np.arange(len(loose)), distance.argmin(1)], distance.min(1)
            winners = argmax_by(choice, -distance, len(free))
            winners = winners[(winners >= 0) & np.isfinite(distance[winners])]
            leader[loose[winners]] = free[choice[winners]]
        alone = loose[leader[loose] < 0]
        leader[alone] = alone
        known = np.append(known, alone)
