"""Runs the stages' programs, and gives the length of a step.

A stage reaches a position after that much work plus the waits that it has had so far. A collective begins when its
last member has issued it and the one before it in its group has ended. A stage that needs it sooner than it ends
waits. All steps and replicas are run at once, as arrays.

Ranks do not begin a step together: the last stage is done long before the first. So each step is run twice, and the
second time every rank begins as far ahead as it ended the step before.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rankwise.analysis.plan.program import Call, Program, UnsupportedError
from rankwise.core.arrays import Floats
from rankwise.core.collectives import Kind


class _Member(NamedTuple):
    call: Call
    issued_at: Floats
    after: "_Meeting | None"


@dataclass(eq=False)
class _Meeting:
    """One collective, of so many stages."""

    stages: int
    members: list[_Member] = field(default_factory=list)
    end: Floats | None = None


class _Queues:
    """Collectives take turns within a group, and sends within one direction between two stages."""

    def __init__(self, programs: list[Program]) -> None:
        self._stages_in = Counter(queue for program in programs for queue in set(map(_queue_of, program.calls)))
        self._meetings: dict[Hashable, _Meeting] = {}
        self._waiting: dict[Hashable, deque[_Meeting]] = defaultdict(deque)
        self._free: dict[Hashable, Floats | float] = defaultdict(lambda: -np.inf)

    def issue(self, call: Call, ordinal: int, time: Floats, previous: _Meeting | None) -> _Meeting:
        queue = _queue_of(call)
        meeting = self._meetings.setdefault((queue, call.tag or ordinal), _Meeting(self._stages_in[queue]))
        if call.message.kind is Kind.SEND or not (call.is_exchange or meeting.members):
            self._waiting[queue].append(meeting)
        meeting.members.append(_Member(call, time, previous if call.follows_previous else None))
        return meeting

    def settle(self) -> None:
        """Ends the collectives that can end."""
        settled = True
        while settled:
            settled = False
            for queue, waiting in self._waiting.items():
                while waiting and _can_begin(waiting[0]):
                    meeting = waiting.popleft()
                    self._free[queue] = meeting.end = _end_of(meeting, self._free[queue])
                    settled = True


def _queue_of(call: Call) -> Hashable:
    return call.route or call.message.group


def _can_begin(meeting: _Meeting) -> bool:
    has_all = len(meeting.members) == meeting.stages
    return has_all and all(member.after is None or member.after.end is not None for member in meeting.members)


def _end_of(meeting: _Meeting, free: Floats | float) -> Floats:
    begin: Floats | float = -np.inf
    for call, issued_at, after in meeting.members:
        ready = np.maximum(issued_at, free)
        if after and after.end is not None:
            ready = np.maximum(ready, after.end)
        arrival = ready + call.lead
        begin = np.maximum(begin, arrival.max(1, keepdims=True) if call.joins_replicas else arrival)
    # A send can end long before its data has arrived, so the recv's time counts.
    timed = next((call for call, *_ in meeting.members if call.message.kind is not Kind.SEND), meeting.members[0].call)
    return begin + timed.transfer


def step_lengths_ns(programs: list[Program]) -> Floats:
    """By step."""
    orders = [_order_of_events(program) for program in programs]
    ends = _run(programs, orders, np.zeros((len(programs), *programs[0].length.shape)))
    head_starts = np.roll(ends - ends.max((0, 2), keepdims=True), 1, axis=1)
    return np.asarray(_run(programs, orders, head_starts).max((0, 2)))


def _order_of_events(program: Program) -> list[tuple[int, int]]:
    """Each call's index with 0 for its issue and 1 for its need, in the order that holds on average."""
    if not program.calls:
        return []
    issued = np.maximum.accumulate(np.array([call.issued for call in program.calls]).mean((1, 2)))
    needed = np.maximum(np.array([call.needed for call in program.calls]).mean((1, 2)), issued)
    events = (
        divmod(event, 2) for event in np.argsort(np.column_stack([issued, needed]).ravel(), kind="stable").tolist()
    )
    is_needed = [call.waited_for or call.message.kind is not Kind.SEND for call in program.calls]
    return [(index, is_need) for index, is_need in events if is_needed[index] or not is_need]


def _run(programs: list[Program], orders: list[list[tuple[int, int]]], begins: Floats) -> Floats:
    """By stage, step and replica: when the step ends."""
    queues, ends = _Queues(programs), np.zeros_like(begins)
    running = [
        _run_stage(program, order, queues, begin=begin, end=end)
        for program, order, begin, end in zip(programs, orders, begins, ends, strict=True)
    ]
    blocked_at: list[int | None] = []
    while running:
        before, blocked_at = blocked_at, [next(stage, None) for stage in running]
        if blocked_at == before and None not in blocked_at:
            raise UnsupportedError(
                "The stages' collectives cannot be put in one order, so some may be mismatched. Record with "
                "`rankwise record`, which numbers them."
            )
        running = [stage for stage, event in zip(running, blocked_at, strict=True) if event is not None]
    return ends


def _run_stage(
    program: Program, order: list[tuple[int, int]], queues: _Queues, *, begin: Floats, end: Floats
) -> Iterator[int]:
    """Writes into `end`. Whenever it has to wait for another stage, it yields how far it has come."""
    delay = begin
    meetings: list[_Meeting] = []
    ordinals: Counter[Hashable] = Counter()
    for event, (index, is_need) in enumerate(order):
        call = program.calls[index]
        if not is_need:
            queue = _queue_of(call)
            ordinals[queue] += 1
            meetings.append(queues.issue(call, ordinals[queue], call.issued + delay, meetings[-1] if index else None))
            continue
        if meetings[index].end is None:
            queues.settle()
        while (ended := meetings[index].end) is None:
            yield event
            queues.settle()
        delay = np.maximum(delay, ended - call.needed)
    end[:] = program.length + delay
