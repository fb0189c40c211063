"""Joins the ranks' parts into collectives.

A trace shows only one member's part in each collective. Matching finds the parts that belong together:

1. The parts are sorted into channels, within which every member does the same things in the same order.
2. In each channel, parts are matched by sequence number. Without those, they are matched by their order in the step,
   among the ranks that have the most parts in that step.
3. Those matches give the clock offsets. A match by order is undone if the aligned clocks show it to be impossible.
4. What is left is matched by time, so a missing kernel shifts nothing.

tests/analysis/test_matching_example.py works through a small example.
"""

from typing import NamedTuple

import numpy as np

from rankwise.analysis.job.channels import Channel, find_channels
from rankwise.analysis.job.clocks import SCATTER_MARGIN, SLACK_NS, Clocks, estimate_clocks, pair_by_best_shift
from rankwise.analysis.job.window import Window
from rankwise.core.arrays import Ints, Mask, argmax_by, groups, max_by, min_by, ordinals, take
from rankwise.core.collectives import SYNCHRONISING, Kind, Members

_LEAST_MATCHED_SHARE = 0.5  # a channel has failed if less of its collectives than this are found on every member
_NEIGHBOURS = 2  # matching by time looks at this many collectives that end before a part, and as many after it


class Matching(NamedTuple):
    collective: Ints  # by part; -1 in a group of one
    channel: Ints  # by collective
    channels: list[Channel]
    clocks: Clocks

    def expected_parts(self) -> Ints:
        """By collective: how many recordings should have a part in it."""
        return np.array([len(channel.expected) for channel in self.channels], np.int64)[self.channel]


class _AlignedTimes(NamedTuple):
    """Parts' times on the first rank's clock."""

    start: Ints
    end: Ints
    slack: Ints  # how far off they may be


def match_collectives(window: Window) -> Matching:
    """A guessed group whose collectives then fail to match was a wrong guess, and the next best is tried."""
    first = _match(window, find_channels(window, ruled_out={}))
    ruled_out = _failed_guesses(first)
    if not ruled_out:
        return first
    second = _match(window, find_channels(window, ruled_out))
    return second if _count_matched_parts(second) > _count_matched_parts(first) else first


def _count_matched_parts(matching: Matching) -> int:
    return int(_is_matched(matching)[matching.collective[matching.collective >= 0]].sum())


def _is_matched(matching: Matching) -> Mask:
    """By collective: whether it was found on several members, and on all that should have it."""
    found = np.bincount(matching.collective[matching.collective >= 0], minlength=len(matching.channel))
    return found >= np.maximum(matching.expected_parts(), 2)


def _failed_guesses(matching: Matching) -> dict[int, Members]:
    """The guessed groups that mostly failed to match, each under its channel's first part.

    Also those that hold both ends of failed sends, since they set the clocks wrongly.
    """
    is_matched = _is_matched(matching)
    failed = [
        matching.channels[index]
        for index, collectives in groups(matching.channel)
        if is_matched[collectives].mean() < _LEAST_MATCHED_SHARE
    ]
    failed_pairs = [
        set(channel.group.members or ())
        for channel in failed
        if channel.group.point_to_point and len(channel.parts_by_recording) > 1
    ]
    around_failed_pairs = [
        channel
        for channel in matching.channels
        if channel.is_guess and any(pair.issubset(channel.group.members or ()) for pair in failed_pairs)
    ]
    ruled_out = {}
    for channel in [*failed, *around_failed_pairs]:
        if channel.is_guess and channel.group.members:
            ruled_out[int(channel.all_parts()[0])] = channel.group.members
    return ruled_out


def _match(window: Window, channels: list[Channel]) -> Matching:
    # Until the end, a collective goes by one of its parts, its leader. Each part has its leader here, or -1.
    leader = np.full(len(window.owner), -1)
    channel_of_part = np.full(len(window.owner), -1)
    guessed_pairs = []  # for the clocks alone, from channels where order matched nothing
    for index, channel in enumerate(channels):
        rows = channel.all_parts()
        channel_of_part[rows] = index
        if len(channel.parts_by_recording) == 1:
            leader[rows] = rows
            continue
        if channel.by_seq or window.marked:
            _match_in_order(window, channel, rows, leader)
        follows_another = (leader[rows] >= 0) & (leader[rows] != rows)
        if not follows_another.any():
            longest, *others = sorted(channel.parts_by_recording.values(), key=len, reverse=True)
            guessed_pairs += [pair_by_best_shift(window, longest, other) for other in others]

    clocks = _clocks(window, leader, guessed_pairs)
    by_seq = take(np.array([channel.by_seq for channel in channels], np.int64), channel_of_part, missing=0) > 0
    leader[_impossible(window, clocks, leader) & ~by_seq] = -1
    for index, _ in groups(channel_of_part[(leader < 0) & (channel_of_part >= 0)]):
        _match_by_time(window, clocks, channels[index], leader)
    if guessed_pairs:
        clocks = _clocks(window, leader, guessed_pairs=[])

    # The collectives are numbered by their leaders. With a -1 put in front, "no leader" always gets the number -1.
    leaders, number = np.unique(np.append(-1, leader), return_inverse=True)
    return Matching(collective=number[1:] - 1, channel=channel_of_part[leaders[1:]], channels=channels, clocks=clocks)


def _match_in_order(window: Window, channel: Channel, rows: Ints, leader: Ints) -> None:
    """Joins the ranks' n-th parts within each bucket. A bucket is a sequence number or, without those, a step."""
    parts = window.parts
    if channel.by_seq:
        bucket = np.unique(parts.seq[rows], return_inverse=True)[1]
    else:
        rows = rows[parts.step[rows] >= 0]
        bucket = parts.step[rows]
    # A cell is one rank's parts in one bucket.
    cell_key = bucket * len(window.recordings) + window.owner[rows]
    _, cell, cell_size = np.unique(cell_key, return_inverse=True, return_counts=True)
    largest_cell = max_by(bucket, cell_size[cell], int(bucket.max(initial=0)) + 1)
    # A rank with fewer parts in a step has lost one, and its order there cannot be trusted.
    trusted = (cell_size[cell] == largest_cell[bucket]) | channel.by_seq
    place = (bucket * len(rows) + ordinals(cell))[trusted]
    rows = rows[trusted]
    _, first_in_place, place_number = np.unique(place, return_index=True, return_inverse=True)
    leader[rows] = rows[first_in_place][place_number]


def _clocks(window: Window, leader: Ints, guessed_pairs: list[tuple[Ints, Ints]]) -> Clocks:
    followers = np.flatnonzero((leader >= 0) & (leader != np.arange(len(leader))))
    pairs = [(leader[followers], followers), *guessed_pairs]
    return estimate_clocks(
        window, np.concatenate([first for first, _ in pairs]), np.concatenate([second for _, second in pairs])
    )


def _aligned(window: Window, clocks: Clocks, rows: Ints) -> _AlignedTimes:
    recording = window.owner[rows]
    return _AlignedTimes(
        start=window.parts.start[rows] - clocks.offset[recording],
        end=window.parts.end[rows] - clocks.offset[recording],
        slack=SLACK_NS + SCATTER_MARGIN * clocks.scatter[recording].astype(np.int64),
    )


def _impossible(window: Window, clocks: Clocks, leader: Ints) -> Mask:
    """The parts of matches in which a member finished before one that it needs had begun."""
    rows = np.flatnonzero(leader >= 0)
    start, end, slack = _aligned(window, clocks, rows)
    needs_all = window.has_kind(SYNCHRONISING | {Kind.RECV, Kind.UNKNOWN})[rows]
    latest_start = max_by(leader[rows], start - slack, len(leader))
    earliest_end = min_by(leader[rows][needs_all], (end + slack)[needs_all], len(leader))
    return (leader >= 0) & (latest_start > earliest_end)[leader]


def _match_by_time(window: Window, clocks: Clocks, channel: Channel, leader: Ints) -> None:
    """Each unmatched part joins the collective that it overlaps and ends nearest to, or starts one of its own."""
    all_parts = channel.all_parts()
    leaders = all_parts[leader[all_parts] == all_parts]
    for rank_rows in sorted(channel.parts_by_recording.values(), key=len, reverse=True):
        unmatched = rank_rows[leader[rank_rows] < 0]
        if not len(unmatched):
            continue
        without_this_rank = leaders[~np.isin(leaders, leader[rank_rows])]
        if len(without_this_rank):
            joining, joined = _nearest_in_time(window, clocks, channel, unmatched, candidates=without_this_rank)
            leader[joining] = joined
        new_leaders = unmatched[leader[unmatched] < 0]
        leader[new_leaders] = new_leaders
        leaders = np.append(leaders, new_leaders)


def _nearest_in_time(
    window: Window, clocks: Clocks, channel: Channel, rows: Ints, candidates: Ints
) -> tuple[Ints, Ints]:
    """Those of one rank's parts that fit a candidate, and their candidates. No candidate is given out twice."""
    candidates = candidates[np.argsort(_aligned(window, clocks, candidates).end, kind="stable")]
    theirs = _aligned(window, clocks, candidates)
    # The matrices here have a row for each part, and a column for each of the candidates that end around it.
    start, end, slack = (column[:, None] for column in _aligned(window, clocks, rows))
    near = np.clip(np.searchsorted(theirs.end, end) + np.arange(-_NEIGHBOURS, _NEIGHBOURS), 0, len(candidates) - 1)
    slack = np.maximum(slack, theirs.slack[near])
    fits = (start <= theirs.end[near] + slack) & (theirs.start[near] <= end + slack)
    if not channel.group.point_to_point:  # a send may be received in another step
        step, their_step = window.parts.step[rows][:, None], window.parts.step[candidates[near]]
        fits &= (step == their_step) | (np.minimum(step, their_step) < 0)
    distances = np.where(fits, np.abs(theirs.end[near] - end), np.inf)

    choice, distance = near[np.arange(len(rows)), distances.argmin(1)], distances.min(1)
    nearest = argmax_by(choice, -distance, len(candidates))  # by candidate: the nearest of the parts that chose it
    nearest = nearest[(nearest >= 0) & np.isfinite(distance[nearest])]
    return rows[nearest], candidates[choice[nearest]]
