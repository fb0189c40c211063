"""Reduces one rank's records to a table for each group, of bounded size.

What depends on neighbouring calls, such as the time since the one before, is worked out from all the records. Then a
long run is thinned, in blocks that every rank picks alike without knowing of the others.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rankwise.analysis.job.collectives import KINDS
from rankwise.core.arrays import Ints, Mask, groups, max_by, union
from rankwise.core.collectives import POINT_TO_POINT, Members, members_of
from rankwise.records.log_reader import CallLine, GroupLine, Line, LogHeader, State
from rankwise.records.log_writer import Clock
from rankwise.records.plan import MOST_STEPS

_KIND_INDEX = {kind: index for index, kind in enumerate(KINDS)}
# The bits of a call's flags.
_ASYNC = 1
_ENDS_AT_WAIT = 2
_ON_DEVICE = 4
_HAS_NO_END = 8
_ONLY_LAUNCHED = 16  # not even its arrival on the device is known

_BLOCK = 64  # collectives that are kept or passed over together
_LEAST_STEPS_KEPT = 4096
_LEAST_BLOCKS = 8  # thinning leaves each group about this many
# The golden ratio's multiples spread evenly between 0 and 1, with no period.
_GOLDEN_RATIO = 0.6180339887498949


class GroupKey(NamedTuple):
    name: str
    members: Members


class Calls(NamedTuple):
    """A rank's parts in one group's collectives, by `seq`."""

    seq: Ints
    kind: Ints
    size_bytes: Ints
    step: Ints
    start: Ints
    end: Ints
    exact_end: Mask
    has_end: Mask  # otherwise its end is only its start
    has_arrival: Mask  # otherwise its start is when the host launched it
    interval: Ints  # since the start of the one before; 0 for the first
    free: Ints  # the part of that with no collective of any group in flight
    carries: Mask  # the rank need not have waited for the one before, so lateness then is still with it

    def select(self, wanted: Mask | Ints) -> "Calls":
        return Calls._make(column[..., wanted] for column in self)


class StepTimes(NamedTuple):
    """When the last call of each step ended, for the steps that have one."""

    number: Ints
    end_ns: Ints
    outside_ns: Ints  # by then, how long the rank had had no collective in flight
    began_ns: int  # the recording
    profiled: frozenset[int]  # the steps that a profiler has slowed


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
    step_times: StepTimes  # of the latest steps, if there are too many
    dropped: int
    failed: int
    restarted: bool  # the file also holds an earlier recording
    absent: dict[str, str]  # what could not be recorded, and why


class _CallColumns(NamedTuple):
    """All of a rank's calls that succeeded, in the order of its records."""

    group: Ints
    kind: Ints
    flags: Ints
    size_bytes: Ints
    seq: Ints
    step: Ints
    start: Ints
    end: Ints


@dataclass
class _RecordCollector:
    """Gathers a rank's lines, a batch at a time, so that only one batch is ever held as Python objects."""

    header: LogHeader | None = None
    restarted: bool = False
    dropped: int = 0
    failed: int = 0
    absent: dict[str, str] = field(default_factory=dict)
    group_numbers: dict[GroupKey, int] = field(default_factory=dict)
    labels: dict[GroupKey, str] = field(default_factory=dict)
    peers: set[int] = field(default_factory=set)
    profiled: set[tuple[int, int]] = field(default_factory=set)
    _group_by_name: dict[str, int] = field(default_factory=dict)  # a name may be used again, for other members
    _tables: list[Ints] = field(default_factory=list)

    def add(self, batch: list[Line]) -> None:
        rows: list[tuple[int, ...]] = []
        for line in batch:
            if type(line) is CallLine:
                if line.kind in POINT_TO_POINT and line.peer is not None:
                    self.peers.add(line.peer)
                if line.error is not None:
                    self.failed += 1
                elif line.end_ns >= line.start_ns and line.group in self._group_by_name:
                    rows.append(_call_row(line, self._group_by_name[line.group]))
            elif type(line) is GroupLine:
                key = GroupKey(line.name, members_of(line.ranks))
                self._group_by_name[line.name] = self.group_numbers.setdefault(key, len(self.group_numbers))
                self.labels[key] = line.description
            elif type(line) is State:
                self.dropped, self.absent = line.dropped, line.absent
                self.profiled.update(line.profiled)
            elif type(line) is LogHeader:
                if self.header and self.header.started_ns != line.started_ns:
                    self.restarted = True
                    rows.clear()
                    self._tables.clear()
                self.header = line
        self._tables.append(np.array(rows, np.int64).reshape(-1, len(_CallColumns._fields)))

    def take_calls(self) -> _CallColumns:
        """Hands the calls over and keeps no copy, since they can be large."""
        table = np.concatenate(self._tables)
        self._tables.clear()
        return _in_one_count(table)


def _in_one_count(table: Ints) -> _CallColumns:
    """When `rankwise record` finds out what a step is, it goes back to a lower number.

    Updates that turned out to be parts of iterations get their iteration's number. Other calls from before are dropped.
    """
    columns = _CallColumns(*table.T)
    if not (counted_from_ns := _last_recount_ns(columns)):
        return columns
    is_before = columns.start < counted_from_ns
    before, after = table[is_before], table[~is_before]
    before = before[_CallColumns(*before.T).start >= _last_recount_ns(_CallColumns(*before.T))]
    step = _CallColumns._fields.index("step")
    if len(before) and len(after) and (iterations := int(after[:, step].min())) > 0:
        updates = int(before[:, step].max()) + 1
        if updates > iterations and not updates % iterations:
            before[:, step] //= updates // iterations
            after = np.concatenate([before, after])
    return _CallColumns(*after.T)


def _last_recount_ns(columns: _CallColumns) -> int:
    """0 if the steps were never counted afresh."""
    collectives = np.flatnonzero(~_is_point_to_point(columns))
    rows = collectives[np.lexsort((columns.seq[collectives], columns.group[collectives]))]
    goes_back = (np.diff(columns.step[rows]) < 0) & (np.diff(columns.group[rows]) == 0)
    if not goes_back.any():
        return 0
    # A group that is seldom used shows it late, so the moment is the latest call that is known to be from before it.
    return int(columns.start[rows[:-1][goes_back]].max()) + 1


def _is_point_to_point(columns: _CallColumns) -> Mask:
    return np.isin(columns.kind, [_KIND_INDEX[kind] for kind in POINT_TO_POINT])


def _call_row(call: CallLine, group: int) -> tuple[int, ...]:
    """A row of `_CallColumns`."""
    flags = 0
    if call.is_async:
        flags |= _ASYNC
    if call.ends_at_wait:
        flags |= _ENDS_AT_WAIT
    if call.clock != Clock.HOST:
        flags |= _ON_DEVICE
    if call.clock not in Clock.WITH_END:
        flags |= _HAS_NO_END
    if call.clock == Clock.LAUNCH:
        flags |= _ONLY_LAUNCHED
    return group, _KIND_INDEX[call.kind], flags, call.size_bytes, call.seq, call.step, call.start_ns, call.end_ns


def summarise(batches: Iterable[list[Line]], most_calls: int) -> RecordSummary | None:
    """Keeps about `most_calls` calls. None if the records have no header."""
    records = _RecordCollector()
    for batch in batches:
        records.add(batch)
    if records.header is None:
        return None
    columns = records.take_calls()
    free_so_far = _free_so_far(columns.start, columns.end)
    has_steps = bool(columns.step.any())
    kept_share = most_calls / max(len(columns.seq), 1)

    keys = list(records.group_numbers)
    calls, counts = {}, {}
    for group, rows in groups(np.where(_is_point_to_point(columns), -1, columns.group)):
        if group < 0:
            continue
        group_calls = _group_calls(columns, rows, free_so_far=free_so_far, has_steps=has_steps)
        count = len(group_calls.seq)
        kept = _kept(group_calls.seq, max(kept_share, _LEAST_BLOCKS * _BLOCK / count))
        calls[keys[group]] = group_calls.select(kept)
        counts[keys[group]] = count
    steps, step_ns = _steps(columns.step, columns.start)
    return RecordSummary(
        header=records.header,
        calls=calls,
        counts=counts,
        labels=records.labels,
        peers=frozenset(records.peers),
        on_device=bool((columns.flags & _ON_DEVICE).any()),
        steps=steps,
        step_ns=step_ns,
        step_times=_step_times(records, columns, free_so_far, most=max(most_calls, _LEAST_STEPS_KEPT)),
        dropped=records.dropped,
        failed=records.failed,
        restarted=records.restarted,
        absent=records.absent,
    )


def _step_times(records: _RecordCollector, columns: _CallColumns, free_so_far: Ints, most: int) -> StepTimes:
    assert records.header
    number, position = np.unique(columns.step, return_inverse=True)
    end_ns, outside_ns = (
        np.maximum.accumulate(max_by(position, times, len(number))) for times in (columns.end, free_so_far)
    )
    profiled = (
        step for first, last in records.profiled for step in range(first, min(last, first + MOST_STEPS + 1) + 1)
    )
    return StepTimes(number[-most:], end_ns[-most:], outside_ns[-most:], records.header.started_ns, frozenset(profiled))


def _group_calls(columns: _CallColumns, rows: Ints, *, free_so_far: Ints, has_steps: bool) -> Calls:
    """One group's calls, which are these rows, in order of `seq` and with each number once."""
    seq, step, start, end = columns.seq, columns.step, columns.start, columns.end
    rows = rows[np.unique(seq[rows], return_index=True)[1]]
    before = np.append(rows[0], rows[:-1])
    follows = seq[rows] == seq[before] + 1
    # The rank need not have waited for the one before if that was asynchronous in the same step, or is still running.
    after_async = ((columns.flags[before] & _ASYNC) != 0) & (step[rows] == step[before]) & has_steps
    still_running = end[before] > start[rows]
    return Calls(
        seq=seq[rows],
        kind=columns.kind[rows].astype(np.int8),
        size_bytes=columns.size_bytes[rows],
        step=step[rows],
        start=start[rows],
        end=end[rows],
        exact_end=(columns.flags[rows] & (_ENDS_AT_WAIT | _HAS_NO_END)) == 0,
        has_end=(columns.flags[rows] & _HAS_NO_END) == 0,
        has_arrival=(columns.flags[rows] & _ONLY_LAUNCHED) == 0,
        interval=np.where(follows, np.maximum(start[rows] - start[before], 0), 0),
        free=np.maximum(free_so_far[rows] - free_so_far[before], 0),
        carries=follows & (after_async | still_running),
    )


def _free_so_far(start: Ints, end: Ints) -> Ints:
    """At each call, how long the rank has so far had nothing in flight."""
    if not len(start):
        return start
    busy_start, busy_end = union(start, end + 1)
    free_before_busy = np.append(0, np.cumsum(busy_start[1:] - busy_end[:-1]))
    return free_before_busy[np.searchsorted(busy_start, start, "right") - 1]


def _kept(seq: Ints, share: float) -> Mask:
    """The same blocks on every rank, spread evenly and in no rhythm that a job could share."""
    return (seq // _BLOCK * _GOLDEN_RATIO) % 1 < share


def _steps(step: Ints, start: Ints) -> tuple[int, float | None]:
    """Their number and mean length. The first holds the start-up, and the last whatever followed the training."""
    if not len(step):
        return 0, None
    first, last = int(step.min()) + 1, int(step.max()) - 1
    if first >= last:
        return 0, None
    first_began, last_began = int(start[step >= first].min()), int(start[step >= last].min())
    return last - first + 2, (last_began - first_began) / (last - first)
