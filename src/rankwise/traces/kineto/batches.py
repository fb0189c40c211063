"""Turns a batch of decoded events into columns.

This is the hot path. Each batch becomes arrays at once, each distinct name is classified only once, and an event's args
are decoded only if its role needs them.
"""

import re
import struct
import sys
from collections import defaultdict
from itertools import compress
from typing import Any, NamedTuple

import msgspec
import numpy as np

from rankwise.core.arrays import NEVER, Ints, Mask
from rankwise.traces import vocabulary
from rankwise.traces.arithmetic import PRODUCTS
from rankwise.traces.captures import CAPTURE_BEGIN
from rankwise.traces.columns import DEVICE_ROLES, LAUNCH_ROLES, Lane, Role
from rankwise.traces.inputs import Inputs, InputTable
from rankwise.traces.kineto.events import DECODE_ERRORS, Instant, Span, decode_each
from rankwise.traces.kineto.inputs import read_inputs
from rankwise.traces.kineto.memory import MemoryWatch
from rankwise.traces.kineto.splitter import EventBatch
from rankwise.traces.kineto.times import TimeReader
from rankwise.traces.parts.comm_args import COMM_ROLES, NO_COMM_ARGS, CommArgs
from rankwise.traces.values import whole_number

_LONG_FRAME_NS = 400_000  # a shorter Python frame cannot hold a pause
_MOVED_STREAM = re.compile(r"(\d{1,15})(?:_hack)+")

# By role: which args are worth decoding.
# By role.
_HAS_COMM_ARGS = np.isin(range(len(Role)), COMM_ROLES)
_HAS_CORRELATION = np.isin(range(len(Role)), (*LAUNCH_ROLES, *DEVICE_ROLES))
_HAS_INPUTS = np.isin(range(len(Role)), (Role.OPERATOR, Role.WRAPPER))

_NO_INPUTS = np.zeros((3, 0), np.int64)

_Track = tuple[str, int | str, int | str]  # category, process and thread


class SpanKind(NamedTuple):
    name: str
    role: Role
    lane: Lane


class SpanBatch(NamedTuple):
    """Its reader numbers kinds and inputs as they first appear, and each batch brings those that are new."""

    new_kinds: list[SpanKind]
    new_inputs: list[Inputs]
    # By span.
    start: Ints
    length: Ints
    kind: Ints
    role: Ints
    correlation: Ints
    # For the few spans that have them.
    inputs: Ints  # a row each of their positions, their inputs' numbers, and autograd's sequence numbers
    comm_args: dict[int, CommArgs]
    launched_kernels: dict[int, str]


class _LaunchArgs(msgspec.Struct, gc=False):
    correlation: Any = -1
    collective: Any = msgspec.field(default=None, name="Collective name")


class _KernelArg(msgspec.Struct, gc=False):
    kernel: str = ""


_kernel_arg_decoder = msgspec.json.Decoder(list[_KernelArg])
_launch_args_decoder = msgspec.json.Decoder(list[_LaunchArgs])
_comm_args_decoder = msgspec.json.Decoder(CommArgs)


class _Kinds:
    """Numbers the kinds of span as they first appear, and classifies each once."""

    def __init__(self) -> None:
        self.new: list[SpanKind] = []
        self.has_capture = False  # of a graph, so far
        self.numbers: dict[_Track, dict[str, int]] = defaultdict(dict)  # then by name
        # By kind. These are bytes so that NumPy can index them without a copy.
        self.roles = bytearray()
        self.has_needed_inputs = bytearray()
        self.is_plain_frame = bytearray()  # a Python frame that is no activity

    def add(self, span: Span) -> int:
        name, kind = span.name, len(self.roles)
        role = vocabulary.role_of(span.cat, name)
        self.has_capture |= CAPTURE_BEGIN in name
        self.new.append(SpanKind(name, role, (span.pid, _true_thread(span.tid))))
        self.roles.append(role)
        self.has_needed_inputs.append((role is Role.OPERATOR and name in PRODUCTS) or name == vocabulary.GRADIENT_READY)
        self.is_plain_frame.append(role is Role.PYTHON and not vocabulary.activity_of(role, name))
        self.numbers[span.cat, span.pid, span.tid][name] = kind
        return kind


class _SortedEvents(NamedTuple):
    instants: list[Instant]
    spans: list[Span]
    # By span.
    kinds: list[int]
    starts_us: list[float]
    lengths_us: list[float]


def _sort_out(events: list[Any], known: _Kinds) -> _SortedEvents:
    """This is the only loop over all of a file's events, so it does all that each needs in one visit."""
    instants, spans, kinds, starts_us, lengths_us = found = _SortedEvents([], [], [], [], [])
    category = process = thread = None
    for event in events:
        if type(event) is Span:
            # Spans come in long runs on one track, and comparing is quicker than hashing.
            if event.tid != thread or event.cat != category or event.pid != process:
                category, process, thread = event.cat, event.pid, event.tid
                kind_by_name = known.numbers[category, process, thread]
            try:
                kinds.append(kind_by_name[event.name])
            except KeyError:
                kinds.append(known.add(event))
            spans.append(event)
            starts_us.append(event.ts)
            lengths_us.append(event.dur)
        elif type(event) is Instant:
            instants.append(event)
    return found


class BatchReader:
    """By default, keeps the inputs of only products and convolutions, and only frames that are long or an activity."""

    def __init__(self, *, every_input: bool, every_frame: bool) -> None:
        self._every_input = every_input
        self._every_frame = every_frame
        self._inputs = InputTable()
        self._kinds = _Kinds()
        self.times = TimeReader()
        self.memory = MemoryWatch()
        self.event_count = 0  # of every phase, kept or not

    @property
    def reads_launched_kernels(self) -> bool:
        """They are of use only from a graph's capture on."""
        return self._every_input and self._kinds.has_capture

    def read(self, batch: EventBatch) -> SpanBatch | None:
        kinds = self._kinds
        instants, spans, numbers, starts_us, lengths_us = _sort_out(batch.events, kinds)
        self.event_count += len(batch.events)
        self.memory.add(instants)
        if not spans:
            return None
        kind = np.frombuffer(struct.pack(f"{len(spans)}i", *numbers), np.int32)  # faster than np.array
        start, length = self.times.read(starts_us, lengths_us, batch.text)
        if not self._every_frame:
            dropped = _droppable_frames(np.frombuffer(kinds.is_plain_frame, bool).take(kind), start, length)
            if dropped.any():
                kept = ~dropped
                spans = list(compress(spans, kept.tolist()))
                kind, start, length = kind[kept], start[kept], length[kept]
        role = np.frombuffer(kinds.roles, np.int8).take(kind)
        correlation, named_collectives = _read_launch_args(spans, role)
        role[named_collectives] = Role.COMM

        known_inputs = len(self._inputs.inputs)
        inputs = self._read_inputs(spans, kind, role)
        new_kinds, kinds.new = kinds.new, []
        return SpanBatch(
            new_kinds=new_kinds,
            new_inputs=self._inputs.inputs[known_inputs:],
            start=start,
            length=length,
            kind=kind,
            role=role,
            correlation=correlation,
            inputs=inputs,
            comm_args={
                row: _read_comm_args(spans[row].args) for row in _HAS_COMM_ARGS.take(role).nonzero()[0].tolist()
            },
            launched_kernels=_read_launched_kernels(spans, role) if self.reads_launched_kernels else {},
        )

    def _read_inputs(self, spans: list[Span], kind: Ints, role: Ints) -> Ints:
        if self._every_input:
            rows = _HAS_INPUTS.take(role).nonzero()[0].tolist()
        else:
            rows = np.frombuffer(self._kinds.has_needed_inputs, bool).take(kind).nonzero()[0].tolist()
        if not rows:
            return _NO_INPUTS
        return np.array([rows, *read_inputs(self._inputs, [spans[row].args for row in rows])])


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


def _read_launched_kernels(spans: list[Span], role: Ints) -> dict[int, str]:
    rows = np.flatnonzero(role == Role.LAUNCH).tolist()
    named = decode_each(_kernel_arg_decoder, [spans[row].args for row in rows], _KernelArg())
    return {row: sys.intern(args.kernel) for row, args in zip(rows, named, strict=True) if args.kernel}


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
