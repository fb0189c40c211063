"""Describes NCCL's kernels from the ranges of the calls behind them.

A call such as `ncclAllReduce` launches its kernel itself. Between `ncclGroupStart` and `ncclGroupEnd`, calls only queue
work, and the end of the outermost group launches it.
"""

from bisect import bisect_right
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from rankwise.core.collectives import POINT_TO_POINT, Kind, Members, kind_of
from rankwise.traces.columns import CommSpec, Events, Role
from rankwise.traces.nsight.numbering import group_name
from rankwise.traces.nsight.payloads import COMMUNICATOR, PEER, SIZE
from rankwise.traces.values import whole_number

GROUP_START, GROUP_END = "ncclGroupStart", "ncclGroupEnd"
_OPERATIONS = {
    name: kind_of(name)
    for name in (
        *("ncclAllReduce", "ncclAllGather", "ncclReduceScatter", "ncclAlltoAll", "ncclBroadcast", "ncclReduce"),
        *("ncclGather", "ncclScatter", "ncclSend", "ncclRecv"),
    )
} | {"ncclBcast": Kind.BROADCAST}
# For these NCCL gives the size of one rank's message, and the whole buffer has one of those for each member.
_SIZED_BY_SHARD = (Kind.ALL_GATHER, Kind.REDUCE_SCATTER, Kind.ALL_TO_ALL, Kind.GATHER, Kind.SCATTER)
_BYTES_LIMIT = 2**56  # a larger size is taken for damage


class NcclCall(NamedTuple):
    start: int  # in the file's nanoseconds
    end: int
    name: str
    fields: dict[str, int]


class _Launch(NamedTuple):
    """A call that may launch kernels, and the operations that those run."""

    start: int
    end: int
    operations: list[NcclCall]


def is_operation(name: str) -> bool:
    return name in _OPERATIONS


def describe_kernels(
    events: Events, origin_ns: int, calls: dict[int, list[NcclCall]], groups: dict[str, Members]
) -> dict[int, list[CommSpec]]:
    """By a kernel's row: its parts. `calls` is by thread. Kernels whose calls have no payload are left out."""
    launches = {thread: _launches(on_thread) for thread, on_thread in calls.items()}
    kernels: dict[tuple[int, int], list[int]] = defaultdict(list)  # by thread and launch
    for row in events.rows(Role.COMM).tolist():
        if (call := int(events.launch[row])) < 0:
            continue
        thread, time = int(events.lanes[events.lane[call]][1]), int(events.start[call]) + origin_ns
        on_thread = launches.get(thread, [])
        position = bisect_right(on_thread, time, key=lambda launch: launch.start) - 1
        if position >= 0 and time <= on_thread[position].end:
            kernels[thread, position].append(row)
    described = {}
    for (thread, position), rows in kernels.items():
        operations = launches[thread][position].operations
        if not operations or not all(call.fields for call in operations):
            continue
        specs = _specs(operations, groups)
        if len(rows) == 1:
            described[rows[0]] = specs
        elif len(specs) == 1:  # nothing says how the bytes were dealt out among the kernels
            described |= {row: [replace(specs[0], size_bytes=None, shard_bytes=None)] for row in rows}
    return described


def _launches(calls: list[NcclCall]) -> list[_Launch]:
    launches: list[_Launch] = []
    queued: list[NcclCall] = []
    depth = 0
    for call in sorted(calls, key=lambda call: call.start):
        if call.name == GROUP_START:
            depth += 1
        elif call.name == GROUP_END:
            depth = max(depth - 1, 0)
        else:
            queued.append(call)
        if not depth:
            launches.append(_Launch(call.start, call.end, queued))
            queued = []
    return launches


def _specs(operations: list[NcclCall], groups: dict[str, Members]) -> list[CommSpec]:
    specs = [_spec(call, groups) for call in operations]
    first = specs[0]
    if any(spec.group != first.group for spec in specs):
        return specs if all(spec.kind in POINT_TO_POINT for spec in specs) else [CommSpec(Kind.UNKNOWN)]
    if _is_all_to_all(operations):
        sent = sum(spec.size_bytes or 0 for spec in specs if spec.kind is Kind.SEND)
        return [replace(first, kind=Kind.ALL_TO_ALL, size_bytes=sent, peer=None, local_peer=None)]
    if all(spec.kind in POINT_TO_POINT for spec in specs):
        return specs
    if any(spec.kind is not first.kind for spec in specs):
        return [replace(first, kind=Kind.UNKNOWN, size_bytes=None, shard_bytes=None, peer=None, local_peer=None)]
    # One kernel runs several collectives of one kind, as when PyTorch coalesces them.
    size_bytes = first.size_bytes and sum(spec.size_bytes or 0 for spec in specs)
    shard_bytes = first.shard_bytes and sum(spec.shard_bytes or 0 for spec in specs)
    return [replace(first, size_bytes=size_bytes, shard_bytes=shard_bytes)]


def _is_all_to_all(operations: list[NcclCall]) -> bool:
    """PyTorch makes one of a send to each member and a recv from each. Only then does a rank send to itself."""
    peers = {
        name: sorted(call.fields.get(PEER, -1) for call in operations if call.name == name)
        for name in ("ncclSend", "ncclRecv")
    }
    everyone = list(range(len(operations) // 2))
    return len(everyone) > 1 and peers["ncclSend"] == peers["ncclRecv"] == everyone


def _spec(call: NcclCall, groups: dict[str, Members]) -> CommSpec:
    kind, communicator = _OPERATIONS[call.name], call.fields.get(COMMUNICATOR)
    group = group_name(communicator) if communicator else None
    members = groups.get(group or "")
    message_bytes = whole_number(call.fields.get(SIZE), _BYTES_LIMIT)
    size_bytes, shard_bytes = message_bytes, None
    if kind in _SIZED_BY_SHARD and message_bytes is not None:
        size_bytes, shard_bytes = (message_bytes * len(members), None) if members else (None, message_bytes)
    peer, local_peer = None, whole_number(call.fields.get(PEER))
    if members and local_peer is not None and local_peer < len(members):
        peer, local_peer = members[local_peer], None
    return CommSpec(
        kind=kind,
        size_bytes=size_bytes,
        shard_bytes=shard_bytes,
        group=group,
        members=members,
        group_size=len(members) if members else None,
        peer=peer,
        local_peer=local_peer,
    )
