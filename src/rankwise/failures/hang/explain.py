"""Puts a hang's roots into words."""

from dataclasses import replace

from rankwise.core.collectives import Kind
from rankwise.core.confidence import Confidence
from rankwise.core.text import capitalised, duration, numbered, short_name, size
from rankwise.failures.hang.results import SCHEMA, Hang, HangCause, Reason, StuckCollective, Waiting
from rankwise.failures.hang.rewind import at_first_timeout
from rankwise.failures.hang.roots import Root, find_roots, is_silent, is_stalled, waited_ns
from rankwise.failures.hang.state import RankState, RecordedCall
from rankwise.failures.hang.waits import StuckJob, Wait

_SAME_CALLS = "Look for a branch on the rank or on its data, such as a last batch, logging or an unused parameter."
_FOR_ENDS = "Give this command NCCL's flight-recorder dumps too, or record with --device-times."
_ADVICE = {
    Reason.NEVER_ARRIVED: "Read that rank's own log with rankwise logs. "
    "If it is still alive, py-spy dump shows where it is.",
    Reason.STOPPED_COMPLETING: "Suspect its device or its process, not the others' code. Look for Xid errors in its "
    "host's dmesg, and give that and the rank's log to rankwise logs.",
    Reason.WRONG_ORDER: f"Every member must make its calls in the same order, across groups too. {_SAME_CALLS}",
    Reason.KIND_MISMATCH: f"A call was skipped, added or moved on one side. {_SAME_CALLS}",
    Reason.SIZE_MISMATCH: f"Pad the tensors to one size, or exchange the sizes first. {_SAME_CALLS}",
    Reason.DTYPE_MISMATCH: "Cast the tensor to one dtype on every rank. Look for autocast, or an int on one side.",
    Reason.ROOT_MISMATCH: "Every member must name the same root, by its global rank.",
    Reason.NO_DUMP: "If the file was only left on its host, fetch it and run this again. Else read that rank's log "
    "with rankwise logs, and check that its host is up.",
    Reason.CRASHED: "Read the traceback in that rank's log.",
}


def explain(states: list[RankState], world_size: int, source: str, warnings: list[str]) -> Hang:
    job = StuckJob(at_first_timeout(states), world_size)
    causes = [_cause(job, root) for root in find_roots(job)]
    culprits = sorted(rank for cause in causes for rank in cause.ranks)
    fronts = sorted({id(wait): wait for wait in job.front.values()}.values(), key=lambda wait: wait.at_front)
    waiting = [
        Waiting(
            tuple(wait.at_front),
            _collective(job, wait.at_front[0], wait.call),
            tuple(sorted(wait.awaited + wait.unknown)),
        )
        for wait in fronts
        if culprits or is_stalled(job)
    ]
    if unjudged := [rank for rank in job.missing if rank not in culprits]:
        warnings = [*warnings, f"No usable file for {numbered('rank', unjudged)}, which may be at fault too."]
    if any(state.backend == "gloo" for state in states):
        warnings = [*warnings, "Gloo's dumps hold no sends or recvs. rankwise record --collectives-only sees them."]
    if causes and not _sees_ends(job):
        causes = [_less_sure(cause) for cause in causes]
        warnings = [
            *warnings,
            f"The records show only what hosts launched, so a rank that waits for its device looks absent. {_FOR_ENDS}",
        ]
    verdict = _verdict(job, causes, fronts)
    return Hang(
        SCHEMA,
        verdict,
        tuple(culprits),
        tuple(causes),
        tuple(waiting),
        world_size,
        tuple(job.missing),
        source,
        tuple(warnings),
    )


def _sees_ends(job: StuckJob) -> bool:
    return all(state.sees_ends for state in job.states.values())


def _less_sure(cause: HangCause) -> HangCause:
    """A rank that has not launched a call may be waiting for an earlier one."""
    if cause.reason is Reason.NEVER_ARRIVED and cause.confidence is Confidence.HIGH:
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
        if ended:
            return "No hang: every rank ended by itself."
        if not _sees_ends(job):
            return (
                "Too little evidence: the ranks launched the same collectives, and the records do not show which of "
                f"them the devices finished. {_FOR_ENDS}"
            )
        return (
            "No hang shows: no rank was stuck in a collective when these files were written. If the job died, give its "
            "output to rankwise logs."
        )
    if gathered := [wait for wait in fronts if not (wait.awaited or wait.unknown)]:
        wait = max(gathered, key=lambda wait: len(wait.at_front))
        where = describe(_collective(job, wait.at_front[0], wait.call))
        return (
            f"No one rank is to blame: every member arrived at {where}, and {numbered('rank', wait.stuck)} did not "
            "finish it. Suspect the network or a device among them."
        )
    return "Too little evidence: the waits lead to ranks that left no file. Gather every rank's."


def _collective(job: StuckJob, rank: int, call: RecordedCall) -> StuckCollective:
    kind, label = call.signature.kind, job.labels.get(call.group)
    ranks = tuple(call.group.members)
    if call.is_message and call.peer is not None:
        ranks = (rank, call.peer) if kind is Kind.SEND else (call.peer, rank)
    label = None if label in ("", "undefined", "default_pg") else label
    return StuckCollective(
        str(kind), call.group.name, label, ranks, call.seq or None, call.signature.size_bytes, call.signature.dtype
    )


def describe(collective: StuckCollective) -> str:
    group = f"group {short_name(collective.label or collective.group)}"
    if collective.kind not in (Kind.SEND, Kind.RECV):
        return f"{collective.kind} {collective.seq or 0:,} of {group} ({numbered('rank', collective.ranks)})"
    if len(collective.ranks) != 2:
        return f"a {collective.kind} with an unknown peer in {group}"
    return f"a {collective.kind} from rank {collective.ranks[0]} to rank {collective.ranks[1]} in {group}"


def _contents(call: RecordedCall) -> str:
    kind, dtype, size_bytes, root = call.signature
    amount = None if size_bytes is None else f"{size_bytes:,} B"
    if size_bytes and size_bytes >= 10**6:
        amount = f"{size(size_bytes)} ({amount})"
    what = " ".join(filter(None, (amount, dtype and short_name(dtype))))
    return f"{kind}{f' of {what}' if what else ''}{'' if root is None else f' with root {root}'}"


def _cause(job: StuckJob, root: Root) -> HangCause:
    wait, first = root.wait, root.ranks[0]
    own = wait.calls.get(first) if wait else None
    collective = None
    if wait:
        rank = first if own else (wait.at_front or wait.stuck)[0]
        collective = _collective(job, rank, wait.calls[rank])
    state = job.states.get(first)
    stack = (own.stack if own else ()) or (state.stack if state else ())
    summary = _summary(job, root, collective)
    if root.confidence is Confidence.LOW and len(root.ranks) > 1:
        summary += " The files cannot tell which of these ranks is at fault."
    return HangCause(tuple(root.ranks), root.reason, collective, root.confidence, summary, _ADVICE[root.reason], stack)


def _summary(job: StuckJob, root: Root, collective: StuckCollective | None) -> str:
    wait, who = root.wait, capitalised(numbered("rank", root.ranks))
    hosts = {state.host for state in job.states.values()}
    own_hosts = {job.states[rank].host for rank in root.ranks if rank in job.states}
    if len(hosts) > 1 and len(own_hosts) == 1:
        who += f", on {short_name(own_hosts.pop() or '')},"
    if wait is None or collective is None:
        return f"{who} raised {short_name(job.states[root.ranks[0]].error or '', 300)}"
    where, waited = describe(collective), waited_ns(job, wait)
    others = [rank for rank in wait.stuck if rank not in root.ranks]
    waiting = (
        f"{numbered('rank', others)} waited{f' for {duration(waited / 1000)}' if waited and waited > 10**9 else ''}"
    )
    if root.reason is Reason.NEVER_ARRIVED:
        return f"{who} never arrived at {where}, where {waiting}.{_fate(job, root.ranks[0])}"
    if root.reason is Reason.NO_DUMP:
        return f"{who} left no usable file, and nobody else is missing from {where}, where {waiting}."
    if root.reason is Reason.STOPPED_COMPLETING:
        contrast = f"{numbered('rank', wait.finished)} finished it" if wait.finished else waiting
        return f"{who} stopped completing work at {where}, while {contrast}.{_fate(job, root.ranks[0])}"
    if root.other:
        theirs = describe(_collective(job, root.other.at_front[0], root.other.call))
        return (
            f"The calls are in the wrong order: {numbered('rank', wait.at_front)} went to {where} first, and "
            f"{numbered('rank', root.other.at_front)} to {theirs}. Each waits for the other."
        )
    own = wait.calls[root.ranks[0]]
    unlike = {rank: call for rank, call in wait.calls.items() if call.signature != own.signature}
    other = unlike[min(unlike, key=lambda rank: rank in root.ranks)]
    sides = [
        numbered("rank", (rank for rank, call in wait.calls.items() if call.signature == each.signature))
        for each in (own, other)
    ]
    place = where.partition(" ")[2] if not own.is_message else f"{own.seq:,} between them"
    swapped = " The two calls are in the wrong order." * (root.reason is Reason.WRONG_ORDER)
    contrast = f"{capitalised(sides[0])} called {_contents(own)} where {sides[1]} called {_contents(other)}"
    return f"{contrast}, as call {place}.{swapped}"


def _fate(job: StuckJob, rank: int) -> str:
    state = job.states[rank]
    if state.too_late_ns is not None:
        return f" Rank {rank} went on {duration(state.too_late_ns / 1000)} after the first of them had timed out."
    if state.error:
        return f" Rank {rank} had raised {short_name(state.error, 300)}"
    if state.exited:
        return f" Rank {rank} had exited."
    if is_silent(job, rank) and not (state.stack and job.last_seen_ns - (state.seen_ns or 0) < 3 * 10**9):
        return f" Rank {rank}'s records break off: it was killed, crashed, or holds Python's lock."
    return ""
