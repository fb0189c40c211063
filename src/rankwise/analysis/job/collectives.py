"""A window's collectives on one clock, each part split into wait and transfer."""

from typing import NamedTuple

import numpy as np

from rankwise.analysis.job.channels import JobGroup
from rankwise.analysis.job.matching import Matching
from rankwise.analysis.job.window import Window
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
    awaited: Ints  # the share whose arrival it waited for last; itself, if it needs no other
    needs_all: Mask


class MatchedCollectives(NamedTuple):
    kind: Ints  # index into KINDS; a send and its recv go as a send
    group: Ints
    step: Ints
    size_bytes: Floats  # NaN where unknown
    group_size: Ints
    matched: Mask  # found on every member that has a trace, and those are several
    partial: Mask  # missing from a member that has a trace
    complete: Mask  # found on every member
    last: Ints  # the share that arrived last
    wait: Ints  # the longest of its members'
    transfer: Floats  # the mean over its members


def time_collectives(
    window: Window, matching: Matching, known: dict[JobGroup, int]
) -> tuple[JobParts, MatchedCollectives]:
    """Rows, steps and nodes are the window's and its recordings' own."""
    rows = np.flatnonzero(matching.collective >= 0)
    rank_parts, own, collective = window.parts, window.owner[rows], matching.collective[rows]
    count = len(matching.channel)
    offset = matching.clocks.offset[own]
    start, end = rank_parts.start[rows] - offset, rank_parts.end[rows] - offset
    kind = np.array([KINDS.index(spec.kind) for spec in window.specs], np.int64)[rank_parts.spec[rows]]
    last = argmax_by(collective, start, count)

    needs_all = window.has_kind(SYNCHRONISING | {Kind.RECV})[rows] | (end > start[last][collective])
    sends = kind == KINDS.index(Kind.SEND)
    if (buffered := sends & ~needs_all).sum() > 0.05 * sends.sum():
        # Sends that can finish before their recv begins wait for it only where they took far longer than those.
        needs_all &= ~sends | (start[last][collective] - start > 3 * median((end - start)[buffered]))
    awaited = np.where(needs_all, last[collective], np.arange(len(rows)))
    early = ~needs_all & ~sends  # as from a broadcast, which a member can leave before the last has come
    mixed = np.flatnonzero(np.isin(collective, collective[early]))
    mixed = mixed[np.argsort(start[mixed], kind="stable")]
    for _, positions in groups(collective[mixed]):
        members = mixed[positions]
        leaving = members[early[members]]
        awaited[leaving] = members[np.maximum(np.searchsorted(start[members], end[leaving]) - 1, 0)]

    # The members of a batch share a kernel, which runs until the last of their peers has come.
    batch = np.unique(own * (int(rank_parts.node.max(initial=0)) + 1) + rank_parts.node[rows], return_inverse=True)[1]
    released = np.clip(max_by(batch, start[awaited], len(rows))[batch], start, end)
    watched = np.where(rank_parts.watched_from[rows] > NEVER, rank_parts.watched_from[rows] - offset, NEVER)
    transfer = end - np.minimum(np.maximum(released, watched), end)
    wait = np.clip(start[awaited], start, end) - start
    inputs = np.array([(spec.size_bytes, spec.rows) for spec in window.specs], float).reshape(-1, 2)[
        rank_parts.spec[rows]
    ]
    parts = JobParts(
        collective=collective,
        row=own,
        kind=kind,
        step=rank_parts.step[rows],
        node=rank_parts.node[rows],
        input_bytes=inputs[:, 0],
        input_rows=inputs[:, 1],
        called=rank_parts.called[rows] - offset,
        start=start,
        end=end,
        wait=wait,
        transfer=transfer,
        awaited=awaited,
        needs_all=needs_all,
    )
    return parts, _totals(window, matching, known, parts, rank_parts.spec[rows], last)


def separate_waits(parts: JobParts) -> Ints:
    """Each share's wait, less what overlaps an earlier one of the same rank and step."""
    cell = parts.row * (int(parts.step.max(initial=0)) + 2) + parts.step
    order = np.lexsort((parts.start, cell))
    start, end = parts.start[order], (parts.start + parts.wait)[order]
    before = np.where(changes(cell[order]), NEVER, np.roll(running_max(end, cell[order]), 1))
    waits = np.empty(len(order), np.int64)
    waits[order] = np.maximum(end - np.maximum(start, before), 0)
    return waits


def _totals(
    window: Window, matching: Matching, known: dict[JobGroup, int], parts: JobParts, spec: Ints, last: Ints
) -> MatchedCollectives:
    count, collective = len(last), parts.collective
    found = np.bincount(collective, minlength=count)
    channels = matching.channels
    group = np.array([known.setdefault(channel.group, len(known)) for channel in channels], np.int64)[matching.channel]
    expected = np.array([len(channel.expected) for channel in channels], np.int64)[matching.channel]
    listed = [2 if channel.group.point_to_point else len(channel.group.members or ()) for channel in channels]
    declared = np.array([each.group_size or window.world_size for each in window.specs], np.int64)[spec[last]]
    group_size = np.array(listed, np.int64)[matching.channel]
    group_size = np.where(group_size > 0, group_size, declared)

    whole, shard = np.array([(each.size_bytes, each.shard_bytes) for each in window.specs], float).reshape(-1, 2).T
    size = np.where(np.isnan(whole[spec]), shard[spec] * group_size[collective], whole[spec])
    sized = ~np.isnan(size)
    sizes = np.bincount(collective[sized], minlength=count)
    kind = take(parts.kind, last, 0)
    return MatchedCollectives(
        kind=np.where(kind == KINDS.index(Kind.RECV), KINDS.index(Kind.SEND), kind),
        group=group,
        step=max_by(collective, parts.step, count),
        size_bytes=np.where(sizes > 0, sum_by(collective[sized], size[sized], count) / np.maximum(sizes, 1), np.nan),
        group_size=group_size,
        matched=(found > 1) & (found >= expected),
        partial=found < expected,
        complete=found >= group_size,
        last=last,
        wait=max_by(collective, parts.wait, count),
        transfer=sum_by(collective, parts.transfer, count) / np.maximum(found, 1),
    )
