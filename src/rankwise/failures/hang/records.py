"""A rank's state at the end of rankwise's own collective log."""

from collections import deque
from collections.abc import Iterable
from typing import BinaryIO

from rankwise.core.collectives import POINT_TO_POINT, Kind, members_of
from rankwise.core.dtypes import dtype_of
from rankwise.core.stacks import Stack, own_frames, without_rankwise
from rankwise.failures.hang.state import STALL_NS, CallStatus, GroupId, RankState, RecordedCall, Signature
from rankwise.records.log_reader import CallLine, GroupLine, Line, LogHeader, SiteLine, State, read_tail
from rankwise.records.log_writer import Clock

_KEPT_FINISHED, _KEPT_STACKS = 512, 600


def read_records(batches: Iterable[list[Line]], tail: BinaryIO | None) -> tuple[LogHeader, RankState] | None:
    """Raises ValueError, with the reason, where the log does not reach the rank's end."""
    header, state = None, State(0, 0, {}, [])
    ended: deque[CallLine] = deque(maxlen=_KEPT_FINISHED)
    stacks: deque[tuple[int, tuple[str, ...]]] = deque(maxlen=_KEPT_STACKS)
    sites: dict[int | None, Stack] = {}
    groups: dict[str, GroupId] = {}
    labels: dict[GroupId, str] = {}
    for batch in batches:
        for each in batch:
            if type(each) is CallLine:
                ended.append(each)
            elif type(each) is State:
                state = each
                if each.stack:
                    stacks.append((each.clock_ns, without_rankwise(each.stack)))
            elif type(each) is GroupLine:
                groups[each.name] = GroupId(each.name, members_of(each.ranks))
                labels[groups[each.name]] = each.description
            elif type(each) is SiteLine:
                sites[each.number] = without_rankwise(each.stack)
            elif type(each) is LogHeader:
                if header and header.started_ns != each.started_ns:
                    ended.clear()
                    sites.clear()
                header = each
    if header is None:
        return None
    if state.blind:
        raise ValueError("its recorder gave up before the job ended")
    lines = {_identity(each): each for each in [*state.open, *ended]}
    for each in read_tail(tail, header.epoch_ns) if tail else ():
        known = lines.get(_identity(each))
        if (known is None and each.seq) or (known and not known.end_ns):
            lines[_identity(each)] = each
    ordered = sorted(lines.values(), key=lambda each: each.start_ns)
    calls = [_call(each, groups[each.group], sites.get(each.site, ())) for each in ordered if each.group in groups]
    issued = {groups[name]: seq for name, seq in state.issued.items() if name in groups}
    for call in calls:
        if not call.is_message:
            issued[call.group] = max(issued.get(call.group, 0), call.seq)
    seen_ns = max(state.clock_ns or header.started_ns, calls[-1].start_ns if calls else 0)
    busy_ns = max((max(call.start_ns, call.end_ns) for call in calls), default=header.started_ns)
    stack = without_rankwise(state.stack)
    if state.closed and not stack:  # it may have been stuck until it was interrupted
        idle_stacks = (found for time_ns, found in reversed(stacks) if time_ns - busy_ns > STALL_NS)
        stack = next(filter(own_frames, idle_stacks), ())
    return header, RankState(
        header.rank,
        calls,
        issued,
        labels,
        world_size=header.world_size,
        host=header.host,
        is_on_device=any(line.clock != Clock.HOST for line in ordered),
        started_ns=header.started_ns,
        seen_ns=seen_ns,
        idle_ns=seen_ns - busy_ns,
        exited=state.closed,
        error=state.error,
        stack=stack,
        stacks=tuple(stacks),
        sees_ends=all(line.clock in Clock.WITH_END for line in ordered),
    )


def _identity(line: CallLine) -> tuple[object, ...]:
    channel = (line.kind, line.peer, line.tag) if line.kind in POINT_TO_POINT else None
    return line.group, channel, line.seq or line.start_ns


def _call(line: CallLine, group: GroupId, stack: Stack) -> RecordedCall:
    is_message = line.kind in POINT_TO_POINT
    signature = Signature(
        line.kind,
        line.dtype and (dtype_of(line.dtype) or line.dtype),
        None if line.kind is Kind.BARRIER or (line.kind is Kind.ALL_TO_ALL and not line.even) else line.size_bytes,
        None if is_message else line.peer,
    )
    status = CallStatus.FAILED if line.error else CallStatus.FINISHED if line.end_ns else CallStatus.OPEN
    if status is CallStatus.FINISHED and line.clock not in Clock.WITH_END:
        status = CallStatus.ENDED
    blocks = not is_message or line.awaited or line.clock == Clock.DEVICE or status is CallStatus.FAILED
    peer = line.peer if is_message else None
    return RecordedCall(
        group, line.seq, signature, status, line.start_ns, peer, line.tag, blocks, end_ns=line.end_ns, stack=stack
    )
