"""Turns the records back to the first timeout. What the ranks did after it only follows from it."""

from dataclasses import replace

from rankwise.failures.hang.state import STALL_NS, CallStatus, RankState


def at_first_timeout(states: list[RankState]) -> list[RankState]:
    ends = []
    for state in states:
        failed = [call for call in state.calls if state.was_stopped_by(call)]
        ends += [(call.end_ns, call.end_ns - call.start_ns) for call in failed if call.end_ns > call.start_ns]
    if not ends or min(ends)[1] < STALL_NS:
        return states
    return [_rewound(state, min(ends)[0]) for state in states]


def _rewound(state: RankState, time_ns: int) -> RankState:
    later = [call for call in state.calls if call.start_ns > time_ns]
    calls = [
        replace(call, status=CallStatus.OPEN, blocks=True)
        if call.status is CallStatus.FINISHED and call.end_ns > time_ns
        else call
        for call in state.calls
        if call.start_ns <= time_ns
    ]
    issued = state.issued | {call.group: call.seq - 1 for call in reversed(later) if not call.is_message}
    if not later:
        return replace(state, calls=calls)
    stack = next((stack for at_ns, stack in reversed(state.stacks) if abs(time_ns - at_ns) < 2 * STALL_NS), ())
    return replace(state, calls=calls, issued=issued, stack=stack, too_late_ns=later[0].start_ns - time_ns)
