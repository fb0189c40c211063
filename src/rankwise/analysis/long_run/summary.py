"""Reduces one rank's records to a table for each group, of bounded size."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rankwise.analysis.job.collectives import KINDS
from rankwise.core.arrays import Ints, Mask, groups, union
from rankwise.core.collectives import POINT_TO_POINT, Members, members_of
from rankwise.records.log_reader import CallLine, GroupLine, Line, LogHeader, State

_KIND_INDEX = {kind: index for index, kind in enumerate(KINDS)}
_ASYNC, _ENDS_AT_WAIT, _ON_DEVICE = 1, 2, 4
_BLOCK = 64  # collectives that are kept or passed over together

GroupKey = tuple[str, Members]


class Calls(NamedTuple):
    """A rank's parts in one group's collectives, by `seq`."""

    seq: Ints
    kind: Ints
    size_bytes: Ints
    step: Ints
    start: Ints
    end: Ints
    exact_end: Mask
    interval: Ints  # since the start of the one before; 0 for the first
    free: Ints  # the part of that with no collective of any group in flight
    carries: Mask  # the rank need not have waited for the one before, so lateness then is still with it

    def select(self, wanted: Mask | Ints) -> "Calls":
        return Calls._make(column[..., wanted] for column in self)


@dataclass(frozen=True)
class RecordSummary:
    header: LogHeader
    calls: dict[GroupKey, Calls]
    counts: dict[GroupKey, int]  # before thinning
    labels: dict[GroupKey, str]
    peers: frozenset[int]  # that it sends to or receives from
    on_device: bool
    steps: int
    step_ns: float | None
    dropped: int
    failed: int
    restarted: bool  # the file also holds an earlier recording


def summarise(batches: Iterable[list[Line]], most_calls: int) -> RecordSummary | None:
    header, restarted, dropped, failed = None, False, 0, 0
    keys: dict[GroupKey, int] = {}
    current: dict[str, int] = {}
    labels: dict[GroupKey, str] = {}
    peers: set[int] = set()
    tables: list[Ints] = []
    for batch in batches:
        rows: list[tuple[int, ...]] = []
        for each in batch:
            if type(each) is CallLine:
                failed += each.error is not None
                if each.kind in POINT_TO_POINT and each.peer is not None:
                    peers.add(each.peer)
                if each.error is None and each.end_ns >= each.start_ns and each.group in current:
                    flags = (
                        each.is_async * _ASYNC + each.ends_at_wait * _ENDS_AT_WAIT + (each.clock != "host") * _ON_DEVICE
                    )
                    what = (current[each.group], _KIND_INDEX[each.kind], flags, each.size_bytes)
                    rows.append((*what, each.seq, each.step, each.start_ns, each.end_ns))
            elif type(each) is GroupLine:
                key = (each.name, members_of(each.ranks))
                current[each.name], labels[key] = keys.setdefault(key, len(keys)), each.description
            elif type(each) is State:
                dropped = each.dropped
            elif type(each) is LogHeader:
                if header and header.started_ns != each.started_ns:
                    restarted, rows, tables = True, [], []
                header = each
        tables.append(np.array(rows, np.int64).reshape(-1, 8))
    if header is None:
        return None
    table = np.concatenate(tables)
    del tables
    group, kind, flags, size_bytes, seq, step, start, end = table.T
    free_until = _free_until(start, end)
    messages = np.isin(kind, [_KIND_INDEX[each] for each in POINT_TO_POINT])
    share, has_steps = most_calls / max(len(table), 1), bool(step.any())
    calls, counts = {}, {}
    for index, own in groups(np.where(messages, -1, group)):
        if index < 0:
            continue
        own = own[np.unique(seq[own], return_index=True)[1]]
        before = np.append(own[0], own[:-1])
        follows = seq[own] == seq[before] + 1
        in_step = (flags[before] & _ASYNC > 0) & (step[own] == step[before]) & has_steps
        whole = Calls(
            seq=seq[own],
            kind=kind[own].astype(np.int8),
            size_bytes=size_bytes[own],
            step=step[own],
            start=start[own],
            end=end[own],
            exact_end=flags[own] & _ENDS_AT_WAIT == 0,
            interval=np.maximum(start[own] - start[before], 0) * follows,
            free=np.maximum(free_until[own] - free_until[before], 0),
            carries=follows & (in_step | (end[before] > start[own])),
        )
        kept = _kept(whole.seq, max(share, 8 * _BLOCK / len(own)))
        key = list(keys)[index]
        calls[key], counts[key] = whole.select(kept), len(own)
    on_device = bool((flags & _ON_DEVICE).any())
    timing = _steps(step, start)
    return RecordSummary(
        header, calls, counts, labels, frozenset(peers), on_device, *timing, dropped, failed, restarted
    )


def _free_until(start: Ints, end: Ints) -> Ints:
    """At each call, how long the rank has so far had nothing in flight."""
    if not len(start):
        return start
    begins, ends = union(start, end + 1)
    return np.append(0, np.cumsum(begins[1:] - ends[:-1]))[np.searchsorted(begins, start, "right") - 1]


def _kept(seq: Ints, share: float) -> Mask:
    """The same blocks on every rank, spread evenly and in no rhythm that a job could share."""
    return (seq // _BLOCK * 0.6180339887498949) % 1 < share


def _steps(step: Ints, start: Ints) -> tuple[int, float | None]:
    """Their number and mean length. The first holds the start-up, and the last whatever followed the training."""
    if not len(step) or (first := int(step.min()) + 1) >= (last := int(step.max()) - 1):
        return 0, None
    begins = [int(start[step >= number].min()) for number in (first, last)]
    return last - first + 2, (begins[1] - begins[0]) / (last - first)
