"""Judges a job in which no rank waits in a recorded collective, from where the ranks are."""

from typing import NamedTuple

from rankwise.core.confidence import Confidence
from rankwise.core.stacks import (
    Stack,
    StackGroup,
    culprits_among,
    grouped,
    is_tidying_up,
    own_frames,
    state_of_live_rank,
    whereabouts,
)
from rankwise.core.text import seconds
from rankwise.failures.hang.results import Reason
from rankwise.failures.hang.state import STALL_NS, RankState
from rankwise.failures.hang.waits import StuckJob

_IDLE_NS = 2 * STALL_NS  # a heartbeat has no stack before this
_SILENT_NS = 5 * STALL_NS  # hosts' clocks may differ by a few seconds
_UNMOVED_SHARE = 0.8  # of a rank's stacks. One that polls is now and then seen between two sleeps
_REASONS = {
    "running": Reason.STUCK_OUTSIDE,
    "waiting": Reason.STUCK_OUTSIDE,
    "missing": Reason.NO_DUMP,
    "ended": Reason.NEVER_ARRIVED,
    "silent": Reason.CRASHED,
    "failed": Reason.CRASHED,
}


class Standstill(NamedTuple):
    summary: str
    culprits: tuple[int, ...]
    reason: Reason
    confidence: Confidence


def stack_groups(job: StuckJob) -> list[StackGroup]:
    has_lost_peer = any(state.lost_a_peer for state in job.states.values())
    return grouped(_place(job, rank, has_lost_peer) for rank in range(job.world_size))


def _place(job: StuckJob, rank: int, has_lost_peer: bool) -> tuple[str, Stack]:
    if (state := job.states.get(rank)) is None:
        return "missing", ()
    if state.lost_a_peer or job.blockers[rank]:
        return "waiting", state.stack
    if state.exited and not state.was_interrupted:
        return "failed" if state.error else "ended", ()
    has_fallen_silent = job.last_seen_ns - (state.seen_ns or 0) > _SILENT_NS or (has_lost_peer and not state.stack)
    if has_fallen_silent and not state.exited:
        return "silent", ()
    return state_of_live_rank(state.stack), state.stack


def find_standstill(job: StuckJob, groups: list[StackGroup]) -> Standstill | None:
    """None if any rank was still getting anywhere when it was last seen."""
    live = [job.states[rank] for group in groups if group.state in ("waiting", "running") for rank in group.ranks]
    if not live or not all(state.idle_ns >= _IDLE_NS or state.lost_a_peer for state in live):
        return None
    if is_tidying_up(groups):
        return Standstill(f"No rank waits for another. {whereabouts(groups)}", (), Reason.STUCK_OUTSIDE, Confidence.LOW)
    culprits, confidence = culprits_among(groups)
    state = next((group.state for group in groups if culprits and culprits[0] in group.ranks), "running")
    if state == "silent" and len(culprits) > 1:  # when one rank dies, its launcher kills others
        confidence = Confidence.LOW
    summary = f"{_what_stopped(live)} {whereabouts(groups)}"
    if not culprits:
        summary += f" {_what_they_share(groups, live)}"
    return Standstill(summary, culprits, _REASONS[state], confidence)


def _what_stopped(live: list[RankState]) -> str:
    idle_ns = min(state.idle_ns for state in live)
    if all(state.is_starting for state in live):
        return f"The job is stuck before its process group exists, {seconds(idle_ns / 1e9)} after it started."
    if idle_ns < _IDLE_NS:
        return "The job stopped when ranks lost touch with a peer."
    if not any(state.sees_collectives for state in live):
        return f"The job is stuck: it has made no progress for {seconds(idle_ns / 1e9)}."
    if all(_has_not_moved(state) for state in live):
        return f"The job is stuck outside any collective: no rank has called one for {seconds(idle_ns / 1e9)}."
    return f"The job is busy outside any collective, or in a loop: no rank has called one for {seconds(idle_ns / 1e9)}."


def _has_not_moved(state: RankState) -> bool:
    since_ns = (state.seen_ns or 0) - state.idle_ns
    places = [own_frames(stack) for time_ns, stack in state.stacks if time_ns > since_ns + STALL_NS]
    places = [place for place in places if place]  # one that is exiting has none
    return places.count(own_frames(state.stack)) >= _UNMOVED_SHARE * len(places)


def _what_they_share(groups: list[StackGroup], live: list[RankState]) -> str:
    if any(group.state != "waiting" for group in groups):
        return (
            "Unless that is meant to take so long, look at what it waits for, such as a lock file, a mount or a server."
        )
    if all(state.is_starting for state in live):
        return "Check that all have the same MASTER_ADDR, port and WORLD_SIZE, and that they can reach that address."
    return "Their stacks do not tell which holds up the rest. The records of rankwise record --collectives-only would."
