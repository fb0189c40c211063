"""Finds the parts that run on the host, as gloo's do.

A call such as `c10d::allreduce_` only queues work. The transfer is an annotation such as `gloo:all_reduce` on a worker
thread, with no link to the call. The two are paired by rankwise's stamps where they have any, and otherwise by order.
The worker thread's pool stands in for a stream, and tells which group the transfer is for.
"""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from rankwise.core.arrays import take
from rankwise.core.collectives import Kind, Members, kind_of
from rankwise.traces.columns import CommSpec, Events, Role
from rankwise.traces.header import Header
from rankwise.traces.parts.comm_args import NO_COMM_ARGS, CommArgs, shaped_spec, stamp_of
from rankwise.traces.parts.part_events import PartEvent, enclosing, first_known_kind, in_creation_order, name_of
from rankwise.traces.values import whole_number
from rankwise.traces.vocabulary import gloo_transfer

# Ranks that start together take thread ids in turn. Within one pool, gaps of 1 to 4 were seen with four ranks.
_POOL_ID_SPREAD = 32


def gloo_parts(
    events: Events, args: dict[int, CommArgs], header: Header, *, is_whole: bool
) -> tuple[list[PartEvent], list[int]]:
    """The parts, and the rows of calls that should have started one and did not."""
    transfers = events.rows(Role.HOST_COMM).tolist()
    if not transfers and (header.backend != "gloo" or header.world_size == 1):
        return [], []
    calls = _host_calls(events)
    groups = dict(header.groups)
    stamps = {row: stamp for row in [*transfers, *calls] if (stamp := stamp_of(args[row], groups))}

    barrier_of = _monitored_barriers(events, transfers)
    call_of = _pair_by_stamp(transfers, calls, stamps) | barrier_of
    paired_calls = set(call_of.values())
    call_of |= _pair_by_order(
        events,
        transfers=[row for row in transfers if row not in call_of],
        calls=[call for call in calls if call not in paired_calls],
        is_whole=is_whole,
    )

    pool_of_lane = _thread_pools(events, transfers, calls)
    members_of_pool = _pool_members(header, pool_count=len(set(pool_of_lane.values())))
    passed_over = _all_but_longest(events, barrier_of)
    parts = []
    for row in transfers:
        if row in passed_over:
            continue
        call = call_of.get(row, -1)
        pool = pool_of_lane.get(int(events.lane[row]), -1)
        if stamp := stamps.get(row) or stamps.get(call):
            spec, seq = stamp
        else:
            spec, seq = _unstamped_spec(events, args, row, call), -1
            if pool in members_of_pool:
                spec = replace(spec, members=members_of_pool[pool])
        parts.append(PartEvent(row=row, call=call, spec=spec, seq=seq, channel=pool))

    paired_calls = set(call_of.values())
    return parts, [call for call in calls if call not in paired_calls and not _is_monitored_barrier(events, call)]


def _host_calls(events: Events) -> list[int]:
    """The calls that hold no note such as `nccl:all_reduce`, and so are not for a device."""
    calls = events.rows(Role.COMM_CALL)
    device_calls = enclosing(events, Role.COMM_CALL, events.rows(Role.COMM_NOTE))
    return calls[~np.isin(calls, device_calls)].tolist()


def _unstamped_spec(events: Events, args: dict[int, CommArgs], transfer: int, call: int) -> CommSpec:
    name = name_of(events, transfer)
    kind = first_known_kind(name_of(events, call), name)
    return shaped_spec(kind, name, note_args=args[transfer], call_args=args.get(call, NO_COMM_ARGS))


def _is_monitored_barrier(events: Events, call: int) -> bool:
    return "monitored" in name_of(events, call)


def _monitored_barriers(events: Events, transfers: list[int]) -> dict[int, int]:
    """A monitored barrier is made of sends and recvs that run inside its call. For each of those, that call."""
    calls = enclosing(events, Role.COMM_CALL, np.array(transfers, np.int64)).tolist()
    return {row: call for row, call in zip(transfers, calls, strict=True) if _is_monitored_barrier(events, call)}


def _all_but_longest(events: Events, barrier_of: dict[int, int]) -> set[int]:
    """A barrier's longest transfer, in which the rank waited, stands for it. These are the others."""
    shortest_first = sorted(barrier_of, key=lambda row: events.end[row] - events.start[row])
    longest = {barrier_of[row]: row for row in shortest_first}
    return set(barrier_of) - set(longest.values())


def _pair_by_stamp(transfers: list[int], calls: list[int], stamps: dict[int, tuple[CommSpec, int]]) -> dict[int, int]:
    """For each transfer, the call whose stamp has the same id."""
    ids = {row: stamp_id for row, (_, stamp_id) in stamps.items()}
    call_with_id = {ids[call]: call for call in calls if call in ids}
    return {row: call_with_id[ids[row]] for row in transfers if row in ids and ids[row] in call_with_id}


def _pair_by_order(events: Events, *, transfers: list[int], calls: list[int], is_whole: bool) -> dict[int, int]:
    """For each transfer, its call or -1. The worker threads take calls first in, first out.

    Where calls and transfers of one kind do not line up, each transfer gets the latest call before it.
    """
    calls_by_kind = _by_transfer_kind(events, calls)
    call_of: dict[int, int] = {}
    for kind, started in _by_transfer_kind(events, transfers).items():
        called = calls_by_kind.get(kind, [])
        if is_whole and len(started) == len(called) and (events.start[called] <= events.start[started]).all():
            call_of.update(zip(started, called, strict=True))
        else:
            latest = np.searchsorted(events.start[called], events.start[started], "right") - 1
            call_of.update(zip(started, take(np.array(called, np.int64), latest, -1).tolist(), strict=True))
    return call_of


def _by_transfer_kind(events: Events, rows: list[int]) -> dict[Kind, list[int]]:
    by_kind = defaultdict(list)
    for row in rows:
        by_kind[gloo_transfer(kind_of(name_of(events, row)))].append(row)
    return by_kind


def _thread_pools(events: Events, transfers: list[int], calls: list[int]) -> dict[int, int]:
    """For each worker thread's lane, the number of its pool.

    Gloo gives each group two worker threads, made one after the other, so their ids are close. Neighbours are paired
    from the smallest gap up, and a thread that is left over is a pool by itself.
    """
    lanes = in_creation_order(events, set(events.lane[transfers].tolist()) - set(events.lane[calls].tolist()))
    thread_ids = [whole_number(events.lanes[lane][1]) or 0 for lane in lanes]
    gaps = {index: thread_ids[index] - thread_ids[index - 1] for index in range(1, len(lanes))}
    joins_previous: set[int] = set()
    for index in sorted(gaps, key=lambda index: gaps[index]):
        both_are_free = joins_previous.isdisjoint((index - 1, index + 1))
        if both_are_free and gaps[index] <= _POOL_ID_SPREAD:
            joins_previous.add(index)
    pool_of_lane = {}
    pool = -1
    for index, lane in enumerate(lanes):
        if index not in joins_previous:
            pool += 1
        pool_of_lane[lane] = pool
    return pool_of_lane


def _pool_members(header: Header, pool_count: int) -> dict[int, Members]:
    """The members of each pool's group, where the rank is in several groups and they can be told.

    Each group makes its threads when it is made, so with a pool for every group the two lists line up.
    """
    groups = [members for _, members in header.groups if header.rank in members]
    return dict(enumerate(groups)) if len(groups) == pool_count > 1 else {}
