"""Puts a hang's roots into words, with advice."""

from itertools import zip_longest

from rankwise.core.collectives import Kind
from rankwise.core.confidence import Confidence
from rankwise.core.text import capitalised, count, duration, numbered, short_name, size
from rankwise.failures.hang.divergence import Divergence, site_of
from rankwise.failures.hang.results import HangCause, Reason, StuckCollective
from rankwise.failures.hang.roots import Root, is_silent, may_be_extra, waited_ns
from rankwise.failures.hang.standstill import Standstill
from rankwise.failures.hang.state import STALL_NS, RecordedCall
from rankwise.failures.hang.waits import StuckJob, Wait

_SAME_CALLS = "Look for a branch on the rank or on its data, such as a last batch, logging or an unused parameter."
_FOR_A_DEVICE = (
    "Suspect its device or its process, not the others' code. Look for Xid errors in its host's dmesg, and give that "
    "and the rank's log to rankwise logs."
)
_FOR_A_DEATH = (
    "Give the job's output to rankwise logs, which finds a signal or a kill for memory. After a segmentation fault, "
    "PYTHONFAULTHANDLER=1 shows the line. If the process is still alive, py-spy dump shows where it is."
)
_ADVICE = {
    Reason.NEVER_ARRIVED: "Read that rank's own log with rankwise logs. "
    "If it is still alive, py-spy dump shows where it is.",
    Reason.STOPPED_COMPLETING: "Suspect its process or its host's network, not the others' code. Give its log to "
    "rankwise logs. If it is still alive, py-spy dump --native shows where it is.",
    Reason.WRONG_ORDER: f"Every member must make its calls in the same order, across groups too. {_SAME_CALLS}",
    Reason.KIND_MISMATCH: f"A call was skipped, added or moved on one side. {_SAME_CALLS}",
    Reason.SIZE_MISMATCH: f"Pad the tensors to one size, or exchange the sizes first. {_SAME_CALLS}",
    Reason.DTYPE_MISMATCH: "Cast the tensor to one dtype on every rank. Look for autocast, or an int on one side.",
    Reason.ROOT_MISMATCH: "Every member must name the same root, by its global rank.",
    Reason.SITE_MISMATCH: f"Every member must make every call, from the same place. {_SAME_CALLS}",
    Reason.EXTRA_CALL: f"Every member must make every call, and so take as many steps. {_SAME_CALLS}",
    Reason.STUCK_OUTSIDE: "Look at what that line waits for, such as a lock file, a mount or a server.",
    Reason.NO_DUMP: "If the file was only left on its host, fetch it and run this again. Else read that rank's log "
    "with rankwise logs, and check that its host is up.",
    Reason.CRASHED: "Read the traceback in that rank's log.",
}


def stuck_collective(job: StuckJob, rank: int, call: RecordedCall) -> StuckCollective:
    kind, label = call.signature.kind, job.labels.get(call.group)
    ranks: tuple[int, ...]
    if call.is_message and call.peer is not None:
        ranks = (rank, call.peer) if kind is Kind.SEND else (call.peer, rank)
    else:
        ranks = tuple(call.group.members)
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


def cause_of_root(job: StuckJob, root: Root) -> HangCause:
    wait, first = root.wait, root.ranks[0]
    own = root.divergence.own if root.divergence else wait.calls.get(first) if wait else None
    collective = None
    if wait:
        rank = first if own else (wait.at_front or wait.stuck)[0]
        collective = stuck_collective(job, rank, own or wait.calls[rank])
    state = job.states.get(first)
    stack = (own.stack if own else ()) or (state.stack if state else ())
    summary = _summary(job, root, collective)
    if root.confidence is Confidence.LOW and len(root.ranks) > 1:
        summary += " The files cannot tell which of these ranks is at fault."
    advice = _advice(job, root.reason, first)
    if (
        root.reason is Reason.SIZE_MISMATCH
        and wait
        and len({_place(job, wait, rank) for rank in wait.calls} - {""}) > 1
    ):
        advice = _ADVICE[Reason.KIND_MISMATCH]
    return HangCause(tuple(root.ranks), root.reason, collective, root.confidence, summary, advice, stack)


def cause_of_standstill(job: StuckJob, found: Standstill) -> HangCause:
    first = found.culprits[0]
    stack = job.states[first].stack if first in job.states else ()
    advice = _FOR_A_DEATH if found.reason is Reason.CRASHED else _ADVICE[found.reason]
    return HangCause(found.culprits, found.reason, None, found.confidence, found.summary, advice, stack)


def _advice(job: StuckJob, reason: Reason, rank: int) -> str:
    if reason in (Reason.NEVER_ARRIVED, Reason.STOPPED_COMPLETING) and _breaks_off(job, rank):
        return _FOR_A_DEATH
    if reason is Reason.STOPPED_COMPLETING and job.states[rank].is_on_device:
        return _FOR_A_DEVICE
    return _ADVICE[reason]


def _summary(job: StuckJob, root: Root, collective: StuckCollective | None) -> str:
    wait, who = root.wait, capitalised(numbered("rank", root.ranks))
    own_hosts = {job.states[rank].host for rank in root.ranks if rank in job.states}
    if len(job.hosts) > 1 and len(own_hosts) == 1:
        who += f", on {short_name(own_hosts.pop() or '')},"
    if wait is None or collective is None:
        return f"{who} raised {short_name(job.states[root.ranks[0]].error or '', 300)}"
    if root.divergence:
        return _divergence_summary(job, root.divergence, wait, collective)
    where, waited, blamed = describe(collective), waited_ns(job, wait), set(root.ranks)
    others = [rank for rank in wait.stuck if rank not in blamed]
    waiting = (
        f"{numbered('rank', others)} waited{f' for {duration(waited / 1000)}' if waited and waited > 10**9 else ''}"
    )
    if root.reason is Reason.NEVER_ARRIVED:
        summary = f"{who} never arrived at {where}, where {waiting}.{_fate(job, root.ranks[0])}"
        if may_be_extra(job, wait, root.ranks):
            summary += f" The fault may also be that only {numbered('rank', others)} made that call."
        return summary
    if root.reason is Reason.EXTRA_CALL:
        return (
            f"{who} called {where}, though {numbered('rank', wait.absent)} ended without that call, and with no error."
        )
    if root.reason is Reason.NO_DUMP:
        return f"{who} left no usable file, and nobody else is missing from {where}, where {waiting}."
    if root.reason is Reason.STOPPED_COMPLETING:
        contrast = f"{numbered('rank', wait.finished)} finished it" if wait.finished else waiting
        return f"{who} stopped completing work at {where}, while {contrast}.{_fate(job, root.ranks[0])}"
    if root.other:
        theirs = describe(stuck_collective(job, root.other.at_front[0], root.other.call))
        return (
            f"The calls are in the wrong order: {numbered('rank', wait.at_front)} went to {where} first, and "
            f"{numbered('rank', root.other.at_front)} to {theirs}. Each waits for the other."
        )
    own = wait.calls[root.ranks[0]]
    unlike = {rank: call for rank, call in wait.calls.items() if call.signature != own.signature}
    other = unlike[min(unlike, key=lambda rank: rank in blamed)]
    sides = [
        numbered("rank", (rank for rank, call in wait.calls.items() if call.signature == each.signature))
        for each in (own, other)
    ]
    place = where.partition(" ")[2] if not own.is_message else f"{own.seq:,} between them"
    swapped = " The two calls are in the wrong order." * (root.reason is Reason.WRONG_ORDER)
    contrast = f"{capitalised(sides[0])} called {_contents(own)} where {sides[1]} called {_contents(other)}"
    places = _place(job, wait, root.ranks[0]), _place(job, wait, next(rank for rank in unlike if unlike[rank] is other))
    origins = f" The first came from {places[0]}, and the second from {places[1]}." if all(places) else ""
    return f"{contrast}, as call {place}.{swapped}{origins if places[0] != places[1] else ''}"


def _place(job: StuckJob, wait: Wait, rank: int) -> str:
    """In the job's own code. For a large collective, records have only where the rank was last seen waiting."""
    site = site_of(wait.calls[rank].stack or (job.states[rank].stack if rank in wait.at_front else ()))
    return short_name(site[0], 100) if site else ""


def _divergence_summary(job: StuckJob, found: Divergence, wait: Wait, collective: StuckCollective) -> str:
    # The innermost frames may be those of a helper that both places call.
    frames = zip_longest(site_of(found.own.stack), site_of(found.usual.stack), fillvalue="the top")
    own_place, usual_place = next(pair for pair in frames if pair[0] != pair[1])
    who = numbered("rank", found.ranks)
    summary = (
        f"{capitalised(who)} called {describe(collective)} from {short_name(own_place, 100)}, and "
        f"{numbered('rank', found.others)} from {short_name(usual_place, 100)}."
    )
    if found.extra_calls > 0:
        summary += f" So {who} made {count(found.extra_calls, 'call')} more than the others."
    elif found.extra_calls < 0:
        summary += f" So {who} skipped {count(-found.extra_calls, 'call')} there."
    if wait.call.seq != found.own.seq:
        later = stuck_collective(job, wait.stuck[0], wait.call)
        summary += f" That left {numbered('rank', wait.stuck)} stuck in {later.kind} {wait.call.seq:,}."
    return summary


def _breaks_off(job: StuckJob, rank: int) -> bool:
    """A rank that was idle in Python until the job's end was only killed with the rest."""
    state = job.states[rank]
    has_lost_it = job.any_failed and state.seen_ns is not None and not state.exited and state.too_late_ns is None
    return (is_silent(job, rank) or has_lost_it) and not (
        state.stack and job.last_seen_ns - (state.seen_ns or 0) < 3 * STALL_NS
    )


def _fate(job: StuckJob, rank: int) -> str:
    state = job.states[rank]
    if state.too_late_ns is not None:
        return f" Rank {rank} went on {duration(state.too_late_ns / 1000)} after the first of them had timed out."
    if state.error:
        return f" Rank {rank} had raised {short_name(state.error, 300)}"
    if state.exited and state.stack:
        return f" Rank {rank} exited {duration(state.idle_ns / 1000)} after its last collective."
    if state.exited:
        return f" Rank {rank} had exited."
    if _breaks_off(job, rank):
        return f" Rank {rank}'s records break off: it was killed, crashed, or holds Python's lock."
    return ""
