"""Streams one of Kineto's files into columns: `splitter` cuts it into batches, and `batches` reads each."""

from array import array
from collections import Counter
from typing import BinaryIO

import numpy as np

from rankwise.core.arrays import Ints
from rankwise.core.compression import text_chunks
from rankwise.inputs.sources import Source
from rankwise.traces.columns import DEVICE_ROLES, Damage, Events, Role, Trace
from rankwise.traces.inputs import Inputs
from rankwise.traces.kineto.batches import BatchReader, SpanBatch
from rankwise.traces.kineto.header import parse_header
from rankwise.traces.kineto.memory import MemoryWatch
from rankwise.traces.kineto.repair import LOST
from rankwise.traces.kineto.shares import Share, read_shares
from rankwise.traces.kineto.splitter import EventStream, Surroundings
from rankwise.traces.markers import step_numbers
from rankwise.traces.parts.comm_args import COMM_ROLES, CommArgs
from rankwise.traces.parts.finding import find_parts
from rankwise.traces.spans import SortedSpans, SpanTable

# Even as plain text, a file of this size takes as long to read as the processes take to start.
_WORTH_SHARING_BYTES = 4 << 20


class KinetoReader:
    """The `TraceReader` for the files that `torch.profiler` writes."""

    def recognises(self, source: Source) -> bool:
        """These traces have any name, compression and encoding, so only reading a file tells whether it is one."""
        return True

    def split(self, sources: list[Source], workers: int | None) -> tuple[list[Source], list[str]]:
        return sources, []

    def read(self, source: Source, *, every_input: bool, every_frame: bool, processes: int = 1) -> Trace:
        # Each process would download all of a remote file.
        is_shared = processes > 1 and source.filesystem is None and source.size_bytes >= _WORTH_SHARING_BYTES
        if is_shared and (shares := read_shares(source, processes, every_input=every_input, every_frame=every_frame)):
            return join_shares(shares, every_input=every_input)
        with source.open() as file:
            return read_trace(file, every_input=every_input, every_frame=every_frame)


def read_trace(file: BinaryIO, *, every_input: bool = False, every_frame: bool = False) -> Trace:
    """Raises NotATraceError for a file of another kind."""
    stream = EventStream(text_chunks(file))
    reader = BatchReader(every_input=every_input, every_frame=every_frame)
    builder = _TraceBuilder(readers=1)
    for batch in stream:
        if spans := reader.read(batch):
            builder.add(spans, reader=0)
    builder.event_count, builder.memory = reader.event_count, reader.memory
    return builder.finish(stream.surroundings, stream.repairs, every_input=every_input)


def join_shares(shares: list[Share], *, every_input: bool) -> Trace:
    """Empties the shares as it goes."""
    builder = _TraceBuilder(readers=len(shares))
    for place, reader in sorted((place, reader) for reader, share in enumerate(shares) for place in share.batches):
        builder.add(shares[reader].batches.pop(place), reader=reader)
    for share in shares:
        builder.event_count += share.event_count
        builder.memory.include(share.memory)
    repairs = sum((share.repairs for share in shares), Counter[str]())
    return builder.finish(shares[0].surroundings, repairs, every_input=every_input)


class _TraceBuilder:
    """Fills a `SpanTable` with batches, in the file's order. Each reader has numbered kinds and inputs by itself."""

    def __init__(self, readers: int) -> None:
        self.event_count = 0  # of every phase, kept or not
        self.memory = MemoryWatch()
        self._table = SpanTable()
        self._inputs = {Inputs(): 0}
        # By reader: the trace's number for each of its own.
        self._kinds = [array("i") for _ in range(readers)]
        self._input_numbers = [array("i", [0]) for _ in range(readers)]
        self._comm_args: dict[int, CommArgs] = {}  # by position in the table
        self._launched_kernels: dict[int, str] = {}  # likewise

    def add(self, batch: SpanBatch, reader: int) -> None:
        table, first = self._table, self._table.span_count
        kinds, input_numbers = self._kinds[reader], self._input_numbers[reader]
        kinds.extend(table.add_kind(table.add_name(name, role), lane) for name, role, lane in batch.new_kinds)
        input_numbers.extend(self._inputs.setdefault(inputs, len(self._inputs)) for inputs in batch.new_inputs)
        self._comm_args.update((first + row, args) for row, args in batch.comm_args.items())
        self._launched_kernels.update((first + row, name) for row, name in batch.launched_kernels.items())
        if batch.inputs.size:
            rows, inputs, sequence = batch.inputs
            table.add_inputs(rows + first, np.asarray(input_numbers).take(inputs), sequence)
        kind = np.asarray(kinds).take(batch.kind)
        table.append(start=batch.start, length=batch.length, kind=kind, role=batch.role, correlation=batch.correlation)

    def finish(self, surroundings: Surroundings, repairs: Counter[str], *, every_input: bool) -> Trace:
        spans = self._table.sort(keep_sequence=every_input)
        events = spans.events
        header = parse_header(surroundings.before, surroundings.after)
        return Trace(
            header=header,
            origin_ns=spans.origin_ns,
            events=events,
            inputs=list(self._inputs),
            parts=find_parts(events, self._comm_args_by_row(spans), header, is_whole=surroundings.closed),
            activities=self._table.activities_by_name(),
            step_numbers=step_numbers(events),
            damage=_damage(surroundings, repairs, spans, self.event_count),
            peak_memory=self.memory.peak,
            launched_kernels=self._launched_kernels_by_row(spans),
        )

    def _comm_args_by_row(self, spans: SortedSpans) -> dict[int, CommArgs]:
        rows = spans.events.rows(*COMM_ROLES)
        positions = spans.positions[rows].tolist()
        return {row: self._comm_args[position] for row, position in zip(rows.tolist(), positions, strict=True)}

    def _launched_kernels_by_row(self, spans: SortedSpans) -> dict[int, str]:
        if not self._launched_kernels:
            return {}
        rows = np.flatnonzero(np.isin(spans.positions, list(self._launched_kernels))).tolist()
        return {row: self._launched_kernels[int(spans.positions[row])] for row in rows}


def _damage(stream: Surroundings, repairs: Counter[str], spans: SortedSpans, event_count: int) -> Damage:
    stopped, whole_until_ns = stream.broken, None
    if not stream.closed:
        stopped = stream.broken or "it ends early"
        whole_until_ns = _time_reached(spans.events, spans.positions)
    return Damage(
        repairs={fault: number for fault, number in repairs.items() if fault != LOST},
        event_count=event_count,
        lost_passages=repairs[LOST] + stream.false_ends,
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
