"""Reads what `torch.cuda.memory._dump_snapshot` wrote.

`segments` is the allocator's state at the dump, and `device_traces` the latest events before it. So the state at the
history's start is found backwards: it has the blocks that are freed, or are still live, with no allocation in sight.
"""

import re
from collections import defaultdict
from enum import IntEnum
from itertools import repeat
from operator import itemgetter
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from rankwise.allocations.history import MOST_REPLAYED_BLOCKS, UNKNOWN_SITE, Blocks, Failure, History, Phase, Site
from rankwise.allocations.reading.pairing import pair
from rankwise.allocations.reading.sites import Sites, held_tensors, site_of_tensor
from rankwise.allocations.reading.snapshot_stacks import Stacks, loop_starts, module_calls
from rankwise.core.arrays import Floats, Ints
from rankwise.core.collectives import MOST_RANKS
from rankwise.core.text import count
from rankwise.records.memory_notes import Category

_MOST_BYTES = 2**50
_MOST_DEVICES = 1024
_MOST_BLOCKS = 20_000_000
_Size = Annotated[int, msgspec.Meta(ge=0, le=_MOST_BYTES)]
_Address = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
_STEP = re.compile(r"ProfilerStep#(\d{1,15})$")


class NotASnapshotError(ValueError):
    """The message is a clause that says why."""


class UnusableError(ValueError):
    """The file is of the right kind, and still cannot be used. The message is a clause that says why."""


class _Action(IntEnum):
    OTHER = 0
    ALLOC = 1
    FREE_REQUESTED = 2
    FREE_COMPLETED = 3
    RESERVE = 4
    RELEASE = 5
    OOM = 6


_ACTIONS = {
    "alloc": _Action.ALLOC,
    "free_requested": _Action.FREE_REQUESTED,
    "free_completed": _Action.FREE_COMPLETED,
    "free": _Action.FREE_COMPLETED,
    "segment_alloc": _Action.RESERVE,
    "segment_map": _Action.RESERVE,
    "segment_free": _Action.RELEASE,
    "segment_unmap": _Action.RELEASE,
    "oom": _Action.OOM,
}


class _Block(msgspec.Struct, gc=False):
    size: _Size
    state: str
    requested_size: _Size | None = None
    address: _Address | None = None
    frames: Any = None


class _Segment(msgspec.Struct, gc=False):
    total_size: _Size
    address: _Address = 0
    device: Annotated[int, msgspec.Meta(ge=0, lt=_MOST_DEVICES)] = 0
    blocks: Any = ()
    is_expandable: bool = False
    segment_pool_id: tuple[int, ...] = ()


class _Annotation(msgspec.Struct, gc=False):
    name: str = ""
    stage: str = ""
    time_us: float = 0.0
    device: int = 0


class _OwnFailure(msgspec.Struct):
    device: int
    requested_bytes: _Size
    total_bytes: _Size
    free_bytes: _Size
    frames: Any = None


class _OwnNotes(msgspec.Struct):
    """What rankwise adds to a snapshot that it saves."""

    rank: Annotated[int, msgspec.Meta(ge=0, lt=MOST_RANKS)] | None = None
    world_size: Annotated[int, msgspec.Meta(ge=1, le=MOST_RANKS)] | None = None
    out_of_memory: _OwnFailure | None = None
    tensors: Any = None


class _Snapshot(msgspec.Struct):
    segments: list[_Segment] = []
    device_traces: Annotated[list[Any], msgspec.Meta(max_length=_MOST_DEVICES)] = []
    external_annotations: list[_Annotation] = []
    rankwise: _OwnNotes = msgspec.field(default_factory=_OwnNotes)


class Snapshot(NamedTuple):
    rank: int | None
    world_size: int | None
    histories: list[History]


class _Events(NamedTuple):
    entries: list[Any]
    action: Ints
    address: Ints
    size: Ints
    time_us: Floats  # by position


class _LiveBlock(NamedTuple):
    address: int
    size: int
    frames: Any


def read_snapshot(loaded: Any) -> Snapshot:
    """`loaded` is the pickle's content. A bare list of segments is what `torch.cuda.memory_snapshot` returns."""
    if isinstance(loaded, list):
        loaded = {"segments": loaded}
    if not isinstance(loaded, dict) or not {"segments", "device_traces"} & loaded.keys():
        raise NotASnapshotError("it is a pickle, but no memory snapshot")
    try:
        snapshot = msgspec.convert(loaded, _Snapshot)
        traces = {device: trace for device, trace in enumerate(snapshot.device_traces) if trace}
        segments: dict[int, list[_Segment]] = defaultdict(list)
        for segment in snapshot.segments:
            segments[segment.device].append(segment)
        if sum(len(segment.blocks) for segment in snapshot.segments) > _MOST_BLOCKS:
            raise UnusableError(f"it is over the limit of {_MOST_BLOCKS:,} blocks")
        failure = snapshot.rankwise.out_of_memory
        devices = sorted({*traces, *segments, *([failure.device] if failure else [])})
        histories = [_history(snapshot, device, traces.get(device, []), segments[device]) for device in devices]
    except (msgspec.ValidationError, TypeError) as error:
        raise UnusableError(f"it is not laid out as a memory snapshot ({error})") from None
    return Snapshot(snapshot.rankwise.rank, snapshot.rankwise.world_size, histories)


def _events(entries: Any) -> _Events:
    def column(key: str, dtype: type) -> Any:
        return np.fromiter(map(dict.get, entries, repeat(key), repeat(0)), dtype, len(entries))

    try:
        names = map(itemgetter("action"), entries)
        action = np.frombuffer(bytes(map(_ACTIONS.get, names, repeat(_Action.OTHER))), np.int8)
        address, size, time_us = column("addr", np.int64), column("size", np.int64), column("time_us", np.float64)
    except (KeyError, TypeError, ValueError, OverflowError):
        raise UnusableError("an event in its history lacks its action, or has a value of the wrong type") from None
    if not ((size >= 0) & (size <= _MOST_BYTES) & np.isfinite(time_us)).all():
        raise UnusableError("an event in its history has an impossible size or time")
    return _Events(
        entries, action, address, size, np.maximum.accumulate(np.append(time_us[:1] if entries else 0, time_us))
    )


def _history(snapshot: _Snapshot, device: int, entries: Any, segments: list[_Segment]) -> History:
    events, stacks, sites = _events(entries), Stacks(), Sites()
    length = len(events.time_us)
    # Memory cannot be used again until its free has completed, which may wait for another stream.
    has_completions = (events.action == _Action.FREE_COMPLETED).any()
    free = _Action.FREE_COMPLETED if has_completions else _Action.FREE_REQUESTED
    rows = np.flatnonzero((events.action == _Action.ALLOC) | (events.action == free))
    pairs = pair(events.action[rows] == _Action.ALLOC, events.address[rows])
    births, early_frees = rows[pairs.births], rows[pairs.early_frees]
    died = np.where(pairs.ends < 0, length, rows[pairs.ends] + 1)

    live = _live_blocks(segments)
    made_in_history = set(events.address[births[pairs.ends < 0]].tolist())
    older = [block for block in live if block.address not in made_in_history]
    older_sites = [sites[stacks.site(number)] for number in stacks.numbers([block.frames for block in older]).tolist()]
    stack = _stacks_of(events, births, stacks)
    # Autograd's threads have no Python frames, so among Python's stacks an empty one is of the backward pass.
    empty = Site(Phase.BACKWARD) if stack.any() else Site()
    site = stacks.site_numbers(stack, sites, empty)
    phase = np.array([each.phase for each in sites], np.int8)[site]
    freed_at = np.full(len(births), -1)
    wanted = np.flatnonzero((phase == Phase.BACKWARD) & (died < length))
    freed_at[wanted] = stacks.site_numbers(_stacks_of(events, died[wanted] - 1, stacks), sites, empty)

    before = len(older) + len(early_frees)
    blocks = Blocks(
        size=np.concatenate(
            [np.array([block.size for block in older], np.int64), events.size[early_frees], events.size[births]]
        ),
        born=np.concatenate([np.zeros(before, np.int64), births + 1]),
        died=np.concatenate([np.full(len(older), length), early_frees + 1, died]),
        site=np.concatenate([np.array(older_sites, np.int64), np.full(len(early_frees), UNKNOWN_SITE), site]),
    )
    addresses = np.concatenate(
        [np.array([block.address for block in older], np.int64), events.address[early_frees], events.address[births]]
    )
    _apply_census(blocks, addresses, length, sites, snapshot.rankwise.tensors, device)
    history = History(f"cuda:{device}", blocks, list(sites), events.time_us, np.append(np.full(before, -1), freed_at))
    _add_allocator(history, events, segments)
    _add_failure(history, events, stacks, empty, snapshot.rankwise.out_of_memory, device)
    _add_marked_steps(history, snapshot.external_annotations, device)
    if not history.step_count and len(births):
        history.step_starts, history.steps_are_marked = loop_starts(stacks, stack, births + 1, phase, length), False
    latest = slice(-MOST_REPLAYED_BLOCKS, None)
    history.calls = module_calls(stacks, np.where(phase == Phase.FORWARD, stack, 0)[latest], births[latest] + 1)
    if lost := int(pairs.is_lost.sum()):
        history.warnings.append(f"The history lacks {count(lost, 'free')}, so each is put where its address is reused.")
    return history


def _stacks_of(events: _Events, rows: Ints, stacks: Stacks) -> Ints:
    return stacks.numbers(list(map(dict.get, map(events.entries.__getitem__, rows.tolist()), repeat("frames"))))


def _live_blocks(segments: list[_Segment]) -> list[_LiveBlock]:
    """Older snapshots give no block's address, but list a segment's blocks in order."""
    live = []
    for segment in segments:
        segment.blocks, address = msgspec.convert(segment.blocks, list[_Block]), segment.address
        for block in segment.blocks:
            if block.state != "inactive":
                size = block.size if block.requested_size is None else block.requested_size
                live.append(_LiveBlock(address % 2**63 if block.address is None else block.address, size, block.frames))
            address += block.size
    return live


def _apply_census(blocks: Blocks, addresses: Ints, length: int, sites: Sites, listed: Any, device: int) -> None:
    """The census that rankwise took at the dump says what the blocks that are still live are for."""
    tensors = {tensor.address: tensor for tensor in held_tensors(listed) or () if tensor.device == device}
    known = list(sites)
    for row in np.flatnonzero(blocks.died == length).tolist() if tensors else ():
        if (tensor := tensors.get(int(addresses[row]))) and tensor.category is not Category.OTHER:
            counted, made_at = site_of_tensor(tensor), known[blocks.site[row]]
            site = made_at._replace(holds=counted.holds, modules=counted.modules) if made_at.frames else counted
            blocks.site[row] = sites[site]


def _add_allocator(history: History, events: _Events, segments: list[_Segment]) -> None:
    direction = (events.action == _Action.RESERVE).astype(np.int8) - (events.action == _Action.RELEASE)
    change = np.append(0, np.cumsum(direction * events.size))
    reserved = change + max(sum(segment.total_size for segment in segments) - change[-1], -change.min())
    history.reserved = reserved if reserved.any() else None
    history.is_expandable = any(segment.is_expandable for segment in segments)
    for segment in segments:
        unused = sum(block.size for block in segment.blocks if block.state == "inactive")
        if any(segment.segment_pool_id):
            history.private_bytes += unused
        elif unused < segment.total_size:
            history.split_bytes += unused


def _add_failure(
    history: History, events: _Events, stacks: Stacks, empty: Site, own: _OwnFailure | None, device: int
) -> None:
    """The last one counts, since a job may catch the error and go on."""

    def site(frames: Any) -> Site:
        number = int(stacks.numbers([frames])[0])
        return stacks.site(number) if number else empty

    if len(rows := np.flatnonzero(events.action == _Action.OOM)):
        entry = events.entries[row := int(rows[-1])]
        free_bytes = msgspec.convert(entry.get("device_free"), _Size | None)
        history.failure = Failure(row + 1, int(events.size[row]), free_bytes, site(entry.get("frames")))
    if own and own.device == device:
        history.capacity_bytes = own.total_bytes
        history.failure = history.failure or Failure(
            history.length - 1, own.requested_bytes, own.free_bytes, site(own.frames)
        )


def _add_marked_steps(history: History, annotations: list[_Annotation], device: int) -> None:
    """By the profiler's steps, or else by the end of each step of the first optimiser."""
    # They are filed under the device that was current, which in a process with several may be any one, or each.
    marks = [each for each in annotations if each.name.startswith(("ProfilerStep#", "Optimizer.step#"))]
    filed_under = device if any(each.device == device for each in marks) or not marks else marks[0].device
    annotations = [each for each in marks if each.device == filed_under]
    steps = [each for each in annotations if _STEP.match(each.name)]
    updates = [each for each in annotations if each.name.startswith("Optimizer.step#") and each.stage == "END"]
    # Annotations are not dropped along with the oldest events, and a profiler may have run for only a few steps.
    begin_us = history.time_us[0]
    starts = [each for each in steps if each.stage == "START" and each.time_us >= begin_us]
    ends_us = [each.time_us for each in steps if each.stage == "END"]
    by_profiler_us = [each.time_us - 0.5 for each in starts]  # an event of the same microsecond is inside the step
    if starts and max(ends_us, default=0) > starts[-1].time_us:
        by_profiler_us.append(max(ends_us))
    by_updates_us = [each.time_us for each in updates if each.name == updates[0].name and each.time_us >= begin_us]
    times_us = by_updates_us if len(by_updates_us) > len(by_profiler_us) else by_profiler_us
    history.step_starts = np.unique(np.searchsorted(history.time_us[1:], times_us, "right"))
    if starts and times_us is by_profiler_us:
        history.first_step = int(starts[0].name.partition("#")[2])
