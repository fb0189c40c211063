"""Works out which collective each communication kernel is a part in.

Up to three host events enclose a kernel's launch: the call (`c10d::allreduce_`), the record (`record_param_comms`) and
the note (`nccl:all_reduce`). A kernel is described by the best of these that the trace has:

1. The stamp that rankwise's recorder put on the call.
2. The record's args, which newer versions of PyTorch also copy to the kernel.
3. The names and input shapes of the note and the call, or just the kernel's name.

The kernel of a batch of sends and recvs gives one part for each of them.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rankwise.core.arrays import Ints
from rankwise.core.collectives import POINT_TO_POINT, UNEVEN, Kind, Members, kind_of
from rankwise.traces.columns import CommSpec, Events, Role
from rankwise.traces.header import Header
from rankwise.traces.parts.comm_args import NO_COMM_ARGS, CommArgs, recorded_spec, shaped_spec, stamp_of
from rankwise.traces.parts.part_events import PartEvent, enclosing, first_known_kind, in_creation_order, name_of
from rankwise.traces.values import whole_number
from rankwise.traces.vocabulary import function_name

_Record = tuple[CommArgs, str]  # a record's args, and the name of the note that goes with it
_Description = tuple[CommSpec, int]  # with its sequence number, or -1


class _KernelRows(NamedTuple):
    """The rows of a kernel and of the host events behind it, or -1 for those that the trace lacks."""

    kernel: int
    launch: int
    record: int
    note: int
    call: int


def device_parts(
    events: Events, args: dict[int, CommArgs], header: Header, described: dict[int, list[CommSpec]]
) -> Iterator[PartEvent]:
    kernels = events.rows(Role.COMM)
    launches = events.launch[kernels]
    records = enclosing(events, Role.COMM_RECORD, launches)
    notes = enclosing(events, Role.COMM_NOTE, launches)
    calls = enclosing(events, Role.COMM_CALL, launches)
    streams = in_creation_order(events, set(events.lane[kernels].tolist()))
    channels = {lane: index for index, lane in enumerate(streams)}
    batches = _Batches(events, args, used_records=records, used_notes=notes)
    describer = _KernelDescriber(events, args, dict(header.groups), batches)
    for rows in map(_KernelRows._make, np.stack([kernels, launches, records, notes, calls], 1).tolist()):
        channel = channels[events.lane[rows.kernel]]
        descriptions = describer.describe(rows)
        if rows.kernel in described:
            descriptions = [(spec, -1) for spec in _as_called(described[rows.kernel], descriptions[0][0].kind)]
        for spec, seq in descriptions:
            yield PartEvent(row=rows.kernel, call=rows.launch, spec=spec, seq=seq, channel=channel)


def _as_called(specs: list[CommSpec], called: Kind) -> list[CommSpec]:
    """NCCL sees only what PyTorch made of a call: an all-reduce for a barrier, or sends and recvs for a gather."""
    first = specs[0]
    if called is Kind.BARRIER:
        return [replace(first, kind=called)]
    if called in UNEVEN and first.kind in POINT_TO_POINT:
        sent = sum(spec.size_bytes or 0 for spec in specs if spec.kind is Kind.SEND)
        size_bytes = sent if called is Kind.ALL_TO_ALL else None
        return [replace(first, kind=called, size_bytes=size_bytes, peer=None, local_peer=None)]
    return specs


class _Batches:
    """Finds the events that describe a batch, from the `coalesced` note that closes it.

    The calls of `batch_isend_irecv` launch nothing. One kernel follows them, with no arguments of its own.
    """

    def __init__(self, events: Events, args: dict[int, CommArgs], *, used_records: Ints, used_notes: Ints) -> None:
        self._events = events
        self._args = args
        self._rows = {role: events.rows(role) for role in (Role.COMM_RECORD, Role.COMM_NOTE)}
        self._used = {*used_records.tolist(), *used_notes.tolist()}  # those that enclose a launch

    def records_before(self, closing: int) -> list[_Record]:
        """One for each send and recv, or just the last if the batch ends in another kind of collective."""
        records = [self._args[row] for row in self._unlaunched(Role.COMM_RECORD, closing)]
        records = [record for record in records if _recorded_kind(record) is not Kind.UNKNOWN]
        if records and _recorded_kind(records[-1]) not in POINT_TO_POINT:
            return [(records[-1], "")]
        records = [record for record in records if _recorded_kind(record) in POINT_TO_POINT]
        note_names = [name_of(self._events, row) for row in self.notes_before(closing)]
        if len(note_names) != len(records):
            return [(record, "") for record in records]
        return list(zip(records, note_names, strict=True))

    def notes_before(self, closing: int) -> list[int]:
        rows = self._unlaunched(Role.COMM_NOTE, closing)
        return [row for row in rows if kind_of(name_of(self._events, row)) in POINT_TO_POINT]

    def _unlaunched(self, role: Role, closing: int) -> list[int]:
        """The events of this role on the closing note's thread, back to the previous launch or batch."""
        rows, lane = self._rows[role], self._events.lane
        between = rows[np.searchsorted(rows, self._previous_end(closing), "right") : np.searchsorted(rows, closing)]
        return [row for row in between.tolist() if lane[row] == lane[closing] and row not in self._used]

    def _previous_end(self, closing: int) -> int:
        """The latest earlier note on the same thread that launched a kernel or closed a batch, or -1."""
        events, notes = self._events, self._rows[Role.COMM_NOTE]
        for index in reversed(range(int(np.searchsorted(notes, closing)))):
            note = int(notes[index])
            ends_batch = note in self._used or name_of(events, note).endswith("coalesced")
            if ends_batch and events.lane[note] == events.lane[closing]:
                return note
        return -1


class _KernelDescriber:
    def __init__(
        self, events: Events, args: dict[int, CommArgs], groups: dict[str, Members], batches: _Batches
    ) -> None:
        self._events = events
        self._args = args
        self._groups = groups
        self._batches = batches
        self._by_name_alone: dict[str, list[_Description]] = {}

    def describe(self, rows: _KernelRows) -> list[_Description]:
        if max(rows.record, rows.note, rows.call) >= 0 or self._args[rows.kernel].collective:
            return self._from_best_source(rows)
        # A graph's kernels have only their names, and a trace may hold thousands of each.
        name = name_of(self._events, rows.kernel)
        if name not in self._by_name_alone:
            self._by_name_alone[name] = self._from_best_source(rows)
        return self._by_name_alone[name]

    def _from_best_source(self, rows: _KernelRows) -> list[_Description]:
        note_name = name_of(self._events, rows.note)
        records = self._records(rows, note_name)
        if stamps := self._stamps(rows, records):
            return stamps
        if records:
            return [self._from_record(rows, record) for record in records]
        return [(spec, -1) for spec in self._from_shapes(rows, note_name)]

    def _records(self, rows: _KernelRows, note_name: str) -> list[_Record]:
        """The kernel's own record, or those of the batch that it runs."""
        record = self._args[rows.kernel]
        if not record.collective:
            record = self._args.get(rows.record, NO_COMM_ARGS)
        if note_name.endswith("coalesced") and (not record.collective or _recorded_kind(record) is Kind.UNKNOWN):
            return self._batches.records_before(rows.note)
        return [(record, note_name)] if record.collective else []

    def _stamps(self, rows: _KernelRows, records: list[_Record]) -> list[_Description]:
        """A kernel that is launched inside a call has its stamp. A batch's kernel has its records', if all have one."""
        if call_stamp := stamp_of(self._args.get(rows.call, NO_COMM_ARGS), self._groups):
            return [call_stamp]
        stamps = [stamp for args, _ in records if (stamp := stamp_of(args, self._groups))]
        return stamps if len(stamps) == len(records) else []

    def _from_record(self, rows: _KernelRows, record: _Record) -> _Description:
        args, note_name = record
        spec = recorded_spec(_recorded_kind(args), args, note_name, self._groups)
        # The copy on a kernel may lack the sequence number that the record has.
        seq = whole_number(self._args.get(rows.record, NO_COMM_ARGS).seq if args.seq is None else args.seq)
        return spec, -1 if seq is None else seq

    def _from_shapes(self, rows: _KernelRows, note_name: str) -> list[CommSpec]:
        if note_name.endswith(":coalesced") and (notes := self._batches.notes_before(rows.note)):
            return [self._from_note(note) for note in notes]
        kernel_name = function_name(name_of(self._events, rows.kernel))
        kind = first_known_kind(note_name, name_of(self._events, rows.call), kernel_name)
        is_identified = rows.note >= 0 and kind is not Kind.UNKNOWN
        spec = shaped_spec(
            kind,
            note_name,
            note_args=self._args.get(rows.note, NO_COMM_ARGS),
            call_args=self._args.get(rows.call, NO_COMM_ARGS),
            kernel="" if is_identified else kernel_name,
        )
        return [spec]

    def _from_note(self, note: int) -> CommSpec:
        name = name_of(self._events, note)
        return shaped_spec(kind_of(name), name, note_args=self._args[note], call_args=NO_COMM_ARGS)


def _recorded_kind(args: CommArgs) -> Kind:
    return kind_of(str(args.collective))
