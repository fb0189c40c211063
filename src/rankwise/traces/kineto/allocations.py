"""Reads a trace's allocations and frees, with the host's spans that they happen inside."""

from array import array
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple

import msgspec

from rankwise.core.compression import text_chunks
from rankwise.traces import vocabulary
from rankwise.traces.columns import Role
from rankwise.traces.header import Header
from rankwise.traces.kineto.events import DECODE_ERRORS, NO_ARGS, Instant, Span, decode_each
from rankwise.traces.kineto.header import own_notes, parse_header
from rankwise.traces.kineto.splitter import EventBatch, EventStream
from rankwise.traces.values import whole_number

_HOST_ROLES = {Role.STEP, Role.OPERATOR, Role.WRAPPER, Role.ANNOTATION, Role.PYTHON, Role.COMM_CALL, Role.HOST_COMM}
_MOST_BYTES = 2**50
_LATEST_US = 4e15


class MemoryEvent(NamedTuple):
    time_us: float
    thread: int
    size_bytes: int  # below 0 for a free
    address: int | None  # these three are not in traces of 2021
    allocated_bytes: int | None  # the allocator's totals, after the event
    reserved_bytes: int | None
    line: str  # where rankwise recorded it


@dataclass
class HostSpans:
    """As columns, in the file's order."""

    start_us: "array[float]" = field(default_factory=lambda: array("d"))
    end_us: "array[float]" = field(default_factory=lambda: array("d"))
    thread: "array[int]" = field(default_factory=lambda: array("i"))
    name: "array[int]" = field(default_factory=lambda: array("i"))  # index into `names`
    sequence: dict[int, int] = field(default_factory=dict)  # by row: what ties a backward node to its operator
    names: list[str] = field(default_factory=list)


class Allocations(NamedTuple):
    header: Header
    spans: HostSpans
    events: dict[int | None, list[MemoryEvent]]  # by the device's index, or None for the host
    failures: dict[int | None, list[MemoryEvent]]  # the requests that could not be met
    tensors: Any  # the census, unchecked, where rankwise took one
    has_kernels: bool
    stopped: str | None  # why the file could not be read to its end


class _Instant(msgspec.Struct, gc=False):
    name: Any = None
    pid: Any = 0
    tid: Any = 0
    ts: float | None = None
    args: msgspec.Raw = NO_ARGS


class _Args(msgspec.Struct, gc=False):
    size: int | None = msgspec.field(default=None, name="Bytes")
    device_type: int = msgspec.field(default=0, name="Device Type")  # 0 is the host
    device: int = msgspec.field(default=0, name="Device Id")
    address: int | None = msgspec.field(default=None, name="Addr")
    allocated: Any = msgspec.field(default=None, name="Total Allocated")
    reserved: Any = msgspec.field(default=None, name="Total Reserved")
    source_line: str = ""


class _Sequence(msgspec.Struct, gc=False):
    number: Any = msgspec.field(default=None, name="Sequence number")


_instants_decoder = msgspec.json.Decoder(list[_Instant], strict=False)
_args_decoder = msgspec.json.Decoder(list[_Args], strict=False)
_sequence_decoder = msgspec.json.Decoder(list[_Sequence])


def read_allocations(file: BinaryIO) -> Allocations:
    """Raises NotATraceError for a file of another kind."""
    stream, reader = EventStream(text_chunks(file)), _Reader()
    for batch in stream:
        reader.add_spans(batch)
        reader.add_instants(batch)
    return Allocations(
        header=parse_header(stream.before, stream.after),
        spans=reader.spans,
        events=reader.events,
        failures=reader.failures,
        tensors=own_notes(stream.before, stream.after).get("tensors"),
        has_kernels=reader.has_kernels,
        stopped=None if stream.closed else stream.broken or "it ends early",
    )


class _Reader:
    def __init__(self) -> None:
        self.spans = HostSpans()
        self.events: dict[int | None, list[MemoryEvent]] = {}
        self.failures: dict[int | None, list[MemoryEvent]] = {}
        self.has_kernels = False
        self._names: dict[str, int] = {}
        self._threads: dict[tuple[str, str], int] = {}

    def _thread(self, event: Span | _Instant) -> int:
        return self._threads.setdefault((str(event.pid), str(event.tid)), len(self._threads))

    def add_spans(self, batch: EventBatch) -> None:
        spans, operators = self.spans, {}
        for event in batch.events:
            if type(event) is not Span:
                continue
            role = vocabulary.role_of(event.cat, event.name)
            self.has_kernels |= role is Role.COMPUTE
            if role not in _HOST_ROLES or not (abs(event.ts) < _LATEST_US and 0 <= event.dur < _LATEST_US):
                continue
            if role in (Role.OPERATOR, Role.WRAPPER):
                operators[len(spans.name)] = event.args
            if event.name not in self._names:
                self._names[event.name] = len(spans.names)
                spans.names.append(event.name)
            spans.start_us.append(event.ts)
            spans.end_us.append(event.ts + event.dur)
            spans.thread.append(self._thread(event))
            spans.name.append(self._names[event.name])
        decoded = decode_each(_sequence_decoder, list(operators.values()), _Sequence())
        for row, args in zip(operators, decoded, strict=True):
            if (number := whole_number(args.number)) is not None:
                spans.sequence[row] = number

    def add_instants(self, batch: EventBatch) -> None:
        if Instant not in map(type, batch.events):
            return
        try:
            instants = _instants_decoder.decode(batch.text)
        except DECODE_ERRORS:
            return
        instants = [event for event in instants if event.name in ("[memory]", "[OutOfMemory]")]
        decoded = decode_each(_args_decoder, [event.args for event in instants], _Args())
        for event, args in zip(instants, decoded, strict=True):
            if event.ts is None or not abs(event.ts) < _LATEST_US or not args.size or abs(args.size) > _MOST_BYTES:
                continue
            kept = self.events if event.name == "[memory]" else self.failures
            kept.setdefault(args.device if args.device_type else None, []).append(
                MemoryEvent(
                    time_us=event.ts,
                    thread=self._thread(event),
                    size_bytes=args.size,
                    address=None if args.address is None else args.address % 2**63,
                    allocated_bytes=whole_number(args.allocated, _MOST_BYTES),
                    reserved_bytes=whole_number(args.reserved, _MOST_BYTES),
                    line=args.source_line,
                )
            )
