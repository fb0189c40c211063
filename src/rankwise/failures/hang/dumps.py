"""Reads PyTorch's flight-recorder dumps, as pickles or JSON."""

import math
import re
from functools import lru_cache
from typing import Any

import msgspec

from rankwise.core.collectives import ARROW, MOST_RANKS, POINT_TO_POINT, UNEVEN, Kind, Members, kind_of, members_of
from rankwise.core.dtypes import dtype_of, element_bytes
from rankwise.core.pickles import load_plain
from rankwise.failures.hang.state import CallStatus, GroupId, RankState, RecordedCall, Signature

_KEPT_FINISHED, _MOST_FRAMES = 256, 40
# An all-gather or a reduce-scatter of uneven parts is made of one of these for each member.
_PIECES = {"_broadcast_oop": Kind.ALL_GATHER, "_reduce_oop": Kind.REDUCE_SCATTER}
# Older versions name a barrier like any all-reduce.
_IN_BARRIER = re.compile(r"distributed_c10d\.py:\d+ in barrier")


class _Entry(msgspec.Struct):
    profiling_name: str
    process_group: tuple[str, str] | None = None
    record_id: int = 0
    pg_id: int | None = None
    collective_seq_id: int | None = None
    seq_id: int = 0  # what `collective_seq_id` was called before sends were counted apart
    p2p_seq_id: int = 0
    is_p2p: bool = True
    state: str = "scheduled"
    retired: bool = False
    time_created_ns: int = 0
    input_sizes: list[list[int]] = msgspec.field(default_factory=list)
    output_sizes: list[list[int]] = msgspec.field(default_factory=list)
    input_dtypes: list[str] = msgspec.field(default_factory=list)
    output_dtypes: list[str] = msgspec.field(default_factory=list)
    frames: Any = None

    @property
    def name(self) -> str:
        return self.profiling_name.rpartition(":")[2]

    @property
    def seq(self) -> int:
        return self.seq_id if self.collective_seq_id is None else self.collective_seq_id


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
    groups = {name: GroupId(name, _members(config.ranks)) for name, config in dump.pg_config.items() if name}
    labels = {groups[name]: dump.pg_config[name].desc for name in groups}
    batch_ends = _batch_ends(entries)
    issued: dict[GroupId, int] = {}
    calls, counter_of = [], _counters_by_order(dump, groups)
    for parts in _by_call(entries):
        first = parts[0]
        name, label = first.process_group or (str(first.pg_id), "")
        group = groups.setdefault(name, GroupId(name, ()))
        labels.setdefault(group, label)
        issued[group] = max(issued.get(group, 0), first.seq)
        if first.pg_id is not None:
            counter_of[group] = first.pg_id
        counts = dump.pg_status.get(first.pg_id or 0, _Counts())
        if kind_of(first.name) in POINT_TO_POINT:
            calls.append(_message(first, group, batch_ends.get(_batch(first)), counts))
        elif batch_ends.get(_batch(first)) is not first:
            calls.append(_collective(parts, group, counts, is_latest=parts[-1] is entries[-1]))
    finished = [index for index, call in enumerate(calls) if call.status in (CallStatus.FINISHED, CallStatus.ENDED)]
    old = set(finished[:-_KEPT_FINISHED])
    backend = entries[-1].profiling_name.partition(":")[0] if entries else ""
    return RankState(
        rank,
        [call for index, call in enumerate(calls) if index not in old],
        issued,
        labels,
        backend=backend,
        is_on_device=backend not in ("", "gloo"),
        world_size=max((_highest(_members(config.ranks)) + 1 for config in dump.pg_config.values()), default=0),
        counters={number: counts.last_enqueued_collective for number, counts in dump.pg_status.items()},
        counter_of=counter_of,
    )


def _members(listed: str | list[int]) -> Members:
    return _members_in(listed if isinstance(listed, str) else tuple(listed))


@lru_cache(maxsize=64)  # every rank's dump lists the whole world
def _members_in(listed: str | tuple[int, ...]) -> Members:
    ranks = [int(digits) for digits in re.findall(r"\d{1,9}", listed)] if isinstance(listed, str) else listed
    return members_of(ranks if all(0 <= rank < MOST_RANKS for rank in ranks) else [])


def _highest(members: Members) -> int:
    return members[-1] if isinstance(members, range) else max(members, default=-1)


def _counters_by_order(dump: _Dump, groups: dict[str, GroupId]) -> dict[GroupId, int]:
    """Names and counters are both handed out in the order in which the groups were made."""
    if len(groups) != len(dump.pg_status) or not all(name.isdecimal() and len(name) < 10 for name in groups):
        return {}
    return dict(zip((groups[name] for name in sorted(groups, key=int)), sorted(dump.pg_status), strict=True))


def _batch(entry: _Entry) -> tuple[int | None, int, int]:
    return entry.pg_id, entry.seq, entry.p2p_seq_id


def _batch_ends(entries: list[_Entry]) -> dict[tuple[int | None, int, int], _Entry]:
    """The entries that end batches of messages. Not every version marks them as such."""
    of_messages = {_batch(entry) for entry in entries if kind_of(entry.name) in POINT_TO_POINT}
    ends = (entry for entry in entries if entry.name == "coalesced")
    return {_batch(entry): entry for entry in ends if entry.is_p2p or _batch(entry) in of_messages}


def _by_call(entries: list[_Entry]) -> list[list[_Entry]]:
    """A coalesced collective has an entry for each of its pieces and then one for itself, all with one number."""
    calls: list[list[_Entry]] = []
    for entry in entries:
        previous = calls[-1][-1] if calls else None
        is_same_call = (
            previous is not None
            and (previous.process_group, previous.pg_id, previous.seq) == (entry.process_group, entry.pg_id, entry.seq)
            and entry.seq > 0
            and not previous.name.endswith("coalesced")
            and POINT_TO_POINT.isdisjoint((kind_of(previous.name), kind_of(entry.name)))
        )
        if is_same_call:
            calls[-1].append(entry)
        else:
            calls.append([entry])
    return calls


def _collective(parts: list[_Entry], group: GroupId, counts: _Counts, is_latest: bool) -> RecordedCall:
    """The entries of a coalesced call's pieces never change. Its own does, and a dump may leave that out once done."""
    first, last = parts[0], parts[-1]
    stack, status = _stack(first.frames), _status(last)
    has_only_pieces = (len(parts) > 1 or first.name in _PIECES) and not last.name.endswith("coalesced")
    if has_only_pieces and (first.seq <= counts.last_completed_collective or not is_latest):
        status = CallStatus.FINISHED
    kind = _PIECES.get(first.name) or kind_of(first.name)
    if kind is Kind.ALL_REDUCE and any(_IN_BARRIER.search(frame) for frame in stack):
        kind = Kind.BARRIER
    return RecordedCall(
        group,
        first.seq,
        _signature(kind, parts),
        status,
        first.time_created_ns,
        started=_has_started(last, counts),
        counter=first.pg_id,
        stack=stack,
    )


def _message(entry: _Entry, group: GroupId, batch_end: _Entry | None, counts: _Counts) -> RecordedCall:
    """As with a coalesced collective, only the entry that ends a batch of messages shows whether they are done."""
    ends = ARROW.search(entry.profiling_name)
    return RecordedCall(
        group,
        0,
        _signature(kind_of(entry.name), [entry]),
        _status(batch_end or entry),
        entry.time_created_ns,
        peer=group.members[int(ends[2])] if ends and int(ends[2]) < len(group.members) else None,
        blocks=batch_end is not None or entry.p2p_seq_id > counts.last_completed_collective,
        started=_has_started(entry, counts),
        counter=entry.pg_id,
        stack=_stack(entry.frames),
    )


def _has_started(entry: _Entry, counts: _Counts) -> bool | None:
    is_watched = entry.state == "started" or counts.last_started_collective >= 0
    return entry.state != "scheduled" if is_watched else None


def _status(entry: _Entry) -> CallStatus:
    if entry.state == "completed":
        return CallStatus.FINISHED
    return CallStatus.ENDED if entry.retired else CallStatus.OPEN


def _signature(kind: Kind, parts: list[_Entry]) -> Signature:
    dtype = next(iter(parts[0].input_dtypes + parts[0].output_dtypes), "")
    if kind in (Kind.BARRIER, Kind.UNKNOWN):
        return Signature(kind, None, None, None)
    inputs = sum(math.prod(shape[:64]) for part in parts for shape in part.input_sizes)
    outputs = sum(math.prod(shape[:64]) for part in parts for shape in part.output_sizes)
    elements = max(inputs, outputs)
    size_bytes = None if kind in UNEVEN else min(abs(elements), 2**60) * (element_bytes(dtype) or 1)
    return Signature(kind, dtype_of(dtype) or dtype or None, size_bytes, None)


def _stack(frames: Any) -> tuple[str, ...]:
    listed = [each for each in frames[:_MOST_FRAMES] if isinstance(each, dict)] if isinstance(frames, list) else []
    parts = [[each.get(key) for key in ("filename", "line", "name")] for each in listed]
    return tuple("{}:{} in {}".format(*each) for each in parts if all(isinstance(part, str | int) for part in each))
