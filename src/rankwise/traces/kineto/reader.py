"""Streams one of Kineto's files into columns.

This is the hot path. Each batch of events becomes arrays at once, each distinct name is classified only once, and an
event's args are decoded only if its role needs them.
"""

import re
import struct
import sys
from itertools import compress
from typing import Any, BinaryIO

import msgspec
import numpy as np

from rankwise.core.arrays import NEVER, Ints, Mask
from rankwise.core.compression import text_chunks
from rankwise.inputs.sources import Source
from rankwise.traces import vocabulary
from rankwise.traces.arithmetic import PRODUCTS
from rankwise.traces.captures import CAPTURE_BEGIN
from rankwise.traces.columns import DEVICE_ROLES, LAUNCH_ROLES, Damage, Events, Role, Trace, role_table
from rankwise.traces.inputs import InputTable
from rankwise.traces.kineto.events import DECODE_ERRORS, Span, decode_each
from rankwise.traces.kineto.header import parse_header
from rankwise.traces.kineto.inputs import read_inputs
from rankwise.traces.kineto.memory import MemoryWatch
from rankwise.traces.kineto.repair import LOST
from rankwise.traces.kineto.splitter import EventBatch, EventStream
from rankwise.traces.kineto.times import TimeReader
from rankwise.traces.markers import step_numbers
from rankwise.traces.parts.comm_args import COMM_ROLES, NO_COMM_ARGS, CommArgs
from rankwise.traces.parts.finding import find_parts
from rankwise.traces.spans import SortedSpans, SpanTable
from rankwise.traces.values import whole_number

_LONG_FRAME_NS = 400_000  # a shorter Python frame cannot hold a pause
_MOVED_STREAM = re.compile(r"(\d{1,15})(?:_hack)+")

# By role: which args are worth decoding.
_HAS_COMM_ARGS = role_table(*COMM_ROLES)
_HAS_CORRELATION = role_table(*LAUNCH_ROLES, *DEVICE_ROLES)
_HAS_INPUTS = role_table(Role.OPERATOR, Role.WRAPPER)

_SpanKey = tuple[str, str, int | str, int | str]  # name, category, process and thread


class KinetoReader:
    """The `TraceReader` for the files that `torch.profiler` writes."""

    def recognises(self, source: Source) -> bool:
        """These traces have any name, compression and encoding, so only reading a file tells whether it is one."""
        return True

    def split(self, sources: list[Source], workers: int | None) -> tuple[list[Source], list[str]]:
        return sources, []

    def read(self, source: Source, *, every_input: bool, every_frame: bool) -> Trace:
        with source.open() as file:
            return read_trace(file, every_input=every_input, every_frame=every_frame)


def read_trace(file: BinaryIO, *, every_input: bool = False, every_frame: bool = False) -> Trace:
    """By default, keeps the inputs of only products and convolutions, and only frames that are long or an activity.

    Raises NotATraceError for a file of another kind.
    """
    stream = EventStream(text_chunks(file))
    builder = _TraceBuilder(every_input=every_input, every_frame=every_frame)
    memory = MemoryWatch()
    for batch in stream:
        builder.add(batch)
        memory.add(batch)
    spans = builder.table.sort(keep_sequence=every_input)
    events = spans.events
    header = parse_header(stream.before, stream.after)
    return Trace(
        header=header,
        origin_ns=spans.origin_ns,
        events=events,
        inputs=builder.input_table.inputs,
        parts=find_parts(events, builder.comm_args_by_row(spans), header, is_whole=stream.closed),
        activities=builder.table.activities_by_name(),
        step_numbers=step_numbers(events),
        damage=_damage(stream, spans, builder.event_count),
        peak_memory=memory.peak,
        launched_kernels=builder.launched_kernels_by_row(spans),
    )


class _LaunchArgs(msgspec.Struct, gc=False):
    correlation: Any = -1
    collective: Any = msgspec.field(default=None, name="Collective name")


class _KernelArg(msgspec.Struct, gc=False):
    kernel: str = ""


_kernel_arg_decoder = msgspec.json.Decoder(list[_KernelArg])
_launch_args_decoder = msgspec.json.Decoder(list[_LaunchArgs])
_comm_args_decoder = msgspec.json.Decoder(CommArgs)


class _Kinds(dict[_SpanKey, int]):
    """Each span's kind in the table. Only a key that is new runs any Python code, which classifies it."""

    def __init__(self, table: SpanTable) -> None:
        super().__init__()
        self._table = table
        self._classified: dict[tuple[str, str], tuple[int, Role]] = {}  # by category and name: the name's id and role
        self.has_capture = False  # of a graph, so far
        # By kind. These are bytes so that NumPy can index them without a copy.
        self.roles = bytearray()
        self.has_needed_inputs = bytearray()
        self.is_plain_frame = bytearray()  # a Python frame that is no activity

    def __missing__(self, key: _SpanKey) -> int:
        name, category, process, thread = key
        if (category, name) not in self._classified:
            role = vocabulary.role_of(category, name)
            self.has_capture |= CAPTURE_BEGIN in name
            self._classified[category, name] = (self._table.add_name(name, role), role)
        name_id, role = self._classified[category, name]
        self.roles.append(role)
        self.has_needed_inputs.append((role is Role.OPERATOR and name in PRODUCTS) or name == vocabulary.GRADIENT_READY)
        self.is_plain_frame.append(role is Role.PYTHON and name_id not in self._table.activities)
        self[key] = kind = self._table.add_kind(name_id, (process, _true_thread(thread)))
        return kind


class _TraceBuilder:
    """Fills a `SpanTable` batch by batch, and keeps the args that are needed later."""

    def __init__(self, *, every_input: bool, every_frame: bool) -> None:
        self._every_input = every_input
        self._every_frame = every_frame
        self.table = SpanTable()
        self.input_table = InputTable()
        self.event_count = 0  # of every phase, kept or not
        self._kinds = _Kinds(self.table)
        self._times = TimeReader()
        self._comm_args: dict[int, CommArgs] = {}  # by position in the table
        self._launched_kernels: dict[int, str] = {}  # likewise

    def add(self, batch: EventBatch) -> None:
        self.event_count += len(batch.events)
        spans = [event for event in batch.events if type(event) is Span]
        if not spans:
            return
        kinds = self._kinds
        numbers = [kinds[span.name, span.cat, span.pid, span.tid] for span in spans]
        kind = np.frombuffer(struct.pack(f"{len(spans)}i", *numbers), np.int32)  # faster than np.array
        start, length = self._times.read(spans, batch.text)
        if not self._every_frame:
            dropped = _droppable_frames(np.frombuffer(kinds.is_plain_frame, bool)[kind], start, length)
            if dropped.any():
                kept = ~dropped
                spans = list(compress(spans, kept.tolist()))
                kind, start, length = kind[kept], start[kept], length[kept]
        role = np.frombuffer(kinds.roles, np.int8)[kind]

        correlation, named_collectives = _read_launch_args(spans, role)
        role[named_collectives] = Role.COMM
        first_position = self.table.span_count
        for row in np.flatnonzero(_HAS_COMM_ARGS.take(role)).tolist():
            self._comm_args[first_position + row] = _read_comm_args(spans[row].args)
        wants_inputs = (
            _HAS_INPUTS.take(role) if self._every_input else np.frombuffer(kinds.has_needed_inputs, bool)[kind]
        )
        if rows := np.flatnonzero(wants_inputs).tolist():
            inputs, sequence = read_inputs(self.input_table, [spans[row].args for row in rows])
            self.table.add_inputs(np.add(rows, first_position), inputs, sequence)
        if self._every_input and kinds.has_capture and (rows := np.flatnonzero(role == Role.LAUNCH).tolist()):
            named = decode_each(_kernel_arg_decoder, [spans[row].args for row in rows], _KernelArg())
            for row, args in zip(rows, named, strict=True):
                if args.kernel:
                    self._launched_kernels[first_position + row] = sys.intern(args.kernel)
        self.table.append(start=start, length=length, kind=kind, role=role, correlation=correlation)

    def comm_args_by_row(self, spans: SortedSpans) -> dict[int, CommArgs]:
        rows = spans.events.rows(*COMM_ROLES)
        positions = spans.positions[rows].tolist()
        return {row: self._comm_args[position] for row, position in zip(rows.tolist(), positions, strict=True)}

    def launched_kernels_by_row(self, spans: SortedSpans) -> dict[int, str]:
        if not self._launched_kernels:
            return {}
        rows = np.flatnonzero(np.isin(spans.positions, list(self._launched_kernels))).tolist()
        return {row: self._launched_kernels[int(spans.positions[row])] for row in rows}


def _true_thread(thread: int | str) -> int | str:
    """SGLang's copies for Perfetto move a kernel that overlaps its neighbour from stream 7 to `7_hack`."""
    moved = _MOVED_STREAM.fullmatch(thread) if isinstance(thread, str) else None
    return int(moved[1]) if moved else thread


def _droppable_frames(is_plain_frame: Mask, start: Ints, length: Ints) -> Mask:
    """A batch's short Python frames. Those with a doubtful start stay, for the table to judge and count."""
    droppable = is_plain_frame & (start > 0) & (length < _LONG_FRAME_NS)
    if droppable.any():
        # Those at the edges stay, so that the trace begins, ends and is cut off where it would with all of them.
        first_to_start = int(np.where(droppable, start, -NEVER).argmin())
        last_to_end = int((start + length).argmax())
        last_in_file = -1
        droppable[[first_to_start, last_to_end, last_in_file]] = False
    return droppable


def _read_launch_args(spans: list[Span], role: Ints) -> tuple[Ints, list[int]]:
    """Each span's correlation id or -1, and the kernels whose args name a collective though their names do not."""
    correlation = np.full(len(spans), -1)
    rows = np.flatnonzero(_HAS_CORRELATION.take(role)).tolist()
    if not rows:
        return correlation, []
    decoded = decode_each(_launch_args_decoder, [spans[row].args for row in rows], _LaunchArgs())
    correlation[rows] = _correlation_ids([args.correlation for args in decoded])
    if not any(args.collective for args in decoded):
        return correlation, []
    named = np.array([row for row, args in zip(rows, decoded, strict=True) if args.collective])
    return correlation, named[role[named] == Role.COMPUTE].tolist()


def _read_comm_args(text: msgspec.Raw) -> CommArgs:
    try:
        return _comm_args_decoder.decode(bytes(text).decode("utf-8", "replace"))
    except DECODE_ERRORS:
        return NO_COMM_ARGS


def _correlation_ids(values: list[Any]) -> Ints:
    try:
        return np.frombuffer(struct.pack(f"{len(values)}q", *values), np.int64)
    except struct.error:  # one of them is not a 64-bit integer
        numbers = (whole_number(value, 2**128) for value in values)
        return np.array([-1 if number is None else number % 2**63 for number in numbers])


def _damage(stream: EventStream, spans: SortedSpans, event_count: int) -> Damage:
    stopped, whole_until_ns = stream.broken, None
    if not stream.closed:
        stopped = stream.broken or "it ends early"
        whole_until_ns = _time_reached(spans.events, spans.positions)
    return Damage(
        repairs={fault: number for fault, number in stream.repairs.items() if fault != LOST},
        event_count=event_count,
        lost_passages=stream.repairs[LOST],
        bad_times=spans.bad_times,
        stopped=stopped,
        whole_until_ns=whole_until_ns,
        doubled=b'"traceEvents"' in stream.after,
    )


def _time_reached(events: Events, positions: Ints) -> int:
    """How far a file that ends early got: the time of the last event in it, or of that event's launch.

    Kineto writes operators, then Python frames, then device work, each in order of time.
    """
    if not len(positions):
        return 0
    last = int(positions.argmax())
    if events.role[last] == Role.PYTHON and len(events.rows(Role.OPERATOR)) and not len(events.rows(*DEVICE_ROLES)):
        # The cut fell among the frames, so the operators before them are all there.
        last = int(np.where(events.role == Role.PYTHON, -1, positions).argmax())
    launch = events.launch[last]
    return int(events.start[launch if launch >= 0 else last])
