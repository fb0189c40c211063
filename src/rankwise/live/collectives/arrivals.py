"""Sets a group's members side by side: when each arrived, and how much of any lateness is its own.

A group's collectives are matched by their sequence numbers, and the members' clocks are aligned on the collectives that
they all end together. A member's lateness is then narrowed twice: to what is new since the collective before, and to
what the member spent outside any collective. Only that last part is its own.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from rankwise.analysis.job.collectives import KINDS
from rankwise.core.arrays import Floats, Ints, Mask, median_along
from rankwise.core.collectives import SYNCHRONISING
from rankwise.live.collectives.summary import Calls, GroupKey, RecordSummary

# Clocks drift by up to 50 us a second, so their offsets are taken afresh from this many collectives.
_CLOCK_BLOCK = 32


@dataclass(frozen=True)
class Arrivals:
    """Matrices have a row for each member that has records, and a column for each collective that all of them have."""

    key: GroupKey
    label: str
    ranks: list[int]
    calls: Calls  # of matrices
    count: int  # of the group's collectives, thinned or not
    unmatched: int
    arrival: Floats  # after the first member's
    aligned: bool
    only_launched: bool  # its calls ran on devices, and have no device times
    mixed: bool  # its members send to each other, so they may be different stages, with different work

    @cached_property
    def wait(self) -> Floats:
        """Each member's time until the last one arrives."""
        return self.arrival.max(0) - self.arrival

    @cached_property
    def transfer(self) -> Floats:
        """By collective: the median member's time in it after its wait."""
        return np.maximum(np.median(self.calls.end - self.calls.start - self.wait, 0), 0)

    @cached_property
    def new_lateness(self) -> Floats:
        """Behind the median member, less what it already was at a collective that nobody need have waited for."""
        late = np.maximum(self.arrival - median_along(self.arrival, 0, lower=True), 0)
        seq = self.calls.seq[0]
        follows = np.append(False, np.diff(seq) == 1)
        carries = self.calls.carries.any(0)
        carried = np.where(carries, np.roll(late, 1, axis=1), 0)
        # What is carried over is known only where the column before holds the collective before.
        known = (self.calls.interval.min(0) > 0) & (follows | ~carries)
        return np.where(known, np.maximum(late - carried, 0), 0)

    @cached_property
    def own_lateness(self) -> Floats:
        """A rank that is late for having waited in another group has no more free time than its peers."""
        free = self.calls.free.astype(np.float64)
        return np.clip(free - median_along(free, 0, lower=True), 0, self.new_lateness)


def line_up(summaries: list[RecordSummary]) -> Iterator[Arrivals]:
    """The arrivals of each group that has two members or more, and a collective in common."""
    members: dict[GroupKey, list[RecordSummary]] = {}
    for summary in summaries:
        for key in summary.calls:
            members.setdefault(key, []).append(summary)
    for key, group_summaries in members.items():
        if arrivals := _line_up_group(key, group_summaries):
            yield arrivals


def _line_up_group(key: GroupKey, summaries: list[RecordSummary]) -> Arrivals | None:
    tables = [summary.calls[key] for summary in summaries]
    common_seq = reduce(np.intersect1d, (table.seq for table in tables))
    if len(key.members) < 2 or not len(common_seq):
        return None
    tables = [table.select(np.searchsorted(table.seq, common_seq)) for table in tables]
    calls = Calls._make(np.stack(column) for column in zip(*tables, strict=True))
    same_kind = (calls.kind == calls.kind[0]).all(0)
    if not same_kind.any():
        return None
    # When a host launches a call says little of when its device gets there.
    timed = same_kind & calls.has_arrival.all(0)
    only_launched = timed.sum() < same_kind.sum() / 2
    calls = calls.select(same_kind if only_launched else timed)

    counts = [summary.counts[key] for summary in summaries]
    # The tables may be thinned, so the share that agrees in them stands for all the collectives.
    matched = round(min(counts) * same_kind.mean()) if len(summaries) > 1 else 0
    start = None if only_launched else _starts_on_one_clock(calls, summaries)
    return Arrivals(
        key=key,
        label=summaries[0].labels[key],
        ranks=[summary.header.rank for summary in summaries],
        calls=calls,
        count=max(counts),
        unmatched=max(counts) - matched,
        arrival=np.zeros(calls.start.shape) if start is None else start - start.min(0),
        aligned=start is not None,
        only_launched=bool(only_launched),
        mixed=any(not summary.peers.isdisjoint(key.members) for summary in summaries),
    )


def _starts_on_one_clock(calls: Calls, summaries: list[RecordSummary]) -> Floats | None:
    """Each member's starts, from those of the first member. None where there are no clocks that can be compared."""
    if len(summaries) < 2:
        return None
    start = (calls.start - calls.start[0]).astype(np.float64)
    one_host = len({summary.header.host for summary in summaries}) == 1
    if one_host and not any(summary.on_device for summary in summaries):
        # Each took the offset between the host's two clocks at its own moment.
        first_epoch_ns = summaries[0].header.epoch_ns
        start -= np.array([summary.header.epoch_ns - first_epoch_ns for summary in summaries])[:, None]
        return start
    end_together = np.isin(calls.kind[0], [KINDS.index(kind) for kind in SYNCHRONISING]) & calls.exact_end.all(0)
    if not end_together.any():
        return None
    start -= _clock_offsets(calls.end, end_together)
    return start


def _clock_offsets(end: Ints, end_together: Mask) -> Floats:
    """The members of an all-reduce end together, so what lies between their ends is their clocks.

    Each block of such collectives gives one median offset for each member. Between the blocks it is interpolated.
    """
    columns = np.flatnonzero(end_together)
    block_size = min(_CLOCK_BLOCK, len(columns))
    columns = columns[: len(columns) // block_size * block_size]  # whole blocks only
    after_first_member = end[:, columns] - end[0, columns]
    block_offsets = np.median(after_first_member.reshape(len(end), -1, block_size), axis=2)
    times = (end[0] - end[0, 0]).astype(np.float64)
    block_times = np.maximum.accumulate(times[columns].reshape(-1, block_size).mean(1))  # `interp` needs them in order
    return np.stack([np.interp(times, block_times, member_offsets) for member_offsets in block_offsets])
