"""Follows the waits to the ranks that wait for nobody, or that disagree with the rest."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from rankwise.core.collectives import SYNCHRONISING, Kind
from rankwise.core.confidence import Confidence
from rankwise.failures.hang.divergence import Divergence, divergences, site_of
from rankwise.failures.hang.results import Reason
from rankwise.failures.hang.state import STALL_NS, CallStatus, GroupId, RecordedCall, Signature
from rankwise.failures.hang.waits import StuckJob, Wait

_HISTORY = 4  # calls; a rank that skips one is seldom further than this from where it gets stuck
_MISMATCHES = (Reason.KIND_MISMATCH, Reason.DTYPE_MISMATCH, Reason.SIZE_MISMATCH, Reason.ROOT_MISMATCH)


class Root(NamedTuple):
    ranks: list[int]
    reason: Reason
    wait: Wait | None
    confidence: Confidence
    other: Wait | None = None  # in a deadlock, what the rest are in
    divergence: Divergence | None = None


def find_roots(job: StuckJob) -> list[Root]:
    """A rank is given the first reason that fits it."""
    roots: list[Root] = []
    blamed: set[int] = set()

    def keep(found: Iterator[Root]) -> None:
        for root in found:
            if ranks := [rank for rank in root.ranks if rank not in blamed]:
                roots.append(root._replace(ranks=ranks))
                blamed.update(ranks)

    stalled = is_stalled(job)
    parted = list(divergences(job)) if stalled else []
    keep(
        Root(_suspects(found), Reason.SITE_MISMATCH, wait, found.confidence, divergence=found) for wait, found in parted
    )
    keep(_mismatches(job, {wait.group for wait, _ in parted}))
    if stalled:
        keep(_stopped(job, {id(root.wait) for root in roots}, blamed))
        keep(_never_arrived(job, excused={rank for wait, _ in parted for rank in wait.absent}))
        keep(_without_dump(job, blamed))
        keep(_deadlocks(job, blamed))
    if not roots:
        keep(_crashed(job))
    return roots


def _suspects(found: Divergence) -> list[int]:
    is_tied = found.confidence is Confidence.LOW and len(found.ranks) >= len(found.others)
    return sorted(found.ranks + found.others) if is_tied else found.ranks


def _crashed(job: StuckJob) -> Iterator[Root]:
    raised = [state for rank, state in job.states.items() if state.error and not job.blockers[rank]]
    if not any(state.was_interrupted for state in raised):
        yield Root([state.rank for state in raised if not state.lost_a_peer], Reason.CRASHED, None, Confidence.HIGH)


def waited_ns(job: StuckJob, wait: Wait) -> int | None:
    """None for a flight recorder's dump, which does not say when it was taken."""
    times = [seen - wait.calls[rank].start_ns for rank in wait.stuck if (seen := job.states[rank].seen_ns) is not None]
    return max(times, default=None)


def _has_lasted(job: StuckJob, wait: Wait) -> bool:
    return (waited := waited_ns(job, wait)) is None or waited >= STALL_NS


def _has_failed(wait: Wait) -> bool:
    return any(wait.calls[rank].status is CallStatus.FAILED for rank in wait.stuck)


def is_stalled(job: StuckJob) -> bool:
    return any(_has_failed(wait) or _has_lasted(job, wait) for wait in job.waits)


def _mismatches(job: StuckJob, settled: set[GroupId]) -> Iterator[Root]:
    """Only a group's first counts: after it, its members are out of step."""
    for wait in sorted(job.waits, key=lambda wait: wait.call.seq):
        if wait.call.is_message:
            yield from _unlike_ends(job, wait)
            continue
        sides: dict[Signature, list[int]] = defaultdict(list)
        for rank, call in wait.calls.items():
            if call.signature.kind is not Kind.UNKNOWN:
                sides[call.signature].append(rank)
        if (
            any(each.kind is Kind.ALL_TO_ALL and each.size_bytes is None for each in sides)
            and len({each[:2] for each in sides}) == 1
        ):
            continue
        if len(sides) < 2 or wait.group in settled:
            continue
        settled.add(wait.group)
        odd, confidence = _odd_ones(job, [{rank: wait.calls[rank] for rank in side} for side in sides.values()], True)
        own, odd_ranks = wait.calls[odd[0]], set(odd)
        usual = next(
            call
            for rank, call in sorted(wait.calls.items(), key=lambda each: each[0] in odd_ranks)
            if call.signature != own.signature
        )
        reason = next(
            why for why, *pair in zip(_MISMATCHES, own.signature, usual.signature, strict=True) if len(set(pair)) > 1
        )
        following = job.collective(odd[0], wait.group, own.seq + 1)
        theirs = job.collective(sides[usual.signature][0], wait.group, own.seq + 1)
        swapped = following and theirs and (following.signature, theirs.signature) == (usual.signature, own.signature)
        yield Root(odd, Reason.WRONG_ORDER if swapped else reason, wait, confidence)


def _unlike_ends(job: StuckJob, wait: Wait) -> Iterator[Root]:
    """Gloo allows a recv to be larger than its send."""
    ends = {call.signature.kind: call for call in wait.calls.values()}
    if (
        len(ends) == 2
        and wait.call.seq
        and (ends[Kind.SEND].signature.size_bytes or 0) > (ends[Kind.RECV].signature.size_bytes or 0)
    ):
        odd, confidence = _odd_ones(job, [{rank: call} for rank, call in wait.calls.items()], False)
        yield Root(odd, Reason.SIZE_MISMATCH, wait, confidence)


def _odd_ones(job: StuckJob, sides: list[dict[int, RecordedCall]], by_majority: bool) -> tuple[list[int], Confidence]:
    """All but the largest side or, with no majority, the ranks that have just left their routine."""
    sides = sorted(sides, key=len, reverse=True)
    calls = {rank: call for side in sides for rank, call in side.items()}
    if by_majority and len(sides[0]) > len(sides[1]):
        odd = sorted(calls.keys() - sides[0].keys())
        leader = min(sides[0])
        doubtful = _left_routine(job, leader, calls[leader]) and not _left_routine(job, odd[0], calls[odd[0]])
        return odd, Confidence.MEDIUM if doubtful else Confidence.HIGH
    strayed = sorted(rank for rank, call in calls.items() if _left_routine(job, rank, call))
    return (strayed, Confidence.MEDIUM) if 0 < len(strayed) < len(calls) else (sorted(calls), Confidence.LOW)


def _left_routine(job: StuckJob, rank: int, call: RecordedCall) -> bool:
    """Whether the run of calls that ends with this one is one that the rank has not made before."""
    calls = job.states[rank].calls
    end = next(index for index, each in enumerate(calls, 1) if each is call)
    marks = [(each.group.name, each.signature, each.peer, site_of(each.stack)) for each in calls[:end]]
    length = min(_HISTORY, max(end // 2, 1))
    return not any(marks[at : at + length] == marks[-length:] for at in range(end - length))


def _stopped(job: StuckJob, mismatched: set[int], blamed: set[int]) -> Iterator[Root]:
    """No member can finish an all-reduce unless all have done their part, so one that has not finished has stopped."""
    for wait in job.waits:
        if wait.absent or id(wait) in mismatched:
            continue
        still_open = [rank for rank in wait.stuck if wait.calls[rank].status is CallStatus.OPEN]
        stalled = _has_lasted(job, wait)
        silent = [rank for rank in still_open if is_silent(job, rank)]
        if wait.finished and wait.call.signature.kind in SYNCHRONISING and (stalled or silent):
            # Records of ranks that were killed together end wherever each happened to be.
            confidence = Confidence.HIGH if stalled or len(silent) == 1 else Confidence.LOW
            yield Root(still_open if stalled else silent, Reason.STOPPED_COMPLETING, wait, confidence)
        elif not (wait.awaited or wait.unknown or blamed.intersection(wait.stuck)):
            idle = [rank for rank in still_open if wait.calls[rank].started is False]
            began = any(call.started for call in wait.calls.values())
            odd = idle if began else silent
            if len(odd) < len(wait.calls):
                yield Root(
                    odd,
                    Reason.STOPPED_COMPLETING,
                    wait,
                    Confidence.MEDIUM if len(odd) == 1 or began else Confidence.LOW,
                )


def is_silent(job: StuckJob, rank: int) -> bool:
    """Whether its records break off while another rank's go on or end properly."""
    state = job.states[rank]
    if state.seen_ns is None or state.exited:
        return False
    return job.last_seen_ns - state.seen_ns > 2 * STALL_NS or job.any_failed_and_exited


def _never_arrived(job: StuckJob, excused: set[int]) -> Iterator[Root]:
    idle = {rank for wait in job.waits for rank in wait.absent if not job.blockers[rank]} - excused
    lasted = any(_has_lasted(job, wait) for wait in job.waits)
    # When one rank dies, its launcher kills those that are still at work.
    if not lasted and (raised := {rank for rank in idle if job.states[rank].exited}):
        idle = raised
    is_unclear = not lasted and len(idle) > 1 and not all(job.states[rank].exited for rank in idle)
    # The collective to name is the one that most ranks stand in.
    for wait in sorted(job.waits, key=lambda wait: -len(wait.at_front)):
        if not (ranks := [rank for rank in wait.absent if rank in idle]):
            continue
        if wait.at_front and len(wait.stuck) < len(ranks) and have_finished(job, ranks):
            yield Root(wait.at_front, Reason.EXTRA_CALL, wait, Confidence.MEDIUM)
            idle -= set(ranks)
        else:
            confidence = Confidence.LOW if is_unclear else _confidence_in_absence(job, wait, ranks)
            yield Root(ranks, Reason.NEVER_ARRIVED, wait, confidence)


def have_finished(job: StuckJob, ranks: list[int]) -> bool:
    return all(job.states[rank].exited and not job.states[rank].error for rank in ranks)


def may_be_extra(job: StuckJob, wait: Wait, absent: list[int]) -> bool:
    """Whether the fault may as well be with the ranks that wait, for making a call that the others do not."""
    if wait.call.is_message or any(job.states[rank].error or is_silent(job, rank) for rank in absent):
        return False
    return len(absent) > len(wait.stuck) or (len(absent) == len(wait.stuck) and have_finished(job, absent))


def _confidence_in_absence(job: StuckJob, wait: Wait, absent: list[int]) -> Confidence:
    waited = waited_ns(job, wait)
    gone = all(job.states[rank].exited or is_silent(job, rank) for rank in absent)
    sure = waited is None or gone or _has_failed(wait) or waited > 30 * STALL_NS
    # Gloo's flight recorder sees no messages, so a rank that seems idle may be waiting for one.
    half_blind = job.states[wait.stuck[0]].backend == "gloo"
    return Confidence.HIGH if sure and not half_blind and not may_be_extra(job, wait, absent) else Confidence.MEDIUM


def _without_dump(job: StuckJob, blamed: set[int]) -> Iterator[Root]:
    """A rank that is merely waiting leaves a dump, so one that left none is to blame where nobody else can be."""
    if 2 * len(job.missing) > job.world_size:
        return
    for wait in sorted(job.waits, key=lambda wait: -len(wait.at_front)):
        if wait.at_front and wait.unknown and not wait.awaited and not blamed.intersection(wait.calls):
            yield Root(
                wait.unknown, Reason.NO_DUMP, wait, Confidence.MEDIUM if len(wait.unknown) == 1 else Confidence.LOW
            )


def _deadlocks(job: StuckJob, blamed: set[int]) -> Iterator[Root]:
    fronts = [wait for wait in dict.fromkeys(job.front.values()) if blamed.isdisjoint(wait.at_front)]
    cycle = _in_circles({wait: {job.front.get(rank) for rank in wait.awaited} for wait in fronts})
    if len(cycle) > 1:
        cycle.sort(key=lambda wait: (-len(wait.at_front), wait.at_front))
        sides = [{rank: wait.calls[rank] for rank in wait.at_front} for wait in cycle]
        odd, confidence = _odd_ones(job, sides, len({wait.group.members for wait in cycle}) == 1)
        own = job.front[odd[0]]
        yield Root(odd, Reason.WRONG_ORDER, own, confidence, next(wait for wait in cycle if wait is not own))


def _in_circles(awaited: dict[Wait, set[Wait | None]]) -> list[Wait]:
    """The waits that wait for nothing but each other, and are waited for by one of those. None is an idle rank."""
    waiters: dict[Wait | None, set[Wait]] = defaultdict(set)
    for wait, others in awaited.items():
        for other in others:
            waiters[other].add(wait)
    kept = dict(awaited)
    leading_out = [wait for wait, others in kept.items() if not others or any(other not in kept for other in others)]
    while leading_out:
        if kept.pop(wait := leading_out.pop(), None) is not None:
            leading_out += waiters[wait]
    for wait in kept:
        waiters[wait] = {waiter for waiter in waiters[wait] if waiter in kept}
    unawaited = [wait for wait in kept if not waiters[wait]]
    while unawaited:
        for other in kept.pop(wait := unawaited.pop()):
            waiters[other].remove(wait)
            if other and not waiters[other]:
                unawaited.append(other)
    return list(kept)
