"""Turns spans, in whatever order a file has them, into `Events`.

A reader appends batches of spans to a `SpanTable`. The table then drops those with no role or an impossible time,
sorts the rest by start, and ties each piece of device work to the call that has the same correlation id.
"""

from typing import Any, NamedTuple

import numpy as np

from rankwise.core.arrays import NEVER, Ints, Mask, changes, median, take
from rankwise.traces.columns import DEVICE_ROLES, LAUNCH_ROLES, Activity, Events, Lane, Role
from rankwise.traces.vocabulary import activity_of

_HOUR_NS = 3600 * 10**9
# A start that is further than this from the trace's median start is taken for damage.
_FURTHEST_START_NS = 30 * 24 * _HOUR_NS
_MEDIAN_SAMPLE_SIZE = 1000
# Of the start, length, kind, role and correlation.
_COLUMN_TYPES: tuple[Any, ...] = (np.int64, np.int64, np.int32, np.int8, np.int64)


class SortedSpans(NamedTuple):
    events: Events
    positions: Ints  # by event: its position among the spans, in the order they were appended
    origin_ns: int  # the timestamp that became time 0
    bad_times: int  # how many spans were dropped for an impossible time


class SpanTable:
    """Collects one trace's spans as columns.

    A span's name and lane are stored as one number, its kind, so that a reader needs one look-up for each span.
    """

    def __init__(self) -> None:
        self.span_count = 0
        self.activities: dict[int, Activity] = {}  # by name id
        self._name_ids: dict[str, int] = {}
        self._lane_ids: dict[Lane, int] = {}
        self._name_of_kind: list[int] = []
        self._lane_of_kind: list[int] = []
        self._columns = [bytearray() for _ in _COLUMN_TYPES]  # which grow in place
        # Few spans have inputs, so these blocks list only those: a row each of positions, inputs and sequence numbers.
        self._input_blocks: list[Ints] = [np.zeros((3, 0), np.int64)]

    def add_name(self, name: str, role: Role) -> int:
        """The name's id. Also notes the activity that the name stands for in this role, if any."""
        name_id = self._name_ids.setdefault(name, len(self._name_ids))
        if activity := activity_of(role, name):
            self.activities[name_id] = activity
        return name_id

    def activities_by_name(self) -> list[Activity | None]:
        return [self.activities.get(name_id) for name_id in range(len(self._name_ids))]

    def add_kind(self, name_id: int, lane: Lane) -> int:
        """A new kind, for spans with this name on this lane. Kinds count from 0."""
        self._name_of_kind.append(name_id)
        self._lane_of_kind.append(self._lane_ids.setdefault(lane, len(self._lane_ids)))
        return len(self._name_of_kind) - 1

    def append(self, *, start: Ints, length: Ints, kind: Ints, role: Ints, correlation: Ints) -> None:
        """Adds a batch. Times are nanoseconds; an unknown start is NEVER, and a missing correlation id is -1."""
        batch = (start, length, kind, role, correlation)
        for column, values, dtype in zip(self._columns, batch, _COLUMN_TYPES, strict=True):
            column += values.astype(dtype, copy=False).tobytes()
        self.span_count += len(start)

    def add_inputs(self, positions: Ints, inputs: Ints | list[int], sequence: Ints | list[int]) -> None:
        """For the spans at these positions: an index into the trace's inputs, and autograd's sequence number or -1."""
        self._input_blocks.append(np.array([positions, inputs, sequence]))

    def sort(self, *, keep_sequence: bool) -> SortedSpans:
        """Call this once, at the end: it frees the table's columns as it goes."""
        start, length, kind, role, correlation = (np.frombuffer(self._columns.pop(0), dtype) for dtype in _COLUMN_TYPES)
        wanted = role != Role.IGNORED
        kept = _with_possible_start(start, wanted)
        start[~kept] = -NEVER  # so that the others sort last, and can be cut off
        positions = _start_order(start, length)[: kept.sum()].astype(np.int32)
        origin_ns = int(start[positions[0]]) if len(positions) else 0

        # One column at a time and in place, so that each is freed before the next is copied.
        start = start[positions]
        start -= origin_ns
        end = length[positions]
        del length
        end += start
        correlation = correlation[positions]
        kind, role = kind[positions], role[positions]
        inputs, sequence = self._input_columns(positions, keep_sequence)

        events = Events(
            start=start,
            end=end,
            role=role,
            name=np.array(self._name_of_kind, np.int32)[kind],
            lane=np.array(self._lane_of_kind, np.int32)[kind],
            launch=np.full(len(positions), -1, np.int32),
            correlation=correlation,
            inputs=inputs,
            sequence=sequence,
            names=list(self._name_ids),
            lanes=list(self._lane_ids),
        )
        _link_launches(events)
        return SortedSpans(events, positions, origin_ns, bad_times=int(wanted.sum() - kept.sum()))

    def _input_columns(self, positions: Ints, keep_sequence: bool) -> tuple[Ints, Ints]:
        """The `inputs` and `sequence` columns for the spans at these positions."""
        with_inputs, input_ids, numbers = np.concatenate(self._input_blocks, 1)
        fits_int16 = input_ids.max(initial=0) < np.iinfo(np.int16).max
        inputs: Ints = np.zeros(self.span_count, np.int16 if fits_int16 else np.int32)
        inputs[with_inputs] = input_ids
        if not keep_sequence:
            return inputs[positions], np.broadcast_to(np.int32(-1), len(positions))  # which takes no memory
        sequence = np.full(self.span_count, -1, np.int32)
        sequence[with_inputs] = np.where(numbers < 0, -1, numbers % 2**31)
        return inputs[positions], sequence[positions]


def _with_possible_start(start: Ints, wanted: Mask) -> Mask:
    """The wanted spans that began at a time near the others'."""
    possible = wanted & (start != NEVER)
    stride = max(len(start) // _MEDIAN_SAMPLE_SIZE, 1)
    middle = int(median(start[possible][::stride]))
    possible &= (middle - _FURTHEST_START_NS < start) & (start < middle + _FURTHEST_START_NS)
    # Some writers put 0 for a time that they failed to take. It can be a real time only if the others are near it.
    if middle >= _HOUR_NS:
        possible &= start != 0
    return possible


def _start_order(start: Ints, length: Ints) -> Ints:
    """Sort by start, longest first. Files are runs of sorted events, so only the few ties need the second key."""
    order = np.argsort(start, kind="stable")
    same_as_next = ~changes(start[order])[1:]
    if same_as_next.any():
        tied = np.flatnonzero(np.append(same_as_next, False) | np.append(False, same_as_next))
        tied_spans = order[tied]
        order[tied] = tied_spans[np.lexsort((-length[tied_spans], start[tied_spans]))]
    return order


def _link_launches(events: Events) -> None:
    """Fills in `events.launch`. If several calls have the work's correlation id, the latest is its launch."""
    correlation = events.correlation
    calls = np.flatnonzero(events.has_role(*LAUNCH_ROLES) & (correlation >= 0))
    calls = calls[np.argsort(correlation[calls], kind="stable")]
    work = events.rows(*DEVICE_ROLES)
    nearest_call = take(calls, np.searchsorted(correlation[calls], correlation[work], "right") - 1, -1)
    same_id = take(correlation, nearest_call, -1) == correlation[work]
    events.launch[work] = np.where(same_id, nearest_call, -1)
