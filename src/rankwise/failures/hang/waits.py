"""Who is stuck in what, and where the other members of that are."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

from rankwise.core.collectives import SYNCHRONISING, Kind, members_of
from rankwise.failures.hang.state import STALL_NS, CallStatus, GroupId, RankState, RecordedCall, Signature

# A rank's host may run thousands of calls ahead of its device. What holds it is among the first.
_MOST_BLOCKERS = 64


@dataclass(eq=False)
class Wait:
    """One collective, or one message, that at least one rank has not got past."""

    group: GroupId
    calls: dict[int, RecordedCall] = field(default_factory=dict)  # by rank: its part, where that is on record
    stuck: list[int] = field(default_factory=list)
    at_front: list[int] = field(default_factory=list)  # the stuck ranks with nothing unfinished before it
    finished: list[int] = field(default_factory=list)
    absent: list[int] = field(default_factory=list)
    unknown: list[int] = field(default_factory=list)  # members with no usable file

    @property
    def call(self) -> RecordedCall:
        return self.calls[(self.at_front or self.stuck)[0]]

    @property
    def awaited(self) -> list[int]:
        """The members that are known not to be in it yet."""
        return sorted({*self.absent, *self.stuck} - {*self.at_front})


class StuckJob:
    def __init__(self, states: list[RankState], world_size: int) -> None:
        self.world_size = world_size
        self.states = {state.rank: state for state in _with_members(states, world_size)}
        self.missing = [rank for rank in range(world_size) if rank not in self.states]
        self.labels = {group: label for state in self.states.values() for group, label in state.labels.items()}
        self.last_seen_ns = max(state.seen_ns or 0 for state in states)
        self.any_failed = any(call.status is CallStatus.FAILED for state in states for call in state.calls)
        self.any_failed_and_exited = any(
            call.status is CallStatus.FAILED for state in states if state.exited for call in state.calls
        )
        self.hosts = {state.host for state in states}
        self._collectives = {rank: _by_group_and_seq(state) for rank, state in self.states.items()}
        self._finished_by_any: dict[tuple[GroupId, int, Signature], bool] = {}
        self._failed_unseen: dict[tuple[GroupId, int], bool] = {}
        self.blockers = {rank: self._blockers(state) for rank, state in self.states.items()}
        self.front: dict[int, Wait] = {}
        self.waits = self._waits()

    def collective(self, rank: int, group: GroupId, seq: int) -> RecordedCall | None:
        return self.collectives_in(rank, group).get(seq)

    def collectives_in(self, rank: int, group: GroupId) -> dict[int, RecordedCall]:
        """By `seq`."""
        return self._collectives.get(rank, {}).get(group, {})

    def _blockers(self, state: RankState) -> list[RecordedCall]:
        found = [
            call
            for call in state.calls
            if (call.status is CallStatus.OPEN and call.blocks and not self._ended_unrecorded(state, call))
            or state.was_stopped_by(call)
            or (call.status is CallStatus.ENDED and self._must_have_failed(call))
        ]
        return found[:_MOST_BLOCKERS]

    def _ended_unrecorded(self, state: RankState, call: RecordedCall) -> bool:
        """A rank that dies suddenly may not have noted the end of its last calls, which its peers have finished."""
        if state.seen_ns is None or call.is_message or state.seen_ns - call.start_ns >= STALL_NS:
            return False
        if (key := (call.group, call.seq, call.signature)) not in self._finished_by_any:
            parts = (self.collective(rank, call.group, call.seq) for rank in call.group.members)
            self._finished_by_any[key] = any(
                part and part.status is CallStatus.FINISHED and part.signature == call.signature for part in parts
            )
        return self._finished_by_any[key]

    def _must_have_failed(self, call: RecordedCall) -> bool:
        """For a call whose end is not on record. It cannot have finished if a member never made it."""
        if call.is_message:
            return False
        if (key := (call.group, call.seq)) not in self._failed_unseen:
            present = [rank for rank in call.group.members if rank in self.states]
            issued = [self.states[rank].issued.get(call.group, 0) for rank in present]
            parts = {part.signature for rank in present if (part := self.collective(rank, *key))}
            last = call.seq >= max(issued, default=0)
            alone = call.seq > min(issued, default=0) and (call.signature.kind in SYNCHRONISING or last)
            # The odd rank may get through a call that the others die in, such as one that sends them too much.
            is_last_of_any = call.seq >= min(issued, default=0)
            self._failed_unseen[key] = alone or (is_last_of_any and len(parts) > 1)
        return self._failed_unseen[key]

    def _waits(self) -> list[Wait]:
        waits: dict[object, Wait] = {}
        for rank, blockers in self.blockers.items():
            for position, call in enumerate(blockers):
                ends = (rank, call.peer) if call.signature.kind is Kind.SEND else (call.peer, rank)
                key = (call.group, call.seq, *((*ends, call.tag) if call.is_message else ()))
                wait = waits.setdefault(key, Wait(call.group))
                if rank not in wait.calls:
                    wait.calls[rank] = call
                    wait.stuck.append(rank)
                if position == 0:
                    wait.at_front.append(rank)
                    self.front[rank] = wait
        for wait in waits.values():
            self._place_the_rest(wait)
        return list(waits.values())

    def _place_the_rest(self, wait: Wait) -> None:
        first, call = wait.stuck[0], wait.calls[wait.stuck[0]]
        members = ([] if call.peer is None else [call.peer]) if call.is_message else wait.group.members
        for rank in [each for each in members if each not in wait.calls]:
            if rank not in self.states:
                wait.unknown.append(rank)
                continue
            own = self._other_end(rank, first, call) if call.is_message else self.collective(rank, wait.group, call.seq)
            if own is not None:
                wait.calls[rank] = own
            if own is not None and own.status in (CallStatus.OPEN, CallStatus.FAILED):
                wait.stuck.append(rank)
            elif own is not None or (not call.is_message and self._has_passed(rank, first, call)):
                wait.finished.append(rank)
            else:
                wait.absent.append(rank)

    def _other_end(self, rank: int, waiting: int, call: RecordedCall) -> RecordedCall | None:
        for own in self.states[rank].calls:
            channel = own.is_message and own.signature.kind is not call.signature.kind and own.group == call.group
            same = own.seq == call.seq > 0 or (not own.seq and own.status is CallStatus.OPEN)
            if channel and same and own.tag == call.tag and own.peer in (waiting, None):
                return own
        return None

    def _has_passed(self, rank: int, waiting: int, call: RecordedCall) -> bool:
        """For a collective that is not among a rank's calls: a dump may hold only the latest, or the unfinished."""
        state = self.states[rank]
        if call.group in state.issued:
            return state.issued[call.group] >= call.seq
        counted = state.counters.get(state.counter_of.get(call.group, -1 if call.counter is None else call.counter), 0)
        # A count beyond the waiting rank's own is one of messages.
        return call.seq <= counted <= self.states[waiting].issued.get(call.group, 0)


def _by_group_and_seq(state: RankState) -> dict[GroupId, dict[int, RecordedCall]]:
    found: dict[GroupId, dict[int, RecordedCall]] = defaultdict(dict)
    for call in state.calls:
        if not call.is_message:
            found[call.group][call.seq] = call
    return found


def _with_members(states: list[RankState], world_size: int) -> list[RankState]:
    """Gloo's dumps list no members. The default group has everyone, and another has at least those that used it."""
    users: dict[str, set[int]] = defaultdict(set)
    listed: dict[str, list[GroupId]] = defaultdict(list)
    for state in states:
        for group, label in state.labels.items():
            users[group.name].add(state.rank)
            if label == "default_pg" and len(users[group.name]) < world_size:
                users[group.name].update(range(world_size))
            if group.members and group not in listed[group.name]:
                listed[group.name].append(group)
    inferred = {name: GroupId(name, members_of(sorted(ranks))) for name, ranks in users.items()}

    def completed(state: RankState) -> RankState:
        if not (unlisted := [group for group in state.labels if not group.members]):
            return state
        new = {
            group: next((each for each in listed[group.name] if state.rank in each.members), inferred[group.name])
            for group in unlisted
        }
        return replace(
            state,
            calls=[replace(call, group=new[call.group]) if call.group in new else call for call in state.calls],
            issued={new.get(group, group): seq for group, seq in state.issued.items()},
            labels={new.get(group, group): label for group, label in state.labels.items()},
            counter_of={new.get(group, group): number for group, number in state.counter_of.items()},
        )

    return [completed(state) for state in states]
