"""Sets a group's members side by side: when each arrived, and how much of any lateness is its own."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from rankwise.analysis.job.collectives import KINDS
from rankwise.analysis.long_run.summary import Calls, GroupKey, RecordSummary
from rankwise.core.arrays import Floats, Ints, Mask, median_along
from rankwise.core.collectives import SYNCHRONISING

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
    mixed: bool  # its members send to each other, so they may be different stages, with different work

    @cached_property
    def wait(self) -> Floats:
        return self.arrival.max(0) - self.arrival

    @cached_property
    def transfer(self) -> Floats:
        return np.maximum(np.median(self.calls.end - self.calls.start - self.wait, 0), 0)

    @cached_property
    def new_lateness(self) -> Floats:
        """Behind the median member, less what it already was at a collective that nobody need have waited for."""
        late = np.maximum(self.arrival - median_along(self.arrival, 0, lower=True), 0)
        seq = self.calls.seq[0]
        follows = np.append(False, np.diff(seq) == 1)
        carries = self.calls.carries.any(0)
        known = (self.calls.interval.min(0) > 0) & (follows | ~carries)
        return np.maximum(late - np.roll(late, 1, 1) * carries, 0) * known

    @cached_property
    def own_lateness(self) -> Floats:
        """A rank that is late for having waited in another group has no more free time than its peers."""
        free = self.calls.free.astype(np.float64)
        return np.clip(free - median_along(free, 0, lower=True), 0, self.new_lateness)


def line_up(summaries: list[RecordSummary]) -> Iterator[Arrivals]:
    members: dict[GroupKey, list[RecordSummary]] = {}
    for summary in summaries:
        for key in summary.calls:
            members.setdefault(key, []).append(summary)
    for key, own in members.items():
        tables = [summary.calls[key] for summary in own]
        shared = reduce(np.intersect1d, (table.seq for table in tables))
        if len(key[1]) < 2 or not len(shared):
            continue
        tables = [table.select(np.searchsorted(table.seq, shared)) for table in tables]
        calls = Calls._make(np.stack(column) for column in zip(*tables, strict=True))
        if not (same := (calls.kind == calls.kind[0]).all(0)).any():
            continue
        calls = calls.select(same)
        counts = [summary.counts[key] for summary in own]
        unmatched = max(counts) - round(min(counts) * same.mean()) if len(own) > 1 else max(counts)
        one_clock = len({summary.header.host for summary in own}) == 1 and not any(each.on_device for each in own)
        usable = np.isin(calls.kind[0], [KINDS.index(kind) for kind in SYNCHRONISING]) & calls.exact_end.all(0)
        start = (calls.start - calls.start[0]).astype(np.float64)
        if one_clock:  # each took the offset between the host's two clocks at its own moment
            start -= np.array([each.header.epoch_ns - own[0].header.epoch_ns for each in own])[:, None]
        elif usable.any():
            start -= _clock_offsets(calls.end, usable)
        aligned = len(own) > 1 and bool(one_clock or usable.any())
        ranks = [summary.header.rank for summary in own]
        mixed = any(not summary.peers.isdisjoint(key[1]) for summary in own)
        arrival = (start - start.min(0)) * aligned
        yield Arrivals(key, own[0].labels[key], ranks, calls, max(counts), unmatched, arrival, aligned, mixed)


def _clock_offsets(end: Ints, usable: Mask) -> Floats:
    """The members of an all-reduce end together, so what lies between their ends is their clocks."""
    columns = np.flatnonzero(usable)
    block = min(_CLOCK_BLOCK, len(columns))
    columns = columns[: len(columns) // block * block]
    offsets = np.median((end[:, columns] - end[0, columns]).reshape(len(end), -1, block), 2)
    times = (end[0] - end[0, 0]).astype(np.float64)
    middles = np.maximum.accumulate(times[columns].reshape(-1, block).mean(1))
    return np.stack([np.interp(times, middles, row) for row in offsets])
