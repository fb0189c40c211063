"""Finds a rank's parts in collectives, and ties each to the host call that describes it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rankwise.core.arrays import Ints, covering, groups, take
from rankwise.core.collectives import POINT_TO_POINT, Kind, Members, kind_of
from rankwise.traces.columns import CommSpec, Events, Role, TraceParts
from rankwise.traces.header import Header, whole_number
from rankwise.traces.kineto.comm_args import (
    NO_COMM_ARGS,
    CommArgs,
    is_no_float_sum,
    recorded_spec,
    shaped_spec,
    stamp_of,
)
from rankwise.traces.vocabulary import function_name, gloo_transfer

# Ranks that start together take thread ids in turn. Within one pool, gaps of 1 to 4 were seen with four ranks.
_POOL_ID_SPREAD = 32


class _Part(NamedTuple):
    row: int
    call: int
    spec: CommSpec
    seq: int
    channel: int


def find_comms(events: Events, args: dict[int, CommArgs], header: Header, whole: bool) -> TraceParts:
    host_parts, lost_calls = _host_parts(events, args, header, whole)
    first_kernels = _first_kernels(events, args)
    device_parts = [part for part in _device_parts(events, args, header) if part.row not in first_kernels]
    parts, twins = _join_batches(events, [*device_parts, *host_parts])
    last_kernels = {first: helper for helper, first in first_kernels.items()}
    specs: dict[CommSpec, int] = {}
    table = np.array([(p.row, p.call, specs.setdefault(p.spec, len(specs)), p.seq, p.channel) for p in parts], np.int64)
    row, call, spec, seq, channel = table.reshape(-1, 5).T
    reduces = (p for p in parts if p.spec.kind is Kind.ALL_REDUCE and p.call >= 0)
    odd = [p.call for p in reduces if is_no_float_sum(args.get(p.row, NO_COMM_ARGS))]
    return TraceParts(
        row=row,
        last_row=np.array([last_kernels.get(part.row, part.row) for part in parts], np.int64),
        call=call,
        spec=spec,
        seq=seq,
        channel=channel,
        specs=list(specs),
        absorbed=np.array([*twins, *first_kernels], np.int64),
        lost_calls=np.array(lost_calls, np.int64),
        no_float_sums=np.array(odd, np.int64),
    )


def _first_kernels(events: Events, args: dict[int, CommArgs]) -> dict[int, int]:
    """For each kernel that only continues a collective, the row of that collective's first kernel.

    One call may put several kernels on its stream. With copy engines, RCCL signals, copies and signals again. Kernels
    are one collective's if they were launched inside one annotation or, failing that, have one sequence number.
    """
    kernels = events.rows(Role.COMM)
    notes = _enclosing(events, Role.COMM_NOTE, events.launch[kernels])
    latest: dict[int, tuple[object, int]] = {}  # by stream: what identifies its latest collective, and its first row
    first_kernels = {}
    for row, stream, note in zip(kernels.tolist(), events.lane[kernels].tolist(), notes.tolist(), strict=True):
        described = args[row]
        is_numbered = described.seq is not None and kind_of(str(described.collective)) not in POINT_TO_POINT
        identity = (note, described) if note >= 0 or is_numbered else None
        previous, first = latest.get(stream, (None, row))
        if identity is not None and identity == previous:
            first_kernels[row] = first
        else:
            latest[stream] = (identity, row)
    return first_kernels


def _device_parts(events: Events, args: dict[int, CommArgs], header: Header) -> Iterator[_Part]:
    kernels = events.rows(Role.COMM)
    launches = events.launch[kernels]
    streams = sorted(set(events.lane[kernels].tolist()), key=lambda lane: _natural(events.lanes[lane][1]))
    channels = {lane: index for index, lane in enumerate(streams)}
    around = [_enclosing(events, role, launches) for role in (Role.COMM_RECORD, Role.COMM_NOTE, Role.COMM_CALL)]
    batched = _Batches(events, args, around[0], around[1])
    named_groups = dict(header.groups)
    for row, launch, record, note, call in np.stack([kernels, launches, *around], 1).tolist():
        channel = channels[events.lane[row]]
        note_name = _name(events, note)
        own = next((args[at] for at in (row, record) if at >= 0 and args[at].collective), None)
        described = [(own, note_name)] if own else []
        if note_name.endswith("coalesced") and (not own or kind_of(str(own.collective)) is Kind.UNKNOWN):
            described = batched.before(note)
        if stamps := _stamps(args.get(call, NO_COMM_ARGS), [each for each, _ in described], named_groups):
            yield from (_Part(row, launch, *stamp, channel) for stamp in stamps)
            continue
        for recorded, label in described:
            spec = recorded_spec(kind_of(str(recorded.collective)), recorded, label, named_groups)
            seq = whole_number(recorded.seq if recorded.seq is not None or record < 0 else args[record].seq)
            yield _Part(row, launch, spec, -1 if seq is None else seq, channel)
        if described:
            continue
        kernel = function_name(_name(events, row))
        kind = _first_kind(note_name, _name(events, call), kernel)
        notes = batched.notes_before(note) if note_name.endswith(":coalesced") else []
        for at in notes:
            label = _name(events, at)
            yield _Part(row, launch, shaped_spec(kind_of(label), label, args[at], NO_COMM_ARGS), -1, channel)
        if not notes:
            shapes = (args.get(note, NO_COMM_ARGS), args.get(call, NO_COMM_ARGS))
            yield _Part(
                row,
                launch,
                shaped_spec(kind, note_name, *shapes, kernel if note < 0 or kind is Kind.UNKNOWN else ""),
                -1,
                channel,
            )


def _stamps(call: CommArgs, records: list[CommArgs], groups: dict[str, Members]) -> list[tuple[CommSpec, int]]:
    """A kernel that is launched inside a call has its stamp. A batch's kernel has those of the records before it."""
    if own := stamp_of(call, groups):
        return [own]
    found = [stamp for record in records if (stamp := stamp_of(record, groups))]
    return found if len(found) == len(records) else []


class _Batches:
    """The calls of `batch_isend_irecv` launch nothing. One kernel follows them, with no arguments of its own."""

    def __init__(self, events: Events, args: dict[int, CommArgs], used_records: Ints, used_notes: Ints) -> None:
        self._events, self._args = events, args
        self._rows = {role: events.rows(role) for role in (Role.COMM_RECORD, Role.COMM_NOTE)}
        self._used = {*used_records.tolist(), *used_notes.tolist()}

    def before(self, closing: int) -> list[tuple[CommArgs, str]]:
        records = [self._args[row] for row in self._unlaunched(Role.COMM_RECORD, closing)]
        records = [record for record in records if kind_of(str(record.collective)) is not Kind.UNKNOWN]
        notes = [_name(self._events, row) for row in self.notes_before(closing)]
        if records and kind_of(str(records[-1].collective)) not in POINT_TO_POINT:
            return [(records[-1], "")]
        records = [record for record in records if kind_of(str(record.collective)) in POINT_TO_POINT]
        return list(zip(records, notes if len(notes) == len(records) else [""] * len(records), strict=True))

    def notes_before(self, closing: int) -> list[int]:
        rows = self._unlaunched(Role.COMM_NOTE, closing)
        return [row for row in rows if kind_of(_name(self._events, row)) in POINT_TO_POINT]

    def _unlaunched(self, role: Role, closing: int) -> list[int]:
        """The events of this role on the closing annotation's thread, back to the previous launch or batch."""
        events, rows, notes = self._events, self._rows[role], self._rows[Role.COMM_NOTE]
        floor = -1
        for index in range(int(np.searchsorted(notes, closing)) - 1, -1, -1):
            note = int(notes[index])
            ended_batch = note in self._used or _name(events, note).endswith("coalesced")
            if ended_batch and events.lane[note] == events.lane[closing]:
                floor = note
                break
        between = rows[np.searchsorted(rows, floor, "right") : np.searchsorted(rows, closing)]
        return [row for row in between.tolist() if events.lane[row] == events.lane[closing] and row not in self._used]


def _host_parts(
    events: Events, args: dict[int, CommArgs], header: Header, whole: bool
) -> tuple[list[_Part], list[int]]:
    """Gloo's collectives, and the calls that should have started one and did not."""
    rows = events.rows(Role.HOST_COMM).tolist()
    if not rows and (header.backend != "gloo" or header.world_size == 1):
        return [], []
    calls = events.rows(Role.COMM_CALL)
    calls = calls[~np.isin(calls, _enclosing(events, Role.COMM_CALL, events.rows(Role.COMM_NOTE)))]
    named_groups = dict(header.groups)
    stamps = {row: stamp for row in [*rows, *calls.tolist()] if (stamp := stamp_of(args[row], named_groups))}
    by_id = {stamps[call][1]: call for call in calls.tolist() if call in stamps}
    caller = {row: by_id[stamps[row][1]] for row in rows if row in stamps and stamps[row][1] in by_id}
    # A monitored barrier is made of sends and recvs. The longest, in which the rank waited, stands for it.
    around = _enclosing(events, Role.COMM_CALL, np.array(rows, np.int64)).tolist()
    monitored = {row: call for row, call in zip(rows, around, strict=True) if "monitored" in _name(events, call)}
    by_length = sorted(monitored, key=lambda row: events.end[row] - events.start[row])
    spare = set(monitored) - set({monitored[row]: row for row in by_length}.values())
    caller |= monitored
    taken = set(caller.values())
    loose = ([row for row in rows if row not in caller], [call for call in calls.tolist() if call not in taken])
    caller |= _pair_calls(events, *loose, whole)
    pools = _thread_pools(events, rows, set(events.lane[calls].tolist()))
    own_groups = [(name, members) for name, members in header.groups if header.rank in members]
    # Each group makes its threads when it is made, so with a pool for every group the two lists line up.
    named = own_groups if len(own_groups) == len(set(pools.values())) else []
    parts = []
    for row in [each for each in rows if each not in spare]:
        call, note = caller.get(row, -1), _name(events, row)
        pool = pools.get(int(events.lane[row]), -1)
        if stamp := stamps.get(row) or stamps.get(call):
            parts.append(_Part(row, call, *stamp, pool))
            continue
        spec = shaped_spec(_first_kind(_name(events, call), note), note, args[row], args.get(call, NO_COMM_ARGS))
        if named and pool >= 0 and len(named) > 1:
            spec = replace(spec, members=named[pool][1])
        parts.append(_Part(row, call, spec, -1, pool))
    paired = set(caller.values())
    lost = [call for call in calls.tolist() if call not in paired and "monitored" not in _name(events, call)]
    return parts, lost if rows or header.backend == "gloo" else []


def _pair_calls(events: Events, rows: list[int], calls: list[int], whole: bool) -> dict[int, int]:
    """Nothing links a gloo annotation to its call but order: the worker threads take calls first in, first out."""
    queues: dict[Kind, tuple[list[int], list[int]]] = {}
    for side, members in enumerate((rows, calls)):
        for row in members:
            queues.setdefault(gloo_transfer(kind_of(_name(events, row))), ([], []))[side].append(row)
    caller: dict[int, int] = {}
    for started, called in queues.values():
        if whole and len(started) == len(called) and (events.start[called] <= events.start[started]).all():
            caller.update(zip(started, called, strict=True))
        else:
            latest = np.searchsorted(events.start[called], events.start[started], "right") - 1
            caller.update(zip(started, take(np.array(called, np.int64), latest, -1).tolist(), strict=True))
    return caller


def _thread_pools(events: Events, rows: list[int], calling_lanes: set[int]) -> dict[int, int]:
    """Gloo gives each group two worker threads, made one after the other, so their ids are close."""
    lanes = sorted(set(events.lane[rows].tolist()) - calling_lanes, key=lambda lane: _natural(events.lanes[lane][1]))
    ids = [whole_number(events.lanes[lane][1]) or 0 for lane in lanes]
    joined: set[int] = set()  # positions that share a pool with the one before
    for index in sorted(range(1, len(ids)), key=lambda index: ids[index] - ids[index - 1]):
        if not joined & {index - 1, index + 1} and ids[index] - ids[index - 1] <= _POOL_ID_SPREAD:
            joined.add(index)
    pool = np.cumsum([index not in joined for index in range(len(lanes))]) - 1
    return dict(zip(lanes, pool.tolist(), strict=True))


def _join_batches(events: Events, parts: list[_Part]) -> tuple[list[_Part], list[int]]:
    """Some writers show a batch as one event per send and recv, all with the same start and end."""
    first: dict[tuple[int, int], int] = {}
    joined, twins = [], set()
    for part in parts:
        row = part.row
        if part.spec.kind in POINT_TO_POINT and events.role[row] == Role.COMM:
            row = first.setdefault((int(events.start[row]), int(events.end[row])), row)
        if row != part.row:
            twins.add(part.row)
        joined.append(part._replace(row=row))
    return joined, sorted(twins)


def _enclosing(events: Events, role: Role, rows: Ints) -> Ints:
    """For each row, the event of this role that is open on its thread when it starts, or -1."""
    found = np.full(len(rows), -1)
    candidates = events.rows(role)
    for lane, positions in groups(take(events.lane, rows, -1)):
        own = candidates[events.lane[candidates] == lane]
        index = covering(events.start[own], events.end[own] + 1, events.start[rows[positions]])
        found[positions] = take(own, index, -1)
    return found


def _first_kind(*names: str) -> Kind:
    return next((kind for name in names if (kind := kind_of(name)) is not Kind.UNKNOWN), Kind.UNKNOWN)


def _name(events: Events, row: int) -> str:
    return events.names[events.name[row]] if row >= 0 else ""


def _natural(thread: int | str) -> tuple[int, str]:
    return len(str(thread)), str(thread)
