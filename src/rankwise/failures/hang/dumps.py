"""Reads PyTorch's flight-recorder dumps, as pickles or JSON."""

import math
import re
from dataclasses import replace
from typing import Any

import msgspec

from rankwise.core.collectives import ARROW, MOST_RANKS, POINT_TO_POINT, UNEVEN, Kind, kind_of, members_of
from rankwise.core.dtypes import dtype_of, element_bytes
from rankwise.core.pickles import load_plain
from rankwise.failures.hang.state import CallStatus, GroupId, RankState, RecordedCall, Signature

_KEPT_FINISHED, _MOST_FRAMES = 256, 40


class _Entry(msgspec.Struct):
    profiling_name: str
    process_group: tuple[str, str] | None = None
    record_id: int = 0
    pg_id: int | None = None
    collective_seq_id: int | None = None
    seq_id: int = 0  # what `collective_seq_id` was called before sends were counted apart
    p2p_seq_id: int = 0
    state: str = "scheduled"
    retired: bool = False
    time_created_ns: int = 0
    input_sizes: list[list[int]] = msgspec.field(default_factory=list)
    output_sizes: list[list[int]] = msgspec.field(default_factory=list)
    input_dtypes: list[str] = msgspec.field(default_factory=list)
    output_dtypes: list[str] = msgspec.field(default_factory=list)
    frames: Any = None


class _Config(msgspec.Struct):
    desc: str = ""
    ranks: str | list[int] = ""


class _Counts(msgspec.Struct):
    last_enqueued_collective: int = -1
    last_started_collective: int = -1
    last_completed_collective: int = -1


class _Dump(msgspec.Struct):
    entries: list[_Entry] = msgspec.field(default_factory=list)
    pg_config: dict[str, _Config] = msgspec.field(default_factory=dict)
    pg_status: dict[int, _Counts] = msgspec.field(default_factory=dict)


def looks_like_dump(start: bytes) -> bool:
    if start.startswith(b"\x80"):
        return any(key in start for key in (b"pg_config", b"entries", b"pg_status"))
    keys = (b'"entries"', b'"pg_status"', b'"nccl_comm_state"', b'"pg_config"')
    return start.lstrip().startswith(b"{") and any(key in start for key in keys) and b'"distributedInfo"' not in start


def read_dump(data: bytes, rank: int) -> RankState:
    """Raises ValueError, with the reason, for a file that is no whole dump."""
    try:
        plain = load_plain(data) if data.startswith(b"\x80") else msgspec.json.decode(data)
        dump = msgspec.convert(plain, _Dump, strict=False, str_keys=True)
    except msgspec.ValidationError as error:
        raise ValueError(f"it is not laid out like a flight-recorder dump ({error})") from None
    except (msgspec.DecodeError, RecursionError):
        raise ValueError("its JSON is damaged or ends early") from None
    entries = sorted(dump.entries, key=lambda entry: entry.record_id)
    groups = {name: GroupId(name, members_of(_ranks(config.ranks))) for name, config in dump.pg_config.items() if name}
    labels = {groups[name]: dump.pg_config[name].desc for name in groups}
    batches = {
        (entry.pg_id, entry.p2p_seq_id): entry for entry in entries if entry.profiling_name.endswith(":coalesced")
    }
    issued: dict[GroupId, int] = {}
    calls, counter_of = [], _counters_by_order(dump, groups)
    for entry in entries:
        name, label = entry.process_group or (str(entry.pg_id), "")
        group = groups.setdefault(name, GroupId(name, ()))
        labels.setdefault(group, label)
        seq = entry.seq_id if entry.collective_seq_id is None else entry.collective_seq_id
        issued[group] = max(issued.get(group, 0), seq)
        if entry.pg_id is not None:
            counter_of[group] = entry.pg_id
        if not entry.profiling_name.endswith(":coalesced"):
            calls.append(_call(entry, group, seq, batches, dump.pg_status.get(entry.pg_id or 0, _Counts())))
    finished = [index for index, call in enumerate(calls) if call.status in (CallStatus.FINISHED, CallStatus.ENDED)]
    old = set(finished[:-_KEPT_FINISHED])
    return RankState(
        rank,
        [call for index, call in enumerate(calls) if index not in old],
        issued,
        labels,
        backend=entries[-1].profiling_name.partition(":")[0] if entries else "",
        world_size=max((max(_ranks(config.ranks), default=-1) + 1 for config in dump.pg_config.values()), default=0),
        counters={number: counts.last_enqueued_collective for number, counts in dump.pg_status.items()},
        counter_of=counter_of,
    )


def _ranks(listed: str | list[int]) -> list[int]:
    ranks = [int(each) for each in re.findall(r"\d{1,9}", listed)] if isinstance(listed, str) else listed
    return ranks if all(0 <= rank < MOST_RANKS for rank in ranks) else []


def _counters_by_order(dump: _Dump, groups: dict[str, GroupId]) -> dict[GroupId, int]:
    """Names and counters are both handed out in the order in which the groups were made."""
    if len(groups) != len(dump.pg_status) or not all(name.isdecimal() and len(name) < 10 for name in groups):
        return {}
    return dict(zip((groups[name] for name in sorted(groups, key=int)), sorted(dump.pg_status), strict=True))


def _call(
    entry: _Entry, group: GroupId, seq: int, batches: dict[tuple[int | None, int], _Entry], counts: _Counts
) -> RecordedCall:
    kind = kind_of(entry.profiling_name.rpartition(":")[2])
    call = RecordedCall(group, seq, _signature(kind, entry), _status(entry), entry.time_created_ns, counter=entry.pg_id)
    if kind in POINT_TO_POINT:
        ends = ARROW.search(entry.profiling_name)
        peer = group.members[int(ends[2])] if ends and int(ends[2]) < len(group.members) else None
        # The entries of a batch never change. Its own follows them, and a dump may leave that out once it is done.
        batch = batches.get((entry.pg_id, entry.p2p_seq_id))
        overtaken = not batch and entry.p2p_seq_id <= counts.last_completed_collective
        call = replace(call, seq=0, peer=peer, status=_status(batch or entry), blocks=not overtaken)
    watched = entry.state == "started" or counts.last_started_collective >= 0
    return replace(call, started=entry.state != "scheduled" if watched else None, stack=_stack(entry.frames))


def _status(entry: _Entry) -> CallStatus:
    if entry.state == "completed":
        return CallStatus.FINISHED
    return CallStatus.ENDED if entry.retired else CallStatus.OPEN


def _signature(kind: Kind, entry: _Entry) -> Signature:
    dtype = next(iter(entry.input_dtypes + entry.output_dtypes), "")
    if kind in (Kind.BARRIER, Kind.UNKNOWN):
        return Signature(kind, None, None, None)
    elements = max(sum(math.prod(each[:64]) for each in sizes) for sizes in (entry.input_sizes, entry.output_sizes))
    size_bytes = None if kind in UNEVEN else min(abs(elements), 2**60) * (element_bytes(dtype) or 1)
    return Signature(kind, dtype_of(dtype) or dtype or None, size_bytes, None)


def _stack(frames: Any) -> tuple[str, ...]:
    listed = [each for each in frames[:_MOST_FRAMES] if isinstance(each, dict)] if isinstance(frames, list) else []
    parts = [[each.get(key) for key in ("filename", "line", "name")] for each in listed]
    return tuple("{}:{} in {}".format(*each) for each in parts if all(isinstance(part, str | int) for part in each))
