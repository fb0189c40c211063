"""Streams one profiler file into columns."""

import struct
from collections import Counter
from dataclasses import replace
from itertools import compress
from typing import Any, BinaryIO

import msgspec
import numpy as np

from rankwise.core.arrays import NEVER, Ints, changes, median, take
from rankwise.core.compression import text_chunks
from rankwise.traces import vocabulary
from rankwise.traces.arithmetic import PRODUCTS
from rankwise.traces.columns import DEVICE_ROLES, LAUNCH_ROLES, Activity, Damage, Events, Role, Trace
from rankwise.traces.comms import find_comms
from rankwise.traces.header import parse_header, whole_number
from rankwise.traces.inputs import InputTable
from rankwise.traces.kineto.comm_args import CommArgs, decode_comm_args
from rankwise.traces.kineto.events import Span, decode_each
from rankwise.traces.kineto.splitter import EventBatch, EventStream
from rankwise.traces.kineto.times import TimeReader
from rankwise.traces.memory import MemoryWatch

BAD_TIME = "bad time"
_LONG_FRAME_NS = 400_000  # a shorter Python frame cannot hold a pause
_DAY_NS = 86_400 * 10**9
# Of the start, length, kind, role and correlation.
_COLUMN_TYPES: tuple[Any, ...] = (np.int64, np.int64, np.int32, np.int8, np.int64)
_SpanKey = tuple[str, str, int | str, int | str]


class _LaunchArgs(msgspec.Struct, gc=False):
    correlation: Any = -1
    collective: Any = msgspec.field(default=None, name="Collective name")


_links = msgspec.json.Decoder(list[_LaunchArgs])


class _Kinds(dict[_SpanKey, int]):
    """Numbers each distinct name, category, process and thread, so that each is classified only once."""

    def __init__(self) -> None:
        super().__init__()
        self.roles = bytearray()
        self.is_product = bytearray()
        self.is_plain_frame = bytearray()
        self.name_ids: list[int] = []
        self.lane_ids: list[int] = []
        self.names: dict[str, int] = {}
        self.lanes: dict[tuple[int | str, int | str], int] = {}
        self.activities: dict[int, Activity] = {}
        self._role_cache: dict[tuple[str, str], Role] = {}

    def __missing__(self, key: _SpanKey) -> int:
        name, category, pid, tid = key
        name_id = self.names.setdefault(name, len(self.names))
        if (role := self._role_cache.get((category, name))) is None:
            role = self._role_cache[category, name] = vocabulary.role_of(category, name)
            if activity := vocabulary.activity_of(role, name):
                self.activities[name_id] = activity
        self.roles.append(role)
        self.is_product.append(role is Role.OPERATOR and name in PRODUCTS)
        self.is_plain_frame.append(role is Role.PYTHON and name_id not in self.activities)
        self.name_ids.append(name_id)
        self.lane_ids.append(self.lanes.setdefault((pid, vocabulary.true_thread(tid)), len(self.lanes)))
        self[key] = len(self)
        return len(self) - 1


class _TraceBuilder:
    def __init__(self, every_input: bool, every_frame: bool) -> None:
        self.every_input, self.every_frame = every_input, every_frame
        self.inputs = InputTable()
        self.input_columns: list[Ints] = [np.zeros((3, 0), np.int64)]  # position in the file, inputs, sequence number
        self.kinds = _Kinds()
        self.clock = TimeReader()
        self.columns = [bytearray() for _ in _COLUMN_TYPES]  # which grow in place
        self.comm_args: dict[int, CommArgs] = {}
        self.span_count = 0
        self.event_count = 0

    def add(self, batch: EventBatch) -> None:
        self.event_count += len(batch.events)
        spans = [event for event in batch.events if type(event) is Span]
        if not spans:
            return
        kinds = self.kinds
        numbers = [kinds[span.name, span.cat, span.pid, span.tid] for span in spans]
        kind = np.frombuffer(struct.pack(f"{len(spans)}i", *numbers), np.int32)
        role = np.frombuffer(kinds.roles, np.int8)[kind]
        start, length = self.clock.read(spans, batch.text)
        idle = np.frombuffer(kinds.is_plain_frame, bool)[kind] & (start != NEVER) & (length < _LONG_FRAME_NS)
        if not self.every_frame and idle.any():
            # Those at the edges stay, so that the trace begins, ends and is cut off where it would with all of them.
            idle[[np.where(idle & (start > 0), start, -NEVER).argmin(), (start + length).argmax(), -1]] = False
            idle &= start > 0
            spans = list(compress(spans, (~idle).tolist()))
            kind, role, start, length = (column[~idle] for column in (kind, role, start, length))
        correlation = np.full(len(spans), -1)
        if linked := np.flatnonzero(role >= Role.LAUNCH).tolist():
            links = decode_each(_links, [spans[row].args for row in linked], _LaunchArgs())
            correlation[linked] = _correlations(links)
            if any(link.collective for link in links):  # a kernel that names its collective is one, whatever its name
                named = np.array([row for row, link in zip(linked, links, strict=True) if link.collective])
                role[named[role[named] == Role.COMPUTE]] = Role.COMM
        for row in np.flatnonzero((role == Role.COMM) | ((role >= Role.COMM_CALL) & (role <= Role.HOST_COMM))).tolist():
            self.comm_args[self.span_count + row] = decode_comm_args(spans[row].args)
        shaped = np.frombuffer(kinds.is_product, bool)[kind]
        if rows := np.flatnonzero(
            (role == Role.OPERATOR) | (role == Role.WRAPPER) if self.every_input else shaped
        ).tolist():
            columns = self.inputs.read([spans[row].args for row in rows])
            self.input_columns.append(np.array([np.add(rows, self.span_count), *columns]))
        added: tuple[Ints, ...] = (start, length, kind, role, correlation)
        for column, own, dtype in zip(self.columns, added, _COLUMN_TYPES, strict=True):
            column += own.astype(dtype, copy=False).tobytes()
        self.span_count += len(spans)


def read_trace(file: BinaryIO, every_input: bool = False, every_frame: bool = False) -> Trace:
    """By default, keeps the inputs of only products and convolutions, and only frames that are long or an activity.

    Raises NotATraceError for a file of another kind.
    """
    builder = _TraceBuilder(every_input, every_frame)
    stream, memory = EventStream(text_chunks(file)), MemoryWatch()
    for batch in stream:
        builder.add(batch)
        memory.add(batch)
    repairs = Counter(stream.repairs)
    events, file_rows, origin_ns = _sorted_events(builder, repairs)
    header = parse_header(stream.before, stream.after)
    described = events.rows(Role.COMM, Role.COMM_CALL, Role.COMM_RECORD, Role.COMM_NOTE, Role.HOST_COMM)
    args = {
        row: builder.comm_args[at] for row, at in zip(described.tolist(), file_rows[described].tolist(), strict=True)
    }
    damage = Damage(dict(+repairs), builder.event_count, stream.broken, doubled=b'"traceEvents"' in stream.after)
    if not stream.closed:
        damage = replace(damage, stopped=stream.broken or "it ends early", whole_until_ns=_reached(events, file_rows))
    step_names = set(events.name[events.role == Role.STEP].tolist())
    return Trace(
        header=header,
        origin_ns=origin_ns,
        events=events,
        inputs=builder.inputs.inputs,
        parts=find_comms(events, args, header, stream.closed),
        activities=[builder.kinds.activities.get(name) for name in range(len(events.names))],
        step_numbers={name: vocabulary.step_number(events.names[name]) or 0 for name in step_names},
        damage=damage,
        peak_memory=memory.peak,
    )


def _correlations(links: list[_LaunchArgs]) -> Ints:
    values = [link.correlation for link in links]
    try:
        return np.frombuffer(struct.pack(f"{len(values)}q", *values), np.int64)
    except struct.error:
        numbers = (whole_number(value, 2**128) for value in values)
        return np.array([-1 if number is None else number % 2**63 for number in numbers])


def _sorted_events(builder: _TraceBuilder, repairs: Counter[str]) -> tuple[Events, Ints, int]:
    """The events, each one's position among the file's spans, and the timestamp that became time 0."""
    start, length, kind, role, correlation = (np.frombuffer(builder.columns.pop(0), dtype) for dtype in _COLUMN_TYPES)
    wanted = role != Role.IGNORED
    sane = wanted & (start != NEVER)
    middle = int(median(start[sane][:: max(len(start) // 1000, 1)]))
    # Some writers put 0 for a time that they failed to take.
    sane &= (
        (middle - 30 * _DAY_NS < start) & (start < middle + 30 * _DAY_NS) & ((start != 0) | (middle < _DAY_NS // 24))
    )
    repairs[BAD_TIME] += int(wanted.sum() - sane.sum())
    start[~sane] = -NEVER
    rows = _start_order(start, length)[: sane.sum()].astype(np.int32)
    origin_ns = int(start[rows[0]]) if len(rows) else 0
    # One column at a time, so that each is freed before the next is copied.
    start = start[rows]
    start -= origin_ns
    length = length[rows]
    length += start
    correlation = correlation[rows]
    kind, role, kinds = kind[rows], role[rows], builder.kinds
    described, *columns = np.concatenate(builder.input_columns, 1)
    inputs: Ints = np.zeros(len(sane), np.int16 if len(builder.inputs.inputs) < 2**15 else np.int32)
    inputs[described] = columns[0]
    sequence = np.broadcast_to(np.int32(-1), len(rows))
    if builder.every_input:
        sequence = np.full(len(sane), -1, np.int32)
        sequence[described] = np.where(columns[1] < 0, -1, columns[1] % 2**31)
        sequence = sequence[rows]
    events = Events(
        start=start,
        end=length,
        role=role,
        name=np.array(kinds.name_ids, np.int32)[kind],
        lane=np.array(kinds.lane_ids, np.int32)[kind],
        launch=np.full(len(rows), -1, np.int32),
        correlation=correlation,
        inputs=inputs[rows],
        sequence=sequence,
        names=list(kinds.names),
        lanes=list(kinds.lanes),
    )
    _link_launches(events)
    return events, rows, origin_ns


def _start_order(start: Ints, length: Ints) -> Ints:
    """Sort by start, longest first. Files are runs of sorted events, so only the few ties need the second key."""
    order = np.argsort(start, kind="stable")
    same = ~changes(start[order])[1:]
    tied = np.flatnonzero(np.append(same, False) | np.append(False, same)) if same.any() else order[:0]
    order[tied] = order[tied][np.lexsort((-length[order[tied]], start[order[tied]]))]
    return order


def _link_launches(events: Events) -> None:
    calls = np.flatnonzero(events.has_role(*LAUNCH_ROLES) & (events.correlation >= 0))
    calls = calls[np.argsort(events.correlation[calls], kind="stable")]
    work = events.rows(*DEVICE_ROLES)
    found = take(calls, np.searchsorted(events.correlation[calls], events.correlation[work], "right") - 1, -1)
    events.launch[work] = np.where(take(events.correlation, found, -2) == events.correlation[work], found, -1)


def _reached(events: Events, file_rows: Ints) -> int:
    """How far a file that ends early got: the time of the last event in it, or of that event's launch.

    Kineto writes operators, then Python frames, then device work, each in order of time.
    """
    if not len(file_rows):
        return 0
    last = int(file_rows.argmax())
    if events.role[last] == Role.PYTHON and len(events.rows(Role.OPERATOR)) and not len(events.rows(*DEVICE_ROLES)):
        last = int(np.where(events.role == Role.PYTHON, -1, file_rows).argmax())
    return int(events.start[events.launch[last] if events.launch[last] >= 0 else last])
