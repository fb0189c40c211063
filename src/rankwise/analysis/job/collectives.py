"""A window's collectives on one clock, each part split into wait and transfer.

A part waits from its start until the last member that it needs has arrived, and transfers from then until its end.
In most collectives a member needs all the others. A buffered send needs none, and a member of a broadcast may need
only some.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rankwise.analysis.job.channels import JobGroup
from rankwise.analysis.job.matching import Matching
from rankwise.analysis.job.window import Window, shift_known
from rankwise.core.arrays import (
    NEVER,
    Floats,
    Ints,
    Mask,
    argmax_by,
    changes,
    groups,
    max_by,
    median,
    running_max,
    sum_by,
    take,
)
from rankwise.core.collectives import SYNCHRONISING, Kind

KINDS = list(Kind)
SEND, RECV = KINDS.index(Kind.SEND), KINDS.index(Kind.RECV)

_LEAST_BUFFERED_SHARE = 0.05  # if more of the sends than this end before their recv begins, the job buffers its sends
_BLOCKED_SEND_RATIO = 3  # then a send waited only if its recv came this many times a buffered send's time after it


class JobParts(NamedTuple):
    """Every member's part in every collective."""

    collective: Ints
    row: Ints  # the rank's position in the job
    kind: Ints
    step: Ints
    node: Ints
    input_bytes: Floats  # its own, where members may differ; NaN where unknown
    input_rows: Floats
    called: Ints  # when the host issued it
    start: Ints
    end: Ints
    wait: Ints
    transfer: Ints
    awaited: Ints  # the part whose arrival it waited for last; itself, if it needs no other
    needs_all: Mask  # it cannot end until every member has arrived


class MatchedCollectives(NamedTuple):
    kind: Ints  # index into KINDS; a send and its recv go as a send
    group: Ints
    step: Ints
    size_bytes: Floats  # NaN where unknown
    group_size: Ints
    matched: Mask  # found on every member that has a trace, and those are several
    partial: Mask  # missing from a member that has a trace
    complete: Mask  # found on every member
    last: Ints  # the part that arrived last
    wait: Ints  # the longest of its members'
    transfer: Floats  # the mean over its members


def time_collectives(
    window: Window, matching: Matching, group_numbers: dict[JobGroup, int]
) -> tuple[JobParts, MatchedCollectives]:
    """Rows, steps and nodes are the window's and its recordings' own. New groups are added to `group_numbers`."""
    rows = np.flatnonzero(matching.collective >= 0)
    recorded, recording, collective = window.parts, window.owner[rows], matching.collective[rows]
    spec_index, node = recorded.spec[rows], recorded.node[rows]
    offset = matching.clocks.offset[recording]
    start, end = recorded.start[rows] - offset, recorded.end[rows] - offset
    kind = np.array([KINDS.index(spec.kind) for spec in window.specs], np.int64)[spec_index]
    last = argmax_by(collective, start, len(matching.channel))

    is_send = kind == SEND
    always_waits = window.has_kind(SYNCHRONISING | {Kind.RECV})[rows]
    needs_all = _needs_all(start, end, last_start=start[last][collective], always_waits=always_waits, is_send=is_send)
    awaited = np.where(needs_all, last[collective], np.arange(len(rows)))
    for leaving, latest in _latest_before_leaving(collective, start, end, leaves_early=~needs_all & ~is_send):
        awaited[leaving] = latest

    # The members of a batch share a kernel, which runs until the last of their peers has come.
    batch = np.unique(recording * (int(recorded.node.max(initial=0)) + 1) + node, return_inverse=True)[1]
    released = np.clip(max_by(batch, start[awaited], len(rows))[batch], start, end)
    # A send or recv that ends only when it is waited for is in transfer only from the start of that wait.
    watched_from = shift_known(recorded.watched_from[rows], -offset)
    transfer_start = np.minimum(np.maximum(released, watched_from), end)
    parts = JobParts(
        collective=collective,
        row=recording,
        kind=kind,
        step=recorded.step[rows],
        node=node,
        input_bytes=np.array([spec.size_bytes for spec in window.specs], float)[spec_index],
        input_rows=np.array([spec.rows for spec in window.specs], float)[spec_index],
        called=recorded.called[rows] - offset,
        start=start,
        end=end,
        wait=np.clip(start[awaited], start, end) - start,
        transfer=end - transfer_start,
        awaited=awaited,
        needs_all=needs_all,
    )
    return parts, _by_collective(window, matching, parts, group_numbers=group_numbers, spec_index=spec_index, last=last)


def _needs_all(start: Ints, end: Ints, *, last_start: Ints, always_waits: Mask, is_send: Mask) -> Mask:
    """By part: whether it waited for its collective's last arrival, as its kind demands or its end suggests."""
    needs_all = always_waits | (end > last_start)
    buffered = is_send & ~needs_all
    if buffered.sum() > _LEAST_BUFFERED_SHARE * is_send.sum():
        # Sends that can finish before their recv begins wait for it only where they took far longer than those.
        blocked = last_start - start > _BLOCKED_SEND_RATIO * median((end - start)[buffered])
        needs_all &= ~is_send | blocked
    return needs_all


def _latest_before_leaving(collective: Ints, start: Ints, end: Ints, leaves_early: Mask) -> Iterator[tuple[Ints, Ints]]:
    """For each collective that members leave before the last has come, as they can a broadcast.

    Gives those members' parts and, for each, the last part to arrive before it ended.
    """
    involved = np.flatnonzero(np.isin(collective, collective[leaves_early]))
    involved = involved[np.argsort(start[involved], kind="stable")]
    for _, positions in groups(collective[involved]):
        by_arrival = involved[positions]
        leaving = by_arrival[leaves_early[by_arrival]]
        arrived = np.searchsorted(start[by_arrival], end[leaving])
        yield leaving, by_arrival[np.maximum(arrived - 1, 0)]


def separate_waits(parts: JobParts) -> Ints:
    """Each part's wait, less what overlaps an earlier one of the same rank and step."""
    row_and_step = parts.row * (int(parts.step.max(initial=0)) + 2) + parts.step  # steps count from -1
    order = np.lexsort((parts.start, row_and_step))
    row_and_step, start, end = row_and_step[order], parts.start[order], (parts.start + parts.wait)[order]
    earlier_waits_end = np.where(changes(row_and_step), NEVER, np.roll(running_max(end, row_and_step), 1))
    waits = np.empty(len(order), np.int64)
    waits[order] = np.maximum(end - np.maximum(start, earlier_waits_end), 0)
    return waits


def _by_collective(
    window: Window,
    matching: Matching,
    parts: JobParts,
    *,
    group_numbers: dict[JobGroup, int],
    spec_index: Ints,
    last: Ints,
) -> MatchedCollectives:
    count, collective = len(last), parts.collective
    found, expected = np.bincount(collective, minlength=count), matching.expected_parts()
    group_of_channel = [group_numbers.setdefault(channel.group, len(group_numbers)) for channel in matching.channels]
    group_size = _group_sizes(window, matching, spec_index[last])
    kind = take(parts.kind, last, missing=0)
    return MatchedCollectives(
        kind=np.where(kind == RECV, SEND, kind),
        group=np.array(group_of_channel, np.int64)[matching.channel],
        step=max_by(collective, parts.step, count),
        size_bytes=_mean_sizes(window, parts, spec_index, group_size),
        group_size=group_size,
        matched=(found > 1) & (found >= expected),
        partial=found < expected,
        complete=found >= group_size,
        last=last,
        wait=max_by(collective, parts.wait, count),
        transfer=sum_by(collective, parts.transfer, count) / np.maximum(found, 1),
    )


def _group_sizes(window: Window, matching: Matching, spec_index: Ints) -> Ints:
    """By collective: the number of its members if they are known, or else what its trace says, or else the world."""
    by_channel = [
        2 if channel.group.point_to_point else len(channel.group.members or ()) for channel in matching.channels
    ]
    listed = np.array(by_channel, np.int64)[matching.channel]
    declared = np.array([spec.group_size or window.world_size for spec in window.specs], np.int64)[spec_index]
    return np.where(listed > 0, listed, declared)


def _mean_sizes(window: Window, parts: JobParts, spec_index: Ints, group_size: Ints) -> Floats:
    """By collective: the mean of the sizes in bytes that its members give. NaN if none gives one."""
    count, collective = len(group_size), parts.collective
    shard_bytes = np.array([spec.shard_bytes for spec in window.specs], float)[spec_index]
    size = np.where(np.isnan(parts.input_bytes), shard_bytes * group_size[collective], parts.input_bytes)
    known = ~np.isnan(size)
    with_size = np.bincount(collective[known], minlength=count)
    return np.where(with_size > 0, sum_by(collective[known], size[known], count) / np.maximum(with_size, 1), np.nan)
