"""Finds a hang's roots, and gives the verdict."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from rankwise.core.confidence import Confidence
from rankwise.core.text import capitalised, numbered
from rankwise.failures.hang.causes import cause_of_root, cause_of_standstill, describe, stuck_collective
from rankwise.failures.hang.results import SCHEMA, Hang, HangCause, Reason, Waiting
from rankwise.failures.hang.rewind import at_first_timeout
from rankwise.failures.hang.roots import find_roots, is_stalled
from rankwise.failures.hang.standstill import find_standstill, stack_groups
from rankwise.failures.hang.state import RankState
from rankwise.failures.hang.waits import StuckJob, Wait

_FOR_ENDS = "Give this command NCCL's flight-recorder dumps too, or record with --device-times."


def explain(states: list[RankState], world_size: int, source: str, warnings: list[str]) -> Hang:
    job = StuckJob(at_first_timeout(states), world_size)
    causes = [cause_of_root(job, root) for root in find_roots(job)]
    groups = stack_groups(job) if job.last_seen_ns else []
    standstill = None if causes or is_stalled(job) else find_standstill(job, groups)
    if standstill and standstill.culprits:
        causes = [cause_of_standstill(job, standstill)]
    culprits = {rank for cause in causes for rank in cause.ranks}
    fronts = sorted({id(wait): wait for wait in job.front.values()}.values(), key=lambda wait: wait.at_front)
    waiting = [row for wait in fronts for row in _waiting(job, wait)] if culprits or is_stalled(job) else []
    if unjudged := [rank for rank in job.missing if rank not in culprits]:
        warnings = [*warnings, f"No usable file for {numbered('rank', unjudged)}, which may be at fault too."]
    if any(state.backend == "gloo" for state in states):
        warnings = [*warnings, "Gloo's dumps hold no sends or recvs. rankwise record --collectives-only sees them."]
    if (causes or standstill) and not _sees_ends(job):
        causes = [_less_sure(cause) for cause in causes]
        warnings = [
            *warnings,
            f"The records show only what hosts launched, so a rank that waits for its device looks absent. {_FOR_ENDS}",
        ]
    verdict = standstill.summary if standstill else _verdict(job, causes, fronts)
    if standstill and not _sees_ends(job):
        verdict += " Too little evidence to rule out the devices: a line that reads a tensor may wait for a collective."
    has_stacks = (standstill or is_stalled(job)) and any(group.stack for group in groups)
    return Hang(
        SCHEMA,
        verdict,
        tuple(sorted(culprits)),
        tuple(causes),
        tuple(waiting),
        world_size,
        tuple(job.missing),
        source,
        tuple(warnings),
        stacks=tuple(groups) if has_stacks else (),
    )


def _waiting(job: StuckJob, wait: Wait) -> Iterator[Waiting]:
    """In a mismatch, the ranks are in different kinds of call."""
    by_kind: dict[object, list[int]] = defaultdict(list)
    for rank in wait.at_front:
        by_kind[None if wait.call.is_message else wait.calls[rank].signature.kind].append(rank)
    awaited = tuple(sorted(wait.awaited + wait.unknown))
    for ranks in by_kind.values():
        yield Waiting(tuple(ranks), stuck_collective(job, ranks[0], wait.calls[ranks[0]]), awaited)


def _sees_ends(job: StuckJob) -> bool:
    return all(state.sees_ends for state in job.states.values())


def _less_sure(cause: HangCause) -> HangCause:
    """A rank that has not launched a call may be waiting for an earlier one."""
    if cause.reason in (Reason.NEVER_ARRIVED, Reason.STUCK_OUTSIDE) and cause.confidence is Confidence.HIGH:
        return replace(cause, confidence=Confidence.MEDIUM)
    return cause


def _verdict(job: StuckJob, causes: list[HangCause], fronts: list[Wait]) -> str:
    if len(causes) == 1:
        return causes[0].summary
    if culprits := [rank for each in causes for rank in each.ranks]:
        return f"{capitalised(numbered('rank', culprits))} are at the root of the hang."
    if 2 * len(job.missing) > job.world_size:
        return (
            f"Too little evidence: only {len(job.states):,} of {job.world_size:,} ranks left a file. Gather them all."
        )
    if not is_stalled(job):
        ended = all(state.exited for state in job.states.values()) and not job.missing
        if ended and not any(state.was_interrupted for state in job.states.values()):
            return "No hang: every rank ended by itself."
        if not job.last_seen_ns:
            return (
                "No hang in a collective: every rank had finished its calls when these dumps were written. If the job "
                "was stuck, it was elsewhere, and py-spy dump or the records of rankwise record would show where."
            )
        if not _sees_ends(job):
            return (
                "Too little evidence: the ranks launched the same collectives, and the records do not show which of "
                f"them the devices finished. {_FOR_ENDS}"
            )
        return (
            "No hang shows: the job was getting on when these records were last written. If it has died since, give "
            "its output to rankwise logs."
        )
    if gathered := [wait for wait in fronts if not (wait.awaited or wait.unknown)]:
        wait = max(gathered, key=lambda wait: len(wait.at_front))
        where = describe(stuck_collective(job, wait.at_front[0], wait.call))
        return (
            f"No one rank is to blame: every member arrived at {where}, and {numbered('rank', wait.stuck)} did not "
            "finish it. Suspect the network or a device among them."
        )
    return "Too little evidence: the waits lead to ranks that left no file. Gather every rank's."
